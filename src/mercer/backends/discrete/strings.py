"""Compiled loops on strings. A set of strings is one array of code points, with offsets."""

from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array, Index
from mercer.backends.discrete.counts import combine_hash
from mercer.backends.runtime.jit import is_flag_set, jit, jit_inline

_LANES = 32  # strings that are compared with one string at once


class PackedStrings(NamedTuple):
    """A set of strings: string i has the code points ``codes[offsets[i]:offsets[i + 1]]``."""

    codes: Array
    offsets: Index

    @classmethod
    def from_strings(cls, strings: list[str]) -> PackedStrings:
        """Encode `strings`, which may hold any Unicode text."""
        text = "".join(strings).encode("utf-32-le", "surrogatepass")
        return cls(np.frombuffer(text, "<i4").copy(), np.cumsum([0, *map(len, strings)]))

    def narrow_codes(self) -> PackedStrings:
        """Return the same strings with uint8 codes if all code points are below 256."""
        fits = self.codes.max(initial=0) < 256
        return self._replace(codes=self.codes.astype(np.uint8)) if fits else self


@jit
def hash_windows(
    codes: Array, offsets: Index, masks: Array, window_lengths: Index, hash_offsets: Index
) -> Array:
    """Hash the unmasked letters of each window of each string, for each mask.

    String i is ``codes[offsets[i]:offsets[i + 1]]``, and its hashes start at ``hash_offsets[i]``.
    Mask j covers windows of ``window_lengths[j]`` letters, and masks those where ``masks[j]`` is
    true. The low four bits of a hash hold the number of masked letters.
    """
    out = np.empty(hash_offsets[-1], np.uint64)
    for i in range(len(offsets) - 1):
        position = hash_offsets[i]
        for j in range(len(window_lengths)):
            n_windows = max(offsets[i + 1] - offsets[i] - window_lengths[j] + 1, 0)
            n_masked = 0
            hashes = out[position : position + n_windows]
            for t in range(n_windows):
                hashes[t] = j
            for k in range(window_lengths[j]):
                n_masked = n_masked + masks[j, k]
                letters = codes[offsets[i] + k :]
                for t in range(0 if masks[j, k] else n_windows):
                    hashes[t] = combine_hash(hashes[t], letters[t])
            for t in range(n_windows):
                hashes[t] = (hashes[t] << np.uint64(4)) | np.uint64(n_masked % 16)
            position += n_windows
    return out


@jit_inline
def _stack_as_columns(codes: Array, offsets: Index, indices: Index) -> Array:
    """Return the strings at `indices` as the columns of a matrix, padded with the code −1."""
    max_length = 0
    for index in indices:
        max_length = max(max_length, offsets[index + 1] - offsets[index])
    out = np.full((max_length, len(indices)), -1, np.int32)
    for lane, index in enumerate(indices):
        for t in range(offsets[index + 1] - offsets[index]):
            out[t, lane] = codes[offsets[index] + t]
    return out


@jit
def compute_subsequence_kernel(
    X: Array,
    x_offsets: Index,
    rows: Index,
    Y: Array,
    y_offsets: Index,
    cols: Index,
    k: int,
    decay: float,
    stop: Array,
) -> Array:
    """Compute the gap-weighted subsequence kernel of Lodhi et al. (2002), in O(k |x| |y|).

    ``table[level, t]`` is the weight of the common subsequences of length level + 1 in the current
    prefix of x and the first t letters of y, each measured from its start to those ends.

    Parameters
    ----------
    X, x_offsets, Y, y_offsets : ndarray
        The fields of two `PackedStrings`.
    rows, cols : ndarray of shapes (m,) and (n,)
        The strings to take from each.
    k : int
        The length of the subsequences.
    decay : float
        The weight factor for each letter that a subsequence spans.
    stop : ndarray
        A flag. Once it is set, the result is returned incomplete.

    Returns
    -------
    ndarray of shape (m, n)
    """
    out = np.zeros((len(rows), len(cols)))
    for group_start in range(0, len(cols), _LANES):
        letters = _stack_as_columns(Y, y_offsets, cols[group_start : group_start + _LANES])
        length, n_lanes = letters.shape
        decay_squared = decay * decay
        table = np.empty((k, length + 1, n_lanes))
        ones = np.ones((length + 1, n_lanes))
        running_sums = np.empty(n_lanes)
        for i in range(len(rows)):
            table[:] = 0
            for letter in X[x_offsets[rows[i]] : x_offsets[rows[i] + 1]]:
                if is_flag_set(stop):
                    return out
                # Descending, so that `shorter` is not yet updated.
                for level in range(k - 1, -1, -1):
                    shorter = table[level - 1] if level else ones
                    current = table[level]
                    running_sums[:] = 0
                    if level == k - 1:
                        for t in range(length):
                            for lane in range(n_lanes):
                                running_sums[lane] += shorter[t, lane] * (
                                    letters[t, lane] == letter
                                )
                        for lane in range(n_lanes):
                            out[i, group_start + lane] += decay_squared * running_sums[lane]
                        continue
                    for t in range(length):
                        for lane in range(n_lanes):
                            running_sums[lane] = decay * running_sums[
                                lane
                            ] + decay_squared * shorter[t, lane] * (letters[t, lane] == letter)
                            current[t + 1, lane] = decay * current[t + 1, lane] + running_sums[lane]
    return out


@jit
def compute_weighted_degree_kernel(
    X: Array, x_offsets: Index, rows: Index, Y: Array, y_offsets: Index, cols: Index, degree: int
) -> Array:
    """Compute the weighted degree kernel of order `degree`, for strings of equal length.

    A run of r matching letters that ends at a position adds β₁ + … + β_r there. String i of `X` is
    ``X[x_offsets[i]:x_offsets[i + 1]]``, and likewise for `Y`. `rows` and `cols` select the
    strings.
    """
    out = np.empty((len(rows), len(cols)))
    max_run = np.float32(degree)
    letters = _stack_as_columns(Y, y_offsets, cols)
    run_lengths = np.empty(len(cols), np.float32)
    for i in range(len(rows)):
        total = out[i]
        x = X[x_offsets[rows[i]] : x_offsets[rows[i] + 1]]
        run_lengths[:] = 0
        total[:] = 0
        for t in range(len(x)):
            letter = x[t]
            for lane in range(len(cols)):
                extended = run_lengths[lane] + np.float32(run_lengths[lane] < max_run)
                run_lengths[lane] = extended if letters[t, lane] == letter else np.float32(0)
                total[lane] += run_lengths[lane] * (2.0 * degree + 1 - run_lengths[lane])
        for lane in range(len(cols)):
            total[lane] /= degree * (degree + 1)
    return out
