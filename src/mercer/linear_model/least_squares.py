"""The base of the ridge estimators, and their leave-one-out errors."""

import functools
from dataclasses import KW_ONLY, field
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from mercer.backends.arrays import Array, Index, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.runtime import costs
from mercer.backends.runtime.costs import log_route
from mercer.base.context import FitContext, SharedWork
from mercer.base.duplicates.groups import Duplicates
from mercer.base.kernel_estimator import KernelEstimator
from mercer.base.parameters import Count, Positive, declare_parameters
from mercer.base.space import Space
from mercer.base.validation import get_original_samples, validate_numeric_target
from mercer.gram.examples import Examples
from mercer.solvers.limits import Limits
from mercer.solvers.ridge import ExpansionSolution, solve_ridge
from mercer.solvers.ridge_path import PATH_BYTES_PER_ENTRY, RidgePath

_MIN_PATH_PENALTY = 1e-7  # of the weighted trace of K; below it the eigenvalues are too inexact


class StreamState(TypedDict, total=False):
    """What `partial_fit` keeps between batches. Model files store it under these keys.

    Attributes
    ----------
    settings : str
        The parameters that determine the features.
    moments : tuple
        The fields of the `Moments` of all the rows so far.
    rows : tuple
        X, y and the weights of the distinct samples, for as long as those are few. It is empty
        before the first batch.
    n_chosen : int
        The number of leading `rows` from which the features were chosen.
    """

    settings: str
    moments: tuple[float, Array, Array]
    rows: tuple[Samples, Array, Array] | tuple[()]
    n_chosen: int


def check_positive_values(values: ArrayLike, parameter_name: str) -> Array:
    """Return one or several `values` as a vector. Raise ValueError unless all are positive."""
    array = np.asarray(values, np.float64).ravel()
    if not len(array) or not (np.isfinite(array) & (array > 0)).all():
        raise ValueError(f"{parameter_name} must hold positive, finite numbers; got {values!r}.")
    return array


class RidgeLeaveOneOut:
    """The leave-one-out errors of ridge regression on `examples`, within `memory` bytes.

    An observation is left out together with its `duplicates`.
    """

    def __init__(
        self, examples: Examples, duplicates: Duplicates, fit_intercept: bool, memory: int
    ) -> None:
        """Diagonalize the Gram matrix of `examples` within `memory` bytes.

        Each group of equal rows in `duplicates` becomes one row with their total weight.
        """
        gram = examples.gram.take(duplicates.rows)
        self._duplicates = duplicates
        self._path = RidgePath(gram, duplicates.weights, fit_intercept, memory)
        self._targets = examples.data.y.reshape(examples.size, -1)[duplicates.rows]

    def compute_errors(self, alphas: Array) -> tuple[Array, Array]:
        """Compute the leave-one-out errors at the penalties `alphas`.

        Returns
        -------
        residuals : ndarray of shape (n_groups, n_alphas, n_targets)
            For each group of duplicate rows.
        mean_squared_errors : ndarray of shape (n_alphas, n_targets)
            They are weighted, and infinite where a residual is undefined.
        """
        weights = self._duplicates.weights * self._duplicates.influence
        residuals = self._path.compute_residuals(self._targets, alphas, 1 / self._duplicates.counts)
        errors = np.einsum("i,ijk,ijk->jk", weights / weights.sum(), residuals, residuals)
        return residuals, np.nan_to_num(errors, nan=np.inf)


