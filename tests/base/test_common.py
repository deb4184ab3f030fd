"""Guarantees that hold for every estimator."""

import inspect
import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn import svm
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_moons
from sklearn.ensemble import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    BaggingClassifier,
    BaggingRegressor,
)
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn.utils.validation import has_fit_parameter

import mercer
from mercer.kernels import RBF
from tests.oracles import assert_close, compute_rbf

MODELS = [
    mercer.SVC(),
    mercer.SVC(loss="squared_hinge", multiclass="ovr"),
    mercer.SVC(multiclass="crammer_singer"),
    mercer.SVC(multiclass="weston_watkins"),
    mercer.NuSVC(),
    mercer.LPSVC(3.3),
    mercer.LSSVC(),
    mercer.SVR(),
    mercer.NuSVR(),
    mercer.LPSVR(3.3),
    mercer.LSSVR(),
    mercer.KernelRidge(),
    mercer.OneClassSVM(),
    mercer.SVDD(),
    mercer.KernelPCA(3),
    mercer.KernelHuberRegressor(),
    mercer.KernelQuantileRegressor(0.43),
    mercer.KernelLogisticRegression(),
    mercer.GaussianProcessRegressor(noise=0.1, amplitude=1, fixed="all"),
    mercer.GaussianProcessClassifier(amplitude=4, fixed="all"),
    mercer.KernelFisherDiscriminant(),
    mercer.KernelCCA(),
    mercer.KernelKMeans(3, random_state=0),
    mercer.SpectralClustering(3, n_neighbors=None),
    mercer.IncompleteCholesky(20),
    mercer.Nystroem(n_components=20, random_state=0),
]
#: These lack something that the tests of MODELS use, such as weights or a plain `kernel`.
OTHER_MODELS = [
    mercer.ReducedSet(mercer.SVC()),
    mercer.ReducedSet(mercer.SVR()),
    mercer.GaussianProcessRegressor(),
    mercer.RandomFourierFeatures(),
    mercer.LaplacianEigenmaps(),
    mercer.KernelRidgeCV(),
    mercer.KernelSearchCV(mercer.SVC(), {"C": [1, 3]}, cv=2, error_score="raise"),
    mercer.MKLClassifier(tol=1e-6),
    mercer.MKLRegressor(tol=1e-6),
    mercer.SpectralClustering(3),
    mercer.AutoKernelClassifier(),
    mercer.AutoKernelRegressor(),
]
CLASSES = [value for name in mercer.__all__ if inspect.isclass(value := getattr(mercer, name))]
LISTED_CLASSES = {type(model) for model in MODELS + OTHER_MODELS} | {
    mercer.SmoothingSpline,
    mercer.Vecchia,
}  # no kernel
MODELS += [cls() for cls in CLASSES if cls not in LISTED_CLASSES]
parametrize_models = pytest.mark.parametrize("model", MODELS, ids=repr)


def compute_output(model, X):
    """Return the first of decision_function, transform and predict that `model` has, on `X`."""
    methods = ("decision_function", "transform", "predict")
    return next(getattr(model, name) for name in methods if hasattr(model, name))(X)


def fit_clone(model, X, y, weights=None, **parameters):
    """Fit a clone of `model`, with `parameters` set, and `weights` if any are given."""
    options = {} if weights is None else {"sample_weight": weights}
    return clone(model).set_params(**parameters).fit(X, y, **options)


@pytest.fixture
def table(rng):
    """Integer-valued samples, which every dtype holds exactly, and two noisy classes."""
    X = rng.integers(-9, 9, (70, 4)).astype(float)
    return X, (X[:, 0] + rng.normal(0, 2, 70) > 0).astype(int)


def get_expected_failures(model):
    """Return the scikit-learn checks that `model` cannot pass, each with the reason."""
    if isinstance(model, mercer.NuSVC):
        names = ["class_weight_classifiers"]
        names += [f"sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")]
        return {f"check_{name}": "its weights make nu = 0.5 infeasible" for name in names}
    return {}


@parametrize_with_checks(MODELS + OTHER_MODELS, expected_failed_checks=get_expected_failures)
def test_estimator_passes_scikit_learn_check(estimator, check):
    check(estimator)


@parametrize_models
def test_input_container_does_not_change_model(model, table):
    X, y = table
    expected = compute_output(fit_clone(model, X, y), X)
    read_only = X.copy()
    read_only.flags.writeable = False
    wide = sparse.csr_array(np.pad(X, ((0, 0), (0, 500))))
    wide.indices = wide.indices.astype(np.int64)
    wide.indptr = wide.indptr.astype(np.int64)
    duplicate_entries = sparse.csr_matrix(
        (wide.data.repeat(2) / 2, wide.indices.repeat(2), 2 * wide.indptr), wide.shape
    )
    forms = [read_only, X.astype(np.float32), X.astype(np.int8), np.asfortranarray(X), X.tolist()]
    forms += [
        pd.DataFrame(X),
        pl.DataFrame(X),
        sparse.coo_array(X),
        wide,
        duplicate_entries,
        X + 1.7e9,
    ]
    for form in forms:
        assert_close(compute_output(fit_clone(model, form, y), form), expected, 1e-6)
    assert duplicate_entries.nnz == 2 * wide.nnz


