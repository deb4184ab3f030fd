"""The low-rank approximations, as transformers and inside estimators."""

import json
import pickle

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.metrics.pairwise import additive_chi2_kernel

import mercer
from mercer import IncompleteCholesky, Nystroem, RandomFourierFeatures, kernels
from tests.base.test_common import MODELS, compute_output
from tests.oracles import assert_close, center_gram, compute_rbf, measure_peak_megabytes

CENTER_APPROXIMATIONS = [Nystroem(centres=method) for method in ("pivoted", "uniform", "kmeans")]
CENTER_APPROXIMATIONS += [IncompleteCholesky(), IncompleteCholesky(pivoting="random")]
WITH_APPROXIMATION = [
    model
    for model in MODELS
    if "approximation" in model.get_params() and type(model) is not mercer.GaussianProcessClassifier
]


@pytest.mark.parametrize("transformer", CENTER_APPROXIMATIONS, ids=repr)
def test_features_are_projection_on_centers(rng, transformer):
    X = rng.normal(size=(300, 3))
    X_test = rng.normal(size=(9, 3))
    fitted = clone(transformer).set_params(n_components=25, gamma=0.4, random_state=0).fit(X)
    C = fitted.components_
    Z = fitted.transform(X_test)
    assert_close(
        Z @ Z.T,
        compute_rbf(X_test, C, 0.4)
        @ np.linalg.solve(compute_rbf(C, C, 0.4), compute_rbf(C, X_test, 0.4)),
        1e-9,
    )
    assert_close(Z, compute_rbf(X_test, C, 0.4) @ fitted.normalization_.T, 1e-12)


@pytest.mark.parametrize("transformer", CENTER_APPROXIMATIONS, ids=repr)
def test_near_duplicate_centers_keep_features_accurate(rng, transformer):
    X = rng.normal(size=(8, 2)).repeat(20, 0) + 1e-9 * rng.integers(0, 2, (160, 1))
    Z = clone(transformer).set_params(gamma=0.4, random_state=0).fit_transform(X)
    assert_close(Z @ Z.T, compute_rbf(X, X, 0.4), 1e-7)


@pytest.mark.parametrize("model", WITH_APPROXIMATION, ids=repr)
@pytest.mark.parametrize(
    "approximation", [Nystroem(n_components=90), IncompleteCholesky(90)], ids=repr
)
def test_full_rank_matches_exact_model(rng, model, approximation):
    X = rng.normal(size=(90, 3))
    X_test = rng.normal(size=(20, 3))
    y = (X[:, 0] + rng.normal(size=90) > 0).astype(int)
    model = clone(model).set_params(gamma=0.3)
    expected = compute_output(model.fit(X, y), X_test)
    assert_close(
        compute_output(model.set_params(approximation=approximation).fit(X, y), X_test),
        expected,
        1e-5,
    )


@pytest.mark.parametrize(
    "model",
    [
        mercer.KernelRidge(0.1, fit_intercept=True),
        mercer.SVC(tol=1e-5),
        mercer.SVC(loss="squared_hinge", tol=1e-5),
        mercer.NuSVC(0.7, tol=1e-5),
        mercer.SVR(tol=1e-5),
        mercer.OneClassSVM(),
        mercer.KernelHuberRegressor(0.3, tol=1e-5),
        mercer.KernelLogisticRegression(),
        mercer.KernelPCA(3),
    ],
    ids=repr,
)
@pytest.mark.parametrize("cls", [Nystroem, RandomFourierFeatures])
def test_streamed_fit_matches_linear_fit_on_features(rng, model, cls):
    X = rng.normal(size=(20000, 4))
    y = (np.sin(2 * X[:, 0]) + X[:, 1] + rng.normal(size=20000) > 0).astype(int)
    streamed = clone(model).set_params(
        approximation=cls(n_components=40), cache_size=2, random_state=0
    )
    Z = streamed.fit(X, y).approximation_.transform(X)
    assert_close(
        compute_output(streamed, X),
        compute_output(clone(model).set_params(kernel="linear").fit(Z, y), Z),
        1e-4,
    )


