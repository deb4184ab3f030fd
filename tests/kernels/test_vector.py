import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics import pairwise

from mercer import kernels
from mercer.testing import check_kernel
from tests.oracles import assert_close, compute_rbf

N_FEATURES = 150
SCALES = np.linspace(0.5, 3, N_FEATURES)


class Cauchy(kernels.Radial):
    def __init__(self, gamma=1.0):
        self.gamma = gamma

    def profile(self, t):
        return 1 / (1 + self.gamma * t)


class Erfc(kernels.Manhattan):
    def profile(self, t):
        return special.erfcx(t)


def compute_periodic(X, Y):
    return np.exp(-2 * (np.sin(np.pi * (X[:, None] - Y) / 0.7) ** 2).sum(2) / 9)


CASES = [
    (kernels.Linear(), lambda X, Y: X @ Y.T),
    (kernels.Polynomial(4, 0.3, 2.0), lambda X, Y: (0.3 * X @ Y.T + 2) ** 4),
    (kernels.Sigmoid(0.3, -0.5), lambda X, Y: np.tanh(0.3 * X @ Y.T - 0.5)),
    (kernels.ExponentialDot(0.3), lambda X, Y: np.exp(0.3 * X @ Y.T)),
    (kernels.RBF(), pairwise.rbf_kernel),
    (kernels.RBF(length_scale=2), lambda X, Y: compute_rbf(X, Y, 1 / 8)),
    (kernels.RBF(length_scale=SCALES), gp.RBF(SCALES)),
    (kernels.Laplacian(SCALES / 9), lambda X, Y: np.exp(-cdist(X, Y, "cityblock", w=SCALES / 9))),
    *[(kernels.Matern(nu, 2.0), gp.Matern(2.0, nu=nu)) for nu in (0.5, 1.5, 2.5, 3.5, 1.2, np.inf)],
    (kernels.RationalQuadratic(2.0, 0.4), gp.RationalQuadratic(2.0, 0.4)),
    (kernels.Periodic(3.0, 0.7), compute_periodic),
    (kernels.Constant(2.5), gp.ConstantKernel(2.5)),
    (kernels.ChiSquared(0.2), lambda X, Y: pairwise.chi2_kernel(X, Y, gamma=0.2)),
    (kernels.Intersection(), lambda X, Y: np.minimum(X[:, None], Y).sum(2)),
    (Cauchy(0.5), lambda X, Y: 1 / (1 + 0.5 * cdist(X, Y, "sqeuclidean"))),
    (Erfc(), lambda X, Y: special.erfcx(cdist(X, Y, "cityblock"))),
    (kernels.Function(lambda X, Y: X @ Y.T), lambda X, Y: X @ Y.T),
    (
        kernels.RBF(0.1) + np.float64(2) * kernels.Linear() + 1,
        lambda X, Y: compute_rbf(X, Y, 0.1) + 2 * X @ Y.T + 1,
    ),
    (
        kernels.RBF(0.1) * kernels.Linear() ** 3,
        lambda X, Y: compute_rbf(X, Y, 0.1) * (X @ Y.T) ** 3,
    ),
    (kernels.Linear().normalized(), pairwise.cosine_similarity),
    (kernels.RBF(2.0).on([4, -1]), lambda X, Y: compute_rbf(X[:, [4, -1]], Y[:, [4, -1]], 2.0)),
]


@pytest.mark.parametrize(("kernel", "formula"), CASES, ids=lambda case: type(case).__name__)
def test_kernels_match_their_formulas(rng, kernel, formula):
    X, Y = (rng.random((n, N_FEATURES)) * (rng.random((n, N_FEATURES)) < 0.06) for n in (71, 140))
    X[3] = 0
    Y[5] = X[4]
    expected = formula(X, Y)
    V = rng.normal(size=(140, 3))
    for A, B in [(X, Y), (sparse.csr_array(X), sparse.csc_matrix(Y)), (sparse.coo_array(X), Y)]:
        assert_close(kernel(A, B), expected, 1e-12)
        assert_close(kernel.matmul(A, V, B), expected @ V, 1e-12)
        assert_close(kernel.diag(A), formula(X, X).diagonal(), 1e-12)
    check_kernel(kernel, X, definite=not isinstance(kernel, kernels.Sigmoid))


@pytest.mark.parametrize(
    "kernel",
    [kernels.RBF(0.2), kernels.RBF(0.1) ** 2, 0.5 * kernels.RBF(0.2) + kernels.RBF(0.2) * 0.5],
)
@pytest.mark.parametrize(("n_features", "n_columns"), [(3, 1), (3, 40), (300, 2)])
def test_matrix_of_many_tiles_is_accurate(rng, kernel, n_features, n_columns):
    X = rng.normal(size=(1500, n_features)) / n_features**0.5
    V = rng.normal(size=(1500, n_columns))
    assert_close(kernel(X), compute_rbf(X, X, 0.2), 1e-13)
    assert_close(kernel.matmul(X, V), compute_rbf(X, X, 0.2) @ V, 1e-13)


