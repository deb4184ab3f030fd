"""The gradient and the solvers of the learned kernel, against differences and dense algebra."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from sklearn.metrics import mean_tweedie_deviance

from mercer.columns.schema import Schema
from mercer.kernels.table.encoding import fit_encoding
from mercer.kernels.table.gradient import DifferentiableGram
from mercer.learned_kernel import linear
from mercer.learned_kernel.glm import fit_glm
from mercer.learned_kernel.kernel_terms import fit_exactly, fit_on_centers
from mercer.learned_kernel.likelihoods import Likelihood
from mercer.learned_kernel.nystroem import CenterFeatures
from mercer.learned_kernel.objective import KernelObjective, regularize_gram
from mercer.learned_kernel.parameters import MIN_NOISE, KernelParameters
from mercer.learned_kernel.problem import INTERCEPT_VARIANCE, RidgeProblem
from mercer.learned_kernel.sites import SiteStatistics
from mercer.learned_kernel.terms import evaluate_terms

N = 60


def encode_table(table):
    schema, columns = Schema.infer_from(table)
    encoding = fit_encoding(columns, schema.column_types)
    return encoding, encoding.encode_columns(columns, len(table))


def build_problem(rng, n_classes):
    table = pd.DataFrame(
        {
            "a": rng.normal(size=N),
            "b": rng.integers(0, 4, N),
            "c": rng.choice(list("xyz"), N),
            "v": list(rng.normal(size=(N, 70))),
            "t": [" ".join(rng.choice(list("abcdefghij"), 5)) for _ in range(N)],
        }
    )
    encoding, rows = encode_table(table)
    labels = None
    if n_classes:
        labels = np.eye(n_classes)[rng.integers(0, n_classes, N)][:, n_classes == 2 :]
    Y = rng.normal(size=(N, 2)) if labels is None else 2 * labels - 1
    problem = RidgeProblem(rows, Y, rng.uniform(0.5, 2, N), labels, 0 * Y)
    parameters = KernelParameters(encoding, problem)
    theta = 0.2 * rng.normal(size=parameters.size)
    parameters.split(theta)["feature"][...] += 1.5
    return problem, parameters, theta


def compute_gram(formula, rows):
    X = formula.compute_inputs(rows)
    return formula.build_tiles(X, X).compute_block(np.arange(len(rows)), np.arange(len(rows)))


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_gradient_matches_finite_differences(rng, n_classes):
    problem, parameters, theta = build_problem(rng, n_classes)

    def compute_loss(theta):
        formula, noise = parameters.build_covariance(theta)
        batch = DifferentiableGram(formula, problem.rows, np.float64)
        assert np.allclose(batch.gram, compute_gram(formula, problem.rows), atol=1e-12)
        regularize_gram(batch.gram, noise / problem.weights)
        link = parameters.split(theta)["link"]
        loss = KernelObjective(problem, 0.3)(batch.gram, problem, 1.0, link)
        trace = loss.gram_gradient.diagonal() @ (1 / problem.weights)
        gradients = batch.compute_gradient(loss.gram_gradient), (noise - MIN_NOISE) * trace
        return loss.value, parameters.compute_gradient(*gradients, loss.link_gradient)

    gradient = compute_loss(theta)[1]
    for name in parameters.blocks:
        direction = np.zeros_like(theta)
        block = parameters.split(direction)[name]
        block[...] = rng.normal(size=block.shape)
        above, below = (compute_loss(theta + step * direction)[0] for step in (1e-5, -1e-5))
        expected = (above - below) / 2e-5
        assert gradient @ direction == pytest.approx(expected, rel=1e-3, abs=2e-6), name


def test_solvers_match_dense_ridge_and_leave_one_out(rng):
    problem, parameters, theta = build_problem(rng, 0)
    rows = problem.rows
    Y = problem.Y
    weights = problem.weights
    covariance = parameters.build_covariance(theta)._replace(noise=0.3)
    K = compute_gram(covariance.formula, rows) + INTERCEPT_VARIANCE
    A = K + np.diag(0.3 / weights)
    training_indices = [np.delete(np.arange(N), i) for i in range(9)]
    expected = [
        K[i, index] @ np.linalg.solve(A[np.ix_(index, index)], Y[index])
        for i, index in enumerate(training_indices)
    ]
    doubled = covariance._replace(noise=0.6)  # the solver on centers halves it
    for fit in (
        fit_exactly(covariance, problem, 9),
        fit_on_centers(doubled, rows, lambda function: function(rows, Y, weights), problem[:9])[0],
    ):
        assert np.allclose(evaluate_terms(fit.terms, rows), K @ np.linalg.solve(A, Y), atol=2e-4)
        assert np.allclose(fit.predictions, expected, atol=2e-4)


@pytest.mark.parametrize("power", [1.0, 1.5, 2.0])
def test_the_glm_minimizes_the_penalized_deviance(rng, power):
    problem, parameters, theta = build_problem(rng, 0)
    formula = parameters.build_covariance(theta).formula
    rows = problem.rows
    weights = problem.weights
    y = rng.gamma(2, 0.5, N)
    offsets = 0.3 * rng.normal(size=(N, 1))
    root = np.linalg.cholesky(compute_gram(formula, rows))

    def compute_objective(x):
        means = np.exp(offsets[:, 0] + root @ x[1:] + x[0])
        deviance = mean_tweedie_deviance(y, means, sample_weight=weights, power=power)
        return (weights.sum() * deviance + 5 * x[1:] @ x[1:]) / 2

    x = minimize(compute_objective, np.zeros(N + 1), method="L-BFGS-B").x
    likelihood = Likelihood("tweedie", power, 0, np.zeros(1), np.ones(1))
    sites = SiteStatistics(rows, y[:, None], np.ones(N), weights, weights)
    function = fit_glm(CenterFeatures(formula, rows), likelihood, sites, offsets, 5.0, False)[0]
    assert np.allclose(function(rows)[:, 0], root @ x[1:] + x[0], atol=2e-3)
    deviances = likelihood.compute_deviances(offsets, y[:, None])
    expected = mean_tweedie_deviance(y, np.exp(offsets[:, 0]), power=power)
    assert 2 * deviances.mean() == pytest.approx(expected)


@settings(max_examples=8)
@given(st.integers(0, 1000), st.floats(0.3, 3), st.booleans())
def test_level_effects_match_the_mixed_model(seed, std, is_iterative):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 200, 2000)
    weights = rng.uniform(0.5, 2, 2000)
    Y = (std * rng.normal(size=200)[codes] + rng.normal(size=2000) / np.sqrt(weights))[:, None]
    Z = np.c_[np.ones(2000), np.eye(200)[codes]]
    hat = Z @ np.linalg.solve(Z.T * weights @ Z + np.diag([0] + [std**-2] * 200), Z.T * weights)
    left_out = Y - (Y - hat @ Y) / (1 - hat.diagonal()[:, None])
    encoding, rows = encode_table(pd.DataFrame({"level": pd.Categorical(codes)}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "_MAX_DIRECT_FEATURES", 100 if is_iterative else 1000)
        fit = linear.LinearDesign(encoding, rows).fit(lambda _: (Y, weights), Y, True, 2000)
    assert np.std(evaluate_terms(fit.terms, rows) - hat @ Y) < 0.05
    errors = [weights @ (Y - predictions)[:, 0] ** 2 for predictions in (fit.predictions, left_out)]
    assert errors[0] == pytest.approx(errors[1], rel=0.05 if is_iterative else 0.01)
