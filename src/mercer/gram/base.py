"""The interface of a symmetric matrix that need not be in memory, with or without a known factor.

Every product returns the array type of the vectors that it is given: a NumPy array or a tensor.
With tensors, the indices may be tensors too.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeGuard, cast

import numpy as np

from mercer.backends.arrays import Array, ArrayOrTensor, Index, Samples
from mercer.backends.runtime.device import (
    Device,
    MirroredArray,
    is_tensor,
    make_range,
    move_like,
    to_device,
    to_numpy,
)
from mercer.backends.tiles.base import check_finite_entries
from mercer.backends.tiles.rows import RowSource


def accept_tensors[**P, R](method: Callable[P, R]) -> Callable[P, R]:
    """Extend a product `method` that computes in host memory to tensor arguments.

    If the first argument is a tensor, all arguments are copied to the host, and the result (or
    each element of a tuple) is copied back to that tensor's device.
    """

    @functools.wraps(method)
    def call_on_host(gram: Gram, V: ArrayOrTensor, *args: ArrayOrTensor) -> object:
        """Call `method` with NumPy arguments, and return its result in the array type of `V`."""
        if not is_tensor(V):
            return method(gram, V, *args)  # type: ignore[arg-type, call-arg]
        # One copy for each object preserves `rows is cols`, which marks a symmetric block.
        host_arrays = {id(arg): to_numpy(arg) for arg in args}
        result = call_on_host(gram, to_numpy(V), *(host_arrays[id(arg)] for arg in args))
        if isinstance(result, tuple):
            return tuple(move_like(product, V) for product in result)
        return move_like(result, V)

    return cast("Callable[P, R]", call_on_host)


class Gram(ABC):
    """The matrix K[i, j] = k(xᵢ, xⱼ) over a training set.

    Attributes
    ----------
    size : int
        The number of rows.
    entry_cost : float
        The nominal time to compute one entry, in nanoseconds.
    is_low_precision : bool
        Whether any of the arithmetic is float32.
    error_bound : float
        If so, a bound on the error of an entry, which is infinite if none is known.
    """

    size: int
    entry_cost: float
    is_low_precision = False
    error_bound = 0.0

    @abstractmethod
    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Return K[rows][:, cols], in `out` if that is given.

        Passing one object as both `rows` and `cols` declares that the block is symmetric.
        """

    @abstractmethod
    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return K[rows][:, cols] @ V in float64, in the array type of `V`."""

    @abstractmethod
    def diag(self) -> Array:
        """Return the diagonal, in float64."""

    def is_on_device(self) -> bool:
        """Return whether a GPU computes the entries, which is cheaper than a cache on the host."""
        return False

    def get_tensor_device(self) -> Device | None:
        """Return the device on which products with tensors need no transfer, if there is one.

        `compute_device_block` then takes tensor indices too, so a solver's vectors can stay on the
        device.
        """
        return None

    def to_native(self, A: Array) -> ArrayOrTensor:
        """Return `A` in its own dtype on the tensor device, or unchanged if there is none."""
        return device.to_tensor(A, A.dtype) if (device := self.get_tensor_device()) else A

    def get_row_source(self) -> RowSource | None:
        """Return the samples and compiled routines with which Numba code can compute rows of K.

        Return None if it cannot do so cheaply.
        """
        return None

    def get_sparse_features(self) -> tuple[Samples, Index] | None:
        """Return a sparse Z and an index with K = Z[index] Z[index]ᵀ, if those are known."""
        return None

    def matmul_both_sides(
        self, V: Array, U: Array, rows: Index, cols: Index
    ) -> tuple[Array, Array]:
        """Return K[rows][:, cols] @ V and K[cols][:, rows] @ U."""
        return self.matmul(V, rows, cols), self.matmul(U, cols, rows)

    def compute_device_block(self, rows: Index, cols: Index) -> ArrayOrTensor:
        """Return K[rows][:, cols], on the current device if there is one."""
        return to_device(self.compute_block(rows, cols))

    def estimate_product_cost(self, n_rows: int, n_cols: int) -> float:
        """Return the nominal nanoseconds to multiply an `n_rows` × `n_cols` block by a vector."""
        return n_rows * n_cols * self.entry_cost

    def to_float32(self) -> Gram:
        """Return the same matrix in float32, or this one if that would be no faster."""
        return self

    def reindex_rows(self, index: Index) -> Gram:
        """Return a view of K[index][:, index], for an `index` in any order."""
        return SubGram(self, index)

    def take(self, index: Index) -> Gram:
        """Return a view of K[index][:, index], for a strictly increasing `index`."""
        return self if len(index) == self.size else self.reindex_rows(index)

    __getitem__ = take  # so that a Gram can be the X of a Dataset

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and of columns."""
        return self.size, self.size

    def get_all_indices(self) -> Index:
        """Return the indices of all rows."""
        return np.arange(self.size)

    def __matmul__(self, V: Array) -> Array:
        """Return K @ V for the full matrix, in the array type of `V`."""
        all_indices = make_range(self.size, V)
        return self.matmul(V, all_indices, all_indices)

    def to_dense(self) -> Array:
        """Return the full matrix, as a new NumPy array."""
        all_indices = self.get_all_indices()
        return self.compute_block(all_indices, all_indices)

    def compute_native_matrix(self) -> ArrayOrTensor:
        """Return the full matrix: a float64 tensor if a device computes it, else a NumPy array."""
        if not (device := self.get_tensor_device()):
            return self.to_dense()
        K = device.empty(self.shape)
        all_indices = make_range(self.size, K)
        for strip in device.split_into_strips(*self.shape):
            K[strip] = check_finite_entries(
                self.compute_device_block(all_indices[strip], all_indices)
            )
        return K


