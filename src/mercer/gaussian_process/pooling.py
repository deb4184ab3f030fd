"""Pooling of rows that are so close that their noise hides the differences between them.

Many readings at one location would otherwise fill a neighborhood, and displace all other locations.
"""

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index
from mercer.backends.neighborhoods import blocks
from mercer.backends.neighborhoods.tree import NeighborTree
from mercer.kernels.base import Kernel
from mercer.kernels.learning.metric import KernelMetric
from mercer.kernels.learning.neighborhoods import build_neighborhood_matrices

_N_PROBES = 64  # rows at which a cheap test decides whether to pool
_PROBE_NEIGHBORS = 8
_MIN_POOLED_FRACTION = 0.25  # of the probes, below which pooling is not worth its cost
_MAX_LOSS = 0.25  # the variance of f within a pool, over the noise of the pool's mean
_ROWS_PER_CENTER = 3  # in one round of merging
_MAX_REMAINING_FRACTION = 0.8  # a round that leaves more of its rows is the last


def find_pools(
    kernel: Kernel,
    X: Array,
    precisions: Array,
    metric: KernelMetric,
    tree: NeighborTree,
    min_pools: int,
) -> Index | None:
    """Label the rows of `X` by pool: a group so close that noise hides the differences in it.

    `precisions` is the amplitude of `kernel` over each row's noise variance, and `tree` holds
    ``metric.transform(X)``. Pooling stops at about `min_pools` pools. Return None if few rows could
    be pooled.
    """
    if len(X) <= max(min_pools, _PROBE_NEIGHBORS):
        return None
    probes = np.arange(0, len(X), 1 + len(X) // _N_PROBES)
    neighbors = tree.find_nearest(metric.transform(X[probes]), _PROBE_NEIGHBORS)
    variances = _compute_variogram(kernel, X, probes.repeat(_PROBE_NEIGHBORS), neighbors.ravel())
    losses = (variances.reshape(neighbors.shape) * precisions[neighbors]).sum(axis=1)
    if np.mean(losses <= _MAX_LOSS) < _MIN_POOLED_FRACTION:
        return None
    pools = np.arange(len(X))
    while len(X) > max(min_pools, _PROBE_NEIGHBORS):
        # Each row joins the nearest of the first rows in max-min order, which cover the space.
        Z = metric.transform(X)
        rows = np.arange(len(X))
        centers = NeighborTree(Z).compute_max_min_order()[: len(X) // _ROWS_PER_CENTER]
        nearest = centers[NeighborTree(Z[centers]).find_nearest(Z, 1)[:, 0]]
        losses = np.bincount(nearest, _compute_variogram(kernel, X, rows, nearest) * precisions)
        labels = np.where(losses[nearest] <= _MAX_LOSS, nearest, rows)
        merged = np.unique(labels, return_inverse=True)[1]
        pools = merged[pools]
        X = average_pools(X, merged, precisions)
        precisions = np.bincount(merged, precisions)
        if len(X) > _MAX_REMAINING_FRACTION * len(rows):
            break
    return pools


def average_pools(values: Array, pools: Index, weights: Array) -> Array:
    """Return the weighted mean of the rows of `values` for each group label in `pools`."""
    rows = np.arange(len(pools))
    representatives = np.empty(pools.max() + 1, np.intp)
    representatives[pools] = rows
    origins = values[representatives]  # so that an offset costs no digits
    averaging = sparse.csr_array((weights / np.bincount(pools, weights)[pools], (pools, rows)))
    return np.asarray(origins + averaging @ (values - origins[pools]))


def _compute_variogram(kernel: Kernel, X: Array, rows: Index, other_rows: Index) -> Array:
    """Return k(x, x) − 2 k(x, z) + k(z, z) for x in ``X[rows]`` and z in ``X[other_rows]``."""
    pairs = X[np.c_[rows, other_rows].ravel()]
    members = blocks.pack_lanes(np.arange(len(pairs)).reshape(-1, 2))
    with np.errstate(all="ignore"):
        K = blocks.unpack_lanes(build_neighborhood_matrices(kernel, pairs).compute_values(members))
    return np.asarray(np.abs(K[: len(rows)] @ [1.0, -2.0, 1.0]))
