"""Forward-mode differentiation of scalar formulas, with dual numbers.

The components of a dual number may be arrays or the symbols of `formula`, so a derivative can be
compiled too.
"""

from collections.abc import Callable

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mercer.backends.codegen.formula import Operand

_RELATIVE_STEP = 1e-5  # of a central difference
# The tangent of each ufunc's result, from its value f, its arguments and their tangents.
_DERIVATIVE_RULES: dict[str, Callable[..., Operand]] = {
    "negative": lambda f, a, da: -da,
    "add": lambda f, a, b, da, db: da + db,
    "subtract": lambda f, a, b, da, db: da - db,
    "multiply": lambda f, a, b, da, db: a * db + da * b,
    "divide": lambda f, a, b, da, db: (da - f * db) / b,
    "square": lambda f, a, da: 2 * a * da,
    "sqrt": lambda f, a, da: da / (2 * f),
    "exp": lambda f, a, da: f * da,
    "log": lambda f, a, da: da / a,
    "log1p": lambda f, a, da: da / (1 + a),
    "tanh": lambda f, a, da: (1 - f * f) * da,
    "absolute": lambda f, a, da: np.where(a < 0, -da, da),
    "minimum": lambda f, a, b, da, db: np.where(a < b, da, db),
    "maximum": lambda f, a, b, da, db: np.where(a > b, da, db),
}


class _DualNumber(NDArrayOperatorsMixin):
    """A value and its derivative, which NumPy's ufuncs propagate by the chain rule."""

    def __init__(self, value: Operand, tangent: Operand) -> None:
        self.value = value
        self.tangent = tangent

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Operand, **_: object
    ) -> Operand:
        """Apply `ufunc` to `operands` by the chain rule. Return NotImplemented if unsupported."""
        values = [
            operand.value if isinstance(operand, _DualNumber) else operand for operand in operands
        ]
        tangents = [
            operand.tangent if isinstance(operand, _DualNumber) else 0.0 for operand in operands
        ]
        if ufunc is np.power and not isinstance(operands[1], _DualNumber):
            base, exponent = values
            return _DualNumber(base**exponent, exponent * base ** (exponent - 1) * tangents[0])
        if ufunc.__name__ not in _DERIVATIVE_RULES:
            return NotImplemented
        value = ufunc(*values)
        return _DualNumber(value, _DERIVATIVE_RULES[ufunc.__name__](value, *values, *tangents))

    def __array_function__(self, *_: object) -> object:
        """Reject every NumPy function that is not a ufunc, so that NumPy raises TypeError."""
        return NotImplemented


def make_constant_like(value: Operand, like: Operand) -> Operand:
    """Return `value` as a dual number with a zero derivative if `like` is one, else unchanged."""
    return _DualNumber(value, 0.0) if isinstance(like, _DualNumber) else value


def compute_derivative(function: Callable[[Operand], Operand], x: Operand, dx: Operand) -> Operand:
    """Compute function′(x) · dx for x > 0.

    If `function` uses an operation that has no derivative rule, a central difference is taken.
    """
    try:
        result = function(_DualNumber(x, dx))
    except TypeError, AttributeError:
        difference = function(x * (1 + _RELATIVE_STEP)) - function(x * (1 - _RELATIVE_STEP))
        return difference * (dx / (2 * _RELATIVE_STEP * x))
    return result.tangent if isinstance(result, _DualNumber) else 0.0
