"""Gram matrices that are derived from other ones: centered, scaled, biased and summed.

Their products use only operations that NumPy and PyTorch share, so tensors stay on their device.
"""

import functools
from collections.abc import Sequence

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.device import MirroredArray, move_like
from mercer.gram.base import FactoredGram, Gram, GramWrapper


def _subtract_outer(A: Array, left: Array, right: Array) -> Array:
    """Subtract left rightᵀ from `A` in place, and return it. For a vector, `right` is a scalar."""
    A -= (left[:, None] if A.ndim == 2 else left) * right
    return A


def center_gram(gram: Gram) -> CenteredGram:
    """Return HKH for K = `gram` and H = I − 11ᵀ/n, with a factor Z if K = Z Zᵀ has one."""
    return (FactoredCenteredGram if isinstance(gram, FactoredGram) else CenteredGram)(gram)


class CenteredGram(GramWrapper):
    """HKH, where H = I − 11ᵀ/n: the samples' mean in feature space is moved to the origin."""

    def replace_inner(self, inner: Gram) -> Gram:
        """Center `inner`, an equal matrix such as a float32 copy, reusing the row means."""
        centered = center_gram(inner)
        centered.row_means = self.row_means
        return centered

    @functools.cached_property
    def row_means(self) -> Array:
        """The mean of each row of the uncentered matrix K."""
        return self.inner @ np.full(self.size, 1 / self.size)

    @functools.cached_property
    def _shifts(self) -> MirroredArray:
        """The vector s for which the centered matrix is K − s1ᵀ − 1sᵀ."""
        return MirroredArray(self.row_means - self.row_means.mean() / 2)

    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Return the block [rows][:, cols] of the centered matrix, in `out` if that is given."""
        K = self.inner.compute_block(rows, cols, out)
        K -= self._shifts.take(rows)[:, None]
        K -= self._shifts.take(cols)
        return K

    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return the block [rows][:, cols] of the centered matrix times `V`, in its array type."""
        shifts = self._shifts.get_like(V)
        product = self.inner.matmul(V, rows, cols) - shifts[cols] @ V
        return _subtract_outer(product, shifts[rows], V.sum(0))

    def __matmul__(self, V: Array) -> Array:
        """Return HKH @ V for the centering matrix H = I − 11ᵀ/n."""
        product = self.inner @ (V - V.mean(0))
        product -= product.mean(0)
        return product

    def diag(self) -> Array:
        """Return the diagonal of the centered matrix."""
        diagonal = self.inner.diag()
        return np.asarray(diagonal - 2 * self._shifts.get_like(diagonal))


class FactoredCenteredGram(CenteredGram, FactoredGram):
    """(Z − origin)(Z − origin)ᵀ, where `origin` is the mean row of Z."""

    inner: FactoredGram

    @functools.cached_property
    def origin(self) -> Array:
        """The mean row of the uncentered features Z, where K = Z Zᵀ."""
        return self.inner.apply_factor_transpose(
            np.full(self.size, 1 / self.size), self.get_all_indices()
        )

    def compute_factor(self, rows: Index) -> Array:
        """Return Z[rows] − origin: the features of the samples `rows`, minus the mean row."""
        return np.asarray(self.inner.compute_factor(rows) - self.origin)

    def apply_factor_transpose(self, V: Array, rows: Index) -> Array:
        """Return (Z[rows] − origin)ᵀ V, where `origin` is the mean row of the features Z."""
        return _subtract_outer(
            self.inner.apply_factor_transpose(V, rows), move_like(self.origin, V), V.sum(0)
        )

    def apply_factor(self, W: Array, rows: Index) -> Array:
        """Return (Z[rows] − origin) W, where `origin` is the mean row of the features Z."""
        product = self.inner.apply_factor(W, rows)
        product -= move_like(self.origin, W) @ W
        return product


def scale_gram(gram: Gram, scale: Array) -> Gram:
    """Return S K S for K = `gram` and S = diag(`scale`), with a factor if K has one."""
    return (_FactoredScaledGram if isinstance(gram, FactoredGram) else _ScaledGram)(gram, scale)


