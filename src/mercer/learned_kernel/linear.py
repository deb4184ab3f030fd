"""The linear term: ridge on all numbers in their own units, and on all levels and words.

Each block of features has its own penalty, which maximizes the marginal likelihood.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array
from mercer.backends.runtime.threads import raise_if_canceled
from mercer.kernels.table.encoding import Encoding
from mercer.kernels.table.formula import EncodedRows
from mercer.kernels.table.knots import N_SEGMENTS, Warps
from mercer.learned_kernel.terms import LevelEffects, Term
from mercer.linalg.cholesky import Cholesky
from mercer.linalg.conjugate_gradients import solve_by_conjugate_gradients
from mercer.linalg.products import compute_cross_product, dot

#: From the current scores, gives the targets and weights of the next least-squares problem.
type Linearization = Callable[[Array], tuple[Array, Array]]

_MAX_DIRECT_FEATURES = 700  # features that are solved by Cholesky, and not by conjugate gradients
_N_ITERATIONS = 8  # of the penalties
_N_FOLDS = 6  # that stand in for leave-one-out under conjugate gradients
_MAX_CG_STEPS = 300
_CORE_QUANTILE = 0.01  # the fraction of the rows beyond each end of the core range
_MAX_TAIL = 4.0  # the bound on asinh(excess / tail scale)
_TAIL_SCALE = 0.5  # of a compressed tail, in core ranges
_DAMPED_TAIL_FACTOR = 0.2  # on that scale; see `compute_tail_damping`
_STRAIGHT_TAIL_SCALE = 1e4  # in core ranges, for a number whose effect is a straight line
_MAX_SCORE_STEP = 3.0  # in one Fisher scoring step


@dataclass(frozen=True)
class NumberScaler:
    """Maps positions back to the numbers' own units, with the tails compressed.

    Attributes
    ----------
    warp_anchors, gaps : ndarray
        The encoding's warp anchors, and the distances between knots, in units of the core range.
    low, high : ndarray of shape (n_numbers,)
        The core range, relative to the median.
    tail_scales : ndarray of shape (n_numbers,)
        An excess e over the core range becomes s · asinh(e / s) for the scale s.
    """

    warp_anchors: Array
    gaps: Array
    low: Array
    high: Array
    tail_scales: Array

    def compute_excess(self, positions: Any) -> Any:
        """Return each number's signed distance beyond its outer knots, from its `positions`."""
        beyond = positions - np.clip(positions, 0, N_SEGMENTS)
        return (np.exp(beyond) - np.exp(-beyond)) * (self.gaps.sum(1) / 2)

    def compute_values(self, positions: Any, warp: Any = None) -> Any:
        """Decode `positions` to numbers less their medians. `warp` evaluates `Warps` for ONNX."""
        inside = np.clip(positions, 0, N_SEGMENTS)
        warps = Warps(self.warp_anchors, self.gaps)
        return (warp(warps, inside) if warp else warps(inside)) + self.compute_excess(positions)

    def compress_tails(self, values: Any) -> Any:
        """Return `values`, from `compute_values`, with asinh applied beyond the core range."""
        core = np.clip(values, self.low, self.high)
        tails = np.arcsinh((values - core) / self.tail_scales)
        return core + self.tail_scales * np.clip(tails, -_MAX_TAIL, _MAX_TAIL)


@dataclass(frozen=True)
class LinearTerm:
    """f(x) = intercept + numbers · coef + principal components · coef + Σ bag · coef."""

    scaler: NumberScaler
    intercept: Array
    number_coef: Array
    vector_coef: Array
    bag_coefs: list[Array]

    def __call__(self, rows: EncodedRows, warp: Any = None) -> Any:
        """Return the term at `rows`, one column per output. `warp` evaluates `Warps` for ONNX."""
        out = np.zeros((len(rows), 1)) + self.intercept
        if len(self.number_coef):
            values = self.scaler.compute_values(rows.positions, warp)
            out = out + self.scaler.compress_tails(values) @ self.number_coef
        if len(self.vector_coef):
            out = out + rows.vectors @ self.vector_coef
        for bag, coef in zip(rows.bags, self.bag_coefs, strict=True):
            out = out + bag @ coef
        return out


class LinearFit(NamedTuple):
    """The terms of a fit, and its predictions for the training rows.

    Attributes
    ----------
    terms : list
    predictions : ndarray of shape (n, n_outputs)
        Out of sample, except on the last rows of a table that is much longer than it is wide.
    slope_errors : ndarray of shape (n_numbers, n_outputs)
        The uncertainty of each number's slope beyond the training range.
    """

    terms: list[Term]
    predictions: Array
    slope_errors: Array