def test_ridge_streams_memory_mapped_file(rng, tmp_path):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float32, (200_000, 100))
    X[:, :3] = rng.normal(size=(len(X), 3))
    y = np.sin(X[:, 0])
    model = mercer.KernelRidge(approximation=Nystroem(n_components=200), cache_size=50)
    model.fit(X[:30000], y[:30000])
    assert measure_peak_megabytes(lambda: model.fit(X, y)) < 100  # as float64, X is 153 and Z 305
    assert model.score(X[:999], y[:999]) > 0.999


@pytest.mark.parametrize(
    ("kernel", "formula"),
    [
        (
            kernels.RBF([0.1, 0.4, 1]),
            lambda X: np.exp(-cdist(X, X, "sqeuclidean", w=[0.1, 0.4, 1])),
        ),
        (2 * kernels.Laplacian(0.5), lambda X: 2 * np.exp(-0.5 * cdist(X, X, "cityblock"))),
        (kernels.Matern(0.5, 2), lambda X: np.exp(-cdist(X, X) / 2)),
        (kernels.RationalQuadratic(1, 1), lambda X: 1 / (1 + cdist(X, X) ** 2 / 2)),
    ],
)
def test_fourier_error_decays_as_inverse_square_root(rng, kernel, formula):
    X = rng.normal(size=(60, 3)) + 1e9

    def compute_squared_error(n_components, seed):
        Z = RandomFourierFeatures(n_components, kernel=kernel, random_state=seed).fit_transform(X)
        return np.mean((Z @ Z.T - formula(X)) ** 2)

    errors = np.sqrt(
        [
            np.mean([compute_squared_error(n_components, seed) for seed in range(40)])
            for n_components in (20, 100, 400)
        ]
    )
    assert np.polyfit(np.log([20, 100, 400]), np.log(errors), 1)[0] == pytest.approx(-0.5, abs=0.06)


def test_fourier_frequencies_are_orthogonal_on_sparse_input(rng):
    X = sparse.random_array((40, 300), density=0.03, rng=rng)
    features = RandomFourierFeatures(600, gamma=0.1, random_state=0).fit(X)
    W = features.frequencies_[::2]
    Z = features.transform(X)
    assert_close(W @ W.T, np.diag((W**2).sum(1)), 1e-12)
    assert_close(Z @ Z.T, compute_rbf(X.toarray(), X.toarray(), 0.1), 0.1)


def test_pivots_match_kernlab(wine, data_directory):
    reference = json.loads((data_directory / "reference/kernlab_inchol_wine.json").read_text())
    factor = IncompleteCholesky(30, gamma=1 / 32).fit(wine[0])
    assert list(factor.pivots_ + 1) == reference["pivots"]
    assert factor.residual_trace_ == pytest.approx(reference["trace_residual"])
    assert_close(1 - (factor.transform(wine[0]) ** 2).sum(1), reference["diagresidues"], 1e-10)


@pytest.mark.parametrize("pivoting", ["greedy", "random"])
def test_incomplete_cholesky_stops_at_trace_tolerance(wine, pivoting):
    Z = IncompleteCholesky(178, tol=0.1, pivoting=pivoting, random_state=0).fit_transform(wine[0])
    assert (Z[:, :-1] ** 2).sum() < 0.9 * 178 <= (Z**2).sum()


def test_unsupported_kernel_and_conflicting_gamma_raise(wine):
    with pytest.raises(ValueError, match="no known spectral density"):
        mercer.SVC(kernel="poly", approximation=RandomFourierFeatures()).fit(*wine)
    with pytest.raises(ValueError, match="Set gamma on SVC"):
        mercer.SVC(approximation=Nystroem(gamma=3)).fit(*wine)


