"""Batches of pairs of small classes, laid out so that one call solves many."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime import costs
from mercer.gram.base import Gram
from mercer.solvers.dual.small import get_max_small_size

# Classes are put in bins, and a batch holds the pairs between two bins.
_SHARED_BIN_ROWS = 700  # the kernel values of two such bins stay in the processor's cache
_LARGE_BIN_ROWS = 2200  # for pairs that share no kernel values: a task of some milliseconds


class PairBatch(NamedTuple):
    """Several binary problems, whose variables are concatenated.

    Each problem has two sides, one for each class. The side that has its first row comes first.

    Attributes
    ----------
    rows : ndarray
        The training rows of the classes in the batch.
    pair_indices : ndarray of shape (n_pairs,)
        The index of each problem among all pairs of classes.
    row_indices, opposing_classes : ndarray of shape (n_variables,)
        For each variable, its index in `rows`, and the other class of its problem.
    side_offsets : ndarray of shape (2 * n_pairs + 1,)
        The first variable of each side, and then the number of variables.
    """

    rows: Index
    pair_indices: Index
    row_indices: Index
    opposing_classes: Index
    side_offsets: Index

    @property
    def pair_offsets(self) -> Index:
        """The start index of each class pair's dual variables, and then their total number."""
        return self.side_offsets[::2]

    @property
    def signs(self) -> Array:
        """The target of each dual variable: 1 in the first class of its pair, −1 in the second."""
        return np.repeat(np.tile([1.0, -1.0], len(self.pair_indices)), np.diff(self.side_offsets))


def build_pair_table(n_classes: int) -> Index:
    """Build the symmetric table of each pair's index in ``combinations(range(n_classes), 2)``."""
    table = np.zeros((n_classes, n_classes), np.intp)
    table[np.triu_indices(n_classes, 1)] = np.arange(n_classes * (n_classes - 1) // 2)
    return table + table.T


def generate_pair_batches(
    class_rows: list[Index], pair_table: Index, gram: Gram, memory: int
) -> Iterator[PairBatch]:
    """Yield, in batches, every pair of classes that is small enough for the batched solver.

    Parameters
    ----------
    class_rows : list of ndarray
        The rows of each class.
    pair_table : ndarray of shape (n_classes, n_classes)
        The index of each pair.
    gram : Gram
        The Gram matrix of all the rows.
    memory : int
        The bytes of kernel values that one batch may hold.
    """
    sizes, first_rows = np.array([(len(rows), rows[0]) for rows in class_rows]).T
    computes_rows = gram.get_row_source() and gram.size > costs.SHARED_DUAL_MAX_ROWS
    # Pairs of up to this many rows share one block of kernel values.
    max_shared = (
        costs.SHARED_DUAL_MAX_VARIABLES if computes_rows else costs.SMALL_DUAL_MAX_VARIABLES
    )
    size_ranges = [(max_shared, get_max_small_size(gram, memory), _LARGE_BIN_ROWS)]
    n_shared_rows = sizes[sizes + sizes.min() <= max_shared].sum()
    if 8 * min(n_shared_rows, 2 * (_SHARED_BIN_ROWS + max_shared)) ** 2 <= memory:
        size_ranges.append((0, max_shared, _SHARED_BIN_ROWS))
    for min_size, max_size, bin_rows in size_ranges:
        has_partner = (sizes + sizes.min() <= max_size) & (sizes + sizes.max() > min_size)
        classes = np.flatnonzero(has_partner)
        bins = np.split(classes, 1 + np.flatnonzero(np.diff(np.cumsum(sizes[classes]) // bin_rows)))
        for first_bin, second_bin in itertools.combinations_with_replacement(bins, 2):
            a, b = (grid.ravel() for grid in np.meshgrid(first_bin, second_bin, indexing="ij"))
            pair_sizes = sizes[a] + sizes[b]
            is_selected = (a < b) & (min_size < pair_sizes) & (pair_sizes <= max_size)
            a = a[is_selected]
            b = b[is_selected]
            if len(a):
                sides = np.where(first_rows[a] < first_rows[b], [a, b], [b, a]).T
                yield _build_batch(class_rows, sizes, sides, pair_table[a, b])


def _build_batch(
    class_rows: list[Index], class_sizes: Index, sides: Index, pair_indices: Index
) -> PairBatch:
    """Concatenate the dual variables of several one-vs-one problems.

    `class_rows` and `class_sizes` hold the row indices and the row count of each class. Each row of
    `sides` holds the two class codes of a problem, and `pair_indices` its index among all pairs.
    """
    classes, class_indices = np.unique(sides.ravel(), return_inverse=True)
    class_starts = np.cumsum(class_sizes[classes]) - class_sizes[classes]
    lengths = class_sizes[sides.ravel()]
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    shifts = np.repeat(class_starts[class_indices] - offsets[:-1], lengths)
    rows = np.concatenate([class_rows[code] for code in classes])
    opposing_classes = np.repeat(sides[:, ::-1].ravel(), lengths)
    return PairBatch(rows, pair_indices, np.arange(offsets[-1]) + shifts, opposing_classes, offsets)
