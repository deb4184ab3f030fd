"""Working sets of samples, for multiclass machines that optimize all classes jointly."""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.jit import jit, jit_inline
from mercer.gram.repeated import PerClassGram
from mercer.solvers.dual.active_set import SHRINKING_THRESHOLD, ActiveSet, limit_working_set_size
from mercer.solvers.dual.problem import DualProblem, DualProgress
from mercer.solvers.dual.smo import (
    MAX_WORKING_SET_SIZE,
    TOLERANCE_MARGIN,
    encode_score,
    get_bound_penalties,
    update_pair,
)

# The range of a working set's size, in samples. Within it, 1.5 times those with free variables.
_MIN_SIZE = 256
_MAX_SIZE = 1024
_SHRINKING_MARGIN = 0.3  # of the gap; a sample that is further from violating is dropped
_BASE_WEIGHT = 0.3  # of the gap: the sampling weight of a KKT violation near zero
# The factors by which a round reduces the gap, with all active samples and with a subset.
_COMPLETE_GAP_REDUCTION = 1e-3
_PARTIAL_GAP_REDUCTION = 0.2


class MulticlassActiveSet(ActiveSet):
    """An active set for problems in which each sample is a group, with a variable for each class.

    The parameters are those of `SmoActiveSet`. That class solves such problems too, but its blocks
    repeat each kernel value for every class, and its SMO visits the groups in turn. Measured in
    processor time on one thread, Crammer and Singer's machine on 5 classes of 400 rows takes 64
    times as long with it.
    """

    def __init__(
        self,
        gram: PerClassGram,
        problem: DualProblem,
        beta: Array,
        gradient: Array,
        progress: DualProgress,
    ) -> None:
        """Start with all samples active, at the dual variables `beta` with their `gradient`.

        Both are updated in place. `progress` holds the limits, and counts the steps and the work.
        """
        shape = gram.inner.size, gram.n_repeats
        self._gram = gram.inner
        self._beta = beta.reshape(shape)
        self._output_gradient = gradient.reshape(shape)
        self._low = problem.low.reshape(shape)
        self._high = problem.high.reshape(shape)
        self._progress = progress
        self._rng = np.random.default_rng(0)
        self._active = self._gram.get_all_indices()
        self._gradient = self._output_gradient.copy()  # of the active samples only
        self._was_chosen = np.zeros(self._gram.size, bool)
        self._max_working_size = limit_working_set_size(_MAX_SIZE, progress.limits.memory)
        self._working_size = self._max_working_size

    def measure_gap(self) -> tuple[float, int]:
        """Return the largest KKT violation of the active samples, and their degrees of freedom."""
        self._gaps, self._offsets, self._n_free = _summarize_samples(
            self._gradient, self._beta, self._low, self._high, self._active
        )
        return float(self._gaps.max()), int(self._n_free.sum())

    def store_gradient(self) -> None:
        """Write the gradient of the active samples to the caller's array."""
        self._output_gradient[self._active] = self._gradient

    def _shrink_samples(self, gap: float) -> None:
        """Drop the samples that satisfy the KKT conditions by a wide margin, if they are many.

        The margin is a fraction of `gap`, the largest KKT violation.
        """
        may_move = self._gaps > -_SHRINKING_MARGIN * gap
        if len(self._active) > self._working_size and may_move.mean() < SHRINKING_THRESHOLD:
            self.store_gradient()
            self._active = self._active[may_move]
            self._gradient = self._gradient[may_move]
            self._gaps = self._gaps[may_move]
            self._offsets = self._offsets[may_move]
            self._n_free = self._n_free[may_move]

    def _select_samples(self, gap: float) -> Index:
        """Draw a working set, favoring large KKT violations, and return its indices in `_active`.

        `gap` is the largest violation.
        """
        gaps = self._gaps
        size = max(_MIN_SIZE, 1.5 * np.count_nonzero(self._n_free))
        size = self._working_size = int(min(size, self._max_working_size))
        # Samples of the previous working set that have free variables get triple weight.
        is_favored = self._was_chosen[self._active] & (self._n_free > 0)
        weights = (gaps > 0) * (_BASE_WEIGHT + gaps / gap) * (1 + 2 * is_favored)
        is_chosen = self._rng.random(len(gaps)) * weights.sum() < size * weights
        if np.count_nonzero(weights) < size:
            is_chosen = gaps > np.quantile(gaps, max(0, 1 - size / len(gaps))) - 1e-300
        is_chosen[gaps.argmax()] = True
        return np.flatnonzero(is_chosen)[:MAX_WORKING_SET_SIZE]

    def run_round(self, gap: float, tol: float) -> None:
        """Optimize one working set of samples, and update β, the gradient and the work count.

        `gap` is the current largest KKT violation, and `tol` the one at which the solve ends.
        """
        progress = self._progress
        self._shrink_samples(gap)
        chosen = self._select_samples(gap)
        rows = self._active[chosen]
        K = self._gram.compute_block(rows, rows)
        centered = self._gradient[chosen] - self._offsets[chosen, None]
        gradient = np.ascontiguousarray(centered.T, K.dtype)
        beta = self._beta[rows]
        bounds = self._low[rows], self._high[rows]
        is_complete = len(chosen) == len(self._active)
        reduction = _COMPLETE_GAP_REDUCTION if is_complete else _PARTIAL_GAP_REDUCTION
        round_tol = max(TOLERANCE_MARGIN * tol, reduction * gap)
        max_steps = min(20 * len(rows) + 1000, progress.remaining_iterations)
        n_steps = _optimize_samples(K, gradient, beta, *bounds, round_tol, max_steps)

        delta = beta - self._beta[rows]
        moved = np.flatnonzero(delta.any(axis=1))
        self._beta[rows] = beta
        self._was_chosen[:] = False
        self._was_chosen[rows] = True
        self._gradient -= self._gram.matmul(delta[moved], self._active, rows[moved])

        progress.n_iter += max(n_steps, 1)
        # In nanoseconds: Python's overhead, the steps and the block; then the gradient update.
        step_work = n_steps * beta.shape[1] * (15 + len(K) / 10)
        progress.work += 2e5 + step_work + K.size * self._gram.entry_cost
        product_work = self._gram.estimate_product_cost(len(self._active), len(moved))
        progress.work += product_work + 5 * self._gradient.size


