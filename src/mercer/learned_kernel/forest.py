"""A partition kernel: weighted means over the leaves of extremely randomized trees.

It adapts to the local density and to thresholds where the stationary kernels cannot. Each node's
mean is shrunk toward its parent's, by the amount that suits the rows that its tree did not see.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.jit import jit
from mercer.backends.runtime.threads import parallel_map
from mercer.kernels.table.formula import EncodedRows
from mercer.learned_kernel.sites import SiteStatistics, compute_ranks

MAX_DEPTH = 30
#: With more outputs the trees take much memory, and add little.
MAX_OUTPUTS = 10
N_TREES = 64
_SUBSAMPLE_FRACTION = 0.65
_MAX_TREE_ROWS = 5000
_MAX_SPLIT_FEATURES = 12
_MAX_VECTOR_FEATURES = 32
_SHRINKAGES = np.array([0.0, 1, 4, 16, 128, 4096])  # in rows of the parent node
_POSTERIOR_ROWS = 100  # tempers the choice among them, since the stack shrinks the forest too
_RESOLUTION = 32.0  # steps for each unit of a feature, so that rounding errors change no split


@dataclass(frozen=True)
class Forest:
    """The mean over trees of the value of a row's leaf.

    Attributes
    ----------
    warp_anchors : ndarray
        Those of the encoding.
    levels : ndarray of shape (n_levels, 2)
        The category index and the code of each indicator feature.
    n_vectors : int
        The number of principal components among the features.
    roots : ndarray of shape (n_trees,)
    features, thresholds : ndarray of shape (n_nodes,)
    children : ndarray of shape (n_nodes, 2)
        Both children of a leaf are the leaf itself.
    values : ndarray of shape (n_nodes, n_outputs)
    """

    warp_anchors: Array
    levels: Array
    n_vectors: int
    roots: Array
    features: Array
    thresholds: Array
    children: Array
    values: Array

    def __call__(self, rows: EncodedRows) -> Array:
        """Return the mean leaf value over the trees, of shape (len(rows), n_outputs)."""
        X = np.asarray(
            build_features(rows, self.warp_anchors, self.levels, self.n_vectors), np.float32
        )

        def predict_batch(start: int) -> Array:
            """Return the mean leaf values of up to 1,024 rows from the index `start`."""
            leaves = np.empty((len(self.roots), len(X[start : start + 1024])), np.int32)
            arrays = self.roots, self.features, self.thresholds, self.children
            _find_leaves(X[start : start + 1024], *arrays, leaves)
            return np.asarray(self.values[leaves].mean(0, dtype=np.float64))

        return np.vstack(parallel_map(predict_batch, range(0, len(X), 1024)))


def build_features(rows: EncodedRows, warp_anchors: Array, levels: Array, n_vectors: int) -> Any:
    """Return the rounded features of `rows` that the trees split on. It also runs on ONNX symbols.

    They are the numbers' ranks under the encoding's `warp_anchors`, an indicator for each (category
    index, code) in `levels`, and the first `n_vectors` principal components.
    """
    blocks = []
    if len(warp_anchors):
        blocks.append(compute_ranks(rows.positions, warp_anchors))
    if len(levels):
        blocks.append((rows.codes[:, levels[:, 0]] == levels[:, 1]) * 1.0)
    if n_vectors:
        blocks.append(np.clip(rows.vectors[:, :n_vectors] * _RESOLUTION, -1e4, 1e4))
    return np.rint(np.hstack(blocks) * _RESOLUTION)


def list_common_levels(codes: Array, max_count: int) -> Array:
    """Return (column index, code) for the `max_count` commonest codes in each column of `codes`.

    A column with two distinct codes gives only one pair.
    """
    levels = []
    for index, column in enumerate(codes.T.astype(np.intp)):
        counts = np.bincount(column)
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        levels += [(index, code) for code in order[: 1 if len(order) == 2 else max_count]]
    return np.array(levels, np.intp).reshape(-1, 2)


@jit
def _find_leaves(
    X: Array, roots: Array, features: Array, thresholds: Array, children: Array, out: Array
) -> None:
    """Write to ``out[tree, i]`` the leaf that row i of X reaches. See `Forest` for the arrays."""
    for tree in range(len(roots)):
        for i in range(len(X)):
            node = roots[tree]
            while children[node, 0] != node:
                node = children[node, np.intp(X[i, features[node]] > thresholds[node])]
            out[tree, i] = node


@jit
def _shrink_values(sums: Array, children: Array, shrinkages: Array, out: Array) -> None:
    """Write ``out[node, k]``, each node's mean shrunk toward its parent's by ``shrinkages[k]``.

    `sums` has Σwy and Σw of the leaves on entry, and is filled in for the inner nodes. `children`
    has the two children of each node; those of a leaf are the leaf itself.
    """
    n_outputs = sums.shape[1] - 1
    for node in range(len(sums) - 1, -1, -1):
        if children[node, 0] != node:
            for j in range(n_outputs + 1):
                sums[node, j] = sums[children[node, 0], j] + sums[children[node, 1], j]
    for node in range(len(sums)):
        total = sums[node, n_outputs]
        for k in range(len(shrinkages)):
            for j in range(n_outputs):
                mean = sums[node, j] / total
                if node == 0:
                    out[0, k, j] = mean
                for side in range(2 * (children[node, 0] != node)):
                    child = children[node, side]
                    step = sums[child, j] / sums[child, n_outputs] - mean
                    out[child, k, j] = out[node, k, j] + step * total / (total + shrinkages[k])


def fit_forest(
    sites: SiteStatistics, warp_anchors: Array, n_predicted: int, rng: np.random.Generator
) -> tuple[Forest, Array] | None:
    """Fit extremely randomized trees to `sites`, the distinct rows with their mean targets.

    `warp_anchors` is `Encoding.warp_anchors`. Return the forest and its out-of-bag means for the
    first `n_predicted` sites, or None if there are no features, too few sites or too many outputs.
    """
    import sklearn
    from sklearn.tree import ExtraTreeRegressor

    n, n_outputs = sites.Y.shape
    levels = list_common_levels(sites.rows.codes[:20_000], 24)
    n_vectors = min(sites.rows.vectors.shape[1], _MAX_VECTOR_FEATURES)
    if n_outputs > MAX_OUTPUTS or n < 4 or not len(warp_anchors) + len(levels) + n_vectors:
        return None
    X = np.asarray(build_features(sites.rows, warp_anchors, levels, n_vectors), np.float32)
    # Splits are chosen on coarse targets and weights, since rounding errors would break ties.
    scale = sites.Y.std(0) + 1e-300
    coarse_targets = np.rint(_RESOLUTION * (sites.Y - sites.Y.mean(0)) / scale)
    coarse_weights = 2 ** np.rint(np.log2(sites.weights / np.median(sites.weights)) + 0.1)
    weighted_targets = np.c_[sites.Y, np.ones(n)] * sites.weights[:, None]
    size = min(int(np.ceil(_SUBSAMPLE_FRACTION * n)), _MAX_TREE_ROWS)
    max_features = int(np.clip(np.ceil(0.4 * X.shape[1]), 1, _MAX_SPLIT_FEATURES))

    def grow_tree(seed: int) -> tuple[Array, Array, Array, Array, Index, Index]:
        """Return a tree's nodes and leaf sums, and its out-of-bag rows with their leaves."""
        index = np.random.default_rng(seed).choice(n, size, replace=False)
        tree = ExtraTreeRegressor(
            max_depth=MAX_DEPTH,
            max_features=max_features,
            random_state=seed,
        )
        batch = X[index]
        with sklearn.config_context(skip_parameter_validation=True):
            tree.fit(batch, coarse_targets[index], coarse_weights[index], check_input=False)
        nodes = tree.tree_
        children = np.c_[nodes.children_left, nodes.children_right]
        children = np.where(children < 0, np.arange(len(children))[:, None], children)
        leaves = nodes.apply(batch)
        sums = [np.bincount(leaves, y, len(children)) for y in weighted_targets[index].T]
        out_of_bag = np.setdiff1d(np.arange(n_predicted), index, assume_unique=True)
        arrays = nodes.feature.clip(0), np.floor(nodes.threshold), children, np.stack(sums, 1)
        return *arrays, out_of_bag, nodes.apply(X[out_of_bag])

    def compute_values(sums: Array, children: Array) -> Array:
        """Return one tree's node values for each shrinkage, from its leaf `sums` and `children`."""
        values = np.empty((len(sums), len(_SHRINKAGES), n_outputs))
        _shrink_values(sums.copy(), children, _SHRINKAGES, values)
        return values

    n_trees = int(np.clip(n // 4, N_TREES // 2, N_TREES))
    trees = parallel_map(grow_tree, rng.integers(2**31, size=n_trees).tolist())
    totals = np.zeros((n_predicted, len(_SHRINKAGES), n_outputs))
    votes = np.full(n_predicted, 1e-9)
    totals += 1e-9 * np.average(sites.Y, 0, sites.weights)
    for _, _, tree_children, tree_sums, out_of_bag, leaves in trees:
        totals[out_of_bag] += compute_values(tree_sums, tree_children)[leaves]
        votes[out_of_bag] += 1
    predictions = totals / votes[:, None, None]
    squares = ((predictions - sites.Y[:n_predicted, None]) ** 2).sum(2)
    errors = sites.weights[:n_predicted] @ squares + 1e-300
    posterior = softmax(-_POSTERIOR_ROWS / 2 * np.log(errors))
    features, thresholds, children, sums, _, _ = zip(*trees, strict=True)
    roots = np.cumsum([0, *map(len, children[:-1])])
    values = [posterior @ compute_values(*pair) for pair in zip(sums, children, strict=True)]
    forest = Forest(
        warp_anchors,
        levels,
        n_vectors,
        roots.astype(np.int32),
        np.concatenate(features).astype(np.int32),
        np.concatenate(thresholds).astype(np.float32),
        np.vstack([a + root for a, root in zip(children, roots, strict=True)]).astype(np.int32),
        np.vstack(values).astype(np.float32),
    )
    return forest, posterior @ predictions
