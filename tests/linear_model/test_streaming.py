"""`partial_fit`, against one fit of all the rows on the same features."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks

import mercer as m
from mercer.kernels import RBF, Linear, Spectrum
from tests.oracles import assert_close, measure_peak_megabytes

NYSTROEM = m.Nystroem(n_components=15, random_state=0)
FOURIER = m.RandomFourierFeatures(20)


def fit_in_batches(model, X, y, split_indices, w=None, **options):
    for rows in np.split(np.arange(len(y)), split_indices):
        model.partial_fit(X[rows], y[rows], sample_weight=None if w is None else w[rows], **options)
    return model


@pytest.fixture
def regression_data(rng):
    X = rng.normal(size=(90, 3))
    return X, np.sin(X[:, 0]) + X[:, 1]


@pytest.mark.parametrize("approximation", [NYSTROEM, FOURIER, m.IncompleteCholesky(15)], ids=repr)
@given(st.integers(0, 999), st.sets(st.integers(1, 59), max_size=4), st.booleans())
@settings(max_examples=12)
def test_batches_equal_one_fit_on_the_same_features(approximation, seed, split_indices, intercept):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 3))
    Y = rng.normal(size=(60, 2)) + 1e3
    w = rng.uniform(0.1, 2, 60)
    options = {"alpha": np.array([0.01, 2.0]), "fit_intercept": intercept}
    model = fit_in_batches(
        m.KernelRidge(approximation=approximation, **options), X, Y, sorted(split_indices), w
    )
    Z = model.approximation_.transform(X)
    assert Z.shape[1] == approximation.n_components
    assert_close(model.predict(X), Ridge(**options).fit(Z, Y, w).predict(Z), 1e-10)
    assert model.optimality_gap_ < 1e-9


@pytest.mark.parametrize("classes", ["ab", "abc"])
def test_classes_may_appear_in_later_batches(regression_data, classes):
    X = regression_data[0]
    y = np.repeat(list(classes), 90 // len(classes))
    model = m.LSSVC(3, class_weight={"b": 4}, gamma=0.3, approximation=FOURIER, random_state=0)
    full_fit = clone(model).fit(X, y)
    fit_in_batches(model, X, y, [1, 25, 70], classes=list(classes))
    assert_close(model.decision_function(X), full_fit.decision_function(X), 1e-9)
    assert (model.predict(X) == full_fit.predict(X)).all()


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_explicit_features_are_accurate_at_a_large_offset(regression_data, convert):
    X, y = regression_data
    X = (X * 1024).round() / 1024
    model = m.LSSVR(2, kernel="linear", approximation=NYSTROEM)
    fit_in_batches(model, convert(X + 2.0**30), y, [3, 9, 50])
    assert_close(model.predict(X + 2.0**30), Ridge(0.5).fit(X, y).predict(X), 1e-9)


@pytest.mark.parametrize("intercept", [False, True])
def test_zero_penalty_handles_dependent_features(regression_data, intercept):
    X = np.c_[regression_data[0], regression_data[0][:, 0], np.ones(90)]
    y = regression_data[1]
    model = m.KernelRidge(0, kernel="linear", fit_intercept=intercept, approximation=NYSTROEM)
    assert_close(
        fit_in_batches(model, X, y, [30]).predict(X), LinearRegression().fit(X, y).predict(X), 1e-9
    )


@pytest.mark.parametrize("kernel", [RBF() + Linear(), Spectrum(2)], ids=repr)
@pytest.mark.parametrize("n_initial", [5, 40])
def test_stream_continues_from_a_file_and_from_a_small_fit(
    regression_data, rng, tmp_path, kernel, n_initial
):
    X, y = regression_data
    if kernel.takes_objects():
        X = np.array(["".join(rng.choice(list("ACGT"), 20)) for _ in y], object)
    model = m.LSSVR(kernel=kernel, approximation=NYSTROEM)
    expected = fit_in_batches(clone(model), X, y, [n_initial]).predict(X)
    m.save(model.partial_fit(X[:n_initial], y[:n_initial]), tmp_path / "model")
    assert_close(
        m.load(tmp_path / "model").partial_fit(X[n_initial:], y[n_initial:]).predict(X),
        expected,
        1e-12,
    )
    if n_initial > NYSTROEM.n_components:
        model.fit(X[:n_initial], y[:n_initial])
        assert_close(model.partial_fit(X[n_initial:], y[n_initial:]).predict(X), expected, 1e-9)


@pytest.mark.parametrize("start", ["equal", "nearly equal", "one column constant"])
@pytest.mark.parametrize("approximation", [m.Nystroem(), m.RandomFourierFeatures()], ids=repr)
def test_unrepresentative_first_rows_do_not_set_the_features(rng, approximation, start):
    X, Q = rng.normal(size=(2, 500, 2))
    X[:200] *= {"equal": 0, "nearly equal": 1e-3}.get(start, np.array([1, 0]))
    y, expected = (np.sin(A[:, 0]) + A[:, 1] for A in (X, Q))
    model = m.LSSVR(10, approximation=approximation, random_state=0)
    score = clone(model).fit(X, y).score(Q, expected)
    assert fit_in_batches(model, X, y, [100, 200, 350]).score(Q, expected) > score - 0.02


def test_memory_is_constant(rng):
    model = m.KernelRidge(approximation=NYSTROEM)
    sizes = set()
    peaks = []
    for _ in range(20):
        X = rng.normal(size=(2000, 3))
        peaks.append(measure_peak_megabytes(lambda X=X: model.partial_fit(X, X[:, 0])))
        sizes.add(len(pickle.dumps(model)) // 1000)
    assert max(sizes) - min(sizes) <= 1
    assert max(sizes) < 20
    assert peaks[-1] < 1.2 * peaks[1]


def test_refused_batch_leaves_the_model_unchanged(regression_data):
    X = pd.DataFrame(regression_data[0], columns=list("abc"))
    y = np.where(regression_data[1] > 0, "up", "down")
    model = m.LSSVC(approximation=NYSTROEM).partial_fit(X, y)
    before = dict(vars(model))
    parameters = model.get_params(deep=False)
    for change, batch, message in [
        ({}, (X[["a", "b"]], y), "feature names"),
        ({}, (X, np.where(y == "up", "left", y)), r"new classes \['left'\]"),
        ({}, (X, y, ["up", "left"]), "began with"),
        ({}, (X * np.nan, y), "NaN"),
        ({"gamma": 3.0}, (X, y), "kernel or the approximation has changed"),
        ({"C": [1, 2]}, (X, y), "values of C"),
        ({"class_weight": "balanced"}, (X, y), "balanced"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.set_params(**change).partial_fit(*batch)
        assert vars(model.set_params(**parameters)).keys() == before.keys()
        assert all(vars(model)[name] is before[name] for name in before)


def test_unsupported_batches_raise_specific_errors(regression_data, rng):
    X, y = regression_data
    assert not hasattr(m.KernelRidge(), "partial_fit")
    model = m.KernelRidge(approximation=NYSTROEM).partial_fit(X, y)
    with pytest.raises(ValueError, match="2 features"):
        model.partial_fit(X[:, :2], y)
    with pytest.raises(ValueError, match="y has the shape"):
        model.partial_fit(X, X)
    with pytest.raises(ValueError, match="did not keep its normal equations"):
        model.fit(X.repeat(600, 0), y.repeat(600)).partial_fit(X, y)


@parametrize_with_checks(
    [m.KernelRidge(approximation=m.Nystroem()), m.LSSVC(approximation=m.Nystroem())]
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)
