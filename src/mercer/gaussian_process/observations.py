"""The rows as a Gaussian process counts and orders them, and the moments of their targets."""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.dataset import Dataset
from mercer.base.duplicates.groups import Duplicates, find_duplicates
from mercer.kernels.samples import to_canonical, to_dense
from mercer.kernels.scales import compute_feature_scales

_NEGLIGIBLE_WEIGHT = 1e-5  # relative to the 90th percentile of the weights
#: Among rows of one weight, copies up to this fraction are taken to be independent observations.
_MAX_INCIDENTAL_FRACTION = 0.05
_WEIGHT_RTOL = 0.01  # weights this close to their median count as equal to it
_WEIGHT_SAMPLE_ROWS = 10_000  # from which the quantile of the weights is estimated


def as_columns(y: Array) -> Array:
    """Reshape the targets `y` to (n_samples, n_targets)."""
    return y.reshape(len(y), -1)


def compute_random_order(data: Dataset) -> Index:
    """Return a pseudorandom permutation of `data` that ignores the rows' order and units."""
    keys = as_columns(data.y)[:, 0]
    keys = keys / (np.abs(keys).max() or 1)
    if data.X.dtype != object:
        spreads = compute_feature_scales(data)
        varying = np.flatnonzero(spreads)
        direction = np.zeros(len(spreads))
        direction[varying] = np.cos(np.arange(len(varying))) / spreads[varying]
        keys = keys + data.X @ direction
    return np.argsort(keys, kind="stable")[np.random.default_rng(0).permutation(len(keys))]


def shuffle_dense_rows(data: Dataset) -> Dataset:
    """Return `data` with dense samples, in the order of `compute_random_order`."""
    data = data.transform(lambda X: to_canonical(to_dense(X)))
    return data.take(compute_random_order(data))


def _count_observations(duplicates: Duplicates) -> Index:
    """Return the number of independent observations in each group of `duplicates`."""
    counts = duplicates.counts.astype(np.intp)
    ratios = duplicates.weights / np.median(duplicates.weights)
    counts_by_weight = np.maximum(
        np.floor(np.minimum(ratios, 1e15) + 0.499).astype(np.intp), counts
    )
    added_fraction = counts_by_weight.sum() / counts.sum() - 1
    atypical_fraction = np.mean(abs(ratios - 1) > _WEIGHT_RTOL)
    is_incidental = max(added_fraction, atypical_fraction) <= _MAX_INCIDENTAL_FRACTION
    return counts_by_weight if is_incidental else counts


def merge_duplicates(data: Dataset) -> tuple[Dataset, float]:
    """Return the observations from which a regressor learns its noise, and their typical weight.

    Copies of a row of `data` are one observation, with their total weight. On Dask, copies are
    found within each partition.
    """

    def merge_partition(partition: Dataset) -> tuple[Array, Array]:
        """Return the targets, and weights that move each group of copies onto one of its rows."""
        duplicates = find_duplicates(partition.X, partition.y, partition.w)
        is_single = _count_observations(duplicates) == 1
        weights = np.where(is_single[duplicates.group], 0.0, partition.w)
        weights[duplicates.rows[is_single]] = duplicates.weights[is_single]
        return partition.y, weights

    if not data.in_memory:
        return drop_negligible_rows(data.map(merge_partition))
    duplicates = find_duplicates(data.X, data.y, data.w)
    counts = _count_observations(duplicates)
    weights = (duplicates.weights / counts).repeat(counts)
    if len(weights) != data.size or (weights != data.w).any():
        data = data.take(duplicates.rows.repeat(counts)).replace(w=weights)
    return drop_negligible_rows(data)


def merge_labels(data: Dataset, learns_prior: bool) -> Dataset:
    """Return the distinct rows of a classifier's `data`, with their total weights.

    With `learns_prior`, the weights count independent observations, so copies add nothing.
    """
    duplicates = find_duplicates(data.X, data.y, data.w, classes=True, near=learns_prior)
    weights = duplicates.weights / (duplicates.typical_weight if learns_prior else 1.0)
    return drop_negligible_rows(data.take(duplicates.rows).replace(w=weights))[0]


def drop_negligible_rows(data: Dataset) -> tuple[Dataset, float]:
    """Return the rows of `data` whose weight is not negligible, and their typical weight."""
    weights = data.sample(_WEIGHT_SAMPLE_ROWS, np.random.default_rng(0)).w
    large_weight = float(np.quantile(weights, 0.9))
    threshold = _NEGLIGIBLE_WEIGHT * large_weight
    if weights.min() < large_weight:
        data = data.map(lambda partition: (partition.y, partition.w * (partition.w > threshold)))
    return data, float(np.minimum(weights[weights > threshold], large_weight).mean())


def compute_target_moments(data: Dataset) -> tuple[Array, Array]:
    """Return the weighted mean and standard deviation of each target in `data`."""
    origin = as_columns(data.first_row.y)[0]  # so that an offset costs no digits
    total_weight = data.sum_weights()
    sums = data.reduce(lambda partition: partition.w @ (as_columns(partition.y) - origin))
    mean = origin + sums / total_weight
    squares = data.reduce(lambda partition: partition.w @ (as_columns(partition.y) - mean) ** 2)
    return mean, np.sqrt(squares / total_weight)
