"""Datasets whose partitions are on Dask's workers, and utilities for Dask's task graphs.

Every step is a task with its lineage, so the scheduler recomputes whatever a lost worker held.
Results are merged in a fixed order, so neither that nor the number of workers changes their
rounding.
"""

import functools
import itertools
import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, Input, Samples, select_rows
from mercer.backends.dataset import Dataset, Targets
from mercer.backends.runtime.device import get_current_device, use_device
from mercer.backends.runtime.threads import use_serial_blas

if TYPE_CHECKING:
    from dask.delayed import Delayed
    from dask.typing import DaskCollection

#: A lazy value in a Dask task graph.
type Node = Delayed
#: A Dask array or data frame.
type Collection = DaskCollection
type _Transform = Callable[[Samples], Samples]

_MERGE_FAN_IN = 8  # results that one task merges
_MAX_SUBSET_PARTITIONS = 8  # a small subset of the rows is merged into this many, to save tasks


def is_collection(X: object) -> bool:
    """Return whether `X` is a Dask array or data frame, without importing Dask."""
    return type(X).__module__.startswith("dask.")


def split_partitions(X: Collection, optimize: bool = True) -> tuple[list[Node], Sequence[float]]:
    """Return a node for each block of full rows of `X`, and the row counts, NaN if unknown.

    `optimize` says whether Dask may optimize the collection's graph first.
    """
    if hasattr(X, "chunks") and hasattr(X, "rechunk"):
        X = X.rechunk(dict.fromkeys(range(1, X.ndim), -1))
        return list(X.to_delayed(optimize).ravel()), X.chunks[0]
    if not hasattr(X, "iloc") and not hasattr(X, "to_frame"):
        raise ValueError(f"Expected a Dask array or data frame, but got a {type(X).__name__}.")
    nodes = list(X.to_delayed(optimize))
    return nodes, [np.nan] * len(nodes)


def select_first_rows(X: Samples, n_rows: int) -> Samples:
    """Return the first `n_rows` rows of the array or data frame `X`."""
    return select_rows(X, slice(n_rows))


class Opaque:
    """A wrapper that prevents Dask from traversing `value` or calling it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def broadcast_value(value: object) -> Node:
    """Return a node that holds `value` in an `Opaque`, so that it is sent once to each worker."""
    return delayed(Opaque(value), traverse=False)


def delayed(value: object, **options: bool) -> Node:
    """Return ``dask.delayed(value, **options)`` under a unique key."""
    from dask.delayed import delayed

    return delayed(value, pure=False, **options)


@contextmanager
def _ignore_large_graph_warning() -> Iterator[None]:
    """Suppress Dask's warning about sending a large task graph to the scheduler."""
    # Scattering would avoid this warning, but scattered data are lost with their worker.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


def compute_nodes(nodes: Sequence[Node]) -> list[Any]:
    """Compute `nodes`, and return their values."""
    from dask.base import compute as dask_compute

    with _ignore_large_graph_warning():
        return list(dask_compute(*nodes, optimize_graph=False))


def persist_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Return `nodes` with their values kept on the workers, or unchanged if there is no client."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # there is no client
            client = distributed.get_client()
            with _ignore_large_graph_warning():
                return list(client.persist(list(nodes), optimize_graph=False))
    return list(nodes)


