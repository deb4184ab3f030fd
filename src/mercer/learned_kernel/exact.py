"""The exact solver: a Cholesky factor in float32, refined in float64, with leave-one-out errors.

`solvers.linear.shifted` solves the same system, but by a float64 factor, which takes twice the time
and memory, and it keeps no factor from which the leave-one-out errors could be read.
"""

import numpy as np

from mercer.backends.arrays import Array, FloatDType
from mercer.backends.runtime.threads import parallel_map
from mercer.learned_kernel.problem import INTERCEPT_VARIANCE, JITTER, Covariance, RidgeProblem
from mercer.linalg.cholesky import Cholesky, factorize_with_jitter
from mercer.linalg.conjugate_gradients import solve_by_conjugate_gradients

#: The relative residual, in float64, at which a solve ends.
TOLERANCE = 1e-3
_MAX_CG_STEPS = 50
_STRIP_HEIGHT = 128


def factorize_gram(
    covariance: Covariance, problem: RidgeProblem, dtype: FloatDType
) -> tuple[Cholesky, Array]:
    """Return the Cholesky factor of K + intercept variance + noise, and the added diagonal.

    K is the kernel of `covariance` on the rows of `problem`, in `dtype`. The added diagonal is the
    noise variance over each row's weight, plus jitter.
    """
    n = len(problem)
    X = covariance.formula.compute_inputs(problem.rows, dtype)
    tiles = covariance.formula.build_tiles(X, X)
    A = np.zeros((n, n), dtype)
    index = np.arange(n)
    diagonal = np.empty(n)

    def fill_strip(top: int) -> None:
        """Write K + intercept variance to the strip of A from row `top`, up to the diagonal."""
        end = min(top + _STRIP_HEIGHT, n)
        for start in range(0, end, 1024):
            tile = A[top:end, start : min(start + 1024, end)]
            tiles.fill_tile(index[top:end], index[start : start + tile.shape[1]], tile)
            tile += INTERCEPT_VARIANCE

    def build_matrix(jitter: float) -> Array:
        parallel_map(fill_strip, range(0, n, _STRIP_HEIGHT)[::-1])
        diagonal[...] = covariance.noise / problem.weights + jitter * A.diagonal()
        np.einsum("ii->i", A)[...] += diagonal
        return A

    return factorize_with_jitter(build_matrix, JITTER), diagonal


def solve_exactly(
    covariance: Covariance,
    problem: RidgeProblem,
    n_predicted: int,
    dtype: FloatDType,
    refine: bool = True,
) -> tuple[Array, Array, float]:
    """Solve the kernel ridge `problem` under `covariance`, by a Cholesky factor in `dtype`.

    If `refine`, the solution is refined in float64.

    Returns
    -------
    coef : ndarray of shape (n, n_outputs)
    predictions : ndarray of shape (n_predicted, n_outputs)
        The leave-one-out predictions for the first `n_predicted` rows.
    gap : float
        The relative residual in float64, or NaN unless `refine`.
    """
    problem = problem[::-1]  # the inverse's last diagonal entries need only a corner of the factor
    factor, diagonal = factorize_gram(covariance, problem, dtype)
    if refine:
        coef, gap = _refine_solution(covariance, problem, factor, diagonal)
    else:
        coef = factor.solve(problem.Y).astype(np.float64)
        gap = np.nan
    start = len(problem) - n_predicted
    errors = (
        coef[start:] / factor.compute_inverse_diagonal(n_predicted)[:, None] if n_predicted else 0
    )
    return coef[::-1].copy(), (problem.Y[start:] - errors)[::-1], gap


def _refine_solution(
    covariance: Covariance, problem: RidgeProblem, factor: Cholesky, diagonal: Array
) -> tuple[Array, float]:
    """Solve in float64 by conjugate gradients, with `factor` as the preconditioner.

    `diagonal` is what `factorize_gram` added to K. Return the solution and its relative residual.
    """
    X = covariance.formula.compute_inputs(problem.rows)
    tiles = covariance.formula.build_tiles(X, X)
    index = np.arange(len(problem))
    roots = np.sqrt(problem.weights)[:, None]
    norm = np.linalg.norm(roots * problem.Y) or 1

    def apply_matrix(V: Array) -> Array:
        sums = tiles.matmul(V, index, index, symmetric=True)
        return np.asarray(sums + INTERCEPT_VARIANCE * V.sum(0) + diagonal[:, None] * V)

    def apply_inverse(R: Array) -> Array:
        return factor.solve(R).astype(np.float64)

    def measure_gap(residual: Array) -> float:
        """Return the weighted norm of `residual`, relative to that of the targets."""
        return float(np.linalg.norm(roots * residual) / norm)

    coef, residual, _, _ = solve_by_conjugate_gradients(
        apply_matrix, apply_inverse, problem.Y, lambda R: measure_gap(R) < TOLERANCE, _MAX_CG_STEPS
    )
    return coef + apply_inverse(residual), measure_gap(residual)
