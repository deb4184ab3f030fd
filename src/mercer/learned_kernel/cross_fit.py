"""Leave-one-out predictions from kernels that were learned without the predicted site."""

from collections.abc import Callable

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.runtime.threads import parallel_map
from mercer.learned_kernel.kernel_terms import WorkingTargets, fit_exactly
from mercer.learned_kernel.parameters import KernelParameters
from mercer.learned_kernel.problem import RidgeProblem
from mercer.learned_kernel.search import Schedule, sample_random_batches, search_kernel

N_FOLDS = 4
_N_STEPS = 20  # of each fold's search


def cross_fit_kernel(
    build_parameters: Callable[[RidgeProblem], KernelParameters],
    search_problem: RidgeProblem,
    working: WorkingTargets,
    seconds: float,
    rng: np.random.Generator,
) -> Array:
    """Return leave-one-out predictions of the smooth term, each from a kernel learned without it.

    For each fold, a kernel is learned on the other folds of `search_problem`, in the coordinates
    from `build_parameters`. It is then solved on all the standardized targets of `working`, whose
    standardization is undone in the result. The searches take at most `seconds` in all.
    """
    n = len(search_problem)
    schedule = Schedule(_N_STEPS, seconds / N_FOLDS)
    predictions = np.zeros(search_problem.Y.shape)

    def fit_fold(task: tuple[int, int]) -> None:
        """Write the held-out predictions of one fold. `task` is its index and a seed."""
        fold, seed = task
        is_held_out = np.arange(n) % N_FOLDS == fold
        training = search_problem[~is_held_out]
        parameters = build_parameters(training)
        sampler = sample_random_batches(len(training), np.random.default_rng(seed), single=True)
        theta = search_kernel(parameters, np.zeros(parameters.size), training, sampler, schedule)
        reordered = working.problem[np.argsort(~is_held_out, kind="stable")]
        covariance = parameters.build_covariance(theta)
        fit = fit_exactly(covariance, reordered, int(is_held_out.sum()), refine=False)
        predictions[is_held_out] = fit.predictions

    parallel_map(fit_fold, list(enumerate(rng.integers(2**31, size=N_FOLDS))))
    return np.asarray(working.trend.values + working.mean + working.scale * predictions)
