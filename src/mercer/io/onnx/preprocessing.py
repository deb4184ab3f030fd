"""Converters of preprocessing steps that skl2onnx does not convert correctly in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import MaxAbsScaler, QuantileTransformer

from mercer.backends.arrays import Array
from mercer.columns.column_types import QUANTITY_TYPES
from mercer.io.export_support import UnsupportedModelError
from mercer.io.onnx.inputs import (
    GraphInputs,
    LazyColumn,
    SymbolicTable,
    find_level_indices,
    split_into_columns,
    wrap_column,
)
from mercer.io.onnx.normal import compute_quantile
from mercer.io.onnx.tensors import Symbolic
from mercer.kernels.samples import to_dense
from mercer.scikit_learn import get_transformer_columns
from mercer.tables.encoder import TableEncoder

_QUANTILE_THRESHOLD = 1e-7  # scikit-learn's BOUNDS_THRESHOLD


def encode_table(encoder: TableEncoder, inputs: GraphInputs) -> Symbolic:
    """Return the symbolic equivalent of ``encoder.transform`` for the columns in `inputs`."""
    for name, column_type in encoder.kinds.items():
        if column_type not in (*QUANTITY_TYPES, "category", "vector"):
            raise UnsupportedModelError(f"the {column_type} column {name!r}")
    blocks: list[Symbolic] = []
    if names := encoder.names_of(*QUANTITY_TYPES):
        numbers = np.hstack([inputs.get_input(name) for name in names])
        blocks.append((numbers - encoder.means_) / encoder.deviations_)
    categories = zip(encoder.names_of("category"), encoder.levels_, encoder.aliases_, strict=True)
    for name, levels, aliases in categories:
        strings = inputs.get_input(name, object)
        indices = find_level_indices(strings, levels, aliases)
        blocks.append(indices[:, None] == np.arange(len(levels)))
    for name, (mean, scale) in encoder.vectors_.items():
        blocks.append((inputs.get_input(name, float, len(mean)) - mean) / scale)
    X = np.hstack(blocks)
    return np.where(np.isnan(X), 0, X)


def transform_columns(
    step: ColumnTransformer,
    table: SymbolicTable,
    apply_transformer: Callable[[BaseEstimator, SymbolicTable], SymbolicTable],
) -> SymbolicTable:
    """Apply `step` to `table`, by calling ``apply_transformer(transformer, its columns)``."""
    columns = split_into_columns(table, step.n_features_in_)
    weights = step.transformer_weights or {}
    outputs = list[LazyColumn]()
    for name, transformer, _ in step.transformers_:
        span = step.output_indices_[name]
        if n_outputs := span.stop - span.start:
            selected = [columns[index] for index in get_transformer_columns(step, name)]
            transformed = split_into_columns(apply_transformer(transformer, selected), n_outputs)
            if name in weights:
                transformed = [_scale_column(column, weights[name]) for column in transformed]
            outputs += transformed
    return outputs


def _scale_column(column: LazyColumn, factor: float) -> LazyColumn:
    """Return a function that returns the tensor ``column()`` times `factor`."""
    return lambda *_: column() * factor


def impute_missing(step: SimpleImputer, table: SymbolicTable) -> SymbolicTable:
    """Apply the imputer `step` to `table`. In a graph, a missing string is the empty string."""
    columns = split_into_columns(table, step.n_features_in_)
    marker = step.missing_values

    def find_missing(index: int) -> Symbolic:
        column = columns[index]
        if isinstance(step.statistics_[index], str):
            return column(object).apply_operator(
                "Equal", "" if pd.isna(marker) else marker, dtype=bool
            )
        return np.isnan(column()) if pd.isna(marker) else column() == marker

    outputs = []
    for index, fill_value in enumerate(step.statistics_):
        if isinstance(fill_value, str):
            is_missing = find_missing(index)
            strings = columns[index](object)
            outputs.append(is_missing.apply_operator("Where", fill_value, strings, dtype=object))
        elif not pd.isna(fill_value):  # scikit-learn drops a column that was always missing
            outputs.append(np.where(find_missing(index), fill_value, columns[index]()))
    if step.add_indicator:
        outputs += [find_missing(index) * 1.0 for index in step.indicator_.features_]
    return list(map(wrap_column, outputs))


def scale_by_max_abs(step: MaxAbsScaler, X: Symbolic) -> Symbolic:
    """Return ``step.transform(X)``, including `clip`, which skl2onnx ignores."""
    return np.clip(X / step.scale_, -1, 1) if getattr(step, "clip", False) else X / step.scale_


def measure_center_distances(step: KMeans | MiniBatchKMeans, X: Symbolic) -> Symbolic:
    """Return ``step.transform(X)`` from differences. skl2onnx's expanded square can be negative."""
    centers = step.cluster_centers_.T
    return np.sqrt(X.map_batches(lambda x: np.square(x[:, :, None] - centers).sum(1), centers.size))


