"""Ridge regression: min Σᵢ wᵢ (yᵢ − f(xᵢ) − b)² + α‖f‖²."""

from typing import Any, NamedTuple

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.gram.base import FactoredGram
from mercer.gram.examples import Examples
from mercer.linalg.eigen import compute_pseudo_inverse
from mercer.solvers.limits import Limits
from mercer.solvers.linear.shifted import solve_shifted
from mercer.solvers.primal.least_squares import solve_least_squares
from mercer.solvers.primal.objective import PrimalSolution


class ExpansionSolution(NamedTuple):
    """A fitted function f = Σᵢ coefᵢ k(xᵢ, ·) + intercept.

    Attributes
    ----------
    coef : ndarray of shape (n_samples, n_outputs)
        None if there are `weights` and the caller passed ``with_coef=False``.
    intercept : ndarray of shape (n_outputs,)
    gap : float
        The optimality gap, in float64.
    n_iter : int
    weights : ndarray of shape (rank, n_outputs), or None
        Zᵀ coef, if the Gram matrix is factored as Z Zᵀ.
    """

    coef: Array | Any  # Any spares a check for None to the callers that asked for it
    intercept: Array
    gap: float
    n_iter: int
    weights: Array | None = None


def solve_ridge(
    examples: Examples, alpha: float, fit_intercept: bool, limits: Limits, with_coef: bool = True
) -> ExpansionSolution:
    """Fit a ridge regression to each column of the targets of `examples`.

    Parameters
    ----------
    examples : Examples
        If its Gram matrix is factored, the problem is solved in the weights of the features.
    alpha : float
        The penalty α.
    fit_intercept : bool
        Whether b is fitted, without a penalty. Otherwise it is 0.
    limits : Limits
        The tolerance, the memory limit and the iteration limit.
    with_coef : bool, default=True
        Whether to return a coefficient for each row even if the Gram matrix is factored.
    """
    if examples.rank:
        primal, root = solve_least_squares(examples, alpha, fit_intercept, limits)
        coef = _compute_dual_coef(examples.data, primal, root, alpha) if with_coef else None
        return ExpansionSolution(coef, primal.intercept, primal.gap, primal.n_iter, primal.weights)
    Y = examples.data.y.reshape(examples.size, -1)
    w = examples.data.w
    if not fit_intercept:
        coef, gap, n_iter = solve_shifted(examples.gram, alpha / w, Y, limits)
        return ExpansionSolution(coef, np.zeros(Y.shape[1]), gap, n_iter)
    mean = w @ Y / w.sum()
    B = np.c_[Y - mean, np.ones(len(Y))]
    X, gap, n_iter = solve_shifted(examples.gram, alpha / w, B, limits)
    target_coef = X[:, :-1]
    ones_coef = X[:, -1:]
    # At the optimum the coefficients sum to zero, which determines the intercept.
    offset = target_coef.sum(axis=0) / (ones_coef.sum() or np.inf)
    return ExpansionSolution(target_coef - ones_coef * offset, mean + offset, gap, n_iter)


def _compute_dual_coef(data: Dataset, primal: PrimalSolution, root: Array, alpha: float) -> Array:
    """Compute a coefficient for each row of `data`, from the weights in `primal`.

    They are the weighted residuals over `alpha`. If that is 0, they are the coefficients of
    minimum norm, which need the triangular `root` of the normal equations.
    """
    gram: FactoredGram = data.X
    W = primal.weights
    if alpha > 0:
        coef = (data.y.reshape(data.size, -1) - primal.compute_scores(gram)) / alpha
    else:
        inverse_root = compute_pseudo_inverse(root[: len(W), : len(W)])
        coef = gram.apply_factor(inverse_root @ (inverse_root.T @ W), gram.get_all_indices())
    return np.asarray(data.w[:, None] * coef)
