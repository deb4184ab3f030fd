"""The likelihoods of a sparse Bayesian model, each of which reduces to a weighted regression.

A logistic likelihood is replaced by the Gaussian one that has the same mode and curvature
(Laplace's approximation), which is recomputed as the model changes.
"""

from abc import ABC, abstractmethod

import numpy as np

from mercer.backends.arrays import Array
from mercer.gram.base import Gram
from mercer.solvers.losses import LogisticLoss
from mercer.solvers.newton import (
    GlmIterate,
    GlmProblem,
    compute_working_response,
    minimize_by_newton,
)
from mercer.solvers.relevance.regression import BasisPosterior, BasisRegression

_MIN_RELATIVE_NOISE = 1e-8  # of the targets' variance
_MIN_CURVATURE = 1e-12  # keeps the working response of a saturated row finite
_MAX_NEWTON_STEPS = 100
_NEWTON_DECREMENT_TOLERANCE = 1e-7  # in units of the log likelihood
_LOGISTIC_LOSS = LogisticLoss(2)


class RelevanceLikelihood(ABC):
    """The distribution of the targets, given the function f.

    Attributes
    ----------
    n_observations, min_noise : float
        σ² is the penalized error over `n_observations`, and at least `min_noise`.
    is_gaussian : bool
        Whether the regression is the same for every model.
    """

    n_observations: float
    min_noise: float
    is_gaussian = False

    @abstractmethod
    def compute_posterior(self, K: Array, precisions: Array, initial_coef: Array) -> BasisPosterior:
        """Compute the posterior for the prior `precisions` on the first rows of `K`.

        Each row of `K` is a basis function on the samples. `initial_coef` estimates the posterior
        mean.
        """

    @abstractmethod
    def compute_log_evidence(self, posterior: BasisPosterior) -> float:
        """Compute the log marginal likelihood of the latest `posterior`, up to a constant."""

    def estimate_noise(self, posterior: BasisPosterior) -> float:
        """Return the σ² that maximizes the marginal likelihood for `posterior`."""
        return max(posterior.penalized_error / self.n_observations, self.min_noise)


class GaussianRelevanceLikelihood(RelevanceLikelihood):
    """yᵢ ~ N(f(xᵢ), σ²/wᵢ), where the rows of `gram` stand for `n_observations` observations."""

    is_gaussian = True

    def __init__(self, gram: Gram, y: Array, w: Array, n_observations: float) -> None:
        """Regress `y` on the rows of `gram`, with the relative precisions `w`.

        `n_observations` is the number of independent observations, for the noise estimate.
        """
        self._regression = BasisRegression(gram, y, w)
        self.n_observations = max(n_observations - 1, 1)  # the intercept takes one
        scatter = float(self._regression.targets @ self._regression.targets)
        self.min_noise = max(_MIN_RELATIVE_NOISE * scatter / self.n_observations, 1e-300)

    def compute_posterior(self, K: Array, precisions: Array, initial_coef: Array) -> BasisPosterior:
        """Return the exact posterior for the prior `precisions` on the first basis rows of `K`.

        It has a closed form, so the starting point `initial_coef` is unused.
        """
        return BasisPosterior(self._regression, K, precisions)

    def compute_log_evidence(self, posterior: BasisPosterior) -> float:
        """Compute the log marginal likelihood of `posterior` at its best σ², up to a constant."""
        noise = self.estimate_noise(posterior)
        deviance = posterior.penalized_error / noise + self.n_observations * np.log(noise)
        return float(posterior.log_occam_factor - deviance / 2)


class LogisticRelevanceLikelihood(RelevanceLikelihood):
    """The boolean yᵢ is true with the probability σ(f(xᵢ)), and row i counts wᵢ times."""

    n_observations = np.inf
    min_noise = 1.0

    def __init__(self, gram: Gram, y: Array, w: Array) -> None:
        """Store the basis functions `gram`, the boolean labels `y` and the sample weights `w`."""
        self._gram = gram
        self._y = y
        self._w = w
        self._scores = np.zeros((len(w), 1))  # at the latest mode

    def build_regression(self, scores: Array) -> BasisRegression:
        """Return the regression that approximates the likelihood about `scores`, a column."""
        y, curvature = compute_working_response(_LOGISTIC_LOSS, scores, self._y, _MIN_CURVATURE)
        return BasisRegression(self._gram, y[:, 0], self._w * curvature[:, 0])

    def compute_posterior(self, K: Array, precisions: Array, initial_coef: Array) -> BasisPosterior:
        """Find the posterior mode from `initial_coef`, and return Laplace's approximation there.

        Each row of `K` is a basis function on the samples. The first have the prior `precisions`.
        """
        active_K = K[: len(initial_coef)]
        scores = (initial_coef @ active_K)[:, None]
        # Start from the intercept that brings the scores closest to the latest mode.
        weights = self._w * _LOGISTIC_LOSS.compute_curvature(self._scores, self._y)[:, 0]
        intercept = weights @ (self._scores - scores) / weights.sum()
        start = GlmIterate(initial_coef, intercept, scores + intercept, precisions * initial_coef)
        problem = _PosteriorModeProblem(self, self._y, self._w, start, active_K, precisions)
        minimize_by_newton(problem, _NEWTON_DECREMENT_TOLERANCE, _MAX_NEWTON_STEPS)
        self._scores = problem.iterate.scores
        return BasisPosterior(self.build_regression(self._scores), K, precisions)

    def compute_log_evidence(self, posterior: BasisPosterior) -> float:
        """Compute Laplace's log marginal likelihood of the latest `posterior`, up to a constant."""
        loss = self._w @ _LOGISTIC_LOSS.compute_value(self._scores, self._y)
        penalty = posterior.alpha @ posterior.mean**2 + np.log(posterior.regression.weights.sum())
        return float(posterior.log_occam_factor - loss - penalty / 2)


class _PosteriorModeProblem(GlmProblem):
    """Logistic regression on the rows of `K`, whose coefficients have the prior `precisions`."""

    def __init__(
        self,
        likelihood: LogisticRelevanceLikelihood,
        y: Array,
        w: Array,
        start: GlmIterate,
        K: Array,
        precisions: Array,
    ) -> None:
        """Set up logistic regression of the labels `y`, with the weights `w`, from `start`.

        Each row of `K` is a basis function, whose coefficient has the prior precision in
        `precisions`. `likelihood` builds the weighted regression of each Newton step.
        """
        super().__init__(_LOGISTIC_LOSS, y, w, start)
        self._likelihood = likelihood
        self._K = K
        self._precisions = precisions

    def solve_newton_system(self, previous_gap: float) -> GlmIterate:
        """Return the Newton step, by a direct solve that needs no tolerance from `previous_gap`."""
        self._regression = self._likelihood.build_regression(self.iterate.scores)
        posterior = BasisPosterior(self._regression, self._K, self._precisions)
        coef = posterior.coef
        intercept = np.array([posterior.intercept])
        scores = (coef @ self._K)[:, None] + intercept
        target = GlmIterate(coef, intercept, scores, self._precisions * coef)
        return target.add_scaled(self.iterate, -1)

    def measure_step(self, step: GlmIterate) -> float:
        """Return the likelihood's part of the squared Newton decrement of `step`."""
        return float(self._regression.weights @ step.scores[:, 0] ** 2)
