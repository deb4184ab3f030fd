"""Principal components of a column of long vectors, or of a bag of terms."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from mercer.backends.arrays import Array, Samples, SparseMatrix
from mercer.columns.checks import check_vector_length

_MAX_PROJECTED_TERMS = 5000  # words or k-mers, which bounds the size of the axes
_MAX_BAG_COMPONENTS = 32
_MAX_VECTOR_COMPONENTS = 256
_MAX_DEVIATION = 30  # of a vector's entry from its median, over the 90th percentile of that
_QUANTILE_SAMPLE_SIZE = 2000  # rows
_MIN_REGULAR_FRACTION = 0.9  # of the rows within the limit, above which the others are dropped
_MIN_RELATIVE_VARIANCE = 1e-10  # of a component, over that of the first; less is rounding error


class Projection(NamedTuple):
    """The principal components of a column.

    Attributes
    ----------
    column : int
        The index of the column.
    features : ndarray of int
        For a bag, the indices of the most frequent terms, which alone are projected.
    mean : ndarray of shape (n_features,)
    axes : ndarray of shape (n_features, n_components)
        Scaled so that the variances of the components sum to 1.
    limit : ndarray of shape (n_features,) or float
        For vectors, the bound to which each entry's deviation from `mean` is clipped.
    """

    column: int
    features: Array
    mean: Array
    axes: Array
    limit: Array | float = np.inf

    def project_rows(self, M: Samples) -> Array:
        """Return the principal components of the rows of `M`. A missing vector gets the mean's."""
        if sparse.issparse(M):
            return np.asarray(M[:, self.features] @ self.axes - self.mean @ self.axes)
        centered = check_vector_length(M, len(self.mean), self.column) - self.mean
        return np.asarray(np.clip(np.nan_to_num(centered), -self.limit, self.limit) @ self.axes)


def fit_projection(column: int, M: Samples) -> list[Projection]:
    """Fit PCA to the rows of `M`. Return a list of one projection, or none if they do not vary.

    `M` holds the dense vectors, or the sparse term counts, of the column with the index `column`.
    """
    if M.shape[0] < 2:
        return []
    fit_axes = _fit_bag_axes if sparse.issparse(M) else _fit_vector_axes
    projection, variances = fit_axes(column, M)
    if not (has_variance := variances > _MIN_RELATIVE_VARIANCE * variances.max()).any():
        return []
    axes = projection.axes[:, has_variance] / variances[has_variance].sum() ** 0.5
    return [projection._replace(axes=axes)]


def _fit_bag_axes(column: int, M: SparseMatrix) -> tuple[Projection, Array]:
    """Fit unit axes by SVD to the most frequent terms in the sparse counts `M` of `column`.

    Return the projection, and the variance along each axis.
    """
    features = np.sort(np.argsort(-np.bincount(M.indices), kind="stable")[:_MAX_PROJECTED_TERMS])
    M = M[:, features]
    mean = np.asarray(M.mean(axis=0))
    axes = randomized_svd(M, min(_MAX_BAG_COMPONENTS, *M.shape), n_iter=3, random_state=0)[2].T
    return Projection(column, features, mean, axes), (M @ axes).var(0)


def _fit_vector_axes(column: int, M: Array) -> tuple[Projection, Array]:
    """Fit unit principal axes to the dense row vectors `M` of `column`, limiting outliers.

    Return the projection, and the variance along each axis.
    """
    M = np.where(np.isnan(M).all(0), 0, M)
    step = 1 + len(M) // _QUANTILE_SAMPLE_SIZE
    sample = M[::step]
    median = np.nanmedian(np.where(np.isnan(sample).all(0), 0, sample), 0)
    deviations = np.nan_to_num(M - median)
    limit = _MAX_DEVIATION * np.quantile(abs(deviations[::step]), 0.9, 0)
    # Entries that are mostly constant take the limit of a typical entry.
    limit = np.where(limit > 0, limit, np.median(limit) or np.inf)
    # A row with an entry beyond the limit would determine the first axis.
    is_regular = (abs(deviations) <= limit).all(1)
    if is_regular.mean() > _MIN_REGULAR_FRACTION:
        deviations = deviations[is_regular]
    else:
        deviations = deviations.clip(-limit, limit)
    mean = median + deviations.mean(0)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(deviations.T)))
    variances = variances[::-1][:_MAX_VECTOR_COMPONENTS]
    axes = axes[:, ::-1][:, :_MAX_VECTOR_COMPONENTS]
    return Projection(column, np.empty(0, np.intp), mean, axes, limit), variances
