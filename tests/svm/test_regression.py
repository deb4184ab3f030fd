"""SVR, NuSVR and LPSVR, against cvxpy and scikit-learn."""

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import svm

from mercer import LPSVR, SVR, NuSVR
from tests.oracles import assert_close, compute_rbf, factorize_gram, minimize_with_cvxpy


def make_sine_data(rng, n):
    """Return `n` samples, noisy sine targets, and weights."""
    X = rng.normal(size=(n, 2))
    return X, np.sin(2 * X[:, 0]) + 0.3 * rng.normal(size=n), rng.uniform(0.3, 2, n)


@pytest.mark.parametrize("formulation", ["linear", "squared", "nu"])
def test_dual_solution_matches_primal(rng, formulation):
    X, y, w = make_sine_data(rng, 50)
    Z = factorize_gram(compute_rbf(X, X, 0.5))
    u = cp.Variable(Z.shape[1])
    b = cp.Variable()
    epsilon = cp.Variable()
    slack = cp.pos(cp.abs(y - Z @ u - b) - epsilon)
    norm = cp.sum_squares(u) / 2
    if formulation == "nu":
        model = NuSVR(0.4, 3)
        minimize_with_cvxpy(norm + 3 * w @ (0.4 * epsilon + slack))
    else:
        model = SVR(3, 0.2, loss="squared_" * (formulation == "squared") + "epsilon_insensitive")
        minimize_with_cvxpy(
            norm + 3 * w @ slack ** (2 if formulation == "squared" else 1), epsilon == 0.2
        )
    model.set_params(gamma=0.5, tol=1e-8).fit(X, y, w)
    assert_close(model.predict(X), Z @ u.value + b.value, 1e-5)
    assert getattr(model, "epsilon_", 0.2) == pytest.approx(epsilon.value, abs=1e-5)


def test_linear_program_matches_primal(rng):
    X, y, w = make_sine_data(rng, 150)
    a = cp.Variable(150)
    b = cp.Variable()
    optimal_value = minimize_with_cvxpy(
        cp.norm1(a) + 3 * w @ cp.pos(cp.abs(y - compute_rbf(X, X, 0.5) @ a - b) - 0.2)
    )
    model = LPSVR(3, 0.2, gamma=0.5).fit(X, y, w)
    slack = np.maximum(0, np.abs(y - model.predict(X)) - 0.2)
    assert np.abs(model.dual_coef_).sum() + 3 * w @ slack == pytest.approx(optimal_value, rel=1e-6)


@pytest.mark.parametrize("machine", [SVR, NuSVR])
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_fit_matches_scikit_learn(rng, machine, kernel):
    X, y, _ = make_sine_data(rng, 1200)
    options = {"kernel": kernel, "gamma": 0.5, "tol": 1e-7}
    mercer_model = machine(**options).fit(X, y)
    sklearn_model = getattr(svm, machine.__name__)(**options).fit(X, y)
    assert_close(mercer_model.predict(X), sklearn_model.predict(X), 1e-4)
    np.testing.assert_array_equal(mercer_model.support_, sklearn_model.support_)
    assert_close(mercer_model.intercept_, sklearn_model.intercept_, 1e-2)


@given(nu=st.floats(0.05, 0.9), n=st.sampled_from([40, 700]), seed=st.integers(0, 99))
def test_nu_bounds_errors_and_support(nu, n, seed):
    X, y, w = make_sine_data(np.random.default_rng(seed), n)
    model = NuSVR(nu).fit(X, y, w)
    assert w[np.abs(y - model.predict(X)) > model.epsilon_ + 1e-3].sum() <= nu * w.sum()
    assert w[model.support_].sum() >= nu * w.sum()


def test_fit_is_equivariant_to_target_scale_and_offset(rng):
    X, y, _ = make_sine_data(rng, 300)
    expected = svm.SVR(gamma=0.5, tol=1e-8).fit(X, y).predict(X)
    model = SVR(gamma=0.5, tol=1e-5)
    assert_close(model.fit(X, y + 1e10).predict(X) - 1e10, expected, 1e-4)
    assert_close(
        model.set_params(C=1e-6, epsilon=1e-7).fit(X, 1e-6 * y).predict(X), 1e-6 * expected, 1e-4
    )


def test_wide_tube_has_no_support_vectors(rng):
    X = rng.normal(size=(30, 2))
    model = SVR(epsilon=5).fit(X, np.linspace(2, 4, 30))
    assert len(model.support_) == 0
    assert_close(model.predict(X), np.full(30, 3.0), 1e-12)
