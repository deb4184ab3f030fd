"""Kernels on fingerprints and counts: the intersection of two samples over their union."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, Samples, as_contiguous
from mercer.backends.discrete.bits import BitTiles, divide_by_unions, pack_bits
from mercer.backends.runtime import costs
from mercer.backends.tiles.base import Tiles, check_finite_entries
from mercer.backends.tiles.combined import FunctionTiles
from mercer.kernels.base import Kernel
from mercer.kernels.dot import Linear
from mercer.kernels.histogram import Intersection, check_non_negative_samples
from mercer.kernels.samples import to_numeric

# Sparse rows with more columns than this, and more than this many for each nonzero, are faster
# through an inverted index than as packed bits.
_ALWAYS_PACKED_COLUMNS = 4096
_MAX_COLUMNS_PER_NONZERO = 256
_MIN_SELF_OVERLAP = 1e-290  # a nonzero sample below it loses digits to underflow
_DIVISION_NS = 0.7  # to divide one entry by its union


class _Fingerprints(NamedTuple):
    """The prepared samples of a `_JaccardKernel`."""

    values: Samples
    #: The rows as packed bits, if all entries are 0 or 1.
    bits: Array | None
    #: s(x, x) for each row.
    self_overlaps: Array


class _JaccardKernel(Kernel):
    """k(x, y) = s(x, y) / (s(x, x) + s(y, y) − s(x, y)), where s counts shared bits."""

    @abstractmethod
    def _build_overlap_kernel(self) -> Kernel:
        """Return the overlap s(x, y): the count of shared bits, extended to non-binary values."""

    def prepare_samples(self, X: Samples) -> _Fingerprints:
        """Validate `X`, pack it into bits if it is binary, and compute each row's self-overlap."""
        X = to_numeric(X)
        is_too_sparse = sparse.issparse(X) and X.shape[1] > max(
            _ALWAYS_PACKED_COLUMNS, _MAX_COLUMNS_PER_NONZERO * X.nnz / X.shape[0]
        )
        if not is_too_sparse and (bits := pack_bits(X)) is not None:
            return _Fingerprints(X, bits, np.bitwise_count(bits).sum(axis=1, dtype=np.float64))
        overlap_kernel = self._build_overlap_kernel()
        if not sparse.issparse(X) and np.count_nonzero(X) < costs.DENSIFY_MIN_DENSITY * X.size:
            X = sparse.csr_array(X)
        X = overlap_kernel.prepare_samples(check_non_negative_samples(X, self))
        self_overlaps = check_finite_entries(overlap_kernel.compute_diagonal(X))
        is_tiny = self_overlaps < _MIN_SELF_OVERLAP
        if is_tiny.any() and X[np.flatnonzero(is_tiny)].max() > 0:
            raise ValueError(f"Some samples are so small that {self!r} underflows. Scale them.")
        return _Fingerprints(X, None, self_overlaps)

    def build_tiles(self, X: _Fingerprints, Y: _Fingerprints) -> Tiles:
        """Return intersection over union between the rows of `X` and `Y`, as a lazy matrix."""
        if X.bits is not None and Y.bits is not None:
            overlap_tiles: Tiles = BitTiles(X.bits, Y.bits)
        else:
            overlap_tiles = self._build_overlap_kernel().build_tiles(X.values, Y.values)

        def compute_tile(rows: Index, cols: Index) -> Array:
            overlaps = as_contiguous(overlap_tiles.compute_tile(rows, cols))
            return divide_by_unions(overlaps, X.self_overlaps[rows], Y.self_overlaps[cols])

        return FunctionTiles(compute_tile, overlap_tiles.entry_cost + _DIVISION_NS)

    def compute_diagonal(self, X: _Fingerprints) -> Array:
        """Return k(x, x) for each fingerprint of `X`: 1, or 0 if it is all zeros."""
        return (X.self_overlaps > 0).astype(np.float64)


class Tanimoto(_JaccardKernel, stored_as="Tanimoto"):
    """k(x, y) = x·y / (x·x + y·y − x·y), for fingerprints (Ralaivola et al. 2005).

    For binary vectors that is the size of the intersection over that of the union. Entries must be
    non-negative. As in RDKit, an empty fingerprint has similarity 0, even to itself.

    Examples
    --------
    >>> from mercer.kernels import Tanimoto
    >>> Tanimoto()([[1, 1, 1, 0]], [[0, 1, 1, 1]])
    array([[0.5]])
    """

    def _build_overlap_kernel(self) -> Kernel:
        """Return the kernel that measures the intersection of two samples: x·y."""
        return Linear()


class MinMax(_JaccardKernel, stored_as="MinMax"):
    """k(x, y) = Σⱼ min(xⱼ, yⱼ) / Σⱼ max(xⱼ, yⱼ), for counts (Swamidass et al. 2005).

    It is RDKit's Tanimoto similarity of count fingerprints, and 0 if both are empty.

    Examples
    --------
    >>> from mercer.kernels import MinMax
    >>> MinMax()([[2, 1, 0]], [[1, 1, 1]])
    array([[0.5]])
    """

    def _build_overlap_kernel(self) -> Kernel:
        """Return the kernel that measures the intersection of two samples: Σⱼ min(xⱼ, yⱼ)."""
        return Intersection()
