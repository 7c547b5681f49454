"""Scanner of an xlsx sheet's XML (ECMA-376), for its extent, merged ranges, errors and number formats."""

import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import count, product
from string import ascii_uppercase
from xml.etree import ElementTree

import polars as pl

from app.ingest.formats.sheet_metadata import BUILT_IN_FORMATS, PERCENT_FORMAT, SheetMetadata, replace_member

_COLUMN_LETTERS = [
    "".join(letters) for length in (1, 2, 3) for letters in product(ascii_uppercase, repeat=length)
]
_COLUMN_INDICES = {letters: index for index, letters in enumerate(_COLUMN_LETTERS)}
_NAMESPACE = "(?:[a-zA-Z0-9]+:)?"
_ADDRESS = r"""\sr=["']([A-Z]{0,3})([0-9]{1,7})["']"""
# The remainder of a start tag. It excludes `<c .../>`, a cell that has a style but no value.
_START_TAG_END = "(?:[^<>]*[^/<>])?>"
_CELL_ADDRESS = rf"""\sr=["'][A-Z]{{1,3}}[0-9]{{1,7}}["']{_START_TAG_END}"""
_ROW_OR_CELL_TAG = re.compile(rf"<({_NAMESPACE}(row|c))(?=[\s/>])(?:([^<>]*?){_ADDRESS})?")
_SAMPLE_CHARACTERS = 10_000
_MERGED_RANGE = re.compile(r"""mergeCell\s+ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})""")
_ZERO_PADDED_FORMAT = re.compile(r"0{2,20}")
_DURATION_FORMAT = re.compile(r"\[(?:h+|m+|s+)\]", re.IGNORECASE)


def scan_xlsx_sheet(archive: zipfile.ZipFile, sheet_name: str) -> SheetMetadata:
    """Return the metadata of the sheet `sheet_name`. Raise a 422 if its cells are too sparse."""
    members = {name.lower(): name for name in archive.namelist()}

    def find_attributes(member_name: str, xpath: str) -> list[dict[str, str]]:
        """Return the attributes, without namespaces, of the elements at `xpath` in `xl/<member_name>`."""
        name = members.get(f"xl/{member_name}")
        elements = ElementTree.fromstring(archive.read(name)).findall(xpath) if name else []
        return [{key.rpartition("}")[2]: value for key, value in element.items()} for element in elements]

    id_by_sheet_name = {
        sheet.get("name"): sheet.get("id") for sheet in find_attributes("workbook.xml", ".//{*}sheet")
    }
    targets = {link.get("Id"): link.get("Target") for link in find_attributes("_rels/workbook.xml.rels", "*")}
    member = members.get(
        posixpath.join("/xl", targets.get(id_by_sheet_name.get(sheet_name)) or "").lower()[1:]
    )
    if member is None:
        return SheetMetadata()
    format_codes = BUILT_IN_FORMATS | {
        attributes.get("numFmtId", ""): attributes.get("formatCode", "")
        for attributes in find_attributes("styles.xml", "{*}numFmts/{*}numFmt")
    }
    formats = {
        str(index): format_codes.get(style.get("numFmtId", ""), "")
        for index, style in enumerate(find_attributes("styles.xml", "{*}cellXfs/*"))
    }
    metadata = _scan_cells(archive, member, formats)
    properties = find_attributes("workbook.xml", "{*}workbookPr")
    return replace(
        metadata, is_1904=any(attributes.get("date1904") in ("1", "true") for attributes in properties)
    )


