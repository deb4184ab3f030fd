"""Adam on batches of rows, which lowers their leave-one-out error under a prior."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, FloatDType, Index
from mercer.backends.runtime.progress import ProgressCallback, ignore_progress
from mercer.backends.runtime.threads import parallel_map
from mercer.kernels.table.gradient import DifferentiableGram
from mercer.learned_kernel.objective import KernelObjective, regularize_gram
from mercer.learned_kernel.parameters import MIN_NOISE, KernelParameters
from mercer.learned_kernel.problem import RidgeProblem

#: The rows of a batch, and the weights of their errors.
type WeightedBatch = tuple[Index, Array | float]
#: Draws a step's batches, given the search's progress and its relative error, both from 0 to 1.
type BatchSampler = Callable[[float, float], list[WeightedBatch]]

_LEARNING_RATE = 0.2
_MOMENTUM = 0.8
_SQUARE_DECAY = 0.95
# The fraction of the steps in which the amplitudes are fixed. A sub-kernel that is slow to find its
# features, as the Laplacian is among useless columns, would otherwise vanish before it has.
_WARM_UP = 0.4
MIN_BATCH_SIZE = 256
_MAX_BATCH_SIZE = 448
_SMALL_BATCH_FRACTION = 0.4  # of the steps, in which the direction matters more than its accuracy
_MAX_SMALL_BATCH_ROWS = 4000  # more rows can support structure that a small batch does not show
# The leave-one-out error, relative to a constant's, from which targets count as noisy. Large
# batches then give no better kernel, and take three times as long.
_MIN_NOISY_ERROR = 0.5
_N_NEIGHBORHOODS = 4  # in a step
_EPSILON = 1e-5  # a gradient below which the steps shrink with it
_MAX_FLOAT64_ROWS = 128  # up to which Python's overhead hides the cost of float64
# The weight of the marginal likelihood in the loss of very few rows, for numbers and for classes,
# and the row count at which it has halved.
_EVIDENCE_WEIGHTS = 0.7, 0.4
_EVIDENCE_ROWS = 1000


def sample_random_batches(n: int, rng: np.random.Generator, single: bool = False) -> BatchSampler:
    """Return a sampler of two batches from `n` rows, ideally disjoint, or a `single` small one."""
    max_size = MIN_BATCH_SIZE if single else int(np.clip(n // 2, MIN_BATCH_SIZE, _MAX_BATCH_SIZE))

    def draw_batches(progress: float, error: float) -> list[WeightedBatch]:
        """Return (row indices, 1.0) pairs: small at low `progress` or high relative `error`."""
        is_early = progress < _SMALL_BATCH_FRACTION and n <= _MAX_SMALL_BATCH_ROWS
        size = MIN_BATCH_SIZE if is_early or error > _MIN_NOISY_ERROR else max_size
        if n <= size:
            return [(np.arange(n), 1.0)]
        order = rng.choice(n, min(n, 2 * size), replace=False)
        return [(index, 1.0) for index in (order[:size], order[-size:])[single:]]

    return draw_batches


def sample_neighborhoods(
    points: Array, sampling_weights: Array, rng: np.random.Generator
) -> BatchSampler:
    """Return a sampler of batches, each of the `points` that are nearest to a random center.

    Centers are drawn in proportion to `sampling_weights`. Only the errors of the nearer half of a
    batch count.
    """
    totals = np.cumsum(sampling_weights)
    size = min(MIN_BATCH_SIZE, (len(points) + 1) // 2)
    half_norms = np.einsum("ij,ij->i", points, points) / 2

    def find_neighborhood(center: int) -> WeightedBatch:
        """Return the indices nearest to row `center`, in order, and a mask of the first half."""
        distances = half_norms - points @ points[center]
        nearest = np.argpartition(distances, size - 1)[:size]
        is_inner = np.arange(size) < (size + 1) // 2
        return nearest[np.argsort(distances[nearest], kind="stable")], is_inner

    def draw_batches(progress: float, error: float) -> list[WeightedBatch]:
        """Return the neighborhoods of random centers. `progress` and `error` are unused."""
        centers = totals.searchsorted(totals[-1] * rng.random(_N_NEIGHBORHOODS))
        return parallel_map(find_neighborhood, list(centers))

    return draw_batches


class Schedule(NamedTuple):
    """A search's step count and time limit, and whether its loss has the marginal likelihood."""

    n_steps: int
    seconds: float
    uses_evidence: bool = True
    report: ProgressCallback = ignore_progress


