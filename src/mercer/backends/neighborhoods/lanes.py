"""A vector of `LANES` float64 numbers, as a value in compiled code.

An array of such vectors has the lanes on its last axis, and is indexed as a flat list of vectors.
Each function under ``@intrinsic`` receives Numba types, and returns a signature and a function
that emits LLVM instructions. Compiled code calls it without the typing context.
"""

import operator
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model

from mercer.backends.codegen.simd import Lanes, emit_formula

LANES = 8  # float64 numbers in a 64-byte cache line
_LLVM_VECTOR = ir.VectorType(ir.DoubleType(), LANES)

type _Arguments = Sequence[ir.Value]
type _Intrinsic = tuple[Signature, Callable[..., ir.Value | None]]


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float64x{LANES}")


_VECTOR = _VectorType()
register_model(_VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _LLVM_VECTOR)
)


def _emit_address(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    array: ir.Value,
    index: ir.Value,
) -> ir.Value:
    """Emit the address of the vector number `index` in a contiguous `array`."""
    start = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(start, _LLVM_VECTOR.as_pointer()), [index])


@intrinsic  # type: ignore[untyped-decorator]
def load(_: Context, array: types.Array, index: types.Integer) -> _Intrinsic:
    """Read the vector number `index` of a contiguous `array`."""

    def emit_load(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Arguments
    ) -> ir.Value:
        return builder.load(_emit_address(context, builder, array, *args), align=8)

    return _VECTOR(array, types.intp), emit_load


@intrinsic  # type: ignore[untyped-decorator]
def store(_: Context, array: types.Array, index: types.Integer, vector: _VectorType) -> _Intrinsic:
    """Write `vector` as the vector number `index` of a contiguous `array`."""

    def emit_store(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Arguments
    ) -> None:
        builder.store(args[2], _emit_address(context, builder, array, *args[:2]), align=8)

    return types.void(array, types.intp, vector), emit_store


@intrinsic  # type: ignore[untyped-decorator]
def splat(_: Context, scalar: types.Float) -> _Intrinsic:
    """Return the vector that has `scalar` in every lane."""

    def emit_splat(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Arguments
    ) -> ir.Value:
        return Lanes.splat(builder, args[0], LANES).value

    return _VECTOR(types.float64), emit_splat


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def apply_formula(
    _: Context, text: types.StringLiteral, x: _VectorType, y: _VectorType
) -> _Intrinsic:
    """Apply a traced formula, given by its compile-time `text`, to the vectors `x` and `y`."""

    def emit_steps(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Arguments
    ) -> ir.Value:
        steps, *constants = text.literal_value.split("|")
        # The third input is a placeholder for the weight, which these formulas do not use.
        inputs = [Lanes(builder, arg) for arg in (*args[1:], args[1])]
        return emit_formula(
            steps, inputs, lambda i: inputs[0].make_constant(float(constants[i]))
        ).value

    return _VECTOR(text, x, y), emit_steps


def _register_operator(operation: Callable[[Lanes, Lanes], Lanes]) -> None:
    """Make the binary `operation` work lane by lane on vectors in compiled code."""

    @intrinsic  # type: ignore[untyped-decorator]
    def apply_operator(_: Context, x: _VectorType, y: _VectorType) -> _Intrinsic:
        def emit_operator(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Arguments
        ) -> ir.Value:
            return operation(Lanes(builder, args[0]), Lanes(builder, args[1])).value

        return _VECTOR(x, y), emit_operator

    @overload(operation)  # type: ignore[untyped-decorator]
    def select_overload(x: types.Type, y: types.Type) -> Callable[..., types.Type] | None:
        def call(x: types.Type, y: types.Type) -> types.Type:
            return apply_operator(x, y)

        return call if x == y == _VECTOR else None


for _operation in (operator.add, operator.sub, operator.mul, operator.truediv):
    _register_operator(_operation)
