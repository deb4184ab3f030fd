"""The validation of the samples, targets and weights that ``fit`` and ``predict`` receive."""

import copy
import sys
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import assert_all_finite, check_array, check_random_state, check_X_y
from sklearn.utils.validation import validate_data

from mercer.backends import dask
from mercer.backends.arrays import Array, Input, Samples
from mercer.backends.dataset import Dataset
from mercer.base.parameters import Seed, TargetType
from mercer.columns.schema import convert_to_frame
from mercer.kernels.algebra import OnColumns
from mercer.kernels.base import Kernel
from mercer.kernels.samples import (
    check_in_memory,
    contains_objects,
    explain_non_numeric_input,
    get_column_names,
    to_canonical,
    to_object_array,
    to_object_column,
)
from mercer.kernels.user_defined import Function, PrecomputedRows
from mercer.scikit_learn import check_sample_weight, expose_column_names

#: The error for weights that are all zero. It has both of scikit-learn's wordings, which programs
#: match.
ZERO_WEIGHTS_MESSAGE = (
    "Invalid input - all samples have zero or negative weights. Sample weights must contain at "
    "least one non-zero number."
)


def validate_samples(
    model: BaseEstimator, X: Any, y: Input | None = "no_validation", **options: object
) -> Any:
    """Run scikit-learn's `validate_data`, extended to strings, graphs and tables, without a copy.

    Parameters
    ----------
    model : Estimator
        Its kernel decides whether `X` holds numbers or objects. Unless ``reset=False``, its
        ``n_features_in_`` and ``feature_names_in_`` are set.
    X, y : array-like
        The samples, and optionally the targets, as the user passed them.
    **options
        Arguments of `validate_data`, such as ``reset`` and ``multi_output``.

    Returns
    -------
    Samples or tuple
        The validated `X`, or ``(X, y)`` if `y` was given.
    """
    if model.capabilities.takes_tables:
        return _validate_table(model, check_in_memory(X), y, **options)
    reset = bool(options.get("reset", True))
    X = _align_columns(model, expose_column_names(X), reset)
    kernel = model._input_kernel  # noqa: SLF001
    kernel = kernel if isinstance(kernel, str | Kernel) else Function(kernel)
    if not reset:  # a function kernel has learned the type of its samples in the fit
        kernel = vars(model).get("kernel_", kernel)
    if isinstance(kernel, str) or not kernel.needs_object_array(X):
        with explain_non_numeric_input(check_in_memory(X)):
            return validate_data(model, X, y, accept_sparse="csr", dtype="numeric", **options)
    objects = kernel.convert_to_objects(X)
    names = get_column_names(X)
    names = names if names is not None and len(names) == objects.shape[1] else None
    if objects.shape[1] > 1 and names is None and _takes_entire_rows(kernel):
        objects = to_object_column(X)  # series that happen to have equal lengths
    # The checks of the names, the length and y run on a placeholder of the same shape.
    placeholder = np.zeros(objects.shape)
    if names is not None:
        placeholder = type(X)(dict(zip(names, placeholder.T, strict=True)))
    validated = validate_data(model, placeholder, y, **options)
    return (objects, validated[1]) if isinstance(validated, tuple) else objects


def _align_columns(model: BaseEstimator, X: Any, reset: bool) -> Any:
    """Return `X` with its columns in the order of `model`'s fit, or with `reset` record that order.

    Only a pandas frame is changed. scikit-learn ignores labels that are not strings, so they are
    stored in ``column_labels_``. It rejects reordered strings, and so do the estimators that do not
    take tables.
    """
    if not hasattr(X, "iloc") or X.ndim != 2:
        return X
    labels = [str(label) for label in X.columns]
    has_strings = all(isinstance(label, str) for label in X.columns)
    if reset:
        vars(model).pop("column_labels_", None)
        if not has_strings:
            model.column_labels_ = labels
        return X
    takes_tables = model.capabilities.takes_tables
    names = getattr(model, "feature_names_in_", ()) if takes_tables else ()
    expected = list(getattr(model, "column_labels_", names))
    if not expected or labels == expected:
        return X
    indices = {label: index for index, label in enumerate(labels)}
    if len(labels) == len(expected) == len(indices) and indices.keys() == set(expected):
        return X.iloc[:, [indices[label] for label in expected]]
    is_unlabeled = labels == [str(index) for index in range(len(expected))]
    if takes_tables and not (has_strings or is_unlabeled):
        raise ValueError(
            f"X lacks the columns {[name for name in expected if name not in indices]!s:.200} of "
            f"the fit, and has the unknown columns {sorted(indices.keys() - expected)!s:.200}."
        )
    return X


