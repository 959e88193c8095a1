"""The layout of a model file, which docs/model-file.md documents, and the migration from earlier ones.

Every stored name is spelled out, here or in a classifier's `to_tree`, so renaming a field changes no file.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from morphoslide.annotations.identity import SlideIdentity, TrainingIdentities
from morphoslide.cells.classifier import CellTypeClassifier
from morphoslide.core import bundled, hdf5
from morphoslide.core.classes import require_class_limit
from morphoslide.core.errors import InputError
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.core.networks import Weights
from morphoslide.model.metadata import ModelMetadata
from morphoslide.model.methods import CLASSIFIERS, METHODS
from morphoslide.nuclei.columns import FEATURES_VERSION
from morphoslide.nuclei.segmenters import FORMAT_1_UNET, SegmentationSettings, load_weights
from morphoslide.papers.encoders import Encoder
from morphoslide.tissue.classifier import Classifier, Tree

KIND = "model"
# A classifier is stored in the subgroup named after its kind. This kind, the oldest, has no subgroup.
_UNNESTED_KIND = "calibrated"


def write_model(
    path: Path, metadata: ModelMetadata, encoder: Encoder | None, classifier: Classifier | None
) -> None:
    tree = _serialise_metadata(metadata)
    if classifier:
        tree["classifier"] = _serialise_classifier(classifier)
    if types := metadata.cell_types:
        tree["cell_types"] = {
            "names": types.names,
            "weights": types.weights,
            "bias": types.bias,
            "fixed_names": types.fixed_names,
        }
    if encoder:
        tree["dictionary"] = _serialise_encoder(encoder)
    hdf5.save_values(path, KIND, tree)


def read_metadata(path: Path) -> ModelMetadata:
    """Read only the metadata of the model at `path`, which is faster than `read_model`."""
    with _report_invalid_layout(path):
        return _deserialise_metadata(path, _read_tree(path, include_classifier=False))


def read_model(path: Path) -> tuple[ModelMetadata, Encoder | None, Classifier | None]:
    """Read the model at `path`. Raise InputError if the file is damaged, or from a newer release."""
    with _report_invalid_layout(path):
        tree = _read_tree(path, include_classifier=True)
        metadata = _deserialise_metadata(path, tree)
        if not metadata.classes:
            return metadata, None, None
        method = metadata.hyperparameters.method
        encoder = _deserialise_encoder(tree["dictionary"], method) if METHODS[method].encoder else None
        return metadata, encoder, _deserialise_classifier(tree["classifier"])


@contextmanager
def _report_invalid_layout(path: Path) -> Iterator[None]:
    """Convert the errors that a missing or mistyped member causes to InputError."""
    try:
        yield
    except InputError:
        raise
    except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged: a member is missing or invalid ({type(error).__name__}: {error}). "
            "Copy the file again, or train the model again."
        ) from error


def write_dictionary(path: Path, encoder: Encoder) -> None:
    hdf5.save_values(path, "dictionary", {"dictionary": _serialise_encoder(encoder)})


def read_dictionary(path: Path, method: str) -> Encoder:
    return _deserialise_encoder(hdf5.load_value(path, "dictionary", "dictionary"), method)


def _read_tree(path: Path, *, include_classifier: bool) -> Tree:
    """Read the groups of the model at `path`, migrated to the current format."""
    optional_names = ["cell_types"]
    if include_classifier:
        optional_names += ["classifier", "encoder", "dictionary"]
    with hdf5.open_file(path, KIND) as file:
        format_version = file.attrs["format_version"]
        names = ["card", "provenance"] if format_version == 1 else ["settings", "training", "features"]
        names += [name for name in optional_names if name in file]
        tree = {name: hdf5.read_value(file, name) for name in names}
    if format_version == 1:
        tree = _migrate_format_1(tree)
    return _migrate_format_2(tree) if format_version <= 2 else tree


def _serialise_metadata(metadata: ModelMetadata) -> Tree:
    hyperparameters = metadata.hyperparameters
    segmentation = metadata.segmentation
    return {
        "settings": {
            "method": hyperparameters.method,
            "dictionary_size": hyperparameters.dictionary_size,
            "pooling": hyperparameters.pooling,
            "sparsity": hyperparameters.sparsity,
            "seed": hyperparameters.seed,
            "incoherence": hyperparameters.incoherence,
            "block_px": metadata.block_px,
        },
        "training": {
            "classes": metadata.classes,
            "class_counts": metadata.class_counts,
            "field_px": metadata.field_px,
            "of_patterns": metadata.is_pattern_model,
            "class_patient_counts": metadata.class_patient_counts,
            "slides": _serialise_slides(metadata.trained_on.slides),
            "related_slides": _serialise_slides(metadata.trained_on.related_slides),
            "patient_keys": np.array(metadata.trained_on.patient_keys, object),
            "records_point_slides": metadata.records_point_slides,
            "morphoslide_version": metadata.morphoslide_version,
        },
        "features": {
            "version": FEATURES_VERSION,
            "mpp": segmentation.mpp,
            "segmenter": segmentation.segmenter,
            "weights": _serialise_weights(segmentation.weights),
            "weights_sha256": metadata.weights_sha256,
            "network": _serialise_weights(segmentation.network),
            "overview_network": _serialise_weights(metadata.overview_network),
            "base_type_weights": _serialise_weights(metadata.base_type_weights),
        },
    }


def _serialise_weights(weights: Weights) -> np.ndarray:
    return np.frombuffer(weights.content, np.uint8)


def _serialise_slides(slides: list[SlideIdentity]) -> Tree:
    return {
        "keys": np.array([" ".join(slide.keys) for slide in slides], object),
        "regions": np.array([slide.region for slide in slides], object),
    }


def _deserialise_slides(tree: Tree) -> list[SlideIdentity]:
    return [
        SlideIdentity(keys.split(), region)
        for keys, region in zip(tree["keys"], tree["regions"], strict=True)
    ]


def _validate_metadata(tree: Tree) -> None:
    """Raise ValueError for a value that would otherwise fail only when the model is applied."""
    classes = tree["training"]["classes"]
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        raise ValueError("`classes` is not a list of names")
    class_counts = tree["training"]["class_counts"]
    if not isinstance(class_counts, list) or len(class_counts) != len(classes):
        raise ValueError("`class_counts` does not have a count for each class")
    for group, name in (("features", "mpp"), ("settings", "block_px"), ("training", "field_px")):
        value = tree[group][name]
        if not isinstance(value, int | float) or not 0 < value < np.inf:
            raise ValueError(f"`{name}` is {value!r}, which is not a positive number")


def _deserialise_metadata(path: Path, tree: Tree) -> ModelMetadata:
    settings = tree["settings"]
    training = tree["training"]
    features = tree["features"]
    if features["version"] != FEATURES_VERSION or settings["method"] not in METHODS:
        raise InputError(
            f"{path} was trained by morphoslide {training['morphoslide_version']}, with a method or features "
            "that this version lacks. Upgrade morphoslide."
        )
    _validate_metadata(tree)
    require_class_limit(training["classes"])

    def read_weights(member: str, description: str) -> Weights:
        return Weights(features[member].tobytes(), f"the {description} in {path}")

    segmentation = SegmentationSettings(
        features["segmenter"],
        read_weights("weights", "segmenter"),
        features["mpp"],
        read_weights("network", "tissue network"),
    )
    cell_types = None
    if types := tree.get("cell_types"):
        cell_types = CellTypeClassifier(types["names"], types["weights"], types["bias"], types["fixed_names"])
    return ModelMetadata(
        hyperparameters=Hyperparameters(
            method=settings["method"],
            dictionary_size=settings["dictionary_size"],
            pooling=settings["pooling"],
            sparsity=settings["sparsity"],
            seed=settings["seed"],
            incoherence=settings["incoherence"],
        ),
        classes=training["classes"],
        class_counts=training["class_counts"],
        segmentation=segmentation,
        weights_sha256=features["weights_sha256"],
        is_pattern_model=training.get("of_patterns", False),
        field_px=training["field_px"],
        block_px=settings["block_px"],
        trained_on=TrainingIdentities(
            _deserialise_slides(training["slides"]),
            _deserialise_slides(training["related_slides"]),
            list(training["patient_keys"]),
        ),
        class_patient_counts=training["class_patient_counts"],
        records_point_slides=training["records_point_slides"],
        overview_network=read_weights("overview_network", "overview network"),
        base_type_weights=read_weights("base_type_weights", "cell type weights"),
        morphoslide_version=training["morphoslide_version"],
        cell_types=cell_types,
    )


def _serialise_encoder(encoder: Encoder) -> Tree:
    arrays = {"mean": encoder.mean, "scale": encoder.scale, "atoms": encoder.atoms}
    return arrays | {"sparsity": encoder.sparsity, "pooling": encoder.pooling}


def _deserialise_encoder(tree: Tree, method: str) -> Encoder:
    encoder_type = METHODS[method].encoder
    assert encoder_type
    return encoder_type(tree["mean"], tree["scale"], tree["atoms"], tree["sparsity"], tree["pooling"])


def _serialise_classifier(classifier: Classifier) -> Tree:
    tree = classifier.to_tree()
    return tree if classifier.KIND == _UNNESTED_KIND else {classifier.KIND: tree}


def _deserialise_classifier(tree: Tree) -> Classifier:
    if len(tree) != 1:
        return CLASSIFIERS[_UNNESTED_KIND].from_tree(tree)
    (kind,) = tree
    if kind not in CLASSIFIERS:
        raise InputError(f"The model has a classifier of kind {kind!r}. Upgrade morphoslide.")
    return CLASSIFIERS[kind].from_tree(tree[kind])


def _migrate_format_2(old: Tree) -> Tree:
    """Add the weights that format 2 took from the package, and split its one list of training keys."""
    features = old["features"] | {
        "overview_network": _serialise_weights(Weights.from_path(bundled.FORMAT_2_OVERVIEW_NETWORK)),
        "base_type_weights": _serialise_weights(Weights.from_path(bundled.FORMAT_2_CELL_TYPE_WEIGHTS)),
    }
    if not features["network"].size:
        features["network"] = _serialise_weights(Weights.from_path(bundled.FORMAT_2_TISSUE_NETWORK))
    # The list mixes keys of slides and of patients, which cannot be told apart.
    keys = old["training"]["trained_on"]
    training = old["training"] | {
        "slides": _serialise_slides([SlideIdentity([key]) for key in keys]),
        "related_slides": _serialise_slides([]),
        "patient_keys": keys,
        "class_patient_counts": None,
        "records_point_slides": "cell_types" not in old,
    }
    new = old | {"features": features, "training": training}
    if "cell_types" in old:
        new["cell_types"] = old["cell_types"] | {"fixed_names": []}
    return new


def _migrate_format_1(old: Tree) -> Tree:
    """Convert to format 2. Format 1 has only a hash of its weights, and omits the constants given here."""
    metadata = old["card"]
    provenance = old["provenance"]
    hyperparameters = old["card"]["recipe"]
    bundled_weights = (
        Weights.from_path(FORMAT_1_UNET)
        if provenance["segmenter"] == "unet"
        else load_weights(provenance["segmenter"])
    )
    weights = bundled_weights.content if bundled_weights.sha256 == provenance["segmenter_hash"] else b""
    new = {
        "settings": hyperparameters | {"block_px": metadata["block_px"]},
        "training": metadata,
        "features": {
            "version": provenance["features_version"],
            "mpp": provenance["mpp"],
            "segmenter": provenance["segmenter"],
            "weights": np.frombuffer(weights, np.uint8),
            "weights_sha256": provenance["segmenter_hash"],
            "network": np.empty(0, np.uint8),
        },
    }
    is_context = hyperparameters["method"] == "context"
    atom_count = hyperparameters["dictionary_size"]
    if encoder := old.get("encoder"):
        new["dictionary"] = encoder | {
            "sparsity": 2.0 if is_context else hyperparameters["sparsity"],
            "pooling": hyperparameters["pooling"],
        }
    if classifier := old.get("classifier"):
        columns = [2 * atom_count, None] if is_context else [0, atom_count if encoder else None]
        new["classifier"] = classifier | {
            "scorer": _migrate_format_1_scorer(classifier["scorer"]),
            "familiarity": classifier["familiarity"] | {"columns": columns},
        }
    return new


def _migrate_format_1_scorer(old: Tree) -> Tree:
    if "scorer" in old:
        return old | {"kind": "scaled", "scorer": _migrate_format_1_scorer(old["scorer"])}
    if "kernel" in old:
        return old | old["kernel"] | {"kind": "kernel"}
    if "dictionaries" in old:
        return old | {"kind": "dictionaries", "atoms": old["dictionaries"], "constant": 2.0}
    return old | {"kind": "linear", "chi2_spacing": 0.65 if old["chi2"] else 0}
