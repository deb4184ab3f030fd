"""Ridge regression at every penalty, and its exact leave-one-out errors, from one decomposition."""

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.runtime.memory import check_memory
from mercer.gram.base import FactoredGram, Gram
from mercer.gram.wrappers import scale_gram
from mercer.linalg.eigen import eigh, svd
from mercer.linalg.products import dot
from mercer.solvers.primal.normal_equations import compute_normal_root

#: The bytes that the eigendecomposition needs for each entry of the Gram matrix.
PATH_BYTES_PER_ENTRY = 24
_MAX_BATCH_ENTRIES = 2**21


class RidgePath:
    """The residuals of ridge regression at any penalty, from one eigendecomposition.

    With √W K √W = U Λ Uᵀ, the weighted residuals at a penalty α are A √W y, for
    A = I − U Λ(Λ + α)⁻¹ Uᵀ. An intercept subtracts A u uᵀA / uᵀAu from A, where u = √w. Leaving
    out row i divides its residual by Aᵢᵢ, and leaving out a fraction s of its weight divides it by
    1 − s (1 − Aᵢᵢ).

    Parameters
    ----------
    gram : Gram
        K. If it is factored, U has only as many columns as the factor, and is never stored.
    weights : ndarray of shape (n_samples,)
    fit_intercept : bool
    memory : int
        The limit in bytes.
    """

    def __init__(self, gram: Gram, weights: Array, fit_intercept: bool, memory: int) -> None:
        """Diagonalize √W K √W, for K = `gram` and W = diag(`weights`), within `memory` bytes."""
        n = gram.size
        self._weights = weights
        self._sqrt_weights = np.sqrt(weights)
        self._fit_intercept = fit_intercept
        self._weighted_gram = scale_gram(gram, self._sqrt_weights)
        self._memory = max(memory, 2**22)
        if isinstance(gram, FactoredGram):
            R = compute_normal_root(gram, gram.get_all_indices(), weights, np.empty((n, 0)), 0.0)
            _, singular_values, Vt = svd(R)
            is_nonzero = singular_values > 1e-14 * singular_values[0]
            self._eigenvalues = singular_values[is_nonzero] ** 2
            self._basis = Vt[is_nonzero].T / singular_values[is_nonzero]  # U = √W Z basis
        else:
            hint = "Pass approximation=Nystroem(n_components=1000), or raise cache_size."
            task_name = f"Exact leave-one-out on {n} rows"
            check_memory(PATH_BYTES_PER_ENTRY * n * n, task_name, hint, max(memory, 2**24))
            self._eigenvalues, self._basis = eigh(self._weighted_gram.to_dense())

    def _compute_eigenvector_rows(self, batch: slice) -> Array:
        """Return the rows `batch` of the eigenvector matrix U of the weighted Gram matrix."""
        gram = self._weighted_gram
        if isinstance(gram, FactoredGram):
            return dot(gram.compute_factor(gram.get_all_indices()[batch]), self._basis)
        return np.asarray(self._basis[batch])

    def compute_residuals(
        self, Y: Array, alphas: Array, left_out_fractions: Array | None = None
    ) -> Array:
        """Compute the residuals y − f(x) at each penalty.

        Parameters
        ----------
        Y : ndarray of shape (n_samples, n_targets)
        alphas : ndarray of shape (n_alphas,)
        left_out_fractions : ndarray of shape (n_samples,), optional
            The residual of row i is that of a fit without this fraction of the weight of row i.
            Ones give the leave-one-out residuals. By default nothing is left out.

        Returns
        -------
        ndarray of shape (n_samples, n_alphas, n_targets)
        """
        gram = self._weighted_gram
        w = self._weights
        sqrt_weights = self._sqrt_weights
        fit_intercept = self._fit_intercept
        eigenvalues = self._eigenvalues[:, None]
        n_samples, n_targets = Y.shape
        # The last column of B is u, and those before it are the weighted targets.
        B = np.c_[Y - fit_intercept * (w @ Y / w.sum()), np.ones(n_samples)] * sqrt_weights[:, None]
        # A = identity · I + U diag(gains) Uᵀ. Where U is square, the second form does not cancel.
        if isinstance(gram, FactoredGram):
            identity = 1.0
            gains = -eigenvalues / (eigenvalues + alphas)
            UtB = dot(self._basis.T, gram.apply_factor_transpose(B, gram.get_all_indices()))
        else:
            identity = 0.0
            gains = alphas / (eigenvalues + alphas)
            UtB = dot(self._basis.T, B)
        uAB = identity * B[:, -1] @ B + gains.T @ (UtB[:, -1:] * UtB)  # a row for each penalty
        intercepts = fit_intercept * uAB[:, :-1] / uAB[:, -1:]
        filtered = (gains[:, :, None] * UtB[:, None]).reshape(len(UtB), len(alphas) * B.shape[1])
        residuals = np.empty((n_samples, len(alphas), n_targets))
        entries_per_row = 1 + len(UtB) + filtered.shape[1]
        batch_size = 1 + min(_MAX_BATCH_ENTRIES, self._memory // 64) // entries_per_row
        for start in range(0, n_samples, batch_size):
            batch = slice(start, start + batch_size)
            U = self._compute_eigenvector_rows(batch)
            AB = identity * B[batch, None] + dot(U, filtered).reshape(len(U), len(alphas), -1)
            weighted_residuals = AB[..., :-1] - AB[..., -1:] * intercepts
            residuals[batch] = weighted_residuals / sqrt_weights[batch, None, None]
            if left_out_fractions is not None:
                intercept_term = fit_intercept * AB[..., -1] ** 2 / uAB[:, -1]
                diagonal = identity + dot(U * U, gains) - intercept_term
                fractions = left_out_fractions[batch, None]
                with np.errstate(divide="ignore", invalid="ignore"):
                    residuals[batch] /= (diagonal * fractions + (1 - fractions))[..., None]
        return residuals
