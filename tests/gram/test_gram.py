import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, sparse, special

from mercer import kernels
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.device import use_device
from mercer.gram.base import FactoredGram, Gram, GramWrapper
from mercer.gram.cached import CachedGram, TileCachedGram
from mercer.gram.features import FeatureGram, build_feature_gram
from mercer.gram.lazy import LazyGram
from mercer.gram.pairs import PairGram
from mercer.gram.repeated import PerClassGram, RepeatedGram, double_gram
from mercer.gram.softmax import SoftmaxGram
from mercer.gram.streamed import StreamedGram
from mercer.gram.wrappers import BiasedGram, WeightedGram, center_gram, scale_gram
from tests import oracles
from tests.oracles import assert_close, compute_rbf

X = np.random.default_rng(0).normal(size=(400, 3))
K = compute_rbf(X, X, 0.5)
LINEAR_K = X @ X.T
SUBSET = np.arange(1, 400, 3)
SCALE = np.linspace(0.5, 2, 400)
MIXING = np.random.default_rng(1).normal(size=(20, 6))
PROBABILITIES = special.softmax(X[:, :2], axis=1)


def make_lazy_gram(kernel=None, X=X):
    kernel = (kernel or kernels.RBF(0.5)).resolve_params(Dataset(X))
    return LazyGram(kernel.build_tiles(X, X), kernel.compute_diagonal(X))


def make_streamed_gram():
    kernel = kernels.RBF(0.5).resolve_params(Dataset(X))
    return StreamedGram(lambda rows: kernel.build_tiles(X[rows], X[:20]), 400, MIXING, 3)


def compute_softmax_matrix():
    roots = [
        np.sqrt(cost * p)[:, None] * (np.eye(2) - p)
        for cost, p in zip(SCALE, PROBABILITIES, strict=True)
    ]
    root = sparse.csr_array(linalg.block_diag(*roots))
    return root @ np.kron(K + 1, np.eye(2)) @ root.T


#: For each case: a function that makes the Gram, and one that makes its dense matrix.
CASES = {
    "lazy": (make_lazy_gram, lambda: K),
    "subset": (lambda: make_lazy_gram().take(SUBSET), lambda: K[np.ix_(SUBSET, SUBSET)]),
    "small row cache": (lambda: CachedGram(make_lazy_gram(), 70), lambda: K),
    "full row cache": (lambda: CachedGram(make_lazy_gram(), 400), lambda: K),
    "mirrored row cache": (
        lambda: CachedGram(make_lazy_gram(kernels.RBF(0.5 / 99), np.tile(X, 99)), 400),
        lambda: K,
    ),
    "pair": (lambda: PairGram(make_lazy_gram(), (K[:150, :150], K[150:, 150:])), lambda: K),
    "tile cache": (lambda: TileCachedGram(make_lazy_gram(), 10**7), lambda: K),
    "empty tile cache": (lambda: TileCachedGram(make_lazy_gram(), 0), lambda: K),
    "centered": (lambda: center_gram(make_lazy_gram()), lambda: oracles.center_gram(K)),
    "scaled": (lambda: scale_gram(make_lazy_gram(), SCALE), lambda: K * np.outer(SCALE, SCALE)),
    "biased": (lambda: BiasedGram(make_lazy_gram()), lambda: K + 1),
    "weighted": (
        lambda: WeightedGram([make_lazy_gram(), FeatureGram(X)], [2, 3]),
        lambda: 2 * K + 3 * LINEAR_K,
    ),
    "doubled": (lambda: double_gram(make_lazy_gram()), lambda: np.tile(K, (2, 2))),
    "per class": (lambda: PerClassGram(make_lazy_gram(), 3), lambda: np.kron(K, np.eye(3))),
    "softmax": (
        lambda: SoftmaxGram(make_lazy_gram(), 1.0, PROBABILITIES, SCALE),
        compute_softmax_matrix,
    ),
    "features": (lambda: FeatureGram(X), lambda: LINEAR_K),
    "sparse features": (lambda: FeatureGram(sparse.csr_array(X)), lambda: LINEAR_K),
    "doubled features": (lambda: double_gram(FeatureGram(X)), lambda: np.tile(LINEAR_K, (2, 2))),
    "factor": (lambda: build_feature_gram(X), lambda: LINEAR_K),
    "factor subset": (
        lambda: build_feature_gram(X).take(SUBSET),
        lambda: LINEAR_K[np.ix_(SUBSET, SUBSET)],
    ),
    "centered factor": (
        lambda: center_gram(build_feature_gram(X)),
        lambda: oracles.center_gram(LINEAR_K),
    ),
    "scaled factor": (
        lambda: scale_gram(build_feature_gram(X), SCALE),
        lambda: LINEAR_K * np.outer(SCALE, SCALE),
    ),
    "doubled factor": (
        lambda: double_gram(build_feature_gram(X)),
        lambda: np.tile(LINEAR_K, (2, 2)),
    ),
    "streamed": (make_streamed_gram, lambda: K[:, :20] @ MIXING @ MIXING.T @ K[:20]),
}
parametrize_grams = pytest.mark.parametrize(
    ("make_gram", "make_matrix"), CASES.values(), ids=CASES.keys()
)


