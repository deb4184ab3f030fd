"""The innermost loops: a block of pairings held in registers, and a profile applied to it.

Each loop is compiled for one formula and called by address. A new kernel therefore compiles a few
lines, and the outer loops are compiled only once.
"""

import functools
from collections.abc import Sequence

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mercer.backends.codegen.simd import Lanes, emit_formula
from mercer.backends.runtime.jit import (
    CFunc,
    CodegenContext,
    IntrinsicDefinition,
    Pointer,
    Signature,
    compile_cfunc,
)

#: A block pairs BLOCK_ROWS samples with one panel of samples, which has PANEL_BYTES per feature.
#: It takes three quarters of the registers: 24 with AVX-512, 12 with AVX2, 24 with NEON.
BLOCK_ROWS = 6
PANEL_BYTES = 256 if binding.get_host_cpu_features().get("avx512f") else 64


class _PanelAccessor:
    """Emits loads and stores of whole panels, for pointers to the floats of `pointer_type`."""

    def __init__(self, builder: ir.IRBuilder, pointer_type: types.CPointer | types.Array) -> None:
        self.builder = builder
        self.itemsize = pointer_type.dtype.bitwidth // 8
        self.n_lanes = PANEL_BYTES // self.itemsize
        self.vector_type = ir.VectorType(
            ir.FloatType() if self.itemsize == 4 else ir.DoubleType(), self.n_lanes
        )

    def _get_panel_pointer(self, pointer: ir.Value, panel: ir.Value) -> ir.Value:
        """Emit the address of the SIMD vector with index `panel` in the floats at `pointer`."""
        return self.builder.gep(
            self.builder.bitcast(pointer, self.vector_type.as_pointer()), [panel]
        )

    def load(self, pointer: ir.Value, panel: ir.Value) -> Lanes:
        """Emit a load of the SIMD vector with index `panel` from the floats at `pointer`."""
        return Lanes(
            self.builder,
            self.builder.load(self._get_panel_pointer(pointer, panel), align=self.itemsize),
        )

    def store(self, lanes: Lanes, pointer: ir.Value, panel: ir.Value) -> None:
        """Emit a store of `lanes` as the SIMD vector with index `panel` at `pointer`."""
        self.builder.store(
            lanes.value, self._get_panel_pointer(pointer, panel), align=self.itemsize
        )

    def splat(self, pointer: ir.Value, position: ir.Value) -> Lanes:
        """Emit a load of the scalar ``pointer[position]`` into every lane of a SIMD vector."""
        scalar = self.builder.load(self.builder.gep(pointer, [position]))
        return Lanes.splat(self.builder, scalar, self.n_lanes)


def _get_data_pointers(
    context: CodegenContext,
    builder: ir.IRBuilder,
    numba_types: Sequence[types.Type],
    values: Sequence[ir.Value],
) -> list[ir.Value]:
    """Return `values`, whose types are `numba_types`, with each array replaced by its pointer."""
    return [
        context.make_array(numba_type)(context, builder, value).data
        if isinstance(numba_type, types.Array)
        else value
        for numba_type, value in zip(numba_types, values, strict=True)
    ]


