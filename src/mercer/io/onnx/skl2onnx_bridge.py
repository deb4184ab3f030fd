"""Using skl2onnx to convert scikit-learn's estimators, and registering converters for Mercer's."""

# skl2onnx inspects the converters' signatures, which would evaluate the names imported for typing.
from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import onnx
import skl2onnx
from skl2onnx.common import data_types
from sklearn.base import BaseEstimator, is_classifier, is_regressor

import mercer
from mercer.io.export_support import UnsupportedModelError
from mercer.io.onnx.heads import GraphOutputs
from mercer.io.onnx.inputs import SymbolicTable, wrap_column
from mercer.io.onnx.tensors import OPSETS, GraphBuilder, Symbolic, SymbolicTensor

if TYPE_CHECKING:
    from skl2onnx.common._container import ModelComponentContainer
    from skl2onnx.common._topology import Operator, Scope, Variable

#: ``build_outputs(model, graph, input table)`` adds a Mercer model to a graph.
type OutputBuilder = Callable[[BaseEstimator, GraphBuilder, SymbolicTable], GraphOutputs]

_MIN_OPSET = 18  # for a graph without RegexFullMatch
_MIN_ML_OPSET = 2  # for LabelEncoder


def convert_estimator(
    model: BaseEstimator,
    X: SymbolicTensor,
    n_features: int,
    transform_only: bool,
    build_outputs: OutputBuilder,
) -> GraphOutputs:
    """Convert a scikit-learn estimator with skl2onnx, add it to X's graph, and return its outputs.

    With `transform_only`, the output is "features". `build_outputs` converts any of Mercer's
    estimators that `model` contains.
    """
    register_converters(build_outputs)
    name = type(model).__name__
    if is_classifier(model) and transform_only:  # skl2onnx converts only its predictions
        raise UnsupportedModelError(f"a {name} as a transformer")
    input_types = [("X", data_types.DoubleTensorType([None, n_features]))]
    options = {id(model): {"zipmap": False}} if is_classifier(model) else None
    try:
        with warnings.catch_warnings(action="ignore"):
            converted = skl2onnx.convert_sklearn(
                model, "", input_types, options=options, target_opset=OPSETS
            )
    except Exception as error:  # it raises many types, and the first line is the cause
        cause = str(error).partition("\n")[0]
        raise UnsupportedModelError(f"a {name}: skl2onnx reports {cause:.200}") from None
    tensors = _inline_graph(converted.graph, X)
    if is_classifier(model):
        probabilities = {"probabilities": tensors[1]} if hasattr(model, "predict_proba") else {}
        return {"label": tensors[0]} | probabilities
    if not hasattr(model, "transform") and not is_regressor(model):
        raise UnsupportedModelError(f"a {name}")
    output_name = "prediction" if is_regressor(model) and not transform_only else "features"
    return {output_name: tensors[-1].astype(float)}


def _inline_graph(subgraph: onnx.GraphProto, X: SymbolicTensor) -> list[Symbolic]:
    """Append the nodes of `subgraph`, with `X` as its input, to X's graph. Return its outputs."""
    graph = X.graph
    subgraph = onnx.compose.add_prefix_graph(subgraph, f"{graph.generate_name()}/")
    padded = X.pad_if_empty()
    graph.nodes.append(onnx.helper.make_node("Identity", [padded.name], [subgraph.input[0].name]))
    for constant in subgraph.initializer:
        graph.nodes.append(onnx.helper.make_node("Constant", [], [constant.name], value=constant))
    graph.nodes += subgraph.node
    outputs = []
    for output in subgraph.output:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type)
        outputs.append(SymbolicTensor(graph, output.name, dtype).trim_like(X))
    return outputs


def register_converters(build_outputs: OutputBuilder) -> None:
    """Register a skl2onnx converter, which calls `build_outputs`, for each Mercer estimator."""
    for name in mercer.__all__:
        if isinstance(cls := getattr(mercer, name), type):
            skl2onnx.update_registered_converter(
                cls,
                f"Mercer{name}",
                lambda operator: None,  # the parser has set the shapes
                functools.partial(_convert_operator, build_outputs),
                parser=functools.partial(_declare_operator, build_outputs),
                options={"zipmap": [True, False], "raw_scores": [True, False], "nocl": [False]},
            )


