"""The speedup of a fit on more cores: by its critical path, and as measured on this machine.

For the critical path, a fit plans for 16 threads and runs its tasks on one. Each parallel section
then counts as the time in which 16 workers would finish its tasks. That ignores the GIL, wake-ups
and memory bandwidth, so it is an upper bound, and it needs no large machine.
"""

import argparse
import functools
import heapq
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from sklearn.base import BaseEstimator, clone
from threadpoolctl import threadpool_limits

import mercer
from benchmarks import high_dimensional
from benchmarks.data import DataSplit, load_split
from mercer.backends.runtime import threads

N_WORKERS = 16


class Case(NamedTuple):
    """An estimator, its data, and the critical-path speedup that it should reach, if any."""

    model: BaseEstimator
    load_data: Callable[[], DataSplit]
    target_speedup: float | None


def list_cases(directory: Path | None) -> dict[str, Case]:
    """Return the fits, by name."""

    def make_loader(name: str, n_rows: int | None, binary: bool = False) -> Callable[[], DataSplit]:
        return functools.partial(load_split, directory, name, n_rows, binary)

    protein = make_loader("protein", 20_000)
    return {
        "ijcnn1": Case(mercer.SVC(10), make_loader("ijcnn1", 49_990, True), 9),
        "magic": Case(mercer.SVC(10), make_loader("magic", None, True), 9),
        "embeddings": Case(
            mercer.SVC(), lambda: high_dimensional.generate_embeddings(8000, binary=True), 9
        ),
        "svr": Case(mercer.SVR(), protein, 9),
        "multiclass": Case(mercer.SVC(10), make_loader("letter", None), 12),
        "ridge": Case(mercer.KernelRidge(0.1), protein, 12),
        "pca": Case(mercer.KernelPCA(n_components=10), protein, 12),
        "process": Case(mercer.GaussianProcessRegressor(), make_loader("kin40k", 2000), 9),
        "learned": Case(mercer.AutoKernelRegressor(), make_loader("california", 9000), 9),
        "ridge_cv": Case(mercer.KernelRidgeCV(), make_loader("protein", 3000), None),
    }


class CriticalPath:
    """A replacement for `parallel_map` that runs tasks in turn, and simulates the workers.

    Attributes
    ----------
    saved_seconds : float
        By how much the workers would have shortened the sections so far.
    """

    def __init__(self) -> None:
        self.saved_seconds = 0.0
        self._n_available = N_WORKERS

    def read_clock(self) -> float:
        """Return the processor time that has passed on the critical path."""
        return time.process_time() - self.saved_seconds

    def get_available_count(self) -> int:
        """Return the number of workers that the running task may use."""
        return self._n_available

    def map_tasks(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Return the results. Each task goes to the first free worker, and shares the idle ones."""
        n_workers = self._n_available
        self._n_available = max(1, n_workers // max(len(items), 1))
        finish_times = [0.0] * n_workers
        results = []
        for item in items:
            start = self.read_clock()
            results.append(function(item))
            duration = self.read_clock() - start
            heapq.heapreplace(finish_times, finish_times[0] + duration)
        self.saved_seconds += sum(finish_times) - max(finish_times)
        self._n_available = n_workers
        return results


def measure_critical_path(fit: Callable[[], BaseEstimator], path: CriticalPath) -> float:
    """Return a fit's time on one thread, divided by the length of its critical path."""
    replacements = {
        threads.parallel_map.__name__: path.map_tasks,
        threads.count_available_threads.__name__: path.get_available_count,
        threads.get_thread_count.__name__: lambda: N_WORKERS,
    }
    modules = [module for name, module in sys.modules.items() if name.startswith("mercer.")]
    modules.remove(threads)
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1))
        for module in modules:
            for name in replacements.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, replacements[name]))
        start = time.process_time()
        fit()
        seconds = time.process_time() - start
    return seconds / (seconds - path.saved_seconds)


def measure_fit(fit: Callable[[], BaseEstimator], n_threads: int) -> tuple[float, BaseEstimator]:
    """Return the best time of up to five fits, or of fewer after two seconds, and the model."""
    durations: list[float] = []
    with threadpool_limits(n_threads):
        while len(durations) < 5 and sum(durations) < 2:
            start = time.perf_counter()
            model = fit()
            durations.append(time.perf_counter() - start)
    return min(durations), model


def measure_case(case: Case, thread_counts: list[int]) -> Iterator[str]:
    """Yield the cells of a fit's row."""
    data = case.load_data()

    def fit() -> BaseEstimator:
        return clone(case.model).fit(data.X, data.y)

    def compute_outputs(model: BaseEstimator) -> np.ndarray:
        names = "decision_function", "predict", "transform"
        return next(getattr(model, name) for name in names if hasattr(model, name))(data.X_test)

    n_warm_up = min(len(data.y), 4000)
    clone(case.model).fit(data.X[:n_warm_up], data.y[:n_warm_up])
    yield f"`{type(case.model).__name__}` {data.title}"
    yield f"{max(measure_critical_path(fit, CriticalPath()) for _ in range(2)):.1f}×"
    yield f"{case.target_speedup}×" if case.target_speedup else ""
    if not thread_counts:
        return
    serial_seconds, model = measure_fit(fit, 1)
    expected = compute_outputs(model)
    difference = 0.0
    yield f"{serial_seconds:.3g} s"
    for n_threads in thread_counts:
        seconds, model = measure_fit(fit, n_threads)
        difference = max(difference, np.abs(compute_outputs(model) - expected).max())
        yield f"{serial_seconds / seconds:.2f}×"
    yield f"{difference:.0e}"


def main() -> None:
    """Print a row for each fit."""
    parser = argparse.ArgumentParser(prog="benchmarks.cores", description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of .npz files; else generated data")
    parser.add_argument("--only", nargs="*", choices=list_cases(None), default=list_cases(None))
    all_counts = sorted({2, os.cpu_count() or 2})
    parser.add_argument("--threads", nargs="*", type=int, default=all_counts, help="may be empty")
    options = parser.parse_args()
    headers = ["Fit", f"Critical path on {N_WORKERS}", "Floor"]
    if options.threads:
        headers += ["One thread", *(f"Gain from {count}" for count in options.threads)]
        headers += ["Largest change in an output"]
    print("|", " | ".join(headers), "|\n|" + " --- |" * len(headers))
    cases = list_cases(options.data)
    for name in options.only:
        print("|", " | ".join(measure_case(cases[name], options.threads)), "|", flush=True)


if __name__ == "__main__":
    main()
