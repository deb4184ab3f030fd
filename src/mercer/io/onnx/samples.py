"""Raw input rows like a model's training data, reconstructed from its fitted attributes."""

import datetime
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from mercer.backends.arrays import Array
from mercer.base.estimator import Estimator
from mercer.columns.column_types import QUANTITY_TYPES
from mercer.io import export_support
from mercer.kernels.samples import to_dense
from mercer.kernels.table.encoding import ENTRY_PREFIX, parse_entry
from mercer.scikit_learn import get_transformer_columns
from mercer.tables import TableModel
from mercer.tables.encoder import PassthroughEncoder, TableEncoder

#: The values of one input column: numbers, strings, dates, times or vectors.
type SampleColumn = Sequence[Any] | Array

N_TEST_ROWS = 12
_MAX_LEVELS = 1000  # that are tested in one categorical column
_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 86_400
# The grid on which an elementwise function is inverted, in points of each sign and in values.
_MAX_GRID_POINTS = 2000
_MAX_GRID_VALUES = 2**20
#: Fitted attributes of scikit-learn's estimators whose rows are points in the input space.
_POINT_ATTRIBUTES = ("cluster_centers_", "support_vectors_", "X_fit_", "_fit_X", "means_", "theta_")
#: Those that hold fitted estimators, or lists of them, which may take the same input.
_INNER_ATTRIBUTES = ("regressor_", "estimator_", "estimators_", "calibrated_classifiers_")


def takes_matrix(model: BaseEstimator) -> bool:
    """Test whether the fitted `model` takes a matrix, so that `get_n_features` applies."""
    return hasattr(model, "n_features_in_") or hasattr(model, "support_vectors_")


def get_n_features(model: BaseEstimator) -> int:
    """Return the number of input columns; for a LIBSVM model, those of its support vectors."""
    n_features = getattr(model, "n_features_in_", None)
    return int(model.support_vectors_.shape[1] if n_features is None else n_features)


def get_column_names(model: BaseEstimator) -> list[str] | None:
    """Return the names of the columns that a model takes, if it was fitted on named columns."""
    model = export_support.unwrap_estimator(model)
    if isinstance(model, TableModel):
        encoder, estimator = model.pipeline_
        return get_column_names(estimator if isinstance(encoder, PassthroughEncoder) else encoder)
    if isinstance(model, Pipeline) and isinstance(model[0], TableEncoder):
        return get_column_names(model[0])
    if isinstance(model, TableEncoder):
        return list(model.kinds)
    names = getattr(model, "feature_names_in_", None)
    return None if names is None else list(names)


def create_samples(model: BaseEstimator, outputs: Array | None = None) -> Array | None:
    """Return a matrix of input rows for a fitted model, or None if it has no known input shape.

    The dtype is object if a column holds strings, dates, times or vectors. For a transformer,
    `outputs` are the samples of the next step, which show the scale of its results.
    """
    if not hasattr(model, "fit") or hasattr(model, "fit_resample"):  # "passthrough", or a sampler
        return outputs
    model = export_support.unwrap_estimator(model)
    if isinstance(model, TableModel):
        encoder, estimator = model.pipeline_
        if isinstance(encoder, PassthroughEncoder):
            return create_samples(estimator)
        return _stack_columns(
            _convert_times(_create_encoder_columns(encoder), encoder.kinds.values())
        )
    if isinstance(model, Pipeline):
        for _, step in reversed(model.steps):
            outputs = create_samples(step, outputs)
        return outputs
    if isinstance(model, TableEncoder):
        return _stack_columns(_create_encoder_columns(model))
    if hasattr(model, "learned_"):
        return _stack_columns(_create_learned_columns(model))
    if not takes_matrix(model):
        return outputs
    if isinstance(model, ColumnTransformer):
        return _stack_columns(_create_routed_columns(model, outputs))
    if isinstance(model, SimpleImputer):
        return _stack_columns(_create_imputed_columns(model, outputs))
    if hasattr(model, "categories_"):
        return _stack_columns([_select_levels(levels) for levels in model.categories_])
    if isinstance(model, FunctionTransformer) and model.func is not None:
        return _create_function_samples(model, outputs)
    if isinstance(model, Estimator):
        return export_support.create_test_samples(model, get_n_features(model))
    return _create_numeric_samples(model, outputs)


