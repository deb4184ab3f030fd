"""Kernels that sum a value over all pairs of windows (substrings), one from each string.

Two algorithms give the same integers. Counting hashes each window under masks that hide some of its
positions, and takes dot products of the counts. Direct comparison visits all pairs of windows; it
needs no memory, and is faster for many masks and strings of a few hundred characters.
"""

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from mercer.backends.arrays import Array, Index, PreparedSamples, Samples, SparseMatrix
from mercer.backends.dataset import Dataset
from mercer.backends.discrete.counts import VALUES_PER_PATTERN, PatternCounts, count_hashes
from mercer.backends.discrete.kmers import MAX_WINDOW_LENGTH, estimate_window_cost, sum_window_pairs
from mercer.backends.discrete.strings import PackedStrings, hash_windows
from mercer.backends.runtime.costs import log_route
from mercer.backends.runtime.memory import check_memory, get_memory_budget
from mercer.backends.runtime.threads import parallel_map, run_interruptibly
from mercer.backends.tiles.base import Tiles
from mercer.kernels.base import ScaleMode
from mercer.kernels.objects import CompiledPairKernel, CountKernel
from mercer.kernels.strings.base import StringKernel

#: (length, n_hidden, weight): all masks that hide `n_hidden` positions of a window of `length`,
#: and the weight of a match under each of them.
type MaskGroup = tuple[int, int, float]

# The time and the peak memory to compute, sort and count one hash.
_NS_PER_HASH = 200
_BYTES_PER_HASH = 48
_N_MASK_TAGS = 16  # the low 4 bits of a window's hash are its mask's number of hidden positions
_MASK_BATCH_SIZE = 8  # masks whose k-mer weights are in memory at a time
_N_FREQUENCY_CHARACTERS = 4096  # leading characters from which their frequencies are estimated

_BASES = "ACGTRYKMBVDHSWN"  # with the IUPAC ambiguity codes
_COMPLEMENTS = "TGCAYRMKVBHDSWN"
DNA_COMPLEMENT = str.maketrans(_BASES + _BASES.lower(), _COMPLEMENTS + _COMPLEMENTS.lower())


