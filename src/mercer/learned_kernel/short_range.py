"""The short-range term's kernel, which is learned on neighborhoods if near rows share residuals."""

import time

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.threads import parallel_map
from mercer.learned_kernel.exact import solve_exactly
from mercer.learned_kernel.parameters import KernelParameters
from mercer.learned_kernel.problem import Covariance, RidgeProblem
from mercer.learned_kernel.search import (
    Schedule,
    WeightedBatch,
    sample_neighborhoods,
    search_kernel,
)
from mercer.learned_kernel.terms import embed_rows

_N_ROUNDS = 2  # between which the neighborhoods are recomputed
_N_STEPS = 20  # in a round
_MAX_PROBE_STEPS = 8
_ROWS_PER_PROBE_STEP = 700
_BANDWIDTH_SHIFT = 2.0  # how much smaller the log length scales start than the smooth term's


def measure_correlation(
    covariance: Covariance, residuals: RidgeProblem, rng: np.random.Generator
) -> float:
    """Return the correlation of `residuals` with their leave-one-out predictions from neighbors.

    The predictions are kernel ridge fits under `covariance`, on random neighborhoods.
    """
    residuals = residuals.round_targets()
    points = embed_rows(covariance.formula, residuals.rows)
    sampler = sample_neighborhoods(points, residuals.weights, rng)

    def compute_products(task: WeightedBatch) -> Array:
        """Return weighted ΣFY, ΣF² and ΣY² of the batch `task`, for leave-one-out predictions F."""
        index, error_weights = task
        batch = residuals[index]
        F = solve_exactly(covariance, batch, len(batch), np.float32, refine=False)[1]
        weights = (batch.weights * error_weights)[:, None]
        pairs = (F, batch.Y), (F, F), (batch.Y, batch.Y)
        return np.array([np.vdot(weights * a, b) for a, b in pairs])

    n_steps = int(np.clip(len(residuals) // _ROWS_PER_PROBE_STEP, 1, _MAX_PROBE_STEPS))
    tasks = [task for _ in range(n_steps) for task in sampler(0.0, 1.0)]
    product, prediction_squares, residual_squares = np.sum(parallel_map(compute_products, tasks), 0)
    correlation = float(product / (np.sqrt(prediction_squares * residual_squares) + 1e-300))
    log_route("Learned kernel: residuals of near rows correlate by %.3f", correlation)
    return correlation


def learn_short_range(
    parameters: KernelParameters,
    residuals: RidgeProblem,
    problem: RidgeProblem,
    min_correlation: float,
    rng: np.random.Generator,
    seconds: float,
) -> Covariance | None:
    """Learn a narrow kernel on neighborhoods of `problem`, in at most about `seconds`.

    Return None if the `residuals` of near rows correlate by less than `min_correlation`. The search
    starts from the prior of the coordinates `parameters`, since the smooth term's kernel may give
    almost no weight to the columns that matter among near rows.
    """
    deadline = time.monotonic() + seconds
    theta = np.zeros(parameters.size)
    parameters.split(theta)["bandwidth"][:2] = _BANDWIDTH_SHIFT
    if measure_correlation(parameters.build_covariance(theta), residuals, rng) < min_correlation:
        return None
    residuals = residuals.round_targets()
    problem = problem.round_targets()
    # Where nothing is left to fit, as deep within a class, a batch has no information.
    sampling_weights = residuals.weights * (residuals.Y**2).sum(1)
    for _ in range(_N_ROUNDS):
        points = embed_rows(parameters.build_covariance(theta).formula, problem.rows)
        sampler = sample_neighborhoods(points, sampling_weights, rng)
        schedule = Schedule(_N_STEPS, max(deadline - time.monotonic(), 1e-9) / _N_ROUNDS, False)
        theta = search_kernel(parameters, theta, problem, sampler, schedule)
    return parameters.build_covariance(theta)
