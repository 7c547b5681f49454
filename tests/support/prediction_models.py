"""Sales models that are trained in this process, and prediction requests to them without a server."""

import json
from functools import cache

import polars as pl

from app.core.errors import ServiceError
from app.models.loaded_model import LoadedModel
from app.predictions.schemas import PredictOptions
from app.predictions.service import RawPredictRequest, run_prediction
from engine.data.table import Table
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model
from tests.support.serving import FEATURES, SPECS, generate_sales

_SPECS = SPECS | {"text": SPECS["multinomial"] | {"text": ["review"]}}


def generate_typed_sales(row_count, seed):
    """Return `generate_sales(row_count, seed)` with `day` as a datetime, and the text column `review`."""
    return generate_sales(row_count, seed).with_columns(
        pl.col("day").str.to_datetime(), review=pl.format("a {} shop, {}", "grade", "bought")
    )


@cache
def _train_model_json(kind):
    """Train `_SPECS[kind]` on a generated sales table, and return the model file. The result is cached."""
    table = Table.from_arrays({series.name: series.to_numpy() for series in generate_typed_sales(300, 0)})
    spec = TrainingSpec.model_validate({"features": FEATURES} | _SPECS[kind])
    return train_model(table, spec).predictor.to_json()


def load_sales_model(kind, value_formats=None):
    """Return a `LoadedModel` trained with `_SPECS[kind]` on a generated sales table.

    `value_formats` maps input names to fields that override the input's value format.
    """
    document = json.loads(_train_model_json(kind))
    for model_input in document["encoder"]["inputs"]:
        format_fields = (value_formats or {}).get(model_input["name"], {})
        model_input["spelling"] = model_input.get("spelling", {}) | format_fields
    return LoadedModel("mdl_0", None, None, json.dumps(document).encode())


def predict_body(model, body, body_format="json", **options):
    """Run a prediction request with `model` and the `PredictOptions` fields `options`.

    `body` is the request bytes in `body_format`. Return the parsed JSON response, or (status, code, detail)
    if a `ServiceError` is raised.
    """
    request = RawPredictRequest(body, body_format, PredictOptions(**options))
    try:
        return json.loads(run_prediction(model, request, False).body)
    except ServiceError as error:
        return error.status, error.code, error.detail
