"""The schema of a table: the names, types and levels of its columns, as fitted.

The learned kernel, `TableEncoder` and `TableModel` all convert and check columns through it.
pandas is imported only when it is needed, so a model of a numeric matrix never loads it.
"""

import copy
from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, DataFrame, Input, Samples, select_rows
from mercer.columns import checks
from mercer.columns.column_types import FEATURE_TYPES, QUANTITY_TYPES
from mercer.columns.words import split_unspaced

if TYPE_CHECKING:
    import pandas as pd

    from mercer.columns.reading import Reading

#: A sparse matrix that uses more columns is treated as one column of the type "sparse".
_MAX_DENSE_COLUMNS = 1000
_COMPACT_DATE_RANGE = (19000101, 20991231)
_MAX_CHECKED_VALUES = 2**21  # in one block, which bounds the memory of a check


def convert_to_frame(X: Input) -> Samples:
    """Convert a frame or an object matrix `X` to a pandas frame. Return numeric matrices as is."""
    if sparse.issparse(X) or (isinstance(X, np.ndarray) and X.dtype.kind in "biuf"):
        return X
    import pandas as pd

    if isinstance(X, pd.DataFrame):
        return X
    return X.to_pandas() if hasattr(X, "to_pandas") else pd.DataFrame(X).infer_objects()


