"""The output depends on the data alone. An estimator joins this test by being exported.

Each estimator is fitted by each route, and then again after each change that should not matter.
Where hyperparameters are learned, a weight equals repeated rows only for continuous samples, as
these are. ``tests/base/test_duplicates.py`` covers the discrete ones.
"""

import inspect
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone, is_classifier, is_clusterer
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

import mercer
from mercer.kernels import RBF, Linear
from tests.oracles import adapt_target

NAMES = [
    name for name in mercer.__all__ if inspect.isclass(getattr(mercer, name)) and name != "Vecchia"
]

#: Parameters beyond the defaults. Those that are left unset are set from the data, and so tested.
SETTINGS = {
    "GaussianProcessClassifier": {"amplitude": 4, "fixed": "all"},
    "IncompleteCholesky": {"n_components": 20},
    "KernelKMeans": {"n_clusters": 3},
    "KernelPCA": {"n_components": 3},
    "KernelQuantileRegressor": {"quantile": 0.43},
    "KernelSearchCV": {"estimator": mercer.LSSVR(), "param_grid": {"C": [0.01, 10]}},
    "KernelTweedieRegressor": {"alpha": 0.01},
    "LPSVC": {"C": 3.3},
    "LPSVR": {"C": 3.3, "tol": 1e-8},
    "MKLClassifier": {"tol": 1e-7, "norm": 2},
    "MKLRegressor": {"tol": 1e-7, "norm": 2},
    "NuSVC": {"nu": 0.73},
    "Nystroem": {"n_components": 20},
    "OneClassSVM": {"nu": 0.43},
    "RVC": {"tol": 1e-3},
    "RVR": {"tol": 1e-3},
    "ReducedSet": {"estimator": mercer.SVR(tol=1e-9), "n_vectors": 9},
    "SVDD": {"nu": 0.43},
    "SpectralClustering": {"n_clusters": 3},
}
#: How closely results agree, if not to 1e-5 of their spread: these end a search at a flat optimum.
TOLERANCES = {
    "GaussianProcessRegressor": 2e-3,
    "MKLClassifier": 1e-3,
    "MKLRegressor": 1e-3,
}

NYSTROEM = mercer.Nystroem(n_components=20)
FOURIER = mercer.RandomFourierFeatures(40)
#: The rows and the parameters of each route. From 700 rows, solvers iterate and use float32.
ROUTES = {
    "exact": (70, {}),
    "iterative": (700, {}),
    "linear": (70, {"kernel": "linear"}),
    "sum": (70, {"kernel": RBF() + 0.1 * Linear()}),
    "centers": (700, {"approximation": NYSTROEM}),
    "all centers": (70, {"approximation": mercer.Nystroem(n_components=200)}),
    "sum on centers": (200, {"kernel": RBF() + 0.1 * Linear(), "approximation": NYSTROEM}),
    "fourier": (700, {"approximation": FOURIER}),
    "vecchia": (200, {"approximation": mercer.Vecchia(10)}),
    "large": (2500, {}),
    "large on centers": (12_000, {"approximation": NYSTROEM}),
}
#: The estimators that change their solver, sample or precision on the routes with most rows.
LARGE_ROUTE_ESTIMATORS = {
    "large": {"SVC", "SVR", "KernelRidge", "KernelPCA", "SmoothingSpline"},
    "large on centers": {
        "KernelRidge",
        "LSSVC",
        "KernelLogisticRegression",
        "KernelTweedieRegressor",
        "KernelPCA",
    },
}


class FitCase(NamedTuple):
    """Parameters; training samples, targets and weights; queries; and a map of the output back."""

    parameters: dict
    X: object
    y: object
    w: object
    queries: object
    restore: object = np.asarray

    def map_samples(self, change):
        """Apply the function `change` to the training samples and the queries."""
        return self._replace(X=change(self.X), queries=change(self.queries))

    def take_rows(self, index):
        """Select the training rows `index`."""
        return self._replace(
            X=self.X[index], y=self.y[index], w=None if self.w is None else self.w[index]
        )


def add_jitter(A):
    return A + 1e-9 * np.random.default_rng(1).normal(size=A.shape) * (A.dtype == float)


def to_dask(A):
    return None if A is None else da.from_array(A, ((33, len(A) - 33), *A.shape[1:]))


