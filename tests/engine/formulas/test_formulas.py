"""Tests of formula parsing, type checking, evaluation and derived columns."""

import json
import math
import pickle
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from engine.core.errors import EngineError
from engine.data.table import Table
from engine.formulas.compiler import Formula
from engine.formulas.derived_columns import DerivedColumns
from tests.support.server import ROOT

TABLE = Table.from_arrays(
    {
        "a": [4.0, -1.0, 0.0, np.nan],
        "Unit Price": [2.0, 3.0, 5.0, 7.0],
        "sky": np.array(["it's wet", "3", None, "dry"], object),
        "open": [True, False, True, False],
        "day": np.array(["2024-02-29T18:30", "2021-01-03", "1969-12-31T23:00", "NaT"], "M8[s]"),
    }
)


def evaluate_formula(text, table=TABLE):
    """Evaluate `text` on `table`, and return Python values with None for missing."""
    column = Formula.from_text(text, table.get_schema().columns).evaluate_rows(table.columns, table.row_count)
    if column.is_coded:
        names = [False, True] if column.type == "boolean" else column.levels
        return [None if code < 0 else names[code] for code in column.values]
    return [None if math.isnan(value) else value for value in column.values.tolist()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + a * 2 ^ 3", [33, -7, 1, None]),
        ("-a ** 2", [-16, -1, 0, None]),
        ("` unit price ` / A", [0.5, -3, None, None]),
        ("log(a)", [math.log(4), None, None, None]),
        ("sqrt(a) + exp(a * 1000) * 0", [None, None, 0, None]),
        ("a % 3 + a // 3", [2, 1, 0, None]),
        ("clip(a, 0, `Unit Price`) + max(a, 1) - min(a, 1, 0)", [6, 2, 1, None]),
        ("-1 <= a < 4", [False, True, True, None]),
        ("a > 0 and open", [True, False, False, False]),
        ("a > 0 OR NOT open", [True, True, False, True]),
        ('sky in ["it\'s wet", 3.0]', [True, True, None, False]),
        ("sky != 'it''s wet'", [False, True, None, True]),
        ("a not in (0, -1)", [True, False, False, None]),
        ("'big' if a > 0 else sky", ["big", "3", None, None]),
        ("coalesce(a, 9) + is_missing(sky)", [4, -1, 1, 9]),
        ("cut(a, [-1, 0])", ["(0, inf)", "(-inf, -1]", "(-1, 0]", None]),
        ("cut(a, [0], ['low', 'high'])", ["high", "low", "low", None]),
        ("day >= '2021-01-03'", [True, True, False, None]),
        ("floor(day + 1 - '2021-01-01')", [1155, 3, -18_628, None]),
    ],
)
def test_formula_valid_text_returns_expected_values(text, expected):
    assert evaluate_formula(text) == expected


def test_date_parts_random_timestamps_match_strftime():
    seconds = np.random.default_rng(0).integers(-4e9, 4e9, 2_000)
    table = Table.from_arrays({"d": seconds.astype("M8[s]")})
    timestamps = [datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=offset) for offset in seconds.tolist()]
    patterns = {"year": "Y", "month": "m", "day": "d", "week": "V", "weekday": "u", "dayofyear": "j"}
    for date_part, pattern in (patterns | {"hour": "H", "minute": "M", "second": "S"}).items():
        assert evaluate_formula(f"{date_part}(d)", table) == [
            int(timestamp.strftime(f"%{pattern}")) for timestamp in timestamps
        ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os')", "no function"),
        ("a.real", "no column"),
        ("a[0]", "only arithmetic"),
        ("lambda: 1", "unexpected character ':'"),
        ("[a for a in sky]", "not a valid formula"),
        ("a = 1", "Compare with =="),
        ("Unit Price * 2", "backticks"),
        ("skye == 'dry'", "Did you mean 'sky'"),
        ("sky + 1", "'sky' is text"),
        ("sky < 'a'", "no order"),
        ("hour(a)", "needs a date"),
        ("day > 'soon'", "not a date"),
        ("a == null", "is_missing"),
        ("cut(a, [2, 1])", "must be strictly ascending"),
        ("log(a, 2)", "takes 1"),
        ("1e999", "too large"),
        ("", "not a valid formula"),
        pytest.param("(" * 300 + "a" + ")" * 300, "nests", id="brackets"),
        pytest.param("-" * 3_000 + "a", "nests", id="signs"),
        pytest.param("a" + " " * 4_000, "limit is 4,000", id="long"),
        pytest.param("(0 < " * 40 + "a" + " < 1)" * 40, "more than 8,000 operations", id="doubling"),
    ],
)
def test_formula_invalid_text_raises_error_naming_cause(text, message):
    with pytest.raises(EngineError, match=message):
        evaluate_formula(text)


@pytest.mark.parametrize("repeated_suffix", ["+a", "-a*.1", "/1.01*a", "+.1"])
def test_formula_operator_chain_at_length_limit_matches_python_eval(repeated_suffix):
    text = "a" + repeated_suffix * (3_999 // len(repeated_suffix))
    table = Table.from_arrays({"a": [1.001, -0.7]})
    assert evaluate_formula(text, table) == [eval(text, {"a": a}) for a in (1.001, -0.7)]


def test_formula_long_chain_of_dates_evaluates_after_pickling():
    formula = Formula.from_text("day" + "-day+day" * 499, TABLE.get_schema().columns)
    result = pickle.loads(pickle.dumps(formula)).evaluate_rows(TABLE.columns, TABLE.row_count)
    np.testing.assert_array_equal(result.values, TABLE["day"].values)


def test_formula_overflowing_nested_power_returns_missing():
    assert evaluate_formula("9 ** 9 ** 9 ** 9") == [None] * 4


def test_derived_columns_with_forward_reference_evaluate_after_pickling():
    derived_columns = DerivedColumns.from_texts({"c": "B + 1", "b": "a * 2"}, TABLE.get_schema().columns)
    derived_columns.add_to_table(TABLE)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(derived_columns)).add_to_table(TABLE)["c"].values, [9, -1, 1, np.nan]
    )


def test_derived_columns_cycle_raises_error_with_path():
    with pytest.raises(EngineError, match="x -> y -> z -> x"):
        DerivedColumns.from_texts({"w": "x", "x": "y + a", "y": "z", "z": "x"}, TABLE.get_schema().columns)


def test_formula_fuzzed_text_evaluates_or_is_rejected_within_resource_limits():
    command = [sys.executable, "-m", "tests.support.feature_fuzzing", "formulas", "1000"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    outcomes = json.loads(process.stdout)
    assert not outcomes["failed"], process.stderr
    assert min(outcomes["accepted"], outcomes["rejected"]) > 200
