"""Kernels on the k-mers of strings: exact, with gaps, and with mismatches."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.backends.discrete.kmers import MAX_WINDOW_LENGTH
from mercer.kernels.base import ScaleMode
from mercer.kernels.parameters import check_integer
from mercer.kernels.strings.windows import (
    DNA_COMPLEMENT,
    InexactKmerKernel,
    KmerKernel,
    MaskGroup,
)

_MAX_SPECTRUM_K = 1000  # characters in the longest substring
# Counting hashes each window once for each mask, so these limits bound its time and memory.
_MAX_MISMATCH_MASKS = 20_000
_MAX_GAPPED_MASKS = 200_000
_MAX_MISMATCHES = 7  # a mask hides up to 2m positions, a count that must fit in 4 bits of a hash


class Spectrum(KmerKernel, stored_as="Spectrum"):
    """k(x, y) = Σᵤ #ᵤ(x) #ᵤ(y), over the substrings u of length k (Leslie, Eskin and Noble 2002).

    Parameters
    ----------
    k : int, range, or a pair (shortest, longest), default=3
        With several lengths, the kernels for all of them are added.
    reverse_complement : bool, default=False
        For DNA: whether to add the kernel of x and the reverse complement of y.

    Examples
    --------
    >>> from mercer.kernels import Spectrum
    >>> Spectrum(3, reverse_complement=True)(["AAAC"], ["GTTT", "AACC"])
    array([[2., 1.]])
    """

    def __init__(self, k: int | Sequence[int] = 3, reverse_complement: bool = False) -> None:
        self.k = k
        self.reverse_complement = reverse_complement

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate the parameters, and convert a range `k` to a pair (shortest, longest)."""
        super()._resolve_in_place(data, scale_mode)
        if isinstance(self.k, range) and self.k.step == 1:
            self.k = (self.k.start, self.k.stop - 1)
        if np.shape(self.k) not in ((), (2,)):
            raise ValueError(f"k must be a length, or a pair (shortest, longest), not {self.k!r}.")
        min_k, max_k = np.broadcast_to(self.k, 2).tolist()
        if check_integer(max_k, "k", min_value=check_integer(min_k, "k")) > _MAX_SPECTRUM_K:
            raise ValueError(f"k must be at most {_MAX_SPECTRUM_K}, not {self.k!r}.")

    def _list_mask_groups(self) -> list[MaskGroup]:
        """Return (window length, 0 hidden positions, weight 1) for each k-mer length."""
        min_k, max_k = map(int, np.broadcast_to(self.k, 2))
        return [(length, 0, 1) for length in range(min_k, max_k + 1)]


