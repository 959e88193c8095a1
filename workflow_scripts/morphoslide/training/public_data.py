"""Read the bundled networks' public training data, from a directory laid out as in docs/model-card.md."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from PIL import Image
from sklearn.cluster import KMeans

from morphoslide.core.errors import InputError
from morphoslide.core.grid import Box, View
from morphoslide.core.networks import Weights
from morphoslide.nuclei.columns import CELL_TYPES
from morphoslide.nuclei.segmenters import FORMAT_1_UNET
from morphoslide.nuclei.unet import NETWORK_MPP, open_unet
from morphoslide.slides.reader import Slide, open_slide
from morphoslide.training.annotated_images import read_annotated_images
from morphoslide.training.fields import (
    GLASS_LEVEL,
    Field,
    add_type_targets,
    attach_individual_gains,
    build_copy_paste_field,
    build_instance_field,
    build_point_supervised_field,
    compute_optical_density,
    generate_synthetic_fields,
    resize_image,
)
from morphoslide.training.overviews import (
    DETAIL_MPP,
    generate_synthetic_overview,
    label_clean_overview,
    label_pen_thumbnail,
)
from morphoslide.training.pseudo_labels import build_pseudo_labelled_fields, segment_with_augmentation

# A factor on NuInsSeg's mpp, which is an estimate: uncorrected, its nuclei are 1.5 times as wide as TNBC's.
NUINSSEG_SCALE = 0.72
# The grey level of glass in NuInsSeg, whose illumination is dim.
NUINSSEG_GLASS_LEVEL = 152
BCSS_MPP = 0.29
# The sampling of fields from unlabelled slides. Their count grows with the square root of the tissue area.
FIELD_PX = 320
FIELDS_PER_MM = 9
BLOOD_FIELD_COUNT = 16
COLOUR_CLUSTER_COUNT = 14
_CANDIDATE_SPACING_UM = 48


def read_fields(data_directory: Path, rng: np.random.Generator) -> dict[str, list[Field]]:
    """Read the training datasets of the nuclei and tissue networks, by name."""
    network = open_unet(Weights.from_path(FORMAT_1_UNET))
    tnbc = list(read_annotated_images(data_directory / "nuclei/tnbc/index.tsv"))
    datasets = {
        "tnbc": [build_instance_field(image.rgb, image.labels, image.mpp) for image in tnbc],
        "crowds": [build_copy_paste_field(image.rgb, image.labels, image.mpp, rng) for image in tnbc * 6],
        "nuinsseg": [
            build_instance_field(
                cv2.convertScaleAbs(image.rgb, alpha=GLASS_LEVEL / NUINSSEG_GLASS_LEVEL),
                image.labels,
                image.mpp * NUINSSEG_SCALE,
            )
            for image in read_annotated_images(data_directory / "nuclei/nuinsseg/index.tsv")
        ],
        "synthetic": generate_synthetic_fields(200, rng),
        "brca": [
            add_type_targets(
                build_point_supervised_field(rgb, segment_with_augmentation(network, rgb), points),
                points,
                types,
            )
            for rgb, points, types in read_point_annotated_images(data_directory)
        ],
    }

    regions = [
        resize_image(_read_rgb(path), BCSS_MPP / NETWORK_MPP)
        for path in _list_files(data_directory / "regions/bcss/images")
    ]
    return {name: attach_individual_gains(fields) for name, fields in datasets.items()} | {
        "bcss": [field for rgb in regions for field in build_pseudo_labelled_fields(network, [rgb])],
        "slides": [
            field
            for slide in _open_slides(data_directory)
            for field in build_pseudo_labelled_fields(network, list(_sample_stratified_fields(slide, rng)))
        ],
    }


def read_overviews(
    data_directory: Path, fields: dict[str, list[Field]], rng: np.random.Generator
) -> dict[str, list[Field]]:
    """Read the overview network's training datasets, by name. `fields` add more stains, and small images."""
    glass = np.full(3, GLASS_LEVEL - 5.0)
    small_fields = [
        field for name in ("tnbc", "nuinsseg", "brca", "bcss", "slides") for field in fields[name]
    ]
    return {
        "slides": [_label_slide_overview(slide) for slide in _open_slides(data_directory)],
        "skin": [_label_slide_overview(open_slide(data_directory / "slides/CMU-1-Small-Region.svs", None))],
        "fields": [
            label_clean_overview(resize_image(field.rgb, NETWORK_MPP / DETAIL_MPP), glass)
            for field in small_fields
        ],
        "synthetic": [generate_synthetic_overview(rng) for _ in range(16)],
        "thumbnails": [label_pen_thumbnail(_read_rgb(path)) for path in _list_files(data_directory / "pen")],
    }


