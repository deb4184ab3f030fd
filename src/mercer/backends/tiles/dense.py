"""Tiles of a vector kernel on dense samples.

Distances come from direct differences in a register-blocked loop or, for many features, from dot
products wherever those do not cancel. An offset, a cluster or an outlier therefore costs no
accuracy.
"""

import functools
import math

import numpy as np

from mercer.backends.arrays import Array, Index, as_contiguous, as_read_only, flatten_strided
from mercer.backends.codegen.microkernels import compile_pairing
from mercer.backends.codegen.pairings import DOT, KernelSpec
from mercer.backends.runtime.jit import jit
from mercer.backends.runtime.threads import parallel_map
from mercer.backends.summation import sum_batches
from mercer.backends.tiles.base import Tiles
from mercer.backends.tiles.dense_loop import CompiledKernel, evaluate_dense_tile
from mercer.backends.tiles.distance_expansion import (
    FLOAT32_ERROR_GROWTH,
    estimate_medians,
    plan_distance_expansion,
)

_EMPTY_MATRIX = np.empty((0, 0))
_EMPTY_VECTOR = np.empty(0)
_MAX_PACKED_BYTES = 2**20  # of column samples, which a pass over full rows keeps in the cache
_NORMAL_TASK_NANOSECONDS = 2e6  # the size of one task of `apply_normal_matrix`
_MIN_NORMAL_TASK_ROWS = 192  # fewer rows do not repay packing the columns
_MAX_FUSED_VECTORS = 32  # right-hand sides; more are faster in BLAS
_CONVERSION_BATCH_VALUES = 2**19  # values that one task converts to float32
_FLOAT32_RANGE = 1e12  # keeps squares and scales well inside the range of float32
_MAX_FLOAT32_RADIUS = 1e6  # of the scaled, centered samples, for the same reason
_FLOAT32_ROUNDOFF = 2.0**-24
_NUMPY_PROFILE_COST = 50  # nanoseconds per entry, for a profile that cannot be compiled