def _scan_cells(archive: zipfile.ZipFile, member: str, formats: Mapping[str, str]) -> SheetMetadata:
    """Return the extent, merged ranges, percentages and text overrides of an xlsx sheet.

    `member` is the name of its XML file in `archive`. `formats` has the number format of each style index.
    """
    xml = archive.read(member).decode(errors="replace")
    document = pl.Series([xml])
    metadata = SheetMetadata()
    if not _is_dense_sheet(xml, document):
        if len(tags := _find_matches(document, _CELL_ADDRESS)) < (xml.count("</c>") or xml.count(":c>")):
            document = pl.Series([xml := _rewrite_addresses(xml, {}, {})])
            tags = _find_matches(document, _CELL_ADDRESS)
        row_indices, column_indices = (series.unique().to_list() for series in _parse_addresses(tags))
        metadata = metadata.select_loaded_indices(row_indices, column_indices, len(tags))
    if metadata.is_compacted:
        row_map, column_map = (dict(zip(indices, count())) for indices in (metadata.rows, metadata.columns))
        workbook = replace_member(archive, member, _rewrite_addresses(xml, row_map, column_map))
        metadata = replace(metadata, compacted_workbook=workbook)

    percent_styles = [style for style, format_code in formats.items() if PERCENT_FORMAT.match(format_code)]
    percent_cells = _find_cells(document, "s", percent_styles).filter(type="n")
    text_styles = [
        style
        for style, format_code in formats.items()
        if _ZERO_PADDED_FORMAT.fullmatch(format_code) or _DURATION_FORMAT.match(format_code)
    ]
    overrides: dict[int, dict[int, str]] = defaultdict(dict)
    for row_index, column_index, style, _, value in (
        _find_cells(document, "s", text_styles).filter(type="n").iter_rows()
    ):
        if text := _apply_number_format(float(value), formats[style]):
            overrides[column_index][row_index] = text
    for row_index, column_index, _, _, value in _find_cells(document, "t", ["e"]).iter_rows():
        overrides[column_index][row_index] = value
    return replace(
        metadata,
        overrides=overrides,
        may_have_long_decimals=any(
            map(_has_long_decimals, (pl.Series([xml[:_SAMPLE_CHARACTERS]]), document))
        ),
        percent_counts=dict(percent_cells["column"].value_counts().iter_rows()),
        merges=[
            (int(top_row_number) - 1, int(bottom_row_number) - 1, _COLUMN_INDICES[column_letters])
            for column_letters, top_row_number, bottom_row_number in _MERGED_RANGE.findall(xml)
        ],
    )


def _has_long_decimals(document: pl.Series) -> bool:
    """Return whether the XML in `document` has a number that rounding to nine decimal places changes.

    Excel writes 17 digits, so most long literals are like 1.1000000000000001, which equals 1.1.
    """
    literals = _find_matches(document, r">\s*[-+]?[0-9]*(?:\.[0-9]{10}|[.0-9]*[eE]-)[-+0-9eE]*")
    values = literals.str.strip_chars("> \t\r\n").cast(pl.Float64, strict=False)
    return values.has_nulls() or (values.round(9) != values).any()


def _is_dense_sheet(xml: str, document: pl.Series) -> bool:
    """Return whether the sheet `xml` is certainly dense enough to load with its empty rows and columns.

    `document` is `xml` as a one-element series. The range of the first and last cells must be at least 10%
    full, and contain every cell's address. This is far faster than parsing every address.
    """
    last_cell_offset = xml.rfind("</c>")
    sampled_addresses = re.findall(
        _ADDRESS,
        xml[:_SAMPLE_CHARACTERS] + xml[max(last_cell_offset - _SAMPLE_CHARACTERS, 0) : last_cell_offset + 1],
    )
    max_column_index = max((_COLUMN_INDICES.get(letters, 0) for letters, _ in sampled_addresses), default=0)
    row_count = max((int(row_number) for _, row_number in sampled_addresses), default=1)
    if (max_column_index + 1) * row_count > 10 * xml.count("</c>"):
        return False
    larger_column_pattern = _build_greater_numeral_pattern(_COLUMN_LETTERS[max_column_index], "A-Z")
    larger_row_pattern = _build_greater_numeral_pattern(str(row_count), "0-9")
    out_of_range_pattern = f"[^A-Z]|{larger_column_pattern}|[A-Z]+(?:{larger_row_pattern})"
    pattern = rf"""<c(?:>|\s(?:[^r]|r[^=]|r=[^"]|r="(?:{out_of_range_pattern})))|:c>"""
    return not document.str.contains(pattern)[0]


def _build_greater_numeral_pattern(numeral: str, digit_range: str) -> str:
    """Return a regular expression for the row numbers or column letters greater than `numeral`.

    `digit_range` is `0-9` for rows and `A-Z` for columns.
    """
    same_length_patterns = (
        f"{numeral[:i]}[{digit_range}--[{digit_range[0]}-{digit}]][{digit_range}]{{{len(numeral) - i - 1}}}"
        for i, digit in enumerate(numeral)
    )
    return "|".join([f"[{digit_range}]{{{len(numeral) + 1}}}", *same_length_patterns])


