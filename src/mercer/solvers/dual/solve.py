"""The dual solver: working sets while they make progress, and Newton steps where they are slow."""

import dataclasses
import math

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime import costs
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.progress import ignore_progress
from mercer.gram.base import FactoredGram, Gram, is_streamed
from mercer.gram.cached import add_row_cache
from mercer.gram.features import build_feature_gram
from mercer.gram.repeated import PerClassGram, RepeatedGram
from mercer.solvers.dual.certificate import Certificate
from mercer.solvers.dual.coordinates import descend_by_coordinates
from mercer.solvers.dual.descent import optimize_working_sets
from mercer.solvers.dual.newton import estimate_newton_cost, run_newton, run_newton_from_weights
from mercer.solvers.dual.problem import DualProblem, DualProgress, DualSolution
from mercer.solvers.dual.small import solve_small_batch, tighten_tolerance
from mercer.solvers.dual.smo import TOLERANCE_MARGIN
from mercer.solvers.limits import Limits

_MAX_NEWTON_ATTEMPTS = 3
_FLOAT32_GAP_REDUCTION = 1e-5  # the most that float32 reduces the gap between two certificates
_MAX_FLOAT32_ERROR = 0.2  # of the gap before a descent; with a larger error, float64 takes over
_N_VERIFIED_ROWS = 64  # on which an estimate of the initial gradient is checked
_COARSE_TOL_FACTOR = 50  # on `tol`, for the subsample that starts Newton's method


def solve_dual(
    gram: Gram,
    problem: DualProblem,
    limits: Limits,
    gram_float32: Gram | None = None,
    previous: DualSolution | None = None,
) -> DualSolution:
    """Solve `problem` to a float64 KKT gap below ``limits.tol``, or as far as rounding allows.

    Parameters
    ----------
    gram : Gram
        K, in float64.
    problem : DualProblem
    limits : Limits
        The tolerance, the memory budget and the iteration limit.
    gram_float32 : Gram, optional
        The float32 matrix behind its row cache, if the caller shares that between problems.
    previous : DualSolution, optional
        A solution of this same problem to a looser tolerance, from which to resume.
    """
    if is_streamed(gram) and (solution := _solve_coarse_to_fine(gram, problem, limits, previous)):
        return solution
    beta = (previous.beta if previous else problem.start).copy()
    n_samples = gram.inner.size if isinstance(gram, RepeatedGram) else gram.size
    tol = float(tighten_tolerance(limits.tol, problem, n_samples))
    if solution := _try_small_solver(gram, problem, beta, tol, limits):
        return solution

    progress = DualProgress(limits)
    gram_float32 = gram_float32 or add_row_cache(gram.to_float32(), limits.memory)
    log_route(
        "%d dual variables: working sets, float32=%s", gram.size, gram_float32.is_low_precision
    )
    certificate = Certificate(gram, problem, previous)
    if features := gram.get_sparse_features():
        log_route("%d dual variables: coordinate descent", gram.size)
        beta = descend_by_coordinates(*features, gram.diag(), problem, beta, tol, progress)
        gap = certificate.certify_gap(beta, gram)
        gradient = certificate.gradient
    else:
        gradient = previous.gradient if previous else _estimate_gradient(gram_float32, problem)
        gap = problem.compute_gap(beta, gradient)
        if gap < 2 * tol or not progress.remaining_iterations or not np.isfinite(gradient).all():
            gap = certificate.certify_gap(beta, gram_float32, gradient)
            gradient = certificate.gradient

    n_newton_attempts = 0
    work_at_last_attempt = 0.0

    def prefers_smo(n_free: int) -> bool:
        """Return whether SMO has cost less than Newton would, times 4 for each failed attempt."""
        budget = 4.0**n_newton_attempts * estimate_newton_cost(gram, n_free)
        return progress.work - work_at_last_attempt < budget

    while gap >= tol and progress.remaining_iterations:
        estimate = gradient.copy()
        initial_gap = gap
        min_gap = _FLOAT32_GAP_REDUCTION * gap if gram_float32.is_low_precision else 0
        stage_tol = max(TOLERANCE_MARGIN * tol, min_gap)
        converged = optimize_working_sets(
            gram_float32, problem, beta, estimate, stage_tol, progress, prefers_smo
        )
        gap = certificate.certify_gap(beta, gram_float32, estimate)
        gradient = certificate.gradient
        progress.work += 1e5  # nanoseconds, so that SMO's budget runs out even if no round ran
        is_free = problem.is_free(beta)
        if gram_float32.is_low_precision:
            error = np.abs(estimate - gradient)[is_free].max(initial=0)
            if not error < _MAX_FLOAT32_ERROR * initial_gap:
                gram_float32 = add_row_cache(gram, limits.memory)
        if gap < tol or not progress.remaining_iterations:
            break
        if converged and prefers_smo(int(is_free.sum())):
            continue
        if n_newton_attempts == _MAX_NEWTON_ATTEMPTS or (n_newton_attempts and gap < limits.tol):
            break

        log_route("%d dual variables: Newton steps, from a gap of %.2g", gram.size, gap)
        if solution := run_newton(gram, problem, beta, gradient, tol, progress):
            if solution.weights is not None and solution.gap < limits.tol:
                return solution
            beta = solution.beta
            certificate = Certificate(gram, problem)
            gap = certificate.certify_gap(beta, gram_float32, solution.gradient)
            gradient = certificate.gradient
        n_newton_attempts += 1
        work_at_last_attempt = progress.work
    offsets = problem.compute_offsets(beta, gradient)
    return DualSolution(
        beta, gradient, offsets, gap, progress.n_iter, gradient_error=certificate.gradient_error
    )


