"""Pages of a stored dataset's rows, bounded in cells and bytes.

They are read in the parser pool, because even a small page decodes an entire row group.
"""

from collections.abc import Sequence
from typing import Any

import polars as pl

from app.core.storage import Store
from app.datasets import loader
from app.datasets.schemas import Rows
from app.datasets.stored_dataset import StoredDataset

_MAX_PAGE_CELLS = 200_000
_MAX_PAGE_TEXT_BYTES = 8 << 20


def read_rows(
    store: Store, dataset: StoredDataset, max_rows: int, start_row: int, names: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the columns `names` of up to `max_rows` rows from index `start_row`, as one dict per row.

    Datetimes are ISO 8601 text. Beyond the first row, a page has at most `_MAX_PAGE_CELLS` cells and
    `_MAX_PAGE_TEXT_BYTES` of text, which includes the column names that every row repeats.
    """
    columns = dataset.schema.columns
    max_rows = min(max_rows, _MAX_PAGE_CELLS // len(names), dataset.group_rows)
    frame = loader.collect_query(loader.scan_dataset(store, dataset, names, start_row, max_rows))
    row_bytes = pl.repeat(len("".join(names).encode()), frame.height, dtype=pl.Int64, eager=True)
    for series in frame:
        if series.dtype == pl.String:
            row_bytes += series.str.len_bytes().fill_null(0)
    frame = frame.head(max(int((row_bytes.cum_sum() <= _MAX_PAGE_TEXT_BYTES).sum()), 1))
    formatted_columns = [
        _format_datetimes(series, columns[series.name].value_format.clock_only) for series in frame
    ]
    return pl.DataFrame(formatted_columns).to_dicts()


def serialize_page(store: Store, dataset: StoredDataset, max_rows: int, start_row: int) -> bytes:
    """Return up to `max_rows` rows of `dataset` from index `start_row`, as a JSON `Rows` response body."""
    row_count = dataset.schema.row_count
    rows = read_rows(store, dataset, max_rows, min(start_row, row_count), list(dataset.schema.columns))
    end_row = start_row + len(rows)
    return (
        Rows(items=rows, next_cursor=str(end_row) if end_row < row_count else None).model_dump_json().encode()
    )


def _format_datetimes(series: pl.Series, clock_only: bool) -> pl.Series:
    """Format a datetime `series` as ISO 8601, without the date if `clock_only`. Pass other types through."""
    if series.dtype != pl.Datetime:
        return series
    return series.dt.to_string("%H:%M:%S%.f" if clock_only else "%Y-%m-%dT%H:%M:%S%.f")
