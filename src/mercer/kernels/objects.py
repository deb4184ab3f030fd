"""Base classes for kernels whose samples are not vectors."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, Index, PreparedSamples, Samples, SparseMatrix
from mercer.backends.dataset import Dataset
from mercer.backends.discrete import counts
from mercer.backends.runtime.threads import parallel_map, raise_if_canceled, run_interruptibly
from mercer.backends.tiles.base import Tiles
from mercer.backends.tiles.combined import FunctionTiles
from mercer.kernels.base import Kernel
from mercer.kernels.samples import (
    check_in_memory,
    get_object_size,
    to_dense,
    to_object_array,
    to_object_column,
)

_SIMD_PAIRS = 16  # a single pair takes as long as this many pairs in parallel SIMD lanes
_PYTHON_CALL_NS = 1000  # a lower bound on one call of a user's Python function
_DIAGONAL_BATCH_SIZE = 64  # samples in each parallel task that computes k(x, x)
_N_SUBSAMPLE_ROWS = 1000  # rows drawn from distributed data to set a default scale


class ObjectKernel(Kernel):
    """A kernel on one column of strings, graphs or other objects."""

    #: What the samples are, in the plural, for error messages.
    _sample_type_name: ClassVar[str]

    def takes_objects(self) -> bool:
        """Return True: the samples are strings, graphs or other non-vectors."""
        return True

    def _get_objects(self, X: Samples) -> list[Any]:
        """Return the only column of `X` as a list."""
        if sparse.issparse(X) or X.shape[1] != 1:
            raise ValueError(
                f"{type(self).__name__} takes a list of {self._sample_type_name}, but X is a table "
                f"of {X.shape[1]} columns. For one column of a table, use .on(column)."
            )
        return list(X[:, 0])


class RowObjectKernel(ObjectKernel):
    """A kernel that treats each item of X as one object, even if it looks like a table's row."""

    def convert_to_objects(self, X: Any) -> Array:
        """Convert `X` to a 2-D object array, in which each item or row of `X` is one element."""
        shape: tuple[int, ...] = getattr(check_in_memory(X), "shape", ())
        if len(shape) > 1 and shape[0] and not sparse.issparse(X):
            return to_object_column(np.array(X))  # a copy, because a fitted model keeps views of it
        return to_object_column(X) if isinstance(X, list | tuple) and X else to_object_array(X)

    def _get_objects(self, X: Samples) -> list[Any]:
        """Return the only column of `X` as a list, or its rows if `on` selected several columns."""
        return list(X[:, 0] if X.shape[1] == 1 else to_dense(X))


class CountKernel(ObjectKernel):
    """k(x, y) = Σ over patterns of their count in x times their count in y."""

    @abstractmethod
    def prepare_samples(self, X: Samples) -> PreparedSamples:
        """Count the patterns of `X`: a sparse row for each sample, and a column for each hash."""

    def _apply_pattern_weights(self, X: counts.PatternCounts) -> SparseMatrix:
        """Multiply each count in `X` by the weight of its pattern, which is 1 by default."""
        return X

    def build_tiles(self, X: PreparedSamples, Y: PreparedSamples) -> Tiles:
        """Return the weighted dot products of the pattern counts `X` and `Y`, as a lazy matrix."""
        return counts.build_dot_product_tiles(self._apply_pattern_weights(X), Y)

    def compute_diagonal(self, X: PreparedSamples) -> Array:
        """Compute k(x, x), the weighted squared norm of each row of the pattern counts `X`."""
        return counts.compute_squared_norms(X, self._apply_pattern_weights(X))


class RaggedSamples(Protocol):
    """Samples of different sizes, concatenated into flat arrays."""

    @property
    def offsets(self) -> Index:
        """The offset at which each sample starts, followed by the total size."""


def get_sample_sizes(X: RaggedSamples) -> Array:
    """Return the number of characters, time steps or nodes of each sample in `X`."""
    return np.diff(X.offsets)


