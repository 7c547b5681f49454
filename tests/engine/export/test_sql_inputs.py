"""Tests of how exported SQL reads each value. An expected None is a NULL prediction."""

import unicodedata
from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest

from engine.data.value_format import ValueFormat
from engine.features.inputs import Input
from engine.prediction.predictor import Predictor
from tests.support.feature_tables import fit_table

IMPUTED_MEAN = 4 / 3


def parse_values_with_sql_export(database, values, input_type, sql_type="text", **format_fields):
    """Store `values` in `database` as `sql_type`, and map each to the number that exported SQL parses.

    The exported model is the identity on one input of `input_type`, whose format has `format_fields`. A
    missing value maps to `IMPUTED_MEAN`, and an unreadable one to None.
    """
    base_predictor = fit_table({"z": [0.0, 1, 3], "y": [0.0, 1, 3]}).predictor
    formula = "(x - '1970-01-01') * 86400" if input_type == "datetime" else "x + 0"
    inputs = [Input(name="x", type=input_type, spelling=ValueFormat(**format_fields))]
    encoder_fields = base_predictor.encoder.model_dump() | {"inputs": inputs, "derive": {"z": formula}}
    estimator = replace(base_predictor.estimator, theta=np.array([[0.0], [1.0]]))
    predictor = Predictor(
        type(base_predictor.encoder).model_validate(encoder_fields), estimator, base_predictor.target_encoding
    )
    database.load_table({"x": np.array(list(values), object)}, x=sql_type)
    return dict(zip(values, database.run_exported_query(predictor)["prediction"], strict=True))


def parse_epoch_seconds(iso_text):
    """Return the naive ISO 8601 timestamp `iso_text` as seconds since the Unix epoch."""
    return (datetime.fromisoformat(iso_text) - datetime(1970, 1, 1)).total_seconds()


@pytest.mark.parametrize(
    ("format_fields", "expected"),
    [
        (
            {"missing": ("-999", "unknown")},
            {" 1.125 ": 1.125, "-2e-3": -0.002, "+.5": 0.5, "1 234": 1234, "1,234.5": 1234.5, "(30)": -30}
            | dict.fromkeys(
                ["NA", "n/a", "", "  ", None, "-", "NaN", "-999", "-999.0", "unknown"], IMPUTED_MEAN
            )
            | dict.fromkeys(["12abc", "1,234", "5%", "1e999", "inf", "0x10", "1_0", "+-1", "1 2", "(-3)"]),
        ),
        (
            {"grouped": True, "unit": "$"},
            {"$1,234": 1234, "-$5": -5, "($1,234.50)": -1234.5, "12,34,567": 1234567, "7": 7, "€5": None},
        ),
        (
            {"decimal_mark": ",", "grouped": True, "unit": "%", "missing": ("-200",)},
            {"1.234": 1234, "1,125": 1.125, "12,5\u00a0%": 12.5, "−3%": -3, "-200,0": IMPUTED_MEAN},
        ),
        # One value with the other decimal mark makes the ambiguous values unreadable.
        ({"decimal_mark": ",", "grouped": True}, {"1.125": None, "1.5": 1.5, "2": 2}),
        ({}, {"1.125": None, "1,5": None, "2": 2}),
    ],
)
def test_sql_export_number_text_is_read_in_model_format(database, format_fields, expected):
    assert parse_values_with_sql_export(database, expected, "number", **format_fields) == expected


def test_sql_export_numeric_sql_column_ignores_decimal_mark_of_text_format(database):
    expected = {0.7: 0.7, 1.125: 1.125, -200.0: IMPUTED_MEAN, None: IMPUTED_MEAN}
    actual = parse_values_with_sql_export(
        database, expected, "number", "real", decimal_mark=",", grouped=True, missing=("-200,0",)
    )
    assert actual == pytest.approx(expected, rel=1e-15)


def test_sql_export_boolean_text_is_parsed_or_predicts_null(database):
    expected = {
        "Ja": 1,
        "nein": 0,
        " TRUE": 1,
        "0.0": 0,
        "NA": IMPUTED_MEAN,
        "9": IMPUTED_MEAN,
        "maybe": None,
    }
    assert (
        parse_values_with_sql_export(database, expected, "boolean", words=("nein", "Ja"), missing=("9",))
        == expected
    )


