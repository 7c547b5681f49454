"""The histograms of a model's inputs and prediction, and the counting of rows into their bins.

A histogram's counts are one per bin, then the missing values, then the unseen values, which are also in a
bin. A count vector is the row count, then the counts of each of `Reference.histograms`. Count vectors add.
"""

import math
import zlib
from collections.abc import Iterator
from functools import cached_property
from operator import sub
from typing import Literal

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.core.base_schema import Document
from engine.data.levels import format_level
from engine.data.table import MISSING_CODE, Column, Table, factorize_values
from engine.features.encoder import Encoder
from engine.features.text import list_texts
from engine.features.variables import CategoricalVariable

TimeIndexKind = Literal["date", "counter"]

MISSING_INDEX, UNSEEN_INDEX = -2, -1
# The levels without a dedicated bin are hashed into this many bins.
HASHED_BIN_COUNT = 11
# For more values, a comparison with each of the few edges is faster than a sort.
_MAX_SORTED_VALUES = 8_192


class Histogram(Document):
    """The bins of one input or of the prediction, and the counts of a sample of the training rows."""

    name: str
    edges: list[float] = []
    """For numbers and the lengths of free text: the inclusive upper bound of each bin but the last."""
    level_hashes: list[int] | None = None
    """For categories: the hash of each level that has a dedicated bin. Otherwise None."""
    time_index: TimeIndexKind | None = None
    """Set if later rows are expected in the last bin. A counter's starts at the training maximum."""
    counts: list[int] = []
    """Empty if the model has no training sample."""

    @cached_property
    def width(self) -> int:
        """The length of this histogram's counts: its bins, plus the missing and unseen counts."""
        if self.level_hashes is None:
            return len(self.edges) + 3
        return len(self.level_hashes) + HASHED_BIN_COUNT + 2

    def count_column(self, column: Column, encoder: Encoder) -> list[int]:
        """Return the row count of each bin for the input `column`, then the missing and unseen counts.

        A value is unseen if `encoder` has no level or vocabulary word for it.
        """
        if self.level_hashes is None:
            counts = self.count_numbers(to_input_values(column))
            if column.type == "category":
                counts[UNSEEN_INDEX] = count_unseen_texts(column, encoder, self.name)
            return counts
        counts, dedicated_bin_count = [0] * self.width, len(self.level_hashes)
        for level_hash, row_count, is_unseen in iter_level_counts(column, find_category(encoder, self.name)):
            hashed_bin_index = dedicated_bin_count + level_hash % HASHED_BIN_COUNT
            counts[self._bin_index_by_hash.get(level_hash, hashed_bin_index)] += row_count
            counts[UNSEEN_INDEX] += row_count * is_unseen
        counts[MISSING_INDEX] = len(column.values) - sum(counts[:MISSING_INDEX])
        return counts

    def count_numbers(self, values: Floats) -> list[int]:
        """Return the count of `values` in each bin, then the NaN count, then 0 as the unseen count."""
        if len(values) <= _MAX_SORTED_VALUES:
            return count_sorted_numbers(np.sort(values), self.edges)
        packed_masks = np.packbits(values <= np.array([*self.edges, math.inf])[:, None], axis=1)
        cumulative_counts = np.bitwise_count(packed_masks).sum(axis=1).tolist()
        return _convert_to_bin_counts(cumulative_counts, len(values))

    def count_predictions(self, expected_values: Floats) -> list[int]:
        """Return the count of the predictions `expected_values` in each bin, then the NaN count, then 0.

        Class probabilities, shape (rows, classes), are binned by the most probable class's index.
        """
        return self.count_numbers(to_prediction_values(expected_values))

    @cached_property
    def _bin_index_by_hash(self) -> dict[int, int]:
        """The bin index of each of `level_hashes`."""
        return {level_hash: index for index, level_hash in enumerate(self.level_hashes or ())}


