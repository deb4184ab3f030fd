"""Functions through which other packages call the private hooks of an estimator."""

# ruff: noqa: SLF001

from typing import Any

from mercer.backends.arrays import Input, Samples
from mercer.base.context import SharedWork
from mercer.base.estimator import Classifier, Estimator, Scorer, fit_weighted
from mercer.base.kernel_estimator import Approximation, KernelEstimator
from mercer.base.parameters import SearchStart
from mercer.kernels.base import Kernel
from mercer.models.heads import Head


def can_share_work(model: object) -> bool:
    """Return whether `fit_with_shared_work` may replace ``model.fit``.

    It may if `model` is a `KernelEstimator` that does not override Mercer's own ``fit``.
    """
    return isinstance(model, KernelEstimator) and type(model).fit in (Estimator.fit, fit_weighted)


def accepts_sample_weight(model: object) -> bool:
    """Return whether `model` has Mercer's own ``fit(X, y, sample_weight)``."""
    return isinstance(model, Estimator) and type(model).fit is fit_weighted


def fit_with_shared_work(
    model: Estimator,
    shared: SharedWork,
    X: Input,
    y: Input | None,
    sample_weight: Input | None = None,
) -> None:
    """Fit `model`, reusing and updating the Gram matrix and the solutions cached in `shared`."""
    model._fit_with_shared_work(shared, X, y, sample_weight)


def mark_fitted(model: Estimator) -> None:
    """Record the fitted attributes of a loaded `model`, so that its next fit removes them."""
    model._mark_fitted()


def get_head(model: Classifier) -> Head:
    """Return the rule that turns the outputs of a fitted `model` into scores and classes."""
    return model._head


def has_precomputed_kernel(model: KernelEstimator) -> bool:
    """Return whether the X of `model` is a matrix of kernel values."""
    return model._is_precomputed


def build_unresolved_kernel(model: KernelEstimator) -> Kernel:
    """Build the kernel that the parameters of `model` describe, before data set its scales."""
    return model._build_kernel()


def has_tunable_bandwidth(model: KernelEstimator) -> bool:
    """Return whether a search without a ``param_grid`` tunes the bandwidth of ``model.kernel``."""
    return model._has_tunable_bandwidth()


def get_search_start(model: Estimator, y: Samples) -> SearchStart:
    """Return the starting values for a search of `model` on targets `y` without a ``param_grid``.

    They are two dicts by parameter name: the values to keep constant, and the initial penalty.
    """
    return model._get_search_start(y)


def get_tuning_scorer(model: Estimator) -> Scorer:
    """Return the ``scoring`` for which to tune `model`, or None for its own ``score``."""
    return model._get_tuning_scorer()


def clone_approximation(approximation: Approximation, owner: KernelEstimator) -> Any:
    """Return an unfitted copy of `approximation`, with the seed of `owner` if it has none."""
    return approximation._clone_for(owner)
