"""Detecting duplicate rows, which must not be scored by a model of their originals."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from mercer.backends.arrays import Array, Index
from mercer.columns.vectors import SPARSE_DTYPE

#: A row that is expected to recur more often than this by chance is not a duplicate.
_MAX_EXPECTED_MATCHES = 0.1
#: A row that makes up more of the table than this is a common case, and not a duplicate.
_MAX_DUPLICATE_FRACTION = 0.05
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def _hash_columns(X: pd.DataFrame, y: Array) -> Iterator[Array]:
    """Yield a hash of each value, for each column of the typed table `X` and then for `y`."""
    for _, column in X.items():
        values = column.to_numpy()
        if column.dtype == SPARSE_DTYPE:
            values = np.array([str(row) for row in column.tolist()], object)
        elif column.dtype == object:  # vectors
            values = np.array([b"" if row is None else row.tobytes() for row in values], object)
        yield pd.util.hash_array(values)
    yield pd.util.hash_array(y.astype(object) if y.dtype.kind == "U" else y)


def hash_rows(X: pd.DataFrame, y: Array) -> Array:
    """Return a 64-bit hash of each row of the typed table `X`, with its target in `y`."""
    hashes = np.zeros(len(y), np.uint64)
    for column_hashes in _hash_columns(X, y):
        hashes = hashes * _HASH_MULTIPLIER + column_hashes
    return hashes


def _count_occurrences(hashes: Array) -> Index:
    """Return, for each of `hashes`, the number of times that it occurs."""
    codes = pd.factorize(hashes)[0]
    return np.asarray(np.bincount(codes)[codes])


def _is_continuous(column: pd.Series) -> bool:
    """Return whether a typed `column` holds vectors or non-integer numbers."""
    return bool(column.dtype == object or (column.dtype == float and (column % 1 > 0).any()))


def find_originals(X: pd.DataFrame, y: Array) -> Index | None:
    """Return the index of each row's original, or None if `X` and `y` have no duplicate row.

    A row that is no duplicate is its own original. Equal rows are duplicates if their columns,
    taken as independent, would rarely coincide. A table of a few discrete columns repeats its rows
    by chance, and so will the rows that it is to predict.
    """
    hashes = hash_rows(X, y)
    counts = _count_occurrences(hashes)
    if counts.max() == 1:
        return None
    n_rows = len(y)
    # A target that is looked up from discrete features adds no evidence to theirs.
    n_columns = X.shape[1] + any(_is_continuous(column) for _, column in X.items())
    expected_matches = np.full(n_rows, float(n_rows))
    for _, column_hashes in zip(range(n_columns), _hash_columns(X, y), strict=False):
        expected_matches *= _count_occurrences(column_hashes) / n_rows
    is_duplicate = (counts > 1) & (expected_matches < _MAX_EXPECTED_MATCHES * (counts - 1))
    is_duplicate &= counts <= max(_MAX_DUPLICATE_FRACTION * n_rows, 3)
    if not is_duplicate.any():
        return None
    _, first_indices, codes = np.unique(hashes, return_index=True, return_inverse=True)
    return np.where(is_duplicate, first_indices[codes], np.arange(n_rows))
