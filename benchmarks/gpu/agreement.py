"""Every estimator on a device, against the same fit on the CPU."""

import functools
import multiprocessing
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from threadpoolctl import threadpool_limits

import mercer
from benchmarks.gpu.measurement import FAILED, Settings, format_check
from mercer import kernels

_MAX_PROCESSES = 12  # most of the time is compilation, on the CPU
_KERNELS = [
    kernels.Matern(0.5),
    kernels.Matern(2.5, np.linspace(0.5, 1.5, 5)),
    kernels.Laplacian(),
    kernels.RationalQuadratic(),
    kernels.Polynomial(),
    kernels.Periodic(period=3),
    kernels.RBF() * kernels.Linear().on([0, 2]) + 2.0 * kernels.RBF(3.0),
]


def _list_models() -> Iterator[tuple[str, BaseEstimator]]:
    for name in mercer.__all__:
        if "device" not in getattr(getattr(mercer, name), "__dataclass_fields__", ()):
            continue
        model = getattr(mercer, name)()
        overrides = {"random_state": 0} | ({} if name == "IncompleteCholesky" else {"tol": 1e-8})
        overrides |= {"n_components": 3} if name == "KernelPCA" else {}
        parameters = model.get_params()
        model.set_params(**{key: value for key, value in overrides.items() if key in parameters})
        yield name, model
        if "approximation" in parameters and name != "GaussianProcessClassifier":
            model = clone(model).set_params(approximation=mercer.Nystroem(n_components=30))
            yield f"{name}, Nyström", model
            yield f"{name}, streamed Nyström", clone(model).set_params(cache_size=0.5)
    for kernel in _KERNELS:
        yield f"SVR, {kernel!r:.40}", mercer.SVR(kernel=kernel, tol=1e-8)
        yield f"KernelRidge, {kernel!r:.40}", mercer.KernelRidge(kernel=kernel, cache_size=4)


def _compare_model(settings: Settings, case: tuple[str, BaseEstimator]) -> str:
    title, model = case
    rng = np.random.default_rng(0)
    n_rows = max(settings.scale_size(500 if "LP" in title or "Relev" in title else 1500), 100)
    X = rng.random((n_rows, 5))
    y = np.sin(5 * X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=n_rows)
    if is_classifier(model) or "Fisher" in title:
        y = np.digitize(y, [0.3, 1])

    def compute_outputs(device: str) -> np.ndarray:
        fitted = clone(model).set_params(device=device).fit(X, y)
        names = "decision_function", "transform", "predict"
        return next(getattr(fitted, name) for name in names if hasattr(fitted, name))(X + 0.01)

    with threadpool_limits(1), warnings.catch_warnings():
        warnings.filterwarnings("error", "A Triton kernel")
        try:
            expected = compute_outputs("cpu")
            difference = np.abs(compute_outputs(settings.device) - expected).max()
        except Exception as error:
            return f"- {title}: {FAILED} with {error!r:.300}"
    # A search for hyperparameters ends within its own, looser tolerance.
    limit = 1e-3 if title.startswith(("GaussianProcess", "Auto")) else 1e-6
    return f"- {title}: {format_check('difference', difference / np.abs(expected).max(), limit)}"


def compare_estimators(settings: Settings) -> Iterator[str]:
    """The largest difference from the processor's outputs, relative to the largest output."""
    n_processes = min(_MAX_PROCESSES, os.cpu_count() or 1) if settings.is_gpu else 1
    with ProcessPoolExecutor(n_processes, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(functools.partial(_compare_model, settings), _list_models())
