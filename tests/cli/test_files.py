"""Real-world file formats and quirks, through ``mercer fit`` with few options."""

import gzip
import io
import json
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import mercer
from mercer.cli import main, supervised
from tests.columns.test_inference import MOLECULES

RIDGE_OPTIONS = "--set alpha=0.001 --set gamma=0.05"
SVC_OPTIONS = "--set C=10 --set gamma=0.5"
RIDGE_JSON_OPTIONS = f"{RIDGE_OPTIONS} --json"
SVC_JSON_OPTIONS = f"{SVC_OPTIONS} --json"


@pytest.fixture
def table(rng):
    x, z = rng.normal(size=(2, 60)).round(3)
    return pd.DataFrame({"x": x, "z": z, "y": (2 * x + 0.1 * z).round(4)})


def fit_table(run_cli, table, *options, name="t.csv", exit_code=0, **csv_options):
    """Write `table` to the file `name` with `csv_options`, and fit it with `options`."""
    table.to_csv(name, index=False, **csv_options)
    return run_cli(f"fit {name} --target y", *options, exit_code=exit_code)


def test_format_variants_give_the_same_summary(run_cli, table):
    expected = fit_table(run_cli, table, RIDGE_JSON_OPTIONS)
    assert expected["scores"]["r2"] > 0.99
    assert fit_table(run_cli, table, RIDGE_JSON_OPTIONS, sep=";", decimal=",") == expected
    assert (
        fit_table(run_cli, table.assign(x="$" + table.x.astype(str)), RIDGE_JSON_OPTIONS)
        == expected
    )
    for suffix in ("gz", "bz2", "zip"):
        assert fit_table(run_cli, table, RIDGE_JSON_OPTIONS, name=f"t.csv.{suffix}") == expected
    Path("t.txt").write_text(table.to_string(index=False))
    assert run_cli("fit t.txt --target y", RIDGE_JSON_OPTIONS) == expected
    with_missing = fit_table(run_cli, table.mask(table == table.iloc[3, 0]), RIDGE_JSON_OPTIONS)
    assert with_missing["missing_cells"] == {"x": 1}
    assert (
        fit_table(
            run_cli, table.mask(table == table.iloc[3, 0]), RIDGE_JSON_OPTIONS, na_rep="#DIV/0!"
        )
        == with_missing
    )


def test_summary_lists_column_types_and_notes(run_cli, table, rng):
    table["kids"] = ["0", "1", "2", "3+"] * 15
    table["flat"] = ["1Bed", "1Bed", "1Bed", "Loft"] * 15
    table["ticket"] = [f"QX {5500 + i}" if i % 4 == 0 else f"{40213 + 7 * i}" for i in range(60)]
    table["month"] = pd.period_range("2001-01", periods=60, freq="M")
    table["at"] = [f"{i % 24}.00.00" for i in range(60)]
    table["spare"] = 1
    text = " ".join(fit_table(run_cli, table, "--time-budget 0.01 --ignore spare").split())
    for fragment in [
        "As number: x, z As category: kids, flat As date: month As time: at Left out (ID): ticket",
        "Left out (--ignore): spare",
        "kids (category) has '3+' on line 5 among its numbers",
        "ticket (ID) has codes such as 'QX 5500' on line 2",
        "x alone predicts the target almost perfectly",
    ]:
        assert fragment in text
    wide = pd.DataFrame(rng.normal(size=(60, 53))).add_prefix("c").assign(y=table.y)
    assert "c49 and 3 more (--json lists all)" in " ".join(
        fit_table(run_cli, wide, RIDGE_OPTIONS).split()
    )
    assert "Left out (ID):" in run_cli("outliers t.csv -o o.csv --kind c0=id")


def test_row_numbers_with_a_gap_do_not_leak(run_cli, rng):
    table = pd.DataFrame({"num": np.delete(np.arange(1, 202), 100), "x": rng.normal(size=200)})
    table["y"] = np.repeat(["a", "b"], 100)
    summary = fit_table(run_cli, table, SVC_JSON_OPTIONS)
    assert (summary["columns"]["num"], summary["leaks"]) == ("ID", [])
    assert summary["scores"]["accuracy"] < 0.62
    summary = fit_table(run_cli, table, SVC_JSON_OPTIONS, "--kind num=number")
    assert (summary["scores"]["accuracy"] > 0.9, summary["leaks"]) == (True, ["num"])
    table["y"] = table.y.where(rng.random(200) < 0.25)
    assert fit_table(run_cli, table, SVC_JSON_OPTIONS)["columns"]["num"] == "ID"


def test_molecules_are_case_sensitive_sequences(run_cli):
    rings = [ring + tail for ring in ("c1ccccc1", "C1CCCCC1") for tail in MOLECULES[:24]]
    table = pd.DataFrame({"smiles": rings, "y": np.repeat(["aromatic", "plain"], 24)})
    summary = fit_table(run_cli, table, "--set C=10 --json")
    assert (summary["columns"], summary["scores"]["accuracy"]) == ({"smiles": "sequence"}, 1)


