"""Kernel products, exact ridge regression and kernel PCA."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.metrics.pairwise import rbf_kernel

from benchmarks import accuracy, jobs
from benchmarks.data import load_split
from benchmarks.timing import Job, Row


def compare_kernel_product(data_directory: Path | None) -> Iterator[Row]:
    """Kernel × vector, RBF, float64."""
    from mercer.kernels import RBF

    for name in ("letter", "pendigits"):
        data = load_split(data_directory, name, 15000)
        X = data.X
        v = np.cos(np.arange(len(data.X)))
        gamma = data.gamma

        def format_accuracy(result, X=X, v=v, gamma=gamma):
            return (
                f"error {np.abs(result - accuracy.compute_rbf_product(X, X, v, gamma)).max():.0e}"
            )

        def multiply_with_mercer(X=X, v=v, gamma=gamma):
            return RBF(gamma).matmul(X, v)

        def multiply_with_sklearn(X=X, v=v, gamma=gamma):
            return rbf_kernel(X, gamma=gamma) @ v

        peers = {"scikit-learn": lambda: Job(multiply_with_sklearn, format_accuracy)}
        yield Row(
            data.title,
            lambda: Job(multiply_with_mercer, format_accuracy, multiply_with_mercer),
            peers,
        )


def compare_exact_ridge(data_directory: Path | None) -> Iterator[Row]:
    """Exact `KernelRidge`."""
    for name, alpha in [("california", 1), ("protein", 0.1), ("kin40k", 0.1), ("flights", 1)]:
        data = load_split(data_directory, name, 12000)
        options = {"alpha": alpha, "kernel": "rbf"}
        yield Row(
            f"{data.title}, α {alpha}",
            jobs.prepare_fit(
                "mercer:KernelRidge",
                data,
                accuracy.format_ridge_residual,
                gamma=data.gamma,
                **options,
            ),
            {
                "himalaya": jobs.prepare_fit(
                    "himalaya.kernel_ridge:KernelRidge",
                    data,
                    accuracy.format_ridge_residual,
                    solver="conjugate_gradient",
                    kernel_params={"gamma": data.gamma},
                    **options,
                ),
                "scikit-learn": jobs.prepare_fit(
                    "sklearn.kernel_ridge:KernelRidge",
                    data,
                    accuracy.format_ridge_residual,
                    gamma=data.gamma,
                    **options,
                ),
            },
        )
    data = load_split(data_directory, "flights", 100_000)
    yield Row(
        f"{data.title}, α 1",
        jobs.prepare_fit(
            "mercer:KernelRidge", data, accuracy.format_ridge_residual, gamma=data.gamma
        ),
    )


def compare_kernel_pca(data_directory: Path | None) -> Iterator[Row]:
    """`KernelPCA`, 10 components."""
    for name in ("letter", "magic", "protein", "kin40k", "adult", "fashion"):
        data = load_split(data_directory, name, 15000)
        options = {
            "n_components": 10,
            "kernel": "rbf",
            "gamma": data.gamma,
            "eigen_solver": "arpack",
            "tol": 5e-7,
        }
        mercer_job, sklearn_job = (
            jobs.prepare_fit(f"{module}:KernelPCA", data, accuracy.format_eigen_residual, **options)
            for module in ("mercer", "sklearn.decomposition")
        )
        yield Row(data.title, mercer_job, {"scikit-learn": sklearn_job})
