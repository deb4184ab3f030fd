"""Low-rank fits, Gaussian processes and splines."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.interpolate import make_smoothing_spline
from sklearn import gaussian_process as gp
from sklearn import kernel_approximation, linear_model
from sklearn.pipeline import make_pipeline

import mercer
from benchmarks import accuracy, jobs
from benchmarks.data import DataSplit, load_split
from benchmarks.timing import Job, Row


def _prepare_nystroem_fit(name: str, data: DataSplit, n_centers: int = 2000, **options):
    """Return a factory for the fit of the estimator `name` on `n_centers` Nyström centers."""
    approximation = mercer.Nystroem(n_components=n_centers, random_state=0)
    return jobs.prepare_fit(f"mercer:{name}", data, approximation=approximation, **options)


def compare_nystroem_ridge(data_directory: Path | None) -> Iterator[Row]:
    """Ridge on 2,000 Nyström centres."""
    data = load_split(data_directory, "flights", 150_000)
    features = kernel_approximation.Nystroem(gamma=data.gamma, n_components=2000, random_state=0)
    pipeline = make_pipeline(features, linear_model.Ridge())
    sklearn_job = Job(
        lambda: pipeline.fit(data.X, data.y), lambda model: accuracy.format_score(model, data)
    )
    yield Row(
        data.title,
        _prepare_nystroem_fit("KernelRidge", data, fit_intercept=True),
        {"scikit-learn": lambda: sklearn_job},
    )


def compare_many_centers(data_directory: Path | None) -> Iterator[Row]:
    """Ridge on 5,000 Nyström centres, beside one float32 ZᵀZ and the exact fit."""
    data = load_split(data_directory, "protein")
    options = {"gamma": 0.3, "alpha": 0.01}

    def make_syrk_job() -> Job:
        Z = np.random.default_rng(0).random((len(data.X), 5000), np.float32)
        return Job(lambda: Z.T @ Z, lambda _: "")

    mercer_job = _prepare_nystroem_fit("KernelRidge", data, 5000, **options)
    yield Row(data.title, mercer_job, {"ZᵀZ": make_syrk_job})
    yield Row(
        data.title, mercer_job, {"exact": jobs.prepare_fit("mercer:KernelRidge", data, **options)}
    )


def compare_center_selection(data_directory: Path | None) -> Iterator[Row]:
    """Ways to choose 500 Nyström centres, with the mean of k(x, x) − ‖φ(x)‖² on new rows."""
    for name in ("flights", "protein", "adult"):
        data = load_split(data_directory, name)

        def make_job(method: str, data: DataSplit = data) -> Job:
            model = mercer.Nystroem(n_components=500, centres=method, random_state=0)
            return Job(
                lambda: model.fit(data.X),
                lambda fitted: (
                    f"error {1 - np.mean((fitted.transform(data.X_test) ** 2).sum(1)):.1e}"
                ),
            )

        baselines = {
            method: lambda method=method, make_job=make_job: make_job(method)
            for method in ("uniform", "kmeans")
        }
        yield Row(
            f"{data.title}, pivoted", lambda make_job=make_job: make_job("pivoted"), baselines
        )


def compare_row_scaling(data_directory: Path | None) -> Iterator[Row]:
    """Growth with the rows, on 2,000 Nyström centres and with the learned kernel."""
    for n in (500_000, 5_000_000):
        rng = np.random.default_rng(0)
        X = rng.standard_normal((n + 10000, 20))
        y = (
            np.sin(X[:, 0])
            + X[:, 1] * X[:, 2] / 2
            + X[:, 3] / 2
            + 0.3 * rng.standard_normal(len(X))
        )
        for name, target, n_rows in (("KernelRidge", y, n), ("SVC", y > 0, n // 5)):
            data = DataSplit("generated", X[:n_rows], target[:n_rows], X[n:], target[n:])
            yield Row(f"`{name}` {data.title}", _prepare_nystroem_fit(name, data))
        data = DataSplit("generated", X[:n, :8], y[:n], X[n:, :8], y[n:])
        name = "AutoKernelRegressor"
        yield Row(f"`{name}` {data.title}", jobs.prepare_fit(f"mercer:{name}", data))


def compare_gp_length_scales(data_directory: Path | None) -> Iterator[Row]:
    """Gaussian process with a learned length scale for each feature."""
    kernel = gp.kernels.ConstantKernel() * gp.kernels.RBF(np.ones(8)) + gp.kernels.WhiteKernel()

    def format_accuracy(model, data: DataSplit) -> str:
        value = model.log_marginal_likelihood_value_
        return f"log likelihood {value:.2f}, {accuracy.format_score(model, data)}"

    for name in ("kin40k", "california"):
        data = load_split(data_directory, name, 1500)
        data.y = data.y - data.y.mean()
        sklearn_job = jobs.prepare_fit(
            "sklearn.gaussian_process:GaussianProcessRegressor",
            data,
            format_accuracy,
            kernel=kernel,
        )
        yield Row(
            data.title,
            jobs.prepare_fit("mercer:GaussianProcessRegressor", data, format_accuracy),
            {"scikit-learn": sklearn_job},
        )


def compare_smoothing_spline(data_directory: Path | None) -> Iterator[Row]:
    """Smoothing spline, with λ by GCV."""
    for n in (10**4, 10**5, 10**6):
        x = np.linspace(0, 100, n)
        y = np.sin(x / 3) + 0.3 * np.random.default_rng(0).standard_normal(n)

        def format_accuracy(function, x=x):
            return f"error {np.sqrt(np.mean((function(x) - np.sin(x / 3)) ** 2)):.4f}"

        def fit_with_mercer(x=x, y=y):
            return mercer.SmoothingSpline().fit(x, y).predict

        scipy_job = Job(lambda x=x, y=y: make_smoothing_spline(x, y), format_accuracy)
        peers = {"SciPy": lambda job=scipy_job: job} if n == 10**4 else {}
        yield Row(
            f"{n:,} points",
            lambda fit_with_mercer=fit_with_mercer, format_accuracy=format_accuracy: Job(
                fit_with_mercer, format_accuracy, fit_with_mercer
            ),
            peers,
        )
