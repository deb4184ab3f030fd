"""A one-line progress bar. Terminals and notebooks both redraw a line after a carriage return."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

#: A callback that receives the completed fraction of the work.
type ProgressCallback = Callable[[float], None]

_BAR_WIDTH = 30  # characters
_REDRAW_SECONDS = 0.1


def ignore_progress(fraction: float) -> None:
    """Ignore a progress report."""


def compute_progress_fraction(initial_gap: float, gap: float, tol: float) -> float:
    """Return the fraction of the way from `initial_gap` to `tol` that `gap` has covered.

    A gap is a solver's measure of suboptimality, which it reduces to `tol`. The scale is
    logarithmic, because it falls geometrically.
    """
    if not initial_gap > gap > tol > 0:
        return float(gap <= tol)
    return math.log(initial_gap / gap) / math.log(initial_gap / tol)


@contextmanager
def show_progress_bar(title: str, is_enabled: bool) -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar labeled `title` on standard error, if `is_enabled`.

    The bar is redrawn at most ten times a second, and never moves backward.
    """
    if not is_enabled:
        yield ignore_progress
        return
    start_time = time.monotonic()
    last_draw_time = -math.inf
    max_fraction = 0.0

    def report_progress(fraction: float, force: bool = False) -> None:
        """Record the completed `fraction`, and redraw the bar if that is due or `force` is set."""
        nonlocal last_draw_time, max_fraction
        max_fraction = max(max_fraction, fraction)
        now = time.monotonic()
        if force or now - last_draw_time > _REDRAW_SECONDS:
            last_draw_time = now
            bar = ("#" * int(max_fraction * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
            sys.stderr.write(f"\r{title} [{bar}] {max_fraction:4.0%} {now - start_time:.1f} s")
            sys.stderr.flush()

    report_progress(0.0)
    try:
        yield report_progress
        report_progress(1.0, force=True)
    finally:
        sys.stderr.write("\n")
