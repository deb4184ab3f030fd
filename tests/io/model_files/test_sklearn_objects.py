"""scikit-learn's objects in model files."""

import datetime
import io
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import config_context, model_selection, preprocessing
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import FeatureAgglomeration
from sklearn.compose import (
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.decomposition import TruncatedSVD
from sklearn.ensemble import StackingClassifier
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer
from sklearn.feature_selection import SelectKBest, chi2
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.impute._iterative import IterativeImputer  # experimental before 1.10
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import fbeta_score, make_scorer
from sklearn.pipeline import make_pipeline
from sklearn.random_projection import SparseRandomProjection

import mercer
from tests.io.model_files.test_archive import save_and_load


@pytest.fixture
def table(rng):
    words = [f"w{i}" for i in range(300)]
    X = pd.DataFrame(
        {"x": rng.normal(size=60), "z": rng.normal(size=60), "n": rng.integers(0, 9, 60)}
    )
    X["level"] = rng.choice(list("abc"), 60)
    X["text"] = [" ".join(rng.choice(words, 9)) for _ in X.x]
    X.loc[::7, "z"] = np.nan
    X.loc[::9, "level"] = None
    return X, (X.x > 0).astype(int)


def build_column_transformer():
    numbers = make_pipeline(SimpleImputer(add_indicator=True), preprocessing.StandardScaler())
    text = TfidfVectorizer(stop_words=list(ENGLISH_STOP_WORDS), ngram_range=(1, 2))
    return make_column_transformer(
        (numbers, pd.Index(["x", "z"], object)),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["level"]),
        (make_pipeline(text, SelectKBest(chi2, k=50), TruncatedSVD(3)), "text"),
        remainder="passthrough",
    )


def build_data_frame_pipeline():
    """Return a pipeline whose later steps need the names of the columns."""
    first = make_column_transformer(
        (KNNImputer(), make_column_selector(dtype_include=np.number)),
        (preprocessing.OrdinalEncoder(encoded_missing_value=-1), ["level"]),
        verbose_feature_names_out=False,
    )
    last = make_column_transformer((mercer.KernelPCA(2), ["x", "z"]))
    steps = first, preprocessing.MinMaxScaler(), last, mercer.SVC()
    return make_pipeline(*steps).set_output(transform="pandas")


F2_SCORER = make_scorer(fbeta_score, beta=2)
REPEATED_CV = model_selection.RepeatedKFold(n_splits=2, n_repeats=2)
ESTIMATOR_FACTORIES = {
    "columns": lambda: mercer.SVC(probability=True),
    "sigmoid": lambda: CalibratedClassifierCV(mercer.SVC(), cv=2),
    "isotonic": lambda: CalibratedClassifierCV(
        mercer.SVC(), method="isotonic", cv=2, ensemble=False
    ),
    "search": lambda: mercer.KernelSearchCV(mercer.SVC(), {"C": [1, 2]}, REPEATED_CV, F2_SCORER),
    "grid": lambda: model_selection.GridSearchCV(
        mercer.SVC(), {"C": [1]}, cv=REPEATED_CV, scoring="roc_auc"
    ),
    "stack": lambda: StackingClassifier([("a", mercer.SVC()), ("b", mercer.LSSVC())], cv=2),
    "target": lambda: TransformedTargetRegressor(
        mercer.SVR(), func=np.log1p, inverse_func=np.expm1
    ),
}


@pytest.mark.parametrize("name", [*ESTIMATOR_FACTORIES, "frames"])
def test_realistic_pipelines_round_trip(name, table, tmp_path):
    if name == "frames":
        model = build_data_frame_pipeline()
    else:
        model = make_pipeline(build_column_transformer(), ESTIMATOR_FACTORIES[name]())
    model.fit(*table)
    loaded = save_and_load(model, tmp_path)
    for method in ("predict", "predict_proba", "decision_function"):
        if hasattr(model, method):
            actual = getattr(loaded, method)(table[0])
            expected = getattr(model, method)(table[0])
            np.testing.assert_array_equal(actual, expected, strict=True)
    assert loaded.score(*table) == model.score(*table)
    assert loaded.fit(*table).score(*table) > 0.5