def _declare_operator(
    build_outputs: OutputBuilder,
    scope: Scope,
    model: BaseEstimator,
    inputs: list[Variable],
    custom_parsers: object = None,
) -> list[Variable]:
    """Act as skl2onnx's parser: declare `model` on `inputs` in `scope`, and return its outputs.

    Their types come from the graph that `build_outputs` builds. `custom_parsers` is unused.
    """
    operator = scope.declare_local_operator(f"Mercer{type(model).__name__}", model)
    operator.inputs.extend(inputs)
    for name, tensor in _build_operator_outputs(build_outputs, scope, operator).items():
        tensor_type = type(data_types.guess_data_type(np.empty((1, 1), tensor.dtype))[0][1])
        variable = scope.declare_local_variable(name, tensor_type(tensor.output_shape))
        operator.outputs.append(variable)
    return list(operator.outputs)


def _build_operator_outputs(
    build_outputs: OutputBuilder, context: Scope | ModelComponentContainer, operator: Operator
) -> GraphOutputs:
    """Build the graph of `operator` by skl2onnx's conventions, with the options in `context`.

    `build_outputs` adds its estimator to a graph. The numeric outputs are matrices, in the
    precision of the input.
    """
    model = operator.raw_operator
    graph = GraphBuilder(prefix=f"{operator.onnx_name}/")
    inputs: list[Symbolic] = []
    for index, variable in enumerate(operator.inputs):
        tensor = SymbolicTensor(graph, _get_input_name(graph, index), object)
        is_string = isinstance(variable.type, data_types.StringTensorType)
        inputs.append(tensor if is_string else tensor.astype(float))
    table = inputs[0] if len(inputs) == 1 else list(map(wrap_column, inputs))
    outputs = build_outputs(model, graph, table)

    uses_scores = context.get_options(model, {"raw_scores": False}, fail=False).get("raw_scores")
    score_name = "probabilities" if "probabilities" in outputs and not uses_scores else "scores"
    names = [name for name in ("label", score_name, "prediction") if name in outputs]
    is_float32 = any(
        isinstance(variable.type, data_types.FloatTensorType) for variable in operator.inputs
    )
    results = {}
    for name in names or ["features"]:
        output = outputs[name]
        shape = [None, *output.output_shape[1:]]
        if name != "label":
            if len(shape) == 1:  # a binary classifier has a score for each class
                signs = [-1.0, 1.0] if is_classifier(model) else [1.0]
                output = output[:, None] * signs
                shape = [None, len(signs)]
            output = output.astype(np.float32 if is_float32 else np.float64)
        results[name] = output.set_output_shape(shape)
    return results


def _get_input_name(graph: GraphBuilder, index: int) -> str:
    """Return the name by which `graph` refers to an operator's input number `index`."""
    return f"{graph.prefix}input {index}"


def _convert_operator(
    build_outputs: OutputBuilder,
    scope: Scope,
    operator: Operator,
    container: ModelComponentContainer,
) -> None:
    """Act as skl2onnx's converter: add the nodes of `operator` to `container`.

    `build_outputs` adds its estimator to a graph. `scope` is unused.
    """
    outputs = list(_build_operator_outputs(build_outputs, container, operator).values())
    graph = outputs[0].graph
    has_regex = any(node.op_type == "RegexFullMatch" for node in graph.nodes)
    min_opset = OPSETS[""] if has_regex else _MIN_OPSET
    opset = container.target_opset
    if opset < min_opset:
        raise ValueError(f"target_opset must be at least {min_opset} for Mercer; got {opset}.")
    for index, variable in enumerate(operator.inputs):
        container.add_node("Identity", variable.full_name, _get_input_name(graph, index))
    container.nodes.extend(graph.nodes)
    for tensor, variable in zip(outputs, operator.outputs, strict=True):
        container.add_node("Identity", tensor.name, variable.full_name)
    container.node_domain_version_pair_sets.add(("", min(opset, OPSETS[""])))
    if any(node.domain for node in graph.nodes):
        container.node_domain_version_pair_sets.add(("ai.onnx.ml", _MIN_ML_OPSET))
