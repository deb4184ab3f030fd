"""Novelty detection: machines that enclose one class, and treat what lies outside as outliers."""

import warnings
from abc import abstractmethod

import numpy as np
from sklearn.base import OutlierMixin

from mercer.backends.arrays import Array, Input, PreparedSamples
from mercer.base.estimator import fit_weighted
from mercer.base.parameters import Capabilities, PositiveFraction, declare_parameters
from mercer.base.prediction import dispatch_rowwise
from mercer.base.space import Space
from mercer.gram.base import Gram
from mercer.solvers.dual import DualProblem, DualSolution, solve_to_relative_gap
from mercer.solvers.limits import Limits
from mercer.svm.base import SupportVectorMachine
from mercer.svm.formulations import Machine, WarmStarts, get_warm_start
from mercer.svm.multiclass import MachineSet
from mercer.svm.problems import build_one_class_problem

_ROUNDING_ERROR = 1e-13  # of a kernel expansion, relative to the sum of its terms' sizes
_CONSTANT_DIAGONAL_TOL = 1e-6  # the relative range up to which k(x, x) counts as constant


def _build_enclosing_machine(
    problem: DualProblem, solution: DualSolution, gram: Gram, gap_scale: float
) -> Machine:
    """Build the decision function from the `solution` of a one-class dual `problem` on `gram`.

    Its offset leaves the boundary rows inside. Despite rounding, only the rows at their upper bound
    can then lie outside, and those are at most a fraction ν of the weight. The mean offset would
    cut through the boundary rows. The optimality gap is divided by `gap_scale`.
    """
    max_gradient, min_gradient = problem.find_extreme_gradients(solution.beta, solution.gradient)
    diagonal = np.abs(gram.diag())
    term_sizes = np.sqrt(diagonal * diagonal[solution.beta > 0].max())
    rounding = _ROUNDING_ERROR * float(solution.beta @ term_sizes)
    if np.isfinite(max_gradient[0]):
        offset = max(max_gradient[0], solution.offsets[0])
    else:
        offset = min_gradient[0]
    return Machine.from_solution(solution, gap_scale)._replace(intercept=offset + rounding)


@declare_parameters
class _NoveltyMachine(OutlierMixin, SupportVectorMachine):
    """A single machine whose boundary encloses all but a fraction `nu` of the training weight."""

    nu: PositiveFraction = 0.5

    capabilities = Capabilities(penalty="nu")

    fit = fit_weighted

    @abstractmethod
    def _solve_boundary(
        self, space: Space, w: Array, limits: Limits, start: DualSolution | None
    ) -> Machine:
        """Fit the decision function to the rows of `space` with weights `w`; set ``offset_``.

        `limits` holds the solver's tolerance and resource limits. `start` is an optional warm
        start.
        """

    @abstractmethod
    def _compute_decision_values(self, prepared: PreparedSamples, n_samples: int) -> Array:
        """Return how far inside the boundary each of `n_samples` `prepared` samples lies."""

    def _solve_machines(self, space: Space, limits: Limits, warm_starts: WarmStarts) -> MachineSet:
        """Fit the one decision function to the training rows in `space`, within solver `limits`.

        `warm_starts` may hold the previous solution.
        """
        start = get_warm_start(warm_starts)
        machine = self._solve_boundary(space, space.examples.data.w, limits, start)
        return MachineSet([machine], machine.coef[:, None])

    @dispatch_rowwise
    def decision_function(self, X: Input) -> Array:
        """Return a score that is negative for outliers: f(x) − ρ, or for SVDD R² − ‖φ(x) − c‖²."""
        X = self._check_queries(X)
        return self.model_.map_batches(X, self._compute_decision_values)

    @dispatch_rowwise
    def score_samples(self, X: Input) -> Array:
        """Return ``decision_function(X) + offset_``."""
        return np.asarray(self.decision_function(X) + self.offset_)

    @dispatch_rowwise
    def predict(self, X: Input) -> Array:
        """Return 1 for each row of `X` inside or on the boundary, and -1 for each outlier."""
        return np.where(self.decision_function(X) >= 0, 1, -1)


