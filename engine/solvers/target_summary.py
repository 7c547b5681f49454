"""Per-fold sums of the target and offset, which determine the intercept-only model where a fit starts."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.glm.links import compute_clipped_exp
from engine.solvers.base import Problem
from engine.solvers.design_operator import DesignOperator

# Prevents an infinite link value when a training set lacks a class or has only zero targets.
_MIN_MEAN = 1e-10
_HEAD_ROW_COUNT = 32
_MAX_MEAN_DISTANCE_IN_IQR = 1e3  # a mean further from the median than this is dominated by outliers

# One shard's `dense_head`, coded group widths, `has_offset`, `sums` and `min_offset`: see `TargetSummary`.
ShardSummary = tuple[Floats, list[int], bool, Floats, float]


@dataclass(frozen=True)
class TargetSummary:
    """Per-fold sums of the target and offset, with the first rows of the dense terms."""

    problem: Problem
    dense_head: Floats  # the first rows of each dense term
    group_starts: Integers  # see `Objective.group_starts`
    has_offset: bool
    sums: Floats  # by fold ID: Σw, Σw·offset, Σw·exp(offset), then Σw·y or each class's weight
    min_offset: float

    @classmethod
    def from_problem(cls, problem: Problem) -> TargetSummary:
        """Compute the per-fold sums of the weights, offset and target of `problem`, in one data pass."""
        return cls.from_shard_summaries(
            problem,
            problem.blocks.map_shards(partial(summarize_shard, problem.fold_count, problem.output_count)),
        )

    @classmethod
    def from_shard_summaries(cls, problem: Problem, summaries: Iterable[ShardSummary]) -> TargetSummary:
        """Merge the `summaries` of all shards, which are in row order."""
        dense_heads, group_term_counts, has_offset, sums, min_offsets = zip(*summaries, strict=True)
        dense_head = np.concatenate(dense_heads, axis=1)[:, :_HEAD_ROW_COUNT]
        group_starts = np.unique(np.cumsum([1 + len(dense_head), *group_term_counts[0]]))
        return cls(problem, dense_head, group_starts, any(has_offset), np.sum(sums, axis=0), min(min_offsets))

    @property
    def dense_count(self) -> int:
        """The number of dense terms."""
        return len(self.dense_head)

    def compute_centres(self) -> Floats:
        """Return each term's centre: its mean, or the median of its first rows if outliers dominate the mean.

        A centre must be within the range of the rows that are not predicted perfectly. Without an intercept
        all centres are 0.
        """
        centres, row_count = self.problem.terms.centres.copy(), self.dense_head.shape[1]
        lower_quartile, median, upper_quartile = np.sort(self.dense_head)[
            :, [row_count // 4, row_count // 2, 3 * row_count // 4]
        ].T
        skewed_indices = np.flatnonzero(
            (upper_quartile > lower_quartile)
            & (
                np.abs(centres[: self.dense_count] - median)
                > _MAX_MEAN_DISTANCE_IN_IQR * (upper_quartile - lower_quartile)
            )
        )
        centres[skewed_indices] = median[skewed_indices]
        return centres * self.problem.has_intercept

    def compute_null_score(self, fold_ids: FoldIds) -> Floats:
        """Return the link function of the weighted mean target over `fold_ids`, shape (outputs,).

        The mean is clipped so that the score is finite. Multinomial scores are relative to class 0.
        """
        sums, family = self.sums[list(fold_ids)].sum(axis=0), self.problem.family
        mean = sums[3:] / sums[0]
        if family.is_classification:
            mean = mean.clip(_MIN_MEAN, 1 - _MIN_MEAN)
        elif not family.is_least_squares and mean[0] <= family.mean_range[0]:
            mean = np.array([_MIN_MEAN])
        elif mean[0] >= family.mean_range[1]:
            mean = np.array([1 - _MIN_MEAN])
        score = family.link.forward(mean)
        return score - score[0] if family.has_score_per_class else score

    def compute_mean_offset(self, fold_ids: FoldIds) -> float:
        """Return the weighted mean offset of the rows in `fold_ids`; 0 if there is no offset."""
        total_weight, offset_sum = self.sums[list(fold_ids), :2].sum(axis=0)
        return float(offset_sum / total_weight)

    def compute_null_intercepts(self, fold_ids: FoldIds) -> Floats:
        """Return the null model's intercepts, shape (outputs,): exact without an offset, else approximate."""
        family = self.problem.family
        if not self.problem.has_intercept:
            return np.zeros(self.problem.output_count)
        if not self.has_offset or family.has_score_per_class:
            return self.compute_null_score(fold_ids)
        if family.loss_functions.requires_positive_scores:
            return self.compute_null_score(fold_ids) - self.min_offset
        total_weight, _, exposure_sum = self.sums[list(fold_ids), :3].sum(axis=0)
        shift: float = (
            np.log(exposure_sum / total_weight)
            if family.link.name == "log"
            else self.compute_mean_offset(fold_ids)
        )
        return self.compute_null_score(fold_ids) - shift


def summarize_shard(fold_count: int, output_count: int, block: EncodedBlock) -> ShardSummary:
    """Return the `ShardSummary` of `block`: its first rows and its per-fold target and offset sums.

    The sums have shape (`fold_count`, 3 + `output_count`); see `TargetSummary.sums`.
    """
    row_fold_ids, weights, offset = block.fold_id.astype(np.intp), block.weights, block.offset

    def compute_fold_sums(row_values: Floats) -> Floats:
        """Return the weighted sum of `row_values` for each fold ID."""
        return np.bincount(
            row_fold_ids, row_values if weights is None else weights * row_values, fold_count
        ).astype(np.float64)

    sums = np.zeros((fold_count, 3 + output_count))
    sums[:, 0] = np.bincount(row_fold_ids, weights, fold_count)
    if offset is not None:
        sums[:, 1], sums[:, 2] = compute_fold_sums(offset), compute_fold_sums(compute_clipped_exp(offset))
    if output_count == 1:
        sums[:, 3] = compute_fold_sums(block.target)
    else:
        bin_indices = row_fold_ids * output_count + block.target.astype(np.intp)
        sums[:, 3:] = np.bincount(bin_indices, weights, fold_count * output_count).reshape(
            fold_count, output_count
        )
    min_offset = 0.0 if offset is None else float(offset.min(initial=np.inf))
    dense_head = DesignOperator(block.design).extract_compact_rows(slice(_HEAD_ROW_COUNT))[0][1:]
    return dense_head, [group.width for group in block.design.coded], offset is not None, sums, min_offset
