"""A seeded property test: exported SQL agrees with the service on a CSV file, however it is loaded."""

import csv
import sqlite3
import subprocess
import unicodedata
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from functools import partial
from random import Random

import duckdb
import pandas as pd
import psycopg
import pytest

from tests.support.api import train_model, upload_dataset
from tests.support.programs import require_program

COLUMNS = ["amount", "share", "code", "town", "member", "time", "y"]
CODES, TOWNS = ["007", "1.10", "3", "25"], ["Zürich", "zürich", "São Paulo", "(missing)", "Oslo"]
TIME_FORMATS = [
    "%Y-%m-%dT%H:%M:%S%:z",
    "%d.%m.%Y %H:%M",
    "%m/%d/%Y %I:%M %p",
    "%Y-%m-%d %H:%M:%S",
    "%d %b %Y %H:%M",
]


@dataclass(frozen=True)
class FileFormat:
    """The number, boolean, timestamp and missing-value formats of a CSV file."""

    decimal_mark: str
    is_grouped: bool
    percent_sign: str
    words: tuple[str, str]
    time_format: str
    offset_minutes: int
    missing_token: str

    @classmethod
    def sample_file_format(cls, rng, seed):
        """Return a random CSV format from `rng`. `seed` selects the decimal separator and the time format."""
        return cls(
            ".,"[seed % 2],
            rng.random() < 0.5,
            rng.choice(["%", " %", ""]),
            rng.choice([("no", "yes"), ("FALSE", "TRUE"), ("nein", "ja")]),
            TIME_FORMATS[seed % len(TIME_FORMATS)],
            rng.choice([-420, 330]),
            rng.choice(["", "NA", "-999"]),
        )

    def format_number(self, value):
        """Format `value`, which may be None, with two decimals."""
        if value is None:
            return self.missing_token
        text = f"{value:,.2f}" if self.is_grouped else f"{value:.2f}"
        return text.translate(str.maketrans(".,", ",.")) if self.decimal_mark == "," else text


def write_random_csv(path, rng, file_format, row_count, is_training):
    """Write `row_count` random rows to the CSV file `path` in `file_format`.

    Unless `is_training`, vary Unicode normalization, whitespace and UTC offsets, and add an unseen level.
    """
    zone = timezone(timedelta(minutes=file_format.offset_minutes))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=";", lineterminator="\n")
        writer.writerow(COLUMNS)
        for row_index in range(row_count):
            amount, percentage, is_member = rng.uniform(-900, 9_000), rng.uniform(0, 99), rng.random() < 0.5
            code, town = rng.choice(CODES), rng.choice(TOWNS)
            timestamp = datetime(2024, 1, 1, tzinfo=zone) + timedelta(hours=rng.randrange(9_000))
            y = (
                amount / 1e3
                + percentage / 9
                + CODES.index(code)
                + TOWNS.index(town)
                + is_member
                + timestamp.hour
            )
            if not is_training:
                town = rng.choice([town, unicodedata.normalize("NFD", town), f" {town} ", "Lima"])
                timestamp = (
                    timestamp.astimezone(timezone(timedelta(hours=rng.randrange(3))))
                    if "z" in file_format.time_format
                    else timestamp
                )
            writer.writerow(
                [
                    file_format.format_number(None if row_index % 7 == 3 else amount),
                    file_format.format_number(percentage) + file_format.percent_sign,
                    code,
                    "" if row_index % 11 == 5 else town,
                    file_format.words[is_member],
                    "" if row_index % 13 == 6 else timestamp.strftime(file_format.time_format),
                    file_format.format_number(y),
                ]
            )


def predict_with_sqlite_shell(path, query, column_type=None):
    """Import the CSV file `path` with the `sqlite3` shell, and return `query`'s predictions.

    If `column_type` is set, every column has that SQL type. A NULL prediction is None.
    """
    column_definitions = ", ".join(f"{name} {column_type}" for name in COLUMNS)
    setup = f"CREATE TABLE input ({column_definitions});\n.import --skip 1" if column_type else ".import"
    script = f".mode csv\n.separator ;\n{setup} '{path}' input\nSELECT prediction FROM ({query});"
    result = subprocess.run(
        [require_program("sqlite3"), "-bail"], input=script, capture_output=True, text=True, check=False
    )
    assert not result.stderr
    return [float(line) if line else None for line in result.stdout.splitlines()]


