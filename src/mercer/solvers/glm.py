"""Generalized linear models by Newton's method: min ½ Σₖ‖fₖ‖² + Σᵢ costᵢ ℓ(yᵢ, f(xᵢ) + b)."""

import dataclasses
import functools

import numpy as np

from mercer.backends.arrays import Array
from mercer.gram.base import Gram
from mercer.gram.cached import add_tile_cache
from mercer.gram.examples import Examples
from mercer.gram.softmax import SoftmaxGram
from mercer.linalg.pivoted_cholesky import PivotedCholesky
from mercer.solvers.limits import Limits
from mercer.solvers.linear.shifted import ShiftedSystem
from mercer.solvers.linear.softmax import SoftmaxPreconditioner
from mercer.solvers.losses import Loss
from mercer.solvers.newton import (
    GlmIterate,
    GlmProblem,
    compute_working_response,
    minimize_by_newton,
)
from mercer.solvers.primal.solve import minimize_primal
from mercer.solvers.ridge import ExpansionSolution, solve_ridge

_MAX_NEWTON_STEPS = 200
_MIN_CURVATURE = 1e-10  # keeps the working response of a saturated row finite
# The tolerance of a Newton system. For one output, it is relative to the smallest gap so far.
_STEP_TOLERANCE = 1e-3
_INTERCEPT_VARIANCE_FACTOR = 100  # over the kernel's scale: a softmax's intercept is barely damped


def solve_glm(
    examples: Examples,
    loss: Loss,
    C: float,
    limits: Limits,
    with_coef: bool,
    fit_intercept: bool = True,
) -> ExpansionSolution:
    """Fit a penalized GLM, in the weights of the features if the Gram matrix is factored.

    Parameters
    ----------
    examples : Examples
    loss : Loss
        If it has several outputs, it must be the logistic loss.
    C : float
        The cost of a row is `C` times its weight.
    limits : Limits
        Its `tol` bounds the largest change in a prediction by the last Newton step.
    with_coef : bool
        Whether to return a coefficient for each row even if the Gram matrix is factored.
    fit_intercept : bool, default=True
    """
    data = examples.data
    if examples.rank:
        primal = minimize_primal(examples, loss, 1 / C, limits, fit_intercept)
        coef = None
        if with_coef:
            coef = (
                C
                * data.w[:, None]
                * loss.compute_negative_gradient(primal.compute_scores(data.X), data.y)
            )
        return ExpansionSolution(coef, primal.intercept, primal.gap, primal.n_iter, primal.weights)
    gram = add_tile_cache(data.X, limits.memory // 2)
    problem = _KernelGlmProblem(gram, loss, data.y, C * data.w, fit_intercept, limits)
    max_iter = min(limits.max_iter, _MAX_NEWTON_STEPS)
    gap, n_iter = minimize_by_newton(problem, limits.tol, max_iter, limits.report)
    return ExpansionSolution(problem.iterate.coef, problem.iterate.intercept, gap, n_iter)


class _KernelGlmProblem(GlmProblem):
    """A GLM with a coefficient for each row of `gram`, which starts from zero."""

    def __init__(
        self, gram: Gram, loss: Loss, y: Array, costs: Array, fit_intercept: bool, limits: Limits
    ) -> None:
        """Set up the `loss` on the targets `y`, with the row weights `costs`, from zero.

        `limits` supplies the memory limit of each Newton system.
        """
        zeros = np.zeros((gram.size, loss.n_outputs))
        super().__init__(loss, y, costs, GlmIterate(zeros, zeros[0], zeros, zeros))
        self._gram = gram
        self._fit_intercept = fit_intercept
        self._step_limits = Limits(_STEP_TOLERANCE, limits.memory)
        self._min_gap = 0.1  # so that the first steps are solved to 1e-4
        # The preconditioners of all softmax steps share this factor, and grow it.
        self._low_rank_factor = PivotedCholesky(gram, costs, np.random.default_rng(0))

    def solve_newton_system(self, previous_gap: float) -> GlmIterate:
        """Return the Newton step. `previous_gap`, the last step's size, tightens the tolerance."""
        self._min_gap = min(self._min_gap, previous_gap)
        if self.loss.n_outputs == 1:
            coef_step, intercept_step = self._solve_reweighted_ridge()
        else:
            coef_step, intercept_step = self._solve_softmax_system()
        product = self._gram @ coef_step
        return GlmIterate(coef_step, intercept_step, product + intercept_step, product)

    def _solve_reweighted_ridge(self) -> tuple[Array, Array]:
        """Return the steps in the coefficients and the intercept, for a loss with one output."""
        iterate = self.iterate
        y, curvature = compute_working_response(self.loss, iterate.scores, self.y, _MIN_CURVATURE)
        examples = Examples.from_gram(self._gram, y, self.weights * curvature[:, 0])
        limits = dataclasses.replace(self._step_limits, tol=_STEP_TOLERANCE * self._min_gap)
        solution = solve_ridge(examples, 1.0, self._fit_intercept, limits)
        return solution.coef - iterate.coef, solution.intercept - iterate.intercept

    def _solve_softmax_system(self) -> tuple[Array, Array]:
        """Return the steps in the coefficients and the intercepts, for a softmax.

        A large constant, `bias`, is added to the kernel in place of a free intercept.
        """
        gram = self._gram
        costs = self.weights
        coef, _, scores, _ = self.iterate
        P = self.loss.transform_scores(scores)
        residual = costs[:, None] * self.loss.compute_negative_gradient(scores, self.y) - coef
        max_curvature = max((costs @ (P * (1 - P))).max(), 1e-9)
        bias = _INTERCEPT_VARIANCE_FACTOR * (float(np.abs(gram.diag()).mean()) + 1 / max_curvature)
        softmax_gram = SoftmaxGram(gram, bias, P, costs)
        B = softmax_gram.apply_root_transpose(
            gram @ residual + bias * (coef + residual).sum(axis=0)
        )
        limits = self._step_limits
        build_preconditioner = functools.partial(
            SoftmaxPreconditioner, softmax_gram, self._low_rank_factor, limits.memory // 2
        )
        system = ShiftedSystem(softmax_gram, np.ones(P.size), limits, 1, build_preconditioner)
        U = system.solve(B.reshape(-1, 1)).X
        coef_step = residual - softmax_gram.apply_root(U.reshape(P.shape))
        return coef_step, bias * (coef + coef_step).sum(axis=0)
