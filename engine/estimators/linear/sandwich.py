"""Heteroscedasticity-consistent and cluster-robust variances of an unpenalised fit, as sums over shards.

A row's influence on θ is H⁻¹·x·g, where H is the Hessian of the total loss and g is the row's weighted
gradient. A coefficient's variance is the sum of the squared influences of the rows, or of the clusters.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from engine.core.arrays import Floats, Integers
from engine.core.parallel import limit_blas_threads
from engine.data.design_matrix import FoldIds
from engine.data.shards import sum_shards
from engine.estimators.linear.clusters import Clusters
from engine.glm.family import Family, NonsmoothFamily
from engine.solvers.base import Penalty, Problem, SolverResult
from engine.solvers.cholesky import compute_damped_cholesky
from engine.solvers.newton.continuation import summarize_residuals
from engine.solvers.newton.data_passes import await_request, run_coroutine
from engine.solvers.newton.pass_requests import HessianRequest
from engine.solvers.newton.prepared_shard import PreparedShard
from engine.solvers.newton.problem import NewtonProblem
from engine.solvers.newton.solver import compute_basis_and_whitening
from engine.spec.linear import CovarianceKind

_VALUES_PER_BATCH = 1 << 19  # rows × coefficients whose influences are computed together
_MAX_CLUSTER_SUM_VALUES = 1 << 22  # clusters × coefficients of one pass
# A row with a higher leverage is fitted exactly by a dedicated term, so its residual is rounding error.
_MAX_LEVERAGE = 1 - 1e-8


@dataclass(frozen=True)
class _Influence:
    """The quantities from which each row's influence on θ is computed."""

    kind: CovarianceKind
    family: Family
    fold_ids: FoldIds
    flat_theta: Floats
    inverse_factor: Floats | None  # for leverages: F with FᵀF = H⁻¹, shape (free entries, entries)

    def compute_row_gradients(self, shard: PreparedShard) -> tuple[Integers, Floats]:
        """Return the indices of the training rows of `shard`, and their weighted loss gradients.

        The gradients are with respect to the scores, shape (outputs, rows). For HC3 they are divided by 1 −
        leverage.
        """
        block, family = shard.block, self.family
        row_indices = np.flatnonzero(block.get_fold_mask(self.fold_ids))
        if not len(row_indices):
            return row_indices, np.zeros((1, 0))
        scores = shard.compute_scores(self.flat_theta[None], row_indices)[0]
        weights = 1.0 if block.weights is None else block.weights[row_indices]
        gradients = family.compute_gradient(block.target[row_indices], scores)
        if self.kind == "classical":
            gradients = family.estimate_gradient_stds(gradients)
        gradients = np.atleast_2d(gradients.T) * weights
        if self.inverse_factor is not None:
            leverages = np.zeros(len(row_indices))
            for batch in _split_into_batches(self.inverse_factor, len(row_indices)):
                leverages += np.square(shard.matrix.compute_scores(batch, row_indices)).sum(axis=0)
            leverages *= weights * family.compute_fisher_information(scores)
            gradients /= np.where(leverages < _MAX_LEVERAGE, 1 - leverages, np.inf)
        return row_indices, gradients


