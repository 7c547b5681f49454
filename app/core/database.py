"""SQLite and Postgres engines, read and write transactions, and shared column types and SQL builders."""

import re
import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

import orjson
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import DeclarativeBase, Session
from sqlalchemy.sql.functions import FunctionElement

# Maximum wait for a connection or lock, after which the request fails with a retryable 503.
LOCK_TIMEOUT_SECONDS = 45

# Raised when the database is unreachable or a lock wait times out. Retrying later is safe.
# Postgres reports an idle-in-transaction timeout as `InternalError`.
UNAVAILABLE_ERRORS = (
    sa.exc.OperationalError,
    sa.exc.InterfaceError,
    sa.exc.InternalError,
    sa.exc.TimeoutError,
)


class Timestamp(sa.TypeDecorator[datetime]):
    """A UTC datetime stored as Unix seconds, so that comparison and arithmetic match in both databases."""

    impl = sa.Double
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> float | None:
        """Convert the datetime `value` to Unix seconds."""
        return None if value is None else value.timestamp()

    def process_result_value(self, value: float | None, dialect: sa.Dialect) -> datetime | None:
        """Convert `value` from Unix seconds to a UTC datetime."""
        return None if value is None else datetime.fromtimestamp(value, UTC)


Json = sa.JSON(none_as_null=True)


class Base(DeclarativeBase):
    """The declarative base of all tables, with the constraint naming convention and column type map."""

    metadata = sa.MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
        }
    )
    type_annotation_map = {
        str: sa.Text,
        int: sa.BigInteger,
        float: sa.Double,
        datetime: Timestamp,
        dict[str, Any]: Json,
        list[Any]: Json,
    }


class _EpochSeconds(FunctionElement[float]):
    """A SQL expression for the database's current time in Unix seconds."""

    type = sa.Double()
    inherit_cache = True


@compiles(_EpochSeconds, "sqlite")
def _compile_sqlite_epoch(*_: object, **__: object) -> str:
    """Return the SQLite expression for the current Unix time. Julian day 2440587.5 is the Unix epoch."""
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(_EpochSeconds, "postgresql")
def _compile_postgres_epoch(*_: object, **__: object) -> str:
    """Return the Postgres expression for the current Unix time in seconds."""
    return "date_part('epoch', clock_timestamp())"


def build_now_expression(offset_seconds: float = 0.0) -> sa.ColumnElement[datetime]:
    """Return SQL for the database's current time plus `offset_seconds`, which avoids host clock skew."""
    return sa.type_coerce(_EpochSeconds() + float(offset_seconds), Timestamp)


def generate_id(prefix: str) -> str:
    """Return a unique id: `prefix`, an underscore and 24 hexadecimal digits that sort by creation time."""
    return f"{prefix}_{time.time_ns():016x}{secrets.token_hex(4)}"


def build_upsert(session: Session, table: type[Base]) -> postgresql.Insert | sqlite.Insert:
    """Return an INSERT into `table` in the dialect of `session`, with the `on_conflict_*` methods."""
    is_postgres = session.get_bind().dialect.name == "postgresql"
    return postgresql.insert(table) if is_postgres else sqlite.insert(table)


def parse_database_url(url: str) -> sa.URL:
    """Parse a database `url`, which may list several Postgres servers: `//user@host:port,host:port/name`."""
    match = re.fullmatch(r"(postgres[^/]*://(?:[^@]*@)?)([^@/?]*,[^@/?]*)([/?].*)?", url)
    if match is None:
        return sa.make_url(url)
    addresses = [urlsplit(f"//{address}") for address in match[2].split(",")]
    query = {
        "host": ",".join(address.hostname or "" for address in addresses),
        "port": ",".join(str(address.port or 5432) for address in addresses),
        "target_session_attrs": "read-write",  # skip standbys
    }
    parsed_url = sa.make_url(match[1] + (match[3] or ""))
    return parsed_url.set(query={**query, **parsed_url.query})


