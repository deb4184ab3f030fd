"""Spectral clustering."""

import dataclasses
from dataclasses import KW_ONLY
from numbers import Integral
from typing import Any, Literal

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from mercer.backends.arrays import Array, Index, Input, Samples
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.kernel_estimator import KernelLike
from mercer.base.parameters import Count, Integer, NonNegative, declare_parameters
from mercer.base.prediction import dispatch_rowwise
from mercer.base.space import Space
from mercer.cluster.base import Clusterer, sort_clusters_by_first_row
from mercer.gram.cached import add_tile_cache
from mercer.manifold.base import GraphEstimator
from mercer.solvers.limits import Limits
from mercer.solvers.spectral.assignment import (
    assign_to_centers,
    find_kmeans_centers,
    find_orthogonal_centers,
)
from mercer.solvers.spectral.clustering import (
    compute_normalized_eigenpairs,
    compute_participation,
    select_eigenvectors,
)
from mercer.solvers.spectral.eigen import Eigenpairs
from mercer.solvers.spectral.laplacian import ComponentSpectrum, compute_component_spectra

type _NeighborAffinity = Literal["nearest_neighbors", "precomputed_nearest_neighbors"]

_DEFAULT_N_NEIGHBORS = 10  # as in scikit-learn
_DEFAULT_EIGEN_TOL = 1e-5
# The values of (kernel, n_neighbors) that do not conflict with a kernel given as `affinity`.
_DEFAULT_GRAPH_SETTINGS = ("rbf", "auto"), ("rbf", None), ("rbf", _DEFAULT_N_NEIGHBORS)


