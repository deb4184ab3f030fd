"""Validation of user input, and its conversion to the samples that kernels take.

A parameter annotated `Any` is unvalidated input, which is inspected by duck typing so that neither
pandas nor Polars has to be imported.
"""

import datetime
from collections.abc import Hashable, Iterable, Iterator, Sized
from contextlib import contextmanager
from numbers import Number, Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from mercer.backends.arrays import Array, Input, Samples, SparseMatrix
from mercer.backends.dask import is_collection
from mercer.backends.discrete.counts import VALUES_PER_PATTERN
from mercer.backends.runtime import costs

_TEMPORAL_TYPES = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64
# Below this many entries, scikit-learn's validation takes longer than the kernel's arithmetic.
_SMALL_ARRAY_SIZE = 2**14
_N_SIZE_ESTIMATE_ROWS = 64  # rows from which the mean size of strings or graphs is estimated


def get_column_names(X: object) -> Array | None:
    """Return the column names of `X` as an object array, or None if it is not a data frame."""
    columns = getattr(X, "columns", None)
    return None if columns is None else np.asarray(list(columns), dtype=object)


def check_in_memory(X: Any) -> Any:
    """Return `X`. Raise ValueError for a Dask collection, which NumPy would compute implicitly."""
    if is_collection(X):
        raise ValueError("Expected samples in memory, not a Dask collection. Pass X.compute().")
    return X


def is_small_finite_array(X: Any) -> bool:
    """Return whether `X` is a small matrix of finite floats, which needs no further validation."""
    is_small = type(X) is np.ndarray and X.ndim == 2 and 0 < X.size < _SMALL_ARRAY_SIZE
    return is_small and X.dtype.kind == "f" and bool(np.isfinite(X).all())


def validate_vectors(X: Input, input_name: str = "X") -> Samples:
    """Validate the matrix `X`, called `input_name` in errors; return C-ordered or CSR float64."""
    if is_small_finite_array(X):
        return to_canonical(X)
    with explain_non_numeric_input(check_in_memory(X)):
        return to_canonical(
            check_array(X, accept_sparse="csr", dtype="numeric", input_name=input_name)
        )


@contextmanager
def explain_non_numeric_input(X: Any) -> Iterator[None]:
    """Add a hint to a validation error in the block, if it is caused by text or graphs in `X`.

    Dates, times and durations in `X` raise ValueError even if the block would accept them.
    """
    _reject_temporal_columns(_find_temporal_columns(X))
    try:
        yield
    except (TypeError, ValueError) as error:
        if contains_objects(X):
            _reject_temporal_columns(
                _find_temporal_values(to_object_array(X[:1])[0], get_column_names(X))
            )
        if not contains_objects(X) or "NaN" in str(error):
            raise
        raise type(error)(
            "This kernel takes vectors of numbers, but X holds strings or other objects. Use a "
            f"string or graph kernel, with .on(column) in a table, or encode them. ({error!s:.200})"
        ) from None


def _find_temporal_columns(X: Any) -> list[Hashable]:
    """Return the names or indices of the columns of `X` that hold dates, times or durations.

    NumPy would silently cast these to counts of an arbitrary time unit.
    """
    if hasattr(X, "columns") and (dtypes := getattr(X, "dtypes", None)) is not None:
        return [X.columns[j] for j, dtype in enumerate(dtypes) if _is_temporal_dtype(dtype)]
    if _is_temporal_dtype(getattr(X, "dtype", None)):
        return list(range(X.shape[1] if len(X.shape) > 1 else 1))
    is_untyped = isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.dtype == object)
    has_rows = is_untyped and getattr(X, "ndim", 1) and len(X)
    if has_rows and isinstance(X[0], list | tuple | np.ndarray) and getattr(X[0], "ndim", 1):
        return _find_temporal_values(X[0], None)
    return []


def _is_temporal_dtype(dtype: Any) -> bool:
    """Return whether a NumPy, pandas or Polars `dtype` is a date, time or duration type."""
    if hasattr(dtype, "is_temporal"):  # Polars
        return bool(dtype.is_temporal())
    return getattr(dtype, "kind", "") in ("m", "M") or type(dtype).__name__ == "PeriodDtype"


def _is_temporal_value(value: object) -> bool:
    return isinstance(value, _TEMPORAL_TYPES) or type(value).__name__ == "Period"


