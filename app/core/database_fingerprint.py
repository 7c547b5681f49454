"""A database's fingerprint: equal in all of its processes and after a restart, and different in a copy.

A backup copies every row, so the fingerprint comes from where the database is stored. It uses no host name,
URL or absolute path, because those differ between the containers of one deployment.
"""

import secrets
from pathlib import Path

import psutil
from sqlalchemy import text
from sqlalchemy.orm import Mapped, Session, mapped_column

from app.core.database import Base, build_upsert
from app.core.resources import SQLITE_FILE, STORE_DIRECTORY, Resources

# Migration 0008 writes this value too.
_DATA_DIRECTORY_FINGERPRINT = "data-directory"

# pg_restore changes the table's OID, the database's OID or the cluster's identifier. A physical copy keeps
# all three, but loses the token if it was taken from a running server, and on one host needs another port.
_POSTGRES_FINGERPRINT = text("""
    SELECT concat_ws('-', system_identifier, pg_database.oid, instance_token.tableoid,
                     current_setting('port'), token)
    FROM instance_token, pg_control_system(), pg_database
    WHERE datname = current_database()
""")


class InstanceToken(Base):
    """A single random token, on Postgres.

    The table is UNLOGGED, so it is empty in a base backup, on a standby and after crash recovery.
    """

    __tablename__ = "instance_token"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    token: Mapped[str]


def get_fingerprint(resources: Resources, session: Session) -> str:
    """Return a string that identifies this database instance, and differs in a restored backup.

    `session` must be a write transaction, because the first call on Postgres inserts a random token.
    """
    if resources.database.is_postgres:
        insert_token = build_upsert(session, InstanceToken).values(id=1, token=secrets.token_hex(8))
        session.execute(insert_token.on_conflict_do_nothing())
        return str(session.execute(_POSTGRES_FINGERPRINT).scalar_one())
    database_path = Path(str(resources.database.url.database)).resolve()
    if _is_in_same_data_directory(database_path, resources.store.directory):
        # Copying the directory copies the store too, so each copy owns the files in its own store.
        return _DATA_DIRECTORY_FINGERPRINT
    # No file copy preserves a ctime. The database file's ctime changes on every write, so use that of a
    # sidecar file that is never written.
    instance_path = database_path.with_name(f"{database_path.name}.instance")
    instance_path.open("a").close()
    return f"{database_path.stat().st_ino}-{instance_path.stat().st_ctime_ns}"


def _is_in_same_data_directory(database_path: Path, store_directory: Path | None) -> bool:
    """Return whether the database and the store are at their default paths in one data directory.

    Return False for a symbolic link or a mount point, which two data directories can share.
    """
    expected_directory = database_path.with_name(STORE_DIRECTORY)
    if database_path.name != SQLITE_FILE or store_directory is None:
        return False
    return store_directory.resolve() == expected_directory and not any(
        Path(partition.mountpoint) in (expected_directory, database_path)
        for partition in psutil.disk_partitions(all=True)
    )
