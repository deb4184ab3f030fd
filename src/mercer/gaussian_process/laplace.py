"""Laplace's approximation for two classes, under the logistic likelihood.

About the mode f, the likelihood of a row is that of a normal pseudo-observation z = f + g / W with
the variance 1 / W, for its gradient g and curvature W. So each Newton step is a regression on z.
The labels are the signs of the targets.
"""

import math
from collections.abc import Collection, Iterable, Iterator

import numpy as np
from scipy import special, stats

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.base.space import build_exact_gram
from mercer.gaussian_process.evidence import MIN_FLOAT32_ROWS, Evidence
from mercer.gaussian_process.local_posterior import LocalPosterior
from mercer.gaussian_process.posterior import Posterior
from mercer.gaussian_process.prior import NamedValues, Prior
from mercer.gaussian_process.vecchia_likelihood import ConditioningSets, VecchiaEvidence
from mercer.linalg.products import dot
from mercer.solvers.losses import LogisticLoss
from mercer.solvers.newton import GlmIterate, GlmProblem, minimize_by_newton

_MAX_CHORD_STEPS = 20  # that reuse one factorization
_MAX_CHORD_RATIO = 0.9  # each such step must be shorter than this fraction of the last
_MIN_FLOAT32_TOL = 1e-6  # a mode that is less accurate gets a float32 gradient
# The next four are changes in the log-odds.
_MAX_CHORD_START = 8  # after a longer Newton step, the curvature has changed too much for reuse
_MAX_VECCHIA_STEP = 2.0  # no line search guards those steps
_SEARCH_TOL = 1e-5  # of the mode during learning
_FLOAT32_SEARCH_TOL = 3e-4  # the same, on enough rows for a float32 gradient
_VECCHIA_SEARCH_TOL = 0.05  # the largest change in a probability, during learning
_VECCHIA_NEIGHBOR_FACTOR = 2  # the posterior uses this multiple of the likelihood's neighbors


def _compute_score_gradient(f: Array, data: Dataset) -> Array:
    """Return the gradient of Σ w log p(y | f) in the log-odds `f` of the rows of `data`.

    Unlike `LogisticLoss.compute_negative_gradient`, it keeps its relative accuracy where f
    saturates, which the ratio g / W needs.
    """
    return np.asarray(data.w * np.sign(data.y) * special.expit(-np.sign(data.y) * f))


def _build_pseudo_observations(
    f: Array, data: Dataset, prior: Prior
) -> tuple[Prior, Dataset, Array]:
    """Expand the likelihood of `data` about the log-odds `f`, as a regression under `prior`.

    Return the prior with the noise 1 / W added, the rows with the targets z, and the curvatures W.
    The prior's own noise is a white component of f.
    """
    g = _compute_score_gradient(f, data)
    W = data.w * special.expit(f) * special.expit(-f)
    W = np.maximum(W, 1e-14 * data.w + 1e-8 * g**2 / data.w)  # or g / W would swamp the digits of f
    return prior._replace(extra=1 / W), Dataset(data.X, f + g / W), W


def _compute_implicit_weights(f: Array, variances: Array) -> Array:
    """Return t in tᵀA⁻¹ ∂K A⁻¹z, the part of the gradient that acts through the posterior mode.

    `f` has the log-odds at the mode, and `variances` their posterior variances. A is the covariance
    of the pseudo-observations z.
    """
    return np.asarray(variances * np.tanh(f / 2) / 2)


def _copy_extra_noise(source: Prior, priors: Iterable[Prior]) -> Iterator[Prior]:
    """Yield the `priors` with the per-row noise of `source`."""
    return (prior._replace(extra=source.extra) for prior in priors)


