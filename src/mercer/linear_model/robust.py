"""Regression that is robust to outliers: the Huber loss, and quantiles."""

from abc import abstractmethod
from dataclasses import KW_ONLY
from numbers import Real
from typing import Annotated

import numpy as np
from sklearn.metrics import make_scorer, mean_pinball_loss

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.duplicates.groups import find_duplicates
from mercer.base.estimator import Regressor, Scorer
from mercer.base.parameters import Capabilities, Finite, Positive, declare_parameters
from mercer.base.robust_scale import (
    compute_scaled_mad,
    compute_weighted_quantile,
    estimate_signal_scale,
)
from mercer.base.space import Space
from mercer.gram.base import Gram
from mercer.scikit_learn import Interval
from mercer.solvers.dual import DualProblem, DualSolution
from mercer.solvers.limits import Limits
from mercer.svm.base import SupportVectorMachine, solve_regression
from mercer.svm.formulations import Machine, WarmStarts, solve_scaled
from mercer.svm.multiclass import MachineSet

# δ over the standard deviation: Huber's estimate is then 95% efficient under Gaussian noise.
_RELATIVE_DELTA = 1.345
_MAX_DELTA_UPDATES = 20
_DELTA_TOLERANCE = 0.02  # δ has converged once an update changes it by this fraction


def _compute_fallback_scale(y: Array, w: Array) -> float:
    """Return a small scale for targets `y`, with weights `w`, whose robust deviation is zero.

    They are mostly equal and otherwise unpredictable, so the fit should be flat.
    """
    return 1e-4 * float(w @ np.abs(y) / w.sum()) or 1.0


@declare_parameters
class _RobustRegressor(Regressor, SupportVectorMachine):
    """A regressor on the dual solver, whose loss has a scale that is estimated from the targets."""

    _: KW_ONLY
    coef0: Finite | None = 1.0

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Fit `data`, with capped sample weights available for the estimate of the loss's scale."""
        # The fit interpolates a sample that outweighs the others, so its error gives no scale.
        duplicates = find_duplicates(data.X, data.y, data.w, near=False)
        self._scale_weights = duplicates.limit_site_weights(data.w)
        super()._fit(data, context)
        del self._scale_weights

    @abstractmethod
    def _solve_machine(
        self, gram: Gram, y: Array, w: Array, limits: Limits, start: DualSolution | None
    ) -> Machine:
        """Fit one function on `gram` to `y`, whose median under the weights `w` is zero.

        `limits` holds the solver's tolerance and memory limit, and `start` an optional warm start.
        """

    def _solve_machines(self, space: Space, limits: Limits, warm_starts: WarmStarts) -> MachineSet:
        """Fit the one regression function to the training rows and Gram matrix in `space`.

        `limits` holds the solver's tolerance and memory limit, and `warm_starts` optional warm
        starts.
        """
        return solve_regression(self._solve_machine, space, limits, warm_starts)

    def _center_targets(self, y: Array, w: Array) -> Array:
        """Shift `y`, whose median under `w` is zero, to a zero median under `_scale_weights`."""
        if np.array_equal(w, self._scale_weights):
            return y
        return y - compute_weighted_quantile(y, self._scale_weights)


