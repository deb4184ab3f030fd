"""Rows of a float64 kernel matrix, for a solver that requests them from compiled code."""

from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.codegen.microkernels import BLOCK_ROWS, PANEL_BYTES, call_routine
from mercer.backends.runtime.jit import jit_inline
from mercer.backends.tiles.dense_loop import allocate_aligned, pack_panels

_LANES = PANEL_BYTES // 8  # float64 values in a panel


class RowSource(NamedTuple):
    """The samples `X` and the fields of their `CompiledKernel`, for use in compiled code.

    Row i of the caller's matrix belongs to the sample ``X[samples[i]]``.
    """

    X: Array
    samples: Index
    pairing: int
    weights: Array
    profile: int
    constants: Array


@jit_inline
def get_row_buffer_shape(n_rows: int, n_columns: int) -> tuple[int, int]:
    """Return the shape of a buffer for `n_rows` × `n_columns` values, padded for SIMD blocks."""
    return n_rows + BLOCK_ROWS, -(-n_columns // _LANES) * _LANES


@jit_inline
def pack_column_samples(source: RowSource, cols: Index) -> Array:
    """Return ``source.X[cols]`` transposed into SIMD-width groups, as `write_rows` reads them."""
    n_panels = -(-len(cols) // _LANES)
    packed = allocate_aligned(n_panels * source.X.shape[1], _LANES, source.weights)
    pack_panels(source.X, cols, packed)
    return packed


@jit_inline
def write_rows(source: RowSource, rows: Index, cols: Index, packed: Array, out: Array) -> None:
    """Set out[i, j] = k(X[rows[i]], X[cols[j]]), for the samples X and the kernel k of `source`.

    `packed` is X[cols], from `pack_column_samples`. `out` has the shape that `get_row_buffer_shape`
    gives, and its spare rows may be overwritten.
    """
    X, _, pairing, weights, profile, constants = source
    block_rows = np.empty(BLOCK_ROWS, np.intp)
    n_panels = out.shape[1] // _LANES
    for row_start in range(0, len(rows), BLOCK_ROWS):
        for r in range(BLOCK_ROWS):
            block_rows[r] = rows[min(row_start + r, len(rows) - 1)]
        call_routine(
            pairing, (X, block_rows, packed, X.shape[1], n_panels, weights, out[row_start:])
        )
        call_routine(profile, (out[row_start:], BLOCK_ROWS * n_panels, constants))
