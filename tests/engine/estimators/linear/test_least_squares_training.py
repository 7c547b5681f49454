"""Tests of least-squares training against published tables, NIST's certified values and scikit-learn."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet, Ridge
from sklearn.metrics import mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tests.support.linear import NO_VALIDATION, fit_record, get_theta, make_numbered_columns, read_columns

NIST_DATASETS = [
    "Norris",
    "Pontius",
    "NoInt1",
    "NoInt2",
    "Filip",
    "Longley",
    *(f"Wampler{k}" for k in range(1, 6)),
]
L1_RATIOS = {"ridge": 0.0, "lasso": 1.0, "elastic_net": 0.5}


def test_least_squares_on_prostate_matches_published_tables(public_data):
    published_values = json.loads((public_data / "published.json").read_text())["prostate"]
    columns, features = read_columns(public_data / published_values["file"]), published_values["terms"][1:]
    for name in features:
        columns[name] = (columns[name] - columns[name].mean()) / columns[name].std(ddof=1)
    spec = {"target": "lpsa", "features": features, "filter": "train == 'T'"} | NO_VALIDATION
    unpenalised_record = fit_record(columns, **spec)
    assert unpenalised_record.rows == 67
    assert get_theta(unpenalised_record).round(2).tolist() == published_values["table_3_2"]["coef"]
    assert_allclose(
        [coefficient.std_error for coefficient in unpenalised_record.theta],
        published_values["r_lm"]["se"],
        atol=1e-5,
    )
    lasso_theta = get_theta(fit_record(columns, model={"penalty": "lasso", "lambda": 0.209}, **spec))
    expected = [coefficient or 0 for coefficient in published_values["table_3_3"]["lasso"]["coef"]]
    assert_allclose(lasso_theta[1:], expected[1:], atol=0.001)
    assert (lasso_theta == 0).tolist() == [coefficient == 0 for coefficient in expected]


@pytest.mark.parametrize("name", NIST_DATASETS)
def test_least_squares_with_defaults_matches_nist_certified_values(public_data, name):
    certified_values = json.loads((public_data / "nist" / "certified.json").read_text())[name]
    features, degree = certified_values["predictors"], certified_values["degree"]
    record = fit_record(
        read_columns(public_data / "nist" / certified_values["file"]),
        features=features,
        basis=[{"kind": "polynomial", "columns": features, "degree": degree}] * (degree > 1),
        model={"family": "gaussian", "intercept": certified_values["intercept"]},
        **NO_VALIDATION if certified_values["rows"] < 5 else {},
    )
    assert_allclose(
        get_theta(record), certified_values["coefficients"], rtol=1e-5 if name == "Wampler5" else 1e-6
    )
    std_errors = [coefficient.std_error for coefficient in record.theta]
    assert_allclose(
        std_errors,
        certified_values["coefficient_sd"],
        rtol=1e-5,
        atol=1e-8 * (not certified_values["residual_sd"]),
    )


def make_ill_conditioned_data(kind, row_count, column_count):
    """Return correlated features `x`, shape (`row_count`, `column_count`), and a target `y`.

    `kind` selects where 1e9 occurs: as the first feature's `mean`, as an `outlier` in row 17, as a `first
    outlier` in row 0, or as the `target mean`. Any other `kind` has no such value.
    """
    rng = np.random.default_rng(3)
    x = (rng.normal(size=(row_count, column_count)) + rng.normal(size=(row_count, 1))) * rng.uniform(
        0.5, 5, column_count
    )
    y = x[:, :4] @ [1, -0.5, 0.3, 0.1] + rng.normal(size=row_count)
    if kind == "mean":
        x[:, 0] += 1e9
    if kind in ("outlier", "first outlier"):
        x[17 * (kind == "outlier"), 0] = 1e9
    return x, y + 1e9 * (kind == "target mean")


def fit_reference_pipeline(x, y, strength, l1_ratio):
    """Fit scikit-learn's elastic net (ridge if `l1_ratio` is 0) to the standardised `x` and `y`.

    `strength` is the penalty weight relative to the mean loss, so `Ridge` receives it times the row count.
    """
    elastic_net = ElasticNet(strength, l1_ratio=l1_ratio, tol=1e-12, max_iter=10**6)
    return make_pipeline(StandardScaler(), elastic_net if l1_ratio else Ridge(len(y) * strength)).fit(x, y)


@pytest.mark.parametrize("shape", [(240, 6), (60, 210)])
@pytest.mark.parametrize("kind", ["baseline", "mean", "outlier", "first outlier", "target mean"])
@pytest.mark.parametrize("penalty", L1_RATIOS)
def test_penalised_fit_and_fold_scores_match_scikit_learn_pipeline(penalty, kind, shape):
    (x, y), lambdas, l1_ratio = make_ill_conditioned_data(kind, *shape), [0.1, 0.5], L1_RATIOS[penalty]
    fold_ids = np.arange(len(y)) % 3
    record = fit_record(
        make_numbered_columns(x, y=y, fold=fold_ids),
        model={"penalty": penalty, "lambda": lambdas},
        validation={"kind": "predefined", "column": "fold"},
    )
    scaler, model = fit_reference_pipeline(x, y, record.lambda_, l1_ratio)
    theta = get_theta(record)
    assert_allclose(theta[1:] * scaler.scale_, model.coef_, atol=1e-5)
    assert_allclose(theta[0] + x @ theta[1:], model.predict(scaler.transform(x)), rtol=0, atol=1e-5)
    assert sorted(candidate.lambda_ for candidate in record.search.candidates) == lambdas
    assert record.lambda_ in lambdas
    for candidate in record.search.candidates:
        fits = [
            fit_reference_pipeline(x[fold_ids != k], y[fold_ids != k], candidate.lambda_, l1_ratio)
            for k in range(3)
        ]
        scores = [mean_squared_error(y[fold_ids == k], fits[k].predict(x[fold_ids == k])) for k in range(3)]
        assert_allclose(candidate.folds, scores, rtol=1e-5)
        if candidate.lambda_ == record.lambda_:
            assert_allclose(record.fold_scores, scores, rtol=1e-5)


def test_elastic_net_option_r_equals_one_minus_l1_ratio():
    """The model option `r` is the L2 fraction of the penalty, so `r` = 0.9 means `l1_ratio` = 0.1."""
    x, y = make_ill_conditioned_data("baseline", 100, 5)
    record = fit_record(
        make_numbered_columns(x, y=y), model={"penalty": "elastic_net", "lambda": 0.3, "r": 0.9}
    )
    scaler, model = fit_reference_pipeline(x, y, 0.3, 0.1)
    assert_allclose(get_theta(record)[1:] * scaler.scale_, model.coef_, atol=1e-8)


def test_ridge_with_thousands_of_levels_uses_newton_and_matches_scikit_learn():
    rng = np.random.default_rng(0)
    codes = np.stack([rng.permutation(5_000) % 700 for _ in range(3)], axis=1)
    levels, y = np.char.zfill(codes.astype(str), 3), np.sin(codes).sum(axis=1) + rng.normal(size=len(codes))
    record = fit_record(
        make_numbered_columns(levels, y=y), model={"penalty": "ridge", "lambda": 1e-3}, **NO_VALIDATION
    )
    expected = Ridge(5.0, tol=1e-12).fit(OneHotEncoder().fit_transform(codes), y)
    assert record.spec.model.solver.kind == "newton"
    assert_allclose(get_theta(record), [expected.intercept_, *expected.coef_], atol=1e-5)
