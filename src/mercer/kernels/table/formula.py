"""The formula of the learned kernel on encoded rows.

It is the sum of four sub-kernels. Each has its own warp z of each number, and its own cost for two
unequal categories:

    Laplacian    a₀ exp(−d) + a₁ exp(−4d), with d = ‖z − z′‖₁: the limit of a forest of random trees
    smooth       (a₂ + a₃(1 + r)) exp(−r) + a₄ exp(−r²/4), with r = ‖(z − z′)R‖₂ for a matrix R
    additive     (‖z‖₁ + ‖z′‖₁ − ‖z − z′‖₁) / 2: a Brownian motion along each column
    dot product  z·z′, and a weighted dot product for each column of words or k-mers
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, FloatDType, Indexer, SparseMatrix
from mercer.backends.codegen.pairings import LINEAR, KernelSpec, Pairing
from mercer.backends.gpu.tiles import build_dense_tiles
from mercer.backends.tiles.base import Tiles
from mercer.backends.tiles.combined import SumTiles
from mercer.backends.tiles.sparse import SparseTiles
from mercer.kernels.table.knots import Warps

#: The index of each sub-kernel in the arrays of `FormulaWeights`.
LAPLACIAN, SMOOTH, ADDITIVE, DOT_PRODUCT = range(4)
#: One pairing serves numbers and categories: each term is capped at 1, which unequal codes reach.
#: Numbers are multiplied by this power of two, so that they stay below the cap, and weighted back.
NUMBER_SCALE = 2.0**-24
#: Is added to r², so that exp(−r) has a derivative in r² at 0.
SQUARED_DISTANCE_OFFSET = 1e-4
#: The distance d from which exp(−d) counts as 0. Its fourth power is still a normal float32.
MAX_DISTANCE = 20.0
_CAPPED_L1 = Pairing(lambda x, y: np.minimum(abs(x - y), 1.0))
_CAPPED_L2 = Pairing(lambda x, y: np.minimum((x - y) ** 2, 1.0))

type _Profile = Callable[[Array], Array]


@dataclass(frozen=True)
class EncodedRows:
    """Rows of a table, as `Encoding` encodes them.

    Attributes
    ----------
    positions : ndarray of shape (n_samples, n_numbers)
        The position of each number among the knots of its column.
    codes : ndarray of shape (n_samples, n_categories)
        The code of each category's level. 0 stands for a level that the fit did not see.
    vectors : ndarray of shape (n_samples, n_components)
        The principal components of embeddings, texts and sequences.
    bags : tuple of sparse matrices
        The counts of words or k-mers, for each column of texts or sequences.
    """

    positions: Array
    codes: Array
    vectors: Array
    bags: tuple[SparseMatrix, ...] = ()

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Indexer) -> EncodedRows:
        bags = tuple(bag[index] for bag in self.bags)
        return EncodedRows(self.positions[index], self.codes[index], self.vectors[index], bags)

    @classmethod
    def concatenate(cls, batches: list[EncodedRows]) -> EncodedRows:
        """Return the rows of all the `batches`, in order."""
        bag_columns = zip(*(batch.bags for batch in batches), strict=True)
        return cls(
            np.vstack([batch.positions for batch in batches]),
            np.vstack([batch.codes for batch in batches]),
            np.vstack([batch.vectors for batch in batches]),
            tuple(sparse.vstack(column, format="csr") for column in bag_columns),
        )


class FormulaWeights(NamedTuple):
    """The learned parameters of the kernel. A gradient in them has the same form.

    Attributes
    ----------
    warp_increments : ndarray of shape (4, n_numbers, N_SEGMENTS)
        The rise of each sub-kernel's warp of each number, on each segment between two knots.
    mismatch_costs : ndarray of shape (3, n_categories)
        What unequal levels add to the distance of the Laplacian, smooth and additive sub-kernels.
    vector_scales : ndarray of shape (2, n_components)
        The factors on the principal components, in the smooth and the dot-product sub-kernel.
    bag_weights : ndarray of shape (n_bags,)
    amplitudes : ndarray of shape (5,)
        a₀ to a₄.
    rotation : ndarray of shape (n_numbers, n_numbers)
        R, or an empty array for the identity.
    """

    warp_increments: Array
    mismatch_costs: Array
    vector_scales: Array
    bag_weights: Array
    amplitudes: Array
    rotation: Array


class KernelInputs(NamedTuple):
    """The input of each sub-kernel, with a row for each sample.

    The last two columns of `dot_product` are ‖z‖₁ / 2 of the additive sub-kernel, and 1.
    """

    laplacian: Array
    smooth: Array
    additive: Array
    dot_product: Array
    bags: tuple[SparseMatrix, ...]


@dataclass(frozen=True)
class TableFormula:
    """The kernel for given `weights`. `warp_anchors` has `compute_warp_anchors` of each number."""

    weights: FormulaWeights
    warp_anchors: Array

    def __getstate__(self) -> dict[str, object]:
        """Return the fields for pickling, without the cached properties."""
        return {"weights": self.weights, "warp_anchors": self.warp_anchors}

    @functools.cached_property
    def _warps(self) -> list[Warps]:
        """Each sub-kernel's monotone, piecewise linear maps of the numeric features."""
        return [Warps(self.warp_anchors, increments) for increments in self.weights.warp_increments]

    def warp_numbers(
        self, rows: EncodedRows, sub_kernel: int, dtype: FloatDType = np.float64
    ) -> Array:
        """Apply a sub-kernel's learned monotone maps to the numeric features of `rows`.

        `sub_kernel` is its index, such as `SMOOTH`. The result is z, before any rotation, in
        `dtype`.
        """
        return self._warps[sub_kernel](rows.positions).astype(dtype, copy=False)

    def compute_smooth_coordinates(
        self, rows: EncodedRows, dtype: FloatDType = np.float64
    ) -> Array:
        """Return the coordinates of `rows`, in `dtype`, for the smooth sub-kernel's distance.

        They are the warped and rotated numeric features, followed by the scaled principal
        components.
        """
        Z = self.warp_numbers(rows, SMOOTH, dtype)
        R = self.weights.rotation.astype(dtype)
        vectors = rows.vectors * self.weights.vector_scales[0]
        return np.concatenate([Z @ R if R.size else Z, vectors], 1, dtype=dtype)

    def compute_inputs(self, rows: EncodedRows, dtype: FloatDType = np.float64) -> KernelInputs:
        """Warp and scale `rows` for each sub-kernel, in the precision `dtype`."""
        weights = self.weights
        ones = np.ones((len(rows), 1))

        def join_columns(*blocks: Array) -> Array:
            return np.concatenate(blocks, 1, dtype=dtype)

        laplacian = self.warp_numbers(rows, LAPLACIAN, dtype)
        additive = self.warp_numbers(rows, ADDITIVE, dtype)
        linear = self.warp_numbers(rows, DOT_PRODUCT, dtype)
        # The origin of a category is a level of its own, which mismatches every real level.
        norms = abs(additive).sum(1, keepdims=True) + weights.mismatch_costs[ADDITIVE].sum()
        codes = rows.codes if rows.codes.size or laplacian.size else ones
        weighted_bags = zip(weights.bag_weights, rows.bags, strict=True)
        return KernelInputs(
            join_columns(NUMBER_SCALE * laplacian, codes),
            join_columns(NUMBER_SCALE * self.compute_smooth_coordinates(rows, dtype), codes),
            join_columns(NUMBER_SCALE * additive, codes),
            join_columns(linear, rows.vectors * weights.vector_scales[1], norms / 2, ones),
            tuple((weight**0.5 * bag).tocsr() for weight, bag in weighted_bags),
        )

    def _build_profiles(self) -> list[_Profile]:
        """Return the Laplacian, smooth and additive sub-kernels as functions of a distance.

        The smooth one takes the squared Euclidean distance r², and the others the L1 distance d.
        """
        a = self.weights.amplitudes

        def laplacian_profile(distance: Array) -> Array:
            """Return a₀ exp(−d) + a₁ exp(−4d) for the L1 `distance` d."""
            decay = np.exp(-np.minimum(distance, MAX_DISTANCE))
            values: Array = a[0] * decay + a[1] * decay**4
            return values

        def smooth_profile(square: Array) -> Array:
            """Return (a₂ + a₃(1 + r)) exp(−r) + a₄ exp(−r² / 4) for the squared distance r²."""
            r = np.sqrt(square + SQUARED_DISTANCE_OFFSET)
            values: Array = (a[2] + a[3] + a[3] * r) * np.exp(-r) + a[4] * np.exp(square * -0.25)
            return values

        return [laplacian_profile, smooth_profile, lambda distance: -0.5 * distance]

    def _build_spec(self, sub_kernel: int, profile: _Profile) -> KernelSpec:
        """Describe the scalar function `profile` of a weighted distance, for code generation.

        `sub_kernel` selects the distance: squared Euclidean for `SMOOTH`, and otherwise L1.
        """
        weights = self.weights
        is_smooth = sub_kernel == SMOOTH
        n_numbers = weights.warp_increments.shape[1] + is_smooth * weights.vector_scales.shape[1]
        number_weights = np.full(n_numbers, NUMBER_SCALE ** -(1 + is_smooth))
        term_weights = np.r_[number_weights, weights.mismatch_costs[sub_kernel]]
        if not (weights.warp_increments.size or weights.mismatch_costs.size):
            term_weights = np.r_[term_weights, 0.0]  # for the placeholder column of ones
        return KernelSpec(_CAPPED_L2 if is_smooth else _CAPPED_L1, term_weights, profile)

    @functools.cached_property
    def distance_specs(self) -> list[KernelSpec]:
        """The formulas of the Laplacian, smooth and additive sub-kernels, for code generation."""
        return [self._build_spec(i, profile) for i, profile in enumerate(self._build_profiles())]

    def build_tiles(self, X: KernelInputs, Y: KernelInputs) -> Tiles:
        """Return k(X, Y) as a lazy matrix of blocks, in the precision of the inputs.

        It sums the three distance sub-kernels, whose inputs are the first three fields of `X` and
        `Y`, a dense dot product, and a sparse one for each column's word or k-mer counts (`bags`).
        """
        arguments = zip(self.distance_specs, X[:3], Y[:3], strict=True)
        terms: list[Tiles] = [build_dense_tiles(spec, A, B) for spec, A, B in arguments]
        terms.append(build_dense_tiles(LINEAR, X.dot_product, swap_last_columns(Y.dot_product)))
        terms += [SparseTiles(LINEAR, A, B) for A, B in zip(X.bags, Y.bags, strict=True)]
        return SumTiles(terms)

    def compute_diagonal(self, X: KernelInputs) -> Array:
        """Return k(x, x) for each row of X."""
        diagonal = sum(profile(np.zeros(())) for profile in self._build_profiles())
        bag_norms = sum(np.asarray(bag.multiply(bag).sum(axis=1)).ravel() for bag in X.bags)
        products = np.einsum("ij,ij->i", X.dot_product, swap_last_columns(X.dot_product))
        return np.asarray(diagonal + bag_norms + products)

    def build_distance_tiles(self, sub_kernel: int, X: KernelInputs, Y: KernelInputs) -> Tiles:
        """Return the distances between `X` and `Y` as a lazy matrix, for the index `sub_kernel`.

        They are squared Euclidean distances for `SMOOTH`, and otherwise L1 distances.
        """
        spec = self._build_spec(sub_kernel, lambda distance: distance)
        return build_dense_tiles(spec, X[:3][sub_kernel], Y[:3][sub_kernel])


def swap_last_columns(dot_product_inputs: Array) -> Array:
    """Swap the last two columns of `dot_product_inputs`, which are ‖z‖₁ / 2 and 1.

    A dot product of an original row with a swapped one then includes (‖z‖₁ + ‖z′‖₁) / 2, the part
    of the additive sub-kernel that is not a distance.
    """
    return np.concatenate([dot_product_inputs[:, :-2], dot_product_inputs[:, :-3:-1]], 1)
