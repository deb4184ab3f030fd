"""Centering of samples, so that their dot products lose no digits to a large offset."""

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Samples, find_unique_indices
from mercer.kernels.samples import to_canonical, to_dense, to_numeric

_MAX_SUBSAMPLE_ROWS = 64  # enough, since any origin among the samples removes the offset


def subsample_rows(X: Samples) -> Samples:
    """Return at most 64 evenly spaced rows of `X`; numeric ones as C-ordered or CSR float64."""
    return to_canonical(X[:: 1 + X.shape[0] // _MAX_SUBSAMPLE_ROWS])


def estimate_median(X: Samples, min_deviations: float = 0.0) -> Samples:
    """Estimate the median of each feature of `X` from a subsample of its rows.

    Return an array of shape (n_features,), or one sparse row if `X` is sparse. A feature that is
    mostly zero has the median 0, so sparse samples stay sparse after centering. A sparse feature's
    median is also set to 0 if it is within `min_deviations` median absolute deviations of 0.
    """
    X = to_numeric(subsample_rows(X))
    if not sparse.issparse(X):
        return np.median(X, axis=0)
    columns, compact_indices = find_unique_indices(X.indices, X.shape[1])
    compact = sparse.csr_array((X.data, compact_indices, X.indptr), (X.shape[0], len(columns)))
    frequent = np.flatnonzero(
        2 * np.bincount(compact_indices, minlength=len(columns)) >= X.shape[0]
    )
    columns = columns[frequent]
    values = compact[:, frequent].toarray()
    medians = np.median(values, axis=0)
    deviations = np.median(np.abs(values - medians), axis=0)
    nonzero = np.flatnonzero(np.abs(medians) > min_deviations * deviations)
    return sparse.csr_array(
        (medians[nonzero], columns[nonzero], [0, len(nonzero)]), (1, X.shape[1])
    )


def subtract_origin(X: Samples, origin: Samples) -> Samples:
    """Subtract `origin` from each row of `X`. The result is sparse if both are."""
    if not (sparse.issparse(X) and sparse.issparse(origin)):
        return to_dense(X) - to_dense(origin)
    return X - origin[np.zeros(X.shape[0], np.intp)] if origin.nnz else X
