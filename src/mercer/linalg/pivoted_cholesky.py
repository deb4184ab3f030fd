"""Randomly pivoted Cholesky: K ≈ FᵀF from a few rows of K.

Pivots are drawn in blocks, in proportion to the diagonal of the residual (Chen, Epperly, Tropp and
Webber). Rank r takes O(nr²) work and never forms K.
"""

from typing import Protocol

import numpy as np
from scipy.linalg import lapack

from mercer.backends.arrays import Array, ArrayOrTensor, Index
from mercer.backends.runtime.device import (
    allocate_on_device,
    get_namespace,
    move_like,
    to_device,
    to_numpy,
)
from mercer.linalg.products import dot, dot_on_device, sum_squares

_MIN_BLOCK_SIZE = 48  # pivots that are drawn at once. The size grows with the rank,
_MAX_BLOCK_SIZE = 192  # up to this
_RELATIVE_ROUNDING = 1e-13  # of a diagonal entry of K: a smaller residual counts as zero
_MIN_RELATIVE_PIVOT = 1e-3  # of its block's largest; a smaller one would amplify rounding errors
_INDEFINITE_RESIDUAL = -1e7  # times the rounding error: a residual below it shows K is indefinite
_MIN_SUBSAMPLED_PIVOTS = 1000  # for more pivots, `select_rows` subsamples the rows as it proceeds
_N_TEST_ROWS = 50  # on which `is_indefinite` examines the residual


class ImplicitMatrix(Protocol):
    """A symmetric matrix K whose blocks are computed on demand, such as a Gram matrix."""

    size: int

    def diag(self) -> Array:
        """Return the diagonal."""

    def compute_block(self, rows: Index, columns: Index, /) -> Array:
        """Return K[rows][:, columns]."""

    def compute_device_block(self, rows: Index, columns: Index, /) -> ArrayOrTensor:
        """Return K[rows][:, columns] on the current device, for indices from `to_native`."""

    def to_native(self, indices: Index, /) -> ArrayOrTensor:
        """Return `indices` as a tensor if the matrix is computed on a device, else unchanged."""

    def take(self, indices: Index, /) -> ImplicitMatrix:
        """Return K[indices][:, indices], for increasing `indices`."""


