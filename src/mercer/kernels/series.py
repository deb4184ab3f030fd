"""Kernels on time series."""

import math
from typing import Any

import numpy as np

from mercer.backends.arrays import Array, Index, Samples
from mercer.backends.codegen.pairings import SQUARED_DISTANCE
from mercer.backends.dataset import Dataset
from mercer.backends.discrete.exponential import compile_exponential
from mercer.backends.discrete.series import (
    PackedSeries,
    compute_alignment_kernel,
    compute_normalizers,
)
from mercer.backends.runtime.threads import get_stop_flag, parallel_map, run_interruptibly
from mercer.kernels.base import ScaleMode
from mercer.kernels.objects import CompiledPairKernel, RowObjectKernel, subsample_if_distributed
from mercer.kernels.parameters import ParamDict, check_integer, check_positive
from mercer.kernels.scales import compute_dispersion

_BATCH_NS = 5e6  # the duration of each parallel task that aligns series with themselves


class GlobalAlignment(RowObjectKernel, CompiledPairKernel, stored_as="GlobalAlignment"):
    """k(x, y) = A(x, y) / √(A(x, x) A(y, y)), with A = Σ over alignments of Π κ (Cuturi 2011).

    An alignment is a path of dynamic time warping. Where it pairs xᵢ with yⱼ, κ = ωg / (2 − ωg),
    with g = exp(−‖xᵢ − yⱼ‖² / 2σ²) and ω = max(1 − |i − j| / T, 0).

    X is a list of series of any lengths, each of shape (length,) or (length, n_channels); or an
    array with a series in each row. Short series may be padded with trailing NaN.

    Parameters
    ----------
    sigma : float, optional
        The bandwidth σ. In a fit, σ² defaults to a tenth of the mean length, times the summed
        variances of the channels; outside a fit, to 1.
    band : int, optional
        The half-width T of the band, which limits the time to about 2T steps for each point. The
        kernel of series whose lengths differ by T or more is then 0. By default ω = 1.

    Examples
    --------
    >>> from mercer.kernels import GlobalAlignment
    >>> GlobalAlignment(1.0)([[0, 1, 2]], [[0, 0, 1, 2], [2, 1, 0]]).round(2)
    array([[0.71, 0.01]])
    """

    def __init__(self, sigma: float | None = None, band: int | None = None) -> None:
        self.sigma = sigma
        self.band = band

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate the parameters. If `scale_mode` is truthy, derive an unset σ from `data`."""
        self.band = None if self.band is None else check_integer(self.band, "band")
        if self.sigma is None and scale_mode:
            subset = subsample_if_distributed(data)
            points, offsets = self._concatenate_series(subset.X)
            lengths = np.diff(offsets)
            weighted_points = Dataset(points, w=subset.w.repeat(lengths))
            variance = compute_dispersion(weighted_points, SQUARED_DISTANCE, ScaleMode.COMMON)
            self.sigma = math.sqrt(variance * np.average(lengths, weights=subset.w) / 10)
        self.sigma = check_positive(1.0 if self.sigma is None else self.sigma, "sigma")

    def get_learnable_params(self) -> ParamDict:
        return {"sigma": self.sigma}

    def estimate_footprint(self, X: Array) -> Array:
        """Estimate how many 8-byte numbers `prepare_samples` allocates for each row of `X`."""
        return np.array([3.0 * sum(map(_count_scalars, row)) for row in X])

    def _concatenate_series(self, X: Samples) -> tuple[Array, Index]:
        """Validate the series in `X`, and return their stacked points and each one's offset."""
        series = [_validate_series(sample, i) for i, sample in enumerate(self._get_objects(X))]
        _check_same_channels({points.shape[1] for points in series})
        return np.ascontiguousarray(np.concatenate(series)), np.cumsum([0, *map(len, series)])

    def _build_loop_arguments(self) -> tuple[float, int, tuple[int, Array], Array]:
        """Return the trailing arguments of the compiled alignment loops.

        They are 1 / (σ√2), the band's half-width or 0 for no band, the compiled exponential
        function, and the cancellation flag.
        """
        return (
            math.sqrt(0.5) / (self.sigma or 1),
            self.band or 0,
            compile_exponential(),
            get_stop_flag(),
        )

    def prepare_samples(self, X: Samples) -> PackedSeries:
        """Concatenate the series in `X`, and compute the factors that normalize the kernel."""
        points, offsets = self._concatenate_series(X)
        max_length = float(np.diff(offsets).max())
        series_ns = 2 * self._estimate_pair_ns(max_length, max_length)
        batch_size = 1 + int(_BATCH_NS / series_ns)

        def compute_batch_factors(start: int) -> Array:
            """Compute the normalizing factors of the batch of series from index `start`."""
            batch_offsets = offsets[start : start + batch_size + 1]
            batch_points = points[batch_offsets[0] : batch_offsets[-1]]
            local_offsets = batch_offsets - batch_offsets[0]
            return run_interruptibly(
                lambda: compute_normalizers(
                    batch_points, local_offsets, *self._build_loop_arguments()
                ),
                series_ns,
            )

        factors = parallel_map(compute_batch_factors, range(0, len(offsets) - 1, batch_size))
        return PackedSeries(points, np.concatenate(factors), offsets)

    def compute_diagonal(self, X: PackedSeries) -> Array:
        """Return k(x, x) for each series of `X`, which is 1 since the kernel is normalized."""
        return np.ones(len(X.offsets) - 1)

    def _compute_tile(self, X: PackedSeries, rows: Index, Y: PackedSeries, cols: Index) -> Array:
        """Compute the kernel matrix between the series X[rows] and Y[cols]."""
        _check_same_channels({X.points.shape[1], Y.points.shape[1]})
        # Sorting by length puts similar series in the lanes of one SIMD register.
        order = np.argsort(Y.offsets[cols + 1] - Y.offsets[cols], kind="stable")
        arguments = (*X, rows, *Y, cols[order], *self._build_loop_arguments())
        return compute_alignment_kernel(*arguments)[:, np.argsort(order)]

    def _estimate_pair_ns(self, size_x: float, size_y: float) -> float:
        """Estimate the nanoseconds to align two series, of lengths `size_x` and `size_y`."""
        return 2 * size_x * min(size_y, 2 * (self.band or size_y))


