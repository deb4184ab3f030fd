import itertools

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import FitFailedWarning
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mercer as m
from mercer.kernels import RBF, Subsequence
from tests.oracles import assert_close, compute_rbf

GRID = {"C": [10, 0.1, 1], "gamma": [0.1, 1]}


@pytest.fixture
def samples(rng):
    X = rng.normal(size=(240, 3))
    return X, (X[:, 0] * X[:, 1] + 0.3 * rng.normal(size=240) > 0).astype(int)


def assert_matches_grid_search(model, grid, X, y, fit_params=None, **options):
    search = m.KernelSearchCV(model, grid, **options).fit(X, y, **fit_params or {})
    expected = GridSearchCV(model, grid, **options).fit(X, y, **fit_params or {})
    assert search.cv_results_["params"] == expected.cv_results_["params"]
    assert search.best_params_ == expected.best_params_
    for key in expected.cv_results_:
        if "_test_" in key or "_train_" in key:
            np.testing.assert_allclose(
                search.cv_results_[key], expected.cv_results_[key], atol=1e-6
            )
    assert_close(search.predict(X), expected.predict(X), 1e-6)


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (m.SVC(tol=1e-8), GRID),
        (m.SVR(tol=1e-8), GRID),
        (m.LSSVC(), GRID),
        (m.KernelRidge(fit_intercept=True), {"alpha": np.logspace(-2, 2, 12)}),
        (m.KernelLogisticRegression(kernel=RBF()), [{"kernel__gamma": [1, 3]}, {"C": [1, 9]}]),
        (m.LSSVR(approximation=m.Nystroem(n_components=20), random_state=0), GRID),
        (
            make_pipeline(StandardScaler(), m.SVR(tol=1e-8)),
            {"svr__C": [1, 5], "standardscaler__with_std": [False, True]},
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_grid_gives_the_results_of_grid_search(samples, model, grid):
    assert_matches_grid_search(model, grid, *samples, return_train_score=True)


def test_groups_weights_metrics_and_joblib_match_grid_search(samples, rng):
    fit_params = {"groups": np.arange(240) % 7, "sample_weight": rng.uniform(0.2, 3, 240)}
    options = {"cv": GroupKFold(3), "scoring": ["f1", "roc_auc"], "refit": "roc_auc", "n_jobs": 1}
    assert_matches_grid_search(m.SVC(tol=1e-8), GRID, *samples, fit_params, **options)


def test_precomputed_and_expensive_kernels_match_grid_search(samples, rng):
    X, y = samples
    assert_matches_grid_search(
        m.SVR(kernel="precomputed", tol=1e-8), {"C": [1, 3]}, compute_rbf(X, X, 0.5), y
    )
    strings = ["".join(rng.choice(list("ab"), 12)) for _ in range(60)]
    grid = {"C": [1, 3], "kernel__k": [2, 3]}
    assert_matches_grid_search(
        m.SVR(kernel=Subsequence(), tol=1e-8), grid, strings, [s.count("ab") for s in strings]
    )


class FitRecorder(TransformerMixin, BaseEstimator):
    fit_sizes = []

    def fit(self, X, y):
        self.fit_sizes.append(len(X))
        return self

    def transform(self, X):
        return X


def test_held_out_rows_do_not_leak_into_preprocessing(rng):
    X = rng.normal(size=(100, 2000))
    y = np.arange(100) % 2
    assert m.KernelSearchCV(make_pipeline(SelectKBest(k=20), m.SVC())).fit(X, y).best_score_ < 0.7
    m.KernelSearchCV(make_pipeline(FitRecorder(), m.SVC()), {"svc__C": [1, 2, 3]}, refit=False).fit(
        X, y
    )
    assert FitRecorder.fit_sizes == [80] * 5


@pytest.mark.parametrize(
    "model", [m.SVR(), m.KernelRidge(fit_intercept=True), m.NuSVR(kernel=RBF(length_scale=1e4))]
)
def test_lattice_search_leaves_its_initial_range_at_any_scale(rng, model):
    X = rng.uniform(0, 1e4, (500, 1))
    y = 1e-5 * np.sin(X[:, 0] / 150)
    assert m.KernelSearchCV(model).fit(X[:400], y[:400]).score(X[400:], y[400:]) > 0.98


def test_subsamples_are_scored_first_and_ranked_last(rng):
    X = rng.normal(size=(6000, 2))
    search = m.KernelSearchCV(m.SVC()).fit(X, X[:, 0] * X[:, 1] > 0)
    assert set(search.cv_results_["n_samples"]) == {1000, 4800}
    assert search.cv_results_["n_samples"][search.best_index_] == 4800
    assert search.best_score_ > 0.99


def test_a_time_budget_returns_the_best_so_far(samples):
    for grid in (GRID, None):
        search = m.KernelSearchCV(m.SVC(), grid, time_budget=1e-9).fit(*samples)
        assert search.cv_results_["params"] == [search.best_params_]


def test_a_failed_candidate_is_reported(samples):
    with pytest.warns(FitFailedWarning, match="1 of 2.*infeasible"):
        search = m.KernelSearchCV(m.NuSVC(), {"nu": [1, 0.5]}).fit(*samples)
    assert search.best_params_ == {"nu": 0.5}
    assert "infeasible" in search.cv_results_["error"][0]
    with pytest.raises(ValueError, match=r"All 1 candidates.*infeasible"):
        m.KernelSearchCV(m.NuSVC(), {"nu": [1]}).fit(*samples)


def test_heat_map_shows_the_scores_and_marks_the_best(samples):
    search = m.KernelSearchCV(m.SVC(), GRID).fit(*samples)
    ax = m.plot.search_scores(search, ax=Figure().subplots())
    scores = ax.images[0].get_array()
    x, y = ax.lines[0].get_xydata()[0].astype(int)
    assert_close(scores, search.cv_results_["mean_test_score"].reshape(3, 2)[[1, 2, 0]], 0)
    assert scores[y, x] == search.best_score_


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("approximation", [None, m.Nystroem(n_components=8, random_state=0)])
def test_leave_one_out_equals_refits(rng, intercept, approximation):
    X = rng.normal(size=(25, 2))
    Y = rng.normal(size=(25, 2)) + 3
    w = rng.uniform(0.3, 2, 25)
    alphas = [0.01, 2]
    options = {"fit_intercept": intercept, "approximation": approximation, "store_cv_results": True}
    model = m.KernelRidgeCV(alphas, gamma=0.5, **options).fit(X, Y, w)
    Z = approximation and model.approximation_.transform(X)
    K = Z @ Z.T if approximation else compute_rbf(X, X, 0.5)
    for i, (alpha_index, alpha) in itertools.product(range(25), enumerate(alphas)):
        is_train = np.arange(25) != i
        refit = m.KernelRidge(alpha, kernel="precomputed", fit_intercept=intercept).fit(
            K[is_train][:, is_train], Y[is_train], w[is_train]
        )
        assert_close(
            model.cv_results_[i, alpha_index], Y[i] - refit.predict(K[[i]][:, is_train])[0], 1e-7
        )


def test_kernels_and_penalties_are_chosen(rng):
    X = rng.uniform(-3, 3, (200, 1))
    Y = np.c_[np.sin(3 * X) + 0.01 * rng.normal(size=(200, 1)), rng.normal(size=200)]
    model = m.KernelRidgeCV(kernels=["linear", RBF(1.0), RBF(1e4)], alpha_per_target=True).fit(X, Y)
    assert model.kernel_.gamma == 1
    assert model.alpha_[0] < 1e-2 < 1 < model.alpha_[1]
    assert_close(
        model.predict(X),
        m.KernelRidge(model.alpha_, gamma=1, fit_intercept=True).fit(X, Y).predict(X),
        1e-7,
    )
    assert m.LSSVR([1e-3, 1e3], gamma=1).fit(X, Y[:, 0]).C_ == 1e3
    assert m.LSSVC([1e-3, 1e3], gamma=1).fit(X, Y[:, 1] > 0).C_ == 1e-3
