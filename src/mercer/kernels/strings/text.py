"""Kernels on the words of strings, on their subsequences, and on their aligned substrings."""

import re
from collections.abc import Collection, Iterable

import numpy as np

from mercer.backends.arrays import Array, Index, Samples
from mercer.backends.dataset import Dataset
from mercer.backends.discrete.counts import PatternCounts, count_hashes, hash_label
from mercer.backends.discrete.strings import (
    PackedStrings,
    compute_subsequence_kernel,
    compute_weighted_degree_kernel,
)
from mercer.backends.runtime.threads import get_stop_flag
from mercer.kernels.base import ScaleMode
from mercer.kernels.objects import CompiledPairKernel, CountKernel
from mercer.kernels.parameters import check_integer, check_positive
from mercer.kernels.strings.base import StringKernel


class BagOfWords(StringKernel, CountKernel, stored_as="BagOfWords"):
    """k(x, y) = the number of distinct words that x and y share, in any letter case.

    Examples
    --------
    >>> from mercer.kernels import BagOfWords
    >>> BagOfWords()(["Green tea"], ["tea, green tea", "black tea", "coffee"])
    array([[2., 1., 0.]])
    """

    def prepare_samples(self, X: Samples) -> PatternCounts:
        """Return a sparse row for each string of `X`, with a 1 at the hash of each of its words."""
        return count_words(self._get_strings(X), is_binary=True)


def count_words(strings: Iterable[str], is_binary: bool) -> PatternCounts:
    """Return a sparse row of word counts for each of `strings`, capped at 1 if `is_binary`."""
    documents: list[Collection[str]] = [re.findall(r"\w+", text.casefold()) for text in strings]
    if is_binary:
        documents = [set(words) for words in documents]
    word_hashes = {word: hash_label(word) for word in set[str]().union(*documents)}
    hashes = np.array([word_hashes[word] for words in documents for word in words], np.uint64)
    return count_hashes(hashes, np.cumsum([0, *map(len, documents)]))


class Subsequence(StringKernel, CompiledPairKernel, stored_as="Subsequence"):
    """k(x, y) = Σ λ^(span in x + span in y), over common subsequences of length k (Lodhi et al.).

    Parameters
    ----------
    k : int, default=3
        The length of the subsequences.
    decay : float, default=0.5
        The factor λ on each spanned character, in (0, 1].

    Examples
    --------
    >>> from mercer.kernels import Subsequence
    >>> Subsequence(2, decay=0.5)(["cat"], ["car", "cut"])  # "ca" gives λ⁴, and "c-t" λ⁶
    array([[0.0625  , 0.015625]])
    """

    def __init__(self, k: int = 3, decay: float = 0.5) -> None:
        self.k = k
        self.decay = decay

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate `k` and `decay`. `data` and `scale_mode` are unused."""
        self.k = check_integer(self.k, "k")
        self.decay = check_positive(self.decay, "decay")
        if self.decay > 1:
            raise ValueError(f"decay must be at most 1, not {self.decay}.")

    def prepare_samples(self, X: Samples) -> PackedStrings:
        """Concatenate the strings of `X` into one array of code points, with their offsets."""
        return PackedStrings.from_strings(self._get_strings(X))

    def _compute_tile(self, X: PackedStrings, rows: Index, Y: PackedStrings, cols: Index) -> Array:
        """Compute the kernel matrix between the strings X[rows] and Y[cols]."""
        # Sorting by length puts similar strings in the lanes of one SIMD register.
        order = np.argsort(Y.offsets[cols + 1] - Y.offsets[cols], kind="stable")
        values = compute_subsequence_kernel(
            *X, rows, *Y, cols[order], self.k, self.decay, get_stop_flag()
        )
        return values[:, np.argsort(order)]

    def _estimate_pair_ns(self, size_x: float, size_y: float) -> float:
        """Estimate the nanoseconds for one pair of strings, of lengths `size_x` and `size_y`."""
        return self.k * size_x * size_y / 6


class WeightedDegree(StringKernel, CompiledPairKernel, stored_as="WeightedDegree"):
    """k(x, y) = Σ_d β_d #{positions where x and y have the same d-mer}.

    β_d = 2 (D − d + 1) / (D (D + 1)) for d from 1 to D (Rätsch and Sonnenburg 2004). All strings
    must have the same length.

    Parameters
    ----------
    degree : int, default=3
        The length D of the longest substrings.

    Examples
    --------
    >>> from mercer.kernels import WeightedDegree
    >>> WeightedDegree(2)(["ACGT"], ["ACGT", "ACGA", "CGTA"]).round(2)
    array([[3.67, 2.67, 0.  ]])
    """

    def __init__(self, degree: int = 3) -> None:
        self.degree = degree

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate `degree`. `data` and `scale_mode` are unused."""
        self.degree = check_integer(self.degree, "degree")

    def prepare_samples(self, X: Samples) -> PackedStrings:
        """Concatenate the strings of `X` as code points, and check that their lengths are equal."""
        sequences = PackedStrings.from_strings(self._get_strings(X))
        _check_equal_lengths(np.diff(sequences.offsets))
        return sequences

    def _compute_tile(self, X: PackedStrings, rows: Index, Y: PackedStrings, cols: Index) -> Array:
        """Compute the kernel matrix between the strings X[rows] and Y[cols]."""
        return compute_weighted_degree_kernel(*X, rows, *Y, cols, self.degree)

    def _estimate_pair_ns(self, size_x: float, size_y: float) -> float:
        """Estimate the nanoseconds for two strings; their lengths `size_x`, `size_y` must match."""
        # This is the first call that sees the lengths of both sets of strings.
        _check_equal_lengths(np.array([size_x, size_y], np.intp))
        return size_x / 5


def _check_equal_lengths(lengths: Index) -> None:
    """Raise ValueError unless the string `lengths` are all equal."""
    if lengths.min() != lengths.max():
        raise ValueError(
            f"WeightedDegree compares strings of equal length, but got lengths {lengths.min()} "
            f"and {lengths.max()}. Align them, or use Spectrum."
        )
