"""What a fitted `GaussianProcessRegressor` does with its training record: new θ, and new rows."""

# ruff: noqa: SLF001, these functions are the estimator's implementation

import copy
import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from mercer.approximation.fourier import RandomFourierFeatures
from mercer.backends.arrays import Array, Input, Samples
from mercer.backends.dask import is_collection
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.memory import check_memory
from mercer.base.context import FitContext, SharedWork, open_fit_context
from mercer.base.duplicates.sites import get_scatter_terms, pool_replicates
from mercer.base.validation import validate_numeric_target, validate_samples, validate_weights
from mercer.gaussian_process import updates
from mercer.gaussian_process.evidence import Evidence
from mercer.gaussian_process.local_posterior import LocalPosterior
from mercer.gaussian_process.observations import as_columns, shuffle_dense_rows
from mercer.gaussian_process.prior import MarginalLikelihood, Prior
from mercer.gaussian_process.regressor_base import BaseGaussianProcessRegressor
from mercer.gaussian_process.replicates import ReplicatedEvidence
from mercer.gaussian_process.theta import ThetaMapping
from mercer.gaussian_process.training_record import restore_prior, restore_rows
from mercer.gaussian_process.vecchia_likelihood import VecchiaEvidence, VecchiaOrdering
from mercer.kernels.samples import to_canonical

_MIN_STABLE_SITES = 1000  # parameters that were learned on fewer are relearned as the rows double
_MAX_MISFIT = 25  # a batch's mean squared standardized error, above which they are relearned
_MIN_SHIFT = 1e-30  # a new row's noise over the amplitude; the updates divide by it


def build_theta_mapping(model: BaseGaussianProcessRegressor) -> ThetaMapping:
    """Return the map from θ to priors for the fitted `model`."""
    record = model._training
    sklearn_kernel = model.kernel_ if model._has_sklearn_kernel else None
    prior = restore_prior(record)
    return ThetaMapping(prior, record["names"], sklearn_kernel, model.n_features_in_)


def factor_covariance(model: BaseGaussianProcessRegressor, attribute: str) -> Evidence:
    """Factor the covariance of the training rows of `model`. `attribute` is named in errors."""
    if model._local or "X" not in model._training or not model._has_sklearn_kernel:
        raise AttributeError(
            f"{attribute} requires an exact process that was fitted with a scikit-learn kernel. "
            "For a posterior covariance, use predict(X, return_cov=True)."
        )
    with open_fit_context(model, SharedWork()):
        return Evidence(restore_prior(model._training), restore_rows(model._training))


def evaluate_likelihood(
    model: BaseGaussianProcessRegressor, theta: ArrayLike, eval_gradient: bool
) -> tuple[float, Array]:
    """Return log p(y | b) for the rows of `model` at `theta`, and its gradient if requested."""
    record = model._training
    data = restore_rows(record)
    with open_fit_context(model, SharedWork()) as context:
        build_evidence: Callable[[Prior, Dataset], Evidence | VecchiaEvidence] = Evidence
        scatter = None
        if model._local:
            can_pool = record["extra"] is None and record["noise"]
            if can_pool and (sites := pool_replicates(data)) is not data:
                data = shuffle_dense_rows(sites)
                scatter = get_scatter_terms(data)
            assert record["metric"] is not None
            ordering = VecchiaOrdering(record["metric"], data.X, model._local.count)
            sets = ordering.sort_max_min().build_conditioning_sets()
            build_evidence = functools.partial(VecchiaEvidence, sets=sets, memory=context.memory)

        def evaluate_prior(prior: Prior) -> MarginalLikelihood:
            """Return the likelihood under `prior`, with the intercept fixed at its estimate."""
            intercept = build_evidence(prior, data).intercept if prior.intercept else 0.0
            centered = data.replace(y=data.y - intercept)
            evidence = build_evidence(prior._replace(intercept=False), centered)
            if scatter is None:
                return evidence
            return ReplicatedEvidence(evidence, prior.noise, scatter.sum(axis=0))

        return build_theta_mapping(model).evaluate_likelihood(theta, evaluate_prior, eval_gradient)


def fit_batch(
    model: BaseGaussianProcessRegressor, X: Input, y: Input, sample_weight: Input | None
) -> None:
    """Condition `model` on the rows `X` and `y`, or fit it if unfitted, for ``partial_fit``.

    A failed update leaves `model` unchanged.
    """
    if "kernel_" not in vars(model):
        model.fit(X, y, sample_weight)
        if not ("X" in model._training or model._is_precomputed or is_collection(X)):
            buffer_rows(model, _read_batch(model, X, y, sample_weight).drop_zero_weights())
        return
    if model._is_precomputed:
        raise ValueError(
            "partial_fit needs the kernel as an object or a function; got kernel='precomputed'."
        )
    batch = _read_batch(model, X, y, sample_weight)
    if batch.w.any():
        updated = copy.copy(model)
        with open_fit_context(model, SharedWork()) as context:
            _add_rows(updated, batch.drop_zero_weights(), context)
        model.__dict__ = dict(vars(updated))


def _read_batch(
    model: BaseGaussianProcessRegressor, X: Input, y: Input, sample_weight: Input | None
) -> Dataset:
    """Validate a batch against the fitted `model`, and return it with a column for each target."""
    X, y = validate_samples(model._get_validation_view(), X, y, reset=False, multi_output=True)
    batch = Dataset(
        to_canonical(X), as_columns(validate_numeric_target(y)), validate_weights(sample_weight, X)
    )
    if batch.y.shape[1] != np.size(model.noise_):
        raise ValueError(
            f"y has {batch.y.shape[1]} targets, but the model was fitted with "
            f"{np.size(model.noise_)}."
        )
    return batch