@declare_parameters
class LeastSquares(KernelEstimator):
    """min Σᵢ wᵢ (yᵢ − f(xᵢ) − b)² + α‖f‖², for each column of the targets."""

    _: KW_ONLY
    tol: Positive = 1e-07
    max_iter: Count | None = None

    if TYPE_CHECKING:
        _stream: StreamState = field(init=False)

    def _get_penalties(self, n_targets: int) -> tuple[Array, bool]:
        """Return α for each of `n_targets` targets, and whether an intercept is fitted.

        A subclass that has `partial_fit` implements it.
        """
        raise NotImplementedError

    def _encode_batch_targets(self, y: Array, w: Array) -> tuple[Array, Array]:
        """Return the numeric targets and the weights to fit, for a batch's `y` and weights `w`."""
        return validate_numeric_target(y), w

    def _solve_least_squares(
        self,
        data: Dataset,
        space: Space,
        alpha: float | Array,
        fit_intercept: bool,
        context: FitContext,
    ) -> None:
        """Fit ridge regression to `data`, and set the fitted attributes.

        `space` holds the Gram matrix or the features, `alpha` is one penalty or one for each
        target, and `context` holds the memory limit and the work that the fits of a search share.
        """
        limits = context.build_limits(self.tol, self.max_iter)
        is_exact = self.approximation is None
        first_y = data.first_row.y
        alphas = np.broadcast_to(alpha, first_y.size)
        # Targets that have the same penalty are solved together.
        groups = [np.flatnonzero(alphas == value) for value in np.unique(alphas)]
        solutions = []
        for columns in groups:
            examples = space.examples
            if len(groups) > 1:
                examples = examples.map(functools.partial(_select_targets, columns))
            solutions.append(
                _solve_with_shared_path(
                    examples, alphas[columns[0]], fit_intercept, limits, is_exact, context.shared
                )
            )
        solution = _concatenate_solutions(solutions, np.argsort(np.concatenate(groups)))
        self.model_ = space.build_dense_model(solution.coef, solution.intercept, solution.weights)
        self.n_iter_ = solution.n_iter
        outputs = slice(None) if first_y.ndim == 2 else 0
        self.intercept_: Array | Any = self.model_.compute_plain_intercept()[
            outputs
        ]  # a float for 1-D y
        if is_exact:
            self.X_fit_ = get_original_samples(data)
            self.dual_coef_ = data.scatter_to_source(solution.coef)[:, outputs]
        self._check_convergence(solution.gap, limits, solution.n_iter, "or regularize more")


def _select_targets(columns: Index, partition: Dataset) -> tuple[Array, Array]:
    """Return the `columns` of the targets of `partition`, and its weights."""
    return partition.y[:, columns], partition.w


def _concatenate_solutions(solutions: list[ExpansionSolution], order: Index) -> ExpansionSolution:
    """Join the outputs of `solutions` in one solution, whose outputs are permuted by `order`."""
    coefs, intercepts, gaps, n_iters, weights = zip(*solutions, strict=True)
    return ExpansionSolution(
        None if coefs[0] is None else np.hstack(coefs)[:, order],
        np.hstack(intercepts)[order],
        np.max(gaps),  # unlike max, this keeps a NaN
        max(n_iters),
        None if weights[0] is None else np.hstack(weights)[:, order],
    )


def _solve_with_shared_path(
    examples: Examples,
    alpha: float,
    fit_intercept: bool,
    limits: Limits,
    with_coef: bool,
    shared: SharedWork,
) -> ExpansionSolution:
    """Fit ridge regression to `examples` at the penalty `alpha`, reusing an eigendecomposition.

    `shared` caches it among the fits of a search. Unless that fits many penalties on the same few
    rows, this calls `solve_ridge`. `limits` holds the tolerance and the memory limit, and
    `with_coef` requests a coefficient for each row even if the Gram matrix is factored.
    """
    gram = examples.gram
    data = examples.data
    n = examples.size
    if (
        shared.n_fits < costs.RIDGE_PATH_MIN_FITS
        or examples.rank
        or n > costs.RIDGE_PATH_MAX_ROWS
        or PATH_BYTES_PER_ENTRY * n * n > limits.memory
        or alpha < _MIN_PATH_PENALTY * np.abs(data.w @ gram.diag())
    ):
        return solve_ridge(examples, alpha, fit_intercept, limits, with_coef)
    log_route("ridge on %d rows: an eigendecomposition for %d penalties", n, shared.n_fits)
    path: RidgePath = shared.ridge_path or RidgePath(gram, data.w, fit_intercept, limits.memory)
    shared.ridge_path = path
    Y = data.y.reshape(n, -1)
    residuals = path.compute_residuals(Y, np.array([alpha]))[:, 0]
    coef = data.w[:, None] * residuals / alpha
    offsets = Y - residuals - gram @ coef  # each row is the intercept, up to the solver's error
    intercept = fit_intercept * offsets.mean(axis=0)
    gap = float(np.linalg.norm(offsets - intercept) / (np.linalg.norm(Y) or 1))
    return ExpansionSolution(coef, intercept, gap, 1)