@declare_parameters
class SpectralClustering(Clusterer, GraphEstimator, stored_as="SpectralClustering"):
    """k-means on the directions of the leading eigenvectors of D^−½ W D^−½ (Ng, Jordan, Weiss).

    Eigenvectors that are localized on a few outliers are skipped, if others give a better cut.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    n_neighbors : int, None or "auto", default="auto"
        W is the neighbor graph of `LaplacianEigenmaps`; with None, it is the Gram matrix. "auto"
        is 10 neighbors, unless a kernel, a gamma or an approximation is given.
    affinity : str or callable, optional
        scikit-learn's form of that choice: "nearest_neighbors", or else a `kernel` whose Gram
        matrix is W.
    n_components : int, optional
        The number of eigenvectors, if not `n_clusters`. The first separates no samples, so at
        least two are used.
    assign_labels : {"kmeans", "discretize", "cluster_qr"}, default="kmeans"
        How eigenvectors become clusters. The last two find orthogonal axes, by rotation (Yu and
        Shi 2003) or by a pivoted QR (Damle, Minden and Ying 2019).
    n_init : int, default=1
        The number of k-means initializations: one from that QR, and the rest from k-means++.
    eigen_tol : float or "auto", default="auto"
        The residual allowed in an eigenvector; "auto" and 0 stand for 1e-5.
    kernel_params : dict, optional
        gamma, degree and coef0 for a kernel given by name, or keyword arguments for a callable.
    eigen_solver, n_jobs
        As in scikit-learn, where they change only the time. They have no effect.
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
    kernel_ : Kernel
        The kernel, with its scale filled in.
    optimality_gap_ : float
        The largest residual of an eigenvector, in float64.

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> from mercer import SpectralClustering
    >>> X, y = make_circles(100, factor=0.3, noise=0.03, random_state=0)
    >>> from sklearn.metrics import adjusted_rand_score
    >>> adjusted_rand_score(y, SpectralClustering(2, random_state=0).fit_predict(X))
    1.0
    """

    _: KW_ONLY
    n_neighbors: Count | Literal["auto"] | None = "auto"
    affinity: KernelLike | _NeighborAffinity | None = None
    n_components: Count | None = None
    assign_labels: Literal["kmeans", "discretize", "cluster_qr"] = "kmeans"
    n_init: Count = 1
    eigen_tol: NonNegative | Literal["auto"] = "auto"
    kernel_params: dict[str, Any] | None = None
    eigen_solver: Literal["arpack", "lobpcg", "amg"] | None = None
    n_jobs: Integer | None = None

    stored_state = {"_centers": "cluster centres", "_uses_graph": "on graph"}

    @property
    def _input_kernel(self) -> Any:
        """The kernel, or its name, that decides whether X holds numbers, strings or graphs."""
        return self.affinity if self._is_affinity_kernel() else self.kernel

    def _is_affinity_kernel(self) -> bool:
        """Return whether `affinity` is set, and names a kernel and not a neighbor graph."""
        return self.affinity is not None and not str(self.affinity).endswith("nearest_neighbors")

    def _read_dataset(self, X: Input, y: Input | None, sample_weight: Input | None) -> Dataset:
        """Reject unsupported uses of `affinity`, then validate and return the training rows."""
        if str(self.affinity) == "precomputed_nearest_neighbors":
            raise ValueError(
                "affinity='precomputed_nearest_neighbors' is not supported. For distances, pass "
                "sklearn.neighbors.kneighbors_graph(X, n_neighbors, metric='precomputed') as X, "
                "with affinity='precomputed'."
            )
        graph_settings = self.kernel, self.n_neighbors
        if self._is_affinity_kernel() and graph_settings not in _DEFAULT_GRAPH_SETTINGS:
            raise ValueError(
                f"affinity={self.affinity!r} makes W a Gram matrix, so kernel={self.kernel!r} and "
                f"n_neighbors={self.n_neighbors!r} would be ignored. Omit those, or affinity."
            )
        return super()._read_dataset(X, y, sample_weight)

    def _resolve_n_neighbors(self, X: Samples) -> int | None:
        """Return the number of neighbors in the graph of `X`, or None if W is the Gram matrix."""
        if self.affinity is not None and not self._is_affinity_kernel():
            if isinstance(self.n_neighbors, Integral):
                return self.n_neighbors
            return _DEFAULT_N_NEIGHBORS
        if self.affinity is None and not isinstance(self.n_neighbors, str):
            return self.n_neighbors
        options = self.affinity, self.kernel_params, self.approximation
        has_kernel = (self.kernel, str(self.gamma), *options) != ("rbf", "scale", None, None, None)
        if has_kernel and not (self._is_precomputed and sparse.issparse(X)):
            return None
        return _DEFAULT_N_NEIGHBORS

    def _wrap_training_samples(self, X: Samples) -> Samples:
        """Return `X` as is for a neighbor graph, and otherwise wrap a precomputed Gram matrix."""
        return X if self._resolve_n_neighbors(X) else super()._wrap_training_samples(X)

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Embed `data` by eigenvectors of its graph or Gram matrix, and cluster the embedding."""
        tol = 0 if isinstance(self.eigen_tol, str) else self.eigen_tol
        limits = context.build_limits(tol or _DEFAULT_EIGEN_TOL)
        n_neighbors = self._resolve_n_neighbors(data.X)
        if n_neighbors and self.approximation is not None:
            raise ValueError(
                f"A neighbor graph takes no approximation; got n_neighbors={n_neighbors} and "
                f"approximation={self.approximation!r}. Set n_neighbors=None."
            )
        self._uses_graph = bool(n_neighbors)
        if n_neighbors:
            embedding, gap = self._embed_graph(data, n_neighbors)
        else:
            space = self._build_space(data, context, centered=False)
            embedding, gap = self._embed_gram(space, limits)
        centers = self._find_centers(embedding)
        order = sort_clusters_by_first_row(assign_to_centers(embedding, centers), len(centers))
        self._centers = centers[order]
        self.labels_ = assign_to_centers(embedding, self._centers)
        self._check_convergence(gap, limits, 0, "or widen the kernel")

    def _find_centers(self, embedding: Array) -> Array:
        """Return the cluster centers for the normalized rows of `embedding`, by `assign_labels`."""
        if self.assign_labels != "kmeans":
            return find_orthogonal_centers(embedding, rotate=self.assign_labels == "discretize")
        n_clusters = embedding.shape[1] if self.n_components is None else self.n_clusters
        return find_kmeans_centers(embedding, n_clusters, self.n_init, self.random_state)

    def _resolve_n_components(self) -> int:
        """Return the number of eigenvectors in the embedding."""
        if self.assign_labels != "kmeans" and self.n_components not in (None, self.n_clusters):
            raise ValueError(
                f"assign_labels={self.assign_labels!r} needs n_components to be "
                f"n_clusters={self.n_clusters}; got n_components={self.n_components}."
            )
        return max(self.n_components, 2) if self.n_components else self.n_clusters

    def _embed_gram(self, space: Space, limits: Limits) -> tuple[Array, float]:
        """Return the spectral embedding for W = ``space.gram``, and its largest residual.

        This also sets ``model_``, the Nyström extension of the embedding to new samples. `limits`
        holds the eigensolver's tolerance and memory limit.
        """
        gram = add_tile_cache(space.gram, limits.memory * 3 // 4)
        degrees = gram @ np.ones(gram.size)
        if self.approximation_ is None and degrees.min() < 0:
            raise ValueError(
                "Negative values in data: spectral clustering needs affinities, but a row of this "
                f"kernel sums to {degrees.min():g}. Use an RBF kernel, or set n_neighbors."
            )
        results: list[tuple[Eigenpairs, Array]] = []  # of each solve; the last is the one in use

        def solve_eigenproblem(n_pairs: int) -> Array:
            """Store `n_pairs` eigenpairs, and return each vector's effective support size."""
            results.append(compute_normalized_eigenpairs(gram, min(n_pairs, gram.size), limits))
            return compute_participation(results[-1][0].vectors)

        def build_embedding(ranks: Index) -> Array:
            """Return the last solve's eigenvectors at the indices `ranks`, as columns."""
            pairs = results[-1][0]
            return np.asarray((pairs.vectors * (pairs.values > 0))[:, ranks])

        n_components = self._resolve_n_components()
        ranks = select_eigenvectors(
            n_components, degrees, gram.__matmul__, solve_eigenproblem, build_embedding
        )
        pairs, scale = results[-1]
        inverse_values = 1 / np.where(pairs.values > 0, pairs.values, np.inf)[ranks]
        weights = None if pairs.weights is None else pairs.weights[:, ranks] * inverse_values
        # The degree of a new sample would only scale its row, and only directions count.
        coef = pairs.vectors[:, ranks] * scale[:, None] * inverse_values
        self.model_ = space.build_dense_model(coef, np.zeros(len(ranks)), weights)
        return build_embedding(ranks), pairs.gap

    def _embed_graph(self, data: Dataset, n_neighbors: int) -> tuple[Array, float]:
        """Return the spectral embedding of the `n_neighbors` graph, and its largest residual.

        This also sets the attributes of `GraphEstimator`, which extend it to new samples.
        """
        W, nodes = self._build_graph(data, n_neighbors)
        n_nodes = W.shape[0]
        spectra = list[ComponentSpectrum]()
        # The eigenpairs of all components by rank, each as a component and a column of its vectors.
        ranked = list[tuple[ComponentSpectrum, int]]()

        def solve_eigenproblem(n_pairs: int) -> Array:
            """Store `n_pairs` eigenpairs per component; return their effective support sizes."""
            spectra[:] = compute_component_spectra(W, n_pairs)
            ranked[:] = [(spectrum, j) for spectrum in spectra for j in range(len(spectrum.values))]
            # The constant eigenvectors come first, in the order of their components' sizes.
            ranked.sort(key=lambda pair: -pair[0].values[pair[1]] if pair[1] else -np.inf)
            return np.array(
                [compute_participation(spectrum.vectors[:, j]) for spectrum, j in ranked]
            )

        def build_embedding(ranks: Index) -> Array:
            """Store and return the node embedding whose columns are the eigenvectors `ranks`."""
            embedding = self._node_embedding = np.zeros((n_nodes, len(ranks)))
            extension = self._extension_values = np.zeros((n_nodes, len(ranks)))
            for column, (spectrum, j) in enumerate(ranked[rank] for rank in ranks):
                vector = spectrum.vectors[:, j]
                embedding[spectrum.nodes, column] = vector
                extension[spectrum.nodes, column] = vector / max(spectrum.values[j], 1e-9)
            self._attach_components(
                [spectrum.nodes for spectrum in spectra if not embedding[spectrum.nodes].any()]
            )
            return embedding

        n_components = min(self._resolve_n_components(), n_nodes)
        ranks = select_eigenvectors(
            n_components, W.sum(axis=1), W.__matmul__, solve_eigenproblem, build_embedding
        )
        embedding = build_embedding(ranks)
        self._component_labels = np.zeros(n_nodes, np.intp)
        for label, spectrum in enumerate(spectra):
            self._component_labels[spectrum.nodes] = label
        return embedding[nodes], np.max([spectrum.gap for spectrum in spectra])

    def _attach_components(self, components: list[Index]) -> None:
        """Give `components`, which have no eigenvector, the embedding of the nearest embedded node.

        Each is an array of node indices. A precomputed affinity has no distances, so with one the
        first embedded node is used.
        """
        if not components:
            return
        embedded = np.flatnonzero(self._node_embedding.any(axis=1))
        index = self._neighbor_index
        embedded_index = index and dataclasses.replace(index, samples=index.samples[embedded])
        for nodes in components:
            nearest = embedded[0]
            if index and embedded_index:
                squared_distances, neighbors = embedded_index.find_nearest(index.samples[nodes], 1)
                nearest = embedded[neighbors[squared_distances.argmin(), 0]]
            self._node_embedding[nodes] = self._node_embedding[nearest]
            self._extension_values[nodes] = self._node_embedding[nearest]

    @dispatch_rowwise
    def predict(self, X: Input) -> Array:
        """Return the cluster of each row of `X`, by extending the eigenvectors to it."""
        check_is_fitted(self)
        embed_samples = self._embed_samples if self._uses_graph else self._compute_outputs
        return embed_samples(X, lambda embedding: assign_to_centers(embedding, self._centers))
