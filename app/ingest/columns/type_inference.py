"""Inference of each column's type and value format from its observations."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from app.core.errors import ServiceError
from app.ingest.columns.observations import ColumnObservations
from app.ingest.options import ReadOptions
from app.ingest.raw_table import build_input_error
from engine.data.booleans import BOOLEAN_PAIRS
from engine.data.table import ColumnType
from engine.data.value_format import DateOrder, DecimalMark, ValueFormat
from engine.data.value_tokens import MISSING_TOKENS

# Fraction of invalid cells tolerated in a number or datetime column; 1 is tolerated if 3 or more are valid.
_MAX_INVALID_FRACTION = 0.05
_TIME_NAME = re.compile(r"time|hour|clock|zeit|heure|hora|\bora\b|tijd|\btid\b", re.IGNORECASE)
_NEUTRAL_WORD = re.compile(r"start|local|utc|gmt|[a-z]{1,2}t|of|day|uhr|stamp|[hms]+|.")


@dataclass(frozen=True)
class ColumnPlan:
    """The type and value format with which a column is converted."""

    type: ColumnType
    value_format: ValueFormat
    error: ServiceError | None = None
    """An ambiguity error, deferred to the end of the pass because a later row may resolve it."""

    def has_same_conversion(self, other_plan: ColumnPlan) -> bool:
        """Return whether the column type and format of `other_plan` convert cells as those of `self` do."""
        get_fields = attrgetter("decimal_mark", "date_order", "clock_only", "time_column")
        return self.type == other_plan.type and get_fields(self.value_format) == get_fields(
            other_plan.value_format
        )


def is_invalid_count_tolerated(valid_count: int, invalid_count: int) -> bool:
    """Return whether a type still applies to a column in which `invalid_count` cells fail to parse.

    The limit is `_MAX_INVALID_FRACTION` of all cells, and at least one cell if `valid_count` is 3 or more.
    """
    return invalid_count <= max(_MAX_INVALID_FRACTION * (valid_count + invalid_count), valid_count >= 3)


@dataclass(frozen=True)
class TypeInferrer:
    """Inference of column plans for one table. `forced_types` and `options` override the observations."""

    names: Sequence[str]
    forced_types: Mapping[str, ColumnType]
    options: ReadOptions
    separator: str | None
    """The field separator, or None if the table is not delimited text."""
    line_label: str

    def infer_plans(self, all_observations: Sequence[ColumnObservations]) -> list[ColumnPlan]:
        """Infer the type and value format of each column from its entry in `all_observations`.

        Return one plan per column. An ambiguous column's plan has `error` set.
        """
        columns = [
            (name, observations, self.forced_types.get(name) or _infer_type(observations))
            for name, observations in zip(self.names, all_observations, strict=True)
        ]
        # Decimal marks and date orders observed in other columns resolve an ambiguous column.
        kinds_by_type = defaultdict[ColumnType, set[str]](set)
        for _, observations, column_type in columns:
            kinds_by_type[column_type].update(observations.occurrences)
        table_marks, table_orders = (
            kinds_by_type["number"] & {"point", "comma"},
            kinds_by_type["datetime"] & {"dmy", "mdy"},
        )
        # Times remain in local time, which is also correct for a column with a single UTC offset.
        base_format = ValueFormat(
            missing=self.options.missing_values, utc_offset_minutes=None, workbook_percent="displayed"
        )
        plans = []
        for name, observations, column_type in columns:
            value_format, error = base_format, None
            try:
                if column_type == "number":
                    value_format = self._infer_number_format(name, observations, table_marks, base_format)
                elif column_type == "datetime" and _is_time_only(observations):
                    value_format = replace(base_format, clock_only=True)
                elif column_type == "datetime":
                    date_order = self.options.date_order or self._infer_date_order(
                        name, observations, table_orders
                    )
                    value_format = replace(base_format, date_order=date_order)
                elif words := _infer_boolean_words(observations):
                    value_format = replace(base_format, words=words)
            except ServiceError as ambiguity_error:
                error = ambiguity_error
            plans.append(ColumnPlan(column_type, value_format, error))
        return self._link_time_columns(plans, all_observations)

    def _format_first_cell(self, observations: ColumnObservations, kind: str) -> str:
        """Return the text and line of the first cell of `kind` in `observations`, as `'1,234' on line 2`."""
        return observations.occurrences[kind].format_location(self.line_label)

    def _infer_number_format(
        self, name: str, observations: ColumnObservations, table_marks: set[str], base_format: ValueFormat
    ) -> ValueFormat:
        """Return `base_format` with the decimal mark, digit grouping and unit of the column `name`.

        `table_marks` has the unambiguous decimal marks (`point`, `comma`) in all of the table's number
        columns. Raise a 422 if `observations` has mixed units or an ambiguous mark.
        """
        units = observations.get_variants("unit")
        has_mixed_percent = "%" in units and units["%"].cell_count < observations.count_cells("number")
        if (len(units) > 1 or has_mixed_percent) and name not in self.forced_types:
            examples = " and ".join(
                self._format_first_cell(observations, f"unit:{unit}") for unit in list(units)[:2]
            )
            detail = (
                f"The numbers in {name!r} have different units: see {examples}. Use one unit, or set "
                f"`types={name}:number` to drop the symbols or `types={name}:category` to keep text."
            )
            raise build_input_error("mixed_units", detail)
        decimal_mark = self.options.decimal_mark or self._infer_decimal_mark(name, observations, table_marks)
        has_digit_grouping = bool(
            observations.count_cells("with_comma" if decimal_mark == "." else "with_point")
        )
        return replace(
            base_format, decimal_mark=decimal_mark, grouped=has_digit_grouping, unit=next(iter(units), None)
        )

    def _infer_decimal_mark(
        self, name: str, observations: ColumnObservations, table_marks: set[str]
    ) -> DecimalMark:
        """Return the decimal mark of the column `name`. Raise a 422 if it is inconsistent or ambiguous.

        The column's `observations` take precedence, then the field separator and `table_marks`: the
        unambiguous marks (`point`, `comma`) in all of the table's number columns.
        """
        occurrences, separator = observations.occurrences, self.separator
        if "point" in occurrences and "comma" in occurrences:
            detail = (
                f"{name!r} has both decimal marks: {self._format_first_cell(observations, 'point')} and "
                f"{self._format_first_cell(observations, 'comma')}. "
                "Use one, or set `decimal` to read the other as missing."
            )
            raise build_input_error("ambiguous_number", detail)
        if "point" in occurrences or "comma" in occurrences:
            return "." if "point" in occurrences else ","
        if "comma?" not in occurrences and "point?" not in occurrences:
            return "," if table_marks == {"comma"} and separator else "."
        if "comma?" not in occurrences and separator in (None, ",", " ") and "comma" not in table_marks:
            return "."
        # Native numbers in workbooks, JSON and Parquet were formatted as text with a decimal point.
        if table_marks == {"point"} or (
            table_marks == {"comma"} and (separator or "point?" not in occurrences)
        ):
            return "." if "point" in table_marks else ","
        if not table_marks and (separator == "," or "unit:$" in occurrences or "unit:£" in occurrences):
            return "."
        example = self._format_first_cell(observations, "comma?" if "comma?" in occurrences else "point?")
        detail = (
            f"In {name!r}, the mark in {example} may be a decimal or a thousands "
            "separator, and no other value resolves this. Set `decimal=.` or `decimal=,`."
        )
        raise build_input_error("ambiguous_number", detail)

    def _infer_date_order(
        self, name: str, observations: ColumnObservations, table_orders: set[str]
    ) -> DateOrder | None:
        """Return the date order of the column `name`, or None if no date depends on one.

        The column's `observations` take precedence over `table_orders`, the unambiguous orders (`dmy`, `mdy`)
        in all of the table's date columns. Raise a 422 if the order is inconsistent or ambiguous.
        """
        occurrences = observations.occurrences
        if "dmy" in occurrences and "mdy" in occurrences:
            detail = (
                f"{name!r} has dates both day first ({self._format_first_cell(observations, 'dmy')}) and "
                f"month first ({self._format_first_cell(observations, 'mdy')}). "
                "Use one order, or set `date_order` to read the other as missing."
            )
            raise build_input_error("ambiguous_date", detail)
        if "ymd?" in occurrences:
            detail = (
                f"In {name!r}, {self._format_first_cell(observations, 'ymd?')} may begin with the year or "
                "with the day. Set `date_order=ymd` or `date_order=dmy`."
            )
            raise build_input_error("ambiguous_date", detail)
        if "dmy" in occurrences or "mdy" in occurrences:
            return "dmy" if "dmy" in occurrences else "mdy"
        if "order?" not in occurrences:
            return None
        if len(table_orders) == 1:
            return "dmy" if "dmy" in table_orders else "mdy"
        # By convention, dot-separated dates are day first.
        if observations.count_cells("dotted") == observations.count_cells("date"):
            return "dmy"
        detail = (
            f"In {name!r}, {self._format_first_cell(observations, 'order?')} may be day first or month "
            "first, and no other date resolves this. Set `date_order=dmy` or `date_order=mdy`."
        )
        raise build_input_error("ambiguous_date", detail)

    def _link_time_columns(
        self, plans: list[ColumnPlan], all_observations: Sequence[ColumnObservations]
    ) -> list[ColumnPlan]:
        """Pair each date-only column with a time-of-day column of a matching name, and return `plans`.

        `plans` has each column's type and format, and is updated in place with the `time_column`. The two
        columns must be adjacent, or be the table's only unlinked date column and only time column.
        """
        datetime_indices = [index for index, plan in enumerate(plans) if plan.type == "datetime"]
        time_indices = [i for i in datetime_indices if plans[i].value_format.clock_only]
        date_indices = {i for i in datetime_indices if not all_observations[i].count_cells("with_time")}
        date_indices -= set(time_indices)
        for time_index in time_indices:
            is_only_pair, time_name = len(date_indices) == len(time_indices) == 1, self.names[time_index]
            for index in sorted(
                date_indices if is_only_pair else date_indices & {time_index - 1, time_index + 1}
            ):
                if _is_matching_time_column(time_name, self.names[index]):
                    value_format = replace(plans[index].value_format, time_column=time_name)
                    plans[index] = replace(plans[index], value_format=value_format)
                    date_indices.remove(index)
                    break
        return plans


def _is_matching_time_column(time_name: str, date_name: str) -> bool:
    """Return whether the column `time_name` is named as the time of day of the column `date_name`.

    `Order time` matches `Order date`, but `Lap time` doesn't match `Date`.
    """
    words = re.findall(r"[^\W\d_]+", _TIME_NAME.sub(" ", time_name).lower())
    return bool(_TIME_NAME.search(time_name)) and all(
        word in date_name.lower() or _NEUTRAL_WORD.fullmatch(word) for word in words
    )


def _is_time_only(observations: ColumnObservations) -> bool:
    """Return whether a column's `observations` count more time-of-day cells than date cells."""
    return observations.count_cells("time_of_day") > observations.count_cells("date")


