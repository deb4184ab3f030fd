"""Linear systems (K + diag(shift)) X = B: Cholesky when small, conjugate gradients when large."""

import functools
import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, ArrayOrTensor
from mercer.backends.runtime import costs
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.device import MirroredArray, get_namespace, to_numpy
from mercer.backends.runtime.progress import compute_progress_fraction
from mercer.backends.runtime.threads import run_interruptibly
from mercer.gram.base import FactoredGram, Gram
from mercer.gram.cached import add_tile_cache
from mercer.linalg.cholesky import Cholesky, try_cholesky
from mercer.linalg.conjugate_gradients import conjugate_gradients
from mercer.linalg.eigen import eigh
from mercer.linalg.products import add_to_diagonal, dot
from mercer.solvers.limits import Limits
from mercer.solvers.linear.preconditioner import GrowablePreconditioner, LowRankPreconditioner

_EPS = float(np.finfo(np.float64).eps)
_MAX_ITERATIONS = 5000
_MAX_DEFINITE_GAP = 1e-3  # if conjugate gradients end above it, the system is taken as indefinite
_MIN_FLOAT32_SHIFT = 3e-8  # of the trace of K; float32's rounding error outweighs a smaller shift
# The factors by which one run of conjugate gradients can reduce the true residual.
_FLOAT32_REDUCTION = 2e-5
_FLOAT64_REDUCTION = 1e-13
_MIN_PRECONDITIONER_RANK = 64
_MAX_UNCHECKED_DIRECT_ROWS = 64  # so small a matrix is factorized whatever the memory limit


class LinearSolution(NamedTuple):
    """The solution of AX = B.

    Attributes
    ----------
    X : ndarray of shape (n, n_columns)
    gap : float
        The largest ‖B − AX‖ / ‖B‖ among the columns, in float64.
    n_iter : int
        The number of iterations. A direct solve counts as one.
    """

    X: Array
    gap: float
    n_iter: int


def solve_shifted(gram: Gram, shift: Array, B: Array, limits: Limits) -> LinearSolution:
    """Solve (`gram` + diag(`shift`)) X = `B`, to the tolerance and within the memory of `limits`.

    For repeated solves, use `ShiftedSystem`.
    """
    return ShiftedSystem(gram, shift, limits).solve(B)


def solve_definite(gram: Gram, shift: Array, B: Array, limits: Limits) -> Array:
    """Return X with (`gram` + diag(`shift`)) X = `B`, with no fallback for an indefinite system.

    `limits` holds the tolerance, the memory limit and the iteration limit.

    Raises
    ------
    numpy.linalg.LinAlgError
        If the system is not positive definite.
    """
    if _is_direct_cheaper(gram, B, limits, costs.CG_PASSES_IN_NEWTON):
        return Cholesky(_build_matrix(gram, shift)).solve(B)
    X, gap, _ = solve_shifted(gram, shift, B, limits)
    if not gap < _MAX_DEFINITE_GAP:
        raise np.linalg.LinAlgError(f"Conjugate gradients ended at a relative residual of {gap:g}.")
    return X


def estimate_solve_cost(gram: Gram, n_rows: int) -> float:
    """Estimate the nanoseconds that a badly conditioned system on `n_rows` rows of `gram` takes."""
    iterative_cost = costs.CG_PASSES_WORST_CASE * gram.estimate_product_cost(n_rows, n_rows) + 1e8
    return min(_estimate_direct_cost(gram, n_rows), iterative_cost)


