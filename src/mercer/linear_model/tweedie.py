"""Generalized linear models with a Tweedie likelihood, on any kernel."""

import functools
import math
from dataclasses import KW_ONLY
from numbers import Real
from typing import Annotated, Literal

import numpy as np
from sklearn.metrics import d2_tweedie_score
from sklearn.utils import Tags

from mercer.backends.arrays import Array, Input, Samples
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.estimator import Regressor
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.parameters import (
    Capabilities,
    Count,
    NonNegative,
    Positive,
    SearchStart,
    declare_parameters,
)
from mercer.base.prediction import dispatch_rowwise, score_predictions
from mercer.scikit_learn import Interval
from mercer.solvers.glm import solve_glm
from mercer.solvers.losses import TweedieLoss
from mercer.solvers.ridge import solve_ridge

type Power = Annotated[
    float, Interval(Real, None, 0, closed="right"), Interval(Real, 1, None, closed="left")
]

_MIN_ALPHA = 1e-12  # replaces alpha=0, for which the coefficients are not unique


@declare_parameters
class KernelTweedieRegressor(Regressor, KernelEstimator, stored_as="KernelTweedieRegressor"):
    """min Σᵢ wᵢ d(yᵢ, exp(f(xᵢ) + b)) / (2 Σw) + ½ α‖f‖², for the Tweedie deviance d.

    It models counts, costs and other targets that are never negative. With the linear kernel this
    is scikit-learn's ``TweedieRegressor``. For an exposure, fit the rate, with the exposure as
    ``sample_weight``.

    Parameters
    ----------
    power : float, default=1
        The variance is proportional to the mean to this power: 1 is Poisson, 2 is gamma, and
        between them is compound Poisson-gamma. From 2 on, y must be positive. No distribution has
        a power between 0 and 1.
    alpha : float, default=1.0
        The penalty, relative to the mean deviance. A nonlinear kernel usually needs a far smaller
        one, near 1 / n_samples, which `KernelSearchCV` finds.
    fit_intercept : bool, default=True
        Whether b is fitted, without a penalty.
    link : {"auto", "log", "identity"}, default="auto"
        "auto" is "log" for a positive `power`, and otherwise "identity", which needs ``power=0``.
    solver : {"lbfgs", "newton-cholesky"}, default="lbfgs"
        As in scikit-learn. Either value reaches the same optimum, by Newton's method.
    max_iter : int, default=100
        A limit on the Newton steps.
    tol : float, default=1e-4
        It stops once a Newton step changes no prediction's logarithm by this much.
    warm_start : bool, default=False
        As in scikit-learn. The optimum does not depend on the start, which is the mean of y.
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
    link_ : {"log", "identity"}
        The link that was used.
    dual_coef_ : ndarray of shape (n_samples,)
        β in f = Σᵢ βᵢ k(xᵢ, ·).
    intercept_ : float
        b.
    kernel_ : Kernel
        The kernel, with its scale filled in.
    optimality_gap_ : float
        What `tol` bounds, taken in float64.
    n_iter_ : int
        The Newton steps taken.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import KernelTweedieRegressor
    >>> x = np.linspace(0, 6, 500)[:, None]
    >>> counts = np.random.default_rng(0).poisson(np.exp(1 + np.sin(x[:, 0])))
    >>> model = KernelTweedieRegressor(alpha=1e-3).fit(x, counts)
    >>> model.predict([[np.pi / 2], [3 * np.pi / 2]]).round()
    array([7., 1.])
    """

    power: Power = 1
    _: KW_ONLY
    alpha: NonNegative = 1.0
    fit_intercept: bool = True
    link: Literal["auto", "identity", "log"] = "auto"
    solver: Literal["lbfgs", "newton-cholesky"] = "lbfgs"
    max_iter: Count | None = 100
    tol: Positive = 1e-4
    warm_start: bool = False

    capabilities = Capabilities("number", on_dask=True, penalty="alpha")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = isinstance(self.power, Real) and self.power > 0
        return tags

    def _get_search_start(self, y: Samples) -> SearchStart:
        """Return no fixed parameters, and a search's initial `alpha`, scaled to the targets `y`."""
        # The curvature of the deviance is the mean to the power 2 − power.
        curvature = (float(np.abs(y).mean()) or 1.0) ** (2 - self.power)
        return {}, {"alpha": curvature / len(y)}

    def _resolve_link(self) -> str:
        """Return "log" or "identity". Raise ValueError if `power` does not allow that link."""
        link = self.link if self.link != "auto" else "log" if self.power > 0 else "identity"
        if link == "identity" and self.power != 0:
            raise ValueError(
                f"The identity link requires power=0; got power={self.power} with "
                f"link={self.link!r}. Pass link='log'."
            )
        return link

    def _compute_target_mean(self, data: Dataset) -> float:
        """Return the weighted mean of y. Raise ValueError if the likelihood excludes some y."""
        minimum = data.reduce(lambda rows: rows.y.min(where=rows.w > 0, initial=np.inf), min)
        if (self.power >= 1 and minimum < 0) or (self.power >= 2 and minimum == 0):
            raise ValueError(
                f"power={self.power} requires y {'>' if self.power >= 2 else '>='} 0; the "
                f"minimum of y is {minimum:g}."
            )
        mean = float(data.reduce(lambda rows: rows.w @ rows.y)) / data.sum_weights()
        if self.fit_intercept and mean <= 0:
            raise ValueError(f"The log link requires a positive mean of y; got {mean:g}.")
        return mean

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Fit `data` by Newton steps or, for the identity link, ridge regression."""
        self.link_ = self._resolve_link()
        limits = context.build_limits(self.tol, self.max_iter)
        is_exact = self.approximation is None
        mean = self._compute_target_mean(data) if self.link_ == "log" else 1.0
        space = self._build_space(data, context, centered=self.fit_intercept)
        # In units of the mean of y, the solver's start at zero is the best constant.
        unit = mean if self.fit_intercept else 1.0
        alpha = self.alpha * unit ** (self.power - 2) or _MIN_ALPHA
        penalty = alpha * data.sum_weights()
        if self.link_ == "identity":
            limits = context.build_limits(self.tol)
            solution = solve_ridge(space.examples, penalty, self.fit_intercept, limits, is_exact)
        else:
            examples = space.examples.map(lambda rows: (rows.y / unit, rows.w))
            loss = TweedieLoss(self.power)
            solution = solve_glm(examples, loss, 1 / penalty, limits, is_exact, self.fit_intercept)
        intercept = solution.intercept + math.log(unit)
        self.model_ = space.build_dense_model(solution.coef, intercept, solution.weights)
        self.intercept_ = float(self.model_.compute_plain_intercept()[0])
        self.n_iter_ = solution.n_iter
        if is_exact:
            self.dual_coef_ = data.scatter_to_source(solution.coef)[:, 0]
        self._check_convergence(
            solution.gap, limits, solution.n_iter, "raise alpha, or use a definite kernel"
        )

    @dispatch_rowwise
    def predict(self, X: Input) -> Array:
        """Return the expected target for each row of `X`."""
        return self._compute_outputs(X, lambda F: np.exp(F) if self.link_ == "log" else F)[:, 0]

    def score(self, X: Input, y: Input, sample_weight: Input | None = None) -> float:
        """Return D², the fraction of the Tweedie deviance of `y` that is explained from `X`."""
        metric = functools.partial(d2_tweedie_score, power=self.power)
        return score_predictions(metric, self, X, y, sample_weight)