class PivotedCholesky:
    """A low-rank factor K ≈ FᵀF, which starts at rank 0 and can grow.

    Parameters
    ----------
    matrix : ImplicitMatrix
        K, of shape (n, n).
    importance : ndarray of shape (n,)
        A factor on each row's probability of becoming a pivot.
    rng : Generator or None
        With None, each pivot is the row with the largest residual times importance.

    Attributes
    ----------
    F : ndarray of shape (rank, n)
        A tensor if there is a current device.
    pivots : ndarray of shape (rank,)
    is_exhausted : bool
        Whether the residual is only rounding error, or K has turned out to be indefinite.
    """

    def __init__(
        self, matrix: ImplicitMatrix, importance: Array, rng: np.random.Generator | None
    ) -> None:
        self.F: ArrayOrTensor = allocate_on_device((0, matrix.size))
        self.pivots = np.arange(0)
        self.is_exhausted = False
        self._matrix = matrix
        self._rng = rng
        # These three have an entry for each row, and are on the same device as F.
        self._importance = to_device(importance)
        self._residual = to_device(np.maximum(matrix.diag(), 0))
        self._rounding_error = _RELATIVE_ROUNDING * self._residual

    @property
    def residual(self) -> Array:
        """The diagonal of K − FᵀF, of shape (n,)."""
        return to_numpy(self._residual)

    def _draw_candidates(self, n_draws: int) -> Index:
        """Draw `n_draws` rows in proportion to residual × importance; return the distinct ones.

        With no random generator, return only the row with the largest product.
        """
        weights = self._importance * self._residual
        xp = get_namespace(weights)
        if self._rng is None:  # the first of those that tie up to rounding
            return np.array([int(xp.argmax(1 * (weights >= weights.max() * (1 - 1e-14))))])
        cumulative = xp.cumsum(weights, 0)
        thresholds = to_device(self._rng.random(n_draws)) * cumulative[-1]
        drawn = to_numpy(xp.searchsorted(cumulative, thresholds, side="right"))
        return np.unique(drawn.clip(0, len(cumulative) - 1))

    def _select_block(self, F: ArrayOrTensor, n_draws: int) -> tuple[Index, Array]:
        """Draw `n_draws` candidates, and keep those that are independent of each other and of `F`.

        Return those pivots, and the Cholesky factor of their block of K − FᵀF.
        """
        candidates = self._draw_candidates(n_draws)
        native_candidates = move_like(candidates, F)
        columns = F[:, native_candidates]
        block = self._matrix.compute_block(candidates, candidates) - to_numpy(columns.T @ columns)
        rounding_error = float(self._rounding_error[native_candidates].max())
        min_pivot = max(_MIN_RELATIVE_PIVOT * block.diagonal().max(), rounding_error)
        L, order, n_pivots, _ = lapack.dpstrf(block, tol=min_pivot, lower=1)
        return candidates[order[:n_pivots] - 1], np.tril(L[:n_pivots, :n_pivots])

    def increase_rank(self, max_rank: int, target_trace: float = 0.0) -> None:
        """Add pivots up to `max_rank`, or until the residual's trace is at most `target_trace`."""
        matrix = self._matrix
        rank = len(self.F)
        F = allocate_on_device((max_rank, matrix.size))
        F[:rank] = self.F
        xp = get_namespace(F)
        all_indices = matrix.to_native(np.arange(matrix.size))
        min_residual = _INDEFINITE_RESIDUAL * float(self._rounding_error.max())
        while rank < max_rank and not self.is_exhausted:
            trace = float(self._residual.sum())
            if not trace > target_trace:
                break
            block_size = max(_MIN_BLOCK_SIZE, min(rank, _MAX_BLOCK_SIZE))
            pivots, L = self._select_block(F[:rank], min(max_rank - rank, block_size))
            if not len(pivots):
                self.is_exhausted = True
                break
            rows = matrix.compute_device_block(matrix.to_native(pivots), all_indices)
            rows -= dot_on_device(F[:rank, move_like(pivots, F)].T, F[:rank])
            new_rows = dot(lapack.dtrtri(L, lower=1)[0], rows, F[rank : rank + len(pivots)])
            if target_trace:
                traces = trace - np.cumsum(to_numpy(sum_squares(new_rows, 1)))
                n_needed = 1 + np.count_nonzero(traces > target_trace)
                new_rows = new_rows[:n_needed]
                pivots = pivots[:n_needed]
            residual = self._residual - sum_squares(new_rows, 0)
            if residual.min() < min_residual:
                self.is_exhausted = True
                break
            rank += len(pivots)
            self.pivots = np.r_[self.pivots, pivots]
            self._residual = xp.where(residual > self._rounding_error, residual, 0)
        self.F = F[:rank]
        self.is_exhausted = self.is_exhausted or not self._residual.any()

    def select_rows(self, n_rows: int) -> Index:
        """Select `n_rows` rows: the pivots, padded with random rows. This invalidates `F`.

        For many pivots, the factor grows in stages, between which the rows are subsampled to as
        many as the remaining pivots need.
        """
        full_matrix = self._matrix
        indices = np.arange(full_matrix.size)
        selected = self.pivots
        for eighths in range(2, 9) if n_rows > _MIN_SUBSAMPLED_PIVOTS else [8]:
            rank = n_rows * eighths // 8
            self.pivots = self.pivots[:0]
            self.increase_rank(rank)
            selected = np.r_[selected, indices[self.pivots]]
            if self.is_exhausted or rank == n_rows:
                break
            indices = indices[self._subsample_rows(4 * (n_rows - rank) + 500)]
        self._matrix = full_matrix
        self.pivots = selected
        return self.pad_pivots(n_rows)

    def _subsample_rows(self, n_draws: int) -> Index:
        """Keep only the rows of `n_draws` stratified draws, and return their indices.

        The rows are drawn as pivots would be, and reweighted so that those probabilities stay.
        """
        assert self._rng is not None
        cumulative = np.cumsum(to_numpy(self._importance * self._residual))
        thresholds = (np.arange(n_draws) + self._rng.random(n_draws)) * (cumulative[-1] / n_draws)
        drawn = np.searchsorted(cumulative[:-1], thresholds, "right")
        indices, counts = np.unique(drawn, return_counts=True)
        self._matrix = self._matrix.take(indices)
        self.F = self.F[:, indices]
        self._residual = self._residual[indices]
        self._rounding_error = self._rounding_error[indices]
        self._importance = to_device(counts / np.maximum(self.residual, 1e-300))
        return indices

    def is_indefinite(self) -> bool:
        """Return whether no pivot remains and K − FᵀF is indefinite on a sample of rows."""
        if not self.is_exhausted:
            return False
        rank = len(self.pivots)
        rows = self.pad_pivots(rank + _N_TEST_ROWS)[rank:]
        if not len(rows):
            return False
        K = self._matrix.compute_block(rows, rows)
        residual = K - to_numpy(self.F[:, rows].T @ self.F[:, rows])
        return bool(np.linalg.eigvalsh(residual)[0] < -1e-4 * np.abs(K).max())

    def pad_pivots(self, n_rows: int) -> Index:
        """Return `n_rows` distinct row indices: the pivots, followed if need be by random rows."""
        shuffled = (self._rng or np.random.default_rng(0)).permutation(self._matrix.size)
        return np.concatenate([self.pivots, shuffled[~np.isin(shuffled, self.pivots)]])[:n_rows]
