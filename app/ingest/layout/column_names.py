"""Normalization and deduplication of column names."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from app.ingest.limits import MAX_NAME_CHARACTERS
from app.ingest.raw_table import build_input_error, quote_text
from app.ingest.schemas import Note
from engine.data.value_tokens import normalize_unicode

_CONTROL_CHARACTERS = re.compile(r"\s*[\x00-\x1f\x7f\u00a0][\s\x00-\x1f\x7f]*")


def deduplicate_names(
    raw_names: Sequence[str], positions: Sequence[int] = ()
) -> tuple[list[str], Mapping[int, Note]]:
    """Return normalized, unique names, and a note by column index for each empty or duplicate name.

    `positions` has each column's index in the file, if that differs from its index in `raw_names`. Raise a
    422 if a name exceeds `MAX_NAME_CHARACTERS`.
    """
    positions = positions or range(len(raw_names))
    for position, name in zip(positions, raw_names, strict=True):
        if len(name) > MAX_NAME_CHARACTERS:
            detail = (
                f"Column {position + 1}'s name ({quote_text(name)}) has over {MAX_NAME_CHARACTERS:,} "
                "characters. Shorten it, or set `separator` or `header`."
            )
            raise build_input_error("name_too_long", detail)
    names = [_CONTROL_CHARACTERS.sub(" ", normalize_unicode(name)).strip() for name in raw_names]
    used_names, notes = set(names), {}
    name_counts: Counter[str] = Counter()
    for index, name in enumerate(names):
        name_counts[name] += 1
        if name and name_counts[name] == 1:
            continue
        generated_name = f"{name}_{name_counts[name]}" if name else f"column_{positions[index] + 1}"
        while generated_name in used_names:
            generated_name += "_"
        used_names.add(generated_name)
        names[index] = generated_name
        code, cause = (
            ("repeated_name", f"repeats the name {name!r}") if name else ("blank_name", "has no name")
        )
        notes[index] = Note(
            code=code,
            message=f"Column {positions[index] + 1} {cause}, and is now {generated_name!r}.",
            columns=[generated_name],
        )
    return names, notes


def build_empty_columns_note(indices: Sequence[int]) -> Note:
    """Build the note for the dropped columns at `indices`, which have neither a name nor a value."""
    positions = ", ".join(str(index + 1) for index in indices[:20]) + ", …" * (len(indices) > 20)
    return Note(code="empty_columns", message=f"Columns with no name or value were dropped: {positions}.")
