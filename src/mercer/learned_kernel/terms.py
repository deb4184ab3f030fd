"""Fitted functions of encoded rows: kernel expansions, local expansions and level effects."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.threads import parallel_map
from mercer.kernels.table.formula import LAPLACIAN, SMOOTH, EncodedRows, TableFormula

#: A function from rows to an array of shape (n_rows, n_outputs).
type Term = Callable[[EncodedRows], Array]

#: Each row belongs to this many clusters, and as many predict it.
OVERLAP = 3
_N_CATEGORY_COORDINATES = 4  # that stand for a category in the search for neighbors
_BATCH_SIZE = 2**16


def evaluate_terms(terms: list[Term], rows: EncodedRows) -> Array:
    """Return the sum of the functions `terms` at `rows`, computed in batches of bounded size."""
    batches = (rows[i : i + _BATCH_SIZE] for i in range(0, len(rows), _BATCH_SIZE))
    return np.vstack([sum(term(batch) for term in terms) for batch in batches])


@dataclass(frozen=True)
class GlobalExpansion:
    """f(x) = Σᵢ coefᵢ k(x, centerᵢ) + intercept."""

    formula: TableFormula
    centers: EncodedRows
    coef: Array
    intercept: Array

    def __call__(self, rows: EncodedRows) -> Array:
        """Return Σᵢ coefᵢ k(x, centerᵢ) + intercept for each x in `rows`, one column per output."""
        tiles = self.formula.build_tiles(*map(self.formula.compute_inputs, (rows, self.centers)))
        sums = tiles.matmul(self.coef, np.arange(len(rows)), np.arange(len(self.coef)))
        return np.asarray(sums + self.intercept)


@dataclass(frozen=True)
class LocalExpansions:
    """A blend of the kernel expansions of the clusters that are nearest to a row.

    Cluster c has the rows ``members[offsets[c]:offsets[c + 1]]``, and the same slice of `coef`.
    """

    formula: TableFormula
    rows: EncodedRows
    centroids: Array
    members: Array
    offsets: Index
    coef: Array
    intercepts: Array

    def __call__(self, rows: EncodedRows) -> Array:
        """Return, for each of the `rows`, a weighted mean of its nearest clusters' expansions."""
        clusters, fractions = assign_clusters(embed_rows(self.formula, rows), self.centroids)
        X = self.formula.compute_inputs(rows)
        out = np.zeros((clusters.size, self.coef.shape[1]))
        slots = group_by_cluster(clusters.ravel(), len(self.centroids))

        def predict_cluster(cluster: int) -> None:
            """Write the expansion of `cluster` to `out`, for the rows that are assigned to it."""
            span = slice(self.offsets[cluster], self.offsets[cluster + 1])
            tiles = self.formula.build_tiles(
                X, self.formula.compute_inputs(self.rows[self.members[span]])
            )
            columns = np.arange(span.stop - span.start)
            sums = tiles.matmul(self.coef[span], slots[cluster] // OVERLAP, columns)
            out[slots[cluster]] = sums + self.intercepts[cluster]

        sizes = np.diff(self.offsets)
        parallel_map(predict_cluster, [c for c in np.unique(clusters) if sizes[c]])
        return np.asarray(np.einsum("ic,icq->iq", fractions, out.reshape(*clusters.shape, -1)))


@dataclass(frozen=True)
class LevelEffects:
    """f(x) = Σⱼ effects[j][the code of x in the category category_indices[j]]."""

    category_indices: Index
    effects: list[Array]

    def __call__(self, rows: EncodedRows) -> Array:
        """Return the sum of the effects of each row's categorical levels, one column per output."""
        codes = rows.codes[:, self.category_indices].T.astype(np.intp)
        return np.asarray(sum(e[c] for e, c in zip(self.effects, codes, strict=True)))


def embed_rows(formula: TableFormula, rows: EncodedRows) -> Array:
    """Return Euclidean coordinates of `rows`, whose distances follow the kernel `formula`."""
    a = formula.weights.amplitudes
    costs = formula.weights.mismatch_costs
    laplacian_scale = np.sqrt(a[0] + 4 * a[1])
    smooth_scale = np.sqrt(a[2] + a[3] / 3 + a[4] / 6)
    blocks = [
        laplacian_scale * formula.warp_numbers(rows, LAPLACIAN),
        smooth_scale * formula.compute_smooth_coordinates(rows),
    ]
    squares = (laplacian_scale * costs[LAPLACIAN]) ** 2 + smooth_scale**2 * costs[SMOOTH]
    frequencies = np.sqrt([2, 3, 5, 7]) * 100
    for scale, codes in zip(np.sqrt(squares / _N_CATEGORY_COORDINATES), rows.codes.T, strict=True):
        blocks.append(scale * np.cos(np.outer(codes, frequencies)))
    return np.concatenate(blocks, 1, dtype=np.float32)


def find_nearest(points: Array, centroids: Array, count: int) -> tuple[Index, Array]:
    """Return the `count` nearest centroids of each point, in order, and their squared distances."""
    centroids = centroids.astype(np.float64)
    norms = np.einsum("ij,ij->i", centroids, centroids)
    step = 1 + 2**17 // len(centroids)

    def search_batch(start: int) -> tuple[Index, Array]:
        """Return the nearest centroids and squared distances for the batch from row `start`."""
        batch = points[start : start + step].astype(np.float64)
        distances = batch @ (-2 * centroids.T)
        distances += norms
        row_indices = np.arange(len(batch))
        indices = np.empty((len(batch), count), np.intp)
        squares = np.empty((len(batch), count))
        for rank in range(count):
            nearest = indices[:, rank] = distances.argmin(1)
            squares[:, rank] = distances[row_indices, nearest]
            distances[row_indices, nearest] = np.inf
        return indices, np.maximum(squares + np.einsum("ij,ij->i", batch, batch)[:, None], 0)

    indices, squares = zip(*parallel_map(search_batch, range(0, len(points), step)), strict=True)
    return np.concatenate(indices), np.concatenate(squares)


def assign_clusters(points: Array, centroids: Array) -> tuple[Index, Array]:
    """Return the `OVERLAP` nearest `centroids` of each point, and blend weights that sum to 1.

    A weight falls to 0 at the border where another centroid becomes nearer.
    """
    indices, squares = find_nearest(points, centroids, OVERLAP + 1)
    fractions = (squares[:, -1:] - squares[:, :-1]) ** 2 + 1e-30
    return indices[:, :-1], fractions / fractions.sum(1, keepdims=True)


def group_by_cluster(clusters: Index, n_clusters: int) -> list[Index]:
    """Return, for each cluster, the indices at which it occurs in `clusters`."""
    order = np.argsort(clusters, kind="stable")
    return np.split(order, np.cumsum(np.bincount(clusters, minlength=n_clusters))[:-1])
