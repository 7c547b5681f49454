"""Detection of a dataset's prose (free-text) columns, when a job opens the dataset."""

from dataclasses import replace

from app.core.storage import Store
from app.datasets import loader
from app.datasets.stored_dataset import StoredDataset
from app.ingest.columns.summary import TEXT_SAMPLE_SIZE, summarize_texts
from engine.data.shards import MAX_DATA_MEMORY_FRACTION
from engine.data.table import Schema
from engine.data.words import MIN_PROSE_TEXTS

# Memory of a fit with text: the strings and their terms per byte of text, and the search's coefficients.
_FIT_BYTES_PER_TEXT_BYTE = 5
_SEARCH_BYTES = 200 << 20


def mark_prose_columns(store: Store, dataset: StoredDataset, memory_limit_bytes: float) -> StoredDataset:
    """Return `dataset` with `is_prose` set for the free-text columns that a fit tokenizes by default.

    A column without text statistics, as stored by Fitwell 0.1.0, is sampled from `store`. No column is marked
    if the tokenized text would not fit in `memory_limit_bytes`, because every solver pass would then tokenize
    it again.
    """
    column_infos = dict(dataset.schema.columns)
    for name, column_info in dataset.schema.columns.items():
        if (
            column_info.type == "category"
            and column_info.is_prose is None
            and (column_info.distinct_count or 0) >= MIN_PROSE_TEXTS
        ):
            query = loader.scan_dataset(store, dataset, [name]).drop_nulls().head(TEXT_SAMPLE_SIZE)
            is_prose, mean_text_bytes = summarize_texts(loader.collect_query(query).to_series())
            column_infos[name] = replace(column_info, is_prose=is_prose, mean_text_bytes=mean_text_bytes)
    schema = Schema(dataset.schema.row_count, column_infos)
    prose_names = [name for name, column_info in column_infos.items() if column_info.is_prose]
    fit_bytes = _SEARCH_BYTES + _FIT_BYTES_PER_TEXT_BYTE * schema.estimate_text_bytes(prose_names)
    if fit_bytes > MAX_DATA_MEMORY_FRACTION * memory_limit_bytes:
        schema = replace(
            schema,
            columns=column_infos
            | {name: replace(column_infos[name], is_prose=False) for name in prose_names},
        )
    return replace(dataset, schema=schema)
