"""The base classes of the support vector machines."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from mercer.backends.arrays import Array, Index, Input, Matrix, Samples, as_read_only
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.estimator import INITIAL_SEARCH_C, Classifier, Regressor
from mercer.base.hooks import has_precomputed_kernel
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.parameters import ClassWeight, Finite, Positive, SearchStart, declare_parameters
from mercer.base.prediction import dispatch_rowwise
from mercer.base.robust_scale import compute_weighted_quantile
from mercer.base.space import Space
from mercer.base.validation import validate_numeric_target
from mercer.gram.base import Gram
from mercer.kernels.dot import Linear
from mercer.kernels.samples import to_canonical, to_dense
from mercer.models.expansion import FeatureModel, Terms
from mercer.models.heads import Coupling, Head, OrderedVote, Vote
from mercer.scikit_learn import Interval
from mercer.solvers.dual.problem import DualSolution
from mercer.solvers.limits import Limits
from mercer.svm.formulations import Formulation, Machine, WarmStarts, get_warm_start
from mercer.svm.multiclass import MachineSet, solve_one_vs_one, solve_one_vs_rest
from mercer.svm.probability import fit_sigmoids

DEFAULT_EPSILON = 0.1  # scikit-learn's half-width of the tube


@declare_parameters
class SupportVectorMachine(KernelEstimator):
    """An estimator whose model is a kernel expansion over some of its training samples."""

    _: KW_ONLY
    coef0: Finite | None = 0.0
    tol: Positive = 0.001
    max_iter: Annotated[int, Interval(Integral, -1, None, closed="left")] = -1
    warm_start: bool = False
    shrinking: bool = True

    if TYPE_CHECKING:  # at run time, an annotation would be a parameter
        support_: Array = field(init=False)
        support_vectors_: Samples = field(init=False)
        n_support_: Array = field(init=False)
        dual_coef_: Matrix = field(init=False)
        intercept_: Array = field(init=False)
        n_iter_: Array | int = field(init=False)
        shape_fit_: tuple[int, int] = field(init=False)
        fit_status_: int = field(init=False)
        _solutions: list[DualSolution | None] = field(init=False)

    @property
    def coef_(self) -> Matrix:
        """w in f(x) = w·x + b, with a row for each machine. Only the linear kernel has it.

        It is sparse after an exact fit of sparse rows.
        """
        check_is_fitted(self)
        if type(self.kernel_) is not Linear or not isinstance(self.model_, FeatureModel):
            raise AttributeError("coef_ is only available with the linear kernel.")
        if sparse.issparse(vars(self).get("support_vectors_")):
            return sparse.csr_array(self.model_.weights.T, copy=True)
        return as_read_only(to_dense(self.model_.weights).T.copy())

    def _is_shift_invariant(self) -> bool:
        """Return whether the problem is invariant to a shift in feature space."""
        return True

    @abstractmethod
    def _solve_machines(self, space: Space, limits: Limits, warm_starts: WarmStarts) -> MachineSet:
        """Fit the decision functions to the Gram matrix, targets and weights in `space`.

        `limits` holds the solver's tolerance and resource limits, and `warm_starts` any previous
        solution of each function.
        """

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Solve the SVM on `data` with the resources `context`; set scikit-learn's attributes."""
        space = self._build_space(data, context, self._is_shift_invariant())
        shared = context.shared
        limits = context.build_limits(self.tol, self.max_iter)
        warm_starts = None
        if self.warm_start or shared.n_fits > 1:
            warm_starts = shared.solutions or vars(self).get("_solutions", [])
        machines, coef, outputs = self._solve_machines(space, limits, warm_starts)
        solutions = [] if warm_starts is None else [machine.solution for machine in machines]
        self._solutions = shared.solutions = solutions
        terms = [] if coef is None else self._build_terms(data, coef, outputs)
        intercept = np.array([machine.intercept for machine in machines])
        self.model_ = space.build_model(terms, intercept, [machine.weights for machine in machines])
        if self.approximation is None:
            assert coef is not None
            support = np.concatenate([block.centers for block in terms])
            self.dual_coef_ = coef[support].T
            self.support_ = data.source_indices[support].astype(np.int32)
            self.support_vectors_ = get_support_vectors(self, data, support)
            if sparse.issparse(self.support_vectors_):
                self.dual_coef_ = sparse.csr_array(self.dual_coef_)
        n_iter = np.array([machine.n_iter for machine in machines])
        gaps = [machine.gap for machine in machines]
        worst = int(np.argmax(gaps))
        self.n_iter_ = n_iter if self.capabilities.target == "classes" else int(n_iter[0])
        self.shape_fit_ = ((data.source or data).size, data.n_features)
        self.intercept_ = self.model_.compute_plain_intercept()
        self.fit_status_ = int(not gaps[worst] < limits.tol)
        self._check_convergence(gaps[worst], limits, n_iter[worst], "regularize more, or raise tol")

    def _build_terms(self, data: Dataset, coef: Array, outputs: Index | None) -> list[Terms]:
        """Collect the nonzero rows of `coef` into blocks, in class order, and set ``n_support_``.

        `coef` holds the dual coefficients of each row of `data`. For one-vs-one, ``outputs[c]``
        holds the indices of the binary SVMs to which the columns of class c belong. Otherwise
        `outputs` is None, and there is a single block.
        """
        support = np.flatnonzero(coef.any(axis=1))
        codes = data.y[support] if self.capabilities.target == "classes" else 0 * support
        support = support[np.argsort(codes, kind="stable")]
        n_classes = len(vars(self).get("classes_", [0]))
        counts = np.bincount(codes, minlength=n_classes).astype(np.int32)
        if self.approximation is None:
            self.n_support_ = counts
        if outputs is None:
            return [Terms(support, np.arange(coef.shape[1]), coef[support])]
        rows_by_class = np.split(support, np.cumsum(counts)[:-1])
        return [Terms(rows, outputs[code], coef[rows]) for code, rows in enumerate(rows_by_class)]


