"""Kernels that the user computes: a Python function, or a precomputed matrix."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, Indexer, Matrix, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.memory import check_memory
from mercer.backends.tiles.base import Tiles
from mercer.backends.tiles.combined import FunctionTiles
from mercer.backends.tiles.stored import StoredTiles, SymmetricTiles
from mercer.kernels.base import Kernel, ScaleMode
from mercer.kernels.parameters import ParamDict, ParamValue, check_positive
from mercer.kernels.samples import is_sequence, to_canonical, to_dense

# Asymmetry of a precomputed matrix, relative to its largest entry. Up to the first value it is
# ignored, up to the second it is averaged out as rounding error, and beyond that it is an error.
_NEGLIGIBLE_ASYMMETRY = 1e-6
_MAX_ASYMMETRY = 0.05
_N_SYMMETRY_CHECK_ROWS = 64  # evenly spaced rows that are compared with their columns
# The time of one entry, for a function of two sets of samples and for one of two samples.
_VECTORIZED_ENTRY_NS = 20.0
_SCALAR_ENTRY_NS = 5000.0
_DIAGONAL_BLOCK_SIZE = 32  # samples in each call that computes k(x, x) by a vectorized function


class Function(Kernel):
    """k(X, Y) = function(X, Y), called on tiles, from several threads at once.

    Estimators wrap a callable in this class. Do so yourself to use one in sums and products.
    The samples may be rows of numbers, or any list of objects: strings, series of unequal
    lengths, matrices, dicts.

    Parameters
    ----------
    function : callable
        Takes two sets of samples and returns their Gram matrix, as for scikit-learn's `SVC`. Or,
        far more slowly, takes two samples and returns a number, as for its `KernelRidge`.
    parameters : dict, optional
        Keyword arguments of the function, with their values: positive numbers, or arrays of them.
        A Gaussian process learns them, at two more evaluations a step for each number.

    Examples
    --------
    >>> from mercer.kernels import Function
    >>> Function(lambda a, b: len(a & b))([{1, 2}, {2, 3, 4}])
    array([[2., 1.],
           [1., 3.]])
    """

    #: Whether `function` takes two sets of samples, rather than two samples.
    _is_vectorized = True
    #: Whether each sample is a sequence that is stored as one object.
    _has_sequence_samples = False

    def __init__(
        self, function: Callable[..., Any], parameters: Mapping[str, ParamValue] | None = None
    ) -> None:
        self.function = function
        self.parameters = parameters

    def get_learnable_params(self) -> ParamDict:
        """Return the function's keyword arguments, which a Gaussian process learns."""
        return dict(self.parameters or {})

    def copy_with_params(self, values: Mapping[str, ParamValue]) -> Self:
        """Return a copy with `values` merged into the function's keyword arguments."""
        return super().copy_with_params(
            {"parameters": {**self.get_learnable_params(), **values}} if values else {}
        )

    def selects_columns(self) -> bool:
        """Return True: the user's function may ignore columns, so they can have any type."""
        return True

    def takes_objects(self) -> bool:
        """Return whether each sample is a sequence that is stored as one object."""
        return self._has_sequence_samples

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate the parameters, and detect the calling convention on a few rows of `data`."""
        if self.parameters:
            self.parameters = {
                name: _check_parameter(name, value)
                for name, value in self.get_learnable_params().items()
            }
        probe = to_canonical(data.take(np.array([0, data.size - 1, 0])).X)
        self._has_sequence_samples = probe.shape[1] == 1 and is_sequence(probe[0, 0])

        def get_result_shape(is_vectorized: bool, X: Samples, Y: Samples) -> tuple[int, ...] | None:
            """Return the shape of k(X, Y) under one convention, or None if the call fails."""
            self._is_vectorized = is_vectorized
            try:
                with warnings.catch_warnings(action="ignore"):
                    return self._call_function(X, Y).shape
            except Exception:  # if neither convention works, the first tile raises the error again
                return None

        returns_matrices = get_result_shape(True, probe[:2], probe) == (2, 3)
        returns_matrices = returns_matrices and get_result_shape(True, probe, probe[:2]) == (3, 2)
        self._is_vectorized = (
            returns_matrices or get_result_shape(False, probe[:1], probe[1:2]) is None
        )

    def build_tiles(self, X: Samples, Y: Samples) -> Tiles:
        """Return k(X, Y) as a lazy matrix that calls the user's function for each block."""
        entry_ns = _VECTORIZED_ENTRY_NS if self._is_vectorized else _SCALAR_ENTRY_NS
        return FunctionTiles(lambda rows, cols: self._compute_block(X[rows], Y[cols]), entry_ns)

    def compute_diagonal(self, X: Samples) -> Array:
        """Compute k(x, x) for each sample of `X`, from the diagonals of small blocks."""
        step = _DIAGONAL_BLOCK_SIZE if self._is_vectorized else 1
        batches = (X[start : start + step].copy() for start in range(0, X.shape[0], step))
        return np.concatenate([self._compute_block(batch, batch).diagonal() for batch in batches])

    def _call_function(self, X: Samples, Y: Samples) -> Array:
        """Call the user's function on `X` and `Y`: once if it is vectorized, else on each pair."""
        A = _restore_input_format(X)
        B = _restore_input_format(Y)
        function = partial(self.function, **self.get_learnable_params())
        if self._is_vectorized:
            return to_dense(function(A, B))
        A = _split_sparse_rows(A)
        B = _split_sparse_rows(B)
        return np.array([[to_dense(function(a, b)).item() for b in B] for a in A], np.float64)

    def _compute_block(self, X: Samples, Y: Samples) -> Array:
        """Compute k(X, Y) in float64, and check the shape that the user's function returned."""
        K = self._call_function(X, Y)
        shape = (X.shape[0], Y.shape[0])
        if K.shape != shape:
            raise ValueError(
                f"The kernel function must return a matrix of shape {shape} for {shape[0]} and "
                f"{shape[1]} samples, but returned shape {K.shape}."
            )
        return K.astype(np.float64, copy=False)


