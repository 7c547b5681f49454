"""The /models routes: list, read, export, import and delete."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from app.api.dependencies import USES_DISK_RESERVE, ResourcesDep, SessionDep, run_read_transaction
from app.api.idempotency import IdempotencyDep
from app.api.pagination import CURSOR_DESCRIPTION, Limit, Page, Paging
from app.core.errors import ServiceError
from app.models import alias_routes, examples, service, views
from app.models.cache import CacheDep
from app.models.model_import import import_model_file
from app.models.onnx_export import ONNX_MEDIA_TYPE, export_stored_onnx
from app.models.references import NAME_PATTERN, Ref, RefWithoutExample, resolve_model
from app.models.schemas import ImportedModel, ModelDetail, ModelName, ModelSummary
from app.models.views import build_model_detail
from app.models.workbook_export import WORKBOOK_MEDIA_TYPE, export_stored_workbook
from engine.core.base_schema import build_enum_schema, build_enum_validator
from engine.estimators.base import HasTermViews, HasTreeStructure
from engine.export.sql.query import Dialect, export_sql
from engine.metrics.registry import METRICS
from engine.prediction.rate_tables import build_rate_tables
from engine.spec.results import History, Search, TreeView
from engine.spec.terms import TermViews

router = APIRouter(prefix="/models", tags=["Models"])

MetricName = Annotated[str, build_enum_validator(METRICS), build_enum_schema(METRICS)]
_MODEL_FILE_CONTENT = {"schema": {"type": "object", "description": "A model file from `export?format=json`."}}
_BINARY_CONTENT = {"schema": {"type": "string", "format": "binary"}}
_IMPORT_REQUEST_BODY = {
    "required": True,
    "content": {"application/json": _MODEL_FILE_CONTENT | {"example": examples.MODEL_FILE}},
}


@router.get("")
async def list_models(
    resources: ResourcesDep,
    name: Annotated[str | None, Query(pattern=f"^{NAME_PATTERN}$")] = None,
    dataset: Annotated[str | None, Query(description="A dataset's id or name.")] = None,
    sort: Annotated[
        MetricName | None,
        Query(description="Sort by this validation metric, best first. Models without it are omitted."),
    ] = None,
    limit: Limit = 50,
    cursor: Annotated[str | None, Query(max_length=100, description=CURSOR_DESCRIPTION)] = None,
) -> Page[ModelSummary]:
    """List models, newest first unless `sort` is set."""
    paging = Paging(limit, cursor)
    return await run_read_transaction(
        resources, lambda session: views.list_models(session, paging, name=name, dataset=dataset, sort=sort)
    )


@router.post("/import", status_code=201, openapi_extra={"requestBody": _IMPORT_REQUEST_BODY})
async def import_model(
    request: Request,
    response: Response,
    resources: ResourcesDep,
    cache: CacheDep,
    idempotency: IdempotencyDep,
    name: Annotated[
        ModelName | None, Query(description="The model becomes this name's next version.")
    ] = None,
    promote: Annotated[
        bool,
        Query(description="Make it `live` if it has the same target, task and classes, and no new inputs."),
    ] = False,
) -> ImportedModel:
    """Store a model exported from this or another server. It returns the same predictions."""
    if promote and name is None:
        raise ServiceError(422, "invalid_request", "`promote` needs a `name`.")
    body, pool = await request.body(), request.app.state.prediction_pool
    model = await run_in_threadpool(
        import_model_file, resources, cache, pool, idempotency, body, name, promote
    )
    response.headers["Location"] = request.url_for("get_model", ref=model.id).path
    return model


@router.get("/{ref}")
def get_model(ref: Ref, session: SessionDep) -> ModelDetail:
    """Return the model's spec, inputs, coefficients (θ), metrics and diagnostics."""
    model = resolve_model(session, ref)
    return build_model_detail(session, model, service.load_predictor(session, model.id))


@router.get("/{ref}/history")
def get_model_history(ref: Ref, session: SessionDep) -> History:
    """Return the training cost by epoch or iteration. Empty for a non-iterative fit."""
    return service.require_record(session, resolve_model(session, ref).id).history


