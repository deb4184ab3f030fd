import json

import numpy as np
import pytest
from sklearn import decomposition
from sklearn.metrics.pairwise import pairwise_kernels

from mercer import KernelPCA, Nystroem
from mercer.kernels import RBF
from tests.oracles import assert_close, center_gram


def test_wine_eigenvalues_match_known_values(wine):
    pca = KernelPCA(3, kernel=RBF(length_scale=4)).fit(wine[0])
    np.testing.assert_allclose(pca.eigenvalues_, [23.6254, 14.0656, 6.3746], atol=5e-5)


def test_wine_matches_kernlab(wine, data_directory):
    reference = json.loads((data_directory / "reference/kernlab_kpca_wine.json").read_text())
    pca = KernelPCA(20, gamma=1 / 32).fit(wine[0])
    np.testing.assert_allclose(pca.eigenvalues_ / 178, reference["eigenvalues"], rtol=1e-10)
    actual = pca.transform(wine[0][:5])[:, :3]
    expected = reference["rotated_first5rows_first3components"]
    assert_close(actual * np.sign(actual[0] * expected[0]) * 178**0.5, expected, 1e-10)


@pytest.mark.parametrize("n", [80, 1200])
@pytest.mark.parametrize(
    ("name", "gamma", "d"),
    [
        ("rbf", 0.2, 5),
        ("rbf", 1e-5, 6),
        ("rbf", 3, 5),
        ("rbf", 0.005, 200),
        ("cosine", 1, 9),
        ("poly", 0.2, 3),
        ("poly", 0.2, 30),
        ("linear", 1, 150),
    ],
)
def test_components_match_a_dense_solve(rng, n, name, gamma, d):
    X = rng.normal(size=(n, d))
    X_new = rng.normal(size=(7, d)) + 1
    pca = KernelPCA(6, kernel=name, gamma=gamma).fit(X)
    sklearn_pca = decomposition.KernelPCA(6, kernel=name, gamma=gamma, eigen_solver="dense").fit(X)
    np.testing.assert_allclose(pca.eigenvalues_, sklearn_pca.eigenvalues_, rtol=1e-8)
    assert_close(pca.eigenvectors_, sklearn_pca.eigenvectors_, 1e-6)
    assert_close(pca.transform(X_new), sklearn_pca.transform(X_new), 1e-6)
    assert_close(pca.transform(X), pca.fit_transform(X), 1e-6)
    trace = center_gram(pairwise_kernels(X, metric=name, filter_params=True, gamma=gamma)).trace()
    assert_close(pca.explained_variance_ratio_, sklearn_pca.eigenvalues_ / trace, 1e-8)


def test_linear_kernel_is_accurate_on_offset_float32_data(rng):
    X = (rng.normal(size=(100, 3)) + 1000).astype(np.float32)
    pca = KernelPCA(kernel="linear")
    assert_close(pca.fit_transform(X), pca.transform(X), 1e-10)
    np.testing.assert_allclose(pca.eigenvalues_, [118.784, 103.578, 87.753], atol=1e-3)
    assert not KernelPCA(5, kernel="linear").fit(X).transform(X)[:, 3:].any()


@pytest.mark.parametrize("n", [50, 700])
def test_an_indefinite_kernel_keeps_its_positive_part(rng, n):
    X = rng.normal(size=(n, 3))
    values = np.linalg.eigvalsh(center_gram(np.tanh(X @ X.T / 3 + 1)))[::-1]
    assert_close(KernelPCA(8, kernel="sigmoid", gamma=1 / 3).fit(X).eigenvalues_, values[:8], 1e-9)
    assert (KernelPCA(kernel="sigmoid", gamma=1 / 3).fit(X).eigenvalues_ > 0).all()


@pytest.mark.parametrize("n", [100, 900])
def test_degenerate_spectra_give_exact_eigenvalues(rng, n):
    X = rng.normal(size=(n, 10)) * 1000
    assert_close(KernelPCA(2, gamma=0.1).fit(X).eigenvalues_, [1, 1], 1e-12)
    assert not KernelPCA(2).fit_transform(np.ones((n, 2))).any()
    assert not KernelPCA(2, approximation=Nystroem()).fit_transform(np.ones((n, 2))).any()
    assert np.count_nonzero(KernelPCA(5).fit(X[np.arange(n) % 3]).eigenvalues_) == 2
