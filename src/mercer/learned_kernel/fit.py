"""The steps of a fit, from sites (distinct rows) to a stack of weighted terms."""

import functools
import time
from dataclasses import replace

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.progress import ProgressCallback, ignore_progress
from mercer.kernels.table.kernel import TableKernel
from mercer.learned_kernel.cross_fit import N_FOLDS, cross_fit_kernel
from mercer.learned_kernel.forest import N_TREES, fit_forest
from mercer.learned_kernel.glm import fit_glm
from mercer.learned_kernel.kernel_terms import (
    KernelFit,
    Scores,
    WorkingTargets,
    add_clusters,
    build_streaming_reducer,
    fit_exactly,
    fit_on_centers,
)
from mercer.learned_kernel.likelihoods import Likelihood
from mercer.learned_kernel.linear import LinearDesign, LinearFit
from mercer.learned_kernel.nystroem import CenterFeatures, Reducer, select_centers
from mercer.learned_kernel.parameters import MIN_NOISE, KernelParameters
from mercer.learned_kernel.problem import Covariance, RidgeProblem
from mercer.learned_kernel.search import Schedule, sample_random_batches, search_kernel
from mercer.learned_kernel.short_range import learn_short_range, measure_correlation
from mercer.learned_kernel.sites import SiteStatistics
from mercer.learned_kernel.stacking import Candidate, Stack, fit_stack, wrap_terms
from mercer.learned_kernel.terms import evaluate_terms
from mercer.learned_kernel.training_data import ResourceLimits, TrainingData
from mercer.learned_kernel.trend import MIN_WIDE_FEATURES, choose_trend, compute_tail_damping

MAX_EXACT_SITES = 5000
N_CENTERS = 1024
N_STEPS = 60
#: The relative weight of each fit in the prior of the stack.
_PRIOR_WEIGHTS = {
    "smooth": 0.5,
    "short-range": 0.1,
    "GLM": 0.2,
    "linear": 0.1,
    "forest": 0.2,
    "occurrence": 1.0,
}
_N_GLM_CENTERS = 256
_MAX_GLM_CLASSES = 4
_MAX_GLM_SITES = 20_000
_MAX_SCREENED_SITES = 10_000
_MAX_CALIBRATION_SITES = 5000
# With fewer sites for each feature, or fewer in all, the search overfits the leave-one-out errors.
_MIN_SITES_PER_FEATURE = 50
_MIN_UNBIASED_SITES = 250
_MAX_CROSS_FIT_SITES = 2500
# On few sites with many replicates each, as in a designed experiment, the variance within the sites
# says more about the noise than leaving out a site does.
_MAX_DESIGN_SITES = 16
_MIN_DESIGN_REPLICATES = 5
_MIN_SHORT_RANGE_SITES = 200
# The correlations of near residuals from which a kernel is searched, and from which it is fitted.
_MIN_SEARCH_CORRELATION = 0.1
_MIN_FIT_CORRELATION = 0.02
_CORRELATION_MARGIN = 0.05  # by which a narrow kernel must beat the smooth one to be searched
# The seconds that a slow core takes for a multiplication, a row of a cluster, and a row of a tree.
_MULTIPLICATION_SECONDS = 5e-11
_CLUSTER_ROW_SECONDS = 1e-4
_TREE_ROW_SECONDS = 4e-6
_MIN_OPTIONAL_SECONDS = 1.0  # that must be left for a step that only refines the fit


