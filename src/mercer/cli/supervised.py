"""The commands fit, predict, export and inspect."""

import itertools
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import pandas as pd

from mercer.backends.dask_blocks import get_meta
from mercer.backends.runtime.device import use_device
from mercer.cli import inputs, libsvm
from mercer.cli.output import print_result, write_table
from mercer.cli.scheduler import map_partitions_in_order, open_cluster_table
from mercer.cli.summary import format_summary, summarize_model
from mercer.columns.column_types import select_features
from mercer.columns.names import find_column
from mercer.io import exporting
from mercer.io.model_files.archive import load, save
from mercer.io.readers.table import read_batches, read_table
from mercer.tables import TableModel, skip_column_checks
from mercer.tables.partitions import PartitionedTable

_REPORT_SAMPLE_SIZE = 5000  # rows that are fetched from a cluster for the report's plots
_MAX_LISTED_COLUMNS = 30  # in an error message


def run_fit(options: Namespace) -> None:
    """Tune, score and save a model of the table ``options.data``."""
    parameters = inputs.get_model_parameters(options)
    if options.scheduler:
        with open_cluster_table(options) as table:
            _fit_and_save(table, get_meta(table), parameters, options)
    else:
        table = read_table(options.data, **inputs.get_reader_options(options, options.target))
        _fit_and_save(table, table, parameters, options)


def _fit_and_save(
    table: pd.DataFrame, example: pd.DataFrame, parameters: dict[str, Any], options: Namespace
) -> None:
    """Fit `table` with the estimator `parameters`, write the outputs, and print the summary.

    `example` is an in-memory frame with the same columns: `table` itself, unless that is on Dask.
    """
    reading = inputs.create_reading(options)
    target = "label" if example.attrs.get("libsvm") else options.target
    if not target:
        raise ValueError(
            "Name the column to predict with --target. The columns are "
            f"{list(example.columns)[:_MAX_LISTED_COLUMNS]}."
        )
    model = TableModel(
        find_column(example, target),
        task=options.task,
        model=options.model,
        kernel=options.kernel,
        parameters=parameters,
        ignore=inputs.resolve_columns(example, options.ignore),
        categorical=inputs.resolve_columns(example, options.categorical),
        kinds=inputs.get_user_types(example, options),
        group=options.group and find_column(example, options.group),
        time=options.time and find_column(example, options.time),
        time_budget=options.time_budget,
        verbose=sys.stderr.isatty(),
    ).fit(table, reading)
    status = "Not saved; add -o FILE to keep the model."
    if options.output:
        save(model, options.output)
        status = f"Saved: {options.output}"
    if options.report:
        from mercer.cli.report import write_report

        if table is not example:
            partitioned = PartitionedTable(table)
            table = partitioned.sample_rows(0, _REPORT_SAMPLE_SIZE / partitioned.n_rows)
        write_report(model, table, reading, options.data.name, options.report)
    summary = summarize_model(model)
    print_result(summary, [*format_summary(summary), "", status], options)


def _is_fitted_table_model(model: object) -> TypeGuard[TableModel]:
    return isinstance(model, TableModel) and hasattr(model, "pipeline_")


def run_predict(options: Namespace) -> None:
    """Predict each row of the table ``options.data`` with the model file ``options.source``."""
    model = load(options.source)
    if hasattr(model, "first_index_"):  # which only a LIBSVM model file sets
        batches = libsvm.predict_batches(model, options)
    elif _is_fitted_table_model(model):
        _set_device(model, options.device)
        batches = _predict_batches(model, options)
    else:
        raise ValueError(
            f"{options.source} holds a {type(model).__name__}, not a model from 'mercer fit'."
        )
    n_rows = write_table(batches, options)
    if options.output:
        message = f"Wrote {n_rows:,} predictions to {options.output}"
        print_result({"rows": n_rows}, [message], options)


def _set_device(model: TableModel, device: str) -> None:
    """Make the estimator of `model` predict on `device`, or raise ValueError if it cannot."""
    estimator = model.pipeline_[-1]
    with use_device(device):  # which raises for an unavailable device
        if "device" in estimator.get_params():
            getattr(estimator, "estimator_", estimator).device = device
        elif device != "cpu":
            raise ValueError(
                f"{type(estimator).__name__} runs only on the CPU. Omit --device {device}."
            )


def _predict_batches(model: TableModel, options: Namespace) -> Iterator[pd.DataFrame]:
    """Check the columns of ``options.data``, and yield the output of `model` for each batch."""
    reading = inputs.create_reading(options)
    reader_options = inputs.get_reader_options(options, *select_features(model.kinds_))
    # `predict_batch` may be sent to workers, so it refers to these values and not to `options`.
    copied_columns = options.keep
    outputs = {name: getattr(options, name) for name in ("probabilities", "deviations", "interval")}

    def predict_batch(batch: pd.DataFrame) -> pd.DataFrame:
        """Return the --keep columns of the unparsed table `batch`, followed by its predictions."""
        with skip_column_checks():  # which apply to the whole file, and not to a batch
            result = model.predict(batch, reading, **outputs)
            return inputs.prepend_input_columns(result, batch, copied_columns)

    def open_batches() -> Iterator[pd.DataFrame]:
        return read_batches(options.data, **reader_options)

    def check_batches(batches: Iterable[pd.DataFrame]) -> None:
        """Raise if a column is empty, or has only unseen levels, in all of `batches`."""
        if not options.skip_column_checks:
            model.check_columns(model.typed(batch, reading) for batch in batches)

    if options.scheduler:
        with open_cluster_table(options) as table:
            check_batches(open_batches())
            yield from map_partitions_in_order(predict_batch, table)
        return
    batches = open_batches()
    first_batch = next(batches)
    # The check reopens the file for further batches, which keeps memory constant. A pipe cannot.
    later_batches = () if options.data.is_fifo() else _skip_first_batch(open_batches)
    check_batches(itertools.chain([first_batch], later_batches))
    for batch in itertools.chain([first_batch], batches):
        yield predict_batch(batch)
        if options.output and sys.stderr.isatty():
            print(f"Line {batch.index[-1]:,}", end="\r", file=sys.stderr)


def _skip_first_batch(open_batches: Callable[[], Iterator[pd.DataFrame]]) -> Iterator[pd.DataFrame]:
    """Yield all batches but the first. `open_batches` is not called until one is requested."""
    yield from itertools.islice(open_batches(), 1, None)


def run_export(options: Namespace) -> None:
    """Convert the model file ``options.source`` to the format of ``options.output``."""
    exporting.export(load(options.source), options.output)
    print_result({"file": str(options.output)}, [f"Wrote {options.output}"], options)


def run_inspect(options: Namespace) -> None:
    """Describe the model file ``options.source``."""
    model = load(options.source)
    if _is_fitted_table_model(model):
        summary = summarize_model(model)
        print_result(summary, format_summary(summary), options)
    else:
        print_result({"model": repr(model)}, repr(model).splitlines(), options)
