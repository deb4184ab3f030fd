"""Regularized canonical correlation of two centered Gram matrices, K and L.

It maximizes aᵀKLb / √(aᵀ(K² + κK)a · bᵀ(L² + μL)b). The squared correlations are the eigenvalues
of the product of the two ridge smoothers, K(K + κ)⁻¹ L(L + μ)⁻¹.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.sparse.linalg import LinearOperator, eigs

from mercer.backends.arrays import Array
from mercer.backends.runtime.progress import ignore_progress
from mercer.backends.runtime.threads import run_interruptibly
from mercer.gram.base import FactoredGram, Gram
from mercer.linalg.eigen import eigh, svd
from mercer.linalg.products import dot
from mercer.linalg.qr import compute_triangular_root
from mercer.solvers.limits import Limits
from mercer.solvers.linear.shifted import ShiftedSystem

_RIDGE_TOL = 1e-9  # the relative residual of each smoother's solve, below that of the eigensolver
_EIGEN_TOL = 1e-8
_SPECTRUM_SHIFT = 1e-3  # keeps ARPACK from breaking down when a view's rank is below its basis size


class CanonicalVariates(NamedTuple):
    """The canonical functions of one view, one in each column.

    Attributes
    ----------
    values : ndarray of shape (n_samples, n_components)
        Their values on the training samples.
    coef : ndarray of shape (n_samples, n_components)
        Their coefficients on those samples, or zeros if there are `weights`.
    weights : ndarray of shape (rank, n_components), or None
        Their weights on the factor of the Gram matrix.
    """

    values: Array
    coef: Array
    weights: Array | None = None


class CanonicalSolution(NamedTuple):
    """The correlations in decreasing order, each view's variates, and the largest residual."""

    correlations: Array
    views: tuple[CanonicalVariates, CanonicalVariates]
    gap: float


def solve_canonical_correlation(
    grams: tuple[Gram, Gram], ridges: tuple[float, float], n_components: int, limits: Limits
) -> CanonicalSolution:
    """Return up to `n_components` pairs of regularized canonical variates.

    `grams` holds the centered Gram matrices of the two views, and `ridges` their penalties.
    `limits` holds the linear solvers' memory and iteration limits, and the progress callback.
    """
    if isinstance(grams[0], FactoredGram) and isinstance(grams[1], FactoredGram):
        return _solve_on_features((grams[0], grams[1]), ridges, n_components)
    n = grams[0].size
    inner = dataclasses.replace(
        limits, tol=_RIDGE_TOL, memory=limits.memory // 2, report=ignore_progress
    )
    systems = [
        ShiftedSystem(gram, np.full(n, ridge), inner, n_solves=30)
        for gram, ridge in zip(grams, ridges, strict=True)
    ]
    call_counter = itertools.count()

    def apply_smoother(view: int, V: Array) -> CanonicalVariates:
        """Fit the centered columns of `V` by ridge regression on view 0 or 1."""
        V = V.reshape(n, -1) - V.mean(axis=0)
        coef = systems[view].solve(V).X
        limits.report(1 - 0.98 ** next(call_counter))
        return CanonicalVariates(V - ridges[view] * coef, coef)

    def apply_both_smoothers(V: Array) -> Array:
        """Return the fitted values of ridge regression on view 1 and then on view 0, for `V`."""
        return apply_smoother(0, apply_smoother(1, V).values).values

    if n <= 10 * n_components + 100:
        matrix = apply_both_smoothers(np.eye(n))
        values, vectors = run_interruptibly(lambda: np.linalg.eig(matrix), 10 * n**3)
        vectors = vectors[:, np.argsort(-values.real)[:n_components]]
    else:
        operator = LinearOperator(
            (n, n), lambda v: apply_both_smoothers(v)[:, 0] + _SPECTRUM_SHIFT * v, dtype=np.float64
        )
        start = np.random.default_rng(0).normal(size=n)
        basis_size = 2 * n_components + 10
        _, vectors = eigs(
            operator, n_components, which="LR", v0=start, tol=_EIGEN_TOL, ncv=basis_size
        )

    # Rayleigh-Ritz on the span of those vectors. Rounding may have made conjugate pairs of them.
    U = vectors.real + vectors.imag
    y_basis = apply_smoother(1, U)
    x_basis = apply_smoother(0, y_basis.values)
    cross_products = dot(x_basis.values.T, y_basis.values)
    x_whitener = _compute_inverse_root(cross_products)
    y_whitener = _compute_inverse_root(dot(y_basis.values.T, U - U.mean(axis=0)))
    left, correlations, right = svd(x_whitener.T @ cross_products @ y_whitener)
    x, y = (
        CanonicalVariates(dot(basis.values, rotation), dot(basis.coef, rotation))
        for basis, rotation in ((x_basis, x_whitener @ left), (y_basis, y_whitener @ right.T))
    )
    residual = apply_smoother(1, x.values).values - correlations * y.values
    gap = float(np.linalg.norm(residual, axis=0).max(initial=0))
    return CanonicalSolution(correlations, (x, y), gap)


def _compute_inverse_root(A: Array) -> Array:
    """Return M with MᵀAM = I, for the symmetric part of `A` without its numerical null space."""
    values, vectors = eigh((A + A.T) / 2)
    is_significant = values > 1e-9 * max(values[-1], 1e-4)
    return np.asarray(vectors[:, is_significant] / np.sqrt(values[is_significant]))


def _solve_on_features(
    grams: tuple[FactoredGram, FactoredGram], ridges: tuple[float, float], n_components: int
) -> CanonicalSolution:
    """Return up to `n_components` pairs of canonical variates, by a QR of the joined factors.

    `grams` holds each view's centered Gram matrix as Z Zᵀ, and `ridges` each view's penalty.
    """
    all_indices = grams[0].get_all_indices()
    x_rank = grams[0].rank
    R = compute_triangular_root(
        lambda batch: np.hstack([gram.compute_factor(all_indices[batch]) for gram in grams]),
        len(all_indices),
        np.repeat(ridges, [gram.rank for gram in grams]),
    )
    Rx = R[:x_rank, :x_rank]
    Q, Ry = run_interruptibly(lambda: np.linalg.qr(R[:, x_rank:]), len(R) ** 3)
    left, correlations, right = svd(Q[:x_rank])
    correlations = correlations[:n_components]
    x_weights = solve_triangular(Rx, left[:, :n_components])
    y_weights = solve_triangular(Ry, right[:n_components].T)
    x, y = (
        CanonicalVariates(gram.apply_factor(W, all_indices), np.zeros((gram.size, W.shape[1])), W)
        for gram, W in zip(grams, (x_weights, y_weights), strict=True)
    )
    gap = float(np.abs(x.values.T @ y.values - np.diag(correlations)).max())
    return CanonicalSolution(correlations, (x, y), gap)