class _ModeProblem(GlmProblem):
    """The search for the posterior mode of `data` under `prior`, from the log-odds `start`.

    Between factorizations it takes chord steps, which reuse the last one. Only a step with a fresh
    factorization counts towards `max_iter` and can end the search, since the determinant and the
    posterior are taken from it. Such a step ends it if it changes no log-odds by `tol`.
    """

    regression: Evidence

    def __init__(
        self, prior: Prior, data: Dataset, start: Array, max_iter: int, tol: float
    ) -> None:
        zeros = np.zeros((data.size, 1))
        iterate = GlmIterate(zeros, np.zeros(1), start[:, None], zeros)
        super().__init__(LogisticLoss(2), (data.y > 0).astype(np.intp), data.w, iterate)
        self._prior = prior
        self._data = data
        self._K = build_exact_gram(prior.kernel, data.X).to_dense()
        self._max_iter = max_iter
        self._tol = tol
        self.n_chord_steps_left = 0
        self._step_size = math.inf
        self.n_factorizations = 0

    def solve_newton_system(self, previous_gap: float) -> GlmIterate:
        """Return the Newton step from `iterate`, by a regression on pseudo-observations.

        While chord steps remain, the last factorization is reused. `previous_gap` is unused.
        """
        f = self.iterate.scores[:, 0]
        prior = self._prior
        if self.n_chord_steps_left:
            targets = f + _compute_score_gradient(f, self._data) / self.curvatures
            coef, intercept = self.regression.solve_targets(targets[:, None])
        else:
            vars(self).pop("regression", None)  # frees its matrix before the next is built
            noisy_prior, pseudo_data, W = _build_pseudo_observations(f, self._data, prior)
            allow_float32 = self._tol > _MIN_FLOAT32_TOL
            self.regression = Evidence(noisy_prior, pseudo_data, self._K, allow_float32)
            self.curvatures: Array = W
            self.n_factorizations += 1
            coef = self.regression.coef
            intercept = self.regression.intercept
        latent = dot(self._K, coef[:, 0])[:, None] + prior.noise / prior.amplitude * coef
        target = GlmIterate(coef, intercept, latent + intercept, latent / prior.amplitude)
        return target.add_scaled(self.iterate, -1)

    def measure_step(self, step: GlmIterate) -> float:
        """Return the size of `step` for the stopping rule, and decide how the next is computed."""
        previous_size = self._step_size
        self._step_size = size = float(np.abs(step.scores).max())
        if self.n_chord_steps_left:
            is_contracting = self._tol / 10 < size < _MAX_CHORD_RATIO * previous_size
            self.n_chord_steps_left = self.n_chord_steps_left - 1 if is_contracting else 0
            return math.inf
        self.n_chord_steps_left = _MAX_CHORD_STEPS if size < _MAX_CHORD_START else 0
        self.is_stalled = self.n_factorizations == self._max_iter
        self.probability_gap = super().measure_step(step)
        # Log-odds that have saturated may keep moving without changing any probability.
        return min(size, 1000 * self.probability_gap)

    def compute_step(self, previous_gap: float) -> float:
        """Compute and store the Newton step; return its size. `previous_gap` is the last size."""
        is_first = not self.n_factorizations
        gap = super().compute_step(previous_gap)
        self.is_step_short |= is_first  # the start has no coefficients, and so no objective value
        return gap