class LinearDesign:
    """The features of some rows: a dense matrix beside a sparse one, in blocks."""

    def __init__(
        self, encoding: Encoding, rows: EncodedRows, tail_damping: Array | float = 0.0
    ) -> None:
        self.encoding = encoding
        self.rows = rows
        tail_scale = _TAIL_SCALE * _DAMPED_TAIL_FACTOR**tail_damping
        self.scaler = _fit_scaler(encoding, rows.positions[:20_000], tail_scale)
        # A level's score has seen the row's own target.
        self._is_used = np.array([n.aspect != "score" for n in encoding.numbers], bool)
        n = len(rows)
        indicators = [
            sparse.csr_array((np.ones(n), codes, np.arange(n + 1)), (n, len(category.levels) + 1))
            for codes, category in zip(rows.codes.T.astype(int), encoding.categories, strict=True)
        ]
        blocks = [*indicators, *rows.bags]
        self._sparse = sparse.hstack([sparse.csr_array((n, 0)), *blocks], format="csr")
        block_sizes = [1, len(self._is_used), rows.vectors.shape[1], *(b.shape[1] for b in blocks)]
        self._offsets = np.cumsum(block_sizes)
        self._blocks = np.arange(len(block_sizes)).repeat(block_sizes)
        self.n_features = len(self._blocks)
        self.n_dense_features = int(self._offsets[2])
        self._dense = np.ones((n, self.n_dense_features))
        self._dense[:, self._offsets[1] :] = rows.vectors
        self._scale_numbers()

    def _scale_numbers(self) -> None:
        """Write the numbers into the design matrix, with compressed tails and unit variance."""
        numbers = self.scaler.compress_tails(self.scaler.compute_values(self.rows.positions))
        self._factors = self._is_used / (numbers.std(0) + 1e-12)
        self._dense[:, 1 : self._offsets[1]] = numbers * self._factors

    def _apply_design(self, coef: Array, index: slice = slice(None)) -> Array:
        """Return Z · `coef` for the rows `index` of the design matrix Z."""
        split = self._offsets[2]
        out = dot(self._dense[index], coef[:split])
        if self._sparse.shape[1]:
            out += (self._sparse if index == slice(None) else self._sparse[index]) @ coef[split:]
        return out

    def _apply_transposed_design(self, R: Array) -> Array:
        """Return ZᵀR for the design matrix Z."""
        return np.vstack([dot(self._dense.T, R), self._sparse.T @ R])

    def _compute_diagonal(self, weights: Array) -> Array:
        """Return the diagonal of ZᵀWZ for the row `weights` W."""
        dense_part = np.einsum("i,ij,ij->j", weights, self._dense, self._dense)
        return np.append(dense_part, weights @ self._sparse.multiply(self._sparse))

    def _compute_gram(self, weights: Array) -> Array:
        """Return the lower triangle of ZᵀWZ."""
        split = self._offsets[2]
        roots = np.sqrt(weights)[:, None]
        gram = np.zeros((self.n_features, self.n_features))
        gram[:split, :split] = compute_cross_product(
            split, lambda i: self._dense[i] * roots[i], len(roots)
        )
        weighted = sparse.csr_array(self._sparse.T * weights)
        gram[split:, :split] = weighted @ self._dense
        gram[split:, split:] = (weighted @ self._sparse).toarray()
        return np.tril(gram)

    def _solve_iteratively(
        self, B: Array, weights: Array, penalties: Array, start: Array, tol: float
    ) -> Array:
        """Solve (ZᵀWZ + diag(`penalties`)) X = `B` from `start`, to the relative residual `tol`.

        Z is the design matrix. `weights`, the diagonal of W, has one column or one for each of B's.
        """
        diagonal = (self._compute_diagonal(weights.mean(1)) + penalties)[:, None]

        def apply_matrix(V: Array) -> Array:
            raise_if_canceled()
            product = self._apply_transposed_design(weights * self._apply_design(V))
            return np.asarray(product + penalties[:, None] * V)

        bound = tol**2 * (B**2 / diagonal).sum(0)
        step = solve_by_conjugate_gradients(
            apply_matrix,
            lambda R: R / diagonal,
            B - apply_matrix(start),
            lambda R: bool(((R**2 / diagonal).sum(0) <= bound).all()),
            _MAX_CG_STEPS,
        )
        return np.asarray(start + step.X)

    def _fit_coefficients(
        self, linearize: Linearization, scores: Array, is_gaussian: bool, n_iterations: int
    ) -> tuple[Array, Array, Array | None]:
        """Return the coefficients, the penalties and, if it was computed, the inverse Hessian.

        The parameters are as in `fit`, with `scores` as its `start`.
        """
        Y, weights = linearize(scores)
        n, n_outputs = Y.shape
        diagonal = self._compute_diagonal(weights)
        units = np.bincount(self._blocks, diagonal) / np.bincount(self._blocks).clip(1) + 1e-12
        block_penalties = units * np.sqrt(self.n_features / n)
        solution = np.zeros((self.n_features, n_outputs + 1))
        signs = np.random.default_rng(0).choice([-1.0, 1.0], n)
        gram = inverse = None
        for iteration in range(n_iterations):
            raise_if_canceled()
            block_penalties[0] = 1e-9 * units[0]
            penalties = block_penalties[self._blocks]
            B = self._apply_transposed_design(np.c_[weights[:, None] * Y, np.sqrt(weights) * signs])
            if self.n_features <= _MAX_DIRECT_FEATURES:
                gram = self._compute_gram(weights) if gram is None or not is_gaussian else gram
                factor = Cholesky(gram + np.diag(penalties))
                solution = factor.solve(B)
                inverse = factor.compute_inverse()
                degrees = 1 - penalties * inverse.diagonal()
            else:
                tol = 1e-5 if iteration == n_iterations - 1 else 1e-3
                solution = self._solve_iteratively(B, weights[:, None], penalties, solution, tol)
                degrees = B[:, -1] * solution[:, -1]  # Hutchinson's estimate of the trace
            coef = solution[:, :-1]
            fitted = self._apply_design(coef)
            squares = (coef**2).sum(1)
            # MacKay's update, with the noise variance at its maximum of the marginal likelihood.
            noise = (weights @ ((Y - fitted) ** 2).sum(1) + penalties @ squares) / max(n - 1, 1)
            block_degrees = np.maximum(np.bincount(self._blocks, degrees), 1e-6)
            ratios = noise * block_degrees / (np.bincount(self._blocks, squares) + 1e-100)
            block_penalties = np.clip(ratios, 1e-10 * units, 1e6 * units)
            if not is_gaussian:
                scores = scores + np.clip(fitted - scores, -_MAX_SCORE_STEP, _MAX_SCORE_STEP)
                Y, weights = linearize(scores)
        return coef, penalties, inverse

    def _straighten_tails(self, coef: Array, Y: Array, weights: Array) -> bool:
        """Stop compressing numbers whose effect on `Y` is linear; return whether any changed."""
        index = slice(0, 20_000)
        residuals = Y[index] - self._apply_design(coef, index)
        fractions = weights[index] / weights[index].sum()
        residuals -= fractions @ residuals
        compressed = self._dense[index, 1 : self._offsets[1]]
        compressed = compressed - fractions @ compressed
        values = self.scaler.compute_values(self.rows.positions[index])
        values -= fractions @ values
        slopes = coef[1 : self._offsets[1]]

        def compute_covariances(Z: Array) -> Array:
            """Return Σ w z · (the partial residual of z's number), by number and output."""
            cross_products = (fractions @ (Z * compressed))[:, None]
            return np.asarray(dot(Z.T * fractions, residuals) + cross_products * slopes)

        noise = fractions @ (residuals**2).sum(1)
        covariances = (
            dot(compressed.T * fractions, residuals) + compute_covariances(compressed)
        ) * slopes
        total = noise + covariances.sum(1) + 1e-100
        compressed_error, straight_error = (
            np.maximum(
                total - (compute_covariances(Z) ** 2).sum(1) / (fractions @ Z**2 + 1e-100),
                1e-12 * total,
            )
            for Z in (compressed, values)
        )
        evidence = len(fractions) * np.log(compressed_error / straight_error)
        is_dominant = (straight_error < 0.1 * total) & (len(fractions) > 4)
        is_straight = self._is_used & ((evidence > 20) | (is_dominant & (evidence > -6)))
        tail_scales = np.where(is_straight, _STRAIGHT_TAIL_SCALE, self.scaler.tail_scales)
        if (tail_scales == self.scaler.tail_scales).all():
            return False
        self.scaler = replace(self.scaler, tail_scales=tail_scales)
        self._scale_numbers()
        return True

    def fit(
        self,
        linearize: Linearization,
        start: Array,
        is_gaussian: bool,
        n_predicted: int,
        n_iterations: int = _N_ITERATIONS,
    ) -> LinearFit:
        """Fit the coefficients and the penalties.

        Parameters
        ----------
        linearize : callable
            Maps scores to the targets and weights of the next least-squares problem.
        start : ndarray of shape (n, n_outputs)
            The first scores.
        is_gaussian : bool
            Whether `linearize` ignores the scores.
        n_predicted : int
            At least so many rows get out-of-sample predictions.
        n_iterations : int
        """
        for _ in range(3):
            coef, penalties, inverse = self._fit_coefficients(
                linearize, start, is_gaussian, n_iterations
            )
            fitted = self._apply_design(coef)
            Y, weights = linearize(fitted)
            scaler = self.scaler
            factors = self._factors
            if n_iterations < _N_ITERATIONS or not self._straighten_tails(coef, Y, weights):
                break
        else:
            self.scaler = scaler
            self._scale_numbers()
        if inverse is None:
            predictions = self._predict_folds(Y, weights, penalties)
            variances = 1 / (self._compute_diagonal(weights) + penalties)
        else:
            count = min(len(Y), max(n_predicted, 50 * self.n_features))
            leverages = weights[:count] * self._compute_quadratic_forms(inverse, count)
            ratios = leverages / np.maximum(1 - leverages, 1e-9)
            predictions = fitted
            predictions[:count] -= ratios[:, None] * (Y - fitted)[:count]
            variances = inverse.diagonal()
        intercept, slopes, vector_coef, *sparse_coefs = np.split(coef, self._offsets[:-1])
        noise = weights @ (Y - predictions) ** 2 / len(Y)
        errors = np.sqrt(np.outer(variances[1 : self._offsets[1]], noise))
        # A compressed tail is a compromise between a line and a plateau.
        errors += abs(slopes) / 3 * (scaler.tail_scales < _STRAIGHT_TAIL_SCALE)[:, None]
        n_categories = len(self.encoding.categories)
        bag_coefs = sparse_coefs[n_categories:]
        terms: list[Term] = [
            LinearTerm(scaler, intercept[0], slopes * factors[:, None], vector_coef, bag_coefs)
        ]
        if n_categories:
            terms.append(LevelEffects(np.arange(n_categories), sparse_coefs[:n_categories]))
        return LinearFit(terms, predictions, errors * factors[:, None])

    def _compute_quadratic_forms(self, inverse: Array, count: int) -> Array:
        """Return zᵀA⁻¹z for the first `count` design rows z. `inverse` is A⁻¹'s lower triangle."""
        matrix = inverse + np.tril(inverse, -1).T
        split = self._offsets[2]
        step = 1 + 2**21 // self.n_features
        out = np.empty(count)
        for start in range(0, count, step):
            raise_if_canceled()
            index = slice(start, min(start + step, count))
            product = self._apply_design(matrix, index)
            out[index] = np.einsum("ij,ij->i", product[:, :split], self._dense[index])
            out[index] += self._sparse[index].multiply(product[:, split:]).sum(axis=1)
        return out

    def _predict_folds(self, Y: Array, weights: Array, penalties: Array) -> Array:
        """Return cross-validated predictions of Y, at the fixed `penalties` of the features."""
        n, n_outputs = Y.shape
        fold_indices = np.arange(n) % _N_FOLDS
        out = np.empty(Y.shape)
        step = max(1, 12 // n_outputs)
        for start in range(0, _N_FOLDS, step):
            folds = np.arange(start, min(start + step, _N_FOLDS)).repeat(n_outputs)
            is_unseen = fold_indices[:, None] == folds
            fold_weights = weights[:, None] * ~is_unseen
            B = self._apply_transposed_design(fold_weights * np.tile(Y, len(folds) // n_outputs))
            coef = self._solve_iteratively(B, fold_weights, penalties, 0 * B, 1e-5)
            out[is_unseen.any(1)] = self._apply_design(coef)[is_unseen].reshape(-1, n_outputs)
        return out


def _fit_scaler(encoding: Encoding, positions: Array, tail_scale: Array | float) -> NumberScaler:
    """Return a scaler that compresses by `tail_scale` beyond quantiles of the rows' `positions`."""
    gaps = np.zeros((len(encoding.numbers), N_SEGMENTS))
    for row, number in zip(gaps, encoding.numbers, strict=True):
        row[: len(number.knots) - 1] = np.diff(number.knots) / np.ptp(number.knots)
    warp_anchors = encoding.warp_anchors
    values = Warps(warp_anchors, gaps)(positions.clip(0, N_SEGMENTS))
    # A single extreme value stays outside the core range, however few the rows.
    n = len(values)
    margin = int(np.ceil(_CORE_QUANTILE * n)) * (n > 10)
    low, high = np.partition(values, [margin, n - 1 - margin], 0)[[margin, n - 1 - margin]]
    is_degenerate = high <= low
    low = np.where(is_degenerate, values.min(0, initial=0), low)
    high = np.where(is_degenerate, values.max(0, initial=0), high)
    ranges = np.where(high > low, high - low, 1)
    return NumberScaler(
        warp_anchors,
        gaps / ranges[:, None],
        low / ranges,
        high / ranges,
        np.full(len(ranges), tail_scale),
    )
