"""Programs that were written for scikit-learn."""

from inspect import signature

import numpy as np
import pytest
import sklearn
from scipy import sparse
from sklearn import (
    cluster,
    decomposition,
    gaussian_process,
    kernel_approximation,
    kernel_ridge,
    svm,
)
from sklearn.base import BaseEstimator, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import make_blobs
from sklearn.metrics import accuracy_score, adjusted_rand_score, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import mercer
from tests.oracles import assert_close, compute_rbf


class HalvingSampler(BaseEstimator):
    """A sampler, as in imbalanced-learn."""

    def fit_resample(self, X, y):
        return X[::2], y[::2]


class ResamplingPipeline(Pipeline):
    """A pipeline as in imbalanced-learn, whose first step acts only in the fit."""

    def fit(self, X, y):
        self.steps[-1][1].fit(*self.steps[0][1].fit_resample(X, y))
        return self

    def score(self, X, y):
        return self.steps[-1][1].score(X, y)


def wrap_log_target(regressor):
    """Wrap `regressor` so that it fits log(1 + y)."""
    return TransformedTargetRegressor(regressor, func=np.log1p, inverse_func=np.expm1)


SEARCHES = {
    "sampler": (
        ResamplingPipeline([("half", HalvingSampler()), ("svc", mercer.SVC())]),
        {"svc__C": [0.1, 9]},
    ),
    "target": (
        wrap_log_target(make_pipeline(MinMaxScaler(), mercer.SVR())),
        {"regressor__svr__C": [1, 9]},
    ),
    "target last": (
        Pipeline([("scale", MinMaxScaler()), ("end", wrap_log_target(mercer.SVR()))]),
        {"end__regressor__C": [0.1, 9]},
    ),
    "lambdas": (
        mercer.SVC(),
        {"kernel": [lambda A, B: A @ B.T, lambda a, b: a @ b + 1], "C": [1, 9]},
    ),
    "steps": (
        make_pipeline(StandardScaler(), mercer.SVC()),
        {"standardscaler": ["passthrough"], "svc": [mercer.SVC(), svm.SVC()], "svc__C": [0.1, 9]},
    ),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_search_matches_grid_search(name, wine):
    model, grid = SEARCHES[name]
    X, y = (array[::4] for array in wine)
    mercer_model = mercer.KernelSearchCV(
        model, grid, cv=2, error_score="raise", pre_dispatch=3
    ).fit(X, y)
    sklearn_model = GridSearchCV(model, grid, cv=2).fit(X, y)
    assert_close(
        mercer_model.cv_results_["mean_test_score"],
        sklearn_model.cv_results_["mean_test_score"],
        5e-3,
    )


@pytest.mark.parametrize("name", ["sampler", "target", "target last"])
def test_search_without_grid_tunes_nested_estimator(name, wine):
    model, grid = SEARCHES[name]
    X, y = (array[::4] for array in wine)
    penalty = next(iter(grid))
    best_params = mercer.KernelSearchCV(model, cv=2, error_score="raise").fit(X, y).best_params_
    assert {penalty, penalty[:-1] + "gamma"} <= best_params.keys()


def test_search_routes_metadata(wine, rng):
    X, y = wine
    w = rng.uniform(0.1, 3, 178)
    groups = rng.integers(0, 6, 178)
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        model = make_pipeline(scaler, mercer.SVC().set_fit_request(sample_weight="w"))
        scorer = make_scorer(accuracy_score).set_score_request(sample_weight=True)
        actual, expected = (
            cls(model, {"svc__C": [0.02, 0.05]}, cv=GroupKFold(2), scoring=scorer)
            .fit(X, y, w=w, sample_weight=1 / w, groups=groups)
            .cv_results_["mean_test_score"]
            for cls in (mercer.KernelSearchCV, GridSearchCV)
        )
    assert_close(actual, expected, 1e-12)


def test_svr_with_infinite_c_keeps_every_row_in_tube(rng):
    X = rng.normal(size=(40, 3))
    y = 50 * rng.normal(size=40)
    mercer_model, sklearn_model = (
        cls(C=np.inf, gamma=1, tol=1e-8).fit(X, y) for cls in (mercer.SVR, svm.SVR)
    )
    assert_close(mercer_model.predict(X + 0.1), sklearn_model.predict(X + 0.1), 1e-4)
    assert abs(mercer_model.predict(X) - y).max() < 0.1 + 1e-7
    with pytest.raises(ValueError, match=r"within epsilon=0\.1 of every target"):
        mercer.SVR(np.inf, kernel="linear").fit(X, y)


@pytest.mark.parametrize(
    "model", [mercer.SVC(), mercer.KernelRidge(), mercer.KernelPCA(2)], ids=repr
)
def test_precomputed_matrix_tolerates_rounding_asymmetry(model, wine, rng):
    X, y = wine
    K = compute_rbf(X, X, 0.05)
    noise = np.triu(rng.uniform(-2e-3, 2e-3, (178, 178)), 1)
    model = clone(model).set_params(kernel="precomputed", tol=1e-9)
    actual, expected = (clone(model).fit(M, y).model_(K) for M in (K + noise - noise.T, K))
    assert_close(actual, expected, 1e-7)


def test_kernel_pca_gamma_matches_scikit_learn(wine):
    for gamma in (None, 0.3):
        sklearn_model = decomposition.KernelPCA(2, kernel="rbf", gamma=gamma).fit(wine[0])
        assert mercer.KernelPCA(2, gamma=gamma).fit(wine[0]).gamma_ == sklearn_model.gamma_


@pytest.mark.parametrize(
    "parameters",
    [
        {"affinity": "nearest_neighbors", "n_neighbors": 12, "n_jobs": -1},
        {"affinity": "rbf", "gamma": 0.5, "assign_labels": "discretize", "eigen_solver": "arpack"},
        {"affinity": "laplacian", "gamma": 1.0, "assign_labels": "cluster_qr", "eigen_tol": 1e-8},
        {"affinity": "precomputed", "n_init": 5},
        {"affinity": lambda a, b, s: np.exp(-s * (a - b) @ (a - b)), "kernel_params": {"s": 0.5}},
        {"gamma": 0.5, "n_components": 4},
    ],
)
def test_spectral_clustering_accepts_scikit_learn_parameters(parameters):
    X, y = make_blobs(90, centers=[[0, 0], [4, 0], [0, 4]], cluster_std=0.6, random_state=0)
    X = compute_rbf(X, X, 0.5) if parameters.get("affinity") == "precomputed" else X
    mercer_model = mercer.SpectralClustering(3, random_state=0, **parameters).fit(X)
    assert adjusted_rand_score(mercer_model.labels_, y) == 1
    assert (mercer_model.predict(X) == mercer_model.labels_).all()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"affinity": "rbf", "kernel": "poly"}, "would be ignored"),
        ({"affinity": "rbf", "n_neighbors": 5}, "would be ignored"),
        ({"affinity": "precomputed_nearest_neighbors"}, "kneighbors_graph"),
        ({"assign_labels": "discretize", "n_components": 3}, "n_components to be n_clusters"),
    ],
)
def test_spectral_clustering_rejects_conflicting_parameters(parameters, message, wine):
    with pytest.raises(ValueError, match=message):
        mercer.SpectralClustering(2, **parameters).fit(wine[0])


def test_same_named_class_accepts_all_scikit_learn_parameters():
    modules = svm, cluster, decomposition, gaussian_process, kernel_approximation, kernel_ridge
    pairs = [
        (getattr(mercer, name), getattr(module, name))
        for module in modules
        for name in mercer.__all__
        if hasattr(module, name)
    ]
    assert len(pairs) >= 10
    for mercer_class, sklearn_class in [*pairs, (mercer.KernelSearchCV, GridSearchCV)]:
        assert set(signature(sklearn_class).parameters) <= set(signature(mercer_class).parameters)


@pytest.mark.parametrize("name", ["SVC", "SVR", "OneClassSVM"])
def test_coefficients_are_sparse_after_sparse_fit(name, wine):
    X = np.maximum(wine[0], 0)
    y = wine[1]
    mercer_model, sklearn_model = (
        getattr(module, name)(kernel="linear", tol=1e-8).fit(sparse.csr_matrix(X), y)
        for module in (mercer, svm)
    )
    assert_close(mercer_model.coef_.toarray(), sklearn_model.coef_.toarray(), 1e-4)
    assert_close(mercer_model.dual_coef_.toarray(), sklearn_model.dual_coef_.toarray(), 1e-3)
