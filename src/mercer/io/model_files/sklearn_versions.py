"""Adapting estimators that another minor release of scikit-learn saved to the installed one.

scikit-learn changes the state of its estimators between releases, and has no migrations. This
module adds the state that can be derived, and rejects an estimator only if it is known to compute
something else now, or if a trial prediction fails on missing state.

Estimator classes are imported inside functions, so that loading any other model does not wait.
"""

import inspect
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
import sklearn
from scipy.special import expit
from sklearn.base import BaseEstimator

from mercer.backends.arrays import Input

_PREDICTION_METHODS = ("transform", "predict", "predict_proba", "decision_function")
_MAX_TRIAL_FEATURES = 2**22  # a wider estimator is not tried, to bound the memory of `load`
#: From this release on, `CalibratedClassifierCV` prefers predict_proba to decision_function.
_CALIBRATION_CHANGE = (1, 10)


class IncompatibleVersionError(Exception):
    """An estimator needs scikit-learn `required_version`. `reason` says what fails without it."""

    def __init__(self, required_version: str, reason: str) -> None:
        super().__init__(required_version, reason)
        self.required_version = required_version
        self.reason = reason


def _parse_release(version: str) -> tuple[int, ...]:
    """Return the major and minor numbers of `version`: (1, 7) for "1.7.2"."""
    return tuple(map(int, version.split(".")[:2]))


def is_installed_release(version: str) -> bool:
    """Test whether `version` has the same minor release as the installed scikit-learn."""
    return _parse_release(version) == _parse_release(sklearn.__version__)


def adapt_to_installed_version(value: object, saved_version: str) -> None:
    """Update, in place, the estimators in `value` that scikit-learn `saved_version` saved.

    Raise IncompatibleVersionError if one of them cannot give its former predictions.
    """
    estimators = list(_find_estimators(value, set()))
    for estimator in estimators:
        _add_missing_state(estimator)
    for estimator in estimators:
        reason = _find_changed_behavior(estimator, saved_version) or _find_trial_error(estimator)
        if reason:
            raise IncompatibleVersionError(saved_version, f"{type(estimator).__name__}: {reason}")


def _is_sklearn_object(value: object) -> bool:
    return type(value).__module__.startswith("sklearn.")


def _find_estimators(value: object, visited_ids: set[int]) -> Iterator[BaseEstimator]:
    """Yield scikit-learn's estimators in `value`, inner ones first, except in `visited_ids`."""
    if id(value) in visited_ids:
        return
    if isinstance(value, dict | list | tuple):
        children = value.values() if isinstance(value, dict) else value
    elif _is_sklearn_object(value):
        children = getattr(value, "__dict__", {}).values()
    else:
        return
    visited_ids.add(id(value))
    for child in children:
        yield from _find_estimators(child, visited_ids)
    if isinstance(value, BaseEstimator):
        yield value


def _add_missing_state(estimator: BaseEstimator) -> None:
    """Add the parameters and the fitted attributes that the saved release did not have."""
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression, RidgeClassifier, RidgeClassifierCV

    state = vars(estimator)
    parameters = inspect.signature(type(estimator)).parameters
    # By scikit-learn's policy, a new parameter's default preserves the earlier behavior.
    for name, parameter in parameters.items():
        if parameter.default is not parameter.empty:
            state.setdefault(name, parameter.default)
    if isinstance(estimator, SimpleImputer) and "_fit_dtype" in state:
        state.setdefault("_fill_dtype", state["_fit_dtype"])
    if isinstance(estimator, RidgeClassifier | RidgeClassifierCV) and "_label_binarizer" in state:
        state.setdefault("classes_", state["_label_binarizer"].classes_)
    if isinstance(estimator, LogisticRegression) and "penalty" not in parameters:
        _convert_penalty(estimator)


def _convert_penalty(estimator: BaseEstimator) -> None:
    """Express the removed parameter `penalty` of a logistic regression by its L1 ratio and C."""
    penalty = vars(estimator).pop("penalty", "deprecated")
    if penalty is None:
        estimator.C = np.inf
    if penalty in ("l1", "l2", None):
        l1_ratio = float(penalty == "l1")
        if not hasattr(estimator, "l1_ratios"):  # which LogisticRegressionCV has
            estimator.l1_ratio = l1_ratio
            return
        estimator.l1_ratios = (l1_ratio,)
        if hasattr(estimator, "l1_ratio_"):
            estimator.l1_ratio_ = np.full(np.shape(estimator.l1_ratio_), l1_ratio)


