"""The search over λ and `l1_ratio`: one path per training set, scored on that set's held-out rows."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from engine.core.arrays import Floats
from engine.core.parallel import limit_blas_threads
from engine.data.design_matrix import EncodedBlock
from engine.data.shards import Shards
from engine.estimators.linear.candidates import LinearModels
from engine.metrics.registry import Accumulators, LossSum, compute_squared_error
from engine.model_selection.scoring import Scores, score_candidates, summarize_folds
from engine.model_selection.selection import select_candidate
from engine.preprocessing.context import TrainingContext
from engine.solvers.base import NullDerivatives, PathResult, Penalty, Problem, Solver
from engine.solvers.least_squares.solver import LeastSquaresSolver
from engine.spec.linear import LinearSpec
from engine.spec.results import Search

GRID_SIZE = 100
# The ratio of the smallest λ to the largest. With more terms than rows, a small λ only interpolates.
_LASSO_MIN_RATIO = {"tall": 1e-4, "wide": 1e-2}
_RIDGE_MIN_RATIO = {"tall": 1e-9, "wide": 1e-6}
# A ridge λ of this many times the loss's curvature shrinks θ to nearly 0.
_RIDGE_MAX_FACTOR = 1e3
# With text, each λ needs separate data passes, so the grid is coarser. A ridge grid starts at a fraction of
# the text terms' total curvature, and ends at a fraction of one row's, where the fit nearly interpolates.
TEXT_GRID_SIZE = 16
_TEXT_MAX_RATIO, _TEXT_MIN_ROW_RATIO = 0.1, 0.025
# The smallest λ values cost as much as the others, so they are fitted only if the score is still improving.
_DEFERRED_TEXT_LAMBDA_COUNT = 3


@dataclass(frozen=True)
class PenaltySearchResult:
    """The candidates' scores, the selected penalty and the fits that the search computed for it."""

    search: Search
    penalty: Penalty
    fold_thetas: Floats  # (splits, 1 + terms, outputs), at the selected penalty
    lambdas: Floats  # the descending grid of the selected `l1_ratio`
    path: Floats  # θ for each of `lambdas`, on the final training set
    selected_index: int  # in `lambdas`
    unconverged_lambdas: list[float]  # of the candidates with a fit that did not converge
    excludes_unconverged: bool  # whether those candidates have no score, and so could not be selected


def list_l1_ratios(model: LinearSpec) -> list[float]:
    """Return the distinct `l1_ratio` candidates of `model`, ascending; by default 1 for a lasso, else 0."""
    if model.l1_ratio is None:
        return [1.0 if model.penalty == "lasso" else 0.0]
    return sorted(set(model.l1_ratio)) if isinstance(model.l1_ratio, list) else [model.l1_ratio]


def search_penalty(
    context: TrainingContext,
    model: LinearSpec,
    problem: Problem,
    solver: Solver,
    blocks: Shards[EncodedBlock],
) -> PenaltySearchResult:
    """Fit each (`l1_ratio`, λ) candidate of `model` with `solver`, and select one by validation score.

    Each is fitted to every training set of `context`, and scored on the held-out rows of `blocks`. If
    `problem` has text terms, the smallest automatic λ values are fitted only while the score still improves.
    Under `exclude_unconverged`, a candidate with an unconverged fit has no score, unless all are unconverged.
    """
    context.on_progress({"stage": "searching"})
    l1_ratios = list_l1_ratios(model)
    if model.lambda_ == "auto":
        derivatives = solver.compute_null_derivatives(context.final_fit_fold_ids)
        lambda_grids = np.array(
            [_build_lambda_grid(derivatives, l1_ratio, problem, model.lambda_count) for l1_ratio in l1_ratios]
        )
    else:
        lambda_grids = np.tile(np.unique(np.array(model.lambda_, ndmin=1))[::-1], (len(l1_ratios), 1))
    training_sets = context.training_sets
    lambda_count = lambda_grids.shape[1]
    if problem.terms.sparse_count and model.lambda_ == "auto":
        lambda_count -= _DEFERRED_TEXT_LAMBDA_COUNT
    paths = [
        solver.fit_paths(training_sets, grid[:lambda_count], l1_ratio)
        for grid, l1_ratio in zip(lambda_grids, l1_ratios, strict=True)
    ]
    select_penalty = partial(_select_penalty, context, problem, solver, blocks, l1_ratios)
    search_result = select_penalty(lambda_grids[:, :lambda_count], paths)
    if lambda_count == lambda_grids.shape[1] or search_result.search.best.lambda_ > search_result.lambdas[-1]:
        return search_result
    for index, (path, grid, l1_ratio) in enumerate(zip(paths, lambda_grids, l1_ratios, strict=True)):
        extension = solver.fit_paths(training_sets, grid[lambda_count:], l1_ratio)
        paths[index] = PathResult(
            np.hstack([path.thetas, extension.thetas]), np.hstack([path.converged, extension.converged])
        )
    return select_penalty(lambda_grids, paths)


