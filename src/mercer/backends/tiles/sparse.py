"""Tiles of a vector kernel on sparse samples.

Σₖ t(xₖ, yₖ) = Σₖ t(xₖ, 0) + Σₖ t(0, yₖ) + Σ [t(xₖ, yₖ) − t(xₖ, 0) − t(0, yₖ)], where the last sum
runs over the features that are stored in both samples. Frequent features contribute to it one SIMD
panel of samples at a time, and rare ones through an inverted index. An entry in which the three
sums cancel is recomputed term by term.
"""

import functools
from collections.abc import Callable

import numpy as np

from mercer.backends.arrays import Array, Index, SparseMatrix, find_unique_indices
from mercer.backends.codegen.microkernels import (
    PANEL_BYTES,
    call_routine,
    evaluate_scalar_term,
    sum_sparse_terms,
)
from mercer.backends.codegen.pairings import CompiledProfile, KernelSpec
from mercer.backends.runtime.jit import compile_variant, jit_inline
from mercer.backends.runtime.threads import run_interruptibly
from mercer.backends.tiles.base import Tiles

#: CSR row offsets, feature indices and values, then Σₖ t(xₖ, 0) for each row.
type _SparseRows = tuple[Index, Index, Array, Array]

_MIN_RELATIVE_SUM = 1e-4  # an entry this much smaller than its summands has lost four digits
_MIN_FREQUENT_FRACTION = 1 / 24  # of the samples that store a feature, from which panels are faster
_LANES = PANEL_BYTES // 8  # float64 values in a panel
_ROW_BATCH = 128  # rows that stay in the cache between the frequent and the rare features


