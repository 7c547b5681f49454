"""Processing of a predict request: parse the JSON, CSV or Arrow body, score it and serialize the response."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
import orjson

from app.core.errors import ServiceError
from app.core.settings import MEGABYTE
from app.ingest.formats.csv_body import CsvBody, read_csv_body
from app.models.loaded_model import LoadedModel
from app.monitoring.observations import observe_request
from app.predictions.array_inputs import read_array_columns
from app.predictions.arrow_body import read_arrow_columns
from app.predictions.arrow_response import build_arrow_headers, write_arrow_response
from app.predictions.arrow_stream import inspect_stream
from app.predictions.csv_fast import MAX_SMALL_CSV_BYTES, parse_large_csv, parse_small_csv
from app.predictions.dispatch import EncodedResponse, check_request_size
from app.predictions.input_reader import ParsedInputs, get_input_reader
from app.predictions.json_fast import MAX_SMALL_JSON_BYTES, parse_large_json
from app.predictions.json_response import write_json_response
from app.predictions.row_issues import count_by_code
from app.predictions.schemas import PredictOptions
from app.predictions.scoring import score_rows
from engine.features.input_checks import RowIssue

BodyFormat = Literal["json", "csv", "arrow"]

_UNKNOWN_FIRST_KEY = re.compile(rb'\s*+\{\s*+"(?!rows"|columns")([^"\\]{0,200})"')
_BODY_FORMAT_HINT = (
    'Send {"rows": [{...}]}, {"columns": {"name": [...]}}, or CSV with `Content-Type: text/csv`.'
)


@dataclass(slots=True)
class RawPredictRequest:
    """An unparsed request body with its format and query options."""

    body: bytes
    body_format: BodyFormat
    options: PredictOptions
    is_arrow_accepted: bool = False
    max_decoded_bytes: int = 64 * MEGABYTE
    """The size limit of an Arrow body after decompression."""


def run_prediction(model: LoadedModel, request: RawPredictRequest, is_inline: bool) -> EncodedResponse:
    """Parse `request`, score it with `model` and return the serialized response.

    `is_inline` is True on the event loop, where a lower size limit applies.
    """
    options = request.options
    dropped_rows_issue = None
    if request.body_format == "json":
        input_rows, input_issues = _read_json(model, request, is_inline)
    elif request.body_format == "csv":
        (input_rows, input_issues), dropped_rows_issue = _read_csv(model, request, is_inline)
    else:
        input_rows, input_issues = _read_arrow(model, request, is_inline)
    scoring_result = score_rows(model.predictor, input_rows, input_issues, options, explain=options.explain)
    observation = observe_request(
        model, input_rows, scoring_result.predictions, scoring_result.failed, len(request.body)
    )
    if request.is_arrow_accepted:
        body = write_arrow_response(model, scoring_result, options)
    if dropped_rows_issue:  # after the Arrow columns are written, because a dropped row is not in them
        scoring_result.warnings = [*scoring_result.warnings, dropped_rows_issue]
    warning_totals = count_by_code(scoring_result.warnings) if scoring_result.warnings else {}
    if request.is_arrow_accepted:
        headers = build_arrow_headers(model, scoring_result, options)
    else:
        body, headers = write_json_response(model, scoring_result, options, warning_totals), None
    return EncodedResponse(body, scoring_result.row_count, warning_totals, observation, headers=headers)


def _read_arrow(model: LoadedModel, request: RawPredictRequest, is_inline: bool) -> ParsedInputs:
    """Parse the Arrow body of `request` into `model`'s inputs. `is_inline` selects the lower size limit."""
    reader = get_input_reader(model, request.options.interval)
    summary = inspect_stream(request.body, request.max_decoded_bytes)
    check_request_size(model, summary.row_count, is_inline, request.options.explain)
    columns = read_arrow_columns(request.body, summary, reader, request.max_decoded_bytes)
    return read_array_columns(reader, columns, summary.row_count)


