"""ONNX Runtime reproduces the outputs of exported models."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import preprocessing
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import mercer
from mercer import kernels
from mercer.cli import main
from mercer.learned_kernel.terms import LevelEffects, LocalExpansions
from mercer.tables import Reading, TableModel
from tests.base.test_common import MODELS
from tests.kernels.test_vector import Cauchy
from tests.learned_kernel.test_estimators import low_rank_route  # noqa: F401
from tests.oracles import assert_close

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
METHOD_OF_OUTPUT = {
    "label": "predict",
    "prediction": "predict",
    "probabilities": "predict_proba",
    "scores": "decision_function",
    "features": "transform",
}
NYSTROEM = mercer.Nystroem(n_components=9)
FOURIER = mercer.RandomFourierFeatures(10)
MORE_MODELS = [
    mercer.SVC(probability=True, decision_function_shape="ovo"),
    mercer.SVC(probability=True, multiclass="ovr", approximation=FOURIER),
    mercer.SVR(epsilon=99),
    mercer.SVDD(kernel="linear"),
    mercer.SVDD(approximation=FOURIER),
    mercer.KernelRidge(approximation=NYSTROEM),
    mercer.KernelRidgeCV(),
    mercer.GaussianProcessRegressor(),
    mercer.GaussianProcessClassifier(kernels.RBF(0.3), optimizer=None, multi_class="one_vs_one"),
    mercer.RandomFourierFeatures(9),
    mercer.ReducedSet(mercer.SVC(), 9),
    mercer.MKLClassifier(),
    mercer.MKLRegressor(),
    mercer.KernelSearchCV(
        make_pipeline(preprocessing.StandardScaler(), mercer.SVC()), {"svc__C": [1]}, 2
    ),
    mercer.AutoKernelClassifier(),
    mercer.AutoKernelRegressor(),
]


def run_onnx_file(path, X):
    """Run the ONNX file at `path` on a matrix or data frame `X`. Return its outputs by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)

    def select_input(node):
        if node.name == "X":
            return X.toarray() if sparse.issparse(X) else np.asarray(X, np.float64)
        if "string" in node.type:
            return X[[node.name]].astype(object).fillna("").astype(str).to_numpy(object)
        return np.array(X[node.name].tolist(), np.float64).reshape(len(X), -1)

    values = session.run(None, {node.name: select_input(node) for node in session.get_inputs()})
    return {node.name: value for node, value in zip(session.get_outputs(), values, strict=True)}


def assert_export_matches(model, X, tmp_path, tolerance=1e-8):
    """Export `model`, compare node graph output on `X` with its method, and return the outputs."""
    mercer.export(model, path := tmp_path / "m.onnx")
    onnx.checker.check_model(path, full_check=True)
    outputs = run_onnx_file(path, X)
    for name, actual in outputs.items():
        expected = getattr(model, METHOD_OF_OUTPUT[name])(X)
        assert actual.shape == expected.shape
        if name == "label":
            assert actual.tolist() == expected.tolist()
        else:
            assert_close(actual, expected, tolerance)
    return outputs


EXPORTABLE = MODELS + MORE_MODELS


@pytest.mark.parametrize("classes", [["no", "yes"], [5, -1, 2, 9]], ids=len)
@pytest.mark.parametrize("model", EXPORTABLE, ids=repr)
def test_estimator_matches_its_graph(model, classes, rng, tmp_path):
    if len(classes) > 2 and not is_classifier(model):
        pytest.skip("has no classes")
    X, X_test = rng.normal(size=(2, 48, 3)) + 1.7e9 * (getattr(model, "kernel", "") != "linear")
    y = X[:, 0].argsort().argsort() * len(classes) // 48
    model = clone(model).fit(X, np.array(classes)[y] if is_classifier(model) else y)
    available_methods = {name for name in METHOD_OF_OUTPUT.values() if hasattr(model, name)}
    assert {
        METHOD_OF_OUTPUT[name] for name in assert_export_matches(model, X_test, tmp_path)
    } == available_methods


@pytest.mark.parametrize("n_classes", [2, 3])
def test_weighted_classifier_takes_labels_from_scores(rng, tmp_path, n_classes):
    y = np.arange(90) % n_classes
    X = rng.normal(size=(90, 2)) + y[:, None] / 2
    model = mercer.SVC(probability=True, class_weight={0: 3}).fit(X, y)
    outputs = assert_export_matches(model, X, tmp_path)
    assert (outputs["label"] != outputs["probabilities"].argmax(axis=1)).any()


