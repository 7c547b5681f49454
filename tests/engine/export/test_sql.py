"""Tests that run exported SQL on SQLite, Postgres and DuckDB, and compare it with the predictor."""

from dataclasses import replace

import numpy as np
import pytest
import sqlglot

from engine.core.errors import EngineError
from engine.data.shards import DataSource
from engine.data.table import ColumnInfo, Schema, Table
from engine.data.value_format import ValueFormat
from engine.estimators.tree.estimator import TreeEstimator
from engine.export.sql.query import export_sql
from engine.formulas.compiler import Formula
from engine.formulas.operations import OPERATIONS
from tests.support.feature_tables import SKY, SPECS, fit_table, generate_edge_case_data, get_predictor
from tests.support.formula_models import FORMULAS, generate_formula_data, iter_formula_predictors
from tests.support.sql_databases import quote_identifier


@pytest.mark.parametrize("name", SPECS)
def test_sql_export_each_model_spec_matches_predictor(database, name):
    predictor, table_columns = (
        get_predictor(name),
        generate_edge_case_data(120, seed=1, with_unseen_values=True),
    )
    database.load_table(table_columns)
    result, expected = (
        database.run_exported_query(predictor),
        predictor.predict(Table.from_arrays(table_columns)),
    )
    classes = predictor.target_encoding.classes
    assert list(result) == [*table_columns, "prediction", *(f"probability_{label}" for label in classes)]
    assert {warning.code for warning in expected.warnings} >= {"imputed", "unseen_category"}
    if not classes:
        np.testing.assert_allclose(result["prediction"], expected.values, rtol=1e-9, atol=1e-12)
        return
    assert result["prediction"] == [classes[index] for index in expected.values]
    actual = np.array([result[f"probability_{label}"] for label in classes]).T
    np.testing.assert_allclose(actual, expected.probabilities, rtol=1e-9, atol=1e-12)


def test_sql_export_every_formula_operation_matches_engine(database):
    table_columns = generate_formula_data()
    database.load_table(table_columns)
    for formula, predictor, expected in iter_formula_predictors(table_columns):
        actual = database.run_exported_query(predictor)["prediction"]
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-300, err_msg=formula)


def test_formula_examples_cover_every_operation():
    columns = Table.from_arrays(generate_formula_data()).get_schema().columns
    roots = [Formula.from_text(formula, columns).root for formula in FORMULAS]
    assert {node.op for root in roots for node in root.list_post_order()} >= OPERATIONS.keys()


def test_sql_export_formula_with_2000_terms_matches_predictor(database):
    table_columns = {"a": [0.1, 1.7, 3.0], "y": [0.0, 1, 3]}
    predictor = fit_table(table_columns, derive={"z": "+".join("a" * 2_000)}, features=["z"]).predictor
    database.load_table(table_columns)
    expected = predictor.predict(Table.from_arrays(table_columns)).values
    np.testing.assert_allclose(database.run_exported_query(predictor)["prediction"], expected, rtol=1e-9)


def test_sql_export_tree_of_depth_2000_predicts_correct_leaves(database):
    depth, base_predictor = (
        2_000,
        fit_table({"x": [0.0, 1, 3], "y": [0.0, 1, 3]}, model={"kind": "tree", "prune": 0}).predictor,
    )
    is_split_node = [node % 2 == 0 and node < 2 * depth for node in range(2 * depth + 1)]
    tree = TreeEstimator(
        feature=[0 if is_split else -1 for is_split in is_split_node],
        left=[node + 1 if is_split else -1 for node, is_split in enumerate(is_split_node)],
        threshold=[node / 2 for node in range(len(is_split_node))],
        missing_left=[False] * len(is_split_node),
        value=[float(node) for node in range(len(is_split_node))],
        rows=[1] * len(is_split_node),
    )
    database.load_table({"x": [-1.0, 999.5, 1998.5, 5000.0, np.nan]})
    assert database.run_exported_query(replace(base_predictor, estimator=tree))["prediction"] == [
        1,
        2001,
        3999,
        4000,
        4000,
    ]


def test_sql_export_duckdb_case_operands_are_column_references():
    """Check that each CASE operand is a column: DuckDB copies it into every WHEN, which slows planning."""
    rng = np.random.default_rng(0)
    table_columns = {"x": rng.random(200), "kind": rng.choice(list("abcd"), 200), "y": rng.random(200)}
    for model_spec in ({"kind": "tree", "prune": 0, "max_depth": 5}, {"penalty": "none"}):
        query = sqlglot.parse_one(
            export_sql(fit_table(table_columns, model=model_spec).predictor, "duckdb", "t"), "duckdb"
        )
        assert {
            type(case_expression.this)
            for case_expression in query.find_all(sqlglot.exp.Case)
            if case_expression.this
        } == {sqlglot.exp.Column}


