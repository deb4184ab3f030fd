"""Encoding typed columns as knot positions, level codes, principal components and bags."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Samples, SparseMatrix
from mercer.columns.checks import check_vector_length
from mercer.columns.column_types import QUANTITY_TYPES
from mercer.kernels.table.aspects import compute_aspect, list_quantity_aspects, list_string_aspects
from mercer.kernels.table.bags import Bag, fit_bag
from mercer.kernels.table.formula import EncodedRows
from mercer.kernels.table.knots import compute_positions, compute_warp_anchors, select_knots
from mercer.kernels.table.projections import Projection, fit_projection

#: The prefix of the aspect "entry 3 of 5": one entry of a short vector, or of a wide sparse row.
ENTRY_PREFIX = "entry "
_MAX_ENTRIES = 64  # of a vector or a sparse row, that become separate numbers
_MIN_ENTRY_DENSITY = 0.2  # the fraction of non-zeros from which a sparse feature is a number
_MAX_ALIGNED_LENGTH = 256  # letters of sequences that get a category for each position
_MIN_ROWS_PER_POSITION = 3  # that such categories need
_MIN_ALIGNED_FRACTION = 0.95  # of the sequences, that must have the same length


class NumericFeature(NamedTuple):
    """A numeric feature that is derived from a column.

    Attributes
    ----------
    column : int
        The index of the column.
    aspect : str
        "value"; "missing"; "season", "weekday" or "hour" of a date; a category's "score"; the
        "length" of a string; "count of " and some letters, in a sequence; or an `ENTRY_PREFIX`.
    knots : ndarray
        The knots of its warp.
    fill_value : float
        The median, which replaces a missing value.
    scores : ndarray or None
        For a category: the mean target of each code.
    """

    column: int
    aspect: str
    knots: Array
    fill_value: float
    scores: Any


class CategoricalFeature(NamedTuple):
    """A categorical feature that is derived from a column.

    Attributes
    ----------
    column : int
        The index of the column.
    levels : list of str or list of float
        The levels, whose codes are 1, 2, …
    position : int or None
        For a column of sequences, the position of the letter that is the feature.
    tolerance : float
        For numeric levels, the distance within which a number matches one, so that a cast to
        float32 keeps its code.
    """

    column: int
    levels: list[Any]
    position: int | None = None
    tolerance: float = 0.0

    def compute_codes(self, values: Array) -> Array:
        """Return the code of each of the column's `values`, or 0 if it matches no level."""
        import pandas as pd

        if self.tolerance:
            levels = np.array(self.levels)
            nearest = np.searchsorted(levels[:-1] + np.diff(levels) / 2, values)
            return np.where(abs(values - levels[nearest]) <= self.tolerance, nearest + 1, 0)
        if self.position is not None:
            values = _extract_letters(values, self.position)
        return np.asarray(pd.Index(self.levels, object).get_indexer(pd.Index(values, object)) + 1)


