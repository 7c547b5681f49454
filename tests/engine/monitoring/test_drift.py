"""Tests of reference histograms and drift statuses, against NumPy, SciPy and seeded simulations."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from engine.data.table import Column, Table
from engine.monitoring.drift import _compare_counts, compute_drift
from engine.monitoring.histograms import Reference
from engine.monitoring.reference import build_empty_reference
from tests.support.drift import generate_table, measure_drift, run_drift_trial, shift_column, train_on_table

UNPENALIZED = {"penalty": "none"}


@pytest.fixture
def rng():
    """Return a seeded random generator."""
    return np.random.default_rng(5)


@pytest.fixture(scope="module")
def training_table():
    """Return 2,000 training rows, few enough that a model's drift reference includes all of them."""
    return generate_table(2_000, np.random.default_rng(0))


@pytest.fixture(scope="module")
def linear_model(training_table):
    """Return a linear model of `training_table`."""
    return train_on_table(training_table, model=UNPENALIZED)


def get_input_drift(drift, name):
    """Return the entry of the input `name` in `drift`."""
    return next(input_drift for input_drift in drift.inputs if input_drift.name == name)


def test_drift_seeded_simulations_report_only_shifted_input():
    for seed in range(10):
        is_false_positive, is_shift_detected = run_drift_trial(seed, 1_000, [200, 20_000], model=UNPENALIZED)
        assert is_false_positive == {200: False, 20_000: False}, seed
        assert is_shift_detected, seed


@pytest.mark.parametrize(
    "spec",
    [
        {"target": "bought", "model": {"penalty": "ridge", "lambda": 0.01}},
        {"target": "region", "model": {"penalty": "ridge", "lambda": 0.01}},
        {"model": {"kind": "tree", "max_depth": 2}},
        {"model": {"kind": "additive", "pairs": 0}},
        {"target": "bought", "model": {"kind": "boosting", "rounds": 60, "learning_rate": 0.5}},
        {"model": UNPENALIZED, "validation": {"kind": "time", "column": "day"}},
        {"model": UNPENALIZED, "validation": {"kind": "none"}},
    ],
)
def test_prediction_drift_each_model_kind_is_detected_only_after_input_shift(training_table, rng, spec):
    """Check that shifting `normal` flags that input, and the prediction unless the target is `region`."""
    features = ["normal", "skewed", "uniform", "count", "member"]
    trained_model, table = (
        train_on_table(training_table, features=features, **spec),
        generate_table(5_000, rng),
    )
    assert measure_drift(trained_model, table).status == "stable"
    shifted_drift = measure_drift(trained_model, shift_column(table, "normal", 2))
    assert shifted_drift.drifted_inputs == ["normal"]
    assert (shifted_drift.prediction.status == "drifted") == (spec.get("target") != "region")


def test_input_psi_and_missing_rate_match_numpy(linear_model, training_table, rng):
    table = shift_column(generate_table(3_000, rng), "normal", 0.4)
    drift, training_values = measure_drift(linear_model, table), training_table["normal"].values
    edges = [-np.inf, *np.quantile(training_values, np.arange(1, 10) / 10), np.inf]
    reference_proportions, proportions = (
        np.histogram(values, edges)[0] / len(values) for values in (training_values, table["normal"].values)
    )
    expected_psi = stats.entropy(proportions, reference_proportions) + stats.entropy(
        reference_proportions, proportions
    )
    assert get_input_drift(drift, "normal").psi == pytest.approx(expected_psi, rel=0.03)
    assert get_input_drift(drift, "sparse").missing_rate == np.isnan(table["sparse"].values).mean()


def test_g_test_p_value_is_close_to_scipy():
    count_matrix = np.array([[200, 180, 220, 190, 210, 5], [30, 25, 60, 35, 50, 0]])
    expected_p_value = stats.chi2_contingency(count_matrix, lambda_="log-likelihood").pvalue
    assert _compare_counts(count_matrix).p_value == pytest.approx(expected_p_value, rel=0.05)


@pytest.mark.parametrize(("name", "new_fraction"), [("region", 0.1), ("store", 0.4)])
def test_input_drift_unseen_levels_reports_drifted_and_unseen_rate(
    linear_model, training_table, rng, name, new_fraction
):
    """Replace `new_fraction` of the values of the column `name` with levels absent from training."""
    table = generate_table(1_000, rng)
    row_levels = np.array(table[name].levels)[table[name].values].astype(object)
    row_levels[: int(new_fraction * 1_000)] = [f"new {index}" for index in range(int(new_fraction * 1_000))]
    drift = measure_drift(linear_model, table.with_columns({name: Column.from_values(row_levels)}))
    assert drift.drifted_inputs == [name]
    assert get_input_drift(drift, name).unseen_rate == np.mean(
        ~np.isin(row_levels, training_table[name].levels)
    )


@pytest.mark.parametrize("name", ["normal", "day"])
def test_input_drift_increased_missing_rate_reports_drifted(linear_model, rng, name):
    table = generate_table(1_000, rng)
    values = np.where(np.arange(1_000) < 100, np.nan, table[name].values)
    drift = measure_drift(linear_model, table.with_columns({name: replace(table[name], values=values)}))
    assert drift.drifted_inputs == [name]


