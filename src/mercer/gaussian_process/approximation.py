"""The learning and the posterior of a Gaussian process under a low-rank approximation."""

from numbers import Integral
from typing import NamedTuple

from sklearn.base import clone

from mercer.approximation.base import CenterApproximation, LowRankApproximation
from mercer.approximation.nystroem import Nystroem
from mercer.backends.dataset import Dataset
from mercer.base.space import LowRankSpace, WeightSpace
from mercer.base.validation import create_generator
from mercer.gaussian_process.low_rank import VariationalEvidence, WeightPosterior
from mercer.gaussian_process.prior import Objective, Prior
from mercer.gaussian_process.specification import PriorSpecification
from mercer.kernels.base import Kernel
from mercer.kernels.learning.scales import find_scale_parameter
from mercer.kernels.learning.terms import list_leaves
from mercer.kernels.samples import estimate_row_size, to_canonical
from mercer.models.expansion import FeatureMap
from mercer.solvers.limits import Limits

_MAX_LEARNING_CENTERS = 1000  # with which the kernel is learned
_MIN_USEFUL_RANK = 300  # features that are affordable however few the rows are
_MIN_LEARNING_ROWS = 3000  # more are used where the centers are few
_LEARNING_WORK = 2e9  # rows times squared centers, in one evaluation of the bound
_MAX_SHORTENING_STEPS = 12  # each divides the length scales by √2
_MAX_FAILED_STEPS = 2  # consecutive steps without a gain
_TRACE_BATCH_ENTRIES = 2**17  # input values in one batch
# The next three are ratios of the noise to the mean prior variance.
_MIN_NOISE_RATIO = 1e-15
_MIN_INFORMATIVE_NOISE_RATIO = 1e-12  # below it, the features' rounding would decide the amplitude
_MAX_INITIAL_NOISE_RATIO = 1e-2


class LowRankFit(NamedTuple):
    """A posterior on features.

    Attributes
    ----------
    prior : Prior
    mean_posterior, variance_posterior : WeightPosterior
        Those that give the mean and the variance. They differ only for random features, whose
        variance does not grow away from the data. As many Nyström centers then give the variance.
    bound : float
        The variational bound on log p(y).
    """

    prior: Prior
    mean_posterior: WeightPosterior
    variance_posterior: WeightPosterior
    bound: float


