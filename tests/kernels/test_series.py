import functools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mercer
from mercer.kernels import RBF, GlobalAlignment
from mercer.testing import check_kernel
from tests.oracles import assert_close


@functools.cache
def list_alignments(i, j):
    """List every alignment that ends in (i, j)."""
    if min(i, j) < 0:
        return []
    if i == j == 0:
        return [[(0, 0)]]
    prefixes = list_alignments(i - 1, j) + list_alignments(i, j - 1) + list_alignments(i - 1, j - 1)
    return [[*prefix, (i, j)] for prefix in prefixes]


def compute_local_kernel(x, y, sigma, band):
    g = np.exp(-((x[:, None] - y) ** 2).sum(2) / (2 * sigma**2))
    g *= np.maximum(1 - abs(np.arange(len(x))[:, None] - np.arange(len(y))) / (band or np.inf), 0)
    return g / (2 - g)


def normalize_gram(K):
    return K / np.sqrt(np.outer(K.diagonal(), K.diagonal()))


@given(st.integers(0, 999), st.integers(1, 3), st.sampled_from([None, 1, 2, 4]))
def test_kernel_equals_the_sum_over_alignments(seed, n_channels, band):
    rng = np.random.default_rng(seed)
    series = [rng.normal(size=(rng.integers(1, 6), n_channels)) for _ in range(4)]

    def sum_alignments(x, y):
        similarities = compute_local_kernel(x, y, 1.5, band).tolist()
        return sum(
            np.prod([similarities[i][j] for i, j in path])
            for path in list_alignments(len(x) - 1, len(y) - 1)
        )

    kernel = GlobalAlignment(1.5, band)
    assert_close(
        kernel(series),
        normalize_gram(np.array([[sum_alignments(x, y) for x in series] for y in series])),
        1e-13,
    )
    check_kernel(kernel, series)


@pytest.mark.parametrize(("sigma", "band"), [(0.05, None), (50.0, None), (3.0, 70)])
def test_long_series_do_not_overflow(rng, sigma, band):
    """Their unnormalized kernel exceeds 1e308."""
    walk = rng.normal(size=(700, 1)).cumsum(0)
    series = [walk, walk[:-1] + sigma / 20 * rng.normal(size=(699, 1))]

    def compute_log_sum(x, y):
        with np.errstate(divide="ignore"):
            L = np.log(compute_local_kernel(x, y, sigma, band))
            M = np.full((len(x) + 1, len(y) + 1), -np.inf)
        M[0, 0] = 0
        for antidiagonal in range(len(x) + len(y) - 1):
            i = np.arange(max(antidiagonal - len(y) + 1, 0), min(antidiagonal + 1, len(x)))
            j = antidiagonal - i
            M[i + 1, j + 1] = L[i, j] + np.logaddexp.reduce([M[i, j], M[i + 1, j], M[i, j + 1]])
        return M[-1, -1]

    expected = np.exp(compute_log_sum(*series) - sum(compute_log_sum(x, x) for x in series) / 2)
    assert GlobalAlignment(sigma, band)(series)[0, 1] == pytest.approx(expected, rel=1e-9, abs=0)


def test_every_input_format_gives_the_same_model(rng, tmp_path):
    X = rng.normal(size=(40, 12))
    y = rng.normal(size=40)
    queries = [rng.normal(size=n).tolist() for n in (5, 12, 20)]
    sigma = np.sqrt(12 * X.var() / 10)
    K = GlobalAlignment(sigma)(list(X) + queries, X)
    expected = K[40:] @ np.linalg.solve(K[:40] + np.eye(40), y)
    padded = np.pad(X, ((0, 0), (0, 3)), constant_values=np.nan)
    for X_train in (
        X,
        X.tolist(),
        list(X),
        X[..., None],
        pd.DataFrame(X),
        pd.Series(list(X)),
        padded,
    ):
        model = mercer.KernelRidge(kernel=GlobalAlignment()).fit(X_train, y)
        mercer.save(model, tmp_path / "model")
        assert_close(mercer.load(tmp_path / "model").predict(queries), expected, 1e-9)
        assert_close(model.predict(queries[:1]), expected[:1], 1e-9)
    table = pd.DataFrame({"trace": list(X), "age": y})
    mixed = GlobalAlignment(sigma).on("trace") * RBF(0.0).on("age")
    assert_close(mixed(table), K[:40], 1e-14)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([[1.0], []], "Series 1 is empty"),
        ([[np.nan, np.nan]], "Series 0 is empty"),
        ([[1, np.nan, 2]], "NaN"),
        ([[1, np.inf]], "infinity"),
        ([np.ones((4, 2)), np.ones((4, 3))], "2 and of 3 channels"),
        (["12", "34"], "sample 0 is the str"),
        ([1.0, 2.0], "sample 0 is the float"),
    ],
)
def test_invalid_series_raise(X, message):
    with pytest.raises(ValueError, match=message):
        GlobalAlignment()(X)