def test_input_drift_date_column_reports_only_dates_before_training_range(linear_model, rng):
    later_drift = measure_drift(linear_model, generate_table(2_000, rng, first_day=1_000))
    assert later_drift.prediction.psi > 1
    assert later_drift.status == "stable"
    assert measure_drift(linear_model, generate_table(2_000, rng, first_day=-30)).drifted_inputs == ["day"]


def test_input_drift_shifted_integer_columns_flags_age_but_not_time_indices(rng):
    def generate_rows(weeks, years, age_shift):
        """Return 1,000 rows with the columns `weeks` and `years`, and sorted ages offset by `age_shift`."""
        ages = np.sort(rng.integers(20, 70, 1_000)) + age_shift
        return Table.from_arrays(
            {"week": weeks, "year": years, "age": ages, "amount": rng.normal(size=1_000)}
        )

    table = generate_rows(np.arange(1_000) // 10, rng.integers(2020, 2025, 1_000), 0)
    trained_model = train_on_table(table, features=["week", "year", "age"], model=UNPENALIZED)
    drift = measure_drift(trained_model, generate_rows(np.full(1_000, 101), np.full(1_000, 2025), 8))
    assert drift.drifted_inputs == ["age"]
    assert [input_drift.is_time_index for input_drift in drift.inputs] == [True, True, False]


def test_drift_of_discrete_values_cast_to_float32_has_zero_psi(rng):
    values = rng.choice([0.1, 0.3, 0.7], 1_000)
    table = Table.from_arrays({"dose": values, "amount": values + rng.normal(size=1_000)})
    trained_model = train_on_table(table, features=["dose"], model=UNPENALIZED)
    drift = measure_drift(trained_model, Table.from_arrays({"dose": values.astype(np.float32)}))
    assert (drift.inputs[0].psi, drift.prediction.psi) == (0, 0)


def test_input_drift_category_used_only_in_formula_is_detected(training_table, rng):
    derived_formulas = {"is_north": "region == 'north'"}
    trained_model = train_on_table(
        training_table, derive=derived_formulas, features=["is_north"], model=UNPENALIZED
    )
    table = generate_table(1_000, rng)
    assert measure_drift(trained_model, table).status == "stable"
    swapped_column = replace(table["region"], levels=("south", "north", "east", "west"))
    assert measure_drift(trained_model, table.with_columns({"region": swapped_column})).drifted_inputs == [
        "region"
    ]


def test_input_drift_text_with_changed_length_or_vocabulary_reports_drifted(rng):
    def generate_reviews(word_prefix="w", mean_word_count=12):
        """Return 1,000 texts of about `mean_word_count` words that start with `word_prefix`, and a target."""
        reviews = [
            " ".join(f"{word_prefix}{rank}" for rank in rng.zipf(1.3, 1 + word_count) % 5_000)
            for word_count in rng.poisson(mean_word_count, 1_000)
        ]
        return Table.from_arrays({"review": [None, *reviews[1:]], "amount": rng.normal(size=1_000)})

    model_spec = {"penalty": "ridge", "lambda": 0.001}
    trained_model = train_on_table(generate_reviews(), features=["review"], text=["review"], model=model_spec)
    assert measure_drift(trained_model, generate_reviews()).status == "stable"
    assert measure_drift(trained_model, generate_reviews(mean_word_count=20)).drifted_inputs == ["review"]
    (input_drift,) = measure_drift(trained_model, generate_reviews(word_prefix="x")).inputs
    assert (input_drift.status, input_drift.unseen_rate, input_drift.missing_rate) == (
        "drifted",
        0.999,
        0.001,
    )


@pytest.mark.parametrize("row_count", [0, 1, 99])
def test_drift_under_100_rows_has_no_psi_and_insufficient_data_status(linear_model, rng, row_count):
    table = shift_column(generate_table(100, rng), "normal", 5).take_rows(slice(row_count))
    drift = measure_drift(linear_model, table)
    assert (drift.rows, drift.status) == (row_count, "insufficient_data")
    assert {
        (drift_result.psi, drift_result.status) for drift_result in (*drift.inputs, drift.prediction)
    } == {(None, "insufficient_data")}


def test_drift_empty_reference_reports_insufficient_data_with_missing_and_unseen_rates(linear_model, rng):
    predictor, table = linear_model.predictor, generate_table(500, rng)
    reference = build_empty_reference(predictor.encoder)
    drift = compute_drift(reference, reference.count_rows(predictor.encoder, table, np.zeros(500)))
    assert drift.status == "insufficient_data"
    assert [(drift_result.missing_rate, drift_result.unseen_rate) for drift_result in drift.inputs] == [
        (drift_result.missing_rate, drift_result.unseen_rate)
        for drift_result in measure_drift(linear_model, table).inputs
    ]


def test_serialized_reference_round_trips_and_has_no_level_text(linear_model):
    reference_json = linear_model.reference.model_dump_json()
    assert Reference.model_validate_json(reference_json).model_dump() == linear_model.reference.model_dump()
    assert "north" not in reference_json
    assert b"level_hashes" not in linear_model.predictor.to_json()
