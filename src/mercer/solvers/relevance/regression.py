"""Weighted least squares on the rows of a Gram matrix, with Gaussian priors on their weights."""

import functools

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.jit import jit
from mercer.backends.runtime.threads import parallel_map
from mercer.gram.base import Gram
from mercer.linalg.cholesky import Cholesky
from mercer.linalg.products import dot, sum_squares
from mercer.solvers.relevance.steps import MIN_PRECISION

_BLOCK_ENTRIES = 2**17  # so that a block stays in the CPU's cache


class BasisRegression:
    """A weighted regression in which each row of a Gram matrix is a candidate basis function.

    Each function is centered, which eliminates a free intercept, and scaled to unit norm.

    Parameters
    ----------
    gram : Gram
    y : ndarray of shape (n_samples,)
    weights : ndarray of shape (n_samples,)
        The precision of each target, up to a common factor.

    Attributes
    ----------
    y_mean : float
    targets : ndarray of shape (n_samples,)
        √weights (y − y_mean).
    """

    def __init__(self, gram: Gram, y: Array, weights: Array) -> None:
        """Center and scale the targets `y` under the sample `weights`. `gram` holds the basis."""
        self.gram = gram
        self.weights = weights
        self.sqrt_weights = np.sqrt(weights)
        self.y_mean = float(y[0] + weights @ (y - y[0]) / weights.sum())  # exact if y is constant
        self.targets = self.sqrt_weights * (y - self.y_mean)
        # For each active function, its inner products with all the functions.
        self._inner_products: dict[int, Array] = {}

    @functools.cached_property
    def _scales(self) -> Array:
        """The factor that gives each function unit norm, or 0 if it is constant."""
        all_indices = self.gram.get_all_indices()
        batch_size = 1 + _BLOCK_ENTRIES // self.gram.size

        def compute_batch(start: int) -> Array:
            K = self.gram.compute_block(all_indices[start : start + batch_size], all_indices)
            return _compute_means_and_scales(K, self.weights)[1]

        return np.concatenate(parallel_map(compute_batch, all_indices[::batch_size].tolist()))

    def compute_sparsity_and_quality(
        self, posterior: BasisPosterior, active: Index
    ) -> tuple[Array, Array]:
        """Compute Tipping and Faul's factors Sⱼ and Qⱼ for every row of the Gram matrix.

        `posterior` must have just the functions whose row indices are `active`.
        """
        cache = {j: self._inner_products[j] for j in active if j in self._inner_products}
        self._inner_products = cache
        uncached = [index for index, j in enumerate(active) if j not in cache]
        V = np.vstack([posterior.Z[uncached], posterior.residual]) * self.sqrt_weights
        *new_products, quality = (self.gram @ V.T).T * self._scales
        cache.update(zip(active[uncached], map(np.copy, new_products), strict=True))
        products = np.reshape([cache[j] for j in active], (len(active), len(quality)))
        projections = dot(posterior.inverse_factor, products) if len(active) else products
        return (self._scales > 0) - sum_squares(projections, 0), quality


