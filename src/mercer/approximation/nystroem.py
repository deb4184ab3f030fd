"""The Nyström approximation."""

import warnings
from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np

from mercer.approximation.base import CenterApproximation
from mercer.backends.arrays import Array, Index, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.memory import check_memory
from mercer.base.kernel_estimator import KernelLike
from mercer.base.parameters import Count, Integer, declare_parameters
from mercer.base.space import build_exact_gram
from mercer.base.validation import create_generator
from mercer.kernels.samples import to_canonical, to_dense
from mercer.linalg.pivoted_cholesky import PivotedCholesky
from mercer.models.expansion import FeatureMap
from mercer.solvers.limits import Limits

_KMEANS_ITERATIONS = 5  # the centers need only cover the data, and need not converge


@declare_parameters
class Nystroem(CenterApproximation, stored_as="Nystroem"):
    """k(x, y) ≈ k(x, C) k(C, C)⁺ k(C, y) = φ(x)·φ(y), for m centers C.

    Parameters
    ----------
    n_components : int, default=100
        m, or the number of rows if that is less.
    centres : {"pivoted", "uniform", "kmeans"}, default="pivoted"
        How the centers are chosen: by randomly pivoted Cholesky on a sample of the rows, at random,
        or as the means of clusters.
    kernel_params : dict, optional
        gamma, degree and coef0 for a kernel given by name, or keyword arguments for a callable.
    n_jobs : int, optional
        As in scikit-learn, where it changes only the time. It has no effect.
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
    component_indices_ : ndarray of shape (m,)
        The rows of X that are centers. k-means has none.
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
    >>> from mercer import KernelRidge, Nystroem
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> Nystroem(n_components=30, random_state=0).fit_transform(X).shape
    (200, 30)
    >>> model = KernelRidge(0.01, approximation=Nystroem(n_components=30), random_state=0)
    >>> model.fit(X, np.sin(X[:, 0])).predict([[np.pi / 6, 0.0]]).round(1)
    array([0.5])
    """

    kernel: KernelLike = "rbf"
    _: KW_ONLY
    n_components: Count = 100
    centres: Literal["pivoted", "uniform", "kmeans"] = "pivoted"
    kernel_params: dict[str, Any] | None = None
    n_jobs: Integer | None = None

    def _choose_features(
        self, data: Dataset, limits: Limits, centering_options: tuple[bool, ...]
    ) -> FeatureMap:
        """Draw candidate rows of `data` by weight, choose the centers, and build their features.

        `centering_options` says, in order of preference, whether to center an indefinite kernel.
        `limits` is not used.
        """
        m = min(self.n_components, data.size)
        rng = create_generator(self.random_state)
        # Choosing among an eighth of the rows costs little compared with computing all features.
        n_candidates = int(min(3 * m + 2000, max(4 * m, (data.sum_weights() + 0.5) / 8)))
        n_candidates = m if self.centres == "uniform" else n_candidates
        check_memory(
            m * max(40 * m, 12 * n_candidates), f"Choosing {m} centers", "Lower n_components."
        )
        rows, counts = data.sample_by_weight(n_candidates, rng)
        if len(rows) < m:  # there are few rows, or a few heavy ones
            extra_rows = rng.choice(data.size, m, replace=False)
            rows = np.r_[rows, extra_rows[~np.isin(extra_rows, rows)]][:m]
        # They are read once: a Dask collection may give its rows in another order each time.
        candidates = data.take(rows)
        selected = np.arange(m)
        if self.centres == "kmeans":
            selected = rng.permutation(len(rows))[:m]
            self.component_indices_ = np.arange(0)
            centers = _compute_kmeans_centers(to_canonical(candidates.X), selected)
            return self._whiten_centers(centers, centering_options, (rows, rows[selected]))
        if len(rows) > m:
            selected = PivotedCholesky(
                build_exact_gram(self.kernel_, candidates.X), counts, rng
            ).select_rows(m)
        self.component_indices_ = (candidates.source_indices if data.in_memory else rows)[selected]
        centers = candidates.X[selected]
        return self._whiten_centers(centers, centering_options, (rows, rows[selected]))


def _compute_kmeans_centers(X: Samples, initial_rows: Index) -> Array:
    """Return the centers after a few iterations of k-means on `X`, from its `initial_rows`."""
    from scipy.cluster.vq import kmeans2

    if X.dtype == object:
        raise ValueError("centres='kmeans' needs vectors to average. Use centres='pivoted'.")
    check_memory(8 * X.shape[0] * X.shape[1], "centres='kmeans'", "Use centres='pivoted'.")
    X = to_dense(X)
    origin = X.min(axis=0)  # so that an offset costs no digits
    X = X - origin
    with warnings.catch_warnings():
        # An empty cluster keeps its center, and the whitening drops it if it is a duplicate.
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        centers, _ = kmeans2(
            X, X[initial_rows], _KMEANS_ITERATIONS, minit="matrix", check_finite=False
        )
    return np.asarray(centers + origin)
