"""A graph's inputs, and the symbolic tables that pass between the steps of a pipeline."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from mercer.columns.levels import list_spellings
from mercer.columns.numbers import parse_missing_numbers
from mercer.io.export_support import UnsupportedModelError
from mercer.io.onnx.patterns import build_pattern, join_patterns
from mercer.io.onnx.tensors import GraphBuilder, Symbolic, SymbolicTensor

#: ``column(dtype=float, n_columns=1)`` returns a column's tensor. A graph input is created by the
#: first call, with that `dtype`: ``float``, or ``object`` for strings.
type LazyColumn = Callable[..., Symbolic]
#: The input of a pipeline step: the graph's inputs, a numeric matrix, or separate columns.
type SymbolicTable = GraphInputs | SymbolicTensor | list[LazyColumn]

_MAX_PATTERN_CHARACTERS = 2**12  # for which RE2's memory budget suffices to build an automaton


class GraphInputs:
    """The inputs of `graph`: one matrix "X", or one for each named column that is used separately.

    Attributes
    ----------
    column_names : sequence of str, or None
    is_matrix : bool
        Whether the input is the matrix "X".
    missing_markers : list of str
        The user's additional words and numbers for a missing value.
    """

    def __init__(self, graph: GraphBuilder, column_names: Sequence[str] | None) -> None:
        self.graph = graph
        self.column_names = column_names
        self.is_matrix = False
        self.missing_markers = list[str]()
        self._tensors = dict[str, SymbolicTensor]()

    def get_input(self, name: str, dtype: DTypeLike = float, n_columns: int = 1) -> Symbolic:
        """Return the graph input `name`, in which the user's `missing_markers` become NaN or "".

        The first call adds it, with `n_columns` columns of `dtype`: float, or object for strings.
        """
        if name not in self._tensors:
            x: Symbolic = self.graph.add_input(name, dtype, n_columns)
            if self.missing_markers and x.dtype == object:
                patterns = map(build_pattern, _list_missing_spellings(self.missing_markers))
                x = _match_any(x, patterns).apply_operator("Where", "", x, dtype=object)
            elif n_columns == 1:
                for number in parse_missing_numbers(self.missing_markers):
                    x = np.where(x == number, np.nan, x)
            self._tensors[name] = x
        return _check_column_type(self._tensors[name], dtype)

    def get_matrix(self, n_features: int) -> Symbolic:
        """Return the single input "X", of shape (n_samples, n_features)."""
        self.is_matrix = True
        return self.get_input("X", float, n_features)

    def get_columns(self, names: Sequence[str]) -> list[LazyColumn]:
        """Return a function for each of `names`, which adds that input if called and returns it."""
        return [functools.partial(self.get_input, name) for name in names]


def _check_column_type(
    tensor: SymbolicTensor, dtype: DTypeLike = float, n_columns: int = 1
) -> SymbolicTensor:
    """Return the one-column `tensor`, or raise UnsupportedModelError if it is not as requested.

    It must hold strings exactly if `dtype` is object, and `n_columns` must be 1.
    """
    if (tensor.dtype == object) != (np.dtype(dtype) == object) or n_columns > 1:
        raise UnsupportedModelError(
            "strings or vectors that are not in a separate column of a data frame"
        )
    return tensor


def wrap_column(tensor: SymbolicTensor) -> LazyColumn:
    """Return a function that returns `tensor` after checking the dtype that is requested."""
    return functools.partial(_check_column_type, tensor)


def as_matrix(table: SymbolicTable, n_features: int) -> Symbolic:
    """Return `table`, which has `n_features` columns, as one numeric tensor."""
    if isinstance(table, GraphInputs):
        return table.get_matrix(n_features)
    return table if isinstance(table, SymbolicTensor) else np.hstack([column() for column in table])


def split_into_columns(table: SymbolicTable, n_features: int) -> list[LazyColumn]:
    """Split `table` into `n_features` functions, each of which returns one column's tensor."""
    if isinstance(table, list):
        return table
    if isinstance(table, GraphInputs) and table.column_names is not None:
        return table.get_columns(table.column_names)
    X = as_matrix(table, n_features)

    def slice_column(index: int, dtype: DTypeLike = float, n_columns: int = 1) -> SymbolicTensor:
        return _check_column_type(X[:, index : index + 1], dtype, n_columns)

    return [functools.partial(slice_column, index) for index in range(n_features)]


def _match_any(column: SymbolicTensor, patterns: Iterable[str]) -> Symbolic:
    """Return a mask of the strings that match one of `patterns`, ignoring outer whitespace."""
    return column.apply_operator("RegexFullMatch", dtype=bool, pattern=join_patterns(patterns))


def _list_missing_spellings(markers: Sequence[str]) -> list[str]:
    """Return the missing-value `markers`, and the usual spellings of the numeric ones."""
    formats = (".0f", ".1f", ".2f", ".17g", "")
    spellings = (
        (number, format(number, spec))
        for number in parse_missing_numbers(markers)
        for spec in formats
    )
    return [*markers, *(text for number, text in spellings if float(text) == number)]


def find_level_indices(
    column: SymbolicTensor, levels: Sequence[str], aliases: Mapping[str, str]
) -> Symbolic:
    """Return the index in `levels` of each raw string in `column`, or -1, as Mercer's readers do.

    `aliases` maps other spellings to levels, as for `list_spellings`. To need few nodes, the
    levels are split into groups, and each bit of the index within a group has one pattern, which
    matches the levels in whose index that bit is set.
    """
    level_spellings = list_spellings(levels, aliases)
    patterns = {
        index: "|".join(dict.fromkeys(build_pattern(text, not is_exact) for text in spellings))
        for index, (spellings, is_exact) in enumerate(level_spellings)
        if spellings
    }
    indices = column.broadcast_row(-1)
    for group in _group_patterns(patterns):
        start = min(group)
        indices = indices + (start + 1) * _match_any(column, group.values())
        for bit in (2**power for power in range((max(group) - start).bit_length())):
            if selected := [pattern for index, pattern in group.items() if (index - start) & bit]:
                indices = indices + bit * _match_any(column, selected)
    return np.minimum(indices, len(levels) - 1)[:, 0].astype(np.int64)


def _group_patterns(patterns: dict[int, str]) -> list[dict[int, str]]:
    """Split `patterns`, keyed by level index, into consecutive groups that RE2 can compile."""
    groups = defaultdict[int, dict[int, str]](dict)
    n_characters = 0
    for index, pattern in patterns.items():
        groups[n_characters // _MAX_PATTERN_CHARACTERS][index] = pattern
        n_characters += len(pattern)
    return list(groups.values())
