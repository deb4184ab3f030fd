"""SVC, NuSVC and LPSVC, against cvxpy, scikit-learn and kernlab."""

import json

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import brentq
from sklearn import svm
from sklearn.datasets import make_blobs
from sklearn.multiclass import OneVsRestClassifier

import mercer
from mercer import LPSVC, SVC, NuSVC
from tests.oracles import (
    assert_close,
    compute_kkt_gap,
    compute_rbf,
    expand_dual_coef,
    factorize_gram,
    minimize_with_cvxpy,
)


@pytest.fixture
def weighted_data(rng):
    """50 samples, noisy XOR labels of ±1, and weights."""
    X = rng.normal(size=(50, 2))
    return X, np.sign(X[:, 0] * X[:, 1] + 0.3 * rng.normal(size=50)), rng.uniform(0.3, 2, 50)


@pytest.mark.parametrize("formulation", ["hinge", "squared_hinge", "hard", "nu"])
def test_dual_solution_matches_primal(weighted_data, formulation):
    X, y, w = weighted_data
    Z = factorize_gram(compute_rbf(X, X, 2.0))
    u = cp.Variable(Z.shape[1])
    b = cp.Variable()
    rho = cp.Variable()
    margins = cp.multiply(y, Z @ u + b)
    norm = cp.sum_squares(u) / 2
    if formulation == "nu":
        model = NuSVC(0.4)
        minimize_with_cvxpy(norm - 0.4 * w.sum() * rho + w @ cp.pos(rho - margins))
    elif formulation == "hard":
        model = SVC(float("inf"))
        minimize_with_cvxpy(norm, margins >= 1, rho == 1)
    else:
        model = SVC(3, loss=formulation)
        minimize_with_cvxpy(
            norm + 3 * w @ cp.pos(1 - margins) ** (1 if formulation == "hinge" else 2), rho == 1
        )
    model.set_params(gamma=2.0, tol=1e-8).fit(X, y, w)
    assert_close(model.decision_function(X), (Z @ u.value + b.value) / rho.value, 1e-5)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "sigmoid"])
def test_linear_program_matches_primal(weighted_data, kernel):
    X, y, w = weighted_data
    K = {"rbf": compute_rbf(X, X, 2.0), "linear": X @ X.T, "sigmoid": np.tanh(2 * X @ X.T)}[kernel]
    a = cp.Variable(50)
    b = cp.Variable()
    optimal_value = minimize_with_cvxpy(cp.norm1(a) + 3 * w @ cp.pos(1 - cp.multiply(y, K @ a + b)))
    model = LPSVC(3, kernel=kernel, gamma=2.0).fit(X, y, w)
    hinge = np.maximum(0, 1 - y * model.decision_function(X))
    assert np.abs(model.dual_coef_).sum() + 3 * w @ hinge == pytest.approx(optimal_value, rel=1e-6)


@pytest.mark.parametrize("formulation", ["crammer_singer", "weston_watkins"])
@pytest.mark.parametrize(("kernel", "scale"), [("rbf", 1), ("linear", 300)])
def test_joint_multiclass_matches_primal(rng, formulation, kernel, scale):
    X = rng.normal(size=(45, 2)) * scale
    y = rng.integers(0, 4, 45)
    w = rng.uniform(0.3, 2, 45)
    Z = factorize_gram(compute_rbf(X, X, 1.0)) if kernel == "rbf" else X
    one_hot = np.eye(4)[y]
    Z = np.c_[Z, np.full(45, formulation == "weston_watkins")]
    U = cp.Variable((Z.shape[1], 4))
    F = Z @ U
    slack = cp.pos(1 - one_hot + F - cp.sum(cp.multiply(one_hot, F), axis=1, keepdims=True))
    loss = cp.max(slack, axis=1) if formulation == "crammer_singer" else cp.sum(slack, axis=1)
    minimize_with_cvxpy(cp.sum_squares(U) / 2 + 2 * w @ loss)
    model = SVC(2, kernel=kernel, gamma=1.0, multiclass=formulation, tol=1e-7).fit(X, y, w)
    np.testing.assert_allclose(model.decision_function(X), F.value, atol=1e-4)


