"""Ridge regression from the means and the scatter matrix of rows that arrive in batches.

`solve_least_squares` needs to pass over the rows again, to refine its solution. A stream has
discarded them, so this solver refines against moments that are accumulated without cancellation.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.linalg.cholesky import try_cholesky
from mercer.linalg.eigen import compute_pseudo_inverse
from mercer.linalg.products import dot, sum_over_rows

_MIN_RELATIVE_PIVOT = 1e-13  # of its diagonal entry; with a smaller one the system is singular
_N_REFINEMENT_STEPS = 3


class Moments(NamedTuple):
    """The weighted moments of rows a = [z, y], which hold the features and then the targets.

    Attributes
    ----------
    total_weight : float
    mean : ndarray of shape (n_features + n_targets,)
    scatter : ndarray of shape (n_features + n_targets, n_features + n_targets)
        Σ w (a − mean)(a − mean)ᵀ.
    """

    total_weight: float
    mean: Array
    scatter: Array

    @classmethod
    def from_rows(cls, Z: Array, y: Array, w: Array) -> Moments:
        """Compute the moments of the features `Z` and the targets `y`, with the weights `w`."""
        A = np.c_[Z, y]
        total_weight = float(w.sum())
        first_row = A[0].copy()  # subtracted first, so that a large offset loses no digits
        A -= first_row
        shift = w @ A / (total_weight or 1)
        A -= shift
        A *= np.sqrt(w)[:, None]
        scatter = sum_over_rows(lambda batch: A[batch].T @ A[batch], len(A), A.shape[1] ** 2 / 2)
        return cls(total_weight, first_row + shift, scatter)

    def merge_with(self, other: Moments) -> Moments:
        """Return the moments of these rows and those of `other` (Chan, Golub and LeVeque 1979)."""
        total_weight = self.total_weight + other.total_weight
        difference = other.mean - self.mean
        fraction = other.total_weight / (total_weight or 1)
        scatter = np.outer(difference, difference * (self.total_weight * fraction))
        scatter += self.scatter
        scatter += other.scatter
        return Moments(total_weight, self.mean + fraction * difference, scatter)

    def solve_ridge(self, alphas: Array, fit_intercept: bool) -> tuple[Array, Array, float]:
        """Solve ridge regression with the penalties `alphas`, one for each target.

        Returns
        -------
        weights : ndarray of shape (n_features, n_targets)
        intercept : ndarray of shape (n_targets,)
            Zero unless `fit_intercept`.
        gap : float
            The size of the last refinement step, relative to the targets.
        """
        n_features = len(self.mean) - len(alphas)
        mean_weight = 0 if fit_intercept else self.total_weight
        W = np.empty((n_features, len(alphas)))
        max_gap = 0.0
        for alpha in np.unique(alphas):
            targets = np.flatnonzero(alphas == alpha)
            W[:, targets], gap = self._solve_for_targets(n_features, targets, alpha, mean_weight)
            max_gap = float(np.maximum(max_gap, gap))  # unlike max, this keeps a NaN
        intercept = self.mean[n_features:] - self.mean[:n_features] @ W
        return W, fit_intercept * intercept, max_gap

    def _solve_for_targets(
        self, n_features: int, targets: Index, alpha: float, mean_weight: float
    ) -> tuple[Array, float]:
        """Solve (S + α + `mean_weight` z̄z̄ᵀ) W = C + `mean_weight` z̄ȳᵀ. Return W and the gap.

        S is the scatter of the features, and C their cross scatter with the columns `targets` of
        y. The means z̄ and ȳ may dwarf the scatter, so they enter by the Sherman-Morrison formula.
        """
        S = self.scatter[:n_features, :n_features]
        C = self.scatter[:n_features, n_features + targets]
        z_mean = self.mean[:n_features]
        y_mean = self.mean[n_features + targets]
        H = S + np.diag(np.full(n_features, alpha))
        solve: Callable[[Array], Array]
        if factor := try_cholesky(H.copy(), _MIN_RELATIVE_PIVOT * H.diagonal()):
            solve = factor.solve
            update_weight = mean_weight / (1 + mean_weight * float(z_mean @ solve(z_mean)))
        else:  # the penalty does not determine the solution, so take that of minimum norm
            inverse = compute_pseudo_inverse(H + mean_weight * np.outer(z_mean, z_mean))
            solve = functools.partial(dot, inverse)
            update_weight = 0.0
        update_direction = solve(z_mean)
        W = np.zeros(C.shape)
        for _ in range(_N_REFINEMENT_STEPS):
            residual = C - dot(S, W) - alpha * W
            mean_residual = y_mean - z_mean @ W
            if not update_weight:
                residual = residual + mean_weight * np.outer(z_mean, mean_residual)
            step = solve(residual)
            step += update_weight * np.outer(update_direction, mean_residual - z_mean @ step)
            W += step
        squared_step = (step * (dot(S, step) + alpha * step)).sum(axis=0)
        squared_step += mean_weight * (z_mean @ step) ** 2
        squared_targets = self.scatter.diagonal()[n_features + targets] + mean_weight * y_mean**2
        return W, float(np.sqrt(np.abs(squared_step) / np.maximum(squared_targets, 1e-300)).max())
