"""A low-rank Gram matrix whose factor is recomputed, one batch of rows at a time."""

import functools
import math
from collections.abc import Callable

import numpy as np

from mercer.backends import lapack
from mercer.backends.arrays import Array, ArrayOrTensor, Index, as_slice
from mercer.backends.runtime.device import get_current_device, get_task_scale, is_tensor, to_numpy
from mercer.backends.runtime.threads import parallel_map
from mercer.backends.summation import sum_batches
from mercer.backends.tiles.base import Tiles
from mercer.gram.base import FactoredGram, accept_tensors
from mercer.linalg.products import dot, dot_on_device

_MIN_TRIANGULAR_RANK = 200  # from this rank, it pays to test whether M is triangular
_MIN_RETAINED_ROWS = 4096  # shorter batches are cheap to upload, and seldom requested again
# The largest entry of M for float32 tiles. M amplifies their rounding error, by more as the
# centers resemble each other.
_MAX_FLOAT32_MIXING = 3e4

#: Maps sample indices to the tiles of those samples against all the centers.
type TileFactory = Callable[[Index], Tiles]


def retain_batches(make_tiles: TileFactory, bytes_per_row: int, max_bytes: int) -> TileFactory:
    """Memoize `make_tiles` on the device, for long contiguous batches of samples.

    `make_tiles` maps sample indices to their lazily evaluated kernel matrix against the centers.
    Each pass over the rows requests the same batches, which are then uploaded only once. They are
    retained up to a total of `max_bytes`, counting `bytes_per_row` for each sample.
    """
    retained: dict[tuple[int, int], Tiles] = {}

    def get_tiles(rows: Index) -> Tiles:
        """Return ``make_tiles(rows)``, from the cache if that batch was retained."""
        if len(rows) < _MIN_RETAINED_ROWS or not isinstance(batch := as_slice(rows), slice):
            return make_tiles(rows)
        if (tiles := retained.get((batch.start, batch.stop))) is None:
            tiles = make_tiles(rows)
            n_retained = sum(stop - start for start, stop in list(retained))
            if tiles.device and (n_retained + len(rows)) * bytes_per_row <= max_bytes:
                retained[batch.start, batch.stop] = tiles
        return tiles

    return get_tiles if get_current_device() else make_tiles


