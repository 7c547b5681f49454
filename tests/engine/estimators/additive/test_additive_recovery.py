"""Additive models on simulated data whose true shapes are known."""

import numpy as np
import pytest

from engine.data.table import Table
from engine.estimators.additive import hessian_sample
from tests.support.feature_tables import fit_table

ADDITIVE = {"kind": "additive"}
SHAPES = {
    "sine": lambda x: np.sin(2 * np.pi * x),
    "linear": lambda x: 1.5 * x,
    "quadratic": lambda x: 4 * (x - 0.4) ** 2,
    "hinge": lambda x: 2 * np.maximum(x - 0.5, 0),
}
TARGET_SAMPLERS = {
    "gaussian": lambda rng, score: score + rng.normal(size=len(score)),
    "binomial": lambda rng, score: score - 1.3 + rng.logistic(size=len(score)) > 0,
    "poisson": lambda rng, score: rng.poisson(np.exp(score - 1)),
}


def build_term_views_by_name(trained_model):
    """Return the term views of `trained_model` by name."""
    return {term.name: term for term in trained_model.predictor.bound_estimator.build_term_views().terms}


def predict_values(trained_model, columns):
    """Return the predictions of `trained_model` for the arrays `columns`."""
    return trained_model.predictor.predict(Table.from_arrays(columns)).values


def compute_rmse(predictions, expected):
    """Return the root mean squared difference between `predictions` and `expected`."""
    return np.sqrt(np.mean((predictions - expected) ** 2))


@pytest.mark.parametrize(("family", "max_rmse"), [("gaussian", 0.07), ("binomial", 0.14), ("poisson", 0.06)])
def test_main_effects_on_simulated_data_match_true_functions_with_95_percent_coverage(family, max_rmse):
    errors, std_errors = [], []
    for seed in range(25):
        rng = np.random.default_rng(seed)
        columns = {name: rng.random(2_000) for name in SHAPES}
        score = sum(shape(columns[name]) for name, shape in SHAPES.items())
        target = TARGET_SAMPLERS[family](rng, score)
        terms = build_term_views_by_name(
            fit_table(columns | {"y": target}, model=ADDITIVE | {"family": family})
        )
        for name, shape in SHAPES.items():
            true_values = shape(np.array(terms[name].axes[0].knots)) - shape(columns[name]).mean()
            errors.append(terms[name].values[:-1] - true_values)
            std_errors.append(terms[name].std_errors[:-1])
    errors, std_errors = np.concatenate(errors), np.concatenate(std_errors)
    assert compute_rmse(errors, 0) < max_rmse
    assert 0.92 < np.mean(np.abs(errors) < 1.96 * std_errors) < 0.98


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_training_on_pure_noise_matches_baseline_and_reports_diagnostic(class_count):
    rng = np.random.default_rng(class_count)
    columns = {f"x{index}": rng.normal(size=1_500) for index in range(10)}
    columns["group"] = rng.choice(list("abcdefgh"), 1_500)
    columns["y"] = rng.choice(list("pqr")[:class_count], 1_500) if class_count else rng.normal(size=1_500)
    record = fit_table(columns, model=ADDITIVE, validation={"kind": "kfold"}).record
    metric = record.spec.metric
    assert record.metrics.validation[metric] == pytest.approx(record.metrics.baseline[metric], rel=0.015)
    assert "no_better_than_baseline" in {diagnostic.code for diagnostic in record.diagnostics}


def generate_interaction_data(seed, row_count=3_000):
    """Return a dict of features and a noisy target `y`, and the target's true mean, for `row_count` rows.

    The mean has the interactions `a` × `b` and `c` × `group`, whose variables have no main effect.
    """
    rng = np.random.default_rng(seed)
    columns = {name: rng.uniform(-1, 1, row_count) for name in "abcde"}
    columns["group"] = rng.choice(["p", "q", "r"], row_count)
    group_signs = (columns["group"] == "p") * 1.0 - (columns["group"] == "q")
    mean = 3 * columns["a"] * columns["b"] + group_signs * np.sin(3 * columns["c"]) + columns["d"] ** 2
    return columns | {"y": mean + rng.normal(0, 0.5, row_count)}, mean


def test_automatic_interaction_search_finds_true_pairs_and_recovers_mean():
    (columns, _), (test_columns, mean) = generate_interaction_data(0), generate_interaction_data(1)
    trained_model = fit_table(columns, model=ADDITIVE)
    assert {"a × b", "c × group"} <= build_term_views_by_name(trained_model).keys()
    assert compute_rmse(predict_values(trained_model, test_columns), mean) < 0.1  # the noise has an SD of 0.5


@pytest.mark.parametrize(
    ("pairs", "expected"), [(0, []), (1, ["a × b"]), ([["E", "d"], ["d", "e"]], ["d × e"]), ([], [])]
)
def test_pairs_option_as_count_or_list_determines_interaction_terms(pairs, expected):
    terms = build_term_views_by_name(
        fit_table(generate_interaction_data(0)[0], model=ADDITIVE | {"pairs": pairs})
    )
    assert [name for name, term in terms.items() if len(term.axes) == 2] == expected


def test_training_with_missing_feature_values_recovers_their_effect():
    rng = np.random.default_rng(0)
    x, is_missing = rng.normal(size=2_000), rng.random(2_000) < 0.2
    columns = {
        "x": np.where(is_missing, np.nan, x),
        "y": np.where(is_missing, 5, x) + rng.normal(0, 0.3, 2_000),
    }
    predictions = predict_values(fit_table(columns, model=ADDITIVE), {"x": np.array([np.nan, 0, 1])})
    assert predictions == pytest.approx([5, 0, 1], abs=0.06)


