"""Parsing dates to days since 1970, and times of day and durations to hours."""

import functools
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mercer.backends.arrays import Array
from mercer.columns.raw_values import (
    ArrowStrings,
    RawColumn,
    TableError,
    convert_to_strings,
    is_not_null,
    match_pattern,
)

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_YEAR = r"(?:1[5-9]|2[01])\d\d"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_CLOCK = r"(?:[ t,:]+(?:at )?\d{1,2}(?::\d\d| ?[ap]m).*)?"
#: A date such as 01/02/2024, whose first two fields are the day and the month in either order.
_NUMERIC_DATE = (
    r"(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<year>\d{4}|\d\d)(?P<clock>" + _CLOCK + ")"
)
#: What follows the first field in a date such as 24/07/20.
_AFTER_SHORT_YEAR = r"[-/.](\d\d?)[-/.](\d\d?)(" + _CLOCK + ")$"
_CENTURY_PIVOT = 69  # the first two-digit year of the 20th century, as in strptime
_MIN_ORDERED_STEPS = 5  # changes between rows, below which an order may be chance
_MIN_ORDERED_FRACTION = 0.9  # of those changes that go one way, in a sorted column
_MIN_DURATION_FRACTION = 0.9  # of the distinct values, in a column of durations
_MIN_COMPOUND_FRACTION = 0.25  # of them that have two units, since 12d may be a code
COMPACT_DATE_PATTERN = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
#: Patterns and replacements that bring intervals, months and quarters to a form that pandas parses.
_DATE_REWRITES = (
    (r"^(\d{4}-\d\d-\d\d[^/]*)/\d{4}-\d\d-\d\d.*$", r"\1"),  # the start of an ISO 8601 interval
    (rf"^({COMPACT_DATE_PATTERN})[:_ ]((?:[01]\d|2[0-3])(?:[0-5]\d){{1,2}})$", r"\1t\2"),
    (r" (\d\d?)\.(\d\d)\.(\d\d)$", r" \1:\2:\3"),
    (rf"^({_YEAR})[-/m](0?[1-9]|1[0-2])$", r"\1-\2-01"),
    (rf"^(0?[1-9]|1[0-2])[-/]({_YEAR})$", r"\2-\1-01"),
    (rf"^({_YEAR})[- ]?q([1-4])$", r"\1q\2"),
    (rf"^q([1-4])[- /]?({_YEAR})$", r"\2q\1"),
)
_DATE = "|".join(
    [
        _WEEKDAY + rf"(?:{_NUMERIC_DATE}|\d{{4}}[-/.]\d\d?[-/.]\d\d?{_CLOCK})",
        _WEEKDAY + rf"{_DAY}[-/. ]*{_MONTH}[-/., ]*\d{{2,4}}{_CLOCK}",
        _WEEKDAY + rf"{_MONTH}[- /]+{_DAY}(?:[-,/ ]+\d{{4}}{_CLOCK}| \d\d:\d\d.* \d{{4}})",
        rf"{_MONTH}[-/, ]*\d{{4}}|\d{{4}}[- ]{_MONTH}(?:[- ]\d\d?)?|{_YEAR}q[1-4]",
        rf"{COMPACT_DATE_PATTERN}(?:t\d{{4,6}}.*)?",
    ]
)
_TIME = (
    r"(?P<h>\d{1,3})(?::(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d(?:[.,]\d+)?))?"
    r"|\.(?P<dm>[0-5]\d)\.(?P<ds>[0-5]\d))? ?(?:(?P<half>[ap])\.?m\.?)?"
)
_DURATION_UNITS = {
    "d": "d|days?",
    "h": "h|hrs?|hours?",
    "m": "m|mins?|minutes?",
    "s": "s|secs?|seconds?",
}
_DURATION = "".join(
    rf"(?:(?P<{group}>\d+(?:\.\d+)?) ?(?:{unit}),? ?)?" for group, unit in _DURATION_UNITS.items()
)
_DOTTED_TIME = r"(?:[01]?\d|2[0-4])\.[0-5]\d\.[0-5]\d"
_DOTTED_DATE = r"(?:0?[1-9]|[12]\d|3[01])\.(?:0[1-9]|1[0-2])\.\d\d"


