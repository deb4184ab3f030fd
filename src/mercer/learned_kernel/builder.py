"""From a table to a `LearnedModel`: choose the likelihood, fit the terms, and calibrate."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.progress import ProgressCallback
from mercer.kernels.table.kernel import TableKernel
from mercer.learned_kernel.duplicates import (
    drop_exact_copies,
    fit_duplicate_effect,
    sample_observations,
)
from mercer.learned_kernel.fit import TermFitter
from mercer.learned_kernel.likelihoods import Likelihood, suggest_loss
from mercer.learned_kernel.linear import LinearTerm
from mercer.learned_kernel.model import LearnedModel, Uncertainty
from mercer.learned_kernel.quantiles import Extrapolation, ResidualModel, fit_residual_model
from mercer.learned_kernel.sites import Observations
from mercer.learned_kernel.training_data import (
    ColumnTypes,
    ResourceLimits,
    TrainingData,
    prepare_data,
)

_SAMPLE_SIZE = 256  # sites on which the effects of the columns are measured
_MAX_CALIBRATION_ROWS = 10_000
_N_TRIAL_SITES = 800
_MIN_TRIAL_SITES = 12
_MAX_TRIAL_ZEROS = 0.3  # the fraction of zeros from which the log link needs no trial
_MIN_TRIAL_STATISTIC = 1.0  # the paired t by which squared error must beat the log link
_MIN_TRIAL_SECONDS = 2.0


class TargetOptions(NamedTuple):
    """The user's `loss` and `power`, and for classes the factor on the weights of each."""

    loss: str = "auto"
    power: float | None = None
    class_weights: Array | None = None


class FitResult(NamedTuple):
    """The model, the largest relative residual of its solves, and the rows left out as outliers."""

    model: LearnedModel
    gap: float
    outliers: Index


def build_model(
    source: Dataset,
    options: TargetOptions,
    column_types: ColumnTypes,
    limits: ResourceLimits,
    rng: np.random.Generator,
    report: ProgressCallback,
) -> FitResult:
    """Fit the learned kernel's model to a table.

    Parameters
    ----------
    source : Dataset
        The table with its targets and weights, in memory or on Dask.
    options : TargetOptions
        The loss, its variance power, and any class weights.
    column_types : mapping or None
        The column types that the user has set.
    limits : ResourceLimits
        The limits on the seconds, the rows in memory and the bytes.
    rng : Generator
    report : callable
        Receives the fraction of the fit that is done.
    """
    deadline = time.monotonic() + limits.seconds
    class_weights = options.class_weights
    n_classes = 0 if class_weights is None else len(class_weights)
    if class_weights is not None and (class_weights != 1).any():
        # A class weight is a factor on the class's probability, which is exact after the fit.
        source = source.map(
            lambda partition: (partition.y, partition.w / class_weights[partition.y])
        )
    data = prepare_data(source, n_classes, column_types, limits, rng)
    loss = options.loss
    if loss == "auto" and not n_classes:
        loss = _choose_loss(data, source, limits, deadline)
    likelihood = Likelihood.fit(loss, options.power, n_classes, data.y, data.weights)
    fitter = TermFitter(data, likelihood, source, limits, deadline, rng, report)
    stack = fitter.fit()
    sites = fitter.sites
    warp_anchors = data.encoding.warp_anchors
    duplicates = fit_duplicate_effect(
        likelihood, sites, fitter.observations, stack.scores, warp_anchors, data.has_many_duplicates
    )
    link = np.r_[0, stack.intercept]
    table = duplicates.table if duplicates else None
    uncertainty = None
    lower_bounds = np.full(len(likelihood.mean), -np.inf)
    if class_weights is not None:
        shifts = np.log(class_weights / class_weights[0])[n_classes == 2 :]
        link[1:] += shifts
        table = table and table.shift_scores(shifts)
    else:
        if options.loss != "squared_error":
            minima = source.reduce(
                lambda partition: partition.y.reshape(partition.size, -1).min(0), np.minimum
            )
            lower_bounds[minima >= 0] = 0
        rows = fitter.observations[fitter.observations.site_indices < fitter.n_calibration]
        rows = sample_observations(rows, sites.counts, _MAX_CALIBRATION_ROWS)
        rows = drop_exact_copies(rows)
        scores = stack.cross_fitted_scores[rows.site_indices]
        linear_term = fitter.linear.terms[0]
        assert isinstance(linear_term, LinearTerm)
        uncertainty = Uncertainty(
            _fit_residual_models(fitter, rows, scores, None, lower_bounds),
            duplicates
            and _fit_residual_models(
                fitter,
                duplicates.observations,
                duplicates.scores,
                duplicates.site_scores,
                lower_bounds,
            ),
            Extrapolation.fit(
                fitter.covariance.formula,
                sites.rows,
                np.minimum(fitter.working.scale, 1),
                linear_term.scaler,
                fitter.linear.slope_errors,
            ),
        )
    model = LearnedModel(
        TableKernel(data.schema, data.encoding, fitter.covariance.formula),
        likelihood,
        stack.components,
        link,
        sites.rows[np.arange(min(len(sites), _SAMPLE_SIZE))],
        uncertainty,
        table,
        lower_bounds if np.isfinite(lower_bounds).any() else None,
    )
    return FitResult(model, fitter.gap, data.outliers)


