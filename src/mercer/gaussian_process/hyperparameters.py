"""The free parameters of a Gaussian process as one vector, and the hyperprior on them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.gaussian_process.prior import NamedValues, Prior
from mercer.kernels.learning.translation import ParameterBounds

#: The amplitude is penalized from this multiple of the one that matches the targets' variance.
_AMPLITUDE_PENALTY_SCALE = 100


class FeatureScales(NamedTuple):
    """A parameter with one value for each feature: log θⱼ = referenceⱼ + (level + Δⱼ) / exponent.

    The level is free. The d differences Δⱼ, in log squared relevance, have the heavy-tailed prior
    log p = −log d · Σⱼ log(1 + Δⱼ² / 4). So features share a scale unless the data separate them,
    and the penalty for an exception grows with the number of features that could be one by chance.
    Free scales can also fit noise as signal, which the term −log d · log(1 + var(y) / σ²) opposes.

    Attributes
    ----------
    varying : ndarray
        The indices of the features that are not constant. The others keep their values.
    reference : ndarray
        log θⱼ for those features, at which they are all equally relevant.
    exponent : float
        The exponent of θ in a feature's squared relevance.
    """

    varying: Index
    reference: Array
    exponent: float


class HyperparameterSpace:
    """The map between priors and vectors θ of the logarithms of their free parameters.

    Parameters
    ----------
    template : Prior
        Gives the shapes of the free parameters, and the values of the others.
    names : list of str
        The free parameters.
    bounds : mapping
        Hard limits on parameters that are not in `scales`.
    scales : mapping, optional
        The parameters that are `FeatureScales`. Each has its level first, and then its differences.
    period_spans : mapping, optional
        For each parameter that is a period, the range of the samples.
    target_variance : float, default=1
    typical_amplitude : float, default=inf
        The amplitude a₀ that gives that variance, or infinity for no hyperprior on it. A likelihood
        can be flat as a and the length scales grow together, until rounding decides where the
        search ends. So a has the log prior −log(1 + a / 100 a₀).

    Attributes
    ----------
    slices : dict
        The entries of θ that belong to each parameter.
    lower_bounds, upper_bounds : ndarray
        The limits on θ.
    shrinkage : ndarray
        The weight of log(1 + θ² / 4) in the penalty, for each entry.
    """

    def __init__(
        self,
        template: Prior,
        names: list[str],
        bounds: Mapping[str, ParameterBounds],
        scales: Mapping[str, FeatureScales] | None = None,
        period_spans: Mapping[str, float | Array] | None = None,
        target_variance: float = 1.0,
        typical_amplitude: float = math.inf,
    ) -> None:
        self._template = template
        self._template_values = template.get_parameters()
        self.names = names
        self._scales = scales = scales or {}
        self._period_spans = period_spans or {}
        self._target_variance = target_variance
        self._large_amplitude = _AMPLITUDE_PENALTY_SCALE * typical_amplitude
        self.slices: dict[str, slice] = {}
        n_entries = 0
        for name in names:
            value = self._template_values[name]
            size = 1 + len(scales[name].varying) if name in scales else np.size(value)
            self.slices[name] = slice(n_entries, n_entries + size)
            n_entries += size
        self.lower_bounds = np.full(n_entries, -np.inf)
        self.upper_bounds = np.full(n_entries, np.inf)
        self.shrinkage = np.zeros(n_entries)
        for name, entries in self.slices.items():
            if name in scales:
                self.shrinkage[entries][1:] = math.log(len(scales[name].varying))
            elif name in bounds:
                with np.errstate(divide="ignore"):
                    self.lower_bounds[entries] = np.log(bounds[name].low)
                    self.upper_bounds[entries] = np.log(bounds[name].high)

    def encode_prior(self, prior: Prior) -> Array:
        """Return θ, the logarithms of the free parameters of `prior`, clipped to the bounds."""
        theta = np.empty(len(self.lower_bounds))
        values = prior.get_parameters()
        for name, entries in self.slices.items():
            logs = np.log(values[name])
            if name in self._scales:
                varying, reference, exponent = self._scales[name]
                logs = (logs[varying] - reference) * exponent
                logs = np.r_[np.median(logs), logs - np.median(logs)]
            theta[entries] = logs
        return np.clip(theta, self.lower_bounds, self.upper_bounds)

    def decode_prior(self, theta: Array) -> Prior:
        """Return the prior that the vector `theta` encodes."""
        values: NamedValues = {}
        for name, entries in self.slices.items():
            logs = theta[entries]
            template_value = self._template_values[name]
            if name in self._scales:
                varying, reference, exponent = self._scales[name]
                values[name] = template_value.copy()
                values[name][varying] = np.exp(reference + (logs[0] + logs[1:]) / exponent)
            else:
                values[name] = np.exp(logs) if np.ndim(template_value) else math.exp(logs[0])
        return self._template.replace_parameters(values)

    def encode_gradient(self, named_gradient: NamedValues) -> Array:
        """Convert a gradient in the logarithms of named parameters to the gradient in θ."""
        gradient = np.empty(len(self.lower_bounds))
        for name, entries in self.slices.items():
            values = named_gradient[name]
            if name in self._scales:
                values = values[self._scales[name].varying] / self._scales[name].exponent
                values = np.r_[values.sum(), values]
            gradient[entries] = values
        return gradient

    def compute_penalty(self, theta: Array) -> tuple[float, Array]:
        """Return minus the log hyperprior at `theta`, and its gradient."""
        penalty = self.shrinkage @ np.log1p(theta**2 / 4)
        gradient = self.compute_penalty_curvature(theta) * theta
        if "noise" in self.slices:
            index = self.slices["noise"].start
            weight = self.shrinkage.max()
            ratio = self._target_variance * math.exp(-theta[index])
            penalty += weight * math.log1p(ratio)
            gradient[index] -= weight * ratio / (1 + ratio)
        if "amplitude" in self.slices:
            index = self.slices["amplitude"].start
            ratio = math.exp(theta[index]) / self._large_amplitude
            penalty += math.log1p(ratio)
            gradient[index] += ratio / (1 + ratio)
        return float(penalty), gradient

    def compute_penalty_curvature(self, theta: Array) -> Array:
        """Return the curvatures of the quadratic majorizers of the scales' penalty at `theta`."""
        return np.asarray(2 * self.shrinkage / (4 + theta**2))

    def compute_step_sizes(self, theta: Array) -> Array:
        """Return a moderate change for each entry of `theta`.

        It is 1, except for a period, where it shifts the phase of the farthest sample by a radian.
        """
        steps = np.ones(len(theta))
        for name, span in self._period_spans.items():
            entries = self.slices[name]
            steps[entries] = 1 / (1 + 2 * np.pi * span / np.exp(theta[entries]))
        return steps
