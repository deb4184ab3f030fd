"""Titles, settings, descriptions and footnotes around a table."""

import openpyxl
import pytest

from mercer.columns.names import find_column
from mercer.io import read_table
from mercer.tables import Reading

NAMES = ["Time", "Air", "Soil"]
ROWS = [[f"2024-07-{day:02} 06:00", f"{20 + day / 8}", f"{day % 7}.5"] for day in range(1, 29)]
SETTINGS = [[f"Setting {index}", f"{index}"] for index in range(61)]
FOOTNOTES = [["Source: the national office"], ["1. Provisional"], ["Revised"]]


def write_rows(directory, rows, suffix, first_column=2):
    """Write `rows` as CSV, or as an xlsx sheet from `first_column` on, and return the path."""
    path = directory / f"table.{suffix}"
    if suffix == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append([None] * (first_column - 1) + row)
        book.save(path)
    else:
        path.write_text("".join(",".join(row) + "\n" for row in rows))
    return path


def pad_rows(rows):
    return [row + [""] * (len(NAMES) - len(row)) for row in rows]


LAYOUTS = {
    "two-word title": [["Greenhouse log"], NAMES, *ROWS],
    "settings": [*SETTINGS, NAMES, *ROWS],
    "fewer settings": [*SETTINGS[:45], [], NAMES, *ROWS],
    "padded settings": [*pad_rows(SETTINGS), NAMES, *ROWS],
    "settings as sentences": [*([" is ".join(row)] for row in SETTINGS * 5), NAMES, *ROWS],
    "bare comment": [["# Logger 7"], ["#"], ["# Site: north"], ["# a", " b", " c"], NAMES, *ROWS],
    "descriptions": [NAMES, ["When", "In the air", "In the soil"], ["TS", "C", "C"], *ROWS],
    "footnotes": [NAMES, *ROWS, *FOOTNOTES],
    "padded footnotes": [NAMES, *ROWS, *pad_rows(FOOTNOTES)],
    "totals and footnotes": [NAMES, *ROWS, ["Total", "610.75", "98"], [], *pad_rows(FOOTNOTES)],
}


@pytest.mark.filterwarnings("ignore:Line")
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_clean_table(tmp_path, layout, suffix):
    rows = LAYOUTS[layout]
    if (layout, suffix) == ("bare comment", "xlsx"):
        rows = rows[:3] + rows[4:]
    table = read_table(write_rows(tmp_path, rows, suffix))
    assert table[NAMES].to_numpy().tolist() == ROWS
    assert table.index[0] == rows.index(ROWS[0]) + 1


def test_full_width_preamble_gives_error_with_header_line(tmp_path):
    path = write_rows(
        tmp_path, [["Name", "Value"], *SETTINGS, *(row[1:] for row in [NAMES, *ROWS])], "csv"
    )
    with pytest.raises(ValueError, match=r"Line 63 has that name.*--header 63"):
        find_column(read_table(path), "Soil")
    assert find_column(read_table(path, header=63), "Soil") == "Soil"


PEOPLE = [
    [f"Ann Lee{index}", ["north", "south"][index % 2], f"{index}", "5"] for index in range(20)
]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    "rows",
    [
        [*PEOPLE, ["Bob Smith", "", "", ""]],
        [*PEOPLE, ["Total", "north", "7", "5"]],
        [["Bob Smith", "north", "refused", "unknown"], *PEOPLE],
    ],
)
def test_data_rows_are_not_skipped_as_footnotes_totals_or_units(tmp_path, rows, suffix):
    table = read_table(write_rows(tmp_path, [["name", "site", "age", "size"], *rows], suffix, 1))
    assert table["name"].tolist() == [row[0] for row in rows]


def test_repeated_header_in_another_order_is_rejected(tmp_path):
    rows = [list("abcdefg"), list("1234567"), list("abcdegf"), list("1234576")]
    with pytest.raises(ValueError, match=r"table\.csv: Line 3 repeats the header.*'f', 'g'"):
        read_table(write_rows(tmp_path, rows, "csv"))


def test_serial_numbers_in_the_header_do_not_make_spaces_the_separator(tmp_path):
    names = ["Time", "Air (S/N: 109 SEN: 110 )", "Soil"]
    table = read_table(write_rows(tmp_path, [["Plot Title: logger 1"], names, *ROWS], "csv"))
    assert (list(table), table.to_numpy().tolist()) == (names, ROWS)


@pytest.mark.parametrize(
    ("descriptions", "rows"),
    [
        (
            [["", "Response", "Response", "Response"]],
            [[f"{n}", "Yes", "No", "Rare"] for n in range(9)],
        ),
        ([list("ABCD"), ["{a}", "{b}", "{c}", "{d}"]], [["1", "2", "3", "4"]]),
    ],
)
def test_survey_description_rows_are_skipped(tmp_path, descriptions, rows):
    path = write_rows(tmp_path, [["id", "q1", "q2", "q3"], *descriptions, *rows], "csv")
    with pytest.warns(UserWarning, match="contains units or titles"):
        assert read_table(path).to_numpy().tolist() == rows


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_data_start_skips_numeric_description_row(tmp_path, suffix):
    path = write_rows(tmp_path, [NAMES, ["Height", "2 m", "0"], *ROWS], suffix)
    with pytest.raises(ValueError, match="'2 m' on line 2") as caught:
        Reading().typed(read_table(path), {"Air": "number"})
    assert "--data-start" in caught.value.command_line_message
    assert read_table(path, data_start=3)[NAMES].to_numpy().tolist() == ROWS
    with pytest.raises(ValueError, match="not below the header"):
        read_table(path, data_start=1)
