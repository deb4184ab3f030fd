"""The damped Newton iteration for smooth losses: its line search and its stopping rule.

A `NewtonProblem` supplies the solution of the Newton system, which is all that differs between
a GLM on a Gram matrix, a GLM on streamed features, and the mode of a Laplace approximation.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.runtime.progress import (
    ProgressCallback,
    compute_progress_fraction,
    ignore_progress,
)
from mercer.solvers.losses import Loss

# The line search's thresholds are fractions of the rate of descent at the start of the step.
_FULL_STEP_SLOPE = 0.1  # the full step is taken if the slope at its end is below this,
_FULL_STEP_DECREASE = 0.2  # or if it lowers the objective by more than this
_SLOPE_TOLERANCE = 0.2  # a shorter step is taken once the absolute slope is below this
_MAX_LINE_SEARCH_STEPS = 40
_SHORT_SCORE_STEP = 0.1  # the quadratic model is accurate if no score changes by more


class NewtonProblem(ABC):
    """An objective to minimize, with a current iterate and the Newton step from it.

    Attributes
    ----------
    is_step_short : bool
        Whether the step is so short that it needs no line search. `compute_step` sets it.
    """

    is_step_short = False

    @abstractmethod
    def compute_step(self, previous_gap: float) -> float:
        """Compute and store the Newton step, and return its size, which is the optimality gap.

        `previous_gap` is the size of the last step, or infinity. An iterative solver can choose
        its tolerance by it.
        """

    @abstractmethod
    def compute_value(self, length: float) -> float:
        """Compute the objective at the iterate plus `length` times the step."""

    @abstractmethod
    def compute_slope(self, length: float) -> float:
        """Compute the derivative of `compute_value` with respect to `length`."""

    @abstractmethod
    def take_step(self, length: float) -> None:
        """Add `length` times the step to the iterate."""


def minimize_by_newton(
    problem: NewtonProblem, tol: float, max_iter: float, report: ProgressCallback = ignore_progress
) -> tuple[float, int]:
    """Take damped Newton steps on `problem`, until the size of a full step is below `tol`.

    The iteration also ends after `max_iter` steps, or at a step that does not descend. `report`
    receives the fraction of the work that is done.

    Returns
    -------
    gap : float
        The size of the last step before damping.
    n_iter : int
    """
    gap = math.inf
    n_iter = 0
    while n_iter < max_iter:
        n_iter += 1
        gap = problem.compute_step(gap)
        length = search_step_length(problem)
        problem.take_step(length)
        report(compute_progress_fraction(1.0, gap, tol))
        if gap < tol or not length:
            break
    return gap, n_iter


def search_step_length(problem: NewtonProblem) -> float:
    """Return a length in [0, 1] for the step of `problem`, or 0 if it is no descent direction.

    Each evaluation may be a pass over the data, so the full step is accepted wherever possible.
    """
    if problem.is_step_short or (high_slope := problem.compute_slope(1.0)) <= 0:
        return 1.0
    low_slope = problem.compute_slope(0.0)
    descent_rate = -low_slope
    if not descent_rate > 0:
        return 0.0
    if high_slope <= _FULL_STEP_SLOPE * descent_rate:
        return 1.0
    start_value = problem.compute_value(0.0)
    if start_value - problem.compute_value(1.0) > _FULL_STEP_DECREASE * descent_rate:
        return 1.0
    low = 0.0
    high = 1.0
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        # The secant method on the slope, kept away from the ends of its bracket.
        length = low + (high - low) * float(np.clip(low_slope / (low_slope - high_slope), 0.1, 0.9))
        slope = problem.compute_slope(length)
        is_flat = abs(slope) < _SLOPE_TOLERANCE * descent_rate
        if is_flat and problem.compute_value(length) <= start_value:
            break
        if slope < 0:
            low = length
            low_slope = slope
        else:
            high = length
            high_slope = slope
    return length


class GlmIterate(NamedTuple):
    """The parameters of a GLM and two linear functions of them, or a step in all four.

    Attributes
    ----------
    coef : ndarray
    intercept : ndarray of shape (n_outputs,)
    scores : ndarray of shape (n_samples, n_outputs)
        The linear predictor, with the intercept.
    penalty_gradient : ndarray of the shape of `coef`
        P coef, where the penalty is ½ coefᵀ P coef. For a kernel expansion, P is the Gram matrix.
    """

    coef: Array
    intercept: Array
    scores: Array
    penalty_gradient: Array

    def add_scaled(self, other: GlmIterate, factor: float) -> GlmIterate:
        """Return this iterate plus `factor` times `other`."""
        return GlmIterate(*(a + factor * b for a, b in zip(self, other, strict=True)))


class GlmProblem(NewtonProblem):
    """min Σᵢ weightsᵢ ℓ(yᵢ, scoresᵢ) + ½ coefᵀ P coef, with all the scores in memory.

    A subclass implements `solve_newton_system`. The line search then needs no matrix product.

    Parameters
    ----------
    loss : Loss
    y : ndarray
        The targets, as `loss` takes them.
    weights : ndarray of shape (n_samples,)
    iterate : GlmIterate
        The starting point. The attribute of this name holds the current one.
    """

    def __init__(self, loss: Loss, y: Array, weights: Array, iterate: GlmIterate) -> None:
        """Store the `loss`, the targets `y`, the row `weights` and the starting point `iterate`."""
        self.loss = loss
        self.y = y
        self.weights = weights
        self.iterate = iterate

    @abstractmethod
    def solve_newton_system(self, previous_gap: float) -> GlmIterate:
        """Return the Newton step from `iterate`.

        `previous_gap` is the size of the last step, or infinity. It can set a solver's tolerance.
        """

    def measure_step(self, step: GlmIterate) -> float:
        """Return the largest change that `step` makes in a prediction, such as a probability."""
        scores = self.iterate.scores
        return float(
            np.abs(
                self.loss.transform_scores(scores + step.scores)
                - self.loss.transform_scores(scores)
            ).max()
        )

    def compute_step(self, previous_gap: float) -> float:
        """Store the Newton step, and return its size. `previous_gap` is the last step's size."""
        self._step = self.solve_newton_system(previous_gap)
        self.is_step_short = bool(np.abs(self._step.scores).max() < _SHORT_SCORE_STEP)
        return self.measure_step(self._step)

    def compute_value(self, length: float) -> float:
        """Compute the penalized loss at the iterate plus `length` times the Newton step."""
        point = self.iterate.add_scaled(self._step, length)
        penalty = np.vdot(point.coef, point.penalty_gradient) / 2
        return float(self.weights @ self.loss.compute_value(point.scores, self.y) + penalty)

    def compute_slope(self, length: float) -> float:
        """Compute the objective's derivative along the Newton step, at the step size `length`."""
        step = self._step
        scores = self.iterate.scores + length * step.scores
        descent = self.weights[:, None] * self.loss.compute_negative_gradient(scores, self.y)
        penalty_slope = np.vdot(self.iterate.coef + length * step.coef, step.penalty_gradient)
        return float(penalty_slope - np.vdot(descent, step.scores))

    def take_step(self, length: float) -> None:
        """Add `length` times the Newton step to the iterate."""
        self.iterate = self.iterate.add_scaled(self._step, length)


def compute_working_response(
    loss: Loss, scores: Array, y: Array, min_curvature: float
) -> tuple[Array, Array]:
    """Return the targets and weights of the least-squares problem that a Newton step solves.

    That problem is the second-order expansion of `loss` about `scores`, for the targets `y`. Its
    weights are the curvatures, raised to `min_curvature`. Both results have the shape of `scores`.
    """
    curvature = np.maximum(loss.compute_curvature(scores, y), min_curvature)
    return scores + loss.compute_negative_gradient(scores, y) / curvature, curvature
