"""Worksheet properties that fastexcel doesn't expose, and helpers shared by the format scanners.

fastexcel allocates a sheet's entire bounding box, which one cell can extend to 17 billion cells. Such a
sheet is compacted: its empty rows and columns are removed from a copy of the workbook before it is loaded.
"""

import io
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from app.ingest import limits

# Excel's number formats by id.
BUILT_IN_FORMATS = {"9": "0%", "10": "0.00%", "46": "[h]:mm:ss"}
# A percent sign multiplies by 100 unless it is quoted, bracketed, escaped, or follows `_` or `*`.
PERCENT_FORMAT = re.compile(r'(?:"[^"]*"|\[[^]]*\]|[\\_*].|[^%])*+%')

# (first row, last row, first column).
MergedRange = tuple[int, int, int]


@dataclass(frozen=True)
class SheetMetadata:
    """The result of scanning one sheet. All row and column indices are the worksheet's, from 0."""

    compacted_workbook: bytes | None = None
    """A copy of the workbook in which the sheet has only `rows` and `columns`."""
    rows: Sequence[int] = range(1 << 31)
    columns: Sequence[int] = range(1 << 31)
    overrides: Mapping[int, Mapping[int, str]] = field(default_factory=dict)
    """The displayed text of cells that fastexcel reads differently, by column and then by row."""
    percent_counts: Mapping[int, int] = field(default_factory=dict)
    """The count of numbers with a percent format, by column."""
    merges: Sequence[MergedRange] | None = None
    """None if the format's merged ranges and error values aren't read."""
    may_have_long_decimals: bool = True
    """Some number may have over nine decimal places."""
    is_1904: bool = False
    """Serial dates count from 1904-01-01."""

    @property
    def is_compacted(self) -> bool:
        """Whether the sheet is loaded without its empty rows and columns."""
        return not isinstance(self.rows, range)

    def select_loaded_indices(
        self, row_indices: Collection[int], column_indices: Collection[int], cell_count: int
    ) -> SheetMetadata:
        """Return this metadata, set to load only `row_indices` and `column_indices` if the sheet is sparse.

        These are the non-empty rows and columns. Raise a 422 if `cell_count`, the number of stored cells, is
        too small a fraction of `len(row_indices) * len(column_indices)`.
        """
        limits.check_sparsity(len(row_indices) * len(column_indices), cell_count)
        is_sparse = bool(row_indices and column_indices) and (
            max(column_indices) - len(column_indices) >= limits.MAX_BLANK_COLUMNS
            or max(row_indices) * (max(column_indices) + 1)
            > 2 * len(row_indices) * len(column_indices) + 50_000
        )
        return replace(self, rows=sorted(row_indices), columns=sorted(column_indices)) if is_sparse else self


def replace_member(archive: zipfile.ZipFile, member: str, content: str) -> bytes:
    """Return an uncompressed copy of `archive` in which `member` has `content`."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as output_archive:
        for name in dict.fromkeys(archive.namelist()):
            output_archive.writestr(name, content if name == member else archive.read(name))
    return file.getvalue()
