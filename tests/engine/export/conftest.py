"""Fixtures for the SQL export tests."""

import sqlite3
from contextlib import closing

import duckdb
import psycopg
import pytest

from tests.support.sql_databases import Database


@pytest.fixture(scope="session", params=["sqlite", "postgres", "duckdb"])
def database(request):
    """Yield a `Database` for each dialect, in a non-UTC time zone where the dialect supports one."""
    if request.param == "postgres":
        url = request.getfixturevalue("_postgres").create_database().replace("+psycopg", "")
        connection = psycopg.connect(url, autocommit=True)
    else:
        connection = (sqlite3 if request.param == "sqlite" else duckdb).connect(":memory:")
    if request.param != "sqlite":
        connection.execute("SET TimeZone = 'Asia/Kathmandu'")
    with closing(connection):
        yield Database(request.param, connection)
