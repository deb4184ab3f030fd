"""Gram matrices that cache their entries, for kernels that are expensive to recompute."""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime import costs
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.threads import parallel_map
from mercer.backends.tiles.base import Tiles
from mercer.backends.tiles.stored import StoredTiles, complete_rows_by_symmetry
from mercer.gram.base import FactoredGram, Gram, GramWrapper, SubGram, accept_tensors, is_streamed
from mercer.gram.repeated import RepeatedGram

_MAX_NEW_ROWS = 1600  # in a product; more than a working set means a one-time full gradient
_MIN_CAPACITY = 64  # rows; a smaller cache would only thrash
_MIRROR_BATCH_ROWS = 32  # new rows that one task fills from the columns of cached rows
_EVICTION_BATCH_ROWS = 128  # rows that are computed at once, in a temporary array
_PREFETCH_FRACTION = 0.45  # of the rows; for a larger block, full rows cost little more
_MAX_UNPACKED_VECTORS = 16  # BLAS packs a tile before a product, which pays only for more vectors


class CachedGram(GramWrapper):
    """The matrix `inner` behind a least-recently-used cache of `capacity` full rows.

    By symmetry, K[:, cols] @ V needs only the rows `cols`. An instance is not thread-safe: it
    serves one solver.
    """

    def __init__(self, inner: Gram, capacity: int) -> None:
        super().__init__(inner)
        # The operating system commits pages only as they are written.
        dtype = np.float32 if inner.is_low_precision else np.float64
        self._buffer = np.empty((capacity, self.size), dtype)
        self._tiles = StoredTiles(self._buffer)
        self._slot_of_row = np.full(self.size, -1)  # −1 if the row is not cached
        self._row_of_slot = np.full(capacity, -1)  # −1 if the slot is empty
        self._last_access = np.zeros(capacity, np.int64)
        self._clock = 0
        self._n_filled = 0

    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Return K[rows][:, cols], in `out` if that is given.

        The cache serves only a symmetric block (``rows is cols``) with at least half its rows
        cached, and only if `out` is None.
        """
        is_large = _PREFETCH_FRACTION * self.size < len(rows)
        if rows is cols and is_large and len(self._buffer) == self.size:
            self._load_rows(np.unique(rows))  # most of them will be needed
        slots = self._slot_of_row[rows]
        cached = np.flatnonzero(slots >= 0)
        missing = np.flatnonzero(slots < 0)
        if rows is not cols or out is not None or 2 * len(cached) < len(rows):
            return self.inner.compute_block(rows, cols, out)
        K = np.empty((len(rows), len(rows)), self._buffer.dtype)
        # Missing rows are read from an arbitrary cached slot, and then overwritten.
        self._tiles.compute_block(np.where(slots >= 0, slots, slots[cached[0]]), rows, K)
        if len(missing):
            K[missing] = self.inner.compute_block(rows[missing], rows)
        return K

    @accept_tensors
    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return K[rows][:, cols] @ V in float64, from the cached rows K[cols].

        Missing rows are added to the cache, unless there are more than `_MAX_NEW_ROWS`.
        """
        out = np.zeros((len(rows), *V.shape[1:]))
        is_missing = self._slot_of_row[cols] < 0
        if np.count_nonzero(is_missing) > _MAX_NEW_ROWS:
            out += self.inner.matmul(V[is_missing], rows, cols[is_missing])
            V = V[~is_missing]
            cols = cols[~is_missing]
        # Cached rows go first, so that they are used before they can be evicted.
        order = np.argsort(self._slot_of_row[cols] < 0, kind="stable")
        for start in range(0, len(cols), len(self._buffer)):
            batch = order[start : start + len(self._buffer)]
            out += self._tiles.transpose().matmul(V[batch], rows, self._load_rows(cols[batch]))
        return out

    def _load_rows(self, rows: Index) -> Index:
        """Cache `rows`, at most the capacity, and return their slots (buffer row indices)."""
        self._clock += 1
        slots = self._slot_of_row[rows]
        self._last_access[slots[slots >= 0]] = self._clock
        missing = rows[slots < 0]
        if not len(missing):
            return slots
        if self._n_filled + len(missing) <= len(self._buffer):
            new_slots = self._append_rows(missing)
        else:
            new_slots = self._replace_oldest_rows(missing)
        self._slot_of_row[missing] = new_slots
        self._row_of_slot[new_slots] = missing
        self._last_access[new_slots] = self._clock
        return self._slot_of_row[rows]

    def _append_rows(self, rows: Index) -> Index:
        """Compute the Gram matrix's `rows` into the next empty cache slots; return the slots."""
        slots = np.arange(self._n_filled, self._n_filled + len(rows))
        self._n_filled += len(rows)
        batch_size = max(self.size // 8, 256)  # later batches copy entries from earlier ones
        for start in range(0, len(rows), batch_size):
            batch_rows = rows[start : start + batch_size]
            batch_slots = slots[start : start + batch_size]
            self._compute_rows(batch_rows, self._buffer[batch_slots[0] : batch_slots[-1] + 1])
            self._slot_of_row[batch_rows] = batch_slots
        return slots

    def _replace_oldest_rows(self, rows: Index) -> Index:
        """Compute the Gram matrix's `rows` into the least recently used slots; return the slots."""
        self._n_filled = len(self._buffer)
        slots = np.argsort(self._last_access, kind="stable")[: len(rows)]
        evicted = self._row_of_slot[slots]
        self._slot_of_row[evicted[evicted >= 0]] = -1
        for start in range(0, len(slots), _EVICTION_BATCH_ROWS):
            batch = slice(start, start + _EVICTION_BATCH_ROWS)
            self._buffer[slots[batch]] = self.inner.compute_block(
                rows[batch], self.get_all_indices()
            )
        return slots

    def _compute_rows(self, rows: Index, out: Array) -> None:
        """Write K[rows] to `out`. Expensive entries are copied from cached rows, by symmetry."""
        n_cached = np.count_nonzero(self._slot_of_row >= 0)
        if self.entry_cost < costs.SYMMETRIC_CACHE_MIN_COST or 10 * n_cached < self.size:
            self.inner.compute_block(rows, self.get_all_indices(), out)
            return
        uncached = np.flatnonzero(self._slot_of_row < 0)
        self.inner.compute_block(rows, uncached, out[:, : len(uncached)])

        def mirror_batch(start: int) -> None:
            """Copy the cached columns into one batch of the new rows, from index `start`."""
            batch = slice(start, start + _MIRROR_BATCH_ROWS)
            complete_rows_by_symmetry(out[batch], rows[batch], self._buffer, self._slot_of_row)

        parallel_map(mirror_batch, range(0, len(rows), _MIRROR_BATCH_ROWS))

    def diag(self) -> Array:
        return self.inner.diag()

    def estimate_product_cost(self, n_rows: int, n_cols: int) -> float:
        """Return the nominal nanoseconds to multiply a cached `n_rows` × `n_cols` block."""
        return n_rows * n_cols * self._tiles.entry_cost

    def to_float32(self) -> Gram:
        """Return `self`: a float32 form would discard the cache."""
        return self


def add_row_cache(gram: Gram, max_bytes: int) -> Gram:
    """Return `gram` behind a row cache of up to `max_bytes`, or unchanged if that is no faster."""
    if isinstance(gram, RepeatedGram):  # its variables share the rows of their samples
        return gram.replace_inner(add_row_cache(gram.inner, max_bytes))
    n = gram.size
    capacity = min(n, max_bytes // (n * (4 if gram.is_low_precision else 8)))
    if (
        gram.estimate_product_cost(n, n) < costs.ROW_CACHE_MIN_COST * n * n
        or capacity < _MIN_CAPACITY
    ):
        return gram
    if is_streamed(gram) or gram.is_on_device() or isinstance(gram, CachedGram):
        return gram
    log_route("a cache of %d of %d rows", capacity, n)
    return CachedGram(gram, capacity)


class _MemoizedTiles(Tiles):
    """The tiles of `gram`, cached until they fill `max_bytes`.

    Full products partition the matrix in the same way each time, so a tile is identified by its
    first row, its first column and its shape.
    """

    max_tile_entries = 2.0**20
    entry_cost = costs.STORED_ENTRY_COST

    def __init__(self, gram: Gram, max_bytes: int) -> None:
        self._gram = gram
        self._remaining_bytes = max_bytes
        self._cache: dict[tuple[int, ...], Array] = {}

    def fill_tile(self, rows: Index, cols: Index, out: Array) -> None:
        """Write K[rows][:, cols] to `out`. Equal first indices mark a block on the diagonal."""
        self._gram.compute_block(rows, rows if rows[0] == cols[0] else cols, out)

    def compute_tile(self, rows: Index, cols: Index) -> Array:
        """Return K[rows][:, cols] from the cache, or compute it and cache it if it fits."""
        key = rows[0], len(rows), cols[0], len(cols)
        if (tile := self._cache.get(key)) is None:
            tile = super().compute_tile(rows, cols)
            if tile.nbytes <= self._remaining_bytes:
                self._cache[key] = tile
                self._remaining_bytes -= tile.nbytes
        return tile

    def multiply_tile(self, rows: Index, cols: Index, V: Array, U: Array) -> tuple[Array, Array]:
        """Return ``V @ T.T`` and ``U @ T`` for the cached block T = K[rows][:, cols]."""
        if not 1 < len(V) <= _MAX_UNPACKED_VECTORS:
            return super().multiply_tile(rows, cols, V, U)
        stored = StoredTiles(self.compute_tile(rows, cols))
        return stored.multiply_tile(np.arange(len(rows)), np.arange(len(cols)), V, U)


class TileCachedGram(SubGram):
    """The matrix `inner` for repeated full products, with `max_bytes` of its lower triangle."""

    def __init__(self, inner: Gram, max_bytes: int) -> None:
        super().__init__(inner, inner.get_all_indices())
        self._tiles = _MemoizedTiles(inner, max_bytes)

    @accept_tensors
    def __matmul__(self, V: Array) -> Array:
        """Return K @ V for the full matrix, from cached blocks of its lower triangle."""
        return self._tiles.matmul(V, self.index, self.index, symmetric=True)

    def estimate_product_cost(self, n_rows: int, n_cols: int) -> float:
        """Return the nominal nanoseconds to multiply a cached `n_rows` × `n_cols` block."""
        return n_rows * n_cols * self._tiles.entry_cost

    def to_float32(self) -> Gram:
        """Return `self`: a float32 form would discard the cache."""
        return self


def add_tile_cache(gram: Gram, max_bytes: int) -> Gram:
    """Return `gram` behind a cache of its blocks, for repeated products with the full matrix.

    Return it unchanged unless its entries are expensive and most of them fit in `max_bytes`.
    """
    n = gram.size
    entry_cost = gram.estimate_product_cost(n, n) / (n * n)
    if (
        entry_cost < costs.TILE_CACHE_MIN_COST
        or 3 * n * n > max_bytes  # three quarters of a float64 triangle
        or gram.is_on_device()
        or isinstance(gram, FactoredGram)
    ):
        return gram
    # Float32, where it is available, halves the cost of recomputing.
    is_worth_caching = entry_cost >= 2 * costs.TILE_CACHE_MIN_COST or gram.to_float32() is gram
    return TileCachedGram(gram, max_bytes) if is_worth_caching else gram
