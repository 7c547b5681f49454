"""The ridge Newton step by preconditioned conjugate gradients, for a Hessian too large to form."""

from collections.abc import Callable

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.solvers.newton.data_passes import FitCoroutine, await_request
from engine.solvers.newton.objective import Iterate, Objective
from engine.solvers.newton.pass_requests import HessianVectorRequest, PreconditionerRequest
from engine.solvers.newton.prepared_shard import HessianCacheKey

_MAX_CG_ITERATIONS = 500
_RELATIVE_RESIDUAL_TOLERANCE = 1e-4  # relative to the initial squared residual norm
# With sparse terms, most directions are weakly determined, and a longer solve saves no Newton step.
_SPARSE_RESIDUAL_TOLERANCE = 1e-2
_MAX_DENSE_BLOCK_SIZE = 250  # a larger block costs more than the Hessian-vector products that it saves
_DAMPING = 1e-10

Preconditioner = Callable[[Floats], Floats]


def compute_cg_step(
    objective: Objective, iterate: Iterate, preconditioner: Preconditioner, absolute_tolerance: float
) -> FitCoroutine[Floats]:
    """Return the Newton step of `objective` at `iterate`, by preconditioned conjugate gradients.

    It solves (Hessian + diag(l2))·step = −gradient, with one data pass per iteration. `preconditioner`
    applies an approximate inverse Hessian. After the first iteration, it stops once the preconditioned
    squared residual norm meets the relative tolerance or `absolute_tolerance`.
    """
    step, residual = np.zeros_like(iterate.theta), -objective.compute_smooth_gradient(iterate)
    direction = preconditioner(residual)
    squared_norm = float(residual @ direction)
    relative_tolerance = (
        _SPARSE_RESIDUAL_TOLERANCE if objective.has_sparse_terms else _RELATIVE_RESIDUAL_TOLERANCE
    )
    threshold, cache_key = (
        max(relative_tolerance * squared_norm, absolute_tolerance),
        HessianCacheKey(),
    )
    for _ in range(_MAX_CG_ITERATIONS if squared_norm > 0 else 0):
        hessian_product = (
            yield from await_request(
                HessianVectorRequest(objective.fold_ids, iterate.theta, direction, cache_key)
            )
        ) / objective.total_weight
        hessian_product += objective.l2 * direction
        step_size = squared_norm / (direction @ hessian_product)
        step += step_size * direction
        residual -= step_size * hessian_product
        preconditioned_residual = preconditioner(residual)
        previous_norm, squared_norm = squared_norm, float(residual @ preconditioned_residual)
        if not squared_norm > threshold:
            break
        direction = preconditioned_residual + squared_norm / previous_norm * direction
    return step


def compute_preconditioner_statistics(objective: Objective, iterate: Iterate) -> FitCoroutine[Floats]:
    """Return the entries of the mean loss's Hessian at `iterate` that `build_preconditioner` needs.

    For each output, they are the diagonal, the intercept's row and the block of the dense terms.
    """
    return (
        yield from await_request(
            PreconditionerRequest(objective.fold_ids, iterate.theta, _get_dense_block_size(objective))
        )
    ) / objective.total_weight


