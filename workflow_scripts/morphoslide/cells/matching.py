"""Match point annotations to segmented nuclei."""

import numpy as np
from scipy.spatial import KDTree

from morphoslide.annotations.frames import describe_ambiguous_frame, describe_crop_setting
from morphoslide.core.errors import InputError
from morphoslide.core.grid import ScanArea

# A point matches the nearest nucleus if it is within that nucleus's radius, or within this distance.
MATCH_RADIUS_UM = 3.0
# The points are aligned with the slide if this fraction of them matches a nucleus, or if the match count is
# at least 2 * chance matches + 10. Chance matches are averaged over shifts by `_CONTROL_SHIFTS_UM`.
_MIN_MATCHED_FRACTION = 0.5
_CONTROL_SHIFTS_UM = np.array([(20, 0), (-20, 0), (0, 20), (0, -20)])
_MIN_POINTS_FOR_ALIGNMENT_CHECK = 20


def match_points(
    points: np.ndarray,
    centroids: np.ndarray,
    radii_um: np.ndarray,
    area: ScanArea,
    qupath_crops: bool | None,
) -> np.ndarray:
    """Return the index of the nucleus under each of `points`, or -1.

    `points` and `centroids` are rows of (x, y) in level-0 pixels. The origin of `points` is the corner of
    `area` if `qupath_crops` is True, that of the slide if False, and whichever matches more if None.
    Raise InputError if the points miss the nuclei, or match equally well in both frames.
    """
    origins_by_setting = {True: (area.x, area.y), False: (0, 0)}
    settings = [True, False] if qupath_crops is None else [qupath_crops]
    origins = list(dict.fromkeys(origins_by_setting[setting] for setting in settings))
    tree = KDTree(centroids)
    # The last element is for the out-of-range index that an empty tree returns.
    max_distances = np.append(np.maximum(radii_um, MATCH_RADIUS_UM) / area.mpp, -1)

    def find_nuclei(offset: np.ndarray) -> np.ndarray:
        distances, nearest = tree.query(points + offset)
        return np.where(distances <= max_distances[nearest], nearest, -1)

    matches_by_frame = [find_nuclei(np.array(origin)) for origin in origins]
    match_counts = [np.count_nonzero(matches >= 0) for matches in matches_by_frame]
    best_frame = int(np.argmax(match_counts))

    control_offsets = _CONTROL_SHIFTS_UM / area.mpp + origins[best_frame]
    chance_match_count = np.sum([find_nuclei(offset) >= 0 for offset in control_offsets]) / len(
        control_offsets
    )
    min_match_count = min(_MIN_MATCHED_FRACTION * len(points), 2 * chance_match_count + 10)
    if len(points) >= _MIN_POINTS_FOR_ALIGNMENT_CHECK and max(match_counts) < min_match_count:
        raise InputError(
            f"only {max(match_counts)} of its {len(points)} classified points and detections lie on a "
            "nucleus. Check that they were made on this slide, and exported at full resolution."
            f"{describe_crop_setting(area)}"
        )

    # The difference of two counts has a standard error of at most sqrt(points / 2).
    are_counts_close = abs(match_counts[0] - match_counts[-1]) < 3 * np.sqrt(len(points) / 2)
    if (
        are_counts_close
        and min(match_counts)
        and not np.array_equal(matches_by_frame[0], matches_by_frame[-1])
    ):
        evidence = f"{match_counts[0]} points lie on nuclei if it cropped, and {match_counts[1]} if not"
        raise InputError(describe_ambiguous_frame(area, evidence))
    return matches_by_frame[best_frame]