class DaskDataset(Dataset):
    """A `Dataset` whose partitions are on Dask's workers.

    Parameters
    ----------
    nodes : sequence of Delayed
        Each computes one partition, as a `Dataset`.
    transforms : tuple, default=()
        The functions that are applied lazily to the samples, each with its broadcast node.
    """

    in_memory = False

    def __init__(
        self, nodes: Sequence[Node], transforms: tuple[tuple[_Transform, Node], ...] = ()
    ) -> None:
        nodes = persist_nodes([delayed(_drop_zero_weights)(node) for node in nodes])
        descriptions = compute_nodes([delayed(_describe_partition)(node) for node in nodes])
        nonempty = [index for index, (size, _) in enumerate(descriptions) if size] or [0]
        self._nodes = [nodes[index] for index in nonempty]
        self._first = descriptions[nonempty[0]][1]
        self._offsets = np.cumsum([0, *(descriptions[index][0] for index in nonempty)])
        self.size = int(self._offsets[-1])
        self.names = self._first.names
        self._transforms = transforms  # each function, and a node that holds it on the workers

    @property
    def first_row(self) -> Dataset:
        """The first row as a dataset in memory, with the lazy transforms applied."""
        return self._apply_transforms(self._first)

    @property
    def n_features(self) -> int:
        """The number of columns, after the lazy transforms."""
        return self.first_row.n_features

    def _apply_transforms(self, partition: Dataset) -> Dataset:
        """Return `partition` with the functions from `transform` applied to its samples."""
        for function, _ in self._transforms:
            partition = partition.transform(function)
        return partition

    def _map_partitions(self, function: Callable[[Dataset], object]) -> list[Node]:
        """Return a node for ``function(partition)`` on each transformed partition."""
        wrapper = broadcast_value(
            (function, device.name if (device := get_current_device()) else "cpu")
        )
        run = delayed(_run_on_partition)
        transforms = [node for _, node in self._transforms]
        return [run(wrapper, node, i, *transforms) for i, node in enumerate(self._nodes)]

    def reduce[R](
        self, function: Callable[[Dataset], R], merge: Callable[[R, R], R] = operator.add
    ) -> R:
        """Run `function` on each partition, and `merge` the results pairwise in a fixed tree."""
        level = self._map_partitions(function)
        while len(level) > 1:
            starts = range(0, len(level), _MERGE_FAN_IN)
            level = [delayed(_merge_results)(merge, *level[i : i + _MERGE_FAN_IN]) for i in starts]
        return compute_nodes(level)[0]  # type: ignore[no-any-return]

    def map(
        self, function: Callable[[Dataset], tuple[Targets, Array]], is_small_subset: bool = False
    ) -> Dataset:
        """Return a dataset with the targets and weights that `function` gives for each partition.

        Rows of weight zero are dropped. `is_small_subset` declares that most will be, and the
        partitions are then merged into fewer.
        """
        pairs = zip(self._nodes, self._map_partitions(function), strict=True)
        nodes = [delayed(_replace_targets)(*pair) for pair in pairs]
        if is_small_subset and len(nodes) > _MAX_SUBSET_PARTITIONS:
            nodes = [
                delayed(_concatenate_datasets)(*nodes[i::_MAX_SUBSET_PARTITIONS])
                for i in range(_MAX_SUBSET_PARTITIONS)
            ]
        return DaskDataset(nodes, self._transforms)

    def transform(self, function: _Transform) -> Dataset:
        """Return a dataset whose samples are ``function(X)``, applied lazily to each partition."""
        step = function, persist_nodes([broadcast_value(function)])[0]
        return self.replace(_transforms=(*self._transforms, step))

    def take(self, rows: Index) -> Dataset:
        """Fetch the rows with the global indices `rows`, in that order, as a dataset in memory."""
        partition_indices = np.searchsorted(self._offsets, rows, side="right") - 1
        local_rows = {
            index: rows[partition_indices == index] - self._offsets[index]
            for index in np.unique(partition_indices)
        }
        nodes = [
            delayed(_take_detached)(self._nodes[index], indices)
            for index, indices in local_rows.items()
        ]
        order = np.argsort(np.argsort(partition_indices, kind="stable"))
        return self._apply_transforms(
            _take_detached(_concatenate_datasets(*compute_nodes(nodes)), order)
        )

    def search_cumulative_weights(self, points: Array) -> Index:
        """Return the row at which the cumulative weight passes each of the sorted `points`."""
        weight_offsets = np.cumsum([0, *self.reduce(lambda partition: [partition.w.sum()])])
        point_offsets = np.r_[np.searchsorted(points, weight_offsets[:-1]), len(points)]
        row_offsets = self._offsets

        def search_partition(partition: Dataset) -> list[Index]:
            """Return the global row indices for the `points` that fall in `partition`."""
            i = partition.partition_index
            local_points = points[point_offsets[i] : point_offsets[i + 1]] - weight_offsets[i]
            return [row_offsets[i] + partition.search_cumulative_weights(local_points)]

        return np.concatenate(self.reduce(search_partition))


def _run_on_partition(
    wrapper: Opaque, partition: Dataset, partition_index: int, *transforms: Opaque
) -> object:
    """Apply `transforms` and then the function in `wrapper` to `partition`, on a worker.

    `wrapper` holds the function and a device name. The function sees `partition_index` as an
    attribute of its argument.
    """
    function, device = wrapper.value
    with use_device(device), use_serial_blas():
        partition = partition.replace()
        partition.partition_index = partition_index
        for transform in transforms:
            partition = partition.transform(transform.value)
        return function(partition)


def _take_detached(partition: Dataset, rows: Index) -> Dataset:
    """Return the given `rows` of `partition`, with no `source` dataset for Dask to serialize."""
    return partition.take(rows).replace(source=None)


def _drop_zero_weights(partition: Dataset) -> Dataset:
    """Return the rows of `partition` with nonzero weight, with no reference to a source dataset."""
    return partition.drop_zero_weights().replace(source=None)


def _replace_targets(partition: Dataset, targets_and_weights: tuple[Targets, Array]) -> Dataset:
    """Return `partition` with the new `targets_and_weights`, without the rows of weight zero."""
    return _drop_zero_weights(partition.replace(y=targets_and_weights[0], w=targets_and_weights[1]))


def _describe_partition(partition: Dataset) -> tuple[int, Dataset]:
    """Return the number of rows of `partition` with nonzero weight, and its first row."""
    return int(np.count_nonzero(partition.w)), _take_detached(partition, np.zeros(1, np.intp))