def _select_penalty(
    context: TrainingContext,
    problem: Problem,
    solver: Solver,
    blocks: Shards[EncodedBlock],
    l1_ratios: list[float],
    lambda_grids: Floats,
    paths: list[PathResult],
) -> PenaltySearchResult:
    """Score the coefficient `paths` on the held-out rows of `blocks`, and select a penalty.

    `paths[i]` was fitted by `solver` with `l1_ratios[i]`, at the λ values `lambda_grids[i]`.
    """
    training_sets = context.training_sets
    thetas = paths[0].thetas if len(paths) == 1 else np.concatenate([path.thetas for path in paths], axis=1)
    fold_thetas, final_thetas = (
        thetas[: len(context.splits)],
        thetas[training_sets.index(context.final_fit_fold_ids)],
    )

    scores = _score_from_moments(context, solver, fold_thetas) or score_candidates(
        context,
        blocks,
        [LinearModels(split_thetas, problem.family) for split_thetas in fold_thetas],
        problem.family,
    )
    is_unconverged = ~np.concatenate([path.converged.all(axis=0) for path in paths])
    excludes_unconverged = context.spec.exclude_unconverged and not is_unconverged.all()
    if excludes_unconverged:
        scores = Scores(
            np.where(is_unconverged[:, None], np.nan, scores.folds),
            np.where(is_unconverged, np.nan, scores.mean),
            np.where(is_unconverged, np.nan, scores.std_error),
        )
    nonzero_counts = final_thetas[:, 1:].any(axis=2).sum(axis=1).tolist()
    search, candidate_index = select_candidate(
        context,
        scores,
        lambda_grids.ravel().tolist(),
        nonzero_counts,
        np.repeat(l1_ratios, lambda_grids.shape[1]).tolist(),
    )
    ratio_index, lambda_index = divmod(candidate_index, lambda_grids.shape[1])
    path = final_thetas.reshape(*lambda_grids.shape, *final_thetas.shape[1:])[ratio_index]
    return PenaltySearchResult(
        search,
        Penalty(float(lambda_grids[ratio_index, lambda_index]), l1_ratios[ratio_index]),
        fold_thetas[:, candidate_index],
        lambda_grids[ratio_index],
        path,
        lambda_index,
        lambda_grids.ravel()[is_unconverged].tolist(),
        excludes_unconverged,
    )


def _build_lambda_grid(
    derivatives: NullDerivatives, l1_ratio: float, problem: Problem, lambda_count: int | None
) -> Floats:
    """Return descending, log-spaced penalty strengths λ for `l1_ratio`.

    At the first λ, all coefficients are (nearly) 0. It follows from `derivatives`, those of the loss at the
    intercept-only model. The grid has `lambda_count` values, by default fewer if `problem` has text terms. It
    ends at a larger λ if `problem` has at least as many terms as rows.
    """
    matrix_shape = "tall" if problem.row_count > len(problem.terms) else "wide"
    curvature = derivatives.curvature[derivatives.curvature > 0]
    if not len(curvature) or not derivatives.gradient.any():
        return np.geomspace(1, _LASSO_MIN_RATIO[matrix_shape], lambda_count or GRID_SIZE)
    if text_curvature := derivatives.curvature[len(problem.terms) - problem.terms.sparse_count :].sum():
        if l1_ratio == 0:
            min_lambda = _TEXT_MIN_ROW_RATIO * text_curvature / problem.row_count
            return np.geomspace(_TEXT_MAX_RATIO * text_curvature, min_lambda, lambda_count or TEXT_GRID_SIZE)
        text_gradient = derivatives.gradient[-problem.terms.sparse_count :].max() / l1_ratio
        max_lambda = derivatives.gradient.max() / l1_ratio * (1 + 1e-10)
        return np.geomspace(
            max_lambda,
            (text_gradient or max_lambda) * _LASSO_MIN_RATIO["wide"],
            lambda_count or TEXT_GRID_SIZE,
        )
    # Unstandardised terms differ in curvature, so the grid must extend to cover the smallest curvature.
    curvature_ratio = 1.0 if problem.standardize else curvature.min() / curvature.max()
    if l1_ratio == 0:
        max_lambda, min_ratio = (
            _RIDGE_MAX_FACTOR * curvature.max(),
            _RIDGE_MIN_RATIO[matrix_shape] * curvature_ratio,
        )
    else:
        # The margin ensures that all coefficients are 0 at `max_lambda` despite rounding error.
        max_lambda = derivatives.gradient.max() / l1_ratio * (1 + 1e-10)
        min_ratio = _LASSO_MIN_RATIO[matrix_shape] * np.sqrt(curvature_ratio) * min(1, 10 * l1_ratio)
    return np.geomspace(max_lambda, max_lambda * min_ratio, lambda_count or GRID_SIZE)


@limit_blas_threads()  # set once here, instead of once per fold
def _score_from_moments(context: TrainingContext, solver: Solver, fold_thetas: Floats) -> Scores | None:
    """Score each split's coefficients in `fold_thetas` from the cached moments of `solver`.

    Return None unless the metric derives from the squared error of untransformed, unclipped predictions
    and the solver can compute that error for every test fold.
    """
    spec, accumulator = context.spec, LossSum(compute_squared_error)
    if (
        not isinstance(solver, LeastSquaresSolver)
        or spec.target_transform
        or spec.clip
        or context.metric.accumulate != accumulator
    ):
        return None
    weight_by_fold = context.sum_fold_weights()
    accumulators_by_split: list[list[Accumulators]] = []
    for split, thetas in zip(context.splits, fold_thetas, strict=True):
        accumulators_by_split.append([])
        for fold_id in split.test:
            errors = (
                solver.compute_mean_squared_errors(thetas, fold_id)
                if fold_id in context.fold_assignment.trainable_fold_ids
                else None
            )
            if errors is None:
                return None
            sums = weight_by_fold[fold_id] * np.stack([np.ones_like(errors), errors], axis=-1)
            accumulators_by_split[-1].append(Accumulators({accumulator: sums}))
    return summarize_folds(context.metric_name, accumulators_by_split, context.target_encoding)
