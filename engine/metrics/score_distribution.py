"""Weights by score, which are additive across shards, and the areas under the curves that they define."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from engine.core.arrays import Floats

# The areas are exact up to this row count. Above it, scores are binned by truncating to 12 mantissa bits.
MAX_EXACT_ROWS = 100_000
_DROPPED_BITS = 40
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 2.0**-36, 2.0**9  # the range of |score| that the histogram resolves

# The scores, their positive weights, their negative weights and, optionally, other negative weights for Gini.
ScoreChunk = tuple[Floats, ...]


@dataclass(frozen=True)
class ScoreDistribution:
    """Scores, each with the total weight of its positive rows and of its negative rows.

    Binning error is relative, so scores should be centred near 0 to keep those of a weak model distinct.
    """

    chunks: tuple[ScoreChunk, ...]
    row_count: int

    @classmethod
    def from_scores(cls, scores: Floats, *weights: Floats) -> ScoreDistribution:
        """Return the distribution of the per-row `scores`.

        `weights` are the positive weights, the negative weights and, optionally, the negative weights for
        Gini.
        """
        return cls(((scores, *weights),), len(scores))

    def __add__(self, other: ScoreDistribution) -> ScoreDistribution:
        """Return a new distribution with the rows of this one and `other`, binned if there are many."""
        merged_distribution = ScoreDistribution(self.chunks + other.chunks, self.row_count + other.row_count)
        unmerged_count = sum(len(chunk[0]) for chunk in merged_distribution.chunks[1:])
        return (
            ScoreDistribution((merged_distribution.weights_by_score,), merged_distribution.row_count)
            if unmerged_count > 5 * MAX_EXACT_ROWS
            else merged_distribution
        )

    @cached_property
    def weights_by_score(self) -> ScoreChunk:
        """The weights summed by distinct score, ascending, or by histogram bin above `MAX_EXACT_ROWS`.

        The tuple has the scores, the positive weights, the negative weights and any negative weights for
        Gini.
        """
        if self.row_count > MAX_EXACT_ROWS:
            return _build_histogram(self.chunks)
        scores, *weight_arrays = map(np.concatenate, zip(*self.chunks, strict=True))
        distinct_scores, indices = np.unique(scores, return_inverse=True)
        return distinct_scores, *(
            np.bincount(indices, weights).astype(np.float64) for weights in weight_arrays
        )

    def compute_auc(self) -> float:
        """Return P(positive score > negative score), with ties as 0.5; NaN if a class is absent."""
        return _compute_concordance(*self.weights_by_score[1:3])

    def compute_gini(self) -> float:
        """Return the Gini coefficient 2·AUC − 1; NaN if the positive or negative weights are all 0.

        It uses the exposure-weighted negative weights if the distribution has them.
        """
        return 2 * _compute_concordance(self.weights_by_score[1], self.weights_by_score[-1]) - 1

    def compute_average_precision(self) -> float:
        """Return the average precision (area under the precision-recall curve); NaN without positives."""
        positive_weights, negative_weights = (weights[::-1] for weights in self.weights_by_score[1:3])
        if not (positive_total := positive_weights.sum()):
            return np.nan
        precisions = np.cumsum(positive_weights) / np.cumsum(positive_weights + negative_weights)
        return float(positive_weights @ np.nan_to_num(precisions) / positive_total)


def _compute_concordance(positive_weights: Floats, negative_weights: Floats) -> float:
    """Return the AUC of `positive_weights` and `negative_weights`, which are in ascending order of score.

    The result is NaN if either sums to 0.
    """
    pair_weight = positive_weights.sum() * negative_weights.sum()
    return (
        float(positive_weights @ (np.cumsum(negative_weights) - negative_weights / 2) / pair_weight)
        if pair_weight
        else np.nan
    )


def _build_histogram(chunks: tuple[ScoreChunk, ...]) -> ScoreChunk:
    """Bin the scores of `chunks`, and return the edges and weight sums of the non-empty bins, ascending.

    A float's leading bits are monotonic in its magnitude, so they index the bins without a sort.
    """
    min_key, max_key = np.array([_MIN_MAGNITUDE, _MAX_MAGNITUDE]).view(np.int64) >> _DROPPED_BITS
    middle_bin = max_key - min_key + 1
    weight_sums = np.zeros((len(chunks[0]) - 1, 2 * middle_bin + 1))
    for scores, *weight_arrays in chunks:
        magnitude_keys = (
            np.fmin(np.abs(scores), _MAX_MAGNITUDE).clip(min=_MIN_MAGNITUDE).view(np.int64) >> _DROPPED_BITS
        )
        bin_indices = middle_bin + (magnitude_keys - (min_key - 1)) * (1 - 2 * (scores < 0))
        for sums, weights in zip(weight_sums, weight_arrays, strict=True):
            np.add.at(sums, bin_indices, weights)
    used_bins = np.flatnonzero(weight_sums.any(axis=0))
    edges = ((np.abs(used_bins - middle_bin) + min_key - 1) << _DROPPED_BITS).view(np.float64)
    return np.copysign(edges, used_bins - middle_bin), *weight_sums[:, used_bins]
