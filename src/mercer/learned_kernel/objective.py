"""The loss of a kernel on a batch of rows, and its gradient in the Gram matrix.

With A = K + noise, a = A⁻¹Y and d = diag(A⁻¹), the leave-one-out residuals are a / d. The loss
blends their error with the Gaussian process's marginal likelihood, with its scale maximized.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from mercer.backends import lapack
from mercer.backends.arrays import Array
from mercer.backends.runtime.jit import jit
from mercer.learned_kernel.problem import INTERCEPT_VARIANCE, JITTER, RidgeProblem
from mercer.linalg.cholesky import Cholesky

# The power of the residuals on few rows, so that some extreme targets do not choose the kernel,
# and the row count at which it is halfway to 2.
_RESIDUAL_POWER = 1.7
_RESIDUAL_POWER_ROWS = 4000


class BatchLoss(NamedTuple):
    """A batch's loss, its gradients in K and in the link, and each target's mean error."""

    value: float
    gram_gradient: Array
    link_gradient: Array
    errors: Array


def regularize_gram(K: Array, noise: Array) -> None:
    """Add the intercept variance, the per-row `noise` and float32 jitter to `K`, in place."""
    K += INTERCEPT_VARIANCE
    np.fill_diagonal(K, (K.diagonal() + noise) * (1 + JITTER))


def _compute_log_loss(
    F: Array, labels: Array, weights: Array, link: Array
) -> tuple[float, Array, Array]:
    """Return the log loss of softmax(exp(link₀) F + link₁…), and its gradients in F and `link`."""
    slope = np.exp(link[0])
    logits = slope * F + link[1:]
    totals = np.logaddexp(0, logits) if F.shape[1] == 1 else logsumexp(logits, 1, keepdims=True)
    G = weights[:, None] * (np.exp(logits - totals) - labels)
    value = float(weights @ (totals[:, 0] - (logits * labels).sum(1)))
    return value, slope * G, np.r_[slope * np.vdot(G, F), G.sum(0)]


def _build_initial_link(labels: Array, weights: Array) -> Array:
    """Return the log slope and intercepts that roughly map standardized `labels` to logits."""
    frequencies = weights @ labels / weights.sum()
    std = np.sqrt(np.mean(frequencies * (1 - frequencies))) + 1e-9
    return np.append(np.log(5 * std), 5 * (frequencies - 0.5))


class KernelObjective:
    """The loss of batches of a problem.

    Its error is the log of the residuals' p-norm or, for classes, the mean of that and the log
    loss. The marginal likelihood replaces the fraction `evidence_weight` of it.
    """

    def __init__(self, problem: RidgeProblem, evidence_weight: float) -> None:
        self.evidence_weight = evidence_weight
        self._power = 2.0
        self._errors: Array | None = None
        self._link = None
        if problem.labels is None:
            self._power -= (2 - _RESIDUAL_POWER) / (1 + (len(problem) / _RESIDUAL_POWER_ROWS) ** 3)
        else:
            self._link = _build_initial_link(problem.labels, problem.weights)

    @property
    def mean_error(self) -> float:
        """The running mean of the error on standardized targets. It is 1 before any batch."""
        return 1.0 if self._errors is None else float(self._errors.mean())

    def update_errors(self, errors: Array) -> None:
        """Add the per-target `errors` to the running mean at which the log's derivative is taken.

        A batch's own error would give the easiest batches the most weight.
        """
        self._errors = errors if self._errors is None else 0.6 * self._errors + 0.4 * errors

    def _compute_error(
        self, R: Array, batch: RidgeProblem, weights: Array, link: Array
    ) -> tuple[float, Array, Array, Array]:
        """Return the error of the leave-one-out residuals `R` of `batch`, and its gradients.

        `weights` are row weights that sum to 1. `link` is the learned offset from the initial log
        slope and intercepts that map predictions to logits; it is empty for regression. The result
        is the error, its gradients in `R` and in `link`, and each target's mean error.
        """
        squares = R**2 + 1e-8
        factors = squares ** (self._power / 2 - 1)
        errors = weights @ (factors * squares)
        if batch.labels is not None:
            errors = np.full_like(errors, errors.mean())
        smoothed = errors if self._errors is None else 0.7 * self._errors + 0.3 * errors
        value = float(np.log(errors).mean() / self._power)
        G = weights[:, None] * factors * R / smoothed / R.shape[1]
        if batch.labels is None:
            return value, G, link, errors
        F = batch.offsets + batch.Y - R
        loss, gradient, link = _compute_log_loss(F, batch.labels, weights, self._link + link)
        return (value + loss) / 2, (G - gradient) / 2, link / 2, errors

    def __call__(
        self, A: Array, batch: RidgeProblem, error_weights: Array | float, link: Array
    ) -> BatchLoss:
        """Return the loss of `batch` for its regularized Gram matrix `A`, which is overwritten.

        `error_weights` multiply the weight of each row's error. `link` is the learned offset from
        the initial log slope and intercepts that map predictions to logits; it is empty for
        regression.
        """
        m, n_outputs = batch.Y.shape
        dtype = A.dtype
        evidence = self.evidence_weight
        weights = batch.weights * error_weights
        factor = Cholesky(A)
        log_determinant = factor.log_determinant
        _mirror_lower(A := factor.compute_inverse(clear=False))
        a = np.asarray(A @ batch.Y.astype(dtype), np.float64)
        d = A.diagonal()[:, None]
        R = a / d
        quadratic_form = float(np.vdot(a, batch.Y)) + 1e-8
        error, G, link, errors = self._compute_error(R, batch, weights / weights.sum(), link)
        marginal_loss = (np.log(quadratic_form / (m * n_outputs)) + log_determinant / m) / 2
        value = (1 - evidence) * error + evidence * marginal_loss
        G = (1 - evidence) * G / d
        u = A @ G.astype(dtype) + evidence / (2 * quadratic_form) * a
        W = np.hstack([u, a], dtype=dtype) @ np.hstack([a / -2, u / -2], dtype=dtype).T
        W += dtype.type(evidence / (2 * m)) * A
        c = (G * R).sum(1)
        for sign in (1.0, -1.0):  # W += A⁻¹ diag(c) A⁻¹
            if len(rows := np.flatnonzero(sign * c > 0)):
                M = A[rows]
                M *= np.sqrt(sign * c[rows, None]).astype(dtype)
                lapack.add_cross_product(W, M, sign)
        _mirror_lower(W)
        np.fill_diagonal(W, W.diagonal() * (1 + JITTER))
        return BatchLoss(value, W, (1 - evidence) * link, errors)


@jit
def _mirror_lower(A: Array) -> None:
    """Copy the lower triangle to the upper."""
    for top in range(0, len(A), 16):
        for j in range(top + 16):
            for i in range(max(top, j + 1), min(top + 16, len(A))):
                A[np.uintp(j), np.uintp(i)] = A[np.uintp(i), np.uintp(j)]
