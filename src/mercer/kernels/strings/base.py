"""The base class of the string kernels."""

import numpy as np

from mercer.backends.arrays import Array, Samples
from mercer.kernels.objects import ObjectKernel


class StringKernel(ObjectKernel):
    """A kernel on one column of strings."""

    _sample_type_name = "strings"

    def estimate_footprint(self, X: Array) -> Array:
        """Estimate how many 8-byte numbers `prepare_samples` allocates for each row of `X`."""
        lengths = [len(value) if isinstance(value, str) else 0 for value in X.flat]
        row_lengths = np.reshape(lengths, X.shape).sum(axis=1)
        return np.asarray(row_lengths * self._estimate_character_footprint())

    def _estimate_character_footprint(self) -> float:
        """Estimate how many numbers are allocated for each character of a string."""
        return 2

    def _get_strings(self, X: Samples) -> list[str]:
        """Return the only column of `X` as a list, and check that it holds only strings."""
        strings = self._get_objects(X)
        for row, string in enumerate(strings):
            if not isinstance(string, str):
                raise ValueError(
                    f"{type(self).__name__} takes strings, but sample {row} is the "
                    f"{type(string).__name__} {string!r:.40}. For a missing one, use ''."
                )
        return strings
