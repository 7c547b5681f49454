"""Route metadata that `RequestMiddleware` uses to validate a request before FastAPI handles it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from re import Pattern
from urllib.parse import parse_qsl

from fastapi import params
from fastapi.dependencies.models import Dependant
from fastapi.routing import iter_route_contexts
from pydantic import BaseModel
from starlette.routing import BaseRoute

from app.core.errors import ServiceError

API_PREFIX = "/api/v1"


@dataclass(frozen=True)
class ApiRoute:
    """The methods, path pattern and accepted inputs of one route, relative to `API_PREFIX`."""

    methods: set[str]
    pattern: Pattern[str]
    has_json_body: bool
    query_parameters: list[str]

    def check_query(self, query: bytes) -> None:
        """Raise 422 if `query` has an undeclared parameter, which FastAPI would silently ignore."""
        for name, _ in parse_qsl(query.decode("latin-1"), keep_blank_values=True):
            if name not in self.query_parameters:
                valid_names = ", ".join(self.query_parameters) or "none"
                detail = f"{name[:100]}: unknown field in the query. Valid parameters: {valid_names}."
                raise ServiceError(422, "invalid_request", detail)


class RouteTable:
    """The routes under `API_PREFIX`, and the path template of every endpoint function."""

    def __init__(self, api_routes: Sequence[BaseRoute], root_routes: Sequence[BaseRoute]) -> None:
        """Index `api_routes`, whose paths omit `API_PREFIX`, and the path templates of `root_routes`.

        They are the routes of the routers, since listing those of the application would build each again.
        """
        routes = list(iter_route_contexts(api_routes))
        self.paths_by_endpoint: dict[object, str] = {
            route.endpoint: f"{prefix}{route.path}"
            for prefix, contexts in (("", list(iter_route_contexts(root_routes))), (API_PREFIX, routes))
            for route in reversed(contexts)
            if route.endpoint
        }
        self._api_routes = [
            ApiRoute(
                route.methods or set(),
                route.path_regex,
                bool(route.body_field) and not isinstance(route.body_field.field_info, params.Form),
                list(_iter_query_parameters(route.dependant)),
            )
            for route in routes
        ]

    def find_route(self, method: str, path: str) -> ApiRoute | None:
        """Return the route for `method` and `path`, or None if no route matches `path`.

        If only the method differs, raise a 405 that lists the methods of all matching routes. FastAPI's
        router would list those of one route only.
        """
        if not path.startswith(API_PREFIX):
            return None
        relative_path = path.removeprefix(API_PREFIX)
        matching_routes = [route for route in self._api_routes if route.pattern.match(relative_path)]
        for route in matching_routes:
            if method in route.methods or (method == "HEAD" and "GET" in route.methods):
                return route
        if not matching_routes:
            return None
        allowed_methods = {name for route in matching_routes for name in route.methods}
        allowed_methods |= {"HEAD"} if "GET" in allowed_methods else set()
        detail = f"{method} is not allowed for this path. The Allow header lists the valid methods."
        raise ServiceError(405, "method_not_allowed", detail, {"Allow": ", ".join(sorted(allowed_methods))})


def _iter_query_parameters(dependant: Dependant) -> Iterator[str]:
    """Yield the query parameter names of `dependant` and its dependencies, expanding parameter models."""
    for parameter in dependant.query_params:
        annotation = parameter.field_info.annotation
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield from (field.alias or name for name, field in annotation.model_fields.items())
        else:
            yield parameter.alias
    for dependency in dependant.dependencies:
        yield from _iter_query_parameters(dependency)