def test_every_estimator_is_exported_or_rejected(rng, tmp_path):
    X = rng.normal(size=(30, 1))
    exportable_types = {type(model) for model in EXPORTABLE}
    for name in mercer.__all__:
        if hasattr(cls := getattr(mercer, name), "fit") and cls not in exportable_types:
            with pytest.raises(ValueError, match=f"does not support this {name}"):
                mercer.export(cls().fit(X, (X[:, 0] > 0) * 1), tmp_path / "m.onnx")


class LogarithmicKernel(kernels.Manhattan):
    def prepare_samples(self, X):
        return np.log1p(super().prepare_samples(X))

    def profile(self, t):
        return np.where(t < 1, 1 - np.sin(t * (np.pi / 2)), 0.0)


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.RBF([1, 2, 3]),
        kernels.Laplacian() * kernels.Periodic(period=0.7) + 0.5,
        kernels.Matern(0.5).on([0, 2]) + kernels.Linear().on(1),
        kernels.Matern(2.5) ** 2 + kernels.RationalQuadratic(alpha=0.3),
        kernels.Polynomial(2.5) + kernels.ExponentialDot().normalized(),
        kernels.Polynomial(2, coef0=0).normalized()
        + 2 * kernels.Linear().on([1])
        + kernels.Polynomial()
        + 1,
        kernels.ChiSquared() + kernels.Intersection().normalized(),
        kernels.Tanimoto() + kernels.MinMax().normalized(),
        kernels.ANOVA(3),
        (kernels.RBF().on([1]) + kernels.Linear().on([0])).on([2, 0]),
        Cauchy(),
        LogarithmicKernel(),
    ],
    ids=repr,
)
def test_composite_and_user_kernels_are_exported(kernel, rng, tmp_path):
    X, X_test = rng.random((2, 60, 3))
    X_test[:5] = X[:5]
    X_test[5] = 0
    for model in (mercer.LSSVR(kernel=kernel), mercer.SVDD(kernel=kernel)):
        output = "prediction" if isinstance(model, mercer.LSSVR) else "scores"
        mercer.export(model.fit(X, X[:, 0]), tmp_path / "m.onnx")
        assert_close(
            run_onnx_file(tmp_path / "m.onnx", X_test)[output],
            getattr(model, METHOD_OF_OUTPUT[output])(X_test),
            1e-9,
        )


def test_distant_clusters_several_targets_and_sparse_rows_are_exported(rng, tmp_path):
    X = rng.normal(size=(300, 4)) + 1e9 * rng.integers(0, 3, (300, 1))
    assert_export_matches(
        mercer.KernelRidge(gamma=0.3).fit(X[:200], rng.normal(size=(200, 2))), X, tmp_path
    )
    X = sparse.random_array((50, 400), density=0.05, rng=rng).tocsr()
    for kernel in ("rbf", "linear"):
        assert_export_matches(
            mercer.SVC(kernel=kernel).fit(X[:30], np.arange(30) % 3), X[30:], tmp_path
        )


def test_calibrated_classifier_and_empty_batch_are_supported(wine, tmp_path):
    assert_export_matches(
        CalibratedClassifierCV(mercer.SVC(), cv=2).fit(wine[0], wine[1] > 0),
        wine[0],
        tmp_path,
        1e-6,
    )
    mercer.export(mercer.SVR().fit(*wine), tmp_path / "m.onnx")
    assert run_onnx_file(tmp_path / "m.onnx", wine[0][:0])["prediction"].shape == (0,)


def test_libsvm_model_is_exported(wine, tmp_path):
    mercer.export(mercer.SVC().fit(*wine), tmp_path / "m.model")
    assert_export_matches(mercer.load(tmp_path / "m.model"), wine[0], tmp_path)


@pytest.fixture
def table(rng):
    X = pd.DataFrame({"x": rng.normal(size=160), "z": rng.gamma(2, size=160)})
    X["n"] = rng.integers(0, 4, 160)
    X["label"] = rng.choice(["A (b)", "É", "3", "d"], 160)
    y = X.x + (X.label == "3") + X.n % 2 + 0.1 * rng.normal(size=160)
    X.loc[::7, "z"] = np.nan
    X.loc[::9, "label"] = None
    X.loc[150:, "label"] = "new"
    return X, y


def test_data_frame_pipeline_is_exported(table, tmp_path):
    X = table[0].rename(columns={"label": "level"})
    y = table[1]
    logarithm = preprocessing.FunctionTransformer(np.log1p)
    one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", drop="first")
    unknown = {"handle_unknown": "use_encoded_value", "unknown_value": -1}
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=True), logarithm), ["z"]),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), one_hot), ["level"]),
        (preprocessing.OrdinalEncoder(encoded_missing_value=9, **unknown), ["level", "n"]),
        (preprocessing.TargetEncoder(), ["n"]),
        remainder="passthrough",
    )
    model = TransformedTargetRegressor(mercer.SVR(), func=np.arcsinh, inverse_func=lambda t: 2 * t)
    model.check_inverse = False
    scalers = preprocessing.RobustScaler(), PCA(5), preprocessing.MinMaxScaler()
    for last_steps in ([model], [mercer.Nystroem(n_components=9), Ridge()]):
        with pytest.warns(UserWarning, match="unknown categories"):
            assert_export_matches(
                make_pipeline(columns, *scalers, *last_steps).fit(X[:120], y[:120]), X, tmp_path
            )


