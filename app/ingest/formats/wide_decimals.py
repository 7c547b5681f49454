"""Reading of Parquet decimals of over 38 digits, which polars can't decode.

A copy of the file declares them as bytes, and an expression then formats their values.
"""

import re
import shutil
from decimal import Decimal
from pathlib import Path
from typing import TypeGuard

import polars as pl

from engine.data.value_format import DecimalMark

_MAX_DECIMAL_DIGITS = 38
_VARINT = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
# The end of a SchemaElement in Thrift's compact protocol: converted_type DECIMAL, scale, a precision of over
# 38 (zigzag-encoded, so over 0x4c), and the optional field_id and logicalType.
_WIDE_DECIMAL_ANNOTATION = re.compile(
    rb"\x25\x0a\x15V\x15(?:[\x4e-\x7e]|[\x80-\xff][\x01-\x7f])(?:\x15V)?(?:[\x1c\x2c]\\\x15V\x15V\0\0)?\0".replace(
        b"V", _VARINT
    )
)


def is_wide_decimal(dtype: pl.DataType) -> TypeGuard[pl.Decimal]:
    """Return whether `dtype` is a decimal of over 38 digits."""
    return isinstance(dtype, pl.Decimal) and dtype.precision > _MAX_DECIMAL_DIGITS


def write_unannotated_copy(path: Path) -> Path:
    """Copy the Parquet file `path` with decimals of over 38 digits declared as bytes; return the new path."""
    copy_path = Path(shutil.copyfile(path, path.with_name("unannotated.parquet")))
    with copy_path.open("r+b") as file:
        file.seek(-8, 2)
        footer_bytes = int.from_bytes(file.read(4), "little")
        footer_offset = file.seek(-8 - footer_bytes, 2)
        # Renaming the key hides the Arrow schema, which also declares the decimals.
        footer = file.read(footer_bytes).replace(b"\x0cARROW:schema", b"\x0cARROW:unused")
        footer = _WIDE_DECIMAL_ANNOTATION.sub(b"\0", footer)
        file.seek(footer_offset)
        file.write(footer + len(footer).to_bytes(4, "little") + b"PAR1")
        file.truncate()
    return copy_path


def format_wide_decimals(name: str, scale: int, decimal_mark: DecimalMark | None) -> pl.Expr:
    """Return the expression that formats the big-endian unscaled integers in the column `name` as text.

    Each is multiplied by 10^-`scale`, and written with `decimal_mark` (default: a point).
    """

    def format_decimal(unscaled_bytes: bytes) -> str:
        """Format the big-endian `unscaled_bytes` × 10^-`scale`, with `decimal_mark` (default: a point)."""
        text = f"{Decimal(f'{int.from_bytes(unscaled_bytes, signed=True)}e{-scale}'):f}"
        return (text.rstrip("0").rstrip(".") if scale > 0 else text).replace(".", decimal_mark or ".")

    return pl.selectors.by_name(name).as_expr().map_elements(format_decimal, pl.String)
