"""Sparse counts of patterns that are identified by their hashes, and their dot products.

A hash depends only on the pattern, so no vocabulary is stored and no value depends on its batch.
Among ten million distinct patterns, the probability of any collision is below 1 in 5,000.
"""

import functools
import hashlib
from collections.abc import Hashable

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, SparseMatrix
from mercer.backends.codegen.pairings import LINEAR
from mercer.backends.runtime.jit import jit_inline
from mercer.backends.runtime.threads import run_interruptibly
from mercer.backends.tiles.base import Tiles
from mercer.backends.tiles.combined import SumTiles
from mercer.backends.tiles.dense import DenseTiles
from mercer.backends.tiles.sparse import SparseTiles

_N_HASH_VALUES = 2**59
#: The approximate number of values in memory for each pattern while it is counted.
VALUES_PER_PATTERN = 4
_SORT_WORK_PER_PATTERN = 100  # multiplications that take as long as sorting does for each pattern
_MIN_DENSE_PAIR_FRACTION = 0.012  # of pairs that share a pattern; a dense column is then faster
_MIN_DENSE_SAMPLE_FRACTION = 0.03  # of the samples of each side, which must have the pattern too


@jit_inline
def combine_hash(state: int | np.integer, value: int | np.integer) -> np.uint64:
    """Extend the hash `state` of a sequence by its next `value`, with SplitMix64's mixer."""
    z = np.uint64(state) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(value) + np.uint64(1)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.uint64(z ^ (z >> np.uint64(31)))


def hash_label(label: Hashable) -> int:
    """Return a 64-bit hash of the word or `label`.

    It is the same in every process, and for equal numbers of any type.
    """
    label = label.item() if isinstance(label, np.generic) else label
    label = int(label) if isinstance(label, int | float) and label % 1 == 0 else label
    return int.from_bytes(hashlib.blake2b(ascii(label).encode(), digest_size=8).digest())


class PatternCounts(sparse.csr_array):
    """Pattern counts, with a row for each sample and a column for each hash value."""

    @functools.cached_property
    def unique_hashes(self) -> tuple[Array, Index]:
        """The distinct hashes in use, and each stored entry's index among them.

        It is cached, so that a model computes it once for the training samples that it stores.
        """
        return np.unique(self.indices, return_inverse=True)


def count_hashes(hashes: Array, offsets: Index, weights: Array | None = None) -> PatternCounts:
    """Count the occurrences of each hash in each sample, or sum their `weights`.

    Sample i has ``hashes[offsets[i]:offsets[i + 1]]``. The low 59 bits of a hash are kept.
    """

    def build_counts() -> PatternCounts:
        columns = (hashes % np.uint64(_N_HASH_VALUES)).view(np.int64)
        values = np.ones(len(columns)) if weights is None else weights
        counts = PatternCounts((values, columns, offsets), (len(offsets) - 1, _N_HASH_VALUES))
        counts.sum_duplicates()
        return counts

    return run_interruptibly(build_counts, _SORT_WORK_PER_PATTERN * len(hashes))


def compute_squared_norms(X: SparseMatrix, weighted: SparseMatrix | None = None) -> Array:
    """Return the dot product of each row of the CSR array `X` with itself.

    If given, `weighted` is the second factor. It must have the sparsity pattern of `X`.
    """
    rows = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
    terms = X.data * (X if weighted is None else weighted).data
    return np.bincount(rows, terms, X.shape[0]).astype(np.float64)


def build_dot_product_tiles(X: SparseMatrix, Y: PatternCounts) -> Tiles:
    """Return X Yᵀ as lazily evaluated blocks, for counts with one column for each pattern hash.

    Frequent patterns use a dense product, and rare ones a sparse product.
    """
    return run_interruptibly(
        lambda: _build_product_tiles(X, Y), _SORT_WORK_PER_PATTERN * (X.nnz + Y.nnz)
    )


def _build_product_tiles(X: SparseMatrix, Y: PatternCounts) -> Tiles:
    """Return X Yᵀ as lazily evaluated blocks, for counts with one column for each pattern hash.

    The hashes are renumbered to those in `Y`. The result is the sum of a dense product over the
    frequent patterns and a sparse product over the rare ones.
    """
    y_hashes, y_columns = Y.unique_hashes
    x_columns = y_columns
    if X.indices is not Y.indices:  # patterns that Y lacks go to one last column, which is unused
        x_hashes, inverse = np.unique(X.indices, return_inverse=True)
        positions = np.searchsorted(y_hashes, x_hashes)
        x_columns = np.where(np.r_[y_hashes, -1][positions] == x_hashes, positions, len(y_hashes))[
            inverse
        ]
    n_columns = len(y_hashes) + 1
    sides = [
        sparse.csr_array((Z.data, columns, Z.indptr), (Z.shape[0], n_columns))
        for Z, columns in ((X, x_columns), (Y, y_columns))
    ]
    x_fractions, y_fractions = (
        np.bincount(Z.indices, minlength=n_columns) / Z.shape[0] for Z in sides
    )
    is_frequent = (x_fractions * y_fractions > _MIN_DENSE_PAIR_FRACTION) & (
        np.minimum(x_fractions, y_fractions) > _MIN_DENSE_SAMPLE_FRACTION
    )
    is_rare = ~is_frequent & (x_fractions * y_fractions > 0)
    summands: list[Tiles] = []
    if is_frequent.any() or not is_rare.any():
        A, B = (
            np.ascontiguousarray(np.c_[Z[:, is_frequent].toarray(), np.zeros(Z.shape[0])])
            for Z in sides
        )
        summands.append(DenseTiles(LINEAR, A, B))
    if is_rare.any():
        summands.append(SparseTiles(LINEAR, sides[0][:, is_rare], sides[1][:, is_rare]))
    return SumTiles(summands[::-1])
