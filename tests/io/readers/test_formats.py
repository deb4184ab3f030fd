"""One generated table, written in every form and spelling, reads back equal."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st

from mercer.io import read_batches, read_table
from mercer.io.readers import body, delimited
from mercer.tables import Reading

COLUMN_TYPES = {"size": "number", "price": "number", "visit_date": "date", "color": "category"}
ROW_STRATEGY = st.tuples(
    st.none() | st.integers(-(10**6), 10**6).map(lambda n: n / 1000),
    st.integers(-(10**9), 10**9).map(lambda n: n / 100),
    st.dates(datetime.date(1980, 1, 1), datetime.date(2040, 1, 1)),
    st.sampled_from(["red", "łódź", "a, b; c", 'say "x"', "two words"]),
)
# The first row determines the decimal mark and the order of day and month.
FIRST_ROWS = [(0.25, 1234.5, datetime.date(2024, 1, 30), "red")]
FIRST_ROWS += [(1.125, 2.5, datetime.date(2024, 2, 1), "łódź")]
TABLE_STRATEGY = st.lists(ROW_STRATEGY, min_size=1, max_size=25).map(
    lambda rows: FIRST_ROWS + rows * 2
)
NUMBER_FORMATS = {
    "plain": lambda v, decimals: f"{v}",
    "thousands": lambda v, decimals: f"{v:,.{decimals}f}",
    "comma": lambda v, decimals: f"{v}".replace(".", ","),
    "points": lambda v, decimals: f"{v:,.{decimals}f}".translate(str.maketrans(",.", ".,")),
    "spaces": lambda v, decimals: f"{v:,.{decimals}f}".translate(str.maketrans(",.", "\xa0,")),
    "dollars": lambda v, decimals: f"(${-v:,.{decimals}f})" if v < 0 else f"${v:,.{decimals}f}",
    "exponent": lambda v, decimals: f"{v:.12E}",
}
DATE_FORMATS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d %b %Y", "%Y-%m-%dT00:00:00Z"]
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
COMPRESSORS[".zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)


def compress_zip(data, name="directory/t.csv"):
    """Return a zip archive with `data` as the member `name`, beside two files to be ignored."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("README.txt", "About these data")
        archive.writestr("__MACOSX/._t.csv", "x")
        archive.writestr(name, data)
    return file.getvalue()


COMPRESSORS[".ZIP"] = compress_zip


def assert_reads_back(path, rows):
    """Assert that the file at `path` has the column types and the values of `rows`."""
    table = read_table(path)
    inferred = Reading().kinds(table)
    assert {name: inferred[name] for name in list(COLUMN_TYPES)[:3]}.items() <= COLUMN_TYPES.items()
    typed = Reading().typed(table, COLUMN_TYPES)
    size, price, visit_date, color = zip(*rows, strict=True)
    days = [(day - datetime.date(1970, 1, 1)).days for day in visit_date]
    np.testing.assert_array_equal(typed.iloc[:, :3].T, np.array([size, price, days], float))
    assert tuple(typed.color) == color


