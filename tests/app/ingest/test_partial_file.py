"""Tests that parsing a file during its upload is equivalent to parsing the complete file."""

import gzip
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from app.ingest import partial_file
from app.ingest.formats import csv_reader
from app.ingest.options import ReadOptions
from app.ingest.reader import read_partial_file
from tests.support.api import assert_problem, upload_dataset
from tests.support.programs import wait_until
from tests.support.reading import read_table

TABLE = b"Sales\nx,tag\n" + b"".join(b'%d.5,"a\n%d"\n' % (row, row % 7) for row in range(9_000))
LINE = b"1.25," + b"a" * 994 + b"\n"
LARGE_TABLE = b"x,tag\n" + LINE * (csv_reader.BLOCK_BYTES // len(LINE) + 2_000)


def read_while_writing(directory, content, sent_bytes=None, after_write=lambda path: None):
    """Run `read_partial_file` while writing `content` in chunks to a file in `directory`; return its result.

    Writing stops after about `sent_bytes`, if set. Then `after_write` is called with the file's path.
    """
    path = directory / "upload"
    with path.open("wb", buffering=0) as file, ThreadPoolExecutor(1) as executor:
        future = executor.submit(read_partial_file, path, ReadOptions(), directory / "table", len(content))
        for offset in range(0, sent_bytes or len(content), 7_001):
            file.write(content[offset : offset + 7_001])
            time.sleep(0.002)
        after_write(path)
        return future.result()


@pytest.fixture
def small_blocks(monkeypatch):
    """Reduce the CSV block and head sizes so that parsing starts before the file is complete."""
    for name in ("BLOCK_BYTES", "_HEAD_BYTES", "_MIN_LAST_BLOCK_BYTES"):
        monkeypatch.setattr(csv_reader, name, 10_000)


@pytest.mark.parametrize("suffix", [b"", b"7,b", b"007,b\n", b"many,b\nTotal,\n"])
def test_read_partial_file_of_ascii_csv_matches_complete_read(tmp_path, small_blocks, suffix):
    write_result, expected = read_while_writing(tmp_path, TABLE + suffix), read_table(TABLE + suffix)
    assert pl.read_parquet(tmp_path / "table").equals(expected.frame)
    assert (write_result.columns, write_result.notes) == (list(expected.columns.values()), expected.notes)


@pytest.mark.parametrize(
    "content",
    [
        TABLE + "1,é\n".encode("cp1252"),
        TABLE + b"1,\0\n",
        gzip.compress(TABLE),
        b'{"x": 1}\n' * 9_000,
        TABLE + b"1,2,3\n" + b"1,a\n" * 20_000 + b"1,\0\n",
    ],
    ids=["late accent", "late null", "gzip", "JSON", "null after a bad row"],
)
def test_read_partial_file_of_anything_but_ascii_csv_returns_none(tmp_path, small_blocks, content):
    assert read_while_writing(tmp_path, content) is None


def test_read_partial_file_during_slow_upload_returns_none(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr(partial_file, "_GRACE_SECONDS", 0.1)
    assert read_while_writing(tmp_path, TABLE, sent_bytes=60_000) is None


def test_read_partial_file_after_file_deletion_returns_none(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setattr(partial_file, "_GRACE_SECONDS", 1e9)
    assert (
        read_while_writing(tmp_path, TABLE, sent_bytes=60_000, after_write=lambda path: path.unlink()) is None
    )


def test_upload_large_file_stores_all_rows_rejects_long_row_and_cleans_up_on_disconnect(server):
    client, row_count = server.client, LARGE_TABLE.count(b"\n") - 1
    scratch_directory = server.data_dir / "scratch"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        request_head = b"POST /api/v1/datasets HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n" % len(
            LARGE_TABLE
        )
        connection.sendall(
            request_head + f"Authorization: Bearer {server.key}\r\n\r\n".encode() + LARGE_TABLE[:-9]
        )
        assert upload_dataset(client, LARGE_TABLE)["rows"] == row_count
    wait_until(lambda: not list(scratch_directory.glob("*/upload")))
    for suffix in (b"2,b\n", "2,é\n".encode()):
        dataset = upload_dataset(client, LARGE_TABLE + suffix)
        last_rows = client.get(f"/datasets/{dataset['id']}/rows?cursor={row_count}").json()["items"]
        assert last_rows == [{"x": 2, "tag": suffix.decode()[2]}]
    response = client.post("/datasets", content=LARGE_TABLE + b"1,2,3\n")
    assert_problem(response, 422, "malformed_csv", f"Line {row_count + 2} has 3 cells")
