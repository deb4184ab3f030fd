"""Reading a raw table as features, targets, groups and times, given the user's column roles."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.base.labels import encode_classes
from mercer.columns.column_types import FEATURE_TYPES, QUANTITY_TYPES, select_features
from mercer.columns.inference import ROW_NUMBERS, TypeInference
from mercer.columns.levels import infer_levels
from mercer.columns.names import find_column
from mercer.columns.raw_values import TableError
from mercer.columns.reading import Reading, get_column, resolve_user_types
from mercer.tables.duplicates import find_originals, hash_rows
from mercer.tables.encoder import MAX_LEVELS
from mercer.tables.folds import FoldConstraints
from mercer.tables.placeholders import describe_placeholders
from mercer.tables.target import TargetReader

_MIN_LABELED_ROWS = 10
#: The end of the note for a category that has more than `MAX_LEVELS` levels.
DROPPED_LEVELS_NOTE = f"of which the {MAX_LEVELS} most frequent are used"


class ColumnRoles(Protocol):
    """The parameters of `TableModel` that describe the columns."""

    target: str
    ignore: Sequence[str]
    categorical: Sequence[str]
    kinds: Mapping[str, str] | None
    group: str | None
    time: str | None


class LabeledRows(NamedTuple):
    """The typed features, targets and fold constraints of rows that have a target."""

    X: pd.DataFrame
    y: Array
    constraints: FoldConstraints


class ExampleReader(NamedTuple):
    """Reads any batch of a table, once the types of its columns are fixed.

    Attributes
    ----------
    target : TargetReader
    feature_types : dict
        The type of each feature column.
    group_column : str or None
    time_column : tuple or None
        The name and the type of the column that orders the rows.
    """

    target: TargetReader
    feature_types: dict[str, str]
    group_column: str | None
    time_column: tuple[str, str] | None

    def read_rows(self, table: pd.DataFrame) -> LabeledRows:
        """Read the rows of `table` that have a target."""
        X, y, indices = self.target.read_examples(table, self.feature_types)
        groups = None
        timestamps = None
        if self.group_column is not None:
            groups = pd.factorize(self._parse_column(table, self.group_column, "category"))[0]
            groups = groups[indices]
        if self.time_column is not None:
            timestamps = self._parse_column(table.iloc[indices], *self.time_column).to_numpy()
            if (is_missing := np.isnan(timestamps)).any():
                raise ValueError(
                    f"The time column {self.time_column[0]!r} has no value on line "
                    f"{X.index[is_missing][0]}."
                )
        classes = y if self.target.is_classification else None
        return LabeledRows(X, y, FoldConstraints(len(y), classes, groups, timestamps))

    def hash_examples(self, table: pd.DataFrame) -> Array:
        """Hash the features and the target of each row of `table`. One with no target gives 0."""
        X, y, indices = self.target.read_examples(table, self.feature_types)
        hashes = np.zeros(len(table), np.uint64)
        hashes[indices] = hash_rows(X, y)
        return hashes

    def compute_holdout_keys(self, table: pd.DataFrame) -> Array:
        """Return a sort key for each row of `table`. The rows with the lowest keys are held out.

        It is the negated time if there is a time column, and otherwise a hash of the group.
        """
        if self.time_column is not None:
            return -np.asarray(self._parse_column(table, *self.time_column).fillna(-np.inf))
        assert self.group_column is not None
        groups = self._parse_column(table, self.group_column, "category")
        return np.asarray(pd.util.hash_array(groups.to_numpy()))

    def _parse_column(self, table: pd.DataFrame, name: str, column_type: str) -> pd.Series:
        """Parse the column `name` of `table` as `column_type`."""
        return self.target.reading.typed(table, {name: column_type})[name]


class TableDataset(NamedTuple):
    """The result of `read_dataset`.

    Attributes
    ----------
    reader : ExampleReader
        For further batches of the same table.
    column_types : dict
        The type of each column that is neither the target nor ignored.
    notes : list of str
        What a user might not expect about how the columns were read.
    rows : LabeledRows
    """

    reader: ExampleReader
    column_types: dict[str, str]
    notes: list[str]
    rows: LabeledRows


def read_dataset(
    roles: ColumnRoles,
    table: pd.DataFrame,
    reading: Reading,
    is_classification: bool | None,
    consecutive_rows: pd.DataFrame | None = None,
) -> TableDataset:
    """Infer the task and the column types of a raw table, and parse it.

    Parameters
    ----------
    roles : ColumnRoles
    table : DataFrame
    reading : Reading
    is_classification : bool or None
        None infers the task from the target.
    consecutive_rows : DataFrame, optional
        If `table` is a random sample: some adjacent rows, in which row numbers can be recognized.
    """
    target_name = find_column(table, roles.target)
    user_types = resolve_user_types(table, roles.categorical, roles.kinds)
    group = roles.group and find_column(table, roles.group)
    time = roles.time and find_column(table, roles.time)
    if target_name in (group, time):
        raise ValueError(
            f"Column {target_name!r} is the target, and cannot be the group or the time too."
        )
    target_type = _infer_single_type(table, target_name, reading, user_types)
    if target_type in ("vector", "nested", "binary", "sparse"):
        raise ValueError(
            f"Column {target_name!r} is of the kind {target_type!r}, which cannot be predicted."
        )
    is_numeric = target_type == "number" or is_classification is False
    target = TargetReader(target_name, reading, is_numeric)
    target.detect_missing_label(table)
    is_labeled = target.find_labeled_rows(table)
    _check_row_count(target_name, is_labeled.sum())
    labeled = table if is_labeled.all() else table[is_labeled]

    inferences = reading.verdicts(labeled, [target_name, *roles.ignore], given=user_types)
    consecutive_rows = table if consecutive_rows is None else consecutive_rows
    if consecutive_rows is not labeled and len(inferences) > 1:
        # Row numbers no longer look consecutive in a subset of the rows.
        for name, inference in list(inferences.items()):
            is_inferred_number = inference.column_type == "number" and name not in user_types
            if is_inferred_number and reading.kind(consecutive_rows[name]) == "ID":
                inferences[name] = ROW_NUMBERS
    _assign_split_roles(inferences, group, time, user_types)
    column_types = {name: inference.column_type for name, inference in inferences.items()}
    if not (feature_types := select_features(column_types)):
        raise TableError.from_hints(
            f"No column can be a feature for the target {target_name!r}; the kinds are "
            f"{column_types}. Set a usable kind with",
            "kinds={column: kind}.",
            "--kind COL=KIND.",
        )

    if is_classification is None and is_numeric:
        is_classification = target.has_integer_classes(labeled)
    target.is_classification = is_classification is not False
    time_column = None
    if time is not None:
        time_column = time, _infer_time_type(labeled, time, reading, user_types)
    reader = ExampleReader(target, feature_types, group, time_column)
    X, y, constraints = reader.read_rows(labeled)
    _check_row_count(target_name, len(y))
    if target.is_classification:
        _check_classes(target_name, target_type, y)
    rows = LabeledRows(X, y, constraints._replace(originals=find_originals(X, y)))

    numbers = {name: X[name].to_numpy() for name in X if feature_types[name] == "number"}
    if not target.is_classification:
        numbers = {target_name: y} | numbers
    notes = [*describe_placeholders(numbers), *describe_inferences(inferences, X)]
    return TableDataset(reader, column_types, notes, rows)


def describe_inferences(inferences: Mapping[str, TypeInference], X: pd.DataFrame) -> Iterator[str]:
    """Yield notes for the user on the columns of the parsed table `X`.

    There is one for each type in `inferences` that has a reason, and one for each category with
    more than `MAX_LEVELS` levels.
    """
    for name, (column_type, reason) in inferences.items():
        if reason:
            yield f"{name} ({column_type}) {reason}"
        if column_type == "category":
            n_levels = len(set(infer_levels(X[name].unique().tolist())))
            if n_levels > MAX_LEVELS:
                yield f"{name} has {n_levels:,} categories, {DROPPED_LEVELS_NOTE}"


def _assign_split_roles(
    inferences: dict[str, TypeInference],
    group: str | None,
    time: str | None,
    user_types: Mapping[str, str],
) -> None:
    """Mark the columns `group` and `time` in `inferences` if they serve only to split the rows.

    The group stays a feature if `user_types` names it, or if there is no other feature.
    """
    has_other_features = any(
        inference.column_type in FEATURE_TYPES and name != group
        for name, inference in inferences.items()
    )
    if group is not None and group not in user_types and has_other_features:
        inferences[group] = TypeInference("group")
    if time is not None and (
        time not in inferences or inferences[time].column_type not in FEATURE_TYPES
    ):
        inferences[time] = TypeInference("order")


def _infer_single_type(
    table: pd.DataFrame, name: str, reading: Reading, user_types: Mapping[str, str]
) -> str:
    """Return the user's type for the column `name`, or infer one with integers as numbers."""
    return user_types.get(name) or reading.kind(get_column(table, name), others=False)


