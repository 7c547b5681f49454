"""Upload options that override format, layout and type detection."""

import codecs
import re
from collections.abc import Collection
from typing import Annotated, cast

from pydantic import BaseModel, ConfigDict, Field, field_validator

from app.core.errors import ServiceError
from app.ingest.values.numbers import parse_number
from engine.data.table import ColumnType
from engine.data.value_format import DateOrder, DecimalMark, ValueFormat

_SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " "}
_COLUMN_TYPE_PATTERN = r"(.+?)[:=]\s*(number|category|boolean|datetime)\s*(?:,|$)"
_QUOTED_VALUE = r'\s*"([^"]+)"\s*(?=,|$)'
_MISSING_VALUE = re.compile(f"{_QUOTED_VALUE}|[^,]+")
_ListEntry = Annotated[str, Field(max_length=20_000)]


class ReadOptions(BaseModel):
    """Parsing options. Those left unset are inferred from the file."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, serialize_by_alias=True, use_attribute_docstrings=True
    )

    separator: str | None = None
    """One character, or `comma`, `semicolon`, `tab`, `pipe` or `space` (any run of spaces and tabs)."""
    decimal_mark: DecimalMark | None = Field(None, alias="decimal")
    """The decimal mark of every number."""
    encoding: str | None = Field(None, max_length=40)
    """Text encoding, such as `utf-8`, `cp1250` or `shift_jis`."""
    header: str | None = Field(None, pattern=r"(?i)^(true|false|none|[1-9][0-9]{0,2})$")
    """The header's line number, from 1. `true` selects the first non-empty line; `false` means no header."""
    missing: list[_ListEntry] | None = Field(None, max_length=100)
    """Values to treat as missing in every column, such as `NA,-200`. If empty, `NA` may be a class.

    Repeat the option, or separate values with commas. Put a value that contains a comma in double quotes.
    """
    date_order: DateOrder | None = None
    """Order of day, month and year in dates such as 01/02/03."""
    sheet: str | None = Field(None, max_length=100)
    """The worksheet to read, by name or by position from 1."""
    types: list[_ListEntry] = Field([], max_length=1000)
    """Column types, such as `zip:category,price:number`. Invalid values become missing, with a note."""

    @field_validator("separator")
    @classmethod
    def _validate_separator(cls, value: str | None) -> str | None:
        """Return the separator character for `value`, which is a character, a name such as `tab`, or None.

        Raise `ValueError` for a character that can't delimit fields.
        """
        if value is None:
            return None
        separator = _SEPARATORS.get(value.lower(), value)
        if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\\' or separator.isalnum():
            raise ValueError(
                f"expected one ASCII punctuation mark, or comma, semicolon, tab, pipe or space, "
                f"not {value[:20]!r}"
            )
        return separator

    @field_validator("decimal_mark", mode="before")
    @classmethod
    def _resolve_decimal_name(cls, value: object) -> object:
        """Convert a `value` of `comma`, `point` or `dot` to that character; return others unchanged."""
        return {"comma": ",", "point": ".", "dot": "."}.get(value, value) if isinstance(value, str) else value

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str | None) -> str | None:
        """Return the codec `name`. Raise `ValueError` if it is unknown or is not a text file encoding."""
        if name is None:
            return None
        try:
            "a".encode(name)
            if codecs.lookup(name).name not in ("idna", "punycode", "unicode-escape", "raw-unicode-escape"):
                return name
        except LookupError, ValueError:
            pass
        raise ValueError(f"unknown encoding {name[:100]!r}; try utf-8, utf-16 or cp1252")

    @field_validator("types")
    @classmethod
    def _validate_types(cls, option_values: list[str]) -> list[str]:
        """Return the non-empty `option_values`. Raise `ValueError` if one doesn't end in `column:type`.

        An empty entry is accepted so that a reparse can clear the `types` option.
        """
        option_values = list(filter(None, option_values))
        for option_value in option_values:
            if not re.search(r"[^:=][:=]\s*(number|category|boolean|datetime)\s*$", option_value):
                raise ValueError(
                    "expected column:type, where the type is number, category, boolean or datetime, "
                    f"not {option_value[:100]!r}"
                )
        return option_values

    @property
    def missing_values(self) -> tuple[str, ...]:
        """The distinct, non-empty values in the comma-separated `missing` entries."""
        matches = (
            match for option_value in self.missing or () for match in _MISSING_VALUE.finditer(option_value)
        )
        return tuple(dict.fromkeys(filter(None, ((match[1] or match[0]).strip() for match in matches))))

    def check_missing_option(self, number_formats: Collection[ValueFormat]) -> None:
        """Raise a 422 if text such as 1,5 in the `missing` option could be either one number or two values.

        `number_formats` are the formats of the file's number columns. Quoted text is unambiguous.
        """
        for option_value in self.missing or ():
            unquoted_text = re.sub(_QUOTED_VALUE, "", option_value)
            for match in re.finditer(
                r"(?<![^,\s])(?=([-+]?[0-9.]{1,30},[0-9.]{1,30})(?![^,\s]))", unquoted_text
            ):
                text = match[1]
                if any(
                    (number_format.decimal_mark == "," or number_format.grouped)
                    and parse_number(text, number_format.decimal_mark) is not None
                    for number_format in number_formats
                ):
                    first_value, second_value = text.split(",")
                    detail = (
                        f"In `missing`, {text} may be one number or two, because this file's numbers contain "
                        f'commas. Set `missing="{text}"` for one, '
                        f"or `missing={first_value}&missing={second_value}` for two."
                    )
                    raise ServiceError(422, "ambiguous_number", detail)

    @property
    def column_types(self) -> dict[str, ColumnType]:
        """The `types` option as a mapping from column name to type."""
        pairs = (
            pair
            for option_value in self.types
            for pair in re.findall(_COLUMN_TYPE_PATTERN, option_value, re.DOTALL)
        )
        return {name.strip(): cast("ColumnType", column_type) for name, column_type in pairs}
