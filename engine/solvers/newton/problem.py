"""A `Problem` prepared for Newton's method: centred columns, flat θ, and an `Objective` for any penalty."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.core.errors import EngineError
from engine.core.parallel import get_thread_count
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.data.shards import MemoryShards, Shards
from engine.solvers.base import Penalty, Problem
from engine.solvers.moments import Moments, compute_fold_moments, merge_fold_moments
from engine.solvers.newton import subsample
from engine.solvers.newton.cholesky_step import is_hessian_explicit
from engine.solvers.newton.data_passes import FitCoroutine, await_request, run_coroutine
from engine.solvers.newton.initialization import InitialPass
from engine.solvers.newton.iteration import Solution, minimise_objective
from engine.solvers.newton.objective import Iterate, Objective, Subsample
from engine.solvers.newton.pass_requests import HessianRequest
from engine.solvers.newton.prepared_shard import PreparedShard
from engine.solvers.rank import IndependentBasis, RankAnalyzer
from engine.solvers.standardization import Standardization

# Tolerances on the predicted decrease, as fractions of J. A final step divides the remainder by 50 or more.
EXACT_TOLERANCE = 1e-18
# Above this row count each extra digit costs a data pass. The next two leave score errors of 1e-7 and 1e-6.
_TALL_ROW_COUNT = 100_000
_TALL_TOLERANCE = 1e-13
_TALL_PENALISED_TOLERANCE = 1e-10
_FOLD_TOLERANCE = 1e-14
_SUBSAMPLE_TOLERANCE = 1e-3
MAX_WARM_START_ITERATIONS = 12
# A subsample that needs more iterations may be separated, with a θ far from the full table's optimum.
_MAX_SUBSAMPLE_ITERATIONS = 8
_PERFECT_FIT_LOSS_FRACTION = 2e-13  # of the initial log loss; below it, rounding error dominates the steps
_OUT_OF_DOMAIN_LOSS = 1e30
_MAX_CACHED_VALUES = 1 << 22  # per-row curvatures cached between conjugate gradient passes
_MAX_BALANCED_SHARDS_PER_THREAD = 4  # with more shards, the threads' loads are nearly equal already


class NewtonProblem:
    """The prepared shards and the cached statistics that all fits of one `Problem` share."""

    def __init__(self, problem: Problem, is_penalised: bool = False) -> None:
        """Run the initial data pass over `problem`, and prepare its centred shards.

        With `is_penalised`, that pass also computes the terms' moments, which saves a later pass.
        """
        initial_pass = InitialPass.from_problem(problem, should_compute_moments=is_penalised)
        self.problem = problem
        self.column_count = 1 + len(problem.terms)
        self.target_summary = initial_pass.target_summary
        self.centres = self.target_summary.compute_centres()
        is_only_shard, max_cache_entries = (
            len(problem.shard_row_counts) == 1,
            _MAX_CACHED_VALUES // (problem.row_count * (1 + problem.output_count)),
        )
        prepare_shard = partial(
            PreparedShard.from_block,
            self.centres,
            problem.family,
            is_only_shard=is_only_shard,
            max_cache_entries=max_cache_entries,
        )
        self.shards = _balance_sparse_blocks(problem).derive_shards(prepare_shard)
        self._rank = RankAnalyzer(problem)
        self._moments: Mapping[int, Moments] = initial_pass.moments
        self._subsample_shards = initial_pass.subsample_block and subsample.split_into_shards(
            initial_pass.subsample_block, self.centres, problem.family
        )
        self._scalings: dict[FoldIds, Standardization] = {}
        self._subsamples: dict[FoldIds, Subsample | None] = {}

    @property
    def moments(self) -> Mapping[int, Moments]:
        """The terms' moments by fold ID, computed on first use."""
        self._moments = self._moments or compute_fold_moments(self.problem, Moments)
        return self._moments

    def get_scaling(self, fold_ids: FoldIds) -> Standardization:
        """Return the cached means and scales of the terms over the rows in `fold_ids`."""
        if fold_ids not in self._scalings:
            self._scalings[fold_ids] = Standardization.from_moments(
                self.problem, merge_fold_moments(self.moments, fold_ids), fold_ids
            )
        return self._scalings[fold_ids]

    def compute_basis(self, fold_ids: FoldIds) -> IndependentBasis:
        """Return the linearly independent terms, and their triangular factor, over the rows in `fold_ids`."""
        basis = self._rank.compute_basis(fold_ids)
        if self.problem.row_count > self.column_count:
            self._moments = self._moments or self._rank.scatters  # saves `get_scaling` a data pass
        return basis

    def build_objective(
        self, fold_ids: FoldIds, penalty: Penalty, aliased_mask: Mask | None = None
    ) -> Objective:
        """Return the `Objective` for the rows in `fold_ids` with `penalty`, scaled per term.

        The terms in `aliased_mask` (default: the constant terms) are fixed at 0.
        """
        problem, scaling = self.problem, self.get_scaling(fold_ids)
        is_column_free = np.append(
            problem.has_intercept, ~(scaling.is_constant if aliased_mask is None else aliased_mask)
        )
        free_mask = np.tile(is_column_free, (problem.output_count, 1))
        if problem.family.has_score_per_class:
            # Softmax is invariant to a shift common to all classes, so fix class 0's unpenalised values.
            free_mask[0, : 1 if penalty.strength else None] = False
        scales = np.tile(np.append(0, scaling.scales), problem.output_count)
        l1, l2 = penalty.l1 * scales, penalty.l2 * scales * scales
        l2 += np.tile(np.append(0, scaling.prior_l2), problem.output_count)
        is_convex, group_starts = problem.family.loss_functions.is_convex, self.target_summary.group_starts
        is_explicit = is_hessian_explicit(problem, penalty, self.target_summary.dense_count)
        return Objective(
            fold_ids,
            scaling.total_weight,
            free_mask.ravel(),
            l1,
            l2,
            is_convex,
            group_starts,
            self._get_subsample(fold_ids),
            penalty.strength > 0,
            problem.row_count * problem.output_count,
            is_explicit,
            problem.terms.sparse_count > 0,
        )

    def evaluate_initial_theta(
        self, objective: Objective, theta: Floats | None = None
    ) -> FitCoroutine[tuple[Objective, Iterate]]:
        """Evaluate the loss and gradient at `theta` (default: the intercept-only model).

        Return `objective` with `min_cost_scale` and `perfect_fit_cost` set, and the iterate.
        """
        family, null_score = self.problem.family, self.target_summary.compute_null_score(objective.fold_ids)
        if (
            theta is None
            and family.loss_functions.requires_positive_scores
            and not self.problem.has_intercept
        ):
            iterate = yield from self._find_feasible_iterate(objective, null_score[0])
        else:
            iterate = yield from objective.evaluate_loss(
                self.build_null_theta(objective.fold_ids) if theta is None else theta * objective.free_mask
            )
        # In a perfect fit, J is the rounding error of the scores. Under the identity and inverse links
        # a score depends on the target's units, so that error is purely relative.
        is_dimensionless = family.link.name not in ("identity", "inverse")
        rounding_error = 1e-16 * float(
            family.compute_fisher_information(null_score) @ (is_dimensionless + null_score * null_score)
        )
        perfect_fit_cost = (
            _PERFECT_FIT_LOSS_FRACTION
            * iterate.loss
            * (family.is_classification and not objective.is_penalised)
        )
        return replace(
            objective,
            min_cost_scale=max(1e-4 * iterate.loss, rounding_error),
            perfect_fit_cost=perfect_fit_cost,
        ), iterate

    def solve_objective(
        self, objective: Objective, theta: Floats | None = None, should_report_progress: bool = False
    ) -> FitCoroutine[Solution]:
        """Minimise `objective` from `theta`, or else from the subsample's optimum or the null model.

        With `should_report_progress`, each iteration's cost is sent to the problem's progress callback.
        """
        null_cost = np.inf
        if theta is None and objective.subsample:
            subsample_objective = replace(
                objective,
                total_weight=objective.subsample.total_weight,
                subsample=subsample.halve_subsample(objective.subsample, objective.fold_ids),
            )
            subsample_objective, iterate = run_coroutine(
                objective.subsample.shards, self.evaluate_initial_theta(subsample_objective)
            )
            subsample_solution = run_coroutine(
                objective.subsample.shards,
                minimise_objective(subsample_objective, iterate, _SUBSAMPLE_TOLERANCE),
            )
            if subsample_solution.converged and len(subsample_solution.costs) <= _MAX_SUBSAMPLE_ITERATIONS:
                theta, null_cost = subsample_solution.theta, subsample_solution.costs[0]
        objective, iterate = yield from self.evaluate_initial_theta(objective, theta)
        if objective.compute_cost(iterate) > 2 * null_cost:
            objective, iterate = yield from self.evaluate_initial_theta(objective)
        return (
            yield from minimise_objective(
                objective,
                iterate,
                self._select_tolerance(objective),
                on_cost=self._report_progress if should_report_progress else None,
            )
        )

    def solve_with_warm_start(
        self, objective: Objective, warm_start: Solution | None
    ) -> FitCoroutine[Solution]:
        """Minimise a fold's `objective` from the θ and Hessian of `warm_start`, the fit on all rows.

        The result must not depend on the initial θ, or held-out rows would leak into it. The fit therefore
        uses a cold start if its optimum may not be unique, or if it needs more than
        `MAX_WARM_START_ITERATIONS` iterations, as under separation.
        """
        if (
            warm_start
            and warm_start.converged
            and objective.is_convex
            and objective.l2[objective.l1 > 0].all()
        ):
            warm_start_objective, iterate = yield from self.evaluate_initial_theta(
                objective, warm_start.theta
            )
            tolerance = max(self._select_tolerance(objective), _FOLD_TOLERANCE)
            hessian = warm_start.hessian and warm_start.hessian.restrict_to_mask(objective.free_mask)
            solution = yield from minimise_objective(
                warm_start_objective,
                iterate,
                tolerance,
                hessian,
                warm_start.preconditioner_statistics,
                max_iterations=MAX_WARM_START_ITERATIONS,
            )
            if solution.converged:
                return solution
        return (yield from self.solve_objective(objective))

    def build_null_theta(self, fold_ids: FoldIds) -> Floats:
        """Return the flat θ of the intercept-only model on the rows in `fold_ids`."""
        theta = np.zeros((self.problem.output_count, self.column_count))
        theta[:, 0] = self.target_summary.compute_null_intercepts(fold_ids)
        return theta.ravel()

    def unflatten_theta(self, flat_theta: Floats) -> Floats:
        """Convert centred `flat_theta` (..., parameters) to θ (..., 1 + terms, outputs) in data units."""
        theta = (
            flat_theta.reshape(*flat_theta.shape[:-1], self.problem.output_count, self.column_count)
            .swapaxes(-1, -2)
            .copy()
        )
        theta[..., 0, :] -= self.centres @ theta[..., 1:, :]
        return theta

    def flatten_theta(self, theta: Floats) -> Floats:
        """Convert `theta` (1 + terms, outputs) to the flat centred form, with class 0's intercept at 0."""
        flat_theta = theta.T.copy()
        flat_theta[:, 0] += self.centres @ theta[1:]
        if self.problem.family.has_score_per_class:
            flat_theta[:, 0] -= flat_theta[0, 0]
        return flat_theta.ravel()

    def _select_tolerance(self, objective: Objective) -> float:
        """Return the relative convergence tolerance for `objective`, which is looser on large designs."""
        if objective.has_sparse_terms and objective.is_penalised:
            return _TALL_PENALISED_TOLERANCE
        if self.problem.row_count <= _TALL_ROW_COUNT:
            return EXACT_TOLERANCE
        # A representative subsample implies that no term is rare, and a penalty that none can diverge.
        return (
            _TALL_PENALISED_TOLERANCE if objective.subsample and objective.is_penalised else _TALL_TOLERANCE
        )

    def _report_progress(self, iteration: int, cost: float) -> None:
        """Send `iteration` and its `cost` to the problem's progress callback."""
        self.problem.on_progress({"epoch": iteration, "cost": cost})

    def _get_subsample(self, fold_ids: FoldIds) -> Subsample | None:
        """Return the cached subsample of `fold_ids`, or None if there is no representative one."""
        if self._subsample_shards and fold_ids not in self._subsamples:
            self._subsamples[fold_ids] = subsample.build_subsample(
                self._subsample_shards, fold_ids, self.get_scaling(fold_ids), self.centres
            )
        return self._subsamples.get(fold_ids)

    def _find_feasible_iterate(self, objective: Objective, null_score: float) -> FitCoroutine[Iterate]:
        """Return an initial iterate whose scores are all positive, or raise `invalid_link`.

        It is for a model without an intercept, and is the least-squares fit of the terms of `objective` to
        the constant `null_score`.
        """
        indices = np.flatnonzero(objective.free_mask | (np.arange(self.column_count) == 0))
        gram = yield from await_request(
            HessianRequest(objective.fold_ids, np.zeros(self.column_count), indices, "unsaturated")
        )
        theta = np.zeros(self.column_count)
        theta[indices[1:]] = np.linalg.lstsq(gram[1:, 1:], gram[0, 1:] * null_score)[0]
        iterate = yield from objective.evaluate_loss(theta)
        if not iterate.loss < _OUT_OF_DOMAIN_LOSS:
            raise EngineError(
                "invalid_link",
                f"The {self.problem.family.link.name} link needs a positive score on every row, but with "
                "`intercept: false` no feasible initial θ was found. Set `intercept: true` or `link: log`.",
            )
        return iterate


def _balance_sparse_blocks(problem: Problem) -> Shards[EncodedBlock]:
    """Return the blocks of `problem`, or a copy with equal row counts and at most one block per thread.

    The copy is made only if there are sparse terms, few blocks per thread and enough memory. Such a fit makes
    hundreds of passes, in each of which every block copies all coefficients, and the threads wait for the
    slowest block.
    """
    block_count, thread_count = len(problem.shard_row_counts), get_thread_count()
    if not (problem.terms.sparse_count and 1 < block_count <= _MAX_BALANCED_SHARDS_PER_THREAD * thread_count):
        return problem.blocks
    blocks = problem.blocks.copy_with_added_bytes(10 * problem.row_count * problem.terms.values_per_row)
    if not isinstance(blocks, MemoryShards):
        return problem.blocks
    merged_block = EncodedBlock.from_blocks(blocks.shards)
    bounds = np.linspace(0, problem.row_count, min(block_count, thread_count) + 1, dtype=int).tolist()
    return replace(
        blocks, shards=[merged_block.take_rows(slice(*row_range)) for row_range in pairwise(bounds)]
    )
