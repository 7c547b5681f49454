"""The sums over rows that Newton's method requests from a data pass: gradients, Hessians and their products.

θ is flat, as in `PreparedShard`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import Any, Literal

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.data.design_matrix import FoldIds
from engine.solvers.design_kernels import RowLoss
from engine.solvers.design_operator import DesignOperator
from engine.solvers.low_rank_quadratic import (
    compute_hessian_root,
)
from engine.solvers.newton.prepared_shard import CurvatureOperator, HessianCacheKey, PreparedShard
from engine.solvers.row_gradient import compile_gradient

Weighting = Literal["observed", "expected", "unsaturated"]

# Operators are cached per chunk, so the chunk size must not depend on the actual number of directions.
_TYPICAL_DIRECTION_COUNT = 8
# With fewer terms, a callback per row costs more than reading them twice. Fewer rows stay in the cache.
_MIN_FUSED_TERMS, _MIN_FUSED_ROWS = 40, 8_000


@dataclass(frozen=True)
class PassRequest:
    """A request for a weighted sum over the rows in `fold_ids`, evaluated at the flat `theta`.

    One that `is_deferrable` waits until every pending request is deferrable. Requests of different types need
    separate products, so this synchronises the fits where a product's cost is nearly independent of its size.
    """

    fold_ids: FoldIds
    theta: Floats
    is_deferrable: bool = field(default=False, kw_only=True)

    @classmethod
    def compute_sums(cls, shard: PreparedShard, requests: Sequence[Any]) -> Sequence[Any]:
        """Return the contribution of `shard` to each of `requests`, which are all of this class."""
        raise NotImplementedError


class GradientRequest(PassRequest):
    """Requests Σ w·loss followed by its gradient, shape (1 + parameters,)."""

    @classmethod
    def compute_sums(cls, shard: PreparedShard, requests: Sequence[PassRequest]) -> Sequence[Floats]:
        """Return the loss sum and gradient of `shard` for each of `requests`, in one pass over its rows."""
        if len(requests) == 1 and _is_fused_gradient_faster(shard):
            return [_compute_fused_gradient(shard, requests[0])]
        thetas = np.array([request.theta for request in requests])
        sums = np.zeros((len(thetas), 1 + thetas.shape[1]))
        for row_slice in shard.iter_chunks(shard.count_vectors(thetas)):
            weights = shard.compute_weights([request.fold_ids for request in requests], row_slice)
            loss, gradient = shard.family.compute_loss_and_gradient(
                shard.block.target[row_slice], shard.compute_scores(thetas, row_slice)
            )
            sums[:, 0] += loss.sum(axis=1) if weights is None else np.vecdot(loss, weights)
            sums[:, 1:] += shard.multiply_by_transpose(gradient, weights, row_slice)
        return list(sums)


def _is_fused_gradient_faster(shard: PreparedShard) -> bool:
    """Return whether `shard` has enough dense terms, and a suitable loss, for `_compute_fused_gradient`."""
    design, family = shard.block.design, shard.family
    return (
        len(design.dense) >= _MIN_FUSED_TERMS
        and design.row_count >= _MIN_FUSED_ROWS
        and family.loss_functions.value_and_gradient is not None
        and not family.has_score_per_class
    )


def _compute_fused_gradient(shard: PreparedShard, request: PassRequest) -> Floats:
    """Return the loss sum and gradient of `shard` for `request`, reading each term from memory once."""
    block, family, set_weights = shard.block, shard.family, shard.compute_weights([request.fold_ids])
    weights = np.ones(len(block.target)) if set_weights is None else set_weights[0]
    gradient_address = compile_gradient(family.row_gradient_function)
    scores, gradient = shard.matrix.compute_scores_and_gradient(
        request.theta, block.offset, RowLoss(gradient_address, float(family.parameter), block.target, weights)
    )
    return np.append(family.compute_loss_and_gradient(block.target, scores)[0] @ weights, gradient)


@dataclass(frozen=True)
class HessianVectorRequest(PassRequest):
    """Requests the product of the Hessian of Σ w·loss with `direction`.

    Sparse terms use single precision: the error affects a Newton step, but not the optimum.
    """

    direction: Floats
    cache_key: HessianCacheKey

    @classmethod
    def compute_sums(cls, shard: PreparedShard, requests: Sequence[HessianVectorRequest]) -> Sequence[Floats]:
        """Return the Hessian-vector product of `shard` for each of `requests`, using cached curvatures."""
        directions = np.array([request.direction for request in requests])
        caches = [shard.get_cached_operators(request.cache_key) for request in requests]
        sums = np.zeros_like(directions)
        for row_slice in shard.iter_chunks(
            max(_TYPICAL_DIRECTION_COUNT, shard.count_vectors(directions[:1]))
        ):
            operators = {
                index: cache[row_slice.start]
                for index, cache in enumerate(caches)
                if row_slice.start in cache
            }
            if uncached_indices := [index for index in range(len(requests)) if index not in operators]:
                operators |= zip(
                    uncached_indices,
                    _build_curvature_operators(
                        shard, [requests[index] for index in uncached_indices], row_slice
                    ),
                    strict=True,
                )
            score_changes = shard.matrix.compute_scores(
                directions.reshape(-1, shard.matrix.column_count), row_slice, is_exact=False
            )
            score_changes = shard.reshape_scores(score_changes, len(requests))
            for index, operator in operators.items():
                score_changes[index] = operator(score_changes[index])
                if requests[index].cache_key in shard.operator_cache:
                    caches[index][row_slice.start] = operator
            sums += shard.multiply_by_transpose(score_changes, None, row_slice, is_exact=False)
        return list(sums)


@dataclass(frozen=True)
class PreconditionerRequest(PassRequest):
    """Requests, per output, the Hessian's diagonal, first row and leading `dense_block_size` block."""

    dense_block_size: int = 0

    @classmethod
    def compute_sums(
        cls, shard: PreparedShard, requests: Sequence[PreconditionerRequest]
    ) -> Sequence[Floats]:
        """Return the preconditioner statistics of `shard` for each of `requests`."""
        return [request._compute_shard_contribution(shard) for request in requests]

    def _compute_shard_contribution(self, shard: PreparedShard) -> Floats:
        """Sum the Hessian's diagonal, first row and dense block over `shard`, concatenated per output."""
        row_indices, scores, weights = _select_training_rows(shard, self)
        curvatures = (
            np.atleast_2d(shard.family.compute_curvature(shard.block.target[row_indices], scores).T) * weights
        )
        dense_matrix, block_size = (
            shard.matrix.select_terms(np.arange(self.dense_block_size - 1)),
            self.dense_block_size,
        )
        remaining_matrix = (
            shard.matrix.select_terms(np.arange(block_size - 1, shard.matrix.column_count - 1))
            if block_size
            else shard.matrix
        )
        statistics = []
        for curvature in curvatures:
            gram = dense_matrix.compute_gram(curvature, row_indices) if block_size else np.empty((0, 0))
            sums, sums_of_squares = (
                column_sums[bool(block_size) :]
                for column_sums in remaining_matrix.compute_weighted_sums(curvature, row_indices)
            )
            statistics.append(
                np.concatenate([gram.diagonal(), sums_of_squares, gram[:1].ravel(), sums, gram.ravel()])
            )
        return np.array(statistics)


