"""The option --scheduler: a directory of Parquet files, read by the workers of a Dask cluster."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pandas as pd

from mercer.backends.dask import Opaque, broadcast_value, compute_nodes, delayed, split_partitions
from mercer.io.readers.parquet import list_parquet_files, read_partition

if TYPE_CHECKING:
    import dask.dataframe

_MAX_CONCURRENT_PARTITIONS = 16  # whose results the client holds at once
_CONNECT_TIMEOUT = 10  # seconds


@contextmanager
def open_cluster_table(options: Namespace) -> Iterator[dask.dataframe.DataFrame]:
    """Connect to --scheduler, and yield DATA as a Dask data frame, one partition per file."""
    try:
        import dask.dataframe
        import distributed
    except ImportError:
        raise ValueError(
            "--scheduler needs Dask. Install Mercer's extra 'dask', or pip install "
            "'dask[dataframe,distributed]'."
        ) from None
    if not options.data.is_dir():
        raise ValueError(
            f"--scheduler takes a directory of Parquet files; {options.data} is a file."
        )
    directory = options.data.resolve()
    files = list_parquet_files(directory)
    read_file = functools.partial(read_partition, directory)
    connect: Callable[..., distributed.Client] = distributed.Client  # which has no annotations
    with connect(options.scheduler, timeout=_CONNECT_TIMEOUT):
        meta = read_file(files[0], max_batches=1).iloc[:0]
        yield dask.dataframe.from_map(read_file, files, meta=meta, enforce_metadata=False)


def map_partitions_in_order(
    function: Callable[[pd.DataFrame], pd.DataFrame], table: dask.dataframe.DataFrame
) -> Iterator[pd.DataFrame]:
    """Yield `function` of each non-empty partition of `table`, computed on the workers."""
    nodes = split_partitions(table)[0]
    shared_function = broadcast_value(function)
    for start in range(0, len(nodes), _MAX_CONCURRENT_PARTITIONS):
        batch = nodes[start : start + _MAX_CONCURRENT_PARTITIONS]
        tasks = [delayed(_apply_unless_empty)(shared_function, node) for node in batch]
        yield from (result for result in compute_nodes(tasks) if result is not None)


def _apply_unless_empty(function: Opaque, partition: pd.DataFrame) -> pd.DataFrame | None:
    """Apply the wrapped callable `function` to `partition`, or return None if it has no rows."""
    return function.value(partition) if len(partition) else None
