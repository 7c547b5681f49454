"""Construction of a model's reference histograms from a sample of its training rows."""

import math
import sys
from collections import Counter
from itertools import compress
from operator import add, sub

import numpy as np

from engine.core.arrays import Floats
from engine.data.table import Column, Table
from engine.features.encoder import Encoder
from engine.features.inputs import Input
from engine.features.variables import CategoricalVariable
from engine.monitoring.histograms import (
    UNSEEN_INDEX,
    Histogram,
    Reference,
    TimeIndexKind,
    count_sorted_numbers,
    count_unseen_texts,
    find_category,
    hash_level,
    iter_level_counts,
    to_input_values,
    to_prediction_values,
)
from engine.prediction.predictor import Predictor

_DECILE_NUMBERS = np.arange(1, 10)
# A number with this fraction of the rows has a dedicated bin, to detect a shift in either direction.
_MIN_POINT_MASS = 0.05
# A level has a dedicated bin from this row count. Selecting rarer levels would inflate their proportions.
_MIN_LEVEL_ROW_COUNT = 30
_MAX_DEDICATED_BIN_COUNT = 20
_CALENDAR_YEAR_RANGE = (1900, 2100)
_MAX_COUNTER_STEP_FRACTION = 0.02


def build_reference(
    predictor: Predictor,
    sample: Table,
    training_row_count: int,
    held_out_expected: Floats | None = None,
    time_column: str | None = None,
) -> Reference:
    """Build the histograms of `predictor`'s inputs and predictions for `sample`.

    `sample` is a uniform sample, in row order, of `training_row_count` rows. `held_out_expected` are held-out
    predictions on the fitted scale, and `time_column` is the column that validation ordered the rows by.
    """
    encoder, expected_values = predictor.encoder, predictor.predict(sample).expected
    inputs = [
        _build_level_histogram(model_input.name, sample[model_input.name], encoder, training_row_count)
        if _is_categorical_input(model_input, encoder)
        else _build_number_histogram(
            model_input, sample[model_input.name], encoder, model_input.name == time_column
        )
        for model_input in predictor.inputs
    ]
    sorted_predictions = np.sort(to_prediction_values(expected_values))
    prediction = Histogram(
        name="prediction", edges=_compute_decile_edges(sorted_predictions[np.isfinite(sorted_predictions)])
    )
    return Reference(
        inputs=inputs,
        prediction=prediction.model_copy(update={"counts": prediction.count_predictions(expected_values)}),
        held_out_prediction_counts=(
            [] if held_out_expected is None else prediction.count_predictions(held_out_expected)
        ),
    )


def build_empty_reference(encoder: Encoder) -> Reference:
    """Build histograms without counts for `encoder`'s inputs. They measure only missing and unseen rates."""
    inputs = [
        Histogram(
            name=model_input.name, level_hashes=[] if _is_categorical_input(model_input, encoder) else None
        )
        for model_input in encoder.inputs
    ]
    return Reference(inputs=inputs, prediction=Histogram(name="prediction"))


def _is_categorical_input(model_input: Input, encoder: Encoder) -> bool:
    """Return whether `model_input` is a non-text category, or a number that `encoder` reads as one."""
    if any(variable.column == model_input.name for variable in encoder.texts):
        return False
    return model_input.type == "category" or (
        model_input.type == "number" and model_input.name in encoder.category_index_by_column
    )


def _build_level_histogram(name: str, column: Column, encoder: Encoder, training_row_count: int) -> Histogram:
    """Build the histogram of the categorical input `name` from its sample `column`.

    Its unseen count is the Good–Turing estimate: the rows whose level occurs once in the training rows. That
    is an upper bound if `column` has fewer than `training_row_count` rows.
    """
    category, counts_by_hash = find_category(encoder, name), Counter[int]()
    for level_hash, row_count, _ in iter_level_counts(column, category):
        counts_by_hash[level_hash] += row_count
    level_hashes = [
        level_hash
        for level_hash, row_count in counts_by_hash.most_common(_MAX_DEDICATED_BIN_COUNT)
        if row_count >= _MIN_LEVEL_ROW_COUNT
    ]
    histogram = Histogram(name=name, level_hashes=level_hashes)
    counts = histogram.count_column(column, encoder)
    if category:
        rare_hashes = _hash_rare_levels(category, training_row_count)
        counts[UNSEEN_INDEX] = sum(counts_by_hash[level_hash] == 1 for level_hash in rare_hashes)
    return histogram.model_copy(update={"counts": counts})


