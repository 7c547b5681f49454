"""Tests of `power: auto` and `alpha: auto`, with statsmodels and SciPy as the references."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

from engine.data.table import Table
from engine.experiments.comparison import compare_candidates
from engine.experiments.spec import CompareSpec
from engine.glm.tweedie_density import compute_saturated_log_density
from engine.prediction.predictor import Predictor
from tests.support.linear import NO_VALIDATION, fit_record, get_theta
from tests.support.shards import train_on_remote_shards

AUTO_ALPHA = {"family": "negative_binomial", "alpha": "auto"}
AUTO_POWER = {"family": "tweedie", "power": "auto"}


def generate_counts(alpha, row_count=1_000):
    """Return columns with negative binomial counts `y` of dispersion `alpha`, and the exposure `years`."""
    rng = np.random.default_rng(0)
    x, years = rng.normal(size=row_count), rng.uniform(0.5, 2, row_count)
    return {
        "x": x,
        "years": years,
        "y": rng.poisson(years * np.exp(2 + x / 2) * rng.gamma(1 / alpha, alpha, row_count)),
    }


def generate_claims(power, row_count=1_500):
    """Return the feature `x` and Tweedie amounts `y` whose variance is proportional to mean ** `power`."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=row_count)
    means, dispersion = np.exp(x / 2), 1.5
    counts = rng.poisson(means ** (2 - power) / (dispersion * (2 - power)))
    scales = dispersion * (power - 1) * means ** (power - 1)
    return {"x": x, "y": rng.gamma(counts * (2 - power) / (power - 1), scales)}


@pytest.mark.parametrize("alpha", [0.02, 0.7, 8])
def test_auto_alpha_matches_statsmodels_maximum_likelihood(alpha):
    columns = generate_counts(alpha)
    record = fit_record(columns, exposure="years", model=AUTO_ALPHA)
    reference_model = sm.NegativeBinomial(
        columns["y"], sm.add_constant(columns["x"]), exposure=columns["years"]
    )
    expected = reference_model.fit([2, 0.5, alpha], method="newton", disp=False)
    assert record.statistics.alpha == pytest.approx(expected.params[-1], rel=1e-4)
    assert get_theta(record) == pytest.approx(expected.params[:-1], rel=1e-5)
    assert record.statistics.aic == pytest.approx(expected.aic, rel=1e-8)
    assert record.spec.model.alpha == "auto"
    assert record.build_family().parameter == record.statistics.alpha


def test_auto_alpha_on_underdispersed_counts_reports_lower_bound():
    columns = generate_counts(1)
    record = fit_record(columns | {"y": np.round(np.exp(2 + columns["x"] / 2))}, model=AUTO_ALPHA)
    assert record.statistics.alpha < 1e-6
    assert any("end of its range" in diagnostic.message for diagnostic in record.diagnostics)


@pytest.mark.parametrize("power", [1.05, 1.3, 1.7, 1.99])
def test_tweedie_density_matches_sum_of_gamma_densities(power):
    rates, counts = np.geomspace(1e-3, 2e3, 41), np.arange(1, 4_000)[:, None]
    shape = (2 - power) / (power - 1)
    log_terms = stats.poisson.logpmf(counts, rates) + stats.gamma.logpdf(
        3, counts * shape, scale=3 / (rates * shape)
    )
    actual = compute_saturated_log_density(np.full(41, 3.0), 3 ** (2 - power) / (rates * (2 - power)), power)
    assert actual == pytest.approx(special.logsumexp(log_terms, axis=0), abs=1e-5)


@pytest.mark.parametrize("power", [1.3, 1.7])
def test_auto_power_maximises_statsmodels_profile_likelihood(power):
    columns = generate_claims(power, 600)

    def compute_profile_cost(parameters):
        """Return statsmodels' negative log-likelihood at the power and dispersion `parameters`."""
        family = sm.families.Tweedie(var_power=parameters[0])
        means = sm.GLM(columns["y"], sm.add_constant(columns["x"]), family).fit().mu
        return -family.loglike(columns["y"], means, scale=parameters[1])

    expected = optimize.minimize(compute_profile_cost, [power, 1.5], method="Nelder-Mead").x[0]
    for scale in (1, 1e6):
        record = fit_record(columns | {"y": scale * columns["y"]}, model=AUTO_POWER, **NO_VALIDATION)
        assert record.statistics.power == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "model", [{"penalty": "lasso"}, {"kind": "additive"}, {"kind": "boosting", "rounds": 20}]
)
def test_auto_tweedie_power_on_remote_shards_is_estimated_and_stored_in_model_file(model):
    trained_model = train_on_remote_shards(
        generate_claims(1.6, 800), model=AUTO_POWER | model, validation={"folds": 2}
    )
    assert trained_model.record.statistics.power == pytest.approx(1.6, abs=0.05)
    assert (
        Predictor.from_json(trained_model.predictor.to_json()).estimator.family.parameter
        == trained_model.record.statistics.power
    )


def test_auto_alpha_in_comparison_is_shared_by_all_candidates():
    columns = generate_counts(0.7, 400)
    spec = {"target": "y", "exposure": "years", "model": AUTO_ALPHA}
    comparison = compare_candidates(Table.from_arrays(columns), CompareSpec.model_validate(spec))
    assert comparison.result.metric == "deviance"
    assert len(comparison.models) == 5
    alphas = {model.predictor.estimator.family.parameter for model in comparison.models.values()}
    assert alphas == {fit_record(columns, **spec).statistics.alpha}
