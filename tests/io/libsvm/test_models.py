"""LIBSVM's model files. Tests that need its programs skip without them (Debian: libsvm-tools)."""

import re
import shutil
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.datasets import dump_svmlight_file
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mercer
from mercer import kernels
from mercer.cli import main
from tests.oracles import assert_close, compute_rbf

needs_libsvm = pytest.mark.skipif(not shutil.which("svm-train"), reason="needs LIBSVM's programs")
#: Three classes, out of order, with one support vector each.
MODEL_TEXT = """svm_type c_svc
kernel_type rbf
gamma 0.5
nr_class 3
total_sv 3
rho 0.1 0.2 0.3
label 7 -2 4
nr_sv 1 1 1
SV
1 2 1:1\x20
-1 3 2:1\x20
-2 -3 1:-1 2:-1\x20
"""
MODELS = [
    mercer.SVC(),
    mercer.SVC(kernel="linear"),
    mercer.SVC(kernel="poly", degree=2, coef0=1, probability=True),
    mercer.SVC(kernel=3 * kernels.RBF(), multiclass="ovr"),
    mercer.SVC(kernel="linear", approximation=mercer.Nystroem()),
    mercer.NuSVC(kernel="sigmoid", gamma=0.01, nu=0.7),
    mercer.ReducedSet(mercer.SVC(), 9),
    mercer.KernelSearchCV(mercer.LSSVC(), {"C": [1, 2]}, cv=2),
    mercer.KernelFisherDiscriminant(),
    mercer.SVR(),
    mercer.SVR(epsilon=99),
    mercer.NuSVR(kernel="linear"),
    mercer.KernelRidge(kernel="poly", fit_intercept=True),
    mercer.KernelRidge(approximation=mercer.Nystroem(n_components=9)),
    mercer.GaussianProcessRegressor(kernels.RBF(0.3), fixed="all"),
    mercer.OneClassSVM(),
    mercer.SVDD(),
]


def make_samples(rng, n_samples, n_classes):
    """Return samples with a fifth of their noise zeroed, and labels in descending order."""
    y = rng.integers(0, n_classes, n_samples)
    return rng.normal(size=(n_samples, 4)) * (rng.random((n_samples, 4)) < 0.8) + y[
        :, None
    ] / 2, 5 - 3 * y


def find_untied_rows(model, X_test):
    """Return a mask of the rows of `X_test` on which one class has the most votes."""
    if not is_classifier(model) or (scores := model.decision_function(X_test)).ndim == 1:
        return np.ones(len(X_test), bool)
    votes = np.sort(scores.round(), axis=1)
    return votes[:, -1] > votes[:, -2]


def run_svm_predict(directory, X_test, *options):
    """Run svm-predict. Return the labels and, with `options`, probabilities in label order."""
    dump_svmlight_file(X_test, np.zeros(len(X_test)), str(directory / "test"), zero_based=False)
    subprocess.run(
        ["svm-predict", "-q", *options, "test", "m.model", "out"], cwd=directory, check=True
    )
    if not options:
        return np.loadtxt(directory / "out")
    table = pd.read_csv(directory / "out", sep=" ")
    return table["labels"], table[sorted(table.columns[1:], key=int)].to_numpy()


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_exported_model_gives_same_predictions(model, n_classes, rng, tmp_path):
    X, y = make_samples(rng, 80, n_classes)
    X_test = make_samples(rng, 200, n_classes)[0]
    mercer.export(model := clone(model).fit(X, y), tmp_path / "m.model")
    loaded = mercer.load(tmp_path / "m.model")
    expected = model.predict(X_test)
    rows = slice(None) if getattr(model, "probability", False) else find_untied_rows(model, X_test)
    assert_close(loaded.predict(X_test)[rows], expected[rows], 1e-9)
    if getattr(model, "probability", False):
        assert_close(loaded.predict_proba(X_test), model.predict_proba(X_test), 1e-9)
        if shutil.which("svm-predict"):  # whose coupling stops early
            assert (
                abs(
                    run_svm_predict(tmp_path, X_test, "-b", "1")[1] - model.predict_proba(X_test)
                ).max()
                < 5e-3
            )
    elif shutil.which("svm-predict"):
        assert_close(run_svm_predict(tmp_path, X_test)[rows], expected[rows], 1e-9)


