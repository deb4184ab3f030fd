"""Measures of the dispersion of the training samples, which set a kernel's default scale."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Samples, SparseMatrix, find_unique_indices
from mercer.backends.codegen.pairings import DOT, Pairing
from mercer.backends.dataset import Dataset
from mercer.backends.summation import sum_batches
from mercer.kernels.base import ScaleMode
from mercer.kernels.parameters import ParamValue
from mercer.kernels.samples import to_dense

_CONSTANT_FEATURE_DISPERSION = 1e200  # so large that the kernel ignores the feature
_BATCH_ENTRIES = 2**16  # entries that are converted to dense float64 at a time (512 kB)


def compute_dispersion(data: Dataset, pairing: Pairing, scale_mode: ScaleMode) -> ParamValue:
    """Compute the weighted mean `pairing`, such as a distance, of `data`'s rows with their mean.

    For squared distances that is Σⱼ var(Xⱼ). For the dot product, each sample is paired with
    itself. The result is 1 if all samples are equal. If `scale_mode` is `ScaleMode.PER_FEATURE`, a
    distance gets an array with one value for each feature, based on `compute_feature_scales`.
    """
    X = data.X if data.in_memory else data.first_row.X
    dispersion: ParamValue
    with np.errstate(all="ignore"):
        if scale_mode is ScaleMode.PER_FEATURE and pairing.power and X.shape[1] > 1:
            feature_scales = compute_feature_scales(data)
            dispersion = np.count_nonzero(feature_scales) * feature_scales**pairing.power
            dispersion = np.where(dispersion > 0, dispersion, np.nan)  # an underflow is an error
            dispersion = np.where(feature_scales == 0, _CONSTANT_FEATURE_DISPERSION, dispersion)
        elif sparse.issparse(X) and data.in_memory:
            dispersion = _compute_sparse_dispersion(X, data.w / data.w.sum(), pairing)
        elif pairing is DOT:
            dispersion = _average_rows(data, np.square).sum()
        else:
            # The mean is taken relative to a sample, so that a constant column adds exactly 0.
            first_row = to_dense(X[:1])[0]
            mean = first_row + _average_rows(data, lambda rows: rows - first_row)
            dispersion = _average_rows(data, lambda rows: pairing.term(rows, mean)).sum()
        dispersion = np.where(dispersion == 0, 1.0, dispersion)
        if not (np.isfinite(dispersion) & np.isfinite(1 / dispersion)).all():
            raise ValueError(
                "The features are so large or so small that their squares overflow float64. "
                "Scale them."
            )
    return dispersion if dispersion.ndim else float(dispersion)


def compute_feature_scales(data: Dataset) -> Array:
    """Compute var(Xⱼ) / mean |Xⱼ − mean(Xⱼ)| for each feature of `data`; 0 for a constant one.

    For a normal feature that is 1.25 standard deviations. For an indicator it is ½ however rare
    the ones are, whereas its standard deviation would give the rarest words the largest weight.
    """
    first_row = np.asarray(to_dense(data.first_row.X)[0], np.float64)
    with np.errstate(all="ignore"):
        mean = first_row + _average_deviations(data, first_row, np.positive)
        mean_deviation = _average_deviations(data, mean, np.abs)
        variance = _average_deviations(data, mean, np.square)
        ratio = np.where(variance > 0, variance / mean_deviation, np.nan)
        return np.where(mean_deviation == 0, 0.0, ratio)


def _average_deviations(data: Dataset, origin: Array, function: Callable[[Array], Array]) -> Array:
    """Compute the weighted mean of function(Xⱼ − originⱼ) for each feature j of `data`.

    `function` is elementwise. Sparse samples are not densified.
    """
    if not sparse.issparse(data.first_row.X):
        return _average_rows(data, lambda rows: function(rows - origin))

    def sum_partition(X: SparseMatrix, weights: Array) -> Array:
        """Sum function(x − origin) over the rows x of `X`, zeros included, with `weights`."""
        n_features = len(origin)
        entry_weights = np.repeat(weights, np.diff(X.indptr))
        is_full_column = np.bincount(X.indices, minlength=n_features) == X.shape[0]
        stored_weights = np.bincount(X.indices, entry_weights, n_features)
        zero_weights = np.where(is_full_column, 0.0, weights.sum() - stored_weights)
        terms = entry_weights * function(X.data - origin[X.indices])
        stored_sums = np.bincount(X.indices, terms, n_features)
        return np.asarray(stored_sums + zero_weights * function(-origin))

    sums = data.reduce(lambda partition: sum_partition(partition.X, partition.w))
    return np.asarray(sums / data.sum_weights())


def _average_rows(data: Dataset, function: Callable[[Array], Array]) -> Array:
    """Compute the weighted mean of the rows of function(X), over dense batches X of `data`."""
    total_weight = data.sum_weights()

    def sum_partition(X: Samples, weights: Array) -> Array:
        fractions = weights / total_weight

        def sum_batch(rows: slice) -> Array:
            return fractions[rows] @ function(np.asarray(to_dense(X[rows]), np.float64))

        return np.asarray(sum_batches(sum_batch, len(weights), 1 + _BATCH_ENTRIES // X.shape[1]))

    return np.asarray(data.reduce(lambda partition: sum_partition(partition.X, partition.w)))


def _compute_sparse_dispersion(X: SparseMatrix, weights: Array, pairing: Pairing) -> float:
    """Compute the mean `pairing`, such as a distance, of the rows of `X` with their mean.

    `weights` has one for each row, and sums to 1. For the dot product, each row is paired with
    itself. The time is O(nnz).
    """
    if pairing is DOT:
        return float(weights @ pairing.pair_with_scaled(X, 1.0, 1.0))
    columns = find_unique_indices(X.indices, X.shape[1])[
        1
    ]  # of each entry, among the nonempty columns
    entry_weights = np.repeat(weights, np.diff(X.indptr))
    is_full_column = np.bincount(columns) == X.shape[0]
    # A full column's mean is taken relative to its first entry, so a constant one adds exactly 0.
    origin = np.zeros(len(is_full_column))
    origin[columns[: X.indptr[1]]] = X.data[: X.indptr[1]]
    origin *= is_full_column
    mean = origin + np.bincount(columns, entry_weights * (X.data - origin[columns]))
    zero_weights = np.where(is_full_column, 0.0, 1 - np.bincount(columns, entry_weights))
    stored_sum = entry_weights @ pairing.term(X.data, mean[columns])
    return float(stored_sum + zero_weights @ pairing.term(0 * mean, mean))
