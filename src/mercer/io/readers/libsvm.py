"""Reading LIBSVM text: on each line a label, and then index:value for each nonzero feature."""

import io
import re
from collections.abc import Iterable, Iterator

import pandas as pd
from scipy import sparse

from mercer.columns.raw_values import STRING_DTYPE
from mercer.columns.vectors import SPARSE_COLUMN_NAME, build_sparse_column
from mercer.io.readers.input_files import InputFile, ParseError

#: A line's number, and its tokens: the label, and then the index:value pairs.
type TokenizedLine = tuple[int, list[str]]

#: The size of a batch in characters, where each line counts `LINE_OVERHEAD` more for its objects.
CHARACTERS_PER_BATCH = 2**22
LINE_OVERHEAD = 40
_LIBSVM_LINE = re.compile(r"[-+.,\deE]+(?:\s+(?:\d+|qid):[-+.\deE]+)*+")
_LEADING_DATE = re.compile(r"\d+[-.]\d+[-.]\d+\s")  # "2024-01-30 18:00" also matches the above


def is_libsvm(lines: list[str]) -> bool:
    """Test whether `lines`, the first of a file, are LIBSVM text."""
    rows = [row for line in lines if (row := line.partition("#")[0].strip())]
    is_valid = [bool(_LIBSVM_LINE.fullmatch(row)) and not _LEADING_DATE.match(row) for row in rows]
    has_pairs = any(valid and ":" in row for valid, row in zip(is_valid, rows, strict=True))
    return has_pairs and is_valid[0] and 2 * sum(is_valid) >= len(is_valid)


def read_libsvm(file: InputFile) -> Iterator[pd.DataFrame]:
    """Yield batches from LIBSVM text, with a column of labels and a column of sparse rows."""
    return parse_libsvm_lines(file.open_text())


def parse_libsvm_lines(lines: Iterable[str]) -> Iterator[pd.DataFrame]:
    """Yield batches with a column of labels, as strings, and a column of sparse rows."""
    batch = list[TokenizedLine]()
    n_characters = 0
    for line_number, line in enumerate(lines, 1):
        if tokens := line.partition("#")[0].split():
            has_label = ":" not in tokens[0]
            batch.append((line_number, tokens if has_label else ["", *tokens]))
            n_characters += len(line) + LINE_OVERHEAD
        if n_characters > CHARACTERS_PER_BATCH:
            yield _build_frame(batch)
            batch = []
            n_characters = 0
    if batch:
        yield _build_frame(batch)


def parse_features(lines: list[TokenizedLine]) -> sparse.csr_matrix:
    """Return the features of `lines`, with a column for each index from 0, in any input order."""
    try:
        return _parse_sorted_features(lines)
    except ValueError, OverflowError:
        # scikit-learn requires sorted indices, and its errors name no line.
        for _, tokens in lines:
            tokens[1:] = sorted(tokens[1:], key=_parse_feature_index)
        return _parse_or_locate_error(lines)


def _build_frame(lines: list[TokenizedLine]) -> pd.DataFrame:
    """Return a data frame of the labels, any query IDs and the features, indexed by line number."""
    X = parse_features(lines)
    index = pd.Index([line_number for line_number, _ in lines])
    table = pd.DataFrame({"label": [tokens[0] for _, tokens in lines]}, index, dtype=STRING_DTYPE)
    query_ids = [
        tokens[1].removeprefix("qid:") if len(tokens) > 1 and tokens[1].startswith("qid:") else ""
        for _, tokens in lines
    ]
    if any(query_ids):
        table["qid"] = query_ids
    table[SPARSE_COLUMN_NAME] = build_sparse_column(X)
    table.attrs = {"libsvm": True, "kinds": {"qid": "ID"}}
    return table


def _parse_feature_index(token: str) -> int:
    """Return the index of an index:value `token`, or -1 for any other, such as "qid:3"."""
    digits = token.partition(":")[0][:20]
    return int(digits) if digits.isdecimal() else -1


def _parse_sorted_features(lines: list[TokenizedLine]) -> sparse.csr_matrix:
    """Return the features of `lines` whose indices ascend. The labels are ignored."""
    from sklearn.datasets import load_svmlight_file

    text = "\n".join(" ".join(["0", *tokens[1:]]) for _, tokens in lines)
    return load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)[0]


def _parse_or_locate_error(lines: list[TokenizedLine]) -> sparse.csr_matrix:
    """Return the features, or raise ParseError for the first invalid line, found by bisection."""
    try:
        return _parse_sorted_features(lines)
    except (ValueError, OverflowError) as error:
        if len(lines) > 1:
            _parse_or_locate_error(lines[: len(lines) // 2])
            _parse_or_locate_error(lines[len(lines) // 2 :])
        raise ParseError(
            f"Line {lines[0][0]} is not LIBSVM text with unique indices below 2³¹: {error!s:.100}"
        ) from None
