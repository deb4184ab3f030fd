"""Laplacian eigenmaps."""

import warnings
from typing import ClassVar

import numpy as np

from mercer.backends.arrays import Array, Input, Samples
from mercer.backends.dataset import Dataset
from mercer.base.context import FitContext
from mercer.base.estimator import Transformer
from mercer.base.parameters import Capabilities, Count, declare_parameters
from mercer.manifold.base import GraphEstimator
from mercer.solvers.spectral.laplacian import compute_component_spectra

_RESIDUAL_TOL = 1e-6  # of an eigenvector; a larger residual gives a ConvergenceWarning
_MIN_EIGENVALUE = 1e-9  # of the random walk; a smaller one cannot be inverted to extend its vector
_COMPONENT_SPACING = 1  # between components along the first axis, in standard deviations


@declare_parameters
class LaplacianEigenmaps(Transformer, GraphEstimator, stored_as="LaplacianEigenmaps"):
    """min Σᵢⱼ Wᵢⱼ ‖zᵢ − zⱼ‖² with ZᵀDZ ∝ I: an embedding that keeps neighbors together.

    W joins nearest neighbors with weights exp(−d²/t). With the RBF kernel d is Euclidean, and t is
    1 / gamma if that is given, or else follows the local spacing. With another kernel, d is the
    distance in its feature space. With "precomputed", X is W itself, dense or sparse.

    Each connected component is embedded separately, and they are placed side by side along the
    first axis. A new point gets the weighted mean of its neighbors, scaled by 1 / (1 − λ).

    Parameters
    ----------
    n_components : int, default=2
        The dimension of the embedding.
    n_neighbors : int, default=10
        The number of neighbors of each sample.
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
    embedding_ : ndarray of shape (n_samples, n_components)
        Z, of unit variance in each connected component, weighted by degree.
    eigenvalues_ : ndarray of shape (n_components,)
        λ in (D − W) z = λ D z, for the largest connected component.
    affinity_matrix_ : sparse array
        W, over the distinct samples.
    n_connected_components_ : int
        The number of connected components of the graph.
    optimality_gap_ : float
        The largest residual of an eigenvector, in float64.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import LaplacianEigenmaps
    >>> t = np.linspace(3, 12, 100)
    >>> spiral = np.c_[t * np.cos(t), t * np.sin(t)]
    >>> z = LaplacianEigenmaps(1, n_neighbors=4).fit_transform(spiral)[:, 0]
    >>> print(abs(np.corrcoef(z, t)[0, 1]).round(1))  # it unrolls the spiral
    1.0
    """

    n_components: Count = 2
    n_neighbors: Count = 10

    approximation: ClassVar[None] = None  # type: ignore[misc]
    capabilities = Capabilities(min_samples=2)

    def _wrap_training_samples(self, X: Samples) -> Samples:
        """Return `X` unchanged, as a precomputed `X` is the graph itself and not a Gram matrix."""
        return X

    def _fit(self, data: Dataset, context: FitContext) -> None:
        """Embed each connected component of the neighbor graph of `data` separately."""
        W, row_nodes = self._build_graph(data, self.n_neighbors)
        n_nodes = W.shape[0]
        spectra = compute_component_spectra(W, self.n_components + 1)
        embedding = self._node_embedding = np.zeros((n_nodes, self.n_components))
        extension = self._extension_values = np.zeros((n_nodes, self.n_components))
        self._component_labels = np.zeros(n_nodes, np.intp)
        degrees = W.sum(axis=1)
        next_position = 0.0  # where the next component starts on the first axis
        for label, (nodes, values, vectors, _) in enumerate(spectra):
            Z = vectors[:, 1:] * np.sqrt(degrees[nodes].sum())  # the first vector is constant
            divisors = np.where(np.abs(values[1:]) > _MIN_EIGENVALUE, values[1:], np.inf)
            embedding[nodes, : Z.shape[1]] = Z
            extension[nodes, : Z.shape[1]] = Z / divisors
            self._component_labels[nodes] = label
            shift = next_position - embedding[nodes, 0].min() if label else 0.0
            embedding[nodes, 0] += shift
            extension[nodes, 0] += shift
            next_position = embedding[nodes, 0].max() + _COMPONENT_SPACING
        self.embedding_ = embedding[row_nodes]
        self.affinity_matrix_ = W
        self._n_features_out = self.n_components
        self.eigenvalues_ = 1 - spectra[0].values[1:]
        self.n_connected_components_ = len(spectra)
        if len(spectra) > 1:
            warnings.warn(
                f"The graph has {len(spectra)} connected components. Each is embedded separately, "
                f"so distances between them are arbitrary. Raise n_neighbors={self.n_neighbors} to "
                "connect them.",
                stacklevel=4,
            )
        gap = np.max([spectrum.gap for spectrum in spectra])
        self._check_convergence(gap, context.build_limits(_RESIDUAL_TOL), 0, "or raise n_neighbors")

    def fit_transform(self, X: Input, y: Input | None = None) -> Array:
        """Embed the rows of `X`, and return a copy of `embedding_`. `y` is ignored."""
        return np.array(self.fit(X).embedding_)

    def _transform(self, X: Input) -> Array:
        return self._embed_samples(X)
