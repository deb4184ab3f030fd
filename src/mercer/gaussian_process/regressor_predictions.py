"""The predictions of `GaussianProcessRegressor`. Before a fit, they are those of the prior."""

# ruff: noqa: SLF001, these functions are the estimator's implementation

import copy
import functools
from typing import NamedTuple

import numpy as np
from sklearn.utils import check_random_state

from mercer.backends.arrays import Array, Input, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.memory import check_memory
from mercer.backends.runtime.threads import run_interruptibly
from mercer.base.parameters import Seed
from mercer.base.validation import create_generator, validate_samples
from mercer.gaussian_process.local_posterior import LocalPosterior
from mercer.gaussian_process.posterior import Posterior
from mercer.gaussian_process.regressor_base import BaseGaussianProcessRegressor
from mercer.kernels.algebra import Constant, Named, Scaled
from mercer.kernels.base import ScaleMode
from mercer.kernels.learning.terms import list_summands
from mercer.kernels.learning.translation import translate_kernel
from mercer.kernels.parameters import check_integer
from mercer.kernels.samples import get_column_names, to_canonical
from mercer.linalg.eigen import eigh
from mercer.linalg.products import dot
from mercer.models.expansion import build_dense_expansion

_MAX_JOINT_POINTS = 3000  # up to which draws factor the whole covariance, in O(n³)

#: A mean, or a mean and its standard deviation or covariance.
type Prediction = Array | tuple[Array, Array]


class _PredictionState(NamedTuple):
    """Validated queries `X`, the `posterior`, and three variances with an entry for each target."""

    X: Samples
    posterior: Posterior | LocalPosterior
    amplitude: Array
    total_noise: Array
    learned_noise: Array


def _prepare_prediction(
    model: BaseGaussianProcessRegressor, X: Input, needs_variance: bool = True
) -> _PredictionState:
    """Validate `X`, and return it with the posterior of `model`, or its prior if it is unfitted.

    Raise ValueError for a precomputed kernel if `needs_variance`, or if `model` is unfitted.
    """
    is_fitted = "kernel_" in vars(model)
    if model._is_precomputed and (needs_variance or not is_fitted):
        raise ValueError(
            "Variances need the kernel among the new samples, which kernel='precomputed' does not "
            "provide. Pass the kernel as an object or a function."
        )
    if is_fitted:
        return _PredictionState(
            model._check_queries(X),
            model._get_posterior(),
            np.atleast_1d(model.amplitude_),
            np.atleast_1d(model.noise_),
            np.atleast_1d(model._get_learned_noise()),
        )
    model._validate_params()
    names = get_column_names(X)
    samples = validate_samples(copy.copy(model), X)
    data = Dataset(to_canonical(samples), names=names)
    input_kernel = model._input_kernel
    white_noise = 0.0
    if model._has_sklearn_kernel:
        translation = translate_kernel(input_kernel, data.n_features)
        input_kernel = translation.kernel or Constant(0.0)
        white_noise = translation.noise
    kernel = model._build_kernel(input_kernel).resolve_params(data, ScaleMode.DEFAULT)
    n_targets = model.n_targets or 1
    zero_function = build_dense_expansion(kernel, data.X[:1], np.zeros((1, n_targets)))
    return _PredictionState(
        samples,
        Posterior(zero_function, zero_function, None),
        np.full(n_targets, model.amplitude or 1.0, np.float64),
        np.full(n_targets, white_noise + (model.noise or 0.0)),
        np.full(n_targets, white_noise),
    )


def predict_posterior(
    model: BaseGaussianProcessRegressor,
    X: Input,
    return_std: bool,
    return_cov: bool,
    with_noise: bool | None,
) -> Prediction:
    """Return the mean of `model` at `X`, and on request the standard deviation or the covariance.

    `with_noise` says whether those include the observation noise. None includes only learned noise.
    """
    if return_std and return_cov:
        raise ValueError("Pass return_std=True or return_cov=True, not both.")
    state = _prepare_prediction(model, X, return_std or return_cov)
    posterior = state.posterior
    noise = state.learned_noise if with_noise is None else state.total_noise * with_noise
    if return_std:
        mean, variance = posterior.predict_moments(state.X)
        std = np.sqrt(variance[:, None] * state.amplitude + noise)
        return _squeeze_targets(mean), _squeeze_targets(std)
    if not return_cov:
        return _squeeze_targets(posterior.predict_mean(state.X))
    covariance = _compute_covariance(posterior, state.X, len(state.amplitude))
    covariance = covariance[..., None] * state.amplitude
    covariance[np.diag_indices(len(covariance))] += noise
    return _squeeze_targets(posterior.predict_mean(state.X)), _squeeze_targets(covariance)


