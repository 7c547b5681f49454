"""Tests of effect curves and the typical row."""

import numpy as np
import pytest

from engine.core.errors import EngineError
from engine.prediction.effects import build_typical_row, compute_effects, compute_weekly_effect
from tests.support.feature_tables import SPECS, fit_table, get_predictor


def test_effects_of_noise_free_data_match_true_function_at_typical_row():
    rng = np.random.default_rng(0)
    x, c = rng.uniform(-2, 3, 100), rng.choice(["b", "a"], 100, p=[0.8, 0.2])
    training_columns = {"x": x, "c": c, "y": x**2 + 5 * (c == "b")}
    x_effect, c_effect = compute_effects(
        fit_table(training_columns, derive={"square": "x * x"}).predictor, point_count=10
    )
    np.testing.assert_allclose(x_effect.x, np.linspace(x.min(), x.max(), 10))
    np.testing.assert_allclose(x_effect.curves["y"], np.square(x_effect.x) + 5)
    assert c_effect.x == ["a", "b"]
    np.testing.assert_allclose(c_effect.curves["y"], x.mean() ** 2 + np.array([0, 5]))


@pytest.mark.parametrize("name", SPECS)
def test_compute_effects_for_each_model_spec_returns_curve_for_every_input(name):
    model = get_predictor(name)
    actual = compute_effects(model)
    assert [effect.input for effect in actual] == [model_input.name for model_input in model.inputs]
    for effect in actual:
        curves = np.array(list(effect.curves.values()))
        assert curves.shape == (3 if model.target_encoding.is_per_class else 1, len(effect.x))
        assert 2 <= len(effect.x) <= 90


def test_effect_over_long_date_range_uses_weekly_grid():
    [effect] = compute_effects(get_predictor("poisson"), ["WHEN"])
    np.testing.assert_allclose(np.diff(effect.x), 7 * 86_400)


def test_typical_row_with_pooled_or_missing_majority_uses_majority_level():
    tickets = ["shared"] * 6 + [f"own {row_index // 3}" for row_index in range(94)]
    training_columns = {
        "ticket": tickets,
        "cabin": [None] * 80 + ["a", "b"] * 10,
        "y": [49.0, 51.0] * 3 + [1.0] * 94,
    }
    model = fit_table(training_columns, features=["ticket", "cabin"]).predictor
    typical_row = build_typical_row(model)
    assert typical_row["ticket"].startswith("own") and typical_row["cabin"] is None
    ticket_effect, cabin_effect = compute_effects(model)
    assert dict(zip(ticket_effect.x, ticket_effect.curves["y"], strict=True)) == pytest.approx(
        {"shared": 50, "(other)": 1}
    )
    np.testing.assert_allclose(cabin_effect.curves["y"], 1)


def test_weekly_effect_of_hourly_pattern_starts_on_monday_and_matches_pattern():
    hours = np.arange(24 * 28)
    training_columns = {"when": np.datetime64("2024-01-03T00") + hours, "y": np.sin(hours % 24)}
    model = fit_table(
        training_columns, derive={"hour": "hour(when)"}, features=["hour"], categorical=["hour"]
    ).predictor
    weekly_effect = compute_weekly_effect(model, model.inputs[0])
    assert weekly_effect.x[0] == np.datetime64("2024-01-15T00:00:00").astype(float)
    np.testing.assert_allclose(weekly_effect.curves["y"], np.sin(np.arange(168) % 24), atol=1e-9)
    assert build_typical_row(model)["when"] == np.datetime64("2024-01-16T12:00:00").astype(float)


def test_compute_effects_with_unknown_input_raises_error():
    with pytest.raises(EngineError, match="'tmp'"):
        compute_effects(get_predictor("plain"), ["tmp"])