def _find_temporal_values(row: Iterable[object], names: Array | None) -> list[Hashable]:
    """Return the column `names`, or else the indices, of the temporal values in `row`."""
    indices = [j for j, value in enumerate(row) if _is_temporal_value(value)]
    return list(indices if names is None else names[indices])


def _reject_temporal_columns(columns: list[Hashable]) -> None:
    """Raise ValueError if there are any temporal `columns`, given by name or index."""
    if columns:
        raise ValueError(
            f"This kernel takes numbers, but X holds dates, times or durations (datetime or "
            f"timedelta) in the columns {columns!r:.200}. Convert them to the unit that suits the "
            "problem, as in (t - start) / np.timedelta64(1, 'D') with one start for all the data."
        )


def to_numeric(X: Samples) -> Samples:
    """Convert `X` to float64 if it is an object array, such as some columns of a mixed table."""
    if X.dtype != object:
        return X
    with explain_non_numeric_input(X):
        if any(isinstance(value, str) for value in X[0]):  # `astype` would parse "12"
            raise ValueError(f"the first row is {X[0]}")
        return validate_vectors(X.astype(np.float64))


def to_canonical(X: Samples) -> Samples:
    """Return a validated matrix `X` in canonical form.

    That is C-ordered float64, or float64 CSR with sorted indices and no duplicates. An object array
    is returned unchanged.
    """
    if not sparse.issparse(X):
        return X if X.dtype == object else np.require(X, np.float64, ["C", "A", "E"])
    X = sparse.csr_array(X, dtype=np.float64, copy=True)
    X.sum_duplicates()
    return X


def to_dense(X: Samples) -> Array:
    """Return the dense or sparse matrix `X` as a NumPy array."""
    return np.asarray(X.toarray() if sparse.issparse(X) else X)


def densify_if_faster(X: Samples) -> Samples:
    """Densify a sparse `X` if that is faster and takes only a few times the memory."""
    return X.toarray() if sparse.issparse(X) and _is_faster_dense(X) else X


def _is_faster_dense(X: SparseMatrix) -> bool:
    """Return whether `X` has few enough columns, or enough nonzeros, for the dense backend."""
    n_samples, n_features = X.shape
    return bool(
        n_features <= costs.DENSIFY_MAX_FEATURES
        or X.nnz >= costs.DENSIFY_MIN_DENSITY * n_samples * n_features
    )