def _rewrite_dates(strings: ArrowStrings) -> ArrowStrings:
    """Rewrite intervals, months and quarters in `strings` to forms that pandas parses."""
    for pattern, replacement in _DATE_REWRITES:
        strings = pc.replace_substring_regex(strings, pattern, replacement)
    return strings


def is_date(strings: ArrowStrings) -> Array:
    """Return a mask of the lower-case `strings` that have the form of a date."""
    return match_pattern(_rewrite_dates(strings), _DATE)


def is_time(strings: ArrowStrings) -> Array:
    """Return a mask of the lower-case `strings` that are times: 18:00, 6:30 pm or 18.00.00."""
    return match_pattern(strings, _TIME) & ~match_pattern(strings, r"\d+ ?")


def is_duration(strings: ArrowStrings) -> Array:
    """Return a mask of the lower-case `strings` that are durations: 2h 50m or 1 day 3 hours."""
    return match_pattern(strings, _DURATION)


def are_durations(strings: ArrowStrings) -> bool:
    """Return whether the distinct lower-case `strings` of a column are durations."""
    is_match = is_duration(strings)
    return bool(
        is_match.mean() > _MIN_DURATION_FRACTION
        and (is_match & match_pattern(strings, r".*[a-z],? ?\d.*")).mean() > _MIN_COMPOUND_FRACTION
    )


def are_dotted_dates(strings: ArrowStrings) -> bool:
    """Return whether `strings` such as 18.01.07 are dates.

    They are times only if all are valid times and some are not valid dates.
    """
    is_valid_time = match_pattern(strings, _DOTTED_TIME)
    is_valid_date = match_pattern(strings, _DOTTED_DATE)
    has_dotted_form = match_pattern(strings, r"\d\d?\.\d\d\.\d\d").any()
    return bool(has_dotted_form and (is_valid_date.all() or not is_valid_time.all()))


def _extract_numbers(strings: ArrowStrings, pattern: str, *group_names: str) -> list[Array]:
    """Parse the groups `group_names` of `pattern` in `strings`, to one float array for each.

    A string that does not match gives NaN, and an empty group gives 0.
    """
    extracted = pc.extract_regex(strings, f"^(?:{pattern})$")
    numbers = []
    for name in group_names:
        group = pc.replace_substring(pc.struct_field(extracted, name), ",", ".")
        values = pc.utf8_lpad(group, 1, "0").cast(pa.float64())
        numbers.append(values.to_numpy(zero_copy_only=False))
    return numbers


def _check_parsed(column: RawColumn, is_invalid: Array, expected: str) -> None:
    """Raise TableError if the mask `is_invalid` marks any of ``column.raw_strings``.

    `expected` is "dates" or "times", for the message.
    """
    if is_invalid.any():
        raise TableError.from_invalid_value(column, is_invalid, expected, "--missing VALUE")


def parse_hours(column: RawColumn) -> Array:
    """Return the hours since midnight, or the hours of a duration, for each row of `column`."""
    if column.series.dtype.kind == "m" or column.inferred_dtype == "timedelta":
        durations = pd.to_timedelta(column.series) / pd.Timedelta(hours=1)
        return np.asarray(durations.to_numpy(np.float64, na_value=np.nan))
    strings = column.strings
    hours, minutes, seconds, dotted_minutes, dotted_seconds = _extract_numbers(
        strings, _TIME, "h", "m", "s", "dm", "ds"
    )
    is_am = match_pattern(strings, r".*a\.?m\.?")
    is_pm = match_pattern(strings, r".*p\.?m\.?")
    hours = np.where(is_am | is_pm, hours % 12 + 12 * is_pm, hours)
    values = hours + (minutes + dotted_minutes) / 60 + (seconds + dotted_seconds) / 3600
    if (is_unparsed := is_not_null(strings) & np.isnan(values)).any():
        days, hours, minutes, seconds = _extract_numbers(strings, _DURATION, *_DURATION_UNITS)
        values = np.where(is_unparsed, 24 * days + hours + minutes / 60 + seconds / 3600, values)
        _check_parsed(column, is_unparsed & np.isnan(values), "times")
    return column.expand_to_rows(values)