def _infer_time_type(
    table: pd.DataFrame, name: str, reading: Reading, user_types: Mapping[str, str]
) -> str:
    """Return the type of the time column `name`. Raise TableError if it is not a quantity."""
    column_type = _infer_single_type(table, name, reading, user_types)
    if column_type not in QUANTITY_TYPES:
        raise TableError.from_hints(
            f"The time column {name!r} must hold numbers, dates or times, but is of the kind "
            f"{column_type!r}. If that is wrong, set its kind, as with",
            f"kinds={{{name!r}: 'date'}}.",
            f"--kind '{name}=date'.",
        )
    return column_type


def _check_row_count(target_name: str, n_rows: int) -> None:
    """Raise ValueError if the `n_rows` rows that have a target are too few for a fit."""
    if n_rows < _MIN_LABELED_ROWS:
        raise ValueError(
            f"Only {n_rows} rows have a value of {target_name!r}; {_MIN_LABELED_ROWS} or more are "
            "needed."
        )


def _check_classes(target_name: str, target_type: str, y: Array) -> None:
    """Raise ValueError, before any fit, if `y` has one class or nearly one for each row.

    `target_name` and `target_type` are the name and the inferred type of its column.
    """
    if (n_classes := len(pd.unique(y))) == 1:
        raise ValueError(f"Column {target_name!r} has only one class, {str(y[0])!r:.60}.")
    if target_type not in ("number", "category") and n_classes > 0.5 * len(y):
        raise ValueError(
            f"Column {target_name!r} is of the kind {target_type!r}, with {n_classes:,} values in "
            f"{len(y):,} rows. A target must hold numbers or classes."
        )
    encode_classes(Dataset(y, y))
