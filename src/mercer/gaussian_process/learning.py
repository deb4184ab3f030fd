"""The stages in which a Gaussian process learns its prior: exact, low-rank and Vecchia."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.costs import log_route
from mercer.base.duplicates.sites import get_scatter_terms
from mercer.gaussian_process.approximation import LowRankLearner
from mercer.gaussian_process.evidence import Evidence
from mercer.gaussian_process.observations import compute_random_order
from mercer.gaussian_process.prior import Objective, ObjectiveWithInformation, Prior
from mercer.gaussian_process.replicates import ReplicatedEvidence
from mercer.gaussian_process.search import (
    SCREENING_ROWS,
    LikelihoodSearch,
    SearchPoint,
    SearchStart,
)
from mercer.gaussian_process.specification import PriorSpecification
from mercer.gaussian_process.starts import StartGenerator
from mercer.gaussian_process.theta import ThetaMapping
from mercer.gaussian_process.vecchia_likelihood import (
    ConditioningSets,
    VecchiaEvidence,
    VecchiaOrdering,
)
from mercer.kernels.learning.metric import KernelMetric
from mercer.kernels.learning.translation import ParameterBounds
from mercer.solvers.limits import Limits

#: Builds the exact likelihood of some rows.
type ExactObjectiveBuilder = Callable[[Dataset], ObjectiveWithInformation]
#: Builds Vecchia's likelihood for some conditioning sets.
type VecchiaObjectiveBuilder = Callable[[ConditioningSets], ObjectiveWithInformation]

_QUICK_SCREENING_ROWS = 150  # where a coarse ranking of the starts is enough
_MIN_NOISE_GAIN = 10.0  # in log likelihood, for which a noiseless model gets a learned noise
_SMALL_SAMPLE_CONDITIONALS = 2000  # for the first stage of Vecchia, and for its Hessians
_LARGE_SAMPLE_CONDITIONALS = 50_000  # for a middle stage, on over three times as many rows
_MAX_METRIC_UPDATES = 3  # in one stage


class VecchiaSolution(NamedTuple):
    """A learned `prior`, with the `ordering` and conditioning `sets` of all rows, and `n_iter`."""

    prior: Prior
    ordering: VecchiaOrdering
    sets: ConditioningSets
    n_iter: int = 0


def build_regression_objective(data: Dataset, memory: float = math.inf) -> ObjectiveWithInformation:
    """Return the exact likelihood of `data` under Gaussian noise, within `memory` bytes."""
    evaluate = functools.partial(Evidence, data=data, allow_float32=True, memory=memory)
    if (scatter := get_scatter_terms(data)) is None:
        return evaluate
    return lambda prior: ReplicatedEvidence(evaluate(prior), prior.noise, scatter.sum(axis=0))


def build_vecchia_objective(
    data: Dataset, memory: int, sets: ConditioningSets
) -> ObjectiveWithInformation:
    """Return Vecchia's likelihood of `data` on the conditioning `sets`, within `memory` bytes."""
    evaluate = functools.partial(VecchiaEvidence, data=data, sets=sets, memory=memory)
    if (scatter := get_scatter_terms(data)) is None:
        return evaluate
    scatter = scatter if sets.rows is None else scatter[sets.rows]
    totals = sets.weights.ravel() @ scatter[sets.members[:, -1].ravel()]
    return lambda prior: ReplicatedEvidence(evaluate(prior), prior.noise, totals)


def _screen_starts(
    search: LikelihoodSearch,
    starts: list[SearchStart],
    sample: Dataset,
    build_objective: ExactObjectiveBuilder,
    tol: float,
    has_all_rows: bool = False,
) -> list[SearchPoint]:
    """Rank the initial points `starts` on ``build_objective(sample)``, and optimize the best.

    `tol` is in log likelihood, and `has_all_rows` says that `sample` is the whole training set.
    Return the best optimum, followed by the starts with short length scales.
    """
    log_route("%d starts, compared on %d rows", len(starts), sample.size)
    return search.screen_starts(
        starts, lambda: build_objective(sample), sample.size, tol, has_all_rows
    )


