"""Every import from scikit-learn's private modules, so that a change there affects one file."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from sklearn.base import BaseEstimator
from sklearn.externals import _arff as arff  # liac-arff, which scikit-learn maintains
from sklearn.model_selection._search import BaseSearchCV
from sklearn.utils import _safe_indexing
from sklearn.utils._metadata_requests import SIMPLE_METHODS
from sklearn.utils._param_validation import HasMethods, Interval, StrOptions
from sklearn.utils._set_output import _wrap_method_output
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import _check_method_params, _check_sample_weight, _get_feature_names

__all__ = [
    "BaseSearchCV",
    "HasMethods",
    "Interval",
    "StrOptions",
    "arff",
    "check_sample_weight",
    "index_method_params",
    "safe_indexing",
]


safe_indexing = _safe_indexing
check_sample_weight = _check_sample_weight
#: Called as (X, params, indices): selects those rows of each per-sample argument in `params`.
index_method_params = _check_method_params
SEARCH_CONSTRAINTS = BaseSearchCV._parameter_constraints

#: The attributes that ``set_output`` and ``set_fit_request`` set, and their names in a model file.
STORED_SETTINGS = {
    "_sklearn_output_config": "output container",
    "_metadata_request": "metadata request",
}
#: Private and experimental classes that hold only data, and that skops does not trust by itself.
PLAIN_PRIVATE_CLASSES = {
    "sklearn._loss.loss.HalfTweedieLoss",
    "sklearn._loss.loss.HalfTweedieLossIdentity",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.gaussian_process._gpc._BinaryGaussianProcessClassifierLaplace",
    "sklearn.impute._iterative.IterativeImputer",
    "sklearn.impute._iterative._ImputerTriplet",
    "sklearn.metrics._scorer._CurveScorer",
    "sklearn.metrics._scorer._MultimetricScorer",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.metrics._scorer._Scorer",
    "sklearn.model_selection._search_successive_halving.HalvingGridSearchCV",
    "sklearn.model_selection._search_successive_halving.HalvingRandomSearchCV",
    "sklearn.model_selection._split._CVIterableWrapper",
    "sklearn.multiclass._ConstantPredictor",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils._metadata_requests.MetadataRequest",
    "sklearn.utils._metadata_requests.MethodMetadataRequest",
}

#: The sorted names of the constructor parameters of an estimator class.
get_parameter_names: Callable[[type], list[str]] = functools.cache(
    BaseEstimator._get_param_names.__func__
)


def wrap_set_output[F](transform: F) -> F:
    """Wrap the method `transform`, so that it returns the container that ``set_output`` chose."""
    return cast(F, _wrap_method_output(transform, "transform"))


def get_named_scorers(scorer: object) -> Any:
    """Return the scorers of a multi-metric `scorer` by name, or else `scorer` itself."""
    return getattr(scorer, "_scorers", scorer)


def get_transformer_columns(step: BaseEstimator, name: str) -> list[int]:
    """Return the input column indices of the transformer `name` in the ColumnTransformer `step`."""
    return list(step._transformer_to_input_indices[name])


def expose_column_names(X: Any) -> Any:
    """Return `X`, as a pandas frame if scikit-learn would not see its column names.

    Before 1.9, it takes a frame of Polars 2 for a plain matrix, in any column order.
    """
    is_frame = hasattr(X, "to_pandas") and hasattr(X, "columns")
    return X.to_pandas() if is_frame and _get_feature_names(X) is None else X


def get_request_aliases(request: MetadataRequest) -> dict[str, dict[str, Any]]:
    """Return the alias of each metadata parameter, for each method in `request` that has any."""
    aliases = {method: dict(getattr(request, method).requests) for method in SIMPLE_METHODS}
    return {method: parameters for method, parameters in aliases.items() if parameters}


def build_metadata_request(owner: str, aliases: dict[str, dict[str, Any]]) -> MetadataRequest:
    """Build the metadata request of the class named `owner`, as `get_request_aliases` reads it.

    `aliases` holds the alias of each metadata parameter, by method name and parameter name.
    """
    request = MetadataRequest(owner=owner)
    for method in SIMPLE_METHODS:
        for parameter, alias in aliases.get(method, {}).items():
            if alias is None:  # add_request would mark this default as the user's choice
                getattr(request, method).requests[parameter] = None
            else:
                getattr(request, method).add_request(param=parameter, alias=alias)
    return request


def has_callbacks(estimator: BaseEstimator) -> bool:
    """Return whether callbacks were set on `estimator`, or propagated to it."""
    return bool(getattr(estimator, "_skl_callbacks", None))


def get_callback_metadata(estimator: BaseEstimator, sample_weight: object) -> dict[str, Any]:
    """Return the metadata of each callback hook, for a fit without metadata routing."""
    get_metadata = getattr(estimator, "_get_manual_callback_params", None)  # new in 1.10
    return dict(get_metadata(sample_weight)) if get_metadata else {}


@contextmanager
def open_callback_context(estimator: BaseEstimator, max_subtasks: int) -> Iterator[Any]:
    """Set up the callbacks of `estimator` for one fit, and yield their context, or else None.

    `max_subtasks` is the maximum number of children of the fit's root task.
    """
    if not has_callbacks(estimator):
        yield None
        return
    from sklearn.callback._callback_support import callback_management_context

    with callback_management_context(estimator):
        yield estimator._init_callback_context(max_subtasks=max_subtasks)


def decorate_search_method(name: str, decorator: Callable[[Any], Any]) -> Any:
    """Apply `decorator` to the method `name` of `BaseSearchCV`, keeping its availability check."""
    method = vars(BaseSearchCV)[name]
    return available_if(method.check)(decorator(method.fn))
