"""Pivoted Cholesky against the Nyström approximation on its pivots."""

import numpy as np
import pytest

from mercer.backends.tiles.stored import SymmetricTiles
from mercer.gram.lazy import LazyGram
from mercer.linalg.pivoted_cholesky import PivotedCholesky
from tests.oracles import assert_close, compute_rbf


def make_factor(K, rng):
    return PivotedCholesky(LazyGram(SymmetricTiles(K), K.diagonal().copy()), np.ones(len(K)), rng)


@pytest.mark.parametrize("is_random", [False, True])
def test_factor_is_the_nystroem_approximation_on_its_pivots(rng, is_random):
    X = rng.normal(size=(80, 3))
    K = compute_rbf(X, X, 0.5)
    factor = make_factor(K, rng if is_random else None)
    factor.increase_rank(5)
    factor.increase_rank(20)
    rows = K[factor.pivots]
    expected = rows.T @ np.linalg.solve(rows[:, factor.pivots], rows)
    assert len(factor.pivots) == 20
    assert_close(factor.F.T @ factor.F, expected, 1e-10)
    assert_close(factor.residual, np.diag(K - expected), 1e-10)


def test_factor_is_exhausted_at_the_rank_of_the_matrix(rng):
    Z = rng.normal(size=(40, 3))
    factor = make_factor(Z @ Z.T, rng)
    factor.increase_rank(10)
    assert factor.is_exhausted
    assert not factor.is_indefinite()
    assert len(factor.pivots) == 3
    assert len(set(factor.pad_pivots(10))) == 10
