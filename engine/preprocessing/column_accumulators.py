"""Mergeable per-shard column statistics. Numeric sums use fixed point, so that sharding can't change them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import types

from engine.core.arrays import Floats, Integers
from engine.core.jit import cached_njit, get_floats_address, prefetch, view_floats
from engine.data.levels import MISSING_KEY, format_level
from engine.data.table import Column

_MAGNITUDE_MASK, _INFINITY_BITS = 2**63 - 1, 0x7FF0000000000000
# Adding this to a float below 2⁵¹ rounds it to an integer, stored in the low mantissa bits of the sum.
_ROUNDING_BIAS = 1.5 * 2.0**52
_ROUNDING_BIAS_BITS = 0x4338000000000000
_PREFETCH_BLOCK_ROWS = 64
_SUM_SHIFT = 1_200  # fixed-point sums are integers in units of 2⁻¹²⁰⁰

# Ignoring NaN: count, minimum, maximum, is_integer_sequence, and the sum as (high, low, bits, exponent).
ScanResult = tuple[int, float, float, bool, int, int, int, int]


@dataclass(slots=True)
class NumberAccumulator:
    """The count, range and fixed-point weighted sum of a numeric column's non-missing values."""

    count: int
    minimum: float
    maximum: float
    total: int  # Σ weight × value
    weight: int  # Σ weight
    is_integer_sequence: bool  # whether the values are strictly increasing integers

    def merge_accumulator(self, next_accumulator: NumberAccumulator) -> NumberAccumulator:
        """Return the statistics merged with `next_accumulator`, whose rows must follow this one's."""
        return NumberAccumulator(
            self.count + next_accumulator.count,
            min(self.minimum, next_accumulator.minimum),
            max(self.maximum, next_accumulator.maximum),
            self.total + next_accumulator.total,
            self.weight + next_accumulator.weight,
            self.is_integer_sequence
            and next_accumulator.is_integer_sequence
            and self.maximum < next_accumulator.minimum,
        )

    @property
    def mean(self) -> float:
        """The weighted mean, clipped to the observed range; 0 if there are no values."""
        return min(max(self.total / self.weight, self.minimum), self.maximum) if self.weight else 0.0


@dataclass
class LevelAccumulator:
    """The row count and total weight of each level of a column."""

    row_counts: Counter[str]
    weights: Counter[str]
    words: tuple[str, ...]  # for a boolean, the labels of false and true

    def merge_accumulator(self, next_accumulator: LevelAccumulator) -> LevelAccumulator:
        """Add the counts of `next_accumulator` and return `self`.

        The update is in place, because a copy per shard would take quadratic time.
        """
        self.row_counts.update(next_accumulator.row_counts)
        self.weights.update(next_accumulator.weights)
        return self


def accumulate_numbers(columns: Sequence[Floats], weights: Floats | None) -> list[NumberAccumulator]:
    """Return the count, range and sum, weighted by `weights`, of each of `columns`.

    All columns are scanned in one compiled call, to avoid contention for the GIL.
    """
    if not columns:
        return []
    arrays, row_count = [np.ascontiguousarray(values) for values in columns], len(columns[0])
    scan_results = _scan_columns(
        np.array([get_floats_address(values, row_count) for values in arrays]), row_count
    )
    return [
        _build_accumulator(values, scan_result, weights)
        for values, scan_result in zip(arrays, scan_results, strict=True)
    ]


def _build_accumulator(values: Floats, scan_result: ScanResult, weights: Floats | None) -> NumberAccumulator:
    """Return the accumulator of `values` from `scan_result`: their count, range and unweighted sum.

    If `weights` is not None, the sum and the total weight are recomputed with those row weights.
    """
    value_count, minimum, maximum, is_integer_sequence = scan_result[:4]
    weighted_sum = _assemble_sum(scan_result)
    total_weight = value_count << _SUM_SHIFT
    if weights is not None:
        with np.errstate(all="ignore"):
            weighted_sum, total_weight = (
                _sum_fixed_point(values * weights),
                _sum_fixed_point(weights + values * 0),
            )
    return NumberAccumulator(value_count, minimum, maximum, weighted_sum, total_weight, is_integer_sequence)


def sum_weights(row_count: int, weights: Floats | None) -> int:
    """Return the sum of `weights`, or `row_count` if it is None, in units of 2^-`_SUM_SHIFT`."""
    return row_count << _SUM_SHIFT if weights is None else _sum_fixed_point(weights)


