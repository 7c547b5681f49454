"""The trainer of linear models: selects a solver and a penalty, fits, and builds the `FitResult`."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.data.design_matrix import DesignMatrix, EncodedBlock, FoldIds
from engine.data.shards import Shards
from engine.estimators.convergence import report_unconverged_folds
from engine.estimators.fit_result import Attribution, FitResult, RecordDetails
from engine.estimators.linear import diagnostics as diagnostics
from engine.estimators.linear.attribution import analyze_contributions
from engine.estimators.linear.candidates import LinearModels
from engine.estimators.linear.clusters import choose_covariance
from engine.estimators.linear.diagnostics import find_separating_levels
from engine.estimators.linear.estimator import LinearEstimator
from engine.estimators.linear.inference import compute_inference, fit_null_intercepts
from engine.estimators.linear.monotone import compute_term_signs
from engine.estimators.linear.penalty_search import PenaltySearchResult, list_l1_ratios, search_penalty
from engine.estimators.linear.shrinkage import add_shrinkage_priors, get_shrunk_mask
from engine.estimators.linear.summary import (
    build_coefficient_path,
    build_coefficient_table,
    build_history,
)
from engine.features.encoder import Encoder
from engine.glm.family import Family, NonsmoothFamily
from engine.model_selection.scoring import score_candidates
from engine.preprocessing.context import TrainingContext, split_by_shard
from engine.preprocessing.encoder_fit import build_encoder, replace_category_fields
from engine.solvers.base import Penalty, Problem, Solver, SolverResult, ValidationMonitor
from engine.solvers.gradient_descent.solver import GradientDescentSolver
from engine.solvers.least_squares.solver import LeastSquaresSolver, is_wide
from engine.solvers.newton.continuation import ContinuationSolver
from engine.solvers.newton.solver import MAX_UNPENALISED_PARAMETERS, NewtonSolver
from engine.solvers.sign_constraints import SignConstrainedSolver
from engine.spec.linear import GRADIENT_DESCENT_SOLVERS, LinearSpec
from engine.spec.results import Diagnostic, Statistics

# `penalty: auto` chooses a ridge if there are at least this many terms and fewer rows per term than this.
MIN_TERMS_FOR_AUTO_RIDGE = 20
MIN_ROWS_PER_TERM = 10
# With more indicator terms, Newton's method, which stores them sparsely, solves a ridge faster.
MAX_NORMAL_EQUATION_INDICATORS = 2_000
_MIN_LEVELS_FOR_SEPARATION_CHECK = 100
# With more separating directions per equation, the data is too sparse for the other unpenalised estimates.
MAX_SHRUNK_DIRECTIONS = 20
_MAX_COPIED_ROW_FRACTION = 0.6  # the training rows are copied if they are at most this fraction of all rows


@dataclass(frozen=True)
class _FittedModel:
    """The final fit of one `LinearSpec`, with the problem and solver that the fold fits reuse."""

    model: LinearSpec
    encoder: Encoder
    blocks: Shards[EncodedBlock]  # all rows; `problem` may omit those that are in no training set
    problem: Problem
    solver: Solver | GradientDescentSolver
    penalty: Penalty
    fit: SolverResult
    search_result: PenaltySearchResult | None


def fit_linear_model(context: TrainingContext) -> FitResult:
    """Train the linear model of `context.spec`.

    `penalty: auto` is unpenalised, unless there are too few rows, too many parameters, or separation that
    `shrink_separated` can't isolate. It then searches for a ridge λ, and a diagnostic reports the reason.
    """
    model = context.spec.model
    assert isinstance(model, LinearSpec)
    if model.penalty == "none":
        return _build_fit_result(context, _fit_unpenalised_model(context, model))
    if model.penalty != "auto":
        return _build_fit_result(context, _fit_model(context, model))
    unpenalised_model = model.model_copy(update={"penalty": "none", "select": None})
    encoder = build_encoder(context.feature_statistics, "reference")
    term_count = int(np.count_nonzero(~get_shrunk_mask(context, encoder)))
    parameter_count = (1 + len(encoder.terms)) * (
        len(context.target_encoding.classes) if context.target_encoding.is_per_class else 1
    )
    if (
        term_count >= MIN_TERMS_FOR_AUTO_RIDGE
        and context.row_summary.row_count < MIN_ROWS_PER_TERM * term_count
    ):
        ridge_diagnostics = diagnostics.report_too_few_rows(term_count, context.row_summary.row_count)
    elif parameter_count > MAX_UNPENALISED_PARAMETERS and not context.family.is_least_squares:
        ridge_diagnostics = diagnostics.report_too_many_parameters(
            parameter_count, MAX_UNPENALISED_PARAMETERS
        )
    elif (separating_mask := _find_separating_level_mask(context, unpenalised_model, encoder)).sum() > (
        MAX_SHRUNK_DIRECTIONS if context.spec.shrink_separated else 0
    ):
        ridge_diagnostics = diagnostics.report_avoided_separation(encoder.terms, separating_mask)
    else:
        unpenalised_fit = _fit_unpenalised_model(context, unpenalised_model, encoder)
        if unpenalised_fit.fit.separated is None or not _is_ridge_required(unpenalised_fit.fit):
            return _build_fit_result(context, unpenalised_fit)
        ridge_diagnostics = diagnostics.report_avoided_separation(
            unpenalised_fit.problem.terms, unpenalised_fit.fit.separated
        )
    ridge_options = {
        "penalty": "ridge",
        "lambda_": "auto",
        "select": model.select or "best",
        "dispersion": None,
        "covariance": None,
    }
    model = model.model_copy(update=ridge_options)
    return _build_fit_result(context, _fit_model(context, model), *ridge_diagnostics)


def _is_ridge_required(fit: SolverResult) -> bool:
    """Return whether separation in the unpenalised `fit` requires a ridge penalty on all terms.

    It does unless shrinking at most `MAX_SHRUNK_DIRECTIONS` separating directions per output (excluding one
    class of a multinomial) produced a converged fit, with at least one term that is neither separated nor
    aliased.
    """
    if fit.separated is None or fit.aliased is None or not fit.separated.any():
        return False
    equation_count = max(fit.theta.shape[1] - 1, 1)
    is_isolated = 0 < fit.shrunk_direction_count <= MAX_SHRUNK_DIRECTIONS * equation_count
    return not (is_isolated and fit.converged) or bool((fit.separated | fit.aliased).all())


def _fit_unpenalised_model(
    context: TrainingContext, model: LinearSpec, encoder: Encoder | None = None
) -> _FittedModel:
    """Fit `model`. If a reference level is separated, refit with the most frequent level as the reference.

    Every term of a category is a contrast with its reference level, so none would otherwise have a standard
    error. Return the fit with fewer missing variances. `context` has the data, and `encoder` defaults to
    reference coding.
    """
    model_fit = _fit_model(context, model, encoder)
    statistics, fit, terms = context.feature_statistics, model_fit.fit, model_fit.problem.terms
    if fit.separated is None or not fit.shrunk_direction_count:
        return model_fit
    reference_by_category, start_index = {}, len(model_fit.encoder.dense_terms)
    for group in model_fit.encoder.groups:
        category = statistics.categories[group.category_indices[0]]
        is_main_effect = len(group.columns) == 1 and category.column not in context.spec.reference
        if is_main_effect and fit.separated[start_index : start_index + len(group.names)].all():
            reference_by_category[category.name] = int(np.argmax(category.shares))
        start_index += len(group.names)
    categories = [
        replace_category_fields(
            category, reference=reference_by_category.get(category.name, category.reference)
        )
        for category in statistics.categories
    ]
    encoder = build_encoder(replace(statistics, categories=categories), "reference")
    if encoder.terms.names == terms.names:
        return model_fit
    model_refit = _fit_model(context, model, encoder)
    return min(model_fit, model_refit, key=lambda candidate: _count_missing_variances(candidate.fit))


def _count_missing_variances(fit: SolverResult) -> int:
    """Return the number of coefficients of the unpenalised `fit` that have no variance."""
    assert fit.variances is not None
    return int(np.isnan(fit.variances).sum())


def _find_separating_level_mask(context: TrainingContext, model: LinearSpec, encoder: Encoder) -> Mask:
    """Return a mask of the unshrunk indicator terms of `encoder` that individually cause separation.

    It is all False for least squares, or below `_MIN_LEVELS_FOR_SEPARATION_CHECK` indicators. With more,
    counting outcomes is much faster than iterating an unpenalised fit of `model` that diverges.
    """
    if (
        context.family.is_least_squares
        or np.count_nonzero(~encoder.terms.is_scaled) < _MIN_LEVELS_FOR_SEPARATION_CHECK
    ):
        return np.zeros(len(encoder.terms), np.bool_)
    is_separating = find_separating_levels(
        _build_problem(context, model, encoder), context.final_fit_fold_ids
    )
    return is_separating & ~get_shrunk_mask(context, encoder)


def _build_problem(context: TrainingContext, model: LinearSpec, encoder: Encoder) -> Problem:
    """Return the solver's `Problem` for `model`, with all rows encoded by `encoder`."""
    return Problem(
        blocks=context.encode_shards(encoder),
        terms=encoder.terms,
        family=context.family,
        shard_row_counts=context.row_summary.shard_sizes,
        fold_count=len(context.fold_assignment.fold_ids),
        output_count=len(context.target_encoding.classes) if context.target_encoding.is_per_class else 1,
        has_intercept=model.intercept,
        standardize=model.standardize,
        shrinks_separated=bool(context.spec.shrink_separated)
        and model.solver.kind not in GRADIENT_DESCENT_SOLVERS,
        seed=context.spec.seed,
        on_progress=context.on_progress,
    )


