"""Word boundaries in scripts that are written without spaces."""

import re

#: A character of Thai, Lao, Burmese, Khmer, Japanese or Chinese.
UNSPACED_CHARACTER = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"
_UNSPACED_RUN = re.compile(f"{UNSPACED_CHARACTER}+")


def split_unspaced(text: str) -> str:
    """Replace each run of unspaced characters in `text` with its unigrams and bigrams."""
    return text if text.isascii() else _UNSPACED_RUN.sub(_join_ngrams, text)


def _join_ngrams(match: re.Match[str]) -> str:
    """Join the characters of `match` and their adjacent pairs with spaces."""
    run = match[0]
    bigrams = (run[index : index + 2] for index in range(len(run) - 1))
    return " ".join(["", *run, *bigrams, ""])
