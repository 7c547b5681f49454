"""Tests of the contributions, importances and VIFs of nearly collinear features."""

import json

import numpy as np
import pytest
import statsmodels.api as sm
from statsmodels.stats.outliers_influence import variance_inflation_factor

from engine.core.errors import EngineError
from engine.data.table import Table
from engine.prediction.effects import compute_effects
from engine.prediction.predictor import Predictor
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

ROW_COUNT = 800


def generate_collinear_columns(noise_sd=1e-3):
    """Return the nearly collinear `metres` and `feet`, an independent `age`, and a target `y`.

    `feet` has relative noise of SD `noise_sd`, and `y` is `metres` + `age` plus noise, up to a constant.
    """
    rng = np.random.default_rng(3)
    metres, age, noise, error = rng.normal(size=(4, ROW_COUNT))
    feet = 3.28 * (metres + noise_sd * noise)
    return {"metres": metres + 10, "feet": feet + 32.8, "age": age, "y": metres + age + error}


def train_with_contributions(columns, **spec):
    """Train on `columns` with `spec`. Return the model, and each row's contribution by input name.

    The contributions come from the reloaded model file, and are asserted to sum to the scores.
    """
    table = Table.from_arrays(columns)
    model = train_model(table, TrainingSpec(target="y", **spec))
    contributions = Predictor.from_json(model.predictor.to_json()).predict(table, explain=True).contributions
    assert contributions.baseline + contributions.values.sum(axis=1) == pytest.approx(contributions.scores)
    return model, dict(zip(contributions.inputs, contributions.values.swapaxes(0, 1), strict=True))


def find_collinearity_diagnostic(model):
    """Return the `near_collinear` diagnostic of `model`, or None."""
    return next(
        (diagnostic for diagnostic in model.record.diagnostics if diagnostic.code == "near_collinear"), None
    )


def test_attribution_of_collinear_pair_splits_joint_effect_without_changing_coefficients():
    columns = generate_collinear_columns()
    model, contributions = train_with_contributions(columns)
    design = sm.add_constant(np.column_stack([columns[name] for name in ("metres", "feet", "age")]))
    assert [row.value for row in model.record.theta] == pytest.approx(
        sm.OLS(columns["y"], design).fit().params
    )
    assert model.record.importances == pytest.approx({"metres": 0.25, "feet": 0.25, "age": 0.5}, abs=0.03)
    assert contributions["feet"] == pytest.approx((columns["metres"] - 10) / 2, abs=0.2)
    diagnostic = find_collinearity_diagnostic(model)
    assert (diagnostic.severity, diagnostic.columns) == ("warning", ["metres", "feet"])
    assert f"'feet' {variance_inflation_factor(design, 2):,.0f}" in diagnostic.message


@pytest.mark.parametrize("class_count", [0, 3])
def test_effects_of_collinear_pair_split_joint_effect_equally(class_count):
    columns = generate_collinear_columns()
    if class_count:
        columns["y"] = np.array(["a", "b", "c"])[np.digitize(columns["y"], [-1, 1])]
    effects = compute_effects(train_with_contributions(columns)[0].predictor, ["metres", "feet"])
    # Without `feet`, `metres` has the full joint effect, so half of its deviation has half of that effect.
    reference = train_with_contributions(columns, exclude=["feet"])[0].predictor
    for effect in effects:
        metres = columns["metres"].mean() + (np.array(effects[0].x) - columns["metres"].mean()) / 2
        expected = reference.predict(
            Table.from_arrays({"metres": metres, "age": np.full(60, columns["age"].mean())})
        )
        curves = np.array([*effect.curves.values()]).T
        assert curves == pytest.approx(
            expected.probabilities if class_count else expected.values[:, None], abs=0.03
        )


def test_attribution_without_stabilization_equals_coefficient_times_deviation():
    columns = generate_collinear_columns()
    model, contributions = train_with_contributions(columns, stabilize_contributions=False)
    expected = model.record.theta[2].value * (columns["feet"] - columns["feet"].mean())
    assert contributions["feet"] == pytest.approx(expected)
    assert model.record.importances["age"] < 0.1


def test_attribution_with_moderate_correlation_preserves_opposite_effects():
    columns = generate_collinear_columns(noise_sd=0.5)
    columns["y"] += -2 * columns["feet"] / 3.28
    model, contributions = train_with_contributions(columns)
    assert np.corrcoef(contributions["metres"], contributions["feet"])[0, 1] < -0.8
    assert find_collinearity_diagnostic(model) is None


def test_attribution_with_feature_that_sums_other_features_has_bounded_contributions():
    rng = np.random.default_rng(0)
    components = rng.normal(size=(6, ROW_COUNT))
    columns = {f"part{index}": component for index, component in enumerate(components)}
    columns |= {"total": components.sum(axis=0).round(3), "y": 3 * components[0] + rng.normal(size=ROW_COUNT)}
    model, contributions = train_with_contributions(columns)
    assert max(values.std() for values in contributions.values()) < 3.1
    assert model.record.importances["part0"] > 0.4


def test_attribution_of_independent_collinear_pairs_forms_separate_groups():
    columns = generate_collinear_columns()
    columns["months"] = (12 * columns["age"]).round(2)
    model, contributions = train_with_contributions(columns)
    assert [group.members for group in model.predictor.estimator.stabilized_groups] == [
        [["metres"], ["feet"]],
        [["age"], ["months"]],
    ]
    assert contributions["months"] == pytest.approx(columns["age"] / 2, abs=0.2)


def test_attribution_of_category_collinear_with_number_has_bounded_contributions():
    rng = np.random.default_rng(1)
    tier = rng.integers(3, size=ROW_COUNT)
    columns = {"tier": np.char.mod("t%d", tier), "price": 10 * tier + rng.normal(0, 1e-3, ROW_COUNT)}
    model, contributions = train_with_contributions(columns | {"y": tier + rng.normal(size=ROW_COUNT)})
    assert max(values.std() for values in contributions.values()) < 0.6
    assert set(find_collinearity_diagnostic(model).columns) == {"tier", "price"}


@pytest.mark.parametrize("class_count", [2, 3])
def test_attribution_of_classifier_with_collinear_pair_has_bounded_contributions(class_count):
    columns = generate_collinear_columns(noise_sd=1e-4)
    columns["y"] = np.char.mod("c%d", np.digitize(columns["y"], [-0.5, 1][: class_count - 1]))
    model, contributions = train_with_contributions(columns)
    assert np.abs(contributions["feet"]).max() < np.abs(contributions["age"]).max()
    assert model.record.importances["age"] == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(
    "field_overrides",
    [{"output": 1}, {"members": [["metres"], ["y"]]}, {"shares": [1.0, 1.0]}, {"retained": [1.0]}],
)
def test_model_file_with_invalid_collinear_feature_group_is_rejected(field_overrides):
    document = json.loads(train_with_contributions(generate_collinear_columns())[0].predictor.to_json())
    document["estimator"]["stabilized_groups"][0] |= field_overrides
    with pytest.raises(EngineError, match="stabilized_groups"):
        Predictor.from_json(json.dumps(document))
