"""Dense decompositions against NumPy."""

import numpy as np

from mercer.linalg.eigen import compute_pseudo_inverse, eigh
from tests.oracles import assert_close


def test_partial_eigh_returns_the_largest_eigenpairs(rng):
    M = rng.normal(size=(40, 40))
    A = M + M.T
    values, vectors = eigh(A, n_largest=3)
    assert_close(values, np.linalg.eigvalsh(A)[-3:], 1e-13)
    assert_close(A @ vectors, vectors * values, 1e-12)


def test_pseudo_inverse_ignores_the_null_space(rng):
    A = rng.normal(size=(20, 3)) @ rng.normal(size=(3, 10))
    assert_close(compute_pseudo_inverse(A), np.linalg.pinv(A), 1e-12)