def _convert_to_days(timestamps: pd.Series) -> Array:
    """Convert timezone-aware `timestamps` to days since 1970 in UTC."""
    elapsed = timestamps.astype("datetime64[us, UTC]") - pd.Timestamp(0, tz="UTC").as_unit("us")
    return np.asarray((elapsed / pd.Timedelta(days=1).as_unit("us")).to_numpy(np.float64))


def _approximate_days(short_years: Array, months: Array, days: Array) -> Array:
    """Return day numbers that preserve the order of dates, with 31 days in each month.

    `short_years` have two digits, and stand for 1969 to 2068.
    """
    return np.asarray((((short_years - _CENTURY_PIVOT) % 100) * 12 + months) * 31 + days)


def _measure_order(values: Array) -> float:
    """Return the fraction of the changes in `values` that go in the more frequent direction."""
    steps = np.diff(values)
    steps = steps[steps != 0]
    if len(steps) < _MIN_ORDERED_STEPS:
        return 0.0
    return float(max((steps > 0).mean(), (steps < 0).mean()))


class DateParser:
    """Infers the field order of the dates in a `column`, and converts them to days since 1970.

    With `yearfirst`, 24/07/20 is in 2024.
    """

    def __init__(self, column: RawColumn, yearfirst: bool = False) -> None:
        self.column = column
        self._yearfirst = yearfirst
        #: The result, if the column has a datetime dtype or Arrow can cast it.
        self._cast_days: Array | None = None
        if column.series.dtype.kind == "M":
            self._cast_days = _convert_to_days(pd.to_datetime(column.series, utc=True))
            return
        if column.numeric_values is not None:  # such as 20240130
            self.column = column = RawColumn(convert_to_strings(column.series), column.missing)
        for timezone in (None, "UTC"):
            timestamps = column.cast_strings(pa.timestamp("us", timezone), pc.ascii_upper)
            if timestamps is not None:
                days = _convert_to_days(pd.to_datetime(timestamps.to_pandas(), utc=True))
                self._cast_days = column.expand_to_rows(days)
                return

    @functools.cached_property
    def _unique_dates(self) -> ArrowStrings:
        """The column's `unique_strings`, rewritten. With `yearfirst`, years gain their century."""
        strings = _rewrite_dates(self.column.unique_strings)
        if self._yearfirst:
            for century, years in (("19", r"69|[7-9]\d"), ("20", r"\d\d")):
                pattern = f"^{_WEEKDAY}({years}){_AFTER_SHORT_YEAR}"
                strings = pc.replace_substring_regex(strings, pattern, rf"{century}\1-\2-\3\4")
        return strings

    @functools.cached_property
    def _leading_fields(self) -> list[Array]:
        """The first and the second field of each unique date, or NaN if it has no such form."""
        if self._cast_days is not None:
            return [np.zeros(0)] * 2
        return _extract_numbers(self._unique_dates, _WEEKDAY + _NUMERIC_DATE, "first", "second")

    def _expand_to_raw(self, values: Array, fill_value: float) -> Array:
        """Map `values`, one for each unique date, to one for each of ``column.raw_strings``.

        A missing date gets `fill_value`.
        """
        indices = pc.index_in(self.column.strings, self.column.unique_strings).fill_null(-1)
        return np.asarray(np.append(values, fill_value)[np.asarray(indices)])

    @functools.cached_property
    def has_short_years(self) -> bool:
        """Whether some dates are three numbers of up to two digits, as 24/07/20 is."""
        pattern = rf"{_WEEKDAY}\d\d?{_AFTER_SHORT_YEAR}"
        return self._cast_days is None and bool(
            match_pattern(self.column.unique_strings, pattern).any()
        )

    @functools.cached_property
    def is_invalid(self) -> Array:
        """A mask of the raw strings that are neither missing nor in the form of a date."""
        if self._cast_days is not None:
            return np.zeros(0, bool)
        return self._expand_to_raw(~match_pattern(self._unique_dates, _DATE), False)

    @property
    def dayfirst(self) -> bool | None:
        """Whether the day comes first, judging by the fields over 12. None if there are none."""
        n_day_first, n_month_first = ((field > 12).sum() for field in self._leading_fields)
        return bool(n_day_first > n_month_first) if n_day_first or n_month_first else None

    def check_year_position(self) -> None:
        """Raise TableError if dates such as 24/07/20 may have the year first.

        That is so if the year-first order is valid and gives a more sorted series or a shorter time
        span, or if the first field cannot be a day.
        """
        column = self.column
        pattern = _WEEKDAY + _NUMERIC_DATE
        fields = _extract_numbers(self._unique_dates, pattern, "first", "second", "year")
        has_short_year = self._expand_to_raw(fields[2] < 100, False)
        row_mask = column.expand_to_rows(has_short_year)
        first, middle, last = (
            column.expand_to_rows(self._expand_to_raw(field, np.nan))[row_mask] for field in fields
        )
        if not len(first) or middle.max() > 12 or last.max() > 31 or last.min() < 1:
            return
        year_first_days = _approximate_days(first, middle, last)
        year_last_days = _approximate_days(last, middle, first)
        year_first_order = _measure_order(year_first_days)
        year_last_order = _measure_order(year_last_days)
        is_sorted = max(year_first_order, year_last_order) > _MIN_ORDERED_FRACTION
        if is_sorted and year_first_order != year_last_order:
            is_plausible = year_first_order > year_last_order
        else:
            is_plausible = bool(np.ptp(year_first_days) < np.ptp(year_last_days))
        if is_plausible or first.max() > 31 or first.min() < 1:
            raise TableError.from_hints(
                f"In column {column.name!r}, {column.describe_first(has_short_year)} may have the "
                "year first or last.",
                "Convert the column, as with pandas.to_datetime(column, format='%y/%m/%d').",
                "Set the order with --yearfirst, --dayfirst or --no-dayfirst.",
            )

    def check_day_position(self) -> None:
        """Raise TableError for a date whose value depends on whether the day comes first."""
        first, second = self._leading_fields
        if (is_ambiguous := np.abs(first - second) > 0).any():
            example = self.column.describe_first(self._expand_to_raw(is_ambiguous, False))
            raise TableError.from_hints(
                f"In column {self.column.name!r}, {example} may have the day or the month first.",
                "Convert the column, as with pandas.to_datetime(column, dayfirst=True).",
                "Set the order with --dayfirst or --no-dayfirst"
                + (", or use --yearfirst." if self.has_short_years else "."),
            )

    def parse_values(self, dayfirst: bool | None) -> Array:
        """Return the days since 1970 in UTC for each row. With `dayfirst`, 01/02 is in February."""
        if self._cast_days is not None:
            return self._cast_days
        # Reorder numeric dates as year-month-day, or as month-day-year if the year is short.
        pattern = f"^{_WEEKDAY}{_NUMERIC_DATE}$"
        month_day = r"\2-\1" if dayfirst else r"\1-\2"
        strings = pc.replace_substring_regex(self._unique_dates, pattern, rf"{month_day}-\3\4")
        strings = pc.replace_substring_regex(strings, r"^(\d\d?-\d\d?)-(\d{4})", r"\2-\1")
        strings = pc.ascii_upper(strings)
        series = strings.to_pandas()
        days = np.full(len(strings), np.nan)
        # A month beyond 12 must fail, and not be swapped with the day.
        months = self._leading_fields[bool(dayfirst)]
        is_pending = ~(months > 12) & match_pattern(self._unique_dates, rf"{_DATE}|\d{{4}}")
        with warnings.catch_warnings(action="ignore"):
            for date_format in ("ISO8601", "%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M %p", "mixed"):
                mask = is_pending & (match_pattern(strings, r"\d{4}.*") | (date_format == "mixed"))
                timestamps = pd.to_datetime(series[mask], "coerce", format=date_format, utc=True)
                days[mask] = _convert_to_days(timestamps)
                is_pending &= np.isnan(days)
        _check_parsed(self.column, self._expand_to_raw(np.isnan(days), False), "dates")
        return self.column.expand_to_rows(self._expand_to_raw(days, np.nan))
