"""The steps of `GaussianProcessRegressor.fit`."""

# ruff: noqa: SLF001, these functions are the estimator's implementation

import functools

import numpy as np

from mercer.approximation.base import LowRankApproximation
from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.duplicates.sites import get_scatter_terms, pool_replicates, pool_rows
from mercer.base.hooks import clone_approximation
from mercer.base.space import WeightSpace, build_function_space, compute_explicit_features
from mercer.gaussian_process import learning
from mercer.gaussian_process.approximation import LowRankLearner
from mercer.gaussian_process.base import tabulate_fixed_terms
from mercer.gaussian_process.evidence import Evidence
from mercer.gaussian_process.local_posterior import LocalPosterior
from mercer.gaussian_process.low_rank import WeightPosterior
from mercer.gaussian_process.observations import (
    as_columns,
    compute_target_moments,
    drop_negligible_rows,
    merge_duplicates,
    shuffle_dense_rows,
)
from mercer.gaussian_process.pooling import average_pools
from mercer.gaussian_process.prior import Prior
from mercer.gaussian_process.regressor_base import BaseGaussianProcessRegressor
from mercer.gaussian_process.regressor_updates import buffer_rows, set_intercept, unwrap_scalar
from mercer.gaussian_process.replicates import compute_scatter_likelihood
from mercer.gaussian_process.search import SCREENING_ROWS
from mercer.gaussian_process.specification import PriorSpecification
from mercer.gaussian_process.starts import StartGenerator
from mercer.gaussian_process.training_record import TrainingRecord, build_record
from mercer.gaussian_process.vecchia import Vecchia
from mercer.gaussian_process.vecchia_likelihood import VecchiaEvidence
from mercer.kernels.base import Kernel
from mercer.kernels.samples import to_canonical
from mercer.solvers.limits import Limits

TOLERANCE = 1e-4  # on the relative residual of the linear system for the mean
_MAX_SITE_FRACTION = 0.5  # an exact fit pools replicates where that halves the rows
_MAX_LOW_RANK_LEARNING_ROWS = 10_000  # the maximum from which a low-rank process learns its kernel
_MEAN_NEIGHBOR_FACTOR = 3  # Vecchia's mean uses this multiple of `n_neighbors`
_NEGLIGIBLE_VARIANCE = 1e-30  # relative to the squared targets; it replaces a variance of zero
_CONSTANT_TARGET_RTOL = 1e-14  # a target whose std is below this fraction of its mean is constant


def fit_regressor(model: BaseGaussianProcessRegressor, data: Dataset, context: FitContext) -> float:
    """Set the fitted attributes of `model` from `data`; return its solve's relative residual."""
    limits = context.build_limits(TOLERANCE, model.max_iter)
    noise, extra_noise = model._get_known_noise(data)
    is_native = not model._has_sklearn_kernel
    is_vecchia = isinstance(model.approximation, Vecchia)
    user_data = data

    # Merge copies, standardize the targets and weights, and pool replicates into sites.
    weight_unit = 1.0
    if extra_noise is None and ((noise is None and is_native) or (is_vecchia and not is_native)):
        data, typical_weight = merge_duplicates(data)
        weight_unit = typical_weight if noise is None else 1.0
    elif extra_noise is None and is_vecchia:
        data = drop_negligible_rows(data)[0]
    offset, scale = _choose_standardization(model, data, noise)
    data = data.map(lambda rows: ((as_columns(rows.y) - offset) / scale, rows.w / weight_unit))
    readings = data
    can_pool = extra_noise is None and noise != 0 and data.in_memory and data.X.dtype != object
    if can_pool and (is_vecchia or (is_native and model.approximation is None)):
        data = pool_replicates(data, 1.0 if is_vecchia else _MAX_SITE_FRACTION)
    is_pooled = data is not readings

    # Choose the route, and the in-memory sample from which the prior is learned.
    n_neighbors = model._choose_n_neighbors(data, 2, limits.memory)
    approximation = None
    learner = None
    model.n_iter_ = 1
    model.approximation_ = None
    model._local = None
    model._explained = model._added = None
    if n_neighbors:
        data = sample = shuffle_dense_rows(data)
    elif model.approximation is not None and not is_vecchia:
        if extra_noise is not None:
            data = _convert_noise_to_weights(data, noise, extra_noise, model._has_white_noise())
            extra_noise = None
        approximation = clone_approximation(model.approximation, model)
        learner = LowRankLearner(approximation, data.size, limits)
        sample = learner.draw_sample(data, _MAX_LOW_RANK_LEARNING_ROWS).transform(to_canonical)
        learner = None if learner.is_exact(data.size) else learner
    else:
        data = sample = data.take(np.arange(data.size)).transform(to_canonical)
    specification = model._specify_prior(data, sample, noise, extra_noise)
    if is_native and not (readings if is_pooled else sample).y.any():
        # Constant targets have no variance, and leave nothing to learn.
        names = {"amplitude", "noise"} & set(specification.free_names)
        variances = dict.fromkeys(names, _NEGLIGIBLE_VARIANCE * (offset @ offset or 1))
        template = specification.template.replace_parameters(variances)
        specification = specification._replace(template=template, free_names=[])
    elif not is_native and specification.free_names and _is_noise_unspecified(model):
        specification = learning.free_noise_if_needed(specification, sample, limits, bool(learner))

    # Learn the prior, and condition it on the rows.
    record = TrainingRecord(level=offset, scale=scale, unit=weight_unit)
    if n_neighbors:
        prior, record["metric"], gap = _fit_vecchia(
            model, specification, data, n_neighbors, limits, offset, scale
        )
    else:
        if approximation is None:
            spare_memory = limits.memory - 16 * data.size**2
            specification = tabulate_fixed_terms(specification, data, spare_memory)
        prior = _learn_prior(model, specification, data, sample, learner, limits)
        prior, gap = _fit_posterior(
            model, prior, specification, data, approximation, learner, limits, offset, scale
        )
    if (scatter := get_scatter_terms(data)) is not None:
        totals = scatter.sum(axis=0)
        model.log_marginal_likelihood_value_ += compute_scatter_likelihood(prior.noise, totals)

    rows = readings.take(np.arange(readings.size)).transform(to_canonical) if is_pooled else data
    stores_rows = approximation is None and not model._is_precomputed
    record |= {"n_learned_rows": rows.size, "n_learned_sites": data.size}
    stored_rows = rows if stores_rows else None
    model._training = build_record(prior, stored_rows, specification.free_names) | record
    if (
        approximation is not None
        and user_data.in_memory
        and user_data.size <= approximation.n_components
    ):
        buffer_rows(model, user_data)
    model.kernel_ = model._export_kernel(prior, noise or 0.0)
    model.amplitude_ = unwrap_scalar(prior.amplitude * scale**2)
    model.noise_ = unwrap_scalar(prior.noise * scale**2)
    set_intercept(model, sample.X[:1])
    return gap


