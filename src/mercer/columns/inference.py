"""The rules that infer the type of a column. They are stated here and nowhere else in the source.

They look at the values that are not missing, and the first that applies decides:

1. No value is *empty*, and one value in every row is *constant*.
2. Lists of numbers of one length are a *vector*. Other lists and records are *nested*, and bytes
   are *binary*. What the file declares as categories, dates or durations is taken as such.
3. If most distinct values are numbers, it is a *number*, unless they are row numbers (*ID*), dates
   such as 20240130, or codes: with leading zeros, or in a column named like "store_id".
4. If most are dates, it is a *date*; if times of day or durations such as 2h 50m, a *time*.
5. A word among the numbers, dates or times makes a *category* if there are few distinct values, and
   codes if many are like "QX 5512". Otherwise it is an error, raised when the column is parsed.
6. Varied strings of about three words or more are *text*, and so are shorter ones that share words,
   in any script. DNA, proteins, molecules (SMILES) and other long strings without spaces are a
   *sequence*.
7. Codes and all other strings are an *ID* if nearly every row has its own, or else a *category*.
"""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from mercer.backends.arrays import Array
from mercer.columns import dates
from mercer.columns.levels import resolve_case
from mercer.columns.names import split_name_words
from mercer.columns.numbers import NUMBER_PATTERN, NumberParser, are_mostly_numbers
from mercer.columns.raw_values import (
    ArrowStrings,
    RawColumn,
    convert_to_strings,
    is_not_null,
    match_pattern,
    sample_strings,
)
from mercer.columns.vectors import LIST_PATTERN, SPARSE_DTYPE, parse_vectors
from mercer.columns.words import UNSPACED_CHARACTER, split_unspaced

_MAX_MIXED_LEVELS = 20  # distinct values of a category that mixes words with numbers or dates
_MIN_CONCLUSIVE_SAMPLE = 500  # distinct values that, if all of one type, spare a full scan
_MIN_PADDED_FRACTION = 0.1  # of the distinct values that have leading zeros, in a column of codes
_MIN_CODE_FRACTION = 0.02  # of the distinct values that mix letters and digits, in such a column
_MIN_ID_ROWS = 10
_MIN_ID_UNIQUE_FRACTION = 0.95  # distinct values for each row
_MAX_FIRST_ROW_NUMBER = 3
_MIN_OFFSET_ROW_NUMBERS = 30  # values needed to accept row numbers that start higher
_MIN_SORTED_FRACTION = 0.95  # of the changes between rows that go one way, in a sorted column
_MIN_VARIED_LEVELS = 100  # strings are varied if they have more distinct values than this,
_MIN_VARIED_FRACTION = 0.3  # or than this fraction of the rows
_MIN_TEXT_SPACES = 1.5  # in the average string
_MIN_UNSPACED_TEXT_LENGTH = 6  # characters, or about three words
_MIN_SEQUENCE_LENGTH = 12  # characters in the average string, if the alphabet is not a known one
_MIN_MATCHING_FRACTION = 0.9  # of the sequences that must match the pattern of an alphabet
#: The ranges of years, and of seconds since 1970.
_TIME_RANGES = ((1600, 2100), (9e8, 2.2e9))

_ID_NAME = re.compile(r"(.* |row|user|item|customer)?(id|uuid|guid)|id( .*|num|no|nr)")
_CODE_NAME = re.compile(r"(.* |zip|post)?code|zip")
_ROW_NUMBER_NAME = re.compile(r"(.* )?(key|index|no|nr|num|number|row)|column 1|unnamed.*|#|")
_TIME_NAME = re.compile(
    r"\b(t|ts|time|timestamp|date|year|yr|quarter|month|week|day|hour|minute|second|age|period|step"
    r"|epoch|stamp|clock|sec|min|ms|frame|cycle|jahr|année|annee|año|ano|anno)s?\b"
)
_DNA_OR_PROTEIN = r"[ACGTUN.-]{6,}|[acgtun.-]{6,}|[ACDEFGHIKLMNPQRSTVWXY*-]{7,}"
_SMILES = r"(?:\[[^\]\s]+\]|Br|Cl|[BCNOPSFIbcnops]|%\d\d|[1-9()=#:/\\.*-])+"
_URL_OR_EMAIL = r"\w+://.*|www\..*|\S+@\S+\.\w+"


class TypeInference(NamedTuple):
    """The inferred type of a column, with the reason if a user might expect another type."""

    column_type: str
    reason: str = ""


ROW_NUMBERS = TypeInference("ID", "numbers the rows")


