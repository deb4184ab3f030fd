"""Each subcommand, run on a small table."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

from mercer.cli import main
from mercer.tables.choices import SUPERVISED_MODELS

MERCER_EXECUTABLE = Path(sys.executable).with_name("mercer")


@pytest.fixture
def table(rng, tmp_path):
    x = rng.uniform(-2, 2, 90)
    table = pd.DataFrame(
        {"id": np.arange(90), "x": x, "kind": rng.choice(["a", "b"], 90), "y": 1e4 * np.sin(x)}
    )
    table["label"] = np.where(x > 0.7, "007", np.where(x > -0.7, "NA", "=cmd()<b>\x1b"))
    table.to_csv(tmp_path / "t.csv", index=False)
    return table


def read_output(path):
    return pd.read_csv(path, dtype={"prediction": str}, keep_default_na=False)


@pytest.mark.slow
def test_demo_runs_without_a_cache_directory(tmp_path):
    # This locator finds no directory, as on a read-only install with no home.
    env = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "ZipCacheLocator"}
    process = subprocess.run(
        [MERCER_EXECUTABLE, "demo", "--json"],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        check=True,
    )
    assert json.loads(process.stdout)["scores"]["accuracy"] > 0.96
    assert imread(tmp_path / "wine.png").std() > 0.05


def test_help_loads_no_numerical_library():
    script = (
        "import sys, mercer.cli as c; c.build_parser().format_help(); exit('numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_fit_report_inspect_and_predict_agree(run_cli, table):
    pd.concat([table, table[:3].assign(label="", id=[90, 91, 92])]).to_csv("t.csv", index=False)
    summary = run_cli("fit t.csv --target LABEL --ignore y -o m --report r.html --json")
    assert summary["columns"] == {"id": "ID", "x": "number", "kind": "category"}
    assert (summary["rows"], summary["rows_without_target"]) == (90, 3)
    assert summary["scores"]["accuracy"] > 0.9 > 0.5 > summary["baseline"]["accuracy"]
    assert run_cli("inspect m --json") == summary
    assert "\x1b" not in run_cli("inspect m")
    page = Path("r.html").read_text()
    assert page.count("data:image/png") == 5
    assert page.index("linear model") < page.index("Which columns") < page.index("How far to trust")
    assert next(iter(summary["importances"])) == "x"
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    table[["kind", "id", "x"]].rename(columns=str.upper).to_csv("new.tsv", sep="\t", index=False)
    run_cli("predict m new.tsv -o out.csv --probabilities --keep id")
    output = read_output("out.csv")
    assert list(output.ID) == list(range(90))
    assert (output.prediction == table.label.str.replace("=", "'=")).mean() > 0.95
    assert output["probability 007"][table.label == "007"].mean() > 0.8


def test_default_model_beats_linear_baseline_and_gives_intervals(run_cli, table, rng):
    table.assign(y=np.sin(3 * table.x) + rng.normal(0, 0.1, 90)).to_csv("t.csv", index=False)
    summary = run_cli("fit t.csv --target y --ignore label -o m --json")
    assert summary["model"] == "AutoKernelRegressor"
    assert summary["scores"]["r2"] > 0.9 > 0.3 > summary["linear"]["r2"]
    assert 0.8 < summary["interval"]["covered"] < 0.98
    run_cli("predict m t.csv -o wide.csv --keep y --interval")
    run_cli("predict m t.csv -o narrow.csv --interval 50%")
    wide = pd.read_csv("wide.csv")
    narrow = pd.read_csv("narrow.csv")
    assert wide.y.between(wide.lower, wide.upper).mean() > 0.85
    assert ((wide.lower < narrow.lower) & (narrow.upper < wide.upper)).all()
    assert "Omit --kernel rbf" in run_cli(
        "fit t.csv --target y --model auto --kernel rbf", exit_code=1
    )
    assert (
        run_cli("fit t.csv --target y --set alpha=1 --set gamma=1 -o m --json")["model"]
        == "KernelRidge"
    )
    assert "no intervals" in run_cli("predict m t.csv --interval", exit_code=1)


@pytest.mark.parametrize("model", SUPERVISED_MODELS)
def test_every_model_fits_and_predicts(run_cli, table, model):
    is_classifier = SUPERVISED_MODELS[model].capabilities.target == "classes"
    target, ignored, score = ("label", "y", "accuracy") if is_classifier else ("y", "label", "r2")
    summary = run_cli(
        f"fit t.csv --target {target} --ignore kind,{ignored} --model {model}",
        "--time-budget 0.5 -o m --json",
    )
    assert summary["scores"][score] > 0.85
    lines = run_cli("predict m t.csv" + " --deviations" * (model in ("gp", "spline"))).splitlines()
    assert len(lines) == 91
    assert lines[0] in ("prediction", "prediction,deviation")


def test_help_lists_every_model(capsys):
    """The list is written out, so that --help need not import the estimators."""
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    assert set(SUPERVISED_MODELS) <= set(re.findall(r"\w+", capsys.readouterr().out))


def test_set_parameters_are_not_tuned(run_cli, table):
    summary = run_cli(
        "fit t.csv --target y --ignore label --kernel matern --set nu=2.5 --set alpha=0.01 --json"
    )
    assert list(summary["tuned"]) == ["length_scale"]
    assert "nu=2.5" in summary["kernel"]


def test_noise_scores_no_better_than_chance(run_cli, rng):
    pd.DataFrame(rng.normal(size=(120, 30))).add_prefix("x").assign(
        y=rng.integers(0, 2, 120)
    ).to_csv("n.csv")
    assert run_cli("fit n.csv --target y --json")["scores"]["accuracy"] < 0.62


@pytest.mark.slow
def test_sequence_and_text_columns_are_used(run_cli, rng):
    y = np.arange(80) % 2
    words = [f"w{i}" for i in range(50)]
    text = [" ".join([*rng.choice(words, 5), ["bad", "Good"][c]]) for c in y]
    dna = ["".join(rng.choice(list("acgt"), 14)) + ["tatata", "gcgcgc"][c] for c in y]
    pd.DataFrame({"note": text, "dna": dna, "x": rng.normal(size=80), "y": y}).to_csv(
        "s.csv", index=False
    )
    for ignored, column_types in [("note", {"dna": "sequence"}), ("dna", {"note": "text"})]:
        summary = run_cli(f"fit s.csv --target y --ignore {ignored} -o m --json")
        assert summary["columns"] == column_types | {"x": "number"}
        assert summary["scores"]["accuracy"] > 0.9
        assert run_cli("predict m s.csv").split()[1:] == list(map(str, y))


def test_errors_are_specific_and_leave_files_unchanged(run_cli, table):
    original_text = Path("t.csv").read_text()
    run_cli("fit t.csv --target y --model gp --ignore label -o m")
    Path("late.csv").write_text(original_text + "90,oops,a,1,x\n")
    Path("out.csv").write_text("earlier")
    for command, message in [
        ("fit t.csv --target lable", "nearest are ['label']"),
        ("fit t.csv --target y -o ./t.csv", "overwrite"),
        ("fit t.csv --target y --model svm", "Try sv"),
        ("fit t.csv --target y --set c=1", "no parameter 'c'"),
        ("fit t.csv --target label --model ridge", "Column 'label'"),
        ("fit none.csv --target y", "no file"),
        ("predict m t.csv -o m", "overwrite"),
        ("predict t.csv t.csv", "not a Mercer model"),
        ("predict m late.csv -o out.csv", "'oops' on line 92"),
        ("embed t.csv --method cca", "--second"),
    ]:
        assert message in run_cli(command, exit_code=1)
    assert (Path("t.csv").read_text(), Path("out.csv").read_text()) == (original_text, "earlier")
    assert sorted(os.listdir()) == ["late.csv", "m", "out.csv", "t.csv"]


@pytest.mark.parametrize("method", ["pca", "eigenmaps", "fisher", "cca --second y"])
def test_embed_recovers_the_latent_variable(run_cli, table, method):
    run_cli(f"embed t.csv --method {method} --ignore kind --target label -o e.csv --picture e.png")
    assert abs(read_output("e.csv").component_1.corr(table.x, method="spearman")) > 0.8
    assert imread("e.png").std() > 0.03


def test_outliers_flags_the_farthest_rows(run_cli, rng):
    X = rng.normal(size=(200, 2))
    X[[7, 70]] = [6, 6], [-5, 0]
    pd.DataFrame(X, columns=["a", "b"]).to_csv("o.csv", index=False)
    run_cli("outliers o.csv --share 0.01 -o out.csv")
    assert list(np.flatnonzero(read_output("out.csv").outlier)) == [7, 70]


def test_smooth_has_the_requested_degrees_of_freedom(run_cli, table):
    table.assign(y=table.y.mask(table.id == 5)).to_csv("t.csv", index=False)
    assert run_cli("smooth t.csv -x x -y y --df 12 -o s.csv --picture s.png --json")[
        "df"
    ] == pytest.approx(12)
    np.testing.assert_allclose(pd.read_csv("s.csv").prediction, table.y, atol=200)


@pytest.mark.parametrize(
    ("name", "target", "min_accuracy"),
    [
        ("penguins.csv", "--target species", 0.97),
        ("wine.csv", "--target class", 0.96),
        ("heart_scale", "", 0.8),
        ("promoters.csv", "--target class", 0.9),
    ],
)
@pytest.mark.slow
def test_public_tables_reach_the_expected_accuracy(
    run_cli, data_directory, name, target, min_accuracy
):
    assert (
        run_cli("fit --json", data_directory / name, target)["scores"]["accuracy"] >= min_accuracy
    )


@pytest.fixture
def parquet_table(rng, tmp_path):
    """A table that is also written to the directory "parts", with an empty file among them."""
    x = rng.uniform(-2, 2, 600)
    table = pd.DataFrame({"id": np.arange(600), "x": x, "y": 1e4 * np.sin(x)})
    table["label"] = np.where(x > 0.7, "high", np.where(x > -0.7, "mid", "low"))
    table.loc[7, ["y", "label"]] = None
    offsets = [0, 0, 1, *range(150, 601, 150)]
    for index in range(len(offsets) - 1):
        path = tmp_path / "parts" / f"kind={'ab'[index > 3]}" / f"part.{index}.PARQUET"
        path.parent.mkdir(parents=True, exist_ok=True)
        table[offsets[index] : offsets[index + 1]].to_parquet(path)
    (tmp_path / "parts" / "_SUCCESS").touch()
    return table


@pytest.mark.parametrize(("target", "score"), [("y", "r2"), ("label", "accuracy")])
@pytest.mark.slow
def test_parquet_directory_is_fitted_and_predicted_on_a_cluster(
    run_cli, parquet_table, cluster, target, score
):
    scheduler_option = f"--scheduler {cluster.scheduler_address}"
    ignored = "label" if target == "y" else "y"
    summary = run_cli(
        f"fit parts --target {target} --ignore {ignored} -o m --report r.html --json",
        scheduler_option,
    )
    assert (summary["rows"], summary["rows_without_target"]) == (599, 1)
    assert summary["columns"]["kind"] == "category"
    assert summary["scores"][score] > 0.95
    run_cli("predict m parts --keep id -o actual.csv", scheduler_option)
    run_cli("predict m parts --keep id -o expected.csv")
    pd.testing.assert_frame_equal(pd.read_csv("actual.csv"), pd.read_csv("expected.csv"))
    assert list(pd.read_csv("actual.csv")["id"]) == list(range(600))
    assert "Nystroem" in run_cli("fit parts --target y --model svr", scheduler_option, exit_code=1)


def test_invalid_parquet_directories_are_rejected(run_cli, parquet_table, table, monkeypatch):
    monkeypatch.setattr("distributed.Client", lambda *_, **__: pytest.fail("It connected."))
    assert "is a file" in run_cli("fit t.csv --target y --scheduler unused", exit_code=1)
    assert "input directory" in run_cli(
        "fit parts --target y -o parts/kind=a/part.3.PARQUET", exit_code=1
    )
    parquet_table.rename(columns={"x": "z"}).to_parquet("parts/kind=b/odd.parquet")
    assert "differ in the columns ['x', 'z']" in run_cli("fit parts --target y", exit_code=1)
    Path("none").mkdir()
    assert "no Parquet files" in run_cli("fit none --target y", exit_code=1)


def test_device_is_validated_and_matches_the_cpu(run_cli, table):
    assert "torch" in run_cli("fit t.csv --target y --device cuda:99", exit_code=1)
    pytest.importorskip("torch", reason="needs PyTorch")
    options = "--ignore label --set alpha=0.01 --set gamma=0.5"
    assert (
        run_cli("fit t.csv --target y -o m --json --device torch:cpu", options)["scores"]["r2"]
        > 0.99
    )
    run_cli("predict m t.csv -o expected.csv")
    run_cli("predict m t.csv -o actual.csv --device torch:cpu")
    pd.testing.assert_frame_equal(pd.read_csv("actual.csv"), pd.read_csv("expected.csv"))
    run_cli("outliers t.csv -o expected.csv")
    run_cli("outliers t.csv -o actual.csv --device torch:cpu")
    pd.testing.assert_frame_equal(pd.read_csv("actual.csv"), pd.read_csv("expected.csv"))
