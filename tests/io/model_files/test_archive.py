import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mercer
from mercer import kernels
from tests.base.test_common import MODELS, compute_output
from tests.kernels.test_objects import make_random_graphs
from tests.kernels.test_vector import CASES, Cauchy
from tests.oracles import assert_close

VERSION_1_DIRECTORY = Path(__file__).parent / "version-1"
MORE_MODELS = [
    mercer.SVC(kernel="linear", class_weight={1: 2.0}, warm_start=True),
    mercer.SVC(float("inf"), random_state=np.random.RandomState(1)),
    mercer.SVR(kernel=kernels.RBF().on(slice(0, 2)) + 2 * kernels.Linear()),
    mercer.KernelRidge(approximation=mercer.RandomFourierFeatures(20)),
    mercer.KernelRidgeCV(kernels=["rbf", kernels.Matern()]),
    mercer.KernelPCA(2, fit_inverse_transform=True),
    mercer.GaussianProcessRegressor(approximation=mercer.Nystroem(n_components=9)),
    mercer.GaussianProcessClassifier(approximation=mercer.Vecchia(9), fixed="all"),
    mercer.RandomFourierFeatures(9),
    mercer.LaplacianEigenmaps(),
    mercer.SpectralClustering(2),
    mercer.ReducedSet(mercer.SVC(), 9),
    mercer.AutoKernelClassifier(),
    mercer.AutoKernelRegressor(),
    mercer.MKLClassifier(),
    mercer.MKLRegressor(),
    mercer.KernelSearchCV(
        make_pipeline(StandardScaler(), mercer.SVC()),
        [{"svc__C": [1, 2]}, {"svc__kernel": [kernels.RBF()]}],
        KFold(2),
    ),
]


def save_and_load(model, tmp_path):
    mercer.save(model, tmp_path / "model")
    return mercer.load(tmp_path / "model")


def test_every_estimator_is_covered():
    names = {type(model).__name__ for model in MODELS + MORE_MODELS} | {
        "SmoothingSpline",
        "Vecchia",
    }
    assert names == {name for name in mercer.__all__ if name[0].isupper()}


@pytest.mark.parametrize("model", MODELS + MORE_MODELS, ids=lambda model: type(model).__name__)
def test_model_round_trips(rng, tmp_path, model):
    X = pd.DataFrame(rng.normal(size=(45, 3)), columns=list("abc"))
    y = np.arange(45) % 3
    model = clone(model).fit(X, y)
    loaded = save_and_load(model, tmp_path)
    np.testing.assert_array_equal(compute_output(loaded, X + 0.1), compute_output(model, X + 0.1))
    assert set(vars(model)) - {"_solutions"} == set(vars(loaded))  # a warm-start cache
    if hasattr(model, "score"):
        assert loaded.score(X, y) == model.score(X, y)
    assert compute_output(loaded.fit(X, y), X).shape == compute_output(model, X).shape


def test_sparse_string_and_graph_models_round_trip(rng, tmp_path):
    X = sparse.random_array((30, 400), density=0.02, rng=rng).tocsr()
    y = np.array(["no", "yes"] * 15)
    strings = ["".join(rng.choice(list("aé😀"), 9)) for _ in y]
    cases = [(X, "rbf"), (X, "linear"), ((X @ X.T).toarray(), "precomputed")]
    cases += [
        (strings, kernel)
        for kernel in (
            kernels.Spectrum(range(1, 3)),
            kernels.Mismatch(),
            kernels.Subsequence(),
            kernels.WeightedDegree(),
            kernels.BagOfWords(),
        )
    ]
    cases += [
        (make_random_graphs(0, 30), kernel)
        for kernel in (kernels.WeisfeilerLehman(), kernels.ShortestPath(), kernels.RandomWalk())
    ]
    for samples, kernel in cases:
        model = mercer.SVC(kernel=kernel).fit(samples, y)
        loaded = save_and_load(model, tmp_path)
        assert_close(loaded.decision_function(samples), model.decision_function(samples), 1e-14)
        np.testing.assert_array_equal(loaded.predict(samples), model.predict(samples), strict=True)
    spline = mercer.SmoothingSpline().fit(np.arange(30), rng.normal(size=30))
    np.testing.assert_array_equal(
        save_and_load(spline, tmp_path).predict([3.3], True), spline.predict([3.3], True)
    )


