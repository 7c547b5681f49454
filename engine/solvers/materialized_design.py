"""A design matrix expanded in memory, and its centred, scaled and weighted copy for each training set."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.data.design_matrix import DesignMatrix, EncodedBlock, FoldIds
from engine.data.shards import MAX_DATA_MEMORY_FRACTION, require_memory
from engine.solvers.base import Problem
from engine.solvers.moments import (
    Moments,
    compute_fold_moments,
    make_operator_with_target,
    merge_fold_moments,
)
from engine.solvers.standardization import Standardization


@dataclass(frozen=True)
class StandardizedRows:
    """One training set in β coordinates, without constant terms. Column inner products are weighted means."""

    moments: Moments
    scaling: Standardization
    varying_terms: Integers
    row_indices: Integers
    sqrt_weights: Floats  # √(w / Σw) for each row
    columns: Floats  # target − offset, then the varying terms; all multiplied by `sqrt_weights`


def compute_max_concurrent_sets(problem: Problem) -> float:
    """Return how many training sets of `problem` can be solved concurrently within its memory limit.

    Each needs dense copies of the design, in addition to the shared one. The result may be fractional.
    """
    return (
        MAX_DATA_MEMORY_FRACTION * problem.blocks.memory_limit_bytes / _compute_bytes_per_copy(problem) - 1
    ) / _count_copies_per_training_set(problem)


def _count_copies_per_training_set(problem: Problem) -> int:
    """Return the number of dense design copies that one regularisation path of `problem` needs.

    They are the standardised rows, and the working set's columns for each output.
    """
    return 1 + problem.output_count


def _compute_bytes_per_copy(problem: Problem) -> int:
    """Return the size in bytes of one dense float64 copy of the design."""
    return 8 * problem.row_count * max(len(problem.terms), 1)


class MaterializedDesign:
    """The target and all terms as one dense array, `columns`, of shape (1 + terms, rows)."""

    def __init__(self, problem: Problem, moments: Mapping[int, Moments] | None = None) -> None:
        """Expand `problem` in memory, or raise `memory_limit`. Pass the per-fold `moments` to reuse them."""
        description = f"A fit of {len(problem.terms):,} terms"
        require_memory(
            problem.blocks,
            _compute_bytes_per_copy(problem) * (1 + _count_copies_per_training_set(problem)),
            description,
            "fewer terms",
        )
        problem = replace(problem, blocks=problem.blocks.materialize_shards())
        self._problem, self._moments = problem, moments or compute_fold_moments(problem, Moments)
        tiles, row_attributes = zip(*problem.blocks.map_shards(_materialize_block), strict=True)
        self.columns: Floats = tiles[0] if len(tiles) == 1 else np.concatenate(tiles, axis=1)
        self.row_attributes = EncodedBlock.from_blocks(row_attributes)  # target, weights, offset, fold IDs
        self.weights = (
            np.ones(self.row_attributes.design.row_count)
            if self.row_attributes.weights is None
            else self.row_attributes.weights
        )

    def get_row_indices(self, fold_ids: FoldIds) -> Integers:
        """Return the indices of the rows in `fold_ids`."""
        return np.flatnonzero(self.row_attributes.get_fold_mask(fold_ids))

    def standardize_rows(self, fold_ids: FoldIds) -> StandardizedRows:
        """Return a centred, scaled and weighted copy of the rows in `fold_ids`."""
        moments, row_indices = merge_fold_moments(self._moments, fold_ids), self.get_row_indices(fold_ids)
        scaling, sqrt_weights = (
            Standardization.from_moments(self._problem, moments),
            np.sqrt(self.weights[row_indices] / moments.total_weight),
        )
        varying_terms, columns = np.flatnonzero(~scaling.is_constant), self.columns.take(row_indices, axis=1)
        if self._problem.has_intercept:
            columns -= moments.means[:, None]
        columns *= sqrt_weights
        columns[1:] /= scaling.scales[:, None]
        if scaling.is_constant.any():
            columns = columns[np.append(0, 1 + varying_terms)]
        return StandardizedRows(moments, scaling, varying_terms, row_indices, sqrt_weights, columns)


def _materialize_block(block: EncodedBlock) -> tuple[Floats, EncodedBlock]:
    """Return the target and terms of `block` as a dense array, and `block` with its terms removed."""
    columns = make_operator_with_target(block).materialize_rows()[1:]
    return columns, replace(block, design=DesignMatrix(block.design.row_count, []))
