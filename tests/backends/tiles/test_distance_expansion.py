"""Distances that are expanded into dot products, against SciPy's direct differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from mercer.kernels import RBF, Matern


def generate_samples(distribution, rng, n_samples, n_features):
    """Return samples that include exact duplicates, near duplicates and an outlier."""
    X = rng.normal(size=(n_samples, n_features))
    if distribution == "one-hot":
        X[:, 4:] = (rng.random((n_samples, n_features - 4)) < 0.1) * 3.3 - 0.4
    if distribution == "signs":  # equal terms, whose rounding errors do not cancel
        X = np.where(X > -1, 0.37, -0.37)
    X[1::20] = X[::20][: len(X[1::20])]
    X[2::20] = X[::20][: len(X[2::20])] + 1e-7 * rng.normal(size=n_features)
    X[3] *= 30
    return X


def assert_tiles_match_scipy(X, Y, gamma):
    """Check the RBF and exponential kernels in both precisions, and return the last tiles."""
    distances = cdist(X, Y, "sqeuclidean", w=np.full(X.shape[1], gamma))
    row_index = np.arange(len(X))
    column_index = np.arange(len(Y))
    v = np.cos(np.arange(len(Y)))
    exponential = Matern(0.5, gamma**-0.5)  # infinitely steep in the squared distance
    for kernel, K in (RBF(gamma), np.exp(-distances)), (exponential, np.exp(-np.sqrt(distances))):
        tiles = kernel.build_tiles(X, Y)
        np.testing.assert_allclose(
            tiles.compute_block(row_index, column_index), K, rtol=0, atol=1e-11
        )
        np.testing.assert_allclose(
            tiles.matmul(v, row_index, column_index), K @ v, rtol=0, atol=1e-10
        )
        float32_tiles = tiles.to_float32()
        assert (
            abs(float32_tiles.compute_block(row_index, column_index) - K).max()
            < float32_tiles.error_bound
        )
        assert (float32_tiles.compute_block(row_index, column_index)[distances == 0] == 1).all()
    return tiles


@pytest.mark.parametrize(
    ("distribution", "n_features"), [("normal", 131), ("one-hot", 50), ("signs", 4096)], ids=str
)
@pytest.mark.parametrize("per_feature", [False, True])
def test_distances_of_close_pairs_do_not_cancel(rng, distribution, n_features, per_feature):
    X = generate_samples(distribution, rng, 205, n_features)
    gamma = (
        0.5 / X[4:].var(axis=0).sum() * (rng.uniform(0.5, 1.5, n_features) if per_feature else 1)
    )
    assert assert_tiles_match_scipy(X, X[:199].copy(), gamma).compiled_kernel.expansion.address


@given(
    st.sampled_from(["normal", "one-hot"]),
    st.sampled_from([0, 3, 1e3, 1e9]),
    st.sampled_from([0, 1e4]),
    st.sampled_from([1e-2, 1, 30]),
    st.integers(0, 99),
)
def test_offsets_and_clusters_do_not_reduce_accuracy(distribution, offset, gap, gamma, seed):
    rng = np.random.default_rng(seed)
    X = generate_samples(distribution, rng, 200, 128) + offset
    X[rng.random(200) < rng.random() / 2] += gap
    assert_tiles_match_scipy(X, X, gamma / 128)
