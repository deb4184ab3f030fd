"""Support vector regression."""

from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import numpy as np

from mercer.backends.arrays import Array, Input
from mercer.base.parameters import (
    Capabilities,
    NonNegative,
    Positive,
    PositiveFraction,
    PositiveOrInfinite,
    SearchStart,
    declare_parameters,
)
from mercer.gram.base import Gram
from mercer.gram.repeated import double_gram
from mercer.solvers.dual import DualProblem
from mercer.solvers.dual.problem import DualSolution
from mercer.solvers.limits import Limits
from mercer.solvers.lp import solve_one_norm
from mercer.svm.base import DEFAULT_EPSILON, MachineRegressor, get_tube_search_start
from mercer.svm.formulations import Machine, solve_scaled
from mercer.svm.problems import build_nu_tube_problem, build_tube_problem

# The finite values of C that are tried in turn for C=inf, relative to max |y| / mean k(x, x).
_HARD_TUBE_C_FACTORS = 1e3, 1e6, 1e9


def _solve_tube(gram: Gram, y: Array, problem: DualProblem, limits: Limits) -> Machine:
    """Solve the SVR dual `problem` on `gram`, and sum each sample's two variables into one.

    The tolerance is ``limits.tol``, times the scale of the centered targets `y` if that is below 1.
    """
    scale = min(1.0, 2 * float(np.median(np.abs(y)) or np.abs(y).mean())) or 1.0
    machine = solve_scaled(double_gram(gram), problem, scale, limits)
    return machine._replace(coef=machine.coef.reshape(2, -1).sum(axis=0))


def _solve_hard_tube(gram: Gram, y: Array, epsilon: float, limits: Limits) -> Machine:
    """Fit every target `y` to within `epsilon`, by raising C until no coefficient reaches C / 2.

    With an infinite C, the solver would not terminate if there is no such fit; this raises
    ValueError. `limits` holds the solver's tolerance and resource limits.
    """
    scale = (np.abs(y).max() or 1.0) / (np.abs(gram.diag()).mean() or 1.0)
    for C in scale * np.array(_HARD_TUBE_C_FACTORS):
        problem = build_tube_problem(y, np.full(len(y), C), epsilon)
        machine = _solve_tube(gram, y, problem, limits)
        if np.abs(machine.solution.beta).max() < C / 2 or machine.n_iter >= limits.max_iter:
            return machine
    raise ValueError(
        f"No function of this kernel comes within epsilon={epsilon} of every target, to the "
        "precision of float64. Use a finite C."
    )


@declare_parameters
class SVR(MachineRegressor, stored_as="SVR"):
    """min ½‖f‖² + C Σᵢ wᵢ ξᵢ, with |yᵢ − f(xᵢ) − b| ≤ ε + ξᵢ and ξ ≥ 0.

    Parameters
    ----------
    C : float, default=1.0
        The penalty on the errors ξ. With ``float("inf")``, every row lies in the tube.
    epsilon : float, default=0.1
        ε, the half-width of the tube in which errors have no cost.
    loss : {"epsilon_insensitive", "squared_epsilon_insensitive"}, default="epsilon_insensitive"
        Whether ξᵢ or ξᵢ² is penalized.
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
    >>> from mercer import SVR
    >>> x = np.linspace(0, 6, 60)[:, None]
    >>> y = np.sin(x[:, 0])
    >>> model = SVR(C=10, epsilon=0.1).fit(x, y)
    >>> print(abs(model.predict(x) - y).max().round(2))  # every row lies in the tube
    0.1
    """

    C: PositiveOrInfinite = 1.0
    epsilon: NonNegative = DEFAULT_EPSILON
    _: KW_ONLY
    loss: Literal["epsilon_insensitive", "squared_epsilon_insensitive"] = "epsilon_insensitive"

    capabilities = Capabilities("number", penalty="C", command_name="svr")

    def _get_search_start(self, y: Input) -> SearchStart:
        """Return a hyperparameter search's constant ε and initial C, scaled to the targets `y`."""
        return get_tube_search_start(self, y, C_has_unit=not self.loss.startswith("squared"))

    def _solve_machine(
        self, gram: Gram, y: Array, w: Array, limits: Limits, start: DualSolution | None
    ) -> Machine:
        """Solve ε-SVR on the Gram matrix `gram`, for the centered targets `y` with weights `w`.

        `limits` holds the solver's tolerance and resource limits. `start` is an optional warm
        start.
        """
        if np.isinf(self.C):
            return _solve_hard_tube(gram, y, self.epsilon, limits)
        problem = build_tube_problem(y, self.C * w, self.epsilon, self.loss.startswith("squared"))
        return _solve_tube(gram, y, problem.apply_warm_start(start), limits)


