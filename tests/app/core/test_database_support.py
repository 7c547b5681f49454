"""Databases as they are deployed: encodings, collations, failover URLs and old SQLite versions."""

import fcntl
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa

from app.core.database import Database
from app.core.durability import sync_path
from app.core.errors import ServiceError
from app.core.settings import Settings
from app.maintenance.migrations import migrate_database
from tests.support.api import train_model, upload_dataset
from tests.support.programs import allocate_port


def test_server_on_sql_ascii_database_round_trips_unicode(postgres, start_server):
    client = start_server(
        database_url=postgres.create_database("ENCODING SQL_ASCII TEMPLATE template0")
    ).client
    dataset = upload_dataset(client, "größe,価格\n" + "".join(f"{row},{2 * row}\n" for row in range(30)))
    model = client.get(f"/models/{train_model(client, dataset, '価格')['model_id']}").json()
    assert (model["target"], model["inputs"][0]["name"]) == ("価格", "größe")


def test_migrate_on_latin1_database_raises_with_hint(postgres):
    url = postgres.create_database("ENCODING LATIN1 TEMPLATE template0")
    with closing(Database(url)) as database, pytest.raises(ServiceError, match=r"LATIN1.*--encoding UTF8"):
        migrate_database(database)


def test_id_columns_under_danish_collation_sort_by_bytes(postgres):
    url = postgres.create_database("LOCALE_PROVIDER icu ICU_LOCALE 'da' TEMPLATE template0")
    with closing(Database(url)) as database:
        migrate_database(database)
        with database.begin_read() as session:
            assert session.scalar(sa.text("SELECT 'ds_aa' > 'ds_ab'"))
            for table in ("datasets", "jobs", "models", "api_keys"):
                # The literals take the collation of the column.
                query = f"SELECT id FROM {table} UNION SELECT 'ds_ab' UNION SELECT 'ds_aa' ORDER BY id"
                assert session.scalars(sa.text(query)).all() == ["ds_aa", "ds_ab"], table


@pytest.mark.parametrize("first_host", ["127.0.0.1", "[::1]"])
def test_multi_host_url_with_first_server_down_connects_to_second(postgres, first_host):
    url = postgres.create_database().replace("@", f":p%40ss,word@{first_host}:{allocate_port()},")
    with closing(Database(Settings(database_url=url).database_url.get_secret_value())) as database:
        assert database.url.password == "p@ss,word"
        with database.begin_read() as session:
            assert session.scalar(sa.text("SHOW port")) == str(postgres.port)


def test_migrate_with_old_sqlite_names_required_version(monkeypatch, tmp_path):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with (
        closing(Database(f"sqlite:///{tmp_path}/old.db")) as database,
        pytest.raises(ServiceError, match=r"3\.35"),
    ):
        migrate_database(database)


def test_sqlite_commit_and_file_sync_request_full_fsync(monkeypatch, tmp_path):
    """Only macOS has F_FULLFSYNC, so this checks the requests and not their effect."""
    with closing(Database(f"sqlite:///{tmp_path}/a.db")) as database, database.begin_write() as session:
        assert session.scalar(sa.text("PRAGMA fullfsync")) == 1
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _descriptor, command: commands.append(command))
    sync_path(tmp_path / "a.db")
    assert commands == [51]
