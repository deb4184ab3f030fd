"""Reading text whose fields are separated by commas, semicolons, tabs, bars or spaces."""

import codecs
import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from mercer.backends.arrays import Array
from mercer.columns.raw_values import STRING_DTYPE, match_pattern
from mercer.io.readers.body import conform_rows, drop_non_data_rows
from mercer.io.readers.dialect import convert_fixed_width_to_tsv, detect_separator, parse_rows
from mercer.io.readers.header import (
    MAX_PREAMBLE_ROWS,
    N_SAMPLE_ROWS,
    TableHeader,
    TextRow,
    count_preamble_rows,
    normalize_rows,
    parse_header,
)
from mercer.io.readers.input_files import InputFile, ParseError, ReadOptions
from mercer.io.readers.libsvm import is_libsvm, parse_libsvm_lines

#: The largest line number that --header or --data-start may make a reader buffer.
MAX_START_LINE = 10**6
_CHUNK_CHARACTERS = 2**17  # characters that are decoded at once, and so stay in the CPU cache
_CHUNKS_PER_BLOCK = 32  # reads of that size in a block, for each 1,000 columns
_MAX_FIELD_CHARACTERS = 2**27
_MAX_PREAMBLE_CHARACTERS = 2**19  # that are buffered beyond the sample rows
_MAX_QUOTED_LINES = 1000  # by which a block is extended to reach a closing quote
# Arrow's threads pay off on a block of over this many bytes and under this many columns.
_MIN_THREADED_BYTES = 2**21
_MAX_THREADED_COLUMNS = 200
_BYTES_PER_THREAD_TASK = 2**19
_N_COLUMNS_CHECKED_FOR_PADDING = 50
#: A field that no table contains. It is appended to the input, to detect an unclosed quote.
_SENTINEL = "\x01"
_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": " "}


def read_text(file: InputFile) -> Iterator[pd.DataFrame]:
    """Yield batches of strings from delimited text, or those of LIBSVM text if it is detected."""
    csv.field_size_limit(_MAX_FIELD_CHARACTERS)
    options = file.options
    stream = file.open_text(newline="")
    head = _read_head(stream, min(options.header or 0, MAX_START_LINE))
    if any("\0" in line for line in head):
        raise UnicodeError
    line_offset = max((options.header or 0) - 1, 0)
    if len(head) <= line_offset:
        return
    is_known_delimited = (
        options.separator or options.header is not None or file.suffix in (".tsv", ".tab")
    )
    if not is_known_delimited and is_libsvm(_take_sample_lines(head)):
        yield from parse_libsvm_lines(itertools.chain(head, stream))
        return

    user_separator = _SEPARATOR_ALIASES.get(options.separator or "", options.separator)
    if options.header is None:
        line_offset = _count_preamble_lines(head, user_separator, file.suffix)
    sample_lines = _take_sample_lines(head[line_offset:])
    separator = user_separator or detect_separator(sample_lines, file.suffix)
    if separator is None:  # fixed-width text is converted in memory
        sample_lines = convert_fixed_width_to_tsv([*head[line_offset:], *stream])
        head = ["\n"] * line_offset + sample_lines
        stream = io.StringIO()
        separator = "\t"
    rows = normalize_rows(parse_rows(sample_lines, separator, line_offset), options)
    if not rows:
        return

    header = parse_header(rows, options)
    head += itertools.islice(stream, max(header.n_lines_before_data - len(head), 0))
    batches = _read_body(head[header.n_lines_before_data :], stream, separator, header)
    for batch in drop_non_data_rows(batches):
        batch.attrs = {"separator": separator, "header_line": header.line_number}
        yield batch


def _read_head(stream: IO[str], header_line: int) -> list[str]:
    """Read the first lines of `stream`, enough to detect the separator and the header.

    Those are `header_line` lines, `N_SAMPLE_ROWS` rows, and more in case of a long preamble.
    """
    head = list(itertools.islice(stream, header_line))
    head += _take_sample_lines(stream)
    n_characters = 0
    for line in itertools.islice(stream, MAX_PREAMBLE_ROWS):
        head.append(line)
        n_characters += len(line)
        if n_characters > _MAX_PREAMBLE_CHARACTERS:
            break
    return head


