"""Sequential minimal optimization (SMO) of a small dense problem.

Pairs are chosen by the second-order rule of Fan, Chen and Lin (2005). An argmax does not vectorize
and an integer maximum does, so each score is encoded as an integer of the same order, with its
index in the low bits.
"""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.jit import jit, jit_inline

MAX_WORKING_SET_SIZE = 2048  # variables; an index must fit in the low 11 bits of a key
#: SMO stops at this fraction of the requested gap, so that rounding does not cost another round.
TOLERANCE_MARGIN = 0.9
#: The factor by which a round reduces the gap of a working set that holds every variable that is
#: likely to move, and of one that does not, where more accuracy would be undone by the next round.
COMPLETE_GAP_REDUCTION = 1e-4
PARTIAL_GAP_REDUCTION = 0.1
_INDEX_MASK = np.int32(MAX_WORKING_SET_SIZE - 1)
_MIN_KEY = np.int32(-(2**31) + 1)
_BLOCKED_PENALTY = 1e30  # exceeds any scaled gradient, and is finite in float32
_OVER_RELAXATION = 1.5  # the factor on late steps, which shortens zigzags


@jit_inline
def encode_score(score: float, index: int) -> np.int32:
    """Return an integer key that is ordered like `score`, with `index` in its low bits."""
    bits = np.float32(score).view(np.int32)
    ordered = np.int32(bits ^ np.int32(np.int32(bits >> 31) & np.int32(2**31 - 1)))
    return np.int32(np.int32(ordered & np.int32(~_INDEX_MASK)) | np.int32(index))


@jit_inline
def get_bound_penalties(beta: float, low: float, high: float) -> tuple[float, float]:
    """Return the penalties that exclude a variable `beta` from increasing and from decreasing.

    The first is huge at the bound `high` and the second at `low`; otherwise they are 0. Subtracting
    the first from a gradient, or adding the second, replaces a branch in a vectorized loop.
    """
    return 0.0 if beta < high else _BLOCKED_PENALTY, 0.0 if beta > low else _BLOCKED_PENALTY


@jit_inline
def update_pair(
    beta_i: float, high: float, beta_j: float, low: float, step: float
) -> tuple[float, float, float]:
    """Add `step` to `beta_i` and subtract it from `beta_j`, clipped to `high` and `low`.

    Return the clipped step and the new values of the two variables.
    """
    step = min(step, high - beta_i, beta_j - low)
    # A remainder that is only rounding error would count as a support vector.
    snap_distance = step * (1 + 1e-13)
    new_i = high if high - beta_i <= snap_distance else beta_i + step
    new_j = low if beta_j - low <= snap_distance else beta_j - step
    return step, new_i, new_j


@jit
def run_smo(
    K: Array,
    gradient: Array,
    beta: Array,
    low: Array,
    high: Array,
    group_indptr: Index,
    gap: float,
    tol: float,
    max_steps: int,
) -> int:
    """Update `beta` in place by SMO steps until no group's KKT violation reaches `tol`.

    Parameters
    ----------
    K : ndarray of shape (n, n) or larger
        The matrix of the variables, including the ridge. The arithmetic is in its dtype.
    gradient : ndarray of shape (n,)
        The gradient at `beta`, minus the offset of each group. It is not updated.
    beta, low, high : ndarray of shape (n,)
        The variables and their bounds.
    group_indptr : ndarray of shape (n_groups + 1,)
        The boundaries of the groups, whose sums are preserved.
    gap : float
        The approximate largest violation at the start, which is used as a scale.
    tol : float
    max_steps : int

    Returns
    -------
    int
        The number of steps taken.
    """
    n = len(beta)
    n_groups = len(group_indptr) - 1
    dtype = K.dtype.type
    g = np.empty(n, K.dtype)
    diagonal = np.empty(n, K.dtype)
    up_penalty = np.empty(n, K.dtype)
    down_penalty = np.empty(n, K.dtype)
    max_diagonal = 0.0
    # Scores are in units of the gap and of the diagonal, so that they are in float32's range.
    for t in range(n):
        g[t] = gradient[t] / gap
        diagonal[t] = K[t, t]
        up_penalty[t], down_penalty[t] = get_bound_penalties(beta[t], low[t], high[t])
        max_diagonal = max(max_diagonal, abs(K[t, t]))
    curvature_scale = dtype(1 / max_diagonal if max_diagonal > 1e-30 else 1)
    min_curvature = np.float32(1e-7 if K.itemsize == 4 else 1e-15)
    i = j = n_steps = n_converged_groups = n_visits = 0
    pending_step = dtype(0)
    while n_steps < max_steps and n_converged_groups < n_groups:
        group = n_visits % n_groups
        n_visits += 1

        # Apply the last step to the gradient, and choose i: the largest gradient that can increase.
        best_key = _MIN_KEY
        for updated_group in range(n_groups):
            max_key = _MIN_KEY
            start = np.uintp(group_indptr[updated_group])
            stop = np.uintp(group_indptr[updated_group + 1])
            for t in range(start, stop):
                g[t] -= pending_step * (K[i, t] - K[j, t])
                max_key = max(max_key, encode_score(g[t] - up_penalty[t], t))
            if updated_group == group:
                best_key = max_key
        pending_step = dtype(0)
        n_converged_groups += 1
        if best_key == _MIN_KEY:
            continue
        i = int(best_key & _INDEX_MASK)
        g_i = g[i] - up_penalty[i]
        K_ii = diagonal[i]

        # Choose j: the largest second-order gain. Nonnegative floats are ordered like their bits.
        best_key = np.int32(0)
        max_violation_bits = np.int32(0)
        for t in range(np.uintp(group_indptr[group]), np.uintp(group_indptr[group + 1])):
            violation = np.float32(g_i - g[t] - down_penalty[t])
            violation = violation if violation > 0 else np.float32(0)
            pair_curvature = np.float32((K_ii + diagonal[t] - K[i, t] - K[i, t]) * curvature_scale)
            # With the clamp as its own statement, LLVM interleaves this loop, and SMO is 7% slower.
            gain_bits = np.float32(
                violation
                * violation
                / (pair_curvature if pair_curvature > min_curvature else min_curvature)
            ).view(np.int32)
            max_violation_bits = max(max_violation_bits, np.float32(violation).view(np.int32))
            key = np.int32(np.int32(gain_bits & np.int32(~_INDEX_MASK)) | np.int32(t))
            best_key = max(best_key, key)
        j = int(best_key & _INDEX_MASK)

        derivative = float(np.float64(g_i - g[j] - down_penalty[j]) * gap)
        max_violation = np.int32(max_violation_bits).view(np.float32) * gap
        if not (max_violation >= tol and 0 < derivative < _BLOCKED_PENALTY * gap):
            continue
        curvature = np.float64(K_ii) + diagonal[j] - 2.0 * K[i, j]
        curvature = max(curvature, min_curvature / np.float64(curvature_scale))
        if not derivative / curvature > 0:
            continue
        relaxation = _OVER_RELAXATION if n_steps > n // 2 else 1.0
        step = float(relaxation * derivative / curvature)
        step, beta[i], beta[j] = update_pair(beta[i], high[i], beta[j], low[j], step)
        for t in (i, j):
            up_penalty[t], down_penalty[t] = get_bound_penalties(beta[t], low[t], high[t])
        pending_step = dtype(step / gap)
        n_steps += 1
        n_converged_groups = 0
    return n_steps
