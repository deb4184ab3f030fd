"""Parsing a table into typed columns. `mercer.columns.inference` has the rules for the types."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from mercer.backends.arrays import Array
from mercer.backends.runtime.threads import parallel_map
from mercer.columns.column_types import FEATURE_TYPES, QUANTITY_TYPES
from mercer.columns.dates import DateParser, parse_hours
from mercer.columns.inference import TypeInference, infer_column_type
from mercer.columns.levels import fold_case
from mercer.columns.names import find_column
from mercer.columns.numbers import NumberParser, parse_missing_numbers
from mercer.columns.raw_values import (
    STRING_DTYPE,
    RawColumn,
    TableError,
    convert_to_strings,
    is_not_null,
)
from mercer.columns.vectors import check_sparse_rows, conform_libsvm_table, parse_vectors

#: The column types that a user may set.
SETTABLE_TYPES = (*(column_type for column_type in FEATURE_TYPES if column_type != "sparse"), "ID")
_MAX_SERIAL_ROWS = 50_000  # a longer table is parsed in threads, since Arrow releases the GIL
_MAX_ROWS_PER_JOINED_COLUMN = 1000  # joining columns into one block pays only if they are many


def get_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return the column of `table` that matches `name`, unless the file's reader rejected it."""
    name = find_column(table, name)
    if message := table.attrs.get("faults", {}).get(name):
        raise ValueError(message)
    return table[name]


def resolve_user_types(
    table: pd.DataFrame, categorical: Iterable[str], user_types: Mapping[str, str] | None
) -> dict[str, str]:
    """Return the validated column types that the user has set, keyed by the labels in `table`.

    `user_types` maps column names to types, and the columns in `categorical` are categories.
    """
    valid_types = {column_type.lower(): column_type for column_type in SETTABLE_TYPES}
    requested = dict.fromkeys(categorical, "category") | dict(user_types or {})
    column_types = {}
    for name, column_type in requested.items():
        if str(column_type).lower() not in valid_types:
            raise ValueError(
                f"There is no kind {column_type!r}, as given for column {name!r}. The kinds are "
                f"{', '.join(SETTABLE_TYPES)}."
            )
        column_types[find_column(table, name)] = valid_types[column_type.lower()]
    return column_types


