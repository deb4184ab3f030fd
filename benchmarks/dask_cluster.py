"""Fits on a Dask cluster of two worker processes, against the same fits in one process."""

import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from sklearn.base import BaseEstimator

import mercer
from benchmarks.timing import Job, Row
from mercer.backends.arrays import Input

_PARTITION_ROWS = 250_000
_N_FEATURES = 10
_N_CENTERS = 500
_MAX_LOCAL_ROWS = 10**7


def _generate_partition(seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((_PARTITION_ROWS, _N_FEATURES))
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.3 * rng.standard_normal(_PARTITION_ROWS)


def _fit_model(name: str, X: Input, y: Input) -> BaseEstimator:
    model = getattr(mercer, name)(approximation=mercer.Nystroem(n_components=_N_CENTERS))
    return model.set_params(random_state=0).fit(X, y if name == "KernelRidge" else y > 0)


def _format_score(model: BaseEstimator) -> str:
    X, y = _generate_partition(10**6)
    return f"test {model.score(X, y > 0 if hasattr(model, 'classes_') else y):.6f}"


def _make_cluster_job(name: str, n_rows: int) -> Job:
    """Start a local cluster, and return the job that fits the estimator `name` on it."""
    import dask
    import dask.array
    from distributed import Client, wait

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    client = Client(n_workers=2, threads_per_worker=1, memory_limit="2GB", **options)
    partitions = [
        dask.delayed(_generate_partition)(seed) for seed in range(n_rows // _PARTITION_ROWS)
    ]
    X, y = (
        dask.array.concatenate(
            [dask.array.from_delayed(partition[i], shape, float) for partition in partitions]
        )
        for i, shape in enumerate([(_PARTITION_ROWS, _N_FEATURES), (_PARTITION_ROWS,)])
    )
    if n_rows < _MAX_LOCAL_ROWS:  # the local fit does not time data generation either
        X, y = client.persist([X, y])
        wait([X, y])
    pids = client.run(lambda: psutil.Process().pid)
    processes = [psutil.Process(pid) for pid in (None, *pids.values())]
    peaks = np.zeros(3)

    def track_peak_memory() -> None:
        while True:
            np.maximum(
                peaks, [process.memory_info().rss / 2**20 for process in processes], out=peaks
            )
            time.sleep(0.1)

    def format_accuracy(model: BaseEstimator) -> str:
        if client.run(lambda: psutil.Process().pid) != pids:
            raise RuntimeError("A worker was restarted.")
        memory = f"whole client {peaks[0]:.0f} MB, worker {peaks[1:].max():.0f} MB"
        return f"{_format_score(model)}, {memory}"

    threading.Thread(target=track_peak_memory, daemon=True).start()
    return Job(
        lambda: _fit_model(name, X, y),
        format_accuracy,
        lambda: _fit_model(name, X[: 2 * _PARTITION_ROWS], y[: 2 * _PARTITION_ROWS]),
    )


def _make_local_job(name: str, n_rows: int) -> Job:
    X, y = map(
        np.concatenate,
        zip(*map(_generate_partition, range(n_rows // _PARTITION_ROWS)), strict=True),
    )
    return Job(
        lambda: _fit_model(name, X, y),
        _format_score,
        lambda: _fit_model(name, X[:_PARTITION_ROWS], y[:_PARTITION_ROWS]),
    )


def compare_dask_workers(data_directory: Path | None) -> Iterator[Row]:
    """Two one-thread Dask workers of 2 GB."""
    for name, n_rows in [
        ("KernelRidge", 5_000_000),
        ("KernelLogisticRegression", 5_000_000),
        ("KernelRidge", 20_000_000),
    ]:
        baselines = {"one process": lambda name=name, n_rows=n_rows: _make_local_job(name, n_rows)}
        yield Row(
            f"`{name}` generated {n_rows:,} × {_N_FEATURES}, {_N_CENTERS} centres",
            lambda name=name, n_rows=n_rows: _make_cluster_job(name, n_rows),
            baselines if n_rows < _MAX_LOCAL_ROWS else {},
        )