CHANGES = {
    "offset": lambda case: case.map_samples(lambda X: X + 2.0**30),
    "units": lambda case: case.map_samples(lambda X: X * 1e-4),
    "target offset": lambda case: case._replace(y=case.y + 2.0**20, restore=lambda F: F - 2.0**20),
    "target units": lambda case: case._replace(y=case.y * 1e-6, restore=lambda F: F * 1e6),
    "sparse": lambda case: case.map_samples(sparse.csr_array),
    "wide sparse offset": lambda case: case.map_samples(
        lambda X: sparse.csr_array(np.pad(X + 2.0**30, ((0, 0), (0, 200))))
    ),
    "float32": lambda case: case.map_samples(np.float32),
    "pandas": lambda case: case.map_samples(pd.DataFrame)._replace(y=pd.Series(case.y)),
    "dask queries": lambda case: case._replace(queries=da.from_array(case.queries, (11, -1))),
    "dask": lambda case: case._replace(X=to_dask(case.X), y=to_dask(case.y), w=to_dask(case.w)),
    "small cache": lambda case: case._replace(parameters={"cache_size": 0.2}),
    "nudged weights": lambda case: case._replace(w=case.w + 1e-6),
    "repeated rows": lambda case: case.take_rows(
        np.arange(len(case.y)).repeat(case.w.astype(int))
    )._replace(w=None),
    "permuted": lambda case: case.take_rows(np.random.default_rng(1).permutation(len(case.y))),
    "noise": lambda case: case._replace(
        X=add_jitter(case.X), y=add_jitter(case.y).astype(case.y.dtype)
    ),
}

OFFSET_CHANGES = "offset", "wide sparse offset"
LINEAR_ROUTES = "linear", "sum", "sum on centers"
TUBE_REGRESSORS = "SVR", "NuSVR", "LPSVR", "MKLRegressor", "ReducedSet"
TRANSFORMERS = "Nystroem", "IncompleteCholesky", "RandomFourierFeatures"
ALL = None
#: Estimators, routes, changes, and why the output then differs.
EXEMPTIONS = [
    (
        ["AutoKernelClassifier", "AutoKernelRegressor"],
        ALL,
        ["repeated rows"],
        "a weight is a precision, and repeated rows show how much rows at one site differ",
    ),
    (ALL, LINEAR_ROUTES, ["units"], "x·y has no scale to learn, so a unit changes the penalty"),
    (
        ["KernelRidge", "OneClassSVM", *TRANSFORMERS],
        LINEAR_ROUTES,
        OFFSET_CHANGES,
        "with no intercept, x·y depends on the origin",
    ),
    (
        ["LPSVC", "LPSVR"],
        LINEAR_ROUTES,
        OFFSET_CHANGES,
        "‖α‖₁ depends on the origin of the features",
    ),
    (["KernelRidge"], ALL, ["target offset"], "by default it has no intercept"),
    (
        ["KernelTweedieRegressor"],
        ALL,
        ["target offset", "target units"],
        "the link is the logarithm, and the deviance has the unit of y",
    ),
    (TUBE_REGRESSORS, ALL, ["target units"], "C and ε are in the units of y"),
    (
        ALL,
        ["centers", "sum on centers", "large on centers"],
        ["permuted"],
        "centers are a random draw of rows by their indices, the same only in distribution",
    ),
    (["Nystroem"], ALL, ["permuted"], "the same"),
    (["GaussianProcessRegressor"], ["fourier"], ["permuted"], "it learns its kernel on centers"),
    (
        ["IncompleteCholesky"],
        ALL,
        ["permuted"],
        "k(x, x) ties, so the first pivot is the first row",
    ),
    (
        ALL,
        ["fourier"],
        ["wide sparse offset"],
        "frequencies are drawn for each column, and so are the same only in distribution",
    ),
    (["RandomFourierFeatures"], ALL, ["wide sparse offset"], "the same"),
    (
        ["LPSVC", "LPSVR"],
        ALL,
        ["nudged weights"],
        "a row of any positive weight adds its kernel function to those that may be used",
    ),
    (["ReducedSet"], ALL, ["nudged weights"], "any support vector may be kept, however light"),
    (
        ["KernelSearchCV"],
        ALL,
        ["permuted", "repeated rows"],
        "folds are given by the rows' indices",
    ),
]
#: A fit that needs n² or nm values at once is rejected, and not changed, by a small cache.
NEED_FULL_MATRIX = {
    "GaussianProcessClassifier",
    "GaussianProcessRegressor",
    "KernelRidgeCV",
    "IncompleteCholesky",
}
#: Seconds each, and by the same code as on fewer rows.
TOO_SLOW = {"LPSVC", "LPSVR", "RVC"}
#: These learn a kernel in each fit, so on many rows they skip the changes of the input's form.
KERNEL_LEARNERS = {"AutoKernelClassifier", "AutoKernelRegressor", "GaussianProcessRegressor"}
INPUT_FORMS = {"float32", "pandas", "dask queries", "sparse"}


def is_exempt(*labels):
    """Return whether a rule of EXEMPTIONS matches `labels`: an estimator, route and change."""
    return any(
        all(names is ALL or value in names for value, names in zip(labels, rule, strict=False))
        for rule in EXEMPTIONS
    )


