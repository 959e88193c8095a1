"""The map of a slide's tissue and artefacts, its stain, and the file that stores them."""

from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from morphoslide.core import hdf5
from morphoslide.core.grid import Grid, ScanArea, View

MAP_MPP = 10
_FILE_KIND = "tissue map"


class Material(IntEnum):
    """The content of one pixel of the map. Only TISSUE is analysed and counted."""

    GLASS = 0
    TISSUE = 1
    PEN = 2
    BLUR = 3  # found by the pass over full-resolution pixels
    UNREADABLE = 4
    UNSCANNED = 5
    EDGE = 6  # coverslip edges, and other grey artefacts on the glass
    FOLD = 7


ARTEFACTS = (Material.PEN, Material.BLUR, Material.EDGE, Material.FOLD)


@dataclass(frozen=True)
class Stain:
    """Mean optical density (natural logarithm; red, green, blue) of the densest and palest stained pixels."""

    dense: np.ndarray
    pale: np.ndarray
    is_he: bool


def _create_empty_mask() -> np.ndarray:
    return np.zeros((1, 1), bool)


@dataclass(frozen=True)
class TissueMap:
    area: ScanArea
    materials: np.ndarray  # uint8 Material codes over `view`
    overview: np.ndarray  # RGB, spanning `area`
    glass: np.ndarray  # the RGB of empty glass, from 0 to 255
    stain: Stain
    sample_points: np.ndarray  # rows of level-0 (x, y), spread evenly over the tissue
    pixel_size_problem: str = ""  # the evidence that the slide's stated pixel size is wrong, if any
    # Tissue that a mask excludes, which `materials` codes as GLASS. The default is all false.
    masked_out: np.ndarray = field(default_factory=_create_empty_mask)

    @property
    def view(self) -> View:
        return View.from_area(self.area, MAP_MPP)

    @property
    def tissue(self) -> np.ndarray:
        """The boolean mask of usable tissue."""
        return self.materials == Material.TISSUE.value

    @property
    def bare_glass(self) -> np.ndarray:
        """The boolean mask of glass and unscanned areas, without the tissue that a mask excludes."""
        is_empty = (self.materials == Material.GLASS.value) | (self.materials == Material.UNSCANNED.value)
        return np.asarray(is_empty & ~self.masked_out)

    @property
    def blurred_stain_fraction(self) -> float:
        """The fraction of the tissue's total optical density, in green, that lies in blurred areas."""
        green = cv2.resize(self.overview[..., 1], self.materials.shape[::-1], interpolation=cv2.INTER_AREA)
        densities = np.log((self.glass[1] + 1) / np.arange(1, 257)).clip(0)
        blurred, sharp = (
            np.bincount(green[self.materials == material.value], minlength=256) @ densities
            for material in (Material.BLUR, Material.TISSUE)
        )
        return float(blurred / max(blurred + sharp, 1e-9))

    def compute_area_mm2(self, material: Material) -> float:
        return np.count_nonzero(self.materials == material.value) * (self.view.mpp / 1000) ** 2

    def tabulate_squares(self, grid: Grid) -> pd.DataFrame:
        """Return the squares of `grid` that contain tissue, in the format of `Grid.tabulate_squares`."""
        return grid.tabulate_squares(self.tissue, self.view)

    def save(self, path: Path) -> None:
        """Write the map as HDF5. The keys below are the file format: keep them if an attribute is renamed."""
        stored = {
            "area": {
                "x": self.area.x,
                "y": self.area.y,
                "width": self.area.width,
                "height": self.area.height,
                "mpp": self.area.mpp,
                "scene_count": self.area.scene_count,
            },
            "materials": self.materials,
            "overview": self.overview,
            "glass": self.glass,
            "stain": {"dense": self.stain.dense, "pale": self.stain.pale, "is_he": self.stain.is_he},
            "spots": self.sample_points,
            "scale_doubt": self.pixel_size_problem,
            "masked_out": self.masked_out,
        }
        hdf5.save_values(path, _FILE_KIND, {"map": stored})

    @classmethod
    def load(cls, path: Path) -> TissueMap:
        """Read a file that `save` wrote. Keys that older files lack take their fields' defaults."""
        stored = hdf5.load_value(path, _FILE_KIND, "map")
        area = stored["area"]
        stain = stored["stain"]
        return cls(
            area=ScanArea(
                area["x"], area["y"], area["width"], area["height"], area["mpp"], area.get("scene_count", 1)
            ),
            materials=stored["materials"],
            overview=stored["overview"],
            glass=stored["glass"],
            stain=Stain(stain["dense"], stain["pale"], stain["is_he"]),
            sample_points=stored["spots"],
            pixel_size_problem=stored.get("scale_doubt", ""),
            masked_out=stored.get("masked_out", _create_empty_mask()),
        )
