"""Reference results in float64 that share no code with Mercer, and shared assertions."""

import tracemalloc

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.utils import get_tags


def compute_rbf(X, Y, gamma):
    """Compute exp(−gamma ‖x − y‖²) between the rows of `X` and `Y`."""
    return np.exp(-gamma * cdist(X, Y, "sqeuclidean"))


def center_gram(K):
    """Center the Gram matrix `K` in feature space."""
    return K - K.mean(0) - K.mean(1)[:, None] + K.mean()


def factorize_gram(K):
    """Return Z with K = Z Zᵀ, on which a primal problem can be written."""
    eigenvalues, eigenvectors = np.linalg.eigh(K)
    is_significant = eigenvalues > 1e-13 * eigenvalues[-1]
    return eigenvectors[:, is_significant] * np.sqrt(eigenvalues[is_significant])


def minimize_with_cvxpy(objective, *constraints):
    """Return the minimum of the cvxpy expression `objective` under `constraints`."""
    import cvxpy as cp  # here, so that the other oracles work where cvxpy has no build

    problem = cp.Problem(cp.Minimize(objective), list(constraints))
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    return problem.value


def expand_dual_coef(svm, n_samples):
    """Return the dual coefficients of a binary `svm` for all `n_samples` training samples."""
    beta = np.zeros(n_samples)
    beta[svm.support_] = svm.dual_coef_[0]
    return beta


def compute_kkt_gap(svm, K, y, C):
    """Assert that a binary `svm` is feasible, and return its largest KKT violation.

    `K` and `y` are its training Gram matrix and classes, and `C` bounds each coefficient.
    """
    signs = np.where(y == svm.classes_[1], 1.0, -1.0)
    beta = expand_dual_coef(svm, len(y))
    lower = np.minimum(signs * C, 0)
    upper = np.maximum(signs * C, 0)
    gradient = signs - K @ beta
    assert ((lower <= beta) & (beta <= upper)).all()
    assert abs(beta.sum()) < 1e-9 * np.abs(beta).sum()
    return gradient[beta < upper].max() - gradient[beta > lower].min()


def measure_peak_megabytes(function):
    """Call `function`, and return its peak allocation in MB, as tracemalloc sees it."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def assert_close(actual, expected, tol):
    """Assert that `actual` equals `expected`, to within `tol` times its largest entry."""
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tol * np.abs(expected).max())


def adapt_target(model, y):
    """Return `y`, or exp(y) if `model` requires a positive target."""
    return np.exp(y) if get_tags(model).target_tags.positive_only else y