def test_linear_term_on_centers_is_offset_invariant(rng):
    X = rng.normal(size=(400, 3))
    y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=400)
    model = mercer.SVR(
        kernel=kernels.RBF() + kernels.Linear(), approximation=Nystroem(), random_state=0
    )
    X[:, 1] += 1.7e9
    assert model.fit(X[:200], y[:200]).score(X[200:], y[200:]) == pytest.approx(0.97, abs=0.005)


@pytest.mark.parametrize("cls", [Nystroem, mercer.KernelPCA, mercer.KernelRidge])
def test_kernel_params_reach_a_named_kernel(rng, cls):
    X = rng.normal(size=(30, 2))
    assert cls(kernel_params={"gamma": 5}, coef0=None, degree=None).fit(X, X).kernel_.gamma == 5
    assert cls(kernel_params={"gamma": 5}, gamma=2).fit(X, X).kernel_.gamma == 2
    for options in (
        {"kernel_params": {"gama": 5}},
        {"kernel_params": {"gamma": 5}, "kernel": kernels.RBF()},
    ):
        with pytest.raises(ValueError, match="kernel_params"):
            cls(**options).fit(X, X)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_approximation_with_kernel_params_is_rejected(wine, kernel):
    with pytest.raises(ValueError, match="would be ignored"):
        mercer.SVC(kernel=kernel, approximation=Nystroem(kernel_params={"gamma": 5})).fit(*wine)


@pytest.mark.parametrize("approximation", CENTER_APPROXIMATIONS, ids=repr)
@pytest.mark.parametrize("kernel", ["additive_chi2", lambda A, B: -cdist(A, B, "sqeuclidean")])
def test_conditionally_definite_kernel_is_approximated_after_centering(rng, kernel, approximation):
    H = rng.dirichlet(np.ones(6), 500)
    y = H[:, 0] > H[:, 1]
    options = {"approximation": approximation, "random_state": 0}
    assert mercer.SVC(kernel=kernel, **options).fit(H, y).score(H, y) > (
        0.95 if callable(kernel) else 0.98
    )
    K = kernel(H, H) if callable(kernel) else additive_chi2_kernel(H)
    values = mercer.KernelPCA(2, kernel=kernel, **options).fit(H).eigenvalues_
    assert_close(values, np.linalg.eigvalsh(center_gram(K))[:-3:-1], 0.02)
    Z = clone(approximation).set_params(kernel=kernel, random_state=0).fit_transform(H)
    assert_close(center_gram(Z @ Z.T), center_gram(K), 0.02)
    for model in (mercer.KernelRidge, mercer.SVDD):
        with pytest.raises(ValueError, match="positive definite"):
            model(kernel=kernel, **options).fit(H, y)


@pytest.mark.parametrize(
    "model",
    [
        mercer.KernelRidge(),
        mercer.KernelRidgeCV(),
        mercer.KernelRidge(kernel="linear"),
        mercer.LSSVC(),
        mercer.SVC(loss="squared_hinge"),
        mercer.SVR(),
        mercer.SVDD(),
        mercer.KernelLogisticRegression(),
        mercer.KernelFisherDiscriminant(),
        mercer.KernelPCA(2, fit_inverse_transform=True),
        mercer.KernelCCA(),
    ],
    ids=repr,
)
def test_approximate_model_stores_only_its_centers(rng, tmp_path, model):
    X = rng.normal(size=(10_000, 10))
    model = clone(model).set_params(approximation=Nystroem(n_components=20)).fit(X, X[:, 0] > 0)
    mercer.save(model, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 50_000
    assert len(pickle.dumps(model)) < 50_000


def test_centers_depend_on_weights_but_not_cache_size(rng):
    X = rng.normal(size=(20_000, 2))
    model = mercer.KernelRidge(approximation=Nystroem(), random_state=0)
    centers = model.fit(X, X[:, 0], np.where(X[:, 0] > 0, 1, 1e-9)).approximation_.components_
    assert (centers[:, 0] > 0).all()
    small, large = (Nystroem(cache_size=size, random_state=0).fit(X) for size in (0.5, "auto"))
    assert_close(small.components_, large.components_, 0)
