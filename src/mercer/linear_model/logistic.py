"""Kernel logistic regression."""

from dataclasses import KW_ONLY

import numpy as np

from mercer.backends.arrays import Array, Input
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.estimator import Classifier
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.parameters import Capabilities, ClassWeight, Count, Positive, declare_parameters
from mercer.base.prediction import dispatch_rowwise
from mercer.solvers.glm import solve_glm
from mercer.solvers.losses import LogisticLoss


@declare_parameters
class KernelLogisticRegression(Classifier, KernelEstimator, stored_as="KernelLogisticRegression"):
    """min ½ Σₖ‖fₖ‖² − C Σᵢ wᵢ log softmax(f(xᵢ) + b)[yᵢ].

    Two classes have one function, the log-odds of the second. With the linear kernel this is
    scikit-learn's ``LogisticRegression``.

    Parameters
    ----------
    C : float, default=1.0
        The weight of the likelihood.
    class_weight : dict or "balanced", optional
        A factor on the weights of each class's rows.
    tol : float, default=1e-6
        It stops once a Newton step moves no probability by this much.
    max_iter : int, optional
        A limit on the Newton steps.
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
    classes_ : ndarray of shape (n_classes,)
        The labels.
    dual_coef_ : ndarray of shape (n_samples, n_functions)
        β in f = Σᵢ βᵢ k(xᵢ, ·).
    intercept_ : ndarray of shape (n_functions,)
        b.
    kernel_ : Kernel
        The kernel, with its scale filled in.
    optimality_gap_ : float
        What `tol` bounds, taken in float64.
    n_iter_ : int
        The Newton steps taken.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from mercer import KernelLogisticRegression
    >>> X, y = make_moons(100, noise=0.1, random_state=0)
    >>> model = KernelLogisticRegression(C=100).fit(X, y)
    >>> model.predict_proba([[0.0, 1.0], [1.0, -0.5]]).round(1)
    array([[1., 0.],
           [0., 1.]])
    """

    C: Positive = 1.0
    _: KW_ONLY
    class_weight: ClassWeight = None
    tol: Positive = 1e-06
    max_iter: Count | None = None

    capabilities = Capabilities("classes", on_dask=True, penalty="C", command_name="logistic")

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Fit the logistic regression to `data` by Newton steps, and set the fitted attributes."""
        space = self._build_space(data, context, centered=True)
        limits = context.build_limits(self.tol, self.max_iter)
        is_exact = self.approximation is None
        loss = LogisticLoss(len(self.classes_))
        solution = solve_glm(space.examples, loss, self.C, limits, with_coef=is_exact)
        self.model_ = space.build_dense_model(solution.coef, solution.intercept, solution.weights)
        self.intercept_ = self.model_.compute_plain_intercept()
        self.n_iter_ = solution.n_iter
        if is_exact:
            self.dual_coef_ = data.scatter_to_source(solution.coef)
        self._check_convergence(
            solution.gap, limits, solution.n_iter, "lower C, or use a definite kernel"
        )

    @dispatch_rowwise
    def predict_log_proba(self, X: Input) -> Array:
        """Return the log probability of each class for `X`, of shape (n_samples, n_classes)."""
        return self._compute_outputs(X, self._head.compute_log_probabilities)

    @dispatch_rowwise
    def predict_proba(self, X: Input) -> Array:
        """Return the probability of each class for `X`, of shape (n_samples, n_classes)."""
        return self._compute_outputs(
            X, lambda values: np.exp(self._head.compute_log_probabilities(values))
        )
