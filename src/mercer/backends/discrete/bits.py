"""Binary samples packed into 64-bit words, and the counts of bits that two samples share."""

import numba
import numpy as np
from numba.extending import intrinsic
from scipy import sparse

from mercer.backends.arrays import Array, Index, Samples, as_contiguous
from mercer.backends.runtime.jit import IntrinsicDefinition, jit, jit_inline
from mercer.backends.tiles.base import Tiles

_PANEL_SAMPLES = 128  # samples whose bits are unpacked to bytes together
_MAX_BYTE_COUNT = 252  # the largest multiple of four that a byte can hold


@intrinsic  # type: ignore[untyped-decorator]
def popcount(_: object, word: numba.types.Integer) -> IntrinsicDefinition:
    """In compiled code, count the set bits of the integer `word`."""
    return numba.int64(word), lambda context, builder, signature, args: builder.ctpop(args[0])


def pack_bits(X: Samples) -> Array | None:
    """Pack each row of `X` into uint64 words. Return None if a value is neither 0 nor 1."""
    n_samples = X.shape[0]
    n_words = -(-X.shape[1] // 64)
    words = np.zeros((n_samples, n_words), np.uint64)
    if not sparse.issparse(X):
        return words if _pack_dense_rows(as_contiguous(X), words) else None
    if ((X.data != 0) & (X.data != 1)).any():
        return None
    rows = np.repeat(np.arange(n_samples), np.diff(X.indptr))
    bits = (X.indices % 64).astype(np.uint64)
    np.add.at(words.reshape(-1), rows * n_words + X.indices // 64, X.data.astype(np.uint64) << bits)
    return words


@jit
def _pack_dense_rows(X: Array, words: Array) -> bool:
    """Pack the dense rows of `X` into `words`, and return whether all values are 0 or 1."""
    for i in range(len(X)):
        n_nonbinary = 0
        for w in range((X.shape[1] + 63) // 64):
            word = np.uint64(0)
            entries = X[i, 64 * w : 64 * w + 64]
            for bit in range(len(entries)):
                word |= np.uint64(entries[bit] == 1) << np.uint64(bit)
                n_nonbinary += (entries[bit] != 0) & (entries[bit] != 1)
            words[i, w] = word
        if n_nonbinary:
            return False
    return True


class BitTiles(Tiles):
    """The matrix X Yᵀ of shared bit counts, for samples from `pack_bits`."""

    is_finite = True

    def __init__(self, X: Array, Y: Array) -> None:
        self.X = X
        self.Y = Y
        mean_set_bits = float(np.bitwise_count(X).sum() / len(X))
        # Nanoseconds per entry for the two loops.
        self._popcount_cost = 1 + X.shape[1] / 4
        self._set_bit_cost = 1 + mean_set_bits / 40
        self._unpacking_cost = 4 * X.shape[1] + 4 * mean_set_bits  # for each column of a tile
        self.entry_cost = min(self._popcount_cost, self._set_bit_cost)

    def compute_tile(self, rows: Index, cols: Index) -> Array:
        """Return the shared bit counts of X[rows] and Y[cols], by the cheaper of two loops."""
        set_bit_total = (len(rows) * self._set_bit_cost + self._unpacking_cost) * max(
            len(cols), _PANEL_SAMPLES
        )
        popcount_total = len(rows) * len(cols) * self._popcount_cost
        loop = _count_by_set_bits if set_bit_total < popcount_total else _count_by_popcount
        return loop(self.X, rows, self.Y, cols)

    def fill_tile(self, rows: Index, cols: Index, out: Array) -> None:
        """Write the shared bit counts of X[rows] and Y[cols] to `out`."""
        out[...] = self.compute_tile(rows, cols)


@jit
def _count_by_popcount(X: Array, rows: Index, Y: Array, cols: Index) -> Array:
    """Return the number of set bits in x & y, for each x in ``X[rows]`` and y in ``Y[cols]``."""
    out = np.empty((len(rows), len(cols)))
    for j in range(len(cols)):
        y = Y[cols[j]]
        for i in range(len(rows)):
            x = X[rows[i]]
            total = 0
            for w in range(len(x)):
                total += popcount(x[w] & y[w])
            out[i, j] = total
    return out


@jit_inline
def _append_set_bits(words: Array, out: Array, count: int) -> int:
    """Write the positions of the set bits of `words` to ``out[count:]``. Return the new count."""
    for w in range(len(words)):
        word = words[w]
        while word:
            remaining = word & (word - np.uint64(1))
            out[count] = 64 * w + popcount(word - remaining - np.uint64(1))
            word = remaining
            count = count + 1
    return count


@jit
def _count_by_set_bits(X: Array, rows: Index, Y: Array, cols: Index) -> Array:
    """Return the number of set bits in x & y, for each x in ``X[rows]`` and y in ``Y[cols]``.

    The time is proportional to the set bits of x. A panel (group) of samples of `Y` is unpacked to
    one byte per bit, and each set bit of x then adds one row of that panel.
    """
    out = np.zeros((len(rows), len(cols)))
    n_bits = 64 * X.shape[1]
    capacity = 0
    for i in range(len(rows)):
        capacity += 3
        for w in range(X.shape[1]):
            capacity += popcount(X[rows[i], w])
    # Each row's list is padded to a multiple of four with a bit position that no sample has.
    bit_positions = np.full(capacity, n_bits, np.uint32)
    offsets = np.zeros(len(rows) + 1, np.intp)
    for i in range(len(rows)):
        offsets[i + 1] = (_append_set_bits(X[rows[i]], bit_positions, offsets[i]) + 3) // 4 * 4
    column_bits = np.empty(n_bits, np.uint32)
    totals = np.empty(_PANEL_SAMPLES, np.uint8)
    for panel_start in range(0, len(cols), _PANEL_SAMPLES):
        panel = np.zeros((n_bits + 1, _PANEL_SAMPLES), np.uint8)
        n_columns = min(_PANEL_SAMPLES, len(cols) - panel_start)
        for j in range(n_columns):
            for p in range(_append_set_bits(Y[cols[panel_start + j]], column_bits, 0)):
                panel[column_bits[p], j] = 1
        for i in range(len(rows)):
            row = out[i, panel_start:]
            for start in range(offsets[i], offsets[i + 1], _MAX_BYTE_COUNT):
                for j in range(_PANEL_SAMPLES):
                    totals[j] = 0
                for p in range(start, min(start + _MAX_BYTE_COUNT, offsets[i + 1]), 4):
                    a = bit_positions[p]
                    b = bit_positions[p + 1]
                    c = bit_positions[p + 2]
                    d = bit_positions[p + 3]
                    for j in range(_PANEL_SAMPLES):
                        totals[j] += panel[a, j] + panel[b, j] + panel[c, j] + panel[d, j]
                for j in range(n_columns):
                    row[j] += totals[j]
    return out


@jit
def divide_by_unions(intersections: Array, row_sizes: Array, column_sizes: Array) -> Array:
    """Divide `intersections` in place by the sizes of the unions, which gives Jaccard indices.

    The union of sets i and j has row_sizes[i] + column_sizes[j] − intersections[i, j] elements. The
    result is 0 where both sets are empty.
    """
    for i in range(len(row_sizes)):
        for j in range(len(column_sizes)):
            union = row_sizes[i] + column_sizes[j] - intersections[i, j]
            intersections[i, j] /= union if union else 1.0
    return intersections
