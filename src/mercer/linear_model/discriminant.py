"""The kernel Fisher discriminant."""

import numpy as np

from mercer.backends.arrays import Array, Input
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.estimator import Classifier, Transformer
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.parameters import Capabilities, Count, Positive, declare_parameters
from mercer.gram.examples import Examples
from mercer.models.heads import Head, NearestMean
from mercer.solvers.ridge import solve_ridge
from mercer.solvers.spectral.eigen import get_column_signs

_TOLERANCE = 1e-7  # on the relative error of the regression's coefficients


@declare_parameters
class KernelFisherDiscriminant(
    Transformer, Classifier, KernelEstimator, stored_as="KernelFisherDiscriminant"
):
    """max between(f) / (within(f) + α‖f‖²), for the scatter of f between and within the classes.

    It is solved as a ridge regression on the class indicators (Hastie, Buja and Tibshirani 1995).
    A sample goes to the class with the nearest mean on all the axes, allowing for the classes'
    sizes. With the linear kernel and α → 0 it is linear discriminant analysis.

    Parameters
    ----------
    n_components : int, optional
        The axes that `transform` gives. By default all: one fewer than the classes.
    alpha : float, default=1.0
        α.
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
    eigenvalues_ : ndarray of shape (n_classes - 1,)
        The ratio on each axis, largest first.
    means_ : ndarray of shape (n_classes, n_classes - 1)
        The class means on the axes, on which the denominator is the total weight.
    priors_ : ndarray of shape (n_classes,)
        Each class's fraction of the total weight.
    kernel_ : Kernel
        The kernel, with its scale filled in.
    optimality_gap_ : float
        The relative residual of the regression, in float64.

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> from mercer import KernelFisherDiscriminant
    >>> X, y = make_circles(100, factor=0.3, noise=0.03, random_state=0)
    >>> model = KernelFisherDiscriminant().fit(X, y)
    >>> model.transform(X).shape, model.predict([[1.0, 0.0], [0.3, 0.0]])
    ((100, 1), array([0, 1]))
    """

    n_components: Count | None = None
    alpha: Positive = 1.0

    capabilities = Capabilities("classes", penalty="alpha", command_name="fisher")

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Regress class scores on `data`, and rotate the fitted functions to discriminant axes."""
        n_classes = len(self.classes_)
        total_weight = data.w.sum()
        limits = context.build_limits(_TOLERANCE)
        self._n_features_out = self.n_components or n_classes - 1
        if self._n_features_out >= n_classes:
            raise ValueError(
                f"n_components={self.n_components} is too large: {n_classes} classes give "
                f"{n_classes - 1} axes."
            )
        space = self._build_space(data, context, centered=True)
        self.priors_ = np.bincount(data.y, data.w) / total_weight
        # Scores for the classes that have mean 0, and are orthonormal over the samples.
        class_scores = np.linalg.svd(np.sqrt(self.priors_)[None])[2][1:].T
        class_scores /= np.sqrt(self.priors_ * total_weight)[:, None]
        Y = class_scores[data.y]
        solution = solve_ridge(Examples.from_gram(space.gram, Y, data.w), self.alpha, True, limits)
        # The eigenvalues of this matrix are 1 minus the squared canonical correlations.
        residual_scatter = self.alpha * Y.T @ solution.coef
        unexplained, axes = np.linalg.eigh((residual_scatter + residual_scatter.T) / 2)
        explained = np.where(unexplained < 1 - 1e-10, 1 - unexplained, 0)
        unexplained = np.maximum(unexplained, 1e-15)
        axes *= get_column_signs(class_scores @ axes)
        axes *= np.sqrt(total_weight / unexplained / np.where(explained > 0, explained, np.inf))
        self.eigenvalues_ = explained / unexplained
        self.means_ = class_scores @ axes * explained
        weights = None if solution.weights is None else solution.weights @ axes
        self.model_ = space.build_dense_model(
            solution.coef @ axes, solution.intercept @ axes, weights
        )
        self._check_convergence(solution.gap, limits, solution.n_iter, "or raise alpha")

    @property
    def _head(self) -> Head:
        """The rule that classifies a sample by the nearest class mean on the discriminant axes."""
        return NearestMean(self.means_, self.priors_)

    def _transform(self, X: Input) -> Array:
        """Return the coordinates of `X` on the first `n_components` discriminant axes."""
        return self._compute_outputs(X, lambda values: values[:, : self._n_features_out])
