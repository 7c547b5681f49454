"""Tests of each family's loss, derivatives and validation, against finite differences and SciPy."""

import numpy as np
import pytest
from scipy import special, stats

from engine.core.errors import EngineError
from engine.glm.families import make_family
from engine.prediction.intervals import compute_count_intervals
from tests.support.glm import FAMILIES_BY_ID, generate_target

FINITE_DIFFERENCE_STEP = 1e-6
parametrize_families = pytest.mark.parametrize("family", FAMILIES_BY_ID.values(), ids=FAMILIES_BY_ID)


def generate_targets_scores_and_directions(family, seed=0):
    """Return 200 random targets, valid scores and directions in score space for `family`."""
    rng = np.random.default_rng(seed)
    y = generate_target(family, rng.standard_normal(200), rng)
    shape = (200, 3) if family.has_score_per_class else 200
    return (
        y,
        rng.uniform(0.2 if family.loss_functions.requires_positive_scores else -3, 3, shape),
        rng.standard_normal(shape),
    )


def estimate_directional_derivative(function, scores, directions):
    """Return the central finite difference of `function` at `scores` along `directions`."""
    return (
        function(scores + FINITE_DIFFERENCE_STEP * directions)
        - function(scores - FINITE_DIFFERENCE_STEP * directions)
    ) / (2 * FINITE_DIFFERENCE_STEP)


@parametrize_families
@pytest.mark.parametrize("seed", range(3))
def test_derivatives_at_random_scores_match_finite_differences(family, seed):
    y, scores, directions = generate_targets_scores_and_directions(family, seed)
    directional_derivative = (family.compute_gradient(y, scores) * directions).reshape(200, -1).sum(axis=1)
    assert directional_derivative == pytest.approx(
        estimate_directional_derivative(
            lambda perturbed_scores: family.compute_loss(y, perturbed_scores), scores, directions
        ),
        rel=1e-6,
        abs=1e-7,
    )
    hessian_product = (
        family.make_hessian_product(y, scores, np.ones(len(y)))(directions)
        if family.loss_functions.is_convex
        else family.compute_observed_information(y, scores) * directions
    )
    assert hessian_product == pytest.approx(
        estimate_directional_derivative(
            lambda perturbed_scores: family.compute_gradient(y, perturbed_scores), scores, directions
        ),
        rel=1e-6,
        abs=1e-7,
    )


@parametrize_families
def test_compute_loss_and_gradient_matches_separate_calls_and_half_deviance(family):
    y, scores, _ = generate_targets_scores_and_directions(family)
    loss, gradient = family.compute_loss_and_gradient(y, scores)
    assert loss == pytest.approx(family.compute_loss(y, scores), rel=1e-12, abs=1e-13)
    assert gradient == pytest.approx(family.compute_gradient(y, scores), rel=1e-12, abs=1e-13)
    assert 2 * loss == pytest.approx(family.compute_deviance(y, family.compute_mean(scores)), rel=1e-7)


@parametrize_families
def test_fisher_information_of_any_family_equals_squared_mean_derivative_over_variance(family):
    scores = generate_targets_scores_and_directions(family)[1] / 2
    directions = np.zeros_like(scores)
    directions.reshape(200, -1)[:, 0] = 1
    expected = estimate_directional_derivative(
        family.compute_mean, scores, directions
    ) ** 2 / family.compute_variance(family.compute_mean(scores))
    assert family.compute_fisher_information(scores) * directions == pytest.approx(
        expected * directions, rel=1e-6
    )


@parametrize_families
@pytest.mark.parametrize("scale", [-1e9, -800, -40, 0, 40, 800, 1e9])
def test_family_with_extreme_scores_returns_finite_mean_loss_and_derivatives(family, scale):
    y, scores, _ = generate_targets_scores_and_directions(family)
    scores *= scale
    for values in (
        family.compute_mean(scores),
        family.compute_curvature(y, scores),
        *family.compute_loss_and_gradient(y, scores),
    ):
        assert np.isfinite(values).all()


def test_probit_mean_and_loss_in_extreme_tails_match_scipy():
    family, scores = make_family("binomial", "probit"), np.linspace(-36, 36, 1_001)
    assert family.compute_mean(scores) == pytest.approx(special.ndtr(scores), rel=1e-12, abs=0)
    assert family.compute_loss(np.ones(1_001), scores) == pytest.approx(
        -special.log_ndtr(scores), rel=1e-12, abs=0
    )


def test_count_intervals_of_poisson_and_negative_binomial_match_scipy_quantiles():
    means, tail_probabilities = np.array([1e-4, 0.7, 12, 3e4]), [0.05, 0.95]
    poisson_family, negative_binomial = make_family("poisson"), make_family("negative_binomial", alpha=0.5)
    assert compute_count_intervals(means, poisson_family.compute_variance(means), 0.9) == pytest.approx(
        stats.poisson.ppf(tail_probabilities, means[:, None])
    )
    expected = stats.nbinom.ppf(tail_probabilities, 2, 1 / (1 + means[:, None] / 2))
    assert compute_count_intervals(means, negative_binomial.compute_variance(means), 0.9) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "beta"}, "no family"),
        ({"name": "poisson", "link": "logit"}, "no `link`"),
        ({"name": "tweedie"}, "positive `power`"),
        ({"name": "tweedie", "power": 0.5}, "from 1"),
        ({"name": "gamma", "alpha": 1.0}, "does not accept `alpha`"),
    ],
)
def test_make_family_with_invalid_arguments_raises_error_naming_option(arguments, message):
    with pytest.raises(EngineError, match=message):
        make_family(**arguments)