@declare_parameters
class OneClassSVM(_NoveltyMachine, stored_as="OneClassSVM"):
    """min ½‖f‖² − νρ Σᵢ wᵢ + Σᵢ wᵢ ξᵢ, with f(xᵢ) ≥ ρ − ξᵢ and ξ ≥ 0.

    Parameters
    ----------
    nu : float, default=0.5
        ν: at most this fraction of the training weight is on outliers, and at least this fraction
        is on support vectors.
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
    coef0 : float, default=0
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
    offset_ : ndarray of shape (1,)
        ρ.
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
    >>> from mercer import OneClassSVM
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> OneClassSVM(nu=0.1, gamma=0.1).fit(X).predict([[0.0, 0.0], [5.0, 5.0]])
    array([ 1, -1])
    """

    def _is_shift_invariant(self) -> bool:
        """Return False: the rows are separated from the origin of the feature space."""
        return False

    def _solve_boundary(
        self, space: Space, w: Array, limits: Limits, start: DualSolution | None
    ) -> Machine:
        """Separate the rows of `space`, with weights `w`, from the origin; set ``offset_`` to ρ.

        `limits` holds the solver's tolerance and resource limits, and `start` is an optional warm
        start. Return the dual coefficients and the intercept, as a `Machine`.
        """
        gram = space.gram
        problem = build_one_class_problem(w, self.nu).apply_warm_start(start)
        solution, rho = solve_to_relative_gap(
            gram, problem, limits, lambda solution: abs(solution.offsets[0]), max_scale=1.0
        )
        if rho:
            machine = _build_enclosing_machine(problem, solution, gram, rho)
        else:
            warnings.warn(
                f"With nu={self.nu} the data surround the origin of this kernel's feature space, "
                "so the decision function is zero, and no row is an outlier. Use SVDD or an RBF "
                "kernel, or raise nu.",
                stacklevel=6,
            )
            machine = Machine.from_solution(solution).scale_by(0.0)
        self.offset_ = np.array([-machine.intercept])
        return machine

    def _compute_decision_values(self, prepared: PreparedSamples, n_samples: int) -> Array:
        """Return f(x) − ρ for the `n_samples` samples that the kernel has `prepared`."""
        return self.model_.evaluate_prepared(prepared, n_samples)[:, 0]


@declare_parameters
class SVDD(_NoveltyMachine, stored_as="SVDD"):
    """min R² + Σᵢ wᵢ ξᵢ / (ν Σᵢ wᵢ), with ‖φ(xᵢ) − c‖² ≤ R² + ξᵢ and ξ ≥ 0: the smallest ball.

    Where k(x, x) is constant, as for RBF, it draws the same boundary as `OneClassSVM`.

    Parameters
    ----------
    nu : float, default=0.5
        ν: at most this fraction of the training weight lies outside the ball.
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
    coef0 : float, default=0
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
    radius_ : float
        R. The center is c = Σᵢ dual_coef_ᵢ φ(xᵢ).
    offset_ : ndarray of shape (1,)
        −R².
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
    >>> from mercer import SVDD
    >>> ball = SVDD(nu=0.1, kernel="linear").fit([[-2.0, 0.0], [2.0, 0.0], [0.0, 1.0]])
    >>> round(ball.radius_, 2), ball.predict([[0.0, -1.5], [2.0, 2.0]])
    (2.0, array([ 1, -1]))
    """

    stored_state = {"_constant_diagonal": "diagonal"}

    def _solve_boundary(
        self, space: Space, w: Array, limits: Limits, start: DualSolution | None
    ) -> Machine:
        """Fit the smallest ball around the rows of `space` with weights `w`; set ``radius_``.

        `limits` holds the solver's tolerance and resource limits, and `start` is an optional warm
        start. Return the center's dual coefficients and an intercept, as a `Machine`.
        """
        gram = space.gram
        diagonal = space.compute_diagonal()
        beta_sum = self.nu * w.sum()
        is_varying = np.ptp(diagonal) > _CONSTANT_DIAGONAL_TOL * np.abs(diagonal).max()
        if self._is_precomputed and is_varying:
            raise ValueError(
                "SVDD needs k(x, x) for new samples, which a precomputed matrix does not hold "
                "unless its diagonal is constant. Pass the kernel as an object or a function."
            )
        if self.approximation_ is not None and self.approximation_.is_centred_:
            raise ValueError(
                f"{self.kernel_!r} is not positive definite, so its approximation does not "
                "preserve the distances that SVDD needs. Use another kernel, or no approximation."
            )
        problem = build_one_class_problem(w, self.nu, diagonal).apply_warm_start(start)

        def compute_squared_radius(solution: DualSolution) -> float:
            """Return R² for `solution`, in the units of the gradient."""
            center_norm = solution.beta @ (problem.target - solution.gradient) / beta_sum
            return float(solution.offsets[0] + center_norm / 2)

        solution, scale = solve_to_relative_gap(
            gram, problem, limits, compute_squared_radius, max_scale=1.0
        )
        machine = _build_enclosing_machine(problem, solution, gram, scale or 1.0)
        machine = machine.scale_by(1 / beta_sum)
        support = np.flatnonzero(machine.coef)
        beta = machine.coef[support]
        squared_radius = max(
            2 * machine.intercept + beta @ gram.matmul(beta, support, support), 0.0
        )
        self.radius_ = float(np.sqrt(squared_radius))
        self.offset_ = np.array([-squared_radius])
        self._constant_diagonal = float(diagonal.mean()) if self._is_precomputed else None
        return machine

    def _compute_decision_values(self, prepared: PreparedSamples, n_samples: int) -> Array:
        """Return R² − ‖φ(x) − c‖² for the `n_samples` samples that the kernel has `prepared`."""
        constant = self._constant_diagonal
        diagonal = self.model_.compute_diagonal(prepared) if constant is None else constant
        return np.asarray(2 * self.model_.evaluate_prepared(prepared, n_samples)[:, 0] - diagonal)
