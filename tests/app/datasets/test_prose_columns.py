"""Tests of parsing and loading long texts, and of the detection of free-text columns."""

import math

import polars as pl
import pytest

from app.core.storage import Store
from app.datasets import loader
from app.datasets.column_metadata import parse_column_infos
from app.datasets.prose_columns import mark_prose_columns
from app.datasets.stored_dataset import StoredDataset
from app.ingest.options import ReadOptions
from app.ingest.reader import read_file
from engine.data.shards import get_shard
from engine.data.table import Schema
from engine.features.text import list_texts

PARAGRAPH = 'It was "très bon", they said; 1,5 kg\tof it.\r\n\nThe total: 好吃, really! '


def store_reviews(directory, reviews, file_format="csv", has_text_statistics=True):
    """Store the texts `reviews` as a dataset in `directory`, and return the store and the dataset.

    They are parsed from a file of `file_format`. Unless `has_text_statistics`, each column's `is_prose` is
    None, as in a dataset that release 0.1.0 stored.
    """
    frame = pl.DataFrame({"id": [f"r{index}" for index in range(len(reviews))], "review": reviews})
    getattr(frame, f"write_{file_format}")(directory / "source")
    result = read_file(directory / "source", ReadOptions(), directory / "table", 1 << 30)
    columns = [column if has_text_statistics else column | {"is_prose": None} for column in result.columns]
    schema = Schema(result.rows, parse_column_infos(columns))
    return Store(str(directory), directory), StoredDataset("ds", "table", schema, result.group_rows)


@pytest.mark.parametrize("file_format", ["csv", "ndjson", "parquet"])
def test_open_source_long_texts_are_unchanged_and_included_in_size_estimate(tmp_path, file_format):
    reviews = [f"{PARAGRAPH * (70 if index else 12_000)}Number {index}." for index in range(1_100)]
    store, dataset = store_reviews(tmp_path, reviews, file_format)
    assert [column_info.is_prose for column_info in dataset.schema.columns.values()] == [False, True]
    with loader.open_source(store, dataset, ["review"], math.inf) as source:
        assert [
            text for shard in source.shards.map_shards(get_shard) for text in list_texts(shard["review"])
        ] == reviews
        assert source.shards.size_bytes > 0.8 * sum(map(len, reviews))


@pytest.mark.parametrize(("memory_limit_bytes", "is_expected_prose"), [(1e9, True), (3e8, False)])
def test_mark_prose_columns_without_statistics_samples_within_memory_limit(
    tmp_path, memory_limit_bytes, is_expected_prose
):
    """The free-text column is detected under the higher `memory_limit_bytes`, but not under the lower."""
    reviews = [f"{PARAGRAPH}Number {index}." for index in range(100)]
    store, dataset = store_reviews(tmp_path, reviews, has_text_statistics=False)
    columns = mark_prose_columns(store, dataset, memory_limit_bytes).schema.columns
    assert (columns["id"].is_prose, columns["review"].is_prose) == (False, is_expected_prose)
