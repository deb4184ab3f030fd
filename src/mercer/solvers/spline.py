"""The cubic smoothing spline in O(n), as the mean of an integrated Wiener process (Wahba 1978).

The information in the data on one side of a point, about the value f and the slope s there, is a
quadratic p (f + cs − m)² + qs² − 2rs. One filter propagates it from the left and one from the
right, and the spline minimizes their sum. p and q are only added and divided, so nothing cancels,
however close the knots and however large or small λ. The usual banded equations amplify rounding
errors by n⁴.
"""

import math

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.jit import jit, jit_inline

#: The bound on |log₁₀ λ|, beyond which the fit no longer changes in float64.
MAX_LOG_LAM = 60.0
_MAX_GRID_SIZE = 50  # powers of ten that generalized cross-validation scans
_MAX_DF_FRACTION = 0.9  # of the distinct x: the scan ends at this many degrees of freedom

#: The coefficients (p, c, m, q, r) of a quadratic in the value and the slope.
type _Quadratic = tuple[float, float, float, float, float]


@jit_inline
def _propagate_quadratic(quadratic: _Quadratic, distance: float, lam: float) -> _Quadratic:
    """Move a filter's state along x by the signed `distance`, under the smoothing penalty `lam`.

    `quadratic` is (p, c, m, q, r) in p (f + cs − m)² + qs² − 2rs, for the value f and the slope s.
    It moves half the distance, adds the process noise, and moves the other half.
    """
    p, c, m, q, r = quadratic
    c = c - distance / 2
    variance = abs(distance) / lam
    shrinkage = 1 / (1 + q * variance)
    p = p / (1 + p * variance * (distance * distance / 12 + c * c * shrinkage))
    m = m - c * variance * r * shrinkage
    return p, c * shrinkage - distance / 2, m, q * shrinkage, r * shrinkage


@jit_inline
def _add_quadratics(first: _Quadratic, second: _Quadratic) -> _Quadratic:
    """Return the sum of two quadratics about the same point, up to a constant.

    Each is (p, c, m, q, r) in p (f + cs − m)² + qs² − 2rs, for the value f and the slope s.
    """
    p1, c1, m1, q1, r1 = first
    p2, c2, m2, q2, r2 = second
    p = p1 + p2
    c_difference = c1 - c2
    weight1 = p1 / p
    weight2 = p2 / p
    coupling = p1 * weight2 * c_difference
    return (
        p,
        weight1 * c1 + weight2 * c2,
        weight1 * m1 + weight2 * m2,
        q1 + q2 + coupling * c_difference,
        r1 + r2 + coupling * (m1 - m2),
    )


@jit_inline
def _minimize_quadratic(quadratic: _Quadratic) -> tuple[float, float, float]:
    """Return the value and the slope that minimize `quadratic`, and the variance of the value.

    `quadratic` is (p, c, m, q, r) in p (f + cs − m)² + qs² − 2rs, for the value f and the slope s.
    """
    p, c, m, q, r = quadratic
    return m - c * r / q, r / q, 1 / p + c * c / q


@jit_inline
def _get_quadratic(states: Array, i: int) -> _Quadratic:
    """Return the five coefficients of a filter's quadratic at knot `i`, from its `states`."""
    return states[i, 0], states[i, 1], states[i, 2], states[i, 3], states[i, 4]


@jit
def _run_filters(
    knots: Array, y: Array, w: Array, score_y: Array, score_w: Array, lam: float, states: Array
) -> tuple[float, float, float]:
    """Fit the spline to the targets `y` with the weights `w`, at the penalty `lam`.

    Parameters
    ----------
    knots, y, w : ndarray of shape (n_knots,)
    score_y, score_w : ndarray of shape (n_knots,)
        The targets and the weights on which the fit is scored.
    lam : float
    states : ndarray of shape (2, n_knots, 5)
        Receives the quadratics of the left and the right filter, just after each knot.

    Returns
    -------
    squared_error : float
        Σ score_w (score_y − f)².
    trace : float
        The trace of the smoother matrix.
    scored_trace : float
        The part of the trace that `score_w` accounts for.
    """
    n = len(knots)
    left = (0.0, 0.0, 0.0, 0.0, 0.0)
    right = left
    for i in range(n):
        j = n - 1 - i
        left = _propagate_quadratic(left, knots[i] - knots[max(i - 1, 0)], lam)
        left = _add_quadratics(left, (w[i], 0.0, y[i], 0.0, 0.0))
        right = _propagate_quadratic(right, knots[j] - knots[min(j + 1, n - 1)], lam)
        right = _add_quadratics(right, (w[j], 0.0, y[j], 0.0, 0.0))
        for k in range(5):
            states[0, i, k] = left[k]
            states[1, j, k] = right[k]
    left_states = states[0]
    right_states = states[1]
    squared_error = 0.0
    trace = 0.0
    scored_trace = 0.0
    for i in range(n):
        quadratic = _get_quadratic(left_states, i)
        if i + 1 < n:
            right = _get_quadratic(right_states, i + 1)
            right = _propagate_quadratic(right, knots[i] - knots[i + 1], lam)
            quadratic = _add_quadratics(quadratic, right)
        value, _, variance = _minimize_quadratic(quadratic)
        squared_error += score_w[i] * (score_y[i] - value) ** 2
        trace += w[i] * variance
        scored_trace += score_w[i] * variance
    return squared_error, trace, scored_trace


