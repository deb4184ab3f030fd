"""The search for the parameters that maximize a marginal likelihood, times their hyperprior."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import OptimizeResult, minimize

from mercer.backends.arrays import Array
from mercer.backends.runtime.threads import parallel_map, raise_if_canceled
from mercer.gaussian_process.hyperparameters import HyperparameterSpace
from mercer.gaussian_process.prior import (
    IndefiniteKernelError,
    LikelihoodWithInformation,
    MarginalLikelihood,
    Objective,
    ObjectiveWithInformation,
    Prior,
)
from mercer.solvers.limits import Limits

SCREENING_ROWS = 400  # on which the starts are compared
_MIN_PARALLEL_BYTES = 2**26  # with less memory, the starts are tried one at a time
# The next six are in units of log θ.
_TRUST_RADIUS = math.log(1e6)  # a quadratic penalty applies beyond this distance from the start
_HARD_MARGIN = 3  # beyond the trust radius, where θ is clipped so that nothing overflows
_ROUNDING_STEP = 1 / 128  # of a prior from which neighbors or centers are chosen
_MAX_FIRST_STEP = 1.0
_MAX_UNEVALUATED_STEP = 0.3
_BOUND_TOLERANCE = 1e-9  # an entry this close to a bound is at it
#: Skip the last evaluation if the predicted gain is below this multiple of `tol`.
_MAX_UNEVALUATED_GAIN = 10
_MAX_MEASURED_SCALES = 24  # per-feature scales in the Hessian, each of which costs a kernel product


class SearchStart(NamedTuple):
    """A prior from which to search.

    Attributes
    ----------
    prior : Prior
    has_user_scales : bool
        It has the user's length scales. The best such start is optimized, however badly it ranks.
    is_fine_scale : bool
        It may suit detail that a sample of the rows misses, so it is also tried on all of them.
    is_required : bool
        It is optimized in any case.
    """

    prior: Prior
    has_user_scales: bool = False
    is_fine_scale: bool = False
    is_required: bool = False


class SearchPoint(NamedTuple):
    """A vector `theta`, the `origin` of its search, its log posterior `value`, and `n_iter`."""

    theta: Array
    origin: Array
    value: float = -math.inf
    n_iter: int = 0


class _Converged(Exception):
    """Ends L-BFGS from inside its loss function, at `point`."""

    def __init__(self, point: SearchPoint) -> None:
        self.point = point


class LikelihoodSearch:
    """L-BFGS from several starts on a few rows, and then from the best one on more rows."""

    def __init__(self, space: HyperparameterSpace, limits: Limits) -> None:
        self.space = space
        self.limits = limits
        self._evaluation_counter = itertools.count(1)

    def screen_starts(
        self,
        starts: list[SearchStart],
        build_objective: Callable[[], Objective],
        n_rows: int,
        tol: float,
        has_all_rows: bool,
    ) -> list[SearchPoint]:
        """Rank the `starts` on `n_rows` rows, and optimize the most promising ones.

        Each thread gets its own objective from `build_objective`. `tol` is in log likelihood.
        `has_all_rows` says that the objective covers the whole training set. Return the best
        optimum, followed by the fine-scale starts, which more rows may favor.
        """

        def map_points[T](
            function: Callable[[T], SearchPoint], items: Sequence[T]
        ) -> list[SearchPoint]:
            is_parallel = self.limits.memory >= _MIN_PARALLEL_BYTES
            return parallel_map(function, items) if is_parallel else list(map(function, items))

        def evaluate_start(start: SearchStart) -> SearchPoint:
            """Return `start` as a scored point, with its amplitude and noise rescaled optimally."""
            theta = self.space.encode_prior(start.prior)
            return self._rescale_variances(SearchPoint(theta, theta), build_objective())

        points = map_points(evaluate_start, starts)
        ranking = sorted(range(len(starts)), key=lambda i: -round(points[i].value, 6))
        ranking = [i for i in ranking if points[i].value > -math.inf]
        if not ranking:
            build_objective()(self.space.decode_prior(points[0].theta))  # raises the cause
        selected = ranking[:2] + [i for i in ranking if starts[i].has_user_scales][:1]
        selected = list(dict.fromkeys(selected + [i for i in ranking if starts[i].is_required]))

        def optimize_start(index: int) -> SearchPoint:
            """Run L-BFGS from the start with this `index`, and return the optimum."""
            objective = build_objective()
            if starts[index].is_required and has_all_rows:
                return self._run_lbfgs(points[index], objective, n_rows, 1e-7, is_unscaled=True)
            return self._run_lbfgs(points[index], objective, n_rows, tol)

        optima = map_points(optimize_start, selected)
        self.limits.report(0.2)
        best = max(optima, key=lambda point: round(point.value, 2))
        return [best, *(points[i] for i in ranking if starts[i].is_fine_scale)]

    def select_best(
        self, candidates: list[SearchPoint], build_objective: Callable[[SearchPoint], Objective]
    ) -> SearchPoint:
        """Return the best of the `candidates`, each under ``build_objective(candidate)``."""
        if len(candidates) == 1:
            return candidates[0]
        points = (self._rescale_variances(point, build_objective(point)) for point in candidates)
        return max(points, key=lambda point: point.value)

    def round_prior(self, point: SearchPoint) -> Prior:
        """Return the prior at `point`, rounded to a grid in θ.

        Floating-point error then cannot change the neighbors or centers that are chosen under it.
        """
        space = self.space
        step = space.compute_step_sizes(point.origin) * _ROUNDING_STEP
        theta = point.origin + np.round((point.theta - point.origin) / step) * step
        return space.decode_prior(np.clip(theta, space.lower_bounds, space.upper_bounds))

    def refine_optimum(
        self,
        start: SearchPoint,
        objective: Objective,
        n_rows: int,
        tol: float,
        hessian_objective: ObjectiveWithInformation | None = None,
    ) -> SearchPoint:
        """Maximize `objective`, on `n_rows` rows, to within `tol`, from a `start` near the optimum.

        L-BFGS is preconditioned by the Hessian, so that its first step is Newton's. The Hessian is
        that of `hessian_objective`, which may cover fewer rows. Without that, `objective` must be
        an `ObjectiveWithInformation`.
        """
        prior = self.space.decode_prior(start.theta)
        likelihood = objective(prior)
        basis = self._compute_inverse_hessian_root(
            start.theta,
            hessian_objective(prior) if hessian_objective else likelihood,  # type: ignore[arg-type]
            n_rows,
        )
        initial = self._compute_log_posterior(start.theta, likelihood)
        del likelihood  # frees its matrix
        point = self._run_lbfgs(start, objective, n_rows, tol, basis, initial)
        reached_bound = self._is_at_bound(point.theta) & ~self._is_at_bound(start.theta)
        if not reached_bound.any() or point.value < initial[0] + tol:
            return point
        refined = self.refine_optimum(point, objective, n_rows, tol, hessian_objective)
        return refined._replace(n_iter=max(refined.n_iter, point.n_iter))

    def _rescale_variances(self, point: SearchPoint, objective: Objective) -> SearchPoint:
        """Evaluate `point`, with the best common factor on amplitude and noise if both are free."""
        space = self.space
        theta = point.theta.copy()
        try:
            likelihood = objective(space.decode_prior(theta))
        except IndefiniteKernelError:
            return point._replace(value=-math.inf)
        value = likelihood.value
        quadratic_form = likelihood.quadratic_form
        n_observations = likelihood.degrees_of_freedom
        if "noise" in space.names and "amplitude" in space.names and quadratic_form > 0:
            indices = [space.slices[name].start for name in ("amplitude", "noise")]
            min_step = (space.lower_bounds - theta)[indices].max()
            max_step = (space.upper_bounds - theta)[indices].min()
            step = float(np.clip(math.log(quadratic_form / n_observations), min_step, max_step))
            theta[indices] += step
            value += (quadratic_form * (1 - math.exp(-step)) - n_observations * step) / 2
        return point._replace(theta=theta, value=value - space.compute_penalty(theta)[0])

    def _compute_log_posterior(
        self, theta: Array, likelihood: MarginalLikelihood
    ) -> tuple[float, Array]:
        """Return the log posterior and its gradient at `theta`, given the `likelihood` there."""
        penalty, penalty_gradient = self.space.compute_penalty(theta)
        gradient = self.space.encode_gradient(likelihood.compute_gradient(self.space.names))
        return likelihood.value - penalty, gradient - penalty_gradient

    def _is_at_bound(self, theta: Array) -> Array:
        """Return a mask of the entries of `theta` that are at their lower or upper bound."""
        distances = np.minimum(theta - self.space.lower_bounds, self.space.upper_bounds - theta)
        return np.asarray(distances < _BOUND_TOLERANCE)

    def _compute_inverse_hessian_root(
        self, theta: Array, likelihood: LikelihoodWithInformation, n_rows: int
    ) -> sparse.csr_array:
        """Return B with BBᵀ ≈ (−Hessian)⁻¹ at `theta` for `n_rows` rows.

        The `likelihood` may cover fewer rows. Of many per-feature scales, only the most distinctive
        are measured. A parameter at a bound keeps an axis of its own.
        """
        space = self.space
        steps = space.compute_step_sizes(theta)
        scales = np.flatnonzero(space.shrinkage)
        scales = scales[np.argsort(-np.abs(theta[scales]), kind="stable")[:_MAX_MEASURED_SCALES]]
        measured = np.r_[np.flatnonzero(space.shrinkage == 0), np.sort(scales)]
        perturbations = (1e-3 * steps * (np.arange(len(steps)) == i) for i in measured)
        H = likelihood.compute_information(space.decode_prior(theta + h) for h in perturbations)
        H *= 1e6 * n_rows / max(likelihood.degrees_of_freedom, 1)  # 1e6 undoes the 1e-3, squared
        damping = space.compute_penalty_curvature(theta) + 0.3 * min(n_rows / SCREENING_ROWS, 10)
        # The scales that are not measured get the median curvature of those that are.
        curvatures = np.abs(H.diagonal()[len(measured) - len(scales) :])
        diagonal = 1 / np.sqrt(damping + (np.median(curvatures) if len(curvatures) else 0.0))
        is_at_bound = self._is_at_bound(theta)[measured]
        diagonal[measured] = is_at_bound / np.sqrt(damping[measured] + np.abs(H.diagonal()))
        coupled = measured[~is_at_bound]
        H = H[~is_at_bound][:, ~is_at_bound]
        eigenvalues, eigenvectors = np.linalg.eigh(H + np.diag(damping[coupled]))
        root = eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), damping.min()))
        rows, columns = np.meshgrid(coupled, coupled, indexing="ij")
        block = sparse.csr_array((root.ravel(), (rows.ravel(), columns.ravel())), [len(theta)] * 2)
        return sparse.diags_array(steps) @ (block + sparse.diags_array(diagonal))

    def _scale_to_newton_step(
        self, theta: Array, gradient: Array, basis: sparse.csr_array
    ) -> tuple[sparse.csr_array, float]:
        """Scale `basis` so that Newton's step for `gradient` at `theta`, if safe, has length 1.

        Return the scaled basis, and the divisor that gives the loss a unit gradient in it.
        """
        is_at_lower_bound = theta - self.space.lower_bounds < _BOUND_TOLERANCE
        is_blocked = self._is_at_bound(theta) & (is_at_lower_bound == (gradient < 0))
        step = basis.T @ np.where(is_blocked, 0.0, gradient)
        largest_change = np.abs(basis @ step / self.space.compute_step_sizes(theta)).max()
        length = float(np.linalg.norm(step)) + 1e-12
        fraction = _MAX_FIRST_STEP / max(largest_change, _MAX_FIRST_STEP)
        return basis * (length * fraction), length**2 * fraction

    def _run_lbfgs(
        self,
        start: SearchPoint,
        objective: Objective,
        n_rows: int,
        tol: float,
        basis: sparse.csr_array | None = None,
        initial: tuple[float, Array] | None = None,
        is_unscaled: bool = False,
    ) -> SearchPoint:
        """Maximize the log posterior by L-BFGS, within a trust radius of the origin of `start`.

        Parameters
        ----------
        start : SearchPoint
        objective : callable
            The likelihood of `n_rows` rows.
        n_rows : int
        tol : float
            Stop when an iteration gains less log likelihood than this.
        basis : sparse array, optional
            A root of the inverse Hessian. With it, a small last step is taken without evaluation.
        initial : tuple, optional
            The log posterior and its gradient at `start`, if they are known.
        is_unscaled : bool, default=False
            Scale neither θ nor the loss, and so follow the path that scikit-learn would.
        """
        space = self.space
        is_newton = basis is not None
        initial_value, initial_gradient = initial or self._compute_log_posterior(
            start.theta, objective(space.decode_prior(start.theta))
        )
        hard_bounds = np.array([space.lower_bounds, space.upper_bounds])
        # The optimizer's variable is u, where θ = start.theta + axes @ u.
        if is_newton:
            axes, loss_unit = self._scale_to_newton_step(start.theta, initial_gradient, basis)
            is_bounded = self._is_at_bound(start.theta)
        else:
            steps = space.compute_step_sizes(start.theta)
            axes = sparse.diags_array(np.ones_like(steps) if is_unscaled else steps)
            loss_unit = 1.0 if is_unscaled else float(n_rows)
            is_bounded = np.isfinite(hard_bounds).any(axis=0)
        u_limits = (hard_bounds - start.theta) / np.where(is_bounded, axes.diagonal(), 1)
        u_bounds = np.where(is_bounded, u_limits, [[-np.inf], [np.inf]]).T
        gains = [0.0]  # of each iterate over the start
        last_theta = start.theta  # the last point that was evaluated
        last_gradient = initial_gradient
        is_last_an_iterate = True  # and not a trial of the line search

        def clip_theta(theta: Array, margin: float) -> Array:
            """Clip `theta` to its bounds or, if unbounded, to the trust radius plus `margin`."""
            trust_bounds = start.origin + np.array([[-1], [1]]) * (_TRUST_RADIUS + margin)
            bounds = np.where(np.isfinite(hard_bounds), hard_bounds, trust_bounds)
            return np.asarray(np.clip(theta, *bounds))

        def compute_loss(u: Array) -> tuple[float, Array]:
            """Return the scaled loss and its gradient at θ = start.theta + axes @ `u`.

            Raise `_Converged` if the step is small enough to take without an evaluation.
            """
            nonlocal last_theta, last_gradient, is_last_an_iterate
            raise_if_canceled()
            unclipped = start.theta + axes @ u
            theta = clip_theta(unclipped, _HARD_MARGIN)
            excess = unclipped - clip_theta(unclipped, 0)
            value = initial_value
            gradient = initial_gradient
            if u.any():
                step = theta - last_theta
                predicted_gain = float(last_gradient @ step) / 2
                if (
                    is_newton
                    and is_last_an_iterate
                    and predicted_gain < _MAX_UNEVALUATED_GAIN * tol
                    and abs(step / space.compute_step_sizes(last_theta)).max()
                    < _MAX_UNEVALUATED_STEP
                ):
                    value = initial_value + gains[-1] + predicted_gain
                    raise _Converged(SearchPoint(theta, start.origin, value, len(gains)))
                is_last_an_iterate = False
                try:
                    likelihood = objective(space.decode_prior(theta))
                    value, gradient = self._compute_log_posterior(theta, likelihood)
                except IndefiniteKernelError:
                    return 1.0, np.zeros(len(u))  # worse than the start, whose loss is 0
            if is_newton:
                self.limits.report(1 - 0.8 * 0.9 ** next(self._evaluation_counter))
            last_theta = theta
            is_unclipped = abs(theta - unclipped) < _BOUND_TOLERANCE
            last_gradient = gradient * is_unclipped - 0.2 * n_rows * excess
            loss = initial_value - value + 0.1 * n_rows * excess @ excess
            return float(loss) / loss_unit, -(axes.T @ last_gradient) / loss_unit

        def check_progress(intermediate_result: OptimizeResult) -> None:
            """Record an iterate's gain; raise StopIteration if the last step's is below `tol`."""
            nonlocal is_last_an_iterate
            gains.append(-intermediate_result.fun * loss_unit)
            is_last_an_iterate = True
            if len(gains) > 2 and gains[-1] - gains[-2] < tol:
                raise StopIteration

        options: dict[str, float] = {"maxiter": self.limits.max_iter, "ftol": 0, "maxcor": 30}
        if is_newton:
            options |= {"gtol": 0, "maxls": 6}
        elif is_unscaled:
            options |= {"gtol": 1e-5, "maxcor": 10}  # SciPy's defaults
        else:
            options |= {"gtol": 10 * tol / n_rows}
        try:
            result = minimize(
                compute_loss,
                np.zeros(len(start.theta)),
                method="L-BFGS-B",
                jac=True,
                bounds=u_bounds if is_bounded.any() else None,
                callback=check_progress,
                options=options,
            )
        except _Converged as converged:
            return converged.point
        theta = clip_theta(start.theta + axes @ result.x, _HARD_MARGIN)
        return SearchPoint(theta, start.origin, initial_value + gains[-1], result.nit)