def _find_changed_behavior(estimator: BaseEstimator, saved_version: str) -> str | None:
    """Describe why `estimator` would silently give other predictions now, or return None."""
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.linear_model import LogisticRegression

    if isinstance(estimator, LogisticRegression) and _needs_multi_class(estimator):
        scheme = "multinomial" if len(estimator.classes_) == 2 else "one-vs-rest"
        return f"its probabilities are {scheme}, which needs the removed parameter multi_class"
    if isinstance(estimator, CalibratedClassifierCV):
        releases = sorted(map(_parse_release, (saved_version, sklearn.__version__)))
        if releases[0] < _CALIBRATION_CHANGE <= releases[1]:
            for calibrated in getattr(estimator, "calibrated_classifiers_", ()):
                if not _has_same_calibration_input(calibrated.estimator, calibrated.method):
                    return "its calibrators were fitted to another output of the classifier"
    return None


def _needs_multi_class(estimator: BaseEstimator) -> bool:
    """Test whether a fitted logistic regression relies on `multi_class`, and that is gone."""
    if "multi_class" in inspect.signature(type(estimator)).parameters:
        return False
    if not hasattr(estimator, "multi_class") or not hasattr(estimator, "classes_"):
        return False
    if len(estimator.classes_) == 2:
        return bool(estimator.multi_class == "multinomial")
    return bool(estimator.multi_class == "ovr" or estimator.solver == "liblinear")


def _has_same_calibration_input(classifier: BaseEstimator, method: str) -> bool:
    """Test whether the calibration `method` gets equal input on each side of `_CALIBRATION_CHANGE`.

    It used to get the scores of `classifier`, or else its probabilities. Now it gets the
    probabilities, as logits unless it is isotonic, or else the scores.
    """
    if not hasattr(classifier, "predict_proba"):
        return True
    if not hasattr(classifier, "decision_function"):
        return method == "isotonic"
    if method != "sigmoid" or len(classifier.classes_) != 2:
        return False
    try:  # the scores may be the logits, as in logistic regression
        X = _create_trial_input(classifier)
        logistic = expit(classifier.decision_function(X))
        return bool(np.allclose(logistic, classifier.predict_proba(X)[:, 1], rtol=1e-9, atol=0))
    except ValueError, TypeError, AttributeError:
        return False


def _create_trial_input(estimator: BaseEstimator) -> Input:
    """Return one row that `estimator` is likely to accept: known levels, ones, or a document."""
    n_features = getattr(estimator, "n_features_in_", None)
    if n_features is None:
        return ["a document"]
    if n_features > _MAX_TRIAL_FEATURES:
        raise ValueError(f"n_features_in_={n_features} is too large for a trial prediction.")
    X = np.ones((1, n_features))
    if hasattr(estimator, "categories_"):
        X = np.array([[levels[0] for levels in estimator.categories_]], object)
    names = getattr(estimator, "feature_names_in_", None)
    return X if names is None else pd.DataFrame(X, columns=names)


def _find_trial_error(estimator: BaseEstimator) -> str | None:
    """Call each prediction method on one row, and describe any error that missing state causes.

    Other errors are inconclusive: the estimator may be unfitted, or the row invalid for it.
    """
    for method in _PREDICTION_METHODS:
        try:
            with warnings.catch_warnings(action="ignore"):
                if hasattr(estimator, method) and _is_fitted(estimator):
                    getattr(estimator, method)(_create_trial_input(estimator))
        except AttributeError as error:
            if _is_sklearn_object(error.obj):
                return f"{method} raises AttributeError: {error}"
        except TypeError as error:
            if "NoneType" in str(error):  # the row has no None, so the state does
                return f"{method} raises TypeError: {error}"
        except Exception:
            continue
    return None


def _is_fitted(estimator: BaseEstimator) -> bool:
    """Test for fitted attributes, without which a missing one is no sign of incompatibility."""
    return any(name.endswith("_") for name in vars(estimator))