def learn_exact_prior(
    search: LikelihoodSearch,
    start_generator: StartGenerator,
    starts: list[SearchStart],
    data: Dataset,
    build_objective: ExactObjectiveBuilder,
) -> tuple[Prior, int]:
    """Maximize the exact likelihood of `data` from `starts`; return the prior and its iterations.

    The search runs on a few rows, then on a third of them if they are many, and then on all.
    `start_generator` draws those samples.
    """
    n_rows = data.size
    sample = start_generator.take_sample(SCREENING_ROWS)
    has_all_rows = sample.size == n_rows
    tol = 1e-3 if has_all_rows else 0.05
    best, *candidates = _screen_starts(search, starts, sample, build_objective, tol, has_all_rows)
    if has_all_rows:
        optimum = search.refine_optimum(best, build_objective(sample), n_rows, 1e-8)
        return search.space.decode_prior(optimum.theta), max(best.n_iter, optimum.n_iter)
    if n_rows > 3 * SCREENING_ROWS:  # a step on a third of the rows costs a twentieth
        sample = start_generator.take_sample(n_rows // 3)
        best = search.refine_optimum(best, build_objective(sample), sample.size, 0.05)
    best = search.select_best([best, *candidates], lambda _: build_objective(data))
    # With more rows, the same shortfall in log likelihood moves the predictions less.
    tol = min(1e-7 * (n_rows / SCREENING_ROWS) ** 8, 0.05)
    best = search.refine_optimum(best, build_objective(data), n_rows, tol)
    return search.space.decode_prior(best.theta), best.n_iter


def free_noise_if_needed(
    specification: PriorSpecification, data: Dataset, limits: Limits, is_required: bool
) -> PriorSpecification:
    """Return `specification` with a learned noise if `is_required`, or if `data` is clearly noisy.

    `limits` has the iteration and memory limits of the two trial searches that decide this.
    """
    noisy = specification._replace(
        free_names=["noise", *specification.free_names],
        bounds=specification.bounds | {"noise": ParameterBounds(specification.template.noise)},
    )
    if is_required:
        return noisy
    sample = data.take(np.sort(compute_random_order(data)[:_QUICK_SCREENING_ROWS]))

    def maximize_likelihood(candidate: PriorSpecification) -> float:
        start_generator = StartGenerator(candidate, sample, sample)
        search = LikelihoodSearch(start_generator.space, limits)
        starts = start_generator.generate_starts()
        best, *_ = _screen_starts(search, starts, sample, build_regression_objective, 0.1)
        return float(best.value)

    has_noise = maximize_likelihood(noisy) > maximize_likelihood(specification) + _MIN_NOISE_GAIN
    return noisy if has_noise else specification


def learn_low_rank_prior(
    search: LikelihoodSearch,
    start_generator: StartGenerator,
    starts: list[SearchStart],
    data: Dataset,
    learner: LowRankLearner,
) -> tuple[Prior, int]:
    """Maximize the variational bound of `learner` on `data`; return the prior and its iterations.

    `search` first compares the initial points `starts` by the exact likelihood of a row sample,
    which `start_generator` draws. The inducing points are chosen under the best prior, rounded to a
    grid so that floating-point error cannot change them.
    """
    sample = start_generator.take_sample(SCREENING_ROWS)
    build_exact = functools.partial(build_regression_objective, memory=search.limits.memory)
    best, *candidates = _screen_starts(search, starts, sample, build_exact, 0.05)
    # The tolerance is tight because this prior decides the centers.
    best = search.refine_optimum(best, build_exact(sample), sample.size, 1e-6)

    def build_bound(point: SearchPoint) -> Objective:
        """Return the variational bound on inducing points that are chosen at `point`."""
        return learner.build_objective(data, search.round_prior(point))

    best = search.select_best([best, *candidates], build_bound)
    best = search.refine_optimum(best, build_bound(best), data.size, 0.003, build_exact(sample))
    return search.round_prior(best), best.n_iter


class VecchiaLearner:
    """Learning under Vecchia's likelihood, with neighbors that follow the metric as it changes.

    The first stages keep the order of the rows, and use the conditionals of only a sample of them,
    each of which has its neighbors among all rows.

    Parameters
    ----------
    search : LikelihoodSearch
    data : Dataset
        Dense rows, in random order.
    n_neighbors : int
    build_exact, build_vecchia : callable
        Build the exact likelihood of some rows, and Vecchia's on some conditioning sets.
    """

    def __init__(
        self,
        search: LikelihoodSearch,
        data: Dataset,
        n_neighbors: int,
        build_exact: ExactObjectiveBuilder,
        build_vecchia: VecchiaObjectiveBuilder,
    ) -> None:
        self._search = search
        self._data = data
        self._n_neighbors = n_neighbors
        self._build_exact = build_exact
        self._build_vecchia = build_vecchia
        self._recent_orderings = list[tuple[VecchiaOrdering, ConditioningSets]]()

    def _get_ordering(self, point: SearchPoint) -> tuple[VecchiaOrdering, ConditioningSets]:
        """Return a row ordering for the kernel at `point`, and a sample of its conditioning sets.

        The last two orderings are cached, and reused if their distance metric is similar.
        """
        kernel = self._search.round_prior(point).kernel
        metric = KernelMetric(kernel, self._data.X)
        for ordering, sets in reversed(self._recent_orderings):
            if ordering.metric.is_similar(metric):
                return ordering, sets
        ordering = VecchiaOrdering(kernel, self._data.X, self._n_neighbors)
        sets = ordering.build_conditioning_sets(_SMALL_SAMPLE_CONDITIONALS)
        self._recent_orderings = [*self._recent_orderings[-1:], (ordering, sets)]
        return ordering, sets

    def learn_prior(
        self, start_generator: StartGenerator, starts: list[SearchStart], tol_factor: float
    ) -> VecchiaSolution:
        """Maximize the likelihood from `starts`, first on a sample from `start_generator`.

        `tol_factor` multiplies the tolerances, for a likelihood whose value is itself inexact.
        """
        search = self._search
        n_rows = self._data.size
        build_objective = self._build_vecchia
        sample = start_generator.take_sample(_QUICK_SCREENING_ROWS)
        candidates = _screen_starts(search, starts, sample, self._build_exact, 0.1)
        best = search.select_best(
            candidates, lambda point: build_objective(self._get_ordering(point)[1])
        )
        previous_sets = None
        for _ in range(_MAX_METRIC_UPDATES):
            if (sets := self._get_ordering(best)[1]) is previous_sets:
                break
            best = search.refine_optimum(best, build_objective(sets), sets.size, 0.05 * tol_factor)
            previous_sets = sets
        for _ in range(_MAX_METRIC_UPDATES):
            ordering, hessian_sets = self._get_ordering(best)
            hessian_objective = build_objective(hessian_sets)
            ordering.sort_max_min()
            if n_rows > 3 * _LARGE_SAMPLE_CONDITIONALS:
                sets = ordering.build_conditioning_sets(_LARGE_SAMPLE_CONDITIONALS)
                best = search.refine_optimum(
                    best, build_objective(sets), sets.size, 0.1 * tol_factor, hessian_objective
                )
            sets = ordering.build_conditioning_sets()
            log_route("%d rows, each conditioned on %d neighbors", n_rows, self._n_neighbors)
            tol = max(0.02, 1e-6 * n_rows) * tol_factor
            best = search.refine_optimum(
                best, build_objective(sets), n_rows, tol, hessian_objective
            )
            metric = KernelMetric(search.round_prior(best).kernel, self._data.X)
            if ordering.metric.is_similar(metric):
                break
        return VecchiaSolution(search.space.decode_prior(best.theta), ordering, sets, best.n_iter)


def run_user_optimizer(
    optimizer: Callable[..., tuple[Array, float]],
    mapping: ThetaMapping,
    bounds: Array,
    objective: Objective,
    restarts: Array,
) -> Prior:
    """Maximize `objective` with a scikit-learn-style `optimizer`, and return the best prior.

    It runs within `bounds`, from the template θ of `mapping` and from each row of `restarts`.
    """

    def compute_loss(theta: Array, eval_gradient: bool = True) -> tuple[float, Array] | float:
        value, gradient = mapping.evaluate_likelihood(theta, objective, eval_gradient)
        return (-value, -gradient) if eval_gradient else -value

    starts = (mapping.encode_template(), *restarts)
    optima = [optimizer(compute_loss, start, bounds=bounds) for start in starts]
    best_theta, _ = optima[np.argmin([loss for _, loss in optima])]
    return mapping.decode_prior(best_theta)