class BasisPosterior:
    """A working set of basis functions, and the posterior of the weights of the active ones.

    Parameters
    ----------
    regression : BasisRegression
    K : ndarray of shape (n_functions, n_samples)
        The functions' rows of the Gram matrix, with the active ones first.
    precisions : ndarray of shape (n_active,)
        The prior precisions of the coefficients on the first rows of K, times σ².

    Attributes
    ----------
    Z : ndarray of shape (n_functions, n_samples)
        (K − `function_means`) · `scales`, times the square root of each sample's weight.
    alpha : ndarray of shape (n_functions,)
        The prior precision for each row of Z, which is infinite if it is inactive.
    mean : ndarray of shape (n_active,)
        The posterior mean μ of the weights on Z.
    inverse_factor : ndarray of shape (n_active, n_active)
        L⁻¹, where the posterior covariance is Σ = L⁻ᵀL⁻¹.
    residual : ndarray of shape (n_samples,)
    penalized_error : float
        tᵀC⁻¹t, the squared residual plus the penalty at the mean.
    """

    def __init__(self, regression: BasisRegression, K: Array, precisions: Array) -> None:
        """Compute the Gaussian posterior of the weights of `regression` on the first rows of `K`.

        Each row of `K` is a basis function on the samples. `precisions` holds the prior precisions,
        times σ², of the active ones, which come first.
        """
        n_active = len(precisions)
        self.regression = regression
        self.function_means, self.scales = _compute_means_and_scales(K, regression.weights)
        self.Z = K - self.function_means[:, None]
        self.Z *= self.scales[:, None]
        self.Z *= regression.sqrt_weights
        alpha = np.maximum(precisions * self.scales[:n_active] ** 2, MIN_PRECISION)
        self.alpha = np.full(len(K), np.inf)
        self.alpha[:n_active] = alpha
        Z = self.Z[:n_active]
        H = Z @ Z.T + np.diag(alpha)
        self.inverse_factor = Cholesky(H).compute_inverse_factor() if n_active else H
        self.mean = np.zeros(n_active)
        self.residual = regression.targets
        for _ in range(2):  # a step of refinement restores what the normal equations lose
            descent = Z @ self.residual - alpha * self.mean
            self.mean += (self.inverse_factor @ descent) @ self.inverse_factor
            self.residual = regression.targets - self.mean @ Z
        self.penalized_error = float(self.residual @ self.residual + alpha @ self.mean**2)

    @property
    def coef(self) -> Array:
        """The posterior mean, as coefficients on the active rows of K."""
        return np.asarray(self.mean * self.scales[: len(self.mean)])

    @property
    def intercept(self) -> float:
        """The intercept that goes with `coef`."""
        return self.regression.y_mean - float(self.coef @ self.function_means[: len(self.mean)])

    @property
    def log_occam_factor(self) -> float:
        """½ log det(Σ diag(α)), the log of the posterior's volume over the prior's."""
        sqrt_alpha = np.sqrt(self.alpha[: len(self.mean)])
        return float(np.log(sqrt_alpha * self.inverse_factor.diagonal()).sum())

    def build_tableau(self) -> Array:
        """Return the lower triangle of [Z; t][Z; t]ᵀ + diag(α), swept on the active functions.

        t is the targets. `mercer.solvers.relevance.steps` describes the entries, and updates them.
        """
        m = len(self.mean)
        inverse_factor = self.inverse_factor
        inactive = self.Z[m:]
        products = dot(self.Z, inactive.T)
        projections = inverse_factor @ products[:m]
        tableau = np.zeros((len(self.Z) + 1,) * 2)
        tableau[:m, :m] = -inverse_factor.T @ inverse_factor
        tableau[m:-1, m:-1] = products[m:] - projections.T @ projections
        tableau[m:-1, :m] = projections.T @ inverse_factor
        tableau[-1] = np.r_[self.mean, inactive @ self.residual, self.penalized_error]
        return tableau


@jit
def _compute_means_and_scales(K: Array, weights: Array) -> tuple[Array, Array]:
    """Compute the mean of each row of `K` under `weights`, and 1 over its norm about that mean.

    The scale of a row that is constant up to rounding is 0.
    """
    means = np.empty(len(K))
    scales = np.empty(len(K))
    total_weight = 0.0
    for i in range(len(weights)):
        total_weight += weights[i]
    for j in range(len(K)):
        row = K[j]
        weighted_sum = 0.0
        for i in range(len(row)):
            weighted_sum += weights[i] * row[i]
        mean = weighted_sum / total_weight
        scatter = 0.0
        for i in range(len(row)):
            scatter += weights[i] * (row[i] - mean) ** 2
        means[j] = mean
        scales[j] = scatter**-0.5 if scatter > 1e-22 * total_weight * mean**2 else 0.0
    return means, scales
