"""Datasets, and the upload of files, records and frames."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fitwell_client.connection import Connection, Json, build_path
from fitwell_client.progress import ProgressCallback, show_progress
from fitwell_client.resource import Resource
from fitwell_client.tables import TableData, list_numeric_categoricals, normalize_table, write_table

UploadData = str | os.PathLike[str] | TableData

_CHUNK_BYTES = 1 << 20
_MAX_NAME_LENGTH = 100
_FILE_EXTENSIONS = re.compile(r"(\.[a-z][a-z0-9]{1,6})?(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)


class Dataset(Resource):
    """An uploaded table. It is immutable: `append` and `reparse` return new datasets."""

    collection = "datasets"
    name: str | None
    rows: int
    columns: list[Json]
    notes: list[Json]

    def append(
        self, data: UploadData, *, idempotency_key: str | None = None, **read_options: Any
    ) -> "Dataset":
        """Return a new dataset of the same name, with the rows of `data` appended to its newest version.

        A call that repeats an `idempotency_key` and its data adds no row.
        """
        path = build_path("datasets", self.name or self.id, "append")
        headers = {"Idempotency-Key": idempotency_key} if idempotency_key else None
        return _upload_table(self._connection, path, normalize_table(data), read_options, headers)

    def iter_segments(self) -> Iterator[Json]:
        """Yield the metadata of each segment (a batch of appended rows) of this dataset, newest first."""
        return self._connection.iter_items(self._build_path("segments"))

    def mark_segment(self, segment_id: str) -> Json:
        """Mark the appended rows of `segment_id` as anomalous, so that retraining excludes them."""
        return self._connection.send_request("POST", self._build_path("mark"), query={"segment": segment_id})

    def accept_marked_rows(self, segment_id: str | None = None) -> Json:
        """Accept the appended rows that a retrain marked as anomalous: those of `segment_id`, or all."""
        return self._connection.send_request(
            "POST", self._build_path("accept"), query={"segment": segment_id}
        )

    def reparse(self, **read_options: Any) -> "Dataset":
        """Return a new dataset from the same file, parsed with `read_options` such as `sheet="2024"`.

        An omitted option is inherited from this dataset. An empty `types` discards its column type overrides.
        """
        query = _build_query(read_options)
        if read_options.get("types") is not None:
            query["types"] = query["types"] or ""
        document = self._connection.send_request("POST", self._build_path("reparse"), query=query)
        return Dataset(self._connection, document)

    def get_profile(self, target: str | None = None) -> Json:
        """Return the columns' distributions and, with `target`, their associations with it."""
        return self._fetch_document("profile", target=target)

    def iter_rows(self) -> Iterator[Json]:
        """Yield each parsed row as a dict, in file order."""
        return self._connection.iter_items(self._build_path("rows"), limit=10_000)


def derive_dataset_name(path: str | os.PathLike[str]) -> str:
    """Return a valid dataset name for the file at `path`: its name without extensions."""
    stem = _FILE_EXTENSIONS.sub("", Path(path).name, count=1)
    name = "".join(character if character.isprintable() else " " for character in stem)
    name = " ".join(name[:_MAX_NAME_LENGTH].split())
    return re.sub("^ds_", "ds-", name) if name.strip(".") else "table"  # the prefix is reserved for ids


def create_dataset(connection: Connection, upload_data: UploadData, options: Mapping[str, Any]) -> Dataset:
    """Upload `upload_data` with the query `options`, and return the new dataset.

    A frame's categorical columns get the type `category`, unless `options` overrides it.
    """
    table = normalize_table(upload_data)
    default_types = dict.fromkeys(list_numeric_categoricals(table), "category")
    # The last entry for a column applies.
    types = [*_list_type_entries(default_types), *_list_type_entries(options.get("types"))]
    return _upload_table(connection, "/datasets", table, {**options, "types": types})


def _upload_table(
    connection: Connection,
    path: str,
    upload_data: UploadData,
    options: Mapping[str, Any],
    headers: Mapping[str, str] | None = None,
) -> Dataset:
    """POST `upload_data` to `path` with the query `options` and `headers`, and return the new dataset."""
    with _open_table(upload_data) as file, show_progress(connection.should_show_progress) as report_progress:
        if not connection.has_received_response:
            # A wrong URL or key fails before the upload starts, and an interrupted upload is retried.
            connection.send_request("GET", "/datasets", query={"limit": 1})
        document = connection.send_request(
            "POST",
            path,
            query=_build_query(options),
            headers=headers,
            body=lambda: _read_chunks(file, report_progress),
        )
    return Dataset(connection, document)


def _build_query(options: Mapping[str, Any]) -> Json:
    """Convert read `options` to query parameters. `types` may be a mapping from column name to type."""
    return {**options, "types": _list_type_entries(options.get("types")) or None}


def _list_type_entries(types: Mapping[str, str] | Iterable[str] | None) -> list[str]:
    """Return the `types` option, which may be a mapping or one entry, as `column:type` entries."""
    if isinstance(types, Mapping):
        return [f"{name}:{column_type}" for name, column_type in types.items()]
    return [types] if isinstance(types, str) else list(types or ())


@contextmanager
def _open_table(upload_data: UploadData) -> Iterator[IO[bytes]]:
    """Yield `upload_data` as a seekable binary file, which a retry can read again."""
    if isinstance(upload_data, str | os.PathLike) and Path(upload_data).is_file():
        with Path(upload_data).open("rb") as file:
            yield file
        return
    with tempfile.TemporaryFile() as temporary_file:
        if isinstance(upload_data, str | os.PathLike):  # a pipe, such as /dev/stdin
            with Path(upload_data).open("rb") as pipe:
                temporary_file.writelines(pipe)
        else:
            write_table(upload_data, temporary_file)
        yield temporary_file


def _read_chunks(file: IO[bytes], report_progress: ProgressCallback) -> Iterator[bytes]:
    """Yield `file` in chunks from offset 0, and pass the fraction read to `report_progress` after each."""
    size_bytes = file.seek(0, os.SEEK_END)
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk
        report_progress("Uploading", file.tell() / size_bytes)
