"""The free memory, and the memory budget of a fit."""

import functools
import time
from pathlib import Path

from mercer.backends.runtime.device import get_current_device

MEGABYTE = 2**20
_AUTO_BUDGET_FRACTION = 0.25  # of the free memory, so that several fits can run concurrently
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def _read_cgroup_free_bytes(root: Path, membership_file: Path) -> float:
    """Return the smallest number of free bytes among this process's cgroups, version 1 or 2.

    `root` is the mount point of the cgroups, and `membership_file` lists the process's groups.
    """
    min_free = float("inf")
    for line in membership_file.read_text().splitlines() if membership_file.exists() else []:
        _, controller, name = line.split(":", 2)
        limit_name, usage_name = (
            ("limit_in_bytes", "usage_in_bytes") if controller else ("max", "current")
        )
        for group in (Path(name), *Path(name).parents):
            directory = root / controller / group.relative_to("/")
            try:
                free = int((directory / f"memory.{limit_name}").read_text())
                free -= int((directory / f"memory.{usage_name}").read_text())
                stat = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
            except OSError, ValueError:  # not a memory cgroup, or a limit of "max"
                continue
            min_free = min(min_free, free + int(stat.get("inactive_file", 0)))
    return min_free


@functools.lru_cache(maxsize=1)
def _read_free_bytes(second: int) -> int:
    """Return the free bytes of the machine or the container. `second` is only the cache key."""
    import psutil

    cgroup_free = _read_cgroup_free_bytes(_CGROUP_ROOT, Path("/proc/self/cgroup"))
    return int(min(psutil.virtual_memory().available, cgroup_free))


def get_free_memory() -> int:
    """Return the bytes that this process can still allocate. The value is cached for a second."""
    return _read_free_bytes(int(time.monotonic()))


def get_memory_budget(cache_size: float | str) -> int:
    """Return the bytes that a fit may use for kernel values, on the host and on the current GPU.

    `cache_size` is in megabytes, or "auto" for a fixed fraction of the free memory.
    """
    device = get_current_device()
    free = min(get_free_memory(), device.get_free_memory()) if device else get_free_memory()
    return int(
        _AUTO_BUDGET_FRACTION * free
        if isinstance(cache_size, str)
        else min(cache_size * MEGABYTE, free)
    )


def check_memory(n_bytes: float, task_name: str, hint: str, limit: float | None = None) -> None:
    """Raise MemoryError if `n_bytes` exceeds `limit`, which defaults to the free memory.

    The message starts with `task_name` and ends with `hint`, which tells the user what to change.
    """
    limit = get_free_memory() if limit is None else limit
    if n_bytes > limit:
        raise MemoryError(
            f"{task_name} needs {n_bytes / MEGABYTE:,.0f} MB, and {limit / MEGABYTE:,.0f} MB are "
            f"available. {hint}"
        )
