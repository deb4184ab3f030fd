"""The 1-norm machines: min ‖α‖₁ + loss(Kα + b), by column generation on HiGHS.

The dual is the linear program max targetᵀu, with u in a box, Σu = 0 and |Ku| ≤ 1. It has one
constraint for each column of K, and only those that are violated are ever formed. α and b are the
multipliers of the constraints.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.memory import check_memory
from mercer.backends.runtime.progress import compute_progress_fraction
from mercer.backends.runtime.threads import run_interruptibly
from mercer.gram.base import Gram
from mercer.solvers.dual import DualProblem, DualSolution
from mercer.solvers.limits import Limits

if TYPE_CHECKING:
    from highspy import Highs

_MAX_ROUNDS = 1000
_MAX_PRUNING_ROUNDS = 100  # after these no constraint is removed, which ensures termination
_MAX_IDLE_ROUNDS = 2  # with a zero multiplier, after which a slack constraint is removed
_MAX_CANDIDATES = 1000  # violated columns among which the new ones are chosen
_BYTES_PER_ENTRY = 40  # of the constraint matrix, with HiGHS's copies


def solve_one_norm(gram: Gram, problem: DualProblem, limits: Limits) -> DualSolution:
    """Solve the 1-norm SVM, min ‖α‖₁ + loss(Kα + b), whose dual has the vectors of `problem`.

    `problem` has one variable for each row of `gram`, or several consecutive blocks of them.
    `limits` holds the tolerance and the memory and iteration limits. In the result, ``beta`` is α,
    ``offsets`` holds b, and ``gap`` is the relative duality gap.
    """
    n_samples = gram.size
    n_variables = len(problem.target)
    all_indices = gram.get_all_indices()
    # HiGHS's tolerances are absolute, so the target and the bounds are scaled to about 1.
    target_scale = float(np.abs(problem.target).max()) or 1.0
    u_scale = float(np.ptp(problem.high) + np.abs(problem.high).mean())
    lp = _build_program(
        problem.target / target_scale, problem.low / u_scale, problem.high / u_scale
    )
    # For each generated constraint: its column of K, that column's mean and scale, and the number
    # of consecutive rounds in which its multiplier was zero.
    columns = np.arange(0)
    means = np.zeros(0)
    scales = np.zeros(0)
    idle_rounds = np.zeros(0)
    rng = np.random.default_rng(0)
    initial_gap = 0.0
    n_iter = 0
    while True:
        n_iter += 1
        run_interruptibly(lp.run, 1e3 * n_variables * len(columns))
        solution = lp.getSolution()
        u = np.clip(u_scale * np.array(solution.col_value), problem.low, problem.high)
        multipliers = -target_scale * np.array(solution.row_dual)
        coef = multipliers[1:] / scales
        intercept = multipliers[0] - coef @ means
        support = np.flatnonzero(coef)
        scores = gram.matmul(coef[support], all_indices, columns[support])
        gradient = problem.target - np.tile(scores, n_variables // n_samples)
        residual = gradient - intercept
        loss = np.maximum(residual * problem.low, residual * problem.high).sum()
        primal = np.abs(coef).sum() + loss

        # |Ku| prices the columns. Scaling u down until it is feasible gives a lower bound.
        sample_u = u.reshape(-1, n_samples).sum(axis=0)
        nonzero = np.flatnonzero(sample_u)
        prices = np.abs(gram.matmul(sample_u[nonzero], all_indices, nonzero))
        lower_bound = problem.target @ u / max(prices.max(), 1)
        gap = float(max(1 - lower_bound / primal, 0)) if primal else 0.0
        initial_gap = initial_gap or gap
        limits.report(compute_progress_fraction(initial_gap, gap, limits.tol))
        prices[columns] = 0
        violated = np.flatnonzero(prices > 1 + 1e-9)
        if gap < limits.tol or not len(violated) or n_iter >= min(limits.max_iter, _MAX_ROUNDS):
            alpha = np.zeros(n_samples)
            alpha[columns] = coef
            return DualSolution(alpha, gradient, np.array([intercept]), gap, n_iter)

        idle_rounds = np.where(coef == 0, idle_rounds + 1, 0)
        is_slack = np.abs(np.array(solution.row_value)[1:]) * scales * u_scale < 1 - 1e-6
        is_stale = (idle_rounds >= _MAX_IDLE_ROUNDS) & is_slack & (n_iter < _MAX_PRUNING_ROUNDS)
        lp.deleteRows(int(is_stale.sum()), 1 + np.flatnonzero(is_stale).astype(np.int32))

        n_new = 10 + len(support) // 3
        new_columns = _select_diverse_columns(gram, violated, prices, n_new, limits.memory, rng)
        n_bytes = _BYTES_PER_ENTRY * n_variables * (len(columns) + len(new_columns))
        check_memory(n_bytes, "The linear program", "Lower C, or use fewer rows.")
        batch_size = max(1, limits.memory // (_BYTES_PER_ENTRY * n_variables))
        batches = (new_columns[i : i + batch_size] for i in range(0, len(new_columns), batch_size))
        new_means, new_scales = np.hstack(
            [
                _add_constraints(lp, gram.compute_block(batch, all_indices), n_variables, u_scale)
                for batch in batches
            ]
        )
        columns = np.r_[columns[~is_stale], new_columns]
        means = np.r_[means[~is_stale], new_means]
        scales = np.r_[scales[~is_stale], new_scales]
        idle_rounds = np.r_[idle_rounds[~is_stale], np.zeros(len(new_columns))]


def _build_program(target: Array, low: Array, high: Array) -> Highs:
    """Return the linear program max targetᵀu, with `low` ≤ u ≤ `high` and Σu = 0."""
    import highspy

    lp = highspy.Highs()
    lp.setOptionValue("output_flag", False)
    lp.setOptionValue("presolve", "off")
    lp.setOptionValue("small_matrix_value", 1e-12)
    n_variables = len(target)
    variables = np.arange(n_variables, dtype=np.int32)
    lp.addVars(n_variables, low, high)
    lp.changeColsCost(n_variables, variables, -target)
    lp.addRow(0.0, 0.0, n_variables, variables, np.ones(n_variables))
    return lp


def _add_constraints(lp: Highs, kernel_rows: Array, n_variables: int, u_scale: float) -> Array:
    """Add |row · u| ≤ 1 to `lp` for each of the `kernel_rows`, which are overwritten.

    The `n_variables` variables of `lp` are u / `u_scale`. Each row is centered and scaled first;
    return the means and the scales, in an array of shape (2, n_rows).
    """
    # As Σu = 0, centering changes no constraint. It keeps the rows of a wide kernel distinct.
    n_rows, n_samples = kernel_rows.shape
    means = kernel_rows.mean(axis=1)
    kernel_rows -= means[:, None]
    scales = np.maximum(np.abs(kernel_rows).max(axis=1), 1e-300)
    bounds = 1 / (scales * u_scale)
    indptr = n_variables * np.arange(n_rows, dtype=np.int32)
    values = np.tile(kernel_rows / scales[:, None], n_variables // n_samples).ravel()
    indices = np.tile(np.arange(n_variables, dtype=np.int32), n_rows)
    lp.addRows(n_rows, -bounds, bounds, values.size, indptr, indices, values)
    return np.array([means, scales])


def _select_diverse_columns(
    gram: Gram,
    violated: Index,
    prices: Array,
    max_columns: int,
    max_bytes: int,
    rng: np.random.Generator,
) -> Index:
    """Return up to `max_columns` of the `violated` columns, with high `prices` and far apart.

    A column's price is |Ku|, for the dual solution u; above 1, it violates its constraint. The
    columns with the very highest prices are near duplicates. Each greedy step therefore maximizes
    the violation times the squared distance to the chosen ones, among random candidates whose block
    of `gram` fits in `max_bytes`.
    """
    n_candidates = min(1 + math.isqrt(max_bytes // 16), _MAX_CANDIDATES)
    candidates = rng.permutation(violated)[:n_candidates]
    candidates = np.union1d(candidates, violated[prices[violated].argmax()])
    K = gram.compute_block(candidates, candidates)
    violations = prices[candidates] - 1
    chosen = [int(violations.argmax())]
    min_distances = np.full(len(candidates), np.inf)
    while len(chosen) < max_columns:
        last = chosen[-1]
        squared_distances = np.abs(K[last, last] + K.diagonal() - 2 * K[last])
        min_distances = np.minimum(min_distances, squared_distances)
        if not (scores := violations * min_distances).max() > 0:
            break
        chosen.append(int(scores.argmax()))
    return np.asarray(candidates[chosen])
