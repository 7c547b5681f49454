"""Tests that file formats, parser paths and public datasets all produce the expected values."""

import random

import numpy as np
import pandas as pd
import pytest

from app.core.errors import ServiceError
from app.ingest.formats import csv_fast, csv_reader, json_fast
from app.ingest.values import dictionary_encoding
from tests.support.api import train_model, upload_dataset
from tests.support.fuzzing import generate_corrupt_text
from tests.support.reading import read_table
from tests.support.tables import FORMATS, generate_rows, serialize_rows


@pytest.mark.parametrize("seed", range(60))
def test_read_file_in_any_format_returns_same_values(seed):
    rng, rows = random.Random(seed), generate_rows(seed)
    file_format = FORMATS[seed // 3 % 5] if seed % 3 == 0 else "csv"
    assert read_table(serialize_rows(rows, file_format, rng)).frame.to_dicts() == rows


@pytest.mark.parametrize("seed", range(20))
def test_fast_parsers_on_corrupt_text_match_fallback_parsers(monkeypatch, seed):
    def read_values_or_error_code(min_fast_path_bytes, block_bytes):
        """Parse the corrupt text with these size thresholds, and return its values or the error code."""
        for module in (csv_fast, json_fast):
            monkeypatch.setattr(module, "_MIN_FAST_PATH_BYTES", min_fast_path_bytes)
        for module in (csv_reader, json_fast):
            monkeypatch.setattr(module, "BLOCK_BYTES", block_bytes)
        try:
            return read_table(generate_corrupt_text(seed)).values
        except ServiceError as error:
            return error.code

    monkeypatch.setattr(csv_fast, "_CHUNK_BYTES", 97)
    monkeypatch.setattr(csv_reader, "_MIN_LAST_BLOCK_BYTES", 700)
    assert read_values_or_error_code(100, 1_500) == read_values_or_error_code(1 << 30, 1 << 20)


@pytest.mark.parametrize("seed", range(30))
def test_dictionary_encoding_enabled_preserves_values_counts_and_notes(monkeypatch, seed):
    rows = generate_rows(seed, row_count=20) * 3
    content = generate_corrupt_text(seed) if seed % 2 else serialize_rows(rows, "csv", random.Random(seed))

    def read_result_or_error():
        """Parse `content` and return its values, column metadata and notes, or the error's arguments."""
        try:
            result = read_table(content, missing=["3"] if seed % 3 == 0 else None)
        except ServiceError as error:
            return error.args
        return result.values, result.columns, result.notes

    expected = read_result_or_error()
    monkeypatch.setattr(dictionary_encoding, "_SAMPLE_SIZE", 2)
    monkeypatch.setattr(dictionary_encoding, "_MAX_DISTINCT_FRACTION", 1)
    assert read_result_or_error() == expected


def test_training_on_any_upload_format_returns_same_coefficients(client):
    rng, rows = random.Random(0), generate_rows(0, row_count=120)
    spec = {"derive": {"hour": "hour(when)"}, "model": {"penalty": "none"}, "validation": {"kind": "none"}}

    def fit_coefficients(content):
        """Upload `content`, train a model and return its coefficients."""
        model_id = train_model(client, upload_dataset(client, content), "y", **spec)["model_id"]
        return [term["value"] for term in client.get(f"/models/{model_id}").json()["theta"]]

    expected = fit_coefficients(pd.DataFrame(rows).to_csv(index=False))
    assert len(expected) >= 8
    for file_format in (*FORMATS, *["csv"] * 7):
        np.testing.assert_allclose(
            fit_coefficients(serialize_rows(rows, file_format, rng)), expected, rtol=1e-12
        )


# Row count; counts of number, category, boolean and datetime columns; target column.
PUBLIC_TABLES = {
    "AirQualityUCI.csv": (9_357, 13, 0, 0, 2, "CO(GT)"),
    "SeoulBikeData.csv": (8_760, 10, 2, 1, 1, "Rented Bike Count"),
    "adult.csv": (32_561, 6, 9, 0, 0, "Age"),
    "ames_train.csv": (1_460, 38, 42, 1, 0, "SalePrice"),
    "auto-mpg.csv": (398, 8, 1, 0, 0, "mpg"),
    "bank.csv": (4_521, 7, 6, 4, 0, "y"),
    "california_housing.csv": (20_640, 9, 1, 0, 0, "median_house_value"),
    "ex2data2.txt": (118, 3, 0, 0, 0, "column_3"),
    "microchip.csv": (118, 3, 0, 0, 0, "accepted"),
    "mushrooms.csv": (8_124, 0, 22, 1, 0, "type"),
    "penguins.csv": (344, 5, 3, 0, 0, "species"),
    "play_tennis.csv": (14, 0, 4, 1, 0, "PlayTennis"),
    "telco_churn.csv": (7_043, 4, 12, 5, 0, "Churn"),
    "titanic_train.csv": (891, 7, 5, 0, 0, "Survived"),
    "winequality-red.csv": (1_599, 12, 0, 0, 0, "quality"),
}


@pytest.mark.parametrize("name", PUBLIC_TABLES)
@pytest.mark.slow
def test_upload_public_table_without_options_infers_types_and_trains(client, public_data, name):
    *expected, target = PUBLIC_TABLES[name]
    dataset = upload_dataset(client, public_data / "tables" / name)
    types = [column["type"] for column in dataset["columns"]]
    assert [dataset["rows"], *map(types.count, ("number", "category", "boolean", "datetime"))] == expected
    assert train_model(client, dataset, target)["metrics"]["train"]


def test_read_file_air_quality_matches_published_first_row(public_data):
    first_row = read_table((public_data / "tables" / "AirQualityUCI.csv").read_bytes()).frame.row(
        0, named=True
    )
    assert (str(first_row["Date"]), first_row["CO(GT)"], first_row["AH"]) == (
        "2004-03-10 18:00:00",
        2.6,
        0.7578,
    )


def test_read_file_ames_na_tokens_are_levels_only_in_text_columns(public_data):
    path = public_data / "tables" / "ames_train.csv"
    actual, expected = read_table(path.read_bytes()).frame, pd.read_csv(path, keep_default_na=False)
    for name in ("Alley", "MasVnrType"):
        assert actual[name].to_list() == expected[name].tolist()
    np.testing.assert_array_equal(actual["LotFrontage"], pd.read_csv(path)["LotFrontage"])
