"""A kernel's values, and their gradient, on many small neighborhoods of dense samples at once.

See `mercer.backends.neighborhoods.blocks` for the layout of `members` and of the matrices.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeGuard

import numpy as np

from mercer.backends.arrays import Array, Index, as_read_only
from mercer.backends.codegen.derivative import compute_derivative
from mercer.backends.codegen.pairings import KernelSpec
from mercer.backends.neighborhoods import blocks
from mercer.backends.neighborhoods.lanes import LANES
from mercer.kernels.algebra import Constant, Scaled
from mercer.kernels.base import Kernel, compute_central_difference
from mercer.kernels.learning.fold import (
    KernelPath,
    combine_values,
    differentiate_operator,
    fold_kernel,
)
from mercer.kernels.samples import to_canonical, to_dense
from mercer.kernels.vector import VectorKernel


class NeighborhoodMatrices[K: Kernel]:
    """The matrices of `kernel` on neighborhoods of the rows of `X`.

    This class accepts any kernel. Its subclasses are faster, for the kernels that they cover.
    """

    def __init__(self, kernel: K, X: Array) -> None:
        self._kernel = kernel
        self._X = X
        self._perturbed: dict[tuple[str, bytes], NeighborhoodMatrices[Kernel]] = {}

    def compute_values(self, members: Index) -> Array:
        """Return the packed lower triangle of each neighborhood's kernel matrix, as a new array.

        `members` has the row indices of each neighborhood, in the shape (n_groups, size, LANES).
        """
        out = blocks.allocate_matrices(members)
        lower = np.tril_indices(members.shape[1])
        for group, lane in np.ndindex(len(members), LANES):
            samples = self._X[members[group, :, lane]]
            out[group, :, lane] = self._kernel.compute_matrix(samples, samples)[lower]
        return out

    def compute_gradient(self, members: Index, W: Array, names: Collection[str]) -> dict[str, Any]:
        """Return Σ W ∘ ∂K / ∂ log θ over all neighborhoods, for each parameter θ in `names`.

        `members` lists the row indices of each neighborhood, and K is its packed kernel matrix. The
        weights `W` have the same layout as K.
        """

        def compute_weighted_sum(name: str, value: Array) -> float:
            """Return Σ W ∘ K, for the kernel with parameter `name` set to `value`."""
            if (key := (name, value.tobytes())) not in self._perturbed:
                kernel = self._kernel.copy_with_params({name: value})
                self._perturbed[key] = build_neighborhood_matrices(kernel, self._X)
            return float(np.vdot(W, self._perturbed[key].compute_values(members)))

        values = self._kernel.get_learnable_params()
        return {
            name: compute_central_difference(
                values[name], functools.partial(compute_weighted_sum, name)
            )
            for name in names
        }


class _VectorMatrices(NeighborhoodMatrices[VectorKernel]):
    """Compiled matrices of a vector kernel, with exact gradients for its scales."""

    def __init__(self, kernel: VectorKernel, X: Array) -> None:
        super().__init__(kernel, X)
        self._prepared = as_read_only(to_canonical(to_dense(kernel.prepare_samples(X))))
        self._scale = np.full(self._prepared.shape[1], kernel.scale(), np.float64)
        self._profile = blocks.compile_profile(
            KernelSpec(kernel.pairing, self._scale, kernel.profile)
        )

    @functools.cached_property
    def _profile_derivative(self) -> Callable[[Array], Array]:
        """The compiled derivative of the kernel's value in its scaled distance or dot product."""

        def differentiate_profile(t: Array) -> Array:
            # The derivative may be infinite at t = 0, where no scale changes the value.
            values = compute_derivative(self._kernel.profile, t, 1.0)
            return np.where(abs(values) < 1e300, values, 0.0)

        spec = KernelSpec(self._kernel.pairing, self._scale, differentiate_profile)
        return blocks.compile_profile(spec)

    @functools.cached_property
    def _scale_exponents(self) -> dict[str, int | None]:
        """For each parameter θ, p if it is only a factor θᵖ of the scale, and else 0 or None."""
        kernel = self._kernel
        X = self._X
        return {
            name: kernel._scale_exponents.get(name) or kernel._find_scale_exponent(name, value, X)  # noqa: SLF001
            for name, value in kernel.get_learnable_params().items()
        }

    def _compute_pairings(self, members: Index) -> Array:
        """Compute the scaled distances or dot products within each neighborhood, packed.

        `members` has the row indices of each neighborhood, in the shape (n_groups, size, LANES).
        """
        return blocks.compute_pairings(self._kernel.pairing, self._prepared, members, self._scale)

    def compute_values(self, members: Index) -> Array:
        """Return the packed kernel matrix of each neighborhood, whose rows `members` lists."""
        return self._profile(self._compute_pairings(members))

    def compute_gradient(self, members: Index, W: Array, names: Collection[str]) -> dict[str, Any]:
        """Return Σ W ∘ ∂K / ∂ log θ over all neighborhoods, for each parameter θ in `names`.

        `members` lists the row indices of each neighborhood, and K is its packed kernel matrix. The
        weights `W` have the same layout as K.
        """
        exponents = {name: exponent for name in names if (exponent := self._scale_exponents[name])}
        other_names = [name for name in names if name not in exponents]
        gradient = super().compute_gradient(members, W, other_names)
        if exponents:
            derivatives = self._profile_derivative(self._compute_pairings(members))
            pairing = self._kernel.pairing
            sums = blocks.sum_by_feature(pairing, self._prepared, members, W, derivatives)
            sums *= self._scale
            for name, exponent in exponents.items():
                is_per_feature = np.ndim(getattr(self._kernel, name))
                gradient[name] = exponent * (sums if is_per_feature else sums.sum())
        return gradient


