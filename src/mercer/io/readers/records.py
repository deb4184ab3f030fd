"""Readers of the formats whose records name their fields: JSON, JSON Lines, ARFF and FASTA."""

import itertools
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import pandas as pd

from mercer.backends.runtime.memory import check_memory
from mercer.io.readers.input_files import VALUES_PER_BATCH, InputFile, ParseError

#: A record's line number, and its values by field name.
type Record = tuple[int, Mapping[str, object]]

_BYTES_PER_VALUE = 16  # of a data frame of objects, while it is built
_MAX_INTEGER_DIGITS = 100  # a longer JSON integer is an identifier, and may overflow a float
_NON_WHITESPACE = re.compile(r"\S")
_ARFF_ATTRIBUTE = re.compile(r"""(?i)\s*@attribute\s+("[^"]*"|'(?:\\.|[^'\\])*'|[^\s{]+)\s*(.*)""")
_FASTA_FIELD_NAME = re.compile(r"(?:^|[\s\[|;,])([A-Za-z_]\w{0,40})=")


def _batch_records(records: Iterable[Record]) -> Iterator[pd.DataFrame]:
    """Yield `records` as data frames, with a column for each field name seen so far."""
    field_names = dict[str, None]()  # an ordered set
    batch = list[Record]()
    n_values = 0
    for line_number, fields in records:
        field_names.update(dict.fromkeys(fields))
        batch.append((line_number, fields))
        n_values += 1 + len(fields)
        if n_values > VALUES_PER_BATCH:
            yield _build_frame(batch, list(field_names))
            batch = []
            n_values = 0
    if batch:
        yield _build_frame(batch, list(field_names))


def _build_frame(records: list[Record], field_names: list[str]) -> pd.DataFrame:
    """Return a data frame with the columns `field_names`, indexed by line number."""
    check_memory(
        _BYTES_PER_VALUE * len(records) * len(field_names),
        f"A table of {len(field_names):,} distinct field names",
        "Use the same field names in every record.",
    )
    line_numbers, fields = zip(*records, strict=True)
    return pd.DataFrame(list(fields), list(line_numbers), field_names, dtype=object)


def read_json_lines(file: InputFile) -> Iterator[pd.DataFrame]:
    """Yield batches from text with one JSON object on each line."""
    return _batch_records(
        _create_record(line_number, _parse_json_line(line, line_number))
        for line_number, line in enumerate(file.open_text(), 1)
        if not line.isspace()
    )


def read_json(file: InputFile) -> Iterator[pd.DataFrame]:
    """Yield batches from an array of JSON objects, or from concatenated objects."""
    text = file.open_text().read()
    values: list[object] = []
    end = 0
    while match := _NON_WHITESPACE.search(text, end):
        value, end = _decode_json(text, match.start(), first_line=1)
        values += value if isinstance(value, list) else [value]
    return _batch_records(itertools.starmap(_create_record, enumerate(values, 1)))


def _decode_json(text: str, start: int, first_line: int) -> tuple[object, int]:
    """Return the JSON value at index `start` of `text`, and the index of its end.

    `first_line` is the line number at which `text` begins, for error messages.
    """
    try:
        return _JSON_DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        line_number = first_line + text[: error.pos].rstrip().count("\n")
        raise ParseError(f"Line {line_number} is not JSON: {error.msg}.") from None
    except RecursionError:
        raise ParseError(f"The JSON from line {first_line} on is nested too deeply.") from None


def _parse_json_line(line: str, line_number: int) -> object:
    """Return the single JSON value in `line`."""
    line = line.strip()
    value, end = _decode_json(line, 0, line_number)
    if end < len(line):
        raise ParseError(f"Line {line_number} contains more than one JSON value.")
    return value


def _create_record(record_number: int, value: object) -> Record:
    """Pair `record_number` with `value`, which must be a JSON object."""
    if not isinstance(value, dict):
        raise ParseError(
            f"Record {record_number} must be a JSON object with a field for each column; "
            f"got {value!r:.60}."
        )
    return record_number, value


