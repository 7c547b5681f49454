"""Atomic storage of a dataset's files and row: a failure leaves neither."""

from collections.abc import Callable, Mapping
from pathlib import Path

from sqlalchemy.orm import Session

from app.api.idempotency import IdempotencyContext
from app.core.database import generate_id
from app.core.file_ownership import register_file
from app.core.resources import Resources
from app.core.storage import DATASETS_PREFIX
from app.datasets import service
from app.datasets.schemas import DatasetView
from app.datasets.tables import Dataset


def generate_file_keys() -> tuple[str, str]:
    """Return new store keys for a Parquet file and for its source file."""
    return f"{DATASETS_PREFIX}/{generate_id('table')}.parquet", f"{DATASETS_PREFIX}/{generate_id('source')}"


def commit_dataset(
    resources: Resources,
    paths_by_key: Mapping[str, Path],
    build_dataset: Callable[[Session], Dataset],
    body_digest: bytes,
    idempotency: IdempotencyContext,
) -> DatasetView:
    """Put the files `paths_by_key` in the store, and insert the row that `build_dataset` returns.

    Return the dataset's API representation. `build_dataset` runs under `lock_datasets`, so ids increase in
    insertion order. `idempotency` detects a retry by `body_digest`, the hash of the request body. The files
    are discarded if the insert fails or a retry resolves to an existing dataset.
    """
    register_file(resources, *paths_by_key)
    is_referenced = False

    def insert_dataset() -> str:
        """Insert the row from `build_dataset` and return its id. Set `is_referenced` if the row is new."""
        nonlocal is_referenced
        service.lock_datasets(session)
        session.add(dataset := build_dataset(session))
        is_new = dataset in session.new
        session.flush()
        is_referenced = is_new
        return dataset.id

    try:
        resources.store.put_files(paths_by_key)
        with resources.database.begin_write() as session:
            dataset_id = idempotency.create_resource_once(session, body_digest, Dataset, insert_dataset)
            view = service.convert_to_view(service.resolve_dataset(session, dataset_id))
    except Exception:
        # A Postgres commit can succeed although the client sees an error. Defer to periodic cleanup.
        is_referenced = is_referenced and resources.database.is_postgres
        raise
    finally:
        for key in () if is_referenced else paths_by_key:
            resources.store.discard_file(key)
    return view
