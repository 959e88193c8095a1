"""Point annotations: QuPath's classified points and detections, each of which gives one nucleus a type."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from morphoslide.annotations.geojson import parse_geojson
from morphoslide.annotations.reader import is_xml, read_annotation_bytes


class PointAnnotations(NamedTuple):
    points: np.ndarray  # rows of (x, y), in the file's coordinate frame
    names: list[str]  # the cell type of each point
    has_regions: bool  # the file also has regions, which label tissue
    is_model_output: np.ndarray  # for each point: an exported nucleus that still has its predicted type


def read_point_annotations(path: Path) -> PointAnnotations:
    """Read the classified points at `path`, and the centres of its classified detections.

    The XML formats provide regions only. Raises InputError, which names the file and the cause.
    """
    no_points = np.empty((0, 2))
    with read_annotation_bytes(path) as data:
        if is_xml(data):
            return PointAnnotations(no_points, [], has_regions=True, is_model_output=np.empty(0, bool))
        contents = parse_geojson(data)
    object_by_point = [item for item in contents.points for _ in range(len(item.coordinates))]
    return PointAnnotations(
        points=np.concatenate([no_points, *(item.coordinates for item in contents.points)]),
        names=[item.cell_type for item in object_by_point],
        has_regions=contents.has_regions,
        is_model_output=np.array([item.is_model_output for item in object_by_point], bool),
    )
