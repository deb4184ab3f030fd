"""The cubic smoothing spline."""

import math
from numbers import Real
from typing import Annotated, Any

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from mercer.backends.arrays import Array, Input, Samples
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.duplicates.groups import find_duplicates
from mercer.base.estimator import Regressor
from mercer.base.parameters import Capabilities, NonNegative, declare_parameters
from mercer.base.prediction import dispatch_rowwise
from mercer.kernels.samples import reshape_to_column, to_dense
from mercer.scikit_learn import Interval
from mercer.solvers.spline import MAX_LOG_LAM, SplineSmoother, evaluate_spline

_VARIANCE_ORDER = -1  # the order for which `evaluate_spline` returns the variance


@declare_parameters
class SmoothingSpline(Regressor, stored_as="SmoothingSpline"):
    """min Σᵢ wᵢ (yᵢ − f(xᵢ))² + λ ∫ f″², a natural cubic spline, in O(n).

    x may be unsorted and tied. Beyond the data, f is a straight line.

    Parameters
    ----------
    lam : float, optional
        λ, in the units of x. By default it is chosen by generalized cross-validation.
    df : float, optional
        In place of `lam`, the degrees of freedom: from 2, a line, to the number of distinct x.

    Attributes
    ----------
    lam_ : float
        λ.
    df_ : float
        The trace of the smoother matrix.
    noise_ : float
        The estimated variance of a row of weight 1.
    knots_ : ndarray
        The distinct x.

    Notes
    -----
    Weights are precisions, so a factor on all of them changes neither the curve nor its band.
    Copies of a row count as one row with their total weight. Where the data are so discrete that
    rows agree by chance, each counts.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import SmoothingSpline
    >>> x = np.linspace(0, 6, 60)[:, None]
    >>> y = np.sin(x[:, 0]) + np.random.default_rng(0).normal(0, 0.01, 60)
    >>> spline = SmoothingSpline().fit(x, y)
    >>> spline.predict([np.pi / 2]).round(1), spline.derivative([np.pi]).round(1)
    (array([1.]), array([-1.]))
    """

    lam: NonNegative | None = None
    df: Annotated[float, Interval(Real, 2, None, closed="left")] | None = None

    capabilities = Capabilities(
        "number", learns_kernel=True, predicts_std=True, command_name="spline"
    )
    # `_units` holds λ, the units of x and y, the mean of y, and the noise variance, as fitted.
    stored_state = {"_filter_states": "filter states", "_units": "units"}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        return tags

    def _read_dataset(self, X: Input, y: Input | None, sample_weight: Input | None) -> Dataset:
        """Validate the arguments of ``fit``, with `X` as one column, and return the rows."""
        return super()._read_dataset(_check_single_feature(X), y, sample_weight)

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Fit the spline to `data` in normalized units, with λ from `lam`, `df` or else GCV."""
        if self.lam is not None and self.df is not None:
            raise ValueError(
                f"SmoothingSpline takes lam or df, not both; got lam={self.lam} and df={self.df}."
            )
        x = to_dense(data.X)[:, 0].astype(np.float64)
        y = data.y
        w = data.w
        knots, knot_indices = np.unique(x, return_inverse=True)
        min_knots = max(2, self.df or 0)
        if len(knots) < min_knots:
            raise ValueError(
                f"SmoothingSpline(df={self.df}) needs {min_knots} distinct values of x, but the "
                f"{len(x)} sample(s) have {len(knots)}."
            )
        duplicates = find_duplicates(x[:, None], y, w)
        presence = duplicates.presence
        n_observations = float(presence @ duplicates.counts)
        # Powers of two change units without rounding.
        x_unit = _round_to_power_of_two(np.ptp(knots))
        y_unit = _round_to_power_of_two(np.ptp(y))
        w_unit = _round_to_power_of_two(w.sum() / len(knots))
        y_mean = float(w @ y / w.sum())
        smoother = SplineSmoother(
            knots / x_unit,
            knot_indices,
            (y - y_mean) / y_unit,
            w / w_unit,
            presence[duplicates.group],
            n_observations,
        )
        if self.lam is not None:
            log_lam = math.log10(self.lam or 1e-300) - math.log10(w_unit) - 3 * math.log10(x_unit)
        elif self.df is not None:
            log_lam = smoother.select_by_df(self.df)
        else:
            log_lam = smoother.select_by_gcv(min(duplicates.n_sites, n_observations))
        log_lam = min(max(log_lam, -MAX_LOG_LAM), MAX_LOG_LAM)
        squared_error, self.df_, residual_df = smoother.fit(log_lam)
        variance = squared_error / residual_df
        x_unit_cubed = x_unit * x_unit * x_unit  # overflows to infinity, where ** would raise
        self.lam_ = 10**log_lam * w_unit * x_unit_cubed if self.lam is None else self.lam
        self.noise_ = variance * w_unit * y_unit * y_unit
        self.knots_ = knots
        self._filter_states = smoother.states
        self._units = np.array([10**log_lam, x_unit, y_unit, y_mean, variance])

    @dispatch_rowwise
    def predict(self, X: Input, return_std: bool = False) -> Any:
        """Return f at `X` and, if `return_std`, its Bayesian standard error (Wahba 1983)."""
        values = self.derivative(X, 0)
        if not return_std:
            return values
        _, _, y_unit, _, variance = self._units
        return values, y_unit * np.sqrt(variance * self._evaluate_normalized(X, _VARIANCE_ORDER))

    @dispatch_rowwise
    def derivative(self, X: Input, order: int = 1) -> Array:
        """Return the derivative of f at `X`, of an `order` from 0 to 3."""
        if order not in range(4):
            raise ValueError(f"order must be 0, 1, 2 or 3; got {order!r}.")
        values = self._evaluate_normalized(X, order)
        _, x_unit, y_unit, y_mean, _ = self._units
        return np.asarray(values * (y_unit / x_unit**order) + y_mean * (order == 0))

    def _evaluate_normalized(self, X: Input, order: int) -> Array:
        """Validate `X`, and return the spline's derivative of `order` there, in normalized units.

        An `order` of −1 gives the posterior variance of the value, relative to the noise variance.
        """
        check_is_fitted(self, "knots_")
        x = validate_data(self, _check_single_feature(X), dtype=np.float64, reset=False)[:, 0]
        lam, x_unit = self._units[:2]
        intervals = np.searchsorted(self.knots_, x, side="right")
        knots = self.knots_ / x_unit
        return evaluate_spline(x / x_unit, intervals, knots, lam, self._filter_states, order)


def _check_single_feature(X: Samples) -> Samples:
    """Return `X` as a column. Raise ValueError if it has several features."""
    shape = np.shape(X)
    if len(shape) == 2 and shape[1] != 1:
        raise ValueError(f"SmoothingSpline takes one feature, but X has {shape[1]}.")
    return reshape_to_column(X)


def _round_to_power_of_two(value: float) -> float:
    """Return the power of two that is nearest to `value` in ratio, or 1 if `value` is 0."""
    return float(2.0 ** round(math.log2(value))) if value > 0 else 1.0
