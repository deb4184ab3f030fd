"""The base class of the graph kernels, and the concatenation of graphs for compiled loops."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, Samples
from mercer.backends.discrete.graphs import GraphArrays
from mercer.kernels.graphs.attributes import get_node_labels
from mercer.kernels.graphs.graph import Graph, parse_graph
from mercer.kernels.objects import ObjectKernel, hash_labels
from mercer.kernels.samples import get_object_size

#: The peak memory of one hashed pattern while the patterns are sorted and counted.
BYTES_PER_PATTERN = 48
_NUMBERS_PER_ELEMENT = 8  # allocated for each node and each edge while graphs are concatenated


class GraphKernel(ObjectKernel):
    """A kernel on one column of graphs."""

    _sample_type_name = "graphs"

    def estimate_footprint(self, X: Array) -> Array:
        """Estimate how many 8-byte numbers `prepare_samples` allocates for each row of `X`."""
        sizes = [_count_nodes_and_edges(value) for value in X.flat]
        n_nodes, n_edges = np.reshape(sizes, (*X.shape, 2)).T
        structure = _NUMBERS_PER_ELEMENT * (n_nodes + n_edges)
        return np.asarray((structure + self._estimate_pattern_footprint(n_nodes)).sum(axis=0))

    def _estimate_pattern_footprint(self, n_nodes: Array) -> Array:
        """Estimate the 8-byte values for each graph of `n_nodes`, beyond its nodes and edges."""
        return 2 * n_nodes

    def _parse_graphs(self, X: Samples, with_edge_values: bool = False) -> list[Graph]:
        """Convert the column `X` to graphs, with edge labels and weights if `with_edge_values`."""
        return [parse_graph(graph, with_edge_values) for graph in self._get_objects(X)]


def concatenate_graphs(
    graphs: list[Graph], node_label: Hashable, edge_values: Array | None = None
) -> GraphArrays:
    """Build the disjoint union of `graphs` in CSR form, with hashed node labels.

    Parameters
    ----------
    graphs : list of Graph
    node_label : hashable
        The node attribute that holds the labels, or None to give all nodes the same label.
    edge_values : ndarray of shape (n_edges,), optional
        A label hash or a length for each edge of all the graphs. Parallel edges are merged unless
        their values differ.
    """
    node_offsets = np.cumsum([0, *(len(graph.labels) for graph in graphs)])
    n_nodes = node_offsets[-1]
    edge_counts = [len(graph.sources) for graph in graphs]
    endpoints = np.array(
        [
            np.concatenate([graph.sources for graph in graphs]),
            np.concatenate([graph.targets for graph in graphs]),
        ],
        np.intp,
    )
    check_endpoints(endpoints, np.repeat(np.diff(node_offsets), edge_counts))
    sources, targets = endpoints + np.repeat(node_offsets[:-1], edge_counts)
    if edge_values is None:
        A = sparse.csr_array((np.ones(len(sources), bool), (sources, targets)), (n_nodes + 1,) * 2)
        indptr = A.indptr
        targets = A.indices
        edge_values = np.zeros(0, np.uint64)
    else:
        keys = sources * n_nodes + targets
        order = np.argsort(keys, kind="stable")
        if not np.diff(keys[order]).all():  # there are parallel edges
            order = np.lexsort((edge_values, keys))
            is_new = (np.diff(keys[order]) > 0) | (np.diff(edge_values[order]) > 0)
            order = order[np.r_[True, is_new]]
        indptr = np.r_[0, np.cumsum(np.bincount(sources[order], minlength=n_nodes + 1))]
        targets = targets[order]
        edge_values = edge_values[order]
    labels = [label for graph in graphs for label in get_node_labels(graph, node_label)]
    hashes = hash_labels(labels, "A node's label")
    return GraphArrays(
        hashes, indptr.astype(np.intp), targets.astype(np.intp), node_offsets, edge_values
    )


def check_endpoints(endpoints: Index, n_nodes: Index | int) -> None:
    """Raise ValueError unless all edge `endpoints` are in [0, `n_nodes`), which is broadcast."""
    if ((endpoints < 0) | (endpoints >= n_nodes)).any():
        raise ValueError(
            "A Graph has an edge to a node with no label: its sources and targets must lie in "
            "range(len(labels))."
        )


def _count_nodes_and_edges(value: Any) -> tuple[int, int]:
    """Estimate the node and edge counts of a table's `value`; (0, 0) if it is not a graph."""
    if isinstance(value, Graph):
        return len(value.labels), len(value.sources)
    if hasattr(value, "adjacency"):
        return len(value), sum([len(neighbors) for _, neighbors in value.adjacency()])
    if isinstance(value, str) or not (n_nodes := get_object_size(value)):
        return 0, 0
    A = value[0] if isinstance(value, tuple | list) and len(value) == 2 else value
    return n_nodes, A.nnz if sparse.issparse(A) else int(np.count_nonzero(A))
