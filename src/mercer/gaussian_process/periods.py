"""Likely periods of unevenly spaced observations, from their periodogram."""

import math

import numpy as np
from scipy import fft, ndimage

from mercer.backends.arrays import Array

_OVERSAMPLING = 8  # periodogram bins for each additional cycle over the range of the data
_MAX_CYCLES = 2**15  # over the range of the data, which bounds the length of the FFT
_CELLS_PER_CYCLE = 16  # of the regular grid, at the highest frequency
_BACKGROUND_CYCLES = 16  # the window of the running median that estimates the background power
_N_PEAKS = 6  # half by power, and half by power relative to the background
_MIN_SAMPLES = 6
_MIN_RELATIVE_GAP = 1e-7  # of the range; closer observations count as simultaneous


def estimate_shortest_period(x: Array) -> float:
    """Return twice the lower quartile of the gaps in `x`. Shorter periods may be aliases."""
    gaps = np.diff(np.sort(x))
    gaps = gaps[gaps > _MIN_RELATIVE_GAP * np.ptp(x)]
    return 2 * float(np.quantile(gaps, 0.25)) if len(gaps) else math.inf


def _regress_out(design: Array, values: Array) -> Array:
    """Return the least-squares residuals of `values` on the columns of `design`."""
    return np.asarray(values - design @ np.linalg.lstsq(design, values)[0])


def find_likely_periods(x: Array, y: Array) -> list[tuple[float, float]]:
    """Return pairs of the variance of `y` that a sinusoid in `x` explains, and its period.

    Each sinusoid is subtracted before the next is sought. Peaks are alternately the highest, and
    the highest relative to their neighbors, since a wandering trend has power at all long periods.
    """
    span = float(np.ptp(x))
    if len(x) < _MIN_SAMPLES or not span:
        return []
    t = (x - x.min()) / span
    max_cycles = min(span / estimate_shortest_period(x), _MAX_CYCLES)
    n_bins = int(_OVERSAMPLING * max_cycles + 1.5)
    first_bin = _OVERSAMPLING * 3 // 4  # less than three quarters of a cycle is a trend
    if n_bins <= first_bin:
        return []
    n_cells = 2 ** math.ceil(math.log2(_CELLS_PER_CYCLE * max_cycles + 1))
    positions = t * n_cells
    grid_indices = positions.astype(np.intp)
    trend = np.polynomial.legendre.legvander(2 * t - 1, 1)
    residuals = _regress_out(trend, y)

    def subtract_sinusoid(n_cycles: float) -> Array:
        """Return the residuals less their best sinusoid with `n_cycles` over the range of x."""
        angles = 2 * np.pi * n_cycles * t
        return _regress_out(np.column_stack([trend, np.cos(angles), np.sin(angles)]), residuals)

    peaks = []
    for peak_index in range(_N_PEAKS):
        # Spread each residual linearly over its two neighboring grid points.
        series = np.bincount(grid_indices, residuals * (grid_indices + 1 - positions), n_cells + 2)
        series += np.bincount(grid_indices + 1, residuals * (positions - grid_indices), n_cells + 2)
        power = np.abs(fft.rfft(series, n_cells * _OVERSAMPLING)[:n_bins]) ** 2
        if peak_index % 2:
            window = _BACKGROUND_CYCLES * _OVERSAMPLING + 1
            power = power / (ndimage.median_filter(power, window, mode="mirror") + 1e-300)
        peak_cycles = (first_bin + np.argmax(power[first_bin:])) / _OVERSAMPLING
        candidates = peak_cycles + np.linspace(-0.25, 0.25, 17)
        n_cycles = min(candidates, key=lambda candidate: np.var(subtract_sinusoid(candidate)))
        previous_variance = np.var(residuals)
        residuals = subtract_sinusoid(n_cycles)
        peaks.append((float(previous_variance - np.var(residuals)), float(span / n_cycles)))
    return peaks
