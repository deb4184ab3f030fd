"""Newton's method for dual problems on which SMO converges slowly.

The outer loop is the proximal point method: it adds ‖β − β₀‖² / 2σ to the objective, solves, moves
β₀ and raises σ. Each of those problems has a smooth primal in the function f and the offsets b,
whose multipliers are β = clip(β₀ + σ(target − f − b)). It is piecewise quadratic, so Newton steps
with an exact line search terminate on it, and each step is a ridge regression on the free
variables. The number of steps hardly depends on the conditioning of K.
"""

import numpy as np
from scipy.optimize import brentq

from mercer.backends.arrays import Array
from mercer.backends.runtime import costs
from mercer.backends.runtime.threads import raise_if_canceled
from mercer.gram.base import FactoredGram, Gram, is_streamed
from mercer.solvers.dual.newton_systems import CoefficientSystem, WeightSystem
from mercer.solvers.dual.problem import (
    DIVERGENCE_THRESHOLD,
    DualProblem,
    DualProgress,
    DualSolution,
)
from mercer.solvers.linear.shifted import estimate_solve_cost

_MAX_NEWTON_STEPS = 200  # for one proximal subproblem
_MAX_PROXIMAL_ROUNDS = 40
_STALL_RATIO = 0.7  # a round is stalled unless it reduces the best gap by this factor
_MAX_STALLED_ROUNDS = 8
_MAX_REFINED_SIZE = 1000  # variables; up to this, three more digits cost only a millisecond