def infer_column_type(column: RawColumn, allow_id: bool = True) -> TypeInference:
    """Infer the type of `column`. Without `allow_id`, integers are numbers and never an ID."""
    series = column.series
    if series.dtype == SPARSE_DTYPE:
        return TypeInference("sparse")
    if container_type := _infer_container_type(column):
        return TypeInference(container_type)
    if column.numeric_values is not None:
        return _infer_from_numbers(NumberParser(column), allow_id)
    if series.dtype.kind in "Mm" or column.inferred_dtype == "timedelta":
        degenerate = _infer_degenerate(series.nunique(), series.count(), len(series))
        return degenerate or TypeInference("date" if series.dtype.kind == "M" else "time")
    sample = column.unique_sample
    if len(sample) < 2:  # in lower case, in which "AA", "Aa" and "aa" are one value
        n_levels = len(set(resolve_case(pc.unique(_strip_present(column)).to_pylist())))
        degenerate = _infer_degenerate(n_levels, column.n_present, len(series))
        return degenerate or TypeInference("category")
    if match_pattern(sample, "[,;]+").all():  # empty fields from a program with another separator
        return TypeInference("empty")
    if dates.are_durations(sample):
        is_invalid = is_not_null(column.strings) & ~dates.is_duration(column.strings)
        mixed = _infer_mixed_category(column, is_invalid, "times")
        return mixed or TypeInference("time", "is a duration, read in hours")
    if are_mostly_numbers(sample):
        if isinstance(series.dtype, pd.CategoricalDtype):
            return _infer_from_codes(column)
        return _infer_from_numeric_strings(column, allow_id)
    if dates.is_time(sample).mean() >= 0.5 and not dates.are_dotted_dates(sample):
        is_invalid = is_not_null(column.strings) & ~dates.is_time(column.strings)
        return _infer_mixed_category(column, is_invalid, "times") or TypeInference("time")
    date_fraction = dates.is_date(sample).mean()
    if date_fraction == 1 and len(sample) > _MIN_CONCLUSIVE_SAMPLE:
        return TypeInference("date")
    if date_fraction >= 0.5:
        is_invalid = dates.DateParser(column).is_invalid
        return _infer_mixed_category(column, is_invalid, "dates") or TypeInference("date")
    if match_pattern(sample, LIST_PATTERN).all():
        return TypeInference(_infer_list_type(column))
    return _infer_from_strings(column)


def _strip_present(column: RawColumn) -> ArrowStrings:
    """Return the non-missing raw strings of `column`, stripped but in their original case."""
    return pc.utf8_trim_whitespace(pc.filter(column.raw_strings, is_not_null(column.strings)))


def _infer_degenerate(n_unique: int, n_present: int, n_rows: int) -> TypeInference | None:
    """Infer the type of a column with under two distinct values. Return None if it has more.

    Of its `n_rows` values, `n_present` are not missing and `n_unique` are distinct.
    """
    if n_unique > 1:
        return None
    if n_unique == 0:
        return TypeInference("empty")
    # One value among missing ones still tells whether a row has a value.
    return TypeInference("category" if n_present < n_rows else "constant")


def _infer_container_type(column: RawColumn) -> str | None:
    """Return the type of a `column` of bytes, lists or records, or None if it holds scalars."""
    dtype = column.series.dtype
    has_byte_levels = bytes in map(type, getattr(dtype, "categories", [None])[:1])
    if column.inferred_dtype == "bytes" or "binary" in str(dtype) or has_byte_levels:
        return "binary"
    if column.inferred_dtype.startswith("mixed") or isinstance(dtype, pd.ArrowDtype):
        values = column.series if column.inferred_dtype else column.series.dropna().iloc[:1]
        if any(isinstance(value, list | tuple | dict | set | np.ndarray) for value in values):
            return _infer_list_type(column)
    return None


def _infer_list_type(column: RawColumn) -> str:
    """Return "vector", "empty" or "nested" for a `column` of lists or records."""
    try:
        return "vector" if any(row is not None for row in parse_vectors(column)) else "empty"
    except ValueError:
        return "nested"


