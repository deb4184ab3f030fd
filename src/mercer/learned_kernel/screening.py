"""How likely each number and category is to be mere noise, from quick tests of its own effect.

The result only sets where a feature's scale starts and how hard the prior pulls it to zero, so a
feature that matters only through an interaction can still be found.
"""

import numpy as np
from scipy import stats
from scipy.special import expit, logsumexp

from mercer.backends.arrays import Array
from mercer.kernels.table.formula import EncodedRows

_DEGREE = 4  # of the polynomial in a number's rank that is tested
_EFFECTS = np.array([2.0, 8, 32, 128])  # prior variances of an effect, over that of its estimate
_MAX_FITTED = 100  # features whose effects are taken out before the others are tested again


def _compute_log_bayes_factor(chi_squared: Array, degrees: Array) -> Array:
    """Return the log Bayes factor for an effect, from a χ² statistic with `degrees` of freedom."""
    variances = _EFFECTS[:, None]
    terms = (chi_squared * variances / (1 + variances) - degrees * np.log1p(variances)) / 2
    return np.asarray(logsumexp(terms, axis=0) - np.log(len(variances)))


def _build_polynomials(position: Array) -> Array:
    """Return orthonormal, centered polynomials in the ranks of `position`, as columns.

    A column is 0 if ties leave too few distinct values for its degree.
    """
    rank = stats.rankdata(np.round(position, 3)) / len(position)
    Q, R = np.linalg.qr(np.polynomial.legendre.legvander(2 * rank - 1, _DEGREE))
    out = np.zeros((len(rank), _DEGREE), np.float32)
    out[:, : Q.shape[1] - 1] = (Q * (abs(R.diagonal()) > 1e-6))[:, 1:]
    return out


def _compute_evidence(bases: Array, codes: Array, Y: Array) -> Array:
    """Return each feature's log Bayes factor for an effect on the mean of `Y`.

    `bases` has orthonormal polynomials of each numeric feature, of shape (n_numbers, n_rows,
    degree), and `codes` a column for each categorical feature.
    """
    Y, n_outputs = (Y - Y.mean(0)) / (Y.std(0) + 1e-9), Y.shape[1]
    squares = ((bases.transpose(0, 2, 1) @ Y.astype(np.float32)) ** 2).sum(2)
    linear_evidence = _compute_log_bayes_factor(squares[:, 0], np.array(n_outputs))
    curve_evidence = _compute_log_bayes_factor(squares.sum(1), n_outputs * bases.any(1).sum(1))
    level_statistics = []
    for column in codes.T.astype(np.intp):
        counts = np.bincount(column)
        between_squares = sum(np.bincount(column, y) ** 2 for y in Y.T) @ (
            1 / np.maximum(counts, 1)
        )
        degrees = n_outputs * ((counts > 0).sum() - 1)
        # As one degree of freedom, since a small effect of each of many levels is to be found too.
        z = stats.norm.isf(max(stats.chi2.sf(between_squares, max(degrees, 1)), 1e-100) / 2)
        level_statistics.append(z * z)
    numbers = np.logaddexp(linear_evidence, curve_evidence) - np.log(2)
    return np.append(numbers, _compute_log_bayes_factor(np.array(level_statistics), np.array(1)))


def estimate_noise_probabilities(rows: EncodedRows, Y: Array) -> Array:
    """Return the probability of no effect on `Y` for each numeric, then categorical, feature."""
    n, n_numbers = rows.positions.shape
    bases = np.array([_build_polynomials(column) for column in rows.positions.T]).reshape(
        n_numbers, n, _DEGREE
    )
    evidence = _compute_evidence(bases, rows.codes, Y)
    residuals = Y - Y.mean(0)
    for _ in range(2):
        best = np.argsort(-evidence[:n_numbers], kind="stable")[: min(_MAX_FITTED, n // 20)]
        # A feature fades into the fit, so that the result is continuous in the data.
        B = np.hstack([np.empty((n, 0)), *(bases[best] * expit(evidence[best] - 6)[:, None, None])])
        fitted = B @ np.linalg.solve(B.T @ B + 0.05 * np.eye(B.shape[1]), B.T @ residuals)
        evidence = np.maximum(evidence, _compute_evidence(bases, rows.codes, residuals - fitted))
    magnitudes = np.sqrt(((residuals - fitted) ** 2).sum(1, keepdims=True))
    evidence = np.maximum(evidence, _compute_evidence(bases, rows.codes, magnitudes) - 2)
    fraction = 0.5
    for _ in range(30):  # the fraction of noise, by expectation and maximization
        noise = expit(np.log(fraction / (1 - fraction)) - evidence)
        fraction = (noise.sum() + 1) / (len(noise) + 6)
    return np.asarray(noise)
