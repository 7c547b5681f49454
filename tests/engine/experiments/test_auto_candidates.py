"""Tests of a comparison's automatic candidates, their screening, and the interpretable choice."""

import numpy as np
import pytest

from engine.data.table import Table
from engine.estimators.additive.model import AdditiveProblem
from engine.experiments import candidate_training
from engine.experiments.comparison import compare_candidates
from engine.experiments.spec import CompareSpec
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model


def run_auto_comparison(columns, **spec):
    """Run a comparison with automatic candidates on `columns`, with the target `y` and the fields `spec`."""
    return compare_candidates(Table.from_arrays(columns), CompareSpec.model_validate({"target": "y", **spec}))


def get_scores_by_label(comparison):
    """Assert that no candidate of `comparison` failed, and return the leaderboard's scores by label."""
    assert [
        leaderboard_entry.error
        for leaderboard_entry in comparison.result.leaderboard
        if leaderboard_entry.error
    ] == []
    return {
        leaderboard_entry.label: leaderboard_entry.score
        for leaderboard_entry in comparison.result.leaderboard
    }


def make_structured_columns(row_count=1_500):
    """Return `row_count` rows whose target `y` has nonlinear, integer-coded and interaction effects.

    The noise variance is 0.25.
    """
    rng = np.random.default_rng(0)
    nonlinear_feature, interacting_feature, irrelevant_feature, noise = rng.normal(size=(4, row_count))
    grade, direction = rng.integers(12, size=row_count), rng.choice(["left", "right"], row_count)
    y = (
        2 * np.cos(nonlinear_feature)
        + grade % 2
        + np.where(direction == "left", interacting_feature, -interacting_feature)
        + noise / 2
    )
    return {
        "cur`ved": nonlinear_feature,
        "slope": interacting_feature,
        "irrelevant": irrelevant_feature,
        "grade": grade,
        "side": direction,
        "y": y,
    }


def test_auto_comparison_pairwise_interaction_selects_additive_within_5_percent_of_best_score():
    """Check that the additive model is the best interpretable candidate, within 5% of the best score."""
    comparison = run_auto_comparison(make_structured_columns(), validation={"folds": 3})
    scores, result = get_scores_by_label(comparison), comparison.result
    assert scores.keys() == {"baseline", "plain", "ridge", "lasso", "tree", "additive", "boosting"}
    assert scores["additive"] == pytest.approx(0.25, rel=0.15)
    assert result.best_interpretable_label == "additive"
    assert result.interpretability_cost.relative_difference < 0.05


def test_auto_comparison_three_way_interaction_selects_reproducible_boosting_and_reuses_fits(monkeypatch):
    """Check that boosting ranks first, its spec retrains it exactly, and no additive fit is repeated."""
    rng = np.random.default_rng(0)
    a, b, c = rng.uniform(-1, 1, (3, 800))
    columns = {"a": a, "b": b, "c": c, "y": a + 3 * a * b * c + rng.normal(0, 0.1, 800)}
    fit_model, training_sets = AdditiveProblem.fit_model, []

    def record_fit(problem, fold_ids, *arguments, **options):
        """Append `fold_ids` to `training_sets`, and call the original `fit_model`."""
        training_sets.append(fold_ids)
        return fit_model(problem, fold_ids, *arguments, **options)

    monkeypatch.setattr(AdditiveProblem, "fit_model", record_fit)
    comparison = run_auto_comparison(columns, validation={"folds": 2})
    assert sorted(training_sets) == [(0,), (0, 1), (1,)]
    scores, result = get_scores_by_label(comparison), comparison.result
    cost = result.interpretability_cost
    assert result.best_label == "boosting" and cost.is_significant
    assert cost.difference == scores[result.best_interpretable_label] - scores["boosting"]
    best_model = comparison.models["boosting"]
    spec = TrainingSpec.model_validate_json(best_model.record.spec.model_dump_json())
    assert train_model(Table.from_arrays(columns), spec).predictor.to_json() == best_model.predictor.to_json()


