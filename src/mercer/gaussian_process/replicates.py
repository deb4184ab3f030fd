"""The likelihood of replicates: several readings at one site.

Under one noise variance, the likelihood of the readings is that of the sites' weighted means, times
a factor that depends only on the noise and on the scatter within the sites.
"""

import math
from collections.abc import Collection, Iterable

import numpy as np

from mercer.backends.arrays import Array
from mercer.gaussian_process.prior import LikelihoodWithInformation, NamedValues, Prior


def compute_scatter_likelihood(noise: float, totals: Array) -> float:
    """Return the log likelihood of the scatter among repeated readings, for the variance `noise`.

    `totals` holds the column sums of `get_scatter_terms`: the degrees of freedom, the weighted
    squared deviations from the mean at each distinct row, and the log weights.
    """
    degrees_of_freedom, squares, log_weights = totals
    normalizer = degrees_of_freedom * math.log(2 * math.pi * noise)
    return float(log_weights - squares / noise - normalizer) / 2


class ReplicatedEvidence:
    """The likelihood of all readings, from the `evidence` of the sites' means.

    `noise` and `totals` are as in `compute_scatter_likelihood`.
    """

    def __init__(self, evidence: LikelihoodWithInformation, noise: float, totals: Array) -> None:
        self._evidence = evidence
        self._noise = noise
        self._n_replicates = totals[0]
        self._scatter_form = totals[1] / noise
        self.value = evidence.value + compute_scatter_likelihood(noise, totals)
        self.quadratic_form: float = evidence.quadratic_form + self._scatter_form
        self.degrees_of_freedom: int = evidence.degrees_of_freedom + round(self._n_replicates)

    def compute_gradient(self, names: Collection[str]) -> NamedValues:
        """Return ∂ value / ∂ log θ for at least the parameters θ in `names`."""
        gradient = self._evidence.compute_gradient(names)
        gradient["noise"] += (self._scatter_form - self._n_replicates) / 2
        return gradient

    def compute_information(self, perturbed_priors: Iterable[Prior]) -> Array:
        """Return the Fisher information, in the basis of the steps to the `perturbed_priors`.

        It is multiplied by the readings per site, since the search divides it by that ratio.
        """
        perturbed_priors = list(perturbed_priors)
        log_ratios = np.log([prior.noise / self._noise for prior in perturbed_priors])
        scatter_information = self._n_replicates / 2 * np.outer(log_ratios, log_ratios)
        total = self._evidence.compute_information(perturbed_priors) + scatter_information
        return total * self.degrees_of_freedom / max(self._evidence.degrees_of_freedom, 1)  # type: ignore[no-any-return]
