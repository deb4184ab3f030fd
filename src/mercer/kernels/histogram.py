"""Kernels on histograms, whose features are non-negative."""

import numpy as np

from mercer.backends.arrays import Array, Samples
from mercer.backends.codegen.pairings import CHI_SQUARED, MINIMUM
from mercer.backends.dataset import Dataset
from mercer.kernels.base import Kernel, ScaleMode
from mercer.kernels.parameters import ParamValue, PerFeature
from mercer.kernels.vector import ProfileValue, VectorKernel


def check_non_negative_samples(X: Samples, kernel: Kernel) -> Samples:
    """Return `X`, or raise a ValueError that names `kernel` if any entry is negative."""
    if X.shape[0] and X.min() < 0:
        raise ValueError(
            f"Negative values in data passed to {type(kernel).__name__}, which compares "
            f"histograms or counts: the minimum is {X.min():g}."
        )
    return X


class _HistogramKernel(VectorKernel):
    """A vector kernel that rejects negative entries."""

    def prepare_samples(self, X: Samples) -> Samples:
        """Convert `X` to a numeric matrix, and raise ValueError if any entry is negative."""
        return check_non_negative_samples(super().prepare_samples(X), self)


class ChiSquared(_HistogramKernel, stored_as="ChiSquared"):
    """k(x, y) = exp(−γ Σⱼ (xⱼ − yⱼ)² / (xⱼ + yⱼ)).

    Parameters
    ----------
    gamma : float, array of shape (n_features,), "scale" or "auto", default=1.0
        In a fit, "scale" is 1 over the mean χ² distance from the mean histogram.

    Examples
    --------
    >>> from mercer.kernels import ChiSquared
    >>> ChiSquared()([[1, 0]], [[1, 0], [0, 1]]).round(3)
    array([[1.   , 0.135]])
    """

    pairing = CHI_SQUARED

    def __init__(self, gamma: PerFeature | str = 1.0) -> None:
        self.gamma: ParamValue = gamma

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value, exp(−t), for `t` = γ Σⱼ (xⱼ − yⱼ)² / (xⱼ + yⱼ)."""
        return np.exp(-t)

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Reject negative `data`, and validate `gamma` or derive it from `data` by `scale_mode`."""
        # Check all partitions before gamma is derived from them. The row count is unused.
        data.reduce(lambda partition: check_non_negative_samples(partition.X, self).shape[0])
        self.gamma = self._resolve_gamma(self.gamma, data, scale_mode)

    def scale(self) -> Array | float:
        """Return γ, the factor on the χ² distance: one number, or one for each feature."""
        return self.gamma  # type: ignore[no-any-return]


class AdditiveChiSquared(_HistogramKernel, stored_as="AdditiveChiSquared"):
    """k(x, y) = −Σⱼ (xⱼ − yⱼ)² / (xⱼ + yⱼ). It is positive definite only after centering.

    Examples
    --------
    >>> from mercer.kernels import AdditiveChiSquared
    >>> AdditiveChiSquared()([[3, 1]], [[1, 1], [1, 3]]).round(3)
    array([[-1., -2.]])
    """

    pairing = CHI_SQUARED

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value, −t, for the χ² distance `t` = Σⱼ (xⱼ − yⱼ)² / (xⱼ + yⱼ)."""
        return -t


class Intersection(_HistogramKernel, stored_as="Intersection"):
    """k(x, y) = Σⱼ min(xⱼ, yⱼ).

    Examples
    --------
    >>> from mercer.kernels import Intersection
    >>> Intersection()([[3, 1, 0]], [[2, 2, 2]])
    array([[3.]])
    """

    pairing = MINIMUM

    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value for `t` = Σⱼ min(xⱼ, yⱼ), which is `t` itself."""
        return t
