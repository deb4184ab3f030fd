"""Multiple kernel learning: min J(d) over d ≥ 0 with ‖d‖ₚ ≤ 1.

J(d) is the sum of the optimal values of some machines on the kernel Σₘ dₘKₘ. It is convex, its
gradient is −½ βᵀKₘβ, and its Hessian follows from how β moves on the free set (Chapelle and
Rakotomamonjy 2008). Damped Newton steps therefore need only a few warm-started solves.
"""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from mercer.backends.arrays import Array
from mercer.backends.runtime.progress import compute_progress_fraction, ignore_progress
from mercer.gram.base import Gram
from mercer.gram.wrappers import WeightedGram
from mercer.solvers.dual import DualProblem, DualSolution, solve_dual
from mercer.solvers.limits import Limits
from mercer.solvers.linear.shifted import solve_definite

# The multiple of the identity that is added to the scaled Hessian.
_INITIAL_DAMPING = 1e-3
_MIN_DAMPING_AFTER_REJECTION = 0.02
_MAX_DAMPING = 1e8  # steps are then too small to make progress
_TIGHTENING_PERIOD = 5  # steps; needing so many means that the inner solves are too inexact
_MIN_WEIGHT = 1e-9  # a smaller kernel weight is rounding error, and is set to zero


class MklSubproblem(NamedTuple):
    """One machine: its dual `problem`, and a map from the Gram matrix of all samples to its own."""

    problem: DualProblem
    transform_gram: Callable[[Gram], Gram]


class MklSolution(NamedTuple):
    """The kernel weights d, J(d), the relative duality gap, and the number of evaluations of J."""

    weights: Array
    objective: float
    gap: float
    n_iter: int


class _MklIterate(NamedTuple):
    """J and its derivatives at some kernel `weights`, with each machine's solution there."""

    weights: Array
    objective: float
    squared_norms: Array  # βᵀKₘβ for each kernel, summed over the machines
    hessian: Array
    solutions: list[DualSolution]


def learn_kernel_weights(
    grams: Sequence[Gram], subproblems: Sequence[MklSubproblem], p: float, limits: Limits
) -> MklSolution:
    """Find the weights of the kernels `grams`, to a relative duality gap below ``limits.tol``.

    The weights lie in the unit ball of the `p`-norm, and are shared by all the `subproblems`.
    """
    n_kernels = len(grams)
    dual_order = np.inf if p == 1 else 1 / (1 - 1 / p)
    target_range = max(float(np.ptp(problem.target)) for problem, _ in subproblems) or 1.0
    inner_tol = min(limits.tol, 1e-3) * min(target_range / 2, 1)
    inner_limits = Limits(inner_tol, limits.memory, report=ignore_progress)
    weights = np.full(n_kernels, n_kernels ** (-1 / p))
    best = _evaluate_weights(grams, subproblems, weights, [None] * len(subproblems), inner_limits)
    latest = best
    lower_bound = -np.inf
    damping = _INITIAL_DAMPING
    n_iter = 1
    while True:
        # Any β gives a lower bound: its value under the weights that are worst for it.
        scale = latest.squared_norms.max() or 1.0
        worst_norm = scale * np.linalg.norm(latest.squared_norms / scale, dual_order)
        excess = float(worst_norm - latest.weights @ latest.squared_norms) / 2
        lower_bound = max(lower_bound, latest.objective - excess)
        gap = max(best.objective - lower_bound, 0) / (best.objective or 1)
        limits.report(compute_progress_fraction(1.0, gap, limits.tol))
        if gap < limits.tol or n_iter >= limits.max_iter or damping > _MAX_DAMPING:
            return MklSolution(best.weights, best.objective, gap, n_iter)
        weights = _minimize_quadratic_model(best, p, damping)
        latest = _evaluate_weights(grams, subproblems, weights, best.solutions, inner_limits)
        n_iter += 1
        if latest.objective < best.objective * (1 + 1e-3 * limits.tol):
            best = latest
            damping /= 4
        else:
            damping = max(8 * damping, _MIN_DAMPING_AFTER_REJECTION)
        if n_iter % _TIGHTENING_PERIOD == 0:
            inner_tol = max(inner_tol / 10, 1e-9 * target_range)
            inner_limits = dataclasses.replace(inner_limits, tol=inner_tol)


