import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from mercer import kernels
from mercer.testing import check_kernel
from tests.oracles import assert_close


def compute_tanimoto(X, Y):
    union = (X * X).sum(1)[:, None] + (Y * Y).sum(1) - X @ Y.T
    return X @ Y.T / np.where(union > 0, union, 1)


def compute_min_max(X, Y):
    union = np.maximum(X[:, None], Y).sum(2)
    return np.minimum(X[:, None], Y).sum(2) / np.where(union > 0, union, 1)


KERNELS = [(kernels.Tanimoto(), compute_tanimoto), (kernels.MinMax(), compute_min_max)]


@pytest.mark.parametrize(("kernel", "formula"), KERNELS)
@given(st.integers(0, 999), st.sampled_from([1, 63, 64, 65, 300, 5000]), st.integers(1, 3))
@settings(max_examples=12)
def test_bits_and_counts_match_the_formula_dense_and_sparse(
    kernel, formula, seed, n_features, max_count
):
    rng = np.random.default_rng(seed)
    X = rng.integers(1, max_count + 1, (7, n_features))
    X *= rng.random((7, n_features)) < rng.random() * 9 / (n_features + 9)
    X[0] = 0
    for container in (np.asarray, sparse.csr_array):
        assert_close(kernel(container(X)), formula(X, X), 1e-14)
        assert_close(kernel(container(X > 0), X), formula(1.0 * (X > 0), X), 1e-14)
    check_kernel(kernel, X)


def test_tanimoto_is_exact_on_many_fingerprints(rng):
    """Most are sparse, and some have more ones than a byte can count."""
    X = rng.random((300, 2000)) < np.where(np.arange(300) % 50, 0.02, 0.9)[:, None]
    assert_close(kernels.Tanimoto()(X), compute_tanimoto(1.0 * X, 1.0 * X), 1e-15)


@pytest.mark.parametrize("kernel", [kernels.Tanimoto(), kernels.MinMax()])
def test_negative_and_underflowing_input_raises(kernel):
    for X in (np.array([[1, -2]]), sparse.csr_array([[1, -2]])):
        with pytest.raises(ValueError, match=f"Negative values.*{type(kernel).__name__}.*-2"):
            kernel(X)
    with pytest.raises(ValueError, match="underflows"):
        kernel([[1e-300, 0]])
