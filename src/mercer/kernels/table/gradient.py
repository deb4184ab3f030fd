"""The Gram matrix of the learned kernel on a batch of rows, and its gradient in the weights."""

import numpy as np

from mercer.backends.arrays import Array, FloatDType
from mercer.backends.codegen.pairings import LINEAR
from mercer.backends.runtime.jit import jit
from mercer.backends.tiles.sparse import SparseTiles
from mercer.kernels.table.formula import (
    ADDITIVE,
    LAPLACIAN,
    MAX_DISTANCE,
    NUMBER_SCALE,
    SMOOTH,
    SQUARED_DISTANCE_OFFSET,
    EncodedRows,
    FormulaWeights,
    TableFormula,
    swap_last_columns,
)
from mercer.kernels.table.knots import add_warp_gradient


class DifferentiableGram:
    """The Gram matrix of some hundreds of rows, with the intermediates that its gradient needs.

    Parameters
    ----------
    formula : TableFormula
    rows : EncodedRows
    dtype : float32 or float64
        The precision of the matrices.

    Attributes
    ----------
    gram : ndarray of shape (n_samples, n_samples)
        The caller may overwrite it.
    """

    def __init__(self, formula: TableFormula, rows: EncodedRows, dtype: FloatDType) -> None:
        self.formula = formula
        self.rows = rows
        X = self._inputs = formula.compute_inputs(rows, dtype)
        index = np.arange(len(rows))
        laplacian, gaussian, additive = (
            formula.build_distance_tiles(sub_kernel, X, X).compute_tile(index, index)
            for sub_kernel in (LAPLACIAN, SMOOTH, ADDITIVE)
        )
        self._r = np.empty_like(gaussian)
        matern = np.empty_like(gaussian)
        _compute_exponents(laplacian.ravel(), gaussian.ravel(), self._r.ravel(), matern.ravel())
        self._exponentials = [np.exp(A, out=A) for A in (laplacian, matern, gaussian)]
        self._amplitudes = formula.weights.amplitudes.astype(dtype)
        self.gram = X.dot_product @ swap_last_columns(X.dot_product).T
        _add_distance_kernels(
            self.gram, additive, self._r, laplacian, matern, gaussian, self._amplitudes
        )
        self._bag_grams = [
            SparseTiles(LINEAR, bag, bag).compute_tile(index, index) for bag in X.bags
        ]
        for bag_gram in self._bag_grams:
            self.gram += bag_gram

    def compute_gradient(self, W: Array) -> FormulaWeights:
        """Return the gradient of Σ W ∘ K, for the Gram matrix K and symmetric weights `W`.

        The gradient is in the logarithm of each of the kernel's weights, and in the rotation
        itself. It overwrites the stored intermediates, so it can be called only once.
        """
        formula = self.formula
        weights = formula.weights
        rows = self.rows
        X = self._inputs
        n_numbers = len(formula.warp_anchors)
        # The first two exponentials become W ∘ ∂K/∂d and W ∘ ∂K/∂r².
        W_distance, W_square, gaussian = self._exponentials
        amplitudes = _differentiate_profiles(
            W, self._r, W_distance, W_square, gaussian, self._amplitudes
        )
        # The next four arrays are the gradients in each sub-kernel's coordinates of each row.
        columns = np.array(np.concatenate([rows.positions, rows.codes], 1).T, W.dtype, order="C")
        laplacian, additive = np.empty((2, len(W), n_numbers), W.dtype)
        mismatch_costs = np.zeros(weights.mismatch_costs.shape)
        _differentiate_distances(
            W, W_distance, W_square, columns, laplacian, additive, mismatch_costs
        )
        row_sums = W.sum(1)
        additive += row_sums[:, None] * np.sign(X.additive[:, :n_numbers])
        mismatch_costs[ADDITIVE] += row_sums.sum()
        Z = X.smooth[:, : n_numbers + rows.vectors.shape[1]] / NUMBER_SCALE
        smooth = 4 * (W_square.sum(1)[:, None] * Z - W_square @ Z)
        linear = 2 * (W @ X.dot_product[:, :-2])
        vectors = slice(n_numbers, Z.shape[1])
        vector_scales = np.array(
            [
                (smooth[:, vectors] * Z[:, vectors]).sum(0),
                (linear[:, vectors] * X.dot_product[:, vectors]).sum(0),
            ]
        )
        rotation = weights.rotation
        if rotation.size:
            rotation = formula.warp_numbers(rows, SMOOTH, W.dtype).T @ smooth[:, :n_numbers]
            smooth = smooth[:, :n_numbers] @ weights.rotation.T.astype(W.dtype)
        increments = np.zeros(weights.warp_increments.shape)
        origins = formula.warp_anchors[:, 0]
        for G, out in zip((laplacian, smooth, additive, linear), increments, strict=True):
            add_warp_gradient(np.ascontiguousarray(G), rows.positions, origins, out)
        return FormulaWeights(
            increments * weights.warp_increments,
            mismatch_costs * weights.mismatch_costs,
            vector_scales,
            np.array([np.vdot(W, bag_gram) for bag_gram in self._bag_grams]),
            amplitudes * weights.amplitudes,
            rotation,
        )


