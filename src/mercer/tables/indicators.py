"""The indicator columns that a linear baseline needs: for numbers that are codes, and for dates."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pandas as pd
from scipy import stats

from mercer.backends.arrays import Array
from mercer.tables.encoder import MAX_LEVELS

_MIN_ROWS_PER_INDICATOR = 10
_SIGNIFICANCE = 1e-4  # strict, since many fields are tested
_MAX_TESTED_CLASSES = 10
_DAYS_PER_YEAR = 365.2425
#: The function that gives the level of each value, for each field.
_EXTRACTORS: dict[str, Callable[[Array], Array]] = {
    "value": lambda values: values,
    "month": lambda days: days % _DAYS_PER_YEAR * 12 // _DAYS_PER_YEAR,
    "weekday": lambda days: np.floor(days) % 7,
    "hour": lambda days: np.floor(days % 1 * 24 + 1e-6),
}
#: The span in days above which a calendar field repeats.
_CALENDAR_PERIODS = {"month": _DAYS_PER_YEAR, "weekday": 7, "hour": 1}

type Field = tuple[str, str]  # a column's name, and a key of `_EXTRACTORS`


def _list_fields(X: pd.DataFrame, column_types: Mapping[str, str]) -> Iterator[Field]:
    """Yield a (column name, field) pair for each candidate categorical feature of `X`.

    The field is "value" for a number in `column_types`. For a date it is "month", "weekday" or
    "hour", if the column spans more than that field's period.
    """
    for name, column_type in column_types.items():
        if column_type == "number":
            yield name, "value"
        elif column_type == "date":
            span = X[name].max() - X[name].min()
            yield from ((name, field) for field, days in _CALENDAR_PERIODS.items() if span > days)


def select_fields(X: pd.DataFrame, column_types: Mapping[str, str], y: Array) -> list[Field]:
    """Select the numbers and the parts of dates to treat as categories, by an F-test.

    Return (column name, field) pairs, such as ("day", "month"), whose levels explain `y` better
    than a line does, most significant first. `X` is a parsed table with the `column_types`, and `y`
    holds numbers or class labels.
    """
    Y = y[:, None]
    if y.dtype.kind != "f":
        Y = pd.Series(y).value_counts().index[:_MAX_TESTED_CLASSES].to_numpy() == Y
    indicator_budget = len(y) // _MIN_ROWS_PER_INDICATOR
    candidates = []
    for name, field in _list_fields(X, column_types):
        values = X[name].to_numpy(np.float64)
        is_known = ~np.isnan(values)
        levels, codes = np.unique(_EXTRACTORS[field](values[is_known]), return_inverse=True)
        if 2 < len(levels) <= min(MAX_LEVELS, len(codes) // _MIN_ROWS_PER_INDICATOR):
            p_value = _test_levels(values[is_known], codes, Y[is_known].astype(np.float64))
            candidates.append((p_value, len(levels), (name, field)))
    selected = []
    for p_value, n_levels, candidate in sorted(candidates, key=lambda entry: entry[0]):
        if p_value < _SIGNIFICANCE and n_levels <= indicator_budget:
            selected.append(candidate)
            indicator_budget -= n_levels
    return selected


def _test_levels(values: Array, codes: Array, Y: Array) -> float:
    """Return the p-value that the residuals of `Y` from a line in `values` differ by `codes`."""
    x = (values - values.mean()) / values.std()
    residuals = Y - Y.mean(axis=0) - np.outer(x, x @ Y / len(x))
    counts = np.bincount(codes)
    between_squares = sum(np.bincount(codes, column) ** 2 @ (1 / counts) for column in residuals.T)
    within_squares = np.square(residuals).sum() - between_squares
    if between_squares <= 1e-12 * np.square(Y - Y.mean(axis=0)).sum():
        return 1.0
    dofs = len(counts) - 1, len(x) - len(counts)
    statistic = between_squares * dofs[1] / (max(within_squares, 1e-12 * between_squares) * dofs[0])
    return float(stats.f.sf(statistic, *dofs))


def add_fields(X: pd.DataFrame, fields: list[Field]) -> pd.DataFrame:
    """Append to `X` a categorical column for each of `fields`, with ``str(field)`` as its name.

    Each is a pair of a column's name and "value", "month", "weekday" or "hour".
    """
    columns = {
        str((name, field)): _EXTRACTORS[field](X[name].to_numpy(np.float64)).astype(str)
        for name, field in fields
    }
    return pd.concat([X, pd.DataFrame(columns, X.index)], axis=1)
