"""The solver of the short-range term on many rows: exact fits in overlapping clusters."""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.progress import ProgressCallback
from mercer.backends.runtime.threads import parallel_map
from mercer.learned_kernel.exact import solve_exactly
from mercer.learned_kernel.problem import INTERCEPT_VARIANCE, Covariance, RidgeProblem
from mercer.learned_kernel.terms import (
    OVERLAP,
    LocalExpansions,
    assign_clusters,
    embed_rows,
    find_nearest,
    group_by_cluster,
)

# Clusters start about as large as an exact fit, so that the error has no step where they take
# over. They shrink at a constant total of rows × size², until the time is linear in the rows.
_TOTAL_WORK = 2e10
_MIN_CLUSTER_SIZE = 750
_MAX_CLUSTER_SIZE = 2000
_MAX_SIZE_RATIO = 1.5  # of the largest cluster to the mean


def _fit_centroids(points: Array, n_clusters: int) -> Array:
    """Return `n_clusters` k-means centroids, started from the first of the shuffled `points`."""
    sample = points[: max(100 * n_clusters, 3000)]
    centroids = points[:n_clusters].astype(np.float64)
    for _ in range(6):
        clusters = find_nearest(sample, centroids, 1)[0][:, 0]
        sums = np.stack([np.bincount(clusters, column, n_clusters) for column in sample.T], 1)
        centroids = (sums + centroids) / (np.bincount(clusters, minlength=n_clusters) + 1)[:, None]
    return centroids


def solve_in_clusters(
    covariance: Covariance,
    problem: RidgeProblem,
    n_predicted: int,
    is_timed: bool,
    report: ProgressCallback,
) -> tuple[LocalExpansions, Array, float]:
    """Solve the kernel ridge `problem` exactly in each of many overlapping clusters of its rows.

    `covariance` has the kernel and the noise variance. If `is_timed`, the fit has a time budget,
    and the clusters have the minimum size. `report` receives the progress.

    Returns
    -------
    function : LocalExpansions
    predictions : ndarray of shape (n_predicted, n_outputs)
        The leave-one-out predictions for the first `n_predicted` rows.
    gap : float
        The largest relative residual of a cluster's system.
    """
    size = np.sqrt(_TOTAL_WORK / len(problem)) * (not is_timed)
    size = np.clip(size, _MIN_CLUSTER_SIZE, _MAX_CLUSTER_SIZE)
    max_size = int(_MAX_SIZE_RATIO * size)
    points = embed_rows(covariance.formula, problem.rows)
    centroids = _fit_centroids(points, max(OVERLAP + 1, int(OVERLAP * len(points) / size)))
    clusters, fractions = assign_clusters(points, centroids)
    cluster_slots = group_by_cluster(clusters.ravel(), len(centroids))
    predictions = np.zeros((n_predicted, OVERLAP, problem.Y.shape[1]))

    def fit_cluster(cluster: int) -> tuple[Index, Array, float]:
        """Solve one `cluster`; return its row indices, coefficients and relative residual."""
        slots = cluster_slots[cluster]
        if len(slots) > max_size:  # keep the rows whose predictions depend most on this cluster
            slots = np.sort(slots[np.argsort(-fractions.flat[slots], kind="stable")[:max_size]])
        members, ranks = np.divmod(slots, OVERLAP)
        if not len(members):
            return members, problem.Y[:0], 0.0
        count = int((members < n_predicted).sum())
        coef, left_out, gap = solve_exactly(covariance, problem[members], count, np.float32)
        predictions[members[:count], ranks[:count]] = left_out
        report(cluster / len(centroids))
        return members, coef, gap

    members, coefs, gaps = zip(*parallel_map(fit_cluster, range(len(centroids))), strict=True)
    function = LocalExpansions(
        covariance.formula,
        problem.rows,
        centroids,
        np.concatenate(members).astype(np.int32),
        np.cumsum([0, *map(len, members)]),
        np.vstack(coefs),
        INTERCEPT_VARIANCE * np.array([coef.sum(0) for coef in coefs]),
    )
    return function, np.einsum("ic,icq->iq", fractions[:n_predicted], predictions), np.max(gaps)
