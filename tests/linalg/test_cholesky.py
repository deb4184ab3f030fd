"""The Cholesky factorization and its jitter policy, against NumPy."""

import numpy as np
import pytest

from mercer.linalg import cholesky
from mercer.linalg.cholesky import Cholesky, factorize_with_jitter, solve_with_root, try_cholesky
from tests.oracles import assert_close


@pytest.mark.parametrize("n", [1, 50, 1000])
def test_factor_matches_numpy(rng, n):
    M = rng.normal(size=(n, n))
    A = M @ M.T + np.eye(n)
    assert_close(Cholesky(A.copy()).lower, np.linalg.cholesky(A), 1e-11)
    with pytest.raises(np.linalg.LinAlgError):
        Cholesky(-A)


@pytest.mark.parametrize(("n", "dtype"), [(1, "f8"), (301, "f4"), (769, "f8"), (1301, "f4")])
def test_factor_methods_match_the_dense_inverse(rng, n, dtype):
    M = rng.normal(size=(n, 20))
    A = M @ M.T / 20 + np.eye(n)
    tol = 1e4 * np.finfo(dtype).eps
    inverse = np.linalg.inv(A)
    n_entries = (n + 1) // 2
    lower = np.where(np.tri(n), A, np.nan).astype(dtype)
    factor = Cholesky(lower.copy("F"))
    assert_close(factor.solve(M), inverse @ M, tol)
    assert_close(factor.solve(M[:, 0]), inverse @ M[:, 0], tol)
    assert_close(factor.compute_quadratic_forms(M.T), np.diag(M.T @ inverse @ M), tol)
    assert_close(factor.log_determinant, np.linalg.slogdet(A)[1], tol)
    assert_close(factor.compute_inverse_factor(), np.linalg.inv(np.linalg.cholesky(A)), tol)
    assert_close(factor.compute_inverse(), np.tril(inverse), tol)
    assert_close(
        Cholesky(lower).compute_inverse_diagonal(n_entries), inverse.diagonal()[-n_entries:], tol
    )


def build_indefinite_matrix(jitter):
    return np.diag([1, jitter - 0.05])


@pytest.mark.parametrize(("initial_jitter", "expected"), [(0.1, 0.1), (0.01, 0.3), (1e-4, 0.09)])
def test_jitter_grows_until_the_matrix_is_definite(initial_jitter, expected):
    factor = factorize_with_jitter(build_indefinite_matrix, initial_jitter)
    assert factor.jitter == pytest.approx(expected)
    assert_close(factor.pivots, [1, expected - 0.05], 1e-12)


@pytest.mark.parametrize(("initial_jitter", "max_jitter"), [(0.01, 0.2), (1e-15, np.inf)])
def test_jitter_is_bounded(initial_jitter, max_jitter):
    with pytest.raises(np.linalg.LinAlgError, match="even with jitter="):
        factorize_with_jitter(build_indefinite_matrix, initial_jitter, max_jitter)


def test_try_cholesky_rejects_small_and_negative_pivots():
    min_pivots = np.full(2, 1e-6)
    assert try_cholesky(np.diag([1, 1e-5]), min_pivots) is not None
    assert try_cholesky(np.diag([1, 1e-7]), min_pivots) is None
    assert try_cholesky(np.diag([1, -1.0]), min_pivots) is None


def test_many_right_hand_sides_are_solved_between_checks_for_ctrl_c(rng, monkeypatch):
    checks = []
    monkeypatch.setattr(cholesky, "MAX_TASK_WORK", 1)
    monkeypatch.setattr(cholesky, "raise_if_canceled", lambda: checks.append(1))
    R = np.triu(rng.normal(size=(9, 9))) + 5 * np.eye(9)
    B = rng.normal(size=(9, 70))
    np.testing.assert_allclose(solve_with_root(R, B), np.linalg.solve(R.T @ R, B))
    assert len(checks) == 3


@pytest.mark.parametrize("n_threads", [1, 16])
def test_factor_and_inverse_are_correct_for_any_thread_count(rng, monkeypatch, n_threads):
    monkeypatch.setattr("mercer.backends.lapack.count_available_threads", lambda: n_threads)
    M = rng.normal(size=(1000, 20))
    A = M @ M.T / 20 + np.eye(len(M))
    assert_close(Cholesky(A.copy()).lower, np.linalg.cholesky(A), 1e-12)
    assert_close(Cholesky(A.copy()).compute_inverse(), np.tril(np.linalg.inv(A)), 1e-12)
