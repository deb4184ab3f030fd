"""The regressor, against scikit-learn, dense formulas and real data."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal
from sklearn import gaussian_process as sklearn_gp

from mercer import GaussianProcessRegressor, Nystroem, RandomFourierFeatures, kernels
from mercer.backends.dataset import Dataset
from mercer.gaussian_process.evidence import Evidence
from mercer.gaussian_process.low_rank import VariationalEvidence
from mercer.gaussian_process.prior import Prior
from tests.kernels.test_vector import Cauchy
from tests.oracles import assert_close, compute_rbf, measure_peak_megabytes


@pytest.mark.parametrize(
    ("kernel", "sklearn_kernel"),
    [
        (kernels.Matern(1.5, [1, 2.0]), sklearn_gp.kernels.Matern([1, 2.0])),
        (kernels.Linear() + 1, sklearn_gp.kernels.DotProduct()),
    ],
)
def test_predictions_match_scikit_learn_at_fixed_parameters(rng, kernel, sklearn_kernel):
    X = rng.normal(size=(300, 2))
    y = rng.normal(size=300)
    X_test = rng.normal(size=(9, 2))
    options = {"noise": 0.1, "amplitude": 2, "fixed": "all", "fit_intercept": False}
    mercer_model = GaussianProcessRegressor(kernel, **options).fit(X, y)
    sklearn_model = sklearn_gp.GaussianProcessRegressor(
        2 * sklearn_kernel, alpha=0.1, optimizer=None
    ).fit(X, y)
    for request in ({"return_std": True}, {"return_cov": True}):
        predictions = (model.predict(X_test, **request) for model in (mercer_model, sklearn_model))
        for actual, expected in zip(*predictions, strict=True):
            assert_close(actual, expected, 1e-9)
    assert mercer_model.log_marginal_likelihood_value_ == pytest.approx(
        sklearn_model.log_marginal_likelihood_value_
    )
    assert_close(
        np.cov(mercer_model.sample_y(X_test, 40000)),
        sklearn_model.predict(X_test, return_cov=True)[1],
        0.03,
    )


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.RBF([0.3, 1.0]),
        kernels.Matern(0.5, [1.0, 2.0]) + kernels.Matern(1.2, 1.0),
        kernels.Matern(2.5) * kernels.Periodic([1.0, 2], 3.0) + 0.5,
        2 * kernels.RationalQuadratic(1.0, 0.7).on([1]) ** 2,
        (kernels.Polynomial(2) + kernels.Laplacian([1.0, 0.5])).normalized(),
        Cauchy(0.4) + kernels.Linear(),
    ],
    ids=repr,
)
@pytest.mark.parametrize(("intercept", "rank"), [(False, 0), (True, 0), (False, 9), (True, 9)])
def test_likelihoods_and_gradients_match_dense_formulas(rng, kernel, intercept, rank):
    n_samples = 290 if intercept else 60
    X = rng.normal(size=(n_samples, 2))
    y = rng.normal(size=n_samples)
    C = 2 * rng.normal(size=(rank, 2))
    prior = Prior(kernel.resolve_params(Dataset(X)), 1.3, 0.4, intercept)
    data = Dataset(X, y)
    evidence = VariationalEvidence(prior, data, C, 0) if rank else Evidence(prior, data)

    def compute_likelihood(prior):
        K = Q = prior.kernel(X)
        if rank:
            K_centers = prior.kernel(C) * (1 + 1e-9 * np.eye(rank))
            Q = prior.kernel(X, C) @ np.linalg.solve(K_centers, prior.kernel(C, X))
        A = prior.amplitude * Q + prior.noise * np.eye(n_samples)
        z = y
        if intercept:  # the differences from one row do not see it
            A = A[1:, 1:] - A[1:, :1] - A[:1, 1:] + A[0, 0]
            z = y[1:] - y[0]
        deviance = z @ np.linalg.solve(A, z) + np.linalg.slogdet(2 * np.pi * A)[1]
        return -(deviance + prior.amplitude * np.trace(K - Q) / prior.noise) / 2

    assert evidence.value == pytest.approx(compute_likelihood(prior))
    gradient = evidence.compute_gradient(prior.get_parameters())
    for name, value in prior.get_parameters().items():
        direction = rng.normal(size=np.shape(value))
        up, down = (
            compute_likelihood(prior.replace_parameters({name: value * np.exp(h * direction)}))
            for h in (1e-5, -1e-5)
        )
        assert np.sum(gradient[name] * direction) == pytest.approx(
            (up - down) / 2e-5, rel=1e-5, abs=1e-6
        )


@pytest.mark.parametrize("kernel", ["rbf", kernels.Matern(2.5), kernels.RBF(length_scale=1.0)])
@pytest.mark.parametrize(
    ("x_unit", "y_unit", "frequency"), [(1, 1, 1), (1e4, 1e-7, 1), (1e-5, 1e8, 3)]
)
def test_fit_is_invariant_to_units(rng, kernel, x_unit, y_unit, frequency):
    X = rng.uniform(0, 10, (60 * frequency, 1))
    grid = np.linspace(0, 10, 200)[:, None]
    y = np.sin(frequency * X[:, 0]) + 0.1 * rng.normal(size=len(X)) + 50
    model = GaussianProcessRegressor(kernel).fit(X * x_unit, y * y_unit)
    assert model.score(grid * x_unit, (np.sin(frequency * grid[:, 0]) + 50) * y_unit) > 0.99
    assert model.noise_**0.5 / y_unit == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize(
    "kernel", [kernels.Linear() + kernels.Constant(), kernels.Linear() ** 1 + kernels.Constant()]
)
def test_linear_kernel_extrapolates_almost_noiseless_data(rng, kernel):
    X = rng.uniform(0, 1000, (50, 1))
    model = GaussianProcessRegressor(kernel, noise=1e-10).fit(X, 2 * X[:, 0] + 1)
    mean, std = model.predict(X + 100, return_std=True)
    assert_close(mean, 2 * X[:, 0] + 201, 1e-8)
    assert ((std > 0) & (std < 1e-2)).all()


@pytest.mark.parametrize("offset", [1e3, 1e6, 1.7e9])
def test_linear_kernel_fits_data_far_from_the_origin(rng, offset):
    X = rng.normal(size=(100, 2))
    model = GaussianProcessRegressor(kernels.Linear() + kernels.Constant())
    model.fit(X + offset, X[:, 0] + 0.1 * rng.normal(size=100))
    assert model.score(X + offset, X[:, 0]) > 0.99


def test_fixed_parameters_keep_their_values(rng):
    X = rng.normal(size=(50, 1))
    kernel = kernels.RBF(0.3) + kernels.Periodic(period=2.0)
    model = GaussianProcessRegressor(kernel, noise=0.2, fixed=["k2__period"]).fit(
        X, np.sin(X[:, 0])
    )
    assert (model.noise_, model.kernel_.k2.period, kernel.k1.gamma) == (0.2, 2.0, 0.3)
    assert model.kernel_.k1.gamma != 0.3
    with pytest.raises(ValueError, match="k2__period"):
        GaussianProcessRegressor(kernel, fixed=["period"]).fit(X, X[:, 0])


def test_nystroem_posterior_is_the_projected_process(rng):
    X = rng.normal(size=(200, 2))
    y = rng.normal(size=200)
    X_test = rng.normal(size=(7, 2))
    options = {"noise": 0.3, "amplitude": 1, "fixed": "all", "fit_intercept": False, "gamma": 0.5}
    model = GaussianProcessRegressor(approximation=Nystroem(n_components=15), **options).fit(X, y)
    C = model.approximation_.components_
    X_all = np.r_[X, X_test]
    Q = compute_rbf(X_all, C, 0.5) @ np.linalg.solve(
        compute_rbf(C, C, 0.5), compute_rbf(C, X_all, 0.5)
    )
    A = Q[:200, :200] + 0.3 * np.eye(200)
    mean, covariance = model.predict(X_test, return_cov=True)
    assert_close(mean, Q[200:, :200] @ np.linalg.solve(A, y), 1e-8)
    assert_close(
        covariance,
        compute_rbf(X_test, X_test, 0.5) - Q[200:, :200] @ np.linalg.solve(A, Q[:200, 200:]),
        1e-8,
    )
    assert model.log_marginal_likelihood_value_ == pytest.approx(
        multivariate_normal(cov=A).logpdf(y)
    )


@pytest.mark.parametrize("approximation_class", [Nystroem, RandomFourierFeatures])
def test_low_rank_variance_reverts_to_the_prior_far_from_the_data(rng, approximation_class):
    X = rng.uniform(0, 10, (500, 1))
    options = {"fit_intercept": False, "random_state": 0}
    model = GaussianProcessRegressor(approximation=approximation_class(n_components=60), **options)
    model.fit(X, np.sin(X[:, 0]) + 0.1 * rng.normal(size=500))
    std_inside, std_outside = model.predict([[5], [500]], return_std=True, with_noise=False)[1]
    assert std_inside < 0.03
    assert std_outside**2 == pytest.approx(model.amplitude_)


def test_memory_is_bounded_in_prediction_and_checked_in_fit(rng):
    X = rng.normal(size=(500, 1))
    queries = rng.normal(size=(100_000, 1))
    model = GaussianProcessRegressor(noise=0.1, fixed="all").fit(X, X[:, 0])
    model.predict(X, return_std=True)
    assert measure_peak_megabytes(lambda: model.predict(queries, return_std=True)) < 30
    with pytest.raises(MemoryError, match="approximation=Nystroem"):
        model.fit(queries, queries[:, 0])


def test_intervals_have_nominal_coverage_on_kin40k(data_directory):
    with np.load(data_directory / "kin40k.npz") as file:
        X = file["X"]
        y = file["y"]
    mean, std = GaussianProcessRegressor().fit(X[:1500], y[:1500]).predict(X[-5000:], True)
    assert np.mean(np.abs(y[-5000:] - mean) < 1.96 * std) == pytest.approx(0.95, abs=0.02)


def test_trend_and_seasonal_kernel_forecasts_co2(data_directory):
    table = pd.read_csv(data_directory / "co2.csv")
    past = table[table.year < 1993]
    future = table[table.year >= 1993]
    seasons = kernels.RBF(length_scale=100) * kernels.Periodic(period=1.0)
    kernel = kernels.RBF(length_scale=50) + 0.01 * seasons + 0.001 * kernels.RationalQuadratic(1.0)
    model = GaussianProcessRegressor(kernel).fit(past[["time"]], past.co2)
    assert np.sqrt(np.mean((model.predict(future[["time"]]) - future.co2) ** 2)) < 1.5  # ppm


def test_std_is_exact_with_a_factor_of_several_strips(rng):
    X = rng.normal(size=(1100, 3))
    X_test = rng.normal(size=(1500, 3))
    options = {"noise": 0.1, "amplitude": 1, "fixed": "all", "fit_intercept": False}
    model = GaussianProcessRegressor(gamma=0.5, **options).fit(X, X[:, 0])
    K = compute_rbf(X, X, 0.5) + 0.1 * np.eye(len(X))
    cross = compute_rbf(X, X_test, 0.5)
    expected = np.sqrt(1 - (cross * np.linalg.solve(K, cross)).sum(0))
    assert_close(model.predict(X_test, return_std=True)[1], expected, 1e-9)
    assert_close(model.predict(X_test[:1], return_std=True)[1], expected[:1], 1e-9)
