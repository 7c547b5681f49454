"""The text format of a column's values in its source file."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter, with_config

DecimalMark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy", "ymd"]


@with_config(ConfigDict(extra="forbid", serialize_by_alias=True))
@dataclass(frozen=True)
class ValueFormat:
    """A column's number, date and boolean format, detected and interpreted by the table reader.

    A model stores one per input, and every interface reads that input's text with it. It never rescales a
    value that is sent as a number. The defaults are the behaviour of a version 1 model file.
    """

    decimal_mark: Annotated[DecimalMark, Field(alias="decimal")] = "."
    # Whether numbers have thousands separators, so that 1,234 (1.234 with a decimal comma) means 1234.
    grouped: bool = False
    # The currency or percent symbol attached to the numbers. It is removed, not applied: 30% is 30.
    unit: str | None = None
    # What a workbook cell displayed as 30% is if `unit` is None: its stored value 0.3, or the text `30%`.
    workbook_percent: Literal["stored", "displayed"] = "stored"
    # The field order of a date such as 01/02/2024. None if the file has no such date.
    date_order: DateOrder | None = None
    # A datetime's value is its local time, as seconds since 1970-01-01 00:00 on the same clock, so date
    # parts need no conversion. This field selects the clock, in minutes east of UTC:
    # - An integer, if the file's zoned times all had that offset. A zoned time is converted to it (UTC
    #   seconds + 60 * `utc_offset_minutes`), and a time without a zone is taken to be in it.
    # - None, if the file had several offsets or none. Each time is read as written, ignoring its offset.
    utc_offset_minutes: int | None = 0
    # Whether the values are times of day without dates, stored as seconds since midnight.
    clock_only: bool = False
    # For a date: the time-of-day column merged into it. That column is excluded from the default features.
    time_column: str | None = None
    # A boolean's labels for false and for true. Every other boolean word, 0 and 1 are also accepted.
    words: tuple[str, str] = ("false", "true")
    # The markers from the upload's `missing` option. They match by text and, in a number column, by value.
    missing: tuple[str, ...] = ()
    # The file's column count if it has no header, so that the column is identified only by its position.
    headerless_width: int | None = None

    @property
    def has_standard_number_syntax(self) -> bool:
        """Whether the decimal mark is "." and there are no custom missing-value markers."""
        return self.decimal_mark == "." and not self.missing


VALUE_FORMAT_ADAPTER = TypeAdapter(ValueFormat)
"""Converts a `ValueFormat` to and from its stored fields."""