def test_kernels_round_trip(rng, tmp_path):
    X = rng.random((5, 150))
    for kernel, _ in CASES:
        if type(kernel).__module__.startswith("mercer") and not isinstance(
            kernel, kernels.Function
        ):
            np.testing.assert_array_equal(save_and_load(kernel, tmp_path)(X), kernel(X))


@pytest.mark.parametrize("kernel", [lambda X, Y: X @ Y.T, Cauchy()])
def test_user_code_is_rejected_and_existing_file_is_unchanged(wine, tmp_path, kernel):
    (path := tmp_path / "model").write_text("earlier")
    with pytest.raises(ValueError, match="holds no code"):
        mercer.save(mercer.SVC(kernel=kernel).fit(*wine), path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "earlier")]


@pytest.mark.parametrize(
    "path",
    sorted(VERSION_1_DIRECTORY.parent.glob("version-*/*.mercer")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_frozen_file_gives_recorded_output(path):
    """The files are never rewritten. outputs.json has samples, and the output at saving time."""
    case = json.loads(path.with_name("outputs.json").read_text())[path.stem]
    model = mercer.load(path)
    if path.stem.startswith("TableModel"):
        assert_close(
            model.predict(pd.DataFrame(case["X"]), probabilities=True).iloc[:, 1:],
            case["output"],
            1e-9,
        )
    else:
        assert_close(
            compute_output(
                model, [tuple(graph) for graph in case["X"]] if "graphs" in path.stem else case["X"]
            ),
            case["output"],
            1e-9,
        )


@settings(max_examples=300)
@given(fraction=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 8))
def test_corrupt_file_raises_or_gives_same_model(tmp_path_factory, fraction, bit):
    """Flip a `bit` of the byte at `fraction` of the file, or with bit 8 truncate it there."""
    content = bytearray((VERSION_1_DIRECTORY / "SVC.mercer").read_bytes())
    path = tmp_path_factory.getbasetemp() / "damaged"
    index = int(fraction * len(content))
    content[index] ^= 1 << bit % 8
    path.write_bytes(content[:index] if bit == 8 else content)
    try:
        description = repr(vars(mercer.load(path)))
    except ValueError as error:
        description = str(error)
    assert description.startswith(str(path)) or description == repr(
        vars(mercer.load(VERSION_1_DIRECTORY / "SVC.mercer"))
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"version": 99}, "version 99.*Upgrade"),
        ({"version": 0}, "damaged.*not a format version"),
        ({"format": "other"}, "not a Mercer model"),
        (
            {"written by": "9.1", "model": {"type": "object", "class": "Popen"}},
            "model names the class 'Popen', which Mercer .* does not have.*version 9.1",
        ),
        (
            {"model": {"type": "object", "class": "SVC", "parameters": {"new": 1}, "state": {}}},
            "model names the parameter 'new' of SVC",
        ),
        ({"model": {"type": "tree"}}, "model names the type of value 'tree'"),
        (
            {"model": {"type": "object", "class": "SVC", "parameters": {}, "state": {"fit": 1}}},
            "not a fitted attribute",
        ),
        ({"model": {"type": "array", "dtype": "<f8", "shape": [10**12], "entry": 0}}, "damaged"),
        ({"model": {"type": "array", "dtype": "|O", "shape": [1], "entry": 0}}, "damaged"),
        ({"model": "x" * 9999}, "more than the limit of 5,000"),
    ],
)
def test_invalid_manifest_gives_specific_error(tmp_path, overrides, message):
    with zipfile.ZipFile(tmp_path / "model", "w") as archive:
        archive.writestr(
            "manifest.json",
            json.dumps({"format": "mercer model", "version": 1, "model": 1} | overrides),
        )
        archive.writestr("arrays/0", bytes(8))
    with pytest.raises(ValueError, match=message):
        mercer.load(tmp_path / "model", max_bytes=5000)
