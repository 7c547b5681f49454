"""The styling that all charts share, and the functions that pass data to Altair.

User-supplied names and levels are passed only as data or titles, never as field names or in expressions, so
`a.b[0]` and `<script>` are always rendered as text.
"""

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import altair as alt
import numpy as np
from altair.utils.schemapi import disable_debug_mode

from app.core.formatting import replace_control_characters, truncate_middle
from engine.formulas.operations import SECONDS_PER_DAY

# Validating every object against the schema takes longer than rendering. Tests validate each complete spec.
disable_debug_mode()

TEXT_COLOR, MUTED_COLOR, RULE_COLOR, GRID_COLOR = "#17212b", "#5b6773", "#aab3bc", "#e9edf0"
PRIMARY_COLOR, ACCENT_COLOR, LIGHT_COLOR = "#0f7173", "#d9620f", "#cfe6e5"
PALETTE = [
    PRIMARY_COLOR,
    ACCENT_COLOR,
    "#4a5fc1",
    "#b8327a",
    "#6b9a1e",
    "#c99a06",
    "#3aa5dc",
    "#7a4fb0",
    "#8c5a3c",
    "#39434d",
]
DEFAULT_HEIGHT = 240
DASH_PATTERN = [5, 4]

_CHARACTER_WIDTH_PX = 6.6  # slightly above the mean glyph width
_NUMBER_LABEL_EXPRESSION = """!datum.label ? ''
    : abs(datum.value) >= 1e15 || (datum.value && abs(datum.value) < 1e-4) ? format(datum.value, '~e')
    : abs(datum.value) >= 1e4 ? replace(format(datum.value, '.12~s'), 'G', 'B')
    : replace(datum.label, ',', '')"""
# Times of day are plotted in the sentinel year 9000, for which the axis labels omit the date.
_TIME_OF_DAY_ORIGIN = float(np.datetime64("9000-07-01", "s").astype(np.int64))
# By default Vega shows the year only at a January tick, which a narrow axis may not have.
_DATE_LABEL_EXPRESSION = """utcFormat(datum.value, utcseconds(datum.value) ? '%H:%M:%S'
    : utchours(datum.value) || utcminutes(datum.value) || utcyear(datum.value) == 9000 ? '%H:%M'
    : utcdate(datum.value) > 1 ? '%-d %b' : '%b %Y')"""
_TEXT_CONFIG = {
    "labelFontSize": 12,
    "titleFontSize": 12,
    "labelColor": MUTED_COLOR,
    "titleColor": TEXT_COLOR,
    "titleFontWeight": 400,
}
_CONFIG = {
    "font": "Liberation Sans, Arial, Helvetica, sans-serif",  # vl-convert bundles the first; metrics match
    "aria": False,  # per-mark descriptions would double the size and put user text in expressions
    "background": "white",
    "padding": 8,
    "view": {"stroke": None},
    "mark": {"color": PRIMARY_COLOR},
    "line": {"strokeWidth": 2},
    "text": {"fontSize": 12, "color": TEXT_COLOR},
    "title": {"anchor": "start", "fontSize": 14, "color": TEXT_COLOR, "offset": 12}
    | {"subtitleFontSize": 12, "subtitleColor": MUTED_COLOR, "subtitlePadding": 5, "subtitleLineHeight": 15},
    "axis": _TEXT_CONFIG
    | {
        "gridColor": GRID_COLOR,
        "domainColor": RULE_COLOR,
        "tickColor": RULE_COLOR,
        "titlePadding": 8,
        "labelLimit": 0,
    },
    "axisQuantitative": {"labelExpr": _NUMBER_LABEL_EXPRESSION, "tickCount": 5, "labelSeparation": 8},
    "axisTemporal": {
        "labelExpr": _DATE_LABEL_EXPRESSION,
        "tickCount": 5,
        "labelSeparation": 8,
        "labelOverlap": True,
    },
    "axisBand": {"ticks": False, "domain": False, "labelPadding": 6},
    "legend": _TEXT_CONFIG | {"orient": "bottom", "labelLimit": 0, "symbolOpacity": 1, "offset": 10},
}

AnyChart = alt.Chart | alt.LayerChart | alt.FacetChart | alt.ConcatChart


@dataclass(frozen=True)
class Figure:
    """An Altair chart with its `title` and subtitle (`note`)."""

    chart: AnyChart
    title: str
    note: str = ""
    height: int | None = DEFAULT_HEIGHT
    """Plot area height in pixels. None if the chart sets its own size, which may exceed the given width."""

    def to_vega_lite(self, width_px: int) -> dict[str, Any]:
        """Return the complete Vega-Lite spec, with titles and theme, for a chart `width_px` pixels wide."""
        spec: dict[str, Any] = self.chart.to_dict(validate=False)
        if self.height is not None:
            spec |= {
                "width": width_px,
                "height": self.height,
                "autosize": {"type": "fit-x", "contains": "padding"},
            }
        title = {
            "text": _wrap_text(self.title, width_px / 1.25),
            "subtitle": _wrap_text(self.note, width_px * 1.13),
        }
        return spec | {
            "title": title,
            "description": replace_control_characters(self.title),
            "config": _CONFIG,
        }


