"""Diagnostics specific to linear models, and a count-based check for separation by a single level."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.data.column_names import format_names
from engine.data.design_matrix import EncodedBlock, FoldIds, TermMetadata
from engine.data.shards import sum_shards
from engine.estimators.convergence import report_unconverged_fit
from engine.estimators.linear.attribution import CollinearGroup
from engine.estimators.linear.monotone import report_active_constraints
from engine.estimators.linear.penalty_search import PenaltySearchResult
from engine.glm.families import FAMILIES
from engine.glm.family import Family
from engine.glm.losses import encode_one_hot
from engine.solvers.base import Problem, SolverResult
from engine.solvers.design_operator import DesignOperator
from engine.spec.linear import GRADIENT_DESCENT_SOLVERS, LinearSpec
from engine.spec.results import Diagnostic, Severity

_MAX_LISTED_VIFS = 10


def diagnose_fit(
    model: LinearSpec, terms: TermMetadata, fit: SolverResult, search_result: PenaltySearchResult | None
) -> Iterator[Diagnostic]:
    """Yield the diagnostics of `fit`, the result of training `model` on `terms`.

    They cover separation, non-convergence, active monotone constraints and aliased terms. With a
    `search_result`, they also cover unconverged candidates and a selected λ at the edge of the grid.
    """
    if fit.separated is not None and fit.shrunk_direction_count:
        yield _build_terms_diagnostic(
            "separation",
            "warning",
            terms,
            fit.separated,
            "predict some rows perfectly, as a level without events does. Only their coefficients were "
            "shrunk to finite values, and they have no standard error. Merge rare levels, or check for "
            "target leakage.",
        )
    if fit.separated is not None and fit.separated.any() and not fit.shrunk_direction_count:
        yield _build_terms_diagnostic(
            "separation",
            "severe",
            terms,
            fit.separated,
            "predict some rows perfectly, so their coefficients have no finite estimate or standard error. "
            "Use `penalty: ridge`, or exclude their columns or rows.",
        )
    elif not (fit.converged or fit.stopped_early):
        yield report_unconverged_fit(len(fit.costs) - 1, model.step_name, get_convergence_hint(model))
    yield from report_active_constraints(terms, fit)
    aliased_mask = fit.aliased if fit.aliased is None or fit.at_bound is None else fit.aliased & ~fit.at_bound
    if aliased_mask is not None and aliased_mask.any():
        yield _build_terms_diagnostic(
            "collinear",
            "warning",
            terms,
            aliased_mask,
            "are linear combinations of earlier terms, so their coefficients are fixed at 0. Predictions are "
            "unaffected, but other coefficients absorb their effect. Exclude them, or use `penalty: ridge`.",
        )
    if search_result:
        yield from _diagnose_unconverged_candidates(model, search_result)
        yield from _diagnose_lambda_at_edge(model, search_result)


def report_too_few_rows(term_count: int, row_count: int) -> list[Diagnostic]:
    """Return the diagnostic that `penalty: auto` chose a ridge: `row_count` is too low for `term_count`."""
    return [
        _report_auto_penalty(
            f"{row_count:,} rows are too few for a reliable unpenalised fit of {term_count:,} terms"
        )
    ]


def report_too_many_parameters(parameter_count: int, max_parameter_count: int) -> list[Diagnostic]:
    """Return the diagnostic that `penalty: auto` chose a ridge because of the coefficient count.

    The message reports `parameter_count`, and `max_parameter_count`, the limit of an unpenalised fit.
    """
    message = (
        f"The model has {parameter_count:,} coefficients and an unpenalised fit is limited to "
        f"{max_parameter_count:,}, so a ridge penalty was searched."
    )
    return [Diagnostic(code="auto_penalty", severity="info", message=message)]


def report_avoided_separation(terms: TermMetadata, separated_mask: Mask) -> list[Diagnostic]:
    """Return diagnostics that `penalty: auto` chose a ridge because some `terms` cause separation.

    `separated_mask` selects those terms, each of which predicts some rows perfectly.
    """
    message = (
        "predict some rows perfectly. The penalty keeps their coefficients finite. "
        "Check them for target leakage."
    )
    return [
        _report_auto_penalty("An unpenalised fit has no finite solution, because of separation"),
        _build_terms_diagnostic("separation", "warning", terms, separated_mask, message),
    ]


def report_near_collinearity(
    groups: Sequence[CollinearGroup], is_unpenalised: bool, is_stabilized: bool
) -> list[Diagnostic]:
    """Return a `near_collinear` diagnostic with the variance inflation factors in `groups`, or [].

    Unless the fit `is_unpenalised`, only groups whose contributions cancel are reported. Interaction terms
    are ignored. `is_stabilized` adds to the message that the contributions were redistributed.
    """
    vifs: dict[str, float] = {}
    is_cancelling = False
    for group in groups:
        feature_vifs = {
            column_names[0]: vif for column_names, vif in group.vifs.items() if len(column_names) == 1
        }
        if len(feature_vifs) > 1 and (is_unpenalised or group.is_cancelling):
            vifs |= {name: max(vif, vifs.get(name, 0)) for name, vif in feature_vifs.items()}
            is_cancelling |= group.is_cancelling
    if not vifs:
        return []
    largest_names = sorted(vifs, key=vifs.__getitem__, reverse=True)[:_MAX_LISTED_VIFS]
    vif_text = ", ".join(f"{name!r} {vifs[name]:,.0f}" for name in largest_names)
    vif_text += f", and {len(vifs) - len(largest_names):,} more" * (len(vifs) > len(largest_names))
    consequence = "Their coefficients are imprecise individually"
    if is_cancelling:
        consequence = "Their coefficients largely cancel"
        consequence += (
            ", so explanations and importances divide their joint effect among them" * is_stabilized
        )
    message = (
        f"Some features are nearly collinear, with these variance inflation factors (VIF): {vif_text}. "
        f"{consequence}. Exclude the redundant ones, or derive their difference if it matters."
    )
    severity: Severity = "warning" if is_cancelling else "info"
    return [Diagnostic(code="near_collinear", severity=severity, message=message, columns=list(vifs))]


def _report_auto_penalty(reason: str) -> Diagnostic:
    """Return the `auto_penalty` diagnostic, whose message begins with `reason`."""
    message = f"{reason}, so a ridge penalty was searched. For the unpenalised fit, set `penalty: none`."
    return Diagnostic(code="auto_penalty", severity="info", message=message)


def _build_terms_diagnostic(
    code: str, severity: Severity, terms: TermMetadata, term_mask: Mask, message: str
) -> Diagnostic:
    """Return a diagnostic with `code` and `severity`, about the `terms` selected by `term_mask`.

    Its text is the names of those terms, followed by `message`.
    """
    term_indices = terms.display_order[term_mask[terms.display_order]].tolist()
    return Diagnostic(
        code=code,
        severity=severity,
        message=f"The terms {format_names([terms.names[index] for index in term_indices])} {message}",
        columns=list(dict.fromkeys(name for index in term_indices for name in terms.columns[index])),
    )


def _diagnose_unconverged_candidates(
    model: LinearSpec, search_result: PenaltySearchResult
) -> Iterator[Diagnostic]:
    """Yield `validation_not_converged` if any candidate in `search_result` has an unconverged fit."""
    if not (lambdas := search_result.unconverged_lambdas):
        return
    lambda_range = " to ".join(dict.fromkeys(f"{value:.3g}" for value in (min(lambdas), max(lambdas))))
    consequence = (
        "left out of the search" if search_result.excludes_unconverged else "scored, possibly inaccurately"
    )
    yield Diagnostic(
        code="validation_not_converged",
        severity="warning",
        message=f"Candidates that did not converge on every training set were {consequence}: "
        f"{len(lambdas):,} of {len(search_result.search.candidates):,}, with λ {lambda_range}. "
        f"{get_convergence_hint(model, is_search=True)}",
    )


def get_convergence_hint(model: LinearSpec, is_search: bool = False) -> str:
    """Return the advice, for a diagnostic message, on which options of `model` may restore convergence.

    Set `is_search` for the fits of a penalty search, which never use gradient descent.
    """
    if model.solver.kind in GRADIENT_DESCENT_SOLVERS and not is_search:
        auto_options = "solver" if model.solver.learning_rate == "auto" else "learning rate or solver"
        return f"Increase `max_epochs`, decrease `tol`, or use the `auto` {auto_options}."
    penalty_hint = "Add a penalty" if model.penalty == "none" else "Use a larger `lambda`"
    has_default_link = model.link == next(iter(FAMILIES[model.family].losses_by_link))
    alternative_hint = "exclude nearly collinear features" if has_default_link else "use the default `link`"
    return f"{penalty_hint}, or {alternative_hint}."


def _diagnose_lambda_at_edge(model: LinearSpec, search_result: PenaltySearchResult) -> Iterator[Diagnostic]:
    """Yield `lambda_at_edge` if the best λ in `search_result` is the smallest or largest of its grid.

    It is omitted if that λ is 0, or is the largest and already shrinks every coefficient to 0.
    """
    best_candidate, lambdas = search_result.search.best, search_result.lambdas
    is_at_minimum = best_candidate.lambda_ == float(lambdas[-1]) and best_candidate.lambda_ > 0
    is_at_maximum = best_candidate.lambda_ == lambdas[0] and best_candidate.nonzero > 0
    if len(lambdas) > 1 and (is_at_minimum or is_at_maximum):
        direction = "smaller" if is_at_minimum else "larger"
        yield Diagnostic(
            code="lambda_at_edge",
            severity="info" if model.lambda_ == "auto" else "warning",
            message=f"The best λ, {best_candidate.lambda_:.3g}, is at the edge of the search grid, so a "
            f"{direction} one may score better. With `penalty: {model.penalty}`, set `lambda` to a list "
            f"with {direction} values{', or use no penalty' * is_at_minimum}.",
        )


def find_separating_levels(problem: Problem, fold_ids: FoldIds) -> Mask:
    """Return a mask of the indicator terms of `problem` that individually cause separation in `fold_ids`.

    An example is a level whose rows all have one class. Separation by a combination of terms is not detected.
    """
    row_counts, *outcome_sums = sum_shards(
        problem.blocks, partial(_count_level_outcomes, problem.family, problem.output_count, fold_ids)
    )[:, 1:]
    is_separating = (
        np.min(outcome_sums, axis=0) == 0
        if problem.family.has_score_per_class
        else np.abs(outcome_sums[0]) == row_counts
    )
    return np.asarray(is_separating & (row_counts > 0) & ~problem.terms.is_scaled)


def _count_level_outcomes(
    family: Family, output_count: int, fold_ids: FoldIds, block: EncodedBlock
) -> Floats:
    """Sum the outcomes of the rows of `block` in `fold_ids`, for each column of the design matrix.

    Row 0 of the result has the row counts. For a multinomial `family`, `output_count` rows of class counts
    follow. Otherwise one row follows, with the sums of `Family.compute_separation_signs`.
    """
    outcomes = (
        encode_one_hot(block.target, output_count).T
        if family.has_score_per_class
        else family.compute_separation_signs(block.target)
    )
    return DesignOperator(block.design).multiply_by_transpose(
        np.vstack([np.ones(block.design.row_count), outcomes]) * block.get_fold_mask(fold_ids)
    )
