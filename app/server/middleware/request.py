"""The ASGI middleware: authentication, limits, error responses, metrics and the request log.

It runs on every prediction, which takes a fraction of a millisecond. So it is a single layer, and it
calls the prediction handler directly, bypassing FastAPI's routing and validation.
"""

import itertools
import logging
import re
import secrets
from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import perf_counter
from urllib.parse import urlsplit

import orjson
from fastapi import FastAPI
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import State
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from app.auth.authentication import Authenticator, Headers
from app.auth.scopes import KeyScope, get_required_scope
from app.core import logging as logs
from app.core.disconnects import ClientDisconnectedError, disconnect_event
from app.core.errors import RETRY_AFTER_HEADERS, ServiceError
from app.core.problem_details import build_problem, convert_to_service_error
from app.core.settings import Settings
from app.jobs.service import add_pending_job_hint
from app.models.references import UnknownModelError
from app.predictions.dispatch import CAN_YIELD_KEY
from app.server.http_protocol import DISCONNECT_EVENT_KEY
from app.server.middleware.body_limits import (
    MAX_UNBUDGETED_BYTES,
    BodyBudget,
    LimitedBody,
    create_null_character_error,
    read_json_body,
)
from app.server.middleware.metrics import RequestMetrics
from app.server.middleware.route_table import RouteTable
from app.web.responses import build_error_page_response, is_page_request

log = logging.getLogger(__name__)

PredictHandler = Callable[[State, str, Scope, Receive, Send], Awaitable[None]]

_PREDICT_ROUTE = "/api/v1/models/{ref}/predict"
_PREDICT_PATH = re.compile(_PREDICT_ROUTE.format(ref="([^/]+)"))
# These bodies stream to disk, under a separate size limit.
_UPLOAD_PATHS = re.compile(r"/api/v1/datasets(/[^/]+/append)?")
_REQUEST_ID_PATTERN = re.compile(rb"[\w.-]{1,64}")
_CLIENT_CLOSED_STATUS = 499
# uvicorn cancels the requests that exceed its graceful shutdown timeout.
_SHUTDOWN_ERROR = ServiceError(
    503, "stopping", "The server stopped during this request. Try again.", RETRY_AFTER_HEADERS
)


@dataclass(slots=True)
class ConcurrencyLimit:
    """The free slots for one class of requests. Separate limits prevent starvation of predictions."""

    available_slots: int
    setting: str  # "NAME=value", for the error message