@pytest.mark.parametrize(
    ("name", "is_classification"), [(None, False), (None, True), ("svc", True)]
)
def test_command_line_exports_table_model(
    name, is_classification, table, tmp_path, monkeypatch, rng
):
    monkeypatch.chdir(tmp_path)
    X, y = table
    X["on"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.uniform(0, 900, 160), "D").round("s")
    X["v"] = list(rng.normal(size=(160, 3)))
    y = np.where(y > 1, "high", np.where(y > 0, "middle", "low")) if is_classification else y
    parameters = name and {"C": 1, "gamma": 0.1}
    model = TableModel("y", model=name, parameters=parameters)
    model.fit(X.assign(y=y)[:120], Reading(missing=["-99", "unknown"]))
    mercer.save(model, "saved")
    assert main(["export", "saved", "-o", "m.onnx"]) == 0
    X.loc[1:5, "label"] = ["3.0", "N/A", " é ", "a (B)", "Unknown"]
    X.loc[6:7, "x"] = [1e3, -99]
    days = (X.on - pd.Timestamp(0)) / pd.Timedelta(days=1)
    actual = run_onnx_file("m.onnx", X.assign(on=days))
    expected = model.predict(X, probabilities=is_classification)
    if is_classification:  # a column has the name of an output
        assert actual["output_label"].tolist() == expected.prediction.tolist()
        assert_close(actual["output_probabilities"], expected.iloc[:, 1:].to_numpy(), 1e-8)
    else:
        assert_close(actual["prediction"], expected.prediction, 1e-8)


def test_local_expansions_and_level_effects_are_exported(low_rank_route, rng, tmp_path):  # noqa: F811
    X = pd.DataFrame(rng.uniform(0, 9, (2400, 2)), columns=["a", "b"])
    X["shop"] = [f"Shop {i}" for i in rng.integers(0, 300, 2400)]
    y = np.sin(2.5 * X.a) * np.sin(2.5 * X.b) + X.a + X.b + X.shop.str[-1].astype(int) / 9
    model = mercer.AutoKernelRegressor(kinds={"shop": "category"}).fit(X[50:], y[50:])
    assert {LevelEffects, LocalExpansions} <= {
        type(term) for component in model.learned_.components for term in component.terms
    }
    assert_export_matches(model, X[:50], tmp_path, 1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_skl2onnx_converts_a_pipeline(dtype, wine):
    skl2onnx = pytest.importorskip("skl2onnx")
    X, y = wine
    mercer.io.register_with_skl2onnx()
    for last in (mercer.SVC(probability=True), mercer.SVR()):
        model = make_pipeline(preprocessing.StandardScaler(), mercer.KernelPCA(3), last).fit(X, y)
        data = skl2onnx.to_onnx(model, X[:1].astype(dtype)).SerializeToString()
        actual = onnxruntime.InferenceSession(data).run(None, {"X": X.astype(dtype)})[-1]
        assert actual.dtype == dtype
        expected = model.predict_proba(X) if is_classifier(last) else model.predict(X)[:, None]
        assert_close(actual, expected, 1e-5 if dtype == np.float32 else 1e-9)


class DoubledSVR(mercer.SVR):
    def predict(self, X):
        return 2 * super().predict(X)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (mercer.SVC(kernel=lambda A, B: A @ B.T), "the kernel Function"),
        (mercer.SVC(kernel="precomputed"), "the kernel Precomputed"),
        (mercer.SVC(kernel=kernels.Matern(0.7)), r"Matern.*the function kv"),
        (mercer.SpectralClustering(2), "this SpectralClustering"),
        (DoubledSVR(), "this DoubledSVR: its graph's outputs differ"),
        (mercer.SVC(kernel=kernels.Spectrum(2)), "the kernel Spectrum"),
        (make_pipeline(TfidfVectorizer(), mercer.SVC()), "a TfidfVectorizer"),
    ],
)
def test_unsupported_model_is_rejected_by_name(model, message, rng, tmp_path):
    X = np.corrcoef(rng.normal(size=(12, 30)))
    X = ["aa bb", "cc dd"] * 6 if "Spectrum" in message or "Tfidf" in message else X
    with pytest.raises(ValueError, match=message):
        mercer.export(model.fit(X, np.arange(12) % 2), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
