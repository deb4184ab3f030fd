"""Regression and classification with a kernel that is learned from the table."""

import math
from dataclasses import KW_ONLY
from numbers import Integral, Real
from typing import Annotated, Any, Literal

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mercer.backends.arrays import Array, Input
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.estimator import Classifier, Estimator, Regressor
from mercer.base.parameters import (
    Capabilities,
    ClassWeight,
    Positive,
    Seed,
    Verbose,
    declare_parameters,
)
from mercer.base.prediction import dispatch_rowwise
from mercer.base.validation import create_generator, validate_samples
from mercer.kernels.parameters import check_finite
from mercer.kernels.table.kernel import TableKernel
from mercer.learned_kernel.builder import FitResult, TargetOptions, build_model
from mercer.learned_kernel.effects import compute_importances, compute_partial_dependence
from mercer.learned_kernel.exact import TOLERANCE
from mercer.learned_kernel.model import LearnedModel
from mercer.learned_kernel.training_data import ResourceLimits
from mercer.models.heads import Head
from mercer.scikit_learn import Interval

type _Samples = Annotated[int, Interval(Integral, 100, None, closed="left")]
type _Power = Annotated[float, Interval(Real, 1, 2, closed="both")]


class _AutoKernel(Estimator):
    kinds: dict[Any, str] | None
    time_budget: float | None
    max_samples: int
    random_state: Any
    learned_: LearnedModel

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.sparse = inputs.allow_nan = inputs.string = True
        tags.target_tags.multi_output = self.capabilities.target == "numbers"
        return tags

    def _fit_model(self, data: Dataset, context: FitContext, options: TargetOptions) -> FitResult:
        """Set ``learned_`` from `data` under the loss `options`, and check convergence."""
        memory = None if self.cache_size == "auto" else context.memory
        limits = ResourceLimits(self.time_budget or math.inf, self.max_samples, memory)
        rng = create_generator(self.random_state)
        result = build_model(data, options, self.kinds, limits, rng, context.report)
        self.learned_ = result.model
        hint = "or leave out the rows of least weight"
        self._check_convergence(result.gap, context.build_limits(TOLERANCE), 0, hint)
        return result

    @property
    def kernel_(self) -> TableKernel:
        """The learned kernel, which any estimator can use on the same columns."""
        check_is_fitted(self)
        return self.learned_.kernel

    @property
    def kinds_(self) -> dict[str, str]:
        """The type of each column. Columns of the type "ID" or "constant" are not used."""
        schema = self.kernel_.schema
        return dict(zip(schema.labels, schema.column_types, strict=False))

    @property
    def feature_importances_(self) -> Array:
        """Each column's fraction of the mean squared change in the outputs when it is shuffled.

        Of over 256 columns, those to which the kernel gives the least weight get 0.
        """
        check_is_fitted(self)
        cache = self.learned_.cache
        if "importances" not in cache:
            cache["importances"] = compute_importances(self.learned_)
        return cache["importances"].copy()

    def effect(self, column: int | str) -> tuple[Array, Array]:
        """The partial dependence on one column, which is given by its name or its index.

        Returns
        -------
        values : ndarray of shape (m,)
            Numbers, dates as days since 1970, or the commonest categories.
        outputs : ndarray of shape (m, n_outputs)
            The mean prediction, or probability of each class, of rows that are given each value.
        """
        return compute_partial_dependence(self.learned_, self.kernel_.schema.get_index(column))

    def _compute_scores(self, X: Any) -> Array:
        """Validate the table `X`, and return its link-scale scores, one column per output."""
        X = self._check_queries(X)
        return self.learned_.predict_scores(X)


