"""Kernel principal component analysis."""

from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mercer.approximation.nystroem import Nystroem
from mercer.backends.arrays import Array, Input, Samples, resize_last_axis
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.estimator import Transformer
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.parameters import Capabilities, Count, Integer, NonNegative, declare_parameters
from mercer.base.prediction import dispatch_rowwise
from mercer.base.space import Space
from mercer.base.validation import get_original_samples
from mercer.gram.cached import add_tile_cache
from mercer.gram.wrappers import CenteredGram, center_gram
from mercer.kernels import Linear
from mercer.kernels.samples import to_dense
from mercer.linear_model.ridge import KernelRidge
from mercer.solvers.limits import Limits
from mercer.solvers.spectral.eigen import compute_leading_eigenpairs, compute_principal_axes

_DEFAULT_TOL = 5e-7  # the error allowed in an eigenvector


@declare_parameters
class KernelPCA(Transformer, KernelEstimator, stored_as="KernelPCA"):
    """HKH v = λv, where H centers: principal components in the kernel's feature space.

    Small problems go to LAPACK. Large ones are solved by a block Krylov method, which needs no
    n × n matrix. The largest entry of each eigenvector is positive.

    Parameters
    ----------
    n_components : int, optional
        By default, all that have a positive eigenvalue. That needs the whole matrix.
    remove_zero_eig : bool, default=False
        Whether to drop components whose eigenvalue is zero, negative or within rounding error.
        If they are kept, their output is zero.
    fit_inverse_transform : bool, default=False
        Whether `fit` learns `inverse_transform` too. Otherwise, after an exact fit, its first call
        does.
    alpha : float, default=1.0
        The penalty of the ridge regression behind `inverse_transform`.
    tol : float, default=0
        The error allowed in an eigenvector; 0 stands for 5e-7.
    max_iter : int, optional
        The maximum number of passes over the matrix.
    kernel_params : dict, optional
        gamma, degree and coef0 for a kernel given by name, or keyword arguments for a callable.
    eigen_solver, iterated_power, copy_X, n_jobs
        As in scikit-learn, where they trade speed for accuracy or memory. They have no effect.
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
    eigenvalues_ : ndarray of shape (n_components,)
        λ, largest first.
    eigenvectors_ : ndarray of shape (n_samples, n_components)
        v, of unit length.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        λ / trace(HKH).
    gamma_ : float, ndarray or None
        The gamma of `kernel_`, if it has one.
    X_fit_ : array or sparse matrix
        The training samples.
    kernel_ : Kernel
        The kernel, with its scale filled in.
    optimality_gap_ : float
        The largest ‖HKH v − λv‖ / λ₁, in float64.
    n_iter_ : int
        The number of passes over the matrix.

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> from mercer import KernelPCA
    >>> X, y = make_circles(100, factor=0.3, noise=0.03, random_state=0)
    >>> z = KernelPCA(1, gamma=3).fit_transform(X)[:, 0]
    >>> len(set(zip(z > 0, y)))  # the sign of the first component identifies the ring
    2
    """

    n_components: Count | None = None
    _: KW_ONLY
    remove_zero_eig: bool = False
    fit_inverse_transform: bool = False
    alpha: NonNegative = 1.0
    tol: NonNegative = 0
    max_iter: Count | None = None
    kernel_params: dict[str, Any] | None = None
    eigen_solver: Literal["auto", "dense", "arpack", "randomized"] = "auto"
    iterated_power: Integer | Literal["auto"] = "auto"
    copy_X: bool = True
    n_jobs: Integer | None = None

    capabilities = Capabilities(on_dask=True)
    stored_state = {"_preimage_model": "pre-image model"}

    @property
    def gamma_(self) -> float | Array | None:
        """The gamma of the fitted kernel, or None if it has none."""
        check_is_fitted(self)
        return getattr(self.kernel_, "gamma", None)

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Fit the principal components of `data` and, if requested, the inverse transform."""
        limits = context.build_limits(self.tol or _DEFAULT_TOL, self.max_iter)
        space = self._build_space(data, context, centered=True)
        self._preimage_model = None
        gap = (
            self._fit_features(space) if space.examples.streamed else self._fit_gram(space, limits)
        )
        if self.approximation is None:
            self.X_fit_ = get_original_samples(data)
        if self.fit_inverse_transform:
            self._preimage_model = self._fit_preimage_model(data.X if data.in_memory else None)
        self._check_convergence(gap, limits, self.n_iter_, "or widen the kernel")

    def _fit_gram(self, space: Space, limits: Limits) -> float:
        """Fit the components as eigenvectors of ``space.gram``, and return the largest residual.

        `limits` holds the eigensolver's tolerance and its memory and iteration limits.
        """
        gram = add_tile_cache(space.gram, limits.memory * 3 // 4)
        gram = gram if space.is_centered else center_gram(gram)
        n_components = min(self.n_components or gram.size, gram.size)
        uncentered_trace = float(np.abs(space.compute_diagonal()).sum())
        pairs = compute_leading_eigenpairs(gram, n_components, uncentered_trace, limits)
        self.n_iter_ = pairs.n_iter
        trace = gram.diag().sum() if pairs.trace is None else pairs.trace
        n_components = self._store_eigenvalues(pairs.values, n_components, trace)
        scale = np.where(self.eigenvalues_ > 0, self.eigenvalues_, np.inf) ** -0.5
        vectors = resize_last_axis(pairs.vectors, n_components)
        coef = (vectors - vectors.mean(axis=0)) * scale
        weights = (
            None if pairs.weights is None else resize_last_axis(pairs.weights, n_components) * scale
        )
        row_means = gram.row_means if isinstance(gram, CenteredGram) else np.zeros(gram.size)
        self.model_ = space.build_dense_model(coef, -row_means @ coef, weights)
        if self.approximation is None:
            self.eigenvectors_ = vectors
        return pairs.gap

    def _fit_features(self, space: Space) -> float:
        """Fit the principal axes of the features in `space`, and return their largest residual.

        This is for features that are not stored, but recomputed in batches.
        """
        examples = space.examples
        n_samples = examples.size
        feature_sums = examples.reduce(
            lambda partition: partition.X.apply_factor_transpose(
                partition.w, partition.X.get_all_indices()
            )
        )
        mean = feature_sums / n_samples
        n_components = min(self.n_components or examples.rank, n_samples)
        singular_values, axes, gap, trace = compute_principal_axes(
            examples, n_components, n_samples * float(mean @ mean), mean
        )
        axes = resize_last_axis(
            axes, self._store_eigenvalues(singular_values**2, n_components, trace)
        )
        self.model_ = space.build_dense_model(None, -mean @ axes, axes)
        self.n_iter_ = 1
        return gap

    def _store_eigenvalues(self, values: Array, n_components: int, trace: float) -> int:
        """Store the eigenvalues `values` and their fractions of `trace`, and return their number.

        They are padded with zeros to `n_components`, unless zero eigenvalues are to be dropped.
        """
        if self.remove_zero_eig or self.n_components is None:
            n_components = int(np.count_nonzero(values))
        self.eigenvalues_ = resize_last_axis(values, n_components)
        self._n_features_out = n_components
        self.explained_variance_ratio_ = self.eigenvalues_ / (max(trace, values.sum()) or 1)
        return n_components

    def fit_transform(self, X: Input, y: Input | None = None) -> Array:
        """Fit the components, and return the coordinates of the rows of `X`. `y` is ignored."""
        self.fit(X)
        return self._get_training_coordinates() if self.approximation is None else self.transform(X)

    def _get_training_coordinates(self) -> Array:
        """Return the coordinates of the training samples of an exact fit."""
        return np.asarray(self.eigenvectors_ * np.sqrt(self.eigenvalues_))

    def _transform(self, X: Input) -> Array:
        """Return the coordinates of the samples `X` on the principal components."""
        return self._compute_outputs(X)

    @dispatch_rowwise
    def inverse_transform(self, X: Input) -> Array:
        """Return pre-images: samples whose coordinates are approximately the rows of `X`.

        They come from a ridge regression, with an intercept, of the training samples on their
        coordinates (Bakır, Weston and Schölkopf 2004). Its kernel is linear if this one is, and
        otherwise RBF.
        """
        check_is_fitted(self)
        if self._preimage_model is None:
            self._preimage_model = self._fit_preimage_model(vars(self).get("X_fit_"))
        return self._preimage_model.predict(np.asarray(X))

    def _fit_preimage_model(self, X: Samples | None) -> KernelRidge:
        """Regress the training samples `X` on their coordinates; None raises ValueError."""
        if X is None:
            raise ValueError(
                "Pre-images need the training rows, which an approximate fit does not keep. Fit "
                "with fit_inverse_transform=True, on rows in memory."
            )
        if self._is_precomputed or X.dtype == object:
            raise ValueError(
                f"Pre-images need vectors, but kernel={self.kernel!r} takes other samples."
            )
        kernel = "linear" if type(self.kernel_) is Linear else "rbf"
        ridge = KernelRidge(
            self.alpha, kernel=kernel, fit_intercept=True, cache_size=self.cache_size
        )
        if self.approximation is None:
            return ridge.fit(self._get_training_coordinates(), to_dense(X))
        ridge.approximation = Nystroem(n_components=self.approximation.n_components, random_state=0)
        return ridge.fit(self.model_(X), to_dense(X))
