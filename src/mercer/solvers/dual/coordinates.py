"""Dual coordinate descent on the weights of sparse features (Hsieh et al. 2008).

With K = Z Zᵀ and w = Zᵀβ, a step on one variable reads one row of Z. A group's sum is enforced by
an augmented Lagrangian, whose multiplier is the group's offset.
"""

import numpy as np

from mercer.backends.arrays import Array, Index, SparseMatrix
from mercer.backends.runtime.jit import jit
from mercer.backends.runtime.threads import raise_if_canceled
from mercer.solvers.dual.problem import DualProblem, DualProgress

_RELATIVE_PENALTY = 0.1  # of the augmented Lagrangian, relative to the mean diagonal of K
_MAX_EPOCHS = 150  # passes over all the variables; where that is too few, working sets do better
_MAX_SWEEPS = 3000  # passes over the active variables


def descend_by_coordinates(
    Z: SparseMatrix,
    samples: Index,
    diagonal: Array,
    problem: DualProblem,
    beta: Array,
    tol: float,
    progress: DualProgress,
) -> Array:
    """Return a feasible β whose KKT violation is about `tol`, unless convergence is too slow.

    Parameters
    ----------
    Z : CSR array of shape (n_samples, n_features)
    samples : ndarray of shape (n_variables,)
        Each variable's row of `Z`.
    diagonal : ndarray of shape (n_variables,)
        The squared norm of that row.
    problem : DualProblem
    beta : ndarray of shape (n_variables,)
        The start, which is not modified.
    tol : float
    progress : DualProgress
        Each sweep counts as one iteration.
    """
    n_variables = len(beta)
    rng = np.random.default_rng(0)
    w = Z.T @ np.bincount(samples, beta, Z.shape[0]) if beta.any() else np.zeros(Z.shape[1])
    csr_arrays = Z.indices, Z.indptr.astype(np.intp), Z.data
    penalty = _RELATIVE_PENALTY * (float(diagonal.mean()) or 1.0)
    curvature = diagonal + problem.ridge + penalty
    groups = problem.broadcast_groups(np.arange(problem.n_groups))
    constants = np.c_[problem.target, problem.low, problem.high, problem.ridge, 1 / curvature]
    beta = beta.copy()
    sum_residuals = np.zeros(problem.n_groups)
    state = beta, w, np.zeros(problem.n_groups), sum_residuals
    active = np.arange(n_variables)
    n_visits = 0
    gap = np.inf
    for _ in range(_MAX_SWEEPS):
        raise_if_canceled()
        is_full_sweep = len(active) == n_variables
        n_visits += len(active)
        rng.shuffle(active)
        n_active, gap = _sweep_coordinates(
            *csr_arrays, samples, groups, constants, *state, active, penalty, gap / 2
        )
        progress.n_iter += 1
        progress.report_gap(gap)
        is_exhausted = n_visits > _MAX_EPOCHS * n_variables or progress.remaining_iterations < 2
        if not gap < np.inf or is_exhausted:
            break
        if gap < tol and np.abs(sum_residuals).max() * penalty < tol / 20:
            if is_full_sweep:
                break
            active = np.arange(n_variables)
        else:
            active = active[:n_active]
    if not np.isfinite(beta).all():
        return problem.start.copy()
    return problem.project_start(beta).start


@jit
def _sweep_coordinates(
    indices: Array,
    indptr: Index,
    data: Array,
    samples: Index,
    groups: Index,
    constants: Array,
    beta: Array,
    w: Array,
    offsets: Array,
    sum_residuals: Array,
    active: Index,
    penalty: float,
    margin: float,
) -> tuple[int, float]:
    """Take one step on each `active` variable, and then update the multipliers.

    Parameters
    ----------
    indices, indptr, data : ndarray
        The CSR arrays of Z.
    samples, groups : ndarray of shape (n_variables,)
        Each variable's row of Z, and its group.
    constants : ndarray of shape (n_variables, 5)
        Each variable's target, lower and upper bound, ridge and inverse curvature. They are
        interleaved because the variables are visited in random order.
    beta, w : ndarray
        The variables and Zᵀβ, updated in place.
    offsets, sum_residuals : ndarray of shape (n_groups,)
        Each group's multiplier and the violation of its sum, updated in place.
    active : ndarray of int
        The variables to visit. Those that stay active are moved to its front.
    penalty : float
        The coefficient of the augmented Lagrangian.
    margin : float
        A variable at a bound is dropped if its gradient is further than this from violating.

    Returns
    -------
    n_active : int
        The number of variables that stay active.
    gap : float
        The range of the gradients of the variables that moved.
    """
    n_active = 0
    max_gradient = 0.0
    min_gradient = 0.0
    for t in active:
        target = constants[t, 0]
        low = constants[t, 1]
        high = constants[t, 2]
        ridge = constants[t, 3]
        start = np.uintp(indptr[samples[t]])
        stop = np.uintp(indptr[samples[t] + 1])
        previous = beta[t]
        group = groups[t]
        score = 0.0
        for p in range(start, stop):
            score += data[p] * w[np.uintp(indices[p])]
        g = target - score - ridge * previous - offsets[group] - penalty * sum_residuals[group]
        if (previous <= low and g < -margin) or (previous >= high and g > margin):
            continue
        active[n_active] = t
        n_active += 1
        beta[t] = min(max(previous + g * constants[t, 4], low), high)
        step = beta[t] - previous
        if step:
            max_gradient = max(max_gradient, g)
            min_gradient = min(min_gradient, g)
            sum_residuals[group] += step
            for p in range(start, stop):
                w[np.uintp(indices[p])] += step * data[p]
    for group in range(len(offsets)):
        offsets[group] += penalty * sum_residuals[group]
    return n_active, max_gradient - min_gradient
