"""The matrix of a Newton step for the softmax loss in a kernel's feature space."""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.gram.base import Gram, GramWrapper, accept_tensors


class SoftmaxGram(GramWrapper):
    """Lᵀ((K + bias) ⊗ I) L, where LᵢLᵢᵀ = Cᵢ (diag(pᵢ) − pᵢpᵢᵀ) is the loss Hessian of sample i.

    Row c of Lᵢᵀ is √(Cᵢ pᵢ[c]) (e_c − pᵢ). Variable ``i * n_classes + c`` is class c of sample i.

    Parameters
    ----------
    inner : Gram
        K.
    bias : float
        The constant that is added to each entry of K, to model an intercept.
    P : ndarray of shape (n_samples, n_classes)
        The predicted probabilities pᵢ.
    row_costs : ndarray of shape (n_samples,)
        The weight Cᵢ of each sample's loss.
    """

    def __init__(self, inner: Gram, bias: float, P: Array, row_costs: Array) -> None:
        super().__init__(inner)
        self.bias = bias
        self.P = P
        self.row_costs = row_costs
        self._scales = np.sqrt(row_costs[:, None] * P)
        self._n_classes = P.shape[1]
        self.size = P.size
        self.entry_cost = inner.entry_cost + 3

    @accept_tensors
    def apply_root(self, U: Array) -> Array:
        """Return L U, where L Lᵀ is the softmax Hessian and `U` is (n_samples, n_classes)."""
        U = self._scales * U
        return np.asarray(U - self.P * U.sum(axis=1, keepdims=True))

    @accept_tensors
    def apply_root_transpose(self, F: Array) -> Array:
        """Return Lᵀ F, where L Lᵀ is the softmax Hessian and `F` is (n_samples, n_classes)."""
        return np.asarray(self._scales * (F - (self.P * F).sum(axis=1, keepdims=True)))

    def _compute_root_rows(self, variables: Index) -> Array:
        """Return row c of Lᵢᵀ for each index ``i * n_classes + c`` in `variables`.

        LᵢLᵢᵀ is the Hessian of the softmax loss of sample i.
        """
        samples, classes = np.divmod(variables, self._n_classes)
        directions = -self.P[samples]
        directions[np.arange(len(directions)), classes] += 1
        return np.asarray(directions * self._scales[samples, classes, None])

    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Return the block [rows][:, cols] of Lᵀ((K + bias) ⊗ I) L, in `out` if that is given.

        L Lᵀ is the softmax loss's Hessian. Index ``i * n_classes + c`` is class c of sample i.
        """
        col_samples, positions = np.unique(cols // self._n_classes, return_inverse=True)
        K = self.inner.compute_block(rows // self._n_classes, col_samples) + self.bias
        K = K.take(positions, axis=1)
        coupling = self._compute_root_rows(rows) @ self._compute_root_rows(cols).T
        return np.asarray(np.multiply(K, coupling, out=out))

    @accept_tensors
    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return the block [rows][:, cols] of Lᵀ((K + bias) ⊗ I) L times `V`.

        L Lᵀ is the softmax loss's Hessian. Each column of `V` takes a full product with K.
        """
        products = []
        for vector in np.atleast_2d(V.T):
            padded = np.zeros(self.size)
            padded[cols] = vector
            coef = self.apply_root(padded.reshape(self.P.shape))
            scores = self.inner @ coef + self.bias * coef.sum(axis=0)
            products.append(self.apply_root_transpose(scores).ravel()[rows])
        return np.column_stack(products).reshape(len(rows), *V.shape[1:])

    def diag(self) -> Array:
        """Return the diagonal of Lᵀ((K + bias) ⊗ I) L, where L Lᵀ is the softmax loss's Hessian."""
        # ‖e_c − pᵢ‖², for each sample i and class c.
        squared_norms = np.maximum(1 - 2 * self.P + (self.P**2).sum(axis=1, keepdims=True), 0)
        kernel_diagonal = self.inner.diag() + self.bias
        return np.asarray((kernel_diagonal[:, None] * self._scales**2 * squared_norms).ravel())

    def estimate_product_cost(self, n_rows: int, n_cols: int) -> float:
        """Return the nominal nanoseconds to multiply an `n_rows` × `n_cols` block by a vector."""
        # Any block costs a full product with K, on one vector for each class.
        kernel_cost = self.inner.estimate_product_cost(self.inner.size, self.inner.size)
        return float(kernel_cost * (1 + self._n_classes / 10) + 50 * self.size)

    def replace_inner(self, inner: Gram) -> Gram:
        """Return the same Newton matrix for another kernel matrix, `inner`."""
        return SoftmaxGram(inner, self.bias, self.P, self.row_costs)