class _ConstantMatrices(NeighborhoodMatrices[Constant]):
    def compute_values(self, members: Index) -> Array:
        """Return a packed constant matrix for each neighborhood, whose rows `members` lists."""
        out = blocks.allocate_matrices(members)
        out[...] = self._kernel.value
        return out


class _CompositeMatrices(NeighborhoodMatrices[Kernel]):
    """The matrices of an arithmetic `kernel`, from those of its `operands`."""

    def __init__(
        self, kernel: Kernel, X: Array, operands: dict[str, NeighborhoodMatrices[Kernel]]
    ) -> None:
        super().__init__(kernel, X)
        self._operands = operands

    def compute_values(self, members: Index) -> Array:
        """Combine the operands' packed matrices on the neighborhoods that `members` lists."""
        values = {name: operand.compute_values(members) for name, operand in self._operands.items()}
        return np.asarray(combine_values(self._kernel, values, in_place=True))

    def compute_gradient(self, members: Index, W: Array, names: Collection[str]) -> dict[str, Any]:
        """Return Σ W ∘ ∂K / ∂ log θ over all neighborhoods, for each parameter θ in `names`.

        `members` lists the row indices of each neighborhood, and K is its packed kernel matrix. The
        weights `W` have the same layout as K.
        """

        def evaluate_operand(name: str) -> Array:
            return self._operands[name].compute_values(members)

        gradient: dict[str, Any] = {}
        if isinstance(self._kernel, Scaled) and "weight" in names:
            gradient["weight"] = self._kernel.weight * np.vdot(W, evaluate_operand("kernel"))
        for name, operand in self._operands.items():
            prefix = f"{name}__"
            if inner_names := [key.removeprefix(prefix) for key in names if key.startswith(prefix)]:
                factor = differentiate_operator(self._kernel, name, evaluate_operand)
                operand_weights = W
                if np.ndim(factor):  # a scalar is cheaper to apply to the result
                    operand_weights = W * factor
                    factor = 1.0
                inner = operand.compute_gradient(members, operand_weights, inner_names)
                gradient |= {prefix + key: factor * value for key, value in inner.items()}
        return gradient


def is_plain_vector_kernel(kernel: Kernel) -> TypeGuard[VectorKernel]:
    """Return whether `kernel` is a `VectorKernel` that keeps the default evaluation.

    Its value is then a scalar function of a scaled distance, dot product or other sum over
    features.
    """
    cls = type(kernel)
    default_methods = (VectorKernel.build_tiles, VectorKernel.build_spec)
    return issubclass(cls, VectorKernel) and (cls.build_tiles, cls.build_spec) == default_methods


def build_neighborhood_matrices(kernel: Kernel, X: Array) -> NeighborhoodMatrices[Kernel]:
    """Return the fastest evaluator of `kernel`'s matrices on small subsets of the rows of `X`.

    `kernel` must come from `resolve_params`.
    """

    def build_leaf(leaf: Kernel, path: KernelPath) -> NeighborhoodMatrices[Kernel]:
        samples = path.select_columns(X)
        if type(leaf) is Constant:
            return _ConstantMatrices(leaf, samples)
        if is_plain_vector_kernel(leaf):
            return _VectorMatrices(leaf, samples)
        return NeighborhoodMatrices(leaf, samples)

    return fold_kernel(
        kernel, build_leaf, lambda node, operands, _: _CompositeMatrices(node, X, operands)
    )
