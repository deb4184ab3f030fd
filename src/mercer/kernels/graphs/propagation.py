"""The propagation kernel, for graphs whose nodes have continuous attributes."""

from collections.abc import Hashable, Sequence

import numpy as np

from mercer.backends.arrays import Array, Samples, SparseMatrix
from mercer.backends.dataset import Dataset
from mercer.backends.discrete.counts import VALUES_PER_PATTERN, PatternCounts, count_hashes
from mercer.backends.discrete.graphs import hash_propagated_bins
from mercer.backends.runtime.memory import check_memory
from mercer.backends.runtime.threads import run_interruptibly
from mercer.kernels.base import ScaleMode
from mercer.kernels.graphs.attributes import get_node_vectors
from mercer.kernels.graphs.base import BYTES_PER_PATTERN, GraphKernel, concatenate_graphs
from mercer.kernels.graphs.graph import Graph
from mercer.kernels.objects import CountKernel, subsample_if_distributed
from mercer.kernels.parameters import (
    ParamValue,
    PerFeature,
    check_finite,
    check_integer,
    check_per_feature,
)
from mercer.kernels.scales import compute_feature_scales

_CONSTANT_ATTRIBUTE_LENGTH_SCALE = 1e200  # so large that the kernel ignores the attribute
# The default length scale, over an attribute's scale times the number of varying attributes. It is
# small enough that two random nodes seldom fall in the same bin.
_LENGTH_SCALE_FACTOR = 1 / 8