def test_joint_multiclass_matches_kernlab(wine, data_directory):
    path = data_directory / "reference/kernlab_ksvm_multiclass_wine.json"
    for case in json.loads(path.read_text())["cases"]:
        formulation = "crammer_singer" if case["type"] == "spoc-svc" else "weston_watkins"
        margin = 1 if formulation == "crammer_singer" else 2
        model = SVC(case["C"] / margin, gamma=1 / 32, multiclass=formulation, tol=1e-7).fit(*wine)
        assert list(model.predict(wine[0]) + 1) == case["predictions"]
        assert_close(
            margin * model.decision_function(wine[0][:5]), case["decision_first5rows"], 1e-5
        )


@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
def test_attributes_match_scikit_learn(name, n_classes, kernel):
    X, y = make_blobs(160, 5, centers=n_classes, cluster_std=6, random_state=1)
    X = (X - X.mean(0)) / X.std(0)
    options = {"kernel": kernel, "tol": 1e-8, "coef0": 1}
    mercer_model = {"SVC": SVC, "NuSVC": NuSVC}[name](**options).fit(X, y)
    sklearn_model = getattr(svm, name)(**options).fit(X, y)
    for attribute in ["support_", "n_support_", "support_vectors_", "classes_", "class_weight_"]:
        np.testing.assert_array_equal(
            getattr(mercer_model, attribute), getattr(sklearn_model, attribute)
        )
    for attribute in ["dual_coef_", "intercept_", *["coef_"] * (kernel == "linear")]:
        assert_close(getattr(mercer_model, attribute), getattr(sklearn_model, attribute), 1e-3)
    assert hasattr(mercer_model, "coef_") == (kernel == "linear")
    for shape in ("ovr", "ovo"):
        mercer_model.decision_function_shape = sklearn_model.decision_function_shape = shape
        assert_close(mercer_model.decision_function(X), sklearn_model.decision_function(X), 1e-4)


@pytest.mark.parametrize("n_features", [4, 140])
def test_one_vs_rest_matches_scikit_learn(n_features):
    X, y = make_blobs(400, n_features, centers=3, cluster_std=9, random_state=0)
    options = {"gamma": 0.01 / n_features, "tol": 1e-7}
    expected = OneVsRestClassifier(svm.SVC(**options)).fit(X, y).decision_function(X)
    assert_close(SVC(multiclass="ovr", **options).fit(X, y).decision_function(X), expected, 1e-5)


@given(nu=st.floats(0.2, 0.7), n=st.sampled_from([60, 900]), seed=st.integers(0, 99))
def test_nu_bounds_errors_and_support(nu, n, seed):
    rng = np.random.default_rng(seed)
    y = np.arange(n) % 2 * 2 - 1
    X = rng.normal(size=(n, 3)) + y[:, None]
    w = rng.uniform(0.8, 1.2, n)
    model = NuSVC(nu).fit(X, y, w)
    assert w[y * model.decision_function(X) < 1 - 1e-3].sum() <= nu * w.sum()
    assert w[model.support_].sum() >= nu * w.sum()


@pytest.mark.parametrize("offset", [1e4, 1.7e9])
def test_linear_weights_are_offset_invariant(rng, offset):
    Z = rng.normal(size=(100, 2))
    y = Z[:, 0] + 0.5 * rng.normal(size=100) > 0
    model = SVC(kernel="linear").fit(Z + offset, y)
    np.testing.assert_allclose(model.coef_, [[2.62961, 0.29927]], atol=1e-5)
    assert model.score(Z + offset, y) == 0.9
    assert_close(
        (Z + offset) @ model.coef_[0] + model.intercept_, model.decision_function(Z + offset), 1e-6
    )


def test_default_gamma_ignores_constant_columns_offsets_and_zero_weights(rng):
    X = rng.normal(size=(200, 2))
    y = (X**2).sum(1) > 1.4
    for changed in (X, np.c_[X, np.full(200, 2024)], X + np.array([1000, 0])):
        assert SVC().fit(changed, y).score(changed, y) == 0.98
    assert (
        SVC().fit(np.r_[X, [[9999, 9999]]], np.r_[y, True], np.r_[np.ones(200), 0]).score(X, y)
        == 0.98
    )
    assert np.isfinite(SVC().fit(np.full((200, 2), 0.1), y).decision_function(X)).all()


