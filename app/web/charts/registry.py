"""Discovers the chart modules, and renders a chart as Vega-Lite, SVG or PNG.

A chart is a module in `datasets`, `models` or `jobs`, whose name is the `kind` in the URL. It defines:

- a docstring, whose first line is the `about` text in the API;
- `build_figure(source, options)`, which returns a `Figure` or raises `ChartNotApplicableError`;
- `OPTIONS`, if it reads `column` or `target`;
- `TOPIC`, for a model's chart: the section of the page and the report that shows it.

The API process also imports this module, so Altair and vl-convert are imported only when rendering.
"""

import pkgutil
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import orjson
from pydantic import Field

from app.core.errors import ServiceError
from engine.core.base_schema import Document

if TYPE_CHECKING:
    from app.web.charts.theme import Figure

Family = Literal["datasets", "models", "jobs"]

MEDIA_TYPES = {"svg": "image/svg+xml", "png": "image/png", "json": "application/json"}
_PNG_SCALE = 2


class ChartSource:
    """The data that a chart is built from. `family` names the package of its chart modules."""

    family: ClassVar[Family]

    @cached_property
    def figure_cache(self) -> dict[tuple[str, Options], Figure]:
        """The figures built from this source, by (kind, options), so that a report builds each only once."""
        return {}


class Options(Document):
    """Query parameters of a plot."""

    format: Literal["svg", "png", "json"] = "svg"
    """The output format. `json` is a Vega-Lite spec with inline data."""
    width: int = Field(520, ge=280, le=1600)
    """The width in CSS pixels. A PNG is rendered at twice this width."""
    column: str | None = None
    """The column or model input to plot. By default, the plot selects the most relevant one."""
    target: str | None = None
    """The column to be predicted. Only for plots of a dataset."""


class Plot(Document):
    """A plot kind, and whether it applies to the dataset, model or job."""

    kind: str
    about: str
    applies: bool
    reason: str | None = None
    """Why the plot doesn't apply, if `applies` is false."""


class ChartNotApplicableError(Exception):
    """The chart can't be built from this source. The message states the reason and an alternative."""

    @classmethod
    def from_missing_content(cls, content: str, column: str | None, hint: str = "") -> Self:
        """Return the error for a model without `content`, such as "shape", for the option `column`.

        `column` is None if every input was considered. `hint` follows as a further sentence.
        """
        subject = f"`column` {column!r}" if column else "any input"
        return cls(f"There is no {content} to plot for {subject}. {hint}".rstrip())


@cache
def list_chart_kinds(family: Family) -> list[str]:
    """List the names of the chart modules in package `family`, without importing those modules."""
    package = import_module(f"{__package__}.{family}")
    return [module.name for module in pkgutil.iter_modules(package.__path__)]


def import_chart_module(family: Family, kind: str) -> ModuleType:
    """Import the module that defines chart `kind` of `family`."""
    return import_module(f"{__package__}.{family}.{kind}")


def check_chart_kind(family: Family, kind: str) -> None:
    """Raise 404 unless `kind` is a chart of `family`."""
    if kind not in list_chart_kinds(family):
        valid_kinds = ", ".join(list_chart_kinds(family))
        detail = f"There is no plot {kind[:100]!r} for {family}. Choose from {valid_kinds}."
        raise ServiceError(404, "plot_not_found", detail)


def build_figure(source: ChartSource, kind: str, options: Options) -> Figure:
    """Return chart `kind` of `source` for `options`, building and caching it in `source` on first use.

    Raise `ChartNotApplicableError` if the chart doesn't apply to `source`.
    """
    if (kind, options) not in source.figure_cache:
        source.figure_cache[kind, options] = import_chart_module(source.family, kind).build_figure(
            source, options
        )
    return source.figure_cache[kind, options]


def render_chart(source: ChartSource, kind: str, options: Options) -> bytes:
    """Render chart `kind` of `source` in `options.format`.

    Raise 422 if the chart doesn't apply to `source`, or doesn't accept one of `options`.
    """
    import vl_convert

    _check_supported_options(import_chart_module(source.family, kind), kind, options)
    try:
        spec = build_figure(source, kind, options).to_vega_lite(options.width)
    except ChartNotApplicableError as error:
        raise ServiceError(422, "plot_not_applicable", str(error)) from None
    if options.format == "json":
        return orjson.dumps(spec)
    svg = render_svg(spec)
    return svg.encode() if options.format == "svg" else vl_convert.svg_to_png(svg, scale=_PNG_SCALE)


def render_svg(spec: dict[str, Any]) -> str:
    """Render the Vega-Lite `spec` as SVG, with external data URLs disallowed."""
    import vl_convert

    return vl_convert.vegalite_to_svg(orjson.dumps(spec).decode(), allowed_base_urls=[])


def list_plots(source: ChartSource) -> list[Plot]:
    """List every chart kind of the family of `source`, and whether it applies."""
    return list(_iter_plots(source))


def _iter_plots(source: ChartSource) -> Iterator[Plot]:
    """Yield a `Plot` per chart kind, testing applicability by building it with default options."""
    for kind in list_chart_kinds(source.family):
        description = (import_chart_module(source.family, kind).__doc__ or "").partition("\n")[0]
        try:
            build_figure(source, kind, Options())
            yield Plot(kind=kind, about=description, applies=True)
        except ChartNotApplicableError as error:
            yield Plot(kind=kind, about=description, applies=False, reason=str(error))


def _check_supported_options(chart_module: ModuleType, kind: str, options: Options) -> None:
    """Raise 422 if `options` sets a `column` or `target` that `chart_module.OPTIONS` doesn't list."""
    for name in ("column", "target"):
        if getattr(options, name) is not None and name not in getattr(chart_module, "OPTIONS", ()):
            raise ServiceError(
                422, "invalid_request", f"{name}: the plot `{kind}` doesn't accept this parameter; remove it."
            )
