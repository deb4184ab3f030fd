"""``partial_fit`` for least squares on an approximation's features.

The state between batches is ``model._stream``, a `StreamState`.
"""

# ruff: noqa: SLF001

import copy
import re
from collections.abc import Callable
from typing import cast

import numpy as np
from scipy import sparse
from sklearn.utils.metaestimators import available_if

from mercer.backends.arrays import Array, Input
from mercer.backends.dask import is_collection
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.memory import MEGABYTE, check_memory
from mercer.base.context import FitContext, SharedWork, open_fit_context
from mercer.base.duplicates.sites import pool_replicates
from mercer.base.kernel_names import SHORTHAND_PARAMETERS
from mercer.base.space import Space, WeightSpace
from mercer.base.validation import ZERO_WEIGHTS_MESSAGE, validate_samples, validate_weights
from mercer.gram.features import FeatureGram
from mercer.kernels.samples import concatenate_samples, to_canonical, to_dense
from mercer.kernels.scales import compute_feature_scales
from mercer.linear_model.least_squares import LeastSquares, StreamState
from mercer.models.expansion import Expansion, FeatureMap, FeatureModel, Model
from mercer.solvers.primal.moments import Moments

_MAX_BATCH_ENTRIES = 2**21  # feature values that are held at once
_MAX_BUFFERED_ROWS = 1000  # distinct samples that are kept, so that the features can be replaced
_MAX_SCALE_RATIO = 2  # by which a column's scale may exceed that in the samples behind the features
_MAX_MOMENTS_WORK = 2**26  # multiplications that `fit` may spend so that `partial_fit` can follow


def requires_approximation[F](method: F) -> F:
    """Make `method` an attribute only of an estimator that has an ``approximation``."""
    return cast(F, available_if(_check_has_approximation)(method))


def _check_has_approximation(model: LeastSquares) -> bool:
    """Return True if `model` has an approximation, and raise AttributeError otherwise."""
    if model.approximation is None:
        raise AttributeError(
            "partial_fit needs a fixed number of features, but approximation=None. Pass "
            "approximation=Nystroem() or RandomFourierFeatures()."
        )
    return True


def reset_stream(model: LeastSquares, data: Dataset, space: Space, context: FitContext) -> None:
    """Discard the ``partial_fit`` state of `model`, and rebuild it from its new fit if cheap.

    `data` holds the rows of that fit, and `space` their approximate features. If `context` shows
    that the fit is one of several in a search, the state is not rebuilt.
    """
    model.__dict__.pop("_stream", None)
    if model.approximation is None or not data.in_memory or not isinstance(space, WeightSpace):
        return
    work = max(data.size, space.n_features) * space.n_features * (space.n_features + 200)
    is_cheap = work <= _MAX_MOMENTS_WORK and context.shared.n_fits == 1
    if is_cheap and isinstance(gram := space.gram, FeatureGram):
        moments = Moments.from_rows(to_dense(gram.Z), data.y, data.w)
        model._stream = {"settings": _format_settings(model), "moments": moments[:]}
        if not model._is_precomputed:
            sites = pool_replicates(data)
            if sites.size < model.approximation.n_components:
                model._stream["rows"] = sites.X.copy(), sites.y.copy(), sites.w.copy()


def _format_settings(model: LeastSquares) -> str:
    """Format the parameters of `model` that determine its features, without memory addresses."""
    names = "kernel", *SHORTHAND_PARAMETERS, "kernel_params", "approximation"
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr([vars(model).get(name) for name in names]))


def fit_batch[M: LeastSquares](
    model: M,
    X: Input,
    y: Input,
    sample_weight: Input | None,
    prepare: Callable[[M], None] | None = None,
) -> M:
    """Update `model` with the batch `X`, `y`, `sample_weight`, as ``partial_fit``, and return it.

    The work is done on a copy, so `model` stays unchanged if the batch is rejected. `prepare` is
    called on that copy first.
    """
    model._validate_params()
    if is_collection(X) or model._is_precomputed:
        raise ValueError(
            "partial_fit takes samples in memory. It supports neither a Dask collection for X nor "
            "kernel='precomputed'."
        )
    if y is None:
        raise ValueError(
            f"{type(model).__name__} requires y to be passed, but the target y is None."
        )
    updated = copy.copy(model)
    with open_fit_context(model, SharedWork()) as context:
        if prepare is not None:
            prepare(updated)
        _add_batch(updated, X, y, sample_weight, context)
    updated._mark_fitted()
    model.__dict__ = dict(vars(updated))
    return model


def _add_batch(
    model: LeastSquares, X: Input, y: Input, sample_weight: Input | None, context: FitContext
) -> None:
    """Validate a batch, add it to the running means and scatter of `model`, and refit the weights.

    `context` supplies the memory limit.
    """
    is_started = "kernel_" in vars(model)
    multi_output = model.capabilities.target == "numbers"
    samples, targets = validate_samples(
        model, X, y, reset=not is_started, multi_output=multi_output
    )
    state: StreamState = (
        _copy_stream(model) if is_started else {"settings": _format_settings(model), "rows": ()}
    )
    targets, w = model._encode_batch_targets(targets, validate_weights(sample_weight, samples))
    if is_started and targets.shape[1:] != np.shape(model.intercept_):
        raise ValueError(
            f"y has the shape {targets.shape[1:]} for each row, but in earlier batches it had "
            f"{np.shape(model.intercept_)}."
        )
    if not w.any():
        if not is_started:
            raise ValueError(ZERO_WEIGHTS_MESSAGE)
        return
    samples = to_canonical(samples) if sparse.issparse(samples) else samples
    names = getattr(model, "feature_names_in_", None)
    data = Dataset(samples, targets, w, names).drop_zero_weights()
    alphas, fit_intercept = model._get_penalties(data.first_row.y.size)
    if "rows" in state:
        data, state = _buffer_batch(model, data, state, fit_intercept, context)
    moments = _update_moments(model, data, state, context.memory)
    W, intercept, gap = moments.solve_ridge(alphas, fit_intercept)
    model.model_ = _build_linear_model(model, W, intercept)
    model.n_iter_ = 1
    model.intercept_ = model.model_.compute_plain_intercept()[
        slice(None) if targets.ndim == 2 else 0
    ]
    state["moments"] = moments[:]  # a plain tuple, for model files
    model._stream = state
    model._check_convergence(gap, context.build_limits(model.tol), 1, "or regularize more")


