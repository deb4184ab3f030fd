"""Jobs for estimators given by import path, so that only the job's own process imports them."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from benchmarks import accuracy
from benchmarks.data import DataSplit
from benchmarks.timing import Job, JobFactory


def prepare_fit(
    class_path: str,
    data: DataSplit,
    format_accuracy: Callable[[BaseEstimator, DataSplit], str] = accuracy.format_score,
    **parameters: Any,
) -> JobFactory:
    """Return a factory for the job that fits ``class_path(**parameters)`` on `data`.

    A transformer is timed on ``fit_transform``.
    """

    def make_job() -> Job:
        cls = resolve_name(class_path)
        n_warm_up = min(2000, max(len(data.y) // 5, 200))
        warm_up_index = (
            np.s_[:n_warm_up, :n_warm_up]
            if parameters.get("kernel") == "precomputed"
            else np.s_[:n_warm_up]
        )

        def fit_model() -> BaseEstimator:
            model = cls(**parameters)
            is_predictor = hasattr(model, "predict") or hasattr(model, "score")
            (model.fit if is_predictor else model.fit_transform)(data.X, data.y)
            return model

        return Job(
            fit_model,
            lambda model: format_accuracy(model, data),
            lambda: cls(**parameters).fit(data.X[warm_up_index], data.y[:n_warm_up]),
        )

    return make_job


def prepare_predict(class_path: str, data: DataSplit, **parameters: Any) -> JobFactory:
    """Return a factory for the job that predicts or transforms the test rows of `data`."""

    def make_job() -> Job:
        model = resolve_name(class_path)(**parameters).fit(data.X, data.y)
        method = model.predict if hasattr(model, "predict") else model.transform
        return Job(
            lambda: method(data.X_test),
            lambda _: accuracy.format_score(model, data),
            lambda: method(data.X_test[:100]),
        )

    return make_job
