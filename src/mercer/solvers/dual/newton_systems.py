"""The linear system of a Newton step on the dual, in two parametrizations of the function f."""

from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.gram.base import FactoredGram, Gram
from mercer.linalg.cholesky import solve_with_root
from mercer.solvers.dual.problem import DualProblem
from mercer.solvers.limits import Limits
from mercer.solvers.linear.shifted import solve_definite
from mercer.solvers.primal.normal_equations import (
    choose_sample_size,
    compute_normal_root,
    draw_importance_weights,
)

_EPS = float(np.finfo(np.float64).eps)
_LINEAR_SOLVER_TOL = 1e-6  # the relative residual of a step's linear system


class DualNewtonStep(NamedTuple):
    """A Newton direction.

    Attributes
    ----------
    delta_f : ndarray of shape (n_variables,)
        The change of the function's values.
    delta_offsets : ndarray of shape (n_groups,)
    squared_norm : float
        The squared norm of the function's change, in feature space.
    decrement : float or None
        The negative directional derivative, if the Hessian was subsampled. For an exact Hessian it
        equals the curvature along the step, and is None.
    """

    delta_f: Array
    delta_offsets: Array
    squared_norm: float
    decrement: float | None = None


class CoefficientSystem:
    """The parametrization f = Kc, from c = `beta`. A step solves for c on the free variables.

    `max_bytes` limits the memory of the linear solver.

    Attributes
    ----------
    max_sigma : float
        The largest proximal step size σ for which K + I/σ stays definite under the rounding of K.
    """

    def __init__(self, gram: Gram, problem: DualProblem, beta: Array, max_bytes: int) -> None:
        """Start from the coefficients `beta`. Each step's linear solver may use `max_bytes`."""
        self.gram = gram
        self.problem = problem
        self._coef = beta.copy()
        self._limits = Limits(_LINEAR_SOLVER_TOL, max_bytes)
        max_diagonal = max(float(np.abs(gram.diag()).max()), 1e-290)
        self.max_sigma = 1 / (30 * _EPS * max_diagonal) / np.sqrt(gram.size)

    def compute_step(self, beta: Array, free: Index, sigma: Array, groups: Index) -> DualNewtonStep:
        """Return the Newton direction at the multipliers `beta`.

        `free` holds the indices of the free variables, `sigma` their proximal step sizes, and
        `groups` their group indices.
        """
        gram = self.gram
        problem = self.problem
        delta = beta - self._coef
        rhs = delta[free] / sigma
        delta_offsets = np.zeros(problem.n_groups)
        delta[free] = 0
        deficits = problem.sum_by_group(problem.start - self._coef - delta)
        # The only free variable of a group is determined by the group's sum.
        is_single = np.bincount(groups)[groups] == 1
        delta[free[is_single]] = deficits[groups[is_single]]
        if not is_single.all():
            rows = free[~is_single]
            moved = np.flatnonzero(delta)
            coupled_groups = np.unique(groups[~is_single])
            # The offsets are eliminated by a Schur complement on the group indicators A.
            A = groups[~is_single, None] == coupled_groups
            B = np.c_[rhs[~is_single] - gram.matmul(delta[moved], rows, moved), A]
            X = solve_definite(gram.take(rows), 1 / sigma[~is_single], B, self._limits)
            delta_offsets[coupled_groups] = np.linalg.solve(
                A.T @ X[:, 1:], A.T @ X[:, 0] - deficits[coupled_groups]
            )
            delta[rows] = X[:, 0] - X[:, 1:] @ delta_offsets[coupled_groups]
        moved = np.flatnonzero(delta)
        delta_f = gram.matmul(delta[moved], gram.get_all_indices(), moved)
        delta_offsets[groups[is_single]] = (rhs - delta[free] / sigma - delta_f[free])[is_single]
        self._full_step_coef = beta.copy()
        self._full_step_coef[free] = self._coef[free] + delta[free]
        return DualNewtonStep(delta_f, delta_offsets, max(float(delta @ delta_f), 0.0))

    def apply_step(self, step_size: float) -> None:
        """Move by the fraction `step_size` of the last computed step."""
        if step_size == 1:  # without rounding, so that variables land exactly on their bounds
            self._coef = self._full_step_coef
        else:
            self._coef = self._coef + step_size * (self._full_step_coef - self._coef)

    def get_solution(self, beta: Array) -> tuple[Array, Array | None]:
        """Return the clipped coefficients c, and no weights.

        They replace the multipliers `beta`, whose rounding error is σ times as large.
        """
        return np.clip(self._coef, self.problem.low, self.problem.high), None


class WeightSystem:
    """The parametrization f = Zw, from w = `weights`, with the interface of `CoefficientSystem`.

    Working on w preserves the digits that Zᵀβ loses to cancellation when the features are large.
    """

    max_sigma = np.inf

    def __init__(self, gram: FactoredGram, problem: DualProblem, weights: Array) -> None:
        """Start from the function Z `weights`, where Z is the factor of `gram`."""
        self.gram = gram
        self.problem = problem
        self._weights = weights
        self._last_beta = np.zeros(gram.size)
        self._dual_weights = np.zeros(len(weights))  # Zᵀ times `_last_beta`

    def compute_step(self, beta: Array, free: Index, sigma: Array, groups: Index) -> DualNewtonStep:
        """Return the Newton direction in the feature weights, at the multipliers `beta`.

        `free` holds the indices of the variables strictly inside their bounds, `sigma` their
        proximal step sizes, and `groups` the index of each one's equality constraint. If they are
        many, the Hessian is estimated from a subsample of them.
        """
        gram = self.gram
        problem = self.problem
        if gram.streamed:
            moved = np.flatnonzero(beta != self._last_beta)
            self._dual_weights += gram.apply_factor_transpose(
                beta[moved] - self._last_beta[moved], moved
            )
        else:
            self._dual_weights = gram.apply_factor_transpose(beta, gram.get_all_indices())
        self._last_beta = beta
        row_weights = draw_importance_weights(sigma, sigma, choose_sample_size(gram, len(sigma)))
        sampled = np.flatnonzero(row_weights)
        indicators = groups[sampled, None] == np.arange(problem.n_groups)
        rhs = np.r_[self._dual_weights - self._weights, problem.sum_by_group(beta - problem.start)]
        hessian_root = compute_normal_root(
            gram, free[sampled], row_weights[sampled], indicators, 1.0
        )
        step = solve_with_root(hessian_root, rhs)
        self._delta_weights, delta_offsets = np.split(step, [len(self._weights)])
        delta_f = gram.to_float32().apply_factor(self._delta_weights, gram.get_all_indices())
        squared_norm = float(self._delta_weights @ self._delta_weights)
        decrement = None if len(sampled) == len(free) else float(step @ rhs)
        return DualNewtonStep(delta_f, delta_offsets, squared_norm, decrement)

    def apply_step(self, step_size: float) -> None:
        """Move by the fraction `step_size` of the last computed step."""
        self._weights = self._weights + step_size * self._delta_weights

    def get_solution(self, beta: Array) -> tuple[Array, Array | None]:
        """Return the multipliers `beta`, and the current weights."""
        return beta, self._weights