@declare_parameters
class KernelHuberRegressor(_RobustRegressor, stored_as="KernelHuberRegressor"):
    """min Σᵢ wᵢ H(yᵢ − f(xᵢ) − b) + α‖f‖², where H(r) is r² up to |r| = δ, and then 2δ|r| − δ².

    Parameters
    ----------
    delta : float, optional
        δ, in the units of y. By default it is 1.345 times a robust deviation of the fit's own
        errors, so that the unit of y does not matter.
    alpha : float, default=1.0
        α, as in `KernelRidge`.
    tol : float, default=1e-3
        The largest violation of the optimality conditions to accept.
    max_iter : int, default=-1
        A limit on the solver's steps; -1 is none.
    warm_start : bool, default=False
        Whether to start from the last fit's solution, as when only the penalty has changed.
    shrinking : bool, default=True
        As in scikit-learn, where it changes only the time. It has no effect.
    approximation : Nystroem, RandomFourierFeatures or IncompleteCholesky, optional
        A low-rank stand-in for the kernel. By default nothing is approximated. An approximate model
        keeps no training rows but its centers, and no coefficient for each row.
    kernel : Kernel, str or callable, default="rbf"
        A kernel from `mercer.kernels`; one of scikit-learn's names; "precomputed"; or a function
        ``f(X, Y)`` that returns a matrix.
    gamma : float, array of shape (n_features,), "scale" or "auto", default="scale"
        For a kernel given by name. For "rbf", "scale" is 1 / Σⱼ var(Xⱼ); "auto" is 1 / n_features.
    degree : float, default=3
        The degree of "poly".
    coef0 : float, default=1
        The constant in "poly" and "sigmoid".
    cache_size : float or "auto", default="auto"
        Megabytes that a fit may hold in kernel values; "auto" is a quarter of the free memory.
    device : str, default="cpu"
        "cuda" or "cuda:N" runs vector kernels on a GPU, through PyTorch. Where that GPU is missing,
        a fitted model predicts on the processor.
    verbose : bool, default=False
        Whether to show a progress bar.
    random_state : int, RandomState or None, default=None
        A seed, used only where the answer is random.

    Attributes
    ----------
    delta_ : float
        δ.
    support_ : ndarray of shape (n_SV,)
        The rows of X that are support vectors.
    support_vectors_ : array or sparse matrix of shape (n_SV, n_features)
        ``X[support_]``.
    n_support_ : ndarray of shape (1,)
        Their number.
    dual_coef_ : ndarray of shape (1, n_SV)
        Their coefficients.
    intercept_ : ndarray of shape (1,)
        The constant term of the function.
    coef_ : ndarray of shape (1, n_features)
        The weights of the features, for the linear kernel.
    kernel_ : Kernel
        The kernel, with its scale filled in.
    optimality_gap_ : float
        What `tol` bounds, taken in float64.
    n_iter_ : int
        The iterations taken.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import KernelHuberRegressor
    >>> x = np.linspace(0, 6, 60)[:, None]
    >>> y = np.sin(x[:, 0]) + np.tile([0.05, -0.05], 30)
    >>> y[15] = 1000  # an outlier at x = 1.5
    >>> KernelHuberRegressor(alpha=0.1).fit(x, y).predict([[1.5], [4.7]]).round(1)
    array([ 1., -1.])
    """

    delta: Positive | None = None
    _: KW_ONLY
    alpha: Positive = 1.0

    capabilities = Capabilities("number", penalty="alpha", command_name="huber")

    def _get_tuning_scorer(self) -> Scorer:
        """Return the ``scoring`` for hyperparameter tuning: the negative mean absolute error."""
        return "neg_mean_absolute_error"  # the squared error would pull the fit back to the mean

    def _solve_machine(
        self, gram: Gram, y: Array, w: Array, limits: Limits, start: DualSolution | None
    ) -> Machine:
        """Fit a Huber regression on `gram`, set `delta_`, and return the fitted function.

        Unless `delta` is set, δ is re-estimated from the residuals until it converges. `y` has
        median zero under the weights `w`. `limits` holds the solver's tolerance and memory limit,
        and `start` an optional warm start.
        """
        centered = self._center_targets(y, w)
        weights = self._scale_weights
        scale = estimate_signal_scale(gram, centered, weights)
        scale = scale or _compute_fallback_scale(centered, weights)
        # Where most targets are equal, so are most errors of a flat fit, and δ would collapse.
        min_delta = max((scale - compute_scaled_mad(centered, weights)) / 2, 1e-6 * scale)
        mean_deviation = float(weights @ np.abs(centered) / weights.sum())
        delta = self.delta or _RELATIVE_DELTA * scale
        solution = start
        for _ in range(_MAX_DELTA_UPDATES):
            bound = w * delta / self.alpha
            problem = DualProblem.from_vectors(y, -bound, bound, ridge=self.alpha / w)
            unit = min(delta, max(scale, mean_deviation))
            machine = solve_scaled(gram, problem.apply_warm_start(solution), unit, limits)
            self.delta_ = delta
            solution = machine.solution
            errors = solution.gradient + problem.ridge * solution.beta - machine.intercept
            delta = self.delta or max(
                _RELATIVE_DELTA * compute_scaled_mad(errors, weights), min_delta
            )
            if abs(delta - self.delta_) <= _DELTA_TOLERANCE * delta:
                break
        return machine


