"""Spreadsheet formulas, and a sheet writer that never interprets text as a formula or as markup."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from xlsxwriter import Workbook
from xlsxwriter.format import Format
from xlsxwriter.utility import xl_range_abs

_MAX_SHEET_NAME_LENGTH = 31
# Excel forbids some of these in a sheet's name, and the others would need escaping in a formula.
_UNSAFE_NAME_CHARACTERS = re.compile(r"[^\w×.-]+|[^\x00-\uffff]+")


@dataclass(frozen=True)
class Formula:
    """The `text` of a formula, without its `=`. It has the operators that a basis needs."""

    text: str
    is_array: bool = False  # whether its functions apply to each cell of a range

    def __str__(self) -> str:
        """Return `text`, for use inside another formula."""
        return self.text

    def __add__(self, operand: Operand) -> Formula:
        """Return the formula `(self+operand)`."""
        return _apply_operator(self, "+", operand)

    def __radd__(self, operand: Operand) -> Formula:
        """Return the formula `(operand+self)`."""
        return _apply_operator(operand, "+", self)

    def __sub__(self, operand: Operand) -> Formula:
        """Return the formula `(self-operand)`."""
        return _apply_operator(self, "-", operand)

    def __rsub__(self, operand: Operand) -> Formula:
        """Return the formula `(operand-self)`."""
        return _apply_operator(operand, "-", self)

    def __mul__(self, operand: Operand) -> Formula:
        """Return the formula `(self*operand)`."""
        return _apply_operator(self, "*", operand)

    def __truediv__(self, operand: Operand) -> Formula:
        """Return the formula `(self/operand)`."""
        return _apply_operator(self, "/", operand)

    def __rtruediv__(self, operand: Operand) -> Formula:
        """Return the formula `(operand/self)`."""
        return _apply_operator(operand, "/", self)

    def __neg__(self) -> Formula:
        """Return the formula `(-self)`."""
        return Formula(f"(-{self})")


Operand = Formula | float
CellValue = Formula | str | float | None


def _apply_operator(left_operand: Operand, operator: str, right_operand: Operand) -> Formula:
    """Return the parenthesised formula `left_operand` `operator` `right_operand`."""
    return Formula(f"({left_operand}{operator}{right_operand})")


class FormulaBackend:
    """Implements `MathBackend` for formulas."""

    def exp(self, value: Operand, /) -> Formula:
        """Return the spreadsheet's EXP of `value`."""
        return Formula(f"EXP({value})")

    def maximum(self, left_operand: Operand, right_operand: Operand, /) -> Formula:
        """Return the spreadsheet's MAX of `left_operand` and `right_operand`."""
        return Formula(f"MAX({left_operand},{right_operand})")

    def minimum(self, left_operand: Operand, right_operand: Operand, /) -> Formula:
        """Return the spreadsheet's MIN of `left_operand` and `right_operand`."""
        return Formula(f"MIN({left_operand},{right_operand})")


class SheetWriter:
    """Appends rows to a new sheet of `workbook`, named as closely to `title` as Excel allows."""

    def __init__(self, workbook: Workbook, title: str, column_widths: Iterable[int]) -> None:
        """Add the sheet `title` to `workbook`, with `column_widths` in characters."""
        self.name = _UNSAFE_NAME_CHARACTERS.sub(" ", title)[:_MAX_SHEET_NAME_LENGTH].strip()
        self.row_count = 0
        self._sheet = workbook.add_worksheet(self.name)
        # The quote prefix keeps a cell that starts with `=` as text when it is edited.
        self._text_format = workbook.add_format({"quote_prefix": True})
        self._header_format = workbook.add_format({"quote_prefix": True, "bold": True, "bottom": 1})
        self._workbook = workbook
        for column_index, column_width in enumerate(column_widths):
            self._sheet.set_column(column_index, column_index, column_width)

    def append_row(self, *values: CellValue, is_header: bool = False) -> int:
        """Write `values` from the first column of the next row, and return that row's index.

        A None value writes no cell. With `is_header`, text is bold, and row 0 is frozen.
        """
        row_index, text_format = self.row_count, self._header_format if is_header else self._text_format
        for column_index, value in enumerate(values):
            if isinstance(value, Formula):
                text = f"{{={value}}}" if value.is_array else value.text
                # The stored result is blank, so that the spreadsheet program computes it on loading.
                self._sheet.write_formula(row_index, column_index, text, None, "")
            elif isinstance(value, str):
                self._write_text(row_index, column_index, value, text_format)
            elif value is not None:
                self._sheet.write_number(row_index, column_index, value)
        if is_header and not row_index:
            self._sheet.freeze_panes(1, 0)
        self.row_count += 1
        return row_index

    def write_input(
        self, row_index: int, column_index: int, value: str | float | None, number_format: str
    ) -> None:
        """Write the initial `value` of the highlighted input cell at `row_index` and `column_index`.

        `number_format` is an Excel format code, such as "General".
        """
        input_format = self._workbook.add_format({"bg_color": "#FFF2CC", "num_format": number_format})
        if isinstance(value, str):
            self._write_text(row_index, column_index, value, input_format)
        else:
            self._sheet.write(row_index, column_index, value, input_format)

    def get_reference(
        self, row_index: int, column_index: int, row_count: int = 1, column_count: int = 1
    ) -> Formula:
        """Return the absolute range of `row_count` × `column_count` cells at `row_index`, `column_index`."""
        cell_range = xl_range_abs(
            row_index, column_index, row_index + row_count - 1, column_index + column_count - 1
        )
        return Formula(f"'{self.name}'!{cell_range}")

    def _write_text(self, row_index: int, column_index: int, text: str, cell_format: Format) -> None:
        """Write `text` to the cell at `row_index` and `column_index`, in `cell_format`."""
        if text.startswith("<r>"):
            # XlsxWriter would copy such a string into the file as XML, but it escapes each fragment.
            self._sheet.write_rich_string(row_index, column_index, text[0], text[1], text[2:], cell_format)
        else:
            self._sheet.write_string(row_index, column_index, text, cell_format)
