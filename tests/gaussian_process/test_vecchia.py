"""Vecchia's approximation, against brute force and the exact process."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special
from scipy.spatial.distance import cdist
from sklearn.base import clone, is_classifier

import mercer
from mercer import kernels
from mercer.backends.dataset import Dataset
from mercer.backends.neighborhoods.blocks import unpack_lanes
from mercer.backends.neighborhoods.tree import NeighborTree
from mercer.gaussian_process.evidence import Evidence
from mercer.gaussian_process.laplace import LaplaceSolver
from mercer.gaussian_process.local_posterior import LocalPosterior
from mercer.gaussian_process.prior import Prior
from mercer.gaussian_process.vecchia_likelihood import VecchiaEvidence, VecchiaOrdering
from mercer.tables.choices import approximate_if_large, get_model_class
from mercer.tables.encoder import TableEncoder
from tests.oracles import assert_close, compute_rbf

KERNELS = [
    kernels.Matern(1.5, [1.0, 2.0]),
    (kernels.Matern() * kernels.Periodic([1.0, 2], 3.0)).named("a")
    + 0.5
    + 2 * kernels.Matern(1.2).on([1]) ** 2,
    kernels.Function(compute_rbf, {"gamma": 0.4}) + kernels.Matern().normalized(),
]


@given(st.integers(2, 300), st.integers(1, 5), st.integers(1, 12), st.booleans())
def test_tree_order_and_neighbors_match_brute_force(n_samples, n_features, n_neighbors, has_ties):
    Z = np.random.default_rng(n_samples).normal(size=(n_samples, n_features))
    Z = Z.round() if has_ties else Z
    tree = NeighborTree(Z)
    order = tree.compute_max_min_order()
    assert sorted(order) == list(range(n_samples))
    D = cdist(Z[order], Z[order])
    ranks = np.argsort(order)
    min_distances = np.minimum.accumulate(D)  # from the first i + 1 points to each
    np.testing.assert_allclose(min_distances.diagonal(1), min_distances.max(axis=1)[:-1])
    for i, neighbors in enumerate(
        tree.find_nearest(Z[order], n_neighbors, ranks, np.arange(n_samples))
    ):
        actual = np.sort(D[i, ranks[neighbors[neighbors >= 0]]])
        np.testing.assert_allclose(actual, np.sort(D[i, :i])[:n_neighbors])


@pytest.mark.parametrize("kernel", KERNELS, ids=["plain", "composite", "function"])
@pytest.mark.parametrize("intercept", [False, True])
def test_regression_with_all_neighbors_is_exact(rng, kernel, intercept):
    X = rng.normal(size=(20, 2))
    X_test = rng.normal(size=(5, 2))
    data = Dataset(X, rng.normal(size=(20, 2)), rng.uniform(0.5, 2, 20))
    prior = Prior(kernel.resolve_params(data), 1.3, 0.4, intercept, rng.random(20))
    sets = VecchiaOrdering(prior.kernel, X, 19).sort_max_min().build_conditioning_sets()
    vecchia = VecchiaEvidence(prior, data, sets, 0)
    exact = Evidence(prior, data)
    assert vecchia.value == pytest.approx(exact.value, rel=1e-10)
    actual = vecchia.compute_gradient(prior.get_parameters())
    expected = Evidence(prior, data).compute_gradient(prior.get_parameters())
    for name in prior.get_parameters():
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-7, atol=1e-10)
    local = LocalPosterior(
        prior.kernel,
        vecchia.intercept,
        X,
        residuals=data.y - vecchia.intercept,
        shifts=prior.compute_shifts(data),
        precision=vecchia.intercept_precision,
        count=20,
        mean_count=57,
    )
    exact_posterior = exact.build_posterior()
    for predict, tol in [
        (lambda posterior: posterior.predict_moments(X_test), 1e-8),
        (lambda posterior: [posterior.predict_covariance(X_test)], 1e-8),
        (lambda posterior: posterior.predict_gradients(X_test, True), 1e-6),
    ]:
        for actual, expected in zip(predict(local), predict(exact_posterior), strict=True):
            assert_close(actual, expected, tol)


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_classification_with_all_neighbors_is_exact(rng, noise):
    data = Dataset(
        X := rng.normal(size=(20, 2)), X[:, 0] + rng.normal(size=20), rng.uniform(1, 2, 20)
    )
    prior = Prior(KERNELS[0].resolve_params(data), 3.0, noise, True)
    sets = VecchiaOrdering(prior.kernel, X, 19).sort_max_min().build_conditioning_sets()
    vecchia = LaplaceSolver(data, 50).solve_vecchia(prior, sets, 0, 1e-11)
    exact = LaplaceSolver(data, 50).solve_exact(prior, 1e-10)
    assert vecchia.value == pytest.approx(exact.value, rel=1e-8)
    assert_close(vecchia.mode, exact.mode, 1e-8)
    actual = vecchia.compute_gradient(prior.get_parameters())
    expected = exact.compute_gradient(prior.get_parameters())
    for name, value in prior.get_parameters().items():
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-7, atol=1e-10)
        perturbed = (prior.replace_parameters({name: value * np.exp(h)}) for h in (1e-4, -1e-4))
        up, down = (LaplaceSolver(data, 50).solve_exact(trial, 1e-10).value for trial in perturbed)
        assert np.sum(actual[name]) == pytest.approx((up - down) / 2e-4, abs=1e-6)


def test_likelihood_is_the_product_of_the_conditionals(rng):
    data = Dataset(X := rng.normal(size=(90, 2)), y := rng.normal(size=90))
    prior = Prior(KERNELS[0].resolve_params(data), 1.3, 0.4)
    sets = VecchiaOrdering(prior.kernel, X, 5).sort_max_min().build_conditioning_sets()
    A = 1.3 * KERNELS[0](X)
    A = A + 0.4 * np.eye(90)
    total = 0
    for *neighbors, i in unpack_lanes(sets.members)[:90]:
        neighbors = [j for j in neighbors if j >= 0]
        weights = np.linalg.solve(A[np.ix_(neighbors, neighbors)], A[neighbors, i])
        variance = A[i, i] - weights @ A[neighbors, i]
        total -= (
            (y[i] - weights @ y[neighbors]) ** 2 / variance + np.log(2 * np.pi * variance)
        ) / 2
    assert VecchiaEvidence(prior, data, sets, 0).value == pytest.approx(total)


def test_regressor_resolves_fine_detail_in_any_input_format(rng, tmp_path):
    X = rng.uniform(size=(4500, 3))
    y = np.sin(600 * X[:, 1]) + 0.1 * rng.normal(size=4500)
    model = mercer.GaussianProcessRegressor(kernels.Matern(), approximation=mercer.Vecchia(10))
    mean, std = expected = model.fit(X[:3500], y[:3500]).predict(X[3500:], True)
    assert np.std(mean - y[3500:]) < 0.115
    assert np.mean(abs(mean - y[3500:]) < 1.96 * std) == pytest.approx(0.95, abs=0.02)
    assert model.log_marginal_likelihood(model.theta_) == pytest.approx(
        model.log_marginal_likelihood_value_
    )
    mercer.save(model, tmp_path / "model")
    for restored in (mercer.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_close(restored.predict(X[3500:], True), expected, 1e-12)
    Z = sparse.csr_array(X * [1e3, 1e-3, 1] + 5)
    rows = rng.permutation(3500)
    rescaled = clone(model).set_params(cache_size=0.1).fit(Z[rows], y[rows])
    assert_close(rescaled.predict(Z[3500:], True), expected, 1e-5)


def test_classifier_matches_the_exact_one_on_narrow_stripes(rng):
    x = rng.uniform(0, 70, (700, 1))
    y = rng.random(700) < special.expit(3 * np.sin(x[:, 0]))
    local, exact = (
        mercer.GaussianProcessClassifier(kernels.Matern(), approximation=approximation).fit(x, y)
        for approximation in (mercer.Vecchia(20), None)
    )
    assert exact.log_marginal_likelihood(local.theta_) > exact.log_marginal_likelihood() - 0.5
    assert_close(local.predict_proba(x), exact.predict_proba(x), 0.05)


def test_regressor_with_enough_neighbors_is_exact(rng):
    X = rng.normal(size=(30, 2))
    y = np.sin(2 * X[:, 0]) + 0.2 * rng.normal(size=30)
    exact, local = (
        mercer.GaussianProcessRegressor(approximation=approximation)
        for approximation in (None, mercer.Vecchia(29))
    )
    assert_close(local.fit(X, y).predict(X + 1, True), exact.fit(X, y).predict(X + 1, True), 1e-8)


@pytest.mark.parametrize(
    ("is_classification", "n_rows", "n_features", "expected_type"),
    [
        (False, 4000, 2, type(None)),
        (False, 6000, 2, mercer.Vecchia),
        (False, 6000, 40, mercer.Nystroem),
        (False, np.inf, 2, mercer.Nystroem),  # on Dask
        (True, 4000, 40, mercer.Vecchia),
    ],
)
def test_command_line_approximation_depends_on_the_table_size(
    rng, is_classification, n_rows, n_features, expected_type
):
    table = pd.DataFrame(rng.normal(size=(20, n_features))).add_prefix("x")
    encoder = TableEncoder(dict.fromkeys(table, "number"))
    model = approximate_if_large(get_model_class("gp", is_classification)(), n_rows, table, encoder)
    assert is_classifier(model) == is_classification
    assert type(model.approximation) is expected_type


def test_unsupported_configurations_raise_errors(rng):
    X = rng.normal(size=(400, 2))
    vecchia = mercer.Vecchia(5)
    for model, samples, message in [
        (mercer.KernelRidge(approximation=vecchia), X, "likelihood of a Gaussian process"),
        (mercer.SVC(approximation=vecchia), X, "likelihood of a Gaussian process"),
        (
            mercer.GaussianProcessRegressor(kernels.Spectrum(2), approximation=vecchia),
            ["ab"] * 400,
            "vectors",
        ),
        (mercer.GaussianProcessRegressor(approximation=mercer.Vecchia(0)), X, "n_neighbors"),
        (mercer.GaussianProcessRegressor(approximation=mercer.Vecchia(301)), X, "over 300"),
        (
            mercer.GaussianProcessClassifier(approximation=mercer.Nystroem()),
            X,
            "only approximation=Vecchia",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(samples, np.arange(400) % 2 if "Regr" not in repr(model) else X[:, 0])
    for n_features, advice in [
        (2, "Pass approximation=Vecchia"),
        (50, "Pass approximation=Nystroem"),
    ]:
        with pytest.raises(MemoryError, match=advice):
            mercer.GaussianProcessRegressor(cache_size=1).fit(
                rng.normal(size=(400, n_features)), X[:, 0]
            )
