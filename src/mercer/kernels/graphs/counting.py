"""Kernels that count the subtrees or the shortest paths of graphs."""

import itertools
from collections.abc import Hashable

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.discrete.counts import VALUES_PER_PATTERN, PatternCounts, count_hashes
from mercer.backends.discrete.graphs import (
    hash_shortest_paths,
    hash_weighted_shortest_paths,
    refine_labels,
)
from mercer.backends.runtime.memory import check_memory
from mercer.backends.runtime.threads import get_stop_flag, parallel_map, run_interruptibly
from mercer.kernels.base import ScaleMode
from mercer.kernels.graphs.attributes import get_edge_labels, get_edge_weights
from mercer.kernels.graphs.base import BYTES_PER_PATTERN, GraphKernel, concatenate_graphs
from mercer.kernels.graphs.graph import Graph
from mercer.kernels.objects import CountKernel, hash_labels
from mercer.kernels.parameters import check_integer, check_positive

_BATCH_NODE_PAIRS = 2**19  # node pairs in each parallel task of `ShortestPath` (24 MB)


class WeisfeilerLehman(GraphKernel, CountKernel, stored_as="WeisfeilerLehman"):
    """k(G, H) = Σₜ₌₀ⁿ #{u ∈ G, v ∈ H with equal labels after t rounds} (Shervashidze et al. 2011).

    A round replaces each label by the pair of it and the multiset of its neighbors' labels.

    Parameters
    ----------
    n_iter : int, default=3
        The number of rounds n.
    node_label : str or None, default="label"
        The attribute that holds the labels of a NetworkX graph's nodes. With None, no labels count.
    edge_label : str, optional
        The attribute that holds the labels of a NetworkX graph's edges; for graphs in other forms,
        any name, such as "label". A neighbor then counts together with the label of its edge.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer.kernels import WeisfeilerLehman
    >>> single, double = [(np.array([[0, bond], [bond, 0]]), "CO") for bond in (1, 2)]
    >>> WeisfeilerLehman(1, edge_label="bond")([single], [single, double])
    array([[4., 2.]])
    """

    def __init__(
        self, n_iter: int = 3, node_label: Hashable = "label", edge_label: Hashable = None
    ) -> None:
        self.n_iter = n_iter
        self.node_label = node_label
        self.edge_label = edge_label

    def _estimate_pattern_footprint(self, n_nodes: Array) -> Array:
        """Estimate the 8-byte values needed to count the subtrees of each graph of `n_nodes`."""
        return VALUES_PER_PATTERN * (self.n_iter + 1) * n_nodes

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate `n_iter`. `data` and `scale_mode` are unused."""
        self.n_iter = check_integer(self.n_iter, "n_iter", min_value=0)

    def prepare_samples(self, X: Samples) -> PatternCounts:
        """Count the hashed node labels of each graph in `X`, over all rounds of refinement."""
        graphs = self._parse_graphs(X, with_edge_values=self.edge_label is not None)
        edge_hashes = None
        if self.edge_label is not None:
            labels = [
                label for graph in graphs for label in get_edge_labels(graph, self.edge_label)
            ]
            edge_hashes = hash_labels(labels, "An edge's label")
        node_hashes, indptr, targets, node_offsets, edge_values = concatenate_graphs(
            graphs, self.node_label, edge_hashes
        )
        n_bytes = BYTES_PER_PATTERN * node_offsets[-1] * (self.n_iter + 1)
        check_memory(n_bytes, "Refining the labels", "Lower n_iter.")
        n_operations = 10 * (len(node_hashes) + len(targets)) * self.n_iter
        subtree_hashes = run_interruptibly(
            lambda: refine_labels(node_hashes, indptr, targets, edge_values, self.n_iter),
            n_operations,
        )
        return count_hashes(subtree_hashes.ravel(), node_offsets * (self.n_iter + 1))


class ShortestPath(GraphKernel, CountKernel, stored_as="ShortestPath"):
    """k(G, H) = #{pairs of nodes in G and in H with equal labels and an equal distance apart}.

    Pairs are ordered, distinct and connected (Borgwardt and Kriegel 2005).

    Parameters
    ----------
    labels : bool, default=True
        Whether labels count. Otherwise only distances do.
    node_label : str or None, default="label"
        The attribute that holds the labels of a NetworkX graph's nodes. With None, no labels count.
    weight : str or int, optional
        The attribute that holds the lengths of a NetworkX graph's edges. For graphs in other forms,
        any name, such as "weight", or a column index. By default each edge has length 1.
    resolution : float, optional
        Distances are rounded to multiples of this, as measured lengths are never equal. By default
        they are compared to about nine digits.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer.kernels import ShortestPath
    >>> bonds = [np.array([[0, length], [length, 0]]) for length in (1.54, 1.52, 1.2)]
    >>> ShortestPath(weight="length", resolution=0.1)(bonds[:1], bonds)
    array([[4., 4., 0.]])
    """

    def __init__(
        self,
        labels: bool = True,
        node_label: Hashable = "label",
        weight: Hashable = None,
        resolution: float | None = None,
    ) -> None:
        self.labels = labels
        self.node_label = node_label
        self.weight = weight
        self.resolution = resolution

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate `resolution`. `data` and `scale_mode` are unused."""
        if self.resolution is not None:
            self.resolution = check_positive(self.resolution, "resolution")

    def _estimate_pattern_footprint(self, n_nodes: Array) -> Array:
        """Estimate the 8-byte values needed to count the paths of each graph of `n_nodes`."""
        return np.asarray(VALUES_PER_PATTERN * n_nodes**2)

    def prepare_samples(self, X: Samples) -> PatternCounts:
        """Count the shortest paths of each graph in `X`, in parallel batches of bounded size."""
        graphs = self._parse_graphs(X, with_edge_values=self.weight is not None)
        pair_counts = np.array([len(graph.labels) ** 2 for graph in graphs])
        n_bytes = BYTES_PER_PATTERN * pair_counts.max()
        check_memory(n_bytes, "The paths of the largest graph", "Use WeisfeilerLehman.")
        batch_ids = np.cumsum(pair_counts) // _BATCH_NODE_PAIRS
        batch_offsets = np.unique(np.r_[0, np.flatnonzero(np.diff(batch_ids)) + 1, len(graphs)])
        batches = [graphs[start:stop] for start, stop in itertools.pairwise(batch_offsets)]
        return PatternCounts(sparse.vstack(parallel_map(self._count_paths, batches), format="csr"))

    def _count_paths(self, graphs: list[Graph]) -> PatternCounts:
        """Count the hashes of (source label, target label, distance) in each of `graphs`."""
        lengths = None
        if self.weight is not None:
            lengths = np.concatenate([get_edge_weights(graph, self.weight) for graph in graphs])
        elif self.resolution is not None:
            lengths = np.ones(sum(len(graph.sources) for graph in graphs))
        union = concatenate_graphs(graphs, self.node_label if self.labels else None, lengths)
        n_nodes = np.diff(union.graph_offsets)
        n_edges = np.diff(union.indptr[union.graph_offsets])
        n_operations = 5 * n_nodes @ (n_nodes + n_edges)  # a breadth-first search from each node
        if lengths is None:
            hashes, offsets = run_interruptibly(
                lambda: hash_shortest_paths(*union[:4], get_stop_flag()), n_operations
            )
        else:
            resolution = self.resolution or 0.0
            hashes, offsets = run_interruptibly(
                lambda: hash_weighted_shortest_paths(*union, resolution, get_stop_flag()),
                10 * n_operations,
            )
        return count_hashes(hashes, offsets)