def _is_noise_unspecified(model: BaseGaussianProcessRegressor) -> bool:
    """Return whether no parameter of `model` sets the noise, and the built-in search is used."""
    is_specified = model.alpha is not None or model.noise is not None or model._has_white_noise()
    return not (is_specified or callable(model.optimizer))


def _choose_standardization(
    model: BaseGaussianProcessRegressor, data: Dataset, noise: float | None
) -> tuple[Array, Array]:
    """Return the offset and the scale of each target in `data`. `noise` is None if learned."""
    mean, std = compute_target_moments(data)
    if model.n_targets not in (None, len(mean)):
        raise ValueError(
            "The number of targets seen in `y` is different from the parameter `n_targets`. "
            f"Got {len(mean)} != {model.n_targets}."
        )
    # Targets that share learned variances are scaled alike, so that their units do not matter.
    shares_variances = (
        not model._has_sklearn_kernel
        and len(mean) > 1
        and noise is None
        and model.amplitude is None
        and not {"noise", "amplitude"} & set(model.bounds or ())
    )
    is_centered = model.normalize_y or model._has_intercept
    is_varying = std > _CONSTANT_TARGET_RTOL * np.abs(mean)
    is_scaled = is_varying & (model.normalize_y or shares_variances)
    return mean * is_centered, np.where(is_scaled, std, 1.0)


def _learn_prior(
    model: BaseGaussianProcessRegressor,
    specification: PriorSpecification,
    data: Dataset,
    sample: Dataset,
    learner: LowRankLearner | None,
    limits: Limits,
) -> Prior:
    """Learn the free parameters of `specification` on the in-memory `sample` of `data`.

    The likelihood is the variational bound of `learner` if a kernel parameter is free, and
    otherwise the exact one. `limits` has the search's iteration and memory limits.
    """
    if not specification.free_names:
        return specification.template
    start_generator = StartGenerator(specification, data, sample)
    if learner and any("__" in name for name in specification.free_names):
        search, starts = model._prepare_search(start_generator, limits)
        prior, n_iter = learning.learn_low_rank_prior(
            search, start_generator, starts, sample, learner
        )
        model._update_n_iter(n_iter)
    else:  # a low-rank fit re-estimates the variances on all rows, so it needs only a start
        sample = start_generator.take_sample(SCREENING_ROWS) if learner else sample
        build_exact = functools.partial(learning.build_regression_objective, memory=limits.memory)
        prior = model._learn_exact_prior(
            specification, start_generator, sample, build_exact, limits
        )
    return learner.shorten_length_scales(prior, sample, specification) if learner else prior


