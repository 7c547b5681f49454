"""A synthetic table, serialised in many formats by third-party writers."""

import csv
import gzip
import io
import json
import random
from datetime import datetime, timedelta, timezone

import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter

_DATE_FORMATS = [
    "%Y-%m-%d %H:%M:%S",
    "%d/%m/%Y %H:%M",
    "%m/%d/%Y %I:%M %p",
    "%d.%m.%y %H:%M",
    "%B %d, %Y %H:%M",
]
_DATE_FORMATS += ["%d-%b-%Y %H:%M", "zoned"]
_BOOLEAN_WORDS = [("false", "true"), ("No", "Yes"), ("F", "T"), ("n", "y"), ("FALSCH", "WAHR")]
FORMATS = ["csv", "xlsx", "parquet", "json", "jsonl"]


def generate_rows(seed, row_count=40):
    """Return `row_count` random dicts with text, datetime, float, boolean and missing values."""
    rng = random.Random(seed)
    rows = [
        {
            "city": rng.choice(["Zürich", "São Paulo", 'The "Bay", CA', "Two\nlines; €"]),
            "when": datetime(2024, 1, 13) + timedelta(minutes=rng.randrange(500_000)),
            "price": round(rng.uniform(-500, 20_000), 2),
            "member": rng.random() < 0.5,
            "rate": None if rng.random() < 0.1 else round(rng.gauss(0, 1), 4),
        }
        for _ in range(row_count)
    ]
    return [row | {"y": round(row["price"] / 1000 + 3 * row["member"] + rng.gauss(0, 1), 2)} for row in rows]


def serialize_rows(rows, format, rng):
    """Return `rows` as the bytes of a `format` file. `rng` chooses value formats, layout and compression."""
    content = {"csv": _serialize_csv, "xlsx": _serialize_xlsx, "parquet": _serialize_parquet}.get(
        format, _serialize_json
    )(rows, rng, format)
    return gzip.compress(content) if rng.random() < 0.2 else content


def _add_grid_padding(header, body, rng):
    """Return `header` and `body` as a grid with random title rows, empty rows and empty columns."""
    body = list(body)
    left_padding, right_padding = [""] * rng.randrange(2), [""] * rng.randrange(3)
    for _ in range(rng.randrange(3)):
        body.insert(rng.randrange(1, len(body) + 1), [""] * len(header))
    titles = rng.choice([[], [["Sales report"]], [["Sales, 2024"], ["Printed:", "2024-05-01"], []]])
    return [*titles, *([*left_padding, *row, *right_padding] for row in (header, *body))]


def _serialize_csv(rows, rng, _):
    """Return `rows` as CSV, with a random dialect, encoding, and number, date and boolean formats."""
    decimal_mark, thousands_separator = rng.choice(
        [(".", ""), (".", ","), (",", ""), (",", "."), (",", " "), (".", "'")]
    )
    date_format, words = rng.choice(_DATE_FORMATS), rng.choice(_BOOLEAN_WORDS)
    missing_marker, padding = rng.choice(["", "NA", "?", "-", "null"]), rng.choice(["", "", " "])

    def format_value(value):
        """Return the cell `value` as text in the enclosing CSV's boolean, number, date or missing format."""
        if isinstance(value, bool):
            return rng.choice([str, str.upper, str.lower])(words[value])
        if isinstance(value, float):
            return f"{value:,}".translate(str.maketrans({",": thousands_separator, ".": decimal_mark}))
        if isinstance(value, datetime) and date_format == "zoned":
            zone = timedelta(minutes=30 * rng.randrange(-10, 10))
            return value.replace(tzinfo=timezone(zone)).isoformat()  # varying offsets are read as local times
        return (
            value.strftime(date_format)
            if isinstance(value, datetime)
            else missing_marker
            if value is None
            else value
        )

    body = [[padding + format_value(value) + padding for value in row.values()] for row in rows]
    file, quoting = io.StringIO(), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    line_end = rng.choice(["\n", "\r\n", "\r"])
    writer = csv.writer(file, delimiter=rng.choice(",;\t|"), quoting=quoting)
    writer.writerows(_add_grid_padding(list(rows[0]), body, rng))
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
    return file.getvalue().replace("\r\n", line_end).encode(encoding)


def _serialize_xlsx(rows, rng, _):
    """Return `rows` as an Excel workbook, with random title rows, empty rows and empty columns."""
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "dd/mm/yy hh:mm"}) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate(
            _add_grid_padding(list(rows[0]), [list(row.values()) for row in rows], rng)
        ):
            sheet.write_row(index, 0, row)
    return file.getvalue()


def _serialize_parquet(rows, rng, _):
    """Return `rows` as Parquet with a random compression codec."""
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, compression=rng.choice(["snappy", "zstd", "none"]))
    return file.getvalue()


def _serialize_json(rows, rng, format):
    """Return `rows` as JSON or JSON Lines, according to `format`, with a random layout and encoding."""
    options = {"default": datetime.isoformat, "ensure_ascii": rng.random() < 0.5}
    if format == "jsonl":
        text = "".join(json.dumps(row, **options) + "\n" for row in rows)
    else:
        text = json.dumps(rng.choice([rows, {"rows": rows}]), indent=rng.choice([None, 2]), **options)
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
