"""The local key: the `write` key that `serve` creates, so that a default server is secure and usable."""

import fcntl
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import text, update
from sqlalchemy.orm import Session

from app.auth.key_file import KEY_FILE_NAME, read_key_file, write_key_file
from app.auth.scopes import KeyScope
from app.auth.service import create_key, has_created_keys, hash_secret
from app.auth.tables import ApiKey
from app.core.database import Database, build_now_expression

log = logging.getLogger(__name__)

_POSTGRES_FINGERPRINT = text(
    "SELECT system_identifier || '/' || oid FROM pg_control_system(), pg_database "
    "WHERE datname = current_database()"
)


def synchronize_local_key(database: Database, data_dir: Path, *, may_create: bool) -> str | None:
    """Return the active API key in `data_dir/local.key`, creating one if necessary, or None.

    If the file is missing, or its key is unknown or revoked, revoke in `database` the key previously stored
    there. Then create a new key if `may_create` is true and `fitwell keys create` has never been run.
    """
    key_path = data_dir.resolve() / KEY_FILE_NAME
    key_file = f"{socket.gethostname()}:{key_path}"
    with _lock_directory(data_dir):
        secret = read_key_file(data_dir)
        with database.begin_write() as session:
            fingerprint = _get_database_fingerprint(database, session)
            location_values = {"key_file": key_file, "database_fingerprint": fingerprint}
            active_keys_update = update(ApiKey).where(
                ApiKey.key_file.is_not(None), ApiKey.revoked_at.is_(None)
            )
            if secret is not None:
                # The update records the new location of a data directory that was moved.
                matching_key_update = active_keys_update.where(ApiKey.digest == hash_secret(secret.encode()))
                if session.scalar(matching_key_update.values(location_values).returning(ApiKey.id)):
                    key_path.chmod(0o600)  # a copy may have lost the mode
                    return secret
            is_same_file = ApiKey.key_file == key_file
            if not database.is_postgres:
                # Hosts don't share SQLite, so another host name means a restore or a recreated container.
                is_same_file = ApiKey.key_file.endswith(f":{key_path}", autoescape=True)
            # Keys of other data directories on this database stay active. Keys inherited by a restore do not.
            replaced_keys_update = active_keys_update.where(
                is_same_file | (ApiKey.database_fingerprint != fingerprint)
            )
            for key_id in session.scalars(
                replaced_keys_update.values(revoked_at=build_now_expression()).returning(ApiKey.id)
            ):
                log.info("Revoked a local key that %s does not hold", key_path, extra={"key_id": key_id})
            if not may_create or has_created_keys(session):
                return None
            secret = create_key(session, KeyScope.WRITE, **location_values)
        # Written after the commit: a crash here leaves an unused key, which the next start revokes.
        write_key_file(data_dir, secret)
        return secret


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` exclusively, so that servers that start concurrently create only one key."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _get_database_fingerprint(database: Database, session: Session) -> str:
    """Return an identifier of the database that differs in a copy restored elsewhere."""
    if database.is_postgres:
        return str(session.scalar(_POSTGRES_FINGERPRINT))
    return str(Path(str(database.url.database)).resolve())