@pytest.mark.slow
def test_sql_export_with_1100_features_matches_predictor(database):
    rng = np.random.default_rng(0)
    table_columns = {f"x{index}": rng.permutation(3) for index in range(1_100)}
    predictor = fit_table(
        table_columns | {"y": [1.0, 2, 4]}, model={"penalty": "ridge", "lambda": 1}
    ).predictor
    database.load_table(table_columns)
    np.testing.assert_allclose(
        database.run_exported_query(predictor)["prediction"],
        predictor.predict(Table.from_arrays(table_columns)).values,
        rtol=1e-9,
    )


def test_sql_export_zero_or_missing_exposure_predicts_null(database):
    table_columns = generate_edge_case_data(3) | {"days": np.array([0, np.nan, 2])}
    database.load_table(table_columns)
    assert [
        value is None for value in database.run_exported_query(get_predictor("poisson"))["prediction"]
    ] == [
        True,
        True,
        False,
    ]


def test_sql_export_with_dates_and_booleans_stored_as_text_matches_predictor(database):
    predictor, table_columns = get_predictor("poisson"), generate_edge_case_data(4, seed=3)
    timestamps = np.array(["2023-05-06T22:30:00", "2023-05-06T22:30:00", "2023-07-01", "NaT"], "M8[s]")
    texts = ["2023-05-07T00:30:00+02:00", "2023-05-06T22:30:00Z", "2023-07-01", ""]
    database.load_table(table_columns | {"when": texts, "open": [" TRUE", "no", "1", "f"]})
    expected = predictor.predict(
        Table.from_arrays(table_columns | {"when": timestamps, "open": [True, False, True, False]})
    )
    np.testing.assert_allclose(
        database.run_exported_query(predictor)["prediction"], expected.values, rtol=1e-9
    )


def test_sql_export_separate_time_column_is_added_to_date(database):
    timestamps = np.datetime64("2024-01-01T00") + np.arange(0, 3_000, 7)
    table = Table.from_arrays({"date": timestamps, "y": np.sin(np.arange(len(timestamps)))})
    columns = {
        "date": ColumnInfo("datetime", value_format=ValueFormat(time_column="time")),
        "y": ColumnInfo("number"),
    }
    predictor = fit_table(DataSource.from_table(table, Schema(table.row_count, columns))).predictor
    time_texts = [f"{timestamp:%H:%M}" for timestamp in timestamps[:9].tolist()]
    database.load_table({"date": timestamps[:9].astype("M8[D]"), "time": time_texts}, date="date")
    np.testing.assert_allclose(
        database.run_exported_query(predictor)["prediction"], predictor.predict(table).values[:9], rtol=1e-9
    )


def test_sql_export_quotes_and_backslashes_in_names_and_levels_are_escaped(database):
    levels = ["a'b", 'c"d', "e\\", "\\'", "f\ng", "--", "/*", "%s", "{0}"]
    name = 'it\'s "x" \\ %s {0}'
    table_columns = {name: levels * 5, "y": levels * 5}
    predictor = fit_table(table_columns, model={"kind": "tree", "prune": 0}).predictor
    database.load_table({name: levels})
    result = database.run_exported_query(predictor)
    assert result["prediction"] == levels
    assert set(result) == {name, "prediction", *(f"probability_{level}" for level in levels)}


@pytest.mark.parametrize("table", ["", "a..b", "a.b.c.d", "a\0", "_Fitwell_stage_1"])
def test_sql_export_invalid_table_name_raises_error(table):
    with pytest.raises(EngineError):
        export_sql(get_predictor("stump"), "sqlite", table)


def test_sql_export_qualified_table_name_quotes_identifiers():
    query = export_sql(get_predictor("stump"), "postgres", "sales.rows")
    assert query.startswith("SELECT")
    assert '"sales"."rows"' in query
    assert quote_identifier(SKY) in query


@pytest.mark.parametrize(
    ("spec", "has_bound"),
    [
        ({"model": {"family": "poisson", "penalty": "none"}}, False),
        ({"target_transform": "log"}, False),
        ({"model": {"family": "poisson", "penalty": "none"}, "clip": [0, 99]}, True),
    ],
)
def test_sql_export_overflowing_prediction_is_null_unless_model_has_upper_bound(database, spec, has_bound):
    predictor = fit_table({"x": [0.0, 1, 2, 3], "y": [1.0, 2, 4, 8]}, **spec).predictor
    database.load_table({"x": [5_000.0, -5_000.0, 2.0]})
    actual = database.run_exported_query(predictor)["prediction"]
    assert actual[0] == (99 if has_bound else None)
    assert actual[1:] == pytest.approx([0, 4], rel=1e-3)


