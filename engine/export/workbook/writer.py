"""Assembly of a model's workbook: its description, a calculator, and one sheet for each term."""

import io
from collections.abc import Iterator, Sequence
from math import prod

from xlsxwriter import Workbook

from engine.core.errors import EngineError
from engine.estimators.base import HasTermViews
from engine.estimators.term_views import index_variables
from engine.export.workbook.calculator import Calculator
from engine.export.workbook.cells import CellValue, Formula, SheetWriter
from engine.export.workbook.tables import (
    BASE_POINTS,
    POINTS_PER_DOUBLING,
    POINTS_PER_LOG_ODDS,
    write_axis,
    write_term_sheet,
)
from engine.prediction.predictor import Predictor
from engine.prediction.rate_tables import build_rate_tables
from engine.spec.results import TrainingRecord
from engine.spec.terms import AxisView, TermViews

MAX_TERM_SHEETS, MAX_ROWS = 1_000, 200_000
_INSTRUCTIONS = (
    "Type a row's values into the yellow cells of Calculator, or compute its prediction by hand:",
    "1. On each term's sheet, find the row's Value. Axes has the label of each known or blank input.",
    "2. Interpolate linearly between two knots. Axes says if a term is constant or linear beyond them.",
    "3. Add the intercept, the values, any offset and the natural log of any exposure. That is the score.",
    "4. Apply the inverse of the link. Under a log link, that equals base × relativities × exposure.",
    "With a target transform, add the log smearing to the score and invert the transform. Apply any bounds.",
    "The sheet of a basis only samples its curve. Steps has its exact functions and their coefficients.",
    "Low and high are 95% limits. Exposure is the training total of weight × exposure.",
)


def export_workbook(predictor: Predictor, record: TrainingRecord | None) -> bytes:
    """Return `predictor` as an .xlsx file, with the intervals and exposures in `record` unless it is None.

    Raise `EngineError` if the model is not a sum of tables, has free-text features or is too large.
    """
    if not isinstance(predictor.bound_estimator, HasTermViews):
        raise EngineError(
            "not_exportable",
            f"A model of kind `{predictor.estimator.kind}` is not a sum of tables, so it has no workbook. "
            "Use `format=sql`, or train a `linear` or `additive` model.",
        )
    predictor.encoder.require_no_text("a workbook")
    views = build_rate_tables(predictor.bound_estimator, record)
    term_count = len(views.terms) // len(views.intercepts)
    terms_by_sheet = [views.terms[index::term_count] for index in range(term_count)]
    axes = {axis.model_dump_json(): axis for terms in terms_by_sheet for axis in terms[0].axes}
    _check_workbook_size(predictor, views, term_count, list(axes.values()))
    file = io.BytesIO()
    with Workbook(file, {"in_memory": True, "nan_inf_to_errors": True}) as workbook:
        model_sheet = SheetWriter(workbook, "Model", [32, 24, 24, 24])
        intercepts = _write_description(model_sheet, predictor, views)
        calculator_sheet = SheetWriter(workbook, "Calculator", [32, *[20] * (1 + len(intercepts))])
        term_sheets = [
            write_term_sheet(workbook, number, terms, views.link == "logit")
            for number, terms in enumerate(terms_by_sheet, 1)
        ]
        axis_sheet, variables = (
            SheetWriter(workbook, "Axes", [8, 24, 24, 8, 24, 18]),
            index_variables(predictor.encoder),
        )
        lookups = {
            key: write_axis(axis_sheet, number, axis, variables[axis.variable, axis.column])
            for number, (key, axis) in enumerate(axes.items(), 1)
        }
        calculator = Calculator(predictor, calculator_sheet, SheetWriter(workbook, "Steps", [48, 20, 20]))
        model_sheet.append_row("Term", "Sheet", "First axis", "Second axis", is_header=True)
        named_formulas = []
        for terms, sheet in zip(terms_by_sheet, term_sheets, strict=True):
            term_axes = [lookups[axis.model_dump_json()] for axis in terms[0].axes]
            model_sheet.append_row(terms[0].name, sheet.name, *(axis.number for axis in term_axes))
            formulas = [
                calculator.expand_basis_term(term) or calculator.interpolate_term(term_axes, values)
                for term, values in zip(terms, sheet.values, strict=True)
            ]
            named_formulas.append((terms[0].name, formulas))
        calculator.write_prediction(intercepts, named_formulas)
    return file.getvalue()


