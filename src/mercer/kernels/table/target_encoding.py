"""The features of a table that depend on its targets: numeric categories, and level scores."""

import numpy as np

from mercer.backends.arrays import Array
from mercer.kernels.table.encoding import CategoricalFeature, Encoding, fit_number
from mercer.kernels.table.knots import N_SEGMENTS, compute_positions, select_knots

_MIN_LEVEL_ROWS = 20  # that a level needs for a score
_ROWS_PER_SCORE = 30  # of the table, for each level that gets a score
_MIN_SIGNAL_RATIO = 5  # the variance of the levels' effects, over that of one level's mean
_LEVEL_TOLERANCE = 0.01  # for a numeric level, as a fraction of the smallest gap between two


def fit_target_encoding(encoding: Encoding, columns: list[Array], Y: Array) -> Encoding:
    """Return `encoding` with the added features that depend on the standardized targets `Y`.

    `columns` and `Y` hold the distinct rows of the table. A numeric column whose repeated values
    have their own effects gets a categorical feature, and each category gets numeric scores from
    its levels' mean targets. The new features come last in their lists.
    """
    numbers = list(encoding.numbers)
    categories = list(encoding.categories)
    for number in encoding.numbers:
        if number.aspect == "value" and _has_level_effects(values := columns[number.column], Y):
            categories.append(_fit_numeric_category(number.column, values))
    for category in categories:
        if category.position is None:
            codes = category.compute_codes(columns[category.column])
            for scores in _fit_level_scores(codes, Y, len(category.levels)):
                numbers += fit_number(category.column, "score", scores[codes], scores)
    return Encoding(numbers, categories, encoding.projections, encoding.bags)


def _fit_numeric_category(column: int, values: Array) -> CategoricalFeature:
    """Return a category whose levels are the distinct `values` of the numeric `column`."""
    levels = np.unique(values[~np.isnan(values)])
    rounding = np.finfo(np.float32).eps * abs(levels).max()
    median_gap = np.median(np.diff(levels))
    tolerance = min(rounding, median_gap / 4)
    levels = levels[np.r_[True, np.diff(levels) > tolerance]]  # one value in two precisions
    tolerance = max(tolerance, _LEVEL_TOLERANCE * np.diff(levels).min())
    return CategoricalFeature(column, levels.tolist(), None, float(tolerance))


def _has_level_effects(values: Array, Y: Array) -> bool:
    """Test whether a numeric column's repeated `values` act on the targets `Y` like categories.

    It is a χ² test on the residuals of each value's mean target from a piecewise linear fit.
    """
    is_present = ~np.isnan(values)
    levels, codes, counts = np.unique(values[is_present], return_inverse=True, return_counts=True)
    if not N_SEGMENTS + 1 < len(levels) < len(codes) / 10:
        return False
    count_roots = np.sqrt(counts)[:, None]
    level_positions = compute_positions(levels, select_knots(values[is_present]))
    scaled_means = np.stack([np.bincount(codes, y) for y in Y[is_present].T], 1) / count_roots
    hat_basis = count_roots * np.maximum(
        1 - abs(level_positions[:, None] - np.arange(N_SEGMENTS + 1)), 0
    )
    residuals = scaled_means - hat_basis @ np.linalg.lstsq(hat_basis, scaled_means)[0]
    degrees = len(levels) - N_SEGMENTS - 1
    # Six standard deviations above the mean of the χ² distribution, plus a margin for few levels.
    critical_value = degrees + 6 * (2 * degrees) ** 0.5 + 20
    return bool((residuals**2).sum() > Y[is_present].var(0).sum() * critical_value)


def _fit_level_scores(codes: Array, Y: Array, n_levels: int) -> list[Array]:
    """Return up to two target encodings of a category, each an array with a score for each code.

    `codes` has each row's level, from 0 to `n_levels`. The scores are principal components of the
    levels' mean targets `Y`. A level's own rows go into its mean, so a rare level would leak its
    targets: its score is 0. So is that of a level whose mean is mostly noise. Levels that differ
    only by chance get no array.
    """
    counts = np.bincount(codes, minlength=n_levels + 1)
    count_threshold = np.sort(np.r_[np.zeros(len(codes), int), counts])[
        -1 - len(codes) // _ROWS_PER_SCORE
    ]
    sums = np.stack([np.bincount(codes, y, n_levels + 1) for y in (Y - Y.mean(0)).T], 1)
    noise_variance = Y.var(0).sum()
    effect_variance = (
        (sums**2).sum(1) @ (1 / np.maximum(counts, 1)) - (counts > 0).sum() * noise_variance
    ) / len(Y)
    is_scored = (
        (counts >= _MIN_LEVEL_ROWS)
        & (counts > count_threshold)
        & (counts * effect_variance > _MIN_SIGNAL_RATIO * noise_variance)
    )
    if (counts > 0).sum() < 3 or is_scored.sum() < 2:
        return []
    sums *= is_scored[:, None]
    _, singular_values, axes = np.linalg.svd(sums / np.sqrt(np.maximum(counts, 1))[:, None], False)
    noise_threshold = (
        1.5 * (is_scored.sum() ** 0.5 + (Y.shape[1] - 1) ** 0.5) ** 2 * Y.var(0).mean()
    )
    scores = [
        sums @ axis / (counts + _MIN_LEVEL_ROWS / 2)
        for axis in axes[singular_values**2 > noise_threshold][:2]
    ]
    return [score * np.sign(score[is_scored][0] or 1) for score in scores]
