"""Matching the spellings in a categorical column to its levels, in training and in prediction.

Letter case is ignored, except between spellings that the training data shows to be different codes,
such as the genotypes "AA", "Aa" and "aa". Those levels keep their case, and all others are in lower
case, so a list of levels determines how it is matched.
"""

import functools
import re
import string
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mercer.backends.arrays import Array
from mercer.columns.raw_values import NULL_STRINGS, ArrowStrings, match_pattern

_MAX_CODE_LENGTH = 2  # characters; case may be significant in any string this short
_ALLELE_PAIRS = "(?i:(?:{}) ?)+".format("|".join(f"{c}[/|]?{c}" for c in string.ascii_lowercase))
#: Columns of these short values hold words or their initials, in which case means nothing.
_SHORT_WORDS = ({"y", "n"}, {"t", "f"}, {"m", "f"}, {"si", "sí", "no"})
_REGULAR_CASES = (pc.utf8_lower, pc.utf8_upper, pc.utf8_capitalize, pc.utf8_title)
_BOOLEAN_ALIASES = {"true": "1", "false": "0", "1": "true", "0": "false"}
_DECIMAL_NUMBER = re.compile(r"[-+]?[0-9]{1,30}(?:\.[0-9]{1,30})?")
_INTEGER_SUFFIXES = ("", ".0", ".00", ",0", ",00")


@functools.lru_cache(maxsize=2**16)
def normalize_spelling(spelling: str) -> str:
    """Return the canonical form of `spelling`: "" for "n/a", and "3" for "3.0" or "3,00"."""
    integer_part, point, decimals = spelling.replace(",", ".").rpartition(".")
    if point and decimals in ("0", "00") and integer_part.removeprefix("-").isdecimal():
        return integer_part
    return "" if spelling in NULL_STRINGS else spelling


def list_equivalent_spellings(names: Sequence[str]) -> list[str]:
    """Return every spelling that `normalize_spelling` may map to "" or to one of `names`."""
    return [*NULL_STRINGS, *(name + suffix for name in names for suffix in _INTEGER_SUFFIXES)]


def factorize_spellings(series: pd.Series) -> tuple[Array, list[str]]:
    """Return each row's index into the distinct spellings of `series`, and those spellings."""
    codes, spellings = pd.factorize(series, use_na_sentinel=False)
    return codes, [str(spelling) for spelling in spellings.tolist()]


def _convert_to_arrow(spellings: Sequence[str]) -> ArrowStrings:
    return pa.array(spellings, pa.large_string())


def _convert_to_lower(spellings: Sequence[str]) -> list[str]:
    return list(pc.utf8_lower(_convert_to_arrow(spellings)).to_pylist())


def _has_irregular_case(strings: ArrowStrings) -> Array:
    """Return a mask of the `strings` that are in none of lower, upper or title case."""
    is_regular = [np.asarray(pc.equal(strings, convert(strings))) for convert in _REGULAR_CASES]
    return np.asarray(~np.any(is_regular, axis=0))


def fold_case(spellings: Sequence[str]) -> list[str]:
    """Convert words to lower case, and keep the case of possible codes such as "Aa" and "mWh".

    The result for a spelling does not depend on the other spellings.
    """
    strings = _convert_to_arrow(spellings)
    lower = pc.utf8_lower(strings)
    is_code = np.asarray(pc.utf8_length(strings)) <= _MAX_CODE_LENGTH
    is_code |= match_pattern(strings, _ALLELE_PAIRS) | _has_irregular_case(strings)
    is_code &= ~np.asarray(pc.is_in(lower, _convert_to_arrow(NULL_STRINGS)))
    return list(pc.if_else(is_code, strings, lower).to_pylist())


def resolve_case(spellings: Sequence[str]) -> list[str]:
    """Convert a training column's distinct `spellings` to lower case, except case-sensitive codes.

    Those are values that differ only in case and mean different things, such as "AA" and "Aa".
    """
    folded = fold_case(spellings)
    keys = _convert_to_lower(folded)
    variants = defaultdict(set)
    for key, spelling in zip(keys, folded, strict=True):
        variants[key].add(spelling)
    values = variants.keys() - set(NULL_STRINGS)
    has_only_codes = all(len(value) <= _MAX_CODE_LENGTH for value in values) and not any(
        values <= words for words in _SHORT_WORDS
    )
    case_sensitive = {
        key
        for key, group in variants.items()
        if len(group) > 1 and (has_only_codes or _are_distinct_codes(list(group)))
    }
    pairs = zip(folded, keys, strict=True)
    return [spelling if key in case_sensitive else key for spelling, key in pairs]


def _are_distinct_codes(variants: list[str]) -> bool:
    """Return whether the case `variants` of one string are different values.

    "mW" and "MW" are; "iPad" and "ipad" are not.
    """
    strings = _convert_to_arrow(variants)
    min_irregular_count = 1 if len(variants[0]) <= _MAX_CODE_LENGTH else 2
    irregular_count = _has_irregular_case(strings).sum()
    return bool(
        match_pattern(strings, _ALLELE_PAIRS).all() or irregular_count >= min_irregular_count
    )


