"""Matching of user-supplied names to column names."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection
from difflib import get_close_matches
from functools import cached_property
from itertools import islice

from engine.core.errors import EngineError

_MAX_LISTED_NAMES = 12


def _normalize_name(name: str) -> str:
    """Return `name` in NFKC form, case-folded and without surrounding whitespace."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


class NameMatcher:
    """Matches a name exactly or, failing that, ignoring case and surrounding whitespace."""

    def __init__(self, names: Collection[str]) -> None:
        """Store the `names` that can be matched."""
        self._names = names

    def find_match(self, name: str) -> str | None:
        """Return the column that matches `name`, or None if none does or the match is ambiguous."""
        if name in self._names:
            return name
        candidates = self._names_by_normalized.get(_normalize_name(name), [])
        return candidates[0] if len(candidates) == 1 else None

    def require_match(self, name: str, location: str) -> str:
        """Return the column that matches `name`, or raise `unknown_column` citing the spec's `location`."""
        match = self.find_match(name)
        if match is None:
            raise EngineError(
                "unknown_column",
                f"{location} names {name!r}, which matches no column. {self._format_hint(name)}",
            )
        return match

    def _format_hint(self, name: str) -> str:
        """Return an error hint that suggests columns similar to `name` or, if there are none, lists them."""
        suggestions = self._names_by_normalized.get(_normalize_name(name)) or get_close_matches(
            name[:100], list(islice(self._names, 2_000))
        )
        if suggestions:
            return f"Did you mean {' or '.join(map(repr, suggestions[:_MAX_LISTED_NAMES]))}?"
        return f"The columns are {format_names(self._names)}."

    @cached_property
    def _names_by_normalized(self) -> dict[str, list[str]]:
        """The column names, grouped by `_normalize_name`."""
        groups = defaultdict(list)
        for name in self._names:
            groups[_normalize_name(name)].append(name)
        return groups


def match_column(name: str, names: Collection[str]) -> str | None:
    """Return the entry of `names` that matches `name`, or None. Use `NameMatcher` for repeated lookups."""
    return NameMatcher(names).find_match(name)


def format_names(names: Collection[str]) -> str:
    """Format the first `_MAX_LISTED_NAMES` of `names` for a message, and count the omitted ones."""
    suffix = f" and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(map(repr, islice(names, _MAX_LISTED_NAMES))) + suffix
