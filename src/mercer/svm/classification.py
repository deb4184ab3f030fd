"""Support vector classification."""

import math
from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import numpy as np

from mercer.base.parameters import (
    Capabilities,
    Positive,
    PositiveFraction,
    PositiveOrInfinite,
    declare_parameters,
)
from mercer.base.space import Space
from mercer.solvers.limits import Limits
from mercer.svm.base import MachineClassifier, predict_log_proba, predict_proba
from mercer.svm.formulations import (
    Formulation,
    NearestHulls,
    OneNorm,
    PrimalSquaredHinge,
    SoftMargin,
    WarmStarts,
)
from mercer.svm.multiclass import MachineSet, solve_joint

#: The values of `multiclass` that solve one problem for all the classes.
_JOINT_SCHEMES = ("crammer_singer", "weston_watkins")


@declare_parameters
class SVC(MachineClassifier, stored_as="SVC"):
    """min ½‖f‖² + C Σᵢ wᵢ ξᵢ, with yᵢ (f(xᵢ) + b) ≥ 1 − ξᵢ and ξ ≥ 0.

    Parameters
    ----------
    C : float, default=1.0
        The penalty on the errors ξ. ``float("inf")`` is the hard margin.
    loss : {"hinge", "squared_hinge"}, default="hinge"
        Whether ξᵢ or ξᵢ² is penalized.
    multiclass : {"ovo", "ovr", "crammer_singer", "weston_watkins"}, default="ovo"
        A machine for each pair of classes; one for each class against the rest; or one problem
        for all classes, which penalizes each row's largest violation, or their sum.
        Crammer-Singer has no b, and Weston-Watkins adds ½ Σₖ bₖ² to the objective.
    probability : bool, default=False
        Whether to fit `predict_proba`, on the decision values of held-out folds. `predict`
        is then the most probable class, unless `class_weight` favors a class.
    class_weight : dict or "balanced", optional
        A factor on the weights of each class's rows.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        Whether one-against-one gives a score for each class, or the value of each pair's machine.
    break_ties : bool, default=False
        It has no effect: tied votes always go to the more confident class.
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
    classes_ : ndarray of shape (n_classes,)
        The labels.
    support_ : ndarray of shape (n_SV,)
        The rows of X that are support vectors.
    support_vectors_ : array or sparse matrix of shape (n_SV, n_features)
        ``X[support_]``.
    n_support_ : ndarray of shape (n_classes,)
        Their number in each class.
    dual_coef_ : ndarray of shape (n_classes - 1, n_SV)
        Their coefficients, laid out as in scikit-learn. Other schemes have a row for each class.
    intercept_ : ndarray of shape (n_machines,)
        The offset b of each machine.
    coef_ : ndarray of shape (n_machines, n_features)
        The weights of the features, for the linear kernel.
    probA_, probB_ : ndarray of shape (n_pairs,)
        With `probability`: the first class of a pair has the probability 1 / (1 + exp(A f + B)),
        where f is the decision value in its favor.
    kernel_ : Kernel
        The kernel, with its scale filled in.
    optimality_gap_ : float
        What `tol` bounds, taken in float64.
    n_iter_ : ndarray of shape (n_machines,)
        The iterations that each machine took.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from mercer import SVC
    >>> X, y = make_moons(100, noise=0.1, random_state=0)
    >>> model = SVC(C=10).fit(X, y)
    >>> model.predict([[0.0, 1.0], [1.0, -0.5]])
    array([0, 1])

    Any kernel will do, here one on strings:

    >>> from mercer.kernels import Spectrum
    >>> model = SVC(kernel=Spectrum(3)).fit(["TATAAT", "ATATAA", "GCGCGG", "CGCGCC"], [1, 1, 0, 0])
    >>> model.predict(["GTATAT", "AGCGCA"])
    array([1, 0])
    """

    C: PositiveOrInfinite = 1.0
    _: KW_ONLY
    probability: bool | Literal["deprecated"] = False
    loss: Literal["hinge", "squared_hinge"] = "hinge"
    multiclass: Literal["ovo", "ovr", "crammer_singer", "weston_watkins"] = "ovo"

    capabilities = Capabilities("classes", on_dask=True, penalty="C", command_name="svc")
    stored_state = {"_predicts_by_score": "predicts by score"}

    predict_proba = predict_proba
    predict_log_proba = predict_log_proba

    def _get_dask_restriction(self) -> str | None:
        """Return the name of the setting that rules out a fit on Dask, or None if none does."""
        if self.loss == "hinge" or self.multiclass in _JOINT_SCHEMES or math.inf == self.C:
            return f"SVC with loss={self.loss!r}, C={self.C} and multiclass={self.multiclass!r}"
        return super()._get_dask_restriction()

    def _is_shift_invariant(self) -> bool:
        """Return whether a shift in feature space has no effect: it needs an unpenalized b."""
        return self.multiclass not in _JOINT_SCHEMES

    def _solve_machines(self, space: Space, limits: Limits, warm_starts: WarmStarts) -> MachineSet:
        """Choose the problem from `loss`, `C` and `multiclass`, and solve it on `space`'s data.

        `limits` holds the solver's tolerance and resource limits; `warm_starts`, previous
        solutions.
        """
        is_squared = self.loss != "hinge"
        is_hard_margin = math.inf == self.C
        if self.multiclass in _JOINT_SCHEMES:
            if is_hard_margin or is_squared:
                raise ValueError(
                    f"multiclass={self.multiclass!r} needs a finite C and loss='hinge'; got "
                    f"C={self.C} and loss={self.loss!r}."
                )
            self._pairwise = False
            is_weston_watkins = self.multiclass == "weston_watkins"
            return solve_joint(
                self.C, is_weston_watkins, space.examples, len(self.classes_), limits, warm_starts
            )
        formulation: Formulation = SoftMargin(self.C, is_squared)
        if is_hard_margin:
            formulation = NearestHulls()
        elif is_squared and self.approximation is not None and space.examples.rank:
            formulation = PrimalSquaredHinge(self.C)
        pairwise = self.multiclass == "ovo"
        return self._solve_multiclass(formulation, space, limits, warm_starts, pairwise)


