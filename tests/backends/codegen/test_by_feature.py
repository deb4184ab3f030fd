import numpy as np
import pytest
from scipy import sparse

from mercer.backends.codegen.by_feature import sum_terms_by_feature
from mercer.backends.codegen.pairings import L1_DISTANCE, SQUARED_DISTANCE
from tests.oracles import assert_close


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("pairing", [SQUARED_DISTANCE, L1_DISTANCE], ids=["squared", "absolute"])
def test_sums_by_feature_match_dense_sums_at_every_column_density(rng, pairing, container):
    Z = rng.normal(size=(170, 60)) * (rng.random((170, 60)) < np.linspace(0, 1, 60) ** 3)
    Z[:, -1] += 1e9
    X = Z[:90]
    Y = Z[90:]
    G = rng.normal(size=(90, 80))
    expected = np.einsum("ij,ijk->k", G, np.abs(X[:, None] - Y) ** pairing.power)
    assert_close(sum_terms_by_feature(pairing, container(X), container(Y), G), expected, 1e-12)
