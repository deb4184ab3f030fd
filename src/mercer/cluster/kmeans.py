"""Kernel k-means."""

import dataclasses
import warnings
from dataclasses import KW_ONLY

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from mercer.backends.arrays import Array, Input
from mercer.backends.dataset import Dataset
from mercer.backends.runtime.progress import ignore_progress
from mercer.base.context import FitContext
from mercer.base.parameters import Count, declare_parameters
from mercer.base.prediction import dispatch_rowwise
from mercer.base.space import depends_on_origin
from mercer.base.validation import create_generator
from mercer.cluster.base import Clusterer, sort_clusters_by_first_row
from mercer.solvers.kmeans import draw_initial_labels, run_lloyd
from mercer.solvers.spectral.assignment import assign_to_centers, run_pivoted_kmeans
from mercer.solvers.spectral.clustering import compute_normalized_eigenpairs

# The tolerance and the passes of the eigenvectors for the spectral start, which may be rough.
_SPECTRAL_TOL = 1e-2
_SPECTRAL_MAX_ITER = 30
_BYTES_PER_ENTRY = 40  # for each sample, cluster and run that Lloyd's algorithm holds at once


@declare_parameters
class KernelKMeans(Clusterer, stored_as="KernelKMeans"):
    """min Σᵢ ‖φ(xᵢ) − c(i)‖², where c(i) is the mean of the cluster of xᵢ in feature space.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    n_init : int, default=10
        The number of initializations, which run together: one from the eigenvectors of K, and the
        rest from k-means++.
    max_iter : int, default=1000
        The maximum number of iterations.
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
    labels_ : ndarray of shape (n_samples,)
        The cluster of each row.
    inertia_ : float
        The objective.
    kernel_ : Kernel
        The kernel, with its scale filled in.
    n_iter_ : int
        The number of iterations of the best run.

    Examples
    --------
    >>> from mercer import KernelKMeans
    >>> from mercer.kernels import Spectrum
    >>> strings = ["ATATAT", "GCGCGC", "TATATA", "CGCGCG"]
    >>> model = KernelKMeans(2, kernel=Spectrum(2), random_state=0).fit(strings)
    >>> model.labels_, model.predict(["GCGCAT"])
    (array([0, 1, 0, 1]), array([1]))
    """

    _: KW_ONLY
    n_init: Count = 10
    max_iter: Count = 1000

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Run Lloyd's algorithm on `data` from `n_init` initial labelings, and store the best."""
        space = self._build_space(data, context, centered=True)
        limits = context.build_limits(_SPECTRAL_TOL, self.max_iter)
        gram = space.gram
        n_clusters = self.n_clusters
        diagonal = space.compute_diagonal()
        if self.approximation_ is not None and self.approximation_.is_centred_:
            diagonal = gram.diag()
        rng = create_generator(self.random_state)
        initial_labels = draw_initial_labels(gram, diagonal, n_clusters, self.n_init, rng)
        if not depends_on_origin(space.kernel, data):  # dot products are not affinities
            brief_limits = dataclasses.replace(
                limits, max_iter=_SPECTRAL_MAX_ITER, report=ignore_progress
            )
            V = compute_normalized_eigenpairs(gram, n_clusters, brief_limits)[0].vectors
            initial_labels[0] = assign_to_centers(V, run_pivoted_kmeans(V))
        batch_size = max(1, limits.memory // (_BYTES_PER_ENTRY * gram.size * n_clusters))
        batches = (initial_labels[i : i + batch_size] for i in range(0, self.n_init, batch_size))
        solutions = (run_lloyd(gram, batch, diagonal, n_clusters, limits) for batch in batches)
        best = max(solutions, key=lambda solution: solution.score)

        order = sort_clusters_by_first_row(best.labels, n_clusters)
        self.labels_ = np.argsort(order)[best.labels]
        self.n_iter_ = best.n_iter
        # The model's outputs are φ(x)·c − ‖c‖²/2, which is largest for the nearest center c.
        indicators = np.eye(n_clusters)[self.labels_]
        coef = indicators / np.maximum(indicators.sum(axis=0), 1)
        self.model_ = space.build_dense_model(coef, -best.squared_norms[order] / 2)
        self.inertia_ = max(diagonal.sum() - best.score, 0.0)
        self.optimality_gap_ = best.moving_fraction
        if best.moving_fraction:
            warnings.warn(
                f"Labels were still changing at max_iter={self.max_iter}. Raise max_iter, or use a "
                "positive definite kernel.",
                ConvergenceWarning,
                stacklevel=4,
            )

    @dispatch_rowwise
    def predict(self, X: Input) -> Array:
        """Return the index of the cluster whose mean is nearest to each row of `X`."""
        return self._compute_outputs(X, lambda scores: scores.argmax(axis=1))
