"""Tests of the assessment of a retrained candidate and its new rows."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LinearRegression

from engine.data.table import Table
from engine.promotion.data_checks import find_scale_shift
from engine.promotion.scores import compare_validation_scores
from engine.spec.training import TrainingSpec
from tests.support.retraining import assess_retraining, corrupt_columns, generate_customers


def test_comparison_of_filtered_sharded_rows_matches_scikit_learn():
    rng = np.random.default_rng(0)
    x, fold_ids = rng.normal(size=(1_600, 2)), rng.integers(4, size=1_600)
    y = x @ [1, 0.5] + rng.normal(size=1_600)
    y[::7] = np.nan
    columns = {"a": x[:, 0], "b": x[:, 1], "fold": fold_ids, "y": y}
    old_columns, new_columns = (
        {name: values[row_slice] for name, values in columns.items()}
        for row_slice in (slice(1_000), slice(1_000, None))
    )
    spec_fields = {
        "target": "y",
        "filter": "a > -1",
        "validation": {"kind": "predefined", "column": "fold"},
        "model": {"penalty": "none"},
    }
    specs = TrainingSpec(**spec_fields), TrainingSpec(**spec_fields, exclude=["b"])
    comparison = assess_retraining(old_columns, [new_columns], *specs, rows_per_shard=300)[0].comparison

    is_used, is_new = ~np.isnan(y) & (x[:, 0] > -1), np.arange(1_600) >= 1_000
    live_predictions = LinearRegression().fit(x[is_used & ~is_new], y[is_used & ~is_new]).predict(x)
    fold_models = [
        LinearRegression().fit(x[is_used & (fold_ids != fold_id), :1], y[is_used & (fold_ids != fold_id)])
        for fold_id in range(4)
    ]
    candidate_predictions = np.choose(fold_ids, [model.predict(x[:, :1]) for model in fold_models])
    candidate_losses, live_losses = (
        (values - y)[is_used & is_new] ** 2 for values in (candidate_predictions, live_predictions)
    )
    assert (comparison.rows, comparison.candidate, comparison.live) == pytest.approx(
        (len(candidate_losses), candidate_losses.mean(), live_losses.mean())
    )
    assert comparison.std_error == pytest.approx(
        (candidate_losses - live_losses).std() / len(candidate_losses) ** 0.5, rel=0.25
    )
    assert comparison.is_candidate_worse


def generate_task_columns(rng, row_count, task):
    """Return `row_count` rows of customer columns, with an exposure `years` and a target `y` for `task`.

    `task` is "multiclass", "poisson", "log" (a log-normal target) or "threshold" (a binary target).
    """
    columns = generate_customers(rng, row_count, is_binary=False) | {"years": rng.uniform(0.5, 2, row_count)}
    targets = {
        "multiclass": np.array(["low", "middle", "high"])[np.digitize(columns["y"], [-2, 0])],
        "poisson": rng.poisson(columns["years"] * np.exp(columns["balance"])),
        "log": np.exp(columns["y"] / 2),
        "threshold": 1 * (columns["y"] > 0),
    }
    return columns | {"y": targets[task]}


@pytest.mark.parametrize(
    ("task", "spec_fields"),
    [
        ("multiclass", {"metric": "accuracy"}),
        ("poisson", {"model": {"family": "poisson"}, "exposure": "years"}),
        ("log", {"target_transform": "log", "validation": {"kind": "holdout", "fraction": 0.4}}),
        ("threshold", {"metric": "f1", "model": {"threshold": {"metric": "f1"}}}),
    ],
)
@pytest.mark.parametrize("corruption", [None, "shuffled"])
def test_assessment_of_each_task_rejects_only_corrupted_appended_segment(task, spec_fields, corruption):
    rng = np.random.default_rng(0)
    old_columns, *segments = (generate_task_columns(rng, row_count, task) for row_count in (2_000, 500, 500))
    segments[1] = corrupt_columns(rng, segments[1], corruption)
    assessment, candidate_model, live_model = assess_retraining(
        old_columns, segments, TrainingSpec(target="y", **spec_fields)
    )
    assert [failure.segment_indices for failure in assessment.data_failures] == [[2]] * bool(corruption)
    assert assessment.correlation > 0.9
    if not corruption:
        validation_comparison = compare_validation_scores(
            candidate_model.record,
            candidate_model.predictor.target_encoding,
            live_model.record,
            live_model.predictor.target_encoding,
        )
        assert assessment.comparison.candidate == pytest.approx(assessment.comparison.live, rel=0.05)
        assert not (assessment.comparison.is_candidate_worse or validation_comparison.is_candidate_worse)


def test_assessment_small_segments_with_inverted_labels_are_rejected_together():
    rng = np.random.default_rng(0)
    segments = [corrupt_columns(rng, generate_customers(rng, 10), "inverted") for _ in range(15)]
    assessment, *_ = assess_retraining(generate_customers(rng, 1_000), segments, TrainingSpec(target="y"))
    assert [failure.segment_indices for failure in assessment.data_failures] == [list(range(1, 16))]


def test_comparison_under_time_validation_with_same_spec_returns_equal_scores():
    columns = generate_customers(np.random.default_rng(0), 6_300, is_binary=False)
    columns["day"] = np.arange(6_300)
    columns["y"] += 3 * (columns["day"] > 5_250)  # a level shift within the last validation window
    old_columns, new_columns = (
        {name: values[row_slice] for name, values in columns.items()}
        for row_slice in (slice(6_000), slice(6_000, None))
    )
    spec = TrainingSpec(target="y", exclude=["day"], validation={"kind": "time", "column": "day"})
    comparison = assess_retraining(old_columns, [new_columns], spec)[0].comparison
    assert comparison.candidate == pytest.approx(comparison.live)


def test_comparison_under_grouped_validation_with_same_spec_returns_equal_scores():
    rng = np.random.default_rng(0)
    site_effects = rng.normal(0, 2, 30)

    def generate_visits(row_count):
        """Return `row_count` rows from 30 recurring sites, whose effects on `y` differ."""
        site_indices, x = rng.integers(30, size=row_count), rng.normal(size=row_count)
        y = 3 * x + site_effects[site_indices] + rng.normal(size=row_count)
        return {"x": x, "site": site_indices.astype(str), "region": site_indices.astype(str), "y": y}

    spec = TrainingSpec(
        target="y", validation={"kind": "kfold", "group": "site"}, model={"penalty": "ridge", "lambda": 0.001}
    )
    comparison = assess_retraining(generate_visits(2_000), [generate_visits(300)], spec)[0].comparison
    assert comparison.candidate == pytest.approx(comparison.live, rel=0.01)


@pytest.mark.parametrize("validation_kind", ["kfold", "none"])
@pytest.mark.parametrize("factor", [0.001, 1, 100])
def test_assessment_of_low_signal_regression_rejects_only_rescaled_target(factor, validation_kind):
    rng = np.random.default_rng(0)
    old_columns, new_columns = (
        {"x": x, "y": rng.lognormal(7 + 0.4 * x, 0.8)} for x in np.split(rng.normal(size=2_400), [2_000])
    )
    new_columns["y"] *= factor
    spec = TrainingSpec(target="y", validation={"kind": validation_kind}, model={"penalty": "none"})
    failures = assess_retraining(old_columns, [new_columns], spec)[0].data_failures
    assert ["the scale of 'y'" in failure.description for failure in failures] == [True] * (factor != 1)


def test_assessment_rejects_only_appended_segment_with_unknown_class():
    rng = np.random.default_rng(0)
    old_columns, *segments = (generate_customers(rng, row_count) for row_count in (500, 10, 100))
    segments[0]["y"][:5] = "n/a"
    (failure,) = assess_retraining(old_columns, segments, TrainingSpec(target="y"))[0].data_failures
    assert failure.segment_indices == [1] and "'n/a'" in failure.description


@pytest.mark.parametrize(("features", "is_worse"), [(["signal", "noise"], False), (["noise"], True)])
def test_comparison_with_rare_class_falls_back_to_validation_scores(features, is_worse):
    rng = np.random.default_rng(0)
    old_columns, new_columns = (
        {"signal": signal, "noise": rng.normal(size=len(signal)), "y": rng.binomial(1, expit(2 * signal - 9))}
        for signal in np.split(rng.normal(size=61_000), [60_000])
    )
    new_columns["y"][:2] = 1
    spec = TrainingSpec(target="y", metric="auc", validation={"kind": "kfold"}, model={"penalty": "none"})
    assessment, candidate_model, live_model = assess_retraining(
        old_columns, [new_columns], spec, spec.model_copy(update={"features": features})
    )
    assert assessment.comparison is None
    comparison = compare_validation_scores(
        candidate_model.record,
        candidate_model.predictor.target_encoding,
        live_model.record,
        live_model.predictor.target_encoding,
    )
    assert comparison.is_candidate_worse == is_worse


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(("factor", "is_scale_shift"), [(1, False), (0.01, True), (12, True)])
def test_scale_check_accepts_seasonality_and_trends_but_detects_unit_changes(
    factor, is_scale_shift, is_shuffled
):
    rng, days = np.random.default_rng(0), np.arange(3_850) // 10
    columns = {
        "temperature": 12 - 11 * np.cos(days / 58) + rng.normal(0, 2, len(days)),
        "month": days % 365 // 31 + 1,
        "day": days,
        "day_of_year": days % 365 + 1,
        "rain": rng.exponential(size=len(days)) * (rng.random(len(days)) < 0.3),
        "price": rng.lognormal(3, 0.5, len(days)) * np.where(days >= 365, factor, 1),
    }
    table = Table.from_arrays(columns)
    reference_indices = rng.permutation(3_650) if is_shuffled else np.arange(3_650)
    description = find_scale_shift(table.take_rows(days >= 365), table.take_rows(reference_indices))
    assert "'price'" in description if is_scale_shift else description is None