class LowRankLearner:
    """Learning with the low-rank `approximation` of an estimator, on `n_samples` rows.

    The approximation is given an integer seed, so that every use draws the same features. Where
    random features cannot serve, a Nyström approximation replaces them.
    """

    def __init__(self, approximation: LowRankApproximation, n_samples: int, limits: Limits) -> None:
        if not isinstance(approximation.random_state, Integral):
            seed = int(create_generator(approximation.random_state).integers(2**31))
            approximation.set_params(random_state=seed)
        self._approximation = approximation
        self._limits = limits
        # Random features can far outnumber the rows, at a cubic cost and for little gain.
        self._max_useful_rank = max(2 * n_samples, _MIN_USEFUL_RANK)
        self._rank = min(approximation.n_components, _MAX_LEARNING_CENTERS, self._max_useful_rank)
        self._has_random_features = not isinstance(approximation, CenterApproximation)

    def is_exact(self, n_samples: int) -> bool:
        """Return whether each of `n_samples` rows is a Nyström center, so the fit is exact."""
        approximation = self._approximation
        return isinstance(approximation, Nystroem) and n_samples <= approximation.n_components

    def draw_sample(self, data: Dataset, max_rows: int) -> Dataset:
        """Return the rows of `data` to learn the kernel from: up to `max_rows`, or all if exact."""
        n_rows = min(max(_MIN_LEARNING_ROWS, int(_LEARNING_WORK / self._rank**2)), max_rows)
        n_rows = data.size if self.is_exact(data.size) else n_rows
        return data.sample(n_rows, create_generator(self._approximation.random_state))

    def _fit_features(
        self, kernel: Kernel, data: Dataset, rank: int, needs_centers: bool
    ) -> FeatureMap:
        """Fit `rank` features of `kernel` on `data`. `needs_centers` rules out random features."""
        is_replaced = needs_centers and self._has_random_features
        approximation = Nystroem() if is_replaced else clone(self._approximation)
        approximation.set_params(n_components=rank, random_state=self._approximation.random_state)
        return approximation._fit_feature_map(kernel, data, self._limits)  # noqa: SLF001

    def _build_space(
        self, kernel: Kernel, data: Dataset, rank: int, needs_centers: bool
    ) -> WeightSpace:
        """Return the linear functions of `rank` features of `kernel`, fitted on `data`.

        `needs_centers` replaces random features with Nyström ones.
        """
        features = self._fit_features(kernel, data, rank, needs_centers)
        return LowRankSpace(kernel, data, features, self._limits.memory)

    def build_objective(self, sample: Dataset, prior: Prior) -> Objective:
        """Return the variational bound of `sample`, on inducing points chosen under `prior`."""
        centers = self._fit_features(prior.kernel, sample, self._rank, needs_centers=True).centers
        return lambda trial: VariationalEvidence(trial, sample, centers, self._limits.memory)

    def shorten_length_scales(
        self, prior: Prior, sample: Dataset, specification: PriorSpecification
    ) -> Prior:
        """Shorten the free length scales of `prior` by a common factor, if that suits `sample`.

        Random frequencies end a few standard deviations out, and a factorization that stops at a
        tolerance loses centers as the scales grow. The bound on fixed centers accounts for neither.
        """
        if not (self._has_random_features or self._approximation.get_params().get("tol")):
            return prior
        exponents = {
            path.prefix + scale[0]: scale[1]
            for leaf, path in list_leaves(prior.kernel, "kernel__")
            if (scale := find_scale_parameter(leaf))
            and path.prefix + scale[0] in specification.free_names
        }
        if not exponents:
            return prior

        def evaluate_step(step: int) -> tuple[float, Prior]:
            """Return the bound and refitted prior, at length scales shorter by √2 ** `step`."""
            values = {
                name: prior.get_parameters()[name] * 2 ** (-step * exponent / 2)
                for name, exponent in exponents.items()
            }
            trial = prior.replace_parameters(
                {name: specification.get_bounds(name).clip_value(values[name]) for name in values}
            )
            space = self._build_space(trial.kernel, sample, self._rank, needs_centers=False)
            result = self.fit_posterior(trial, space, sample, specification)
            return result.bound, result.prior

        best_bound, best_prior = evaluate_step(0)
        best_step = 0
        for step in range(1, _MAX_SHORTENING_STEPS + 1):
            if step > best_step + _MAX_FAILED_STEPS:
                break
            bound, trial = evaluate_step(step)
            if bound > best_bound:
                best_bound = bound
                best_prior = trial
                best_step = step
        return best_prior

    def fit_posterior(
        self, prior: Prior, space: WeightSpace, data: Dataset, specification: PriorSpecification
    ) -> LowRankFit:
        """Condition `prior` on `data` in the feature `space`.

        The amplitude and the noise are also re-estimated there, if `specification` frees them.
        """
        memory = self._limits.memory
        trace = _compute_weighted_trace(prior.kernel, data)
        mean_variance = trace / data.sum_weights() or 1.0
        shift = prior.noise / prior.amplitude
        free_names = {"amplitude", "noise"} & set(specification.free_names)
        is_noiseless = shift < _MIN_INFORMATIVE_NOISE_RATIO * mean_variance
        if ("noise" not in free_names and is_noiseless) or space.n_features > self._max_useful_rank:
            free_names = set()
        if free_names:  # start well below the estimate, since one pass serves any larger shift
            shift = min(shift, _MAX_INITIAL_NOISE_RATIO * mean_variance) / 1000
        shift = max(shift, _MIN_NOISE_RATIO * mean_variance)
        for_mean = for_variance = WeightPosterior(space, prior.intercept, shift, memory)
        if self._has_random_features:
            nystroem_space = self._build_space(
                prior.kernel, data, space.n_features, needs_centers=True
            )
            for_variance = WeightPosterior(nystroem_space, prior.intercept, shift, memory)
        residual_trace = max(trace - for_variance.feature_trace, 0.0) if space.feature_map else 0.0
        if free_names:
            optimum = for_mean.optimize_variances(
                prior,
                residual_trace,
                specification.get_bounds("amplitude"),
                specification.get_bounds("noise"),
            )
            prior = prior.replace_parameters({name: getattr(optimum, name) for name in free_names})
            for posterior in (for_mean, for_variance):
                posterior.increase_shift(optimum.noise / optimum.amplitude)
        bound = for_mean.compute_bound(prior, residual_trace)
        return LowRankFit(prior, for_mean, for_variance, bound)


def _compute_weighted_trace(kernel: Kernel, data: Dataset) -> float:
    """Return Σᵢ wᵢ k(xᵢ, xᵢ) for `kernel` over the rows of `data`."""

    def sum_partition(partition: Dataset) -> float:
        batch_size = 1 + _TRACE_BATCH_ENTRIES // estimate_row_size(partition.X)
        total = 0.0
        for start in range(0, partition.size, batch_size):
            batch = slice(start, start + batch_size)
            diagonal = kernel.compute_diagonal(
                kernel.prepare_samples(to_canonical(partition.X[batch]))
            )
            total += float(diagonal @ partition.w[batch])
        return total

    return data.reduce(sum_partition)
