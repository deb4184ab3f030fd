"""Sampling a Dask data frame, and encoding its rows on the workers."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mercer.backends.arrays import Array, Samples
from mercer.backends.dask import (
    Opaque,
    broadcast_value,
    compute_nodes,
    delayed,
    persist_nodes,
    split_partitions,
)

if TYPE_CHECKING:
    import dask.dataframe
    from dask.delayed import Delayed

type RowFunction = Callable[[pd.DataFrame], Array]


class PartitionedTable:
    """A Dask data frame in which each row has a reproducible rank in [0, 1), by default random.

    An interval of ranks selects the same rows in every pass, without an index of them.
    """

    def __init__(self, table: dask.dataframe.DataFrame) -> None:
        self._partitions = split_partitions(table)[0]
        self._lengths = compute_nodes([delayed(len)(partition) for partition in self._partitions])
        self.n_rows: int = sum(self._lengths)
        self._compute_ranks: RowFunction | None = None

    def rank_by(self, compute_keys: RowFunction, sample: pd.DataFrame) -> None:
        """Redefine a row's rank in [0, 1) as the fraction of the rows of `sample` with a lower key.

        `compute_keys` returns a sort key for each row of a data frame.
        """
        sorted_keys = np.sort(compute_keys(sample))
        self._compute_ranks = functools.partial(_compute_key_ranks, compute_keys, sorted_keys)

    def read_head(self, n_rows: int) -> pd.DataFrame:
        """Fetch the first `n_rows` rows of the longest partition."""
        partition = self._partitions[int(np.argmax(self._lengths))]
        return compute_nodes([delayed(operator.methodcaller("head", n_rows))(partition)])[0]

    def sample_rows(self, min_rank: float, max_rank: float, fraction: float = 1.0) -> pd.DataFrame:
        """Fetch a random `fraction` of the rows whose rank is in [`min_rank`, `max_rank`).

        A rank is a reproducible number in [0, 1): random, unless `rank_by` has been called.
        """
        samples = compute_nodes(self._map_rows(lambda rows: rows, min_rank, max_rank, fraction))
        non_empty = [sample for sample in samples if len(sample)]
        return pd.concat(non_empty or samples, ignore_index=True)

    def encode_rows(
        self,
        encode: Callable[[pd.DataFrame], tuple[Samples, Array]],
        example_rows: pd.DataFrame,
        min_rank: float,
    ) -> list[Samples]:
        """Apply `encode` to the rows of rank at least `min_rank`, and return X and y on Dask.

        Each row has a reproducible rank in [0, 1). The dtypes and widths of the results are those
        that `encode` gives for `example_rows`.
        """
        import dask.array
        import dask.dataframe

        pairs = persist_nodes(self._map_rows(encode, min_rank, 1.0))
        collections = []
        for index, meta in enumerate(encode(example_rows)):
            blocks = [pair[index] for pair in pairs]
            if hasattr(meta, "iloc"):
                collection = dask.dataframe.from_delayed(blocks, meta.iloc[:0], verify_meta=False)
            else:
                shape = (np.nan, *meta.shape[1:])
                arrays = [dask.array.from_delayed(block, shape, meta=meta[:0]) for block in blocks]
                collection = dask.array.concatenate(arrays, allow_unknown_chunksizes=True)
            collections.append(collection)
        return collections

    def _map_rows(
        self,
        function: Callable[[pd.DataFrame], object],
        min_rank: float,
        max_rank: float,
        fraction: float = 1.0,
    ) -> list[Delayed]:
        """Return a task for each partition, which applies `function` to some of its rows.

        Those are a random `fraction` of the rows whose rank is in [`min_rank`, `max_rank`).
        """
        functions = broadcast_value((function, self._compute_ranks))
        return [
            delayed(_apply_to_rows)(functions, partition, index, min_rank, max_rank, fraction)
            for index, partition in enumerate(self._partitions)
        ]


def _compute_key_ranks(compute_keys: RowFunction, sorted_keys: Array, rows: pd.DataFrame) -> Array:
    """Return the fraction of `sorted_keys` that are below the key of each of `rows`."""
    return np.searchsorted(sorted_keys, compute_keys(rows)) / (len(sorted_keys) + 1)


def _apply_to_rows(
    functions: Opaque,
    partition: pd.DataFrame,
    seed: int,
    min_rank: float,
    max_rank: float,
    fraction: float,
) -> object:
    """Apply a function to the rows of `partition` whose rank is in [`min_rank`, `max_rank`).

    A random `fraction` of them is used, drawn with `seed`. `functions` holds that function, and one
    that maps rows to ranks in [0, 1) or else None, for random ranks.
    """
    function, compute_ranks = functions.value
    rng = np.random.default_rng(seed)
    n_rows = len(partition)
    if not partition.index.is_unique:
        partition = partition.reset_index(drop=True)
    ranks = compute_ranks(partition) if compute_ranks and n_rows else rng.random(n_rows)
    is_selected = (min_rank <= ranks) & (ranks < max_rank) & (rng.random(n_rows) < fraction)
    return function(partition[is_selected])
