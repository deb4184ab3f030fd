"""The posterior of a Gaussian process that predicts each point from its nearest rows."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve_triangular

from mercer.backends.arrays import Array, Index, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.neighborhoods.tree import NeighborTree
from mercer.gaussian_process.conditionals import compute_noise_floor, solve_neighborhoods
from mercer.gaussian_process.pooling import average_pools, find_pools
from mercer.gaussian_process.posterior import RELATIVE_DIFFERENCE_STEP, SPREAD_SAMPLE_ROWS
from mercer.kernels.base import Kernel
from mercer.kernels.learning.input_gradient import compute_diagonal_gradient, compute_input_gradient
from mercer.kernels.learning.metric import KernelMetric
from mercer.kernels.samples import to_canonical, to_dense
from mercer.kernels.scales import compute_feature_scales
from mercer.storage import Stored

_MIN_DRAW_NEIGHBORS = 60  # for a draw from the prior, which has no noise to hide its error
_BATCH_ENTRIES = 2**20  # values that are gathered from the neighbors of one batch of queries
_COVARIANCE_STRIP_ENTRIES = 2**22  # kernel values that a covariance holds at once
_MAX_RESIDUAL_BOUND = 1e-5  # above this, the residual is measured instead of bounded


class _LocalSolution(NamedTuple):
    """The solved neighborhoods of a batch of dense `queries`.

    Attributes
    ----------
    queries : ndarray of shape (n_queries, n_features)
    neighbors : ndarray of shape (n_queries, n_neighbors)
    variances : ndarray of shape (n_queries,)
        The conditional variances over the amplitude, for a known intercept.
    vectors : ndarray of shape (n_queries, n_targets + 2, n_neighbors + 1)
        The result of `solve_neighborhoods` for the targets and a column of ones.
    """

    queries: Array
    neighbors: Index
    variances: Array
    vectors: Array

    @property
    def coef(self) -> Array:
        """A⁻¹(y − b), of shape (n_queries, n_targets, n_neighbors)."""
        return self.vectors[:, :-2, :-1]

    @property
    def centered_mean(self) -> Array:
        """kᵀA⁻¹(y − b): minus the residual of a query, whose own target is set to zero."""
        return -self.vectors[:, :-2, -1]

    @property
    def ones_coef(self) -> Array:
        """A⁻¹1, of shape (n_queries, n_neighbors)."""
        return self.vectors[:, -2, :-1]

    @property
    def intercept_weight(self) -> Array:
        """1 − kᵀA⁻¹1, the derivative of each mean with respect to the intercept."""
        return self.vectors[:, -2, -1]

    @property
    def error_weights(self) -> Array:
        """[−A⁻¹k, 1], which maps the values at the neighbors and the query to its error."""
        return self.vectors[:, -1]


class _ErrorMap(NamedTuple):
    """The errors of some predictions, as a linear function of the process.

    They are `weights` times the values at `points`, whose noise over the amplitude is `shifts`,
    plus `intercept_errors` times one standard normal variable.
    """

    points: Array
    weights: sparse.csr_array
    shifts: Array
    intercept_errors: Array


@dataclass(eq=False)
class LocalPosterior(Stored, stored_as="LocalPosterior"):
    """The mean b + kᵀA⁻¹(y − b) and its error, where k, A and y are those of the nearest rows.

    It has the prediction methods of `Posterior`, but its own batches: `Model.map_batches` passes
    prepared samples, and the neighbor search needs the raw rows. Model files store the fields by
    name.

    Attributes
    ----------
    kernel : Kernel
    intercept : ndarray of shape (n_targets,)
    samples, residuals, shifts : ndarray
        The rows, their targets less the intercept, and their noise over the amplitude.
    precision : float
        The amplitude over the variance of the intercept, or 0 if the intercept is known.
    count, mean_count : int
        The number of neighbors for a query's variance, and that for its mean, which may be larger.
    """

    kernel: Kernel
    intercept: Array
    samples: Array
    residuals: Array
    shifts: Array
    precision: float
    count: int
    mean_count: int

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name[0] != "_"}

    @functools.cached_property
    def _search_index(self) -> tuple[KernelMetric, NeighborTree]:
        """The kernel's distance metric, and a k-d tree of the training rows in that metric."""
        metric = KernelMetric(self.kernel, self.samples)
        return metric, NeighborTree(metric.transform(self.samples))

    @property
    def _intercept_std(self) -> float:
        """The standard deviation of the intercept, over the root of the amplitude."""
        return float(self.precision**-0.5) if self.precision else 0.0

    def replace_targets(
        self, intercept: Array, Y: Array, shifts: Array, precision: float
    ) -> LocalPosterior:
        """Return the posterior for other targets `Y` at the same rows. It shares the k-d tree.

        `shifts` is the rows' noise over the amplitude, and `precision` the amplitude over the
        variance of the `intercept`, or 0 if that is known.
        """
        posterior = dataclasses.replace(
            self, intercept=intercept, residuals=Y - intercept, shifts=shifts, precision=precision
        )
        vars(posterior)["_search_index"] = self._search_index
        return posterior

    def find_neighbors(self, queries: Array, n_neighbors: int) -> Index:
        """Return the indices of up to `n_neighbors` nearest rows to each of the dense `queries`."""
        metric, tree = self._search_index
        return tree.find_nearest(metric.transform(queries), min(n_neighbors, len(self.samples)))

    def _solve_batches(
        self, X: Samples, n_neighbors: int, known_neighbors: Index | None = None
    ) -> Iterator[_LocalSolution]:
        """Condition each row of `X` on `n_neighbors` rows, and yield the solutions in batches.

        `known_neighbors` is the result of `find_neighbors`, if the caller has it.
        """
        n_neighbors = min(n_neighbors, len(self.samples))
        n_targets = len(self.intercept)
        noise_floor = compute_noise_floor(self.kernel, self.samples)
        batch_size = max(_BATCH_ENTRIES // (n_neighbors * (X.shape[1] + n_targets + 2)), 32)
        for start in range(0, X.shape[0], batch_size):
            batch = slice(start, start + batch_size)
            queries = to_canonical(to_dense(X[batch]))
            n_queries = len(queries)
            if known_neighbors is None:
                neighbors = self.find_neighbors(queries, n_neighbors)
            else:
                neighbors = known_neighbors[batch]
            # The points are a copy of each query's neighbors, followed by the queries.
            rows = neighbors.ravel()
            points = np.r_[self.samples[rows], queries]
            members = np.c_[
                np.arange(len(rows)).reshape(neighbors.shape), len(rows) + np.arange(n_queries)
            ]
            targets = np.r_[self.residuals[rows], np.zeros((n_queries, n_targets))]
            Y = np.c_[targets, np.ones(len(points))]
            noise = np.r_[self.shifts[rows] + noise_floor, np.full(n_queries, 1e-3 * noise_floor)]
            variances, vectors = solve_neighborhoods(self.kernel, points, members, noise, Y)
            yield _LocalSolution(queries, neighbors, variances, vectors)

    def predict_mean(self, X: Samples) -> Array:
        """Return the mean at `X`, with a column for each target."""
        solutions = self._solve_batches(X, self.mean_count)
        return np.concatenate([self.intercept + solution.centered_mean for solution in solutions])

    def predict_moments(self, X: Samples, neighbors: Index | None = None) -> tuple[Array, Array]:
        """Return the mean at `X`, and the variance over the amplitude.

        `neighbors` is the result of ``find_neighbors(X, count)``, if the caller has it.
        """
        means = []
        variances = []
        for solution in self._solve_batches(X, self.count, neighbors):
            intercept_errors = solution.intercept_weight * self._intercept_std
            means.append(self.intercept + solution.centered_mean)
            variances.append(solution.variances + intercept_errors**2)
        mean = np.concatenate(means) if self.count == self.mean_count else self.predict_mean(X)
        return mean, np.concatenate(variances)

    def _build_error_map(self, X: Samples) -> _ErrorMap:
        """Express the prediction errors at `X` as a linear map of f at `X` and its neighbors."""
        batches = zip(*self._solve_batches(X, self.count), strict=True)
        solution = _LocalSolution(*map(np.concatenate, batches))
        n_queries, n_neighbors = solution.neighbors.shape
        rows, indices = np.unique(solution.neighbors.ravel(), return_inverse=True)
        indices = np.c_[indices.reshape(n_queries, n_neighbors), len(rows) + np.arange(n_queries)]
        row_offsets = np.arange(n_queries + 1) * (n_neighbors + 1)
        return _ErrorMap(
            np.r_[self.samples[rows], solution.queries],
            sparse.csr_array((solution.error_weights.ravel(), indices.ravel(), row_offsets)),
            np.r_[self.shifts[rows], np.zeros(n_queries)],
            solution.intercept_weight * self._intercept_std,
        )

    def predict_covariance(self, X: Samples) -> Array:
        """Return the covariance of the errors at the rows of `X`, over the amplitude."""
        points, weights, shifts, intercept_errors = self._build_error_map(X)
        covariance = np.outer(intercept_errors, intercept_errors)
        weight_columns = sparse.csc_array(weights)
        strip_size = max(_COVARIANCE_STRIP_ENTRIES // len(points), 16)
        for start in range(0, len(points), strip_size):
            strip = slice(start, start + strip_size)
            A = self.kernel.compute_matrix(points, points[strip])
            columns = np.arange(A.shape[1])
            A[start + columns, columns] += shifts[strip]
            covariance += weight_columns[:, strip] @ (weights @ A).T
        return covariance

    def predict_gradients(self, X: Samples, with_variance: bool) -> tuple[Array, Array]:
        """Return the gradients at `X` of the mean, and of the variance over the amplitude.

        Their shapes are (n_queries, n_features, n_targets) and (n_queries, n_features). The second
        is computed only `with_variance`.
        """
        sample = self.samples[:: 1 + len(self.samples) // SPREAD_SAMPLE_ROWS]
        steps = RELATIVE_DIFFERENCE_STEP * compute_feature_scales(Dataset(sample))

        def differentiate_expansions(x: Array, rows: Index, W: Array) -> Array:
            """Return the gradient at `x` of k(x, samples[rows]) @ w, for each row w of `W`."""
            copies_of_x = np.tile(x, (len(W), 1))
            return compute_input_gradient(self.kernel, copies_of_x, self.samples[rows], W, steps)

        mean_gradients = [
            differentiate_expansions(x, rows, coef).T
            for batch in self._solve_batches(X, self.mean_count)
            for x, rows, coef in zip(batch.queries, batch.neighbors, batch.coef, strict=True)
        ]
        variance_gradients = []
        for batch in self._solve_batches(X, self.count) if with_variance else ():
            intercept_factors = batch.intercept_weight[:, None] * self._intercept_std**2
            W = 2 * (batch.error_weights[:, :-1] - intercept_factors * batch.ones_coef)
            for x, rows, w in zip(batch.queries, batch.neighbors, W, strict=True):
                gradient = differentiate_expansions(x, rows, w[None])
                gradient += compute_diagonal_gradient(self.kernel, x[None], steps)
                variance_gradients.append(gradient[0])
        return np.array(mean_gradients), np.array(variance_gradients)

    def draw_errors(self, X: Samples, draw_normal: Callable[[int], Array]) -> Array:
        """Draw f less its mean at the many rows of `X`, over the root of the amplitude.

        The prior is drawn by Vecchia's approximation, at the points and at their neighbors. Each
        error is then that of the prediction from this draw (Matheron's rule). ``draw_normal(n)``
        returns n rows of standard normal numbers, with a column for each draw.
        """
        points, weights, shifts, intercept_errors = self._build_error_map(X)
        n_points = len(points)
        Z = self._search_index[0].transform(points)
        tree = NeighborTree(Z)
        order = tree.compute_max_min_order()
        ranks = np.argsort(order)
        positions = np.arange(n_points)
        n_neighbors = max(self.count, _MIN_DRAW_NEIGHBORS)
        predecessors = tree.find_nearest(Z[order], n_neighbors, ranks, positions)
        members = np.c_[np.where(predecessors < 0, -1, ranks[predecessors]), positions]
        noise = np.full(n_points, compute_noise_floor(self.kernel, points))
        no_targets = np.ones((n_points, 0))
        variances, vectors = solve_neighborhoods(
            self.kernel, points[order], members, noise, no_targets
        )
        # U maps the values to their conditional residuals, which are independent.
        rows, slots = np.nonzero(members >= 0)
        U = sparse.csr_array((vectors[rows, -1, slots], (rows, members[rows, slots])))
        innovations = np.sqrt(variances)[:, None] * draw_normal(n_points)
        f = spsolve_triangular(U, innovations, unit_diagonal=True)
        y = f[ranks] + np.sqrt(shifts)[:, None] * draw_normal(n_points)
        return np.asarray(weights @ y + intercept_errors[:, None] * draw_normal(1))

    def add_rows(self, X: Samples, Y: Array, shifts: Array) -> LocalPosterior:
        """Return the posterior with the samples `X` and targets `Y` added, at the same intercept.

        `shifts` is the noise variance of the new rows over the amplitude.
        """
        extended = dataclasses.replace(
            self,
            samples=np.r_[self.samples, to_dense(X)],
            residuals=np.r_[self.residuals, Y - self.intercept],
            shifts=np.r_[self.shifts, shifts],
        )
        return extended.merge_pools(extended.find_pools())

    def _compute_floored_shifts(self) -> Array:
        """Return each row's noise over the amplitude, plus a floor that ensures definiteness."""
        return self.shifts + compute_noise_floor(self.kernel, self.samples)

    def find_pools(self) -> Index | None:
        """Label the rows by group, where a group is so close that noise hides its differences.

        Return None if few rows could be grouped.
        """
        precisions = 1 / self._compute_floored_shifts()
        return find_pools(self.kernel, self.samples, precisions, *self._search_index, self.count)

    def merge_pools(self, pools: Index | None) -> LocalPosterior:
        """Return the posterior with the rows of each label in `pools` averaged, if not None."""
        if pools is None:
            return self
        precisions = 1 / self._compute_floored_shifts()
        mean_shifts = average_pools(self.shifts[:, None], pools, precisions)[:, 0]
        return dataclasses.replace(
            self,
            samples=average_pools(self.samples, pools, precisions),
            residuals=average_pools(self.residuals, pools, precisions),
            shifts=mean_shifts / np.bincount(pools),
        )

    def compute_relative_residual(self) -> float:
        """Return a bound on the relative residual of the mean's linear system in any neighborhood.

        Where the backward error of Cholesky's method gives no useful bound, return the largest
        residual that is measured in neighborhoods that together hold every row.
        """
        X = self.samples
        size = min(self.mean_count, len(X))
        shifts = self._compute_floored_shifts()
        diagonal = (
            np.abs(self.kernel.compute_diagonal(self.kernel.prepare_samples(to_canonical(X))))
            + shifts
        )
        bound = (3 * size + 1) * np.finfo(float).eps * size * diagonal.max() / shifts.min()
        if bound < _MAX_RESIDUAL_BOUND:
            return float(bound)
        max_residual = 0.0
        unchecked = self._search_index[1].get_leaf_order()
        is_checked = np.zeros(len(X), bool)
        while len(unchecked):
            query_rows = unchecked[:: 1 + size // 2]
            is_checked[query_rows] = True
            for batch in self._solve_batches(X[query_rows], size):
                is_checked[batch.neighbors] = True
                for rows, coef in zip(batch.neighbors, batch.coef, strict=True):
                    A = self.kernel.compute_matrix(X[rows], X[rows]) + np.diag(shifts[rows])
                    targets = self.residuals[rows]
                    residual = np.linalg.norm(A @ coef.T - targets) / (np.linalg.norm(targets) or 1)
                    max_residual = np.maximum(max_residual, residual)  # propagates a NaN
            unchecked = unchecked[~is_checked[unchecked]]
        return float(max_residual)