@pytest.mark.parametrize("name", ["plain", "curved", "logit", "probit", "cloglog", "multinomial", "tree"])
def test_sql_export_with_extreme_inputs_matches_predictor_or_predicts_null(database, name):
    extreme_values = [1e4, -1e4, 1e-200, 5e-324, 1e200, -9e307]
    predictor, table_columns = (
        get_predictor(name),
        generate_edge_case_data(6) | {"temp": np.array(extreme_values)},
    )
    database.load_table(table_columns)
    actual, expected = (
        database.run_exported_query(predictor)["prediction"],
        predictor.predict(Table.from_arrays(table_columns)),
    )
    classes = predictor.target_encoding.classes
    expected_predictions = [classes[value] if classes else value for value in expected.values.tolist()]
    for error in expected.errors:
        for row_index in error.row_indices:
            expected_predictions[row_index] = None
    # Postgres returns NULL wherever a product might overflow.
    compared_row_indices = [
        row_index
        for row_index in range(6)
        if row_index < 4 or actual[row_index] is not None or database.dialect != "postgres"
    ]
    for row_index in compared_row_indices:
        is_number = isinstance(expected_predictions[row_index], float)
        assert actual[row_index] == (
            pytest.approx(expected_predictions[row_index], rel=1e-9)
            if is_number
            else expected_predictions[row_index]
        ), row_index


def test_sql_export_with_overflowing_or_underflowing_formula_matches_predictor(database):
    table_columns = {"a": [1.0, 2, 3, 4], "b": [2.0, 1, 5, 3], "y": [1.0, 3, 2, 7]}
    spec = {"derive": {"p": "a * b", "q": "a / b"}, "features": ["p", "q"]}
    predictor = fit_table(table_columns, **spec, model={"kind": "tree", "prune": 0}).predictor
    table_columns = {"a": [1e200, 1e-200, 1e200, 1e-200, 0.0], "b": [1e200, 1e-200, 1e-200, 1e200, 0.0]}
    database.load_table(table_columns)
    expected = predictor.predict(Table.from_arrays(table_columns)).values
    assert database.run_exported_query(predictor)["prediction"] == pytest.approx(expected)


def test_sql_export_input_output_name_conflict_requires_prefix(database):
    name = "prediction" if database.dialect == "postgres" else "Prediction"
    predictor = fit_table({name: [0.0, 1, 3], "y": [1.0, 3, 7]}).predictor
    with pytest.raises(EngineError, match=f"input '{name}' and the output 'prediction'.*`prefix`"):
        export_sql(predictor, database.dialect, "t")
    database.load_table({name: [5.0]})
    assert database.run_exported_query(predictor, prefix="new_") == {
        name: [5],
        "new_prediction": [pytest.approx(11)],
    }


def test_sql_export_unused_column_with_output_name_raises_database_error(database):
    predictor = fit_table({"x": [0.0, 1, 3], "y": [1.0, 3, 7]}).predictor
    database.load_table({"x": [5.0], "prediction": [-1.0]})
    with pytest.raises(Exception, match=r"(?i)(ambiguous|duplicate).*prediction|prediction. is ambiguous"):
        database.run_exported_query(predictor)


@pytest.mark.parametrize(
    ("dialect", "labels"),
    [("sqlite", ["a", "A"]), ("duckdb", ["a", "A"]), ("postgres", ["x" * 60 + "1", "x" * 60 + "2"])],
)
def test_sql_export_indistinguishable_probability_names_raise_error(dialect, labels):
    predictor = fit_table(
        {"x": [0.0, 1, 2, 3], "y": labels * 2}, model={"kind": "tree", "prune": 0}
    ).predictor
    with pytest.raises(EngineError, match="would be the same column"):
        export_sql(predictor, dialect, "t")


def test_sql_export_columns_with_internal_alias_names_match_predictor(database):
    rng = np.random.default_rng(0)
    names = ["source", "scored", "reserved", "_fitwell_1", "_FITWELL_2", "_fitwell_stage_1", "y"]
    table_columns = {name: rng.normal(size=20) for name in names}
    predictor = fit_table(table_columns, exclude=["_FITWELL_2"]).predictor
    database.load_table(table_columns)
    result = database.run_exported_query(predictor)
    assert list(result) == [*names, "prediction"]
    assert result["prediction"] == pytest.approx(predictor.predict(Table.from_arrays(table_columns)).values)
