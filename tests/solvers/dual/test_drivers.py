"""Each driver of the dual solver against an interior-point solution of the dense problem."""

import functools

import numpy as np
import pytest
from scipy import linalg, sparse

from mercer.backends.dataset import Dataset
from mercer.backends.runtime import costs
from mercer.backends.runtime.device import use_device
from mercer.gram.features import FeatureGram, build_feature_gram
from mercer.gram.lazy import LazyGram
from mercer.gram.repeated import PerClassGram
from mercer.kernels import RBF
from mercer.solvers.dual.coordinates import descend_by_coordinates
from mercer.solvers.dual.descent import optimize_working_sets
from mercer.solvers.dual.newton import run_newton
from mercer.solvers.dual.problem import DualProblem, DualProgress
from mercer.solvers.dual.small import solve_small_batch
from mercer.solvers.limits import Limits
from tests.oracles import compute_rbf, minimize_with_cvxpy

cp = pytest.importorskip("cvxpy")

N_SAMPLES = 120
TOL = 1e-7
X = np.random.default_rng(0).normal(size=(N_SAMPLES, 3))
SIGNS = np.sign(X[:, 0] * X[:, 1] + X[::-1, 2] / 2)
MATRICES = {
    "rbf": compute_rbf(X, X, 0.5),
    "linear": X @ X.T,
    "per class": np.kron(compute_rbf(X[:60], X[:60], 0.5), np.eye(3)),
}
# With this memory, working sets have 32 variables, so that selection and shrinking take part.
LIMITS = Limits(TOL, memory=8 * 32**2)


def make_rbf_gram(X=X):
    kernel = RBF(0.5).resolve_params(Dataset(X))
    return LazyGram(kernel.build_tiles(X, X), kernel.compute_diagonal(X))


def build_problem(name):
    if name == "multiclass":  # Crammer and Singer's
        one_hot = np.eye(3)[np.abs(X[:60]).argmax(axis=1)].ravel()
        return DualProblem.from_vectors(
            one_hot, one_hot - 1, one_hot, group_splits=range(3, 180, 3)
        )
    options = {"hinge": {}, "ridge": {"ridge": 0.5}, "two groups": {"group_splits": [50]}}[name]
    return DualProblem.from_vectors(
        SIGNS, np.minimum(3 * SIGNS, 0), np.maximum(3 * SIGNS, 0), **options
    )


@functools.cache
def solve_dense_problem(problem_name, matrix_name):
    problem = build_problem(problem_name)
    A = cp.psd_wrap(MATRICES[matrix_name] + np.diag(problem.ridge))
    beta = cp.Variable(len(problem.target))
    groups = linalg.block_diag(*map(np.ones, np.diff(problem.group_indptr)))
    constraints = beta >= problem.low, beta <= problem.high, groups @ beta == 0
    return minimize_with_cvxpy(cp.quad_form(beta, A) / 2 - problem.target @ beta, *constraints)


def assert_optimal(beta, problem_name, matrix_name, tol=1e-8):
    problem = build_problem(problem_name)
    assert ((problem.low <= beta) & (beta <= problem.high)).all()
    np.testing.assert_allclose(problem.sum_by_group(beta), 0, atol=1e-10)
    A = MATRICES[matrix_name] + np.diag(problem.ridge)
    objective = beta @ A @ beta / 2 - problem.target @ beta
    assert objective == pytest.approx(solve_dense_problem(problem_name, matrix_name), rel=tol)


def run_descent(gram, problem, matrix):
    """Call `optimize_working_sets` until the shrunk variables meet the KKT conditions too."""
    beta = problem.start.copy()
    for _ in range(20):
        gradient = problem.target - matrix @ beta - problem.ridge * beta
        if problem.compute_gap(beta, gradient) < 2 * TOL:
            break
        assert optimize_working_sets(
            gram, problem, beta, gradient, TOL, DualProgress(LIMITS), lambda _: True
        )
    return beta


parametrize_problems = pytest.mark.parametrize("name", ["hinge", "ridge", "two groups"])


@parametrize_problems
@pytest.mark.parametrize("is_lazy", [False, True])
def test_compiled_batch_matches_the_dense_solution(name, is_lazy, monkeypatch):
    gram = make_rbf_gram()
    if is_lazy:
        monkeypatch.setattr(costs, "SHARED_DUAL_MAX_VARIABLES", 0)
        monkeypatch.setattr(costs, "SHARED_DUAL_MAX_ROWS", 0)
        monkeypatch.setattr(gram, "compute_block", None)  # this variant computes its own rows
    problem = build_problem(name)
    vectors = (np.tile(v, 2) for v in (problem.target, problem.low, problem.high))
    group_splits = np.r_[problem.group_indptr[1:], N_SAMPLES + problem.group_indptr[1:-1]]
    batch = DualProblem.from_vectors(
        *vectors, ridge=np.tile(problem.ridge, 2), group_splits=group_splits
    )
    rows = np.arange(N_SAMPLES)
    solutions = solve_small_batch(gram, rows, np.tile(rows, 2), batch, np.full(2, TOL), np.inf)
    assert (solutions.gaps < TOL).all()
    for beta in solutions.beta.reshape(2, -1):
        assert_optimal(beta, name, "rbf")


@parametrize_problems
@pytest.mark.parametrize("device", ["cpu", "torch:cpu"])
def test_descent_matches_the_dense_solution(name, device):
    if device != "cpu":
        pytest.importorskip("torch", reason="needs PyTorch")
    with use_device(device):
        beta = run_descent(make_rbf_gram(), build_problem(name), MATRICES["rbf"])
    assert_optimal(beta, name, "rbf")


def test_multiclass_descent_matches_the_dense_solution():
    gram = PerClassGram(make_rbf_gram(X[:60]), 3)
    beta = run_descent(gram, build_problem("multiclass"), MATRICES["per class"])
    assert_optimal(beta, "multiclass", "per class")


@parametrize_problems
@pytest.mark.parametrize("matrix_name", ["rbf", "linear"])
def test_newton_matches_the_dense_solution(name, matrix_name):
    gram = make_rbf_gram() if matrix_name == "rbf" else build_feature_gram(X)
    problem = build_problem(name)
    progress = DualProgress(Limits(TOL, memory=2**20))
    solution = run_newton(gram, problem, problem.start, problem.target, TOL, progress)
    assert solution.gap < TOL
    assert_optimal(np.asarray(solution.beta), name, matrix_name)


def test_coordinate_descent_matches_the_dense_solution():
    gram = FeatureGram(sparse.csr_array(X))
    problem = build_problem("ridge")
    beta = descend_by_coordinates(
        *gram.get_sparse_features(), gram.diag(), problem, problem.start, TOL, DualProgress(LIMITS)
    )
    assert_optimal(beta, "ridge", "linear", 1e-6)
