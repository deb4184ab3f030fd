"""Finding a table's header among the first rows of a file, between any titles and units."""

import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mercer.columns.names import normalize_name
from mercer.columns.raw_values import MISSING_STRINGS
from mercer.io.readers.input_files import ParseError, ReadOptions

#: The rows from which the separator and the header are inferred.
N_SAMPLE_ROWS = 60
#: The longest preamble, such as an instrument's settings, that is searched for its end.
MAX_PREAMBLE_ROWS = 1000
_MIN_PREAMBLE_ROWS = 10  # `find_header_index` handles a shorter preamble by itself
_MIN_BODY_ROWS = 5  # consecutive full-width rows that mark the start of the table
_MAX_DESCRIPTION_ROWS = 4  # of units or subtitles, below the header
_MIN_DESCRIBED_COLUMNS = 3  # whose first field must be atypical, for a description row
_MAX_GROUP_TITLE_ROWS = 2  # above the header, as in a spreadsheet with merged cells
_N_TYPE_SAMPLES = 10  # fields that decide whether a column is numeric
_MAX_SHORT_SEQUENCE = 5  # so few numeric names must be consecutive integers to be a header
_NUMBER_OR_DATE = re.compile(
    r"[-+−(]?[$€£]? ?[.,]?\d[\d.,:/ -]{0,30}(?:[eET][-+]?[\d:.]{1,16}Z?)?[%)]?"
)


class TextRow(NamedTuple):
    """The line on which a row ends, and its fields: strings, or a spreadsheet's typed values."""

    line_number: int
    fields: list[Any]


class TableHeader(NamedTuple):
    """The location and the column names of a table's header.

    Attributes
    ----------
    line_number : int
    names : list of str
    n_required_fields : int
        The fields that every row must have: those up to the last explicit name.
    n_lines_before_data : int
    """

    line_number: int
    names: list[str]
    n_required_fields: int
    n_lines_before_data: int


def is_numeric_or_date(field: str) -> bool:
    """Test whether `field` looks like a number, a date or a time, and so not like a name."""
    return bool(_NUMBER_OR_DATE.fullmatch(field.strip()))


def is_numeric_column(fields: list[str]) -> bool:
    """Test whether most of a column's first `fields` are numbers, dates or times."""
    sample = fields[:_N_TYPE_SAMPLES]
    return 2 * sum(map(is_numeric_or_date, sample)) > len(sample)


def is_comment(fields: Sequence[str]) -> bool:
    """Test whether a row starts with "#", other than as a column name or a spreadsheet error."""
    first_field = fields[0].strip()
    if first_field == "#":
        return not any(fields[1:])
    return fields[0].startswith("#") and first_field.lower() not in MISSING_STRINGS


def normalize_rows(rows: Iterable[TextRow], options: ReadOptions) -> list[TextRow]:
    """Return the nonblank `rows` from line ``options.header`` on, with stripped string fields."""
    normalized = (
        TextRow(line_number, ["" if field is None else str(field).strip() for field in fields])
        for line_number, fields in rows
        if line_number >= (options.header or 0)
    )
    return [row for row in normalized if any(row.fields)]


def _measure_extent(row: TextRow) -> int:
    """Return the number of fields up to the last nonempty one."""
    return max(index for index, field in enumerate(row.fields, 1) if field)


