"""The pass over the training rows that computes the statistics of numeric and categorical variables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from engine.data.design_matrix import TrainingRows
from engine.data.levels import format_level
from engine.data.shards import Shards
from engine.features.variables import VariableKey, extract_date_part
from engine.preprocessing.column_accumulators import (
    LevelAccumulator,
    NumberAccumulator,
    accumulate_levels,
    accumulate_numbers,
    sum_weights,
)
from engine.preprocessing.column_binding import BoundSpec


@dataclass(frozen=True)
class ColumnStatistics:
    """The accumulators of all variables over consecutive shards. Addition must follow shard order."""

    shard_sizes: list[int]  # the row count of each shard
    row_count: int
    weight: int  # the total, in fixed point like `NumberAccumulator.weight`
    numbers: dict[VariableKey, NumberAccumulator]
    levels: dict[VariableKey, LevelAccumulator]

    def __add__(self, other: ColumnStatistics) -> ColumnStatistics:
        """Return the statistics merged with `other`, those of the following shards.

        This object's level accumulators are updated in place.
        """
        return ColumnStatistics(
            self.shard_sizes + other.shard_sizes,
            self.row_count + other.row_count,
            self.weight + other.weight,
            {
                key: accumulator.merge_accumulator(other.numbers[key])
                for key, accumulator in self.numbers.items()
            },
            {
                key: accumulator.merge_accumulator(other.levels[key])
                for key, accumulator in self.levels.items()
            },
        )


def list_variable_keys(
    names: Sequence[str], bound_spec: BoundSpec
) -> tuple[list[VariableKey], list[VariableKey]]:
    """Return the numeric and the categorical variables that the columns `names` expand to.

    A datetime expands to a numeric trend and a categorical hour, weekday and month. Text has neither.
    """
    categorical_names = set(bound_spec.spec.categorical)
    numbers: list[VariableKey] = []
    categories: list[VariableKey] = []
    for name in (name for name in names if name not in (bound_spec.spec.text or ())):
        column_info = bound_spec.schema.columns[name]
        if column_info.type == "number" and name not in categorical_names:
            numbers.append((name, None))
        elif column_info.type != "datetime":
            categories.append((name, None))
        elif column_info.value_format.clock_only:
            categories.append((name, "hour"))
        else:
            numbers.append((name, "trend"))
            categories += [(name, "hour"), (name, "weekday"), (name, "month")]
    return numbers, categories


def compute_column_statistics(
    rows: Shards[TrainingRows],
    bound_spec: BoundSpec,
    numbers: Sequence[VariableKey],
    categories: Sequence[VariableKey],
) -> ColumnStatistics:
    """Accumulate the statistics of the variables `numbers` and `categories` in one pass over `rows`.

    The raw input columns are included, except text, because the model stores each input's range or mode.
    """
    requested_keys, text_columns = {*numbers, *categories}, bound_spec.spec.text or ()
    input_keys: list[VariableKey] = [
        (name, None)
        for name in bound_spec.list_inputs([*(name for name, _ in requested_keys), *text_columns])
        if name not in text_columns
    ]
    numbers, categories = list(numbers), list(categories)
    for key in input_keys:
        if key not in requested_keys:
            is_numeric = bound_spec.schema.columns[key[0]].type in ("number", "datetime")
            (numbers if is_numeric else categories).append(key)
    shard_statistics = rows.map_shards(partial(_compute_shard_statistics, numbers, categories))
    statistics = sum(shard_statistics, next(shard_statistics))
    for (name, _), accumulator in statistics.levels.items():
        for text in bound_spec.schema.columns[name].code_texts:
            if (level := format_level(float(text))) in accumulator.row_counts:
                accumulator.row_counts[text] = accumulator.row_counts.pop(level)
                accumulator.weights[text] = accumulator.weights.pop(level)
    return statistics


def _compute_shard_statistics(
    numbers: Sequence[VariableKey], categories: Sequence[VariableKey], rows: TrainingRows
) -> ColumnStatistics:
    """Return the statistics of the variables `numbers` and `categories` over one shard's `rows`.

    A variable is a (column name, date part) key. Numbers get a range and a sum, and categories level counts.
    """
    columns, weights, row_count = rows.table.columns, rows.weights, rows.table.row_count
    numeric_arrays = [extract_date_part(columns[name], date_part).values for name, date_part in numbers]
    return ColumnStatistics(
        [row_count],
        row_count,
        sum_weights(row_count, weights),
        dict(zip(numbers, accumulate_numbers(numeric_arrays, weights), strict=True)),
        {key: accumulate_levels(extract_date_part(columns[key[0]], key[1]), weights) for key in categories},
    )