@declare_parameters
class MachineClassifier(Classifier, SupportVectorMachine):
    """A classifier that combines the binary machines of a `Formulation`.

    A subclass offers probabilities by making `probability` a parameter, and taking `predict_proba`
    and `predict_log_proba` of this module as its methods.
    """

    _: KW_ONLY
    class_weight: ClassWeight = None
    decision_function_shape: Literal["ovr", "ovo"] = "ovr"
    break_ties: bool = False

    if TYPE_CHECKING:  # at run time, an annotation would be a parameter
        probA_: Array = field(init=False)
        probB_: Array = field(init=False)
        _pairwise: bool = field(init=False)

    stored_state = {"_pairwise": "one against one"}
    probability = cast(bool | str, False)  # for a subclass that does not make it a parameter
    _predicts_by_score = False

    @property
    def _has_probabilities(self) -> bool:
        """Whether `probability` is on. "deprecated", scikit-learn's default, means False."""
        return bool(self.probability) and self.probability != "deprecated"

    def _get_dask_restriction(self) -> str | None:
        """Return the name of the setting that rules out a fit on Dask, or None if none does."""
        restriction = "probability=True" if self._has_probabilities else None
        return super()._get_dask_restriction() or restriction

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Fit the binary SVMs to `data` and, with `probability`, a Platt sigmoid for each pair."""
        if not self._has_probabilities:
            super()._fit(data, context)
            return
        # The folds take about twice as long as the fit itself.
        super()._fit(data, replace(context, report=lambda fraction: context.report(fraction / 3)))
        assert context.shared.space is not None
        # The sigmoids give the probabilities of the data, so their argmax would undo class_weight.
        self._predicts_by_score = bool(np.ptp(self.class_weight_))
        self.probA_, self.probB_ = fit_sigmoids(
            lambda fold, limits: self._solve_machines(fold, limits, None),
            context.shared.space[0],
            data,
            self.class_weight_,
            context.build_limits(self.tol, self.max_iter),
        )

    def _solve_multiclass(
        self,
        formulation: Formulation,
        space: Space,
        limits: Limits,
        warm_starts: WarmStarts,
        pairwise: bool = True,
    ) -> MachineSet:
        """Solve `formulation` for each pair of classes if `pairwise`, or else one-vs-rest.

        `formulation` is the binary problem, and `space` holds the Gram matrix, the class codes and
        the weights. `limits` holds the solver's tolerance and resource limits, and `warm_starts`
        any previous solution of each binary SVM.
        """
        n_classes = len(self.classes_)
        examples = space.examples
        self._pairwise = pairwise and n_classes > 2
        if not self._pairwise:
            return solve_one_vs_rest(formulation, examples, n_classes, limits, warm_starts)
        use_batches = not self.warm_start
        return solve_one_vs_one(formulation, examples, n_classes, limits, warm_starts, use_batches)

    @property
    def _head(self) -> Head:
        """The rule that turns the machines' outputs into scores, classes and probabilities."""
        head = Head()
        n_classes = len(self.classes_)
        if self._pairwise:
            label_ranks = vars(self).get("label_places_")  # from a LIBSVM file
            head = Vote(n_classes) if label_ranks is None else OrderedVote(n_classes, label_ranks)
        if self._has_probabilities and "probA_" in vars(self):
            return Coupling(head, n_classes, self.probA_, self.probB_, self._predicts_by_score)
        return head

    @dispatch_rowwise
    def decision_function(self, X: Input) -> Array:
        """Return a score for each class, or for two classes one that is positive for the second.

        For one-against-one, a class's score is its votes, plus under 1/3 for its confidence.
        """
        by_pair = self.decision_function_shape == "ovo"
        return self._compute_outputs(
            X, lambda outputs: (Head() if by_pair else self._head).compute_scores(outputs)
        )


