"""Tiles that are read from a matrix in memory."""

import functools
import math
from collections.abc import Callable

import numpy as np

from mercer.backends.arrays import Array, Index, as_contiguous, as_read_only, flatten_strided
from mercer.backends.codegen.microkernels import BLOCK_ROWS
from mercer.backends.runtime.jit import compile_variant, jit
from mercer.backends.tiles.base import Tiles
from mercer.backends.tiles.dense_loop import add_weighted_rows, allocate_aligned, dot_block_rows

_BLOCK_COLUMNS = 512  # columns of a block of rows, which then stays in the first-level cache
_MAX_COLUMN_SPACING = (
    12  # up to this mean spacing, reading all the columns costs no more cache lines
)


class StoredTiles(Tiles):
    """T[i, j] = M[rows[i], columns[j]], for a finite float32 or float64 matrix `M`.

    `rows` and `columns` default to all. Sums are accumulated in float64 for either dtype.
    """

    is_finite = True
    max_tile_entries = math.inf

    def __init__(self, M: Array, columns: Index | None = None, rows: Index | None = None) -> None:
        if columns is not None and not ((columns >= 0) & (columns < M.shape[1])).all():
            raise ValueError(
                f"The matrix has {M.shape[1]} columns, but the model needs columns "
                f"{columns.min()} to {columns.max()}."
            )
        self._M = as_read_only(np.ascontiguousarray(M))
        self._columns = columns
        self._rows = rows
        self.entry_cost = M.itemsize / 12

    def _map_indices(self, rows: Index, cols: Index) -> tuple[Index, Index]:
        """Map indices of this matrix to indices of `M`."""
        rows = rows if self._rows is None else self._rows[rows]
        return rows, cols if self._columns is None else self._columns[cols]

    def fill_tile(self, rows: Index, cols: Index, out: Array) -> None:
        """Copy the stored entries [rows][:, cols] to `out`, whose rows are contiguous."""
        _compile_gather(self._M.dtype, out.dtype)(
            self._M, *self._map_indices(rows, cols), *flatten_strided(out)
        )

    def multiply_tile(self, rows: Index, cols: Index, V: Array, U: Array) -> tuple[Array, Array]:
        """Return ``V @ T.T`` and ``U @ T`` for the stored block T at `rows` and `cols`."""
        rows, cols = self._map_indices(rows, cols)
        if not len(V) and len(U) == 1 and len(cols):
            start = int(cols.min())
            stop = int(cols.max()) + 1
            if stop - start < _MAX_COLUMN_SPACING * len(cols):
                sums = _sum_row_ranges(self._M, rows, start, stop, as_contiguous(U[0]))
                return np.empty((0, len(rows))), sums[None, cols - start]
        return _multiply_submatrix(self._M, rows, cols, as_contiguous(V), as_contiguous(U))


class SymmetricTiles(StoredTiles):
    """A stored symmetric matrix. A product with few columns reads the contiguous rows instead."""

    def matmul(self, V: Array, rows: Index, cols: Index, symmetric: bool = False) -> Array:
        """Return T[rows][:, cols] @ V in float64. A `symmetric` block takes half the work.

        With fewer `cols` than `rows`, it reads the contiguous rows T[cols] instead.
        """
        if len(cols) < len(rows):
            return self.transpose().matmul(V, rows, cols)
        return super().matmul(V, rows, cols, symmetric)


@functools.cache
def _compile_gather(
    source_dtype: np.dtype[np.floating], target_dtype: np.dtype[np.floating]
) -> Callable[..., None]:
    """Compile the loop that copies a submatrix of `source_dtype` to an array of `target_dtype`."""
    return compile_variant(_gather_entries, f"{source_dtype} {target_dtype}")


def _gather_entries(M: Array, rows: Index, cols: Index, out: Array, stride: int) -> None:
    """Set ``out[i * stride + j] = M[rows[i], cols[j]]``."""
    for i in range(len(rows)):
        row = M[rows[i]]
        for j in range(len(cols)):
            out[np.uintp(i * stride + j)] = row[np.uintp(cols[j])]


