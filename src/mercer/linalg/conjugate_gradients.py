"""Preconditioned conjugate gradients, on several right-hand sides at once."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mercer.backends.arrays import ArrayOrTensor
from mercer.backends.runtime.device import get_namespace

# The iteration has diverged once rᵀM⁻¹r exceeds its minimum so far by this factor.
_MAX_GROWTH = 1e14
_MAX_LOW_PRECISION_GROWTH = 1e4
_NEGLIGIBLE_ENERGY = 1e-20  # of the initial rᵀM⁻¹r; a column below it has converged

#: Multiplies a fixed matrix with a matrix of column vectors.
type MatrixProduct = Callable[[ArrayOrTensor], ArrayOrTensor]


class IterativeSolution(NamedTuple):
    """An approximate solution X of AX = B, with its residual B − AX as the recurrence has it."""

    X: ArrayOrTensor
    residual: ArrayOrTensor
    n_iter: int
    converged: bool


def solve_by_conjugate_gradients(
    matvec: MatrixProduct,
    precondition: MatrixProduct,
    B: ArrayOrTensor,
    has_converged: Callable[[ArrayOrTensor], bool],
    max_iter: int,
    low_precision: bool = False,
) -> IterativeSolution:
    """Solve AX = B from X = 0, for a symmetric positive definite A.

    Parameters
    ----------
    matvec : callable
        Multiplies with A.
    precondition : callable
        Multiplies with an approximation of A⁻¹.
    B : ndarray or tensor of shape (n, n_columns)
    has_converged : callable
        Takes the residual after each iteration, and returns whether to stop.
    max_iter : int
        The maximum number of iterations.
    low_precision : bool, default=False
        Whether `matvec` computes in float32. See `conjugate_gradients`.
    """
    solution = IterativeSolution(get_namespace(B).zeros_like(B), B, 0, False)
    iterates = conjugate_gradients(matvec, precondition, B, low_precision)
    for n_iter, (X, residual) in enumerate(itertools.islice(iterates, max_iter), 1):
        solution = IterativeSolution(X, residual, n_iter, bool(has_converged(residual)))
        if solution.converged:
            break
    return solution


def conjugate_gradients(
    matvec: MatrixProduct, precondition: MatrixProduct, B: ArrayOrTensor, low_precision: bool
) -> Iterator[tuple[ArrayOrTensor, ArrayOrTensor]]:
    """Yield X and the residual B − AX after each iteration, until the iteration diverges.

    `matvec` multiplies with A, and `precondition` with an approximation M⁻¹ of its inverse. If
    `low_precision`, the iteration ends at the first sign that the rounding error of `matvec`
    exceeds the smallest eigenvalue of A. If `B` is a tensor, so are all the vectors.
    """
    xp = get_namespace(B)
    max_growth = _MAX_LOW_PRECISION_GROWTH if low_precision else _MAX_GROWTH
    X = xp.zeros_like(B)
    residual = B
    direction = precondition(residual)
    energy = dot_columns(residual, direction)  # rᵀM⁻¹r for each column
    min_energy = abs(energy)
    negligible_energy = _NEGLIGIBLE_ENERGY * min_energy
    while True:
        product = matvec(direction)
        curvature = dot_columns(direction, product)
        if low_precision and ((curvature < 0) & (abs(energy) > negligible_energy)).any():
            return
        step_length = _divide_or_zero(energy, curvature)
        X = X + step_length * direction
        residual = residual - step_length * product
        yield X, residual
        preconditioned = precondition(residual)
        # The Polak-Ribière formula tolerates rounding error.
        beta = -_divide_or_zero(step_length * dot_columns(preconditioned, product), energy)
        direction = preconditioned + beta * direction
        energy = dot_columns(residual, preconditioned)
        min_energy = xp.clip(abs(energy), negligible_energy, min_energy)
        if not (abs(energy) <= max_growth * min_energy).all():
            return


def dot_columns(A: ArrayOrTensor, B: ArrayOrTensor) -> ArrayOrTensor:
    """Return the dot product of each column of `A` with the same column of `B`."""
    products: ArrayOrTensor = get_namespace(A).einsum("ij,ij->j", A, B)
    return products


def _divide_or_zero(numerator: ArrayOrTensor, denominator: ArrayOrTensor) -> ArrayOrTensor:
    xp = get_namespace(numerator)
    is_nonzero = denominator != 0
    ratio: ArrayOrTensor = xp.where(is_nonzero, numerator, 0) / xp.where(is_nonzero, denominator, 1)
    return ratio
