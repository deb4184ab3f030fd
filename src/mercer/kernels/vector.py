"""Kernels on vectors: a pairing of two samples, and a scalar profile applied to it."""

import copy
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, ArrayOrTensor, Samples, as_slice, find_unique_indices
from mercer.backends.codegen.by_feature import sum_terms_by_feature
from mercer.backends.codegen.derivative import compute_derivative, make_constant_like
from mercer.backends.codegen.pairings import DOT, L1_DISTANCE, SQUARED_DISTANCE, KernelSpec, Pairing
from mercer.backends.dataset import Dataset
from mercer.backends.gpu.tiles import build_dense_tiles
from mercer.backends.runtime.device import get_namespace, is_tensor, to_numpy
from mercer.backends.tiles.base import Tiles
from mercer.backends.tiles.combined import FunctionTiles
from mercer.backends.tiles.sparse import SparseTiles
from mercer.kernels.base import Kernel, ScaleMode
from mercer.kernels.device_gradient import accepts_tensors
from mercer.kernels.parameters import ParamDict, ParamValue, check_per_feature
from mercer.kernels.samples import densify_if_faster, to_dense, to_numeric
from mercer.kernels.scales import compute_dispersion

#: The argument or result of a profile: an array, or a stand-in that supports NumPy's functions,
#: such as a symbol for code generation or a dual number for differentiation.
type ProfileValue = Any

# A sparse matrix that is paired with a dense one is densified up to this many entries (128 MB).
_MAX_DENSIFIED_ENTRIES = 2**24
# Above this many features, a sparse-dense dot product reads only the sparse side's used columns.
_MAX_UNCOMPRESSED_FEATURES = 1000
_SPARSE_PRODUCT_NS = 20.0  # for each entry of such a product
_PROBE_VALUES = np.geomspace(1e-6, 1e6, 25)  # values of t at which two profiles are compared
_N_PROBE_ROWS = 16  # rows on which the preprocessing of two kernels is compared


