"""The smooth and the short-range term, by the solver that suits the number of sites."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.progress import ProgressCallback
from mercer.kernels.table.formula import EncodedRows
from mercer.kernels.table.kernel import TableKernel
from mercer.learned_kernel.clusters import solve_in_clusters
from mercer.learned_kernel.exact import solve_exactly
from mercer.learned_kernel.likelihoods import Likelihood, compute_moments
from mercer.learned_kernel.nystroem import Reducer, solve_on_centers
from mercer.learned_kernel.problem import INTERCEPT_VARIANCE, Covariance, RidgeProblem
from mercer.learned_kernel.sites import SiteStatistics
from mercer.learned_kernel.terms import GlobalExpansion, Term, evaluate_terms

_MAX_FLOAT64_ROWS = 500
_LOCAL_WEIGHTS = np.linspace(0, 1.1, 12)
_UNDONE_LEVERAGE = 0.7


class Scores(NamedTuple):
    """A sum of terms, and its values at the sites: out of sample, for the first sites at least."""

    terms: list[Term]
    values: Array


class KernelFit(NamedTuple):
    """Terms, their leave-one-out sum for the first sites, and the largest relative residual."""

    terms: list[Term]
    predictions: Array
    gap: float


@dataclass(frozen=True)
class WorkingTargets:
    """The map from normalized targets to the standardized ones that a kernel term fits.

    A working target is (z − trend − mean) / scale, where z is the target itself or, under a log
    link, that of a Fisher scoring step from the `expansion_point`.
    """

    likelihood: Likelihood
    trend: Scores
    expansion_point: Scores
    mean: Array
    scale: Array
    weight_unit: float
    problem: RidgeProblem

    @classmethod
    def fit(
        cls,
        likelihood: Likelihood,
        sites: SiteStatistics,
        trend: Scores,
        expansion_point: Scores | None,
    ) -> WorkingTargets:
        """Standardize the residuals of the `sites` (distinct rows) from the `trend` scores.

        Under a log link, the targets are linearized about the scores `expansion_point`. If that is
        None, they are logarithms relative to the trend, which are biased but robust, and serve only
        to learn the kernel.
        """
        point = expansion_point or trend
        targets, weights = likelihood.linearize_targets(point.values, sites.Y, sites.weights)
        if likelihood.power and expansion_point is None:
            means = likelihood.compute_means(trend.values)
            positive = sites.Y[sites.Y > 0]
            shift = np.median(positive) * min(1, 4 * (1 - positive.size / len(sites)))
            targets = trend.values + np.log((sites.Y + shift) / (means + shift)) * (
                1 + shift / means
            )
        residuals = targets - trend.values
        mean, scale = compute_moments(residuals, weights)
        labels = sites.Y if likelihood.n_classes else None
        offsets = np.zeros(residuals.shape, np.float32)
        if likelihood.n_classes:
            frequencies, stds = compute_moments(sites.Y, weights)
            scale[:] = np.sqrt(np.mean(stds**2)) + 1e-9
            offsets = (trend.values + mean - frequencies) / scale
        scale = np.maximum(scale, 1e-12)
        unit = float(weights.mean())
        problem = RidgeProblem(
            sites.rows, (residuals - mean) / scale, weights / unit, labels, offsets
        )
        return cls(likelihood, trend, point, mean, scale, unit, problem)

    def build_transform(self) -> Callable[[EncodedRows, Array, Array], tuple[Array, Array]]:
        """Return a function that standardizes the targets and weights of further rows.

        Its closure holds no array as long as the data, so it can be sent to Dask workers.
        """
        likelihood = self.likelihood
        mean = self.mean
        scale = self.scale
        unit = self.weight_unit
        trend_terms = self.trend.terms
        point_terms = self.expansion_point.terms

        def transform(rows: EncodedRows, Y: Array, weights: Array) -> tuple[Array, Array]:
            if likelihood.power:
                scores = evaluate_terms(point_terms, rows) if point_terms else np.zeros(Y.shape)
                Y, weights = likelihood.linearize_targets(scores, Y, weights)
            trend = evaluate_terms(trend_terms, rows) if trend_terms else 0
            return (Y - trend - mean) / scale, weights / unit

        return transform

    def restore_units(self, fit: KernelFit) -> KernelFit:
        """Return `fit`, a fit of the standardized targets, unstandardized and plus the trend."""
        terms: list[Any] = list(fit.terms)
        terms[0] = replace(terms[0], intercept=terms[0].intercept + self.mean / self.scale)
        for index, term in enumerate(terms):
            name = "intercept" if isinstance(term, GlobalExpansion) else "intercepts"
            intercepts = {name: getattr(term, name) * self.scale}
            terms[index] = replace(term, coef=term.coef * self.scale, **intercepts)
        trend = self.trend.values[: len(fit.predictions)]
        predictions = trend + self.mean + self.scale * fit.predictions
        return KernelFit([*terms, *self.trend.terms], predictions, fit.gap)


def fit_exactly(
    covariance: Covariance, problem: RidgeProblem, n_predicted: int, refine: bool = True
) -> KernelFit:
    """Solve the kernel ridge `problem` under `covariance`, with every row as a center.

    The first `n_predicted` rows get leave-one-out predictions. If `refine`, the solution is refined
    in float64.
    """
    dtype = np.float64 if len(problem) <= _MAX_FLOAT64_ROWS else np.float32
    coef, predictions, gap = solve_exactly(covariance, problem, n_predicted, dtype, refine)
    intercept = INTERCEPT_VARIANCE * coef.sum(0)
    term = GlobalExpansion(covariance.formula, problem.rows, coef, intercept)
    return KernelFit([term], predictions, gap)


def fit_on_centers(
    covariance: Covariance, centers: EncodedRows, reduce: Reducer, predicted: RidgeProblem
) -> tuple[KernelFit, Array]:
    """Solve ridge regression under `covariance` on the Nyström `centers`.

    `reduce` sums a statistic over all training rows. Return the fit, with leave-one-out predictions
    for the training rows in `predicted`, and the leverages of those rows.
    """
    # A smooth fit to many rows does best with a smaller penalty than the batches chose.
    covariance = covariance._replace(noise=covariance.noise / 2)
    coef, predictions, leverages, gap = solve_on_centers(covariance, centers, reduce, predicted)
    term = GlobalExpansion(covariance.formula, centers, coef, INTERCEPT_VARIANCE * coef.sum(0))
    return KernelFit([term], predictions, gap), leverages


def add_clusters(
    smooth: KernelFit,
    leverages: Array,
    covariance: Covariance,
    residuals: RidgeProblem,
    targets: Array,
    is_timed: bool,
    report: ProgressCallback,
) -> KernelFit:
    """Return the `smooth` fit plus a weighted short-range term, fitted in clusters of rows.

    That term fits `residuals`, those of `smooth` on `targets`, under `covariance`. `leverages` are
    those of the rows that `smooth` predicts. `is_timed` says that the fit has a time budget, and
    selects the minimum cluster size. `report` receives the progress.
    """
    n = len(smooth.predictions)
    term, F, gap = solve_in_clusters(covariance, residuals, n, is_timed, report)
    Y = residuals.Y[:n]
    weights = residuals.weights[:n, None]
    # A row pulls the smooth fit toward itself by its leverage, and the clusters undo most of that.
    factors = 1 - leverages[:, None] * (1 - _UNDONE_LEVERAGE * _LOCAL_WEIGHTS[:, None, None])
    squares = (weights * ((Y - _LOCAL_WEIGHTS[:, None, None] * F) / factors) ** 2).sum((1, 2))
    weight = float(softmax(-n / 2 * np.log(squares + 1e-300)) @ _LOCAL_WEIGHTS)
    log_route("Learned kernel: the clusters have the weight %.3f", weight)
    errors = (Y - weight * F) / (1 - leverages[:, None] * (1 - _UNDONE_LEVERAGE * weight))
    term = replace(term, coef=weight * term.coef, intercepts=weight * term.intercepts)
    return KernelFit([*smooth.terms, term], targets[:n] - errors, np.maximum(smooth.gap, gap))


def build_streaming_reducer(
    source: Dataset,
    kernel: TableKernel,
    working: WorkingTargets,
    weight_factor: float,
    limit: Array,
) -> Reducer:
    """Return a function that sums ``function(rows, targets, weights)`` over batches of `source`.

    `kernel` encodes the rows. The normalized targets are clipped to ±`limit`, the weights are
    multiplied by `weight_factor`, and `working` then standardizes both.
    """
    # Workers receive these variables, none of which is as long as the data.
    transform = working.build_transform()
    likelihood = working.likelihood

    def reduce(function: Callable[[EncodedRows, Array, Array], Array]) -> Array:
        """Sum ``function(rows, targets, weights)`` over the encoded batches of all partitions."""

        def sum_partition(partition: Dataset) -> Any:
            total: Any = 0
            for span, rows in kernel.iterate_encoded_batches(partition.X):
                Y = likelihood.normalize_targets(partition.y[span]).clip(-limit, limit)
                total += function(rows, *transform(rows, Y, partition.w[span] * weight_factor))
            return total

        return np.asarray(source.reduce(sum_partition))

    return reduce
