"""From a table to sites: sample, encode, remove outliers and copies, and group equal rows."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.memory import check_memory, get_free_memory
from mercer.columns.schema import Schema
from mercer.kernels.samples import estimate_row_size
from mercer.kernels.table.encoding import Encoding, fit_encoding
from mercer.kernels.table.formula import EncodedRows
from mercer.kernels.table.target_encoding import fit_target_encoding
from mercer.learned_kernel.likelihoods import Likelihood, compute_moments
from mercer.learned_kernel.outliers import find_outliers
from mercer.learned_kernel.sites import (
    Observations,
    SiteStatistics,
    compute_row_keys,
    find_identifier_columns,
    find_near_copies,
    group_rows,
    is_repeated_without,
    undo_repetition,
)

_MAX_VALUES = 2e7  # of the table, that are held in memory
_MIN_HELD_ROWS = 10_000  # that are held whatever their width
_ROW_BYTES = 400  # at the peak, for each row that is held
_VALUE_BYTES = 60  # likewise, for each of its values
_MIN_MEMORY = 2**25  # bytes that any cache_size allows, since the work space takes as much
_ROW_SECONDS = 4e-5  # on a slow core, for each row that is held
_VALUE_SECONDS = 1e-6  # likewise, for each of its values
_COLUMN_SECONDS = 0.02  # likewise, for each numeric column
_MIN_TIMED_ROWS = 300
_MIN_TIMED_COLUMNS = 30
_MAX_ENCODED_ROWS = 100_000  # from which knots, levels and vocabularies are taken
_NEGLIGIBLE_WEIGHT = 1e-5  # of the 90th percentile of the weights
_MAX_SMALL_TABLE = 32  # rows
_MAX_EXPANDED_ROWS = 200_000  # of a frequency table
_MAX_PROMOTED_SITES = 200
_MIN_DUPLICATED_FRACTION = 0.02  # of the sites, from which any site may be queried again

#: The types that the user has set for some columns, by name or index.
type ColumnTypes = dict[Any, str] | None


class ResourceLimits(NamedTuple):
    """The limits of a fit: its approximate seconds, rows in memory, and bytes (None if free)."""

    seconds: float
    max_rows: int
    memory: int | None

    @property
    def max_numbers(self) -> float:
        """How many numeric columns there is time to encode and to search."""
        return max(self.seconds / _COLUMN_SECONDS, _MIN_TIMED_COLUMNS)

    def check_memory(self, n_rows: int, n_bytes: float, exponent: int, task: str) -> None:
        """Raise MemoryError if `n_bytes`, which grow as ``n_rows ** exponent``, exceed the limit.

        `task` is a format string for the message, whose one field receives `n_rows`.
        """
        limit = max(get_free_memory() if self.memory is None else self.memory, _MIN_MEMORY)
        max_rows = int(n_rows * min(limit / n_bytes, 1) ** (1 / exponent))
        hint = f"Raise cache_size, or set max_samples={max_rows}, which approximates."
        check_memory(n_bytes, task.format(f"{n_rows:,}"), hint, limit)


@dataclass(frozen=True)
class TrainingData:
    """The rows that a fit holds.

    Attributes
    ----------
    schema : Schema
    encoding : Encoding
    site_rows : EncodedRows
        The distinct rows, in random order.
    site_indices, y, weights : ndarray of shape (n_rows, ...)
        The site, the target and the weight of each row. The median weight is 1.
    weight_unit : float
        The user's weight that became 1.
    outliers : ndarray
        The indices in the user's table of the rows that were left out as outliers.
    is_complete : bool
        Whether the table had no further rows.
    """

    schema: Schema
    encoding: Encoding
    site_rows: EncodedRows
    site_indices: Index
    y: Array
    weights: Array
    weight_unit: float
    outliers: Index
    is_complete: bool

    @property
    def has_many_duplicates(self) -> bool:
        """Whether new rows are likely to repeat a row that occurred only once."""
        is_duplicated = np.bincount(self.site_indices) > 1
        return bool(is_duplicated.mean() >= _MIN_DUPLICATED_FRACTION and is_duplicated.sum() > 1)

    def select_sites(self, sites: Index) -> TrainingData:
        """Return the data of the sites (distinct rows) with the indices `sites`, in that order."""
        new_indices = np.full(len(self.site_rows), -1)
        new_indices[sites] = np.arange(len(sites))
        site_indices = new_indices[self.site_indices]
        mask = site_indices >= 0
        return replace(
            self,
            site_rows=self.site_rows[sites],
            site_indices=site_indices[mask],
            y=self.y[mask],
            weights=self.weights[mask],
        )

    def aggregate_sites(self, likelihood: Likelihood) -> tuple[SiteStatistics, Observations]:
        """Return statistics by distinct row, and all rows, normalized by `likelihood`."""
        observations = Observations(
            self.site_indices, likelihood.normalize_targets(self.y), self.weights
        )
        sites = observations.build_sites(self.site_rows)
        mean = np.broadcast_to(sites.Y.mean(0), sites.Y.shape)
        return sites.adjust_weights(observations.estimate_correlation(sites, mean)), observations


def _take_rows(
    source: Dataset, n_classes: int, limits: ResourceLimits, rng: np.random.Generator
) -> Dataset:
    """Load `source` into memory, or as large a sample as the time, row and memory `limits` allow.

    Each of the `n_classes` classes (0 for regression) costs as much as a feature.
    """
    n_features = (
        estimate_row_size(source.first_row.X)
        if sparse.issparse(source.first_row.X)
        else source.n_features
    )
    n_features += n_classes
    affordable = limits.seconds / (
        _ROW_SECONDS + _VALUE_SECONDS * min(n_features, limits.max_numbers)
    )
    n_rows = min(max(_MAX_VALUES / n_features, _MIN_HELD_ROWS), max(affordable, _MIN_TIMED_ROWS))
    n_rows = int(min(n_rows, limits.max_rows, source.size))
    if n_rows > _MIN_HELD_ROWS:
        n_bytes = n_rows * (_ROW_BYTES + _VALUE_BYTES * n_features)
        limits.check_memory(n_rows, n_bytes, 1, "Holding {} rows")
    if n_rows < source.size:
        return source.sample(n_rows, rng)
    return source if source.in_memory else source.take(np.arange(source.size))


def _select_columns(columns: list[Array], index: Index) -> list[Array]:
    """Return the rows `index` of each typed column. An unused column is None."""
    return [None if column is None else column[index] for column in columns]


def _screen_numbers(
    columns: list[Array], column_types: list[str], Y: Array, max_count: float
) -> list[str]:
    """Return `column_types`, with "ignored" for all but the `max_count` most relevant numbers.

    A numeric column's relevance is the correlation of its centered values, and of their magnitudes,
    with the targets `Y`.
    """
    numbers = np.flatnonzero(np.equal(column_types, "number"))
    if len(numbers) <= max_count:
        return column_types
    rows = slice(None, None, 1 + len(Y) // 2500)
    Z = np.array([columns[j][rows] for j in numbers], np.float64)
    Z = np.nan_to_num(Z - np.nansum(Z, 1, keepdims=True) / np.isfinite(Z).sum(1)[:, None].clip(1))
    Z /= abs(Z).max(1, keepdims=True) + 1e-300
    centered = Y[rows] - Y[rows].mean(0)
    relevance = sum(((V @ centered) ** 2).sum(1) / (V.var(1) + 1e-300) for V in (Z, abs(Z)))
    ignored = set(numbers[np.argsort(-relevance, kind="stable")[int(max_count) :]])
    return [
        "ignored" if j in ignored else column_type for j, column_type in enumerate(column_types)
    ]


def _is_frequency_table(keys: Array, Y: Array, weights: Array) -> bool:
    """Whether integer weights count rows, as in a table that was grouped by all its columns.

    `keys` are the hashes of the rows' features, and `Y` their targets.
    """
    n = len(weights)
    if weights.max() < 1.5 or weights.min() < 0.5 or abs(weights - np.rint(weights)).max() > 1e-4:
        return False
    if len(np.unique(keys)) > max(0.75 * n, _MAX_SMALL_TABLE):
        return False
    return len(np.unique(np.c_[keys, Y], axis=0)) == n


def prepare_data(
    source: Dataset,
    n_classes: int,
    column_types: ColumnTypes,
    limits: ResourceLimits,
    rng: np.random.Generator,
) -> TrainingData:
    """Load `source`, or a sample within the resource `limits`, and encode its distinct rows.

    `n_classes` is 0 for regression. `column_types` are those that the user has set.
    """
    table = _take_rows(source, n_classes, limits, rng)
    return _prepare_table(table, n_classes, column_types, table.size == source.size, limits, rng)


def _prepare_table(
    table: Dataset,
    n_classes: int,
    column_types: ColumnTypes,
    is_complete: bool,
    limits: ResourceLimits,
    rng: np.random.Generator,
) -> TrainingData:
    """Encode the in-memory `table`, drop its outliers and near copies, and group its equal rows.

    `is_complete` says whether it has all the user's rows. The other parameters are as in
    `prepare_data`.
    """
    schema, columns = Schema.infer_from(table.X, column_types)
    y = table.y
    weights = table.w
    indices = np.flatnonzero(weights > _NEGLIGIBLE_WEIGHT * np.quantile(weights, 0.9))
    if len(indices) < table.size:
        columns = _select_columns(columns, indices)
        y = y[indices]
        weights = weights[indices]
    n = len(indices)
    sample = columns
    if n > _MAX_ENCODED_ROWS:
        sample = _select_columns(columns, np.sort(rng.choice(n, _MAX_ENCODED_ROWS, replace=False)))
    likelihood = Likelihood.fit("squared_error", None, n_classes, y, weights)
    Y = likelihood.normalize_targets(y)
    used_types = _screen_numbers(columns, schema.column_types, Y, limits.max_numbers)
    encoding = fit_encoding(sample, used_types)
    rows = encoding.encode_columns(columns, n)
    identifiers = find_identifier_columns(encoding, sample)
    if identifiers and is_repeated_without(rows, Y, encoding, identifiers):
        log_route("Learned kernel: the columns %s only tell copies apart", identifiers)
        used_types = [
            "ignored" if j in identifiers else column_type
            for j, column_type in enumerate(used_types)
        ]
        encoding = fit_encoding(sample, used_types)
        rows = encoding.encode_columns(columns, n)
    keys = compute_row_keys(rows, encoding.warp_anchors)
    if _is_frequency_table(keys, Y, weights):
        repeats = np.ceil(np.rint(weights) * min(1, _MAX_EXPANDED_ROWS / weights.sum())).astype(int)
        expanded = table.take(indices.repeat(repeats)).replace(
            w=(weights / repeats).repeat(repeats)
        )
        return _prepare_table(expanded, n_classes, column_types, is_complete, limits, rng)
    first_rows, site_indices = group_rows(rows, keys, encoding.warp_anchors, rng)
    row_indices = undo_repetition(site_indices, Y)
    outliers = row_indices[:0]
    if not n_classes:
        outliers = find_outliers(rows, encoding.warp_anchors, Y, weights / weights.max())
        row_indices = np.setdiff1d(row_indices, outliers, assume_unique=True)
    weight_unit = float(np.median(weights[row_indices]))
    used_sites, used_indices = np.unique(site_indices[row_indices], return_inverse=True)
    first_rows = first_rows[used_sites]
    data = TrainingData(
        schema,
        encoding,
        rows[first_rows],
        used_indices,
        y[row_indices],
        weights[row_indices] / weight_unit,
        weight_unit,
        np.unique(table.source_indices[indices[outliers]]),
        is_complete,
    )
    likelihood = Likelihood.fit("squared_error", None, n_classes, data.y, data.weights)
    sites = data.aggregate_sites(likelihood)[0]
    is_copy = find_near_copies(sites, encoding, identifiers)
    order = np.flatnonzero(~is_copy)
    if is_copy.any():
        log_route("Learned kernel: %d near copies are left out", is_copy.sum())
    if not data.has_many_duplicates:
        # The few sites with duplicates go first, where they get leave-one-out predictions.
        by_count = np.argsort(-sites.counts[order], kind="stable")
        promoted = by_count[: min(_MAX_PROMOTED_SITES, (sites.counts[order] > 1).sum())]
        order = np.r_[order[promoted], np.delete(order, promoted)]
    data = data.select_sites(order)
    return _add_target_features(data, columns, first_rows[order], sites.Y[order])


def _add_target_features(
    data: TrainingData, columns: list[Array], first_rows: Index, Y: Array
) -> TrainingData:
    """Return `data` with its encoding and rows extended by features that depend on the targets.

    `columns` are the table's typed columns. For each site (distinct row), `first_rows` has its
    index in them, and `Y` its mean target.
    """
    base = data.encoding
    mean, std = compute_moments(Y, np.ones(len(Y)))
    Y = (Y[:_MAX_ENCODED_ROWS] - mean) / np.sqrt(np.mean(std**2) + 1e-300)
    used = {n.column for n in base.numbers} | {c.column for c in base.categories}
    used_columns: list[Any] = [column if j in used else None for j, column in enumerate(columns)]
    encoding = fit_target_encoding(base, _select_columns(used_columns, first_rows[: len(Y)]), Y)
    numbers = encoding.numbers[len(base.numbers) :]
    new_categories = encoding.categories[len(base.categories) :]
    if not (numbers or new_categories):
        return data
    scored = {number.column for number in numbers}
    categories = [c for c in base.categories if c.column in scored] + new_categories
    extension = Encoding(numbers, categories, [], [])
    extra = extension.encode_columns(
        {j: columns[j][first_rows] for j in extension.columns}, len(first_rows)
    )
    rows = data.site_rows
    positions = np.hstack([rows.positions, extra.positions])
    codes = np.hstack([rows.codes, extra.codes[:, len(categories) - len(new_categories) :]])
    return replace(
        data, encoding=encoding, site_rows=EncodedRows(positions, codes, rows.vectors, rows.bags)
    )
