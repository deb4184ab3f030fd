"""Tiles of a matrix in memory, and the packing of samples, against NumPy's indexing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mercer.backends.tiles.stored import StoredTiles
from mercer.kernels import Linear


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(st.integers(1, 30), st.integers(1, 200), st.integers(0, 2), st.integers(0, 2))
def test_products_match_numpy_for_scattered_indices(dtype, m, n, n_right, n_left):
    rng = np.random.default_rng(m * n)
    M = rng.normal(size=(40, 300)).astype(dtype)
    rows = rng.choice(40, m)
    cols = rng.choice(300, n)
    V = rng.normal(size=(n_right, n))
    U = rng.normal(size=(n_left, m))
    T = M[np.ix_(rows, cols)]
    row_sums, column_sums = StoredTiles(M).multiply_tile(rows, cols, V, U)
    np.testing.assert_allclose(row_sums, V @ T.T, atol=1e-12)
    np.testing.assert_allclose(column_sums, U @ T, atol=1e-12)


@given(st.integers(1, 26), st.integers(1, 80))
def test_packing_supports_any_feature_count_and_index(n_features, n):
    rng = np.random.default_rng(n_features * n)
    X = rng.normal(size=(50, n_features))
    rows = np.arange(7)
    cols = rng.choice(50, 2 * n)[::-2]
    actual = Linear().build_tiles(X, X).compute_block(rows, cols)
    np.testing.assert_allclose(actual, X[rows] @ X[cols].T, atol=1e-12)
