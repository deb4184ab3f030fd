"""Type aliases for the arrays that pass between the layers, and small NumPy utilities."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import pandas as pd
    import torch
    from scipy import sparse

#: A NumPy array of any dtype.
type Array = NDArray[Any]
#: A one-dimensional array of row or column indices.
type Index = NDArray[np.intp]
#: A selection of rows or columns: an index array, or a slice, which selects without a copy.
type Indexer = Index | slice
#: float32 or float64, as a scalar type or as a dtype.
type FloatDType = type[np.floating] | np.dtype[np.floating]

#: A SciPy sparse array. It is in CSR format unless a function says otherwise.
type SparseMatrix = sparse.sparray
#: A dense or sparse two-dimensional array.
type Matrix = Array | SparseMatrix
#: A PyTorch tensor, usually in a GPU's memory.
type Tensor = torch.Tensor
#: The operand of code that uses only the operations that NumPy and PyTorch share.
type ArrayOrTensor = Array | Tensor
#: A pandas data frame.
type DataFrame = pd.DataFrame

#: Validated samples, one in each row: a C-ordered float64 array, a float64 CSR array in canonical
#: form, or an object array of strings or graphs. The kernel decides which, at run time. It is no
#: union, because a type checker cannot narrow one by ``sparse.issparse``: SciPy ships no types.
type Samples = Any
#: The result of a kernel's per-sample preprocessing. Each kernel class chooses its own type.
type PreparedSamples = Any


# Lookup-table entries for each index, above which sorting the indices is faster.
_MAX_TABLE_RATIO = 100


class Shaped(Protocol):
    """A data frame, a sparse matrix or a Dask collection."""

    @property
    def shape(self) -> tuple[Any, ...]:
        """The numbers of rows and columns. Dask may give a lazy value or NaN for the first."""


#: Samples, targets or weights as the user passes them, before validation.
type Input = ArrayLike | Sequence[object] | Shaped


def as_read_only(array: Array) -> Array:
    """Return a read-only view of `array`.

    Numba compiles separate variants for read-only and writable arguments.
    """
    view = array.view()
    view.flags.writeable = False
    return view


def as_contiguous(array: Array) -> Array:
    """Return `array` if it is C-ordered and writable, and otherwise a copy that is.

    Numba then compiles a function for that one array type.
    """
    return array if array.flags.c_contiguous and array.flags.writeable else array.copy()


def flatten_strided(matrix: Array) -> tuple[Array, int]:
    """Return a flat view of the memory that `matrix` spans, and its row stride in elements.

    Each row of `matrix` must be contiguous.
    """
    stride = matrix.strides[0] // matrix.itemsize
    if matrix.flags.c_contiguous:
        return matrix.reshape(-1), matrix.shape[1]
    return as_strided(
        matrix, ((len(matrix) - 1) * stride + matrix.shape[1],), (matrix.itemsize,)
    ), stride


def as_slice(index: Index) -> Indexer:
    """Return `index` as a slice if its values are consecutive, which selects without a copy."""
    is_consecutive = (
        len(index) and index[-1] - index[0] == len(index) - 1 and (index[1:] > index[:-1]).all()
    )
    return slice(int(index[0]), int(index[-1]) + 1) if is_consecutive else index


def find_unique_indices(index: Array, size: int) -> tuple[Index, Index]:
    """Return ``np.unique(index, return_inverse=True)`` for values in ``range(size)``.

    A lookup table of length `size` avoids the sort, unless it would be much longer than `index`.
    """
    if size > _MAX_TABLE_RATIO * len(index):
        return np.unique(index.astype(np.intp), return_inverse=True)
    is_present = np.zeros(size, bool)
    is_present[index] = True
    values = np.flatnonzero(is_present)
    inverse = np.empty(size, np.intp)
    inverse[values] = np.arange(len(values))
    return values, inverse[index]


def resize_last_axis(array: Array, length: int) -> Array:
    """Return a float64 copy of `array` whose last axis is truncated or zero-padded to `length`."""
    out = np.zeros((*array.shape[:-1], length))
    out[..., : array.shape[-1]] = array[..., :length]
    return out


def select_rows(X: Samples, rows: Indexer) -> Samples:
    """Return the given `rows` of an array or a data frame `X`, selected by position."""
    return X.iloc[rows] if hasattr(X, "iloc") else X[rows]
