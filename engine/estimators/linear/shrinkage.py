"""Prior precisions of the shrunk terms (date parts and code levels), estimated on each training set.

A pilot fit with a light ridge turns the GLM into a weighted least squares problem. Each shrunk column's
precisions then maximise the marginal likelihood of its partial residuals, with the other columns at their
pilot values.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np

from engine.core.arrays import Floats, Integers, Mask
from engine.core.parallel import limit_blas_threads
from engine.core.progress import ignore_progress
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.data.shards import sum_shards
from engine.features.encoder import Encoder
from engine.glm.family import Family, NonsmoothFamily
from engine.preprocessing.context import TrainingContext
from engine.solvers.base import Problem
from engine.solvers.design_operator import DesignOperator
from engine.solvers.evidence import (
    MAX_RELATIVE_PRECISION,
    MIN_RELATIVE_PRECISION,
    EvidenceFit,
    LinearSystem,
    maximise_evidence,
)
from engine.solvers.newton.continuation import ContinuationSolver
from engine.solvers.newton.solver import NewtonSolver

# The log evidence that a date part must add to be used. A trend's is lower, so ties select the trend.
_TREND_COST, _CYCLE_COST = 0.5, 2.0
# A trend is confounded with the cyclic parts if they explain this fraction of its variance. That is the case
# up to about one cycle: the months explain 0.75 of it in 2 months, 0.99 in 12, and 0.61 in 13.
_MIN_CONFOUNDED_FRACTION = 0.65
# A line explains at most 6/π² = 0.61 of one period of a sinusoid, so a larger fraction indicates a trend.
_MIN_DOMINANT_FRACTION = 0.75
_MIN_WITHIN_Z_SCORE = 2.5
_MIN_RELATIVE_INFORMATION = 1e-12  # of the uncentred sum of squares; below it, a term is constant
_MIN_ROW_INFORMATION = 1e-150


@dataclass(frozen=True)
class _ShrunkColumn:
    """The shrunk terms of one column, in design matrix order. Each variable's terms share a precision."""

    groups: Sequence[Integers]
    is_date: bool
    has_trend: bool  # if so, it is the first group

    @property
    def term_indices(self) -> Integers:
        """The design matrix indices of all shrunk terms of this column: the concatenation of `groups`."""
        return np.concatenate(self.groups)


def get_shrunk_mask(context: TrainingContext, encoder: Encoder) -> Mask:
    """Return a mask of the terms of `encoder` with a shrinkage prior: date parts and code levels.

    A code is a numeric column whose values identify categories.
    """
    is_shrunk = np.zeros(len(encoder.terms), np.bool_)
    for column in _list_shrunk_columns(context, encoder):
        is_shrunk[column.term_indices] = True
    return is_shrunk


def add_shrinkage_priors(context: TrainingContext, encoder: Encoder, problem: Problem) -> Problem:
    """Return `problem` with Gaussian prior precisions for the date parts and code levels of `encoder`.

    They are estimated for each training set of `context`, by maximising the marginal likelihood around a
    lightly penalised pilot fit. Without such terms, `problem` is returned unchanged.
    """
    columns = _list_shrunk_columns(context, encoder)
    if not columns:
        return problem
    training_sets = context.training_sets
    pilot_problem = replace(problem, on_progress=ignore_progress)
    if isinstance(problem.family, NonsmoothFamily):
        pilot_problem = ContinuationSolver(pilot_problem, context.final_fit_fold_ids).build_smoothed_problem()
    pilot_lambdas = np.array([pilot_problem.family.penalty_unit / problem.row_count])
    pilot_solver = NewtonSolver(pilot_problem, is_penalised=True)
    pilot_thetas = pilot_solver.fit_paths(training_sets, pilot_lambdas, 0.0).thetas[:, 0]
    sum_block = partial(_sum_working_moments, pilot_problem.family, problem.terms.centres, columns)
    precisions_by_training_set = {fold_ids: np.zeros(len(problem.terms)) for fold_ids in training_sets}
    with limit_blas_threads():
        sums_by_set = sum_shards(problem.blocks, partial(sum_block, training_sets, pilot_thetas))
        for precisions, set_sums in zip(precisions_by_training_set.values(), sums_by_set, strict=True):
            start_index = 0
            for column in columns:
                term_indices, stop_index = column.term_indices, start_index + _count_moment_values(column)
                systems = [
                    _build_centred_system(problem, column, sums)
                    for sums in set_sums[:, start_index:stop_index]
                ]
                # The classes of a multinomial share the mean of their prior variances.
                variances = [1 / _estimate_precisions(column, system) for system in systems]
                precisions[term_indices], start_index = 1 / np.mean(variances, axis=0), stop_index
    return replace(problem, prior_precisions=precisions_by_training_set)


