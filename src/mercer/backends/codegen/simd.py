"""Arithmetic on SIMD registers, as Numba intrinsics emit it.

Numba's own ``exp`` and ``log`` are scalar library calls, some thirty times slower than these.
"""

import math
from collections.abc import Callable, Sequence
from typing import Self

from llvmlite import ir
from numba.core import cgutils


class Lanes:
    """An LLVM vector of floats. Its operators append instructions to `builder`."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value
        self.is_float32 = isinstance(value.type.element, ir.FloatType)

    @classmethod
    def splat(cls, builder: ir.IRBuilder, scalar: ir.Value, n_lanes: int) -> Self:
        """Broadcast `scalar` to a vector of `n_lanes` lanes."""
        empty = ir.Constant(ir.VectorType(scalar.type, n_lanes), None)
        first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
        zeros = ir.Constant(ir.VectorType(ir.IntType(32), n_lanes), None)
        return cls(builder, builder.shuffle_vector(first, empty, zeros))

    def _to_ir_value(self, other: Lanes | float) -> ir.Value:
        """Return the LLVM value of `other`. A number becomes a constant vector."""
        if isinstance(other, Lanes):
            return other.value
        return ir.Constant(self.value.type, [float(other)] * self.value.type.count)

    def _emit_binary(self, instruction: str, left: Lanes | float, right: Lanes | float) -> Lanes:
        """Emit the LLVM `instruction`, such as "fadd", on `left` and `right`, allowing FMA."""
        emit = getattr(self.builder, instruction)
        return Lanes(
            self.builder,
            emit(self._to_ir_value(left), self._to_ir_value(right), flags=["contract"]),
        )

    def __add__(self, other: Lanes | float) -> Lanes:
        return self._emit_binary("fadd", self, other)

    def __sub__(self, other: Lanes | float) -> Lanes:
        return self._emit_binary("fsub", self, other)

    def __mul__(self, other: Lanes | float) -> Lanes:
        return self._emit_binary("fmul", self, other)

    def __truediv__(self, other: Lanes | float) -> Lanes:
        return self._emit_binary("fdiv", self, other)

    def __neg__(self) -> Lanes:
        return Lanes(self.builder, self.builder.fneg(self.value))

    def make_constant(self, number: float) -> Lanes:
        """Return a vector of the same type with `number` in every lane."""
        return Lanes(self.builder, self._to_ir_value(number))

    def call_intrinsic(self, name: str) -> Lanes:
        """Apply the one-argument LLVM intrinsic `name`, such as "sqrt"."""
        vector_type = self.value.type
        full_name = f"llvm.{name}.v{vector_type.count}f{32 if self.is_float32 else 64}"
        signature = ir.FunctionType(vector_type, [vector_type])
        function = cgutils.get_or_insert_function(self.builder.module, signature, full_name)
        return Lanes(self.builder, self.builder.call(function, [self.value]))

    def where(
        self, relation: str, other: Lanes | float, then: Lanes | float, otherwise: Lanes | float
    ) -> Lanes:
        """Select `then` in the lanes where ``self <relation> other`` holds, else `otherwise`."""
        mask = self.builder.fcmp_ordered(relation, self.value, self._to_ir_value(other))
        return Lanes(
            self.builder,
            self.builder.select(mask, self._to_ir_value(then), self._to_ir_value(otherwise)),
        )

    def apply_bitwise(self, instruction: str, operand: int) -> Lanes:
        """Apply an integer `instruction` to the bits of each lane and the constant `operand`."""
        vector_type = ir.VectorType(
            ir.IntType(32 if self.is_float32 else 64), self.value.type.count
        )
        bits = self.builder.bitcast(self.value, vector_type)
        bits = getattr(self.builder, instruction)(
            bits, ir.Constant(vector_type, [operand] * vector_type.count)
        )
        return Lanes(self.builder, self.builder.bitcast(bits, self.value.type))

    @property
    def float_layout(self) -> tuple[int, int]:
        """The number of fraction bits and the exponent bias of the float type."""
        return (23, 127) if self.is_float32 else (52, 1023)


def _emit_polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Evaluate Σₖ coefficients[k] xᵏ by Horner's rule."""
    total = x.make_constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _emit_exp(x: Lanes) -> Lanes:
    """Compute eˣ as 2ⁿ eʳ, with |r| ≤ ½ ln 2."""
    n_fraction_bits, bias = x.float_layout
    # float32 is flushed to zero early, so that products with it avoid slow subnormal numbers.
    min_argument, max_argument, n_terms = (-60.0, 88.3, 7) if x.is_float32 else (-708.0, 709.4, 13)
    # Adding this constant rounds to the integer n, and leaves n + bias in the low bits.
    rounding_offset = 1.5 * 2.0**n_fraction_bits + bias
    shifted = x * (1 / math.log(2)) + rounding_offset
    r = x - (shifted - rounding_offset) * math.log(2)
    value = _emit_polynomial(r, [1 / math.factorial(k) for k in range(n_terms)])
    value = value * shifted.apply_bitwise("shl", n_fraction_bits)
    return x.where("<", min_argument, 0.0, x.where(">", max_argument, math.inf, value))