def test_auto_comparison_id_column_is_numeric_in_additive_and_boosting_but_categorical_in_tree():
    rng = np.random.default_rng(0)
    store_id, x, noise = rng.integers(1, 6, 400), rng.normal(size=400), rng.normal(size=400)
    columns = {"store_id": store_id, "x": x, "y": 3 * (store_id % 2) + x + noise / 2}
    comparison = run_auto_comparison(columns, validation={"folds": 2})
    category_counts = {
        label: len(comparison.models[label].predictor.encoder.categories)
        for label in ("additive", "boosting", "tree")
    }
    assert category_counts == {"additive": 0, "boosting": 0, "tree": 1}


def test_auto_comparison_linear_target_and_interpretable_only_selects_linear_model():
    x = np.random.default_rng(0).normal(size=(4, 400))
    columns = {"a": x[0], "b": x[1], "c": x[2], "y": x[0] - x[1] + x[3]}
    comparison = run_auto_comparison(columns, interpretable_only=True, validation={"folds": 3})
    assert "boosting" not in get_scores_by_label(comparison)
    assert comparison.result.best_interpretable_label in ("plain", "ridge", "lasso")


def test_auto_comparison_screening_drops_only_significantly_worse_candidates(monkeypatch):
    monkeypatch.setattr(candidate_training, "MIN_ROWS_FOR_SCREENING", 0)
    x = np.random.default_rng(0).normal(size=(3, 900))
    linear_comparison, nonlinear_comparison = (
        run_auto_comparison({"a": x[0], "b": x[1], "y": y}, interpretable_only=True, validation={"folds": 3})
        for y in (x[0] + x[1] + x[2] / 10, np.sin(3 * x[0]) + np.sin(3 * x[1]) + x[2] / 10)
    )
    assert linear_comparison.result.dropped.keys() == {"tree"}
    assert nonlinear_comparison.result.dropped.keys() == {"ridge", "lasso", "tree"}
    assert nonlinear_comparison.models.keys() == {"plain", "additive"}
    assert nonlinear_comparison.result.dropped["ridge"].reference_label == "additive"


def test_auto_comparison_lognormal_target_fits_each_additive_model_once(monkeypatch):
    monkeypatch.setattr(candidate_training, "MIN_ROWS_FOR_SCREENING", 0)
    x = np.random.default_rng(0).normal(size=(3, 600))
    fit_model, log_training_sets = AdditiveProblem.fit_model, []

    def record_fit(problem, fold_ids, *arguments):
        """Append `fold_ids` to `log_training_sets` under a log target, and call the original `fit_model`."""
        if problem._context.spec.target_transform:
            log_training_sets.append(fold_ids)
        return fit_model(problem, fold_ids, *arguments)

    monkeypatch.setattr(AdditiveProblem, "fit_model", record_fit)
    columns = {"a": x[0], "b": x[1], "y": np.exp(np.sin(2 * x[0]) + np.abs(x[1]) + x[2])}
    comparison = run_auto_comparison(columns, metric="mae", validation={"folds": 3})
    assert comparison.models["boosting"].record.spec.target_transform is None
    assert comparison.models["log target, boosting"].record.spec.target_transform == "log"
    assert sorted(log_training_sets) == [(0, 1), (0, 1, 2), (0, 2), (1, 2)]


@pytest.mark.parametrize("kind", ["two classes", "three classes", "poisson"])
def test_auto_comparison_non_gaussian_family_fits_interaction(kind):
    rng = np.random.default_rng(0)
    first_category, second_category = rng.choice(["a", "b"], (2, 600))
    x, linear_score = rng.normal(size=600), (first_category == second_category) * 2.0
    noisy_score = linear_score + rng.normal(size=600)
    y = {
        "two classes": noisy_score > 1,
        "three classes": np.array([*"lmh"])[np.digitize(noisy_score, [0, 2])],
    }
    columns = {
        "side": first_category,
        "shade": second_category,
        "x": x,
        "y": y.get(kind, rng.poisson(np.exp(linear_score))),
    }
    model = {"family": "poisson"} if kind == "poisson" else {}
    metric = "auc" if kind == "two classes" else None
    comparison = run_auto_comparison(columns, model=model, metric=metric, validation={"folds": 2})
    scores = get_scores_by_label(comparison)
    losses = {label: 1 - score for label, score in scores.items()} if metric else scores
    assert max(losses["additive"], losses["boosting"]) < 0.85 * losses["plain"]
    assert 0 <= comparison.result.interpretability_cost.difference < 0.1 * losses["plain"]
    for label in ("ridge", "lasso"):
        assert len(comparison.models[label].record.search.candidates) == 20


