"""Detection, without the target, of date parts that span too few cycles for an unpenalised fit."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from engine.core.arrays import Floats
from engine.data.design_matrix import FoldIds, TrainingRows
from engine.features.variables import DatePart, VariableKey
from engine.formulas.operations import SECONDS_PER_DAY, SECONDS_PER_YEAR
from engine.preprocessing.context import TrainingContext
from engine.spec.splits import TimeOrdered

# The days in each part's cycle and in one of its levels. A trend is confounded with the longest cycle.
_CYCLE_DAYS: Mapping[DatePart, tuple[float, float]] = {
    "hour": (1, 1 / 24),
    "weekday": (7, 1),
    "month": (365, 31),
    "trend": (365, 31),
}
_ROUNDING_DAYS = 1e-5


def has_complete_cycles(date_part: DatePart, span_years: float, cycle_count: int) -> bool:
    """Return whether `span_years` is long enough for `cycle_count` cycles of `date_part`."""
    cycle_days, level_days = _CYCLE_DAYS[date_part]
    return (
        span_years * SECONDS_PER_YEAR / SECONDS_PER_DAY + _ROUNDING_DAYS
        >= cycle_count * cycle_days - level_days
    )


def find_short_date_parts(context: TrainingContext) -> dict[FoldIds, frozenset[VariableKey]]:
    """Return, by training set, the date parts (such as month) whose column spans too few of their cycles.

    The minimum is two cycles for a model with coefficients, which shrinks these parts. It is one cycle under
    ordinal coding, which omits them: a tree's splits on the date itself make the same partitions, and also
    apply to later dates.
    """
    statistics, spec = context.feature_statistics, context.spec
    trends = [number for number in statistics.numbers if number.part == "trend" and number.alone]
    is_ordinal = spec.model.encoding.is_ordinal
    if not (trends and spec.shrink_dates and (is_ordinal or spec.model.supports_shrinkage)):
        return dict.fromkeys(context.training_sets, frozenset())
    names = [trend.column for trend in trends]
    variables = [*statistics.categories, *(() if is_ordinal else trends)]
    # Only time-ordered training sets span much less than all the rows do.
    spans_by_set = (
        _compute_date_spans(context, names)
        if isinstance(spec.validation, TimeOrdered)
        else {
            fold_ids: [trend.maximum - trend.minimum for trend in trends]
            for fold_ids in context.training_sets
        }
    )
    return {
        fold_ids: frozenset(
            (name, variable.part)
            for name, span in zip(names, spans, strict=True)
            for variable in variables
            if variable.column == name
            and variable.part
            and not has_complete_cycles(variable.part, span, 1 if is_ordinal else 2)
        )
        for fold_ids, spans in spans_by_set.items()
    }


def _compute_date_spans(context: TrainingContext, names: Sequence[str]) -> dict[FoldIds, list[float]]:
    """Return, by training set, the span in years of each date column in `names`."""
    training_sets = context.training_sets
    bounds = np.max(
        list(context.rows.map_shards(partial(_compute_shard_date_bounds, training_sets, names))), axis=0
    )
    return dict(zip(training_sets, (bounds.sum(axis=2) / SECONDS_PER_YEAR).tolist(), strict=True))


def _compute_shard_date_bounds(
    training_sets: Sequence[FoldIds], names: Sequence[str], rows: TrainingRows
) -> Floats:
    """Return (−minimum, maximum) of each date column in `names` over one shard's `rows`.

    The result has shape (sets, names, 2), for the fold id tuples `training_sets`. It is −∞ without values.
    """
    dates = np.array([(-rows.table[name].values, rows.table[name].values) for name in names])
    return np.array(
        [
            np.fmax.reduce(dates, axis=2, where=np.isin(rows.fold_id, fold_ids), initial=-np.inf)
            for fold_ids in training_sets
        ]
    )
