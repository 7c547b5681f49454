"""Reduction of a ridge problem with more terms than rows to an equivalent one with one term per row.

The optimum lies in the span of the training rows, and the ridge penalty is invariant under rotation (Hastie
and Tibshirani, 2004).
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import qr

from engine.core.arrays import Floats
from engine.core.progress import ignore_progress
from engine.data.design_matrix import DesignMatrix, FoldIds, TermMetadata
from engine.data.shards import MemoryShards
from engine.solvers.base import Problem
from engine.solvers.newton.cholesky_step import MAX_RIDGE_HESSIAN_SIZE
from engine.solvers.newton.prepared_shard import PreparedShard
from engine.solvers.standardization import Standardization


@dataclass(frozen=True)
class ReducedProblem:
    """A problem in row-space coordinates, with the map back to the original terms."""

    problem: Problem
    loadings: Floats  # (terms, rows): original coefficients = loadings @ reduced coefficients
    means: Floats

    def restore_thetas(self, thetas: Floats) -> Floats:
        """Convert reduced `thetas` (λ, 1 + rows, outputs) to the original terms: (λ, 1 + terms, outputs)."""
        coefficients = np.tensordot(thetas[:, 1:], self.loadings, (1, 1))
        return np.concatenate(
            [thetas[:, :1] - (coefficients @ self.means)[:, None], coefficients.swapaxes(1, 2)], axis=1
        )


def is_row_space_reducible(problem: Problem) -> bool:
    """Return whether a ridge fit of `problem` should be reduced to one term per row.

    That requires over twice as many terms as rows, no sparse terms, and a Hessian that is within
    `MAX_RIDGE_HESSIAN_SIZE` only after the reduction.
    """
    term_count, output_count = len(problem.terms), problem.output_count
    return (
        2 * problem.row_count < term_count
        and not problem.terms.sparse_count  # the reduction would make them dense
        and problem.row_count * output_count <= MAX_RIDGE_HESSIAN_SIZE < term_count * output_count
    )


def reduce_to_row_space(
    problem: Problem, full_shard: PreparedShard, fold_ids: FoldIds, scaling: Standardization
) -> ReducedProblem:
    """Return an equivalent ridge problem with one term per row in `fold_ids`, and the map back to `problem`.

    The rows are standardised by `scaling` and projected onto their span by a QR decomposition. `full_shard`
    contains all rows of `problem`, uncentred.
    """
    row_indices = np.flatnonzero(full_shard.block.get_fold_mask(fold_ids))
    inverse_scales = (~scaling.is_constant / scaling.scales)[:, None]
    scaled_columns = (
        full_shard.matrix.materialize_rows(row_indices)[1:] - scaling.means[:, None]
    ) * inverse_scales
    row_basis, coordinates = qr(scaled_columns, mode="economic", overwrite_a=True, check_finite=False)
    term_count = len(coordinates)
    block = replace(full_shard.block, design=DesignMatrix(problem.row_count, [])).take_rows(row_indices)
    block = replace(block, design=DesignMatrix(len(row_indices), list(np.ascontiguousarray(coordinates))))
    terms = TermMetadata(
        [""] * term_count,
        [()] * term_count,
        np.zeros(term_count, np.bool_),
        np.zeros(term_count),
        np.arange(term_count),
    )
    reduced_problem = replace(
        problem,
        blocks=MemoryShards([block]),
        terms=terms,
        shard_row_counts=[len(row_indices)],
        on_progress=ignore_progress,
    )
    return ReducedProblem(reduced_problem, row_basis * inverse_scales, scaling.means)
