"""The binary classification problems, and the conversion of their solutions to machines."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.gram.base import Gram
from mercer.gram.examples import Examples
from mercer.solvers.dual.problem import DualProblem, DualSolution
from mercer.solvers.dual.relative import solve_to_relative_gap
from mercer.solvers.dual.small import SmallSolutions, solve_small_batch, tighten_tolerance
from mercer.solvers.dual.solve import solve_dual
from mercer.solvers.limits import Limits
from mercer.solvers.losses import SquaredHingeLoss
from mercer.solvers.lp import solve_one_norm
from mercer.solvers.primal.solve import minimize_primal
from mercer.svm.pairs import PairBatch
from mercer.svm.problems import build_nearest_hulls_problem, build_one_sided_problem

# In a batch, ν-SVC is solved before its margin is known. Relative to the mean of k(x, x), these are
# the margin that its tolerance assumes, and the smallest margin that it accepts.
_ASSUMED_MARGIN = 1e-2
_MIN_BATCH_MARGIN = 1e-6
_PRIMAL_TOL_DIVISOR = 100  # Newton's method gains the last digits in one more step


class NoMarginError(ValueError):
    """The classes overlap too much for a formulation, whose function is then zero."""


class Machine(NamedTuple):
    """One fitted function Σᵢ coefᵢ k(xᵢ, ·) + intercept, and the solution that it came from.

    Attributes
    ----------
    coef : ndarray of shape (n_samples,) or None
        None if the machine was solved for `weights`, or `MachineSet` holds the coefficients.
    gap : float
        The optimality gap that the solver reached.
    solution : DualSolution or None
        None if it is not retained for a warm start.
    weights : ndarray of shape (n_features,) or None
        The feature weights, if the solver computed them.
    """

    coef: Any
    intercept: float
    gap: float
    n_iter: int
    solution: Any = None
    weights: Array | None = None

    @classmethod
    def from_solution(cls, solution: DualSolution, gap_scale: float = 1.0) -> Machine:
        """Build the function of a dual `solution`; divide its optimality gap by `gap_scale`."""
        intercept = float(solution.offsets.mean())
        gap = solution.gap / gap_scale
        return cls(solution.beta, intercept, gap, solution.n_iter, solution, solution.weights)

    def scale_by(self, factor: float) -> Machine:
        """Return the machine whose function is `factor` times this one."""
        weights = None if self.weights is None else self.weights * factor
        return self._replace(
            coef=self.coef * factor, intercept=self.intercept * factor, weights=weights
        )


#: The last fit's solution for each machine, or None if solutions are neither used nor retained.
type WarmStarts = Sequence[DualSolution | None] | None


def get_warm_start(warm_starts: WarmStarts, machine_index: int = 0) -> DualSolution | None:
    """Return the previous solution of the SVM `machine_index` from `warm_starts`, or None."""
    return warm_starts[machine_index] if warm_starts and machine_index < len(warm_starts) else None


def solve_scaled(gram: Gram, problem: DualProblem, scale: float, limits: Limits) -> Machine:
    """Solve the dual `problem` on the Gram matrix `gram`, and return the fitted function.

    The tolerance in the solver's `limits`, and the reported optimality gap, are relative to
    `scale`, such as that of y.
    """
    solution = solve_dual(gram, problem, dataclasses.replace(limits, tol=limits.tol * scale))
    return Machine.from_solution(solution, scale)


class BinaryTask(NamedTuple):
    """The input of one binary classification problem, whose targets are ±1.

    Attributes
    ----------
    warm_start : DualSolution or None
        The solution from which to start.
    gram_float32 : Gram or None
        The float32 Gram matrix with its row cache, if it is shared with other tasks.
    """

    examples: Examples
    limits: Limits
    warm_start: DualSolution | None = None
    gram_float32: Gram | None = None


class PairSolutions(NamedTuple):
    """The machines of a `PairBatch`.

    `coef` has an entry for each variable of the batch, and the other fields one for each pair.
    """

    coef: Array
    intercepts: Array
    gaps: Array
    n_iter: Index


def _solve_batch(
    gram: Gram, batch: PairBatch, problem: DualProblem, tolerances: Array, limits: Limits
) -> SmallSolutions:
    """Solve `problem`, the concatenated duals of the pairs of classes in `batch`, in one call.

    `gram` is the Gram matrix of all the rows. Each pair stops at its entry of `tolerances`, or
    after ``limits.max_iter`` iterations.
    """
    return solve_small_batch(
        gram, batch.rows, batch.row_indices, problem, tolerances, limits.max_iter
    )


class Formulation(ABC):
    """An optimization problem that separates two classes."""

    is_dual = True

    @abstractmethod
    def solve_task(self, task: BinaryTask) -> Machine:
        """Fit the binary `task`, and return a function that is positive where the target is +1."""

    def solve_pairs(
        self, gram: Gram, batch: PairBatch, w: Array, limits: Limits
    ) -> PairSolutions | None:
        """Solve all the pairs of classes in `batch` at once, or return None if that is unsupported.

        `gram` is the Gram matrix of all the rows, and `w` holds the weight of each dual variable. A
        pair whose optimality gap is not below ``limits.tol`` must be solved again by `solve_task`.
        """
        return None


class DualFormulation(Formulation):
    """A formulation that is solved for a coefficient on each row."""

    def solve_task(self, task: BinaryTask) -> Machine:
        """Solve the dual of the binary `task`. The function is positive where the target is +1."""
        # With the first row positive, the order of the labels changes nothing, not even rounding.
        signs = task.examples.data.y
        return self._solve_dual(task, signs * signs[0], task.examples.data.w).scale_by(signs[0])

    @abstractmethod
    def _solve_dual(self, task: BinaryTask, signs: Array, w: Array) -> Machine:
        """Fit the rows of `task` with the targets `signs`, which are ±1, and the weights `w`."""


@dataclass
class SoftMargin(DualFormulation):
    """min ½‖f‖² + C Σᵢ wᵢ ξᵢ, or ξᵢ² if `squared`, with yᵢ (f(xᵢ) + b) ≥ 1 − ξᵢ."""

    C: float
    squared: bool = False

    def build_problem(self, signs: Array, w: Array, splits: Iterable[int] = ()) -> DualProblem:
        """Build the dual for the targets `signs`, which are ±1, and the sample weights `w`.

        If several problems are concatenated, `splits` holds the start index of each but the first.
        """
        return build_one_sided_problem(signs, signs, self.C * w, self.squared, splits)

    def _solve_dual(self, task: BinaryTask, signs: Array, w: Array) -> Machine:
        """Solve the C-SVM on the rows of `task`, with targets `signs` (±1) and weights `w`."""
        problem = self.build_problem(signs, w).apply_warm_start(task.warm_start)
        solution = solve_dual(task.examples.gram, problem, task.limits, task.gram_float32)
        return Machine.from_solution(solution)

    def solve_pairs(self, gram: Gram, batch: PairBatch, w: Array, limits: Limits) -> PairSolutions:
        """Solve the C-SVM for all the one-vs-one pairs of classes in `batch`, in one call.

        `gram` is the Gram matrix of all the rows, `w` the weight of each dual variable, and
        `limits` the solver's tolerance and iteration limit.
        """
        offsets = batch.pair_offsets
        problem = self.build_problem(batch.signs, w, offsets[1:-1])
        tolerances = tighten_tolerance(limits.tol, problem, np.diff(offsets))
        beta, gradient, gaps, n_iter = _solve_batch(gram, batch, problem, tolerances, limits)
        return PairSolutions(beta, problem.compute_offsets(beta, gradient), gaps, n_iter)


@dataclass
class OneNorm(DualFormulation):
    """min ‖α‖₁ + C Σᵢ wᵢ ξᵢ, with yᵢ (Σⱼ αⱼ k(xⱼ, xᵢ) + b) ≥ 1 − ξᵢ: a linear program."""

    C: float

    def _solve_dual(self, task: BinaryTask, signs: Array, w: Array) -> Machine:
        """Solve the 1-norm SVM on the rows of `task`, with targets `signs` (±1) and weights `w`."""
        # Its dual has the same linear term and bounds as that of the soft margin.
        problem = SoftMargin(self.C).build_problem(signs, w)
        return Machine.from_solution(solve_one_norm(task.examples.gram, problem, task.limits))


@dataclass
class NearestHulls(DualFormulation):
    """The nearest points of the classes' convex hulls, scaled to a margin of 1.

    With `nu` the hulls are reduced, which is ν-SVC. Without it, this is the hard margin.
    """

    nu: float | None = None

    def build_problem(self, signs: Array, w: Array, offsets: Index) -> DualProblem:
        """Build the concatenated duals for the targets `signs`, which are ±1, and weights `w`.

        Problem i has the variables ``offsets[i]:offsets[i + 1]``, with its positive rows first.
        """
        if self.nu is None:
            return build_nearest_hulls_problem(signs, np.full(len(w), np.inf), np.ones(1))
        sizes = np.diff(offsets)
        mean_weights = np.add.reduceat(w, offsets[:-1]) / sizes
        bounds = w / np.repeat(mean_weights, sizes)
        return build_nearest_hulls_problem(signs, bounds, self.nu * sizes / 2)

    def _solve_dual(self, task: BinaryTask, signs: Array, w: Array) -> Machine:
        """Solve ν-SVC, or the hard margin, on `task`, with targets `signs` (±1) and weights `w`.

        The function is scaled to a margin of 1. Raise NoMarginError if the margin is zero.
        """
        order = np.argsort(-signs, kind="stable")
        problem = self.build_problem(signs[order], w[order], np.array([0, len(w)]))
        solution, margin = solve_to_relative_gap(
            task.examples.gram.reindex_rows(order),
            problem.apply_warm_start(task.warm_start),
            task.limits,
            lambda solution: (solution.offsets[1] - solution.offsets[0]) / 2,
        )
        if not margin and self.nu is None:
            raise NoMarginError(
                "The classes cannot be separated with this kernel, to the precision of float64, "
                "so there is no hard margin. Use a finite C."
            )
        if not margin:
            raise NoMarginError(
                f"nu={self.nu} is too small for these data: the classes overlap by more than that "
                "fraction, so the margin and the decision function are zero. Raise nu."
            )
        coef = solution.beta[np.argsort(order)]
        return Machine.from_solution(solution, margin)._replace(coef=coef).scale_by(1 / margin)

    def solve_pairs(
        self, gram: Gram, batch: PairBatch, w: Array, limits: Limits
    ) -> PairSolutions | None:
        """Solve ν-SVC for all the pairs of classes in `batch`. Return None for the hard margin.

        `gram` is the Gram matrix of all the rows, `w` the weight of each dual variable, and
        `limits` the solver's tolerance and iteration limit. Each function is scaled to a margin of
        1.
        """
        if self.nu is None:
            return None
        problem = self.build_problem(batch.signs, w, batch.pair_offsets)
        sizes = np.diff(batch.pair_offsets)
        scale = np.abs(gram.diag()[batch.rows]).mean()
        tolerances = tighten_tolerance(_ASSUMED_MARGIN * limits.tol * scale, problem, sizes)
        beta, gradient, gaps, n_iter = _solve_batch(gram, batch, problem, tolerances, limits)
        lower, upper = problem.compute_offsets(beta, gradient).reshape(-1, 2).T
        margins = (upper - lower) / 2
        # A NaN gap sends the pair to `solve_task`, which can tell a small margin from zero.
        margins[~(margins > _MIN_BATCH_MARGIN * scale)] = np.nan
        intercepts = (upper + lower) / 2 / margins
        return PairSolutions(beta / np.repeat(margins, sizes), intercepts, gaps / margins, n_iter)


@dataclass
class PrimalSquaredHinge(Formulation):
    """`SoftMargin` with squared losses, solved for feature weights, in memory or on Dask."""

    C: float
    is_dual = False

    def solve_task(self, task: BinaryTask) -> Machine:
        """Minimize the squared hinge loss of the binary `task` over the feature weights."""
        limits = dataclasses.replace(task.limits, tol=task.limits.tol / _PRIMAL_TOL_DIVISOR)
        W, b, gap, n_iter = minimize_primal(task.examples, SquaredHingeLoss(), 0.5 / self.C, limits)
        return Machine(None, b[0], gap, n_iter, weights=W[:, 0])