def count_preamble_rows(rows: list[TextRow]) -> int:
    """Count the rows of a long, narrow block above a wider table, such as an instrument's settings.

    `rows` are from `normalize_rows`. The count is 0 unless the table has names above numbers.
    """
    if len(rows) <= _MIN_PREAMBLE_ROWS + _MIN_BODY_ROWS:
        return 0
    extents = np.array([_measure_extent(row) for row in rows])
    table_extent = max(
        np.median(extents[-N_SAMPLE_ROWS // 2 :]), np.median(extents[-_MIN_BODY_ROWS:])
    )
    is_wide = extents >= table_extent
    if any(is_wide[i] and not is_comment(rows[i].fields) for i in range(_MIN_PREAMBLE_ROWS)):
        return 0
    starts_body = np.lib.stride_tricks.sliding_window_view(is_wide, _MIN_BODY_ROWS).all(axis=1)
    starts = (i for i in np.flatnonzero(starts_body).tolist() if not is_comment(rows[i].fields))
    start = next(starts, 0)
    if not start or any(map(is_numeric_or_date, rows[start].fields)):
        return 0
    has_numbers = any(is_numeric_column(values) for _, values in _split_columns(rows[start:]))
    is_preamble_data = is_numeric_column([row.fields[0] for row in rows[:start]])
    return start if has_numbers and not is_preamble_data else 0


def find_header_index(rows: list[TextRow], options: ReadOptions) -> int:
    """Return the index of the header in `rows`, or that of the first data row if there is none.

    It is the first row with about as many nonempty fields as the others. Titles have fewer.
    """
    if options.header:
        return 0
    start = next((i for i, row in enumerate(rows) if not is_comment(row.fields)), 0)
    n_filled = [sum(map(bool, row.fields)) for row in rows]
    n_columns = int(np.quantile([len(row.fields) for row in rows[start:]], 0.6, method="nearest"))
    typical_filled = min(int(np.quantile(n_filled[start:], 0.75, method="higher")), n_columns)
    indices = range(start, len(rows))
    if options.header == 0:  # the first data row may have missing values
        return next((i for i in indices if 2 * n_filled[i] > typical_filled), len(rows) - 1)

    # A column of row names may have no title.
    full_rows = (i for i in indices if n_filled[i] + (not rows[i].fields[0]) >= typical_filled)
    index = next(full_rows, start)
    while n_filled[index] > n_columns:  # a title can have more words than the table has columns
        next_index = next(full_rows, None)
        if not next_index or _starts_with_data(rows[next_index:]):
            break
        index = next_index
    if index and _starts_with_data(rows[index:]):
        # The row above may be a header with empty names, or one that is written as a comment.
        length_difference = len(rows[index - 1].fields) - len(rows[index].fields)
        if 2 * n_filled[index - 1] > typical_filled and length_difference in (-1, 0):
            return index - 1
    required_keys = set(map(normalize_name, options.having))
    for candidate in range(index, min(index + 1 + _MAX_GROUP_TITLE_ROWS, len(rows) - 1)):
        if required_keys and required_keys <= set(map(normalize_name, rows[candidate].fields)):
            return index if _starts_with_data(rows[candidate:]) else candidate
    return index


def parse_header(rows: list[TextRow], options: ReadOptions) -> TableHeader:
    """Find and validate the header among `rows`, which are from `normalize_rows`."""
    header_index = find_header_index(rows, options)
    (line_number, names), *body = rows[header_index:]
    if options.header == 0:
        names = [f"column {i + 1}" for i in range(len(names))]
        return TableHeader(line_number, names, len(names), (options.data_start or line_number) - 1)
    if _has_row_names(names, body):
        names = ["", *names]
    if options.header is None and _starts_with_data([TextRow(line_number, names), *body]):
        raise ParseError(
            f"Line {line_number} looks like data, not like column names. If the file has no "
            f"header, use --header 0, which names the columns 'column 1' to 'column {len(names)}'. "
            f"If this line is the header, use --header {line_number}."
        )
    n_required_fields = max(i + 1 for i, name in enumerate(names) if name)
    names = [name or f"column {i + 1}" for i, name in enumerate(names)]
    _check_unique_names(names, line_number, rows[header_index - 1] if header_index else None)
    if options.data_start is None:
        n_lines_before_data = _skip_description_rows(body, line_number)
    elif options.data_start > line_number:
        n_lines_before_data = options.data_start - 1
    else:
        raise ParseError(
            f"--data-start {options.data_start} is not below the header, line {line_number}."
        )
    return TableHeader(line_number, names, n_required_fields, n_lines_before_data)


def _check_unique_names(names: list[str], line_number: int, previous_row: TextRow | None) -> None:
    """Raise ParseError if the header on `line_number` repeats one of its `names`.

    If `previous_row` has several fields, the message suggests that the header has two lines.
    """
    counts = Counter(
        name if len(name) < 3 else normalize_name(name) for name in names
    )  # t and T may differ
    duplicates = [name for name, count in counts.items() if count > 1]
    if not duplicates:
        return
    message = f"Line {line_number} names the column {duplicates[0]!r:.60} twice. Rename one."
    if previous_row is not None and sum(map(bool, previous_row.fields)) > 1:
        previous_line = previous_row.line_number
        message += (
            f" If lines {previous_line} and {line_number} are one header, merge them, or use the "
            f"first with --header {previous_line} --data-start {line_number + 1}."
        )
    raise ParseError(message)


def _skip_description_rows(body: list[TextRow], header_line: int) -> int:
    """Return the line number after which the data start, and warn of each skipped row of units.

    `body` has the rows below the header, which is on `header_line`.
    """
    last_line = header_line
    for index in range(min(_MAX_DESCRIPTION_ROWS, len(body) - 1)):
        if not _starts_with_description(body[index:]):
            break
        last_line = body[index].line_number
        warnings.warn(
            f"Line {last_line} contains units or titles, and is skipped. Use --data-start to "
            "set the first line of data.",
            stacklevel=3,
        )
    return last_line


def _has_row_names(names: list[str], body: list[TextRow]) -> bool:
    """Test whether `body` starts with a column of row names that `names` omits, as R writes it."""
    has_extra_field = all(len(row.fields) == len(names) + 1 for row in body)
    is_unique = len({row.fields[0] for row in body}) == len(body) > 1
    return has_extra_field and is_unique and any(row.fields[-1] for row in body) and len(names) > 1


def _split_columns(rows: list[TextRow]) -> Iterator[tuple[str, list[str]]]:
    """Yield each field of the first row, with the nonmissing values below it.

    Rows that repeat the first row are ignored.
    """
    first_row = rows[0]
    sample = (
        row.fields
        for row in rows[:N_SAMPLE_ROWS]
        if row is first_row or row.fields != first_row.fields
    )
    for top, *values in itertools.zip_longest(*sample, fillvalue=""):
        yield top, [value for value in values if value.lower() not in MISSING_STRINGS]


def _starts_with_data(rows: list[TextRow]) -> bool:
    """Test whether the first of `rows` resembles those below it, and so is not a header."""
    columns = [
        (top, values) for top, values in _split_columns(rows) if top.lower() not in MISSING_STRINGS
    ]
    if columns and all(is_numeric_or_date(top) for top, _ in columns):
        return True
    numeric_column_tops = [top for top, values in columns if is_numeric_column(values)]
    if not all(map(is_numeric_or_date, numeric_column_tops)):
        return False
    recurs = [top in values for top, values in columns if not is_numeric_or_date(top)]
    if not numeric_column_tops:
        return len(recurs) > 1 and 2 * sum(recurs) >= len(recurs)
    has_year_names = all(
        _is_year(top) and not any(map(_is_year, values))
        for top, values in columns
        if is_numeric_or_date(top)
    )
    return any(recurs) or not (has_year_names or _is_name_sequence(numeric_column_tops))


def _is_year(field: str) -> bool:
    return bool(re.fullmatch(r"(19|20)\d\d", field))


def _is_name_sequence(names: list[str]) -> bool:
    """Test whether numeric `names` form a sequence, as years, pixels, wavelengths or dates do."""
    is_long = len(names) > _MAX_SHORT_SEQUENCE
    if is_long and not any(re.fullmatch(r"[-+]?[\d.,]+", name) for name in names):
        return len(set(names)) == len(names)  # dates
    try:
        steps = np.diff([float(name.replace(",", ".")) for name in names])
    except ValueError:
        return False
    if is_long:
        return bool((steps > 0).all() or (steps < 0).all())
    return len(names) > 1 and all(map(str.isdigit, names)) and bool((steps == 1).all())


def _starts_with_description(rows: list[TextRow]) -> bool:
    """Test whether the first of `rows` describes the columns, as a row of units does.

    It then has no number and no value that repeats below it, and has words above numeric or
    categorical columns.
    """
    columns = [
        (top, values) for top, values in _split_columns(rows) if top.lower() not in MISSING_STRINGS
    ]
    if any(map(is_numeric_or_date, rows[0].fields)):
        return False
    if any(values.count(top) > 1 for top, values in columns):
        return False
    tails = [values[-_N_TYPE_SAMPLES:] for _, values in columns]
    n_numeric = sum(2 * sum(map(is_numeric_or_date, tail)) >= len(tail) > 0 for tail in tails)
    n_categorical = sum(4 * len(set(values)) < len(values) for _, values in columns)
    if max(n_numeric, n_categorical) >= _MIN_DESCRIBED_COLUMNS:
        return True
    return len(rows) > 3 and n_numeric >= min(2, len(columns)) > 0
