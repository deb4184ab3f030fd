"""An exported graph equals its model on raw, distant, missing and empty input, or is rejected."""

import datetime
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import preprocessing
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import mercer
from mercer.tables import Reading, TableModel
from tests.io.onnx.test_export import assert_export_matches, run_onnx_file
from tests.learned_kernel.test_estimators import low_rank_route  # noqa: F401
from tests.oracles import assert_close

LEVELS = [
    *("50 m²", "İzmir", "Acme™", "no\u00a0break", "½ ﬁt", "20 ℃", "οδός", "ΟΔΌΣ", "Ⅻ", "①②"),
    *("e\u0301te\u0301", "Viê\u0323t", "ｶﾞｽ", "\u1112\u1161\u11ab", "𝐁𝐨𝐥𝐝", "Straße", "plain"),
]


@pytest.mark.parametrize("name", [None, "svr"])
def test_levels_match_in_every_spelling(name, rng, tmp_path):
    X = pd.DataFrame({"level": LEVELS * 8, "x": rng.normal(size=8 * len(LEVELS))})
    y = np.tile(np.arange(len(LEVELS)) * 10.0, 8) + X.x
    model = TableModel("y", model=name, parameters=name and {"C": 100, "gamma": 0.1})
    model.fit(X.assign(y=y), Reading(missing=["-99", "n°"]))
    forms = [unicodedata.normalize(form, x) for x in LEVELS for form in ("NFC", "NFD", "NFKC")]
    spellings = [*LEVELS, *forms, *map(str.upper, LEVELS), *map(str.lower, LEVELS)]
    spellings += ["\u3000plain\x85", "50 m3", "", "-99.0", "Ｎ°", "ｎ/ａ"]
    queries = pd.DataFrame({"level": spellings, "x": 0.0})
    mercer.export(model, tmp_path / "m.onnx")
    expected = model.predict(queries).prediction
    assert expected[: len(LEVELS)].nunique() == len(LEVELS)
    assert_close(run_onnx_file(tmp_path / "m.onnx", queries)["prediction"], expected, 1e-8)


def normalize_text(text):
    return pc.utf8_lower(unicodedata.normalize("NFKC", text)).as_py()


GRAPHEMES = [*"aAiIİıfﬁﬃⅡ12²⑫½⁄ ™tmΣσςßẞêệe가ガカ.(𝐀", "\u212a", "ｶﾞ", "I\u0307", "ê\u0323"]
GRAPHEMES += ["E\u0302\u0323", "\u1100\u1161\u11a8"]
TEXT_STRATEGY = st.lists(st.sampled_from(GRAPHEMES), max_size=6).map("".join)


@settings(max_examples=100)
@given(TEXT_STRATEGY, TEXT_STRATEGY)
def test_pattern_matches_strings_with_same_normal_form(text, other):
    from mercer.io.onnx.patterns import build_pattern

    pattern = f"^(?:{build_pattern(normalize_text(text))})$"
    matches = pc.match_substring_regex(pa.array([text, other]), pattern).to_pylist()
    assert matches == [True, normalize_text(other) == normalize_text(text)]


def test_max_abs_scaler_clips(rng, tmp_path):
    pytest.importorskip("sklearn", "1.8")
    X = rng.uniform(-9, 9, (50, 1))
    model = make_pipeline(
        preprocessing.MaxAbsScaler(clip=True), mercer.KernelRidge(kernel="linear")
    )
    assert_export_matches(model.fit(X, X[:, 0]), np.array([[50.0], [-50.0], [1.0]]), tmp_path)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1.7e9, 1e8)])
def test_k_means_distances_are_finite_at_the_centers(offset, scale, rng, tmp_path):
    X = offset + scale * rng.normal(size=(60, 2))
    model = make_pipeline(KMeans(9, random_state=0), mercer.SVR()).fit(X, X[:, 0] > offset)
    assert_export_matches(model, np.vstack([X, model[0].cluster_centers_]), tmp_path, 1e-6)


@pytest.mark.parametrize("distribution", ["uniform", "normal"])
def test_quantile_transformer_handles_ties(distribution, rng, tmp_path):
    X = np.c_[rng.lognormal(size=99), rng.integers(0, 4, 99)]
    model = preprocessing.QuantileTransformer(n_quantiles=20, output_distribution=distribution)
    model.fit(X)
    mercer.export(model, tmp_path / "m.onnx")
    queries = np.vstack([X, X + 0.1, 9 * X - 5, [np.nan, 1]])
    features = run_onnx_file(tmp_path / "m.onnx", queries)["features"]
    np.testing.assert_allclose(features, model.transform(queries), rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("step", "kernel"),
    [
        (preprocessing.FunctionTransformer(np.log), "rbf"),
        (preprocessing.MinMaxScaler(), mercer.kernels.ChiSquared()),
    ],
)
def test_steps_with_a_bounded_domain_are_exported(step, kernel, rng, tmp_path):
    X = rng.lognormal(size=(40, 6)) * [1e-3, 0.01, 0.3, 7, 900, 1e6]
    assert_export_matches(
        make_pipeline(step, mercer.SVR(kernel=kernel)).fit(X, X[:, 3]), X, tmp_path
    )


