"""Stacking: non-negative weights on several fits, from their leave-one-out predictions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from mercer.backends.arrays import Array
from mercer.backends.runtime.costs import log_route
from mercer.learned_kernel.likelihoods import Likelihood
from mercer.learned_kernel.sites import SiteStatistics
from mercer.learned_kernel.terms import Term

_PROBABILITY_SLOPE = 5.0  # about the slope of a logit in a probability
_SOFTNESS = 0.08  # of the mean target: a smaller mean enters the logarithm linearly
_FRACTION_PRECISION = 40.0  # of the prior on each fit's fraction of the total weight
_CLASS_TOTAL_PRECISION = 2.0  # of the prior on the total weight, which is an inverse temperature
_TOTAL_PRECISION = 20.0  # likewise, for numbers


class Candidate(NamedTuple):
    """A fit to be stacked.

    Attributes
    ----------
    name : str
    terms : list
    predictions : ndarray of shape (n_predicted, n_outputs)
        The sum of the terms for the first sites, each from the other sites.
    cross_fitted_predictions : ndarray
        The same, from a kernel that was learned without the site where that makes a difference.
    is_score : bool
        Whether the terms give a score on the scale of the link, and not a mean target.
    prior_weight : float
    """

    name: str
    terms: list[Term]
    predictions: Array
    cross_fitted_predictions: Array
    is_score: bool
    prior_weight: float


@dataclass(frozen=True)
class Component:
    """slope · s + log_slope · softlog(s), where s is the sum of the terms.

    softlog(s) = asinh(s / softness). For two classes it is that of s less that of 1 − s, and
    `softness` has two entries.
    """

    terms: list[Term]
    slope: float
    log_slope: float = 0.0
    softness: Array | None = None

    def transform(self, sums: Any) -> Any:
        """Return the component's contribution to the scores, from the `sums` of its terms."""
        out = self.slope * sums
        if self.log_slope and self.softness is not None:
            out = out + self.log_slope * np.arcsinh(sums / self.softness[0])
            if len(self.softness) == 2:
                out = out - self.log_slope * np.arcsinh((1 - sums) / self.softness[1])
        return out


class Stack(NamedTuple):
    """The components and the intercept, and their scores from both kinds of predictions."""

    components: list[Component]
    intercept: Array
    scores: Array
    cross_fitted_scores: Array


def wrap_terms(terms: list[Term], predictions: Array, likelihood: Likelihood) -> Stack:
    """Return a stack (weighted ensemble) whose only member is the sum of `terms`.

    `predictions` are its leave-one-out values: probabilities if `likelihood` has classes, and
    otherwise link-scale scores.
    """
    component = Component(terms, 1.0)
    if likelihood.n_classes:
        softness = np.full((1 + (likelihood.n_classes == 2), predictions.shape[1]), 2e-3)
        component = Component(terms, 0.0, 1.0, softness)
    scores = component.transform(predictions)
    return Stack([component], np.zeros(predictions.shape[1]), scores, scores)


def fit_stack(
    candidates: list[Candidate], likelihood: Likelihood, sites: SiteStatistics, n: int
) -> Stack:
    """Fit non-negative weights on the `candidates`, and an intercept.

    They maximize the leave-one-out `likelihood` of the first `n` `sites` (distinct rows), under a
    prior.
    """
    mean = np.average(sites.Y, 0, sites.weights)
    softness = _SOFTNESS * np.array([mean, 1 - mean] if likelihood.n_classes == 2 else [mean])
    softness = np.maximum(softness, 1e-6)
    # Each basis function is a candidate's index, its slope and log slope, and a prior weight.
    basis = []
    for index, candidate in enumerate(candidates):
        weight = candidate.prior_weight
        if candidate.is_score or likelihood.name == "squared_error":
            basis.append((index, 1.0, 0.0, weight))
        elif likelihood.n_classes:
            basis += [
                (index, _PROBABILITY_SLOPE, 0.0, weight / 4),
                (index, 0.0, 1.0, weight * 0.75),
            ]
        else:
            basis.append((index, 0.0, 1.0, weight))
    indices, slopes, log_slopes, prior = map(np.array, zip(*basis, strict=True))
    features = np.array(
        [
            Component([], slope, log_slope, softness).transform(
                candidates[index].cross_fitted_predictions[:n]
            )
            for index, slope, log_slope, _ in basis
        ]
    )
    Y, weights = _match_totals(likelihood, sites, n, mean)
    centers = np.average(features, 1, weights) * (likelihood.name != "squared_error")
    coef, intercept = _maximize_posterior(
        features - centers[:, None], prior / prior.sum(), likelihood, Y, weights, mean
    )
    components = []
    scores = cross_fitted_scores = intercept = intercept - coef @ centers
    for index, candidate in enumerate(candidates):
        selected = coef * (indices == index)
        log_route("Learned kernel: %s has the weight %.3f", candidate.name, selected.sum())
        if selected.any() or not index:
            component = Component(
                candidate.terms, float(selected @ slopes), float(selected @ log_slopes), softness
            )
            components.append(component)
            scores = scores + component.transform(candidate.predictions)
            cross_fitted_scores = cross_fitted_scores + component.transform(
                candidate.cross_fitted_predictions
            )
    return Stack(components, intercept, scores, cross_fitted_scores)


