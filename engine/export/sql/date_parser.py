"""SQL that parses text as a date or time in a model's format. It reads a subset of what the service reads.

A database's own parser depends on the session's settings, and raises an error on invalid text.
"""

from collections.abc import Iterable
from string import ascii_lowercase, digits

from engine.data.value_format import DateOrder, ValueFormat
from engine.data.value_tokens import CENTURY_PIVOT, MONTH_BY_NAME, ZONE_HOURS
from engine.export.sql.dialects import DialectBuilder, cast_to_double
from engine.export.sql.expressions import (
    Sql,
    build_and,
    build_between,
    build_binary,
    build_call,
    build_case,
    build_in,
    build_is_null,
    build_lookup,
    build_not,
    build_or,
)
from engine.formulas.operations import SECONDS_PER_DAY

_FIELD_CHARACTERS = digits + "".join(sorted({*ascii_lowercase, *"".join(MONTH_BY_NAME)}))
_SEPARATOR_CHARACTERS = "-/., "
_DAYS_FROM_YEAR_0_TO_1970 = 719_468.0  # from 1 March


def parse_datetime(text: Sql, value_format: ValueFormat, builder: DialectBuilder) -> Sql:
    """Build SQL that parses the trimmed, lowercase `text` as local seconds since 1970, or else is NULL.

    `value_format` has the date order and the UTC offset to which a time with a zone is converted.
    """
    first_field, remainder = _split_prefix(text, _FIELD_CHARACTERS)
    separator, remainder = _split_prefix(remainder, _SEPARATOR_CHARACTERS)
    second_field, remainder = _split_prefix(remainder, _FIELD_CHARACTERS)
    third_field, remainder = _split_prefix(build_call("LTRIM", remainder, _SEPARATOR_CHARACTERS), digits)
    year, month, day = _order_date_fields(
        (first_field, second_field, third_field), separator, value_format.date_order, builder
    )
    has_time = builder.match_globs(remainder, ["[t ]#*", ", #*"])
    seconds, zone = _parse_time_of_day(build_call("LTRIM", remainder, "t, "), builder)
    zone_offset_minutes = _parse_zone(zone, builder)
    if value_format.utc_offset_minutes is None:
        shift_seconds = zone_offset_minutes * 0.0  # NULL if the zone is invalid
    else:
        shift_seconds = (value_format.utc_offset_minutes - zone_offset_minutes) * 60.0
    time_seconds = build_case(
        (_is_empty_text(remainder), 0.0),
        (has_time, seconds + build_case((_is_empty_text(zone), 0.0), otherwise=shift_seconds)),
    )
    return _compute_epoch_days(year, month, day, builder) * SECONDS_PER_DAY + time_seconds


def parse_time_of_day(text: Sql, builder: DialectBuilder) -> Sql:
    """Build SQL that parses the trimmed, lowercase `text` as seconds since midnight, or else is NULL."""
    seconds, remainder = _parse_time_of_day(text, builder)
    return build_case((_is_empty_text(remainder), seconds))


def list_ambiguous_date_globs() -> list[str]:
    """Return glob patterns for dates, such as 03/04/2024, whose value may depend on the date order.

    They match text with a space added at each end, and `#` is a digit.
    """
    return [" #[-/.]#*", " ##[-/.]#*"]


def list_conflicting_date_globs(date_order: DateOrder) -> list[str]:
    """Return glob patterns for dates that contradict `date_order`, such as 25/04/2024 for "mdy".

    They match text with a space added at each end, and `#` is a digit.
    """
    days, months, years = ("1[3-9]", "[23]#"), ("#", "0#", "1[0-2]"), ("3[2-9]", "[4-9]#")
    fields = {
        "mdy": [(leading_field, month, "") for leading_field in (*days, *years) for month in months],
        "dmy": [
            *((month, day, "") for month in months for day in days),
            *((year, "#*", "") for year in years),
        ],
        "ymd": [(leading_field, "#*", year) for leading_field in ("#", "##") for year in (*years, "####")],
    }[date_order]
    return [f" {'[-/.]'.join(field_globs)}*" for field_globs in fields]


def _order_date_fields(
    fields: tuple[Sql, Sql, Sql], separator: Sql, date_order: DateOrder | None, builder: DialectBuilder
) -> list[Sql]:
    """Return SQL for the year, month and day texts among a date's three `fields`, or NULLs if unknown.

    A month name or a four-digit year determines the order, which otherwise is `date_order`. `separator` is
    the text between the first two fields.
    """
    first_field, second_field, third_field = fields
    is_first_year, is_second_year = (
        builder.match_globs(field, ["[12]###"]) for field in (first_field, second_field)
    )
    is_first_name, is_second_name = (
        builder.match_globs(field, ["[a-z]*"]) for field in (first_field, second_field)
    )
    is_compact = build_and(builder.match_globs(first_field, ["[12]#######"]), _is_empty_text(separator))
    has_date_separator = build_in(separator, ["-", "/", ".", ". "])
    is_year_first = build_and(is_first_year, build_or(is_second_name, has_date_separator))
    # 2024.5 and 2024-5 are not months, and 1.2.10 is a version number.
    is_month_only = build_and(
        build_in(separator, ["-", "/"]),
        builder.match_globs(build_binary("||", first_field, second_field), ["######"]),
    )
    is_version = build_and(
        build_binary("=", separator, "."),
        build_binary("<", build_call("LENGTH", third_field), 4),
        build_binary("<", build_call("LENGTH", first_field) + build_call("LENGTH", second_field), 4),
    )
    layout = build_case(
        (is_compact, "compact"),
        (
            _is_empty_text(third_field),
            build_case(
                (build_and(is_first_year, build_or(is_second_name, is_month_only)), "ym"),
                (build_and(is_second_year, build_or(is_first_name, is_month_only)), "my"),
            ),
        ),
        (is_year_first, "ymd"),
        (is_first_name, "mdy"),
        (is_second_name, "dmy"),
        (build_and(has_date_separator, build_not(is_version)), date_order),
    )
    return [
        build_lookup(
            layout,
            [
                ("compact", build_call("SUBSTR", first_field, start_position, field_length)),
                *(
                    (order, fields[order.index(letter)] if letter in order else "1")
                    for order in ("ymd", "mdy", "dmy", "ym", "my")
                ),
            ],
        )
        for letter, start_position, field_length in (("y", 1, 4), ("m", 5, 2), ("d", 7, 2))
    ]