def test_splitters_round_trip(tmp_path):
    splitters = [
        model_selection.StratifiedGroupKFold(2),
        model_selection.RepeatedStratifiedKFold(n_splits=2, random_state=0),
        model_selection.GroupShuffleSplit(random_state=0),
        model_selection.LeavePOut(2),
        model_selection.LeavePGroupsOut(2),
        model_selection.PredefinedSplit([0, 1, 2] * 2),
    ]
    loaded_splitters = save_and_load(splitters, tmp_path)
    y = np.arange(6) % 2
    for pair in zip(splitters, loaded_splitters, strict=True):
        groups = [np.arange(6) // 2] * ("Group" in repr(pair[0]))
        np.testing.assert_equal(*(list(cv.split(y, y, *groups)) for cv in pair))


def double_values(X):
    return 2 * X


@pytest.mark.parametrize("function", [lambda X: X, double_values, print])
def test_user_function_is_rejected(function, tmp_path):
    with pytest.raises(ValueError, match="holds no code"):
        mercer.save(
            make_pipeline(preprocessing.FunctionTransformer(function), mercer.SVC()), tmp_path / "m"
        )


@pytest.mark.parametrize(
    ("edit_schema", "compression", "message"),
    [
        (lambda text: text.replace("log1p", "save"), zipfile.ZIP_STORED, "save, which could run"),
        (
            lambda text: text + " " * 10**6,
            zipfile.ZIP_DEFLATED,
            "declares more data than it contains",
        ),
        (lambda text: text[:99], zipfile.ZIP_STORED, "is damaged"),
    ],
)
def test_edited_skops_archive_is_rejected(edit_schema, compression, message, tmp_path):
    mercer.save(preprocessing.FunctionTransformer(np.log1p), path := tmp_path / "m")
    with zipfile.ZipFile(path) as outer, zipfile.ZipFile(outer.open("arrays/0")) as inner:
        manifest = json.loads(outer.read("manifest.json"))
        schema = inner.read("schema.json")
    with zipfile.ZipFile(data := io.BytesIO(), "w", compression) as inner:
        inner.writestr("schema.json", edit_schema(schema.decode()))
    manifest["model"]["archive"]["shape"] = [len(data.getvalue())]
    with zipfile.ZipFile(path, "w") as outer:
        outer.writestr("manifest.json", json.dumps(manifest))
        outer.writestr("arrays/0", data.getvalue())
    with pytest.raises(ValueError, match=message):
        mercer.load(path)


@pytest.mark.parametrize(
    "step",
    [
        IterativeImputer(),
        preprocessing.SplineTransformer(),
        preprocessing.SplineTransformer(extrapolation="periodic", sparse_output=True),
        SparseRandomProjection(2, density=1),
        FeatureAgglomeration(),
        SimpleImputer(missing_values=pd.NA),
    ],
    ids=repr,
)
def test_transformers_with_private_state_round_trip(step, wine, tmp_path):
    X = wine[0][:, :3]
    y = wine[1]
    model = make_pipeline(clone(step), mercer.SVR()).fit(X, y)
    np.testing.assert_array_equal(
        save_and_load(model, tmp_path).predict(2 * X), model.predict(2 * X)
    )


@pytest.mark.parametrize(
    "model",
    [
        model_selection.RandomizedSearchCV(
            mercer.SVC(),
            {"C": stats.loguniform(1, 9), "degree": stats.randint(low=1, high=3)},
            n_iter=2,
        ),
        model_selection.HalvingGridSearchCV(mercer.SVC(), {"C": [1, 2]}, cv=2),
        model_selection.TunedThresholdClassifierCV(mercer.SVC(), cv=2),
        make_pipeline(mercer.KernelPCA(2), TweedieRegressor(power=1.5)),
        mercer.GaussianProcessRegressor(1.0 * RBF() + WhiteKernel()),
        mercer.GaussianProcessRegressor(None),
        mercer.GaussianProcessClassifier(1.0 * RBF(), optimizer=None),
        mercer.SVC(kernel=RBF(2.0)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_searches_and_kernels_round_trip(model, wine, tmp_path):
    X = wine[0][::3, :3]
    y = (wine[1][::3] > 0) * 1
    model = clone(model)
    if "random_state" in model.get_params():
        model.set_params(random_state=0)
    loaded = save_and_load(model.fit(X, y), tmp_path)
    np.testing.assert_array_equal(loaded.predict(X + 0.1), model.predict(X + 0.1))
    np.testing.assert_array_equal(loaded.fit(X, y).predict(X + 0.1), model.predict(X + 0.1))


def test_custom_distribution_is_rejected(tmp_path):
    histogram = stats.rv_histogram(([1, 2], [0, 1, 2]), name="norm")()
    with pytest.raises(ValueError, match="only the named distributions"):
        mercer.save(
            model_selection.RandomizedSearchCV(mercer.SVC(), {"C": histogram}), tmp_path / "model"
        )


@pytest.mark.parametrize(
    "levels",
    [
        [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)],
        [datetime.time(9), datetime.time(17)],
        [pd.Timestamp("2020-01-01", tz="UTC"), pd.Timestamp("2021-01-01", tz="UTC")],
        [pd.Period("2020Q1"), pd.Period("2020Q2")],
    ],
    ids=lambda levels: type(levels[0]).__name__,
)
def test_date_categories_keep_their_type(levels, tmp_path):
    X = np.array(levels, object)[:, None]
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(X)
    np.testing.assert_array_equal(save_and_load(encoder, tmp_path).transform(X), np.eye(2))


def test_metadata_requests_round_trip(wine, rng, tmp_path):
    weights = rng.uniform(0.1, 9, len(wine[1]))
    with config_context(enable_metadata_routing=True):
        model = make_pipeline(
            preprocessing.StandardScaler().set_fit_request(sample_weight=False),
            preprocessing.SplineTransformer().set_fit_request(sample_weight=False),
            mercer.SVR().set_fit_request(sample_weight="importance"),
        )
        loaded = save_and_load(model.fit(*wine), tmp_path).fit(*wine, importance=weights)
    features = model[:-1].transform(wine[0])
    expected = mercer.SVR().fit(features, wine[1], weights).predict(features)
    np.testing.assert_array_equal(loaded.predict(wine[0]), expected)


def test_placeholder_keeps_its_stored_name(tmp_path):
    """The name is part of the file format, so it must not follow the class when that moves."""
    mercer.save(CalibratedClassifierCV(mercer.SVC()), path := tmp_path / "model")
    with zipfile.ZipFile(path) as outer, zipfile.ZipFile(outer.open("arrays/0")) as inner:
        node = json.loads(inner.read("schema.json"))["content"]["content"]["estimator"]
    assert (node["__module__"], node["__class__"]) == ("mercer.io.foreign", "Part")


def test_reference_cycle_is_rejected(tmp_path):
    model = mercer.SVC()
    model.parent_ = model
    with pytest.raises(ValueError, match="contains itself"):
        mercer.save(model, tmp_path / "model")