@needs_libsvm
@pytest.mark.parametrize("kernel", range(4))
@pytest.mark.parametrize(
    ("svm_type", "n_classes"), [(0, 2), (0, 5), (1, 3), (2, 2), (3, 5), (4, 5)]
)
def test_imported_model_matches_svm_predict(svm_type, n_classes, kernel, rng, tmp_path):
    X, y = make_samples(rng, 150, n_classes)
    X_test = np.c_[make_samples(rng, 300, n_classes)[0], rng.random(300)]
    dump_svmlight_file(X, y, str(tmp_path / "train"), zero_based=False)
    options = f"-q -s {svm_type} -t {kernel} -r 0.3 -g 0.2 -b {int(svm_type < 2)} train m.model"
    subprocess.run(["svm-train", *options.split()], cwd=tmp_path, check=True)
    mercer.save(mercer.load(tmp_path / "m.model"), tmp_path / "saved")
    mercer.export(model := mercer.load(tmp_path / "saved"), tmp_path / "again.model")
    if svm_type < 2:
        expected = run_svm_predict(tmp_path, X_test, "-b", "1")[1]
        assert abs(model.predict_proba(X_test) - expected).max() < 5e-3
        model.probability = False
    for rows in (
        X_test,
        X_test[:, :3],
    ):  # with a feature that the model lacks, and without one that it has
        expected = run_svm_predict(tmp_path, rows)
        for convert in (np.array, sparse.csr_matrix):
            assert_close(model.predict(convert(rows)), expected, 1e-9 * is_regressor(model))


def test_imported_model_matches_pairwise_formula(tmp_path, rng):
    (path := tmp_path / "any name").write_text(MODEL_TEXT)
    X_test = rng.normal(size=(50, 2))
    model = mercer.load(path).set_params(decision_function_shape="ovo")
    a, b, c = compute_rbf(X_test, np.array([[1.0, 0], [0, 1], [-1, -1]]), 0.5).T  # of 7, −2 and 4
    pairs = [3 * b - 3 * c - 0.3, -(a - b - 0.1), -(2 * a - 2 * c - 0.2)]
    assert model.classes_.tolist() == [-2, 4, 7]
    assert_close(model.decision_function(X_test), np.transpose(pairs), 1e-12)
    path.write_bytes(
        b"\xef\xbb\xbf" + MODEL_TEXT.replace("1:", "0:").replace("2:", "1:").encode() + b"\r\n"
    )
    assert (mercer.load(path).predict(X_test) == model.predict(X_test)).all()
    assert not hasattr(model.fit(X_test, X_test[:, 0] > 0), "label_places_")


def test_precomputed_kernel_round_trips(rng, tmp_path):
    X, y = make_samples(rng, 40, 2)
    mercer.export(
        model := mercer.SVC(kernel="precomputed").fit(K := compute_rbf(X, X, 0.3), y),
        tmp_path / "m.model",
    )
    assert f" 0:{model.support_[0] + 1} \n" in (tmp_path / "m.model").read_text()
    assert_close(
        mercer.load(tmp_path / "m.model").decision_function(K), model.decision_function(K), 1e-12
    )