def infer_levels(spellings: Sequence[str]) -> list[str]:
    """Return the level, or canonical category value, of each of a column's distinct `spellings`.

    The level of a missing value is "".
    """
    return [normalize_spelling(spelling) for spelling in resolve_case(spellings)]


def fit_levels(
    codes: Array, spellings: Sequence[str], max_levels: int | None = None
) -> tuple[list[str], dict[str, str]]:
    """Return the sorted levels (canonical values) of a training category, and their aliases.

    `spellings` are its distinct strings, and `codes` each row's index into them. Only the
    `max_levels` most frequent levels are returned. The aliases map a level's spelling in another
    dtype to that level, as "1" to "true".
    """
    spelling_levels = infer_levels(spellings)
    levels = sorted(set(spelling_levels))
    aliases = find_aliases(levels)
    if max_levels is not None and len(levels) > max_levels:
        level_indices = pd.Index(levels, object).get_indexer(pd.Index(spelling_levels, object))
        by_frequency = np.argsort(-np.bincount(level_indices[codes]), kind="stable")
        levels = [levels[index] for index in np.sort(by_frequency[:max_levels])]
    return levels, aliases


def find_aliases(levels: Sequence[str]) -> dict[str, str]:
    """Map the spelling that each of `levels` gets in another dtype to that level.

    Examples are "1" for "true", "7" for "007", and "0.10000000149011612" for "0.1" after a cast to
    float32. A spelling that is itself a level, or that fits several levels, is no alias.
    """
    level_set = set(levels)
    pairs = {(alias, name) for name in levels for alias in _list_number_spellings(name)}
    pairs |= {(alias, name) for name, alias in _BOOLEAN_ALIASES.items() if name in level_set}
    counts = Counter(alias for alias, _ in pairs)
    return {
        alias: name
        for alias, name in sorted(pairs)
        if counts[alias] == 1 and alias not in level_set
    }


def _list_number_spellings(name: str) -> list[str]:
    """Return the spellings of the level `name` as an integer, a float64 or a float32, if any."""
    if not _DECIMAL_NUMBER.fullmatch(name):
        return []
    if (number := Decimal(name)) == int(number):
        return [str(int(number))]
    as_float32 = np.float32(name)
    values = float(name), as_float32, float(as_float32)
    return [normalize_spelling(str(value)) for value in values]


def _find_case_sensitive(levels: Sequence[str]) -> set[str]:
    """Return the lower-case forms of the `levels` that have a capital letter."""
    return {key for name, key in zip(levels, _convert_to_lower(levels), strict=True) if name != key}


def match_levels(
    spellings: Sequence[str],
    levels: Sequence[str],
    aliases: Mapping[str, str] | None = None,
    normalize: bool = True,
) -> list[str]:
    """Return the level of each spelling. That of an unseen value is not among `levels`.

    Parameters
    ----------
    spellings : list of str
        Values without outer spaces, in Unicode form NFKC.
    levels : list of str
        The levels of the training column, from `infer_levels`.
    aliases : dict, optional
        From `find_aliases`. A spelling that has an alias is not normalized.
    normalize : bool, default=True
        Whether to apply `normalize_spelling`, so that "3.0" is the level "3".
    """
    level_set = set(levels)
    case_sensitive = _find_case_sensitive(levels)
    aliases = aliases or {}
    matched = []
    for spelling, folded, key in zip(
        spellings, fold_case(spellings), _convert_to_lower(spellings), strict=True
    ):
        if spelling in level_set:
            name = spelling
        elif key in case_sensitive:
            name = folded
        else:
            name = key
        if normalize and name not in aliases:
            name = normalize_spelling(name)
        matched.append(aliases.get(name, name))
    return matched


def list_spellings(
    levels: Sequence[str], aliases: Mapping[str, str] | None = None
) -> list[tuple[list[str], bool]]:
    """Invert `match_levels`, for an exported model. `levels` and `aliases` are as there.

    Returns
    -------
    list of (list of str, bool)
        For each level, its spellings, and whether they match only in exactly that letter case.
    """
    case_sensitive = _find_case_sensitive(levels)
    candidates = list_equivalent_spellings([*levels, *(aliases or ())])
    for convert in _REGULAR_CASES:
        candidates += convert(_convert_to_arrow(sorted(case_sensitive))).to_pylist()
    candidates = list(dict.fromkeys(candidates))
    spellings = defaultdict(list)
    matched = match_levels(candidates, levels, aliases)
    for candidate, name in zip(candidates, matched, strict=True):
        spellings[name].append(candidate)
    pairs = zip(levels, _convert_to_lower(levels), strict=True)
    return [(spellings[name], key in case_sensitive) for name, key in pairs]
