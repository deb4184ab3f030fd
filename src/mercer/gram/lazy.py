"""A Gram matrix whose entries are computed, or read, each time that they are needed."""

import functools

import numpy as np

from mercer.backends.arrays import Array, ArrayOrTensor, Index
from mercer.backends.codegen.microkernels import compile_pairing
from mercer.backends.runtime import costs
from mercer.backends.runtime.device import Device
from mercer.backends.tiles.base import Tiles, check_finite_entries
from mercer.backends.tiles.dense import DenseTiles
from mercer.backends.tiles.rows import RowSource
from mercer.gram.base import Gram, accept_tensors

# The range of the largest diagonal entry in which float32 neither overflows nor underflows.
_MIN_FLOAT32_SCALE = 1e-12
_MAX_FLOAT32_SCALE = 1e12


class LazyGram(Gram):
    """The matrix that a kernel's `tiles` compute on demand, with its precomputed `diagonal`."""

    def __init__(self, tiles: Tiles, diagonal: Array) -> None:
        self.tiles = tiles
        self._diagonal = check_finite_entries(diagonal)
        self.size = len(diagonal)
        self.entry_cost = tiles.entry_cost
        self.error_bound = tiles.error_bound
        self.is_low_precision = tiles.is_low_precision

    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Compute K[rows][:, cols], in `out` if given. ``rows is cols`` marks it as symmetric."""
        return self.tiles.compute_block(rows, cols, out, symmetric=rows is cols)

    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return K[rows][:, cols] @ V in float64, in the array type of `V`."""
        return self.tiles.matmul(V, rows, cols, symmetric=rows is cols)

    @accept_tensors
    def matmul_both_sides(
        self, V: Array, U: Array, rows: Index, cols: Index
    ) -> tuple[Array, Array]:
        """Return K[rows][:, cols] @ V and K[cols][:, rows] @ U, computing each entry once."""
        return self.tiles.matmul_both_sides(V, U, rows, cols)

    def is_on_device(self) -> bool:
        """Return whether a PyTorch device computes the entries."""
        return self.tiles.device is not None

    def get_tensor_device(self) -> Device | None:
        """Return the PyTorch device that computes the entries, or None."""
        return self.tiles.device

    def get_row_source(self) -> RowSource | None:
        """Return the samples and compiled routines with which Numba code can compute rows of K.

        Return None except for a compiled kernel on dense float64 samples with few features.
        """
        tiles = self.tiles
        if type(tiles) is not DenseTiles or tiles.is_low_precision or tiles.spec.formula is None:
            return None
        if tiles.X.shape[1] > costs.COMPILED_DUAL_MAX_FEATURES:
            return None
        pairing_address = compile_pairing(tiles.spec.term, tiles.dtype).address
        return RowSource(
            tiles.X, self.get_all_indices(), pairing_address, *tiles.compiled_kernel[1:4]
        )

    def compute_device_block(self, rows: Index, cols: Index) -> ArrayOrTensor:
        """Return K[rows][:, cols], on the current device if there is one."""
        if self.is_on_device():
            return self.tiles.compute_device_block(rows, cols)
        return super().compute_device_block(rows, cols)

    def diag(self) -> Array:
        return self._diagonal

    def to_float32(self) -> Gram:
        """Return the same matrix in float32, or this one if that would be unsafe or no faster."""
        return self._gram_float32 or self

    @functools.cached_property
    def _gram_float32(self) -> Gram | None:
        """The float32 counterpart, or None if there is none that is both safe and faster."""
        if self.size < costs.FLOAT32_MIN_ROWS:
            return None
        if not _MIN_FLOAT32_SCALE < np.abs(self._diagonal).max() < _MAX_FLOAT32_SCALE:
            return None
        tiles_float32 = self.tiles.to_float32()
        return None if tiles_float32 is self.tiles else LazyGram(tiles_float32, self._diagonal)
