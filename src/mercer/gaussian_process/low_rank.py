"""A Gaussian process on a few features: its posterior, and its variational bound."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize_scalar

from mercer.backends.arrays import Array, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.tiles.base import map_tiles
from mercer.base.space import LowRankSpace, WeightSpace, build_exact_gram
from mercer.gaussian_process.observations import as_columns
from mercer.gaussian_process.prior import (
    NamedValues,
    Prior,
    choose_tile_entries,
    compute_log_likelihood,
    sum_kernel_gradients,
)
from mercer.gram.examples import Examples
from mercer.kernels.learning.translation import ParameterBounds
from mercer.kernels.samples import to_canonical
from mercer.linalg.cholesky import Cholesky, solve_with_root
from mercer.linalg.eigen import svd
from mercer.linalg.products import dot
from mercer.linalg.qr import compute_triangular_root
from mercer.models.expansion import FeatureMap, Model
from mercer.solvers.losses import SquaredLoss
from mercer.solvers.primal.normal_equations import compute_examples_root
from mercer.solvers.primal.objective import PrimalObjective

_MIN_BATCH_ROWS = 256  # fewer would make the matrix products inefficient
_MAX_BATCH_ROWS = 8192
_BYTES_PER_FEATURE_VALUE = 64  # a batch's features and their copies, as a share of the budget
#: Relative to the centers' variances. It is a constant, so that the bound is smooth in θ.
_CENTER_NUGGET = 1e-9
_MAX_LOG_SHIFT_RATIO = 35  # the range of the search for the noise, about 1 / machine epsilon
_SHIFT_GRID_POINTS = 71  # that bracket its global optimum
_DIAGONAL_BATCH_ROWS = 256  # the gradient of k(x, x) takes a square tile for each batch


class _BatchedExamples(Examples):
    """The examples in `data`, reduced in batches whose features take a fraction of `memory`."""

    def __init__(self, data: Dataset, memory: int) -> None:
        super().__init__(data)
        affordable_rows = memory // (_BYTES_PER_FEATURE_VALUE * max(self.rank, 1))
        self._batch_size = int(np.clip(affordable_rows, _MIN_BATCH_ROWS, _MAX_BATCH_ROWS))

    def reduce[T](
        self, function: Callable[[Dataset], T], merge: Callable[[T, T], T] = operator.add
    ) -> T:
        """Apply `function` to each batch of rows, and combine the results with `merge`."""
        batch_size = self._batch_size  # so that a Dask task does not capture `self`

        def reduce_partition(partition: Dataset) -> T:
            batches = np.array_split(np.arange(partition.size), -(-partition.size // batch_size))
            return functools.reduce(merge, (function(partition.take(rows)) for rows in batches))

        return self.data.reduce(reduce_partition, merge)


class WeightPosterior:
    """The posterior of w and b in y = Zw + b + ε, for the features Z of `space`.

    With the design D = [Z, 1], or Z if there is no intercept, it keeps the triangular root of
    [D, Y]ᵀ diag(weights) [D, Y], plus `shift` on the diagonal of Z's block. That is one pass over
    the rows, by the same routine as ridge regression on features.

    Parameters
    ----------
    space : WeightSpace
        It holds the rows and their features.
    has_intercept : bool
    shift : float
        var(ε) / var(wⱼ), which is the ridge penalty.
    memory : int
        The budget in bytes.

    Attributes
    ----------
    feature_trace : float
        ‖Z‖², the prior variance that the features capture, summed over the rows.
    """

    def __init__(self, space: WeightSpace, has_intercept: bool, shift: float, memory: int) -> None:
        self.space = space
        self.shift = shift
        self.examples = _BatchedExamples(space.get_factored_examples().data, memory)
        self.rank = self.examples.rank
        self._has_intercept = has_intercept
        self._n_targets = as_columns(self.examples.data.first_row.y).shape[1]
        self._n_coef = self.rank + has_intercept
        n_appended = self._n_targets + has_intercept

        def get_weights_and_columns(batch: Dataset) -> tuple[Array, Array]:
            """Return the row weights of `batch`, and its targets after any column of ones."""
            return batch.w, np.c_[np.ones(len(batch.y)), batch.y][:, -n_appended:]

        self._is_penalized = np.repeat([1.0, 0.0], [self.rank, n_appended])
        penalties = shift * self._is_penalized
        self._root = compute_examples_root(self.examples, get_weights_and_columns, penalties)
        self._log_weight_sum = space.examples.reduce(lambda rows: float(np.log(rows.w).sum()))
        self.feature_trace = float(np.square(self._root[:, : self.rank]).sum()) - shift * self.rank

    def increase_shift(self, shift: float) -> None:
        """Update the posterior to a larger ridge penalty `shift`, without a pass over the rows."""
        if shift > self.shift:
            root = self._root
            penalties = (shift - self.shift) * self._is_penalized
            self._root = compute_triangular_root(root.__getitem__, len(root), penalties)
            self.shift = shift

    @property
    def R(self) -> Array:
        """The upper triangular R with RᵀR = DᵀD, plus `shift` on the diagonal of Z's block."""
        return self._root[: self._n_coef, : self._n_coef]

    @property
    def weights(self) -> Array:
        """The posterior mean of w, followed by that of b, in a column for each target."""
        return np.asarray(lapack.dtrtrs(self.R, self._root[: self._n_coef, self._n_coef :])[0])

    @property
    def penalized_error(self) -> float:
        """‖y − Zw − b‖² + shift ‖w‖² at the posterior mean."""
        return float(np.square(self._root[self._n_coef :, self._n_coef :]).sum())

    def compute_likelihood(self, prior: Prior, is_restricted: bool) -> float:
        """Return log p(y | b) under `prior`, or with b integrated out if `is_restricted`."""
        n_samples = self.examples.size
        n_coef = self._n_coef if is_restricted else self.rank
        log_determinant = 2 * np.log(np.abs(self.R.diagonal()[:n_coef])).sum()
        log_determinant += (n_samples - n_coef) * math.log(self.shift)
        log_determinant -= self._log_weight_sum
        quadratic_form = self.penalized_error / self.shift / prior.amplitude
        n_observations = self._n_targets * (n_samples - n_coef + self.rank)
        return compute_log_likelihood(
            prior, n_observations, quadratic_form, self._n_targets * log_determinant
        )

    def compute_bound(self, prior: Prior, residual_trace: float) -> float:
        """Return the `VariationalEvidence` under `prior`, given `residual_trace` = tr(K − ZZᵀ)."""
        penalty = self._n_targets * residual_trace / self.shift / 2
        return float(self.compute_likelihood(prior, is_restricted=True) - penalty)

    def build_model(self, W: Array, offset: float | Array = 0.0) -> Model:
        """Return a linear model of the features, with `offset` added to its intercept.

        `W` has a column for each output: the feature weights, followed by any intercept.
        """
        return self.space.build_linear_model(W[: self.rank], W[self.rank :].sum(axis=0) + offset)

    def build_covariance_root(self) -> Model:
        """Return functions u with u(x)·u(z) = the covariance of Zw + b, over the amplitude."""
        return self.build_model(math.sqrt(self.shift) * lapack.dtrtri(self.R)[0])

    def compute_relative_residual(self) -> float:
        """Return the normal equations' residual on all rows, in the norm of their inverse."""
        loss = SquaredLoss(np.zeros(self._n_targets))
        ridge = PrimalObjective(self.examples, loss, self.shift, self._has_intercept)
        residual = ridge.evaluate_at(self.weights).negative_gradient
        target_norm = float(np.linalg.norm(self._root[:, self._n_coef :]))
        squared_norm = abs(np.vdot(residual, solve_with_root(self.R, residual)))
        return math.sqrt(squared_norm) / (target_norm or 1)

    def optimize_variances(
        self,
        prior: Prior,
        residual_trace: float,
        amplitude_bounds: ParameterBounds,
        noise_bounds: ParameterBounds,
    ) -> Prior:
        """Return `prior` with the amplitude and noise that maximize `compute_bound`, in bounds.

        Their ratio is at least the current shift. `residual_trace` is tr(K − ZZᵀ). One SVD makes
        the bound an explicit function of that ratio.
        """
        rank = self.rank
        n_targets = self._n_targets
        n_observations = self.examples.size - self._has_intercept
        A = self._root
        if self._has_intercept:  # project it out
            ones = A[:, rank] / np.linalg.norm(A[:, rank])
            A = A - np.outer(ones, ones @ A)
        U, singular_values, _ = svd(A[:, :rank])
        squared_projections = np.square(A[:, self._n_coef :].T @ U).sum(axis=0)
        eigenvalues = np.maximum(singular_values**2, self.shift)

        def evaluate_shift(log_ratio: float) -> tuple[float, Prior]:
            """Return minus the bound, and the best prior, at exp(`log_ratio`) times the shift."""
            increment = self.shift * math.expm1(log_ratio)
            shift = self.shift * math.exp(log_ratio)
            shrinkage = increment / (eigenvalues + increment)
            error = self.penalized_error + squared_projections @ shrinkage
            amplitude = amplitude_bounds.clip_value(error / (n_observations * n_targets) / shift)
            noise = max(noise_bounds.clip_value(amplitude * shift), 1e-300)
            trial = prior._replace(amplitude=noise / shift, noise=noise)
            log_determinant = np.log((eigenvalues + increment) / shift).sum()
            log_determinant += n_observations * math.log(shift)
            quadratic_form = error / n_targets / noise
            value = compute_log_likelihood(trial, n_observations, quadratic_form, log_determinant)
            return residual_trace / shift / 2 - value, trial

        def compute_loss(log_ratio: float) -> float:
            return evaluate_shift(log_ratio)[0]

        with np.errstate(divide="ignore"):
            min_shift = noise_bounds.low / amplitude_bounds.high
            max_shift = noise_bounds.high / np.float64(amplitude_bounds.low)
            log_ratios = np.log([min_shift, max_shift]) - math.log(self.shift)
        low, high = np.clip(log_ratios, 0, _MAX_LOG_SHIFT_RATIO)
        grid = np.linspace(low, high, _SHIFT_GRID_POINTS)
        best = int(np.argmin([compute_loss(log_ratio) for log_ratio in grid]))
        bracket = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
        result = minimize_scalar(compute_loss, bounds=bracket, options={"xatol": 1e-9})
        return evaluate_shift(result.x)[1]


