"""Construction of the ASGI application: routes, shared state, lifespan and exception handling."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from importlib.metadata import version
from typing import NoReturn

from anyio.to_thread import current_default_thread_limiter
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from app.auth import routes as keys
from app.auth.authentication import Authenticator
from app.auth.key_cache import KeyCache
from app.auth.sign_in_tokens import SignInTokens
from app.core.database import Database
from app.core.errors import ServiceError
from app.core.problem_details import create_validation_error
from app.core.resources import Resources
from app.datasets import routes as datasets
from app.datasets.parser_pool import PARSER_POOL
from app.evaluation import routes as evaluation
from app.jobs import retrain_routes
from app.jobs import routes as jobs
from app.jobs.metrics import JobCollector
from app.models import routes as models
from app.models.cache import ModelCache
from app.monitoring import routes as monitoring
from app.monitoring.metrics import DriftCollector
from app.monitoring.recorder import TrafficRecorder
from app.predictions import routes as predictions
from app.predictions.dispatch import PREDICTION_POOL_CONFIG
from app.predictions.endpoint import handle_predict_request
from app.predictions.kserve import routes as inference
from app.server import health, openapi
from app.server.middleware.metrics import RequestMetrics
from app.server.middleware.request import RequestMiddleware
from app.server.middleware.route_table import API_PREFIX, RouteTable
from app.web import chart_routes as plots
from app.web import job_page, model_pages, pages
from app.web.charts.render_pool import RENDER_POOL_CONFIG

_API_ROUTERS = [
    module.router
    for module in (datasets, jobs, predictions, models, retrain_routes, evaluation, monitoring, plots, keys)
]
_ROOT_ROUTERS = [module.router for module in (inference, health, pages, job_page, model_pages)]


def create_app(resources: Resources) -> RequestMiddleware:
    """Build the ASGI application. The database in `resources` must already be migrated."""
    api, route_table = _create_api()
    state = api.state
    state.resources = resources
    state.key_cache = KeyCache(Database(resources.database.url))
    state.authenticator = Authenticator(resources.settings, state.key_cache)
    state.sign_in_tokens = SignInTokens()
    state.model_cache = ModelCache(resources)
    state.render_pool = resources.pools[RENDER_POOL_CONFIG]
    state.prediction_pool = resources.pools[PREDICTION_POOL_CONFIG]
    state.request_metrics = RequestMetrics()
    state.job_metrics = JobCollector(resources.database)
    state.traffic_recorder = TrafficRecorder(resources)
    state.drift_metrics = DriftCollector(state.traffic_recorder)
    return RequestMiddleware(
        api,
        route_table,
        handle_predict_request,
        resources.settings,
        state.authenticator,
        state.request_metrics,
    )


def _create_api() -> tuple[FastAPI, RouteTable]:
    """Build the FastAPI application with all routers and the OpenAPI document, and its route table."""
    api = FastAPIOffline(
        title="Fitwell",
        version=version("fitwell"),
        lifespan=_run_lifespan,
        redoc_url=None,
        static_url="/docs/static",
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        # Swagger UI would otherwise load a validator badge from an external site.
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True, "defaultModelsExpandDepth": 0},
        # Otherwise an OTEL_ variable set for another program would make FastAPI export error messages.
        telemetry={"auto_configure": False},
        exception_handlers=dict.fromkeys(
            (HTTPException, RequestValidationError, Exception), _reraise_as_service_error
        ),
    )
    documentation_routes = list(api.routes)
    for router in _API_ROUTERS:
        api.include_router(router, prefix=API_PREFIX)
    for router in _ROOT_ROUTERS:
        api.include_router(router)
    openapi.customize_openapi(api)
    api_routes, root_routes = (
        [route for router in routers for route in router.routes] for routers in (_API_ROUTERS, _ROOT_ROUTERS)
    )
    return api, RouteTable(api_routes, documentation_routes + root_routes)


@asynccontextmanager
async def _run_lifespan(api: FastAPI) -> AsyncIterator[None]:
    """Run the caches, traffic recorder, process pools and job watcher for the application's lifetime."""
    # `RequestMiddleware` already bounds the thread count. A lower limit here could deadlock: requests waiting
    # for the database could take every thread, while the request holding it needs a thread to finish.
    settings = api.state.resources.settings
    current_default_thread_limiter().total_tokens = 4 * settings.max_requests + settings.max_waiting_requests
    state = api.state
    with (
        state.key_cache.run_polling(),
        state.model_cache.run_poller(),
        state.traffic_recorder.run_flusher(),
        closing(state.resources.pools),
    ):
        state.resources.pools[PARSER_POOL].prestart_process()
        async with jobs.run_job_watcher(api):
            yield


async def _reraise_as_service_error(request: Request, error: Exception) -> NoReturn:
    """Re-raise `error` for `RequestMiddleware` to handle, converting FastAPI's errors to `ServiceError`."""
    if isinstance(error, RequestValidationError):
        # Drop the first element of each location ("body", "query", ...) from the field path.
        raise create_validation_error(
            [{**field_error, "loc": field_error["loc"][1:]} for field_error in error.errors()]
        )
    if not isinstance(error, HTTPException):
        raise error
    if isinstance(error.__cause__, ServiceError):
        raise error.__cause__
    if error.status_code == 404:
        raise ServiceError(404, "not_found", "No route matches this path. /docs lists the API's routes.")
    if error.status_code == 405:
        detail = f"{request.method} is not allowed for this path. The Allow header lists the valid methods."
        raise ServiceError(405, "method_not_allowed", detail, error.headers)
    raise ServiceError(error.status_code, "bad_request", error.detail, error.headers)
