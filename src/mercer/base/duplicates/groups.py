"""Groups of duplicate rows, as leave-one-out and estimates of the noise count them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, Samples
from mercer.base.duplicates.coordinates import (
    compute_coordinates,
    get_first_rows,
    group_equal_rows,
    intersect_groups,
    project_samples,
)
from mercer.base.duplicates.counts import (
    compute_impurity,
    count_observations,
    is_discrete,
    is_frequency_table,
)
from mercer.base.duplicates.near import cluster_jittered_rows, find_id_columns
from mercer.gram.base import Gram
from mercer.kernels.samples import to_canonical

_NEGLIGIBLE_WEIGHT = 1e-3  # of the typical weight: a lighter row fades out of the count
_OUTLYING_WEIGHT = 10  # times the weight of the heavy observations
_MAX_OUTLYING_WEIGHTS = 25  # more heavy observations than this are a pattern, and not outliers
_MAX_JITTER = 0.03  # of the range of each coordinate, for rows whose targets are equal
_MAX_TARGET_JITTER = 0.003  # the same, for rows whose targets are jittered too
_MIN_NEAR_DUPLICATES = 0.05  # of the rows
_MAX_CONFLICT_RATIO = 0.1  # of the rate at which the targets of unrelated rows differ


class Duplicates(NamedTuple):
    """The groups of rows that have the same sample and the same target.

    Attributes
    ----------
    group : ndarray of shape (n_rows,)
        The group of each row.
    rows, weights : ndarray of shape (n_groups,)
        The row that represents each group, in ascending order, and the group's total weight.
    counts : ndarray of shape (n_groups,)
        The independent observations in each group: 1 for copies.
    influence : ndarray of shape (n_groups,)
        1, but falling to 0 for one of a few observations that far outweigh the others. Times the
        weight, it is a group's weight in the choice of hyperparameters.
    typical_weight : float
        The weighted mean weight of an observation, without those few.
    site : ndarray of shape (n_groups,)
        The index of each group's sample among the distinct samples.
    """

    group: Index
    rows: Index
    weights: Array
    counts: Array
    influence: Array
    typical_weight: float
    site: Index

    @property
    def n_sites(self) -> int:
        """The number of distinct samples."""
        return int(self.site.max()) + 1

    def limit_site_weights(self, w: Array) -> Array:
        """Return the row weights `w`, reduced at the few samples that far outweigh the others."""
        totals = np.bincount(self.site, self.weights)
        return np.asarray(w * _compute_influence(totals)[self.site][self.group])

    @property
    def presence(self) -> Array:
        """A factor for each group that is 1, but falls to 0 as its weight becomes negligible."""
        return np.asarray(
            np.minimum(self.weights / (_NEGLIGIBLE_WEIGHT * self.typical_weight), 1) ** 2
        )


def find_duplicates(
    X: Samples,
    y: Array,
    w: Array,
    gram: Gram | None = None,
    classes: bool = False,
    near: bool = True,
) -> Duplicates:
    """Group the rows that have the same sample and target, and count their observations.

    Parameters
    ----------
    X : array-like or None
        Validated samples. If None, `gram` identifies them.
    y, w : ndarray
        The targets, and the positive weights.
    gram : Gram, optional
        The Gram matrix, which identifies samples that are not vectors.
    classes : bool, default=False
        Whether y holds the codes of classes.
    near : bool, default=True
        Whether copies may differ by jitter or by a row number.
    """
    coordinates = compute_coordinates(X, gram)
    X = None if X is None or X.dtype == object else to_canonical(X)
    site = group_equal_rows(coordinates)
    get_target = functools.cache(lambda: np.asarray(y, np.intp) if classes else group_equal_rows(y))
    n_sites = int(site.max()) + 1
    group, first_rows = (site, site) if n_sites == len(w) else intersect_groups(site, get_target())
    counts = np.ones(len(first_rows))
    if len(first_rows) < len(w):
        discrete = X is not None and is_discrete(X[get_first_rows(site)])
        counts = count_observations(
            site[first_rows], get_target()[first_rows], np.bincount(group), discrete
        )
    elif classes and w.max() > 1:
        discrete = X is not None and is_discrete(X[get_first_rows(site)])
        counts = np.maximum(w, 1) if is_frequency_table(site, discrete) else counts
    if near and counts.max() == 1 and len(first_rows) <= (1 + _MIN_NEAR_DUPLICATES) * n_sites:
        points = coordinates if classes else np.column_stack([coordinates, y])
        if (merged := _group_near_duplicates(X, points, get_target, group, classes)) is not None:
            group, first_rows = _choose_representatives(merged)
            site = group
            counts = np.ones(len(first_rows))
    weights = np.bincount(group, w)
    influence = _compute_influence(weights / counts, y[first_rows] if classes else None)
    fractions = weights * influence / (weights @ influence)
    typical_weight = float(fractions @ (weights / counts * np.sqrt(influence)))
    return Duplicates(
        group, first_rows, weights, counts, influence, typical_weight, site[first_rows]
    )


def _group_near_duplicates(
    X: Samples, points: Array, get_target: Callable[[], Index], group: Index, classes: bool
) -> Index | None:
    """Return coarser labels than `group` if rows were copied with an ID or jitter, or else None.

    Parameters
    ----------
    X : array, sparse matrix or None
        The samples, if they are vectors.
    points : ndarray of shape (n_rows, n_coordinates)
        The coordinates of the samples, and for regression the targets.
    get_target : callable
        Returns an integer label for the target of each row.
    group : ndarray of shape (n_rows,)
        The groups of exactly equal rows.
    classes : bool
        Whether the targets are classes.
    """
    first_rows = get_first_rows(group)
    if X is not None and len(first_rows) == len(group) and len(id_columns := find_id_columns(X)):
        X = X.copy()
        if sparse.issparse(X):
            X.data[np.isin(X.indices, id_columns)] = 0
            X.eliminate_zeros()
        else:
            X[:, id_columns] = 0
        site = group_equal_rows(project_samples(X))
        if _have_equal_targets(site, get_target()):
            # Rows of discrete columns agree by chance, and the ID column may then be a feature.
            discrete = is_discrete(X[get_first_rows(site)])
            merged = intersect_groups(site, get_target())[0]
            is_even = np.gcd.reduce(np.bincount(site)) > 1
            if (is_even or not discrete) and _are_copies(merged, discrete):
                return merged
    points = points if len(first_rows) == len(group) else points[first_rows]
    if (cluster := cluster_jittered_rows(points, _MAX_JITTER)) is None:
        return None
    if _have_equal_targets(cluster, get_target()[first_rows]):
        merged = intersect_groups(cluster[group], get_target())[0]
    elif classes or (cluster := cluster_jittered_rows(points, _MAX_TARGET_JITTER)) is None:
        return None
    else:
        merged = cluster[group]
    return merged if _are_copies(merged, discrete=False) else None


def _choose_representatives(group: Index) -> tuple[Index, Index]:
    """Choose one row of each `group`. Return the labels, renumbered in their order, and the rows.

    The choice rotates through the members, since first rows would cover only part of an ID's range.
    """
    n_rows = np.bincount(group)
    indices = np.cumsum(n_rows) - n_rows + np.arange(len(n_rows)) % n_rows
    rows = np.argsort(group, kind="stable")[indices]
    return np.argsort(np.argsort(rows))[group], np.sort(rows)


def _have_equal_targets(cluster: Index, target: Index) -> bool:
    """Return whether `target` labels differ far less often within a `cluster` than at random."""
    first_rows = get_first_rows(cluster)
    n_repeats = len(cluster) - len(first_rows)
    n_conflicts = np.count_nonzero(target != target[first_rows[cluster]])
    return bool(n_conflicts < _MAX_CONFLICT_RATIO * compute_impurity(target) * n_repeats)


def _are_copies(group: Index, discrete: bool) -> bool:
    """Return whether the `group` labels of near rows show copies: neither rare, nor data clusters.

    `discrete` is `is_discrete` of the samples.
    """
    n_rows = np.bincount(group)
    if len(n_rows) > (1 - _MIN_NEAR_DUPLICATES) * len(group):
        return False
    indices = np.arange(len(n_rows))
    return bool(count_observations(indices, indices, n_rows, discrete).max() == 1)


def _compute_influence(weights: Array, codes: Index | None = None) -> Array:
    """Return a factor for each of `weights` that is 1, but falls to 0 for a few far larger ones.

    With the class `codes`, a weight is compared only with those of its own class.
    """
    influence = np.ones(len(weights))
    if weights.max() <= _OUTLYING_WEIGHT * weights.min():
        return influence
    if codes is not None:
        for code in np.unique(codes):
            influence[codes == code] = _compute_influence(weights[codes == code])
        return influence
    rank = len(weights) - 1 - min(len(weights) // 10, _MAX_OUTLYING_WEIGHTS)
    limit = _OUTLYING_WEIGHT * np.partition(weights, rank)[rank]
    return np.asarray(np.minimum(limit / weights, 1) ** 2)