def build_model(name, route):
    """Return the estimator `name` on `route`, or None if it lacks the parameters for that."""
    model = getattr(mercer, name)(**SETTINGS.get(name, {}))
    parameters = ROUTES[route][1]
    model_params = model.get_params(deep=False)
    if not set(parameters) <= set(model_params):
        return None
    defaults = {"random_state": 0, "tol": 1e-9} if name != "IncompleteCholesky" else {}
    model.set_params(
        **{
            k: v
            for k, v in defaults.items()
            if k in model_params and k not in SETTINGS.get(name, {})
        }
    )
    return model.set_params(**parameters)


def is_possible(name, route):
    """Return whether the estimator `name` is tested on `route`."""
    if route == "vecchia":
        return name.startswith("GaussianProcess")
    if route in LARGE_ROUTE_ESTIMATORS:
        return name in LARGE_ROUTE_ESTIMATORS[route]
    rejected_routes = {
        "RandomFourierFeatures": LINEAR_ROUTES,
        "SpectralClustering": ["sum on centers", "linear", "sum"],
        "OneClassSVM": ["linear"],
        "GaussianProcessClassifier": [
            "iterative",
            "centers",
            "all centers",
            "sum on centers",
            "fourier",
        ],
    }
    is_slow = name in TOO_SLOW and ROUTES[route][0] > 200
    return (
        build_model(name, route) is not None
        and route not in rejected_routes.get(name, ())
        and not is_slow
    )


def is_applicable(model, change, case):
    """Return whether the key `change` of CHANGES applies to `model` on `case`."""
    tags = get_tags(model)
    model_params = model.get_params(deep=False)
    if change.startswith("target"):
        return tags.estimator_type == "regressor"
    if "sparse" in change:
        return tags.input_tags.sparse
    if change in ("nudged weights", "repeated rows"):
        return case.w is not None
    return change != "small cache" or "cache_size" in model_params


def make_case(model, n):
    """Return `n` rows in three clusters, some copied, that float32 and an offset leave exact."""
    rng = np.random.default_rng(0)
    n_features = 3 if get_tags(model).input_tags.two_d_array else 1
    X = (
        rng.normal(size=(n + 30, n_features))
        + 3 * np.eye(3, n_features)[rng.integers(0, 3, n + 30)]
    )
    X = (X * 2**16).round() / 2**16
    y = np.sin(X[:, 0]) + X[:, -1] / 2 + 0.3 * rng.normal(size=len(X))
    y = np.digitize(y, np.quantile(y, [1 / 3, 2 / 3])) if is_classifier(model) else y
    y = adapt_target(model, y)
    X[10:15] = X[:5]
    y[10:15] = y[:5]
    weighted = has_fit_parameter(model, "sample_weight") or isinstance(model, mercer.KernelSearchCV)
    return FitCase(
        {}, X[:n], y[:n], rng.integers(0, 4, n).astype(float) if weighted else None, X[n:]
    )


def fit_and_evaluate(model, case):
    """Fit a clone of `model` to `case`, and return its output in a form that can be compared."""
    model = clone(model).set_params(**case.parameters)
    model.fit(case.X, case.y, **{} if case.w is None else {"sample_weight": case.w})
    method = next(n for n in ("decision_function", "transform", "predict") if hasattr(model, n))
    F = case.restore(np.asarray(getattr(model, method)(case.queries)))
    if is_clusterer(model):  # cluster labels are arbitrary
        return (F[:, None] == F).astype(float)
    return F @ F.T if type(model).__name__ in TRANSFORMERS else F  # features may rotate


@pytest.mark.filterwarnings("ignore:The graph has")
@pytest.mark.parametrize(
    ("name", "route"),
    [
        pytest.param(
            name,
            route,
            marks=[pytest.mark.slow] * (route in LARGE_ROUTE_ESTIMATORS or route == "vecchia"),
        )
        for name in NAMES
        for route in ROUTES
        if is_possible(name, route)
    ],
)
def test_output_is_invariant_to_irrelevant_changes(name, route):
    model = build_model(name, route)
    case = make_case(model, ROUTES[route][0])
    expected = fit_and_evaluate(model, case)
    errors = {}
    assert np.ptp(expected) > 0
    for change, apply_change in CHANGES.items():
        if is_exempt(name, route, change) or not is_applicable(model, change, case):
            continue
        if name in KERNEL_LEARNERS and len(case.y) > 70 and change in INPUT_FORMS:
            continue
        try:
            with dask.config.set(scheduler="sync"):
                actual = fit_and_evaluate(model, apply_change(case))
        except (ValueError, MemoryError) as error:
            if change == "dask" and "needs all the rows in one process" in str(error):
                continue
            if change == "small cache" and name in NEED_FULL_MATRIX and "cache_size" in str(error):
                continue
            raise
        errors[change] = np.abs(actual - expected).max() / np.ptp(expected)
    tol = TOLERANCES.get(name, 1e-5)
    failures = {change: f"{error:.1e}" for change, error in errors.items() if not error < tol}
    assert not failures


def test_every_estimator_has_exact_route():
    assert all(is_possible(name, "exact") for name in NAMES)
    assert set(SETTINGS) <= set(NAMES)