class TermFitter:
    """One fit under one likelihood.

    Parameters
    ----------
    data : TrainingData
    likelihood : Likelihood
    source : Dataset
        All the rows. It is read again only if `data` is a sample.
    limits : ResourceLimits
    deadline : float
        On the clock of `time.monotonic`.
    rng : Generator
    report : callable

    Attributes
    ----------
    sites : SiteStatistics
    observations : Observations
    n_calibration : int
        The first sites, on which the stack and the quantiles are fitted.
    n_predicted : int
        The first sites, which get leave-one-out predictions.
    covariance : Covariance
        The smooth term's kernel.
    linear : LinearFit
    working : WorkingTargets
    gap : float
        The largest relative residual of the kernel terms' linear systems.
    """

    covariance: Covariance
    linear: LinearFit
    working: WorkingTargets

    def __init__(
        self,
        data: TrainingData,
        likelihood: Likelihood,
        source: Dataset,
        limits: ResourceLimits,
        deadline: float,
        rng: np.random.Generator,
        report: ProgressCallback = ignore_progress,
    ) -> None:
        self.data = data
        self.likelihood = likelihood
        self.source = source
        self.limits = limits
        self.deadline = deadline
        self.rng = rng
        self.report = report
        self.gap = 0.0
        self._tail_damping = compute_tail_damping(data.encoding, likelihood)
        self.sites, self.observations = data.aggregate_sites(likelihood)
        n = len(self.sites)
        rows = self.sites.rows
        n_features = rows.positions.shape[1] + rows.codes.shape[1] + 4 * len(rows.bags)
        self._is_exact = n <= MAX_EXACT_SITES and (data.is_complete or 10 * n < len(data.y))
        may_overfit = n < max(_MIN_SITES_PER_FEATURE * n_features, _MIN_UNBIASED_SITES)
        # Among many sites, the search can do without those that calibrate.
        self._n_held_out = n // 4 if may_overfit and n > _MAX_CROSS_FIT_SITES else 0
        self._needs_cross_fit = may_overfit and 2 * N_FOLDS <= n <= _MAX_CROSS_FIT_SITES
        has_noisy_targets = likelihood.name != "squared_error"
        max_sites = _MAX_CALIBRATION_SITES * (1 + has_noisy_targets)
        self.n_calibration = min(self._n_held_out or n, max_sites)
        self.n_predicted = n if data.has_many_duplicates else min(n, max_sites)
        if self._is_exact:
            limits.check_memory(n, 4 * n**2, 2, "An exact fit on {} rows")

    def _get_seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 1e-9)

    def _has_spare_time(self) -> bool:
        """Return whether enough time remains before the deadline for an optional step."""
        return self._get_seconds_left() > _MIN_OPTIONAL_SECONDS

    def _build_step_reporter(self, start: float, end: float) -> ProgressCallback:
        """Return a callback that maps a step's progress to the range from `start` to `end`."""
        return lambda fraction: self.report(start + fraction * (end - start))

    def fit(self, is_trial: bool = False) -> Stack:
        """Fit and stack the terms. `is_trial` skips kernel learning and the optional terms."""
        candidates = [] if is_trial else self._fit_forest()
        design = LinearDesign(self.data.encoding, self.sites.rows, self._tail_damping)
        self.linear = self._fit_linear(design)
        trend = choose_trend(self.linear, self.sites, self.likelihood, self._is_exact)
        if stack := self._fit_replicated_design(trend):
            return stack
        problem = WorkingTargets.fit(self.likelihood, self.sites, trend, None).problem
        search_problem = problem[self._n_held_out :]
        parameters = self._build_parameters(search_problem)
        theta = np.zeros(parameters.size)
        if not is_trial:
            sampler = sample_random_batches(len(search_problem), self.rng)
            report = self._build_step_reporter(0.05, 0.5)
            schedule = Schedule(N_STEPS, self._get_seconds_left() / 2, True, report)
            theta = search_kernel(parameters, theta, search_problem, sampler, schedule)
        self.covariance = parameters.build_covariance(theta)
        glm = self._fit_glm(trend, self.likelihood, self.sites)
        self.working = WorkingTargets.fit(self.likelihood, self.sites, trend, glm or trend)
        n = len(self.sites)
        is_affordable = n <= 1000 or n**3 * _MULTIPLICATION_SECONDS < self._get_seconds_left()
        if self._is_exact and is_affordable:
            kernel_fits = self._fit_few_sites(parameters, is_trial)
        else:
            kernel_fits = {"smooth": self._fit_many_sites(parameters, design)}
        self.gap = float(np.max([fit.gap for fit in kernel_fits.values()]))
        fits = {name: Scores(*fit[:2]) for name, fit in kernel_fits.items()}
        fits |= {"GLM": glm} if glm else {}
        cross_fitted = {}
        if self._is_exact and self._needs_cross_fit and not is_trial and self._has_spare_time():
            arguments = problem, self.working, self._get_seconds_left() / 2, self.rng
            cross_fitted["smooth"] = cross_fit_kernel(self._build_parameters, *arguments)
            if glm:  # it has the same kernel, and so the same optimism in its own units
                smooth = fits["smooth"].values
                slope = glm.values.std() / (smooth.std() + 1e-12)
                cross_fitted["GLM"] = glm.values + slope * (cross_fitted["smooth"] - smooth)
        fits["linear"] = Scores(self.linear.terms, self.linear.predictions)
        for name, fit in reversed(fits.items()):
            values = fit.values[: self.n_predicted]
            is_score = name == "GLM" or bool(self.likelihood.power)
            prior = _PRIOR_WEIGHTS[name]
            candidate = Candidate(
                name, fit.terms, values, cross_fitted.get(name, values), is_score, prior
            )
            candidates.insert(0, candidate)
        candidates += [] if is_trial else self._fit_occurrences()
        return fit_stack(candidates, self.likelihood, self.sites, self.n_calibration)

    def _fit_replicated_design(self, trend: Scores) -> Stack | None:
        """Fit the initial kernel on top of `trend`, with the noise measured among repeated rows.

        Return None unless the table has few distinct rows, each with several noisy replicates.
        """
        sites = self.sites
        if len(sites) > _MAX_DESIGN_SITES or np.median(sites.counts) < _MIN_DESIGN_REPLICATES:
            return None
        observations = self.observations
        squares = ((observations.Y - sites.Y[observations.site_indices]) ** 2).mean(1)
        variance = observations.weights @ squares / (len(squares) - len(sites))
        if not variance > 1e-12:  # exact copies say nothing about the noise
            return None
        totals = sites.row_weights * sites.counts
        sites = replace(sites, weights=totals)
        if trend.terms:  # a line through few sites fits them far better than it predicts each
            trend = Scores(trend.terms, evaluate_terms(trend.terms, sites.rows))
        means = (sites.Y * totals[:, None] + 0.5) / (totals[:, None] + 0.5)
        point = Scores([], np.log(means)) if self.likelihood.power else trend
        self.working = WorkingTargets.fit(self.likelihood, sites, trend, point)
        problem = self.working.problem
        parameters = self._build_parameters(problem)
        noise = variance / self.working.weight_unit / np.mean(self.working.scale**2)
        covariance = parameters.build_covariance(np.zeros(parameters.size))
        self.covariance = covariance._replace(noise=float(np.clip(noise, MIN_NOISE, 1e6)))
        fit = self.working.restore_units(fit_exactly(self.covariance, problem, len(sites)))
        self.gap = fit.gap
        return wrap_terms(fit.terms, fit.predictions, self.likelihood)

    def _fit_forest(self) -> list[Candidate]:
        """Return the forest, if any, as a stacking candidate; reweight the sites by its errors."""
        tree_seconds = min(len(self.sites), 20_000) * _TREE_ROW_SECONDS
        if N_TREES * tree_seconds > self._get_seconds_left() / 4:
            return []
        result = fit_forest(self.sites, self.data.encoding.warp_anchors, self.n_predicted, self.rng)
        if result is None:
            return []
        forest, means = result
        self.sites = self.sites.adjust_weights(
            self.observations.estimate_correlation(self.sites, means)
        )
        return [Candidate("forest", [forest], means, means, False, _PRIOR_WEIGHTS["forest"])]

    def _fit_occurrences(self) -> list[Candidate]:
        """Return a Poisson fit of the rate of non-zero costs, which is less noisy than size."""
        rows = self.observations
        is_positive = rows.Y > 0
        if self.likelihood.power <= 1 or is_positive.mean() > 0.5 or not self._has_spare_time():
            return []
        rates = is_positive / rows.weights[:, None] * (rows.weights.sum() / is_positive.sum())
        sites = replace(self.sites, Y=replace(rows, Y=rates).build_sites(self.sites.rows).Y)
        poisson = replace(self.likelihood, name="poisson", power=1.0)
        fit = self._fit_glm(Scores([], np.zeros(sites.Y.shape)), poisson, sites)
        assert fit is not None
        values = fit.values[: self.n_predicted]
        return [
            Candidate("occurrence", fit.terms, values, values, True, _PRIOR_WEIGHTS["occurrence"])
        ]

    def _fit_linear(self, design: LinearDesign) -> LinearFit:
        """Fit the linear term on the features of `design`, under the likelihood."""
        Y = self.sites.Y
        linearize = functools.partial(
            self.likelihood.linearize_targets, Y=Y, weights=self.sites.weights
        )
        start = np.log((Y + 1) / 2) if self.likelihood.power else Y
        n_iterations = [] if self._has_spare_time() else [3]
        return design.fit(
            linearize, start, not self.likelihood.power, self.n_predicted, *n_iterations
        )

    def _build_parameters(self, problem: RidgeProblem) -> KernelParameters:
        """Return the search coordinates, screened on as many rows of `problem` as time allows."""
        n_features = problem.rows.positions.shape[1] + 1
        size = min(_MAX_SCREENED_SITES, max(self._get_seconds_left() * 2e5 / n_features, 100))
        return KernelParameters(self.data.encoding, problem[: int(size)], self._tail_damping)

    def _fit_glm(
        self, trend: Scores, likelihood: Likelihood, sites: SiteStatistics
    ) -> Scores | None:
        """Fit a kernel GLM to `sites` on top of `trend`; None without a log link or few classes."""
        covariance = self.covariance
        if 0 < likelihood.n_classes <= _MAX_GLM_CLASSES and self._has_spare_time():
            trend = Scores([], np.zeros(sites.Y.shape))  # it is a probability, not a logit
        elif not likelihood.power:
            return None
        n = int(min(len(sites), _MAX_GLM_SITES, max(self._get_seconds_left() * 2000, 500)))
        centers = select_centers(covariance.formula, sites.rows, _N_GLM_CENTERS, self.rng)
        curvature = 0.3 if likelihood.n_classes else 1.0
        term, values = fit_glm(
            CenterFeatures(covariance.formula, centers),
            likelihood,
            sites[:n],
            trend.values[:n],
            covariance.noise * curvature,
        )
        if (n_needed := len(sites) if likelihood.power else self.n_predicted) > n:
            values = np.vstack([values, evaluate_terms([term], sites.rows[n:n_needed])])
        return Scores([term, *trend.terms], trend.values[: len(values)] + values)

    def _fit_few_sites(self, parameters: KernelParameters, is_trial: bool) -> dict[str, KernelFit]:
        """Solve the smooth term exactly and, unless `is_trial`, a narrow one in `parameters`."""
        problem = self.working.problem
        n = len(problem)
        log_route("Learned kernel: an exact fit on %d sites", n)
        fits = {"smooth": fit_exactly(self.covariance, problem, n)}
        self.report(0.6)
        if n >= _MIN_SHORT_RANGE_SITES and not is_trial and self._has_spare_time():
            residuals = problem.subtract_predictions(fits["smooth"].predictions)
            threshold = max(_MIN_SEARCH_CORRELATION, 3 / np.sqrt(n))
            seconds = self._get_seconds_left() / 3
            arguments = parameters, residuals, problem, threshold, self.rng, seconds
            if covariance := learn_short_range(*arguments):
                fits["short-range"] = fit_exactly(covariance, problem, n)
        return {name: self.working.restore_units(fit) for name, fit in fits.items()}

    def _build_reducer(self) -> Reducer:
        """Return a function that sums a statistic over the sites or, if sampled, over all rows."""
        problem = self.working.problem
        if self.data.is_complete:
            return lambda function: function(problem.rows, problem.Y, problem.weights)
        kernel = TableKernel(self.data.schema, self.data.encoding, self.covariance.formula)
        # A row that was not held gets a held row's mean precision, and cannot be an outlier.
        weight_factor = self.sites.weights.sum() / self.data.weights.sum() / self.data.weight_unit
        limit = 4 * abs(self.observations.Y).max(0)
        return build_streaming_reducer(self.source, kernel, self.working, weight_factor, limit)

    def _fit_many_sites(self, parameters: KernelParameters, design: LinearDesign) -> KernelFit:
        """Solve the smooth term on Nyström centers, and the short-range term in clusters.

        `parameters` are the kernel's search coordinates, and `design` the linear term's features.
        """
        sites = self.sites
        n_rows = len(sites) if self.data.is_complete else self.source.size
        row_operations = self._get_seconds_left() / (n_rows * _MULTIPLICATION_SECONDS)
        # A pass costs count² multiplications for each row, and count kernel values.
        affordable = min(np.sqrt(row_operations / 4), row_operations / 40 / design.n_dense_features)
        count = int(np.clip(affordable, 32, N_CENTERS))
        centers = select_centers(self.covariance.formula, sites.rows, count, self.rng)
        log_route("Learned kernel: %d centers for %d rows", len(centers), n_rows)

        def fit_smooth_term() -> tuple[KernelFit, Array]:
            predicted = self.working.problem[: self.n_predicted]
            return fit_on_centers(self.covariance, centers, self._build_reducer(), predicted)

        smooth, leverages = fit_smooth_term()
        if design.n_features > MIN_WIDE_FEATURES and self._has_spare_time():
            had_trend = bool(self.working.trend.terms)
            self._backfit_trend(design, smooth)
            if had_trend:  # the smooth term has fitted the first trend's errors too
                smooth, leverages = fit_smooth_term()
        self.report(0.6)
        return self.working.restore_units(self._add_short_range(parameters, smooth, leverages))

    def _backfit_trend(self, design: LinearDesign, smooth: KernelFit) -> None:
        """Refit the linear term on `design` to the residuals of `smooth`, and make it the trend."""
        working = self.working
        problem = working.problem
        fitted = evaluate_terms(smooth.terms, problem.rows)
        fitted[: self.n_predicted] = smooth.predictions
        targets = working.trend.values + working.scale * (problem.Y - fitted)
        fit = design.fit(lambda _: (targets, problem.weights), targets, True, self.n_predicted)
        problem = problem.subtract_predictions(
            (fit.predictions - working.trend.values) / working.scale
        )
        self.working = replace(working, trend=Scores(fit.terms, fit.predictions), problem=problem)

    def _add_short_range(
        self, parameters: KernelParameters, smooth: KernelFit, leverages: Array
    ) -> KernelFit:
        """Return `smooth` plus local fits of its residuals, if those of near rows are correlated.

        `leverages` are those of the rows under `smooth`. The local fits use its kernel, unless a
        narrower one, searched in the coordinates `parameters`, does clearly better.
        """
        n = int(min(len(self.sites), self._get_seconds_left() / (2 * _CLUSTER_ROW_SECONDS)))
        if n < max(self.n_predicted, _MIN_SHORT_RANGE_SITES) or not self._has_spare_time():
            return smooth
        problem = self.working.problem[:n]
        residuals = problem.subtract_predictions(evaluate_terms(smooth.terms, problem.rows))
        correlation = measure_correlation(self.covariance, residuals, self.rng)
        search_problem = residuals[self._n_held_out :]
        threshold = max(_MIN_SEARCH_CORRELATION, correlation + _CORRELATION_MARGIN)
        seconds = self._get_seconds_left() / 3
        covariance = learn_short_range(
            parameters, search_problem, search_problem, threshold, self.rng, seconds
        )
        if covariance is None and correlation < _MIN_FIT_CORRELATION:
            return smooth
        is_timed = self.limits.seconds < np.inf
        report = self._build_step_reporter(0.7, 1)
        covariance = covariance or self.covariance
        return add_clusters(smooth, leverages, covariance, residuals, problem.Y, is_timed, report)
