"""Gaussian processes, against GPyTorch, GPBoost and scikit-learn."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import signal
from sklearn.base import BaseEstimator
from sklearn.gaussian_process import kernels as sklearn_kernels
from sklearn.metrics import log_loss

import mercer
from benchmarks import jobs
from benchmarks.data import DataSplit, load_split
from benchmarks.timing import Job, JobFactory, Row

type MeanAndStd = tuple[np.ndarray, np.ndarray]
type Predictor = Callable[[np.ndarray], MeanAndStd]
#: Fits a model to X and y.
type FitFunction = Callable[[np.ndarray, np.ndarray], Predictor]


def format_predictive_scores(mean: np.ndarray, std: np.ndarray, y: np.ndarray) -> str:
    """Describe the RMSE, the mean negative log density and the coverage of the 95% interval."""
    z = (y - mean) / std
    error = np.sqrt(np.mean((y - mean) ** 2))
    twice_nll = z**2 + np.log(2 * np.pi * std**2)
    return f"error {error:.4f}, NLL {twice_nll.mean() / 2:.4f}, band {np.mean(abs(z) < 1.96):.1%}"


def _prepare_job(fit: FitFunction, data: DataSplit, module: str = "mercer") -> JobFactory:
    """Return a factory for the job ``fit(data.X, data.y)``, which needs the library `module`."""

    def make_job() -> Job:
        __import__(module)
        return Job(
            lambda: fit(data.X, data.y),
            lambda predict: format_predictive_scores(*predict(data.X_test), data.y_test),
            lambda: fit(data.X[:500], data.y[:500]),
        )

    return make_job


def _make_mercer_fit(**parameters: Any) -> FitFunction:
    def fit(X: np.ndarray, y: np.ndarray) -> Predictor:
        model = mercer.GaussianProcessRegressor(**parameters).fit(X, y)
        return lambda queries: model.predict(queries, return_std=True)

    return fit


def fit_gpytorch(X: np.ndarray, y: np.ndarray, device: str = "cpu") -> Predictor:
    """Fit the model of GPyTorch's tutorial in float32, with ARD, by 50 steps of Adam."""
    import gpytorch as gp
    import torch

    class Model(gp.models.ExactGP):
        def forward(self, x: torch.Tensor) -> gp.distributions.MultivariateNormal:
            return gp.distributions.MultivariateNormal(self.mean_module(x), self.kernel(x))

    inputs, targets = (torch.tensor(array, dtype=torch.float32, device=device) for array in (X, y))
    model = Model(inputs, targets, gp.likelihoods.GaussianLikelihood())
    model.mean_module = gp.means.ConstantMean()
    model.kernel = gp.kernels.ScaleKernel(gp.kernels.RBFKernel(ard_num_dims=X.shape[1]))
    model.to(device)
    adam = torch.optim.Adam(model.parameters(), lr=0.1)
    likelihood = gp.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    for _ in range(50):
        adam.zero_grad()
        (-likelihood(model(inputs), targets)).backward()
        adam.step()

    def predict(queries: np.ndarray) -> MeanAndStd:
        with torch.no_grad():
            prediction = model.eval().likelihood(
                model(torch.tensor(queries, dtype=torch.float32, device=device))
            )
            return prediction.mean.cpu().numpy(), prediction.stddev.cpu().numpy()

    return predict


def _fit_gpboost(X: np.ndarray, y: np.ndarray) -> Predictor:
    import gpboost

    model = gpboost.GPModel(
        gp_coords=X,
        cov_function="matern_ard" if X.shape[1] > 1 else "matern",
        cov_fct_shape=1.5,
        gp_approx="vecchia",
        num_neighbors=20,
    )
    model.fit(y, X=np.ones((len(y), 1)))

    def predict(queries: np.ndarray) -> MeanAndStd:
        prediction = model.predict(
            gp_coords_pred=queries, X_pred=np.ones((len(queries), 1)), predict_var=True
        )
        return prediction["mu"], np.sqrt(prediction["var"])

    return predict


