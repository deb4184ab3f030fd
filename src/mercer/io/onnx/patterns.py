"""RE2 patterns for the raw strings that Mercer's readers normalize to a given spelling.

The readers strip a string, convert it to Unicode form NFKC, and mostly to lower case. ONNX has no
operator for the last two steps, so a pattern lists every character that they could have replaced.
"""

import functools
import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

_CODE_POINT_LIMIT = 0x30000  # no character from here on has a case or a decomposition
_MAX_EXPANSION = 18  # characters in the longest compatibility decomposition
_MAX_PERMUTED_DIACRITICS = 3  # on one letter; the permutations grow factorially
_WHITESPACE = r"[\s\pZ\x0b\x1c-\x1f\x85]*"

#: For each span of a decomposed spelling, a pattern for the raw text that becomes that span.
type Spans = dict[tuple[int, int], str]


def join_patterns(patterns: Iterable[str]) -> str:
    """Return a pattern that matches any of `patterns`, with any whitespace around it."""
    return f"{_WHITESPACE}(?:{'|'.join(patterns)}){_WHITESPACE}"


def build_pattern(spelling: str, ignore_case: bool = True) -> str:
    """Return a pattern for the strings that are `spelling` in form NFKC.

    With `ignore_case`, their letter case may differ too.
    """
    text = _decompose_strings([spelling], ignore_case)[0]
    spans = _find_spans(text, ignore_case)
    for start, stop, permuted in _permute_diacritics(text):
        pattern = _match_span(_find_spans(permuted, ignore_case), 0, len(permuted))
        spans[start, stop] = f"(?:{spans.get((start, stop), pattern)}|{pattern})"
    return _match_span(spans, 0, len(text))


def _decompose_strings(strings: list[str], ignore_case: bool) -> list[str]:
    """Normalize `strings` as the readers do, and then separate letters from diacritics."""
    strings = [unicodedata.normalize("NFKC", string) for string in strings]
    if ignore_case:  # Arrow's mapping differs from str.lower for "İ" and for a final "Σ"
        strings = pc.utf8_lower(pa.array(strings, pa.large_string())).to_pylist()
    return [unicodedata.normalize("NFD", string) for string in strings]


@functools.cache
def _build_source_table(ignore_case: bool) -> dict[str, list[str]]:
    """Map each decomposed string to the other characters that are normalized to it."""
    characters = [chr(code) for code in range(_CODE_POINT_LIMIT) if not 0xD800 <= code < 0xE000]
    table = defaultdict(list)
    for character, text in zip(
        characters, _decompose_strings(characters, ignore_case), strict=True
    ):
        if text != character:
            table[text].append(character)
    return dict(table)


def _escape_character(character: str) -> str:
    """Escape `character` for an RE2 pattern, unless it is alphanumeric."""
    return character if character.isalnum() else f"\\x{{{ord(character):x}}}"


def _find_spans(text: str, ignore_case: bool) -> Spans:
    """Map each (start, stop) range of `text` to a pattern for the characters that normalize to it.

    `text` is in Unicode form NFD. With `ignore_case`, normalization includes lower-casing.
    """
    table = _build_source_table(ignore_case)
    spans = {}
    for start in range(len(text)):
        for stop in range(start + 1, min(start + _MAX_EXPANSION, len(text)) + 1):
            substring = text[start:stop]
            characters = [substring] if len(substring) == 1 else []
            characters += table.get(substring, [])
            if characters:
                spans[start, stop] = f"[{''.join(map(_escape_character, characters))}]"
            if (
                substring == "i" and ignore_case
            ):  # "İ" loses its dot, even if that is a separate mark
                spans[start, stop] = rf"(?:{spans[start, stop]}|I\x{{307}})"
    return spans


def _permute_diacritics(text: str) -> Iterable[tuple[int, int, str]]:
    """Yield (start, stop, permuted) for each equivalent reordering of diacritics in `text`."""
    starts = [index for index, character in enumerate(text) if not unicodedata.combining(character)]
    for start, stop in itertools.pairwise([*starts, len(text)]):
        cluster = text[start:stop]
        if 2 < len(cluster) <= 1 + _MAX_PERMUTED_DIACRITICS:
            for diacritics in itertools.permutations(cluster[1:]):
                permuted = cluster[0] + "".join(diacritics)
                if permuted != cluster and unicodedata.normalize("NFD", permuted) == cluster:
                    yield start, stop, permuted


def _match_span(spans: Spans, start: int, stop: int) -> str:
    """Return a pattern for every way to cover the range from `start` to `stop` with `spans`.

    `spans` maps (start, stop) ranges of a string to their patterns. A cover either has a boundary
    at the split index or a span across it. Splitting where few spans cross, and else in the middle,
    keeps the pattern's size polynomial in the length.
    """
    if stop - start < 2:
        return spans.get((start, stop), "")
    inner = [(begin, end) for begin, end in spans if start <= begin < end - 1 < stop]

    def find_crossing(index: int) -> list[tuple[int, int]]:
        return [(begin, end) for begin, end in inner if begin < index < end]

    split = min(
        range(start + 1, stop),
        key=lambda index: (len(find_crossing(index)), abs(2 * index - start - stop)),
    )
    alternatives = [_match_span(spans, start, split) + _match_span(spans, split, stop)]
    for begin, end in find_crossing(split):
        before = _match_span(spans, start, begin)
        alternatives.append(before + spans[begin, end] + _match_span(spans, end, stop))
    return alternatives[0] if len(alternatives) == 1 else f"(?:{'|'.join(alternatives)})"
