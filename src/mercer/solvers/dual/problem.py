"""The dual problem as plain data, and its optimality (KKT) conditions.

Throughout this package, `gradient` is g = target − (K + diag(ridge))β, the gradient of the dual
objective when that is maximized. A variable is *free* if it is strictly inside its bounds.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.runtime.progress import compute_progress_fraction
from mercer.solvers.limits import Limits

#: The magnitude from which a variable or a gradient shows that the problem is unbounded.
DIVERGENCE_THRESHOLD = 1e100


@dataclass(frozen=True)
class DualProblem:
    """min ½ βᵀ(K + diag(ridge))β − targetᵀβ, with low ≤ β ≤ high and a fixed sum in each group.

    With g = target − (K + diag(ridge))β, a point is optimal if each group has an offset b such that
    gᵢ ≤ b wherever βᵢ can increase, and gᵢ ≥ b wherever it can decrease. That offset is the
    Lagrange multiplier of the group's sum: the intercept of a support vector machine.

    Attributes
    ----------
    target, low, high, ridge : ndarray of shape (n_variables,)
        The linear term, the bounds, and the addition to the diagonal of K.
    start : ndarray of shape (n_variables,)
        A feasible point, which defines the group sums. One near the optimum is a warm start.
    group_indptr : ndarray of shape (n_groups + 1,)
        Group j is the variables from entry j of `group_indptr` up to entry j + 1.
    gradient_estimate : ndarray of shape (n_variables,), or None
        An estimate of the gradient at `start`. The solver verifies it on a few rows before use.
    """

    target: Array
    low: Array
    high: Array
    start: Array
    ridge: Array
    group_indptr: Index
    gradient_estimate: Array | None = None

    @classmethod
    def from_vectors(
        cls,
        target: Array,
        low: Array | float,
        high: Array | float,
        start: Array | float = 0.0,
        ridge: Array | float = 0.0,
        group_splits: Iterable[int] = (),
    ) -> DualProblem:
        """Build a problem, broadcasting scalar arguments to the length of `target`.

        `group_splits` holds the index of the first variable of each group after the first group.
        """
        n_variables = len(target)
        target, low, high, start, ridge = (
            np.full(n_variables, values, np.float64) for values in (target, low, high, start, ridge)
        )
        return cls(target, low, high, start, ridge, np.array([0, *group_splits, n_variables]))

    @property
    def n_groups(self) -> int:
        """The number of equality constraints, each on the sum of a group of variables."""
        return len(self.group_indptr) - 1

    def project_start(self, beta: Array, group_sums: Array | None = None) -> DualProblem:
        """Return the problem with a feasible start near `beta`.

        `beta` is clipped to the bounds. Variables, free ones first, then absorb the difference from
        `group_sums`, which defaults to the sums of the current start.
        """
        beta = np.clip(beta, self.low, self.high)
        group_sums = self.sum_by_group(self.start) if group_sums is None else group_sums
        deficits = group_sums - self.sum_by_group(beta)
        rng = np.random.default_rng(0)
        for group in np.flatnonzero(np.abs(deficits) > 1e-14 * self.sum_by_group(np.abs(beta))):
            order = self.group_indptr[group] + rng.permutation(
                self.group_indptr[group + 1] - self.group_indptr[group]
            )
            order = order[np.argsort(~self.is_free(beta)[order], kind="stable")]
            required = abs(deficits[group])
            bounds = (self.high if deficits[group] > 0 else self.low)[order]
            capacity = np.abs(bounds - beta[order])
            absorbed = np.r_[0, np.cumsum(np.minimum(capacity, required))[:-1]]
            remaining = np.where(absorbed < required * (1 - 1e-15), required - absorbed, 0)
            moved = beta[order] + np.copysign(remaining, deficits[group])
            beta[order] = np.where(remaining >= capacity * (1 - 1e-13), bounds, moved)
        return replace(self, start=beta, gradient_estimate=None)

    def apply_warm_start(self, previous: DualSolution | None) -> DualProblem:
        """Return the problem with a warm start from `previous`, a similar problem's solution.

        The problem is unchanged if `previous` is None, zero, or of another size.
        """
        if previous is None or len(previous.beta) != len(self.start) or not previous.beta.any():
            return self
        beta = previous.beta
        if self.start.any():
            return self.project_start(beta * (np.abs(self.start).sum() / np.abs(beta).sum()))
        # Scale β as far as the objective decreases and the bounds allow.
        linear_term = float(self.target @ beta)
        curvature = linear_term - float(previous.gradient @ beta)
        is_support = beta != 0
        bounds = np.where(beta > 0, self.high, self.low)
        max_scale = (bounds[is_support] / beta[is_support]).min()
        scale = min(max_scale, max(linear_term / curvature, 1)) if curvature > 0 else 0
        scaled_beta = beta * scale
        is_at_bound = np.isclose(scaled_beta, bounds, rtol=1e-14, atol=0)
        return replace(
            self.project_start(np.where(is_at_bound, bounds, scaled_beta)),
            gradient_estimate=self.target - scale * (self.target - previous.gradient),
        )

    def subsample_variables(self, indices: Index) -> DualProblem:
        """Return the problem on the sorted `indices`, reweighted to represent their full groups."""
        indptr = np.searchsorted(indices, self.group_indptr)
        weights = np.repeat(np.diff(self.group_indptr) / np.diff(indptr), np.diff(indptr))
        low = self.low[indices] * weights
        high = self.high[indices] * weights
        ridge = self.ridge[indices] / weights
        subproblem = DualProblem(self.target[indices], low, high, 0 * weights, ridge, indptr)
        return subproblem.project_start(subproblem.start, self.sum_by_group(self.start))

    def sum_by_group(self, values: Array) -> Array:
        """Return the sum of `values`, which has an entry for each variable, over each group."""
        return np.add.reduceat(values, self.group_indptr[:-1])

    def broadcast_groups(self, group_values: Array) -> Array:
        """Repeat each entry of `group_values` for every variable of its group."""
        return np.repeat(group_values, np.diff(self.group_indptr))

    def is_free(self, beta: Array) -> Array:
        """Return a mask of the entries of `beta` that are strictly inside their bounds."""
        return (beta > self.low) & (beta < self.high)

    def find_extreme_gradients(
        self, beta: Array, gradient: Array, gradient_error: Array | float = 0.0
    ) -> tuple[Array, Array]:
        """Return the two gradients of each group's maximal violating pair at `beta`.

        They are the maximum of ``gradient - gradient_error`` over the variables that can increase,
        and the minimum of ``gradient + gradient_error`` over those that can decrease.
        """
        up = np.where(beta < self.high, gradient - gradient_error, -np.inf)
        down = np.where(beta > self.low, gradient + gradient_error, np.inf)
        group_starts = self.group_indptr[:-1]
        return np.maximum.reduceat(up, group_starts), np.minimum.reduceat(down, group_starts)

    def compute_gap(self, beta: Array, gradient: Array) -> float:
        """Return the largest KKT violation, or NaN if `beta` or `gradient` is not finite."""
        if not np.isfinite(beta @ gradient):
            return np.nan
        max_up, min_down = self.find_extreme_gradients(beta, gradient)
        return max(float((max_up - min_down).max()), 0.0)

    def compute_offsets(self, beta: Array, gradient: Array) -> Array:
        """Return each group's offset b: the mean `gradient` over the free entries of `beta`.

        For a group with no free variable, it is the midpoint of the admissible interval.
        """
        max_up, min_down = self.find_extreme_gradients(beta, gradient)
        max_up = np.where(np.isfinite(max_up), max_up, min_down)
        min_down = np.where(np.isfinite(min_down), min_down, max_up)
        # A variable that only rounding error keeps off its bound must not determine the offset.
        margin = 1e-12 * np.abs(beta).max()
        is_free = (beta > self.low + margin) & (beta < self.high - margin)
        n_free = self.sum_by_group(is_free.astype(np.float64))
        free_means = self.sum_by_group(gradient * is_free) / np.maximum(n_free, 1)
        return np.where(n_free > 0, free_means, (max_up + min_down) / 2)


@dataclass(frozen=True)
class DualSolution:
    """A solution of a `DualProblem`, verified in float64.

    Attributes
    ----------
    beta : ndarray of shape (n_variables,)
    gradient : ndarray of shape (n_variables,)
        Exact wherever it affects the gap or the offsets, and approximate elsewhere.
    offsets : ndarray of shape (n_groups,)
        The multiplier of each group's sum.
    gap : float
        The largest KKT violation.
    n_iter : int
    weights : ndarray of shape (rank,), or None
        Zᵀβ, if K = Z Zᵀ and the solver has it more accurately than `beta` gives it.
    gradient_error : ndarray of shape (n_variables,), or None
        A bound on the error of each entry of `gradient`.
    """

    beta: Array
    gradient: Array
    offsets: Array
    gap: float
    n_iter: int
    weights: Array | None = None
    gradient_error: Array | None = None


@dataclass
class DualProgress:
    """The iterations and the work that a solve has spent of its `limits`.

    `work` is counted in nominal nanoseconds and not timed, so that a fit is reproducible.
    """

    limits: Limits
    n_iter: int = 0
    work: float = 0.0
    _initial_gap: float = field(default=0.0, repr=False)

    @property
    def remaining_iterations(self) -> int:
        """The number of further iterations that ``limits.max_iter`` allows."""
        return int(min(self.limits.max_iter - self.n_iter, 2**62))

    def report_gap(self, gap: float) -> None:
        """Report how far the KKT violation `gap` has fallen from its first value to ``tol``."""
        self._initial_gap = self._initial_gap or gap
        self.limits.report(
            0.99 * compute_progress_fraction(self._initial_gap, gap, self.limits.tol)
        )