@jit_inline
def _find_violating_pair(
    gradient: Array, beta: Array, low: Array, high: Array
) -> tuple[float, int, int]:
    """Return one sample's largest KKT violation, the class to increase, and the class to decrease.

    Each argument has an entry for each class; `low` and `high` are the bounds of `beta`.
    """
    max_up = -np.inf
    min_down = np.inf
    i = 0
    j = 0
    for c in range(len(gradient)):
        if beta[c] < high[c] and gradient[c] > max_up:
            max_up = gradient[c]
            i = c
    for c in range(len(gradient)):
        if beta[c] > low[c] and gradient[c] < min_down and c != i:
            min_down = gradient[c]
            j = c
    if min_down == np.inf:  # only i can decrease, so pair it with the next that can increase
        min_down = gradient[i]
        max_up = -np.inf
        j = i
        for c in range(len(gradient)):
            if beta[c] < high[c] and gradient[c] > max_up and c != j:
                max_up = gradient[c]
                i = c
    return max_up - min_down, i, j


@jit
def _summarize_samples(
    gradient: Array, beta: Array, low: Array, high: Array, active: Index
) -> tuple[Array, Array, Index]:
    """Evaluate the KKT conditions of each of the samples `active`.

    `gradient` has a row for each active sample; `beta`, `low` and `high` have one for every sample.
    Return each sample's violation (negative if it has none), offset, and degrees of freedom.
    """
    gaps = np.empty(len(gradient))
    offsets = np.empty(len(gradient))
    n_free = np.zeros(len(gradient), np.intp)
    for position, t in enumerate(active):
        gaps[position], i, _ = _find_violating_pair(gradient[position], beta[t], low[t], high[t])
        offsets[position] = gradient[position, i]
        for c in range(gradient.shape[1]):
            n_free[position] += low[t, c] < beta[t, c] < high[t, c]
        n_free[position] = max(n_free[position] - 1, 0)  # the sum constraint fixes one
    return gaps, offsets, n_free


@jit
def _optimize_samples(
    K: Array, gradient: Array, beta: Array, low: Array, high: Array, tol: float, max_steps: int
) -> int:
    """Repeatedly optimize the sample with the largest KKT violation, until that is below `tol`.

    Parameters
    ----------
    K : ndarray of shape (n_samples, n_samples)
    gradient : ndarray of shape (n_classes, n_samples)
        Updated in place. It is transposed so that the loops over samples vectorize.
    beta, low, high : ndarray of shape (n_samples, n_classes)
        The variables, which are updated in place, and their bounds.
    tol : float
    max_steps : int

    Returns
    -------
    int
        The number of steps, each of which optimizes one sample.
    """
    n_classes, n_samples = gradient.shape
    up_penalty = np.empty((n_classes, n_samples), K.dtype)
    down_penalty = np.empty((n_classes, n_samples), K.dtype)
    max_up = np.empty(n_samples, K.dtype)
    min_down = np.empty(n_samples, K.dtype)
    g = np.empty(n_classes)
    previous = np.empty(n_classes)
    for t in range(n_samples):
        for c in range(n_classes):
            penalties = get_bound_penalties(beta[t, c], low[t, c], high[t, c])
            up_penalty[c, t], down_penalty[c, t] = penalties
    for n_steps in range(max_steps):
        # Choose t, the sample with the largest violation.
        for s in range(n_samples):
            max_up[s] = -np.inf
            min_down[s] = np.inf
        for c in range(n_classes):
            for s in range(n_samples):
                up = gradient[c, s] - up_penalty[c, s]
                down = gradient[c, s] + down_penalty[c, s]
                max_up[s] = up if up > max_up[s] else max_up[s]
                min_down[s] = down if down < min_down[s] else min_down[s]
        best_key = np.int32(0)
        for s in range(n_samples):
            best_key = max(best_key, encode_score(max_up[s] - min_down[s], s))
        t = int(best_key) % MAX_WORKING_SET_SIZE

        # Take SMO steps among its classes, until its violation has fallen to a quarter.
        for c in range(n_classes):
            g[c] = gradient[c, t]
            previous[c] = beta[t, c]
        initial_gap, i, j = _find_violating_pair(g, beta[t], low[t], high[t])
        if not initial_gap >= tol:
            return n_steps
        gap = initial_gap
        for _ in range(n_classes):
            step = gap / (2 * max(K[t, t], 1e-12))
            step, beta[t, i], beta[t, j] = update_pair(
                beta[t, i], high[t, i], beta[t, j], low[t, j], step
            )
            g[i] -= step * K[t, t]
            g[j] += step * K[t, t]
            gap, i, j = _find_violating_pair(g, beta[t], low[t], high[t])
            if not gap > initial_gap / 4:
                break

        for c in range(n_classes):
            if beta[t, c] != previous[c]:
                penalties = get_bound_penalties(beta[t, c], low[t, c], high[t, c])
                up_penalty[c, t], down_penalty[c, t] = penalties
                delta = K.dtype.type(beta[t, c] - previous[c])
                for s in range(n_samples):
                    gradient[c, s] -= delta * K[t, s]
    return max_steps
