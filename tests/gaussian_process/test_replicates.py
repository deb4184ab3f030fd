"""Several readings at one site, and streams that begin with few rows."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor as ReferenceProcess
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

import mercer
from mercer.gaussian_process import local_posterior
from tests.oracles import assert_close


def compute_surface(X):
    return np.sin(4 * X[:, 0]) + np.cos(3 * X[:, -1])


def fit_reference(X, y, model, alpha):
    """Fit scikit-learn's regressor with the noise `alpha` and the kernel that `model` learned."""
    kernel = model.amplitude_ * RBF(np.sqrt(0.5 / np.asarray(model.kernel_.gamma)))
    return ReferenceProcess(kernel, alpha=alpha, optimizer=None).fit(X, y)


@pytest.mark.parametrize(
    ("n_sites", "n_readings", "n_features", "jitter"),
    [(40, 100, 2, 0), (40, 100, 2, 1e-3), (6, 150, 1, 0)],
)
def test_vecchia_gains_accuracy_from_replicates(rng, n_sites, n_readings, n_features, jitter):
    sites = rng.uniform(0, 1, (n_sites, n_features))
    X = sites.repeat(n_readings, 0) + jitter * rng.normal(size=(n_sites * n_readings, n_features))
    y = compute_surface(X) + 0.3 * rng.normal(size=len(X))
    Q = rng.uniform(0.05, 0.95, (300, n_features))
    model = mercer.GaussianProcessRegressor(approximation=mercer.Vecchia()).fit(X, y)
    means = y.reshape(n_sites, -1).mean(axis=1)
    reference = ReferenceProcess(1.0 * RBF(0.5), alpha=0.09 / n_readings).fit(sites, means)
    error, expected = (
        np.std(estimator.predict(Q) - compute_surface(Q)) for estimator in (model, reference)
    )
    assert error < 1.5 * expected
    assert model.noise_ == pytest.approx(0.09, rel=0.1)


@pytest.mark.parametrize("approximation", [None, mercer.Vecchia(20)], ids=repr)
def test_pooled_replicates_give_the_likelihood_and_posterior_of_all_rows(rng, approximation):
    X = rng.uniform(0, 1, (12, 2)).repeat(rng.integers(2, 9, 12), 0)
    y = compute_surface(X) + 0.3 * rng.normal(size=len(X))
    model = mercer.GaussianProcessRegressor(fit_intercept=False, approximation=approximation).fit(
        X, y
    )
    reference = fit_reference(X, y, model, model.noise_)
    assert model.log_marginal_likelihood_value_ == pytest.approx(
        reference.log_marginal_likelihood()
    )
    assert_close(model.predict(X + 0.1), reference.predict(X + 0.1), 1e-8)
    model.partial_fit(X[:3], y[:3] + 0.1)
    reference = fit_reference(np.r_[X, X[:3]], np.r_[y, y[:3] + 0.1], model, model.noise_)
    assert_close(model.predict(X + 0.1), reference.predict(X + 0.1), 1e-8)
    assert len(model.X_train_) == len(model.y_train_) == len(X) + 3


def test_vecchia_on_replicates_matches_scikit_learn(rng):
    X = rng.uniform(0, 1, (35, 2)).repeat(5, 0)
    y = compute_surface(X) + 0.3 * rng.normal(size=len(X))
    kernel = 1.0 * RBF(0.5) + WhiteKernel(0.1)
    model = mercer.GaussianProcessRegressor(kernel, approximation=mercer.Vecchia()).fit(X, y)
    reference = ReferenceProcess(kernel).fit(X, y)
    np.testing.assert_allclose(model.kernel_.theta, reference.kernel_.theta, atol=0.15)
    value = model.log_marginal_likelihood(model.kernel_.theta)
    assert value == pytest.approx(model.log_marginal_likelihood_value_)
    assert value == pytest.approx(reference.log_marginal_likelihood(), abs=0.5)


@pytest.mark.parametrize("row", [101, 333, 542])
def test_vecchia_optimality_gap_covers_every_row(rng, monkeypatch, row):
    X = np.arange(800.0)[:, None]
    solve = local_posterior.solve_neighborhoods

    def solve_with_injected_error(kernel, samples, members, noise, Y):
        variances, solutions = solve(kernel, samples, members, noise, Y)
        solutions[(samples[members[:, :-1], 0] == row).any(axis=1)] *= 1.1
        return variances, solutions

    monkeypatch.setattr(local_posterior, "solve_neighborhoods", solve_with_injected_error)
    fixed = {"gamma": 1.0, "amplitude": 1, "noise": 0, "fixed": "all"}
    with pytest.warns(UserWarning, match="stopped at a gap"):
        model = mercer.GaussianProcessRegressor(approximation=mercer.Vecchia(3), **fixed).fit(
            X, rng.random(800)
        )
    assert model.optimality_gap_ == pytest.approx(0.1)


@pytest.mark.parametrize("batch_offsets", [[1], [3], [1, 2, 3, 5, 9, 20, 40, 70, 100]], ids=len)
@pytest.mark.parametrize(
    "approximation", [None, mercer.Vecchia(), mercer.Nystroem(n_components=40)], ids=repr
)
def test_stream_that_begins_with_few_rows_matches_a_single_fit(
    rng, tmp_path, approximation, batch_offsets
):
    X, Q = rng.uniform(0, 1, (2, 150, 2))
    y = compute_surface(X) + 0.1 * rng.normal(size=150)
    model = mercer.GaussianProcessRegressor(approximation=approximation, random_state=0)
    expected = clone(model).fit(X, y).score(Q, compute_surface(Q))
    first, *batches = np.split(np.arange(150), batch_offsets)
    mercer.save(model.partial_fit(X[first], y[first]), tmp_path / "model")
    model = mercer.load(tmp_path / "model")
    for rows in batches:
        model.partial_fit(X[rows], y[rows])
    assert model.score(Q, compute_surface(Q)) > expected - 0.005
    assert model.noise_ == pytest.approx(0.01, rel=0.4)


@pytest.mark.parametrize("start", ["constant", "flat"])
def test_batch_that_contradicts_the_parameters_triggers_a_refit(rng, start):
    x = np.linspace(0, 10, 200)[:, None]
    y = np.maximum(x[:, 0] - 7, 0) ** 2 + (start == "flat") * 0.01 * rng.normal(size=200)
    model = mercer.GaussianProcessRegressor().fit(x[:130], y[:130]).partial_fit(x[130:], y[130:])
    assert model.score(x, y) > 0.99
