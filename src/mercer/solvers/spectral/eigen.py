"""The leading eigenpairs of a Gram matrix: by LAPACK if it is small, else by block Davidson."""

import math
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.backends.runtime import costs
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.device import to_numpy
from mercer.backends.runtime.memory import check_memory
from mercer.backends.runtime.progress import compute_progress_fraction
from mercer.gram.base import FactoredGram, Gram
from mercer.gram.examples import Examples
from mercer.linalg.eigen import eigh, svd
from mercer.linalg.pivoted_cholesky import PivotedCholesky
from mercer.linalg.products import dot
from mercer.solvers.limits import Limits
from mercer.solvers.primal.normal_equations import compute_examples_root

_EPS = float(np.finfo(np.float64).eps)
_MAX_BASIS_BLOCKS = 10  # the size of the Davidson basis at which it is restarted
_RESTART_BLOCKS = 4  # the Ritz vectors that a restart retains
_MAX_PASSES = 1000  # over the matrix
_TIE_TOLERANCE = 1e-5  # relative; entries closer in magnitude may differ only by solver error


class Eigenpairs(NamedTuple):
    """The leading eigenpairs of a matrix K.

    Attributes
    ----------
    values : ndarray of shape (n_components,)
        In decreasing order. Those that are negative or within rounding error are zero.
    vectors : ndarray of shape (n_samples, n_components)
        Of unit length.
    gap : float
        The largest ‖Kv − λv‖ / λ₁.
    n_iter : int
        The number of passes over K.
    weights : ndarray of shape (rank, n_components), or None
        Zᵀv, if K = Z Zᵀ was solved through Z.
    trace : float or None
        The trace of K, if it was a by-product.
    """

    values: Array
    vectors: Array
    gap: float
    n_iter: int
    weights: Array | None = None
    trace: float | None = None