class Propagation(GraphKernel, CountKernel, stored_as="Propagation"):
    """k(G, H) = Σₜ₌₀ⁿ #{u ∈ G, v ∈ H in one bin of a grid after t rounds} (Neumann et al. 2016).

    A round replaces each node's attributes by the mean of its neighbors', if it has any. Each
    round has its own random grids, and the count is their mean. Two nodes with the attributes a and
    b share a bin with probability exp(−Σⱼ |aⱼ − bⱼ| / ℓⱼ) (Rahimi and Recht 2007).

    Parameters
    ----------
    n_iter : int, default=3
        The number of rounds n.
    length_scale : float or array of shape (n_attributes,), optional
        The length scale ℓ. In a fit, ℓⱼ defaults to about the standard deviation of attribute j,
        times a sixth of the number of attributes; outside a fit, to 1.
    n_grids : int, default=16
        The number of grids in each round. More grids take longer, and lower the variance.
    node_attributes : str or list of str, default="attributes"
        The attributes that hold the numbers or vectors of a NetworkX graph's nodes.
    node_label : str, optional
        The attribute that holds their labels; for graphs in other forms, any name, such as "label".
        Nodes then match only if their labels do.
    origin : float or array of shape (n_attributes,), optional
        The origin of the coordinates of the grids. In a fit it defaults to the mean of the
        attributes; outside one, to 0.
    random_state : int, default=0
        The seed of the grids, which are part of the kernel.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer.kernels import Propagation
    >>> bond = np.array([[0, 1], [1, 0]])
    >>> Propagation(1)([(bond, [0.0, 50.0])], [(bond, [0.0, 50.0]), (bond, [0.0, 99.0])])
    array([[4., 2.]])
    """

    def __init__(
        self,
        n_iter: int = 3,
        length_scale: PerFeature | None = None,
        n_grids: int = 16,
        node_attributes: Hashable | Sequence[Hashable] = "attributes",
        node_label: Hashable = None,
        origin: PerFeature | None = None,
        random_state: int = 0,
    ) -> None:
        self.n_iter = n_iter
        self.length_scale = length_scale
        self.n_grids = n_grids
        self.node_attributes = node_attributes
        self.node_label = node_label
        self.origin: ParamValue = origin
        self.random_state = random_state

    def _estimate_pattern_footprint(self, n_nodes: Array) -> Array:
        """Estimate the 8-byte values needed to count the grid bins of each graph of `n_nodes`."""
        return VALUES_PER_PATTERN * (self.n_iter + 1) * self.n_grids * n_nodes

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate the parameters, and set the unset `origin` and `length_scale`.

        They are derived from the node attributes in `data` if `scale_mode` is truthy, and are
        otherwise 0 and 1.
        """
        self.n_iter = check_integer(self.n_iter, "n_iter", min_value=0)
        self.n_grids = check_integer(self.n_grids, "n_grids")
        self.random_state = check_integer(self.random_state, "random_state", min_value=0)
        subset = subsample_if_distributed(data)
        graphs = self._parse_graphs(subset.X)
        weights = subset.w.repeat([len(graph.labels) for graph in graphs])
        if not len(weights):
            return
        nodes = Dataset(self._stack_node_vectors(graphs), w=weights)
        n_attributes = nodes.n_features
        if scale_mode and self.origin is None:
            self.origin = nodes.X[0] + weights @ (nodes.X - nodes.X[0]) / weights.sum()
        if scale_mode and self.length_scale is None:
            scales = compute_feature_scales(nodes)
            defaults = _LENGTH_SCALE_FACTOR * np.count_nonzero(scales) * scales
            self.length_scale = np.where(scales == 0, _CONSTANT_ATTRIBUTE_LENGTH_SCALE, defaults)
        length_scale = 1.0 if self.length_scale is None else self.length_scale
        self.length_scale = check_per_feature(length_scale, "length_scale", n_attributes)
        if np.shape(self.origin) not in ((), (n_attributes,)):
            raise ValueError(
                f"origin must be a number or have shape ({n_attributes},), not {self.origin!r:.60}."
            )
        origin = np.broadcast_to(0.0 if self.origin is None else self.origin, n_attributes)
        self.origin = np.array([check_finite(coordinate, "origin") for coordinate in origin])

    def _stack_node_vectors(self, graphs: list[Graph]) -> Array:
        """Return the attributes of the nodes of all `graphs`, of shape (n_nodes, n_attributes)."""
        blocks = [
            get_node_vectors(graph, self.node_attributes) for graph in graphs if len(graph.labels)
        ]
        dimensions = {block.shape[1] for block in blocks} | set(np.shape(self.origin))
        if len(dimensions) > 1:
            raise ValueError(
                f"Some nodes have {min(dimensions)} attributes, and some {max(dimensions)}."
            )
        return np.ascontiguousarray(np.concatenate(blocks))

    def draw_grids(self, n_attributes: int) -> tuple[Array, Array]:
        """Draw the random grids. An attribute value a falls in the bin ⌊a / bin_width + shift⌋.

        Returns
        -------
        bin_widths, shifts : ndarray of shape (n_iter + 1, n_grids, n_attributes)
        """
        scale = 1.0 if self.length_scale is None else np.asarray(self.length_scale)
        # NumPy keeps the stream of RandomState the same in every version, as saved models need.
        uniform = np.random.RandomState(self.random_state).random_sample(
            (self.n_iter + 1, self.n_grids, 3, n_attributes)
        )
        bin_widths = -np.log1p(-uniform[:, :, :2]).sum(axis=2) * scale  # Gamma(2, scale)
        return bin_widths, uniform[:, :, 2].copy()

    def prepare_samples(self, X: Samples) -> PatternCounts:
        """Count the nodes of each graph in `X` by their bins, over all rounds and grids."""
        graphs = self._parse_graphs(X)
        labels, indptr, targets, node_offsets, _ = concatenate_graphs(graphs, self.node_label)
        n_nodes = node_offsets[-1]
        if not n_nodes:
            return count_hashes(np.zeros(0, np.uint64), node_offsets)
        points = self._stack_node_vectors(graphs)
        bins_per_node = (self.n_iter + 1) * self.n_grids
        n_bytes = BYTES_PER_PATTERN * n_nodes * bins_per_node
        check_memory(n_bytes, "Propagating the attributes", "Lower n_iter or n_grids.")
        bin_widths, shifts = self.draw_grids(points.shape[1])
        points -= 0 if self.origin is None else self.origin
        bin_hashes = run_interruptibly(
            lambda: hash_propagated_bins(points, labels, indptr, targets, 1 / bin_widths, shifts),
            10 * points.size * bins_per_node,
        )
        return count_hashes(bin_hashes.ravel(), node_offsets * bins_per_node)

    def _apply_pattern_weights(self, X: PatternCounts) -> SparseMatrix:
        """Divide the bin counts `X` by `n_grids`, so that a dot product averages over the grids."""
        weighted = X.copy()
        weighted.data = X.data / self.n_grids
        weighted.indices = X.indices  # shared indices let the product skip matching the hashes
        return weighted