def _list_shrunk_columns(context: TrainingContext, encoder: Encoder) -> list[_ShrunkColumn]:
    """Return, by input column, the indices of the terms of `encoder` that get a shrinkage prior.

    The variables to shrink are `context.feature_statistics.shrunk_keys`.
    """
    if not (shrunk_keys := context.feature_statistics.shrunk_keys):
        return []
    term_indices_by_key = {
        key: term_indices for key, term_indices in encoder.list_main_effect_terms() if key in shrunk_keys
    }
    return [
        _ShrunkColumn(
            [term_indices for (column, _), term_indices in term_indices_by_key.items() if column == name],
            (name, None) not in term_indices_by_key,
            (name, "trend") in term_indices_by_key,
        )
        for name in dict.fromkeys(column for column, _ in term_indices_by_key)
    ]


def _count_moment_values(column: _ShrunkColumn) -> int:
    """Return the length of the flat array of least squares moments of `column` (`_sum_column_moments`)."""
    coefficient_count = 1 + len(column.term_indices)
    return (
        2
        + coefficient_count
        + (coefficient_count * coefficient_count if column.is_date else coefficient_count)
    )


def _sum_working_moments(
    family: Family,
    centres: Floats,
    columns: Sequence[_ShrunkColumn],
    training_sets: Sequence[FoldIds],
    thetas: Floats,
    block: EncodedBlock,
) -> Floats:
    """Return the weighted least squares moments of `columns` over `block`: shape (sets, outputs, moments).

    For each of `training_sets`, the loss of `family` is linearised at that set's pilot fit in `thetas`, as in
    iteratively reweighted least squares. Terms are centred at `centres`. A multinomial is one-vs-rest.
    """
    sums = np.zeros((len(training_sets), thetas.shape[2], sum(map(_count_moment_values, columns))))
    operator = DesignOperator(block.design)
    operators = [operator.replace_centres(centres).select_terms(column.term_indices) for column in columns]
    for set_sums, fold_ids, theta in zip(sums, training_sets, thetas, strict=True):
        if not len(row_indices := np.flatnonzero(block.get_fold_mask(fold_ids))):
            continue
        scores, target = operator.compute_scores(theta.T, row_indices), block.target[row_indices]
        if block.offset is not None:
            scores += block.offset[row_indices]
        if family.has_score_per_class:
            probabilities = family.compute_mean(scores.T).T
            gradients = probabilities - (target == np.arange(len(scores))[:, None])
            information = probabilities * (1 - probabilities)
        else:
            gradients, information = (
                family.compute_gradient(target, scores),
                family.compute_fisher_information(scores),
            )
        information = np.maximum(information, _MIN_ROW_INFORMATION)
        weights = information if block.weights is None else information * block.weights[row_indices]
        for output_index, residuals in enumerate(-gradients / information):
            set_sums[output_index] = np.concatenate(
                [
                    _sum_column_moments(
                        column,
                        column_operator,
                        theta[1:, output_index],
                        row_indices,
                        weights[output_index],
                        residuals,
                    )
                    for column, column_operator in zip(columns, operators, strict=True)
                ]
            )
    return sums


