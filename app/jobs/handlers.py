"""The handler of each job kind: three steps, which run in three processes.

The API validates the request, the worker's child process computes the output, and its supervisor publishes
it. Computing needs Numba, so that step is in `app.worker.tasks`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel
from sqlalchemy.orm import Session

from app.core.database import generate_id
from app.core.file_ownership import register_file
from app.core.resources import Resources
from app.core.storage import OUTPUTS_PREFIX
from app.datasets import service as datasets
from app.jobs.live_defaults import apply_live_defaults
from app.jobs.queue import Claim
from app.jobs.retraining import build_retrain_plan
from app.jobs.schemas import (
    CompareJobResult,
    CompareRequest,
    CurveRequest,
    RetrainRequest,
    TrainPlan,
    TrainRequest,
    TrainResult,
)
from app.models import service as models
from app.models.cache import ModelCache
from app.models.serialized_model import SerializedModel
from app.monitoring.buckets import BucketKey, add_counts
from app.predictions.batch import BatchPlan, BatchRequest, plan_batch
from engine.core.arrays import Integers
from engine.data.column_names import match_column
from engine.data.table import Schema
from engine.experiments.spec import validate_compare_spec, validate_curve_spec
from engine.preprocessing.spec_validation import validate_spec
from engine.spec.training import TrainingSpec


@dataclass(frozen=True)
class ValidatedRequest:
    """A request that passed all checks that don't read rows, with its names resolved to ids."""

    plan: BaseModel
    dataset_id: str
    name: str | None = None
    model_id: str | None = None


RequestValidator = Callable[[Session, Any], ValidatedRequest]


@dataclass(frozen=True)
class JobOutput:
    """The output of the child process. It is invisible to clients until the supervisor commits it."""

    summary: Any
    serialized_models: Mapping[str, SerializedModel] = field(default_factory=dict)
    output_key: str | None = None
    count_vector: Integers | None = None  # of a batch job's rows, for monitoring


@dataclass(frozen=True)
class JobHandler:
    """The computation and publication steps of one job kind, and the type of its plan."""

    plan_type: type[BaseModel]
    compute_path: str  # "module:function", imported only by the worker's child process
    publish_result: Callable[[Session, Claim, Any, JobOutput], BaseModel]


def _validate_fit_request(
    check_spec: Callable[[Any, Schema], object],
    session: Session,
    request: TrainRequest | CompareRequest | CurveRequest,
) -> ValidatedRequest:
    """Validate a train, compare or curve `request` against its dataset, and return it with ids resolved.

    `check_spec(request, schema)` must raise for an invalid spec. A named train or compare request also
    receives the defaults of that name's live model.
    """
    dataset = datasets.resolve_dataset(session, request.dataset)
    should_omit_marked_rows = not isinstance(request, CurveRequest) and request.should_omit_marked_rows
    excluded_ids = dataset.list_marked_ids() if should_omit_marked_rows else []
    schema = dataset.to_stored_dataset(excluded_ids).schema
    dataset.check_target(match_column(request.target, list(schema.columns)) or request.target, excluded_ids)
    check_spec(request, schema)
    if request.name and not isinstance(request, CurveRequest):
        request = apply_live_defaults(session, request, schema, check_spec)
    return ValidatedRequest(request, dataset.id, getattr(request, "name", None))


def validate_train_request(session: Session, request: TrainRequest) -> ValidatedRequest:
    """Validate `request` against its dataset, and return it with ids resolved.

    The result's `plan` is a `TrainPlan`, which also records the spec fields that the client set.
    """
    requested_spec = request.model_dump(
        mode="json", include=set(TrainingSpec.model_fields), exclude_unset=True
    )
    plan = TrainPlan.model_construct(
        set(request.model_fields_set), **dict(request), requested_spec=requested_spec
    )
    return _validate_fit_request(validate_spec, session, plan)


def validate_retrain_request(ref: str, session: Session, request: RetrainRequest) -> ValidatedRequest:
    """Return the validated `train` request that retrains the model `ref` with the options in `request`."""
    return _validate_fit_request(validate_spec, session, build_retrain_plan(session, ref, request))


def validate_compare_request(session: Session, request: CompareRequest) -> ValidatedRequest:
    """Validate `request` and its candidates against its dataset, and return it with ids resolved."""
    return _validate_fit_request(validate_compare_spec, session, request)