def build_preconditioner(objective: Objective, statistics: Floats) -> Preconditioner:
    """Return a function that multiplies a residual by an approximate inverse Hessian of `objective`.

    `statistics` has each output's Hessian diagonal, first row and dense block. The approximation is exact
    within each output's dense terms, and within each coded group (the terms of one categorical variable).
    """
    l2, free_mask = (
        objective.l2.reshape(len(statistics), -1),
        objective.free_mask.reshape(len(statistics), -1).copy(),
    )
    # Class 0's intercept is treated as free here, and is subtracted from all intercepts at the end.
    free_mask[:, 0] = free_mask[-1, 0]
    block_size, (diagonal, sums, blocks) = (
        _get_dense_block_size(objective),
        np.split(statistics, [l2.shape[1], 2 * l2.shape[1]], axis=1),
    )
    diagonal = diagonal + l2
    inverse_diagonal = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=free_mask & (diagonal > 0))
    scales = np.sqrt(inverse_diagonal[:, :block_size, None]) * np.sqrt(inverse_diagonal[:, None, :block_size])
    blocks = blocks.reshape(scales.shape) * scales
    blocks[:, range(block_size), range(block_size)] = 1 + _DAMPING
    blocks = np.linalg.inv(blocks) * scales
    apply_group_inverse = _build_group_inverse(objective.group_starts, inverse_diagonal, sums)

    def apply_block_inverse(residual: Floats) -> Floats:
        """Return `residual`, shape (outputs, columns), times each output's approximate inverse Hessian."""
        product = inverse_diagonal * residual
        product[:, :block_size] = (blocks @ residual[:, :block_size, None])[..., 0]
        apply_group_inverse(residual, product)
        return product

    if len(statistics) == 1:
        return lambda residual: apply_block_inverse(residual[None])[0]

    # Shifting a coefficient equally in all classes changes only the ridge term, whose inverse is exact.
    is_penalised = free_mask[0] & (l2[0] > 0)
    inverse_l2 = np.divide(1, l2[0], out=np.zeros_like(l2[0]), where=is_penalised)

    def apply_multinomial_inverse(flat_residual: Floats) -> Floats:
        """Apply the approximate inverse of the multinomial Hessian to `flat_residual`.

        The residual's mean over the classes is divided by the ridge penalty, and the remainder is multiplied
        by the per-class block inverses.
        """
        residual = flat_residual.reshape(l2.shape)
        class_mean = residual.mean(axis=0)
        product = apply_block_inverse(residual - class_mean)
        product += class_mean * inverse_l2 - product.mean(axis=0) * is_penalised
        product[:, 0] -= product[0, 0]
        return product.ravel()

    return apply_multinomial_inverse


def _build_group_inverse(
    group_starts: Integers, inverse_diagonal: Floats, sums: Floats
) -> Callable[[Floats, Floats], None]:
    """Return a function that applies the inverse of each coded group's Hessian block.

    After centring, a block is a diagonal minus a rank-one matrix, which the Sherman–Morrison formula inverts.
    Sparse terms, which follow the last group, are only centred.
    `group_starts` has the column bounds of the groups. `inverse_diagonal` is the reciprocal of the Hessian's
    diagonal and `sums` is its first row, both of shape (outputs, columns).
    """
    first_coded_column, group_widths = group_starts[0], np.diff(group_starts)
    if first_coded_column == sums.shape[1]:
        return lambda residual, product: None
    group_columns = slice(group_starts[-1] - first_coded_column)
    means, coded_inverse = (
        sums[:, first_coded_column:] * inverse_diagonal[:, :1],
        inverse_diagonal[:, first_coded_column:],
    )

    def sum_within_groups(values: Floats) -> Floats:
        """Return, for each column of `values`, the sum over all columns of its categorical variable."""
        return np.add.reduceat(values, group_starts[:-1] - first_coded_column, axis=1).repeat(
            group_widths, axis=1
        )

    scaled_sums = (sums[:, first_coded_column:] * coded_inverse)[:, group_columns]
    corrections = (
        scaled_sums
        * inverse_diagonal[:, :1]
        / np.maximum(1 - sum_within_groups(scaled_sums * means[:, group_columns]), _DAMPING)
    )

    def apply_coded_inverse(residual: Floats, product: Floats) -> None:
        """Write the categorical terms' preconditioned `residual` to `product`, and adjust its intercept."""
        centred_residual = residual[:, first_coded_column:] - means * residual[:, :1]
        coded_product = np.multiply(coded_inverse, centred_residual, out=product[:, first_coded_column:])
        coded_product[:, group_columns] += corrections * sum_within_groups(
            scaled_sums * centred_residual[:, group_columns]
        )
        product[:, 0] -= np.vecdot(means, coded_product)

    return apply_coded_inverse


def _get_dense_block_size(objective: Objective) -> int:
    """Return the size of the preconditioner's block for the intercept and dense terms, or 0 if too large."""
    return int(objective.group_starts[0]) if objective.group_starts[0] <= _MAX_DENSE_BLOCK_SIZE else 0
