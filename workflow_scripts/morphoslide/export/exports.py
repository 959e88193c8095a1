"""The registry of per-slide exports. The Snakefile imports it, so the writers are imported lazily."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd
    import shapely

    from morphoslide.tissue.class_map import ClassMap


@dataclass(frozen=True)
class ExportData:
    """The inputs of a slide's exports. An excluded slide has the defaults, and gets empty files."""

    class_map: ClassMap | None = None
    nuclei: pd.DataFrame | None = None  # from `build_nuclei_table`
    cache: Path = Path()  # contains the outlines of the nuclei
    region: shapely.Geometry | None = None  # limits the nuclei that are exported to QuPath
    slide_id: str = ""
    scan_mpp: float = 1.0
    origin: tuple[int, int] = (0, 0)  # QuPath's origin, in level-0 pixels


@dataclass(frozen=True)
class Export:
    """One kind of exported file. `path` is a pattern with the wildcard {slide}."""

    path: str
    write: Callable[[Path, ExportData], None]
    setting: str = ""  # the config key that enables it, if it is not always written
    needs_map: bool = False
    needs_nuclei: bool = False


def _export_regions(path: Path, data: ExportData) -> None:
    from morphoslide.export.qupath import write_regions

    write_regions(path, data.class_map, data.origin)


def _export_map(path: Path, data: ExportData) -> None:
    from morphoslide.export.ome import write_map

    write_map(path, data.class_map)


def _export_nuclei(path: Path, data: ExportData) -> None:
    from morphoslide.export.qupath import write_nuclei

    write_nuclei(path, data.nuclei, data.cache, data.region, data.origin)


def _export_anndata(path: Path, data: ExportData) -> None:
    from morphoslide.export.anndata import build_nuclei_anndata, write_anndata

    write_anndata(path, build_nuclei_anndata(data.nuclei, data.scan_mpp, data.slide_id))


EXPORTS = {
    "map": Export("results/maps/{slide}.ome.tif", _export_map, needs_map=True),
    "qupath_regions": Export("results/qupath/{slide}.geojson", _export_regions, needs_map=True),
    "qupath_nuclei": Export(
        "results/qupath/nuclei/{slide}.geojson", _export_nuclei, "export_nuclei", needs_nuclei=True
    ),
    "anndata_nuclei": Export(
        "results/anndata/nuclei/{slide}.h5ad", _export_anndata, "export_anndata", needs_nuclei=True
    ),
}
