"""The choice of the eigenvectors on which a graph is clustered."""

from collections.abc import Callable

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.gram.base import Gram
from mercer.gram.wrappers import scale_gram
from mercer.solvers.limits import Limits
from mercer.solvers.spectral.assignment import assign_to_centers, run_pivoted_kmeans
from mercer.solvers.spectral.eigen import Eigenpairs, compute_leading_eigenpairs

# The prior weight across each cut, as a fraction of one row's edges: what another sample of the
# same distribution might have shown.
_PRIOR_CUT_WEIGHT = 0.6
_SMALL_CLUSTER_FRACTION = 0.25  # of the mean cluster size; a smaller cluster may be outliers


def compute_normalized_eigenpairs(
    gram: Gram, n_components: int, limits: Limits
) -> tuple[Eigenpairs, Array]:
    """Return `n_components` leading eigenpairs of D^−½ K D^−½, and the diagonal of D^−½.

    K is `gram`, and D = diag(K1) holds the degrees. `limits` holds the eigensolver's tolerance and
    its memory and iteration limits.
    """
    degrees = gram @ np.ones(gram.size)
    scale = np.maximum(degrees, 1e-6 * np.abs(degrees).mean() + 1e-300) ** -0.5
    return compute_leading_eigenpairs(scale_gram(gram, scale), n_components, 1.0, limits), scale


def compute_participation(U: Array) -> Array:
    """Return (Σu²)² / Σu⁴ for each column u of `U`: the effective number of its nonzero rows."""
    return np.asarray((U**2).sum(axis=0) ** 2 / np.maximum((U**4).sum(axis=0), 1e-300))


def select_eigenvectors(
    n_clusters: int,
    degrees: Array,
    matmul: Callable[[Array], Array],
    solve_eigenproblem: Callable[[int], Array],
    build_embedding: Callable[[Index], Array],
) -> Index:
    """Return the ranks of the `n_clusters` eigenvectors whose partition has the least cut.

    A few outliers can be cut off at almost no cost, so the leading eigenvectors are often localized
    on them. The normalized cut is therefore regularized: each cluster is charged for a few more
    edges than it has, and a small one is charged more for each. Localized eigenvectors are skipped
    if that lowers the cut.

    Parameters
    ----------
    n_clusters : int
    degrees : ndarray of shape (n_nodes,)
        The row sums of the affinity matrix W.
    matmul : callable
        Maps a matrix V to W @ V.
    solve_eigenproblem : callable
        Computes at least the given number of leading eigenvectors, or all, and returns their
        `compute_participation`.
    build_embedding : callable
        Maps ranks among the eigenvectors that were last computed to a matrix with those as columns.
    """
    min_size = len(degrees) / n_clusters * _SMALL_CLUSTER_FRACTION

    def compute_indicators(ranks: Index) -> Array:
        """Cluster by the eigenvectors `ranks`, and return the one-hot labels."""
        V = build_embedding(ranks)
        return np.eye(len(ranks))[assign_to_centers(V, run_pivoted_kmeans(V))]

    def compute_cut(indicators: Array) -> float:
        """Return the regularized normalized cut of the one-hot labels `indicators`."""
        volumes = np.maximum(degrees @ indicators, 1e-300)
        sizes = np.maximum(indicators.sum(axis=0), 1)
        cut_fractions = 1 - np.einsum("ij,ij->j", indicators, matmul(indicators)) / volumes
        size_penalties = np.sqrt(np.maximum(min_size / sizes, 1))
        return float((cut_fractions * size_penalties + _PRIOR_CUT_WEIGHT / sizes).sum())

    best_ranks = np.arange(min(n_clusters, len(solve_eigenproblem(n_clusters))))
    indicators = compute_indicators(best_ranks)
    if indicators.sum(axis=0).min() >= min_size:
        return best_ranks
    min_cut = compute_cut(indicators)
    for n_eigenvectors in (n_clusters + 8, 2 * n_clusters + 40):
        participation = solve_eigenproblem(n_eigenvectors)
        if np.count_nonzero(participation >= min_size) >= n_clusters:
            break
    thresholds = (min_size / 2**i for i in range(8))
    candidates = {tuple(np.flatnonzero(participation >= t)[:n_clusters]) for t in thresholds}
    for ranks in map(np.array, sorted(candidates)):
        if len(ranks) == n_clusters and (cut := compute_cut(compute_indicators(ranks))) < min_cut:
            best_ranks = ranks
            min_cut = cut
    return best_ranks