@dataclass(frozen=True)
class Encoding:
    """The features of a table, by type. Columns that did not vary in the fit have none."""

    numbers: list[NumericFeature]
    categories: list[CategoricalFeature]
    projections: list[Projection]
    bags: list[Bag]

    @property
    def _feature_lists(self) -> list[list[Any]]:
        return [self.numbers, self.categories, self.projections, self.bags]

    @functools.cached_property
    def warp_anchors(self) -> Array:
        """The constants that fix each numeric feature's warp, of shape (n_numbers, 4).

        A warp is a monotone, piecewise linear map that is 0 at the median. See
        `compute_warp_anchors`.
        """
        anchors = [compute_warp_anchors(number.knots, number.fill_value) for number in self.numbers]
        return np.array(anchors).reshape(-1, 4)

    @property
    def columns(self) -> list[int]:
        """The sorted indices of the columns that have a feature."""
        return sorted({feature.column for features in self._feature_lists for feature in features})

    def select_column(self, column: int) -> Encoding:
        """Return an encoding with only the features of the column with the index `column`."""
        selected = (
            [feature for feature in features if feature.column == column]
            for features in self._feature_lists
        )
        return Encoding(*selected)

    def replace_column(self, rows: EncodedRows, source: EncodedRows, column: int) -> EncodedRows:
        """Copy `rows`, with the features of the column with the index `column` from `source`.

        `source` may hold all the features, or only those of that column.
        """

        def replace_features(block: Array, source_block: Array, columns: list[int]) -> Array:
            """Copy `block`, with the features of `column` taken from `source_block`.

            `columns` has the table column of each feature in `block`.
            """
            is_replaced = np.equal(columns, column)
            if source_block.shape == block.shape:
                source_block = source_block[:, is_replaced]
            block = block.copy()
            block[:, is_replaced] = source_block
            return block

        number_columns = [number.column for number in self.numbers]
        category_columns = [category.column for category in self.categories]
        component_columns = [p.column for p in self.projections for _ in range(p.axes.shape[1])]
        bags = (
            (source if bag.column == column else rows).bags[index]
            for index, bag in enumerate(self.bags)
        )
        return EncodedRows(
            replace_features(rows.positions, source.positions, number_columns),
            replace_features(rows.codes, source.codes, category_columns),
            replace_features(rows.vectors, source.vectors, component_columns),
            tuple(bags),
        )

    def encode_columns(
        self, columns: Sequence[Samples] | Mapping[int, Samples], n_rows: int
    ) -> EncodedRows:
        """Encode the typed `columns` of a table, by column index, each with `n_rows` values."""
        codes = {
            (category.column, category.position): category.compute_codes(columns[category.column])
            for category in self.categories
        }
        bags = {bag.column: bag.build_matrix(columns[bag.column]) for bag in self.bags}
        entry_matrices: dict[int, Samples] = {}
        knot_positions = np.empty((n_rows, len(self.numbers)))
        for index, (column, aspect, knots, fill_value, scores) in enumerate(self.numbers):
            if aspect == "score":
                values = scores[codes[column, None]]
            elif aspect.startswith(ENTRY_PREFIX):
                entry, length = parse_entry(aspect)
                if column not in entry_matrices:
                    entry_matrices[column] = _prepare_entries(columns[column], length, column)
                values = _get_entry(entry_matrices[column], entry)
            else:
                values = compute_aspect(columns[column], aspect)
            values = np.where(np.isnan(values), fill_value, values)
            knot_positions[:, index] = compute_positions(values, knots)
        code_matrix = np.empty((n_rows, len(codes)))
        for index, category_codes in enumerate(codes.values()):
            code_matrix[:, index] = category_codes
        components = [
            projection.project_rows(bags.get(projection.column, columns[projection.column]))
            for projection in self.projections
        ]
        vectors = np.hstack([np.empty((n_rows, 0)), *components])
        return EncodedRows(knot_positions, code_matrix, vectors, tuple(bags.values()))


def fit_encoding(columns: list[Samples], column_types: list[str]) -> Encoding:
    """Fit the quantile knots, category levels, vocabularies and principal axes of a table.

    `columns` holds the parsed values of each column, and `column_types` its type, such as "date".
    """
    encoding = Encoding([], [], [], [])

    def add_aspects(column: int, aspects: Iterable[str]) -> None:
        """Append a numeric feature for each of `aspects`, such as "weekday", of `column`."""
        for aspect in aspects:
            values = compute_aspect(columns[column], aspect)
            encoding.numbers.extend(fit_number(column, aspect, values))

    def add_entries(column: int, entries: Iterable[int]) -> None:
        """Append a numeric feature for each index in `entries` of the vectors in `column`."""
        length = columns[column].shape[1]
        matrix = _prepare_entries(columns[column], length, column)
        for entry in entries:
            aspect = f"{ENTRY_PREFIX}{entry} of {length}"
            encoding.numbers.extend(fit_number(column, aspect, _get_entry(matrix, entry)))

    for column, (values, column_type) in enumerate(zip(columns, column_types, strict=True)):
        if column_type in QUANTITY_TYPES:
            add_aspects(column, list_quantity_aspects(values, column_type))
        elif column_type == "category" and len(levels := sorted(set(values))) > 1:
            encoding.categories.append(CategoricalFeature(column, levels))
        elif column_type == "vector" and values.shape[1] <= _MAX_ENTRIES:
            add_entries(column, range(values.shape[1]))
        elif column_type == "vector":
            is_present = ~np.isnan(values).all(axis=1)
            encoding.projections.extend(fit_projection(column, values[is_present]))
        elif column_type in ("text", "sequence", "sparse"):
            dense_features = np.empty(0, np.intp)
            if column_type == "sparse" and len(dense_features := _find_dense_features(values)):
                add_entries(column, dense_features)
            bag = fit_bag(column, column_type, values, dense_features)
            if len(bag.terms):
                encoding.bags.append(bag)
                encoding.projections.extend(fit_projection(column, bag.build_matrix(values)))
                add_aspects(column, list_string_aspects(values, bag.bag_type))
                if column_type == "sequence":
                    encoding.categories.extend(_fit_position_categories(column, values))
    return encoding


