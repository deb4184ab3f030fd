"""The Gram matrix of explicit features that are stored in memory."""

import functools

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, ArrayOrTensor, Index, Samples
from mercer.backends.codegen.pairings import LINEAR
from mercer.backends.gpu.tiles import build_dense_tiles
from mercer.backends.runtime.device import is_tensor, to_device
from mercer.backends.tiles.base import Tiles, check_finite_entries
from mercer.backends.tiles.sparse import SparseTiles
from mercer.gram.base import FactoredGram, Gram, accept_tensors
from mercer.linalg.products import dot

_MAX_GATHER_FRACTION = 0.25  # of the rows; copying more costs as much as a product with all of Z


def build_feature_gram(Z: Samples) -> FeatureGram:
    """Return Z Zᵀ, as a `FactoredGram` if `Z` is dense and has no more columns than rows."""
    return FeatureGram(Z) if sparse.issparse(Z) or Z.shape[1] > Z.shape[0] else StoredFactorGram(Z)


class FeatureGram(Gram):
    """K = Z Zᵀ for dense or sparse features `Z`. A product reads Z twice."""

    def __init__(self, Z: Samples) -> None:
        self.Z = Z
        self.size = Z.shape[0]
        self.rank = Z.shape[1]
        self._diagonal = check_finite_entries(LINEAR.compute_diagonal(Z))
        # The nominal nanoseconds to multiply one row of Z by a vector.
        self._row_cost = Z.nnz * 2 / self.size if sparse.issparse(Z) else 5 + Z.shape[1] / 2
        self._device_features = Z if sparse.issparse(Z) else to_device(Z)

    @functools.cached_property
    def _tiles(self) -> Tiles:
        """Z Zᵀ as lazily evaluated blocks."""
        make_tiles = SparseTiles if sparse.issparse(self.Z) else build_dense_tiles
        return make_tiles(LINEAR, self.Z, self.Z)

    @property
    def entry_cost(self) -> float:  # type: ignore[override]
        """The nominal nanoseconds per entry. For sparse Z, an estimate avoids a slow setup."""
        return 1.2 + self._row_cost / 20 if sparse.issparse(self.Z) else self._tiles.entry_cost

    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Return Z[rows] Z[cols]ᵀ for the features Z, in `out` if that is given."""
        return self._tiles.compute_block(rows, cols, out, symmetric=rows is cols)

    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return K[rows][:, cols] @ V as Z[rows] (Z[cols]ᵀ V), in the array type of `V`."""
        return self.apply_factor(self.apply_factor_transpose(V, cols), rows)

    @accept_tensors
    def apply_factor_transpose(self, V: Array, rows: Index) -> Array:
        """Return Z[rows]ᵀ V in the array type of `V`. The `rows` must be distinct."""
        if len(rows) < _MAX_GATHER_FRACTION * self.size:
            return _multiply_features(self._device_features[rows].T, V)
        padded = np.zeros((self.size, *V.shape[1:]))
        padded[rows] = V
        return _multiply_features(self._device_features.T, padded)

    @accept_tensors
    def apply_factor(self, W: Array, rows: Index) -> Array:
        """Return Z[rows] W in the array type of `W`."""
        if len(rows) < _MAX_GATHER_FRACTION * self.size:
            return _multiply_features(self._device_features[rows], W)
        return _multiply_features(self._device_features, W)[rows]

    def diag(self) -> Array:
        return self._diagonal

    def get_sparse_features(self) -> tuple[Samples, Index] | None:
        """Return the features Z and the indices of all rows if Z is sparse, and otherwise None."""
        return (self.Z, self.get_all_indices()) if sparse.issparse(self.Z) else None

    def is_on_device(self) -> bool:
        """Return whether the features are stored as a tensor on the device."""
        return is_tensor(self._device_features)

    def estimate_product_cost(self, n_rows: int, n_cols: int) -> float:
        """Return the nominal nanoseconds to multiply an `n_rows` × `n_cols` block by a vector."""
        return float((n_rows + n_cols) * self._row_cost)


class StoredFactorGram(FeatureGram, FactoredGram):
    """A `FeatureGram` that exposes its dense Z to solvers as a factor."""

    def compute_factor(self, rows: Index) -> Array:
        """Return the features Z[rows] as a new array, where K = Z Zᵀ."""
        return np.asarray(self.Z[rows])

    def compute_device_factor(self, rows: Index) -> ArrayOrTensor:
        """Return the features Z[rows], on the device if there is one, where K = Z Zᵀ."""
        return self._device_features[rows]


def _multiply_features(Z: Samples, V: Array) -> Array:
    """Return Z @ V as a NumPy array, for a sparse matrix, an array or a tensor `Z`."""
    return np.asarray(Z @ V) if sparse.issparse(Z) else dot(Z, V)