def estimate_row_size(X: Samples) -> int:
    """Estimate how many numbers a row of `X` occupies after a kernel's preprocessing."""
    if sparse.issparse(X):
        return int(X.shape[1] if _is_faster_dense(X) else 1 + X.nnz // X.shape[0])
    if type(X) is np.ndarray and X.dtype == object:
        subset = X[:: 1 + len(X) // _N_SIZE_ESTIMATE_ROWS]
        return int(
            X.shape[1] + VALUES_PER_PATTERN * sum(map(get_object_size, subset.flat)) // len(subset)
        )
    return int(X.shape[1])


def get_object_size(value: Any) -> int:
    """Return the length of `value` if it is a string, its node count if a graph, 0 if a number."""
    if isinstance(value, tuple | list) and len(value) == 2 and not np.isscalar(value[0]):
        value = value[0]  # (adjacency, labels)
    if shape := getattr(value, "shape", ()):
        return int(shape[0])
    value = getattr(value, "labels", value)
    return len(value) if isinstance(value, Sized) and not hasattr(value, "shape") else 0


def reshape_to_column(X: Any) -> Any:
    """Reshape `X` to one column if it is a flat sequence of numbers; keep any other shape."""
    is_list = isinstance(check_in_memory(X), list | tuple)
    if is_list and not all(isinstance(value, Real) for value in X[:1]):
        return X
    if not hasattr(X, "shape"):
        X = np.asarray(X)
    return np.asarray(X).reshape(-1, 1) if len(X.shape) == 1 else X


def concatenate_samples(A: Samples, B: Samples) -> Samples:
    """Stack the rows of `A` on those of `B`. The result is sparse if either is."""
    if sparse.issparse(A) or sparse.issparse(B):
        return sparse.vstack([sparse.csr_array(A), sparse.csr_array(B)], format="csr")
    return np.concatenate([A, B])


def pool_inputs(X: Any, Y: Any) -> tuple[Any, int]:
    """Validate the inputs `X` and `Y`, and return their stacked rows and the row count of `X`.

    If `X` is a data frame and `Y` is not sparse, the result is a data frame of the same class.
    """
    if contains_objects(X) or contains_objects(Y):
        A = to_object_array(X)
        B = to_object_array(Y)
        if any(Z.shape[1] == 1 and is_sequence(Z[0, 0]) for Z in (A, B)):
            A = to_object_column(X)
            B = to_object_column(Y)
    else:
        A = validate_vectors(X)
        B = validate_vectors(Y, "Y")
    check_same_columns(X, Y, A, B)
    if sparse.issparse(A) or sparse.issparse(B):
        return concatenate_samples(A, B), A.shape[0]
    names = get_column_names(X)
    pooled = np.vstack([A, B])
    if names is None:
        return pooled, len(A)
    return type(X)(dict(zip(names, map(list, pooled.T), strict=True))), len(A)


def check_same_columns(X: Input, Y: Input | None, samples_x: Samples, samples_y: Samples) -> None:
    """Raise ValueError unless the user's inputs `X` and `Y` have the same columns.

    `samples_x` and `samples_y` are their validated forms, which give the numbers of columns.
    """
    names_x = get_column_names(X)
    names_y = get_column_names(Y)
    if samples_x.shape[1] != samples_y.shape[1]:
        raise ValueError(f"X has {samples_x.shape[1]} features, but Y has {samples_y.shape[1]}.")
    if names_x is not None and names_y is not None and (names_x != names_y).any():
        raise ValueError(f"X has the columns {list(names_x)}, but Y has {list(names_y)}.")


def to_object_array(X: Any) -> Array:
    """Convert `X` to a 2-D object array: one column of strings or graphs, or a table's columns."""
    if (
        isinstance(check_in_memory(X), str | bytes)
        or sparse.issparse(X)
        or not hasattr(X, "__len__")
        or hasattr(X, "nodes")  # a single NetworkX graph
    ):
        raise ValueError(
            f"Expected a list of strings or of graphs, but got one {type(X).__name__}."
        )
    if len(X) == 0:
        raise ValueError("Found 0 samples, but at least 1 is required.")
    if len(getattr(X, "shape", ())) == 2:
        if (names := get_column_names(X)) is not None and _find_temporal_columns(X):
            # `to_numpy` may convert times to numbers.
            columns = [np.fromiter(X[name].to_list(), object, len(X)) for name in names]
            return np.stack(columns, axis=1)
        return np.asarray(X.to_numpy() if hasattr(X, "to_numpy") else X, dtype=object)
    rows = list(X)
    has_scalar_rows = isinstance(rows[0], list | tuple) and all(
        np.isscalar(value) or _is_temporal_value(value) for value in rows[0]
    )
    if has_scalar_rows and not _is_ragged(rows):
        return np.array(rows, dtype=object)
    return to_object_column(rows)


def to_object_column(X: Any) -> Array:
    """Return an object array of shape (n_samples, 1) that holds each item of `X` as one element."""
    if len(getattr(X, "shape", ())) == 2:
        X = to_dense(X) if sparse.issparse(X) else np.asarray(X)
        X = X[:, 0] if X.dtype == object and X.shape[1] == 1 else X
    return np.fromiter(X, object, len(X))[:, None]


def is_sequence(value: object) -> bool:
    """Return whether `value` is a list, a tuple, or an array with at least one dimension."""
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def _is_ragged(X: Iterable[object]) -> bool:
    """Return whether `X` is a list of sequences whose lengths differ."""
    if len(getattr(X, "shape", ())) > 1 or not is_sequence(next(iter(X))):
        return False
    return len({len(row) if isinstance(row, Sized) else -1 for row in X}) > 1


def contains_objects(X: Any) -> bool:
    """Return whether `X` is anything but a matrix of numbers and missing values.

    The types of the values are judged by the first row alone.
    """
    if len(getattr(X, "shape", ())) > 2:
        return True
    if sparse.issparse(X) or getattr(getattr(X, "dtype", None), "kind", "O") in "biufc":
        return False
    if get_column_names(X) is not None and _find_temporal_columns(X):
        return True
    try:
        first_row = to_object_array(X[:1])[0]
        if (hasattr(X, "shape") and is_sequence(first_row[0])) or _is_ragged(X):
            return True
    except TypeError, ValueError:
        return False
    is_list_of_vectors = isinstance(first_row[0], np.ndarray) and first_row[0].ndim == 1
    return not is_list_of_vectors and not all(
        value is None or isinstance(value, Number | np.bool_) for value in first_row
    )
