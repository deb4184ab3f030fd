"""Compiled loops for the global alignment kernel on time series, normalized at every step.

M(i, j) = κ(i, j) [M(i − 1, j) + M(i, j − 1) + M(i − 1, j − 1)] is the kernel of two prefixes, and
soon exceeds the range of float64. The loops hold N(i, j) = M(i, j) / √(dᵢ d′ⱼ) instead, where dᵢ is
the kernel of the first i points with themselves. By Cauchy–Schwarz N is at most 1, and an entry
that underflows contributes negligibly to the last one, so no logarithms are needed.
"""

from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.codegen.microkernels import PANEL_BYTES, call_routine
from mercer.backends.codegen.pairings import CompiledProfile
from mercer.backends.runtime.jit import is_flag_set, jit, jit_inline

_LANES = 32  # series that are aligned with one series at once
_PANEL_VALUES = PANEL_BYTES // 8
_CHUNK_POINTS = 64  # points of those series whose local kernels stay in the L1 cache
_FLUSH_THRESHOLD = 1e-280  # smaller entries become zero, to avoid slow subnormal numbers


class PackedSeries(NamedTuple):
    """A set of time series: series i is ``points[offsets[i]:offsets[i + 1]]``.

    `normalizers` has the normalization factor √(dᵢ₋₁ / dᵢ) of each point.
    """

    points: Array
    normalizers: Array
    offsets: Index


@jit_inline
def _compute_local_kernel(gaussian: float, lag: int, band: int) -> float:
    """Return the local kernel κ = ωg / (2 − ωg), where g is the `gaussian` of two points.

    ω = 1 − |lag| / band is the triangular window, or 1 if `band` is 0.
    """
    weighted = gaussian * (1 - abs(lag) / band if band else 1.0)
    return weighted / (2 - weighted)


