"""Lookup, listing, profiling and deletion of datasets."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sqlalchemy import ColumnElement, bindparam, delete, exists, func, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from app.api.pagination import Page, Paging, fetch_page
from app.core.errors import ServiceError
from app.core.file_ownership import discard_owned_file
from app.core.resources import Resources
from app.datasets.parser_pool import PARSER_POOL
from app.datasets.profile.builder import build_profile
from app.datasets.profile.schemas import Profile
from app.datasets.schemas import ID_PREFIX, DatasetView
from app.datasets.stored_dataset import StoredDataset
from app.datasets.tables import Dataset, Segment
from engine.core.errors import DataUnavailableError
from engine.data.column_names import NameMatcher

_DATASETS_LOCK_ID = 0x64617461  # arbitrary, but unique among the advisory lock ids
_MAX_SHORT_PROFILE_CELLS = 1_000_000
_MAX_CACHED_PROFILES = 8
# A column's profile takes several kilobytes.
_MAX_CACHED_PROFILE_ENTRIES = 15_000
_profile_cache: dict[tuple[str, str | None, tuple[str, ...]], Profile] = {}
_profile_cache_lock = threading.Lock()
_ID_QUERY = select(Dataset).where(Dataset.id == bindparam("ref"))
_NAME_QUERY = select(Dataset).where(Dataset.name == bindparam("ref")).order_by(Dataset.id.desc()).limit(1)


def resolve_dataset(session: Session, ref: str) -> Dataset:
    """Return the dataset whose id is `ref`, or the newest one named `ref`. Raise a 404 if none exists."""
    dataset = session.scalar(_ID_QUERY if ref.startswith(f"{ID_PREFIX}_") else _NAME_QUERY, {"ref": ref})
    if dataset is None:
        detail = f"There is no dataset {ref[:100]!r}. Upload it, or list the datasets with GET /datasets."
        raise ServiceError(404, "dataset_not_found", detail)
    return dataset


def find_newest_dataset(session: Session, dataset: Dataset) -> Dataset:
    """Return the newest dataset with the name of `dataset` or, if it is unnamed, with its store `key`."""
    is_related = Dataset.key == dataset.key if dataset.name is None else Dataset.name == dataset.name
    return session.scalars(select(Dataset).where(is_related).order_by(Dataset.id.desc()).limit(1)).one()


def lock_datasets(session: Session) -> None:
    """Serialize the transactions that insert or delete datasets. SQLite serializes all writers anyway."""
    if session.get_bind().dialect.name == "postgresql":
        session.execute(select(func.pg_advisory_xact_lock(_DATASETS_LOCK_ID)))


def resolve_dataset_id(session: Session, ref: str) -> str:
    """Return `ref` if it is a dataset id, and otherwise the id of the newest dataset named `ref`.

    An id is not checked for existence, because jobs and models may refer to a deleted dataset.
    """
    return ref if ref.startswith(f"{ID_PREFIX}_") else resolve_dataset(session, ref).id


@contextmanager
def translate_deleted_dataset_error(resources: Resources, dataset_id: str) -> Iterator[None]:
    """Convert a `storage_unavailable` error in the `with` block to a 404 if `dataset_id` was deleted."""
    try:
        yield
    except (DataUnavailableError, ServiceError) as error:
        if error.code == "storage_unavailable":
            with resources.database.begin_read() as session:
                resolve_dataset(session, dataset_id)
        raise


def convert_to_view(dataset: Dataset) -> DatasetView:
    """Convert the database row `dataset` to its API response schema."""
    return DatasetView.model_validate(dataset, from_attributes=True)


def list_datasets(session: Session, paging: Paging, name: str | None = None) -> Page[DatasetView]:
    """Return a page of datasets, newest first, optionally filtered by `name`."""
    filters = {} if name is None else {"name": name}
    return fetch_page(session, Dataset, DatasetView, paging, **filters)


def get_profile(
    resources: Resources, dataset: StoredDataset, target: str | None, names: Sequence[str] | None = None
) -> Profile:
    """Return the statistics of `dataset` and its associations with `target`, cached or newly computed.

    `names` limits the columns that have statistics. A cache miss reads the entire dataset in the parser pool,
    so call this outside a transaction.
    """
    columns = dataset.schema.columns
    if target is not None:
        target = NameMatcher(columns).require_match(target, "`target`")
    names = tuple(names or columns)
    cache_key = dataset.id, target, names
    if (profile := _profile_cache.get(cache_key)) is None:
        pool, cell_count = resources.pools[PARSER_POOL], dataset.schema.row_count * len(columns)
        run_task = pool.run_short_task if cell_count <= _MAX_SHORT_PROFILE_CELLS else pool.run_task
        profile = run_task(build_profile, resources.store, dataset, target, names)
        with _profile_cache_lock:
            _profile_cache[cache_key] = profile
            while len(_profile_cache) > 1 and _is_profile_cache_full():
                del _profile_cache[next(iter(_profile_cache))]
    return profile


def _is_profile_cache_full() -> bool:
    """Return whether the cache has too many profiles, or too many column and association entries."""
    entry_count = sum(len(profile.columns) + len(profile.associations) for profile in _profile_cache.values())
    return len(_profile_cache) > _MAX_CACHED_PROFILES or entry_count > _MAX_CACHED_PROFILE_ENTRIES


def delete_dataset(resources: Resources, ref: str) -> None:
    """Delete the dataset `ref` (an id or name), and then the files that no other dataset references.

    Raise a 409 if a queued or running job uses it. Periodic cleanup removes files whose deletion fails.
    """
    try:
        with resources.database.begin_write() as session:
            _, file_keys = delete_dataset_rows(session, Dataset.id == resolve_dataset(session, ref).id)
    except IntegrityError:
        detail = (
            f"A queued or running job needs the dataset {ref!r}. Wait for it or cancel it: "
            f"GET /jobs?dataset={ref} lists its jobs."
        )
        raise ServiceError(409, "dataset_in_use", detail) from None
    for key in file_keys:
        discard_owned_file(resources, key)


def delete_dataset_rows(session: Session, condition: ColumnElement[bool]) -> tuple[int, list[str]]:
    """Delete the datasets that match `condition`, and the records of appended files that no other includes.

    Return the number of deleted datasets, and the keys of the files that are no longer referenced.
    """
    lock_datasets(session)
    deleted_rows = session.execute(
        delete(Dataset).where(condition).returning(Dataset.key, Dataset.source_key)
    ).all()
    source_keys = {row.key: row.source_key for row in deleted_rows}
    is_included = exists().where(Dataset.key == Segment.base_key, Dataset.rows > Segment.first_row)
    statement = delete(Segment).where(Segment.base_key.in_(source_keys), ~is_included)
    key_pairs: list[Sequence[str | None]] = list(
        session.execute(statement.returning(Segment.key, Segment.source_key))
    )
    shared_keys = set(session.scalars(select(Dataset.key).where(Dataset.key.in_(source_keys)).distinct()))
    key_pairs += (key_pair for key_pair in source_keys.items() if key_pair[0] not in shared_keys)
    return len(deleted_rows), [key for key_pair in key_pairs for key in key_pair if key is not None]
