"""Conjugate gradients against a dense solve."""

import numpy as np

from mercer.linalg.conjugate_gradients import solve_by_conjugate_gradients
from tests.oracles import assert_close


def make_system(rng):
    M = rng.normal(size=(30, 30))
    B = rng.normal(size=(30, 3))
    B[:, 1] = 0
    return M @ M.T + np.eye(30), B


def has_converged(residual):
    return abs(residual).max() < 1e-11


def test_solution_matches_a_dense_solve(rng):
    A, B = make_system(rng)
    solution = solve_by_conjugate_gradients(A.dot, np.copy, B, has_converged, 200)
    assert solution.converged
    assert_close(solution.X, np.linalg.solve(A, B), 1e-10)


def test_exact_preconditioner_needs_one_iteration(rng):
    A, B = make_system(rng)
    solution = solve_by_conjugate_gradients(A.dot, np.linalg.inv(A).dot, B, has_converged, 200)
    assert solution.n_iter == 1


def test_max_iter_ends_the_iteration_with_its_residual(rng):
    A, B = make_system(rng)
    solution = solve_by_conjugate_gradients(A.dot, np.copy, B, has_converged, 3)
    assert (solution.n_iter, solution.converged) == (3, False)
    assert_close(solution.residual, B - A @ solution.X, 1e-12)


def test_low_precision_iteration_ends_at_negative_curvature(rng):
    A, B = make_system(rng)
    solution = solve_by_conjugate_gradients((-A).dot, np.copy, B, has_converged, 9, True)
    assert (solution.n_iter, solution.converged) == (0, False)
