"""The data classes of a report. They hold only text and chart references, so pages and files share them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from app.web.charts.registry import ChartNotApplicableError, ChartSource, Options, build_figure
from engine.spec.results import Diagnostic

_TITLE_AND_AXIS_HEIGHT_PX = 95


@dataclass(frozen=True)
class Table:
    """A table of formatted cells."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1
    """The number of leading text columns. The remaining columns are numeric."""
    is_collapsed: bool = False
    links: Sequence[str | None] = ()
    """For each row, the page path that its first cell links to."""
    message_index: int | None = None
    """The index of a column of messages, whose backticks delimit code."""


@dataclass(frozen=True)
class ChartReference:
    """The `kind` and `options` with which to render a chart, and its alternative text."""

    kind: str
    options: Options
    description: str
    height: int | None
    """Approximate height in pixels, so that a page can reserve space. None if the chart sizes itself."""


@dataclass(frozen=True)
class Section:
    """One section of a page or report. `id` is its HTML anchor, and `status` selects its icon."""

    id: str
    title: str
    summary: str
    charts: Sequence[ChartReference] = ()
    tables: Sequence[Table] = ()
    diagnostics: Sequence[Diagnostic] = ()
    has_small_charts: bool = False
    status: Literal["good", "warning", "severe"] | None = None


def list_applicable_charts(
    source: ChartSource, requested_charts: Sequence[tuple[str, Options]]
) -> list[ChartReference]:
    """Return a reference to each (kind, options) pair in `requested_charts` that applies to `source`."""
    charts = []
    for kind, options in requested_charts:
        try:
            figure = build_figure(source, kind, options)
        except ChartNotApplicableError:
            continue
        height = figure.height and figure.height + _TITLE_AND_AXIS_HEIGHT_PX
        charts.append(ChartReference(kind, options, f"{figure.title}. {figure.note}".strip(), height))
    return charts