def _update_moments(model: LeastSquares, data: Dataset, state: StreamState, memory: int) -> Moments:
    """Return the moments in `state`, merged with those of `data` on the features of `model`.

    Raise MemoryError if they need more than `memory` bytes.
    """
    compute_features = _build_feature_model(model)
    n_features = len(compute_features.intercept)
    check_memory(
        32 * n_features**2,
        "The normal equations of a stream",
        "Lower n_components, or raise cache_size.",
        max(memory, MEGABYTE),
    )
    moments = Moments(*state["moments"]) if "moments" in state else None
    batch_size = max(_MAX_BATCH_ENTRIES // n_features, 256)
    for start in range(0, data.size, batch_size):
        batch = data.take(np.arange(start, min(start + batch_size, data.size)))
        batch_moments = Moments.from_rows(compute_features(batch.X), batch.y, batch.w)
        moments = batch_moments if moments is None else moments.merge_with(batch_moments)
    assert moments is not None
    return moments


def _copy_stream(model: LeastSquares) -> StreamState:
    """Return a copy of the ``partial_fit`` state of `model`; raise ValueError if it is unusable."""
    if "_stream" not in vars(model):
        raise ValueError(
            "partial_fit cannot continue from this fit, which did not keep its normal equations. "
            "Pass the first rows to partial_fit too, on a new estimator."
        )
    if model._stream["settings"] != _format_settings(model):
        raise ValueError(
            "The kernel or the approximation has changed since the first batch, but partial_fit "
            "keeps the features that it began with. Use a new estimator."
        )
    return model._stream.copy()


def _buffer_batch(
    model: LeastSquares, data: Dataset, state: StreamState, centered: bool, context: FitContext
) -> tuple[Dataset, StreamState]:
    """Add `data` to the rows in `state`, and choose new features if the old ones do not suit them.

    `centered` says whether the model has an intercept. Return the rows that are not yet in the
    moments, and the new state.
    """
    assert model.approximation is not None
    n_components = model.approximation.n_components
    sites = data
    if state["rows"]:
        X, y, w = state["rows"]
        X = to_canonical(concatenate_samples(X, data.X))
        sites = Dataset(X, np.r_[y, data.y], np.r_[w, data.w], data.names)
    sites = pool_replicates(sites)
    n_chosen = state.get("n_chosen", 0)
    if n_chosen < n_components or _has_scale_grown(sites, n_chosen):
        space = model._build_space(sites, context, centered)
        assert isinstance(space, WeightSpace)
        model.model_ = space.build_linear_model(np.zeros((space.n_features, 1)), np.zeros(1))
        data = sites
        state = {"settings": state["settings"], "n_chosen": sites.size}
    state.pop("rows", None)
    if sites.size < max(n_components, _MAX_BUFFERED_ROWS):
        state["rows"] = sites.X.copy(), sites.y.copy(), sites.w.copy()
    return data, state


def _has_scale_grown(sites: Dataset, n_chosen: int) -> bool:
    """Return whether a column varies far more over all `sites` than over the first `n_chosen`.

    `sites` holds the distinct samples so far. The features were chosen from the first `n_chosen`.
    """
    if sites.X.dtype == object:
        return False
    samples = Dataset(to_canonical(sites.X))
    initial_scales = compute_feature_scales(samples.take(np.arange(n_chosen)))
    return bool((compute_feature_scales(samples) > _MAX_SCALE_RATIO * initial_scales).any())


def _get_feature_map(model: LeastSquares) -> FeatureMap:
    """Return the feature map of ``model.approximation_``, without its padding of zero columns."""
    expansion: Expansion = model.approximation_.model_
    mixing = None
    if expansion.terms:
        mixing = expansion.terms[0].coef
        mixing = mixing[:, : max(np.count_nonzero(mixing.any(axis=0)), 1)]
    return FeatureMap(expansion.kernel, expansion.centers, mixing)


def _build_linear_model(model: LeastSquares, W: Array, intercept: Array) -> Model:
    """Return the function with the weights `W` on the features of `model`, plus `intercept`."""
    if isinstance(model.model_, FeatureModel):  # the kernel's own features are few enough
        return FeatureModel(model.model_.kernel, intercept, W, model.model_.origin)
    return _get_feature_map(model).build_linear_model(W, intercept)


def _build_feature_model(model: LeastSquares) -> Model:
    """Return the function whose outputs are the features of `model`."""
    if isinstance(model.model_, FeatureModel):
        n_features = model.model_.weights.shape[0]
        return _build_linear_model(model, np.eye(n_features), np.zeros(n_features))
    feature_map = _get_feature_map(model)
    return feature_map.build_expansion(feature_map.mixing)