def _check_parameter(name: str, value: ParamValue) -> ParamValue:
    """Validate keyword argument `name` of a kernel function: a positive `value`, or an array."""
    if "__" in name:
        raise ValueError(f"A key of parameters must not contain '__', but {name!r} does.")
    if not np.ndim(value):
        return check_positive(value, name)
    return np.array([check_positive(element, name) for element in value])


def _restore_input_format(X: Samples) -> Samples:
    """Return `X` as the user passed it: an object column is flattened, and matrices are stacked."""
    if X.dtype != object or X.shape[1] != 1:
        return X
    samples = X[:, 0]
    shapes = {sample.shape if isinstance(sample, np.ndarray) else () for sample in samples}
    return np.stack(list(samples)) if len(shapes) == 1 and len(min(shapes)) > 1 else samples


def _split_sparse_rows(X: Samples) -> Samples:
    """Return a sparse `X` as a list of one-row matrices, and any other `X` unchanged."""
    return [X[[i]] for i in range(X.shape[0])] if sparse.issparse(X) else X


class PrecomputedRows:
    """Training samples that are identified only by their indices in a precomputed Gram matrix.

    Parameters
    ----------
    matrix : ndarray of shape (n_total, n_total)
        The full Gram matrix, which all subsets share.
    index : ndarray of shape (n_samples,)
        The rows of `matrix` that these samples are.
    """

    dtype = np.dtype(object)  # so that they are never treated as vectors

    def __init__(self, matrix: Array, index: Index) -> None:
        self.matrix = matrix
        self.index = index
        self.shape = (len(index), len(matrix))

    @classmethod
    def from_matrix(cls, K: Matrix) -> PrecomputedRows:
        """Check that the user's matrix `K` is square and symmetric, and return all its rows."""
        if K.shape[0] != K.shape[1]:
            raise ValueError(
                f"A precomputed kernel matrix must be square, but X is {K.shape[0]} × {K.shape[1]}."
            )
        K = to_dense(K)
        K = K if K.dtype in (np.float32, np.float64) else K.astype(np.float64)
        subset = slice(None, None, 1 + len(K) // _N_SYMMETRY_CHECK_ROWS)
        asymmetry = np.abs(K[subset] - K[:, subset].T).max()
        max_entry = np.abs(K[subset]).max()
        if asymmetry > _MAX_ASYMMETRY * max_entry:
            raise ValueError(
                f"A precomputed kernel matrix must be symmetric, but X and X.T differ by "
                f"{asymmetry:.3g}. If that is noise, pass (X + X.T) / 2."
            )
        if asymmetry > _NEGLIGIBLE_ASYMMETRY * max_entry:
            check_memory(K.nbytes, "A symmetric copy of the matrix", "Make it symmetric in place.")
            K = K + K.T
            K /= 2
        return cls(np.ascontiguousarray(K.T if K.flags.f_contiguous else K), np.arange(len(K)))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Indexer) -> PrecomputedRows:
        return PrecomputedRows(self.matrix, self.index[rows])


class Precomputed(Kernel, stored_as="Precomputed"):
    """k(x, j) = x[j]: a new sample is its row of kernel values, and a center is a column index."""

    def to_centers(self, X: Samples) -> Samples:
        """Return the form in which a model stores the training samples `X`: their indices."""
        return X.index if isinstance(X, PrecomputedRows) else X

    def build_tiles(self, X: Samples, Y: Samples) -> Tiles:
        """Return k(X, Y) as a lazy view of the user's precomputed matrix.

        `X` is training samples, or rows of kernel values between new and training samples. `Y` is
        training samples, or their indices.
        """
        if not isinstance(X, PrecomputedRows):
            return StoredTiles(to_dense(X), Y)
        if Y is X and np.array_equal(X.index, np.arange(len(X.matrix))):
            return SymmetricTiles(X.matrix)
        tiles_class = SymmetricTiles if Y is X else StoredTiles
        return tiles_class(X.matrix, self.to_centers(Y), X.index)

    def compute_diagonal(self, X: Samples) -> Array:
        """Return k(x, x) for the training samples `X`. Raise ValueError for new samples."""
        if not isinstance(X, PrecomputedRows):
            raise ValueError(
                "This method needs the kernel among the new samples, which kernel='precomputed' "
                "does not provide. Pass the kernel as an object or a function."
            )
        return X.matrix.diagonal()[X.index].astype(np.float64)
