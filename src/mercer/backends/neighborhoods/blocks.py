"""Compiled loops over many small symmetric matrices, one for each neighborhood.

Neighborhoods are processed in groups of `LANES`. `members` has the shape (n_groups, size, LANES)
and lists the rows of each neighborhood. The last row is conditioned on the others, and −1 marks a
missing row. Matrices have the shape (n_groups, size (size + 1) / 2, LANES), and hold their lower
triangles packed row by row.
"""

import functools
from collections.abc import Callable

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.codegen.formula import trace_formula
from mercer.backends.codegen.microkernels import PANEL_BYTES, call_routine
from mercer.backends.codegen.pairings import KernelSpec, Pairing
from mercer.backends.neighborhoods.lanes import LANES, apply_formula, load, splat, store
from mercer.backends.runtime.jit import compile_variant, jit, jit_inline

#: The number of groups is a multiple of this, so that their matrices fill whole panels.
GROUP_MULTIPLE = 4
_CACHE_LINE_BYTES = 64
_MISSING_ROW_NOISE = 1e150  # a variance so large that the row has no influence
_MAXIMUM = trace_formula(np.maximum, 2).text  # type: ignore[union-attr]


def pack_lanes(members: Index) -> Index:
    """Regroup the row indices `members` (n_neighborhoods, size) as (n_groups, size, LANES).

    Each SIMD lane then holds one neighborhood. The last one is repeated to fill the groups.
    """
    n_padding = -len(members) % (GROUP_MULTIPLE * LANES)
    members = np.r_[members, members[-1:].repeat(n_padding, axis=0)].astype(np.int32, copy=False)
    return np.ascontiguousarray(members.reshape(-1, LANES, members.shape[1]).transpose(0, 2, 1))


def unpack_lanes(values: Array) -> Array:
    """Convert `values` from the shape (n_groups, ..., LANES) to (n_groups * LANES, ...)."""
    return np.moveaxis(values, -1, 1).reshape(-1, *values.shape[1:-1])


