"""High-dimensional samples: dense embeddings and sparse TF-IDF vectors."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

from benchmarks import accuracy, jobs
from benchmarks.data import DataSplit
from benchmarks.svm import compare_with_libsvm
from benchmarks.timing import Row


@functools.lru_cache(maxsize=1)
def _sample_embeddings(
    n_rows: int, n_features: int, n_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 unit vectors, whose spectrum decays as a text encoder's does, and labels."""
    rng = np.random.default_rng(0)
    j = np.arange(1, n_features + 1)
    y = rng.integers(n_classes, size=n_rows)
    X = rng.standard_normal((n_rows, n_features)) * j**-0.5
    X += 0.035 * rng.standard_normal((n_classes, n_features))[y] * j**-0.15
    X = X @ np.linalg.qr(rng.standard_normal((n_features, n_features)))[0]
    return (X / np.linalg.norm(X, axis=1, keepdims=True)).astype(np.float32), y


def generate_embeddings(
    n_rows: int, n_features: int = 768, n_classes: int = 10, binary: bool = False
) -> DataSplit:
    """Generate `n_rows` training embeddings and 5,000 test ones, in two classes if `binary`."""
    X, y = _sample_embeddings(n_rows + 5000, n_features, n_classes)
    y = (y >= n_classes // 2).astype(int) if binary else y
    return DataSplit(
        f"embeddings in {y.max() + 1} classes,", X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]
    )


def generate_tfidf(n_rows: int, n_words: int, n_classes: int = 2) -> DataSplit:
    """Generate the TF-IDF vectors of texts of 120 words, drawn from `n_words` by Zipf's law.

    A twelfth of the words are specific to the text's class.
    """
    rng = np.random.default_rng(0)
    shape = (n_rows + 5000, 120)
    y = rng.integers(n_classes, size=shape[0])
    word_ids = (n_words ** rng.random(shape)).astype(np.int32)
    word_ids = np.where(
        rng.random(shape) < 1 / 12, (word_ids + 50 * (1 + y[:, None])) % n_words, word_ids
    )
    coordinates = (
        np.arange(word_ids.size, dtype=np.int32) // shape[1],
        word_ids.astype(np.int32).ravel(),
    )
    counts = sparse.csr_matrix((np.ones(word_ids.size), coordinates), (shape[0], n_words))
    X = TfidfTransformer().fit_transform(counts)
    y = np.where(rng.random(len(y)) < 0.05, y[::-1], y)
    return DataSplit("TF-IDF", X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:])


def compare_embedding_fits(data_directory: Path | None) -> Iterator[Row]:
    """Fits on float32 embeddings."""
    yield compare_with_libsvm(
        "SVC", generate_embeddings(15000, binary=True), format_accuracy=accuracy.format_kkt_gap, C=1
    )
    yield compare_with_libsvm("SVC", data := generate_embeddings(15000), C=1)
    one_hot = np.eye(10, dtype=np.float32)
    data = DataSplit(data.name, data.X[:8000], one_hot[data.y[:8000]], data.X_test, data.y_test)
    mercer_job, sklearn_job = (
        jobs.prepare_fit(
            f"{module}:KernelRidge",
            data,
            accuracy.format_ridge_residual,
            kernel="rbf",
            gamma=data.gamma,
        )
        for module in ("mercer", "sklearn.kernel_ridge")
    )
    yield Row(f"`KernelRidge` {data.title}", mercer_job, {"scikit-learn": sklearn_job})


def compare_embedding_prediction(data_directory: Path | None) -> Iterator[Row]:
    """Prediction of 5,000 float32 embeddings."""
    for binary in (True, False):
        row = compare_with_libsvm(
            "SVC", generate_embeddings(15000, binary=binary), jobs.prepare_predict, C=1
        )
        del row.peers["scikit-learn"]  # minutes to fit
        yield row


def compare_text_svc(data_directory: Path | None) -> Iterator[Row]:
    """Linear `SVC` on text."""
    data = generate_tfidf(20000, 60000)
    sklearn_job = jobs.prepare_fit("sklearn.svm:LinearSVC", data, loss="hinge")
    yield Row(
        data.title,
        jobs.prepare_fit("mercer:SVC", data, kernel="linear"),
        {"`LinearSVC`": sklearn_job},
    )


def compare_logistic_regression(data_directory: Path | None) -> Iterator[Row]:
    """`KernelLogisticRegression`, beside `SVC`."""
    data = generate_embeddings(3000, 384, 20)
    peers = {"`SVC`": jobs.prepare_fit("mercer:SVC", data)}
    yield Row(data.title, jobs.prepare_fit("mercer:KernelLogisticRegression", data), peers)
