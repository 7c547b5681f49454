"""Detection of integer columns that are codes, such as store numbers, rather than quantities.

It uses the target, so it runs separately on the rows and the residuals of each training set.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from engine.core.arrays import Floats, Integers
from engine.core.parallel import limit_blas_threads
from engine.data.design_matrix import FoldIds, TrainingRows
from engine.data.sampling import gather_rows, sample_indices
from engine.data.table import Column
from engine.estimators.fit_result import FitResult
from engine.features.variables import NumericVariable
from engine.preprocessing.column_exclusion import has_calendar_name, has_code_name
from engine.preprocessing.context import TrainingContext

_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS, _SAMPLE_ROWS_PER_VALUE = 5_000, 30_000, 50
_MIN_MEAN_POSITION = 0.1  # of a code's mean, as a fraction of its range
_MIN_LEVELS, _MIN_LEVELS_IF_NAMED = 8, 3
_MIN_ROWS_PER_LEVEL = 2
# A tree doesn't shrink levels, so it would overfit many small ones.
_MIN_ROWS_PER_UNSHRUNK_LEVEL, _MAX_UNSHRUNK_LEVELS = 20, 500
_MAX_MODE_FRACTION = 0.5
_MIN_YEAR, _MAX_YEAR = 1900, 2100
_MAX_RANGE_PER_LEVEL = 3  # up to this, the values are dense enough to be serial numbers
# The minimum gain of levels over a curve, in standard errors and as a fraction of the squared residuals.
_MIN_Z_SCORE, _MIN_EXPLAINED_FRACTION = 5.0, 0.002
# Neighbouring values of a quantity have similar effects, and those of a code don't.
_MAX_NEIGHBOUR_CORRELATION = 0.5
_LEVELS_PER_KNOT, _MAX_KNOTS = 4, 12
_MAX_TESTED_CLASSES = 4


@dataclass(frozen=True)
class _Candidate:
    """A column that may be a code, with its distinct values in the sample."""

    name: str
    values: Floats  # ascending
    level_indices: Integers  # of each row; `len(values)` if it is missing
    indicators: sparse.csc_array  # (levels + 1, rows)

    @property
    def is_identifier_like(self) -> bool:
        """Whether the column's name suggests a code, or its distinct values are nearly consecutive."""
        return has_code_name(self.name) or bool(np.ptp(self.values) < _MAX_RANGE_PER_LEVEL * len(self.values))


@dataclass(frozen=True)
class _LevelSums:
    """Sums over each level's rows in one training set, for the residuals r of the tested outputs."""

    values: Floats  # of the levels that have rows
    row_counts: Floats  # (levels, 1)
    weights: Floats  # Σw, (levels, 1)
    residuals: Floats  # Σwr, (levels, outputs)
    sums_of_squares: Floats  # Σw²r², which estimates the variance of Σwr whatever the variances of the rows

    def compute_excess_squares(self, fitted_effects: Floats | float = 0.0) -> Floats:
        """Return each output's between-level sum of squares about `fitted_effects`, in excess of noise.

        Its expected value when the levels have no further effect is subtracted.
        """
        deviations = self.residuals - self.weights * fitted_effects
        excess_squares: Floats = ((deviations * deviations - self.sums_of_squares) / self.weights).sum(axis=0)
        return excess_squares


def detect_codes(context: TrainingContext, pilot_fit: FitResult | None) -> dict[FoldIds, frozenset[str]]:
    """Return, by training set of `context`, the names of the integer features that are categorical codes.

    A feature is a code if one effect per value explains significantly more of the residuals than a smooth
    curve. The residuals are those of `pilot_fit`, which treats all features as numeric, or deviations from
    the target's mean if it is None.
    """
    numeric_variables = _list_eligible_variables(context)
    return (
        _find_code_variables(context, pilot_fit, numeric_variables)
        if numeric_variables
        else dict.fromkeys(context.training_sets, frozenset())
    )


