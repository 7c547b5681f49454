"""HTTP routes under /datasets."""

import pathlib
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager
from typing import Annotated

import anyio
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from app.api.dependencies import USES_DISK_RESERVE, ResourcesDep, SessionDep
from app.api.idempotency import IdempotencyContext, IdempotencyDep
from app.api.pagination import Page, PagingDep
from app.core.errors import ServiceError
from app.core.resources import Resources
from app.core.settings import MEGABYTE
from app.core.storage import Store
from app.datasets import segments, service
from app.datasets.append import append_rows
from app.datasets.example_data import generate_rentals_csv
from app.datasets.parser_pool import PARSER_POOL
from app.datasets.profile.schemas import Profile
from app.datasets.reparse import reparse_dataset
from app.datasets.row_pages import serialize_page
from app.datasets.schemas import Acceptance, DatasetView, Rows, SegmentView
from app.datasets.stored_dataset import StoredDataset
from app.datasets.upload import UploadOptions, create_dataset
from app.datasets.upload_stream import Upload
from app.ingest.options import ReadOptions

router = APIRouter(prefix="/datasets", tags=["Datasets"])

_SEGMENT_ID_PATTERN = "^seg_[0-9a-f]{24}$"
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_REQUEST_BODY = {
    "required": True,
    "content": {
        "text/csv": {"schema": {"type": "string"}, "example": generate_rentals_csv()},
        "application/octet-stream": {"schema": _FILE_SCHEMA},
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"file": _FILE_SCHEMA}, "required": ["file"]}
        },
    },
}

DatasetRef = Annotated[
    str, Path(description="A dataset's id or name.", openapi_examples={"name": {"value": "rentals"}})
]


def _get_stored_dataset(ref: DatasetRef, resources: ResourcesDep) -> Iterator[StoredDataset]:
    """Yield the descriptor of the dataset whose id or name is `ref`, as a route dependency.

    The transaction ends before the route reads the file. If the dataset is deleted meanwhile, the read error
    becomes a 404.
    """
    with resources.database.begin_read() as session:
        dataset = service.resolve_dataset(session, ref).to_stored_dataset()
    with service.translate_deleted_dataset_error(resources, dataset.id):
        yield dataset


StoredDatasetDep = Annotated[StoredDataset, Depends(_get_stored_dataset, scope="function")]


@asynccontextmanager
async def _open_scratch_directory(store: Store) -> AsyncIterator[pathlib.Path]:
    """Yield a scratch directory, and delete it in a thread: a large file would block the event loop."""
    exit_stack = ExitStack()
    try:
        yield exit_stack.enter_context(store.create_scratch_directory())
    finally:
        with anyio.CancelScope(shield=True):
            await run_in_threadpool(exit_stack.close)


@asynccontextmanager
async def _open_upload(
    request: Request, resources: Resources, idempotency: IdempotencyContext
) -> AsyncIterator[Upload]:
    """Yield the upload of `request`, not yet received, in a scratch directory."""
    async with _open_scratch_directory(resources.store) as directory:
        max_bytes = resources.settings.max_upload_mb * MEGABYTE
        yield Upload(request, directory / "upload", max_bytes, compute_hash=idempotency.key is not None)


@router.post("", status_code=201, openapi_extra={"requestBody": _REQUEST_BODY})
async def upload_dataset(
    request: Request,
    response: Response,
    options: Annotated[UploadOptions, Query()],
    resources: ResourcesDep,
    idempotency: IdempotencyDep,
) -> DatasetView:
    """Upload CSV, TSV, xlsx, Parquet, JSON or JSON Lines, optionally compressed.

    Send the file as the request body or as the multipart field `file`. `notes` lists what was dropped or
    assumed. An ambiguous file returns 422 with the name of the option to set.
    """
    async with _open_upload(request, resources, idempotency) as upload:
        dataset = await create_dataset(resources, upload, options, idempotency)
    response.headers["Location"] = request.url_for("get_dataset", ref=dataset.id).path
    return dataset


@router.post("/{ref}/append", status_code=201, openapi_extra={"requestBody": _REQUEST_BODY})
async def append_dataset_rows(
    ref: Annotated[str, Path(description="A name, or the id of the newest dataset with that name.")],
    request: Request,
    response: Response,
    options: Annotated[ReadOptions, Query()],
    resources: ResourcesDep,
    idempotency: IdempotencyDep,
) -> DatasetView:
    """Create a dataset of the same name that has this dataset's rows and then the file's.

    Send the file as for an upload. It is read with this dataset's types and formats, so `types` is not
    accepted. A missing, extra or mistyped column returns 422, and a superseded dataset 409.
    """
    async with _open_upload(request, resources, idempotency) as upload:
        dataset = await append_rows(resources, ref, upload, options, idempotency)
    response.headers["Location"] = request.url_for("get_dataset", ref=dataset.id).path
    return dataset