class RequestMiddleware:
    """The outermost ASGI application. It sends predictions to `predict`, and other requests to `api`."""

    def __init__(
        self,
        api: FastAPI,
        route_table: RouteTable,
        predict: PredictHandler,
        settings: Settings,
        authenticator: Authenticator,
        metrics: RequestMetrics,
    ) -> None:
        """Wrap `api`, which `route_table` describes, and the handler `predict`, with `settings`' limits."""
        self.api = api
        self._predict = predict
        self._authenticator = authenticator
        self._metrics = metrics
        self._public_url = urlsplit(settings.public_url) if settings.public_url else None
        self._prefix = self._public_url.path if self._public_url else ""
        self._body_budget = BodyBudget(settings)
        self._prediction_limit, self._probe_limit, self._default_limit = (
            ConcurrencyLimit(settings.max_requests, f"FITWELL_MAX_REQUESTS={settings.max_requests}")
            for _ in range(3)
        )
        # Inline predictions that yield never take these slots, so a burst of them can't cause a 503.
        self._reserved_slot_count = (settings.max_requests + 1) // 2
        self._long_poll_limit = ConcurrencyLimit(
            settings.max_waiting_requests, f"FITWELL_MAX_WAITING_REQUESTS={settings.max_waiting_requests}"
        )
        self._request_ids = itertools.count(secrets.randbits(62) | 1 << 62)
        self._route_table = route_table

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Authorize, limit and dispatch one request, respond to any error, then record and log it."""
        if scope["type"] != "http":
            await self.api(scope, receive, send)
            return
        started_at = perf_counter()
        headers: Headers = dict(scope["headers"])
        method, path = scope["method"], self._strip_path_prefix(scope) if self._prefix else scope["path"]
        request_id = headers.get(b"x-request-id")
        if request_id is None or not _REQUEST_ID_PATTERN.fullmatch(request_id):
            request_id = b"%x" % next(self._request_ids)
        # Each request runs in its own task and context, so the variables need no reset.
        logs.context_fields.set({"request_id": request_id.decode()})
        disconnect_event.set(scope["state"].get(DISCONNECT_EVENT_KEY))
        status, error_code = 0, None

        def send_with_request_id(message: Message) -> Awaitable[None]:
            """Send the ASGI `message`.

            If it starts the response, record the status and add `X-Request-Id`.
            """
            nonlocal status
            if not status:
                status = message["status"]
                message = {**message, "headers": [*message.get("headers", ()), (b"x-request-id", request_id)]}
            return send(message)

        predict_match = _PREDICT_PATH.fullmatch(path) if method == "POST" else None
        key_scope = KeyScope.PREDICT if predict_match else get_required_scope(method, path)
        concurrency_limit = limited_body = None
        try:
            if key_scope is not None:
                await self._authenticator.authorize_request(scope, headers, key_scope)
            if "\0" in path or b"%00" in scope["query_string"]:
                raise create_null_character_error("The URL")
            concurrency_limit = _acquire_slot(
                self._prediction_limit
                if predict_match
                else self._select_concurrency_limit(path, headers, key_scope)
            )
            scope[CAN_YIELD_KEY] = concurrency_limit.available_slots >= self._reserved_slot_count
            content_length = int(headers.get(b"content-length", 0))
            if (
                content_length > MAX_UNBUDGETED_BYTES or b"transfer-encoding" in headers
            ) and not _UPLOAD_PATHS.fullmatch(path):
                receive = limited_body = LimitedBody(receive, content_length, self._body_budget)
            if predict_match:
                await self._predict(self.api.state, predict_match[1], scope, receive, send_with_request_id)
            else:
                await self._dispatch_request(path, scope, receive, send_with_request_id)
        except ClientDisconnect, ClientDisconnectedError:
            status = status or _CLIENT_CLOSED_STATUS
        except (Exception, CancelledError) as error:
            service_error = (
                _SHUTDOWN_ERROR if isinstance(error, CancelledError) else convert_to_service_error(error)
            )
            if isinstance(service_error, UnknownModelError):
                database = self.api.state.resources.database
                service_error = await run_in_threadpool(add_pending_job_hint, database, service_error)
            error_code = service_error.code
            if limited_body is not None:
                limited_body.free_failed_request_bodies()
            # If the response has already started, leaving it incomplete makes uvicorn close the connection.
            if not status:
                is_html_request = is_page_request(method, path, headers.get(b"accept", b""))
                response = (
                    build_error_page_response(service_error, scope, path)
                    if is_html_request
                    else _build_problem_response(service_error, path)
                )
                await response(scope, receive, send_with_request_id)
        finally:
            if concurrency_limit is not None:
                concurrency_limit.available_slots += 1
            if limited_body is not None:
                limited_body.release_reservation()

        duration_seconds = perf_counter() - started_at
        route = (
            _PREDICT_ROUTE
            if predict_match
            else self._route_table.paths_by_endpoint.get(scope.get("endpoint"))
        )
        self._metrics.record_request(route, method, status or _CLIENT_CLOSED_STATUS, duration_seconds)
        is_debug_level = status < 400 and (
            key_scope is None or key_scope is KeyScope.PREDICT or path == "/metrics"
        )
        level = logging.DEBUG if is_debug_level else logging.INFO
        if log.isEnabledFor(level):
            # Omit the query string, which may contain user data.
            fields = {
                "method": method,
                "path": path[:200],
                "status": status,
                "ms": round(1000 * duration_seconds, 1),
            }
            optional_fields = {"code": error_code, "key_id": scope.get("key_id")}
            log.log(
                level,
                "Request",
                extra=fields | {name: value for name, value in optional_fields.items() if value},
            )

    def _strip_path_prefix(self, scope: Scope) -> str:
        """Return the path without the public URL's prefix, whether or not the proxy stripped it.

        Also set `root_path` and `path` in `scope`, so that routes always see the prefix.
        """
        path: str = scope["path"]
        if f"{path}/".startswith(f"{self._prefix}/") and not path.startswith("/api/v1/"):
            path = path.removeprefix(self._prefix) or "/"
        scope["root_path"], scope["path"] = self._prefix, self._prefix + path
        return path

    def _select_concurrency_limit(
        self, path: str, headers: Headers, key_scope: KeyScope | None
    ) -> ConcurrencyLimit:
        """Return the concurrency limit of a request: for health checks, predictions, long polls or default.

        `key_scope` is the API key scope that `path` requires, or None if it is public.
        """
        if key_scope is None or path == "/metrics":
            return self._probe_limit
        if key_scope is KeyScope.PREDICT:
            return self._prediction_limit
        is_job_route = path.startswith("/api/v1/jobs/") or path.endswith("/retrain")
        if is_job_route and (b"prefer" in headers or path.endswith("/events")):
            return self._long_poll_limit
        return self._default_limit

    async def _dispatch_request(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        """Validate the method, query and JSON body of an API request, then pass the request to FastAPI."""
        if self._public_url:
            # Override the host and scheme, so that routes build public URLs.
            retained_headers = [header for header in scope["headers"] if header[0] != b"host"]
            scope["headers"] = [*retained_headers, (b"host", self._public_url.netloc.encode())]
            scope["scheme"] = self._public_url.scheme
        if route := self._route_table.find_route(scope["method"], path):
            route.check_query(scope["query_string"])
            if route.has_json_body:
                receive = await read_json_body(scope, receive)
        await self.api(scope, receive, send)


def _acquire_slot(concurrency_limit: ConcurrencyLimit) -> ConcurrencyLimit:
    """Decrement the available slots of `concurrency_limit` and return it. Raise 503 if there are none."""
    if not concurrency_limit.available_slots:
        detail = (
            f"Concurrency limit reached for this type of request ({concurrency_limit.setting}). "
            "Retry after 1 s."
        )
        raise ServiceError(503, "overloaded", detail, RETRY_AFTER_HEADERS)
    concurrency_limit.available_slots -= 1
    return concurrency_limit


def _build_problem_response(error: ServiceError, path: str) -> Response:
    """Return `error` as an `application/problem+json` response, with an `error` field for a /v2 `path`."""
    body = build_problem(error).model_dump()
    if f"{path}/".startswith("/v2/"):
        body["error"] = body["detail"]  # the field that Open Inference Protocol clients read
    return Response(orjson.dumps(body), error.status, error.headers, "application/problem+json")