def search_kernel(
    parameters: KernelParameters,
    start: Array,
    problem: RidgeProblem,
    sampler: BatchSampler,
    schedule: Schedule,
) -> Array:
    """Minimize the leave-one-out error of batches of `problem` by Adam, and return the optimum θ.

    `start` is the initial θ in the coordinates of `parameters`, and `sampler` draws the batches of
    each step. The learning rate falls to 0 by the last step of `schedule`, or as its time runs out.
    """
    n = len(problem)
    theta = start.copy()
    start_time = time.monotonic()
    precision = np.float64 if n <= _MAX_FLOAT64_ROWS else np.float32
    has_classes = problem.labels is not None
    # Leave-one-out overfits more than a likelihood does, so the prior is stronger on few rows.
    # A class label has less information than a number, so it is stronger still for classes.
    prior_weight = (1 + (20 / (1 + (n / 600) ** 1.5) if has_classes else 6 / (1 + n / 600))) / n
    evidence_weight = _EVIDENCE_WEIGHTS[has_classes] / (1 + (n / _EVIDENCE_ROWS) ** 2)
    objective = KernelObjective(problem, evidence_weight * schedule.uses_evidence)
    first_moment, second_moment = np.zeros((2, len(theta)))

    def compute_gradient(task: WeightedBatch, dtype: FloatDType = precision) -> tuple[Array, Array]:
        """Return the gradient in θ and each target's error on `task`: row indices and weights."""
        index, error_weights = task
        batch = problem[index]
        kernel = DifferentiableGram(covariance.formula, batch.rows, dtype)
        regularize_gram(kernel.gram, covariance.noise / batch.weights)
        try:
            loss = objective(kernel.gram, batch, error_weights, parameters.split(theta)["link"])
        except np.linalg.LinAlgError:
            if dtype is np.float64:
                raise
            return compute_gradient(task, np.float64)
        trace = float(loss.gram_gradient.diagonal() @ (1 / batch.weights))
        gradients = (
            kernel.compute_gradient(loss.gram_gradient),
            (covariance.noise - MIN_NOISE) * trace,
        )
        return parameters.compute_gradient(*gradients, loss.link_gradient), loss.errors

    for step in range(schedule.n_steps):
        elapsed = time.monotonic() - start_time
        if (progress := max(step / schedule.n_steps, elapsed / schedule.seconds)) >= 1:
            break
        schedule.report(progress)
        covariance = parameters.build_covariance(theta)
        batches = sampler(progress, objective.mean_error)
        gradients, errors = zip(*parallel_map(compute_gradient, batches), strict=True)
        objective.update_errors(np.mean(errors, 0))
        gradient = np.mean(gradients, 0) + prior_weight * parameters.compute_prior_gradient(theta)
        # Adam would magnify the rounding error on a segment of a warp that no row touches.
        gradient[abs(gradient) < 10 * np.finfo(precision).eps * abs(gradient).max()] = 0
        first_moment += (1 - _MOMENTUM) * (gradient - first_moment)
        second_moment += (1 - _SQUARE_DECAY) * (gradient**2 - second_moment)
        scale = np.sqrt(second_moment / (1 - _SQUARE_DECAY ** (step + 1))) + _EPSILON
        rate = _LEARNING_RATE * min(1, 2 * (1 - progress)) / (1 - _MOMENTUM ** (step + 1))
        update = rate * parameters.rate_factors * first_moment / scale
        if progress < _WARM_UP:
            parameters.split(update)["amplitudes"][...] = 0
        theta -= update
    return theta
