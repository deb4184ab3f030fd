"""Reading spreadsheets. Cells keep their types, so a number never depends on a decimal mark."""

import functools
import itertools
import math
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import IO, TYPE_CHECKING

import pandas as pd

from mercer.columns.names import normalize_name
from mercer.io.readers.body import conform_rows, drop_non_data_rows
from mercer.io.readers.header import (
    MAX_PREAMBLE_ROWS,
    N_SAMPLE_ROWS,
    TextRow,
    count_preamble_rows,
    find_header_index,
    normalize_rows,
    parse_header,
)
from mercer.io.readers.input_files import (
    VALUES_PER_BATCH,
    InputFile,
    ReadOptions,
    check_expansion,
    check_zip_expansion,
)

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from python_calamine import CalamineSheet

#: The values of each row of a sheet, with None for an empty cell.
type SheetRows = Iterator[list[object]]

_MAX_PREAMBLE_COLUMNS = 6  # a row with more cells is not one of a block of settings
_MAX_EXACT_INTEGER = 2**53  # in float64


class _UncalculatedFormula(str):
    """The address of a formula whose value is not stored in the file."""


def read_xlsx(file: InputFile) -> Iterator[pd.DataFrame]:
    """Yield batches from an xlsx file, which is streamed."""
    import openpyxl

    stream = _open_workbook_stream(file)
    with _translate_library_errors(file):
        workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    load_formulas = functools.cache(lambda: openpyxl.load_workbook(stream, read_only=True))
    sheets = {
        sheet.title: _read_xlsx_rows(workbook, sheet.title, load_formulas)
        for sheet in workbook.worksheets
    }
    with closing(workbook):
        yield from _read_sheets(file, sheets)


def _read_xlsx_rows(
    workbook: Workbook, sheet_name: str, load_formulas: Callable[[], Workbook]
) -> SheetRows:
    """Yield the values of each row of a sheet, and mark the formulas that have no stored value.

    `workbook` has the values. `load_formulas` returns the same workbook with formulas instead; it
    is called only if a cell could be a formula without a value.
    """
    sheet = workbook[sheet_name]
    sheet.reset_dimensions()  # some programs write wrong dimensions
    formula_rows = None
    n_formula_rows_read = 0
    for row_number, cells in enumerate(sheet.iter_rows(), 1):
        values = [cell.value for cell in cells]
        if valueless := [cell for cell in cells if cell.value is None and _may_be_formula(cell)]:
            if formula_rows is None:
                formula_sheet = load_formulas()[sheet_name]
                formula_sheet.reset_dimensions()
                formula_rows = formula_sheet.iter_rows()
            n_skipped = row_number - n_formula_rows_read - 1
            formula_row = next(itertools.islice(formula_rows, n_skipped, None))
            n_formula_rows_read = row_number
            for cell in valueless:
                if formula_row[cell.column - 1].data_type == "f":
                    values[cell.column - 1] = _UncalculatedFormula(cell.coordinate)
        yield values


def _may_be_formula(cell: ReadOnlyCell) -> bool:
    """Test whether an empty `cell` is listed in the file, as a formula or a formatted blank is."""
    return cell.data_type == "n" and hasattr(cell, "coordinate")


def read_workbook(file: InputFile) -> Iterator[pd.DataFrame]:
    """Yield batches from an xls, xlsb or ods file."""
    from python_calamine import CalamineWorkbook

    stream = _open_workbook_stream(file)
    with _translate_library_errors(file), closing(CalamineWorkbook.from_filelike(stream)) as book:
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    n_cells = sum(math.prod(sheet.end or (0,)) for sheet in sheets.values())
    check_expansion(file.path, file.path.stat().st_size, 2 * n_cells)  # ods can repeat a row
    return _read_sheets(file, {name: _read_calamine_rows(sheet) for name, sheet in sheets.items()})


def _read_calamine_rows(sheet: CalamineSheet) -> SheetRows:
    """Yield the values of each row of `sheet`, with None for empty cells, and integers as int."""
    for values in sheet.to_python(skip_empty_area=False):
        yield [None if value == "" else _restore_integer(value) for value in values]


def _restore_integer(value: object) -> object:
    """Convert an integral float to int, since these formats store every number as a float."""
    if type(value) is float and value.is_integer() and abs(value) < _MAX_EXACT_INTEGER:
        return int(value)
    return value


def _open_workbook_stream(file: InputFile) -> IO[bytes]:
    """Return a seekable stream of `file`. If it is a zip container, check its expansion first."""
    stream = file.open_seekable()
    if zipfile.is_zipfile(stream):
        with _translate_library_errors(file):
            archive = zipfile.ZipFile(stream)
        check_zip_expansion(file.path, archive)
    stream.seek(0)
    return stream