@limit_blas_threads()
def compute_sandwich_variances(
    problem: Problem, fold_ids: FoldIds, fit: SolverResult, kind: CovarianceKind, clusters: Clusters | None
) -> Floats:
    """Return the sandwich variances of the coefficients of `fit`, on the rows of `problem` in `fold_ids`.

    They are the diagonal of H⁻¹·(Σ s·sᵀ)·H⁻¹, where H is the Hessian and s is the gradient of a row, or of
    one of `clusters` if `kind` is `cluster` (White, 1980; Liang and Zeger, 1986). No small-sample factor is
    applied. The result has the shape of `fit.theta`, with 0 for fixed entries. The `kind` `classical` is for
    a `NonsmoothFamily`: each row's squared gradient is replaced by its expectation.
    """
    if fit.at_bound is not None:
        precisions = np.where(fit.at_bound, np.inf, problem.get_prior_precisions(fold_ids))
        problem = replace(problem, prior_precisions={fold_ids: precisions})
    newton_problem, theta = NewtonProblem(problem), fit.theta
    basis, whitening = compute_basis_and_whitening(newton_problem, fold_ids)
    if whitening:
        newton_problem, theta = NewtonProblem(whitening.problem), np.linalg.solve(whitening.transform, theta)
    flat_theta, family = newton_problem.flatten_theta(theta), problem.family
    objective = newton_problem.build_objective(fold_ids, Penalty(), basis.aliased)
    shards, free_indices = newton_problem.shards, np.flatnonzero(objective.free_mask)
    if not len(free_indices):
        return np.zeros_like(theta)
    if isinstance(family, NonsmoothFamily):
        histogram = summarize_residuals(newton_problem, fold_ids, flat_theta).histogram
        smoothed_family = family.smooth_for_inference(histogram, len(free_indices))
        if smoothed_family is None:
            return np.full_like(theta, np.nan)
        shards = shards.derive_shards(partial(replace, family=smoothed_family))
    # HC3 is defined on the final weighted least squares problem, whose weights are the expected information.
    request = HessianRequest(fold_ids, flat_theta, free_indices, "expected" if kind == "hc3" else "observed")
    cholesky_factor = compute_damped_cholesky(
        run_coroutine(shards, await_request(request)), objective.l2[free_indices] * objective.total_weight
    )
    inverse_factor = np.zeros((len(free_indices), len(flat_theta)))
    inverse_factor[:, free_indices] = solve_triangular(
        cholesky_factor, np.eye(len(cholesky_factor)), trans="T"
    )
    factor_thetas = newton_problem.unflatten_theta(inverse_factor)
    if whitening:
        factor_thetas = whitening.transform @ factor_thetas
    # Row j maps a flat gradient to the change in entry j of θ, in the data's units.
    directions = factor_thetas.reshape(len(free_indices), -1).T @ inverse_factor
    influence = _Influence(kind, family, fold_ids, flat_theta, inverse_factor if kind == "hc3" else None)
    if clusters is None:
        return sum_shards(shards, partial(_sum_squared_influences, influence, directions)).reshape(
            theta.shape
        )
    clustered_shards = shards.derive_shards(_pair_with_cluster_ids, clusters.ids_by_shard)
    variances, directions_per_pass = [], max(_MAX_CLUSTER_SUM_VALUES // clusters.count, 1)
    for pass_directions in np.split(
        directions, range(directions_per_pass, len(directions), directions_per_pass)
    ):
        sums = np.zeros((clusters.count, len(pass_directions)))
        for cluster_ids, shard_sums in clustered_shards.map_shards(
            partial(_sum_cluster_influences, influence, pass_directions)
        ):
            sums[cluster_ids] += shard_sums
        variances.append(np.einsum("ij,ij->j", sums, sums))
    return np.concatenate(variances).reshape(theta.shape)


def _split_into_batches(directions: Floats, values_per_direction: int) -> list[Floats]:
    """Split the inverse Hessian rows `directions` into batches that need about `_VALUES_PER_BATCH` values.

    Each row needs `values_per_direction` values, and a batch has at least one row.
    """
    directions_per_batch = max(_VALUES_PER_BATCH // values_per_direction, 1)
    return np.split(directions, range(directions_per_batch, len(directions), directions_per_batch))


def _compute_influences(
    shard: PreparedShard, row_indices: Integers, gradients: Floats, directions: Floats
) -> Floats:
    """Return the first-order effect of each of `row_indices` of `shard` on each coefficient.

    `gradients` has the rows' loss gradients, shape (outputs, rows). `directions` has one row of the inverse
    Hessian per coefficient. The result has shape (coefficients, rows).
    """
    scores = shard.matrix.compute_scores(directions.reshape(-1, shard.matrix.column_count), row_indices)
    influences: Floats = np.einsum("dki,ki->di", scores.reshape(len(directions), *gradients.shape), gradients)
    return influences


def _sum_squared_influences(influence: _Influence, directions: Floats, shard: PreparedShard) -> Floats:
    """Return each coefficient's sum, over the rows of `shard`, of the row's squared effect on it.

    `influence` computes the rows' gradients. `directions` has one row of the inverse Hessian per coefficient.
    """
    row_indices, gradients = influence.compute_row_gradients(shard)
    if not len(row_indices):
        return np.zeros(len(directions))
    return np.concatenate(
        [
            np.square(_compute_influences(shard, row_indices, gradients, batch)).sum(axis=1)
            for batch in _split_into_batches(directions, gradients.size)
        ]
    )


def _pair_with_cluster_ids(shard: PreparedShard, cluster_ids: Integers) -> tuple[PreparedShard, Integers]:
    """Return the tuple of `shard` and its rows' `cluster_ids`, for `Shards.derive_shards`."""
    return shard, cluster_ids


def _sum_cluster_influences(
    influence: _Influence, directions: Floats, shard_and_ids: tuple[PreparedShard, Integers]
) -> tuple[Integers, Floats]:
    """Return the distinct cluster ids in `shard_and_ids`, and each cluster's effect on each coefficient.

    `influence` computes the rows' gradients, and `directions` has one row of the inverse Hessian per
    coefficient. The effects have shape (clusters, coefficients).
    """
    shard, cluster_ids = shard_and_ids
    row_indices, gradients = influence.compute_row_gradients(shard)
    if not (row_count := len(row_indices)):
        return row_indices, np.zeros((0, len(directions)))
    distinct_ids, id_indices = np.unique(cluster_ids[row_indices], return_inverse=True)
    indicators = sparse.csc_array((np.ones(row_count), id_indices, np.arange(row_count + 1)))
    return distinct_ids, np.hstack(
        [
            indicators @ _compute_influences(shard, row_indices, gradients, batch).T
            for batch in _split_into_batches(directions, gradients.size)
        ]
    )
