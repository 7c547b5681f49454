"""Online predictions. A large table is split into several requests, whose responses are merged."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

from fitwell_client.arrow import ARROW_MEDIA_TYPE, convert_to_arrow_table, encode_arrow_stream
from fitwell_client.connection import Connection, Json, build_path
from fitwell_client.errors import FitwellError
from fitwell_client.tables import (
    Record,
    TableData,
    convert_to_columns,
    convert_to_records,
    encode_json,
    normalize_table,
)

PredictData = str | os.PathLike[str] | TableData | Record

_MAX_REQUEST_CELLS = 1_000_000
_ROW_FIELDS = ("predictions", "probabilities", "intervals", "explanations")
_DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass
class Predictions:
    """The predictions of one model, in row order. With `on_error="null"`, a failed row has None."""

    model_id: str
    version: int | None
    classes: list[Any]
    predictions: list[Any] = field(default_factory=list)
    probabilities: list[list[float] | None] = field(default_factory=list)
    """For each row, the probability of each of `classes`."""
    intervals: list[list[float] | None] = field(default_factory=list)
    explanations: list[Json | None] = field(default_factory=list)
    warnings: list[Json] = field(default_factory=list)
    """The first warnings of each request. `warning_totals` counts all of them, by code."""
    warning_totals: Counter[str] = field(default_factory=Counter)
    errors: list[Json] = field(default_factory=list)
    error_totals: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class _RequestTable:
    """A table to predict. `encode_rows` returns the request body, in `media_type`, of a slice of its rows."""

    row_count: int
    cell_count: int
    encode_rows: Callable[[slice], bytes]
    media_type: str = "application/json"


def predict_table(
    connection: Connection, ref: str, input_data: PredictData, options: Mapping[str, Any]
) -> Predictions:
    """Predict each row of `input_data` with the model `ref` and the query `options`.

    A table of more than `_MAX_REQUEST_CELLS` cells is split into several requests, and a request that is
    rejected with a 413 is halved.
    """
    if isinstance(input_data, str | os.PathLike):
        return _predict_csv_file(connection, ref, Path(input_data), options)
    table = _build_request_table(normalize_table(input_data))
    row_count, headers = table.row_count, {"Content-Type": table.media_type}
    # A request has every nth row, and not a block of rows: the server infers the format of a text column
    # from its values, and in a sorted table one block could lack the values that determine the format.
    request_count = max(1, min(row_count, -(-table.cell_count // _MAX_REQUEST_CELLS)))
    pending_ranges = [
        range(first_row_index, row_count, request_count) for first_row_index in reversed(range(request_count))
    ]
    responses: list[tuple[range, Json]] = []
    while pending_ranges:
        row_indices = pending_ranges.pop()
        body = table.encode_rows(slice(row_indices.start, None, row_indices.step))
        try:
            path = build_path("models", ref, "predict")
            response = connection.send_request("POST", path, query=options, body=body, headers=headers)
        except FitwellError as error:
            if error.status != 413 or len(row_indices) < 2:
                raise _renumber_error_row(error, row_indices) from None
            pending_ranges += [row_indices[1::2], row_indices[::2]]
            continue
        responses.append((row_indices, response))
        ref = response["model_id"]  # an alias could be reassigned between requests
    return _merge_responses(responses, row_count)


def _build_request_table(table: Any) -> _RequestTable:
    """Prepare the normalized `table` for requests: as Arrow if possible, else as JSON rows or columns.

    Responses are always JSON, because the Arrow form lacks error details and the per-class explanations.
    """
    if (arrow_table := convert_to_arrow_table(table)) is not None:
        return _RequestTable(
            len(table),
            len(table) * len(table.columns),
            lambda row_slice: encode_arrow_stream(arrow_table[row_slice]),
            ARROW_MEDIA_TYPE,
        )
    if (records := convert_to_records(table)) is not None:
        return _RequestTable(
            len(records), sum(map(len, records)), lambda row_slice: encode_json({"rows": records[row_slice]})
        )
    columns = convert_to_columns(table)
    row_count = len(next(iter(columns.values()), ()))
    return _RequestTable(
        row_count,
        row_count * len(columns),
        lambda row_slice: encode_json(
            {"columns": {name: cells[row_slice] for name, cells in columns.items()}}
        ),
    )


def _predict_csv_file(
    connection: Connection, ref: str, path: Path, options: Mapping[str, Any]
) -> Predictions:
    """Predict the rows of the delimited file at `path` with the model `ref` and the query `options`.

    The file is sent in one request, so that the server parses it like an upload. Raise `ValueError` if its
    extension is not in `_DELIMITED_SUFFIXES`.
    """
    if path.suffix.lower() not in _DELIMITED_SUFFIXES:
        raise ValueError(f"`predict` takes a CSV file, not {path.name!r}. Use `predict_file` for any format.")
    response = connection.send_request(
        "POST",
        build_path("models", ref, "predict"),
        query=options,
        body=path.read_bytes(),
        headers={"Content-Type": "text/csv"},
    )
    row_count = len(response["predictions"])
    return _merge_responses([(range(row_count), response)], row_count)


def _renumber_error_row(error: FitwellError, row_indices: range) -> FitwellError:
    """Return a copy of `error` whose "Row N" is an index in the full table instead of in the request.

    `row_indices` are the table indices of the request's rows.
    """
    detail = re.sub(
        r"^Row (\d+)", lambda match: f"Row {_get_table_index(row_indices, int(match[1]))}", error.detail
    )
    return FitwellError(error.status, error.code, detail)


def _get_table_index(row_indices: range, request_index: int) -> int:
    """Convert `request_index`, a row's index in a request, to its index in the full table.

    `row_indices` are the table indices of the request's rows.
    """
    return row_indices.start + request_index * row_indices.step


def _merge_responses(responses: list[tuple[range, Json]], row_count: int) -> Predictions:
    """Combine `responses`, each with the indices of its rows, into the predictions of `row_count` rows."""
    first_response = responses[0][1]
    merged_predictions = Predictions(
        first_response["model_id"], first_response["version"], first_response["classes"]
    )
    for field_name in filter(first_response.get, _ROW_FIELDS):
        field_values: list[Any] = [None] * row_count
        for row_indices, response in responses:
            field_values[row_indices.start :: row_indices.step] = response[field_name]
        setattr(merged_predictions, field_name, field_values)
    for issues, totals, kind in (
        (merged_predictions.warnings, merged_predictions.warning_totals, "warning"),
        (merged_predictions.errors, merged_predictions.error_totals, "error"),
    ):
        for row_indices, response in responses:
            totals.update(response.get(f"{kind}_totals", {}))
            for issue in response.get(f"{kind}s", ()):
                issues.append(issue | {"row": _get_table_index(row_indices, issue["row"])})
        issues.sort(key=itemgetter("row"))
    return merged_predictions
