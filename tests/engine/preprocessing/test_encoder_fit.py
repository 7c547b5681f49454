"""Tests of feature statistics, encoder terms, bases and term limits."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from scipy.interpolate import BSpline
from sklearn.preprocessing import PolynomialFeatures

from engine.core.errors import EngineError
from engine.data.shards import DataSource
from engine.data.table import Column, Table
from engine.preprocessing.column_accumulators import accumulate_numbers
from engine.preprocessing.context import prepare_training
from engine.preprocessing.encoder_fit import build_encoder
from engine.spec.training import TrainingSpec
from tests.support.feature_tables import SPECS, fit_table, generate_edge_case_data


def compute_feature_statistics(columns, rows_per_shard=32_768, **spec):
    """Return the `FeatureStatistics` of the arrays in `columns`, with a generated target `y`."""
    row_count = len(next(iter(columns.values())))
    table = Table.from_arrays({"y": np.sin(np.arange(row_count))} | columns)
    spec = TrainingSpec.model_validate({"target": "y"} | spec)
    return prepare_training(
        DataSource.from_table(table, rows_per_shard=rows_per_shard), spec, lambda _: None
    ).feature_statistics


def get_term_names(statistics, coding="reference"):
    """Return the term names, in display order, of the encoder for `statistics` and the category `coding`."""
    terms = build_encoder(statistics, coding).terms
    return [terms.names[index] for index in terms.display_order]


def get_diagnostic_columns(statistics):
    """Return the columns named by each diagnostic, keyed by its code."""
    return {diagnostic.code: diagnostic.columns for diagnostic in statistics.diagnostics}


def encode_dense_terms(columns, **spec):
    """Fit an encoder on `columns`, and return its dense terms with shape (rows, terms)."""
    return np.array(
        build_encoder(compute_feature_statistics(columns, **spec), "reference")
        .encode_table(Table.from_arrays(columns))
        .dense
    ).T


def make_text_array(*values):
    """Return `values` as an object array, which can contain None for missing text."""
    return np.array(values, object)


@pytest.mark.parametrize("weights", [None, "days"])
def test_feature_statistics_are_independent_of_shard_size(weights, monkeypatch):
    monkeypatch.setattr("engine.preprocessing.basis_placement.QUANTILE_ROWS", 150)
    columns = generate_edge_case_data()
    columns["temp"] = columns["temp"] * np.geomspace(1e-6, 1e6, 400)
    spec = SPECS["curved"] | {"categorical": ["size"], "weights": weights, "filter": "y > 0"}
    unsharded_statistics, *sharded_statistics = (
        compute_feature_statistics(columns, rows_per_shard, **spec) for rows_per_shard in (400, 97, 3)
    )
    assert sharded_statistics == [unsharded_statistics, unsharded_statistics]


def test_training_with_per_shard_level_codes_produces_same_model():
    full_table = Table.from_arrays(generate_edge_case_data())
    source = DataSource.from_table(full_table, rows_per_shard=30)
    recoded_shards = source.shards.derive_shards(
        lambda shard: Table(
            {name: column.drop_unused_levels() for name, column in shard.columns.items()}, shard.row_count
        )
    )
    spec = SPECS["plain"]
    assert (
        fit_table(DataSource(source.schema, recoded_shards), **spec).predictor.to_json()
        == fit_table(source, **spec).predictor.to_json()
    )


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e300])
def test_accumulate_numbers_with_cancellation_returns_correctly_rounded_mean(scale):
    rng = np.random.default_rng(0)
    values = np.r_[1e7, rng.normal(size=5_000), -1e7] * scale
    (accumulator,) = accumulate_numbers([np.r_[values, np.nan]], None)
    assert accumulator.mean == float(sum(map(Fraction, values)) / len(values))
    assert (accumulator.count, accumulator.minimum, accumulator.maximum) == (
        len(values),
        values.min(),
        values.max(),
    )


def test_encoder_on_numeric_table_reuses_input_arrays():
    columns = {"a": np.arange(50.0) ** 2, "b": np.cos(np.arange(50.0))}
    encoder = pickle.loads(pickle.dumps(build_encoder(compute_feature_statistics(columns), "full")))
    a_term, b_term = encoder.encode_table(Table.from_arrays(columns)).dense
    assert a_term is columns["a"]
    assert b_term is columns["b"]


def test_encoder_imputes_mean_and_adds_indicator_if_over_one_percent_of_values_are_missing():
    a, b = np.cos(np.arange(200.0)), np.cos(np.arange(200.0) * 2)
    a[:2], b[:3] = np.nan, np.nan
    assert get_term_names(compute_feature_statistics({"a": a, "b": b})) == ["a", "b", "b=(missing)"]
    np.testing.assert_allclose(encode_dense_terms({"a": a, "b": b})[0], [np.nanmean(a), np.nanmean(b), 1])


def test_training_with_missing_values_treats_weight_of_two_as_duplicated_row():
    columns, is_repeated = generate_edge_case_data(), np.arange(400) % 3 == 0
    spec = SPECS["plain"] | {"min_level_rows": 1}
    weighted_predictor = fit_table(columns | {"w": 1.0 + is_repeated}, weights="w", **spec).predictor
    repeated_predictor = fit_table(
        {name: np.r_[values, values[is_repeated]] for name, values in columns.items()}, **spec
    ).predictor
    unseen_table = Table.from_arrays(generate_edge_case_data(seed=1, with_unseen_values=True))
    np.testing.assert_allclose(
        weighted_predictor.predict(unseen_table).values,
        repeated_predictor.predict(unseen_table).values,
        atol=1e-9,
    )


def test_encoder_with_reference_coding_or_binary_category_omits_reference_level():
    columns = {
        "c": make_text_array("b", "a", "c", None),
        "two": make_text_array("y", "x", "y", "x"),
        "n": [10, 9, 10.0, 2.5],
    }
    statistics = compute_feature_statistics(columns, categorical=["n"])
    assert get_term_names(statistics) == ["c=b", "c=c", "c=(missing)", "two=y", "n=9", "n=10"]
    assert get_term_names(statistics, "full") == [
        "c=a",
        "c=b",
        "c=c",
        "c=(missing)",
        "two=y",
        "n=2.5",
        "n=9",
        "n=10",
    ]
    custom_reference_statistics = compute_feature_statistics(
        columns, categorical=["n"], reference={"c": "B", "two": "y", "n": 10.0}
    )
    assert get_term_names(custom_reference_statistics) == [
        "c=a",
        "c=c",
        "c=(missing)",
        "two=x",
        "n=2.5",
        "n=9",
    ]
    with pytest.raises(EngineError, match="levels of 'two' are 'x', 'y'"):
        compute_feature_statistics(columns, reference={"two": "z"})


def test_encoder_boolean_column_names_term_with_source_labels():
    table = Table.from_arrays({"y": [1, 2, 4]}).with_columns(
        {"smoker": Column("boolean", np.int32([0, 1, 1]), ("No", "Yes"))}
    )
    assert fit_table(table).predictor.encoder.terms.names == ["smoker=Yes"]
    assert fit_table(table, reference={"smoker": True}).predictor.encoder.terms.names == ["smoker=No"]


def test_encoder_without_intercept_encodes_all_levels_of_first_category():
    columns = {
        "one": np.ones(4),
        "c": make_text_array("a", "b", "a", "b"),
        "d": make_text_array("p", "p", "q", "q"),
    }
    assert get_term_names(compute_feature_statistics(columns, model={"intercept": False})) == [
        "one",
        "c=a",
        "c=b",
        "d=q",
    ]


def test_encoder_rare_levels_are_pooled_only_above_level_limit():
    frequent_levels = [f"k{index:02}" for index in range(18)] * 5
    pooled_statistics = compute_feature_statistics(
        {"c": make_text_array(*frequent_levels, "r1", "r2", "r3", "r3")}
    )
    assert (get_term_names(pooled_statistics)[-2:], get_diagnostic_columns(pooled_statistics)) == (
        ["c=k17", "c=(other)"],
        {"levels_pooled": ["c"]},
    )
    assert get_term_names(compute_feature_statistics({"c": make_text_array(*frequent_levels, "r1", "r2")}))[
        -2:
    ] == [
        "c=r1",
        "c=r2",
    ]
    assert not get_diagnostic_columns(
        compute_feature_statistics(
            {"c": make_text_array(*frequent_levels, "r1", "r2", "r3")}, min_level_rows=1
        )
    )


def test_feature_statistics_identifiers_and_constants_are_dropped_with_diagnostics():
    rng, row_count = np.random.default_rng(0), 60
    uninformative_columns = {
        "n": np.arange(1, row_count + 1),
        "shuffled": rng.permutation(row_count),
        "CustomerID": np.cumsum(rng.integers(1, 900, row_count)),
        "code": [f"u{row_index}" for row_index in range(row_count)],
        "same": np.full(row_count, 3),
        "word": ["a"] * row_count,
        "empty": np.full(row_count, np.nan),
    }
    informative_columns = {
        "year": np.arange(1950, 1950 + row_count),
        "paid": np.cumsum(rng.integers(1, 900, row_count)),
    }
    statistics = compute_feature_statistics(uninformative_columns | informative_columns, 7)
    assert (
        statistics.features == [input_column.name for input_column in statistics.inputs] == ["year", "paid"]
    )
    assert get_diagnostic_columns(statistics) == {
        "constant_column": ["same", "word", "empty"],
        "identifier_column": ["n", "shuffled", "CustomerID", "code"],
    }
    assert get_term_names(compute_feature_statistics(uninformative_columns, features=["n", "same"])) == ["n"]


def test_feature_statistics_row_number_as_only_input_is_retained():
    assert compute_feature_statistics({"x": np.arange(100)}, derive={"square": "x ** 2"}).features == [
        "x",
        "square",
    ]


def test_feature_statistics_with_only_constant_columns_raises_error():
    with pytest.raises(EngineError, match="'same'"):
        compute_feature_statistics({"same": np.ones(30)})


def test_encoder_datetime_column_yields_trend_and_non_constant_date_parts():
    timestamps = np.array(["2024-01-01T08", "2024-01-02T08", "2024-02-05T08", "NaT"], "M8[h]")
    assert get_term_names(compute_feature_statistics({"d": timestamps})) == [
        "trend(d)",
        "weekday(d)=2",
        "month(d)=2",
        "trend(d)=(missing)",
    ]


def test_encoder_interactions_match_statsmodels_formula():
    import pandas as pd
    from statsmodels.formula.api import ols

    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=200) for name in "xzy"} | {
        name: rng.choice(list("pqr"), 200) for name in "ab"
    }
    for formula, spec in {
        "a * b + x * z + x:a": {"interactions": [["a", "b"], ["x", "z"], ["x", "a"]]},
        "a + x:a": {"features": ["a"], "interactions": [["x", "a"]]},
        "a + a:b": {"features": ["a"], "interactions": [["a", "b"]]},
    }.items():
        reference, actual = ols(f"y ~ {formula}", pd.DataFrame(columns)).fit(), fit_table(columns, **spec)
        np.testing.assert_allclose(
            actual.predictor.predict(Table.from_arrays(columns)).values, reference.fittedvalues, atol=1e-10
        )
        assert len(actual.record.theta) == len(reference.params)


def test_polynomial_basis_terms_match_sklearn():
    columns = dict(zip("abc", np.random.default_rng(0).normal(size=(3, 30)), strict=True))
    basis = {"kind": "polynomial", "columns": list("abc"), "degree": 3}
    reference = PolynomialFeatures(3, include_bias=False)
    np.testing.assert_allclose(
        encode_dense_terms(columns, basis=[basis]), reference.fit_transform(np.array([*columns.values()]).T)
    )
    expected = [name.replace(" ", "*") for name in reference.get_feature_names_out(list("abc"))]
    assert (
        get_term_names(
            compute_feature_statistics(columns, basis=[basis, basis], interactions=[["a", "b"], ["c", "a"]])
        )
        == expected
    )
    assert get_term_names(
        compute_feature_statistics(columns, basis=[basis | {"cross": False, "degree": 2, "columns": ["b"]}])
    ) == [
        "a",
        "b",
        "b^2",
        "c",
    ]


def test_spline_basis_with_quantile_knots_spans_scipy_bsplines():
    x = np.random.default_rng(0).gamma(2, size=200)
    knots = np.quantile(x, np.linspace(0, 1, 5))
    reference = BSpline.design_matrix(x, np.r_[[knots[0]] * 3, knots, [knots[-1]] * 3], 3).toarray()
    actual = np.c_[np.ones(200), encode_dense_terms({"x": x}, basis=[{"kind": "spline", "columns": ["x"]}])]
    assert actual.shape == reference.shape
    np.testing.assert_allclose(actual @ np.linalg.lstsq(actual, reference)[0], reference, atol=1e-10)


def test_gaussian_and_sigmoid_bases_match_closed_form():
    x, centres = np.linspace(-3, 3, 9), np.array([-1.0, 2.0])
    basis = {"columns": ["x"], "centres": centres.tolist(), "width": 0.7}
    distance = (x[:, None] - centres) / 0.7
    np.testing.assert_allclose(
        encode_dense_terms({"x": x}, basis=[basis | {"kind": "gaussian"}]), np.exp(-(distance**2) / 2)
    )
    np.testing.assert_allclose(
        encode_dense_terms({"x": x}, basis=[basis | {"kind": "sigmoid"}]), 1 / (1 + np.exp(-distance))
    )
    fitted_basis = compute_feature_statistics(
        {"x": x}, basis=[{"kind": "gaussian", "columns": ["x"], "centres": 3}]
    ).bases[0]
    assert (fitted_basis.centres, fitted_basis.width) == ([-3, 0, 3], 3)


@pytest.mark.parametrize(
    ("x", "spec", "message"),
    [
        ([1, 2, np.inf], {}, "'x' reaches inf"),
        (
            [1, 2, 1e9],
            {"basis": [{"kind": "polynomial", "columns": ["x"], "degree": 40}]},
            r"'x\^17' reaches",
        ),
        ([1e-200, 2e-200, 4e-200], {}, "'x' varies by less than 1e-120"),
        ([1e-115, 1.000001e-115, 1e-115], {}, "'x' varies by less"),
        (
            [0, 1e-50, 3e-50],
            {"basis": [{"kind": "polynomial", "columns": ["x"], "degree": 3}]},
            r"'x\^3' varies",
        ),
    ],
)
def test_term_with_extreme_magnitude_raises_error_naming_term(x, spec, message):
    with pytest.raises(EngineError, match=message):
        compute_feature_statistics({"x": x}, **spec)


def test_levels_unknown_to_schema_count_toward_term_limit():
    columns = {"a": np.arange(1_000) % 110, "b": np.arange(1_000) % 100}
    with pytest.raises(EngineError, match="11,210 terms"):
        compute_feature_statistics(columns, categorical=["a", "b"], interactions=[["a", "b"]])


@pytest.mark.parametrize("weight", [1e-320, 1e-200, 1e200, 1.7e308])
def test_feature_statistics_with_extreme_mean_weight_raises_error(weight):
    with pytest.raises(EngineError, match="`weights` average"):
        compute_feature_statistics({"a": np.cos(np.arange(30.0)), "w": np.full(30, weight)}, weights="w")
