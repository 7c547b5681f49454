"""The automatic choice between the identity and log links of an additive model."""

import numpy as np
import pytest

from engine.data.table import Table
from tests.support.feature_tables import fit_table

ADDITIVE = {"kind": "additive"}
FEATURES = ["a", "b", "c", "d"]


def generate_product_data(seed=0, row_count=1_500):
    """Return features, a `mean` that is a product of four terms, and Poisson counts `y` with that mean."""
    rng = np.random.default_rng(seed)
    columns = {name: rng.uniform(-1, 1, row_count) for name in FEATURES}
    mean = np.exp(3 + np.sin(3 * columns["a"]) + columns["b"] - columns["c"] ** 2 + columns["d"])
    return columns | {"mean": mean, "y": rng.poisson(mean) * 1.0, "zero": np.zeros(row_count)}


def get_diagnostic_codes(trained_model):
    """Return the set of the diagnostic codes of `trained_model`."""
    return {diagnostic.code for diagnostic in trained_model.record.diagnostics}


def test_auto_link_with_multiplicative_effects_selects_log_and_reduces_error():
    columns, test_columns = generate_product_data(), generate_product_data(1)
    auto_fit, log_fit, identity_fit = (
        fit_table(columns, features=FEATURES, model=ADDITIVE | options)
        for options in ({}, {"link": "log"}, {"link": "identity"})
    )
    auto_errors, log_errors, identity_errors = (
        trained_model.predictor.predict(Table.from_arrays(test_columns)).values - test_columns["mean"]
        for trained_model in (auto_fit, log_fit, identity_fit)
    )
    assert auto_fit.record.spec.model.link == "log"
    assert "log_link" in get_diagnostic_codes(auto_fit) - get_diagnostic_codes(log_fit)
    assert auto_errors == pytest.approx(log_errors, abs=1e-3)
    assert auto_errors.std() < 0.5 * identity_errors.std()


@pytest.mark.parametrize(
    ("build_target", "spec"),
    [
        (lambda columns: columns["y"], {"model": ADDITIVE | {"family": "gaussian"}}),
        (lambda columns: columns["y"], {"offset": "zero"}),
        (lambda columns: columns["y"], {"target_transform": "log1p"}),
        (lambda columns: columns["y"] - 5, {}),
        (lambda columns: columns["y"] + 1_000, {}),
        (lambda columns: np.maximum(columns["a"] + columns["b"] + 1.5, 0), {}),
        (lambda columns: 1_000.0 * (columns["y"] > 200) + columns["y"] % 3, {}),
    ],
    ids=["named family", "offset", "transform", "negative", "far from 0", "sum", "few extreme rows"],
)
def test_auto_link_without_significant_improvement_from_log_selects_identity(build_target, spec):
    columns = generate_product_data()
    trained_model = fit_table(
        columns | {"y": build_target(columns)}, features=FEATURES, **{"model": ADDITIVE} | spec
    )
    assert (
        trained_model.record.spec.model.link
        == trained_model.predictor.estimator.family.link.name
        == "identity"
    )
    assert "log_link" not in get_diagnostic_codes(trained_model)


def test_auto_link_with_explicit_family_uses_family_default_link():
    model_spec = ADDITIVE | {"family": "poisson", "link": "auto", "pairs": 0}
    trained_model = fit_table(generate_product_data(), features=FEATURES, model=model_spec)
    assert trained_model.record.spec.model.link == "log"
    assert "log_link" not in get_diagnostic_codes(trained_model)
