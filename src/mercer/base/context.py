"""The resources and the shared caches that a fit receives besides its data."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from mercer.backends.runtime.device import use_device
from mercer.backends.runtime.memory import get_memory_budget
from mercer.backends.runtime.progress import ProgressCallback, show_progress_bar
from mercer.backends.runtime.threads import use_serial_blas
from mercer.solvers.limits import Limits

if TYPE_CHECKING:
    from mercer.base.space import FeatureMapBuilder, Space
    from mercer.kernels.base import Kernel
    from mercer.solvers.dual.problem import DualSolution


class ResourceParameters(Protocol):
    """The parameters of an estimator that set the resources of its fit."""

    @property
    def cache_size(self) -> float | str:
        """The megabytes of kernel values to hold, or "auto"."""

    @property
    def device(self) -> str:
        """The name of the device, such as "cpu" or "cuda"."""

    @property
    def verbose(self) -> bool:
        """Whether to show a progress bar."""


@dataclass
class SharedWork:
    """A search's cache for fits on the same rows that differ only in their penalty.

    Attributes
    ----------
    n_fits : int
        The number of fits that share the cache.
    space : tuple or None
        The `Space`, its resolved kernel and its fitted approximation, once a fit has built them.
    ridge_path : object or None
        The eigendecomposition that ridge regression reuses, once a fit has computed it.
    solutions : list of DualSolution
        The last fit's solutions, from which the next one starts.
    """

    n_fits: int = 1
    space: tuple[Space, Kernel, FeatureMapBuilder | None] | None = None
    ridge_path: Any = None
    solutions: list[DualSolution | None] = field(default_factory=list)


@dataclass(frozen=True)
class FitContext:
    """The resources of one fit.

    Attributes
    ----------
    memory : int
        The bytes of kernel values that the fit may hold.
    report : callable
        Sets the progress bar to a fraction between 0 and 1.
    shared : SharedWork
        The cache that a search shares among its fits.
    fit_arguments : tuple
        X, y and the weights as the user passed them, for an estimator that fits another.
    """

    memory: int
    report: ProgressCallback
    shared: SharedWork
    fit_arguments: tuple[Any, ...]

    def build_limits(self, tol: float = 0.0, max_iter: int | None = None) -> Limits:
        """Build a solver's limits from `tol` and `max_iter`, for which None or -1 is no limit."""
        iteration_limit = math.inf if max_iter in (None, -1) else max_iter
        return Limits(tol, self.memory, iteration_limit, self.report)


@contextmanager
def open_fit_context(
    model: ResourceParameters, shared: SharedWork, *fit_arguments: object
) -> Iterator[FitContext]:
    """Set up the device, the threads and the progress bar of `model`, and yield a `FitContext`.

    `shared` is a search's cache, and `fit_arguments` are X, y and the weights as the user passed
    them.
    """
    bar = show_progress_bar(type(model).__name__, bool(model.verbose))
    with use_device(model.device), use_serial_blas(), bar as report:
        yield FitContext(get_memory_budget(model.cache_size), report, shared, fit_arguments)
