"""Weights and copied rows, in leave-one-out and in estimates of the noise."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.stats import norm
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression

import mercer
from mercer.base.duplicates.coordinates import group_equal_rows
from mercer.base.duplicates.groups import find_duplicates
from mercer.base.robust_scale import compute_weighted_quantile
from tests.oracles import assert_close, compute_rbf


@pytest.mark.parametrize("form", ["weight 2", "weight 1e9", "twice", "nearly twice", "bootstrap"])
def test_copies_do_not_bias_leave_one_out(rng, form):
    X, X_test = rng.normal(size=(2, 300, 5))
    y = np.sin(X[:, 0]) + X[:, 1] + rng.normal(size=300)
    rows = np.arange(300).repeat(2)
    rows = rng.integers(0, 300, 900) if form == "bootstrap" else rows
    jitter = 1e-9 * rng.normal(size=(len(rows), 5)) * (form == "nearly twice")
    data = (
        (X, y, np.full(300, float(form[7:]))) if "weight" in form else (X[rows] + jitter, y[rows])
    )
    score = mercer.KernelRidgeCV().fit(*data).score(X_test, np.sin(X_test[:, 0]) + X_test[:, 1])
    assert score == pytest.approx(0.84, abs=0.06 if form == "bootstrap" else 0.01)


def test_leave_one_out_removes_all_copies_of_row(rng):
    X = rng.normal(size=(25, 2))
    y = rng.normal(size=25)
    counts = rng.integers(1, 4, 25)
    K = compute_rbf(X, X, 0.5)
    expected = []
    for i in range(25):
        mask = np.arange(25) != i
        A = K[mask][:, mask] + np.diag(0.3 / counts[mask])
        expected.append(y[i] - K[i, mask] @ np.linalg.solve(A, y[mask]))
    model = mercer.KernelRidgeCV([0.3], gamma=0.5, fit_intercept=False, store_cv_results=True)
    model.fit(X.repeat(counts, 0), y.repeat(counts))
    assert_close(model.cv_results_[:, 0, 0], np.repeat(expected, counts), 1e-9)


def test_lssvc_selects_equivalent_c_from_copies(rng):
    X = rng.normal(size=(150, 4))
    y = X[:, 0] + rng.normal(size=150) > 0
    C_values = 2.0 ** np.arange(-6, 20)
    C_single, C_doubled = (
        mercer.LSSVC(C_values).fit(X.repeat(n_copies, 0), y.repeat(n_copies)).C_
        for n_copies in (1, 2)
    )
    assert C_single == 2 * C_doubled < 10


def test_rows_that_agree_by_chance_are_not_copies(rng):
    X = np.eye(6)[rng.integers(0, 6, 600)]
    probabilities = X @ [0.1, 0.9, 0.3, 0.7, 0.2, 0.8]
    assert (
        mercer.KernelRidgeCV().fit(X, rng.random(600) < probabilities).score(X, probabilities)
        > 0.95
    )
    x = rng.integers(0, 40, 10_000)
    y = (3 * np.sin(x / 5) + 1.5 * rng.normal(size=len(x))).round()
    assert mercer.SmoothingSpline().fit(x, y).noise_ == pytest.approx(1.5**2 + 1 / 12, rel=0.05)


@pytest.mark.parametrize("weight", [1e-3, 2, 100, 100.000001])
def test_spline_interval_is_invariant_to_weight_scale(rng, weight):
    x = rng.uniform(0, 10, 100)
    y = np.sin(x) + 0.1 * rng.normal(size=100)
    mean, std = mercer.SmoothingSpline().fit(x, y, np.full(100, weight)).predict(x, True)
    assert np.mean(np.abs(mean - np.sin(x)) < 1.96 * std) == 0.92
    assert_close(std, mercer.SmoothingSpline().fit(x, y).predict(x, True)[1], 1e-4)


def test_long_continuous_column_is_not_merged(rng):
    assert group_equal_rows(rng.normal(size=10**6)).max() > 0.98e6


@given(st.lists(st.tuples(st.integers(-99, 99), st.integers(1, 4)), min_size=1, max_size=30))
def test_weighted_median_matches_repeats_and_is_continuous(pairs):
    values, counts = np.array(pairs, float).T
    median = np.median(values.repeat(counts.astype(int)))
    assert compute_weighted_quantile(values, counts) == pytest.approx(median, abs=1e-9)
    assert compute_weighted_quantile(values, counts + 1e-9) == pytest.approx(median, abs=1e-4)


REGRESSORS = [mercer.KernelRidgeCV, mercer.RVR, mercer.GaussianProcessRegressor]
CLASSIFIERS = [mercer.RVC, mercer.GaussianProcessClassifier]


def compute_coverage(model, X, y):
    """Return the fraction of `y` inside the 90% predictive interval of `model` at `X`."""
    mean, std = model.predict(X, return_std=True)
    return np.mean(np.abs(mean - y) < 1.645 * std)


@pytest.mark.parametrize("rule", [np.bitwise_and, np.bitwise_xor])
@pytest.mark.parametrize("cls", [*REGRESSORS, mercer.RVC])
def test_boolean_rule_is_learned(rng, cls, rule):
    X = rng.integers(0, 2, (1000, 2))
    assert cls().fit(X, rule(*X.T)).score(X, rule(*X.T)) > 0.999


@pytest.mark.parametrize("design", ["random", "balanced", "one-hot", "sparse", "irregular"])
@pytest.mark.parametrize("cls", [*REGRESSORS, mercer.SmoothingSpline])
def test_lookup_table_is_learned(rng, cls, design):
    if cls is mercer.SmoothingSpline and design in ("one-hot", "sparse"):
        pytest.skip("takes one feature")
    codes = np.arange(800) % 8 if design == "balanced" else rng.integers(0, 8, 800)
    prices = np.array([12.0, 99, 35, 7, 64, 20, 81, 45])
    sites = {
        "one-hot": np.eye(8),
        "sparse": sparse.eye_array(8, format="csr"),
        "irregular": (np.arange(8) + rng.uniform(0, 0.2, 8))[:, None],
    }.get(design, np.arange(8)[:, None])
    np.testing.assert_allclose(
        cls().fit(sites[codes], prices[codes]).predict(sites), prices, atol=0.5
    )


@pytest.mark.parametrize("rates", [[0.05, 0.25], [0.19, 0.77, 0.4, 0.6, 0.1]])
@pytest.mark.parametrize("cls", [*REGRESSORS, *CLASSIFIERS, mercer.SmoothingSpline])
def test_observed_rates_are_reproduced(cls, rates):
    sites = np.arange(len(rates))[:, None]
    y = (np.arange(1000) < 1000 * np.array(rates)[:, None]).ravel().astype(int)
    models = [cls().fit(sites.repeat(1000, 0), y)]
    if cls in CLASSIFIERS:  # the same data as a table of counts
        counts = 1000 * np.r_[rates, np.subtract(1, rates)]
        models.append(cls().fit(np.r_[sites, sites], np.repeat([1, 0], len(rates)), counts))
    for model in models:
        predicted = model.predict_proba(sites)[:, 1] if cls in CLASSIFIERS else model.predict(sites)
        np.testing.assert_allclose(predicted, rates, atol=0.015)


def make_copies(rng, X, y, form):
    """Repeat each row twice, with the jitter or the row-number column that `form` names."""
    rows = np.tile(np.arange(len(y)), 2) if form == "row number" else np.arange(len(y)).repeat(2)
    X = X[rows]
    y = y[rows]
    if form == "row number":
        X[:, -1] = np.linspace(-1.7, 1.7, len(y))
    if "jitter" in form:
        X += 1e-3 * rng.normal(size=X.shape)
    if form == "target jitter":
        y += 1e-3 * rng.normal(size=len(y))
    return X, y


@pytest.mark.parametrize("form", ["jitter", "target jitter", "row number"])
@pytest.mark.parametrize("cls", REGRESSORS)
def test_near_copies_match_accuracy_of_distinct_rows(rng, cls, form):
    X, X_test = rng.normal(size=(2, 300, 5))
    y = X[:, 0] + rng.normal(size=300)
    model = cls().fit(*make_copies(rng, X, y, form))
    reference = cls().fit(X, y)
    assert model.score(X_test, X_test[:, 0]) > reference.score(X_test, X_test[:, 0]) - 0.05
    if cls.capabilities.predicts_std:
        y_test = X_test[:, 0] + rng.normal(size=300)
        assert (
            compute_coverage(model, X_test, y_test)
            > compute_coverage(reference, X_test, y_test) - 0.03
        )


@pytest.mark.parametrize("form", ["exact", "jitter", "row number"])
def test_copies_do_not_make_a_classifier_overconfident(rng, form):
    X, X_test = rng.normal(size=(2, 200, 5))
    y = X[:, 0] + rng.normal(size=200) > 0
    model = mercer.GaussianProcessClassifier().fit(*make_copies(rng, X, y, form))
    expected = norm.cdf(X_test[:, 0])
    error = np.abs(model.predict_proba(X_test)[:, 1] - expected).mean()
    assert (
        error
        < np.abs(LogisticRegression().fit(X, y).predict_proba(X_test)[:, 1] - expected).mean()
        + 0.02
    )


def test_spline_does_not_interpolate_jittered_copies(rng):
    x = rng.uniform(0, 10, (300, 1))
    spline = mercer.SmoothingSpline().fit(
        *make_copies(rng, x, np.sin(x[:, 0]) + rng.normal(size=300) / 2, "jitter")
    )
    grid = np.linspace(0, 10, 200)
    assert spline.score(grid, np.sin(grid)) > 0.95


@pytest.mark.parametrize("form", ["zeros", "weight"])
@pytest.mark.parametrize(
    "model",
    [
        mercer.KernelRidgeCV(),
        mercer.KernelRidgeCV(approximation=mercer.Nystroem(random_state=0)),
        mercer.RVR(),
        mercer.RVC(),
        mercer.KernelHuberRegressor(alpha=0.1, gamma=0.5),
    ],
    ids=repr,
)
def test_dominant_sample_does_not_mask_other_samples(rng, model, form):
    X, X_test = rng.normal(size=(2, 300, 2))
    y, expected = (np.sin(A[:, 0]) + A[:, 1] for A in (X, X_test))
    y += 0.1 * rng.normal(size=300)
    w = np.r_[2e4, np.ones(299)]
    if form == "zeros":
        X = np.pad(X, ((0, 1), (0, 0)))
        y = np.pad(y, (0, 1))
        w = np.r_[np.ones(300), 12_000]
        if not isinstance(model, mercer.KernelHuberRegressor):  # whose solver would see every row
            X = X.repeat(w.astype(int), 0)
            y = y.repeat(w.astype(int))
            w = None
    if is_classifier(model):
        assert clone(model).fit(X, y > 0, w).score(X_test, expected > 0) > 0.93
        return
    model = clone(model).fit(X, y, w)
    assert model.score(X_test, expected) > 0.98
    if model.capabilities.predicts_std:
        assert compute_coverage(model, X_test, expected + 0.1 * rng.normal(size=300)) > 0.82


@given(st.integers(0, 999), st.integers(1, 6), st.integers(2, 7), st.sampled_from([0, 1e-4]))
def test_copies_of_continuous_rows_are_one_observation(seed, n_features, n_copies, jitter):
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.arange(80).repeat(n_copies))
    X = rng.normal(size=(80, n_features))[rows] + jitter * rng.normal(size=(len(rows), n_features))
    duplicates = find_duplicates(X, rng.normal(size=80)[rows], np.ones(len(rows)))
    assert duplicates.counts.tolist() == [1] * 80
    assert (rows[duplicates.rows[duplicates.group]] == rows).all()


@given(st.integers(0, 999), st.integers(1, 6), st.booleans(), st.booleans())
def test_independent_rows_all_count(seed, n_features, has_continuous_column, classes):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 2, (500, n_features)).astype(float)
    X[:, 0] += has_continuous_column * rng.normal(size=500)
    y = (X.sum(axis=1) + rng.normal(size=500)).round()
    y = (y > np.median(y)).astype(int) if classes else y
    assert find_duplicates(X, y, np.ones(500), classes=classes).counts.sum() >= 0.95 * 500
