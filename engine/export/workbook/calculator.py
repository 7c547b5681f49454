"""The formulas that compute a prediction from a row's inputs and the workbook's tables."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product

import numpy as np

from engine.estimators.term_views import index_variables
from engine.export.workbook.cells import Formula, FormulaBackend, SheetWriter
from engine.export.workbook.tables import BASE_POINTS, POINTS_PER_LOG_ODDS, AxisLookup
from engine.features.encoder import VariableValues
from engine.features.offsets import compute_column_offsets
from engine.features.variables import Variable
from engine.formulas.operations import SECONDS_PER_DAY, SECONDS_PER_YEAR
from engine.prediction.predictor import Predictor
from engine.spec.terms import TermView

_UNIX_EPOCH_SERIAL = 25_569  # 1 January 1970, in Excel's days
_DATE_PART_FORMULAS = {
    "trend": f"({{0}}-{_UNIX_EPOCH_SERIAL})*{SECONDS_PER_DAY}/{SECONDS_PER_YEAR}+1970",
    "hour": "HOUR({0})",
    "weekday": "WEEKDAY({0},2)",
    "month": "MONTH({0})",
}
_INVERSE_LINK_FORMULAS = {
    "identity": "{0}",
    "log": "EXP({0})",
    "inverse": "1/{0}",
    "logit": "1/(1+EXP(-{0}))",
    "probit": "NORMSDIST({0})",
    "cloglog": "1-EXP(-EXP({0}))",
}
_VALUE_COLUMN = 1

# The index of a node on an axis, from 1, and its weight in an interpolation. None is a weight of 1.
_WeightedNode = tuple[Formula, Formula | None]


class Calculator:
    """Writes the inputs of `predictor` to `sheet`, and its intermediate results to `step_sheet`."""

    def __init__(self, predictor: Predictor, sheet: SheetWriter, step_sheet: SheetWriter) -> None:
        """Write the input cells of `predictor` to `sheet`, and the header row to `step_sheet`."""
        self._predictor, self._sheet, self._step_sheet = predictor, sheet, step_sheet
        self._variables = index_variables(predictor.encoder)
        self._nodes_by_axis: dict[int, list[_WeightedNode]] = {}
        self._inputs = self._write_inputs()
        step_sheet.append_row("Step", "Value", "Coefficient", is_header=True)

    def interpolate_term(self, axes: Sequence[AxisLookup], value_range: Formula) -> Formula:
        """Return the spreadsheet formula that interpolates a term's table at the input cells.

        `value_range` is the table's cell range, in row-major order over the one or two `axes`.
        """
        addends = []
        for corner in product(*map(self._locate_on_axis, axes)):
            index = (
                corner[0][0]
                if len(axes) == 1
                else (corner[0][0] - 1) * axes[1].view.node_count + corner[1][0]
            )
            addends.append(
                "*".join([f"INDEX({value_range},{index})", *(str(weight) for _, weight in corner if weight)])
            )
        return Formula("+".join(addends))

    def expand_basis_term(self, term: TermView) -> Formula | None:
        """Write a row for each basis function of `term`, and return the formula of their weighted sum.

        Return None, and write no such row, if `term` is evaluated from its table instead.
        """
        index_by_name = self._dense_index_by_name
        is_sampled = len(term.axes) > 2 or any(axis.extrapolation == "basis" for axis in term.axes)
        if not is_sampled or any(axis.levels for axis in term.axes):
            return None
        (formulas, centres), first_row = self._dense_terms, self._step_sheet.row_count
        for coefficient in term.coefficients:
            index = index_by_name[coefficient.term]
            # As in its table, the term of one number is measured from its value at the number's mean.
            function = formulas[index] - centres[index] if len(term.axes) == 1 else formulas[index]
            self._step_sheet.append_row(coefficient.term, function, coefficient.value)
        functions, coefficients = (
            self._step_sheet.get_reference(first_row, column, len(term.coefficients)) for column in (1, 2)
        )
        return Formula(f"SUMPRODUCT({functions},{coefficients})")

    def write_prediction(
        self, intercepts: Sequence[Formula], terms: Sequence[tuple[str, list[Formula]]]
    ) -> None:
        """Write the sheet rows that sum the linear predictor and convert it to the prediction.

        `intercepts` has one cell per model output. Each of `terms` is a name and one formula per output.
        """
        sheet, encoder, target_encoding = (
            self._sheet,
            self._predictor.encoder,
            self._predictor.target_encoding,
        )
        sheet.append_row()
        titles = target_encoding.classes if target_encoding.is_per_class else ["Adds to the score"]
        header_row = sheet.append_row("Term", *titles, is_header=True)
        sheet.append_row("Intercept", *intercepts)
        offsets = compute_column_offsets(
            encoder.offset, encoder.exposure, self._require_input, lambda value: Formula(f"LN({value})")
        )
        for name, formulas in [*terms, *((name, [offset]) for name, offset in offsets.items())]:
            sheet.append_row(name, *formulas)
        columns, addend_count = range(1, 1 + len(intercepts)), sheet.row_count - header_row - 1
        sheet.append_row()
        score_row = sheet.append_row(
            "Score",
            *(
                Formula(f"SUM({sheet.get_reference(header_row + 1, column, addend_count)})")
                for column in columns
            ),
        )
        scores = [sheet.get_reference(score_row, column) for column in columns]
        if not target_encoding.is_per_class:
            self._write_scalar_prediction(scores[0])
            return
        labels, score_range = (
            sheet.get_reference(row, _VALUE_COLUMN, column_count=len(scores))
            for row in (header_row, score_row)
        )
        sheet.append_row(
            "Probability", *(Formula(f"1/SUM(EXP({score_range}-{score}))", is_array=True) for score in scores)
        )
        sheet.append_row(
            "Prediction", Formula(f"INDEX({labels},1,MATCH(MAX({score_range}),{score_range},0))")
        )

    def _write_scalar_prediction(self, score: Formula) -> None:
        """Write the rows that convert the single `score` to a number, or to a probability and a class."""
        target_encoding, family = self._predictor.target_encoding, self._predictor.estimator.family
        assert family
        mean, backend = Formula(_INVERSE_LINK_FORMULAS[family.link.name].format(score)), FormulaBackend()
        if (positive_index := target_encoding.positive) is not None:
            if family.link.name == "logit":
                self._sheet.append_row("Points", score * POINTS_PER_LOG_ODDS + BASE_POINTS)
            probability = self._sheet.get_reference(
                self._sheet.append_row("Probability", mean), _VALUE_COLUMN
            )
            threshold = self._write_intermediate_value("threshold", target_encoding.threshold)
            positive_label = self._write_intermediate_value(
                "positive class", target_encoding.classes[positive_index]
            )
            negative_label = self._write_intermediate_value(
                "negative class", target_encoding.classes[1 - positive_index]
            )
            mean = Formula(f"IF({probability}>={threshold},{positive_label},{negative_label})")
        if target_encoding.transform:
            mean = (
                backend.exp(mean + target_encoding.log_smearing) - (target_encoding.transform == "log1p") * 1
            )
        if target_encoding.low is not None:
            mean = backend.maximum(mean, target_encoding.low)
        if target_encoding.high is not None:
            mean = backend.minimum(mean, target_encoding.high)
        self._sheet.append_row("Prediction", mean)

    def _write_inputs(self) -> dict[str, Formula]:
        """Write an input cell, at a typical value, for each column that a term or an offset reads.

        Return the reference to each cell by column name.
        """
        encoder, sheet, cells = self._predictor.encoder, self._sheet, {}
        initial_inputs: dict[str, tuple[str | float | None, str]] = {
            number.column: (number.fill, "General") for number in encoder.numbers
        }
        for category in encoder.categories:
            level = category.levels[int(np.argmax(category.shares))]
            initial_inputs[category.column] = level if level in category.user_levels else None, "@"
        typical_values = {model_input.name: model_input.typical for model_input in encoder.inputs}
        for name in (variable.column for variable in self._variables.values() if variable.part):
            seconds = typical_values.get(name)
            days = seconds // SECONDS_PER_DAY + _UNIX_EPOCH_SERIAL if isinstance(seconds, float) else None
            initial_inputs[name] = days, "yyyy-mm-dd hh:mm"
        for offset_column, neutral_value in ((encoder.offset, 0.0), (encoder.exposure, 1.0)):
            if offset_column:
                initial_inputs.setdefault(offset_column, (neutral_value, "General"))
        sheet.append_row("Input", "Value", "Compute it as" if encoder.derive else None, is_header=True)
        for name, (value, number_format) in initial_inputs.items():
            row = sheet.append_row(name, None, encoder.derive.get(name))
            sheet.write_input(row, _VALUE_COLUMN, value, number_format)
            cells[name] = sheet.get_reference(row, _VALUE_COLUMN)
        return cells

    def _require_input(self, name: str) -> Formula:
        """Return a formula for the cell of the input `name` that evaluates to #N/A if the cell is blank."""
        return Formula(f'IF({self._inputs[name]}="",NA(),{self._inputs[name]})')

    def _read_variable(self, variable: Variable) -> Formula:
        """Return the cell reference of `variable`, first writing the formula of a date part to `Steps`.

        The cell equals "" if the value is missing.
        """
        cell = self._inputs[variable.column]
        if not variable.part:
            return cell
        return self._write_intermediate_value(
            variable.name, Formula(f'IF({cell}="","",{_DATE_PART_FORMULAS[variable.part].format(cell)})')
        )

    def _write_intermediate_value(self, label: str, value: Formula | str | float) -> Formula:
        """Write `value` beside `label` on the sheet `Steps`, and return the reference to it."""
        return self._step_sheet.get_reference(self._step_sheet.append_row(label, value), _VALUE_COLUMN)

    def _locate_on_axis(self, axis: AxisLookup) -> list[_WeightedNode]:
        """Return formulas for the (1-based table index, interpolation weight) pairs of the input on `axis`.

        A level has one pair, and a number one for each adjacent knot. The first call for an axis writes its
        intermediate cells to the sheet `Steps`, and the result is cached.
        """
        if axis.number not in self._nodes_by_axis:
            value = self._read_variable(self._variables[axis.view.variable, axis.view.column])
            locate_value = self._locate_number if axis.view.knots else self._locate_level
            self._nodes_by_axis[axis.number] = locate_value(
                axis, value, f"axis {axis.number}, {axis.view.variable}"
            )
        return self._nodes_by_axis[axis.number]

    def _locate_level(self, axis: AxisLookup, value: Formula, label: str) -> list[_WeightedNode]:
        """Write a row named `label` that finds the table index of the level `value` on `axis`.

        Return that index as the only (index, weight) pair. An unseen level gets the last index.
        """
        # MATCH would ignore case, and read * and ? as wildcards.
        node = f"SUM(IF(EXACT({axis.keys},{value}),{axis.nodes},0))"
        return [
            (
                self._write_intermediate_value(
                    f"{label}: node", Formula(f"IF({node}=0,{axis.view.node_count},{node})", is_array=True)
                ),
                None,
            )
        ]

    def _locate_number(self, axis: AxisLookup, value: Formula, label: str) -> list[_WeightedNode]:
        """Write rows named `label` that find the knots adjacent to the number `value` on `axis`.

        Return the (table index, interpolation weight) pair of each knot. A blank value gets the last index.
        """
        knots, missing_node = axis.view.knots or [], axis.view.node_count
        if knots[0] == knots[-1]:
            return [
                (
                    self._write_intermediate_value(
                        f"{label}: node", Formula(f'IF({value}="",{missing_node},1)')
                    ),
                    None,
                )
            ]
        interval = f"MIN(IFERROR(MATCH({value},{axis.keys},1),1),{len(knots) - 1})"
        node = self._write_intermediate_value(
            f"{label}: node", Formula(f'IF({value}="",{missing_node},{interval})')
        )
        lower_knot, upper_knot = (Formula(f"INDEX({axis.keys},{index})") for index in (node, node + 1))
        fraction = (value - lower_knot) / (upper_knot - lower_knot)
        if axis.view.extrapolation == "constant":
            fraction = Formula(f"MAX(0,MIN(1,{fraction}))")
        fraction = self._write_intermediate_value(
            f"{label}: fraction to the next", Formula(f'IF({value}="",0,{fraction})')
        )
        return [(node, 1 - fraction), (Formula(f"MIN({node}+1,{missing_node})"), fraction)]

    @cached_property
    def _dense_index_by_name(self) -> dict[str, int]:
        """The index of each of the encoder's terms, by name. The dense terms come first."""
        return {name: index for index, name in enumerate(self._predictor.encoder.terms.names)}

    @cached_property
    def _dense_terms(self) -> tuple[list[Formula], list[float]]:
        """The formula of each of the encoder's dense terms, and its value at the numeric variables' means.

        The first access writes the mean-imputed variables to the sheet `Steps`.
        """
        encoder, numbers, indicators = self._predictor.encoder, [], []
        for number in encoder.numbers:
            value = self._read_variable(number)
            numbers.append(
                self._write_intermediate_value(
                    f"{number.name} or its mean", Formula(f'IF({value}="",{number.fill},{value})')
                )
            )
            indicators += [Formula(f'IF({value}="",1,0)')] * number.has_missing_indicator
        mean_row = VariableValues([number.fill for number in encoder.numbers], [0.0] * len(indicators), [])
        return (
            encoder.compute_dense_terms(VariableValues(numbers, indicators, []), FormulaBackend()),
            [float(centre) for centre in encoder.compute_dense_terms(mean_row, np)],
        )