@dataclass(frozen=True)
class HessianRequest(PassRequest):
    """Requests the Hessian of Σ w·loss, restricted to the entries `indices` of θ.

    The `unsaturated` weighting sets each row's curvature to 1, or 0 if the row is saturated: its loss is
    nearly 0 and its Fisher information is below `saturation_threshold`.
    """

    indices: Integers
    weighting: Weighting = "observed"
    saturation_threshold: float = 0.0

    @classmethod
    def compute_sums(cls, shard: PreparedShard, requests: Sequence[HessianRequest]) -> Sequence[Floats]:
        """Return the Hessian of `shard` for each of `requests`."""
        return [request._compute_shard_contribution(shard) for request in requests]

    def _compute_shard_contribution(self, shard: PreparedShard) -> Floats:
        """Return the Hessian over `shard`: the design's Gram matrix, weighted by row weight × curvature."""
        row_indices, scores, weights = _select_training_rows(shard, self)
        family, y = shard.family, shard.block.target[row_indices]
        matrix, class_indices, restricted_indices = _select_columns(shard, self.indices)
        if family.has_score_per_class:
            probabilities = family.compute_mean(scores).T
            if self.weighting == "unsaturated":
                probabilities = (probabilities >= self.saturation_threshold).astype(np.float64)
            return _compute_multinomial_hessian(
                matrix, row_indices, weights, probabilities, class_indices, restricted_indices
            )
        curvature = (
            family.compute_observed_information(y, scores)
            if self.weighting == "observed"
            else family.compute_fisher_information(scores)
        )
        if self.weighting == "unsaturated":
            curvature = (
                (curvature >= self.saturation_threshold) | (family.compute_separation_signs(y) == 0)
            ).astype(np.float64)
        curvature = curvature * weights
        gram = matrix.compute_gram(np.maximum(curvature, 0), row_indices)
        if (is_negative := curvature < 0).any():
            gram -= matrix.compute_gram(-curvature[is_negative], row_indices[is_negative])
        return (
            gram
            if len(restricted_indices) == len(gram)
            else gram[np.ix_(restricted_indices, restricted_indices)]
        )