_if_probability = available_if(lambda self: self._has_probabilities)


@_if_probability  # type: ignore[untyped-decorator]
@dispatch_rowwise
def predict_proba(self: MachineClassifier, X: Input) -> Array:
    """Return the probability of each class for each row of `X`. It needs ``probability=True``."""
    check_is_fitted(self)
    if not isinstance(head := self._head, Coupling):
        raise NotFittedError("predict_proba is not available when fitted with probability=False")
    return self._compute_outputs(X, head.compute_probabilities)


@_if_probability  # type: ignore[untyped-decorator]
@dispatch_rowwise
def predict_log_proba(self: MachineClassifier, X: Input) -> Array:
    """Return the logarithm of ``predict_proba(X)``."""
    return np.asarray(np.log(self.predict_proba(X)))


class MachineRegressor(Regressor, SupportVectorMachine):
    """A regressor that is a single machine."""

    @abstractmethod
    def _solve_machine(
        self, gram: Gram, y: Array, w: Array, limits: Limits, start: DualSolution | None
    ) -> Machine:
        """Fit a function on `gram` to the targets `y`, whose median under the weights `w` is 0.

        `limits` holds the solver's tolerance and resource limits. `start` is an optional warm
        start.
        """

    def _solve_machines(self, space: Space, limits: Limits, warm_starts: WarmStarts) -> MachineSet:
        """Fit the one regression function to the training data in `space`, within solver `limits`.

        `warm_starts` may hold the previous solution.
        """
        return solve_regression(self._solve_machine, space, limits, warm_starts)


def solve_regression(
    solve_machine: Callable[[Gram, Array, Array, Limits, DualSolution | None], Machine],
    space: Space,
    limits: Limits,
    warm_starts: WarmStarts,
) -> MachineSet:
    """Fit one regression function to the data in `space`, with targets centered on their median.

    The fit is ``solve_machine(gram, y, w, limits, start)``, where `limits` holds the solver's
    tolerance and resource limits, and `start` is the previous solution in `warm_starts`, if any.
    The median is added back to the intercept.
    """
    y = space.examples.data.y
    w = space.examples.data.w
    median = compute_weighted_quantile(y, w)
    machine = solve_machine(space.gram, y - median, w, limits, get_warm_start(warm_starts))
    machine = machine._replace(intercept=machine.intercept + median)
    return MachineSet([machine], machine.coef[:, None])


def get_support_vectors(model: KernelEstimator, data: Dataset, support: Index) -> Samples:
    """Return the rows `support` of `data`; for a precomputed kernel none, as in scikit-learn."""
    return np.empty((0, 0)) if has_precomputed_kernel(model) else to_canonical(data.X[support])


def get_tube_search_start(model: BaseEstimator, y: Any, C_has_unit: bool = True) -> SearchStart:
    """Return the constant parameters and the initial C for tuning the ε-insensitive `model`.

    A default ε is scaled by the standard deviation of the targets `y`. So is C if `C_has_unit`,
    which says that C is in the units of `y`.
    """
    std = float(validate_numeric_target(y).std()) or 1.0
    has_default_epsilon = model.get_params().get("epsilon") == DEFAULT_EPSILON
    fixed_parameters = {"epsilon": DEFAULT_EPSILON * std} if has_default_epsilon else {}
    return fixed_parameters, {"C": INITIAL_SEARCH_C * (std if C_has_unit else 1)}
