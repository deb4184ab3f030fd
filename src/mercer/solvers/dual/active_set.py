"""The state of the dual descent: the variables that may still move, and their gradient."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.gram.base import Gram
from mercer.solvers.dual.problem import DIVERGENCE_THRESHOLD, DualProblem, DualProgress
from mercer.solvers.dual.selection import choose_working_set, summarize_kkt
from mercer.solvers.dual.smo import (
    COMPLETE_GAP_REDUCTION,
    MAX_WORKING_SET_SIZE,
    PARTIAL_GAP_REDUCTION,
    TOLERANCE_MARGIN,
    run_smo,
)

#: The active set shrinks once less than this fraction of it remains, since that copies its vectors.
SHRINKING_THRESHOLD = 0.8
# The range of a working set's size, in variables. Within it, thrice as many as last moved.
_MIN_SIZE = 640
_MAX_SIZE = 1600
_FLOAT32_DRIFT = 3e-7  # the gradient's error for a unit step, relative to the mean diagonal


def limit_working_set_size(size: int, max_bytes: int) -> int:
    """Return `size`, reduced (to no less than 32) so that a float64 block fits in `max_bytes`."""
    return int(min(size, max(32, math.sqrt(max_bytes / 8))))


class ActiveSet(ABC):
    """The state on which `optimize_working_sets` runs its rounds.

    Attributes
    ----------
    rounding_error : float
        An estimate of the error that the gradient has accumulated. No smaller gap is meaningful.
    """

    rounding_error = 0.0

    @abstractmethod
    def measure_gap(self) -> tuple[float, int]:
        """Return the active variables' largest KKT violation, and how many are not at a bound."""

    @abstractmethod
    def run_round(self, gap: float, tol: float) -> None:
        """Optimize one working set.

        `gap` is the current largest KKT violation, and `tol` the one at which the solve ends.
        """

    @abstractmethod
    def store_gradient(self) -> None:
        """Write the gradient of the active variables to the caller's array."""


class WorkingSet(NamedTuple):
    """The variables of one round.

    Attributes
    ----------
    rows : ndarray of int
        Their indices in the problem, in increasing order.
    gradient : ndarray
        Their gradient, minus the offset of each one's group.
    is_complete : bool
        Whether they include every variable that is likely to move.
    """

    rows: Index
    gradient: Array
    is_complete: bool


class SmoActiveSet(ActiveSet):
    """An active set whose rounds run SMO. Subclasses store the gradient and select the variables.

    Parameters
    ----------
    gram : Gram
    problem : DualProblem
    beta : ndarray of shape (n_variables,)
        The current point, which each round updates in place.
    gradient : ndarray of shape (n_variables,)
        The gradient at `beta`, which `store_gradient` updates in place.
    progress : DualProgress
        Each round adds its steps and its work.
    """

    def __init__(
        self, gram: Gram, problem: DualProblem, beta: Array, gradient: Array, progress: DualProgress
    ) -> None:
        """Start from the dual variables `beta` and their `gradient`, which are updated in place.

        `progress` holds the limits, and counts the steps and the work.
        """
        self._gram = gram
        self._problem = problem
        self._beta = beta
        self._output_gradient = gradient
        self._progress = progress
        self._has_ridge = bool(problem.ridge.any())
        self._n_active = gram.size
        self._n_support = int(np.count_nonzero(beta))
        self._max_working_size = limit_working_set_size(_MAX_SIZE, progress.limits.memory)
        self._working_size = min(_MIN_SIZE, self._max_working_size)
        self._drift = _FLOAT32_DRIFT * np.abs(gram.diag()).mean() if gram.is_low_precision else 0.0
        self._sum_squared_steps = 0.0

    @abstractmethod
    def _select_working_set(self) -> WorkingSet:
        """Return about `_working_size` variables, which include the maximal violating pair."""

    @abstractmethod
    def _update_gradient(self, rows: Index, previous: Array, delta: Array) -> None:
        """Update the gradient after the working set `rows` has moved from `previous` by `delta`."""

    def _compute_kernel_block(self, rows: Index) -> Array:
        """Return K[rows][:, rows], in an array that is valid until the next call."""
        return self._gram.compute_block(rows, rows)

    def run_round(self, gap: float, tol: float) -> None:
        """Run SMO on one working set, and update β, the gradient and the next working set's size.

        `gap` is the current largest KKT violation, and `tol` the one at which the solve ends. Raise
        ValueError if the problem is unbounded.
        """
        problem = self._problem
        progress = self._progress
        rows, gradient, is_complete = self._select_working_set()
        K = self._compute_kernel_block(rows)
        if self._has_ridge:
            K.flat[:: len(K) + 1] += problem.ridge[rows]
        previous = self._beta[rows]
        beta = previous.copy()
        bounds = problem.low[rows], problem.high[rows]
        indptr = np.searchsorted(rows, problem.group_indptr)
        reduction = COMPLETE_GAP_REDUCTION if is_complete else PARTIAL_GAP_REDUCTION
        round_tol = max(TOLERANCE_MARGIN * tol, reduction * gap)
        max_steps = min(10 * len(rows) + 1000, progress.remaining_iterations)
        n_steps = run_smo(K, gradient, beta, *bounds, indptr, gap, round_tol, max_steps)

        delta = beta - previous
        if not np.abs(delta).max() < DIVERGENCE_THRESHOLD:
            raise ValueError(
                "The problem has no minimum: a squared loss or a hard margin needs a positive "
                "definite kernel, and this one is not. Use the unsquared loss with a finite C."
            )
        self._beta[rows] = beta
        self._n_support += int(np.count_nonzero(beta)) - int(np.count_nonzero(previous))
        self._update_gradient(rows, previous, delta)
        self._sum_squared_steps += delta @ delta
        self.rounding_error = self._drift * math.sqrt(self._sum_squared_steps)

        n_moved = int(np.count_nonzero(delta))
        progress.n_iter += max(n_steps, 1)
        # In nanoseconds: Python's overhead, the SMO steps and the block; then the gradient update.
        smo_work = n_steps * (50 + len(rows) * K.itemsize / 20)
        progress.work += 1e5 + smo_work + K.size * self._gram.entry_cost
        progress.work += (
            self._gram.estimate_product_cost(self._n_active, n_moved) + 10 * self._n_active
        )
        size = max(3 * n_moved, self._working_size / 2, _MIN_SIZE)
        self._working_size = int(min(size, self._max_working_size))


