"""Tests of the coverage and the widths of calibrated prediction intervals, on generated data."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm

from engine.core.errors import EngineError
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.prediction.predictor import Predictor
from engine.spec.training import TrainingSpec
from engine.training import calibration
from engine.training.pipeline import train_model
from tests.support.linear import read_columns
from tests.support.shards import make_remote_shards

LEVELS = np.array(list("abcdefghijkl"))
# Each maps (generator, x, z, level index) to a target.
TARGETS = {
    "constant": lambda rng, x, z, level: 2 * x + rng.normal(size=len(x)),
    "gamma": lambda rng, x, z, level: rng.gamma(3, np.exp(x) / 3),
    "lognormal": lambda rng, x, z, level: np.exp(x + rng.normal(size=len(x)) / 2),
    "curved": lambda rng, x, z, level: x + x**2 + rng.normal(size=len(x)),
    "noisy_z": lambda rng, x, z, level: x + np.exp(z) * rng.normal(size=len(x)),
    "noisy_z_ends": lambda rng, x, z, level: x + (0.2 + z**2) * rng.normal(size=len(x)),
    "noisy_level": lambda rng, x, z, level: x + np.where(level == 0, 8, 1) * rng.normal(size=len(x)),
    "overdispersed": lambda rng, x, z, level: rng.poisson(rng.gamma(2, np.exp(4 + x) / 2)),
    "zero_inflated": lambda rng, x, z, level: rng.gamma(2 * rng.poisson(np.exp(x / 2)), 50),
    "fraction": lambda rng, x, z, level: rng.beta(np.exp(x), np.exp(-x)),
}


def generate_columns(target_name, row_count, seed):
    """Generate the inputs `x`, `z` and `level`, and the target `y` of `TARGETS[target_name]`."""
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(-2, 2, (2, row_count))
    level = rng.integers(len(LEVELS), size=row_count)
    return {"x": x, "z": z, "level": LEVELS[level], "y": TARGETS[target_name](rng, x, z, level) * 1.0}


def train_predictor(columns, **spec):
    """Train on `columns`, and return the predictor after a round trip through its model file."""
    trained_model = train_model(
        Table.from_arrays(columns), TrainingSpec.model_validate({"target": "y"} | spec)
    )
    return Predictor.from_json(trained_model.predictor.to_json())


def predict_interval_bounds(predictor, columns, level=0.9):
    """Return the bounds of the prediction intervals of coverage `level` for `columns`, shape (2, rows)."""
    return predictor.predict(Table.from_arrays(columns), interval=level).intervals.T


def find_covered_rows(predictor, columns, level=0.9):
    """Return a mask of the rows of `columns` whose prediction interval of coverage `level` contains `y`."""
    lower_bounds, upper_bounds = predict_interval_bounds(predictor, columns, level)
    return (lower_bounds <= columns["y"]) & (columns["y"] <= upper_bounds)


def compute_coverage_by_quintile(is_covered, keys):
    """Return the mean of `is_covered` in each quintile of `keys`."""
    return [quintile.mean() for quintile in np.array_split(is_covered[np.argsort(keys)], 5)]


@pytest.mark.parametrize(
    ("name", "spec", "key"),
    [
        ("constant", {}, "x"),
        ("gamma", {"model": {"family": "gamma"}}, "x"),
        ("gamma", {}, "x"),
        ("gamma", {"model": {"kind": "tree"}}, "x"),
        ("lognormal", {"target_transform": "log"}, "x"),
        ("curved", {}, "x"),
        ("noisy_z", {}, "z"),
        ("noisy_z", {"validation": {"kind": "holdout", "fraction": 0.5}}, "z"),
        ("noisy_z_ends", {}, "z"),
        ("overdispersed", {"model": {"family": "poisson"}}, "x"),
        ("zero_inflated", {"model": {"family": "tweedie", "power": 1.5}}, "x"),
    ],
)
def test_intervals_with_unequal_variance_cover_each_quintile(name, spec, key):
    """Check the coverage of the target `TARGETS[name]` in each quintile of the input column `key`."""
    predictor = train_predictor(generate_columns(name, 4_000, 0), **spec)
    columns = generate_columns(name, 10_000, 1)
    coverage = compute_coverage_by_quintile(find_covered_rows(predictor, columns), columns[key])
    assert 0.8 <= min(coverage) <= max(coverage) <= 0.98
    assert np.mean(coverage) == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(("level", "tolerance"), [(0.5, 0.04), (0.99, 0.008), (0.999, 0.002)])
def test_intervals_at_non_default_confidence_levels_have_nominal_coverage(level, tolerance):
    predictor = train_predictor(generate_columns("gamma", 1_500, 0))
    is_covered = find_covered_rows(predictor, generate_columns("gamma", 20_000, 1), level)
    assert is_covered.mean() == pytest.approx(level, abs=tolerance)


@pytest.mark.parametrize("kind", ["linear", "tree"])
def test_intervals_for_high_variance_and_unseen_levels_are_wider(kind):
    predictor = train_predictor(generate_columns("noisy_level", 3_000, 0), model={"kind": kind})
    columns = generate_columns("noisy_level", 10_000, 1)
    is_covered, is_noisy = find_covered_rows(predictor, columns), columns["level"] == "a"
    np.testing.assert_allclose([is_covered[is_noisy].mean(), is_covered[~is_noisy].mean()], 0.9, atol=0.05)
    lower_bounds, upper_bounds = predict_interval_bounds(
        predictor, {"x": [0.0] * 3, "z": [0.0] * 3, "level": ["a", "b", "new"]}
    )
    assert min((upper_bounds - lower_bounds)[[0, 2]]) > 4 * (upper_bounds - lower_bounds)[1]


@pytest.mark.parametrize("seed", range(3))
def test_intervals_with_many_levels_of_unequal_noise_cover_each_level(seed):
    rng = np.random.default_rng(seed)
    noise_sds, town_indices = np.exp(rng.normal(size=60)), rng.integers(60, size=12_000)
    town_names = np.array([f"town {index}" for index in range(60)])
    predictor = train_predictor(
        {"town": town_names[town_indices], "y": noise_sds[town_indices] * rng.normal(size=12_000)}
    )
    lower_bounds, upper_bounds = predict_interval_bounds(predictor, {"town": town_names})
    coverage = norm.cdf(upper_bounds / noise_sds) - norm.cdf(lower_bounds / noise_sds)
    assert np.abs(coverage - 0.9).mean() < 0.03


def test_intervals_of_housing_sales_forecast_have_nominal_coverage_including_largest_city(public_data):
    columns = read_columns(public_data / "extra/txhousing.csv")
    columns = {"date": columns["date"].astype("M8[D]"), "city": columns["city"], "y": columns["sales"]}
    is_future = columns["date"] >= np.unique(columns["date"])[-12]
    predictor = train_predictor({name: values[~is_future] for name, values in columns.items()})
    is_covered = find_covered_rows(predictor, columns)
    assert is_covered[is_future & (columns["city"] == "Houston")].sum() >= 9
    assert 0.85 <= is_covered[is_future].mean() <= 0.95


def test_intervals_of_heteroscedastic_tree_with_missing_inputs_cover_each_quintile():
    training_columns, columns = generate_columns("noisy_z", 3_000, 0), generate_columns("noisy_z", 5_000, 1)
    training_columns["z"][::10] = np.nan
    predictor = train_predictor(training_columns, model={"kind": "tree"})
    assert min(compute_coverage_by_quintile(find_covered_rows(predictor, columns), columns["z"])) > 0.83
    assert np.isfinite(predict_interval_bounds(predictor, training_columns)).all()


@pytest.mark.parametrize(
    ("name", "sign", "support"),
    [("gamma", 1, (0, np.inf)), ("gamma", -1, (-np.inf, 0)), ("fraction", 1, (0, 1))],
)
def test_intervals_of_bounded_target_are_within_support(name, sign, support):
    columns = generate_columns(name, 1_000, 0)
    predictor = train_predictor(columns | {"y": sign * columns["y"]})
    lower_bounds, upper_bounds = predict_interval_bounds(predictor, columns | {"x": 2 * columns["x"]}, 0.99)
    assert (support[0] <= lower_bounds).all()
    assert (lower_bounds < upper_bounds).all()
    assert (upper_bounds <= support[1]).all()


@pytest.mark.parametrize(("exponent", "width_ratio"), [(-0.5, 2), (0, 1)])
def test_intervals_of_weighted_rows_have_width_proportional_to_residual_sd(exponent, width_ratio):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=3_000), rng.choice([1.0, 4.0, 16.0], 3_000)
    columns = {"x": x, "w": weights, "y": x + weights**exponent * rng.normal(size=3_000)}
    predictor = train_predictor(columns, weights="w")
    lower_bounds, upper_bounds = predict_interval_bounds(
        predictor, {"x": [0.0] * 5, "w": [1, 4, 16, np.nan, 0]}
    )
    interval_widths = upper_bounds - lower_bounds
    np.testing.assert_allclose(interval_widths[:2] / interval_widths[1:3], width_ratio, rtol=0.12)
    np.testing.assert_allclose(
        [*interval_widths[3:], np.ptp(predict_interval_bounds(predictor, {"x": [0.0]}))], interval_widths[1]
    )
    assert [model_input.name for model_input in predictor.inputs] == ["x"]


def test_intervals_of_exact_fit_have_zero_width():
    columns = {"x": np.arange(300.0) % 3, "y": np.arange(300.0) % 3 * 5 - 1}
    np.testing.assert_allclose(
        predict_interval_bounds(train_predictor(columns), columns), [columns["y"]] * 2, atol=1e-9
    )


def test_calibration_on_streamed_table_matches_in_memory():
    columns = generate_columns("noisy_level", 5_000, 0)
    source = DataSource.from_table(Table.from_arrays(columns), rows_per_shard=700)
    streamed_source = replace(source, shards=make_remote_shards(source.shards.shards))
    np.testing.assert_allclose(
        predict_interval_bounds(train_model(streamed_source, TrainingSpec(target="y")).predictor, columns),
        predict_interval_bounds(train_predictor(columns), columns),
        atol=1e-8,
    )


def test_calibration_on_subsampled_residuals_preserves_coverage(monkeypatch):
    columns = generate_columns("gamma", 12_000, 0)
    full_predictor = train_predictor(columns)
    monkeypatch.setattr(calibration, "MAX_RESIDUALS", 3_000)
    subsampled_predictor = train_predictor(columns)
    assert subsampled_predictor.interval_model.quantiles != full_predictor.interval_model.quantiles
    assert find_covered_rows(subsampled_predictor, columns).mean() == pytest.approx(0.9, abs=0.02)


def test_intervals_of_legacy_spec_without_intervals_field_have_constant_width():
    columns = generate_columns("noisy_z", 500, 0)
    spec = train_model(Table.from_arrays(columns), TrainingSpec(target="y")).record.spec.model_dump()
    del spec["intervals"]
    lower_bounds, upper_bounds = predict_interval_bounds(train_predictor(columns, **spec), columns)
    np.testing.assert_allclose(upper_bounds - lower_bounds, upper_bounds[0] - lower_bounds[0])


@pytest.mark.parametrize(
    "field_overrides",
    [
        {"terms": [{"source": "dense", "index": 2, "knots": [0.0], "factors": [1.0]}]},
        {"terms": [{"source": "coded", "factors": [1.0]}]},
        {"terms": [{"source": "weight", "knots": [0.0], "factors": [1.0]}]},
        {"terms": [{"source": "prediction", "knots": [1.0, 0.0], "factors": [1.0, 1.0]}]},
        {"floor_fractions": []},
        {"quantiles": [[0.0]]},
        {"low": 1.0, "high": 0.0},
    ],
)
def test_model_file_with_inconsistent_intervals_is_rejected(field_overrides):
    document = json.loads(train_predictor(generate_columns("constant", 100, 0)).to_json())
    document["intervals"] |= field_overrides
    with pytest.raises(EngineError, match="intervals"):
        Predictor.from_json(json.dumps(document))
