"""Unit tests of `GradientDescentSolver`, without the training pipeline."""

import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine.core.errors import EngineError
from engine.glm.families import make_family
from engine.solvers.base import Penalty, ValidationMonitor
from engine.solvers.gradient_descent.solver import GradientDescentSolver
from engine.solvers.newton.solver import NewtonSolver
from engine.spec.linear import GRADIENT_DESCENT_SOLVERS, SolverSpec
from tests.support.glm import FAMILIES_BY_ID, SyntheticData

GAUSSIAN = make_family("gaussian")


def run_descent(problem, kind, penalty=None, validation_monitor=None, **options):
    """Fit fold 0 of `problem` with the gradient descent solver `kind`, and return the fit result.

    `penalty` defaults to no penalty, `validation_monitor` scores each epoch for early stopping, and `options`
    override the default `SolverSpec` fields.
    """
    defaults = {"learning_rate": "auto", "max_epochs": 1000, "tol": 1e-6, "init": "zeros"}
    spec = SolverSpec(kind=kind, **defaults | ({"batch_size": 64} if kind == "minibatch" else {}) | options)
    return GradientDescentSolver(problem, spec).fit(
        (0,), penalty or Penalty(), validation_monitor=validation_monitor
    )


@pytest.mark.parametrize("penalty", [Penalty(), Penalty(0.02, 0.0), Penalty(0.02, 0.7)])
@pytest.mark.parametrize("family", FAMILIES_BY_ID)
def test_descent_for_each_family_matches_newton_optimum(family, penalty):
    sample = SyntheticData.generate_sample(
        FAMILIES_BY_ID[family], row_count=400, level_count=3, with_weights_and_offset=True
    )
    problem = replace(sample, fold_id=np.arange(400) % 4 == 0).to_problem(
        shard_boundaries=(150,) * (family == "poisson-log")
    )
    reference = NewtonSolver(problem).fit((0,), penalty)
    for kind in GRADIENT_DESCENT_SOLVERS:
        result = run_descent(problem, kind, penalty)
        assert result.converged
        assert result.costs[-1] == pytest.approx(reference.costs[-1], rel=1e-3)
        assert_allclose(
            sample.compute_means(result.theta), sample.compute_means(reference.theta), rtol=0.05, atol=0.03
        )


@pytest.mark.parametrize("options", [{"has_intercept": False}, {"standardize": False}])
@pytest.mark.parametrize("kind", GRADIENT_DESCENT_SOLVERS)
def test_auto_learning_rate_with_ill_scaled_terms_reaches_optimum(kind, options):
    sample = SyntheticData.generate_sample(FAMILIES_BY_ID["binomial-logit"])
    problem, penalty = replace(sample, x=sample.x * [1e-3, 1, 1e5]).to_problem(**options), Penalty(0.01, 0.5)
    optimal_cost = NewtonSolver(problem).fit((0,), penalty).costs[-1]
    assert run_descent(problem, kind, penalty).costs[-1] == pytest.approx(optimal_cost, rel=1e-3)


@pytest.mark.parametrize("family", ["gaussian-identity", "poisson-log"])
@pytest.mark.parametrize(
    ("schedule", "rate_multiplier"),
    [
        (None, lambda t: 1),
        ("inverse_time", lambda t: 1 / (1 + t)),
        ("inverse_sqrt", lambda t: (1 + t) ** -0.5),
        ("exponential", lambda t: 0.01 ** (t / 30)),
        ("cosine", lambda t: np.cos(np.pi * t / 60) ** 2),
    ],
)
def test_batch_descent_with_elastic_net_matches_reference_proximal_gradient(
    family, schedule, rate_multiplier
):
    sample, penalty = SyntheticData.generate_sample(FAMILIES_BY_ID[family], column_count=6), Penalty(0.2, 0.6)
    means, scales = sample.x.mean(axis=0), sample.x.std(axis=0)
    z, intercept, beta = (sample.x - means) / scales, 0.0, np.zeros(6)
    for epoch in range(30):
        learning_rate, residuals = (
            0.05 * rate_multiplier(epoch),
            sample.family.compute_mean(intercept + z @ beta) - sample.y,
        )
        intercept -= learning_rate * residuals.mean()
        beta = beta * (1 - learning_rate * penalty.l2) - learning_rate * residuals @ z / len(z)
        beta = np.sign(beta) * np.maximum(np.abs(beta) - learning_rate * penalty.l1, 0)
    options = {"learning_rate": 0.05, "schedule": schedule, "max_epochs": 30, "tol": 0}
    theta = run_descent(sample.to_problem(), "batch_gd", penalty, **options).theta[:, 0]
    assert_allclose(theta, np.append(intercept - beta / scales @ means, beta / scales), rtol=1e-9)


@pytest.mark.parametrize(("kind", "batch_size"), [("sgd", 1), ("minibatch", 64)])
def test_stochastic_descent_with_cumulative_l1_matches_reference_implementation(kind, batch_size):
    sample, penalty, learning_rate = (
        SyntheticData.generate_sample(GAUSSIAN, row_count=150, level_count=3),
        Penalty(0.1, 0.8),
        0.002,
    )
    x, rng = sample.full_matrix, np.random.default_rng(7)
    theta, applied_penalties, total_penalty = np.zeros(7), np.zeros(7), 0.0
    for _ in range(4):
        for batch_indices in np.split(rng.permutation(150), range(batch_size, 150, batch_size)):
            gradient = (
                (x[batch_indices] @ theta - sample.y[batch_indices]) @ x[batch_indices] / len(batch_indices)
            )
            theta[1:] *= 1 - learning_rate * penalty.l2
            theta -= learning_rate * gradient
            total_penalty += learning_rate * penalty.l1
            for j in range(1, 7):
                unpenalised_value = theta[j]
                if unpenalised_value:
                    theta[j] = (
                        max(0, unpenalised_value - total_penalty - applied_penalties[j])
                        if unpenalised_value > 0
                        else min(0, unpenalised_value + total_penalty - applied_penalties[j])
                    )
                applied_penalties[j] += theta[j] - unpenalised_value
    result = run_descent(
        sample.to_problem(standardize=False, seed=7), kind, penalty, learning_rate=learning_rate, max_epochs=4
    )
    assert_allclose(result.theta[:, 0], theta, atol=1e-12)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("family", ["gaussian-identity", "poisson-log", "gamma-inverse", "binomial-logit"])
