"""Entry points for parsing an upload. The format is detected from the content, never from the file name."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path, PurePosixPath
from typing import IO
from xml.etree.ElementTree import ParseError

import fastexcel
import polars as pl

from app.core.errors import ServiceError, is_disk_full_error
from app.ingest import limits
from app.ingest.formats.csv_reader import open_delimited_file
from app.ingest.formats.encoding import detect_encoding, iter_chunks, transcode_to_utf8
from app.ingest.formats.excel import open_workbook
from app.ingest.formats.json_fast import NameCheck
from app.ingest.formats.json_reader import open_json
from app.ingest.formats.parquet import open_parquet
from app.ingest.options import ReadOptions
from app.ingest.parquet_writer import WriteResult, write_table
from app.ingest.partial_file import IncompleteFileError, PartialFile
from app.ingest.raw_table import RawTable, build_empty_file_error, build_input_error
from app.ingest.schemas import Note
from engine.data.column_names import format_names

_DECOMPRESSORS = {rb"\x1f\x8b": gzip.open, rb"BZh[1-9]1AY": bz2.open, rb"\xfd7zXZ\0": lzma.open}
_ZIP_MAGIC, _XLS_MAGIC, _PARQUET_MAGIC = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15"
# Also matches invalid JSON (leading comments, single quotes), which would otherwise be misparsed as CSV.
_JSON_PREFIX = re.compile(
    rb"""(?:\s*+(?:```|//|#).*+)*+\s*+(?:\[\s*(?:[{\[]|\]\s*$|[^]\n]*,[^]\n]*\]\s*\n\[)|\{\s*["'}])"""
)
_MARKUP_PREFIX = re.compile(rb"\s*(?:<(?:!doctype|\?xml|html|table\b)|%PDF-)", re.IGNORECASE)
_MAX_COMPRESSION_LAYERS = 2
_PREFIX_BYTES = 4096
_CORRUPTION_ERRORS = (
    *(EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError, RuntimeError, OSError),
    *(ValueError, fastexcel.FastExcelError, pl.exceptions.PolarsError, pl.exceptions.PanicException),
    *(ParseError, LookupError),  # malformed XML, or XML that declares an unknown encoding
)


def read_file(path: Path, options: ReadOptions, output_path: Path, max_bytes: int) -> WriteResult:
    """Parse the file at `path` and write it to `output_path` as Parquet.

    `max_bytes` limits the decompressed size. Temporary files are created in the directory of `path`.
    """
    with open_table(path, options, max_bytes) as table:
        return write_table(table, options, output_path)


@contextmanager
def open_table(
    path: Path, options: ReadOptions, max_bytes: int, check_names: NameCheck = lambda names: None
) -> Iterator[RawTable]:
    """Detect the format of the file at `path`, and yield it as a table read with `options`.

    `max_bytes` limits the decompressed size. The file is unchanged, but temporary files are created in its
    directory. `check_names` receives the column names found so far in a JSON file, and may raise an error.
    """
    path = _decompress_file(path, max_bytes)
    prefix = _read_prefix(path)
    if prefix.startswith((_ZIP_MAGIC, _XLS_MAGIC)):
        _reject_inapplicable_options(options, "a workbook", "separator", "encoding")
        with _translate_corruption_errors("workbook"):
            table = open_workbook(path, options)
        yield table
    elif prefix.startswith(_PARQUET_MAGIC):
        _reject_inapplicable_options(options, "Parquet", "separator", "encoding", "header", "sheet")
        with _translate_corruption_errors("Parquet file"):
            yield open_parquet(path, options.decimal_mark)
    else:
        with ExitStack() as exit_stack:
            yield _open_text_table(path, options, exit_stack, check_names)


def read_partial_file(
    path: Path, options: ReadOptions, output_path: Path, final_size_bytes: int
) -> WriteResult | None:
    """Convert the ASCII CSV at `path` to Parquet at `output_path`, while it is still being uploaded.

    `final_size_bytes` is the size of the complete file. Return the same metadata as `read_file`, or None for
    other content or if the upload is slow or aborted.
    """
    with suppress(IncompleteFileError, FileNotFoundError), path.open("rb") as raw_file:
        file = PartialFile(raw_file, final_size_bytes)
        prefix = file.read(_PREFIX_BYTES)
        if not (
            options.encoding or options.sheet or _MARKUP_PREFIX.match(prefix) or _JSON_PREFIX.match(prefix)
        ):
            try:
                return write_table(open_delimited_file(file, options), options, output_path)
            except ServiceError:
                deque(iter_chunks(file), maxlen=0)  # an encoding error anywhere takes precedence
                raise
    return None


def _open_text_table(
    path: Path, options: ReadOptions, exit_stack: ExitStack, check_names: NameCheck
) -> RawTable:
    """Open the text file `path` as a JSON or delimited table, transcoding it to UTF-8 if necessary.

    `exit_stack` closes the opened files. `check_names` receives the column names found so far in a JSON file,
    and may raise an error. Raise a 422 for HTML, XML or PDF, or if one of `options` is inapplicable.
    """
    file = exit_stack.enter_context(path.open("rb"))
    encoding = options.encoding or detect_encoding(file)
    if encoding == "utf-8" and not options.encoding:
        deque(transcode_to_utf8(file, encoding), maxlen=0)  # validate without writing a copy
    elif options.encoding or encoding != "ascii":
        path = path.with_name("utf-8")
        with path.open("wb") as output:
            output.writelines(transcode_to_utf8(file, encoding))
        file = exit_stack.enter_context(path.open("rb"))
    prefix = _read_prefix(path)
    if _MARKUP_PREFIX.match(prefix):
        raise build_input_error(
            "unknown_format", "The file is a web page, XML or PDF. Save its table as CSV or xlsx."
        )
    if _JSON_PREFIX.match(prefix) and not options.separator:
        _reject_inapplicable_options(options, "JSON", "header", "sheet")
        try:
            table = open_json(file, path.parent, options.decimal_mark, check_names)
            "".join(table.names).encode()
        except UnicodeEncodeError:
            raise build_input_error(
                "malformed_json", "A string contains an unpaired surrogate. Remove it."
            ) from None
    else:
        _reject_inapplicable_options(options, "a text file", "sheet")
        table = open_delimited_file(file, options)
    if encoding == "cp1252" and not options.encoding:
        message = (
            "The file is not UTF-8, and was read as Windows-1252. If text is misdecoded, set `encoding`."
        )
        return replace(table, notes=[Note(code="encoding", message=message), *table.notes])
    return table


def _read_prefix(path: Path) -> bytes:
    """Return the first `_PREFIX_BYTES` bytes of the file at `path`."""
    with path.open("rb") as file:
        return file.read(_PREFIX_BYTES)


def _reject_inapplicable_options(options: ReadOptions, format_name: str, *option_names: str) -> None:
    """Raise a 422 if `options` sets one of `option_names`, which don't apply to the format `format_name`."""
    for name in option_names:
        if getattr(options, name) is not None:
            raise build_input_error("invalid_request", f"`{name}` doesn't apply to {format_name}. Omit it.")


@contextmanager
def _translate_corruption_errors(format_name: str) -> Iterator[None]:
    """Convert library-specific parsing errors to a 422 `damaged_file`. Disk-full errors propagate.

    `format_name`, such as `workbook`, names the file in the message.
    """
    try:
        yield
    except _CORRUPTION_ERRORS as error:
        if is_disk_full_error(error):
            raise
        detail = f"The {format_name} is corrupt, truncated or password-protected. Save and upload it again."
        raise build_input_error("damaged_file", detail) from None


def _decompress_file(path: Path, max_bytes: int) -> Path:
    """Return the path of the decompressed content of `path`, or `path` itself if it isn't compressed.

    Raise a 413 if the content exceeds `max_bytes`, and a 422 for over `_MAX_COMPRESSION_LAYERS` layers.
    """
    compressed_bytes = path.stat().st_size
    if not compressed_bytes:
        raise build_empty_file_error()
    for layer in range(_MAX_COMPRESSION_LAYERS + 1):
        with _translate_corruption_errors("compressed file"), ExitStack() as exit_stack:
            stream = _open_compressed_stream(path, exit_stack, compressed_bytes, max_bytes)
            if stream is None:
                return path
            compressed_path, path = path, path.with_name(f"unpacked-{layer}")
            with path.open("wb") as output:
                while chunk := stream.read(1 << 20):
                    limits.check_decompressed_size(compressed_bytes, output.tell() + len(chunk), max_bytes)
                    output.write(chunk)
        if layer:
            compressed_path.unlink()
    raise build_input_error(
        "unknown_format",
        f"The file has more than {_MAX_COMPRESSION_LAYERS} compression layers. Compress it at most once.",
    )


def _open_compressed_stream(
    path: Path, exit_stack: ExitStack, compressed_bytes: int, max_bytes: int
) -> IO[bytes] | BufferedIOBase | None:
    """Open the content of the gzip, bzip2, xz or single-file zip at `path`, to be closed by `exit_stack`.

    Return None for workbooks and uncompressed files. Raise a 413 if a zip's declared size exceeds
    `max_bytes`, or the maximum ratio to the upload's `compressed_bytes`.
    """
    prefix = _read_prefix(path)
    for magic, open_decompressor in _DECOMPRESSORS.items():
        if re.match(magic, prefix):
            stream: BufferedIOBase = exit_stack.enter_context(open_decompressor(path))  # type: ignore[operator]
            return stream
    if not prefix.startswith(_ZIP_MAGIC):
        return None
    archive = exit_stack.enter_context(zipfile.ZipFile(path))
    decompressed_bytes = sum(member.file_size for member in archive.infolist())
    limits.check_decompressed_size(compressed_bytes, decompressed_bytes, max_bytes)
    names = archive.namelist()
    if "[Content_Types].xml" in names or "mimetype" in names:
        if decompressed_bytes > limits.MAX_WORKBOOK_BYTES:
            detail = f"The workbook expands to over {limits.MAX_WORKBOOK_BYTES >> 20:,} MB. Save it as CSV."
            raise ServiceError(413, "body_too_large", detail)
        return None
    file_names = [
        name for name in names if not name.endswith("/") and not PurePosixPath(name).name.startswith(".")
    ]
    if len(file_names) != 1:
        raise build_input_error(
            "unknown_format", f"The archive must contain one file, but has: {format_names(file_names)}."
        )
    return exit_stack.enter_context(archive.open(file_names[0]))
