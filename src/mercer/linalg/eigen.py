"""Dense eigenvalue and singular value decompositions, which Ctrl-C can interrupt."""

import numpy as np
from scipy.linalg.lapack import dsyevr

from mercer.backends.arrays import ArrayOrTensor
from mercer.backends.runtime.device import (
    get_current_device,
    get_namespace,
    get_task_scale,
    move_like,
    to_device,
    to_numpy,
)
from mercer.backends.runtime.threads import run_interruptibly, run_on_blas_threads
from mercer.linalg.products import dot

# cuSOLVER's eigh is reported to fail from about 25,000 rows, so larger matrices go to LAPACK.
_MAX_DEVICE_ENTRIES = 23_000**2
_MAX_PARTIAL_ROWS = 1000  # SciPy's partial eigensolver holds the GIL, so it must be brief
_MIN_RELATIVE_SINGULAR_VALUE = 1e-14  # of the largest; a smaller one is rounding error


def eigh(A: ArrayOrTensor, n_largest: int = 0) -> tuple[ArrayOrTensor, ArrayOrTensor]:
    """Return the eigenvalues of the symmetric `A`, ascending, and its eigenvectors in columns.

    If `n_largest` is positive, all but that many of the largest eigenvalues may be omitted.
    """
    n = len(A)
    work = n**3
    if (device := get_current_device()) and 0 < n**2 <= _MAX_DEVICE_ENTRIES:
        decompose = device.torch.linalg.eigh
        values, vectors = run_interruptibly(
            lambda: decompose(to_device(A)), work / get_task_scale()
        )
        return move_like(values, A), move_like(vectors, A)
    matrix = to_numpy(A)
    if 0 < 10 * n_largest < n < _MAX_PARTIAL_ROWS:
        values, vectors, n_found, _, info = dsyevr(matrix, range="I", il=n - n_largest + 1)
        if n_found == n_largest and not info:  # it can fail where eigenvalues cluster
            return move_like(values[:n_found], A), move_like(vectors[:, :n_found], A)
    values, vectors = run_on_blas_threads(lambda: np.linalg.eigh(matrix), work)
    return move_like(values, A), move_like(vectors, A)


def svd(A: ArrayOrTensor) -> tuple[ArrayOrTensor, ArrayOrTensor, ArrayOrTensor]:
    """Return U, s and Vᵀ of the thin decomposition A = U diag(s) Vᵀ, with s descending."""
    m, n = A.shape
    work = m * n * min(m, n)
    if (device := get_current_device()) and 0 < m * n <= _MAX_DEVICE_ENTRIES:
        decompose = device.torch.linalg.svd
        U, s, Vt = run_interruptibly(
            lambda: decompose(to_device(A), False), work / get_task_scale()
        )
    else:
        U, s, Vt = run_on_blas_threads(
            lambda: np.linalg.svd(to_numpy(A), full_matrices=False), work
        )
    return move_like(U, A), move_like(s, A), move_like(Vt, A)


def compute_pseudo_inverse(A: ArrayOrTensor) -> ArrayOrTensor:
    """Compute A⁺, with the singular values at the level of rounding error taken as zero."""
    U, s, Vt = svd(A)
    divisors = get_namespace(s).where(s > _MIN_RELATIVE_SINGULAR_VALUE * s[0], s, np.inf)
    return dot(Vt.T / divisors, U.T)
