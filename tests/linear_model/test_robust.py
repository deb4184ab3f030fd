"""Huber and quantile regression, against a convex solver and under outliers."""

import cvxpy as cp
import numpy as np
import pytest

from mercer import KernelHuberRegressor, KernelQuantileRegressor
from tests.oracles import assert_close, compute_rbf, factorize_gram, minimize_with_cvxpy


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_fit_matches_the_primal_problem(rng, loss):
    X = rng.normal(size=(60, 2))
    w = rng.uniform(0.3, 2, 60)
    y = np.sin(X[:, 0]) + 0.3 * rng.standard_t(2, 60)
    Z = factorize_gram(compute_rbf(X, X, 0.5))
    u = cp.Variable(Z.shape[1])
    b = cp.Variable()
    errors = y - Z @ u - b
    if loss == "huber":
        model = KernelHuberRegressor(0.3, alpha=0.2, gamma=0.5).fit(X, y, w)
        minimize_with_cvxpy(w @ cp.huber(errors, 0.3) + 0.2 * cp.sum_squares(u))
    else:
        model = KernelQuantileRegressor(0.8, alpha=0.2, gamma=0.5).fit(X, y, w)
        minimize_with_cvxpy(
            w @ cp.maximum(0.8 * errors, -0.2 * errors) + 0.2 * cp.sum_squares(u) / model.scale_
        )
    assert_close(model.predict(X), Z @ u.value + b.value, 1e-5)


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
@pytest.mark.parametrize("model", [KernelHuberRegressor(), KernelQuantileRegressor()])
def test_outliers_and_units_do_not_matter(rng, model, unit):
    X = rng.uniform(-3, 3, (600, 1))
    y = np.sin(X[:, 0]) + 0.1 * rng.normal(size=600) + 1e6 * (rng.random(600) < 0.1)
    assert model.fit(X, unit * y).score(X, unit * np.sin(X[:, 0])) > 0.99


@pytest.mark.parametrize("quantile", [0.05, 0.7])
def test_fraction_below_the_fit_equals_the_quantile(rng, quantile):
    X = rng.uniform(0, 3, (3000, 1))
    y = X[:, 0] * rng.exponential(size=3000)
    assert np.mean(y < KernelQuantileRegressor(quantile).fit(X, y).predict(X)) == pytest.approx(
        quantile, abs=0.005
    )


@pytest.mark.parametrize("model", [KernelHuberRegressor(), KernelQuantileRegressor()])
def test_mostly_equal_targets_do_not_collapse_the_scale(rng, model):
    X = rng.normal(size=(1300, 5))
    f = np.maximum(3 * X[:, 0] - 2, 0)
    noise = rng.normal(size=300)
    scores = [
        model.fit(X[:300], f[:300] + e * noise).score(X[300:], f[300:]) for e in (0, 1e-9, 1e-4)
    ]
    assert np.ptp(scores) < 0.002
    assert min(scores) > (0.43 if hasattr(model, "quantile") else 0.3)


@pytest.mark.parametrize("factor", [1e3, 1e6])
def test_outliers_whose_size_follows_the_samples_do_not_inflate_the_scale(rng, factor):
    X = rng.uniform(-3, 3, (2000, 1))
    y = (np.exp(X[:, 0]) + 0.1 * rng.normal(size=2000)) * np.where(
        rng.random(2000) < 0.15, factor, 1
    )
    assert KernelQuantileRegressor().fit(X, y).score(X, np.exp(X[:, 0])) > 0.99


def test_high_quantile_follows_rare_nonzero_targets(rng):
    X = rng.uniform(0, 1, (3000, 1))
    y = (rng.random(3000) < 0.2) * (1 + X[:, 0]) + 1e-6 * rng.normal(size=3000)
    assert KernelQuantileRegressor(0.9).fit(X, y).score(X, 1 + X[:, 0]) > 0.99