def _wrap_text(text: str, width_px: float) -> list[str]:
    """Wrap `text` into at most four lines of about `width_px` pixels."""
    return textwrap.wrap(
        replace_control_characters(text),
        int((width_px - 16) / _CHARACTER_WIDTH_PX),
        max_lines=4,
        placeholder=" …",
    )


def create_chart(**fields: Iterable[Any]) -> alt.Chart:
    """Create a chart with inline data from the equal-length columns `fields`. NaN is not plotted."""
    columns = [values.tolist() if isinstance(values, np.ndarray) else values for values in fields.values()]
    # A tuple, because Altair copies every row of a list in each chained call.
    rows = tuple(
        dict(zip(fields, map(_convert_to_json_value, row), strict=True)) for row in zip(*columns, strict=True)
    )
    return alt.Chart({"values": rows})


def _convert_to_json_value(value: Any) -> Any:
    """Return `value` for JSON: None for a non-finite float, and a string without control characters."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return replace_control_characters(value) if isinstance(value, str) else value


def format_labels(names: Iterable[object], width_px: float) -> list[str]:
    """Truncate `names` to about `width_px` pixels, padding duplicates with no-break spaces.

    Labels must be distinct, because marks with the same label would share a position.
    """
    unique_labels: dict[str, None] = {}
    for name in names:
        label = truncate_middle(replace_control_characters(str(name)), int(width_px / _CHARACTER_WIDTH_PX))
        # Vega uses labels as object keys, so they must not collide with members of `Object.prototype`.
        while label in unique_labels or label in _OBJECT_MEMBERS:
            label += "\u00a0"
        unique_labels[label] = None
    return list(unique_labels)


_OBJECT_MEMBERS = frozenset(
    [
        "constructor",
        "hasOwnProperty",
        "isPrototypeOf",
        "propertyIsEnumerable",
        "toLocaleString",
        "toString",
        "valueOf",
        "__proto__",
        "__defineGetter__",
        "__defineSetter__",
        "__lookupGetter__",
        "__lookupSetter__",
    ]
)


def format_axis_title(text: str | None) -> str | None:
    """Replace the control characters of `text`, and truncate it to 42 characters.

    Return None if `text` is None.
    """
    return text and truncate_middle(replace_control_characters(text), 42)


def _build_position_encoding(
    field: str, title: str | None, axis: dict[str, Any] | None, scale: dict[str, Any]
) -> dict[str, Any]:
    """Return the keyword arguments of `alt.X` or `alt.Y` for the data field `field`.

    `title` labels the axis, and `axis` and `scale` are Vega-Lite properties. By default, a linear scale is
    not extended to zero.
    """
    field_type = "temporal" if scale.get("type") == "utc" else "quantitative"
    scale = scale if field_type == "temporal" or scale.get("type") == "log" else {"zero": False} | scale
    return {
        "field": field,
        "type": field_type,
        "scale": scale,
        "axis": {"title": format_axis_title(title)} | (axis or {}),
    }


def encode_x(field: str, title: str | None, axis: dict[str, Any] | None = None, **scale: Any) -> alt.X:
    """Encode the numeric or temporal `field` on the x-axis, with Vega-Lite `axis` and `scale` properties."""
    return alt.X(**_build_position_encoding(field, title, axis, scale))


def encode_y(field: str, title: str | None, axis: dict[str, Any] | None = None, **scale: Any) -> alt.Y:
    """Encode the numeric or temporal `field` on the y-axis, with Vega-Lite `axis` and `scale` properties."""
    return alt.Y(**_build_position_encoding(field, title, axis, scale))


def encode_rows(field: str, names: Sequence[str], title: str | None = None, *, grid: bool = False) -> alt.Y:
    """Encode the categorical `field` on the y-axis, with one row per label in `names`, from the top.

    `names` must be distinct, as from `format_labels`. `grid` draws a line along each row.
    """
    scale = alt.Scale(domain=list(names), type="band", paddingInner=0.3, paddingOuter=0.15)
    return alt.Y(
        field=field, type="nominal", scale=scale, axis=alt.Axis(title=format_axis_title(title), grid=grid)
    )


def encode_color(
    field: str, names: Sequence[str], width_px: int, title: str | None = None, colors: Sequence[str] = PALETTE
) -> alt.Color:
    """Encode the categorical `field` as color, assigning `colors` to the labels `names` in order.

    With several labels there is a legend, titled `title` and wrapped to `width_px`.
    """
    column_count = max(1, int((width_px - 80) // (max(map(len, names)) * _CHARACTER_WIDTH_PX + 30)))
    legend = alt.Legend(title=format_axis_title(title), columns=column_count) if len(names) > 1 else None
    return alt.Color(
        field=field, type="nominal", scale=alt.Scale(domain=list(names), range=list(colors)), legend=legend
    )


def build_log_axis(values: Iterable[float]) -> dict[str, Any]:
    """Build log-axis properties for `values`: ticks at 10^k or, over a short range, at {1, 2, 5} × 10^k."""
    min_exponent, max_exponent = np.log10(np.percentile([value for value in values if value > 0], [0, 100]))
    powers = range(
        math.floor(min_exponent),
        math.ceil(max_exponent) + 1,
        max(1, math.ceil((max_exponent - min_exponent) / 6)),
    )
    mantissas = (1,) if max_exponent - min_exponent > 2.5 else (1, 2, 5)
    return {
        "values": [float(f"{mantissa}e{power}") for power in powers for mantissa in mantissas],
        "format": ",~r",
    }


def encode_y_auto_log(field: str, title: str, values: Any, include_zero: bool = False, **axis: Any) -> alt.Y:
    """Encode `field` on the y-axis, on a log scale if `values` are positive and span a factor over 100.

    On a linear scale, the largest values would compress the others. `include_zero` extends a linear scale to
    0, and `axis` contains Vega-Lite axis properties.
    """
    finite_values = values[np.isfinite(values)]
    if not (
        finite_values.size and finite_values.min() > 0 and finite_values.max() > 100 * finite_values.min()
    ):
        return encode_y(field, title, axis, zero=include_zero)
    return encode_y(
        field, f"{title} (log scale)", build_log_axis(finite_values) | axis, type="log", nice=False, padding=8
    )


def convert_to_axis_values(values: Any, column_type: str) -> tuple[Any, dict[str, Any]]:
    """Return `values` in Vega's units, and the scale properties for `column_type`.

    Datetimes are converted from seconds to milliseconds, and have a UTC scale.
    """
    float_values = np.asarray(values, dtype=np.float64)
    if column_type != "datetime":
        return float_values, {}
    # Bin edges can extend beyond the day.
    is_time_of_day = not (np.abs(float_values) > 2 * SECONDS_PER_DAY).any()
    return (float_values + _TIME_OF_DAY_ORIGIN * is_time_of_day) * 1000, {"type": "utc"}


def add_scatter_mark(point_chart: alt.Chart, point_count: int) -> alt.Chart:
    """Return a copy of `point_chart` with circle marks, whose size and opacity fall with `point_count`."""
    density = min(1, point_count / 1500)
    mark_area, opacity = 44 - 26 * density, round(0.7 - 0.35 * density, 2)
    return point_chart.properties(mark=alt.MarkDef("circle", size=mark_area, opacity=opacity))


def _build_reference_line(mark: Literal["line", "rule"], **fields: list[float]) -> alt.Chart:
    """Build a thin dashed line of the Vega-Lite mark type `mark`, from the coordinate lists `fields`."""
    return create_chart(**fields).properties(
        mark=alt.MarkDef(mark, color=MUTED_COLOR, strokeDash=DASH_PATTERN, strokeWidth=1)
    )


def build_diagonal_line(minimum: float, maximum: float) -> alt.Chart:
    """Build the dashed line y = x from `minimum` to `maximum`."""
    return _build_reference_line("line", x=[minimum, maximum], y=[minimum, maximum]).encode(x="x:Q", y="y:Q")


def build_horizontal_line(y: float) -> alt.Chart:
    """Build a dashed reference line at `y`."""
    return _build_reference_line("rule", y=[y]).encode(y="y:Q")


def build_vertical_line(x: float) -> alt.Chart:
    """Build a dashed reference line at `x`."""
    return _build_reference_line("rule", x=[x]).encode(x="x:Q")


def build_integer_axis(domain_length: float) -> dict[str, Any]:
    """Build axis properties with only integer ticks, for a domain of length `domain_length`."""
    return {"format": ",d", "tickCount": max(1, min(5, int(domain_length)))}


def tint_color(color: str, color_fraction: float = 0.2) -> str:
    """Blend the hex `color` with white: `color_fraction` 0 returns white, and 1 returns `color`."""
    return (
        "#"
        + bytes(round(255 - color_fraction * (255 - channel)) for channel in bytes.fromhex(color[1:])).hex()
    )