def validate_curve_request(session: Session, request: CurveRequest) -> ValidatedRequest:
    """Validate `request` and its varied parameter against its dataset, and return it with ids resolved."""
    return _validate_fit_request(validate_curve_spec, session, request)


def validate_batch_request(
    model_cache: ModelCache, session: Session, request: BatchRequest
) -> ValidatedRequest:
    """Validate a batch prediction `request`, and return it with its model and dataset resolved to ids.

    The model is parsed only if it isn't in `model_cache`.
    """
    plan = plan_batch(session, model_cache, request)
    return ValidatedRequest(plan, plan.dataset_id, model_id=plan.model_id)


def register_output(resources: Resources, claim: Claim) -> str | None:
    """Return a new store key for the output file of the job in `claim`, and record its ownership.

    Return None unless it is a `predict` job. The key is random, so that another run of the same job (after a
    lost lease, or in a restored database) can't overwrite the published file.
    """
    if claim.kind != "predict":
        return None
    key = f"{OUTPUTS_PREFIX}/{generate_id(claim.job_id)}.{BatchPlan.model_validate_json(claim.plan).format}"
    register_file(resources, key)
    return key


def _store_model(
    session: Session,
    claim: Claim,
    serialized_model: SerializedModel,
    name: str | None,
    promote: bool,
    label: str | None = None,
) -> models.PublishResult:
    """Store `serialized_model` as the next version of `name`, and return its id, version and promotion.

    `claim` supplies the dataset id, job id and submission time. `promote` requests the `live` alias, and
    `label` is the candidate's label in a comparison.
    """
    source_ids = {"dataset_id": claim.dataset_id, "job_id": claim.job_id}
    return models.publish_model(
        session,
        serialized_model,
        name=name,
        promote=promote,
        label=label,
        submitted_at=claim.created_at,
        **source_ids,
    )


def _publish_model(session: Session, claim: Claim, request: TrainRequest, output: JobOutput) -> TrainResult:
    """Store the model of a `train` job, and return the job's result."""
    (serialized_model,) = output.serialized_models.values()
    publish_result = _store_model(session, claim, serialized_model, request.name, request.promote)
    return TrainResult(
        model_id=publish_result.model_id,
        version=publish_result.version,
        promotion=publish_result.promotion,
        dataset_id=claim.dataset_id,
        dataset_name=datasets.resolve_dataset(session, claim.dataset_id).name,
        **output.summary,
    )


def _publish_candidates(
    session: Session, claim: Claim, request: CompareRequest, output: JobOutput
) -> CompareJobResult:
    """Store each model in the `output` of a `compare` job, and return the job's result.

    `request.name` and `request.promote` apply only to the top-ranked model.
    """
    remaining_models = dict(output.serialized_models)
    best_label = output.summary.best_label
    best_publish_result = _store_model(
        session, claim, remaining_models.pop(best_label), request.name, request.promote, best_label
    )
    model_ids = {
        label: _store_model(session, claim, serialized_model, None, False, label).model_id
        for label, serialized_model in remaining_models.items()
    }
    result = output.summary.assign_model_ids(model_ids | {best_label: best_publish_result.model_id})
    return CompareJobResult(
        **dict(result), version=best_publish_result.version, promotion=best_publish_result.promotion
    )


def _publish_summary(session: Session, claim: Claim, plan: BaseModel, output: JobOutput) -> BaseModel:
    """Return `output.summary` as the result of a job that stores no model."""
    summary: BaseModel = output.summary
    return summary


def _publish_batch_result(session: Session, claim: Claim, plan: BatchPlan, output: JobOutput) -> BaseModel:
    """Add the rows of a `predict` job to its model's traffic counts, and return the job's result."""
    if output.count_vector is not None:
        add_counts(session, {BucketKey.from_current_hour(plan.model_id): output.count_vector})
    return _publish_summary(session, claim, plan, output)


JOB_HANDLERS = {
    "train": JobHandler(TrainPlan, "app.worker.tasks:run_train_job", _publish_model),
    "compare": JobHandler(CompareRequest, "app.worker.tasks:run_compare_job", _publish_candidates),
    "curve": JobHandler(CurveRequest, "app.worker.tasks:run_curve_job", _publish_summary),
    "predict": JobHandler(BatchPlan, "app.worker.tasks:run_predict_job", _publish_batch_result),
}
