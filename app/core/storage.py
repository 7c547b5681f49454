"""The file store (a directory or an S3 bucket), and local scratch directories for building files."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, S3Store

from app.core.durability import sync_path

DATASETS_PREFIX, OUTPUTS_PREFIX, DATABASES_PREFIX = "datasets", "outputs", "databases"

STORE_UNAVAILABLE_DETAIL = (
    "The file store is unavailable. Try again shortly. "
    "If the error persists, check FITWELL_STORAGE_URL and, for a bucket, the AWS_ variables."
)

# S3's limits on a multipart upload.
_MIN_PART_BYTES, _MAX_PART_COUNT = 5 << 20, 10_000
# Concurrent parts are held in memory, and share the bandwidth within one request timeout.
_MAX_IN_FLIGHT_BYTES = 12 * _MIN_PART_BYTES


@dataclass(frozen=True)
class Store:
    """Files by key, such as `datasets/ID.parquet`. Writes are atomic, and durable once `put_file` returns."""

    url: str
    """An absolute directory path, `file://…` or `s3://bucket/prefix`."""
    scratch_dir: Path

    @cached_property
    def directory(self) -> Path | None:
        """The local root directory, or None for S3."""
        if self.url.startswith("s3://"):
            return None
        return Path(unquote(urlsplit(self.url).path) if self.url.startswith("file://") else self.url)

    @cached_property
    def objects(self) -> ObjectStore:
        """The obstore client, for reading with `get`, `get_range` and `head`."""
        if self.directory is not None:
            return LocalStore(self.directory, mkdir=True)
        return S3Store.from_url(
            self.url, retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=20)}
        )

    def __reduce__(self) -> tuple[type[Store], tuple[str, Path]]:
        # Omit the cached client: each process creates its own, with its own credentials.
        """Return the pickle constructor and arguments: the URL and the scratch directory."""
        return Store, (self.url, self.scratch_dir)

    def get_location(self, key: str) -> str:
        """Return the path or URL from which polars can scan the file at `key`."""
        return f"{self.url.rstrip('/')}/{key}" if self.directory is None else str(self.directory / key)

    @contextmanager
    def create_scratch_directory(self) -> Iterator[Path]:
        """Yield an empty local directory, and delete it recursively when the block exits."""
        self.scratch_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.scratch_dir, ignore_cleanup_errors=True) as directory:
            yield Path(directory)

    def put_file(self, key: str, file: Path) -> None:
        """Store the local `file` durably at `key`, possibly by moving it.

        Commit the database row that references `key` only after this returns.
        """
        self.put_files({key: file})

    def put_files(self, files: Mapping[str, Path]) -> None:
        """Store `files`, a mapping of key to local path, durably and possibly by moving them."""
        if self.directory is None:
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(self._upload_file, files, files.values()))
            return
        target_paths = {key: self.directory / key for key in files}
        parent_paths = {self.directory / parent: None for key in files for parent in Path(key).parents}
        try:
            for key, file in files.items():
                target_paths[key].parent.mkdir(parents=True, exist_ok=True)
                if file.stat().st_dev == target_paths[key].parent.stat().st_dev:
                    file.replace(target_paths[key])
                else:
                    self.objects.put(key, file)
            # Sync the files, then each parent directory up to the store's root.
            for path in (*target_paths.values(), *parent_paths):
                sync_path(path)
        except BaseException:
            for path in target_paths.values():
                with suppress(FileNotFoundError, NotADirectoryError):
                    path.unlink()
            raise

    def _upload_file(self, key: str, file: Path) -> None:
        """Upload `file` to `key` in the S3 bucket, in at most `_MAX_PART_COUNT` parts."""
        part_bytes = max(_MIN_PART_BYTES, math.ceil(file.stat().st_size / _MAX_PART_COUNT))
        concurrency = max(_MAX_IN_FLIGHT_BYTES // part_bytes, 1)
        self.objects.put(key, file, chunk_size=part_bytes, max_concurrency=concurrency)

    def download_file(self, key: str, file: Path) -> None:
        """Copy the stored file `key` to the scratch `file`. Raise `FileNotFoundError` if it is absent."""
        size_bytes = self.objects.head(key)["size"]
        with file.open("ab") as output_stream:
            # One request per range, because the store's timeout covers a request's entire body.
            for start_offset in range(0, size_bytes, _MIN_PART_BYTES):
                output_stream.write(
                    self.objects.get_range(
                        key, start=start_offset, end=min(start_offset + _MIN_PART_BYTES, size_bytes)
                    )
                )

    def sync_scratch_file(self, file: Path) -> None:
        """Flush the scratch `file` if the store is local, which shortens a later `put_file`."""
        if self.directory is not None:
            sync_path(file)

    def delete_file(self, key: str) -> None:
        """Delete the stored file `key` if it exists, without checking ownership.

        For a key that a database row has referenced, use `app.core.file_ownership`.
        """
        with suppress(FileNotFoundError):
            self.objects.delete(key)

    def discard_file(self, key: str) -> None:
        """Delete the file `key`, whose database row was never committed.

        Store errors are ignored, because the periodic orphan cleanup deletes the file later.
        """
        with suppress(BaseError, OSError):
            self.delete_file(key)

    def list_files(self, prefix: str) -> Iterator[tuple[str, datetime]]:
        """Yield the key and modification time of each file under `prefix`, such as `datasets`."""
        for batch in self.objects.list(prefix):
            for object_metadata in batch:
                yield object_metadata["path"], object_metadata["last_modified"]
