"""Weights, several targets, named terms, incremental fits, gradients and draws."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.base import clone

import mercer
from mercer import GaussianProcessRegressor, kernels
from tests.oracles import assert_close, compute_rbf, measure_peak_megabytes

FIXED = {"noise": 0.1, "amplitude": 2, "fixed": "all", "random_state": 0}
NYSTROEM = mercer.Nystroem(n_components=12)


@pytest.fixture
def dataset(rng):
    X = rng.normal(size=(70, 2))
    return X, np.c_[np.sin(2 * X[:, 0]), 4 + X[:, 1]] + 0.1 * rng.normal(size=(70, 2))


def compute_dense_posterior(K, n_train, Y, noise):
    """Return the kriging mean, covariance and weights at the rows of `K` from `n_train` on."""
    system = np.pad(K[:n_train, :n_train] + np.diag(noise), (0, 1), constant_values=1)
    system[-1, -1] = 0
    cross = np.c_[K[n_train:, :n_train], np.ones(len(K) - n_train)]
    weights = np.linalg.solve(system, cross.T)
    return weights[:n_train].T @ Y, K[n_train:, n_train:] - cross @ weights, weights


@pytest.mark.parametrize(
    ("kernel", "approximation"),
    [(kernels.RBF(0.5), None), (kernels.Linear(), None), (kernels.RBF(0.5), NYSTROEM)],
)
def test_weights_and_partial_fit_match_a_dense_solve(rng, dataset, kernel, approximation):
    X, Y = dataset
    w = rng.uniform(0.5, 3, 60)
    model = GaussianProcessRegressor(kernel, approximation=approximation, **FIXED)
    for batch in (np.s_[:40], np.s_[40:41], np.s_[41:60]):
        model.partial_fit(X[batch], Y[batch], w[batch])
    K = Q = 2 * kernel(X)
    if approximation:
        C = model.approximation_.components_
        Q = 2 * kernel(X, C) @ np.linalg.solve(kernel(C), kernel(C, X))
    mean, covariance, _ = compute_dense_posterior(Q, 60, Y[:60], 0.1 / w)
    actual = model.predict(X[60:], return_cov=True)
    assert_close(actual[0], mean, 1e-8)
    assert_close(actual[1][..., 1], covariance + (K - Q)[60:, 60:], 1e-8)
    if isinstance(kernel, kernels.RBF):
        normal = multivariate_normal(cov=Q[:60, :60] + np.diag(0.1 / w))
        expected = normal.logpdf((Y[:60] - model.intercept_).T).sum()
        assert model.log_marginal_likelihood_value_ == pytest.approx(expected)


def test_partial_fit_matches_fit_across_strips_and_under_vecchia(rng):
    X = rng.normal(size=(560, 3))
    y = np.sin(X[:, 0])
    exact = GaussianProcessRegressor(gamma=0.5, fit_intercept=False, **FIXED)
    for model in (exact, clone(exact).set_params(approximation=mercer.Vecchia(8))):
        updated = clone(model).fit(X[:510], y[:510])
        for start in range(510, 550, 10):
            updated.partial_fit(X[start : start + 10], y[start : start + 10])
        with pytest.raises(ValueError, match="2 targets"):
            updated.partial_fit(X[:2], X[:2, :2])
        assert_close(
            updated.predict(X[550:], True), model.fit(X[:550], y[:550]).predict(X[550:], True), 1e-9
        )


@pytest.mark.parametrize("approximation", [None, NYSTROEM, mercer.Vecchia(10)], ids=repr)
def test_learning_is_invariant_to_weight_and_target_units(rng, dataset, approximation):
    X, Y = dataset
    w = rng.integers(0, 4, 70)
    model = GaussianProcessRegressor(kernels.Matern(), approximation=approximation, random_state=0)
    expected = np.array(model.fit(X, Y, w).predict(X, True))
    assert_close(model.fit(X, Y * [1, 1e4], 100 * w).predict(X, True), expected * [1, 1e4], 1e-4)
    assert_close(model.fit(X.repeat(w, 0), Y.repeat(w, 0)).predict(X, True), expected, 1e-4)
    assert_close(model.fit(X, Y, w + 1e-7).predict(X, True), expected, 1e-3)


@pytest.mark.parametrize(
    ("kernel", "approximation"),
    [
        (
            kernels.Matern(2.5) * kernels.Periodic(period=[3, 2])
            + kernels.Laplacian().on([1]) ** 2
            + kernels.Linear(),
            None,
        ),
        (
            kernels.Function(compute_rbf, {"gamma": 0.4})
            + 2 * kernels.Polynomial(2).named("a")
            + 1,
            NYSTROEM,
        ),
        (kernels.Polynomial(2), None),
        (kernels.RBF(), mercer.RandomFourierFeatures(20)),
    ],
)
def test_gradients_match_central_differences(rng, dataset, kernel, approximation):
    model = GaussianProcessRegressor(kernel, approximation=approximation, **FIXED).fit(*dataset)
    X_test = rng.normal(size=(4, 2))
    expected = [
        np.subtract(model.predict(X_test + h, True), model.predict(X_test - h, True)) / 2e-5
        for h in 1e-5 * np.eye(2)
    ]
    for actual, reference in zip(
        model.predict_gradient(X_test, True), np.stack(expected, 2), strict=True
    ):
        assert_close(actual, reference, 1e-5)


def test_named_terms_are_learned_within_bounds_and_predicted_separately(rng):
    t = rng.uniform(0, 60, (150, 1))
    trend = 30 * np.sin(t[:, 0] / 20)
    season = np.sin(2 * np.pi * t[:, 0] / 7)
    kernel = kernels.RBF().named("trend") + (kernels.RBF(1e-6) * kernels.Periodic()).named("season")
    bounds = {"season__period": (5, 9), "noise": (0.02, 1)}
    model = GaussianProcessRegressor(kernel, fixed=["season__gamma"], bounds=bounds)
    model.fit(t, y := trend + season + 0.1 * rng.normal(size=150))
    learned = model.kernel_.part("season")
    assert (learned.k1.gamma, model.noise_) == pytest.approx((1e-6, 0.02))
    assert learned.k2.period == pytest.approx(7, rel=0.01)
    assert learned.weight != 1
    terms = model.predict_parts(t, return_std=True)
    assert_close(sum(mean for mean, _ in terms.values()), model.predict(t), 1e-9)
    assert np.std(terms["season"][0] - season) < 0.1
    K = model.amplitude_ * np.tile(learned(t), (2, 2))
    K[:150, :150] = model.amplitude_ * model.kernel_(t)
    system = np.pad(K[:150, :150] + 0.02 * np.eye(150), (0, 1), constant_values=1)
    system[-1, -1] = 0
    cross = np.pad(K[150:, :150], ((0, 0), (0, 1)))
    variance = K[150:, 150:] - cross @ np.linalg.solve(system, cross.T)
    assert_close(terms["season"][1], variance.diagonal() ** 0.5, 1e-5)
    assert model.log_marginal_likelihood(model.theta_) == pytest.approx(
        multivariate_normal(cov=system[:-1, :-1]).logpdf(y - model.intercept_)
    )


def test_terms_of_a_linear_model_add_up_to_the_prediction(dataset):
    X, Y = dataset
    model = GaussianProcessRegressor(
        kernels.Linear().on([0]) + kernels.Linear().on([1]), **FIXED
    ).fit(X, Y[:, 1])
    terms = model.predict_parts(X)
    assert_close(sum(terms.values()), model.predict(X), 1e-9)
    assert np.polyfit(X[:, 1], terms["term 1"], 1)[0] == pytest.approx(1, abs=0.05)


def test_composite_kernel_prints_as_its_formula():
    text = "(RBF(gamma=2) + 0.5 * Linear().on([0])) ** 2 * (RBF() * Periodic()).named('season')"
    kernel = eval(text, vars(kernels))
    assert repr(kernel) == text
    assert str(1.23456789 * kernels.RBF(9.87654321e-9)) == "1.23 * RBF(gamma=9.88e-09)"
    assert clone(kernel).set_params(season__period=3).k2.k2.period == 3
    with pytest.raises(ValueError, match="ambiguous"):
        kernel.set_params(season__length_scale=3)


def test_function_kernel_is_learned_or_else_evaluated_once(dataset):
    X = dataset[0]
    y = dataset[1][:, 0]
    pair_counts = []

    def count_and_evaluate(A, B):
        pair_counts.append(len(A) * len(B))
        return compute_rbf(A, B, 0.5)

    GaussianProcessRegressor(kernels.Function(count_and_evaluate) + kernels.Matern()).fit(X, y)
    assert sum(pair_counts) < 1.05 * 70**2
    options = {"bounds": {"gamma": (1e-3, 1e3)}, "amplitude": 1}
    expected = GaussianProcessRegressor(kernels.RBF(0.5), **options).fit(X, y).kernel_.gamma
    actual = (
        GaussianProcessRegressor(kernels.Function(compute_rbf, {"gamma": 0.5}), **options)
        .fit(X, y)
        .kernel_.parameters
    )
    assert actual["gamma"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("kernel", "approximation"),
    [
        (kernels.RBF(8.0) + 0.01 * kernels.Matern(0.5, 1.0), None),
        (kernels.RBF(2.0), mercer.Vecchia(15)),
    ],
)
def test_draws_at_many_points_have_the_posterior_covariance(rng, kernel, approximation):
    X = rng.uniform(-1, 1, (100, 2))
    X_test = rng.uniform(-1.2, 1.2, (3100, 2))
    model = GaussianProcessRegressor(kernel, approximation=approximation, **FIXED).fit(
        X, np.sin(3 * X[:, 0])
    )
    assert measure_peak_megabytes(lambda: model.sample_y(X_test)) < 8 * 3100**2 / 2**20
    draws = model.sample_y(X_test, 500)[:200]
    mean, C = model.predict(X_test[:200], return_cov=True)
    whitened = np.linalg.solve(np.linalg.cholesky(C + 1e-4 * np.eye(200)), draws - mean[:, None])
    expected = np.trace(np.linalg.solve(C + 1e-4 * np.eye(200), C))
    assert np.square(whitened).sum(axis=0).mean() == pytest.approx(expected, rel=0.05)
    assert_close(draws.std(axis=1), C.diagonal() ** 0.5, 0.15)