def _read_csv(
    model: LoadedModel, request: RawPredictRequest, is_inline: bool
) -> tuple[ParsedInputs, RowIssue | None]:
    """Parse the CSV body of `request` into `model`'s inputs, trying the fast paths first.

    Return the inputs, and a warning if units rows or footer rows were dropped. With the option `strict`, such
    rows raise a 422 instead. `is_inline` selects the event loop's lower size limit.
    """
    reader, explain, body = (
        get_input_reader(model, request.options.interval),
        request.options.explain,
        request.body,
    )
    if len(body) <= MAX_SMALL_CSV_BYTES and (columns := parse_small_csv(body, reader.names)):
        row_count = len(next(iter(columns.values())))
        check_request_size(model, row_count, is_inline, explain)
        return reader.read_columns(columns, row_count, ","), None
    if (frame := parse_large_csv(body, reader.names, reader.standard_number_names)) is not None:
        csv_body = CsvBody(frame, ",")
    else:
        is_fail_fast = not is_inline and request.options.on_error == "fail"
        csv_body = read_csv_body(
            body,
            reader.names,
            reader.typed_names,
            reader.headerless_width is not None,
            reader.reject_missing_inputs if is_fail_fast else None,
        )
    reader.check_headerless_width(csv_body.headerless_width)
    check_request_size(model, csv_body.cells.height, is_inline, explain)
    dropped_rows_issue = None
    if dropped_indices := csv_body.dropped_indices:
        detail = f"Row {dropped_indices[0]} is a units row, a totals row or a footnote."
        if request.options.strict:
            raise ServiceError(422, "malformed_csv", f"{detail} Remove it, or omit `strict`.")
        dropped_rows_issue = RowIssue("row_dropped", None, np.array(dropped_indices), detail)
    return reader.read_csv_frame(csv_body.cells, csv_body.separator), dropped_rows_issue


def _read_json(model: LoadedModel, request: RawPredictRequest, is_inline: bool) -> ParsedInputs:
    """Parse the JSON body of `request`, which has `rows` or `columns`, into `model`'s inputs.

    `is_inline` selects the event loop's lower size limit. Raise a 400 or 422 for a malformed body.
    """
    reader, explain = get_input_reader(model, request.options.interval), request.options.explain
    # Parsing a large mistaken body takes a second, and its first key usually shows the mistake.
    if not is_inline and (match := _UNKNOWN_FIRST_KEY.match(request.body)):
        raise _build_unknown_field_error([match[1].decode(errors="replace")])
    if len(request.body) > MAX_SMALL_JSON_BYTES and (json_columns := parse_large_json(request.body, reader)):
        check_request_size(model, json_columns.row_count, is_inline, explain)
        if not is_inline and request.options.on_error == "fail" and json_columns.row_keys:
            reader.reject_missing_inputs(json_columns.row_keys)
        return read_array_columns(reader, json_columns.columns, json_columns.row_count)
    try:
        body = orjson.loads(request.body)
    except orjson.JSONDecodeError as error:
        raise ServiceError(
            400, "malformed_json", f"The body is not JSON: {error}. {_BODY_FORMAT_HINT}"
        ) from None
    if type(body) is not dict:
        raise _build_body_error("The body is not an object.")
    rows, columns = body.pop("rows", None), body.pop("columns", None)
    if body:
        raise _build_unknown_field_error(list(body))
    if type(rows) is list and columns is None:
        check_request_size(model, len(rows), is_inline, explain)
        if not is_inline and request.options.on_error == "fail" and rows and type(rows[0]) is dict:
            reader.reject_missing_inputs(rows[0])
        return reader.read_rows(rows)
    if type(columns) is dict and rows is None:
        row_count = reader.count_rows(columns)
        check_request_size(model, row_count, is_inline, explain)
        return reader.read_columns(columns, row_count)
    raise _build_body_error("The body needs either `rows`, a list, or `columns`, an object.")


def _build_unknown_field_error(keys: list[str]) -> ServiceError:
    """Return the 422 error for the unknown top-level `keys` of a body, which names the first."""
    hint = " Send options in the query string." if PredictOptions.model_fields.keys() & keys else ""
    return _build_body_error(f"{keys[0][:100]}: unknown field.{hint}")


def _build_body_error(cause: str) -> ServiceError:
    """Return a 422 error that states `cause` and lists the accepted body formats."""
    return ServiceError(422, "invalid_request", f"{cause} {_BODY_FORMAT_HINT}")
