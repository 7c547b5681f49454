"""Tests of `Predictor`: predictions, contributions, row issues, intervals and option validation."""

import subprocess
import sys

import numpy as np
import pytest

from engine.core.errors import EngineError
from engine.data.table import Table
from engine.features.inputs import InputBatch
from engine.prediction.predictor import Predictor
from tests.support.feature_tables import SKY, SPECS, WIND, fit_table, generate_edge_case_data, get_predictor

UNSEEN_TABLE = Table.from_arrays(generate_edge_case_data(60, seed=1, with_unseen_values=True))


def build_input_batch(model, table):
    """Convert `table` to an `InputBatch` with the inputs of `model`."""

    def convert_to_python_values(column):
        """Return the values of `column` as Python objects, with None for missing."""
        if column.type == "category":
            return [None if code < 0 else column.levels[code] for code in column.values]
        return [
            None if is_missing else value
            for value, is_missing in zip(column.values.tolist(), column.is_missing(), strict=True)
        ]

    return InputBatch(
        table.row_count, [convert_to_python_values(table[model_input.name]) for model_input in model.inputs]
    )


def predict_with_typical_defaults(model, **columns):
    """Predict the rows in `columns`, with each omitted input set to its typical value."""
    row_count = len(next(iter(columns.values())))
    return model.predict(
        InputBatch(
            row_count,
            [
                columns.get(model_input.name, [model_input.typical] * row_count)
                for model_input in model.inputs
            ],
        )
    )


def get_row_indices_by_issue(row_issues):
    """Return the row indices of `row_issues` by `(code, column)`."""
    return {(row_issue.code, row_issue.column): row_issue.row_indices.tolist() for row_issue in row_issues}


@pytest.mark.parametrize("name", SPECS)
def test_imported_model_predictions_for_single_rows_and_batches_match_original_model(name):
    model = get_predictor(name)
    imported_model, batch_predictions = Predictor.from_json(model.to_json()), model.predict(UNSEEN_TABLE)
    assert imported_model.to_json() == model.to_json()
    np.testing.assert_array_equal(
        imported_model.predict(build_input_batch(model, UNSEEN_TABLE)).expected, batch_predictions.expected
    )
    for row_index in range(UNSEEN_TABLE.row_count):
        row_predictions = imported_model.predict(
            build_input_batch(model, UNSEEN_TABLE.take_rows(slice(row_index, row_index + 1)))
        )
        assert row_predictions.expected[0].tolist() == batch_predictions.expected[row_index].tolist()
        assert row_predictions.values[0] == batch_predictions.values[row_index]
        assert set(get_row_indices_by_issue(row_predictions.warnings)) == {
            key
            for key, row_indices in get_row_indices_by_issue(batch_predictions.warnings).items()
            if row_index in row_indices
        }
    assert (
        len(
            imported_model.predict(
                build_input_batch(model, UNSEEN_TABLE.take_rows(slice(0))), explain=True
            ).values
        )
        == 0
    )


@pytest.mark.parametrize("name", ["plain", "curved", "poisson", "gamma", "tree"])
def test_predict_training_rows_reproduces_training_mse(name):
    training_columns = generate_edge_case_data()
    training_result = fit_table(
        training_columns, **{"features": ["temp", SKY, "shop", "when"], "categorical": ["size"]} | SPECS[name]
    )
    residuals = (
        training_result.predictor.predict(Table.from_arrays(training_columns)).values
        - training_columns[SPECS[name]["target"]]
    )
    assert np.mean(residuals**2) == pytest.approx(training_result.record.metrics.train["mse"], rel=1e-9)


@pytest.mark.parametrize("name", SPECS)
def test_contributions_plus_baseline_equal_score(name):
    model = get_predictor(name)
    predictions = model.predict(UNSEEN_TABLE, explain=True)
    contributions = predictions.contributions
    assert contributions.inputs == [model_input.name for model_input in model.inputs]
    np.testing.assert_allclose(
        contributions.baseline + contributions.values.sum(axis=1), contributions.scores, atol=1e-9
    )
    is_tree = model.estimator.kind == "tree"
    np.testing.assert_allclose(
        contributions.scores if is_tree else model.estimator.family.compute_mean(contributions.scores),
        predictions.expected,
    )
    assert (
        predictions.paths is not None
        and len(predictions.paths) == UNSEEN_TABLE.row_count
        and all(predictions.paths)
    ) == is_tree


