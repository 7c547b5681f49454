"""Reads the rows that have errors or warnings from a batch job's output file."""

import polars as pl

from app.core.formatting import MISSING_PLACEHOLDER, format_count, truncate_middle
from app.core.storage import Store
from app.datasets.loader import collect_query
from app.predictions.batch import BatchResult
from app.web.reports.sections import Table

MAX_LISTED_ROWS = 50
_MAX_LISTED_COLUMNS = 8
_MAX_CELL_LENGTH = 80


def read_issue_tables(
    store: Store, output_key: str, batch_result: BatchResult, copied_column_count: int
) -> list[Table]:
    """Tabulate the first `MAX_LISTED_ROWS` rows with errors, and with warnings, of a batch job's output.

    A table is omitted if `batch_result` counts no such row. `output_key` is the output file in `store`. Its
    first `copied_column_count` columns come from the dataset, and identify the rows. Raise
    `DataUnavailableError` if the file can't be read.
    """
    location = store.get_location(output_key)
    output_query = (
        pl.scan_csv(location, infer_schema=False, glob=False)
        if batch_result.format == "csv"
        else pl.scan_parquet(location, glob=False)
    )
    copied_indices = range(min(copied_column_count, _MAX_LISTED_COLUMNS))
    # The names may have a prefix. `warnings` is the last column, unless `errors` follows it.
    last_index = len(batch_result.columns) - 1
    warning_index = last_index - batch_result.columns[-1].endswith("errors")
    tables = []
    for label, issue_index, counts_by_code in (
        ("Error", last_index, batch_result.error_totals),
        ("Warning", warning_index, batch_result.warning_totals),
    ):
        if not any(counts_by_code.values()):
            continue
        indices = [issue_index, *copied_indices]
        query = output_query.select(pl.nth(index).cast(pl.String).alias(str(index)) for index in indices)
        query = query.with_row_index(offset=1).drop_nulls(str(issue_index)).head(MAX_LISTED_ROWS)
        rows = [
            [
                f"{row_number:,}",
                issue_text,
                *(truncate_middle(cell or MISSING_PLACEHOLDER, _MAX_CELL_LENGTH) for cell in cells),
            ]
            for row_number, issue_text, *cells in collect_query(query).iter_rows()
        ]
        headers = ["Row", label, *(batch_result.columns[index] for index in copied_indices)]
        counts_text = ", ".join(f"{issue_count:,} {code}" for code, issue_count in counts_by_code.items())
        title = f"{format_count(sum(counts_by_code.values()), label.lower())}: {counts_text}"
        tables.append(Table(title, headers, rows, text_column_count=len(headers)))
    return tables