class _ScaledGram(GramWrapper):
    """S K S for S = diag(`scale`)."""

    def __init__(self, inner: Gram, scale: Array) -> None:
        super().__init__(inner)
        self._scale = scale
        self._mirrored_scale = MirroredArray(scale)
        self.error_bound = inner.error_bound and inner.error_bound * float(scale.max()) ** 2

    def replace_inner(self, inner: Gram) -> Gram:
        """Return S K S for K = `inner` and the same diagonal scale S."""
        return scale_gram(inner, self._scale)

    def _scale_rows(self, V: Array, rows: Index) -> Array:
        """Return diag(scale[rows]) V, for a vector or a matrix `V`."""
        scale: Array = self._mirrored_scale.get_like(V)[rows]
        return V * (scale[:, None] if V.ndim == 2 else scale)

    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Return (S K S)[rows][:, cols] for S = diag(scale), in `out` if that is given."""
        K = self.inner.compute_block(rows, cols, out)
        K *= self._scale[rows, None]
        K *= self._scale[cols]
        return K

    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return (S K S)[rows][:, cols] @ V for S = diag(scale), in the array type of `V`."""
        return self._scale_rows(self.inner.matmul(self._scale_rows(V, cols), rows, cols), rows)

    def diag(self) -> Array:
        """Return the diagonal of S K S, for S = diag(scale)."""
        return np.asarray(self.inner.diag() * self._scale**2)


class _FactoredScaledGram(_ScaledGram, FactoredGram):
    """S K S for K = Z Zᵀ, with the factor S Z."""

    inner: FactoredGram

    def compute_factor(self, rows: Index) -> Array:
        """Return (S Z)[rows], where K = Z Zᵀ and S = diag(scale)."""
        return self._scale_rows(self.inner.compute_factor(rows), rows)

    def apply_factor_transpose(self, V: Array, rows: Index) -> Array:
        """Return (S Z)[rows]ᵀ V, where K = Z Zᵀ and S = diag(scale)."""
        return self.inner.apply_factor_transpose(self._scale_rows(V, rows), rows)

    def apply_factor(self, W: Array, rows: Index) -> Array:
        """Return (S Z)[rows] W, where K = Z Zᵀ and S = diag(scale)."""
        return self._scale_rows(self.inner.apply_factor(W, rows), rows)


class BiasedGram(GramWrapper):
    """K + 11ᵀ: the samples have one more feature, a constant, whose weight is a penalized bias."""

    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Return K[rows][:, cols] + 1, in `out` if that is given."""
        K = self.inner.compute_block(rows, cols, out)
        K += 1
        return K

    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return (K[rows][:, cols] + 1) @ V, in the array type of `V`."""
        product = self.inner.matmul(V, rows, cols)
        product += V.sum(0)
        return product

    def diag(self) -> Array:
        return self.inner.diag() + 1


class WeightedGram(Gram):
    """Σₘ weights[m] grams[m]. Matrices of weight zero are never evaluated."""

    def __init__(self, grams: Sequence[Gram], weights: Sequence[float]) -> None:
        self._terms = [
            (gram, float(weight)) for gram, weight in zip(grams, weights, strict=True) if weight > 0
        ]
        self.size = grams[0].size
        self.entry_cost = sum(gram.entry_cost for gram, _ in self._terms)
        self.is_low_precision = any(gram.is_low_precision for gram, _ in self._terms)
        self.error_bound = sum(weight * gram.error_bound for gram, weight in self._terms)

    def compute_block(self, rows: Index, cols: Index, out: Array | None = None) -> Array:
        """Return the weighted sum of the matrices' blocks [rows][:, cols], in `out` if given."""
        if out is None:
            out = np.empty(
                (len(rows), len(cols)), np.float32 if self.is_low_precision else np.float64
            )
        first_gram, first_weight = self._terms[0]
        K = first_gram.compute_block(rows, cols, out)
        K *= first_weight
        for gram, weight in self._terms[1:]:
            K += weight * gram.compute_block(rows, cols)
        return K

    def matmul(self, V: Array, rows: Index, cols: Index) -> Array:
        """Return Σₘ weightₘ Kₘ[rows][:, cols] @ V, in the array type of `V`."""
        products = (weight * gram.matmul(V, rows, cols) for gram, weight in self._terms)
        return sum(products, next(products))

    def diag(self) -> Array:
        return np.asarray(sum(weight * gram.diag() for gram, weight in self._terms))

    def estimate_product_cost(self, n_rows: int, n_cols: int) -> float:
        """Return the nominal nanoseconds to multiply an `n_rows` × `n_cols` block by a vector."""
        return sum(gram.estimate_product_cost(n_rows, n_cols) for gram, _ in self._terms)

    def to_float32(self) -> Gram:
        """Return the weighted sum of the float32 matrices, or `self` if none has a float32 form."""
        grams, weights = zip(*self._terms, strict=True)
        gram_float32 = WeightedGram([gram.to_float32() for gram in grams], weights)
        return gram_float32 if gram_float32.is_low_precision else self
