"""A k-d tree that orders points from coarse to fine, and finds the nearest earlier ones.

It is a complete binary tree in arrays: node i has the children 2i and 2i + 1, and the root is 1.
"""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.jit import jit, jit_inline
from mercer.backends.runtime.threads import parallel_map

_MAX_LEAF_SIZE = 32  # points, whose distances to a query one vectorized loop computes
#: Leaves that a search reads once it has enough points. In a few dimensions it never needs so
#: many. In more, the limit keeps the time linear, and the answer is approximate.
_MAX_VISITED_LEAVES = 512
_STEPS_PER_CALL = 4096  # points ordered by one compiled call; Ctrl-C acts between calls
_QUERIES_PER_TASK = 512
_STACK_SIZE = 128  # nodes; a depth-first search holds at most two for each level


class NeighborTree:
    """A k-d tree for Vecchia's approximation.

    SciPy's ``KDTree`` has no max-min ordering and no predecessor queries. This tree also serves the
    plain queries of a Gaussian process, because it bounds the leaves that a query visits. For 90
    neighbors among 100,000 uniform points, ``KDTree`` took 1.6 times as long in 2 dimensions, 3.6
    times in 8, and 45 times in 20, where its exact search degenerates.

    Parameters
    ----------
    Z : ndarray of shape (n_samples, n_dimensions)
        The points.

    Attributes
    ----------
    rows : ndarray of shape (n_leaves, leaf_size)
        The row of `Z` in each slot of each leaf, or −1 for a slot that is padding.
    """

    def __init__(self, Z: Array) -> None:
        n_samples, n_dimensions = Z.shape
        n_leaves = 1 << max(-(-n_samples // _MAX_LEAF_SIZE) - 1, 0).bit_length()
        leaf_size = -(-n_samples // n_leaves)
        padding = np.linspace(0, n_samples - 1, n_leaves * leaf_size - n_samples).astype(np.intp)
        rows = np.r_[np.arange(n_samples), padding]
        points = np.ascontiguousarray(Z[rows].T)
        rows[n_samples:] = -1
        for level in range(n_leaves.bit_length() - 1):
            # Split each node of this level at the median of its widest dimension.
            nodes = np.arange(1 << level)
            node_points = points.reshape(n_dimensions, len(nodes), -1)
            keys = node_points[np.ptp(node_points, axis=2).argmax(axis=0), nodes]
            order = np.argpartition(keys, keys.shape[1] // 2, axis=1)
            order = (order + nodes[:, None] * keys.shape[1]).ravel()
            points = points.take(order, axis=1)
            rows = rows[order]
        self.rows = rows.reshape(n_leaves, leaf_size)
        points = points.reshape(n_dimensions, n_leaves, leaf_size)
        self._points = np.ascontiguousarray(points.transpose(1, 0, 2))
        lower_corners = _reduce_to_nodes(self._points.min(axis=2), np.minimum)
        upper_corners = _reduce_to_nodes(self._points.max(axis=2), np.maximum)
        self._boxes = np.stack([lower_corners, upper_corners], axis=1)

    def get_leaf_order(self) -> Index:
        """Return the rows leaf by leaf, so that consecutive rows tend to be close."""
        return np.asarray(self.rows[self.rows >= 0])

    def compute_max_min_order(self) -> Index:
        """Order the rows so that each is the farthest from its predecessors, from a central one."""
        points = self._points
        n_samples = np.count_nonzero(self.rows >= 0)
        to_center = np.square(points - self._boxes[1].mean(axis=0)[:, None]).sum(axis=1)
        # Every distance starts as practically infinite, and that of the most central point largest.
        distances = np.where(self.rows >= 0, 1e300 * (1 + 1 / (1 + to_center)), -1.0)
        node_maxima = _reduce_to_nodes(distances.max(axis=1), np.maximum)
        order = np.empty(n_samples, np.intp)
        for start in range(0, n_samples, _STEPS_PER_CALL):
            out = order[start : start + _STEPS_PER_CALL]
            _select_farthest(points, self._boxes, distances, node_maxima, start, out)
        return np.asarray(self.rows.ravel()[order])

    def find_nearest(
        self,
        queries: Array,
        n_neighbors: int,
        ranks: Index | None = None,
        rank_limits: Index | None = None,
    ) -> Index:
        """Find the rows that are nearest to each query, optionally among its predecessors only.

        Parameters
        ----------
        queries : ndarray of shape (n_queries, n_dimensions)
        n_neighbors : int
        ranks : ndarray of shape (n_samples,), optional
            The position of each row in an ordering.
        rank_limits : ndarray of shape (n_queries,), optional
            A query accepts only rows whose rank is less than its limit.

        Returns
        -------
        ndarray of shape (n_queries, n_neighbors)
            Rows, unsorted, with −1 where too few are eligible.
        """
        queries = np.ascontiguousarray(queries)
        padding_rank = np.iinfo(np.intp).max
        slot_ranks = np.where(
            self.rows >= 0, 0 if ranks is None else ranks[self.rows], padding_rank
        )
        limits = np.ones(len(queries), np.intp) if rank_limits is None else rank_limits
        min_ranks = _reduce_to_nodes(slot_ranks.min(axis=1), np.minimum)
        tree = self._points, self._boxes, self.rows, slot_ranks, min_ranks
        out: Array = np.full((len(queries), n_neighbors), -1, np.int32)

        def search_batch(start: int) -> None:
            batch = slice(start, start + _QUERIES_PER_TASK)
            _search_nearest(*tree, queries[batch], limits[batch], out[batch])

        parallel_map(search_batch, range(0, len(queries), _QUERIES_PER_TASK))
        return out


def _reduce_to_nodes(leaf_values: Array, merge: np.ufunc) -> Array:
    """Return the `merge` of the `leaf_values` under each node of a complete binary tree.

    The root is at index 1, and node i has the children 2i and 2i + 1.
    """
    levels = [leaf_values]
    while len(levels[-1]) > 1:
        levels.append(merge(levels[-1][::2], levels[-1][1::2]))
    return np.concatenate([levels[-1], *levels[::-1]])


@jit_inline
def _compute_box_distance(boxes: Array, node: int, x: Array) -> float:
    """Return the squared distance from the point `x` to the bounding box of `node`."""
    total = 0.0
    for k in range(len(x)):
        total += max(boxes[node, 0, k] - x[k], x[k] - boxes[node, 1, k], 0.0) ** 2
    return total


@jit_inline
def _compute_leaf_distances(points: Array, leaf: int, x: Array, out: Array) -> None:
    """Write the squared distance from the point `x` to each of the `points` in `leaf` to `out`."""
    for i in range(len(out)):
        out[i] = 0.0
    for k in range(len(x)):
        coordinate = x[k]
        for i in range(len(out)):
            out[i] += (points[leaf, k, i] - coordinate) ** 2


@jit
def _select_farthest(
    points: Array, boxes: Array, distances: Array, node_maxima: Array, n_selected: int, out: Index
) -> None:
    """Extend a max-min ordering by ``len(out)`` points.

    Parameters
    ----------
    points : ndarray of shape (n_leaves, n_dimensions, leaf_size)
    boxes : ndarray of shape (2 n_leaves, 2, n_dimensions)
        The lower and upper corner of each node's bounding box.
    distances : ndarray of shape (n_leaves, leaf_size)
        The squared distance to the nearest selected point, or −1 if selected. Updated in place.
    node_maxima : ndarray of shape (2 n_leaves,)
        The largest of `distances` under each node. Updated in place.
    n_selected : int
        The number of points that earlier calls have selected.
    out : ndarray
        Receives the selected points, as flat indices into `distances`.
    """
    n_leaves, n_dimensions, leaf_size = points.shape
    x = np.empty(n_dimensions)
    leaf_distances = np.empty(leaf_size)
    stack = np.empty(_STACK_SIZE, np.intp)
    for step in range(len(out)):
        source = 1  # becomes the leaf node that holds the farthest point
        slot = 0
        while source < n_leaves:
            source = 2 * source + (node_maxima[2 * source + 1] > node_maxima[2 * source])
        while distances[source - n_leaves, slot] < node_maxima[source]:
            slot += 1
        for k in range(n_dimensions):
            x[k] = points[source - n_leaves, k, slot]
        out[step] = (source - n_leaves) * leaf_size + slot
        distances[source - n_leaves, slot] = -1.0
        # That leaf is updated first, and then the siblings of its ancestors, from the nearest on.
        depth = 0
        node = source
        leaf_budget = _MAX_VISITED_LEAVES + 16 * n_leaves // (n_selected + step + 1)
        while node > 1:
            depth = depth + 1
            node = node >> 1
        for i in range(depth):
            stack[i] = (source >> (depth - 1 - i)) ^ 1
        stack[depth] = source
        while depth >= 0 and leaf_budget > 0:
            node = stack[depth]
            depth = depth - 1
            if node != source and _compute_box_distance(boxes, node, x) >= node_maxima[node]:
                continue
            if node < n_leaves:
                stack[depth + 1] = 2 * node
                stack[depth + 2] = 2 * node + 1
                depth = depth + 2
                continue
            leaf = node - n_leaves
            _compute_leaf_distances(points, leaf, x, leaf_distances)
            maximum = -1.0
            leaf_budget = leaf_budget - 1
            for i in range(leaf_size):
                distances[leaf, i] = min(distances[leaf, i], leaf_distances[i])
                maximum = max(maximum, distances[leaf, i])
            while node and node_maxima[node] != maximum:
                node_maxima[node] = maximum
                maximum = max(maximum, node_maxima[node ^ 1])
                node = node >> 1


@jit
def _search_nearest(
    points: Array,
    boxes: Array,
    rows: Index,
    ranks: Index,
    min_ranks: Index,
    queries: Array,
    rank_limits: Index,
    out: Index,
) -> None:
    """Write the nearest `rows` whose rank is under each query's limit to `out`.

    Parameters
    ----------
    points : ndarray of shape (n_leaves, n_dimensions, leaf_size)
    boxes : ndarray of shape (2 n_leaves, 2, n_dimensions)
        The lower and upper corner of each node's bounding box.
    rows, ranks : ndarray of shape (n_leaves, leaf_size)
        The row number and the rank of each point.
    min_ranks : ndarray of shape (2 n_leaves,)
        The smallest of `ranks` under each node.
    queries : ndarray of shape (n_queries, n_dimensions)
    rank_limits : ndarray of shape (n_queries,)
    out : ndarray of shape (n_queries, n_neighbors)
    """
    n_leaves = len(points)
    n_neighbors = out.shape[1]
    leaf_distances = np.empty(points.shape[2])
    heap = np.empty(n_neighbors + 1)  # a max-heap of squared distances, and a sentinel
    stack = np.empty(_STACK_SIZE, np.intp)
    box_distances = np.empty(_STACK_SIZE)  # to each node on the stack
    for query in range(len(queries)):
        x = queries[query]
        rank_limit = rank_limits[query]
        neighbors = out[query]
        for i in range(n_neighbors):
            heap[i] = np.inf
        heap[n_neighbors] = -1.0
        depth = 0
        leaf_budget = _MAX_VISITED_LEAVES
        stack[0] = 1
        box_distances[0] = 0.0
        while depth >= 0 and leaf_budget > 0:
            node = stack[depth]
            depth = depth - 1
            if box_distances[depth + 1] >= heap[0] or min_ranks[node] >= rank_limit:
                continue
            if node < n_leaves:  # the nearer child is pushed last, so that it is visited first
                to_left = _compute_box_distance(boxes, 2 * node, x)
                to_right = _compute_box_distance(boxes, 2 * node + 1, x)
                stack[depth + 1] = 2 * node + (to_left <= to_right)
                stack[depth + 2] = 2 * node + (to_left > to_right)
                box_distances[depth + 1] = max(to_left, to_right)
                box_distances[depth + 2] = min(to_left, to_right)
                depth = depth + 2
                continue
            _compute_leaf_distances(points, node - n_leaves, x, leaf_distances)
            leaf_budget -= heap[0] < np.inf
            for i in range(len(leaf_distances)):
                if (leaf_distances[i] < heap[0]) & (ranks[node - n_leaves, i] < rank_limit):
                    parent = 0  # the point replaces the root of the heap, and sifts down
                    while 2 * parent + 1 < n_neighbors:
                        child = 2 * parent + 1 + int(heap[2 * parent + 2] > heap[2 * parent + 1])
                        if heap[child] <= leaf_distances[i]:
                            break
                        heap[parent] = heap[child]
                        neighbors[parent] = neighbors[child]
                        parent = child
                    heap[parent] = leaf_distances[i]
                    neighbors[parent] = rows[node - n_leaves, i]
