"""Conversion of exceptions to RFC 9457 problem details, without exposing internal information."""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import sqlalchemy as sa
from obstore.exceptions import BaseError as StorageError
from pydantic import BaseModel, Field

from app.core.database import UNAVAILABLE_ERRORS
from app.core.errors import RETRY_AFTER_HEADERS, ServiceError, is_disk_full_error
from app.core.storage import STORE_UNAVAILABLE_DETAIL
from engine.core.base_schema import format_field_path
from engine.core.errors import DataUnavailableError, EngineError

log = logging.getLogger(__name__)

_MAX_REPORTED_ERRORS = 5


class Problem(BaseModel):
    """An error response (RFC 9457 problem details)."""

    type: str = "about:blank"
    title: str = Field(description="The HTTP reason phrase of `status`.")
    status: int
    code: str = Field(description="A stable, machine-readable error code.")
    detail: str = Field(description="The field, column or row that caused the error, and how to fix it.")


def build_problem(error: ServiceError) -> Problem:
    """Return the problem details body for `error`."""
    title = HTTPStatus(error.status).phrase
    # `detail` may quote client text with a lone surrogate, which UTF-8 can't encode.
    detail = error.detail.encode(errors="replace").decode()
    return Problem(title=title, status=error.status, code=error.code, detail=detail)


def convert_to_service_error(error: BaseException) -> ServiceError:
    """Map any exception to the error that the client receives, and log the unexpected ones."""
    if isinstance(error, ServiceError):
        return error
    if isinstance(error, EngineError):
        return ServiceError(422, error.code, error.detail)
    if isinstance(error, DataUnavailableError):
        return ServiceError(503, error.code, error.detail, RETRY_AFTER_HEADERS)
    if is_disk_full_error(error.orig if isinstance(error, sa.exc.DBAPIError) else error):
        log.error("The disk is full")
        detail = "The server's disk is full, and nothing was stored. Free some space, then try again."
        return ServiceError(507, "storage_full", detail)
    if isinstance(error, UNAVAILABLE_ERRORS):
        detail = "The database is unavailable. Try again shortly."
        return ServiceError(503, "database_unavailable", detail, RETRY_AFTER_HEADERS)
    if isinstance(error, StorageError):
        log.error("The file store failed", exc_info=error)
        return ServiceError(503, "storage_unavailable", STORE_UNAVAILABLE_DETAIL, RETRY_AFTER_HEADERS)
    log.error("Unexpected failure", exc_info=error)
    return ServiceError(500, "internal_error", "An unexpected internal error occurred. See the server's log.")


def create_validation_error(errors: Sequence[Mapping[str, Any]]) -> ServiceError:
    """Return a 422 for pydantic's `ValidationError.errors()`, naming the fields but not their values."""
    detail = " ".join(_format_field_error(error) for error in errors[:_MAX_REPORTED_ERRORS])
    if len(errors) > _MAX_REPORTED_ERRORS:
        detail += f" There are {len(errors) - _MAX_REPORTED_ERRORS} more errors."
    return ServiceError(422, "invalid_request", detail)


def _format_field_error(error: Mapping[str, Any]) -> str:
    """Format one pydantic error as `field.path: message.`"""
    message = {
        "extra_forbidden": "unknown field; remove it or correct its spelling",
        "missing": "this field is required",
        "model_type": "Input should be an object",  # pydantic's message names the Python class
    }.get(error["type"], error["msg"].removeprefix("Value error, "))
    return f"{format_field_path(error['loc']) or 'body'}: {message[:500].rstrip('.')}."