def test_missing_target_matches_in_any_notation(run_cli, table):
    summary = fit_table(
        run_cli, table.assign(y=["-99", "-99.0", *table.y[2:]]), RIDGE_JSON_OPTIONS, "--missing -99"
    )
    assert (summary["rows_without_target"], summary["scores"]["r2"] > 0.99) == (2, True)


def test_equivalent_spellings_are_one_class(run_cli, table):
    for spellings, classes in [
        (["Yes", "yes", "Yes", "No", "#N/A"], ["No", "Yes"]),
        (["a", "A"], ["A", "a"]),
        (["1", "1.0", "1", "0", "NA"], ["0", "1"]),
    ]:
        assert (
            fit_table(run_cli, table.assign(y=np.resize(spellings, 60)), SVC_JSON_OPTIONS)[
                "classes"
            ]
            == classes
        )


def test_columns_are_numbered_without_a_header(run_cli, table):
    table.assign(y=np.where(table.y > 0, "hi", "lo")).to_csv("t.csv", header=False, index=False)
    assert "--header 0" in run_cli("fit t.csv --target hi", exit_code=1)
    assert run_cli("fit t.csv --header 0 --target 3", SVC_JSON_OPTIONS)["rows"] == 60


def test_fasta_is_fitted_and_predicted(run_cli, rng):
    motifs = ["TATATATA", "GCGCGCGC"] * 20
    text = "".join(
        f">s{i} y={motif[0]}\n{''.join(rng.choice(list('ACGT'), 20))}\n{motif}\n"
        for i, motif in enumerate(motifs)
    )
    Path("t.fasta.gz").write_bytes(gzip.compress(text.encode()))
    summary = run_cli("fit t.fasta.gz --target y --set C=10 -o m --json")
    assert summary["columns"] == {"id": "ID", "sequence": "sequence"}
    assert run_cli("predict m t.fasta.gz --keep id").split()[1:3] == ["s0,T", "s1,G"]


def test_wide_libsvm_text_stays_sparse(run_cli, rng):
    y = np.arange(500) % 2
    lines = []
    for i, label in enumerate(y):
        pairs = [f"{j}:0.1" for j in rng.choice(5_000_000, 110, replace=False) + 9]
        lines.append(" ".join(["-1" if label else ["+1", "+1", "1"][i % 3], *pairs, f"{label}:2"]))
    Path("t").write_text("# about, this\n" * 9 + "\n".join(lines))
    summary = run_cli("fit t -o m --report r.html", SVC_JSON_OPTIONS)
    assert (summary["classes"], summary["columns"]) == (["+1", "-1"], {"features": "sparse"})
    assert summary["scores"]["accuracy"] == 1
    model = mercer.load("m")
    table = mercer.io.read_table("t")
    X = model.pipeline_[0].transform(model.typed(table))
    assert (X.nnz, X.shape[1] > 50_000) == (500 * 111, True)
    assert run_cli("predict m t").split()[1:] == ["+1", "-1"] * 250
    Path("narrow").write_text("0 1:2\n0 0:2 7:1\n")
    assert run_cli("predict m narrow").split()[1:] == ["-1", "+1"]
    assert len(run_cli("embed t").splitlines()) == len(run_cli("outliers t").splitlines()) == 501


def test_narrow_libsvm_model_reads_a_wide_file(run_cli, table):
    lines = [f"{y} 1:{x} 2:{z}" for x, z, y in table.to_numpy()]
    Path("t").write_text("\n".join(lines))
    assert run_cli("fit t -o m", RIDGE_JSON_OPTIONS)["columns"] == {"1": "number", "2": "number"}
    extra_features = (" ".join(f"{30 * i + j}:1" for j in range(3, 33)) for i in range(60))
    Path("wide").write_text("\n".join(map(" ".join, zip(lines, extra_features, strict=True))))
    assert run_cli("predict m wide --keep 2") == run_cli("predict m t --keep 2")


@pytest.mark.parametrize("name", ["t.tsv", "t.txt"])
def test_dates_and_times_are_not_libsvm(run_cli, name):
    Path(name).write_text("day\tat\n" + "".join(f"2024-01-{d}\t{d}:30\n" for d in range(10, 24)))
    assert mercer.tables.Reading().kinds(mercer.io.read_table(name)) == {
        "day": "date",
        "at": "time",
    }


def test_parquet_types_are_inferred_and_copied(run_cli, rng):
    V = rng.normal(size=(60, 4))
    large_id = 2**60 + 1
    columns = {
        "embedding": [None, *V[1:].tolist()],
        "id": [None, *range(large_id, large_id + 59)],
        "shop": pa.array([None, "a", "b"] * 20).dictionary_encode(),
        "when": pa.array([None, *range(59)], pa.timestamp("s")),
        "record": [{"a": i} for i in range(60)],
        "blob": [bytes([255, i]) for i in range(60)],
        "y": V[:, 0],
    }
    parquet.write_table(pa.table(columns), "t.parquet")
    summary = run_cli("fit t.parquet --target y -o m", RIDGE_JSON_OPTIONS)
    assert list(summary["columns"].values()) == [
        "vector",
        "ID",
        "category",
        "date",
        "nested",
        "binary",
    ]
    assert summary["scores"]["r2"] > 0.9
    rows = run_cli("predict m t.parquet --keep id shop when blob").splitlines()
    assert rows[1].startswith(",,,ff00,")
    assert rows[2].startswith(f"{large_id},a,1970-01-01 00:00:00,ff01,")
    rows = run_cli("predict m t.parquet --keep id shop --json").splitlines()
    assert [list(json.loads(row).values())[:2] for row in rows[:2]] == [
        [None, None],
        [large_id, "a"],
    ]


