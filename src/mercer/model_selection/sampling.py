"""Nested, stratified subsamples of the rows, on which a search first scores its candidates."""

import numpy as np

from mercer.backends.arrays import Array, Index, Input


def draw_sampling_keys(classes: Input | None, n_samples: int) -> Array:
    """Return a random key in [0, 1) for each of the first `n_samples` rows.

    The rows whose keys are below any threshold form a subsample that is stratified by the labels
    `classes`, if those are given.
    """
    if classes is None:
        codes = np.zeros(n_samples, np.intp)
    else:
        codes = np.unique(np.asarray(classes), return_inverse=True)[1].ravel()[:n_samples]
    order = np.lexsort((np.random.default_rng(0).random(n_samples), codes))
    class_sizes = np.bincount(codes)
    class_starts = np.cumsum(class_sizes) - class_sizes
    ranks_in_class = np.arange(n_samples) - np.repeat(class_starts, class_sizes)
    keys = np.empty(n_samples)
    keys[order] = ranks_in_class / class_sizes[codes[order]]
    return keys


def subsample_rows(rows: Index, keys: Array, max_rows: float) -> Index:
    """Return up to `max_rows` of `rows`, in order: those with the smallest sampling `keys`."""
    if len(rows) <= max_rows:
        return rows
    return rows[np.sort(np.argsort(keys[rows], kind="stable")[: int(max_rows)])]
