"""Tests that generated level and term names never collide with user-defined names."""

import json

import numpy as np
import pytest
from scipy.interpolate import LSQUnivariateSpline

from engine.features.inputs import InputBatch
from engine.prediction.effects import compute_effects
from engine.prediction.predictor import Predictor
from tests.support.feature_tables import fit_table

MODELS = [{"penalty": "none"}, {"kind": "tree", "prune": 0}]


def fit_level_means(mean_by_level, rare_levels=(), **spec):
    """Return a predictor of `y` from the category `plan`, trained with `spec` and reloaded from JSON.

    Each level of `mean_by_level` has 30 rows with that target. Each of `rare_levels` has one row with the
    target 50.
    """
    levels = [*mean_by_level] * 30 + [*rare_levels]
    columns = {"plan": np.array(levels, object), "y": [mean_by_level.get(level, 50.0) for level in levels]}
    return Predictor.from_json(fit_table(columns, **spec).predictor.to_json())


@pytest.mark.parametrize("model", MODELS)
def test_levels_named_like_generated_levels_have_separate_means(model):
    """A level whose text is "(missing)" or "(other)" is distinct from the encoder's null or rare level."""
    means = {"basic": 0.0, "(missing)": 10.0, None: 20.0, "(other)": 30.0, "((other))": 40.0}
    predictor = fit_level_means(means, [f"rare {index}" for index in range(25)], model=model)
    expected = means | {"rare 3": 50.0}
    assert predictor.predict(InputBatch(6, [[*expected]])).values == pytest.approx([*expected.values()])
    for level, mean in expected.items():
        assert predictor.predict(InputBatch(1, [[level]])).values == pytest.approx([mean])
    [effect] = compute_effects(predictor)
    curve = dict(zip(effect.x, effect.curves["y"], strict=True))
    assert [curve["(missing)"], curve["(other)"], curve["(((other)))"]] == pytest.approx([10, 30, 50])


@pytest.mark.parametrize("model", MODELS)
def test_levels_named_missing_or_other_merge_with_null_or_rare_levels_if_distinct_names_false(model):
    means = {"basic": 0.0, "(missing)": 10.0, None: 20.0, "(other)": 30.0}
    rare_levels = [f"rare {index}" for index in range(30)]
    predictor = fit_level_means(means, rare_levels, model=model, distinct_names=False)
    actual = predictor.predict(InputBatch(5, [[*means, "rare 3"]])).values
    assert actual == pytest.approx([0, 15, 15, 40, 40])


def test_predict_literal_missing_label_is_unseen_level_except_in_version_1_model_file():
    predictor, batch = fit_level_means({"a": 0.0, "b": 0.5, None: 20.0}), InputBatch(1, [["(missing)"]])
    assert [warning.code for warning in predictor.predict(batch).warnings] == ["unseen_category"]
    document = json.loads(predictor.to_json()) | {"version": 1}
    del document["encoder"]["categories"][0]["generated_levels"]
    assert Predictor.from_json(json.dumps(document)).predict(batch).values == pytest.approx([20], rel=1e-3)


def test_predict_null_input_without_training_nulls_uses_level_named_missing():
    predictor = fit_level_means({"a": 0.0, "b": 0.5, "(missing)": 10.0}, model=MODELS[0])
    assert predictor.encoder.terms.names == ["plan=b", "plan=(missing)"]
    assert predictor.predict(InputBatch(1, [[None]])).values == pytest.approx([10])


def test_columns_named_like_generated_terms_have_distinct_coefficients():
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=80) for name in ("a", "b", "a*b", "(intercept)", "c=x")}
    columns |= {"c": rng.choice(["u", "x", "y=z"], 80), "c=y": rng.choice(["u", "z"], 80)}
    columns["y"] = (
        1
        + 2 * columns["a*b"]
        + 3 * columns["a"] * columns["b"]
        + 4 * columns["(intercept)"]
        + 5 * columns["c=x"]
    ) + (6 * (columns["c"] == "x") + 7 * (columns["c"] == "y=z") + 8 * (columns["c=y"] == "z"))
    predictor = fit_table(columns, interactions=[["a", "b"]], model=MODELS[0]).predictor
    names = ["(intercept)", "`a*b`", "a*b", "`(intercept)`", "`c=x`", "c=x", "c=y=z", "c=y=z #2"]
    actual = {
        coefficient.term: coefficient.value for coefficient in predictor.bound_estimator.list_coefficients()
    }
    assert actual == pytest.approx({"a": 0, "b": 0} | dict(zip(names, range(1, 9), strict=True)), abs=1e-9)


def generate_columns_and_spline_bases():
    """Return columns with a sinusoidal target, and three spline bases of `x`; the last repeats the first."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 300)
    knot_lists = [[0, 2, 5, 10], [0, 7, 8, 9, 10], [0, 2, 5, 10]]
    bases = [{"kind": "spline", "columns": ["x"], "knots": knots} for knots in knot_lists]
    return {"x": x, "y": np.sin(2 * x) + rng.normal(size=300) / 10}, bases


def test_spline_bases_of_one_column_with_different_knots_match_scipy_on_knot_union():
    columns, bases = generate_columns_and_spline_bases()
    predictor = Predictor.from_json(fit_table(columns, basis=bases, model=MODELS[0]).predictor.to_json())
    assert predictor.encoder.terms.names == [
        *(f"spline(x, {term_number})" for term_number in range(1, 6)),
        *(f"spline(x, {term_number}) #2" for term_number in range(1, 7)),
    ]
    sort_indices = np.argsort(columns["x"])
    reference = LSQUnivariateSpline(columns["x"][sort_indices], columns["y"][sort_indices], [2, 5, 7, 8, 9])
    actual = predictor.predict(InputBatch(300, [columns["x"].tolist()])).values
    assert actual == pytest.approx(reference(columns["x"]), abs=1e-7)


def test_version_1_model_with_several_spline_bases_of_one_column_deduplicates_terms_by_name():
    columns, bases = generate_columns_and_spline_bases()
    document = json.loads(fit_table(columns, basis=bases, distinct_names=False).predictor.to_json())
    del document["encoder"]["distinct_splines"]
    names = Predictor.from_json(json.dumps(document | {"version": 1})).encoder.terms.names
    assert names == [f"spline(x, {term_number})" for term_number in range(1, 7)]
