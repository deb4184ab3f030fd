"""Products and reductions against NumPy."""

import numpy as np
import pytest

from mercer.linalg.products import compute_cross_product, dot
from tests.oracles import assert_close


@pytest.mark.parametrize("shape", [(3, 4, 5), (3000, 200, 7), (7, 200, 3000), (40, 30000, 9)])
def test_dot_matches_numpy(rng, shape):
    A = rng.normal(size=shape[:2])
    B = rng.normal(size=shape[1:])
    assert_close(dot(A, B), A @ B, 1e-13)
    assert_close(dot(A, B[:, 0]), A @ B[:, 0], 1e-13)


@pytest.mark.parametrize("shape", [(2000, 5), (10, 1001)])
def test_cross_product_matches_numpy_in_the_lower_triangle(rng, shape):
    M = rng.normal(size=shape)
    product = compute_cross_product(M.shape[1], M.__getitem__, len(M))
    assert_close(np.tril(product), np.tril(M.T @ M), 1e-13)
