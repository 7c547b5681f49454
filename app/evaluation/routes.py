"""The /models/{ref}/evaluate and /models/{ref}/evaluations routes."""

from typing import Annotated

import anyio
from fastapi import APIRouter, Query

from app.api.dependencies import ResourcesDep, SessionDep
from app.api.idempotency import IdempotencyDep
from app.api.pagination import Page, PagingDep
from app.datasets.service import resolve_dataset_id, translate_deleted_dataset_error
from app.evaluation.history import list_evaluations, store_evaluation
from app.evaluation.schemas import Evaluation, EvaluationRequest, EvaluationSummary
from app.evaluation.service import evaluate_dataset
from app.models.cache import CacheDep
from app.models.references import Ref, resolve_model

router = APIRouter(prefix="/models", tags=["Models"])

# Each evaluation occupies a core and holds a batch of rows in memory.
_EVALUATION_LIMITER = anyio.CapacityLimiter(2)


@router.post("/{ref}/evaluate")
async def evaluate_model(
    ref: Ref,
    body: EvaluationRequest,
    resources: ResourcesDep,
    cache: CacheDep,
    idempotency: IdempotencyDep,
    by: Annotated[
        str | None, Query(description="Give metrics and means for the groups of this column, or by `decile`.")
    ] = None,
) -> Evaluation:
    """Compute the model's metrics and drift on a labelled dataset, and store them."""
    model = await cache.fetch_model(ref)

    def run_evaluation() -> Evaluation:
        """Evaluate `model` on `body.dataset` and store the result. Raise 404 if the dataset is deleted."""
        with resources.database.begin_read() as session:
            dataset_id = resolve_dataset_id(session, body.dataset)
        with translate_deleted_dataset_error(resources, dataset_id):
            evaluation = evaluate_dataset(
                resources, model, body.model_copy(update={"dataset": dataset_id}), by
            )
        evaluation_id = store_evaluation(resources.database, evaluation, body, idempotency)
        return evaluation.model_copy(update={"id": evaluation_id})

    return await anyio.to_thread.run_sync(run_evaluation, limiter=_EVALUATION_LIMITER)


@router.get("/{ref}/evaluations")
def list_model_evaluations(ref: Ref, session: SessionDep, paging: PagingDep) -> Page[EvaluationSummary]:
    """List the model's earlier evaluations, newest first."""
    return list_evaluations(session, resolve_model(session, ref).id, paging)
