"""Timing on a GPU. All libraries share one process, since CUDA takes seconds to start."""

import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

FAILED = "FAILED"
_MAX_RUNS = 5
_SECONDS_OF_REPEATS = 2.0


class Settings(NamedTuple):
    """The device, a factor on the sizes, and the directory of the data sets."""

    device: str
    scale: float
    data_directory: Path | None

    @property
    def is_gpu(self) -> bool:
        """Whether the device is a GPU."""
        return self.device.startswith("cuda")

    def scale_size(self, size: int) -> int:
        """Return `size` times the scale."""
        return int(size * self.scale)

    def to_tensor(self, array: np.ndarray, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        """Return an array as a tensor on the device."""
        return torch.as_tensor(array, device=self.device.removeprefix("torch:")).to(dtype)


def measure_seconds(run: Callable[[], Any], settings: Settings) -> tuple[float, Any]:
    """Return the best time of two to five runs, of which the first compiles, and the result."""
    durations: list[float] = []
    while len(durations) < 2 or (
        len(durations) < _MAX_RUNS and sum(durations[1:]) < _SECONDS_OF_REPEATS
    ):
        result = None
        start = time.perf_counter()
        result = run()
        if settings.is_gpu:
            torch.cuda.synchronize(settings.device)
        durations.append(time.perf_counter() - start)
    return min(durations), result


def format_check(name: str, value: float, limit: float) -> str:
    """Return an accuracy figure, marked as a failure if it is over `limit`."""
    return f"{name} {value:.0e}" + ("" if value <= limit else f", {FAILED}: over {limit:.0e}")


def compare_times(
    title: str,
    implementations: dict[str, Callable[[], Any]],
    format_accuracy: Callable[[Any], str],
    target_ratio: float,
    settings: Settings,
) -> Iterator[str]:
    """Yield a line for each of `implementations`, and then the speed ratio of the first.

    The first is Mercer's, and the ratio is the fastest other time divided by its time.
    """
    yield f"- {title}"
    durations: list[float] = []
    for name, run in implementations.items():
        try:
            seconds, result = measure_seconds(run, settings)
        except Exception as error:
            if not durations:
                raise
            outcome = "not installed" if isinstance(error, ImportError) else "crashed"
            yield f"  - {name}: {outcome} ({error!s:.100})"
            continue
        accuracy = format_accuracy(result).replace(FAILED, "inexact" if durations else FAILED)
        durations.append(seconds)
        del result
        if settings.is_gpu:
            torch.cuda.empty_cache()
        yield f"  - {name}: {seconds * 1e3:,.1f} ms, {accuracy}"
    ratio = min(durations[1:], default=math.nan) / durations[0]
    yield f"  - ratio {ratio:.2f}×, floor {target_ratio}×"
