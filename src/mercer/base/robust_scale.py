"""A scale of the targets that outliers do not inflate, and equal targets do not collapse.

If most targets are equal, the rest look like gross outliers: the median absolute deviation is zero,
or that of the slightest noise. Only the samples tell the two cases apart, since outliers fall
anywhere, whereas the rows of a signal are close together.
"""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.base.duplicates.groups import find_duplicates
from mercer.gram.base import Gram
from mercer.linalg.conjugate_gradients import dot_columns

_MAD_FACTOR = 1.4826  # times the median absolute deviation is the std of a normal distribution
_TAIL_FACTOR = 2.5  # times max t·P(|y| ≥ t) is 0.85 standard deviations of a normal distribution
# The z-scores between which a tail goes from outliers to signal. They are high because the null
# distribution has the long tail of a chi-squared.
_Z_SCORE_RAMP = 5.0, 8.0
# The same, for the fraction of the tail whose nearest neighbors are in the tail too.
_AGREEMENT_RAMP = 0.25, 0.4
_MAX_TESTED_ROWS = 500  # their Gram matrix is held in memory
_N_LEVELS = 50  # magnitudes at which the tail is tested, each half of the last
_NEIGHBOR_BATCH_SIZE = 1000  # columns of the Gram matrix that are held at once


def compute_scaled_mad(errors: Array, w: Array) -> float:
    """Return the median of `errors` in absolute value, under the weights `w`, times 1.4826.

    For normal errors, this is their standard deviation.
    """
    return _MAD_FACTOR * compute_weighted_quantile(np.abs(errors), w)


def estimate_signal_scale(gram: Gram, y: Array, w: Array) -> float:
    """Return the `compute_scaled_mad` of the targets, or the scale of their tail if that is larger.

    The tail counts to the extent that its rows are more similar than by chance, and are each
    other's nearest neighbors.

    Parameters
    ----------
    gram : Gram
        The Gram matrix of the samples.
    y : ndarray of shape (n_samples,)
        Targets whose median is zero.
    w : ndarray of shape (n_samples,)
        The sample weights.
    """
    mad = compute_scaled_mad(y, w)
    if not _compute_tail_scales(y, w)[1].max() > mad:
        return mad
    duplicates = find_duplicates(None, y, w, gram)
    gram = gram.take(duplicates.rows)
    y = y[duplicates.rows]
    fractions = duplicates.weights / w.sum()
    order, scales = _compute_tail_scales(y, fractions)
    # The tests use all the outermost rows. Further in they use ever fewer, each of which carries
    # the weight of the skipped rows before it.
    max_rank = min(2 * int(np.flatnonzero(scales > mad)[-1:].sum()) + 50, len(order))
    ranks = np.unique(np.geomspace(1, max_rank, _MAX_TESTED_ROWS).round().astype(np.intp) - 1)
    rows = order[ranks]
    row_weights = np.diff(np.r_[0, np.cumsum(fractions[order])[ranks]])
    # The tail of a level starts far below it, so that the size of an outlier does not select it.
    levels = np.abs(y).max() * 2.0 ** -np.arange(_N_LEVELS)
    tail_starts = np.maximum(np.sqrt(levels * mad), levels / 100)

    def compute_membership(indices: Index) -> Array:
        """Return the degree, from 0 to 1, to which each of `indices` is in each level's tail."""
        return np.asarray(np.minimum(np.abs(y[indices, None]) / tail_starts, 1) ** 4)

    U = compute_membership(rows) * row_weights[:, None]
    z_scores = _compute_similarity_z_scores(gram, fractions, rows, U, duplicates.counts[rows])
    neighbors = _find_nearest_rows(gram, rows, duplicates.presence > 0.5)
    neighbors = np.where(duplicates.counts[rows] > 2, rows, neighbors)
    agreement = (U * compute_membership(neighbors)).sum(axis=0) / U.sum(axis=0)
    confidence = np.interp(z_scores, _Z_SCORE_RAMP, [0, 1])
    confidence *= np.interp(agreement, _AGREEMENT_RAMP, [0, 1])
    level_scales = [(scales * t / np.maximum(np.abs(y[order]), t)).max() for t in levels]
    return max(mad, float((confidence * level_scales).max()))