def test_k_means_that_loses_its_precision_is_rejected(rng, tmp_path):
    X = 1.7e9 + rng.normal(size=(60, 2))
    model = make_pipeline(KMeans(3, random_state=0), mercer.SVR()).fit(X, np.arange(60))
    with pytest.raises(ValueError, match="this KMeans: its graph's outputs differ"):
        mercer.export(model, tmp_path / "m.onnx")


@pytest.mark.parametrize("has_imputer", [False, True])
def test_empty_string_beside_missing_values_is_rejected(has_imputer, tmp_path):
    X = pd.DataFrame({"level": ["a", "a", "", np.nan] * 5})
    steps = [SimpleImputer(strategy="most_frequent")] * has_imputer
    model = make_pipeline(*steps, preprocessing.OneHotEncoder(), mercer.SVR()).fit(
        X, np.arange(20) % 4
    )
    with pytest.raises(ValueError, match="this Pipeline" if has_imputer else "column 'level'"):
        mercer.export(model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "model",
    [
        mercer.SVC(),
        mercer.SVR(),
        make_pipeline(preprocessing.StandardScaler(), mercer.OneClassSVM()),
    ],
)
def test_graph_fails_on_values_that_model_rejects(model, value, wine, tmp_path):
    mercer.export(clone(model).fit(*wine), tmp_path / "m.onnx")
    X = wine[0][:3].copy()
    X[1, 2] = value
    with pytest.raises(Exception, match="does not accept NaN or infinity"):
        run_onnx_file(tmp_path / "m.onnx", X)


def test_histogram_kernel_fails_on_negative_values(wine, tmp_path):
    mercer.export(
        mercer.SVC(kernel=mercer.kernels.ChiSquared()).fit(abs(wine[0]), wine[1]),
        tmp_path / "m.onnx",
    )
    with pytest.raises(Exception, match="does not accept negative values"):
        run_onnx_file(tmp_path / "m.onnx", wine[0])


def test_local_expansions_accept_empty_batch(low_rank_route, rng, tmp_path):  # noqa: F811
    X = rng.uniform(0, 9, (2400, 2))
    model = mercer.AutoKernelRegressor().fit(X, np.sin(2.5 * X).prod(axis=1) + X.sum(axis=1))
    mercer.export(model, tmp_path / "m.onnx")
    assert run_onnx_file(tmp_path / "m.onnx", X[:0])["prediction"].shape == (0,)


def test_outputs_avoid_the_names_of_all_columns(rng, tmp_path):
    X = pd.DataFrame(rng.normal(size=(30, 2)), columns=["prediction", "output_prediction"])
    columns = make_column_transformer((preprocessing.StandardScaler(), list(X)))
    model = make_pipeline(columns, mercer.SVR()).fit(X, X.prediction)
    mercer.export(model, tmp_path / "m.onnx")
    assert_close(
        run_onnx_file(tmp_path / "m.onnx", X)["output_output_prediction"], model.predict(X), 1e-9
    )


class ClippedSVR(mercer.SVR):
    def predict(self, X):
        return super().predict(np.clip(X, -9, 9))


class DoubledPipeline(type(make_pipeline(mercer.SVR()))):
    def predict(self, X):
        return 2 * super().predict(X)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ClippedSVR(kernel="linear"), "beyond the range of its training data"),
        (DoubledPipeline([("svr", mercer.SVR())]), "this DoubledPipeline"),
        (make_pipeline(LinearDiscriminantAnalysis(), mercer.SVC()), "Analysis as a transformer"),
    ],
)
def test_graph_that_differs_from_model_is_rejected(model, message, wine, tmp_path):
    with pytest.raises(ValueError, match=message):
        mercer.export(clone(model).fit(*wine), tmp_path / "m.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("labels", [[False, True], [3, 10], [1.0, 2.0], ["No", "Yes"]], ids=str)
@pytest.mark.parametrize("name", [None, "logistic"])
def test_table_model_with_times_keeps_label_type(name, labels, rng, tmp_path):
    hours = rng.integers(0, 24, 80)
    X = pd.DataFrame({"at": [datetime.time(hour, 30) for hour in hours], "x": rng.normal(size=80)})
    model = TableModel("y", model=name, parameters=name and {"C": 1, "gamma": 0.1})
    model.fit(X.assign(y=np.take(labels, hours // 12)))
    mercer.export(model, tmp_path / "m.onnx")
    outputs = run_onnx_file(tmp_path / "m.onnx", X.assign(at=hours + 0.5))
    assert outputs["label"].tolist() == model.predict(X).prediction.tolist()
