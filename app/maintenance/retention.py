"""`fitwell prune`: deletion of old jobs, and of old unreferenced models and datasets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, delete, exists, func, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import InstrumentedAttribute, Session, aliased

from app.core.database import build_now_expression
from app.core.disk_reserve import release_disk_reserve
from app.core.file_ownership import delete_owned_files, log_claimable_files
from app.core.resources import Resources
from app.datasets.service import delete_dataset_rows
from app.datasets.tables import Dataset
from app.jobs.tables import Job
from app.models.service import UNALIASED, delete_unaliased_models
from app.models.tables import Change, Model

# Rows per transaction, small enough that a server on the same database isn't blocked for long.
_BATCH_SIZE = 500

Condition = ColumnElement[bool]
# The number of deleted rows, and the keys of the files that are no longer referenced.
Deletion = tuple[int, Sequence[str]]
RowDeleter = Callable[[Session, Condition], Deletion]


@dataclass(frozen=True)
class PruneCounts:
    """The number of rows deleted from each table. The CLI prints the field names."""

    jobs: int
    models: int
    datasets: int


def prune_old_resources(resources: Resources, older_than: timedelta, dry_run: bool = False) -> PruneCounts:
    """Delete the jobs, unused models and unused datasets older than `older_than`, and return the counts.

    If `dry_run` is true, only count them.
    """
    log_claimable_files(resources)
    with resources.database.begin_read() as session:
        cutoff = session.execute(select(build_now_expression(-older_than.total_seconds()))).scalar_one()

    def prune_table(
        id_column: InstrumentedAttribute[str], is_prunable: Condition, delete_rows: RowDeleter
    ) -> int:
        """Delete the rows matching `is_prunable` with `delete_rows`, and return their count.

        `id_column` is the table's primary key. If `dry_run` is true, only count the rows.
        """
        if not dry_run:
            return _delete_in_batches(resources, id_column, is_prunable, delete_rows)
        with resources.database.begin_read() as session:
            return session.execute(select(func.count(id_column)).where(is_prunable)).scalar_one()

    with release_disk_reserve(resources.database):
        return PruneCounts(
            jobs=prune_table(Job.id, _build_old_job_condition(cutoff), _delete_jobs),
            models=prune_table(Model.id, _build_unused_model_condition(cutoff), _delete_models),
            datasets=prune_table(Dataset.id, _build_unused_dataset_condition(cutoff), delete_dataset_rows),
        )


# No condition depends on an earlier deletion, so a dry run counts exactly what a real run deletes.
def _build_old_job_condition(cutoff: datetime) -> Condition:
    """Return the SQL condition for jobs that ended before `cutoff`."""
    return Job.ended_at.is_not(None) & (Job.ended_at < cutoff)


def _build_unused_model_condition(cutoff: datetime) -> Condition:
    """Return the SQL condition for models created before `cutoff` that no alias or pending job needs.

    A version that an alias change replaced at or after `cutoff` doesn't match.
    """
    # Keep a version that an alias pointed to after `cutoff`: a rollback would restore it.
    is_recently_replaced = exists().where(
        Change.name == Model.name, Change.previous_version == Model.version, Change.changed_at >= cutoff
    )
    is_job_input = exists().where(Job.needed_model_id == Model.id)
    return (Model.created_at < cutoff) & UNALIASED & ~is_recently_replaced & ~is_job_input


def _build_unused_dataset_condition(cutoff: datetime) -> Condition:
    """Return the SQL condition for prunable datasets created before `cutoff`.

    Such a dataset is unnamed or superseded, and referenced only by prunable jobs and models.
    """
    newer_dataset = aliased(Dataset)
    is_superseded = exists().where(newer_dataset.name == Dataset.name, newer_dataset.id > Dataset.id)
    return (
        (Dataset.created_at < cutoff)
        & (Dataset.name.is_(None) | is_superseded)
        & ~exists().where(Job.dataset_id == Dataset.id, ~_build_old_job_condition(cutoff))
        & ~exists().where(Model.dataset_id == Dataset.id, ~_build_unused_model_condition(cutoff))
    )


def _delete_jobs(session: Session, condition: Condition) -> Deletion:
    """Delete the jobs matching `condition`, and return their count and output keys."""
    output_keys = session.scalars(delete(Job).where(condition).returning(Job.output_key)).all()
    return len(output_keys), [key for key in output_keys if key is not None]


def _delete_models(session: Session, condition: Condition) -> Deletion:
    """Delete the unaliased models matching `condition`, and return (their count, an empty key tuple)."""
    return delete_unaliased_models(session, session.scalars(select(Model.id).where(condition)).all()), ()


def _delete_in_batches(
    resources: Resources,
    id_column: InstrumentedAttribute[str],
    is_prunable: Condition,
    delete_rows: RowDeleter,
) -> int:
    """Delete the rows matching `is_prunable` and their stored files, and return the row count.

    `delete_rows` deletes one batch, and returns its row count and file keys. Batches are in the order of
    `id_column`, the table's primary key.
    """
    deleted_count, last_id = 0, ""
    while True:
        with resources.database.begin_read() as session:
            batch_ids = session.scalars(
                select(id_column)
                .where(is_prunable, id_column > last_id)
                .order_by(id_column)
                .limit(_BATCH_SIZE)
            ).all()
        if not batch_ids:
            return deleted_count
        try:
            with resources.database.begin_write() as session:
                row_count, file_keys = delete_rows(session, id_column.in_(batch_ids) & is_prunable)
        except IntegrityError:  # a job that references one of the rows was just submitted
            continue
        delete_owned_files(resources, file_keys)
        deleted_count, last_id = deleted_count + row_count, batch_ids[-1]
