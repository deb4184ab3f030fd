"""The kernel of a LIBSVM model, whose file does not state the number of features."""

import numpy as np
from scipy import sparse

from mercer.backends.arrays import Array, PreparedSamples, Samples
from mercer.backends.tiles.base import Tiles
from mercer.kernels.base import Kernel
from mercer.kernels.vector import Radial

# Dense samples with d features stay dense if they are padded to at most 4d + 100 columns.
_MAX_PADDING_FACTOR = 4
_MAX_PADDING_COLUMNS = 100


class ZeroPaddedKernel(Kernel, stored_as="AnyWidth"):
    """k(x, y) for samples x with any number of features, and centers y that are padded with zeros.

    The features that x lacks are zero. Its extra features add the same amount to its squared
    distance from every center, so one column with their norm replaces them.

    Parameters
    ----------
    kernel : Kernel
        k, a radial or dot-product kernel.
    width : int
        The number of features of the centers. Model files store it under this name.
    """

    def __init__(self, kernel: Kernel, width: int) -> None:
        self.kernel = kernel
        self.width = width

    def prepare_samples(self, X: Samples) -> PreparedSamples:
        """Truncate or pad `X` to the centers' features, and prepare it for the wrapped kernel."""
        n_samples, n_features = X.shape
        truncated = X[:, : self.width]
        padding = sparse.csr_array((n_samples, max(self.width - n_features, 0)))
        extra = []
        if isinstance(self.kernel, Radial):
            extra.append(np.sqrt((X[:, self.width :] ** 2).sum(axis=1)).reshape(n_samples, 1))
        max_dense_columns = _MAX_PADDING_FACTOR * n_features + _MAX_PADDING_COLUMNS
        if not sparse.issparse(X) and self.width <= max_dense_columns:
            return self.kernel.prepare_samples(np.hstack([truncated, padding.toarray(), *extra]))
        blocks = [sparse.csr_array(block) for block in (truncated, padding, *extra)]
        return self.kernel.prepare_samples(sparse.hstack(blocks, format="csr"))

    def build_tiles(self, X: PreparedSamples, Y: PreparedSamples) -> Tiles:
        """Return the wrapped kernel's k(X, Y) as a lazy matrix, for prepared samples."""
        return self.kernel.build_tiles(X, Y)

    def compute_diagonal(self, X: PreparedSamples) -> Array:
        """Compute the wrapped kernel's k(x, x) for each prepared sample of `X`."""
        return self.kernel.compute_diagonal(X)

    def compute_features(self, X: PreparedSamples) -> Samples | None:
        """Compute the wrapped kernel's explicit features φ(X), or return None if it has none."""
        return self.kernel.compute_features(X)
