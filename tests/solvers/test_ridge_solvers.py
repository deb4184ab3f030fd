"""The ridge solvers and shifted linear systems, against dense solutions."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from mercer.backends.tiles.stored import SymmetricTiles
from mercer.gram.examples import Examples
from mercer.gram.features import StoredFactorGram
from mercer.gram.lazy import LazyGram
from mercer.solvers.limits import Limits
from mercer.solvers.linear.shifted import solve_definite, solve_shifted
from mercer.solvers.primal.moments import Moments
from mercer.solvers.ridge import solve_ridge
from mercer.solvers.ridge_path import RidgePath
from tests.oracles import assert_close, compute_rbf

LIMITS = Limits(1e-10, 2**24)


def wrap_matrix(K):
    return LazyGram(SymmetricTiles(K), K.diagonal().copy())


def make_regression(rng):
    return rng.normal(size=(20, 4)) + 1, rng.normal(size=(20, 2)) + 5, rng.uniform(0.5, 2, 20)


@pytest.mark.parametrize(("memory", "is_direct"), [(2**24, True), (2**17, False)])
def test_shifted_system_matches_a_dense_solve(rng, memory, is_direct):
    X, B = rng.normal(size=(2, 200, 2))
    K = compute_rbf(X, X, 1.0)
    shift = rng.uniform(0.01, 1, 200)
    solution = solve_shifted(wrap_matrix(K), shift, B, Limits(1e-10, memory))
    assert_close(solution.X, np.linalg.solve(K + np.diag(shift), B), 1e-9)
    assert (solution.n_iter == 1) == is_direct


def test_indefinite_system_is_solved_unless_it_must_be_definite(rng):
    M = rng.normal(size=(10, 10))
    K = M + M.T
    expected = np.linalg.solve(K + np.eye(10), M)
    assert_close(solve_shifted(wrap_matrix(K), np.ones(10), M, LIMITS).X, expected, 1e-10)
    with pytest.raises(np.linalg.LinAlgError):
        solve_definite(wrap_matrix(K), np.ones(10), M, LIMITS)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("is_factored", [False, True])
def test_ridge_matches_scikit_learn(rng, is_factored, fit_intercept):
    Z, Y, w = make_regression(rng)
    gram = StoredFactorGram(Z) if is_factored else wrap_matrix(Z @ Z.T)
    solution = solve_ridge(Examples.from_gram(gram, Y, w), 0.3, fit_intercept, LIMITS)
    expected = Ridge(0.3, fit_intercept=fit_intercept).fit(Z, Y, w).predict(Z)
    assert_close(Z @ Z.T @ solution.coef + solution.intercept, expected, 1e-10)


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_merged_moments_match_scikit_learn(rng, fit_intercept):
    Z, Y, w = make_regression(rng)
    alphas = np.array([0.3, 4.0])
    moments = Moments.from_rows(Z[:7], Y[:7], w[:7])
    moments = moments.merge_with(Moments.from_rows(Z[7:], Y[7:], w[7:]))
    W, intercept, _ = moments.solve_ridge(alphas, fit_intercept)
    expected = Ridge(alphas, fit_intercept=fit_intercept).fit(Z, Y, w).predict(Z)
    assert_close(Z @ W + intercept, expected, 1e-12)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("is_factored", [False, True])
def test_leave_one_out_residuals_match_refits(rng, is_factored, fit_intercept):
    Z, Y, w = make_regression(rng)
    gram = StoredFactorGram(Z) if is_factored else wrap_matrix(Z @ Z.T)
    fractions = np.resize([1, 0.5, 0], len(Z))
    path = RidgePath(gram, w, fit_intercept, 2**24)
    residuals = path.compute_residuals(Y, np.array([9, 0.3]), fractions)
    for i in range(3):
        reduced_w = w * (1 - fractions * (np.arange(len(Z)) == i))
        model = Ridge(0.3, fit_intercept=fit_intercept).fit(Z, Y, reduced_w)
        assert_close(residuals[i, 1], Y[i] - model.predict(Z)[i], 1e-10)
