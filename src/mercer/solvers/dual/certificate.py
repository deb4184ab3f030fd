"""The float64 gradient that certifies the gap of a dual solution."""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.gram.base import Gram
from mercer.solvers.dual.problem import DualProblem, DualSolution

_MAX_CANDIDATE_FRACTION = 0.6  # of the rows; above it, screening the rest in float32 does not pay
_MIN_SYMMETRIC_ROWS = 1000  # from this size, it pays to split off the symmetric block of a product


class Certificate:
    """The gradient at a point, exact on every row that can affect the KKT gap.

    Other rows may hold a float32 value. They are further from violating than their error bound, so
    the gap equals the one that float64 gives on all rows.

    Parameters
    ----------
    gram : Gram
        The float64 matrix.
    problem : DualProblem
    solution : DualSolution, optional
        A certified point to start from. The default is β = 0.

    Attributes
    ----------
    beta, gradient : ndarray of shape (n_variables,)
    gradient_error : ndarray of shape (n_variables,)
        A bound on the error of each entry of `gradient`, which is 0 for exact entries.
    """

    def __init__(
        self, gram: Gram, problem: DualProblem, solution: DualSolution | None = None
    ) -> None:
        """Start from `solution` if it has error bounds, and otherwise from β = 0.

        `gram` is the float64 matrix of `problem`, on which gradients are verified.
        """
        self._gram = gram
        self._problem = problem
        self.beta = np.zeros(gram.size)
        self.gradient = problem.target.copy()
        self.gradient_error = np.zeros(gram.size)
        if solution is not None and solution.gradient_error is not None:
            self.beta = solution.beta
            self.gradient = solution.gradient
            self.gradient_error = solution.gradient_error

    def certify_gap(
        self, beta: Array, gram_float32: Gram, gradient_estimate: Array | None = None
    ) -> float:
        """Move the certificate to `beta`, and return the float64 KKT gap there.

        `gram_float32` updates the rows that are far from violating. `gradient_estimate`, an
        approximate gradient at `beta`, predicts which rows those are.
        """
        problem = self._problem
        delta = beta - self.beta
        moved = np.flatnonzero(delta)
        support = np.flatnonzero(beta)
        if not len(moved):
            return problem.compute_gap(beta, self.gradient)
        gradient = np.empty(len(beta))
        error = self.gradient_error + gram_float32.error_bound * np.abs(delta).sum()

        def compute_exact_rows(mask: Array) -> None:
            """Fill `gradient` in float64 on `mask`, incrementally where that is cheaper."""
            is_incremental = mask & (self.gradient_error == 0) & (2 * len(moved) < len(support))
            rows = np.flatnonzero(is_incremental)
            gradient[rows] = self._subtract_product(self.gradient, self._gram, delta, rows, moved)
            rows = np.flatnonzero(mask & ~is_incremental)
            gradient[rows] = self._subtract_product(problem.target, self._gram, beta, rows, support)
            error[mask] = 0

        # Likely violators go first, because their exact extremes rule out more of the other rows.
        is_candidate = np.ones(len(beta), bool)
        if 0 < gram_float32.error_bound < np.inf:
            if gradient_estimate is None:
                is_candidate = problem.is_free(beta)
            else:
                is_candidate = self._find_possible_violators(beta, gradient_estimate, error, 0.0)
            is_candidate |= np.count_nonzero(is_candidate) > _MAX_CANDIDATE_FRACTION * len(beta)
        compute_exact_rows(is_candidate)
        if len(rows := np.flatnonzero(~is_candidate)):
            gradient[rows] = self._subtract_product(self.gradient, gram_float32, delta, rows, moved)
            may_violate = self._find_possible_violators(beta, gradient, error, error)
            compute_exact_rows(may_violate & ~is_candidate)
        self.beta = beta.copy()
        self.gradient = gradient
        self.gradient_error = error
        return problem.compute_gap(beta, gradient)

    def _subtract_product(
        self, vector: Array, gram: Gram, coef: Array, rows: Index, cols: Index
    ) -> Array:
        """Return the `rows` of vector − (gram + diag(ridge)) coef. `coef` is nonzero at `cols`."""
        if not len(rows):
            return vector[rows]
        is_shared = coef[rows] != 0
        if np.count_nonzero(is_shared) < _MIN_SYMMETRIC_ROWS or gram.get_sparse_features():
            product = gram.matmul(coef[cols], rows, cols)
        else:  # the block that `rows` and `cols` share is symmetric, and costs half
            shared = rows[is_shared]
            other_cols = np.setdiff1d(cols, shared, assume_unique=True)
            product = np.empty(len(rows))
            product[is_shared] = gram.matmul(coef[shared], shared, shared)
            product[is_shared] += gram.matmul(coef[other_cols], shared, other_cols)
            product[~is_shared] = gram.matmul(coef[cols], rows[~is_shared], cols)
        return np.asarray(vector[rows] - product - self._problem.ridge[rows] * coef[rows])

    def _find_possible_violators(
        self, beta: Array, gradient: Array, error: Array, extremes_error: Array | float
    ) -> Array:
        """Return a mask of the variables that are free at `beta`, or could be the worst violators.

        Each entry of `gradient` may be wrong by `error`, and by `extremes_error` where it
        determines the extremes of its group.
        """
        problem = self._problem
        max_up, min_down = map(
            problem.broadcast_groups, problem.find_extreme_gradients(beta, gradient, extremes_error)
        )
        can_increase = beta < problem.high
        can_decrease = beta > problem.low
        return np.asarray(
            (can_increase & can_decrease)
            | (can_increase & (gradient + error >= max_up))
            | (can_decrease & (gradient - error <= min_down))
        )
