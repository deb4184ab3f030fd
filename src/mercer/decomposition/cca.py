"""Kernel canonical correlation analysis."""

import math
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from mercer.backends.arrays import Array, Input, resize_last_axis
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.estimator import Transformer
from mercer.base.hooks import clone_approximation
from mercer.base.kernel_estimator import KernelEstimator, KernelLike
from mercer.base.kernel_names import SHORTHAND_PARAMETERS
from mercer.base.parameters import Capabilities, Count, Positive, declare_parameters
from mercer.base.validation import create_generator
from mercer.base.view import View, is_kernel_applicable
from mercer.gram.wrappers import FactoredCenteredGram, center_gram
from mercer.solvers.spectral.canonical import solve_canonical_correlation
from mercer.solvers.spectral.eigen import get_column_signs

_DEFAULT_ALPHA_FACTOR = 0.3  # times √n_samples and a view's variance in feature space
_RESIDUAL_TOL = 1e-6  # of the eigenproblem; a larger residual gives a ConvergenceWarning
_MIN_CORRELATION = 1e-9  # a component with a smaller one is rounding error, and outputs zero


class _TwoViewTransformMixin:
    """A ``transform`` that also takes y.

    It is in a mixin so that scikit-learn's output wrapper, which would gather a Dask y, skips it.
    """

    _y_view: View

    def transform(self, X: Input | None, y: Input | None = None) -> Any:
        """Return the canonical variates, each of variance 1 on the training rows.

        The result is f(X) for `X` alone, g(y) for `y` alone, and the pair (f(X), g(y)) for both.
        """
        check_is_fitted(self)
        x_scores = None if X is None else super().transform(X)  # type: ignore[misc]
        if y is None:
            return x_scores
        return (
            self._y_view.predict_outputs(y)
            if X is None
            else (x_scores, self._y_view.predict_outputs(y))
        )


@declare_parameters
class KernelCCA(_TwoViewTransformMixin, Transformer, KernelEstimator, stored_as="KernelCCA"):
    """max Σᵢ f(xᵢ) g(yᵢ) / √((Σᵢ f(xᵢ)² + α‖f‖²)(Σᵢ g(yᵢ)² + α‖g‖²)), for centered f and g.

    Parameters
    ----------
    n_components : int, default=1
        The number of pairs of functions.
    alpha : float, optional
        α. By default each view's is 0.3 √n times its variance in feature space. That keeps
        independent views from seeming correlated, in any unit.
    kernel_y : Kernel, str or callable, optional
        The kernel on y. By default it is `kernel`, or RBF for numbers beside strings or graphs.
        An unset scale follows each view's own data.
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
    correlations_ : ndarray of shape (n_components,)
        The maxima, largest first.
    alpha_ : ndarray of shape (2,)
        α for X and for y.
    kernel_, kernel_y_ : Kernel
        The kernels, with their scales filled in.
    optimality_gap_ : float
        The largest residual of the eigenproblem, in float64.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import KernelCCA
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> x, y = X[:, :1], abs(X[:, 0])  # they are uncorrelated, but dependent
    >>> KernelCCA().fit(x, y).score(x, y) > 0.95
    True
    """

    n_components: Count = 1
    alpha: Positive | None = None
    _: KW_ONLY
    kernel_y: KernelLike | None = None

    capabilities = Capabilities("samples", 2, penalty="alpha", max_exact_rows=10_000)
    stored_state = {"_y_view": "second view"}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Fit the canonical functions of the samples in `data` and of the y passed to ``fit``."""
        y = context.fit_arguments[1]
        n_samples = data.size
        n_components = self.n_components
        limits = context.build_limits(_RESIDUAL_TOL)
        self._y_view = self._build_y_view(y, n_samples)
        spaces = (
            self._build_space(data, context, centered=True),
            self._y_view.build_space(y, context),
        )
        check_consistent_length(*(space.gram.get_all_indices() for space in spaces))
        grams = center_gram(spaces[0].gram), center_gram(spaces[1].gram)
        alphas = []
        for space, gram in zip(spaces, grams, strict=True):
            variance = float(space.compute_diagonal().mean() - gram.row_means.mean())
            variance = variance if variance > 1e-300 else 1
            alphas.append(self.alpha or _DEFAULT_ALPHA_FACTOR * math.sqrt(n_samples) * variance)
        self.alpha_ = np.array(alphas)
        ridges = self.alpha_[0], self.alpha_[1]
        solution = solve_canonical_correlation(grams, ridges, min(n_components, n_samples), limits)

        orientation = get_column_signs(solution.views[0].values)
        is_significant = solution.correlations > _MIN_CORRELATION
        models = []
        for space, gram, variates in zip(spaces, grams, solution.views, strict=True):
            values, coef, weights = variates
            scale = orientation / np.where(is_significant, values.std(axis=0), np.inf)
            coef = resize_last_axis((coef - coef.mean(axis=0)) * scale, n_components)
            weights = None if weights is None else resize_last_axis(weights * scale, n_components)
            if weights is not None and isinstance(gram, FactoredCenteredGram):
                mean = gram.origin @ weights
            else:
                mean = gram.row_means @ coef
            models.append(space.build_dense_model(coef, -mean, weights))
        self.model_, self._y_view.model_ = models
        self.kernel_y_ = self._y_view.kernel_
        self.correlations_ = resize_last_axis(solution.correlations, n_components)
        self._n_features_out = n_components
        self._check_convergence(solution.gap, limits, 0, "or raise alpha")

    def _build_y_view(self, y: Input, n_samples: int) -> View:
        """Return an unfitted `View`, which holds the kernel and approximation for the samples `y`.

        `n_samples` is the number of rows of X, by which a precomputed `y` is recognized.
        """
        view = View(kernel=self.kernel_y or "rbf", device=self.device)
        if self._is_precomputed:  # a y that is not a square matrix holds samples
            can_share_kernel = np.shape(y) == (n_samples, n_samples)  # type: ignore[arg-type]
        else:
            can_share_kernel = is_kernel_applicable(self.kernel, y)
        if self.kernel_y is None and can_share_kernel:
            view.set_params(
                **{name: getattr(self, name) for name in ("kernel", *SHORTHAND_PARAMETERS)}
            )
        if self.approximation is not None:
            # It gets its own seed: rows that are centers in both views would seem to correlate.
            approximation = clone_approximation(self.approximation, self)
            seed = int(create_generator(approximation.random_state).integers(2**31))
            view.approximation = approximation.set_params(random_state=seed)
        return view

    def _transform(self, X: Input) -> Array:
        """Return the canonical variates f(`X`) of the first view."""
        return self._compute_outputs(X)

    def score(self, X: Input, y: Input) -> float:
        """Return the correlation of f(`X`) with g(`y`), averaged over the components."""
        U, V = (Z - Z.mean(axis=0) for Z in map(np.asarray, self.transform(X, y)))
        norms: Array = np.linalg.norm(U, axis=0) * np.linalg.norm(V, axis=0)
        return float(np.mean((U * V).sum(axis=0) / np.where(norms > 0, norms, 1)))
