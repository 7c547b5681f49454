"""Renders the Jinja templates. Every value is HTML-escaped unless it is `Markup`."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import orjson
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from app.core import formatting

MAX_TABLE_ROWS = 1_000
STATIC_DIRECTORY = Path(__file__).with_name("static")
# A quoted name is users' text, so its backticks are literal. static/messages.js has the same pattern.
_CODE_SPAN = re.compile(r"(?<!\w)'[^']*'(?!\w)|`([^`]+)`")


@cache
def _get_environment() -> Environment:
    """Return the cached Jinja environment, with the project's filters and globals."""
    environment = Environment(
        loader=PackageLoader("app.web"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    for name in ("format_number", "format_percent", "format_cell", "format_count", "format_metric_name"):
        environment.filters[name] = getattr(formatting, name)
    # Unlike `tojson`, this returns `str` and not `Markup`, so it is escaped and is safe in an attribute.
    environment.filters["json"] = lambda value, indent=False: orjson.dumps(
        value, option=orjson.OPT_INDENT_2 * indent
    ).decode()
    environment.filters["format_inline_code"] = _format_inline_code
    environment.globals.update(
        MAX_TABLE_ROWS=MAX_TABLE_ROWS, get_primary_metrics=formatting.get_primary_metrics
    )
    return environment


def _format_inline_code(message: str) -> Markup:
    """Escape `message`, and convert its backtick spans (field and option names) to `<code>` elements."""
    fragments, start_index = [], 0
    for match in _CODE_SPAN.finditer(message):
        if match[1]:
            fragments += [message[start_index : match.start()], Markup("<code>{}</code>").format(match[1])]
            start_index = match.end()
    return Markup().join([*fragments, message[start_index:]])


def render_template(template: str, **context: Any) -> str:
    """Render the file `template` of the templates directory with the variables in `context`."""
    return _get_environment().get_template(template).render(context)
