"""Sites: the distinct rows of a table, each with the count and the mean target of its rows."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from mercer.backends.arrays import Array, Index, Indexer
from mercer.kernels.table.encoding import Encoding
from mercer.kernels.table.formula import EncodedRows
from mercer.kernels.table.knots import N_SEGMENTS

#: Rows are equal if their features agree in this many steps for each piece between two knots.
KEY_RESOLUTION = 2.0**11
_MAX_DEGREES_OF_FREEDOM = 10  # that one site adds to the pooled variance within sites
_MAX_WEIGHT_FRACTION = 0.05  # of one site
_N_PROJECTED_DIMENSIONS = 6  # of the space in which near copies are searched
_N_PROBES = 1000  # rows on which the presence of near copies is tested
_MIN_COPIED_FRACTION = 0.12  # of the sites; fewer near copies do not mislead the search
_MIN_ORIGINAL_SITES = 30
_MIN_DIVISIBLE_FRACTION = 0.95
_MIN_PAIRS = 12  # of a site and a target, among which a common factor is no chance
_N_NEIGHBORS = 32  # the neighbor whose distance is the reference
_MAX_DISTANCE_RATIO = 0.05  # of a near copy, to the reference
_MAX_TARGET_DIFFERENCE = 0.01  # of a near copy, in standard deviations


@dataclass(frozen=True)
class SiteStatistics:
    """Distinct rows, in a random order.

    Attributes
    ----------
    rows : EncodedRows
    Y : ndarray of shape (n_sites, n_outputs)
        The weighted mean of the normalized targets at each site.
    counts : ndarray of shape (n_sites,)
    row_weights : ndarray of shape (n_sites,)
        The mean weight of a site's rows.
    weights : ndarray of shape (n_sites,)
        The precision of each mean, where that of a typical single row is 1.
    """

    rows: EncodedRows
    Y: Array
    counts: Array
    row_weights: Array
    weights: Array

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: Indexer) -> SiteStatistics:
        arrays = self.Y, self.counts, self.row_weights, self.weights
        return SiteStatistics(self.rows[index], *(array[index] for array in arrays))

    def adjust_weights(self, correlation: float) -> SiteStatistics:
        """Return a copy whose `weights` allow for this `correlation` of the errors of equal rows.

        The weights are capped so that no site (distinct row) dominates.
        """
        weights = self.row_weights * self.counts / (1 + correlation * (self.counts - 1))
        max_fraction = max(_MAX_WEIGHT_FRACTION, 10 / len(self))
        for _ in range(3 * (max_fraction < 1)):
            weights = np.minimum(weights, max_fraction * (weights.sum() - weights.max()))
        typical_weight = np.minimum(self.row_weights, weights).mean()
        return replace(self, weights=weights / typical_weight)


@dataclass(frozen=True)
class Observations:
    """The site index, normalized targets and weight of each training row."""

    site_indices: Index
    Y: Array
    weights: Array

    def __getitem__(self, index: Array) -> Observations:
        return Observations(self.site_indices[index], self.Y[index], self.weights[index])

    def build_sites(self, rows: EncodedRows) -> SiteStatistics:
        """Return the count, weight and mean target at each site. `rows` are those distinct rows."""
        counts = np.bincount(self.site_indices).astype(np.float64)
        totals = np.bincount(self.site_indices, self.weights)
        sums = [np.bincount(self.site_indices, self.weights * y) for y in self.Y.T]
        return SiteStatistics(
            rows, np.stack(sums, 1) / totals[:, None], counts, totals / counts, totals
        )

    def estimate_correlation(self, sites: SiteStatistics, predictions: Array) -> float:
        """Estimate the correlation of the errors of two rows at one of the `sites` (distinct rows).

        It is 1 for exact copies, and 0 for independent replicates. `predictions` are leave-one-out
        means for the first sites.
        """
        n = len(predictions)
        degrees = np.minimum(sites.counts[:n] - 1, _MAX_DEGREES_OF_FREEDOM)
        if not degrees.any():
            return 1.0
        squares = ((self.Y - sites.Y[self.site_indices]) ** 2).sum(1)
        within = np.bincount(self.site_indices, self.weights * squares)[:n]
        counts = sites.counts[:n]
        between = sites.row_weights[:n] * ((sites.Y[:n] - predictions) ** 2).sum(1)
        total = degrees @ (between + within / counts)
        noise = degrees @ (within / np.maximum(counts - 1, 1))
        # The floor is the sampling error, since an estimate of 0 would let one site dominate.
        floor = 1 / (1 + degrees.sum())
        return float(np.clip(1 - noise / total, floor, 1)) if total > 0 else 1.0


def compute_ranks(positions: Array, warp_anchors: Array) -> Array:
    """Return the `positions` (fractional knot indices) of numbers, continuous at the last knot.

    Positions above the last knot start at `N_SEGMENTS`, even for a number with fewer segments.
    ``warp_anchors[:, 3]`` is the index of each number's last segment.
    """
    last_knots = warp_anchors[:, 3] + 1
    ranks: Array = np.minimum(positions, last_knots) + np.maximum(positions - N_SEGMENTS, 0)
    return ranks


def _draw_multipliers(count: int, n_terms: int) -> Array:
    """Return `count` fixed pseudorandom integers, small enough to sum `n_terms` terms exactly."""
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        state = (state ^ (state >> np.uint64(29))) * np.uint64(factor)
    return (state >> np.uint64(29 + n_terms.bit_length())).astype(np.float64) + 1


def compute_keys(rows: EncodedRows, warp_anchors: Array, n_codes: int, n_vectors: int) -> Array:
    """Return a hash of each of the `rows`: an integer, in float64, that ignores rounding errors.

    `warp_anchors` is `Encoding.warp_anchors`. `n_codes` and `n_vectors` are the widths of
    ``rows.codes`` and ``rows.vectors``, which may be symbols of an ONNX graph.
    """
    n_terms = len(warp_anchors) + n_codes + n_vectors + len(rows.bags)
    multipliers = np.split(
        _draw_multipliers(n_terms, n_terms), np.cumsum([len(warp_anchors), n_codes, n_vectors])
    )
    keys: Array = np.zeros(len(rows))
    if len(warp_anchors):
        keys = keys + (
            np.rint(compute_ranks(rows.positions, warp_anchors) * KEY_RESOLUTION) * multipliers[0]
        ).sum(1)
    if n_codes:
        keys = keys + (rows.codes * np.rint(multipliers[1] / 8)).sum(1)
    if n_vectors:
        keys = keys + (np.rint(np.clip(rows.vectors, -60, 60) * 2.0**8) * multipliers[2]).sum(1)
    for bag in rows.bags:
        steps = np.rint(np.clip(bag.data, -60, 60) * 2.0**8)
        rounded = sparse.csr_array((steps, bag.indices, bag.indptr), bag.shape)
        keys = keys + rounded @ _draw_multipliers(bag.shape[1], 256 * n_terms)
    return keys


def compute_row_keys(rows: EncodedRows, warp_anchors: Array) -> Array:
    """Return a hash of each of the `rows`, equal for equal rows. See `compute_keys`."""
    return np.asarray(compute_keys(rows, warp_anchors, rows.codes.shape[1], rows.vectors.shape[1]))


def group_rows(
    rows: EncodedRows, keys: Array, warp_anchors: Array, rng: np.random.Generator
) -> tuple[Index, Index]:
    """Group the `rows` with equal hashes `keys` into sites.

    Return the index of one row of each site, and the site index of each row. The order of the sites
    is drawn from `rng`, and does not depend on the order of the rows. `warp_anchors` is
    `Encoding.warp_anchors`.
    """
    _, first_rows, site_indices = np.unique(keys, return_index=True, return_inverse=True)
    # The order of the hashes would change completely with a small change of the knots.
    features = _stack_features(rows[first_rows], warp_anchors)
    sort_keys = abs(features) @ np.random.default_rng(0).uniform(1, 2, features.shape[1])
    order = rng.permutation(np.argsort(sort_keys, kind="stable"))
    return first_rows[order], np.argsort(order)[site_indices]


def _stack_features(rows: EncodedRows, warp_anchors: Array) -> Array:
    """Return a numeric matrix in which equal rows are equal, and similar numbers are near."""
    ranks = compute_ranks(rows.positions, warp_anchors) / (warp_anchors[:, 3] + 1)
    return np.hstack([ranks, np.cos(100 * rows.codes), rows.vectors])


def find_identifier_columns(encoding: Encoding, columns: list[Array]) -> list[int]:
    """Return the indices of the numeric `columns` of distinct integers, like a row number."""
    identifiers = []
    for number in encoding.numbers:
        if number.aspect == "value" and not (number.knots[[0, -1]] % 1).any():
            values = columns[number.column]
            if not (values % 1).any() and len(np.unique(values)) == len(values):
                identifiers.append(number.column)
    return identifiers


def undo_repetition(site_indices: Index, Y: Array) -> Index:
    """Return the row indices of one copy of a table that was repeated as a whole, or else all.

    `site_indices` labels the rows with equal features, and `Y` has the targets. Repetition matters
    only if a site has several targets: the copies would then hide the noise between its rows. Most
    pairs of a site and a target must have one count, and the rest a multiple.
    """
    n = len(Y)
    n_sites = int(site_indices.max()) + 1
    if n < 2 * n_sites * _MIN_DIVISIBLE_FRACTION:
        return np.arange(n)
    targets = Y @ np.sqrt(np.arange(1, Y.shape[1] + 1))
    order = np.lexsort((targets, site_indices))
    is_first = np.r_[True, (np.diff(site_indices[order]) != 0) | (np.diff(targets[order]) != 0)]
    starts = np.flatnonzero(is_first)
    counts = np.diff(starts, append=n)
    if len(counts) < max(_MIN_PAIRS, 1.05 * n_sites):
        return np.arange(n)
    factor = int(np.median(counts))
    if np.mean(counts == factor) < 0.5 or np.mean(counts % factor == 0) < _MIN_DIVISIBLE_FRACTION:
        return np.arange(n)
    return np.array(np.sort(order[(np.arange(n) - starts.repeat(counts)) % factor == 0]), np.intp)


def is_repeated_without(
    rows: EncodedRows, Y: Array, encoding: Encoding, columns: list[int]
) -> bool:
    """Whether many `rows` are equal apart from the numeric `columns`, and then agree in `Y`."""
    is_used = [number.column not in columns for number in encoding.numbers]
    keys = compute_row_keys(
        replace(rows, positions=rows.positions * is_used), encoding.warp_anchors
    )
    _, first_rows, groups = np.unique(keys, return_index=True, return_inverse=True)
    n_repeats = len(keys) - len(first_rows)
    tolerance = _MAX_TARGET_DIFFERENCE * Y.std(0)
    n_conflicts = (abs(Y - Y[first_rows[groups]]) > tolerance).any(1).sum()
    expected = (
        n_repeats * (abs(Y - np.random.default_rng(0).permutation(Y)) > tolerance).any(1).mean()
    )
    is_common = n_repeats >= _MIN_COPIED_FRACTION / 2 * len(keys)
    return bool(is_common and expected >= 8 and n_conflicts <= 0.01 * expected)


def find_near_copies(
    sites: SiteStatistics, encoding: Encoding, ignored_columns: list[int]
) -> Array:
    """Return a mask of the `sites` (distinct rows) that repeat an earlier one, apart from jitter.

    Such a site is much nearer to another than to its other neighbors, and has the same target. None
    is masked unless such pairs agree far more often than ordinary neighbors do. The
    `ignored_columns` do not count in the distance.
    """
    n = len(sites)
    is_copy = np.zeros(n, bool)
    features = _stack_features(sites.rows, encoding.warp_anchors)
    ignored = [f for f, number in enumerate(encoding.numbers) if number.column in ignored_columns]
    features = np.delete(features, ignored, 1)
    if n < 2 * _MIN_ORIGINAL_SITES or not features.size:
        return is_copy
    if features.shape[1] > _N_PROJECTED_DIMENSIONS:
        directions = np.random.default_rng(0).normal(
            size=(features.shape[1], _N_PROJECTED_DIMENSIONS)
        )
        features = features @ directions
    # A k-d tree is slow on many equal points, and those are ordinary discrete data.
    if ignored and np.unique(features.sum(1), return_counts=True)[1].max() > _N_NEIGHBORS:
        return is_copy
    tree = KDTree(features, balanced_tree=False, compact_nodes=False)
    tolerance = _MAX_TARGET_DIFFERENCE * sites.Y.std(0)
    n_neighbors = min(_N_NEIGHBORS, n // 2) + 1

    def query_neighbors(index: Index) -> tuple[Index, Array, Array]:
        """Return the neighbors of the sites `index`, and masks of nearness and equal targets."""
        distances, neighbors = tree.query(features[index], n_neighbors)
        is_near = (distances > 1e-12) & (distances < _MAX_DISTANCE_RATIO * distances[:, -1:])
        agrees = (abs(sites.Y[neighbors] - sites.Y[index, None]) <= tolerance).all(2)
        return neighbors, is_near, agrees

    _, is_near, agrees = query_neighbors(np.arange(min(n, _N_PROBES)))
    n_pairs = is_near.any(1).sum()
    chance = 1 - agrees[:, n_neighbors // 2 :].mean()
    is_common = n_pairs >= _MIN_COPIED_FRACTION * len(is_near)
    if not is_common or n_pairs * chance < 8 or 1 - agrees[is_near].mean() > chance / 2:
        return is_copy
    step = 1 + 2**16 // sites.Y.shape[1]
    for start in range(0, n, step):
        index = np.arange(start, min(start + step, n))
        neighbors, is_near, agrees = query_neighbors(index)
        is_copy[index] = (is_near & agrees & (neighbors < index[:, None])).any(1)
    # A few tight clusters are the levels of a discrete variable, whose rows are all evidence.
    return is_copy if n - is_copy.sum() >= _MIN_ORIGINAL_SITES else np.zeros(n, bool)
