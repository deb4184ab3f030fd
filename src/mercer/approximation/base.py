"""The base classes of the low-rank approximations, and the whitening of a Gram matrix."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import field
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from scipy.linalg import lapack
from sklearn.base import clone

from mercer.backends.arrays import Array, Index, Input, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.runtime import costs
from mercer.backends.runtime.memory import check_memory
from mercer.backends.runtime.threads import run_interruptibly
from mercer.base.context import FitContext
from mercer.base.estimator import Transformer
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.kernel_names import SHORTHAND_PARAMETERS
from mercer.base.parameters import Capabilities, Count, declare_parameters
from mercer.base.space import build_exact_gram, compute_explicit_features
from mercer.kernels.base import Kernel
from mercer.kernels.samples import to_canonical
from mercer.linalg.cholesky import Cholesky, invert_lower_triangle
from mercer.linalg.eigen import eigh
from mercer.models.expansion import FeatureMap
from mercer.solvers.limits import Limits

_MAX_NEGATIVE_FRACTION = 0.4  # of the absolute spectrum: dropping more would change the kernel
_MIN_UNPIVOTED_DIAGONAL = 1e-5  # of a Cholesky factor, relative to √k(x, x): below it, pivot
_RANK_TOL = 1e-12  # a center whose relative residual variance is below this adds no feature
_MAX_NORM_EXCESS = (
    1e-4  # a normalized factor's row of squared norm over 1 + this shows K indefinite
)
_MIN_RELATIVE_EIGENVALUE = 1e-10  # smaller eigenvalues of an indefinite K are dropped


@declare_parameters
class LowRankApproximation(Transformer, KernelEstimator):
    """A transformer to `n_components` features whose dot products approximate the kernel."""

    n_components: Count = 100

    if TYPE_CHECKING:  # at run time, an annotation would be a parameter
        is_centred_: bool = field(init=False)

    approximation: ClassVar[None] = None  # type: ignore[misc]
    capabilities: ClassVar[Capabilities] = Capabilities(on_dask=True)

    @abstractmethod
    def _choose_features(
        self, data: Dataset, limits: Limits, centering_options: tuple[bool, ...]
    ) -> FeatureMap:
        """Choose the features for ``kernel_`` on `data`, and set the subclass's own attributes.

        `limits` holds the memory limit. `centering_options` says, in order of preference, whether
        to center an indefinite kernel.
        """

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Fit the approximation to its own kernel on `data`, within the memory of `context`."""
        self._fit_feature_map(
            self._build_kernel().resolve_params(data), data, context.build_limits(), None
        )

    def _fit_feature_map(
        self, kernel: Kernel, data: Dataset, limits: Limits, centered: bool | None = False
    ) -> FeatureMap:
        """Fit the approximation to `kernel`, whose scales are set, on `data`; return its features.

        `limits` holds the memory limit. `centered` says whether the problem that will use the
        features is invariant to a shift in feature space. None means that this is unknown.
        """
        self._validate_params()
        self.kernel_ = kernel
        self.n_features_in_ = data.n_features
        self.is_centred_ = False
        centering_options = (False, True) if centered is None else (centered,)
        features = self._choose_features(data, limits, centering_options)
        n_centers = features.centers.shape[0]
        M = features.mixing
        # Linearly dependent centers give columns of zeros.
        padded = None if M is None else np.pad(M, ((0, 0), (0, n_centers - M.shape[1])))
        self.model_ = features.build_expansion(padded)
        self._n_features_out = n_centers
        return features

    def _clone_for(self, owner: KernelEstimator) -> Self:
        """Return an unfitted copy for the estimator `owner`, with its seed if this one has none.

        The copy will take the kernel of `owner`, so raise ValueError if this one sets another.
        """
        for name in ("kernel", *SHORTHAND_PARAMETERS, "kernel_params"):
            if (value := getattr(self, name, None)) is None:
                continue
            default = self.__dataclass_fields__[name].default
            if repr(value) not in (repr(default), repr(getattr(owner, name, None))):
                raise ValueError(
                    f"An approximation takes the estimator's kernel, so its own {name}={value!r} "
                    f"would be ignored. Set {name} on {type(owner).__name__}."
                )
        seed = owner.random_state if self.random_state is None else self.random_state
        return clone(self).set_params(random_state=seed)  # type: ignore[no-any-return]

    def _is_exact_for(self, kernel: Kernel, data: Dataset) -> bool:
        """Return whether to use the exact features of `kernel` on `data`: by default, False."""
        return False

    def _transform(self, X: Input) -> Array:
        """Validate `X`, check that its features fit in memory, and return them."""
        samples = self._check_queries(X)
        n_bytes = 8 * samples.shape[0] * self._n_features_out
        check_memory(n_bytes, "The result", "Pass this as approximation=.")
        return self.model_(samples)


