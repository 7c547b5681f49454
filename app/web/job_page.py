"""The route of a job's page."""

from dataclasses import replace

from anyio.from_thread import run as from_thread
from fastapi import APIRouter, Request, Response

from app.api.dependencies import ResourcesDep
from app.core.resources import Resources
from app.datasets.parser_pool import PARSER_POOL
from app.jobs.routes import JobDep
from app.jobs.schemas import CompareJobResult, JobView, TrainResult
from app.jobs.service import get_output_key
from app.predictions.batch import BatchResult
from app.web import batch_issues
from app.web.charts.render_pool import RenderPoolDep
from app.web.charts.sources.queries import build_job_source
from app.web.job_requests import load_request_body
from app.web.page_queries import find_existing_ids
from app.web.reports.job import build_job_sections
from app.web.reports.model import format_key_metrics
from app.web.reports.sections import Section, Table
from app.web.responses import render_page
from engine.core.errors import DataUnavailableError

router = APIRouter(include_in_schema=False)


@router.get("/jobs/{job_id}")
def render_job_page(
    request: Request, job: JobDep, resources: ResourcesDep, render_pool: RenderPoolDep
) -> Response:
    """Render the progress of `job` or, once it has ended, its result or a form that retries it."""
    render_pool.prestart_process()
    with resources.database.begin_read() as session:
        is_retryable = job.has_ended and job.result is None
        body = load_request_body(session, job) if is_retryable or job.kind == "predict" else {}
        model_ids = [body["model"]] if job.kind == "predict" else _list_result_model_ids(job)
        existing_ids = find_existing_ids(session, [job.dataset_id, *model_ids])
    sections = (
        from_thread(render_pool.run_task_async, build_job_sections, build_job_source(job))
        if job.has_ended
        else []
    )
    issue_tables, output_error = [], None
    if isinstance(job.result, BatchResult) and (job.result.error_totals or job.result.warning_totals):
        try:
            issue_tables = _load_issue_tables(resources, job.id, job.result, len(body.get("keep", ())))
        except DataUnavailableError:
            output_error = "The output file can't be read from the store, so its rows are not listed."
    return render_page(
        request.scope,
        "job.html",
        area="jobs",
        job=job,
        body=body,
        existing_ids=existing_ids,
        sections=[_remove_broken_links(section, existing_ids) for section in sections],
        scores=format_key_metrics(job.result.metrics) if isinstance(job.result, TrainResult) else {},
        issue_tables=issue_tables,
        output_error=output_error,
        max_issue_rows=batch_issues.MAX_LISTED_ROWS,
    )


def _list_result_model_ids(job: JobView) -> list[str | None]:
    """Return the ids of the models that `job` stored, with None for a candidate that has no model."""
    if isinstance(job.result, CompareJobResult):
        return [candidate.model_id for candidate in job.result.leaderboard]
    return [job.result.model_id] if isinstance(job.result, TrainResult) else []


def _load_issue_tables(
    resources: Resources, job_id: str, batch_result: BatchResult, copied_column_count: int
) -> list[Table]:
    """Return tables of the rows with errors or warnings in the output of the batch job `job_id`.

    The file is read in a pool process. Its first `copied_column_count` columns come from the dataset.
    """
    with resources.database.begin_read() as session:
        output_key = get_output_key(session, job_id)
    return resources.pools[PARSER_POOL].run_short_task(
        batch_issues.read_issue_tables, resources.store, output_key, batch_result, copied_column_count
    )


def _remove_broken_links(section: Section, existing_ids: set[str]) -> Section:
    """Return `section` without the table links to resources whose ids are not in `existing_ids`."""
    tables = [
        replace(
            table,
            links=[
                link if link and link.rpartition("/")[2] in existing_ids else None for link in table.links
            ],
        )
        for table in section.tables
    ]
    return replace(section, tables=tables)
