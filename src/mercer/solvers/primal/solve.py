"""Newton's method on the weights of features, with each step solved by conjugate gradients."""

import dataclasses
from collections.abc import Callable

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.progress import ignore_progress
from mercer.gram.examples import Examples
from mercer.linalg.conjugate_gradients import solve_by_conjugate_gradients
from mercer.solvers.limits import Limits
from mercer.solvers.losses import Loss
from mercer.solvers.newton import NewtonProblem, minimize_by_newton
from mercer.solvers.primal.normal_equations import draw_importance_weights
from mercer.solvers.primal.objective import ObjectiveEvaluation, PrimalObjective, PrimalSolution

_MAX_NEWTON_STEPS = 300
_MAX_CG_ITERATIONS = 500  # for one Newton step
_WARM_START_FRACTION = 1 / 8  # of the examples, on which an expensive problem is solved first
# Thresholds on the change in a prediction by one step.
_STABLE_HESSIAN_GAP = 0.03  # below it, the Hessian hardly changes and convergence should be fast
_SHORT_STEP_GAP = 1e-3  # below it, a step needs no line search


def minimize_primal(
    examples: Examples, loss: Loss, alpha: float, limits: Limits, fit_intercept: bool = True
) -> PrimalSolution:
    """Minimize ½ `alpha` ‖W‖² + Σᵢ wᵢ `loss`(yᵢ, zᵢW + b) over the features z of `examples`.

    b is 0 unless `fit_intercept`. The gap, which `limits.tol` bounds, is the largest change by the
    last Newton step in a score or, for the logistic loss, in a probability.
    """
    rank = examples.rank
    objective = PrimalObjective(examples, loss, alpha, fit_intercept)
    W = _compute_initial_weights(objective, limits)
    log_route("Newton steps on %d × %d features", examples.size, rank)
    problem = _PrimalNewtonProblem(objective, W, limits.memory)
    max_iter = min(limits.max_iter, _MAX_NEWTON_STEPS)
    gap, n_iter = minimize_by_newton(problem, limits.tol, max_iter, limits.report)
    return PrimalSolution(problem.W[:rank], problem.W[rank:].sum(axis=0), gap, n_iter)


def _compute_initial_weights(objective: PrimalObjective, limits: Limits) -> Array:
    """Return zeros or, where a pass is expensive, a rough solution on a sample of the examples.

    The result is a start for minimizing `objective`. `limits` supplies the solver's memory limit.
    """
    examples = objective.examples
    if not examples.streamed or examples.size < 16 * (2 * examples.rank + 2000):
        return objective.make_zero_weights()

    def sample_partition(partition: Dataset) -> tuple[Array, Array]:
        """Return the targets of `partition`, and weights that are zero outside a random sample."""
        w = partition.w
        n_draws = _WARM_START_FRACTION * len(w)
        return partition.y, draw_importance_weights(w, w, n_draws, partition.partition_index)

    penalties = objective.penalties
    loose_limits = dataclasses.replace(limits, tol=0.1, max_iter=15, report=ignore_progress)
    fit_intercept = len(penalties) > examples.rank
    sample = examples.map(sample_partition)
    solution = minimize_primal(sample, objective.loss, penalties[0], loose_limits, fit_intercept)
    return np.vstack([solution.weights, solution.intercept])[: len(penalties)]


class _PrimalNewtonProblem(NewtonProblem):
    """The minimization of `objective` from the weights `W`, within `memory` bytes.

    Products with the Hessian of streamed features are in float32 for as long as that converges.
    """

    def __init__(self, objective: PrimalObjective, W: Array, memory: int) -> None:
        """Evaluate `objective` at the start `W`. A preconditioner may use `memory` bytes."""
        self.W = W
        self._objective = objective
        self._memory = memory
        self._total_weight = objective.examples.reduce(lambda partition: partition.w.sum())
        self._float32 = objective.examples.streamed
        self._decrement = np.inf  # gᵀM⁻¹g, for the gradient g and the preconditioner M
        # Each evaluation is a pass over the examples, so they are cached by step length.
        self._evaluations = {0.0: objective.evaluate_at(W)}

    def compute_step(self, previous_gap: float) -> float:
        """Compute and store the Newton step, and return the largest change in a prediction by it.

        `previous_gap` is that value for the last step. It sets the tolerance of conjugate
        gradients, and whether the preconditioner is rebuilt.
        """
        objective = self._objective
        descent = self._evaluations[0.0].negative_gradient
        if previous_gap > _STABLE_HESSIAN_GAP or not objective.is_sampled:
            self._precondition = objective.build_preconditioner(
                self.W, self._memory, self._total_weight
            )
        previous_decrement = self._decrement
        self._decrement = float(np.vdot(descent, self._precondition(descent)))
        is_slow = previous_gap < _STABLE_HESSIAN_GAP and self._decrement > previous_decrement / 4
        self._float32 = self._float32 and not is_slow  # its rounding error limits the progress
        max_decrement = float(np.clip(previous_gap, 1e-3, 0.1)) ** 2 * self._decrement
        self._step, converged = self._solve_newton_system(descent, max_decrement)
        self._float32 = self._float32 and converged
        self._evaluations[1.0] = objective.evaluate_at(self.W + self._step, self.W)
        max_change = self._evaluations[1.0].max_change
        self.is_step_short = max_change < _SHORT_STEP_GAP and self.compute_slope(0.0) < 0
        # A step that conjugate gradients did not finish may be short far from the optimum.
        return max_change if converged else max(max_change, min(previous_gap, 1.0))

    def _solve_newton_system(self, descent: Array, max_decrement: float) -> tuple[Array, bool]:
        """Solve H step = `descent`, until the residual r has rᵀM⁻¹r ≤ `max_decrement`.

        H is the Hessian, M the preconditioner, and `descent` the negative gradient. Return the
        step, and whether it reached that tolerance.
        """

        def flatten_product(multiply: Callable[[Array], Array]) -> Callable[[Array], Array]:
            """Make `multiply` take W as one column, as the Hessian couples the outputs."""
            return lambda column: multiply(column.reshape(descent.shape)).reshape(-1, 1)

        precondition = flatten_product(self._precondition)
        solution = solve_by_conjugate_gradients(
            flatten_product(self._objective.make_hessian_product(self.W, self._float32)),
            precondition,
            descent.reshape(-1, 1),
            lambda residual: bool(np.vdot(residual, precondition(residual)) <= max_decrement),
            _MAX_CG_ITERATIONS,
            self._float32,
        )
        if not solution.n_iter:
            return self._precondition(descent), False
        return solution.X.reshape(descent.shape), solution.converged

    def _evaluate_at(self, length: float) -> ObjectiveEvaluation:
        """Return the cached objective and gradient at W plus `length` times the Newton step."""
        if length not in self._evaluations:
            self._evaluations[length] = self._objective.evaluate_at(self.W + length * self._step)
        return self._evaluations[length]

    def compute_value(self, length: float) -> float:
        """Compute the objective at W plus `length` times the Newton step."""
        return self._evaluate_at(length).value

    def compute_slope(self, length: float) -> float:
        """Compute the objective's derivative along the Newton step, at the step size `length`."""
        return -float(np.vdot(self._evaluate_at(length).negative_gradient, self._step))

    def take_step(self, length: float) -> None:
        """Add `length` times the Newton step to W."""
        self._evaluations = {0.0: self._evaluate_at(length)}
        self.W = self.W + length * self._step