def _parse_json_integer(digits: str) -> int | str:
    """Convert `digits` to an integer, unless there are too many for a quantity."""
    return int(digits) if len(digits) < _MAX_INTEGER_DIGITS else digits


_JSON_DECODER = json.JSONDecoder(parse_int=_parse_json_integer)


def read_arff(file: InputFile) -> Iterator[pd.DataFrame]:
    """Yield batches from Weka's ARFF, dense or sparse. Nominal attributes become categorical."""
    from mercer.scikit_learn import arff

    line_number = 0  # of the last line that the parser consumed

    def read_lines() -> Iterator[str]:
        nonlocal line_number
        for line_number, line in enumerate(file.open_text(), 1):  # noqa: B007
            yield _normalize_arff_line(line)

    try:
        dataset = arff.load(read_lines(), return_type=arff.DENSE_GEN)
        attributes = dataset["attributes"]
        names = [name for name, _ in attributes]
        dtypes = {name: "category" for name, levels in attributes if isinstance(levels, list)}
        records = ((line_number, dict(zip(names, row, strict=True))) for row in dataset["data"])
        for batch in _batch_records(records):
            yield batch.astype(dtypes)
    except UnicodeError:
        raise
    except (arff.ArffException, ValueError, IndexError, TypeError) as error:
        cause = type(error).__name__ if isinstance(error, arff.ArffException) else error
        raise ParseError(f"Line {line_number or 1} is not ARFF ({cause!s:.100}).") from None


def _normalize_arff_line(line: str) -> str:
    """Rewrite `line` for liac-arff, which needs commas, and accepts no date types or ranges."""
    if not re.search("[@%,{'\"]", line):
        return ",".join(line.split())
    if match := _ARFF_ATTRIBUTE.match(line):
        attribute_type = re.sub(r"(?i)^date\b.*", "string", match[2].strip())
        attribute_type = re.sub(r"(?i)^(integer|real|numeric)\b.*", "numeric", attribute_type)
        return f"@attribute {match[1]} {attribute_type}"
    return "@relation table" if line.lstrip().lower().startswith("@relation") else line


def read_fasta(file: InputFile) -> Iterator[pd.DataFrame]:
    """Yield batches from FASTA, with each record's title split into columns."""
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    title_line_numbers = deque[int]()

    def read_lines() -> Iterator[str]:
        has_title = False
        for line_number, line in enumerate(file.open_text(), 1):
            if line.startswith(">"):
                title_line_numbers.append(line_number)
                has_title = True
            elif line.isspace() or line.startswith((";", "#")):
                continue
            elif not has_title:
                raise ParseError(f"Line {line_number} is not FASTA, whose records start with '>'.")
            yield line

    records = (
        (title_line_numbers.popleft(), _parse_fasta_title(title) | {"sequence": sequence})
        for title, sequence in SimpleFastaParser(read_lines())  # type: ignore[no-untyped-call]
    )
    for batch in _batch_records(records):
        batch.attrs = {"kinds": {"id": "ID", "sequence": "sequence"}}
        yield batch


def _parse_fasta_title(title: str) -> dict[str, str]:
    """Split a FASTA title into named fields.

    "a|b two words c=d" gives ``{"id": "a", "field 2": "b", "description": "two words", "c": "d"}``.
    """
    unnamed, *names_and_values = _FASTA_FIELD_NAME.split(title)
    identifiers, _, description = " ".join(unnamed.split()).replace(" | ", "|").partition(" ")
    record_id, *extra_ids = identifiers.split("|")
    fields = {"id": record_id} | {f"field {i}": value for i, value in enumerate(extra_ids, 2)}
    if description:
        fields["description"] = description
    values = (value.strip(" ]|;,") for value in names_and_values[1::2])
    return fields | dict(zip(names_and_values[::2], values, strict=True))
