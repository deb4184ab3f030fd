"""The values of a column as Arrow strings, with the rules for missing values."""

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mercer.backends.arrays import Array

type ArrowStrings = pa.Array | pa.ChunkedArray

#: What a spreadsheet shows for a formula that fails, in English, German, French and Spanish.
SPREADSHEET_ERRORS = (
    *("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!"),
    *("#error!", "#nv", "#wert!", "#bezug!", "#zahl!", "#valeur!", "#nom?", "#nombre!"),
    *("#n/d", "#¡div/0!", "#¡valor!", "#¡ref!", "#¡num!", "err:502", "err:503"),
)
#: Lower-case strings that denote a missing value in a column of any type.
NULL_STRINGS = (
    *("", "na", "n/a", "n.a.", "nan", "null", "\\n", "?", "<na>", "nat"),
    *SPREADSHEET_ERRORS,
)
#: Lower-case strings that denote a missing value in a column of numbers or dates.
MISSING_STRINGS = (*NULL_STRINGS, "none", "-", "--", "–", "—", ".", "..", "...", "*", "**", "***")
STRING_DTYPE = pd.StringDtype("pyarrow")

_SAMPLE_SIZE = 2000  # strings from which a column's type is inferred
_MAX_SAMPLED_CHUNKS = 16
_MAX_HEADER_ROWS = 3
_MAX_FORMATTED_INTEGER = 1e15  # float64 holds every integer below this exactly
#: Golden-ratio fractions in [0, 1), which are evenly spread and alias with no period in the rows.
_SAMPLE_FRACTIONS = np.arange(_SAMPLE_SIZE) * (5**0.5 - 1) / 2 % 1
#: The results of ``pandas.api.types.infer_dtype`` for objects that are all numbers.
_NUMERIC_INFERRED_DTYPES = ("integer", "floating", "mixed-integer-float", "decimal")


class TableError(ValueError):
    """An invalid table. The message has a hint for Python callers.

    Attributes
    ----------
    command_line_message : str
        The same message, with a hint that names command-line options.
    """

    command_line_message = ""

    @classmethod
    def from_hints(cls, problem: str, python_hint: str, command_hint: str) -> TableError:
        """Build an error whose two messages are `problem` followed by either hint."""
        error = cls(f"{problem} {python_hint}")
        error.command_line_message = f"{problem} {command_hint}"
        return error

    @classmethod
    def from_invalid_value(
        cls, column: RawColumn, is_invalid: Array, expected: str, options: str
    ) -> TableError:
        """Build the error for the first value of `column` that cannot be parsed.

        `is_invalid` is a mask of ``column.raw_strings``, `expected` is "numbers", "dates" or
        "times", and `options` lists the command-line options that may help.
        """
        name = column.name
        is_below_header = column.expand_to_rows(is_invalid)[:_MAX_HEADER_ROWS].any()
        if "header_line" in column.series.attrs and is_below_header:
            options = f"--data-start LINE (if the header has several rows), {options}"
        return cls.from_hints(
            f"Column {name!r} holds {expected}, but has {column.describe_first(is_invalid)}. "
            "Correct the value,",
            f"replace it with None, or fit with kinds={{{name!r}: 'category'}}.",
            f"or use {options} or --kind '{name}=category'.",
        )


def describe_row(series: pd.Series, row: int) -> str:
    """Locate the position `row` as "on line N" if `series` has line numbers, or "in row N"."""
    index = series.index
    has_line_numbers = index.name is None and index.dtype.kind in "iu" and index.min() > 0
    return f"on line {index[row]}" if has_line_numbers else f"in row {index[row]}"


def convert_to_strings(series: pd.Series) -> pd.Series:
    """Convert `series` to stripped strings. Nulls become "", and 3.0 among integers "3"."""
    if (
        series.dtype.kind == "f"
        and series.abs().max() < _MAX_FORMATTED_INTEGER
        and (series.dropna() % 1 == 0).all()
    ):
        series = series.astype("Int64")
    return series.astype(STRING_DTYPE).fillna("").str.strip()


