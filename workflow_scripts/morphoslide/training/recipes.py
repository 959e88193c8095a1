"""The training recipe of each network file: from public data, as for the bundled ones, or by fine-tuning."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from morphoslide.core.networks import OUTPUT_STRIDE, Weights
from morphoslide.extraction.tissue_network import EMBEDDING_CHANNELS
from morphoslide.nuclei.segmenters import FORMAT_1_UNET
from morphoslide.nuclei.unet import open_unet
from morphoslide.training.artefacts import augment_overviews
from morphoslide.training.augmentation import augment_tissue, sample_mild_blur_px, simulate_scanner
from morphoslide.training.crops import CropSampler, PackedImages, WeightedDataset, echo_batches
from morphoslide.training.distillation import (
    Teacher,
    extract_target_features,
    load_backbone,
    relabel_with_teacher,
    train_teacher,
)
from morphoslide.training.fields import (
    NUCLEUS,
    Field,
    attach_individual_gains,
    find_distractors,
    generate_synthetic_fields,
)
from morphoslide.training.losses import (
    TissueLoss,
    build_jpeg_views,
    build_nuclei_views,
    compute_jpeg_loss,
    compute_nuclei_loss,
    compute_overview_loss,
    downsample_by_two,
)
from morphoslide.training.network import NUCLEI, OVERVIEW, TISSUE, Network
from morphoslide.training.onnx_file import read_weights, write_network
from morphoslide.training.optimisation import train_network
from morphoslide.training.overviews import crop_blood_regions
from morphoslide.training.pseudo_labels import relabel_with_ensemble

Datasets = Mapping[str, list[Field]]
# Each dataset's fraction of the crops.
TEACHER_MIXTURE = {"nuinsseg": 0.27, "tnbc": 0.25, "crowds": 0.1, "brca": 0.25, "slides": 0.12, "bcss": 0.01}
NUCLEI_MIXTURE = {
    "nuinsseg": 0.13,
    "tnbc": 0.1,
    "crowds": 0.06,
    "brca": 0.28,
    "slides": 0.24,
    "bcss": 0.05,
    "synthetic": 0.04,
}
# The fractions of the crops that oversample two subsets of the "slides" dataset: the 10 % of its fields with
# most distractors, and the 10 % with the palest nuclei.
DISTRACTOR_CROP_FRACTION = 0.05
FADED_CROP_FRACTION = 0.05
# BCSS is excluded because tissue maps are evaluated on it.
TISSUE_MIXTURE = {"nuinsseg": 0.14, "tnbc": 0.03, "brca": 0.4, "slides": 0.4, "synthetic": 0.03}
TEACHER_STEP_COUNT = 1400
TEACHER_BATCH_SIZE = 40
BATCH_SIZE = 48
CALIBRATION_CROP_COUNT = 128


def set_seed(seed: int) -> np.random.Generator:
    """Make PyTorch deterministic, and return a NumPy generator with the same `seed`.

    It uses one thread, because the order of floating-point sums would otherwise depend on the core count.
    """
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    return np.random.default_rng(seed)


def _mix_datasets(
    datasets: Datasets, mixture: dict[str, float], **options: tuple[float, float]
) -> list[WeightedDataset]:
    return [WeightedDataset(datasets[name], weight, **options) for name, weight in mixture.items()]


def make_teacher(datasets: Datasets, step_count: int = TEACHER_STEP_COUNT) -> Teacher:
    teacher = Teacher(load_backbone())
    sampler = CropSampler(_mix_datasets(datasets, TEACHER_MIXTURE), foreground_exponent=0.7)
    train_teacher(teacher, sampler, step_count, TEACHER_BATCH_SIZE)
    return teacher


def relabel_datasets(datasets: Datasets, teacher: Teacher) -> Datasets:
    """Give real fields soft labels from `teacher`, which a small network learns better than manual ones."""
    relabelled = dict(datasets)
    for name in TEACHER_MIXTURE:
        fields = tqdm(datasets[name], desc=name, unit="field", mininterval=15)
        relabelled[name] = [relabel_with_teacher(teacher, field) for field in fields]
    return relabelled


def train_nuclei(datasets: Datasets, output_path: Path, step_count: int) -> None:
    """Train the nuclei network in two rounds, starting from the network of format 1.

    The second round is self-training, on soft labels from the initial network and that of the first round.
    """
    initial_weights = Weights.from_path(FORMAT_1_UNET)
    _train_nuclei_round(initial_weights, _build_nuclei_sampler(datasets), output_path, step_count, 0.0025)
    first_round_weights = Weights.from_path(output_path)
    teachers = [open_unet(initial_weights), open_unet(first_round_weights)]
    relabelled = dict(datasets)
    for name in TEACHER_MIXTURE:
        relabelled[name] = [relabel_with_ensemble(teachers, field) for field in datasets[name]]
    _train_nuclei_round(
        first_round_weights, _build_nuclei_sampler(relabelled), output_path, step_count, 0.0015
    )


def _build_nuclei_sampler(datasets: Datasets) -> CropSampler:
    fields = datasets["slides"]
    decile_size = -(-len(fields) // 10)
    by_distractor_fraction = sorted(fields, key=lambda field: find_distractors(field.maps[::4, ::4]).mean())
    by_pallor = sorted(fields, key=_measure_nuclear_red)
    mixture = [
        *_mix_datasets(datasets, NUCLEI_MIXTURE),
        WeightedDataset(by_distractor_fraction[-decile_size:], DISTRACTOR_CROP_FRACTION),
        WeightedDataset(by_pallor[-decile_size:], FADED_CROP_FRACTION),
    ]
    return CropSampler(mixture, foreground_exponent=0.5)


def _measure_nuclear_red(field: Field) -> float:
    red = field.rgb[..., 0][field.maps[..., NUCLEUS] > 127]
    # A field with at most 500 nuclear pixels gets 0, so that it ranks as the least pale.
    return float(red.mean()) if len(red) > 500 else 0


def fine_tune(
    fields: list[Field],
    initial_weights: Weights,
    output_path: Path,
    step_count: int,
    rng: np.random.Generator,
) -> None:
    """Fine-tune a nuclei network on `fields`, with synthetic ones so that it does not forget empty tissue."""
    mixture = [
        WeightedDataset(attach_individual_gains(fields), 0.9),
        WeightedDataset(attach_individual_gains(generate_synthetic_fields(24, rng)), 0.1),
    ]
    sampler = CropSampler(mixture, foreground_exponent=0.7)
    _train_nuclei_round(initial_weights, sampler, output_path, step_count, 0.002)


def _train_nuclei_round(
    initial_weights: Weights, sampler: CropSampler, output_path: Path, step_count: int, learning_rate: float
) -> None:
    network = Network(NUCLEI, read_weights(initial_weights))
    batches = echo_batches(lambda: build_nuclei_views(sampler.sample_batch(batch_size=12, side_px=96)))
    train_network(network, lambda: compute_nuclei_loss(network, *next(batches)), step_count, learning_rate)
    calibration_images, _, _ = build_nuclei_views(sampler.sample_batch(CALIBRATION_CROP_COUNT, side_px=96))
    write_network(output_path, network, calibration_images)


def describe_tissue(datasets: Datasets) -> list[np.ndarray]:
    """Return the distillation targets of every field that `train_tissue` uses, in its order."""
    fields = [field for name in TISSUE_MIXTURE for field in datasets[name]]
    return extract_target_features(load_backbone().eval(), fields)


def train_tissue(
    datasets: Datasets,
    teacher_features: list[np.ndarray],
    output_path: Path,
    step_count: int,
    batch_size: int = BATCH_SIZE,
) -> None:
    mixture = _mix_datasets(datasets, TISSUE_MIXTURE, scale_range=(0.8, 1.25))
    sampler = CropSampler(mixture, foreground_exponent=0.2, max_stretch=1.2)
    network = Network(TISSUE)
    loss = TissueLoss(PackedImages(teacher_features))
    batches = echo_batches(lambda: loss.build_views(sampler.sample_batch(batch_size, side_px=192)))
    train_network(network, lambda: loss(network, *next(batches)), step_count, 0.015, loss.parameters())

    density, maps = augment_tissue(sampler.sample_batch(CALIBRATION_CROP_COUNT, side_px=192))
    calibration_images = downsample_by_two(simulate_scanner(density, sample_mild_blur_px(density)))
    nucleus_mask = (
        maps[:, NUCLEUS, OUTPUT_STRIDE :: 2 * OUTPUT_STRIDE, OUTPUT_STRIDE :: 2 * OUTPUT_STRIDE] > 0.5
    )
    _fit_embedding_outputs(network, calibration_images, nucleus_mask)
    network = _train_jpeg_invariance(network, sampler, calibration_images, round(0.4 * step_count))
    write_network(output_path, network, calibration_images)


def _train_jpeg_invariance(
    network: Network, sampler: CropSampler, calibration_images: torch.Tensor, step_count: int
) -> Network:
    """Return a copy of `network` that is fine-tuned to ignore JPEG compression.

    JPEG removes more colour detail from a 20x scan than from a 40x one, which must not change the class map.
    """
    teacher = Network(TISSUE, network.export_weights()).eval()
    student = Network(TISSUE, network.export_weights())
    deviations = teacher(calibration_images)["joint2"].detach().std((0, 2, 3), keepdim=True)
    scales = deviations + 0.2 * deviations.mean()
    batches = echo_batches(lambda: build_jpeg_views(sampler.sample_batch(batch_size=12, side_px=128)))
    train_network(
        student, lambda: compute_jpeg_loss(student, teacher, scales, *next(batches)), step_count, 0.0005
    )
    return student


@torch.no_grad()
def _fit_embedding_outputs(network: Network, rgb: torch.Tensor, nucleus_mask: torch.Tensor) -> None:
    """Set the head's embedding channels to the whitened principal components of the activations at nuclei."""
    activations = network.eval()(rgb)["joint2"].permute(0, 2, 3, 1)[nucleus_mask]
    eigenvalues, eigenvectors = torch.linalg.eigh(activations.T.cov())
    whitening = eigenvectors.flip(-1) / eigenvalues.flip(-1).clamp(min=1e-6).sqrt()
    kernel = whitening.T[: EMBEDDING_CHANNELS.stop - EMBEDDING_CHANNELS.start]
    head = network.convolutions["head"]
    assert head.bias is not None
    head.weight[EMBEDDING_CHANNELS, :, 0, 0] = kernel
    head.bias[EMBEDDING_CHANNELS] = -kernel @ activations.mean(0)