class ShrinkingActiveSet(SmoActiveSet):
    """An active set in host memory, which drops the variables that are far from violating."""

    def __init__(
        self, gram: Gram, problem: DualProblem, beta: Array, gradient: Array, progress: DualProgress
    ) -> None:
        """Start with all the dual variables `beta` active, and with a copy of their `gradient`."""
        super().__init__(gram, problem, beta, gradient, progress)
        self._active = gram.get_all_indices()
        # These attributes are restricted to the active variables, and indexed like `_active`.
        self._gradient = gradient.copy()
        self._active_beta = beta.copy()
        self._low = problem.low
        self._high = problem.high
        self._indptr = problem.group_indptr
        self._working_set = np.arange(0)

    def _get_state(self) -> tuple[Array, Array, Array, Array, Index]:
        """Return the gradient, β, bounds and group boundaries of the active variables."""
        return self._gradient, self._active_beta, self._low, self._high, self._indptr

    def measure_gap(self) -> tuple[float, int]:
        """Return the active variables' largest KKT violation, and how many are not at a bound."""
        gap, self._group_stats, self._may_move, self._n_free = summarize_kkt(*self._get_state())
        return gap, self._n_free

    def _shrink_variables(self) -> None:
        """Drop the variables that the last `measure_gap` found unlikely to move."""
        self.store_gradient()
        retained = np.flatnonzero(self._may_move)
        working_set = self._working_set[self._may_move[self._working_set]]
        self._working_set = np.searchsorted(retained, working_set)
        self._indptr = np.searchsorted(retained, self._indptr)
        self._active = self._active[retained]
        self._gradient = self._gradient[retained]
        self._active_beta = self._active_beta[retained]
        self._low = self._low[retained]
        self._high = self._high[retained]
        self._n_active = len(retained)

    def _select_working_set(self) -> WorkingSet:
        """Shrink the active set if worthwhile, and return all of it or a draw of KKT violators."""
        size = self._working_size
        n_active = self._n_active
        if n_active > size and np.count_nonzero(self._may_move) < SHRINKING_THRESHOLD * n_active:
            self._shrink_variables()
        if is_complete := self._n_active <= 1.25 * size:
            self._working_set = np.arange(self._n_active)
        else:
            # With a ridge, one round optimizes a variable, and a second in a row is wasted.
            previous = self._working_set[:0] if self._has_ridge else self._working_set
            free_fraction = self._n_free / max(self._n_support, 1)
            seed = self._progress.n_iter
            is_chosen = choose_working_set(
                *self._get_state(), self._group_stats, previous, size, seed, free_fraction
            )
            self._working_set = np.flatnonzero(is_chosen)[:MAX_WORKING_SET_SIZE]
        indptr = np.searchsorted(self._working_set, self._indptr)
        offsets = np.repeat(self._group_stats[:, 0], indptr[1:] - indptr[:-1])
        gradient = self._gradient[self._working_set] - offsets
        return WorkingSet(self._active[self._working_set], gradient, is_complete)

    def store_gradient(self) -> None:
        """Write the gradient of the active variables to the caller's array."""
        self._output_gradient[self._active] = self._gradient

    def _update_gradient(self, rows: Index, previous: Array, delta: Array) -> None:
        """Update the active variables' gradient, after β[rows] = `previous` + `delta`."""
        self._active_beta[self._working_set] = self._beta[rows]
        moved = np.flatnonzero(delta)
        self._gradient -= self._gram.matmul(delta[moved], self._active, rows[moved])
        if self._has_ridge:
            self._gradient[self._working_set] -= self._problem.ridge[rows] * delta
