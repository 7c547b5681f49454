"""Atomic creation of a dataset from an uploaded file: a failure leaves no file and no database row."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from fastapi.concurrency import run_in_threadpool
from pydantic import Field, ValidationError, field_validator
from sqlalchemy.orm import Session

from app.api.idempotency import IdempotencyContext
from app.core.database import generate_id
from app.core.problem_details import create_validation_error
from app.core.process_pool import ProcessPool
from app.core.resources import Resources
from app.core.settings import MEGABYTE
from app.core.storage import Store
from app.datasets.commit import commit_dataset, generate_file_keys
from app.datasets.parser_pool import PARSER_POOL, select_task_runner
from app.datasets.schemas import ID_PREFIX, DatasetView
from app.datasets.tables import Dataset
from app.datasets.upload_stream import Upload
from app.ingest.formats.csv_reader import BLOCK_BYTES
from app.ingest.options import ReadOptions
from app.ingest.parquet_writer import WriteResult
from app.ingest.reader import read_file, read_partial_file

# Only one upload is parsed during transfer, so that a pool process stays available for complete files.
_concurrent_read_lock = threading.Lock()
_SYNC_INTERVAL_SECONDS = 0.05


class UploadOptions(ReadOptions):
    """Parsing options and the name of the new dataset."""

    name: str | None = Field(None, min_length=1, max_length=100, examples=["rentals"])
    """The dataset's name. A name used more than once resolves to the newest dataset."""

    @field_validator("name")
    @classmethod
    def _validate_dataset_name(cls, name: str | None) -> str | None:
        """Return `name`. Raise `ValueError` if it has the dataset id prefix or is an invalid URL segment."""
        if name is not None and name.startswith(f"{ID_PREFIX}_"):
            raise ValueError(f"a name must not begin with {ID_PREFIX}_, which is reserved for ids")
        if name is not None and (
            not name.isprintable() or "/" in name or name != name.strip() or not name.strip(".")
        ):
            raise ValueError(
                "a name must not be only dots, or have a slash, control character or surrounding spaces"
            )
        return name

    def to_read_options(self) -> ReadOptions:
        """Return these options without `name`."""
        return ReadOptions(**self.model_dump(exclude={"name"}))

    def merge_form_fields(self, fields: Iterable[tuple[str, str]]) -> UploadOptions:
        """Return a copy of these options, updated with the `(name, value)` multipart `fields`.

        Values of `missing` and `types` are appended to the existing lists. Raise 422 for an invalid option.
        """
        provided_options: dict[str, Any] = self.model_dump(exclude_unset=True)
        for name, value in fields:
            provided_options[name] = (
                [*(provided_options.get(name) or ()), value] if name in ("missing", "types") else value
            )
        try:
            return UploadOptions(**provided_options)
        except ValidationError as error:
            raise create_validation_error(error.errors()) from None


async def create_dataset(
    resources: Resources, upload: Upload, options: UploadOptions, idempotency: IdempotencyContext
) -> DatasetView:
    """Receive `upload`, convert it to Parquet in the parser pool, and store it as a new dataset.

    Return its API representation. Multipart form fields override `options`, and `idempotency` identifies a
    retried request.
    """
    table_path = upload.path.with_name("table.parquet")
    write_result = await _receive_upload(
        resources.pools[PARSER_POOL], resources.store, upload, options.to_read_options(), table_path
    )
    options = options.merge_form_fields(upload.fields)
    if write_result is None:
        write_result = await parse_source(resources, upload.path, options, table_path)
    dataset, paths_by_key = build_dataset_row(upload.path, table_path, write_result, options.name)

    def assign_id(session: Session) -> Dataset:
        """Return `dataset` with a new id, which sorts after every stored id. `session` is unused."""
        dataset.id = generate_id(ID_PREFIX)
        return dataset

    return await run_in_threadpool(
        commit_dataset, resources, paths_by_key, assign_id, upload.compute_digest(), idempotency
    )


async def parse_source(
    resources: Resources, source_path: Path, options: UploadOptions, table_path: Path
) -> WriteResult:
    """Convert the uploaded file `source_path` to the Parquet file `table_path` in the parser pool.

    Return the Parquet file's metadata. Both files are flushed to disk during the conversion.
    """
    max_bytes = resources.settings.max_upload_mb * MEGABYTE
    run_task = select_task_runner(resources.pools[PARSER_POOL], source_path)
    async with _sync_files_periodically(resources.store, source_path, table_path):
        write_result: WriteResult = await run_task(
            read_file, source_path, options.to_read_options(), table_path, max_bytes
        )
    return write_result


@asynccontextmanager
async def _sync_files_periodically(store: Store, *paths: Path) -> AsyncIterator[None]:
    """Flush the scratch files `paths` in a thread, repeatedly while the `async with` block runs.

    The disk then writes while the parser computes, and `store.put_files` has little left to flush. A failed
    flush raises `OSError` at the end of the block, because Linux reports a write error only once.
    """
    stop_event = asyncio.Event()

    def sync_files() -> None:
        """Flush each of `paths` that exists to disk."""
        for path in paths:
            with suppress(FileNotFoundError):
                store.sync_scratch_file(path)

    async def repeat_sync() -> None:
        """Call `sync_files` until `stop_event` is set, with `_SYNC_INTERVAL_SECONDS` between calls."""
        while not stop_event.is_set():
            await asyncio.to_thread(sync_files)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop_event.wait(), _SYNC_INTERVAL_SECONDS)

    sync_task = asyncio.create_task(repeat_sync())
    try:
        yield
        stop_event.set()
        await sync_task
    finally:
        sync_task.cancel()


async def _receive_upload(
    parser_pool: ProcessPool, store: Store, upload: Upload, options: ReadOptions, table_path: Path
) -> WriteResult | None:
    """Write `upload` to disk, parsing a large CSV to `table_path` during the transfer if possible.

    Return the Parquet file's metadata, or None if the complete file still has to be parsed.
    """
    if upload.expected_bytes <= BLOCK_BYTES or _concurrent_read_lock.locked():
        parser_pool.prestart_process()
        await upload.receive_body()
        return None
    with _concurrent_read_lock:
        read_task = asyncio.create_task(
            parser_pool.run_task_async(
                read_partial_file, upload.path, options, table_path, upload.expected_bytes
            )
        )
        try:
            await upload.receive_body()
        except BaseException:
            # Unlinking the file stops the pool task, which must end before its directory is deleted.
            with anyio.CancelScope(shield=True):
                await run_in_threadpool(upload.path.unlink)
                await asyncio.gather(read_task, return_exceptions=True)
            raise
        if read_task.done():  # not an ASCII CSV: its parse shouldn't wait for the flush
            return read_task.result()
        async with _sync_files_periodically(store, upload.path, table_path):
            return await read_task


def build_dataset_row(
    source_path: Path, table_path: Path, write_result: WriteResult, name: str | None
) -> tuple[Dataset, dict[str, Path]]:
    """Return an unsaved `Dataset` named `name`, and the paths of its two files by new store key.

    `source_path` is the uploaded file, and `table_path` the Parquet file that `write_result` describes.
    """
    key, source_key = generate_file_keys()
    fields = vars(write_result) | {"size_bytes": write_result.size_bytes + source_path.stat().st_size}
    dataset = Dataset(id=generate_id(ID_PREFIX), name=name, key=key, source_key=source_key, **fields)
    return dataset, {key: table_path, source_key: source_path}