@parametrize_models
def test_kernel_representation_does_not_change_model(model, table):
    X, y = table
    expected = compute_output(fit_clone(model, X, y, gamma=0.02), X[:9] + 1)
    for kernel in (RBF(0.02), RBF(0.01) * RBF(0.01), lambda A, B: compute_rbf(A, B, 0.02)):
        assert_close(
            compute_output(fit_clone(model, X, y, kernel=kernel), X[:9] + 1), expected, 1e-6
        )
    precomputed = fit_clone(model, compute_rbf(X, X, 0.02), y, kernel="precomputed")
    assert_close(compute_output(precomputed, compute_rbf(X[:9] + 1, X, 0.02)), expected, 1e-6)


@parametrize_models
def test_integer_weights_equal_repeated_rows(model, table, rng):
    if not has_fit_parameter(model, "sample_weight"):
        pytest.skip("takes no weights")
    X, y = table
    counts = rng.integers(0, 3, len(y))
    tight = {"tol": 1e-9} if hasattr(model, "tol") else {}
    repeated = fit_clone(model, X.repeat(counts, 0), y.repeat(counts), **tight)
    assert_close(
        compute_output(fit_clone(model, X, y, counts, **tight), X),
        compute_output(repeated, X),
        1e-6,
    )


@parametrize_models
def test_batching_and_pickling_preserve_outputs(model, table):
    X, y = table
    model = fit_clone(model, X, y)
    expected = compute_output(model, X)
    unpickled = pickle.loads(pickle.dumps(model))
    assert_close(
        np.concatenate([compute_output(unpickled, row[None]) for row in X]), expected, 1e-13
    )
    assert_close(compute_output(unpickled, np.r_[X, [[1e300] * 4]])[:-1], expected, 1e-13)