def test_command_line_exports_and_predicts(rng, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X, y = make_samples(rng, 60, 3)
    mercer.save(model := mercer.SVC(probability=True).fit(X, y), "saved")
    dump_svmlight_file(X, y, "rows", zero_based=False)
    assert main(["export", "saved", "-o", "m.model"]) == 0
    assert (
        main(["predict", "m.model", "rows", "-o", "out.csv", "--probabilities", "--keep", "label"])
        == 0
    )
    table = pd.read_csv("out.csv")
    assert_close(table.iloc[:, 2:].to_numpy(), model.predict_proba(X), 1e-5)
    assert (table.prediction == model.predict(X)).all()
    assert main(["predict", "m.model", "out.csv"]) == 1
    assert "needs LIBSVM text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (mercer.SVC(kernel=kernels.Matern()), "the kernel Matern"),
        (mercer.SVR(gamma=[1, 2, 3, 4]), "one gamma"),
        (mercer.KernelPCA(2), "a KernelPCA"),
        (make_pipeline(StandardScaler(), mercer.SVC()), "a Pipeline"),
        (mercer.SVC(), "the classes"),
    ],
)
def test_unsupported_model_is_rejected_by_name(model, message, rng, tmp_path):
    X, y = make_samples(rng, 30, 2)
    path = tmp_path / "m.model"
    path.write_text("earlier")
    with pytest.raises(ValueError, match=message):
        mercer.export(model.fit(X, y.astype(str) if message == "the classes" else y), path)
    assert path.read_text() == "earlier"
    with pytest.raises(ValueError, match=r"must end in \.onnx or"):
        mercer.export(model, tmp_path / "m.pkl")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2:-1 \n", "2:-1", "line 12 is truncated"),
        ("-2 -3 1:-1 2:-1 \n", "", "ends after 2 of its 3"),
        ("total_sv 3", "total_sv 2", "exceeds its total_sv"),
        ("total_sv 3", "total_sv 2000000000", "ends after 3 of its 2,000,000,000"),
        ("nr_class 3", "nr_class 99999", "from 1 to 1,000"),
        ("2:1 ", "2000000000:1 ", "the limit is 100,000,000"),
        ("2:1 ", "2:x ", "Line 11"),
        ("2:1 ", "2:nan ", "NaN"),
        ("gamma 0.5\n", "", "no line 'gamma'"),
        ("gamma 0.5", "gamma 0,5", "'gamma' must contain numbers"),
        ("label 7", "label 4", "labels repeat"),
        ("rbf", "chi2", "must be one of linear"),
        ("svm_type c_svc", "solver_type L2R_LR", "LIBLINEAR"),
        (MODEL_TEXT, "", "no line 'SV'"),
    ],
)
def test_corrupt_file_gives_specific_error(old, new, message, tmp_path):
    (path := tmp_path / "m.model").write_text(MODEL_TEXT.replace(old, new))
    with pytest.raises(ValueError, match=f"not a LIBSVM model: .*{message}"):
        mercer.load(path)


def test_oversized_file_is_rejected_before_parsing(tmp_path):
    (path := tmp_path / "m.model").write_text(MODEL_TEXT)
    with pytest.raises(ValueError, match="see max_bytes"):
        mercer.load(path, max_bytes=len(MODEL_TEXT))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(0, len(MODEL_TEXT)),
    st.integers(0, 6),
    st.sampled_from([*" \n:-.0e\0é", "", "1e999", "9" * 30, "nan", "SV\n", "qid:1 ", "# "]),
)
def test_edited_file_is_rejected_or_predicts(tmp_path_factory, index, length, insertion):
    path = tmp_path_factory.getbasetemp() / "edited.model"
    start = time.process_time()
    path.write_bytes((MODEL_TEXT[:index] + insertion + MODEL_TEXT[index + length :]).encode())
    try:
        model = mercer.load(path)
    except ValueError as error:
        assert "not a LIBSVM model" in str(error)  # noqa: PT017
        assert time.process_time() - start < 2
    else:
        assert model.predict(np.zeros((1, 2)))[0] in model.classes_


def run_predict_command(directory, *options):
    """Return the table that ``mercer predict`` writes for the files "m.model" and "test"."""
    paths = [str(directory / name) for name in ("m.model", "test", "out.csv")]
    assert main(["predict", *paths[:2], "-o", paths[2], *options]) == 0
    return pd.read_csv(paths[2])


def write_kernel_rows(path, K, y):
    """Write LIBSVM's precomputed format, which has a serial number and every kernel value."""
    lines = (
        " ".join([str(label), f"0:{i}", *(f"{j}:{value}" for j, value in enumerate(row, 1))])
        for i, (label, row) in enumerate(zip(y, K, strict=True), 1)
    )
    path.write_text("\n".join(lines) + "\n")


