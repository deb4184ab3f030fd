"""Removing repeated headers, totals, comments and footnotes from the rows below a header."""

import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from mercer.columns.names import normalize_name
from mercer.columns.raw_values import (
    MISSING_STRINGS,
    STRING_DTYPE,
    convert_to_strings,
    match_pattern,
)
from mercer.io.readers.header import (
    N_SAMPLE_ROWS,
    TableHeader,
    TextRow,
    is_comment,
    is_numeric_column,
    is_numeric_or_date,
)
from mercer.io.readers.input_files import ParseError

_TOTAL_LABEL = r"(?i) *(?:grand )?(?:totals?|sum):? *"
_FOOTNOTE_MARKER = re.compile(
    r"(?i)(?:sources?|notes?|footnotes?|copyright|quelle|fuente)\b|[©†]|\*+ ?\w|[\[(]\w\w?[\])]|___"
)
_MAX_FOOTNOTE_ROWS = 100
_N_TAIL_ROWS = _MAX_FOOTNOTE_ROWS + N_SAMPLE_ROWS  # the footnotes, and data to compare them with
_MAX_LABEL_WORDS = 5  # a column with longer values is text, in which a footnote is not detectable


def drop_non_data_rows(batches: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Yield the nonempty `batches`, without repeated headers, a row of totals or footnotes."""
    pending = None  # yielded once it is known not to be the last batch
    for batch in filter(len, map(_drop_repeated_headers, batches)):
        if pending is not None and len(batch) < _N_TAIL_ROWS:  # footnotes may span both batches
            batch = pd.concat([pending, batch])
        elif pending is not None:
            yield pending
        pending = batch
    if pending is None:
        return
    if n_footnotes := _count_footnotes(pending):
        _warn_of_footnotes(pending.index[-n_footnotes:])
        pending = pending.iloc[:-n_footnotes]
    if len(pending) > 1 and _ends_in_totals(pending):
        warnings.warn(f"Line {pending.index[-1]} is a row of totals, and is skipped.", stacklevel=2)
        pending = pending.iloc[:-1]
    yield pending


def _warn_of_footnotes(line_numbers: Sequence[int]) -> None:
    """Warn that the consecutive footnotes on `line_numbers`, if any, are skipped."""
    if len(line_numbers) == 1:
        warnings.warn(f"Line {line_numbers[0]} is a footnote, and is skipped.", stacklevel=3)
    elif len(line_numbers):
        message = f"Lines {line_numbers[0]} to {line_numbers[-1]} are footnotes, and are skipped."
        warnings.warn(message, stacklevel=3)


def _drop_repeated_headers(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the headers of concatenated files. Raise ParseError if one has different columns."""
    names = [name for name in table.columns if not re.fullmatch(r"column \d+", name)]
    if len(names) < 2:
        return table
    candidates = table[(table[names[0]] == names[0]).to_numpy(bool)]
    header_lines = []
    for line_number, *fields in candidates[names].itertuples():
        keys = [normalize_name(field) for field in fields]
        changed = [
            name for name, actual in zip(names, keys, strict=True) if actual != normalize_name(name)
        ]
        if not changed:
            header_lines.append(line_number)
        elif 2 * len(set(keys).intersection(map(normalize_name, names))) > len(names):
            raise ParseError(
                f"Line {line_number} repeats the header, but differs at the columns "
                f"{changed!s:.200}. Give every section the same columns, in the same order."
            )
    if not header_lines:
        return table
    message = f"Line {header_lines[0]} repeats the header; all such lines are skipped."
    warnings.warn(message, stacklevel=2)
    return table.drop(index=header_lines)


def _ends_in_totals(table: pd.DataFrame) -> bool:
    """Test whether the last row, and no other, starts with the word "total"."""
    for index, field in enumerate(table.iloc[-1, :3]):
        if _is_nonblank(field):
            if not re.fullmatch(_TOTAL_LABEL, str(field)):
                return False
            n_matches = match_pattern(
                pa.array(table.iloc[:, index].astype(STRING_DTYPE)), _TOTAL_LABEL
            ).sum()
            return n_matches == 1 and not _ends_in_data_row(table)
    return False


def _ends_in_data_row(table: pd.DataFrame) -> bool:
    """Test whether the last row of `table` is data, and not a row of totals.

    It then repeats a word from earlier rows, and its numbers are too small to be sums.
    """
    has_known_level = False
    has_number = False
    for _, column in table.items():
        strings = convert_to_strings(column)
        numbers = pd.to_numeric(strings.astype(object), errors="coerce").to_numpy(np.float64)
        if not np.isnan(numbers[-1]):
            if not (np.abs(numbers[:-1]) >= abs(numbers[-1])).any():
                return False
            has_number = True
        elif _has_word(strings.iloc[-1]):
            has_known_level |= bool((strings.iloc[:-1] == strings.iloc[-1]).any())
    return has_known_level and has_number


def _count_footnotes(table: pd.DataFrame) -> int:
    """Count the last rows that are footnotes, padded to full width as spreadsheets save them."""
    if sum(map(_is_nonblank, table.iloc[-1])) > 2:
        return 0
    tail = table.iloc[-_N_TAIL_ROWS:]
    fields = np.array([convert_to_strings(column).tolist() for _, column in tail.items()], object).T
    fields = fields[:, (fields != "").any(axis=0)]
    # A wide table's footnote may have its number in one column, and its text in the next.
    n_footnote_columns = 2 if fields.shape[1] > 3 else 1
    wide_rows = np.flatnonzero((fields[:, n_footnote_columns:] != "").any(axis=1))
    if not len(wide_rows):
        return 0
    data_stop = int(wide_rows[-1]) + 1
    line_steps = np.diff(tail.index)
    is_data_contiguous = bool((line_steps[: data_stop - 1] == 1).all())
    data_columns = fields[:data_stop, :n_footnote_columns].T
    for index in range(data_stop, len(fields)):
        follows_blank_line = is_data_contiguous and line_steps[index - 1] > 1
        for field, column in zip(fields[index], data_columns, strict=False):
            if _is_footnote_field(field, list(filter(None, column)), follows_blank_line):
                return len(fields) - index
    return 0


def _is_footnote_field(field: str, column_values: list[str], follows_blank_line: bool) -> bool:
    """Test whether `field`, in an otherwise empty row, is a footnote and not one more value.

    `column_values` are the values above it. After a blank line, less evidence is needed.
    """
    max_words = max((len(value.split()) for value in column_values), default=0)
    if field in column_values or (max_words > _MAX_LABEL_WORDS and not follows_blank_line):
        return False
    if _FOOTNOTE_MARKER.match(field):
        return True
    is_any_phrase_unusual = follows_blank_line or is_numeric_column(column_values)
    min_words = 2 if is_any_phrase_unusual else max(max_words, 2) + 1
    return _has_word(field) and len(field.split()) >= min_words


def conform_rows(
    rows: Iterable[TextRow], header: TableHeader, allow_short_rows: bool
) -> Iterator[TextRow]:
    """Yield `rows` with one field for each column, without blank rows, comments and footnotes.

    Parameters
    ----------
    rows : iterable of TextRow
    header : TableHeader
    allow_short_rows : bool
        Whether a row may omit its last fields, as in a workbook. They are then None.

    Raises
    ------
    ParseError
        If a data row has too many or too few fields.
    """
    n_columns = len(header.names)
    footnotes: list[TextRow] = []

    def is_too_short(row: TextRow) -> bool:
        return len(row.fields) < header.n_required_fields and not allow_short_rows

    def resize_row(row: TextRow) -> TextRow:
        """Pad or trim `row` to `n_columns` fields. Raise ParseError if its length is invalid."""
        if is_too_short(row) or any(map(_is_nonblank, row.fields[n_columns:])):
            raise ParseError(
                f"Line {row.line_number} has {len(row.fields)} fields, but the table that starts "
                f"on line {header.line_number} has {n_columns}. Correct the line, or set "
                "--separator or --header."
            )
        padding = itertools.repeat(None if allow_short_rows else "", n_columns - len(row.fields))
        return TextRow(row.line_number, [*row.fields[:n_columns], *padding])

    for row in rows:
        if not any(map(_is_nonblank, row.fields)):
            continue
        if not allow_short_rows and len(row.fields) != n_columns and is_comment(row.fields):
            continue
        is_footnote = is_too_short(row) and (footnotes or _starts_footnote(row.fields))
        if is_footnote and len(footnotes) < _MAX_FOOTNOTE_ROWS:
            footnotes.append(row)
            continue
        yield from map(resize_row, footnotes)  # raises: data follow, so these were short rows
        yield row if len(row.fields) == n_columns else resize_row(row)
    _warn_of_footnotes([row.line_number for row in footnotes])


def _is_nonblank(field: object) -> bool:
    return field is not None and (not isinstance(field, str) or bool(field.strip()))


def _has_word(field: str) -> bool:
    """Test for two consecutive letters, other than in a date or a missing-value marker."""
    has_letters = bool(re.search(r"[^\W\d_]{2}", field[:200]))
    return has_letters and not is_numeric_or_date(field) and field.lower() not in MISSING_STRINGS


def _starts_footnote(fields: list[str]) -> bool:
    """Test whether a row with too few `fields` for the table is the start of a footnote."""
    first_field = fields[0].strip()
    is_alone = not any(map(_is_nonblank, fields[1:]))
    is_phrase = _has_word(first_field) and " " in first_field and is_alone
    return is_phrase or bool(_FOOTNOTE_MARKER.match(first_field))