def test_contributions_of_linear_model_are_relative_to_mean_row():
    training_columns = {"x": [0.0, 1, 2, 5], "c": ["a", "a", "a", "b"], "y": [1.0, 3, 5, 15]}  # 1 + 2x + 4b
    contributions = (
        fit_table(training_columns)
        .predictor.predict(Table.from_arrays(training_columns), explain=True)
        .contributions
    )
    assert contributions.baseline == pytest.approx(6)
    np.testing.assert_allclose(contributions.values, [[-4, -1], [-2, -1], [0, -1], [6, 3]], atol=1e-12)


def test_predict_missing_out_of_range_or_unseen_values_reports_warnings():
    model = fit_table(
        {"x": [0.0, 4, 2, 1, 3], "c": ["a", "b", "3", "a", "a"], "y": [1.0, 2, 4, 3, 1]}
    ).predictor
    predictions = predict_with_typical_defaults(
        model, x=[None, -2, 6, 6.001, -2.001, 2], c=["a", "3.0", " b ", "new", None, " "]
    )
    assert get_row_indices_by_issue(predictions.warnings) == {
        ("imputed", "x"): [0],
        ("out_of_range", "x"): [3, 4],
        ("imputed", "c"): [4, 5],
        ("unseen_category", "c"): [3],
    }
    assert predictions.values[0] == predict_with_typical_defaults(model, x=[2], c=["a"]).values[0]


def test_predict_warns_for_non_finite_formula_but_not_for_future_date():
    assert get_row_indices_by_issue(
        predict_with_typical_defaults(get_predictor("curved"), **{WIND: [0.5, 3]}).warnings
    ) == {("imputed", "calm"): [0]}
    assert not predict_with_typical_defaults(get_predictor("curved"), when=[4e9]).warnings


def test_predict_unseen_level_uses_frequency_weighted_mean_effect():
    rng = np.random.default_rng(0)
    training_columns = {"x": rng.normal(size=300), "y": rng.normal(size=300)}
    training_columns |= {
        "a": rng.choice(list("pqr"), 300, p=[0.6, 0.3, 0.1]),
        "b": rng.choice(list("uv"), 300),
    }
    model = fit_table(training_columns, interactions=[["a", "b"], ["x", "a"]]).predictor
    for b in "uv":
        training_mean = predict_with_typical_defaults(
            model, a=training_columns["a"].tolist(), b=[b] * 300, x=[1.5] * 300
        ).values.mean()
        assert predict_with_typical_defaults(
            model, a=["new", None], b=[b] * 2, x=[1.5] * 2
        ).values == pytest.approx([training_mean] * 2)


def test_predict_null_category_uses_training_level_named_na():
    model = fit_table({"c": ["NA", "a", "b", "a"], "y": [9.0, 1, 2, 1]}).predictor
    assert predict_with_typical_defaults(model, c=[None]).values == pytest.approx([9])


def test_predict_pooled_levels_and_equal_numbers_map_to_same_level_without_warning():
    model = get_predictor("plain")
    shops = model.encoder.categories[model.encoder.category_index_by_column["shop"]]
    predictions = predict_with_typical_defaults(model, shop=shops.pooled[:2], size=[3, 3.0])
    assert not predictions.warnings
    assert predictions.values[0] == predictions.values[1]
    assert get_row_indices_by_issue(predict_with_typical_defaults(model, size=[99]).warnings) == {
        ("unseen_category", "size"): [0]
    }


def test_predict_exposure_scales_mean_and_is_not_imputed():
    predictions = predict_with_typical_defaults(get_predictor("poisson"), days=[1, 1_000, None, 0])
    assert predictions.values[1] == pytest.approx(1_000 * predictions.values[0])
    assert get_row_indices_by_issue(predictions.errors) == {
        ("missing_value", "days"): [2],
        ("invalid_exposure", "days"): [3],
    }
    assert ("out_of_range", "days") not in get_row_indices_by_issue(predictions.warnings)


def test_predict_offset_is_added_to_score():
    model = fit_table({"x": [0.0, 1, 2], "base": [5.0, 1, 7], "y": [5.0, 3, 11]}, offset="base").predictor
    assert predict_with_typical_defaults(model, x=[1], base=[100]).values == pytest.approx([102])


def test_predict_score_overflow_reports_error_for_affected_row_only():
    predictions = predict_with_typical_defaults(get_predictor("curved"), temp=[1e200, 10])
    assert get_row_indices_by_issue(predictions.errors) == {("not_finite", None): [0]}
    assert (
        predictions.values[1] == predict_with_typical_defaults(get_predictor("curved"), temp=[10]).values[0]
    )


def test_predict_custom_threshold_changes_classes_but_not_probabilities():
    model = get_predictor("logit")
    default_predictions, strict_predictions = (
        model.predict(UNSEEN_TABLE),
        model.predict(UNSEEN_TABLE, threshold=0.8),
    )
    np.testing.assert_array_equal(default_predictions.probabilities, strict_predictions.probabilities)
    np.testing.assert_array_equal(
        strict_predictions.values == 0, default_predictions.probabilities[:, 0] >= 0.8
    )
    assert (default_predictions.values != strict_predictions.values).any()


