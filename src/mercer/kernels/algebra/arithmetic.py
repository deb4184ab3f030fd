"""The kernels that the operators +, * and ** build."""

import math

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, ArrayOrTensor, PreparedSamples, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.tiles.base import Tiles
from mercer.backends.tiles.combined import ConstantTiles, ProductTiles, SumTiles
from mercer.kernels.algebra.base import (
    ForwardingKernel,
    RescaledKernel,
    RescaledSamples,
    WrapperKernel,
    compute_nested_gradient,
    format_operand,
)
from mercer.kernels.base import Kernel, ScaleMode
from mercer.kernels.device_gradient import accepts_tensors, compute_matrix_like
from mercer.kernels.parameters import ParamDict, check_integer, check_non_negative

#: The prepared samples of the operands k1 and k2.
type _OperandSamples = tuple[PreparedSamples, PreparedSamples]


class Constant(Kernel, stored_as="Constant"):
    """k(x, y) = c.

    Parameters
    ----------
    value : float, default=1.0
        The constant c, which is non-negative.

    Examples
    --------
    >>> from mercer.kernels import Constant, Linear
    >>> (Linear() + Constant(10))([[2.0]], [[3.0]])
    array([[16.]])
    """

    def __init__(self, value: float = 1.0) -> None:
        self.value = value

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Check that `value` is non-negative. `data` and `scale_mode` are unused."""
        check_non_negative(self.value, "value")

    def prepare_samples(self, X: Samples) -> int:
        """Return the number of samples in `X`, which is all that this kernel needs of them."""
        return int(X.shape[0])

    def build_tiles(self, X: int, Y: int) -> Tiles:
        """Return k(X, Y) as a lazy constant matrix. `X` and `Y` are the sample counts."""
        return ConstantTiles(self.value)

    def compute_diagonal(self, X: int) -> Array:
        """Return k(x, x) = c for each sample. `X` is the sample count."""
        return np.full(X, float(self.value))

    def compute_features(self, X: int) -> Array:
        """Return the one explicit feature, √c, for each sample. `X` is the sample count."""
        return np.full((X, 1), math.sqrt(self.value))

    def get_learnable_params(self) -> ParamDict:
        """Return `value` by name, unless it is 0, since parameters are learned in log space."""
        return {"value": self.value} if self.value else {}

    @accepts_tensors
    def compute_gradient(self, X: Samples, Y: Samples, W: ArrayOrTensor) -> ParamDict:
        """Compute Σᵢⱼ W[i, j] ∂k(X[i], Y[j]) / ∂ log θ for each learnable parameter θ, by name."""
        return {"value": self.value * float(W.sum())}


class _BinaryKernel(Kernel):
    """An elementwise operation on the Gram matrices of two kernels, `k1` and `k2`."""

    def __init__(self, k1: Kernel, k2: Kernel) -> None:
        self.k1 = k1
        self.k2 = k2

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate both operands, and derive their unset parameters from `data` by `scale_mode`."""
        self.k1 = self.k1.resolve_params(data, scale_mode)
        self.k2 = self.k2.resolve_params(data, scale_mode)

    def prepare_samples(self, X: Samples) -> _OperandSamples:
        """Preprocess the samples `X` for `k1` and for `k2`, and return the pair of results."""
        return self.k1.prepare_samples(X), self.k2.prepare_samples(X)

    def _build_operand_tiles(self, X: _OperandSamples, Y: _OperandSamples) -> list[Tiles]:
        """Return k₁(X, Y) and k₂(X, Y) as lazy matrices. `X` and `Y` hold each operand's input."""
        return [self.k1.build_tiles(X[0], Y[0]), self.k2.build_tiles(X[1], Y[1])]


