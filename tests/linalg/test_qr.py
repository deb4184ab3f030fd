"""Triangular roots against NumPy."""

import numpy as np

from mercer.linalg.qr import compute_triangular_root
from tests.oracles import assert_close


def test_root_includes_the_penalties(rng):
    M = rng.normal(size=(300, 3))
    penalties = np.array([0.0, 1.0, 50.0])
    R = compute_triangular_root(M.__getitem__, len(M), penalties)
    assert_close(R, np.linalg.cholesky(M.T @ M + np.diag(penalties)).T, 1e-13)


def test_root_keeps_the_digits_that_squaring_loses(rng):
    M = rng.normal(size=(300, 3)) + 1e9
    R = compute_triangular_root(M.__getitem__, len(M), np.zeros(3))
    np.testing.assert_allclose(np.linalg.svd(R)[1], np.linalg.svd(M)[1], rtol=1e-6)
