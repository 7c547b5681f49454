"""Database queries for the links and choices on pages."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from sqlalchemy import Row, select
from sqlalchemy.orm import Session

from app.datasets.tables import Dataset
from app.jobs.tables import Job
from app.models.references import LIVE
from app.models.tables import Alias, Model

_MAX_CHOICES = 50


def find_existing_ids(session: Session, resource_ids: Iterable[str | None]) -> set[str]:
    """Return those of `resource_ids` whose dataset, job or model has not been deleted. None is ignored."""
    requested_ids = set(filter(None, resource_ids))
    return {
        resource_id
        for id_column in (Dataset.id, Job.id, Model.id)
        for resource_id in session.scalars(select(id_column).where(id_column.in_(requested_ids)))
    }


def list_dataset_choices(session: Session) -> Sequence[Row[str, str | None, int, datetime]]:
    """Return the id, name, row count and creation time of the `_MAX_CHOICES` newest datasets."""
    query = select(Dataset.id, Dataset.name, Dataset.rows, Dataset.created_at)
    return session.execute(query.order_by(Dataset.id.desc()).limit(_MAX_CHOICES)).all()


def has_dataset_named(session: Session, name: str | None) -> bool:
    """Return whether a dataset called `name` exists. False if `name` is None."""
    return name is not None and bool(session.scalar(select(Dataset.id).where(Dataset.name == name).limit(1)))


def list_outdated_model_names(session: Session, dataset: Dataset) -> Sequence[str]:
    """Return the model names whose live version was trained on an older upload of `dataset.name`.

    At most `_MAX_CHOICES` names are returned, in sorted order, and none if `dataset` is unnamed.
    """
    if dataset.name is None:
        return []
    query = (
        select(Alias.name)
        .join(Model, Model.id == Alias.model_id)
        .where(Alias.alias == LIVE, Model.dataset_name == dataset.name, Model.dataset_id < dataset.id)
    )
    return session.scalars(query.order_by(Alias.name).limit(_MAX_CHOICES)).all()
