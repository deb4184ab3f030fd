"""Vecchia's likelihood: each row is conditioned on its nearest neighbors among its predecessors."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, Self

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.dataset import Dataset
from mercer.backends.neighborhoods import blocks
from mercer.backends.neighborhoods.lanes import LANES
from mercer.backends.neighborhoods.tree import NeighborTree
from mercer.backends.runtime.threads import parallel_map
from mercer.gaussian_process.conditionals import compute_noise_floor, split_groups
from mercer.gaussian_process.observations import as_columns
from mercer.gaussian_process.prior import (
    IndefiniteKernelError,
    NamedValues,
    Prior,
    choose_tile_entries,
    compute_log_likelihood,
    sum_kernel_gradients,
)
from mercer.kernels.base import Kernel
from mercer.kernels.learning.metric import KernelMetric
from mercer.kernels.learning.neighborhoods import build_neighborhood_matrices

_QUERY_BATCH_ROWS = 2**16  # rows whose neighbors are held twice while they are packed in lanes
_MAX_CACHE_BYTES = 2**29  # of solutions that the gradient reuses


class ConditioningSets(NamedTuple):
    """The neighborhoods of some rows, each of which gives one conditional of the likelihood.

    Attributes
    ----------
    rows : ndarray or None
        The rows that occur in any neighborhood, or None for all rows.
    members : ndarray of shape (n_groups, n_neighbors + 1, LANES)
        Indices into `rows`. The last member is conditioned on the others.
    weights : ndarray of shape (n_groups, LANES)
        The weight of each conditional. They average 1, apart from the zeros of the padding.
    """

    rows: Index | None
    members: Index
    weights: Array

    @property
    def size(self) -> int:
        """The number of conditionals."""
        return round(float(self.weights.sum()))


class VecchiaOrdering:
    """An ordering of the rows of `X`, and a search for `n_neighbors` in the metric of `kernel`.

    The initial order is that of the rows, which should be random. `sort_max_min` replaces it with
    one that covers the space coarsely and then ever more finely, so that a few close neighbors
    carry the information at every scale.
    """

    def __init__(self, kernel: Kernel, X: Array, n_neighbors: int) -> None:
        self.kernel = kernel
        self.metric = KernelMetric(kernel, X)
        self._n_neighbors = min(n_neighbors, max(len(X) - 1, 1))
        self._Z = self.metric.transform(X)
        self._order = np.arange(len(X))
        self._tree = NeighborTree(self._Z)
        self._ranks = self._order

    def sort_max_min(self) -> Self:
        """Reorder the rows so that each is the farthest from all before it, and return `self`."""
        self._order = self._tree.compute_max_min_order()
        self._ranks = np.empty(len(self._Z), np.intp)
        self._ranks[self._order] = np.arange(len(self._Z))
        return self

    def _find_members(self, rows: Index) -> Index:
        """Return, for each of the `rows`, its nearest predecessors followed by the row itself."""
        ranks = self._ranks
        neighbors = self._tree.find_nearest(self._Z[rows], self._n_neighbors, ranks, ranks[rows])
        return np.column_stack([neighbors, rows.astype(np.int32)])

    def build_conditioning_sets(self, target_size: float = math.inf) -> ConditioningSets:
        """Return the neighborhoods of all rows, or of a weighted sample of about `target_size`.

        The sample favors early rows, which are the more informative.
        """
        n_rows = len(self._Z)
        if n_rows <= 1.5 * target_size:
            rows = self._tree.get_leaf_order()
            batches = [
                blocks.pack_lanes(self._find_members(rows[start : start + _QUERY_BATCH_ROWS]))
                for start in range(0, n_rows, _QUERY_BATCH_ROWS)
            ]
            return _pad_weights(None, np.concatenate(batches), np.ones(n_rows))
        # Systematic sampling, with inclusion probabilities proportional to 1 / √rank.
        ranks = np.arange(1.0, n_rows + 1)
        probabilities = np.minimum(target_size / (2 * np.sqrt(n_rows * ranks)), 1)
        sampled = np.flatnonzero(np.diff(np.floor(np.cumsum(probabilities) + 0.5), prepend=0))
        members = self._find_members(self._order[sampled])
        weights = 1 / probabilities[sampled]
        # The leading −1 makes a missing neighbor keep that index.
        rows, local_indices = np.unique(np.r_[-1, members.ravel()], return_inverse=True)
        members = blocks.pack_lanes(local_indices[1:].reshape(members.shape) - 1)
        return _pad_weights(rows[1:], members, weights / weights.mean())


def _pad_weights(rows: Index | None, members: Index, weights: Array) -> ConditioningSets:
    """Return `ConditioningSets`, with `weights` zero-padded to the SIMD lanes of `members`."""
    weights = np.pad(weights, (0, len(members) * LANES - len(weights)))
    return ConditioningSets(rows, members, weights.reshape(-1, LANES))


class VecchiaEvidence:
    """log p(y) ≈ Σᵢ log p(yᵢ | y of i's neighbors), with the attributes of `Evidence`.

    Parameters
    ----------
    prior : Prior
    data : Dataset
        The rows for which `sets` was built.
    sets : ConditioningSets
    memory : int
        The budget in bytes.
    implicit_weights : ndarray of shape (n_samples,), optional
        A vector t. The gradient then includes that of −tᵀA⁻¹y.
    cache_solutions : bool, default=True
        Whether to keep the neighborhoods' solutions for the gradient, if they fit in `memory`.
    """

    def __init__(
        self,
        prior: Prior,
        data: Dataset,
        sets: ConditioningSets,
        memory: int,
        implicit_weights: Array | None = None,
        cache_solutions: bool = True,
    ) -> None:
        if sets.rows is not None:
            data = data.take(sets.rows)
            implicit_weights = None if implicit_weights is None else implicit_weights[sets.rows]
        self.prior = prior
        self._data = data
        self._sets = sets
        self.n_targets = n_targets = as_columns(data.y).shape[1]
        columns = [data.y]
        if implicit_weights is not None:
            columns.append(implicit_weights)
        if prior.intercept:
            columns.append(np.ones(data.size))
        self._Y = np.ascontiguousarray(np.column_stack(columns))
        n_columns = self._Y.shape[1]
        self._n_conditionals = sets.size
        self._matrices = build_neighborhood_matrices(prior.kernel, data.X)
        self._shifts = prior.compute_shifts(data)
        self._noise = self._shifts + compute_noise_floor(prior.kernel, data.X)
        self._cache = dict[int, tuple[Array, Array]]()
        self._memory = memory
        self._batches = split_groups(sets.members, choose_tile_entries(memory))
        cache_bytes = 8 * sets.members.size * (n_columns + 1)
        cache_solutions = cache_solutions and cache_bytes < min(memory / 2, _MAX_CACHE_BYTES)

        def sum_batch(batch: slice) -> tuple[float, Array]:
            """Return Σ w log variance and Σ w rrᵀ / variance, for the residuals r of a `batch`."""
            variances, solutions = self._solve_batch(batch)
            if cache_solutions:
                self._cache[batch.start] = variances, solutions
            residuals = blocks.unpack_lanes(solutions[:, :-1, -1])
            weighted = residuals * (sets.weights[batch] / variances).reshape(-1, 1)
            return float(np.vdot(sets.weights[batch], np.log(variances))), weighted.T @ residuals

        log_determinants, products = zip(*self._map_batches(sum_batch), strict=True)
        G = np.sum(products, axis=0)  # a YᵀA⁻¹Y, for the amplitude a
        self.log_determinant = restricted_log_determinant = sum(log_determinants)
        #: Y @ centering holds the columns of Y less their intercepts.
        self._centering = centering = np.eye(n_columns, n_columns - prior.intercept)
        self.intercept_precision = float(G[-1, -1]) * prior.intercept
        if prior.intercept:
            centering[-1] = -G[-1, :-1] / G[-1, -1]
            restricted_log_determinant += math.log(G[-1, -1])
        self.intercept = -centering[-1, :n_targets] * prior.intercept
        # The quadratic form is yᵀA⁻¹y, or yᵀA⁻¹y + 2 tᵀA⁻¹y with implicit weights t.
        form = np.eye(n_targets) if implicit_weights is None else np.array([[1.0, 1.0], [1.0, 0.0]])
        #: Minus twice the gradient of the value with respect to G.
        self._G_weights = centering @ form @ centering.T / prior.amplitude
        self._total_form = float(np.vdot(self._G_weights, G))
        centered_G = centering.T @ G @ centering
        self.quadratic_form = float(np.trace(centered_G[:n_targets, :n_targets])) / prior.amplitude
        if prior.intercept:
            self._G_weights[-1, -1] += n_targets / G[-1, -1]
        self.degrees_of_freedom: int = (self._n_conditionals - prior.intercept) * n_targets
        self.value = compute_log_likelihood(
            prior,
            self.degrees_of_freedom,
            self.quadratic_form,
            n_targets * restricted_log_determinant,
        )
        if not math.isfinite(self.value):
            raise IndefiniteKernelError(
                f"kernel={prior.kernel!r} overflows, or is not positive definite."
            )

    def _map_batches[R](self, function: Callable[[slice], R]) -> list[R]:
        """Apply `function` in parallel to each slice of neighborhoods, without NumPy's warnings."""

        def call_silently(batch: slice) -> R:
            with np.errstate(all="ignore"):
                return function(batch)

        return parallel_map(call_silently, self._batches)

    def _solve_batch(self, batch: slice) -> tuple[Array, Array]:
        """Return the conditional variances and solutions of a slice `batch` of neighborhoods."""
        members = self._sets.members[batch]
        return self._cache.get(batch.start) or blocks.solve_conditionals(
            self._matrices.compute_values(members), members, self._noise, self._Y
        )

    def compute_conditional_likelihood(self) -> float:
        """Return log p(y | b), at the estimated intercept b."""
        return compute_log_likelihood(
            self.prior,
            self.n_targets * self._n_conditionals,
            self.quadratic_form,
            self.n_targets * self.log_determinant,
        )

    def compute_residuals(self) -> tuple[Array, Array]:
        """Return the targets' residuals in each conditional, and their variances."""

        def extract_batch(batch: slice) -> tuple[Array, Array]:
            variances, solutions = self._solve_batch(batch)
            return blocks.unpack_lanes(solutions[:, :-1, -1]), variances.ravel()

        results = self._map_batches(extract_batch)
        residuals, variances = map(np.concatenate, zip(*results, strict=True))
        return residuals @ self._centering[:, : self.n_targets], self.prior.amplitude * variances

    def compute_information(self, perturbed_priors: Iterable[Prior]) -> Array:
        """Return the Fisher information, in the basis of the steps to the `perturbed_priors`."""
        residuals, variances = self.compute_residuals()
        sets = self._sets._replace(rows=None)
        root_weights = np.sqrt(sets.weights.ravel())
        changes = []
        for prior in perturbed_priors:
            evidence = VecchiaEvidence(prior, self._data, sets, self._memory)
            new_residuals, new_variances = evidence.compute_residuals()
            del evidence  # frees its cache before the next is filled
            in_means = (new_residuals - residuals) * (root_weights / np.sqrt(variances))[:, None]
            log_ratios = np.log(new_variances / variances)
            in_variances = log_ratios * root_weights * math.sqrt(self.n_targets / 2)
            changes.append(np.r_[in_means.ravel(), in_variances])
        return np.asarray(np.inner(changes, changes))

    def compute_gradient(self, names: Collection[str]) -> NamedValues:
        """Return ∂ value / ∂ log θ for the amplitude, the noise and the parameters θ in `names`."""
        prior = self.prior
        sets = self._sets
        kernel_names = [name.removeprefix("kernel__") for name in names if "__" in name]
        noise_shifts = prior.noise / prior.amplitude / self._data.w

        def differentiate_batch(batch: slice) -> tuple[list[np.floating], NamedValues]:
            """Return a `batch`'s gradients in the log noise and log shifts, and the kernel's."""
            # In each neighborhood, the weights on ∂A are vqᵀ + qvᵀ, which has rank two.
            members = sets.members[batch]
            variances, solutions = self._solve_batch(batch)
            scaled_residuals = solutions[:, :-1, -1] / variances[:, None]
            column_coef = self._G_weights @ scaled_residuals
            q_coef = ((column_coef * scaled_residuals).sum(axis=1) - self.n_targets / variances) / 2
            coef = np.concatenate([column_coef, q_coef[:, None]], axis=1)
            coef *= sets.weights[batch, None]
            W, diagonal = blocks.compute_pair_weights(members, solutions, coef)
            traces = [np.vdot(diagonal, shifts[members]) for shifts in (noise_shifts, self._shifts)]
            if not kernel_names:
                return traces, {}
            return traces, self._matrices.compute_gradient(members, W, kernel_names)

        traces, kernel_gradients = zip(*self._map_batches(differentiate_batch), strict=True)
        noise_gradient, shift_gradient = np.sum(traces, axis=0)
        amplitude_gradient = (self._total_form - self.degrees_of_freedom) / 2 - shift_gradient
        gradient = {"noise": noise_gradient, "amplitude": amplitude_gradient}
        return gradient | sum_kernel_gradients(kernel_gradients)