class CompiledPairKernel(ObjectKernel):
    """A kernel that a compiled loop evaluates pair by pair, on prepared `RaggedSamples`."""

    @abstractmethod
    def _compute_tile(
        self, X: PreparedSamples, rows: Index, Y: PreparedSamples, cols: Index
    ) -> Array:
        """Compute the kernel matrix k(X[rows], Y[cols]), for the prepared samples `X` and `Y`."""

    @abstractmethod
    def _estimate_pair_ns(self, size_x: float, size_y: float) -> float:
        """Estimate the nanoseconds for one pair of samples, of sizes `size_x` and `size_y`."""

    def build_tiles(self, X: PreparedSamples, Y: PreparedSamples) -> Tiles:
        """Return k(X, Y) for prepared samples as a lazy matrix, with blocks computed on demand."""
        sizes_x = get_sample_sizes(X)
        sizes_y = get_sample_sizes(Y)

        def compute_tile(rows: Index, cols: Index) -> Array:
            # Tiles are sized by the mean cost, so one with the largest samples may take long.
            pair_ns = self._estimate_pair_ns(sizes_x[rows].mean(), sizes_y[cols].max())
            tile_ns = len(rows) * max(len(cols), _SIMD_PAIRS) * pair_ns
            return run_interruptibly(lambda: self._compute_tile(X, rows, Y, cols), tile_ns)

        mean_pair_ns = self._estimate_pair_ns(float(sizes_x.mean()), float(sizes_y.mean()))
        return FunctionTiles(compute_tile, 1 + mean_pair_ns)

    def compute_diagonal(self, X: PreparedSamples) -> Array:
        """Compute k(x, x) for each prepared sample of `X`, in parallel batches."""
        sizes = get_sample_sizes(X)

        def compute_batch(rows: Index) -> list[float]:
            max_size = sizes[rows].max()
            return run_interruptibly(
                lambda: [self._compute_tile(X, row, X, row)[0, 0] for row in rows[:, None]],
                _SIMD_PAIRS * len(rows) * self._estimate_pair_ns(max_size, max_size),
            )

        batches = np.array_split(np.arange(len(sizes)), 1 + len(sizes) // _DIAGONAL_BATCH_SIZE)
        return np.concatenate(parallel_map(compute_batch, batches))


class Pairwise(RowObjectKernel):
    """k(x, y) = compare(x, y): a base class for your own kernel on any objects.

    Each pair costs a call from Python, perhaps from several threads at once. If the kernel counts
    shared patterns, `Counting` is far faster.

    Examples
    --------
    >>> from mercer.kernels import Pairwise
    >>> class Jaccard(Pairwise):
    ...     def represent(self, x):
    ...         return set(x)
    ...
    ...     def compare(self, x, y):
    ...         return len(x & y) / len(x | y)
    >>> Jaccard()([["tea", "milk"]], [["tea"], ["rum"]])
    array([[0.5, 0. ]])
    """

    def represent(self, x: Any) -> Any:
        """Return what `compare` receives instead of the sample `x`. It is called once a sample."""
        return x

    @abstractmethod
    def compare(self, x: Any, y: Any) -> float:
        """Return the kernel's value for `x` and `y`, two results of `represent`."""

    def prepare_samples(self, X: Samples) -> list[object]:
        """Return the result of `represent` for each sample of `X`."""
        return [self.represent(x) for x in self._get_objects(X)]

    def build_tiles(self, X: list[object], Y: list[object]) -> Tiles:
        """Return a lazy matrix of `compare` between the results of `represent` in `X` and `Y`."""

        def compute_tile(rows: Index, cols: Index) -> Array:
            tile = np.empty((len(rows), len(cols)))
            column_samples = [Y[j] for j in cols]
            for tile_row, i in enumerate(rows):
                raise_if_canceled()
                tile[tile_row] = self._compare_pairs([X[i]] * len(cols), column_samples)
            return tile

        return FunctionTiles(compute_tile, _PYTHON_CALL_NS)

    def compute_diagonal(self, X: list[object]) -> Array:
        """Compute compare(x, x) for each result x of `represent` in `X`."""
        return self._compare_pairs(X, X)

    def _compare_pairs(self, X: list[object], Y: list[object]) -> Array:
        """Compute compare(X[i], Y[i]) for each i, and check that the results are finite numbers."""
        values = np.array(list(map(self.compare, X, Y, strict=True)))
        if values.ndim != 1 or values.dtype.kind not in "biuf" or not np.isfinite(values).all():
            raise ValueError(
                f"{type(self).__name__}.compare must return a finite number, not {values!s:.80}."
            )
        return values.astype(np.float64)


class Counting(RowObjectKernel, CountKernel):
    """k(x, y) = Σᵤ #ᵤ(x) #ᵤ(y): a base class for your own kernel on the patterns of any objects.

    Python visits each sample once, and the products are compiled.

    Examples
    --------
    >>> from itertools import pairwise
    >>> from mercer.kernels import Counting
    >>> class Transitions(Counting):
    ...     def patterns(self, x):
    ...         return pairwise(x)
    >>> Transitions()([["home", "cart", "pay"]], [["home", "cart", "home", "cart"]])
    array([[2.]])
    """

    @abstractmethod
    def patterns(self, x: Any) -> Iterable[Hashable] | Mapping[Any, float]:
        """Return the patterns of the sample `x`, with repeats, or a dict of patterns and weights.

        A pattern is a number, a string, or a tuple or frozenset of those.
        """

    def estimate_footprint(self, X: Array) -> Array:
        """Estimate how many 8-byte numbers `prepare_samples` allocates for each row of `X`."""
        sizes = [sum(map(get_object_size, row)) for row in X]
        return counts.VALUES_PER_PATTERN * np.array(sizes, np.float64)

    def prepare_samples(self, X: Samples) -> counts.PatternCounts:
        """Count the `patterns` of `X`: a sparse row for each sample, and a column for each hash."""
        counters = [
            patterns if isinstance(patterns, Mapping) else Counter(patterns)
            for patterns in map(self.patterns, self._get_objects(X))
        ]
        weights = np.array([w for counter in counters for w in counter.values()], np.float64)
        if not np.isfinite(weights).all():
            raise ValueError(
                f"{type(self).__name__}.patterns returned a weight that is not finite."
            )
        hashes = hash_labels([pattern for counter in counters for pattern in counter], "A pattern")
        return counts.count_hashes(hashes, np.cumsum([0, *map(len, counters)]), weights)


def subsample_if_distributed(data: Dataset) -> Dataset:
    """Return `data` if it is in memory, and otherwise an in-memory random sample of its rows."""
    if data.in_memory:
        return data
    rows, multiplicities = data.sample_by_weight(_N_SUBSAMPLE_ROWS, np.random.default_rng(0))
    return data.take(rows).replace(w=multiplicities.astype(np.float64))


def normalize_label(label: object) -> Hashable:
    """Convert `label` to built-in types that a model file can store. Equal labels stay equal."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, tuple):
        return tuple(map(normalize_label, label))
    if isinstance(label, int | float):
        return int(label) if label % 1 == 0 else float(label)
    if isinstance(label, frozenset):
        return repr(sorted(repr(normalize_label(member)) for member in label))
    if isinstance(label, str):
        return "".join(label)  # an exact str, even for a subclass that overrides __str__
    return label if label is None else repr(label)


def hash_labels(labels: list[Hashable], description: str) -> Array:
    """Return a uint64 hash of each of `labels`, which is the same in every process.

    `description`, such as "A node's label", starts the error message for an unhashable label.
    """
    try:
        hashes = {label: counts.hash_label(normalize_label(label)) for label in set(labels)}
    except TypeError as error:
        raise ValueError(f"{description} must be a number or a string: {error}.") from None
    return np.fromiter(map(hashes.__getitem__, labels), np.uint64, len(labels))