def _compute_similarity_z_scores(
    gram: Gram, fractions: Array, rows: Index, U: Array, counts: Array
) -> Array:
    """Return the z-score of Σ uᵢ uⱼ K[i, j] over i ≠ j, for the centered K and each column u of U.

    Parameters
    ----------
    gram : Gram
        K, before centering.
    fractions : ndarray of shape (n_samples,)
        The weights, with sum 1, under which K is centered.
    rows : ndarray of shape (n_tested,)
        The rows of K over which the sum runs.
    U : ndarray of shape (n_tested, n_levels)
        The weight of each of `rows`, with a column for each test.
    counts : ndarray of shape (n_tested,)
        The independent observations in each of `rows`.
    """
    means = gram @ fractions
    sorted_rows = np.sort(rows)
    positions = np.searchsorted(sorted_rows, rows)
    K = gram.compute_block(sorted_rows, sorted_rows)[np.ix_(positions, positions)]
    K -= means[rows, None] + means[rows] - fractions @ means
    np.fill_diagonal(K, 0)
    V = U**2 / counts[:, None]
    return np.asarray(dot_columns(U, K @ U) / np.sqrt(2 * dot_columns(V, K**2 @ V) + 1e-300))


def _find_nearest_rows(gram: Gram, rows: Index, is_eligible: Array) -> Index:
    """Return, for each of `rows`, the nearest other row among those that `is_eligible` marks.

    Distances are in the feature space of `gram`, whose samples may be strings or graphs, so
    SciPy's Euclidean trees do not apply.
    """
    min_distances = np.full(len(rows), np.inf)
    nearest = rows.copy()
    diagonal = gram.diag()
    n_batches = 1 + gram.size // _NEIGHBOR_BATCH_SIZE
    for batch in np.array_split(np.flatnonzero(is_eligible), n_batches):
        if len(batch):
            distances = diagonal[batch] - 2 * gram.compute_block(rows, batch)
            distances[rows[:, None] == batch] = np.inf
            is_closer = distances.min(axis=1) < min_distances
            nearest[is_closer] = batch[distances[is_closer].argmin(axis=1)]
            min_distances = np.minimum(min_distances, distances.min(axis=1))
    return nearest


def _compute_tail_scales(y: Array, w: Array) -> tuple[Array, Array]:
    """Return the rows in descending order of |y|, and the scale that each prefix of them implies.

    That scale is proportional to the prefix's last |y| times its fraction of the weights `w`.
    """
    order = np.argsort(-np.abs(y), kind="stable")
    return order, _TAIL_FACTOR * np.abs(y[order]) * np.minimum(np.cumsum(w[order]) / w.sum(), 0.5)


def compute_weighted_quantile(values: Array, weights: Array, quantile: float = 0.5) -> float:
    """Return the `quantile` of `values`, each counted as often as its entry of `weights`.

    It is the mean over a narrow band of the cumulative weight, so that it is continuous in the
    weights.
    """
    order = np.argsort(values)
    cumulative = np.cumsum(weights[order])
    center = quantile * cumulative[-1]
    half_width = min(0.5, cumulative[-1] * min(quantile, 1 - quantile) / 50)
    band_weights = np.diff(np.clip(np.r_[0, cumulative], center - half_width, center + half_width))
    if not band_weights.any():  # the band is lost in the rounding of huge weights
        return float(values[order[np.searchsorted(cumulative, center)]])
    in_band = band_weights > 0
    band = values[order[in_band]]
    return float(band[0] + band_weights[in_band] @ (band - band[0]) / band_weights.sum())
