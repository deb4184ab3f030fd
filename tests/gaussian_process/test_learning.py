"""What a Gaussian process learns does not depend on the form of the data, and it is calibrated."""

import _thread
import pickle
import threading
import time

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone

from mercer import (
    GaussianProcessRegressor,
    IncompleteCholesky,
    Nystroem,
    RandomFourierFeatures,
    kernels,
)
from mercer.backends.dataset import Dataset
from mercer.gaussian_process.evidence import Evidence
from mercer.gaussian_process.prior import Prior
from tests.oracles import assert_close, compute_rbf, measure_peak_megabytes

APPROXIMATIONS = [None, Nystroem(n_components=20), IncompleteCholesky(20)]


def compute_coverage(model, X, y):
    mean, std = model.predict(X, return_std=True)
    return np.mean(np.abs(y - mean) < 1.96 * std)


@pytest.mark.parametrize("approximation", [None, Nystroem(n_components=15)], ids=repr)
def test_intercept_matches_ordinary_kriging(rng, approximation):
    X = rng.normal(size=(80, 2))
    y = 5 + rng.normal(size=80)
    X_test = 2 * rng.normal(size=(7, 2))
    options = {"noise": 0.3, "amplitude": 1, "fixed": "all", "gamma": 0.5}
    model = GaussianProcessRegressor(approximation=approximation, **options).fit(X, y)
    Q = compute_rbf(X_all := np.r_[X, X_test], X_all, 0.5)
    if approximation:
        C = model.approximation_.components_
        Q = compute_rbf(X_all, C, 0.5) @ np.linalg.solve(
            compute_rbf(C, C, 0.5), compute_rbf(C, X_all, 0.5)
        )
    system = np.pad(Q[:80, :80] + 0.3 * np.eye(80), (0, 1), constant_values=1)
    system[-1, -1] = 0
    cross = np.c_[Q[80:, :80], np.ones(7)]
    coef = np.linalg.solve(system, np.r_[y, 0])
    expected = compute_rbf(X_test, X_test, 0.5) - cross @ np.linalg.solve(system, cross.T)
    assert_close(model.predict(X_test), cross @ coef, 1e-9)
    assert_close(model.predict(X_test, return_cov=True)[1], expected, 1e-8)
    assert_close(model.predict(X_test, return_std=True)[1], expected.diagonal() ** 0.5, 1e-8)
    assert model.intercept_ == pytest.approx(coef[-1])


@pytest.mark.parametrize("approximation", APPROXIMATIONS, ids=repr)
@pytest.mark.parametrize(
    "kernel", ["linear", kernels.Linear() + kernels.RBF()], ids=["linear", "sum"]
)
def test_linear_trend_is_recovered_from_calendar_years(rng, kernel, approximation):
    x = rng.uniform(1990, 2020, (100, 1))
    y = 2 * (x[:, 0] - 1990) + rng.normal(size=100)
    slope, intercept = np.polyfit(x[:, 0], y, 1)
    model = GaussianProcessRegressor(kernel, approximation=approximation, random_state=0)
    assert model.fit(x, y).intercept_ == pytest.approx(intercept, rel=1e-2)
    variants = [x, x + 1.7e9, 1e-6 * x, sparse.csr_array(x + 1e4)]
    variants += [da.from_array(x + 1e4, 40)] * isinstance(approximation, Nystroem)
    for X in variants:
        assert_close(np.asarray(model.fit(X, y).predict(X)), slope * x[:, 0] + intercept, 2e-3)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("n_irrelevant", [0, 31, 300])
def test_relevant_feature_is_found_among_many_in_other_units(rng, n_irrelevant, container):
    X = rng.normal(size=(200, 2)) * [1, 1000]
    y = np.sin(X[:, 0]) + 0.1 * rng.normal(size=200)
    X = container(np.c_[X, rng.normal(size=(200, n_irrelevant))])
    assert GaussianProcessRegressor().fit(X[:100], y[:100]).score(X[100:], y[100:]) > 0.96


@pytest.mark.parametrize("kernel", [kernels.RBF(), kernels.Laplacian()], ids=repr)
def test_wide_sparse_samples_give_the_dense_result(rng, kernel):
    X = rng.normal(size=(120, 400)) * (rng.random((120, 400)) < 0.02)
    X[:, 0] = 1e3 + rng.normal(size=120)
    y = np.sin(X[:, 0]) + 0.1 * rng.normal(size=120)
    actual, expected = (
        GaussianProcessRegressor(kernel).fit(Z[:90], y[:90]).predict(Z[90:], return_std=True)
        for Z in (sparse.csr_array(X), X)
    )
    assert_close(actual, expected, 1e-5)