def _compute_epoch_days(year_text: Sql, month_text: Sql, day_text: Sql, builder: DialectBuilder) -> Sql:
    """Build SQL for the days from 1970-01-01 to a Gregorian date, with NULL if there is no such date."""
    short_year = _parse_integer(year_text, ["##"], builder)
    year = build_call(
        "COALESCE",
        short_year + build_case((build_binary("<", short_year, CENTURY_PIVOT), 2000.0), otherwise=1900.0),
        _parse_integer(year_text, ["[12]###"], builder),
    )
    month = build_call(
        "COALESCE",
        _parse_integer(month_text, ["[1-9]", "0[1-9]", "1[0-2]"], builder),
        build_lookup(month_text, MONTH_BY_NAME.items()),
    )
    day = _parse_integer(day_text, ["#", "##"], builder)

    def build_day_count(month_count: Sql) -> Sql:
        """Build SQL for the days in `month_count` months from March of year 0, so that leap days are last."""
        year_count = build_call("FLOOR", month_count / 12.0)
        leap_days = [build_call("FLOOR", year_count / period) for period in (4.0, 100.0, 400.0)]
        month_days = build_call("FLOOR", ((month_count - year_count * 12.0) * 153.0 + 2.0) / 5.0)
        return year_count * 365.0 + leap_days[0] - leap_days[1] + leap_days[2] + month_days

    month_count = year * 12.0 + month - 3.0
    month_start_days = build_day_count(month_count)
    is_valid = build_between(day, 1.0, build_day_count(month_count + 1.0) - month_start_days)
    return build_case((is_valid, month_start_days + day - (_DAYS_FROM_YEAR_0_TO_1970 + 1)))


def _parse_time_of_day(text: Sql, builder: DialectBuilder) -> tuple[Sql, Sql]:
    """Return SQL for the leading time of `text`, in seconds since midnight, and for the text after it."""
    hour_text, remainder = _split_prefix(text, digits)
    time_text, remainder = _split_prefix(remainder, digits + ":.")
    remainder = build_call("LTRIM", remainder, " ")
    meridiem_hours = build_lookup(build_call("SUBSTR", remainder, 1, 2), [("am", 0.0), ("pm", 12.0)])
    has_meridiem = build_not(build_is_null(meridiem_hours))
    hour = _parse_integer(hour_text, ["#", "[01]#", "2[0-3]"], builder)
    hour = build_case(
        (build_not(has_meridiem), hour),
        (build_binary("<", hour, 12), hour + meridiem_hours),
        (build_binary("=", hour, 12), meridiem_hours),
    )
    minute = _parse_integer(build_call("SUBSTR", time_text, 2, 2), ["[0-5]#"], builder)
    seconds = build_case(
        (build_and(_is_empty_text(time_text), has_meridiem), 0.0),
        (builder.match_globs(time_text, [":##"]), minute * 60.0),
        (
            builder.match_globs(time_text, ["[:.]##[:.][0-5]#", ":##:[0-5]#.#*"]),
            minute * 60.0 + builder.parse_float(build_call("SUBSTR", time_text, 5)),
        ),
    )
    remainder = build_case(
        (has_meridiem, build_call("LTRIM", build_call("SUBSTR", remainder, 3), " ")), otherwise=remainder
    )
    return hour * 3_600.0 + seconds, remainder


def _parse_zone(zone: Sql, builder: DialectBuilder) -> Sql:
    """Build SQL for a `zone` such as z, cet, +00, -0700 or +05:30 in minutes east of UTC, or else NULL."""
    is_offset = builder.match_globs(zone, ["[-+][01]#", "[-+][01]#[0-5]#", "[-+][01]#:[0-5]#"])
    padded_offset = build_case((is_offset, build_binary("||", build_call("REPLACE", zone, ":", ""), "00")))
    hours, minutes = (
        cast_to_double(build_call("SUBSTR", padded_offset, start_position, 2)) for start_position in (2, 4)
    )
    sign = build_case((builder.match_globs(zone, ["-*"]), -1.0), otherwise=1.0)
    named_offsets = [(name, offset_hours * 60.0) for name, offset_hours in ZONE_HOURS.items()]
    return build_lookup(zone, named_offsets, (hours * 60.0 + minutes) * sign)


def _split_prefix(text: Sql, characters: str) -> tuple[Sql, Sql]:
    """Return SQL for the longest prefix of `text` that consists of `characters`, and for the remainder."""
    remainder = build_call("LTRIM", text, characters)
    return build_call(
        "SUBSTR", text, 1, build_call("LENGTH", text) - build_call("LENGTH", remainder)
    ), remainder


def _parse_integer(text: Sql, globs: Iterable[str], builder: DialectBuilder) -> Sql:
    """Build SQL for the digits `text` as a double, with NULL unless they match one of `globs`."""
    return cast_to_double(build_case((builder.match_globs(text, globs), text)))


def _is_empty_text(text: Sql) -> Sql:
    """Build the condition that `text` has no characters."""
    return build_binary("=", text, "")