def test_standard_output_is_utf8(run_cli, table, monkeypatch):
    table.assign(y=np.where(table.x > 0, "Łódź", "Orléans")).to_csv("t.csv", index=False)
    for command in (f"fit t.csv --target y -o m {SVC_OPTIONS}", "predict m t.csv"):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer := io.BytesIO(), "cp1252"))
        assert main(command.split()) == 0
        sys.stdout.flush()
        assert "Łódź" in (text := buffer.getvalue().decode("utf-8"))
        assert "Orléans" in text


def test_workbook_matches_csv_and_reports_ambiguities(run_cli, table):
    expected = fit_table(run_cli, table, RIDGE_JSON_OPTIONS)
    workbook = openpyxl.Workbook()
    workbook.active.title = "Read me"
    for row in [("column", "meaning"), ("x", "width"), ("y", "height")]:
        workbook.active.append(row)
    (sheet := workbook.create_sheet("Data")).append(["x", "z", "y"])
    for x, z, y in table.to_numpy():
        sheet.append([x, str(z).replace(".", ","), y])
    sheet.append(["Total", None, "=SUM(C2:C61)"])
    workbook.save("t.xlsx")
    assert run_cli("fit t.xlsx --target y -o m", RIDGE_JSON_OPTIONS) == expected
    assert run_cli("predict m t.xlsx") == run_cli("predict m t.csv")
    sheet["D1"] = "twice"
    sheet["D3"] = "=2*A3"
    workbook.save("t.xlsx")
    assert "'twice' has formulas, as in cell D3" in run_cli("fit t.xlsx --target y", exit_code=1)
    assert (
        run_cli("fit t.xlsx --target y --ignore twice", RIDGE_JSON_OPTIONS)["scores"]
        == expected["scores"]
    )
    workbook.copy_worksheet(sheet)
    workbook.save("t.xlsx")
    assert "['Data', 'Data Copy']. Choose one with --sheet" in run_cli(
        "fit t.xlsx --target y", exit_code=1
    )


@pytest.fixture
def visits(rng):
    """Each subject has a location and a target of its own, so a new subject cannot be predicted."""
    subject = np.repeat(np.arange(40), 8)
    X = rng.normal(size=(40, 3))[subject] + 0.01 * rng.normal(size=(320, 3))
    table = pd.DataFrame(X, columns=list("abc")).assign(y=rng.normal(size=40)[subject])
    table["day"] = np.datetime64("2024-01-01") + subject
    return table.assign(who=[f"p{index}" for index in subject]).sample(frac=1, random_state=0)


@pytest.mark.parametrize(("option", "name"), [("group", "who"), ("time", "day")])
def test_group_and_time_options_prevent_leakage(run_cli, visits, option, name):
    table = visits[["a", "b", "c", "y", name]]
    assert fit_table(run_cli, table, "--set gamma=2 --json")["scores"]["r2"] > 0.95
    summary = fit_table(run_cli, table, f"--{option} {name} --set gamma=2 -o m --json")
    assert summary["scores"]["r2"] < 0.2
    assert summary["tuned"]["alpha"] > 0.1, "the tuning must not reward memorizing"
    table.drop(columns=["y", "who"], errors="ignore").to_csv("new.csv")
    assert len(run_cli("predict m new.csv").splitlines()) == 321
    assert "No rows can be held out" in fit_table(
        run_cli,
        table.assign(**{name: 1}),
        f"--{option} {name} --kind {name}=number",
        exit_code=1,
    )


@pytest.mark.parametrize("option", ["--group who --ignore day", "--time day --ignore who"])
def test_group_and_time_options_prevent_leakage_on_a_cluster(run_cli, visits, cluster, option):
    Path("parts").mkdir()
    for i in range(2):
        visits[i::2].to_parquet(f"parts/{i}.parquet")
    cluster_options = (
        f"--scheduler {cluster.scheduler_address} --set gamma=2 --set alpha=0.01 --json"
    )
    summary = run_cli("fit parts --target y", option, cluster_options)
    assert summary["rows"] == 320
    assert summary["held_out_rows"] % 8 == 0
    assert summary["scores"]["r2"] < 0.3


def test_internal_error_exits_70_without_a_traceback(run_cli, table, monkeypatch):
    monkeypatch.setattr(supervised, "read_table", lambda *_, **__: {}["a"])
    assert "bug: KeyError" in fit_table(run_cli, table, exit_code=70)
