"""Reading a table in any supported format. `mercer.columns` infers the types of its columns."""

import csv
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from mercer.backends.runtime.memory import check_memory, get_free_memory
from mercer.columns.vectors import densify_libsvm_table
from mercer.io.readers import delimited, libsvm, parquet, records, workbooks
from mercer.io.readers.input_files import InputFile, ParseError, ReadOptions, open_input_file

_FORMATS: dict[tuple[str, ...], Callable[[InputFile], Iterator[pd.DataFrame]]] = {
    (".xlsx", ".xlsm"): workbooks.read_xlsx,
    (".xls", ".xlsb", ".ods"): workbooks.read_workbook,
    parquet.SUFFIXES: lambda file: parquet.read_parquet(file.open_seekable()),
    (".jsonl", ".ndjson"): records.read_json_lines,
    (".json",): records.read_json,
    (".arff",): records.read_arff,
    (".fasta", ".fa", ".fas", ".fna", ".faa", ".ffn", ".fsa"): records.read_fasta,
    (".libsvm", ".svm", ".svmlight"): libsvm.read_libsvm,
}
_READERS = {suffix: reader for suffixes, reader in _FORMATS.items() for suffix in suffixes}
#: What the parsers and decompressors raise on a corrupt file.
_CORRUPTION_ERRORS = (
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    pa.ArrowException,
    EOFError,
    OSError,
    NotImplementedError,
    OverflowError,
)
_MIN_BYTES_PER_VALUE = 16  # for a check of the size that a Parquet file declares
_BYTES_PER_VALUE = 32  # including the copies that a fit makes
_MEMORY_HINT = "Fit a sample of the rows, or a directory of Parquet files with --scheduler."


def read_table(path: str | os.PathLike[str], **options: Any) -> pd.DataFrame:
    """Read a whole table into a data frame whose index is the line number.

    The values of delimited text stay strings. Those of other formats keep their types.

    Parameters
    ----------
    path : path
        Its suffix selects the format: xlsx, xls, xlsb, ods, Parquet, JSON, JSON Lines, ARFF or
        FASTA; or else delimited or LIBSVM text. It may be compressed (gz, bz2, xz, zst or zip), or
        be a directory of Parquet files.
    **options
        The keyword arguments of `read_batches`.

    Returns
    -------
    table : DataFrame

    Notes
    -----
    LIBSVM text gives the column "label" and one for each feature. If over 1,000 features are in
    use and under a tenth of the values are nonzero, the one column "features" holds sparse rows.
    """
    path = Path(path)
    read_options = ReadOptions(**options)
    available_bytes = get_free_memory()
    with _translate_errors(path, read_options):
        if path.is_dir() or parquet.is_parquet(path):
            n_bytes = _MIN_BYTES_PER_VALUE * parquet.count_declared_values(path)
            check_memory(n_bytes, f"Reading {path}", _MEMORY_HINT)
    batches = []
    n_bytes = 0
    for batch in _read_checked_batches(path, read_options):
        batches.append(batch)
        n_bytes += _BYTES_PER_VALUE * batch.size
        task_name = f"Reading {path} up to line {batch.index[-1]:,}"
        check_memory(n_bytes, task_name, _MEMORY_HINT, available_bytes)
    table = _concatenate_batches(batches)
    return densify_libsvm_table(table) if table.attrs.get("libsvm") else table


def _concatenate_batches(batches: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `batches`, with categorical dtypes, ``attrs`` and each column's first error."""
    table = batches[0]
    if len(batches) > 1:
        dtypes = dict.fromkeys(table.select_dtypes("category"), "category")
        table = pd.concat(batches).astype(dtypes)
    column_errors: dict[str, str] = {}
    for batch in reversed(batches):
        column_errors |= batch.attrs.get("faults", {})
    table.attrs = batches[0].attrs | ({"faults": column_errors} if column_errors else {})
    return table


def read_batches(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    encoding: str = "utf-8-sig",
    header: int | None = None,
    sheet: str | None = None,
    having: Sequence[str] = (),
    data_start: int | None = None,
) -> Iterator[pd.DataFrame]:
    """Read a table in batches of rows, in constant memory. Blank rows are skipped.

    Parameters
    ----------
    path : path
        A file or a directory, as for `read_table`.
    separator : str, optional
        A character, "tab" or "space". By default whichever of comma, semicolon, tab, bar and
        spaces fits the first rows.
    encoding : str, default="utf-8-sig"
    header : int, optional
        The line that names the columns, or 0 if none does. By default the first full one.
    sheet : str, optional
        The sheet of a workbook, or the file in a zip archive.
    having : list of str
        Columns that the table is known to have, by which its sheet and its header are found.
    data_start : int, optional
        The first line of data. By default the first below the header and any rows of units.

    Yields
    ------
    batch : DataFrame
        Consecutive rows, indexed by line number.
    """
    options = ReadOptions(separator, encoding, header, sheet, having, data_start)
    for batch in _read_checked_batches(Path(path), options):
        yield densify_libsvm_table(batch) if batch.attrs.get("libsvm") else batch


def _read_checked_batches(path: Path, options: ReadOptions) -> Iterator[pd.DataFrame]:
    """Yield the nonempty batches of `path`. Raise ValueError on invalid `options` or no rows."""
    _check_options(options)
    is_empty = True
    with _translate_errors(path, options):
        for batch in _dispatch_reader(path, options):
            if options.data_start and "header_line" not in batch.attrs:
                raise ValueError(
                    f"--data-start applies only to delimited text and workbooks, not to {path}."
                )
            if batch.size:
                is_empty = False
                yield batch
    if is_empty:
        raise ValueError(f"{path} has no rows of data.")


def _dispatch_reader(path: Path, options: ReadOptions) -> Iterator[pd.DataFrame]:
    """Yield batches from the reader for the format of `path`."""
    if path.is_dir():
        yield from parquet.read_directory(path)
    elif parquet.is_parquet(path):
        yield from parquet.read_parquet(path)
    else:
        with open_input_file(path, options) as file:
            yield from _READERS.get(file.suffix, delimited.read_text)(file)


def _check_options(options: ReadOptions) -> None:
    """Raise ValueError for an option that is invalid for any file."""
    separator = "," if options.separator is None else options.separator
    if not re.fullmatch(r'tab|\\t|space|[^"\r\n\0]', separator):
        raise ValueError(f"--separator must be one character, 'tab' or 'space'; got {separator!r}.")
    header_line = options.header or 0
    if header_line < 0:
        raise ValueError(f"--header must be a line number, or 0 for none; got {header_line}.")
    data_start = options.data_start
    if data_start is not None and not header_line < data_start < delimited.MAX_START_LINE:
        raise ValueError(
            "--data-start must be a line after the header and before line "
            f"{delimited.MAX_START_LINE:,}; got {data_start}."
        )
    try:
        "a".encode(options.encoding)
    except LookupError as error:
        raise ValueError(f"--encoding: {error}.") from None


@contextmanager
def _translate_errors(path: Path, options: ReadOptions) -> Iterator[None]:
    """Convert the errors of parsers and decompressors to a ValueError that names `path`."""
    try:
        yield
    except ParseError as error:
        raise ValueError(f"{path}: {error}") from None
    except UnicodeError:
        raise ValueError(
            f"{path} is not {options.encoding.removesuffix('-sig')} text. Set --encoding, for "
            "example to cp1252 or utf-16. If it is a binary file, give it its format's suffix."
        ) from None
    except FileNotFoundError, PermissionError, MemoryError:
        raise
    except _CORRUPTION_ERRORS as error:
        raise ValueError(f"{path} cannot be read: {error!s:.200}.") from None
