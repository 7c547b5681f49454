"""Storage and listing of a model's evaluations."""

import logging
from dataclasses import replace

from sqlalchemy import Integer, bindparam, delete, insert, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from app.api.idempotency import IdempotencyContext
from app.api.pagination import Page, Paging, fetch_page
from app.core.database import UNAVAILABLE_ERRORS, Database
from app.evaluation.schemas import Evaluation, EvaluationRequest, EvaluationSummary
from app.evaluation.tables import EvaluationRow
from app.models.references import build_not_found_error

log = logging.getLogger(__name__)

ID_PREFIX = "evl"
MAX_STORED_EVALUATIONS = 1_000
_INSERT_EVALUATION = insert(EvaluationRow)
_DELETE_EXPIRED = delete(EvaluationRow).where(
    EvaluationRow.id.in_(
        select(EvaluationRow.id)
        .where(EvaluationRow.model_id == bindparam("model_id"))
        .order_by(EvaluationRow.id.desc())
        .offset(bindparam("retained_count", type_=Integer))
    )
)


def store_evaluation(
    database: Database, evaluation: Evaluation, request: EvaluationRequest, idempotency: IdempotencyContext
) -> str | None:
    """Store `evaluation` without its per-group metrics, and return its id. Raise 404 for a deleted model.

    Only the model's newest `MAX_STORED_EVALUATIONS` are retained. If `request` repeats the key of
    `idempotency`, return the earlier evaluation's id. Return None if `database` can't be written, for example
    on a full disk. The groups are omitted because their names are values from the dataset, which must not
    remain after its deletion.
    """
    # If a name resolves to another model or dataset on a retry, the retry is a different request.
    request_target = f"{idempotency.request_target} {evaluation.model_id} {evaluation.dataset_id}"
    idempotency = replace(idempotency, request_target=request_target)

    def insert_evaluation() -> str:
        """Insert `evaluation` and return its id. Retain only the model's newest `MAX_STORED_EVALUATIONS`."""
        column_values = evaluation.model_dump(include=set(EvaluationSummary.model_fields))
        session.connection().execute(_INSERT_EVALUATION, column_values)
        session.connection().execute(
            _DELETE_EXPIRED, {"model_id": evaluation.model_id, "retained_count": MAX_STORED_EVALUATIONS}
        )
        return str(evaluation.id)

    try:
        with database.begin_write() as session:
            return idempotency.create_resource_once(session, request, EvaluationRow, insert_evaluation)
    except IntegrityError:
        raise build_not_found_error(f"The model {evaluation.model_id!r} has been deleted.") from None
    except UNAVAILABLE_ERRORS:
        log.warning("An evaluation was not stored, because the database can't be written")
        return None


def list_evaluations(
    session: Session, model_id: str, paging: Paging, **filters: str
) -> Page[EvaluationSummary]:
    """Return the page `paging` of the stored evaluations of `model_id`, newest first.

    `filters` are required values, by column name.
    """
    return fetch_page(session, EvaluationRow, EvaluationSummary, paging, model_id=model_id, **filters)
