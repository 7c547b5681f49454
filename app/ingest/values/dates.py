"""Parsing of dates and times of day into microseconds since 1970, in local time (see `ValueFormat`)."""

import re
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, cast

import polars as pl

from app.ingest.values.numbers import apply_mask
from engine.data.value_format import DateOrder
from engine.data.value_tokens import CENTURY_PIVOT, MONTH_BY_NAME, ZONE_HOURS

MICROSECONDS_PER_SECOND = 1_000_000
MICROSECONDS_PER_DAY = 86_400 * MICROSECONDS_PER_SECOND
_MIN_TIMESTAMP = -719_162 * MICROSECONDS_PER_DAY  # 0001-01-01
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)

_MONTHS = {name: str(month) for name, month in MONTH_BY_NAME.items()}
_MONTH_NAME = rf"(?:^|[^a-z])(?:{'|'.join(_MONTHS)})(?:[^a-z]|$)"
_TIME_OF_DAY = (
    r"(?<hour>[0-9]{1,2})(?:[:.](?<minute>[0-5][0-9])(?:[:.](?<second>[0-5][0-9])(?<fraction>[.,][0-9]+)?)?)?"
    r"\s*(?:(?<meridiem>[ap])\.?m\.?)?"
)
_ZONE = (
    rf"\s*(?<zone>{'|'.join(ZONE_HOURS)})?"
    r"(?:(?<sign>[-+])(?<zone_hours>[01]?[0-9])(?::?(?<zone_minutes>[0-5][0-9]))?)?(?:\s*\[[a-z_/]+\]| utc)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+)?"
_DATE_PART = r"[0-9]{1,4}|\p{L}{3,10}"
_ORDINAL = "(?:st|nd|rd|th)?"
_PART_SEPARATOR = r"[-/.年月]\s?|\.?,?\s+(?:de |of )?"
_DATETIME = (
    rf"^{_WEEKDAY}(?<a>{_DATE_PART}){_ORDINAL}(?<separator>{_PART_SEPARATOR})(?<b>{_DATE_PART}){_ORDINAL}"
    rf"(?:(?:{_PART_SEPARATOR})(?<c>[0-9]{{1,4}})[日.]?(?:(?:t|,?\s+(?:at )?|[_:]){_TIME_OF_DAY}{_ZONE})?)?$"
)
# An inexpensive pattern that rejects most category levels and identifiers.
DATETIME_PREFILTER = r"[0-9][^0-9]+[0-9]|[0-9]\s*[aApP]\.?[mM]|[-/., ][0-9]{4}$|^[0-9]{4}[-/., ]"
_FORMAT_REWRITES = {
    r"^([0-9]{1,2})(\p{L}{3})([0-9]{2})": "$1 $2 $3",  # 01JAN2024
    r"^([0-9]{4})([0-9]{2})([0-9]{2})t([0-9]{2})([0-9]{2})([0-9]{2})": "$1-$2-$3 $4:$5:$6",  # 20240101T101500
    r"^([a-z]{3} [a-z]{3} +[0-9]{1,2}) ([0-9]{2}:.*) ([0-9]{4})$": "$1 $3 $2",  # Mon Jan 1 10:15:00 2024
    r"^([0-9]{1,2}:[0-9:]+(?: ?[ap]m)?),? ([0-9]+[-/.][0-9]+[-/.][0-9]+)$": "$2 $1",  # 10:15 01/01/2024
    r"([0-9])(?: uhr| \([a-z ]+ time\))$": "$1",  # 10:15 Uhr, and JavaScript's name for the zone
}
_TIME_OF_DAY_NO_GROUPS = re.sub(r"\?<\w+>", "?:", _TIME_OF_DAY)
_ISO_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_ISO_MINUTES = "[ T](?:[01][0-9]|2[0-3]):[0-5][0-9]"
_ISO_SECONDS = r":[0-5][0-9](?:\.[0-9]{1,9})?"
_ISO_OFFSET = "[-+][01][0-9]:[0-5][0-9]"
_ISO_DATETIME = re.compile(f"{_ISO_DATE}(?:({_ISO_MINUTES})({_ISO_SECONDS})?(Z|{_ISO_OFFSET})?)?")


class LocalTimes(NamedTuple):
    """Local times in microseconds, and their UTC offsets in minutes (null if absent)."""

    times: pl.Series
    offsets: pl.Series | None

    def convert_to_utc_offset(self, utc_offset_minutes: int | None) -> pl.Series:
        """Return the times, in microseconds, converted to the UTC offset `utc_offset_minutes`.

        A time is unchanged if it has no UTC offset, or `utc_offset_minutes` is None.
        """
        if utc_offset_minutes is None or self.offsets is None:
            return self.times
        return self.times - (self.offsets - utc_offset_minutes).fill_null(0) * (60 * MICROSECONDS_PER_SECOND)


def parse_iso_times(texts: pl.Series) -> LocalTimes | None:
    """Parse `texts` by a fast path if all have the same valid ISO 8601 format; otherwise return None."""
    first_match = _ISO_DATETIME.fullmatch(next(filter(None, texts.head(100).to_list()), ""))
    if not first_match:
        return None
    minutes, seconds, zone = (group or "" for group in first_match.groups())
    zone_pattern = _ISO_OFFSET if len(zone) > 1 else zone
    pattern = f"^{_ISO_DATE}{_ISO_MINUTES * bool(minutes)}{_ISO_SECONDS * bool(seconds)}{zone_pattern}$"
    if not texts.str.contains(pattern).all():
        return None
    offsets = None
    if zone:
        zones, texts = texts.str.tail(len(zone)), texts.str.head(-len(zone))
        minutes_by_zone = {text: _parse_iso_offset(text) for text in zones.drop_nulls().unique()}
        offsets = zones.replace_strict(minutes_by_zone, return_dtype=pl.Int64)
    date_format = "%Y-%m-%d" + f"{minutes[:1]}%H:%M" * bool(minutes) + ":%S" * bool(seconds)
    # A fixed-width format parses twice as fast, so add the optional fraction only if needed.
    if seconds and (texts.str.len_bytes() > len("2024-01-31 12:00:00")).any():
        date_format += "%.f"
    times = texts.str.to_datetime(date_format, time_unit="us", strict=False, cache=False).cast(pl.Int64)
    # The pattern allows no year after 9999, but it does allow the year 0.
    is_valid = times.null_count() == texts.null_count() and cast("int", times.min()) >= _MIN_TIMESTAMP
    return LocalTimes(times, offsets) if is_valid else None


def _parse_iso_offset(zone: str) -> int:
    """Convert `Z` or an offset such as `-07:30` to minutes east of UTC."""
    return 0 if zone == "Z" else int(zone[:3]) * 60 + int(zone[0] + zone[4:])


def parse_iso_text(text: str, utc_offset_minutes: int | None) -> float:
    """Parse one ISO 8601 `text` into seconds since 1970. Raise `ValueError` for any other text.

    A time with a UTC offset is converted to `utc_offset_minutes`, unless that is None.
    """
    if not _ISO_DATETIME.fullmatch(text):
        raise ValueError(f"{text[:100]!r} is not an ISO 8601 datetime")
    time = datetime.fromisoformat(text)
    time_since_epoch = time.replace(tzinfo=UTC) - _EPOCH
    if time.tzinfo is not None and utc_offset_minutes is not None:
        time_since_epoch = time - _EPOCH + timedelta(minutes=utc_offset_minutes)
    # Rounded as a column of microseconds is, so that both produce the same float.
    return float(time_since_epoch // _MICROSECOND) / MICROSECONDS_PER_SECOND


def has_time_of_day(timestamps: pl.Series) -> pl.Series:
    """Return the mask of `timestamps`, in microseconds, that are not at midnight."""
    return timestamps % MICROSECONDS_PER_DAY != 0


def is_datetime_like(texts: pl.Series) -> pl.Series:
    """Return a mask of the `texts` that may be a date or a time of day.

    It is a fast prefilter, with no false negatives and few false positives.
    """
    if not (is_possible := texts.str.contains(DATETIME_PREFILTER)).any():
        return is_possible
    # ISO 8601, the common case, needs none of the rewrites, which cost several times as much.
    is_iso = texts.str.contains(f"^{_ISO_DATETIME.pattern}$")
    if is_iso.equals(is_possible) and not texts.str.to_lowercase().str.contains(_MONTH_NAME).any():
        return is_iso
    normalized_texts = _normalize_date_texts(texts)
    has_month = normalized_texts.str.contains(_MONTH_NAME)
    is_numeric_form = normalized_texts.str.contains(
        r"^(?:[a-z]{3,9}\.?,? )?[0-9]{1,4}(?:[-/.年] ?[0-9]{1,2}[-/.月]|[-/][0-9]{2,4}$|:[0-9]{2}| ?[ap]\.?m)"
    )
    return (is_numeric_form | has_month) & normalized_texts.str.contains(
        rf"{_DATETIME}|^{_TIME_OF_DAY_NO_GROUPS}$"
    )


def _normalize_date_texts(texts: pl.Series) -> pl.Series:
    """Lowercase `texts` and rewrite alternative formats into the field order that `_DATETIME` expects."""
    text = pl.first().str.to_lowercase()
    for pattern, replacement in _FORMAT_REWRITES.items():
        text = text.str.replace(pattern, replacement)
    return texts.to_frame().select(text).to_series()


def extract_date_components(texts: pl.Series) -> pl.DataFrame:
    """Return a frame with the date, time and zone components of each text.

    `a`, `b` and `c` are the date components in text order, with month names converted to numbers. `order`
    is the only valid date order for that text, or null if the column's order applies. `offset` is in minutes.
    """
    components = _normalize_date_texts(texts).str.extract_groups(_DATETIME).struct.unnest()
    a, b, c, separator = pl.col("a"), pl.col("b"), pl.col("c"), pl.col("separator")
    a_is_month_name, b_is_month_name = a.is_in(list(_MONTHS)), b.is_in(list(_MONTHS))
    a_is_year, b_is_year = (component.str.contains("^[12][0-9]{3}$") for component in (a, b))
    # A complete date may have any year, such as the placeholders 0001-01-01 and 9999-12-31.
    a_is_year |= (
        (a + separator).str.contains("^[0-9]{4}-$")
        & (c.str.len_bytes() == 2).fill_null(False)
        & (b.str.len_bytes() == 2)
    )
    is_year_month = (a_is_year & (b_is_month_name | ((separator == "-") & (b.str.len_bytes() == 2)))) | (
        b_is_year & (a_is_month_name | ((separator == "/") & (a.str.len_bytes() == 2)))
    )
    # Exclude version numbers such as 1.2.10 and lists such as 10 11 12.
    is_short_year = c.str.len_bytes() == 2
    is_zero_padded = (a.str.len_bytes() == 2) & (b.str.len_bytes() == 2)
    has_year = (c.str.len_bytes() == 4) | (
        is_short_year & (a_is_month_name | b_is_month_name | is_zero_padded | separator.is_in(["/", "-"]))
    )
    is_space_separated = (separator.str.strip_chars(", ") == "") & ~a_is_month_name & ~b_is_month_name
    is_date = pl.when(c.is_null()).then(is_year_month).otherwise((a_is_year | has_year) & ~is_space_separated)
    order = pl.when(a_is_year).then(pl.lit("ymd")).when(a_is_month_name | c.is_null()).then(pl.lit("mdy"))
    # A year and a month, in either order, are completed with the first day.
    completed_components = {
        "a": pl.when(is_date).then(a.replace(_MONTHS)),
        "b": pl.when(c.is_null() & ~a_is_year).then(pl.lit("1")).otherwise(b.replace(_MONTHS)),
        "c": c.fill_null(pl.when(a_is_year).then(pl.lit("1")).otherwise(b)),
    }
    return components.with_columns(
        **{name: component.cast(pl.Int32, strict=False) for name, component in completed_components.items()},
        order=order.when(b_is_month_name).then(pl.lit("dmy")),
        short_year=(is_short_year & ~a_is_year).fill_null(False),
        offset=pl.when(pl.col("zone").is_not_null() | pl.col("sign").is_not_null()).then(
            pl.col("zone").replace_strict(ZONE_HOURS, default=0, return_dtype=pl.Int64) * 60
            + (_parse_integer_group("zone_hours") * 60 + _parse_integer_group("zone_minutes"))
            * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
        ),
    )


def is_possibly_year_first(components: pl.DataFrame) -> bool:
    """Return whether dates such as 24/03/15 may be year first instead of day first.

    `components` is from `extract_date_components`. The result is true if all such dates are valid as `ymd`
    and the last component has more distinct values than the first.
    """
    short_year_components = components.filter(
        pl.col("short_year") & pl.col("order").is_null() & (pl.col("separator") != ".")
    )
    return (
        short_year_components["a"].n_unique() < short_year_components["c"].n_unique()
        and not assemble_timestamps(short_year_components, "ymd").has_nulls()
    )


def assemble_timestamps(components: pl.DataFrame, default_order: DateOrder) -> pl.Series:
    """Convert the result of `extract_date_components` to local microseconds since 1970; null if invalid.

    `default_order` applies to the dates whose text doesn't determine the order of day, month and year.
    """
    effective_order = pl.col("order").fill_null(default_order)

    def select_date_component(letter: str) -> pl.Expr:
        """Return the expression for component `letter` (d, m or y) under each row's date order."""
        return pl.coalesce(
            pl.when(effective_order == candidate).then(pl.col("abc"[candidate.index(letter)]))
            for candidate in ("dmy", "mdy", "ymd")
        )

    year = select_date_component("y")
    century = pl.when(~pl.col("short_year")).then(0).when(year < CENTURY_PIVOT).then(2000).otherwise(1900)
    iso_text = pl.when(year + century > 0).then(
        pl.format("{}-{}-{}", year + century, select_date_component("m"), select_date_component("d"))
    )
    day = iso_text.str.to_date("%Y-%m-%d", strict=False).to_physical().cast(pl.Int64)
    time = pl.when(pl.col("hour").is_null()).then(0).otherwise(_compute_time_of_day())
    return components.lazy().select(day * MICROSECONDS_PER_DAY + time).collect().to_series()


def parse_time_of_day(texts: pl.Series) -> pl.Series:
    """Parse `texts` such as 18:30, 6:30 pm or 18.30.00 into microseconds since midnight.

    Other texts, including 18.30, become null.
    """
    lowercase_texts = texts.str.to_lowercase()
    microseconds = (
        lowercase_texts.str.extract_groups(f"^{_TIME_OF_DAY}$")
        .struct.unnest()
        .select(_compute_time_of_day())
        .to_series()
    )
    return apply_mask(microseconds, lowercase_texts.str.contains(r"[:m]|^[0-9]{2}\.[0-9]{2}\.[0-9]{2}$"))


def parse_datetimes(texts: pl.Series, date_order: DateOrder | None) -> LocalTimes:
    """Parse `texts` in any supported format into local times and UTC offsets.

    If `date_order` is None, dates with an ambiguous order become null.
    """
    components = extract_date_components(
        texts.str.replace(r"^([12][0-9]{3})([01][0-9])([0-3][0-9])$", "$1-$2-$3")
    )
    if date_order is not None:
        return LocalTimes(assemble_timestamps(components, date_order), components["offset"])
    day_first_times, month_first_times = (
        assemble_timestamps(components, "dmy"),
        assemble_timestamps(components, "mdy"),
    )
    times = apply_mask(
        day_first_times.fill_null(month_first_times), (day_first_times == month_first_times).fill_null(True)
    )
    return LocalTimes(times, components["offset"])


def _parse_integer_group(name: str) -> pl.Expr:
    """Return the polars expression that casts the column `name`, a regex group, to Int64; null becomes 0."""
    return pl.col(name).cast(pl.Int64).fill_null(0)


def _compute_time_of_day() -> pl.Expr:
    """Return the polars expression for microseconds since midnight; null if out of range.

    It reads the captured groups `hour`, `minute`, `second`, `fraction` and `meridiem` as columns.
    """
    hour, meridiem = pl.col("hour").cast(pl.Int64), pl.col("meridiem")
    fraction = pl.col("fraction").str.slice(1, 6).str.pad_end(6, "0").cast(pl.Int64).fill_null(0)
    hours = (
        pl.when(meridiem.is_null())
        .then(hour)
        .when(hour <= 12)
        .then(hour % 12 + 12 * (meridiem == "p").cast(pl.Int64))
    )
    seconds = (hours * 60 + _parse_integer_group("minute")) * 60 + _parse_integer_group("second")
    time = seconds * MICROSECONDS_PER_SECOND + fraction
    return pl.when(time <= MICROSECONDS_PER_DAY).then(time)
