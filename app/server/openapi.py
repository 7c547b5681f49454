"""Additions to the OpenAPI document for the authentication and errors that `RequestMiddleware` handles."""

from functools import cache
from typing import Any

from fastapi import FastAPI

from app.auth.scopes import get_required_scope
from app.core.problem_details import Problem

Json = dict[str, Any]

_DESCRIPTION = """\
Upload a table, train a model on it, and get predictions.

The examples below work from top to bottom: press **Execute** on each. A call with a blank field needs a
value of yours, such as a job's id.

Calls need a key. Open the sign-in link that `fitwell serve` prints, or press **Authorize** and paste a key:
the one in `local.key` in the server's data directory, or one from `fitwell keys create --scope write`.
"""

_PROBLEM_CONTENT = {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
_ERROR_DESCRIPTIONS = {
    "4XX": "The request was rejected. `detail` gives the cause and the fix.",
    "5XX": "A server error or a temporary outage. A 503 response has `Retry-After`.",
}


def customize_openapi(api: FastAPI) -> None:
    """Replace `api.openapi` with a cached function that returns the completed document."""
    generate_document = api.openapi
    api.openapi = cache(lambda: _complete_openapi_document(generate_document()))  # type: ignore[method-assign]


def _complete_openapi_document(document: Json) -> Json:
    """Add the description, security scheme, examples and error responses to `document`, and return it."""
    document["info"]["description"] = _DESCRIPTION
    components = document["components"]
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    components["schemas"].setdefault("Problem", Problem.model_json_schema())
    for unused_schema_name in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused_schema_name, None)
    for schema in components["schemas"].values():
        _drop_object_defaults(schema)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _set_parameter_examples(operation.get("parameters", []))
            _declare_error_responses(operation["responses"])
            _declare_required_scope(operation, method.upper(), path)
    return document


def _drop_object_defaults(schema: Json) -> None:
    """Remove object-valued property defaults from the JSON `schema`, in place.

    They break client generators, and are redundant because the nested properties declare defaults too.
    """
    for field in schema.get("properties", {}).values():
        if isinstance(field.get("default"), dict):
            del field["default"]


def _set_parameter_examples(parameters: list[Json]) -> None:
    """Move each parameter's first example to its `example` field.

    Swagger UI prefills an input from that field, but not from the schema's examples, nor from named examples
    if the input is a dropdown.
    """
    for parameter in parameters:
        if examples := parameter["schema"].pop("examples", None):
            parameter["example"] = examples[0]
        elif named_examples := parameter.pop("examples", None):
            parameter["example"] = next(iter(named_examples.values()))["value"]


def _declare_error_responses(responses: Json) -> None:
    """Declare `Problem` as the body of every error in `responses`, and add 4XX and 5XX entries."""
    for status, response in responses.items():
        if status.startswith(("4", "5")):
            response["content"] = _PROBLEM_CONTENT
    for status, description in _ERROR_DESCRIPTIONS.items():
        responses[status] = {"description": description, "content": _PROBLEM_CONTENT}


def _declare_required_scope(operation: Json, method: str, path: str) -> None:
    """Add the API key scope that `method` and `path` require, if any, to the OpenAPI `operation`."""
    if (scope := get_required_scope(method, path)) is not None:
        operation["security"] = [{"key": []}]
        operation["x-scope"] = scope.value
        operation["description"] = f"{operation.get('description', '')}\n\nKey scope: `{scope}`.".lstrip()
