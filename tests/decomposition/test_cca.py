import numpy as np
import pytest
from scipy import linalg

import mercer as m
from tests.decomposition.assertions import assert_close_up_to_sign
from tests.oracles import assert_close, center_gram, compute_rbf, factorize_gram


def test_linear_cca_matches_classical_cca(rng):
    X = rng.normal(size=(200, 4)) * [1, 10, 100, 1000] + 1e6
    Y = X[:, :3] / [1, 10, 100] + rng.normal(size=(200, 3)) * [0.5, 1, 2]
    model = m.KernelCCA(3, 1e-9, kernel="linear").fit(X, Y)
    expected = np.cos(linalg.subspace_angles(X - X.mean(0), Y - Y.mean(0)))[::-1]
    assert_close(model.correlations_, expected, 1e-8)
    U, V = model.transform(X, Y)
    assert_close(U.T @ V / 200, np.diag(expected), 1e-8)
    assert_close(model.transform(None, Y), V, 0)


@pytest.mark.parametrize(("n", "kernel_y"), [(60, None), (400, None), (400, "linear")])
def test_cca_matches_a_generalized_eigenproblem(rng, n, kernel_y):
    X = rng.normal(size=(n, 3))
    Y = np.sin(2 * X) + 0.3 * rng.normal(size=(n, 3))
    A = factorize_gram(center_gram(compute_rbf(X, X, 0.5)))
    B = factorize_gram(center_gram(Y @ Y.T if kernel_y else compute_rbf(Y, Y, 0.5)))
    Z = np.c_[A, B]
    x_rank = A.shape[1]
    within = linalg.block_diag(A.T @ A, B.T @ B)
    values, vectors = linalg.eigh(Z.T @ Z - within, within + 0.7 * np.eye(len(within)))
    model = m.KernelCCA(2, 0.7, gamma=0.5, kernel_y=kernel_y).fit(X, Y)
    assert_close(model.correlations_, values[:-3:-1], 1e-8)
    for actual, expected in zip(
        model.transform(X, Y), (A @ vectors[:x_rank], B @ vectors[x_rank:]), strict=True
    ):
        assert_close_up_to_sign(actual, (expected / (expected.std(0) + 1e-300))[:, :-3:-1], 1e-6)


@pytest.mark.parametrize("approximation", [None, m.Nystroem(random_state=0)])
def test_cca_finds_a_nonlinear_dependence_and_no_spurious_one(rng, approximation):
    x = rng.uniform(-1, 1, (3000, 1))
    y = x[:, 0] ** 2 + 0.05 * rng.normal(size=3000)
    model = m.KernelCCA(approximation=approximation)
    assert model.fit(x[:2500], y[:2500]).score(x[2500:], y[2500:]) > 0.97
    for n, d in [(30, 20), (100, 2), (300, 50)]:
        assert (
            model.fit(rng.normal(size=(n, d)), 1e6 * rng.normal(size=(n, d))).correlations_[0] < 0.6
        )
