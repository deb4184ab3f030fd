"""The solver for many rows: ridge on Nyström centers, in one pass, in memory or on Dask.

Unlike `solvers.primal`, it does not whiten the kernel values, which would double the
multiplications of the pass. The intercept's variance and the noise keep the system well enough
conditioned.
"""

import functools
from collections.abc import Callable

import numpy as np

from mercer.backends import lapack
from mercer.backends.arrays import Array
from mercer.backends.runtime.threads import parallel_map, raise_if_canceled
from mercer.gram.lazy import LazyGram
from mercer.kernels.table.formula import EncodedRows, TableFormula
from mercer.learned_kernel.problem import INTERCEPT_VARIANCE, JITTER, Covariance, RidgeProblem
from mercer.linalg.cholesky import factorize_with_jitter
from mercer.linalg.pivoted_cholesky import PivotedCholesky

_BATCH_SIZE = 512
_N_PARTIAL_SUMS = 4  # each has its own normal matrix, whatever the thread count
_CANDIDATES_PER_CENTER = 4
_MAX_LEVERAGE = 0.95

#: Sums ``function(rows, working targets, weights)`` over batches that cover all the rows.
type Reducer = Callable[[Callable[[EncodedRows, Array, Array], Array]], Array]


def select_centers(
    formula: TableFormula, rows: EncodedRows, count: int, rng: np.random.Generator
) -> EncodedRows:
    """Pick up to `count` of the last `rows` by randomly pivoted Cholesky under `formula`."""
    candidates = rows[-_CANDIDATES_PER_CENTER * count :]
    X = formula.compute_inputs(candidates)
    gram = LazyGram(formula.build_tiles(X, X), formula.compute_diagonal(X))
    factor = PivotedCholesky(gram, np.ones(len(candidates)), rng)
    factor.increase_rank(min(count, len(candidates)))
    return candidates[factor.pivots]


class CenterFeatures:
    """The kernel values between rows and some centers, with the intercept's variance added."""

    def __init__(self, formula: TableFormula, centers: EncodedRows) -> None:
        self.formula = formula
        self.centers = centers
        self._coordinates = formula.compute_inputs(centers)

    def compute_matrix(self, rows: EncodedRows, n_extra_columns: int = 0) -> Array:
        """Return k(`rows`, centers) + intercept variance, then `n_extra_columns` spare columns."""
        m = len(self.centers)
        out = np.zeros((len(rows), m + n_extra_columns))
        tiles = self.formula.build_tiles(self.formula.compute_inputs(rows), self._coordinates)
        tiles.compute_block(np.arange(len(rows)), np.arange(m), out[:, :m])
        out += INTERCEPT_VARIANCE
        return out

    def compute_moments(self, rows: EncodedRows, Y: Array, weights: Array) -> Array:
        """Return the lower triangle of [K Y]ᵀ diag(weights) [K Y], for the features K of `rows`."""
        m = len(self.centers)
        starts = range(0, len(weights), _BATCH_SIZE)

        def sum_batches(first: int) -> Array:
            """Return the moments of every `_N_PARTIAL_SUMS`-th batch, from batch `first` on."""
            H = np.zeros((m + Y.shape[1],) * 2)
            for start in starts[first::_N_PARTIAL_SUMS]:
                raise_if_canceled()
                batch = slice(start, start + _BATCH_SIZE)
                M = self.compute_matrix(rows[batch], Y.shape[1])
                M[:, m:] = Y[batch]
                M *= np.sqrt(weights[batch, None])
                lapack.add_cross_product(H, M)
            return H

        return functools.reduce(np.add, parallel_map(sum_batches, range(_N_PARTIAL_SUMS)))


def solve_on_centers(
    covariance: Covariance, centers: EncodedRows, reduce: Reducer, predicted: RidgeProblem
) -> tuple[Array, Array, Array, float]:
    """Solve ridge regression under `covariance` in the span of the Nyström `centers`.

    `reduce` sums ``function(rows, targets, weights)`` over batches of all the training rows.

    Returns
    -------
    coef : ndarray of shape (n_centers, n_outputs)
    predictions : ndarray of shape (len(predicted), n_outputs)
        The leave-one-out predictions for the training rows in `predicted`.
    leverages : ndarray of shape (len(predicted),)
    gap : float
        The relative residual of the normal equations.
    """
    features = CenterFeatures(covariance.formula, centers)
    m = len(centers)
    H = reduce(features.compute_moments)
    prior = covariance.noise * features.compute_matrix(centers)
    A = np.tril(H[:m, :m]) + np.tril(H[:m, :m], -1).T + prior
    B = H[m:, :m].T

    def build_matrix(jitter: float) -> Array:
        return np.asarray(A + np.diag(jitter * A.diagonal() + JITTER * 1e-3 * prior.diagonal()))

    factor = factorize_with_jitter(build_matrix, 1e-14)
    coef = factor.solve(B)

    def predict_batch(start: int) -> tuple[Array, Array]:
        """Return the leave-one-out predictions and leverages of the batch from row `start`."""
        batch = predicted[start : start + _BATCH_SIZE]
        M = features.compute_matrix(batch.rows)
        leverages = np.minimum(batch.weights * factor.compute_quadratic_forms(M), _MAX_LEVERAGE)
        return batch.Y - (batch.Y - M @ coef) / (1 - leverages[:, None]), leverages

    batches = parallel_map(predict_batch, range(0, len(predicted), _BATCH_SIZE))
    predictions, leverages = (np.concatenate(arrays) for arrays in zip(*batches, strict=True))
    gap = float(np.linalg.norm(B - A @ coef) / (np.linalg.norm(B) or 1))
    return coef, predictions, leverages, gap