def estimate_newton_cost(gram: Gram, n_free: int) -> float:
    """Return the nominal nanoseconds of `run_newton` on `gram`, with `n_free` free variables."""
    n = gram.size
    if isinstance(gram, FactoredGram):
        # SMO seldom converges on a low-rank matrix, so this is a deliberate underestimate.
        step_cost = (n / 30 + gram.rank) * gram.rank**2 / 40 + gram.estimate_product_cost(n, n) / 3
    else:
        n_free = min(n, n_free + n // 50)
        step_cost = estimate_solve_cost(gram, n_free) + gram.estimate_product_cost(n, 2 * n_free)
    return costs.NEWTON_STEPS * (2e5 + 40 * n + step_cost)


def run_newton(
    gram: Gram,
    problem: DualProblem,
    beta: Array,
    gradient: Array,
    tol: float,
    progress: DualProgress,
) -> DualSolution | None:
    """Take Newton steps toward a KKT violation of `tol`, from `beta` with its `gradient`.

    `progress` holds the iteration and memory limits, and counts the steps. Return the best point
    that is reached, or None if there is none, as when `gram` is indefinite.
    """
    system: WeightSystem | CoefficientSystem
    if isinstance(gram, FactoredGram):
        weights = gram.apply_factor_transpose(beta, gram.get_all_indices())
        system = WeightSystem(gram, problem, weights)
        residual = problem.target - gram.apply_factor(weights, gram.get_all_indices())
    else:
        system = CoefficientSystem(gram, problem, beta, progress.limits.memory)
        residual = problem.target - gram @ beta
    residual -= problem.broadcast_groups(problem.compute_offsets(beta, gradient))
    sigma = 2 * _estimate_variable_range(problem, beta) / problem.compute_gap(beta, gradient)
    return _run_proximal_point(system, beta, residual, sigma, tol, progress)


def run_newton_from_weights(
    gram: FactoredGram, problem: DualProblem, weights: Array, offsets: Array, progress: DualProgress
) -> DualSolution | None:
    """Solve `problem` by Newton steps, from the near-optimal function Z `weights` + `offsets`.

    Z is the factor of `gram`, and `offsets` holds the intercept of each group of variables.
    `progress` holds the tolerance and counts the steps. Return the best point, or None on failure.
    """
    tol = progress.limits.tol
    residual = (
        problem.target
        - gram.apply_factor(weights, gram.get_all_indices())
        - problem.broadcast_groups(offsets)
    )
    beta = np.clip(residual / np.maximum(problem.ridge, 1e-200), problem.low, problem.high)
    # A variable with no bound and no ridge is not determined by its residual.
    beta[np.abs(beta) > DIVERGENCE_THRESHOLD] = np.abs(problem.start).max() / len(weights)
    beta = np.clip(beta, problem.low, problem.high)
    # This σ starts with about a fifth of the variables free.
    free_residual = float(np.quantile(np.abs(residual), 0.2)) or tol
    sigma = _estimate_variable_range(problem, beta) / free_residual
    system = WeightSystem(gram, problem, weights)
    return _run_proximal_point(system, beta, residual, sigma, tol, progress)


def _estimate_variable_range(problem: DualProblem, beta: Array) -> float:
    """Return the median distance between the bounds, limited by the magnitude of `beta`."""
    bound_range = np.median(problem.high - problem.low)
    magnitude = np.abs(beta).max() or 1.0
    return float(min(bound_range, 1e3 * magnitude) if np.isfinite(bound_range) else magnitude)


def _run_proximal_point(
    system: WeightSystem | CoefficientSystem,
    beta: Array,
    residual: Array,
    sigma: float,
    tol: float,
    progress: DualProgress,
) -> DualSolution | None:
    """Run the proximal point method from `beta` and the step size `sigma`; return its best point.

    `system` holds the function f, and `residual` is target − f − b. Both are modified. It aims for
    a KKT violation of `tol`, and counts its steps in `progress`. Return None if the first round
    fails.
    """
    gram = system.gram
    problem = system.problem
    all_indices = gram.get_all_indices()
    ridge = problem.ridge
    best = None
    n_stalled = 0
    for _ in range(_MAX_PROXIMAL_ROUNDS):
        sigma = min(sigma, system.max_sigma)
        sigmas = sigma / (1 + sigma * ridge)  # the ridge is absorbed into the proximal term
        center = beta * (sigmas / sigma)
        try:
            unclipped = _solve_subproblem(system, center, sigmas, residual, tol, progress)
        except np.linalg.LinAlgError:
            break
        if unclipped is None:
            break
        beta, weights = system.get_solution(np.clip(unclipped, problem.low, problem.high))
        if weights is None or not isinstance(gram, FactoredGram):
            gradient = residual - ridge * beta
        else:
            gradient = problem.target - gram.apply_factor(weights, all_indices) - ridge * beta
        gap = problem.compute_gap(beta, gradient)
        if is_streamed(gram):  # remove the rounding error of the float32 steps
            exact = gradient + ridge * beta
            offsets = problem.sum_by_group(exact - residual) / np.diff(problem.group_indptr)
            residual = exact - problem.broadcast_groups(offsets)
        progress.report_gap(gap)
        n_stalled = 0 if best is None or gap < _STALL_RATIO * best.gap else n_stalled + 1
        if gap < (np.inf if best is None else best.gap):
            offsets = problem.compute_offsets(beta, gradient)
            best = DualSolution(beta, gradient, offsets, gap, progress.n_iter, weights)
        tol_factor = 0.9 if gram.size > _MAX_REFINED_SIZE or n_stalled else 1e-3
        if gap < tol_factor * tol or n_stalled == _MAX_STALLED_ROUNDS:
            break
        sigma *= 4 if is_streamed(gram) else 10
    return best


def _solve_subproblem(
    system: WeightSystem | CoefficientSystem,
    center: Array,
    sigma: Array,
    residual: Array,
    tol: float,
    progress: DualProgress,
) -> Array | None:
    """Solve the proximal problem around `center`, with each variable's step size in `sigma`.

    `system` and `residual`, which is target − f − b, are updated in place. Return β before it is
    clipped to the bounds, or None if the steps run out. On a streamed matrix, steps that are small
    compared with `tol` end the solve early.
    """
    problem = system.problem
    low = problem.low
    high = problem.high
    groups = problem.broadcast_groups(np.arange(problem.n_groups))
    for _ in range(min(_MAX_NEWTON_STEPS, progress.remaining_iterations)):
        raise_if_canceled()
        progress.n_iter += 1
        start = center + sigma * residual
        is_free = problem.is_free(start)
        # A group with no free variable has a singular Hessian, so its offset is solved directly.
        for group in np.flatnonzero(problem.sum_by_group(is_free.astype(np.intp)) == 0):
            members = slice(*problem.group_indptr[group : group + 2])
            total = problem.start[members].sum()
            shift = _find_shift(start[members], sigma[members], low[members], high[members], total)
            residual[members] += shift
            start[members] += shift * sigma[members]
            distances = np.maximum(low - start, start - high)[members]
            is_free[members] = distances <= max(distances.min(), 0)
        beta = np.clip(start, low, high)
        free = np.flatnonzero(is_free)
        step = system.compute_step(beta, free, sigma[free], groups[free])
        delta_residual = -step.delta_f - step.delta_offsets[groups]
        end: Array = start + sigma * delta_residual

        # Only variables that cross a bound make the objective differ from the quadratic model.
        predicted = np.where(is_free, beta + sigma * delta_residual, beta)
        rounding_error = 1e-14 * np.abs(beta).max()
        crossing = np.flatnonzero(np.abs(np.clip(end, low, high) - predicted) > rounding_error)
        curvature = step.squared_norm + float(sigma[free] @ delta_residual[free] ** 2)
        is_model_exact = step.decrement is None and not len(crossing)
        step_size = 1.0
        if not is_model_exact:
            decrement = curvature if step.decrement is None else step.decrement
            vectors = (v[crossing] for v in (start, end, low, high, delta_residual, is_free))
            step_size = _find_step_size(decrement, curvature, *vectors)
        system.apply_step(step_size)
        residual += step_size * delta_residual
        if is_model_exact:
            return end
        # Where a step is expensive, it need only become small compared with the proximal move.
        if is_streamed(system.gram):
            proximal_move = np.abs(residual[free] - problem.ridge[free] * beta[free]).max()
            if np.abs(delta_residual).max() < max(tol / 3, proximal_move):
                return np.asarray(center + sigma * residual)
    return None


def _find_shift(values: Array, sigma: Array, low: Array, high: Array, total: float) -> float:
    """Return the shift s at which clip(values + s sigma, low, high) sums to `total`, or else 0."""

    def compute_excess(shift: float) -> float:
        return float(np.clip(values + shift * sigma, low, high).sum() - total)

    initial_excess = compute_excess(0.0)
    if abs(initial_excess) <= 1e-13 * np.abs(np.clip(values, low, high)).sum():
        return 0.0
    bracket = -initial_excess / sigma.max()
    for _ in range(200):
        if compute_excess(bracket) * initial_excess <= 0:
            return float(brentq(compute_excess, 0.0, bracket, xtol=1e-300, maxiter=200, disp=False))
        bracket *= 4
    return 0.0


def _find_step_size(
    decrement: float,
    curvature: float,
    start: Array,
    end: Array,
    low: Array,
    high: Array,
    delta_residual: Array,
    is_free: Array,
) -> float:
    """Return the step size in (0, 1] that minimizes the objective, by an exact line search.

    Parameters
    ----------
    decrement, curvature : float
        The negative first derivative and the second derivative of the quadratic model.
    start, end : ndarray
        The unclipped β at step sizes 0 and 1, for the variables that cross a bound.
    low, high, delta_residual, is_free : ndarray
        Those variables' bounds, the change of their residual in a full step, and whether the model
        treats them as free.
    """
    direction = end - start
    initial_beta = np.clip(start, low, high)
    modeled_curvature = float(delta_residual @ (direction * is_free))

    def compute_derivative(t: float) -> float:
        """Return the objective's derivative along the step, at the step size `t`."""
        delta_beta = np.minimum(np.maximum(start + t * direction, low), high) - initial_beta
        model = t * curvature - decrement
        return model + float(delta_residual @ delta_beta) - t * modeled_curvature

    if not compute_derivative(1.0) > 0 or not decrement > 0:
        return 1.0
    root = brentq(compute_derivative, 0.0, 1.0, xtol=1e-300, rtol=1e-10, maxiter=200, disp=False)
    return float(root)