class VariationalEvidence:
    """log N(y | 0, aQ + σ²I) − a tr(K − Q) / 2σ², with Q = K(X, C) K(C, C)⁻¹ K(C, X).

    This is Titsias's (2009) lower bound on log p(y) for `data` under `prior`, and its posterior is
    the one that predicts. The trace penalizes detail that the `centers` C cannot represent. The
    rows are streamed if their features exceed `memory` bytes.
    """

    def __init__(self, prior: Prior, data: Dataset, centers: Samples, memory: int) -> None:
        self.prior = prior
        self.data = data
        self._centers = centers
        self._tile_entries = choose_tile_entries(memory)
        self.degrees_of_freedom: int = (data.size - prior.intercept) * as_columns(data.y).shape[1]
        K = build_exact_gram(prior.kernel, centers).to_dense()
        K.flat[:: len(K) + 1] = np.where(K.diagonal() > 0, K.diagonal() * (1 + _CENTER_NUGGET), 1.0)
        self._diagonal = build_exact_gram(prior.kernel, data.X).diag()
        self._whitening = Cholesky(K).compute_inverse_factor().T
        features = FeatureMap(prior.kernel, centers, self._whitening)
        space = LowRankSpace(prior.kernel, data, features, memory)
        shift = prior.noise / prior.amplitude + _CENTER_NUGGET * float(self._diagonal.mean())
        self._posterior = posterior = WeightPosterior(space, prior.intercept, shift, memory)
        self._residual_trace = float(self._diagonal @ data.w) - posterior.feature_trace
        self.quadratic_form = posterior.penalized_error / shift / prior.amplitude
        self.value = posterior.compute_bound(prior, self._residual_trace)

    def compute_gradient(self, names: Collection[str]) -> NamedValues:
        """Return ∂ value / ∂ log θ for every parameter θ, whether it is in `names` or not.

        The kernel enters through K(X, C), K(C, C) and the diagonal of K(X, X).
        """
        kernel, amplitude, noise, *_ = self.prior
        X = self.data.X
        Y = as_columns(self.data.y)
        n_samples, n_targets = Y.shape
        sample_weights = self.data.w
        posterior = self._posterior
        M = self._whitening  # Z = K(X, C) M
        C = self._centers
        rank = len(M)
        shift = posterior.shift
        coef = posterior.weights
        w = coef[:rank]
        intercept = coef[rank:].sum(axis=0)
        R = posterior.R
        R_inverse = lapack.dtrtri(R)[0]
        # B = (DᵀD + shift)⁻¹ DᵀZ, for the features Z and the design D.
        B = np.eye(len(R), rank) - shift * dot(R_inverse, R_inverse[:rank].T)
        squared_error = posterior.penalized_error - shift * np.vdot(w, w)
        shift_gradient = squared_error / shift / amplitude - self.degrees_of_freedom
        shift_gradient += n_targets * (B.trace() + self._residual_trace / shift)
        noise_gradient = shift_gradient * noise / amplitude / shift / 2
        amplitude_gradient = (self.quadratic_form - self.degrees_of_freedom) / 2 - noise_gradient
        Mw = M @ w
        BM = dot(B, M.T) * (n_targets / shift)
        whitened_weights = dot(R[:rank, :rank].T, R[:rank, :rank]) / shift - np.eye(rank) - B[:rank]
        whitened_weights *= n_targets / 2
        center_weights = -dot(M, dot(whitened_weights, M.T)) - Mw @ (Mw.T / (2 * amplitude))
        center_weights.flat[:: rank + 1] *= 1 + _CENTER_NUGGET
        batch_size = max(64, self._tile_entries // rank)
        all_rows = np.arange(n_samples)
        # If k(x, x) is constant, the first row with the total weight gives its gradient.
        is_stationary = not np.ptp(self._diagonal)
        diagonal_weights = sample_weights.sum(keepdims=True) if is_stationary else sample_weights

        def contract_cross_tile(batches: slice, _: slice) -> NamedValues:
            """Return the gradient through K(X, C), for the rows in the slice of `batches`."""
            rows = all_rows[batches.start * batch_size : batches.stop * batch_size]
            Z = posterior.examples.data.X.compute_factor(rows)
            errors = Y[rows] - Z @ w - intercept
            W = dot(Z, BM[:rank]) + BM[rank:].sum(axis=0)
            W += (errors / (shift * amplitude)) @ Mw.T
            W *= sample_weights[rows, None]
            return kernel.compute_gradient(to_canonical(X[rows]), C, W)

        def contract_center_tile(rows: slice, columns: slice) -> NamedValues:
            """Return the gradient through the block [`rows`, `columns`] of K(C, C)."""
            return kernel.compute_gradient(C[rows], C[columns], center_weights[rows, columns])

        def contract_diagonal(start: int) -> NamedValues:
            """Return the gradient through k(x, x), for the batch of rows from the index `start`."""
            weights = diagonal_weights[start : start + _DIAGONAL_BATCH_ROWS]
            samples = to_canonical(X[start : start + len(weights)])
            return kernel.compute_gradient(
                samples, samples, np.diag(-0.5 * n_targets / shift * weights)
            )

        tiles = itertools.chain(
            map_tiles(contract_cross_tile, (-(-n_samples // batch_size), 1), 1e7, 1),
            map_tiles(contract_center_tile, M.shape, 3, self._tile_entries),
            map(contract_diagonal, range(0, len(diagonal_weights), _DIAGONAL_BATCH_ROWS)),
        )
        gradient = {"noise": noise_gradient, "amplitude": amplitude_gradient}
        return gradient | sum_kernel_gradients(tiles)