class LaplaceEvidence:
    """log q(y) = log p(y | f) − ½ fᵀK⁻¹f − ½ log det(I + KW), at the posterior mode f.

    Parameters
    ----------
    prior : Prior
    data : Dataset
    start : ndarray of shape (n_samples,)
        The log-odds from which Newton's method starts.
    max_iter : int
        The limit on its factorizations.
    tol : float
        It stops when a step changes no log-odds by this much.

    Attributes
    ----------
    mode : ndarray of shape (n_samples,)
    gap : float
        The largest change in a probability by the last step.
    n_iter : int
        The number of factorizations.
    """

    quadratic_form = 0.0

    def __init__(
        self, prior: Prior, data: Dataset, start: Array, max_iter: int, tol: float
    ) -> None:
        problem = _ModeProblem(prior, data, start, max_iter, tol)
        while math.isinf(minimize_by_newton(problem, tol, math.inf)[0]):
            problem.n_chord_steps_left = 0  # a chord step made no progress, so factorize again
        self.mode = problem.iterate.scores[:, 0]
        self.gap = problem.probability_gap
        self.n_iter = problem.n_factorizations
        self._regression = regression = problem.regression
        self._curvatures = problem.curvatures
        self.degrees_of_freedom = regression.degrees_of_freedom
        log_determinant = regression.restricted_log_determinant
        log_determinant += np.log(prior.amplitude * self._curvatures).sum()
        log_determinant -= prior.intercept * math.log(2 * math.pi * prior.amplitude)
        self.value = float(-problem.compute_value(0.0) - log_determinant / 2)

    def compute_information(self, perturbed_priors: Iterable[Prior]) -> Array:
        """Estimate minus the Hessian, in the basis of the steps to the `perturbed_priors`."""
        regression = self._regression
        return regression.compute_information(_copy_extra_noise(regression.prior, perturbed_priors))

    def compute_gradient(self, names: Collection[str]) -> NamedValues:
        """Return ∂ value / ∂ log θ for θ in `names` (Rasmussen and Williams 2006, §5.5.1)."""
        noise = 1 / self._curvatures

        def compute_weights(precisions: Array) -> Array:
            """Return the weights of the gradient via the mode, from `precisions` = diag(A⁻¹)."""
            variances = noise * np.maximum(1 - noise * precisions, 0)
            return _compute_implicit_weights(self.mode, variances)

        return self._regression.compute_gradient(names, compute_weights)

    def build_posterior(self) -> Posterior:
        """Return the posterior of the latent function."""
        return self._regression.build_posterior()


class VecchiaLaplaceEvidence:
    """`LaplaceEvidence` under Vecchia's approximation, on the conditioning `sets`.

    The mode is a fixed point, at which each row's log-odds equal its `LocalPosterior` mean. The
    local systems derive from no common objective, so the steps are clipped instead of going through
    the line search of `minimize_by_newton`. `tol` bounds the last change in a probability, and
    `memory` is the budget in bytes.
    """

    quadratic_form = 0.0

    def __init__(
        self,
        prior: Prior,
        data: Dataset,
        start: Array,
        max_iter: int,
        tol: float,
        sets: ConditioningSets,
        memory: int,
    ) -> None:
        f = start
        n_neighbors = _VECCHIA_NEIGHBOR_FACTOR * (sets.members.shape[1] - 1)
        rows = np.arange(data.size) if sets.rows is None else sets.rows
        queries = data.X[rows]
        # Its residuals and shifts are placeholders, which each step replaces.
        posterior = LocalPosterior(
            prior.kernel, np.zeros(1), data.X, f[:, None], f, 0.0, n_neighbors, n_neighbors
        )
        neighbors = posterior.find_neighbors(queries, n_neighbors)
        for self.n_iter in range(1, max_iter + 1):
            noisy_prior, pseudo_data, W = _build_pseudo_observations(f, data, prior)
            intercept = np.zeros(1)
            precision = 0.0
            if prior.intercept:
                regression = VecchiaEvidence(
                    noisy_prior, pseudo_data, sets, memory, cache_solutions=False
                )
                intercept = regression.intercept
                precision = regression.intercept_precision
            shifts = noisy_prior.compute_shifts(pseudo_data)
            Z = pseudo_data.y[:, None]
            posterior = posterior.replace_targets(intercept, Z, shifts, precision)
            mean, variances = posterior.predict_moments(queries, neighbors)
            # A white component of f is seen only through the row's own observation.
            gain = prior.noise * W[rows] / (1 + prior.noise * W[rows])
            mean = mean[:, 0] + gain * (pseudo_data.y[rows] - mean[:, 0])
            variances = prior.amplitude * variances * (1 - gain) ** 2 + gain / W[rows]
            previous_f = f
            f = f.copy()
            f[rows] += np.clip(mean - f[rows], -_MAX_VECCHIA_STEP, _MAX_VECCHIA_STEP)
            self.gap = float(np.abs(special.expit(f) - special.expit(previous_f)).max())
            if self.gap < tol:
                break
        self.mode = f
        self._posterior = posterior
        implicit_weights = np.zeros(data.size)
        implicit_weights[rows] = _compute_implicit_weights(f[rows], variances)
        noisy_prior, pseudo_data, W = _build_pseudo_observations(f, data, prior)
        self._regression = VecchiaEvidence(noisy_prior, pseudo_data, sets, memory, implicit_weights)
        self.degrees_of_freedom = self._regression.degrees_of_freedom
        # Each row's logistic likelihood replaces the normal one of its pseudo-observation.
        corrections = data.w * special.log_expit(np.sign(data.y) * f)
        corrections += (W * (pseudo_data.y - f) ** 2 + np.log(2 * np.pi / W)) / 2
        correction = np.vdot(sets.weights, corrections[rows][sets.members[:, -1]])
        self.value = self._regression.value + float(correction)

    def compute_information(self, perturbed_priors: Iterable[Prior]) -> Array:
        """Estimate minus the Hessian, in the basis of the steps to the `perturbed_priors`."""
        regression = self._regression
        return regression.compute_information(_copy_extra_noise(regression.prior, perturbed_priors))

    def compute_gradient(self, names: Collection[str]) -> NamedValues:
        """Return ∂ value / ∂ log θ for θ in `names`, as if the mode came from the same sets.

        The sets are the conditioning sets of the likelihood; the mode uses larger neighborhoods.
        """
        return self._regression.compute_gradient(names)

    def build_posterior(self) -> LocalPosterior:
        """Return the posterior of the latent function."""
        return self._posterior.merge_pools(self._posterior.find_pools())