class DenseTiles(Tiles):
    """The kernel matrix k(X, Y) of `spec`, for C-ordered arrays of one float dtype."""

    def __init__(self, spec: KernelSpec, X: Array, Y: Array) -> None:
        if X.shape[1:] != Y.shape[1:] or X.dtype != Y.dtype or X.ndim != 2:
            raise ValueError(
                f"X of shape {X.shape} and Y of shape {Y.shape} cannot be paired: they must be "
                f"matrices with the same columns and dtype; got {X.dtype} and {Y.dtype}."
            )
        self.spec = spec
        self.dtype = X.dtype
        self.is_low_precision = X.dtype == np.float32
        self.X = as_read_only(X)
        self.Y = self.X if Y is X else as_read_only(Y)
        self.entry_cost = (16 + X.shape[1]) * X.itemsize / 500
        self.is_finite = spec.bound < math.inf and spec.formula is not None
        if spec.formula is None:
            self.entry_cost += _NUMPY_PROFILE_COST
        else:
            self.max_tile_entries = math.inf

    @functools.cached_property
    def compiled_kernel(self) -> CompiledKernel:
        """The compiled kernel, for a loop that has `X` as its first operand."""
        expansion = plan_distance_expansion(self.spec, self.X, self.Y)
        term = DOT.trace_term(False) if expansion.address else self.spec.term
        return CompiledKernel(
            compile_pairing(term, self.dtype).address,
            np.full(self.X.shape[1], self.spec.weights, self.dtype),
            *self.spec.compile_profile(self.dtype),
            expansion,
        )

    @functools.cached_property
    def _transposed_kernel(self) -> CompiledKernel:
        """The compiled kernel, for a loop that has `Y` as its first operand."""
        return self.compiled_kernel._replace(expansion=self.compiled_kernel.expansion.swap_sides())

    def fill_tile(self, rows: Index, cols: Index, out: Array) -> None:
        """Write k(X[rows], Y[cols]) to `out`, whose rows are contiguous, in the calling thread."""
        if out.dtype != self.dtype:
            out[...] = self.compute_tile(rows, cols)
            return
        outputs = (
            *flatten_strided(out),
            _EMPTY_MATRIX,
            _EMPTY_MATRIX,
            _EMPTY_MATRIX,
            _EMPTY_MATRIX,
            _EMPTY_VECTOR,
        )
        evaluate_dense_tile(self.X, rows, self.Y, cols, self.compiled_kernel, *outputs)
        self.spec.apply_untraced_profile(out)

    def multiply_tile(self, rows: Index, cols: Index, V: Array, U: Array) -> tuple[Array, Array]:
        """Return ``V @ T.T`` and ``U @ T`` for T = k(X[rows], Y[cols]).

        T is not stored, unless the kernel is not compiled or `V` has many rows.
        """
        if self.spec.formula is None or len(V) > _MAX_FUSED_VECTORS:
            return super().multiply_tile(rows, cols, V, U)
        row_sums = np.zeros((len(V), len(rows)))
        column_sums = np.zeros((len(U), len(cols)))
        outputs = (
            np.empty(0, self.dtype),
            0,
            as_contiguous(V),
            row_sums,
            as_contiguous(U),
            column_sums,
            _EMPTY_VECTOR,
        )
        evaluate_dense_tile(self.Y, cols, self.X, rows, self._transposed_kernel, *outputs)
        return row_sums, column_sums

    def apply_normal_matrix(self, V: Array, F: Array, w: Array, rows: Index, cols: Index) -> Array:
        """Add T @ V to `F` in place, and return Tᵀ diag(w) F, for T = k(X[rows], Y[cols]).

        If Y[cols] fits in the cache and `V` has few columns, each entry of T is computed once.
        """
        packed_bytes = len(cols) * self.X.shape[1] * self.dtype.itemsize
        if (
            self.device
            or not self.is_finite
            or V.shape[1] > _MAX_FUSED_VECTORS
            or packed_bytes > _MAX_PACKED_BYTES
        ):
            return super().apply_normal_matrix(V, F, w, rows, cols)
        V_rows = np.array(V.T, np.float64, order="C")

        def multiply_batch(batch: slice) -> Array:
            """Update ``F[batch]``, and return the contribution of those rows to Tᵀ diag(w) F."""
            out = np.zeros(V_rows.shape)
            values = np.array(F[batch].T, order="C")
            outputs = (
                np.empty(0, self.dtype),
                0,
                values,
                out,
                V_rows,
                values,
                as_contiguous(w[batch]),
            )
            evaluate_dense_tile(self.X, rows[batch], self.Y, cols, self.compiled_kernel, *outputs)
            F[batch] = values.T
            return out.T

        return sum_batches(
            multiply_batch,
            len(rows),
            max(_MIN_NORMAL_TASK_ROWS, int(_NORMAL_TASK_NANOSECONDS / self.entry_cost / len(cols))),
        )

    def to_float32(self) -> Tiles:
        """Return the same matrix in float32, or `self` if it has no separate float32 form."""
        return self._float32_tiles or self

    @functools.cached_property
    def _float32_tiles(self) -> Tiles | None:
        """The float32 counterpart with its error bound, or None if there is no separate one."""
        spec = self.spec
        n_features = self.X.shape[1]
        if self.is_low_precision or spec.formula is None:
            return None
        scale = np.full(n_features, spec.scale, np.float64)
        if not 1 / _FLOAT32_RANGE**2 < scale.max() < _FLOAT32_RANGE**2:
            return None
        converted, max_norm = self._convert_to_float32(scale)
        radius = math.sqrt(max_norm)
        if not radius < _MAX_FLOAT32_RADIUS:
            return None
        if spec.pairing.power == 1:
            radius *= math.sqrt(scale.sum())  # from the 2-norm to the 1-norm
        # Rounding of the two samples, of the profile and product, and of the sum over features.
        error = _FLOAT32_ROUNDOFF * (2 * radius + 20) * spec.bound
        converted.error_bound = error + converted.bound_summation_error()
        return converted

    def _convert_to_float32(self, scale: Array) -> tuple[DenseTiles, float]:
        """Return this matrix in float32, and the largest Σₖ scaleₖ xₖ² of a centered sample x."""
        center = estimate_medians(self.Y) if self.spec.pairing.power else np.zeros(len(scale))
        Y, y_norm = _to_float32(self.Y, center, scale)
        X, x_norm = (Y, y_norm) if self.X is self.Y else _to_float32(self.X, center, scale)
        return type(self)(self.spec, X, Y), max(x_norm, y_norm)

    def bound_summation_error(self) -> float:
        """Return a bound on what the float32 sum over the features adds to an entry's error."""
        expansion = self.compiled_kernel.expansion
        growth = FLOAT32_ERROR_GROWTH if expansion.address else 1
        return _FLOAT32_ROUNDOFF * growth * math.sqrt(expansion.max_terms) * self.spec.bound


def _to_float32(X: Array, center: Array, scale: Array) -> tuple[Array, float]:
    """Return ``X - center`` in float32, and the largest Σₖ scaleₖ xₖ² among its rows."""
    out = np.empty(X.shape, np.float32)
    batch_size = 1 + _CONVERSION_BATCH_VALUES // X.shape[1]
    batches = [slice(i, i + batch_size) for i in range(0, len(X) or 1, batch_size)]
    return out, max(
        parallel_map(lambda batch: _center_rows(X[batch], center, scale, out[batch]), batches)
    )


@jit
def _center_rows(X: Array, center: Array, scale: Array, out: Array) -> float:
    """Write ``X - center`` to `out`, and return the largest Σₖ scaleₖ xₖ² among its rows."""
    max_norm = 0.0
    for i in range(len(X)):
        norm = 0.0
        for k in range(X.shape[1]):
            value = X[i, k] - center[k]
            out[i, k] = value
            norm += scale[k] * value * value
        max_norm = max(max_norm, norm)
    return max_norm
