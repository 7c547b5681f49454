"""Storage, loading and deletion of models. Database functions run in the caller's transaction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Protocol

from sqlalchemy import bindparam, delete, exists, insert, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from app.core.database import build_now_expression, build_upsert, generate_id
from app.core.errors import ServiceError
from app.datasets.segments import mark_segments
from app.datasets.tables import Dataset
from app.models import aliases
from app.models.change_log import lock_registry, log_changes
from app.models.promotion import decide_promotion
from app.models.references import ID_PREFIX, LIVE, build_not_found_error, has_versions, resolve_model
from app.models.schemas import Promotion
from app.models.serialized_model import SerializedModel
from app.models.tables import Alias, Change, LastVersion, Model, ModelContent, ModelScore
from engine.metrics.registry import METRICS
from engine.monitoring.histograms import Reference
from engine.prediction.predictor import Predictor
from engine.spec.results import TrainingRecord

UNALIASED = ~exists().where(Alias.model_id == Model.id)
_INSERT_CONTENT, _INSERT_SCORE = insert(ModelContent), insert(ModelScore)
_PREDICTOR_QUERY, _REFERENCE_QUERY, _RECORD_QUERY = (
    select(column).where(ModelContent.model_id == bindparam("model_id"))
    for column in (ModelContent.predictor, ModelContent.reference, ModelContent.record)
)


class TrainingResultProtocol(Protocol):
    """The result of training. The concrete class's module imports Numba, which the API must not load."""

    @property
    def predictor(self) -> Predictor:
        """The fitted predictor."""

    @property
    def record(self) -> TrainingRecord:
        """The training record, with the resolved spec and the metrics."""

    @property
    def reference(self) -> Reference:
        """The reference histograms against which drift is measured."""


@dataclass(frozen=True)
class PublishResult:
    """The id, version and promotion decision of a stored model."""

    model_id: str
    version: int | None
    promotion: Promotion


def serialize_predictor(predictor: Predictor) -> SerializedModel:
    """Serialize `predictor` for storage without a training record, as for an imported model."""
    input_types: dict[str, str] = {column.name: column.type for column in predictor.inputs}
    return SerializedModel(
        predictor.estimator.kind, predictor.target_encoding, input_types, predictor.to_json()
    )


def serialize_trained_model(training_result: TrainingResultProtocol) -> SerializedModel:
    """Serialize a training result with its record, scalar validation metrics and severe diagnostic codes."""
    record = training_result.record
    return replace(
        serialize_predictor(training_result.predictor),
        record=record.model_dump_json().encode(),
        reference=training_result.reference.model_dump_json().encode(),
        metrics={
            name: score for name, score in record.metrics.validation.items() if isinstance(score, float)
        },
        severe_codes=tuple(
            diagnostic.code for diagnostic in record.diagnostics if diagnostic.severity == "severe"
        ),
    )


def publish_model(
    session: Session,
    serialized_model: SerializedModel,
    *,
    name: str | None,
    promote: bool = False,
    label: str | None = None,
    dataset_id: str | None = None,
    job_id: str | None = None,
    submitted_at: datetime | None = None,
) -> PublishResult:
    """Store `serialized_model` as the next version of `name`, or without a version if `name` is None.

    Return its id, version and promotion decision. A first version always becomes `live`; a later one does if
    `promote` is set and `decide_promotion` accepts it. That decision also flags the appended dataset rows
    that failed a data check. `label` is the candidate's label in a comparison. `submitted_at` uses the
    database clock and defaults to now.
    """
    model = Model(id=generate_id(ID_PREFIX), name=name, label=label, dataset_id=dataset_id, job_id=job_id)
    model.dataset_name = session.scalar(select(Dataset.name).where(Dataset.id == dataset_id))
    if name is None:
        _insert_model(session, model, serialized_model, submitted_at)
        return PublishResult(model.id, None, Promotion(promoted=False, reason="The model has no name."))

    lock_registry(session)
    is_first_version = not has_versions(session, name)
    model.version = _allocate_version(session, name)
    _insert_model(session, model, serialized_model, submitted_at)
    if is_first_version:
        promotion = Promotion(promoted=True, reason="It is the name's first version.")
        aliases.assign_alias(session, LIVE, model, "first_version")
    elif promote:
        promotion = decide_promotion(session, name, serialized_model, model.submitted_at)
        aliases.apply_promotion(session, model, promotion)
        if live_assessment := serialized_model.live_assessment:
            mark_segments(
                session,
                {str(segment.id): reason for segment, reason in live_assessment.list_failed_segments()},
            )
    else:
        promotion = Promotion(promoted=False, reason="Promotion was not requested.")
    return PublishResult(model.id, model.version, promotion)


