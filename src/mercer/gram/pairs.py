"""The Gram matrix of two classes, whose within-class blocks are shared with the other pairs."""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.tiles.stored import StoredTiles
from mercer.gram.base import Gram, GramWrapper, accept_tensors


class PairGram(GramWrapper):
    """[[K₁₁, K₁₂], [K₂₁, K₂₂]] for the rows of one class and then another. Only K₁₂ is computed.

    Parameters
    ----------
    inner : Gram
        The full matrix of the pair.
    class_blocks : (ndarray, ndarray)
        K₁₁ and K₂₂, in float64.
    """

    def __init__(self, inner: Gram, class_blocks: tuple[Array, Array]) -> None:
        super().__init__(inner)
        self._class_blocks = class_blocks
        self._class_tiles = [StoredTiles(K) for K in class_blocks]
        self._class_starts = 0, len(class_blocks[0])

    def replace_inner(self, inner: Gram) -> Gram:
        """Return the two-class matrix `inner` with the same stored within-class blocks."""
        return PairGram(inner, self._class_blocks)

    def diag(self) -> Array:
        return self.inner.diag()

    def _split_by_class(self, index: Index) -> tuple[slice, slice] | None:
        """Return the slice of `index` for each class, or None if it is not sorted by class."""
        in_first_class = index < self._class_starts[1]
        n_first = np.count_nonzero(in_first_class)
        return (slice(n_first), slice(n_first, None)) if in_first_class[:n_first].all() else None

    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Return K[rows][:, cols], in `out` if that is given.

        If both indices are sorted by class, the within-class entries are read from stored blocks.
        """
        row_slices = self._split_by_class(rows)
        col_slices = self._split_by_class(cols)
        if not (row_slices and col_slices):
            return self.inner.compute_block(rows, cols, out)
        dtype = np.float32 if self.is_low_precision else np.float64
        K = np.empty((len(rows), len(cols)), dtype) if out is None else out
        for label, start in enumerate(self._class_starts):
            class_rows = row_slices[label]
            class_cols = col_slices[label]
            other_cols = col_slices[1 - label]
            self._class_tiles[label].compute_block(
                rows[class_rows] - start, cols[class_cols] - start, K[class_rows, class_cols]
            )
            if label and rows is cols:
                K[class_rows, other_cols] = K[other_cols, class_rows].T
            else:
                self.inner.compute_block(
                    rows[class_rows], cols[other_cols], K[class_rows, other_cols]
                )
        return K

    @accept_tensors
    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return K[rows][:, cols] @ V, computing only the entries between the two classes."""
        second_rows = rows >= self._class_starts[1]
        second_cols = cols >= self._class_starts[1]
        first_rows = ~second_rows
        out = np.empty((len(rows), *V.shape[1:]))
        class_masks = [(first_rows, ~second_cols), (second_rows, second_cols)]
        for (row_mask, col_mask), tiles, start in zip(
            class_masks, self._class_tiles, self._class_starts, strict=True
        ):
            out[row_mask] = tiles.matmul(
                V[col_mask], rows[row_mask] - start, cols[col_mask] - start
            )
        if rows is cols:  # K₁₂ is computed once for both off-diagonal blocks
            first_product, second_product = self.inner.matmul_both_sides(
                V[second_rows], V[first_rows], rows[first_rows], rows[second_rows]
            )
            out[first_rows] += first_product
            out[second_rows] += second_product
            return out
        for row_mask, col_mask in class_masks:
            out[row_mask] += self.inner.matmul(V[~col_mask], rows[row_mask], cols[~col_mask])
        return out
