"""The one traversal of composite kernels, and the arithmetic of their operators."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mercer.backends.arrays import Index, Samples
from mercer.kernels.algebra import Named, OnColumns, Power, Product, Scaled, Sum
from mercer.kernels.base import Kernel
from mercer.kernels.samples import to_canonical

_ARITHMETIC_KERNELS = frozenset({Sum, Product, Scaled, Power, Named, OnColumns})
_OPERATORS: tuple[Callable[..., Any], ...] = (operator.add, operator.mul, operator.pow)
_IN_PLACE_OPERATORS: tuple[Callable[..., Any], ...] = (operator.iadd, operator.imul, operator.ipow)


class KernelPath(NamedTuple):
    """The position of a sub-kernel in a composite kernel.

    Attributes
    ----------
    prefix : str
        The prefix of the sub-kernel's parameters in `set_params`, such as "k1__kernel__".
    columns : ndarray or None
        The columns of the root kernel's input that the sub-kernel receives, or None for all.
    """

    prefix: str = ""
    columns: Index | None = None

    def select_columns(self, X: Samples) -> Samples:
        """Return the sub-kernel's input, given the samples `X` that the root kernel receives."""
        return X if self.columns is None else to_canonical(X[:, self.columns])


def get_sub_kernels(kernel: Kernel) -> dict[str, Kernel]:
    """Return the direct operands of `kernel`, by parameter name. A leaf has none."""
    return {name: value for name, value in vars(kernel).items() if isinstance(value, Kernel)}


def is_arithmetic(kernel: Kernel) -> bool:
    """Return whether `combine_values` gives the value of `kernel` from those of its operands.

    A subclass of an operator may change its formula, so only the exact types count.
    """
    return type(kernel) in _ARITHMETIC_KERNELS


def fold_kernel[T](
    kernel: Kernel,
    visit_leaf: Callable[[Kernel, KernelPath], T],
    combine: Callable[[Kernel, dict[str, T], KernelPath], T],
    is_composite: Callable[[Kernel], object] = is_arithmetic,
    path: KernelPath = KernelPath(),  # noqa: B008, immutable
) -> T:
    """Reduce the expression tree of a composite kernel to one result, from the leaves up.

    Parameters
    ----------
    kernel : Kernel
        The root of the tree, a result of `resolve_params`.
    visit_leaf : callable
        ``visit_leaf(leaf, path)`` returns the result for a leaf. Leaves are visited left to right.
    combine : callable
        ``combine(composite, operands, path)`` returns the result for a composite kernel.
        `operands` maps the names of its sub-kernels to their results.
    is_composite : callable, default=is_arithmetic
        Whether to descend into a kernel. `get_sub_kernels` descends into every wrapper.
    path : KernelPath, optional
        The position of `kernel`, which the paths of its sub-kernels extend.

    Returns
    -------
    The result for `kernel`.
    """
    if not is_composite(kernel):
        return visit_leaf(kernel, path)
    columns = path.columns
    if isinstance(kernel, OnColumns):
        selected = np.asarray(kernel.columns)
        columns = selected if columns is None else columns[selected]
    operands = {}
    for name, sub_kernel in get_sub_kernels(kernel).items():
        sub_path = KernelPath(f"{path.prefix}{name}__", columns)
        operands[name] = fold_kernel(sub_kernel, visit_leaf, combine, is_composite, sub_path)
    return combine(kernel, operands, path)


def combine_values(
    kernel: Kernel,
    operands: Mapping[str, Any],
    path: KernelPath | None = None,
    *,
    in_place: bool = False,
) -> Any:
    """Apply the operator of an arithmetic `kernel` to the values of its `operands`.

    The values may be of any type with ``+``, ``*`` and ``**``, such as arrays or ONNX symbols.
    With `in_place`, the first operand is overwritten. `path` is unused, and lets this function be
    the `combine` argument of `fold_kernel`.
    """
    add, multiply, power = _IN_PLACE_OPERATORS if in_place else _OPERATORS
    match kernel:
        case Sum():
            return add(operands["k1"], operands["k2"])
        case Product():
            return multiply(operands["k1"], operands["k2"])
        case Scaled():
            return multiply(operands["kernel"], kernel.weight)
        case Power():
            return power(operands["kernel"], kernel.exponent)
    return operands["kernel"]


def differentiate_operator(kernel: Kernel, name: str, evaluate: Callable[[str], Any]) -> Any:
    """Return the derivative of an arithmetic `kernel` with respect to its operand `name`.

    ``evaluate(operand_name)`` returns an operand's values. Only a product or a power calls it;
    the derivative of any other operator is a float.
    """
    match kernel:
        case Product():
            return evaluate("k2" if name == "k1" else "k1")
        case Power():
            return kernel.exponent * evaluate(name) ** (kernel.exponent - 1)
        case Scaled():
            return kernel.weight
    return 1.0
