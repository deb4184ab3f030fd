"""Checks for a kernel that you have written."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from mercer.backends.arrays import Input
from mercer.kernels import Function, Kernel
from mercer.scikit_learn import safe_indexing

__all__ = ["check_kernel"]

_MIN_FLOAT32_TOL = 1e-5  # the relative accuracy that kernels promise for float32 output


def check_kernel(
    kernel: Kernel | Callable[..., ArrayLike],
    samples: Input,
    *,
    definite: bool = True,
    tol: float = 1e-8,
) -> None:
    """Check that K = Kᵀ, diag(K) = ``kernel.diag`` and K ⪰ 0 for the Gram matrix K of `samples`.

    It also checks that a value does not depend on the other samples in its batch.

    Parameters
    ----------
    kernel : Kernel or callable
        The kernel to check.
    samples : array-like
        A few dozen are enough.
    definite : bool, default=True
        Whether to require that no eigenvalue is negative.
    tol : float, default=1e-8
        The error allowed, relative to the largest entry or eigenvalue. It is at least 1e-5 for
        float32 samples.

    Raises
    ------
    AssertionError
        If a property fails. The message names it and gives the error.
    """
    kernel = kernel if isinstance(kernel, Kernel) else Function(kernel)
    K = kernel(samples, samples)
    tol = max(tol, _MIN_FLOAT32_TOL if K.dtype == np.float32 else 0)
    half = slice((len(K) + 1) // 2)
    differences = {
        "is not symmetric": K - K.T,
        "has a diag that differs from its matrix": K.diagonal() - kernel.diag(samples),
        "depends on the batch": K[half] - kernel(safe_indexing(samples, half), samples),
    }
    for failure, difference in differences.items():
        if (error := np.abs(difference).max()) > tol * np.abs(K).max():
            raise AssertionError(f"{kernel!r} {failure}: entries are in error by {error:.3g}.")
    eigenvalues = np.linalg.eigvalsh(K.astype(np.float64))
    if definite and eigenvalues[0] < -tol * np.abs(eigenvalues).max():
        raise AssertionError(
            f"{kernel!r} is not positive semi-definite: it has the eigenvalue {eigenvalues[0]:.3g}."
        )