@contextmanager
def _translate_library_errors(file: InputFile) -> Iterator[None]:
    """Convert any error of a spreadsheet library to a ValueError that names `file`.

    On a corrupt file they raise many types, including Rust's panic, which is not an Exception.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            yield
    except KeyboardInterrupt, SystemExit, MemoryError:
        raise
    except BaseException as error:
        raise ValueError(
            f"{file.path} cannot be read as an {file.suffix[1:]} workbook: {error!s:.200}. "
            "It may be corrupt or password-protected, or have the wrong suffix."
        ) from None


def _number_rows(file: InputFile, sheet_rows: SheetRows) -> Iterator[TextRow]:
    """Yield the nonempty rows from line ``--header`` on, without their trailing empty cells."""
    numbered_rows = itertools.starmap(TextRow, enumerate(sheet_rows, 1))
    first_line = file.options.header or 0
    while True:
        with _translate_library_errors(file):
            rows = list(itertools.islice(numbered_rows, N_SAMPLE_ROWS))
        if not rows:
            return
        for row in rows:
            while row.fields and row.fields[-1] is None:
                row.fields.pop()
        yield from (row for row in rows if row.fields and row.line_number >= first_line)


def _read_sheets(file: InputFile, sheets: Mapping[str, SheetRows]) -> Iterator[pd.DataFrame]:
    """Select one of `sheets`, find its header, and yield its data in batches."""
    streams = {name: _number_rows(file, sheet_rows) for name, sheet_rows in sheets.items()}
    heads = {name: _read_head(stream) for name, stream in streams.items()}
    samples = {name: _select_sample_rows(head, file.options) for name, head in heads.items()}
    samples = {name: sample for name, sample in samples.items() if sample}
    if not samples:
        return
    sheet_name = _select_sheet(file, samples)
    header = parse_header(samples[sheet_name], file.options)
    rows = itertools.chain(heads[sheet_name], streams[sheet_name])
    body = (row for row in rows if row.line_number > header.n_lines_before_data)
    batches = _batch_rows(conform_rows(body, header, allow_short_rows=True), header.names)
    for batch in drop_non_data_rows(batches):
        batch.attrs["faults"] = _describe_uncalculated_formulas(batch)
        batch.attrs["header_line"] = header.line_number
        yield batch


def _batch_rows(rows: Iterator[TextRow], names: list[str]) -> Iterator[pd.DataFrame]:
    """Yield `rows` as data frames with the columns `names`, indexed by line number."""
    while batch := list(itertools.islice(rows, 1 + VALUES_PER_BATCH // len(names))):
        line_numbers, values = zip(*batch, strict=True)
        yield pd.DataFrame(list(values), list(line_numbers), names, dtype=object)


def _describe_uncalculated_formulas(table: pd.DataFrame) -> dict[str, str]:
    """Return an error message for each column that has a formula without a value."""
    formulas = [
        (name, value)
        for name in table.columns
        for value in table[name]
        if type(value) is _UncalculatedFormula
    ]
    return {
        name: f"Column {name!r} has formulas, as in cell {address}, whose values are not in the "
        "file. Open it in a spreadsheet program and save it, or use --ignore."
        for name, address in reversed(formulas)  # so that the first of each column remains
    }


def _read_head(rows: Iterator[TextRow]) -> list[TextRow]:
    """Read `N_SAMPLE_ROWS` rows, and more if those are narrow enough to be a preamble."""
    head = list(itertools.islice(rows, N_SAMPLE_ROWS))
    is_narrow = 2 * sum(len(row.fields) <= _MAX_PREAMBLE_COLUMNS for row in head) > len(head)
    return head + list(itertools.islice(rows, MAX_PREAMBLE_ROWS if is_narrow else 0))


def _select_sample_rows(head: list[TextRow], options: ReadOptions) -> list[TextRow]:
    """Return `N_SAMPLE_ROWS` rows of `head` after any preamble, as strings padded to one width."""
    rows = normalize_rows(head, options)
    start = count_preamble_rows(rows) if options.header is None else 0
    rows = rows[start : start + N_SAMPLE_ROWS]
    n_columns = max((len(row.fields) for row in rows), default=0)
    return [TextRow(line, fields + [""] * (n_columns - len(fields))) for line, fields in rows]


def _select_sheet(file: InputFile, samples: dict[str, list[TextRow]]) -> str:
    """Return the sheet that the user names, or has the required columns, or alone has a table.

    `samples` has the first rows of each nonempty sheet, by name.
    """
    options = file.options
    names = list(samples)
    # For a zipped workbook with one sheet, --sheet has selected the file in the archive.
    if options.sheet is not None and (len(names) > 1 or file.path.suffix.lower() != ".zip"):
        names = [name for name in names if normalize_name(name) == normalize_name(options.sheet)]
    else:
        column_keys = {
            name: set(map(normalize_name, rows[find_header_index(rows, options)].fields))
            for name, rows in samples.items()
        }
        required_keys = set(map(normalize_name, options.having))
        names = [name for name in names if required_keys <= column_keys[name]] or names
        names = [name for name in names if len(column_keys[name] - {""}) > 1] or names
    if len(names) != 1:
        raise ValueError(
            f"{file.path} has data in the sheets {names or list(samples)}. Choose one with --sheet."
        )
    return names[0]