def _fit_model(context: TrainingContext, model: LinearSpec, encoder: Encoder | None = None) -> _FittedModel:
    """Fit `model` to the training rows of the stored model in `context`, selecting its solver and penalty.

    The default `encoder` has an indicator for every level if the fit is penalised, and otherwise omits a
    reference level.
    """
    encoder = encoder or build_encoder(
        context.feature_statistics, "full" if model.has_search or model.lambda_ else "reference"
    )
    full_problem = _build_problem(context, model, encoder)
    blocks, problem = full_problem.blocks, _drop_unfitted_rows(context, full_problem)
    solver_kind = _select_solver_kind(model, problem)
    problem = add_shrinkage_priors(context, encoder, problem)
    model = model.model_copy(update={"solver": model.solver.model_copy(update={"kind": solver_kind})})
    is_descent = solver_kind in GRADIENT_DESCENT_SOLVERS
    solver = (
        GradientDescentSolver(problem, model.solver)
        if is_descent
        else _build_constrained_solver(context, model, encoder, problem)
    )
    search_result, initial_theta, monitor = None, None, None
    if model.has_search:
        # All solvers have the same optimum at a given λ, so gradient descent searches with an exact solver.
        exact_solver = (
            _build_exact_solver(context, model, problem)
            if isinstance(solver, GradientDescentSolver)
            else solver
        )
        search_result = search_penalty(context, model, problem, exact_solver, blocks)
        penalty = search_result.penalty
    else:
        penalty = Penalty(
            model.lambda_ if isinstance(model.lambda_, float) else 0.0, list_l1_ratios(model)[0]
        )
    if not is_descent:
        # Starting at the previous λ produces a cost history, but with text that needs many data passes.
        lambda_offset = 0 if problem.terms.sparse_count else 1
        if search_result:
            initial_theta = search_result.path[max(search_result.selected_index - lambda_offset, 0)]
    elif context.spec.excludes_holdout:
        monitor = ValidationMonitor(
            partial(_score_holdout, context, problem.family, blocks), context.metric.higher_is_better
        )
    context.on_progress({"stage": "fitting", "lambda_": penalty.strength})
    fit = solver.fit(context.final_fit_fold_ids, penalty, initial_theta, monitor)
    return _FittedModel(model, encoder, blocks, problem, solver, penalty, fit, search_result)