@jit
def _compute_exponents(distances: Array, squares: Array, r: Array, matern_exponents: Array) -> None:
    """Turn flat arrays of distances into the exponents of the profiles, clipped against underflow.

    `distances` holds d and receives −d. `squares` holds r² and receives −r² / 4. `r` receives r,
    and `matern_exponents` receives −r.
    """
    real = distances.dtype.type
    max_distance = real(MAX_DISTANCE)
    max_exponent = real(2 * MAX_DISTANCE)
    offset = real(SQUARED_DISTANCE_OFFSET)
    quarter = real(0.25)
    for j in range(len(distances)):
        distances[j] = -(distances[j] if distances[j] < max_distance else max_distance)
    for j in range(len(distances)):
        root = np.sqrt(squares[j] + offset)
        exponent = quarter * squares[j]
        r[j] = root
        matern_exponents[j] = -(root if root < max_exponent else max_exponent)
        squares[j] = -(exponent if exponent < max_exponent else max_exponent)


@jit
def _add_distance_kernels(
    K: Array,
    additive_distances: Array,
    r: Array,
    laplacian: Array,
    matern: Array,
    gaussian: Array,
    amplitudes: Array,
) -> None:
    """Add the Laplacian, smooth and additive sub-kernels to the Gram matrix `K`, in place.

    `laplacian`, `matern` and `gaussian` are the matrices exp(−d), exp(−r) and exp(−r² / 4), for L1
    distances d and Euclidean distances `r`. `amplitudes` has their five coefficients, a₀ to a₄.
    `additive_distances` are the L1 distances of the additive sub-kernel.
    """
    a0 = amplitudes[0]
    a1 = amplitudes[1]
    a23 = amplitudes[2] + amplitudes[3]
    a3 = amplitudes[3]
    a4 = amplitudes[4]
    half = K.dtype.type(0.5)
    for i in range(len(K)):
        for j in range(len(K)):
            decay = laplacian[i, j]
            square = laplacian[i, j] * laplacian[i, j]
            smooth = (a23 + a3 * r[i, j]) * matern[i, j] + a4 * gaussian[i, j]
            K[i, j] += a0 * decay + a1 * square * square + smooth - half * additive_distances[i, j]


