"""Ridge regression on features, which stays accurate however large the features are."""

from collections.abc import Callable

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.progress import compute_progress_fraction
from mercer.gram.examples import Examples, add_tuples
from mercer.linalg.conjugate_gradients import dot_columns, solve_by_conjugate_gradients
from mercer.solvers.limits import Limits
from mercer.solvers.losses import SquaredLoss
from mercer.solvers.primal.normal_equations import make_root_solver
from mercer.solvers.primal.objective import PrimalObjective, PrimalSolution

_MAX_ITERATIONS = 2000
# One run of conjugate gradients: the limits on its iterations, and the reduction that it can reach.
_MIN_RUN_ITERATIONS = 30
_MAX_FLOAT32_RUN_ITERATIONS = 100
_MAX_FLOAT64_RUN_ITERATIONS = 500
_FLOAT32_REDUCTION = 1e-4
_FLOAT64_REDUCTION = 1e-8
_EXACT_ROOT_TOLERANCE = 1e-4  # of `tol`: with an exact root, further digits cost very little


def _compute_target_moments(examples: Examples, center: bool) -> tuple[float, Array, Array]:
    """Return Σw, each target's mean (zero unless `center`), and each target's Σw(y − mean)²."""

    def get_targets(partition: Dataset) -> Array:
        return np.asarray(partition.y.reshape(len(partition.w), -1))

    total_weight, sums = examples.reduce(
        lambda partition: (partition.w.sum(), partition.w @ get_targets(partition)), add_tuples
    )
    mean = center * sums / total_weight
    scatter = examples.reduce(lambda partition: partition.w @ (get_targets(partition) - mean) ** 2)
    return total_weight, mean, scatter


def solve_least_squares(
    examples: Examples, alpha: float, fit_intercept: bool, limits: Limits
) -> tuple[PrimalSolution, Array]:
    """Minimize Σᵢ wᵢ (yᵢ − zᵢW − b)² + `alpha` ‖W‖² over the features z of `examples`.

    It runs conjugate gradients on the normal equations, preconditioned by their triangular root or
    by that of a sample. The runs are in float32 for as long as that makes progress. `limits` holds
    the tolerance, the memory limit and the iteration limit.

    Returns
    -------
    solution : PrimalSolution
        Its gap is the size of the remaining step, relative to y. b is 0 unless `fit_intercept`.
    root : ndarray
        The upper triangular root of the preconditioner.
    """
    rank = examples.rank
    total_weight, mean, scatter = _compute_target_moments(examples, fit_intercept)
    objective = PrimalObjective(examples, SquaredLoss(mean), alpha, fit_intercept)
    objective.resize_sample_for_least_squares(total_weight)
    W = objective.make_zero_weights()

    def build_preconditioner() -> tuple[Array, Callable[[Array], Array]]:
        """Return a triangular R with RᵀR near the Hessian, and the product with (RᵀR)⁻¹."""
        root = objective.compute_hessian_roots(W, limits.memory, total_weight)[0]
        return root, make_root_solver(root)

    def measure_gap(residual: Array) -> float:
        """Return the largest norm of the step that `residual` implies, relative to its target."""
        squared_step = np.abs(dot_columns(residual, precondition(residual)))
        return float(np.sqrt(squared_step / np.maximum(scatter, 1e-300)).max())

    def has_run_converged(residual: Array) -> bool:
        """Report progress, and return whether `residual` ends this run of conjugate gradients."""
        remaining_gap = measure_gap(residual)
        limits.report(compute_progress_fraction(1.0, remaining_gap, tol))
        reduction = _FLOAT32_REDUCTION if float32 else _FLOAT64_REDUCTION
        return remaining_gap < max(tol / 2, gap * reduction)

    root, precondition = build_preconditioner()
    float32 = examples.streamed and examples.gram.to_float32().is_low_precision
    log_route("%d × %d least squares, sampled=%s", examples.size, rank, objective.is_sampled)
    growth_iteration = objective.count_passes_before_growth()
    gap = np.inf
    n_iter = 0
    while True:
        descent = objective.evaluate_at(W, float32=float32 and not n_iter).negative_gradient
        previous_gap = gap
        gap = measure_gap(descent)
        tol = limits.tol * (1 if objective.has_inexact_roots else _EXACT_ROOT_TOLERANCE)
        is_stalled = not gap <= previous_gap / 4
        if gap < tol or n_iter >= min(limits.max_iter, _MAX_ITERATIONS):
            break
        if n_iter >= growth_iteration and gap > 1e3 * tol:  # the sample lacks influential rows
            log_route("a larger sample, after %d iterations", n_iter)
            objective.grow_sample()
            root, precondition = build_preconditioner()
            growth_iteration = n_iter + objective.count_passes_before_growth()
            gap = measure_gap(descent)
        elif is_stalled and not float32:
            break
        float32 = float32 and not is_stalled
        max_iter = min(
            _MAX_FLOAT32_RUN_ITERATIONS if float32 else _MAX_FLOAT64_RUN_ITERATIONS,
            limits.max_iter - n_iter,
            max(growth_iteration - n_iter, _MIN_RUN_ITERATIONS),
        )
        matvec = objective.make_hessian_product(W, float32)
        run = solve_by_conjugate_gradients(
            matvec, precondition, descent, has_run_converged, int(max_iter), float32
        )
        W = W + run.X
        n_iter += run.n_iter
    return PrimalSolution(W[:rank], mean + W[rank:].sum(axis=0), gap, max(n_iter, 1)), root