def _sum_column_moments(
    column: _ShrunkColumn,
    operator: DesignOperator,
    coefficients: Floats,
    row_indices: Integers,
    weights: Floats,
    residuals: Floats,
) -> Floats:
    """Return the row count, zᵀWz, XᵀWz and XᵀWX over the indices `row_indices`, as one flat array.

    X is `operator`: the intercept and the terms of `column`. W is diag(`weights`), and z is `residuals` plus
    those terms' effect under the pilot `coefficients`. Unless `column` is a date, its terms are orthogonal
    indicators, so only the diagonal of XᵀWX is included.
    """
    partial_residuals = (
        residuals
        + operator.compute_scores(np.append(0, coefficients[column.term_indices])[None], row_indices)[0]
    )
    weighted_residuals = weights * partial_residuals
    gram = (
        operator.compute_gram(weights, row_indices).ravel()
        if column.is_date
        else operator.compute_weighted_sums(weights, row_indices)[1]
    )
    cross_products = operator.multiply_by_transpose(weighted_residuals[None], row_indices)[0]
    return np.concatenate([[len(row_indices), weighted_residuals @ partial_residuals], cross_products, gram])


def _build_centred_system(problem: Problem, column: _ShrunkColumn, sums: Floats) -> LinearSystem:
    """Convert the moments `sums` of `column` to centred normal equations, which eliminate the intercept.

    `sums` is a result of `_sum_column_moments`. `problem` determines the residual degrees of freedom.
    """
    coefficient_count = 1 + len(column.term_indices)
    (row_count, sum_of_squares), cross_products, gram = np.split(sums, [2, 2 + coefficient_count])
    total_weight, mean = gram[0], cross_products[0] / gram[0]
    term_sums = gram[1:coefficient_count]
    if column.is_date:
        uncentred_gram = gram.reshape(coefficient_count, coefficient_count)[1:, 1:]
        gram = uncentred_gram - np.outer(term_sums, term_sums / total_weight)
        is_varying = gram.diagonal() > _MIN_RELATIVE_INFORMATION * uncentred_gram.diagonal()
        gram *= np.outer(is_varying, is_varying)
    else:
        gram = term_sums
    return LinearSystem(
        gram,
        cross_products[1:] - mean * term_sums,
        sum_of_squares - mean * cross_products[0],
        # The pilot's other terms were fitted too. Many of them are shrunk, and use fewer degrees of freedom.
        max(row_count - 1 - (len(problem.terms) - len(column.term_indices)), row_count / 2),
        1.0 if problem.family.is_classification else None,
    )


def _estimate_precisions(column: _ShrunkColumn, system: LinearSystem) -> Floats:
    """Return the prior precision of each term of `column` that maximises the marginal likelihood.

    `system` has the normal equations of those terms. A date part that is not selected gets a precision so
    large that its coefficients are nearly 0.
    """
    group_stops = np.cumsum([len(group) for group in column.groups])
    groups = np.split(np.arange(group_stops[-1]), group_stops[:-1])
    precisions = np.full(group_stops[-1], MAX_RELATIVE_PRECISION * (system.information.sum() or 1.0))
    varying_groups = [group for group in groups if system.information[group].any()]
    if not (varying_groups and 0 < system.sum_of_squares < np.inf):
        return precisions
    if not column.is_date:
        return maximise_evidence(system, [group_stops[-1]]).precisions
    has_trend = column.has_trend and varying_groups[0] is groups[0]
    evidence_penalties = [_TREND_COST] * has_trend + [_CYCLE_COST] * (len(varying_groups) - has_trend)
    term_indices, fit = _select_term_groups(system, varying_groups, evidence_penalties)
    selected_precisions = fit.precisions
    if has_trend and len(term_indices) > 1 and term_indices[0] == 0:
        slope = _limit_trend_slope(system.select_terms(term_indices), fit)
        if slope != fit.theta[0]:
            term_indices, selected_precisions = _compute_precisions_for_slope(
                system, varying_groups[1:], slope
            )
    precisions[term_indices] = selected_precisions
    return precisions