def allocate_matrices(members: Index) -> Array:
    """Return an uninitialized, cache-aligned packed lower triangle for each neighborhood.

    `members` has the neighborhoods' row indices, in the shape (n_groups, size, LANES).
    """
    n_groups, size, _ = members.shape
    buffer = np.empty(n_groups * size * (size + 1) // 2 * LANES + LANES)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES // 8
    return buffer[offset : offset - LANES].reshape(n_groups, -1, LANES)


@jit_inline
def _gather_samples(X: Array, members: Index, group: int, out: Array) -> None:
    """Copy the rows ``X[members[group]]`` to `out`, of shape (size, n_features, LANES)."""
    for i in range(members.shape[1]):
        for lane in range(LANES):
            row = np.uintp(max(members[group, i, lane], 0))
            for k in range(X.shape[1]):
                out[i, k, lane] = X[row, k]


@functools.cache
def _compile_pairing_loop(term: str) -> Callable[..., None]:
    """Compile the loop that computes Σₖ scaleₖ term(xₖ, yₖ) for the pairs in each neighborhood.

    `term` is a serialized formula, `TracedFormula.text`.
    """

    def fill_pairings(X: Array, members: Index, scale: Array, out: Array) -> None:
        """Write Σₖ scaleₖ term(xₖ, yₖ) to `out`, for the pairs in each neighborhood."""
        size = members.shape[1]
        n_features = X.shape[1]
        offset = 0
        samples = np.empty((size, n_features, LANES))
        for group in range(len(members)):
            _gather_samples(X, members, group, samples)
            for i in range(size):
                for j in range(i + 1):
                    total = splat(0.0)
                    for k in range(n_features):
                        x = load(samples, i * n_features + k)
                        y = load(samples, j * n_features + k)
                        total = total + splat(scale[k]) * apply_formula(term, x, y)
                    store(out, offset, total)
                    offset += 1

    return compile_variant(fill_pairings, term)


@functools.cache
def _compile_feature_sum_loop(term: str) -> Callable[..., None]:
    """Compile the loop that sums W V term(xₖ, yₖ) over neighborhood pairs, for each feature k.

    `term` is a serialized formula, `TracedFormula.text`.
    """

    def add_feature_sums(X: Array, members: Index, W: Array, V: Array, out: Array) -> None:
        """Add Σ W V term(xₖ, yₖ) to ``out[k]``, over the pairs in each neighborhood."""
        size = members.shape[1]
        n_features = X.shape[1]
        offset = 0
        samples = np.empty((size, n_features, LANES))
        row_weights = np.empty((size, LANES))
        for group in range(len(members)):
            _gather_samples(X, members, group, samples)
            for i in range(size):
                for j in range(i + 1):
                    store(row_weights, j, load(W, offset + j) * load(V, offset + j))
                offset += i + 1
                for k in range(n_features):
                    x = load(samples, i * n_features + k)
                    total = splat(0.0)
                    for j in range(i + 1):
                        y = load(samples, j * n_features + k)
                        total = total + load(row_weights, j) * apply_formula(term, x, y)
                    store(out, k, load(out, k) + total)

    return compile_variant(add_feature_sums, term)


def compute_pairings(pairing: Pairing, X: Array, members: Index, scale: Array) -> Array:
    """Return the matrices of Σₖ scaleₖ term(xₖ, yₖ), for the rows of `X` in each neighborhood.

    `pairing` supplies the term, and `members` (n_groups, size, LANES) the row indices. Each matrix
    is a packed lower triangle.
    """
    out = allocate_matrices(members)
    _compile_pairing_loop(pairing.trace_term(False))(X, members, scale, out)
    return out


def sum_by_feature(pairing: Pairing, X: Array, members: Index, W: Array, V: Array) -> Array:
    """Return Σ W V term(xₖ, yₖ) over the pairs in all neighborhoods, for each feature k of `X`.

    `pairing` supplies the term, and `members` (n_groups, size, LANES) the row indices. `W` and `V`
    are packed lower triangles, whose entrywise product weights the pairs.
    """
    out = np.zeros((X.shape[1], LANES))
    _compile_feature_sum_loop(pairing.trace_term(False))(X, members, W, V, out)
    return np.asarray(out.sum(axis=1))


def compile_profile(spec: KernelSpec) -> Callable[[Array], Array]:
    """Return a function that maps distances or dot products to values of the kernel `spec`.

    It overwrites its float64 argument, and returns it.
    """
    address, constants = spec.compile_profile(np.dtype(np.float64))

    def apply_profile(values: Array) -> Array:
        _call_profile(values, values.nbytes // PANEL_BYTES, address, constants)
        spec.apply_untraced_profile(values)
        return values

    return apply_profile


@jit
def _call_profile(values: Array, n_panels: int, address: int, constants: Array) -> None:
    """Run the compiled scalar function at `address` in place on `n_panels` vectors of `values`.

    `constants` are the constants of its formula.
    """
    call_routine(address, (values, n_panels, constants))


def solve_conditionals(K: Array, members: Index, noise: Array, Y: Array) -> tuple[Array, Array]:
    """Condition the last row of each neighborhood on the others, under A = K + diag(noise).

    Parameters
    ----------
    K : ndarray of shape (n_groups, size (size + 1) / 2, LANES)
        The kernel matrices. They are overwritten.
    members : ndarray of shape (n_groups, size, LANES)
        Indices into `noise` and `Y`.
    noise : ndarray of shape (n_samples,)
    Y : ndarray of shape (n_samples, n_columns)

    Returns
    -------
    variances : ndarray of shape (n_groups, LANES)
        The conditional variance of each last row.
    solutions : ndarray of shape (n_groups, n_columns + 1, size, LANES)
        For each column y of `Y`, A⁻¹y on the neighbors, followed by the last row's residual. The
        final vector is q, whose dot product with any column is that column's residual.
    """
    n_groups, size, _ = members.shape
    variances = np.empty((n_groups, LANES))
    solutions = np.empty((n_groups, Y.shape[1] + 1, size, LANES))
    _fill_conditionals(K, members, noise, Y, variances, solutions)
    return variances, solutions


@jit
def _fill_conditionals(
    K: Array, members: Index, noise: Array, Y: Array, variances: Array, solutions: Array
) -> None:
    """Condition the last row of each neighborhood on the others, by LDLᵀ of K + diag(noise).

    `K` holds packed lower triangles, and is overwritten. `members` indexes `noise` and the targets
    `Y`. The conditional `variances` and the `solutions` are outputs; see `solve_conditionals`.
    """
    size = members.shape[1]
    n_columns = Y.shape[1]
    row_noise, pivots, inverse_pivots = np.empty((3, size, LANES))
    last = size - 1
    zero = splat(0.0)
    one = splat(1.0)
    for group in range(len(members)):
        A = K[group]
        out = solutions[group]
        for i in range(size):
            for lane in range(LANES):
                row = members[group, i, lane]
                row_noise[i, lane] = noise[row] if row >= 0 else _MISSING_ROW_NOISE
                for column in range(n_columns):
                    out[column, i, lane] = Y[row, column]
        # Factor A = L D Lᵀ, a column at a time. No pivot can be less than its own row's noise.
        for j in range(size):
            pivot_row = j * (j + 1) // 2
            pivot = load(A, pivot_row + j) + load(row_noise, j)
            for k in range(j):
                entry = load(A, pivot_row + k)
                store(A, pivot_row + k, entry * load(inverse_pivots, k))
                pivot = pivot - entry * load(A, pivot_row + k)
            pivot = apply_formula(_MAXIMUM, pivot, load(row_noise, j))
            store(inverse_pivots, j, one / pivot)
            store(pivots, j, pivot)
            for i in range(j + 1, size, 2):  # two rows share each load of the pivot row
                first_row = i * (i + 1) // 2
                second_row = min(i + 1, last) * (min(i + 1, last) + 1) // 2
                first = load(A, first_row + j)
                second = load(A, second_row + j)
                for k in range(j):
                    entry = load(A, pivot_row + k)
                    first = first - entry * load(A, first_row + k)
                    second = second - entry * load(A, second_row + k)
                store(A, first_row + j, first)
                store(A, second_row + j, second)
        store(variances, group, load(pivots, last))
        for column in range(n_columns + 1):
            offset = column * size
            if column == n_columns:  # q starts from the last row of L
                for k in range(last):
                    store(out, offset + k, zero - load(A, last * size // 2 + k))
                store(out, offset + last, one)
            else:  # forward substitution
                for i in range(size):
                    total = load(out, offset + i)
                    for k in range(i):
                        total = total - load(A, i * (i + 1) // 2 + k) * load(out, offset + k)
                    store(out, offset + i, total)
                for i in range(last):
                    store(out, offset + i, load(out, offset + i) * load(inverse_pivots, i))
            for i in range(last - 1, 0, -1):  # back substitution, on the neighbors only
                x_i = load(out, offset + i)
                for k in range(i):
                    x_k = load(out, offset + k) - x_i * load(A, i * (i + 1) // 2 + k)
                    store(out, offset + k, x_k)


def compute_pair_weights(
    members: Index, solutions: Array, coefficients: Array
) -> tuple[Array, Array]:
    """Return the weights W for which vᵀA q = Σ W A, over each packed matrix A.

    Parameters
    ----------
    members : ndarray of shape (n_groups, size, LANES)
    solutions : ndarray of shape (n_groups, n_columns + 1, size, LANES)
        From `solve_conditionals`. The last vector is q.
    coefficients : ndarray of shape (n_groups, n_columns + 1, LANES)
        v is this linear combination of the `solutions`, without their residuals.

    Returns
    -------
    W : ndarray of shape (n_groups, size (size + 1) / 2, LANES)
    diagonal : ndarray of shape (n_groups, size, LANES)
        The diagonal of W.
    """
    W = allocate_matrices(members)
    diagonal = np.empty(members.shape)
    _fill_pair_weights(solutions, coefficients, W, diagonal)
    return W, diagonal


@jit
def _fill_pair_weights(solutions: Array, coefficients: Array, W: Array, diagonal: Array) -> None:
    """Write the packed lower triangle of v qᵀ + q vᵀ, with its diagonal halved, to `W`.

    For each neighborhood, q is the last vector of `solutions`, and v is their linear combination
    with `coefficients`. `diagonal` receives the diagonal of `W`. See `compute_pair_weights`.
    """
    n_groups, n_vectors, size, _ = solutions.shape
    v = np.empty((size, LANES))
    offset = 0
    q_offset = (n_vectors - 1) * size
    for group in range(n_groups):
        vectors = solutions[group]
        for i in range(size):
            v_i = splat(0.0)
            # In the last row, every vector but q holds a residual, which is skipped.
            for k in range(0 if i < size - 1 else n_vectors - 1, n_vectors):
                v_i = v_i + load(coefficients, group * n_vectors + k) * load(vectors, k * size + i)
            store(v, i, v_i)
            q_i = load(vectors, q_offset + i)
            for j in range(i):
                store(W, offset + j, v_i * load(vectors, q_offset + j) + q_i * load(v, j))
            store(W, offset + i, v_i * q_i)
            store(diagonal, group * size + i, v_i * q_i)
            offset += i + 1
