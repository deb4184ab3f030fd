"""Functions that the ONNX and LIBSVM formats share."""

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.validation import check_is_fitted

from mercer.backends.arrays import Array, Index, Samples
from mercer.base.delegation import DelegatingEstimator
from mercer.kernels.samples import to_dense
from mercer.models.expansion import Expansion, Terms
from mercer.scikit_learn import BaseSearchCV
from mercer.svm.pairs import build_pair_table

_N_TEST_SAMPLES = 8
_MAX_TEST_VALUES = 2**20  # in the test samples, which are dense even if the model's are sparse


class UnsupportedModelError(Exception):
    """A format cannot represent a component of a model. The message is a noun phrase for it."""


def unwrap_estimator(model: BaseEstimator) -> BaseEstimator:
    """Return the fitted estimator inside any searches and wrappers that only delegate to it."""
    if not isinstance(model, Pipeline | FunctionTransformer):  # which may be stateless
        check_is_fitted(model)
    if isinstance(model, BaseSearchCV):
        if not hasattr(model, "best_estimator_"):
            raise UnsupportedModelError("a search with refit=False")
        return unwrap_estimator(model.best_estimator_)
    if isinstance(model, DelegatingEstimator):
        return unwrap_estimator(model._fitted_delegate)  # noqa: SLF001
    return model


def create_test_samples(model: BaseEstimator, n_features: int) -> Array:
    """Return a few rows like the training data of a Mercer estimator, to verify an export on.

    They are its centers and points between them, or random points if it stores no samples.
    """
    state = vars(model)
    function = state.get("model_")
    if function is None and "_posteriors" in state:
        function = getattr(state["_posteriors"][0], "model", None)
    centers = function.centers if isinstance(function, Expansion) else None
    for X in (centers, state.get("support_vectors_"), state.get("X_fit_")):
        if X is not None and np.shape(X)[1:] == (n_features,) and X.shape[0]:
            return interpolate_rows(X)
    origin = getattr(getattr(function, "kernel", None), "origin", 0.0)  # of random features
    return np.random.default_rng(0).uniform(0.5, 1.5, (_N_TEST_SAMPLES, n_features)) + to_dense(
        origin
    )


def interpolate_rows(X: Samples) -> Array:
    """Return a few rows of a dense or sparse matrix `X`, and points between them."""
    n_rows = max(1, min(_N_TEST_SAMPLES, _MAX_TEST_VALUES // X.shape[1]))
    rows = to_dense(X[:: 1 + X.shape[0] // n_rows]).astype(np.float64)
    return np.vstack([rows, rows + 0.3 * (np.roll(rows, 1, axis=0) - rows)])


def get_pair_outputs(n_classes: int) -> Index:
    """Return the indices of the one-vs-one decision functions in which each class takes part.

    The shape is (n_classes, n_classes - 1).
    """
    off_diagonal = ~np.eye(n_classes, dtype=bool)
    return build_pair_table(n_classes)[off_diagonal].reshape(n_classes, n_classes - 1)


def split_terms_by_class(coef: Array, n_support: Index) -> list[Terms]:
    """Split coefficients in LIBSVM's layout into a block for each class's support vectors.

    `coef` has shape (n_support_vectors, n_classes - 1), with ``n_support[c]`` rows for class c.
    Each block has the indices of its rows and of its one-vs-one outputs.
    """
    class_rows = np.split(np.arange(len(coef)), np.cumsum(n_support)[:-1])
    class_outputs = get_pair_outputs(len(n_support))
    return [
        Terms(rows, outputs, coef[rows])
        for rows, outputs in zip(class_rows, class_outputs, strict=True)
    ]