@settings(max_examples=70)
@given(
    rows=TABLE_STRATEGY,
    separator=st.sampled_from(",;\t| "),
    number=st.sampled_from(list(NUMBER_FORMATS)),
    date=st.sampled_from(DATE_FORMATS),
    missing=st.sampled_from(["", "NA", "#N/A", "#DIV/0!", "null", "?"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    preamble=st.sampled_from(["", "\ufeff", "Survey\n\n", "# made by a tool, v2\n# on Monday\n"]),
    compression=st.sampled_from(list(COMPRESSORS)),
)
def test_delimited_text_reads_back_equal(
    tmp_path_factory,
    rows,
    separator,
    number,
    date,
    missing,
    quoting,
    newline,
    preamble,
    compression,
):
    file = io.StringIO(newline="")
    format_number = NUMBER_FORMATS[number]
    writer = csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=newline)
    writer.writerow(COLUMN_TYPES)
    for size, price, visit_date, color in rows:
        size = (missing or "NA" * (separator == " ")) if size is None else format_number(size, 3)
        writer.writerow([size, format_number(price, 2), visit_date.strftime(date), color])
    path = tmp_path_factory.getbasetemp() / f"t.{'txt' if separator == ' ' else 'csv'}{compression}"
    data = (preamble + file.getvalue()).encode()
    path.write_bytes(
        compress_zip(data, path.stem) if compression == ".ZIP" else COMPRESSORS[compression](data)
    )
    assert_reads_back(path, rows)


def write_xls(table, path):
    sheet = (book := xlwt.Workbook()).add_sheet("data")
    style = xlwt.easyxf(num_format_str="yyyy-mm-dd")
    for i, row in enumerate([table.columns, *table.itertuples(index=False)]):
        for j, value in enumerate(row):
            if value == value:
                sheet.write(i, j, value, *[style] * isinstance(value, datetime.date))
    book.save(path)


def write_arff(table, path):
    head = "% A table\n@RELATION a table\n@attribute\tsize\treal\n@ATTRIBUTE 'price' INTEGER\n"
    head += '@attribute visit_date date "yyyy-MM-dd"\n@attribute color string\n\n@data\n'
    lines = (f"{a},{b},{c},'{d}'".replace("nan", "?") for a, b, c, d in table.to_numpy())
    path.write_text(head + "\n".join(lines), "utf-8")


def convert_to_records(table):
    """Return a dict for each row of `table`, without its missing values."""
    rows = table.astype({"visit_date": str}).to_dict("records")
    return [{name: value for name, value in row.items() if value == value} for row in rows]


WRITERS = {
    "xlsx": lambda table, path: table.to_excel(path, index=False, startrow=2, startcol=1),
    "ods": lambda table, path: table.to_excel(path, index=False, startrow=1),
    "xls": write_xls,
    "parquet": lambda table, path: table.to_parquet(path),
    "jsonl": lambda table, path: path.write_text(
        "\n".join(map(json.dumps, convert_to_records(table)))
    ),
    "json": lambda table, path: path.write_text(json.dumps(convert_to_records(table), indent=1)),
    "arff": write_arff,
    "txt": lambda table, path: path.write_text(
        table.to_string(index=False, float_format=str), "utf-8"
    ),
}


@pytest.mark.parametrize("suffix", WRITERS)
@settings(max_examples=5)
@given(rows=TABLE_STRATEGY, compression=st.sampled_from(["", ".gz"]))
def test_other_formats_read_back_equal(tmp_path_factory, suffix, rows, compression):
    path = tmp_path_factory.getbasetemp() / f"t.{suffix}"
    WRITERS[suffix](pd.DataFrame(rows, columns=list(COLUMN_TYPES)), path)
    (compressed_path := path.with_name(path.name + compression)).write_bytes(
        COMPRESSORS[compression](path.read_bytes())
    )
    assert_reads_back(compressed_path, rows)


@settings(max_examples=80)
@given(
    st.lists(st.lists(st.text('ab1,"\n\r ', max_size=5), min_size=3, max_size=3), max_size=12),
    st.integers(1, 60),
)
def test_fields_and_line_numbers_do_not_depend_on_block_size(tmp_path_factory, rows, chunk_size):
    file = io.StringIO(newline="")
    expected = {}
    for row in [["x", "y", "z"], ["1", "2", "3"], *[["4", "5", "6"]] * 60, *rows]:
        csv.writer(file).writerow(row)
        if "".join(row).strip():
            line = len(io.StringIO(file.getvalue(), newline="").readlines())
            expected[line] = [value.strip() for value in row]
    (path := tmp_path_factory.getbasetemp() / "t.csv").write_bytes(file.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_CHUNK_CHARACTERS", chunk_size)
        patch.setattr(delimited, "_CHUNKS_PER_BLOCK", 1)
        patch.setattr(body, "_count_footnotes", lambda table: 0)  # a last row may resemble one
        table = pd.concat(read_batches(path))
    del expected[1]
    assert {line: [c.strip() for c in row] for line, *row in table.itertuples()} == expected


def test_long_file_reads_back_equal(tmp_path, rng):
    """Long files are sampled, and parsed in several blocks and threads."""
    n_rows = 150_000
    table = pd.DataFrame(
        {"x": rng.normal(size=n_rows), "count": rng.poisson(3, n_rows), "children": "0"}
    )
    table.loc[[5, n_rows - 9], ["x", "children"]] = [[np.nan, "1"], [np.nan, "3+"]]
    table["visit_date"] = pd.Timestamp(0) + pd.to_timedelta(3 * np.arange(n_rows)[::-1], unit="h")
    table.to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    loaded = read_table(tmp_path / "t.csv")
    reading = Reading()
    column_types = reading.kinds(loaded)
    assert list(column_types.values()) == ["number", "number", "category", "date"]
    np.testing.assert_array_equal(loaded.index, np.arange(n_rows) + 2)
    typed = reading.typed(loaded, column_types)
    np.testing.assert_array_equal(typed[["x", "count"]], table[["x", "count"]])
    np.testing.assert_array_equal(typed.visit_date, np.arange(n_rows)[::-1] / 8)


ALIGNED_ROWS = ["0.5   10", "1.5 -200", "2.5    3"]


@pytest.mark.parametrize(
    "text",
    [
        "  x     y  name\n0.5    10  a\n1.5  -200  b\n2.5     3  c\n",
        "# x y name\n0.5 10 a\n1.5 -200 b\n2.5 3 c\n",
        "# made today\n# x,y,name\n0.5,10,a\n# a remark\n1.5,-200,b\n2.5,3,c\n",
        '"x" "y" "name"\n"1" 0.5 10 "a"\n"2" 1.5 -200 "b"\n"3" 2.5 3 "c"\n',
        'x y\tname\n0.5  10\t"a"\n1.5  -200\t"b"\n2.5  3\t"c"\n',
        "x y name\n0,5 10 a\n1,5 -200 b\n2,5 3 c\n",
        "x    y     name\n0.5  10    New York\n1.5  -200\n2.5  3     Rio de Janeiro\n",
        'x, y, name\n0.5, 10, "a, b"\n1.5, -200, "b"\n2.5, 3, c\n',
        "  x    y  home town\n0.5   10   New York\n1.5 -200 Mar de Oro\n2.5    3       Rome\n",
        "  x    y             when\n"
        + "".join(f"{row} 2024-01-30 18:00\n" for row in ALIGNED_ROWS),
        "  x    y           town\n0.5   10       New York\n1.5 -200 Rio de Janeiro\n2.5    3\n",
        "A survey of things\n\n  x    y\n" + "\n".join(ALIGNED_ROWS),
        "sep=;\nx;y;name\n0,5;10;a\n1,5;-200;b\n2,5;3;c\n",
        "x,y,,name\n0.5,10,p,a\n1.5,-200,q,b\n2.5,3,r,c\n",
    ],
)
def test_separator_and_header_are_detected(tmp_path, text):
    (tmp_path / "t.dat").write_text(text)
    table = read_table(tmp_path / "t.dat")
    assert table.shape[1] <= 3 + (",," in text or '"1"' in text)
    typed = Reading().typed(table, {"x": "number", "y": "number"})
    assert typed.to_numpy().tolist() == [[0.5, 10], [1.5, -200], [2.5, 3]]


def test_units_footnotes_and_repeated_header_are_skipped_with_warnings(tmp_path):
    (tmp_path / "t.csv").write_text("x,y,z\nkg,m,\n" + "1,2,a\n" * 4 + "x,y,z\nSource: a survey\n")
    with pytest.warns(UserWarning, match="skipped") as caught:
        assert list(read_table(tmp_path / "t.csv").index) == [3, 4, 5, 6]
    assert [str(warning.message)[:6] for warning in caught] == ["Line 2", "Line 8", "Line 7"]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("0.5,0.9,hi\n0.1,0.3,lo\n0.2,0.7,hi\n", None),
        ("M,0.5,?\nF,0.1,3\nF,0.2,4\n", None),
        ("2024-01-05,3,up\n2024-01-06,4,down\n", None),
        ("low,big,no\nlow,small,no\nhigh,big,yes\n", None),
        ("country,1990,1991\nPeru,3,4\nChad,5,6\n", ["country", "1990", "1991"]),
        ("state,2020\nOhio,3.5\nUtah,-2\n", ["state", "2020"]),
        ("0,1,y\n0.5,0.9,hi\n0.1,0.3,lo\n", ["0", "1", "y"]),
        ("#,t,T\n1,0.5,3\n2,0.7,4\n", ["#", "t", "T"]),
        ("weight\n12 kg\n14 kg\n", ["weight"]),
        ("size\n0,5\n1,5\n", ["size"]),
    ],
)
def test_data_row_is_not_used_as_header(tmp_path, text, names):
    (path := tmp_path / "t.csv").write_text(text)
    if names:
        assert list(read_table(path)) == names
    else:
        with pytest.raises(ValueError, match=r"Line 1 .*--header 0"):
            read_table(path)
        assert len(read_table(path, header=0)) == text.count("\n")