def sample_posterior(
    model: BaseGaussianProcessRegressor, X: Input, n_samples: int, random_state: Seed
) -> Array:
    """Draw `n_samples` functions from the posterior of `model` at `X`, seeded by `random_state`.

    The shape is (len(X), n_samples), or (len(X), n_targets, n_samples).
    """
    queries, posterior, amplitude, _, white_noise = _prepare_prediction(model, X)
    mean = posterior.predict_mean(queries)
    n_draws = check_integer(n_samples, "n_samples")
    n_points, n_targets = mean.shape
    rng = check_random_state(random_state)
    hint = "Lower n_samples, or pass fewer rows."
    check_memory(40 * mean.size * n_draws, f"{n_draws} draws at {n_points} points", hint)
    if n_points <= _MAX_JOINT_POINTS and model._has_sklearn_kernel:
        covariance = _compute_covariance(posterior, queries, 1)

        def draw_target(target: int) -> Array:
            """Use scikit-learn's method, so that the same seed gives the same draws."""
            A = amplitude[target] * covariance + white_noise[target] * np.eye(n_points)
            values = rng.multivariate_normal(mean[:, target], A, n_draws, check_valid="ignore")
            return np.asarray(values.T)

        tasks = (functools.partial(draw_target, target) for target in range(n_targets))
        draws = np.stack([run_interruptibly(task, n_points**3) for task in tasks], axis=1)
        return draws[:, 0] if n_targets == 1 else draws
    standard_normal = create_generator(rng).standard_normal

    def draw_normal(n_rows: int) -> Array:
        return standard_normal((n_rows, n_targets * n_draws))

    if n_points <= _MAX_JOINT_POINTS:
        eigenvalues, eigenvectors = eigh(_compute_covariance(posterior, queries, 1))
        errors = dot(eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)), draw_normal(n_points))
    else:
        errors = posterior.draw_errors(queries, draw_normal)
    errors = errors.reshape(n_points, n_targets, n_draws)
    draws = mean[..., None] + errors * np.sqrt(amplitude)[:, None]
    if model._has_sklearn_kernel:
        draws += np.sqrt(white_noise)[:, None] * standard_normal(draws.shape)
    return np.asarray(draws[:, 0] if n_targets == 1 else draws)


def predict_gradient(model: BaseGaussianProcessRegressor, X: Input, return_std: bool) -> Prediction:
    """Return the input gradient of the mean at `X`, and with `return_std` that of the deviation."""
    queries, posterior, amplitude, _, learned_noise = _prepare_prediction(model, X)
    if queries.dtype == object:
        raise ValueError("predict_gradient requires X to hold vectors of numbers; got objects.")
    n_bytes = 8 * queries.shape[0] * queries.shape[1] * (2 * len(amplitude) + 1)
    check_memory(n_bytes, "The gradient", "Pass fewer rows.")
    mean_gradient, variance_gradient = posterior.predict_gradients(queries, return_std)
    if not return_std:
        return _squeeze_targets(mean_gradient)
    std = np.sqrt(posterior.predict_moments(queries)[1][:, None] * amplitude + learned_noise)
    factors = amplitude / (2 * np.where(std > 0, std, np.inf))
    std_gradient = variance_gradient[..., None] * factors[:, None]
    return _squeeze_targets(mean_gradient), _squeeze_targets(std_gradient)


def predict_terms(
    model: BaseGaussianProcessRegressor, X: Input, return_std: bool
) -> dict[str, Prediction]:
    """Return the posterior mean at `X` of the intercept and of each kernel summand, by name.

    With `return_std`, each value is a pair of the mean and the standard deviation.
    """
    queries, posterior, amplitude, *_ = _prepare_prediction(model, X, return_std)
    if isinstance(posterior, LocalPosterior):
        raise ValueError(
            "predict_parts is not supported with approximation=Vecchia(), which uses only the "
            "nearest rows. Use approximation=None or approximation=Nystroem()."
        )

    def format_moments(mean: Array, variance: Array) -> Prediction:
        if not return_std:
            return _squeeze_targets(mean)
        return _squeeze_targets(mean), _squeeze_targets(np.sqrt(variance[:, None] * amplitude))

    n_queries = queries.shape[0]
    added = posterior.added
    intercepts = np.tile(posterior.model.intercept, (n_queries, 1))
    intercept_variance = 0.0 if added is None else np.square(added.intercept).sum()
    predictions = {"intercept": format_moments(intercepts, np.full(n_queries, intercept_variance))}
    terms = zip(
        list_summands(posterior.model.kernel), posterior.split_terms(queries[:1]), strict=True
    )
    for index, (term, term_posterior) in enumerate(terms):
        while isinstance(term, Scaled):
            term = term.kernel
        name = term.name if isinstance(term, Named) else f"term {index}"
        if name in predictions:
            raise ValueError(f"The term name {name!r} is already a key of the result. Rename it.")
        if return_std:
            predictions[name] = format_moments(*term_posterior.predict_moments(queries))
        else:
            predictions[name] = _squeeze_targets(term_posterior.predict_mean(queries))
    return predictions


def _squeeze_targets(values: Array) -> Array:
    """Drop the last axis of `values` if it holds a single target."""
    return values[..., 0] if values.shape[-1] == 1 else values


def _compute_covariance(posterior: Posterior | LocalPosterior, X: Samples, n_copies: int) -> Array:
    """Return the symmetrized covariance at `X`, after checking the memory for `n_copies` more."""
    n_points = X.shape[0]
    n_bytes = 8 * n_points**2 * (1 + n_copies)
    check_memory(n_bytes, f"The covariance of {n_points} points", "Use return_std.")
    covariance = posterior.predict_covariance(X)
    covariance = (covariance + covariance.T) / 2
    covariance.flat[:: n_points + 1] = np.maximum(covariance.diagonal(), 0)
    return np.asarray(covariance)
