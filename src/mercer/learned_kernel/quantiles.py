"""Conformal quantiles of a numeric target, from leave-one-out residuals.

A quantile is mean + unit · σ(x) · Q. The unit is the target's scale or, under a log link, the mean.
σ is a regression of the residuals' size, and Q an empirical quantile of residual / σ among rows
with a similar prediction. Far from the training rows, `Extrapolation` widens the result.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.kernels.table.formula import EncodedRows, TableFormula
from mercer.kernels.table.knots import N_SEGMENTS
from mercer.learned_kernel.forest import list_common_levels
from mercer.learned_kernel.linear import NumberScaler

_N_RAMPS = 3  # for each number
_N_LEVELS = 12  # for each category
_MAX_FEATURES = 120
_MIN_ROOT_FRACTION = 0.25  # the floor under √σ, over the mean root of a residual
_MIN_SIGNED_ROWS = 100  # fewer residuals are taken to be symmetric
_MIN_GROUP_ROWS = 400
_MAX_GROUPS = 6
_GROUP_TAIL = 0.02  # beyond this probability, a group has too few rows to stand alone
_MAX_REFERENCE_ROWS = 512


class ResidualTable(NamedTuple):
    """The empirical distribution of the scaled residuals of a group of rows.

    Attributes
    ----------
    residuals, probabilities : ndarray
        The sorted residuals, and their cumulative probabilities.
    is_symmetric : bool
        Whether `residuals` are absolute values.
    center : float
        The group's median score.
    zero_fraction : float
        The fraction of its targets that are 0, if none is negative.
    """

    residuals: Array
    probabilities: Array
    is_symmetric: bool
    center: float = 0.0
    zero_fraction: float = 0.0

    def compute_quantile(self, probability: float) -> float:
        """Return the residuals' quantile at `probability`, limited to the most extreme residual."""
        if not self.is_symmetric:
            return float(np.interp(probability, self.probabilities, self.residuals))
        index = int(np.searchsorted(self.probabilities, abs(2 * probability - 1) - 1e-12))
        return float(
            np.sign(probability - 0.5) * self.residuals[min(index, len(self.residuals) - 1)]
        )


class ResidualModel(NamedTuple):
    """The distribution of one target's residuals.

    √σ is a ridge regression of √|residual| on ramps in the score and in each number, and on the
    commonest levels. It has its own features, since a column may change only the noise.

    Attributes
    ----------
    knots : ndarray
        Of the score.
    levels : ndarray of shape (n_levels, 2)
        A category index and a code for each indicator.
    features, coef : ndarray
        The indices of the features in use, and their coefficients, with the intercept last.
    min_root : float
        The floor under √σ.
    tables : list of ResidualTable
        That of all the rows, and then those of the groups, if any.
    """

    knots: Array
    levels: Array
    features: Array
    coef: Array
    min_root: float
    tables: list[ResidualTable]

    @property
    def max_coverage(self) -> float:
        """The largest coverage that the number of residuals can guarantee."""
        return float(self.tables[0].probabilities[-1])

    def compute_quantiles(
        self, rows: EncodedRows, scores: Array, counts: Array, probabilities: Array
    ) -> tuple[Array, Array]:
        """Return the residuals' quantiles at `probabilities`, and a mask of where the target is 0.

        Both have the shape (n_rows, n_probabilities). `scores` are the link-scale predictions for
        `rows`, and `counts` the number of training rows equal to each.
        """
        features = _build_features(rows, scores, counts, self.knots, self.levels)
        roots = features[:, self.features] @ self.coef[:-1] + self.coef[-1]
        pooled = self.tables[0]
        groups = self.tables[1:] or [pooled]
        centers = [group.center for group in groups]
        columns = []
        for probability in probabilities:
            values = np.array([group.compute_quantile(probability) for group in groups])
            if abs(probability - 0.5) > 0.5 - _GROUP_TAIL:
                envelope = np.maximum if probability > 0.5 else np.minimum
                values = envelope(values, pooled.compute_quantile(probability))
            columns.append(np.interp(scores, centers, values))
        zero_fractions = np.interp(scores, centers, [group.zero_fraction for group in groups])
        quantiles = np.maximum(roots, self.min_root)[:, None] ** 2 * np.transpose(columns)
        return quantiles, probabilities <= zero_fractions[:, None]