def accumulate_levels(column: Column, weights: Floats | None) -> LevelAccumulator:
    """Count the rows and weight of each level of `column`, with missing values as `MISSING_KEY`."""
    if column.is_coded:
        bin_indices = column.values + 1
        row_counts = np.bincount(bin_indices)
        used_bin_indices = np.flatnonzero(row_counts)
        names = [
            format_level(column.levels[bin_index - 1]) if bin_index else MISSING_KEY
            for bin_index in used_bin_indices.tolist()
        ]
    else:
        numbers = np.unique(column.values)
        bin_indices, used_bin_indices = numbers.searchsorted(column.values), np.arange(len(numbers))
        row_counts = np.bincount(bin_indices)
        names = [MISSING_KEY if math.isnan(number) else format_level(number) for number in numbers.tolist()]
    weight_sums = row_counts if weights is None else np.bincount(bin_indices, weights)
    accumulator = LevelAccumulator(Counter(), Counter(), tuple(map(format_level, column.levels[:2])))
    for name, row_count, weight in zip(
        names, row_counts[used_bin_indices].tolist(), weight_sums[used_bin_indices].tolist(), strict=True
    ):
        accumulator.row_counts[name] += row_count
        accumulator.weights[name] += weight
    return accumulator


def _sum_fixed_point(values: Floats) -> int:
    """Return the sum of the non-NaN `values`, in units of 2^-`_SUM_SHIFT`."""
    return _assemble_sum(_scan_column(np.ascontiguousarray(values), 0))


def _assemble_sum(scan_result: ScanResult) -> int:
    """Combine the high and low partial sums in `scan_result` into one fixed-point integer."""
    high_sum, low_sum, bit_count, exponent = scan_result[4:]
    return ((high_sum << bit_count) + low_sum) << (_SUM_SHIFT + exponent - 2 * bit_count)


@cached_njit
def _scan_columns(addresses: Integers, row_count: int) -> list[ScanResult]:
    """Return the count, range, integer-sequence flag and fixed-point sum of each column.

    Each of `addresses` points to a float64 array of `row_count` values. NaN is ignored.
    """
    return [
        _scan_column(view_floats(addresses[index], row_count), addresses[min(index + 1, len(addresses) - 1)])
        for index in range(len(addresses))
    ]


@cached_njit((types.Array(types.float64, 1, "C", readonly=True), types.intp))
def _scan_column(values: Floats, next_address: int) -> ScanResult:
    """Return the count, range, integer-sequence flag and fixed-point sum of the non-NaN `values`.

    See `ScanResult` for the layout. It operates on the floats' bit patterns, because the compiler vectorises
    only exact reductions. The column at `next_address`, or none if that is 0, is prefetched meanwhile.
    """
    raw_bits = values.view(np.int64)
    value_count, min_key, max_key = 0, _MAGNITUDE_MASK, -_MAGNITUDE_MASK
    for row_index in range(len(raw_bits)):
        is_present = (raw_bits[row_index] & _MAGNITUDE_MASK) <= _INFINITY_BITS
        key = raw_bits[row_index] ^ (
            (raw_bits[row_index] >> 63) & _MAGNITUDE_MASK
        )  # has the same order as the floats
        value_count += is_present
        min_key = min(min_key, key if is_present else _MAGNITUDE_MASK)
        max_key = max(max_key, key if is_present else -_MAGNITUDE_MASK)
    if not value_count:
        return 0, math.inf, -math.inf, len(values) == 0, 0, 0, 0, 0
    minimum = np.int64(min_key ^ ((min_key >> 63) & _MAGNITUDE_MASK)).view(np.float64)
    maximum = np.int64(max_key ^ ((max_key >> 63) & _MAGNITUDE_MASK)).view(np.float64)

    # Split each scaled value into high and low integers of `bit_count` bits, and sum each exactly.
    bit_count = min(50, 62 - math.frexp(float(len(raw_bits)))[1])
    exponent = min(max(math.frexp(max(-minimum, maximum))[1], -900), 1024)
    scale, low_scale = math.ldexp(1.0, bit_count - exponent), math.ldexp(1.0, bit_count)
    high_sum, low_sum = np.int64(0), np.int64(0)
    for first_row in range(0, len(values), _PREFETCH_BLOCK_ROWS):
        block = values[first_row : first_row + _PREFETCH_BLOCK_ROWS]
        # These values are already cached, so the memory bus is free to load the next column.
        for row_offset in range(0, len(block) if next_address else 0, 8):
            prefetch(next_address + 8 * (first_row + row_offset))
        for row_index in range(len(block)):
            scaled_value = block[row_index] * scale if block[row_index] == block[row_index] else 0.0
            rounded_value = scaled_value + _ROUNDING_BIAS
            rounded_remainder = (scaled_value - (rounded_value - _ROUNDING_BIAS)) * low_scale + _ROUNDING_BIAS
            high_sum += np.float64(rounded_value).view(np.int64) - _ROUNDING_BIAS_BITS
            low_sum += np.float64(rounded_remainder).view(np.int64) - _ROUNDING_BIAS_BITS

    prefix_length = 0
    while (
        prefix_length < len(values)
        and values[prefix_length] == np.floor(values[prefix_length])
        and (not prefix_length or values[prefix_length] > values[prefix_length - 1])
    ):
        prefix_length += 1
    return (
        value_count,
        minimum + 0.0,
        maximum + 0.0,
        prefix_length == len(values),
        int(high_sum),
        int(low_sum),
        bit_count,
        exponent,
    )