def _fit_vecchia(
    model: BaseGaussianProcessRegressor,
    specification: PriorSpecification,
    data: Dataset,
    n_neighbors: int,
    limits: Limits,
    offset: Array,
    scale: Array,
) -> tuple[Prior, Kernel, float]:
    """Learn the prior on `data` under Vecchia's approximation, and set the posterior of `model`.

    `specification` names the free parameters, and `limits` has the iteration and memory limits. The
    user's targets are ``offset + scale * data.y``. Return the prior, the kernel in whose metric the
    rows were ordered, and a bound on the relative residual of the mean's systems.
    """

    def learn_prior(rows: Dataset) -> learning.VecchiaSolution:
        build_exact = learning.build_regression_objective
        build_vecchia = functools.partial(learning.build_vecchia_objective, rows, limits.memory)
        return model._learn_vecchia_prior(
            specification, rows, n_neighbors, build_exact, build_vecchia, limits
        )

    def build_posterior(prior: Prior) -> LocalPosterior:
        """Return the local posterior under `prior`, and store the log likelihood in `model`."""
        evidence = VecchiaEvidence(prior, data, sets, limits.memory, cache_solutions=False)
        model.log_marginal_likelihood_value_ = evidence.compute_conditional_likelihood()
        return LocalPosterior(
            kernel=prior.kernel,
            intercept=offset + scale * evidence.intercept,
            samples=data.X,
            residuals=scale * (data.y - evidence.intercept),
            shifts=prior.compute_shifts(data),
            precision=evidence.intercept_precision,
            count=n_neighbors,
            mean_count=_MEAN_NEIGHBOR_FACTOR * n_neighbors,
        )

    prior, ordering, sets, _ = learn_prior(data)
    metric_kernel = ordering.kernel
    del ordering  # frees its tree before the posterior builds one
    posterior = build_posterior(prior)
    pools = posterior.find_pools()
    can_learn = specification.free_names and prior.extra is None and prior.noise > 0
    if pools is not None and can_learn and 2 <= pools.max() < data.size / n_neighbors:
        # Neighborhoods that lie within one pool carry no information on the length scales.
        sites = pool_rows(data, pools)
        sites.X = average_pools(data.X, pools, data.w)[pools[sites.first_rows]]
        prior = learn_prior(shuffle_dense_rows(sites)).prior
        posterior = build_posterior(prior)
        pools = posterior.find_pools()
    model._local = posterior.merge_pools(pools)
    model.approximation_ = Vecchia(n_neighbors)
    return prior, metric_kernel, model._local.compute_relative_residual()


def _fit_posterior(
    model: BaseGaussianProcessRegressor,
    prior: Prior,
    specification: PriorSpecification,
    data: Dataset,
    approximation: LowRankApproximation | None,
    learner: LowRankLearner | None,
    limits: Limits,
    offset: Array,
    scale: Array,
) -> tuple[Prior, float]:
    """Condition `prior` on `data`, exactly or under `approximation`; set the posterior of `model`.

    The user's targets are ``offset + scale * data.y``, and `limits` has the memory limit. A
    `learner` re-estimates the variances that `specification` frees. Return the prior with those,
    and the relative residual of the mean's linear system.
    """
    space = None
    if approximation or (
        prior.extra is None
        and compute_explicit_features(prior.kernel, data.first_row.X) is not None
    ):
        space, model.approximation_ = build_function_space(
            prior.kernel, data, approximation, False, limits
        )
    if not isinstance(space, WeightSpace) or not (space.feature_map or space.examples.rank):
        evidence = Evidence(prior, data)
        model.log_marginal_likelihood_value_ = evidence.compute_conditional_likelihood()
        model._set_posterior(evidence.build_posterior(offset, scale))
        return prior, evidence.compute_relative_residual()
    if learner is None:
        noise = prior.noise or _NEGLIGIBLE_VARIANCE * (
            float(np.mean(compute_target_moments(data)[1] ** 2)) or 1
        )
        shift = noise / prior.amplitude
        for_mean = for_variance = WeightPosterior(space, prior.intercept, shift, limits.memory)
    else:
        prior, for_mean, for_variance, _ = learner.fit_posterior(prior, space, data, specification)
    model.model_ = for_mean.build_model(for_mean.weights * scale, offset)
    model._added = for_variance.build_covariance_root()
    if for_variance.space.feature_map:
        rank = for_variance.rank
        model._explained = for_variance.space.build_linear_model(np.eye(rank), np.zeros(rank))
    model.log_marginal_likelihood_value_ = for_mean.compute_likelihood(prior, is_restricted=False)
    return prior, for_mean.compute_relative_residual()


def _convert_noise_to_weights(
    data: Dataset, noise: float | None, extra_noise: Array, is_noise_learned: bool
) -> Dataset:
    """Return `data` with weights under which the one variance `noise` includes `extra_noise`.

    `extra_noise` is each row's additional variance. Raise ValueError if `is_noise_learned`, if
    `noise` is not positive, or if `data` is on Dask.
    """
    if is_noise_learned or not noise or not data.in_memory:
        raise ValueError(
            "With a low-rank approximation, an array-valued alpha requires positive entries, data "
            "in memory and no WhiteKernel. Use approximation=Vecchia(), or sample_weight."
        )
    return data.replace(w=data.w * noise / (noise + extra_noise[data.source_indices]))