class FactoredGram(Gram):
    """K = Z Zᵀ for a known, dense factor Z. Solvers then work on the weights of its columns.

    Attributes
    ----------
    rank : int
        The number of columns of Z.
    streamed : bool
        Whether Z is recomputed at each use. A row of it is then expensive, and a product cheap.
    """

    rank: int
    streamed = False

    @abstractmethod
    def compute_factor(self, rows: Index) -> Array:
        """Return Z[rows], as a new array."""

    @abstractmethod
    def apply_factor_transpose(self, V: Array, rows: Index) -> Array:
        """Return Z[rows]ᵀ V in the array type of `V`. The `rows` must be distinct."""

    @abstractmethod
    def apply_factor(self, W: Array, rows: Index) -> Array:
        """Return Z[rows] W in the array type of `W`."""

    def apply_normal_matrix(self, W: Array, F: Array, w: Array, rows: Index) -> Array:
        """Add Z[rows] W to the matrix `F` in place, and return Z[rows]ᵀ diag(w) F."""
        F += self.apply_factor(W, rows)
        return self.apply_factor_transpose(w[:, None] * F, rows)

    def compute_device_factor(self, rows: Index) -> ArrayOrTensor:
        """Return Z[rows], on the current device if there is one."""
        return to_device(self.compute_factor(rows))

    def estimate_leverage(self) -> Array:
        """Return a cheap estimate of each row's leverage score, up to a common factor."""
        return np.ones(self.size)

    def to_float32(self) -> FactoredGram:
        """Return the same matrix in float32, or this one if that would be no faster."""
        return self

    def reindex_rows(self, index: Index) -> FactoredGram:
        """Return a view of K[index][:, index] with the factor Z[index], for any `index`."""
        return _FactoredSubGram(self, index)


def is_streamed(gram: Gram) -> TypeGuard[FactoredGram]:
    """Return whether `gram` has a factor that is recomputed at each use."""
    return isinstance(gram, FactoredGram) and gram.streamed


class GramWrapper(Gram):
    """A matrix that is derived from `inner`. A factored subclass needs a factored `inner`."""

    rank: int
    streamed: bool

    def __init__(self, inner: Gram) -> None:
        self.inner = inner
        self.size = inner.size
        self.entry_cost = inner.entry_cost
        self.is_low_precision = inner.is_low_precision
        self.error_bound = inner.error_bound
        if isinstance(self, FactoredGram):
            assert isinstance(inner, FactoredGram)
            self.rank = inner.rank
            self.streamed = inner.streamed

    def replace_inner(self, inner: Gram) -> Gram:
        """Return a wrapper with the same parameters around another matrix, `inner`."""
        return type(self)(inner)

    def is_on_device(self) -> bool:
        """Return whether a GPU computes the entries of the wrapped matrix."""
        return self.inner.is_on_device()

    def estimate_product_cost(self, n_rows: int, n_cols: int) -> float:
        """Return the nominal nanoseconds to multiply an `n_rows` × `n_cols` block by a vector."""
        return self.inner.estimate_product_cost(n_rows, n_cols)

    def to_float32(self) -> Any:  # a FactoredGram if this is one, which no annotation can express
        """Return this wrapper around the float32 form of `inner`, or `self` if there is none."""
        inner_float32 = self.inner.to_float32()
        return self if inner_float32 is self.inner else self.replace_inner(inner_float32)


