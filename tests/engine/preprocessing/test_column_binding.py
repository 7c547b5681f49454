"""Tests of binding a training spec to a schema."""

import numpy as np
import pytest

from engine.core.errors import EngineError
from engine.data.table import ColumnInfo, Schema, Table
from engine.data.value_format import ValueFormat
from engine.preprocessing.column_binding import bind_spec
from engine.spec.training import TrainingSpec

NUMERIC_COLUMNS = [f"x{index}" for index in range(10)]
SCHEMA = Schema(
    100_000,
    {name: ColumnInfo("number") for name in ("Sales", "Temp ", "w", "days", "fold", *NUMERIC_COLUMNS)}
    | {
        "shop": ColumnInfo("category", distinct_count=300),
        "item": ColumnInfo("category", distinct_count=400),
        "order": ColumnInfo("category", missing_count=0, distinct_count=99_000),
        "when": ColumnInfo("datetime", value_format=ValueFormat(time_column="time")),
        "time": ColumnInfo("datetime", value_format=ValueFormat(clock_only=True)),
    },
)


def bind_spec_fields(schema=SCHEMA, **spec):
    """Bind a spec with the fields `spec` (default target: `Sales`) to `schema`."""
    return bind_spec(TrainingSpec.model_validate({"target": "Sales"} | spec), schema)


def test_bind_spec_default_features_exclude_role_columns_and_dependencies():
    bound_spec = bind_spec_fields(
        target="rate",
        derive={"rate": "Sales / days", "leak": "rate * 2", "warm": "`Temp ` > 20"},
        weights="w",
        validation={"kind": "predefined", "column": "fold"},
        exclude=NUMERIC_COLUMNS,
        filter="x0 > 0",
    )
    assert bound_spec.features == ["Temp ", "shop", "item", "when", "warm"]
    assert bound_spec.identifiers == ["order"]
    assert bound_spec.raw_columns == ["Sales", "Temp ", "w", "days", "fold", "x0", "shop", "item", "when"]


def test_bind_spec_time_validation_column_remains_a_feature():
    assert "when" in bind_spec_fields(validation={"kind": "time", "column": "when"}).features


def test_bind_spec_names_match_ignoring_case_and_surrounding_whitespace():
    spec = bind_spec_fields(
        target=" sales",
        features=["temp", "SHOP"],
        reference={"Shop": "a"},
        basis=[{"kind": "spline", "columns": ["TEMP"]}],
        interactions=[["temp", "Shop"], ["shop", "Temp"]],
        validation={"group": "Item"},
    ).spec
    assert (spec.target, spec.features, spec.reference) == ("Sales", ["Temp ", "shop"], {"shop": "a"})
    assert (spec.basis[0].columns, spec.interactions) == (["Temp "], [["Temp ", "shop"]])
    assert spec.validation.group == "item"


def test_bind_spec_ambiguous_name_raises_error_listing_candidates():
    schema = Table.from_arrays({"Sales": [1], "age": [1], "Age": [1]}).get_schema()
    assert bind_spec_fields(schema, features=["Age"]).features == ["Age"]
    with pytest.raises(EngineError, match="'age' or 'Age'"):
        bind_spec_fields(schema, features=["AGE"])


@pytest.mark.parametrize(
    ("spec", "code", "message"),
    [
        ({"exclude": ["shops"]}, "unknown_column", "`exclude` names 'shops'.*'shop'"),
        ({"features": ["Sales"]}, "invalid_spec", "is the target"),
        ({"features": ["z"], "derive": {"z": "Sales + 1"}}, "invalid_spec", "derived from the target"),
        ({"weights": "shop"}, "wrong_column_type", "`weights`"),
        ({"reference": {"w": 1}}, "wrong_column_type", "`categorical`"),
        ({"basis": [{"kind": "spline", "columns": ["when"]}]}, "wrong_column_type", "trend"),
        ({"basis": [{"kind": "spline", "columns": ["w"]}], "exclude": ["w"]}, "invalid_spec", "both"),
        ({"interactions": [["w", "W"]]}, "invalid_spec", "with itself"),
        ({"filter": "w + 1"}, "invalid_formula", "true or false"),
        ({"derive": {"w": "1"}}, "duplicate_column", "exists"),
        ({"exclude": list(SCHEMA.columns)}, "no_features", "No column"),
        (
            {"features": [], "basis": [{"kind": "polynomial", "columns": NUMERIC_COLUMNS, "degree": 10}]},
            "too_many_terms",
            "184,755 terms",
        ),
        ({"features": [], "interactions": [["shop", "item"]]}, "too_many_terms", "120,000 terms"),
    ],
)
def test_bind_spec_with_invalid_spec_raises_error_with_expected_code(spec, code, message):
    with pytest.raises(EngineError, match=message) as error:
        bind_spec_fields(**spec)
    assert error.value.code == code


def test_prepare_table_counts_formula_failures_after_filtering():
    raw_table = Table.from_arrays({"Sales": [1, 2, 3, 4, np.nan], "x": [0, -1, np.nan, 1, 1]})
    bound_spec = bind_spec_fields(raw_table.get_schema(), derive={"z": "log(x)"}, filter="Sales > 1")
    table, failure_counts = bound_spec.prepare_table(raw_table)
    assert (table["Sales"].values.tolist(), failure_counts) == ([2, 3, 4], {"z": 1})
