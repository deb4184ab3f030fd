"""Prediction in batches: the same values, in constant memory."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import mercer
from mercer import kernels
from mercer.backends.runtime import costs
from mercer.models import expansion
from tests.oracles import assert_close


def make_strings(rng, n):
    return ["".join(rng.choice(list("abcdefgh"), 200)) for _ in range(n)]


def make_graphs(rng, n):
    """Return `n` path graphs of 30 nodes, with random labels."""
    ends = np.arange(29), np.arange(1, 30)
    edges = np.r_[ends], np.r_[ends[::-1]]
    return [kernels.Graph(*edges, rng.integers(3, size=30).tolist()) for _ in range(n)]


def measure_peak_bytes(function, X):
    """Return the peak of the memory that ``function(X)`` allocates."""
    tracemalloc.start()
    try:
        function(X)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kernel", "make_samples"),
    [
        (kernels.Spectrum(3), make_strings),
        (kernels.Mismatch(3, 1).normalized(), make_strings),
        (kernels.WeightedDegree() + 2.0 * kernels.Spectrum((1, 2)).on(0), make_strings),
        (kernels.WeisfeilerLehman(), make_graphs),
        (kernels.ShortestPath(), make_graphs),
    ],
)
def test_objects_are_predicted_in_constant_memory(rng, monkeypatch, kernel, make_samples):
    monkeypatch.setattr(expansion, "_BATCH_ENTRIES", 2**16)
    monkeypatch.setattr(expansion, "_FOOTPRINT_BATCH_ROWS", 200)
    train = make_samples(rng, 20)
    y = rng.normal(size=20)
    queries = make_samples(rng, 200)
    model = mercer.KernelRidge(kernel=kernel).fit(train, y)
    coef = np.linalg.solve(model.kernel_(train) + np.eye(20), y)
    assert_close(model.predict(queries), model.kernel_(queries, train) @ coef, 1e-8)
    overhead_bytes = 4 * 8 * 800  # for each further row: its output, and references to it
    assert (
        measure_peak_bytes(model.predict, queries * 5)
        < 1.5 * measure_peak_bytes(model.predict, queries) + overhead_bytes
    )


def test_long_strings_after_short_ones_get_smaller_batches(rng, monkeypatch):
    monkeypatch.setattr(expansion, "_BATCH_ENTRIES", 2**16)
    long_strings = make_strings(rng, 200)
    model = mercer.KernelRidge(kernel=kernels.Spectrum()).fit(long_strings[:20], np.arange(20))
    model.predict(long_strings)  # which may compile
    assert measure_peak_bytes(
        model.predict, ["a"] * 2000 + long_strings * 5
    ) < 1.5 * measure_peak_bytes(model.predict, long_strings)


@pytest.mark.parametrize("n_features", [5000, 2**21], ids=["a dense copy", "too wide for one"])
def test_sparse_weights_match_support_vector_expansion(rng, n_features):
    columns = rng.integers(0, 200, (60, 10)) * (n_features // 200)
    X = sparse.csr_array((rng.random(600), columns.ravel(), np.arange(61) * 10), (60, n_features))
    model = mercer.SVC(kernel="linear", multiclass="ovr").fit(X, np.arange(60) % 3)
    expected = (X @ model.support_vectors_.T @ model.dual_coef_.T).toarray() + model.intercept_
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-9)


def test_densified_sparse_rows_stay_within_batch_memory(rng):
    X = sparse.random_array((60_000, 128), density=0.01, rng=rng, format="csr")
    model = mercer.KernelRidge().fit(X[:20], np.arange(20))
    model.predict(X)  # which may compile
    assert measure_peak_bytes(model.predict, X) < 15e6


@pytest.mark.parametrize("n_classes", [2, 3])
def test_float32_predictions_match_float64(rng, monkeypatch, n_classes):
    monkeypatch.setattr(costs, "FLOAT32_PREDICTION_MIN_COST", 0)
    X = rng.normal(size=(400, 3))
    model = mercer.SVC(gamma=2).fit(X, np.arange(400) % n_classes)

    def predict_in_float64(queries):
        scores = model.decision_function(queries)
        return scores > 0 if n_classes == 2 else scores.argmax(axis=1)

    A = X[predict_in_float64(X) == 0][:110]
    B = X[predict_in_float64(X) != 0][:110]
    for _ in range(30):  # bisection, to points on both sides of a boundary
        middle = (A + B) / 2
        is_first_class = predict_in_float64(middle)[:, None] == 0
        A = np.where(is_first_class, middle, A)
        B = np.where(is_first_class, B, middle)
    queries = np.r_[A, B]
    assert min(len(queries), len(model.support_)) > costs.FLOAT32_PREDICTION_MIN_ROWS
    np.testing.assert_array_equal(model.predict(queries), predict_in_float64(queries))