class SparseTiles(Tiles):
    """The kernel matrix k(X, Y) of `spec`, for canonical float64 CSR arrays."""

    max_tile_entries = 2.0**20

    def __init__(self, spec: KernelSpec, X: SparseMatrix, Y: SparseMatrix) -> None:
        self.spec = spec
        self._profile = spec.compile_profile(self.dtype)
        self._compute_tile = _compile_tile_loop(
            spec.term, spec.pairing.trace_term(spec.weighted, overlap=True)
        )
        self.is_finite = spec.bound < np.inf and spec.formula is not None
        # Only features in use are numbered, so that a huge hashed feature space costs nothing.
        used_features, feature_ids = find_unique_indices(
            X.indices if Y is X else np.r_[X.indices, Y.indices], X.shape[1]
        )
        weights = np.broadcast_to(spec.weights, X.shape[1])
        self._weights = weights[used_features].astype(np.float64)

        def unpack_rows(Z: SparseMatrix, features: Index) -> _SparseRows:
            """Return the CSR arrays of `Z` with indices `features`, and Σₖ term(xₖ, 0) by row."""
            indptr = Z.indptr.astype(np.intp)
            values = np.array(Z.data)
            renumbered = type(Z)(
                (values, features, indptr), (Z.shape[0], max(len(used_features), 1))
            )
            pairings = spec.pairing.pair_with_scaled(
                renumbered, self._weights if len(used_features) else 1.0, 0.0
            )
            return indptr, features, values, pairings

        self._X = unpack_rows(X, feature_ids[: X.nnz])
        self._Y = self._X if Y is X else unpack_rows(Y, feature_ids[X.nnz :])
        self._row_nnz = np.diff(X.indptr), np.diff(Y.indptr)
        x_fractions, y_fractions = (
            np.bincount(features, minlength=len(used_features)) / len(zero_pairings)
            for _, features, _, zero_pairings in (self._X, self._Y)
        )
        self.entry_cost = 1.2 + float(x_fractions @ np.minimum(y_fractions, _MIN_FREQUENT_FRACTION))

    def compute_tile(self, rows: Index, cols: Index) -> Array:
        """Return k(X[rows], Y[cols]) as a new dense array."""
        padded = np.empty((len(rows), -(-len(cols) // _LANES) * _LANES))
        # Long samples take time even in a tile of few entries.
        n_stored = self._row_nnz[0][rows].sum() + self._row_nnz[1][cols].sum() + len(self._weights)
        arguments = self._X, rows, self._Y, cols, self._weights, self._profile, padded
        run_interruptibly(
            lambda: self._compute_tile(*arguments),
            10 * n_stored + self.entry_cost * padded.size / 4,
        )
        self.spec.apply_untraced_profile(padded[:, : len(cols)])
        return padded[:, : len(cols)]

    def fill_tile(self, rows: Index, cols: Index, out: Array) -> None:
        """Write k(X[rows], Y[cols]) to `out`."""
        out[...] = self.compute_tile(rows, cols)


@jit_inline
def _build_inverted_index(
    Y: _SparseRows, cols: Index, n_features: int
) -> tuple[Array, Array, Array, Array, int]:
    """Build the inverted index of the rare features of the samples ``Y[cols]``.

    Returns
    -------
    offsets : ndarray
        Feature f has the postings ``offsets[f]:offsets[f + 1]``, which are none if it is frequent.
    posting_columns, posting_values : ndarray
        For each posting, the sample's position in `cols` and its value of the feature.
    frequent_ids : ndarray of shape (n_features,)
        A number from 1 for each frequent feature, and 0 for a rare one.
    n_frequent : int
    """
    indptr, features, values, _ = Y
    offsets = np.zeros(n_features + 2, np.uint32)
    frequent_ids = np.zeros(n_features, np.uint32)
    for sample in cols:
        for p in range(np.uintp(indptr[sample]), np.uintp(indptr[sample + 1])):
            offsets[np.uintp(features[p] + 2)] += 1
    min_count = max(_MIN_FREQUENT_FRACTION * len(cols), 4)
    n_frequent = 0
    total = 0
    for f in range(n_features):
        if offsets[f + 2] >= min_count:
            n_frequent += 1
            frequent_ids[f] = n_frequent
        else:
            total += offsets[f + 2]
        offsets[f + 2] = total
    posting_columns = np.empty(total + 1, np.uint32)
    posting_values = np.empty(total + 1)
    for j in range(len(cols)):
        for p in range(np.uintp(indptr[cols[j]]), np.uintp(indptr[cols[j] + 1])):
            is_rare = frequent_ids[np.uintp(features[p])] == 0
            next_feature = np.uintp(features[p] + 1)
            # A spare slot avoids a branch.
            position = np.uintp(offsets[next_feature] if is_rare else total)
            posting_columns[position] = j
            posting_values[position] = values[p]
            offsets[next_feature] += is_rare
    return offsets, posting_columns, posting_values, frequent_ids, n_frequent


@jit_inline
def _extract_frequent_entries(
    X: _SparseRows, rows: Index, frequent_ids: Array
) -> tuple[Array, Array, Array]:
    """Return the frequent features of ``X[rows]`` as CSR offsets, `frequent_ids` and values."""
    indptr, features, values, _ = X
    capacity = 1
    for sample in rows:
        capacity += indptr[sample + 1] - indptr[sample]
    offsets = np.zeros(len(rows) + 1, np.intp)
    ids = np.empty(capacity, np.intp)
    frequent_values = np.empty(capacity)
    for i in range(len(rows)):
        position = offsets[i]
        for p in range(np.uintp(indptr[rows[i]]), np.uintp(indptr[rows[i] + 1])):
            feature_id = frequent_ids[np.uintp(features[p])]
            ids[np.uintp(position)] = feature_id
            frequent_values[np.uintp(position)] = values[p]
            position += feature_id > 0
        offsets[i + 1] = position
    return offsets, ids, frequent_values


@functools.cache
def _compile_tile_loop(term: str, overlap: str) -> Callable[..., None]:
    """Compile the loop that computes a block of the kernel matrix of sparse samples.

    `term` is the serialized formula of one feature's contribution t(x, y), and `overlap` that of
    t(x, y) − t(x, 0) − t(0, y).
    """

    def compute_tile(
        X: _SparseRows,
        rows: Index,
        Y: _SparseRows,
        cols: Index,
        weights: Array,
        profile: CompiledProfile,
        out: Array,
    ) -> None:
        """Set out[i, j] = profile(Σₖ term(xₖ, yₖ, weightsₖ)) for x = X[rows[i]], y = Y[cols[j]]."""
        x_indptr, x_features, x_values, x_zero_pairings = X
        y_indptr, y_features, y_values, y_zero_pairings = Y
        posting_offsets, posting_columns, posting_values, frequent_ids, n_frequent = (
            _build_inverted_index(Y, cols, len(weights))
        )
        x_offsets, x_ids, x_frequent = _extract_frequent_entries(X, rows, frequent_ids)
        y_offsets, y_ids, y_frequent = _extract_frequent_entries(Y, cols, frequent_ids)
        table = np.zeros((n_frequent + 1, _LANES))
        frequent_weights = np.empty(n_frequent + 1)
        for f in range(len(weights)):
            frequent_weights[frequent_ids[f]] = weights[f]
        operands = (x_frequent, x_ids, table, frequent_weights)
        n_panels = out.shape[1] // _LANES
        n = len(cols)
        for row_start in range(0, len(rows), _ROW_BATCH):
            row_stop = min(row_start + _ROW_BATCH, len(rows))
            # Frequent features: scatter a panel of columns into a dense table.
            for panel in range(n_panels):
                column_start = panel * _LANES
                column_stop = min((panel + 1) * _LANES, n)
                for j in range(column_start, column_stop):
                    for q in range(np.uintp(y_offsets[j]), np.uintp(y_offsets[j + 1])):
                        table[np.uintp(y_ids[q]), np.uintp(j - column_start)] = y_frequent[q]
                for i in range(row_start, row_stop):
                    sum_sparse_terms(
                        overlap, operands, x_offsets[i], x_offsets[i + 1], out, i * n_panels + panel
                    )
                table[:] = 0
            y_sums = np.empty(n)
            for j in range(n):
                y_sums[j] = y_zero_pairings[cols[j]]
            for i in range(row_start, row_stop):
                row = out[i]
                x_start = x_indptr[rows[i]]
                x_stop = x_indptr[rows[i] + 1]
                x_sum = x_zero_pairings[rows[i]]
                n_canceled = 0
                # Rare features, through the inverted index.
                for p in range(x_start, x_stop):
                    x = x_values[p]
                    f = x_features[p]
                    w = weights[f]
                    for q in range(np.uintp(posting_offsets[f]), np.uintp(posting_offsets[f + 1])):
                        row[posting_columns[q]] += evaluate_scalar_term(
                            overlap, x, posting_values[q], w
                        )
                for j in range(n):
                    row[j] += x_sum + y_sums[j]
                    n_canceled += not abs(row[j]) >= _MIN_RELATIVE_SUM * (x_sum + y_sums[j])
                # Recompute each entry that has canceled, by merging the two sorted rows.
                for j in range(n if n_canceled else 0):
                    if abs(row[j]) >= _MIN_RELATIVE_SUM * (x_sum + y_sums[j]):
                        continue
                    p = x_start
                    q = y_indptr[cols[j]]
                    y_stop = y_indptr[cols[j] + 1]
                    total = 0.0
                    while p < x_stop or q < y_stop:
                        f = x_features[p] if p < x_stop else len(weights)
                        g = y_features[q] if q < y_stop else len(weights)
                        x = x_values[p] if f <= g else 0.0
                        y = y_values[q] if g <= f else 0.0
                        total += evaluate_scalar_term(term, x, y, weights[min(f, g)])
                        p = p + (f <= g)
                        q = q + (g <= f)
                    row[j] = total
                call_routine(profile[0], (row, n_panels, profile[1]))

    return compile_variant(compute_tile, term + overlap)