def test_fit_on_fifty_thousand_sparse_columns_stays_sparse(rng):
    x = rng.normal(size=(300, 1))
    X = sparse.hstack([1e-3 * x, sparse.random_array((300, 50_000), density=4e-4, rng=rng)]).tocsr()
    y = np.sin(x[:, 0]) + 0.1 * rng.normal(size=300)
    model = GaussianProcessRegressor()
    model.fit(X[:20], y[:20])
    assert (
        measure_peak_megabytes(lambda: model.fit(X[:200], y[:200])) < 30
    )  # dense, X would take 76
    assert model.score(X[200:], y[200:]) > 0.95


def test_fine_detail_is_found_along_one_of_several_features(rng):
    X = rng.uniform(size=(700, 5))
    y = np.sin(150 * X[:, 2]) + 0.1 * rng.normal(size=700)
    assert GaussianProcessRegressor().fit(X[:450], y[:450]).score(X[450:], y[450:]) > 0.95


@pytest.mark.parametrize("unit", [1, 1e-4, 86400])
def test_period_is_found_in_any_unit(rng, unit):
    x = rng.uniform(0, 56, (100, 1))
    model = GaussianProcessRegressor(kernels.Periodic()).fit(
        x * unit, np.sin(2 * np.pi * x[:, 0] / 7)
    )
    assert model.kernel_.period == pytest.approx(7 * unit)


def compute_sine(x, period):
    return np.sin(2 * np.pi * x / period)


@pytest.mark.parametrize(
    ("kernel", "signal", "periods", "approximation"),
    [
        (kernels.Periodic(), lambda x: compute_sine(x, 7) + 2 * compute_sine(x, 3.5), [7], None),
        (
            kernels.Periodic() + kernels.RBF(),
            lambda x: compute_sine(x, 7) + 5 * np.sin(x / 17) + x / 20,
            [7],
            None,
        ),
        (
            kernels.Periodic() * kernels.RBF(),
            lambda x: compute_sine(x, 7) * np.cos(x / 90),
            [7],
            None,
        ),
        (
            kernels.Periodic() + kernels.Periodic(),
            lambda x: compute_sine(x, 7) + compute_sine(x, 23.3),
            [7, 23.3],
            None,
        ),
        (
            kernels.Linear() + kernels.Periodic(),
            lambda x: compute_sine(x, 7) + x,
            [7],
            Nystroem(n_components=20),
        ),
    ],
    ids=["harmonic", "sum", "product", "two", "approximate"],
)
def test_periods_are_found_in_a_daily_series(rng, kernel, signal, periods, approximation):
    x = np.arange(130.0)
    model = GaussianProcessRegressor(kernel, approximation=approximation, random_state=0)
    model.fit(1e6 + x[:, None], signal(x) + 0.1 * rng.normal(size=130))
    actual = [
        value for name, value in model.kernel_.get_learnable_params().items() if "period" in name
    ]
    assert sorted(actual) == pytest.approx(periods, rel=0.01)


def test_intervals_are_calibrated_on_few_rows_of_many_features():
    coverages = []
    for rng in map(np.random.default_rng, range(5)):
        X = rng.uniform(0, 1, (1050, 20))
        y = np.sin(3 * X[:, 0]) + X[:, 19] + 0.3 * rng.normal(size=1050)
        coverages.append(
            compute_coverage(GaussianProcessRegressor().fit(X[:50], y[:50]), X[50:], y[50:])
        )
    assert 0.9 < np.mean(coverages) < 0.98


@pytest.mark.parametrize(
    "approximation", [*APPROXIMATIONS, RandomFourierFeatures(n_components=20)], ids=repr
)
def test_intervals_are_calibrated_under_a_coarse_approximation(rng, approximation):
    X = rng.normal(size=(2400, 3))
    y = np.sin(2 * X).sum(axis=1) + 0.05 * rng.normal(size=2400)
    model = GaussianProcessRegressor(approximation=approximation, random_state=0).fit(
        X[:400], y[:400]
    )
    assert 0.92 < compute_coverage(model, X[400:], y[400:]) < 0.98
    if approximation:  # the approximation error counts as noise
        assert model.noise_ == pytest.approx(np.mean((model.predict(X) - y)[400:] ** 2), rel=0.3)


@pytest.mark.parametrize(
    "approximation",
    [RandomFourierFeatures(n_components=150), IncompleteCholesky(100, tol=1e-3)],
    ids=repr,
)
def test_length_scale_suits_the_features_that_predict(rng, approximation):
    x = rng.uniform(0, 100, (1000, 1))
    f = np.sin(x[:, 0]) + np.sin(0.37 * x[:, 0])
    model = GaussianProcessRegressor(approximation=approximation, random_state=0)
    assert model.fit(x, f + 0.02 * rng.normal(size=1000)).score(x, f) > 0.999


