"""Kernel ridge regression and least-squares SVMs, against dense solves."""

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import kernel_ridge, linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import pairwise_kernels

from mercer import LSSVC, LSSVR, KernelRidge
from mercer.solvers.ridge import solve_ridge
from tests.oracles import assert_close, compute_rbf, factorize_gram, minimize_with_cvxpy


def solve_bordered_system(K, Y, shift, intercept):
    """Return the coefficients and intercepts of ridge regression. `intercept` is 1.0 or 0.0."""
    n = len(K)
    A = np.block(
        [[K + np.diag(shift), np.full((n, 1), intercept)], [np.full(n, intercept), 1 - intercept]]
    )
    solution = np.linalg.solve(A, np.vstack([Y, np.zeros(Y.shape[1])]))
    return solution[:n], solution[n]


@given(
    n=st.sampled_from([1, 40, 2200]),
    d=st.sampled_from([2, 8, 200]),
    alpha=st.sampled_from([1e-5, 1e-2, 1, 1e3]),
    intercept=st.booleans(),
    cache_size=st.sampled_from(["auto", 30]),
)
def test_fit_matches_a_dense_solve(n, d, alpha, intercept, cache_size):
    rng = np.random.default_rng(n + d)
    X = rng.normal(size=(n, d))
    w = rng.uniform(0.1, 5, n)
    Y = np.c_[np.sin(X[:, 0]) + 100, 1e-9 * rng.normal(size=n)]
    model = KernelRidge(alpha, gamma=0.5 / d, fit_intercept=intercept, cache_size=cache_size).fit(
        X, Y, w
    )
    coef, b = solve_bordered_system(compute_rbf(X, X, 0.5 / d), Y, alpha / w, float(intercept))
    expected = compute_rbf(X[:9] + 0.1, X, 0.5 / d) @ coef + b
    for column in (0, 1):
        assert_close(model.predict(X[:9] + 0.1)[:, column], expected[:, column], 1e-6)
        if n > 1:
            assert_close(model.dual_coef_[:, column], coef[:, column], 1e-6)
    assert model.optimality_gap_ < 1e-7


@pytest.mark.parametrize("n", [60, 2000])
@pytest.mark.parametrize("name", ["linear", "poly", "sigmoid", "laplacian", "cosine", "chi2"])
def test_named_kernels_match_scikit_learn(rng, name, n):
    X = rng.random((n, 5))
    Y = rng.normal(size=(n, 3))
    alphas = np.array([1, 0.3, 1])
    model = KernelRidge(alphas, kernel=name, gamma=0.7, degree=4).fit(X, Y)
    K = pairwise_kernels(X, metric=name, filter_params=True, gamma=0.7, degree=4)
    coef = np.column_stack(
        [np.linalg.solve(K + a * np.eye(n), y) for a, y in zip(alphas, Y.T, strict=True)]
    )
    assert_close(model.dual_coef_, coef, 1e-6)
    assert_close(model.predict(X), K @ coef, 1e-6)


def test_pairwise_callable_matches_scikit_learn(rng):
    X = rng.normal(size=(12, 3))
    y = rng.normal(size=12)
    options = {"kernel": lambda a, b, c: (a @ b + c) ** 2, "kernel_params": {"c": 2}}
    expected = kernel_ridge.KernelRidge(**options).fit(X, y).predict(X)
    assert_close(KernelRidge(**options).fit(X, y).predict(X), expected, 1e-9)


def test_linear_kernel_is_accurate_on_unscaled_features(rng):
    Z = rng.normal(size=(500, 3)) * [1e-2, 1, 1e7]
    X = Z + 1.7e9
    y = Z @ [50, 1, 1e-7] + rng.normal(size=500)
    expected = linear_model.Ridge(solver="svd").fit(X - 1.7e9, y).predict(X - 1.7e9)
    assert_close(
        KernelRidge(kernel="linear", fit_intercept=True).fit(X, y).predict(X), expected, 1e-9
    )


def test_linear_kernel_on_sparse_features_matches_scikit_learn(rng):
    X = sparse.random_array((1800, 5000), density=0.004, rng=rng).tocsr()
    y = rng.normal(size=1800)
    expected = kernel_ridge.KernelRidge().fit(X, y).predict(X)
    assert_close(KernelRidge(kernel="linear").fit(X, y).predict(X), expected, 1e-6)


def test_zero_penalty_gives_the_least_squares_solution(rng):
    X = rng.normal(size=(20, 3))
    y = rng.normal(size=20)
    assert_close(KernelRidge(0).fit(np.r_[X, X], np.r_[y, y]).predict(X), y, 1e-8)
    assert_close(
        KernelRidge(0, kernel="linear").fit(X[:, [0, 1, 1, 2]], y).predict(X[:, [0, 1, 1, 2]]),
        X @ np.linalg.lstsq(X, y)[0],
        1e-9,
    )
    with pytest.warns(ConvergenceWarning, match="regularize"):
        model = KernelRidge(0).fit(np.r_[X, X], np.r_[y, y + 2])
    assert_close(model.predict(X), y + 1, 1e-8)


@pytest.mark.parametrize("estimator_class", [LSSVR, LSSVC])
def test_least_squares_machines_match_their_primal(rng, estimator_class):
    X = rng.normal(size=(40, 2))
    w = rng.uniform(0.2, 2, 40)
    y = np.sign(X[:, 0] * X[:, 1])
    Z = factorize_gram(compute_rbf(X, X, 0.5))
    u = cp.Variable(Z.shape[1])
    b = cp.Variable()
    minimize_with_cvxpy(cp.sum_squares(u) / 2 + 3 / 2 * w @ cp.square(y - Z @ u - b))
    model = estimator_class(3, gamma=0.5).fit(X, y, w)
    assert_close(getattr(model, "decision_function", model.predict)(X), Z @ u.value + b.value, 1e-6)


def test_lssvc_fits_each_class_against_the_rest(wine):
    X, y = wine
    coef, b = solve_bordered_system(
        compute_rbf(X, X, 1 / 13), 2 * np.eye(3)[y] - 1, np.ones(len(y)), 1.0
    )
    assert_close(LSSVC().fit(X, y).decision_function(X), compute_rbf(X, X, 1 / 13) @ coef + b, 1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_diverging_float32_falls_back_to_float64(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(700, 3)) * (rng.random((700, 3)) < 0.07)
    y = np.sin(X[:, 0]) + 0.1 * rng.normal(size=700)
    ones = np.ones((700, 1))
    model = KernelRidge(3e-5, fit_intercept=True, cache_size=2).fit(X, y)
    K = compute_rbf(X, X, model.kernel_.gamma)
    solution = np.linalg.solve(np.block([[K + 3e-5 * np.eye(700), ones], [ones.T, 0]]), np.r_[y, 0])
    assert_close(model.predict(X), np.c_[K, ones] @ solution, 1e-6)


def test_nan_gap_raises_an_error(rng, monkeypatch):
    X, Y = rng.normal(size=(2, 30, 2))

    def solve_with_nan_gap(examples, alpha, *arguments):
        return solve_ridge(examples, alpha, *arguments)._replace(gap=np.nan if alpha == 2 else 0.0)

    monkeypatch.setattr("mercer.linear_model.least_squares.solve_ridge", solve_with_nan_gap)
    with pytest.raises(ValueError, match="no finite solution"):
        KernelRidge([1, 2]).fit(X, Y)