def match_pattern(strings: ArrowStrings, pattern: str) -> Array:
    """Return a mask of the `strings` that fully match the regex `pattern`. Nulls give False."""
    return _convert_to_mask(pc.match_substring_regex(strings, f"^(?:{pattern})$"))


def contains_substring(strings: ArrowStrings, substring: str) -> Array:
    """Return a mask of the `strings` that contain `substring`. Nulls give False."""
    return _convert_to_mask(pc.match_substring(strings, substring))


def is_not_null(strings: ArrowStrings) -> Array:
    """Return a mask of the `strings` that are not null."""
    return _convert_to_mask(pc.is_valid(strings))


def _convert_to_mask(flags: pa.Array) -> Array:
    """Convert the Arrow booleans `flags` to a NumPy mask, with False for nulls."""
    return np.asarray(pc.fill_null(flags, False))


def sample_strings(strings: ArrowStrings) -> ArrowStrings:
    """Return a deterministic sample of up to `_SAMPLE_SIZE` evenly spread `strings`."""
    if len(strings) <= _SAMPLE_SIZE:
        return strings
    # `take` on a chunked array would first concatenate all the chunks.
    chunks = [chunk for chunk in getattr(strings, "chunks", [strings]) if len(chunk)]
    chunks = chunks[:: 1 + len(chunks) // _MAX_SAMPLED_CHUNKS]
    sampling_rate = _SAMPLE_SIZE / sum(map(len, chunks))
    samples = []
    for chunk in chunks:
        fractions = _SAMPLE_FRACTIONS[: int(sampling_rate * len(chunk))]
        samples.append(chunk.take((fractions * len(chunk)).astype(np.int64)))
    return pa.concat_arrays(samples)


def try_cast(values: pa.Array, arrow_type: pa.DataType) -> pa.Array | None:
    """Cast `values` to `arrow_type`, or return None if one of them is invalid."""
    try:
        return values.cast(arrow_type)
    except pa.ArrowInvalid:
        return None


def _format_without_decimal_mark(value: object) -> object:
    """Format a float such as 1.125 as "1125e-3", which parses alike under either decimal mark."""
    if not isinstance(value, float | np.floating | Decimal) or not math.isfinite(value):
        return value
    sign, digits, exponent = Decimal(str(value)).as_tuple()
    return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"


class RawColumn:
    """An unparsed column, with cached string forms for type inference and parsing.

    Parameters
    ----------
    series : Series
    missing : list of str
        Values that are missing, besides `MISSING_STRINGS`. A number matches in any notation.
    missing_literals : list of str
        Further missing values, which match only as text: "-99" does not match "-99.0".

    Attributes
    ----------
    numeric_values : ndarray or None
        The values as float64, if `series` holds numbers and not strings.
    inferred_dtype : str
        The result of ``pandas.api.types.infer_dtype`` for an object dtype, and otherwise "".
    """

    def __init__(
        self, series: pd.Series, missing: Sequence[str] = (), missing_literals: Sequence[str] = ()
    ) -> None:
        if missing_literals and series.dtype == object:
            series = series.mask(convert_to_strings(series).isin(missing_literals).to_numpy(bool))
        self.series = series
        self.name = series.name
        self.missing = [str(value) for value in missing]
        self._missing_strings = [
            *MISSING_STRINGS,
            *(value.strip().lower() for value in (*self.missing, *missing_literals)),
        ]
        self.inferred_dtype = pd.api.types.infer_dtype(series) if series.dtype == object else ""
        self.numeric_values: Array | None = None
        if series.dtype.kind in "iuf":
            self.numeric_values = series.to_numpy(np.float64, na_value=np.nan)
        elif self.inferred_dtype in _NUMERIC_INFERRED_DTYPES:
            self.numeric_values = pd.to_numeric(series, errors="coerce").to_numpy(np.float64)

    @functools.cached_property
    def _dictionary_encoding(self) -> tuple[ArrowStrings, Array | None]:
        """The strings and each row's index into them, or None if there is a string for each row."""
        series = self.series
        if self.inferred_dtype.startswith("mixed"):
            series = pd.Series(list(map(_format_without_decimal_mark, series)), dtype=object)
        strings = pa.array(series.astype(STRING_DTYPE))
        strings = pa.chunked_array([strings]) if isinstance(strings, pa.Array) else strings
        strings = pc.fill_null(strings, "") if strings.null_count else strings
        is_short = len(strings) <= _SAMPLE_SIZE
        if is_short or 2 * len(pc.unique(sample_strings(strings))) > _SAMPLE_SIZE:
            return strings, None
        encoded = strings.dictionary_encode().combine_chunks()
        return encoded.dictionary, np.asarray(encoded.indices)

    @property
    def raw_strings(self) -> ArrowStrings:
        """The values as written: one for each row, or deduplicated if a long column repeats."""
        return self._dictionary_encoding[0]

    @functools.cached_property
    def _raw_sample(self) -> ArrowStrings:
        """A deterministic sample of up to `_SAMPLE_SIZE` of the `raw_strings`."""
        return sample_strings(self.raw_strings)

    @functools.cached_property
    def strings(self) -> ArrowStrings:
        """The `raw_strings`, stripped and in lower case, with null for missing values."""
        return self.normalize_strings(self.raw_strings)

    @functools.cached_property
    def unique_strings(self) -> ArrowStrings:
        """All the distinct non-null `strings`."""
        return pc.unique(self.strings).drop_null()

    @functools.cached_property
    def unique_sample(self) -> ArrowStrings:
        """Up to `_SAMPLE_SIZE` distinct non-null `strings`."""
        sample = pc.unique(self.normalize_strings(self._raw_sample)).drop_null()
        return sample if len(sample) > _SAMPLE_SIZE // 4 else sample_strings(self.unique_strings)

    @functools.cached_property
    def n_present(self) -> int:
        """The number of rows whose value is not missing."""
        return int(self.expand_to_rows(is_not_null(self.strings)).sum())

    def expand_to_rows(self, values: Array) -> Array:
        """Map `values`, one for each of the possibly deduplicated `raw_strings`, to one per row."""
        codes = self._dictionary_encoding[1]
        return values if codes is None else values[codes]

    def normalize_strings(self, strings: ArrowStrings) -> ArrowStrings:
        """Strip `strings`, convert them to lower case, and replace missing values with null."""
        lower = pc.utf8_lower(pc.utf8_trim_whitespace(strings))
        is_missing = pc.is_in(lower, pa.array(self._missing_strings, lower.type))
        return pc.if_else(is_missing, None, lower)

    def find_present(self) -> Array:
        """Return a mask of the rows whose value is not missing."""
        if self.numeric_values is not None:
            return ~np.isnan(self.numeric_values)
        return self.expand_to_rows(is_not_null(self.strings))

    def cast_strings(
        self,
        arrow_type: pa.DataType,
        preprocess: Callable[[ArrowStrings], ArrowStrings] = lambda strings: strings,
    ) -> pa.Array | None:
        """Cast ``preprocess(raw_strings)`` to `arrow_type`, with nulls for missing values.

        Return None if a value is not valid for that type.
        """
        sample = self._raw_sample  # tried first, since a failing cast still scans its whole input
        if try_cast(preprocess(self.normalize_strings(sample)), arrow_type) is None:
            return None
        # Most columns need no normalization, which is slow.
        if len(self._missing_strings) == len(MISSING_STRINGS):
            is_blank = pc.equal(sample, "")
            if try_cast(preprocess(pc.if_else(is_blank, None, sample)), arrow_type) is not None:
                strings = self.raw_strings
                if pc.any(is_blank).as_py():
                    strings = pc.if_else(pc.equal(strings, ""), None, strings)
                if (values := try_cast(preprocess(strings), arrow_type)) is not None:
                    return values
        return try_cast(preprocess(self.strings), arrow_type)

    def describe_first(self, mask: Array) -> str:
        """Quote and locate the first row selected by `mask`, which is a mask of `raw_strings`."""
        row = int(np.argmax(self.expand_to_rows(mask)))
        return f"{str(self.series.iloc[row]).strip()!r:.60} {describe_row(self.series, row)}"
