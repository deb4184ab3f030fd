"""Columns whose values hold many numbers: embeddings, and the sparse rows of LIBSVM text."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from mercer.backends.arrays import Array, SparseMatrix
from mercer.backends.runtime.memory import check_memory
from mercer.columns.raw_values import RawColumn, describe_row, try_cast

#: The name of the column of sparse rows in a LIBSVM table.
SPARSE_COLUMN_NAME = "features"
_SPARSE_ENTRY = pa.struct([("index", pa.int64()), ("value", pa.float64())])
SPARSE_DTYPE = pd.ArrowDtype(pa.large_list(_SPARSE_ENTRY))
#: A list of numbers that is written as text, such as "[1, 2.5]".
LIST_PATTERN = r"\[[-+.\de,\s]*\d[-+.\de,\s]*\]"
#: A LIBSVM table stays sparse if it uses more features, and a smaller fraction of them is non-zero.
_MAX_DENSE_FEATURES = 1000
_MIN_DENSITY = 0.1


def parse_vectors(column: RawColumn) -> Array:
    """Return an object array with each row's list of numbers as an array, or None if it has none.

    Raise ValueError unless all the lists of `column` are finite and have one length.
    """
    series = column.series
    if column.inferred_dtype == "string" or isinstance(series.dtype, pd.StringDtype):
        lists = pc.split_pattern_regex(pc.utf8_trim(column.strings, "[] \t\r\n"), r"[,\s]+")
        lists = lists.take(column.expand_to_rows(np.arange(len(lists))))
    else:
        try:
            lists = pa.array(series.astype(object), pa.large_list(pa.float64()), from_pandas=True)
        except pa.ArrowException, OverflowError:
            lists = None
    numbers = None if lists is None else try_cast(pc.list_flatten(lists), pa.float64())
    if numbers is None or np.isinf(entries := numbers.to_numpy(zero_copy_only=False)).any():
        raise ValueError(f"Column {column.name!r} does not hold lists of finite numbers.")
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    rows = np.flatnonzero(lengths)
    if len(mismatched := rows[lengths[rows] != lengths[rows[:1]]]):
        raise ValueError(
            f"Column {column.name!r} has {lengths[rows[0]]} numbers "
            f"{describe_row(series, rows[0])}, but {lengths[mismatched[0]]} "
            f"{describe_row(series, mismatched[0])}."
        )
    vectors = np.full(len(series), None)
    if len(rows):
        vectors[rows] = np.fromiter(entries.reshape(len(rows), -1), object)
    return vectors


def stack_vectors(series: pd.Series) -> Array:
    """Stack a `series` from `parse_vectors` into a matrix, with a row of NaN for each None."""
    is_present = series.notna().to_numpy()
    vectors = np.stack(series[is_present].tolist()) if is_present.any() else np.empty((0, 1))
    matrix = np.full((len(series), vectors.shape[1]), np.nan)
    matrix[is_present] = vectors
    return matrix


def build_sparse_column(X: SparseMatrix) -> pd.arrays.ArrowExtensionArray:
    """Convert the CSR matrix `X` to a column with a list of (index, value) pairs for each row."""
    arrays = [X.indices.astype(np.int64), X.data]
    entries = pa.StructArray.from_arrays(arrays, fields=list(_SPARSE_ENTRY))
    return pd.array(pa.LargeListArray.from_arrays(X.indptr.astype(np.int64), entries), SPARSE_DTYPE)


def _flatten_sparse_rows(series: pd.Series) -> tuple[Array, Array, Array]:
    """Return the feature indices, the values and the row lengths of a sparse column."""
    lists = pa.array(series)
    entries = pc.list_flatten(lists)
    indices = np.asarray(pc.struct_field(entries, "index"))
    values = np.asarray(pc.struct_field(entries, "value"))
    return indices, values, np.asarray(pc.list_value_length(lists))


def check_sparse_rows(series: pd.Series) -> pd.arrays.ArrowExtensionArray:
    """Return the array of the sparse column `series`. Raise ValueError if it is not finite."""
    _, values, lengths = _flatten_sparse_rows(series)
    if not (is_finite := np.isfinite(values)).all():
        row = np.searchsorted(np.cumsum(lengths), np.argmin(is_finite), "right")
        raise ValueError(f"Line {series.index[row]} has a feature that is NaN or infinite.")
    return series.array


def find_used_features(series: pd.Series) -> Array:
    """Return the sorted feature indices that occur in the sparse column `series`."""
    return np.sort(np.asarray(pd.unique(_flatten_sparse_rows(series)[0])))


def build_sparse_matrix(series: pd.Series, features: Array) -> SparseMatrix:
    """Convert `series`, whose rows are lists of (index, value) pairs, to a CSR matrix.

    `features` has the feature index of each column of the result. Other features are dropped.
    """
    indices, values, lengths = _flatten_sparse_rows(series)
    new_indices = pd.Index(features).get_indexer(indices)
    is_selected = new_indices >= 0
    indptr = np.r_[0, np.cumsum(is_selected)][np.r_[0, np.cumsum(lengths)]]
    shape = len(series), len(features)
    return sparse.csr_matrix((values[is_selected], new_indices[is_selected], indptr), shape)


def densify_libsvm_table(table: pd.DataFrame, features: Array | None = None) -> pd.DataFrame:
    """Replace the sparse column of a LIBSVM `table` with a dense column for each of `features`.

    By default those are the features in use, and a wide, sparse table is returned unchanged.
    """
    if features is None:
        features = find_used_features(table[SPARSE_COLUMN_NAME])
        n_entries = len(_flatten_sparse_rows(table[SPARSE_COLUMN_NAME])[0])
        is_sparse = n_entries < _MIN_DENSITY * len(features) * len(table)
        if len(features) > _MAX_DENSE_FEATURES and is_sparse:
            return table
    check_memory(16 * len(table) * len(features), "A column for each feature", "Fit fewer rows.")
    X = build_sparse_matrix(table[SPARSE_COLUMN_NAME], features).toarray()
    feature_columns = pd.DataFrame(X, table.index, features.astype(str))
    dense_table = pd.concat([table.drop(columns=SPARSE_COLUMN_NAME), feature_columns], axis=1)
    dense_table.attrs = table.attrs
    return dense_table


def conform_libsvm_table(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Make a LIBSVM `table` sparse or dense, to have the columns `names`. Absent features are 0."""
    requested = [name for name in names if str(name).isdecimal()]
    if SPARSE_COLUMN_NAME in table.columns:
        return densify_libsvm_table(table, np.array(requested, np.int64)) if requested else table
    if SPARSE_COLUMN_NAME not in names:
        return table.reindex(columns=table.columns.union(requested, sort=False), fill_value=0.0)
    feature_names = [name for name in table.columns if str(name).isdecimal()]
    X = sparse.csr_array(table[feature_names].to_numpy(np.float64))
    X.indices = np.array(feature_names, np.int64)[X.indices]
    return table.drop(columns=feature_names).assign(**{SPARSE_COLUMN_NAME: build_sparse_column(X)})
