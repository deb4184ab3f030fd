"""The Newton iteration and the GLM solvers that run on it, against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from mercer.backends.tiles.stored import SymmetricTiles
from mercer.gram.examples import Examples
from mercer.gram.features import StoredFactorGram
from mercer.gram.lazy import LazyGram
from mercer.solvers.glm import solve_glm
from mercer.solvers.limits import Limits
from mercer.solvers.losses import LogisticLoss, TweedieLoss
from mercer.solvers.newton import (
    GlmIterate,
    GlmProblem,
    compute_working_response,
    minimize_by_newton,
)
from tests.oracles import assert_close


class DenseGlmProblem(GlmProblem):
    """A GLM on the columns of X, with a unit penalty and no intercept. It records its values."""

    step_sign = 1

    def __init__(self, loss, X, y, coef):
        start = GlmIterate(coef, np.zeros(1), X @ coef, coef)
        super().__init__(loss, y, np.ones(len(y)), start)
        self.X = X
        self.values = []

    def solve_newton_system(self, previous_gap):
        X = self.X
        z, curvature = compute_working_response(self.loss, self.iterate.scores, self.y, 1e-12)
        coef = np.linalg.solve(X.T @ (curvature * X) + np.eye(X.shape[1]), X.T @ (curvature * z))
        step = self.step_sign * (coef - self.iterate.coef)
        return GlmIterate(step, np.zeros(1), X @ step, step)

    def take_step(self, length):
        self.values.append(self.compute_value(0.0))
        super().take_step(length)


def make_classes(rng, n_classes):
    X = rng.normal(size=(60, 4))
    return X, (X[:, :n_classes] + rng.normal(size=(60, n_classes))).argmax(axis=1)


@pytest.mark.parametrize("start", [0.0, 8.0])
def test_newton_descends_to_the_optimum_from_any_start(rng, start):
    X, y = make_classes(rng, 2)
    problem = DenseGlmProblem(LogisticLoss(2), X, y, np.full((4, 1), start))
    gap, n_iter = minimize_by_newton(problem, 1e-10, 50)
    expected = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    assert_close(problem.iterate.coef.T, expected.fit(X, y).coef_, 1e-8)
    assert gap < 1e-10
    assert n_iter < 15
    assert np.diff(problem.values).max() < 1e-10


def test_line_search_recovers_from_an_exponential_overshoot():
    problem = DenseGlmProblem(TweedieLoss(1), np.ones((5, 1)), np.full(5, 1e6), np.zeros((1, 1)))
    minimize_by_newton(problem, 1e-10, 20)
    coef = problem.iterate.coef.item()
    assert 5 * np.exp(coef) + coef == pytest.approx(5e6, rel=1e-12)


def test_ascent_direction_ends_the_iteration(rng):
    problem = DenseGlmProblem(LogisticLoss(2), *make_classes(rng, 2), np.zeros((4, 1)))
    problem.step_sign = -1
    gap, n_iter = minimize_by_newton(problem, 1e-6, 50)
    assert gap > 0.1
    assert n_iter == 1
    assert not problem.iterate.coef.any()


@pytest.mark.parametrize("is_factored", [False, True])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_glm_solvers_match_scikit_learn(rng, n_classes, is_factored):
    X, y = make_classes(rng, n_classes)
    w = rng.uniform(0.5, 2, len(y))
    K = X @ X.T
    gram = StoredFactorGram(X) if is_factored else LazyGram(SymmetricTiles(K), K.diagonal().copy())
    loss = LogisticLoss(n_classes)
    solution = solve_glm(
        Examples.from_gram(gram, y, w), loss, 3.0, Limits(1e-9, 2**24), with_coef=True
    )
    model = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y, 3 * w)
    expected = model.predict_proba(X)[:, -loss.n_outputs :]
    assert_close(loss.transform_scores(K @ solution.coef + solution.intercept), expected, 1e-7)
