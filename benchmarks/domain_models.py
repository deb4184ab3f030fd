"""Fingerprints, time series, graphs with attributes, and relevance vector machines."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator

from benchmarks.data import DataSplit, load_split
from benchmarks.structured_kernels import convert_for_grakel, format_matrix_sum, make_grakel_job
from benchmarks.timing import Job, JobFactory, Row, make_job_factory
from mercer import RVC, RVR, kernels
from mercer.io import read_tu


def _prepare_rdkit(X: np.ndarray) -> JobFactory:
    """Return a factory for RDKit's job: one triangle, from fingerprints already in its format."""

    def make_job() -> Job:
        from rdkit import DataStructs

        rdkit_vectors = []
        for row in X:
            if X.dtype == bool:
                rdkit_vectors.append(DataStructs.ExplicitBitVect(len(row)))
                rdkit_vectors[-1].SetBitsFromList(np.flatnonzero(row).tolist())
                continue
            rdkit_vectors.append(DataStructs.UIntSparseIntVect(len(row)))
            for j in np.flatnonzero(row).tolist():
                rdkit_vectors[-1][j] = int(row[j])

        def compute_lower_triangle() -> np.ndarray:
            K = np.zeros((len(X), len(X)))
            for i, vector in enumerate(rdkit_vectors):
                K[i, : i + 1] = DataStructs.BulkTanimotoSimilarity(vector, rdkit_vectors[: i + 1])
            return K

        return Job(compute_lower_triangle, lambda K: f"sum {2 * K.sum() - K.trace():.6g}")

    return make_job


def compare_fingerprint_kernels(data_directory: Path | None) -> Iterator[Row]:
    """Gram matrices of fingerprints."""
    rng = np.random.default_rng(0)
    bit_ranks = rng.permutation(2048) + 3.0  # a few bits are in most molecules
    for title, probability in [("sparse", np.minimum(7 / bit_ranks, 0.9)), ("a third set", 1 / 3)]:
        X = rng.random((10_000, 2048)) < probability
        mercer_job = make_job_factory(lambda X=X: kernels.Tanimoto()(X), format_matrix_sum)
        yield Row(
            f"`Tanimoto` 10,000 × 2,048 bits, {title}", mercer_job, {"RDKit": _prepare_rdkit(X)}
        )
    X = rng.poisson(7 / bit_ranks, (3000, 2048))
    mercer_job = make_job_factory(lambda: kernels.MinMax()(X), format_matrix_sum)
    yield Row("`MinMax` 3,000 × 2,048 counts", mercer_job, {"RDKit": _prepare_rdkit(X)})


def compare_series_kernels(data_directory: Path | None) -> Iterator[Row]:
    """Gram matrices of random walks."""
    rng = np.random.default_rng(0)
    for n, lengths, n_channels in [
        (100, (150, 150), 1),
        (100, (50, 150), 6),
        (12, (1000, 1000), 1),
    ]:
        sizes = rng.integers(*lengths, n, endpoint=True)
        X = [rng.normal(size=(size, n_channels)).cumsum(axis=0) for size in sizes]

        def make_tslearn_job(X: list[np.ndarray] = X) -> Job:
            from tslearn.metrics import cdist_gak

            return Job(
                lambda: cdist_gak(X, sigma=50.0),
                format_matrix_sum,
                lambda: cdist_gak(X[:2], sigma=50.0),
            )

        length_range = " to ".join(f"{size:,}" for size in sorted(set(lengths)))
        yield Row(
            f"`GlobalAlignment` {n} × {length_range} points × {n_channels}",
            make_job_factory(lambda X=X: kernels.GlobalAlignment(50.0)(X), format_matrix_sum),
            {"tslearn": make_tslearn_job},
        )


def compare_attributed_graph_kernels(data_directory: Path | None) -> Iterator[Row]:
    """Gram matrices of proteins."""
    if not (data_directory and (data_directory / "ENZYMES.zip").exists()):
        return
    graphs = read_tu(data_directory / "ENZYMES.zip")[0]
    rng = np.random.default_rng(0)
    weighted = []
    for A, labels in convert_for_grakel(graphs):
        lengths = np.triu(A) * rng.integers(1, 5, A.shape)
        weighted.append((lengths + lengths.T, labels))
    attributed = [
        (A, dict(enumerate(g.attributes))) for g, (A, _) in zip(graphs, weighted, strict=True)
    ]
    walks = kernels.RandomWalk(0.01, "label")
    paths = kernels.ShortestPath(weight="weight")
    cases = [
        (
            "`Propagation`, one grid",
            kernels.Propagation(4, 4.0, 1),
            graphs,
            "PropagationAttr",
            {},
            attributed,
        ),
        (
            "`Propagation`, 16 grids to one",
            kernels.Propagation(4, 4.0),
            graphs,
            "PropagationAttr",
            {},
            attributed,
        ),
        ("`ShortestPath` with weights", paths, weighted, "ShortestPath", {}, weighted),
        (
            "`RandomWalk` with labels",
            walks,
            graphs[:60],
            "RandomWalkLabeled",
            {"lamda": 0.01},
            convert_for_grakel(graphs[:60]),
        ),
    ]
    for title, kernel, X, name, options, grakel_graphs in cases:
        peer_job = functools.partial(make_grakel_job, name, options, grakel_graphs)
        mercer_job = make_job_factory(lambda kernel=kernel, X=X: kernel(X), format_matrix_sum)
        yield Row(f"{title}, {len(X)} of ENZYMES", mercer_job, {"GraKeL": peer_job})


def compare_relevance_vectors(data_directory: Path | None) -> Iterator[Row]:
    """Relevance vector machines."""
    for cls, name, n_rows in [
        (RVR, "california", 2000),
        (RVR, "kin40k", 2000),
        (RVC, "magic", 1000),
    ]:
        data = load_split(data_directory, name, n_rows)

        def make_fit_job(model: BaseEstimator, data: DataSplit = data) -> Job:
            def format_accuracy(_: object) -> str:
                vectors = model.support_ if hasattr(model, "support_") else model.relevance_
                return f"score {model.score(data.X_test, data.y_test):.3f}, {len(vectors)} vectors"

            return Job(lambda: model.fit(data.X, data.y), format_accuracy)

        def make_peer_job(
            cls: type = cls,
            gamma: float = data.gamma,
            make_fit_job: Callable[..., Job] = make_fit_job,
        ) -> Job:
            import sklearn_rvm

            return make_fit_job(getattr(sklearn_rvm, f"EM{cls.__name__}")(gamma=gamma))

        def make_mercer_job(
            cls: type = cls,
            gamma: float = data.gamma,
            make_fit_job: Callable[..., Job] = make_fit_job,
        ) -> Job:
            return make_fit_job(cls(gamma=gamma))

        yield Row(f"`{cls.__name__}` {data.title}", make_mercer_job, {"sklearn-rvm": make_peer_job})