@given(
    st.lists(
        st.dictionaries(st.integers(0, 2**31 - 1), st.floats(1e-3, 1e3), min_size=1, max_size=6),
        min_size=1,
        max_size=9,
    )
)
def test_libsvm_indices_may_be_unsorted(tmp_path_factory, rows):
    lines = (" ".join(["+1", *(f"{i}:{v}" for i, v in row.items()), "# why"]) for row in rows)
    (path := tmp_path_factory.getbasetemp() / "t").write_text("# a, b\n" * 99 + "\n".join(lines))
    table = read_table(path).drop(columns="label")
    assert [{int(i): v for i, v in row.items() if v} for row in table.to_dict("records")] == rows
    assert table.index[0] == 100


@pytest.mark.parametrize("line", ["1 2:x", "1 2:1 2:3", "1 99999999999:1", "1 2"])
def test_libsvm_error_names_file_and_line(tmp_path, line):
    (tmp_path / "t").write_text("1 1:2\n" * 40 + f"{line}\n" + "1 1:2\n" * 9)
    with pytest.raises(ValueError, match="t: Line 41 is not LIBSVM"):
        read_table(tmp_path / "t")


def test_sparse_arff_keeps_nominal_attributes(tmp_path):
    head = "@relation r\n@attribute x numeric\n@attribute c {1,2}\n@data\n"
    (tmp_path / "t.arff").write_text(head + "{0 1.5}\n% none\n{1 2}\n4\t 1\n")
    table = read_table(tmp_path / "t.arff")
    assert list(table.itertuples(name=None)) == [(5, 1.5, "1"), (7, 0, "2"), (8, 4, "1")]
    assert Reading().kinds(table) == {"x": "number", "c": "category"}
    (tmp_path / "t.arff").write_text(head + "1,1\n1,3\n")
    with pytest.raises(ValueError, match=r"t\.arff: Line 6 .*BadNominalValue"):
        read_table(tmp_path / "t.arff")


def test_fasta_titles_become_columns(tmp_path):
    (tmp_path / "t.fa").write_bytes(
        b">sp|P1 A kinase OS=Mus musculus y=1\r\nMKV\r\nLa\r\n\r\n>b\nGG"
    )
    table = read_table(tmp_path / "t.fa")
    first = {"id": "sp", "field 2": "P1", "description": "A kinase", "OS": "Mus musculus"}
    assert table.loc[1].to_dict() == first | {"y": "1", "sequence": "MKVLa"}
    assert table.loc[5].dropna().to_dict() == {"id": "b", "sequence": "GG"}


def test_zip_with_two_tables_requires_sheet(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("train.csv", "x,y\n1,2\n")
        archive.writestr("test.csv", "x,z\n1,2\n")
    with pytest.raises(ValueError, match=r"\['train.csv', 'test.csv'\].*--sheet"):
        read_table(tmp_path / "t.zip")
    assert list(read_table(tmp_path / "t.zip", sheet="test")) == ["x", "z"]
