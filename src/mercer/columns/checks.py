"""Checks at prediction time for columns that do not match the training data."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, NoReturn

import numpy as np

from mercer.backends.arrays import Array

#: Fewer rows may all be missing or unseen by chance.
MIN_CHECKED_ROWS = 10
_SIGNIFICANCE = 1e-3  # a column is reported if its values are less probable than this
_MAX_EXAMPLES = 3  # levels quoted in a message
_checks_enabled = ContextVar("column_checks_enabled", default=True)


@contextmanager
def skip_column_checks() -> Iterator[None]:
    """Predict even if a column is wholly empty, or has only levels that the fit has not seen.

    Its values are then treated as any other missing value or unseen level.

    Examples
    --------
    >>> import pandas as pd
    >>> from mercer import AutoKernelClassifier
    >>> from mercer.tables import skip_column_checks
    >>> table = pd.DataFrame({"size": range(40), "town": ["ayr", "ely"] * 20})
    >>> model = AutoKernelClassifier().fit(table, table["size"] > 19)
    >>> with skip_column_checks():
    ...     model.predict(table.assign(town=None))[[0, -1]]
    array([False,  True])
    """
    token = _checks_enabled.set(False)
    try:
        yield
    finally:
        _checks_enabled.reset(token)


def are_checks_enabled() -> bool:
    """Return False inside `skip_column_checks`."""
    return _checks_enabled.get()


class ColumnProfile(NamedTuple):
    """Statistics of a column of the training data.

    Attributes
    ----------
    missing_fraction : float
        The fraction of rows whose value is missing.
    singleton_fraction : float
        The fraction of rows whose level occurs once, which estimates the rate of unseen levels.
    has_numeric_dtype : bool
        Whether the column held numbers before it was parsed.
    """

    missing_fraction: float
    singleton_fraction: float
    has_numeric_dtype: bool


def _find_missing(values: Array) -> Array:
    """Return a mask of the rows of `values` that are "", NaN, or a vector of NaN."""
    is_missing = values == "" if values.dtype == object else np.isnan(values)
    return np.asarray(is_missing if is_missing.ndim == 1 else is_missing.all(axis=1))


def build_profile(values: Array, column_type: str, has_numeric_dtype: bool) -> ColumnProfile | None:
    """Return the rates of missing values and of singleton levels in a column's parsed `values`.

    Return None if they are constant, and so unused. Levels are counted if `column_type` is
    "category". `has_numeric_dtype` says whether the column held numbers before it was parsed.
    """
    is_missing = _find_missing(values)
    if is_missing.all() or (values == values[:1]).all():
        return None
    singleton_count = 0
    if column_type == "category":
        import pandas as pd

        singleton_count = int((np.bincount(pd.factorize(values)[0]) == 1).sum())
    return ColumnProfile(float(is_missing.mean()), singleton_count / len(values), has_numeric_dtype)


class ColumnChecker:
    """Finds the columns that have no known value in any batch of a table.

    Parameters
    ----------
    profiles : dict
        The `ColumnProfile` of each column to check.
    levels : dict
        The training levels of each categorical column.

    Attributes
    ----------
    pending : dict
        The columns that have had no known value so far, each with its unseen levels.
    """

    def __init__(
        self, profiles: Mapping[str, ColumnProfile], levels: Mapping[str, Sequence[str]]
    ) -> None:
        self.pending = {name: set[str]() for name in profiles}
        self._profiles = profiles
        self._levels = levels
        self._row_count = 0

    def add_batch(self, columns: Mapping[str, Array], row_count: int) -> None:
        """Remove from `pending` each column that has a known value in a batch of `row_count` rows.

        `columns` has the parsed values by name. A known value is neither missing nor an unseen
        level.
        """
        self._row_count += row_count
        for name, unseen in list(self.pending.items()):
            values = columns[name][~_find_missing(columns[name])]
            levels = self._levels.get(name)
            if levels is not None and (batch_levels := set(values)).isdisjoint(levels):
                if len(unseen) < len(levels):  # enough for `report_mismatches`, in bounded memory
                    unseen.update(batch_levels)
            elif len(values):
                del self.pending[name]

    def report_mismatches(self) -> None:
        """Report each `pending` column, which had only missing values or unseen levels.

        Raise TableError if it was probably dropped or recoded, and warn if its values may just be
        new. Do neither if chance explains them.
        """
        if self._row_count < MIN_CHECKED_ROWS:
            return
        for name, unseen in self.pending.items():
            profile = self._profiles[name]
            if unseen:
                levels = [level for level in self._levels[name] if level]
                problem = (
                    f"Column {name!r} has only levels that the fit has not seen, such as "
                    f"{sorted(unseen)[:_MAX_EXAMPLES]!s:.200}; the fit had levels such as "
                    f"{levels[:_MAX_EXAMPLES]!s:.200}."
                )
                row_probability = profile.singleton_fraction + profile.missing_fraction
                is_mismatch = len(unseen) >= max(2, len(levels) / 2)
            else:
                problem = (
                    f"Column {name!r} is empty in all {self._row_count:,} rows, but had a value in "
                    f"{1 - profile.missing_fraction:.1%} of the rows of the fit."
                )
                row_probability = profile.missing_fraction
                is_mismatch = profile.missing_fraction == 0
            if min(row_probability, 1) ** self._row_count > _SIGNIFICANCE:
                continue
            if is_mismatch:
                raise_mismatch(problem)
            warnings.warn(problem, stacklevel=2)


def check_vector_length(vectors: Array, expected_length: int, column: object) -> Array:
    """Return the matrix `vectors`, or raise ValueError if its rows lack the `expected_length`.

    A matrix of only NaN takes that length. `column` is the name or index for the message.
    """
    if vectors.shape[1] == expected_length:
        return vectors
    if np.isnan(vectors).all():
        return np.full((len(vectors), expected_length), np.nan)
    raise ValueError(
        f"Column {column!r} has lists of {vectors.shape[1]} numbers, but had {expected_length} in "
        "the fit."
    )


def raise_mismatch(problem: str) -> NoReturn:
    """Raise TableError with the message `problem`, and a hint on how to skip the check."""
    from mercer.columns.raw_values import TableError

    raise TableError.from_hints(
        f"{problem} Correct the column, or predict regardless",
        "inside `with mercer.tables.skip_column_checks():`.",
        "with --skip-column-checks.",
    )
