"""Reconstructs a job's request body from its stored plan, so that a page can submit it again."""

from typing import Any

import orjson
from sqlalchemy import select
from sqlalchemy.orm import Session

from app.jobs.handlers import JOB_HANDLERS
from app.jobs.schemas import JobView
from app.jobs.tables import Job

_RETRAIN_PLAN_FIELDS = ("dataset", "name", "promote", "exclude")


def load_request_body(session: Session, job: JobView) -> dict[str, Any]:
    """Return a body for `POST /jobs/KIND` that repeats `job`, without the fields that have their defaults."""
    plan_type = JOB_HANDLERS[job.kind].plan_type
    plan_json = session.scalars(select(Job.plan).where(Job.id == job.id)).one()
    plan = plan_type.model_validate(orjson.loads(plan_json))
    if job.kind == "predict":
        body = plan.model_dump(mode="json", exclude_defaults=True, exclude={"version"})
        return {"model": body.pop("model_id"), "dataset": body.pop("dataset_id")} | body
    fields: dict[str, Any] = plan.model_dump(mode="json") | {"dataset": job.dataset_id}
    if requested_spec := fields.get("requested_spec"):
        return dict(requested_spec) | {name: fields[name] for name in _RETRAIN_PLAN_FIELDS if fields[name]}
    # `exclude_defaults` would drop each section's `kind`, and miss the defaults that depend on `model`.
    required_names = {name for name, field in plan_type.model_fields.items() if field.is_required()}
    default_plan = plan_type.model_construct(**{name: getattr(plan, name) for name in required_names})
    default_fields = default_plan.model_dump(mode="json")
    if default_fields["model"] != fields["model"]:
        required_names |= {"shrink_dates", "detect_codes"}
    return {
        name: value
        for name, value in fields.items()
        if name in required_names or value != default_fields[name]
    }