def _drop_unfitted_rows(context: TrainingContext, problem: Problem) -> Problem:
    """Return `problem` with a copy of only the training rows, if many rows are used only for scoring.

    That is the case in a learning curve. Otherwise return `problem` unchanged.
    """
    fold_ids = context.fold_assignment.trainable_fold_ids
    if len(fold_ids) == problem.fold_count:
        return problem
    shard_row_counts = [
        int(np.isin(shard_fold_ids, fold_ids).sum())
        for shard_fold_ids in split_by_shard(context.fold_assignment.fold_id, problem.shard_row_counts)
    ]
    if (row_count := sum(shard_row_counts)) > _MAX_COPIED_ROW_FRACTION * problem.row_count:
        return problem
    blocks = problem.blocks.copy_with_added_bytes(8 * row_count * problem.terms.values_per_row).derive_shards(
        partial(_select_fold_rows, fold_ids)
    )
    return replace(problem, blocks=blocks, shard_row_counts=shard_row_counts, fold_count=len(fold_ids))


def _select_fold_rows(fold_ids: FoldIds, block: EncodedBlock) -> EncodedBlock:
    """Return the rows of `block` that are in `fold_ids`."""
    return block.take_rows(np.flatnonzero(block.get_fold_mask(fold_ids)))


def _select_solver_kind(model: LinearSpec, problem: Problem) -> str:
    """Return `model.solver.kind`, with `auto` resolved from the family, penalty and number of levels."""
    if model.solver.kind != "auto":
        return model.solver.kind
    if problem.terms.sparse_count:
        return "newton"
    has_many_levels = np.count_nonzero(
        ~problem.terms.is_scaled
    ) > MAX_NORMAL_EQUATION_INDICATORS and not is_wide(problem)
    if not problem.family.is_least_squares or (model.penalty == "ridge" and has_many_levels):
        return "newton"
    return "coordinate_descent" if model.penalty in ("lasso", "elastic_net") else "normal_equations"


