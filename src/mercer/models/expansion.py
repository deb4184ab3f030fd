"""Fitted functions, and their evaluation on new samples in batches."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, PreparedSamples, Samples, SparseMatrix, as_slice
from mercer.backends.runtime import costs
from mercer.backends.runtime.device import get_task_scale, to_device
from mercer.backends.tiles.base import Tiles, check_finite_entries
from mercer.kernels.base import Kernel
from mercer.kernels.origin import subtract_origin
from mercer.kernels.samples import estimate_row_size, to_canonical, to_dense
from mercer.linalg.products import dot

_BATCH_ENTRIES = 2**20  # input and output values of one batch
_MIN_BATCH_ROWS = 64  # fewer would not amortize a pass over the centers
_FOOTPRINT_BATCH_ROWS = 4096  # strings or graphs whose sizes are measured at once
_MAX_DENSE_WEIGHTS = 2**22  # sparse weights of up to this many entries predict from a dense copy
_BLOCK_OVERHEAD = 20_000  # multiplications that take as long as starting one more block of terms
_MAX_FLOAT32_ERROR = 0.3  # above this bound on an output, too many rows would need float64 too

#: Maps outputs and their error bounds to a mask of the rows whose decision no such error changes.
type CertaintyTest = Callable[[Array, Array], Array]


@dataclass(eq=False)
class Model(ABC):
    """A function of a sample, with one output for each entry of `intercept`."""

    kernel: Kernel
    intercept: Array

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes to pickle, which exclude the private caches."""
        return {name: value for name, value in vars(self).items() if name[0] != "_"}

    def __call__(self, X: Samples, postprocess: Callable[[Array], Array] = np.asarray) -> Array:
        """Return ``postprocess(f(X))`` for validated samples `X`, computed in batches."""
        return self.map_batches(
            X, lambda prepared, n_rows: postprocess(self.evaluate_prepared(prepared, n_rows))
        )

    def map_batches(self, X: Samples, function: Callable[[PreparedSamples, int], Array]) -> Array:
        """Concatenate ``function(prepared, n_rows)`` over batches of `X`, in constant memory.

        `prepared` is a batch of `n_rows` samples after the kernel's `prepare_samples`.
        """
        n_samples = X.shape[0]
        out = None
        for batch in self._split_batches(X):
            rows = X if batch.stop - batch.start == n_samples else X[batch]
            values = function(self.kernel.prepare_samples(to_canonical(rows)), rows.shape[0])
            if rows is X:
                return values
            out = np.empty((n_samples, *values.shape[1:]), values.dtype) if out is None else out
            out[batch] = values
        assert out is not None
        return out

    def _split_batches(self, X: Samples) -> Iterator[slice]:
        """Yield slices of the rows of `X` whose prepared samples and outputs have bounded size."""
        n_samples = X.shape[0]
        capacity: float = _BATCH_ENTRIES * min(get_task_scale(), 16)
        # Each batch reads all the centers and coefficients, so a large model gets larger batches.
        output_size = max(min(self._entries_per_row, 1024), self._entries_per_row // 16)
        if X.dtype != object:
            capacity = int(max(capacity, self._footprint))
            step = max(_MIN_BATCH_ROWS, capacity // (estimate_row_size(X) + output_size))
            yield from (slice(i, min(i + step, n_samples)) for i in range(0, n_samples or 1, step))
            return
        # Strings and graphs differ in size, so each is measured.
        start = 0
        batch_size = 0.0
        capacity = max(capacity, self._footprint) if n_samples > 1 else capacity
        for first in range(0, n_samples, _FOOTPRINT_BATCH_ROWS):
            footprints = self.kernel.estimate_footprint(X[first : first + _FOOTPRINT_BATCH_ROWS])
            for row, size in enumerate((footprints + X.shape[1] + output_size).tolist(), first):
                if batch_size and batch_size + size > capacity:
                    yield slice(start, row)
                    start = row
                    batch_size = 0.0
                batch_size += size
        yield slice(start, n_samples)

    @property
    def _footprint(self) -> float:
        """The number of values that the model's own prepared samples occupy."""
        return 0.0

    @property
    def _entries_per_row(self) -> int:
        """The number of output and temporary values that the evaluation of one row takes."""
        return 4 * len(self.intercept)

    @abstractmethod
    def evaluate_prepared(self, prepared: PreparedSamples, n_samples: int) -> Array:
        """Return f on `prepared` samples, as an array of shape (n_samples, n_outputs)."""

    def evaluate_for_decision(
        self, prepared: PreparedSamples, n_samples: int, is_certain: CertaintyTest
    ) -> Array:
        """Return outputs that lead to the same decisions as f, and may be cheaper to compute.

        ``is_certain(outputs, bounds)`` marks the rows that errors up to `bounds` do not affect.
        """
        return self.evaluate_prepared(prepared, n_samples)

    def compute_diagonal(self, prepared: PreparedSamples) -> Array:
        """Return k(x, x) in the model's feature space, for samples `prepared` by its kernel."""
        return self.kernel.compute_diagonal(prepared)

    def compute_plain_intercept(self) -> Array:
        """Return b in f(x) = Σᵢ coefᵢ k(xᵢ, x) + b, for the kernel with its origin at zero."""
        return self.intercept.copy()

    def compute_unshifted_intercept(self, row: Samples) -> Array:
        """Return the intercept that f has when the kernel's linear terms have their origin at zero.

        `row` is any one validated sample. The expansions in the two kernels differ by a constant,
        which is evaluated most accurately at the origin.
        """
        if not self.kernel.is_shifted():
            return self.intercept.copy()
        origin = row.copy() if row.dtype == object else 0 * row
        if row.dtype == object:
            origin[0, [isinstance(value, Real) for value in row[0]]] = 0.0
        unshifted = replace(
            self, kernel=self.kernel.center_linear_terms(None), intercept=0 * self.intercept
        )
        return np.asarray(self(origin)[0] - unshifted(origin)[0])


class Terms(NamedTuple):
    """A block of an expansion's coefficients, with the indices of its centers and its outputs."""

    centers: Index
    outputs: Index
    coef: Array


@dataclass(eq=False)
class Expansion(Model):
    """f(x) = Σᵢ coefᵢ k(centersᵢ, x) + intercept. No center occurs in two blocks of `terms`.

    With no terms, coef is the identity and the intercept is zero.
    """

    centers: Samples
    terms: Sequence[Terms]

    def __post_init__(self) -> None:
        """Check the indices of `terms`, which compiled code trusts, and a file may have given."""
        self.centers = self.kernel.to_centers(self.centers)
        for indices, outputs, coef in self.terms:
            is_in_range = ((indices >= 0) & (indices < self.centers.shape[0])).all()
            if not is_in_range or coef.shape != (len(indices), len(outputs)):
                raise ValueError(
                    f"The terms of an expansion do not fit its {self.centers.shape[0]} centers."
                )

    @functools.cached_property
    def _prepared_centers(self) -> PreparedSamples:
        """The centers after the kernel's per-sample preprocessing, such as scaling."""
        return self.kernel.prepare_samples(self.centers)

    @functools.cached_property
    def _footprint(self) -> float:
        """The estimated number of values that the preprocessed centers occupy in memory."""
        if self.centers.dtype == object:
            return float(self.kernel.estimate_footprint(self.centers).sum())
        return float(self.centers.size)

    @functools.cached_property
    def _sparse_coef(self) -> SparseMatrix:
        """All the blocks of coefficients in one sparse matrix of shape (n_outputs, n_centers)."""
        blocks = [(block.coef, *np.meshgrid(block.outputs, block.centers)) for block in self.terms]
        data, *indices = (np.concatenate(arrays, axis=None) for arrays in zip(*blocks, strict=True))
        return sparse.csr_array((data, indices), (len(self.intercept), self.centers.shape[0]))

    @functools.cached_property
    def _coef_norms(self) -> Array:
        """Σ |coef| for each output."""
        norms = np.zeros(len(self.intercept))
        for _, outputs, coef in self.terms:
            norms[outputs] += np.abs(coef).sum(axis=0)
        return norms

    def get_dense_coef(self) -> Array:
        """Return all the coefficients in one dense matrix of shape (n_centers, n_outputs)."""
        return to_dense(self._sparse_coef.T)

    def evaluate_prepared(self, prepared: PreparedSamples, n_samples: int) -> Array:
        """Return f, of shape (n_samples, n_outputs), for samples `prepared` by the kernel."""
        tiles = self.kernel.build_tiles(prepared, self._prepared_centers)
        return self._sum_terms(tiles, np.arange(n_samples))

    def compute_plain_intercept(self) -> Array:
        """Return b in f(x) = Σᵢ coefᵢ k(centersᵢ, x) + b, with the kernel's origin at zero."""
        return self.compute_unshifted_intercept(self.centers[:1])

    def evaluate_for_decision(
        self, prepared: PreparedSamples, n_samples: int, is_certain: CertaintyTest
    ) -> Array:
        """Return outputs for `n_samples` `prepared` samples that give the same decisions as f.

        A large problem is evaluated in float32. The rows that ``is_certain(outputs, bounds)`` does
        not mark as unaffected by errors up to `bounds` are evaluated again in float64.
        """
        tiles = self.kernel.build_tiles(prepared, self._prepared_centers)
        n_centers = self.centers.shape[0]
        is_slow = n_samples * n_centers * tiles.entry_cost > costs.FLOAT32_PREDICTION_MIN_COST
        use_float32 = is_slow and min(n_samples, n_centers) > costs.FLOAT32_PREDICTION_MIN_ROWS
        tiles_float32 = tiles.to_float32() if use_float32 else tiles
        error = tiles_float32.error_bound
        if (
            not 0 < error < np.inf
            or (bounds := error * self._coef_norms).max() > _MAX_FLOAT32_ERROR
        ):
            return self._sum_terms(tiles, np.arange(n_samples))
        out = self._sum_terms(tiles_float32, np.arange(n_samples))
        uncertain_rows = np.flatnonzero(~is_certain(out, bounds))
        out[uncertain_rows] = self._sum_terms(tiles, uncertain_rows)
        return out

    def _sum_terms(self, tiles: Tiles, rows: Index) -> Array:
        """Return K[rows] @ coef + intercept, where `tiles` evaluates K = k(X, centers) lazily."""
        if not self.terms:
            return tiles.compute_block(rows, np.arange(len(self.intercept)))
        if len(self.terms) == 1 and len(self.terms[0].outputs) == len(self.intercept):
            out = tiles.matmul(self.terms[0].coef, rows, np.array(self.terms[0].centers))
            return np.add(out, self.intercept, out=out)
        n_products = len(rows) * sum(block.coef.size for block in self.terms)
        if n_products < _BLOCK_OVERHEAD * len(self.terms):
            K = tiles.compute_block(rows, np.arange(self.centers.shape[0]))
            return np.asarray((self._sparse_coef @ K.T).T + self.intercept)
        out = np.repeat(self.intercept[:, None], len(rows), axis=1)
        for indices, outputs, coef in self.terms:
            out[as_slice(outputs)] += tiles.matmul(coef, rows, np.array(indices)).T
        return out.T


@dataclass(eq=False)
class FeatureModel(Model):
    """f(x) = (φ(x) − origin)·weights + intercept: an expansion that is summed in feature space."""

    weights: Samples
    origin: Samples | None

    @property
    def _entries_per_row(self) -> int:
        """The number of output and temporary values for one row, with its shifted features."""
        return super()._entries_per_row + (0 if self.origin is None else self.origin.size)

    @functools.cached_property
    def _prediction_weights(self) -> Samples:
        """`weights`, dense unless too large: two sparse matrices multiply several times slower."""
        W = self.weights
        densify = sparse.issparse(W) and math.prod(W.shape) <= max(_MAX_DENSE_WEIGHTS, 6 * W.size)
        return to_dense(W) if densify else W

    def _compute_features(self, prepared: PreparedSamples) -> Samples:
        """Return φ(x) − origin for `prepared` samples."""
        Z = self.kernel.compute_features(prepared)
        return Z if self.origin is None else subtract_origin(Z, self.origin)

    def evaluate_prepared(self, prepared: PreparedSamples, n_samples: int) -> Array:
        """Return (φ(x) − origin)·weights + intercept for samples `prepared` by the kernel."""
        with np.errstate(all="ignore"):
            Z = self._compute_features(prepared)
            W = self._prediction_weights
            F = to_dense(Z @ W) if sparse.issparse(Z) or sparse.issparse(W) else dot(Z, W)
            return check_finite_entries(F + self.intercept)

    def compute_diagonal(self, prepared: PreparedSamples) -> Array:
        """Return ‖φ(x) − origin‖² for `prepared` samples."""
        if self.origin is None:
            return super().compute_diagonal(prepared)
        return np.asarray((self._compute_features(prepared) ** 2).sum(axis=1))

    def compute_plain_intercept(self) -> Array:
        """Return b in f(x) = φ(x)·weights + b."""
        shift = 0 if self.origin is None else to_dense(self.origin @ self.weights).ravel()
        return np.asarray(self.intercept - shift)


@dataclass(eq=False)
class FeatureMap:
    """φ(x) = Mᵀ basis(centers, x): the features of a low-rank kernel.

    Attributes
    ----------
    basis : Kernel
    centers : array or sparse matrix of shape (n_centers, n_features_in)
    mixing : ndarray of shape (n_centers, n_features) or None
        M. None is the identity.
    source_rows : sequence of ndarray
        The training rows from which the centers were chosen, as nested sets, the largest first.
    """

    basis: Kernel
    centers: Samples
    mixing: Array | None
    source_rows: Sequence[Index] = ()

    @property
    def n_features(self) -> int:
        """The number of features."""
        return int(self.centers.shape[0] if self.mixing is None else self.mixing.shape[1])

    @functools.cached_property
    def prepared_centers(self) -> PreparedSamples:
        """The centers after the per-sample preprocessing of the kernel `basis`, such as scaling."""
        return self.basis.prepare_samples(self.centers)

    @functools.cached_property
    def device_mixing(self) -> Any:
        """The `mixing` matrix on the current device, or its size if it is the identity (None)."""
        return self.n_features if self.mixing is None else to_device(self.mixing)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the feature map without `source_rows` and the cached properties."""
        return FeatureMap, (self.basis, self.centers, self.mixing)

    def build_linear_model(self, W: Array, intercept: Array) -> Expansion:
        """Build φ(x)·W + intercept as an expansion over the centers."""
        return self.build_expansion(W if self.mixing is None else dot(self.mixing, W), intercept)

    def build_expansion(self, coef: Array | None, intercept: Array | None = None) -> Expansion:
        """Build basis(x, centers) @ `coef` + `intercept`. A `coef` of None is the identity."""
        if coef is None:
            return Expansion(self.basis, np.zeros(self.centers.shape[0]), self.centers, [])
        return build_dense_expansion(self.basis, self.centers, coef, intercept)


def build_triangular_expansion(kernel: Kernel, centers: Samples, L: Array) -> Expansion:
    """Build L k(centers, x) for a lower triangular `L`, in blocks that skip most of its zeros."""
    n = len(L)
    step = max(512, n // 6)  # at most about six blocks, each large enough for a fast product
    terms = [
        Terms(np.arange(i, min(i + step, n)), np.arange(i, n), L[i:, i : i + step].copy().T)
        for i in range(0, n, step)
    ]
    return Expansion(kernel, np.zeros(n), centers, terms)


def build_dense_expansion(
    kernel: Kernel, centers: Samples, coef: Array, intercept: Array | None = None
) -> Expansion:
    """Build k(x, centers) @ coef + intercept, for `coef` of shape (n_centers, n_outputs)."""
    terms = Terms(np.arange(len(coef)), np.arange(coef.shape[1]), np.asfortranarray(coef))
    intercept = np.zeros(coef.shape[1]) if intercept is None else intercept
    return Expansion(kernel, intercept, centers, [terms])
