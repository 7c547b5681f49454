"""Tests of the defaults for dates that span few cycles, and for integer-coded categories."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from engine.core.progress import ignore_progress
from engine.data.shards import DataSource, get_shard
from engine.data.table import Table
from engine.experiments.comparison import compare_candidates
from engine.experiments.spec import CompareSpec
from engine.preprocessing.context import prepare_training
from engine.solvers.evidence import LinearSystem, maximise_evidence
from engine.spec.training import TrainingSpec
from engine.training.pipeline import fit_estimator, train_model
from tests.support.linear import read_columns
from tests.support.shards import make_remote_shards


def train_on_columns(columns, **spec):
    """Train on `columns` with the target `y` and the fields `spec`, and return the trained model."""
    return train_model(Table.from_arrays(columns), TrainingSpec.model_validate({"target": "y"} | spec))


def predict_values(model, **columns):
    """Return the predictions of `model` for `columns`."""
    return model.predictor.predict(Table.from_arrays(columns)).values


def list_code_columns(model):
    """Return the integer columns that `model` treats as categories, from its `code_column` diagnostic."""
    return [
        name
        for diagnostic in model.record.diagnostics
        if diagnostic.code == "code_column"
        for name in diagnostic.columns
    ]


def generate_series(pattern, day_count):
    """Return `day_count` days of a noisy daily series as columns, then the next 60 dates and their means.

    `pattern` is "flat", "month_end_peak", "growing" or "seasonal".
    """
    dates = np.datetime64("2021-03-01") + np.arange(day_count + 60)
    means = (
        200
        + {
            "flat": np.zeros(len(dates)),
            "month_end_peak": (dates - dates.astype("M8[M]")).astype(float) - 15,
            "growing": 0.8 * np.arange(len(dates)),
            "seasonal": 50 * np.sin(dates.astype(float) * 2 * np.pi / 365.25),
        }[pattern]
    )
    target = means + np.random.default_rng(day_count).normal(0, 10, len(dates))
    return {"date": dates[:day_count], "y": target[:day_count]}, dates[day_count:], means[day_count:]


def generate_stores(row_count=1500, effect_sd=1.0):
    """Return `row_count` rows of 40 integer-coded stores as columns, and each store's true effect.

    The effects have the standard deviation `effect_sd`. The target is also linear in `x` and quadratic in
    `age`.
    """
    rng = np.random.default_rng(1)
    stores, x, ages = (
        rng.integers(40, size=row_count),
        rng.normal(size=row_count),
        rng.integers(18, 70, row_count),
    )
    effects = rng.normal(0, effect_sd, 40)
    target = effects[stores] + 8 * x + ((ages - 44) / 20) ** 2 + rng.normal(size=row_count)
    return {"store": 100 + stores, "x": x, "age": ages, "y": target}, effects


@pytest.mark.parametrize(
    ("shape", "day_count"),
    [
        *((shape, days) for shape in ("flat", "growing") for days in (61, 150, 300, 500, 1826)),
        *(("month_end_peak", days) for days in (150, 300, 365)),
        *(("seasonal", days) for days in (365, 500, 1826)),
    ],
)
def test_forecast_of_daily_series_is_within_ten_percent_of_true_mean(shape, day_count):
    columns, dates, means = generate_series(shape, day_count)
    assert predict_values(train_on_columns(columns), date=dates).mean() == pytest.approx(
        means.mean(), rel=0.1
    )


@pytest.mark.parametrize("day_count", [61, 150, 300])
def test_forecast_from_partial_season_fits_training_rows_and_unseen_months_have_zero_effect(day_count):
    columns, dates, _ = generate_series("seasonal", day_count)
    model = train_on_columns(columns, validation={"kind": "none"})
    assert np.std(predict_values(model, date=columns["date"]) - columns["y"]) < 13
    # Dates a multiple of 7 days apart, in unseen months, differ only by the trend.
    trend_coefficient = next(
        coefficient.value for coefficient in model.record.theta if coefficient.term == "trend(date)"
    )
    assert_allclose(
        np.diff(predict_values(model, date=dates[10::7])), trend_coefficient * 7 / 365.2425, atol=1e-6
    )


@pytest.mark.parametrize(
    "spec",
    [
        {"model": {"family": "gamma"}},
        {"model": {"penalty": "ridge"}},
        {"model": {"kind": "tree"}},
        {"validation": {"kind": "time", "column": "date"}},
    ],
)
def test_forecast_of_month_end_peak_with_non_default_options_has_no_trend(spec):
    columns, dates, _ = generate_series("month_end_peak", 300)
    assert predict_values(train_on_columns(columns, **spec), date=dates).mean() == pytest.approx(200, rel=0.1)


def test_comparison_candidates_on_month_end_peak_series_all_forecast_no_trend():
    columns, dates, _ = generate_series("month_end_peak", 300)
    for model in compare_candidates(Table.from_arrays(columns), CompareSpec(target="y")).models.values():
        assert predict_values(model, date=dates).mean() == pytest.approx(200, rel=0.1)


def test_time_validation_of_long_series_regularises_date_terms_only_in_short_training_sets():
    """Date terms are regularised in the early, short training sets, but not in the fit to all rows."""
    model = train_on_columns(
        generate_series("month_end_peak", 1100)[0], validation={"kind": "time", "column": "date"}
    )
    assert max(model.record.fold_scores) < 2 * (10**2 + 9**2)
    assert all(coefficient.std_error for coefficient in model.record.theta)


@pytest.mark.parametrize("spec", [{"shrink_dates": False}, {"model": {"penalty": "none"}}])
def test_train_without_date_shrinkage_is_ordinary_least_squares(spec):
    columns, _, _ = generate_series("month_end_peak", 300)
    days, months = columns["date"].astype(int), columns["date"].astype("M8[M]").astype(int)
    design = np.column_stack([days, np.eye(7)[days % 7], np.eye(12)[months % 12]])
    expected = design @ np.linalg.lstsq(design, columns["y"])[0]
    assert_allclose(
        predict_values(train_on_columns(columns, **spec), date=columns["date"]), expected, rtol=1e-7
    )


def test_maximise_evidence_with_single_category_matches_statsmodels_mixed_model():
    rng = np.random.default_rng(0)
    levels = rng.integers(15, size=120)
    y, x = rng.normal(size=15)[levels] + rng.normal(size=120), np.eye(15)[levels]
    reference = sm.MixedLM(y, np.ones(120), levels).fit(reml=True)
    x, y = x - x.mean(axis=0), y - y.mean()
    fit = maximise_evidence(LinearSystem(x.T @ x, x.T @ y, y @ y, 119), [15])
    assert fit.dispersion == pytest.approx(reference.scale, rel=0.01)
    assert fit.dispersion / fit.precisions[0] == pytest.approx(reference.cov_re[0, 0], rel=0.01)


def test_integer_ids_become_regularised_levels_and_quantities_remain_numeric():
    columns, effects = generate_stores()
    columns["area"] = np.random.default_rng(2).choice(5000, 40, replace=False)[columns["store"] - 100]
    model = train_on_columns(columns)
    theta = {coefficient.term: coefficient for coefficient in model.record.theta}
    assert list_code_columns(model) == ["store"]
    assert "store" not in theta
    assert np.corrcoef([theta[f"store={100 + index}"].value for index in range(40)], effects)[0, 1] > 0.9
    assert theta["store=100"].std_error is None
    assert theta["x"].std_error == pytest.approx(1.1 / np.sqrt(1500), rel=0.15)
    assert train_on_columns(columns, **model.record.spec.model_dump()).record.theta == model.record.theta


@pytest.mark.parametrize("model", [{"family": "binomial"}, {"family": "multinomial"}, {"kind": "tree"}])
def test_integer_codes_in_classification_are_detected(model):
    columns, _ = generate_stores()
    edges = [0, 1] if model.get("family") == "multinomial" else [0.5]
    columns["y"] = np.array(["a", "b", "c"])[np.digitize(columns["y"] - 8 * columns["x"], edges)]
    trained_model = train_on_columns(columns, model=model)
    assert list_code_columns(trained_model) == ["store"]
    assert (
        trained_model.record.metrics.validation["log_loss"]
        < 0.9 * trained_model.record.metrics.baseline["log_loss"]
    )


@pytest.mark.parametrize(
    ("effect_sd", "spec"),
    [
        (0, {}),
        (1, {"detect_codes": False}),
        (1, {"input_types": {"store": "number"}}),
        (1, {"basis": [{"kind": "polynomial", "columns": ["store"]}]}),
        (1, {"derive": {"is_new": "store > 130"}}),
    ],
)
def test_integer_codes_without_effect_or_with_numeric_use_remain_numeric(effect_sd, spec):
    assert "store" in [
        coefficient.term
        for coefficient in train_on_columns(generate_stores(effect_sd=effect_sd)[0], **spec).record.theta
    ]


@pytest.mark.parametrize(
    ("name", "is_code"),
    [("mnth", False), ("OrderDay", False), ("weekofyear", False), ("holiday_park", True), ("week_id", True)],
)
def test_code_detection_skips_only_columns_named_after_time_units(name, is_code):
    columns, _ = generate_stores(600)
    columns[name] = columns.pop("store") - 99
    assert list_code_columns(train_on_columns(columns, validation={"kind": "none"})) == [name] * is_code


def test_code_detection_with_modified_held_out_targets_preserves_fold_predictions():
    columns, _ = generate_stores(effect_sd=0)
    columns["fold"] = np.arange(1500) % 2
    spec = TrainingSpec.model_validate(
        {"target": "y", "validation": {"kind": "predefined", "column": "fold"}}
    )
    predictions, code_counts = [], []
    for scale in (0, 3):
        effects = np.random.default_rng(3).normal(size=40)[columns["store"] - 100] * scale
        table = Table.from_arrays(columns | {"y": columns["y"] + effects * (columns["fold"] == 0)})
        fit = fit_estimator(prepare_training(DataSource.from_table(table), spec, ignore_progress))
        predictions.append(next(fit.blocks.map_shards(fit.fold_models[0].predict_expected_values)))
        code_counts.append(len(fit.encoder.categories))
    assert code_counts == [0, 1]
    assert_allclose(*predictions, rtol=1e-9)


def test_training_with_integer_codes_and_short_date_range_on_remote_shards_matches_in_memory():
    columns, _ = generate_stores()
    columns["date"] = np.datetime64("2022-01-01") + np.arange(1500) // 5
    source = DataSource.from_table(Table.from_arrays(columns), rows_per_shard=400)
    remote_source = DataSource(source.schema, make_remote_shards(list(source.shards.map_shards(get_shard))))
    actual, expected = train_model(remote_source, TrainingSpec(target="y")), train_on_columns(columns)
    assert_allclose(predict_values(actual, **columns), predict_values(expected, **columns), atol=1e-5)


def test_training_on_insteval_detects_student_and_lecturer_codes(public_data):
    columns = {
        name: values[:8000] for name, values in read_columns(public_data / "extra/insteval.csv").items()
    }
    model = train_on_columns(columns)
    assert {"s", "d"} <= set(list_code_columns(model))
    assert model.record.metrics.validation["r2"] > 0.1
