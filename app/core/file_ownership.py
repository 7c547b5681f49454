"""Ownership of stored files. A store may be shared, for example with a restored backup.

A database records each key with its owner id before it stores the file, and deletes a file only while that
record has its current owner id. A restored copy has the records but another owner id. The owner id is the
database's fingerprint plus the store's claim token, so a new token revokes every database's ownership.
"""

import logging
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime

from obstore.exceptions import BaseError as StorageError
from sqlalchemy import delete, func, insert, select, update
from sqlalchemy.orm import Mapped, Session, mapped_column

from app.core.database import UNAVAILABLE_ERRORS, Base, build_now_expression, build_upsert
from app.core.database_fingerprint import get_fingerprint
from app.core.resources import Resources
from app.core.storage import DATABASES_PREFIX, DATASETS_PREFIX, OUTPUTS_PREFIX, Store

log = logging.getLogger(__name__)

_CLAIM_TOKEN_KEY = f"{DATABASES_PREFIX}/claim"


class StoredFile(Base):
    """A file's ownership record. It is inserted before the file is stored, and deleted after the file."""

    __tablename__ = "stored_files"

    key: Mapped[str] = mapped_column(primary_key=True)
    owner_id: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=build_now_expression())


@dataclass(frozen=True)
class StoreStatus:
    """The store's files, counted by their relation to one database."""

    owned_count: int
    claimable_count: int
    """Recorded in this database with another owner id."""
    unknown_count: int
    """Not recorded in this database."""


def get_owner_id(resources: Resources) -> str:
    """Return this database's file owner id: its fingerprint plus the last `fitwell store claim` token.

    Call it outside a transaction. Don't cache the result: `fitwell store claim` or a failover changes it
    while the process runs.
    """
    with _begin_owner_transaction(resources) as (_, owner_id):
        return owner_id


@contextmanager
def _begin_owner_transaction(resources: Resources) -> Iterator[tuple[Session, str]]:
    """Yield a write transaction and the id under which the database currently owns stored files."""
    claim_token = _read_claim_token(resources.store)
    with resources.database.begin_write() as session:
        yield session, get_fingerprint(resources, session) + claim_token


def _read_claim_token(store: Store) -> str:
    """Return the random token that the last `fitwell store claim` wrote to `store`, or an empty string."""
    try:
        return bytes(store.objects.get(_CLAIM_TOKEN_KEY).bytes()).decode()
    except FileNotFoundError:
        return ""


def register_file(resources: Resources, *keys: str) -> None:
    """Record this database as the owner of the store files `keys`. Call it before `Store.put_file`.

    Each key must have a random component, so that no other database uses it.
    """
    with _begin_owner_transaction(resources) as (session, owner_id):
        session.connection().execute(insert(StoredFile), [{"key": key, "owner_id": owner_id} for key in keys])


def delete_owned_files(resources: Resources, keys: Collection[str]) -> int:
    """Delete the files in `keys` that this database owns, and return their count.

    Their ownership records are deleted too. No dataset or job may still reference any of `keys`.
    """
    if not keys:
        return 0
    is_owned = StoredFile.key.in_(keys) & (StoredFile.owner_id == get_owner_id(resources))
    with resources.database.begin_read() as session:
        owned_keys = session.scalars(select(StoredFile.key).where(is_owned)).all()
    for key in owned_keys:
        resources.store.delete_file(key)
    with resources.database.begin_write() as session:
        session.execute(delete(StoredFile).where(StoredFile.key.in_(owned_keys)))
    return len(owned_keys)


def discard_owned_file(resources: Resources, key: str) -> None:
    """Delete the file `key` if this database owns it. Call it after deleting the row that references it.

    Store and database errors are ignored, because the periodic orphan cleanup deletes the file later.
    """
    with suppress(StorageError, OSError, *UNAVAILABLE_ERRORS):
        delete_owned_files(resources, [key])


def list_files(store: Store) -> dict[str, datetime]:
    """Return the modification time of each dataset and job output in `store`, by key."""
    return dict(file for prefix in (DATASETS_PREFIX, OUTPUTS_PREFIX) for file in store.list_files(prefix))


def get_store_status(resources: Resources) -> StoreStatus:
    """Count the stored files by ownership status.

    A file is owned if this database records it under its current owner id, claimable if under another owner
    id, and unknown if this database has no record of it.
    """
    keys, owner_id = list_files(resources.store).keys(), get_owner_id(resources)
    with resources.database.begin_read() as session:
        records = session.execute(select(StoredFile.key, StoredFile.owner_id))
        owner_ids = [record.owner_id for record in records if record.key in keys]
    owned_count = owner_ids.count(owner_id)
    return StoreStatus(owned_count, len(owner_ids) - owned_count, len(keys) - len(owner_ids))


def claim_files(resources: Resources, include_unknown: bool = False) -> None:
    """Make this database the owner of its recorded files, and revoke other databases' ownership.

    If `include_unknown` is true, also claim the files that it has no record of.
    """
    unknown_keys = list_files(resources.store) if include_unknown else {}
    # The token is replaced first, so that an interrupted claim leaves no owner instead of two.
    with resources.store.create_scratch_directory() as directory:
        (directory / "token").write_text(f"/{secrets.token_hex(8)}")
        resources.store.put_file(_CLAIM_TOKEN_KEY, directory / "token")
    with _begin_owner_transaction(resources) as (session, owner_id):
        session.execute(update(StoredFile).values(owner_id=owner_id))
        if unknown_keys:
            records = [{"key": key, "owner_id": owner_id} for key in unknown_keys]
            session.execute(build_upsert(session, StoredFile).on_conflict_do_nothing(), records)


def log_claimable_files(resources: Resources) -> bool:
    """Log a warning if this database has recorded files that it doesn't own. Return whether it logged."""
    is_claimable = StoredFile.owner_id != get_owner_id(resources)
    with resources.database.begin_read() as session:
        file_count = session.execute(select(func.count()).where(is_claimable)).scalar_one()
    if file_count:
        log.warning(
            "This database does not own some of its stored files, and never deletes them. "
            "Unless it is a copy whose original still uses the store, run `fitwell store claim`",
            extra={"files": file_count},
        )
    return file_count > 0
