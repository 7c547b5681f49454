"""Seeded generators of corrupt files for fuzzing the table reader."""

import gzip
import io
import random
import zipfile
from functools import cache

from tests.support.tables import FORMATS, generate_rows, serialize_rows

_FRAGMENTS = [
    *(bytes([byte]) for byte in b'",;\t|\n\r\\{}[]:-.0 e%$#\0\xff\xc3'),
    b'""',
    b"\n\n",
    b"\xef\xbb\xbf",
]
_FRAGMENTS += [
    b"1e999",
    b"9" * 40,
    b"NaN",
    b"null",
    b"Total",
    b"31/12/9999 23:59",
    b"0000-00-00",
    b"24:00",
    b"sep=;\n",
]
_FRAGMENTS += [
    b"1,234",
    b"1.234",
    b"\\ud800",
    b"\\u0000",
    b"XFD9999",
    b"1e308",
    b"-1e308",
    b"\xc4\xb0",
    b"\xd9\xa3",
]
_OPTIONS = [
    {"header": "false"},
    {"header": "2"},
    {"decimal": ","},
    {"separator": "space"},
    {"missing": ["0,y"]},
]
_OPTIONS += [{"date_order": "ymd"}, {"encoding": "utf-16"}, {"separator": ";"}]
_OPTIONS += [
    {"types": [f"when:{kind},price:{kind}"]} for kind in ("number", "datetime", "boolean", "category")
]


@cache
def _generate_valid_file(seed):
    """Return the bytes of a valid data file in a random format chosen by `seed`, without gzip compression."""
    rng = random.Random(seed)
    content = serialize_rows(
        generate_rows(seed, rng.choice([1, 3, 8, 60])), rng.choice([*FORMATS, "csv", "csv"]), rng
    )
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def generate_corrupt_file(seed):
    """Return the bytes of a corrupt data file and a dict of read options, both generated from `seed`."""
    rng = random.Random(seed)
    content, options = (
        _generate_valid_file(rng.randrange(150)),
        rng.choice(_OPTIONS) if rng.random() < 0.25 else {},
    )
    if rng.random() < 0.25:  # short sequences of fragments exercise the parsers' edge cases
        return b"".join(
            rng.choices([*_FRAGMENTS, *[b",", b"\n", b"1", b"a"] * 12], k=rng.randrange(30))
        ), options
    if not content.startswith(b"PK") or rng.random() < 0.2:
        return _corrupt_bytes(content, rng), options
    # Corrupt a member and rebuild the archive; otherwise the CRC check would reject it before parsing.
    file, source_archive = io.BytesIO(), zipfile.ZipFile(io.BytesIO(content))
    corrupt_member = rng.choice(
        [name for name in source_archive.namelist() if name.startswith("xl/") and "theme" not in name]
    )
    with zipfile.ZipFile(file, "w") as archive:
        for name in source_archive.namelist():
            archive.writestr(
                name,
                _corrupt_bytes(source_archive.read(name), rng)
                if name == corrupt_member
                else source_archive.read(name),
            )
    return file.getvalue(), options


def generate_corrupt_text(seed):
    """Return the bytes of a 60-row CSV, JSON or JSON Lines file, corrupted at random from `seed`."""
    rng = random.Random(seed)
    content = serialize_rows(generate_rows(seed, 60), rng.choice(["csv", "csv", "json", "jsonl"]), rng)
    return _corrupt_bytes(gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content, rng)


def _corrupt_bytes(content, rng):
    """Return `content` with 1 to 6 byte ranges, chosen by `rng`, deleted or replaced.

    A replacement is one of `_FRAGMENTS`, a random byte, or three copies of the start of the range.
    """
    for _ in range(rng.choice([1, 1, 2, 6])):
        start_index = rng.randrange(min(len(content), rng.choice([100, 1 << 30])) + 1)
        end_index = start_index + rng.choice([0, 1, 1, 8, 200, len(content)])
        replacement = rng.choice(
            [b"", rng.choice(_FRAGMENTS), rng.randbytes(1), content[start_index:end_index][:300] * 3]
        )
        content = content[:start_index] + replacement + content[end_index:]
    return content
