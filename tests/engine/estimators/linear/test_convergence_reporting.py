"""Tests of how searches, validation and curves treat fits that stop at the solver's iteration limit."""

from functools import partial

import numpy as np
import pytest

from engine.data.table import Table
from engine.experiments.curves import compute_curve
from engine.experiments.spec import CurveSpec
from engine.solvers import quadratic
from engine.solvers.newton import path, problem
from engine.solvers.newton.iteration import minimise_objective
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

RIDGE_SEARCH = {"penalty": "ridge", "lambda": [10, 1, 1e-9]}


def generate_separable_table():
    """Return a separable two-class table, on which weaker penalties converge slower but score better."""
    x = np.random.default_rng(0).normal(size=200)
    return Table.from_arrays({"x": x + np.sign(x), "y": x > 0})


def limit_iterations(monkeypatch, max_iterations, modules=(path, problem)):
    """Patch `minimise_objective` in each of `modules` to stop after `max_iterations`."""
    for module in modules:
        monkeypatch.setattr(
            module, "minimise_objective", partial(minimise_objective, max_iterations=max_iterations)
        )


def train_with_convergence_message(table, **spec):
    """Train on `table` with `spec`. Return the training record and a diagnostic message.

    The message is that of the `validation_not_converged` diagnostic, or None if there is none.
    """
    record = train_model(table, TrainingSpec(target="y", **spec)).record
    messages = {diagnostic.code: diagnostic.message for diagnostic in record.diagnostics}
    return record, messages.get("validation_not_converged")


def test_lambda_search_with_all_candidates_converged_selects_best_without_diagnostic():
    record, message = train_with_convergence_message(generate_separable_table(), model=RIDGE_SEARCH)
    assert (record.lambda_, message) == (1e-9, None)


def test_lambda_search_excludes_and_reports_unconverged_candidate(monkeypatch):
    limit_iterations(monkeypatch, 8)
    record, message = train_with_convergence_message(generate_separable_table(), model=RIDGE_SEARCH)
    assert (record.lambda_, record.converged) == (1, True)
    assert [candidate.mean is None for candidate in record.search.candidates] == [False, False, True]
    assert "left out of the search: 1 of 3, with λ 1e-09. Use a larger `lambda`" in message


@pytest.mark.parametrize(
    "spec",
    [
        {"model": RIDGE_SEARCH, "exclude_unconverged": False},
        {"model": RIDGE_SEARCH | {"lambda": [1e-8, 1e-9]}},
    ],
    ids=["disabled", "none_converged"],
)
def test_lambda_search_that_scores_unconverged_candidate_reports_possible_inaccuracy(monkeypatch, spec):
    limit_iterations(monkeypatch, 8)
    record, message = train_with_convergence_message(generate_separable_table(), **spec)
    assert record.lambda_ == 1e-9
    assert "scored, possibly inaccurately" in message


def test_lambda_curve_excludes_and_reports_unconverged_value(monkeypatch):
    limit_iterations(monkeypatch, 8)
    curve = compute_curve(
        generate_separable_table(), CurveSpec(target="y", vary="lambda", values=[1e-9, 1, 10])
    )
    assert [score is None for score in curve.validation] == [True, False, False]
    assert [diagnostic.code for diagnostic in curve.diagnostics] == ["not_converged"]


def test_validation_with_converged_final_fit_reports_unconverged_folds():
    x = np.linspace(-1, 1, 60)
    y = x > 0
    y[5] = True  # the fold that holds this row out is separable
    record, message = train_with_convergence_message(
        Table.from_arrays({"x": x, "y": y}), model={"penalty": "none"}
    )
    assert record.converged
    assert message.startswith("1 of 5 validation fits did not converge")


def test_coordinate_descent_path_flags_each_unconverged_penalty_strength():
    # The objective is unbounded below once the L1 penalty is under the linear term of the zero column.
    hessian, linear_term, ones = np.diag([1.0, 0.0]), np.ones(2), np.ones(2)
    _, is_converged = quadratic.minimise_along_path(
        hessian, linear_term, ones, 0 * ones, np.array([2, 0.5, 3])
    )
    assert is_converged.tolist() == [True, False, True]