class SubGram(GramWrapper):
    """The submatrix K[index][:, index], as for a fold or a pair of classes."""

    def __init__(self, inner: Gram, index: Index) -> None:
        super().__init__(inner)
        self.index = index
        self.size = len(index)
        self._index = MirroredArray(index)

    def get_tensor_device(self) -> Device | None:
        """Return the device on which products with tensors need no transfer, or None."""
        return self.inner.get_tensor_device()

    def replace_inner(self, inner: Gram) -> Gram:
        """Return the submatrix at the same indices of another matrix, `inner`."""
        return inner.reindex_rows(self.index)

    def _map_indices(self, rows: Index, cols: Index) -> tuple[Index, Index]:
        """Translate `rows` and `cols` to indices of `inner`, preserving ``rows is cols``."""
        inner_rows = self._index.take(rows)
        return inner_rows, inner_rows if cols is rows else self._index.take(cols)

    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Return the block [rows][:, cols] of the submatrix, in `out` if that is given."""
        return self.inner.compute_block(*self._map_indices(rows, cols), out)

    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return K[rows][:, cols] @ V for the submatrix K, in the array type of `V`."""
        return self.inner.matmul(V, *self._map_indices(rows, cols))

    def diag(self) -> Array:
        """Return the diagonal of the submatrix."""
        return self.inner.diag()[self.index]

    def get_row_source(self) -> RowSource | None:
        """Return the data with which Numba code computes rows of the submatrix, or None."""
        source = self.inner.get_row_source()
        return source and source._replace(samples=source.samples[self.index])

    def get_sparse_features(self) -> tuple[Samples, Index] | None:
        """Return a sparse Z and an index with K = Z[index] Z[index]ᵀ, or None if unknown."""
        if (features := self.inner.get_sparse_features()) is None:
            return None
        Z, sample_indices = features
        return Z, sample_indices[self.index]

    def matmul_both_sides(
        self, V: Array, U: Array, rows: Index, cols: Index
    ) -> tuple[Array, Array]:
        """Return K[rows][:, cols] @ V and K[cols][:, rows] @ U, for the submatrix K."""
        return self.inner.matmul_both_sides(V, U, *self._map_indices(rows, cols))

    def compute_device_block(self, rows: Index, cols: Index) -> ArrayOrTensor:
        """Return K[rows][:, cols], on the current device if there is one."""
        return self.inner.compute_device_block(*self._map_indices(rows, cols))


class _FactoredSubGram(SubGram, FactoredGram):
    """`SubGram` of a factored matrix, with the factor Z[index]."""

    inner: FactoredGram

    def compute_factor(self, rows: Index) -> Array:
        """Return Z[rows] as a new array, where Z Zᵀ is the submatrix."""
        return self.inner.compute_factor(self.index[rows])

    def compute_device_factor(self, rows: Index) -> ArrayOrTensor:
        """Return Z[rows] on the current device, if any, where Z Zᵀ is the submatrix."""
        return self.inner.compute_device_factor(self.index[rows])

    def apply_factor_transpose(self, V: Array, rows: Index) -> Array:
        """Return Z[rows]ᵀ V for distinct `rows`, where Z Zᵀ is the submatrix."""
        return self.inner.apply_factor_transpose(V, self._index.take(rows))

    def apply_factor(self, W: Array, rows: Index) -> Array:
        """Return Z[rows] W, where Z Zᵀ is the submatrix."""
        return self.inner.apply_factor(W, self._index.take(rows))

    def apply_normal_matrix(self, W: Array, F: Array, w: Array, rows: Index) -> Array:
        """Add Z[rows] W to `F` in place, and return Z[rows]ᵀ diag(w) F, for the factor Z."""
        return self.inner.apply_normal_matrix(W, F, w, self._index.take(rows))