class GappedKmer(InexactKmerKernel, stored_as="GappedKmer"):
    """k(x, y) = Σᵤ #ᵤ(x) #ᵤ(y), over the words u of k letters and ℓ − k gaps (Ghandi et al. 2014).

    Two windows of ℓ letters that differ in d of them share C(ℓ − d, k) such words.

    Parameters
    ----------
    length : int, default=10
        The window length ℓ.
    k : int, default=6
        The number of positions that are not gaps.
    reverse_complement : bool, default=False
        For DNA: whether to add the kernel of x and the reverse complement of y.

    Examples
    --------
    >>> from mercer.kernels import GappedKmer
    >>> GappedKmer(4, 2)(["ACGT"], ["ACGT", "ACGA", "TCGA"])
    array([[6., 3., 1.]])
    """

    def __init__(self, length: int = 10, k: int = 6, reverse_complement: bool = False) -> None:
        self.length = length
        self.k = k
        self.reverse_complement = reverse_complement

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate the parameters, and bound the number of combinations of gap positions."""
        super()._resolve_in_place(data, scale_mode)
        self.k = check_integer(self.k, "k")
        self.length = check_integer(self.length, "length", min_value=self.k)
        if self.length > MAX_WINDOW_LENGTH or self._count_masks() > _MAX_GAPPED_MASKS:
            raise ValueError(
                f"length={self.length} is too long for k={self.k}: there are too many "
                "combinations of gap positions. Lower length."
            )

    def _list_mask_groups(self) -> list[MaskGroup]:
        """Return the one group of gap masks: (window length, number of gaps, weight 1)."""
        return [(self.length, self.length - self.k, 1)]

    def _compute_distance_weights(self) -> Array:
        """Return how many gapped words two windows share at each Hamming distance, 0 to ℓ − k."""
        match_counts = range(self.length, self.k - 1, -1)
        return np.array([math.comb(n_matches, self.k) for n_matches in match_counts], float)


class Mismatch(InexactKmerKernel, stored_as="Mismatch"):
    """k(x, y) = Σᵤ Nᵤ(x) Nᵤ(y), where Nᵤ counts the k-mers within m mismatches of u.

    u runs over all k-mers of the alphabet (Leslie et al. 2004).

    Parameters
    ----------
    k : int, default=5
        The length of the k-mers.
    m : int, default=1
        The number of mismatches allowed, at most 7.
    alphabet : str, optional
        Only its size matters. By default it is the letters of the training strings; outside a fit,
        those of X and Y. Other letters count as if they were in it.
    reverse_complement : bool, default=False
        For DNA: whether to add the kernel of x and the reverse complement of y.

    Examples
    --------
    >>> from mercer.kernels import Mismatch
    >>> Mismatch(3, 1, "ACGT")(["AAA"], ["AAA", "AAC", "ACC", "CCC"])
    array([[10.,  4.,  2.,  0.]])
    """

    def __init__(
        self, k: int = 5, m: int = 1, alphabet: str | None = None, reverse_complement: bool = False
    ) -> None:
        self.k = k
        self.m = m
        self.alphabet = alphabet
        self.reverse_complement = reverse_complement

    def _resolve_in_place(self, data: Dataset, scale_mode: ScaleMode) -> None:
        """Validate the parameters, and derive an unset `alphabet` from the strings in `data`."""
        super()._resolve_in_place(data, scale_mode)
        self.k = check_integer(self.k, "k")
        self.m = check_integer(self.m, "m", min_value=0)
        if self.m > min(self.k, _MAX_MISMATCHES) or self._count_masks() > _MAX_MISMATCH_MASKS:
            raise ValueError(f"m={self.m} is too many mismatches for k={self.k}. Lower m or k.")
        if self.alphabet is None:
            characters = "".join(
                data.reduce(lambda partition: list(set("".join(self._get_strings(partition.X)))))
            )
            if self.reverse_complement:
                characters += characters.translate(DNA_COMPLEMENT)
            self.alphabet = "".join(sorted(set(characters)))

    def _get_alphabet_size(self) -> int:
        return max(len(set(self.alphabet or "")), 2)

    def _list_mask_groups(self) -> list[MaskGroup]:
        """List the masks, weighted so that two k-mers' matches sum to their shared neighbors.

        Two k-mers at Hamming distance d match under C(k − d, j − d) of the masks that hide j
        positions. That is a triangular system in the weights, solved here by back substitution.
        """
        weights = list(_count_shared_neighbors(self.k, self.m, self._get_alphabet_size()))
        for d in reversed(range(len(weights))):
            larger = range(d + 1, len(weights))
            weights[d] -= sum(math.comb(self.k - d, j - d) * weights[j] for j in larger)
        return [(self.k, n_hidden, weight) for n_hidden, weight in enumerate(weights)]

    def _compute_distance_weights(self) -> Array:
        """Return how many k-mers lie within m mismatches of two k-mers, by their distance."""
        counts = _count_shared_neighbors(self.k, self.m, self._get_alphabet_size())
        return np.array(counts, np.float64)


@functools.cache
def _count_shared_neighbors(k: int, m: int, alphabet_size: int) -> tuple[int, ...]:
    """Count the k-mers within `m` mismatches of both u and v, for each Hamming distance d of those.

    Such a neighbor has `n_mutated` changes among the k − d positions where u and v agree. Of the d
    other positions, `n_neither` have a third character, `n_like_v` that of v, and the rest u's.
    """
    return tuple(
        sum(
            math.comb(k - d, n_mutated)
            * (alphabet_size - 1) ** n_mutated
            * math.comb(d, n_neither)
            * (alphabet_size - 2) ** n_neither
            * math.comb(d - n_neither, n_like_v)
            for n_mutated, n_neither, n_like_v in itertools.product(
                range(m + 1), range(d + 1), range(d + 1)
            )
            if n_neither + n_like_v <= d
            and n_mutated + max(d - n_like_v, n_like_v + n_neither) <= m
        )
        for d in range(min(2 * m, k) + 1)
    )
