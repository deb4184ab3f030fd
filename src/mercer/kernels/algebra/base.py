"""Base classes and shared functions of the composite kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mercer.backends.arrays import Array, ArrayOrTensor, PreparedSamples, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.tiles.base import Tiles
from mercer.backends.tiles.combined import ScaledTiles
from mercer.kernels.base import Kernel, ScaleMode
from mercer.kernels.device_gradient import dispatch_gradient
from mercer.kernels.parameters import ParamDict
from mercer.kernels.samples import to_canonical

#: The prepared samples of the wrapped kernel, and the factor s(x) of each sample.
type RescaledSamples = tuple[PreparedSamples, Array]


class WrapperKernel(Kernel):
    """A kernel that is a function of one other, its attribute `kernel`."""

    kernel: Kernel

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate the wrapped kernel, and derive its unset parameters from `data`."""
        self.kernel = self.kernel.resolve_params(data, scale_mode)

    def prepare_samples(self, X: Samples) -> PreparedSamples:
        """Preprocess the samples `X` as the wrapped kernel requires."""
        return self.kernel.prepare_samples(X)


class ForwardingKernel(WrapperKernel):
    """A wrapper that exposes the wrapped kernel's parameters, as in ``(2 * RBF(0.1)).gamma``."""

    def __getattr__(self, name: str) -> Any:
        """Return the public attribute `name` of the wrapped kernel, through nested wrappers."""
        inner = vars(self).get("kernel")
        while isinstance(inner, Kernel) and name[0] != "_":
            if name in vars(inner):
                return vars(inner)[name]
            inner = inner.kernel if isinstance(inner, ForwardingKernel) else None
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class RescaledKernel(WrapperKernel):
    """s(x) k(x, y) s(y). A subclass computes s while it prepares the samples."""

    def build_tiles(self, X: RescaledSamples, Y: RescaledSamples) -> Tiles:
        """Return s(x) k(x, y) s(y) as a lazy matrix. `X` and `Y` are pairs (samples, factors s)."""
        inner_x, factors_x = X
        inner_y, factors_y = Y
        return ScaledTiles(self.kernel.build_tiles(inner_x, inner_y), factors_x, factors_y)

    def compute_diagonal(self, X: RescaledSamples) -> Array:
        """Compute s(x)² k(x, x) for each sample. `X` is a pair (prepared samples, factors s)."""
        inner, factors = X
        return np.asarray(factors * self.kernel.compute_diagonal(inner) * factors)

    def compute_features(self, X: RescaledSamples) -> Samples | None:
        """Return s(x) φ(x), or None if the feature map φ is unknown. `X` is (samples, s)."""
        inner, factors = X
        Z = self.kernel.compute_features(inner)
        return None if Z is None else to_canonical(Z * factors[:, None])


def compute_nested_gradient(
    attribute: str,
    sub_kernel: Kernel,
    X: Samples,
    Y: Samples,
    get_weights: Callable[[], ArrayOrTensor],
) -> ParamDict:
    """Compute the gradient of `sub_kernel`, with keys prefixed by its `attribute` in the parent.

    `get_weights` returns the weight of each pair of `X` and `Y`. It may compute a Gram matrix, so
    it is called only if `sub_kernel` has learnable parameters.
    """
    gradient = (
        dispatch_gradient(sub_kernel, X, Y, get_weights())
        if sub_kernel.get_learnable_params()
        else {}
    )
    return {f"{attribute}__{name}": value for name, value in gradient.items()}


def format_operand(kernel: Kernel, *lower_precedence: type) -> str:
    """Return the repr of `kernel` on one line, parenthesized if it is of a given class.

    `lower_precedence` lists the kernel classes whose operators bind less tightly than the caller's.
    """
    text = " ".join(repr(kernel).split())
    return f"({text})" if isinstance(kernel, lower_precedence) else text
