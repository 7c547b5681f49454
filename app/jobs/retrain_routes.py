"""The route that retrains a model. It is a job route under /models."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Body

from app.jobs import examples
from app.jobs.handlers import validate_retrain_request
from app.jobs.routes import SUBMIT_ROUTE_OPTIONS, SubmitterDep
from app.jobs.schemas import JobView, RetrainRequest
from app.models.references import Ref

router = APIRouter(prefix="/models", tags=["Models"])


@router.post("/{ref}/retrain", **SUBMIT_ROUTE_OPTIONS)
async def retrain_model(
    ref: Ref,
    submitter: SubmitterDep,
    body: Annotated[RetrainRequest | None, Body(openapi_examples=examples.RETRAIN)] = None,
) -> JobView:
    """Submit a `train` job with the model's requested spec and name, on its dataset's newest successor.

    Rows that an earlier promotion marked are excluded. An imported model returns 422.
    """
    return await submitter.submit_job(
        "train", body or RetrainRequest(), partial(validate_retrain_request, ref)
    )