def _try_small_solver(
    gram: Gram, problem: DualProblem, start: Array, tol: float, limits: Limits
) -> DualSolution | None:
    """Solve `problem` from `start` in one compiled call, to a KKT violation below `tol`.

    Return None if it ends above `tol`, or if `gram` is too large for this solver or for the memory
    in `limits`.
    """
    max_size = min(costs.SMALL_DUAL_MAX_VARIABLES, math.sqrt(limits.memory / 16))
    if gram.size > max_size or isinstance(gram, PerClassGram):
        return None
    rows = gram.get_all_indices()
    problem = dataclasses.replace(problem, start=start)
    beta, gradient, gaps, n_steps = solve_small_batch(
        gram, rows, rows, problem, np.array([tol]), limits.max_iter
    )
    if not gaps[0] < tol:
        return None
    log_route("%d dual variables: SMO on the whole matrix", gram.size)
    offsets = problem.compute_offsets(beta, gradient)
    return DualSolution(beta, gradient, offsets, float(gaps[0]), int(n_steps[0]))


def _estimate_gradient(gram: Gram, problem: DualProblem) -> Array:
    """Return the gradient at ``problem.start``, accurately enough to begin a descent."""
    beta = problem.start
    all_indices = gram.get_all_indices()
    if not len(support := np.flatnonzero(beta)):
        return problem.target

    def compute_gradient(rows: Index) -> Array:
        """Return the dual gradient at `beta`, for the variables `rows`."""
        product = gram.matmul(beta[support], rows, support)
        return np.asarray(problem.target[rows] - problem.ridge[rows] * beta[rows] - product)

    if (estimate := problem.gradient_estimate) is not None:
        subset = all_indices[:: 1 + gram.size // _N_VERIFIED_ROWS]
        error = np.abs(estimate[subset] - compute_gradient(subset)).max()
        if error < 1e-3 * problem.compute_gap(beta, estimate):
            return estimate
    return compute_gradient(all_indices)


def _solve_coarse_to_fine(
    gram: FactoredGram, problem: DualProblem, limits: Limits, start: DualSolution | None
) -> DualSolution | None:
    """Take Newton steps from `start` or, if it has no weights, from the solution on a subsample.

    This is for a `gram` whose factor is recomputed at each use, where each round of SMO would cost
    a pass over all rows, as a Newton step does. `limits` holds the tolerance and the memory limit.
    Return None if Newton's method fails.
    """
    log_route("%d dual variables: Newton steps, from the solution on a sample", gram.size)
    if start is None or start.weights is None:
        # A subsample of this size has its features stored. A larger one is streamed, recursively.
        n_stored = max(min(4 * gram.rank + 4000, limits.memory // (16 * gram.rank)), 500)
        n_sampled = gram.size // 8 if gram.size > 16 * n_stored else n_stored
        is_sampled = np.zeros(gram.size, bool)
        is_sampled[np.random.default_rng(0).permutation(gram.size)[:n_sampled]] = True
        is_sampled[problem.group_indptr[:-1]] = True  # no group may be empty
        rows = np.flatnonzero(is_sampled)
        coarse = (
            gram.take(rows)
            if len(rows) > 1.5 * n_stored
            else build_feature_gram(gram.compute_factor(rows))
        )
        loose = dataclasses.replace(
            limits, tol=_COARSE_TOL_FACTOR * limits.tol, report=ignore_progress
        )
        start = solve_dual(coarse, problem.subsample_variables(rows), loose)
        if start.weights is None:
            start = dataclasses.replace(
                start, weights=gram.apply_factor_transpose(start.beta, rows)
            )
    assert start.weights is not None
    return run_newton_from_weights(
        gram, problem, start.weights, start.offsets, DualProgress(limits)
    )
