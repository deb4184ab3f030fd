"""Kernel gradients whose weight matrix may be a tensor on a GPU."""

from collections.abc import Callable

import numpy as np

from mercer.backends.arrays import ArrayOrTensor, Samples
from mercer.backends.runtime.device import is_tensor, to_numpy
from mercer.kernels.base import Kernel
from mercer.kernels.parameters import ParamDict

_tensor_gradients: set[Callable[..., ParamDict]] = set()


def accepts_tensors[F: Callable[..., ParamDict]](method: F) -> F:
    """Mark an override of `Kernel.compute_gradient` as accepting a tensor for its weights W."""
    _tensor_gradients.add(method)
    return method


def dispatch_gradient(kernel: Kernel, X: Samples, Y: Samples, W: ArrayOrTensor) -> ParamDict:
    """Return the gradient of `kernel`, with `W` copied to the host unless it accepts tensors."""
    is_accepted = type(kernel).compute_gradient in _tensor_gradients
    return kernel.compute_gradient(X, Y, W if is_accepted else to_numpy(W))


def compute_matrix_like(kernel: Kernel, X: Samples, Y: Samples, W: ArrayOrTensor) -> ArrayOrTensor:
    """Compute the Gram matrix of `kernel` between `X` and `Y`, as a tensor if `W` is one."""
    if not is_tensor(W):
        return kernel.compute_matrix(X, Y)
    tiles = kernel.build_tiles(kernel.prepare_samples(X), kernel.prepare_samples(Y))
    return tiles.compute_device_block(np.arange(X.shape[0]), np.arange(Y.shape[0]))
