"""The `Graph` record, and its construction from NetworkX graphs and adjacency matrices."""

from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index
from mercer.kernels.objects import normalize_label


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A graph, as its edges and the values on its nodes and edges.

    Kernels also take a NetworkX graph, whose attributes they select by name; an
    adjacency matrix, dense or sparse, whose entries are the edges' labels or weights; or a pair
    ``(adjacency, labels)``, where the labels may be rows of continuous attributes.

    Parameters
    ----------
    sources, targets : array-like of int
        The endpoints of each edge. An undirected edge is listed in both directions.
    labels : list
        A number or a string for each node, or None; or a dict of the node's attributes, from which
        a kernel takes those that it names.
    edge_labels : list, optional
        The same for each edge.
    weights : ndarray of shape (n_edges,) or (n_edges, n_columns), optional
        The length of each edge.
    attributes : ndarray of shape (n_nodes, n_attributes), optional
        The continuous attributes of each node.

    Examples
    --------
    >>> from mercer.kernels import Graph, WeisfeilerLehman
    >>> water = Graph(sources=[0, 1, 1, 2], targets=[1, 0, 2, 1], labels=["H", "O", "H"])
    >>> WeisfeilerLehman(n_iter=0)([water])  # four pairs of H, and one of O
    array([[5.]])
    """

    sources: Index
    targets: Index
    labels: list[Any]
    edge_labels: list[Any] | None = None
    weights: Array | None = None
    attributes: Array | None = None

    def __repr__(self) -> str:
        return f"<Graph of {len(self.labels)} nodes>"

    @classmethod
    def of(cls, graph: object) -> Graph:
        """Convert `graph`, in any form that kernels take, to one that a model file can store."""
        if isinstance(graph, cls):
            return graph
        parsed = parse_graph(graph, with_edge_values=True)
        nodes = parsed.labels
        edges = parsed.edge_labels
        # The kernel is unknown here, so every attribute that a kernel could use is kept.
        if has_attribute_dicts(nodes):
            nodes = list(map(_select_storable_attributes, nodes))
            has_only_labels = {tuple(node) for node in nodes} in ({()}, {("label",)})
            labels = (node.get("label") for node in parsed.labels)
            if has_only_labels and not any(map(is_continuous, labels)):
                nodes = [node.get("label") for node in nodes]
        if edges and has_attribute_dicts(edges):
            edges = list(map(_select_storable_attributes, edges)) if any(edges) else None
        return replace(parsed, labels=nodes, edge_labels=edges)


def parse_graph(graph: Any, with_edge_values: bool = False) -> Graph:
    """Validate `graph` and convert it to a `Graph`.

    It may be a `Graph`, an adjacency matrix, a pair (adjacency, labels), or a NetworkX graph, whose
    attribute dicts become the labels. Edge labels and weights are read only if `with_edge_values`.
    """
    if isinstance(graph, Graph):
        return graph
    if hasattr(graph, "adjacency") and hasattr(graph, "nodes"):
        return _parse_networkx(graph, with_edge_values)
    is_pair = isinstance(graph, tuple | list) and len(graph) == 2 and np.ndim(graph[0]) == 2
    A, labels = graph if is_pair else (graph, None)
    A = A if sparse.issparse(A) else np.asarray(A)
    if A.ndim != 2 or A.shape[0] != A.shape[1] or A.dtype.kind not in "biuf":
        raise ValueError(
            "A graph kernel takes NetworkX graphs, square adjacency matrices or pairs "
            f"(adjacency, labels), but got the {type(graph).__name__} {graph!r:.40}."
        )
    if not np.isfinite(A.sum()):
        raise ValueError("An adjacency matrix contains NaN or infinity.")
    labels = _list_node_labels(labels, A.shape[0])
    sources, targets = (endpoints.astype(np.intp) for endpoints in A.nonzero())
    if not with_edge_values:
        return Graph(sources, targets, labels)
    A = sparse.csr_array(A) if sparse.issparse(A) else A
    weights = np.asarray(A[sources, targets] if len(sources) else [], np.float64)
    return Graph(sources, targets, labels, weights.tolist(), weights)


def _list_node_labels(labels: Any, n_nodes: int) -> list[Any]:
    """Convert `labels` (a sequence, a dict by node index, or None) to a list of `n_nodes` items."""
    has_wrong_keys = isinstance(labels, Mapping) and set(labels) != set(range(n_nodes))
    if isinstance(labels, Set) or has_wrong_keys:
        raise ValueError(
            f"The labels {labels!r:.60} cannot be matched to the nodes of an adjacency matrix. "
            f"Pass a list in the order of its rows, or a dict with the keys 0 to {n_nodes - 1}."
        )
    if isinstance(labels, Mapping):
        return [labels[node] for node in range(n_nodes)]
    label_list = [None] * n_nodes if labels is None else list(labels)
    if len(label_list) != n_nodes:
        raise ValueError(f"A graph has {n_nodes} nodes, but {len(label_list)} labels.")
    return label_list


def _parse_networkx(graph: Any, with_edge_values: bool) -> Graph:
    """Convert a NetworkX `graph`, with the attribute dicts of its edges if `with_edge_values`."""
    node_indices = {node: i for i, node in enumerate(graph)}
    pairs = [
        (node_indices[u], node_indices[v]) for u, neighbors in graph.adjacency() for v in neighbors
    ]
    endpoints = np.array(pairs, np.intp).reshape(-1, 2)
    edges = None
    if with_edge_values:
        edges = [edge for _, neighbors in graph.adjacency() for edge in neighbors.values()]
        if graph.is_multigraph():  # each item is then a dict of parallel edges
            endpoints = endpoints.repeat([len(parallel) for parallel in edges], axis=0)
            edges = [edge for parallel in edges for edge in parallel.values()]
    nodes = [attributes for _, attributes in graph.nodes(data=True)]
    return Graph(endpoints[:, 0], endpoints[:, 1], nodes, edges)


def has_attribute_dicts(values: list[Any]) -> bool:
    """Return whether the `values` of a graph's nodes or edges are dicts rather than labels."""
    return bool(len(values)) and isinstance(values[0], dict)


def _select_storable_attributes(attributes: dict[Hashable, Any]) -> dict[Hashable, object]:
    """Return the `attributes` that could be labels or vectors, converted to built-in types."""
    return {
        normalize_label(name): (
            normalize_label(value) if _is_hashable(value) else np.ravel(value).tolist()
        )
        for name, value in attributes.items()
        if _is_hashable(value) or is_continuous(value)
    }


def _is_hashable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_hashable, value))
    return isinstance(value, Hashable)


def is_continuous(value: object) -> bool:
    """Return whether `value` is a float or a vector of numbers, rather than a discrete label."""
    if isinstance(value, list | tuple):
        return all(isinstance(element, Real) for element in value)
    return np.asarray(value).dtype.kind in ("biuf" if hasattr(value, "__len__") else "f")
