"""The normal equations of a regression on the factor Z of a Gram matrix, and on extra columns.

Every ridge regression on whitened features takes its triangular root from here, on all the rows
or on a sample of them.
"""

import functools
from collections.abc import Callable

import numpy as np

from mercer.backends.arrays import Array, ArrayOrTensor, Index
from mercer.backends.dataset import Dataset
from mercer.backends.runtime import costs
from mercer.backends.runtime.device import allocate_on_device, get_current_device, to_device
from mercer.gram.base import FactoredGram
from mercer.gram.examples import Examples
from mercer.linalg.cholesky import solve_with_root
from mercer.linalg.eigen import compute_pseudo_inverse
from mercer.linalg.products import RowGetter
from mercer.linalg.qr import compute_partitioned_root, compute_triangular_root

# The size of a sample whose normal equations precondition those of a streamed factor.
_MIN_ROWS_PER_FEATURE = 12
_MAX_ROWS_PER_FEATURE = 400
_MIN_SAMPLE_ROWS = 4000
_MAX_SAMPLE_FRACTION = 0.7  # a larger sample saves too little to be worth its extra passes


def _make_row_getter(
    gram: FactoredGram,
    rows: Index,
    weights: Array,
    extra_columns: Array,
    origin: Array | None = None,
) -> RowGetter:
    """Return a getter for the rows of √`weights` · [Z[`rows`] − `origin`, `extra_columns`].

    Z is the factor of `gram`. The getter maps a slice to those rows, on the current device.
    """

    def get_rows(batch: slice) -> ArrayOrTensor:
        Z = gram.compute_device_factor(rows[batch])
        rank = Z.shape[1]
        A: ArrayOrTensor = allocate_on_device((len(Z), rank + extra_columns.shape[1]), Z.dtype)
        A[:, :rank] = Z if origin is None else Z - to_device(origin)
        A[:, rank:] = to_device(extra_columns[batch])
        A *= to_device(
            np.sqrt(weights[batch, None], dtype=None if get_current_device() else Z.dtype)
        )
        return A

    return get_rows


def compute_normal_root(
    gram: FactoredGram, rows: Index, weights: Array, extra_columns: Array, alpha: float
) -> Array:
    """Compute the upper triangular root of the normal equations on some `rows` of `gram`.

    RᵀR = Aᵀ diag(`weights`) A, for A = [Z[`rows`], `extra_columns`], with `alpha` added to the
    diagonal entries of Z's columns.
    """
    penalties = np.repeat([alpha, 0], [gram.rank, extra_columns.shape[1]])
    get_rows = _make_row_getter(gram, rows, weights, extra_columns)
    return compute_triangular_root(get_rows, len(rows), penalties)


def compute_examples_root(
    examples: Examples,
    get_weights_and_columns: Callable[[Dataset], tuple[Array, Array]],
    penalties: Array,
    float32: bool = False,
    origin: Array | None = None,
) -> Array:
    """Compute the upper triangular root of the normal equations on all partitions of `examples`.

    RᵀR = Aᵀ diag(weights) A + diag(`penalties`), for A = [Z − `origin`, extra columns].

    Parameters
    ----------
    examples : Examples
        With a Gram matrix that is factored as Z Zᵀ.
    get_weights_and_columns : callable
        Returns the weights and the extra columns of a partition's rows.
    penalties : ndarray of shape (rank + n_extra_columns,)
    float32 : bool, default=False
        Whether Z may be computed in float32.
    origin : ndarray of shape (rank,), optional
    """

    def reduce_partitions(
        function: Callable[[RowGetter, int], Array], merge: Callable[[Array, Array], Array]
    ) -> Array:
        """Call `function` on each partition's row getter and row count, and `merge` the results."""

        def apply_to_partition(partition: Dataset) -> Array:
            gram: FactoredGram = partition.X
            gram = gram.to_float32() if float32 else gram
            weights, extra_columns = get_weights_and_columns(partition)
            get_rows = _make_row_getter(
                gram, gram.get_all_indices(), weights, extra_columns, origin
            )
            return function(get_rows, gram.size)

        return examples.reduce(apply_to_partition, merge)

    return compute_partitioned_root(reduce_partitions, penalties)


