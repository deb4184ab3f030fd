"""Estimators and kernels, on generated inputs that vary in one respect at a time."""

import dataclasses
import functools
import multiprocessing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.gaussian_process import kernels as gp_kernels
from sklearn.metrics import pairwise

from benchmarks import jobs
from benchmarks.data import DataSplit
from benchmarks.timing import Job, JobFactory, Row, limit_to_one_thread, make_job_factory
from mercer import kernels

_SVM_MODULES = ["sklearnex.svm", "sklearn.svm"]
#: The modules in which an estimator has a peer of the same name.
PEER_MODULES = dict.fromkeys(["SVC", "NuSVC", "SVR", "NuSVR"], _SVM_MODULES) | {
    "OneClassSVM": ["sklearn.svm"],
    "KernelRidge": ["sklearn.kernel_ridge"],
    "KernelPCA": ["sklearn.decomposition"],
    "Nystroem": ["sklearn.kernel_approximation"],
}
_DEFAULT_PARAMETERS = {
    "KernelPCA": {"n_components": 10, "eigen_solver": "arpack", "tol": 5e-7},
    "Nystroem": {"n_components": 150},
    "OneClassSVM": {"nu": 0.2},
}
_REGRESSORS = ("SVR", "NuSVR", "KernelRidge")


@functools.lru_cache(maxsize=2)
def _generate_samples(
    n_rows: int, n_features: int, variant: str
) -> tuple[np.ndarray | sparse.csr_matrix, np.ndarray]:
    """Return samples near a low-dimensional subspace, and a noisy smooth function of them.

    `variant` is "", "sparse", "duplicated" or "float32". 2,000 test rows follow the `n_rows`.
    """
    rng = np.random.default_rng(n_rows + n_features)
    n = n_rows + 2000
    Z = rng.standard_normal((n, min(n_features, 6)))
    f = np.sin(2 * Z[:, 0]) + Z[:, 1] * Z[:, -1] / 2 + Z[:, -1] / 2
    X = Z @ rng.standard_normal((Z.shape[1], n_features)) if n_features > 6 else Z
    X = (X + 0.3 * rng.standard_normal((n, n_features))) / X.std(axis=0)
    if variant == "sparse":  # like word counts: a few common columns and many rare ones
        words = (n_features ** rng.random((n, 40))).astype(np.int32) - 1
        indptr = np.arange(0, words.size + 1, 40, dtype=np.int32)
        X = sparse.csr_matrix((np.full(words.size, 0.1), words.ravel(), indptr), (n, n_features))
        X.sum_duplicates()
        f = X @ rng.standard_normal(n_features)
    if variant == "duplicated":
        source_rows = rng.integers(0, n // 20, n)
        X = X[source_rows]
        f = f[source_rows]
    X = X.astype(np.float32) if variant == "float32" else X
    return X, (f - f.mean()) / f.std() + 0.3 * rng.standard_normal(n)


def generate_split(
    n_rows: int, n_features: int, variant: str = "", class_quantiles: Sequence[float] | None = None
) -> DataSplit:
    """Generate a regression task or, with `class_quantiles` of its target, a classification."""
    X, y = _generate_samples(n_rows, n_features, variant)
    y = y if class_quantiles is None else np.searchsorted(np.quantile(y, class_quantiles), y)
    return DataSplit(variant or "generated", X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:])


def _consume_cpu() -> None:
    while True:
        pass


def _apply_load(machine_load: str, make_job: JobFactory) -> JobFactory:
    """Return a factory for the same job under a `machine_load`: "", "busy" or "one thread"."""

    def make_loaded_job() -> Job:
        for _ in range(2 * (machine_load == "busy")):
            multiprocessing.get_context("fork").Process(target=_consume_cpu).start()
        return make_job()

    return limit_to_one_thread(make_job) if machine_load == "one thread" else make_loaded_job


def make_row(
    name: str,
    n_rows: int = 5000,
    n_features: int = 20,
    variant: str = "",
    *,
    n_queries: int = 0,
    classes: float = 2,
    relative_bandwidth: float = 1.0,
    machine_load: str = "",
    **parameters: Any,
) -> Row:
    """Return the row that compares the estimator `name` with its peers on generated data.

    Parameters
    ----------
    name : str
        A key of `PEER_MODULES`.
    n_rows, n_features, variant
        As for `_generate_samples`.
    n_queries : int, default=0
        If positive, the prediction of this many rows is timed instead of the fit.
    classes : float, default=2
        The number of classes or, if below 1, the fraction of the first of two.
    relative_bandwidth : float, default=1.0
        The kernel's length scale, relative to the default.
    machine_load : {"", "busy", "one thread"}
    **parameters
        Passed to every estimator.
    """
    class_quantiles = np.arange(1, classes) / classes if classes > 1 else [classes]
    data = generate_split(
        n_rows, n_features, variant, None if name in _REGRESSORS else class_quantiles
    )
    notes = [f"{key} {value}" for key, value in parameters.items()]
    notes += [machine_load] * bool(machine_load)
    notes += [f"γ × {relative_bandwidth**-2:g}"] * (relative_bandwidth != 1)
    notes += [f"classes {classes}"] * (classes != 2)
    notes += [f"predicting {n_queries:,}"] * bool(n_queries)
    options = {"kernel": "rbf", "gamma": data.gamma / relative_bandwidth**2}
    options |= _DEFAULT_PARAMETERS.get(name, {}) | parameters
    if options["kernel"] in ("linear", "precomputed", "cosine"):
        del options["gamma"]
    if options["kernel"] == "precomputed":
        K = kernels.RBF(data.gamma)
        data = dataclasses.replace(data, X=K(data.X), X_test=K(data.X_test, data.X))
    if options["kernel"] == "chi2":
        data = dataclasses.replace(data, X=np.abs(data.X), X_test=np.abs(data.X_test))
    if n_queries:
        data = dataclasses.replace(
            data, X_test=data.X_test[:n_queries], y_test=data.y_test[:n_queries]
        )
    prepare_job = jobs.prepare_predict if n_queries else jobs.prepare_fit
    peers = {}
    for module in PEER_MODULES[name]:
        cache = {"cache_size": 2000} if module.endswith("svm") else {}
        peer = "intelex" if module.startswith("sklearnex") else "scikit-learn"
        peers[peer] = _apply_load(
            machine_load, prepare_job(f"{module}:{name}", data, **options, **cache)
        )
    if n_rows <= 200:
        peers.pop("intelex", None)  # its start-up makes it the slower
    title = ", ".join([f"`{name}` {data.title}", *notes])
    return Row(
        title, _apply_load(machine_load, prepare_job(f"mercer:{name}", data, **options)), peers
    )


