"""The inferred type of a column."""

import datetime
import hashlib
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from mercer.tables import Reading

RNG = np.random.default_rng(0)
N_ROWS = 60
DECIMALS = [f"{value:.3f}" for value in RNG.normal(size=N_ROWS)]
INTEGERS = RNG.choice(np.arange(10_000, 99_999), N_ROWS, replace=False)
MOLECULES = [
    f"{a}{b}{c}"
    for a in ("C", "CC(=O)", "c1ccccc1", "N#C", "[NH3+]")
    for b in ("C", "CCO", "C(Cl)", "C=C")
    for c in ("O", "N", "c2ccncc2")
]


def make_sequences(alphabet, length):
    return ["".join(RNG.choice(list(alphabet), length)) for _ in range(N_ROWS)]


def make_case(expected_type, values, name="a"):
    case_id = f"{expected_type}-{name}-{values[-1]!s:.20}"
    return pytest.param(expected_type, pd.Series(values, name=name), id=case_id)


@pytest.mark.parametrize(
    ("expected_type", "column"),
    [
        make_case("empty", ["", "NA", "#DIV/0!"]),
        make_case("empty", [",,", ",,,,,"]),
        make_case("category", [98101, 98178, 98004] * 20, "zipcode"),
        make_case("constant", ["7", "7.0"] * 5),
        make_case("category", ["7", ""] * 5),
        make_case("number", [string.replace(".", ",") for string in DECIMALS]),
        make_case("number", [f"${string}" for string in DECIMALS]),
        make_case("number", [f"{string} km/h" for string in DECIMALS]),
        make_case("number", [*DECIMALS, "#DIV/0!", "#VALUE!"]),
        make_case("number", [Decimal(string) for string in DECIMALS]),
        make_case("number", [*DECIMALS, "oops"]),
        make_case("number", [*DECIMALS[:25], *["unknown"] * 40]),
        make_case("number", INTEGERS),
        make_case("category", ["0", "1", "2", "3+"] * 15),
        make_case("category", ["0", "1", "2"] * 3000 + ["3+"]),
        make_case("category", ["1Bed", "1Bed", "1Bed", "Loft"] * 15),
        make_case("category", ["1Story", "2Story", "1.5Fin", "SLvl"] * 15),
        make_case("category", ["007", "012", "130"] * 20),
        make_case("category", [True, False] * 30),
        make_case("category", [3, 14, 15] * 20, "StoreID"),
        make_case("category", pd.Categorical(["1", "2", "3"] * 20)),
        make_case("category", [f"QX {n}" if n % 4 == 0 else str(n) for n in INTEGERS] * 2),
        make_case("category", [f"{year}-{(year + 1) % 100:02}" for year in range(2000, 2022)] * 3),
        make_case("ID", [f"QX {n}" if n % 4 == 0 else str(n) for n in INTEGERS]),
        make_case("ID", [n for n in range(1, 202) if n != 101], "num"),
        make_case("ID", [n for n in range(1, 202) if n != 101]),
        make_case("ID", [n for n in range(1461, 1561) if n % 3]),
        make_case("ID", RNG.permutation(N_ROWS) + 5000),
        make_case("ID", [*map(str, range(N_ROWS)), ""]),
        make_case("ID", INTEGERS, "PassengerId"),
        make_case("ID", [f"0{n}" for n in INTEGERS]),
        make_case("ID", [f"https://example.org/{'a' * n}" for n in range(N_ROWS)]),
        make_case("sequence", [f"InChI=1S/C{n}H{'2-' * n}" for n in range(N_ROWS)]),
        make_case("ID", [f"C{n}" for n in range(N_ROWS)]),
        make_case("ID", [f"CHEMBL{n}" for n in INTEGERS]),
        make_case("ID", [str(uuid.UUID(bytes=RNG.bytes(16))) for _ in range(N_ROWS)]),
        make_case("ID", [hashlib.md5(bytes(n)).hexdigest() for n in range(N_ROWS)]),
        make_case("ID", [2**60 + n for n in range(N_ROWS)]),
        make_case("number", RNG.uniform(1e20, 1e21, N_ROWS)),
        make_case("binary", pd.Categorical([b"\xff", b"a"] * 30)),
        make_case("number", range(1950, 2020)),
        make_case("number", range(N_ROWS), "Time (s)"),
        make_case("number", range(1, N_ROWS), "day"),
        make_case("number", range(1_700_000_000, 1_700_000_060)),
        make_case("number", range(58, 73), "height"),
        make_case("number", [f"{n}.00" for n in range(300, 400)], "Wave"),
        make_case("date", [f"{2001 + n // 12}-{n % 12 + 1:02}" for n in range(N_ROWS)]),
        make_case("date", [f"18.{n % 12 + 1:02}.07" for n in range(N_ROWS)]),
        make_case("date", [20240101 + n for n in range(28)]),
        make_case("date", pd.date_range("2024", periods=N_ROWS, tz="Asia/Tokyo")),
        make_case("time", [f"{n % 24:02}.00.00" for n in range(N_ROWS)]),
        make_case("time", [f"{n % 24}:{n:02}" for n in range(N_ROWS)]),
        make_case("time", [datetime.time(n % 24, n) for n in range(N_ROWS)]),
        make_case("time", pd.to_timedelta(range(N_ROWS), unit="h")),
        make_case("sequence", MOLECULES),
        make_case("sequence", make_sequences("ACGT", 8)),
        make_case("sequence", make_sequences("ACDEFGHIKLMNPQRSTVWY", 9)),
        make_case("text", [" ".join(word) for word in make_sequences("abcdefgh", 5)]),
        make_case("vector", list(RNG.normal(size=(N_ROWS, 3)))),
        make_case("vector", [str(row) for row in RNG.normal(size=(N_ROWS, 3)).tolist()]),
        make_case("nested", [[1.0] * (1 + n % 3) for n in range(N_ROWS)]),
        make_case("nested", [["a", "b"]] * N_ROWS),
        make_case("nested", [{"a": n} for n in range(N_ROWS)]),
        make_case("binary", [bytes([200, n]) for n in range(N_ROWS)]),
    ],
)
def test_column_type_is_inferred(expected_type, column):
    assert Reading().kind(column) == expected_type


def test_user_types_override_inference():
    table = pd.DataFrame({"Row ID": range(N_ROWS), "smiles": MOLECULES})
    user_types = {"row_id": "Number", "smiles": "id"}
    assert Reading().kinds(table, given=user_types) == {"Row ID": "number", "smiles": "ID"}
    with pytest.raises(ValueError, match=r"no kind 'float'.*number, date"):
        Reading().kinds(table, given={"smiles": "float"})
