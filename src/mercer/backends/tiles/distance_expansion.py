"""Squared distances between samples with many features, expanded as ‖x‖² + ‖y‖² − 2 x·y.

The expansion saves a subtraction in each term. Where most features of a sample equal their median,
as one-hot columns do, it also skips those terms. It cancels if two samples are close relative to
their norms, so such an entry is recomputed by direct differences.
"""

import functools
import math
from typing import NamedTuple

import numba
import numpy as np
from numba import types

from mercer.backends.arrays import Array
from mercer.backends.codegen.microkernels import (
    BLOCK_ROWS,
    PANEL_BYTES,
    call_routine,
    sum_sparse_terms,
)
from mercer.backends.codegen.pairings import DOT, SQUARED_DISTANCE, KernelSpec
from mercer.backends.runtime import costs
from mercer.backends.runtime.jit import CFunc, Pointer, compile_cfunc, jit

#: The factor by which the expansion may increase the summation error of a float32 kernel value.
FLOAT32_ERROR_GROWTH = 4
_FLOAT64_ERROR_GROWTH = 1024
_UNBOUNDED_ERROR_GROWTH = 32  # in float32, for a profile that has no known bound
_MAX_RECOMPUTED_FRACTION = 0.05  # of the entries; a recomputed one costs about five others
_N_PROBES = 24  # samples of each operand, on which fractions are estimated
_N_MEDIAN_SAMPLES = 32
_DOT_TERM = DOT.trace_term(False)


class DistanceExpansion(NamedTuple):
    """The data that the compiled loop needs to compute distances from dot products.

    Attributes
    ----------
    address : int
        The address of the compiled routine, or 0 to use direct differences.
    origin : ndarray of shape (n_features,)
        The point from which norms are measured.
    limits : ndarray of shape (2,)
        (p, q): a squared distance below s · min(p, q s) is recomputed, where s = ‖x‖² + ‖y‖².
    a_norms, b_norms : ndarray
        The weighted squared norms of the samples of each operand.
    max_terms : int
        The maximum number of terms in a sum.
    """

    address: int
    origin: Array
    limits: Array
    a_norms: Array
    b_norms: Array
    max_terms: int

    def swap_sides(self) -> DistanceExpansion:
        """Return the expansion for the transposed matrix."""
        return self._replace(a_norms=self.b_norms, b_norms=self.a_norms)


