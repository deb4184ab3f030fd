"""Parsing numbers that have either decimal mark, thousands separators, a currency or a unit."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mercer.backends.arrays import Array
from mercer.columns.raw_values import (
    ArrowStrings,
    RawColumn,
    TableError,
    contains_substring,
    describe_row,
    is_not_null,
    match_pattern,
    sample_strings,
)


def _build_number_pattern(decimal_mark: str, thousands_mark: str) -> str:
    """Build the regex of a number whose digits are ungrouped, or in Western or Indian groups."""
    western = rf"[1-9]\d{{0,2}}(?:[{thousands_mark}]\d\d\d)+"
    indian = rf"[1-9]\d?(?:[{thousands_mark}]\d\d)+[{thousands_mark}]\d\d\d"
    mantissa = rf"(?:\d+|{western}|{indian})(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+"
    return rf"[-+]?(?:(?:{mantissa})(?:e[-+]?\d+)?|inf|infinity)"


#: For each decimal mark: the thousands mark, and the pattern of a number.
_THOUSANDS_MARKS = {".": ",", ",": "."}
_PATTERNS = {mark: _build_number_pattern(mark, other) for mark, other in _THOUSANDS_MARKS.items()}
NUMBER_PATTERN = "|".join(_PATTERNS.values())
_SWAP_MARKS = bytes.maketrans(b",.", b".,")
_NUMBER_WITH_UNIT = re.compile(r"[-+−]?[\d.,' ]*\d ?([a-zμ°/]{1,8}|[a-zμ/]{0,5}(?:m|ft|in)[23])")
#: Patterns and replacements that remove currencies and per cent, and normalize the sign.
_SYMBOL_REWRITES = (
    (r"\b(?:usd|eur|gbp|chf)\b|\b(?:us|r|a|c)\$|[\p{Sc}%]", ""),
    ("[−–]", "-"),
    (r"^\s+|\s+$", ""),
    (r"^\(\s*([\d.,' ]*\d)\s*\)$|^([\d.,' ]*\d)-$", r"-\1\2"),  # accounting notation
    (r"^([-+])\s+", r"\1"),
)
_SPACE_GROUPED_NUMBER = r"[-+]?\d{1,3}(?:[ '’]\d\d\d)+(?:[.,]\d*)?"
_UNIT_SAMPLE_SIZE = 200  # strings from which the unit is inferred
_MAX_UNIT_SCAN_LENGTH = 60  # characters, which bounds the regex's backtracking
_MAX_MAGNITUDE = 1e100  # the powers of a larger value would overflow


def infer_unit(strings: ArrowStrings) -> str:
    """Return the unit that follows the number in over half of `strings`, or ""."""
    sample = pc.utf8_normalize(strings[:_UNIT_SAMPLE_SIZE], "NFKC").to_pylist()
    results = (_NUMBER_WITH_UNIT.fullmatch(string[:_MAX_UNIT_SCAN_LENGTH]) for string in sample)
    units = Counter(result[1].strip() for result in results if result)
    unit, count = units.most_common(1)[0] if units else ("", 0)
    return unit if 2 * count > len(sample) else ""


def strip_symbols(strings: ArrowStrings, unit: str = "") -> ArrowStrings:
    """Remove `unit`, currencies, per cent and digit-grouping spaces from lower-case `strings`."""
    strings = pc.utf8_normalize(strings, "NFKC")
    if unit:
        strings = pc.replace_substring_regex(strings, f"{unit}$", "")
    for pattern, replacement in _SYMBOL_REWRITES:
        strings = pc.replace_substring_regex(strings, pattern, replacement)
    if (is_grouped := match_pattern(strings, _SPACE_GROUPED_NUMBER)).any():
        strings = pc.if_else(is_grouped, pc.replace_substring_regex(strings, "[ '’]", ""), strings)
    return strings


def are_mostly_numbers(strings: ArrowStrings) -> bool:
    """Return whether at least half of the lower-case `strings` are numbers."""
    return bool(
        match_pattern(strings, NUMBER_PATTERN).mean() >= 0.5
        or match_pattern(strip_symbols(strings, infer_unit(strings)), NUMBER_PATTERN).mean() >= 0.5
    )


def _swap_marks(strings: ArrowStrings) -> ArrowStrings:
    """Swap commas and points in the buffers of `strings`: several times faster than replacing."""
    chunks = []
    for chunk in getattr(strings, "chunks", [strings]):
        *layout, data = chunk.buffers()
        buffers = [*layout, pa.py_buffer(bytes(data or b"").translate(_SWAP_MARKS))]
        chunks.append(pa.Array.from_buffers(chunk.type, len(chunk), buffers, offset=chunk.offset))
    return pa.chunked_array(chunks, strings.type)


class NumberParser:
    """Infers the unit and the decimal mark of a `column`, and converts it to floats.

    Attributes
    ----------
    unit : str
        The unit that most values have, or "".
    """

    def __init__(self, column: RawColumn) -> None:
        self.column = column
        self.unit = ""
        #: A decimal mark under which Arrow casts the whole column, and the result.
        self._cast_result: tuple[str, pa.Array] | None = None
        if column.numeric_values is not None:
            return
        if (values := column.cast_strings(pa.float64())) is not None:
            self._cast_result = (".", values)
            self._stripped = column.raw_strings
        elif (values := column.cast_strings(pa.float64(), _swap_marks)) is not None:
            self._cast_result = (",", values)
            self._stripped = column.raw_strings
        else:
            self.unit = infer_unit(column.unique_sample)
            self._stripped = strip_symbols(column.strings, self.unit)
            if match_pattern(column.unique_sample, "true|false").all():
                for pattern, digit in (("^true$", "1"), ("^false$", "0")):
                    self._stripped = pc.replace_substring_regex(self._stripped, pattern, digit)

    @functools.cached_property
    def is_invalid(self) -> Array:
        """A mask of the raw strings that are not missing, nor a number with either decimal mark."""
        if self.column.numeric_values is not None or self._cast_result:
            return np.zeros(0, bool)
        return is_not_null(self._stripped) & ~match_pattern(self._stripped, NUMBER_PATTERN)

    @functools.cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark, "." or ",", of most unambiguous values, or None if there are none."""
        if self.column.numeric_values is not None:
            return None
        for strings in (sample_strings(self._stripped), self._stripped):
            has_mark = contains_substring(strings, ".") | contains_substring(strings, ",")
            strings = self.column.normalize_strings(pc.filter(strings, has_mark))
            is_valid = {
                mark: match_pattern(strings, pattern) for mark, pattern in _PATTERNS.items()
            }
            n_points = (is_valid["."] & ~is_valid[","]).sum()
            n_commas = (is_valid[","] & ~is_valid["."]).sum()
            if n_points or n_commas:
                return "," if n_commas > n_points else "."
        return None

    def check_decimal_mark(self, table_marks: set[str], separator: str | None) -> None:
        """Raise TableError for a value such as 1,125, whose comma may be a thousands separator.

        1.125 is ambiguous too if `table_marks`, the decimal marks of other columns, is not empty,
        or if the file's field `separator` is ";", which suggests decimal commas.
        """
        if self.column.numeric_values is not None:
            return
        for mark in ",." if table_marks or separator == ";" else ",":
            has_mark = contains_substring(self._stripped, mark)
            if not has_mark.any():
                continue
            is_number = match_pattern(self.column.normalize_strings(self._stripped), NUMBER_PATTERN)
            if (is_ambiguous := has_mark & is_number).any():
                raise TableError.from_hints(
                    f"{self.column.describe_first(is_ambiguous)} in column {self.column.name!r} "
                    "may have a decimal or a thousands mark.",
                    "Convert the column to numbers, as pandas.read_csv does with decimal=.",
                    "Use --decimal . or --decimal ,",
                )

    def parse_values(self, decimal_mark: str | None = None, strict: bool = True) -> Array:
        """Return a float for each row, by default with the column's own `decimal_mark`.

        An invalid value raises TableError if `strict`, and is otherwise NaN.
        """
        column = self.column
        decimal_mark = decimal_mark or self.decimal_mark or "."
        values = column.numeric_values
        if values is None:
            values = self._parse_strings(decimal_mark, strict)
        if sentinels := parse_missing_numbers(column.missing, decimal_mark):
            if column.series.dtype in (np.float32, "Float32"):
                sentinels = np.array(sentinels, np.float32).tolist()
            values = np.where(np.isin(values, sentinels), np.nan, values)
        if strict and (is_too_large := np.abs(values) > _MAX_MAGNITUDE).any():
            raise TableError.from_hints(
                f"Column {column.name!r} is infinite, or beyond 1e100, "
                f"{describe_row(column.series, int(is_too_large.argmax()))}. Correct the value,",
                "or replace it with NaN.",
                f"or use --missing {values[is_too_large][0]:g}.",
            )
        return values

    def _parse_strings(self, decimal_mark: str, strict: bool) -> Array:
        """Parse the column's strings with `decimal_mark`, to a float for each row.

        An invalid value raises TableError if `strict`, and is otherwise NaN.
        """
        column = self.column
        thousands_mark = _THOUSANDS_MARKS[decimal_mark]
        if self._cast_result:
            cast_mark, values = self._cast_result
            if cast_mark == decimal_mark or not contains_substring(self._stripped, cast_mark).any():
                return column.expand_to_rows(values.to_numpy(zero_copy_only=False))
        strings = column.strings if self._cast_result else self._stripped
        is_valid = match_pattern(strings, _PATTERNS[decimal_mark])
        if strict and (is_invalid := is_not_null(strings) & ~is_valid).any():
            options = "--missing VALUE, --decimal MARK"
            raise TableError.from_invalid_value(column, is_invalid, "numbers", options)
        strings = pc.replace_substring(pc.if_else(is_valid, strings, None), thousands_mark, "")
        values = pc.replace_substring(strings, ",", ".").cast(pa.float64())
        return column.expand_to_rows(values.to_numpy(zero_copy_only=False))


def parse_missing_numbers(missing: Iterable[str], decimal_mark: str = ".") -> list[float]:
    """Parse those of the user's `missing` values that are numbers, under `decimal_mark`."""
    numbers = []
    for value in missing:
        with contextlib.suppress(ValueError):
            numbers.append(float(value.replace(",", "." if decimal_mark == "," else "")))
    return numbers
