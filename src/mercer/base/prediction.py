"""Predictions on a GPU, and lazy predictions on Dask collections."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from sklearn.base import BaseEstimator

from mercer.backends.arrays import Input
from mercer.backends.dask import compute_nodes, is_collection, map_aligned_partitions
from mercer.backends.dask_blocks import map_row_blocks
from mercer.backends.runtime.device import resolve_device_name, use_device
from mercer.columns.checks import skip_column_checks


def dispatch_rowwise[F: Callable[..., Any]](method: F) -> F:
    """Decorate an estimator's `method` whose result for each row of X depends on that row alone.

    The method then runs on the estimator's device. On a Dask collection it returns a lazy result,
    which is computed for each partition.
    """

    @functools.wraps(method)
    def wrapper(self: BaseEstimator, X: Input, *args: object, **kwargs: object) -> object:
        if is_collection(X):
            bound = inspect.signature(method).bind(self, X, *args, **kwargs)
            if bound.arguments.get("return_cov"):
                raise ValueError(
                    "return_cov=True is not supported for Dask input. Pass return_std=True, or "
                    "X.compute()."
                )
            model = copy.copy(self)  # a later fit must not change the lazy result
            predict = functools.partial(_predict_partition, model, method.__name__, args, kwargs)
            return map_row_blocks(predict, X)
        if self.device == "cpu":
            return method(self, X, *args, **kwargs)
        with use_device(resolve_device_name(self.device)):
            return method(self, X, *args, **kwargs)

    return cast(F, wrapper)


def _predict_partition(
    model: BaseEstimator,
    method_name: str,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    X: Input,
) -> Any:
    """Call the method `method_name` of `model` on `X`, one partition of a Dask collection."""
    with skip_column_checks():  # one partition may have only missing or new values
        return getattr(model, method_name)(X, *args, **kwargs)


def score_predictions(
    metric: Callable[..., float],
    model: BaseEstimator,
    X: Input,
    y: Input | None,
    sample_weight: Input | None,
) -> float:
    """Return ``metric(y, model.predict(X), sample_weight=sample_weight)``.

    From a Dask collection, only the predictions, the targets and the weights are gathered.
    """
    if not is_collection(X):
        return float(metric(y, model.predict(X), sample_weight=sample_weight))
    model = copy.copy(model)
    tasks = map_aligned_partitions(
        lambda X, *columns: (model.predict(X), *columns), X, y, sample_weight
    )
    y_pred, y, sample_weight = (
        None if partitions[0] is None else np.concatenate(partitions)
        for partitions in zip(*compute_nodes(tasks), strict=True)
    )
    return float(metric(y, y_pred, sample_weight=sample_weight))