@limit_blas_threads()
def _find_code_variables(
    context: TrainingContext, pilot_fit: FitResult | None, numeric_variables: Sequence[NumericVariable]
) -> dict[FoldIds, frozenset[str]]:
    """Return, by training set, the names of the `numeric_variables` that are categorical codes.

    Each is tested on the residuals of `pilot_fit` in a sample of the rows of `context`: its levels must fit
    better than a curve and, unless its name suggests a code, adjacent values must have uncorrelated effects.
    """
    codes_by_set = dict.fromkeys(context.training_sets, frozenset[str]())
    row_indices = sample_indices(
        context.row_summary.row_count, max(map(_choose_sample_size, numeric_variables)), context.spec.seed
    )
    sample = gather_rows(context.rows, context.row_summary.shard_sizes, row_indices)
    candidates = [
        new_candidate
        for variable in numeric_variables
        if (new_candidate := _build_code_candidate(variable.column, sample.table[variable.column].values))
    ]
    if not context.spec.model.supports_shrinkage:
        max_levels = min(len(row_indices) // _MIN_ROWS_PER_UNSHRUNK_LEVEL, _MAX_UNSHRUNK_LEVELS)
        candidates = [candidate for candidate in candidates if len(candidate.values) <= max_levels]
    if not candidates:
        return codes_by_set
    row_statistics = _compute_residual_statistics(context, pilot_fit, sample)
    for candidate in candidates:
        significance_by_set = {
            fold_ids: _is_better_than_curve(_sum_statistics_by_level(candidate, statistics))
            for fold_ids, statistics in row_statistics.items()
        }
        if not any(is_significant.any() for is_significant in significance_by_set.values()):
            continue
        if not has_code_name(candidate.name):
            # With the column set to a constant, the residuals include the effect of its coefficient.
            constant_column = Column("number", np.full(sample.table.row_count, np.median(candidate.values)))
            constant_sample = replace(
                sample, table=sample.table.with_columns({candidate.name: constant_column})
            )
            constant_statistics = _compute_residual_statistics(context, pilot_fit, constant_sample)
            for fold_ids, statistics in constant_statistics.items():
                significance_by_set[fold_ids] &= _has_uncorrelated_adjacent_effects(
                    _sum_statistics_by_level(candidate, statistics)
                )
        for fold_ids, is_significant in significance_by_set.items():
            codes_by_set[fold_ids] |= {candidate.name} if is_significant.any() else set()
    candidate_by_name = {candidate.name: candidate for candidate in candidates}
    return {
        fold_ids: frozenset(_drop_dependent_columns(candidate_by_name, names))
        for fold_ids, names in codes_by_set.items()
    }


def _list_eligible_variables(context: TrainingContext) -> list[NumericVariable]:
    """Return the numeric features of `context` that could be categorical codes.

    They have a non-negative integer range and no explicit type, and are used only as main effects. Unless its
    name suggests a code, a feature that resembles a year, a count or a calendar unit is excluded.
    """
    spec, statistics = context.spec, context.feature_statistics
    if not spec.detect_codes or not (spec.model.supports_shrinkage or spec.model.encoding.is_ordinal):
        return []
    return [
        variable
        for variable in statistics.numbers
        if variable.alone
        and not variable.part
        and variable.minimum.is_integer()
        and variable.maximum.is_integer()
        and 0 <= variable.minimum <= variable.maximum - (_get_min_levels(variable.column) - 1)
        and variable.column not in statistics.typed_columns
        and (
            has_code_name(variable.column)
            or not (_has_quantity_range(variable) or has_calendar_name(variable.column))
        )
    ]


def _has_quantity_range(variable: NumericVariable) -> bool:
    """Return whether `variable` has the range of a calendar year, or the long right tail of a count."""
    is_skewed = variable.fill - variable.minimum < _MIN_MEAN_POSITION * (variable.maximum - variable.minimum)
    return is_skewed or _MIN_YEAR <= variable.minimum <= variable.maximum <= _MAX_YEAR


def _choose_sample_size(variable: NumericVariable) -> int:
    """Return the number of rows to sample for testing whether `variable` is a categorical code.

    It is proportional to the variable's range within fixed limits, or the maximum if its name suggests a
    code.
    """
    sample_size = int(_SAMPLE_ROWS_PER_VALUE * min(variable.maximum - variable.minimum, _MAX_SAMPLE_ROWS))
    return (
        _MAX_SAMPLE_ROWS
        if has_code_name(variable.column)
        else min(max(sample_size, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
    )


def _get_min_levels(name: str) -> int:
    """Return how many distinct values the column `name` needs to qualify as a categorical code.

    The minimum is lower if `name` itself suggests a code.
    """
    return _MIN_LEVELS_IF_NAMED if has_code_name(name) else _MIN_LEVELS


def _build_code_candidate(name: str, column: Floats) -> _Candidate | None:
    """Index the distinct values of `column`, a sample of the feature `name`, for code detection.

    Return None if the values are not integers, are too few or too rarely repeated, or if one value dominates.
    """
    levels, row_counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if (
        not _get_min_levels(name) <= len(levels) <= row_counts.sum() / _MIN_ROWS_PER_LEVEL
        or (levels % 1).any()
    ):
        return None
    if row_counts.max() > _MAX_MODE_FRACTION * row_counts.sum() and not has_code_name(name):
        return None
    level_indices, row_count = levels.searchsorted(column), len(column)
    indicators = sparse.csc_array(
        (np.ones(row_count), level_indices, np.arange(row_count + 1)), (len(levels) + 1, row_count)
    )
    return _Candidate(name, levels, level_indices, indicators)


def _compute_residual_statistics(
    context: TrainingContext, pilot_fit: FitResult | None, sample: TrainingRows
) -> dict[FoldIds, Floats]:
    """Return, by training set, a matrix of the per-row statistics 1, w, wr and w²r² of `sample`.

    Its shape is (rows, 2 + 2 × outputs), with zeros in rows outside the training set. w is the row's weight,
    and r the centred, rescaled residual of `pilot_fit` on the response scale. A multiclass target has one
    output for each of its most frequent classes.
    """
    encoding = context.target_encoding
    target = encoding.to_fitted_scale(sample.target)[:, None]
    if encoding.is_per_class:
        target = (target == np.arange(len(encoding.classes))) * 1.0
    all_sets = [context.final_fit_fold_ids, *(split.train for split in context.splits)]
    expected_values = (
        pilot_fit.models.predict_expected_values(pilot_fit.encode_rows(encoding, sample))
        if pilot_fit
        else np.zeros((len(all_sets), *target.shape))
    )
    statistics_by_set: dict[FoldIds, Floats] = {}
    for fold_ids, set_expected in zip(all_sets, expected_values, strict=True):
        row_mask = np.isin(sample.fold_id, fold_ids)
        weights = row_mask * (1.0 if sample.weights is None else sample.weights)
        output_indices = np.argsort(-weights @ target, kind="stable")[:_MAX_TESTED_CLASSES]
        with np.errstate(all="ignore"):  # a held-out row's prediction may not be finite
            residuals = np.where(
                row_mask[:, None], (target - set_expected.reshape(target.shape))[:, output_indices], 0
            )
            weighted_residuals = weights[:, None] * (residuals - weights @ residuals / weights.sum())
            weighted_residuals /= np.abs(weighted_residuals).max() or 1  # fourth powers must not overflow
        statistics_by_set[fold_ids] = np.column_stack(
            [row_mask * 1.0, weights, weighted_residuals, weighted_residuals * weighted_residuals]
        )
    return statistics_by_set


def _sum_statistics_by_level(candidate: _Candidate, row_statistics: Floats) -> _LevelSums:
    """Sum `row_statistics` over the rows of each observed level of the integer column `candidate`.

    Its columns are 1, the weight w, then wr and w²r² for each output's residual r.
    """
    sums = (candidate.indicators @ row_statistics)[:-1]
    has_rows = sums[:, 0] > 0
    sums, squares_start = sums[has_rows], 1 + sums.shape[1] // 2
    return _LevelSums(
        candidate.values[has_rows],
        sums[:, :1],
        sums[:, 1:2],
        sums[:, 2:squares_start],
        sums[:, squares_start:],
    )


def _is_better_than_curve(sums: _LevelSums) -> np.typing.NDArray[np.bool_]:
    """Return, by output, whether one effect per level fits significantly better than a curve.

    `sums` has the residual sums by level. The curve is piecewise linear in the rank of the level.
    """
    noise_variances = sums.sums_of_squares / sums.weights
    min_excess = np.maximum(
        _MIN_Z_SCORE
        * np.sqrt(2 * (noise_variances * noise_variances * (1 - 1 / sums.row_counts)).sum(axis=0)),
        _MIN_EXPLAINED_FRACTION * (noise_variances * sums.row_counts).sum(axis=0),
    )
    is_significant: np.typing.NDArray[np.bool_] = (sums.compute_excess_squares() > min_excess) & (
        min_excess > 0
    )
    if not is_significant.any():  # most quantities return here, which skips the curve fit
        return is_significant
    level_count, root_weights = len(sums.values), np.sqrt(sums.weights)
    knot_count = min(max(level_count // _LEVELS_PER_KNOT, 1), _MAX_KNOTS)
    positions = np.linspace(0, knot_count - 1, level_count)
    basis = np.maximum(1 - np.abs(positions[:, None] - np.arange(knot_count)), 0)
    curve = basis @ np.linalg.lstsq(basis * root_weights, sums.residuals / root_weights)[0]
    return is_significant & (sums.compute_excess_squares(curve) > min_excess)


def _has_uncorrelated_adjacent_effects(sums: _LevelSums) -> np.typing.NDArray[np.bool_]:
    """Return, by output, whether the effects of adjacent levels in `sums` are at most weakly correlated."""
    scaled_means = sums.residuals / np.sqrt(sums.weights)
    covariance: Floats = (scaled_means[1:] * scaled_means[:-1]).sum(axis=0)
    return covariance < _MAX_NEIGHBOUR_CORRELATION * sums.compute_excess_squares()


def _drop_dependent_columns(candidates: Mapping[str, _Candidate], names: frozenset[str]) -> Iterator[str]:
    """Yield the detected codes `names`, except those that are a function of an identifier among them.

    `candidates` has each column by name. For example, a store number determines the store's area. Levels of
    the area would be redundant, whereas its numeric coefficient also applies to a new store.
    """
    serial_codes = [candidates[name] for name in names if candidates[name].is_identifier_like]
    for name in names:
        candidate = candidates[name]
        if candidate.is_identifier_like or not any(
            _has_functional_dependency(candidate, code) for code in serial_codes
        ):
            yield name


def _has_functional_dependency(candidate: _Candidate, code: _Candidate) -> bool:
    """Return whether all rows with the same level of `code` have the same level of `candidate`."""
    level_by_code = np.zeros(len(code.values) + 1, np.intp)
    level_by_code[code.level_indices] = candidate.level_indices
    return bool((level_by_code[code.level_indices] == candidate.level_indices).all())
