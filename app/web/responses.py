"""Builds the HTTP responses for HTML pages and error pages."""

from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import Scope

from app.auth.scopes import KeyScope
from app.core.errors import ServiceError
from app.core.problem_details import build_problem
from app.web.templating import render_template

_PAGE_HEADERS = {
    # Defence in depth: if user text escaped into HTML, it could neither run scripts nor contact another host.
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def render_page(scope: Scope, template: str, status: int = 200, **context: Any) -> HTMLResponse:
    """Render `template` with `context`, plus the URL prefix and authentication state from ASGI `scope`."""
    html = render_template(
        template,
        root=scope.get("root_path", ""),
        is_authenticated="key_id" in scope,
        can_write=scope.get("key_scope", KeyScope.WRITE) == KeyScope.WRITE,
        **context,
    )
    return HTMLResponse(html, status, _PAGE_HEADERS)


def is_page_request(method: str, path: str, accept: bytes) -> bool:
    """Return whether a request is for an HTML page: a GET of a `path` outside the API that accepts HTML.

    `accept` is the value of its Accept header.
    """
    return method == "GET" and b"text/html" in accept and not f"{path}/".startswith(("/api/", "/v2/"))


def build_error_page_response(error: ServiceError, scope: Scope, path: str) -> Response:
    """Render `error` as a page. A 401 instead redirects to the sign-in page, which returns to `path`."""
    if error.status == HTTPStatus.UNAUTHORIZED:
        query = scope["query_string"].decode("latin-1")
        sign_in_query = urlencode({"next": quote(path) + (query and f"?{query}")})
        return RedirectResponse(f"{scope.get('root_path', '')}/sign-in?{sign_in_query}", HTTPStatus.SEE_OTHER)
    response = render_page(scope, "error.html", error.status, problem=build_problem(error))
    response.headers.update(error.headers or {})
    return response
