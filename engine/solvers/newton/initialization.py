"""The data pass before the first Newton step: target sums, term moments and the subsample."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from engine.data.design_matrix import EncodedBlock
from engine.solvers.base import Problem
from engine.solvers.moments import Moments, compute_block_moments, merge_shard_moments
from engine.solvers.newton import subsample
from engine.solvers.target_summary import ShardSummary, TargetSummary, summarize_shard


@dataclass(frozen=True)
class InitialPass:
    """The results of the data pass that precedes all fits."""

    target_summary: TargetSummary
    moments: Mapping[int, Moments]  # by fold ID
    subsample_block: EncodedBlock | None

    @classmethod
    def from_problem(cls, problem: Problem, should_compute_moments: bool) -> InitialPass:
        """Compute the target summary, term moments and subsample of `problem` in one data pass.

        Set `should_compute_moments` to False for an unpenalised fit, which needs scatter matrices instead.
        """
        get_fraction = partial(
            subsample.choose_fraction, problem.row_count, 1 + len(problem.terms), problem.output_count
        )
        scan_shard = partial(
            _scan_shard, problem.fold_count, problem.output_count, should_compute_moments, get_fraction
        )
        summaries, moments, sampled_blocks = list[ShardSummary](), dict[int, Moments](), list[EncodedBlock]()
        # `Standardization` reports an overflow later, with the term's name.
        with np.errstate(over="ignore", invalid="ignore"):
            row_offsets = np.cumsum([0, *problem.shard_row_counts[:-1]]).tolist()
            for summary, shard_moments, sampled_block in problem.blocks.derive_shards(
                _attach_row_offset, row_offsets
            ).map_shards(scan_shard):
                summaries.append(summary)
                merge_shard_moments(moments, shard_moments)
                sampled_blocks += [sampled_block] if sampled_block else []
        return cls(
            TargetSummary.from_shard_summaries(problem, summaries),
            moments,
            EncodedBlock.from_blocks(sampled_blocks) if sampled_blocks else None,
        )


def _attach_row_offset(block: EncodedBlock, row_offset: int) -> tuple[EncodedBlock, int]:
    """Return `block` paired with `row_offset`, the index of its first row in the full table."""
    return block, row_offset


def _scan_shard(
    fold_count: int,
    output_count: int,
    should_compute_moments: bool,
    get_fraction: Callable[[int], float],
    block_and_row_offset: tuple[EncodedBlock, int],
) -> tuple[ShardSummary, dict[int, Moments], EncodedBlock | None]:
    """Return one shard's target summary, moments by fold ID, and subsample rows (None without a subsample).

    `get_fraction` maps the number of dense terms plus coded groups to the sampling fraction.
    """
    block, row_offset = block_and_row_offset
    moments = (
        compute_block_moments(Moments, tuple(range(fold_count)), block) if should_compute_moments else {}
    )
    fraction = get_fraction(len(block.design.dense) + len(block.design.coded))
    return (
        summarize_shard(fold_count, output_count, block),
        moments,
        subsample.sample_rows(fraction, block, row_offset) if fraction else None,
    )
