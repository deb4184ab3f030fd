"""A preconditioner for K + D, from a pivoted Cholesky factor of K."""

import math
from typing import Protocol

import numpy as np

from mercer.backends.arrays import Array, ArrayOrTensor
from mercer.backends.runtime import costs
from mercer.backends.runtime.device import MirroredArray, move_like, to_device
from mercer.gram.base import Gram
from mercer.linalg.cholesky import solve_with_root
from mercer.linalg.pivoted_cholesky import PivotedCholesky
from mercer.linalg.products import dot_on_device
from mercer.linalg.qr import compute_triangular_root

_BYTES_PER_FACTOR_ENTRY = 14  # while the factor grows, its old and new copies both exist


class GrowablePreconditioner(Protocol):
    """A preconditioner whose accuracy and cost increase with its `rank`."""

    rank: int

    def estimate_growth_cost(self, rank: int) -> float:
        """Estimate the nanoseconds to increase the rank to `rank`, or infinity if it cannot."""

    def increase_rank(self, rank: int) -> None:
        """Increase the rank to `rank`, or as far toward it as the memory allows."""

    def __call__(self, residual: ArrayOrTensor) -> ArrayOrTensor:
        """Multiply the columns of `residual` by the approximate inverse."""


class LowRankPreconditioner:
    """(FᵀF + diag(shift))⁻¹ by the Woodbury identity, for a pivoted Cholesky factor F of `gram`.

    The factor takes at most `memory` bytes. See `GrowablePreconditioner` for the methods.
    """

    def __init__(self, gram: Gram, shift: Array, memory: int) -> None:
        """Start at rank 0 for `gram` + diag(`shift`), with a rank limit from `memory` bytes."""
        n = gram.size
        trace = float(np.abs(gram.diag()).sum())
        self.rank = 0
        self._shift = np.maximum(shift, 1e-14 * trace + 1e-300)
        self._shift_column = MirroredArray(self._shift[:, None])
        self._factor = PivotedCholesky(gram, 1 / self._shift, np.random.default_rng(0))
        self._max_rank = min(n // 2, int(memory / (_BYTES_PER_FACTOR_ENTRY * n)))
        self._entry_cost = gram.entry_cost

    def estimate_growth_cost(self, rank: int) -> float:
        """Estimate the nanoseconds to increase the rank to `rank`, or infinity if it cannot."""
        rank = min(rank, self._max_rank)
        if rank <= self.rank or self._factor.is_exhausted:
            return math.inf
        n_products = rank**2 - self.rank**2 / 2
        cost_per_row = (rank - self.rank) * (
            self._entry_cost + 12
        ) + costs.MULTIPLY_COST * n_products
        return cost_per_row * len(self._shift)

    def increase_rank(self, rank: int) -> None:
        """Extend the factor toward `rank`, and refactorize the Woodbury identity's inner matrix."""
        self.rank = min(rank, self._max_rank)
        self._factor.increase_rank(self.rank)
        F = self._factor.F
        scale = to_device(self._shift**-0.5)
        if len(F):  # the root of I + F diag(shift)⁻¹ Fᵀ
            root = compute_triangular_root(
                lambda batch: (F[:, batch] * scale[batch]).T, len(scale), np.ones(len(F))
            )
            self._root = to_device(root)

    def __call__(self, residual: ArrayOrTensor) -> ArrayOrTensor:
        """Multiply the columns of `residual` by (FᵀF + diag(shift))⁻¹, by the Woodbury identity."""
        F = self._factor.F
        shift = self._shift_column.get_like(residual)
        if len(F):
            weights = solve_with_root(self._root, dot_on_device(F, residual / shift))
            residual = residual - move_like(dot_on_device(weights.T, F).T, residual)
        result: ArrayOrTensor = residual / shift
        return result
