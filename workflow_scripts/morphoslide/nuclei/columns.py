"""The 15 features of a nucleus, in the order of every feature array, with their units."""

UNITS = {
    "size": "um^2",
    "voronoi_size": "um^2",
    "aspect_ratio": "1",
    "major_axis": "um",
    "minor_axis": "um",
    "rotation": "rad",
    "bending_energy": "1/um^2",
    "curvature_std": "1/um",
    "curvature_max": "1/um",
    "intensity_mean": "grey",
    "intensity_std": "grey",
    "background_mean": "grey",
    "background_std": "grey",
    "gradient_mean": "grey/um",
    "gradient_std": "grey/um",
}
FEATURES = tuple(UNITS)
CELL_TYPES = ("lymphocyte", "epithelial", "stromal")
MAX_TYPE_COUNT = 50
# Increment this when the meaning of any nucleus, block or patch feature changes: older models are refused.
FEATURES_VERSION = 1
