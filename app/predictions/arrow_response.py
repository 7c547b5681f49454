"""Serialization of a predict request's result as an Arrow stream, with a batch job's columns."""

import orjson
import polars as pl

from app.models.loaded_model import LoadedModel
from app.predictions.output_columns import DEFAULT_REASON_COUNT, build_output_columns, list_output_names
from app.predictions.row_issues import count_by_code
from app.predictions.schemas import ARROW_MEDIA_TYPE, PredictOptions
from app.predictions.scoring import ScoringResult


def write_arrow_response(model: LoadedModel, result: ScoringResult, options: PredictOptions) -> bytes:
    """Return the Arrow IPC stream of `model`'s `result`, with the columns that `options` select."""
    predictor = model.predictor
    names = list_output_names(predictor, options, DEFAULT_REASON_COUNT)
    columns = build_output_columns(predictor.target_encoding, options, DEFAULT_REASON_COUNT, result)
    frame = pl.DataFrame(dict(zip(names, columns, strict=True)))
    # The oldest compatibility level has no string views, which many Arrow libraries can't read.
    return frame.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()).getvalue()


def build_arrow_headers(
    model: LoadedModel, result: ScoringResult, options: PredictOptions
) -> list[tuple[bytes, bytes]]:
    """Return the response headers: content type, `model`'s id and version, and `result`'s issue counts.

    Warnings are always counted by code, and errors only if `options.on_error` is `null`.
    """
    headers = [
        (b"content-type", ARROW_MEDIA_TYPE.encode()),
        (b"fitwell-model-id", model.id.encode()),
        (b"fitwell-warning-totals", orjson.dumps(count_by_code(result.warnings))),
    ]
    if model.version is not None:
        headers.append((b"fitwell-model-version", b"%d" % model.version))
    if options.on_error == "null":
        headers.append((b"fitwell-error-totals", orjson.dumps(count_by_code(result.errors))))
    return headers
