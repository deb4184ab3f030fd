"""Building and tuning the pipeline of a table model: an encoder followed by an estimator."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline

from mercer.base.estimator import Estimator, build_dask_error
from mercer.base.hooks import get_tuning_scorer
from mercer.columns.raw_values import TableError
from mercer.model_selection.search import KernelSearchCV
from mercer.tables.choices import AUTO_MODEL, configure_model, exceeds_exact_limit, get_model_class
from mercer.tables.dataset import LabeledRows
from mercer.tables.encoder import PassthroughEncoder, TableEncoder
from mercer.tables.folds import N_FOLDS, Fold, FoldConstraints
from mercer.tables.predictions import build_model_error

_MAX_TUNING_ROWS = 4000  # of each fold, which bounds the time of a search
#: Parameters that say how a fit runs, and so have no part in the choice of the model.
_EXECUTION_PARAMETERS = {"device", "cache_size", "verbose"}


def build_pipeline(
    model_name: str | None,
    kernel_name: str | None,
    parameters: Mapping[str, Any],
    feature_types: dict[str, str],
    is_classification: bool,
    n_rows: float,
) -> tuple[Pipeline, set[str]]:
    """Build the unfitted pipeline for a table.

    Parameters
    ----------
    model_name, kernel_name, parameters
        The `model`, `kernel` and `parameters` of `TableModel`.
    feature_types : dict
        The type of each feature column.
    is_classification : bool
    n_rows : float
        Infinite on Dask.

    Returns
    -------
    pipeline : Pipeline
    fixed_names : set of str
        The pipeline's parameters that the user has set, which must not be tuned.
    """
    parameters = dict(parameters)
    default_name = "ridge"
    if is_classification:
        default_name = "lssvc" if exceeds_exact_limit(Estimator, n_rows) else "svc"
    is_sparse = "sparse" in feature_types.values()
    needs_fixed_kernel = kernel_name or parameters.keys() - _EXECUTION_PARAMETERS or is_sparse
    model_name = model_name or (default_name if needs_fixed_kernel else AUTO_MODEL)
    model = get_model_class(model_name, is_classification)()
    class_name = type(model).__name__
    if is_classifier(model) != is_classification:
        task = "classification" if is_classification else "regression"
        raise ValueError(f"The model {model_name!r} ({class_name}) does not support {task}.")
    if n_rows == math.inf and not model.capabilities.on_dask:
        raise build_dask_error(class_name)
    if "device" not in model.get_params() and (device := parameters.pop("device", "cpu")) != "cpu":
        raise TableError.from_hints(
            f"{class_name} does not run on the device {device!r}. Omit",
            f"the parameter 'device', or choose a model that does, such as model={default_name!r}.",
            f"--device, or choose a model that does, such as --model {default_name}.",
        )
    if not model.capabilities.takes_tables:
        encoder = TableEncoder(feature_types)
        fixed_names = configure_model(model, encoder, kernel_name or "rbf", parameters)
        pipeline = Pipeline([("encoder", encoder), ("model", model)])
        return pipeline, {f"model__{name}" for name in fixed_names}
    if kernel_name:
        raise TableError.from_hints(
            f"{class_name} learns its own kernel. Omit",
            f"kernel={kernel_name!r}.",
            f"--kernel {kernel_name}.",
        )
    if is_sparse:
        raise build_model_error(f"{class_name} does not support wide sparse rows.", "svc", "ridge")
    model.set_params(**{"kinds": feature_types, **parameters})
    return Pipeline([("encoder", PassthroughEncoder()), ("model", model)]), set()


def tune_pipeline(
    template: Pipeline, fixed_names: set[str], rows: LabeledRows, time_budget: float | None
) -> tuple[Pipeline, KernelSearchCV | None]:
    """Return an unfitted clone of `template` with the best parameters on `rows`, and the search.

    The parameters `fixed_names` keep their values, and `time_budget` is in seconds. An estimator
    that learns its kernel needs no search, which is then None.
    """
    pipeline = clone(template)
    estimator = pipeline[-1]
    if estimator.capabilities.learns_kernel:
        return pipeline, None
    X, y, constraints = rows
    # Rows of a single group have no grouped folds, so random ones are used.
    folds = constraints.build_folds() or constraints.build_random_folds()
    search = KernelSearchCV(
        template,
        None,
        folds,
        _select_scoring(estimator, folds, constraints),
        refit=False,
        fixed=sorted(fixed_names),
        time_budget=time_budget,
        max_samples=_MAX_TUNING_ROWS,
    )
    pipeline.set_params(**search.fit(X, y).best_params_)
    search.set_params(cv=N_FOLDS, scoring=None)  # so that a model file does not hold the folds
    return pipeline, search


def _select_scoring(
    estimator: Estimator, folds: list[Fold], constraints: FoldConstraints
) -> str | Callable[..., float] | None:
    """Return the ``scoring`` with which to tune `estimator` on `folds`, or None for its own score.

    An estimator's own scorer comes first, since squared error would pull a robust fit to the mean.
    """
    scorer: str | Callable[..., float] | None = get_tuning_scorer(estimator)
    if scorer is not None or is_classifier(estimator):
        return scorer
    # R² divides by a fold's own variance, which one row, one group or one period may lack.
    is_random = constraints.groups is None and constraints.timestamps is None
    if is_random and all(len(test) > 1 for _, test in folds):
        return None
    return "neg_mean_squared_error"
