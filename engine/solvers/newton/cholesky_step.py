"""The Newton step from an explicit Hessian: the minimiser of J's quadratic model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import lapack

from engine.core.arrays import Floats, Integers, Mask
from engine.solvers import quadratic
from engine.solvers.base import Penalty, Problem
from engine.solvers.cholesky import compute_damped_cholesky
from engine.solvers.low_rank_quadratic import (
    DualSolveError,
    LowRankQuadratic,
    is_dual_faster,
)
from engine.solvers.newton.data_passes import FitCoroutine, await_request, run_coroutine
from engine.solvers.newton.objective import Iterate, Objective
from engine.solvers.newton.pass_requests import HessianRequest, HessianRootRequest, Weighting

# Up to this many parameters the full Hessian is formed. Above it, an L1 fit forms that of a working set.
MAX_FULL_HESSIAN_SIZE = 200
# Above this many parameters, a ridge fit uses conjugate gradients instead.
MAX_RIDGE_HESSIAN_SIZE = 800
_MIN_COLUMNS_PER_DENSE_TERM = 10
_FACTORISATION_COST_PER_ROW = 3_000  # the value of parameters³ that costs as much as one row's CG passes


@dataclass(frozen=True)
class _WorkingSetHessian:
    """The entries of θ that a Hessian covers, and that its steps may change."""

    indices: Integers

    def has_all_active_indices(self, objective: Objective, iterate: Iterate) -> bool:
        """Return whether `self.indices` includes every free entry of `iterate.theta` that is active.

        An entry is active if it is nonzero or violates its KKT condition under `objective`.
        """
        is_active = objective.free_mask & ((iterate.theta != 0) | (np.abs(iterate.gradient) > objective.l1))
        is_active[self.indices] = False
        return not is_active.any()


@dataclass(frozen=True)
class ExplicitHessian(_WorkingSetHessian):
    """The Hessian of the mean loss over the entries `indices` of θ, or an estimate of it."""

    matrix: Floats

    def restrict_to_mask(self, free_mask: Mask) -> ExplicitHessian:
        """Return a copy of this Hessian restricted to the entries of θ that are True in `free_mask`."""
        matrix_indices = np.flatnonzero(free_mask[self.indices])
        return ExplicitHessian(
            self.indices[matrix_indices], self.matrix[np.ix_(matrix_indices, matrix_indices)]
        )

    def compute_step(self, objective: Objective, iterate: Iterate) -> Floats:
        """Return the step from `iterate` that minimises the quadratic model of `objective`.

        The step is 0 outside `self.indices`. Without L1 it solves (Hessian + diag(l2))·step = −gradient; with
        L1 it is the proximal Newton step.
        """
        indices, step = self.indices, np.zeros_like(iterate.theta)
        if objective.l1[indices].any():
            theta = iterate.theta[indices]
            linear_term = self.matrix @ theta - iterate.gradient[indices]
            minimum = quadratic.minimise_quadratic(
                self.matrix, linear_term, objective.l1[indices], objective.l2[indices], theta
            )
            step[indices] = minimum.point - theta
        elif len(indices):
            factor = compute_damped_cholesky(self.matrix, objective.l2[indices])
            step[indices] = -lapack.dpotrs(factor, objective.compute_smooth_gradient(iterate)[indices])[0]
        return step

    def apply_bfgs_update(self, previous_iterate: Iterate, current_iterate: Iterate) -> ExplicitHessian:
        """Return this Hessian H after the BFGS update from `previous_iterate` to `current_iterate`.

        The result is H + yyᵀ/yᵀs − Hs(Hs)ᵀ/sᵀHs, for the step s and the gradient change y. The update is
        skipped unless yᵀs > 0.01·sᵀHs > 0.
        """
        step = (current_iterate.theta - previous_iterate.theta)[self.indices]
        gradient_change, predicted_change = (
            (current_iterate.gradient - previous_iterate.gradient)[self.indices],
            self.matrix @ step,
        )
        curvature, predicted_curvature = gradient_change @ step, predicted_change @ step
        if not 0 < 0.01 * predicted_curvature < curvature:
            return self
        update_vectors = np.array(
            [gradient_change / np.sqrt(curvature), predicted_change / np.sqrt(predicted_curvature)]
        )
        matrix = (update_vectors.T * (1, -1)) @ update_vectors
        matrix += self.matrix
        return ExplicitHessian(self.indices, matrix)


@dataclass(frozen=True)
class LowRankHessian(_WorkingSetHessian):
    """The Hessian `root`·`root`ᵀ over the entries `indices` of θ, for an elastic net with few rows."""

    root: Floats

    def restrict_to_mask(self, free_mask: Mask) -> LowRankHessian:
        """Return the Hessian of the entries that are True in `free_mask`."""
        is_free = free_mask[self.indices]
        return LowRankHessian(self.indices[is_free], self.root[is_free])

    def compute_step(self, objective: Objective, iterate: Iterate) -> Floats:
        """Return the proximal Newton step of `objective` from `iterate`, with 0 outside `indices`."""
        indices, step = self.indices, np.zeros_like(iterate.theta)
        try:
            step[indices] = LowRankQuadratic(self.root, objective.l2[indices]).compute_step(
                iterate.theta[indices], iterate.gradient[indices], objective.l1[indices], 1.0
            )
        except DualSolveError:
            return ExplicitHessian(indices, self.root @ self.root.T).compute_step(objective, iterate)
        return step

    def apply_bfgs_update(self, previous_iterate: Iterate, current_iterate: Iterate) -> LowRankHessian:
        """Return this Hessian unchanged: an update between the two iterates would increase its rank."""
        return self


type Hessian = ExplicitHessian | LowRankHessian


def is_hessian_explicit(problem: Problem, penalty: Penalty, dense_count: int) -> bool:
    """Return whether Newton's method forms the Hessian of `problem`, or else uses conjugate gradients.

    Conjugate gradients require a pure ridge `penalty` and many parameters. They are chosen at a smaller size
    if `dense_count`, the number of dense terms, is a small fraction of the terms and the loss is convex,
    because their data passes are then cheap and they converge quickly.
    """
    column_count = 1 + len(problem.terms)
    parameter_count = column_count * problem.output_count
    if penalty.l1 or not penalty.l2 or parameter_count <= MAX_FULL_HESSIAN_SIZE:
        return True
    is_cg_cheaper = (
        _MIN_COLUMNS_PER_DENSE_TERM * dense_count < column_count
        and parameter_count**3 > _FACTORISATION_COST_PER_ROW * problem.row_count
    )
    return parameter_count <= MAX_RIDGE_HESSIAN_SIZE and not (
        is_cg_cheaper and problem.family.loss_functions.is_convex
    )


def compute_hessian(objective: Objective, iterate: Iterate, should_subsample: bool) -> FitCoroutine[Hessian]:
    """Compute the working set's Hessian at `iterate`: observed, or expected if that is not positive definite.

    With `should_subsample`, estimate it from `objective.subsample`, without a full data pass. For a convex
    elastic net whose θ has more nonzeros than the Hessian's rank, compute only a low-rank factor R such that
    R·Rᵀ is the Hessian.
    """
    indices = _select_working_set(objective, iterate)
    is_elastic_net = objective.l1.any() and objective.l2[objective.l1 > 0].all()
    if objective.is_convex and is_elastic_net and is_dual_faster(iterate.theta, objective.max_hessian_rank):
        root_blocks: Any = yield from await_request(
            HessianRootRequest(objective.fold_ids, iterate.theta, indices)
        )
        return LowRankHessian(indices, np.hstack(root_blocks) / np.sqrt(objective.total_weight))

    def compute_mean_hessian(weighting: Weighting) -> FitCoroutine[Floats]:
        """Compute the mean loss's observed or expected Hessian (`weighting`), on a subsample or all rows."""
        request = await_request(HessianRequest(objective.fold_ids, iterate.theta, indices, weighting))
        if should_subsample and objective.subsample:
            return run_coroutine(objective.subsample.shards, request) / objective.subsample.total_weight
        return (yield from request) / objective.total_weight

    matrix = yield from compute_mean_hessian("observed")
    if (
        not objective.is_convex
        and lapack.dpotrf(matrix + np.diag(objective.l2[indices]) * (not objective.l1.any()))[1]
    ):
        matrix = yield from compute_mean_hessian("expected")
    return ExplicitHessian(indices, matrix)


def _select_working_set(objective: Objective, iterate: Iterate) -> Integers:
    """Return the indices of the entries of θ that the next Newton step from `iterate` may change.

    They are the nonzero or unpenalised entries of `objective`, plus those with the largest |gradient| / l1.
    The additions double the set, or fill it to `MAX_FULL_HESSIAN_SIZE` if that is larger.
    """
    is_selected = objective.free_mask & ((iterate.theta != 0) | (objective.l1 == 0))
    candidates = np.flatnonzero(objective.free_mask & ~is_selected)
    max_added_count = max(MAX_FULL_HESSIAN_SIZE - int(is_selected.sum()), int(is_selected.sum()))
    if len(candidates) > max_added_count:
        candidates = candidates[
            np.argpartition(
                -np.abs(iterate.gradient[candidates]) / objective.l1[candidates], max_added_count
            )[:max_added_count]
        ]
    is_selected[candidates] = True
    return np.flatnonzero(is_selected)