def _infer_type(observations: ColumnObservations) -> ColumnType:
    """Return the column type supported by `observations`, or `category` if no other type fits."""
    value_count = observations.value_count
    if number_count := observations.count_cells("number"):  # any count of infinities is read as missing
        value_count -= observations.count_cells("infinite")
    if not value_count:
        return "category" if any(level.lower() == "none" for level in observations.levels) else "number"
    has_codes = "code" in observations.occurrences
    if is_invalid_count_tolerated(number_count, value_count - number_count) and not has_codes:
        return "number"
    datetime_count = max(observations.count_cells("date"), observations.count_cells("time_of_day"))
    if is_invalid_count_tolerated(datetime_count, value_count - datetime_count):
        return "datetime"
    is_boolean = observations.count_cells("boolean") == value_count and _infer_boolean_words(observations)
    return "boolean" if is_boolean else "category"


def _infer_boolean_words(observations: ColumnObservations) -> tuple[str, str] | None:
    """Return a column's words for (false, true), such as `("No", "Yes")`, or None if it isn't boolean.

    The levels in `observations` must match one of `BOOLEAN_PAIRS`. Each word has its most frequent letter
    case.
    """
    levels_by_frequency = sorted(observations.levels, key=lambda level: observations.levels[level].cell_count)
    level_by_lowercase = {
        level.lower(): level for level in levels_by_frequency if level.lower() not in MISSING_TOKENS
    }
    for false_word, true_word in BOOLEAN_PAIRS:
        initials = {false_word[0], true_word[0]} if (false_word[0], true_word[0]) in BOOLEAN_PAIRS else set()
        levels, words = set(level_by_lowercase), {false_word, true_word}
        # A single one-letter level is ambiguous: F could mean female.
        if words in (levels, levels - initials) or (levels and levels < words and len(false_word) > 1):
            example = next(iter(level_by_lowercase.values()))
            match_case = str.upper if example.isupper() else str.title if example.istitle() else str.lower
            labels = {word: match_case(word) for word in words} | level_by_lowercase
            return labels[false_word], labels[true_word]
    return None
