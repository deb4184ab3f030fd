"""Parallel sums over batches of rows, whose rounding does not depend on the thread count."""

from collections.abc import Callable

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.runtime.threads import get_thread_count, parallel_map


def sum_batches(compute_term: Callable[[slice], Array], n_rows: int, batch_size: int) -> Array:
    """Sum `compute_term(batch)` over consecutive slices of `batch_size` out of `n_rows` rows.

    The terms are computed in parallel, a few at a time to bound the memory, and added in order.
    If `n_rows` is 0, the sum is the term of one empty batch.
    """
    batches = [slice(start, start + batch_size) for start in range(0, max(n_rows, 1), batch_size)]
    group_size = 2 * get_thread_count()
    total: Array | int = 0
    for start in range(0, len(batches), group_size):
        total = sum(parallel_map(compute_term, batches[start : start + group_size]), total)
    return np.asarray(total)
