"""Multiple kernel learning."""

import itertools
import operator
from abc import abstractmethod
from dataclasses import KW_ONLY
from numbers import Real
from typing import Annotated, Any, Literal

import numpy as np
from sklearn.utils import Tags

from mercer.backends.arrays import Array, Input
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.delegation import DelegatingEstimator
from mercer.base.estimator import Classifier, Regressor
from mercer.base.kernel_estimator import KernelList
from mercer.base.kernel_names import convert_kernel
from mercer.base.parameters import (
    Capabilities,
    ClassWeight,
    Count,
    NonNegative,
    Positive,
    SearchStart,
    Verbose,
    declare_parameters,
)
from mercer.base.robust_scale import compute_weighted_quantile
from mercer.base.space import build_exact_gram
from mercer.gram.base import Gram
from mercer.gram.repeated import double_gram
from mercer.gram.wrappers import WeightedGram
from mercer.kernels import RBF, Kernel, Laplacian, Linear
from mercer.scikit_learn import Interval
from mercer.solvers.mkl import MklSubproblem, learn_kernel_weights
from mercer.svm.base import DEFAULT_EPSILON, get_tube_search_start
from mercer.svm.classification import SVC
from mercer.svm.formulations import SoftMargin
from mercer.svm.problems import build_tube_problem
from mercer.svm.regression import SVR

_MAX_MACHINE_TOL = 1e-3  # the final machine is at least as accurate as a default SVC
_MIN_RELATIVE_VARIANCE = 1e-13  # of the mean of k(x, x): a smaller variance is rounding error


@declare_parameters
class _MultipleKernelMachine(DelegatingEstimator):
    """An estimator that learns the weights of `kernels`, and fits a machine on their sum."""

    kernels: KernelList | None = None
    C: Positive = 1.0
    norm: Annotated[float, Interval(Real, 1, 100, closed="both")] = 1
    _: KW_ONLY
    cache_size: Positive | Literal["auto"] = "auto"
    device: Annotated[str, str] = "cpu"
    verbose: Verbose = False
    tol: Positive = 0.001
    max_iter: Count = 100

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @abstractmethod
    def _build_subproblems(self, y: Array, w: Array) -> list[MklSubproblem]:
        """Build the duals, for targets `y` and weights `w`, that share the kernels' weights."""

    def _build_kernels(self) -> list[Kernel]:
        """Validate the `kernels` parameter, and return Mercer kernels whose scales may be unset."""
        kernels: Any = [RBF(), Laplacian(), Linear()] if self.kernels is None else self.kernels
        if not kernels or not all(map(callable, kernels)):
            raise ValueError(f"kernels must be a list of kernels or functions, not {kernels!r}.")
        return [convert_kernel(kernel) for kernel in kernels]

    @property
    def _input_kernel(self) -> Kernel:
        """The sum of the kernels, which decides whether X holds numbers, strings or graphs."""
        return _sum_kernels(self._build_kernels())

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Learn the kernels' weights on `data`, and fit ``estimator_`` on the weighted sum."""
        kernels = [kernel.resolve_params(data) for kernel in self._build_kernels()]
        grams = [build_exact_gram(kernel.center_linear_terms(data.X), data.X) for kernel in kernels]
        fractions = data.w / data.w.sum()
        self.scales_ = np.array([_compute_inverse_variance(gram, fractions) for gram in grams])
        grams = [
            WeightedGram([gram], [scale]) for gram, scale in zip(grams, self.scales_, strict=True)
        ]
        limits = context.build_limits(self.tol, self.max_iter)
        result = learn_kernel_weights(
            grams, self._build_subproblems(data.y, data.w), self.norm, limits
        )
        self.weights_, self.objective_, gap, self.n_iter_ = result
        self._check_convergence(gap, limits, self.n_iter_, "or lower C")
        factors = self.weights_ * self.scales_
        terms = [
            kernel * float(factor)
            for kernel, factor in zip(kernels, factors, strict=True)
            if factor
        ]
        machine = self._get_template().set_params(
            kernel=_sum_kernels(terms),
            tol=min(self.tol, _MAX_MACHINE_TOL),
            cache_size=self.cache_size,
            device=self.device,
        )
        self.estimator_ = machine.fit(*context.fit_arguments)
        self._set_delegate(self.estimator_)


def _sum_kernels(kernels: list[Kernel]) -> Kernel:
    """Return the sum of `kernels` as a balanced tree, so that hundreds do not nest deeply."""
    half = len(kernels) // 2
    return _sum_kernels(kernels[:half]) + _sum_kernels(kernels[half:]) if half else kernels[0]


def _compute_inverse_variance(gram: Gram, fractions: Array) -> float:
    """Return 1 / the variance of the rows of `gram` in feature space, under weights `fractions`.

    For a constant kernel it is 1 / the mean of k(x, x), or 1 if that is zero.
    """
    mean_square = float(fractions @ gram.diag())
    variance = mean_square - float(fractions @ (gram @ fractions))
    if variance > _MIN_RELATIVE_VARIANCE * abs(mean_square):
        return 1 / variance
    return 1 / (abs(mean_square) or 1.0)


