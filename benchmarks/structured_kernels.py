"""String and graph kernels, and multiple kernel learning."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse.linalg import cg
from sklearn.feature_extraction.text import CountVectorizer

from benchmarks import jobs
from benchmarks.data import load_split
from benchmarks.timing import Job, JobFactory, Row, make_job_factory
from mercer import kernels
from mercer.io import read_tu


def format_matrix_sum(K: np.ndarray) -> str:
    """Describe the sum of the Gram matrix `K`, which shows whether two libraries agree."""
    return f"sum {K.sum():.6g}"


def _prepare_strkernels(name: str, strings: list[str], **options: Any) -> JobFactory:
    """Return a factory for the Gram matrix of `strings` by the strkernels class `name`."""

    def make_job() -> Job:
        import strkernels

        kernel = getattr(strkernels, name)(normalizer=None, **options)
        array = np.array(strings)
        return Job(lambda: kernel(array, array), format_matrix_sum)

    return make_job


def compare_string_kernels(data_directory: Path | None) -> Iterator[Row]:
    """Gram matrices of random strings."""

    def draw_strings(alphabet: str, n: int, length: int) -> list[str]:
        return [
            "".join(row) for row in np.random.default_rng(0).choice(list(alphabet), (n, length))
        ]

    for alphabet, k in [("ACGT", 3), ("ACGT", 8), ("ACDEFGHIKLMNPQRSTVWY", 3)]:
        strings = draw_strings(alphabet, 3000, 200)

        def multiply_ngram_counts(strings: list[str] = strings, k: int = k) -> np.ndarray:
            counts = CountVectorizer(analyzer="char", ngram_range=(k, k)).fit_transform(strings)
            return (counts @ counts.T).toarray()

        peers = {
            "CountVectorizer": make_job_factory(multiply_ngram_counts, format_matrix_sum),
            "strkernels": _prepare_strkernels("SpectrumStringKernel", strings, order=k),
        }
        yield Row(
            f"`Spectrum({k})` 3,000 × 200, {len(alphabet)} letters",
            make_job_factory(
                lambda strings=strings, k=k: kernels.Spectrum(k)(strings), format_matrix_sum
            ),
            peers,
        )
    strings = draw_strings("ACGT", 400, 100)
    yield Row(
        "`Mismatch(5, 1)` 400 × 100",
        make_job_factory(lambda: kernels.Mismatch(5, 1)(strings), format_matrix_sum),
    )
    dna = draw_strings("ACGT", 1000, 200)
    yield Row(
        "`Mismatch(8, 1)` 1,000 × 200",
        make_job_factory(lambda: kernels.Mismatch(8, 1)(dna), format_matrix_sum),
    )
    yield Row(
        "`GappedKmer(10, 6)` 1,000 × 200",
        make_job_factory(lambda: kernels.GappedKmer()(dna), format_matrix_sum),
    )
    subsequence_kernel = kernels.Subsequence(1) + kernels.Subsequence(2) + kernels.Subsequence(3)
    peer_job = _prepare_strkernels(
        "SubsequenceStringKernel", strings[:200], maxlen=3, ssk_lambda=0.5
    )
    yield Row(
        "`Subsequence`, lengths 1 to 3, 200 × 100",
        make_job_factory(lambda: subsequence_kernel(strings[:200]), format_matrix_sum),
        {"strkernels": peer_job},
    )


def make_grakel_job(name: str, options: dict[str, Any], grakel_graphs: list[list[Any]]) -> Job:
    """Return the job that computes the Gram matrix by GraKeL's kernel class `name`."""
    # GraKeL 0.1.10 calls NumPy and SciPy by their earlier names.
    vars(np)["ComplexWarning"] = np.exceptions.ComplexWarning
    import grakel

    grakel.kernels.random_walk.cg = lambda A, b, tol, maxiter, atol: cg(
        A, b, rtol=tol, maxiter=maxiter
    )
    return Job(
        lambda: getattr(grakel, name)(**options).fit_transform(grakel_graphs), format_matrix_sum
    )


def convert_for_grakel(graphs: list[kernels.Graph]) -> list[list[Any]]:
    """Convert each of `graphs` to its adjacency matrix and a dict of its node labels."""
    grakel_graphs = []
    for graph in graphs:
        A = np.zeros((len(graph.labels),) * 2)
        A[graph.sources, graph.targets] = 1
        grakel_graphs.append([A, dict(enumerate(graph.labels))])
    return grakel_graphs


def compare_graph_kernels(data_directory: Path | None) -> Iterator[Row]:
    """Gram matrices of molecules."""
    if data_directory and (data_directory / "NCI1.zip").exists():
        title = "NCI1"
        molecules = read_tu(data_directory / "NCI1.zip")[0]
    else:
        rng = np.random.default_rng(0)
        children = np.arange(1, 30)
        trees = (rng.integers(np.maximum(children - 3, 0), children) for _ in range(4000))
        title = "4,000 generated trees"
        molecules = [
            kernels.Graph(
                np.r_[children, parents], np.r_[parents, children], rng.integers(0, 3, 30).tolist()
            )
            for parents in trees
        ]
    for name, options in [("WeisfeilerLehman", {"n_iter": 5}), ("ShortestPath", {})]:

        def make_peer_job(name: str = name, options: dict[str, int] = options) -> Job:
            return make_grakel_job(name, options, convert_for_grakel(molecules))

        kernel = getattr(kernels, name)(**options)
        yield Row(
            f"`{name}` {title}",
            make_job_factory(lambda kernel=kernel: kernel(molecules), format_matrix_sum),
            {"GraKeL": make_peer_job},
        )


def compare_multiple_kernels(data_directory: Path | None) -> Iterator[Row]:
    """`MKLClassifier` on 10 kernels, beside one `SVC` on their mean."""
    data = load_split(data_directory, "magic", 10000)
    for title, base_kernels in [
        ("widths", [kernels.RBF(data.gamma * 2.0**j) for j in range(-5, 5)]),
        ("columns", [kernels.RBF().on([j]) for j in range(10)]),
    ]:
        for norm in (1, 2):
            svc_job = jobs.prepare_fit(
                "mercer:SVC", data, kernel=0.1 * sum(base_kernels[1:], base_kernels[0])
            )
            yield Row(
                f"{data.title}, {title}, norm {norm}",
                jobs.prepare_fit("mercer:MKLClassifier", data, kernels=base_kernels, norm=norm),
                {"`SVC`": svc_job},
            )
