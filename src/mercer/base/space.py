"""Function spaces on the training rows: a Gram matrix for a solver, and a model from its result."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol, cast

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, Samples, as_slice
from mercer.backends.dataset import Dataset
from mercer.backends.runtime import costs
from mercer.backends.runtime.costs import log_route
from mercer.backends.tiles.base import Tiles
from mercer.gram.base import Gram
from mercer.gram.examples import Examples
from mercer.gram.features import FeatureGram, StoredFactorGram, build_feature_gram
from mercer.gram.lazy import LazyGram
from mercer.gram.streamed import StreamedGram, retain_batches
from mercer.kernels.base import Kernel
from mercer.kernels.origin import estimate_median, subtract_origin
from mercer.kernels.samples import estimate_row_size, to_canonical, to_dense
from mercer.models.expansion import Expansion, FeatureMap, FeatureModel, Model, Terms
from mercer.solvers.limits import Limits

# In standard deviations. Such an offset costs three digits, and a shift would copy sparse rows.
_MAX_UNSHIFTED_OFFSET = 30
# Feature weights are sparse if a dense matrix would have this many times the entries of the data.
_SPARSE_WEIGHTS_RATIO = 4
_N_ORIGIN_SAMPLES = 63  # rows, drawn by weight, that set the origin of an approximated kernel


class FeatureMapBuilder(Protocol):
    """A low-rank approximation, which an estimator fits to its own rows and kernel."""

    def _is_exact_for(self, kernel: Kernel, data: Dataset) -> bool:
        """Return whether to use the exact features of `kernel` on `data`, as they are few."""

    def _fit_feature_map(
        self, kernel: Kernel, data: Dataset, limits: Limits, centered: bool | None = False
    ) -> FeatureMap:
        """Fit and return features whose dot products approximate `kernel` on `data`.

        `limits` holds the memory limit. `centered` says whether the problem is invariant to a shift
        in feature space, or is None if that is unknown.
        """


class Space(ABC):
    """The functions that a kernel spans on the training rows.

    Attributes
    ----------
    kernel : Kernel
        The resolved kernel.
    examples : Examples
        The Gram matrix, the targets and the weights of the rows.
    feature_map : FeatureMap or None
        The features of the approximation, if there is one.
    is_centered : bool
        Whether the rows have zero mean in feature space.
    """

    feature_map: FeatureMap | None = None
    is_centered = False

    def __init__(self, kernel: Kernel, gram_data: Dataset) -> None:
        """Store `kernel`, and `gram_data`: the training rows, with their Gram matrix as X."""
        self.kernel = kernel
        self.examples = Examples(gram_data)

    def __repr__(self) -> str:
        return f"{type(self).__name__} of a {type(self.examples.gram).__name__}"

    @property
    def gram(self) -> Gram:
        """The Gram matrix, for rows that are in memory."""
        return self.examples.data.X  # type: ignore[no-any-return]

    @abstractmethod
    def build_model(
        self, terms: Sequence[Terms], intercept: Array, weights: Sequence[Array | None] = ()
    ) -> Model:
        """Build the function that has the given coefficients on the training rows.

        Parameters
        ----------
        terms : sequence of Terms
            Blocks of coefficients, whose centers are indices of training rows.
        intercept : ndarray of shape (n_outputs,)
        weights : sequence of ndarray or None
            For each output, the feature weights, if the solver computed them.
        """

    def compute_diagonal(self) -> Array:
        """Return k(x, x) for each training row, as `Model.compute_diagonal` does for new rows."""
        return self.gram.diag()

    def build_dense_model(
        self, coef: Array | None, intercept: Array, weights: Array | None = None
    ) -> Model:
        """Build the fitted function from dual coefficients, feature weights, or both.

        Parameters
        ----------
        coef : ndarray of shape (n_samples, n_outputs) or None
            The coefficient of each training row.
        intercept : ndarray of shape (n_outputs,)
            The constant term of each output.
        weights : ndarray of shape (n_features, n_outputs), optional
            The weight of each feature, if the solver computed them.
        """
        terms = []
        if coef is not None:
            rows = np.flatnonzero(coef.any(axis=1))
            terms = [Terms(rows, np.arange(coef.shape[1]), coef[rows])]
        return self.build_model(terms, intercept, () if weights is None else list(weights.T))


class KernelSpace(Space):
    """Functions that are stored as kernel expansions over the training rows."""

    def __init__(self, kernel: Kernel, data: Dataset) -> None:
        """Build the lazily evaluated Gram matrix of `kernel` on the training rows `data`."""
        self._samples = to_canonical(data.X)
        super().__init__(kernel, data.replace(X=build_exact_gram(kernel, self._samples)))

    def build_model(
        self, terms: Sequence[Terms], intercept: Array, weights: Sequence[Array | None] = ()
    ) -> Model:
        """Build Σᵢ coefᵢ k(xᵢ, ·) + `intercept`, keeping only the training rows that it uses.

        `terms` holds blocks of coefficients, with the indices of their rows. `weights` is ignored.
        """
        support = np.concatenate([block.centers for block in terms])
        stops = np.cumsum([len(block.centers) for block in terms])
        renumbered = [
            Terms(np.arange(stop - len(block.centers), stop), block.outputs, block.coef)
            for block, stop in zip(terms, stops, strict=True)
        ]
        centers = self._samples[support if len(support) else [0]]  # no kernel takes an empty set
        return Expansion(self.kernel, intercept, centers, renumbered)


class WeightSpace(Space):
    """Functions that are linear in `n_features` features, whose dot products are the kernel."""

    n_features: int

    @abstractmethod
    def build_linear_model(self, W: Array, intercept: Array) -> Model:
        """Build the function with the feature weights `W`, of shape (n_features, n_outputs)."""

    def get_factored_examples(self) -> Examples:
        """Return `examples` with a Gram matrix in the factored form ZZᵀ, where Z is the features.

        This holds even if the features outnumber the rows.
        """
        if self.examples.rank:
            return self.examples
        return Examples(
            self.examples.data.transform(lambda gram: StoredFactorGram(to_dense(gram.Z)))
        )

    def build_model(
        self, terms: Sequence[Terms], intercept: Array, weights: Sequence[Array | None] = ()
    ) -> Model:
        """Build the function φ(x)·W + `intercept`.

        `weights` holds a column of W, or None, for each output. The missing columns are computed
        from `terms`, blocks of dual coefficients on the training rows.
        """
        W = np.zeros((self.n_features, len(intercept)))
        if not weights or any(column is None for column in weights):
            for rows, outputs, coef in terms:
                W[:, outputs] += self.examples.data.X.apply_factor_transpose(coef, rows)
        for output, column in enumerate(weights):
            if column is not None:
                W[:, output] = column
        return self.build_linear_model(W, intercept)


class FeatureSpace(WeightSpace):
    """Functions that are stored as weights on the kernel's explicit features.

    With `centered`, dense features are shifted to zero mean and sparse ones to their midpoint, so
    that an offset costs no digits.
    """

    def __init__(self, kernel: Kernel, data: Dataset, centered: bool) -> None:
        """Compute the features of `kernel` on `data`, and shift them if `centered`."""
        convert: Any = (lambda Z: Z) if data.in_memory else to_dense
        rows = data.transform(lambda X: convert(compute_explicit_features(kernel, X)))
        origin = None
        first_row = rows.first_row.X
        self.n_features = rows.n_features
        self.is_centered = centered and not sparse.issparse(first_row)
        with np.errstate(all="ignore"):
            if self.is_centered:
                total = rows.reduce(lambda partition: (partition.X - first_row).sum(axis=0))
                origin = first_row[0] + total / rows.size
            elif centered and not (origin := estimate_median(rows.X, _MAX_UNSHIFTED_OFFSET)).nnz:
                origin = None
            rows = rows if origin is None else rows.transform(lambda Z: subtract_origin(Z, origin))
        super().__init__(
            kernel, rows.transform(build_feature_gram if data.in_memory else StoredFactorGram)
        )
        self._origin = origin

    def build_model(
        self, terms: Sequence[Terms], intercept: Array, weights: Sequence[Array | None] = ()
    ) -> Model:
        """Build the function φ(x)·W + `intercept`, with a sparse W if the features are very sparse.

        `weights` holds a column of W, or None, for each output. A sparse W, and any missing column,
        is computed from `terms`, blocks of dual coefficients on the training rows.
        """
        Z = cast(FeatureGram, self.examples.gram).Z
        if sparse.issparse(Z) and Z.shape[1] * len(intercept) > _SPARSE_WEIGHTS_RATIO * Z.nnz:
            identity = sparse.eye_array(len(intercept), format="csr")
            W: Samples = sum(
                Z[rows].T @ sparse.csr_array(coef) @ identity[outputs]
                for rows, outputs, coef in terms
            )
            return FeatureModel(self.kernel, intercept, W.tocsr(), self._origin)
        return super().build_model(terms, intercept, weights)

    def build_linear_model(self, W: Array, intercept: Array) -> Model:
        """Build (φ(x) − origin)·W + `intercept`, for `W` of shape (n_features, n_outputs)."""
        return FeatureModel(self.kernel, intercept, W, self._origin)


class LowRankSpace(WeightSpace):
    """Functions of the features φ(x) = Mᵀ basis(centers, x), stored as expansions over the centers.

    The features of the training rows are held in memory if they are few, and otherwise streamed.
    """

    feature_map: FeatureMap

    def __init__(self, kernel: Kernel, data: Dataset, features: FeatureMap, memory: int) -> None:
        """Apply `features`, which approximate `kernel`, to `data`, within `memory` bytes."""
        self.feature_map = features
        self.n_features = features.n_features
        self._data = data
        n_samples = data.size
        build_gram = functools.partial(_build_streamed_gram, features, memory * data.in_memory)
        rows = data.transform(build_gram)
        fits_in_memory = 8 * n_samples * self.n_features <= min(
            memory / 2, costs.MAX_STORED_FEATURE_BYTES
        )
        if (fits_in_memory or n_samples <= self.n_features) and data.in_memory:
            rows = rows.transform(
                lambda gram: build_feature_gram(gram.compute_factor(np.arange(n_samples)))
            )
        super().__init__(kernel, rows)

    def build_linear_model(self, W: Array, intercept: Array) -> Model:
        """Build φ(x)·W + `intercept`, for `W` of shape (n_features, n_outputs), on the centers."""
        return self.feature_map.build_linear_model(W, intercept)

    def compute_diagonal(self) -> Array:
        """Return k(x, x) for each training row, under the basis kernel of the features."""
        model = self.build_linear_model(np.zeros((self.n_features, 1)), np.zeros(1))
        return model.map_batches(self._data.X, lambda prepared, _: model.compute_diagonal(prepared))


def _build_streamed_gram(features: FeatureMap, memory: int, X: Samples) -> Gram:
    """Build ZZᵀ for Z = `features` of `X`, where Z is recomputed in batches and never stored.

    Up to `memory` bytes of preprocessed samples are cached.
    """
    basis = features.basis
    centers = features.prepared_centers

    def build_tiles(rows: Index) -> Tiles:
        return basis.build_tiles(basis.prepare_samples(to_canonical(X[as_slice(rows)])), centers)

    # A sample is held as it is, and packed for float64 and for float32 with some padding.
    bytes_per_sample = 32 * (estimate_row_size(X) + 8)
    get_tiles = retain_batches(build_tiles, bytes_per_sample, memory)
    return StreamedGram(get_tiles, X.shape[0], features.device_mixing, estimate_row_size(X))


def compute_explicit_features(kernel: Kernel, X: Samples) -> Samples:
    """Return φ(X) with k(x, y) = φ(x)·φ(y), or None if `kernel` has no short explicit φ."""
    return kernel.compute_features(kernel.prepare_samples(to_canonical(X)))


def depends_on_origin(kernel: Kernel, data: Dataset) -> bool:
    """Return whether `kernel` has linear terms or explicit features on `data`.

    If so, its values depend on the origin of the samples.
    """
    return kernel.is_shifted() or compute_explicit_features(kernel, data.first_row.X) is not None


def build_exact_gram(kernel: Kernel, X: Samples) -> Gram:
    """Build the exact Gram matrix of `kernel` on the validated samples `X`. It is lazy."""
    prepared = kernel.prepare_samples(to_canonical(X))
    return LazyGram(kernel.build_tiles(prepared, prepared), kernel.compute_diagonal(prepared))


def build_function_space(
    kernel: Kernel,
    data: Dataset,
    approximation: FeatureMapBuilder | None,
    centered: bool,
    limits: Limits,
) -> tuple[Space, Any]:
    """Build the function space of a kernel on the training rows, exact or approximate.

    Parameters
    ----------
    kernel : Kernel
        A kernel whose data-dependent parameters, such as gamma, are set.
    data : Dataset
        The training rows.
    approximation : FeatureMapBuilder or None
        A low-rank approximation. It is fitted in place, unless the kernel has no more exact
        features than it would have.
    centered : bool
        Whether the problem is invariant to a shift in feature space.
    limits : Limits
        Holds the memory limit, in bytes.

    Returns
    -------
    space : Space
        The Gram matrix for a solver, which also builds a model from the solution.
    approximation : FeatureMapBuilder or None
        The fitted approximation, or None if the space is exact.
    """
    if approximation is None or approximation._is_exact_for(kernel, data):  # noqa: SLF001
        space = _build_exact_space(kernel, data, centered, limits.memory)
        approximation = None
    else:
        space = _build_approximate_space(kernel, data, approximation, centered, limits)
    log_route("%d rows: %s", data.size, space)
    return space, approximation


def _build_exact_space(kernel: Kernel, data: Dataset, centered: bool, memory: int) -> Space:
    """Represent `kernel` exactly on `data`: by explicit features, or else by its Gram matrix.

    Features are used if they are about as few as the input's, or fit in `memory` bytes. `centered`
    allows a shift in feature space, which avoids cancellation.
    """
    Z = compute_explicit_features(kernel, data.first_row.X)
    if Z is not None and (Z.shape[1] <= data.n_features + 1 or 16 * Z.size * data.size < memory):
        return FeatureSpace(kernel, data, centered)
    recentered = kernel.center_linear_terms(data.X) if centered else kernel
    return KernelSpace(recentered if recentered.is_shifted() else kernel, data)


def _build_approximate_space(
    kernel: Kernel, data: Dataset, approximation: FeatureMapBuilder, centered: bool, limits: Limits
) -> LowRankSpace:
    """Fit `approximation` to `kernel` on `data`, and return the space of its features.

    `centered` says whether the problem is invariant to a shift in feature space. `limits` holds the
    memory limit.
    """
    if centered and kernel.center_linear_terms(data.first_row.X).is_shifted():
        # An approximation depends on the origin, which must therefore follow the weights.
        rows, counts = data.sample_by_weight(_N_ORIGIN_SAMPLES, np.random.default_rng(0))
        kernel = kernel.center_linear_terms(data.take(rows.repeat(counts)).X)
    features = approximation._fit_feature_map(kernel, data, limits, centered)  # noqa: SLF001
    return LowRankSpace(kernel, data, features, limits.memory)