class StreamedGram(FactoredGram):
    """K = Z Zᵀ with Z = T M. Only M is stored, so the samples may be on disk.

    Parameters
    ----------
    make_tiles : callable
        Maps `rows` to the tiles of T[rows], the kernel between those samples and all the centers.
    size : int
        The number of samples.
    mixing : ndarray or tensor of shape (n_centers, rank), or int
        M, or the number of centers if M is the identity.
    row_width : int
        The typical number of values in a sample, which limits the batch size.
    """

    streamed = True

    def __init__(
        self, make_tiles: TileFactory, size: int, mixing: ArrayOrTensor | int, row_width: int
    ) -> None:
        self._make_tiles = make_tiles
        self.size = size
        self._mixing = mixing
        self._row_width = row_width
        n_centers, self.rank = (mixing, mixing) if isinstance(mixing, int) else tuple(mixing.shape)
        self._center_indices = np.arange(n_centers)
        self._first_row_tiles = make_tiles(np.arange(1))  # stands for all in cost and precision
        self._row_cost = n_centers * self._first_row_tiles.entry_cost
        # A batch is limited in rows, in input values and in kernel entries. It still takes
        # megabytes, for which NumPy requests huge pages, which are far cheaper to touch.
        scale = get_task_scale()
        batch_size = min(
            2**17 * scale, 2**21 * min(scale, 8) // row_width, 2**26 * scale // n_centers
        )
        self._batch_indices = np.arange(min(max(64, batch_size), size))
        self.entry_cost = self.rank / 20
        self.is_low_precision = self._first_row_tiles.is_low_precision
        self.error_bound = np.inf if self.is_low_precision else 0.0

    def _apply_mixing(self, W: Array) -> Array:
        """Return M W, where M maps the feature weights `W` to coefficients on the centers."""
        return W if isinstance(self._mixing, int) else dot(self._mixing, W)

    def _apply_mixing_transpose(self, V: Array) -> Array:
        """Return Mᵀ V, where Mᵀ maps `V`, with a row for each kernel center, to the features."""
        return V if isinstance(self._mixing, int) else dot(self._mixing.T, V)

    def _load_batch(self, rows: Index) -> tuple[Tiles, Index]:
        """Return the lazy kernel matrix k(X[rows], centers), and the indices of all its rows."""
        return self._make_tiles(rows), self._batch_indices[: len(rows)]

    @functools.cached_property
    def _mixing_in_tile_dtype(self) -> ArrayOrTensor | int:
        """The map M from kernel values to features, in the kernel values' dtype if an array."""
        M = self._mixing
        return M.astype(self._first_row_tiles.dtype, copy=False) if isinstance(M, np.ndarray) else M

    @functools.cached_property
    def _triangular_mixing(self) -> tuple[Index, Array] | None:
        """An order of the centers and the lower triangular M[order]ᵀ, or None if there is none.

        M maps the kernel values at the centers to features.
        """
        M = self._mixing
        if not isinstance(M, np.ndarray) or self.rank < _MIN_TRIANGULAR_RANK:
            return None
        is_nonzero = M != 0
        used_centers = np.flatnonzero(is_nonzero.any(axis=1))
        first_nonzero_columns = is_nonzero.argmax(axis=1)[used_centers]
        if not np.array_equal(np.sort(first_nonzero_columns), np.arange(self.rank)):
            return None
        order = used_centers[np.argsort(first_nonzero_columns)]
        return order, np.array(M[as_slice(order)].T, self._first_row_tiles.dtype, order="C")

    def compute_device_factor(self, rows: Index) -> ArrayOrTensor:
        """Compute the features Z[rows] = k(X[rows], centers) M, on the current device if any."""
        if not get_current_device():
            return self.compute_factor(rows)
        T = self._make_tiles(rows).compute_device_block(np.arange(len(rows)), self._center_indices)
        return T if isinstance(self._mixing, int) else dot_on_device(T, self._mixing)

    def compute_factor(self, rows: Index) -> Array:
        """Compute the features Z[rows] = k(X[rows], centers) M, as a new NumPy array."""
        out = np.empty((len(rows), self.rank), self._first_row_tiles.dtype)
        triangular_mixing = self._triangular_mixing
        n_batches = max(2 * math.ceil(len(rows) / 2048), 1)
        batch_size = max(256, math.ceil(len(rows) / n_batches))

        def fill_batch(start: int) -> None:
            """Write the features of one batch of `rows`, from index `start`, to `out`."""
            batch = rows[start : start + batch_size]
            Z = out[start : start + batch_size]
            if get_current_device():
                Z[...] = to_numpy(self.compute_device_factor(batch))
            elif triangular_mixing:
                order, triangle = triangular_mixing
                self._make_tiles(batch).compute_block(np.arange(len(batch)), order, Z)
                lapack.multiply_triangular(Z, triangle)
            else:
                T = self._make_tiles(batch).compute_block(
                    np.arange(len(batch)), self._center_indices
                )
                M = self._mixing_in_tile_dtype
                Z[...] = T if isinstance(M, int) else dot(T, M)

        parallel_map(fill_batch, range(0, len(rows), batch_size))
        return out

    @accept_tensors
    def apply_factor_transpose(self, V: Array, rows: Index) -> Array:
        """Return Z[rows]ᵀ V for the features Z = k(X, centers) M, in batches of distinct `rows`."""

        def multiply_batch(batch: slice) -> Array:
            if not len(batch_rows := rows[batch]):
                return np.zeros((len(self._center_indices), *V.shape[1:]))
            T, tile_rows = self._load_batch(batch_rows)
            return T.transpose().matmul(V[batch], self._center_indices, tile_rows)

        total = sum_batches(multiply_batch, len(rows), len(self._batch_indices))
        return self._apply_mixing_transpose(total)

    def apply_normal_matrix(self, W: Array, F: Array, w: Array, rows: Index) -> Array:
        """Add Z[rows] W to `F` in place, and return Z[rows]ᵀ diag(w) F, for Z = k(X, centers) M."""
        if is_tensor(W):  # F is updated in place, so it cannot be copied to the host
            return super().apply_normal_matrix(W, F, w, rows)
        coef = self._apply_mixing(W)

        def multiply_batch(batch: slice) -> Array:
            T, tile_rows = self._load_batch(rows[batch])
            return T.apply_normal_matrix(coef, F[batch], w[batch], tile_rows, self._center_indices)

        total = sum_batches(multiply_batch, len(rows), len(self._batch_indices))
        return self._apply_mixing_transpose(total)

    @accept_tensors
    def apply_factor(self, W: Array, rows: Index) -> Array:
        """Return Z[rows] W for the features Z = k(X, centers) M, in the array type of `W`."""
        return self.evaluate_expansion(self._apply_mixing(W), rows)

    def evaluate_expansion(self, coef: Array, rows: Index) -> Array:
        """Return k(X[rows], centers) @ coef, computed in parallel batches of `rows`."""
        out = np.empty((len(rows), *coef.shape[1:]))
        batch_size = len(self._batch_indices)

        def fill_batch(start: int) -> None:
            batch = slice(start, start + batch_size)
            T, tile_rows = self._load_batch(rows[batch])
            out[batch] = T.matmul(coef, tile_rows, self._center_indices)

        parallel_map(fill_batch, range(0, len(rows), batch_size))
        return out

    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Return K[rows][:, cols] = Z[rows] Z[cols]ᵀ for the factor Z, in `out` if given."""
        shorter, longer = sorted((rows, cols), key=len)
        Z = self.compute_factor(shorter)
        K = dot(Z, Z.T) if rows is cols else self.apply_factor(Z.T, longer)
        K = K if longer is rows else K.T
        if out is None:
            return np.ascontiguousarray(K)
        out[...] = K
        return out

    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return K[rows][:, cols] @ V as Z[rows] (Z[cols]ᵀ V), in the array type of `V`."""
        return self.apply_factor(self.apply_factor_transpose(V, cols), rows)

    def diag(self) -> Array:
        return self._diagonal

    @functools.cached_property
    def _diagonal(self) -> Array:
        """The diagonal of K = Z Zᵀ: the squared norm of each row of Z."""
        batches = np.array_split(self.get_all_indices(), 1 + self.size // 1024)
        return np.concatenate([(self.compute_factor(batch) ** 2).sum(axis=1) for batch in batches])

    def estimate_leverage(self) -> Array:
        """Estimate each row's leverage score, up to a factor, as 1 / Σⱼ k(x, centerⱼ).

        Return ones if a sum is negative, or all are zero.
        """
        ones = np.ones(len(self._center_indices))
        density = self.to_float32().evaluate_expansion(ones, self.get_all_indices())
        if density.min() < 0 or not density.any():
            return super().estimate_leverage()
        return np.asarray(1 / np.maximum(density, 1e-3 * density.mean()))

    def estimate_product_cost(self, n_rows: int, n_cols: int) -> float:
        """Return the nominal nanoseconds to multiply an `n_rows` × `n_cols` block by a vector."""
        return float((n_rows + n_cols) * self._row_cost)

    def to_float32(self) -> StreamedGram:
        """Return the same matrix with float32 kernel values, or `self` if those are inaccurate."""
        return self._gram_float32

    @functools.cached_property
    def _gram_float32(self) -> StreamedGram:
        """The float32 counterpart, or `self` if already float32 or if that is inaccurate."""
        M = self._mixing
        max_mixing = 1 if isinstance(M, int) else max(M.max(), -M.min())
        if (
            self.is_low_precision
            or max_mixing > _MAX_FLOAT32_MIXING
            or not self._first_row_tiles.to_float32().error_bound < 1
        ):
            return self
        return StreamedGram(
            lambda rows: self._make_tiles(rows).to_float32(), self.size, M, self._row_width
        )