def _choose_loss(
    data: TrainingData, source: Dataset, limits: ResourceLimits, deadline: float
) -> str:
    """Return the loss that the targets suggest, or "squared_error" if a trial fit prefers it.

    The trial runs on the first sites (distinct rows) of `data`, within the resource `limits`,
    unless `deadline` (in `time.monotonic` seconds) is near. `source` has all the rows, whose
    minimum target may rule out a log link.
    """
    loss = suggest_loss(data.y, data.weights * data.weight_unit)
    n = min(len(data.site_rows), _N_TRIAL_SITES)
    if loss == "squared_error":
        return loss
    if not data.is_complete and source.reduce(lambda partition: partition.y.min(), min) <= 0:
        if source.reduce(lambda partition: partition.y.min(), min) < 0:
            return "squared_error"
        loss = "tweedie" if loss == "gamma" else loss
    has_time = deadline - time.monotonic() > _MIN_TRIAL_SECONDS
    if n < _MIN_TRIAL_SITES or np.mean(data.y == 0) > _MAX_TRIAL_ZEROS or not has_time:
        return loss
    trial_data = replace(data.select_sites(np.arange(n)), is_complete=True)
    # The Poisson deviance lies between squared error and the gamma deviance.
    reference = Likelihood.fit("poisson", None, 0, trial_data.y, trial_data.weights)
    sites = trial_data.aggregate_sites(reference)[0]
    floor = np.quantile(sites.Y[sites.Y > 0], 0.02)
    deviances = []
    for name in (loss, "squared_error"):
        likelihood = Likelihood.fit(name, None, 0, trial_data.y, trial_data.weights)
        fitter = TermFitter(
            trial_data, likelihood, source, limits, deadline, np.random.default_rng(0)
        )
        means = likelihood.compute_means(fitter.fit(is_trial=True).scores)
        means = (likelihood.mean + likelihood.scale * means) / reference.scale
        deviances.append(reference.compute_deviances(np.log(np.maximum(means, floor)), sites.Y))
    gains = sites.weights * (deviances[0] - deviances[1])
    statistic = gains.sum() / (np.linalg.norm(gains) + 1e-300)
    log_route("Learned kernel: squared error beats the %s loss by t = %.2f", loss, statistic)
    is_far_better = sites.weights @ deviances[1] < sites.weights @ deviances[0] / 2
    return "squared_error" if statistic > _MIN_TRIAL_STATISTIC or is_far_better else loss


def _fit_residual_models(
    fitter: TermFitter,
    rows: Observations,
    scores: Array,
    site_scores: Array | None,
    lower_bounds: Array,
) -> list[ResidualModel]:
    """Fit the distribution of each target's residuals, from which quantiles are predicted.

    `rows` are training rows of `fitter`, and `scores` their leave-one-out scores. If the rows stand
    for duplicates of training rows, `site_scores` replace `scores` as the regressor of the
    residuals' size. `lower_bounds` is 0 for a target that is never negative, and otherwise −inf.
    """
    is_duplicate = site_scores is not None
    likelihood = fitter.likelihood
    sites = fitter.sites
    index = rows.site_indices
    means = likelihood.compute_means(scores)
    residuals = (rows.Y - means) / (means if likelihood.power else 1)
    # A new row resembles a site, and a duplicate resembles a row. A weight is the precision of a
    # target, which is no reason to care more for it.
    weights = (sites.counts[index] ** (0.5 * is_duplicate)) / np.bincount(index)[index]
    counts = (sites.counts[index] - 1) * is_duplicate
    units = np.arange(len(index)) if is_duplicate else index
    scores = scores if site_scores is None else site_scores
    y = likelihood.mean + likelihood.scale * rows.Y
    is_zero = (abs(y) <= 1e-9 * likelihood.scale) & (lower_bounds == 0)
    return [
        fit_residual_model(sites.rows[index], score, counts, residual, weights, zeros, units)
        for score, residual, zeros in zip(scores.T, residuals.T, is_zero.T, strict=True)
    ]
