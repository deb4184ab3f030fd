"""Writing results without overwriting inputs, and with users' text escaped."""

import csv
import functools
import io
import itertools
import json
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from mercer.io.files import write_atomically

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

#: Text that a spreadsheet would evaluate. A signed number is not a formula.
_FORMULA = re.compile(r"\s*[=@]|\s*[-+](?![\d.,]*([eE][-+]?\d+)?%?$)|[\t\r]")
#: Terminal control characters, and Unicode's bidirectional overrides.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
#: Formats that Mercer reads but does not write.
_READ_ONLY_SUFFIXES = (
    *(".xlsx", ".xls", ".ods", ".parquet", ".json", ".jsonl", ".arff"),
    *(".gz", ".bz2", ".xz", ".zst", ".zip"),
)
_FIGURE_DPI = 150


def escape_control_characters(text: str) -> str:
    """Replace the characters in `text` that would control a terminal with escape sequences."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def _get_paths(options: Namespace, *names: str) -> list[tuple[str, Path]]:
    """Return the name and the path of each of the options `names` that is set."""
    return [(name, path) for name in names if (path := getattr(options, name, None))]


def check_paths(options: Namespace) -> None:
    """Raise ValueError for a missing input path in `options`, or an invalid output path.

    An output must be in an existing directory, have a writable format, and overwrite neither an
    input nor another output.
    """
    inputs = _get_paths(options, "data", "source")
    outputs = _get_paths(options, "output", "report", "picture")
    for name, path in inputs:
        if not path.exists() or (path.is_dir() and name != "data"):
            raise ValueError(f"There is no file {path}.")
    pairs = [*itertools.product(outputs, inputs), *itertools.combinations(outputs, 2)]
    for (name, path), (_, other) in pairs:
        is_link = path.exists() and other.exists() and path.samefile(other)
        if is_link or path.resolve() == other.resolve():
            raise ValueError(f"--{name} {path} would overwrite {other}. Choose another name.")
    for name, path in outputs:
        resolved = path.resolve()
        if path.exists() and any(resolved.is_relative_to(other.resolve()) for _, other in inputs):
            raise ValueError(f"--{name} {path} would overwrite a file in the input directory.")
        if path.is_dir():
            raise ValueError(f"Cannot write --{name} {path}: it is a directory.")
        if not path.parent.is_dir():
            raise ValueError(f"Cannot write --{name} {path}: its directory does not exist.")
    output = getattr(options, "output", None)
    writes_table = hasattr(options, "keep")
    if output and writes_table and output.suffix.lower() in _READ_ONLY_SUFFIXES:
        raise ValueError(
            f"--output {output}: tables are written as .csv or .tsv, not {output.suffix}."
        )


def write_table(batches: Iterable[pd.DataFrame], options: Namespace) -> int:
    """Write `batches` to --output or standard output, and return the number of rows.

    The format is CSV, TSV for a .tsv file, or JSON Lines for --json without --output.
    """
    path = options.output
    if options.json and not path:
        return _write_json_lines(batches)
    with ExitStack() as stack:
        file = sys.stdout
        if path:
            temporary_path = stack.enter_context(write_atomically(path))
            file = stack.enter_context(temporary_path.open("w", newline="", encoding="utf-8"))
        is_tsv = path and path.suffix.lower() == ".tsv"
        return _write_delimited(batches, file, "\t" if is_tsv else ",")


def _write_delimited(batches: Iterable[pd.DataFrame], file: TextIO, delimiter: str) -> int:
    """Write a header and the rows of `batches` to `file`, and return the number of rows."""
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")

    def escape_field(text: str) -> str:
        """Quote a spreadsheet formula in `text`, and for a terminal escape control characters."""
        text = f"'{text}" if _FORMULA.match(text) else text
        return escape_control_characters(text) if file.isatty() else text

    n_rows = 0
    for batch in batches:
        if not n_rows:
            writer.writerow(escape_field(str(name)) for name in batch.columns)
        columns = (_convert_column(series, escape_field, "") for _, series in batch.items())
        writer.writerows(zip(*columns, strict=True))
        n_rows += len(batch)
    return n_rows


def _write_json_lines(batches: Iterable[pd.DataFrame]) -> int:
    """Print each row of `batches` as a JSON object, and return the number of rows."""
    n_rows = 0
    for batch in batches:
        names = [str(name) for name in batch.columns]
        if len(set(names)) < len(names):
            raise ValueError(f"--json needs distinct column names, but the output has {names}.")
        columns = (_convert_column(series, str, None) for _, series in batch.items())
        for row in zip(*columns, strict=True):
            print(json.dumps(dict(zip(names, row, strict=True))))
        n_rows += len(batch)
    return n_rows


def _convert_column(
    series: pd.Series, escape: Callable[[str], str], null_value: str | None
) -> list[object]:
    """Convert `series` to numbers and strings, with `escape` applied and `null_value` for nulls."""
    is_present = series.notna()
    if series.dtype.kind in "fiub":
        return list(series.astype(object).where(is_present, null_value).tolist())
    escape = functools.cache(escape)

    def convert_value(value: object) -> object:
        """Convert a non-null `value` to a number or an escaped string. Bytes become hexadecimal."""
        if isinstance(value, str):
            return escape(value)
        if isinstance(value, bytes):
            return value.hex()
        if isinstance(value, int | float):
            return value
        return escape(str(value.tolist() if hasattr(value, "tolist") else value))

    values = (series.astype(str) if series.dtype.kind == "M" else series).tolist()
    pairs = zip(values, is_present.tolist(), strict=True)
    return [convert_value(value) if has_value else null_value for value, has_value in pairs]


def configure_stdout() -> None:
    """Let standard output accept any text, and encode it as UTF-8 unless it is a terminal."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


def print_result(
    data: Mapping[str, object], lines: Iterable[str], options: Namespace, use_stderr: bool = False
) -> None:
    """Print `data` if --json is set, and otherwise `lines`.

    `use_stderr` is for a command whose table is on standard output.
    """
    if options.json:
        text = json.dumps(data, indent=2)
    else:
        text = "\n".join(map(escape_control_characters, lines))
    print(text, file=sys.stderr if use_stderr else sys.stdout)


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`, by default PNG."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=_FIGURE_DPI, format=path.suffix[1:] or "png")