class ShiftedSystem:
    """The matrix K + diag(shift), with the factor or the preconditioner that its solves have built.

    Iterations end at ‖R‖ ≤ tol ‖shift ∘ X‖, which bounds the relative error of X by tol. Rows are
    scaled to equal shifts for these norms. A singular system gets its least-squares solution.

    Parameters
    ----------
    gram : Gram
        K, of shape (n, n).
    shift : ndarray of shape (n,)
    limits : Limits
    n_solves : int, default=1
        The expected number of solves, which determines how much preparation is worthwhile.
    build_preconditioner : callable, optional
        Returns a preconditioner for the system's structure, in place of a `LowRankPreconditioner`.
    """

    def __init__(
        self,
        gram: Gram,
        shift: Array,
        limits: Limits,
        n_solves: int = 1,
        build_preconditioner: Callable[[], GrowablePreconditioner] | None = None,
    ) -> None:
        """Store the system `gram` + diag(`shift`), and the tolerance and memory of `limits`.

        `n_solves` is the expected number of solves. `build_preconditioner` replaces the default
        one.
        """
        self.gram = gram
        self._shift = shift
        self._limits = limits
        self._n_solves = n_solves
        self._build_preconditioner = build_preconditioner
        row_scales = np.sqrt(shift.min() / shift) if shift.min() > 0 else np.ones(1)
        self._row_scales = MirroredArray(row_scales[:, None])
        self._shift_column = MirroredArray(shift[:, None])
        self._direct_solver: Callable[[Array], Array] | None = None
        self._preconditioner: GrowablePreconditioner | None = None

    def solve(self, B: Array) -> LinearSolution:
        """Solve for the columns of `B`, of shape (n, n_columns), by the cheaper method."""
        column_scales = np.abs(B).max(axis=0)
        column_scales = np.where(column_scales > 0, column_scales, 1)
        n_passes = costs.CG_PASSES * self._n_solves**0.5
        if self._direct_solver or (
            not self._preconditioner and _is_direct_cheaper(self.gram, B, self._limits, n_passes)
        ):
            solution = self._solve_directly(B / column_scales)
        else:
            solution = self._solve_iteratively(B / column_scales)
        return solution._replace(X=solution.X * column_scales)

    def _compute_norms(self, V: ArrayOrTensor) -> Array:
        """Return the norm of each column of `V`, with its rows scaled, as a NumPy array."""
        return to_numpy(get_namespace(V).linalg.norm(V * self._row_scales.get_like(V), axis=0))

    def _multiply_shifted(self, gram: Gram, V: ArrayOrTensor) -> ArrayOrTensor:
        """Return (`gram` + diag(shift)) `V`, where `gram` is K in either precision."""
        product: ArrayOrTensor = gram @ V + self._shift_column.get_like(V) * V
        return product

    def _compute_tolerances(self, X: ArrayOrTensor, B_norms: Array) -> Array:
        """Return the residual norm at which each column of the solution `X` has converged."""
        shifted_norms = self._compute_norms(self._shift_column.get_like(X) * X)
        return np.maximum(self._limits.tol * np.minimum(shifted_norms, B_norms), 1e-14 * B_norms)

    def _solve_directly(self, B: Array, n_iter: int = 0) -> LinearSolution:
        """Solve for `B` by factorization, after `n_iter` iterations that are abandoned."""
        log_route("%d equations: a direct solve", len(B))
        self._preconditioner = None  # frees its memory for the factorization
        self._direct_solver = self._direct_solver or _build_direct_solver(self.gram, self._shift)
        X = self._direct_solver(B)
        residual_norms = self._compute_norms(B - self._multiply_shifted(self.gram, X))
        gaps = residual_norms / np.maximum(self._compute_norms(B), 1e-300)
        return LinearSolution(X, float(gaps.max()), n_iter + 1)

    def _prepare_iteration(self, B: Array) -> tuple[Gram, GrowablePreconditioner]:
        """Return K in the lowest precision that suffices, and the preconditioner for `B`."""
        memory = self._limits.memory
        if self._preconditioner is None:
            self.gram = add_tile_cache(self.gram, memory * 3 // 4)
        gram = self.gram
        allows_float32 = self._shift.min() > _MIN_FLOAT32_SHIFT * np.abs(gram.diag()).sum()
        working_gram = gram.to_float32() if allows_float32 else gram
        if self._preconditioner is None:
            if self._build_preconditioner:
                self._preconditioner = self._build_preconditioner()
            else:
                self._preconditioner = LowRankPreconditioner(gram, self._shift, memory)
            budget = 2 * self._n_solves**0.5 * _estimate_pass_cost(working_gram, B)
            rank = int(math.sqrt(budget / (gram.size * costs.MULTIPLY_COST)))
            self._preconditioner.increase_rank(max(_MIN_PRECONDITIONER_RANK, rank))
        return working_gram, self._preconditioner

    def _solve_iteratively(self, B: Array) -> LinearSolution:
        """Solve for `B` by runs of conjugate gradients, each on the residual of the last.

        The runs are in float32 for as long as that makes progress, and the residuals in float64.
        If convergence is slow, the preconditioner grows, or a direct solve takes over.
        """
        limits = self._limits
        working_gram, preconditioner = self._prepare_iteration(B)
        gram = self.gram
        n = gram.size
        log_route("%d equations: conjugate gradients, float32=%s", n, working_gram.is_low_precision)
        B = gram.to_native(B)
        B_norms = np.maximum(self._compute_norms(B), 1e-300)
        direct_cost = _estimate_direct_cost(gram, n) if 8 * n * n <= limits.memory else math.inf
        max_iter = min(limits.max_iter, _MAX_ITERATIONS)
        X = get_namespace(B).zeros_like(B)
        verified_X = X  # the last point whose residual was computed in float64
        residual = B
        gap = 1.0
        n_iter = 0
        while True:
            is_float32 = working_gram.is_low_precision
            reduction = _FLOAT32_REDUCTION if is_float32 else _FLOAT64_REDUCTION
            attainable_norms = reduction * self._compute_norms(residual)
            history: list[float] = []  # the smallest residual so far, over its tolerance
            should_grow = False
            step = 0 * X
            matvec = functools.partial(self._multiply_shifted, working_gram)
            iterates = conjugate_gradients(matvec, preconditioner, residual, is_float32)
            for step, residual in itertools.islice(iterates, int(max_iter - n_iter)):
                n_iter += 1
                tolerances = self._compute_tolerances(X + step, B_norms) / 2
                residual_norms = self._compute_norms(residual)
                if not (residual_norms > np.maximum(tolerances, attainable_norms)).any():
                    break
                history.append(min([float((residual_norms / tolerances).max()), *history[-1:]]))
                limits.report(compute_progress_fraction(1 / limits.tol, history[-1], 1.0))
                # Twice the rank about halves the remaining work. Do whichever is cheapest.
                iteration_cost = _estimate_pass_cost(working_gram, B) + preconditioner.rank * n
                remaining_cost = _estimate_remaining_iterations(history) * iteration_cost
                growth_cost = preconditioner.estimate_growth_cost(2 * preconditioner.rank)
                if min(remaining_cost, 2 * growth_cost) > direct_cost / 2:
                    del preconditioner, iterates
                    return self._solve_directly(to_numpy(B), n_iter)
                should_grow = remaining_cost > 2 * growth_cost
                if should_grow:
                    break
            X = X + step
            if should_grow:
                preconditioner.increase_rank(2 * preconditioner.rank)
                continue
            residual = B - self._multiply_shifted(gram, X)
            previous_gap = gap
            gap = float((self._compute_norms(residual) / B_norms).max())
            is_stalled = not gap < previous_gap / 10
            if n_iter < max_iter and not gap < previous_gap:  # undo the run
                X = verified_X
                gap = previous_gap
                residual = B - self._multiply_shifted(gram, X)
            converged = self._compute_norms(residual) <= self._compute_tolerances(X, B_norms)
            if converged.all() or n_iter >= max_iter or (is_stalled and not is_float32):
                return LinearSolution(to_numpy(X), gap, n_iter)
            if is_stalled:
                working_gram = gram
            verified_X = X


def _estimate_remaining_iterations(history: list[float]) -> float:
    """Estimate the iterations until the decreasing `history` reaches 1, at its recent rate.

    The estimate is 0 while `history` is too short to have a rate.
    """
    half = len(history) // 2
    if half < 3:
        return 0.0
    rate = math.log(history[-half - 1] / history[-1]) / half
    return min(math.log(max(history[-1], 1)) / max(rate, 1e-9), 30 * len(history))


def _estimate_direct_cost(gram: Gram, n_rows: int) -> float:
    """Estimate the nanoseconds to compute and factorize `n_rows` rows and columns of `gram`."""
    return n_rows * n_rows * (gram.entry_cost + 3 + n_rows * costs.MULTIPLY_COST / 6)


def _estimate_pass_cost(gram: Gram, B: ArrayOrTensor) -> float:
    """Estimate the nanoseconds that the product of `gram` with `B` takes."""
    n = gram.size
    column_cost = 0.0 if isinstance(gram, FactoredGram) else costs.EXTRA_VECTOR_COST * n * n
    extra_columns_cost = column_cost * (B.shape[1] - 1)
    return float(costs.PYTHON_PASS_COST + gram.estimate_product_cost(n, n) / 2 + extra_columns_cost)


def _is_direct_cheaper(gram: Gram, B: Array, limits: Limits, n_passes: float) -> bool:
    """Return whether factorizing `gram` is cheaper than `n_passes` products of it with `B`.

    It is False if the dense matrix would exceed ``limits.memory``.
    """
    n = gram.size
    fits_in_memory = 8 * n * n <= limits.memory or n <= _MAX_UNCHECKED_DIRECT_ROWS
    stored_entry_cost = costs.STORED_ENTRY_COST + costs.EXTRA_VECTOR_COST * B.shape[1]
    pass_cost = min(
        _estimate_pass_cost(gram, B), costs.PYTHON_PASS_COST + n * n * stored_entry_cost
    )
    factorization_cost = _estimate_direct_cost(gram, n) - n * n * gram.entry_cost
    return fits_in_memory and factorization_cost < n_passes * pass_cost


def _build_matrix(gram: Gram, shift: Array) -> ArrayOrTensor:
    """Return `gram` + diag(`shift`) as a new dense matrix, on the device if `gram` is there."""
    return add_to_diagonal(gram.compute_native_matrix(), shift)


def _build_direct_solver(gram: Gram, shift: Array) -> Callable[[Array], Array]:
    """Factorize `gram` + diag(`shift`), and return a function that solves for a right-hand side.

    The method is Cholesky if that is accurate, the inverse for an indefinite matrix, and otherwise
    the pseudo-inverse.
    """
    rounding_error = _EPS * np.abs(gram.diag())
    if factor := try_cholesky(_build_matrix(gram, shift), 100 * rounding_error):
        return factor.solve
    A = to_numpy(_build_matrix(gram, shift))
    if (shift > gram.size * rounding_error).all():  # indefinite, and hardly ever singular
        with suppress(np.linalg.LinAlgError):
            return functools.partial(dot, run_interruptibly(lambda: np.linalg.inv(A), len(A) ** 3))
    values, vectors = eigh(A)
    values[np.abs(values) <= 10 * _EPS * np.abs(values).max()] = np.inf
    return lambda B: dot(vectors, dot(vectors.T, B) / values[:, None])