@parametrize_models
def test_invalid_input_raises_and_preserves_last_fit(model, table):
    X, y = table
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = fit_clone(model, frame, y)
    expected = compute_output(model, frame)
    parameters = model.get_params()
    for change, data, message in [
        ({}, np.where(X == 3, np.nan, X), "NaN"),
        ({}, np.where(X == 3, np.inf, X), "infinity"),
        ({}, X[:0], "0 sample"),
        ({}, X * 1e200, "overflow"),
        ({"kernel": "poly", "gamma": 1e200}, X[:, :2], "overflows"),
        ({"kernel": "precomputed"}, X, "must be square"),
        ({"kernel": "precomputed"}, np.triu(X @ X.T), "must be symmetric"),
        ({"kernel": "gauss"}, X, "'kernel' parameter"),
        ({"kernel": RBF}, X, r"RBF\(\)"),
        ({"kernel": RBF(), "gamma": 2}, X, "kernel__gamma"),
        ({"gamma": -1}, X, "'gamma' parameter"),
        ({"cache_size": 0}, X, "'cache_size' parameter"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.set_params(**change).fit(data, y[: len(data)])
        assert_close(compute_output(model.set_params(**parameters), frame), expected, 0)
    with pytest.raises(ValueError, match="feature names"):
        compute_output(model, frame[list("bacd")])
    if is_classifier(model):
        with pytest.raises(ValueError, match="1 class"):
            model.fit(X, 0 * y)
    if is_regressor(model):
        with pytest.raises(ValueError, match="use a classifier"):
            model.fit(X, np.array(["no", "yes"])[y])


@parametrize_models
def test_progress_bar_is_shown_only_when_verbose(model, table, capsys):
    fit_clone(model, *table)
    assert capsys.readouterr() == ("", "")
    fit_clone(model, *table, verbose=True)
    assert f"\r{type(model).__name__} [{'#' * 30}] 100%" in capsys.readouterr().err


@pytest.mark.parametrize("cls", CLASSES)
def test_parameter_default_equals_class_attribute(cls):
    """A dataclass takes an inherited field from its first base, even if a later one changes it."""
    for name, parameter in inspect.signature(cls).parameters.items():
        assert parameter.default is getattr(cls, name, parameter.empty), name


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
def test_svm_defaults_match_scikit_learn(name):
    mercer_params, sklearn_params = (
        getattr(module, name)().get_params() for module in (mercer, svm)
    )
    shared = {
        key for key in mercer_params.keys() & sklearn_params if sklearn_params[key] != "deprecated"
    }
    assert {key for key in shared if mercer_params[key] != sklearn_params[key]} == {"cache_size"}


@parametrize_models
def test_search_tunes_declared_penalty(model, table):
    if model.capabilities.penalty is None or not hasattr(model, "score"):
        pytest.skip("has no penalty, or no score")
    search = mercer.KernelSearchCV(model, cv=2, error_score="raise").fit(*table)
    assert len({entry[model.capabilities.penalty] for entry in search.cv_results_["params"]}) > 1


@pytest.mark.parametrize(
    ("model", "route"),
    [
        (mercer.SVC(), "KernelSpace.*SMO on the whole matrix"),
        (mercer.KernelRidge(), "KernelSpace.*a direct solve"),
        (mercer.KernelRidge(kernel="linear"), "FeatureSpace"),
        (
            mercer.KernelPCA(2, approximation=mercer.Nystroem(n_components=9)),
            "LowRankSpace.*principal axes",
        ),
    ],
)
def test_fit_logs_its_route(model, route, table, caplog):
    with caplog.at_level("DEBUG", "mercer"):
        model.fit(*table)
    assert re.search(route, " ".join(caplog.messages))


def test_estimators_work_in_pipelines_searches_and_calibration(wine):
    X, y = wine
    steps = make_pipeline(
        StandardScaler(), mercer.KernelPCA(5, kernel=RBF()), mercer.SVC(kernel=RBF())
    )
    grid = {"kernelpca__kernel__gamma": [0.03, 30], "svc__kernel__gamma": [1, 1e6]}
    search = GridSearchCV(steps, grid, cv=3).fit(X, y)
    assert search.best_params_ == {"kernelpca__kernel__gamma": 0.03, "svc__kernel__gamma": 1}
    ridge = GridSearchCV(mercer.KernelRidge(kernel=RBF()), {"kernel__gamma": [9, 0.05]}).fit(
        X, X[:, 0]
    )
    assert ridge.best_estimator_.kernel_.gamma == 0.05
    mercer_model, sklearn_model = (
        CalibratedClassifierCV(cls(gamma=0.05, tol=1e-7)) for cls in (mercer.SVC, svm.SVC)
    )
    assert_close(
        mercer_model.fit(X, y).predict_proba(X), sklearn_model.fit(X, y).predict_proba(X), 1e-4
    )
    assert (
        cross_val_score(mercer.SVC(kernel="precomputed"), compute_rbf(X, X, 0.05), y).mean() > 0.97
    )


@pytest.mark.parametrize(
    "ensemble",
    [
        BaggingClassifier(mercer.SVC(), max_samples=0.3),
        BaggingClassifier(mercer.NuSVC(0.3), max_samples=0.3),
        AdaBoostClassifier(mercer.SVC(300, kernel="poly", coef0=1), n_estimators=8),
        AdaBoostClassifier(mercer.LSSVC(3000), n_estimators=8),
        BaggingRegressor(mercer.SVR()),
        AdaBoostRegressor(mercer.SVR(), n_estimators=5),
    ],
)
def test_ensemble_of_machines_is_accurate(ensemble):
    X, y = make_moons(600, noise=0.15, random_state=0)
    predicted = ensemble.set_params(random_state=0).fit(X[:300], y[:300]).predict(X[300:])
    assert (predicted.round() == y[300:]).mean() > 0.95


@pytest.mark.parametrize(
    "model",
    [
        mercer.SVC(),
        mercer.SVR(),
        mercer.LSSVR(),
        mercer.SVDD(),
        mercer.KernelPCA(2),
        mercer.KernelLogisticRegression(),
    ],
)
def test_linear_term_in_sum_is_offset_invariant(model, table):
    X, y = table
    K = compute_rbf(X, X, 0.02) + 0.1 * X @ X.T
    reference = fit_clone(model, X, y, kernel=lambda A, B: compute_rbf(A, B, 0.02) + 0.1 * A @ B.T)
    kernel = RBF(0.02) + 0.1 * mercer.kernels.Linear()
    assert_close(
        compute_output(fit_clone(model, X + 1.7e9, y, kernel=kernel), X + 1.7e9),
        compute_output(reference, X),
        1e-6,
    )
    if isinstance(model, mercer.SVC):
        unshifted_model = fit_clone(model, X, y, kernel=kernel)
        assert_close(
            K[:, unshifted_model.support_] @ unshifted_model.dual_coef_[0]
            + unshifted_model.intercept_,
            compute_output(unshifted_model, X),
            1e-9,
        )


@pytest.mark.parametrize(
    "model",
    [
        mercer.KernelSearchCV(mercer.SVC(), {"C": [1, 3]}),
        mercer.MKLClassifier(),
        mercer.ReducedSet(mercer.SVC()),
    ],
)
def test_interrupted_fit_preserves_last_fit(model, table, monkeypatch):
    X, y = table
    previous_state = dict(vars(model.fit(X, y)))
    fit = mercer.SVC.fit

    def fit_or_interrupt(self, X, *args, **options):
        if len(X) == 60:  # the last fit, on all the rows
            raise KeyboardInterrupt
        return fit(self, X, *args, **options)

    monkeypatch.setattr(mercer.SVC, "fit", fit_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X[:60, :2], y[:60])
    assert vars(model).keys() == previous_state.keys()
    assert all(vars(model)[name] is previous_state[name] for name in previous_state)


def test_refit_removes_stale_attributes(table):
    ridge = mercer.KernelRidgeCV(store_cv_results=True).fit(*table)
    assert not hasattr(ridge.set_params(store_cv_results=False).fit(*table), "cv_results_")
    search = mercer.KernelSearchCV(mercer.SVC(), {"C": [1]}).fit(*table)
    assert not hasattr(search.set_params(refit=False).fit(*table), "best_estimator_")
