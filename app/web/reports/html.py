"""Renders reports as self-contained HTML files, with inline charts and styles and no scripts."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from markupsafe import Markup

from app.web.charts.registry import ChartSource, build_figure, render_svg
from app.web.charts.sources.job import JobChartSource
from app.web.charts.sources.model import ModelChartSource
from app.web.reports.job import build_comparison_section
from app.web.reports.model import build_model_report
from app.web.reports.sections import ChartReference, Section
from app.web.templating import STATIC_DIRECTORY, render_template

_TAG_PATTERN = re.compile(r"<[^>]*>")
_ID_PATTERN = re.compile(r' id="|="url\(#')


def render_model_report(model: ModelChartSource) -> str:
    """Render the HTML report of `model`."""
    report = build_model_report(model)
    source_sections = [(model, section) for section in report.sections]
    return _render_report(source_sections, title=model.title, model=model, report=report, is_comparison=False)


def render_comparison_report(job: JobChartSource, best_model: ModelChartSource | None) -> str:
    """Render the leaderboard of `job`, then the sections of `best_model` (None if it was deleted)."""
    source_sections: list[tuple[ChartSource, Section]] = [(job, build_comparison_section(job))]
    report = best_model and build_model_report(best_model)
    if best_model and report:
        source_sections += [(best_model, _retitle_for_best_model(section)) for section in report.sections]
    title = f"Models for {best_model.target_encoding.target}, compared" if best_model else "Models compared"
    return _render_report(source_sections, title=title, model=best_model, report=report, is_comparison=True)


def _retitle_for_best_model(section: Section) -> Section:
    """Return `section` with "it" replaced by "the winner" in its title."""
    return replace(section, title=re.sub(r"\bit\b", "the winner", section.title))


def _render_report(source_sections: Sequence[tuple[ChartSource, Section]], **context: Any) -> str:
    """Render `report.html` with the variables `context` and the (chart source, section) `source_sections`."""
    chart_numbers = count()

    def render_inline_svg(source: ChartSource, chart: ChartReference) -> Markup:
        """Render `chart` as SVG, with element ids that are unique within the report."""
        svg = render_svg(build_figure(source, chart.kind, chart.options).to_vega_lite(chart.options.width))
        # Vega restarts its clip path and gradient ids in each chart, so they would collide in one document.
        prefix = rf"\g<0>chart{next(chart_numbers)}-"
        return Markup(_TAG_PATTERN.sub(lambda tag: _ID_PATTERN.sub(prefix, tag[0]), svg))

    css, logo = (Markup((STATIC_DIRECTORY / name).read_text("utf-8")) for name in ("fitwell.css", "logo.svg"))
    return render_template(
        "report.html",
        source_sections=source_sections,
        render_inline_svg=render_inline_svg,
        css=css,
        logo=logo,
        **context,
    )
