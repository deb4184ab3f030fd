import numpy as np
import pytest
from scipy import linalg, stats
from sklearn.datasets import make_swiss_roll

import mercer as m
from tests.decomposition.assertions import assert_close_up_to_sign
from tests.oracles import assert_close, compute_rbf


@pytest.mark.parametrize(("kernel", "n_padding_features"), [("rbf", 0), ("rbf", 20), ("linear", 0)])
def test_eigenmaps_unroll_a_swiss_roll(kernel, n_padding_features):
    X, t = make_swiss_roll(2500, random_state=0)
    X = np.pad(X, ((0, 0), (0, n_padding_features)))
    model = m.LaplacianEigenmaps(kernel=kernel).fit(X[:2000])
    assert abs(stats.spearmanr(model.embedding_[:, 0], t[:2000]).statistic) > 0.99
    assert abs(stats.spearmanr(model.transform(X[2000:])[:, 0], t[2000:]).statistic) > 0.99


@pytest.mark.parametrize(("n", "d"), [(60, 2), (500, 2), (1200, 8)])
def test_eigenmaps_match_a_dense_solve(rng, n, d):
    W = m.neighbor_graph(rng.normal(size=(n, d)) * np.linspace(1, 2, d))
    D = np.diag(W.sum(1))
    values, vectors = linalg.eigh(D - W, D)
    model = m.LaplacianEigenmaps(3, kernel="precomputed").fit(W)
    assert_close(model.eigenvalues_, values[1:4], 1e-8)
    assert_close_up_to_sign(model.embedding_, vectors[:, 1:4] * D.sum() ** 0.5, 1e-6)
    assert_close(model.transform(W), model.embedding_, 1e-6)


def test_eigenmaps_preserve_the_order_within_each_component(rng):
    t = rng.uniform(0, 5, 300)
    labels = np.arange(300) % 3
    X = np.c_[t, 0.1 * rng.normal(size=300) + 50 * labels]
    with pytest.warns(UserWarning, match="3 connected components"):
        model = m.LaplacianEigenmaps().fit(X)
    for Z in (model.embedding_, model.transform(X + 1e-3)):
        assert all(
            abs(stats.spearmanr(Z[labels == label, 0], t[labels == label]).statistic) > 0.99
            for label in range(3)
        )
        assert Z[labels == 0, 0].max() < Z[labels == 1, 0].min()


@pytest.mark.parametrize("gamma", ["auto", np.float32(0.5)])
def test_graph_weights_use_any_form_of_gamma(rng, gamma):
    X = rng.normal(size=(50, 2))
    W = m.LaplacianEigenmaps(gamma=gamma).fit(X).affinity_matrix_.toarray()
    assert_close(W, compute_rbf(X, X, 0.5) * (W > 0), 1e-12)
