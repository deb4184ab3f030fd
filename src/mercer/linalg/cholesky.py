"""The Cholesky factorization, the policy for adding jitter, and operations on its factors."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from mercer.backends import lapack
from mercer.backends.arrays import Array, ArrayOrTensor, Tensor
from mercer.backends.runtime.device import (
    get_current_device,
    get_namespace,
    is_tensor,
    move_like,
    to_device,
    to_numpy,
)
from mercer.backends.runtime.threads import raise_if_canceled
from mercer.linalg.products import MAX_TASK_WORK, sum_squares

# The jitter policy. The last attempt adds 2e10 times the first, which takes any caller from its
# rounding error to a jitter that would visibly change the result.
_JITTER_GROWTH = 30.0
_MAX_JITTER_ATTEMPTS = 8
_MAX_DEVICE_SOLVE_ROWS = 1024  # of a triangular matrix that is inverted by one solve
_STRIP_HEIGHT = 128  # rows that are copied at a time, to bound the temporary memory


class Cholesky:
    """The factorization A = L Lᵀ of a symmetric positive definite matrix.

    On the CPU it has the precision of A, and no method holds the GIL. With a current device the
    factor is float64, and stays there until a method needs it on the host. Methods return the
    array type of their argument or, if they have none, that of A.

    Parameters
    ----------
    A : ndarray or tensor of shape (n, n)
        Only the lower triangle is read. It may be overwritten.

    Attributes
    ----------
    jitter : float
        The jitter with which `factorize_with_jitter` succeeded, or 0.

    Raises
    ------
    numpy.linalg.LinAlgError
        If A is not positive definite.
    """

    jitter = 0.0

    def __init__(self, A: ArrayOrTensor) -> None:
        self._returns_tensors = is_tensor(A)
        if device := get_current_device():
            L, info = device.torch.linalg.cholesky_ex(to_device(A))
            if info:
                raise np.linalg.LinAlgError("The matrix is not positive definite.")
            self._factor = L
        else:
            self._factor = lapack.as_lapack_matrix(A if A.flags.writeable else A.copy())
            lapack.factorize_cholesky(self._factor)

    @functools.cached_property
    def _host_factor(self) -> Array:
        """L as a C-ordered NumPy array, whose upper triangle is undefined."""
        return to_numpy(self._factor.contiguous() if is_tensor(self._factor) else self._factor)

    def _to_input_type(self, result: ArrayOrTensor) -> ArrayOrTensor:
        """Return `result` as a tensor if the factorized matrix was one, else as a NumPy array."""
        return to_device(result) if self._returns_tensors else to_numpy(result)

    @functools.cached_property
    def lower(self) -> ArrayOrTensor:
        """The Cholesky factor L, with zeros above the diagonal. It is not a copy."""
        return self._factor if self._returns_tensors else lapack.clear_upper(self._host_factor)

    @property
    def pivots(self) -> Array:
        """The squared diagonal of L, always as a NumPy array."""
        return to_numpy(self._factor.diagonal()) ** 2

    @property
    def log_determinant(self) -> float:
        """The natural logarithm of the determinant of the factorized matrix."""
        return 2 * float(np.log(to_numpy(self._factor.diagonal()), dtype=np.float64).sum())

    def solve(self, B: ArrayOrTensor) -> ArrayOrTensor:
        """Return A⁻¹ B, for a vector or a matrix `B`."""
        return solve_with_root(self._factor.T if get_current_device() else self._host_factor.T, B)

    def compute_quadratic_forms(self, M: ArrayOrTensor) -> ArrayOrTensor:
        """Compute mᵀ A⁻¹ m for each row m of `M`."""
        whitened = np.array(to_numpy(M), self._host_factor.dtype, order="C")
        lapack.solve_triangular(whitened, self._host_factor)
        return move_like(sum_squares(whitened, 1), M)

    def compute_inverse_factor(self) -> ArrayOrTensor:
        """Compute L⁻¹, as a new matrix."""
        L = self._factor if get_current_device() else self._host_factor
        return self._to_input_type(invert_lower_triangle(L))

    def compute_inverse(self, clear: bool = True) -> ArrayOrTensor:
        """Compute the lower triangle of A⁻¹, which overwrites the factor.

        The upper triangle is zero if `clear`, and otherwise undefined.
        """
        if get_current_device():
            return self._to_input_type(self.invert_on_device().tril_())
        inverse = self._host_factor
        lapack.invert_factor(inverse)
        lapack.multiply_factor_by_transpose(inverse)
        return lapack.clear_upper(inverse) if clear else inverse

    def invert_on_device(self) -> Tensor:
        """Compute A⁻¹ as a tensor, of which only the lower triangle is valid."""
        inverse = _invert_lower_on_device(to_device(self._factor))
        strip_height = max(1024, len(inverse) // 8)
        # A strip of L⁻ᵀL⁻¹ needs only its own and later rows of L⁻¹, so it can be stored in place.
        for top in range(0, len(inverse), strip_height):
            end = top + strip_height
            inverse[top:end, :end] = inverse[top:, top:end].T @ inverse[top:, :end]
        return inverse

    def compute_inverse_diagonal(self, n_entries: int) -> ArrayOrTensor:
        """Compute the last `n_entries` entries of the diagonal of A⁻¹.

        They depend only on the trailing block of L, which is overwritten.
        """
        start = len(self._host_factor) - n_entries
        block = self._host_factor[start:, start:]
        lapack.invert_factor(block)
        diagonal = np.zeros(n_entries)
        for top in range(0, n_entries, _STRIP_HEIGHT):
            diagonal += sum_squares(np.tril(block[top : top + _STRIP_HEIGHT], top), 0)
        return self._to_input_type(diagonal)


def factorize_with_jitter(
    build_matrix: Callable[[float], ArrayOrTensor],
    initial_jitter: float,
    max_jitter: float = math.inf,
) -> Cholesky:
    """Factorize a matrix that rounding may have made indefinite, with increasing jitter.

    Parameters
    ----------
    build_matrix : callable
        Takes a jitter, and returns the matrix with that much added to its diagonal, in absolute
        or relative terms as the caller chooses. The matrix is overwritten.
    initial_jitter : float
        The jitter of the first attempt: about the rounding error of the matrix.
    max_jitter : float, optional
        No further attempt exceeds this. It is for callers that must detect an indefinite matrix.

    Returns
    -------
    Cholesky
        Its `jitter` is the value that succeeded.

    Raises
    ------
    numpy.linalg.LinAlgError
        If every attempt fails.
    """
    for attempt in range(_MAX_JITTER_ATTEMPTS):
        jitter = initial_jitter * _JITTER_GROWTH**attempt
        with suppress(np.linalg.LinAlgError):
            factor = Cholesky(build_matrix(jitter))
            factor.jitter = float(jitter)
            return factor
        if jitter * _JITTER_GROWTH > max_jitter:
            break
    raise np.linalg.LinAlgError(
        f"The matrix is not positive definite, even with jitter={jitter:g}."
    )


def estimate_rounding_jitter(diagonal: Array, n_rows: int) -> float:
    """Estimate the absolute jitter that covers the rounding of a float64 kernel matrix.

    The matrix has `n_rows` rows, and `diagonal` holds some or all of its diagonal entries.
    """
    return 4e-15 * math.sqrt(n_rows) * float(np.abs(diagonal).mean()) + 1e-300


def try_cholesky(A: ArrayOrTensor, min_pivots: Array) -> Cholesky | None:
    """Factorize `A`, or return None unless each pivot exceeds its entry of `min_pivots`.

    It is for callers that have a more stable method to fall back on. `A` may be overwritten.
    """
    with suppress(np.linalg.LinAlgError):
        factor = Cholesky(A)
        if (factor.pivots > min_pivots).all():
            return factor
    return None


def solve_with_root(R: ArrayOrTensor, B: ArrayOrTensor) -> ArrayOrTensor:
    """Return (RᵀR)⁻¹ B for an upper triangular `R`, in the precision of `R`."""
    if is_tensor(R) and (device := get_current_device()):
        solve_triangular = device.torch.linalg.solve_triangular
        columns = to_device(B.reshape(len(B), -1))
        solution = solve_triangular(R, solve_triangular(R.T, columns, upper=False), upper=True)
        return move_like(solution, B).reshape(B.shape)
    L = lapack.as_lapack_matrix(R.T)
    batch_size = max(32, int(MAX_TASK_WORK / max(len(R), 1) ** 2))
    rows = np.array(to_numpy(B).T, L.dtype, order="C", ndmin=2)
    for start in range(0, len(rows), batch_size):
        raise_if_canceled()
        lapack.solve_cholesky(L, rows[start : start + batch_size])
    return move_like(rows.T.reshape(B.shape), B)


def invert_lower_triangle(L: ArrayOrTensor) -> ArrayOrTensor:
    """Return the inverse of the lower triangle of `L`, as a new matrix."""
    if get_current_device():
        return move_like(_invert_lower_on_device(to_device(L)), L)
    inverse = lapack.as_lapack_matrix(L.copy())
    lapack.invert_factor(inverse)
    return lapack.clear_upper(inverse)


def _invert_lower_on_device(L: Tensor, out: Tensor | None = None) -> Tensor:
    """Write L⁻¹ to `out`, which must be zero, and return it.

    Recursion on halves skips most of the zeros that a solve with the identity would process.
    """
    out = L.new_zeros(L.shape) if out is None else out
    if len(L) <= _MAX_DEVICE_SOLVE_ROWS:
        solve_triangular = get_namespace(L).linalg.solve_triangular
        return out.copy_(solve_triangular(L, out.fill_diagonal_(1), upper=False))
    half = len(L) // 2
    leading = _invert_lower_on_device(L[:half, :half], out[:half, :half])
    trailing = _invert_lower_on_device(L[half:, half:], out[half:, half:])
    out[half:, :half] -= trailing @ (L[half:, :half] @ leading)
    return out