def _generate_regression_columns(rng, row_count, distribution):
    """Generate the features `x` and `c`, and a target from `distribution` whose mean depends on both."""
    x, c = rng.uniform(-2, 2, row_count), rng.choice(list("abc"), row_count)
    score = 1 + 0.6 * x + 0.5 * (c == "a")
    samplers = {
        "skewed": lambda: score + rng.exponential(size=row_count),
        "lognormal": lambda: np.exp(score + rng.normal(0, 0.5, row_count)),
        "gamma": lambda: rng.gamma(3, np.exp(score) / 3),
        "poisson": lambda: rng.poisson(np.exp(score)),
        "overdispersed": lambda: rng.negative_binomial(2, 2 / (2 + np.exp(score))),
    }
    return {"x": x, "c": c, "y": samplers[distribution]()}


@pytest.mark.parametrize(
    ("distribution", "spec", "max_coverage"),
    [
        ("skewed", {}, 0.93),
        ("skewed", {"model": {"kind": "tree"}}, 0.93),
        ("skewed", {"model": {"kind": "tree", "prune": 0}}, 0.93),
        ("lognormal", {"target_transform": "log"}, 0.93),
        ("gamma", {"model": {"family": "gamma"}}, 0.93),
        ("poisson", {"model": {"family": "poisson"}}, 0.98),
        ("overdispersed", {"model": {"family": "poisson"}}, 0.98),
        ("overdispersed", {"model": {"family": "negative_binomial", "alpha": 0.5}}, 0.98),
    ],
)
def test_prediction_interval_on_unseen_rows_has_nominal_coverage(distribution, spec, max_coverage):
    rng = np.random.default_rng(0)
    model, test_columns = (
        fit_table(_generate_regression_columns(rng, 2_000, distribution), validation=None, **spec).predictor,
        _generate_regression_columns(rng, 10_000, distribution),
    )
    lower_bounds, upper_bounds = model.predict(Table.from_arrays(test_columns), interval=0.9).intervals.T
    coverage = np.mean((lower_bounds <= test_columns["y"]) & (test_columns["y"] <= upper_bounds))
    assert 0.87 <= coverage <= max_coverage


@pytest.mark.parametrize(
    ("name", "options", "expected_message"),
    [
        ("logit", {"interval": 0.9}, "classifier"),
        ("plain", {"threshold": 0.5}, "two classes"),
        ("plain", {"interval": 1}, "between"),
    ],
)
def test_predict_invalid_option_raises_error(name, options, expected_message):
    with pytest.raises(EngineError, match=expected_message):
        get_predictor(name).predict(UNSEEN_TABLE, **options)


def test_prediction_interval_of_unvalidated_model_raises_error():
    with pytest.raises(EngineError, match="held-out"):
        fit_table(generate_edge_case_data(), features=["temp"]).predictor.predict(UNSEEN_TABLE, interval=0.9)


def test_predict_missing_or_mistyped_column_raises_error():
    with pytest.raises(EngineError, match="needs the column 'temp'"):
        get_predictor("gamma").predict(Table.from_arrays({SKY: ["clear"]}))
    with pytest.raises(EngineError, match="'temp' must be of type number"):
        get_predictor("gamma").predict(Table.from_arrays({SKY: ["clear"], "temp": ["warm"]}))


def test_prediction_and_spec_validation_modules_do_not_import_numba():
    modules = "engine.preprocessing.spec_validation, engine.prediction.effects, engine.export.sql.query"
    code = f"import sys, {modules}; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    "spec", [{"model": {"family": "poisson", "penalty": "none"}}, {"target_transform": "log"}]
)
def test_predict_exponential_overflow_reports_not_finite_error_unless_clipped(spec):
    training_columns = {"x": [0.0, 1, 2, 3], "y": [1.0, 2, 4, 8]}
    model, clipped_model = (
        fit_table(training_columns, **spec, **clip_option).predictor
        for clip_option in ({}, {"clip": [0, 99]})
    )
    for x in ([5_000.0], [5_000.0, 100.0]):
        predictions = model.predict(InputBatch(len(x), [x]))
        assert get_row_indices_by_issue(predictions.errors) == {("not_finite", None): [0]}
    assert predictions.values[1] == pytest.approx(2.0**100, rel=0.01)
    predictions = clipped_model.predict(InputBatch(1, [[5_000.0]]))
    assert (predictions.values.tolist(), predictions.errors) == ([99], [])