def _concatenate_datasets(*datasets: Dataset) -> Dataset:
    """Return one dataset with the rows of all the in-memory `datasets`, in order."""
    X, y, w = ([getattr(dataset, name) for dataset in datasets] for name in "Xyw")
    if hasattr(X[0], "iloc"):
        samples = sys.modules["pandas"].concat(X, ignore_index=True)
    else:
        samples = sparse.vstack(X, format="csr") if sparse.issparse(X[0]) else np.concatenate(X)
    targets = None if y[0] is None else np.concatenate(y)
    return Dataset(samples, targets, np.concatenate(w), datasets[0].names)


def _merge_results[R](merge: Callable[[R, R], R], *values: R) -> R:
    return functools.reduce(merge, values)


def align_partitions(X: Collection, *other_inputs: Input | None) -> list[tuple[Node, ...]]:
    """Return nodes for each nonempty block of `X` and for the same rows of `other_inputs`.

    Each of `other_inputs` is a collection, which may be partitioned differently, an array, or None.
    """
    sources = _measure_partitions(
        [operand for operand in (X, *other_inputs) if operand is not None]
    )
    row_counts = [int(offsets[-1]) for _, offsets in sources]
    if len(set(row_counts)) > 1:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {row_counts}"
        )
    if not row_counts[0]:
        raise ValueError("Found 0 samples, but at least 1 is required.")
    offsets = np.unique(sources[0][1])
    out = []
    for start, stop in itertools.pairwise(offsets):
        slices = (_slice_partitions(*source, start, stop) for source in sources)
        out.append(
            tuple(None if operand is None else next(slices) for operand in (X, *other_inputs))
        )
    return out


def map_aligned_partitions(
    function: Callable[..., object], *inputs: Collection | None
) -> list[Node]:
    """Return a lazy ``function(*blocks)`` for each partition of the first of `inputs`.

    `blocks` holds the same rows of each of `inputs`, or None for an input that is None.
    """
    wrapper = broadcast_value(function)
    return [
        delayed(lambda wrapper, *blocks: wrapper.value(*blocks))(wrapper, *blocks)
        for blocks in align_partitions(*inputs)
    ]


def _measure_partitions(inputs: list[Collection]) -> list[tuple[list[Node], Index]]:
    """Return the nodes of each of `inputs`, and the row offsets of their partitions.

    Dask optimizes each collection separately, so it would run a shared shuffle once for each, with
    the rows in a different order. Several collections therefore keep their unoptimized graphs.
    """
    optimize = sum(map(is_collection, inputs)) == 1
    partitioned = [
        split_partitions(X, optimize) if is_collection(X) else ([np.asarray(X)], [len(X)])
        for X in inputs
    ]
    if len({_find_disk_shuffles(nodes[0]) for nodes, _ in partitioned}) > 1:
        raise ValueError(
            "The rows of X cannot be paired with their targets or weights: they do not come from "
            "one Dask shuffle, and a shuffle on disk gives another order each time. Pass columns "
            "of the same data frame, or call .persist() on it first."
        )
    unknown = [(nodes, lengths) for nodes, lengths in partitioned if np.isnan(lengths).any()]
    persisted_nodes = persist_nodes([node for nodes, _ in unknown for node in nodes])
    pairs = zip(
        persisted_nodes,
        compute_nodes([delayed(_count_rows)(node) for node in persisted_nodes]),
        strict=True,
    )
    out = []
    for nodes, lengths in partitioned:
        if np.isnan(lengths).any():
            nodes, lengths = map(list, zip(*itertools.islice(pairs, len(nodes)), strict=True))
        out.append((nodes, np.cumsum([0, *lengths])))
    return out


def _find_disk_shuffles(node: Node) -> frozenset[str]:
    """Return the names of the shuffles that `node` depends on whose row order is not repeatable."""
    keys = () if isinstance(node, np.ndarray) else node.__dask_graph__()
    names = {key[0] for key in keys if isinstance(key, tuple)}
    return frozenset(name for name in names if name.startswith("diskshuffle-"))


def _count_rows(X: Samples) -> int:
    return int(X.shape[0])


def _slice_partitions(nodes: list[Node], offsets: Index, start: int, stop: int) -> Node:
    """Return a node for rows `start` to `stop` of the partitions `nodes`, with row `offsets`."""
    first = np.searchsorted(offsets, start, side="right") - 1
    last = np.searchsorted(offsets, stop)
    rows = slice(int(start - offsets[first]), int(stop - offsets[first]))
    if isinstance(nodes[0], np.ndarray):
        return delayed(nodes[0][rows], traverse=False)
    if last == first + 1 and (start, stop) == (offsets[first], offsets[last]):
        return nodes[first]
    return delayed(_concatenate_and_slice)(rows, *nodes[first:last])


def _concatenate_and_slice(rows: slice, *blocks: Samples) -> Array:
    """Concatenate the row `blocks` into one array, and return the slice `rows` of it."""
    return np.concatenate([np.asarray(block) for block in blocks])[rows]