@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(1, 9)),
    offset=st.sampled_from([0, 1e3, 1e6, 1.7e9, 1e13]),
    dtype=st.sampled_from([np.float32, np.float64]),
    is_sparse=st.booleans(),
    seed=st.integers(0, 99),
)
def test_offsets_clusters_and_outliers_lose_no_precision(shape, offset, dtype, is_sparse, seed):
    rng = np.random.default_rng(seed)
    n_rows, n_cols, n_features = shape
    X, Y = (
        (rng.normal(size=(size, n_features)) + offset * rng.integers(-1, 2, (size, 1))).astype(
            dtype
        )
        for size in (n_rows, n_cols)
    )
    gamma = rng.uniform(0.1, 1, n_features)
    expected = np.exp(-(((X[:, None].astype(float) - Y) ** 2) @ gamma))
    if is_sparse:
        X, Y = (sparse.csr_array(np.pad(Z, ((0, 0), (0, 200)))) for Z in (X, Y))
    K = kernels.RBF(np.pad(gamma, (0, 200 * is_sparse)))(X, Y)
    assert K.dtype == dtype
    np.testing.assert_allclose(K, expected, atol=1e-7 if dtype is np.float32 else 1e-11)


@pytest.mark.parametrize(
    "container", [np.asarray, lambda X: sparse.csr_array(np.pad(X, ((0, 0), (0, 999))))]
)
def test_equal_rows_are_at_distance_zero(rng, container):
    X = rng.normal(size=(200, 20))
    assert (kernels.Matern(0.5)(container(X), container(X.copy())).diagonal() == 1).all()


@pytest.mark.parametrize(
    "kernel", [kernels.RBF(), kernels.Matern(2.5), kernels.RationalQuadratic(), kernels.Laplacian()]
)
def test_overflowing_distances_give_zero(kernel):
    np.testing.assert_array_equal(kernel([[1e308], [-1e308], [0]]), np.eye(3))


def test_periodic_is_accurate_on_large_timestamps():
    t = np.arange(0, 200_000, 7000.0)[:, None]
    assert_close(
        kernels.Periodic(1.0, 86400)(t + 86400 * 10**9), gp.ExpSineSquared(1.0, 86400)(t), 1e-12
    )


def test_duplicate_sparse_entries_are_summed_without_modifying_the_input():
    X = sparse.csr_array(([1.0, 2, 3, 4], np.array([7, 7, 2, 7]), np.array([0, 3, 4])), (2, 999))
    assert_close(kernels.RBF(0.1)(X), compute_rbf(X.toarray(), X.toarray(), 0.1), 1e-14)
    assert list(X.indices) == [7, 7, 2, 7]


def test_columns_are_selected_by_name(rng):
    table = pd.DataFrame(rng.normal(size=(9, 3)), columns=["a", "b", "c"])
    assert_close(kernels.Linear().on("c").on(["c", "a"])(table), np.outer(table.c, table.c), 1e-14)
    with pytest.raises(ValueError, match="no column 'd'"):
        kernels.RBF().on("d")(table)
    with pytest.raises(ValueError, match="has the columns"):
        kernels.RBF()(table, table[["b", "a", "c"]])


class ScalarOnlyProfile(kernels.Radial):
    def profile(self, t):
        return math.exp(-t)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: -1 * kernels.RBF(), "non-negative"),
        (lambda X: kernels.RBF() ** 0.5, "must be an integer"),
        (lambda X: kernels.RBF(1, 1)(X), "not both"),
        (lambda X: kernels.RBF(-1)(X), "gamma must be non-negative"),
        (lambda X: kernels.RBF([1, 2, 3])(X), "2 features"),
        (lambda X: kernels.RBF()(X, X.T), "2 features, but Y has 5"),
        (lambda X: kernels.RBF()(X * np.nan), "NaN"),
        (lambda X: kernels.ExponentialDot(1e4)(X), "overflows"),
        (lambda X: kernels.ChiSquared()(-X), "Negative"),
        (lambda X: kernels.RBF().on([2])(X), "among 2 columns"),
        (lambda X: kernels.Function(lambda A, B: A)(X), "shape"),
        (lambda X: ScalarOnlyProfile()(X), "np.exp for math.exp"),
    ],
)
def test_invalid_input_raises(rng, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(rng.random((5, 2)))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (kernels.Sigmoid(1, -1), "not positive"),
        (lambda X, Y: X[:, :1] @ Y[:, 1:].T, "not symmetric"),
        (lambda X, Y: X @ Y.T / len(X), "batch"),
    ],
)
def test_check_kernel_detects_invalid_kernels(rng, kernel, message):
    with pytest.raises(AssertionError, match=message):
        check_kernel(kernel, rng.normal(size=(20, 2)))


@given(st.integers(0, 99), st.sampled_from([1, 33, 300]), st.sampled_from([1, 5, 140]))
def test_sparse_samples_with_common_and_rare_features_are_accurate(seed, n_rows, n_cols):
    rng = np.random.default_rng(seed)
    n_features = 1200
    X, Y = (
        rng.random((size, n_features))
        * (rng.random((size, n_features)) < 2 / np.arange(1, n_features + 1))
        for size in (n_rows, n_cols)
    )
    X[:, 0] = X[:, 0] + 1e6
    Y[:, 0] = Y[:, 0] + 1e6
    scales = rng.uniform(0.1, 1, n_features)
    for kernel, expected in [
        (kernels.RBF(scales), np.exp(-cdist(X, Y, "sqeuclidean", w=scales))),
        (kernels.Laplacian(0.1), np.exp(-0.1 * cdist(X, Y, "cityblock"))),
        (kernels.Polynomial(2, scales, 1.0), (X * scales @ Y.T + 1) ** 2),
    ]:
        assert_close(kernel(sparse.csr_array(X), sparse.csr_array(Y)), expected, 1e-9)
        assert_close(kernel(sparse.csr_array(X), Y), expected, 1e-9)
