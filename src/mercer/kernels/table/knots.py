"""Monotone, piecewise linear warps of a number, between knots at its quantiles."""

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.runtime.jit import jit

# The fraction of the rows below each knot. The tails, which may carry the signal, get knots too.
_KNOT_QUANTILES = np.r_[0, 0.004, 0.02, np.linspace(0.06, 0.94, 13), 0.98, 0.996, 1]
#: The maximum number of linear segments of a warp.
N_SEGMENTS = len(_KNOT_QUANTILES) - 1
#: How far a position can lie beyond the knots, in multiples of the warp's total rise.
MAX_TAIL_POSITION = 20.0
_MIN_KNOT_GAP = 1e-6  # of the central 90% range: closer values differ only by rounding


def select_knots(values: Array) -> Array:
    """Return up to ``N_SEGMENTS + 1`` distinct knots at quantiles of the finite `values`.

    A tied value counts for at most one segment, so the other values get the remaining knots.
    """
    sorted_values = np.sort(values)
    n = len(sorted_values)
    central_range = sorted_values[-1 - n // 20] - sorted_values[n // 20]
    starts = np.r_[0, 1 + np.flatnonzero(np.diff(sorted_values) > _MIN_KNOT_GAP * central_range)]
    if len(starts) <= N_SEGMENTS + 1:
        return np.asarray(sorted_values[starts])
    counts = np.diff(starts, append=n)
    cumulative_counts = np.cumsum(np.minimum(counts, n / N_SEGMENTS))
    thresholds = _KNOT_QUANTILES * (1 - 1e-9) * cumulative_counts[-1]
    return np.asarray(sorted_values[starts[np.unique(cumulative_counts.searchsorted(thresholds))]])


def compute_positions(values: Array, knots: Array) -> Array:
    """Return the index of each value's segment between `knots`, plus its fraction of that segment.

    Beyond the knots the position is below 0 or above `N_SEGMENTS`, by asinh(excess / range). A warp
    continues at the lesser of its mean slope and its outermost one, and then ever more slowly.
    """
    interior = np.interp(values, knots, np.arange(len(knots), dtype=np.float64))
    excess = values - np.clip(values, knots[0], knots[-1])
    if excess.any():
        with np.errstate(over="ignore"):
            tails = np.arcsinh(excess / np.ptp(knots))
        tails = np.clip(tails, -MAX_TAIL_POSITION, MAX_TAIL_POSITION)
        return np.where(excess == 0, interior, tails + N_SEGMENTS * (excess > 0))
    return np.asarray(interior)


def compute_warp_anchors(knots: Array, origin: float) -> list[float]:
    """Return the four constants of a piecewise linear map on `knots` that is 0 at `origin`.

    They are the fractional index of the value `origin` among the knots, the knots' range over the
    length of the first and of the last segment, and the index of the last segment.
    """
    first_ratio, last_ratio = np.ptp(knots) / np.diff(knots)[[0, -1]]
    return [
        float(compute_positions(np.array(origin), knots)),
        first_ratio,
        last_ratio,
        len(knots) - 2,
    ]


def measure_tail_length(knots: Array) -> float:
    """Score a feature's tails from its quantile `knots`: 0 for none, as for dates, and 1 for long.

    The score rises as the range of the knots grows from two to three times their interquartile
    range.
    """
    quartiles = np.quantile(knots, [0.25, 0.75])
    return float(np.clip(np.ptp(knots) / np.ptp(quartiles) - 2, 0, 1))


class Warps:
    """A monotone, piecewise linear function of the position of each of several numbers.

    Parameters
    ----------
    anchors : ndarray of shape (n_numbers, 4)
        `compute_warp_anchors` of each number.
    increments : ndarray of shape (n_numbers, N_SEGMENTS)
        The rise of each warp on each segment.
    """

    def __init__(self, anchors: Array, increments: Array) -> None:
        self.increments = increments
        numbers = np.arange(len(increments))
        knot_values = np.zeros((len(increments), N_SEGMENTS + 1))
        knot_values[:, 1:] = increments.cumsum(1)
        outer_increments = np.empty((len(increments), 2))
        outer_increments[:, 0] = increments[:, 0]
        outer_increments[:, 1] = increments[numbers, anchors[:, 3].astype(np.intp)]
        self.tail_slopes = np.minimum(knot_values[:, -1:], outer_increments * anchors[:, 1:3])
        segments = np.minimum(anchors[:, 0].astype(np.intp), N_SEGMENTS - 1)
        fractions = anchors[:, 0] - segments
        origins = knot_values[numbers, segments] + fractions * increments[numbers, segments]
        self.knot_values = knot_values - origins[:, None]

    def __call__(self, positions: Array) -> Array:
        """Apply each feature's piecewise linear map to `positions`, its fractional knot indices.

        `positions` and the result have the shape (n_samples, n_numbers).
        """
        out = np.empty(positions.shape)
        _evaluate_warps(out, positions, self.knot_values, self.increments, self.tail_slopes)
        return out


@jit
def _evaluate_warps(
    out: Array, positions: Array, knot_values: Array, increments: Array, tail_slopes: Array
) -> None:
    """Evaluate each feature's piecewise linear map at `positions`, and write it to `out`.

    `positions` are fractional knot indices, of shape (n_samples, n_numbers). For each feature,
    `knot_values` has the map's value at each knot, `increments` its rise on each segment, and
    `tail_slopes` its slopes below and above the knots.
    """
    for i in range(len(positions)):
        for number in range(len(increments)):
            position = positions[i, number]
            clipped = 0.0 if position < 0 else N_SEGMENTS if position > N_SEGMENTS else position
            segment = int(clipped) - (clipped == N_SEGMENTS)
            rise = (clipped - segment) * increments[number, segment]
            tail = (position - clipped) * tail_slopes[number, np.intp(position > 0)]
            out[i, number] = knot_values[number, segment] + rise + tail


@jit
def add_warp_gradient(G: Array, positions: Array, origins: Array, out: Array) -> None:
    """Add to `out` the gradient of Σ G ∘ warp(positions) in each warp's rise on each segment.

    A warp is one feature's piecewise linear map. `positions` are fractional knot indices, clipped
    to the knots, and `G` has a weight for each. `origins` has the position at which each warp is 0.
    """
    for number in range(len(out)):
        segment_sums = np.zeros(N_SEGMENTS)
        total = 0.0
        for i in range(len(positions) + 1):
            # The origin is one more row, whose weight cancels those of all the others.
            if i < len(positions):
                position = positions[i, number]
                weight = np.float64(G[i, number])
            else:
                position = origins[number]
                weight = np.float64(-total)
            position = min(max(position, 0.0), N_SEGMENTS)
            segment = min(int(position), N_SEGMENTS - 1)
            out[number, segment] += weight * (position - segment)
            segment_sums[segment] += weight
            total += weight
        sum_above = 0.0
        for segment in range(N_SEGMENTS - 1, -1, -1):
            out[number, segment] += sum_above
            sum_above += segment_sums[segment]
