"""Kernel logistic regression, against a convex solver and scikit-learn."""

import cvxpy as cp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from mercer import KernelLogisticRegression
from tests.oracles import assert_close, compute_rbf, factorize_gram, minimize_with_cvxpy


@pytest.mark.parametrize("n_classes", [2, 4])
def test_fit_matches_the_primal_problem(rng, n_classes):
    X = rng.normal(size=(50, 2))
    y = rng.integers(0, n_classes, 50)
    w = rng.uniform(0.3, 2, 50)
    Z = factorize_gram(compute_rbf(X, X, 0.5))
    n_outputs = n_classes if n_classes > 2 else 1
    U = cp.Variable((Z.shape[1], n_outputs))
    b = cp.Variable((1, n_outputs))
    F = Z @ U + np.ones((50, 1)) @ b
    F = F if n_classes > 2 else cp.hstack([np.zeros((50, 1)), F])
    minimize_with_cvxpy(
        cp.sum_squares(U) / 2 + 5 * w @ (cp.log_sum_exp(F, axis=1) - F[np.arange(50), y])
    )
    expected = np.exp(F.value) / np.exp(F.value).sum(1, keepdims=True)
    assert_close(
        KernelLogisticRegression(5, gamma=0.5).fit(X, y, w).predict_proba(X), expected, 1e-5
    )


@pytest.mark.parametrize(("n_classes", "C", "scale"), [(2, 1e4, 1e6), (3, 1, 100), (5, 100, 1)])
def test_linear_kernel_matches_scikit_learn(rng, n_classes, C, scale):
    X = rng.normal(size=(2500, 5)) * [1, 1, 1, 1, scale]
    y = (X[:, :n_classes] / X[:, :n_classes].std(0) + rng.normal(size=(2500, n_classes))).argmax(1)
    expected = LogisticRegression(C=C, solver="newton-cholesky", tol=1e-10).fit(X, y)
    assert_close(
        KernelLogisticRegression(C, kernel="linear").fit(X, y).predict_proba(X),
        expected.predict_proba(X),
        1e-6,
    )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_large_fit_is_stationary(rng, n_classes):
    X = rng.normal(size=(2500, 3))
    y = (np.sin(2 * X[:, :n_classes]) + 0.2 * rng.normal(size=(2500, n_classes))).argmax(1)
    model = KernelLogisticRegression(100).fit(X, y)
    errors = (np.eye(n_classes)[y] - model.predict_proba(X))[:, n_classes == 2 :]
    assert_close(model.dual_coef_, 100 * errors, 1e-6)
