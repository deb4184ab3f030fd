"""The public vector θ of logarithms, for ``log_marginal_likelihood`` and a user's optimizer."""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from mercer.backends.arrays import Array
from mercer.gaussian_process.hyperparameters import HyperparameterSpace
from mercer.gaussian_process.prior import IndefiniteKernelError, Objective, Prior
from mercer.kernels.learning.translation import ParameterBounds, translate_kernel

if TYPE_CHECKING:
    from sklearn.gaussian_process.kernels import Kernel as SklearnKernel

_DIFFERENCE_STEP = 1e-4  # in θ, for the Jacobian of the map from scikit-learn's θ to Mercer's


class ThetaMapping:
    """The map from the θ that users see to priors.

    Parameters
    ----------
    template : Prior
        Gives the initial θ, and the values of the fixed parameters.
    names : list of str
        The parameters whose logarithms θ holds, if there is no `sklearn_kernel`.
    sklearn_kernel : sklearn.gaussian_process.kernels.Kernel or None
        The user's kernel, at the template's values. θ is then its ``theta``.
    n_features : int
    """

    def __init__(
        self,
        template: Prior,
        names: list[str],
        sklearn_kernel: SklearnKernel | None,
        n_features: int,
    ) -> None:
        self._template = template
        self._sklearn_kernel = sklearn_kernel
        self._n_features = n_features
        if sklearn_kernel is not None:
            translation = translate_kernel(sklearn_kernel, n_features)
            self._known_noise = max(template.noise - translation.noise, 0.0)
            names = [
                name
                for name in template.get_parameters()
                if name.partition("__")[2] in translation.sources
            ]
            if translation.noise > 0:
                names.append("noise")
        self._space = HyperparameterSpace(template, names, {})

    def encode_template(self) -> Array:
        """Return θ, the logarithms of the free parameters, at the values of the template prior."""
        if self._sklearn_kernel is None:
            return self._space.encode_prior(self._template)
        return np.asarray(self._sklearn_kernel.theta, np.float64)

    def encode_bounds(self, bounds: dict[str, ParameterBounds]) -> Array:
        """Return the bounds on θ, of shape (len(θ), 2), given `bounds` on Mercer's parameters."""
        if self._sklearn_kernel is not None:
            return np.asarray(self._sklearn_kernel.bounds)
        space = HyperparameterSpace(self._template, self._space.names, bounds)
        return np.column_stack([space.lower_bounds, space.upper_bounds])

    def _convert_theta(self, theta: Array) -> Array:
        """Convert the user's `theta` to the logarithms of Mercer's parameters."""
        if self._sklearn_kernel is None:
            return theta
        sklearn_kernel = self._sklearn_kernel.clone_with_theta(theta)
        translation = translate_kernel(sklearn_kernel, self._n_features)
        kernel_values = (
            {} if translation.kernel is None else translation.kernel.get_learnable_params()
        )
        values = {f"kernel__{name}": value for name, value in kernel_values.items()}
        values["noise"] = self._known_noise + translation.noise
        return self._space.encode_prior(self._template.replace_parameters(values))

    def decode_prior(self, theta: ArrayLike) -> Prior:
        """Validate `theta`, and return the prior that it encodes."""
        theta = np.asarray(theta, np.float64)
        size = len(self.encode_template())
        if theta.shape != (size,) or not np.isfinite(theta).all():
            raise ValueError(
                f"theta must be {size} finite logarithms of parameters; got {theta!r}."
            )
        return self._space.decode_prior(self._convert_theta(theta))

    def evaluate_likelihood(
        self, theta: ArrayLike, objective: Objective, eval_gradient: bool
    ) -> tuple[float, Array]:
        """Return the log likelihood under `objective` at `theta`, and its gradient.

        The gradient is zero unless `eval_gradient` is set. An indefinite kernel gives −∞.
        """
        prior = self.decode_prior(theta)
        theta = np.asarray(theta, np.float64)
        try:
            likelihood = objective(prior)
        except IndefiniteKernelError:
            return -math.inf, np.zeros(len(theta))
        if not eval_gradient:
            return float(likelihood.value), np.zeros(len(theta))
        gradient = self._space.encode_gradient(likelihood.compute_gradient(self._space.names))
        if self._sklearn_kernel is not None:
            differences = [
                self._convert_theta(theta + step) - self._convert_theta(theta - step)
                for step in _DIFFERENCE_STEP * np.eye(len(theta))
            ]
            gradient = np.array([row @ gradient / (2 * _DIFFERENCE_STEP) for row in differences])
        return float(likelihood.value), gradient
