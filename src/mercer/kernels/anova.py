"""The ANOVA kernel, for additive models with interactions of low order."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, Samples, as_contiguous
from mercer.backends.dataset import Dataset
from mercer.backends.discrete.exponential import compile_exponential
from mercer.backends.discrete.subsets import compute_subset_gradient, compute_subset_sums
from mercer.backends.runtime.memory import check_memory
from mercer.backends.tiles.base import Tiles
from mercer.backends.tiles.combined import FunctionTiles
from mercer.kernels.base import Kernel, ScaleMode
from mercer.kernels.parameters import (
    ParamDict,
    ParamValue,
    PerFeature,
    check_integer,
    check_non_negative,
    check_per_feature,
)
from mercer.kernels.samples import to_dense, to_numeric
from mercer.kernels.scales import compute_feature_scales

_CONSTANT_FEATURE_GAMMA = 1e-200  # so small that the kernel ignores the feature
_MAX_SUBSET_COUNT = 1e290  # a sum over more feature subsets could overflow float64
_MIN_SIMD_COLUMNS = 64  # a tile with fewer columns is computed transposed, to fill the SIMD lanes


class ANOVA(Kernel, stored_as="ANOVA"):
    """k(x, y) = Σ_d w_d · mean of Πⱼ exp(−γⱼ (xⱼ − yⱼ)²) over the sets of d features.

    Its functions are sums of terms that each depend on at most D features (Stitson et al. 1999;
    Duvenaud et al. 2011). An entry takes time proportional to D and to the number of features.

    Parameters
    ----------
    degree : int, default=2
        The highest order D, capped at the number of features. With 1, the model is additive.
    gamma : float or array of shape (n_features,), optional
        In a fit, each γⱼ defaults to about 0.6 / var(Xⱼ); outside one, to 1.
    weights : array of shape (degree,), optional
        The weights w₁ to w_D, by default 1 / D each. A Gaussian process learns them.

    Examples
    --------
    >>> from mercer.kernels import ANOVA
    >>> ANOVA(2, weights=[3, 3])([[0, 0, 0]], [[0, 0, 9]]).round(9)
    array([[3.]])
    """

    def __init__(
        self,
        degree: int = 2,
        gamma: PerFeature | None = None,
        weights: Sequence[float] | Array | None = None,
    ) -> None:
        self.degree = degree
        self.gamma: ParamValue = gamma
        self.weights: ParamValue = weights

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate the parameters. If `scale_mode` is truthy, derive an unset γ from `data`."""
        n_features = data.n_features
        degree = check_integer(self.degree, "degree")
        self.degree = min(degree, n_features)
        if self.weights is None:
            self.weights = np.full(self.degree, 1 / self.degree)
        elif np.shape(self.weights) != (self.degree,):
            raise ValueError(
                f"weights must hold one number for each order up to {self.degree}, the minimum of "
                f"degree and the number of features, not {self.weights!r:.60}."
            )
        self.weights = np.array([check_non_negative(weight, "weights") for weight in self.weights])
        if math.comb(n_features, min(self.degree, n_features // 2)) > _MAX_SUBSET_COUNT:
            raise ValueError(f"degree={degree} is too high for {n_features} features. Lower it.")
        if self.gamma is None and scale_mode:
            with np.errstate(all="ignore"):
                scales = compute_feature_scales(data.transform(to_numeric))
                self.gamma = np.where(scales == 0, _CONSTANT_FEATURE_GAMMA, scales**-2)
            if not (np.isfinite(self.gamma) & (self.gamma > 0)).all():
                raise ValueError("The squares of the features overflow float64. Scale them.")
        gamma = 1.0 if self.gamma is None else self.gamma
        self.gamma = check_per_feature(gamma, "gamma", n_features, allow_zero=True)

    def prepare_samples(self, X: Samples) -> Array:
        """Convert `X` to a dense, contiguous matrix."""
        if sparse.issparse(X):
            check_memory(8 * X.shape[0] * X.shape[1], "ANOVA on dense rows", "Use fewer features.")
        return as_contiguous(to_dense(to_numeric(X)))

    def _build_loop_arguments(self, n_features: int) -> tuple[Array, Array, tuple[int, Array]]:
        """Return the trailing arguments of the compiled loops over feature subsets.

        They are γ for each of `n_features`, the weight of one subset of each size, and the compiled
        exponential function.
        """
        n_subsets = [float(math.comb(n_features, order)) for order in range(1, self.degree + 1)]
        return (
            np.full(n_features, self.gamma, np.float64),
            self.weights / n_subsets,
            compile_exponential(),
        )

    def build_tiles(self, X: Array, Y: Array) -> Tiles:
        """Return k(X, Y) for prepared samples as a lazy matrix, with blocks computed on demand."""
        arguments = self._build_loop_arguments(X.shape[1])

        def compute_tile(rows: Index, cols: Index) -> Array:
            if len(cols) < min(len(rows), _MIN_SIMD_COLUMNS):
                return compute_subset_sums(Y, cols, X, rows, *arguments).T
            return compute_subset_sums(X, rows, Y, cols, *arguments)

        entry_ns = 1 + X.shape[1] * (1 + self.degree / 6)
        return FunctionTiles(compute_tile, entry_ns)

    def compute_diagonal(self, X: Array) -> Array:
        """Return k(x, x) for each row of `X`, which is the sum of `weights`."""
        return np.full(len(X), np.sum(self.weights))

    def get_learnable_params(self) -> ParamDict:
        """Return `gamma` and, if `degree` exceeds 1, `weights`; each only if it is positive."""
        params = {"gamma": self.gamma, "weights": self.weights if self.degree > 1 else None}
        return {
            name: value
            for name, value in params.items()
            if value is not None and np.all(np.greater(value, 0))
        }

    def compute_gradient(self, X: Samples, Y: Samples, W: Array) -> ParamDict:
        """Compute Σᵢⱼ W[i, j] ∂k(X[i], Y[j]) / ∂ log θ for each learnable parameter θ, by name."""
        A = self.prepare_samples(X)
        B = self.prepare_samples(Y)
        arguments = self._build_loop_arguments(A.shape[1])
        gamma_gradient, weight_gradient = compute_subset_gradient(
            A, B, as_contiguous(W), *arguments
        )
        gradient = {
            "gamma": gamma_gradient if np.ndim(self.gamma) else gamma_gradient.sum(),
            "weights": weight_gradient,
        }
        return {name: gradient[name] for name in self.get_learnable_params()}
