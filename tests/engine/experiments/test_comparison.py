"""Tests of comparisons with explicit candidates: ranking, shared validation and failures."""

import numpy as np
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_score

from engine.core.errors import EngineError
from engine.data.table import Table
from engine.experiments.comparison import compare_candidates
from engine.experiments.spec import CompareSpec


def make_poisson_columns(row_count=300):
    """Generate a Poisson target `y` that depends on the feature `a` but not on `b`."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, row_count))
    return {"a": a, "b": b, "y": rng.poisson(np.exp(1 + a / 2)) * 1.0}


def run_comparison(columns, *candidates, **spec):
    """Compare `candidates`, labelled `#0`, `#1` and so on, on `columns` with the shared fields `spec`."""
    labelled_candidates = [{"label": f"#{index}", **fields} for index, fields in enumerate(candidates)]
    return compare_candidates(
        Table.from_arrays(columns),
        CompareSpec.model_validate({"target": "y", "candidates": labelled_candidates, **spec}),
    )


def test_leaderboard_predefined_folds_matches_sklearn_scores_and_order():
    columns, fold_ids = make_poisson_columns(), np.arange(300) % 4
    predefined_folds = {"kind": "predefined", "column": "fold"}
    result = run_comparison(
        columns | {"fold": fold_ids}, {"features": ["b"]}, {"features": ["a"]}, validation=predefined_folds
    ).result
    reference_models = {
        "#1": (LinearRegression(), "a"),
        "baseline": (DummyRegressor(), "a"),
        "#0": (LinearRegression(), "b"),
    }
    expected = {
        label: -cross_val_score(
            reference_model,
            columns[name][:, None],
            columns["y"],
            cv=PredefinedSplit(fold_ids),
            scoring="neg_mean_squared_error",
        ).mean()
        for label, (reference_model, name) in reference_models.items()
    }
    assert [leaderboard_entry.label for leaderboard_entry in result.leaderboard] == sorted(
        expected, key=expected.get
    )
    assert {
        leaderboard_entry.label: leaderboard_entry.score for leaderboard_entry in result.leaderboard
    } == pytest.approx(expected)
    assert result.best_label == "#1"


def test_leaderboard_higher_is_better_metric_sorts_descending():
    result = run_comparison(
        make_poisson_columns(), {"features": ["b"]}, {"features": ["a"]}, metric="r2"
    ).result
    assert result.leaderboard[0].label == result.best_label == "#1"


def test_comparison_different_default_validations_uses_same_folds():
    models = run_comparison(make_poisson_columns(50_000), {}, {"model": {"penalty": "ridge"}}).models.values()
    assert [trained_model.record.spec.validation.kind for trained_model in models] == ["kfold", "kfold"]
    early_stopping = {"model": {"solver": {"kind": "batch_gd", "early_stopping": {"patience": 3}}}}
    default_record, early_stopping_record = (
        trained_model.record
        for trained_model in run_comparison(make_poisson_columns(), {}, early_stopping).models.values()
    )
    assert default_record.scored.actual == early_stopping_record.scored.actual
    assert len(default_record.scored.actual) == 60


def test_comparison_mixed_families_defaults_to_mse_and_rejects_deviance():
    poisson_candidate = {"model": {"family": "poisson"}}
    assert run_comparison(make_poisson_columns(), poisson_candidate, {}).result.metric == "mse"
    assert (
        run_comparison(
            make_poisson_columns(), poisson_candidate, poisson_candidate | {"features": ["a"]}
        ).result.metric
        == "deviance"
    )
    with pytest.raises(EngineError, match="families differ"):
        run_comparison(make_poisson_columns(), poisson_candidate, {}, metric="deviance")


def test_comparison_candidate_of_another_kind_inherits_family_but_not_cluster_column():
    columns = make_poisson_columns() | {"household": np.arange(300) % 50}
    model = {"family": "poisson", "covariance": {"kind": "cluster", "column": "household"}}
    candidate_models = [
        {"kind": "additive"},
        {"kind": "boosting", "rounds": 2},
        {"kind": "boosting", "rounds": 2, "family": "gaussian"},
        {"kind": "tree"},
    ]
    comparison = run_comparison(
        columns, *({"model": options} for options in candidate_models), model=model, validation={"folds": 2}
    )
    specs = [comparison.models[f"#{index}"].record.spec for index in range(4)]
    assert [spec.model.family for spec in specs[:3]] == ["poisson", "poisson", "gaussian"]
    assert all(spec.features == ["a", "b"] for spec in specs)


DIVERGING_CANDIDATE = {"model": {"solver": {"kind": "batch_gd", "learning_rate": 1e6}}}


def test_leaderboard_failed_candidates_are_listed_last_with_errors():
    comparison = run_comparison(
        make_poisson_columns(), {"model": {"family": "gamma"}}, DIVERGING_CANDIDATE, {}
    )
    assert [leaderboard_entry.label for leaderboard_entry in comparison.result.leaderboard] == [
        "#2",
        "baseline",
        "#0",
        "#1",
    ]
    assert all(
        leaderboard_entry.error.detail and leaderboard_entry.score is None
        for leaderboard_entry in comparison.result.leaderboard[2:]
    )
    assert list(comparison.models) == ["#2"]


def test_comparison_with_only_failing_candidates_raises_error():
    with pytest.raises(EngineError, match=r"Every candidate failed.*rate"):
        run_comparison(make_poisson_columns(), DIVERGING_CANDIDATE)


@pytest.mark.parametrize(
    "fields", [{"filter": "a > 0"}, {"seed": 1}, {"metric": "mae"}, {"model": {"positive_class": False}}]
)
def test_comparison_with_candidate_overriding_shared_field_raises_error(fields):
    columns = make_poisson_columns()
    with pytest.raises(EngineError, match="the same for every candidate"):
        run_comparison(columns | {"y": columns["y"] > 2}, {}, fields)


def test_interpretability_cost_matches_mean_and_std_error_of_per_row_loss_differences():
    columns = make_poisson_columns(2_000)
    boosting_candidate = {"model": {"kind": "boosting", "depth": 2, "rounds": 40, "learning_rate": 0.2}}
    comparison = run_comparison(columns, {"features": ["b"]}, boosting_candidate, validation={"folds": 2})
    linear_losses, boosting_losses = (
        np.subtract(trained_model.record.scored.predicted, trained_model.record.scored.actual) ** 2
        for trained_model in comparison.models.values()
    )
    cost = comparison.result.interpretability_cost
    assert (comparison.result.best_label, comparison.result.best_interpretable_label) == ("#1", "#0")
    assert cost.difference == pytest.approx(np.mean(linear_losses - boosting_losses), rel=0.02)
    # The estimate from 30 batches has a relative standard deviation of 13%.
    assert cost.std_error == pytest.approx(np.std(linear_losses - boosting_losses) / np.sqrt(2_000), rel=0.35)


def test_interpretable_model_selection_skips_simpler_model_with_one_extreme_error():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = x + rng.normal(size=300)
    x[0] = 1_000  # the linear model extrapolates to this row, and the additive model doesn't
    columns = {"x": x, "y": y, "fold": np.arange(300) < 100}
    validation = {"kind": "predefined", "column": "fold", "holdout": True}
    result = run_comparison(columns, {}, {"model": {"kind": "additive"}}, validation=validation).result
    assert [leaderboard_entry.label for leaderboard_entry in result.leaderboard] == ["#1", "baseline", "#0"]
    assert result.best_interpretable_label == "#1"


def test_comparison_only_boosting_candidate_has_no_interpretable_label():
    boosting_candidate = {"model": {"kind": "boosting", "rounds": 2}}
    result = run_comparison(make_poisson_columns(), boosting_candidate).result
    assert (result.best_interpretable_label, result.interpretability_cost) == (None, None)
    with pytest.raises(EngineError, match="is not interpretable"):
        run_comparison(make_poisson_columns(), boosting_candidate, interpretable_only=True)
