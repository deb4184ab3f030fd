"""The weighted least-squares problem on which a kernel is learned and solved."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Indexer
from mercer.kernels.table.formula import EncodedRows, TableFormula

#: The prior variance of the intercept, for targets of unit variance.
INTERCEPT_VARIANCE = 1.0
#: The fraction of its own diagonal that is added to a Gram matrix.
JITTER = 1e-5


class Covariance(NamedTuple):
    """A kernel, and the variance of the noise on a row of weight 1."""

    formula: TableFormula
    noise: float


@dataclass(frozen=True)
class RidgeProblem:
    """Rows with standardized working targets.

    Attributes
    ----------
    rows : EncodedRows
    Y : ndarray of shape (n, n_outputs)
    weights : ndarray of shape (n,)
        Their mean is about 1.
    labels : ndarray of shape (n, n_outputs) or None
        For classes, their frequencies.
    offsets : ndarray of shape (n, n_outputs)
        What earlier terms have fitted, in the units of Y.
    """

    rows: EncodedRows
    Y: Array
    weights: Array
    labels: Array | None
    offsets: Array

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, index: Indexer) -> RidgeProblem:
        labels = None if self.labels is None else self.labels[index]
        offsets = self.offsets[index]
        return RidgeProblem(self.rows[index], self.Y[index], self.weights[index], labels, offsets)

    def subtract_predictions(self, fitted: Array) -> RidgeProblem:
        """Return the problem with the predictions `fitted` moved from `Y` to `offsets`."""
        return RidgeProblem(
            self.rows, self.Y - fitted, self.weights, self.labels, self.offsets + fitted
        )

    def round_targets(self) -> RidgeProblem:
        """Return the problem with `Y` and `offsets` rounded to about 2⁻¹² standard deviations.

        That removes the rounding errors of sums over partitions, which a search would magnify.
        """
        step = 2.0 ** (np.frexp(self.Y.std(0))[1] - 12)
        Y, offsets = (np.round(array / step) * step for array in (self.Y, self.offsets))
        return RidgeProblem(self.rows, Y, self.weights, self.labels, offsets)