def _emit_log(x: Lanes) -> Lanes:
    """Compute ln x as n ln 2 + 2 artanh((m − 1) / (m + 1)), where x = 2ⁿ m and √½ ≤ m < √2."""
    n_fraction_bits, bias = x.float_layout
    n = x.apply_bitwise("lshr", n_fraction_bits).apply_bitwise(
        "or_", (bias + n_fraction_bits) << n_fraction_bits
    )
    n = n - (2.0**n_fraction_bits + bias)
    m = x.apply_bitwise("and_", (1 << n_fraction_bits) - 1).apply_bitwise(
        "or_", bias << n_fraction_bits
    )
    n = m.where(">", math.sqrt(2), n + 1, n)
    m = m.where(">", math.sqrt(2), m * 0.5, m)
    s = (m - 1) / (m + 1)
    odd_coefficients = [2 / (2 * k + 1) for k in range(5 if x.is_float32 else 10)]
    value = x.where(
        "<", math.inf, n * math.log(2) + s * _emit_polynomial(s * s, odd_coefficients), x
    )
    return x.where(">", 0.0, value, x.where("==", 0.0, -math.inf, math.nan))


def _emit_log1p(x: Lanes) -> Lanes:
    """Compute ln(1 + x), with a first-order correction for the rounding of 1 + x."""
    rounded = x + 1
    return _emit_log(rounded) + rounded.where("<", 2.0, (x - (rounded - 1)) / rounded, 0.0)


def _emit_tanh(x: Lanes) -> Lanes:
    """Compute tanh x as 1 − 2 / (e²ˣ + 1), or by its Taylor series near 0, where that cancels."""
    series = x * _emit_polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    closed_form = x.make_constant(1) - x.make_constant(2) / (_emit_exp(x + x) + 1)
    return x.call_intrinsic("fabs").where("<", 0.3 if x.is_float32 else 0.08, series, closed_form)


def _emit_cos(x: Lanes) -> Lanes:
    """Compute cos x as sin(π/2 − |r|), where r is x reduced to [−π, π]."""
    turns = x * (1 / math.tau)
    reduced_turns = turns - turns.call_intrinsic("rint")
    angle = (x.make_constant(0.25) - reduced_turns.call_intrinsic("fabs")) * math.tau
    odd_coefficients = [
        (-1) ** k / math.factorial(2 * k + 1) for k in range(6 if x.is_float32 else 11)
    ]
    return angle * _emit_polynomial(angle * angle, odd_coefficients)


def _make_comparison(relation: str) -> Callable[[Lanes, Lanes], Lanes]:
    """Return an operation that gives 1.0 where `relation`, such as "<", holds, and else 0.0."""
    return lambda a, b: a.where(relation, b, 1.0, 0.0)


#: The operations that a formula may use, by their NumPy names.
OPERATIONS: dict[str, Callable[..., Lanes]] = {
    "positive": lambda a: a,
    "negative": Lanes.__neg__,
    "add": Lanes.__add__,
    "subtract": Lanes.__sub__,
    "multiply": Lanes.__mul__,
    "divide": Lanes.__truediv__,
    "power": lambda a, b: _emit_exp(b * _emit_log(a)),
    "absolute": lambda a: a.call_intrinsic("fabs"),
    "sqrt": lambda a: a.call_intrinsic("sqrt"),
    "exp": _emit_exp,
    "log": _emit_log,
    "log1p": _emit_log1p,
    "tanh": _emit_tanh,
    "cos": _emit_cos,
    "minimum": lambda a, b: a.where("<", b, a, b),
    "maximum": lambda a, b: a.where(">", b, a, b),
    "less": _make_comparison("<"),
    "less_equal": _make_comparison("<="),
    "greater": _make_comparison(">"),
    "greater_equal": _make_comparison(">="),
    "equal": _make_comparison("=="),
    "not_equal": _make_comparison("!="),
    "where": lambda condition, a, b: condition.where("!=", 0.0, a, b),
}


def emit_formula(
    steps: str, inputs: Sequence[Lanes], load_constant: Callable[[int], Lanes]
) -> Lanes:
    """Emit the `steps` of a traced formula on `inputs`, and return the result.

    ``load_constant(i)`` supplies the formula's i-th constant.
    """
    values: list[Lanes] = []
    for name, *indices in map(str.split, steps.split(";")):
        if name == "input":
            values.append(inputs[int(indices[0])])
        elif name == "constant":
            values.append(load_constant(int(indices[0])))
        else:
            values.append(OPERATIONS[name](*(values[int(index)] for index in indices)))
    return values[-1]
