"""Creation of a dataset by parsing another dataset's source files with other options."""

from pathlib import Path

from fastapi.concurrency import run_in_threadpool
from sqlalchemy.orm import Session

from app.api.idempotency import IdempotencyContext
from app.core.database import generate_id
from app.core.errors import ServiceError
from app.core.resources import Resources
from app.datasets import service
from app.datasets.append import extend_dataset, parse_segment
from app.datasets.commit import commit_dataset
from app.datasets.schemas import ID_PREFIX, DatasetView
from app.datasets.source import download_source
from app.datasets.tables import Dataset, Segment
from app.datasets.upload import UploadOptions, build_dataset_row, parse_source
from app.ingest.options import ReadOptions

# The other options either describe one file's layout, or apply to an appended file through the column types.
_VALUE_OPTIONS = {"decimal", "date_order", "missing"}


async def reparse_dataset(
    resources: Resources, ref: str, options: UploadOptions, directory: Path, idempotency: IdempotencyContext
) -> DatasetView:
    """Create a dataset by parsing the source files of dataset `ref` (an id or name) with `options`.

    An option that is not set, including `name`, is inherited from `ref`. Appended files are appended again,
    with their status unchanged. The files are downloaded to the scratch `directory`. Raise 409 if `ref` has
    no stored source file.
    """

    def load_dataset() -> tuple[Dataset, list[Segment]]:
        """Return the dataset `ref`, and the `Segment` record of each file appended to it."""
        with resources.database.begin_read() as session:
            dataset_row = service.resolve_dataset(session, ref)
            return dataset_row, dataset_row.list_segments()

    async def fetch_source(source_key: str) -> Path:
        """Download `source_key` to a new subdirectory of `directory`, and return its path."""
        path = directory / Path(source_key).name / "upload"
        path.parent.mkdir()
        await run_in_threadpool(download_source, resources.store, source_key, path)
        return path

    original_dataset, original_segments = await run_in_threadpool(load_dataset)
    if original_dataset.source is None or original_dataset.source_key is None:
        detail = (
            f"The dataset {ref!r} was stored by Fitwell 0.1.0, which did not keep the uploaded file. "
            "Upload the file again with these options."
        )
        raise ServiceError(409, "no_source", detail)
    overrides = options.model_dump(exclude_unset=True)
    merged_options = UploadOptions(
        **original_dataset.source["options"] | {"name": original_dataset.name} | overrides
    )
    source_path = await fetch_source(original_dataset.source_key)
    table_path = source_path.with_name("table.parquet")
    write_result = await parse_source(resources, source_path, merged_options, table_path)
    dataset, paths_by_key = build_dataset_row(source_path, table_path, write_result, merged_options.name)
    value_overrides, segments = {name: overrides[name] for name in _VALUE_OPTIONS & overrides.keys()}, []
    for original_segment in original_segments:
        segment_options = ReadOptions(**original_segment.source["options"] | value_overrides)
        source_path = await fetch_source(original_segment.source_key)
        parsed_segment = await parse_segment(resources, dataset, source_path, segment_options)
        dataset, segment = extend_dataset(dataset, parsed_segment)
        segment.status, segment.reason = original_segment.status, original_segment.reason
        segment.request_hash = original_segment.request_hash
        segments.append(segment)
        paths_by_key |= parsed_segment.paths_by_key

    def build_dataset(session: Session) -> Dataset:
        """Add the records of the reparsed appended files to `session`, and return `dataset` with a new id."""
        session.add_all(segments)
        dataset.id = generate_id(ID_PREFIX)
        return dataset

    return await run_in_threadpool(commit_dataset, resources, paths_by_key, build_dataset, b"", idempotency)
