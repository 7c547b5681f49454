"""Benchmarks of SGD against scikit-learn, and of batch gradient descent against a NumPy loop."""

import numpy as np
from sklearn.linear_model import SGDClassifier, SGDRegressor

from benchmarks.harness import SpeedComparison, make_table, measure_median_seconds, register_benchmark
from benchmarks.least_squares import generate_regression_data
from benchmarks.objectives import get_peer_theta, get_theta
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

_HELD_OUT_ROW_COUNT = 50_000


def make_descent_spec(model=None, **solver):
    """Return a gradient descent spec with the `model` and `solver` options, and no validation.

    The default tolerance is 0, so that the solver runs every epoch.
    """
    model = {"solver": {"tol": 0} | solver} | (model or {})
    return TrainingSpec.model_validate({"target": "y", "model": model, "validation": {"kind": "none"}})


def _compare_sgd(loss_name, features, target, peer_estimator, compute_loss):
    """Time 10 epochs of Fitwell's SGD against scikit-learn's `peer_estimator` on `features` and `target`.

    Return a `SpeedComparison` labelled with `loss_name`. Raise `AssertionError` if Fitwell's held-out mean of
    `compute_loss(y, score)` exceeds the peer's by over 0.1%.
    """
    held_out_features, held_out_target = features[:_HELD_OUT_ROW_COUNT], target[:_HELD_OUT_ROW_COUNT]
    row_major_features, target = (
        np.ascontiguousarray(features[_HELD_OUT_ROW_COUNT:]),
        target[_HELD_OUT_ROW_COUNT:],
    )
    table = make_table(row_major_features, y=target)
    spec = make_descent_spec({"penalty": "ridge", "lambda": peer_estimator.alpha}, kind="sgd", max_epochs=10)
    seconds, trained_model = measure_median_seconds(lambda: train_model(table, spec))
    peer_seconds, _ = measure_median_seconds(lambda: peer_estimator.fit(row_major_features, target))
    thetas = get_theta(trained_model), get_peer_theta(peer_estimator)
    fitwell_loss, peer_loss = (
        compute_loss(held_out_target, theta[0] + held_out_features @ theta[1:]).mean() for theta in thetas
    )
    if fitwell_loss > peer_loss * 1.001:
        raise AssertionError(f"Fitwell's held-out loss {fitwell_loss} exceeds scikit-learn's {peer_loss}")
    note = f"held-out loss {fitwell_loss:.5f} against {peer_loss:.5f}"
    return SpeedComparison(
        f"SGD, {loss_name}, 10 epochs, 200,000 × 50",
        seconds,
        {"scikit-learn (one thread)": peer_seconds},
        2.5,
        note,
    )


@register_benchmark("descent stochastic")
def benchmark_stochastic_descent():
    """Compare SGD with scikit-learn on squared error and on logistic loss."""
    features, target = generate_regression_data(200_000 + _HELD_OUT_ROW_COUNT, 50)
    options = {"max_iter": 10, "tol": None, "random_state": 0}
    yield _compare_sgd(
        "least squares", features, target, SGDRegressor(**options), lambda y, score: (y - score) ** 2
    )
    peer_classifier, labels = SGDClassifier("log_loss", **options), (target > 0).astype(float)
    yield _compare_sgd(
        "logistic", features, labels, peer_classifier, lambda y, score: np.logaddexp(0, score) - y * score
    )


@register_benchmark("descent batch")
def benchmark_batch_descent():
    """Time 1,000 epochs of batch gradient descent against a NumPy loop, and assert equal coefficients."""
    features, target = generate_regression_data(100_000, 50)
    design_matrix, learning_rate, epoch_count = np.column_stack([np.ones(len(target)), features]), 0.01, 1_000

    def run_numpy_descent():
        """Return the coefficients from batch gradient descent in NumPy, at a constant learning rate."""
        theta = np.zeros(design_matrix.shape[1])
        for _ in range(epoch_count):
            theta -= learning_rate / len(target) * ((design_matrix @ theta - target) @ design_matrix)
        return theta

    table = make_table(features, y=target)
    spec = make_descent_spec(
        {"standardize": False}, kind="batch_gd", learning_rate=learning_rate, max_epochs=epoch_count
    )
    seconds, trained_model = measure_median_seconds(lambda: train_model(table, spec))
    peer_seconds, theta = measure_median_seconds(run_numpy_descent)
    np.testing.assert_allclose(get_theta(trained_model), theta, atol=1e-9)
    return SpeedComparison(
        "batch descent, 1,000 epochs, 100,000 × 50", seconds, {"NumPy (hand-written loop)": peer_seconds}, 20
    )
