"""The kernels that the methods `normalized`, `named` and `on` build."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mercer.backends.arrays import Array, ArrayOrTensor, Index, PreparedSamples, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.tiles.base import Tiles, check_finite_entries
from mercer.kernels.algebra.arithmetic import Power, Product, Scaled, Sum
from mercer.kernels.algebra.base import (
    ForwardingKernel,
    RescaledKernel,
    RescaledSamples,
    WrapperKernel,
    compute_nested_gradient,
    format_operand,
)
from mercer.kernels.base import Columns, Kernel, ScaleMode
from mercer.kernels.device_gradient import accepts_tensors
from mercer.kernels.origin import subsample_rows
from mercer.kernels.parameters import ParamDict
from mercer.kernels.samples import to_canonical

_MAX_REPR_COLUMNS = 12  # a repr abbreviates a longer list of columns


def _format_method_call(kernel: Kernel, call: str) -> str:
    """Return the source text of a method `call`, such as "normalized()", on `kernel`."""
    return f"{format_operand(kernel, Sum, Product, Scaled, Power)}.{call}"


class Normalized(RescaledKernel, stored_as="Normalized"):
    """k(x, y) / √(k(x, x) k(y, y)), written ``kernel.normalized()``.

    Parameters
    ----------
    kernel : Kernel
        The kernel k. A sample with k(x, x) = 0 gets the value 0.

    Examples
    --------
    >>> from mercer.kernels import Linear
    >>> Linear().normalized()([[3, 4]], [[6, 8], [1, 0]]).round(2)  # the cosine
    array([[1. , 0.6]])
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return _format_method_call(self.kernel, "normalized()")

    def prepare_samples(self, X: Samples) -> RescaledSamples:
        """Return `X` preprocessed for the wrapped kernel, and 1 / √k(x, x) (or 0) for each row."""
        inner = self.kernel.prepare_samples(X)
        squared_norms = check_finite_entries(self.kernel.compute_diagonal(inner))
        if (squared_norms < 0).any():
            raise ValueError(f"{self.kernel!r} cannot be normalized: k(x, x) is negative.")
        return inner, 1 / np.sqrt(np.where(squared_norms > 0, squared_norms, np.inf))

    def compute_gradient(self, X: Samples, Y: Samples, W: Array) -> ParamDict:
        """Compute Σᵢⱼ W[i, j] ∂k(X[i], Y[j]) / ∂ log θ for each learnable parameter θ, by name."""
        _, factors_x = self.prepare_samples(X)
        _, factors_y = self.prepare_samples(Y)
        G = W * self.compute_matrix(X, Y)
        inner = self.kernel
        terms = (  # of the product rule: through k(x, y), k(x, x) and k(y, y)
            compute_nested_gradient(
                "kernel", inner, X, Y, lambda: W * np.outer(factors_x, factors_y)
            ),
            compute_nested_gradient(
                "kernel", inner, X, X, lambda: np.diag(-G.sum(axis=1) * factors_x**2 / 2)
            ),
            compute_nested_gradient(
                "kernel", inner, Y, Y, lambda: np.diag(-G.sum(axis=0) * factors_y**2 / 2)
            ),
        )
        return {name: sum(term[name] for term in terms) for name in terms[0]}


class _DelegatingKernel(WrapperKernel):
    """A wrapper that returns the wrapped kernel's values on the samples that it has prepared."""

    def build_tiles(self, X: PreparedSamples, Y: PreparedSamples) -> Tiles:
        """Return the wrapped kernel's k(X, Y) as a lazy matrix, for prepared samples."""
        return self.kernel.build_tiles(X, Y)

    def compute_diagonal(self, X: PreparedSamples) -> Array:
        """Compute the wrapped kernel's k(x, x) for each prepared sample of `X`."""
        return self.kernel.compute_diagonal(X)

    def compute_features(self, X: PreparedSamples) -> Samples | None:
        """Compute the wrapped kernel's explicit features φ(X), or return None if it has none."""
        return self.kernel.compute_features(X)


