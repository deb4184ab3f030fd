"""Training rows, in memory or on Dask, and the operations on them that work in both cases."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mercer.backends.arrays import Array, Index, Samples, select_rows

#: The targets of a dataset: an array, or None if the fit is unsupervised. Each estimator knows
#: which it has, so this is no union that every use would have to narrow.
type Targets = Any


class Dataset:
    """Validated samples, with their targets and weights.

    Code that uses only the methods runs on a `DaskDataset` too. There the rows are divided into
    partitions, each of which is a `Dataset` in a worker's memory. Here they form one partition.

    Attributes
    ----------
    X, y, w : array-like
        The samples, the targets (or None) and the weights. They exist only if `in_memory`.
    size : int
        The number of rows.
    names : ndarray or None
        The names of the columns.
    source : Dataset or None
        The dataset from which these rows were taken. `source_indices` has their indices there.
    partition_index : int
        The index of this partition in its `DaskDataset`.
    """

    in_memory = True
    source: Dataset | None = None
    partition_index = 0

    def __init__(
        self, X: Samples, y: Targets = None, w: Array | None = None, names: Array | None = None
    ) -> None:
        self.X = X
        self.y: Any = y
        self.names = names
        self.size = int(X.shape[0])
        self.w = np.ones(self.size) if w is None else w
        self._rows: Index | None = None

    @property
    def source_indices(self) -> Index:
        """The indices of these rows in `source`, the dataset from which they were taken."""
        return np.arange(self.size) if self._rows is None else self._rows

    @property
    def first_row(self) -> Dataset:
        """The first row, in memory. It shows the type and shape of the samples and the targets."""
        return self.take(np.zeros(1, np.intp))

    @property
    def n_features(self) -> int:
        """The number of columns."""
        return int(self.X.shape[1])

    def reduce[R](
        self, function: Callable[[Dataset], R], merge: Callable[[R, R], R] = operator.add
    ) -> R:
        """Apply `function` to each partition, and `merge` the results in a fixed order."""
        return function(self)

    def map(
        self, function: Callable[[Dataset], tuple[Targets, Array]], is_small_subset: bool = False
    ) -> Dataset:
        """Return a dataset with the targets and weights that `function` gives for each partition.

        Rows of weight zero are dropped. `is_small_subset` is a hint that most will be, so that Dask
        can merge the partitions.
        """
        y, w = function(self)
        return self.replace(y=y, w=w).drop_zero_weights()

    def transform(self, function: Callable[[Samples], Samples]) -> Dataset:
        """Return a dataset whose samples are ``function(X)``. On Dask this is lazy."""
        return self.replace(X=function(self.X))

    def take(self, rows: Index) -> Dataset:
        """Return the given `rows` as a dataset in memory."""
        y = None if self.y is None else self.y[rows]
        subset = Dataset(select_rows(self.X, rows), y, self.w[rows], self.names)
        subset.source = self.source or self
        subset.partition_index = self.partition_index
        subset._rows = rows if self._rows is None else self._rows[rows]
        return subset

    def search_cumulative_weights(self, points: Array) -> Index:
        """Return the row at which the cumulative weight passes each of the sorted `points`."""
        return np.searchsorted(np.cumsum(self.w)[:-1], points, side="right")

    def sum_weights(self) -> float:
        """Return the sum of the weights."""
        return float(self.reduce(lambda partition: partition.w.sum()))

    def sample(self, n_rows: int, rng: np.random.Generator) -> Dataset:
        """Draw up to `n_rows` rows uniformly without replacement, in order and in memory."""
        return self.take(np.sort(rng.choice(self.size, min(n_rows, self.size), replace=False)))

    def sample_by_weight(self, n_draws: int, rng: np.random.Generator) -> tuple[Index, Index]:
        """Draw one row from each of `n_draws` strata of equal total weight.

        Return the distinct rows and how often each was drawn. With this scheme, repeated rows give
        the same samples as integer weights.
        """
        points = (np.arange(n_draws) + rng.random(n_draws)) * (self.sum_weights() / n_draws)
        return np.unique(self.search_cumulative_weights(points), return_counts=True)

    def replace(self, **attributes: object) -> Dataset:
        """Return a shallow copy with the given `attributes` replaced."""
        clone = object.__new__(type(self))
        clone.__dict__ = vars(self) | attributes
        return clone

    def drop_zero_weights(self) -> Dataset:
        """Drop the rows of weight zero from a dataset in memory.

        If all weights are zero, the first row is kept, because no kernel takes an empty set.
        """
        if self.w.all():
            return self
        return self.take(np.flatnonzero(self.w) if self.w.any() else np.zeros(1, np.intp))

    def scatter_to_source(self, values: Array) -> Array:
        """Expand `values`, one for each row, to the rows of the dataset that this was taken from.

        The rows that were not taken get zeros.
        """
        out = np.zeros(((self.source or self).size, *values.shape[1:]))
        out[self.source_indices] = values
        return out
