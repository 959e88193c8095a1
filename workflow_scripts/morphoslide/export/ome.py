"""Export a class map as an OME-TIFF, with one pixel per square."""

import json
import uuid
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from morphoslide.core.atomic import write_atomically
from morphoslide.core.classes import UNFAMILIAR
from morphoslide.tissue.class_map import ClassMap


def write_map(path: Path, class_map: ClassMap | None) -> None:
    """Write `class_map`, or a single empty pixel if it is None.

    Code 0 is unclassified, the classes are numbered from 1, and unfamiliar is last. The image's description
    maps codes to names.
    """
    codes = np.zeros((1, 1), np.uint8)
    names: list[str] = []
    metadata: dict[str, Any] = {"axes": "YX"}
    if class_map:
        names = [*class_map.classes, UNFAMILIAR]
        grid = class_map.grid
        area = grid.view.area
        codes = np.where(class_map.unfamiliar, len(names), class_map.labels + 1)
        codes = codes.astype(np.min_scalar_type(len(names)))
        metadata |= {
            "PhysicalSizeX": grid.step_x * grid.view.mpp,
            "PhysicalSizeY": grid.step_y * grid.view.mpp,
            "Plane": {
                "PositionX": area.x * area.mpp,
                "PositionXUnit": "µm",
                "PositionY": area.y * area.mpp,
                "PositionYUnit": "µm",
            },
        }
    metadata["Description"] = json.dumps(dict(enumerate(names, 1)))
    # The UUID is deterministic, so that the same map gives the same file.
    content_key = f"{path.name} {zlib.crc32(codes.tobytes())} {metadata}"
    metadata["UUID"] = str(uuid.uuid5(uuid.NAMESPACE_OID, content_key))
    with write_atomically(path) as temporary:
        tifffile.imwrite(
            temporary, codes, ome=True, photometric="minisblack", compression="zlib", metadata=metadata
        )