def _count_scalars(value: Any) -> int:
    """Count the scalars in `value`: an array, a rectangular nested list, or a scalar."""
    if hasattr(value, "shape"):
        return math.prod(value.shape)
    return len(value) * _count_scalars(value[0]) if isinstance(value, list | tuple) and value else 1


def _validate_series(sample: object, index: int) -> Array:
    """Convert `sample` to shape (length, n_channels), without its trailing NaN padding.

    `index` is its row in the input, for error messages.
    """
    try:
        array = np.asarray(sample)
        series = array.astype(np.float64, copy=False) if array.dtype.kind in "biufO" else None
    except TypeError, ValueError:
        series = None
    if series is None or series.ndim not in (1, 2):
        raise ValueError(
            "GlobalAlignment takes series of numbers, of shape (length,) or (length, n_channels), "
            f"but sample {index} is the {type(sample).__name__} {sample!r:.40}."
        )
    series = series[:, None] if series.ndim == 1 else series
    if not np.isfinite(series).all():
        last_observed = np.flatnonzero(~np.isnan(series).all(axis=1)).max(initial=-1)
        series = series[: last_observed + 1]
        if not np.isfinite(series).all():
            raise ValueError(
                f"Series {index} contains NaN or infinity before its end. Drop or impute those "
                "points."
            )
    if not series.size:
        raise ValueError(f"Series {index} is empty, but an alignment needs at least one point.")
    return series


def _check_same_channels(channel_counts: set[int]) -> None:
    """Raise ValueError if the series have more than one distinct number of channels."""
    if len(channel_counts) > 1:
        raise ValueError(
            f"Series of {min(channel_counts)} and of {max(channel_counts)} channels cannot be "
            "aligned. Each must have the shape (length, n_channels)."
        )
