"""The base class of matrices that are computed one tile at a time, and the loop over tiles."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from mercer.backends.arrays import Array, Index, Tensor
from mercer.backends.runtime import costs
from mercer.backends.runtime.device import Device, get_namespace, is_tensor, to_device, to_numpy
from mercer.backends.runtime.threads import count_available_threads, parallel_map

_MIN_PARALLEL_NANOSECONDS = 2e5  # less work does not repay waking a thread
_MAX_TASK_NANOSECONDS = 1e7  # Ctrl-C waits for the running tasks
_SIDE_MULTIPLE = 64  # tile sides are multiples of the widest SIMD panel
_TASK_BATCH_SIZE = 512  # tiles whose results are in memory at once
_CHEAP_ENTRY_COST = 4  # nanoseconds; below it, tile shapes are chosen for memory traffic
_VECTOR_COST = 0.02  # nanoseconds that each right-hand side adds to an entry of a product
_DEFAULT_TILE_ENTRIES = 2.0**18  # 2 MB of float64, about the size of a second-level cache


def _count_tasks(nanoseconds: float) -> int:
    """Return the number of tasks for `nanoseconds` of work: one or two for each usable thread."""
    if nanoseconds <= _MIN_PARALLEL_NANOSECONDS or (n_threads := count_available_threads()) == 1:
        return 1
    if nanoseconds > 5 * _MIN_PARALLEL_NANOSECONDS * n_threads:
        return 2 * n_threads
    return min(n_threads, int(2 * nanoseconds / _MIN_PARALLEL_NANOSECONDS))


def map_tiles[R](
    function: Callable[[slice, slice], R],
    shape: tuple[int, int],
    entry_cost: float,
    max_entries: float,
    lower: bool = False,
    on_cpu: bool = True,
    has_sums: bool = True,
) -> Iterator[R]:
    """Call `function` on each tile (block) of a matrix in parallel, and yield results in order.

    Parameters
    ----------
    function : callable
        Takes a tile's slice of rows and its slice of columns.
    shape : tuple of int
        The shape of the matrix.
    entry_cost : float
        The approximate nanoseconds per entry.
    max_entries : float
        The approximate maximum number of entries in a tile.
    lower : bool, default=False
        Whether to use square tiles and skip those above the diagonal.
    on_cpu : bool, default=True
        Whether the work runs on the CPU. If not, tiles are as large as possible, because each costs
        a GPU several launches and copies.
    has_sums : bool, default=True
        Whether the results are summed across columns. The column boundaries then do not depend on
        the thread count, so neither does the rounding.
    """
    m, n = shape
    area = min(max_entries, _MAX_TASK_NANOSECONDS / entry_cost)
    n_tasks = _count_tasks(m * n * entry_cost) if on_cpu else 1
    if lower:
        max_side = max(n / 12, 512 if entry_cost < _CHEAP_ENTRY_COST else 128) if on_cpu else n
        tile_height = tile_width = _choose_side_length(n, min(math.sqrt(area), max_side))
    else:
        max_height = min(
            max(m, 1), 512 if entry_cost < _CHEAP_ENTRY_COST else 1280, math.sqrt(area)
        )
        tile_width = _choose_side_length(n, max(area / max_height, 16))
        tile_height = _choose_side_length(m, area / tile_width)
        if n_tasks > 1 and not has_sums and n > m:
            n_column_tiles = math.ceil(n_tasks / math.ceil(m / tile_height))
            tile_width = _choose_side_length(n, min(tile_width, math.ceil(n / n_column_tiles)))
        if n_tasks > 1:
            n_row_tiles = math.ceil(n_tasks / math.ceil(n / tile_width))
            tile_height = _choose_side_length(m, min(tile_height, math.ceil(m / n_row_tiles)))
    tile_slices = (
        (slice(i, i + tile_height), slice(j, j + tile_width))
        for i in range(0, m, tile_height)
        for j in range(0, i + 1 if lower else n, tile_width)
    )

    def run_task(slices: tuple[slice, slice]) -> R:
        with np.errstate(all="ignore"):  # overflow is reported once, by `_check_finite`
            return function(*slices)

    while batch := list(itertools.islice(tile_slices, _TASK_BATCH_SIZE)):
        yield from parallel_map(run_task, batch)


class Tiles(ABC):
    """The matrix T[i, j] = k(xᵢ, yⱼ), any submatrix of which is computed on demand.

    A subclass implements `fill_tile`. The arguments `rows` and `cols` of all methods are index
    arrays that select the submatrix T[rows][:, cols].

    Attributes
    ----------
    dtype : numpy.dtype
        The type of the entries.
    entry_cost : float
        The approximate nanoseconds per entry. Only ratios of costs matter.
    is_low_precision : bool
        Whether any of the arithmetic is float32.
    error_bound : float
        If so, a bound on the error of an entry, which is infinite if none is known.
    is_finite : bool
        Whether the entries are known to be finite, so that they need no check.
    max_tile_entries : float
        The maximum number of entries that one call of `multiply_tile` should cover.
    device : Device or None
        The device that computes the entries, or None for Numba and NumPy.
    """

    dtype: np.dtype[np.floating] = np.dtype(np.float64)
    entry_cost = 1.0
    is_low_precision = False
    error_bound = 0.0
    is_finite = False
    max_tile_entries = _DEFAULT_TILE_ENTRIES
    device: Device | None = None

    @abstractmethod
    def fill_tile(self, rows: Index, cols: Index, out: Array) -> None:
        """Write T[rows][:, cols] to `out`, whose rows are contiguous, in the calling thread."""

    def compute_tile(self, rows: Index, cols: Index) -> Array:
        """Return T[rows][:, cols] as a new array, computed in the calling thread."""
        out = np.empty((len(rows), len(cols)), self.dtype)
        self.fill_tile(rows, cols, out)
        return out

    def compute_device_block(self, rows: Index, cols: Index) -> Tensor:
        """Return T[rows][:, cols] as a float64 tensor on the device. The indices may be tensors."""
        return to_device(self.compute_block(to_numpy(rows), to_numpy(cols)))

    def device_matmul(self, V: Tensor, rows: Index, cols: Index) -> Tensor:
        """Return T[rows][:, cols] @ V for a two-dimensional tensor. The indices may be tensors."""
        if not self.device:
            product = self.matmul(to_numpy(V), to_numpy(rows), to_numpy(cols), rows is cols)
            return to_device(product)
        rows, cols = self.device.to_index_tensors(rows, cols)
        strips = self.device.split_into_strips(len(rows), len(cols))
        return self.device.torch.cat(
            [self.compute_device_block(rows[strip], cols) @ V for strip in strips]
        )

    def multiply_tile(self, rows: Index, cols: Index, V: Array, U: Array) -> tuple[Array, Array]:
        """Return ``V @ T.T`` and ``U @ T`` for the block T = T[rows][:, cols], in this thread.

        `V` has shape (r, len(cols)) and `U` has shape (s, len(rows)). Either may have no rows.
        """
        if self.device:
            return self._multiply_strips(rows, cols, V, U)
        T = self.compute_tile(rows, cols)
        return V.astype(T.dtype, copy=False) @ T.T, U.astype(T.dtype, copy=False) @ T

    def _multiply_strips(self, rows: Index, cols: Index, V: Array, U: Array) -> tuple[Array, Array]:
        """Return ``V @ T.T`` and ``U @ T`` for T = T[rows][:, cols], in strips on the device."""
        device = self.device
        assert device is not None
        rows, cols = device.to_index_tensors(rows, cols)
        V_device = device.to_tensor(V)
        U_device = device.to_tensor(U)
        row_sums = device.empty((len(V), len(rows)))
        column_sums = device.zeros((len(U), len(cols)))
        for strip in device.split_into_strips(len(rows), len(cols)):
            T = self.compute_device_block(rows[strip], cols)
            row_sums[:, strip] = V_device @ T.T
            column_sums += U_device[:, strip] @ T
        return to_numpy(row_sums), to_numpy(column_sums)

    def to_float32(self) -> Tiles:
        """Return the same matrix in float32, or `self` if that would be no faster."""
        return self

    def compute_block(
        self, rows: Index, cols: Index, out: Array | None = None, symmetric: bool = False
    ) -> Array:
        """Return T[rows][:, cols], computed in parallel, in `out` if that is given.

        If the block is `symmetric`, its upper half is copied from the lower where that is cheaper.
        """
        result = np.empty((len(rows), len(cols)), self.dtype) if out is None else out
        is_mirrored = symmetric and self._scale_cost(self.entry_cost) > costs.MIRROR_MIN_COST

        def fill_block(row_slice: slice, column_slice: slice) -> None:
            self.fill_tile(rows[row_slice], cols[column_slice], result[row_slice, column_slice])
            self._check_finite(result[row_slice, column_slice])
            if is_mirrored and row_slice != column_slice:
                result[column_slice, row_slice] = result[row_slice, column_slice].T

        cost = self._scale_cost(max(self.entry_cost, costs.STORED_ENTRY_COST))
        list(
            map_tiles(
                fill_block,
                result.shape,
                cost,
                self.max_tile_entries,
                is_mirrored,
                not self.device,
                False,
            )
        )
        return result

    def matmul(self, V: Array, rows: Index, cols: Index, symmetric: bool = False) -> Array:
        """Return T[rows][:, cols] @ V in float64. A `symmetric` block takes half the work.

        If `V` is a tensor, so is the result, and the indices may be tensors too.
        """
        if is_tensor(V):
            product = self.device_matmul(V if V.ndim == 2 else V[:, None], rows, cols)
            return self._check_finite(product if V.ndim == 2 else product[:, 0])
        W = np.ascontiguousarray(np.atleast_2d(V.T), np.float64)
        out = np.zeros((len(W), len(rows)))

        def process_tile(row_slice: slice, column_slice: slice) -> list[tuple[slice, Array]]:
            """Multiply one block, and return the (slice of `out`, term) pairs left to add."""
            U = W[:, row_slice] if symmetric and row_slice != column_slice else out[:0, row_slice]
            row_sums, column_sums = self.multiply_tile(
                rows[row_slice], cols[column_slice], W[:, column_slice], U
            )
            if column_slice.stop - column_slice.start < len(cols):
                return (
                    [(row_slice, row_sums), (column_slice, column_sums)]
                    if len(column_sums)
                    else [(row_slice, row_sums)]
                )
            out[:, row_slice] = row_sums  # no other tile adds to these rows
            return []

        shape = (len(rows), len(cols))
        cost = self._scale_cost(self.entry_cost + _VECTOR_COST * len(W))
        for terms in map_tiles(
            process_tile, shape, cost, self.max_tile_entries, symmetric, not self.device
        ):
            for target, term in terms:
                out[:, target] += term
        return self._check_finite(out.T if V.ndim == 2 else out[0])

    def matmul_both_sides(
        self, V: Array, U: Array, rows: Index, cols: Index
    ) -> tuple[Array, Array]:
        """Return T @ V and Tᵀ @ U for T = T[rows][:, cols], whose entries are computed once."""
        V_rows, U_rows = (np.ascontiguousarray(np.atleast_2d(W.T), np.float64) for W in (V, U))
        row_sums = np.zeros((len(V_rows), len(rows)))
        column_sums = np.zeros((len(U_rows), len(cols)))

        def process_tile(
            row_slice: slice, column_slice: slice
        ) -> tuple[slice, slice, tuple[Array, Array]]:
            return (
                row_slice,
                column_slice,
                self.multiply_tile(
                    rows[row_slice],
                    cols[column_slice],
                    V_rows[:, column_slice],
                    U_rows[:, row_slice],
                ),
            )

        shape = (len(rows), len(cols))
        cost = self._scale_cost(self.entry_cost)
        max_entries = min(self.max_tile_entries, _DEFAULT_TILE_ENTRIES)
        for row_slice, column_slice, terms in map_tiles(
            process_tile, shape, cost, max_entries, on_cpu=False
        ):
            row_sums[:, row_slice] += terms[0]
            column_sums[:, column_slice] += terms[1]
        product = self._check_finite(row_sums.T if V.ndim == 2 else row_sums[0])
        return product, column_sums.T if U.ndim == 2 else column_sums[0]

    def apply_normal_matrix(self, V: Array, F: Array, w: Array, rows: Index, cols: Index) -> Array:
        """Add T @ V to `F` in place, and return Tᵀ diag(w) F, for T = T[rows][:, cols].

        With F = 0 this applies the matrix of the normal equations, for row weights `w`, to `V`.
        """
        F += self.matmul(V, rows, cols)
        return self.transpose().matmul(w[:, None] * F, cols, rows)

    def _scale_cost(self, cost: float) -> float:
        """Convert the CPU `cost` of an entry to nanoseconds on `device`."""
        return cost / self.device.task_scale if self.device else cost

    def transpose(self) -> Tiles:
        """Return a view of the transposed matrix."""
        return _TransposedTiles(self)

    def _check_finite(self, values: Array) -> Array:
        """Return `values`, or raise ValueError if any is infinite or NaN.

        The check is skipped for entries that are known to be finite, and in low precision.
        """
        return values if self.is_finite or self.is_low_precision else check_finite_entries(values)


class _TransposedTiles(Tiles):
    """The transpose of `inner`."""

    def __init__(self, inner: Tiles) -> None:
        self.inner = inner
        self.dtype = inner.dtype
        self.entry_cost = inner.entry_cost
        self.error_bound = inner.error_bound
        self.is_finite = inner.is_finite
        self.max_tile_entries = inner.max_tile_entries
        self.device = inner.device
        self.is_low_precision = inner.is_low_precision

    def fill_tile(self, rows: Index, cols: Index, out: Array) -> None:
        """Write the block [rows][:, cols] of the transpose of `inner` to `out`."""
        out[...] = self.inner.compute_tile(cols, rows).T

    def compute_device_block(self, rows: Index, cols: Index) -> Tensor:
        """Return the block [rows][:, cols] of the transpose of `inner`, as a float64 tensor."""
        return self.inner.compute_device_block(cols, rows).T

    def multiply_tile(self, rows: Index, cols: Index, V: Array, U: Array) -> tuple[Array, Array]:
        """Return ``V @ T.T`` and ``U @ T`` for the block T = innerᵀ[rows][:, cols]."""
        column_sums, row_sums = self.inner.multiply_tile(cols, rows, U, V)
        return row_sums, column_sums


def check_finite_entries(values: Array) -> Array:
    """Return the kernel `values` unchanged, or raise ValueError if any is infinite or NaN."""
    if not get_namespace(values).isfinite(values).all():
        raise ValueError(
            "The kernel overflows on these data: it gives infinity or NaN. Scale the features "
            "(StandardScaler), or lower gamma or degree."
        )
    return values


def _choose_side_length(length: int, max_side: float) -> int:
    """Return the side that splits `length` into nearly equal tiles of at most about `max_side`."""
    n_tiles = max(1, math.ceil(length / max(max_side, 1)))
    multiple = _SIDE_MULTIPLE if max_side >= _SIDE_MULTIPLE / 4 else 1
    return max(1, math.ceil(length / n_tiles / multiple)) * multiple
