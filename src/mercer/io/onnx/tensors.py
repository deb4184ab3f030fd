"""Building an ONNX graph by running NumPy code on symbolic tensors."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from mercer.backends.arrays import Array
from mercer.io.export_support import UnsupportedModelError
from mercer.kernels.samples import to_dense
from mercer.version import __version__

#: A `SymbolicTensor` that passes through NumPy functions, whose type stubs declare only array
#: results.
type Symbolic = Any
#: An operand of a node: a `SymbolicTensor`, or a number, string or array that becomes a constant.
type Operand = Any
#: A tensor's dimensions: each is a size, a symbolic name, or None if unknown.
type SymbolicShape = list[int | str | None]

OPSETS = {"": 20, "ai.onnx.ml": 3}
#: The intermediate values in a batch of `SymbolicTensor.map_batches`, which fit the CPU cache.
VALUES_PER_BATCH = 2**17
_IR_VERSION = 9
_MAX_CONSTANT_BYTES = 2**31 - 2**24  # a protocol buffer is limited to 2 GB
_END_OF_AXIS = 2**62  # Slice clamps its stop to the length of the axis

# NumPy ufuncs and the ONNX operators that equal them.
_ARITHMETIC_OPERATORS = {
    "absolute": "Abs",
    "add": "Add",
    "divide": "Div",
    "exp": "Exp",
    "floor": "Floor",
    "log": "Log",
    "matmul": "MatMul",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negative": "Neg",
    "positive": "Identity",
    "power": "Pow",
    "rint": "Round",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "subtract": "Sub",
    "tanh": "Tanh",
}
_BOOLEAN_OPERATORS = {
    "equal": "Equal",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "isnan": "IsNaN",
    "less": "Less",
    "less_equal": "LessOrEqual",
}


def _compute_log1p(x: Symbolic) -> Symbolic:
    u = 1 + x  # the factor x / (u - 1) cancels the rounding error of this sum
    return np.where(u == 1, x, np.log(u) * (x / (u - 1)))


def _compute_remainder(a: Symbolic, b: Symbolic) -> Symbolic:
    """Return ``a % b`` for positive `b`. ONNX's floating-point Mod has the sign of `a`."""
    truncated = np.fmod(a, b)
    return np.where(truncated < 0, truncated + b, truncated)


#: NumPy ufuncs that are expressed by other operators.
_COMPOSITE_UFUNCS: dict[str, Callable[..., Symbolic]] = {
    "cos": lambda x: np.sin(x + np.pi / 2),  # many runtimes have Cos in float32 only
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "log1p": _compute_log1p,
    "expm1": lambda x: np.tanh(x / 2) * (np.exp(x) + 1),
    "arcsinh": lambda x: np.sign(x) * np.log(abs(x) + np.sqrt(x * x + 1)),
    "not_equal": lambda a, b: (a == b).apply_operator("Not"),
    "fmod": lambda a, b: a.apply_operator("Mod", b, fmod=1),
    "remainder": _compute_remainder,
}
_SUPPORTED_UFUNCS = {*_ARITHMETIC_OPERATORS, *_BOOLEAN_OPERATORS, *_COMPOSITE_UFUNCS}


def _make_value_info(
    name: str, dtype: DTypeLike, shape: SymbolicShape | None
) -> onnx.ValueInfoProto:
    """Return the ONNX declaration of a graph input or output."""
    return onnx.helper.make_tensor_value_info(name, _get_element_type(dtype), shape)