@router.get("/{ref}/segments")
def list_dataset_segments(ref: DatasetRef, session: SessionDep, paging: PagingDep) -> Page[SegmentView]:
    """List the dataset's appended segments, newest first, with those that retraining has marked."""
    return segments.list_segments(session, service.resolve_dataset(session, ref), paging)


@router.post("/{ref}/mark")
def mark_dataset_segment(
    ref: Annotated[str, Path(description="The id or name of a dataset that has the segment.")],
    session: SessionDep,
    segment: Annotated[str, Query(pattern=_SEGMENT_ID_PATTERN, description="A segment's id.")],
) -> SegmentView:
    """Mark the rows of one append as invalid, so that retraining leaves them out until they are accepted."""
    return segments.mark_requested_segment(session, service.resolve_dataset(session, ref), segment)


@router.post("/{ref}/accept")
def accept_dataset_segments(
    ref: DatasetRef,
    session: SessionDep,
    segment: Annotated[
        str | None,
        Query(pattern=_SEGMENT_ID_PATTERN, description="A segment's id. Default: every marked segment."),
    ] = None,
) -> Acceptance:
    """Accept marked rows as valid, so that retraining includes them and doesn't check them again."""
    return segments.accept_segments(session, service.resolve_dataset(session, ref), segment)


@router.post("/{ref}/reparse", status_code=201)
async def reparse_dataset_source(
    ref: DatasetRef,
    request: Request,
    response: Response,
    options: Annotated[UploadOptions, Query()],
    resources: ResourcesDep,
    idempotency: IdempotencyDep,
) -> DatasetView:
    """Create a new dataset by parsing this dataset's uploaded and appended files with other options.

    An option that is not sent keeps its value from this dataset, as does the name.
    """
    if await request.body():
        raise ServiceError(
            422, "invalid_request", "`reparse` takes no body. Send options in the query string."
        )
    async with _open_scratch_directory(resources.store) as directory:
        dataset = await reparse_dataset(resources, ref, options, directory, idempotency)
    response.headers["Location"] = request.url_for("get_dataset", ref=dataset.id).path
    return dataset


@router.get("")
def list_datasets(session: SessionDep, paging: PagingDep, name: str | None = None) -> Page[DatasetView]:
    """List datasets, newest first."""
    return service.list_datasets(session, paging, name)


@router.get("/{ref}")
def get_dataset(ref: DatasetRef, session: SessionDep) -> DatasetView:
    """Get a dataset's row count, column types and upload notes."""
    return service.convert_to_view(service.resolve_dataset(session, ref))


@router.get("/{ref}/rows", response_model=Rows)
async def get_dataset_rows(
    dataset: StoredDatasetDep,
    resources: ResourcesDep,
    limit: Annotated[
        int,
        Query(ge=1, le=10_000, description="Maximum number of rows. Wide rows and long text return fewer."),
    ] = 20,
    cursor: Annotated[
        str | None, Query(pattern="^[0-9]{1,15}$", description="The `next_cursor` of the previous page.")
    ] = None,
) -> Response:
    """Get a page of parsed rows, in file order."""
    page = await resources.pools[PARSER_POOL].run_short_task_async(
        serialize_page, resources.store, dataset, limit, int(cursor or 0)
    )
    return Response(page, media_type="application/json")


@router.get("/{ref}/profile")
def get_dataset_profile(
    dataset: StoredDatasetDep,
    resources: ResourcesDep,
    target: Annotated[
        str | None,
        Query(
            description="Ranks the other columns against this one.",
            openapi_examples={"count": {"value": "count"}},
        ),
    ] = None,
) -> Profile:
    """Get column distributions, correlations, associations with `target`, and likely target leaks."""
    return service.get_profile(resources, dataset, target)


@router.delete("/{ref}", status_code=204, dependencies=USES_DISK_RESERVE)
def delete_dataset(
    ref: Annotated[str, Path(description="An id, or a name to select the newest dataset with that name.")],
    resources: ResourcesDep,
) -> None:
    """Delete a dataset but not its models. Returns 409 while a queued or running job uses it."""
    service.delete_dataset(resources, ref)
