"""The R factor of a tall matrix's QR factorization, by Cholesky where that is accurate."""

import functools
from collections.abc import Callable

import numpy as np

from mercer.backends.arrays import Array, ArrayOrTensor
from mercer.backends.runtime.device import get_current_device, move_like, to_device, to_numpy
from mercer.backends.runtime.threads import run_interruptibly
from mercer.linalg.cholesky import try_cholesky
from mercer.linalg.products import RowGetter, add_to_diagonal, compute_cross_product

_MIN_RELATIVE_PIVOT = 1e-10  # of its diagonal entry; a smaller pivot has under six correct digits

#: Takes `function` and `merge`. It calls ``function(get_rows, n_rows)`` on each partition of the
#: rows of a matrix, and combines the results in pairs with `merge`.
type PartitionReducer = Callable[
    [Callable[[RowGetter, int], Array], Callable[[Array, Array], Array]], Array
]


def compute_triangular_root(
    get_rows: RowGetter, n_rows: int, penalties: ArrayOrTensor
) -> ArrayOrTensor:
    """Compute an upper triangular R with RᵀR = MᵀM + diag(`penalties`).

    M has `n_rows` rows, and `get_rows(batch)` returns ``M[batch]``. R has the array type of
    `penalties`.
    """
    R = compute_partitioned_root(lambda apply, _: apply(get_rows, n_rows), to_numpy(penalties))
    return move_like(R, penalties)


def compute_partitioned_root(reduce_partitions: PartitionReducer, penalties: Array) -> Array:
    """Compute an upper triangular R with RᵀR = MᵀM + diag(`penalties`), for a partitioned M.

    ``reduce_partitions(function, merge)`` calls ``function(get_rows, n_rows)`` on each partition of
    the rows of M, and merges the results. Forming MᵀM squares the condition number, so if that
    loses too many digits, a second pass computes R by Householder QR.
    """
    n_columns = len(penalties)
    H = reduce_partitions(functools.partial(compute_cross_product, n_columns), np.add)
    H = add_to_diagonal(np.require(H, requirements="W"), penalties)
    if factor := try_cholesky(H, _MIN_RELATIVE_PIVOT * H.diagonal()):
        return factor.lower.T
    R = reduce_partitions(functools.partial(_compute_r_in_batches, n_columns), _compute_stacked_r)
    return np.asfortranarray(_compute_stacked_r(R, np.diag(np.sqrt(penalties))))


def _compute_r_in_batches(n_columns: int, get_rows: RowGetter, n_rows: int) -> Array:
    """Compute the R factor of the (`n_rows`, `n_columns`) matrix that `get_rows` slices."""
    R = np.empty((0, n_columns))
    batch_size = max(2 * n_columns, 2**19 // n_columns)
    for start in range(0, n_rows, batch_size):
        R = _compute_stacked_r(get_rows(slice(start, start + batch_size)), R)
    return R


def _compute_stacked_r(top: ArrayOrTensor, bottom: ArrayOrTensor) -> Array:
    """Compute the R factor of the matrix with the rows of `top` above those of `bottom`."""
    if device := get_current_device():
        stacked = device.torch.cat([to_device(top), to_device(bottom)])
        return to_numpy(device.torch.linalg.qr(stacked, "r")[1])
    M = np.vstack([top, bottom])
    return np.asarray(run_interruptibly(lambda: np.linalg.qr(M, mode="r"), M.size * M.shape[1]))