class VectorKernel(Kernel):
    """k(x, y) = profile(Σₖ scaleₖ term(xₖ, yₖ)).

    Attributes
    ----------
    pairing : Pairing
        The sum over the features, such as a squared distance or a dot product.
    profile_bound : float
        For a kernel of a distance: a bound on the magnitude of the profile and of its derivative
        with respect to the scaled distance. It bounds the float32 rounding error, which lets a
        solver skip checks in float64.
    """

    pairing: ClassVar[Pairing]
    profile_bound: ClassVar[float] = math.inf
    #: The results of `_find_scale_exponent` that are known in advance, by parameter name.
    _scale_exponents: ClassVar[Mapping[str, int]] = {}
    _formula_members = (
        "pairing",
        "profile",
        "scale",
        "prepare_samples",
        "build_spec",
        "build_tiles",
    )
    _is_formula_independent = True

    @abstractmethod
    def profile(self, t: ProfileValue) -> ProfileValue:
        """Return the kernel's value for `t`, the scaled distance or dot product of two samples.

        `t` is the sum over the features that `pairing` defines, weighted by `scale`. Write this
        method with NumPy's functions.
        """

    def scale(self) -> Array | float:
        """Return the factor on the distance or dot product: one number, or one for each feature."""
        return 1.0

    def build_spec(self) -> KernelSpec:
        """Return the formula as the backends compile it: a weighted sum and a function of it."""
        return KernelSpec(self.pairing, self.scale(), self.profile, self.profile_bound)

    def resolve_params(self, data: Dataset, scale_mode: ScaleMode = ScaleMode.COMMON) -> Self:
        """Return a validated copy, with unset parameters derived from `data` by `scale_mode`."""
        return super().resolve_params(data.transform(to_numeric), scale_mode)

    def prepare_samples(self, X: Samples) -> Samples:
        """Convert `X` to a numeric matrix, and densify it if that is faster."""
        return densify_if_faster(to_numeric(X))

    def build_tiles(self, X: Samples, Y: Samples) -> Tiles:
        """Return k(X, Y) for prepared samples as a lazy matrix, with blocks computed on demand."""
        return _select_tiles(self.build_spec(), X, Y)

    def compute_diagonal(self, X: Samples) -> Array:
        """Compute k(x, x) for each prepared sample of `X`."""
        return self.build_spec().compute_diagonal(X)

    def get_learnable_params(self) -> ParamDict:
        """Return the positive numeric attributes by name, which a Gaussian process learns."""
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, float | int | np.ndarray)
            and not isinstance(value, bool)
            and np.all(value > 0)
        }

    @accepts_tensors
    def compute_gradient(self, X: Samples, Y: Samples, W: ArrayOrTensor) -> ParamDict:
        """Compute Σᵢⱼ W[i, j] ∂k(X[i], Y[j]) / ∂ log θ for each learnable parameter θ, by name.

        The derivative is exact if θ enters only the scalar function `profile`, or only `scale` as a
        power. Any other parameter falls back to central differences.
        """
        if (type(self).build_tiles, type(self).build_spec) != (
            VectorKernel.build_tiles,
            VectorKernel.build_spec,
        ):
            return super().compute_gradient(X, Y, to_numpy(W))
        A = self.prepare_samples(X)
        B = self.prepare_samples(Y)
        scale = self.scale()
        gradient: ParamDict = {}
        xp = get_namespace(W)

        def evaluate_weighted(function: Callable[[ProfileValue], ProfileValue]) -> ProfileValue:
            """Return W * function(t), for the matrix t of scaled distances or dot products."""
            tiles = _select_tiles(KernelSpec(self.pairing, scale, function), A, B)
            with np.errstate(all="ignore"):
                compute_block = tiles.compute_device_block if is_tensor(W) else tiles.compute_tile
                values = compute_block(np.arange(len(W)), np.arange(W.shape[1]))
                # The derivative may be infinite at distance zero, where the scale has no effect.
                return W * xp.where(xp.isfinite(values), values, 0)

        for name, value in self.get_learnable_params().items():
            exponent = self._scale_exponents.get(name) or self._find_scale_exponent(name, value, X)
            if exponent is None:
                gradient[name] = self._differentiate_numerically(name, value, X, Y, to_numpy(W))
            elif exponent == 0:
                profile_derivative = functools.partial(self._differentiate_profile, name)
                gradient[name] = float(evaluate_weighted(profile_derivative).sum())
            elif np.ndim(value) == 0:
                total = evaluate_weighted(lambda t: compute_derivative(self.profile, t, t)).sum()
                gradient[name] = exponent * float(total)
            else:
                G = evaluate_weighted(lambda t: compute_derivative(self.profile, t, 1.0))
                gradient[name] = exponent * scale * sum_terms_by_feature(self.pairing, A, B, G)
        return gradient

    def _find_scale_exponent(self, name: str, value: ParamValue, X: Samples) -> int | None:
        """Find how the parameter θ = `value`, called `name`, enters the formula, by perturbing it.

        Return p if θ is only a factor θᵖ of the scale, 0 if it is a scalar that only the profile
        uses, and otherwise None. A few rows of `X` show whether θ affects the preprocessing.
        """
        shape = np.shape(value)
        perturbed = copy.copy(self)
        factor = 1.25 + np.arange(np.size(value)).reshape(shape) / np.size(value)
        setattr(perturbed, name, value * factor)
        if type(self).prepare_samples is not VectorKernel.prepare_samples:
            subset = X[:: 1 + X.shape[0] // _N_PROBE_ROWS]
            if abs(perturbed.prepare_samples(subset) - self.prepare_samples(subset)).max():
                return None
        old_scale = self.scale()
        new_scale = perturbed.scale()
        if np.array_equal(old_scale, new_scale):
            return None if shape else 0
        with np.errstate(all="ignore"):
            has_same_profile = np.array_equal(
                perturbed.profile(_PROBE_VALUES), self.profile(_PROBE_VALUES), equal_nan=True
            )
        if not has_same_profile or shape not in ((), np.shape(old_scale)):
            return None
        for exponent in (1, -2):  # as for gamma, and for a length scale
            if np.all(abs(old_scale * factor**exponent - new_scale) <= 1e-12 * new_scale):
                return exponent
        return None

    def _differentiate_profile(self, name: str, t: ProfileValue) -> ProfileValue:
        """Compute ∂k / ∂ log θ for scalar parameter `name`, at the distance or dot product `t`."""

        def evaluate_profile(value: ProfileValue) -> ProfileValue:
            clone = copy.copy(self)
            setattr(clone, name, value)
            return clone.profile(make_constant_like(t, value))

        theta = float(getattr(self, name))
        return compute_derivative(evaluate_profile, theta, theta)

    def _resolve_gamma(self, gamma: ParamValue, data: Dataset, scale_mode: ScaleMode) -> ParamValue:
        """Validate a numeric `gamma`, or derive it from `data` if it is None, "scale" or "auto"."""
        n_features = data.n_features
        if gamma is not None and not isinstance(gamma, str):
            return check_per_feature(gamma, "gamma", n_features, allow_zero=True)
        if gamma not in (None, "scale", "auto"):
            raise ValueError(f"gamma must be 'scale', 'auto' or a number, not {gamma!r}.")
        if scale_mode and gamma != "auto":
            return 1 / compute_dispersion(data, self.pairing, scale_mode)
        return 1 / n_features


class Radial(VectorKernel):
    """k(x, y) = profile(‖x − y‖²): the base class for your own radial kernel.

    The profile is written once, on NumPy's functions. It is compiled like the built-in ones if it
    uses only arithmetic, comparisons, ``abs``, ``sqrt``, ``exp``, ``log``, ``log1p``, ``tanh``,
    ``cos``, ``minimum``, ``maximum`` and ``where``. Otherwise NumPy evaluates it on
    each tile.

    Examples
    --------
    >>> from mercer.kernels import Radial
    >>> class Cauchy(Radial):
    ...     def __init__(self, gamma=1.0):
    ...         self.gamma = gamma
    ...
    ...     def profile(self, t):
    ...         return 1 / (1 + self.gamma * t)
    >>> Cauchy(0.75)([[0.0]], [[2.0]])
    array([[0.25]])
    """

    pairing = SQUARED_DISTANCE


class Manhattan(VectorKernel):
    """k(x, y) = profile(‖x − y‖₁): a base class for your own kernel, like `Radial`.

    Examples
    --------
    >>> from mercer.kernels import Manhattan
    >>> class Inverse(Manhattan):
    ...     def profile(self, t):
    ...         return 1 / (1 + t)
    >>> Inverse()([[0, 0]], [[1, 2]])
    array([[0.25]])
    """

    pairing = L1_DISTANCE


class DotProduct(VectorKernel):
    """k(x, y) = profile(x·y): a base class for your own kernel, like `Radial`.

    Examples
    --------
    >>> from mercer.kernels import DotProduct
    >>> class Quadratic(DotProduct):
    ...     def profile(self, t):
    ...         return t + t * t
    >>> Quadratic()([[1, 2]], [[1, 1]])
    array([[12.]])
    """

    pairing = DOT


def _select_tiles(spec: KernelSpec, X: Samples, Y: Samples) -> Tiles:
    """Return k(X, Y) for the formula `spec` as a lazy matrix, by a dense or sparse backend."""
    sparse_sizes = [Z.shape[0] * Z.shape[1] for Z in (X, Y) if sparse.issparse(Z)]
    if len(sparse_sizes) == 2:
        return SparseTiles(spec, X, Y)
    if spec.pairing is DOT and sparse.issparse(X) and X.shape[1] > _MAX_UNCOMPRESSED_FEATURES:
        # The columns that are empty in X add nothing to a dot product.
        used_columns, compact_indices = find_unique_indices(X.indices, X.shape[1])
        values = X.data * np.broadcast_to(spec.weights, X.shape[1])[X.indices]
        A = sparse.csr_array((values, compact_indices, X.indptr), (X.shape[0], len(used_columns)))
        B = Y.T[used_columns]
        return FunctionTiles(
            lambda rows, cols: spec.evaluate_profile(A[rows] @ B[:, as_slice(cols)]),
            _SPARSE_PRODUCT_NS,
        )
    if sum(sparse_sizes) > _MAX_DENSIFIED_ENTRIES:
        return SparseTiles(spec, sparse.csr_array(X), sparse.csr_array(Y))
    return build_dense_tiles(spec, to_dense(X), to_dense(Y))
