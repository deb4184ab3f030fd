"""The base class of all kernels: their public methods, and their contract with the estimators."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from mercer.backends.arrays import Array, Input, PreparedSamples, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.device import use_device
from mercer.backends.runtime.memory import check_memory
from mercer.backends.tiles.base import Tiles, check_finite_entries
from mercer.kernels.inheritance import withdraw_formula_members
from mercer.kernels.parameters import ParamDict, ParamValue, check_integer, check_non_negative
from mercer.kernels.samples import (
    check_same_columns,
    contains_objects,
    get_column_names,
    to_object_array,
    validate_vectors,
)
from mercer.storage import STORED_CLASSES, Stored

_LOG_STEP = 1e-5  # of a central difference in log θ; it balances truncation and rounding errors
_LONG_FLOAT = re.compile(r"\d+\.\d{4,}(e[-+]\d+)?")

#: Indices or names of columns, a slice, or a boolean mask.
type Columns = int | str | slice | Sequence[int] | Sequence[str] | Array


class ScaleMode(IntEnum):
    """How to set the scale parameters that the user left unset. Only `DEFAULT` is falsy."""

    DEFAULT = 0  # scikit-learn's defaults, so that a value never depends on its batch
    COMMON = 1  # one scale for all features, from the dispersion of the training samples
    PER_FEATURE = 2  # one scale for each feature, as initial values for learning


class Kernel(Stored, BaseEstimator, ABC):
    """k(x, y): hyperparameters and a formula.

    Kernels combine into kernels: ``a + b``, ``a * b``, ``2.0 * a``, ``a ** 2``, ``a.normalized()``
    and ``a.on(columns)``. To write your own, subclass `Radial`, `Manhattan` or `DotProduct`.

    Examples
    --------
    >>> from mercer.kernels import RBF, Linear
    >>> kernel, X = RBF(gamma=1) + 2 * Linear(), [[0.0], [1.0]]
    >>> kernel(X).round(2)
    array([[1.  , 0.37],
           [0.37, 3.  ]])
    >>> kernel.matmul(X, [1, 1]).round(2)
    array([1.37, 3.37])
    """

    __array_ufunc__ = None  # so that ``np.float64(2) * kernel`` calls `__rmul__`
    #: The names of the members that define the formula; see `mercer.kernels.inheritance`.
    _formula_members: ClassVar[tuple[str, ...]] = ("build_tiles",)
    #: Set on a class whose own methods are valid for any formula that a subclass defines.
    _is_formula_independent: ClassVar[bool] = True

    def __init_subclass__(cls, **options: Any) -> None:
        """Reset the inherited members that are invalid if subclass `cls` changes the formula."""
        super().__init_subclass__(**options)
        withdraw_formula_members(cls, cls._formula_members)

    def __call__(self, X: Input, Y: Input | None = None) -> Array:
        """Compute the Gram matrix K[i, j] = k(X[i], Y[j]).

        Parameters
        ----------
        X : array-like or sparse matrix of shape (m, n_features)
        Y : array-like or sparse matrix of shape (n, n_features), default=X

        Returns
        -------
        ndarray of shape (m, n)
            float32 if both inputs are, and otherwise float64. The arithmetic is float64.
        """
        tiles, (m, n) = self._build_tiles_from_inputs(X, Y)
        is_float32 = all(getattr(Z, "dtype", None) == np.float32 for Z in (X, Y) if Z is not None)
        check_memory(
            m * n * (4 if is_float32 else 8), f"A {m} × {n} Gram matrix", "Pass fewer rows."
        )
        out = np.empty((m, n), np.float32 if is_float32 else np.float64)
        return tiles.compute_block(np.arange(m), np.arange(n), out, symmetric=Y is None)

    def matmul(
        self, X: Input, V: ArrayLike, Y: Input | None = None, *, device: str = "cpu"
    ) -> Array:
        """Compute ``k(X, Y) @ V`` in float64, without storing the matrix.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (m, n_features)
        V : array-like of shape (n,) or (n, r)
        Y : array-like or sparse matrix of shape (n, n_features), default=X
        device : str, default="cpu"
            As for an estimator.

        Returns
        -------
        ndarray of shape (m,) or (m, r)
        """
        with use_device(device):
            tiles, (m, n) = self._build_tiles_from_inputs(X, Y)
            V = np.asarray(V, np.float64)
            if V.ndim not in (1, 2) or len(V) != n or not np.isfinite(V).all():
                raise ValueError(f"V must be finite, with {n} rows; it has shape {V.shape}.")
            return tiles.matmul(V, np.arange(m), np.arange(n), symmetric=Y is None)

    def diag(self, X: Input) -> Array:
        """Compute k(x, x) for each sample of `X`, in float64."""
        samples = self._validate_input(X)
        kernel = self.resolve_params(Dataset(samples, names=get_column_names(X)), ScaleMode.DEFAULT)
        return check_finite_entries(kernel.compute_diagonal(kernel.prepare_samples(samples)))

    def _get_sub_kernels(self) -> list[Kernel]:
        return [value for value in vars(self).values() if isinstance(value, Kernel)]

    def takes_objects(self) -> bool:
        """Return whether any of the kernel's input is strings, graphs or other non-vectors."""
        return any(kernel.takes_objects() for kernel in self._get_sub_kernels())

    def needs_object_array(self, X: Input) -> bool:
        """Return whether `X` needs object dtype. A table may have text in its unused columns."""
        return self.takes_objects() or (self.selects_columns() and contains_objects(X))

    def selects_columns(self) -> bool:
        """Return whether the kernel may ignore some columns, which can then have any type."""
        return any(kernel.selects_columns() for kernel in self._get_sub_kernels())

    def convert_to_objects(self, X: Input) -> Array:
        """Convert `X` to a 2-D object array. A kernel on series makes each row one object."""
        kernels = [kernel for kernel in self._get_sub_kernels() if kernel.takes_objects()]
        if kernels and not self.selects_columns():
            return kernels[0].convert_to_objects(X)
        return to_object_array(X)

    def _validate_input(self, X: Input, input_name: str = "X") -> Samples:
        """Convert the user's `X` to samples. Error messages call it `input_name`."""
        return (
            self.convert_to_objects(X)
            if self.needs_object_array(X)
            else validate_vectors(X, input_name)
        )

    def _build_tiles_from_inputs(self, X: Input, Y: Input | None) -> tuple[Tiles, tuple[int, int]]:
        """Validate the user's `X` and `Y`, and return k(X, Y) as a lazy matrix, and its shape."""
        A = self._validate_input(X)
        B = A if Y is None or Y is X else self._validate_input(Y, "Y")
        check_same_columns(X, Y, A, B)
        pooled = np.vstack([A, B]) if A.dtype == B.dtype == object else A
        kernel = self.resolve_params(Dataset(pooled, names=get_column_names(X)), ScaleMode.DEFAULT)
        prepared_x = kernel.prepare_samples(A)
        prepared_y = prepared_x if B is A else kernel.prepare_samples(B)
        return kernel.build_tiles(prepared_x, prepared_y), (A.shape[0], B.shape[0])

    def resolve_params(self, data: Dataset, scale_mode: ScaleMode = ScaleMode.COMMON) -> Self:
        """Return a validated copy, with unset parameters derived from `data` by `scale_mode`."""
        clone = copy.copy(self)
        clone._resolve_in_place(data, scale_mode)  # noqa: SLF001, the same class
        return clone

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate the parameters, and derive the unset ones from `data` by `scale_mode`."""

    def prepare_samples(self, X: Samples) -> PreparedSamples:
        """Preprocess each sample of `X` once, such as by scaling it or counting its k-mers.

        The result is the input of `build_tiles`, `compute_diagonal` and `compute_features`.
        """
        return X

    def to_centers(self, X: Samples) -> Samples:
        """Convert the training samples `X` to the form in which a fitted model stores them."""
        return X

    @abstractmethod
    def build_tiles(self, X: PreparedSamples, Y: PreparedSamples) -> Tiles:
        """Return k(X, Y) as a lazy matrix, whose blocks are computed on demand."""

    @abstractmethod
    def compute_diagonal(self, X: PreparedSamples) -> Array:
        """Compute k(x, x) for each sample of `X`."""

    def compute_features(self, X: PreparedSamples) -> Samples | None:
        """Compute φ(X) with k(x, y) = φ(x)·φ(y), or return None if φ is unknown or too long."""
        return None

    def center_linear_terms(self, X: Samples | None) -> Kernel:
        """Return the kernel with each linear summand centered on the median of `X` (0 if None).

        Centering adds a(x) + a(y) + c, which does not affect a problem that has an intercept or
        that centers its Gram matrix.
        """
        return self

    def is_shifted(self) -> bool:
        """Return whether any linear summand is centered on a point, by `center_linear_terms`."""
        return any(kernel.is_shifted() for kernel in self._get_sub_kernels())

    def compute_matrix(self, X: Samples, Y: Samples) -> Array:
        """Compute k(X, Y) without validation. The kernel must come from `resolve_params`."""
        tiles = self.build_tiles(self.prepare_samples(X), self.prepare_samples(Y))
        return tiles.compute_block(np.arange(X.shape[0]), np.arange(Y.shape[0]))

    def get_learnable_params(self) -> ParamDict:
        """Return the positive parameters that a Gaussian process learns."""
        return {
            f"{attribute}__{name}": value
            for attribute, sub_kernel in vars(self).items()
            if isinstance(sub_kernel, Kernel)
            for name, value in sub_kernel.get_learnable_params().items()
        }

    def copy_with_params(self, values: Mapping[str, ParamValue]) -> Self:
        """Return a copy with new `values` of learnable parameters. It shares unchanged terms."""
        clone = copy.copy(self)
        for path, value in values.items():
            attribute, _, nested_path = path.partition("__")
            if nested_path:
                sub_kernel: Kernel = getattr(clone, attribute)
                value = sub_kernel.copy_with_params({nested_path: value})
            setattr(clone, attribute, value)
        return clone

    def compute_gradient(self, X: Samples, Y: Samples, W: Array) -> ParamDict:
        """Compute Σᵢⱼ W[i, j] ∂k(X[i], Y[j]) / ∂ log θ for each learnable parameter θ, by name."""
        return {
            name: self._differentiate_numerically(name, value, X, Y, W)
            for name, value in self.get_learnable_params().items()
        }

    def _differentiate_numerically(
        self, name: str, value: ParamValue, X: Samples, Y: Samples, W: Array
    ) -> ParamValue:
        """Approximate Σᵢⱼ W[i, j] ∂k(X[i], Y[j]) / ∂ log θ for parameter `name` at θ = `value`."""
        return compute_central_difference(
            value,
            lambda perturbed: np.vdot(
                W, self.copy_with_params({name: perturbed}).compute_matrix(X, Y)
            ),
        )

    def sample_frequencies(
        self, shape: tuple[int, int], rng: np.random.Generator, normal: Callable[[], Array]
    ) -> Array | None:
        """Draw ω from the spectral density: k(x, y) = k(x, x) E cos(ω·(x − y)).

        Parameters
        ----------
        shape : (n_frequencies, n_features)
        rng : numpy.random.Generator
        normal : callable
            Returns standard normal numbers of that shape, in orthogonal rows if so requested.

        Returns
        -------
        ndarray of that shape, or None if the density is not known
        """
        return None

    def estimate_footprint(self, X: Array) -> Array:
        """Estimate how many 8-byte numbers `prepare_samples` allocates for each row of `X`."""
        return sum(
            (kernel.estimate_footprint(X) for kernel in self._get_sub_kernels()), np.zeros(len(X))
        )

    def normalized(self) -> Kernel:
        """Return the kernel k(x, y) / √(k(x, x) k(y, y)), which is 0 where k(x, x) = 0."""
        return _build_composite("Normalized", self)

    def on(self, columns: Columns) -> Kernel:
        """Return the kernel restricted to `columns`: indices, names, a slice or a mask."""
        return _build_composite("OnColumns", self, columns)

    def named(self, name: str) -> Kernel:
        """Return the kernel under a `name`, for `part` and "name__parameter" in a composite."""
        return _build_composite("Named", self, name)

    def part(self, name: str) -> Kernel:
        """Return the sub-kernel that was given this `name` by `named`."""
        if name not in (named_kernels := self.get_named_kernels()):
            raise ValueError(f"No part is named {name!r}. The names are {list(named_kernels)}.")
        return named_kernels[name][1]

    def get_named_kernels(self) -> dict[str, tuple[str, Kernel]]:
        """Map each name given by `named` to (its prefix in `set_params`, the sub-kernel)."""
        named_kernels: dict[str, tuple[str, Kernel]] = {}
        for attribute, value in vars(self).items():
            nested = value.get_named_kernels() if isinstance(value, Kernel) else {}
            if duplicates := nested.keys() & named_kernels.keys():
                raise ValueError(f"Two parts of the kernel are named {min(duplicates)!r}.")
            for name, (prefix, kernel) in nested.items():
                named_kernels[name] = f"{attribute}__{prefix}", kernel
        return named_kernels

    def expand_param_name(self, name: str) -> str:
        """Expand a parameter `name` such as "season__period" to its path, "k2__kernel__period"."""
        kernel_name, _, suffix = name.partition("__")
        if not suffix or kernel_name not in (named_kernels := self.get_named_kernels()):
            return name
        prefix, kernel = named_kernels[kernel_name]
        paths = kernel.get_params() | kernel.get_learnable_params()
        suffix = kernel.expand_param_name(suffix)
        matches = [suffix] if suffix in paths else [p for p in paths if p.endswith(f"__{suffix}")]
        if len(matches) != 1:
            choices = [f"{kernel_name}__{path}" for path in matches or paths]
            reason = "is ambiguous" if matches else "names no parameter"
            raise ValueError(f"{name!r} {reason}. Use one of {choices}.")
        return prefix + matches[0]

    def set_params(self, **parameters: Any) -> Self:
        """Set `parameters`, by their paths or through the names of their sub-kernels."""
        super().set_params(
            **{self.expand_param_name(name): value for name, value in parameters.items()}
        )
        return self

    def __str__(self) -> str:
        """Return the repr, with long floats rounded to three significant digits."""
        return _LONG_FLOAT.sub(lambda match: f"{float(match[0]):.3g}", repr(self))

    def __add__(self, other: Kernel | float) -> Kernel:
        if isinstance(other, Real):
            value = check_non_negative(other, "A constant added to a kernel")
            other = _build_composite("Constant", value)
        return _build_composite("Sum", self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: Kernel | float) -> Kernel:
        if isinstance(other, Real):
            weight = check_non_negative(other, "The weight of a kernel")
            return _build_composite("Scaled", self, weight)
        if isinstance(other, Kernel):
            return _build_composite("Product", self, other)
        return NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __pow__(self, exponent: int) -> Kernel:
        return _build_composite("Power", self, check_integer(exponent, "The exponent of a kernel"))


def compute_central_difference(
    value: ParamValue, function: Callable[[ParamValue], ParamValue]
) -> ParamValue:
    """Approximate ∂ function(θ) / ∂ log θ at θ = `value`, which is a number or an array."""
    gradient = np.zeros(np.shape(value))
    for index in np.ndindex(gradient.shape):
        for step in (_LOG_STEP, -_LOG_STEP):
            perturbed = np.array(value, np.float64)
            perturbed[index] *= np.exp(step)
            gradient[index] += function(perturbed[()]) / (2 * step)
    return gradient[()]


def _build_composite(class_name: str, *arguments: object) -> Kernel:
    """Construct a class of `mercer.kernels.algebra` by name, since importing it would be cyclic."""
    kernel: Kernel = STORED_CLASSES[class_name](*arguments)
    return kernel