def _hash_rare_levels(category: CategoricalVariable, training_row_count: int) -> set[int]:
    """Return the hashes of the levels of `category` that may occur once in `training_row_count` rows."""
    level_proportions = zip(category.levels, category.shares, strict=True)
    rare_levels = [level for level, proportion in level_proportions if proportion * training_row_count < 1.5]
    return set(map(hash_level, [*category.pooled, *rare_levels]))


def _build_number_histogram(
    model_input: Input, column: Column, encoder: Encoder, is_time_column: bool
) -> Histogram:
    """Build the histogram of the number, boolean, date or text `model_input` from its sample `column`.

    Text is binned by length, and `encoder` determines its unseen count. A number has a last bin from its
    maximum if `is_time_column`, or if it is a counter or a year.
    """
    values, is_text = to_input_values(column), model_input.type == "category"
    sorted_values = np.sort(values)
    present_values = sorted_values[: sorted_values.searchsorted(math.inf)]
    time_index: TimeIndexKind | None = None
    if model_input.type == "boolean":
        edges = [0.5]
    elif not len(present_values):
        edges = []
    elif model_input.type == "datetime" and not model_input.spelling.clock_only:
        # Any short period differs from the training rows in its trend and its cycles, so a date's bins
        # only separate the dates before the training range.
        earliest_date = present_values[0] if model_input.minimum is None else model_input.minimum
        edges, time_index = [float(earliest_date) - 1], "date"
    else:
        edges, minimum, maximum = (
            _compute_decile_edges(present_values),
            float(present_values[0]),
            float(present_values[-1]),
        )
        if not is_text and (is_time_column or _is_counter_or_year(values, minimum, maximum)):
            last_edge = math.nextafter(maximum, minimum)
            edges, time_index = [*(edge for edge in edges if edge < last_edge), last_edge], "counter"
    counts = count_sorted_numbers(sorted_values, edges)
    if is_text:
        counts[UNSEEN_INDEX] = count_unseen_texts(column, encoder, model_input.name)
    return Histogram(name=model_input.name, edges=edges, time_index=time_index, counts=counts)


def _is_counter_or_year(values: Floats, minimum: float, maximum: float) -> bool:
    """Return whether `values` are calendar years, or non-decreasing integers with small increments.

    `minimum` and `maximum` are their minimum and maximum.
    """
    if not (minimum.is_integer() and maximum.is_integer() and -(2**53) < minimum < maximum < 2**53):
        return False
    steps = np.diff(values[~np.isnan(values)])
    is_year_range = _CALENDAR_YEAR_RANGE[0] <= minimum and maximum <= _CALENDAR_YEAR_RANGE[1]
    max_step = max(1, _MAX_COUNTER_STEP_FRACTION * (maximum - minimum))
    return bool((is_year_range or 0 <= steps.min() <= steps.max() <= max_step) and not np.any(steps % 1))


def _compute_decile_edges(sorted_values: Floats) -> list[float]:
    """Return ascending histogram edges just above each decile of the finite `sorted_values`.

    A decile that at least `_MIN_POINT_MASS` of the values equal also has an edge just below it. The margin
    prevents a change of bin after rounding, for example to float32. The deciles are Python floats, because
    NumPy's call overhead would dominate for a wide table.
    """
    value_count, max_float = len(sorted_values), sys.float_info.max
    if not value_count:
        return []
    deciles = sorted_values[_DECILE_NUMBERS * value_count // 10].tolist()
    half_range = deciles[-1] / 2 - deciles[0] / 2 or max(abs(deciles[0]), 1.0)
    margins = [min(1e-6 * abs(decile), 1e-3 * half_range) + 1e-9 * half_range for decile in deciles]
    lower_edges, upper_edges = (
        list(map(operation, deciles, margins, strict=True)) for operation in (sub, add)
    )
    tie_counts = sorted_values.searchsorted(upper_edges, "right") - sorted_values.searchsorted(lower_edges)
    is_point_mass = tie_counts >= max(_MIN_POINT_MASS * value_count, 2)
    edges = {*upper_edges, *compress(lower_edges, is_point_mass.tolist())}
    return sorted(edge for edge in edges if -max_float <= edge <= max_float)
