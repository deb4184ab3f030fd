"""Reading the target column: which rows have a value, and which spellings are one class."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from mercer.backends.arrays import Array, Index
from mercer.columns.levels import match_levels, resolve_case
from mercer.columns.numbers import NumberParser, are_mostly_numbers, parse_missing_numbers
from mercer.columns.raw_values import SPREADSHEET_ERRORS, RawColumn, convert_to_strings
from mercer.columns.reading import Reading, get_column

#: Text labels that are missing. Others that are missing among numbers, such as "None", are classes.
_MISSING_LABELS = ("", "n/a", "n.a.", "nan", "\\n", "?", "<na>", *SPREADSHEET_ERRORS)
_NULL_LABELS = ("NA", "NULL")
_INSPECTED_ROWS = 2000  # in the search for `_NULL_LABELS` among numbers
_MAX_LABEL_LENGTH = 1000  # characters
#: Integer targets are classes up to this many distinct values, in a small and in a large table.
_MAX_CLASSES = 10
_MAX_CLASSES_IF_LARGE = 30
_MIN_LARGE_ROWS = 1000
_MIN_ROWS_PER_CLASS = 3  # on average


@dataclass
class TargetReader:
    """Reads the target from any batch of a table.

    Attributes
    ----------
    name : str
        The name of the target column.
    reading : Reading
    is_numeric : bool
        Whether it is parsed as numbers. Then "+1", "1" and "1.0" are one class.
    is_classification : bool
    class_labels : dict
        For the number or level of each class, its label, which is its most frequent spelling.
    is_na_missing : bool
        Whether the labels "NA" and "NULL" are missing.
    """

    name: str
    reading: Reading
    is_numeric: bool
    is_classification: bool = True
    class_labels: dict[str | float, str] = field(default_factory=dict)
    is_na_missing: bool = False

    def detect_missing_label(self, table: pd.DataFrame) -> None:
        """Set `is_na_missing` if a numeric column of `table` uses "NA" or "NULL" for missing.

        R and databases write those. If all targets have two letters, "NA" is a code like the
        others.
        """
        labels = convert_to_strings(get_column(table, self.name))
        if self.is_numeric or not labels.isin(_NULL_LABELS).any() or (labels.str.len() == 2).all():
            return
        for name, series in table.iloc[:: 1 + len(table) // _INSPECTED_ROWS].items():
            if (
                isinstance(series.dtype, pd.StringDtype)
                and convert_to_strings(series).isin(_NULL_LABELS).any()
            ):
                sample = RawColumn(series).unique_sample
                if len(sample) and are_mostly_numbers(sample) and name != self.name:
                    self.is_na_missing = True

    def find_labeled_rows(self, table: pd.DataFrame) -> Array:
        """Return a mask of the rows of `table` whose target is not missing."""
        series = get_column(table, self.name)
        missing = self.reading.missing
        if self.is_numeric:
            return RawColumn(series, missing).find_present()
        labels = convert_to_strings(series)
        missing_labels = [*_MISSING_LABELS, *(str(value).lower() for value in missing)]
        is_missing = labels.str.lower().isin(missing_labels)
        if self.is_na_missing:
            is_missing |= labels.isin(_NULL_LABELS)
        if sentinels := parse_missing_numbers(missing):
            is_missing |= pd.to_numeric(labels.astype(object), errors="coerce").isin(sentinels)
        return np.asarray(~is_missing.to_numpy(bool))

    def has_integer_classes(self, table: pd.DataFrame) -> bool:
        """Return whether the numeric targets of `table` are a few integers that each recur."""
        parser = NumberParser(RawColumn(get_column(table, self.name), self.reading.missing))
        y = parser.parse_values(self.reading.decimal, strict=False)
        y = y[~np.isnan(y)]
        max_classes = _MAX_CLASSES if len(y) < _MIN_LARGE_ROWS else _MAX_CLASSES_IF_LARGE
        max_unique = min(max_classes, len(y) / _MIN_ROWS_PER_CLASS)
        return bool((y == np.rint(y)).all() and len(pd.unique(y)) <= max_unique)

    def read_examples(
        self, table: pd.DataFrame, feature_types: dict[str, str]
    ) -> tuple[pd.DataFrame, Array, Index]:
        """Return the typed features, the targets and the indices of the labeled rows of `table`.

        `feature_types` has the type of each feature column.
        """
        indices = np.flatnonzero(self.find_labeled_rows(table))
        if len(indices) < len(table):
            table = table.iloc[indices]
        if self.is_numeric:  # parsed with the features, whose decimal mark it may need
            X = self.reading.typed(table, feature_types | {self.name: "number"})
            targets = X.pop(self.name)
        else:
            X = self.reading.typed(table, feature_types)
            targets = convert_to_strings(get_column(table, self.name))
        if not (is_labeled := targets.notna().to_numpy(bool)).all():
            X = X[is_labeled]
            targets = targets[is_labeled]
            table = table[is_labeled]
            indices = indices[is_labeled]
        if not self.is_classification:
            return X, targets.to_numpy(np.float64), indices
        return (
            X,
            self._convert_to_labels(targets, convert_to_strings(get_column(table, self.name))),
            indices,
        )

    def _convert_to_labels(self, targets: pd.Series, spellings: pd.Series) -> Array:
        """Return the class label of each of `targets`, which the table writes as `spellings`.

        The first call sets `class_labels`, to the most frequent spelling of each class.
        """
        if not self.is_numeric:
            codes, uniques = pd.factorize(targets)
            if self.class_labels:
                known_levels = list(map(str, self.class_labels))
                levels = match_levels(uniques.tolist(), known_levels, normalize=False)
            else:
                levels = resolve_case(uniques.tolist())
            targets = pd.Series(np.array(levels, object)[codes], targets.index)
        if not self.class_labels:
            counts = pd.DataFrame({"target": targets, "label": spellings}).value_counts(sort=False)
            by_frequency = counts.sort_index().sort_values(ascending=False, kind="stable").index
            self.class_labels = dict(reversed(by_frequency.tolist()))  # the last entry wins
        codes, uniques = pd.factorize(targets)
        labels = [self.class_labels.get(value, str(value).removesuffix(".0")) for value in uniques]
        if (max_length := max(map(len, labels), default=0)) > _MAX_LABEL_LENGTH:
            raise ValueError(
                f"The target column {self.name!r} has a value of {max_length:,} characters; a "
                f"class label may have up to {_MAX_LABEL_LENGTH:,}."
            )
        return np.asarray(np.array(labels, str)[codes])