@jit
def compute_normalizers(
    points: Array, offsets: Index, scale: float, band: int, exp: CompiledProfile, stop: Array
) -> Array:
    """Align each series with itself, and return the factor √(dᵢ₋₁ / dᵢ) of each point.

    dᵢ is the global alignment kernel of the first i points with themselves. Series s is
    ``points[offsets[s]:offsets[s + 1]]``. `scale` multiplies the differences between points, and
    only indices that differ by less than `band` are aligned (0 for no limit). `exp` is the compiled
    routine for e⁻ᵗ, and `stop` is a cancellation flag.
    """
    out = np.ones(len(points))
    for series in range(len(offsets) - 1):
        x = points[offsets[series] : offsets[series + 1]]
        factors = out[offsets[series] : offsets[series + 1]]
        row = np.zeros(len(x) + 1)
        gaussians = np.zeros(len(x) + _PANEL_VALUES)
        row[1] = 1  # row[j + 1] is N(i, j)
        for i in range(1, len(x)):
            if is_flag_set(stop):
                return out
            band_start = max(i - band + 1, 0) if band else 0
            for j in range(band_start, i):
                gaussians[j - band_start] = 0
                for c in range(x.shape[1]):
                    gaussians[j - band_start] += ((x[i, c] - x[j, c]) * scale) ** 2
            call_routine(
                exp[0], (gaussians, (i - band_start + _PANEL_VALUES - 1) // _PANEL_VALUES, exp[1])
            )
            previous = 0.0
            diagonal = row[band_start]
            for j in range(band_start, i):  # the row is normalized afterward
                previous = _compute_local_kernel(gaussians[j - band_start], i - j, band) * (
                    row[j + 1] + factors[j] * (previous + diagonal)
                )
                previous = previous if previous > _FLUSH_THRESHOLD else 0.0
                diagonal = row[j + 1]
                row[j + 1] = previous
            factors[i] = 1 / np.sqrt(1 + 2 * previous)
            row[i + 1] = 1
            for j in range(band_start, i):
                row[j + 1] *= factors[i]
    return out


@jit
def compute_alignment_kernel(
    X: Array,
    x_normalizers: Array,
    x_offsets: Index,
    rows: Index,
    Y: Array,
    y_normalizers: Array,
    y_offsets: Index,
    cols: Index,
    scale: float,
    band: int,
    exp: CompiledProfile,
    stop: Array,
) -> Array:
    """Return the normalized global alignment kernel of each pair of series.

    Parameters
    ----------
    X, x_normalizers, x_offsets : ndarray
        The fields of the first `PackedSeries`.
    rows : ndarray of shape (m,)
        The series to take from it.
    Y, y_normalizers, y_offsets, cols : ndarray
        The same for the second `PackedSeries`.
    scale : float
        The factor on the differences between points.
    band : int
        Points are aligned only if their indices differ by less than this. 0 means no limit.
    exp : CompiledProfile
        The routine for e⁻ᵗ.
    stop : ndarray
        A flag. Once it is set, the result is returned incomplete.

    Returns
    -------
    ndarray of shape (m, n)
    """
    out = np.zeros((len(rows), len(cols)))
    gaussians = np.zeros(_CHUNK_POINTS * _LANES + _PANEL_VALUES)
    for group_start in range(0, len(cols), _LANES):
        n_lanes = min(_LANES, len(cols) - group_start)
        max_length = 0
        for lane in range(n_lanes):
            max_length = max(
                max_length,
                y_offsets[cols[group_start + lane] + 1] - y_offsets[cols[group_start + lane]],
            )
        points = np.zeros((X.shape[1], max_length * n_lanes))
        y_factors = np.zeros(max_length * n_lanes)
        for lane in range(n_lanes):
            start = y_offsets[cols[group_start + lane]]
            for j in range(y_offsets[cols[group_start + lane] + 1] - start):
                y_factors[j * n_lanes + lane] = y_normalizers[start + j]
                for c in range(X.shape[1]):
                    points[c, j * n_lanes + lane] = Y[start + j, c]
        previous_row = np.empty((max_length + 1) * n_lanes)
        current_row = np.empty((max_length + 1) * n_lanes)
        for r in range(len(rows)):
            start = x_offsets[rows[r]]
            x_length = x_offsets[rows[r] + 1] - x_offsets[rows[r]]
            if band and x_length - max_length >= band:
                continue
            previous_row[:] = 0
            current_row[:] = 0
            previous_row[:n_lanes] = 1
            for i in range(x_length):
                if is_flag_set(stop):
                    return out
                band_start, band_stop = (
                    (max(i - band + 1, 0), min(i + band, max_length)) if band else (0, max_length)
                )
                current_row[band_start * n_lanes : (band_start + 1) * n_lanes] = 0
                for chunk_start in range(band_start, band_stop, _CHUNK_POINTS):
                    chunk_offset = chunk_start * n_lanes
                    chunk_size = (
                        min(chunk_start + _CHUNK_POINTS, band_stop) - chunk_start
                    ) * n_lanes
                    _compute_distances(
                        X[start + i], points, chunk_offset, chunk_size, scale, gaussians
                    )
                    call_routine(
                        exp[0],
                        (gaussians, (chunk_size + _PANEL_VALUES - 1) // _PANEL_VALUES, exp[1]),
                    )
                    x_factor = x_normalizers[start + i]
                    for j in range(chunk_start, min(chunk_start + _CHUNK_POINTS, band_stop)):
                        left_index = np.uintp(j * n_lanes)
                        right_index = np.uintp((j + 1) * n_lanes)
                        for lane in range(np.uintp(n_lanes)):
                            from_left = y_factors[left_index + lane] * (
                                current_row[left_index + lane]
                                + x_factor * previous_row[left_index + lane]
                            )
                            local = _compute_local_kernel(
                                gaussians[left_index - np.uintp(chunk_offset) + lane], i - j, band
                            )
                            value = local * (
                                x_factor * previous_row[right_index + lane] + from_left
                            )
                            current_row[right_index + lane] = (
                                value if value > _FLUSH_THRESHOLD else 0.0
                            )
                previous_row, current_row = current_row, previous_row
            for lane in range(n_lanes):
                y_length = (
                    y_offsets[cols[group_start + lane] + 1] - y_offsets[cols[group_start + lane]]
                )
                if not band or abs(y_length - x_length) < band:
                    out[r, group_start + lane] = previous_row[y_length * n_lanes + lane]
    return out


@jit_inline
def _compute_distances(
    x: Array, points: Array, start: int, size: int, scale: float, out: Array
) -> None:
    """Write to `out` the scaled squared distances from `x` to ``points[:, start:start + size]``."""
    for c in range(len(x)):
        value = x[c]
        channel = points[c, start:]
        for p in range(size):
            out[p] = (out[p] if c else 0.0) + ((value - channel[p]) * scale) ** 2
