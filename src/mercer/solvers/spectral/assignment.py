"""From a spectral embedding to cluster centers and labels.

Only the direction of a row of the embedding counts, so rows are normalized to unit length.
"""

import numpy as np
from scipy.cluster import vq
from scipy.linalg import polar, qr

from mercer.backends.arrays import Array, Index

_KMEANS_TOL = 1e-14  # a change of the mean distance so small means that no label has changed
_MAX_ROTATIONS = 300


def normalize_rows(V: Array) -> Array:
    """Return `V` with its nonzero rows scaled to unit length."""
    return np.asarray(V / np.maximum(np.linalg.norm(V, axis=1, keepdims=True), 1e-300))


def assign_to_centers(V: Array, centers: Array) -> Index:
    """Return the index of the nearest of the `centers` to each normalized row of `V`."""
    scores = normalize_rows(V) @ centers.T - (centers**2).sum(axis=1) / 2
    return np.asarray(scores.argmax(axis=1))


def _select_pivot_rows(V: Array) -> Index:
    """Return one row index for each column of `V`, by pivoted QR (Damle, Minden and Ying 2019)."""
    return np.asarray(qr(V.T, pivoting=True, mode="r")[1][: V.shape[1]])


def run_pivoted_kmeans(V: Array) -> Array:
    """Return k-means centers of the normalized rows of `V`, starting from its pivot rows.

    There is one center for each column of `V`, except that empty clusters are dropped.
    """
    U = normalize_rows(V)
    if V.shape[1] == 1:  # SciPy would read a 1 × 1 array of centers as their count
        return np.asarray(U.mean(axis=0, keepdims=True))
    return np.asarray(vq.kmeans(U, U[_select_pivot_rows(V)], thresh=_KMEANS_TOL)[0])


def find_kmeans_centers(
    V: Array, n_clusters: int, n_init: int, random_state: int | np.random.RandomState | None
) -> Array:
    """Return the best centers from `n_init` runs of k-means on the normalized rows of `V`.

    If `V` has `n_clusters` columns, the first run is `run_pivoted_kmeans`. The others start from
    k-means++, seeded by `random_state`.
    """
    U = normalize_rows(V)
    candidates = [run_pivoted_kmeans(V)] if V.shape[1] == n_clusters else []
    if len(candidates) < n_init:
        from sklearn.cluster import KMeans

        kmeans = KMeans(n_clusters, n_init=n_init - len(candidates), random_state=random_state)
        candidates.append(kmeans.fit(U).cluster_centers_)
    if len(candidates) == 1:
        return candidates[0]
    return min(candidates, key=lambda centers: (vq.vq(U, centers)[1] ** 2).sum())


def find_orthogonal_centers(V: Array, rotate: bool) -> Array:
    """Return, as centers, the orthonormal axes that are nearest to the pivot rows of `V`.

    With `rotate`, the axes are then rotated toward their assigned rows until no label changes
    (Yu and Shi 2003).
    """
    U = normalize_rows(V)
    axes: Array = polar(V[_select_pivot_rows(V)])[0]
    labels = np.full(len(V), -1)
    for _ in range(_MAX_ROTATIONS if rotate else 0):
        previous_labels = labels
        labels = assign_to_centers(U, axes)
        if (previous_labels == labels).all():
            break
        axes = polar((labels == np.arange(len(axes))[:, None]) @ U)[0]
    return axes
