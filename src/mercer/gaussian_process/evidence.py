"""The marginal likelihood of an exact Gaussian process, and its gradient."""

import functools
import math
from collections.abc import Callable, Collection, Iterable

import numpy as np
from scipy.linalg import blas

from mercer.backends import lapack
from mercer.backends.arrays import Array, ArrayOrTensor, Tensor
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.device import get_current_device, is_tensor, to_device, to_numpy
from mercer.backends.runtime.threads import parallel_map
from mercer.backends.tiles.base import map_tiles
from mercer.base.space import build_exact_gram
from mercer.gaussian_process.observations import as_columns
from mercer.gaussian_process.posterior import Posterior
from mercer.gaussian_process.prior import (
    IndefiniteKernelError,
    NamedValues,
    Prior,
    choose_tile_entries,
    compute_log_likelihood,
    sum_kernel_gradients,
)
from mercer.kernels.device_gradient import dispatch_gradient
from mercer.kernels.learning.tabulated import untabulate_kernel
from mercer.kernels.samples import to_canonical
from mercer.linalg.cholesky import estimate_rounding_jitter, factorize_with_jitter
from mercer.linalg.products import add_to_diagonal
from mercer.models.expansion import build_dense_expansion, build_triangular_expansion

#: With fewer rows, the conversions cost more than a float32 inverse saves.
MIN_FLOAT32_ROWS = 900
_MAX_FLOAT32_CONDITION = 1e7  # trace over noise, a bound on the condition number
_MAX_JITTER_FACTOR = 1e6  # a kernel that needs more than this times its rounding is indefinite
_MAX_INFORMATION_TARGETS = 8  # from which the Hessian is estimated
_STRIP_ROWS = 128  # that one task converts between float32 and float64


