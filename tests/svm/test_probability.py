"""The probabilities of SVC and NuSVC with ``probability=True``."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss

import mercer
from mercer.models.heads import Coupling, Head, Vote
from mercer.tables import TableModel
from tests.oracles import assert_close, compute_rbf


def make_gaussians(rng, n, n_classes):
    """Return `n` samples from `n_classes` Gaussians on a circle, labels and true probabilities."""
    means = (
        1.5 * np.c_[np.cos(angles := 2 * np.pi * np.arange(n_classes) / n_classes), np.sin(angles)]
    )
    y = rng.integers(0, n_classes, n)
    X = means[y] + rng.normal(size=(n, 2))
    return X, y, softmax(X @ means.T, axis=1)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        mercer.SVC(kernel="linear"),
        mercer.SVC(1e-3, kernel="linear"),
        mercer.SVC(kernel="linear", class_weight={0: 3}),
        mercer.SVC(gamma=0.02, multiclass="ovr"),
        mercer.SVC(gamma=0.02, multiclass="crammer_singer"),
        mercer.SVC(gamma=0.02, loss="squared_hinge", approximation=mercer.Nystroem(random_state=0)),
        mercer.NuSVC(0.6, gamma=0.02),
    ],
    ids=repr,
)
def test_probabilities_match_true_probabilities(model, n_classes, rng):
    X, y, _ = make_gaussians(rng, 900, n_classes)
    X_test, _, true_probabilities = make_gaussians(rng, 300, n_classes)
    model = clone(model).set_params(probability=True).fit(X, y)
    P = model.predict_proba(X_test)
    assert abs(P - true_probabilities).mean() < 0.04
    assert_close(np.exp(model.predict_log_proba(X_test)).sum(axis=1), np.ones(300), 1e-12)
    assert model.class_weight or (model.predict(X_test) == P.argmax(axis=1)).all()


@pytest.mark.parametrize("class_weight", ["balanced", {1: 15}])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_probabilities_do_not_cancel_class_weight(rng, tmp_path, class_weight, n_classes):
    y = np.where(rng.random(1200) < 0.06, 1, 2 * rng.integers(0, n_classes - 1, 1200))
    X = rng.normal(size=(1200, 2)) + y[:, None]
    reference = svm.SVC(gamma=0.2, class_weight=class_weight, break_ties=True).fit(X[:600], y[:600])
    model = mercer.SVC(gamma=0.2, class_weight=class_weight, probability=True).fit(X[:600], y[:600])
    mercer.save(model, tmp_path / "model")
    predicted = mercer.load(tmp_path / "model").predict(X[600:])
    assert np.mean(predicted == reference.predict(X[600:])) > 0.99
    is_rare = y[600:] == 1
    recall = reference.score(X[600:][is_rare], y[600:][is_rare])
    assert np.mean(predicted[is_rare] == 1) == pytest.approx(recall, abs=0.03)
    assert model.predict_proba(X[600:])[:, 1].mean() == pytest.approx(0.06, abs=0.03)


def test_constant_machine_gives_base_rate(rng):
    x = rng.integers(0, 2, 1000)
    y = rng.random(1000) < np.array([0.05, 0.25])[x]
    model = mercer.SVC(probability=True).fit(x[:, None], y)
    assert model.predict_proba([[0], [1]])[:, 1] == pytest.approx(y.mean(), abs=0.03)


def test_overfitted_machine_gives_uncertain_probabilities(rng):
    X = rng.normal(size=(300, 10))
    y = rng.integers(0, 2, 300)
    for n_copies in (1, 3):  # a copy of a held-out row must not stay in
        model = mercer.SVC(100, probability=True).fit(
            np.tile(X, (n_copies, 1)), np.tile(y, n_copies)
        )
        assert abs(model.predict_proba(rng.normal(size=(300, 10))) - 0.5).mean() < 0.07


def test_rows_that_agree_by_chance_are_separate_observations(rng):
    x = rng.integers(0, 4, 2000)
    true_probabilities = np.array([0.2, 0.8, 0.2, 0.8])
    model = mercer.SVC(gamma=5, probability=True).fit(
        x[:, None], rng.random(2000) < true_probabilities[x]
    )
    assert abs(model.predict_proba(np.arange(4)[:, None])[:, 1] - true_probabilities).max() < 0.04


@pytest.mark.parametrize(
    ("y", "n_copies"), [([0, 1, 1, 0], 1), ([0, 1, 1, 0], 20), ([0, 1, 2, 3], 1)]
)
def test_few_distinct_rows_do_not_reverse_machine(y, n_copies):
    X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    model = mercer.SVC(10, probability=True).fit(np.tile(X, (n_copies, 1)), y * n_copies)
    assert model.predict(X).tolist() == y


def test_probabilities_are_invariant_to_data_representation(rng):
    X, y, _ = make_gaussians(rng, 120, 3)
    counts = rng.integers(0, 3, 120)
    model = mercer.SVC(gamma=0.5, tol=1e-9, probability=True)
    expected = model.fit(X, y, counts).predict_proba(X)
    assert_close(
        clone(model).fit(X.repeat(counts, 0), y.repeat(counts)).predict_proba(X), expected, 1e-6
    )
    assert_close(clone(model).fit(X + 2**20, y, counts).predict_proba(X + 2**20), expected, 1e-6)
    assert_close(clone(model).fit(X, 2 - y, counts).predict_proba(X)[:, ::-1], expected, 1e-6)
    K = compute_rbf(X, X, 0.5)
    uncalibrated = clone(model).set_params(probability=False).fit(X, y, counts)
    assert_close(model.decision_function(X), uncalibrated.decision_function(X), 0)
    assert_close(
        model.set_params(kernel="precomputed").fit(K, y, counts).predict_proba(K), expected, 1e-6
    )


def test_many_separable_classes_have_low_log_loss():
    X, y = load_digits(return_X_y=True)
    model = mercer.SVC(10, probability=True).fit(X[::2], y[::2])
    assert log_loss(y[1::2], model.predict_proba(X[1::2])) < 0.1


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(3, 6), st.integers(0, 999))
def test_coupling_minimizes_its_objective(n_classes, seed):
    rng = np.random.default_rng(seed)
    first, second = np.triu_indices(n_classes, 1)
    f, A, B = rng.normal(size=(3, len(first)))
    pair_probabilities = 1 / (1 + np.exp(A * f + B))
    optimum = minimize(
        lambda p: (
            ((1 - pair_probabilities) * p[first] - pair_probabilities * p[second]) ** 2
        ).sum(),
        np.full(n_classes, 1 / n_classes),
        constraints={"type": "eq", "fun": lambda p: p.sum() - 1},
        tol=1e-14,
    )
    assert_close(
        Coupling(Vote(n_classes), n_classes, A, B).compute_probabilities(f[None])[0],
        optimum.x,
        1e-5,
    )
    scores = rng.normal(size=(5, n_classes))  # consistent pairs give the softmax
    assert_close(
        Coupling(Head(), n_classes, 0 * A - 1, 0 * B).compute_probabilities(scores),
        softmax(scores, 1),
        1e-12,
    )


def test_probabilities_are_opt_in_and_survive_reduction_and_saving(rng, tmp_path):
    X, y, _ = make_gaussians(rng, 200, 3)
    assert not hasattr(mercer.SVC(), "predict_proba")
    assert not hasattr(mercer.ReducedSet(mercer.SVC()), "predict_proba")
    for model in (mercer.SVC(probability=True), mercer.KernelLogisticRegression()):
        mercer.save(mercer.ReducedSet(model, 30).fit(X, y), tmp_path / "m")
        assert_close(
            mercer.load(tmp_path / "m").predict_proba(X), model.fit(X, y).predict_proba(X), 0.05
        )


def test_table_model_uses_svc_probabilities(rng):
    X, y, true_probabilities = make_gaussians(rng, 300, 3)
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y})
    model = TableModel("y", model="svc", kernel="linear", parameters={"C": 1}).fit(table)
    assert model.pipeline_[-1].probability
    assert (
        abs(model.predict(table, probabilities=True).to_numpy()[:, 1:] - true_probabilities).mean()
        < 0.05
    )


def test_table_model_tuning_does_not_cancel_class_weight(rng, tmp_path):
    y = rng.random(1500) < 0.06
    X = rng.normal(size=(1500, 4)) + 0.7 * y[:, None]
    table = pd.DataFrame(X, columns=list("abcd")).assign(y=np.where(y, "rare", "common"))
    model = TableModel("y", model="svc", parameters={"class_weight": "balanced"}).fit(table[:500])
    mercer.save(model, tmp_path / "model")
    predicted = mercer.load(tmp_path / "model").predict(table[500:]).prediction == "rare"
    reference = svm.SVC(class_weight="balanced").fit(X[:500], y[:500]).predict(X[500:])
    assert predicted[y[500:]].mean() > reference[y[500:]].mean() - 0.1
