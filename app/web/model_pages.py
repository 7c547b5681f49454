"""Routes of a model's page, its scoring page, and its name's page of versions and aliases."""

from typing import Annotated

from anyio.from_thread import run as from_thread
from fastapi import APIRouter, Query, Request, Response

from app.api.dependencies import ResourcesDep, SessionDep
from app.api.pagination import Paging, PagingDep
from app.datasets import service as datasets
from app.evaluation.history import list_evaluations
from app.models import aliases
from app.models.references import ALIAS_PATTERN, LIVE, UnknownModelError, has_versions, resolve_model
from app.models.schemas import AliasChange
from app.models.service import load_predictor
from app.models.views import build_model_detail, list_models
from app.monitoring.routes import RecorderDep
from app.web import page_queries
from app.web.charts.render_pool import RenderPoolDep
from app.web.charts.sources.queries import attach_monitoring_history, load_model_source
from app.web.explanation_scale import build_explanation_scale
from app.web.prediction_form import build_prediction_form
from app.web.reports.model import build_model_page_report
from app.web.responses import render_page
from engine.data.column_names import match_column
from engine.estimators.base import HasTermViews
from engine.prediction.predictor import Predictor

router = APIRouter(prefix="/models", include_in_schema=False)

_RECENT_VERSIONS_PAGING = Paging(10)
_CHANGES_PER_PAGE = 20
_MAX_KEEP_CHOICES = 200


@router.get("/{ref}")
def render_model_page(
    request: Request, ref: str, resources: ResourcesDep, recorder: RecorderDep, render_pool: RenderPoolDep
) -> Response:
    """Render the report, monitoring, prediction form, newest versions and exports of the model `ref`."""
    with resources.database.begin_read() as session:
        model = resolve_model(session, ref)
        source = load_model_source(session, model)
        versions = list_models(session, _RECENT_VERSIONS_PAGING, name=model.name).items if model.name else []
        model_aliases = aliases.list_aliases(session, model.name) if model.name else []
        live_version = next((alias.version for alias in model_aliases if alias.alias == LIVE), 0)
        predictor = Predictor.from_json(source.predictor_json)
        detail = build_model_detail(session, model, predictor)
        existing_ids = page_queries.find_existing_ids(session, [model.dataset_id, model.job_id])
        dataset_choices = page_queries.list_dataset_choices(session)
        has_named_dataset = page_queries.has_dataset_named(session, model.dataset_name)
    report = from_thread(
        render_pool.run_task_async, build_model_page_report, attach_monitoring_history(recorder, source)
    )
    return render_page(
        request.scope,
        "model.html",
        area="models",
        model=detail,
        report=report,
        severe_diagnostics=[
            diagnostic for diagnostic in detail.diagnostics if diagnostic.severity == "severe"
        ],
        prediction_form=build_prediction_form(predictor, detail.inputs, report.ranked_inputs),
        explanation_scale=build_explanation_scale(predictor),
        has_terms=isinstance(predictor.bound_estimator, HasTermViews),
        has_text=bool(predictor.encoder.texts),
        versions=versions,
        live_version=live_version,
        existing_ids=existing_ids,
        dataset_choices=dataset_choices,
        has_named_dataset=has_named_dataset,
    )


@router.get("/{ref}/score")
def render_scoring_page(request: Request, ref: str, session: SessionDep, dataset: str = "") -> Response:
    """Render the page on which the model `ref` scores, or is evaluated on, a dataset.

    Without `dataset`, an id or name, the page has only the controls that select or upload one.
    """
    model = resolve_model(session, ref)
    predictor = load_predictor(session, model.id)
    view = datasets.convert_to_view(datasets.resolve_dataset(session, dataset)) if dataset else None
    column_names = [column.name for column in view.columns] if view else []
    evaluations = list_evaluations(session, model.id, Paging(1), dataset_id=view.id).items if view else []
    return render_page(
        request.scope,
        "score.html",
        area="models",
        model=model,
        dataset=view,
        dataset_choices=page_queries.list_dataset_choices(session),
        keep_choices=column_names[:_MAX_KEEP_CHOICES],
        has_interval=predictor.has_intervals,
        has_target=match_column(model.target, column_names) is not None,
        evaluation=next(iter(evaluations), None),
    )


@router.get("/{name}/versions")
def render_versions_page(
    request: Request,
    name: str,
    session: SessionDep,
    paging: PagingDep,
    alias: Annotated[str, Query(pattern=f"^{ALIAS_PATTERN}$")] = LIVE,
    before: Annotated[int | None, Query(ge=0, lt=10**15)] = None,
) -> Response:
    """Render a page of the versions of `name`, and the changes of `alias` before the revision `before`."""
    if not has_versions(session, name):
        raise UnknownModelError(name, name)
    alias_rows = aliases.list_aliases(session, name)
    current_alias = next((alias_row for alias_row in alias_rows if alias_row.alias == alias), None)
    previous_change = current_alias and aliases.find_previous_change(session, current_alias)
    alias_changes = aliases.list_alias_changes(session, name, alias, _CHANGES_PER_PAGE + 1, before)
    model_ids = [alias_change.model_id for alias_change in (*alias_changes, previous_change) if alias_change]
    return render_page(
        request.scope,
        "versions.html",
        area="models",
        name=name,
        alias=alias,
        alias_rows=alias_rows,
        current_alias=current_alias,
        previous_change=previous_change,
        changes=[
            AliasChange.model_validate(alias_change) for alias_change in alias_changes[:_CHANGES_PER_PAGE]
        ],
        next_revision=alias_changes[_CHANGES_PER_PAGE - 1].revision
        if len(alias_changes) > _CHANGES_PER_PAGE
        else None,
        existing_ids=page_queries.find_existing_ids(session, model_ids),
        listing=list_models(session, paging, name=name),
    )