def compare_small_inputs(data_directory: Path | None) -> Iterator[Row]:
    """200 rows: fit, and one row: predict."""
    for n_queries in (0, 1):
        yield from (make_row(name, 200, n_queries=n_queries) for name in PEER_MODULES)
        yield from (make_row("SVC", 200, n_queries=n_queries, classes=k) for k in (3, 10))
        yield from (make_row("SVC", 200, n_queries=n_queries, kernel=k) for k in ("linear", "poly"))


def compare_sparse_and_other_kernels(data_directory: Path | None) -> Iterator[Row]:
    """Sparse input, and kernels other than RBF."""
    extra_kernels = {"KernelRidge": ["laplacian", "chi2", "cosine"], "KernelPCA": ["cosine"]}
    for name in ("SVC", "SVR", "KernelRidge", "KernelPCA"):
        yield make_row(name, 5000, 50_000, "sparse")
        yield make_row(name, 5000, 50_000, "sparse", kernel="linear")
        common_kernels = ["linear", "poly", "sigmoid", "precomputed"]
        for kernel in common_kernels + extra_kernels.get(name, []):
            yield make_row(name, kernel=kernel)


def compare_gram_matrices(data_directory: Path | None) -> Iterator[Row]:
    """Gram matrices of vectors."""
    for n_rows in (200, 2000):
        X = np.abs(generate_split(n_rows, 20).X)
        for mercer_kernel, sklearn_kernel in [
            (kernels.Linear(), pairwise.linear_kernel),
            (kernels.Polynomial(gamma=0.05, coef0=1), pairwise.polynomial_kernel),
            (kernels.Sigmoid(gamma=0.05, coef0=1), pairwise.sigmoid_kernel),
            (kernels.RBF(0.05), pairwise.rbf_kernel),
            (kernels.Laplacian(0.05), pairwise.laplacian_kernel),
            (kernels.ChiSquared(1.0), pairwise.chi2_kernel),
            (kernels.Matern(1.5, 4.0), gp_kernels.Matern(4.0, nu=1.5)),
            (kernels.Matern(0.8, 4.0), gp_kernels.Matern(4.0, nu=0.8)),
            (kernels.RationalQuadratic(length_scale=4.0), gp_kernels.RationalQuadratic(4.0)),
            (
                kernels.RBF(length_scale=4.0) + kernels.Linear(),
                gp_kernels.RBF(4.0) + gp_kernels.DotProduct(0),
            ),
        ]:
            mercer_job, sklearn_job = (
                make_job_factory(functools.partial(f, X), lambda K: f"sum {K.sum():.6g}")
                for f in (mercer_kernel, sklearn_kernel)
            )
            yield Row(
                f"`{mercer_kernel!r}` {n_rows:,} × 20", mercer_job, {"scikit-learn": sklearn_job}
            )


def compare_survey(data_directory: Path | None) -> Iterator[Row]:
    """Survey of shapes, forms, settings and loads."""
    for name in PEER_MODULES:
        shapes = [(5000, 2), (5000, 20), (5000, 1000), (200, 2), (200, 1000), (1000, 20)]
        shapes += [(5000, 20, "float32"), (5000, 20, "duplicated"), (5000, 500, "sparse")]
        shapes += [(50_000, 20)] * (not name.startswith("Kernel"))
        yield from (make_row(name, *shape) for shape in shapes)
        yield from (
            make_row(name, relative_bandwidth=relative_bandwidth)
            for relative_bandwidth in (0.1, 10)
        )
        yield from (
            make_row(name, machine_load=machine_load) for machine_load in ("one thread", "busy")
        )
        for shape in [(5000, 2), (5000, 1000), (5000, 50_000, "sparse")]:
            yield make_row(name, *shape, n_queries=2000)
    for name in ("SVC", "SVR"):
        for n_features in (2, 20):
            yield from (make_row(name, n_features=n_features, C=C) for C in (0.01, 100, 1e4))
    for n_rows in (1000, 5000):
        yield from (make_row("SVC", n_rows, classes=k) for k in (0.02, 3, 10, 50))
    yield from (make_row("KernelRidge", alpha=alpha) for alpha in (1e-3, 1e-6))
    yield from (make_row("KernelPCA", n_components=count) for count in (2, 100))