@declare_parameters
class AutoKernelRegressor(Regressor, _AutoKernel, stored_as="AutoKernelRegressor"):
    """E[y | x] = g⁻¹(linear + smooth + short-range + duplicate terms), with learned kernels.

    It takes an array or a pandas or Polars frame as it comes: any units, missing values,
    categories, dates, text, sequences and lists of numbers. There is nothing to tune. Beyond 5,000
    distinct rows it fits a low-rank model and then local ones, in linear time, in memory or on
    Dask.

    Parameters
    ----------
    loss : {"auto", "squared_error", "poisson", "gamma", "tweedie"}, default="auto"
        The likelihood. All but "squared_error" have a log link g, and take one target. "auto"
        gives skewed counts, costs and prices a log link, unless their effects are additive. Under
        it, a target that is never negative gets no negative prediction or bound. For an exposure,
        fit the rate with the exposure as ``sample_weight``.
    power : float in [1, 2], optional
        The variance power of ``loss="tweedie"``. The default is 1.5.
    kinds : dict, optional
        The types of selected columns, by name or index: "number", "date", "time", "category",
        "sequence", "text", "vector" or "ID". By default, what is stored as numbers is a number, and
        other columns are inferred from their values.
    time_budget : float, optional
        About how many seconds the fit may take. It then learns for fewer steps, and approximates
        sooner. The answer then depends on the machine.
    max_samples : int, default=1_000_000
        The most rows that are held in memory, and on Dask brought to the client. They are drawn at
        random, and the rest go only into the low-rank fit. The fit is exact only if all are held.
    cache_size : float or "auto", default="auto"
        The megabytes that those rows and the exact fit's matrix may take; "auto" is the free
        memory. A fit that needs more is refused at once, with the `max_samples` that would do.
    verbose : bool, default=False
        Whether to show a progress bar.
    random_state : int, RandomState or None, default=0
        The seed of the batches.

    Attributes
    ----------
    loss_ : str
        The loss that was used.
    outliers_ : ndarray of int
        The indices of the training rows that were left out, because their target was isolated far
        beyond the tail of the others.
    optimality_gap_ : float
        The largest relative residual of its kernel systems, taken in float64.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import AutoKernelRegressor
    >>> X = np.random.default_rng(0).normal(size=(200, 3))
    >>> model = AutoKernelRegressor().fit(X, abs(X[:, 1]))
    >>> model.feature_importances_.round(1)
    array([0., 1., 0.])
    """

    _: KW_ONLY
    loss: Literal["auto", "squared_error", "poisson", "gamma", "tweedie"] = "auto"
    power: _Power | None = None
    kinds: dict[Any, str] | None = None
    time_budget: Positive | None = None
    max_samples: _Samples = 1_000_000
    cache_size: Positive | Literal["auto"] = "auto"
    verbose: Verbose = False
    random_state: Seed = 0

    capabilities = Capabilities(
        "numbers", 2, True, learns_kernel=True, takes_tables=True, command_name="autoregressor"
    )

    def _fit(self, data: Dataset, context: FitContext) -> None:
        self.target_shape_ = data.first_row.y.shape[1:]
        self._check_loss(data)
        options = TargetOptions(self.loss, self.power)
        self.outliers_ = self._fit_model(data, context, options).outliers

    def _check_loss(self, data: Dataset) -> None:
        """Raise ValueError if `loss` does not suit `power` or the targets of `data`."""
        if self.power is not None and self.loss != "tweedie":
            raise ValueError(f"power={self.power} requires loss='tweedie'; got loss={self.loss!r}.")
        if self.loss in ("auto", "squared_error"):
            return
        if (n_targets := math.prod(self.target_shape_)) > 1:
            raise ValueError(f"loss={self.loss!r} takes one target, but y has {n_targets} columns.")
        minimum = data.reduce(lambda partition: partition.y.min(), min)
        needs_positive = self.loss == "gamma" or self.power == 2
        if minimum < 0 or (needs_positive and minimum == 0):
            domain = "positive" if needs_positive else "non-negative"
            raise ValueError(f"loss={self.loss!r} requires {domain} y; its minimum is {minimum:g}.")
        if not data.reduce(lambda partition: partition.y.max(), max):
            raise ValueError(f"loss={self.loss!r} requires some positive y, but all are 0.")

    @property
    def loss_(self) -> str:
        """The loss that was used."""
        check_is_fitted(self)
        return self.learned_.likelihood.name

    @dispatch_rowwise
    def predict(self, X: Input) -> Array:
        """The expected target of each row, with a column for each target if y had columns."""
        scores = self._compute_scores(X)
        return np.asarray(self.learned_.convert_scores(scores)).reshape(-1, *self.target_shape_)

    @dispatch_rowwise
    def predict_quantiles(self, X: Input, quantiles: Input) -> Array:
        """Quantiles of the target's distribution at each row. They never cross.

        Parameters
        ----------
        X : array-like or data frame
        quantiles : array-like of shape (n_quantiles,)
            Probabilities strictly between 0 and 1.

        Returns
        -------
        ndarray of shape (n_samples, n_quantiles), or (n_samples, n_targets, n_quantiles)
        """
        try:
            probabilities = np.atleast_1d(np.asarray(quantiles, np.float64))
        except TypeError, ValueError:
            probabilities = np.empty(0)
        is_valid = (probabilities > 0) & (probabilities < 1)
        if probabilities.ndim > 1 or not probabilities.size or not is_valid.all():
            raise ValueError(
                "quantiles must be a list of numbers strictly between 0 and 1, such as "
                f"[0.1, 0.5, 0.9]; got {quantiles!r:.100}."
            )
        X = self._check_queries(X)
        result = self.learned_.predict_quantiles(X, probabilities)[..., 1:]
        return result.reshape(-1, *self.target_shape_, len(probabilities))

    @dispatch_rowwise
    def predict_interval(self, X: Input, coverage: float = 0.9) -> Array:
        """Intervals that contain the targets of about the fraction `coverage` of new rows `X`.

        They are conformal, from leave-one-out residuals. They are wider where those are larger,
        and far from the training rows. They are infinite if the fit had fewer than
        coverage / (1 − coverage) rows.

        Returns
        -------
        ndarray of shape (n, 2), or (n, n_targets, 2)
            The lower and the upper ends.
        """
        return predict_with_interval(self, X, coverage)[1]