@jit
def evaluate_spline(
    x: Array, intervals: Array, knots: Array, lam: float, states: Array, order: int
) -> Array:
    """Evaluate a derivative of a fitted spline, or its variance, at the points `x`.

    Parameters
    ----------
    x : ndarray of shape (n_points,)
    intervals : ndarray of shape (n_points,)
        The number of knots that are at most each x.
    knots : ndarray of shape (n_knots,)
    lam : float
    states : ndarray of shape (2, n_knots, 5)
        The `states` of a `SplineSmoother` after its fit at `lam`.
    order : int
        The order of the derivative, from 0 to 3, or −1 for the variance of the value.
    """
    out = np.empty(len(x))
    left_states = states[0]
    right_states = states[1]
    for point in range(len(x)):
        i = intervals[point]
        left = (0.0, 0.0, 0.0, 0.0, 0.0)
        right = left
        left_distance = math.inf
        right_distance = math.inf
        if i > 0:
            left_distance = x[point] - knots[i - 1]
            left = _propagate_quadratic(_get_quadratic(left_states, i - 1), left_distance, lam)
        if i < len(knots):
            right_distance = knots[i] - x[point]
            right = _propagate_quadratic(_get_quadratic(right_states, i), -right_distance, lam)
        value, slope, variance = _minimize_quadratic(_add_quadratics(left, right))
        # A side's gradient is λf‴ in the value and λf″ in the slope. The farther side cancels less.
        (p, c, m, q, r), sign = (left, 1) if left_distance > right_distance else (right, -1)
        third_derivative = -sign * p * (value + c * slope - m) / lam
        second_derivative = sign * (q * slope - r) / lam - c * third_derivative
        out[point] = (variance, value, slope, second_derivative, third_derivative)[order + 1]
    return out


class SplineSmoother:
    """Fits a smoothing spline at any λ, and selects λ.

    The knots should span about 1, and the weights at a knot should average about 1.

    Parameters
    ----------
    knots : ndarray of shape (n_knots,)
    knot_indices, y, w : ndarray of shape (n_samples,)
        Each row's knot, target and weight.
    presence : ndarray of shape (n_samples,)
        The degree, from 0 to 1, to which each row counts toward the noise estimate.
    n_observations : float
        The number of independent observations.

    Attributes
    ----------
    states : ndarray of shape (2, n_knots, 5)
        The filters' states after the last `fit`, for `evaluate_spline`.
    """

    def __init__(
        self,
        knots: Array,
        knot_indices: Index,
        y: Array,
        w: Array,
        presence: Array,
        n_observations: float,
    ) -> None:
        """Pool the targets `y`, with the weights `w`, at the `knots` that `knot_indices` select.

        `presence`, from 0 to 1, is each row's factor in the noise estimate, and `n_observations` is
        the number of independent observations.
        """

        def pool_at_knots(weights: Array) -> tuple[Array, Array]:
            """Return the mean of y under `weights` at each knot, and the sum of those weights."""
            totals = np.bincount(knot_indices, weights)
            return np.bincount(knot_indices, weights * y) / np.maximum(totals, 1e-300), totals

        score_y, score_w = pool_at_knots(presence * w)
        self.states = np.empty((2, len(knots), 5))
        self._filter_inputs = (knots, *pool_at_knots(w), score_y, score_w)
        self._within_knot_error = float(presence * w @ (y - score_y[knot_indices]) ** 2)
        self._n_observations = n_observations
        self._linear_log_lam = math.log10(len(knots)) + 8  # at which the fit is a straight line

    def fit(self, log_lam: float) -> tuple[float, float, float]:
        """Fit at λ = 10 ** `log_lam`.

        Return the squared error, and the degrees of freedom of the fit and of the residuals.
        """
        error, df, scored_df = _run_filters(*self._filter_inputs, 10.0**log_lam, self.states)
        return self._within_knot_error + error, df, max(self._n_observations - scored_df, 1e-9)

    def select_by_df(self, df: float) -> float:
        """Return the log₁₀ λ at which the fit has `df` degrees of freedom, or the nearest bound."""

        def compute_excess_df(log_lam: float) -> float:
            return self.fit(log_lam)[1] - df

        if compute_excess_df(self._linear_log_lam) >= 0:
            return self._linear_log_lam
        if compute_excess_df(-MAX_LOG_LAM) <= 0:
            return -MAX_LOG_LAM
        return float(brentq(compute_excess_df, -MAX_LOG_LAM, self._linear_log_lam, xtol=1e-10))

    def select_by_gcv(self, n_distinct: float) -> float:
        """Return the log₁₀ λ that minimizes generalized cross-validation, for `n_distinct` x.

        The score often falls again as the fit nears interpolation, so a minimum at a larger λ is
        preferred to that end of the grid.
        """

        def compute_gcv(log_lam: float) -> tuple[float, float]:
            """Return the generalized cross-validation score and the degrees of freedom."""
            squared_error, df, residual_df = self.fit(log_lam)
            return squared_error / residual_df**2, df

        grid: list[float] = []  # descending
        scores: list[float] = []
        df = 0.0
        while df < _MAX_DF_FRACTION * n_distinct and len(grid) < _MAX_GRID_SIZE:
            grid.append(self._linear_log_lam - 7 - len(grid))
            score, df = compute_gcv(grid[-1])
            scores.append(score)
        padded = np.array([np.inf, *scores, np.inf])
        minima = np.flatnonzero((padded[1:-1] <= padded[:-2]) & (padded[1:-1] <= padded[2:]))
        if ((minima > 0) & (minima < len(grid) - 1)).any():
            minima = minima[minima < len(grid) - 1]
        best = grid[minima[padded[1 + minima].argmin()]]
        bounds = best - (3 if best == grid[-1] else 1), best + (4 if best == grid[0] else 1)
        result = minimize_scalar(
            lambda log_lam: compute_gcv(log_lam)[0], bounds=bounds, options={"xatol": 1e-5}
        )
        return float(result.x)
