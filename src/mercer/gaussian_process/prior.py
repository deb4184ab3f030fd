"""The prior of a Gaussian process, and the interface of its marginal likelihoods."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.kernels.base import Kernel

#: A float, or an array with an entry per feature, for each of some names in `Prior.get_parameters`.
type NamedValues = dict[str, Any]

_BYTES_PER_TILE_ENTRY = 512  # a few threads each hold a few float64 copies of a tile
_MIN_TILE_ENTRIES = 2**12  # below this, the overhead of a call dominates
_MAX_TILE_ENTRIES = 2**17  # above this, a tile leaves the CPU cache


class Prior(NamedTuple):
    """cov(y) = amplitude · kernel + diag((noise + extra) / w), for rows with the weights w.

    Several targets are independent, under the same prior. Model files store the fields by name.

    Attributes
    ----------
    kernel : Kernel
        A resolved kernel.
    amplitude, noise : float
        The variances of the signal and of the noise.
    intercept : bool
        Whether y has an unknown constant mean.
    extra : ndarray or None
        A known additional noise variance for each of the rows that the user passed.
    """

    kernel: Kernel
    amplitude: float
    noise: float
    intercept: bool = False
    extra: Array | None = None

    def get_parameters(self) -> NamedValues:
        """Return every learnable parameter. Those of the kernel have the prefix "kernel__"."""
        of_kernel = {
            f"kernel__{name}": value for name, value in self.kernel.get_learnable_params().items()
        }
        return {"amplitude": self.amplitude, "noise": self.noise, **of_kernel}

    def replace_parameters(self, values: NamedValues) -> Prior:
        """Return a copy in which the named parameters have the given `values`."""
        kernel_values = {
            name.removeprefix("kernel__"): value for name, value in values.items() if "__" in name
        }
        variances = {name: value for name, value in values.items() if "__" not in name}
        return self._replace(kernel=self.kernel.copy_with_params(kernel_values), **variances)

    def compute_shifts(self, data: Dataset) -> Array:
        """Return the noise variance of each row of `data`, divided by the amplitude."""
        noise = self.noise if self.extra is None else self.noise + self.extra[data.source_indices]
        return np.asarray(noise / self.amplitude / data.w)


class IndefiniteKernelError(ValueError):
    """A kernel matrix is not positive definite."""


class MarginalLikelihood(Protocol):
    """A log marginal likelihood, evaluated at one prior with the covariance A.

    Attributes
    ----------
    value : float
        log p(y), summed over the targets.
    quadratic_form : float
        (y − b)ᵀA⁻¹(y − b), summed over the targets. It is 0 for a non-Gaussian likelihood.
    degrees_of_freedom : int
        The number of observations, less that of estimated intercepts.
    """

    value: float
    quadratic_form: float
    degrees_of_freedom: int

    def compute_gradient(self, names: Collection[str]) -> NamedValues:
        """Return ∂ value / ∂ log θ for at least the parameters θ in `names`."""


class LikelihoodWithInformation(MarginalLikelihood, Protocol):
    """A marginal likelihood that can also estimate its Hessian."""

    def compute_information(self, perturbed_priors: Iterable[Prior]) -> Array:
        """Return minus the Hessian, in the basis of the steps to the `perturbed_priors`."""


#: The marginal likelihood of some fixed rows, as a function of the prior.
type Objective = Callable[[Prior], MarginalLikelihood]
type ObjectiveWithInformation = Callable[[Prior], LikelihoodWithInformation]


def compute_log_likelihood(
    prior: Prior, n_observations: int, quadratic_form: float, log_determinant: float
) -> float:
    """Return log p(y), given `quadratic_form` = yᵀA⁻¹y and `log_determinant` = log|A / a|."""
    normalizer = n_observations * math.log(2 * math.pi * prior.amplitude)
    return float(-(quadratic_form + log_determinant + normalizer) / 2)


def sum_kernel_gradients(gradients: Iterable[NamedValues]) -> NamedValues:
    """Sum a kernel's `gradients` over blocks of its matrix, and prefix names with "kernel__"."""
    total: NamedValues = {}
    for gradient in gradients:
        for name, value in gradient.items():
            total[f"kernel__{name}"] = total.get(f"kernel__{name}", 0) + value
    return total


def choose_tile_entries(memory: float) -> int:
    """Return how many kernel matrix entries to differentiate at once, within `memory` bytes."""
    return int(np.clip(memory / _BYTES_PER_TILE_ENTRY, _MIN_TILE_ENTRIES, _MAX_TILE_ENTRIES))