@declare_parameters
class NuSVC(MachineClassifier, stored_as="NuSVC"):
    """min ½‖f‖² − νρ Σᵢ wᵢ + Σᵢ wᵢ ξᵢ, with yᵢ (f(xᵢ) + b) ≥ ρ − ξᵢ and ξ ≥ 0.

    The result is scaled to ρ = 1.

    Parameters
    ----------
    nu : float, default=0.5
        ν: at most this fraction of the weight violates the margin, and at least this fraction is
        on support vectors.
    probability : bool, default=False
        Whether to fit `predict_proba`, on the decision values of held-out folds. `predict`
        is then the most probable class, unless `class_weight` favors a class.
    class_weight : dict or "balanced", optional
        A factor on the weights of each class's rows.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        Whether one-against-one gives a score for each class, or the value of each pair's machine.
    break_ties : bool, default=False
        It has no effect: tied votes always go to the more confident class.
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
    classes_ : ndarray of shape (n_classes,)
        The labels.
    support_ : ndarray of shape (n_SV,)
        The rows of X that are support vectors.
    support_vectors_ : array or sparse matrix of shape (n_SV, n_features)
        ``X[support_]``.
    n_support_ : ndarray of shape (n_classes,)
        Their number in each class.
    dual_coef_ : ndarray of shape (n_classes - 1, n_SV)
        Their coefficients, laid out as in scikit-learn. Other schemes have a row for each class.
    intercept_ : ndarray of shape (n_machines,)
        The offset b of each machine.
    coef_ : ndarray of shape (n_machines, n_features)
        The weights of the features, for the linear kernel.
    probA_, probB_ : ndarray of shape (n_pairs,)
        With `probability`: the first class of a pair has the probability 1 / (1 + exp(A f + B)),
        where f is the decision value in its favor.
    kernel_ : Kernel
        The kernel, with its scale filled in.
    optimality_gap_ : float
        What `tol` bounds, taken in float64.
    n_iter_ : ndarray of shape (n_machines,)
        The iterations that each machine took.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from mercer import NuSVC
    >>> X, y = make_moons(100, noise=0.1, random_state=0)
    >>> model = NuSVC(nu=0.2).fit(X, y)
    >>> model.predict([[0.0, 1.0], [1.0, -0.5]])
    array([0, 1])
    >>> len(model.support_) >= 0.2 * len(X)
    True
    """

    nu: PositiveFraction = 0.5
    _: KW_ONLY
    probability: bool | Literal["deprecated"] = False

    capabilities = Capabilities("classes", penalty="nu", command_name="nusvc")
    stored_state = {"_predicts_by_score": "predicts by score"}

    predict_proba = predict_proba
    predict_log_proba = predict_log_proba

    def _solve_machines(self, space: Space, limits: Limits, warm_starts: WarmStarts) -> MachineSet:
        """Check that `nu` is feasible for every pair of classes in `space`, and solve each pair.

        `limits` holds the solver's tolerance and resource limits; `warm_starts`, previous
        solutions.
        """
        totals = np.bincount(space.examples.data.y, space.examples.data.w)
        max_nu = 2 * totals.min() / (totals.min() + totals.max())
        if self.nu > max_nu * (1 + 1e-12):
            raise ValueError(
                f"nu={self.nu} is infeasible: classes of weight {totals.min():g} and "
                f"{totals.max():g} need nu <= {max_nu:.6g}. Lower nu, or use class_weight."
            )
        return self._solve_multiclass(NearestHulls(self.nu), space, limits, warm_starts)