def _list_files(directory: Path, pattern: str = "*.jpg") -> list[Path]:
    if not (paths := sorted(directory.glob(pattern))):
        raise InputError(f"{directory} contains no {pattern} files. See docs/model-card.md.")
    return paths


def _read_rgb(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path).convert("RGB"))


def _open_slides(data_directory: Path) -> Iterator[Slide]:
    return (open_slide(path, None) for path in _list_files(data_directory / "slides", "*.tif"))


def read_point_annotated_images(data_directory: Path) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each training image of BRCA-M2C, its points in microns, and their indices in CELL_TYPES."""
    table_path = data_directory / "cells/brca_m2c/index.tsv"
    for field in pd.read_csv(table_path, sep="\t").query("split == 'train'").to_dict("records"):
        points = pd.read_csv(table_path.parent / field["points"], sep="\t")
        rgb = resize_image(_read_rgb(table_path.parent / field["image"]), field["mpp"] / NETWORK_MPP)
        points_um = points[["x", "y"]].to_numpy() * field["mpp"]
        yield rgb, points_um, points["type"].map(CELL_TYPES.index).to_numpy()


def _label_slide_overview(slide: Slide) -> Field:
    view = View.from_area(slide.area, DETAIL_MPP)
    rgb = slide.read_region(view, view.box).rgb
    pixels = cv2.blur(rgb[::8, ::8], (5, 5)).reshape(-1, 3)
    brightness = pixels.min(axis=1)
    return label_clean_overview(rgb, np.median(pixels[brightness >= np.percentile(brightness, 90)], axis=0))


def _sample_stratified_fields(slide: Slide, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield fields that are stratified by colour, so that blood, ink, fat and mucus are not rare."""
    coarse_view = View.from_area(slide.area, _CANDIDATE_SPACING_UM)
    view = View.from_area(slide.area, NETWORK_MPP)
    density = compute_optical_density(slide.read_region(coarse_view, coarse_view.box).rgb)
    # Tissue has a green optical density over 0.04 above the 3rd percentile, which represents glass.
    rows, columns = np.nonzero(density[..., 1] > np.percentile(density[..., 1], 3) + 0.04)
    colours = density[rows, columns].clip(0)
    chromaticities = 3 * colours / (colours.sum(axis=1, keepdims=True) + 0.3)
    kmeans = KMeans(COLOUR_CLUSTER_COUNT, n_init=1, random_state=0)
    clusters = kmeans.fit_predict(np.column_stack([np.sqrt(colours), chromaticities]))
    weights = 1 / np.bincount(clusters)[clusters]
    count = round(FIELDS_PER_MM * np.sqrt(len(colours)) * _CANDIDATE_SPACING_UM / 1000) + 40
    sampled_indices = rng.choice(len(colours), count, replace=False, p=weights / weights.sum())
    reddest_indices = np.argsort(colours[:, 0] - colours[:, 2])[: 5 * BLOOD_FIELD_COUNT : 5]
    for index in (*sampled_indices, *reddest_indices):
        centre = view.from_level0(coarse_view.to_level0(np.array([columns[index], rows[index]]) + 0.5))
        x, y = np.clip(centre - FIELD_PX / 2, 0, (view.width - FIELD_PX, view.height - FIELD_PX)).astype(int)
        yield slide.read_region(view, Box(int(x), int(y), FIELD_PX, FIELD_PX)).rgb
