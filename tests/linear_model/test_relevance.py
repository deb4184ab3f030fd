"""Relevance vector machines, against a dense marginal likelihood."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.datasets import make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss

import mercer as m
from tests.oracles import assert_close, compute_rbf


def compute_log_evidence(K, variances, noises, t):
    """Return log p(t) for t ~ N(b, K diag(variances) Kᵀ + diag(noises)), flat in b."""
    P = np.linalg.inv(K * variances @ K.T + np.diag(noises))
    quadratic_form = t @ P @ t - (P @ t).sum() ** 2 / P.sum()
    return (np.linalg.slogdet(P)[1] - np.log(P.sum()) - quadratic_form) / 2


def assert_variances_are_optimal(model, K, noises, t):
    """Assert that no change of one prior variance raises the evidence. Return them and it."""
    variances = np.zeros(len(K))
    variances[model.support_] = 1 / model.alpha_[0]
    log_evidence = compute_log_evidence(K, variances, noises, t)
    for j in range(len(K)):
        for variance in variances[j] * np.array([0, 0.9, 1.1]) if variances[j] else [1e-3, 0.1, 10]:
            changed = np.where(np.arange(len(K)) == j, variance, variances)
            assert compute_log_evidence(K, changed, noises, t) < log_evidence + 1e-6
    return variances, log_evidence


@given(st.integers(0, 999))
def test_regression_maximizes_the_marginal_likelihood(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(25, 2))
    Q = rng.normal(size=(4, 2))
    w = rng.uniform(0.5, 2, 25)
    y = np.sin(2 * X[:, 0]) + 0.3 * rng.normal(size=25) + 5
    model = m.RVR(gamma=0.3, tol=1e-8).fit(X, y, w)
    K = compute_rbf(X, X, 0.3)
    noises = model.noise_ * (w @ w / w.sum()) / w
    variances, log_evidence = assert_variances_are_optimal(model, K, noises, y)
    assert all(
        compute_log_evidence(K, variances, f * noises, y) < log_evidence for f in (0.98, 1.02)
    )
    A, B = (np.c_[compute_rbf(Z, X[model.support_], 0.3), np.ones(len(Z))] for Z in (X, Q))
    covariance = np.linalg.inv(A.T / noises @ A + np.diag(np.r_[model.alpha_[0], 0]))
    mean, std = model.predict(Q, return_std=True)
    assert_close(mean, B @ covariance @ A.T @ (y / noises), 1e-8)
    assert_close(std**2, model.noise_ + np.diag(B @ covariance @ B.T), 1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_classifier_is_at_the_mode_and_maximizes_the_laplace_approximation(seed):
    X, y = make_moons(60, noise=0.3, random_state=seed)
    model = m.RVC(gamma=1.0, tol=1e-9).fit(X, y)
    K = compute_rbf(X, X, 1.0)
    f = K[:, model.support_] @ model.dual_coef_[0] + model.intercept_
    p = expit(f)
    assert_close(model.predict_proba(X), np.c_[1 - p, p], 1e-12)
    assert_close(K[model.support_] @ (y - p), model.alpha_[0] * model.dual_coef_[0], 1e-6)
    assert abs((y - p).sum()) < 1e-6
    assert_variances_are_optimal(model, K, 1 / (p * (1 - p)), f + (y - p) / (p * (1 - p)))


@pytest.mark.parametrize("gamma", ["scale", 1 / 9])
def test_regression_recovers_sinc_with_few_vectors(rng, tmp_path, gamma):
    """The functions of the default kernel are so wide that no one of them is useful alone."""
    x = np.linspace(-10, 10, 100)[:, None]
    f = np.sinc(x[:, 0] / np.pi)
    m.save(m.RVR(gamma=gamma).fit(x, f + rng.normal(0, 0.1, 100)), tmp_path / "model")
    model = m.load(tmp_path / "model")
    mean, std = model.predict(x, return_std=True)
    assert len(model.support_) < 12
    assert np.std(mean - f) < 0.05
    assert 0.08 < std.min() < std.max() < 0.14


@pytest.mark.parametrize("y", [np.full(40, 3.0), np.sin(np.linspace(0, 6, 40))])
def test_noiseless_targets_are_fitted_with_small_deviations(y):
    x = np.linspace(0, 6, 40)[:, None]
    mean, std = m.RVR().fit(x, y).predict(x, return_std=True)
    assert (np.abs(mean - y) <= 3 * std).all()
    assert std.max() <= y.std() / 100 + 1e-100


def test_multiclass_model_is_sparse_and_accurate(wine):
    X, y = wine
    model = m.RVC().fit(X[::2], y[::2])
    assert len(model.support_) < 20
    assert log_loss(y[1::2], model.predict_proba(X[1::2])) < 0.2


def test_classifier_converges_without_cycling():
    rng = np.random.default_rng(0)
    for _ in range(12):
        X = rng.normal(size=(80, 3))
        assert m.RVC(gamma=3.0).fit(X, X[:, 0] + rng.normal(size=80) > 0).optimality_gap_ < 1e-3


def test_max_iter_is_reported(wine):
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        assert m.RVR(max_iter=3).fit(wine[0], wine[1]).n_iter_ == 3


def test_deviations_grow_beyond_the_data(rng, tmp_path):
    x = rng.uniform(0, 10, (100, 1))
    m.save(
        m.RVR(gamma=0.5).fit(x, np.sin(x[:, 0]) + 0.1 * rng.normal(size=100)), tmp_path / "model"
    )
    far_x = np.linspace(13, 40, 100)[:, None]
    mean, std = m.load(tmp_path / "model").predict(far_x, return_std=True)
    assert np.mean(np.abs(mean - np.sin(far_x[:, 0])) < 1.645 * std) > 0.85