def estimate_medians(X: Array) -> Array:
    """Estimate the median of each column of `X` from a few rows, as an outlier-resistant center."""
    sample = X[:: 1 + len(X) // _N_MEDIAN_SAMPLES]
    return np.asarray(np.sort(sample, 0)[len(sample) // 2])


def plan_distance_expansion(spec: KernelSpec, X: Array, Y: Array) -> DistanceExpansion:
    """Return the data to compute ‖x − y‖² as ‖x‖² + ‖y‖² − 2 x·y, for `spec` on `X` and `Y`.

    The result's `address` is 0, which selects direct differences, unless there are many samples
    with many features and few of their distances cancel.
    """
    m, n_features = X.shape
    n = len(Y)
    empty = np.empty(0, X.dtype)
    direct = DistanceExpansion(0, empty, empty, empty, empty, n_features)
    if (
        spec.pairing is not SQUARED_DISTANCE
        or n_features < costs.SPARSE_EXPANSION_MIN_FEATURES
        or min(m, n) < 8 * _N_PROBES
    ):
        return direct
    A = X[:: m // _N_PROBES]
    B = Y[1 :: n // _N_PROBES]
    origin = estimate_medians(Y)
    is_sparse = max((origin != A).mean(), (origin != B).mean()) < costs.SPARSE_EXPANSION_MAX_DENSITY
    if not is_sparse and n_features < costs.EXPANSION_MIN_FEATURES:
        return direct
    origin = origin * is_sparse
    weights = np.full(n_features, spec.weights, X.dtype)
    with np.errstate(all="ignore"):
        A = A - origin
        B = B - origin
        limits = _compute_limits(spec, X.dtype)
        norm_sums = (A**2 @ weights)[:, None] + B**2 @ weights
        thresholds = norm_sums * np.fmin(limits[0], limits[1] * norm_sums)
        if (
            norm_sums - 2 * (A * weights) @ B.T >= thresholds
        ).mean() < 1 - _MAX_RECOMPUTED_FRACTION:
            return direct
    a_norms, max_terms = _compute_squared_norms(X, origin, weights)
    b_norms, y_terms = (
        (a_norms, max_terms) if Y is X else _compute_squared_norms(Y, origin, weights)
    )
    if not max(a_norms.max(), b_norms.max()) < np.finfo(X.dtype).max / 8:
        return direct
    address = _compile_distances(bool(is_sparse), X.dtype).address
    return DistanceExpansion(address, origin, limits, a_norms, b_norms, max(max_terms, y_terms))


def _compute_limits(spec: KernelSpec, dtype: np.dtype[np.floating]) -> Array:
    """Return (p, q): a squared distance below s · min(p, q s) is recomputed by direct differences.

    Here s = ‖x‖² + ‖y‖², for the kernel `spec` in the precision `dtype`. Rounding changes t = ‖x −
    y‖² by about ε s. Let g be the allowed error growth. Either t ≥ s / g, and the relative error of
    t is at most g ε. Or the scaled distance √t is at least s / (2 g), and its error is at most g ε,
    which ``spec.bound`` then covers.
    """
    if dtype == np.float64 or spec.bound == math.inf:
        return np.array(
            [
                1 / (_FLOAT64_ERROR_GROWTH if dtype == np.float64 else _UNBOUNDED_ERROR_GROWTH),
                np.inf,
            ],
            dtype,
        )
    scale = 1.0 if spec.weighted else spec.scale
    return np.array([1 / FLOAT32_ERROR_GROWTH, scale / (2 * FLOAT32_ERROR_GROWTH) ** 2], dtype)


@jit
def _compute_squared_norms(X: Array, origin: Array, weights: Array) -> tuple[Array, int]:
    """Return Σₖ weightsₖ (xₖ − originₖ)² for each row x, and the most nonzero terms in a row."""
    out = np.empty(len(X), X.dtype)
    max_count = 0
    for i in range(len(X)):
        total = 0.0
        count = 0
        for k in range(X.shape[1]):
            value = np.float64(X[i, k] - origin[k])
            total = total + weights[k] * value * value
            count = count + (value != 0)
        out[i] = total
        max_count = max(max_count, count)
    return out, max_count


@functools.cache
def _compile_distances(is_sparse: bool, dtype: np.dtype[np.floating]) -> CFunc:
    """Compile a routine that sets T[r, j] = ‖A[rows[r]] − B[cols[j]]‖² for one block.

    Its argument `packed` holds −2 · weights · (B[cols] − origin). If `is_sparse`, it visits only
    the features in which a row differs from the origin, with `values` and `features` as scratch
    space. Otherwise the origin is zero.
    """
    zero = dtype.type(0)
    n_lanes = PANEL_BYTES // dtype.itemsize

    def compute_distances(
        pairing: int,
        A: Pointer,
        rows: Pointer,
        B: Pointer,
        cols: Pointer,
        packed: Pointer,
        n_features: int,
        n_columns: int,
        n_panels: int,
        weights: Pointer,
        origin: Pointer,
        limits: Pointer,
        a_norms: Pointer,
        column_norms: Pointer,
        values: Pointer,
        features: Pointer,
        T: Pointer,
    ) -> None:
        """Set T[r, j] = ‖A[rows[r]] − B[cols[j]]‖², from the squared norms and dot products.

        `pairing` is the address of the dot product routine, and `packed` holds −2 · weights ·
        (B[cols] − origin). An entry that cancels, according to `limits`, is recomputed directly.
        `values` and `features` are scratch space.
        """
        row_stride = n_panels * n_lanes
        max_ratio = limits[0]
        ratio_slope = limits[1]
        if not is_sparse:
            call_routine(pairing, (A, rows, packed, n_features, n_panels, weights, T))
        for r in range(BLOCK_ROWS):
            a_offset = rows[r] * n_features
            out_offset = r * row_stride
            row_norm = a_norms[rows[r]]
            has_cancellation = False
            if is_sparse:
                n_nonzero = 0
                for k in range(n_features):
                    value = A[a_offset + k] - origin[k]
                    values[n_nonzero] = value
                    features[n_nonzero] = k
                    n_nonzero += value != 0
                for panel in range(n_panels):
                    panel_samples = numba.carray(packed, n_panels * n_features * n_lanes)[
                        panel * n_features * n_lanes :
                    ]
                    sum_sparse_terms(
                        _DOT_TERM,
                        (values, features, panel_samples, weights),
                        0,
                        n_nonzero,
                        T,
                        r * n_panels + panel,
                    )
            for j in range(row_stride):
                norm_sum = row_norm + column_norms[j]
                T[out_offset + j] = value = norm_sum + T[out_offset + j]
                has_cancellation |= value < norm_sum * (
                    ratio_slope * norm_sum if ratio_slope * norm_sum < max_ratio else max_ratio
                )
            for j in range(row_stride if has_cancellation else 0):
                norm_sum = row_norm + column_norms[j]
                if T[out_offset + j] < norm_sum * (
                    ratio_slope * norm_sum if ratio_slope * norm_sum < max_ratio else max_ratio
                ):
                    b_offset = cols[min(j, n_columns - 1)] * n_features
                    total = zero
                    for k in range(n_features):
                        difference = A[a_offset + k] - B[b_offset + k]
                        total += weights[k] * difference * difference
                    T[out_offset + j] = total

    float_pointer = types.CPointer(numba.from_dtype(dtype))
    integer = types.intp
    index_pointer = types.CPointer(integer)
    argument_types = (
        integer,
        float_pointer,
        index_pointer,
        float_pointer,
        index_pointer,
        float_pointer,
        *[integer] * 3,
        *[float_pointer] * 6,
        index_pointer,
        float_pointer,
    )
    return compile_cfunc(compute_distances, types.void(*argument_types), f"{is_sparse} {dtype}")
