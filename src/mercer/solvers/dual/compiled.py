"""The round loop in compiled code, for batches of problems of up to a few thousand variables.

It is separate from `optimize_working_sets`, whose Python overhead holds the GIL and exceeds what
SMO takes on most pairs of classes. All arithmetic is float64, so the result needs no certificate.

Measured in processor time on one thread, for `SVC` on 16 features: with `optimize_working_sets`
instead, a fit takes 67 times as long on 40 classes of 15 rows, and 2.2 times on 10 classes of 300
rows. Both sources of rows pay too: the first fit takes 1.8 times as long with rows computed on
demand, and the second 2.9 times with a stored matrix.
"""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.jit import compile_variant, jit_inline
from mercer.backends.tiles.rows import (
    RowSource,
    get_row_buffer_shape,
    pack_column_samples,
    write_rows,
)
from mercer.solvers.dual.problem import DIVERGENCE_THRESHOLD
from mercer.solvers.dual.selection import choose_working_set, summarize_kkt
from mercer.solvers.dual.smo import (
    COMPLETE_GAP_REDUCTION,
    PARTIAL_GAP_REDUCTION,
    TOLERANCE_MARGIN,
    run_smo,
)

_MIN_NEW_VIOLATORS = 64  # that join a working set in a round
# The step budget of a problem. Beyond it SMO is converging slowly, and `solve_dual` does better.
_BASE_STEPS = 2000
_STEPS_PER_VARIABLE = 20

_run_smo = jit_inline(run_smo)
_summarize_kkt = jit_inline(summarize_kkt)
_choose_working_set = jit_inline(choose_working_set)


@functools.cache
def get_batch_solver(variant: Literal["dense", "lazy"]) -> Callable[..., None]:
    """Return `_solve_batch`, compiled for a stored matrix ("dense") or a `RowSource` ("lazy")."""
    return compile_variant(_solve_batch, variant)