def _allocate_version(session: Session, name: str) -> int:
    """Increment and return the version counter of `name`, starting at 1."""
    statement = (
        build_upsert(session, LastVersion)
        .values(name=name, version=1)
        .on_conflict_do_update(index_elements=["name"], set_={"version": LastVersion.version + 1})
    )
    return session.execute(statement.returning(LastVersion.version)).scalar_one()


def _insert_model(
    session: Session, model: Model, serialized_model: SerializedModel, submitted_at: datetime | None
) -> None:
    """Insert the row `model`, and the content and validation scores of `serialized_model`.

    `submitted_at` defaults to the database's current time.
    """
    model.kind, model.target, model.metrics = (
        serialized_model.kind,
        serialized_model.target_encoding.target,
        serialized_model.metrics,
    )
    model.submitted_at = submitted_at or build_now_expression()
    session.add(model)
    session.flush()
    content_fields = {
        "input_types": serialized_model.input_types,
        "predictor": serialized_model.predictor,
        "record": serialized_model.record,
        "reference": serialized_model.reference,
        "requested_spec": serialized_model.requested_spec,
        "excluded_segment_ids": list(serialized_model.excluded_segment_ids),
    }
    session.connection().execute(_INSERT_CONTENT, {"model_id": model.id, **content_fields})
    if score_rows := [
        {"metric": metric, "loss": -score if METRICS[metric].higher_is_better else score}
        | {"model_id": model.id, "name": model.name, "dataset_id": model.dataset_id}
        for metric, score in serialized_model.metrics.items()
    ]:
        session.connection().execute(_INSERT_SCORE, score_rows)


def load_predictor_json(session: Session, model_id: str) -> bytes:
    """Return the stored predictor JSON of `model_id`, or raise 404."""
    predictor_json = session.connection().scalar(_PREDICTOR_QUERY, {"model_id": model_id})
    if predictor_json is None:
        raise build_not_found_error(f"The model {model_id!r} has been deleted.")
    return predictor_json


def load_predictor(session: Session, model_id: str) -> Predictor:
    """Load and parse the predictor of `model_id`, or raise 404."""
    return Predictor.from_json(load_predictor_json(session, model_id))


def load_reference_json(session: Session, model_id: str) -> bytes | None:
    """Return the stored reference histograms of `model_id`, or None if it has none."""
    return session.connection().scalar(_REFERENCE_QUERY, {"model_id": model_id})


def load_record(session: Session, model_id: str) -> TrainingRecord | None:
    """Return the training record of `model_id`, or None for an imported model."""
    record_json = session.connection().scalar(_RECORD_QUERY, {"model_id": model_id})
    return None if record_json is None else TrainingRecord.model_validate_json(record_json)


def require_record(session: Session, model_id: str) -> TrainingRecord:
    """Return the training record of `model_id`, or raise 404 for an imported model."""
    record = load_record(session, model_id)
    if record is None:
        detail = (
            f"The imported model {model_id} has no training record. "
            "Request it from the server that trained the model."
        )
        raise ServiceError(404, "no_record", detail)
    return record


def delete_model(session: Session, ref: str) -> None:
    """Delete the model `ref`. Raise 409 if an alias or a pending job refers to it."""
    lock_registry(session)
    model = resolve_model(session, ref)
    if alias_names := aliases.get_aliases_by_model(session, [model.id])[model.id]:
        alias_refs_text = ", ".join(f"{model.name}@{alias}" for alias in alias_names)
        raise ServiceError(
            409,
            "model_in_use",
            f"An alias points to this model ({alias_refs_text}). Move or delete the alias first.",
        )
    try:
        delete_unaliased_models(session, [model.id])
    except IntegrityError:
        detail = f"A pending job needs the model {model.id}. Cancel the job, or wait for it to end."
        raise ServiceError(409, "model_in_use", detail) from None


def delete_unaliased_models(session: Session, model_ids: Sequence[str]) -> int:
    """Delete the models in `model_ids` that have no alias, log the deletions and return their count."""
    lock_registry(session)
    statement = delete(Model).where(Model.id.in_(model_ids), UNALIASED).returning(Model.id)
    deleted_ids = session.scalars(statement, execution_options={"synchronize_session": False}).all()
    log_changes(session, [Change(model_id=model_id, reason="deleted") for model_id in deleted_ids])
    return len(deleted_ids)
