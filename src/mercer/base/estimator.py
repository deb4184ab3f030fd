"""The base class of every estimator, and the roles of regressor, classifier and transformer."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import base
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import accuracy_score, make_scorer, r2_score
from sklearn.utils.validation import check_is_fitted

from mercer.backends.arrays import Array, Input, Samples
from mercer.backends.dask import is_collection
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext, SharedWork, open_fit_context
from mercer.base.labels import encode_classes
from mercer.base.parameters import Capabilities, SearchStart
from mercer.base.prediction import dispatch_rowwise, score_predictions
from mercer.base.validation import read_dataset, validate_samples
from mercer.models.expansion import Model
from mercer.models.heads import Head
from mercer.scikit_learn import get_parameter_names, wrap_set_output
from mercer.solvers.limits import Limits
from mercer.storage import Stored, declare_stored_names

#: A value of scikit-learn's ``scoring`` parameter. None stands for the estimator's own ``score``.
type Scorer = str | Callable[..., float] | None

#: The value of C at which a search with no grid starts. alpha and nu start at its inverse.
INITIAL_SEARCH_C = 4.0

_DASK_HINT = (
    "On a Dask collection, pass approximation=Nystroem(n_components=2000) or "
    "RandomFourierFeatures() to KernelRidge, LSSVR, LSSVC, SVC(loss='squared_hinge'), "
    "KernelLogisticRegression, KernelTweedieRegressor, GaussianProcessRegressor or KernelPCA. "
    "Or bring the rows, or a sample of them, into memory with .compute()."
)


def build_dask_error(subject: str) -> ValueError:
    """Return the error that says that `subject`, such as "An exact SVR", cannot fit on Dask."""
    return ValueError(f"{subject} needs all the rows in one process. {_DASK_HINT}")


@Stored.register
class Estimator(base.BaseEstimator):
    """The base class of every estimator.

    A subclass declares its parameters and its `capabilities`, and implements ``_fit``. The
    inherited ``fit`` validates the parameters and the data, and replaces either all of the fitted
    state or none. The class argument ``stored_as`` is the name of the class in model files.

    Attributes
    ----------
    model_ : Model
        The fitted function, for an estimator that has one.
    optimality_gap_ : float
        The distance from optimality that the solver reached, in float64.
    """

    capabilities: ClassVar[Capabilities] = Capabilities()
    stored_as: ClassVar[str | None] = None
    stored_state: ClassVar[Mapping[str, str]] = {"model_": "model", "_n_features_out": "outputs"}

    # The values for a subclass that does not make these its parameters.
    cache_size: float | str = "auto"
    device: str = "cpu"
    verbose: bool = False

    model_: Model
    optimality_gap_: float
    _fitted_names: list[str]

    def __init_subclass__(cls, stored_as: str | None = None, **options: Any) -> None:
        """Register the subclass for model files, in which its name is `stored_as`."""
        super().__init_subclass__(**options)
        declare_stored_names(cls, stored_as)

    def fit(self, X: Input, y: Input | None = None) -> Self:
        """Fit the estimator to the samples `X`, and to the targets `y` if the method has any."""
        return self._fit_with_shared_work(SharedWork(), X, y)

    def _fit_with_shared_work(
        self, shared: SharedWork, X: Input, y: Input | None, sample_weight: Input | None = None
    ) -> Self:
        """Validate the arguments of ``fit``, call `_fit`, and return self. Every fit calls this.

        `shared` is a hyperparameter search's cache of Gram matrices and solutions, which the fit
        reuses and updates.
        """
        with (
            self._replace_fitted_state(),
            open_fit_context(self, shared, X, y, sample_weight) as context,
        ):
            if is_collection(X) and (restriction := self._get_dask_restriction()):
                raise build_dask_error(restriction)
            self._fit(self._read_dataset(X, y, sample_weight), context)
        return self

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Set the fitted attributes from the validated `data`, with the resources in `context`."""
        raise NotImplementedError

    def _read_dataset(self, X: Input, y: Input | None, sample_weight: Input | None) -> Dataset:
        """Validate the arguments of ``fit``, and return the rows of positive weight."""
        return read_dataset(self, X, y, sample_weight, self.capabilities.target)

    def _check_queries(self, X: Input) -> Samples:
        """Validate the new samples `X` against the training samples, and return them."""
        check_is_fitted(self)
        return validate_samples(self, X, reset=False)

    def _compute_outputs(
        self, X: Input, postprocess: Callable[[Array], Array] = np.asarray
    ) -> Array:
        """Validate the new samples `X`, and return ``postprocess(model_(X))``, batch by batch."""
        X = self._check_queries(X)
        return self.model_(X, postprocess)

    @contextmanager
    def _replace_fitted_state(self) -> Iterator[None]:
        """Validate the parameters and drop the fitted state. Restore it if the block raises."""
        self._validate_params()
        previous_state = self.__dict__
        # Attributes that a subclass sets before it calls ``super().fit`` are not the last fit's.
        stale = previous_state.get("_fitted_names", ())
        self.__dict__ = {name: value for name, value in previous_state.items() if name not in stale}
        try:
            existing_names = set(vars(self))
            yield
            self._mark_fitted(existing_names)
        except BaseException:
            self.__dict__ = previous_state
            raise

    def _mark_fitted(self, excluded_names: Container[str] = ()) -> None:
        """Record the attributes that end in an underscore, so that the next fit drops them."""
        self._fitted_names = [
            name for name in vars(self) if name[-1] == "_" and name not in excluded_names
        ]

    def _check_convergence(self, gap: float, limits: Limits, n_iter: float, hint: str) -> None:
        """Set ``optimality_gap_``, and warn unless `gap` is below ``limits.tol``.

        Parameters
        ----------
        gap : float
            The solver's final distance from optimality. NaN raises ValueError.
        limits : Limits
            The tolerance and the iteration limit that the solver had.
        n_iter : float
            The iterations that it took.
        hint : str
            The end of the advice "Scale the features, ...", such as "or raise alpha".
        """
        self.optimality_gap_ = float(gap)
        name = type(self).__name__
        if np.isnan(gap) or (
            "model_" in vars(self) and not np.isfinite(self.model_.intercept).all()
        ):
            raise ValueError(
                f"{name} found no finite solution: the arithmetic overflowed float64. Scale the "
                f"features, the targets and the weights, {hint}."
            )
        if gap < limits.tol:
            return
        cause = (
            f"It reached max_iter={limits.max_iter} iterations. Raise max_iter."
            if n_iter >= limits.max_iter
            else f"The problem is too badly conditioned for float64. Scale the features, {hint}."
        )
        message = f"{name} stopped at a gap of {gap:.2g}, above tol={limits.tol}. {cause}"
        warnings.warn(message, ConvergenceWarning, stacklevel=5)

    def _get_dask_restriction(self) -> str | None:
        """Return the name of the setting that rules out a fit on Dask, or None if none does."""
        return None if self.capabilities.on_dask else type(self).__name__

    @property
    def _input_kernel(self) -> Any:
        """The kernel, or its name, that decides whether X holds numbers, strings or graphs."""
        return "rbf"

    def _wrap_training_samples(self, X: Samples) -> Samples:
        """Convert the validated `X` to the form in which a `Dataset` holds it."""
        return X

    def _get_search_start(self, y: Input) -> SearchStart:
        """Return the starting values for a hyperparameter search that is given no ``param_grid``.

        The first dict holds the parameters to keep constant, here none. The second holds the
        initial penalty (C, alpha or nu), unless that is absent, an array or infinite. Subclasses
        use the targets `y` to scale these values.
        """
        name = self.capabilities.penalty
        if name is None or np.ndim(value := getattr(self, name)) or value == np.inf:
            return {}, {}
        return {}, {name: INITIAL_SEARCH_C if name == "C" else 1 / INITIAL_SEARCH_C}

    def _get_tuning_scorer(self) -> Scorer:
        """Return the ``scoring`` for which the command line tunes this estimator."""
        return None

    @classmethod
    def _get_param_names(cls) -> list[str]:
        """Return the sorted names of the constructor's parameters, which are cached by class."""
        return list(get_parameter_names(cls))


