"""What `mercer fit` uses, holds out and prints, and what `mercer predict` rejects."""

import numpy as np
import pandas as pd
import pytest

from mercer import GaussianProcessRegressor
from mercer.io.readers import delimited
from mercer.tables import Reading, TableEncoder, TableModel
from mercer.tables.choices import approximate_if_large

RIDGE_OPTIONS = "--set alpha=0.001 --set gamma=1"


def fit_table(run_cli, table, *options, exit_code=0):
    table.to_csv("t.csv", index=False)
    return run_cli("fit t.csv --target y", *options, exit_code=exit_code)


def make_reviews(rng, labels):
    fillers = [chr(code) for code in range(0x4E00, 0x4E30)]
    return ["".join([*rng.choice(fillers, 2), ["很差", "好吃"][label]]) for label in labels]


def make_product_names(rng, labels):
    brands = ["".join(rng.choice(list("abcdefghijkl"), 5)).title() for _ in labels]
    return [f"{brand} {['drill', 'shirt'][n]}" for brand, n in zip(brands, labels, strict=True)]


@pytest.mark.parametrize("options", ["--set C=10", pytest.param("", marks=pytest.mark.slow)])
@pytest.mark.parametrize("make_strings", [make_reviews, make_product_names])
def test_short_text_is_used(run_cli, rng, make_strings, options):
    labels = np.arange(100) % 2
    table = pd.DataFrame({"note": make_strings(rng, labels), "y": labels})
    summary = fit_table(run_cli, table.assign(unit=1), options, "--json")
    assert summary["columns"]["note"] == "text"
    assert summary["scores"]["accuracy"] == 1


def test_repeated_place_names_stay_a_category(rng):
    names = pd.Series(make_reviews(rng, np.arange(150) % 2) * 10, name="city")
    assert Reading().kind(names) == "category"


def test_duplicated_noise_does_not_inflate_the_score(run_cli, rng):
    table = pd.DataFrame(rng.normal(size=(100, 4)), columns=list("abcy"))
    summary = fit_table(
        run_cli, pd.concat([table] * 3), "--model svr --set C=10 --set gamma=3 -o m --json"
    )
    assert summary["scores"]["r2"] < 0.1
    assert summary["leaks"] == []
    assert summary["duplicate_rows"] == 200
    assert "200 rows are copies" in run_cli("inspect m")


@pytest.mark.slow
def test_duplicated_noise_does_not_inflate_the_score_on_dask(rng):
    dask_dataframe = pytest.importorskip("dask.dataframe")
    table = pd.DataFrame(rng.normal(size=(200, 4)), columns=list("abcy"))
    partitions = dask_dataframe.from_pandas(pd.concat([table] * 3, ignore_index=True), 3)
    model = TableModel("y", parameters={"alpha": 1e-3, "gamma": 3}).fit(partitions)
    assert model.scores_["r2"] < 0.1


def test_rows_that_repeat_by_chance_are_not_duplicates(run_cli, rng):
    table = pd.DataFrame(rng.integers(0, 2, (200, 2)), columns=["a", "b"])
    summary = fit_table(
        run_cli, table.assign(y=table.a ^ table.b), "--set C=10 --set gamma=1 --json"
    )
    assert summary["scores"]["accuracy"] == 1
    assert summary["duplicate_rows"] == 0


def test_time_is_a_feature_unless_it_is_ignored(run_cli, rng):
    days = np.arange(60)
    table = pd.DataFrame({"day": np.datetime64("2024-01-01") + days, "x": rng.normal(size=60)})
    options = "--time day --kernel linear --set alpha=1e-6 --json"
    summary = fit_table(run_cli, table.assign(y=days + table.x), options)
    assert summary["columns"]["day"] == "date"
    assert summary["scores"]["r2"] > 0.999
    assert run_cli("fit t.csv --target y --ignore day", options)["scores"]["r2"] < 0.9


def test_linear_baseline_has_an_effect_for_each_store(run_cli, rng):
    stores = np.arange(2100) % 20
    table = pd.DataFrame(
        {"Store": stores, "y": 10 * rng.normal(size=20)[stores] + rng.normal(size=2100)}
    )
    assert fit_table(run_cli, table, "--time-budget 0.1 --json")["linear"]["rmse"] < 1.1


def test_device_never_changes_the_model(run_cli, rng):
    pytest.importorskip("torch", reason="needs PyTorch")
    table = pd.DataFrame(rng.normal(size=(20, 2)), columns=["x", "y"])
    message = fit_table(run_cli, table, "--device torch:cpu", exit_code=1)
    assert "AutoKernelRegressor does not run on the device 'torch:cpu'" in message


def test_device_never_changes_the_approximation(rng):
    X = pd.DataFrame({"x": rng.normal(size=20)})
    model = GaussianProcessRegressor(device="cuda")
    with pytest.raises(ValueError, match="Vecchia, which does not run on 'cuda'"):
        approximate_if_large(model, 100_000, X, TableEncoder({"x": "number"}))


def test_execution_parameters_do_not_change_the_model(rng):
    table = pd.DataFrame(rng.normal(size=(20, 2)), columns=["x", "y"])
    model = TableModel("y", parameters={"device": "cpu", "cache_size": 500}, time_budget=0.01)
    assert type(model.fit(table).pipeline_[-1]).__name__ == "AutoKernelRegressor"


def test_large_scores_are_separated_by_spaces(run_cli, rng):
    table = pd.DataFrame({"x": rng.normal(size=20), "y": 1e11 * rng.normal(size=20)})
    lines = fit_table(run_cli, table, RIDGE_OPTIONS).splitlines()
    assert [len(line.split()) for line in lines if "rmse" in line] == [3]


def test_missing_labels_are_not_a_class(run_cli, rng):
    table = pd.DataFrame({"x": rng.normal(size=40), "y": ["yes", "no", "?", "NA"] * 10})
    options = "--set C=1 --set gamma=1 --json"
    assert fit_table(run_cli, table, options)["classes"] == ["NA", "no", "yes"]
    written_by_r = table.assign(x=["NA", *table.x[1:]])
    assert fit_table(run_cli, written_by_r, options)["classes"] == ["no", "yes"]
    continents = written_by_r.assign(y=["EU", "NA"] * 20)
    assert fit_table(run_cli, continents, options)["classes"] == ["EU", "NA"]


def test_predict_checks_the_whole_file_and_not_each_batch(run_cli, rng, monkeypatch):
    table = pd.DataFrame(rng.normal(size=(1500, 3)).round(2), columns=["a", "b", "y"])
    fit_table(run_cli, table[:30], RIDGE_OPTIONS, "-o m")
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTERS", 100)
    table.assign(b=table.b.where(table.index == 1499)).to_csv("late.csv", index=False)
    assert len(run_cli("predict m late.csv").splitlines()) == 1501
    table.assign(b=None).to_csv("empty.csv", index=False)
    assert "Column 'b' is empty in all 1,500 rows" in run_cli("predict m empty.csv", exit_code=1)
    assert len(run_cli("predict m empty.csv --skip-column-checks").splitlines()) == 1501
