"""Low-dimensional projections that identify each sample, and the grouping of equal rows."""

import numpy as np
import pandas as pd
from scipy import sparse

from mercer.backends.arrays import Array, Index, Samples, find_unique_indices
from mercer.gram.base import FactoredGram, Gram
from mercer.kernels.origin import estimate_median, subtract_origin
from mercer.kernels.samples import to_canonical, to_dense
from mercer.kernels.user_defined import PrecomputedRows

_ROUNDING_TOL = 1e-6  # of the range: closer values differ only by rounding, as to float32
_N_PROJECTIONS = 4  # distinct samples almost never agree in this many random directions


def compute_coordinates(X: Samples, gram: Gram | None = None) -> Array:
    """Return a few coordinates for each sample, which are equal where the samples are.

    `X` holds validated samples, or is None. Strings and graphs are compared through `gram`, their
    Gram matrix; without it, a graph is equal only to itself.
    """
    if X is not None and X.dtype != object:
        return project_samples(to_canonical(X))
    if gram is not None:
        return project_features(gram)
    if isinstance(X, PrecomputedRows):
        directions = np.random.default_rng(0).normal(size=(len(X.matrix), _N_PROJECTIONS))
        return np.asarray((X.matrix @ directions)[X.index])
    keys = ([value if np.isscalar(value) else id(value) for value in column] for column in X.T)
    return np.column_stack([pd.factorize(np.array(key, object))[0] for key in keys]).astype(float)


def project_features(gram: Gram) -> Array:
    """Return random projections of the samples in the feature space of `gram`."""
    rng = np.random.default_rng(0)
    if not isinstance(gram, FactoredGram):
        return gram @ rng.normal(size=(gram.size, _N_PROJECTIONS))
    rows = gram.get_all_indices()
    ranges = np.ptp(gram.compute_factor(rows[:: 1 + gram.size // 200]), axis=0)
    ranges = np.maximum(ranges, 1e-12 * ranges.max() or 1.0)
    return gram.apply_factor(rng.normal(size=(gram.rank, _N_PROJECTIONS)) / ranges[:, None], rows)


def project_samples(X: Samples) -> Array:
    """Return random projections of the rows of `X`, after scaling each feature to the same range.

    Rows of few features are only scaled.
    """
    if sparse.issparse(X):
        nonzero_columns, columns = find_unique_indices(X.indices, X.shape[1])
        X = sparse.csr_array(
            (X.data, columns, X.indptr), (X.shape[0], max(len(nonzero_columns), 1))
        )
    X = subtract_origin(X, estimate_median(X))
    ranges = to_dense(abs(X).max(axis=0)).ravel()
    ranges = np.maximum(ranges, 1e-6 * ranges.max() or 1.0)
    if X.shape[1] <= _N_PROJECTIONS:
        return np.asarray(to_dense(X) / ranges, np.float64)
    directions = np.random.default_rng(0).normal(size=(X.shape[1], _N_PROJECTIONS))
    return np.asarray(X @ (directions / ranges[:, None]))


def group_equal_rows(values: Array) -> Index:
    """Return a group label for each row of `values`, shared by rows that differ only by rounding.

    The labels count up in order of first occurrence.
    """
    n_rows = len(values)
    groups = np.zeros(n_rows, np.intp)
    for column in values.reshape(n_rows, -1).T:
        order = np.argsort(column)
        ordered = column[order]
        # In a long column, neighbors are close by chance, and would join into chains.
        tolerance = (ordered[-1 - n_rows // 20] - ordered[n_rows // 20]) * min(
            _ROUNDING_TOL, 3e-3 / n_rows
        )
        is_step = np.diff(ordered) > max(tolerance, 1e-12 * (ordered[-1] - ordered[0]))
        if is_step.all():
            return np.arange(n_rows)
        ranks = np.empty(n_rows, np.intp)
        ranks[order] = np.r_[0, np.cumsum(is_step)]
        groups = intersect_groups(groups, ranks)[0]
    return groups


def intersect_groups(a: Index, b: Index) -> tuple[Index, Index]:
    """Group the rows that have equal labels in both `a` and `b`.

    Return the group of each row, numbered in order of first occurrence, and the first row of each
    group.
    """
    group = np.unique(a * (b.max() + 1) + b, return_inverse=True)[1] if a.any() else b
    rows = np.arange(len(a))
    first = np.full(len(a), len(a))
    np.minimum.at(first, group, rows)  # much faster than a stable sort
    is_first = first[group] == rows
    return (np.cumsum(is_first) - 1)[first[group]], rows[is_first]


def get_first_rows(groups: Index) -> Index:
    """Return the first row of each group, for labels `groups` in order of first occurrence."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(groups), prepend=-1))