def buffer_rows(model: BaseGaussianProcessRegressor, data: Dataset) -> None:
    """Store `data` in a low-rank `model` for a refit, if its prior was learned on few rows.

    Any previous buffer is dropped.
    """
    model._training = record = model._training.copy()
    record.pop("buffer", None)
    cannot_update = model._is_precomputed or isinstance(model.approximation, RandomFourierFeatures)
    if record["n_learned_sites"] < _MIN_STABLE_SITES and not cannot_update:
        record["buffer"] = (to_canonical(data.X).copy(), as_columns(data.y).copy(), data.w.copy())


def _join_training_rows(model: BaseGaussianProcessRegressor, batch: Dataset) -> Dataset | None:
    """Return the rows of `model` followed by `batch`, or None if it cannot be refitted."""
    record = model._training
    if "n_learned_rows" not in record or (model.alpha is not None and np.size(model.alpha) > 1):
        return None
    if "X" in record:
        X = record["X"]
        y = record["y"] * record["scale"] + record["level"]
        weights = record["w"] * record["unit"]
    elif "buffer" in record:
        X, y, weights = record["buffer"]
    else:
        return None
    names = getattr(model, "feature_names_in_", None)
    X = updates.stack_samples(X, batch.X)
    return Dataset(X, np.r_[y, batch.y], np.r_[weights, batch.w], names)


def _add_rows(model: BaseGaussianProcessRegressor, batch: Dataset, context: FitContext) -> None:
    """Extend the posterior of `model` by `batch`, or refit on all rows if the prior is outdated."""
    record = model._training
    rows = _join_training_rows(model, batch)
    if rows is None:
        _extend_posterior(model, batch, context.memory)
        return
    has_few_sites = record["n_learned_sites"] < _MIN_STABLE_SITES
    has_doubled = rows.size >= 2 * record["n_learned_rows"]
    # Constant targets leave nothing to learn, so those that follow are the first evidence.
    was_constant = not np.ptp(rows.y[: -batch.size], axis=0).any()
    must_refit = (has_few_sites and has_doubled) or (was_constant and np.ptp(rows.y, axis=0).any())
    if not must_refit:
        misfit = _extend_posterior(model, batch, context.memory)
        must_refit = bool(record["names"]) and misfit > max(_MAX_MISFIT * batch.size, rows.size)
    if must_refit:
        model.__dict__.pop("model_", None)  # a Vecchia fit would not replace it
        model._fit(rows, context)
        model._mark_fitted()
    if "X" not in record:
        buffer_rows(model, rows)


def _extend_posterior(model: BaseGaussianProcessRegressor, batch: Dataset, memory: int) -> float:
    """Condition `model` on `batch` within `memory` bytes, and keep its prior.

    Return the sum of the batch's squared standardized errors, for the worst target.
    """
    record = model._training
    posterior = model._get_posterior()
    weights = batch.w / record.get("unit", 1.0)
    scale = record.get("scale", 1.0)
    amplitude = np.atleast_1d(model.amplitude_)
    shifts = np.maximum(np.ravel(model.noise_)[0] / amplitude[0] / weights, _MIN_SHIFT)
    if isinstance(posterior, LocalPosterior):
        mean, variance = posterior.predict_moments(batch.X)
        model._local = posterior.add_rows(batch.X, batch.y, shifts)
        variance = variance + shifts
        quadratic_forms = (1 / variance) @ (batch.y - mean) ** 2
        log_determinant = np.log(variance).sum()
    else:
        update = updates.update_feature_posterior
        if posterior.explained and model.approximation_ is None:
            n_rows = len(posterior.explained.intercept) + batch.size
            task_name = f"An exact Gaussian process on {n_rows} rows"
            check_memory(16 * n_rows**2, task_name, "Raise cache_size.", memory)
            update = updates.update_exact_posterior
        updated, quadratic_forms, log_determinant = update(posterior, batch.X, batch.y, shifts)
        model._set_posterior(updated)
    misfits = quadratic_forms / amplitude
    deviances = misfits + log_determinant + batch.size * np.log(2 * np.pi * amplitude / scale**2)
    model.log_marginal_likelihood_value_ -= float(deviances.sum()) / 2
    set_intercept(model, batch.X[:1])
    if "X" in record:
        # The record shares the posterior's samples, unless pooling has merged some.
        X = model._local.samples if model._local else getattr(model.model_, "centers", None)
        if X is None or X.shape[0] != len(record["w"]) + batch.size:
            X = updates.stack_samples(record["X"], batch.X)
        extra_noise = record["extra"]
        model._training = record | {
            "X": X,
            "y": np.r_[record["y"], (batch.y - record["level"]) / scale],
            "w": np.r_[record["w"], weights],
            "extra": None if extra_noise is None else np.pad(extra_noise, (0, batch.size)),
        }
    return float(np.max(misfits))


def set_intercept(model: BaseGaussianProcessRegressor, row: Samples) -> None:
    """Set ``intercept_`` from the posterior of `model`. `row` is any one sample."""
    intercept = (
        model._local.intercept if model._local else model.model_.compute_unshifted_intercept(row)
    )
    model.intercept_ = unwrap_scalar(intercept)


def unwrap_scalar(values: Array) -> float | Array:
    """Return the only entry of `values` as a float, or a copy if there are several."""
    return float(values[0]) if len(values) == 1 else values.copy()
