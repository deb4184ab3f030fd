"""Gram matrices over labeled and unlabeled rows together, for ``kernel="precomputed"``."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from mercer.backends.arrays import Array, Input, Samples
from mercer.backends.runtime.memory import check_memory
from mercer.kernels.parameters import check_integer, check_positive
from mercer.kernels.samples import to_dense, validate_vectors
from mercer.linalg.cholesky import Cholesky
from mercer.linalg.eigen import eigh
from mercer.linalg.products import dot
from mercer.manifold.base import check_affinity
from mercer.manifold.neighbors import NeighborIndex


def neighbor_graph(X: Input, n_neighbors: int = 10) -> sparse.csr_array:
    """Build the graph with weights Wᵢⱼ = exp(−‖xᵢ − xⱼ‖² / tᵢⱼ) between nearest neighbors.

    tᵢⱼ is the larger of the two samples' squared distances to their farthest neighbor.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features)
        The samples.
    n_neighbors : int, default=10
        The number of neighbors of each sample.

    Returns
    -------
    sparse array of shape (n_samples, n_samples)

    Examples
    --------
    >>> from mercer import neighbor_graph
    >>> W = neighbor_graph([[0.0], [1.0], [3.0]], n_neighbors=1)
    >>> (W.toarray() > 0).astype(int)
    array([[0, 1, 0],
           [1, 0, 1],
           [0, 1, 0]])
    """
    samples = validate_vectors(X)
    n_neighbors = check_integer(n_neighbors, "n_neighbors")
    return NeighborIndex.build_graph(samples, n_neighbors, kernel=None, gamma=None)[1]


def diffusion_kernel(W: Input, time: float = 10.0) -> Array:
    """Compute exp(−tL), for the normalized Laplacian L of a graph (Kondor and Lafferty 2002).

    Parameters
    ----------
    W : array-like or sparse matrix of shape (n_samples, n_samples)
        The weights of the edges, as from `neighbor_graph`.
    time : float, default=10.0
        t. Labels spread about √t edges.

    Returns
    -------
    ndarray of shape (n_samples, n_samples)

    Examples
    --------
    >>> from mercer import diffusion_kernel
    >>> diffusion_kernel([[0, 1], [1, 0]], time=0.5).round(2)
    array([[0.68, 0.32],
           [0.32, 0.68]])
    """
    time = check_positive(time, "time")
    return _apply_to_spectrum(_build_laplacian(W), lambda values: np.exp(-time * values))


def regularized_laplacian_kernel(W: Input, beta: float = 100.0) -> Array:
    """Compute (I + βL)⁻¹, for the normalized Laplacian L of a graph (Smola and Kondor 2003).

    Parameters
    ----------
    W : array-like or sparse matrix of shape (n_samples, n_samples)
        The weights of the edges, as from `neighbor_graph`.
    beta : float, default=100.0
        β. Labels spread about √β edges.

    Returns
    -------
    ndarray of shape (n_samples, n_samples)

    Examples
    --------
    >>> from mercer import regularized_laplacian_kernel
    >>> regularized_laplacian_kernel([[0, 1], [1, 0]], beta=2).round(2)
    array([[0.6, 0.4],
           [0.4, 0.6]])
    """
    A = check_positive(beta, "beta") * _build_laplacian(W)
    A.flat[:: len(A) + 1] += 1
    lower = Cholesky(A).compute_inverse()
    return np.asarray(lower + np.tril(lower, -1).T)


def repair_kernel(S: Input, method: str = "clip") -> Array:
    """Make a positive semi-definite matrix from the symmetric part of a similarity matrix.

    Parameters
    ----------
    S : array-like of shape (n_samples, n_samples)
        The similarities.
    method : {"clip", "flip", "shift"}, default="clip"
        Negative eigenvalues become zero, which gives the nearest such matrix; change their sign; or
        are shifted up to zero along with all the others, which changes only the diagonal.

    Returns
    -------
    ndarray of shape (n_samples, n_samples)

    Examples
    --------
    >>> from mercer import repair_kernel
    >>> repair_kernel([[1, 2], [2, 1]]).round(2)  # the eigenvalues 3 and −1 become 3 and 0
    array([[1.5, 1.5],
           [1.5, 1.5]])
    """
    repairs: dict[str, Callable[[Array], Array]] = {
        "clip": lambda values: np.maximum(values, 0),
        "flip": np.abs,
        "shift": lambda values: values - min(values[0], 0),
    }
    matrix = validate_vectors(S, "S")
    if matrix.shape[0] != matrix.shape[1] or method not in repairs:
        raise ValueError(
            f"S must be square, and method one of {list(repairs)}; got S of shape {matrix.shape} "
            f"and method={method!r}."
        )
    return _apply_to_spectrum(_densify_matrix((matrix + matrix.T) / 2), repairs[method])


def _densify_matrix(matrix: Samples) -> Array:
    """Return the square `matrix` as a dense array, if memory allows its eigendecomposition."""
    n_rows = matrix.shape[0]
    check_memory(40 * n_rows**2, f"A Gram matrix of {n_rows} rows", "Use LaplacianEigenmaps.")
    return np.ascontiguousarray(to_dense(matrix))


def _build_laplacian(W: Input) -> Array:
    """Validate the affinity matrix `W`, and return its dense normalized Laplacian."""
    return _densify_matrix(csgraph.laplacian(check_affinity(validate_vectors(W, "W")), normed=True))


def _apply_to_spectrum(matrix: Array, function: Callable[[Array], Array]) -> Array:
    """Return the symmetric `matrix` with a nonnegative `function` applied to its eigenvalues."""
    values, vectors = eigh(matrix)
    vectors *= np.sqrt(function(values))
    return dot(vectors, vectors.T)