def test_zero_weight_rows_keep_support_indices(rng):
    X = rng.normal(size=(60, 2))
    y = X[:, 0] > 0
    w = np.arange(60) >= 20
    K = compute_rbf(X, X, 0.5)
    model = SVC(gamma=0.5).fit(X, y, w)
    precomputed = SVC(kernel="precomputed").fit(K, y, w)
    assert model.score(X, y) == precomputed.score(K, y) == 58 / 60
    np.testing.assert_array_equal(X[model.support_], model.support_vectors_)
    np.testing.assert_array_equal(
        precomputed.support_, SVC(gamma=0.5).fit(X[20:], y[20:]).support_ + 20
    )


@pytest.mark.parametrize("model", [SVC(), NuSVC(0.6), LPSVC(5), SVC(multiclass="ovr")])
def test_predict_is_argmax_for_any_labels(rng, model):
    X = rng.normal(size=(150, 2))
    y = rng.integers(0, 5, 150)
    queries = rng.normal(size=(1000, 2))
    labels = model.fit(X, y).predict(queries)
    names = np.array(list("daecb"))
    np.testing.assert_array_equal(labels, model.decision_function(queries).argmax(1))
    np.testing.assert_array_equal(model.fit(X, names[y]).predict(queries), names[labels])


def test_class_weights_equal_sample_weights(rng):
    y = np.repeat([0, 1], [90, 10])
    X = rng.normal(size=(100, 2)) + y[:, None]
    expected = NuSVC().fit(X, y, 1 + 8 * y).decision_function(X)
    for weights in ({1: 9}, "balanced"):
        assert_close(NuSVC(class_weight=weights).fit(X, y).decision_function(X), expected, 1e-7)
    with pytest.raises(ValueError, match=r"nu <= 0\.2\b"):
        NuSVC().fit(X, y)


def test_nu_below_class_overlap_raises(rng):
    s = np.repeat([-1, 1], 100)
    X = rng.normal(size=(200, 2)) + 1.4 * (s[:, None] > 0)
    for nu in (0.01, 0.2, 0.4378):
        with pytest.raises(ValueError, match="too small for these data"):
            NuSVC(nu, kernel="linear").fit(X, s)
    assert NuSVC(0.438, kernel="linear").fit(X, s).score(X, s) > 0.75


@pytest.mark.parametrize(("kernel", "n"), [("linear", 4000), ("poly", 300), ("rbf", 300)])
def test_hard_margin_requires_separable_classes(rng, kernel, n):
    X = rng.normal(size=(n, 3))
    y = X[:, 0] > 0
    X[1] = X[0]
    y[1] = ~y[0]
    with pytest.raises(ValueError, match="cannot be separated"):
        SVC(float("inf"), kernel=kernel, coef0=1).fit(X, y)
    model = SVC(float("inf"), kernel=kernel, coef0=1).fit(X[2:], y[2:])
    assert (np.where(y, 1, -1) * model.decision_function(X))[2:].min() == pytest.approx(1, abs=1e-3)


def test_id_column_as_target_is_rejected():
    with pytest.raises(ValueError, match=r"46,400 classes.*ID column"):
        SVC().fit(np.zeros((46400, 1)), np.arange(46400))


def test_warm_start_is_optimal_and_saves_iterations(rng):
    X = rng.normal(size=(1500, 3))
    y = X[:, 0] + rng.normal(size=1500) > 0
    K = compute_rbf(X, X, 0.3)
    model = SVC(gamma=0.3, warm_start=True).fit(X, y)
    initial_coef = expand_dual_coef(model, 1500)
    assert model.fit(X, y).n_iter_ == 0
    assert_close(expand_dual_coef(model, 1500), initial_coef, 1e-9)
    for C, labels in [(1.1, y), (0.2, y), (5, y[::-1])]:
        assert compute_kkt_gap(model.set_params(C=C).fit(X, labels), K, labels, C) < 1e-3
    assert compute_kkt_gap(model.fit(X[:99], y[:99]), K[:99, :99], y[:99], 5) < 1e-3


def test_predict_matches_float64_on_boundary(rng):
    X = rng.normal(size=(900, 2))
    model = SVC().fit(X, X[:, 0] + rng.normal(size=900) > 0)
    root = brentq(lambda t: model.decision_function([[t, 0]])[0], -1, 1, xtol=1e-14)
    steps = np.linspace(-1e-8, 1e-8, 1000)
    np.testing.assert_array_equal(model.predict(np.c_[root + steps, 0 * steps]), steps > 0)