def _stack_columns(columns: Sequence[SampleColumn]) -> Array:
    """Join columns into a matrix, and repeat the values of the shorter ones."""
    rows = np.arange(max(N_TEST_ROWS, *map(len, columns)))
    arrays = [np.fromiter(column, object)[rows % len(column)] for column in columns]
    matrix = np.stack(arrays, axis=1)
    is_numeric = all(isinstance(value, float) for value in matrix.flat)
    return matrix.astype(np.float64) if is_numeric else matrix


def _select_levels(levels: SampleColumn) -> SampleColumn:
    """Return evenly spaced levels. The first and the last, where missing values sort, are kept."""
    indices = np.unique(np.linspace(0, len(levels) - 1, _MAX_LEVELS).round().astype(np.intp))
    return [levels[index] for index in indices]


def _create_encoder_columns(encoder: TableEncoder) -> list[SampleColumn]:
    """Return values for each input column of `encoder`, from its fitted moments and levels."""
    rng = np.random.default_rng(0)
    columns: dict[str, SampleColumn] = {}
    moments = zip(
        encoder.names_of(*QUANTITY_TYPES), encoder.means_, encoder.deviations_, strict=True
    )
    for name, mean, deviation in moments:
        columns[name] = mean + np.nan_to_num(deviation, posinf=1) * rng.normal(size=N_TEST_ROWS)
    columns.update(zip(encoder.names_of("category"), encoder.levels_, strict=True))
    for name, (mean, scale) in encoder.vectors_.items():
        noise = rng.normal(size=(N_TEST_ROWS, len(mean))) / np.sqrt(len(mean))
        columns[name] = list(mean + np.nan_to_num(scale, posinf=1) * noise)
    return [columns.get(name, [""]) for name in encoder.kinds]


def _create_learned_columns(model: BaseEstimator) -> list[SampleColumn]:
    """Return values for each input column of a learned-kernel `model`, from its encoding."""
    rng = np.random.default_rng(0)
    schema = model.kernel_.schema
    encoding = model.kernel_.encoding
    columns: list[SampleColumn] = [
        [0.0] if column_type in QUANTITY_TYPES else [""] for column_type in schema.column_types
    ]
    vectors: dict[int, Array] = {}
    for number in encoding.numbers:
        if number.aspect == "value":
            knots = rng.choice(number.knots, (2, N_TEST_ROWS))
            columns[number.column] = 0.7 * knots[0] + 0.3 * knots[1]
        elif number.aspect.startswith(ENTRY_PREFIX):
            index, length = parse_entry(number.aspect)
            matrix = vectors.setdefault(number.column, np.zeros((N_TEST_ROWS, length)))
            matrix[:, index] = rng.choice(number.knots, N_TEST_ROWS)
            columns[number.column] = list(matrix)
    for category in encoding.categories:
        columns[category.column] = _select_levels(category.levels)
    for projection in encoding.projections:
        noise = rng.normal(size=(N_TEST_ROWS, len(projection.mean)))
        columns[projection.column] = list(projection.mean + noise)
    return _convert_times(columns, schema.column_types)


def _convert_times(columns: list[SampleColumn], column_types: Iterable[str]) -> list[SampleColumn]:
    """Replace days since 1970 by timestamps, and hours by times of day, as a user passes them."""
    converted = []
    for column, column_type in zip(columns, column_types, strict=True):
        if column_type in ("date", "time"):
            unit = _SECONDS_PER_DAY if column_type == "date" else _SECONDS_PER_HOUR
            seconds = np.rint(np.nan_to_num(column) * unit)
            timestamps = pd.to_datetime(seconds.astype(np.int64), unit="s")
            column = list(timestamps if column_type == "date" else timestamps.time)
        converted.append(column)
    return converted


def convert_to_number(value: object) -> object:
    """Return a timestamp as days since 1970 and a time as hours, as a graph takes them."""
    if isinstance(value, pd.Timestamp):
        return value.timestamp() / _SECONDS_PER_DAY
    if isinstance(value, datetime.time):
        return value.hour + value.minute / 60 + value.second / _SECONDS_PER_HOUR
    return value