@declare_parameters
class NuSVR(MachineRegressor, stored_as="NuSVR"):
    """min ½‖f‖² + C Σᵢ wᵢ (νε + ξᵢ), with |yᵢ − f(xᵢ) − b| ≤ ε + ξᵢ and ξ ≥ 0, over ε too.

    Parameters
    ----------
    nu : float, default=0.5
        ν: at most this fraction of the weight lies outside the tube, and at least this fraction is
        on support vectors.
    C : float, default=1.0
        The penalty on the errors ξ.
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
    epsilon_ : float
        ε, the half-width of the tube.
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
    >>> from mercer import NuSVR
    >>> x = np.linspace(0, 6, 60)[:, None]
    >>> y = np.sin(x[:, 0]) + np.tile([0.2, -0.2], 30)
    >>> round(NuSVR(nu=0.5).fit(x, y).epsilon_, 1)  # the tube follows the noise
    0.2
    """

    nu: PositiveFraction = 0.5
    C: Positive = 1.0

    capabilities = Capabilities("number", penalty="C", command_name="nusvr")

    def _get_search_start(self, y: Input) -> SearchStart:
        """Return no constant parameters, and a search's initial C, scaled to the targets `y`."""
        return get_tube_search_start(self, y)

    def _solve_machine(
        self, gram: Gram, y: Array, w: Array, limits: Limits, start: DualSolution | None
    ) -> Machine:
        """Solve ν-SVR on `gram`, for the centered targets `y` with weights `w`; set ``epsilon_``.

        `limits` holds the solver's tolerance and resource limits. `start` is an optional warm
        start.
        """
        problem = build_nu_tube_problem(y, self.C * w, self.nu)
        machine = _solve_tube(gram, y, problem.apply_warm_start(start), limits)
        upper_offset, lower_offset = machine.solution.offsets
        self.epsilon_ = max(float(upper_offset - lower_offset) / 2, 0.0)
        return machine


@declare_parameters
class LPSVR(MachineRegressor, stored_as="LPSVR"):
    """min ‖α‖₁ + C Σᵢ wᵢ ξᵢ, with |yᵢ − Σⱼ αⱼ k(xⱼ, xᵢ) − b| ≤ ε + ξᵢ and ξ ≥ 0.

    The 1-norm leaves far fewer support vectors than `SVR` has. The kernel need not be definite.

    Parameters
    ----------
    C : float, default=1.0
        The penalty on the errors ξ.
    epsilon : float, default=0.1
        ε, the half-width of the tube in which errors have no cost.
    tol : float, default=1e-6
        The relative duality gap to reach.
    max_iter : int, default=-1
        A limit on the rounds of column generation; -1 is none.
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
    >>> from mercer import LPSVR
    >>> x = np.linspace(0, 6, 60)[:, None]
    >>> model = LPSVR(epsilon=0.01).fit(x, np.sin(x[:, 0]))
    >>> len(model.support_) < 10, model.predict([[1.5], [4.7]]).round(1)
    (True, array([ 1., -1.]))
    """

    C: Positive = 1.0
    epsilon: NonNegative = DEFAULT_EPSILON
    _: KW_ONLY
    tol: Positive = 1e-06

    # These are parameters of the dual solver only.
    warm_start: ClassVar[bool] = False  # type: ignore[misc]
    shrinking: ClassVar[bool] = False  # type: ignore[misc]
    capabilities = Capabilities("number", penalty="C", command_name="lpsvr")

    def _is_shift_invariant(self) -> bool:
        """Return False: a shift in feature space changes the solution."""
        return False  # ‖α‖₁ depends on the origin of the features

    def _get_search_start(self, y: Input) -> SearchStart:
        """Return a hyperparameter search's constant ε, scaled to the targets `y`, and initial C."""
        return get_tube_search_start(self, y, C_has_unit=False)

    def _solve_machine(
        self, gram: Gram, y: Array, w: Array, limits: Limits, start: DualSolution | None
    ) -> Machine:
        """Solve the 1-norm SVR on `gram`, for the centered targets `y` with weights `w`.

        `limits` holds the solver's tolerance and resource limits. The warm `start` is ignored.
        """
        problem = build_tube_problem(y, self.C * w, self.epsilon)
        return Machine.from_solution(solve_one_norm(gram, problem, limits))
