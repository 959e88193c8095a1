import numpy as np
import pytest

from morphoslide.nuclei.scores import SCORES, score_labels


def test_scores_match_hand_computed_example():
    truth = np.array([[1, 1, 1, 1, 0, 2, 2, 0, 3, 3, 0, 0]])
    predicted = np.array([[0, 9, 9, 9, 9, 0, 5, 0, 0, 0, 0, 7]])
    # 1 and 9 have IoU 3/5; 2 and 5 have exactly 1/2, which is no match; 3 is missed and 7 is false.
    expected = {
        "dice": 8 / 14,
        "aji": 4 / 10,
        "pq": 0.6 / 3,
        "precision": 1 / 3,
        "recall": 1 / 3,
        "f1": 1 / 3,
    }
    assert score_labels(truth, predicted) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_aji_equals_its_definition(seed):
    rng = np.random.default_rng(seed)
    truth, predicted = (np.sort(rng.integers(1, 12, 400)) * (rng.random(400) < 0.8) for _ in range(2))
    intersection = union = 0
    unused = set(predicted) - {0}
    for true_id in set(truth) - {0}:
        overlaps = {
            predicted_id: (
                np.sum((truth == true_id) & (predicted == predicted_id)),
                np.sum((truth == true_id) | (predicted == predicted_id)),
            )
            for predicted_id in sorted(set(predicted) - {0})
        }
        best = max(overlaps, key=lambda predicted_id: np.divide(*overlaps[predicted_id]))
        intersection = intersection + overlaps[best][0]
        union = union + overlaps[best][1]
        unused.discard(best)
    assert score_labels(truth, predicted)["aji"] == pytest.approx(
        intersection / (union + np.isin(predicted, list(unused)).sum())
    )


def test_perfect_empty_and_disjoint_images():
    labels = np.array([[0, 4, 4, 2_000_000_000]])
    empty = np.zeros((1, 4), int)
    assert score_labels(labels, labels) == score_labels(empty, empty) == dict.fromkeys(SCORES, 1)
    for pair in ((labels, empty), (empty, labels), (labels, (labels == 0).astype(int))):
        assert score_labels(*pair) == dict.fromkeys(SCORES, 0)


def test_score_labels_rejects_different_shapes():
    with pytest.raises(ValueError, match="shapes"):
        score_labels(np.ones((2, 2), int), np.ones((1, 2), int))