def _solve_batch(
    matrix: Array | None,
    source: RowSource | None,
    all_samples: Index,
    all_targets: Array,
    all_low: Array,
    all_high: Array,
    all_ridges: Array,
    all_indptr: Index,
    tolerances: Array,
    max_iter: int,
    all_beta: Array,
    all_gradients: Array,
    gaps: Array,
    n_steps: Index,
) -> None:
    """Solve concatenated dual problems, one after another, by rounds of SMO.

    Parameters
    ----------
    matrix, source : ndarray or None, RowSource or None
        Exactly one is given, and Numba removes the branches of the other. With a stored kernel
        `matrix`, each round optimizes all variables. With a `source`, it optimizes a working set,
        and only the rows of the variables that move are computed.
    all_samples : ndarray of shape (n_variables,)
        Each variable's row in `matrix`, or in ``source.X``.
    all_targets, all_low, all_high, all_ridges, all_indptr : ndarray
        The fields of the concatenated `DualProblem`.
    tolerances : ndarray of shape (n_problems,)
        The gap to reach in each problem.
    max_iter : int
        The most SMO steps for each problem.
    all_beta, all_gradients, gaps, n_steps : ndarray
        The outputs; see `SmallSolutions`. On entry, `all_beta` is the start and `n_steps` is zero.
    """
    n_groups = (len(all_indptr) - 1) // len(tolerances)
    indptr = np.empty(n_groups + 1, np.intp)
    row_buffer = np.empty(0)
    slot_buffer = np.empty(len(all_beta), np.intp)
    beta_buffer = np.empty(len(all_beta))
    for p in range(len(tolerances)):
        start = all_indptr[p * n_groups]
        stop = all_indptr[(p + 1) * n_groups]
        n = stop - start
        samples = all_samples[start:stop]
        beta = all_beta[start:stop]
        gradient = all_gradients[start:stop]
        low = all_low[start:stop]
        high = all_high[start:stop]
        ridge = all_ridges[start:stop]
        for group in range(n_groups + 1):
            indptr[group] = all_indptr[p * n_groups + group] - start
        max_steps = min(max_iter, _STEPS_PER_VARIABLE * n + _BASE_STEPS)

        # K[slots[t]] is the row of variable t, with its ridge. The slot is −1 until it is loaded.
        n_rows, n_cols = (n, n) if source is None else get_row_buffer_shape(n, n)
        if len(row_buffer) < n_rows * n_cols:
            row_buffer = np.empty(n_rows * n_cols)
        K = row_buffer[: n_rows * n_cols].reshape(n_rows, n_cols)
        slots = slot_buffer[:n]
        n_loaded = 0
        if matrix is not None:
            _gather_matrix(matrix, samples, ridge, K, slots)
        if source is not None:
            slots[:] = -1
            packed = pack_column_samples(source, samples)

        applied_beta = beta_buffer[:n]  # the β that `gradient` reflects
        is_fresh = True  # whether the gradient is recomputed, free of accumulated rounding error
        n_round_steps = 1
        while True:
            if source is not None:
                n_loaded = _load_support_rows(
                    source, packed, samples, ridge, beta, K, slots, n_loaded
                )
            for t in range(n if is_fresh else 0):
                gradient[t] = all_targets[start + t]
                applied_beta[t] = 0.0
            _update_gradient(K, slots, beta, applied_beta, gradient)
            gap, group_stats, _, n_free = _summarize_kkt(gradient, beta, low, high, indptr)
            magnitude = 0.0
            for t in range(n):
                magnitude += abs(gradient[t])
            gaps[p] = gap if magnitude < DIVERGENCE_THRESHOLD else np.nan
            is_done = not gaps[p] >= tolerances[p] or n_steps[p] >= max_steps or not n_round_steps
            if is_done and is_fresh:
                break
            is_fresh = is_done or source is None
            if is_done:
                continue

            min_tol = TOLERANCE_MARGIN * tolerances[p]
            budget = max_steps - n_steps[p]
            if matrix is not None:
                for group in range(n_groups):  # in place, as the next round recomputes it
                    for t in range(indptr[group], indptr[group + 1]):
                        gradient[t] -= group_stats[group, 0]
                tol = max(min_tol, COMPLETE_GAP_REDUCTION * gap)
                n_round_steps = _run_smo(K, gradient, beta, low, high, indptr, gap, tol, budget)
            if source is not None:
                is_chosen = _choose_variables(
                    gradient, beta, low, high, indptr, group_stats, n_free, n_loaded, n_steps[p]
                )
                chosen, chosen_indptr, (centered, new_beta, lower, upper) = _gather_working_set(
                    is_chosen, indptr, group_stats, gradient, beta, low, high
                )
                block = _build_block(source, samples, ridge, chosen, K, slots)
                tol = max(min_tol, PARTIAL_GAP_REDUCTION * gap)
                n_round_steps = _run_smo(
                    block, centered, new_beta, lower, upper, chosen_indptr, gap, tol, budget
                )
                for i in range(len(chosen)):
                    beta[chosen[i]] = new_beta[i]
            n_steps[p] += n_round_steps


@jit_inline
def _gather_matrix(matrix: Array, samples: Index, ridge: Array, K: Array, slots: Index) -> None:
    """Write matrix[samples][:, samples] + diag(ridge) to `K`, and mark all `slots` as loaded.

    ``slots[t]`` is the row of `K` that belongs to variable t, or −1 if that is not yet loaded.
    """
    for i in range(len(samples)):
        for j in range(len(samples)):
            K[i, j] = matrix[np.uintp(samples[i]), np.uintp(samples[j])]
        K[i, i] += ridge[i]
        slots[i] = i


@jit_inline
def _load_support_rows(
    source: RowSource,
    packed: Array,
    samples: Index,
    ridge: Array,
    beta: Array,
    K: Array,
    slots: Index,
    n_loaded: int,
) -> int:
    """Append to `K`, after its `n_loaded` rows, the missing rows of the nonzero entries of `beta`.

    A row holds the kernel values from `source` against all `samples`, which `packed` holds in SIMD
    layout, plus `ridge` on the diagonal. Record it in `slots`, and return the new number of rows.
    """
    new_samples = np.empty(len(samples), np.intp)
    n_new = 0
    for t in range(len(samples)):
        if beta[t] and slots[t] < 0:
            slots[t] = n_loaded + n_new
            new_samples[n_new] = samples[t]
            n_new += 1
    write_rows(source, new_samples[:n_new], samples, packed, K[n_loaded:])
    for t in range(len(samples)):
        if slots[t] >= n_loaded:
            K[slots[t], t] += ridge[t]
    return n_loaded + n_new


