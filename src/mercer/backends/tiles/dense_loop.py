"""The compiled loop over the blocks of a dense tile, each of which stays in the L1 cache."""

from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.codegen.microkernels import BLOCK_ROWS, PANEL_BYTES, call_routine
from mercer.backends.codegen.transpose import TRANSPOSE_SIZE, transpose_rows
from mercer.backends.runtime.jit import jit, jit_inline
from mercer.backends.tiles.distance_expansion import DistanceExpansion

_PACKED_BYTES = 2**18  # a quarter to a half of the second-level cache
_FLUSH_ROWS = 32 * BLOCK_ROWS  # rows summed in the working precision before a float64 addition


class CompiledKernel(NamedTuple):
    """The addresses of a kernel's compiled routines, and the arrays that they take.

    Attributes
    ----------
    pairing : int
        The address of the pairing's routine.
    weights : ndarray of shape (n_features,)
        The weights of the pairing's terms.
    profile : int
        The address of the profile's routine.
    constants : ndarray
        The constants of the profile.
    expansion : DistanceExpansion
        Replaces the pairing's routine, if its address is not 0.
    """

    pairing: int
    weights: Array
    profile: int
    constants: Array
    expansion: DistanceExpansion


@jit_inline
def allocate_aligned(n_rows: int, n_columns: int, like: Array) -> Array:
    """Return a matrix of zeros, with the dtype of `like`, that starts on a cache line."""
    buffer = np.zeros(n_rows * n_columns + 16, like.dtype)
    offset = (-np.intp(buffer.ctypes.data) % 64) // like.itemsize
    return buffer[offset : offset + n_rows * n_columns].reshape(n_rows, n_columns)


