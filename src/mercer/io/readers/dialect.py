"""Detecting the separator of delimited text, and splitting lines into fields."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import pandas as pd

from mercer.io.readers.header import TextRow, is_numeric_or_date

#: Inside one field, evidence that spaces separate the columns: two numbers, or a run of spaces.
_SPACE_SEPARATED = re.compile(r"\d +[-+.]?\d|\S  +\S")
#: The spaces between the date and the time of a timestamp, which separate no columns.
_TIMESTAMP_GAP = re.compile(r"(?<=[-/.]\d\d) +(?=\d\d?:\d\d)|(?<=[-/.]\d{4}) +(?=\d\d?:\d\d)")
_TWO_NUMBERS_IN_FIELD = re.compile(r"(?:^|\t)[-+.,\d]+ +[-+.,\d]+[ \t\n]")


def parse_rows(lines: Iterable[str], separator: str, line_offset: int = 0) -> Iterator[TextRow]:
    """Split `lines` into rows. `line_offset` is the number of lines before them in the file.

    A `separator` of " " stands for any run of spaces and tabs.
    """
    if separator == " ":
        lines = (re.sub("^# +", "# ", line.replace("\t", " ").strip()) + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
    for fields in reader:
        if separator == " " and fields[:1] == ["#"] and len(fields) > 1:
            fields[:2] = [f"# {fields[1]}"]  # a comment marker is not a column
        yield TextRow(line_offset + reader.line_num, fields)


def detect_separator(lines: list[str], suffix: str) -> str | None:
    """Return the separator that fits `lines` best, or None if the columns have fixed widths.

    `suffix` is the file name extension. With ".csv", spaces need stronger evidence to be the
    separator.
    """
    lines = _select_data_lines(lines)
    separator = max(",;\t|", key=lambda candidate: _score_separator(lines, candidate))
    rows = _parse_modal_rows(lines, separator)
    if separator == "," and _is_single_decimal_column(lines, rows):
        separator = ";"
        rows = _parse_modal_rows(lines, separator)
    elif _is_inside_fields(separator, lines, rows):
        rows = [[line] for line in lines]

    spaced_rows = _parse_modal_rows(lines, " ")
    n_rows_with_gaps = sum(any(map(_has_column_gap, row)) for row in rows)
    has_gaps = 2 * n_rows_with_gaps > len(rows)
    n_spaced_numeric_rows = sum(any(map(is_numeric_or_date, row)) for row in spaced_rows)
    spaces_give_numbers = len(spaced_rows[0]) > 1 and 2 * n_spaced_numeric_rows > len(spaced_rows)

    if len(rows[0]) > 1:  # spaces may still be the separator, for example with decimal commas
        has_header = separator == "," and not any(re.search(r"\d", field) for field in rows[0])
        prefers_spaces = has_gaps and spaces_give_numbers and len(spaced_rows) >= len(rows)
        return " " if prefers_spaces and separator in ",\t" and not has_header else separator
    if suffix == ".csv" and not (spaces_give_numbers and len(lines[0].split()) > 1):
        return separator
    if len(spaced_rows[0]) > 1 and len(spaced_rows) == len(lines):
        return " "
    if has_gaps and '"' not in lines[0] and _is_fixed_width(lines):
        return None
    return " " if spaces_give_numbers and 2 * len(spaced_rows) > len(lines) else separator


def _select_data_lines(lines: list[str]) -> list[str]:
    """Drop the blank lines and the comments, unless too few lines would remain."""
    nonblank = [line for line in lines if line.strip()] or lines
    uncommented = [line for line in nonblank if not line.startswith("#")]
    if len(uncommented) > 1:
        return uncommented
    return [line for line in nonblank if not line.startswith("# ")] or nonblank


def _parse_modal_rows(lines: list[str], separator: str) -> list[list[str]]:
    """Split `lines` at `separator`, and return the rows with the most common number of fields."""
    rows = [row.fields for row in parse_rows(lines, separator) if any(row.fields)]
    modal_length = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    return [row for row in rows if len(row) == modal_length] or [[""]]


def _score_separator(lines: list[str], separator: str) -> tuple[bool, bool, int, int]:
    """Return a sort key that is larger the better `separator` fits `lines`.

    By priority: it gives several columns, a header, many rows of equal length, and many columns.
    """
    rows = _parse_modal_rows(lines, separator)
    first_row = rows[0]
    # Decimal commas split every data row alike, but not the header, and they leave the true
    # separator inside a field.
    is_fully_split = separator != "," or not any(re.search("[;\t]", field) for field in first_row)
    has_header = is_fully_split and not any(map(is_numeric_or_date, first_row))
    return len(first_row) > 1, has_header, len(rows) + is_fully_split, len(first_row)


def _has_column_gap(field: str) -> bool:
    """Test for spaces that separate values, other than the date and the time of a timestamp."""
    return bool(_SPACE_SEPARATED.search(_TIMESTAMP_GAP.sub("T", field)))


def _is_inside_fields(separator: str, lines: list[str], rows: list[list[str]]) -> bool:
    """Test whether `separator` is only a character inside the fields of space-separated `lines`.

    It is then absent from a header that has spaces, and `rows`, which it split, have several
    values in one field.
    """
    leading_lines = itertools.takewhile(lambda line: separator not in line, lines)
    if len(rows[0]) < 2 or not any(len(line.split()) > 1 for line in leading_lines):
        return False
    return 2 * sum(any(map(_has_several_values, row)) for row in rows) > len(rows)


def _has_several_values(field: str) -> bool:
    """Test whether `field` has several numbers or dates, separated by spaces."""
    tokens = _TIMESTAMP_GAP.sub("T", field.replace('"', "")).split()
    return sum(map(is_numeric_or_date, tokens)) > 1


def _is_single_decimal_column(lines: list[str], rows: list[list[str]]) -> bool:
    """Test whether `lines` are one column with decimal commas. `rows` are split at the commas."""
    is_numeric = all(re.fullmatch(r"\s*[-+]?\d+(,\d+)?\s*", line) for line in lines[1:])
    return "," not in lines[0] and len(rows[0]) == 2 and is_numeric


def _is_fixed_width(lines: list[str]) -> bool:
    """Test whether alignment splits `lines` into several columns, with one number in each."""
    converted = convert_fixed_width_to_tsv(lines)
    return "\t" in converted[0] and not any(map(_TWO_NUMBERS_IN_FIELD.search, converted))


def convert_fixed_width_to_tsv(lines: list[str]) -> list[str]:
    """Convert `lines`, whose columns have fixed widths, to tab-separated lines."""
    table = pd.read_fwf(
        io.StringIO("".join(lines), newline=None),
        header=None,
        infer_nrows=len(lines),
        dtype=str,
        keep_default_na=False,
        skip_blank_lines=False,
    ).fillna("")
    # pandas splits wherever every line has a space, even inside a timestamp or a phrase. Such a
    # split leaves one side without a header, and is undone.
    columns = [table.pop(0)]
    for _, column in table.items():
        previous = columns[-1]
        has_two_headers = previous.iloc[0] and column.iloc[0]
        continues_timestamp = re.match(r"\d+:\d\d", column.iloc[-1]) and not has_two_headers
        continues_phrase = not column.iloc[0] and not is_numeric_or_date(previous.iloc[-1])
        if continues_timestamp or continues_phrase or (not previous.iloc[0] and len(columns) > 1):
            column = (columns.pop() + " " + column).str.strip()
        columns.append(column)
    text = pd.concat(columns, axis=1).to_csv(sep="\t", header=False, index=False)
    return [f"{line}\n" for line in text.splitlines()]