def test_auto_comparison_datetime_feature_and_rmsle_uses_date_parts_and_log1p():
    rng = np.random.default_rng(0)
    hours = np.arange(24 * 7 * 20)
    timestamps = np.datetime64("2024-01-01T00") + hours.astype("timedelta64[h]")
    is_peak_hour = (hours % 24 > 12) != (hours // 24 % 7 > 4)
    columns = {"when": timestamps, "y": np.expm1(2 + is_peak_hour + rng.normal(size=len(hours)) / 10)}
    comparison = run_auto_comparison(
        columns, metric="rmsle", validation={"kind": "time", "column": "when", "folds": 2}, features=["when"]
    )
    for label in ("additive", "boosting"):
        assert comparison.models[label].record.spec.target_transform == "log1p"
        assert get_scores_by_label(comparison)[label] < 0.13


def test_auto_comparison_with_more_columns_than_rows_scores_lasso_below_half_of_baseline_error():
    x = np.random.default_rng(0).normal(size=(100, 60))
    scores = get_scores_by_label(
        run_auto_comparison(
            {f"x{j}": x[j] for j in range(100)} | {"y": 3 * x[0] + x[1]}, validation={"folds": 2}
        )
    )
    assert scores["lasso"] < scores["baseline"] / 2


def make_noise_columns(seed, is_classification=False):
    """Generate 200 rows whose target `y` is independent of every feature; boolean if `is_classification`."""
    rng = np.random.default_rng(seed)
    y = rng.normal(size=200)
    numeric_columns = {f"x{j}": rng.normal(size=200) for j in range(5)}
    return numeric_columns | {"kind": rng.choice([*"abcd"], 200), "y": y > 0 if is_classification else y}


def has_baseline_diagnostic(diagnostics):
    """Return whether `diagnostics` includes `no_better_than_baseline`."""
    return "no_better_than_baseline" in [diagnostic.code for diagnostic in diagnostics]


def test_auto_comparison_pure_noise_reports_no_better_than_baseline():
    assert (
        sum(
            has_baseline_diagnostic(run_auto_comparison(make_noise_columns(seed)).result.diagnostics)
            for seed in range(6)
        )
        == 6
    )


@pytest.mark.parametrize(
    ("model", "is_classification"),
    [({"penalty": "lasso"}, False), ({"kind": "tree"}, False), ({"kind": "tree"}, True)],
)
def test_penalty_search_pure_noise_reports_no_better_than_baseline(model, is_classification):
    spec = TrainingSpec.model_validate({"target": "y", "model": model})
    records = [
        train_model(Table.from_arrays(make_noise_columns(seed, is_classification)), spec).record
        for seed in range(20)
    ]
    assert sum(has_baseline_diagnostic(record.diagnostics) for record in records) >= 18


@pytest.mark.parametrize(
    "spec",
    [
        {"weights": "w", "filter": "irrelevant > -1", "validation": {"kind": "holdout"}, "refit": False},
        {"model": {"kind": "tree", "max_depth": 2}},
        {"reference": {"side": "right"}, "interactions": [["irrelevant", "side"]]},
        {"model": {"penalty": "elastic_net", "l1_ratio": 0.3, "select": "one_se"}, "offset": "irrelevant"},
        {
            "basis": [{"kind": "polynomial", "columns": ["cur`ved"]}],
            "categorical": ["grade"],
            "exclude": ["w"],
        },
        {"derive": {"z": "slope * 2"}, "exclude": ["slope"], "validation": {"group": "grade"}},
    ],
)
def test_auto_comparison_custom_shared_options_fits_interaction(spec):
    columns = make_structured_columns(600) | {"w": np.random.default_rng(1).uniform(1, 2, 600)}
    scores = get_scores_by_label(run_auto_comparison(columns, **{"validation": {"folds": 2}} | spec))
    assert scores["additive"] < 0.6 * scores["plain"]