def _takes_entire_rows(kernel: Kernel) -> bool:
    """Return whether `kernel` passes each row of X, as one object, to a user's function."""
    nodes = [kernel, *kernel.get_params().values()]
    has_function = any(isinstance(node, Function) and node.takes_objects() for node in nodes)
    return has_function and not any(isinstance(node, OnColumns) for node in nodes)


def _validate_table(model: BaseEstimator, X: Input, y: Input | None, **options: object) -> Any:
    """Validate `X`, which may have columns of any type, and `y` unless that is "no_validation".

    `options` go to `validate_data`. With ``reset=False`` and no targets, the columns are checked
    against those on which `model` was fitted. Return `X`, or ``(X, y)``.
    """
    validated = _validate_table_shape(model, X, y, **options)
    if not options.get("reset", True) and isinstance(y, str):
        model.kernel_.schema.check_table(validated)
    return validated


def _validate_table_shape(model: BaseEstimator, X: Any, y: Input | None, **options: object) -> Any:
    """Check the shape and the column names of the table `X` against `model`, or record them.

    `options`, such as ``reset``, go to `validate_data`. Return a numeric matrix, which may hold
    NaN, or else a pandas frame; paired with the validated `y`, unless that is "no_validation".
    """
    has_labels = hasattr(X, "columns")
    if not has_labels and not sparse.issparse(X):
        X = (
            to_object_array(X)
            if isinstance(X, list | tuple) and contains_objects(X)
            else np.asarray(X)
        )
    if not has_labels and (X.dtype.kind not in "OUTMm" or X.ndim != 2):
        options |= {"accept_sparse": "csr", "dtype": "numeric", "ensure_all_finite": "allow-nan"}
        return validate_data(model, X, y, **options)
    reset = bool(options.pop("reset", True))
    X = _align_columns(model, convert_to_frame(X), reset) if has_labels else convert_to_frame(X)
    validate_data(model, X, skip_check_array=True, reset=reset)
    placeholder = np.broadcast_to(np.False_, X.shape)
    if isinstance(y, str):
        check_array(placeholder, **options)
        return X
    return X, check_X_y(placeholder, y, estimator=model, **options)[1]


def read_dataset(
    model: BaseEstimator,
    X: Input,
    y: Input | None,
    sample_weight: Input | None,
    target_type: TargetType,
) -> Dataset:
    """Validate the arguments of ``model.fit``, and return the rows that have positive weight.

    It sets ``model.n_features_in_`` and the column names. `target_type` is the expected content of
    `y`, as in `Capabilities`. The partitions of a Dask collection are validated on the workers.
    """
    if y is None and target_type != "none":
        raise ValueError(
            f"{type(model).__name__} requires y to be passed, but the target y is None."
        )
    y = None if target_type in ("none", "samples") else y
    if dask.is_collection(X):
        partitions = dask.align_partitions(X, y, sample_weight)
        broadcast = dask.broadcast_value((copy.copy(model), target_type))
        first_row = dask.compute_nodes([dask.delayed(dask.select_first_rows)(partitions[0][0], 1)])[
            0
        ]
        validate_samples(model, first_row)
        tasks = [dask.delayed(_read_partition)(broadcast, *partition) for partition in partitions]
        data: Dataset = dask.DaskDataset(tasks)
    else:
        sample_weight = _replace_missing_objects(sample_weight)
        weights = np.asarray(sample_weight)
        if weights.ndim == 1 and len(weights) and (weights.astype(float) <= 0).all():
            raise ValueError(ZERO_WEIGHTS_MESSAGE)
        data = _read_rows(model, target_type, X, y, sample_weight, model.capabilities.min_samples)
        data = data.drop_zero_weights()
    if not (data.size and data.sum_weights()):
        raise ValueError(ZERO_WEIGHTS_MESSAGE)
    return data