@declare_parameters
class LPSVC(MachineClassifier, stored_as="LPSVC"):
    """min ‖α‖₁ + C Σᵢ wᵢ ξᵢ, with yᵢ (Σⱼ αⱼ k(xⱼ, xᵢ) + b) ≥ 1 − ξᵢ and ξ ≥ 0.

    The 1-norm leaves far fewer support vectors than `SVC` has. The kernel need not be definite.

    Parameters
    ----------
    C : float, default=1.0
        The penalty on the errors ξ.
    class_weight : dict or "balanced", optional
        A factor on the weights of each class's rows.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        Whether one-against-one gives a score for each class, or the value of each pair's machine.
    break_ties : bool, default=False
        It has no effect: tied votes always go to the more confident class.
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
    classes_ : ndarray of shape (n_classes,)
        The labels.
    support_ : ndarray of shape (n_SV,)
        The rows of X that are support vectors.
    support_vectors_ : array or sparse matrix of shape (n_SV, n_features)
        ``X[support_]``.
    n_support_ : ndarray of shape (n_classes,)
        Their number in each class.
    dual_coef_ : ndarray of shape (n_classes - 1, n_SV)
        Their coefficients, laid out as in scikit-learn. Other schemes have a row for each class.
    intercept_ : ndarray of shape (n_machines,)
        The offset b of each machine.
    coef_ : ndarray of shape (n_machines, n_features)
        The weights of the features, for the linear kernel.
    kernel_ : Kernel
        The kernel, with its scale filled in.
    optimality_gap_ : float
        What `tol` bounds, taken in float64.
    n_iter_ : ndarray of shape (n_machines,)
        The iterations that each machine took.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from mercer import LPSVC
    >>> X, y = make_moons(100, noise=0.1, random_state=0)
    >>> model = LPSVC().fit(X, y)
    >>> model.predict([[0.0, 1.0], [1.0, -0.5]])
    array([0, 1])
    >>> len(model.support_) < 10
    True
    """

    C: Positive = 1.0
    _: KW_ONLY
    tol: Positive = 1e-06

    # These are parameters of the dual solver only.
    warm_start: ClassVar[bool] = False  # type: ignore[misc]
    shrinking: ClassVar[bool] = False  # type: ignore[misc]
    capabilities = Capabilities("classes", penalty="C", command_name="lpsvc")

    def _is_shift_invariant(self) -> bool:
        """Return False: a shift in feature space changes the solution."""
        return False  # ‖α‖₁ depends on the origin of the features

    def _solve_machines(self, space: Space, limits: Limits, warm_starts: WarmStarts) -> MachineSet:
        """Solve the 1-norm SVM for each pair of classes in `space`, within the solver `limits`."""
        return self._solve_multiclass(OneNorm(self.C), space, limits, warm_starts)
