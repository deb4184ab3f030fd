"""Parsing numbers, dates and times in the formats that files use."""

import numpy as np
import pandas as pd
import pytest

from mercer.tables import Reading
from tests.columns.test_inference import DECIMALS


def parse_columns(column_type, *columns, **options):
    """Parse `columns`, named a, b and c, as `column_type`, and return a list for each."""
    table = pd.DataFrame(dict(zip("abc", columns, strict=False)))
    return Reading(**options).typed(table, dict.fromkeys(table, column_type)).T.to_numpy().tolist()


@pytest.mark.parametrize(
    ("strings", "expected"),
    [
        (["$1,234.50", "-$0.25", "($3.00)", "4.5-"], [1234.5, -0.25, -3, -4.5]),
        (["1.234.567,5 €", "−0,25 €"], [1234567.5, -0.25]),
        (["1\u202f234\u00a0567,5", "1'000", "１２"], [1234567.5, 1000, 12]),
        (["12,34,567.5", "1E3", "+.5", "50%"], [1234567.5, 1000, 0.5, 50]),
        (["12.5 m²", "7m²", "3"], [12.5, 7, 3]),
        ([1.125, "0,5", 3, "1.000,5"], [1.125, 0.5, 3, 1000.5]),
    ],
)
def test_numbers_are_parsed_in_any_notation(strings, expected):
    assert parse_columns("number", strings) == [expected]


def test_decimal_mark_comes_from_column_or_else_table():
    assert parse_columns("number", ["0,5"], ["1.25"]) == [[0.5], [1.25]]
    assert parse_columns("number", ["0,5"], ["1.125"]) == [[0.5], [1125]]
    assert parse_columns("number", ["0,5"], [1.125]) == [[0.5], [1.125]]
    assert parse_columns("number", ["1.125"], decimal=",") == [[1125]]
    with pytest.raises(ValueError, match=r"'1,125' in row 0 in column 'c'.*decimal="):
        parse_columns("number", ["0,5"], ["1.25"], ["1,125"])


@pytest.mark.parametrize(
    "strings",
    [
        ["-99", "-99.0", "-9.9e1", "1.5"],
        ["-99", "-99,00", " -99", "1,5"],
        [-99, -99.0, None, 1.5],
        np.float32([-99, -99, -99, 1.5]),
    ],
)
def test_missing_number_matches_in_any_notation(strings):
    np.testing.assert_array_equal(
        parse_columns("number", strings, missing=["-99"]), [[np.nan] * 3 + [1.5]]
    )


@pytest.mark.parametrize(
    ("string", "timestamp"),
    [
        ("2001-04", "2001-04-01"),
        ("04/2001", "2001-04-01"),
        ("2001M04", "2001-04-01"),
        ("Apr 2001", "2001-04-01"),
        ("2001-Q2", "2001-04-01"),
        ("Q2 2001", "2001-04-01"),
        ("20010413", "2001-04-13"),
        ("20010413T060000", "2001-04-13T06"),
        ("20010413:0600", "2001-04-13T06"),
        ("2001-04-13T06:00:00.0/2001-04-14T06:00:00.0", "2001-04-13T06"),
        ("2001/4/3", "2001-04-03"),
        ("13.04.01", "2001-04-13"),
        ("13/04/2001 18.00.00", "2001-04-13T18"),
        ("4/13/2001 6:00 PM", "2001-04-13T18"),
        ("13-Apr-01", "2001-04-13"),
        ("April 13th, 2001", "2001-04-13"),
        ("Fri, 13 Apr 2001 18:00:00 +0200", "2001-04-13T16"),
        ("Fri Apr 13 18:00:00 +0000 2001", "2001-04-13T18"),
        ("2001-04-13T18:00:00+05:30", "2001-04-13T12:30"),
        ("1066-10-14", "1066-10-14"),
    ],
)
def test_dates_are_parsed_in_any_format(string, timestamp):
    days = (np.datetime64(timestamp) - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    assert (
        Reading().kind(pd.Series([string, string.replace("01", "02").replace("66", "67")]))
        == "date"
    )
    np.testing.assert_allclose(parse_columns("date", [string, ""]), [[days, np.nan]], rtol=1e-14)


def test_day_month_order_comes_from_column_or_else_table():
    assert parse_columns("date", ["02/01/1970"], ["13/01/1970"]) == [[1], [12]]
    assert parse_columns("date", ["02/01/1970"], ["01/13/1970"]) == [[31], [12]]
    with pytest.raises(ValueError, match="'01/14/1970' in row 2"):
        parse_columns("date", ["13/01/1970", "14/01/1970", "01/14/1970"])


def test_times_are_parsed_in_any_format():
    strings = ["18.30.00", "18:30", "6:30 PM", "12:15:36 a.m.", "12 pm", "26:00:00"]
    np.testing.assert_allclose(parse_columns("time", strings), [[18.5, 18.5, 18.5, 0.26, 12, 26]])
    with pytest.raises(ValueError, match="'noon' in row 1"):
        parse_columns("time", ["18:30", "noon"])


def test_error_quotes_invalid_value_among_numbers():
    with pytest.raises(ValueError, match=r"'oops' in row 60.*kinds="):
        parse_columns("number", [*DECIMALS, "oops"])


def test_durations_are_parsed_as_hours():
    strings = ["2h 30m", "19h", "45m", "1 day, 3 hours", "1h15m", "1 min 30 s", ""]
    table = pd.DataFrame({"took": strings})
    reading = Reading()
    assert reading.kinds(table) == {"took": "time"}
    hours = reading.typed(table, {"took": "time"})["took"]
    np.testing.assert_allclose(hours, [2.5, 19, 0.75, 27, 1.25, 0.025, np.nan])
    assert reading.kind(pd.Series(["12d", "3h", "4m", "7s", "12d", "3h"])) == "category"