@dataclass(frozen=True)
class HessianRootRequest(PassRequest):
    """Requests R such that R·Rᵀ is the Hessian of a convex Σ w·loss in the entries `indices` of θ.

    The response is a list with one block of R's columns per shard, because adding lists concatenates them.
    """

    indices: Integers

    @classmethod
    def compute_sums(
        cls, shard: PreparedShard, requests: Sequence[HessianRootRequest]
    ) -> Sequence[list[Floats]]:
        """Return, for each of `requests`, a one-element list of the Hessian factor's columns for `shard`."""
        return [[request._compute_shard_block(shard)] for request in requests]

    def _compute_shard_block(self, shard: PreparedShard) -> Floats:
        """Return the columns of the factor R (Hessian = R·Rᵀ) for the training rows of `shard`.

        The shape is (len(`self.indices`), outputs·rows).
        """
        row_indices, scores, weights = _select_training_rows(shard, self)
        matrix, class_indices, restricted_indices = _select_columns(shard, self.indices)
        columns = matrix.materialize_rows(row_indices)[restricted_indices] * np.sqrt(weights)
        return compute_hessian_root(
            shard.family, shard.block.target[row_indices], scores, columns, class_indices
        )


def _select_columns(shard: PreparedShard, indices: Integers) -> tuple[DesignOperator, Integers, Integers]:
    """Return the design of `shard`, restricted to the intercept and the columns of θ's entries `indices`.

    Also return each entry's class, and the index of its column in the restricted design.
    """
    class_indices, column_indices = np.divmod(indices, shard.matrix.column_count)
    required_columns = np.union1d(column_indices, 0)
    matrix = (
        shard.matrix
        if len(required_columns) == shard.matrix.column_count
        else shard.matrix.select_terms(required_columns[1:] - 1)
    )
    return matrix, class_indices, np.searchsorted(required_columns, column_indices)


def _build_curvature_operators(
    shard: PreparedShard, requests: Sequence[PassRequest], row_slice: slice
) -> Iterator[CurvatureOperator]:
    """Return, for each of `requests`, a function that multiplies score changes by the curvature.

    The curvature is the loss's weighted second derivative at the request's θ, on `row_slice` of `shard`.
    """
    scores = shard.compute_scores(
        np.array([request.theta for request in requests]), row_slice, is_exact=False
    )
    weights = shard.compute_weights([request.fold_ids for request in requests], row_slice)
    weights_per_request = np.broadcast_to(1.0 if weights is None else weights, scores.shape[:2])
    return map(
        partial(shard.family.make_hessian_product, shard.block.target[row_slice]),
        scores,
        weights_per_request,
        strict=True,
    )


def _select_training_rows(shard: PreparedShard, request: PassRequest) -> tuple[Integers, Floats, Floats]:
    """Return the indices, scores and weights of the rows of `shard` that are in `request.fold_ids`."""
    row_mask = shard.get_row_mask(request.fold_ids)
    row_indices = np.arange(shard.block.design.row_count) if row_mask is None else np.flatnonzero(row_mask)
    weights = np.ones(len(row_indices)) if shard.block.weights is None else shard.block.weights[row_indices]
    return row_indices, shard.compute_scores(request.theta[None])[0][row_indices], weights


def _compute_multinomial_hessian(
    matrix: DesignOperator,
    row_indices: Integers,
    weights: Floats,
    probabilities: Floats,
    class_indices: Integers,
    column_indices: Integers,
) -> Floats:
    """Return the softmax loss's Hessian for the coefficients at (`class_indices`, `column_indices`).

    X is `matrix` at `row_indices`, w is `weights`, and p is `probabilities`, shape (classes, rows). Block (j,
    k) is −Xᵀ·diag(w·pⱼ·pₖ)·X. A diagonal block is minus the sum of its class's other blocks, which avoids the
    cancellation in p·(1 − p).
    """
    hessian = np.zeros((len(column_indices), len(column_indices)))
    class_bounds = np.searchsorted(class_indices, np.arange(len(probabilities) + 1))
    for class_pair in combinations(range(len(probabilities)), 2):
        first_slice, second_slice = (
            slice(class_bounds[class_index], class_bounds[class_index + 1]) for class_index in class_pair
        )
        if first_slice.start == first_slice.stop and second_slice.start == second_slice.stop:
            continue
        gram = matrix.compute_gram(
            weights * probabilities[class_pair[0]] * probabilities[class_pair[1]], row_indices
        )
        first_rows, second_rows = gram[column_indices[first_slice]], gram[column_indices[second_slice]]
        hessian[first_slice, first_slice] += first_rows[:, column_indices[first_slice]]
        hessian[second_slice, second_slice] += second_rows[:, column_indices[second_slice]]
        hessian[first_slice, second_slice] = -first_rows[:, column_indices[second_slice]]
        hessian[second_slice, first_slice] = hessian[first_slice, second_slice].T
    return hessian
