"""Sub-kernels without learnable parameters, evaluated once for a whole search."""

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, Samples
from mercer.backends.tiles.base import Tiles
from mercer.backends.tiles.stored import StoredTiles
from mercer.kernels.algebra import Constant
from mercer.kernels.base import Kernel
from mercer.kernels.learning.fold import KernelPath, fold_kernel, get_sub_kernels
from mercer.kernels.user_defined import Precomputed
from mercer.kernels.vector import VectorKernel


class TabulatedKernel(Kernel):
    """The stored matrix of the kernel `source` on `X`. It looks up rows of `X` by their content."""

    def __init__(self, source: Kernel, X: Samples) -> None:
        self._source = (source,)  # in a tuple, so that it does not count as a sub-kernel
        self._row_indices = {key: i for i, key in enumerate(_compute_row_keys(X))}
        prepared = source.prepare_samples(X)
        rows = np.arange(X.shape[0])
        self._matrix = source.build_tiles(prepared, prepared).compute_block(
            rows, rows, symmetric=True
        )

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return repr(self.source)

    @property
    def source(self) -> Kernel:
        """The kernel whose values are stored."""
        return self._source[0]

    def prepare_samples(self, X: Samples) -> Index:
        """Return the index of each row of `X` in the stored matrix, looked up by its content."""
        return np.array([self._row_indices[key] for key in _compute_row_keys(X)], np.intp)

    def build_tiles(self, X: Index, Y: Index) -> Tiles:
        """Return a lazy view of the stored matrix at the row indices `X` and column indices `Y`."""
        return StoredTiles(self._matrix, Y, X)

    def compute_diagonal(self, X: Index) -> Array:
        """Return the diagonal entries of the stored matrix at the indices `X`."""
        return np.asarray(self._matrix[X, X])


def _compute_row_keys(X: Samples) -> list[bytes]:
    """Return the bytes of each row of `X`. For a table of objects, these are their addresses."""
    if not sparse.issparse(X):
        return [row.tobytes() for row in X]
    row_offsets = X.indptr[1:-1]
    columns = np.split(X.indices.astype(np.intp), row_offsets)
    values = np.split(X.data, row_offsets)
    return [
        row_columns.tobytes() + row_values.tobytes()
        for row_columns, row_values in zip(columns, values, strict=True)
    ]


def _replace_operands(kernel: Kernel, operands: dict[str, Kernel], path: KernelPath) -> Kernel:
    """Return a copy of `kernel` with new `operands`, by name. `fold_kernel` also passes `path`."""
    return kernel.copy_with_params(operands)


def tabulate_kernel(kernel: Kernel, X: Samples, max_matrices: int) -> Kernel:
    """Store up to `max_matrices` expensive, parameter-free leaves of `kernel` as matrices on `X`.

    The result accepts only rows of `X`.
    """

    def tabulate_leaf(leaf: Kernel, path: KernelPath) -> Kernel:
        nonlocal max_matrices
        is_cheap = isinstance(leaf, VectorKernel | Constant | Precomputed)
        if max_matrices < 1 or is_cheap or leaf.get_learnable_params():
            return leaf
        max_matrices -= 1
        return TabulatedKernel(leaf, path.select_columns(X))

    return fold_kernel(kernel, tabulate_leaf, _replace_operands, get_sub_kernels)


def untabulate_kernel(kernel: Kernel) -> Kernel:
    """Return a copy of `kernel` in which each stored matrix is replaced by its source kernel.

    This undoes `tabulate_kernel`, so the result accepts new samples.
    """

    def restore_leaf(leaf: Kernel, path: KernelPath) -> Kernel:
        return leaf.source if isinstance(leaf, TabulatedKernel) else leaf.copy_with_params({})

    return fold_kernel(kernel, restore_leaf, _replace_operands, get_sub_kernels)
