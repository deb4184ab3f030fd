"""Compiled passes over the active variables: the KKT gap, shrinking and working-set selection."""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.jit import jit, jit_inline

SHRINKING_MARGIN = 0.1  # of the gap; a variable at a bound and further from violating rarely moves
MAX_RETAINED_FRACTION = 0.25  # of a working set, for free variables of the previous one


@jit_inline
def _toggle_bit_order(bits: np.int64) -> np.int64:
    """Map a float64's `bits` to an integer of the same order, or back: integer maxima vectorize."""
    return np.int64(bits ^ ((bits >> 63) & (2**63 - 1)))


@jit_inline
def _encode_float(value: float) -> np.int64:
    """Return an integer that is ordered like `value`."""
    return _toggle_bit_order(np.float64(value).view(np.int64))


@jit
def summarize_kkt(
    gradient: Array, beta: Array, low: Array, high: Array, group_indptr: Index
) -> tuple[float, Array, Array, int]:
    """Evaluate the KKT conditions at `beta`, for the bounds `low` and `high`.

    Group j is the variables from ``group_indptr[j]`` up to ``group_indptr[j + 1]``.

    Returns
    -------
    gap : float
        The largest violation.
    group_stats : ndarray of shape (n_groups, 3)
        Each group's offset, its largest `gradient` among the variables that can increase, and its
        smallest among those that can decrease.
    may_move : ndarray of bool, of shape (n_variables,)
        Which variables are within `SHRINKING_MARGIN` of violating.
    n_free : int
        The number of variables that are strictly inside their bounds.
    """
    group_stats = np.zeros((len(group_indptr) - 1, 3))
    may_move = np.empty(len(gradient), np.bool_)
    gap = 0.0
    n_free = 0
    for group in range(len(group_stats)):
        start = np.uintp(group_indptr[group])
        stop = np.uintp(group_indptr[group + 1])
        up_key = down_key = _encode_float(-np.inf)
        n_group_free = 0
        free_sum = 0.0
        for t in range(start, stop):
            can_increase = beta[t] < high[t]
            can_decrease = beta[t] > low[t]
            g = gradient[t]
            up_key = max(up_key, _encode_float(g if can_increase else -np.inf))
            down_key = max(down_key, _encode_float(-g if can_decrease else -np.inf))
            n_group_free += can_increase & can_decrease
            free_sum += g if can_increase & can_decrease else 0.0
        max_up = np.int64(_toggle_bit_order(up_key)).view(np.float64)
        min_down = -np.int64(_toggle_bit_order(down_key)).view(np.float64)
        midpoint = (max_up + min_down) / 2 if abs(max_up - min_down) < np.inf else 0.0
        group_stats[group, 0] = free_sum / n_group_free if n_group_free else midpoint
        group_stats[group, 1] = max_up
        group_stats[group, 2] = min_down
        gap = max(gap, max_up - min_down)
        n_free += n_group_free
        margin = SHRINKING_MARGIN * max(max_up - min_down, 0.0)
        for t in range(start, stop):
            may_increase = (beta[t] < high[t]) & (gradient[t] >= min_down - margin)
            may_decrease = (beta[t] > low[t]) & (gradient[t] <= max_up + margin)
            may_move[t] = may_increase | may_decrease
    return gap, group_stats, may_move, n_free


@jit_inline
def _hash_to_uniform(index: int, seed: int) -> float:
    """Return a reproducible number in [0, 1), by a multiplicative hash of `index` and `seed`."""
    bits = np.uint32(np.uint32(index + seed * 40503) * np.uint32(0x9E3779B1))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(15))) * np.uint32(0x85EBCA77))
    return np.float64(bits) * 2.0**-32


@jit_inline
def get_base_weight(free_fraction: float) -> float:
    """Return the constant that is added to each KKT violation to form a sampling weight.

    Working sets are drawn with those weights. The constant is a fraction of the largest violation.
    It decreases with `free_fraction`, the fraction of support vectors strictly inside their bounds.
    """
    return 0.01 + 0.4 * (1 - min(free_fraction, 1.0)) ** 2


@jit
def choose_working_set(
    gradient: Array,
    beta: Array,
    low: Array,
    high: Array,
    group_indptr: Index,
    group_stats: Array,
    previous: Index,
    size: int,
    seed: int,
    free_fraction: float,
) -> Array:
    """Return a mask of about `size` variables: violators, and free ones of the `previous` set.

    Violators are drawn at random, equally in both directions. The worst ones are mostly noisy
    points that are close together, and a subproblem on those alone overshoots everywhere else.

    Parameters
    ----------
    gradient, beta, low, high, group_indptr
        As for `summarize_kkt`.
    group_stats : ndarray of shape (n_groups, 3)
        From `summarize_kkt`.
    previous : ndarray of int
        The indices of the previous working set.
    size : int
    seed : int
        The seed of the random draws.
    free_fraction : float
        The fraction of the support vectors that are free. If it is high there is little noise, and
        the sampling weights follow the violations more closely.
    """
    is_chosen = np.zeros(len(gradient), np.bool_)
    max_retained = MAX_RETAINED_FRACTION * size
    n_previous_free = 0
    for t in previous:
        n_previous_free += low[t] < beta[t] < high[t]
    for t in previous:
        is_retained = _hash_to_uniform(t, seed + 1) * n_previous_free < max_retained
        is_chosen[t] = low[t] < beta[t] < high[t] and is_retained
    relative_base_weight = get_base_weight(free_fraction)
    n_per_direction = (size - min(n_previous_free, max_retained)) / (2 * len(group_stats))
    for group in range(len(group_stats)):
        start = np.uintp(group_indptr[group])
        stop = np.uintp(group_indptr[group + 1])
        offset = group_stats[group, 0]
        max_up = group_stats[group, 1]
        min_down = group_stats[group, 2]
        if not max_up > min_down:
            continue
        base_weight = relative_base_weight * (max_up - min_down)
        up_total = 0.0
        down_total = 0.0
        for t in range(start, stop):
            excess = gradient[t] - offset
            up_total += base_weight + excess if (beta[t] < high[t]) & (excess >= 0) else 0.0
            down_total += base_weight - excess if (beta[t] > low[t]) & (excess <= 0) else 0.0
        for t in range(start, stop):
            draw = _hash_to_uniform(t, seed) / n_per_direction
            excess = gradient[t] - offset
            violates_up = (beta[t] < high[t]) & (excess >= 0)
            violates_down = (beta[t] > low[t]) & (excess <= 0)
            is_chosen[t] |= violates_up & (draw * up_total < base_weight + excess)
            is_chosen[t] |= violates_down & (draw * down_total < base_weight - excess)
        # The maximal violating pair is always included, so that every round makes progress.
        needs_up = needs_down = True
        for t in range(start, stop):
            if needs_up and gradient[t] == max_up and beta[t] < high[t]:
                is_chosen[t] = True
                needs_up = False
            if needs_down and gradient[t] == min_down and beta[t] > low[t]:
                is_chosen[t] = True
                needs_down = False
    return is_chosen
