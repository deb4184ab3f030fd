"""Near duplicates: copies of a row that differ by jitter, or by a row number."""

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import linkage
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from mercer.backends.arrays import Array, Index, Samples, find_unique_indices
from mercer.base.duplicates.coordinates import intersect_groups
from mercer.kernels.samples import to_dense

_PROBE_ROWS = 200  # on which a cheap test decides whether to examine all the rows
_MAX_ID_COLUMNS = 2  # more columns without ties are continuous features
_N_NEIGHBORS = 8  # to which each point is linked; larger clusters are joined by chains
_GAP_RATIO = 3.0  # of the distance between clusters to the distance within them
_MAX_GAP_FRACTION = 0.15  # of the edges on either side of the gap that may lie inside it
_MIN_EDGES = 5  # on either side of the gap


def find_id_columns(X: Samples) -> Index:
    """Return the indices of the columns of `X` without ties, or none if they are many or all."""
    n_samples, n_features = X.shape
    if n_features == 1:
        return np.zeros(0, np.intp)
    if sparse.issparse(X):
        nonzero_columns, indices = find_unique_indices(X.indices, n_features)
        columns = nonzero_columns[
            np.bincount(indices, minlength=len(nonzero_columns)) >= n_samples - 1
        ]
    else:
        columns = np.arange(n_features)
    sorted_probe = np.sort(to_dense(X[:_PROBE_ROWS][:, columns]), axis=0)
    id_columns = []
    for column in columns[np.diff(sorted_probe, axis=0).all(axis=0)]:
        if np.diff(np.sort(to_dense(X[:, [column]]).ravel())).all():
            id_columns.append(column)
        if len(id_columns) > min(_MAX_ID_COLUMNS, n_features - 1):
            return np.zeros(0, np.intp)
    return np.array(id_columns, np.intp)


def cluster_jittered_rows(points: Array, max_radius: float) -> Index | None:
    """Label the clusters of `points` that are far smaller than the distances between them.

    Return None if there are none. `max_radius` limits the distance from a point to its nearest
    neighbor in a cluster, relative to the range of each coordinate.
    """
    n_points = len(points)
    if n_points <= 2 * _MIN_EDGES:
        return None
    sample = np.sort(points[:: 1 + n_points // 2000], axis=0)
    ranges = sample[-1 - len(sample) // 20] - sample[len(sample) // 20]
    ranges = np.where(ranges > 0, ranges, np.maximum(sample[-1] - sample[0], 1e-300))
    points = points / ranges
    probe = points
    if n_points > _PROBE_ROWS:  # adjacent rows, so that clusters stay whole
        offsets = points - sample[len(sample) // 2] / ranges
        distances = np.einsum("ij,ij->i", offsets, offsets)
        probe = points[np.argpartition(distances, _PROBE_ROWS)[:_PROBE_ROWS]]
    radius = _find_gap(linkage(probe, "single")[:, 2], max_radius)
    if radius is None:
        return None
    neighbors = KDTree(points).query(points, _N_NEIGHBORS, distance_upper_bound=radius)[1]
    rows, ranks = np.nonzero(neighbors < n_points)
    graph = sparse.csr_array(
        (np.ones(len(rows)), (rows, neighbors[rows, ranks])), (n_points, n_points)
    )
    zeros = np.zeros(n_points, np.intp)
    cluster, first = intersect_groups(zeros, connected_components(graph, directed=False)[1])
    # A long chain of near points is a dense region, and not a cluster of copies.
    is_far = np.linalg.norm(points - points[first[cluster]], axis=1) > _GAP_RATIO * radius
    is_chain = np.bincount(cluster, is_far) > 0
    return intersect_groups(
        zeros, np.where(is_chain[cluster], np.arange(n_points), first[cluster])
    )[0]


def _find_gap(lengths: Array, max_radius: float) -> float | None:
    """Return a length inside a gap among `lengths`, the sorted edges of a minimum spanning tree.

    Return None unless there is a clear gap that starts at `max_radius` or below.
    """
    n_below = np.arange(1, len(lengths) + 1)
    n_inside = np.searchsorted(lengths, _GAP_RATIO * lengths, side="right") - n_below
    n_outside = np.minimum(n_below, len(lengths) - n_below - n_inside)
    is_valid = (n_outside >= _MIN_EDGES) & (10 * n_below >= len(lengths)) & (lengths <= max_radius)
    fractions = np.where(is_valid, (n_inside + 0.5) / np.maximum(n_outside, 1), np.inf)
    if fractions.min() > _MAX_GAP_FRACTION:
        return None
    return float(lengths[fractions.argmin()] * _GAP_RATIO**0.5)
