"""Tests of the default treatment of separated terms, against statsmodels on the remaining rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from engine.data.table import Table
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

ROW_COUNT = 1_200
STATSMODELS_FAMILIES = {"poisson": sm.families.Poisson(), "binomial": sm.families.Binomial()}


def generate_separated_frame(family, rare_level="z"):
    """Return a frame with a number `x`, a category `site` and a target `y` for `family`.

    The first six rows have the site `rare_level` and a target of 0, which causes separation.
    """
    rng = np.random.default_rng(5)
    x, site = rng.normal(size=ROW_COUNT), rng.choice(["b", "c", "d"], ROW_COUNT, p=[0.2, 0.5, 0.3])
    counts = rng.poisson(np.exp(-0.7 + 0.5 * x + 0.6 * (site == "d")))
    site[:6], counts[:6] = rare_level, 0
    max_target = {"poisson": np.inf, "binomial": 1, "multinomial": 2}[family]
    return pd.DataFrame({"x": x, "site": site, "y": np.minimum(counts, max_target).astype(float)})


def build_table(frame):
    """Return `frame` as a `Table`."""
    return Table.from_arrays({name: np.array(column.tolist()) for name, column in frame.items()})


def train_on_frame(frame, family, **spec):
    """Train a model of `family` on `frame` with `spec`. Return the model, and its diagnostics by code."""
    model = train_model(build_table(frame), TrainingSpec(target="y", model={"family": family}, **spec))
    return model, {diagnostic.code: diagnostic for diagnostic in model.record.diagnostics}


def build_reference_design(frame, levels):
    """Return the intercept, `x` and the indicators of `levels`, with the model's term names."""
    indicators = {f"site={level}": (frame.site == level).astype(float) for level in levels}
    return pd.DataFrame({"(intercept)": 1.0, "x": frame.x} | indicators)


def assert_same_inference(record, frame, family, levels):
    """Assert that the terms of `record` with a standard error match a statsmodels GLM of `family`.

    The reference is fitted to `frame`, with an indicator for each site in `levels`.
    """
    expected = sm.GLM(frame.y, build_reference_design(frame, levels), STATSMODELS_FAMILIES[family]).fit(
        tol=1e-12
    )
    coefficients = [coefficient for coefficient in record.theta if coefficient.std_error is not None]
    assert {coefficient.term: coefficient.value for coefficient in coefficients} == pytest.approx(
        expected.params.to_dict(), abs=1e-7
    )
    assert {coefficient.term: coefficient.std_error for coefficient in coefficients} == pytest.approx(
        expected.bse.to_dict(), rel=1e-6
    )


@pytest.mark.parametrize("family", STATSMODELS_FAMILIES)
@pytest.mark.parametrize("validation", ["kfold", "none"])
def test_fit_with_separated_level_matches_statsmodels_on_other_terms(family, validation):
    frame = generate_separated_frame(family)
    model, diagnostics = train_on_frame(frame, family, validation={"kind": validation})
    assert_same_inference(model.record, frame[6:], family, "cd")
    assert (model.record.converged, diagnostics["separation"].severity) == (True, "warning")
    assert diagnostics["separation"].message.startswith("The terms 'site=z' predict")
    assert "auto_penalty" not in diagnostics
    assert 0.1 < model.predictor.predict(build_table(frame[:6])).expected.sum() < 1


def test_default_reference_level_with_separation_is_replaced_by_most_frequent_level():
    frame = generate_separated_frame("poisson", rare_level="a")
    assert_same_inference(train_on_frame(frame, "poisson")[0].record, frame[6:], "poisson", "bd")


def test_explicit_reference_level_with_separation_is_retained_with_equal_predictions():
    frame = generate_separated_frame("poisson", rare_level="a")
    default_model, explicit_model = (
        train_on_frame(frame, "poisson", reference=value)[0] for value in ({}, {"site": "a"})
    )
    assert [coefficient.term for coefficient in explicit_model.record.theta if coefficient.std_error] == ["x"]
    expected = default_model.predictor.predict(build_table(frame)).expected
    assert explicit_model.predictor.predict(build_table(frame)).expected == pytest.approx(expected, rel=1e-5)


def test_fit_with_separated_numeric_flag_matches_statsmodels_on_other_terms():
    frame = generate_separated_frame("poisson", rare_level="b").assign(flag=(np.arange(ROW_COUNT) < 6) * 3.0)
    assert_same_inference(train_on_frame(frame, "poisson")[0].record, frame[6:], "poisson", "cd")


def test_multinomial_fit_with_separated_level_matches_statsmodels_on_other_terms():
    frame = generate_separated_frame("multinomial")
    model, _ = train_on_frame(frame, "multinomial")
    expected = sm.MNLogit(frame.y[6:], build_reference_design(frame[6:], "cd")).fit(disp=False)
    coefficients = [coefficient for coefficient in model.record.theta if coefficient.std_error]
    assert [coefficient.value for coefficient in coefficients] == pytest.approx(
        expected.params.to_numpy().T.ravel(), abs=1e-6
    )
    assert [coefficient.std_error for coefficient in coefficients] == pytest.approx(
        expected.bse.to_numpy().T.ravel(), rel=1e-5
    )
    expected_counts = model.predictor.predict(build_table(frame[:6])).probabilities.sum(axis=0)
    assert all(0.05 < expected_count < 1 for expected_count in expected_counts[1:])


def test_level_separated_only_in_one_fold_has_bounded_validation_loss():
    frame = generate_separated_frame("binomial")
    frame.loc[0, "y"] = 1
    shrunk_record, unshrunk_record = (
        train_on_frame(frame, "binomial", shrink_separated=value)[0].record for value in (None, False)
    )
    assert shrunk_record.theta == unshrunk_record.theta
    # Without shrinkage, the one positive row of the rare level gets a log loss of over 20.
    assert (
        unshrunk_record.metrics.validation["log_loss"] - shrunk_record.metrics.validation["log_loss"]
    ) * ROW_COUNT > 15


def test_resolved_spec_with_separated_level_trains_same_model():
    frame = generate_separated_frame("poisson", rare_level="a")
    record = train_on_frame(frame, "poisson")[0].record
    assert train_model(build_table(frame), TrainingSpec(**record.spec.model_dump())).record == record


def test_auto_penalty_with_separated_level_and_no_shrinkage_selects_ridge():
    model, diagnostics = train_on_frame(
        generate_separated_frame("poisson"), "poisson", shrink_separated=False
    )
    assert model.record.spec.model.penalty == "ridge"
    assert "auto_penalty" in diagnostics


def test_auto_penalty_with_many_separated_levels_selects_ridge():
    frame = generate_separated_frame("poisson")
    frame.loc[:149, "site"], frame.loc[:149, "y"] = np.char.mod("rare%d", np.arange(150) // 6), 0
    assert train_on_frame(frame, "poisson", validation={"kind": "holdout"})[0].record.lambda_ > 0