def _take_sample_lines(lines: Iterable[str]) -> list[str]:
    """Take `lines` until `N_SAMPLE_ROWS` of them are neither blank nor comments."""
    sample_lines = []
    n_rows = 0
    for line in itertools.islice(lines, 100 * N_SAMPLE_ROWS):
        sample_lines.append(line)
        n_rows += line.strip()[:1] not in ("", "#")
        if n_rows == N_SAMPLE_ROWS:
            break
    return sample_lines


def _count_preamble_lines(head: list[str], separator: str | None, suffix: str) -> int:
    """Count the lines of a long block of metadata above the table, or return 0.

    `head` has the file's first lines. If `separator` is None, it is detected from the last of them
    and from `suffix`, the file name extension.
    """
    separator = separator or detect_separator(head[-N_SAMPLE_ROWS // 2 :], suffix)
    if separator is None:
        return 0
    rows = normalize_rows(parse_rows(head, separator), ReadOptions())
    n_rows = count_preamble_rows(rows)
    return rows[n_rows - 1].line_number if n_rows else 0


def _read_body(
    buffered_lines: list[str], stream: IO[str], separator: str, header: TableHeader
) -> Iterator[pd.DataFrame]:
    """Yield a batch for each block of `buffered_lines` and then `stream`.

    Arrow parses a block of regular rows. The slower `csv` module parses any other.
    """
    line_offset = header.n_lines_before_data
    prefix = "".join(buffered_lines)
    n_chunks = _CHUNKS_PER_BLOCK * (1 + len(header.names) // 1000)
    while block := _read_block(prefix, stream, n_chunks):
        prefix = ""
        if _count_character(block, '"') % 2:  # the block may end inside a quoted field
            block += "".join(_read_to_closing_quote(stream)).encode()
        if (parsed := _parse_with_arrow(block, separator, header.names)) is not None:
            table, end_lines = parsed
            yield _convert_to_frame(table, line_offset + end_lines)
            line_offset += int(end_lines[-1])
            continue
        rows = _parse_with_csv_module(block, stream, separator, line_offset)
        line_offset = rows[-1].line_number
        if rows := list(conform_rows(rows, header, allow_short_rows=False)):
            columns = zip(*(row.fields for row in rows), strict=True)
            arrays = [pa.array(column, pa.large_string()) for column in columns]
            line_numbers = np.array([row.line_number for row in rows])
            yield _convert_to_frame(pa.table(arrays, header.names), line_numbers)


def _read_block(prefix: str, stream: IO[str], n_chunks: int) -> bytes:
    """Return `prefix`, `n_chunks` reads of `stream` and the end of the last line, as UTF-8."""
    chunks = (stream.read(_CHUNK_CHARACTERS).encode() for _ in range(n_chunks))
    nonempty_chunks = itertools.takewhile(bool, chunks)
    return b"".join([prefix.encode(), *nonempty_chunks, stream.readline().encode()])


def _count_character(block: bytes, character: str) -> int:
    """Count an ASCII `character`. NumPy is faster than ``bytes.count``."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(character)))


def _read_to_closing_quote(stream: IO[str]) -> Iterator[str]:
    """Yield lines up to the first that has an odd number of quotes."""
    for line in itertools.islice(stream, _MAX_QUOTED_LINES):
        yield line
        if line.count('"') % 2:
            break


def _parse_with_csv_module(
    block: bytes, stream: IO[str], separator: str, line_offset: int
) -> list[TextRow]:
    """Parse the rows that start in `block`. The last one may continue in `stream`.

    `line_offset` is the number of lines before `block` in the file.
    """
    lines = io.StringIO(block.decode(), newline="").readlines()
    end_marker = 2 * _SENTINEL
    rows = list[TextRow]()
    for row in parse_rows(itertools.chain(lines, stream, [end_marker]), separator, line_offset):
        if row.fields and row.fields[-1].endswith((end_marker, end_marker + "\n")):
            start_line = (rows[-1].line_number if rows else line_offset) + 1
            raise ParseError(f"Line {start_line} opens a quote that is never closed.")
        rows.append(row)
        if row.line_number >= line_offset + len(lines):
            break
    return rows


def _parse_with_arrow(
    block: bytes, separator: str, names: list[str]
) -> tuple[pa.Table, Array] | None:
    """Parse `block` into string columns called `names`.

    Returns the table and the line of `block` on which each row ends, or None if the rows differ in
    length or Arrow would misread them.
    """
    has_quotes = b'"' in block
    if separator == " " or not separator.isascii() or _SENTINEL.encode() in block:
        return None
    if block.startswith(codecs.BOM_UTF8):
        return None
    if has_quotes and _has_space_before_quote(block, separator):
        return None
    terminator = "" if block.endswith((b"\n", b"\r")) else "\n"
    block += (terminator + separator.join([_SENTINEL] * len(names))).encode()
    # With quotes, threads would need another pass to find the row boundaries.
    use_threads = (
        len(block) > _MIN_THREADED_BYTES and len(names) < _MAX_THREADED_COLUMNS and not has_quotes
    )
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(block),
            arrow_csv.ReadOptions(
                column_names=names,
                use_threads=use_threads,
                block_size=_BYTES_PER_THREAD_TASK if use_threads else len(block) + 1,
            ),
            arrow_csv.ParseOptions(
                delimiter=separator, newlines_in_values=has_quotes, ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())
            ),
        )
    except pa.ArrowInvalid:
        return None
    if table[0][-1].as_py() != _SENTINEL:
        return None
    table = table[:-1]
    lines_per_row = np.ones(len(table), np.int64)
    if has_quotes and (_count_character(block, "\n") != len(table) or _has_bare_return(block)):
        for column in table.columns:
            lines_per_row += np.asarray(pc.count_substring_regex(column, "\r\n?|\n"))
    leading_columns = table.columns[:_N_COLUMNS_CHECKED_FOR_PADDING]
    if any(column[0].as_py().startswith(" ") for column in leading_columns):
        table = pa.table([pc.ascii_ltrim(column, " ") for column in table.columns], names)
    return table, np.cumsum(lines_per_row)


def _has_space_before_quote(block: bytes, separator: str) -> bool:
    """Test whether a field starts with spaces and a quote, which Arrow would read literally."""
    codes = np.frombuffer(block, np.uint8)
    if not ((codes[:-1] == ord(" ")) & (codes[1:] == ord('"'))).any():
        return False
    pattern = rf'(?:^|[\r\n\x{ord(separator):02x}]) +"'
    return bool(pc.match_substring_regex(pa.scalar(block, pa.large_string()), pattern).as_py())


def _has_bare_return(block: bytes) -> bool:
    """Test for a carriage return that no line feed follows."""
    codes = np.frombuffer(block, np.uint8)
    return bool(((codes[:-1] == ord("\r")) & (codes[1:] != ord("\n"))).any())


def _convert_to_frame(table: pa.Table, line_numbers: Array) -> pd.DataFrame:
    """Return the nonblank rows of `table` as a data frame, indexed by their `line_numbers`."""
    # Only a first field that is empty or starts with whitespace sorts before "!".
    blank_rows = np.flatnonzero(np.asarray(pc.less(table[0], "!")))
    for column in table.columns:
        if not len(blank_rows):
            break
        blank_rows = blank_rows[match_pattern(column.take(blank_rows), r"\s*")]
    if len(blank_rows):
        nonblank_rows = np.delete(np.arange(len(table)), blank_rows)
        table = table.take(nonblank_rows)
        line_numbers = line_numbers[nonblank_rows]
    frame = table.to_pandas(types_mapper=lambda _: STRING_DTYPE, use_threads=False)
    frame.index = pd.Index(line_numbers)
    return frame