def _build_constrained_solver(
    context: TrainingContext, model: LinearSpec, encoder: Encoder, problem: Problem
) -> Solver:
    """Return the exact solver of `problem`, under any `monotone` constraints of `model` on `encoder`."""
    build_solver = partial(_build_exact_solver, context, model)
    if not model.monotone:
        return build_solver(problem)
    signs = compute_term_signs(encoder, model.monotone_signs)
    return SignConstrainedSolver(problem, signs, context.training_sets, build_solver)


def _build_exact_solver(context: TrainingContext, model: LinearSpec, problem: Problem) -> Solver:
    """Return the solver that minimises `problem` to convergence, as opposed to gradient descent.

    It is continuation for a nonsmooth loss, the least-squares solver for a squared error unless `model`
    requests `newton`, and otherwise Newton's method.
    """
    if isinstance(problem.family, NonsmoothFamily):
        return ContinuationSolver(problem, context.final_fit_fold_ids)
    use_newton = model.solver.kind == "newton" or not problem.family.is_least_squares
    return NewtonSolver(problem, model.penalty != "none") if use_newton else LeastSquaresSolver(problem)


def _score_holdout(
    context: TrainingContext, family: Family, blocks: Shards[EncodedBlock], theta: Floats
) -> float:
    """Return the validation metric of `context` for the coefficients `theta` of a `family` model.

    It is computed on the holdout rows of `blocks`, for early stopping.
    """
    return float(score_candidates(context, blocks, [LinearModels(theta[None], family)], family).mean[0])


def _fit_fold_thetas(context: TrainingContext, model_fit: _FittedModel) -> tuple[list[Floats], int]:
    """Return each split's coefficients at the penalty of `model_fit`, and the number of unconverged fits.

    The final fit or the search's fits are reused if possible, and are then not counted.
    """
    if not context.splits:
        return [], 0
    if context.spec.excludes_holdout:
        return [model_fit.fit.theta], 0
    # The search of these solvers uses another solver, or a smoothed loss.
    is_inexact = isinstance(model_fit.solver, GradientDescentSolver) or isinstance(
        context.family, NonsmoothFamily
    )
    if model_fit.search_result and not is_inexact:
        return list(model_fit.search_result.fold_thetas), 0
    context.on_progress({"stage": "validating"})
    training_sets, penalty = [split.train for split in context.splits], model_fit.penalty
    path_result = model_fit.solver.fit_paths(training_sets, np.array([penalty.strength]), penalty.l1_ratio)
    return list(path_result.thetas[:, 0]), int(np.count_nonzero(~path_result.converged))


