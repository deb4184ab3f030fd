"""A preconditioner for the Newton system of a softmax, from a low-rank factor of the kernel."""

import math

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.runtime import costs
from mercer.backends.runtime.device import to_numpy
from mercer.gram.softmax import SoftmaxGram
from mercer.linalg.cholesky import factorize_with_jitter
from mercer.linalg.pivoted_cholesky import PivotedCholesky
from mercer.linalg.products import compute_cross_product, dot

_INITIAL_JITTER = 1e-13  # relative to the diagonal of the Hessian


class SoftmaxPreconditioner:
    """(I + Lᵀ(FᵀF ⊗ I)L)⁻¹ = I − Lᵀ(Fᵀ ⊗ I) H⁻¹ (F ⊗ I)L, where FᵀF approximates K + bias.

    H is the Hessian of the weights on the features F. It is a sum over the samples, where a factor
    of the whole system would sum over their classes too. See `GrowablePreconditioner` for the
    methods.

    Parameters
    ----------
    gram : SoftmaxGram
        It defines L and the bias.
    factor : PivotedCholesky
        A factor of K, which this grows. It can be shared by all Newton steps.
    memory : int
        The limit in bytes.

    Attributes
    ----------
    rank : int
        That of a `LowRankPreconditioner` of the same cost: √n_classes times the rows of F.
    """

    def __init__(self, gram: SoftmaxGram, factor: PivotedCholesky, memory: int) -> None:
        """Start at rank 0 for the Newton system `gram`, with a rank limit from `memory` bytes.

        `factor` is a low-rank factor of the kernel matrix, which `increase_rank` extends.
        """
        n_samples, n_classes = gram.P.shape
        self.rank = 0
        self._gram = gram
        self._factor = factor
        self._n_classes = n_classes
        max_features = min(
            n_samples // 2, memory / (32 * n_samples), math.sqrt(memory / 48) / n_classes
        )
        self._max_rank = int(max_features * math.sqrt(n_classes))

    def estimate_growth_cost(self, rank: int) -> float:
        """Estimate the nanoseconds to increase the rank to `rank`, or infinity if it cannot."""
        rank = min(rank, self._max_rank)
        factor = self._factor
        if rank <= self.rank or (factor.is_exhausted and len(self._features) > len(factor.F)):
            return math.inf
        hessian_size = rank * math.sqrt(self._n_classes)
        return costs.MULTIPLY_COST * hessian_size**2 * (len(self._gram.P) / 2 + hessian_size / 6)

    def increase_rank(self, rank: int) -> None:
        """Extend the kernel's factor toward `rank`, and factorize the Hessian on its features."""
        self.rank = min(rank, self._max_rank)
        n_features = int(self.rank / math.sqrt(self._n_classes))
        if len(self._factor.F) < n_features:
            self._factor.increase_rank(n_features)
        constant = np.full(len(self._gram.P), math.sqrt(self._gram.bias))
        self._features = np.vstack([constant, to_numpy(self._factor.F[:n_features])])
        self._hessian_factor = factorize_with_jitter(self._build_hessian, _INITIAL_JITTER)

    def _build_hessian(self, jitter: float) -> Array:
        """Return H, with a block of rows for each class, and a relative `jitter` on its diagonal.

        H = I + Σᵢ costᵢ (diag(pᵢ) − pᵢpᵢᵀ) ⊗ fᵢfᵢᵀ, for the probabilities pᵢ and the features fᵢ.
        """
        P = self._gram.P
        row_costs = self._gram.row_costs
        F = self._features
        n_features, n_samples = F.shape
        size = self._n_classes * n_features

        def compute_kronecker_rows(batch: slice) -> Array:
            """Return √costᵢ pᵢ ⊗ fᵢ, as a row, for each sample i in `batch`."""
            scaled = P[batch] * np.sqrt(row_costs[batch, None])
            products: Array = np.multiply(scaled[:, :, None], F.T[batch, None], order="C")
            return products.reshape(-1, size)

        H = -compute_cross_product(size, compute_kronecker_rows, n_samples)
        for class_index, weights in enumerate(P.T * row_costs):
            block = dot(F * weights, F.T)
            rows = slice(class_index * n_features, (class_index + 1) * n_features)
            H[rows, rows] += block + np.diag(1 + jitter * block.diagonal())
        return H

    def __call__(self, residual: Array) -> Array:
        """Multiply `residual`, of n_samples × n_classes entries, by the approximate inverse."""
        gram = self._gram
        F = self._features
        B = dot(F, gram.apply_root(residual.reshape(gram.P.shape)))
        W = self._hessian_factor.solve(B.T.ravel()).reshape(self._n_classes, -1)
        return np.asarray(
            residual - gram.apply_root_transpose(dot(F.T, W.T)).reshape(residual.shape)
        )
