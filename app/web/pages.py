"""Routes of the home, sign-in, list and dataset pages.

Every page is read-only: the browser performs each action through the API.
"""

import re
from typing import Annotated

from anyio.from_thread import run as from_thread
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse, RedirectResponse

from app.api.dependencies import ResourcesDep, SessionDep
from app.api.pagination import Paging, PagingDep
from app.auth.routes import set_key_cookie
from app.core.errors import ServiceError
from app.datasets import service as datasets
from app.datasets.example_data import generate_rentals_csv
from app.datasets.parser_pool import PARSER_POOL
from app.datasets.row_pages import read_rows
from app.jobs import service as jobs
from app.jobs.schemas import JobFilter
from app.models.views import list_models
from app.web import dataset_page, training_form
from app.web.charts.render_pool import RenderPoolDep
from app.web.charts.sources.dataset import DatasetChartSource
from app.web.job_requests import load_request_body
from app.web.page_queries import list_outdated_model_names
from app.web.responses import render_page
from app.web.templating import STATIC_DIRECTORY

router = APIRouter(include_in_schema=False)

_RECENT_PAGING, _RELATED_MODELS_PAGING = Paging(5), Paging(10)
_PREVIEW_ROW_COUNT = 8
# Browsers resolve `//host` and `/\host` to another origin, and strip tabs and line breaks before parsing.
_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")


@router.get("/")
def render_home_page(request: Request, session: SessionDep, render_pool: RenderPoolDep) -> Response:
    """Render the upload form and the most recent datasets, jobs and models."""
    render_pool.prestart_process()  # overlap the renderer's startup with the user's file selection
    # Named models are listed first, because a comparison stores an unnamed model for every candidate.
    models = list_models(session, Paging(50)).items
    return render_page(
        request.scope,
        "home.html",
        datasets=datasets.list_datasets(session, _RECENT_PAGING).items,
        jobs=jobs.list_jobs(session, JobFilter(), _RECENT_PAGING).items,
        models=sorted(models, key=lambda model: not model.name)[: _RECENT_PAGING.limit],
    )


@router.get("/sign-in")
def render_sign_in_page(request: Request, next: str = "/", token: str = "") -> Response:
    """Render the sign-in form or, for a valid `token`, set the key cookie and redirect to `next`.

    `token` comes from the link that `serve` prints. The request log omits query strings.
    """
    next_path = next if _LOCAL_PATH.fullmatch(next) else "/"
    secret = request.app.state.sign_in_tokens.redeem_token(token)
    if secret is None:
        return render_page(request.scope, "sign_in.html", next=next_path, is_token_invalid=bool(token))
    response = RedirectResponse(request.scope["root_path"] + next_path, 303, {"Cache-Control": "no-store"})
    set_key_cookie(request, response, secret)
    return response


@router.get("/static/{name}")
def get_static_file(name: str) -> Response:
    """Serve the file `name` from the static directory."""
    if name not in {path.name for path in STATIC_DIRECTORY.iterdir()}:
        raise ServiceError(404, "not_found", f"There is no static file named {name[:100]!r}.")
    # Some systems' MIME tables map .js to text/plain, which browsers refuse to run as a module.
    media_type = "text/javascript" if name.endswith(".js") else None
    return FileResponse(STATIC_DIRECTORY / name, media_type=media_type, headers={"Cache-Control": "no-cache"})


@router.get("/rentals.csv")
def get_sample_csv() -> Response:
    """Return the generated example dataset, `rentals.csv`."""
    return PlainTextResponse(generate_rentals_csv(), media_type="text/csv")


@router.get("/datasets")
def render_dataset_list_page(request: Request, session: SessionDep, paging: PagingDep) -> Response:
    """Render one page of the dataset list."""
    return render_page(
        request.scope, "list.html", area="datasets", listing=datasets.list_datasets(session, paging)
    )


@router.get("/jobs")
def render_job_list_page(request: Request, session: SessionDep, paging: PagingDep) -> Response:
    """Render one page of the job list."""
    return render_page(
        request.scope, "list.html", area="jobs", listing=jobs.list_jobs(session, JobFilter(), paging)
    )


@router.get("/models")
def render_model_list_page(request: Request, session: SessionDep, paging: PagingDep) -> Response:
    """Render one page of the model list."""
    return render_page(request.scope, "list.html", area="models", listing=list_models(session, paging))


@router.get("/datasets/{ref}")
def render_dataset_page(
    request: Request,
    ref: str,
    resources: ResourcesDep,
    render_pool: RenderPoolDep,
    target: str = "",
    column: str = "",
    page: Annotated[int, Query(ge=1)] = 1,
    retry: str = "",
) -> Response:
    """Render a dataset's profile and charts and, if `target` is given, the training form.

    `column` selects the column to plot; the default is those most associated with `target`. `page` selects
    the columns that the tables list. `retry` is the id of a job whose request fills in the training form.
    """
    render_pool.prestart_process()
    with resources.database.begin_read() as session:
        dataset = datasets.resolve_dataset(session, ref)
        view, source = (
            datasets.convert_to_view(dataset),
            DatasetChartSource(resources.store, dataset.to_stored_dataset()),
        )
        models = list_models(session, _RELATED_MODELS_PAGING, dataset=dataset.id).items
        newest_dataset_id = datasets.find_newest_dataset(session, dataset).id
        segments = dataset.list_segments()
        outdated_model_names = list_outdated_model_names(session, dataset)
        retry_job = jobs.get_job(session, retry) if retry else None
        retry_form = (
            training_form.build_retry_form(retry_job.kind, load_request_body(session, retry_job))
            if retry_job and retry_job.kind in ("train", "compare")
            else None
        )
    target_column, selected_column = (
        source.resolve_column(name) if name else None for name in (target, column)
    )
    column_page = dataset_page.select_column_page(view.columns, page)
    with datasets.translate_deleted_dataset_error(resources, view.id):
        profile = datasets.get_profile(resources, source.stored_dataset, target_column, column_page.names)
        first_rows = resources.pools[PARSER_POOL].run_short_task(
            read_rows, resources.store, source.stored_dataset, _PREVIEW_ROW_COUNT, 0, column_page.names
        )
    plotted_columns = [selected_column] if selected_column else dataset_page.get_most_related_columns(profile)
    leak_columns, source_info = dataset_page.get_default_exclusions(profile), source.stored_dataset.source
    return render_page(
        request.scope,
        "dataset.html",
        area="datasets",
        dataset=view,
        profile=profile,
        approaches=training_form.APPROACHES,
        form=retry_form or training_form.build_default_form(view.name, profile, leak_columns),
        retry=retry,
        invalid_target_reasons={
            name: training_form.describe_invalid_target(column_info)
            for name, column_info in source.stored_dataset.schema.columns.items()
        },
        read_options=source_info and source_info.options.model_dump(),
        forced_columns=source_info.forced_columns if source_info else set(),
        newest_dataset_id=newest_dataset_id,
        segments=segments,
        outdated_model_names=outdated_model_names,
        column_page=column_page,
        columns=dataset_page.build_column_rows(profile),
        leaks=leak_columns,
        association_summary=dataset_page.summarize_associations(profile),
        charts=from_thread(
            render_pool.run_task_async,
            dataset_page.list_dataset_charts,
            source,
            target_column,
            plotted_columns,
            selected_column,
        ),
        first_rows=first_rows,
        models=models,
    )
