"""Migration of the database to this release's schema. Concurrent processes may run it safely."""

import fcntl
import itertools
import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path

import sqlalchemy as sa

from app.core.database import UNAVAILABLE_ERRORS, Database
from app.core.disk_reserve import release_disk_reserve
from app.core.errors import ServiceError

log = logging.getLogger(__name__)

_MIGRATION_LOCK_ID = int.from_bytes(b"fitwell")
_MIN_SQLITE_VERSION = (3, 35)  # for RETURNING


def migrate_database(database: Database, wait_seconds: float = 0) -> None:
    """Apply pending migrations atomically, retrying for `wait_seconds` while Postgres is unavailable.

    Raise `ServiceError` (503) if `database` is unusable, unsupported or migrated by a later release.
    """
    deadline = time.monotonic() + wait_seconds
    for attempt_index in itertools.count():
        try:
            _upgrade_schema(database)
            return
        except (sa.exc.DBAPIError, sqlite3.Error) as error:
            reason = str(getattr(error, "orig", error)).partition("\n")[0]
            if (
                not (database.is_postgres and isinstance(error, UNAVAILABLE_ERRORS))
                or time.monotonic() > deadline
            ):
                detail = f"Can't use the database: {reason}. Check FITWELL_DATABASE_URL."
                raise ServiceError(503, "database_unavailable", detail) from error
            if attempt_index == 0:
                log.warning("Waiting for the database", extra={"reason": reason})
            time.sleep(0.25)


def _upgrade_schema(database: Database) -> None:
    """Run Alembic to `head` under a lock. Raise `ServiceError` if the current revision is unknown."""
    revisions = list_revisions()
    with release_disk_reserve(database), _begin_exclusive_transaction(database) as connection:
        _check_database_support(connection)
        revision = None
        if sa.inspect(connection).has_table("alembic_version"):
            revision = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
        if revision not in {None, *revisions}:
            detail = (
                f"A later release of Fitwell has migrated this database to revision {revision}. "
                "Upgrade, or restore a backup."
            )
            raise ServiceError(503, "database_too_new", detail)
        if revision != revisions[-1]:
            _run_alembic(connection)


def list_revisions() -> list[str]:
    """Return this release's schema revisions in ascending order, from the names of the migration files."""
    names = (file.name for file in (files("migrations") / "versions").iterdir())
    return sorted(name.partition("_")[0] for name in names if name[0].isdigit())


def _run_alembic(connection: sa.Connection) -> None:
    """Apply the pending migrations in the transaction of `connection`."""
    # Imported lazily: it takes a tenth of a second, and most starts have no migration to apply.
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(files("migrations")).replace("%", "%%"))
    command.upgrade(config, "head")


def _check_database_support(connection: sa.Connection) -> None:
    """Raise `ServiceError` if SQLite is too old, or if the Postgres encoding is not UTF8 or SQL_ASCII."""
    if connection.dialect.name == "postgresql":
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        is_supported = encoding in ("UTF8", "SQL_ASCII")  # the latter stores UTF-8 unconverted
        detail = (
            f"The database's encoding is {encoding}, which can't hold every column name and label. Create a "
            "database with `createdb --encoding UTF8 --template template0`, and restore a pg_dump into it."
        )
    else:
        is_supported = sqlite3.sqlite_version_info >= _MIN_SQLITE_VERSION
        detail = (
            f"This Python uses SQLite {sqlite3.sqlite_version}, and Fitwell needs 3.35 or later. "
            "Use a Python with a later SQLite, or set FITWELL_DATABASE_URL to a Postgres database."
        )
    if not is_supported:
        raise ServiceError(503, "database_unsupported", detail)


@contextmanager
def _begin_exclusive_transaction(database: Database) -> Iterator[sa.Connection]:
    """Yield a connection in a transaction that excludes other migrating processes."""
    if not database.is_postgres:
        _enable_write_ahead_log(database)
    # On SQLite, BEGIN IMMEDIATE takes the lock.
    with database.engine.begin() as connection:
        if database.is_postgres:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK_ID)))
        yield connection


def _enable_write_ahead_log(database: Database) -> None:
    """Switch the SQLite file to WAL mode, which is persistent.

    Concurrent mode changes fail instead of waiting, so a lock file serializes them.
    """
    with Path(f"{database.url.database}.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        with closing(database.engine.raw_connection()) as connection:
            connection.cursor().execute("PRAGMA journal_mode = WAL")
