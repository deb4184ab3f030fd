"""How many independent observations a group of equal rows holds.

Equal rows are either copies of one observation, or independent draws that agree because the data
are discrete. Counted as independent, copies suggest that there is no noise. Counted once,
independent draws lose their evidence. The pattern of the repeats tells them apart.
"""

import math

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, Samples

_MIN_SATURATION = 0.1  # of the grid that the columns' values span
_MIN_LATTICE_FILL = 0.25  # of the evenly spaced values in one column's range
_MAX_DISCRETE_NONZEROS = 64  # in a sparse row: more span a grid that no data set fills
_MAX_COPIES = 8  # discrete samples that all occur this often are a balanced design
_MIN_CONFLICT_RATIO = 0.2  # of the rate at which the targets of unrelated rows differ
_MIN_COVERAGE = 0.7  # the probability that a new row equals a training row
_MAX_TABLE_ROWS = 32  # a discrete table of so few weighted rows holds frequencies


def is_discrete(X: Samples) -> bool:
    """Return whether the distinct samples `X` fill much of the grid of their columns' values."""
    n_samples = X.shape[0]
    if sparse.issparse(X):
        if X.nnz > _MAX_DISCRETE_NONZEROS * n_samples:
            return False
        X = sparse.csc_array(X[:, np.unique(X.indices)])
    log_grid_size = 0.0
    for j in range(X.shape[1]):
        column = X.data[X.indptr[j] : X.indptr[j + 1]] if sparse.issparse(X) else X[:, j]
        values, counts = np.unique(column, return_counts=True)
        if len(column) < n_samples:
            values = np.sort(np.r_[values, 0])
            counts = np.r_[counts, n_samples - len(column)]
        log_grid_size -= float(counts @ np.log(counts / n_samples)) / n_samples
        if len(values) == n_samples > 1:  # without ties, only an even spacing shows discreteness
            fill = (n_samples - 1) * np.diff(values).min() / np.ptp(values)
            log_grid_size += 0 if fill >= _MIN_LATTICE_FILL else math.inf
        if log_grid_size > math.log(n_samples / _MIN_SATURATION):
            return False
    return True


def compute_impurity(target: Index) -> float:
    """Return the probability that two random rows have different labels in `target`."""
    return 1 - float(np.square(np.bincount(target) / len(target)).sum())


def count_observations(site: Index, target: Index, n_rows: Index, discrete: bool) -> Array:
    """Return the number of independent observations in each group of equal rows.

    Parameters
    ----------
    site, target : ndarray of shape (n_groups,)
        Integer labels of each group's sample and target.
    n_rows : ndarray of shape (n_groups,)
        The size of each group.
    discrete : bool
        `is_discrete` of the samples.
    """
    n_groups = len(site)
    has_conflict = np.bincount(site)[site] > 1
    discrete = discrete or bool(has_conflict.mean() > 0.5)
    max_copies = min(_MAX_COPIES, n_groups / 2) if discrete else n_groups
    if (factor := np.gcd.reduce(n_rows)) < max_copies:  # the whole data set was repeated
        n_rows = n_rows // factor
    if n_rows.max() == 1:
        return np.ones(n_groups)
    # Equal targets can be chance only if that target occurs with another sample too.
    is_common_target = np.bincount(target)[target] > 1
    is_independent = has_conflict & is_common_target
    site_rows = np.bincount(site, n_rows)
    n_pairs = site_rows * (site_rows - 1)
    agreement = np.bincount(site, n_rows * (n_rows - 1))[n_pairs > 0] / n_pairs[n_pairs > 0]
    impurity = compute_impurity(target.repeat(n_rows))
    if 1 - agreement.mean() > _MIN_CONFLICT_RATIO * impurity:
        is_independent = is_common_target
    is_consistent = is_independent | ~has_conflict
    if _is_lookup_table(n_rows, is_consistent, discrete, max_copies):
        is_independent = is_consistent
    return np.where(is_independent, n_rows, 1.0)


def _is_lookup_table(
    n_rows: Index, is_consistent: Array, discrete: bool, max_copies: float
) -> bool:
    """Return whether new rows are likely to equal training rows, in their targets too.

    `n_rows` holds the size of each group of equal rows, and `is_consistent` marks the groups that
    may be independent draws. `discrete` is `is_discrete` of the samples. Groups of `max_copies`
    rows or more are too large to be copies.
    """
    is_repeated = is_consistent & (n_rows > 1)
    capped = np.minimum(n_rows, 4)  # Good and Turing's estimate, which no one group can dominate
    if capped @ is_repeated < _MIN_COVERAGE * capped.sum():
        return False
    median = float(np.median(n_rows[is_repeated]))
    if median >= max_copies:
        return True
    # Random draws give counts whose variance is at least their mean; copies give even counts.
    capped = np.minimum(n_rows, 3 * median)
    is_random = capped.var() >= capped.mean() / 2
    return bool(is_random and (discrete or median >= max(5, math.sqrt(2 * len(n_rows)))))


def is_frequency_table(site: Index, discrete: bool) -> bool:
    """Return whether distinct labeled rows are a contingency table, whose weights are counts.

    `site` labels the sample of each row, and `discrete` is `is_discrete` of the samples.
    """
    has_conflict = np.bincount(site)[site] > 1
    return bool(has_conflict.mean() > 0.5 or (discrete and len(site) <= _MAX_TABLE_ROWS))