class Database:
    """Connection pools for one database. It connects lazily; transactions begin at their first statement."""

    def __init__(self, url: str | sa.URL) -> None:
        """Create the read and write engines for `url`, without connecting."""
        self.url = parse_database_url(url) if isinstance(url, str) else url
        self.is_postgres = self.url.get_backend_name() != "sqlite"
        if self.is_postgres:
            self.engine = _create_postgres_engine(self.url)
            self._read_engine: sa.Engine = self.engine.execution_options(postgresql_readonly=True)
        else:
            # SQLite allows one writer. A pool of one queues this process's threads in order. IMMEDIATE waits
            # for other processes at BEGIN, whereas upgrading a read lock later would fail without waiting.
            self.engine = _create_sqlite_engine(self.url, "BEGIN IMMEDIATE", pool_size=1, max_overflow=0)
            self._read_engine = _create_sqlite_engine(
                self.url, "BEGIN", pool_size=8, max_overflow=32, read_only=True
            )

    def begin_read(self) -> AbstractContextManager[Session]:
        """Open a read-only transaction, which neither blocks nor is blocked by writers."""
        return _begin_transaction(self._read_engine)

    def begin_write(self) -> AbstractContextManager[Session]:
        """Open a transaction that commits durably on exit. Keep it short: SQLite blocks other writers."""
        return _begin_transaction(self.engine)

    def close(self) -> None:
        """Close all pooled connections."""
        self._read_engine.dispose()
        self.engine.dispose()


@contextmanager
def _begin_transaction(engine: sa.Engine) -> Iterator[Session]:
    """Yield a session that commits on normal exit and rolls back on an exception."""
    with Session(engine, expire_on_commit=False) as session:
        yield session
        session.commit()


def _create_engine(url: sa.URL, **options: Any) -> sa.Engine:
    """Create an SQLAlchemy engine for `url`, with the defaults common to SQLite and Postgres.

    `options` are further arguments of `sqlalchemy.create_engine`.
    """
    return sa.create_engine(
        url,
        hide_parameters=True,  # parameters are user data, which error messages would otherwise include
        pool_timeout=LOCK_TIMEOUT_SECONDS,
        json_serializer=lambda value: orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY).decode(),
        json_deserializer=orjson.loads,
        **options,
    )


def _create_postgres_engine(url: sa.URL) -> sa.Engine:
    """Create a psycopg engine. Query parameters in `url` override the connection defaults."""
    default_parameters = {
        "application_name": "fitwell",
        "client_encoding": "utf8",  # otherwise an SQL_ASCII database returns text as bytes
        "connect_timeout": "3",
        # Detect within seconds a server that failed without closing its connections.
        "tcp_user_timeout": "10000",
        "keepalives_idle": "5",
        "keepalives_interval": "2",
    }
    url = url.set(drivername="postgresql+psycopg", query={**default_parameters, **url.query})
    engine = _create_engine(url, pool_pre_ping=True, pool_size=10, max_overflow=10)

    @sa.event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: object) -> None:
        """Set the idle transaction timeout, so that a suspended process can't hold row locks forever."""
        connection.execute(f"SET idle_in_transaction_session_timeout = '{LOCK_TIMEOUT_SECONDS}s'")
        connection.commit()

    return engine


def _create_sqlite_engine(
    url: sa.URL, begin_statement: str, *, read_only: bool = False, **pool_options: int
) -> sa.Engine:
    """Create an engine for the SQLite `url`, whose transactions start with `begin_statement`.

    If `read_only` is true, its connections reject writes. `pool_options` configure the connection pool.
    """
    # `isolation_level=None` disables the driver's implicit BEGIN.
    engine = _create_engine(
        url, connect_args={"timeout": LOCK_TIMEOUT_SECONDS, "isolation_level": None}, **pool_options
    )

    @sa.event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _: object) -> None:
        """Enable foreign keys, durable commits and, if `read_only`, read-only mode."""
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")  # on macOS, fsync alone doesn't reach the disk
        # Some builds overwrite every freed page, so that a deletion needs as much disk space as it frees.
        connection.execute("PRAGMA secure_delete = FAST")
        connection.execute(f"PRAGMA query_only = {read_only}")

    @sa.event.listens_for(engine, "begin")
    def begin_transaction(connection: sa.Connection) -> None:
        """Start a transaction on `connection` with `begin_statement`, instead of the driver's BEGIN."""
        connection.exec_driver_sql(begin_statement)

    return engine