class LaplaceSolver:
    """Laplace approximations of `data` under successive priors, each from the previous mode.

    `max_iter` limits the Newton steps of each.
    """

    def __init__(self, data: Dataset, max_iter: int) -> None:
        self._data = data
        self._max_iter = max_iter
        self._mode: Array = np.zeros(data.size)

    def solve_exact(self, prior: Prior, tol: float | None = None) -> LaplaceEvidence:
        """Find the mode under `prior`, to `tol` in the log-odds or as closely as learning needs."""
        tol = tol or (_SEARCH_TOL if self._data.size < MIN_FLOAT32_ROWS else _FLOAT32_SEARCH_TOL)
        evidence = LaplaceEvidence(prior, self._data, self._mode, self._max_iter, tol)
        self._mode = evidence.mode
        return evidence

    def solve_vecchia(
        self, prior: Prior, sets: ConditioningSets, memory: int, tol: float = _VECCHIA_SEARCH_TOL
    ) -> VecchiaLaplaceEvidence:
        """Find the mode under `prior`, and Vecchia's likelihood on the conditioning `sets`.

        `memory` is the budget in bytes, and `tol` bounds the last change in a probability.
        """
        evidence = VecchiaLaplaceEvidence(
            prior, self._data, self._mode, self._max_iter, tol, sets, memory
        )
        self._mode = evidence.mode
        return evidence


def compute_expected_log_odds(mean: Array, variance: Array) -> Array:
    """Return the log-odds of E logistic(f), for a normal f with this `mean` and `variance`.

    A logistic variable is a normal one times twice a Kolmogorov one, so the expectation is a
    mixture of normal distribution functions, whatever the variance.
    """
    scales = np.exp(np.linspace(-1.3, 1.6, 20))  # quadrature nodes for the Kolmogorov variable
    weights = stats.kstwobign.pdf(scales) * scales
    z = -np.abs(mean)[..., None] / np.sqrt(variance[..., None] + 4 * scales**2)
    log_minority = special.logsumexp(special.log_ndtr(z), axis=-1, b=weights / weights.sum())
    return np.asarray(np.sign(mean) * (np.log1p(-np.exp(log_minority)) - log_minority))