def _get_element_type(dtype: DTypeLike) -> int:
    """Return ONNX's code for a NumPy `dtype`."""
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class GraphBuilder:
    """The nodes of an ONNX graph, in execution order.

    Parameters
    ----------
    kernel_tolerance : float
        The relative error that a faster formula may cause in a kernel value.
    prefix : str
        The prefix of every generated name.
    parent : GraphBuilder, optional
        The graph of which this is a subgraph. They share names and the size limit, but no values.
    """

    def __init__(
        self,
        kernel_tolerance: float = 0.0,
        prefix: str = "mercer/",
        parent: GraphBuilder | None = None,
    ) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.root: GraphBuilder = parent.root if parent else self
        self.kernel_tolerance = kernel_tolerance
        self.prefix = prefix
        self.n_constant_bytes = 0
        self.unused_names: Iterator[str] = (f"{prefix}{i}" for i in itertools.count())

    def generate_name(self) -> str:
        """Return a name that is unique in the root graph and its subgraphs."""
        return next(self.root.unused_names)

    def add_input(self, name: str, dtype: DTypeLike, n_columns: int | None) -> SymbolicTensor:
        """Add a matrix input with any number of rows."""
        self.inputs.append(_make_value_info(name, dtype, ["n", n_columns]))
        return SymbolicTensor(self, name, dtype)

    def convert_to_dense(self, value: Operand) -> Array:
        """Return `value` as a dense array. Raise UnsupportedModelError beyond the 2 GB limit."""
        if self.root.n_constant_bytes + 8 * math.prod(np.shape(value)) > _MAX_CONSTANT_BYTES:
            raise UnsupportedModelError("more than 2 GB of numbers, as dense arrays")
        return to_dense(value)

    def add_constant(self, value: Operand) -> SymbolicTensor:
        """Add a number or a dense or sparse array as a constant. A tensor is returned unchanged."""
        if isinstance(value, SymbolicTensor):
            return value
        array = self.convert_to_dense(value)
        self.root.n_constant_bytes += array.nbytes
        if array.dtype.kind in "UT":
            array = array.astype(object)
        return self.add_node("Constant", [], array.dtype, value=onnx.numpy_helper.from_array(array))

    def add_node(
        self, operator: str, operands: Sequence[Operand], dtype: DTypeLike, **attributes: Any
    ) -> SymbolicTensor:
        """Add a node for an ONNX `operator`, and return its output, which has type `dtype`."""
        input_names = [self.add_constant(operand).name for operand in operands]
        name = self.generate_name()
        self.nodes.append(onnx.helper.make_node(operator, input_names, [name], name, **attributes))
        return SymbolicTensor(self, name, dtype)

    def build_proto(self, outputs: Mapping[str, SymbolicTensor]) -> onnx.GraphProto:
        """Return the protocol buffer of the graph, with `outputs` under their names."""
        nodes = list(self.nodes)
        declarations = []
        for name, tensor in outputs.items():
            nodes.append(onnx.helper.make_node("Identity", [tensor.name], [name]))
            declarations.append(_make_value_info(name, tensor.dtype, tensor.output_shape))
        return onnx.helper.make_graph(nodes, "mercer", self.inputs, declarations)

    def serialize_model(self, outputs: Mapping[str, SymbolicTensor]) -> bytes:
        """Return an ONNX file. If an input has the name of one of `outputs`, they get a prefix."""
        input_names = {graph_input.name for graph_input in self.inputs}
        prefix = ""
        while any(prefix + name in input_names for name in outputs):
            prefix += "output_"
        model = onnx.helper.make_model(
            self.build_proto({prefix + name: tensor for name, tensor in outputs.items()}),
            opset_imports=[onnx.helper.make_opsetid(*opset) for opset in OPSETS.items()],
            producer_name="mercer",
            producer_version=__version__,
            ir_version=_IR_VERSION,
        )
        return bytes(model.SerializeToString())