def parse_entry(aspect: str) -> tuple[int, int]:
    """Return the index and the vector's length from a name `aspect`, such as "entry 3 of 5"."""
    index, length = aspect.removeprefix(ENTRY_PREFIX).split(" of ")
    return int(index), int(length)


def fit_number(
    column: int, aspect: str, values: Array, scores: Array | None = None
) -> list[NumericFeature]:
    """Return a list of one `NumericFeature` for `values`, or an empty one if they are constant.

    `column` is the source column's index, and `aspect` names the derived quantity, such as
    "weekday". For a category, `scores` holds the mean target of each code.
    """
    observed = values[~np.isnan(values)]
    if len(observed) and len(knots := select_knots(observed)) > 1:
        return [NumericFeature(column, aspect, knots, float(np.median(observed)), scores)]
    return []


def _find_dense_features(M: SparseMatrix) -> Array:
    """Return the sorted indices of the densest columns of `M`, to be used as numeric features."""
    features, counts = np.unique(M.indices, return_counts=True)
    densest = np.argsort(-counts, kind="stable")[:_MAX_ENTRIES]
    is_dense = counts[densest] >= _MIN_ENTRY_DENSITY * M.shape[0]
    return np.asarray(np.sort(features[densest[is_dense]]))


def _prepare_entries(M: Samples, length: int, column: int) -> Samples:
    """Return the row vectors `M` ready for access by entry: as CSC if they are sparse.

    Dense vectors must have `length` entries. `column` is their table column, for the error message.
    """
    return sparse.csc_array(M) if sparse.issparse(M) else check_vector_length(M, length, column)


def _get_entry(M: Samples, index: int) -> Array:
    """Return column `index` of the dense or sparse matrix `M`, as a dense vector."""
    return np.asarray(M[:, [index]].toarray()[:, 0] if sparse.issparse(M) else M[:, index])


def _fit_position_categories(column: int, sequences: Array) -> list[CategoricalFeature]:
    """Return a categorical feature for each character position that varies among `sequences`.

    Return none unless nearly all have the same, short length. `column` is their column's index.
    """
    lengths = Counter(len(sequence) for sequence in sequences if sequence)
    length, n_aligned = lengths.most_common(1)[0]
    max_length = min(_MAX_ALIGNED_LENGTH, len(sequences) / _MIN_ROWS_PER_POSITION)
    if length > max_length or n_aligned < _MIN_ALIGNED_FRACTION * lengths.total():
        return []
    categories = (
        CategoricalFeature(column, sorted(set(_extract_letters(sequences, position))), position)
        for position in range(length)
    )
    return [category for category in categories if len(category.levels) > 1]


def _extract_letters(sequences: Array, position: int) -> Array:
    """Return the lower-case letter at `position` in each of `sequences`, or "" beyond its end."""
    return np.array([sequence[position : position + 1].lower() for sequence in sequences], object)