def fit_weighted[E: Estimator](
    self: E, X: Input, y: Input | None = None, sample_weight: Input | None = None
) -> E:
    """Fit the estimator to the samples `X`, and to the targets `y` if the method has any.

    A row whose `sample_weight` is zero is ignored. With fixed hyperparameters, an integer weight
    equals that many copies of the row.
    """
    return self._fit_with_shared_work(SharedWork(), X, y, sample_weight)


# A class that takes weights declares ``fit = fit_weighted``. A bound method is pickled by name.
fit_weighted.__name__ = "fit"


class Regressor(base.RegressorMixin, Estimator):
    """An estimator that takes ``sample_weight``, and predicts the outputs of its ``model_``."""

    fit = fit_weighted

    @dispatch_rowwise
    def predict(self, X: Input) -> Array:
        """Return f(x) + b for each row of `X`, with a column for each target if y had columns."""
        outputs = self._compute_outputs(X)
        has_columns = self.capabilities.target == "numbers" and np.ndim(self.intercept_)
        return outputs if has_columns else outputs[:, 0]

    def score(self, X: Input, y: Input, sample_weight: Input | None = None) -> float:
        """Return the R² of the predictions for `X` against the targets `y`."""
        return score_predictions(r2_score, self, X, y, sample_weight)


