"""Detecting target leakage: columns that alone predict the target almost perfectly."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from mercer.backends.arrays import Array, Index
from mercer.columns.column_types import QUANTITY_TYPES, STRING_TYPES

_MAX_RELATIVE_ERROR = 0.03  # of a leak, over the error of predicting from a random row
_MIN_CHANCE_ERROR = 10  # below which too few targets differ to tell
_SAMPLE_VALUES = 1_000_000  # rows times columns, which bounds the time
_MIN_SAMPLE_ROWS = 2000


def find_leaking_columns(
    X: pd.DataFrame, column_types: Mapping[str, str], y: Array, is_classification: bool
) -> list[str]:
    """Return the columns of the typed table `X` from which a nearest neighbor predicts `y`."""
    n_rows = max(_SAMPLE_VALUES // len(column_types), _MIN_SAMPLE_ROWS)
    indices = np.random.default_rng(0).permutation(len(y))[:n_rows]
    X = X.iloc[indices]
    if is_classification:
        targets = pd.factorize(y[indices])[0]
        counts = np.bincount(targets)
        chance_error = len(indices) - counts @ counts / len(indices)
        n_boundaries = len(counts) - 1
    else:
        targets = rankdata(y[indices])  # so that no outlier decides
        chance_error = 2 * len(indices) * targets.var()
        n_boundaries = 0
    if chance_error < _MIN_CHANCE_ERROR:
        return []
    # At each boundary between sorted classes, one row may have its neighbor on the other side.
    max_error = _MAX_RELATIVE_ERROR * chance_error + min(n_boundaries, 0.1 * chance_error)
    leaks = []
    for name, column_type in column_types.items():
        if column_type in QUANTITY_TYPES:
            values = np.nan_to_num(X[name].to_numpy(np.float64), nan=1e300)
        elif column_type in ("category", *STRING_TYPES):
            values = pd.factorize(X[name])[0].astype(np.float64)
        else:
            continue
        residuals = targets - targets[_find_nearest_neighbors(values)]
        error = np.count_nonzero(residuals) if is_classification else residuals @ residuals
        if error <= max_error:
            leaks.append(name)
    return leaks


def _find_nearest_neighbors(values: Array) -> Index:
    """Return the index of the nearest other entry for each of the one-dimensional `values`."""
    order = np.argsort(values, kind="stable")
    gaps = np.r_[np.inf, np.diff(values[order]), np.inf]
    nearest = np.empty_like(order)
    nearest[order] = order[np.arange(len(order)) + np.where(gaps[:-1] <= gaps[1:], -1, 1)]
    return nearest
