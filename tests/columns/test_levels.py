"""Which spellings are one level, in the learned kernel, the table encoder and their exports."""

import numpy as np
import pandas as pd
import pytest

import mercer
from mercer.tables import Reading, TableEncoder, TableModel

RIDGE_PARAMETERS = {"alpha": 1e-6, "gamma": 1}


@pytest.mark.parametrize(
    ("spellings", "n_levels"),
    [
        (["AA", "Aa", "aa"], 3),
        (["AA", "Aa", "aa", "unknown", "Unknown", "NA"], 5),
        (["AABB", "AaBb", "aabb", "AAbb"], 4),
        (["A/A", "A/a", "a/a"], 3),
        (["mW", "MW", "GWh"], 3),
        (["mWh", "MWh"], 2),
        (["CO", "Co", "Ni"], 3),
        (["Yes", "yes", "YES", "No", "no"], 2),
        (["Y", "y", "N", "n"], 2),
        (["iPad", "ipad", "IPAD", "Bank of X", "bank of x"], 2),
    ],
)
def test_case_separates_codes_but_not_words(spellings, n_levels):
    column_types = {"g": "category"}
    typed = Reading().typed(pd.DataFrame({"g": spellings}), column_types)
    encoded = TableEncoder(column_types).fit_transform(typed)
    assert encoded.shape[1] == n_levels
    assert (encoded.sum(axis=1) == 1).all()


@pytest.mark.parametrize("n_rows", [30, 3000])
def test_genotypes_are_not_a_constant_column(n_rows):
    assert Reading().kind(pd.Series(np.resize(["AA", "Aa", "aa"], n_rows))) == "category"
    assert Reading().kind(pd.Series(np.resize(["Yes", "yes", "YES"], n_rows))) == "constant"


def test_learned_kernel_finds_the_effects_of_genotypes():
    X = pd.DataFrame({"g": ["AA", "Aa", "aa"] * 20, "day": np.arange(60.0)})
    y = np.resize([0.0, 1.0, 2.0], 60)
    np.testing.assert_allclose(mercer.AutoKernelRegressor().fit(X, y).predict(X), y, atol=0.05)


def fit_levels(model_name, effects):
    X = pd.DataFrame({"g": np.resize(np.array(list(effects), object), 60)})
    X["noise"] = np.random.default_rng(0).normal(size=60)
    y = X["g"].map(effects).astype(float)
    if model_name == "learned":
        return mercer.AutoKernelRegressor(kinds={"g": "category"}).fit(X, y)
    model = TableModel(
        "y",
        task="regression",
        parameters=RIDGE_PARAMETERS,
        kinds={"g": "category"},
        ignore=["noise"],
    )
    return model.fit(X.assign(y=y))


def predict_levels(model, values):
    return np.ravel(model.predict(pd.DataFrame({"g": values, "noise": 0.0})))


@pytest.mark.parametrize("model_name", ["learned", "table"])
def test_levels_match_in_a_saved_model_and_in_onnx(model_name, tmp_path):
    effects = {"AA": 10, "Aa": 20, "aa": 30, "Yes": 40, "True": 50, "007": 60}
    mercer.save(fit_levels(model_name, effects), tmp_path / "model")
    model = mercer.load(tmp_path / "model")
    expected = effects | {"YES": 40, "1": 50, "7": 60, "7.0": 60}
    for spelling, effect in expected.items():
        assert predict_levels(model, [spelling]) == pytest.approx(effect, abs=1)
    assert predict_levels(model, ["aA"]) == pytest.approx(predict_levels(model, ["unseen"]))

    onnxruntime = pytest.importorskip("onnxruntime")
    mercer.export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    spellings = [*expected, "aA", " Aa ", "unseen"]
    columns = {"g": np.array(spellings, object)[:, None], "noise": np.zeros((len(spellings), 1))}
    feed = {node.name: columns[node.name] for node in session.get_inputs()}
    exported = session.run(["prediction"], feed)[0].ravel()
    np.testing.assert_allclose(exported, predict_levels(model, spellings), rtol=1e-9)


def test_genotype_labels_stay_distinct_beside_a_word(rng):
    table = pd.DataFrame({"x": rng.normal(size=40), "y": ["AA", "Aa", "aa", "failed"] * 10})
    model = TableModel("y", model="lssvc", parameters={"C": 1, "gamma": 1}).fit(table)
    assert model.pipeline_.classes_.tolist() == ["AA", "Aa", "aa", "failed"]