def predict_with_interval(
    model: AutoKernelRegressor, X: Input, coverage: float
) -> tuple[Array, Array]:
    """Return `predict` and `predict_interval` of `model` at `coverage`, from one pass over `X`."""
    if not 0 < check_finite(coverage, "coverage") < 1:
        raise ValueError(f"coverage must lie between 0 and 1, as 0.9 does, not {coverage!r}.")
    check_is_fitted(model)
    X = validate_samples(model, X, reset=False)
    result = model.learned_.predict_quantiles(X, 0.5 + np.array([-0.5, 0.5]) * coverage, True)
    result = result.reshape(-1, *model.target_shape_, 3)
    return result[..., 0], result[..., 1:]


@declare_parameters
class AutoKernelClassifier(Classifier, _AutoKernel, stored_as="AutoKernelClassifier"):
    """P(class | x) = softmax(linear + smooth + short-range + duplicate terms), on learned kernels.

    The terms are weighted by their leave-one-out log loss, which also calibrates the probabilities.
    It takes the same tables as `AutoKernelRegressor`, and has nothing to tune.

    Parameters
    ----------
    class_weight : dict or "balanced", optional
        A factor on the weights of each class's rows. Probabilities then follow those weights.
    kinds : dict, optional
        The types of selected columns, by name or index: "number", "date", "time", "category",
        "sequence", "text", "vector" or "ID". By default, what is stored as numbers is a number, and
        other columns are inferred from their values.
    time_budget : float, optional
        About how many seconds the fit may take. It then learns for fewer steps, and approximates
        sooner. The answer then depends on the machine.
    max_samples : int, default=1_000_000
        The most rows that are held in memory, and on Dask brought to the client. They are drawn at
        random, and the rest go only into the low-rank fit. The fit is exact only if all are held.
    cache_size : float or "auto", default="auto"
        The megabytes that those rows and the exact fit's matrix may take; "auto" is the free
        memory. A fit that needs more is refused at once, with the `max_samples` that would do.
    verbose : bool, default=False
        Whether to show a progress bar.
    random_state : int, RandomState or None, default=0
        The seed of the batches.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels.
    optimality_gap_ : float
        The largest relative residual of its kernel systems, taken in float64.

    Examples
    --------
    >>> import pandas as pd
    >>> from mercer import AutoKernelClassifier
    >>> table = pd.DataFrame({"size": range(60), "color": ["red", "green", None] * 20})
    >>> model = AutoKernelClassifier().fit(table, table["color"] == "red")
    >>> model.predict(pd.DataFrame({"size": [7, None], "color": ["red", "green"]}))
    array([ True, False])
    """

    _: KW_ONLY
    class_weight: ClassWeight = None
    kinds: dict[Any, str] | None = None
    time_budget: Positive | None = None
    max_samples: _Samples = 1_000_000
    cache_size: Positive | Literal["auto"] = "auto"
    verbose: Verbose = False
    random_state: Seed = 0

    capabilities = Capabilities(
        "classes", 2, True, learns_kernel=True, takes_tables=True, command_name="autoclassifier"
    )

    def _fit(self, data: Dataset, context: FitContext) -> None:
        self._fit_model(data, context, TargetOptions(class_weights=self.class_weight_))

    @dispatch_rowwise
    def decision_function(self, X: Input) -> Array:
        """The log odds of the second of two classes, or a logit for each of more."""
        return Head().compute_scores(self._compute_scores(X))

    @dispatch_rowwise
    def predict_log_proba(self, X: Input) -> Array:
        """The logarithm of each class's probability."""
        return Head().compute_log_probabilities(self._compute_scores(X))

    @dispatch_rowwise
    def predict_proba(self, X: Input) -> Array:
        """The probability of each class, calibrated on leave-one-out scores."""
        return np.exp(self.predict_log_proba(X))

    @dispatch_rowwise
    def predict(self, X: Input) -> Array:
        """The most probable class."""
        codes = self.predict_log_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[codes])