class Sum(_BinaryKernel, stored_as="Sum"):
    """k(x, y) = k₁(x, y) + k₂(x, y), written ``k1 + k2``.

    Parameters
    ----------
    k1, k2 : Kernel
        The terms.

    Examples
    --------
    >>> from mercer.kernels import Intersection, Linear
    >>> (Linear() + Intersection())([[2.0]], [[3.0]])
    array([[8.]])
    """

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"{format_operand(self.k1)} + {format_operand(self.k2, Sum)}"

    def center_linear_terms(self, X: Samples | None) -> Kernel:
        """Return a copy with each linear summand centered on the median of `X` (0 if None)."""
        return Sum(self.k1.center_linear_terms(X), self.k2.center_linear_terms(X))

    def build_tiles(self, X: _OperandSamples, Y: _OperandSamples) -> Tiles:
        """Return k₁ + k₂ between the prepared samples `X` and `Y`, as a lazy matrix."""
        return SumTiles(self._build_operand_tiles(X, Y))

    def compute_diagonal(self, X: _OperandSamples) -> Array:
        """Compute k₁(x, x) + k₂(x, x) for each sample. `X` holds each operand's input."""
        return np.asarray(self.k1.compute_diagonal(X[0]) + self.k2.compute_diagonal(X[1]))

    def compute_features(self, X: _OperandSamples) -> Samples | None:
        """Concatenate both operands' explicit features of `X`; return None if either has none."""
        blocks: list[Samples] = [self.k1.compute_features(X[0]), self.k2.compute_features(X[1])]
        if any(block is None for block in blocks):
            return None
        if any(map(sparse.issparse, blocks)):
            return sparse.hstack([sparse.csr_array(block) for block in blocks], format="csr")
        return np.hstack(blocks)

    @accepts_tensors
    def compute_gradient(self, X: Samples, Y: Samples, W: ArrayOrTensor) -> ParamDict:
        """Compute Σᵢⱼ W[i, j] ∂k(X[i], Y[j]) / ∂ log θ for each learnable parameter θ, by name."""
        k1_gradient = compute_nested_gradient("k1", self.k1, X, Y, lambda: W)
        k2_gradient = compute_nested_gradient("k2", self.k2, X, Y, lambda: W)
        return k1_gradient | k2_gradient


class Product(_BinaryKernel, stored_as="Product"):
    """k(x, y) = k₁(x, y) k₂(x, y), written ``k1 * k2``.

    Parameters
    ----------
    k1, k2 : Kernel
        The factors.

    Examples
    --------
    >>> from mercer.kernels import Intersection, Linear
    >>> (Linear() * Intersection())([[2.0]], [[3.0]])
    array([[12.]])
    """

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"{format_operand(self.k1, Sum)} * {format_operand(self.k2, Sum, Product, Scaled)}"

    def build_tiles(self, X: _OperandSamples, Y: _OperandSamples) -> Tiles:
        """Return k₁ k₂, elementwise, between the prepared samples `X` and `Y`, as a lazy matrix."""
        return ProductTiles(self._build_operand_tiles(X, Y))

    def compute_diagonal(self, X: _OperandSamples) -> Array:
        """Compute k₁(x, x) k₂(x, x) for each sample. `X` holds each operand's input."""
        return np.asarray(self.k1.compute_diagonal(X[0]) * self.k2.compute_diagonal(X[1]))

    @accepts_tensors
    def compute_gradient(self, X: Samples, Y: Samples, W: ArrayOrTensor) -> ParamDict:
        """Compute Σᵢⱼ W[i, j] ∂k(X[i], Y[j]) / ∂ log θ for each learnable parameter θ, by name."""
        k1_gradient = compute_nested_gradient(
            "k1", self.k1, X, Y, lambda: W * compute_matrix_like(self.k2, X, Y, W)
        )
        k2_gradient = compute_nested_gradient(
            "k2", self.k2, X, Y, lambda: W * compute_matrix_like(self.k1, X, Y, W)
        )
        return k1_gradient | k2_gradient