def _evaluate_weights(
    grams: Sequence[Gram],
    subproblems: Sequence[MklSubproblem],
    weights: Array,
    warm_starts: Sequence[DualSolution | None],
    limits: Limits,
) -> _MklIterate:
    """Return the summed optimal value of the SVM `subproblems`, and its derivatives in `weights`.

    Each is solved on the kernel Σₘ weights[m] grams[m], from its entry of `warm_starts`, within the
    tolerance and the memory limit in `limits`.
    """
    combined = WeightedGram(grams, list(weights))
    n_kernels = len(grams)
    linear_term = 0.0
    squared_norms = np.zeros(n_kernels)
    hessian = np.zeros((n_kernels, n_kernels))
    solutions = []
    for (problem, transform_gram), previous in zip(subproblems, warm_starts, strict=True):
        warm_problem = problem if previous is None else problem.project_start(previous.beta)
        solutions.append(solve_dual(transform_gram(combined), warm_problem, limits))
        beta = solutions[-1].beta
        support = np.flatnonzero(beta)
        products = np.column_stack(
            [transform_gram(gram).matmul(beta[support], support, support) for gram in grams]
        )
        linear_term += problem.target @ beta
        squared_norms += beta[support] @ products
        is_free = problem.is_free(beta)[support]
        if is_free.sum() > 1:
            with suppress(np.linalg.LinAlgError):  # damping alone then shapes the step
                free_gram = transform_gram(combined).take(support[is_free])
                hessian += _compute_hessian(free_gram, products[is_free], limits)
    objective = float(linear_term - weights @ squared_norms / 2)
    return _MklIterate(weights, objective, np.maximum(squared_norms, 0), hessian, solutions)


def _compute_hessian(gram: Gram, Q: Array, limits: Limits) -> Array:
    """Return Qᵀ K⁻¹ Q for K = `gram`, restricted to changes of β that sum to zero.

    `gram` is the matrix of the free dual variables β, and column m of `Q` holds Kₘβ on them.
    `limits` holds the linear solver's memory limit.
    """
    shift = np.full(gram.size, 1e-6 * np.abs(gram.diag()).mean())
    rhs = np.c_[Q, np.ones(gram.size)]
    X = solve_definite(gram, shift, rhs, dataclasses.replace(limits, tol=1e-4))
    sums = X.sum(axis=0)
    return np.asarray(Q.T @ X[:, :-1] - np.outer(sums[:-1], sums[:-1]) / sums[-1])


def _minimize_quadratic_model(iterate: _MklIterate, p: float, damping: float) -> Array:
    """Return the kernel weights on the unit `p`-sphere that minimize a model of the objective.

    The model is quadratic about `iterate`, with `damping` added to its scaled Hessian's diagonal.
    """
    current = iterate.weights
    scale = iterate.squared_norms.max() / 2
    gradient = -iterate.squared_norms / 2 / scale
    H = (iterate.hessian + iterate.hessian.T) / 2 / scale + damping * np.eye(len(current))
    model_scale = max(1.0, float(H.diagonal().mean())) ** 0.5

    def evaluate_model(weights: Array) -> tuple[float, Array]:
        """Return the scaled value and gradient of the quadratic model at the kernel `weights`."""
        step = weights - current
        value = float(step @ (gradient + H @ step / 2))
        return value / model_scale, (gradient + H @ step) / model_scale

    unit_ball = {
        "type": "ineq",
        "fun": lambda weights: 1 - (np.abs(weights) ** p).sum(),
        "jac": lambda weights: -p * np.abs(weights) ** (p - 1),
    }
    weights = minimize(
        evaluate_model,
        current,
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * len(current),
        constraints=unit_ball,
        options={"ftol": 1e-15, "maxiter": 300},
    ).x
    weights = np.where(weights > _MIN_WEIGHT, weights, 0)
    return np.asarray(weights / np.linalg.norm(weights, p)) if weights.any() else current