def _check_workbook_size(
    predictor: Predictor, views: TermViews, term_count: int, axes: Sequence[AxisView]
) -> None:
    """Raise `not_exportable` if the workbook would exceed `MAX_TERM_SHEETS` or `MAX_ROWS`.

    It has `term_count` term sheets, and a row for each table cell in `views` and each value on `axes`.
    """
    pooled_counts = {category.name: len(category.pooled) for category in predictor.encoder.categories}
    row_count = sum(prod(axis.node_count for axis in term.axes[:2]) for term in views.terms) + sum(
        axis.node_count + len(axis.remaining_levels) + pooled_counts.get(axis.variable, 0) for axis in axes
    )
    if term_count > MAX_TERM_SHEETS or row_count > MAX_ROWS:
        raise EngineError(
            "not_exportable",
            f"The workbook would have {term_count:,} terms in {row_count:,} rows, and the limits are "
            f"{MAX_TERM_SHEETS:,} and {MAX_ROWS:,}. Read `/terms`, or train with fewer features or `pairs`.",
        )


def _write_description(sheet: SheetWriter, predictor: Predictor, views: TermViews) -> list[Formula]:
    """Write the settings of `predictor` and the instructions to `sheet`. Return the intercepts' cells."""
    sheet.append_row("Setting", "Value", is_header=True)
    for label, value in _iter_settings(predictor, views):
        if value is not None:
            sheet.append_row(label, value)
    intercept_row = sheet.append_row("Intercept", *(intercept.value for intercept in views.intercepts))
    if views.intercepts[0].exp_value is not None:
        sheet.append_row("Base", *(intercept.exp_value for intercept in views.intercepts))
    if predictor.target_encoding.is_per_class:
        sheet.append_row("Class", *predictor.target_encoding.classes)
    sheet.append_row()
    for instruction in _INSTRUCTIONS:
        sheet.append_row(instruction)
    sheet.append_row()
    return [sheet.get_reference(intercept_row, 1 + output) for output in range(len(views.intercepts))]


def _iter_settings(predictor: Predictor, views: TermViews) -> Iterator[tuple[str, CellValue]]:
    """Yield the label and value of each setting of `predictor` and `views`; None if it is unused."""
    target_encoding = predictor.target_encoding
    yield from {
        "Target": target_encoding.target,
        "Family": views.family,
        "Link": views.link,
        "Offset": views.offset,
        "Exposure": views.exposure,
        "Target transform": views.target_transform,
        "Log smearing": target_encoding.log_smearing if views.target_transform else None,
        "Minimum prediction": target_encoding.low,
        "Maximum prediction": target_encoding.high,
    }.items()
    yield from ((f"Derived: {name}", formula) for name, formula in predictor.encoder.derive.items())
    if (positive_index := target_encoding.positive) is not None:
        yield "Positive class", target_encoding.classes[positive_index]
        yield "Negative class", target_encoding.classes[1 - positive_index]
        yield "Threshold", target_encoding.threshold
    if target_encoding.quantile:
        yield "Quantile", target_encoding.quantile
    if views.link == "logit":
        yield "Base points", BASE_POINTS + POINTS_PER_LOG_ODDS * views.intercepts[0].value
        yield "Points at even odds", BASE_POINTS
        yield "Points to double the odds", POINTS_PER_DOUBLING
