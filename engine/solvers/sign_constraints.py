"""Minimisation of J under constraints on the signs of some θ, with any solver.

Block principal pivoting (Júdice and Pires, 1994) finds the terms that are 0 at the optimum. It fixes a term
whose θ has the wrong sign, and frees a fixed term whose gradient points into the feasible region.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.core.parallel import limit_blas_threads
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.data.shards import sum_shards
from engine.glm.family import Family
from engine.solvers.base import (
    NullDerivatives,
    PathResult,
    Penalty,
    Problem,
    Solver,
    SolverResult,
    ValidationMonitor,
)
from engine.solvers.design_operator import DesignOperator

_MAX_PIVOTS = 100
_CACHED_SOLVER_COUNT = 2


@dataclass
class _ActiveSet:
    """The terms that one fit fixes at 0, and the masks that it has already tried."""

    is_fixed: Mask
    tried_masks: set[bytes] = field(default_factory=set)

    def pivot_terms(self, signed_theta: Floats, signed_gradient: Floats) -> bool:
        """Perform one block pivot on the mask `is_fixed`, and return whether it changed.

        `signed_theta` and `signed_gradient` are the last fit's values times the required signs. A term with a
        negative θ is fixed at 0, and a fixed term with a negative gradient is freed. If every exchange
        repeats an earlier mask, terms are only fixed, so the last fit is always feasible.
        """
        self.tried_masks.add(self.is_fixed.tobytes())
        is_infeasible = signed_theta < 0
        is_violated = is_infeasible | (self.is_fixed & (signed_gradient < 0))
        exchanges = [is_violated, *(np.arange(len(is_violated)) == np.flatnonzero(is_violated)[-1:, None])]
        untried_exchanges = (
            mask
            for mask in exchanges
            if (self.is_fixed ^ mask).tobytes() not in self.tried_masks and not self.is_exhausted
        )
        exchange = next(untried_exchanges, is_infeasible)
        self.is_fixed = self.is_fixed ^ exchange
        return bool(exchange.any())

    @property
    def is_exhausted(self) -> bool:
        """Whether the pivot limit was reached, so that the fit is feasible but may not be optimal."""
        return len(self.tried_masks) > _MAX_PIVOTS


class SignConstrainedSolver:
    """Implements `Solver` for one output, subject to `signs`·θ ≥ 0. `signs` has −1, 0 or 1 for each term."""

    def __init__(
        self,
        problem: Problem,
        signs: Floats,
        training_sets: Sequence[FoldIds],
        build_solver: Callable[[Problem], Solver],
    ) -> None:
        """Constrain `problem` on `training_sets`. `build_solver` must apply `Problem.prior_precisions`."""
        self._problem, self._signs, self._unconstrained_solver = problem, signs, build_solver(problem)
        self._build_fixed_solver = lru_cache(_CACHED_SOLVER_COUNT)(
            partial(_build_fixed_solver, problem, training_sets, build_solver)
        )

    def compute_null_derivatives(self, fold_ids: FoldIds) -> NullDerivatives:
        """Return the unconstrained solver's derivatives at the null model of `fold_ids`."""
        return self._unconstrained_solver.compute_null_derivatives(fold_ids)

    def fit_paths(self, training_sets: Sequence[FoldIds], lambdas: Floats, l1_ratio: float) -> PathResult:
        """Fit each of `training_sets` at `lambdas` and `l1_ratio`, subject to the sign constraints.

        The λ values that fix the same terms at 0 are refitted together as one path.
        """
        paths = self._unconstrained_solver.fit_paths(training_sets, lambdas, l1_ratio)
        thetas, converged_mask = paths.thetas.copy(), paths.converged.copy()
        for fold_ids, path, is_converged in zip(training_sets, thetas, converged_mask, strict=True):
            active_sets = [_ActiveSet(np.zeros(len(self._signs), np.bool_)) for _ in lambdas]
            pending_indices = list(range(len(lambdas)))
            while pending_indices:
                pending_sets = [active_sets[index] for index in pending_indices]
                has_changed = self._update_active_sets(fold_ids, path[pending_indices], pending_sets)
                pending_indices = np.compress(has_changed, pending_indices).tolist()
                indices_by_mask = defaultdict(list)
                for index in pending_indices:
                    indices_by_mask[active_sets[index].is_fixed.tobytes()].append(index)
                for mask_bytes, indices in indices_by_mask.items():
                    refit = self._build_fixed_solver(mask_bytes).fit_paths(
                        [fold_ids], lambdas[indices], l1_ratio
                    )
                    path[indices], is_converged[indices] = refit.thetas[0], refit.converged[0]
            is_converged &= [not active_set.is_exhausted for active_set in active_sets]
        return PathResult(thetas, converged_mask)

    def fit(
        self,
        fold_ids: FoldIds,
        penalty: Penalty,
        initial_theta: Floats | None = None,
        validation_monitor: ValidationMonitor | None = None,
    ) -> SolverResult:
        """Minimise the loss plus `penalty` on `fold_ids`, subject to the coefficients' sign constraints.

        `initial_theta` and `validation_monitor` are ignored.
        """
        active_set = _ActiveSet(np.zeros(len(self._signs), np.bool_))
        fit = self._unconstrained_solver.fit(fold_ids, penalty)
        while self._update_active_sets(fold_ids, fit.theta[None], [active_set])[0]:
            fit = self._build_fixed_solver(active_set.is_fixed.tobytes()).fit(fold_ids, penalty)
        return replace(
            fit, at_bound=active_set.is_fixed, converged=fit.converged and not active_set.is_exhausted
        )

    def _update_active_sets(
        self, fold_ids: FoldIds, thetas: Floats, active_sets: Sequence[_ActiveSet]
    ) -> list[bool]:
        """Update which terms each of `active_sets` fixes at 0, and return whether each changed.

        `thetas` has each set's current fit to `fold_ids`, shape (sets, 1 + terms, 1).
        """
        problem, gradients = self._problem, np.zeros((len(thetas), len(self._signs)))
        if any(active_set.is_fixed.any() for active_set in active_sets):
            centres = problem.terms.centres * problem.has_intercept
            with limit_blas_threads():
                gradients = sum_shards(
                    problem.blocks, partial(_sum_gradients, problem.family, centres, fold_ids, thetas[..., 0])
                )
        return [
            active_set.pivot_terms(self._signs * theta[1:, 0], self._signs * gradient)
            for active_set, theta, gradient in zip(active_sets, thetas, gradients, strict=True)
        ]


