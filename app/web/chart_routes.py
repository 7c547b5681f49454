"""API routes for the plots and reports of datasets, models and jobs."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse

from app.api.dependencies import ResourcesDep
from app.api.pagination import Page
from app.core.errors import ServiceError
from app.core.process_pool import ProcessPool
from app.jobs.routes import JobDep
from app.jobs.schemas import CompareJobResult
from app.models.tables import Model
from app.monitoring.routes import RecorderDep
from app.web.charts import registry
from app.web.charts.registry import MEDIA_TYPES, ChartSource, Family, Options, Plot
from app.web.charts.render_pool import RenderPoolDep
from app.web.charts.sources.model import ModelChartSource
from app.web.charts.sources.monitoring import MONITORING_CHART_KINDS
from app.web.charts.sources.queries import (
    DatasetSourceDep,
    ModelSourceDep,
    attach_monitoring_history,
    build_job_source,
    load_model_source,
)
from app.web.reports import html

router = APIRouter(tags=["Plots and reports"])

_CHART_ROUTE_OPTIONS: dict[str, Any] = {
    "response_class": Response,
    "responses": {
        200: {"description": "The chart.", "content": {media_type: {} for media_type in MEDIA_TYPES.values()}}
    },
}
_NO_SCRIPT_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
    "X-Content-Type-Options": "nosniff",
}


class JobOptions(Options):
    """Query parameters of a job's plot."""

    revision: int | None = None
    """Ignored by the server. It changes the URL, so that a browser refetches a running job's chart."""


OptionsQuery = Annotated[Options, Query()]


def _build_kind_parameter(family: Family, example: str) -> Any:
    """Declare the `kind` path parameter, with the chart kinds of `family` as its OpenAPI enum."""
    return Path(
        json_schema_extra={"enum": registry.list_chart_kinds(family)},
        openapi_examples={example: {"value": example}},
    )


async def _render_chart_response(
    render_pool: ProcessPool, source: ChartSource, kind: str, options: Options
) -> Response:
    """Render chart `kind` of `source` in `render_pool`, and return it in `options.format`.

    Raise 404 for an unknown `kind`, and 422 if the chart doesn't apply to `source`.
    """
    registry.check_chart_kind(source.family, kind)
    chart_options = Options.model_validate(options.model_dump(), extra="ignore")
    content = await render_pool.run_task_async(registry.render_chart, source, kind, chart_options)
    return Response(content, media_type=MEDIA_TYPES[options.format], headers=_NO_SCRIPT_HEADERS)


async def _list_plots_page(render_pool: ProcessPool, source: ChartSource) -> Page[Plot]:
    """Return all chart kinds of `source`, with their applicability, as a single page."""
    return Page(items=await render_pool.run_task_async(registry.list_plots, source), next_cursor=None)


@router.get("/datasets/{ref}/plots")
async def list_dataset_plots(dataset: DatasetSourceDep, render_pool: RenderPoolDep) -> Page[Plot]:
    """List the plot kinds for datasets, and whether each applies to this dataset."""
    return await _list_plots_page(render_pool, dataset)


@router.get("/datasets/{ref}/plots/{kind}", **_CHART_ROUTE_OPTIONS)
async def plot_dataset(
    dataset: DatasetSourceDep,
    kind: Annotated[str, _build_kind_parameter("datasets", "scatter")],
    options: OptionsQuery,
    render_pool: RenderPoolDep,
) -> Response:
    """Render a plot of the dataset. `target` defaults to the last column.

    A plot that doesn't apply returns 422 with the reason.
    """
    return await _render_chart_response(render_pool, dataset, kind, options)


@router.get("/models/{ref}/plots")
async def list_model_plots(
    model: ModelSourceDep, recorder: RecorderDep, render_pool: RenderPoolDep
) -> Page[Plot]:
    """List the plot kinds for models, and whether each applies to this model."""
    return await _list_plots_page(
        render_pool, await run_in_threadpool(attach_monitoring_history, recorder, model)
    )


@router.get("/models/{ref}/plots/{kind}", **_CHART_ROUTE_OPTIONS)
async def plot_model(
    model: ModelSourceDep,
    kind: Annotated[str, _build_kind_parameter("models", "fit")],
    options: OptionsQuery,
    recorder: RecorderDep,
    render_pool: RenderPoolDep,
) -> Response:
    """Render a plot of the model. `fit`, `effects`, `shapes`, `pairs` and `week` accept `column`.

    A plot that doesn't apply returns 422 with the reason.
    """
    if kind in MONITORING_CHART_KINDS:
        model = await run_in_threadpool(attach_monitoring_history, recorder, model)
    return await _render_chart_response(render_pool, model, kind, options)


@router.get("/models/{ref}/report", response_class=HTMLResponse)
async def report_model(model: ModelSourceDep, render_pool: RenderPoolDep) -> Response:
    """Get a self-contained HTML report: data, errors, feature importance, convergence and overfitting."""
    return HTMLResponse(
        await render_pool.run_task_async(html.render_model_report, model), headers=_NO_SCRIPT_HEADERS
    )


@router.get("/jobs/{job_id}/plots")
async def list_job_plots(job: JobDep, render_pool: RenderPoolDep) -> Page[Plot]:
    """List the plot kinds for jobs, and whether each applies to this job."""
    return await _list_plots_page(render_pool, build_job_source(job))


@router.get("/jobs/{job_id}/plots/{kind}", **_CHART_ROUTE_OPTIONS)
async def plot_job(
    job: JobDep,
    kind: Annotated[str, _build_kind_parameter("jobs", "leaderboard")],
    options: Annotated[JobOptions, Query()],
    render_pool: RenderPoolDep,
) -> Response:
    """Render a `compare` job's `leaderboard`, a `curve` job's `curve`, or the training `cost` so far."""
    return await _render_chart_response(render_pool, build_job_source(job), kind, options)


def _load_best_model(job: JobDep, resources: ResourcesDep) -> ModelChartSource | None:
    """Load the top-ranked model of the succeeded comparison `job`, or return None if it was deleted.

    Raise 404 if `job` is of another kind or ended without a result, and 409 if it is still pending.
    """
    if job.kind != "compare":
        detail = (
            f"Only `compare` jobs have a report, and this job's kind is `{job.kind}`. "
            "For a model, use `/models/{ref}/report`."
        )
        raise ServiceError(404, "report_not_found", detail)
    if not isinstance(job.result, CompareJobResult):
        status, code = (404, "report_not_found") if job.has_ended else (409, "job_pending")
        raise ServiceError(
            status,
            code,
            f"A report requires the job status `succeeded`, and this job's status is `{job.status}`.",
        )
    with resources.database.begin_read() as session:
        model = session.get(Model, job.result.best_model_id)
        return load_model_source(session, model) if model else None


@router.get("/jobs/{job_id}/report", response_class=HTMLResponse)
async def report_comparison(
    job: JobDep,
    best_model: Annotated[ModelChartSource | None, Depends(_load_best_model)],
    render_pool: RenderPoolDep,
) -> Response:
    """Get a self-contained HTML report of a comparison: the leaderboard, then the best model's report."""
    return HTMLResponse(
        await render_pool.run_task_async(html.render_comparison_report, build_job_source(job), best_model),
        headers=_NO_SCRIPT_HEADERS,
    )