def train_overview(
    datasets: Datasets, output_path: Path, step_count: int, batch_size: int = BATCH_SIZE
) -> None:
    mixture = [
        WeightedDataset(datasets["skin"], 0.06, (0.6, 1.6)),
        WeightedDataset(datasets["slides"], 0.46, (0.6, 1.8)),
        WeightedDataset(datasets["synthetic"], 0.06, (0.8, 2.5)),
        WeightedDataset(datasets["fields"], 0.12, (0.6, 1.5)),
        # `scale_range` spans the thumbnails' true magnification to one with as much detail as a slide.
        WeightedDataset(datasets["thumbnails"], 0.2, (0.17, 0.9)),
        WeightedDataset(crop_blood_regions(datasets["thumbnails"]), 0.1, (0.17, 0.6)),
    ]
    sampler = CropSampler(mixture)
    network = Network(OVERVIEW)

    def make_batch() -> tuple[torch.Tensor, torch.Tensor]:
        batch = sampler.sample_batch(batch_size, side_px=256)
        return augment_overviews(batch.rgb, batch.maps)

    batches = echo_batches(make_batch)
    train_network(network, lambda: compute_overview_loss(network, *next(batches)), step_count, 0.012)
    # Only every fourth batch is used, since those between may be echoes.
    image_batches = [next(batches)[0] for _ in range(0, 4 * CALIBRATION_CROP_COUNT, batch_size)]
    write_network(output_path, network, torch.cat(image_batches[::4]))
