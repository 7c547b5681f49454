"""The pool task that exports a stored model as ONNX, which holds the GIL for up to several seconds."""

import polars as pl

from app.datasets.loader import convert_to_column
from app.ingest.values.cells import convert_texts
from engine.features.inputs import Input
from engine.prediction.predictor import Predictor

ONNX_MEDIA_TYPE = "application/octet-stream"


def export_stored_onnx(predictor_json: bytes, prefix: str) -> bytes:
    """Convert the model file `predictor_json` to an ONNX file whose output names begin with `prefix`."""
    from engine.export.onnx.model import export_onnx  # lazy, so that only the pool loads onnx

    predictor = Predictor.from_json(predictor_json)
    date_sentinels = {
        model_input.name: _parse_date_sentinels(model_input)
        for model_input in predictor.inputs
        if model_input.type == "datetime" and model_input.spelling.missing
    }
    return export_onnx(predictor, prefix, date_sentinels)


def _parse_date_sentinels(model_input: Input) -> list[float]:
    """Return the missing-value markers of `model_input` that are dates, such as 1900-01-01, as Unix times."""
    value_format = model_input.spelling
    dates = convert_texts(pl.Series(value_format.missing), "datetime", value_format).drop_nulls()
    seconds: list[float] = convert_to_column(dates, model_input.to_column_info()).values.tolist()
    return seconds
