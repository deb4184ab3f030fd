"""Gram matrices with several variables for each sample, which compute each kernel value once."""

from abc import abstractmethod

import numpy as np

from mercer.backends.arrays import Array, ArrayOrTensor, Index, Samples, find_unique_indices
from mercer.backends.runtime.device import Device, is_tensor, make_range
from mercer.gram.base import FactoredGram, Gram, GramWrapper, accept_tensors


class RepeatedGram(GramWrapper):
    """A matrix with `n_repeats` variables for each sample of `inner`."""

    def __init__(self, inner: Gram, n_repeats: int) -> None:
        super().__init__(inner)
        self.n_repeats = n_repeats
        self.size = n_repeats * inner.size

    @abstractmethod
    def _map_to_samples(self, variables: Index) -> Index:
        """Return the sample index for each of `variables`, the row indices of this matrix."""

    def _find_distinct_samples(self, variables: Index) -> tuple[Index, Index]:
        """Return the distinct samples of `variables`, and each variable's position among them."""
        return find_unique_indices(self._map_to_samples(variables), self.inner.size)

    def replace_inner(self, inner: Gram) -> Gram:
        """Return a matrix with the same number of variables per sample, around `inner`."""
        return type(self)(inner, self.n_repeats)

    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Return the kernel between the samples of the variables `rows` and `cols`.

        The result is written to `out` if that is given.
        """
        row_samples = self._map_to_samples(rows)
        col_samples = row_samples if cols is rows else self._map_to_samples(cols)
        return self.inner.compute_block(row_samples, col_samples, out)

    def diag(self) -> Array:
        """Return k(x, x) for the sample x of each variable."""
        return self.inner.diag()[self._map_to_samples(self.get_all_indices())]

    def estimate_product_cost(self, n_rows: int, n_cols: int) -> float:
        """Return the nominal nanoseconds to multiply an `n_rows` × `n_cols` block by a vector."""
        return self.inner.estimate_product_cost(
            min(n_rows, self.inner.size), min(n_cols, self.inner.size)
        )


def double_gram(gram: Gram) -> Gram:
    """Return [[K, K], [K, K]] for K = `gram`, with a factor if K has one.

    Support vector regression has two variables for each sample, one for each side of the tube.
    """
    return (_FactoredDoubledGram if isinstance(gram, FactoredGram) else _DoubledGram)(gram, 2)


class _DoubledGram(RepeatedGram):
    """[[K, K], [K, K]]."""

    #: The `rows` of the last product, and the result of `_find_distinct_samples` for them. A
    #: solver passes the same index object for many rounds.
    _cached_rows: tuple[Index, Index, Index] | None = None

    def _map_to_samples(self, variables: Index) -> Index:
        """Return the sample index for each of `variables`, the row indices of [[K, K], [K, K]]."""
        return variables % self.inner.size

    def get_tensor_device(self) -> Device | None:
        """Return the device on which products with tensors need no transfer, or None."""
        return self.inner.get_tensor_device()

    def compute_device_block(self, rows: Index, cols: Index) -> ArrayOrTensor:
        """Return the block [rows][:, cols] of [[K, K], [K, K]], on the current device if any."""
        return self.inner.compute_device_block(
            self._map_to_samples(rows), self._map_to_samples(cols)
        )

    def get_sparse_features(self) -> tuple[Samples, Index] | None:
        """Return a sparse Z and an index with Z[index] Z[index]ᵀ = [[K, K], [K, K]], or None."""
        if (features := self.inner.get_sparse_features()) is None:
            return None
        Z, sample_indices = features
        return Z, np.tile(sample_indices, 2)

    def _sum_by_sample(self, V: Array, variables: Index) -> tuple[Array, Index]:
        """Sum the rows of `V` whose `variables` share a sample. Return nonzero sums and samples."""
        samples, positions = self._find_distinct_samples(variables)
        sums = np.zeros((len(samples), *V.shape[1:]))
        np.add.at(sums, positions, V)
        is_nonzero = sums.any(axis=1) if V.ndim == 2 else sums != 0
        return sums[is_nonzero], samples[is_nonzero]

    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return the block [rows][:, cols] of [[K, K], [K, K]] times `V`, in its array type."""
        if not (is_tensor(V) and self.get_tensor_device()):
            return self._multiply_on_host(V, rows, cols)
        # Finding the distinct samples would synchronize with the device.
        product = self.inner.matmul(V, make_range(self.inner.size, V), self._map_to_samples(cols))
        return product[self._map_to_samples(rows)]

    @accept_tensors
    def _multiply_on_host(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return K[rows][:, cols] @ V, from one kernel value for each distinct pair of samples."""
        cached = self._cached_rows
        if cached is None or cached[0] is not rows:
            cached = self._cached_rows = rows, *self._find_distinct_samples(rows)
        _, row_samples, positions = cached
        sums, col_samples = self._sum_by_sample(V, cols)
        if rows is cols and len(col_samples) == len(row_samples):
            col_samples = row_samples  # the same object marks a symmetric block
        return self.inner.matmul(sums, row_samples, col_samples)[positions]


class _FactoredDoubledGram(_DoubledGram, FactoredGram):
    """[[K, K], [K, K]] for K = Z Zᵀ, whose factor is Z stacked on itself."""

    inner: FactoredGram

    def compute_factor(self, rows: Index) -> Array:
        """Return the given `rows` of the factor [Z; Z], where K = Z Zᵀ."""
        return self.inner.compute_factor(self._map_to_samples(rows))

    @accept_tensors
    def apply_factor_transpose(self, V: Array, rows: Index) -> Array:
        """Return [Z; Z][rows]ᵀ V for distinct `rows`, where K = Z Zᵀ."""
        return self.inner.apply_factor_transpose(*self._sum_by_sample(V, rows))

    @accept_tensors
    def apply_factor(self, W: Array, rows: Index) -> Array:
        """Return [Z; Z][rows] W, where K = Z Zᵀ."""
        samples, positions = self._find_distinct_samples(rows)
        return self.inner.apply_factor(W, samples)[positions]


class PerClassGram(RepeatedGram):
    """K ⊗ I: each sample has one variable for each of `n_repeats` classes, with no interaction."""

    def _map_to_samples(self, variables: Index) -> Index:
        """Return the sample index for each of `variables`, numbered sample · n_repeats + class."""
        return variables // self.n_repeats

    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Return (K ⊗ I)[rows][:, cols], in `out` if that is given. I has a row per class."""
        K = super().compute_block(rows, cols, out)
        K *= rows[:, None] % self.n_repeats == cols % self.n_repeats
        return K

    @accept_tensors
    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return (K ⊗ I)[rows][:, cols] @ V, by one product with K for all the classes."""
        row_samples, row_positions = self._find_distinct_samples(rows)
        col_samples, col_positions = self._find_distinct_samples(cols)
        shape = self.n_repeats, *V.shape[1:]
        by_class = np.zeros((len(col_samples), *shape))
        by_class[col_positions, cols % self.n_repeats] = V
        vectors = by_class.reshape(len(col_samples), np.prod(shape))
        product = self.inner.matmul(vectors, row_samples, col_samples)
        product = product.reshape(len(row_samples), *shape)
        return np.asarray(product[row_positions, rows % self.n_repeats])