class Reference(Document):
    """The histograms with which a model's traffic is compared."""

    inputs: list[Histogram]
    prediction: Histogram
    held_out_prediction_counts: list[int] = []
    """The counts of held-out predictions in the bins of `prediction`. Empty without validation."""

    @property
    def histograms(self) -> list[Histogram]:
        """The inputs' histograms, then the prediction's."""
        return [*self.inputs, self.prediction]

    def create_count_vector(self) -> Integers:
        """Return an all-zero count vector: one entry for the row count, then each histogram's counts."""
        return np.zeros(1 + sum(histogram.width for histogram in self.histograms), np.int64)

    def count_rows(self, encoder: Encoder, table: Table, expected_values: Floats) -> Integers:
        """Return the row count, then each histogram's counts, for `table` and its `expected_values`.

        `encoder` determines which values are unseen.
        """
        counts = [table.row_count]
        for histogram in self.inputs:
            counts += histogram.count_column(table[histogram.name], encoder)
        return np.array(counts + self.prediction.count_predictions(expected_values), np.int64)

    def split_count_vector(self, count_vector: Integers) -> list[Integers]:
        """Split `count_vector` into one array of counts per histogram, omitting its leading row count."""
        histogram_starts = np.cumsum([histogram.width for histogram in self.inputs], dtype=np.intp)
        return np.split(count_vector[1:], histogram_starts)


def count_sorted_numbers(sorted_values: Floats, edges: list[float]) -> list[int]:
    """Return the count of `sorted_values` in each bin, then the NaN count, then 0 as the unseen count.

    `edges` are the inclusive upper bounds of all bins but the last. NaN must sort last.
    """
    cumulative_counts = sorted_values.searchsorted([*edges, math.inf], "right").tolist()
    return _convert_to_bin_counts(cumulative_counts, len(sorted_values))


def _convert_to_bin_counts(cumulative_counts: list[int], value_count: int) -> list[int]:
    """Return the differences of the bins' `cumulative_counts`, then the NaN count, then 0 unseen values.

    `value_count` is the number of values, including NaN.
    """
    return [*map(sub, [*cumulative_counts, value_count], [0, *cumulative_counts], strict=True), 0]


def to_input_values(column: Column) -> Floats:
    """Return one number per row of `column`: its value or, for free text, its length. NaN is missing."""
    if column.type != "category":
        return column.to_floats()
    # Unlike a word count, the length in characters needs no tokenizing.
    return np.array([len(text) or math.nan for text in list_texts(column)], np.float64)


def count_unseen_texts(column: Column, encoder: Encoder, name: str) -> int:
    """Count the texts in `column` that have no word in `encoder`'s vocabulary for the input `name`."""
    variable = next(variable for variable in encoder.texts if variable.column == name)
    return sum(not variable.has_known_word(text) for text in list_texts(column) if text)


def to_prediction_values(expected_values: Floats) -> Floats:
    """Return one number per row of the predictions `expected_values`, for binning.

    Shape (rows,) is returned unchanged. For shape (rows, classes), it is the most probable class's index.
    """
    return expected_values if expected_values.ndim == 1 else expected_values.argmax(axis=1).astype(np.float64)


def find_category(encoder: Encoder, name: str) -> CategoricalVariable | None:
    """Return the categorical variable of the input `name`, or None if `encoder` has none."""
    index = encoder.category_index_by_column.get(name)
    return None if index is None else encoder.categories[index]


def iter_level_counts(
    column: Column, category: CategoricalVariable | None
) -> Iterator[tuple[int, int, bool]]:
    """Yield (level hash, row count, is unseen) for each distinct non-missing value in `column`.

    Values that `category` maps to the same unpooled level have equal hashes. If `category` is None, no value
    is unseen.
    """
    if column.is_coded:
        counts_by_code = np.bincount(column.values - MISSING_CODE)[1:]
        used_codes = np.flatnonzero(counts_by_code)
        row_counts, distinct_column = (
            counts_by_code[used_codes],
            Column(column.type, used_codes, column.levels),
        )
        values = [column.levels[code] for code in used_codes.tolist()]
    else:
        values, value_indices = factorize_values(column.values[~column.is_missing()])
        row_counts, distinct_column = np.bincount(value_indices), Column(column.type, np.array(values))
    if category is None:
        for value, row_count in zip(values, row_counts.tolist(), strict=True):
            yield hash_level(format_level(value)), row_count, False
        return
    level_indices = category.compute_level_indices(distinct_column).tolist()
    for value, row_count, level_index in zip(values, row_counts.tolist(), level_indices, strict=True):
        is_unseen = level_index == len(category.levels)
        # Pooling depends on the training counts, so a pooled bin would be larger in new rows.
        uses_value_as_name = is_unseen or category.levels[level_index] == category.pooled_level
        name = format_level(value) if uses_value_as_name else category.levels[level_index]
        yield hash_level(name), row_count, is_unseen


def hash_level(name: str) -> int:
    """Return a 32-bit hash of the level `name` that is equal in every process."""
    return zlib.crc32(name.encode(errors="surrogatepass"))