class KmerKernel(StringKernel, CountKernel):
    """k(x, y) = Σ c(u, v), over the windows u of x and v of y, computed by counting.

    With `reverse_complement` it is k(x, y) + k(x, ȳ), where ȳ is the reverse complement of y.
    """

    reverse_complement: bool

    @abstractmethod
    def _list_mask_groups(self) -> list[MaskGroup]:
        """List (window length, number of hidden positions, weight) for each group of masks.

        A mask hides some positions of a substring. The kernel's value for two substrings is the
        total weight of the masks under which they are equal.
        """

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate `reverse_complement`. `data` and `scale_mode` are unused."""
        if not isinstance(self.reverse_complement, bool | np.bool_):
            raise ValueError(
                f"reverse_complement must be True or False, not {self.reverse_complement!r}."
            )

    def _count_masks(self) -> int:
        """Return the number of masks: the ways to hide positions of a window before hashing it."""
        return sum(math.comb(length, n_hidden) for length, n_hidden, _ in self._list_mask_groups())

    def _estimate_character_footprint(self) -> float:
        """Estimate the 8-byte values allocated per character: a hash for each mask and strand."""
        return VALUES_PER_PATTERN * self._count_masks() * (1 + self.reverse_complement)

    def _build_masks(self) -> tuple[Array, Index, Array]:
        """Enumerate the masks: the ways to hide positions of a window before hashing it.

        Returns
        -------
        masks : bool ndarray of shape (n_masks, max_length)
            True at the hidden positions.
        lengths, weights : ndarray of shape (n_masks,)
            The window length and the weight of each mask.
        """
        groups = self._list_mask_groups()
        positions = range(max(length for length, _, _ in groups))
        rows = [
            ([position in hidden for position in positions], length, float(weight))
            for length, n_hidden, weight in groups
            for hidden in itertools.combinations(range(length), n_hidden)
        ]
        masks, lengths, weights = map(np.array, zip(*rows, strict=True))
        return masks, lengths, weights

    def _list_strands(self, X: Samples) -> list[list[str]]:
        """Return [strings of `X`], or [strings, reverse complements] if `reverse_complement`."""
        strings = self._get_strings(X)
        if not self.reverse_complement:
            return [strings]
        if invalid := set("".join(strings)) - set(map(chr, DNA_COMPLEMENT)):
            raise ValueError(
                f"reverse_complement=True takes DNA, but the characters {sorted(invalid)!r:.60} "
                "have no complement. Use T for U, and N for an unknown base."
            )
        return [strings, [string[::-1].translate(DNA_COMPLEMENT) for string in strings]]

    def prepare_samples(self, X: Samples) -> PreparedSamples:
        """Count the hashed k-mers of each string of `X`, as one sparse row for each string."""
        return self._count_windows(
            [PackedStrings.from_strings(strand) for strand in self._list_strands(X)]
        )

    def _count_windows(self, strands: list[PackedStrings]) -> PatternCounts:
        """Count each string's hashed substrings under all masks of hidden positions.

        `strands` holds the strings and, optionally, their reverse complements, whose counts are
        added.
        """
        masks, lengths, _ = self._build_masks()
        offsets = _compute_window_offsets(strands[0].offsets, lengths)
        n_bytes = _BYTES_PER_HASH * len(strands) * offsets[-1]
        check_memory(
            n_bytes, f"Counting the windows of {self!r}", "Use fewer lengths or mismatches."
        )
        hashes = run_interruptibly(
            lambda: [hash_windows(*strand, masks, lengths, offsets) for strand in strands],
            offsets[-1] * lengths.max(),
        )
        interleaved = hashes[0] if len(hashes) == 1 else np.stack(hashes, axis=1).ravel()
        return count_hashes(interleaved, len(hashes) * offsets)

    def _apply_pattern_weights(self, X: PatternCounts) -> SparseMatrix:
        """Multiply each k-mer count in `X` by the weight of its mask, tagged in its hash."""
        # Both strands of x against both of y count each pair twice.
        weights = {
            n_hidden % _N_MASK_TAGS: weight / (1 + self.reverse_complement)
            for _, n_hidden, weight in self._list_mask_groups()
        }
        if set(weights.values()) == {1}:
            return X
        weighted = X.copy()
        tag_weights = np.array([weights.get(tag, 0.0) for tag in range(_N_MASK_TAGS)])
        weighted.data = X.data * tag_weights[X.indices % _N_MASK_TAGS]
        weighted.indices = X.indices  # shared indices let the product skip matching the hashes
        return weighted

    def compute_kmer_weights(
        self, X: Samples, coef: Array, kmers: Sequence[str] | None
    ) -> tuple[list[str], Array]:
        """Compute what one occurrence of each k-mer in a string y adds to Σᵢ coef[i] k(X[i], y).

        Parameters
        ----------
        X : object ndarray of shape (n_samples, 1)
            The strings of a kernel expansion.
        coef : ndarray of shape (n_samples, n_outputs)
            Its coefficients.
        kmers : sequence of str or None
            The k-mers to score. None selects all that occur in `X`.

        Returns
        -------
        kmers : list of str
        weights : ndarray of shape (n_kmers, n_outputs)
        """
        strands = self._list_strands(X)
        masks, mask_lengths, mask_weights = self._build_masks()
        strings = list(itertools.chain(*strands))
        valid_lengths = set(mask_lengths.tolist())
        if kmers is None:
            kmers = sorted(
                {
                    string[start : start + length]
                    for string in strings
                    for length in valid_lengths
                    for start in range(len(string) - length + 1)
                }
            )
        if invalid := [u for u in kmers if not isinstance(u, str) or len(u) not in valid_lengths]:
            raise ValueError(
                f"kmers contains {invalid[0]!r:.40}, which is not a string with the window length "
                f"of {self!r}."
            )
        weights = np.zeros((len(kmers), coef.shape[1]))
        kmer_lengths = np.array([len(kmer) for kmer in kmers])
        for length in np.unique(kmer_lengths):
            rows = np.flatnonzero(kmer_lengths == length)
            mask_indices = np.flatnonzero(mask_lengths == length)
            # The k-mers are hashed with the strings, ahead of them and with zero coefficients.
            pooled = PackedStrings.from_strings([kmers[row] for row in rows.tolist()] + strings)
            pooled_coef = np.vstack([0 * weights[rows], *[coef] * len(strands)])
            sum_matches = functools.partial(_sum_matches, pooled, pooled_coef, length, len(rows))
            for batch in np.array_split(mask_indices, 1 + len(mask_indices) // _MASK_BATCH_SIZE):
                sums = parallel_map(sum_matches, list(masks[batch]))
                weights[rows] += np.tensordot(mask_weights[batch], sums, 1)
        return list(kmers), weights


def _compute_window_offsets(string_offsets: Index, mask_lengths: Index) -> Index:
    """Return the offset of each string's hashes, given one hash for each window under each mask.

    `string_offsets` delimits the strings, and `mask_lengths` has the window length of each mask.
    """
    lengths, n_masks = np.unique(mask_lengths, return_counts=True)
    n_hashes = np.maximum(np.diff(string_offsets)[:, None] - lengths + 1, 0) @ n_masks
    return np.asarray(np.r_[0, np.cumsum(n_hashes)])


def _sum_matches(
    strings: PackedStrings, coef: Array, length: int, n_queries: int, mask: Array
) -> Array:
    """Sum, for each query window, the coefficients of the windows that equal it under `mask`.

    The queries are the first `n_queries` windows of `length` characters in `strings`. Each window
    has its string's row of `coef`. The result has shape (n_queries, n_outputs).
    """
    lengths = np.array([length])
    offsets = _compute_window_offsets(strings.offsets, lengths)
    hashes = hash_windows(*strings, mask[None], lengths, offsets)
    ids = run_interruptibly(lambda: np.unique(hashes, return_inverse=True)[1], 100 * len(hashes))
    n_windows = np.diff(offsets)
    sums = [np.bincount(ids, column.repeat(n_windows))[ids[:n_queries]] for column in coef.T]
    return np.stack(sums, axis=1)


class _EncodedStrands:
    """The prepared samples of an `InexactKmerKernel`: the character codes of each strand."""

    #: The window counts, computed at their first use.
    counts: PatternCounts | None = None

    def __init__(self, strands: list[list[str]]) -> None:
        self.strands = [PackedStrings.from_strings(strand).narrow_codes() for strand in strands]
        self.n_samples = len(strands[0])
        codes = self.strands[0].codes[:_N_FREQUENCY_CHARACTERS]
        frequencies = np.unique(codes, return_counts=True)[1] / max(len(codes), 1)
        #: The estimated probability that two random characters are equal.
        self.match_probability = float(frequencies @ frequencies)

    @property
    def offsets(self) -> Index:
        """The offset at which each string starts, followed by the total length."""
        return self.strands[0].offsets


class InexactKmerKernel(KmerKernel, CompiledPairKernel):
    """A `KmerKernel` with many masks of one length, which picks the faster algorithm."""

    @abstractmethod
    def _compute_distance_weights(self) -> Array:
        """Return the kernel's value for two windows at each Hamming distance, from 0 upward.

        Windows at a distance beyond the end of the array contribute 0.
        """

    def prepare_samples(self, X: Samples) -> _EncodedStrands:
        """Encode the strings of `X`, and their reverse complements if used, as character codes."""
        return _EncodedStrands(self._list_strands(X))

    def build_tiles(self, X: _EncodedStrands, Y: _EncodedStrands) -> Tiles:
        """Return k(X, Y) as a lazy matrix, by the faster of k-mer counts and direct comparison."""
        n_pairs = X.n_samples * Y.n_samples / (1 + (X is Y))
        if self._prefers_comparison(X, Y, n_pairs):
            log_route("%d × %d strings: comparing their windows", X.n_samples, Y.n_samples)
            return CompiledPairKernel.build_tiles(self, X, Y)
        return super().build_tiles(self._get_counts(X), self._get_counts(Y))

    def compute_diagonal(self, X: _EncodedStrands) -> Array:
        """Compute k(x, x) for each string of `X`, by k-mer counts or direct comparison."""
        if X.counts is None and self._prefers_comparison(X, X, X.n_samples):
            return CompiledPairKernel.compute_diagonal(self, X)
        return super().compute_diagonal(self._get_counts(X))

    def _get_counts(self, X: _EncodedStrands) -> PatternCounts:
        """Return the window counts of `X`, and cache them on it."""
        if X.counts is None:
            X.counts = self._count_windows(X.strands)
        return X.counts

    def _get_window_length(self) -> int:
        """Return the length of the substrings that the kernel compares."""
        return self._list_mask_groups()[0][0]

    def _prefers_comparison(self, X: _EncodedStrands, Y: _EncodedStrands, n_pairs: float) -> bool:
        """Return whether to compare the substrings of `n_pairs` pairs from `X` and `Y` directly.

        That is so if counting their hashes is estimated to be slower, or to exceed the memory
        budget.
        """
        if self._get_window_length() > MAX_WINDOW_LENGTH:
            return False
        n_strands = len(X.strands)
        n_characters = float(X.offsets[-1]) + (0.0 if Y is X else float(Y.offsets[-1]))
        n_hashes = self._count_masks() * n_strands * n_characters
        mean_length_x = X.offsets[-1] / X.n_samples
        mean_length_y = Y.offsets[-1] / Y.n_samples
        # The dot product of two strings' counts uses dense columns or an inverted index.
        product_ns = 0.0
        for length, n_hidden, _ in self._list_mask_groups():
            probability = max(Y.match_probability ** (length - n_hidden), 1e-100)
            dense_ns = 0.02 / probability
            index_ns = 3 * mean_length_x * mean_length_y * probability * n_strands**2
            index_ns += (mean_length_x + mean_length_y) / 10
            product_ns += math.comb(length, n_hidden) * min(dense_ns, index_ns)
        counting_ns = _NS_PER_HASH * n_hashes + n_pairs * product_ns
        comparison_ns = n_pairs * self._estimate_pair_ns(mean_length_x, mean_length_y)
        return bool(
            counting_ns > comparison_ns or _BYTES_PER_HASH * n_hashes > get_memory_budget("auto")
        )

    def _estimate_pair_ns(self, size_x: float, size_y: float) -> float:
        """Estimate the nanoseconds to compare all windows of strings of `size_x` and `size_y`."""
        n_distances = len(self._compute_distance_weights())
        return (1 + self.reverse_complement) * estimate_window_cost(size_x, size_y, n_distances)

    def _compute_tile(
        self, X: _EncodedStrands, rows: Index, Y: _EncodedStrands, cols: Index
    ) -> Array:
        """Compute k(X[rows], Y[cols]) by comparing all pairs of windows, on each strand of `Y`."""
        length = self._get_window_length()
        weights = self._compute_distance_weights()
        strand_tiles = (
            sum_window_pairs(X.strands[0], rows, strand, cols, length, weights)
            for strand in Y.strands
        )
        return np.asarray(sum(strand_tiles))