@pytest.mark.parametrize(
    ("format_fields", "expected"),
    [
        (
            {"utc_offset_minutes": -420},
            dict.fromkeys(
                [
                    *("2024-01-10T08:00:00", "2024-01-10 08:00", "2024-01-10 15:00:00+00", "1704898800"),
                    *("2024-01-10T15:00:00Z", "2024-01-10T20:30:00.000+05:30", "2024-01-10 07:00 -0800"),
                    *("10 Jan 2024 8:00 AM", "January 10, 2024 8am MST"),
                ],
                "2024-01-10T08:00",
            )
            | dict.fromkeys(["20240301", "2024-03", "Mar 2024", "2024/3/1", "1-mar-24"], "2024-03-01")
            | dict.fromkeys(["2000-02-29", "1900-03-01", "2024-12-31 23:59:59"], "same")
            | dict.fromkeys(["2023-02-29", "2024-13-01", "2024-01-10 25:00", "03/04/2024", "now", "45000"])
            | dict.fromkeys(["2024-01-10 08:00 BST", "2024-01-10x", "2024.5"]),
        ),
        ({"utc_offset_minutes": None}, {"2024-01-10T08:00:00-07:00": "2024-01-10T08:00"}),
        (
            {"date_order": "dmy"},
            {"03/04/2024": "2024-04-03", "25.12.69 18:30": "1969-12-25T18:30", "1.2.10": None},
        ),
        ({"date_order": "mdy"}, {"3/4/24 12:05 am": "2024-03-04T00:05", "2024-03-04": "same"}),
        # One date in the other order makes the ambiguous dates unreadable.
        ({"date_order": "mdy"}, {"03/04/2024": None, "25/04/2024": None, "2024-03-04": "same"}),
        (
            {"clock_only": True},
            {"6:30 pm": "1970-01-01T18:30", "18.30.00": "1970-01-01T18:30", "18.30": None},
        ),
    ],
)
def test_sql_export_date_text_is_read_in_model_format(database, format_fields, expected):
    expected = {
        text: expected_time and parse_epoch_seconds(text if expected_time == "same" else expected_time)
        for text, expected_time in expected.items()
    }
    actual = parse_values_with_sql_export(database, expected, "datetime", **format_fields)
    assert actual == pytest.approx(expected, abs=1e-3)


def test_sql_export_typed_timestamps_are_converted_to_model_utc_offset(database):
    text, expected = "2024-01-10 15:00:00+00", parse_epoch_seconds("2024-01-10T08:00")
    for value, sql_type in (
        (text, "timestamptz"),
        (1704898800, "bigint"),
        ("2024-01-10 08:00:00", "timestamp"),
    ):
        actual = parse_values_with_sql_export(
            database, [value, None], "datetime", sql_type, utc_offset_minutes=-420
        )
        assert actual == pytest.approx({value: expected, None: IMPUTED_MEAN}, abs=1e-3)
    assert parse_values_with_sql_export(
        database, ["1900-01-01"], "datetime", "date", missing=("1900-01-01",)
    ) == {"1900-01-01": IMPUTED_MEAN}
    if database.dialect != "sqlite":  # the offset that the model needs has been discarded
        assert parse_values_with_sql_export(
            database, [text], "datetime", "timestamptz", utc_offset_minutes=None
        ) == {text: None}


def match_levels_with_sql_export(database, levels, values, sql_type="text"):
    """Store `values` in `database` as `sql_type`, and map each to the level that exported SQL matches.

    The model is trained on `levels`. An unmatched value maps to "unseen", and an unreadable one to None.
    """
    targets = 2.0 ** np.arange(len(levels))
    training_columns = {"x": np.array(levels * 9, object), "y": np.tile(targets, 9)}
    predictor = fit_table(training_columns, model={"penalty": "none"}).predictor
    database.load_table({"x": np.array(list(values), object)}, x=sql_type)
    level_by_prediction = dict(zip(targets, levels, strict=True)) | {round(targets.mean(), 6): "unseen"}
    predictions = database.run_exported_query(predictor)["prediction"]
    return {
        value: prediction and level_by_prediction[round(prediction, 6)]
        for value, prediction in zip(values, predictions, strict=True)
    }


def test_sql_export_levels_match_by_text_then_by_number(database):
    levels = ["4.1", "4.10", "2.50", "007", "3", "12345678901234567", "x"]
    expected = {
        "4.1": "4.1",
        "4.10": "4.10",
        "4.100": None,
        "2.5": "2.50",
        "7": "007",
        "3.0": "3",
        "8": "unseen",
    }
    assert match_levels_with_sql_export(database, levels, expected) == expected
    expected = {4.1: None, 2.5: "2.50", 7.0: "007", 3.0: "3", 8.0: "unseen"}
    assert match_levels_with_sql_export(database, levels, expected, "double precision") == expected
    expected = {12345678901234567: "12345678901234567", 12345678901234568: None, 7: "007"}
    assert match_levels_with_sql_export(database, levels, expected, "bigint") == expected


def test_sql_export_unnormalized_unicode_text_matches_normalized_level(database):
    levels = ["café", "서울", "a", "(missing)", "NA"]
    expected = {unicodedata.normalize("NFD", level): level for level in levels}
    expected |= {"\ufeff a\u3000": "a", "Москва": "unseen", "cafe": "unseen", "café": "café"}
    assert match_levels_with_sql_export(database, levels, expected) == expected


def test_sql_export_case_insensitive_collation_is_ignored(database):
    if database.dialect == "postgres":
        database.connection.execute(
            "CREATE COLLATION IF NOT EXISTS nocase "
            "(provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
        )
    expected = {"a": "a", "A": "A", "B": "unseen", " b": "b"}
    assert (
        match_levels_with_sql_export(database, ["a", "A", "b"], expected, "text COLLATE nocase") == expected
    )


def test_sql_export_levels_loaded_as_booleans_predict_null(database):
    assert match_levels_with_sql_export(database, ["yes", "no", "maybe"], [True, False], "boolean") == {
        True: None,
        False: None,
    }
