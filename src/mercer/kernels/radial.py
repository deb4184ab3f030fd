"""Kernels that decay with distance."""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from mercer.backends.arrays import Array, Samples
from mercer.backends.dataset import Dataset
from mercer.kernels.base import ScaleMode
from mercer.kernels.parameters import (
    ParamDict,
    ParamValue,
    PerFeature,
    check_per_feature,
    check_positive,
)
from mercer.kernels.samples import to_dense, to_numeric
from mercer.kernels.scales import compute_dispersion
from mercer.kernels.vector import Manhattan, ProfileValue, Radial

#: The exponent of each scale parameter in the factor on the pairing.
SCALE_EXPONENTS = {"gamma": 1, "length_scale": -2}

_MAX_NU = 40  # the largest finite smoothness that `Matern` accepts
_MAX_MATERN_DISTANCE = 1e3  # the scaled distance r from which a Matérn kernel underflows to 0


class _LengthScaleKernel(Radial):
    """A profile of t = ‖(x − y) / ℓ‖² / 2, where ℓ is `length_scale`."""

    length_scale: ParamValue

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate `length_scale`. If unset, derive it from `data` by `scale_mode`, or use 1."""
        if self.length_scale is None and scale_mode:
            self.length_scale = (compute_dispersion(data, self.pairing, scale_mode) / 2) ** 0.5
        elif self.length_scale is None:
            self.length_scale = 1.0
        self.length_scale = check_per_feature(self.length_scale, "length_scale", data.n_features)
        # Its square must neither overflow nor underflow.
        if not 1e-150 < np.min(self.length_scale) <= np.max(self.length_scale) < 1e150:
            raise ValueError(
                f"length_scale must lie between 1e-150 and 1e150, not {self.length_scale!s:.60}. "
                "Scale the features."
            )

    def scale(self) -> Array | float:
        """Return 1 / (2ℓ²), the factor on the squared distance: one number, or one per feature."""
        return 0.5 / self.length_scale**2  # type: ignore[no-any-return]


class RBF(_LengthScaleKernel, stored_as="RBF"):
    """k(x, y) = exp(−γ‖x − y‖²), with γ = 1 / (2σ²).

    Parameters
    ----------
    gamma : float, array of shape (n_features,), "scale" or "auto", optional
        The coefficient γ. The default is "scale": 1 / Σⱼ var(Xⱼ) in a fit. Outside a fit, and for
        "auto", it is 1 / n_features.
    length_scale : float or array of shape (n_features,), optional
        The length scale σ, instead of `gamma`.

    Examples
    --------
    >>> from mercer.kernels import RBF
    >>> RBF(length_scale=2)([[0.0]], [[0.0], [2.0], [4.0]]).round(3)
    array([[1.   , 0.607, 0.135]])
    """

    profile_bound = 1.0
    _scale_exponents = SCALE_EXPONENTS

    def __init__(
        self, gamma: PerFeature | str | None = None, length_scale: PerFeature | None = None
    ) -> None:
        self.gamma: ParamValue = gamma
        self.length_scale = length_scale

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value, exp(−t), for the scaled squared distance `t` = γ‖x − y‖²."""
        return np.exp(-t)

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate `gamma` or `length_scale`. If neither is a number, derive γ from `data`."""
        if self.length_scale is None:
            self.gamma = self._resolve_gamma(self.gamma, data, scale_mode)
        elif self.gamma is None:
            super()._resolve_in_place(data, scale_mode)
        else:
            raise ValueError(
                f"RBF takes gamma or length_scale, not both; got gamma={self.gamma!r:.60} and "
                f"length_scale={self.length_scale!r:.60}."
            )

    def scale(self) -> Array | float:
        """Return γ, the factor on the squared distance: one number, or one for each feature."""
        return super().scale() if self.gamma is None else self.gamma

    def sample_frequencies(
        self, shape: tuple[int, int], rng: np.random.Generator, normal: Callable[[], Array]
    ) -> Array:
        """Draw ω from the spectral density, a Gaussian, as an array of the given `shape`.

        `shape` is (n_frequencies, n_features). ``normal()`` returns standard normal numbers of that
        shape, and `rng` draws any others.
        """
        return np.asarray(normal() * np.sqrt(2 * self.scale()))


class Laplacian(Manhattan, stored_as="Laplacian"):
    """k(x, y) = exp(−γ‖x − y‖₁).

    Parameters
    ----------
    gamma : float, array of shape (n_features,), "scale" or "auto", default="scale"
        In a fit, "scale" is 1 / Σⱼ mean |Xⱼ − mean(Xⱼ)|. Otherwise it is 1 / n_features.

    Examples
    --------
    >>> from mercer.kernels import Laplacian
    >>> Laplacian(0.5)([[0, 0]], [[0, 0], [1, 1], [1, 3]]).round(3)
    array([[1.   , 0.368, 0.135]])
    """

    profile_bound = 1.0
    _scale_exponents = SCALE_EXPONENTS

    def __init__(self, gamma: PerFeature | str = "scale") -> None:
        self.gamma: ParamValue = gamma

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value, exp(−t), for the scaled L1 distance `t` = γ‖x − y‖₁."""
        return np.exp(-t)

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate a numeric `gamma`, or derive it from `data` by `scale_mode`."""
        self.gamma = self._resolve_gamma(self.gamma, data, scale_mode)

    def scale(self) -> Array | float:
        """Return γ, the factor on the L1 distance: one number, or one for each feature."""
        return self.gamma  # type: ignore[no-any-return]

    def sample_frequencies(
        self, shape: tuple[int, int], rng: np.random.Generator, normal: Callable[[], Array]
    ) -> Array:
        """Draw ω from the spectral density, a product of Cauchy distributions, with `rng`.

        `shape` is (n_frequencies, n_features). `normal`, a source of normal numbers, is unused.
        """
        return rng.standard_cauchy(shape) * self.scale()


class Matern(_LengthScaleKernel, stored_as="Matern"):
    """k(x, y) = 2¹⁻ᵛ / Γ(ν) · rᵛ Kᵥ(r), with r = √(2ν) ‖x − y‖ / ℓ.

    Parameters
    ----------
    nu : float, default=1.5
        The smoothness ν: up to 40, or infinity for the RBF kernel. Half-integers have a
        closed form; other values need a Bessel function and are a hundred times slower.
    length_scale : float or array of shape (n_features,), optional
        The length scale ℓ. By default ℓ² = Σⱼ var(Xⱼ) / 2 in a fit, and 1 otherwise.

    Examples
    --------
    >>> from mercer.kernels import Matern
    >>> Matern(nu=1.5, length_scale=1)([[0.0]], [[0.0], [1.0], [2.0]]).round(2)
    array([[1.  , 0.48, 0.14]])
    """

    profile_bound = 1.0
    _scale_exponents = SCALE_EXPONENTS

    def __init__(self, nu: float = 1.5, length_scale: PerFeature | None = None) -> None:
        self.nu = nu
        self.length_scale = length_scale

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value for the scaled squared distance `t` = ‖x − y‖² / (2ℓ²)."""
        nu = self.nu
        if nu == math.inf:
            return np.exp(-t)
        r = np.minimum(np.sqrt(4 * nu * t), _MAX_MATERN_DISTANCE)
        if nu % 1 != 0.5:
            value = special.kv(nu, r) * r**nu * (2 ** (1 - nu) / math.gamma(nu))
            return np.where(np.isfinite(value), value, 1.0)  # Kᵥ overflows as r tends to 0
        # For ν = p + ½, the kernel is e⁻ʳ times a polynomial of degree p, here by Horner's rule.
        p = int(nu)
        polynomial = 1.0
        for k in range(p, 0, -1):
            polynomial = 1 + polynomial * r * (2 * (p - k + 1) / (k * (2 * p - k + 1)))
        return polynomial * np.exp(-r)

    def get_learnable_params(self) -> ParamDict:
        """Return the positive parameters that a Gaussian process learns: all but `nu`."""
        return {
            name: value for name, value in super().get_learnable_params().items() if name != "nu"
        }

    def sample_frequencies(
        self, shape: tuple[int, int], rng: np.random.Generator, normal: Callable[[], Array]
    ) -> Array:
        """Draw ω from the spectral density, a Student's t, as an array of the given `shape`.

        `shape` is (n_frequencies, n_features). ``normal()`` returns standard normal numbers of that
        shape, and `rng` draws any others.
        """
        frequencies = normal() * np.sqrt(2 * self.scale())
        if self.nu < math.inf:  # Student's t, with 2ν degrees of freedom
            frequencies /= np.sqrt(rng.gamma(self.nu, 1 / self.nu, (shape[0], 1)))
        return np.asarray(frequencies)

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate the parameters, and derive an unset length scale from `data` by `scale_mode`."""
        if self.nu != math.inf and check_positive(self.nu, "nu") > _MAX_NU:
            raise ValueError(f"nu must be at most {_MAX_NU}, or infinity, not {self.nu!r}.")
        super()._resolve_in_place(data, scale_mode)


class RationalQuadratic(_LengthScaleKernel, stored_as="RationalQuadratic"):
    """k(x, y) = (1 + ‖x − y‖² / (2αℓ²))^−α.

    Parameters
    ----------
    length_scale : float or array of shape (n_features,), optional
        The length scale ℓ, as for `Matern`.
    alpha : float, default=1.0
        The shape parameter α. A smaller value mixes a wider range of length scales.

    Examples
    --------
    >>> from mercer.kernels import RationalQuadratic
    >>> RationalQuadratic(length_scale=1, alpha=1)([[0.0]], [[0.0], [1.0], [2.0]]).round(2)
    array([[1.  , 0.67, 0.33]])
    """

    profile_bound = 1.0
    _scale_exponents = SCALE_EXPONENTS

    def __init__(self, length_scale: PerFeature | None = None, alpha: float = 1.0) -> None:
        self.length_scale = length_scale
        self.alpha = alpha

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value, (1 + t / α)^−α, for `t` = ‖x − y‖² / (2ℓ²)."""
        return np.exp(-self.alpha * np.log1p(t * (1 / self.alpha)))

    def sample_frequencies(
        self, shape: tuple[int, int], rng: np.random.Generator, normal: Callable[[], Array]
    ) -> Array:
        """Draw ω from the spectral density, a Gaussian mixture, as an array of the given `shape`.

        `shape` is (n_frequencies, n_features). ``normal()`` returns standard normal numbers of that
        shape, and `rng` draws any others.
        """
        frequencies = normal() * np.sqrt(2 * self.scale())  # a gamma mixture of Gaussians
        precisions = rng.gamma(self.alpha, 1 / self.alpha, (shape[0], 1))
        return np.asarray(frequencies * np.sqrt(precisions))

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate the parameters, and derive an unset length scale from `data` by `scale_mode`."""
        check_positive(self.alpha, "alpha")
        super()._resolve_in_place(data, scale_mode)


class Periodic(Radial, stored_as="Periodic"):
    """k(x, y) = exp(−2 Σⱼ sin²(π (xⱼ − yⱼ) / p) / ℓ²).

    It is the RBF kernel on each feature mapped to a circle, and so is positive definite in any
    dimension.

    Parameters
    ----------
    length_scale : float or array of shape (n_features,), default=1.0
        The length scale ℓ, in radians.
    period : float or array of shape (n_features,), default=1.0
        The period p, in the units of the features.

    Examples
    --------
    >>> from mercer.kernels import Periodic
    >>> Periodic(period=12)([[0.0]], [[3.0], [6.0], [12.0]]).round(3)
    array([[0.368, 0.135, 1.   ]])
    """

    profile_bound = 1.0

    def __init__(self, length_scale: PerFeature = 1.0, period: PerFeature = 1.0) -> None:
        self.length_scale: ParamValue = length_scale
        self.period: ParamValue = period

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value, exp(−t), for `t` = 2 Σⱼ sin²(π (xⱼ − yⱼ) / p) / ℓ²."""
        return np.exp(-t)

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate `length_scale` and `period` against the number of features of `data`."""
        self.length_scale = check_per_feature(self.length_scale, "length_scale", data.n_features)
        self.period = check_per_feature(self.period, "period", data.n_features)

    def prepare_samples(self, X: Samples) -> Array:
        """Map each feature of `X` to the unit circle: all cosines, and then all sines."""
        angle = np.fmod(to_dense(to_numeric(X)), self.period) * (
            2 * np.pi / self.period
        )  # fmod is exact
        return np.hstack([np.cos(angle), np.sin(angle)])

    def scale(self) -> Array | float:
        """Return 1 / (2ℓ²): one factor, or one for each cosine and each sine of the features."""
        scale = 0.5 / self.length_scale**2
        return np.tile(scale, 2) if np.ndim(scale) else float(scale)

    def compute_gradient(self, X: Samples, Y: Samples, W: Array) -> ParamDict:
        """Compute Σᵢⱼ W[i, j] ∂k(X[i], Y[j]) / ∂ log θ for θ = `length_scale` and `period`."""
        A = to_dense(to_numeric(X))
        B = to_dense(to_numeric(Y))
        G = W * self.compute_matrix(X, Y)
        periods = np.broadcast_to(self.period, A.shape[1])
        sums = np.empty((2, len(periods)))  # a row for the length scales, and one for the periods
        for j, period in enumerate(periods):
            angle = (A[:, j, None] - B[:, j]) * (2 * np.pi / period)
            sums[0, j] = 2 * np.vdot(G, 1 - np.cos(angle))
            sums[1, j] = np.vdot(G, angle * np.sin(angle))
        per_feature = zip(("length_scale", "period"), sums / self.length_scale**2, strict=True)
        return {
            name: values if np.ndim(getattr(self, name)) else values.sum()
            for name, values in per_feature
        }
