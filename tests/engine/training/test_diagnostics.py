"""Tests of the conditions under which training reports each diagnostic."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit
from sklearn.metrics import log_loss

from engine.data.table import Table
from engine.spec.results import Metrics
from engine.spec.training import TrainingSpec
from engine.training.diagnostics import check_baseline_margin
from engine.training.pipeline import train_model


def train_and_get_record(columns, **spec):
    """Train on `columns`, with the target `y` and the fields `spec`, and return the training record."""
    return train_model(Table.from_arrays(columns), TrainingSpec.model_validate({"target": "y"} | spec)).record


def train_and_get_diagnostics(columns, **spec):
    """Train on `columns`, with the target `y` and the fields `spec`, and return the diagnostics by code."""
    return {diagnostic.code: diagnostic for diagnostic in train_and_get_record(columns, **spec).diagnostics}


def make_features(row_count, feature_count, seed=0):
    """Return standard normal features `x0`, `x1` and so on by name, and the generator that drew them."""
    rng = np.random.default_rng(seed)
    return {f"x{index}": rng.normal(size=row_count) for index in range(feature_count)}, rng


def test_well_specified_model_reports_no_diagnostics():
    columns, rng = make_features(500, 5)
    assert train_and_get_diagnostics(columns | {"y": columns["x0"] + rng.normal(size=500)}) == {}


def test_target_leak_diagnostic_for_exact_linear_target_lists_leaking_features():
    columns, _ = make_features(500, 6)
    leak_diagnostic = train_and_get_diagnostics(
        columns | {"y": 3 * columns["x4"] + columns["x1"]}, model={"penalty": "lasso"}
    )["target_leak"]
    assert (leak_diagnostic.columns, leak_diagnostic.severity) == (["x4", "x1"], "severe")


def test_target_leak_is_reported_for_exact_fit_but_not_for_dominant_exposure_or_unvalidated_tree():
    columns, rng = make_features(300, 2)
    columns["size"] = rng.uniform(1e4, 1e6, 300)
    columns["y"] = rng.poisson(columns["size"] * np.exp(columns["x0"] / 500))
    spec = {"exposure": "size", "model": {"family": "poisson"}}
    record = train_and_get_record(columns, metric_baseline="mean", **spec)
    assert record.metrics.validation["r2"] > 0.999
    assert record.diagnostics == train_and_get_record(columns, **spec).diagnostics == []
    unpruned_tree_diagnostics = train_and_get_diagnostics(
        columns | {"y": rng.normal(size=300)}, model={"kind": "tree"}, validation={"kind": "none"}
    )
    assert "target_leak" not in unpruned_tree_diagnostics
    assert "target_leak" in train_and_get_diagnostics(
        columns | {"y": columns["size"] + columns["x0"]}, offset="size"
    )


def test_overfit_diagnostic_is_absent_when_folds_have_low_target_variance():
    time_index, rng = np.arange(300.0), np.random.default_rng(0)
    columns = {"time": time_index, "y": time_index / 10 + rng.normal(size=300) * 2}
    record = train_and_get_record(columns, validation={"kind": "time", "column": "time"})
    assert record.metrics.validation["r2"] < 0.5 < 0.9 < record.metrics.train["r2"]
    assert record.diagnostics == []


def test_binomial_baseline_with_offset_matches_statsmodels():
    columns, rng = make_features(400, 2)
    columns |= {"known": 3 * columns["x0"], "fold": np.arange(400) % 2}
    columns["y"] = (columns["known"] + 1 > rng.logistic(size=400)) * 1.0
    validation = {"kind": "predefined", "column": "fold", "holdout": 0}
    record = train_and_get_record(columns, features=["x1"], offset="known", validation=validation)
    y, offset = columns["y"], columns["known"]
    intercept = sm.GLM(y[1::2], np.ones(200), sm.families.Binomial(), offset=offset[1::2]).fit().params[0]
    assert record.metrics.baseline["log_loss"] == pytest.approx(
        log_loss(y[::2], expit(intercept + offset[::2]))
    )
    assert "no_better_than_baseline" in {diagnostic.code for diagnostic in record.diagnostics}


@pytest.mark.parametrize("kind", ["kfold", "holdout"])
def test_baseline_margin_with_duplicated_rows_within_groups_is_not_inflated(kind):
    columns, rng = make_features(40, 1)
    columns |= {"group": np.arange(40), "y": columns["x0"] / 2 + rng.normal(size=40)}
    spec = {"validation": {"kind": kind, "group": "group"}}
    original_margin = train_and_get_record(columns, **spec).metrics.baseline_margin
    duplicated_record = train_and_get_record(
        {name: np.repeat(values, 100) for name, values in columns.items()}, **spec
    )
    # Treating the 100 copies as independent rows would give a ratio of 10.
    assert 0 < duplicated_record.metrics.baseline_margin / original_margin < 3


def test_early_stopped_fit_is_unconverged_without_diagnostics_or_standard_errors():
    columns, rng = make_features(300, 2)
    solver = {"kind": "batch_gd", "learning_rate": 0.1, "early_stopping": {"threshold": 4}}
    record = train_and_get_record(
        columns | {"y": 3 * columns["x0"] + rng.normal(size=300)}, model={"solver": solver}
    )
    assert (record.converged, record.diagnostics) == (False, [])
    assert {coefficient.std_error for coefficient in record.theta} == {None}


@pytest.mark.slow
def test_gradient_descent_on_separated_classes_does_not_converge():
    columns, _ = make_features(200, 2)
    assert not train_and_get_record(
        columns | {"y": columns["x1"] > 0}, model={"solver": {"kind": "batch_gd"}}
    ).converged


def test_category_with_only_rare_levels_reports_only_levels_pooled_diagnostic():
    columns, rng = make_features(90, 1)
    columns |= {"shop": np.arange(90) % 30, "y": columns["x0"] + rng.normal(size=90) / 2}
    assert list(train_and_get_diagnostics(columns, categorical=["shop"])) == ["levels_pooled"]


def test_auto_penalty_with_few_rows_per_term_searches_ridge():
    columns, rng = make_features(45, 30)
    columns["y"] = 3 * columns["x0"] + rng.normal(size=45)
    record = train_and_get_record(columns)
    assert (record.spec.model.penalty, record.lambda_) == ("ridge", record.search.best.lambda_)
    assert "auto_penalty" in {diagnostic.code for diagnostic in record.diagnostics}
    assert "overfit" in train_and_get_diagnostics(columns, model={"penalty": "none"})


def test_separation_is_warning_with_auto_penalty_and_severe_without():
    columns, _ = make_features(200, 2)
    columns["y"] = columns["x1"] > 0
    default_diagnostics, unpenalized_diagnostics = (
        train_and_get_diagnostics(columns),
        train_and_get_diagnostics(columns, model={"penalty": "none"}),
    )
    assert "auto_penalty" in default_diagnostics
    assert (default_diagnostics["separation"].severity, unpenalized_diagnostics["separation"].severity) == (
        "warning",
        "severe",
    )
    assert "x1" in unpenalized_diagnostics["separation"].columns


def test_baseline_message_with_margin_near_threshold_displays_three_decimals():
    message = check_baseline_margin(Metrics(train={}, baseline_margin=1.996)).message
    assert "is 1.996 standard errors, below the 2.000" in message


def test_overdispersed_hint_for_penalized_fit_omits_dispersion_option():
    columns, rng = make_features(400, 1)
    columns["y"] = rng.poisson(np.exp(2 + columns["x0"] + rng.normal(size=400)))
    for options, is_suggested in (({}, True), ({"penalty": "ridge", "lambda": 0.01}, False)):
        diagnostic = train_and_get_diagnostics(columns, model={"family": "poisson"} | options)[
            "overdispersed"
        ]
        assert ("`dispersion: pearson`" in diagnostic.message) == is_suggested


def test_collinear_diagnostic_lists_last_linearly_dependent_column():
    columns, rng = make_features(200, 2)
    columns |= {"both": columns["x0"] + columns["x1"], "y": columns["x0"] + rng.normal(size=200)}
    assert train_and_get_diagnostics(columns)["collinear"].columns == ["both"]


def test_lambda_at_edge_diagnostic_suggests_smaller_lambda_when_smallest_is_best():
    columns, rng = make_features(200, 2)
    columns["y"] = columns["x0"] + rng.normal(size=200)
    assert (
        "smaller"
        in train_and_get_diagnostics(columns, model={"penalty": "ridge", "lambda": [5, 50]})[
            "lambda_at_edge"
        ].message
    )


def test_overdispersed_is_reported_for_gamma_mixture_but_not_poisson_counts():
    columns, rng = make_features(500, 1)
    mean = np.exp(2 + columns["x0"] / 2)
    for model in ({"family": "poisson"}, {"family": "poisson", "penalty": "ridge", "lambda": 0.01}):
        assert "overdispersed" in train_and_get_diagnostics(
            columns | {"y": rng.poisson(mean * rng.gamma(2, 0.5, 500))}, model=model
        )
        assert "overdispersed" not in train_and_get_diagnostics(
            columns | {"y": rng.poisson(mean)}, model=model
        )


def test_time_ignored_diagnostic_names_datetime_column_unless_validation_is_time_ordered():
    columns, rng = make_features(100, 1)
    columns |= {
        "day": np.datetime64("2024-01-01") + np.arange(100),
        "y": columns["x0"] + rng.normal(size=100),
    }
    assert train_and_get_diagnostics(columns)["time_ignored"].columns == ["day"]
    assert "time_ignored" not in train_and_get_diagnostics(
        columns, validation={"kind": "time", "column": "day"}
    )


def test_rare_class_diagnostic_names_class_with_fewer_rows_than_folds():
    columns, rng = make_features(200, 1)
    columns["y"] = np.where(
        np.arange(200) < 3, "odd", np.where(columns["x0"] > rng.normal(size=200), "a", "b")
    )
    assert "'odd'" in train_and_get_diagnostics(columns)["rare_class"].message


@pytest.mark.parametrize("model", [{"penalty": "lasso"}, {"penalty": "ridge"}, {"kind": "tree"}])
def test_no_better_than_baseline_is_reported_for_penalty_search_on_pure_noise(model):
    reported_count = 0
    for seed in range(20):
        columns, rng = make_features(200, 10, seed)
        reported_count += "no_better_than_baseline" in train_and_get_diagnostics(
            columns | {"y": rng.normal(size=200)}, model=model
        )
    assert reported_count >= 18