def _match_totals(
    likelihood: Likelihood, sites: SiteStatistics, n: int, mean: Array
) -> tuple[Array, Array]:
    """Return the targets and weights of the first `n` `sites`, adjusted to the overall `mean`.

    A log link rescales the targets, classes rescale the weights, and squared error changes neither.
    """
    Y = sites.Y[:n]
    weights = sites.weights[:n]
    sample_mean = np.average(Y, 0, weights)
    if likelihood.power:
        return Y * (mean + 1e-12) / (sample_mean + 1e-12), weights
    if likelihood.n_classes:
        factors = Y @ ((mean + 1e-12) / (sample_mean + 1e-12))
        if likelihood.n_classes == 2:
            factors += (1 - Y) @ ((1 - mean + 1e-12) / (1 - sample_mean + 1e-12))
        return Y, weights * factors
    return Y, weights


def _maximize_posterior(
    features: Array, prior: Array, likelihood: Likelihood, Y: Array, weights: Array, mean: Array
) -> tuple[Array, Array]:
    """Return the non-negative coefficient of each of the `features`, and the intercept.

    `features` are the candidates' predictions of `Y`, of shape (n_features, n_rows, n_outputs).
    `prior` is each one's expected fraction of the total coefficient, `weights` are the row weights,
    and `mean` is the mean target.
    """
    m, _, n_outputs = features.shape
    loss = likelihood.loss
    total_precision = _CLASS_TOTAL_PRECISION if likelihood.n_classes else _TOTAL_PRECISION
    start = np.r_[prior, likelihood.compute_scores(mean[None])[0]]
    # The fits have their own intercepts, so under squared error this one is the weighted mean's.
    is_gaussian = likelihood.name == "squared_error"
    features = features - is_gaussian * mean

    def compute_objective(x: Array) -> tuple[float, Array]:
        """Return minus the log posterior and its gradient at `x`: coefficients, then intercepts."""
        coef = x[:m]
        scores = np.tensordot(coef, features, 1) + x[m:]
        value, dispersion = likelihood.compute_profile_loss(scores, Y, weights)
        G = loss.compute_negative_gradient(scores, Y) * (weights[:, None] / -dispersion)
        total = coef.sum() + 1e-3
        deviations = (coef + 1e-3 * prior) / total - prior
        shifts = x[m:] - start[m:]
        value += _FRACTION_PRECISION / 2 * deviations @ deviations + 0.01 * shifts @ shifts
        value += total_precision / 2 * (total - 1.001) ** 2
        coef_gradient = np.tensordot(features, G, 2) + total_precision * (total - 1.001)
        coef_gradient += (
            _FRACTION_PRECISION * (deviations - deviations @ (deviations + prior)) / total
        )
        return value, np.r_[coef_gradient, G.sum(0) + 0.02 * shifts]

    intercept_bounds = [(c, c) if is_gaussian else (None, None) for c in start[m:]]
    bounds = [(0, 30)] * m + intercept_bounds
    if is_gaussian:  # where one fit is nearly exact, the optimum is a narrow valley beside it
        starts = [start, *(np.r_[row, start[m:]] for row in np.eye(m))]
        start = min(starts, key=lambda x: compute_objective(x)[0])
    options = {"ftol": 1e-15, "gtol": 1e-8, "maxiter": 200, "maxcor": 30}
    x = minimize(
        compute_objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).x
    return x[:m], x[m:] - is_gaussian * x[:m].sum() * mean + np.zeros(n_outputs)