def compute_leading_eigenpairs(
    gram: Gram, n_components: int, uncentered_trace: float, limits: Limits
) -> Eigenpairs:
    """Return the `n_components` largest eigenpairs of `gram`, or fewer if its factor is narrower.

    `uncentered_trace` is the trace of the matrix before any centering, which sets the level of
    rounding error. The entry of largest magnitude in each vector is positive.

    `limits` holds the tolerance and the memory and iteration limits of the iterative solver.
    """
    n = gram.size
    noise_level = 4 * _EPS * uncentered_trace
    block_size = n_components + max(4, n_components // 4)
    if isinstance(gram, FactoredGram) and (gram.streamed or gram.rank <= 10 * block_size):
        return _solve_on_features(gram, n_components, uncentered_trace)
    if n <= costs.DENSE_EIGEN_MAX_ROWS + _MAX_BASIS_BLOCKS * block_size:
        check_memory(
            24 * n * n, f"Finding {n_components} components of {n} rows", "Lower n_components."
        )
        log_route("%d eigenpairs of %d rows: LAPACK", n_components, n)
        pairs = _solve_dense(gram, n_components, noise_level)
    else:
        log_route("%d eigenpairs of %d rows: block Davidson", n_components, n)
        pairs = _run_davidson(gram, n_components, block_size, noise_level, limits)
    return pairs._replace(vectors=pairs.vectors * get_column_signs(pairs.vectors))


def get_column_signs(V: Array) -> Array:
    """Return the sign of the entry of largest magnitude in each column of `V`, as ±1."""
    return np.where(_find_dominant_entries(V) < 0, -1.0, 1.0)


def _find_dominant_entries(V: Array) -> Array:
    """Return the entry of largest magnitude in each column of `V`; among near ties, the first."""
    magnitudes = np.abs(V)
    rows = (magnitudes >= (1 - _TIE_TOLERANCE) * magnitudes.max(axis=0)).argmax(axis=0)
    return np.asarray(V[rows, np.arange(V.shape[1])])


def _certify_eigenpairs(
    values: Array, vectors: Array, product: Array, noise_level: float, n_iter: int
) -> Eigenpairs:
    """Return `Eigenpairs` with their residual, given the float64 `product` K @ vectors.

    `values` that do not exceed `noise_level` are set to zero.

    `n_iter`, the number of passes over K so far, is stored in the result.
    """
    residual = np.linalg.norm(product - vectors * values, axis=0).max()
    gap = float(residual / (values[0] if values[0] > noise_level else np.inf))  # NaN propagates
    return Eigenpairs(np.where(values > noise_level, values, 0.0), vectors, gap, n_iter)


def compute_principal_axes(
    examples: Examples, n_components: int, uncentered_trace: float, origin: Array | None = None
) -> tuple[Array, Array, float, float]:
    """Compute the leading singular vectors of Z − origin, from the R of its QR factorization.

    Parameters
    ----------
    examples : Examples
        The rows of the factor Z, in memory or on Dask.
    n_components : int
    uncentered_trace : float
        The squared norm of the features before any centering, which sets the rounding error.
    origin : ndarray of shape (rank,), optional
        The point that is subtracted from each row.

    Returns
    -------
    singular_values : ndarray of shape (n_components,)
        Those within rounding error are zero, and so are their axes.
    axes : ndarray of shape (rank, n_components)
        On each axis, the sample coordinate of largest magnitude is positive.
    gap : float
        The largest residual of an axis, relative to the largest eigenvalue.
    trace : float
        The sum of all squared singular values.
    """
    rank = examples.rank
    log_route("principal axes of %d × %d features", examples.size, rank)
    R = compute_examples_root(
        examples,
        lambda partition: (partition.w, np.empty((len(partition.w), 0))),
        np.zeros(rank),
        origin=origin,
    )
    _, s, Vt = svd(R)
    noise_level = max(s[0], math.sqrt(uncentered_trace)) * _EPS * max(examples.size, rank)
    trace = float(s @ s)
    s = np.where(s > noise_level, s, 0)[:n_components]
    axes = Vt[:n_components].T * (s > 0)
    center = np.zeros(rank) if origin is None else origin

    def multiply_partition(partition: Dataset) -> tuple[Array, Array]:
        """Return the partition's scatter matrix times `axes`, and its dominant coordinates."""
        rows = partition.X.get_all_indices()
        coordinates = partition.X.apply_factor(axes, rows) - center @ axes
        product = partition.X.apply_factor_transpose(coordinates, rows) - np.outer(
            center, coordinates.sum(axis=0)
        )
        return product, _find_dominant_entries(coordinates)

    def merge_results(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        """Combine two partitions' results: add the products, and keep the dominant coordinates."""
        return left[0] + right[0], _find_dominant_entries(np.vstack([left[1], right[1]]))

    product, dominant_coordinates = examples.reduce(multiply_partition, merge_results)
    gap = np.linalg.norm(product - axes * s**2, axis=0).max() / (s[0] ** 2 or np.inf)
    return s, axes * get_column_signs(dominant_coordinates[None]), float(gap), trace


def _solve_on_features(
    gram: FactoredGram, n_components: int, uncentered_trace: float
) -> Eigenpairs:
    """Return `n_components` leading eigenpairs of `gram`, from the principal axes of its factor.

    `uncentered_trace` is the trace before any centering, which sets the level of rounding error.
    """
    s, axes, gap, trace = compute_principal_axes(
        Examples.from_gram(gram), n_components, uncentered_trace
    )
    vectors = gram.apply_factor(axes / np.where(s > 0, s, 1), gram.get_all_indices())
    return Eigenpairs(s**2, vectors, gap, 1, axes * s, trace)


def _solve_dense(gram: Gram, n_components: int, noise_level: float) -> Eigenpairs:
    """Return `n_components` leading eigenpairs by LAPACK. Values up to `noise_level` are zero."""
    K = gram.to_dense()
    values, vectors = eigh(K, n_components)
    values = values[::-1][:n_components]
    vectors = np.ascontiguousarray(vectors[:, ::-1][:, :n_components])
    return _certify_eigenpairs(values, vectors, dot(K, vectors), noise_level, 1)


def _decompose_descending(A: Array) -> tuple[Array, Array]:
    """Return the eigenvalues of the symmetric `A` in decreasing order, and its eigenvectors."""
    values, vectors = eigh(A)
    return values[::-1], vectors[:, ::-1]


class _LowRankSketch:
    """A pivoted Cholesky approximation FᵀF of `gram`, which starts and preconditions Davidson.

    `block_size` is the number of Ritz vectors, and `max_bytes` limits the rank. Vectors are rows.
    """

    def __init__(self, gram: Gram, block_size: int, max_bytes: int) -> None:
        """Approximate `gram` by pivoted Cholesky within `max_bytes`, and diagonalize the result.

        `block_size` is the number of Ritz vectors in the Davidson iteration.
        """
        n = gram.size
        self._block_size = block_size
        self._rng = np.random.default_rng(0)
        factor = PivotedCholesky(gram, np.ones(n), self._rng)
        factor.increase_rank(
            min(max(int(3 * math.sqrt(n)), 2 * block_size), n // 4, max_bytes // (32 * n))
        )
        self._F = factor.F
        values, rotation = _decompose_descending(to_numpy(dot(factor.F, factor.F.T)))
        is_significant = values > 1e-10 * values.max(initial=0)
        self._values = values[is_significant]
        # The eigenvectors of FᵀF are the rows of rotationᵀ F.
        self._rotation = rotation[:, is_significant] / np.sqrt(self._values)

    def build_initial_block(self) -> Array:
        """Return the sketch's leading eigenvectors as rows, with noise to cover every direction."""
        n = self._F.shape[1]
        X = self._rng.normal(size=(self._block_size, n)) / math.sqrt(n)
        n_known = min(self._block_size, len(self._values))
        eigenvectors = to_numpy(dot(self._rotation[:, :n_known].T, self._F))
        X[:n_known] = 1e-2 * X[:n_known] + eigenvectors
        return _orthonormalize_rows(X, X[:0])

    def precondition_residuals(self, R: Array, ritz_values: Array) -> Array:
        """Apply θ(θ − FᵀF)⁻¹ to each row of `R`, for its θ in `ritz_values`, and normalize it.

        Only the eigenvectors of FᵀF beyond the first `block_size` are amplified.
        """
        rotation = self._rotation[:, self._block_size :]
        values = self._values[self._block_size :]
        amplification = values / np.maximum(ritz_values[:, None] - values, 0.1 * values)
        coordinates = to_numpy(dot(R, self._F.T)) @ rotation
        R = R + to_numpy(dot((coordinates * amplification) @ rotation.T, self._F))
        return np.asarray(R / np.linalg.norm(R, axis=1, keepdims=True))


def _run_davidson(
    gram: Gram, n_components: int, block_size: int, noise_level: float, limits: Limits
) -> Eigenpairs:
    """Return `n_components` leading eigenpairs of `gram`, by the block Davidson method.

    The basis grows by the preconditioned residuals of `block_size` Ritz vectors, and no residual
    is driven below `noise_level`. Products are float32 until the residuals are as small as that
    allows. The Ritz vectors are then multiplied in float64, and later corrections are so small that
    float32 suffices for them again.

    `limits` holds the relative tolerance, the sketch's memory limit and the maximum pass count.
    """
    n = gram.size
    k = n_components
    gram_float32 = gram.to_float32()
    max_basis_size = _MAX_BASIS_BLOCKS * block_size
    check_memory(20 * max_basis_size * n, f"Finding {k} components", "Lower n_components.")
    V, KV = np.empty((2, max_basis_size, n))  # an orthonormal basis in rows, and K times it
    H = np.empty((0, 0))  # the lower triangle of V K Vᵀ
    basis_size = 0
    sketch = _LowRankSketch(gram, block_size, limits.memory)
    new_vectors = sketch.build_initial_block()
    is_float64_pass = False
    last_float64_ratio = np.inf
    n_iter = 0
    max_iter = min(limits.max_iter, _MAX_PASSES)
    while True:
        n_iter += 1
        start = basis_size
        basis_size += len(new_vectors)
        V[start:basis_size] = new_vectors
        KV[start:basis_size] = ((gram if is_float64_pass else gram_float32) @ new_vectors.T).T
        H = np.pad(H, (0, len(new_vectors)))
        H[start:] = dot(new_vectors, KV[:basis_size].T)  # older products may be the float64 ones
        values, rotation = _decompose_descending(H)
        leading = np.ascontiguousarray(rotation[:, :block_size].T)
        X = dot(leading, V[:basis_size])
        KX = dot(leading, KV[:basis_size])
        R = KX - values[:block_size, None] * X
        residuals = np.sqrt(np.einsum("ij,ij->i", R, R))

        # A vector's error is about its residual over its distance from the rest of the spectrum.
        separations = np.maximum(values[:k] - values[block_size - 1], 1e-2 * values[:k])
        min_residual = max(noise_level, 100 * _EPS * np.abs(values).max(), 1e-300)
        tolerances = np.maximum(limits.tol * separations, min_residual)
        error_ratio = float((residuals[:k] / tolerances).max())
        limits.report(compute_progress_fraction(1 / limits.tol, error_ratio, 1.0))
        if (is_float64_pass or gram_float32 is gram) and (error_ratio <= 1 or n_iter >= max_iter):
            return _certify_eigenpairs(values[:k], X[:k].T, KX[:k].T, noise_level, n_iter)
        if is_float64_pass:
            if error_ratio > last_float64_ratio / 10:  # float32's error prevents progress
                gram_float32 = gram
            last_float64_ratio = error_ratio

        # Float32 leaves a residual that no basis removes, and that is not orthogonal to this one.
        uses_float32 = gram_float32 is not gram
        float32_errors = np.linalg.norm(dot(R[:k], V[:basis_size].T), axis=1) * uses_float32
        can_improve = (residuals[:k] > np.maximum(0.7 * tolerances, 30 * float32_errors)).any()
        is_float32_done = not can_improve or n_iter >= max_iter
        is_float64_pass = uses_float32 and not is_float64_pass and is_float32_done
        if is_float64_pass:
            new_vectors = X
            basis_size = 0
            H = H[:0, :0]
            continue

        if basis_size + block_size > max_basis_size:  # restart from the leading Ritz vectors
            retained = np.ascontiguousarray(rotation[:, : _RESTART_BLOCKS * block_size].T)
            V[: len(retained)] = dot(retained, V[:basis_size])
            KV[: len(retained)] = dot(retained, KV[:basis_size])
            basis_size = len(retained)
            H = np.diag(values[:basis_size])
        is_active = np.r_[residuals[:k] > 0.3 * tolerances, residuals[k:] > tolerances.min()]
        corrections = sketch.precondition_residuals(R[is_active], values[:block_size][is_active])
        new_vectors = _orthonormalize_rows(corrections, V[:basis_size])


def _orthonormalize_rows(vectors: Array, basis: Array) -> Array:
    """Return orthonormal rows that span what the rows of `vectors` add to those of `basis`."""
    for _ in range(2):  # the second pass removes the rounding error of the first
        if len(basis):
            vectors = vectors - dot(dot(vectors, basis.T), basis)
        values, rotation = eigh(dot(vectors, vectors.T))
        is_significant = values > 1e-13 * values.max(initial=0)
        vectors = dot((rotation[:, is_significant] / np.sqrt(values[is_significant])).T, vectors)
    return vectors
