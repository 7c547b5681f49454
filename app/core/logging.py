"""Structured logging: one line on stderr per event, with the id of its request or job.

An exception's message may contain a password or user data, so by default only its type and source location
are logged.
"""

import logging
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import Path
from types import MappingProxyType

import orjson

from app.core.settings import Settings

context_fields: ContextVar[Mapping[str, object]] = ContextVar("context_fields", default=MappingProxyType({}))

_STANDARD_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


@contextmanager
def bind_log_fields(**fields: object) -> Iterator[None]:
    """Add `fields` to every record that this thread or task logs inside the block."""
    token = context_fields.set({**context_fields.get(), **fields})
    try:
        yield
    finally:
        context_fields.reset(token)


def configure_logging(settings: Settings) -> None:
    """Install the stderr handler, the log level and the uncaught exception hooks from `settings`."""
    is_text_format = settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(is_text_format, settings.log_tracebacks))
    # Libraries stay at WARNING: at lower levels they log SQL statements and HTTP headers.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("app").setLevel(settings.log_level.upper())
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: _log_uncaught_exception(error)
    threading.excepthook = lambda hook_args: _log_uncaught_exception(hook_args.exc_value)


def _log_uncaught_exception(error: BaseException | None) -> None:
    """Log `error` at the CRITICAL level."""
    logging.getLogger(__name__).critical("Uncaught exception", exc_info=error)


class _Formatter(logging.Formatter):
    """Format a record with its context and extra fields, as JSON or, if `as_text`, as `name=value` pairs."""

    def __init__(self, as_text: bool, include_tracebacks: bool) -> None:
        """Select text output instead of JSON if `as_text`, and tracebacks if `include_tracebacks`."""
        super().__init__()
        self._as_text = as_text
        self._include_tracebacks = include_tracebacks

    def format(self, record: logging.LogRecord) -> str:
        """Return `record` as one log line, followed in text mode by its traceback if enabled."""
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = record.getMessage().strip().encode(errors="replace").decode()
        if not self._include_tracebacks:
            # Libraries put tracebacks, and the repr of an exception, on a message's later lines.
            message = message.partition("\n")[0]
        fields = {
            **context_fields.get(),
            **{
                name: value for name, value in vars(record).items() if name not in _STANDARD_RECORD_ATTRIBUTES
            },
        }
        traceback_text = ""
        if record.exc_info and (error := record.exc_info[1]):
            fields |= _get_error_fields(error)
            traceback_text = "".join(traceback.format_exception(error)) if self._include_tracebacks else ""
        if self._as_text:
            fields_text = "".join(f" {name}={_serialize_json(value)}" for name, value in fields.items())
            return f"{timestamp} {record.levelname:7} {message}{fields_text}\n{traceback_text}".rstrip()
        base_fields = {
            "time": timestamp,
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": message,
        }
        return _serialize_json(
            base_fields | fields | ({"traceback": traceback_text} if traceback_text else {})
        )


def _get_error_fields(error: BaseException) -> dict[str, str]:
    """Return the log fields `error` (the exception's type) and `at` (its `module:line`)."""
    fields = {"error": type(error).__name__}
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__") or Path(frame.f_code.co_filename).stem
        # Use the innermost frame in this project, or else the outermost frame.
        if module.startswith(("app.", "engine.")) or "at" not in fields:
            fields["at"] = f"{module}:{line_number}"
    return fields


def _serialize_json(value: object) -> str:
    """Return `value` as JSON, converting unsupported types with `str`."""
    return orjson.dumps(value, default=str).decode()