def _read_partition(
    broadcast: dask.Opaque, X: Input, y: Input | None, sample_weight: Input | None
) -> Dataset:
    """Validate one partition on a worker. `broadcast` holds the estimator and its target type."""
    model, target_type = broadcast.value
    return _read_rows(copy.copy(model), target_type, X, y, sample_weight)


def _read_rows(
    model: BaseEstimator,
    target_type: TargetType,
    X: Input,
    y: Input | None,
    sample_weight: Input | None,
    min_samples: int = 1,
) -> Dataset:
    """Validate rows in memory for `model`, and return them all, those of weight zero included.

    `target_type` is the expected content of `y`, and `min_samples` the minimum number of rows.
    """
    if y is None:
        samples = validate_samples(model, X, ensure_min_samples=min_samples)
    else:
        multi_output = target_type == "numbers"
        y = _replace_missing_objects(y)
        samples, targets = validate_samples(
            model, X, y, multi_output=multi_output, ensure_min_samples=min_samples
        )
        y = targets if target_type == "classes" else validate_numeric_target(targets)
    samples = to_canonical(samples) if sparse.issparse(samples) else samples
    samples = model._wrap_training_samples(samples)  # noqa: SLF001
    weights = validate_weights(sample_weight, samples)
    return Dataset(samples, y, weights, getattr(model, "feature_names_in_", None))


def _replace_missing_objects(values: Input | None) -> Input | None:
    """Replace ``pd.NA``, NaT and NaN among the objects `values` with None, for later checks."""
    pandas = sys.modules.get("pandas")
    dtype_kind = getattr(getattr(values, "dtype", None), "kind", "O")
    is_numpy_typed = isinstance(values, np.ndarray) and dtype_kind != "O"
    if pandas is None or values is None or is_numpy_typed or dtype_kind in "iuf":
        return values
    objects = np.asarray(values, object) if isinstance(values, list | tuple) else np.asarray(values)
    if objects.dtype != object or not objects.ndim:
        return values
    is_missing = pandas.isna(objects)
    return np.where(is_missing, np.array(None), objects) if is_missing.any() else values


def get_original_samples(data: Dataset) -> Samples:
    """Return the validated X from which `data` was taken, with its rows of weight zero."""
    X = (data.source or data).X
    return X.matrix if isinstance(X, PrecomputedRows) else X


def create_generator(random_state: Seed) -> np.random.Generator:
    """Create a NumPy generator from `random_state`, which is any seed that scikit-learn takes."""
    return np.random.default_rng(check_random_state(random_state).randint(2**31))


def validate_numeric_target(y: Input) -> Array:
    """Return the regression target `y` as float64. Raise ValueError unless it is finite."""
    try:
        y = np.asarray(y, np.float64)
    except ValueError as error:
        raise ValueError(f"y must hold numbers: {error}. For classes, use a classifier.") from None
    assert_all_finite(y, input_name="y")
    return y


def validate_weights(sample_weight: Input | None, X: Samples) -> Array:
    """Return `sample_weight` as one finite, non-negative float for each row of `X`.

    None gives ones. All may be zero, as they can be in one partition of a Dask collection.
    """
    n_samples = X.shape[0]
    if sample_weight is None:
        return np.ones(n_samples)
    if (array := np.asarray(sample_weight)).shape == (n_samples,) and not array.any():
        return np.zeros(n_samples)
    placeholder = np.empty((n_samples, 0))
    return np.asarray(
        check_sample_weight(sample_weight, placeholder, dtype=np.float64, ensure_non_negative=True)
    )