def test_categories_with_many_levels_match_best_linear_unbiased_predictor():
    rng = np.random.default_rng(0)
    first_codes, second_codes, x = (
        rng.integers(0, 400, 6_000),
        rng.integers(0, 200, 6_000),
        rng.normal(size=6_000),
    )
    mean = rng.normal(0, 0.5, 400)[first_codes] + rng.normal(0, 1, 200)[second_codes] + x
    y = mean + rng.normal(size=6_000)
    design = np.column_stack([np.eye(400)[first_codes], np.eye(200)[second_codes], x, np.ones(6_000)])
    precisions = np.diag([4.0] * 400 + [1.0] * 200 + [0.0] * 2)
    blup_predictions = design @ np.linalg.solve(design.T @ design + precisions, design.T @ y)
    columns = {
        "first": np.char.mod("f%d", first_codes),
        "second": np.char.mod("s%d", second_codes),
        "x": x,
        "y": y,
    }
    trained_model = fit_table(columns, model=ADDITIVE)
    assert trained_model.record.converged
    assert compute_rmse(predict_values(trained_model, columns), mean) < 1.03 * compute_rmse(
        blup_predictions, mean
    )


@pytest.mark.parametrize(("level_count", "rows_per_level"), [(400, 3), (100, 3)])
def test_category_with_large_effects_and_few_rows_per_level_matches_posterior_mean(
    level_count, rows_per_level
):
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 2, level_count)
    y = effects[:, None] + rng.normal(size=(level_count, rows_per_level))
    posterior_means = y.sum(axis=1) / (rows_per_level + 1 / 2**2)
    levels = np.char.mod("s%d", np.arange(level_count))
    columns = {"shop": levels.repeat(rows_per_level), "y": y.ravel()}
    trained_model = fit_table(columns, model=ADDITIVE, min_level_rows=1)
    actual_rmse = compute_rmse(predict_values(trained_model, {"shop": levels}), effects)
    assert actual_rmse < 1.05 * compute_rmse(posterior_means, effects)


def test_date_trend_beyond_training_range_extrapolates_then_saturates():
    rng, days = np.random.default_rng(0), np.arange(365 * 12)
    dates = np.datetime64("2020-01-01T00:00:00") + days * 86_400
    mean = 0.02 * days + 3 * (days % 7 == 3) + 2 * np.sin(2 * np.pi * days / 365.25)
    columns = {"when": dates[: 3 * 365], "y": mean[: 3 * 365] + rng.normal(size=3 * 365)}
    predictions = predict_values(fit_table(columns, model=ADDITIVE), {"when": dates})
    assert compute_rmse(predictions[3 * 365 : 4 * 365], mean[3 * 365 : 4 * 365]) < 0.8
    assert predictions[-365:].mean() == pytest.approx(mean[6 * 365], rel=0.1)


def test_training_on_exactly_linear_target_reproduces_it():
    rng = np.random.default_rng(0)
    columns = {"a": rng.normal(size=300), "b": rng.exponential(size=300)}
    trained_model = fit_table(columns | {"y": 3 * columns["a"] - columns["b"]}, model=ADDITIVE)
    assert trained_model.record.converged
    assert predict_values(trained_model, columns) == pytest.approx(3 * columns["a"] - columns["b"], abs=1e-3)


def test_std_errors_of_heteroscedastic_levels_use_per_level_variance():
    rng, group = np.random.default_rng(0), np.repeat(["noisy", "usual"], [200, 1_800])
    y = np.where(group == "noisy", 10 + rng.normal(0, 5, 2_000), rng.normal(size=2_000))
    std_errors = build_term_views_by_name(fit_table({"group": group, "y": y}, model=ADDITIVE))[
        "group"
    ].std_errors
    assert std_errors[0] == pytest.approx(0.9 * np.sqrt(25 / 200 + 1 / 1_800), rel=0.15)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_fit_with_subsampled_hessian_matches_full_hessian_fit(family, monkeypatch):
    rng, row_count = np.random.default_rng(0), 40_000
    columns = {name: rng.random(row_count) for name in SHAPES}
    columns["group"] = rng.choice(["frequent", "infrequent", "rare"], row_count, p=[0.9, 0.099, 0.001])
    score = sum(shape(columns[name]) for name, shape in SHAPES.items()) - (columns["group"] != "frequent")
    columns["y"], model_spec = TARGET_SAMPLERS[family](rng, score), ADDITIVE | {"family": family, "pairs": 0}
    monkeypatch.setattr(hessian_sample, "_MIN_SAMPLE_ROWS", row_count)
    expected_terms = build_term_views_by_name(fit_table(columns, model=model_spec))
    monkeypatch.setattr(hessian_sample, "_MIN_SAMPLE_ROWS", row_count // 8)
    for name, term in build_term_views_by_name(fit_table(columns, model=model_spec)).items():
        expected_values, std_errors = np.array(
            [expected_terms[name].values, expected_terms[name].std_errors]
        )[:, :-1]
        assert 0 < np.max(np.abs(term.values[:-1] - expected_values) / std_errors) < 0.5
        assert term.std_errors[:-1] == pytest.approx(std_errors, rel=0.15)