def _infer_from_numeric_strings(column: RawColumn, allow_id: bool) -> TypeInference:
    """Infer the type of a `column` of strings, most of which are numbers.

    Without `allow_id`, plain integers are numbers and never an ID.
    """
    sample = column.unique_sample
    if len(sample) > _MIN_CONCLUSIVE_SAMPLE and _are_fractional_numbers(sample):
        return TypeInference("number")
    is_zero_padded = match_pattern(sample, r"0\d+")
    if is_zero_padded.any() and not match_pattern(sample, r".*[.,].*").any():
        lengths = np.asarray(pc.utf8_length(sample))
        if is_zero_padded.mean() > _MIN_PADDED_FRACTION or np.ptp(lengths) == 0:
            example = pc.filter(sample, is_zero_padded)[0].as_py()
            return _infer_from_codes(column, f"has codes such as {example!r:.30}")
    parser = NumberParser(column)
    if parser.is_invalid.any():
        invalid_strings = pc.unique(pc.filter(column.strings, parser.is_invalid))
        n_codes = match_pattern(invalid_strings, r"[^<>~≤≥]*\d.*").sum()  # not bounds, such as <0.5
        has_fractions = match_pattern(sample, r"[-+]?\d*[.,]\d+|.*e-\d+").any()
        min_codes = 10 if has_fractions else 2  # fractions are strong evidence of a measurement
        if n_codes >= max(min_codes, _MIN_CODE_FRACTION * len(column.unique_strings)):
            reason = f"has codes such as {column.describe_first(parser.is_invalid)}"
            return _infer_from_codes(column, reason)
        mixed = _infer_mixed_category(column, parser.is_invalid, "numbers")
        return mixed or TypeInference("number")
    inference = _infer_from_numbers(parser, allow_id)
    if parser.unit and inference.column_type == "number":
        return TypeInference("number", f"is read without its unit, {parser.unit!r}")
    return inference


def _are_fractional_numbers(strings: ArrowStrings) -> bool:
    """Return whether all `strings` are numbers, and some non-integer under either decimal mark."""
    is_fractional = match_pattern(strings, r"[-+]?\d*[.,](?:\d?[1-9]|\d{3,}[1-9])")
    return bool(is_fractional.any() and match_pattern(strings, NUMBER_PATTERN).all())


def _infer_mixed_category(
    column: RawColumn, is_invalid: Array, expected: str
) -> TypeInference | None:
    """Infer a category if `column` has few distinct values, some of which cannot be parsed.

    `is_invalid` marks the raw strings that are not the `expected` "numbers", "dates" or "times".
    """
    if not is_invalid.any():
        return None
    levels = column.unique_strings
    are_seasons = (
        expected == "dates" and match_pattern(levels, r"\d{4}[-/]\d\d").all()
    )  # as 2012-13
    if are_seasons or len(levels) <= min(_MAX_MIXED_LEVELS, column.n_present / 2):
        reason = f"has {column.describe_first(is_invalid)} among its {expected}"
        return TypeInference("category", reason)
    return None


def _infer_from_numbers(parser: NumberParser, allow_id: bool) -> TypeInference:
    """Infer the type of the column of `parser`, all of whose values are numbers or missing.

    Without `allow_id`, it is "number" or "empty". Otherwise integers may also be an ID, category
    codes, or dates such as 20240130.
    """
    column = parser.column
    values = parser.parse_values(strict=False)
    values = values[~np.isnan(values)]
    if allow_id and len(values) and values.max() >= 2**53 and _may_be_integer_codes(column):
        strings = RawColumn(convert_to_strings(column.series))
        return _infer_from_codes(strings, "has more digits than a float holds")
    if not len(values):
        return TypeInference("empty")
    if not allow_id:
        return TypeInference("number")
    n_unique_bound = 1 + int(values.min() < values.max())
    if degenerate := _infer_degenerate(n_unique_bound, len(values), len(column.series)):
        return degenerate
    if not (np.isfinite(values).all() and (values == np.rint(values)).all()):
        return TypeInference("number")
    levels = np.sort(pd.unique(values))
    name = split_name_words(column.name)
    is_unique = _is_nearly_unique(len(levels), len(values))
    if _ID_NAME.fullmatch(name) or _CODE_NAME.fullmatch(name):
        if is_unique:
            return TypeInference("ID")
        if not _TIME_NAME.search(name):
            return TypeInference("category", "is named as an ID or a code")
    if levels[0] >= 19000101 and all(
        re.fullmatch(dates.COMPACT_DATE_PATTERN, f"{level:.0f}") for level in levels
    ):
        return TypeInference("date", f"has dates such as {levels[0]:.0f}")
    # A grid such as 300.00, 301.00, ... is written with decimals, which row numbers are not.
    is_grid = levels[0] > _MAX_FIRST_ROW_NUMBER and parser.decimal_mark is not None
    is_counter = is_unique and (
        _ROW_NUMBER_NAME.fullmatch(name) or (not is_grid and _are_row_numbers(values, levels))
    )
    if is_counter and not (_TIME_NAME.search(name) or _are_in_time_range(levels)):
        return ROW_NUMBERS
    return TypeInference("number")


def _may_be_integer_codes(column: RawColumn) -> bool:
    """Return whether `column` is stored or written as integers, and is not named as a time."""
    if _TIME_NAME.search(split_name_words(column.name)):
        return False
    if column.numeric_values is None:
        return bool(match_pattern(column.unique_sample, r"\d+").all())
    return column.series.dtype.kind in "iu" or column.inferred_dtype == "integer"


def _are_in_time_range(levels: Array) -> bool:
    """Return whether the sorted numbers `levels` may all be years, or all Unix timestamps."""
    return any(low <= levels[0] and levels[-1] <= high for low, high in _TIME_RANGES)