@pytest.mark.parametrize("kind", GRADIENT_DESCENT_SOLVERS)
def test_descent_with_diverging_learning_rate_raises_error_suggesting_stable_rate(kind, family, standardize):
    problem = SyntheticData.generate_sample(FAMILIES_BY_ID[family]).to_problem(standardize=standardize)
    with pytest.raises(EngineError, match="diverged at `learning_rate` 300") as exc_info:
        run_descent(problem, kind, learning_rate=300, max_epochs=100)
    suggested_rate = float(re.search(r"Set `learning_rate` to (\S+) or `auto`", exc_info.value.detail)[1])
    result = run_descent(problem, kind, learning_rate=suggested_rate, max_epochs=100)
    assert min(result.costs) < result.costs[0]


def test_batch_descent_with_learning_rate_just_above_stability_limit_raises_divergence_error():
    sample = SyntheticData.generate_sample(GAUSSIAN)
    max_stable_rate = 2 / np.linalg.eigvalsh(np.corrcoef(sample.x.T))[-1]
    assert run_descent(sample.to_problem(), "batch_gd", learning_rate=0.95 * max_stable_rate).converged
    with pytest.raises(EngineError, match="diverged"):
        run_descent(sample.to_problem(), "batch_gd", learning_rate=1.01 * max_stable_rate, max_epochs=20)


@pytest.mark.parametrize("kind", GRADIENT_DESCENT_SOLVERS)
def test_descent_with_near_zero_learning_rate_reports_not_converged(kind):
    result = run_descent(SyntheticData.generate_sample(GAUSSIAN).to_problem(), kind, learning_rate=1e-12)
    assert len(result.costs) < 10
    assert not result.converged


@pytest.mark.parametrize("kind", GRADIENT_DESCENT_SOLVERS)
def test_early_stopping_by_epochs_without_improvement_or_by_threshold_stops_at_expected_epoch(kind):
    """`patience` is the API's option for the number of epochs without improvement before stopping."""
    problem, scored_thetas = SyntheticData.generate_sample(GAUSSIAN).to_problem(), []

    def compute_score(theta):
        """Record the coefficients `theta`, and return the next of a fixed list of validation scores."""
        scored_thetas.append(theta)
        return [0.1, 0.5, 0.4, 0.7, 0.7, 0.6, 0.65, 0.9][len(scored_thetas) - 1]

    result = run_descent(
        problem,
        kind,
        validation_monitor=ValidationMonitor(compute_score, True),
        early_stopping={"patience": 3},
        tol=0,
    )
    assert (result.best_epoch, len(result.costs), len(result.validation_scores)) == (3, 7, 7)
    assert result.converged != result.stopped_early
    assert (result.theta == scored_thetas[3]).all()
    scored_thetas.clear()
    result = run_descent(
        problem,
        kind,
        validation_monitor=ValidationMonitor(compute_score, True),
        early_stopping={"threshold": 0.5},
    )
    assert result.validation_scores == [0.1, 0.5]


def test_sgd_with_fixed_seed_reports_reproducible_epoch_costs():
    sample, reports = SyntheticData.generate_sample(GAUSSIAN), []
    result = run_descent(sample.to_problem(on_progress=reports.append), "sgd", init="random", max_epochs=5)
    assert [(report["epoch"], report["cost"]) for report in reports] == list(enumerate(result.costs))[1:]
    assert result.costs == run_descent(sample.to_problem(), "sgd", init="random", max_epochs=5).costs
    assert (
        result.costs[0] != run_descent(sample.to_problem(seed=1), "sgd", init="random", max_epochs=5).costs[0]
    )


@pytest.mark.parametrize("family", ["gaussian-identity", "binomial-logit"])
def test_convergence_check_above_max_gram_terms_detects_optimum(family):
    problem, penalty = (
        SyntheticData.generate_sample(FAMILIES_BY_ID[family], 60, 1_010).to_problem(),
        Penalty(0.1, 0.9),
    )
    assert not run_descent(problem, "batch_gd", penalty, max_epochs=3).converged
    result = run_descent(problem, "batch_gd", penalty)
    assert result.converged
    assert result.costs[-1] == pytest.approx(NewtonSolver(problem).fit((0,), penalty).costs[-1], rel=1e-3)


def test_descent_over_memory_limit_allows_only_batch_gd():
    problem = SyntheticData.generate_sample(FAMILIES_BY_ID["poisson-log"]).to_problem(
        shard_boundaries=(0, 100)
    )
    memory_limited_problem = replace(problem, blocks=replace(problem.blocks, memory_limit_bytes=1_000))
    assert run_descent(memory_limited_problem, "batch_gd").converged
    for kind in ("sgd", "minibatch"):
        with pytest.raises(EngineError, match="MB of memory"):
            run_descent(memory_limited_problem, kind)
