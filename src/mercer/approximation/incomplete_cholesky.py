"""The incomplete Cholesky factorization."""

from dataclasses import KW_ONLY
from typing import Literal

import numpy as np

from mercer.approximation.base import CenterApproximation
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.memory import check_memory
from mercer.base.estimator import build_dask_error
from mercer.base.parameters import NonNegative, declare_parameters
from mercer.base.space import build_exact_gram
from mercer.base.validation import create_generator
from mercer.linalg.pivoted_cholesky import PivotedCholesky
from mercer.models.expansion import FeatureMap
from mercer.solvers.limits import Limits


@declare_parameters
class IncompleteCholesky(CenterApproximation, stored_as="IncompleteCholesky"):
    """K ≈ Z Zᵀ, from m pivots of a Cholesky factorization, in O(nm²) time and O(nm) memory.

    Parameters
    ----------
    n_components : int, default=100
        The largest m.
    tol : float, default=0
        It stops sooner once trace(K − Z Zᵀ) ≤ tol · trace(K).
    pivoting : {"greedy", "random"}, default="greedy"
        Each pivot is the row that is worst explained, or is drawn in proportion to that.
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
    pivots_ : ndarray of shape (m,)
        The rows of X that were chosen, in order.
    residual_trace_ : float
        trace(K − Z Zᵀ).
    components_ : array or sparse matrix of shape (m, n_features)
        The centers.
    is_centred_ : bool
        Whether the features stand for the centered kernel, because only that is definite.
    normalization_ : ndarray of shape (m, m)
        φ(x) = ``normalization_ @ k(components_, x)``.
    kernel_ : Kernel
        The kernel, with its scale filled in.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import IncompleteCholesky
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> factor = IncompleteCholesky(tol=1e-3).fit(X)
    >>> Z, K = factor.transform(X), factor.kernel_(X)
    >>> print(len(factor.pivots_) < 100, abs(K - Z @ Z.T).max() < 0.01)
    True True
    """

    _: KW_ONLY
    tol: NonNegative = 0.0
    pivoting: Literal["greedy", "random"] = "greedy"

    def _choose_features(
        self, data: Dataset, limits: Limits, centering_options: tuple[bool, ...]
    ) -> FeatureMap:
        """Choose the Cholesky ``pivots_`` among all the rows of `data`; return features on them.

        The factor must fit in ``limits.memory`` bytes. `centering_options` says, in order of
        preference, whether to center an indefinite kernel.
        """
        if not data.in_memory:
            raise build_dask_error("IncompleteCholesky")
        n_samples = data.size
        rank = min(self.n_components, n_samples)
        hint = "Lower n_components, raise cache_size, or use Nystroem."
        check_memory(8 * n_samples * rank, f"A factor of {n_samples} × {rank}", hint, limits.memory)
        rng = create_generator(self.random_state) if self.pivoting == "random" else None
        weights = data.w if rng else np.ones(n_samples)
        factor = PivotedCholesky(build_exact_gram(self.kernel_, data.X), weights, rng)
        factor.increase_rank(rank, self.tol * factor.residual.sum())
        is_definite = not factor.is_indefinite()
        pivots = factor.pad_pivots(max(len(factor.pivots), 1) if is_definite else rank)
        self.pivots_ = data.source_indices[pivots]
        self.residual_trace_ = float(factor.residual.sum())
        return self._whiten_centers(
            data.X[pivots], centering_options, (pivots, pivots[:1]), is_pivoted=is_definite
        )