class Named(_DelegatingKernel, ForwardingKernel, stored_as="Named"):
    """k(x, y) under a name, written ``kernel.named("season")``.

    In a composite kernel, ``part("season")`` then finds it, and "season__period" its period.

    Parameters
    ----------
    kernel : Kernel
        The kernel k.
    name : str
        A name that is unique in the composite kernel, without "__", and other than
        "k1", "k2" and "kernel".

    Examples
    --------
    >>> from mercer.kernels import RBF, Periodic
    >>> kernel = RBF().named("trend") + (RBF() * Periodic()).named("season")
    >>> kernel.set_params(season__period=12).part("season")
    RBF() * Periodic(period=12)
    """

    def __init__(self, kernel: Kernel, name: str) -> None:
        self.kernel = kernel
        self.name = name

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        return _format_method_call(self.kernel, f"named({self.name!r})")

    def get_named_kernels(self) -> dict[str, tuple[str, Kernel]]:
        """Map this kernel's name and each nested one to (prefix in `set_params`, sub-kernel)."""
        name = self.name
        nested = super().get_named_kernels()
        is_valid = isinstance(name, str) and name and "__" not in name and name not in nested
        if not is_valid or name in ("k1", "k2", "kernel"):
            raise ValueError(
                f"name={name!r} cannot name a part: it must be a unique string without '__', "
                "other than 'k1', 'k2' and 'kernel'."
            )
        return {name: ("kernel__", self.kernel)} | nested

    def center_linear_terms(self, X: Samples | None) -> Kernel:
        """Return a copy with each linear summand centered on the median of `X` (0 if None)."""
        return Named(self.kernel.center_linear_terms(X), self.name)

    @accepts_tensors
    def compute_gradient(self, X: Samples, Y: Samples, W: ArrayOrTensor) -> ParamDict:
        """Compute Σᵢⱼ W[i, j] ∂k(X[i], Y[j]) / ∂ log θ for each learnable parameter θ, by name."""
        return compute_nested_gradient("kernel", self.kernel, X, Y, lambda: W)

    def sample_frequencies(
        self, shape: tuple[int, int], rng: np.random.Generator, normal: Callable[[], Array]
    ) -> Array | None:
        """Draw `shape` frequencies from the wrapped kernel's spectral density; None if unknown.

        `shape` is (n_frequencies, n_features). ``normal()`` returns standard normal numbers of that
        shape, and `rng` draws any others.
        """
        return self.kernel.sample_frequencies(shape, rng, normal)


class OnColumns(_DelegatingKernel, stored_as="OnColumns"):
    """k(x[columns], y[columns]), written ``kernel.on(columns)``.

    Parameters
    ----------
    kernel : Kernel
        The kernel k.
    columns : int, str, slice, list or mask
        Column indices, or the names of a data frame's columns.

    Examples
    --------
    >>> from mercer.kernels import Linear, Spectrum
    >>> import pandas as pd
    >>> table = pd.DataFrame({"dose": [1.0, 2.0], "dna": ["ACG", "CGT"]})
    >>> (Linear().on("dose") + Spectrum(2).on("dna"))(table)
    array([[3., 3.],
           [3., 6.]])
    """

    def __init__(self, kernel: Kernel, columns: Columns) -> None:
        self.kernel = kernel
        self.columns = columns

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        columns = self.columns.tolist() if isinstance(self.columns, np.ndarray) else self.columns
        if isinstance(columns, list) and len(columns) > _MAX_REPR_COLUMNS:
            return _format_method_call(self.kernel, f"on([{columns[0]!r}, ..., {columns[-1]!r}])")
        return _format_method_call(self.kernel, f"on({columns!r})")

    def center_linear_terms(self, X: Samples | None) -> Kernel:
        """Return a copy with each linear summand centered on the median of `X` (0 if None)."""
        subset = None if X is None else to_canonical(subsample_rows(X)[:, self.columns])
        return OnColumns(self.kernel.center_linear_terms(subset), self.columns)

    def selects_columns(self) -> bool:
        """Return True: the kernel ignores the unselected columns, which can have any type."""
        return True

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Convert `columns` to indices, and derive unset parameters from that part of `data`."""
        indices = _resolve_column_indices(self.columns, data.n_features, data.names)
        names = None if data.names is None else data.names[indices]
        self.columns = indices
        selected = data.transform(lambda X: to_canonical(X[:, indices]))
        super()._resolve_in_place(selected.replace(names=names), scale_mode)

    def prepare_samples(self, X: Samples) -> PreparedSamples:
        """Select `columns` of `X`, and preprocess them for the wrapped kernel."""
        return self.kernel.prepare_samples(to_canonical(X[:, self.columns]))

    @accepts_tensors
    def compute_gradient(self, X: Samples, Y: Samples, W: ArrayOrTensor) -> ParamDict:
        """Compute Σᵢⱼ W[i, j] ∂k(X[i], Y[j]) / ∂ log θ for each learnable parameter θ, by name."""
        X = to_canonical(X[:, self.columns])
        Y = to_canonical(Y[:, self.columns])
        return compute_nested_gradient("kernel", self.kernel, X, Y, lambda: W)


def _resolve_column_indices(columns: Any, n_columns: int, names: Array | None) -> Index:
    """Validate the user's selection `columns`, and convert it to indices below `n_columns`.

    `names` are the column names of the input, or None if it is not a data frame.
    """

    def look_up_name(column: object) -> object:
        """Return the index of `column` if it is a name, and otherwise `column` unchanged."""
        if not isinstance(column, str):
            return column
        if names is None:
            raise ValueError(f"Column {column!r} is named, but X is not a data frame.")
        if column not in names:
            raise ValueError(f"There is no column {column!r}. The columns are {list(names)}.")
        return list(names).index(column)

    if not isinstance(columns, slice):
        columns = list(map(look_up_name, [columns] if np.isscalar(columns) else columns))
    try:
        indices: Index = np.arange(n_columns)[columns]
    except (IndexError, TypeError) as error:
        raise ValueError(
            f"columns={columns!r} does not select among {n_columns} columns: {error}"
        ) from None
    if not len(indices):
        raise ValueError(f"columns={columns!r} selects no column.")
    return indices