def _emit_term(text: str, inputs: Sequence[Lanes]) -> Lanes:
    """Emit the serialized formula `text` (``steps|constant|…``) on the SIMD vectors `inputs`."""
    steps, *constants = text.split("|")
    return emit_formula(steps, inputs, lambda i: inputs[0].make_constant(float(constants[i])))


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def evaluate_scalar_term(
    _: object, term: types.StringLiteral, x: types.Float, y: types.Float, w: types.Float
) -> IntrinsicDefinition:
    """In compiled code, evaluate the formula `term` for scalars `x` and `y` and the weight `w`."""

    def emit(
        context: CodegenContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> ir.Value:
        value = _emit_term(term.literal_value, [Lanes.splat(builder, arg, 1) for arg in args[1:]])
        return builder.extract_element(value.value, ir.IntType(32)(0))

    return x(term, x, y, w), emit


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _sum_block_terms(
    _: object,
    term: types.StringLiteral,
    A: types.CPointer,
    rows: types.CPointer,
    B: types.CPointer,
    n_features: types.Integer,
    n_panels: types.Integer,
    weights: types.CPointer,
    out: types.CPointer,
) -> IntrinsicDefinition:
    """In compiled code, set out[r, j] = Σₖ term(A[rows[r], k], B[j, k], weights[k]).

    `term` is a serialized formula, and r < `BLOCK_ROWS`. `B` holds `n_panels` panels (SIMD-width
    groups of samples), in the layout (panel, feature, lane).
    """

    def emit(
        context: CodegenContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> None:
        _, A, rows, B, n_features, n_panels, weights, out = args
        accessor = _PanelAccessor(builder, signature.args[1])
        zero = n_features.type(0)
        starts = [builder.load(builder.gep(rows, [n_features.type(r)])) for r in range(BLOCK_ROWS)]
        samples = [builder.gep(A, [builder.mul(start, n_features)]) for start in starts]
        zeros = Lanes(builder, ir.Constant(accessor.vector_type, None))
        totals = [cgutils.alloca_once(builder, accessor.vector_type) for _ in samples]
        with cgutils.for_range(builder, n_panels) as panel:
            for total in totals:
                accessor.store(zeros, total, zero)
            with cgutils.for_range(builder, n_features) as feature:
                y = accessor.load(
                    B, builder.add(builder.mul(panel.index, n_features), feature.index)
                )
                weight = accessor.splat(weights, feature.index)
                for sample, total in zip(samples, totals, strict=True):
                    inputs = accessor.splat(sample, feature.index), y, weight
                    value = _emit_term(term.literal_value, inputs)
                    accessor.store(accessor.load(total, zero) + value, total, zero)
            for r, total in enumerate(totals):
                position = builder.add(builder.mul(n_panels, n_features.type(r)), panel.index)
                accessor.store(accessor.load(total, zero), out, position)

    return types.void(term, A, rows, B, n_features, n_panels, weights, out), emit


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def sum_sparse_terms(
    _: object,
    term: types.StringLiteral,
    operands: types.Tuple,
    start: types.Integer,
    stop: types.Integer,
    out: types.Type,
    out_panel: types.Integer,
) -> IntrinsicDefinition:
    """In compiled code, sum the formula `term` between one sparse sample and a panel of samples.

    A panel is a SIMD vector with one sample in each lane. `operands` is
    ``(x, features, B, weights)``, where B has one panel for each feature. The sum of term(x[p],
    B[k], weights[k]) over p in ``range(start, stop)``, with k = features[p], is written to panel
    number `out_panel` of `out`.
    """

    def emit(
        context: CodegenContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> None:
        _, arrays, start, stop, target, out_panel = args
        x, features, B, weights, target = _get_data_pointers(
            context, builder, [*operands, out], [*cgutils.unpack_tuple(builder, arrays), target]
        )
        accessor = _PanelAccessor(builder, out)
        zero = out_panel.type(0)
        total = cgutils.alloca_once(builder, accessor.vector_type)
        accessor.store(Lanes(builder, ir.Constant(accessor.vector_type, None)), total, zero)
        with cgutils.for_range(builder, stop, start=start) as p:
            k = builder.load(builder.gep(features, [p.index]))
            inputs = accessor.splat(x, p.index), accessor.load(B, k), accessor.splat(weights, k)
            accessor.store(
                accessor.load(total, zero) + _emit_term(term.literal_value, inputs), total, zero
            )
        accessor.store(accessor.load(total, zero), target, out_panel)

    return types.void(term, operands, types.intp, types.intp, out, types.intp), emit


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _apply_profile(
    _: object,
    steps: types.StringLiteral,
    values: types.CPointer,
    n_panels: types.Integer,
    constants: types.CPointer,
) -> IntrinsicDefinition:
    """In compiled code, apply a scalar formula in place to `n_panels` SIMD vectors of `values`.

    `steps` and `constants` are the fields of its `TracedFormula`.
    """

    def emit(
        context: CodegenContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> None:
        _, values, n_panels, constants = args
        accessor = _PanelAccessor(builder, signature.args[1])
        with cgutils.for_range(builder, n_panels) as panel:
            inputs = [accessor.load(values, panel.index)]
            result = emit_formula(
                steps.literal_value, inputs, lambda i: accessor.splat(constants, n_panels.type(i))
            )
            accessor.store(result, values, panel.index)

    return types.void(steps, values, n_panels, constants), emit


@functools.cache
def compile_pairing(term: str, dtype: np.dtype[np.floating]) -> CFunc:
    """Compile a routine that sets out[r, j] = Σₖ term(A[rows[r], k], B[j, k], weights[k]).

    It covers r < `BLOCK_ROWS` and `n_panels` panels (SIMD-width groups of samples) of B, which is
    packed as (panel, feature, lane). `term` is a serialized formula, `TracedFormula.text`, and
    `dtype` is the type of all the floats.
    """

    def compute_pairings(
        A: Pointer,
        rows: Pointer,
        B: Pointer,
        n_features: int,
        n_panels: int,
        weights: Pointer,
        out: Pointer,
    ) -> None:
        """Set out[r, j] = Σₖ term(A[rows[r], k], B[j, k], weights[k]), for packed samples `B`."""
        _sum_block_terms(term, A, rows, B, n_features, n_panels, weights, out)

    float_pointer = types.CPointer(numba.from_dtype(dtype))
    integer = types.intp
    signature = types.void(
        float_pointer,
        types.CPointer(integer),
        float_pointer,
        integer,
        integer,
        float_pointer,
        float_pointer,
    )
    return compile_cfunc(compute_pairings, signature, f"{term} {dtype}")


@functools.cache
def compile_profile(steps: str, dtype: np.dtype[np.floating]) -> CFunc:
    """Compile a routine that applies the traced formula `steps` in place to `dtype` values.

    It takes the values, their length in SIMD vectors (panels), and the formula's constants.
    """

    def apply_profile(values: Pointer, n_panels: int, constants: Pointer) -> None:
        """Apply the formula with its `constants` to `n_panels` SIMD vectors of `values`."""
        _apply_profile(steps, values, n_panels, constants)

    float_pointer = types.CPointer(numba.from_dtype(dtype))
    return compile_cfunc(
        apply_profile, types.void(float_pointer, types.intp, float_pointer), f"{steps} {dtype}"
    )


@intrinsic  # type: ignore[untyped-decorator]
def call_routine(_: object, address: types.Integer, arguments: types.Tuple) -> IntrinsicDefinition:
    """In compiled code, call the routine at `address` with a tuple of integers and arrays."""

    def emit(
        context: CodegenContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> None:
        values = _get_data_pointers(
            context, builder, arguments, cgutils.unpack_tuple(builder, args[1])
        )
        function = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], function.as_pointer()), values)

    return types.void(address, arguments), emit
