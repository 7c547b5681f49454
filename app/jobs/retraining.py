"""Construction of the training request that retrains a stored model on newer data."""

from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.core.errors import ServiceError
from app.datasets import service as datasets
from app.datasets.tables import Dataset
from app.jobs.schemas import RetrainRequest, TrainPlan
from app.models.references import resolve_model
from app.models.service import load_record
from app.models.tables import Model, ModelContent
from engine.data.column_names import NameMatcher
from engine.preprocessing.spec_validation import validate_spec


def build_retrain_plan(session: Session, ref: str, request: RetrainRequest) -> TrainPlan:
    """Return the training request that retrains the model `ref` with its requested spec and its name.

    `request` selects the dataset and whether to promote. For a model from 0.1.0, the resolved spec is used.
    Raise 422 if there is no spec or no dataset, or if `request.promote` is set for an unnamed model.
    """
    model = resolve_model(session, ref)
    content_query = select(ModelContent.requested_spec, ModelContent.input_types)
    spec_fields, input_types = session.execute(content_query.where(ModelContent.model_id == model.id)).one()
    if spec_fields is None:
        if (record := load_record(session, model.id)) is None:
            detail = f"The model {ref!r} was imported, so it has no training spec. Use POST /jobs/train."
            raise ServiceError(422, "not_retrainable", detail)
        spec_fields = record.spec.model_dump(mode="json")
    if request.promote and model.name is None:
        detail = f"`promote` needs a model with a name, and {ref!r} has none."
        raise ServiceError(422, "invalid_request", detail)
    dataset = (
        datasets.resolve_dataset(session, request.dataset)
        if request.dataset is not None
        else _find_retraining_dataset(session, model)
    )
    job_fields = {"dataset": dataset.id, "name": model.name, "promote": request.promote, "is_retrain": True}
    plan = TrainPlan.model_validate(spec_fields | job_fields | {"requested_spec": spec_fields})
    return _exclude_new_inputs(plan, dataset, input_types) if request.promote else plan


def _find_retraining_dataset(session: Session, model: Model) -> Dataset:
    """Return the newest dataset named `model.dataset_name`, or raise 422 if there is none.

    If the model's dataset has no name, return the newest dataset created by appending rows to it.
    """
    if model.dataset_name is None:
        dataset = session.get(Dataset, model.dataset_id)
        if dataset and (newest_dataset := datasets.find_newest_dataset(session, dataset)) is not dataset:
            return newest_dataset
        cause = f"The model's dataset, {model.dataset_id}, has no name by which to find a newer one."
    else:
        query = select(Dataset).where(Dataset.name == model.dataset_name).order_by(Dataset.id.desc())
        if dataset := session.scalar(query.limit(1)):
            return dataset
        cause = f"The model was trained on {model.dataset_name!r}, and no dataset has that name any more."
    raise ServiceError(422, "not_retrainable", f"{cause} Set `dataset`.")


def _exclude_new_inputs(plan: TrainPlan, dataset: Dataset, input_types: dict[str, Any]) -> TrainPlan:
    """Return `plan` without the default features of `dataset` that are not in the model's `input_types`.

    Otherwise a column that was excluded in training as a constant or an identifier could become a new input,
    which blocks promotion.
    """
    if plan.features is not None:
        return plan
    schema, input_names = (
        dataset.to_stored_dataset(dataset.list_marked_ids()).schema,
        NameMatcher(input_types),
    )
    bound_spec = validate_spec(plan, schema)
    required_names = bound_spec.collect_typed_columns()
    new_names = [
        name
        for name in bound_spec.features
        if name not in required_names and input_names.find_match(name) is None
    ]
    return plan.model_copy(update={"exclude": [*plan.exclude, *new_names]})