class Schema(NamedTuple):
    """The columns of a training table.

    Attributes
    ----------
    n_columns : int
        The number of columns.
    names : list of str or None
        Their names, if all are strings.
    column_types : list of str
        The type of each column, or only "sparse" for a wide sparse matrix.
    inferred_formats : dict
        The decimal marks and date orders of the training table, from `Reading`.
    levels : dict
        For the label of each category: its levels, and their aliases in other dtypes.
    profiles : dict or None
        The `ColumnProfile` of each column to check. None in a model of format version 1 or 2, which
        neither checks its columns, nor splits unspaced text, nor reads 20200130 as a date.
    """

    n_columns: int
    names: list[str] | None
    column_types: list[str]
    inferred_formats: dict[str, dict[str, Any]]
    levels: dict[str, tuple[list[str], dict[str, str]]]
    profiles: dict[str, checks.ColumnProfile] | None

    @classmethod
    def infer_from(
        cls, X: Samples, user_types: Mapping[Any, str] | None = None
    ) -> tuple[Schema, list[Samples]]:
        """Return the schema of a table `X` from `convert_to_frame`, and the typed columns.

        `user_types` sets the types of some columns, by name or index. Any other column with a
        numeric dtype is a number, whatever its name.
        """
        n_columns = X.shape[1]
        if not hasattr(X, "columns"):
            is_wide = sparse.issparse(X) and len(np.unique(X.indices)) > _MAX_DENSE_COLUMNS
            if is_wide or not user_types:
                column_types = ["sparse"] if is_wide else ["number"] * n_columns
                schema = cls(n_columns, None, column_types, {}, {}, {})
                return schema._add_profiles(schema.convert_columns(X), [True] * n_columns)
        from mercer.columns.reading import Reading, resolve_user_types

        table = _force_frame(X)
        reading = Reading()
        has_names = all(isinstance(name, str) for name in table.columns)
        names = list(table.columns) if has_names else None
        schema = cls(n_columns, names, [], reading.inferred_formats, {}, {})
        table = schema._relabel_frame(table)
        types_by_label = {
            schema.labels[schema.get_index(column)]: column_type
            for column, column_type in (user_types or {}).items()
        }
        fixed_types = resolve_user_types(table, (), types_by_label)
        is_numeric = [_holds_numbers(series) for _, series in table.items()]
        for (label, series), has_numbers in zip(table.items(), is_numeric, strict=True):
            column_type = fixed_types.get(label)
            schema.column_types.append(
                column_type or ("number" if has_numbers else reading.kind(series))
            )
        return schema._add_profiles(schema._convert_frame(table, reading), is_numeric)

    @classmethod
    def from_column_types(cls, column_types: Mapping[str, str]) -> Schema:
        """Create a schema from `column_types` by name, with no levels or column statistics yet."""
        names = [str(name) for name in column_types]
        return cls(len(names), names, list(column_types.values()), {}, {}, {})

    def _add_profiles(
        self, columns: list[Samples], is_numeric: list[bool]
    ) -> tuple[Schema, list[Samples]]:
        """Return a copy of this schema with statistics of the parsed `columns`, and those columns.

        The statistics, such as the rate of missing values, serve to check tables at prediction
        time. `is_numeric` says for each column whether it held numbers before it was parsed.
        """
        profiles = {}
        for label, column_type, values, has_numbers in zip(
            self.labels, self.column_types, columns, is_numeric, strict=False
        ):
            if isinstance(values, np.ndarray) and (
                profile := checks.build_profile(values, column_type, has_numbers)
            ):
                profiles[label] = profile
        return self._replace(profiles=profiles), columns

    @property
    def labels(self) -> list[str]:
        """The names of the columns, or else their indices as strings."""
        return self.names or [str(index) for index in range(self.n_columns)]

    def get_index(self, column: int | str) -> int:
        """Return the index of `column`, which is a name or an index."""
        if isinstance(column, str) and column in self.labels:
            return self.labels.index(column)
        if isinstance(column, int | np.integer) and 0 <= column < self.n_columns:
            return int(column)
        raise ValueError(f"There is no column {column!r}. The columns are {self.labels!s:.300}.")

    def check_names(self, n_columns: int, names: Iterable[str] | None) -> None:
        """Raise ValueError unless a table's `n_columns` and `names` are those of the fit."""
        if n_columns != self.n_columns:
            raise ValueError(
                f"X has {n_columns} columns, but the kernel was learned on {self.n_columns}."
            )
        if self.names and names is not None and list(names) != self.names:
            raise ValueError(
                f"X has the columns {list(names)}, but the kernel was learned on {self.names}."
            )

    def check_table(self, X: Samples) -> None:
        """Raise TableError if a column of `X` is empty, has only unseen levels, or changed dtype.

        If `X` has under `MIN_CHECKED_ROWS` rows, only the dtypes are checked.
        """
        if X.shape[0] >= checks.MIN_CHECKED_ROWS:
            self.check_values([X])
        elif checks.are_checks_enabled():
            self._check_dtypes(X)

    def check_values(self, batches: Iterable[Samples]) -> None:
        """Raise TableError if a column has none of its training values in any of the `batches`.

        Each batch is from `convert_to_frame`. They are read until every column has shown a known
        value.
        """
        if not (self.profiles and checks.are_checks_enabled()):
            return
        levels = {label: names for label, (names, _) in self.levels.items()}
        checker = checks.ColumnChecker(self.profiles, levels)
        for X in batches:
            if sparse.issparse(X):
                return
            self._check_dtypes(X)
            start = 0
            stop = checks.MIN_CHECKED_ROWS
            while checker.pending and start < X.shape[0]:
                block = select_rows(X, slice(start, stop))
                columns = self._convert_for_check(block, checker.pending, start)
                checker.add_batch(columns, block.shape[0])
                start = stop
                stop += 1 + _MAX_CHECKED_VALUES // self.n_columns
            if not checker.pending:
                return
        checker.report_mismatches()

    def _convert_for_check(
        self, X: Samples, labels: Container[str], first_row: int
    ) -> dict[str, Array]:
        """Parse the columns `labels` of `X`. Error messages number the rows from `first_row`.

        Numbers, dates and times become 0, or NaN if missing, since to parse them needs the whole
        table.
        """
        if not hasattr(X, "columns") and set(self.column_types) == {"number"}:
            return dict(zip(self.labels, X.T, strict=True))
        from mercer.columns.raw_values import RawColumn
        from mercer.columns.reading import Reading

        table = self._relabel_frame(_force_frame(X), first_row)
        quantities = {}
        remaining = {}
        for label, column_type in zip(self.labels, self.column_types, strict=True):
            if label not in labels:
                continue
            if column_type in QUANTITY_TYPES:
                quantities[label] = np.where(RawColumn(table[label]).find_present(), 0.0, np.nan)
            else:
                remaining[label] = column_type
        return quantities | self._parse_columns(table, remaining, Reading())

    def _check_dtypes(self, X: Samples) -> None:
        """Raise TableError if `X` has numbers in a column that held dates or times in the fit."""
        for index, (label, column_type) in enumerate(
            zip(self.labels, self.column_types, strict=True)
        ):
            profile = (self.profiles or {}).get(label)
            if column_type in ("date", "time") and profile and not profile.has_numeric_dtype:
                series = _force_frame(X).iloc[:, index]
                if _holds_numbers(series) and series.count() and not _holds_compact_dates(series):
                    checks.raise_mismatch(
                        f"Column {label!r} held {column_type}s in the fit, but holds numbers such "
                        f"as {series.dropna().iloc[0]}, which would be read as "
                        f"{'days since 1970' if column_type == 'date' else 'hours'}."
                    )

    def convert_columns(self, X: Samples, first_row: int = 0) -> list[Samples]:
        """Convert each column of the table `X` to floats, strings or a matrix.

        An unused column gives None. Error messages number the rows from `first_row`.
        """
        if self.column_types == ["sparse"]:
            return [sparse.csr_array(X, dtype=np.float64)]
        if hasattr(X, "columns") or set(self.column_types) != {"number"}:
            from mercer.columns.reading import Reading

            reading = Reading(yearfirst=False if self.profiles is None else None)
            # A `Reading` records what it infers, and a prediction must not change the model.
            reading.inferred_formats.update(copy.deepcopy(self.inferred_formats))
            return self._convert_frame(self._relabel_frame(_force_frame(X), first_row), reading)
        labels = self.labels
        if not sparse.issparse(X):
            return [_check_not_infinite(*pair) for pair in zip(X.T, labels, strict=True)]
        X = sparse.csc_array(X)
        columns = [np.zeros(X.shape[0])] * self.n_columns
        used_indices = np.flatnonzero(np.diff(X.indptr))
        for index, values in zip(used_indices, X[:, used_indices].toarray().T, strict=True):
            columns[index] = _check_not_infinite(values, labels[index])
        return columns

    def fit_levels(self, label: str, series: pd.Series, max_levels: int | None = None) -> None:
        """Store the `max_levels` most frequent levels of `series` for the column `label`."""
        from mercer.columns.levels import factorize_spellings, fit_levels

        self.levels[label] = fit_levels(*factorize_spellings(series), max_levels)

    def match_levels(self, label: str, series: pd.Series) -> tuple[Array, list[str]]:
        """Match the strings `series` to the fitted levels of the column `label`.

        Returns
        -------
        codes : ndarray of shape (n_rows,)
            Each row's index into `matched_levels`.
        matched_levels : list of str
            The level of each distinct spelling. That of an unseen value is not a fitted level.
        """
        from mercer.columns.levels import factorize_spellings, match_levels

        codes, spellings = factorize_spellings(series)
        return codes, match_levels(spellings, *self.levels[label])

    def separate_words(self, series: pd.Series) -> Array:
        """Return the text `series` as objects, with spaces added in scripts that have none."""
        if self.profiles is None:
            return np.asarray(series.to_numpy(object))
        texts = series.tolist()
        return np.array(
            [split_unspaced(text) if isinstance(text, str) else text for text in texts], object
        )

    def _relabel_frame(self, table: DataFrame, first_row: int = 0) -> DataFrame:
        """Return `table` with this schema's labels, and rows numbered from `first_row`."""
        import pandas as pd

        table = table.set_axis(self.labels, axis=1)
        table.index = pd.RangeIndex(first_row, first_row + len(table), name="row")
        table.attrs = {}
        return table

    def _convert_frame(self, table: DataFrame, reading: Reading) -> list[Samples]:
        """Convert each column of `table`, which has this schema's labels, to an array or None.

        `reading` parses all but the numbers, dates and times that already have a numeric dtype. An
        unused column gives None.
        """
        column_types = dict(zip(self.labels, self.column_types, strict=True))
        columns = {}
        unparsed_types = {}
        for label, series in table.items():
            column_type = column_types[label]
            may_be_compact = column_type == "date" and self.profiles is not None
            if (
                column_type in QUANTITY_TYPES
                and _holds_numbers(series)
                and not (may_be_compact and _holds_compact_dates(series))
            ):
                values = series.to_numpy(np.float64, na_value=np.nan)
                columns[label] = _check_not_infinite(values, label)
            elif column_type in FEATURE_TYPES:
                unparsed_types[label] = column_type
        columns |= self._parse_columns(table, unparsed_types, reading)
        return [columns.get(label) for label in column_types]

    def _parse_columns(
        self, table: DataFrame, column_types: dict[str, str], reading: Reading
    ) -> dict[str, Array]:
        """Parse the columns of `table` that `column_types` names, with `reading`, to arrays."""
        if not column_types:
            return {}
        from mercer.columns.vectors import stack_vectors

        columns = {}
        for label, series in reading.typed(table, column_types).items():
            match column_types[label]:
                case "category":
                    if label not in self.levels:  # only while the schema is inferred
                        self.fit_levels(label, series)
                    codes, matched_levels = self.match_levels(label, series)
                    columns[label] = np.array(matched_levels, object)[codes]
                case "text":
                    columns[label] = self.separate_words(series)
                case "vector":
                    columns[label] = stack_vectors(series)
                case _:
                    columns[label] = series.to_numpy()
        return columns


def _holds_numbers(series: pd.Series) -> bool:
    """Return whether `series` has a numeric dtype, or holds booleans as objects."""
    from pandas.api.types import infer_dtype

    return bool(series.dtype.kind in "biuf" or infer_dtype(series) == "boolean")


def _holds_compact_dates(series: pd.Series) -> bool:
    """Return whether `series` holds dates such as 20200130, which no count of days comes near."""
    values = series.dropna()
    return bool(len(values) and values.astype(np.float64).between(*_COMPACT_DATE_RANGE).all())


def _force_frame(X: Samples) -> DataFrame:
    """Convert `X` to a data frame, even if it is a numeric or sparse matrix."""
    import pandas as pd

    return X if hasattr(X, "columns") else pd.DataFrame(X.toarray() if sparse.issparse(X) else X)


def _check_not_infinite(values: Array, label: str) -> Array:
    """Return the `values` of the column `label` as float64. Raise ValueError if one is infinite."""
    if np.isinf(values).any():
        raise ValueError(f"Column {label!r} contains infinity. For a missing value, use NaN.")
    return np.asarray(values, np.float64)