class Classifier(base.ClassifierMixin, Estimator):
    """An estimator that takes ``sample_weight``, and predicts classes from its ``model_``.

    The targets reach ``_fit`` as the codes 0, 1 and so on, and the weights include `class_weight`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The label of each code.
    class_weight_ : ndarray of shape (n_classes,)
        The factor on the weights of each class.
    """

    class_weight: dict[Any, float] | str | None = None
    classes_: Array
    class_weight_: Array

    fit = fit_weighted

    @property
    def _head(self) -> Head:
        """The rule that turns the outputs of ``model_`` into scores and classes."""
        return Head()

    @dispatch_rowwise
    def decision_function(self, X: Input) -> Array:
        """Return a score for each class, or for two classes one that is positive for the second."""
        return self._compute_outputs(X, lambda outputs: self._head.compute_scores(outputs))

    @dispatch_rowwise
    def predict(self, X: Input) -> Array:
        """Return the class with the highest score for each row of `X`."""
        X = self._check_queries(X)
        model = self.model_
        head = self._head
        return model.map_batches(
            X, lambda *batch: self.classes_.take(head.predict_codes(model, *batch))
        )

    def score(self, X: Input, y: Input, sample_weight: Input | None = None) -> float:
        """Return the accuracy of the predictions for `X` against the labels `y`."""
        return score_predictions(accuracy_score, self, X, y, sample_weight)

    def _read_dataset(self, X: Input, y: Input | None, sample_weight: Input | None) -> Dataset:
        """Validate the arguments of ``fit``, set ``classes_``, and encode the labels."""
        data = super()._read_dataset(X, y, sample_weight)
        self.classes_, self.class_weight_, data = encode_classes(data, self.class_weight)
        return data

    def _get_tuning_scorer(self) -> Scorer:
        """Return a scorer of accuracy weighted by `class_weight`, or None for plain accuracy."""
        if self.class_weight is None:
            return None
        # Plain accuracy would choose the parameters under which class_weight has no effect.
        scorer: Scorer = make_scorer(_compute_weighted_accuracy, class_weight=self.class_weight)
        return scorer


def _compute_weighted_accuracy(
    y_true: Array, y_pred: Array, class_weight: dict[Hashable, float] | str
) -> float:
    """Return the accuracy with each row weighted by `class_weight`, a dict or "balanced"."""
    classes, codes, counts = np.unique(y_true, return_inverse=True, return_counts=True)
    if isinstance(class_weight, str):
        factors = 1 / counts
    else:
        factors = np.array([class_weight.get(label, 1.0) for label in classes.tolist()])
    return float(accuracy_score(y_true, y_pred, sample_weight=factors[codes]))


class Transformer(  # type: ignore[call-arg]
    base.ClassNamePrefixFeaturesOutMixin,
    base.TransformerMixin,
    # scikit-learn would wrap `transform` outside `dispatch_rowwise`, and so gather a Dask
    # collection.
    auto_wrap_output_keys=None,
):
    """A mixin for an estimator that maps samples to coordinates.

    A subclass implements ``_transform``, and its fit sets ``_n_features_out``.
    """

    @abstractmethod
    def _transform(self, X: Input) -> Array:
        """Validate the samples `X`, which are in memory, and return their coordinates."""

    @dispatch_rowwise
    @wrap_set_output
    def transform(self, X: Input) -> Array:
        """Return the coordinates of each row of `X`."""
        return self._transform(X)
