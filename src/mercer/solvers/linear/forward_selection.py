"""Forward selection: the few columns whose span best fits some targets."""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.threads import raise_if_canceled
from mercer.linalg.products import dot, sum_squares

_MIN_RELATIVE_RESIDUAL = 1e-12  # of its squared norm: a column with less is linearly dependent


def select_columns_greedily(H: Array, B: Array, max_columns: int) -> Index:
    """Select columns of A, each of which in turn most reduces ‖AX − Y‖².

    This is a Cholesky factorization of AᵀA whose pivots follow the residual.

    Parameters
    ----------
    H : ndarray of shape (n_columns, n_columns)
        AᵀA.
    B : ndarray of shape (n_columns, n_targets)
        AᵀY.
    max_columns : int
        Fewer are selected only if no other column reduces the error.

    Returns
    -------
    ndarray
        The indices in the order of selection. The first is always 0.
    """
    F = np.zeros((max_columns, len(H)))
    B = B.copy()
    residual = H.diagonal().copy()
    min_residual = _MIN_RELATIVE_RESIDUAL * residual
    selected: list[int] = []
    for rank in range(max_columns):
        raise_if_canceled()
        gains = sum_squares(B, 1) / np.where(residual > min_residual, residual, np.inf)
        pivot = int(gains.argmax()) if rank else 0
        if rank and not gains[pivot] > 0:
            break
        pivot_norm = np.sqrt(residual[pivot])
        F[rank] = (H[pivot] - dot(F[:rank].T, F[:rank, pivot])) / pivot_norm
        B -= np.outer(F[rank], B[pivot] / pivot_norm)
        residual -= F[rank] ** 2
        residual[pivot] = 0
        selected.append(pivot)
    return np.array(selected)
