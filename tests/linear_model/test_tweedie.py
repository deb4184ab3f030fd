"""`KernelTweedieRegressor`, against scikit-learn's linear model on explicit features."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import TweedieRegressor

import mercer as m
from tests.oracles import assert_close, compute_rbf

TIGHT = {"solver": "newton-cholesky", "tol": 1e-12}


def make_costs(rng, n_samples, power):
    X = rng.normal(size=(n_samples, 3))
    y = rng.gamma(2.0, np.exp(np.sin(2 * X[:, 0]) + X[:, 1] / 2))
    if power < 2:
        y *= rng.random(n_samples) < 0.6
    return X, y, rng.uniform(0.2, 2, n_samples)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("power", "link"), [(0, "auto"), (0, "log"), (1, "auto"), (1.5, "auto"), (2, "log"), (3, "log")]
)
def test_linear_kernel_matches_scikit_learn(rng, power, link, fit_intercept):
    X, y, w = make_costs(rng, 200, power)
    options = {"power": power, "link": link, "alpha": 0.1, "fit_intercept": fit_intercept}
    expected = TweedieRegressor(tol=1e-12, **options).fit(X, y, w)
    model = m.KernelTweedieRegressor(kernel="linear", tol=1e-8, **options).fit(X, y, w)
    assert_close(model.predict(X), expected.predict(X), 1e-6)
    assert model.intercept_ == pytest.approx(expected.intercept_, abs=1e-6)
    assert model.score(X, y, w) == pytest.approx(expected.score(X, y, w), abs=1e-6)


@settings(max_examples=15)
@given(st.integers(0, 999), st.floats(1, 2), st.sampled_from([1e-4, 1, 1e5]), st.booleans())
def test_exact_fit_matches_a_linear_model_on_a_factor_of_the_kernel(seed, power, unit, intercept):
    X, y, w = make_costs(np.random.default_rng(seed), 50, power)
    Z = np.linalg.cholesky(compute_rbf(X, X, 1.0))
    options = {"power": power, "alpha": 0.01 * unit ** (2 - power), "fit_intercept": intercept}
    model = m.KernelTweedieRegressor(gamma=1.0, tol=1e-9, **options).fit(X, unit * y, w)
    mean = model.predict(X)
    # The optimality condition: α Σw β = w (y − μ) μ^(1 − power).
    gradient = w * (unit * y - mean) * mean ** (1 - power)
    assert_close(options["alpha"] * w.sum() * model.dual_coef_, gradient, 1e-6)
    assert_close(np.log(mean), Z @ Z.T @ model.dual_coef_ + model.intercept_, 1e-8)
    if unit == 1:
        assert_close(mean, TweedieRegressor(**TIGHT, **options).fit(Z, y, w).predict(Z), 1e-6)


@pytest.mark.parametrize(
    "approximation", [m.Nystroem(n_components=30), m.RandomFourierFeatures(30)]
)
@pytest.mark.parametrize("alpha", [0, 1e-3])
def test_approximation_matches_a_linear_model_on_its_features(rng, approximation, alpha):
    X, y, w = make_costs(rng, 500, 1.5)
    model = m.KernelTweedieRegressor(1.5, alpha=alpha, approximation=approximation, random_state=0)
    Z = model.fit(X, y, w).approximation_.transform(X)
    expected = TweedieRegressor(power=1.5, alpha=alpha, **TIGHT).fit(Z, y, w)
    assert_close(model.predict(X), expected.predict(Z), 1e-4)


def test_search_recovers_a_rate(rng):
    x = rng.uniform(0, 6, (300, 1))
    rate = np.exp(1 + np.sin(2 * x[:, 0]))
    search = m.KernelSearchCV(m.KernelTweedieRegressor(), cv=2).fit(x, rng.poisson(rate))
    assert np.abs(np.log(search.predict(x) / rate)).mean() < 0.15


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, [1, -1, 2], "power=1 requires y >= 0"),
        ({"power": 2}, [1, 0, 2], "power=2 requires y > 0"),
        ({}, [0, 0, 0], "positive mean"),
        ({"power": 0.5}, [1, 2, 3], "'power' parameter"),
        ({"link": "identity"}, [1, 2, 3], "identity link requires power=0"),
    ],
)
def test_invalid_input_is_refused(options, y, message):
    with pytest.raises(ValueError, match=message):
        m.KernelTweedieRegressor(**options).fit(np.eye(3), y)
