"""Gaussian conditionals on many small neighborhoods, for Vecchia's likelihood and posterior."""

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.neighborhoods import blocks
from mercer.backends.neighborhoods.lanes import LANES
from mercer.backends.runtime.threads import parallel_map
from mercer.backends.tiles.base import check_finite_entries
from mercer.kernels.base import Kernel
from mercer.kernels.learning.neighborhoods import build_neighborhood_matrices
from mercer.kernels.samples import to_canonical

_TASK_ENTRIES = 2**17  # matrix entries in one task, few enough to stay in the CPU cache
_RELATIVE_NOISE_FLOOR = 1e-12  # of k(x, x): a little above the rounding of a small factorization
_ABSOLUTE_NOISE_FLOOR = 1e-140  # keeps the pivots of a zero kernel invertible
_DIAGONAL_ROWS = 64  # from which the mean of k(x, x) is estimated


def split_groups(members: Index, max_entries: int = _TASK_ENTRIES) -> list[slice]:
    """Return slices of `members` whose kernel matrices have about `max_entries` entries in all.

    `members` has the row indices of neighborhoods, packed as (n_groups, size, LANES) for SIMD.
    """
    size = members.shape[1]
    min_entries = blocks.GROUP_MULTIPLE * LANES * size * (size + 1) // 2
    batch_size = blocks.GROUP_MULTIPLE * max(1, max_entries // min_entries)
    return [slice(start, start + batch_size) for start in range(0, len(members), batch_size)]


def compute_noise_floor(kernel: Kernel, X: Array) -> float:
    """Return the noise that keeps `kernel` definite on any neighborhood of the rows of `X`."""
    sample = to_canonical(X[:: 1 + len(X) // _DIAGONAL_ROWS])
    diagonal = check_finite_entries(kernel.compute_diagonal(kernel.prepare_samples(sample)))
    return _RELATIVE_NOISE_FLOOR * float(np.abs(diagonal).mean()) + _ABSOLUTE_NOISE_FLOOR


def solve_neighborhoods(
    kernel: Kernel, X: Array, members: Index, noise: Array, Y: Array
) -> tuple[Array, Array]:
    """Condition the last row of each neighborhood on the others, under A = `kernel` + `noise`.

    `members`, of shape (n_neighborhoods, size), indexes the rows of `X`, `noise` and `Y`. Return
    the conditional variances, and the solutions of shape (n_neighborhoods, n_columns + 1, size), as
    in `blocks.solve_conditionals`.
    """
    packed = blocks.pack_lanes(members)
    matrices = build_neighborhood_matrices(kernel, X)

    def solve_batch(batch: slice) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            K = matrices.compute_values(packed[batch])
        variances, solutions = blocks.solve_conditionals(K, packed[batch], noise, Y)
        return blocks.unpack_lanes(variances), blocks.unpack_lanes(solutions)

    results = parallel_map(solve_batch, split_groups(packed))
    variances, solutions = map(np.concatenate, zip(*results, strict=True))
    return variances[: len(members)], check_finite_entries(solutions[: len(members)])
