"""Pooling the rows that have the same sample, which is called a site."""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.dataset import Dataset
from mercer.base.duplicates.coordinates import (
    compute_coordinates,
    get_first_rows,
    group_equal_rows,
    intersect_groups,
)
from mercer.kernels.samples import to_canonical


class PooledDataset(Dataset):
    """Distinct samples, with their mean targets and total weights.

    Attributes
    ----------
    first_rows : ndarray of shape (n_sites,)
        The first of the rows that each site pools.
    scatter_terms : ndarray of shape (n_sites, 3)
        For each site, summed over the targets: the degrees of freedom about its mean, the weighted
        sum of squares about that, and Σ log w − log Σ w.
    """

    first_rows: Index
    scatter_terms: Array


def pool_replicates(data: Dataset, max_fraction: float = 1.0) -> Dataset:
    """Pool the rows of `data` that have equal samples into `PooledDataset`.

    Return `data` itself unless the distinct samples are under `max_fraction` of its rows.
    """
    X = to_canonical(data.X)
    site = group_equal_rows(compute_coordinates(X))
    if site.max() + 1 >= max_fraction * data.size:
        return data
    first_rows = get_first_rows(site)[site]
    if X.dtype != object:  # a projection can hide a small difference
        first_rows = np.where(
            abs(X - X[first_rows]).sum(axis=1) == 0, first_rows, np.arange(data.size)
        )
    return pool_rows(data.replace(X=X), first_rows)


def pool_rows(data: Dataset, labels: Index) -> PooledDataset:
    """Pool the rows of `data` that have equal `labels`. Each site takes the sample of its first."""
    site, first_rows = intersect_groups(0 * labels, labels)
    Y = data.y.reshape(data.size, -1)
    weights = np.bincount(site, data.w)
    offsets = [
        np.bincount(site, data.w * column) / weights for column in (Y - Y[first_rows][site]).T
    ]
    means = Y[first_rows] + np.column_stack(offsets)
    terms = np.column_stack(
        [
            (np.bincount(site) - 1) * Y.shape[1],
            np.bincount(site, data.w * np.square(Y - means[site]).sum(axis=1)),
            (np.bincount(site, np.log(data.w)) - np.log(weights)) * Y.shape[1],
        ]
    )
    if (inner_terms := get_scatter_terms(data)) is not None:
        np.add.at(terms, site, inner_terms)
    sites = PooledDataset(
        data.X[first_rows], means.reshape(-1, *data.y.shape[1:]), weights, data.names
    )
    sites.first_rows = first_rows
    sites.scatter_terms = terms
    return sites


def get_scatter_terms(data: Dataset) -> Array | None:
    """Return `PooledDataset.scatter_terms` for `data`, or None if its rows are not pooled."""
    source = data.source or data
    return source.scatter_terms[data.source_indices] if isinstance(source, PooledDataset) else None