@needs_libsvm
@pytest.mark.parametrize(("svm_type", "n_classes"), [(0, 1), (0, 2), (0, 3), (2, 2), (3, 4)])
def test_command_line_reads_precomputed_rows(svm_type, n_classes, rng, tmp_path, capsys):
    X, y = make_samples(rng, 30, n_classes)
    K = compute_rbf(make_samples(rng, 40, n_classes)[0], X, 0.3)
    K[:, -2:] = 0
    write_kernel_rows(tmp_path / "train", compute_rbf(X, X, 0.3), y)
    write_kernel_rows(tmp_path / "test", K, np.zeros(40))
    for command in (
        f"svm-train -q -t 4 -s {svm_type} train m.model",
        "svm-predict -q test m.model out",
    ):
        subprocess.run(command.split(), cwd=tmp_path, check=True)
    assert_close(run_predict_command(tmp_path).prediction, np.loadtxt(tmp_path / "out"), 1e-5)
    if n_classes > 1:
        write_kernel_rows(tmp_path / "test", K[:, :9], np.zeros(40))
        assert main(["predict", str(tmp_path / "m.model"), str(tmp_path / "test")]) == 1
        assert "the last feature in this file is 9" in capsys.readouterr().err
        with pytest.raises(ValueError, match="matrix has 9 columns"):
            mercer.load(tmp_path / "m.model").predict(K[:, :9])


@needs_libsvm
@pytest.mark.parametrize("options", ["-s 3", "-s 4", "-s 0", "-s 0 -t 0"])
def test_regression_and_single_label_probability_models_match_svm_predict(
    options, rng, tmp_path, capsys
):
    is_regression = "-s 0" not in options
    X, y = make_samples(rng, 60, 4 if is_regression else 1)
    for name in ("train", "test"):
        dump_svmlight_file(X, y, str(tmp_path / name), zero_based=False)
    subprocess.run(f"svm-train -q -b 1 {options} train m.model".split(), cwd=tmp_path, check=True)
    command = ["svm-predict", "-b", "1", "test", "m.model", "out"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    expected = np.loadtxt(tmp_path / "out", skiprows=int(not is_regression), ndmin=2)
    if is_regression:
        mercer.export(mercer.load(tmp_path / "m.model"), tmp_path / "m.model")
    assert_close(run_predict_command(tmp_path, "--probabilities").to_numpy(), expected, 1e-5)
    if is_regression:
        assert re.findall(r"sigma=[\d.]+", printed)[0] in capsys.readouterr().err
    assert_close(run_predict_command(tmp_path).prediction, expected[:, 0], 1e-5)


def test_one_class_probabilities_match_libsvm(tmp_path):
    """The model and the expected values are from LIBSVM 3.37; Debian's has no ``-s 2 -b 1``."""
    (tmp_path / "m.model").write_text(
        "svm_type one_class\nkernel_type rbf\ngamma 0.2\nnr_class 2\ntotal_sv 8\n"
        "rho 3.3309755615238292\n"
        "prob_density_marks -0.428254 -0.226431 -0.0891881 -0.0436419 -0.00224013 1.13346e-05 "
        "0.00227331 0.00892824 0.0187982 0.0301136\n"
        "SV\n1 1:-2\n1 1:-1.5\n0.9430784839618267 1:-1.2\n0.046604242652352232 1:0.25\n"
        "0.010317273385821103 1:0.3\n1 1:1.4\n1 1:1.8\n1 1:2.5\n"
    )
    queries = [-4, -1.7, -1.3, -0.8, -0.3, 0.2, 1, 1.6, 2]
    (tmp_path / "test").write_text("".join(f"1 1:{x}\n" for x in queries))
    mercer.export(mercer.load(tmp_path / "m.model"), tmp_path / "m.model")
    table = run_predict_command(tmp_path, "--probabilities")
    expected = np.array([0.001, 0.2, 0.4, 0.999, 0.8, 0.6, 0.8, 0.4, 0.2])
    assert table.prediction.tolist() == [-1, -1, -1, 1, 1, 1, 1, -1, -1]
    assert_close(table["probability normal"], expected, 1e-12)
    assert_close(table["probability outlier"], 1 - expected, 1e-12)