def _generate_series(n_samples: int) -> DataSplit:
    """Generate smoothed white noise, observed at random times with a noise level of 0.1."""
    rng = np.random.default_rng(0)
    window = signal.windows.gaussian(401, 40)
    trajectory = signal.fftconvolve(
        rng.normal(size=4 * n_samples), window / np.linalg.norm(window), "same"
    )
    t = rng.uniform(0, len(trajectory) - 1, n_samples + 5000)
    y = np.interp(t, np.arange(len(trajectory)), trajectory) + 0.1 * rng.normal(size=len(t))
    return DataSplit(
        "a generated series", t[:n_samples, None], y[:n_samples], t[n_samples:, None], y[n_samples:]
    )


def _generate_field(n_samples: int) -> DataSplit:
    """Generate plane waves of many wavelengths on the unit square, with a noise level of 0.1."""
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(n_samples + 10_000, 2))
    y = 0.1 * rng.normal(size=n_samples + 10_000)
    for frequency in 60 * rng.normal(size=(200, 2)) / np.sqrt(rng.gamma(1.5, 1 / 1.5, (200, 1))):
        y += 0.1 * np.cos(X @ frequency + rng.uniform(0, 2 * np.pi))
    return DataSplit("a generated map", X[:n_samples], y[:n_samples], X[n_samples:], y[n_samples:])


def _load_large_datasets(data_directory: Path | None) -> Iterator[DataSplit]:
    """Yield a spatial dataset, a time series and a table."""
    houses = load_split(data_directory, "california")
    yield dataclasses.replace(houses, X=houses.X[:, :2], X_test=houses.X_test[:, :2])
    yield _generate_series(30_000)
    yield load_split(data_directory, "protein", 20_000)


def compare_gp_exact(data_directory: Path | None) -> Iterator[Row]:
    """Exact Gaussian process, beside 50 Adam steps of GPyTorch."""
    data = load_split(data_directory, "kin40k", 3000)
    data.X_test = data.X_test[:2000]
    data.y_test = data.y_test[:2000]
    yield Row(
        data.title,
        _prepare_job(_make_mercer_fit(), data),
        {"GPyTorch": _prepare_job(fit_gpytorch, data, "gpytorch")},
    )


def compare_gp_vecchia(data_directory: Path | None) -> Iterator[Row]:
    """Gaussian process on `Matern(1.5)` with `Vecchia(20)`."""
    mercer_fit = _make_mercer_fit(
        kernel=mercer.kernels.Matern(1.5), approximation=mercer.Vecchia(20)
    )
    for data in _load_large_datasets(data_directory):
        yield Row(
            data.title,
            _prepare_job(mercer_fit, data),
            {"GPBoost": _prepare_job(_fit_gpboost, data, "gpboost")},
        )


def compare_gp_million_points(data_directory: Path | None) -> Iterator[Row]:
    """Gaussian process on `Matern(1.5)` with `Vecchia(30)`, on a million points."""
    mercer_fit = _make_mercer_fit(kernel=mercer.kernels.Matern(1.5), approximation=mercer.Vecchia())
    data = _generate_field(10**6)
    yield Row(data.title, _prepare_job(mercer_fit, data))


def compare_gp_classifier(data_directory: Path | None) -> Iterator[Row]:
    """`GaussianProcessClassifier` on scikit-learn's `1.0 * RBF()`."""

    def format_accuracy(model: BaseEstimator, data: DataSplit) -> str:
        loss = log_loss(data.y_test, model.predict_proba(data.X_test))
        return f"log likelihood {model.log_marginal_likelihood_value_:.2f}, log loss {loss:.4f}"

    for name in ("magic", "spam"):
        data = load_split(data_directory, name, 1500)
        mercer_job, sklearn_job = (
            jobs.prepare_fit(
                f"{module}:GaussianProcessClassifier",
                data,
                format_accuracy,
                kernel=1.0 * sklearn_kernels.RBF(),
            )
            for module in ("mercer", "sklearn.gaussian_process")
        )
        yield Row(data.title, mercer_job, {"scikit-learn": sklearn_job})
