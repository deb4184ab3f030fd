"""The nearest-neighbor graph with heat-kernel weights, and its extension to new samples."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from mercer.backends.arrays import Array, Index, PreparedSamples, Samples, SparseMatrix
from mercer.backends.runtime import costs
from mercer.backends.runtime.jit import jit
from mercer.backends.runtime.threads import get_thread_count, parallel_map, run_interruptibly
from mercer.kernels.base import Kernel
from mercer.kernels.samples import to_canonical, to_dense
from mercer.kernels.vector import Radial

_MAX_TREE_BATCH_ROWS = 2**11  # so that Ctrl-C acts between two queries of the tree
_BRUTE_FORCE_BATCH_ENTRIES = 2**21  # distances that one task holds
_MAX_EXPONENT = 300  # of a weight exp(−x), so that no edge underflows to zero
_CANCELLATION_TOLERANCE = 1e-14  # of k(x, x) + k(y, y); a smaller squared distance is zero


class _SquaredDistance(Radial):
    """‖x − y‖² as a kernel, so that tiles compute it."""

    def profile[T](self, t: T) -> T:
        """Return the kernel value for the squared distance `t`, which is `t` itself."""
        return t


class _BruteForceIndex(NamedTuple):
    """A kernel, the samples that it has prepared, and its diagonal on them."""

    kernel: Kernel
    prepared: PreparedSamples
    diagonal: Array


@dataclass(eq=False)
class NeighborIndex:
    """A nearest-neighbor index, with the edge weights wᵢⱼ = exp(−dᵢⱼ² / tᵢⱼ).

    Euclidean queries on few features go to SciPy's k-d tree. All others are brute force on a
    kernel's tiles. On 4,000 rows of 30 features that is 2.7 times as fast as the tree. The brute
    force of scikit-learn is faster still, but its ‖x‖² + ‖y‖² − 2x·y cancels: with an offset of
    1e7, two thirds of its results were wrong.

    Attributes
    ----------
    samples : array or sparse matrix
        The indexed samples.
    n_neighbors : int
        The number of neighbors of a sample.
    kernel : Kernel or None
        d is the distance in its feature space, or the Euclidean distance if it is None.
    gamma : float or None
        1 / t. If it is None, tᵢⱼ is the larger of the two samples' `squared_radii`.
    squared_radii : ndarray of shape (n_samples,)
        Each sample's squared distance to its farthest neighbor.
    """

    samples: Samples
    n_neighbors: int
    kernel: Kernel | None
    gamma: float | None
    squared_radii: Array

    @classmethod
    def build_graph(
        cls, X: Samples, n_neighbors: int, kernel: Kernel | None, gamma: float | None
    ) -> tuple[NeighborIndex, SparseMatrix]:
        """Return an index of `X`, and the symmetric weights exp(−`gamma` d²) between its samples.

        Two samples have an edge if either is among the `n_neighbors` nearest to the other. d is the
        distance in the feature space of `kernel`, or Euclidean if that is None. If `gamma` is None,
        each edge's bandwidth follows the local spacing.
        """
        n_samples = X.shape[0]
        index = cls(X, min(n_neighbors, n_samples - 1), kernel, gamma, np.zeros(n_samples))
        squared_distances, neighbors = index.find_nearest(X, index.n_neighbors + 1)
        index.squared_radii = squared_distances[:, -1]
        W = index.compute_affinities(squared_distances, neighbors)
        W.data *= (neighbors != np.arange(n_samples)[:, None]).ravel()  # no self-loops
        W = W.maximum(W.T)
        W.eliminate_zeros()
        return index, W

    def __getstate__(self) -> dict[str, object]:
        """Return the attributes to pickle, without the cached search structure."""
        return {name: value for name, value in vars(self).items() if name != "_index"}

    @functools.cached_property
    def _index(self) -> KDTree | _BruteForceIndex:
        """A k-d tree for Euclidean distances on few features, and else a brute-force index."""
        if self.kernel is None and self.samples.shape[1] <= costs.KD_TREE_MAX_FEATURES:
            return KDTree(to_dense(self.samples), balanced_tree=False)
        kernel = self.kernel or _SquaredDistance()
        prepared = kernel.prepare_samples(self.samples)
        return _BruteForceIndex(kernel, prepared, kernel.compute_diagonal(prepared))

    def find_nearest(self, X: Samples, n_neighbors: int) -> tuple[Array, Index]:
        """Return the squared distances and indices of the `n_neighbors` nearest to each row of `X`.

        Both have the shape (n_queries, n_neighbors), and are sorted by distance.
        """
        n_queries = X.shape[0]
        if isinstance(self._index, _BruteForceIndex):
            query_batch = self._query_brute_force
            batch_size = max(64, _BRUTE_FORCE_BATCH_ENTRIES // self.samples.shape[0])
        else:
            query_batch = self._query_tree
            batch_size = min(_MAX_TREE_BATCH_ROWS, 1 + n_queries // get_thread_count())
        results = parallel_map(
            lambda start: query_batch(to_canonical(X[start : start + batch_size]), n_neighbors),
            range(0, n_queries, batch_size),
        )
        squared_distances, neighbors = zip(*results, strict=True)
        return np.concatenate(squared_distances), np.concatenate(neighbors)

    def _query_tree(self, X: Samples, n_neighbors: int) -> tuple[Array, Index]:
        """Return `find_nearest` for one batch `X`, from the k-d tree."""
        tree: KDTree = self._index
        distances, neighbors = run_interruptibly(
            lambda: tree.query(to_dense(X), n_neighbors), 10 * X.shape[0] * tree.n
        )
        # The tree reports a neighbor at infinite distance by an index that is out of range.
        neighbors = neighbors.reshape(-1, n_neighbors).clip(0, tree.n - 1)
        return distances.reshape(-1, n_neighbors) ** 2, neighbors

    def _query_brute_force(self, X: Samples, n_neighbors: int) -> tuple[Array, Index]:
        """Return `find_nearest` for one batch `X`, from its distances to all the samples."""
        kernel, prepared, diagonal = self._index
        queries = kernel.prepare_samples(X)
        D = kernel.build_tiles(queries, prepared).compute_block(
            np.arange(X.shape[0]), np.arange(len(diagonal))
        )
        if self.kernel is not None:  # D holds kernel values, not yet distances
            norm_sums = kernel.compute_diagonal(queries)[:, None] + diagonal
            D = norm_sums - 2 * D
            D = np.where(_CANCELLATION_TOLERANCE * np.abs(norm_sums) < D, D, 0)
        return _select_smallest(D, n_neighbors)

    def compute_affinities(self, squared_distances: Array, neighbors: Index) -> SparseMatrix:
        """Return the positive edge weights for a result of `find_nearest`.

        They form a sparse array of shape (n_queries, n_samples), in the order of `neighbors`.
        """
        bandwidths: Array | float
        if self.gamma is None:
            bandwidths = np.maximum(squared_distances[:, -1:], self.squared_radii[neighbors])
        else:
            bandwidths = 1 / self.gamma
        with np.errstate(invalid="ignore"):
            exponents = np.fmin(squared_distances / np.maximum(bandwidths, 1e-300), _MAX_EXPONENT)
        n_queries, n_neighbors = neighbors.shape
        indptr = np.arange(n_queries + 1) * n_neighbors
        return sparse.csr_array(
            (np.exp(-exponents).ravel(), neighbors.flatten(), indptr),
            (n_queries, self.samples.shape[0]),
        )


@jit
def _select_smallest(D: Array, count: int) -> tuple[Array, Index]:
    """Return the `count` smallest entries of each row of `D`, sorted, and their column indices."""
    values = np.full((len(D), count), np.inf)
    columns = np.zeros((len(D), count), np.intp)
    for i in range(len(D)):
        threshold = np.inf
        for j in range(D.shape[1]):
            if D[i, j] < threshold:  # an insertion sort, which keeps ties in order
                k = count - 1
                while k and values[i, k - 1] > D[i, j]:
                    values[i, k] = values[i, k - 1]
                    columns[i, k] = columns[i, k - 1]
                    k -= 1
                values[i, k] = D[i, j]
                columns[i, k] = j
                threshold = values[i, count - 1]
    return values, columns
