"""Reading CSV files."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.timing import Job, Row

_N_ROWS = 10**6


def _generate_tables() -> Iterator[tuple[str, pd.DataFrame, dict[str, Any], dict[str, Any]]]:
    """Yield a title, a table, and the options with which pandas writes it and reads it."""
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.normal(size=(_N_ROWS, 10)).round(6)).add_prefix("x")
    yield "10 columns of decimals", numbers, {}, {}
    mixed = numbers.iloc[:, :4].assign(
        gaps=numbers.x4.where(numbers.x5 > -1),
        count=rng.poisson(30, _N_ROWS),
        town=rng.choice(["Paris", "Łódź", "New York, NY"], _N_ROWS),
        seen=pd.Timestamp("2020") + pd.to_timedelta(rng.integers(10**8, size=_N_ROWS), unit="s"),
    )
    yield "numbers, gaps, quoted text and dates", mixed, {}, {"parse_dates": ["seen"]}
    european = {"sep": ";", "decimal": ","}
    yield "10 columns with decimal commas", numbers, european, european


def _make_read_job(read: Callable[[], pd.DataFrame]) -> Job:
    return Job(read, lambda table: f"{len(table):,} rows")


def _make_mercer_job(path: Path, infer_types: bool) -> Job:
    """Return the job that reads `path` and, with `infer_types`, also converts its columns."""
    from mercer.io import read_table
    from mercer.tables import Reading

    def read() -> pd.DataFrame:
        table = read_table(path)
        reading = Reading()
        return reading.typed(table, reading.kinds(table)) if infer_types else table

    return _make_read_job(read)


def compare_csv_reading(data_directory: Path | None) -> Iterator[Row]:
    """`read_table` on 10⁶ rows of CSV."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "table.csv"
        for title, table, write_options, read_options in _generate_tables():
            table.to_csv(path, index=False, **write_options)
            peer = {"pandas": partial(_make_read_job, partial(pd.read_csv, path, **read_options))}
            yield Row(title, partial(_make_mercer_job, path, False), peer)
            yield Row(
                f"{title}, with kinds and values", partial(_make_mercer_job, path, True), peer
            )