@jit_inline
def _update_gradient(
    K: Array, slots: Index, beta: Array, applied_beta: Array, gradient: Array
) -> None:
    """Move `gradient` and `applied_beta` in place to `beta`. Variable t has the row K[slots[t]]."""
    for t in range(len(beta)):
        delta = beta[t] - applied_beta[t]
        if delta:
            slot = np.uintp(slots[t])
            applied_beta[t] = beta[t]
            for j in range(len(beta)):
                gradient[j] -= delta * K[slot, j]


@jit_inline
def _choose_variables(
    gradient: Array,
    beta: Array,
    low: Array,
    high: Array,
    indptr: Index,
    group_stats: Array,
    n_free: int,
    n_loaded: int,
    seed: int,
) -> Array:
    """Return a mask of the next working set: all `n_free` free variables, and random violators.

    The number of KKT violators grows with `n_loaded`, the number of variables that have moved so
    far. `indptr` holds the group boundaries; the other arguments are as for `choose_working_set`.
    """
    size = max(_MIN_NEW_VIOLATORS, n_free, n_loaded // 3)
    free_fraction = n_free / max(n_loaded, 1)
    no_indices = indptr[:0]
    is_chosen = _choose_working_set(
        gradient, beta, low, high, indptr, group_stats, no_indices, size, seed, free_fraction
    )
    for t in range(len(beta)):
        is_chosen[t] |= (low[t] < beta[t]) & (beta[t] < high[t])
    return is_chosen


@jit_inline
def _gather_working_set(
    is_chosen: Array,
    indptr: Index,
    group_stats: Array,
    gradient: Array,
    beta: Array,
    low: Array,
    high: Array,
) -> tuple[Index, Index, tuple[Array, Array, Array, Array]]:
    """Copy the variables of the mask `is_chosen` to contiguous arrays.

    Return their indices, the group boundaries `indptr` among them, and their `gradient`, `beta`,
    `low` and `high`. The gradient is centered on each group's offset, from `group_stats`.
    """
    chosen = np.empty(len(beta), np.intp)
    chosen_indptr = np.empty(len(indptr), np.intp)
    vectors = np.empty((4, len(beta)))
    chosen_indptr[0] = n = 0
    for group in range(len(group_stats)):
        for t in range(indptr[group], indptr[group + 1]):
            if is_chosen[t]:
                vectors[0, n] = gradient[t] - group_stats[group, 0]
                vectors[1, n] = beta[t]
                vectors[2, n] = low[t]
                vectors[3, n] = high[t]
                chosen[n] = t
                n += 1
        chosen_indptr[group + 1] = n
    rows = vectors[0, :n], vectors[1, :n], vectors[2, :n], vectors[3, :n]
    return chosen[:n], chosen_indptr, rows


@jit_inline
def _build_block(
    source: RowSource, samples: Index, ridge: Array, chosen: Index, K: Array, slots: Index
) -> Array:
    """Return a padded array whose top left corner is the matrix of the variables `chosen`.

    The row of variable t is read from ``K[slots[t]]`` if it is loaded. Otherwise `source` computes
    it for ``samples[t]``, and ``ridge[t]`` is added on the diagonal.
    """
    n = len(chosen)
    n_missing = 0
    chosen_samples = np.empty(n, np.intp)
    missing_samples = np.empty(n, np.intp)
    for i in range(n):
        chosen_samples[i] = missing_samples[n_missing] = samples[chosen[i]]
        n_missing += slots[chosen[i]] < 0
    block = np.empty(get_row_buffer_shape(n, n))
    packed = pack_column_samples(source, chosen_samples)
    write_rows(source, missing_samples[:n_missing], chosen_samples, packed, block)
    # The computed rows are at the top. Going backward, none is overwritten before it is moved.
    for i in range(n - 1, -1, -1):
        slot = slots[chosen[i]]
        n_missing -= slot < 0
        for j in range(n if slot < 0 else 0):
            block[i, j] = block[np.uintp(n_missing), j]
        for j in range(0 if slot < 0 else n):
            block[i, j] = K[np.uintp(slot), np.uintp(chosen[j])]
        block[i, i] += ridge[chosen[i]] if slot < 0 else 0.0
    return block
