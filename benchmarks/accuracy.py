"""Measures of accuracy, computed in plain float64 with none of Mercer's code."""

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics.pairwise import rbf_kernel

from benchmarks.data import DataSplit


def compute_rbf_product(X: np.ndarray, Y: np.ndarray, V: np.ndarray, gamma: float) -> np.ndarray:
    """Return K(X, Y) @ V for the RBF kernel with the given `gamma`."""
    X = X.astype(np.float64)
    Y = Y.astype(np.float64)
    batch_size = max(1, 2**22 // len(Y))
    return np.concatenate(
        [rbf_kernel(X[i : i + batch_size], Y, gamma) @ V for i in range(0, len(X), batch_size)]
    )


def format_score(model: BaseEstimator, data: DataSplit) -> str:
    """Describe `model` on the test rows: accuracy, R², outlier fraction or output variance."""
    if not hasattr(model, "predict") and not hasattr(model, "score"):
        return f"variance {model.transform(data.X_test).var(axis=0).sum():.4g}"
    if len(data.y_test) == 1:
        return ""
    if not hasattr(model, "score"):
        return f"outliers {(model.predict(data.X_test) < 0).mean():.3f}"
    return f"test {model.score(data.X_test, data.y_test):.4f}"


def format_kkt_gap(model: BaseEstimator, data: DataSplit) -> str:
    """Describe the largest violation of a binary SVC's optimality conditions, and its score."""
    signs = 2.0 * data.y - 1
    beta = np.zeros(len(data.y))
    beta[model.support_] = model.dual_coef_[0]
    gradient = signs - compute_rbf_product(
        data.X, data.X[model.support_], beta[model.support_], model.gamma
    )
    bounds = model.C * signs
    slack = 1e-6 * model.C
    gap = (
        gradient[beta < np.maximum(bounds, 0) - slack].max()
        - gradient[beta > np.minimum(bounds, 0) + slack].min()
    )
    return f"gap {gap:.0e}, {format_score(model, data)}"


def format_ridge_residual(model: BaseEstimator, data: DataSplit) -> str:
    """Describe ‖y − (K + αI)β‖ / ‖y‖ for a ridge `model`, on the first 4,000 rows."""
    beta = np.asarray(model.dual_coef_, np.float64)
    y = data.y[:4000]
    residuals = (
        y - compute_rbf_product(data.X[:4000], data.X, beta, data.gamma) - model.alpha * beta[:4000]
    )
    return f"residual {np.linalg.norm(residuals) / np.linalg.norm(y):.0e}"


def format_eigen_residual(model: BaseEstimator, data: DataSplit) -> str:
    """Describe the largest ‖HKHv − λv‖ / λ among the eigenpairs of a kernel PCA `model`."""
    V = model.eigenvectors_
    product = compute_rbf_product(data.X, data.X, V - V.mean(0), model.gamma)
    residuals = np.linalg.norm(product - product.mean(0) - V * model.eigenvalues_, axis=0)
    return f"residual {(residuals / model.eigenvalues_).max():.0e}"