class SymbolicTensor(NDArrayOperatorsMixin):
    """A named value in a graph. Operators, indexing and NumPy's elementwise functions add nodes."""

    def __init__(self, graph: GraphBuilder, name: str, dtype: DTypeLike) -> None:
        self.graph = graph
        self.name = name
        self.dtype = np.dtype(dtype)
        self.output_shape: SymbolicShape | None = None

    def __bool__(self) -> bool:
        raise TypeError("a graph cannot branch on its input")

    def __array__(self, *args: object, **kwargs: object) -> Array:
        raise TypeError("a symbolic tensor cannot be converted to an array")

    def set_output_shape(self, shape: SymbolicShape) -> SymbolicTensor:
        """Record the `shape` to declare if this tensor becomes a graph output. Return self."""
        self.output_shape = shape
        return self

    def apply_operator(
        self, operator: str, *operands: Operand, dtype: DTypeLike | None = None, **attributes: Any
    ) -> Symbolic:
        """Apply an ONNX `operator` to this tensor and `operands`. The result has type `dtype`."""
        return self.graph.add_node(operator, [self, *operands], dtype or self.dtype, **attributes)

    def astype(self, dtype: DTypeLike) -> Symbolic:
        """Cast the values to `dtype`."""
        if np.dtype(dtype) == self.dtype:
            return self
        return self.apply_operator("Cast", dtype=dtype, to=_get_element_type(dtype))

    def _convert_to_float(self, operands: Sequence[Operand]) -> list[Symbolic]:
        """Return `operands` as float64 tensors in this tensor's graph."""
        return [
            operand.astype(float)
            if isinstance(operand, SymbolicTensor)
            else self.graph.add_constant(self.graph.convert_to_dense(operand).astype(float))
            for operand in operands
        ]

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Operand, **kwargs: object
    ) -> Symbolic:
        """Add the nodes that compute NumPy's `ufunc` on `operands` in float64."""
        name = ufunc.__name__
        if method != "__call__" or name not in _SUPPORTED_UFUNCS:
            raise UnsupportedModelError(f"the function {name}")
        if name == "power" and np.isscalar(exponent := operands[1]) and exponent in (2, 3, 4):
            square = self * self  # far faster than Pow
            return square if exponent == 2 else square * (self if exponent == 3 else square)
        first, *remaining = self._convert_to_float(operands)
        if name in _COMPOSITE_UFUNCS:
            return _COMPOSITE_UFUNCS[name](first, *remaining)
        if name in _BOOLEAN_OPERATORS:
            return first.apply_operator(_BOOLEAN_OPERATORS[name], *remaining, dtype=bool)
        return first.apply_operator(_ARITHMETIC_OPERATORS[name], *remaining)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[Operand, ...],
        kwargs: Mapping[str, Any],
    ) -> Symbolic:
        """Add the nodes for NumPy's `function`: where, clip, hstack, concatenate or outer."""
        if function is np.where:
            condition = self.graph.add_constant(args[0]).astype(bool)
            return condition.apply_operator("Where", *self._convert_to_float(args[1:]), dtype=float)
        if function is np.clip:
            return np.minimum(np.maximum(args[0], args[1]), args[2])
        if function is np.hstack:
            return self.graph.add_node("Concat", self._convert_to_float(args[0]), float, axis=1)
        if function is np.concatenate and args[1:] == (1,):  # an array's one row is broadcast
            blocks = [
                block if isinstance(block, SymbolicTensor) else self.broadcast_row(block)
                for block in args[0]
                if isinstance(block, SymbolicTensor) or block.size > 0
            ]
            return np.hstack(blocks).astype(kwargs.get("dtype", float))
        if function is np.outer:
            return args[0][:, None] * args[1]
        raise UnsupportedModelError(f"the function {function.__name__}")

    def __getitem__(self, key: Operand) -> Symbolic:
        """Index each axis independently, by a slice or indices. None inserts an axis."""
        result = self
        axis = 0
        for index in key if isinstance(key, tuple) else [key]:
            if index is None:
                result = result.apply_operator("Unsqueeze", [axis])
                axis += 1
            elif isinstance(index, slice):
                if index != slice(None):
                    start = index.start or 0
                    stop = _END_OF_AXIS if index.stop is None else index.stop
                    result = result.apply_operator(
                        "Slice", [start], [stop], [axis], [index.step or 1]
                    )
                axis += 1
            else:
                result = result.take(index, axis)
                axis += np.ndim(index)
        return result

    def take(self, indices: Operand, axis: int = 0) -> Symbolic:
        """Gather the entries at `indices` along `axis`."""
        return self.apply_operator(
            "Gather", self.graph.add_constant(indices).astype(np.int64), axis=axis
        )

    def sum(self, axis: int, keepdims: bool = False) -> Symbolic:
        """Sum along `axis`."""
        return self.apply_operator("ReduceSum", [axis], keepdims=int(keepdims))

    def argmax(self, axis: int) -> Symbolic:
        """Return the index of the first maximum along `axis`."""
        return self.apply_operator("ArgMax", dtype=np.int64, axis=axis, keepdims=0)

    def find_smallest(self, k: int) -> tuple[Symbolic, Symbolic]:
        """Return the `k` smallest entries of a vector in ascending order, and their indices."""
        values = self.apply_operator("TopK", [k], largest=0)
        indices_name = self.graph.generate_name()
        self.graph.nodes[-1].output.append(indices_name)
        return values, SymbolicTensor(self.graph, indices_name, np.int64)

    def count_rows(self) -> Symbolic:
        """Return the length of the first axis, as an int64 tensor of shape (1,)."""
        return self.apply_operator("Shape", dtype=np.int64, end=1)

    def broadcast_row(self, row: Operand) -> Symbolic:
        """Return a matrix that repeats `row`, a number or a vector, for each row of this tensor."""
        shape = self.count_rows().apply_operator("Concat", [1], axis=0)
        return self.graph.add_constant(np.atleast_2d(np.float64(row))).apply_operator(
            "Expand", shape
        )

    def assert_all(self, condition: Symbolic, message: str) -> Symbolic:
        """Return this matrix, in a graph that fails unless every entry of `condition` is true.

        ONNX has no assertion, so a violation makes an index that is out of range. `message` is in
        the name of the failing node, which runtimes report.
        """
        n_violations = (
            condition.apply_operator("Not").astype(float).apply_operator("ReduceSum", keepdims=0)
        )
        zero = self.graph.add_constant([0.0]).take(n_violations)
        self.graph.nodes[-1].name += f": {message}"
        return self + zero

    def map_batches(
        self, function: Callable[[Symbolic], Symbolic], values_per_row: int
    ) -> Symbolic:
        """Apply `function` to batches of this matrix's rows, and stack the resulting matrices.

        `values_per_row` is the size of the function's intermediates, which sets the batch size.
        """
        subgraph = GraphBuilder(parent=self.graph)
        result = function(subgraph.add_input(subgraph.generate_name(), self.dtype, None))
        subgraph.inputs[0].type.tensor_type.shape.dim[0].ClearField("dim_param")
        body = subgraph.build_proto({subgraph.generate_name(): result})
        # Scan needs batches of equal size, so the last row is repeated to fill them.
        max_batch_size = max(1, VALUES_PER_BATCH // max(values_per_row, 1))
        last_row = self.count_rows().apply_operator("Max", 1).apply_operator("Sub", 1)
        n_batches = last_row.apply_operator("Div", max_batch_size).apply_operator("Add", 1)
        batch_size = last_row.apply_operator("Div", n_batches).apply_operator("Add", 1)
        n_padded_rows = n_batches.apply_operator("Mul", batch_size)[0]
        rows = self.graph.add_node("Range", [0, n_padded_rows, 1], np.int64).apply_operator(
            "Min", last_row
        )
        rows = rows.apply_operator(
            "Reshape", n_batches.apply_operator("Concat", batch_size, axis=0)
        )
        batches = self.pad_if_empty().take(rows)
        results = batches.apply_operator("Scan", dtype=result.dtype, body=body, num_scan_inputs=1)
        return results.apply_operator("Flatten", axis=2).trim_like(self)

    def pad_if_empty(self) -> Symbolic:
        """Return this matrix, or a row of zeros if it is empty: many operators fail on no rows."""
        n_rows = self.count_rows()
        n_extra_rows = n_rows.apply_operator("Max", 1).apply_operator("Sub", n_rows)
        pads = self.graph.add_node("Concat", [[0, 0], n_extra_rows, [0]], np.int64, axis=0)
        return self.apply_operator("Pad", pads)

    def trim_like(self, other: SymbolicTensor) -> Symbolic:
        """Return as many of the first rows as `other` has."""
        return self.apply_operator("Slice", [0], other.count_rows(), [0])

    def find_indices(self, keys: Sequence[str | float]) -> Symbolic:
        """Return the index in `keys` of each value in this column, or ``len(keys)`` if absent."""
        n_keys = len(keys)
        if not n_keys:
            return self.broadcast_row(0)[:, 0].astype(np.int64)
        if self.dtype == object:
            return self[:, 0].apply_operator(
                "LabelEncoder",
                dtype=np.int64,
                domain="ai.onnx.ml",
                keys_strings=list(keys),
                values_int64s=list(range(n_keys)),
                default_int64=n_keys,
            )
        numeric_keys = np.array(keys, float)
        offsets = np.arange(-n_keys, 0)[:, None]  # from the default index to that of each key

        def match_keys(x: Symbolic) -> Symbolic:
            """Return the index of the key that equals each value of `x`, or `n_keys`."""
            is_match = np.where(np.isnan(x), np.isnan(numeric_keys), x == numeric_keys)
            return is_match @ offsets + n_keys

        return self.map_batches(match_keys, n_keys)[:, 0].astype(np.int64)