def find_subclasses(cls):
    return {cls}.union(*map(find_subclasses, cls.__subclasses__()))


def test_cases_cover_every_gram_class():
    classes = {cls for cls in find_subclasses(Gram) if cls.__module__.startswith("mercer.")}
    tested = {type(make_gram()) for make_gram, _ in CASES.values()}
    assert classes - tested == {Gram, FactoredGram, GramWrapper, RepeatedGram}


@parametrize_grams
def test_each_gram_equals_its_matrix(rng, make_gram, make_matrix):
    gram = make_gram()
    expected = make_matrix()
    n = len(expected)
    assert_close(gram.diag(), expected.diagonal(), 1e-13)
    for size in (50, 120, 5, 100):
        rows = rng.permutation(n)[:size]
        cols = rng.permutation(n)[:size]
        V = rng.normal(size=(n, 2))
        if size >= 100:
            rows.sort()
            cols.sort()
        assert_close(
            gram.matmul(V[:size], rows, cols), expected[np.ix_(rows, cols)] @ V[:size], 1e-13
        )
        assert_close(gram.compute_block(rows, cols), expected[np.ix_(rows, cols)], 1e-13)
        assert_close(gram.compute_block(cols, cols), expected[np.ix_(cols, cols)], 1e-13)
        assert_close(gram @ V[:, 0], expected @ V[:, 0], 1e-13)
        assert_close(gram.to_float32() @ V, expected @ V, 1e-5)


@parametrize_grams
def test_products_return_the_array_type_of_their_input(rng, make_gram, make_matrix):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    matrix = make_matrix()
    vectors = rng.normal(size=(len(matrix), 2))
    rows = np.arange(0, 120, 3)
    cols = np.arange(60, 100)
    block = matrix[np.ix_(rows, cols)]
    V = vectors[:40]
    # The conversions of the vectors and of the indices.
    conversions = [(np.array, np.array), (torch.tensor, np.array), (torch.tensor, torch.tensor)]
    with use_device("torch:cpu"):
        gram = make_gram()
        for convert, convert_index in conversions:
            i = convert_index(rows)
            j = convert_index(cols)
            products = [
                (gram @ convert(vectors[:, 0]), matrix @ vectors[:, 0]),
                (gram.matmul(convert(V), i, j), block @ V),
                (gram.matmul(convert(V), i, i), matrix[np.ix_(rows, rows)] @ V),
            ]
            product, transposed_product = gram.matmul_both_sides(convert(V), convert(2 * V), i, j)
            products += [(product, block @ V), (transposed_product, 2 * block.T @ V)]
            if isinstance(gram, FactoredGram):
                Z = gram.compute_factor(rows)
                W = vectors[: gram.rank]
                w = SCALE[:40]
                F = convert(V)
                products += [
                    (gram.apply_factor_transpose(convert(V), i), Z.T @ V),
                    (gram.apply_factor(convert(W), i), Z @ W),
                    (gram.apply_normal_matrix(convert(W), F, convert(w), i), Z.T * w @ (V + Z @ W)),
                    (F, V + Z @ W),
                ]
            for actual, expected in products:
                assert type(actual) is type(convert(V))
                assert_close(np.asarray(actual), expected, 1e-12)


@given(
    kernel=st.sampled_from(
        [kernels.RBF(), kernels.Laplacian(), kernels.Matern(0.5), kernels.RationalQuadratic()]
    ),
    n_features=st.sampled_from([1, 5, 300]),
    degrees_of_freedom=st.sampled_from([1, 3, 30]),
    offset=st.sampled_from([0, 1e9]),
)
def test_float32_error_is_within_its_bound(kernel, n_features, degrees_of_freedom, offset):
    rng = np.random.default_rng(n_features)
    gram = make_lazy_gram(kernel, rng.standard_t(degrees_of_freedom, (300, n_features)) + offset)
    assert (
        0
        < np.abs(gram.to_float32().to_dense() - gram.to_dense()).max()
        < gram.to_float32().error_bound
    )


def test_row_cache_accepts_repeated_indices(rng):
    gram = CachedGram(make_lazy_gram(), 400)
    rows = np.tile(np.arange(250), 2)
    assert_close(gram.compute_block(rows, rows), K[np.ix_(rows, rows)], 1e-13)
    v = rng.normal(size=400)
    assert_close(gram @ v, K @ v, 1e-13)
