"""The values of the `auto` options of boosting, which depend on the number of training rows."""

import math

from engine.spec.boosting import MAX_DEPTH, BoostingSpec

_MIN_DEPTH, _MIN_ROWS_PER_LEAF = 6, 40
_MIN_START_WEIGHT, _MIN_START_WEIGHT_ROWS = 0.4, 1_000
_BASE_RATE, _BASE_RATE_ROWS, _RATE_RAMP_ROUNDS, _MAX_RATE = 0.03, 2_000, 100, 0.3
_SMALL_TABLE_ROW_FRACTION, _MAX_ROW_FRACTION = 0.6, 0.8
_MIN_ROWS_FOR_MAX_FRACTION, _MAX_ROWS_FOR_MAX_FRACTION = 4_000, 15_000


def choose_depth(model: BoostingSpec, row_count: int) -> int:
    """Return the tree depth `model.depth`. `auto` grows with log2(`row_count`), from 6 to `MAX_DEPTH`."""
    if model.depth != "auto":
        return model.depth
    return min(max((row_count // _MIN_ROWS_PER_LEAF).bit_length() - 1, _MIN_DEPTH), MAX_DEPTH)


def choose_start_weights(model: BoostingSpec, row_count: int, has_shuffled_dates: bool) -> list[float]:
    """Return the additive model's weight in the initial score, for each tree sequence of `model`.

    A weight of 0 means a constant initial score. The training residuals exclude the noise that the additive
    model overfitted, so trees can't correct it at a weight of 1. `start_weight: auto` therefore adds a
    sequence with weight 0, and held-out rows determine the blend of the two. That needs `rounds: auto`, and
    with `has_shuffled_dates` it would reward day-specific noise. In those cases there is one sequence, whose
    weight rises to 1 over a tenfold increase of `row_count`.
    """
    if model.start == "constant":
        return [0.0]
    if model.start_weight != "auto":
        return [model.start_weight]
    if model.rounds == "auto" and not has_shuffled_dates:
        return [1.0, 0.0]
    decades = min(max(math.log10(row_count / _MIN_START_WEIGHT_ROWS), 0), 1)
    return [round(_MIN_START_WEIGHT + (1 - _MIN_START_WEIGHT) * decades, 2)]


def choose_learning_rate(model: BoostingSpec, row_count: int, round_index: int) -> float:
    """Return the `learning_rate` of `model` for `row_count` rows.

    `auto` increases with `round_index`, since bias dominates in a long fit.
    """
    if model.learning_rate != "auto":
        return model.learning_rate
    initial_rate = _BASE_RATE * max(row_count / _BASE_RATE_ROWS, 1) ** 0.35
    return float(min(initial_rate * (1 + round_index / _RATE_RAMP_ROUNDS), _MAX_RATE))


def choose_row_fraction(model: BoostingSpec, row_count: int) -> float:
    """Return the fraction of the `row_count` rows that each tree samples: `model.row_fraction`.

    `auto` is lower for a small table, as regularisation, and for a large one, whose splits are stable.
    """
    if model.row_fraction != "auto":
        return model.row_fraction
    if row_count < _MIN_ROWS_FOR_MAX_FRACTION:
        return _SMALL_TABLE_ROW_FRACTION
    return _MAX_ROW_FRACTION * math.sqrt(min(_MAX_ROWS_FOR_MAX_FRACTION / row_count, 1))
