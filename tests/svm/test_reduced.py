"""ReducedSet, against least squares and the full model."""

import numpy as np
import pytest
from sklearn.datasets import make_moons

from mercer import SVC, SVR, KernelRidge, Nystroem, OneClassSVM, ReducedSet
from tests.oracles import assert_close, compute_rbf


@pytest.mark.parametrize("model", [SVR(gamma=0.5), KernelRidge(gamma=0.5)])
def test_coefficients_match_least_squares(rng, model):
    X = rng.normal(size=(900, 2))
    reduced = ReducedSet(model, 30).fit(X, np.sin(2 * X[:, 0]) + 0.3 * rng.normal(size=900))
    A = np.c_[compute_rbf(X, X[reduced.support_], 0.5), np.ones(900)]
    full = reduced.estimator_.predict(X)
    assert len(reduced.support_) == 30
    assert_close(reduced.predict(X), A @ np.linalg.lstsq(A, full)[0], 1e-6)
    assert_close(reduced.predict(X), A @ np.r_[reduced.dual_coef_[0], reduced.intercept_], 1e-9)
    assert np.std(reduced.predict(X) - full) < 0.05


@pytest.mark.parametrize("model", [SVC(), OneClassSVM(), SVC(kernel="precomputed")])
def test_reduction_preserves_decisions(model):
    X, y = make_moons(1000, noise=0.3, random_state=0)
    y = y + (X[:, 0] > 1.5)
    X = compute_rbf(X, X, 1.0) if model.kernel == "precomputed" else X
    reduced = ReducedSet(model, 25).fit(X, y)
    assert (reduced.predict(X) == reduced.estimator_.predict(X)).mean() > 0.98


def test_small_model_is_unchanged(wine):
    reduced = ReducedSet(SVC(), 500).fit(*wine)
    assert_close(
        reduced.decision_function(wine[0]), SVC().fit(*wine).decision_function(wine[0]), 1e-12
    )


def test_estimator_without_expansion_is_rejected(wine):
    with pytest.raises(ValueError, match="must fit an expansion over its training rows"):
        ReducedSet(Nystroem()).fit(*wine)
