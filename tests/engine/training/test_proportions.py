"""Tests of binomial models of proportions, with statsmodels as the reference."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit

from engine.core.errors import EngineError
from engine.data.table import Table
from engine.prediction.predictor import Predictor
from tests.support.feature_tables import fit_table
from tests.support.linear import fit_record, get_theta
from tests.support.shards import train_on_remote_shards

LINKS = {
    "logit": sm.families.links.Logit,
    "probit": sm.families.links.Probit,
    "cloglog": sm.families.links.CLogLog,
}
BINOMIAL = {"family": "binomial"}
ROLES = {"features": ["x"], "weights": "trials"}


def generate_columns(row_count=400, noise_std=0.0, seed=0):
    """Return the columns `x`, `trials`, `successes` and the success fraction `y`.

    The log odds are linear in `x`, plus normal noise with the standard deviation `noise_std`.
    """
    rng = np.random.default_rng(seed)
    x, trials = rng.normal(size=row_count), rng.integers(1, 40, row_count)
    successes = rng.binomial(trials, expit(x - 0.5 + noise_std * rng.normal(size=row_count)))
    return {"x": x, "trials": trials, "successes": successes, "y": successes / trials}


@pytest.mark.parametrize("link", LINKS)
def test_proportion_fit_with_each_link_matches_statsmodels(link):
    columns = generate_columns()
    record = fit_record(columns, model=BINOMIAL | {"link": link}, **ROLES)
    counts = np.column_stack([columns["successes"], columns["trials"] - columns["successes"]])
    reference_model = sm.GLM(counts, sm.add_constant(columns["x"]), sm.families.Binomial(LINKS[link]()))
    expected = reference_model.fit(tol=1e-12, tol_criterion="params")
    assert get_theta(record) == pytest.approx(expected.params, rel=1e-6)
    assert [coefficient.std_error for coefficient in record.theta] == pytest.approx(expected.bse, rel=1e-6)
    statistics = record.statistics
    assert (statistics.deviance, statistics.null_deviance, statistics.aic) == pytest.approx(
        (expected.deviance, expected.null_deviance, expected.aic), rel=1e-6
    )


def test_proportion_fit_with_derived_target_or_gradient_descent_matches_default_fit():
    columns = generate_columns()
    expected = get_theta(fit_record(columns, model=BINOMIAL, **ROLES))
    derived_target = {"target": "rate", "derive": {"rate": "successes / trials"}, "metric": "mse"}
    assert get_theta(fit_record(columns, model=BINOMIAL, **derived_target, **ROLES)) == pytest.approx(
        expected
    )
    record = fit_record(columns, model=BINOMIAL | {"solver": {"kind": "sgd"}}, **ROLES)
    assert get_theta(record) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("kind", ["linear", "additive", "boosting"])
def test_proportion_model_of_each_kind_predicts_fraction_with_calibrated_interval(kind):
    trained_model = train_on_remote_shards(generate_columns(1_000), model=BINOMIAL | {"kind": kind}, **ROLES)
    columns = generate_columns(2_000, seed=1)
    predictions = Predictor.from_json(trained_model.predictor.to_json()).predict(
        Table.from_arrays(columns), interval=0.9
    )
    assert np.abs(predictions.values - expit(columns["x"] - 0.5)).mean() < 0.02
    lower_bounds, upper_bounds = predictions.intervals.T
    assert 0 <= lower_bounds.min() < upper_bounds.max() <= 1
    assert 0.86 < np.mean((lower_bounds <= columns["y"]) & (columns["y"] <= upper_bounds)) < 0.95


def test_proportion_fit_with_extra_variance_reports_overdispersion():
    for noise_std in (0, 1):
        record = fit_record(generate_columns(noise_std=noise_std), model=BINOMIAL, **ROLES)
        assert any(diagnostic.code == "overdispersed" for diagnostic in record.diagnostics) == bool(noise_std)


def test_binomial_target_with_two_distinct_fractions_is_categorical_unless_proportions_is_set():
    columns = generate_columns()
    columns["y"] = np.where(columns["y"] > 0.4, 0.75, 0.25)
    assert fit_table(columns, model=BINOMIAL, **ROLES).predictor.target_encoding.classes == [0.25, 0.75]
    assert "mse" in fit_record(columns, model=BINOMIAL | {"proportions": True}, **ROLES).metrics.train


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ({"target": "successes", "model": BINOMIAL}, "needs two classes"),
        ({"target": "successes", "model": BINOMIAL | {"proportions": True}}, "proportions from 0 to 1"),
        ({"model": {"proportions": True}}, "needs `family: binomial`"),
        ({"model": BINOMIAL | {"threshold": 0.3}}, "two classes, and not for a regression"),
    ],
)
def test_proportion_fit_with_invalid_spec_is_rejected(spec, expected_message):
    with pytest.raises(EngineError, match=expected_message):
        fit_record(generate_columns(), **spec, **ROLES)