def _build_features(
    rows: EncodedRows, scores: Array, counts: Array, knots: Array, levels: Array
) -> Array:
    """Return the features from which the size of each row's residual is predicted.

    They are ramps in `scores` between the `knots`, ramps in each number of `rows`, an indicator for
    each (category index, code) in `levels`, principal components, and a function of `counts`, the
    number of training rows equal to each row.
    """
    number_ramps = rows.positions[:, :, None] * (_N_RAMPS / N_SEGMENTS) - np.arange(_N_RAMPS)
    score_ramps = (scores[:, None] - knots[:-1]) / np.maximum(np.diff(knots), 1e-9)
    ramps = np.clip(np.c_[score_ramps, number_ramps.reshape(len(scores), -1)], 0, 1)
    indicators = rows.codes[:, levels[:, 0]] == levels[:, 1]
    return np.hstack([ramps, indicators, np.tanh(rows.vectors[:, :8]), 1 / (1 + counts[:, None])])


def fit_residual_model(
    rows: EncodedRows,
    scores: Array,
    counts: Array,
    residuals: Array,
    weights: Array,
    is_zero: Array,
    row_groups: Index,
) -> ResidualModel:
    """Fit the size and the distribution of the leave-one-out `residuals` of one target.

    `scores` are the leave-one-out scores of `rows`, `counts` the number of other training rows
    equal to each, and `weights` their weights in the distribution. `is_zero` marks the targets that
    are 0 if none is negative. Rows with the same label in `row_groups`, which have the same
    features, are left out of the regression together.
    """
    _, first_rows, row_groups = np.unique(row_groups, return_index=True, return_inverse=True)
    n = len(first_rows)
    knots = np.quantile(scores, [0, 0.05, 0.3, 0.7, 0.95, 1])
    roots = np.bincount(row_groups, np.sqrt(abs(residuals))) / np.bincount(row_groups)
    levels = list_common_levels(rows.codes, _N_LEVELS)
    B = _build_features(rows, scores, counts, knots, levels)[first_rows]
    feature_means = B.mean(0)
    feature_stds = B.std(0)
    centered_roots = roots - roots.mean()
    relevance = abs(centered_roots @ B) / (feature_stds + 1e-9)
    features = np.argsort(-relevance, kind="stable")[:_MAX_FEATURES]
    features = features[feature_stds[features] > 1e-6]
    feature_stds = np.maximum(feature_stds[features], 0.15)
    B = (B[:, features] - feature_means[features]) / feature_stds
    eigenvalues, axes = np.linalg.eigh(B.T @ B)
    U = B @ axes
    inverses = 1 / (eigenvalues[:, None] + n * np.geomspace(0.003, 300, 11))
    coefs = inverses * (U.T @ centered_roots)[:, None]
    errors = (centered_roots[:, None] - U @ coefs) / (1 - U**2 @ inverses - 1 / (n + 1))
    # Among few rows the least error is often chance, so a smaller penalty must gain by a margin.
    degrees = eigenvalues @ inverses
    best = (n * np.log((errors**2).sum(0) + 1e-300) + 0.5 * degrees).argmin()
    coef = axes @ coefs[:, best] / feature_stds
    coef = np.r_[coef, roots.mean() - feature_means[features] @ coef]
    min_root = float(_MIN_ROOT_FRACTION * roots.mean() + 1e-9)
    scaled = residuals / np.maximum(roots - errors[:, best], min_root)[row_groups] ** 2
    groups = [np.arange(len(scores))]
    if (n_groups := min(n // _MIN_GROUP_ROWS, _MAX_GROUPS)) > 1:
        score_thresholds = np.quantile(scores, np.arange(1, n_groups) / n_groups)
        labels = np.searchsorted(score_thresholds, scores, side="left")
        members = [np.flatnonzero(labels == label) for label in range(n_groups)]
        groups += [index for index in members if len(index) >= _MIN_SIGNED_ROWS]
    tables = [_build_table(scaled[i], weights[i], scores[i], is_zero[i]) for i in groups]
    return ResidualModel(knots, levels, features, coef, min_root, tables)


def _build_table(residuals: Array, weights: Array, scores: Array, is_zero: Array) -> ResidualTable:
    """Return the weighted empirical distribution of the scaled `residuals` of one group of rows.

    `scores` are the rows' link-scale predictions, and `is_zero` marks the targets that are 0.
    """
    is_symmetric = len(residuals) < _MIN_SIGNED_ROWS
    residuals = abs(residuals) if is_symmetric else residuals
    order = np.argsort(residuals)
    totals = np.cumsum(weights[order])
    new_weight = weights @ weights / totals[-1]  # that of the row to be predicted
    if not is_symmetric:
        totals = totals + (new_weight - weights[order]) / 2
    probabilities = totals / (weights.sum() + new_weight)
    zero_fraction = float(np.average(is_zero, weights=weights))
    return ResidualTable(
        residuals[order], probabilities, is_symmetric, float(np.median(scores)), zero_fraction
    )


@dataclass(frozen=True)
class Extrapolation:
    """The standard deviation of the scores that is due to a row's distance from the training rows.

    The squared distance to the nearest row in the kernel's feature space bounds the posterior
    variance of a Gaussian process. Up to `threshold`, the residuals already account for it.

    Attributes
    ----------
    formula : TableFormula
    rows : EncodedRows
        A sample of the training sites.
    threshold : float
    factors : ndarray of shape (n_outputs,)
        The variance of the scores for each unit of that squared distance.
    scaler : NumberScaler
    slope_errors : ndarray of shape (n_numbers, n_outputs)
        Of the linear term, beyond the range of each number.
    """

    formula: TableFormula
    rows: EncodedRows
    threshold: float
    factors: Array
    scaler: NumberScaler
    slope_errors: Array

    @classmethod
    def fit(
        cls,
        formula: TableFormula,
        rows: EncodedRows,
        scale: Array,
        scaler: NumberScaler,
        slope_errors: Array,
    ) -> Extrapolation:
        """Set the distance threshold from the training `rows`, under the kernel `formula`.

        `scale` is the standard deviation of the kernel's targets. `scaler` and `slope_errors` are
        the linear term's number scaler and the uncertainty of its slopes.
        """
        reference = rows[np.arange(min(len(rows), _MAX_REFERENCE_ROWS))]
        distances = _compute_distances(formula, rows[: 4 * _MAX_REFERENCE_ROWS], reference)
        factors = scale**2 / (distances.mean() + 1e-12)
        np.fill_diagonal(distances, distances.max())
        threshold = float(np.quantile(distances.min(1), 0.99))
        return cls(formula, reference, threshold, factors, scaler, slope_errors)

    def compute_std(self, rows: EncodedRows) -> Array:
        """Return the scores' deviation due to extrapolation, of shape (len(rows), n_outputs)."""
        batches = (rows[i : i + 2048] for i in range(0, len(rows), 2048))
        nearest = [_compute_distances(self.formula, batch, self.rows).min(1) for batch in batches]
        variances = np.outer(np.maximum(np.concatenate(nearest) - self.threshold, 0), self.factors)
        variances += self.scaler.compute_excess(rows.positions) ** 2 @ self.slope_errors**2
        return np.asarray(np.sqrt(variances))


def _compute_distances(
    formula: TableFormula, rows: EncodedRows, reference_rows: EncodedRows
) -> Array:
    """Return the pairwise squared distances in the feature space of the kernel `formula`."""
    X = formula.compute_inputs(rows)
    Y = formula.compute_inputs(reference_rows)
    K = formula.build_tiles(X, Y).compute_block(
        np.arange(len(rows)), np.arange(len(reference_rows))
    )
    return np.asarray(formula.compute_diagonal(X)[:, None] + formula.compute_diagonal(Y) - 2 * K)
