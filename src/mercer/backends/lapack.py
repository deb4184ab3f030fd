"""In-place LAPACK and BLAS routines, in float32 or float64, that release the GIL.

SciPy's Python wrappers hold the GIL and copy a block of a matrix, so two threads could neither
factorize two matrices nor share one. Matrices here have contiguous rows, and a symmetric or
triangular one is stored in its lower triangle. Fortran sees each as its transpose. Large matrices
are split into strips, which the threads share and between which Ctrl-C is handled. Most callers
should use `mercer.linalg.cholesky`.
"""

import ctypes
import functools
import math
from collections.abc import Callable

import numpy as np
from numba.extending import get_cython_function_address
from scipy.linalg import cython_blas

from mercer.backends.arrays import Array
from mercer.backends.runtime.threads import count_available_threads, parallel_map

_MAX_SINGLE_STRIP_ROWS = 600  # a smaller matrix does not repay the dispatch to several threads
_MAX_TRTRI_ROWS = 128  # a larger triangle is inverted faster by recursion on its halves
_TASK_ROW_MULTIPLE = 48  # the height of a task is a multiple of this, which suits BLAS's kernels
_BLAS_ROUTINES = ("gemm", "syrk", "trsm", "trmm", "trsv")
#: The integer type of SciPy's Cython BLAS and LAPACK, which has 64 bits in an ILP64 build.
_BlasInt = {4: ctypes.c_int32, 8: ctypes.c_int64}[cython_blas._blas_int_size()]  # noqa: SLF001


def as_lapack_matrix(A: Array) -> Array:
    """Return `A` in C order, as float32 if it is that and else float64. Copy only if needed."""
    return np.ascontiguousarray(A, np.float32 if A.dtype == np.float32 else np.float64)


@functools.cache
def _load_routine(name: str, n_arguments: int) -> Callable[..., None]:
    """Return SciPy's routine `name`, such as "dgemm", as a function of `n_arguments` pointers."""
    library = "blas" if name[1:] in _BLAS_ROUTINES else "lapack"
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)