@jit
def _differentiate_profiles(
    W: Array, r: Array, laplacian: Array, matern: Array, gaussian: Array, amplitudes: Array
) -> Array:
    """Return the gradient of Σ W ∘ K in the five `amplitudes` of the Gram matrix K.

    `laplacian`, `matern` and `gaussian` are the matrices exp(−d), exp(−r) and exp(−r² / 4), for L1
    distances d and Euclidean distances `r`. `laplacian` is overwritten with W ∘ ∂K/∂d, and `matern`
    with W ∘ ∂K/∂r².
    """
    real = W.dtype.type
    gradient = np.zeros(5)
    c0 = amplitudes[0]
    c1 = real(4 * amplitudes[1])
    c2 = real(amplitudes[2] / 2)
    c3 = real(amplitudes[3] / 2)
    c4 = real(amplitudes[4] / 4)
    for i in range(len(W)):
        sum0 = sum1 = sum2 = sum3 = sum4 = real(0)
        for j in range(len(W)):
            decay = laplacian[i, j]
            wide_term = W[i, j] * decay
            narrow_term = wide_term * (decay * decay * decay)
            sum0 = sum0 + wide_term
            sum1 = sum1 + narrow_term
            laplacian[i, j] = -c0 * wide_term - c1 * narrow_term
        for j in range(len(W)):
            matern_term = W[i, j] * matern[i, j]
            gaussian_term = W[i, j] * gaussian[i, j]
            sum2 = sum2 + matern_term
            sum3 = sum3 + matern_term * r[i, j]
            sum4 = sum4 + gaussian_term
            matern[i, j] = -(c2 / r[i, j] + c3) * matern_term - c4 * gaussian_term
        matern[i, i] = 0
        gradient[0] += sum0
        gradient[1] += sum1
        gradient[2] += sum2
        gradient[3] = gradient[3] + sum2 + sum3
        gradient[4] += sum4
    return gradient


@jit
def _differentiate_distances(
    W: Array,
    W_distance: Array,
    W_square: Array,
    columns: Array,
    laplacian_gradient: Array,
    additive_gradient: Array,
    mismatch_gradient: Array,
) -> None:
    """Write the gradients of Σ W ∘ K through the L1 distances and through the categories' costs.

    Parameters
    ----------
    W, W_distance, W_square : ndarray of shape (n_samples, n_samples)
        The weights, and their products with ∂K/∂d and ∂K/∂r².
    columns : ndarray of shape (n_numbers + n_categories, n_samples)
        The positions, then the codes. Warps are monotone, so z − z′ has the positions' signs.
    laplacian_gradient, additive_gradient : ndarray of shape (n_samples, n_numbers)
        Receive the gradients in z.
    mismatch_gradient : ndarray of shape (3, n_categories)
        The gradient in the mismatch costs is added to it.
    """
    n_samples, n_numbers = laplacian_gradient.shape
    zero = W.dtype.type(0)
    for i in range(n_samples):
        for column in range(n_numbers):
            x = columns[column, i]
            laplacian_sum = zero
            additive_sum = zero
            for j in range(n_samples):
                v = W_distance[i, j]
                w = W[i, j]
                y = columns[column, j]
                laplacian_sum += (v if x > y else zero) - (v if x < y else zero)
                additive_sum += (w if x > y else zero) - (w if x < y else zero)
            laplacian_gradient[i, column] = 2 * laplacian_sum
            additive_gradient[i, column] = -additive_sum
        for column in range(n_numbers, len(columns)):
            x = columns[column, i]
            laplacian_sum = zero
            smooth_sum = zero
            additive_sum = zero
            for j in range(n_samples):
                v = W_distance[i, j]
                u = W_square[i, j]
                w = W[i, j]
                is_mismatch = x != columns[column, j]
                laplacian_sum += v if is_mismatch else zero
                smooth_sum += u if is_mismatch else zero
                additive_sum += w if is_mismatch else zero
            mismatch_gradient[LAPLACIAN, column - n_numbers] += laplacian_sum
            mismatch_gradient[SMOOTH, column - n_numbers] += smooth_sum
            mismatch_gradient[ADDITIVE, column - n_numbers] -= additive_sum / 2
