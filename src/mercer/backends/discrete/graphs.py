"""Compiled loops on graphs. A set of graphs is stored as one block-diagonal CSR adjacency."""

import heapq
import math
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.discrete.counts import combine_hash
from mercer.backends.runtime.jit import is_flag_set, jit, jit_inline

_DISTANCE_BITS = 30  # of a path's length that are kept, so that the order of summation is hidden


class GraphArrays(NamedTuple):
    """A set of graphs, with their nodes numbered consecutively.

    Attributes
    ----------
    labels : ndarray of shape (n_nodes,)
        The hash of each node's label.
    indptr, neighbors : ndarray
        Node v has the neighbors ``neighbors[indptr[v]:indptr[v + 1]]``.
    graph_offsets : ndarray of shape (n_graphs + 1,)
        Graph i has the nodes ``range(graph_offsets[i], graph_offsets[i + 1])``.
    edge_values : ndarray
        The label hash or the length of the edge to each of `neighbors`. It may be empty.
    """

    labels: Array
    indptr: Index
    neighbors: Index
    graph_offsets: Index
    edge_values: Array


@jit
def refine_labels(
    labels: Array, indptr: Index, neighbors: Index, edge_labels: Array, n_rounds: int
) -> Array:
    """Return each node's label hash after 0 to `n_rounds` rounds of Weisfeiler-Lehman refinement.

    `labels` has the initial hashes, and `indptr` and `neighbors` are the CSR adjacency.
    `edge_labels` has a hash for each of `neighbors`, or is empty. The result has shape (n_nodes,
    n_rounds + 1).
    """
    out = np.empty((len(labels), n_rounds + 1), np.uint64)
    for v in range(len(labels)):
        out[v, 0] = labels[v]
    for step in range(n_rounds):
        for v in range(len(labels)):
            neighbor_hash = np.uint64(0)  # a sum does not depend on the order of the neighbors
            for p in range(indptr[v], indptr[v + 1]):
                neighbor_hash += combine_hash(
                    out[neighbors[p], step], edge_labels[p] if len(edge_labels) else np.uint64(step)
                )
            out[v, step + 1] = combine_hash(combine_hash(out[v, step], step + 1), neighbor_hash)
    return out


@jit
def hash_shortest_paths(
    labels: Array, indptr: Index, neighbors: Index, graph_offsets: Index, stop: Array
) -> tuple[Array, Index]:
    """Hash (label, distance, label) for each ordered pair of connected nodes.

    `indptr` and `neighbors` are the CSR adjacency of all the graphs, and `graph_offsets` has each
    graph's first node. Distances count edges. Return the hashes and each graph's offset among them.
    The result is incomplete if the cancellation flag `stop` is set.
    """
    capacity = 0
    for graph in range(len(graph_offsets) - 1):
        capacity += (graph_offsets[graph + 1] - graph_offsets[graph]) ** 2
    out = np.empty(capacity, np.uint64)
    hash_offsets = np.zeros(len(graph_offsets), np.intp)
    count = 0
    visited_from = np.full(len(labels), -1)
    depth = np.empty(len(labels), np.intp)
    queue = np.empty(len(labels), np.intp)
    for graph in range(len(graph_offsets) - 1):
        for source in range(graph_offsets[graph], graph_offsets[graph + 1]):
            if is_flag_set(stop):
                break
            visited_from[source] = source
            depth[source] = 0
            queue[0] = source
            head = 0
            tail = 1
            while head < tail:
                v = queue[head]
                head = head + 1
                for p in range(indptr[v], indptr[v + 1]):
                    u = neighbors[p]
                    if visited_from[u] != source:
                        visited_from[u] = source
                        depth[u] = depth[v] + 1
                        queue[tail] = u
                        tail = tail + 1
                        out[count] = combine_hash(combine_hash(labels[source], depth[u]), labels[u])
                        count = count + 1
        hash_offsets[graph + 1] = count
    return out[:count], hash_offsets