def _call_routine(name: str, *arguments: object) -> None:
    """Call the routine `name`, such as "gemm", in the precision of the first array in `arguments`.

    Numbers are passed by reference, and the leading dimension is inserted after each array.
    """
    first_array = next(argument for argument in arguments if isinstance(argument, np.ndarray))
    is_float32 = first_array.dtype == np.float32
    real_type = ctypes.c_float if is_float32 else ctypes.c_double
    pointers: list[object] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            leading_dimension = max(argument.strides[0] // argument.itemsize, argument.shape[1], 1)
            pointers += [argument.ctypes.data, ctypes.byref(_BlasInt(leading_dimension))]
        elif isinstance(argument, int):
            pointers.append(ctypes.byref(_BlasInt(argument)))
        elif isinstance(argument, float):
            pointers.append(ctypes.byref(real_type(argument)))
        else:
            pointers.append(argument)
    _load_routine(("s" if is_float32 else "d") + name, len(pointers))(*pointers)


def _call_on_triangle(name: str, A: Array, *flags: bytes) -> None:
    """Apply the LAPACK routine `name` in place to the lower triangle of `A`, or raise LinAlgError.

    `flags` are the routine's character arguments after UPLO.
    """
    info = _BlasInt(0)
    _call_routine(name, b"U", *flags, len(A), A, ctypes.byref(info))
    if info.value:
        raise np.linalg.LinAlgError("The matrix is not positive definite.")


def _get_strip_size(n_rows: int) -> int:
    """Return the rows per block in blocked algorithms on a square matrix of `n_rows` rows.

    It does not depend on the thread count, so neither does the rounding.
    """
    if n_rows <= _MAX_SINGLE_STRIP_ROWS:
        return max(n_rows, 1)
    return 192 if n_rows < 4000 else 512


def _get_task_height(n_rows: int, strip_size: int) -> int:
    """Return the rows per task: `strip_size`, or fewer to share `n_rows` among all the threads."""
    n_multiples = math.ceil(n_rows / count_available_threads() / _TASK_ROW_MULTIPLE)
    return min(strip_size, _TASK_ROW_MULTIPLE * max(1, n_multiples))


def add_cross_product(C: Array, M: Array, scale: float = 1.0) -> None:
    """Add `scale` · MᵀM to the lower triangle of `C`."""
    strip_size = _get_strip_size(len(C))

    def update_strip(top: int) -> None:
        """Update the block of rows of `C` that starts at row `top`."""
        strip = C[top : top + strip_size]
        columns = M[:, top : top + strip_size]
        _call_routine("gemm", b"N", b"T", top, len(strip), len(M), scale, M, columns, 1.0, strip)
        _call_routine("syrk", b"U", b"N", len(strip), len(M), scale, columns, 1.0, strip[:, top:])

    parallel_map(update_strip, range(0, len(C), strip_size)[::-1])  # the longest strips first


def solve_triangular(B: Array, L: Array) -> None:
    """Overwrite `B` with B L⁻ᵀ, for a lower triangular `L`."""
    _call_routine("trsm", b"L", b"U", b"T", b"N", len(L), len(B), 1.0, L, B)


def multiply_triangular(B: Array, L: Array) -> None:
    """Overwrite `B` with B Lᵀ, for a lower triangular `L`."""
    _call_routine("trmm", b"L", b"U", b"T", b"N", len(L), len(B), 1.0, L, B)


def solve_cholesky(L: Array, B: Array) -> None:
    """Overwrite `B`, which has a right-hand side in each row, with B (L Lᵀ)⁻¹."""
    if len(B) == 1:  # potrs would copy L into BLAS's packed layout, twice
        for operation in (b"T", b"N"):  # the column's leading dimension, 1, is the increment
            _call_routine("trsv", b"U", operation, b"N", len(L), L, B.reshape(-1, 1))
        return
    _call_routine("potrs", b"U", len(L), len(B), L, B, ctypes.byref(_BlasInt()))


def factorize_cholesky(A: Array) -> None:
    """Overwrite the lower triangle of `A` with L, where A = L Lᵀ, or raise LinAlgError."""
    strip_size = _get_strip_size(len(A))
    _call_on_triangle("potrf", A[:strip_size, :strip_size])
    for start in range(0, len(A) - strip_size, strip_size):
        _eliminate_panel(A[start:, start:], strip_size)


def _eliminate_panel(A: Array, size: int) -> None:
    """Take one step of a right-looking blocked Cholesky factorization of `A`.

    The leading `size` × `size` block must be factorized. This solves for the panel below it,
    subtracts the panel's square from the trailing matrix, and factorizes the next diagonal block.
    """
    pivot_block = A[:size, :size]
    panel = A[:, :size]
    height = _get_task_height(len(A) - size, size)
    parallel_map(
        lambda top: solve_triangular(panel[top : top + height], pivot_block),
        range(size, len(A), height),
    )
    tops = range(size, len(A), size)
    # Whole strips are the fastest, so they are split only if the threads would not all have work.
    tile_width = size * max(1, len(tops) ** 2 // (2 * count_available_threads()))

    def update_tile(corner: tuple[int, int]) -> None:
        """Update the trailing block at `corner` (top row, left column); factorize the first one."""
        top, left = corner
        rows = panel[top : top + size]
        if left < top:
            tile = A[top : top + size, left : min(left + tile_width, top)]
            shape = tile.shape[::-1]
            _call_routine("gemm", b"T", b"N", *shape, size, -1.0, panel[left:], rows, 1.0, tile)
            return
        tile = A[top : top + size, top : top + size]
        _call_routine("syrk", b"U", b"T", len(rows), size, -1.0, rows, 1.0, tile)
        if top == size:
            _call_on_triangle("potrf", tile)

    off_diagonal = [(top, left) for top in tops for left in range(size, top, tile_width)]
    off_diagonal.sort(key=lambda corner: -min(tile_width, corner[0] - corner[1]))  # widest first
    parallel_map(update_tile, [(size, size), *off_diagonal, *((top, top) for top in tops[1:])])


def invert_factor(L: Array) -> None:
    """Overwrite the lower triangular `L` with its inverse.

    Recursion on halves leaves the work to matrix products, at twice the speed of LAPACK's trtri.
    """
    n = len(L)
    if n <= _MAX_TRTRI_ROWS:
        _call_on_triangle("trtri", L, b"N")
        return
    strip_size = _get_strip_size(n)
    half = n // 32 * 16
    leading = L[:half, :half]
    off_diagonal = L[half:, :half]
    trailing = L[half:, half:]
    task_size = _get_task_height(n - half, strip_size) if n > strip_size else strip_size

    def multiply_by_leading(top: int) -> None:
        """Right-multiply one task's off-diagonal rows, from `top`, by minus the leading inverse."""
        rows = off_diagonal[top : top + task_size]
        _call_routine("trmm", b"L", b"U", b"N", b"N", half, len(rows), -1.0, leading, rows)

    def multiply_by_trailing(left: int) -> None:
        """Left-multiply one task's off-diagonal columns, from `left`, by the trailing inverse."""
        columns = off_diagonal[:, left : left + task_size]
        shape = columns.shape[::-1]
        _call_routine("trmm", b"R", b"U", b"N", b"N", *shape, 1.0, trailing, columns)

    if n > strip_size:
        parallel_map(invert_factor, [leading, trailing])
    else:
        invert_factor(leading)
        invert_factor(trailing)
    parallel_map(multiply_by_leading, range(0, n - half, task_size))
    parallel_map(multiply_by_trailing, range(0, half, task_size))


def multiply_factor_by_transpose(L: Array) -> None:
    """Overwrite the lower triangular `L` with the lower triangle of LᵀL."""
    size = _get_strip_size(len(L))
    if len(L) <= size:
        _call_on_triangle("lauum", L)
        return

    def compute_tile(corner: tuple[int, int]) -> Array:
        """Return the block of LᵀL that starts at `corner`, its top row and left column."""
        top, left = corner
        tile = L[top : top + size, left : left + size].copy()
        diagonal = L[top : top + size, top : top + size]
        below_diagonal = L[top + size :, top : top + size]
        n_below = len(below_diagonal)
        if left == top:
            _call_on_triangle("lauum", tile)
            _call_routine("syrk", b"U", b"N", len(tile), n_below, 1.0, below_diagonal, 1.0, tile)
        else:
            below_tile = L[top + size :, left : left + size]
            shape = (size, len(tile))
            _call_routine("trmm", b"R", b"U", b"T", b"N", *shape, 1.0, diagonal, tile)
            _call_routine(
                "gemm", b"N", b"T", *shape, n_below, 1.0, below_tile, below_diagonal, 1.0, tile
            )
        return tile

    def store_tile(item: tuple[tuple[int, int], Array]) -> None:
        """Write a block to `L`. `item` is its (top row, left column) and its values."""
        (top, left), tile = item
        L[top : top + size, left : left + size] = tile

    # In this order, no tile is read by a later one.
    corners = [(top, left) for top in range(0, len(L), size) for left in range(0, top + 1, size)]
    batch_size = 5 * count_available_threads()
    for start in range(0, len(corners), batch_size):
        batch = corners[start : start + batch_size]
        parallel_map(store_tile, list(zip(batch, parallel_map(compute_tile, batch), strict=True)))


def clear_upper(L: Array) -> Array:
    """Set the entries above the diagonal of `L` to zero, and return `L`."""
    block_size = 64
    strip_size = block_size * math.ceil(_get_strip_size(len(L)) / block_size)

    def clear_strip(start: int) -> None:
        """Zero the entries above the diagonal in `strip_size` rows, from row `start`."""
        for top in range(start, min(start + strip_size, len(L)), block_size):
            rows = slice(top, top + block_size)
            L[rows, rows] = np.tril(L[rows, rows])
            L[rows, top + block_size :] = 0

    parallel_map(clear_strip, range(0, len(L), strip_size))
    return L
