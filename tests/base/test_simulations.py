"""The statistical claims, by seeded simulation. Bounds are binomial ones, three sigma wide."""

import numpy as np
import pytest

import mercer

APPROXIMATIONS = [
    None,
    mercer.Nystroem(n_components=30),
    mercer.Nystroem(n_components=30, centres="uniform", random_state=0),
    mercer.Nystroem(n_components=30, centres="kmeans"),
    mercer.IncompleteCholesky(30),
    mercer.IncompleteCholesky(30, pivoting="random"),
    mercer.RandomFourierFeatures(30),
]


@pytest.mark.parametrize("approximation", APPROXIMATIONS, ids=repr)
@pytest.mark.parametrize("test", [mercer.hsic_test, mercer.mmd_test])
@pytest.mark.slow
def test_false_positive_rate_matches_level(rng, test, approximation):
    options = {"approximation": approximation, "n_permutations": 39, "random_state": 0}
    pvalues = np.array([test(*rng.normal(size=(2, 90, 30)), **options).pvalue for _ in range(100)])
    assert np.mean(pvalues <= 0.05) < 0.05 + 3 * np.sqrt(0.05 * 0.95 / 100)
    assert pvalues.mean() == pytest.approx(0.5125, abs=3 * np.sqrt(1 / 12 / 100))


@pytest.mark.parametrize("approximation", APPROXIMATIONS, ids=repr)
def test_effect_is_detected_with_each_approximation(rng, approximation):
    X, Y = rng.normal(size=(2, 200, 2))
    options = {"approximation": approximation, "n_permutations": 199, "random_state": 0}
    assert mercer.hsic_test(X, X**2 + Y / 2, **options).pvalue == 0.005
    assert mercer.mmd_test(X, 2 * Y, **options).pvalue == 0.005


def test_shared_centers_do_not_correlate_views(rng):
    X, Y = rng.normal(size=(2, 300, 30))
    model = mercer.KernelCCA(
        alpha=0.3, gamma=0.1, approximation=mercer.Nystroem(n_components=10), random_state=0
    )
    assert model.fit(X, Y).correlations_[0] < 0.5


@pytest.mark.parametrize("weights", ["none", "integers", "precisions"])
def test_spline_interval_covers_true_curve(rng, weights):
    coverages = []
    for _ in range(60):
        x = rng.uniform(0, 10, 150)
        w = {
            "none": np.ones(150),
            "integers": rng.integers(1, 50, 150),
            "precisions": 10 ** rng.uniform(-2, 2, 150),
        }[weights]
        spline = mercer.SmoothingSpline().fit(x, np.sin(x) + 0.2 * rng.normal(size=150) / w**0.5, w)
        mean, std = spline.predict(x, return_std=True)
        coverages.append(np.mean(np.abs(mean - np.sin(x)) < 1.96 * std))
    assert np.mean(coverages) == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize(
    "approximation", [None, mercer.Nystroem(), mercer.RandomFourierFeatures()], ids=repr
)
@pytest.mark.parametrize("quantile", [0.05, 0.5, 0.9])
def test_quantile_matches_fraction_of_new_rows_below(rng, quantile, approximation):
    X = rng.uniform(0, 3, (22_000, 2))
    y = np.sin(2 * X[:, 1]) + X[:, 0] * rng.exponential(size=len(X))
    model = mercer.KernelQuantileRegressor(quantile, approximation=approximation, random_state=0)
    below = y[2000:] < model.fit(X[:2000], y[:2000]).predict(X[2000:])
    assert below.mean() == pytest.approx(
        quantile, abs=3 * np.sqrt(quantile * (1 - quantile) / 1800)
    )


@pytest.mark.parametrize("model", [mercer.OneClassSVM(0.1), mercer.SVDD(0.1)])
def test_nu_matches_fraction_of_new_rows_outside(rng, model):
    X = rng.normal(size=(22_000, 2))
    outside = model.fit(X[:2000]).predict(X[2000:]) < 0
    assert outside.mean() == pytest.approx(0.1, abs=3 * np.sqrt(0.09 / 1800))


@pytest.mark.parametrize("approximation", [None, mercer.Nystroem()], ids=repr)
def test_logistic_probabilities_are_calibrated(rng, approximation):
    X = rng.normal(size=(12_000, 2))
    y = rng.random(len(X)) < 1 / (1 + np.exp(-2 * np.sin(X[:, 0]) - X[:, 1]))
    model = mercer.KernelLogisticRegression(approximation=approximation, random_state=0)
    p = model.fit(X[:2000], y[:2000]).predict_proba(X[2000:])[:, 1]
    for quintile in np.array_split(np.argsort(p), 5):
        assert y[2000:][quintile].mean() == pytest.approx(
            p[quintile].mean(), abs=3 * np.sqrt(0.25 / 330)
        )
