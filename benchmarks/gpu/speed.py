"""Mercer's times on a GPU, against those of its peers."""

import functools
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator

import mercer
from benchmarks import gaussian_process, high_dimensional
from benchmarks.data import DataSplit, load_split
from benchmarks.gpu import peers
from benchmarks.gpu.measurement import Settings, compare_times, format_check
from mercer.backends.runtime.device import use_device

_MAX_KEOPS_FEATURES = 100  # KeOps holds a sample in registers
_N_CENTERS = 2000


def _multiply_exactly(
    X: np.ndarray, Y: np.ndarray, v: np.ndarray, gamma: float, settings: Settings
) -> np.ndarray:
    """Return k(X, Y) @ v for the RBF kernel, in float64 by plain PyTorch."""
    return peers.multiply_chunked(*map(settings.to_tensor, (X, Y, v)), gamma).cpu().numpy()


def _time_product(
    X: np.ndarray, dtype: torch.dtype, target_ratio: float, settings: Settings
) -> Iterator[str]:
    gamma = 1 / X.shape[1]
    v = np.random.default_rng(1).standard_normal(len(X))
    expected = _multiply_exactly(X[:2000], X, v, gamma, settings)
    is_float32 = dtype == torch.float32
    index = np.arange(len(X))
    with use_device(settings.device):
        tiles = mercer.kernels.RBF(gamma).build_tiles(X, X)
    tiles = tiles.to_float32() if is_float32 else tiles
    samples = settings.to_tensor(X, dtype)
    vector = settings.to_tensor(v, dtype)
    implementations = {
        "Mercer": functools.partial(
            tiles.matmul, settings.to_tensor(v), index, index, symmetric=True
        ),
        "chunked PyTorch": lambda: peers.multiply_chunked(samples, samples, vector, gamma),
    }
    if X.shape[1] <= _MAX_KEOPS_FEATURES:
        implementations["KeOps"] = lambda: peers.multiply_keops(samples, vector, gamma)

    def format_accuracy(product: torch.Tensor) -> str:
        error = np.abs(product[:2000].cpu().numpy() - expected).max() / np.abs(expected).max()
        return format_check("error", error, 1e-5 if is_float32 else 1e-12)

    title = f"{len(X):,} × {X.shape[1]}, {str(dtype).removeprefix('torch.')}"
    return compare_times(title, implementations, format_accuracy, target_ratio, settings)


def time_products(settings: Settings) -> Iterator[str]:
    """Kernel × vector, with the samples already on the device."""
    for n_rows, n_features, float64_target in ((200_000, 16, 2), (40_000, 768, 1.3)):
        X = np.random.default_rng(0).standard_normal((settings.scale_size(n_rows), n_features))
        yield from _time_product(X, torch.float32, 4, settings)
        yield from _time_product(X, torch.float64, float64_target, settings)


def _time_svm(name: str, data: DataSplit, C: float, settings: Settings) -> Iterator[str]:
    def fit(module: str, **options: Any) -> BaseEstimator:
        model = resolve_name(f"{module}:{name}")(C=C, gamma=data.gamma, **options)
        return model.fit(data.X, data.y)

    def format_accuracy(model: BaseEstimator) -> str:
        beta = np.zeros(len(data.y))
        beta[model.support_] = coef = np.asarray(model.dual_coef_)[0]
        scores = _multiply_exactly(data.X, data.X[model.support_], coef, data.gamma, settings)
        if name == "SVC":
            signs = 2.0 * data.y - 1
            up_gradient = down_gradient = signs - scores
            low, high = np.sort([0 * signs, C * signs], axis=0)
        else:
            up_gradient = data.y - scores - np.where(beta >= 0, model.epsilon, -model.epsilon)
            down_gradient = data.y - scores - np.where(beta > 0, model.epsilon, -model.epsilon)
            low, high = np.array([-C, C])
        gap = up_gradient[beta < high].max() - down_gradient[beta > low].min()
        return format_check("gap", gap, 1e-3)

    implementations = {
        "Mercer": lambda: fit("mercer", device=settings.device),
        "Mercer on the processor": lambda: fit("mercer"),
        "cuML": lambda: fit("cuml.svm", cache_size=8000),
    }
    return compare_times(
        f"`{name}` {data.title}, C {C}", implementations, format_accuracy, 2, settings
    )


