"""The output columns of a fitted table pipeline."""

import pandas as pd
from sklearn.pipeline import Pipeline

from mercer.backends.arrays import Array
from mercer.columns.raw_values import TableError
from mercer.learned_kernel.estimators import predict_with_interval
from mercer.linear_model.logistic import KernelLogisticRegression


def build_model_error(problem: str, *model_names: str) -> TableError:
    """Build an error that states `problem`, and suggests the models `model_names`."""
    return TableError.from_hints(
        f"{problem} Fit a model with",
        f"model={' or '.join(map(repr, model_names))}.",
        f"--model {' or '.join(model_names)}.",
    )


def predict_columns(
    pipeline: Pipeline,
    calibration: KernelLogisticRegression | None,
    X: pd.DataFrame,
    *,
    probabilities: bool,
    deviations: bool,
    interval: float | None,
) -> dict[str, Array]:
    """Return the output columns of `pipeline` for the typed table `X`, by name.

    `calibration` is from `fit_calibration`. The other options are those of `TableModel.predict`.
    """
    estimator = pipeline[-1]
    model_name = type(estimator).__name__
    if deviations and not estimator.capabilities.predicts_std:
        raise build_model_error(f"{model_name} has no deviations.", "gp", "spline")
    if interval is not None and not hasattr(estimator, "predict_interval"):
        raise ValueError(
            f"{model_name} has no intervals: interval={interval} requires the model 'auto' and a "
            "regression target."
        )
    if probabilities:
        y_pred, classes, P = predict_with_probabilities(pipeline, X, calibration)
        columns = {f"probability {label}": p for label, p in zip(classes, P.T, strict=True)}
        return {"prediction": y_pred} | columns
    if interval is not None:
        y_pred, bounds = predict_with_interval(estimator, X, interval)
        return {"prediction": y_pred, "lower": bounds[:, 0], "upper": bounds[:, 1]}
    if deviations:
        y_pred, std = pipeline.predict(X, return_std=True)
        return {"prediction": y_pred, "deviation": std}
    return {"prediction": pipeline.predict(X)}


def predict_with_probabilities(
    pipeline: Pipeline, X: pd.DataFrame, calibration: KernelLogisticRegression | None = None
) -> tuple[Array, Array, Array]:
    """Return the predicted labels for the typed table `X`, the classes, and their probabilities.

    With a `calibration`, the probabilities come from the decision values of `pipeline`.
    """
    if calibration is not None:
        scores = pipeline.decision_function(X).reshape(len(X), -1)
        return pipeline.predict(X), calibration.classes_, calibration.predict_proba(scores)
    estimator = pipeline[-1]
    if not hasattr(pipeline, "predict_proba"):
        raise build_model_error(f"{type(estimator).__name__} has no probabilities.", "logistic")
    P = pipeline.predict_proba(X)
    # A learned kernel predicts its most probable class, so one pass over the rows is enough.
    is_learned = estimator.capabilities.takes_tables
    y_pred = pipeline.classes_[P.argmax(axis=1)] if is_learned else pipeline.predict(X)
    return y_pred, pipeline.classes_, P
