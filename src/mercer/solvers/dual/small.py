"""Batches of small dual problems, solved in float64 by one compiled call."""

from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime import costs
from mercer.gram.base import Gram
from mercer.solvers.dual.compiled import get_batch_solver
from mercer.solvers.dual.problem import DualProblem

_MAX_TINY_SIZE = 100  # variables; so few are solved almost to rounding error at no extra cost


class SmallSolutions(NamedTuple):
    """The solutions of a batch of problems.

    Attributes
    ----------
    beta, gradient : ndarray of shape (n_variables,)
        The variables of all the problems, concatenated, and their gradient.
    gaps : ndarray of shape (n_problems,)
        Each problem's KKT gap, or NaN if it diverged.
    n_steps : ndarray of shape (n_problems,)
        Each problem's number of SMO steps.
    """

    beta: Array
    gradient: Array
    gaps: Array
    n_steps: Index


def tighten_tolerance(tol: float, problem: DualProblem, sizes: Array | int) -> Array:
    """Return each problem's KKT tolerance: `tol`, or far less if the problem is tiny.

    `sizes` counts the samples of each problem in the batch `problem`, whose targets set the scale.
    """
    tight_tol = min(tol, 1e-10 * max(np.ptp(problem.target), 1e3 * tol))
    return np.where(sizes <= _MAX_TINY_SIZE, tight_tol, tol)


def get_max_small_size(gram: Gram, max_bytes: int) -> int:
    """Return the most variables of a problem on `gram` for `solve_small_batch`, in `max_bytes`."""
    max_size = (
        costs.COMPILED_DUAL_MAX_VARIABLES
        if gram.get_row_source()
        else costs.SMALL_DUAL_MAX_VARIABLES
    )
    return int(min(max_size, (max_bytes / 16) ** 0.5))  # two float64 matrices


def solve_small_batch(
    gram: Gram,
    rows: Index,
    positions: Index,
    problem: DualProblem,
    tolerances: Array,
    max_iter: float,
) -> SmallSolutions:
    """Solve a batch of independent problems. One on which SMO is slow is left with a large gap.

    Parameters
    ----------
    gram : Gram
    rows : ndarray of int
        The rows of `gram` that any of the problems use.
    positions : ndarray of shape (n_variables,)
        Variable t belongs to row ``rows[positions[t]]``.
    problem : DualProblem
        The problems, concatenated. Each has the same number of groups.
    tolerances : ndarray of shape (n_problems,)
        The gap to reach in each problem.
    max_iter : float
        The most SMO steps for each problem. It may be infinite.
    """
    n_problems = len(tolerances)
    beta = problem.start.copy()
    solutions = SmallSolutions(
        beta, np.empty(len(beta)), np.empty(n_problems), np.zeros(n_problems, np.intp)
    )
    vectors = problem.target, problem.low, problem.high, problem.ridge
    arguments = *vectors, problem.group_indptr, tolerances, int(min(max_iter, 2**62)), *solutions
    max_dense_size = (
        costs.SHARED_DUAL_MAX_VARIABLES * n_problems
        if n_problems > 1
        else costs.SMALL_DUAL_MAX_VARIABLES
    )
    is_large = len(beta) > max_dense_size and len(rows) > costs.SHARED_DUAL_MAX_ROWS
    if is_large and (source := gram.get_row_source()):
        get_batch_solver("lazy")(None, source, source.samples[rows[positions]], *arguments)
    else:
        get_batch_solver("dense")(gram.compute_block(rows, rows), None, positions, *arguments)
    return solutions