def time_svms(settings: Settings) -> Iterator[str]:
    """Support vector machines."""
    for name, data_name, n_rows, C in (
        ("SVC", "ijcnn1", 49_990, 10),
        ("SVC", "adult", 32_561, 1),
        ("SVR", "protein", 40_000, 10),
    ):
        data = load_split(
            settings.data_directory, data_name, settings.scale_size(n_rows), name == "SVC"
        )
        yield from _time_svm(name, data, C, settings)
    yield from _time_svm(
        "SVC",
        high_dimensional.generate_embeddings(settings.scale_size(40_000), binary=True),
        1,
        settings,
    )


def _generate_regression(n_rows: int) -> DataSplit:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows + 10_000, 16))
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.3 * rng.standard_normal(len(X))
    return DataSplit("generated", X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:])


def time_exact_ridge(settings: Settings) -> Iterator[str]:
    """Exact ridge."""
    data = _generate_regression(settings.scale_size(45_000))
    gamma = data.gamma
    model = mercer.KernelRidge(1.0, gamma=gamma, device=settings.device)

    def format_accuracy(coef: np.ndarray) -> str:
        residual = data.y - _multiply_exactly(data.X, data.X, coef, gamma, settings) - coef
        return format_check("residual", np.linalg.norm(residual) / np.linalg.norm(data.y), 1e-6)

    def solve_by_cholesky() -> np.ndarray:
        return (
            peers.solve_ridge(settings.to_tensor(data.X), settings.to_tensor(data.y), gamma, 1)
            .cpu()
            .numpy()
        )

    implementations = {
        "Mercer": lambda: model.fit(data.X, data.y).dual_coef_,
        "PyTorch's Cholesky": solve_by_cholesky,
    }
    return compare_times(data.title, implementations, format_accuracy, 3, settings)


def time_nystroem_ridge(settings: Settings) -> Iterator[str]:
    """Ridge on Nyström centers."""
    data = _generate_regression(settings.scale_size(10**7))
    gamma = 1 / data.X.shape[1]
    n_centers = max(settings.scale_size(_N_CENTERS), 20)
    model = mercer.KernelRidge(1.0, gamma=gamma, device=settings.device, random_state=0)
    model.set_params(approximation=mercer.Nystroem(n_components=n_centers))

    def format_accuracy(fitted: BaseEstimator | torch.Tensor) -> str:
        if fitted is model:
            predictions = model.predict(data.X_test)
        else:
            centers = data.X[:n_centers]
            predictions = _multiply_exactly(data.X_test, centers, fitted, gamma, settings)
        return f"test R² {1 - np.mean((predictions - data.y_test) ** 2) / data.y_test.var():.4f}"

    implementations = {
        "Mercer": lambda: model.fit(data.X, data.y),
        "chunked normal equations": lambda: peers.solve_nystroem(
            settings.to_tensor(data.X), settings.to_tensor(data.y), n_centers, gamma, 1
        ),
    }
    return compare_times(
        f"{data.title}, {n_centers:,} centers", implementations, format_accuracy, 3, settings
    )


def time_gaussian_process(settings: Settings) -> Iterator[str]:
    """An exact Gaussian process beside 50 Adam steps of GPyTorch."""
    data = load_split(settings.data_directory, "kin40k", settings.scale_size(20_000))

    def fit() -> gaussian_process.Predictor:
        model = mercer.GaussianProcessRegressor(device=settings.device)
        return functools.partial(model.fit(data.X, data.y).predict, return_std=True)

    def format_accuracy(predict: gaussian_process.Predictor) -> str:
        return gaussian_process.format_predictive_scores(
            *predict(data.X_test[:1000]), data.y_test[:1000]
        )

    torch_device = settings.device.removeprefix("torch:")
    implementations = {
        "Mercer": fit,
        "GPyTorch": lambda: gaussian_process.fit_gpytorch(data.X, data.y, torch_device),
    }
    return compare_times(data.title, implementations, format_accuracy, 3, settings)