def _select_term_groups(
    system: LinearSystem, groups: Sequence[Integers], evidence_penalties: Sequence[float]
) -> tuple[Integers, EvidenceFit]:
    """Search all subsets of the term `groups` of `system` for the best penalised log marginal likelihood.

    Each included group subtracts its entry in `evidence_penalties`. Return the subset's term indices and fit.
    """
    candidates = []
    for subset_size in range(len(groups) + 1):
        for subset in combinations(range(len(groups)), subset_size):
            term_indices = np.concatenate([np.zeros(0, np.intp), *(groups[index] for index in subset)])
            fit = maximise_evidence(
                system.select_terms(term_indices), [len(groups[index]) for index in subset]
            )
            candidates.append(
                (fit.log_evidence - sum(evidence_penalties[index] for index in subset), term_indices, fit)
            )
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _limit_trend_slope(system: LinearSystem, fit: EvidenceFit) -> float:
    """Return the slope of the date trend, term 0 of `fit`, limited if it is confounded with the cycles.

    If the cyclic terms of `system` explain most of the trend's variance, an insignificant slope becomes 0,
    and any other is clipped to between 0 and the slope of a fit without those terms.
    """
    gram, cross_products, slope = system.gram, system.cross_products, float(fit.theta[0])
    projection = np.linalg.lstsq(gram[1:, 1:], gram[0, 1:], rcond=1e-10)[0]
    within_information = gram[0, 0] - projection @ gram[0, 1:]
    if within_information > (1 - _MIN_CONFOUNDED_FRACTION) * gram[0, 0]:
        return slope
    # A smooth cycle has a linear component too. Unless the line dominates, the slope must also be
    # significant within the levels.
    marginal_slope = cross_products[0] / gram[0, 0]
    is_dominant = marginal_slope * cross_products[0] >= _MIN_DOMINANT_FRACTION * (
        fit.theta @ gram @ fit.theta
    )
    within_score = np.sign(slope) * (cross_products[0] - projection @ cross_products[1:])
    if not is_dominant and within_score <= _MIN_WITHIN_Z_SCORE * np.sqrt(
        fit.dispersion * max(within_information, 0)
    ):
        return 0.0
    # The slope within the levels may be a shorter cycle, such as a rise towards each month's end. It must
    # not create a trend that the levels then cancel.
    return float(np.clip(slope, min(marginal_slope, 0), max(marginal_slope, 0)))


def _compute_precisions_for_slope(
    system: LinearSystem, cycle_groups: Sequence[Integers], slope: float
) -> tuple[Integers, Floats]:
    """Return term indices and prior precisions under which the fitted trend of `system` equals `slope`.

    The trend is term 0, and is omitted if `slope` is 0. The other terms are selected from `cycle_groups`.
    """
    gram, cross_products = system.gram, system.cross_products
    detrended_system = replace(
        system,
        cross_products=cross_products - slope * gram[0],
        sum_of_squares=system.sum_of_squares - slope * (2 * cross_products[0] - slope * gram[0, 0]),
    )
    term_indices, fit = _select_term_groups(detrended_system, cycle_groups, [_CYCLE_COST] * len(cycle_groups))
    if not slope:
        return term_indices, fit.precisions
    # Solve the trend's normal equation for its precision.
    trend_precision = (detrended_system.cross_products[0] - gram[0, term_indices] @ fit.theta) / slope
    return np.append(0, term_indices), np.append(
        max(trend_precision, MIN_RELATIVE_PRECISION * gram[0, 0]), fit.precisions
    )
