"""Any file is read or raises ValueError, in bounded time and memory."""

import bz2
import gzip
import time
import tracemalloc
import warnings
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mercer.columns.column_types import FEATURE_TYPES
from mercer.columns.raw_values import TableError
from mercer.columns.reading import SETTABLE_TYPES
from mercer.io import read_table
from mercer.tables import Reading, TableEncoder
from tests.io.readers.test_formats import COLUMN_TYPES, COMPRESSORS, FIRST_ROWS, WRITERS

VALID_TEXTS = {
    "csv": 'x,on,at,s,v\n"1,200.5",30/01/2024,18:00,a,"[1, 2]"\n-3,1/2/2024,6 pm,b c,"[3, 4]"\n',
    "txt": "  x    y  name\n0.5   10  New York\n1.5  -20  b\n2.5    3  c\n",
    "svm": "# c\n+1 qid:1 1:0.5 30:2\n-1 qid:2 3:1e-3\n",
    "jsonl": '{"x": 1.5, "v": [1, 2], "s": "a"}\n{"x": "2,5", "v": [3, 4], "o": {"a": null}}\n',
    "json": '[{"x": 1.5, "t": "2024-01-30"},\n{"x": 2, "t": "2024-02"}]',
    "arff": "@relation r\n@attribute x real\n@attribute c {a,b}\n@data\n1,a\n{0 2, 1 b}\n",
    "fasta": ">a|1 b c=d\nACGT\nAC\n>e\nGG\n",
}
INSERTIONS = [
    *',;\t |"\n\r#:.-/{}[]>=@%?()e0',
    "\0",
    "é",
    "٣",
    "²",
    "\ufeff",
    "1e999",
    "9" * 400,
    "nan",
]
INSERTIONS += [
    "Total",
    "true",
    "null",
    "NaN",
    "\\ud800",
    "2024-13-45",
    "0000-00-00",
    "99:99",
    " " * 999,
]
EDIT_STRATEGY = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 9), st.sampled_from(INSERTIONS)), max_size=5
)


def assert_reads_or_raises_cleanly(path, column_type=None):
    """Read and encode the table at `path`, with every column as `column_type` if one is given."""
    start = time.process_time()
    arrow_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            table = read_table(path)
            reading = Reading()
            forced_types = dict.fromkeys(table, column_type) if column_type else None
            types = reading.kinds(table, given=forced_types)
            used = {name: types[name] for name in types if types[name] in FEATURE_TYPES}
            TableEncoder(used).fit_transform(reading.typed(table, used))
    except ValueError as error:
        assert type(error) in (ValueError, TableError), "a library's own error"  # noqa: PT017
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert time.process_time() - start < 10
    assert peak_bytes + pa.total_allocated_bytes() - arrow_bytes < 2**27


@pytest.mark.parametrize("suffix", VALID_TEXTS)
@settings(max_examples=25)
@given(edits=EDIT_STRATEGY, column_type=st.none() | st.sampled_from(SETTABLE_TYPES))
def test_edited_text_is_read_or_rejected(tmp_path_factory, suffix, edits, column_type):
    text = VALID_TEXTS[suffix]
    for fraction, length, insertion in edits:
        index = int(fraction * len(text))
        text = text[:index] + insertion + text[index + length :]
    (path := tmp_path_factory.getbasetemp() / f"t.{suffix}").write_bytes(text.encode())
    assert_reads_or_raises_cleanly(path, column_type)


@pytest.mark.parametrize(
    "suffix", ["xlsx", "xls", "ods", "parquet", *(f"csv{extension}" for extension in COMPRESSORS)]
)
def test_corrupt_bytes_are_read_or_rejected(tmp_path, rng, suffix):
    table = pd.DataFrame(FIRST_ROWS, columns=list(COLUMN_TYPES))
    path = tmp_path / f"t.{suffix}"
    if suffix in WRITERS:
        WRITERS[suffix](table, path)
    original = (
        path.read_bytes() if path.exists() else COMPRESSORS[suffix[3:]](table.to_csv().encode())
    )
    for trial, index in enumerate(rng.integers(len(original), size=12)):
        path.write_bytes(
            original[:index] + (rng.bytes(1) + original[index + 1 :]) * (trial % 3 > 0)
        )
        assert_reads_or_raises_cleanly(path)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.bz2", "t.zip", "t.xlsx"])
def test_decompression_bomb_is_rejected(tmp_path, name):
    zeros = b"0" * 2**22
    path = tmp_path / name
    if name.startswith("t.csv"):  # a compressed file may have many members; these make 4 GB
        path.write_bytes((gzip if name.endswith("gz") else bz2).compress(zeros) * 1000)
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("t.csv", zeros * 20)
    with pytest.raises(ValueError, match="expands beyond the limit of 32 MB plus 500 times"):
        read_table(path)
