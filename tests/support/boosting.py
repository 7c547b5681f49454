"""Training helpers and generated data for the tests of boosted trees."""

import numpy as np

from engine.data.table import Table
from tests.support.feature_tables import fit_table


def fit_boosting(columns, spec=None, **model):
    """Train boosted trees on `columns` with target `y`, by default without validation.

    `spec` has fields of the `TrainingSpec`, and `model` has the boosting options.
    """
    return fit_table(columns, **(spec or {}), model={"kind": "boosting", **model})


def predict_expected_values(trained_model, columns):
    """Return the expected values of `trained_model` for `columns`."""
    return trained_model.predictor.predict(Table.from_arrays(columns)).expected


def generate_interaction_data(row_count, seed=0):
    """Return features, and a score of about unit variance with a smooth effect and two interactions."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, row_count))
    side_levels = rng.choice(["left", "right"], row_count)
    score = np.sin(2 * a) + 0.5 * np.sign(a * b) + np.where(side_levels == "left", c, -c) / 2
    return {"a": a, "b": b, "c": c, "side": side_levels}, score


def generate_regression_data(row_count, seed=0):
    """Return the columns of `generate_interaction_data`, and a target with noise variance 0.25."""
    columns, score = generate_interaction_data(row_count, seed)
    return columns | {"y": score + np.random.default_rng([seed, 1]).normal(0, 0.5, row_count)}
