"""Multiple kernel learning, against cvxpy."""

import itertools

import cvxpy as cp
import numpy as np
import pytest

from mercer import MKLClassifier, MKLRegressor
from mercer.kernels import RBF
from tests.oracles import (
    center_gram,
    compute_rbf,
    factorize_gram,
    measure_peak_megabytes,
    minimize_with_cvxpy,
)


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_objective_matches_primal(rng, norm, n_classes):
    X = rng.normal(size=(36, 3))
    y = np.sin(2 * X[:, 0]) + X[:, 1] / 2 + 0.2 * rng.normal(size=36)
    y = y.argsort().argsort() * n_classes // 36 if n_classes else y
    grams = [compute_rbf(X[:, [j]], X[:, [j]], 0.5) for j in range(3)]
    Z = [factorize_gram(K / center_gram(K).diagonal().mean()) for K in grams]
    pairs = list(itertools.combinations(range(n_classes), 2)) or [None]
    U = [cp.Variable((z.shape[1], len(pairs))) for z in Z]
    d = cp.Variable(3, nonneg=True)
    loss = 0
    for j, pair in enumerate(pairs):
        f = sum(z @ u[:, j] for z, u in zip(Z, U, strict=True)) + cp.Variable()
        if pair:
            loss += np.isin(y, pair) @ cp.pos(1 - cp.multiply(np.where(y == pair[0], 1, -1), f))
        else:
            loss += cp.sum(cp.pos(cp.abs(y - f) - 0.1))
    optimal_value = minimize_with_cvxpy(
        sum(cp.quad_over_lin(u, d[j]) for j, u in enumerate(U)) / 2 + 2 * loss,
        cp.norm(d, norm) <= 1,
    )
    model = (MKLClassifier if n_classes else MKLRegressor)(
        [RBF(0.5).on(j) for j in range(3)], 2, norm, tol=1e-6
    ).fit(X, y)
    assert model.objective_ == pytest.approx(optimal_value, rel=2e-6)
    np.testing.assert_allclose(model.weights_, d.value, atol=2e-3)
    assert np.linalg.norm(model.weights_, norm) == pytest.approx(1)


@pytest.mark.parametrize("cls", [MKLClassifier, MKLRegressor])
def test_informative_kernel_gets_most_weight(rng, cls):
    X = rng.normal(size=(600, 8))
    y = np.sin(X[:, 4]) + np.cos(X[:, 5])
    y = y > 0.6 if cls is MKLClassifier else y
    model = cls([10.0**j * RBF().on([2 * j, 2 * j + 1]) for j in range(4)]).fit(X[:400], y[:400])
    assert model.weights_[2] > 0.9
    assert model.score(X[400:], y[400:]) > 0.9


def test_many_kernels_stay_within_cache_size(rng):
    X = rng.normal(size=(1000, 30))  # thirty Gram matrices are 229 MB
    model = MKLClassifier([RBF().on(j) for j in range(30)], cache_size=10).fit(
        X[:400], X[:400, 0] > 0
    )
    assert measure_peak_megabytes(lambda: model.fit(X, X[:, 0] + X[:, 1] > 0)) < 30
