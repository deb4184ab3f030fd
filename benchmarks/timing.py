"""Timing of one job in its own process, so that its memory and threads affect no other job."""

import math
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil
from threadpoolctl import threadpool_limits

_MAX_RUNS = 200
_MAX_TIMEOUT = 3600  # seconds; a pipe cannot be polled with an infinite timeout


class Job(NamedTuple):
    """A timed computation.

    Attributes
    ----------
    run : callable
        The function that is timed.
    format_accuracy : callable
        Describes the accuracy of the result of `run`. It is not timed.
    warm_up : callable
        A small run that loads and compiles code before the timing.
    is_subprocess : bool
        Whether `run` starts a process, whose memory is then the one that is reported.
    """

    run: Callable[[], Any]
    format_accuracy: Callable[[Any], str]
    warm_up: Callable[[], Any] = lambda: None
    is_subprocess: bool = False


#: Imports a library and sets up its job. It is called in the job's own process.
type JobFactory = Callable[[], Job]


@dataclass
class Row:
    """One input, with the job of Mercer and those of its peers, the likely fastest peer first."""

    title: str
    mercer: JobFactory
    peers: dict[str, JobFactory] = field(default_factory=dict)


def make_job_factory(
    run: Callable[[], Any], format_accuracy: Callable[[Any], str] = lambda _: ""
) -> JobFactory:
    """Return a factory for the job that calls `run`, with no warm-up other than the repeats."""
    return lambda: Job(run, format_accuracy)


def limit_to_one_thread(make_job: JobFactory) -> JobFactory:
    """Return a factory for the same job as `make_job`, limited to one thread."""

    def make_limited_job() -> Job:
        os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that it starts
        threadpool_limits(1)
        return make_job()

    return make_limited_job


class Measurement(NamedTuple):
    """The best time, the peak memory above that at the start, and the formatted accuracy."""

    seconds: float
    megabytes: float = math.nan
    accuracy: str = ""


def get_peak_memory(who: int = resource.RUSAGE_SELF) -> int:
    """Return the peak resident bytes of this process or, by `who`, of its largest child."""
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _run_job(make_job: JobFactory, pipe: Connection, min_seconds: float) -> None:
    """Run the job in a child process, and send its progress and `Measurement` through `pipe`."""
    try:
        job = make_job()
    except ImportError:
        pipe.send("missing")
        return
    job.warm_up()
    initial_bytes = psutil.Process().memory_info().rss
    durations = []
    pipe.send("started")
    while len(durations) < _MAX_RUNS:
        if sum(durations) >= min_seconds * (1 if len(durations) >= 3 else 4):
            break
        result = None
        start = time.perf_counter()
        result = job.run()
        durations.append(time.perf_counter() - start)
        if len(durations) == 1:
            peak = (
                get_peak_memory(resource.RUSAGE_CHILDREN)
                if job.is_subprocess
                else get_peak_memory() - initial_bytes
            )
            pipe.send("ran")
    pipe.send(Measurement(min(durations), max(peak, 0) / 2**20, job.format_accuracy(result)))


def measure_job(
    make_job: JobFactory, timeout: float = math.inf, min_seconds: float = 1.0
) -> Measurement | None:
    """Measure the job of `make_job` in a child process, or return None if its library is missing.

    The time is infinite if the first run exceeds `timeout` seconds, and NaN if the job crashes.
    Runs are repeated for `min_seconds`, or for up to four times as long to reach three runs.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=_run_job, args=(make_job, sender, min_seconds)
    )
    child.start()
    sender.close()
    try:
        if receiver.recv() == "missing":
            return None
        if not receiver.poll(min(timeout, _MAX_TIMEOUT)):
            return Measurement(math.inf)
        receiver.recv()
        return receiver.recv()
    except EOFError:
        return Measurement(math.nan)
    finally:
        for process in psutil.Process(child.pid).children(recursive=True):
            process.kill()
        child.kill()
        child.join()
