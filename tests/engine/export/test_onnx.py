"""Tests that run ONNX exports in onnxruntime, and compare them with the predictor."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import onnx
import pytest

from engine.core.errors import EngineError
from engine.data.shards import DataSource
from engine.data.table import ColumnInfo, Schema, Table
from engine.data.value_format import ValueFormat
from engine.export.onnx import trees
from engine.export.onnx.inputs import describe_input
from engine.export.onnx.model import export_onnx
from engine.features.inputs import Input
from engine.formulas.operations import DATE_PARTS, MAX_DATE, MIN_DATE
from engine.prediction.predictor import Predictor
from tests.releases.record import ROW
from tests.support.feature_tables import SKY, SPECS, fit_table, generate_edge_case_data, get_predictor
from tests.support.formula_models import generate_formula_data, iter_formula_predictors
from tests.support.onnx_runtime import run_onnx_model

FAMILY_SPECS = {
    "tweedie": {"target": "amount", "model": {"family": "tweedie", "power": 1.5}},
    "negative_binomial": {"target": "count", "model": {"family": "negative_binomial", "alpha": 0.5}},
    "gamma": {"target": "amount", "model": {"family": "gamma"}},
    "quantile": {"target": "y", "model": {"family": "quantile", "quantile": 0.9}},
    "binomial": {"target": "sold", "model": {"threshold": 0.3}},
    "gaussian": {"target": "y", "offset": "days", "model": {}},
}


def run_onnx_export(predictor, input_columns):
    """Run the ONNX export of `predictor` on the arrays `input_columns`, and return its outputs by name."""
    return run_onnx_model(export_onnx(predictor), input_columns)


def assert_export_matches_predictor(predictor, input_columns):
    """Assert that the ONNX export of `predictor` matches its predictions for `input_columns`.

    A row with a prediction error must be NaN, or the empty string for a class label.
    """
    outputs, expected = (
        run_onnx_export(predictor, input_columns),
        predictor.predict(Table.from_arrays(input_columns)),
    )
    failed_row_indices = [row_index for error in expected.errors for row_index in error.row_indices]
    if classes := predictor.target_encoding.classes:
        labels = np.array(classes, object)[expected.values]
        labels[failed_row_indices], expected.probabilities[failed_row_indices] = "", np.nan
        assert outputs["prediction"].tolist() == labels.tolist()
        np.testing.assert_allclose(outputs["probabilities"], expected.probabilities, rtol=1e-9, atol=1e-12)
    else:
        expected.values[failed_row_indices] = np.nan
        np.testing.assert_allclose(outputs["prediction"], expected.values, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", SPECS)
def test_onnx_export_of_each_spec_is_valid_and_matches_predictor(name):
    predictor, input_columns = (
        get_predictor(name),
        generate_edge_case_data(200, seed=1, with_unseen_values=True),
    )
    input_columns["temp"][:6], input_columns["days"][6:9] = (
        [1e4, -1e4, 1e-200, 5e-324, 1e200, -9e307],
        [0, -1, np.nan],
    )
    onnx_model = onnx.load_from_string(export_onnx(predictor))
    onnx.checker.check_model(onnx_model, full_check=True)
    assert [tensor.name for tensor in onnx_model.graph.input] == [column.name for column in predictor.inputs]
    assert json.loads(onnx_model.metadata_props[0].value) == list(predictor.target_encoding.classes)
    assert_export_matches_predictor(predictor, input_columns)


@pytest.mark.parametrize("kind", ["linear", "additive", "boosting"])
@pytest.mark.parametrize("family", FAMILY_SPECS)
def test_onnx_export_of_each_kind_and_family_matches_predictor(kind, family):
    spec = FAMILY_SPECS[family] | {"features": ["temp", SKY, "when"]}
    spec["model"] = spec["model"] | {"kind": kind} | ({"rounds": 10} if kind == "boosting" else {})
    predictor = fit_table(generate_edge_case_data(200), **spec).predictor
    assert_export_matches_predictor(predictor, generate_edge_case_data(60, seed=1, with_unseen_values=True))


@pytest.mark.parametrize("kind", ["tree", "boosting", "additive"])
def test_onnx_export_at_and_adjacent_to_each_threshold_matches_predictor(kind):
    rng = np.random.default_rng(0)
    x = rng.normal(size=300) / 3
    options = {"tree": {"prune": 0}, "boosting": {"rounds": 30}, "additive": {}}[kind]
    predictor = fit_table({"x": x, "y": np.sin(9 * x)}, model={"kind": kind} | options).predictor
    estimator = predictor.estimator
    thresholds = {
        "tree": lambda: estimator.threshold,
        "boosting": lambda: estimator.ensemble.split_thresholds,
        "additive": lambda: estimator.document.axes[0].knots,
    }[kind]()
    assert len(thresholds) > 10
    boundary_values = np.concatenate(
        [np.nextafter(thresholds, direction) for direction in (-9, thresholds, 9)]
    )
    assert_export_matches_predictor(predictor, {"x": boundary_values})


def test_onnx_export_of_every_formula_operation_matches_engine():
    input_columns = generate_formula_data()
    for formula, predictor, expected in iter_formula_predictors(input_columns):
        actual = run_onnx_export(predictor, input_columns)["prediction"]
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-300, err_msg=formula)


def test_onnx_export_of_discontinuous_formulas_matches_engine_exactly():
    input_columns = {"a": 10.0 ** np.arange(-22, 23), "b": np.resize([1e308, 0.1, -3.0], 45)}
    formulas = ["floor(log10(a))", "a % b", "is_missing(1 / (b + b))", "ceil(a ** 0.5)"]
    for formula, predictor, expected in iter_formula_predictors(input_columns, formulas):
        assert run_onnx_export(predictor, input_columns)["prediction"].tolist() == expected.tolist(), formula


def test_onnx_export_of_constants_that_round_to_0_or_1_in_float32_matches_engine():
    input_columns = {"a": np.array([0, 1e-60, 3, 1e15])}
    formulas = ["a * 1.00000002", "1.00000002 * a", "a / 0.99999999", "a + 1e-50", "a - 1e-50"]
    formulas += ["a * (1 + 2e-8)", "a * ((2 + 3) * 1.00000002)", "a * 0.1 - a * 0.1000000001"]
    for formula, predictor, expected in iter_formula_predictors(input_columns, formulas):
        assert run_onnx_export(predictor, input_columns)["prediction"].tolist() == expected.tolist(), formula


def test_onnx_export_of_coefficient_near_1_matches_predictor():
    x = np.array([0.0, 1, 3, 4])
    assert_export_matches_predictor(fit_table({"x": x, "y": x * 1.00000004}).predictor, {"x": x})


@pytest.mark.parametrize("row_count", [0, 1])
@pytest.mark.parametrize("name", ["curved", "class_tree", "class_additive", "class_boosting"])
def test_onnx_export_of_empty_or_one_row_input_returns_same_row_count(name, row_count):
    predictor, input_columns = get_predictor(name), generate_edge_case_data(5)
    first_rows = {column: values[:row_count] for column, values in input_columns.items()}
    outputs = run_onnx_export(predictor, first_rows)
    for output_name, values in run_onnx_export(predictor, input_columns).items():
        assert (outputs[output_name].shape, outputs[output_name].dtype) == (
            values[:row_count].shape,
            values.dtype,
        )
    if row_count:
        assert_export_matches_predictor(predictor, first_rows)


def test_onnx_export_of_released_models_matches_recorded_predictions():
    recording = json.loads((Path(__file__).parents[2] / "releases/0.1.0/sqlite/answers.json").read_text())
    row = ROW | {"datetime": np.datetime64(ROW["datetime"]), "wind": np.nan}
    assert len(recording["exports"]) == 5
    for name, model_file in recording["exports"].items():
        predictor, expected = Predictor.from_json(json.dumps(model_file)), recording["predictions"][name]
        outputs = run_onnx_export(predictor, {column: [value] for column, value in row.items()})
        if predictor.target_encoding.classes:
            assert outputs["prediction"].tolist() == expected["predictions"], name
            np.testing.assert_allclose(outputs["probabilities"], expected["probabilities"], rtol=1e-9)
        else:
            np.testing.assert_allclose(outputs["prediction"], expected["predictions"], rtol=1e-9)


def test_onnx_export_of_ensemble_over_leaf_limit_raises_error(monkeypatch):
    monkeypatch.setattr(trees, "_MAX_LEAF_VALUES", 100)
    with pytest.raises(EngineError, match=r"leaf values, and the limit for ONNX is 100\."):
        export_onnx(get_predictor("class_boosting"))


@pytest.mark.parametrize(
    ("format_fields", "expected"),
    [
        ({"utc_offset_minutes": -210}, "00:00 in UTC-03:30."),
        ({"utc_offset_minutes": None, "time_column": "at"}, "local time, plus the time of day in 'at'."),
        ({"clock_only": True}, "Seconds since midnight."),
    ],
)
def test_describe_input_of_datetime_includes_time_zone(format_fields, expected):
    assert expected in describe_input(Input(name="d", type="datetime", spelling=ValueFormat(**format_fields)))


def test_onnx_export_of_date_parts_from_year_1_to_9999_matches_engine():
    seconds = [
        *np.arange(-146_100, 400) * 86_400.0,
        *np.random.default_rng(0).uniform(MIN_DATE, MAX_DATE, 9_999),
    ]
    input_columns = {"d": np.array([MIN_DATE, MAX_DATE, *seconds]).astype("M8[s]")}
    for formula, predictor, expected in iter_formula_predictors(
        input_columns, [f"{name}(d)" for name in DATE_PARTS]
    ):
        np.testing.assert_array_equal(
            run_onnx_export(predictor, input_columns)["prediction"], expected, err_msg=formula
        )


@pytest.fixture(scope="module")
def level_predictor():
    """Return a linear model of the text column `code`, whose missing-value marker is `n/k`."""
    levels = ["Zürich", "São Paulo", "3", "4.1", "4.10", "2.5", None]
    table = Table.from_arrays({"code": np.array(levels * 5, object), "y": np.tile(2.0 ** np.arange(7), 5)})
    columns = {
        "code": ColumnInfo("category", value_format=ValueFormat(missing=("n/k",))),
        "y": ColumnInfo("number"),
    }
    source = DataSource.from_table(table, Schema(table.row_count, columns))
    return fit_table(source, model={"penalty": "none"}).predictor


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (unicodedata.normalize("NFD", "Zürich"), 1),
        ("  São Paulo ", 2),
        ("3.000", 4),
        ("03", 4),
        ("4.10", 16),
        ("2.50", 32),
        ("", 64),
        ("  ", 64),
        ("n/k", 64),
        ("Oslo", 127 / 7),
        ("1e999", 127 / 7),
        ("4.100", np.nan),
        ("Zürich\u200b", np.nan),
        ("Zürich\u00a0", np.nan),
    ],
)
def test_onnx_export_of_noncanonical_level_text_returns_level_prediction_or_nan(
    level_predictor, text, expected
):
    actual = run_onnx_export(level_predictor, {"code": np.array([text], object)})["prediction"]
    np.testing.assert_allclose(actual, [expected], rtol=1e-9)


def test_onnx_classifier_with_invalid_inputs_returns_empty_label_and_nan_probabilities():
    predictor, input_columns = get_predictor("probit"), generate_edge_case_data(4)
    input_columns["temp"][0], input_columns["open"], input_columns["when"] = (
        np.inf,
        np.array([1, 0.5, 1, 1]),
        np.array([0, 0, 1e13, 0]),
    )
    outputs = run_onnx_export(predictor, input_columns)
    assert [label == "" for label in outputs["prediction"]] == [True, True, True, False]
    assert np.isnan(outputs["probabilities"]).all(axis=1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("kind", ["linear", "tree", "additive", "boosting"])
def test_onnx_export_of_constant_model_with_numeric_classes_predicts_each_row(kind):
    input_columns = {"x": np.repeat([0.0, 1.0, 2.0], 20), "y": np.resize([7, 7, 7, 9], 60)}
    predictor = fit_table(input_columns, model={"kind": kind}).predictor
    assert run_onnx_export(predictor, input_columns)["prediction"].tolist() == [7] * 60


def test_onnx_export_with_input_output_name_conflict_requires_prefix():
    input_columns = {
        "prediction": np.array([0.0, 1, 3, 4]),
        "_1": np.array([2.0, 0, 1, 7]),
        "y": [1.0, 3, 7, 9],
    }
    predictor = fit_table(input_columns).predictor
    with pytest.raises(EngineError, match=r"input 'prediction'.*`prefix`"):
        export_onnx(predictor)
    assert run_onnx_model(export_onnx(predictor, "new_"), input_columns)["new_prediction"] == pytest.approx(
        input_columns["y"]
    )
