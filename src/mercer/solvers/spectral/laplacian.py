"""The leading eigenpairs of the random walk on a graph: W v = μ D v, where D holds the degrees."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import LinearOperator, eigsh, splu

from mercer.backends.arrays import Array, Index, SparseMatrix
from mercer.backends.runtime.threads import raise_if_canceled, run_interruptibly
from mercer.linalg.eigen import eigh
from mercer.solvers.spectral.eigen import get_column_signs

_LANCZOS_TOL = 1e-9
_SHIFT = 1 + 1e-10  # of shift-invert mode: just above the largest eigenvalue, which is 1
_MIN_LANCZOS_NODES = 1000  # with fewer, a sparse LU is cheap whatever its fill-in


class ComponentSpectrum(NamedTuple):
    """The leading eigenpairs of one connected component.

    Attributes
    ----------
    nodes : ndarray of shape (n_nodes,)
        The indices of its nodes in the graph.
    values : ndarray of shape (n_pairs,)
        μ, decreasing from 1.
    vectors : ndarray of shape (n_nodes, n_pairs)
        v, with vᵀDv = 1.
    gap : float
        The largest residual.
    """

    nodes: Index
    values: Array
    vectors: Array
    gap: float


def compute_component_spectra(W: SparseMatrix, n_pairs: int) -> list[ComponentSpectrum]:
    """Return up to `n_pairs` leading eigenpairs of the random walk on each connected component.

    `W` is the graph's symmetric affinity matrix. The component with the most nodes comes first.
    """
    n_components, labels = csgraph.connected_components(W, connection="strong")  # W is symmetric
    components = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    components.sort(key=lambda nodes: (-len(nodes), nodes[0]))
    return [
        _solve_component(W if n_components == 1 else W[nodes][:, nodes], nodes, n_pairs)
        for nodes in components
    ]


def _solve_component(W: SparseMatrix, nodes: Index, n_pairs: int) -> ComponentSpectrum:
    """Return up to `n_pairs` leading eigenpairs of W v = μ D v, where D holds the degrees.

    `W` is the affinity matrix of one connected component, and `nodes` its indices in the graph.
    """
    n = len(nodes)
    if n == 1:
        return ComponentSpectrum(nodes, np.ones(1), np.ones((1, 1)), 0.0)
    scale = W.sum(axis=1) ** -0.5
    S = W.copy()  # D^−½ W D^−½, which is symmetric and has the same eigenvalues
    S.data *= np.repeat(scale, np.diff(S.indptr)) * scale[S.indices]
    if n <= 100 + 5 * n_pairs:
        U = eigh(S.toarray())[1][:, -n_pairs:]
    elif _prefers_shift_invert(W):
        U = _run_shift_invert(S, 1 / scale / np.linalg.norm(1 / scale), n_pairs)
    else:
        U = _run_lanczos(S.__matmul__, n, n_pairs, min(n, 2 * n_pairs + 30), "LA")
    U = U[:, ::-1]
    product = S @ U
    values = np.einsum("ij,ij->j", U, product)
    gap = float(np.linalg.norm(product - U * values, axis=0).max())
    V = U * scale[:, None]
    return ComponentSpectrum(nodes, values, V * get_column_signs(V), gap)


def _run_shift_invert(S: SparseMatrix, top_vector: Array, n_pairs: int) -> Array:
    """Return `n_pairs` leading eigenvectors of `S` in increasing order, by a sparse LU.

    `top_vector` is the known eigenvector of the eigenvalue 1. It is deflated, as it would dominate
    the others by ten orders of magnitude.
    """
    n = len(top_vector)
    shifted = _SHIFT * sparse.eye_array(n, format="csr") - S
    settings = {"relax": 1, "panel_size": 1, "options": {"SymmetricMode": True, "Equil": False}}
    lu = run_interruptibly(lambda: splu(shifted.T, "MMD_AT_PLUS_A", 0.0, **settings), 1e4 * n)

    def apply_inverse(v: Array) -> Array:
        """Solve the shifted system for `v`, in the orthogonal complement of `top_vector`."""
        v = lu.solve(v - top_vector * (top_vector @ v))
        return np.asarray(v - top_vector * (top_vector @ v))

    U = _run_lanczos(apply_inverse, n, max(n_pairs - 1, 1), 2 * n_pairs + 6, "LM")
    return np.asarray(np.c_[U, top_vector][:, -n_pairs:])


def _run_lanczos(
    matvec: Callable[[Array], Array],
    size: int,
    n_pairs: int,
    basis_size: int,
    which: Literal["LA", "LM"],
) -> Array:
    """Return `n_pairs` eigenvectors of the symmetric operator `matvec` of order `size`, by ARPACK.

    `basis_size` and `which` are ``ncv`` and ``which`` of ``scipy.sparse.linalg.eigsh``.
    """

    def matvec_with_checkpoint(v: Array) -> Array:
        raise_if_canceled()  # this may be a search's worker thread, which receives no signals
        return matvec(v)

    operator = LinearOperator((size, size), matvec_with_checkpoint, dtype=float)
    start = np.random.default_rng(0).normal(size=size)
    _, vectors = eigsh(operator, n_pairs, which=which, v0=start, ncv=basis_size, tol=_LANCZOS_TOL)
    return np.asarray(vectors)


def _prefers_shift_invert(W: SparseMatrix) -> bool:
    """Return whether the connected graph `W` is small, or has a large diameter for its size.

    With a large diameter, Lanczos converges slowly, but an LU factorization stays sparse.
    """
    order, parents = csgraph.breadth_first_order(W, 0)
    n = len(order)
    node = order[-1]
    depth = 0
    while node:
        node = parents[node]
        depth += 1
    return bool(depth > (1.5 if n <= 10_000 else 2.5) * n**0.25 or n < _MIN_LANCZOS_NODES)