def test_votes_match_float64_on_boundary(rng):
    X = rng.normal(size=(900, 2))
    model = SVC(decision_function_shape="ovo").fit(X, np.digitize(X[:, 0], [0, 1.5]))
    root = brentq(lambda t: model.decision_function([[t, 0]])[0, 0], -1, 1, xtol=1e-14)
    steps = np.linspace(-1e-8, 1e-8, 1000)
    np.testing.assert_array_equal(model.predict(np.c_[root + steps, 0 * steps]), steps > 0)


def test_pairs_of_wide_rows_match_libsvm(rng, caplog):
    y = rng.permutation(np.repeat(np.arange(4), [310, 330, 300, 320]))
    X = 0.4 * rng.normal(size=(4, 130))[y] + rng.normal(size=(len(y), 130))
    with caplog.at_level("DEBUG", "mercer"):
        mercer_model = SVC(0.5, gamma=1 / 130, tol=1e-6).fit(X, y)
    assert "share the blocks" in caplog.text
    assert_close(
        mercer_model.dual_coef_, svm.SVC(C=0.5, gamma=1 / 130, tol=1e-8).fit(X, y).dual_coef_, 1e-4
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [("SVC", {"C": 3}), ("NuSVC", {"nu": 0.4}), ("SVR", {}), ("NuSVR", {}), ("OneClassSVM", {})],
)
def test_linear_machines_on_sparse_rows_match_libsvm(rng, caplog, name, options):
    X = sparse.csr_matrix(sparse.random_array((700, 900), density=0.02, rng=rng))
    y = X @ rng.normal(size=900) + rng.normal(size=700)
    y = y > 0.5 if "SVC" in name else y
    with caplog.at_level("DEBUG", "mercer"):
        mercer_model = getattr(mercer, name)(kernel="linear", tol=1e-6, **options).fit(X, y)
    sklearn_model = getattr(svm, name)(kernel="linear", tol=1e-8, **options).fit(X, y)
    assert "coordinate descent" in caplog.text
    assert_close(
        sparse.csr_array(mercer_model.coef_).toarray(), sklearn_model.coef_.toarray(), 1e-4
    )
    assert_close(mercer_model.intercept_, sklearn_model.intercept_, 1e-4)


@pytest.mark.parametrize("sizes", [[3, 9, 30, 2], [40] * 45, [500, 20, 90, 430, 200]], ids=len)
@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
def test_mixed_class_sizes_match_libsvm(rng, name, sizes):
    y = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = 3 * rng.normal(size=(len(sizes), 6))[y] + rng.normal(size=(len(y), 6))
    X_test = rng.normal(size=(99, 6))
    options = {"gamma": 0.2, "decision_function_shape": "ovo"} | (
        {"nu": 0.07} if "Nu" in name else {}
    )
    w = rng.uniform(0.5, 2, len(y)) if name == "SVC" else None
    mercer_model = getattr(mercer, name)(tol=1e-6, **options).fit(X, y, w)
    sklearn_model = getattr(svm, name)(tol=1e-8, **options).fit(X, y, w)
    assert_close(mercer_model.dual_coef_, sklearn_model.dual_coef_, 1e-4)
    for rows in (X_test, X_test[:1]):
        assert_close(
            mercer_model.decision_function(rows), sklearn_model.decision_function(rows), 1e-5
        )


@given(
    st.integers(0, 999), st.sampled_from([1e-2, 1, 1e4, 1e7]), st.sampled_from(["rbf", "linear"])
)
def test_batched_pair_matches_binary_fit(seed, C, kernel):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 2))
    y = rng.permutation(np.arange(60) % 3)
    model = SVC(C, kernel=kernel, gamma=0.5, loss="squared_hinge", decision_function_shape="ovo")
    values = model.fit(X, y).decision_function(X)
    for column, excluded_class in enumerate([2, 1, 0]):
        binary_values = model.fit(X[y != excluded_class], y[y != excluded_class]).decision_function(
            X
        )
        np.testing.assert_allclose(values[:, column], -binary_values, rtol=1e-3, atol=5e-3)