class CenterApproximation(LowRankApproximation):
    """An approximation whose features are orthonormal in the span of some centers."""

    components_: Samples

    def _is_exact_for(self, kernel: Kernel, data: Dataset) -> bool:
        """Return whether `kernel` has few enough exact features on `data` to use them instead."""
        Z = compute_explicit_features(kernel, data.first_row.X)
        return Z is not None and Z.shape[1] <= min(self.n_components, data.n_features + 1)

    @property
    def normalization_(self) -> Array:
        """The matrix that maps kernel values at the centers to features."""
        return np.asarray(self.model_.terms[0].coef.T)  # type: ignore[attr-defined]

    def _whiten_centers(
        self,
        centers: Samples,
        centering_options: tuple[bool, ...],
        source_rows: Sequence[Index],
        is_pivoted: bool = False,
    ) -> FeatureMap:
        """Build orthonormal features on `centers`, and set ``components_`` and ``is_centred_``.

        Parameters
        ----------
        centers : array or sparse matrix of shape (n_centers, n_features)
        centering_options : tuple of bool
            Whether to center an indefinite kernel, in order of preference.
        source_rows : sequence of ndarray
            The nested sets of training rows from which the centers were chosen.
        is_pivoted : bool, default=False
            Whether the centers are Cholesky pivots, whose order the features must keep.
        """
        kernel = self.kernel_
        centers = to_canonical(centers)
        K = build_exact_gram(kernel, centers).to_dense()
        self.components_ = kernel.to_centers(centers)
        M = _compute_definite_whitening(K, is_pivoted)
        for centered in centering_options:
            if M is None:
                self.is_centred_ = centered
                M = _compute_indefinite_whitening(K, centered)
        if M is None:
            hint = "" if any(centering_options) else "a model with an intercept, "
            raise ValueError(
                f"{kernel!r} is far from positive definite on these data, so no features can "
                f"approximate it. Use {hint}another kernel, or no approximation."
            )
        return FeatureMap(kernel, self.components_, M, source_rows)


def _compute_definite_whitening(K: Array, is_pivoted: bool) -> Array | None:
    """Return M with MᵀKM = I and a column for each independent center, or None if K is indefinite.

    `is_pivoted` says that the rows of `K` are already in pivot order.
    """
    if K[K.diagonal() <= 0].any():
        return None
    m = len(K)
    norms = np.sqrt(np.where(K.diagonal() > 0, K.diagonal(), np.inf))
    if is_pivoted or m > costs.PIVOTED_MAX_CENTERS:
        with suppress(np.linalg.LinAlgError):
            factor = Cholesky(K.copy())
            if is_pivoted or (factor.lower.diagonal() > _MIN_UNPIVOTED_DIAGONAL * norms).all():
                return factor.compute_inverse_factor().T
    K = K / norms / norms[:, None]  # pivoting then drops the centers that others explain
    L, pivots, rank, _ = run_interruptibly(
        lambda: lapack.dpstrf(K, tol=_RANK_TOL, lower=1), m**3 / 3
    )
    L = np.tril(L)[:, :rank]
    if (L**2).sum(axis=1).max(initial=0) > 1 + _MAX_NORM_EXCESS:
        return None
    M = np.zeros((m, max(rank, 1)))
    if rank:
        M[pivots[:rank] - 1] = invert_lower_triangle(L[:rank]).T
    return np.asarray(M / norms[:, None])


def _compute_indefinite_whitening(K: Array, centered: bool) -> Array | None:
    """Return M with MᵀKM = I on the positive part of `K`, or None if the rest is too large to drop.

    With `centered`, K is centered first. Kernels such as −χ² are definite on coefficients that sum
    to zero, and then lose nothing.
    """
    if centered:
        means = K.mean(axis=0)
        K = K - means - means[:, None] + means.mean()
    values, vectors = eigh(K)
    if -values[values < 0].sum() > _MAX_NEGATIVE_FRACTION * np.abs(values).sum():
        return None
    mask = values >= min(_MIN_RELATIVE_EIGENVALUE * values[-1], values[-1])
    M = vectors[:, mask] / np.sqrt(np.where(values[mask] > 0, values[mask], np.inf))
    return np.asarray(M - centered * M.mean(axis=0))
