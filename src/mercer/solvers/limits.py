"""The tolerance and the resource limits of a solver."""

import math
from dataclasses import dataclass

from mercer.backends.runtime.progress import ProgressCallback, ignore_progress


@dataclass(frozen=True)
class Limits:
    """When a solver stops, and what it may use.

    Attributes
    ----------
    tol : float
        The optimality gap at which it has converged.
    memory : int
        The most bytes of kernel values to hold.
    max_iter : float
        The most iterations, or infinity.
    report : callable
        Receives the fraction of the work that is done.
    """

    tol: float
    memory: int
    max_iter: float = math.inf
    report: ProgressCallback = ignore_progress
