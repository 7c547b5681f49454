"""OpenAPI schema of the predict route. `RequestMiddleware` calls `handle_predict_request` for it."""

from typing import Annotated, NoReturn

from fastapi import APIRouter, Body, Query

from app.models import examples
from app.models.references import Ref
from app.predictions.schemas import ARROW_MEDIA_TYPE, PredictOptions, PredictRequest, PredictResponse

router = APIRouter(tags=["Predictions"])

_CSV_CONTENT = {
    "schema": {"type": "string", "description": "A header line, then one line per row."},
    "example": examples.CSV,
}
_ARROW_SCHEMA = {"type": "string", "format": "binary", "contentMediaType": ARROW_MEDIA_TYPE}
_ARROW_REQUEST = {"schema": _ARROW_SCHEMA | {"description": "An Arrow IPC stream with a column per input."}}
_ARROW_RESPONSE = {"schema": _ARROW_SCHEMA | {"description": "If `Accept` names it: a batch job's columns."}}
_ARROW_HEADERS = {
    name: {"description": f"With an Arrow response: {description}.", "schema": {"type": "string"}}
    for name, description in {
        "Fitwell-Model-Id": "`model_id`",
        "Fitwell-Model-Version": "`version`, if the model has one",
        "Fitwell-Warning-Totals": "`warning_totals`, as JSON",
        "Fitwell-Error-Totals": "`error_totals`, as JSON, if `on_error` is `null`",
    }.items()
}


@router.post(
    "/models/{ref}/predict",
    name="predict",
    response_model=PredictResponse,
    responses={200: {"content": {ARROW_MEDIA_TYPE: _ARROW_RESPONSE}, "headers": _ARROW_HEADERS}},
    openapi_extra={"requestBody": {"content": {"text/csv": _CSV_CONTENT, ARROW_MEDIA_TYPE: _ARROW_REQUEST}}},
)
async def predict_rows(
    ref: Ref,
    options: Annotated[PredictOptions, Query()],
    body: Annotated[PredictRequest, Body(openapi_examples=examples.PREDICT)],
) -> NoReturn:
    """Predict from raw values, formatted as in the training file. `GET /models/{ref}` lists the `inputs`."""
    raise AssertionError("RequestMiddleware handles this route before the router")
