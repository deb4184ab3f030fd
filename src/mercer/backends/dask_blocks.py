"""Lazy application of a function to each block of rows of a Dask collection."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mercer.backends.arrays import Samples
from mercer.backends.dask import (
    Collection,
    Node,
    Opaque,
    broadcast_value,
    compute_nodes,
    delayed,
    select_first_rows,
    split_partitions,
)

#: Maps a block of rows to an array, a data frame, or a tuple of those.
type BlockFunction = Callable[[Samples], Any]


def map_row_blocks(function: BlockFunction, X: Collection) -> Collection:
    """Return a lazy collection of ``function(block)`` for each block of rows of `X`.

    If `function` returns a tuple, the result is a tuple of collections.
    """
    nodes, lengths = split_partitions(X)
    probe = _compute_probe(function, X, nodes)
    is_tuple = isinstance(probe, tuple)
    meta = (
        tuple(select_first_rows(output, 0) for output in probe)
        if is_tuple
        else select_first_rows(probe, 0)
    )
    wrapper = broadcast_value((function, meta))
    results = [delayed(_apply_to_block)(wrapper, node) for node in nodes]
    if not is_tuple:
        return _build_collection(results, lengths, meta)
    return tuple(
        _build_collection([result[i] for result in results], lengths, output_meta)
        for i, output_meta in enumerate(meta)
    )


def get_meta(X: Collection) -> Samples:
    """Return an empty array or data frame with the columns and dtypes of the blocks of `X`."""
    return X._meta  # noqa: SLF001, Dask has no public name for it


def _compute_probe(function: BlockFunction, X: Collection, nodes: list[Node]) -> Any:
    """Return `function` of one row, which gives the type and the shape of all its results on `X`.

    A row of zeros is tried first, as it needs none of the partitions `nodes` to be computed. It may
    lie outside the function's domain, so only a real row's errors and warnings reach the caller.
    """
    if (zeros := _create_zero_row(X)) is not None:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return function(zeros)
    for node in nodes:
        row = compute_nodes([delayed(select_first_rows)(node, 1)])[0]
        if row.shape[0]:
            return function(row)
    raise ValueError("Found 0 samples, but at least 1 is required.")


def _create_zero_row(X: Collection) -> Samples | None:
    """Return a row of zeros in the form of a block of X, or None if X is not all numeric."""
    meta = get_meta(X)
    if not hasattr(meta, "iloc"):
        return np.zeros((1, *X.shape[1:]), X.dtype) if X.dtype.kind in "biuf" else None
    if all(dtype.kind in "biuf" for dtype in np.atleast_1d(meta.dtypes)):
        return meta.reset_index(drop=True).reindex([0], fill_value=0)
    return None


def _apply_to_block(wrapper: Opaque, X: Samples) -> object:
    """Apply the function in `wrapper` to the block `X`. An empty block gets an empty result."""
    function, meta = wrapper.value
    return function(X) if X.shape[0] else meta


def _build_collection(nodes: list[Node], lengths: Sequence[float], meta: Samples) -> Collection:
    """Join `nodes`, with `lengths` rows each, into a collection whose blocks are like `meta`."""
    import dask.array

    if hasattr(meta, "iloc"):
        import dask.dataframe

        return dask.dataframe.from_delayed(nodes, meta=meta, verify_meta=False)
    blocks = [
        dask.array.from_delayed(node, (length, *meta.shape[1:]), meta=meta)
        for node, length in zip(nodes, lengths, strict=True)
    ]
    return dask.array.concatenate(blocks, allow_unknown_chunksizes=True)
