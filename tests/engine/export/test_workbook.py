"""Tests that a workbook's tables, and its formulas in a spreadsheet program, reproduce the predictions."""

import io
import subprocess

import numpy as np
import openpyxl
import pytest

from engine.core.errors import EngineError
from engine.data.table import Table
from engine.export.workbook import writer
from engine.export.workbook.writer import export_workbook
from tests.support.feature_tables import WIND, fit_table, generate_edge_case_data, get_predictor
from tests.support.programs import require_program
from tests.support.rate_tables import predict_from_workbook


def generate_rows_and_predictions(predictor, row_count):
    """Return `row_count` test rows as dicts, including derived columns, and `predictor`'s predictions."""
    values_by_column = {
        name: values[:row_count] for name, values in generate_edge_case_data(400, 1, True).items()
    }
    for values in values_by_column.values():  # the service normalises text, and a workbook matches it exactly
        if values.dtype == object:
            values[np.isin(values, [" clear ", "7.0"])] = None
    table = Table.from_arrays(values_by_column)
    derived_table = predictor.encoder.derivations.add_to_table(table)
    for name in predictor.encoder.derive:
        column = derived_table[name]
        values_by_column[name] = (
            np.array([*column.levels, None])[column.values] if column.is_coded else column.values
        )
    columns = [
        [None if value != value else value for value in values.tolist()]
        for values in values_by_column.values()
    ]
    return [
        dict(zip(values_by_column, row, strict=True)) for row in zip(*columns, strict=True)
    ], predictor.predict(table)


def train_cubic_predictor():
    """Return a predictor with an offset and a degree-3 polynomial basis of three numeric columns."""
    basis = [{"kind": "polynomial", "columns": ["temp", WIND, "size"], "degree": 3}]
    return fit_table(generate_edge_case_data(), features=[], basis=basis, offset="days").predictor


def get_expected_outputs(predictor, predictions):
    """Return the class probabilities in `predictions` if `predictor` is a classifier, else the values."""
    return predictions.expected if predictor.target_encoding.classes else predictions.values


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "poisson",
        "gamma",
        "logit",
        "probit",
        "multinomial",
        "additive",
        "poisson_additive",
        "class_additive",
    ],
)
def test_workbook_tables_without_formulas_reproduce_predictions(name):
    predictor = get_predictor(name)
    rows, predictions = generate_rows_and_predictions(predictor, 120)
    actual = predict_from_workbook(export_workbook(predictor, None), rows)
    np.testing.assert_allclose(actual, get_expected_outputs(predictor, predictions), rtol=1e-9, atol=1e-12)


@pytest.mark.filterwarnings("ignore:Workbook contains no default style")
@pytest.mark.parametrize(
    "name", ["curved", "cubic", "gamma", "logit", "probit", "cloglog", "multinomial", "poisson_additive"]
)
def test_calculator_formulas_in_gnumeric_reproduce_predictions(name, tmp_path):
    program = require_program("ssconvert")
    predictor = train_cubic_predictor() if name == "cubic" else get_predictor(name)
    rows, predictions = generate_rows_and_predictions(predictor, 120)
    workbook = openpyxl.load_workbook(io.BytesIO(export_workbook(predictor, None)))
    missing_index = next(row_index for row_index, row in enumerate(rows) if row["temp"] is None)
    # The first row has unseen and extreme values.
    for row_index in (0, missing_index) if name in ("curved", "poisson_additive") else (6,):
        for label_cell, value_cell in workbook["Calculator"].iter_rows(min_row=2, max_col=2):
            if label_cell.value is None:
                break
            value = rows[row_index][label_cell.value]
            value_cell.value = str(value).lower() if isinstance(value, bool) else value
        workbook.save(tmp_path / "input.xlsx")
        subprocess.run([program, "--recalc", "input.xlsx", "output.xlsx"], cwd=tmp_path, check=True)
        sheet = openpyxl.load_workbook(tmp_path / "output.xlsx", data_only=True)["Calculator"]
        values_by_label = {
            label: [value for value in values if value is not None] for label, *values in sheet.values
        }
        expected = np.ravel(get_expected_outputs(predictor, predictions)[row_index])
        assert values_by_label.get("Probability", values_by_label["Prediction"]) == pytest.approx(
            expected, rel=1e-9
        )
        if classes := predictor.target_encoding.classes:
            assert values_by_label["Prediction"] == [classes[predictions.values[row_index]]]


def test_workbook_text_with_formula_or_markup_syntax_is_written_to_string_cells():
    levels = ["=1+1", "{=A1}", "@SUM(A1)", "http://example.com", "<r><t>&</r>", "007", "a*", "A*"]
    names = ['=HYPERLINK("x")\'[a]:/\\?*' + "long" * 10 + suffix for suffix in "12"]
    rng = np.random.default_rng(0)
    training_columns = {name: rng.choice(levels, 200) for name in names} | {
        "=y": rng.choice(["=no", "=yes"], 200)
    }
    training_result = fit_table(training_columns, target="=y")
    content = export_workbook(training_result.predictor, training_result.record)
    cells = [cell for sheet in openpyxl.load_workbook(io.BytesIO(content)) for row in sheet for cell in row]
    assert {*levels, *names, "=y", "=no", "=yes"} <= {cell.value for cell in cells if cell.data_type == "s"}
    formula_cells = [cell for cell in cells if cell.data_type == "f"]
    assert {cell.parent.title for cell in formula_cells} == {"Calculator", "Steps"}
    assert not any(cell.hyperlink for cell in cells) and not any(
        "HYPERLINK(" in cell.value for cell in formula_cells
    )
    rows = [dict.fromkeys(names, level) for level in levels]
    expected = training_result.predictor.predict(
        Table.from_arrays(dict.fromkeys(names, np.array(levels)))
    ).expected
    np.testing.assert_allclose(predict_from_workbook(content, rows), expected)


def test_scorecard_points_increase_by_twenty_per_doubling_of_odds():
    workbook = openpyxl.load_workbook(io.BytesIO(export_workbook(get_predictor("logit"), None)))
    header, *rows = workbook["3 open"].values
    for row in (dict(zip(header, row, strict=True)) for row in rows):
        assert 2 ** (row["Points"] / 20) == pytest.approx(row["Relativity"])


def test_workbook_of_tree_is_rejected():
    with pytest.raises(EngineError, match="not a sum of tables"):
        export_workbook(get_predictor("stump"), None)


def test_workbook_above_row_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(writer, "MAX_ROWS", 10)
    with pytest.raises(EngineError, match="limits are 1,000 and 10"):
        export_workbook(get_predictor("logit"), None)
