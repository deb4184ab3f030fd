"""Dual problems whose tolerance is relative to a function of the solution, such as the margin."""

import dataclasses
from collections.abc import Callable

import numpy as np

from mercer.gram.base import Gram
from mercer.gram.cached import add_row_cache
from mercer.solvers.dual.problem import DualProblem, DualSolution
from mercer.solvers.dual.solve import solve_dual
from mercer.solvers.limits import Limits

_RELATIVE_ROUNDING_ERROR = 4e-15  # of a float64 gradient, relative to the norm of its terms
_MIN_SIGNAL_RATIO = 10  # by this factor, a scale must exceed the gap and the rounding error


def solve_to_relative_gap(
    gram: Gram,
    problem: DualProblem,
    limits: Limits,
    get_scale: Callable[[DualSolution], float],
    max_scale: float = np.inf,
) -> tuple[DualSolution, float]:
    """Solve `problem` to ever smaller gaps, until one is below ``limits.tol`` times a scale.

    Parameters
    ----------
    gram, problem, limits
        As for `solve_dual`.
    get_scale : callable
        Maps a solution to the quantity to which the tolerance is relative.
    max_scale : float
        An upper limit on that scale.

    Returns
    -------
    solution : DualSolution
    scale : float
        The scale of the solution, or 0 if it cannot be distinguished from rounding error.
    """
    diagonal = np.abs(gram.diag())
    gram_float32 = add_row_cache(gram.to_float32(), limits.memory)
    n_iter = 0
    stage_tol = 1e-3 * float(np.abs(problem.start).max() * diagonal.mean()) or limits.tol
    stage_tol = min(stage_tol, limits.tol * max_scale)
    solution = None
    while True:
        stage_limits = dataclasses.replace(limits, tol=stage_tol, max_iter=limits.max_iter - n_iter)
        solution = solve_dual(gram, problem, stage_limits, gram_float32, solution)
        n_iter += solution.n_iter
        solution = dataclasses.replace(solution, n_iter=n_iter)
        gap = solution.gap
        scale = get_scale(solution)
        term_norm = float(np.sqrt(solution.beta**2 @ diagonal * diagonal.mean()))
        rounding_error = _RELATIVE_ROUNDING_ERROR * term_norm
        is_significant = scale > _MIN_SIGNAL_RATIO * max(gap, rounding_error)
        scale = min(scale, max_scale)
        if is_significant and gap < limits.tol * scale:
            return solution, scale
        if n_iter >= limits.max_iter:
            return solution, max(scale, gap)
        if not gap < stage_tol or stage_tol <= rounding_error or not gap:
            return solution, scale if is_significant else 0.0
        stage_tol = limits.tol * scale * 0.9 if is_significant else 1e-3 * gap
        stage_tol = max(stage_tol, rounding_error / 2)
