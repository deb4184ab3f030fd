"""Column lookup that ignores differences in letter case, spaces and underscores."""

import difflib
import re
import unicodedata

import pandas as pd

_MAX_SEARCHED_VALUES = 20_000  # at the start of a table, in the search for a misplaced header
_MAX_SUGGESTIONS = 3
_MIN_SIMILARITY = 0.5  # of a suggested name, as difflib measures it
_MAX_LISTED_NAMES = 12  # if no name is similar


def normalize_name(name: object) -> str:
    """Normalize the case, spaces and underscores of the column `name`, for comparison."""
    name = unicodedata.normalize("NFKC", str(name))
    normalized = re.sub(r"[\s_]+", " ", name).strip().casefold()
    return normalized.removeprefix("# ")  # NumPy writes a header as a comment


def split_name_words(name: object) -> str:
    """Split `name` into lower-case words: "PassengerId" and "passenger.id" give "passenger id"."""
    return normalize_name(
        re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=Id$)|[-.:()\[\]]", " ", str(name))
    )


def find_column(table: pd.DataFrame, name: str) -> str:
    """Return the label of the column of `table` that matches `name`.

    Raise ValueError, with the most similar labels, if none matches or several do.
    """
    if name in table.columns:
        return name
    labels: list[str] = list(table.columns)
    keys = [normalize_name(label) for label in labels]
    for requested in (normalize_name(name), f"column {name}"):
        matching = [labels[index] for index, other in enumerate(keys) if other == requested]
        if len(matching) > 1:
            raise ValueError(
                f"{name!r} may be any of the columns {matching}. Spell it as the file does."
            )
        if matching:
            return matching[0]
    label_by_key = dict(zip(keys, labels, strict=True))
    similar = difflib.get_close_matches(
        normalize_name(name), label_by_key, _MAX_SUGGESTIONS, _MIN_SIMILARITY
    )
    suggestions = [
        label_by_key[other] for other in similar or list(label_by_key)[:_MAX_LISTED_NAMES]
    ]
    raise ValueError(
        f"There is no column {name!r}. The nearest are {suggestions!s:.600}."
        + _suggest_header(table, name)
    )


def _suggest_header(table: pd.DataFrame, name: str) -> str:
    """Return a hint on --header if exactly one early line of `table` has the value `name`."""
    if not table.attrs.get("header_line"):
        return ""
    head = table.iloc[: _MAX_SEARCHED_VALUES // table.shape[1]]
    lines = [
        line
        for line, *values in head.itertuples()
        if normalize_name(name) in map(normalize_name, values)
    ]
    if len(lines) != 1:
        return ""
    return f" Line {lines[0]} has that name; if it is the header, use --header {lines[0]}."