class Evidence:
    """log p(y) = −½ yᵀA⁻¹y − ½ log det(2πA), for the covariance A of a prior.

    An intercept is integrated out, which gives the restricted likelihood. Noise below the rounding
    error of the kernel is raised to that, so that A stays definite. The determinant and the
    gradient need the Cholesky factor itself, so the iterative `ShiftedSystem` cannot serve here.

    Parameters
    ----------
    prior : Prior
    data : Dataset
        Rows in memory.
    K : ndarray of shape (n_samples, n_samples), optional
        The kernel matrix, if it is known. It is not modified.
    allow_float32 : bool, default=False
        Whether the gradient may take A⁻¹ in float32, which is accurate enough to choose a step.
    memory : float, default=inf
        The budget in bytes, of which the gradient's tiles take a fraction.

    Attributes
    ----------
    value : float
        log p(y), summed over the targets.
    quadratic_form : float
        (y − b)ᵀA⁻¹(y − b), summed over the targets.
    intercept : ndarray of shape (n_targets,)
        The generalized least squares estimate b.
    intercept_precision : float
        a 1ᵀA⁻¹1, for the amplitude a.
    coef : ndarray of shape (n_samples, n_targets)
        a A⁻¹(y − b).
    factor : Cholesky
        That of A / a.
    log_determinant, restricted_log_determinant : float
        log det(A / a), and that plus log `intercept_precision` if there is an intercept.
    """

    def __init__(
        self,
        prior: Prior,
        data: Dataset,
        K: Array | None = None,
        allow_float32: bool = False,
        memory: float = math.inf,
    ) -> None:
        self.prior = prior
        self.data = data
        Y = as_columns(data.y)
        n_samples, self.n_targets = Y.shape
        self.degrees_of_freedom: int = (n_samples - prior.intercept) * self.n_targets
        gram = build_exact_gram(prior.kernel, data.X)
        diagonal = gram.diag()
        noise_shifts = prior.compute_shifts(data)

        def increase_shifts(jitter: float) -> Array:
            """Return the rows' noise over the amplitude, raised uniformly to at least `jitter`."""
            return np.asarray(noise_shifts + max(jitter - noise_shifts.min(), 0.0))

        def build_matrix(jitter: float) -> ArrayOrTensor:
            A = gram.compute_native_matrix() if K is None else K.copy()
            return add_to_diagonal(A, increase_shifts(jitter))

        rounding = estimate_rounding_jitter(diagonal, n_samples)
        try:
            self.factor = factorize_with_jitter(
                build_matrix, rounding, _MAX_JITTER_FACTOR * rounding
            )
        except np.linalg.LinAlgError:
            raise IndefiniteKernelError(
                f"A Gaussian process needs a positive definite kernel; got {prior.kernel!r}."
            ) from None
        self._shifts = increase_shifts(self.factor.jitter)  # the diagonal of A / a − K
        self._tile_entries = choose_tile_entries(memory)
        self._inverts_in_float32 = (
            allow_float32
            and n_samples >= MIN_FLOAT32_ROWS
            and np.abs(diagonal).sum() < _MAX_FLOAT32_CONDITION * self._shifts.min()
        )
        self.log_determinant = self.restricted_log_determinant = self.factor.log_determinant
        if prior.intercept:
            self._ones_coef = self.factor.solve(np.ones(n_samples))  # a A⁻¹1
            self.intercept_precision = float(self._ones_coef.sum())
            self.restricted_log_determinant += math.log(self.intercept_precision)
        self.coef, self.intercept = self.solve_targets(Y)
        self.quadratic_form = float(np.vdot(Y - self.intercept, self.coef)) / prior.amplitude
        self.value = compute_log_likelihood(
            prior,
            self.degrees_of_freedom,
            self.quadratic_form,
            self.n_targets * self.restricted_log_determinant,
        )

    def solve_targets(self, Y: Array) -> tuple[Array, Array]:
        """Return a A⁻¹(`Y` − b) and the intercept b, for the amplitude a and the covariance A.

        `Y` has the shape (n_samples, n_columns).
        """
        intercept = np.zeros(Y.shape[1])
        if self.prior.intercept:
            intercept = self._ones_coef @ Y / self.intercept_precision
        return self.factor.solve(Y - intercept), intercept

    def compute_conditional_likelihood(self) -> float:
        """Return log p(y | b), at the estimated intercept b."""
        return compute_log_likelihood(
            self.prior, self.coef.size, self.quadratic_form, self.n_targets * self.log_determinant
        )

    def compute_relative_residual(self) -> float:
        """Return the relative residual of the linear system for `coef`, on a recomputed kernel."""
        Y = as_columns(self.data.y)
        product = build_exact_gram(self.prior.kernel, self.data.X) @ self.coef
        residual = Y - self.intercept - product - self._shifts[:, None] * self.coef
        return float(np.linalg.norm(residual) / (np.linalg.norm(Y) or 1))

    def build_posterior(self, offset: float | Array = 0.0, scale: float | Array = 1.0) -> Posterior:
        """Return the posterior for the targets ``offset + scale * y``. This overwrites `factor`."""
        kernel = untabulate_kernel(self.prior.kernel)
        centers = self.data.X
        mean = build_dense_expansion(
            kernel, centers, scale * self.coef, offset + scale * self.intercept
        )
        added = None
        if self.prior.intercept:  # b adds (1 − 1ᵀA⁻¹k)² / 1ᵀA⁻¹1 to the variance
            std = np.array([self.intercept_precision**-0.5])
            added = build_dense_expansion(kernel, centers, -self._ones_coef[:, None] * std, std)
        if get_current_device():
            inverse_factor = to_numpy(self.factor.compute_inverse_factor())
        else:
            inverse_factor = self.factor.lower
            lapack.invert_factor(inverse_factor)
        return Posterior(mean, build_triangular_expansion(kernel, centers, inverse_factor), added)

    def compute_information(self, perturbed_priors: Iterable[Prior]) -> Array:
        """Return the average information ½ αᵀ ΔAᵢ A⁻¹ ΔAⱼ α, for steps to the `perturbed_priors`.

        It approximates minus the Hessian (Gilmour et al. 1995), at one product with each kernel.
        """
        data = self.data
        coef = self.coef[:, :_MAX_INFORMATION_TARGETS]
        amplitude = self.prior.amplitude

        def multiply_covariance(prior: Prior) -> Array:
            product = build_exact_gram(prior.kernel, data.X) @ coef
            product = product + prior.compute_shifts(data)[:, None] * coef
            return np.asarray(prior.amplitude * product)

        products = np.stack([multiply_covariance(prior) for prior in perturbed_priors], axis=2)
        V = (products - multiply_covariance(self.prior)[..., None]) / amplitude  # ΔAᵢ α
        solutions = self.solve_targets(V.reshape(len(V), -1))[0].reshape(-1, V.shape[2])
        H = V.reshape(solutions.shape).T @ solutions * (self.n_targets / coef.shape[1])
        return np.asarray((H + H.T) / (4 * amplitude))

    def _invert_covariance(self) -> ArrayOrTensor:
        """Return the lower triangle of a A⁻¹, on the device if any. This overwrites `factor`."""
        if get_current_device():
            return self.factor.invert_on_device()
        if not self._inverts_in_float32:
            return self.factor.compute_inverse(clear=False)
        L = self.factor.lower
        unit = math.sqrt(self._shifts.min())
        inverse = np.empty(L.shape, np.float32)

        def round_strip(start: int) -> None:
            """Copy the strip of L from row `start`, scaled, to the float32 buffer."""
            stop = start + _STRIP_ROWS
            # The small term keeps the inverse clear of slow subnormal numbers.
            inverse[start:stop, :stop] = L[start:stop, :stop] / unit + 1e-12
            inverse[start:stop, stop:] = 0

        def widen_strip(start: int) -> None:
            """Copy the strip of the float32 inverse from row `start`, unscaled, back to L."""
            rows = slice(start, start + _STRIP_ROWS)
            np.divide(inverse[rows], unit**2, out=L[rows], dtype=np.float64)

        parallel_map(round_strip, range(0, len(L), _STRIP_ROWS))
        lapack.invert_factor(inverse)
        lapack.multiply_factor_by_transpose(inverse)
        parallel_map(widen_strip, range(0, len(L), _STRIP_ROWS))
        return L

    def compute_gradient(
        self,
        names: Collection[str],
        compute_implicit_weights: Callable[[Array], Array] | None = None,
    ) -> NamedValues:
        """Return ∂ log p / ∂ log θ = ½ tr((ααᵀ − A⁻¹) ∂A). This overwrites `factor`.

        Parameters
        ----------
        names : collection of str
            The parameters θ that are needed. The result may hold others too.
        compute_implicit_weights : callable, optional
            Maps the diagonal of A⁻¹, less the intercept's share, to a vector t. The gradient then
            includes that of −tᵀA⁻¹y for a constant t, the implicit term of `LaplaceEvidence`.
        """
        prior = self.prior
        data = self.data
        n_targets = self.n_targets
        inverse = self._invert_covariance()
        inverse_diagonal = to_numpy(inverse.diagonal())
        root_amplitude = math.sqrt(prior.amplitude)
        # The weights on ∂A are n_targets (U Vᵀ − inverse) / 2a, with U and V of few columns.
        U = V = self.coef / root_amplitude / math.sqrt(n_targets)
        intercept_column = np.zeros((data.size, 0))
        if prior.intercept:
            intercept_column = self._ones_coef[:, None] / math.sqrt(self.intercept_precision)
        trace = self.quadratic_form - self.degrees_of_freedom  # of twice the weights times A
        if compute_implicit_weights is not None:
            precisions = inverse_diagonal - np.square(intercept_column).sum(axis=1)
            t = compute_implicit_weights(precisions / prior.amplitude) / root_amplitude
            u = _multiply_symmetric(inverse, t) - intercept_column @ (t @ intercept_column)
            trace += 2 * float(t @ U[:, 0])
            V = np.c_[U, u]
            U = np.c_[U + u[:, None], U]
        U = np.c_[U, intercept_column]
        V = np.c_[V, intercept_column]
        diagonal_weights = n_targets * (np.einsum("ij,ij->i", U, V) - inverse_diagonal) / 2
        gradient = {
            "noise": diagonal_weights @ (prior.noise / prior.amplitude / data.w),
            "amplitude": trace / 2 - diagonal_weights @ prior.compute_shifts(data),
        }
        if any("__" in name for name in names):
            kernel_gradient = self._contract_kernel_gradient(to_device(U), to_device(V), inverse)
            gradient |= {name: n_targets * value for name, value in kernel_gradient.items()}
        return gradient

    def _contract_kernel_gradient(
        self, U: ArrayOrTensor, V: ArrayOrTensor, inverse: ArrayOrTensor
    ) -> NamedValues:
        """Return ½ Σ (`U` `V`ᵀ − `inverse`) ∂K / ∂ log θ by name, over lower triangular blocks."""
        samples = to_canonical(self.data.X)

        def contract_tile(rows: slice, columns: slice) -> NamedValues:
            """Return the contribution of block K[`rows`, `columns`] to the kernel's gradient."""
            W = U[rows] @ V[columns].T
            W -= inverse[rows, columns]
            if rows == columns:
                _halve_symmetric(W)
            return dispatch_gradient(self.prior.kernel, samples[rows], samples[columns], W)

        shape = inverse.shape
        if device := get_current_device():
            tiles = map_tiles(
                contract_tile, shape, 0.1, device.max_tile_entries, lower=True, on_cpu=False
            )
        else:
            tiles = map_tiles(contract_tile, shape, 3.0, self._tile_entries, lower=True)
        return sum_kernel_gradients(tiles)


def _multiply_symmetric(lower: ArrayOrTensor, vector: Array) -> Array:
    """Return the product of a symmetric matrix, given by its `lower` triangle, with `vector`."""
    if not is_tensor(lower):
        return np.asarray(blas.dsymv(1.0, lower.T, vector))
    matrix: Tensor = lower
    v = to_device(vector)
    return to_numpy(matrix.tril_() @ v + v @ matrix - matrix.diagonal() * v)


def _halve_symmetric(W: ArrayOrTensor) -> None:
    """Clear the upper triangle of `W` and halve its diagonal, in place."""
    if is_tensor(W):
        tensor: Tensor = W
        tensor.tril_().diagonal().div_(2)
    else:
        W *= _build_half_triangle(len(W))


@functools.lru_cache(maxsize=4)
def _build_half_triangle(size: int) -> Array:
    """Return the square matrix of this `size` with 1 below the diagonal, ½ on it and 0 above."""
    return np.asarray(np.tri(size, dtype=np.float32) - np.eye(size, dtype=np.float32) / 2)
