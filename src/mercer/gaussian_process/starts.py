"""The starting points of the search for a Gaussian process's parameters, derived from the data."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from mercer.backends.arrays import Array, Index, Samples
from mercer.backends.dataset import Dataset
from mercer.base.duplicates.sites import get_scatter_terms
from mercer.base.space import build_exact_gram
from mercer.gaussian_process.evidence import Evidence
from mercer.gaussian_process.hyperparameters import FeatureScales, HyperparameterSpace
from mercer.gaussian_process.observations import as_columns, compute_random_order
from mercer.gaussian_process.periods import estimate_shortest_period, find_likely_periods
from mercer.gaussian_process.prior import NamedValues, Prior
from mercer.gaussian_process.search import SCREENING_ROWS, SearchStart
from mercer.gaussian_process.specification import PriorSpecification
from mercer.kernels.algebra import Scaled
from mercer.kernels.base import Kernel
from mercer.kernels.dot import Linear
from mercer.kernels.learning.scales import find_scale_parameter
from mercer.kernels.learning.terms import list_leaves, list_terms
from mercer.kernels.radial import Periodic
from mercer.kernels.samples import to_dense, to_numeric
from mercer.kernels.scales import compute_feature_scales
from mercer.kernels.vector import VectorKernel

#: A random start is within this distance, in log θ, of the data's scale, unless θ has bounds.
RANDOM_START_RADIUS = 3
_LENGTH_FACTORS = (1, 0.3, 0.1, 0.03, 0.01, 3)  # multiples of the data's length scale to try
_IRRELEVANT_LENGTH_FACTOR = 10  # for features on which the targets show no dependence
_NOISE_FRACTIONS = (0.01, 0.3)  # of the targets' variance
_MAX_FINE_FEATURES = 3  # in more, no number of rows resolves detail along all of them at once
_MAX_RELEVANT_FEATURES = 8  # that the marginal screening may select
_MIN_ROWS_PER_CLASS = 20  # in a sample
_MAX_TERM_RATIO = 100  # terms of a sum whose variances differ by more get a balanced start
_MAX_PERIOD_CANDIDATES = 6


class _LengthScale(NamedTuple):
    """A parameter of the kernel that scales its features.

    Attributes
    ----------
    data_value : float or ndarray
        Its value for a length scale equal to the spread of the data.
    exponent : float
        Its unit is that of the features to this power.
    varying : ndarray
        The indices of the features that are not constant.
    X : samples
        The columns that it scales.
    """

    data_value: float | Array
    exponent: float
    varying: Index
    X: Samples

    def compute_value(self, factor: float | Array) -> float | Array:
        """Return the parameter for lengths of `factor` times the spread of the varying features."""
        if not np.ndim(self.data_value):
            return float(self.data_value * factor**self.exponent)
        value = np.array(self.data_value)
        value[self.varying] *= factor**self.exponent
        return value


class StartGenerator:
    """The starts and the hyperparameter space of a search.

    Parameters
    ----------
    specification : PriorSpecification
    all_rows : Dataset
        The whole training set, which gives the spreads of the features.
    data : Dataset
        The rows to learn from, in memory and with centered targets.
    is_classification : bool, default=False
        Whether the signs of the targets are classes, both of which each sample must contain.
    n_dense_rows : int, default=0
        If more rows than `data` will be used, their number. Length scales down to their spacing
        are then tried.

    Attributes
    ----------
    space : HyperparameterSpace
    """

    def __init__(
        self,
        specification: PriorSpecification,
        all_rows: Dataset,
        data: Dataset,
        is_classification: bool = False,
        n_dense_rows: int = 0,
    ) -> None:
        template, free_names, user_names, bounds, is_unpenalized = specification
        Y = as_columns(data.y)
        self._is_classification = is_classification
        self._n_dense_rows = n_dense_rows
        self._y = Y[:, np.argmax(np.var(Y, 0))]
        self._template = template
        self._free_names = free_names
        self._user_names = user_names
        self._data = data
        self._template_values = template.get_parameters()
        variance = float(np.mean(data.y**2))
        if (scatter := get_scatter_terms(data)) is not None:
            variance += scatter[:, 1].sum() / data.w.sum() / Y.shape[1]
        self._variance = variance or 1.0
        self._scales: dict[str, _LengthScale] = {}
        self._period_samples: dict[str, Array] = {}
        period_spans = {}
        for leaf in list_leaves(template.kernel, "kernel__"):
            kernel = leaf.kernel
            if isinstance(kernel, Periodic) and (name := f"{leaf.path.prefix}period") in free_names:
                X = to_dense(to_numeric(leaf.select_data(data).X)).astype(np.float64)
                self._period_samples[name] = X
                spans = np.ptp(X, axis=0)
                period_spans[name] = spans if np.ndim(kernel.period) else spans.max()
            elif scale := find_scale_parameter(kernel):
                assert isinstance(kernel, VectorKernel)
                if (name := leaf.path.prefix + scale[0]) in free_names:
                    spreads = compute_feature_scales(
                        leaf.select_data(all_rows).transform(to_numeric)
                    )
                    self._scales[name] = _LengthScale(
                        self._compute_data_scale(name, kernel, spreads),
                        scale[1],
                        np.flatnonzero(spreads),
                        to_numeric(leaf.select_data(data).X),
                    )
        feature_scales = {
            name: FeatureScales(varying, np.log(np.asarray(value)[varying]), -2 / exponent)
            for name, (value, exponent, varying, _) in self._scales.items()
            if not is_unpenalized and name not in bounds and np.ndim(value) and len(varying)
        }
        amplitude = math.inf
        if not is_unpenalized and self._scales:
            amplitude = self._variance / self._compute_mean_diagonal(template.kernel)
        self.space = HyperparameterSpace(
            template, free_names, bounds, feature_scales, period_spans, self._variance, amplitude
        )
        self._order = order = compute_random_order(data)
        if is_classification:
            is_positive = data.y[order] > 0
            rank_in_class = np.where(is_positive, is_positive.cumsum(), (~is_positive).cumsum())
            is_early = rank_in_class <= _MIN_ROWS_PER_CLASS
            self._order = np.r_[order[is_early], order[~is_early]]

    def take_sample(self, max_rows: int) -> Dataset:
        """Return up to `max_rows` rows, chosen independently of their order."""
        return self._data.take(np.sort(self._order[:max_rows]))

    def generate_starts(self) -> list[SearchStart]:
        """Return initial priors: the given kernel, and others at the data's scales and periods."""
        starts: list[SearchStart] = []
        has_user_scales = bool(set(self._user_names) & set(self._scales))
        for periods in self._generate_period_sets():
            for scales, is_fine_scale in self._generate_scale_sets():
                values = scales | periods
                starts += [
                    SearchStart(prior, has_user_scales and not scales, is_fine_scale)
                    for prior in self._generate_priors(values)
                ]
                if weights := self._balance_weights(values):
                    starts += map(SearchStart, self._generate_priors(values | weights))
        starts += self._generate_offset_starts()
        if set(self._user_names) & set(self._free_names) and "amplitude" not in self._free_names:
            noise = self._template.noise
            if not noise and "noise" in self._free_names:
                noise = _NOISE_FRACTIONS[0] * self._variance
            starts.append(SearchStart(self._template._replace(noise=noise), is_required=True))
        return starts

    def draw_random_starts(self, n_starts: int, rng: np.random.Generator) -> list[SearchStart]:
        """Draw `n_starts` starts log-uniformly within the bounds, or near the data's scales."""
        if not n_starts:
            return []
        data_values = {name: scale.data_value for name, scale in self._scales.items()}
        center = self.space.encode_prior(next(self._generate_priors(data_values)))
        lower = self.space.lower_bounds
        upper = self.space.upper_bounds
        low = np.where(np.isfinite(lower), lower, np.minimum(center, upper) - RANDOM_START_RADIUS)
        high = np.where(np.isfinite(upper), upper, np.maximum(center, lower) + RANDOM_START_RADIUS)
        priors = (self.space.decode_prior(rng.uniform(low, high)) for _ in range(n_starts))
        return [SearchStart(prior, is_required=True) for prior in priors]

    def _compute_data_scale(self, name: str, kernel: VectorKernel, spreads: Array) -> float | Array:
        """Return the value of the scale `name` of `kernel` that matches the features' `spreads`."""
        varying = np.flatnonzero(spreads)
        value = self._template_values[name]
        if not len(varying) or name not in self._user_names:  # then it was resolved from the data
            return value  # type: ignore[no-any-return]
        distances = spreads[varying] ** kernel.pairing.power
        distances = distances * len(varying) if np.ndim(value) else distances.sum()
        data_value = 1 / distances if name.endswith("__gamma") else np.sqrt(distances / 2)
        if not np.ndim(value):
            return float(data_value)
        per_feature = np.array(value)
        per_feature[varying] = data_value
        return per_feature

    def _generate_offset_starts(self) -> list[SearchStart]:
        """Return a start in which each free constant that is added to x·y is as large as x·y."""
        kernel = self._template.kernel
        values = {}
        for name in self._free_names:
            if not name.endswith("__value"):
                continue
            parent = functools.reduce(getattr, name.split("__")[1:-2], kernel)
            sibling = getattr(parent, "k1", None)
            if isinstance(sibling, Linear) and not kernel.selects_columns():
                values[name] = self._compute_mean_diagonal(sibling)
        if not values:
            return []
        prior = next(self._generate_priors(values)).replace_parameters(values)
        return [SearchStart(prior, is_required=True)]

    def _compute_mean_diagonal(self, kernel: Kernel) -> float:
        """Return the mean of |k(x, x)| over the rows, or 1 if that is zero."""
        return float(np.abs(build_exact_gram(kernel, self._data.X).diag()).mean()) or 1.0

    def _balance_weights(self, values: NamedValues) -> NamedValues:
        """Return weights that equalize the terms' variances, if those differ much at `values`."""
        variances = {}
        weights = {}
        for term, path in list_terms(self._template.replace_parameters(values).kernel, "kernel__"):
            name = f"{path.prefix}weight"
            variances[name] = self._compute_mean_diagonal(term)
            if isinstance(term, Scaled) and name in self._free_names:
                weights[name] = term.weight
        if max(variances.values()) < _MAX_TERM_RATIO * min(variances.values()):
            return {}
        target = max((variances[name] for name in variances.keys() - weights.keys()), default=1.0)
        return {name: weight * target / variances[name] for name, weight in weights.items()}

    def _generate_priors(self, values: NamedValues) -> Iterator[Prior]:
        """Yield priors with the parameter `values`, scaled to the targets, at each noise level."""
        prior = self._template.replace_parameters(values)
        factor = self._variance / (prior.amplitude * self._compute_mean_diagonal(prior.kernel))
        names = [name for name in self._free_names if name.endswith(("__weight", "__value"))]
        names = ["amplitude"] if "amplitude" in self._free_names else names
        prior = prior.replace_parameters(
            {name: prior.get_parameters()[name] * factor for name in names}
        )
        if "noise" not in self._free_names:
            yield prior
            return
        for fraction in _NOISE_FRACTIONS:
            yield prior._replace(noise=fraction * self._variance)

    def _generate_scale_sets(self) -> Iterator[tuple[NamedValues, bool]]:
        """Yield initial length scales by name, and whether to try each set on all the rows too."""
        scales = {name: scale for name, scale in self._scales.items() if len(scale.varying)}
        yield {}, False
        if not scales:
            return
        # In a composite kernel, the ratios of the user's scales tell the terms apart, so they stay.
        log_lengths = {
            name: np.mean(np.log(self._template_values[name] / scale.data_value)) / scale.exponent
            for name, scale in scales.items()
            if name in self._user_names
        }
        ratios = dict.fromkeys(scales, 1.0) | {
            name: math.exp(log_length - max(log_lengths.values()))
            for name, log_length in log_lengths.items()
        }
        min_features = min(len(scale.varying) for scale in scales.values())
        spacing = max(self._n_dense_rows, 1) ** (-1 / min_features)
        fine_factors = [factor for factor in 0.01 * 0.2 ** np.arange(1, 6) if factor > 5 * spacing]
        # Without the user's scales, the factor 1 would repeat the template.
        for factor in (*(_LENGTH_FACTORS if log_lengths else _LENGTH_FACTORS[1:]), *fine_factors):
            values = {name: scales[name].compute_value(factor * ratios[name]) for name in scales}
            yield values, min_features <= _MAX_FINE_FEATURES
        masks = {
            name: self._screen_features(scale)
            for name, scale in scales.items()
            if np.ndim(scale.data_value)
        }
        if masks := {name: mask for name, mask in masks.items() if 0 < mask.mean() < 1}:
            has_few_features = max(map(np.sum, masks.values())) <= _MAX_FINE_FEATURES
            for factor in _LENGTH_FACTORS[:4]:
                values = {
                    name: scales[name].compute_value(
                        np.where(mask, factor * mask.mean() ** 0.5, _IRRELEVANT_LENGTH_FACTOR)
                    )
                    for name, mask in masks.items()
                }
                yield values, factor < 0.2 and has_few_features

    def _screen_features(self, scale: _LengthScale) -> Array:
        """Return a mask of the varying features of `scale` on which the targets clearly depend.

        Sorted along such a feature, the targets' ranks are autocorrelated, however fine the
        dependence is. The score sums the first four lags, and is standard normal by chance.
        """
        varying = scale.varying
        ranks = stats.zscore(stats.rankdata(self._y))[self._order]
        n_samples = len(self._order)
        X = scale.X[self._order]
        X = sparse.csc_array(X) if sparse.issparse(X) else X
        n_nonzero = (np.diff(X.indptr) if sparse.issparse(X) else (X != 0).sum(axis=0))[varying]
        scores = np.zeros(len(varying))
        tested = np.flatnonzero(n_nonzero >= n_samples / 20)
        for batch in np.array_split(tested, 1 + len(tested) * n_samples // 2**17):
            sorted_ranks = ranks[np.argsort(to_dense(X[:, varying[batch]]), axis=0, kind="stable")]
            for lag in range(1, 5):
                products = sorted_ranks[lag:] * sorted_ranks[:-lag]
                scores[batch] += products.sum(axis=0) / math.sqrt(4 * n_samples)
        mask = scores > math.sqrt(2 * math.log(len(varying))) + 2  # above the chance maximum
        mask[np.argsort(-scores)[_MAX_RELEVANT_FEATURES:]] = False
        return np.asarray(mask)

    def _generate_period_sets(self) -> list[NamedValues]:
        """Return initial periods by name: the periodogram's best two, and {} for the given ones."""
        candidates = {name: self._list_period_candidates(name) for name in self._period_samples}
        if not candidates or not all(candidates.values()):
            return [{}]
        scale_sets = [values for values, _ in self._generate_scale_sets()][:4]

        def score_periods(periods: NamedValues) -> float:
            """Return the best likelihood at these `periods`, over several scales and noises."""
            return max(
                self._compute_profile_likelihood(prior)
                for scales in scale_sets
                for prior in self._generate_priors(scales | periods)
            )

        # Coordinate ascent, from a different candidate for each period. Several get two sweeps.
        best = {name: items[i % len(items)] for i, (name, items) in enumerate(candidates.items())}
        second_best = best
        for name in list(candidates) * min(len(candidates), 2):
            trials = [best | {name: period} for period in candidates[name]]
            trials.sort(key=score_periods, reverse=True)
            best, second_best = (trials * 2)[:2]
        if all(map(self._is_period_resolvable, candidates)):
            return [best, second_best, {}]
        return [best, second_best]

    def _is_period_resolvable(self, name: str) -> bool:
        """Return whether the given period `name` is too long to be an alias of a longer one."""
        shortest = np.array([estimate_shortest_period(x) for x in self._period_samples[name].T])
        return bool(np.any(self._template_values[name] >= shortest * (1 - 1e-6)))

    def _list_period_candidates(self, name: str) -> list[float | Array]:
        """Return values for the period `name` from the periodogram, the strongest first."""
        template_period = self._template_values[name]
        peaks_by_feature = [
            sorted(find_likely_periods(x, self._y), reverse=True)
            for x in self._period_samples[name].T
        ]
        periods: list[float | Array]
        if np.ndim(template_period):
            features = list(zip(peaks_by_feature, template_period, strict=True))
            periods = [
                np.array([peaks[rank][1] if peaks else default for peaks, default in features])
                for rank in range(max(map(len, peaks_by_feature)))
            ]
        else:
            all_peaks = sorted(itertools.chain(*peaks_by_feature), reverse=True)
            periods = [period for _, period in all_peaks[:_MAX_PERIOD_CANDIDATES]]
        # A harmonic may be stronger than its fundamental.
        return periods + [periods[0] * multiple for multiple in (2, 3) if periods]

    def _compute_profile_likelihood(self, prior: Prior) -> float:
        """Return a row sample's log likelihood under `prior`, at its best overall variance."""
        prior = self.space.decode_prior(self.space.encode_prior(prior))  # clips to the bounds
        prior = prior._replace(noise=prior.noise + self._is_classification * self._variance / 2)
        evidence = Evidence(prior, self.take_sample(SCREENING_ROWS))
        log_form = math.log(max(evidence.quadratic_form, 1e-300))
        correction = evidence.quadratic_form - evidence.degrees_of_freedom * log_form
        return evidence.value + correction / 2
