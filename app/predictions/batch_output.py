"""Streaming CSV and Parquet writers for batch output, with a bounded number of chunks in memory."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import polars as pl

# Spreadsheets evaluate a cell with this prefix as a formula, even if quoted. An apostrophe prevents that.
_FORMULA_PATTERN = r"^(?:[\t\r\n]|\s*[=+\-@＝＋－＠])"
_NUMBER_PATTERN = r"^[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?$"
_TIME_FORMATS: dict[str, Any] = {"datetime_format": "%Y-%m-%dT%H:%M:%S%.f", "time_format": "%H:%M:%S%.f"}


def write_csv(frames: Iterable[pl.DataFrame], path: Path) -> None:
    """Write `frames` to `path` as one CSV file, escaping spreadsheet formulas in the header and cells."""
    with path.open("wb") as file:
        for index, frame in enumerate(frames):
            if index == 0:
                file.write(_format_csv_header(tuple(frame.columns)))
            _escape_formulas(frame).write_csv(
                file, include_header=False, quote_style="non_numeric", **_TIME_FORMATS
            )


@lru_cache(maxsize=8)
def _format_csv_header(names: tuple[str, ...]) -> bytes:
    """Return the CSV line of the column `names`. It is cached, because it costs as much as 1,000 rows."""
    header = _escape_formulas(pl.DataFrame([names], orient="row"))
    return header.write_csv(include_header=False, quote_style="non_numeric").encode()


def write_parquet(frames: Iterable[pl.DataFrame], path: Path) -> None:
    """Write `frames`, of which there is at least one, to `path` as one Parquet file.

    Parquet has no append, so all frames but the last are first written to Arrow files.
    """
    remaining_frames, chunk_paths = iter(frames), []
    last_frame = next(remaining_frames)
    for index, frame in enumerate(remaining_frames):
        chunk_paths.append(path.with_name(f"{index}.arrow"))
        last_frame.write_ipc(chunk_paths[-1], compression="lz4")
        last_frame = frame
    query = last_frame.lazy()
    (pl.concat([pl.scan_ipc(chunk_paths, glob=False), query]) if chunk_paths else query).sink_parquet(path)


def _escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Prefix an apostrophe to each text cell that a spreadsheet would evaluate, except signed numbers."""
    text = pl.col(pl.String)
    is_formula = text.str.contains(_FORMULA_PATTERN) & ~text.str.contains(_NUMBER_PATTERN)
    return frame.with_columns(
        pl.when(is_formula).then(text.str.replace("^", "'")).otherwise(text).name.keep()
    )


WRITERS: dict[str, Callable[[Iterable[pl.DataFrame], Path], None]] = {
    "csv": write_csv,
    "parquet": write_parquet,
}