@jit
def _sum_row_ranges(M: Array, rows: Index, start: int, stop: int, u: Array) -> Array:
    """Return ``u @ M[rows, start:stop]``. Four rows at a time are the fastest to read."""
    sums = np.zeros(stop - start)
    last_row = len(rows) - 1
    for i in range(0, len(rows), 4):
        j = min(i + 1, last_row)
        k = min(i + 2, last_row)
        m = min(i + 3, last_row)
        a = u[i]
        b = u[j] * (j > i)
        c = u[k] * (k > j)
        d = u[m] * (m > k)
        A = M[rows[i]]
        B = M[rows[j]]
        C = M[rows[k]]
        D = M[rows[m]]
        for t in range(len(sums)):
            column = np.uintp(start + t)
            sums[t] += a * A[column] + b * B[column] + c * C[column] + d * D[column]
    return sums


@jit
def _multiply_submatrix(
    M: Array, rows: Index, cols: Index, V: Array, U: Array
) -> tuple[Array, Array]:
    """Return ``V @ T.T`` and ``U @ T`` for T = M[rows][:, cols], which is read once."""
    m = len(rows)
    n = len(cols)
    row_sums = np.zeros((len(V), m))
    column_sums = np.zeros((len(U), n))
    block_width = -(-n // max(1, -(-n // _BLOCK_COLUMNS)))
    block = allocate_aligned(BLOCK_ROWS, block_width, V)
    u = np.empty(BLOCK_ROWS)
    sums = allocate_aligned(len(U), block_width, V)
    v = allocate_aligned(len(V), block_width, V)
    for column_start in range(0, n, max(block_width, 1)):
        n_columns = min(block_width, n - column_start)
        is_consecutive = True
        block_cols = cols[column_start : column_start + n_columns]
        for j in range(n_columns):
            is_consecutive &= block_cols[j] == block_cols[0] + j
        for k in range(len(V)):
            for j in range(block_width):
                v[k, j] = V[k, column_start + j] if j < n_columns else 0
        for row_start in range(0, m, BLOCK_ROWS):
            for r in range(BLOCK_ROWS):  # a short block repeats its last row, with weight zero
                source = M[rows[min(row_start + r, m - 1)]]
                for j in range(n_columns if is_consecutive else 0):
                    block[r, j] = source[np.uintp(block_cols[0] + j)]
                for j in range(0 if is_consecutive else n_columns):
                    block[r, j] = source[np.uintp(block_cols[j])]
            for k in range(len(V)):
                totals = dot_block_rows(block, v, k)
                for r in range(min(BLOCK_ROWS, m - row_start)):
                    row_sums[k, row_start + r] += totals[r]
            for k in range(len(U)):
                for r in range(BLOCK_ROWS):
                    u[r] = U[k, row_start + r] if row_start + r < m else 0
                add_weighted_rows(block, u, sums, k)
        for k in range(len(U)):
            for j in range(block_width):
                if j < n_columns:
                    column_sums[k, column_start + j] = sums[k, j]
                sums[k, j] = 0
    return row_sums, column_sums


@jit
def complete_rows_by_symmetry(out: Array, rows: Index, cache: Array, slots: Index) -> None:
    """Complete the given `rows` of a symmetric matrix in `out`, from the rows that are cached.

    Row j of the matrix is ``cache[slots[j]]``, or is not cached if ``slots[j] < 0``. On entry, each
    row of `out` starts with its entries in the uncached columns.
    """
    n = len(slots)
    # Column j is the source[j]-th of those that are not stored.
    source = np.empty(n, np.intp)
    n_uncached = 0
    for j in range(n):
        source[j] = n_uncached
        n_uncached = n_uncached + (slots[j] < 0)
    for i in range(len(rows)):
        for j in range(n - 1, -1, -1):
            out[i, np.uintp(j)] = out[i, np.uintp(source[j])]
    for j in range(n):
        for i in range(len(rows) if slots[j] >= 0 else 0):
            out[i, j] = cache[np.uintp(slots[j]), np.uintp(rows[i])]
