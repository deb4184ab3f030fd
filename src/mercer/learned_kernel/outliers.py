"""Isolated extreme targets, such as a misplaced decimal point, as distinct from a heavy tail."""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.kernels.table.formula import EncodedRows
from mercer.learned_kernel.forest import fit_forest
from mercer.learned_kernel.sites import SiteStatistics

_TAIL_SIZE = 20  # order statistics from which the tail index is estimated
# The bounds on the ratio that an outlier's deviation from the median needs to the next row's.
_RATIO_RANGE = 4.0, 50.0
# Under a Pareto tail, rank × log ratio is exponential. This multiple of its mean has p = 5e-5.
_MIN_GAP = 10.0


def find_extreme_targets(y: Array) -> Index:
    """Return the indices of the few `y` that lie far beyond the tail of the other targets."""
    deviations = abs(y - np.median(y))
    max_count = int(1 + np.sqrt(len(y)) / 5)
    order: Index = np.argsort(-deviations, kind="stable")[: 100 * (max_count + _TAIL_SIZE)]
    order = order[deviations[order] > 0]
    if len(order) < max_count + _TAIL_SIZE // 2:
        return np.empty(0, np.intp)
    log_ratios = -np.diff(np.log(deviations[order]))
    for count in range(max_count, 0, -1):
        tail = log_ratios[count : count + min(_TAIL_SIZE, len(order) // 4)]
        hill_estimate = np.mean(tail * np.arange(1, len(tail) + 1))
        if log_ratios[count - 1] > np.clip(_MIN_GAP * hill_estimate, *np.log(_RATIO_RANGE)):
            return np.array(order[:count], np.intp)
    return np.empty(0, np.intp)


def find_outliers(rows: EncodedRows, warp_anchors: Array, Y: Array, weights: Array) -> Index:
    """Return the indices of the `rows` with an extreme target in `Y` that similar rows lack.

    Deviations are scaled by the root of the `weights`, so a rate over a short exposure is no
    outlier. `warp_anchors` is `Encoding.warp_anchors`.
    """
    suspects = [
        np.intersect1d(find_extreme_targets(y), find_extreme_targets(np.sqrt(weights) * centered))
        for y, centered in zip(Y.T, (Y - np.median(Y, 0)).T, strict=True)
    ]
    candidates = np.unique(np.concatenate(suspects))
    if len(candidates) < 2:
        return candidates
    # Extreme rows that lie together in the features are a real effect.
    rng = np.random.default_rng(0)
    inliers = rng.permutation(np.setdiff1d(np.arange(len(Y)), candidates))[:5000]
    index = np.r_[candidates, inliers]
    indicators = (np.arange(len(index)) < len(candidates))[:, None] * 1.0
    ones = np.ones(len(index))
    fitted = fit_forest(
        SiteStatistics(rows[index], indicators, ones, ones, ones), warp_anchors, len(index), rng
    )
    return candidates if fitted is None else candidates[fitted[1][: len(candidates), 0] < 0.15]
