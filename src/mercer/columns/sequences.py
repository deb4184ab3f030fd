"""Letter case in columns of sequences."""

from collections.abc import Iterable

import pandas as pd

from mercer.columns.raw_values import STRING_DTYPE

#: All in upper case, all in lower case, or nucleotides in either case.
_CASELESS_PATTERNS = (
    "[A-Z*.-]*",
    "[a-z*.-]*",
    "(?:[ACGTUNacgtun.-]*[AGTagt][ACGTUNacgtun.-]*)?",
)


def are_caseless(sequences: Iterable[str]) -> bool:
    """Return whether letter case carries no information in `sequences`, as it does in SMILES."""
    strings = pd.Series(sequences).astype(STRING_DTYPE)
    return any(strings.str.fullmatch(pattern).all() for pattern in _CASELESS_PATTERNS)