@router.get("/{ref}/search")
def get_model_search(ref: Ref, session: SessionDep) -> Search:
    """Return the penalty search: each candidate with its held-out scores."""
    search = service.require_record(session, resolve_model(session, ref).id).search
    if search is None:
        detail = (
            "This model has no penalty search. For a linear model, set `penalty` and leave `lambda` as "
            "`auto`. For a tree, leave `prune` as `auto`."
        )
        raise ServiceError(404, "no_search", detail)
    return search


@router.get("/{ref}/terms")
def get_model_terms(ref: Ref, session: SessionDep) -> TermViews:
    """Return a linear or additive model's terms: values and relativities with intervals, and exposures."""
    model = resolve_model(session, ref)
    predictor = service.load_predictor(session, model.id)
    if not isinstance(predictor.bound_estimator, HasTermViews):
        detail = (
            f"This model's kind is `{predictor.estimator.kind}`. Only `linear` and `additive` have terms."
        )
        raise ServiceError(404, "no_terms", detail)
    return build_rate_tables(predictor.bound_estimator, service.load_record(session, model.id))


@router.get("/{ref}/tree")
def get_model_tree(
    ref: RefWithoutExample,
    cache: CacheDep,
    max_depth: Annotated[int | None, Query(ge=0, description="Omit nodes deeper than this.")] = None,
) -> TreeView:
    """Return a tree model's nodes, and its rules as text."""
    predictor = cache.get_model(ref).predictor
    if not isinstance(predictor.bound_estimator, HasTreeStructure):
        detail = f"This model's kind is `{predictor.estimator.kind}`, not `tree`. See GET /models/{{ref}}."
        raise ServiceError(404, "not_a_tree", detail)
    return predictor.bound_estimator.build_tree_view(max_depth)


@router.get(
    "/{ref}/export",
    response_class=Response,
    responses={
        200: {
            "content": {
                "application/json": _MODEL_FILE_CONTENT,
                "text/plain": {"schema": {"type": "string"}},
                WORKBOOK_MEDIA_TYPE: _BINARY_CONTENT,
                ONNX_MEDIA_TYPE: _BINARY_CONTENT,
            }
        }
    },
)
def export_model(
    ref: Ref,
    request: Request,
    resources: ResourcesDep,
    cache: CacheDep,
    format: Literal["json", "sql", "xlsx", "onnx"] = "json",
    dialect: Annotated[Dialect | None, Query(description="For SQL. Default: `postgres`.")] = None,
    table: Annotated[
        str | None,
        Query(min_length=1, max_length=300, description="For SQL: the input table. Default: `input`."),
    ] = None,
    prefix: Annotated[
        str, Query(max_length=30, description="For SQL and ONNX: the start of each output's name.")
    ] = "",
) -> Response:
    """Export the model as JSON for `/models/import`, a SQL SELECT, ONNX or a workbook of rate tables."""
    if format != "sql" and (dialect or table or (prefix and format != "onnx")):
        detail = "`dialect` and `table` need `format=sql`, and `prefix` needs that or `format=onnx`."
        raise ServiceError(422, "invalid_request", detail)
    model = cache.get_model(ref)
    stem = f"{model.name}-{model.version}" if model.name else model.id
    headers = {"Content-Disposition": f'attachment; filename="{stem}.{format}"'}
    if format == "json":
        return Response(model.model_json, headers=headers, media_type="application/json")
    if format == "xlsx":
        with resources.database.begin_read() as session:
            record = service.load_record(session, model.id)
        workbook = request.app.state.prediction_pool.run_task(
            export_stored_workbook, model.model_json, record
        )
        return Response(workbook, headers=headers, media_type=WORKBOOK_MEDIA_TYPE)
    if format == "onnx":
        onnx_file = request.app.state.prediction_pool.run_task(export_stored_onnx, model.model_json, prefix)
        return Response(onnx_file, headers=headers, media_type=ONNX_MEDIA_TYPE)
    query = export_sql(model.predictor, dialect or "postgres", table or "input", prefix)
    return Response(query, headers=headers, media_type="text/plain")


@router.delete("/{ref}", status_code=204, dependencies=USES_DISK_RESERVE)
def delete_model(ref: RefWithoutExample, resources: ResourcesDep, cache: CacheDep) -> None:
    """Delete a model. Returns 409 while an alias points to it or a pending job needs it."""
    with cache.refresh_after_commit(resources.database.begin_write()) as session:
        service.delete_model(session, ref)


router.include_router(alias_routes.router)
