"""Estimators that fit another estimator, and delegate their predictions to it."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from mercer.backends.arrays import Array, Input
from mercer.base.estimator import Estimator, fit_weighted


def _if_delegate_has[F](method_name: str) -> Callable[[F], F]:
    """Return a decorator that hides a method unless the delegate has one named `method_name`."""
    decorator: Callable[[F], F] = available_if(
        lambda self: hasattr(self._get_template(), method_name)
    )
    return decorator


class DelegatingEstimator(MetaEstimatorMixin, Estimator):
    """An estimator that predicts through a fitted delegate, which handles Dask and the device."""

    stored_state = {"_delegate": "answering"}

    fit = fit_weighted

    @abstractmethod
    def _get_template(self) -> BaseEstimator:
        """Return an unfitted estimator with the methods that the delegate will have."""

    def _set_delegate(self, delegate: BaseEstimator) -> None:
        """Store the fitted estimator `delegate`, and copy the attributes that describe its data."""
        self._delegate = delegate
        for name in ("classes_", "n_features_in_", "feature_names_in_", "offset_", "kernel_"):
            if name in vars(delegate):
                setattr(self, name, getattr(delegate, name))

    @property
    def _fitted_delegate(self) -> Any:
        """The delegate, which may be of any class. It raises NotFittedError before a fit."""
        check_is_fitted(self)
        return self._delegate

    def predict(self, X: Input) -> Array:
        """Return the fitted estimator's ``predict(X)``."""
        return self._fitted_delegate.predict(X)  # type: ignore[no-any-return]

    @_if_delegate_has("predict_proba")
    def predict_proba(self, X: Input) -> Array:
        """Return the fitted estimator's ``predict_proba(X)``."""
        return self._fitted_delegate.predict_proba(X)  # type: ignore[no-any-return]

    @_if_delegate_has("predict_log_proba")
    def predict_log_proba(self, X: Input) -> Array:
        """Return the fitted estimator's ``predict_log_proba(X)``."""
        return self._fitted_delegate.predict_log_proba(X)  # type: ignore[no-any-return]

    @_if_delegate_has("decision_function")
    def decision_function(self, X: Input) -> Array:
        """Return the fitted estimator's ``decision_function(X)``."""
        return self._fitted_delegate.decision_function(X)  # type: ignore[no-any-return]

    @_if_delegate_has("score_samples")
    def score_samples(self, X: Input) -> Array:
        """Return the fitted estimator's ``score_samples(X)``."""
        return self._fitted_delegate.score_samples(X)  # type: ignore[no-any-return]

    @_if_delegate_has("score")
    def score(self, X: Input, y: Input, sample_weight: Input | None = None) -> float:
        """Return the fitted estimator's ``score(X, y, sample_weight)``."""
        return float(self._fitted_delegate.score(X, y, sample_weight=sample_weight))
