import numpy as np
import pytest

from labelled_fields import make_dataset_from_fields, make_squares
from morphoslide.core.hyperparameters import Hyperparameters
from morphoslide.extraction.feature_batch import FeatureBatch
from morphoslide.model.bundle import Model
from morphoslide.papers.influential_atoms import find_influential_atoms
from morphoslide.papers.scorers import linearise_scorer


@pytest.mark.parametrize("method", ["context", "smlspm", "mkspm"])
def test_most_influential_atom_selects_class_specific_nuclei(method):
    rng = np.random.default_rng(0)
    field_count = 24
    nuclei_per_field = 60
    classes = np.arange(field_count) % 2
    # Half the nuclei of every field are in cluster 2, which is independent of the class.
    clusters = np.where(
        rng.random(field_count * nuclei_per_field) < 0.5, 2, np.repeat(classes, nuclei_per_field)
    )
    descriptors = np.exp(rng.normal(size=(3, 15))[clusters] + rng.normal(0, 0.05, (len(clusters), 15)))
    fields = FeatureBatch(
        descriptors=descriptors.astype(np.float32),
        positions=rng.uniform(0, 100, (len(clusters), 2)).astype(np.float32),
        offsets=np.arange(field_count + 1) * nuclei_per_field,
        size_um=np.full((field_count, 2), 100.0),
        tissue_mm2=np.full(field_count, 0.01),
        appearance=rng.normal(size=(field_count, 4)).astype(np.float32),
    )
    squares = make_squares(classes.astype(str), np.arange(field_count).astype(str))
    model = Model.fit(make_dataset_from_fields(fields, squares), Hyperparameters(method, dictionary_size=6))
    atoms = list(
        find_influential_atoms(model.encoder, linearise_scorer(model.classifier.scorer), fields, classes)
    )
    for class_index in (0, 1):
        strongest = next(atom for atom in atoms if atom.class_index == class_index)
        assert set(clusters[strongest.nuclei]) == {class_index}
