"""Appending of a file's rows to a dataset. The new dataset shares its parent's files, which are not read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastapi.concurrency import run_in_threadpool
from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from app.api.idempotency import IdempotencyContext
from app.core.database import generate_id
from app.core.errors import ServiceError
from app.core.resources import Resources
from app.core.settings import MEGABYTE
from app.datasets import service
from app.datasets.column_metadata import merge_columns, parse_column_infos
from app.datasets.commit import commit_dataset, generate_file_keys
from app.datasets.parser_pool import PARSER_POOL, select_task_runner
from app.datasets.schemas import ID_PREFIX, SEGMENT_ID_PREFIX, DatasetView
from app.datasets.tables import Dataset, Segment
from app.datasets.upload import UploadOptions
from app.datasets.upload_stream import Upload
from app.ingest.conforming_reader import ExpectedTable, read_conforming_file
from app.ingest.options import ReadOptions
from app.ingest.parquet_writer import WriteResult


@dataclass(frozen=True)
class ParsedSegment:
    """An appended file and its Parquet conversion, before they are stored."""

    write_result: WriteResult
    paths_by_key: dict[str, Path]
    """The scratch paths of the Parquet file and then the source file, by store key."""
    size_bytes: int


async def append_rows(
    resources: Resources, ref: str, upload: Upload, options: ReadOptions, idempotency: IdempotencyContext
) -> DatasetView:
    """Store the rows of dataset `ref`, followed by those of `upload`, as a new dataset and return it.

    `ref` is a dataset id or name. `options` controls how `upload` is parsed, and `idempotency` identifies a
    retried request. Raise 422 if the form sets `types` or `name`, and 409 if `ref` is superseded.
    """

    def load_dataset() -> Dataset:
        """Return the parent dataset `ref`, whose types and formats the new rows must have."""
        with resources.database.begin_read() as session:
            return service.resolve_dataset(session, ref)

    initial_parent = await run_in_threadpool(load_dataset)
    resources.pools[PARSER_POOL].prestart_process()
    await upload.receive_body()
    options = UploadOptions(**options.model_dump(exclude_unset=True)).merge_form_fields(upload.fields)
    if options.types or options.name:
        detail = "`append` takes neither `types` nor `name`: appended rows inherit them from the dataset."
        raise ServiceError(422, "invalid_request", detail)
    parsed_segment = await parse_segment(resources, initial_parent, upload.path, options.to_read_options())
    digest = upload.compute_digest()
    request_hash = idempotency.compute_request_hash(digest)

    def build_dataset(session: Session) -> Dataset:
        """Add the `Segment` record of the appended file to `session`, and return the extended dataset.

        Raise 409 if the parent dataset `ref` is superseded. If an identical request has already added the
        rows, return the parent.
        """
        parent = service.resolve_dataset(session, ref)
        newest_id = service.find_newest_dataset(session, parent).id
        if newest_id != parent.id or parent.key != initial_parent.key:
            detail = (
                f"The dataset {initial_parent.id} has been superseded by {newest_id}. Rows can be appended "
                "only to the newest dataset of a name: append to that one."
            )
            raise ServiceError(409, "dataset_superseded", detail)
        is_retry = exists().where(parent.segment_condition, Segment.request_hash == request_hash)
        if request_hash and session.scalar(select(is_retry)):
            return parent
        dataset, segment = extend_dataset(parent, parsed_segment)
        segment.parent_id, segment.request_hash = parent.id, request_hash
        session.add(segment)
        return dataset

    return await run_in_threadpool(
        commit_dataset, resources, parsed_segment.paths_by_key, build_dataset, digest, idempotency
    )


async def parse_segment(
    resources: Resources, parent: Dataset, source_path: Path, options: ReadOptions
) -> ParsedSegment:
    """Convert the appended file `source_path` to Parquet, with the column types of the dataset `parent`.

    Parsing runs in the parser pool, with `options`. Return the write result, the scratch paths by new store
    key, and their total size.
    """
    source, table_path = parent.source or {}, source_path.with_name("table.parquet")
    lenient_names = parent.find_noted_columns("stray_text").union(source.get("forced_columns", ()))
    columns = parse_column_infos(parent.columns)
    # A dataset from 0.1.0 has no stored options, but each of its value formats has the `missing` values.
    missing_entries = [f'"{value}"' for value in next(iter(columns.values())).value_format.missing]
    parent_options = ReadOptions(**source.get("options", {"missing": missing_entries or None}))
    run_task = select_task_runner(resources.pools[PARSER_POOL], source_path)
    write_result: WriteResult = await run_task(
        read_conforming_file,
        source_path,
        options,
        table_path,
        resources.settings.max_upload_mb * MEGABYTE,
        ExpectedTable(columns, parent_options, lenient_names),
    )
    paths_by_key = dict(zip(generate_file_keys(), (table_path, source_path), strict=True))
    return ParsedSegment(write_result, paths_by_key, write_result.size_bytes + source_path.stat().st_size)


def extend_dataset(parent: Dataset, parsed_segment: ParsedSegment) -> tuple[Dataset, Segment]:
    """Return the unsaved `Dataset` and `Segment` that result from appending `parsed_segment` to `parent`."""
    write_result, (key, source_key) = parsed_segment.write_result, parsed_segment.paths_by_key
    segment = Segment(
        id=generate_id(SEGMENT_ID_PREFIX),
        base_key=parent.key,
        first_row=parent.rows,
        key=key,
        source_key=source_key,
        rows=write_result.rows,
        columns=write_result.columns,
        source=write_result.source,
    )
    # The child must sort after its parent, even if another host's clock generated the parent's id.
    successor_id = f"{ID_PREFIX}_{int(parent.id.removeprefix(f'{ID_PREFIX}_'), 16) + 1:024x}"
    dataset = Dataset(
        id=max(generate_id(ID_PREFIX), successor_id),
        name=parent.name,
        key=parent.key,
        source_key=parent.source_key,
        source=parent.source,
        group_rows=parent.group_rows,
        rows=parent.rows + write_result.rows,
        size_bytes=parent.size_bytes + parsed_segment.size_bytes,
        columns=merge_columns(parent.columns, parent.rows, write_result.columns),
        base_columns=parent.base_columns or parent.columns,
        notes=_merge_notes(parent.notes, write_result.notes),
    )
    return dataset, segment


def _merge_notes(parent_notes: list[Any], appended_notes: list[Any]) -> list[Any]:
    """Return `appended_notes`, followed by the `parent_notes` that still apply after an append.

    A parent note is dropped if it names no column, reports an empty column, or has the same code and columns
    as an appended note.
    """
    appended_keys = {(note["code"], *note["columns"]) for note in appended_notes}
    return appended_notes + [
        note
        for note in parent_notes
        if note["columns"]
        and note["code"] != "empty_column"
        and (note["code"], *note["columns"]) not in appended_keys
    ]
