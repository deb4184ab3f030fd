import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import sigmoid_kernel

from mercer import SVC, SVR
from mercer.kernels import Linear
from mercer.solvers.dual import DualProblem
from tests.oracles import compute_kkt_gap, compute_rbf, expand_dual_coef


def compute_primal_objective(model, X, y):
    f = model.decision_function(X)
    hinge = np.maximum(0, 1 - np.where(y, f, -f)).sum()
    return model.dual_coef_[0] @ f[model.support_] / 2 + model.C * hinge


@given(
    n=st.sampled_from([2, 30, 350, 1500]),
    d=st.sampled_from([1, 4, 130]),
    C=st.sampled_from([1e-3, 1, 100, 1e4]),
    relative_gamma=st.sampled_from([0.01, 1, 30]),
    offset=st.sampled_from([0, 1e3, 1e8]),
    seed=st.integers(0, 99),
)
def test_the_reported_gap_is_the_float64_gap(n, d, C, relative_gamma, offset, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    w = rng.uniform(0.1, 3, n)
    y = np.r_[True, False, (X[:, 0] + rng.normal(size=n) > 0)[2:]]
    X[::2] += offset
    model = SVC(C=C, gamma=relative_gamma / d).fit(X, y, w)
    gap = compute_kkt_gap(model, compute_rbf(X, X, relative_gamma / d), y, C * w)
    assert gap < 1e-3
    assert model.optimality_gap_ == pytest.approx(max(gap, 0), abs=1e-8)


@pytest.mark.parametrize(
    ("d", "cache_size", "tol"), [(4, 1, 1e-3), (4, "auto", 1e-9), (150, 3, 1e-3)]
)
def test_large_problems_reach_the_tolerance(rng, d, cache_size, tol):
    X = rng.normal(size=(4000, d))
    y = X[:, 0] * X[:, 1] + 0.3 * rng.normal(size=4000) > 0
    model = SVC(C=10, gamma=1 / d, cache_size=cache_size, tol=tol).fit(X, y)
    assert compute_kkt_gap(model, compute_rbf(X, X, 1 / d), y, 10) < tol


def test_indefinite_kernel_reaches_a_kkt_point(rng):
    X = rng.normal(size=(900, 3))
    y = X[:, 0] + rng.normal(size=900) > 0
    model = SVC(C=50, kernel="sigmoid", gamma=0.5, coef0=1).fit(X, y)
    assert compute_kkt_gap(model, sigmoid_kernel(X, gamma=0.5), y, 50) < 1e-3


def test_an_unbounded_problem_is_refused(rng):
    X = rng.normal(size=(400, 3))
    y = rng.integers(0, 2, 400)
    with pytest.raises(ValueError, match="no minimum"):
        SVC(100, kernel="sigmoid", gamma=2, loss="squared_hinge").fit(X, y)


def test_huge_c_on_a_wide_kernel_reaches_the_optimum(rng):
    X = rng.normal(size=(200, 2)).astype(np.float32)
    y = (X**2).sum(1) + 0.5 * rng.normal(size=200) > 1.4
    model = SVC(C=1e7, gamma=1e-4).fit(X, y)
    assert compute_primal_objective(model, X, y) == pytest.approx(4.994766e8, rel=2e-7)
    assert model.score(X, y) == 0.93


def test_polynomial_kernel_on_offset_data_reaches_the_optimum(rng):
    X = rng.normal(100, 1, (80, 2))
    y = rng.random(80) < 0.5
    assert compute_primal_objective(
        SVC(kernel="poly", gamma=1 / (2 * X.var())).fit(X, y), X, y
    ) == pytest.approx(68)


@pytest.mark.parametrize(
    ("kernel", "scale"), [("linear", 1e3), (Linear() ** 1, 1e3), ("linear", 1e8)]
)
def test_linear_kernel_on_large_features_reaches_the_optimum(rng, kernel, scale):
    X = rng.normal(size=(200, 3)) * scale
    y = rng.integers(0, 2, 200)
    assert compute_primal_objective(SVC(kernel=kernel).fit(X, y), X, y) == pytest.approx(
        186.24357, abs=2e-5
    )


@pytest.mark.parametrize("options", [{"kernel": "linear", "C": 10}, {"gamma": 1e-8, "C": 1e5}])
def test_large_badly_conditioned_problem_reaches_the_tolerance(rng, options):
    X = rng.normal(size=(3000, 4)) * [1, 10, 100, 1000]
    y = X[:, 0] + X[:, 2] / 100 + rng.normal(size=3000) > 0
    K = X @ X.T if "kernel" in options else compute_rbf(X, X, 1e-8)
    assert compute_kkt_gap(SVC(**options).fit(X, y), K, y, options["C"]) < 1e-3


def test_badly_conditioned_regression_satisfies_the_kkt_conditions(rng):
    X = rng.normal(size=(400, 2))
    y = X[:, 0] ** 2 + 0.3 * rng.normal(size=400)
    model = SVR(C=1e6, gamma=1e-3).fit(X, y)
    beta = expand_dual_coef(model, 400)
    residuals = y - model.predict(X)
    assert (np.abs(residuals[beta == 0]) < 0.101).all()
    assert (residuals[beta > 0] > 0.099).all()
    assert (residuals[beta < 0] < -0.099).all()
    assert (np.abs(residuals[np.abs(beta) < 1e6]) < 0.101).all()


def test_problem_beyond_float64_precision_ends_with_a_warning(rng):
    X = rng.normal(size=(100, 3)) * 1e8
    y = rng.integers(0, 2, 100)
    with pytest.warns(ConvergenceWarning, match="badly conditioned.*Scale the features"):
        model = SVC(kernel="precomputed").fit(X @ X.T, y)
    assert model.optimality_gap_ > 1e-3


def test_max_iter_stops_the_solver_with_a_warning(rng):
    with pytest.warns(ConvergenceWarning, match="max_iter=5"):
        model = SVC(max_iter=5).fit(rng.normal(size=(200, 3)), rng.integers(0, 2, 200))
    assert list(model.n_iter_) == [5]


def test_nan_variable_gives_a_nan_gap():
    problem = DualProblem.from_vectors(np.zeros(3), -1.0, 1.0)
    assert np.isnan(problem.compute_gap(np.array([0, np.nan, 0]), np.zeros(3)))