def _build_fixed_solver(
    problem: Problem,
    training_sets: Sequence[FoldIds],
    build_solver: Callable[[Problem], Solver],
    mask_bytes: bytes,
) -> Solver:
    """Return a solver of `problem` that fixes some terms at 0 on each of `training_sets`.

    `mask_bytes` is the boolean mask of those terms, as bytes. `build_solver` constructs the solver.
    """
    is_fixed = np.frombuffer(mask_bytes, np.bool_)
    precisions = {
        fold_ids: np.where(is_fixed, np.inf, problem.get_prior_precisions(fold_ids))
        for fold_ids in training_sets
    }
    return build_solver(replace(problem, prior_precisions=precisions))


def _sum_gradients(
    family: Family, centres: Floats, fold_ids: FoldIds, thetas: Floats, block: EncodedBlock
) -> Floats:
    """Return the loss's gradient at each of `thetas` on the rows of `block` in `fold_ids`: (thetas, terms).

    The terms are shifted by `centres`, so that an error in the intercept doesn't affect the result.
    """
    row_indices, operator = np.flatnonzero(block.get_fold_mask(fold_ids)), DesignOperator(block.design)
    scores = operator.compute_scores(thetas, row_indices)
    if block.offset is not None:
        scores += block.offset[row_indices]
    gradients = family.compute_gradient(block.target[row_indices], scores)
    if block.weights is not None:
        gradients *= block.weights[row_indices]
    return operator.replace_centres(centres).multiply_by_transpose(gradients, row_indices)[:, 1:]
