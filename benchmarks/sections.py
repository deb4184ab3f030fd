"""Benchmark sections, and the comparison of Mercer with its peers on one input."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.timing import Measurement, Row, limit_to_one_thread, measure_job

_MIN_SCALING_SECONDS = 0.2  # shorter jobs are not timed on one thread too


class Section(NamedTuple):
    """A group of benchmarks of one task.

    Attributes
    ----------
    generate_rows : callable
        Takes the data directory, and yields the rows. Its docstring is the section's title.
    target_ratio : float or None
        The speed ratio that the geometric mean should reach.
    has_peers : bool
        Whether the other jobs do the same task, and are not only a baseline.
    timeout : float
        The seconds after which a peer is stopped.
    max_ratio : float
        For a survey: the ratio at which a peer is stopped. Only the lowest ratios are shown.
    measures_scaling : bool
        Whether Mercer's longer jobs against peers are also timed on one thread.
    """

    generate_rows: Callable[..., Iterator[Row]]
    target_ratio: float | None = None
    has_peers: bool = True
    timeout: float = 45
    max_ratio: float = math.inf
    measures_scaling: bool = True

    @property
    def title(self) -> str:
        """The printed title."""
        return self.generate_rows.__doc__.rstrip(".")

    @property
    def name(self) -> str:
        """The name by which ``--only`` selects the section."""
        return self.generate_rows.__name__.removeprefix("compare_")


class Comparison(NamedTuple):
    """The result for one input.

    `ratio` is the fastest peer's time divided by Mercer's, or a lower bound if every peer timed
    out. `scaling` is Mercer's time on one thread divided by its time on all threads.
    """

    title: str
    ratio: float | None
    is_lower_bound: bool
    mercer_summary: str
    peer_summary: str
    scaling: float | None = None


def _format_measurement(result: Measurement) -> str:
    if not math.isfinite(result.seconds):
        return "stopped" if result.seconds == math.inf else "crashed"
    time = f"{result.seconds:.3g} s" if result.seconds >= 0.1 else f"{result.seconds * 1e3:.3g} ms"
    return ", ".join(filter(None, [time, f"{result.megabytes:.0f} MB", result.accuracy]))


def run_comparison(row: Row, section: Section) -> Comparison:
    """Time Mercer on `row`, and then each peer for as long as it could still be the fastest."""
    min_seconds, margin = (1.0, 0.5) if section.max_ratio == math.inf else (0.1, 0.03)
    if (mercer_result := measure_job(row.mercer, min_seconds=min_seconds)) is None or math.isnan(
        mercer_result.seconds
    ):
        raise RuntimeError(f"Mercer failed on {row.title}.")
    peer_timeout = min(section.timeout, section.max_ratio * mercer_result.seconds + margin)
    best_seconds = math.inf
    has_timed_out = False
    summaries = []
    for name, make_job in row.peers.items():
        timeout = min(1.5 * best_seconds + margin, peer_timeout)
        if (peer_result := measure_job(make_job, timeout, min_seconds)) is None:
            continue
        best_seconds = min(best_seconds, peer_result.seconds)
        has_timed_out = has_timed_out or peer_result.seconds == math.inf
        summaries.append(f"{name}: {_format_measurement(peer_result)}")
    is_bound = has_timed_out and best_seconds == math.inf
    ratio = (
        (peer_timeout if is_bound else best_seconds) / mercer_result.seconds
        if is_bound or best_seconds < math.inf
        else None
    )
    scaling = None
    if (
        section.measures_scaling
        and section.has_peers
        and mercer_result.seconds > _MIN_SCALING_SECONDS
    ):
        scaling = (
            measure_job(limit_to_one_thread(row.mercer), min_seconds=min_seconds / 2).seconds
            / mercer_result.seconds
        )
    return Comparison(
        row.title,
        ratio,
        is_bound,
        _format_measurement(mercer_result),
        "; ".join(summaries),
        scaling,
    )
