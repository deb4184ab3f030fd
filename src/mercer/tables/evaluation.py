"""Held-out predictions and scores of a table model, of a linear model and of a constant."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline

from mercer.backends.arrays import Array
from mercer.columns.column_types import STRING_TYPES
from mercer.learned_kernel.estimators import predict_with_interval
from mercer.linear_model.logistic import KernelLogisticRegression
from mercer.linear_model.ridge import KernelRidge
from mercer.linear_model.ridge_cv import KernelRidgeCV
from mercer.tables.choices import configure_model
from mercer.tables.dataset import LabeledRows
from mercer.tables.encoder import TableEncoder
from mercer.tables.indicators import add_fields, select_fields
from mercer.tables.predictions import predict_with_probabilities

#: The nominal coverage at which intervals are evaluated.
INTERVAL_COVERAGE = 0.9
#: Limits on the rows of the linear baseline, which keep it much cheaper than the model.
_MAX_LINEAR_ROWS = 20_000
_MAX_LINEAR_ROWS_WITH_STRINGS = 3000
_MAX_TUNED_LINEAR_ROWS = 500  # above which the penalty of ridge matters little
_MAX_CALIBRATION_SIZE = 200_000  # decision values


class FoldPredictions(NamedTuple):
    """The predictions for the held-out rows of one fold.

    Attributes
    ----------
    y_true, y_pred : ndarray of shape (n_rows,)
    y_constant : ndarray of shape (n_rows,)
        The most frequent class or the mean of the training rows.
    y_linear : ndarray of shape (n_rows,) or None
        For a learned kernel: the predictions of a linear model.
    uncertainty : ndarray of shape (n_rows, 2) or None
        For a learned kernel: each row's interval; or the probability of the second of two classes,
        or of the most probable of more, and whether that is the true class.
    decision_values : ndarray of shape (n_rows, n_scores) or None
        For a classifier that has no probabilities.
    n_classes : int
        The number of classes that such a classifier was fitted on, and otherwise 0.
    """

    y_true: Array
    y_pred: Array
    y_constant: Array
    y_linear: Array | None = None
    uncertainty: Array | None = None
    decision_values: Array | None = None
    n_classes: int = 0


def evaluate_fold(
    pipeline: Pipeline,
    feature_types: dict[str, str],
    training: LabeledRows,
    X_test: pd.DataFrame,
    y_test: Array,
) -> FoldPredictions:
    """Predict the held-out rows `X_test` with a fitted `pipeline` and with the baselines.

    `training` holds the rows of its fit, or a sample of them, whose columns have `feature_types`.
    """
    is_classification = is_classifier(pipeline)
    constant = pd.Series(training.y).mode()[0] if is_classification else training.y.mean()
    y_constant = np.full(len(y_test), constant)
    if pipeline[-1].capabilities.takes_tables:
        y_pred, uncertainty = _predict_with_uncertainty(pipeline, X_test, y_test)
        y_linear = _predict_linear(feature_types, is_classification, training, X_test)
        return FoldPredictions(y_test, y_pred, y_constant, y_linear, uncertainty)
    result = FoldPredictions(y_test, pipeline.predict(X_test), y_constant)
    if is_classification and not hasattr(pipeline, "predict_proba"):
        decision_values = pipeline.decision_function(X_test).reshape(len(y_test), -1)
        return result._replace(decision_values=decision_values, n_classes=len(pipeline.classes_))
    return result


def _predict_with_uncertainty(pipeline: Pipeline, X: pd.DataFrame, y: Array) -> tuple[Array, Array]:
    """Return the predictions of `pipeline` for `X`, and an array of shape (n_rows, 2).

    For regression, it has each row's interval. For classification, it has the probability of the
    second of two classes, or of the most probable of more, and whether that class is the true `y`.
    """
    if not is_classifier(pipeline):
        return predict_with_interval(pipeline[-1], X, INTERVAL_COVERAGE)
    y_pred, classes, P = predict_with_probabilities(pipeline, X)
    class_indices = np.ones(len(P), int) if P.shape[1] == 2 else P.argmax(axis=1)
    probabilities = P[np.arange(len(P)), class_indices]
    return y_pred, np.column_stack([probabilities, classes[class_indices] == y])


def _predict_linear(
    feature_types: dict[str, str],
    is_classification: bool,
    training: LabeledRows,
    X_test: pd.DataFrame,
) -> Array:
    """Fit ridge or logistic regression on a sample of `training`, and predict `X_test`.

    The features are standardized numbers, indicators, words and k-mers. Numbers that act as codes,
    and the calendar fields of dates, get indicators too.
    """
    has_strings = not set(feature_types.values()).isdisjoint(STRING_TYPES)
    max_rows = _MAX_LINEAR_ROWS_WITH_STRINGS if has_strings else _MAX_LINEAR_ROWS
    indices = np.random.default_rng(0).permutation(len(training.y))[:max_rows]
    if is_classification:  # include a row of each class
        indices = np.union1d(indices, np.unique(training.y, return_index=True)[1])
    X = training.X.iloc[indices]
    y = training.y[indices]
    fields = select_fields(X, feature_types, y)
    encoder = TableEncoder(feature_types | {str(field): "category" for field in fields})
    ridge = KernelRidgeCV() if len(y) <= _MAX_TUNED_LINEAR_ROWS else KernelRidge()
    model = KernelLogisticRegression(tol=1e-2) if is_classification else ridge
    configure_model(model, encoder, "linear", {})
    pipeline = Pipeline([("encoder", encoder), ("model", model)]).fit(add_fields(X, fields), y)
    return np.asarray(pipeline.predict(add_fields(X_test, fields)))


def fit_calibration(
    pipeline: Pipeline, results: Sequence[FoldPredictions]
) -> KernelLogisticRegression | None:
    """Fit a logistic regression on the held-out decision values in `results`.

    Return None if the final `pipeline` needs none, or if no fold has usable values.
    """
    results = [
        result
        for result in results
        if result.decision_values is not None and result.n_classes == len(pipeline.classes_)
    ]
    if not results or hasattr(pipeline, "predict_proba"):
        return None
    decision_values = concatenate_field(results, "decision_values")
    y_true = concatenate_field(results, "y_true")
    if len(np.unique(y_true)) < 2 or decision_values.size >= _MAX_CALIBRATION_SIZE:
        return None
    return KernelLogisticRegression(10, kernel="linear", tol=1e-3).fit(decision_values, y_true)


def concatenate_field(results: Sequence[FoldPredictions], name: str) -> Array:
    """Concatenate the arrays in the field `name` of all `results`."""
    return np.concatenate([getattr(result, name) for result in results])


def compute_scores(y_true: Array, y_pred: Array, is_classification: bool) -> dict[str, float]:
    """Return the accuracy and the balanced accuracy of `y_pred`, or its R², RMSE and MAE."""
    if is_classification:
        recalls = pd.Series(y_true == y_pred).groupby(y_true).mean()
        return {
            "accuracy": float(np.mean(y_true == y_pred)),
            "balanced_accuracy": float(recalls.mean()),
        }
    return {
        "r2": float(metrics.r2_score(y_true, y_pred)),
        "rmse": float(metrics.root_mean_squared_error(y_true, y_pred)),
        "mae": float(metrics.mean_absolute_error(y_true, y_pred)),
    }