@jit_inline
def pack_panels(B: Array, index: Index, packed: Array) -> None:
    """Copy the samples ``B[index]`` to `packed`, in the layout (panel, feature, lane).

    A panel is a group of samples, one in each SIMD lane. The last sample fills the remaining lanes.
    """
    n_features = B.shape[1]
    n_lanes = packed.shape[1]
    last = len(index) - 1
    for panel in range(len(packed) // n_features):
        for lane in range(0, n_lanes, TRANSPOSE_SIZE if n_features >= TRANSPOSE_SIZE else 1):
            j = panel * n_lanes + lane
            if n_features >= TRANSPOSE_SIZE:
                transpose_rows(B, index, j, packed, panel * n_features * n_lanes + lane)
            for f in range(n_features if n_features < TRANSPOSE_SIZE else 0):
                packed[np.uintp(panel * n_features + f), np.uintp(lane)] = B[
                    np.uintp(index[min(j, last)]), f
                ]


@jit_inline
def _scale_packed_samples(packed: Array, origin: Array, weights: Array) -> None:
    """Replace each sample y in `packed` by −2 · weights · (y − origin)."""
    for panel_start in range(0, len(packed), len(origin)):
        for f in range(len(origin)):
            center = origin[f]
            factor = -(weights[f] + weights[f])
            for lane in range(PANEL_BYTES // packed.itemsize):
                position = np.uintp(panel_start + f), np.uintp(lane)
                packed[position] = factor * (packed[position] - center)


@jit
def evaluate_dense_tile(
    A: Array,
    a_index: Index,
    B: Array,
    b_index: Index,
    kernel: CompiledKernel,
    out: Array,
    stride: int,
    U: Array,
    UT: Array,
    V: Array,
    VT: Array,
    row_weights: Array,
) -> None:
    """Evaluate T[i, j] = k(A[a_index[i]], B[b_index[j]]) in blocks, and store or multiply each.

    Each of the three outputs is skipped if its array is empty.

    Parameters
    ----------
    A, B : ndarray of shape (n_samples, n_features)
        The samples of the rows and of the columns, of one float dtype.
    a_index, b_index : ndarray of shapes (m,) and (n,)
    kernel : CompiledKernel
        The compiled routines that evaluate k.
    out : ndarray
        A flat array that receives ``out[i * stride + j] = T[i, j]``.
    stride : int
    U, UT : ndarray of shapes (s, m) and (s, n)
        ``UT += U @ T``.
    V, VT : ndarray of shapes (r, n) and (r, m)
        ``VT += V @ T.T``.
    row_weights : ndarray of shape (m,) or (0,)
        If not empty, ``row_weights * VT`` replaces `U`. Each block then spans all the columns.
    """
    pairing, weights, profile, constants, expansion = kernel
    m = len(a_index)
    n = len(b_index)
    n_features = A.shape[1]
    n_lanes = PANEL_BYTES // A.itemsize
    max_panels = max(1, min(_PACKED_BYTES // (PANEL_BYTES * n_features), 1024 // PANEL_BYTES))
    total_panels = max(1, -(-n // n_lanes))
    max_panels = total_panels if len(row_weights) else max_panels
    # Split the panels into as few groups as possible, of nearly equal size.
    n_panels = -(-total_panels // -(-total_panels // max_panels))
    group_size = n_panels * n_lanes
    packed = allocate_aligned(n_panels * n_features, n_lanes, A)
    block = allocate_aligned(BLOCK_ROWS, group_size, A)
    sums = allocate_aligned(len(U), group_size, A)
    v = allocate_aligned(len(V), group_size, A)
    rows = np.empty(BLOCK_ROWS, np.intp)
    u = np.empty(BLOCK_ROWS, A.dtype)
    column_norms = np.empty(group_size, A.dtype)
    values = np.empty(n_features, A.dtype)
    features = np.empty(n_features, np.intp)
    distance_routine, origin, limits, a_norms, b_norms, _ = expansion
    # Building a tuple of arrays updates atomic reference counts, so it is not done for each block.
    pairing_arguments = A, rows, packed, n_features, n_panels, weights, block
    profile_arguments = block, BLOCK_ROWS * n_panels, constants
    for column_start in range(0, n, group_size):
        n_columns = min(group_size, n - column_start)
        cols = b_index[column_start : column_start + n_columns]
        pack_panels(B, cols, packed)
        if distance_routine:
            for j in range(group_size):
                column_norms[j] = b_norms[cols[min(j, n_columns - 1)]]
            _scale_packed_samples(packed, origin, weights)
        for k in range(len(V)):
            for j in range(group_size):  # a short group repeats its last sample, with weight 0
                v[k, j] = V[k, column_start + j] if j < n_columns else 0
        sample_arguments = (
            pairing,
            A,
            rows,
            B,
            cols,
            packed,
            n_features,
            n_columns,
            n_panels,
            weights,
        )
        distance_arguments = (
            *sample_arguments,
            origin,
            limits,
            a_norms,
            column_norms,
            values,
            features,
            block,
        )
        for row_start in range(0, m, BLOCK_ROWS):
            n_rows = min(BLOCK_ROWS, m - row_start)
            for r in range(BLOCK_ROWS):
                rows[r] = a_index[row_start + min(r, n_rows - 1)]
            if distance_routine:
                call_routine(distance_routine, distance_arguments)
            else:
                call_routine(pairing, pairing_arguments)
            call_routine(profile, profile_arguments)
            if out.size:
                for r in range(n_rows):
                    for j in range(n_columns):
                        out[np.uintp((row_start + r) * stride + column_start + j)] = block[r, j]
            for k in range(len(V)):
                totals = dot_block_rows(block, v, k)
                for r in range(n_rows):
                    VT[k, row_start + r] += totals[r]
            for k in range(len(U)):
                for r in range(BLOCK_ROWS):
                    i = min(row_start + r, m - 1)
                    value = row_weights[i] * VT[k, i] if len(row_weights) else U[k, i]
                    u[r] = value if r < n_rows else 0
                add_weighted_rows(block, u, sums, k)
            if (row_start + BLOCK_ROWS) % _FLUSH_ROWS == 0 or row_start + BLOCK_ROWS >= m:
                for k in range(len(U)):
                    for j in range(n_columns):
                        UT[k, np.uintp(column_start + j)] += sums[k, j]
                        sums[k, j] = 0


@jit_inline
def add_weighted_rows(T: Array, u: Array, sums: Array, k: int) -> None:
    """Add ``u @ T`` to ``sums[k]``, for a block `T` of six rows."""
    a = u[0]
    b = u[1]
    c = u[2]
    d = u[3]
    e = u[4]
    f = u[5]
    for j in range(T.shape[1]):
        sums[k, j] += (
            a * T[0, j] + b * T[1, j] + c * T[2, j] + d * T[3, j] + e * T[4, j] + f * T[5, j]
        )


@jit_inline
def dot_block_rows(T: Array, v: Array, k: int) -> tuple[float, ...]:
    """Return ``T @ v[k]`` as a tuple, for a block `T` of six rows."""
    a = b = c = d = e = f = T.dtype.type(0)
    for j in range(T.shape[1]):
        x = v[k, j]
        a = a + x * T[0, j]
        b = b + x * T[1, j]
        c = c + x * T[2, j]
        d = d + x * T[3, j]
        e = e + x * T[4, j]
        f = f + x * T[5, j]
    return a, b, c, d, e, f
