"""½ α‖W‖² + Σᵢ wᵢ ℓ(yᵢ, zᵢW + b), and its derivatives, each in one pass over the examples.

W has a row for each feature and then, if there is an intercept, a row for b. Only sums over the
examples are taken, so the same code runs in one process and on Dask.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.backends.runtime import costs
from mercer.gram.base import FactoredGram
from mercer.gram.examples import Examples
from mercer.solvers.losses import Loss, SquaredLoss
from mercer.solvers.primal.normal_equations import (
    choose_cheapest_sample_size,
    choose_sample_size,
    compute_examples_root,
    draw_importance_weights,
    estimate_root_cost,
    make_root_solver,
)

_SAMPLE_GROWTH = 4
_MIN_PASSES_BEFORE_GROWTH = 40
_MAX_PASSES_FOR_SEPARATE_ROOTS = 30  # a root for each output may cost this many passes in all
_MIN_FLOAT32_PENALTY = 3e-8  # of the total weight; float32's rounding outweighs a smaller penalty


class PrimalSolution(NamedTuple):
    """A fitted function Z weights + intercept, with a column for each output."""

    weights: Array
    intercept: Array
    gap: float
    n_iter: int

    def compute_scores(self, gram: FactoredGram) -> Array:
        """Compute the function on the rows of `gram`."""
        return np.asarray(_compute_scores(gram, self.weights)[0] + self.intercept)


class ObjectiveEvaluation(NamedTuple):
    """The objective at one point.

    Attributes
    ----------
    value : float
    negative_gradient : ndarray of the shape of W
    max_change : float
        The largest change in a prediction from a previous point, or 0 if none was given.
    """

    value: float
    negative_gradient: Array
    max_change: float


def _get_gram(partition: Dataset, float32: bool) -> FactoredGram:
    """Return the factored Gram matrix of the rows of `partition`, in `float32` if requested."""
    gram: FactoredGram = partition.X
    return gram.to_float32() if float32 else gram


def _compute_scores(gram: FactoredGram, *weight_matrices: Array) -> list[Array]:
    """Compute ZW + b on the rows of `gram` for each W in `weight_matrices`, in one product.

    Z is the factor of `gram`. A row of W beyond the columns of Z holds the intercept b.
    """
    rank = gram.rank
    W = np.hstack(weight_matrices)
    if W[:rank].any():
        F = gram.apply_factor(W[:rank], gram.get_all_indices())
        F += W[rank:].sum(axis=0)
    else:
        F = np.tile(W[rank:].sum(axis=0), (gram.size, 1))
    return np.hsplit(F, len(weight_matrices))


def _multiply_transposed(gram: FactoredGram, E: Array) -> Array:
    """Return [Z, 1]ᵀ `E`, where Z is the factor of `gram`.

    If Z is streamed (recomputed at each use), the rows at which `E` is zero are skipped.
    """
    rows = (
        np.flatnonzero(E.any(axis=1)) if gram.streamed and not E.all() else gram.get_all_indices()
    )
    return np.vstack(
        [gram.apply_factor_transpose(E if len(rows) == len(E) else E[rows], rows), E.sum(axis=0)]
    )


def _compute_normal_product(gram: FactoredGram, W: Array, F: Array, w: Array) -> Array:
    """Add Z `W` to `F` in place, and return [Z, 1]ᵀ diag(`w`) `F`, in one pass.

    Z is the factor of `gram`, `W` the feature weights, `F` the scores, and `w` the row weights.
    """
    return np.vstack([gram.apply_normal_matrix(W, F, w, gram.get_all_indices()), w @ F])


def _merge_evaluations(a: ObjectiveEvaluation, b: ObjectiveEvaluation) -> ObjectiveEvaluation:
    """Combine the evaluations `a` and `b` of two partitions of the examples."""
    max_change = np.maximum(a.max_change, b.max_change)
    return ObjectiveEvaluation(
        a.value + b.value, a.negative_gradient + b.negative_gradient, max_change
    )


class PrimalObjective:
    """A penalized loss of the weights of features.

    Parameters
    ----------
    examples : Examples
        With a Gram matrix that is factored as Z Zᵀ.
    loss : Loss
    alpha : float
    fit_intercept : bool

    Attributes
    ----------
    penalties : ndarray of shape (rank + fit_intercept,)
        The penalty on each row of W.
    """

    def __init__(self, examples: Examples, loss: Loss, alpha: float, fit_intercept: bool) -> None:
        """Set up ½ `alpha` ‖W‖² + Σ w `loss` on `examples`; size the preconditioner's sample."""
        rank = examples.rank
        self.examples = examples
        self.loss = loss
        self.penalties = np.repeat([alpha, 0.0], [rank, fit_intercept])
        row_cost = (
            examples.gram.estimate_product_cost(1, 0) + costs.MULTIPLY_COST * loss.n_outputs * rank
        )
        self._pass_cost = 2 * examples.size * row_cost  # nanoseconds for products with Z and Zᵀ
        n_affordable = self._pass_cost / (2 * costs.MULTIPLY_COST * loss.n_outputs * rank**2)
        self._n_sampled = choose_sample_size(
            examples, examples.size, min(n_affordable, examples.size / 4)
        )

    @property
    def is_sampled(self) -> bool:
        """Whether `compute_hessian_roots` takes only some of the examples."""
        return self._n_sampled < self.examples.size

    @property
    def has_inexact_roots(self) -> bool:
        """Whether the Hessian's triangular factors use a sample of the rows, or float32."""
        cost = estimate_root_cost(self.examples.size, self.examples.rank)
        return self.is_sampled or (
            self.examples.streamed and cost > costs.FLOAT32_MIN_NORMAL_EQUATIONS_COST
        )

    def resize_sample_for_least_squares(self, total_weight: float) -> None:
        """Choose how many rows to sample for a preconditioner that serves all iterations.

        `total_weight` is the sum of the row weights. Only features that are not stored are sampled.
        """
        examples = self.examples
        if examples.streamed:
            self._n_sampled = choose_cheapest_sample_size(
                examples.size, examples.rank, self._pass_cost / 2, self.penalties[0] / total_weight
            )

    def count_passes_before_growth(self) -> float:
        """Return the number of passes over the data that cost as much as a larger preconditioner.

        It is infinite if the preconditioner already uses all the rows.
        """
        n_rows = min(_SAMPLE_GROWTH * self._n_sampled, self.examples.size)
        n_passes = estimate_root_cost(n_rows, self.examples.rank) / (self._pass_cost / 2)
        return max(n_passes, _MIN_PASSES_BEFORE_GROWTH) if self.is_sampled else np.inf

    def grow_sample(self) -> None:
        """Make `compute_hessian_roots` take more of the examples."""
        self._n_sampled *= _SAMPLE_GROWTH

    def make_zero_weights(self) -> Array:
        """Return W = 0."""
        return np.zeros((len(self.penalties), self.loss.n_outputs))

    def evaluate_at(
        self, W: Array, previous_W: Array | None = None, float32: bool = False
    ) -> ObjectiveEvaluation:
        """Evaluate the objective at `W`, and the change in the predictions from `previous_W`.

        If `float32`, the features may be computed in that precision.
        """
        loss = self.loss
        rank = self.examples.rank
        weight_matrices = [W] if previous_W is None else [W, previous_W]

        def evaluate_partition(partition: Dataset) -> ObjectiveEvaluation:
            """Return the unpenalized loss and its negative gradient on the rows of `partition`."""
            gram = _get_gram(partition, float32)
            y = partition.y
            w = partition.w
            if isinstance(loss, SquaredLoss) and previous_W is None and W[:rank].any():
                # The gradient is linear in the scores, so Z need be computed only once.
                errors = -loss.compute_negative_gradient(
                    np.tile(W[rank:].sum(axis=0), (gram.size, 1)), y
                )
                descent = -_compute_normal_product(gram, W[:rank], errors, w)
                return ObjectiveEvaluation(float(w @ (errors**2).sum(axis=1)) / 2, descent, 0.0)
            F, *previous = _compute_scores(gram, *weight_matrices)
            max_change = (
                np.abs(loss.transform_scores(F) - loss.transform_scores(previous[0])).max()
                if previous
                else 0.0
            )
            descent = _multiply_transposed(gram, w[:, None] * loss.compute_negative_gradient(F, y))
            return ObjectiveEvaluation(float(w @ loss.compute_value(F, y)), descent, max_change)

        value, descent, max_change = self.examples.reduce(evaluate_partition, _merge_evaluations)
        penalty_gradient = self.penalties[:, None] * W
        value = float(value + np.vdot(W, penalty_gradient) / 2)
        return ObjectiveEvaluation(value, descent[: len(W)] - penalty_gradient, max_change)

    def make_hessian_product(self, W: Array, float32: bool) -> Callable[[Array], Array]:
        """Return the product with the Hessian at `W`, which may be in `float32`."""
        loss = self.loss
        rank = self.examples.rank

        def multiply_hessian(direction: Array) -> Array:
            def multiply_partition(partition: Dataset) -> Array:
                """Multiply `direction` by the Hessian of the unpenalized loss on `partition`."""
                gram = _get_gram(partition, float32)
                if isinstance(loss, SquaredLoss):  # the Hessian does not depend on W
                    intercepts = np.tile(direction[rank:].sum(axis=0), (gram.size, 1))
                    return _compute_normal_product(gram, direction[:rank], intercepts, partition.w)
                score_changes, F = _compute_scores(gram, direction, W)
                E = loss.multiply_hessian(F, partition.y, score_changes)
                E *= partition.w[:, None]
                return _multiply_transposed(gram, E)

            product = self.examples.reduce(multiply_partition)[: len(direction)]
            return np.asarray(product + self.penalties[:, None] * direction)

        return multiply_hessian

    def compute_hessian_roots(self, W: Array, memory: int, total_weight: float) -> list[Array]:
        """Compute triangular R for which RᵀR approximates a diagonal block of the Hessian at `W`.

        There is one for each output if they fit in `memory` bytes and are cheap, and otherwise one
        for all. As in Falkon (Rudi, Carratino and Rosasco 2017), a sample stands in for a streamed
        factor. `total_weight` is Σw.
        """
        examples = self.examples
        loss = self.loss
        is_sampled = self.is_sampled
        rank = examples.rank
        sampled_fraction = self._n_sampled / examples.size
        separate_cost = loss.n_outputs * self._n_sampled * rank**2 * costs.MULTIPLY_COST
        are_separate = (
            separate_cost < _MAX_PASSES_FOR_SEPARATE_ROOTS * self._pass_cost
            and 16 * loss.n_outputs * rank**2 < memory
        )

        def sample_curvatures(partition: Dataset) -> tuple[Array, Array]:
            """Return the curvatures, as the sample's targets, and the sample's weights."""
            gram: FactoredGram = partition.X
            F = _compute_scores(_get_gram(partition, float32=is_sampled), W)[0]
            H = loss.compute_curvature(F, partition.y)
            importance = (
                partition.w * H.sum(axis=1) * (gram.estimate_leverage() if is_sampled else 1)
            )
            n_draws = sampled_fraction * gram.size
            weights = draw_importance_weights(
                partition.w, importance, n_draws, partition.partition_index
            )
            return H if are_separate else H.mean(axis=1, keepdims=True), weights

        sample = examples.map(sample_curvatures, is_small_subset=is_sampled)
        # A sample's own error is far above that of float32, unless the penalty is tiny.
        float32 = self.has_inexact_roots and self.penalties[0] > _MIN_FLOAT32_PENALTY * total_weight
        n_intercepts = len(self.penalties) - rank

        def compute_root(output: int) -> Array:
            """Return the triangular factor of the Hessian's block for the score column `output`."""

            def get_weights_and_columns(partition: Dataset) -> tuple[Array, Array]:
                """Return each row's weight times its curvature, and any intercept column."""
                ones = np.ones((len(partition.w), n_intercepts))
                return partition.w * partition.y[:, output], ones

            return compute_examples_root(sample, get_weights_and_columns, self.penalties, float32)

        n_roots = loss.n_outputs if are_separate and not isinstance(loss, SquaredLoss) else 1
        return [compute_root(output) for output in range(n_roots)]

    def build_preconditioner(
        self, W: Array, memory: int, total_weight: float
    ) -> Callable[[Array], Array]:
        """Return the product with an approximate inverse of the Hessian at `W`.

        `memory` and `total_weight` are as in `compute_hessian_roots`.
        """
        solvers = [make_root_solver(R) for R in self.compute_hessian_roots(W, memory, total_weight)]

        def precondition(B: Array) -> Array:
            """Multiply `B`, which has a column for each output, by the approximate inverse."""
            if len(solvers) > 1:
                X = np.column_stack([solve(b) for solve, b in zip(solvers, B.T, strict=True)])
            else:
                X = solvers[0](B)
            # A softmax is invariant to a term that is added to all its scores.
            return X - X.mean(axis=1, keepdims=True) if self.loss.n_outputs > 1 else X

        return precondition