class Power(WrapperKernel, stored_as="Power"):
    """k(x, y)ᵖ for a positive integer p, written ``kernel ** p``.

    Parameters
    ----------
    kernel : Kernel
        The kernel k.
    exponent : int
        The exponent p.

    Examples
    --------
    >>> from mercer.kernels import Linear
    >>> (Linear() ** 2)([[2.0]], [[3.0]])
    array([[36.]])
    """

    def __init__(self, kernel: Kernel, exponent: int) -> None:
        self.kernel = kernel
        self.exponent = exponent

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"{format_operand(self.kernel, Sum, Product, Scaled, Power)} ** {self.exponent}"

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate `exponent`, and derive the wrapped kernel's unset parameters from `data`."""
        self.exponent = check_integer(self.exponent, "exponent")
        super()._resolve_in_place(data, scale_mode)

    def build_tiles(self, X: PreparedSamples, Y: PreparedSamples) -> Tiles:
        """Return k(X, Y) to the power `exponent`, elementwise, as a lazy matrix."""
        return ProductTiles([self.kernel.build_tiles(X, Y)], self.exponent)

    def compute_diagonal(self, X: PreparedSamples) -> Array:
        """Compute k(x, x) to the power `exponent` for each prepared sample of `X`."""
        with np.errstate(over="ignore"):
            return self.kernel.compute_diagonal(X) ** self.exponent

    @accepts_tensors
    def compute_gradient(self, X: Samples, Y: Samples, W: ArrayOrTensor) -> ParamDict:
        """Compute Σᵢⱼ W[i, j] ∂k(X[i], Y[j]) / ∂ log θ for each learnable parameter θ, by name."""
        p = self.exponent
        inner = self.kernel
        return compute_nested_gradient(
            "kernel", inner, X, Y, lambda: p * W * compute_matrix_like(inner, X, Y, W) ** (p - 1)
        )


class Scaled(RescaledKernel, ForwardingKernel, stored_as="Scaled"):
    """w k(x, y) for w ≥ 0, written ``w * kernel``.

    Parameters
    ----------
    kernel : Kernel
        The kernel k.
    weight : float
        The weight w. A Gaussian process learns it.

    Examples
    --------
    >>> from mercer.kernels import Linear
    >>> (4 * Linear())([[2.0]], [[3.0]])
    array([[24.]])
    """

    def __init__(self, kernel: Kernel, weight: float) -> None:
        self.kernel = kernel
        self.weight = weight

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return f"{self.weight} * {format_operand(self.kernel, Sum, Product, Scaled)}"

    def center_linear_terms(self, X: Samples | None) -> Kernel:
        """Return a copy with each linear summand centered on the median of `X` (0 if None)."""
        return Scaled(self.kernel.center_linear_terms(X), self.weight)

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate `weight`, and derive the wrapped kernel's unset parameters from `data`."""
        check_non_negative(self.weight, "weight")
        super()._resolve_in_place(data, scale_mode)

    def prepare_samples(self, X: Samples) -> RescaledSamples:
        """Return `X` preprocessed for the wrapped kernel, and the factor √w for each sample."""
        return self.kernel.prepare_samples(X), np.full(X.shape[0], math.sqrt(self.weight))

    def get_learnable_params(self) -> ParamDict:
        """Return `weight` and the wrapped kernel's learnable parameters; none if `weight` is 0."""
        return {"weight": self.weight, **super().get_learnable_params()} if self.weight else {}

    @accepts_tensors
    def compute_gradient(self, X: Samples, Y: Samples, W: ArrayOrTensor) -> ParamDict:
        """Compute Σᵢⱼ W[i, j] ∂k(X[i], Y[j]) / ∂ log θ for each learnable parameter θ, by name."""
        weighted_sum = float(W.ravel() @ compute_matrix_like(self.kernel, X, Y, W).ravel())
        nested = compute_nested_gradient("kernel", self.kernel, X, Y, lambda: self.weight * W)
        return {"weight": self.weight * weighted_sum} | nested