@dataclass
class Reading:
    """Options for parsing a table. One that is None is inferred from each column, or its table.

    Inferred options are remembered, so that all the batches of a file are parsed alike.

    Parameters
    ----------
    decimal : {".", ","}, optional
        The decimal mark.
    dayfirst : bool, optional
        Whether 01/02/2024 is in February.
    missing : list of str
        Values that are missing, besides the usual ones. "-99" also matches -99.0.
    yearfirst : bool, optional
        Whether 24/07/20 is in 2024.

    Examples
    --------
    >>> import pandas as pd
    >>> from mercer.tables import Reading
    >>> table = pd.DataFrame({"price": ["1.200,50", "-99", "3,25"]})
    >>> reading = Reading(missing=["-99"])
    >>> reading.typed(table, reading.kinds(table))["price"].tolist()
    [1200.5, nan, 3.25]
    """

    decimal: str | None = None
    dayfirst: bool | None = None
    missing: Sequence[str] = ()
    yearfirst: bool | None = None
    #: For "decimal" and "dayfirst", the value that each column has shown. Also the `conventions`.
    inferred_formats: dict[str, dict[str, Any]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def conventions(self) -> dict[str, dict[str, Any]]:
        """For each setting, such as "decimal" or "unit", the value last used for each column.

        They apply to a later table whose values do not determine the setting.
        """
        return self.inferred_formats.setdefault("conventions", {})

    def cells(self, column: pd.Series) -> pd.Series:
        """Return the values of `column` that are not missing, as lower-case strings."""
        strings = convert_to_strings(column).str.lower()
        raw_column = RawColumn(strings, self.missing)
        return strings[raw_column.expand_to_rows(is_not_null(raw_column.strings))]

    def kind(self, column: pd.Series, others: bool = True) -> str:
        """Infer the kind of `column`: its type, such as "number", "date", "category" or "ID".

        `others` says whether its table has other columns. If not, numbers are never an ID.
        """
        return infer_column_type(RawColumn(column, self.missing), allow_id=others).column_type

    def kinds(
        self,
        table: pd.DataFrame,
        ignore: Iterable[str] = (),
        categorical: Iterable[str] = (),
        given: Mapping[str, str] | None = None,
    ) -> dict[str, str]:
        """Infer the kind of each column.

        Parameters
        ----------
        table : DataFrame
        ignore : list of str
            Columns to leave out of the result.
        categorical : list of str
            Columns whose kind is "category".
        given : dict, optional
            The kinds of some columns, which are then not inferred.
        """
        inferences = self.verdicts(table, ignore, categorical, given)
        return {name: inference.column_type for name, inference in inferences.items()}

    def verdicts(
        self,
        table: pd.DataFrame,
        ignore: Iterable[str] = (),
        categorical: Iterable[str] = (),
        given: Mapping[str, str] | None = None,
    ) -> dict[str, TypeInference]:
        """Infer the kind of each column of `table`, with a reason, which is "" if it is obvious.

        As in `kinds`, the columns in `ignore` are left out, those in `categorical` are categories,
        and `given` maps columns to kinds that are then not inferred.
        """
        if table.columns.has_duplicates:
            duplicate = table.columns[table.columns.duplicated()][0]
            raise ValueError(f"The table has the column {duplicate!r} twice. Rename one.")
        ignored = {find_column(table, name) for name in ignore}
        fixed_types = table.attrs.get("kinds", {}) | resolve_user_types(table, categorical, given)
        names = [name for name in table.columns if name not in ignored]
        inferences = {}
        for name in names:
            if name in fixed_types:
                inferences[name] = TypeInference(fixed_types[name])
            else:
                column = RawColumn(get_column(table, name), self.missing)
                inferences[name] = infer_column_type(column, allow_id=len(names) > 1)
        return inferences

    def typed(self, table: pd.DataFrame, kinds: Mapping[str, str]) -> pd.DataFrame:
        """Parse the columns of `table` that `kinds` names, each as its kind.

        Numbers, dates (in days) and times (in hours) become floats, and vectors become arrays. The
        rest are strings, in lower case except for sequences and for categories that may be
        case-sensitive codes, such as "Aa".
        """
        if table.attrs.get("libsvm"):
            table = conform_libsvm_table(table, list(kinds))
        literals = self.conventions.get("missing literals", {})
        columns = {}
        for name, column_type in kinds.items():
            series = _decode_categorical(get_column(table, name), column_type)
            columns[name] = RawColumn(series, self.missing, literals.get(name, ()))
        parsed = self._parse_numbers_and_dates(table, columns, kinds)
        values = {}
        for name, column_type in kinds.items():
            column = columns[name]
            if name in parsed:
                values[name] = np.require(parsed[name], requirements=["O", "W"])
            elif column_type == "time":
                values[name] = parse_hours(column)
            elif column_type == "vector":
                values[name] = parse_vectors(column)
            elif column_type == "sparse":
                values[name] = check_sparse_rows(column.series)
            else:
                values[name] = self._parse_strings(column.series, column_type)
        should_join = len(table) < _MAX_ROWS_PER_JOINED_COLUMN * len(values)
        return pd.DataFrame(values, table.index, copy=should_join)

    def _parse_numbers_and_dates(
        self, table: pd.DataFrame, columns: Mapping[str, RawColumn], column_types: Mapping[str, str]
    ) -> dict[str, Array]:
        """Parse to floats the `columns` of `table` that are numbers or dates in `column_types`.

        They are parsed together, since one column may show another's decimal mark or date order.
        """

        def create_parser(name: str) -> NumberParser | DateParser:
            if column_types[name] == "number":
                return NumberParser(columns[name])
            return self._create_date_parser(columns[name])

        names = [name for name in column_types if column_types[name] in ("number", "date")]
        if len(table) > _MAX_SERIAL_ROWS:
            parsers = list(parallel_map(create_parser, names))
        else:
            parsers = list(map(create_parser, names))
        pairs = list(zip(names, parsers, strict=True))
        numbers = {name: parser for name, parser in pairs if isinstance(parser, NumberParser)}
        dates = {name: parser for name, parser in pairs if isinstance(parser, DateParser)}
        self._check_units(numbers)
        separator = table.attrs.get("separator")
        decimal_marks = self._resolve_setting(
            "decimal",
            numbers,
            lambda parser: parser.decimal_mark,
            lambda parser, table_marks: parser.check_decimal_mark(table_marks, separator),
            unreliable_value=separator,
        )
        day_orders = self._resolve_setting(
            "dayfirst",
            dates,
            lambda parser: parser.dayfirst,
            lambda parser, _: parser.check_day_position(),
        )
        return {
            name: numbers[name].parse_values(decimal_marks[name])
            if name in numbers
            else dates[name].parse_values(day_orders[name])
            for name in names
        }

    def _create_date_parser(self, column: RawColumn) -> DateParser:
        """Create the parser of `column`, and record whether its two-digit years come first."""
        conventions = self.conventions.setdefault("yearfirst", {})
        yearfirst = self.yearfirst
        if yearfirst is None:
            yearfirst = conventions.get(column.name) if self.dayfirst is None else False
        parser = DateParser(column, bool(yearfirst))
        if parser.has_short_years:
            if yearfirst is None:
                parser.check_year_position()
            conventions[column.name] = bool(yearfirst)
        return parser

    def _check_units(self, parsers: Mapping[str, NumberParser]) -> None:
        """Raise TableError if a column's unit, such as "kg", differs from that in an earlier table.

        `parsers` has the parser of each numeric column, by name. A new unit is recorded.
        """
        units = self.conventions.setdefault("unit", {})
        for name, parser in parsers.items():
            expected = units.setdefault(name, parser.unit) if parser.unit else ""
            if parser.unit.removesuffix("s") != expected.removesuffix("s"):
                raise TableError(
                    f"Column {name!r} has the unit {parser.unit!r}, but had {expected!r} in the "
                    f"fit or in earlier rows. Convert it to {expected!r}."
                )

    def _resolve_setting[Parser, Value](
        self,
        setting: str,
        parsers: Mapping[str, Parser],
        infer_value: Callable[[Parser], Value | None],
        check_unambiguous: Callable[[Parser, set[Value]], None],
        unreliable_value: Value | None = None,
    ) -> dict[str, Value | None]:
        """Return the value of a format setting for each column, and record it in `conventions`.

        In order of priority, that is the user's value, the column's own, the one on which the
        other columns agree, or the column's earlier convention.

        Parameters
        ----------
        setting : {"decimal", "dayfirst"}
        parsers : dict
            The parser of each column.
        infer_value : callable
            Returns the value that a parser's own column shows, or None.
        check_unambiguous : callable
            Called for a column that gets no value, with its parser and the values seen so far.
            It raises if the result depends on the setting.
        unreliable_value : optional
            An earlier convention that is not to be trusted for this table.
        """
        conventions = self.conventions.setdefault(setting, {})
        if (user_value := getattr(self, setting)) is not None:
            conventions.update(dict.fromkeys(parsers, user_value))
            return dict.fromkeys(parsers, user_value)
        inferred = self.inferred_formats.setdefault(setting, {})
        for name, parser in parsers.items():
            if (value := infer_value(parser)) is not None:
                inferred[name] = value
        table_values = set(inferred.values())
        common_value = next(iter(table_values)) if len(table_values) == 1 else None
        values = {}
        for name, parser in parsers.items():
            value = inferred.get(name, common_value)
            previous = conventions.get(name)
            if value is None and previous in (None, unreliable_value):
                check_unambiguous(
                    parser, table_values if previous is None else table_values | {previous}
                )
            else:
                value = conventions[name] = previous if value is None else value
            values[name] = value
        return values

    def _parse_strings(self, series: pd.Series, column_type: str) -> pd.arrays.ArrowStringArray:
        """Normalize the Unicode form and letter case of `series`. Missing values become "".

        `column_type` decides the case: a sequence keeps it, a category keeps it in codes such as
        "Aa", and any other type becomes lower case.
        """
        codes, strings = pd.factorize(convert_to_strings(series))
        strings = pd.Series(strings, dtype=STRING_DTYPE).str.normalize("NFKC")
        if self.missing:
            is_missing = strings.str.lower().isin([str(value).lower() for value in self.missing])
            numbers = pd.to_numeric(strings.astype(object), errors="coerce").to_numpy(np.float64)
            strings = strings.mask(
                is_missing | np.isin(numbers, parse_missing_numbers(self.missing)), ""
            )
        if column_type == "category":
            strings = pd.Series(fold_case(strings.tolist()), dtype=STRING_DTYPE)
        elif column_type != "sequence":
            strings = strings.str.lower()
        return strings.array.take(codes)


def _decode_categorical(series: pd.Series, column_type: str) -> pd.Series:
    """Convert a categorical `series` to its values' dtype, so that they need no parsing.

    This applies only if `column_type` is "number", "date" or "time".
    """
    if column_type in QUANTITY_TYPES and isinstance(series.dtype, pd.CategoricalDtype):
        return pd.Series(np.asarray(series), series.index, name=series.name)
    return series