def transform_quantiles(step: QuantileTransformer, X: Symbolic) -> Symbolic:
    """Return ``step.transform(X)``, whose conversion by skl2onnx does not terminate."""
    quantiles = step.quantiles_.T
    interval_lengths = np.diff(quantiles)
    increments = np.diff(step.references_)

    def interpolate_cdf(x: Symbolic) -> Symbolic:
        """Interpolate the fitted CDF of each column at the values in the batch `x`."""
        offsets = x[:, :, None] - quantiles[:, :-1]
        ramps = np.clip(offsets / np.where(interval_lengths > 0, interval_lengths, 1), 0, 1)
        jumps = (np.sign(offsets) + 1) / 2  # at tied quantiles
        return (np.where(interval_lengths > 0, ramps, jumps) * increments).sum(2)

    is_normal = step.output_distribution == "normal"
    threshold = _QUANTILE_THRESHOLD if is_normal else 0.0
    p = X.map_batches(interpolate_cdf, quantiles.size)
    p = np.where(X + threshold >= quantiles[:, -1], 1, p)
    p = np.where(X - threshold <= quantiles[:, 0], 0, p)
    if is_normal:
        min_probability = _QUANTILE_THRESHOLD - np.spacing(1)
        p = compute_quantile(np.clip(p, min_probability, 1 - min_probability))
    return np.where(np.isnan(X), np.nan, p)


def encode_categories(encoder: BaseEstimator, table: SymbolicTable) -> Symbolic:
    """Apply a one-hot, ordinal or target `encoder` to `table`, by a lookup table for each column.

    If the encoder rejects an unknown category, so does the graph, by an index that is out of range.
    """
    columns = split_into_columns(table, encoder.n_features_in_)
    blocks = list[Symbolic]()
    block_outputs = list[Array]()
    for index, levels in enumerate(encoder.categories_):
        has_strings = any(isinstance(level, str) for level in levels)
        missing_key = "" if has_strings else np.nan
        keys = [missing_key if pd.isna(level) else level for level in levels]
        lookup = _tabulate_encoder(encoder, index, _create_unknown_level(keys, has_strings))
        column = columns[index](object if has_strings else float)
        if index == 0:  # supplies the outputs that are constant
            blocks.append(column.broadcast_row(lookup[0]))
            block_outputs.append(np.arange(lookup.shape[1]))
        _check_missing_levels(encoder, index, keys, lookup)
        varying_outputs = np.flatnonzero((lookup != lookup[0]).any(axis=0))
        if len(varying_outputs):
            lookup_rows = column.find_indices(keys)
            blocks.append(column.graph.add_constant(lookup[:, varying_outputs]).take(lookup_rows))
            block_outputs.append(varying_outputs)
    # The last block that supplies an output overrides the constant one.
    sources = {output: source for source, output in enumerate(np.concatenate(block_outputs))}
    return np.hstack(blocks)[:, list(sources.values())]


def _create_unknown_level(keys: list[Any], has_strings: bool) -> str | float:
    """Return a value that is not among `keys`: a string if `has_strings`, or else a number."""
    if has_strings:
        return f"{max(keys)}?"
    return float(1 + np.nansum(np.abs(np.array(keys, float))))


def _tabulate_encoder(encoder: BaseEstimator, index: int, unknown_level: str | float) -> Array:
    """Return the encoder's outputs for each level of column `index`, with the others held fixed.

    If the encoder accepts unknown levels, there is a last row for `unknown_level`.
    """
    levels = list(encoder.categories_[index])
    if getattr(encoder, "handle_unknown", None) != "error":
        levels.append(unknown_level)
    base_row = [categories[0] for categories in encoder.categories_]
    rows = [[*base_row[:index], level, *base_row[index + 1 :]] for level in levels]
    X = pd.DataFrame(rows, columns=getattr(encoder, "feature_names_in_", None), dtype=object)
    return to_dense(encoder.transform(X)).astype(np.float64)


def _check_missing_levels(
    encoder: BaseEstimator, index: int, keys: list[Any], lookup: Array
) -> None:
    """Raise UnsupportedModelError if `encoder` encodes "", None and NaN differently.

    A graph cannot tell them apart. `keys` are the levels of column `index` as the graph sees them,
    and `lookup` their encodings.
    """
    missing_encodings = lookup[[row for row, key in enumerate(keys) if key == ""]]
    if len(np.unique(missing_encodings, axis=0)) > 1:
        name = getattr(encoder, "feature_names_in_", range(encoder.n_features_in_))[index]
        raise UnsupportedModelError(
            f"a {type(encoder).__name__} that encodes the empty string, None and NaN differently "
            f"in column {name!r}: a graph receives each as the empty string"
        )
