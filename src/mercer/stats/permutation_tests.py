"""Permutation tests: whether two samples differ, and whether two variables depend on each other."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from mercer.backends.arrays import Array, Index, Input, as_slice
from mercer.backends.runtime.threads import parallel_map, raise_if_canceled
from mercer.backends.tiles.base import map_tiles
from mercer.base.context import SharedWork, open_fit_context
from mercer.base.kernel_estimator import KernelLike
from mercer.base.parameters import Seed
from mercer.base.space import Space
from mercer.base.validation import create_generator
from mercer.base.view import View, is_kernel_applicable
from mercer.gram.base import FactoredGram, Gram
from mercer.gram.wrappers import center_gram
from mercer.kernels.parameters import check_integer
from mercer.kernels.samples import pool_inputs, reshape_to_column
from mercer.linalg.pivoted_cholesky import PivotedCholesky
from mercer.linalg.products import dot

_TIE_TOLERANCE = 1e-9  # of the largest statistic; a smaller difference is rounding error
_FACTOR_TOLERANCE = 1e-10  # of the trace; a factor with a smaller residual counts as exact
_TILE_ENTRIES = 2**17  # so that a tile stays in the processor's cache for all permutations


class Significance(NamedTuple):
    """A test statistic, and its p-value.

    That is the fraction of the permutations, including the identity, whose statistic is as large.
    """

    statistic: float
    pvalue: float


def _compute_significance(statistics: Array) -> Significance:
    """Compare the observed statistic, ``statistics[0]``, with those of the permutations."""
    threshold = statistics[0] - _TIE_TOLERANCE * np.abs(statistics).max()
    return Significance(float(statistics[0]), float(np.mean(statistics >= threshold)))


def _find_strata(space: Space) -> list[Index]:
    """Return the sets of row indices that are exchangeable under the null hypothesis.

    `space` holds the Gram matrix and, if it is approximate, the feature map. That treats the rows
    that it was built from differently from the others. If those shared a label, or were centers for
    both X and Y, unrestricted permutations would report an effect.
    """
    features = space.feature_map
    labels = np.zeros(space.gram.size, np.intp)
    for rows in () if features is None else features.source_rows:
        labels[rows] = labels.max() + 1
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def _generate_permutations(
    strata: list[Index], n_permutations: int, batch_size: int, rng: np.random.Generator
) -> Iterator[Array]:
    """Yield the identity and `n_permutations` random permutations within the `strata`.

    They are the rows of arrays, each of up to `batch_size` rows.
    """
    n_samples = sum(map(len, strata))
    for start in range(0, n_permutations + 1, batch_size):
        n_rows = min(batch_size, n_permutations + 1 - start)
        batch = np.empty((n_rows, n_samples), np.int32)
        for rows in strata:
            batch[:, as_slice(rows)] = rng.permuted(
                np.tile(rows.astype(np.int32), (n_rows, 1)), axis=1
            )
        if start == 0:
            batch[0] = np.arange(n_samples)
        yield batch


def mmd_test(
    X: Input,
    Y: Input,
    *,
    kernel: KernelLike = "rbf",
    n_permutations: int = 999,
    random_state: Seed = None,
    **options: Any,
) -> Significance:
    """Test whether `X` and `Y` have the same distribution, by the maximum mean discrepancy.

    MMD² = E k(x, x′) + E k(y, y′) − 2 E k(x, y) is 0 if they do. The estimate is the unbiased one
    of Gretton et al. (2012). All permutations share one pass over the kernel, as far as memory
    allows.

    Parameters
    ----------
    X, Y : array-like
        The two samples, of two rows or more each.
    kernel : Kernel, str or callable, default="rbf"
        An unset scale follows the pooled samples.
    n_permutations : int, default=999
        The smallest possible p-value is 1 / (n_permutations + 1).
    random_state : int, RandomState or None
        The seed of the permutations.
    **options
        ``gamma``, ``degree``, ``coef0``, ``approximation`` and ``cache_size``, as in an estimator.

    Returns
    -------
    Significance
        ``statistic`` and ``pvalue``.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import mmd_test
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> mmd_test(X[:100], 3 * X[100:], random_state=0).pvalue
    0.001
    """
    n_permutations = check_integer(n_permutations, "n_permutations")
    view = View(kernel=kernel, random_state=random_state, **options)
    pooled, m = pool_inputs(reshape_to_column(X), reshape_to_column(Y))
    with open_fit_context(view, SharedWork()) as context:
        space = view.build_space(pooled, context)
        gram = center_gram(space.gram)
        rng = create_generator(random_state)
        n = gram.size - m
        diagonal = gram.diag()
        if min(m, n) < 2:
            raise ValueError(f"X and Y each need two rows or more; they have {m} and {n}.")
        statistics = []
        batch_size = max(1, context.memory // (48 * gram.size))
        for batch in _generate_permutations(_find_strata(space), n_permutations, batch_size, rng):
            is_in_x = (batch < m).T.astype(np.float64)
            # The rows of a centered matrix sum to zero, so its XX and YY blocks have this sum, and
            # its XY block has the negative.
            block_sum = np.einsum("ij,ij->j", is_in_x, gram @ is_in_x)
            x_trace = diagonal @ is_in_x
            x_mean = (block_sum - x_trace) / (m * (m - 1))
            y_mean = (block_sum - diagonal.sum() + x_trace) / (n * (n - 1))
            statistics.append(x_mean + y_mean + 2 * block_sum / (m * n))
    return _compute_significance(np.concatenate(statistics))


def hsic_test(
    X: Input,
    Y: Input,
    *,
    kernel: KernelLike = "rbf",
    kernel_y: KernelLike | None = None,
    n_permutations: int = 999,
    random_state: Seed = None,
    **options: Any,
) -> Significance:
    """Test whether `X` and `Y` are independent, by the Hilbert-Schmidt independence criterion.

    HSIC = tr(HKH L) / n² tends to 0 if they are (Gretton et al. 2005).

    Parameters
    ----------
    X, Y : array-like
        Paired observations: row i of each belongs to the same sample.
    kernel, kernel_y : Kernel, str or callable
        The kernels on X and on Y, by default both "rbf". An unset scale follows each one's data.
    n_permutations : int, default=999
        The smallest possible p-value is 1 / (n_permutations + 1).
    random_state : int, RandomState or None
        The seed of the permutations.
    **options
        ``gamma``, ``degree``, ``coef0``, ``approximation`` and ``cache_size``, as in an estimator.

    Returns
    -------
    Significance
        ``statistic`` and ``pvalue``.

    Examples
    --------
    >>> import numpy as np
    >>> from mercer import hsic_test
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> hsic_test(X[:, 0], X[:, 0] ** 2 + X[:, 1], random_state=0).pvalue
    0.001
    """
    n_permutations = check_integer(n_permutations, "n_permutations")
    rng = create_generator(random_state)
    x_view = View(kernel=kernel, random_state=random_state, **options)
    kernel_y = "rbf" if kernel_y is None and not is_kernel_applicable(kernel, Y) else kernel_y
    y_view = (
        clone(x_view)
        if kernel_y is None
        else View(kernel=kernel_y, approximation=x_view.approximation, random_state=random_state)
    )
    with open_fit_context(x_view, SharedWork()) as context:
        x_space = x_view.build_space(X, context)
        y_space = y_view.build_space(Y, context)
        K = center_gram(x_space.gram)
        L = center_gram(y_space.gram)
        if (n := K.size) != L.size:
            raise ValueError(f"X has {n} rows, but Y has {L.size}.")
        F = _find_exact_factor(K, context.memory)
        G = _find_exact_factor(L, context.memory)
        statistics = []
        batch_size = max(1, context.memory // (16 * n))
        for batch in _generate_permutations(_find_strata(y_space), n_permutations, batch_size, rng):
            if F is None or G is None:
                statistics.append(_compute_traces_by_tiles(K, L.inner, batch))
            else:
                statistics.append(_compute_traces_by_factors(F, G, batch))
    return _compute_significance(np.concatenate(statistics) / n**2)


def _find_exact_factor(gram: Gram, max_bytes: int) -> Array | None:
    """Return Z with `gram` = Z Zᵀ up to rounding error.

    Return None if Z would exceed `max_bytes`, or have too many columns to be faster than computing
    `gram` block by block.
    """
    if isinstance(gram, FactoredGram):
        return gram.compute_factor(gram.get_all_indices())
    n = gram.size
    factor = PivotedCholesky(gram, np.ones(n), np.random.default_rng(0))
    factor.increase_rank(min(n, int(4 * math.sqrt(n)) + 50, max_bytes // (32 * n)))
    is_exact = factor.is_exhausted and factor.residual.sum() < _FACTOR_TOLERANCE * gram.diag().sum()
    return np.ascontiguousarray(factor.F.T) if is_exact else None


def _compute_traces_by_factors(F: Array, G: Array, permutations: Array) -> Array:
    """Return tr(K L[p][:, p]) for each row p of `permutations`, where K = F Fᵀ and L = G Gᵀ."""
    traces = parallel_map(lambda p: np.square(dot(F.T, G[p])).sum(), list(permutations))
    return np.array(traces)


def _compute_traces_by_tiles(K: Gram, L: Gram, permutations: Array) -> Array:
    """Return tr(K L[p][:, p]) for each row p of `permutations`, in one pass over `K`."""
    all_indices = K.get_all_indices()

    def sum_tile(rows: slice, cols: slice) -> Array:
        """Return what the block ``K[rows, cols]`` and its transpose add to each trace."""
        tile = K.compute_block(all_indices[rows], all_indices[cols])
        sums = np.empty(len(permutations))
        for i, p in enumerate(permutations):
            raise_if_canceled()
            sums[i] = np.vdot(
                tile, L.compute_block(p[rows].astype(np.intp), p[cols].astype(np.intp))
            )
        return sums if rows == cols else 2 * sums  # only the lower triangle is visited

    return np.asarray(sum(map_tiles(sum_tile, K.shape, 1.0, _TILE_ENTRIES, lower=True)))
