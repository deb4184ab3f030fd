"""Aspects: the numeric features that are derived from one column, such as a date's weekday."""

from collections import Counter

import numpy as np

from mercer.backends.arrays import Array

#: The prefix of the aspect "count of aA": how often some letters occur in a sequence.
_LETTER_COUNT_PREFIX = "count of "
_MAX_COUNTED_LETTERS = 24  # enough for the amino acids
_DAYS_PER_YEAR = 365.2425
#: The span of dates, in days, above which each calendar aspect repeats.
_MIN_CALENDAR_SPANS = {"season": 400, "weekday": 7, "hour": 1}


def compute_aspect(values: Array, aspect: str) -> Array:
    """Compute the derived feature `aspect`, such as "length" or "weekday", of each of `values`.

    `values` are numbers, strings, or dates in days since 1970. The aspect "value" is the identity.
    """
    if aspect.startswith(_LETTER_COUNT_PREFIX):
        letters = set(aspect.removeprefix(_LETTER_COUNT_PREFIX))
        return np.array([sum(map(string.count, letters)) for string in values], np.float64)
    match aspect:
        case "length":
            return np.array([len(string) for string in values], np.float64)
        case "missing":
            return np.asarray(np.isnan(values), np.float64)
        case "season":
            return np.asarray(np.floor(values) % _DAYS_PER_YEAR)
        case "weekday":  # Monday is 0, and 1 January 1970 was a Thursday
            return np.asarray((np.floor(values) + 3) % 7)
        case "hour":
            return np.asarray(np.round(values % 1 * 24, 4))
    return values


def list_quantity_aspects(values: Array, column_type: str) -> list[str]:
    """Name the features to derive from a column's `values`, such as "missing" or "weekday".

    `column_type` is "number", "time" or "date".
    """
    aspects = ["value"]
    if np.isnan(values).any():
        aspects.append("missing")
    if column_type == "date":
        span = np.fmax.reduce(values) - np.fmin.reduce(values)
        aspects += [aspect for aspect, min_span in _MIN_CALENDAR_SPANS.items() if span > min_span]
    return aspects


def list_string_aspects(strings: Array, bag_type: str) -> list[str]:
    """Name the features to derive from `strings`, which their normalized term counts lose.

    Those are the length and, for sequences, the count of each frequent letter. `bag_type` is the
    type of the counts, such as "text" or "caseless sequence".
    """
    if not bag_type.endswith("sequence"):
        return ["length"] if bag_type.endswith("text") else []
    is_caseless = bag_type == "caseless sequence"
    counts = Counter(
        letter for string in strings for letter in set(string.lower() if is_caseless else string)
    )
    letters = sorted(counts, key=lambda letter: (-counts[letter], letter))[:_MAX_COUNTED_LETTERS]
    if is_caseless:
        letters = [letter + letter.upper() for letter in letters]
    return ["length", *(_LETTER_COUNT_PREFIX + letter for letter in letters)]
