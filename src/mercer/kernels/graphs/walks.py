"""The random walk kernel."""

from collections.abc import Hashable

import numpy as np

from mercer.backends.arrays import Array, Index, PreparedSamples, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.discrete.walks import (
    GraphSpectra,
    LabelSortedGraphs,
    compute_labeled_walk_kernel,
    compute_walk_kernel,
)
from mercer.backends.runtime.memory import check_memory
from mercer.backends.runtime.threads import get_stop_flag, parallel_map, run_interruptibly
from mercer.kernels.base import ScaleMode
from mercer.kernels.graphs.base import GraphKernel, check_endpoints, concatenate_graphs
from mercer.kernels.graphs.graph import Graph
from mercer.kernels.objects import CompiledPairKernel
from mercer.kernels.parameters import check_non_negative

_DIRECTED_MESSAGE = "RandomWalk takes undirected graphs, but a graph has a directed edge."
_MAX_DECAY_RATIO = 1 - 1e-9  # of λρ², the ratio of the geometric series, which diverges at 1


class RandomWalk(GraphKernel, CompiledPairKernel, stored_as="RandomWalk"):
    """k(G, H) = Σₜ λᵗ #{a walk of t steps in G, and a matching one in H} (Gärtner et al. 2003).

    That is 1ᵀ(I − λW)⁻¹ 1, where W is the adjacency matrix of the product graph, whose nodes are
    the pairs with equal labels. Graphs are undirected.

    Parameters
    ----------
    decay : float, default=0.01
        The factor λ on each step. The sum converges if λρ² < 1 for each graph's largest
        eigenvalue ρ.
    node_label : str, optional
        The attribute that holds the labels of a NetworkX graph's nodes; for graphs in other forms,
        any name, such as "label". By default no labels count, which is far faster.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer.kernels import RandomWalk
    >>> bond = np.array([[0, 1], [1, 0]])
    >>> RandomWalk(0.5, node_label="label")([(bond, "CO")], [(bond, "CO"), (bond, "CN")])
    array([[4., 1.]])
    """

    def __init__(self, decay: float = 0.01, node_label: Hashable = None) -> None:
        self.decay = decay
        self.node_label = node_label

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate `decay`. `data` and `scale_mode` are unused."""
        self.decay = check_non_negative(self.decay, "decay")

    def prepare_samples(self, X: Samples) -> GraphSpectra | LabelSortedGraphs:
        """Return the spectra of the graphs in `X`; with labels, their nodes sorted by label."""
        graphs = self._parse_graphs(X)
        if self.node_label is None:
            return self._compute_spectra(graphs)
        union = LabelSortedGraphs.from_graph_arrays(concatenate_graphs(graphs, self.node_label))
        n_nodes = len(union.labels)
        max_nodes = np.diff(union.offsets).max()
        forward_keys = np.sort(union.sources * n_nodes + union.targets)
        backward_keys = np.sort(union.targets * n_nodes + union.sources)
        if not np.array_equal(forward_keys, backward_keys):
            raise ValueError(_DIRECTED_MESSAGE)
        task_name = f"The walks on graphs of {max_nodes} nodes"
        check_memory(100 * max_nodes**2, task_name, "Use WeisfeilerLehman.")
        # No eigenvalue exceeds the largest degree, so only graphs with a high degree can diverge.
        degrees = np.diff(union.indptr)
        high_degree_nodes = np.flatnonzero(self.decay * degrees**2 >= _MAX_DECAY_RATIO)
        if len(high_degree_nodes):
            indices = np.unique(np.searchsorted(union.offsets, high_degree_nodes, side="right") - 1)
            self._compute_spectra([graphs[i] for i in indices])
        return union

    def _compute_spectra(self, graphs: list[Graph]) -> GraphSpectra:
        """Compute the spectra of `graphs`, and raise ValueError if the sum over walks diverges."""
        eigenvalues, weights = zip(*parallel_map(_compute_spectrum, graphs), strict=True)
        offsets = np.cumsum([0, *map(len, eigenvalues)])
        spectra = GraphSpectra(np.concatenate(eigenvalues), np.concatenate(weights), offsets)
        squared_radius = spectra.values.max(initial=0) ** 2
        if self.decay * squared_radius >= _MAX_DECAY_RATIO:
            raise ValueError(
                "The random walk diverges: these graphs need a decay under "
                f"{1 / squared_radius:.6g}, not {self.decay}."
            )
        return spectra

    def _compute_tile(
        self, X: PreparedSamples, rows: Index, Y: PreparedSamples, cols: Index
    ) -> Array:
        """Compute k(X[rows], Y[cols]). `X` and `Y` are graph spectra or, with labels, graphs."""
        if self.node_label is None:
            return compute_walk_kernel(*X, rows, *Y, cols, self.decay)  # type: ignore[call-arg]
        return compute_labeled_walk_kernel(
            rows, tuple(X), cols, tuple(Y), self.decay, get_stop_flag()
        )

    def _estimate_pair_ns(self, size_x: float, size_y: float) -> float:
        """Estimate the nanoseconds for one pair of graphs, of `size_x` and `size_y` nodes."""
        return size_x * (5 + size_y / 4) if self.node_label is None else 30 * size_x * size_y


def _compute_spectrum(graph: Graph) -> tuple[Array, Array]:
    """Return the eigenvalues of the adjacency matrix of `graph`, and (1ᵀv)² of each eigenvector."""
    n_nodes = len(graph.labels)
    check_memory(
        32 * n_nodes**2, f"The spectrum of a graph of {n_nodes} nodes", "Use WeisfeilerLehman."
    )
    check_endpoints(np.r_[graph.sources, graph.targets], n_nodes)
    A = np.zeros((n_nodes, n_nodes))
    A[graph.sources, graph.targets] = 1
    if (A != A.T).any():
        raise ValueError(_DIRECTED_MESSAGE)
    eigenvalues, eigenvectors = run_interruptibly(lambda: np.linalg.eigh(A), n_nodes**3)
    return eigenvalues, eigenvectors.sum(axis=0) ** 2