def _find_matches(document: pl.Series, pattern: str) -> pl.Series:
    """Return the matches of `pattern` in the only string of `document`. XML parsing is far slower."""
    matches: pl.Series = document.str.extract_all(pattern)[0]
    return matches


def _parse_addresses(tags: pl.Series) -> pl.DataFrame:
    """Return the zero-based `row` and `column` of the cell address, such as B7, in each XML tag of `tags`."""
    letters, row_number = tags.str.extract_groups(_ADDRESS).struct.unnest()
    indices = {text: _COLUMN_INDICES[text] for text in letters.drop_nulls().unique()}
    column = letters.replace_strict(indices, default=None, return_dtype=pl.Int64)
    return pl.DataFrame({"row": row_number.cast(pl.Int64) - 1, "column": column})


def _find_cells(document: pl.Series, attribute: str, values: list[str]) -> pl.DataFrame:
    """Return the cells in the sheet XML `document` whose XML `attribute` is one of `values`.

    The frame has the columns `row`, `column`, `style`, `type` and `value`.
    """
    condition = rf"""{attribute}=["'](?:{"|".join(values)})["']"""
    # Few sheets have such cells, and a search for the attribute is far faster than one for the element.
    if not values or not document.str.contains(condition)[0]:
        return pl.DataFrame(schema=dict.fromkeys(("row", "column", "style", "type", "value"), pl.String))
    start_tag = rf"<{_NAMESPACE}c(?:\s[^<>]*)?\s{condition}{_START_TAG_END}"
    elements = _find_matches(document, f"{start_tag}(?s:.*?)</{_NAMESPACE}c>")
    return (
        _parse_addresses(elements)
        .with_columns(
            style=elements.str.extract(r"""^[^>]*\ss=["']([0-9]+)""").fill_null("0"),
            type=elements.str.extract(r"""^[^>]*\st=["']([a-zA-Z]+)""").fill_null("n"),
            value=elements.str.extract(rf"<{_NAMESPACE}v(?:\s[^>]*)?>([^<]+)</"),
        )
        .drop_nulls()
    )


def _rewrite_addresses(xml: str, row_map: Mapping[int, int], column_map: Mapping[int, int]) -> str:
    """Add an address to every cell of `xml`, translating the indices that are in `row_map` and `column_map`.

    A row or cell without an address directly follows the previous one.
    """
    row_index = column_index = -1

    def rewrite_tag(match: re.Match[str]) -> str:
        """Return the row or cell tag prefix in `match`, with the remapped address (`r`) added to a cell."""
        nonlocal row_index, column_index
        tag, local_name, attributes, letters, row_number = match.groups("")
        if local_name == "row":
            row_index, column_index = int(row_number) - 1 if row_number else row_index + 1, -1
            return match[0]
        row_index, column_index = (
            (int(row_number) - 1, _COLUMN_INDICES[letters]) if letters else (row_index, column_index + 1)
        )
        address = (
            f"{_COLUMN_LETTERS[column_map.get(column_index, column_index)]}"
            f"{row_map.get(row_index, row_index) + 1}"
        )
        return f'<{tag} r="{address}"{attributes}'

    return _ROW_OR_CELL_TAG.sub(rewrite_tag, xml)


def _apply_number_format(number: float, format_code: str) -> str | None:
    """Format `number` as a zero-padded integer if `format_code` is all zeros, else as an h:mm:ss duration.

    A duration is in days. Return None if the text that fastexcel reads needs no replacement.
    """
    if _ZERO_PADDED_FORMAT.fullmatch(format_code):
        return f"{number:0{len(format_code)}.0f}" if number >= 0 and number.is_integer() else None
    if 0 <= number < 1 or not abs(number) <= 1e9:
        return None
    # Durations are stored in days, and values of 1 or more would otherwise be read as dates in 1900.
    minutes, seconds = divmod(round(abs(number) * 86_400), 60)
    return f"{'-' * (number < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