def _are_row_numbers(values: Array, levels: Array) -> bool:
    """Return whether the integers `values` are consecutive, apart from gaps for deleted rows.

    `levels` holds their sorted distinct values.
    """
    starts_high = levels[0] > _MAX_FIRST_ROW_NUMBER
    if levels[0] < 0 or (starts_high and len(levels) < _MIN_OFFSET_ROW_NUMBERS):
        return False
    steps = np.diff(values)
    is_sorted = max((steps > 0).mean(), (steps < 0).mean()) > _MIN_SORTED_FRACTION
    min_consecutive_fraction = 0.4 if is_sorted else 0.75
    return bool((np.diff(levels) == 1).mean() >= min_consecutive_fraction)


def _is_nearly_unique(n_unique: int, n_values: int) -> bool:
    """Return whether `n_unique` distinct values among `n_values` are enough for an ID column."""
    return n_values >= _MIN_ID_ROWS and n_unique > _MIN_ID_UNIQUE_FRACTION * n_values


def _infer_from_codes(column: RawColumn, reason: str = "") -> TypeInference:
    """Infer an ID if nearly all values of `column` are distinct, and otherwise a category.

    `reason` is the explanation for the user, which the result carries.
    """
    is_unique = _is_nearly_unique(len(column.unique_strings), column.n_present)
    return TypeInference("ID" if is_unique else "category", reason)


def _infer_from_strings(column: RawColumn) -> TypeInference:
    """Infer text, a sequence, an ID or a category for a `column` of arbitrary strings."""
    n_unique = len(column.unique_strings)
    is_mostly_unique = n_unique > _MIN_VARIED_FRACTION * column.n_present
    is_varied = is_mostly_unique or n_unique > _MIN_VARIED_LEVELS
    if not is_varied or _ID_NAME.fullmatch(split_name_words(column.name)):
        return _infer_from_codes(column)
    present = pc.filter(column.raw_strings, is_not_null(column.strings))
    sample = pc.utf8_trim_whitespace(sample_strings(present))
    mean_spaces = np.asarray(pc.count_substring_regex(sample, r"\s+")).mean()
    mean_unspaced = np.asarray(pc.count_substring_regex(sample, UNSPACED_CHARACTER)).mean()
    if mean_spaces >= _MIN_TEXT_SPACES or mean_unspaced >= _MIN_UNSPACED_TEXT_LENGTH:
        return TypeInference("text")
    sample = pc.unique(sample)
    if is_mostly_unique and _have_common_words(sample.to_pylist()):
        return TypeInference("text")
    as_codes = _infer_from_codes(column)
    is_unique = as_codes.column_type == "ID"
    return TypeInference("sequence") if _are_sequences(sample, is_unique) else as_codes


def _have_common_words(strings: list[str]) -> bool:
    """Return whether most `strings` have several words, one of which some others have too."""
    tokens = (split_unspaced(string.lower()).split() for string in strings)
    phrases = [{word for word in words if re.search(r"[^\W\d]", word)} for words in tokens]
    counts = Counter(word for phrase in phrases for word in phrase)
    # A word in one or two strings, or in nearly all, does not tell them apart.
    common = {word for word, count in counts.items() if 3 <= count <= 0.9 * len(phrases)}
    n_informative = sum(len(phrase) > 1 and not common.isdisjoint(phrase) for phrase in phrases)
    return n_informative > len(phrases) / 2


def _are_sequences(strings: ArrowStrings, is_unique: bool) -> bool:
    """Return whether distinct `strings` are DNA, proteins, molecules or other sequences.

    `is_unique` says whether nearly every row of their column has a different value.
    """

    def mostly_match(pattern: str) -> bool:
        return bool(match_pattern(strings, pattern).mean() > _MIN_MATCHING_FRACTION)

    if mostly_match(_DNA_OR_PROTEIN):
        return True
    lengths = np.asarray(pc.utf8_length(strings))
    n_letters = np.asarray(pc.count_substring_regex(strings, "[A-Za-z]")).sum()
    # Codes such as "C12" are valid SMILES, but are short and mostly digits.
    if mostly_match(_SMILES) and n_letters / lengths.sum() > 0.4 and lengths.mean() > 3:
        return True
    # Generated IDs, such as hashes, mix in digits and have one length. Addresses are IDs too.
    are_tokens = mostly_match(r"\S+") and match_pattern(strings, _URL_OR_EMAIL).mean() < 0.5
    has_varied_lengths = is_unique and are_tokens and lengths.std() > 0.25 * lengths.mean()
    is_long = lengths.mean() >= _MIN_SEQUENCE_LENGTH
    return bool(is_long and (has_varied_lengths or mostly_match(r"[A-Za-z*-]+")))
