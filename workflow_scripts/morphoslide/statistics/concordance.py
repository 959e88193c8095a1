"""Harrell's concordance within strata, in O(n log n) time and O(n) memory."""

from dataclasses import dataclass

import numpy as np

from morphoslide.core.compiled import compile_kernel
from morphoslide.statistics.cox import RiskSets


@dataclass(frozen=True)
class RankedScores:
    """Scores that are sorted once, so that each bootstrap resample only reweights them."""

    risk_sets: RiskSets
    ranks: np.ndarray  # from 1, by stratum and then by score, in the order of the risk sets

    @classmethod
    def from_scores(cls, scores: np.ndarray, risk_sets: RiskSets) -> RankedScores:
        """Rank `scores` within the strata of `risk_sets`. A higher score predicts an earlier event."""
        stratum_sizes = np.diff(risk_sets.tie_bounds[risk_sets.stratum_bounds])
        strata = np.repeat(np.arange(len(stratum_sizes)), stratum_sizes)
        score_ranks = np.unique(scores[risk_sets.order], return_inverse=True)[1]
        return cls(risk_sets, np.unique(strata * len(scores) + score_ranks, return_inverse=True)[1] + 1)

    def compute_concordance(self, weights: np.ndarray | None = None) -> float:
        """Return the concordance with each row counted `weights` times, or NaN if no pair is comparable."""
        risk_sets = self.risk_sets
        sorted_weights = np.ones(len(self.ranks)) if weights is None else weights[risk_sets.order]
        concordant_count, pair_count = _count_pairs(
            self.ranks,
            sorted_weights.astype(float),
            risk_sets.event,
            risk_sets.tie_bounds,
            risk_sets.stratum_bounds,
        )
        return concordant_count / pair_count if pair_count else np.nan


@compile_kernel
def _count_pairs(
    ranks: np.ndarray,
    weights: np.ndarray,
    event: np.ndarray,
    tie_bounds: np.ndarray,
    stratum_bounds: np.ndarray,
) -> tuple[float, float]:
    """Return the weighted counts of concordant and of comparable pairs. Equal scores count as half."""
    tree = np.zeros(len(ranks) + 1)  # a Fenwick tree of those who outlived the current time, by rank
    concordant_count = 0.0
    pair_count = 0.0
    inserted = 0.0
    for stratum in range(len(stratum_bounds) - 1):
        earlier_strata = inserted  # all of these have lower ranks
        for tie in range(stratum_bounds[stratum], stratum_bounds[stratum + 1]):
            rows = range(tie_bounds[tie], tie_bounds[tie + 1])
            for row in rows:
                if event[row]:
                    lower = (_sum_prefix(tree, ranks[row] - 1) + _sum_prefix(tree, ranks[row])) / 2
                    concordant_count += weights[row] * (lower - earlier_strata)
                    pair_count += weights[row] * (inserted - earlier_strata)
                else:
                    _add_weight(tree, ranks[row], weights[row])
                    inserted += weights[row]
            # Events at one time are not comparable with each other, so they enter afterwards.
            for row in rows:
                if event[row]:
                    _add_weight(tree, ranks[row], weights[row])
                    inserted += weights[row]
    return concordant_count, pair_count


@compile_kernel
def _add_weight(tree: np.ndarray, rank: int, weight: float) -> None:
    while rank < len(tree):
        tree[rank] += weight
        rank += rank & -rank


@compile_kernel
def _sum_prefix(tree: np.ndarray, rank: int) -> float:
    total = 0.0
    while rank > 0:
        total += tree[rank]
        rank -= rank & -rank
    return total
