"""Manifold embeddings, clustering and hypothesis tests."""

from collections.abc import Callable, Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
from scipy import linalg
from scipy.stats import spearmanr
from sklearn.datasets import make_swiss_roll
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import KernelCenterer

from benchmarks import jobs
from benchmarks.data import load_split
from benchmarks.timing import Job, JobFactory, Row, make_job_factory


def _prepare_call(
    import_path: str, run: Callable[[Any], Any], format_accuracy: Callable[[Any], str]
) -> JobFactory:
    """Return a factory for the job ``run(target)``, for the object `target` at `import_path`."""

    def make_job() -> Job:
        target = resolve_name(import_path)
        return Job(lambda: run(target), format_accuracy)

    return make_job


def _make_eigenmaps_row(n_samples: int) -> Row:
    X, t = make_swiss_roll(n_samples, random_state=0)
    mercer_job, sklearn_job = (
        _prepare_call(
            path,
            lambda cls: cls(n_neighbors=10).fit_transform(X),
            lambda Z: f"rank correlation {abs(spearmanr(Z[:, 0], t)[0]):.4f}",
        )
        for path in ("mercer:LaplacianEigenmaps", "sklearn.manifold:SpectralEmbedding")
    )
    return Row(
        f"`LaplacianEigenmaps` Swiss roll {n_samples:,}", mercer_job, {"scikit-learn": sklearn_job}
    )


def compare_unsupervised(data_directory: Path | None) -> Iterator[Row]:
    """Embeddings, clusters and tests."""
    data = load_split(data_directory, "pendigits", 5000)
    X = data.X
    y = data.y
    A, B = np.hsplit(data.X, 2)
    A_test, B_test = np.hsplit(data.X_test, 2)

    def format_correlation(projections: tuple[np.ndarray, np.ndarray]) -> str:
        value = np.corrcoef(projections[0][:, 0], projections[1][:, 0])[0, 1]
        return f"held-out correlation {abs(value):.3f}"

    def format_rand_index(labels: np.ndarray) -> str:
        return f"Rand index {adjusted_rand_score(y, labels):.3f}"

    yield Row(
        f"`KernelCCA` {data.title}, two halves",
        _prepare_call(
            "mercer:KernelCCA",
            lambda cls: cls(2).fit(A, B),
            lambda model: format_correlation(model.transform(A_test, B_test)),
        ),
        {
            "cca-zoo": _prepare_call(
                "cca_zoo.nonparametric:KCCA",
                lambda cls: cls(2, kernel="rbf").fit([A, B]),
                lambda model: format_correlation(model.transform([A_test, B_test])),
            )
        },
    )

    def solve_dense_discriminant() -> np.ndarray:
        """Compute the axes by the cheapest dense solve, as kfda fails on current scikit-learn."""
        K = KernelCenterer().fit_transform(rbf_kernel(X, gamma=data.gamma))
        Y = (np.eye(y.max() + 1)[y] - np.bincount(y) / len(y)) / np.sqrt(np.bincount(y))
        coef = linalg.solve(K + np.eye(len(K)), Y, assume_a="pos")
        return coef @ linalg.eigh(Y.T @ (K @ coef))[1]

    mercer_job = jobs.prepare_fit("mercer:KernelFisherDiscriminant", data)
    yield Row(
        f"`KernelFisherDiscriminant` {data.title}",
        mercer_job,
        {"SciPy": make_job_factory(solve_dense_discriminant)},
    )
    yield from map(_make_eigenmaps_row, (5000, 100_000))
    for title, mercer_options, sklearn_options in [
        ("10 neighbours", {}, {"affinity": "nearest_neighbors", "n_jobs": -1}),
        ("RBF", {"gamma": 0.25}, {"gamma": 0.25}),
    ]:
        yield Row(
            f"`SpectralClustering` {data.title}, {title}",
            _prepare_call(
                "mercer:SpectralClustering",
                lambda cls, options=mercer_options: cls(10, **options).fit_predict(X),
                format_rand_index,
            ),
            {
                "scikit-learn": _prepare_call(
                    "sklearn.cluster:SpectralClustering",
                    lambda cls, options=sklearn_options: cls(10, **options).fit_predict(X),
                    format_rand_index,
                )
            },
        )
    yield Row(
        f"`KernelKMeans` {data.title}",
        _prepare_call(
            "mercer:KernelKMeans",
            lambda cls: cls(10, random_state=0).fit_predict(X),
            format_rand_index,
        ),
    )

    def format_p_value(result: tuple[float, float]) -> str:
        return f"p {result[1]:.2g}"

    for name, peer, views in [
        ("mmd_test", "hyppo.ksample:MMD", (X[:2500], X[2500:])),
        ("hsic_test", "hyppo.independence:Hsic", (A[:, :1], B[:, :1])),
        ("hsic_test", "hyppo.independence:Hsic", (A, B)),
    ]:
        yield Row(
            f"`{name}` 5,000 × {views[0].shape[1]}, 999 permutations",
            _prepare_call(
                f"mercer:{name}", lambda test, v=views: test(*v, random_state=0), format_p_value
            ),
            {
                "hyppo, χ² approximation with no permutations": _prepare_call(
                    peer, lambda cls, v=views: cls().test(*v), format_p_value
                )
            },
        )
    yield Row(
        "`hsic_test` 5,000 × 8, 99 permutations",
        _prepare_call(
            "mercer:hsic_test", lambda test: test(A, B, n_permutations=99), format_p_value
        ),
        {
            "hyppo, permutations": _prepare_call(
                "hyppo.independence:Hsic",
                lambda cls: cls().test(A, B, 99, auto=False),
                format_p_value,
            )
        },
    )


def compare_nystroem_projections(data_directory: Path | None) -> Iterator[Row]:
    """CCA and the discriminant on 1,000 Nyström centres."""
    from mercer import Nystroem

    data = load_split(data_directory, "flights", 200_000)
    options = {"approximation": Nystroem(n_components=1000), "random_state": 0}
    yield Row(f"`KernelCCA` {data.title}", jobs.prepare_fit("mercer:KernelCCA", data, **options))
    data.y = np.digitize(data.y, [-0.5, 0.5])
    data.y_test = np.digitize(data.y_test, [-0.5, 0.5])
    yield Row(
        f"`KernelFisherDiscriminant` {data.title}",
        jobs.prepare_fit("mercer:KernelFisherDiscriminant", data, **options),
    )
