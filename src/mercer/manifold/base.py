"""What the estimators on a graph of the samples share."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, Input, Samples, SparseMatrix
from mercer.backends.dataset import Dataset
from mercer.base.duplicates.coordinates import (
    group_equal_rows,
    project_features,
    project_samples,
)
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.space import build_exact_gram
from mercer.kernels import RBF, Kernel
from mercer.kernels.samples import estimate_row_size, to_canonical
from mercer.manifold.neighbors import NeighborIndex

# A sample equals its nearest node if their squared distance is this fraction of the last
# neighbor's, or less.
_DUPLICATE_TOLERANCE = 1e-12


def check_affinity(W: Samples) -> SparseMatrix:
    """Validate a user's affinity matrix `W`, and return its symmetric part as a sparse array."""
    W = to_canonical(sparse.csr_array(W))
    W.eliminate_zeros()
    if W.shape[0] != W.shape[1]:
        raise ValueError(
            f"An affinity matrix must be square, but X is {W.shape[0]} × {W.shape[1]}."
        )
    if W.min() < 0:
        raise ValueError(
            f"Negative values in data passed as affinities: the minimum is {W.min():g}."
        )
    return (W + W.T) / 2  # a directed neighbor graph is the usual input


def _has_explicit_scale(kernel: Kernel) -> bool:
    """Return whether the user set the bandwidth of the RBF `kernel`, which is not yet fitted."""
    values = [value for value in kernel.get_params().values() if value is not None]
    return bool(values) and not (isinstance(values[0], str) and values[0] == "scale")


class GraphEstimator(KernelEstimator):
    """An estimator that works on the neighbor graph of its samples, or on a given affinity."""

    stored_state = {
        "_neighbor_index": "neighbours",
        "_node_embedding": "node values",
        "_extension_values": "node gains",
        "_component_labels": "node pieces",
    }
    _neighbor_index: NeighborIndex | None  # None for a precomputed affinity
    _node_embedding: Array
    _extension_values: Array  # for each node; a new sample gets their mean over its neighbors
    _component_labels: Index  # the connected component of each node

    def _build_graph(self, data: Dataset, n_neighbors: int) -> tuple[SparseMatrix, Index]:
        """Return the affinities between nodes, and the node of each row of `data`.

        Equal rows share a node, which has edges to its `n_neighbors` nearest nodes. This also sets
        ``kernel_`` and `_neighbor_index`.
        """
        user_kernel = self._build_kernel()
        X = to_canonical(data.X)
        self._neighbor_index = None
        self.kernel_ = user_kernel.resolve_params(data)
        if self._is_precomputed:
            return check_affinity(X), data.source_indices
        if X.dtype == object:
            coordinates = project_features(build_exact_gram(self.kernel_.center_linear_terms(X), X))
        else:
            coordinates = project_samples(X)
        nodes = group_equal_rows(coordinates)
        if nodes[-1] + 1 < len(nodes):
            X = X[np.unique(nodes, return_index=True)[1]]
        scale = self.kernel_.scale() if type(self.kernel_) is RBF else None
        is_euclidean = scale is not None and np.ndim(scale) == 0
        has_gamma = is_euclidean and _has_explicit_scale(user_kernel)
        gamma = float(np.mean(scale or 0)) if has_gamma else None
        metric_kernel = None if is_euclidean else self.kernel_.center_linear_terms(X)
        self._neighbor_index, W = NeighborIndex.build_graph(X, n_neighbors, metric_kernel, gamma)
        return W, nodes

    def _embed_samples(self, X: Input, postprocess: Callable[[Array], Array] = np.asarray) -> Array:
        """Return the embedding of new samples `X`, with `postprocess` applied to each batch of it.

        A sample gets the weighted mean of `_extension_values` over those of its neighbors that are
        in the component of the nearest one. A sample that equals a node gets that node's embedding.
        """
        queries = self._check_queries(X)
        embedding = self._node_embedding
        components = self._component_labels
        index = self._neighbor_index
        prototype = postprocess(embedding[:0])
        out = np.empty((queries.shape[0], *prototype.shape[1:]), prototype.dtype)
        batch_size = max(64, 2**20 // (estimate_row_size(queries) + 100))
        for start in range(0, len(out), batch_size):
            batch = slice(start, start + batch_size)
            if index is None:
                W = to_canonical(sparse.csr_array(queries[batch]))
                nearest = np.asarray(W.argmax(axis=1)).ravel()
                is_node = np.zeros(W.shape[0], bool)
            else:
                distances, neighbors = index.find_nearest(queries[batch], max(index.n_neighbors, 1))
                W = index.compute_affinities(distances, neighbors)
                nearest = neighbors[:, 0]
                is_node = distances[:, 0] <= _DUPLICATE_TOLERANCE * distances[:, -1]
            W.data *= components[W.indices] == np.repeat(components[nearest], np.diff(W.indptr))
            means = W @ self._extension_values / np.maximum(W.sum(axis=1), 1e-300)[:, None]
            out[batch] = postprocess(np.where(is_node[:, None], embedding[nearest], means))
        return out