@declare_parameters
class MKLClassifier(_MultipleKernelMachine, Classifier, stored_as="MKLClassifier"):
    """min over d ≥ 0, ‖d‖ₚ ≤ 1 of the objective of `SVC` on the kernel Σₘ dₘ kₘ.

    With more than two classes, the one-against-one machines share d.

    Parameters
    ----------
    kernels : list of Kernel or callable, optional
        By default RBF, Laplacian and linear. Each is first scaled to variance 1 in feature space.
    C : float, default=1.0
        The penalty on the errors.
    norm : float, default=1
        p, from 1 to 100. With 1, the weights are sparse and sum to 1.
    tol : float, default=1e-3
        The relative duality gap to reach.
    max_iter : int, default=100
        A limit on the changes of the weights.
    cache_size : float or "auto", default="auto"
        Megabytes that a fit may hold in kernel values; "auto" is a quarter of the free memory.
    device : str, default="cpu"
        "cuda" or "cuda:N" runs vector kernels on a GPU, through PyTorch. Where that GPU is missing,
        a fitted model predicts on the processor.
    verbose : bool, default=False
        Whether to show a progress bar.
    class_weight : dict or "balanced", optional
        A factor on the weights of each class's rows.

    Attributes
    ----------
    weights_ : ndarray of shape (n_kernels,)
        d.
    scales_ : ndarray of shape (n_kernels,)
        The factors that give the kernels variance 1.
    kernel_ : Kernel
        Σₘ weights_ₘ scales_ₘ kₘ.
    estimator_ : estimator
        The machine on that kernel, which has the support vectors.
    objective_ : float
        The optimal value.
    optimality_gap_ : float
        The relative duality gap, in float64.
    n_iter_ : int
        The values of d that were tried.

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> from mercer import MKLClassifier
    >>> X, y = make_circles(100, factor=0.3, noise=0.03, random_state=0)
    >>> from mercer.kernels import RBF, Linear
    >>> MKLClassifier([RBF(), Linear()]).fit(X, y).weights_.round(1)  # no line parts two rings
    array([1., 0.])
    """

    _: KW_ONLY
    class_weight: ClassWeight = None

    capabilities = Capabilities("classes", penalty="C", command_name="mklclassifier")

    def _get_template(self) -> SVC:
        """Return the unfitted `SVC` that is fitted on the learned sum of kernels."""
        return SVC(self.C, class_weight=self.class_weight)

    def _build_subproblems(self, y: Array, w: Array) -> list[MklSubproblem]:
        """Build a soft-margin dual for each pair of the class codes `y`, with weights `w`."""
        subproblems = []
        for first, second in itertools.combinations(range(len(self.classes_)), 2):
            rows = np.flatnonzero((y == first) | (y == second))
            signs = np.where(y[rows] == y[rows[0]], 1.0, -1.0)
            problem = SoftMargin(self.C).build_problem(signs, w[rows])
            subproblems.append(MklSubproblem(problem, operator.methodcaller("take", rows)))
        return subproblems


@declare_parameters
class MKLRegressor(_MultipleKernelMachine, Regressor, stored_as="MKLRegressor"):
    """min over d ≥ 0, ‖d‖ₚ ≤ 1 of the objective of `SVR` on the kernel Σₘ dₘ kₘ.

    Parameters
    ----------
    kernels : list of Kernel or callable, optional
        By default RBF, Laplacian and linear. Each is first scaled to variance 1 in feature space.
    C : float, default=1.0
        The penalty on the errors.
    norm : float, default=1
        p, from 1 to 100. With 1, the weights are sparse and sum to 1.
    tol : float, default=1e-3
        The relative duality gap to reach.
    max_iter : int, default=100
        A limit on the changes of the weights.
    cache_size : float or "auto", default="auto"
        Megabytes that a fit may hold in kernel values; "auto" is a quarter of the free memory.
    device : str, default="cpu"
        "cuda" or "cuda:N" runs vector kernels on a GPU, through PyTorch. Where that GPU is missing,
        a fitted model predicts on the processor.
    verbose : bool, default=False
        Whether to show a progress bar.
    epsilon : float, default=0.1
        The half-width of the tube in which errors have no cost.

    Attributes
    ----------
    weights_ : ndarray of shape (n_kernels,)
        d.
    scales_ : ndarray of shape (n_kernels,)
        The factors that give the kernels variance 1.
    kernel_ : Kernel
        Σₘ weights_ₘ scales_ₘ kₘ.
    estimator_ : estimator
        The machine on that kernel, which has the support vectors.
    objective_ : float
        The optimal value.
    optimality_gap_ : float
        The relative duality gap, in float64.
    n_iter_ : int
        The values of d that were tried.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import MKLRegressor
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> from mercer.kernels import RBF
    >>> MKLRegressor([RBF().on(0), RBF().on(1)]).fit(X, np.sin(X[:, 1])).weights_.round(1)
    array([0., 1.])
    """

    _: KW_ONLY
    epsilon: NonNegative = DEFAULT_EPSILON

    capabilities = Capabilities("number", penalty="C", command_name="mklregressor")

    def _get_template(self) -> SVR:
        """Return the unfitted `SVR` that is fitted on the learned sum of kernels."""
        return SVR(self.C, self.epsilon)

    def _get_search_start(self, y: Input) -> SearchStart:
        """Return a hyperparameter search's constant ε and initial C, scaled to the targets `y`."""
        return get_tube_search_start(self, y)

    def _build_subproblems(self, y: Array, w: Array) -> list[MklSubproblem]:
        """Build the one ε-SVR dual, for the targets `y` less their median under the weights `w`."""
        problem = build_tube_problem(y - compute_weighted_quantile(y, w), self.C * w, self.epsilon)
        return [MklSubproblem(problem, double_gram)]