def make_root_solver(R: Array) -> Callable[[Array], Array]:
    """Return the product with (RᵀR)⁻¹, or with the pseudo-inverse if the root `R` is singular."""
    if not (np.abs(R.diagonal()) <= 1e-14 * np.linalg.norm(R, axis=0)).any():
        return functools.partial(solve_with_root, to_device(R))
    inverse_root = compute_pseudo_inverse(R)
    return lambda B: np.asarray(inverse_root @ (inverse_root.T @ B))


def choose_sample_size(
    features: FactoredGram | Examples, n_rows: int, n_affordable_rows: float = 0.0
) -> int:
    """Choose how many of `n_rows` rows have normal equations that approximate those of all.

    It is all of them, unless `features` is streamed (recomputed at each use) and they far outnumber
    its columns. More rows save passes, so the sample grows toward `n_affordable_rows`.
    """
    rank = features.rank
    per_feature = np.clip(n_affordable_rows / rank, _MIN_ROWS_PER_FEATURE, _MAX_ROWS_PER_FEATURE)
    n_sampled = max(int(rank * per_feature), _MIN_SAMPLE_ROWS)
    return n_sampled if features.streamed and n_rows >= 1.5 * n_sampled else n_rows


def estimate_root_cost(n_rows: float, rank: int) -> float:
    """Estimate the nanoseconds for the float32 normal equations of `n_rows` × `rank` features."""
    return n_rows * rank**2 * costs.MULTIPLY_COST / 2


def choose_cheapest_sample_size(
    n_rows: int, rank: int, pass_cost: float, penalty_per_row: float
) -> int:
    """Choose the sample size that minimizes the cost of its root and of the passes that follow.

    With s of `n_rows` rows, two iterations of conjugate gradients reduce the error by about
    `rank` (1/s − 1/`n_rows`), and each takes `pass_cost` nanoseconds. More are needed if
    `penalty_per_row` is so small that single rows and float32's rounding matter.
    """
    min_size = max(3 * rank, _MIN_SAMPLE_ROWS)
    max_size = min(_MAX_ROWS_PER_FEATURE * rank, _MAX_SAMPLE_FRACTION * n_rows)
    if min_size >= max_size:
        return n_rows if min_size >= _MAX_SAMPLE_FRACTION * n_rows else min_size
    sizes = np.geomspace(min_size, max_size, 20)
    passes_per_reduction = 2 + 2e-6 / max(penalty_per_row, 2e-7)
    n_passes = passes_per_reduction * np.log(1e-7) / np.log(rank * (1 / sizes - 1 / n_rows))
    total_costs = sizes * estimate_root_cost(1, rank) + n_passes * pass_cost
    unsampled_cost = estimate_root_cost(n_rows, rank) + 10 * pass_cost
    return int(sizes[total_costs.argmin()]) if total_costs.min() < unsampled_cost else n_rows


def draw_importance_weights(
    weights: Array, importance: Array, n_draws: float, seed: int = 0
) -> Array:
    """Sample about `n_draws` rows in proportion to `importance`, and return their new weights.

    The weights of the other rows are zero, and the expectation of the result is `weights`.
    """
    if n_draws >= np.count_nonzero(importance):
        return np.where(importance > 0, weights, 0)
    probabilities = importance
    for _ in range(8):  # the excess of a probability over 1 is redistributed to the other rows
        probabilities = np.minimum(probabilities * (n_draws / probabilities.sum()), 1)
        if probabilities.sum() > 0.97 * n_draws:
            break
    is_drawn = np.random.default_rng(seed).random(len(weights)) < probabilities
    return np.where(is_drawn, weights / np.maximum(probabilities, 1e-300), 0)
