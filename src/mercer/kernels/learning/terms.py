"""The leaves and the additive terms of a composite kernel."""

from collections.abc import Mapping
from typing import NamedTuple

from mercer.backends.dataset import Dataset
from mercer.kernels.algebra import Named, Scaled, Sum
from mercer.kernels.base import Kernel
from mercer.kernels.learning.fold import KernelPath, fold_kernel, get_sub_kernels


class SubKernel(NamedTuple):
    """A `kernel` inside a composite one, and its `path` there."""

    kernel: Kernel
    path: KernelPath

    def select_data(self, data: Dataset) -> Dataset:
        """Return the columns of `data` that this sub-kernel receives."""
        return data if self.path.columns is None else data.transform(self.path.select_columns)


def _wrap_leaf(leaf: Kernel, path: KernelPath) -> list[SubKernel]:
    """Return a one-item list of `leaf` and its `path`, its position in the composite kernel."""
    return [SubKernel(leaf, path)]


def _concatenate_operands[T](
    kernel: Kernel, operands: Mapping[str, list[T]], path: KernelPath
) -> list[T]:
    """Concatenate the lists in `operands`. `fold_kernel` also passes `kernel` and `path`."""
    return [item for items in operands.values() for item in items]


def list_leaves(kernel: Kernel, prefix: str = "") -> list[SubKernel]:
    """Return the innermost sub-kernels of `kernel`, with `prefix` on their parameter paths."""
    root = KernelPath(prefix)
    return fold_kernel(kernel, _wrap_leaf, _concatenate_operands, get_sub_kernels, root)


def list_terms(kernel: Kernel, prefix: str = "") -> list[SubKernel]:
    """Return the terms of the sum `kernel`, without `Named` wrappers.

    `prefix` is prepended to the parameter path of each term.
    """

    def is_sum_or_named(node: Kernel) -> bool:
        return isinstance(node, Sum | Named)

    root = KernelPath(prefix)
    return fold_kernel(kernel, _wrap_leaf, _concatenate_operands, is_sum_or_named, root)


def list_summands(kernel: Kernel) -> list[Kernel]:
    """Return kernels that add up to `kernel`, with weights distributed over sums.

    A sum inside a `Named` wrapper is not split.
    """

    def distribute_weight(
        node: Kernel, operands: Mapping[str, list[Kernel]], path: KernelPath
    ) -> list[Kernel]:
        summands = _concatenate_operands(node, operands, path)
        if isinstance(node, Scaled):
            return [Scaled(summand, node.weight) for summand in summands]
        return summands

    return fold_kernel(
        kernel,
        lambda leaf, _: [leaf],
        distribute_weight,
        lambda node: isinstance(node, Sum | Scaled),
    )