@jit
def hash_weighted_shortest_paths(
    labels: Array,
    indptr: Index,
    neighbors: Index,
    graph_offsets: Index,
    lengths: Array,
    resolution: float,
    stop: Array,
) -> tuple[Array, Index]:
    """Hash (label, distance, label) for each ordered pair of connected nodes, by Dijkstra.

    `indptr`, `neighbors` and `lengths` are the CSR adjacency of all the graphs, and `graph_offsets`
    has each graph's first node. Return the hashes and each graph's offset among them. The result is
    incomplete if the cancellation flag `stop` is set.

    A distance is rounded to 30 bits, so that the order of its terms has no effect. It is then
    rounded to a multiple of `resolution`, unless that is 0.
    """
    capacity = 0
    for graph in range(len(graph_offsets) - 1):
        capacity += (graph_offsets[graph + 1] - graph_offsets[graph]) ** 2
    out = np.empty(capacity, np.uint64)
    hash_offsets = np.zeros(len(graph_offsets), np.intp)
    count = 0
    distances = np.empty(len(labels))
    for graph in range(len(graph_offsets) - 1):
        for source in range(graph_offsets[graph], graph_offsets[graph + 1]):
            if is_flag_set(stop):
                break
            distances[graph_offsets[graph] : graph_offsets[graph + 1]] = np.inf
            distances[source] = 0
            heap = [(0.0, source)]
            while heap:
                distance, v = heapq.heappop(heap)
                if distance > distances[v]:
                    continue
                for p in range(indptr[v], indptr[v + 1]):
                    if distance + lengths[p] < distances[neighbors[p]]:
                        distances[neighbors[p]] = distance + lengths[p]
                        heapq.heappush(heap, (distance + lengths[p], neighbors[p]))
                if v != source:
                    fraction, exponent = math.frexp(
                        distance / resolution if resolution else distance
                    )
                    rounded = math.ldexp(
                        np.rint(fraction * 2**_DISTANCE_BITS), exponent - _DISTANCE_BITS
                    )
                    rounded = np.floor(rounded + 0.5) if resolution else rounded
                    out[count] = combine_hash(
                        combine_hash(labels[source], _view_as_bits(rounded)), labels[v]
                    )
                    count = count + 1
        hash_offsets[graph + 1] = count
    return out[:count], hash_offsets


@jit_inline
def _view_as_bits(number: float) -> np.uint64:
    return np.float64(number).view(np.uint64)


@jit
def hash_propagated_bins(
    points: Array, labels: Array, indptr: Index, neighbors: Index, scales: Array, shifts: Array
) -> Array:
    """Hash each node's label and its bin ⌊scales · point + shifts⌋, for each round and grid.

    After each round, a node's point is replaced by the mean of its neighbors' points.

    Parameters
    ----------
    points : ndarray of shape (n_nodes, n_attributes)
    labels, indptr, neighbors : ndarray
        The first three fields of `GraphArrays`.
    scales, shifts : ndarray of shape (n_rounds, n_grids, n_attributes)

    Returns
    -------
    ndarray of shape (n_nodes, n_rounds, n_grids)
    """
    n_nodes, n_attributes = points.shape
    n_rounds, n_grids, _ = scales.shape
    out = np.empty((n_nodes, n_rounds, n_grids), np.uint64)
    keys = np.empty(n_attributes, np.uint64)
    for j in range(n_attributes):
        keys[j] = combine_hash(j, 0)
    for step in range(n_rounds):
        means = np.zeros((n_nodes, n_attributes))
        for v in range(n_nodes):
            for grid in range(n_grids):
                bin_hash = np.uint64(0)
                for j in range(n_attributes):
                    bin_index = np.floor(
                        scales[step, grid, j] * points[v, j] + shifts[step, grid, j]
                    )
                    bin_hash += combine_hash(keys[j], _view_as_bits(bin_index))
                out[v, step, grid] = combine_hash(
                    combine_hash(labels[v], step * n_grids + grid), bin_hash
                )
            degree = indptr[v + 1] - indptr[v]
            for p in range(indptr[v], indptr[v + 1]):
                for j in range(n_attributes):
                    means[v, j] += points[neighbors[p], j]
            for j in range(n_attributes):
                means[v, j] = means[v, j] / degree if degree else points[v, j]
        points = means
    return out
