"""Classification of a column's cells by syntax, accumulated over all blocks for type inference."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import polars as pl

from app.core.series import copy_string_buffers
from app.ingest.columns.first_occurrences import FirstOccurrence, LocatedCells
from app.ingest.values import dates, numbers
from engine.core.arrays import Mask
from engine.data.booleans import BOOLEAN_VALUES
from engine.data.value_format import DecimalMark
from engine.data.value_tokens import MISSING_TOKENS

MAX_LEVELS = 1_000
# Longer cells are never parsed as numbers or dates.
_MAX_VALUE_BYTES = 100
_MAX_PENDING_BLOCKS = 20
_PROBE_CELLS = 200
_MARK_NAMES: dict[DecimalMark, str] = {".": "point", ",": "comma"}
_TOKEN_MASKS = {
    "missing_token": pl.first().str.to_lowercase().is_in(list(MISSING_TOKENS)),
    "boolean": pl.first().str.to_lowercase().is_in(list(BOOLEAN_VALUES)),
    "infinite": pl.first().str.contains(numbers.INFINITY_PATTERN),
    "digit": pl.first().str.contains(r"\d"),
}
_TOKEN_PATTERN = f"(?i)^(?:{'|'.join(map(pl.escape_regex, [*MISSING_TOKENS, *BOOLEAN_VALUES]))})$"
# Matches every text that may be of a kind besides `other`. One search then rules out a column of labels.
_VALUE_PREFILTER = "|".join(
    f"(?:{pattern})"
    for pattern in (
        _TOKEN_PATTERN,
        numbers.INFINITY_PATTERN,
        numbers.FULL_WIDTH_PATTERN,
        numbers.NUMBER_PREFILTER,
        dates.DATETIME_PREFILTER,
    )
)
_MasksByKind = Mapping[str, pl.Series | Mask]


@dataclass
class ColumnObservations:
    """The count and first occurrence of each kind of cell in a column. A cell can have several kinds:

    - `non_empty`, `missing_token` (such as NA), `boolean`, `infinite`, `time_of_day`, `other`.
    - `number`, with `point` or `comma` (valid only with that decimal mark), `point?` or `comma?` (contains
      that mark and is valid with either), `with_point` or `with_comma` (contains that mark), `formatted`
      (not canonical), `code` (such as 007) and `unit:<symbol>`.
    - `date`, with `dmy` or `mdy` (valid only in that order), `order?` (valid in both, with different
      results), `ymd?` (the first part may be a two-digit year), `dotted`, `with_time`, `short_year`,
      `zoned` and `offset:<minutes>`.

    For decimal mark kinds and `with_time`, only presence is reliable: counting may stop after a match.
    """

    occurrences: dict[str, FirstOccurrence] = field(default_factory=dict)
    levels: dict[str, FirstOccurrence] = field(default_factory=dict)
    """The first distinct texts, excluding those handled as canonical numbers or ISO dates."""
    _pending: list[LocatedCells] = field(default_factory=list)

    def flush_pending_cells(self) -> ColumnObservations:
        """Classify the buffered cells and return `self`. Buffering amortizes the fixed cost per call."""
        if self._pending:
            self._classify_distinct_cells(LocatedCells.merge_distinct_cells(self._pending))
            self._pending.clear()
        return self

    def count_cells(self, kind: str) -> int:
        """Return the number of classified cells of the syntactic `kind`, such as `number` or `date`."""
        return self.occurrences[kind].cell_count if kind in self.occurrences else 0

    @property
    def value_count(self) -> int:
        """The number of cells that are neither empty nor a missing-value token."""
        return self.count_cells("non_empty") - self.count_cells("missing_token")

    def get_variants(self, kind: str) -> dict[str, FirstOccurrence]:
        """Return the first occurrence of each unit symbol (`kind` is `unit`) or UTC offset (`offset`)."""
        split_occurrences = (
            (name.partition(":"), occurrence) for name, occurrence in self.occurrences.items()
        )
        return {
            variant: occurrence for (prefix, _, variant), occurrence in split_occurrences if prefix == kind
        }

    def get_utc_offset(self) -> int | None:
        """Return the UTC offset in minutes that all zoned times have, or None if there is no such offset."""
        offsets = list(self.get_variants("offset"))
        return int(offsets[0]) if len(offsets) == 1 else None

    @property
    def is_float_parseable(self) -> bool:
        """Whether polars could parse every cell classified so far directly as Float64."""
        disqualifying_kinds = {"missing_token", "code", "comma", "with_comma", "point?", "formatted"}
        return self.count_cells("number") == self.count_cells("non_empty") and disqualifying_kinds.isdisjoint(
            self.occurrences
        )

    def observe_cells(
        self, cells: LocatedCells, iso_times: dates.LocalTimes | None, is_integer: bool = False
    ) -> None:
        """Record the kinds (number, date and so on) of one block's `cells`.

        `iso_times` has their parsed values if all are ISO 8601, and is otherwise None. `is_integer` indicates
        numeric `cells` that were parsed as integers.
        """
        first_non_null = cells.find_first_occurrence()
        if first_non_null is None:
            return
        self._record_occurrence("non_empty", first_non_null)
        if cells.texts.dtype != pl.String:
            self._record_occurrence("number", first_non_null)
            if not is_integer:
                self._detect_kind("point", cells, _classify_fractions)
        elif iso_times is not None:
            self._record_occurrence("date", first_non_null)
            times = LocatedCells(iso_times.times, cells.lines)
            self._detect_kind("with_time", times, lambda values: {"with_time": dates.has_time_of_day(values)})
            if iso_times.offsets is not None:
                self._record_offsets(cells, iso_times.offsets)
        else:
            self._observe_texts(
                cells.filter_cells(cells.texts.is_not_null()) if cells.texts.has_nulls() else cells
            )

    def _detect_kind(
        self, kind: str, cells: LocatedCells, classify_texts: Callable[[pl.Series], _MasksByKind]
    ) -> None:
        """Record the kinds that `classify_texts` finds in `cells`, unless `kind` is already recorded.

        `classify_texts` maps texts to a mask per kind. A long input is classified entirely only if its first
        `_PROBE_CELLS` entries have no cell of `kind`.
        """
        is_long = len(cells.texts) > 10 * _PROBE_CELLS
        for subset in (cells.take_first_entries(_PROBE_CELLS), cells) if is_long else (cells,):
            if kind not in self.occurrences:
                self._record_masks(subset, classify_texts(subset.texts))

    def _observe_texts(self, cells: LocatedCells) -> None:
        """Record the kinds of the non-null text `cells`.

        Unformatted numbers such as -1.5, the common case, are recorded immediately. The other cells are
        deduplicated and buffered for `flush_pending_cells`.
        """
        mark: DecimalMark = "," if any("," in text for text in cells.texts.head(20).to_list()) else "."
        is_canonical = numbers.is_canonical(cells.texts, mark)
        if is_canonical.any():
            self._record_masks(cells, {"number": is_canonical})
            classify_texts = partial(_classify_decimal_marks, mark)
            self._detect_kind(_MARK_NAMES[mark], cells.filter_cells(is_canonical), classify_texts)
        if not is_canonical.all():
            cells = cells.filter_cells(~is_canonical).drop_duplicates()
            if len(cells.texts) > MAX_LEVELS:
                self.flush_pending_cells()._classify_distinct_cells(cells)
            else:
                self._pending.append(replace(cells, texts=copy_string_buffers(cells.texts)))
                if len(self._pending) >= _MAX_PENDING_BLOCKS:
                    self.flush_pending_cells()

    def _classify_distinct_cells(self, cells: LocatedCells) -> None:
        """Record the deduplicated `cells` as levels, and record their kinds (number, date and so on)."""
        if len(self.levels) < MAX_LEVELS:
            for occurrence in cells.take_first_entries(MAX_LEVELS).iter_occurrences():
                self.levels[occurrence.text] = occurrence.merge_occurrence(self.levels.get(occurrence.text))
        is_too_long = cells.texts.str.len_bytes() > _MAX_VALUE_BYTES
        self._record_masks(cells, {"other": is_too_long})
        cells = cells.filter_cells(~is_too_long)
        if not cells.texts.str.contains(_VALUE_PREFILTER).any():
            self._record_masks(cells, {"other": np.ones(len(cells.texts), bool)})
            return
        masks = cells.texts.to_frame().select_seq(**_TOKEN_MASKS).to_dict()
        has_digits = masks.pop("digit").any()
        self._record_masks(cells, masks)
        is_recognised = masks["missing_token"].to_numpy(writable=True)
        if has_digits:
            cells = replace(cells, texts=numbers.normalize_full_width_texts(cells.texts))
            for prefilter, observe_candidates in (
                (numbers.is_number_like, self._observe_formatted_numbers),
                (dates.is_datetime_like, self._observe_dates),
            ):
                if (is_candidate := prefilter(cells.texts)).any():
                    is_valid = observe_candidates(cells.filter_cells(is_candidate))
                    is_recognised[is_candidate.to_numpy()] |= is_valid.to_numpy()
        self._record_masks(cells, {"other": ~is_recognised})

    def _observe_formatted_numbers(self, cells: LocatedCells) -> pl.Series:
        """Record the decimal marks, units and numeric identifiers (such as 007) in `cells`.

        Return a mask of the cells that are valid numbers with either decimal mark.
        """
        stripped_texts = numbers.strip_affixes(cells.texts)
        valid_masks_by_mark = {
            mark: numbers.parse_stripped_numbers(stripped_texts, mark).is_not_null() for mark in _MARK_NAMES
        }
        is_number, is_ambiguous = (
            valid_masks_by_mark["."] | valid_masks_by_mark[","],
            numbers.has_ambiguous_mark(stripped_texts),
        )
        masks = {
            "number": is_number,
            "formatted": is_number,
            "code": numbers.is_numeric_identifier(cells.texts),
        }
        for mark, name in _MARK_NAMES.items():
            masks[name] = valid_masks_by_mark[mark] & ~valid_masks_by_mark[numbers.GROUP_SEPARATORS[mark]]
            masks[f"with_{name}"] = is_number & stripped_texts.str.contains(mark, literal=True)
            masks[f"{name}?"] = is_ambiguous & masks[f"with_{name}"]
        units = numbers.apply_mask(numbers.extract_units(cells.texts), is_number)
        distinct_units = units.drop_nulls().unique(maintain_order=True)
        masks |= {f"unit:{unit}": units.eq_missing(unit) for unit in distinct_units}
        self._record_masks(cells, masks)
        return is_number

    def _observe_dates(self, cells: LocatedCells) -> pl.Series:
        """Record the date orders, times and zones of `cells`. Return the mask of valid dates and times."""
        components = dates.extract_date_components(cells.texts)
        day_first_dates, month_first_dates = (
            dates.assemble_timestamps(components, order) for order in ("dmy", "mdy")
        )
        is_date = day_first_dates.is_not_null() | month_first_dates.is_not_null()
        masks = {
            "time_of_day": dates.parse_time_of_day(cells.texts).is_not_null(),
            "date": is_date,
            "dmy": is_date & month_first_dates.is_null(),
            "mdy": is_date & day_first_dates.is_null(),
            "order?": day_first_dates != month_first_dates,
            "dotted": is_date & (components["separator"] == "."),
            "short_year": is_date & components["short_year"],
            "with_time": dates.has_time_of_day(day_first_dates.fill_null(month_first_dates)),
        }
        self._record_masks(cells, masks | {"ymd?": masks["dmy"] & dates.is_possibly_year_first(components)})
        self._record_offsets(cells, numbers.apply_mask(components["offset"], is_date))
        return is_date | masks["time_of_day"]

    def _record_offsets(self, cells: LocatedCells, offsets: pl.Series) -> None:
        """Record the first cell and the count of the `cells` with a non-null UTC offset in `offsets`.

        The first two distinct offsets are also recorded separately, which suffices to detect that they vary.
        """
        distinct_offsets = offsets.drop_nulls().unique(maintain_order=True).head(2)
        masks = {f"offset:{offset}": offsets.eq_missing(offset) for offset in distinct_offsets}
        self._record_masks(cells, masks | {"zoned": offsets.is_not_null()})

    def _record_masks(self, cells: LocatedCells, masks: _MasksByKind) -> None:
        """Record the first cell and the count of `cells` in each of `masks`, which is keyed by cell kind."""
        for kind, mask in masks.items():
            self._record_occurrence(kind, cells.find_first_occurrence(mask))

    def _record_occurrence(self, kind: str, occurrence: FirstOccurrence | None) -> None:
        """Merge `occurrence` (a cell count and first cell), unless None, into `self.occurrences[kind]`."""
        if occurrence is not None:
            self.occurrences[kind] = occurrence.merge_occurrence(self.occurrences.get(kind))


def _classify_fractions(cells: pl.Series) -> _MasksByKind:
    """Return `{"point": mask}`, where the mask selects the non-integers in the numeric `cells`."""
    values = cells.to_numpy()
    return {"point": values > np.floor(values)}


def _classify_decimal_marks(decimal_mark: DecimalMark, texts: pl.Series) -> dict[str, pl.Series]:
    """Return masks, by cell kind, of how the unformatted numbers `texts` use `decimal_mark`.

    For a point, the kinds are `with_point` (contains it), `point?` (it may be a thousands separator, as in
    1.234) and `point` (it can't be). The result is empty if no text contains the mark.
    """
    kind, has_mark = _MARK_NAMES[decimal_mark], texts.str.contains(decimal_mark, literal=True)
    if not has_mark.any():
        return {}
    is_ambiguous = numbers.has_ambiguous_mark(texts)
    return {kind: has_mark & ~is_ambiguous, f"{kind}?": is_ambiguous, f"with_{kind}": has_mark}
