"""Scalar formulas, traced by calling them on symbols.

A formula is plain Python that uses operators and NumPy functions. Its trace is a list of steps with
the constants factored out, so one compiled routine serves every value of every hyperparameter.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mercer.backends.arrays import Array
from mercer.backends.codegen.simd import OPERATIONS

#: An argument or a result of a formula: a number, an array, a tensor, a dual number or a symbol.
#: They share no base class, only the arithmetic operators and NumPy's ufuncs.
type Operand = Any


class TracedFormula(NamedTuple):
    """A traced formula.

    Attributes
    ----------
    steps : str
        The operations in order, such as ``"input 0;constant 0;multiply 0 1;exp 2"``. Their
        arguments are the indices of earlier steps.
    constants : ndarray
        The values that the ``constant`` steps refer to.
    """

    steps: str
    constants: Array

    @property
    def text(self) -> str:
        """The steps and the constants, joined by "|"."""
        return "|".join([self.steps, *map(str, self.constants)])


class _Tape:
    """The steps and the constants that have been traced so far."""

    def __init__(self) -> None:
        self.steps: list[str] = []
        self.constants: list[float] = []

    def record_operation(self, operation: str, *operands: Operand) -> _Symbol:
        """Append `operation` on `operands`, which are symbols or numbers, and return its result."""
        return self.append_step(
            operation, *(self.as_symbol(value).step_index for value in operands)
        )

    def append_step(self, operation: str, *indices: int) -> _Symbol:
        """Append `operation` with the `indices` of its arguments, and return its result."""
        self.steps.append(" ".join([operation, *map(str, indices)]))
        return _Symbol(self, len(self.steps) - 1)

    def as_symbol(self, value: Operand) -> _Symbol:
        """Return `value` if it is a symbol, and otherwise a new constant that holds it."""
        if isinstance(value, _Symbol):
            return value
        self.constants.append(float(value))
        return self.append_step("constant", len(self.constants) - 1)


class _Symbol(NDArrayOperatorsMixin):
    """The result of one step. Arithmetic on it appends further steps to its tape."""

    def __init__(self, tape: _Tape, step_index: int) -> None:
        self.tape = tape
        self.step_index = step_index

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch on its argument; use np.where.")

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Operand, **_: object
    ) -> Operand:
        """Record `ufunc` of `operands` on the tape, or return NotImplemented for no SIMD form."""
        name = ufunc.__name__
        if name == "square":
            return self * self
        if name == "power" and isinstance(exponent := operands[1], Real):
            if exponent == 0.5:
                return np.sqrt(self)
            if float(exponent).is_integer():
                return self._compute_integer_power(int(float(exponent)))
        if method != "__call__" or name not in OPERATIONS:
            return NotImplemented
        return self.tape.record_operation(name, *operands)

    def __array_function__(
        self, function: object, types: object, args: tuple[Operand, ...], kwargs: object
    ) -> Operand:
        """Record a call of ``np.where`` with `args` on the tape. Reject any other `function`."""
        return (
            self.tape.record_operation("where", *args) if function is np.where else NotImplemented
        )

    def _compute_integer_power(self, exponent: int) -> Operand:
        """Raise this symbol to an integer `exponent` by repeated squaring."""
        if exponent <= 0:
            return (
                1 / self._compute_integer_power(-exponent) if exponent else self.tape.as_symbol(1.0)
            )
        if exponent == 1:
            return self
        even_power = np.square(self._compute_integer_power(exponent // 2))
        return even_power * self if exponent % 2 else even_power


def trace_formula(function: Callable[..., Operand], n_inputs: int = 1) -> TracedFormula | None:
    """Trace `function` of `n_inputs` scalars. Return None if an operation has no SIMD form."""
    tape = _Tape()
    try:
        tape.record_operation(
            "positive", function(*(tape.append_step("input", i) for i in range(n_inputs)))
        )
    except TypeError, AttributeError:
        return None
    return TracedFormula(";".join(tape.steps), np.array(tape.constants))