@declare_parameters
class KernelQuantileRegressor(_RobustRegressor, stored_as="KernelQuantileRegressor"):
    """min Σᵢ wᵢ ρ(yᵢ − f(xᵢ) − b) + α‖f‖² / s, where ρ(r) = max(τr, (τ − 1) r).

    s is a robust deviation of y, so that its unit does not matter.

    Parameters
    ----------
    quantile : float, default=0.5
        τ: this fraction of the weight lies below the fit.
    alpha : float, default=0.25
        α.
    tol : float, default=1e-3
        The largest violation of the optimality conditions to accept.
    max_iter : int, default=-1
        A limit on the solver's steps; -1 is none.
    warm_start : bool, default=False
        Whether to start from the last fit's solution, as when only the penalty has changed.
    shrinking : bool, default=True
        As in scikit-learn, where it changes only the time. It has no effect.
    approximation : Nystroem, RandomFourierFeatures or IncompleteCholesky, optional
        A low-rank stand-in for the kernel. By default nothing is approximated. An approximate model
        keeps no training rows but its centers, and no coefficient for each row.
    kernel : Kernel, str or callable, default="rbf"
        A kernel from `mercer.kernels`; one of scikit-learn's names; "precomputed"; or a function
        ``f(X, Y)`` that returns a matrix.
    gamma : float, array of shape (n_features,), "scale" or "auto", default="scale"
        For a kernel given by name. For "rbf", "scale" is 1 / Σⱼ var(Xⱼ); "auto" is 1 / n_features.
    degree : float, default=3
        The degree of "poly".
    coef0 : float, default=1
        The constant in "poly" and "sigmoid".
    cache_size : float or "auto", default="auto"
        Megabytes that a fit may hold in kernel values; "auto" is a quarter of the free memory.
    device : str, default="cpu"
        "cuda" or "cuda:N" runs vector kernels on a GPU, through PyTorch. Where that GPU is missing,
        a fitted model predicts on the processor.
    verbose : bool, default=False
        Whether to show a progress bar.
    random_state : int, RandomState or None, default=None
        A seed, used only where the answer is random.

    Attributes
    ----------
    scale_ : float
        s: 1.4826 times the median of |y − median(y)|. It is larger if a long tail of y follows the
        samples, or holds the quantile, as when most targets are equal.
    support_ : ndarray of shape (n_SV,)
        The rows of X that are support vectors.
    support_vectors_ : array or sparse matrix of shape (n_SV, n_features)
        ``X[support_]``.
    n_support_ : ndarray of shape (1,)
        Their number.
    dual_coef_ : ndarray of shape (1, n_SV)
        Their coefficients.
    intercept_ : ndarray of shape (1,)
        The constant term of the function.
    coef_ : ndarray of shape (1, n_features)
        The weights of the features, for the linear kernel.
    kernel_ : Kernel
        The kernel, with its scale filled in.
    optimality_gap_ : float
        What `tol` bounds, taken in float64.
    n_iter_ : int
        The iterations taken.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import KernelQuantileRegressor
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> x, y = X[:, :1], np.sin(X[:, 0]) + 0.3 * X[:, 1]
    >>> upper = KernelQuantileRegressor(quantile=0.9).fit(x, y).predict(x)
    >>> print(np.mean(y < upper).round(1))
    0.9
    """

    quantile: Annotated[float, Interval(Real, 0, 1, closed="neither")] = 0.5
    _: KW_ONLY
    alpha: Positive = 0.25

    capabilities = Capabilities("number", penalty="alpha", command_name="quantile")

    def _get_tuning_scorer(self) -> Scorer:
        """Return the ``scoring`` for hyperparameter tuning: the pinball loss at `quantile`."""
        scorer: Scorer = make_scorer(
            mean_pinball_loss, alpha=self.quantile, greater_is_better=False
        )
        return scorer

    def _solve_machine(
        self, gram: Gram, y: Array, w: Array, limits: Limits, start: DualSolution | None
    ) -> Machine:
        """Fit a quantile regression on `gram`, set `scale_`, and return the fitted function.

        `y` has median zero under the weights `w`. `limits` holds the solver's tolerance and memory
        limit, and `start` an optional warm start.
        """
        centered = self._center_targets(y, w)
        weights = self._scale_weights
        min_scale = abs(compute_weighted_quantile(centered, weights, self.quantile)) / 4
        scale = max(estimate_signal_scale(gram, centered, weights), min_scale)
        self.scale_ = scale or _compute_fallback_scale(centered, weights)
        cost = w * self.scale_ / (2 * self.alpha)
        problem = DualProblem.from_vectors(y, (self.quantile - 1) * cost, self.quantile * cost)
        return solve_scaled(gram, problem.apply_warm_start(start), self.scale_, limits)
