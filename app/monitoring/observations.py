"""Conversion of predicted rows to count vectors, at once for many rows and in batches for small requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from app.models.loaded_model import LoadedModel
from engine.core.arrays import Floats, Integers, Mask
from engine.data.table import Table
from engine.features.inputs import InputBatch, convert_to_table
from engine.prediction.predictor import Predictions

# A small request's input columns, its predictions on the fitted scale, and its body's size in bytes.
# It is a tuple, because constructing an object would measurably slow a one-row request.
UncountedRequest = tuple[Sequence[Any], Floats, int]
Observation = UncountedRequest | Integers

# Counting has a fixed cost per input, which would dominate for a request of up to this many rows.
MAX_SMALL_REQUEST_ROWS = 64
# A buffer is full at either limit. For 15 inputs, counting it takes about a millisecond.
_MAX_BUFFERED_ROWS, _MAX_BUFFERED_BYTES = 512, 4 << 20


@dataclass(slots=True)
class RowBuffer:
    """The rows of small requests to `model`, in flat lists, which add no work for the garbage collector."""

    model: LoadedModel
    input_count: int
    cells: list[Any] = field(default_factory=list)  # in row-major order
    expected: list[Any] = field(default_factory=list)
    body_bytes: int = 0

    def add_request(self, request: UncountedRequest) -> bool:
        """Append the rows of `request`, and return whether the buffer is then full.

        `request` is (input columns, predicted values, body size in bytes).
        """
        columns, predicted_values, body_bytes = request
        if len(columns) > self.input_count:  # the optional weight of `interval`
            columns = columns[: self.input_count]
        if len(predicted_values) == 1:
            self.cells += [column[0] for column in columns]
        else:
            self.cells += chain.from_iterable(zip(*columns, strict=True))
        self.expected += predicted_values.tolist()
        self.body_bytes += body_bytes
        return len(self.expected) >= _MAX_BUFFERED_ROWS or self.body_bytes >= _MAX_BUFFERED_BYTES

    def count_rows(self) -> Integers:
        """Return the count vector (the concatenated drift histograms) of the buffered rows."""
        predictor = self.model.predictor
        columns = [self.cells[index :: self.input_count] for index in range(self.input_count)]
        table = convert_to_table(InputBatch(len(self.expected), columns), predictor.inputs)
        return self.model.reference.count_rows(predictor.encoder, table, np.array(self.expected))


def observe_request(
    model: LoadedModel,
    inputs: Table | InputBatch,
    predictions: Predictions,
    failed_mask: Mask | None,
    body_bytes: int,
) -> Observation:
    """Return the record of one prediction request to `model`, for drift monitoring.

    For a small request with no failed row, that is (columns of `inputs`, predicted values, `body_bytes`), to
    be counted later in a `RowBuffer`. Otherwise it is the histogram counts of `predictions`, without the rows
    in `failed_mask`.
    """
    if type(inputs) is InputBatch and failed_mask is None and inputs.row_count <= MAX_SMALL_REQUEST_ROWS:
        return inputs.columns, predictions.expected, body_bytes
    return count_predicted_rows(model, predictions, failed_mask)


def count_predicted_rows(model: LoadedModel, predictions: Predictions, omitted_mask: Mask | None) -> Integers:
    """Count the inputs and predicted values in `predictions` into the drift histograms of `model`.

    Return the concatenated bin counts. The rows in `omitted_mask` are excluded.
    """
    table, predicted_values = predictions.table, predictions.expected
    if table is None:  # the single-row fast path, whose row is buffered unless it failed
        return model.reference.create_count_vector()
    if omitted_mask is not None and omitted_mask.any():
        row_indices = np.flatnonzero(~omitted_mask)
        table, predicted_values = table.take_rows(row_indices), predicted_values[row_indices]
    return model.reference.count_rows(model.predictor.encoder, table, predicted_values)