def _build_fit_result(
    context: TrainingContext, model_fit: _FittedModel, *extra_diagnostics: Diagnostic
) -> FitResult:
    """Assemble the `FitResult` of `model_fit`, with a fit for each validation split of `context`.

    An unpenalised fit also has standard errors. `extra_diagnostics` precede the fit's diagnostics.
    """
    model, problem, fit, search_result = (
        model_fit.model,
        model_fit.problem,
        model_fit.fit,
        model_fit.search_result,
    )
    has_penalty = model.penalty != "none"
    is_unpenalised = not (search_result or model_fit.penalty.strength)
    covariance_choice = choose_covariance(context, model, fit.theta.size) if is_unpenalised else None
    if covariance_choice:
        model = model.model_copy(update={"covariance": covariance_choice.covariance})
    fold_thetas, unconverged_count = _fit_fold_thetas(context, model_fit)
    fit_diagnostics = [
        *extra_diagnostics,
        *diagnostics.diagnose_fit(model, problem.terms, fit, search_result),
        *(covariance_choice.diagnostics if covariance_choice else ()),
    ]
    if unconverged_count and fit.converged:  # otherwise the final fit's diagnostic reports the cause
        fit_diagnostics.append(
            report_unconverged_folds(
                unconverged_count, len(fold_thetas), diagnostics.get_convergence_hint(model)
            )
        )

    def compute_attribution(sample: DesignMatrix) -> Attribution:
        """Return the feature importances over `sample`, with any near-collinearity diagnostic.

        The result's estimator redistributes collinear contributions in the same way as the importances.
        """
        should_stabilize = context.spec.stabilize_contributions
        analysis = analyze_contributions(problem.terms, fit.theta, sample, should_stabilize)
        return Attribution(
            analysis.importances,
            LinearEstimator(fit.theta, problem.family, analysis.stabilized_groups),
            diagnostics.report_near_collinearity(analysis.collinear_groups, is_unpenalised, should_stabilize),
        )

    def build_details(sample: DesignMatrix) -> RecordDetails:
        """Return the training record's penalty, coefficients, statistics and regularisation path.

        The path's coefficients are scaled by the terms' standard deviations in `sample`.
        """
        inference = None
        if covariance_choice:
            # Cluster ids are those of all rows, which `problem` may have dropped.
            full_problem = replace(
                problem,
                blocks=model_fit.blocks,
                shard_row_counts=context.row_summary.shard_sizes,
                fold_count=len(context.fold_assignment.fold_ids),
            )
            inference = compute_inference(
                full_problem,
                context.final_fit_fold_ids,
                fit,
                model.dispersion == "pearson",
                covariance_choice.covariance.kind,
                covariance_choice.clusters,
            )
        return RecordDetails(
            lambda_=model_fit.penalty.strength if has_penalty else None,
            l1_ratio=model_fit.penalty.l1_ratio if has_penalty else None,
            theta=build_coefficient_table(problem, context.target_encoding, fit.theta, inference),
            statistics=inference.statistics if inference else Statistics(),
            path=build_coefficient_path(problem.terms, search_result, sample) if search_result else None,
        )

    return FitResult(
        spec=context.spec.model_copy(update={"model": model}),
        encoder=model_fit.encoder,
        estimator=LinearEstimator(fit.theta, problem.family),
        blocks=model_fit.blocks,
        models=LinearModels(np.array([fit.theta, *fold_thetas]), problem.family),
        fold_models=[LinearModels(theta[None], problem.family) for theta in fold_thetas],
        compute_attribution=compute_attribution,
        build_details=build_details,
        fit_null_intercepts=partial(fit_null_intercepts, problem),
        converged=fit.converged,
        history=build_history(fit),
        search=search_result.search if search_result else None,
        diagnostics=fit_diagnostics,
    )
