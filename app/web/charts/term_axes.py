"""The selection of an additive model's terms for a chart, and the display of their nodes."""

import calendar
from dataclasses import dataclass
from typing import Any

import numpy as np

from app.web.charts.registry import ChartNotApplicableError
from app.web.charts.sources.model import ModelChartSource
from engine.core.arrays import Floats, Integers
from engine.formulas.operations import SECONDS_PER_YEAR
from engine.spec.terms import AxisView, TermView

MISSING_LABEL = "(missing)"
_DATE_PART_LABELS = {"weekday": ["", *calendar.day_abbr], "month": list(calendar.month_abbr)}


@dataclass(frozen=True)
class RankedTerm:
    """A term's lookup tables. The first axis of `values` and `std_errors` is the output index."""

    name: str
    axes: list[AxisView]
    classes: list[str]  # [""] unless the model has a score per class
    values: Floats
    std_errors: Floats
    weights: Floats

    @property
    def deviations(self) -> Floats:
        """The term's magnitude per output (class): the training-weighted root mean square of its values."""
        deviations: Floats = np.sqrt((self.values**2).reshape(len(self.values), -1) @ self.weights.ravel())
        return deviations


def rank_terms(model: ModelChartSource, axis_count: int, column: str | None) -> list[RankedTerm]:
    """Return the terms of the additive `model` that have `axis_count` features, by descending magnitude.

    If `column` is set, return only the terms that depend on that input. Raise `ChartNotApplicableError` if
    the model is not additive.
    """
    if not model.has_shapes:
        raise ChartNotApplicableError(
            f"A {model.predictor.estimator.kind} model has no shapes or pairs. See `effects`."
        )
    views_by_variables: dict[tuple[tuple[str, str], ...], list[TermView]] = {}
    input_name, derivations = column and model.resolve_input(column), model.predictor.encoder.derivations
    for view in model.term_views.terms:
        columns = [axis.column for axis in view.axes]
        if len(columns) == axis_count and (
            not input_name or input_name in derivations.find_dependencies(columns)
        ):
            views_by_variables.setdefault(
                tuple((axis.column, axis.variable) for axis in view.axes), []
            ).append(view)
    terms = [
        RankedTerm(
            views[0].name,
            views[0].axes,
            ["" if view.class_ is None else str(view.class_) for view in views],
            np.array([view.values for view in views]),
            np.array([view.std_errors for view in views]),
            np.array(views[0].weights),
        )
        for views in views_by_variables.values()
    ]
    return sorted(terms, key=lambda term: -np.linalg.norm(term.deviations))


def format_score_label(model: ModelChartSource) -> str:
    """Return the axis title for a term's contribution, on the scale of `model`'s link function."""
    views, target = model.term_views, model.target_encoding.target
    if views.link == "identity":
        return f"{views.target_transform}({target})" if views.target_transform else target
    return {"logit": "log odds", "softmax": "class score", "log": f"log({target})"}.get(views.link, "score")


def is_date_part(axis: AxisView) -> bool:
    """Return whether `axis` is derived from a date: its fractional year, hour, weekday or month."""
    return axis.variable != axis.column


def convert_knots(axis: AxisView) -> tuple[Floats, str]:
    """Return the knots of `axis` as plot coordinates, and their column type ("number" or "datetime").

    For a date, the knots are converted from fractional years to seconds since 1970.
    """
    knots = np.array(axis.knots)
    return ((knots - 1970) * SECONDS_PER_YEAR, "datetime") if is_date_part(axis) else (knots, "number")


def list_level_labels(axis: AxisView) -> list[str]:
    """Return a label for each level of the categorical `axis`, followed by the missing value's label.

    Weekday and month numbers are replaced by their abbreviated names.
    """
    date_part_names: Any = is_date_part(axis) and _DATE_PART_LABELS.get(axis.variable.partition("(")[0])
    labels = [
        date_part_names[int(level)]
        if date_part_names and level.isdecimal() and int(level) < len(date_part_names)
        else level
        for level in axis.levels or []
    ]
    return [*labels, MISSING_LABEL]


def select_frequent_nodes(weights: Floats, max_count: int) -> Integers:
    """Return the ascending indices of the `max_count` largest positive `weights`, and at least one index.

    `weights` is the training weight of each node (knot or level) of a term's axis.
    """
    order = np.argsort(-weights, kind="stable")[:max_count]
    selected_indices: Integers = order[(weights[order] > 0) | (order == order[0])]
    return np.sort(selected_indices)
