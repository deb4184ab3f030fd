import datetime
import re

import numpy as np
import pandas as pd
import pytest

from mercer.io import read_table
from mercer.tables import Reading

CLEAN_CSV = "size,seen,color,label\n1200.5,2024-01-30,red,007\n"
CLEAN_CSV += ",2024-02-01,NA,NA\n-0.25,2024-03-02,red,a b\n"
COLUMN_TYPES = {"size": "number", "seen": "date", "color": "category"}
EPOCH_DAYS = [datetime.date(2024, *day).toordinal() - 719163 for day in [(1, 30), (2, 1), (3, 2)]]
EUROPEAN_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")


def replace_dates(*dates):
    return (
        CLEAN_CSV.replace("2024-01-30", dates[0])
        .replace("2024-02-01", dates[1])
        .replace("2024-03-02", dates[2])
    )


def read_csv_text(tmp_path, text, reading=None, **options):
    """Write `text` to a CSV file, and return the raw table and its typed columns."""
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    table = read_table(tmp_path / "t.csv", **options)
    return table, (reading or Reading()).typed(table, COLUMN_TYPES)


def assert_equals_clean_table(table, typed):
    np.testing.assert_array_equal(typed[["size", "seen"]].T, [[1200.5, np.nan, -0.25], EPOCH_DAYS])
    assert list(typed.color) == ["red", "na", "red"]
    assert list(table.iloc[:, 3].str.strip()) == ["007", "NA", "a b"]
    assert list(Reading().kinds(table).values())[:3] == list(COLUMN_TYPES.values())


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        EUROPEAN_CSV,
        CLEAN_CSV.replace("200.5", "200.5 mm").replace("0.25", "0.25mm"),
        EUROPEAN_CSV.replace("1200", "1.200"),
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", " , "),
        "\n" + CLEAN_CSV.replace("\n", "\n,,,\n\n"),
        CLEAN_CSV.replace("\n", ",,\n"),
        "Survey, spring 2024\n\n" + CLEAN_CSV,
        "Survey;;;\n;;;\n" + EUROPEAN_CSV,
        CLEAN_CSV.replace("size,seen,color", " Size ,SEEN,Color").replace("7\n,", "7\nN/A,"),
        CLEAN_CSV.replace("1200.5", '"$1,200.50"')
        .replace("-0.25", "−0.25")
        .replace("red,a", "Red,a"),
        replace_dates("30/01/2024", "01/02/2024", "02/03/2024"),
        replace_dates("1/30/24", "2/1/24", "3/2/24"),
        replace_dates("30 Jan 2024", '"February 1, 2024"', "2024-03-02T00:00:00Z"),
    ],
)
def test_text_variants_give_same_table(tmp_path, text):
    assert_equals_clean_table(*read_csv_text(tmp_path, text))


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_typed_formats_give_same_table(tmp_path, suffix):
    table = read_csv_text(tmp_path, CLEAN_CSV)[0].assign(
        size=[1200.5, None, -0.25], seen=pd.to_datetime(EPOCH_DAYS, unit="D")
    )
    path = tmp_path / f"t.{suffix}"
    if suffix == "xlsx":
        table.to_excel(path, index=False, startrow=2)
    else:
        table.to_parquet(path)
    table = read_table(path)
    assert_equals_clean_table(table, Reading().typed(table, COLUMN_TYPES))


def test_totals_row_is_skipped(tmp_path):
    with pytest.warns(UserWarning, match="Line 5 is a row of totals"):
        assert_equals_clean_table(*read_csv_text(tmp_path, CLEAN_CSV + "Total,,,\n"))


def test_libsvm_text_gives_label_and_feature_columns(tmp_path):
    (tmp_path / "t").write_text("+1 1:0.5 3:2 \n\n-1 3:-1\n")
    table = read_table(tmp_path / "t")
    assert list(table.label) == ["+1", "-1"]
    assert Reading().typed(table, dict.fromkeys("123", "number")).to_numpy().tolist() == [
        [0.5, 0, 2],
        [0, 0, -1],
    ]


@pytest.mark.parametrize(
    ("text", "message", "fix_options"),
    [
        (
            CLEAN_CSV.replace("7\n,", "7\n12 kg,"),
            "'12 kg' on line 3.*--missing",
            {"reading": Reading(missing=["12 kg"])},
        ),
        (CLEAN_CSV.replace("7\n,", '7\n"3,5",'), "'3,5' on line 3", None),
        (EUROPEAN_CSV.replace("1200,5", "1,200").replace("-0,25", "7"), "--decimal", None),
        (replace_dates("03/01/2024", "01/02/2024", "02/03/2024"), "--dayfirst", None),
        (replace_dates("2024-01-30", "soon", "2024-03-02"), "'soon' on line 3", None),
        (CLEAN_CSV.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        (
            CLEAN_CSV.replace("red,007", "red,007,x"),
            "t.csv: Line 2 has 5 fields.*--separator",
            None,
        ),
        (CLEAN_CSV.replace("label", "Size"), "twice", None),
        (CLEAN_CSV.replace("color", "colr"), "no column 'color'.*colr", None),
        ("1,2\n3,4\n", "--header 0", None),
        ("a,b\n", "no rows", None),
        ("", "no rows", None),
        (CLEAN_CSV.replace("red,007", 'red,"007'), "t.csv: Line 2 opens a quote", None),
    ],
)
def test_ambiguous_or_invalid_text_gives_specific_error(tmp_path, text, message, fix_options):
    with pytest.raises(ValueError, match=r"\w") as caught:
        read_csv_text(tmp_path, text)
    assert re.search(message, getattr(caught.value, "command_line_message", str(caught.value)))
    if fix_options:
        assert_equals_clean_table(*read_csv_text(tmp_path, text, **fix_options))


def test_directory_includes_parquet_files_with_any_suffix(tmp_path):
    for i, name in enumerate(["1.parquet", "2.parquet.gzip", "10_0", "11.PQ"]):
        pd.DataFrame({"a": [i], "b": ["x"]}).to_parquet(tmp_path / name)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "notes.txt").write_text("PAR1,PAR2\n1,2\n")
    assert list(read_table(tmp_path)["a"]) == [0, 1, 2, 3]
    assert list(read_table(tmp_path / "10_0")["a"]) == [2]
    assert list(read_table(tmp_path / "notes.txt")) == ["PAR1", "PAR2"]
    (tmp_path / "cut.parquet").touch()
    with pytest.raises(ValueError, match=r"cut\.parquet cannot be read"):
        read_table(tmp_path)
