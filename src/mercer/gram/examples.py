"""Training rows as a solver sees them: a Gram matrix, with targets and weights."""

import operator
from collections.abc import Callable
from typing import Any

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.gram.base import FactoredGram, Gram, is_streamed


class Examples:
    """A `Dataset` in which the X of each partition is the Gram matrix of its rows.

    If that is Z Zᵀ, a solver need only sum over the partitions. They may then be on Dask workers,
    and no vector of length n_samples is transferred.

    Attributes
    ----------
    data : Dataset
    size : int
        The number of samples.
    gram : Gram
        The matrix of all the rows if they are in memory, and otherwise that of the first row.
    rank : int
        The number of columns of Z, or 0 if no factor is known.
    streamed : bool
        Whether Z is recomputed at each use, or the rows are on Dask workers.
    """

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.size = data.size
        self.gram: Gram = data.X if data.in_memory else data.first_row.X
        self.rank = self.gram.rank if isinstance(self.gram, FactoredGram) else 0
        self.streamed = is_streamed(self.gram) or not data.in_memory

    @classmethod
    def from_gram(cls, gram: Gram, y: Array | None = None, w: Array | None = None) -> Examples:
        """Return in-memory examples with the matrix `gram`, targets `y` and sample weights `w`."""
        return cls(Dataset(gram, y, w))

    def reduce[R](
        self, function: Callable[[Dataset], R], merge: Callable[[R, R], R] = operator.add
    ) -> R:
        """Apply `function` to each partition, and combine the results pairwise with `merge`."""
        return self.data.reduce(function, merge)

    def map(
        self, function: Callable[[Dataset], tuple[Any, Array]], is_small_subset: bool = False
    ) -> Examples:
        """Return the examples with the targets and weights that `function` gives each partition.

        Rows of weight zero are dropped, and `is_small_subset` declares that most will be.
        """
        return Examples(self.data.map(function, is_small_subset))


def add_tuples(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the elementwise sum of two tuples of equal length."""
    return tuple(map(operator.add, left, right, strict=True))