def _create_routed_columns(step: ColumnTransformer, outputs: Array | None) -> list[SampleColumn]:
    """Return values for each input column of `step`, from the transformer that receives it.

    `outputs` are samples of the result of `step`, if known.
    """
    columns: list[SampleColumn] = [[1.0]] * step.n_features_in_
    assignments: list[tuple[bool, list[int], Array]] = []
    for name, transformer, _ in step.transformers_:
        span = step.output_indices_[name]
        if span.stop > span.start:
            samples = create_samples(transformer, None if outputs is None else outputs[:, span])
            if samples is not None:
                last = transformer[-1] if isinstance(transformer, Pipeline) else transformer
                is_encoder = hasattr(last, "categories_")
                assignments.append((is_encoder, get_transformer_columns(step, name), samples))
    # An encoder may refuse the values that suit another transformer of its column, so it is last.
    for _, indices, samples in sorted(assignments, key=lambda assignment: assignment[0]):
        for index, column in zip(indices, samples.T, strict=True):
            columns[index] = column
    return columns


def _create_imputed_columns(step: SimpleImputer, outputs: Array | None) -> list[SampleColumn]:
    """Return sample values for each input column of the imputer `step`.

    They come from `outputs`, samples of its result, or else are the fill values. A column that it
    drops gets 1.
    """
    remaining = iter(() if outputs is None else outputs.T)
    return [[1.0] if pd.isna(fill) else next(remaining, [fill]) for fill in step.statistics_]


def _create_function_samples(step: FunctionTransformer, outputs: Array | None) -> Array:
    """Return sample inputs for `step`: grid values that its function maps closest to `outputs`.

    If `outputs` is None or cannot be an elementwise result, they are random positive numbers.
    """
    n_features = get_n_features(step)
    if outputs is None or outputs.shape[1] != n_features or outputs.dtype == object:
        return np.random.default_rng(0).uniform(0.5, 1.5, (N_TEST_ROWS, n_features))
    magnitudes = np.geomspace(
        1e-12, 1e12, 1 + min(_MAX_GRID_POINTS, _MAX_GRID_VALUES // n_features)
    )
    grid = np.r_[magnitudes, 0, -magnitudes]
    with np.errstate(all="ignore"):
        values = step.func(np.tile(grid[:, None], n_features), **step.kw_args or {})
        distances = (np.abs(values - row) for row in outputs)
        indices = [np.nan_to_num(row, nan=np.inf).argmin(axis=0) for row in distances]
    return np.asarray(grid[np.array(indices)])


def _create_numeric_samples(model: BaseEstimator, outputs: Array | None) -> Array:
    """Return samples for a scikit-learn estimator.

    They come from the first available of: points that it stores, its inverse transform of
    `outputs`, an inner estimator, `outputs` themselves, and random numbers.
    """
    n_features = get_n_features(model)
    rng = np.random.default_rng(0)
    for name in _POINT_ATTRIBUTES:
        points = getattr(model, name, None)
        if np.shape(points)[1:] == (n_features,):  # type: ignore[arg-type]
            return export_support.interpolate_rows(points)
    # Not every transformer has an inverse, nor one that is defined for all outputs.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if outputs is None:
            outputs = rng.uniform(0.1, 0.9, (N_TEST_ROWS, len(model.get_feature_names_out())))
        samples = to_dense(model.inverse_transform(outputs))
        if samples.dtype == object or np.isfinite(samples).all():
            return samples if samples.dtype == object else samples.astype(np.float64)
    for name in _INNER_ATTRIBUTES:
        inner = getattr(model, name, None)
        inner = inner[0] if isinstance(inner, list) else inner
        inner = getattr(inner, "estimator", None) if name == "calibrated_classifiers_" else inner
        if getattr(inner, "n_features_in_", None) == n_features:
            return np.asarray(create_samples(inner))
    if outputs is not None and outputs.shape[1] == n_features:
        return outputs
    return rng.uniform(0.5, 1.5, (N_TEST_ROWS, n_features))
