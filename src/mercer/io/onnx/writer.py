"""Converting a fitted model to an ONNX file. Each estimator is verified, and then the pipeline."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sklearn.base import BaseEstimator
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    OneHotEncoder,
    OrdinalEncoder,
    QuantileTransformer,
    TargetEncoder,
)
from sklearn.utils import get_tags

from mercer.base.estimator import Estimator
from mercer.gaussian_process.classifier import GaussianProcessClassifier
from mercer.io.export_support import UnsupportedModelError, unwrap_estimator
from mercer.io.onnx import gaussian_process, heads, learned, preprocessing
from mercer.io.onnx.heads import GraphOutputs
from mercer.io.onnx.inputs import GraphInputs, SymbolicTable, as_matrix
from mercer.io.onnx.kernels import trace_function
from mercer.io.onnx.samples import get_n_features, takes_matrix
from mercer.io.onnx.tensors import GraphBuilder
from mercer.io.onnx.verification import GraphVerifier
from mercer.tables import TableModel
from mercer.tables.encoder import PassthroughEncoder, TableEncoder

#: The relative error that a faster formula may cause in a kernel value, and then in an output.
_FAST_KERNEL_TOLERANCE = 1e-12
_FAST_OUTPUT_TOLERANCE = 1e-9
_CATEGORY_ENCODERS = (OneHotEncoder, OrdinalEncoder, TargetEncoder)


def write_model(model: BaseEstimator, path: Path) -> None:
    """Write a fitted estimator, pipeline or `TableModel` to `path`, after verifying its graph."""
    graph = GraphBuilder()
    inputs = GraphInputs(graph, getattr(model, "feature_names_in_", None))
    with _translate_unsupported():
        outputs = _build_composite_outputs(model, graph, inputs)
        serialized = graph.serialize_model(outputs)
        verifier = GraphVerifier(unwrap_estimator(model), inputs, outputs, serialized)
        verifier.check_typical_rows()
        verifier.check_unusual_rows()
    path.write_bytes(serialized)


def build_outputs(model: BaseEstimator, graph: GraphBuilder, table: SymbolicTable) -> GraphOutputs:
    """Add `model`, applied to `table`, to `graph`. Raise ValueError if it is unsupported."""
    with _translate_unsupported():
        return _build_composite_outputs(model, graph, table)


@contextmanager
def _translate_unsupported() -> Iterator[None]:
    """Convert UnsupportedModelError to the ValueError that users see."""
    try:
        yield
    except UnsupportedModelError as component:
        raise ValueError(f"ONNX export does not support {component}.") from None


def _build_composite_outputs(
    model: BaseEstimator, graph: GraphBuilder, table: SymbolicTable, transform_only: bool = False
) -> GraphOutputs:
    """Add `model`, which may be a pipeline or a meta-estimator, to `graph`; return its outputs.

    `table` is its input. With `transform_only`, only the output "features" is required.
    """
    model = unwrap_estimator(model)
    if isinstance(model, TableModel) and isinstance(table, GraphInputs):
        encoder, estimator = model.pipeline_
        table.missing_markers = list(map(str, model.missing_))
        if isinstance(encoder, PassthroughEncoder):
            columns = table.get_columns(estimator.kernel_.schema.labels)
            return _build_composite_outputs(estimator, graph, columns)
        return _build_composite_outputs(model.pipeline_, graph, table)
    if isinstance(model, Pipeline):
        for _, step in model.steps[:-1]:
            table = _apply_transformer(step, graph, table)
        return _build_composite_outputs(model.steps[-1][1], graph, table, transform_only)
    if isinstance(model, TransformedTargetRegressor) and model.func is not None:
        transformed = _build_composite_outputs(model.regressor_, graph, table)["prediction"]
        prediction = trace_function(model, model.inverse_func, transformed)
        return {"prediction": prediction.set_output_shape(transformed.output_shape)}
    if isinstance(model, (ColumnTransformer, SimpleImputer, *_CATEGORY_ENCODERS)):
        features = as_matrix(_apply_transformer(model, graph, table), 0)
        return {"features": features.set_output_shape(["n", None])}
    return _build_verified_outputs(model, graph, table, transform_only)


def _apply_transformer(
    step: BaseEstimator, graph: GraphBuilder, table: SymbolicTable
) -> SymbolicTable:
    """Add the pipeline `step` to `graph`, and return its transform of `table`."""
    if isinstance(step, Pipeline):
        for _, inner_step in step.steps:
            table = _apply_transformer(inner_step, graph, table)
        return table
    if isinstance(step, ColumnTransformer):
        return preprocessing.transform_columns(
            step, table, lambda inner, columns: _apply_transformer(inner, graph, columns)
        )
    if isinstance(step, SimpleImputer):
        return preprocessing.impute_missing(step, table)
    if isinstance(step, _CATEGORY_ENCODERS):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # unknown levels
            encoded: SymbolicTable = preprocessing.encode_categories(step, table)
        return encoded
    is_identity = isinstance(step, FunctionTransformer) and step.func is None
    if is_identity or not hasattr(step, "transform"):  # "passthrough", or a resampler
        return table
    features: SymbolicTable = _build_composite_outputs(step, graph, table, transform_only=True)[
        "features"
    ]
    return features


def _build_verified_outputs(
    model: BaseEstimator, graph: GraphBuilder, table: SymbolicTable, transform_only: bool
) -> GraphOutputs:
    """Add the estimator `model`, applied to `table`, to `graph`, and return its outputs.

    It is first verified alone in a trial graph, which also gives the output shapes. The faster
    kernel formulas are used only if their trial is accurate. With `transform_only`, only the output
    "features" is required.
    """
    for kernel_tolerance in (_FAST_KERNEL_TOLERANCE, 0.0):
        trial_inputs = GraphInputs(GraphBuilder(kernel_tolerance), None)
        trial_outputs = _build_estimator_outputs(model, trial_inputs, transform_only)
        serialized = trial_inputs.graph.serialize_model(trial_outputs)
        verifier = GraphVerifier(model, trial_inputs, trial_outputs, serialized)
        if verifier.measure_error() < _FAST_OUTPUT_TOLERANCE:
            break
    else:
        verifier.check_typical_rows()
    shapes = verifier.output_shapes
    graph.kernel_tolerance = kernel_tolerance
    outputs = _build_estimator_outputs(model, table, transform_only)
    if len(shapes.get("prediction", ())) == 1:
        outputs["prediction"] = outputs["prediction"].apply_operator("Reshape", [-1])
    return {name: tensor.set_output_shape(shapes[name]) for name, tensor in outputs.items()}


def _build_estimator_outputs(
    model: BaseEstimator, table: SymbolicTable, transform_only: bool
) -> GraphOutputs:
    """Return the output tensors of one estimator for `table`, from the converter for its type.

    With `transform_only`, only the output "features" is required.
    """
    name = type(model).__name__
    if isinstance(model, TableEncoder) and isinstance(table, GraphInputs):
        return {"features": preprocessing.encode_table(model, table)}
    if hasattr(model, "learned_"):
        return learned.build_learned_outputs(model, table)
    if not takes_matrix(model):
        raise UnsupportedModelError(f"a {name}, whose input is not a numeric matrix")
    n_features = get_n_features(model)
    X = as_matrix(table, n_features)
    if not get_tags(model).input_tags.allow_nan:
        X = X.assert_all(X - X == 0, f"{name} does not accept NaN or infinity")
    if isinstance(model, GaussianProcessClassifier):
        return gaussian_process.build_outputs(model, X, n_features)
    if isinstance(model, Estimator):
        return heads.build_outputs(model, X, n_features, transform_only)
    if isinstance(model, FunctionTransformer):
        kwargs = model.kw_args or {}
        return {"features": trace_function(model, lambda x: model.func(x, **kwargs), X)}
    if type(model) is MaxAbsScaler:
        return {"features": preprocessing.scale_by_max_abs(model, X)}
    if type(model) is QuantileTransformer:
        return {"features": preprocessing.transform_quantiles(model, X)}
    if type(model) in (KMeans, MiniBatchKMeans):
        return {"features": preprocessing.measure_center_distances(model, X)}
    from mercer.io.onnx.skl2onnx_bridge import convert_estimator

    return convert_estimator(model, X, n_features, transform_only, build_outputs)
