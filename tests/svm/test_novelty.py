"""OneClassSVM and SVDD, against cvxpy and scikit-learn."""

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import svm

from mercer import SVDD, OneClassSVM
from mercer.kernels import RBF, Linear
from tests.oracles import assert_close, compute_rbf, factorize_gram, minimize_with_cvxpy


def test_one_class_svm_matches_primal_and_scikit_learn(rng):
    X = rng.normal(size=(60, 2))
    w = rng.uniform(0.3, 2, 60)
    Z = factorize_gram(compute_rbf(X, X, 0.5))
    u = cp.Variable(Z.shape[1])
    rho = cp.Variable()
    minimize_with_cvxpy(cp.sum_squares(u) / 2 - 0.3 * w.sum() * rho + w @ cp.pos(rho - Z @ u))
    mercer_model = OneClassSVM(0.3, gamma=0.5).fit(X, sample_weight=w)
    assert_close(mercer_model.decision_function(X), Z @ u.value - rho.value, 1e-5)
    sklearn_model = svm.OneClassSVM(nu=0.3, gamma=0.5, tol=1e-8).fit(X, sample_weight=w)
    assert_close(mercer_model.score_samples(X), sklearn_model.score_samples(X), 1e-6)
    assert_close(mercer_model.dual_coef_, sklearn_model.dual_coef_, 1e-3)


@pytest.mark.parametrize("kernel", [Linear(), RBF(0.5) + Linear() ** 2])
def test_svdd_matches_primal(rng, kernel):
    X = rng.normal(size=(40, 2)) + 1
    w = rng.uniform(0.3, 2, 40)
    Z = X if isinstance(kernel, Linear) else factorize_gram(compute_rbf(X, X, 0.5) + (X @ X.T) ** 2)
    c = cp.Variable(Z.shape[1])
    rho = cp.Variable()  # rho is R² − ‖c‖²
    violations = (Z**2).sum(1) - 2 * Z @ c - rho
    minimize_with_cvxpy(rho + cp.sum_squares(c) + w @ cp.pos(violations) / (0.3 * w.sum()))
    model = SVDD(0.3, kernel=kernel).fit(X, sample_weight=w)
    assert_close(model.decision_function(X), -violations.value, 1e-6)
    assert model.radius_**2 == pytest.approx(rho.value + c.value @ c.value, rel=1e-6)


@pytest.mark.parametrize(("unit", "offset"), [(1, 1e8), (1e-6, 0), (1e6, 0)])
def test_svdd_recovers_radius_of_circle(rng, unit, offset):
    angles = np.linspace(0, 2 * np.pi, 8)
    X = (
        np.r_[np.c_[np.cos(angles), np.sin(angles)], rng.uniform(-0.6, 0.6, (500, 2))] * unit
        + offset
    )
    model = SVDD(1e-4, kernel="linear").fit(X)
    assert model.radius_ == pytest.approx(unit, rel=1e-3)
    assert (model.predict(X) == 1).all()


@given(
    machine=st.sampled_from([OneClassSVM, SVDD]),
    nu=st.sampled_from([1e-6, 1e-3, 0.05, 0.5, 0.99, 1]),
    n=st.sampled_from([1, 200, 1100]),
    gamma=st.sampled_from([1e-3, 0.5, 50]),
)
def test_nu_bounds_outliers_and_support(machine, nu, n, gamma):
    X = np.random.default_rng(n).normal(size=(n, 2))
    model = machine(nu, gamma=gamma).fit(X)
    assert (model.predict(X) == -1).sum() <= nu * n <= len(model.support_)


def test_degenerate_inputs_give_result_warning_or_error(rng):
    X = rng.normal(size=(200, 2))
    assert OneClassSVM(1, gamma=0.5).fit(X).offset_[0] == pytest.approx(101.05384, abs=1e-5)
    for machine in (OneClassSVM, SVDD):
        assert (machine(gamma=0.5).fit_predict(np.ones((20, 2))) == 1).all()
    with pytest.warns(UserWarning, match="surround the origin"):
        assert not OneClassSVM(kernel="linear").fit(X).decision_function(9 * X).any()
    with pytest.raises(ValueError, match=r"needs k\(x, x\)"):
        SVDD(kernel="precomputed").fit(X @ X.T)
