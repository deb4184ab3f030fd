"""Compiled loops for random-walk kernels, which sum over the pairs of walks in two graphs."""

from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.discrete.graphs import GraphArrays
from mercer.backends.runtime.jit import is_flag_set, jit, jit_inline

_TOLERANCE = 1e-13  # on the squared residual of conjugate gradients, relative to the sum


class GraphSpectra(NamedTuple):
    """The spectra of a set of graphs. Graph i has the entries ``offsets[i]:offsets[i + 1]``.

    `values` has the eigenvalues of each adjacency matrix, and `weights` has (1ᵀv)² for each
    eigenvector v.
    """

    values: Array
    weights: Array
    offsets: Index


@jit
def compute_walk_kernel(
    x_values: Array,
    x_weights: Array,
    x_offsets: Index,
    rows: Index,
    y_values: Array,
    y_weights: Array,
    y_offsets: Index,
    cols: Index,
    decay: float,
) -> Array:
    """Compute the random-walk kernel of each pair of unlabeled graphs, from their `GraphSpectra`.

    An entry is Σₐᵦ pₐ qᵦ / (1 − decay xₐ yᵦ), with the eigenvalues x and y and the weights p and q.
    `rows` and `cols` select the graphs.
    """
    out = np.empty((len(rows), len(cols)))
    for i in range(len(rows)):
        for j in range(len(cols)):
            total = 0.0
            for a in range(x_offsets[rows[i]], x_offsets[rows[i] + 1]):
                for b in range(np.uintp(y_offsets[cols[j]]), np.uintp(y_offsets[cols[j] + 1])):
                    total += x_weights[a] * y_weights[b] / (1 - decay * x_values[a] * y_values[b])
            out[i, j] = total
    return out


class LabelSortedGraphs(NamedTuple):
    """`GraphArrays` with each graph's nodes sorted by label, and the source node of each edge."""

    labels: Array
    indptr: Index
    sources: Index
    targets: Index
    offsets: Index

    @classmethod
    def from_graph_arrays(cls, graphs: GraphArrays) -> LabelSortedGraphs:
        """Renumber the nodes of `graphs` in the order of their labels."""
        labels, indptr, targets, graph_offsets, _ = graphs
        order = np.lexsort(
            (labels, np.repeat(np.arange(len(graph_offsets) - 1), np.diff(graph_offsets)))
        )
        new_index = np.argsort(order)
        degrees = np.diff(indptr)[: len(labels)]
        sources = new_index.repeat(degrees)
        edge_order = np.argsort(sources, kind="stable")
        indptr = np.r_[0, np.cumsum(degrees[order])]
        return cls(
            labels[order],
            indptr,
            sources[edge_order],
            new_index[targets][edge_order],
            graph_offsets,
        )


@jit
def compute_labeled_walk_kernel(
    rows: Index, X: tuple[Array, ...], cols: Index, Y: tuple[Array, ...], decay: float, stop: Array
) -> Array:
    """Compute 1ᵀ(I − decay W)⁻¹ 1 for the product graph W of each pair, by conjugate gradients.

    `X` and `Y` hold the fields of `LabelSortedGraphs`, from which `rows` and `cols` select. The
    error of the sum is about the squared residual. The result is incomplete if the flag `stop` is
    set.
    """
    out = np.zeros((len(rows), len(cols)))
    x_labels, x_indptr, _, x_targets, x_offsets = X
    y_labels, y_indptr, y_sources, y_targets, y_offsets = Y
    for j in range(len(cols)):
        y_first = y_offsets[cols[j]]
        m = y_offsets[cols[j] + 1] - y_offsets[cols[j]]
        indptr = y_indptr[y_first : y_first + m + 1] - y_indptr[y_first]
        neighbor_sums = np.empty(m)
        sources = np.empty(indptr[m], np.uintp)
        targets = np.empty(indptr[m], np.uintp)
        for e in range(indptr[m]):
            sources[e] = y_sources[y_indptr[y_first] + e] - y_first
            targets[e] = y_targets[y_indptr[y_first] + e] - y_first
        for i in range(len(rows)):
            x_first = x_offsets[rows[i]]
            n = x_offsets[rows[i] + 1] - x_offsets[rows[i]]
            label_ranges = _find_label_ranges(
                x_labels[x_first : x_first + n], y_labels[y_first : y_first + m]
            )
            R = np.zeros(n * m)
            P = np.zeros(n * m)
            Q = np.zeros(n * m)
            residual_norm2 = 0.0
            for u in range(n):
                for v in range(label_ranges[u, 0], label_ranges[u, 1]):
                    R[u * m + v] = 1
                    P[u * m + v] = 1
                    residual_norm2 = residual_norm2 + 1
            while residual_norm2 > _TOLERANCE * out[i, j] and not is_flag_set(stop):
                for u in range(n):  # Q = WP, of which each row is (AP)B on one label's nodes
                    neighbor_sums[:] = 0
                    for p in range(x_indptr[x_first + u], x_indptr[x_first + u + 1]):
                        neighbor_offset = np.uintp((x_targets[p] - x_first) * m)
                        for v in range(np.uintp(m)):
                            neighbor_sums[v] += P[neighbor_offset + v]
                    row_offset = np.uintp(u * m)
                    for e in range(
                        np.uintp(indptr[label_ranges[u, 0]]), np.uintp(indptr[label_ranges[u, 1]])
                    ):
                        Q[row_offset + sources[e]] += neighbor_sums[targets[e]]
                curvature = 0.0
                previous_norm2 = residual_norm2
                residual_norm2 = 0.0
                for p in range(n * m):
                    curvature += P[p] * (P[p] - decay * Q[p])
                step = previous_norm2 / curvature
                for p in range(n * m):
                    R[p] -= step * (P[p] - decay * Q[p])
                    residual_norm2 += R[p] * R[p]
                out[i, j] = out[i, j] + step * previous_norm2
                beta = residual_norm2 / previous_norm2
                for p in range(n * m):
                    P[p] = R[p] + beta * P[p]
                    Q[p] = 0
    return out


@jit_inline
def _find_label_ranges(x_labels: Array, y_labels: Array) -> Array:
    """Return the (start, stop) of each of `x_labels` in `y_labels`. Both are sorted."""
    ranges = np.empty((len(x_labels), 2), np.intp)
    start = 0
    stop = 0
    for u in range(len(x_labels)):
        while start < len(y_labels) and y_labels[start] < x_labels[u]:
            start += 1
        while stop < len(y_labels) and y_labels[stop] <= x_labels[u]:
            stop += 1
        ranges[u, 0] = start
        ranges[u, 1] = stop
    return ranges
