"""k-means in a kernel's feature space."""

from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.gram.base import Gram
from mercer.solvers.limits import Limits

_EMPTY_CLUSTER_NORM = 1e300  # the squared norm of an empty cluster's center, so that none is near


def draw_initial_labels(
    gram: Gram, diagonal: Array, n_clusters: int, n_init: int, rng: np.random.Generator
) -> Index:
    """Return `n_init` labelings, one in each row, by the nearest of `n_clusters` k-means++ seeds.

    `diagonal` holds the squared norm of each sample in the feature space of `gram`.
    """
    min_distances = np.full((n_init, gram.size), np.inf)
    labels = np.zeros((n_init, gram.size), np.intp)
    for cluster in range(n_clusters):
        weights = np.maximum(min_distances, 0) + 1e-300 if cluster else np.ones(labels.shape)
        cumulative = np.cumsum(weights, axis=1)
        seeds = (cumulative < rng.random((n_init, 1)) * cumulative[:, -1:]).sum(axis=1)
        seed_rows = gram.compute_block(seeds, gram.get_all_indices())
        squared_distances = diagonal[seeds, None] + diagonal - 2 * seed_rows
        labels[squared_distances < min_distances] = cluster
        min_distances = np.minimum(min_distances, squared_distances)
    return labels


class KMeansSolution(NamedTuple):
    """The result of one run of k-means.

    Attributes
    ----------
    labels : ndarray of shape (n_samples,)
    squared_norms : ndarray of shape (n_clusters,)
        The squared norm of each center.
    score : float
        Σᵢ (2 φᵢ·c − ‖c‖²), where c is the center of sample i: trace(K) minus the inertia.
    n_iter : int
    moving_fraction : float
        The fraction of the samples that another iteration would reassign; 0 after convergence.
    """

    labels: Index
    squared_norms: Array
    score: float
    n_iter: int
    moving_fraction: float


def run_lloyd(
    gram: Gram, initial_labels: Index, diagonal: Array, n_clusters: int, limits: Limits
) -> KMeansSolution:
    """Run Lloyd's algorithm from each row of `initial_labels`, and return the best result.

    In each iteration, the runs share one product with the columns of `gram` whose samples move.
    `diagonal` holds the squared norm of each sample in feature space, and `limits` the iteration
    limit and the progress callback.
    """
    all_indices = gram.get_all_indices()
    n_samples = gram.size
    n_runs = len(initial_labels)
    one_hot = np.eye(n_clusters)
    labels = initial_labels.copy()
    # kernel_sums[i, run, c] is the sum of K[i, j] over the samples j in cluster c of that run.
    kernel_sums = gram @ one_hot[labels.T].reshape(n_samples, -1)
    kernel_sums = kernel_sums.reshape(n_samples, n_runs, n_clusters)
    active_runs = list(range(n_runs))
    solutions = list[KMeansSolution]()
    n_iter = 0
    while active_runs:
        n_iter += 1
        updates = {}
        for run in active_runs:
            new_labels, norms, score = _reassign_samples(kernel_sums[:, run], labels[run], diagonal)
            moving_fraction = float(np.mean(new_labels != labels[run]))
            if moving_fraction and n_iter < limits.max_iter:
                updates[run] = new_labels
            else:
                solutions.append(KMeansSolution(labels[run], norms, score, n_iter, moving_fraction))
        if active_runs := list(updates):
            old = labels[active_runs]
            new = np.array(list(updates.values()))
            moved = np.flatnonzero((new != old).any(axis=0))
            delta = one_hot[new[:, moved].T] - one_hot[old[:, moved].T]
            product = gram.matmul(delta.reshape(len(moved), -1), all_indices, moved)
            kernel_sums[:, active_runs] += product.reshape(n_samples, -1, n_clusters)
            labels[active_runs] = new
        limits.report(len(solutions) / n_runs)
    return max(solutions, key=lambda solution: solution.score)


def _reassign_samples(
    kernel_sums: Array, labels: Index, diagonal: Array
) -> tuple[Index, Array, float]:
    """Assign each sample to the nearest center of the clustering `labels`.

    ``kernel_sums[i, c]`` is the sum of K[i, j] over cluster c, and `diagonal` is that of K. Return
    the new labels, and the ``squared_norms`` and ``score`` of `KMeansSolution` for the old ones.
    """
    n_samples, n_clusters = kernel_sums.shape
    all_indices = np.arange(n_samples)
    sizes = np.bincount(labels, minlength=n_clusters)
    divisors = np.maximum(sizes, 1)
    squared_norms = np.bincount(labels, kernel_sums[all_indices, labels], n_clusters) / divisors**2
    scores = np.where(sizes > 0, 2 * kernel_sums / divisors - squared_norms, -np.inf)
    current_scores = scores[all_indices, labels]
    nearest = scores.argmax(axis=1)
    rounding_error = 1e-12 * np.abs(current_scores).max()
    is_improved = scores[all_indices, nearest] > current_scores + rounding_error
    new_labels = np.where(is_improved, nearest, labels)
    if not sizes.all():  # the sample that is farthest from its center fills an empty cluster
        squared_distances = diagonal - current_scores
        if squared_distances.max() > rounding_error:
            new_labels[squared_distances.argmax()] = sizes.argmin()
        squared_norms[sizes == 0] = _EMPTY_CLUSTER_NORM
    return new_labels, squared_norms, float(current_scores.sum())
