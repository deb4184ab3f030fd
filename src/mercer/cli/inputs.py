"""Converting parsed command-line options to arguments for the readers and the models."""

from argparse import Namespace
from typing import Any

import pandas as pd

from mercer.backends.runtime.device import use_device
from mercer.columns.names import find_column, normalize_name
from mercer.columns.reading import Reading, get_column
from mercer.columns.vectors import conform_libsvm_table

_READER_OPTIONS = ("separator", "encoding", "header", "sheet", "data_start")


def get_reader_options(options: Namespace, *required_columns: str | None) -> dict[str, Any]:
    """Return the keyword arguments of `read_table`, for a table that has `required_columns`."""
    arguments = {name: getattr(options, name) for name in _READER_OPTIONS}
    return arguments | {"having": [name for name in required_columns if name]}


def create_reading(options: Namespace) -> Reading:
    """Create the parsing options from --decimal, --dayfirst, --yearfirst and --missing."""
    return Reading(options.decimal, options.dayfirst, options.missing, options.yearfirst)


def get_model_parameters(options: Namespace) -> dict[str, Any]:
    """Return the estimator parameters from --set and --device."""
    with use_device(options.device):  # which raises for an unavailable device, before any work
        return dict(options.set) | ({} if options.device == "cpu" else {"device": options.device})


def resolve_columns(table: pd.DataFrame, arguments: list[str]) -> list[str]:
    """Return the labels in `table` for `arguments`: column names, or comma-separated lists."""
    column_keys = set(map(normalize_name, table.columns))
    return [
        find_column(table, name)
        for argument in arguments
        for name in ([argument] if normalize_name(argument) in column_keys else argument.split(","))
    ]


def get_user_types(table: pd.DataFrame, options: Namespace) -> dict[str, str]:
    """Return the column types from --kind, by their labels in `table`."""
    return {
        name: column_type
        for argument, column_type in options.kind
        for name in resolve_columns(table, [argument])
    }


def prepend_input_columns(
    result: pd.DataFrame, table: pd.DataFrame, arguments: list[str]
) -> pd.DataFrame:
    """Return `result` preceded by the columns of `table` that --keep's `arguments` name."""
    if arguments and table.attrs.get("libsvm"):
        names = [name for argument in arguments for name in argument.split(",")]
        table = conform_libsvm_table(table, names)
    columns = [get_column(table, name) for name in resolve_columns(table, arguments)]
    return pd.concat([*columns, result], axis=1)
