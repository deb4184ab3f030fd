"""A file from another scikit-learn release gives its old outputs, or names the version it needs.

Mercer 0.3.0 wrote the frozen files under scikit-learn 1.7.2. Their outputs.json has, for each one,
samples, a method, and that method's output at saving time.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import mercer
from tests.oracles import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

FILE_DIRECTORY = Path(__file__).parent / "version-2" / "scikit-learn-1.7.2"
CASES = json.loads((FILE_DIRECTORY / "outputs.json").read_text())
#: The files that scikit-learn 1.10 cannot run, and the reason in each error message.
INCOMPATIBLE = {
    "calibrated-probabilities": "CalibratedClassifierCV: its calibrators",
    "one-vs-rest": "LogisticRegression: its probabilities are one-vs-rest",
    "PassiveAggressiveRegressor": "PassiveAggressiveRegressor",
}


def save_as_old_release(model, path):
    """Save `model`, marked as written by scikit-learn 1.6.1."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sklearn.base.__version__", "1.6.1")
        mercer.save(model, path)


@pytest.mark.parametrize("name", sorted(CASES.keys() - INCOMPATIBLE.keys()))
def test_compatible_file_gives_recorded_output(name):
    case = CASES[name]
    model = mercer.load(FILE_DIRECTORY / f"{name}.mercer")
    assert_close(getattr(model, case["method"])(pd.DataFrame(case["X"])), case["output"], 1e-9)
    model.get_params()  # fails if a newer constructor parameter is missing


@pytest.mark.parametrize("name", INCOMPATIBLE)
def test_incompatible_file_names_required_version(name):
    pytest.importorskip("sklearn", "1.10")
    with pytest.raises(ValueError, match=rf"{INCOMPATIBLE[name]}.*Install scikit-learn==1\.7\.2"):
        mercer.load(FILE_DIRECTORY / f"{name}.mercer")


def test_missing_fitted_attribute_names_required_version(wine, tmp_path):
    model = make_pipeline(PCA(2), mercer.SVC()).fit(*wine)
    del model[0].mean_
    save_as_old_release(model, tmp_path / "model")
    with pytest.raises(ValueError, match=r"PCA: transform .*'mean_'.*scikit-learn==1\.6\.1"):
        mercer.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("step", "X"),
    [
        (TfidfVectorizer(), ["aa bb", "cc"]),
        (OneHotEncoder(), [["a"], ["b"]]),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder()), [["a"], ["b"]]),
        (FunctionTransformer(np.arctanh), [[0.1], [0.2]]),
    ],
    ids=["text", "levels", "imputed levels", "bounded domain"],
)
def test_invalid_trial_row_does_not_reject_model(step, X, tmp_path):
    X = X if isinstance(step, TfidfVectorizer | FunctionTransformer) else np.array(X, object)
    model = make_pipeline(step, mercer.SVC())
    save_as_old_release(model, tmp_path / "unfitted")
    save_as_old_release(model.fit(X, [0, 1]), tmp_path / "fitted")
    assert mercer.load(tmp_path / "unfitted").fit(X, [0, 1]).predict(X).tolist() == [0, 1]
    assert mercer.load(tmp_path / "fitted").predict(X).tolist() == [0, 1]


def test_untrusted_function_is_rejected_in_any_release(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("mercer.io.model_files.sklearn_objects._check_types", list)
        save_as_old_release(FunctionTransformer(json.dumps), tmp_path / "model")
    with pytest.raises(ValueError, match=r"json\.dumps, which could run code"):
        mercer.load(tmp_path / "model")
