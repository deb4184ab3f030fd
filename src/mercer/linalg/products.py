"""Matrix products and reductions: on the device, or in batches on the thread pool."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from mercer.backends import lapack
from mercer.backends.arrays import Array, ArrayOrTensor, Tensor
from mercer.backends.runtime.device import (
    get_current_device,
    get_task_scale,
    is_tensor,
    move_like,
    to_device,
    to_numpy,
)
from mercer.backends.runtime.threads import get_thread_count, parallel_map
from mercer.backends.summation import sum_batches

# Work is counted in multiplications.
#: The most work of one task, so that Ctrl-C is handled within a second.
MAX_TASK_WORK = 4e9
_MIN_PARALLEL_WORK = 1e7  # below this, dispatch to the thread pool costs more than it saves
_READ_WORK = 20  # the cost of reading one number from memory
_MIN_DEVICE_DIMENSION = 64  # a product with a smaller dimension does not repay the transfer
_MAX_PARTIAL_SUM_COLUMNS = 1000  # for more, adding the batches' own cross products is too slow

#: Returns ``M[batch]`` for a matrix M that need not be in memory as a whole.
type RowGetter = Callable[[slice], ArrayOrTensor]


def _split_into_tasks(n_items: int, work_per_item: float) -> list[slice]:
    """Split `range(n_items)` into slices: one for each thread, or more if those are too long.

    `work_per_item` is in multiplications. A small total gives one slice.
    """
    work = n_items * work_per_item
    n_tasks = 1 if work < _MIN_PARALLEL_WORK else max(get_thread_count(), int(work / MAX_TASK_WORK))
    task_size = max(1, -(-n_items // n_tasks))
    return [slice(start, start + task_size) for start in range(0, n_items, task_size)]


def sum_over_rows(
    compute_term: Callable[[slice], Array], n_rows: int, work_per_row: float
) -> Array:
    """Sum `compute_term(batch)` over slices that cover `n_rows` rows.

    The batch size follows from `work_per_row`, in multiplications, and not from the thread count.
    """
    work_per_row /= get_task_scale()
    batch_size = max(n_rows / 16, _MIN_PARALLEL_WORK / 2 / work_per_row)
    batch_size = min(batch_size, MAX_TASK_WORK / work_per_row)
    return sum_batches(compute_term, n_rows, int(np.clip(batch_size, 512, 2**16)))


def dot(A: ArrayOrTensor, B: ArrayOrTensor, out: ArrayOrTensor | None = None) -> ArrayOrTensor:
    """Return A @ B in the array type of `B`, or write it to `out` and return that.

    `A` is a matrix, and `B` a matrix or a vector.
    """
    m, k = A.shape
    n = B.shape[1] if B.ndim == 2 else 1
    if get_current_device() and (
        is_tensor(A) or is_tensor(B) or min(m, k, n) >= _MIN_DEVICE_DIMENSION
    ):
        product = to_device(A) @ to_device(B)
        if out is None:
            return product if is_tensor(B) else to_numpy(product)
        out[...] = product if is_tensor(out) else to_numpy(product)
        return out
    if k * max(m, n) * (min(m, n) + _READ_WORK) < _MIN_PARALLEL_WORK:
        return np.asarray(np.matmul(A, B, out=out))
    if out is None and k > 4 * max(m, n, 512):  # the inner dimension is the one to split
        return sum_over_rows(lambda batch: A[:, batch] @ B[batch], k, m * (n + _READ_WORK))
    if out is None:
        out = np.empty((m, *B.shape[1:]), np.result_type(A, B))
    if n > m:
        tasks = _split_into_tasks(n, k * (m + _READ_WORK))
        parallel_map(lambda columns: np.matmul(A, B[:, columns], out=out[:, columns]), tasks)
    else:
        tasks = _split_into_tasks(m, k * (n + _READ_WORK))
        parallel_map(lambda rows: np.matmul(A[rows], B, out=out[rows]), tasks)
    return out


def dot_on_device(A: ArrayOrTensor, B: ArrayOrTensor) -> ArrayOrTensor:
    """Return A @ B as a tensor if there is a current device, and otherwise as a NumPy array."""
    return to_device(A) @ to_device(B) if get_current_device() else dot(A, B)


def sum_squares(A: ArrayOrTensor, axis: Literal[0, 1]) -> ArrayOrTensor:
    """Return the sums of the squares of the matrix `A` along `axis`."""
    if is_tensor(A):
        return (A * A).sum(axis)
    return np.einsum("ij,ij->i" if axis else "ij,ij->j", A, A)


def add_to_diagonal(A: ArrayOrTensor, values: Array) -> ArrayOrTensor:
    """Add `values` to the diagonal of the square matrix `A` in place, and return `A`."""
    if is_tensor(A):
        tensor: Tensor = A
        tensor.diagonal().add_(move_like(values, A))
    else:
        A.flat[:: len(A) + 1] += values
    return A


def compute_cross_product(n_columns: int, get_rows: RowGetter, n_rows: int) -> Array:
    """Compute MᵀM in batches, for a matrix M of shape (`n_rows`, `n_columns`).

    `get_rows(batch)` returns ``M[batch]``. Only the lower triangle of the result is valid. It is
    always a float64 NumPy array, so that the results of several processes can be added.
    """
    if device := get_current_device():
        H = device.zeros((n_columns, n_columns))
        batch_size = max(4 * device.max_tile_entries // n_columns, 64)
        for start in range(0, n_rows, batch_size):
            M = to_device(get_rows(slice(start, start + batch_size)))
            H.addmm_(M.T, M)
        return to_numpy(H)

    if n_columns > _MAX_PARTIAL_SUM_COLUMNS:  # the threads update strips of one accumulator
        accumulator = None
        batch_size = max(1024, 2**23 // n_columns)
        for start in range(0, max(n_rows, 1), batch_size):
            rows = lapack.as_lapack_matrix(get_rows(slice(start, start + batch_size)))
            if accumulator is None:
                accumulator = np.zeros((n_columns, n_columns), rows.dtype)
            lapack.add_cross_product(accumulator, rows)
        return np.asarray(accumulator, np.float64)

    def compute_term(batch: slice) -> Array:
        rows = get_rows(batch)
        return np.asarray(rows.T @ rows, np.float64)

    return sum_over_rows(compute_term, n_rows, n_columns * (n_columns / 2 + 50))
