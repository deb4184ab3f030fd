"""Detecting numbers such as -999 that probably stand for missing values."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from mercer.backends.arrays import Array

_SAMPLE_SIZE = 20_000  # rows
_MIN_OCCURRENCES = 5  # of a placeholder
_MIN_UNIQUE_VALUES = 15  # of a column; with fewer, its values may be codes
_MAX_LISTED_COLUMNS = 4  # in one note


def describe_placeholders(columns: Mapping[str, Array]) -> Iterator[str]:
    """Yield a note for each probable placeholder in the numeric `columns`, which are by name."""
    names_by_value = defaultdict(list)
    for name, values in columns.items():
        for value in _find_placeholders(values[:: 1 + len(values) // _SAMPLE_SIZE]):
            names_by_value[value].append(str(name))
    for value, names in names_by_value.items():
        listed = ", ".join(names[:_MAX_LISTED_COLUMNS])
        if len(names) > _MAX_LISTED_COLUMNS:
            listed += f" and {len(names) - _MAX_LISTED_COLUMNS} more"
        yield (
            f"{value:.0f} is far from the other values of {listed}. It is read as a number; if it "
            f"marks a missing value, fit again with --missing {value:.0f}"
        )


def _find_placeholders(values: Array) -> Iterator[float]:
    """Yield each repeated integer that is far beyond the other `values`, or the only negative."""
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(levels) < _MIN_UNIQUE_VALUES:
        return
    for end, remaining in ((0, levels[1:]), (-1, levels[:-1])):
        value = float(levels[end])
        is_far = abs(value - remaining[end]) > np.ptp(remaining)
        is_only_negative = value < -1 and remaining[0] >= 0
        is_repeated_integer = value.is_integer() and counts[end] >= _MIN_OCCURRENCES
        if (is_far or is_only_negative) and is_repeated_integer and value != 0:
            yield value