def predict_with_pandas_loader(path, query, **options):
    """Load `path` into SQLite with pandas' `read_csv(**options)`, and return `query`'s predictions."""
    with closing(sqlite3.connect(":memory:")) as connection:
        pd.read_csv(path, sep=";", **options).to_sql("input", connection, index=False)
        return [row[-1] for row in connection.execute(query)]


def predict_with_duckdb(path, query, **options):
    """Load `path` with DuckDB's `read_csv(**options)`, and return `query`'s predictions."""
    with duckdb.connect() as connection:
        connection.execute("SET TimeZone = 'Asia/Kathmandu'")
        connection.read_csv(str(path), sep=";", **options).create("input")
        return [row[0] for row in connection.execute(f"SELECT prediction FROM ({query})").fetchall()]


def predict_with_postgres(path, query, url, **column_types):
    """Load the CSV file `path` into the Postgres database at `url`, and return `query`'s predictions.

    `column_types` maps column names to SQL types. The default type is `text`.
    """
    with psycopg.connect(url) as connection:
        connection.execute("SET TimeZone = 'Asia/Kathmandu'; SET DateStyle = 'SQL, MDY'")
        column_definitions = ", ".join(f"{name} {column_types.get(name, 'text')}" for name in COLUMNS)
        connection.execute(f"CREATE TEMPORARY TABLE input ({column_definitions})")
        with connection.cursor().copy(
            "COPY input FROM STDIN (FORMAT csv, HEADER, DELIMITER ';')"
        ) as copy_stream:
            copy_stream.write(path.read_bytes())
        return [row[0] for row in connection.execute(f"SELECT prediction FROM ({query}) AS result")]


def get_postgres_column_types(file_format):
    """Return the non-text Postgres type, by column name, that `COPY` can parse from a `file_format` CSV."""
    types = {"code": "numeric", "town": "char(20)"}
    if file_format.decimal_mark == "." and not file_format.is_grouped and file_format.missing_token != "NA":
        types["amount"] = "real"
    if file_format.words != ("nein", "ja"):
        types["member"] = "boolean"
    if not file_format.time_format.startswith("%d."):
        types["time"] = "timestamptz" if "z" in file_format.time_format else "timestamp"
    return types


@pytest.mark.parametrize("seed", range(len(TIME_FORMATS)))
@pytest.mark.slow
def test_sql_export_any_file_format_and_loader_matches_service(client, _postgres, tmp_path, seed):
    rng, path = Random(seed), tmp_path / "table.csv"
    file_format = FileFormat.sample_file_format(rng, seed)
    write_random_csv(path, rng, file_format, 200, is_training=True)
    dataset = upload_dataset(client, path, types="code:category", missing="-999")
    model_spec = {"kind": "tree", "prune": 0} if seed % 3 == 2 else {"penalty": "ridge", "lambda": 0.01}
    model_id = train_model(client, dataset, "y", model=model_spec, validation={"kind": "none"})["model_id"]
    write_random_csv(path, rng, file_format, 40, is_training=False)
    response = client.post(
        f"/models/{model_id}/predict", content=path.read_bytes(), headers={"Content-Type": "text/csv"}
    )
    expected = response.raise_for_status().json()["predictions"]

    url = _postgres.create_database()
    number_options = {
        "decimal": file_format.decimal_mark,
        "thousands": ".,".replace(file_format.decimal_mark, ""),
    }
    loaders = {
        "sqlite": [
            predict_with_sqlite_shell,
            partial(predict_with_sqlite_shell, column_type="REAL"),
            predict_with_pandas_loader,
            partial(predict_with_pandas_loader, dtype={"code": str, "time": str}, **number_options),
        ],
        "duckdb": [predict_with_duckdb, partial(predict_with_duckdb, all_varchar=True)],
        "postgres": [
            partial(predict_with_postgres, url=url),
            partial(predict_with_postgres, url=url, **get_postgres_column_types(file_format)),
        ],
    }
    for dialect, run_functions in loaders.items():
        query = client.get(f"/models/{model_id}/export", params={"format": "sql", "dialect": dialect}).text
        for run_query in run_functions:
            assert run_query(path, query) == pytest.approx(expected, rel=1e-9), (
                dialect,
                run_query,
                file_format,
            )