def test_log_density_on_protein_beats_a_constant_model(data_directory):
    with np.load(data_directory / "protein.npz") as file:
        table = np.random.default_rng(0).permutation(np.c_[file["X"], file["y"]])[:7000]
    table = (table - table.mean(axis=0)) / table.std(axis=0)
    model = GaussianProcessRegressor(
        kernels.Matern(1.5), approximation=Nystroem(n_components=50), random_state=0
    )
    mean, std = model.fit(table[:5000, :-1], table[:5000, -1]).predict(table[5000:, :-1], True)
    z = (table[5000:, -1] - mean) / std
    assert np.mean(z**2 + np.log(2 * np.pi * std**2)) / 2 < 1.25  # a constant's is 1.42


@pytest.mark.parametrize(
    ("n_samples", "n_features", "kernel", "approximation"),
    [
        (80, 4, kernels.Linear() + 1 + kernels.RBF(), None),
        (410, 2, "rbf", None),
        (300, 4, kernels.Matern(), APPROXIMATIONS[1]),
    ],
    ids=["sum", "sampled", "approximate"],
)
def test_predictions_do_not_depend_on_the_input_format(
    rng, n_samples, n_features, kernel, approximation
):
    X = rng.normal(size=(n_samples, n_features)).astype(np.float32).astype(float)
    y = np.sin(2 * X[:, 0]) + X[:, -1] + 0.2 * rng.normal(size=n_samples)
    model = GaussianProcessRegressor(kernel, approximation=approximation, random_state=0)

    def fit_and_predict(X, y=y, rows=slice(None), **options):
        fitted = clone(model).set_params(**options).fit(X[rows], y[rows])
        return np.array(fitted.predict(X, return_std=True))

    expected = fit_and_predict(X)
    # A linear term needs one unit for all features.
    units = 1e3 if isinstance(kernel, kernels.Sum) else np.logspace(-3, 3, n_features)
    rescaled = fit_and_predict(X * units + 1e4, 1e-5 * y + 7)
    assert_close((rescaled - [[7], [0]]) * 1e5, expected, 1e-5)
    assert_close(fit_and_predict(sparse.csr_array(np.pad(X, ((0, 0), (0, 200))))), expected, 1e-5)
    assert_close(
        fit_and_predict(X + 1e-9 * rng.normal(size=X.shape), y + 1e-9 * rng.normal(size=n_samples)),
        expected,
        1e-5,
    )
    if approximation:
        assert_close(fit_and_predict(da.from_array(X, (77, n_features))), expected, 1e-5)
        assert_close(
            fit_and_predict(pd.DataFrame(X, dtype=np.float32), cache_size=0.5), expected, 1e-5
        )
    else:
        assert_close(fit_and_predict(X, rows=rng.permutation(n_samples)), expected, 1e-5)


@pytest.mark.parametrize("approximation_class", [Nystroem, RandomFourierFeatures])
def test_low_rank_fit_and_model_use_little_memory(rng, approximation_class):
    X = rng.normal(size=(60_000, 5))
    model = GaussianProcessRegressor(
        approximation=approximation_class(n_components=100), fixed="all", cache_size=12
    )
    model.fit(X[:200], X[:200, 0])
    assert measure_peak_megabytes(lambda: model.fit(X, X[:, 0] + X[::-1, 1])) < 12
    assert len(pickle.dumps(model)) < X.nbytes / 5


def test_learning_respects_a_small_cache_size(rng):
    X = rng.normal(size=(300, 3))
    model = GaussianProcessRegressor(cache_size=2).fit(X[:30], X[:30, 0])
    assert measure_peak_megabytes(lambda: model.fit(X, np.sin(X[:, 0]) + 0.1 * X[::-1, 1])) < 2


def test_float32_gradient_is_close_to_the_exact_one(rng):
    data = Dataset(X := rng.normal(size=(900, 3)), np.sin(X[:, 0]) + 0.1 * rng.normal(size=900))
    prior = Prior(kernels.RBF(np.array([0.3, 0.1, 0.2])), 1.0, 0.02, intercept=True)
    actual = Evidence(prior, data, allow_float32=True).compute_gradient(prior.get_parameters())
    expected = Evidence(prior, data).compute_gradient(prior.get_parameters())
    for name, value in expected.items():
        assert_close(actual[name], value, 1e-3)


def test_keyboard_interrupt_stops_sampling(rng, monkeypatch):
    model = GaussianProcessRegressor().fit(X := rng.normal(size=(30, 1)), X[:, 0])
    done = threading.Event()

    def interrupt_and_wait(A):  # on the main thread, LAPACK would block signals until it returned
        assert threading.current_thread() is not threading.main_thread()
        _thread.interrupt_main()
        done.wait(5)

    monkeypatch.setattr(np.linalg, "eigh", interrupt_and_wait)
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        model.sample_y(rng.normal(size=(600, 1)))
    done.set()
    assert time.monotonic() - start < 5
