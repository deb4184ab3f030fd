"""Coordinates in which Euclidean distance follows a kernel, for a nearest-neighbor search."""

from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array
from mercer.backends.dataset import Dataset
from mercer.kernels.algebra import Constant, Product, Scaled
from mercer.kernels.base import Kernel
from mercer.kernels.learning.fold import (
    KernelPath,
    differentiate_operator,
    fold_kernel,
    get_sub_kernels,
)
from mercer.kernels.learning.neighborhoods import is_plain_vector_kernel
from mercer.kernels.samples import to_canonical, to_dense
from mercer.kernels.scales import compute_feature_scales

_MAX_DIMENSIONS = 32  # principal axes that are kept, which bounds the cost of a distance
_MAX_UNROTATED_DIMENSIONS = 3  # in more dimensions, a k-d tree gains from the principal axes
_GRID_STEPS = 2.0**32  # across the data; rounding to them makes ties the same in any unit
_MAX_GRID_COORDINATE = 1e100  # in grid steps, so that squared distances do not overflow
_MAX_FIT_ROWS = 4096  # rows from which the extents and the axes are estimated
_DIAGONAL_ROWS = 64  # rows from which the magnitude of a sub-kernel is estimated
_BATCH_ENTRIES = 2**20  # coordinates that are computed at once
_MIN_RELATIVE_EXTENT = 1e-9  # coordinates with less are dropped
_EXTENT_OFFSET = 0.02  # added to relative extents, so that negligible ones compare as equal
_MAX_LOG_RATIO_STD = 0.1  # between the extents of two similar metrics


class _FeatureBlock(NamedTuple):
    """The coordinates that one leaf contributes: `factors` times the columns on its `path`.

    `kernel` prepares those columns first, unless it is None.
    """

    kernel: Kernel | None
    path: KernelPath
    factors: Array | float


class KernelMetric:
    """A map to each leaf's features, times its scale and the root of its weight, side by side.

    Between close samples, the squared distance is then about that in the kernel's feature space. A
    leaf that is not a function of a distance contributes its features divided by their spreads.

    Parameters
    ----------
    kernel : Kernel
        A result of `resolve_params`.
    X : ndarray of shape (n_samples, n_features)
        The samples that set the origin, the unit and the axes.

    Attributes
    ----------
    relative_extents : ndarray
        The range of the samples along each scaled feature, relative to the largest.
    """

    def __init__(self, kernel: Kernel, X: Array) -> None:
        sample = X[:: 1 + len(X) // _MAX_FIT_ROWS]
        self._blocks = _list_feature_blocks(kernel, sample)
        Z = self._scale_features(sample)
        self._origin = Z.min(axis=0)
        extents = np.ptp(Z, axis=0)
        self._grid_step = (extents.max() or 1.0) / _GRID_STEPS
        self._axes = None
        self.relative_extents = extents / (extents.max() or 1.0)
        is_relevant = self.relative_extents > _MIN_RELATIVE_EXTENT
        self._columns = np.flatnonzero(is_relevant) if extents.any() else [0]
        if len(self._columns) > _MAX_UNROTATED_DIMENSIONS:
            Z = self.transform(sample)
            principal_axes = np.linalg.svd(Z - Z.mean(axis=0), full_matrices=False)[2]
            self._axes = principal_axes[:_MAX_DIMENSIONS].T

    def _scale_features(self, X: Array) -> Array:
        """Concatenate each leaf kernel's scaled features of `X`; one zero column if none."""
        columns = [np.zeros((len(X), 0 if self._blocks else 1))]
        for kernel, path, factors in self._blocks:
            samples = to_canonical(path.select_columns(X))
            features = samples if kernel is None else to_dense(kernel.prepare_samples(samples))
            columns.append(factors * features)
        return np.hstack(columns)

    def transform(self, X: Array) -> Array:
        """Map the rows of `X` to coordinates whose Euclidean distance follows the kernel's."""
        batches = []
        batch_size = 1 + _BATCH_ENTRIES // len(self._origin)
        limit = _MAX_GRID_COORDINATE * self._grid_step
        for start in range(0, len(X), batch_size):
            Z = self._scale_features(X[start : start + batch_size]) - self._origin
            Z = np.clip(Z[:, self._columns], -limit, limit)
            Z = np.round(Z / self._grid_step) / _GRID_STEPS
            batches.append(Z if self._axes is None else Z @ self._axes)
        return np.concatenate(batches)

    def is_similar(self, other: KernelMetric) -> bool:
        """Return whether this metric and `other` would select mostly the same neighbors."""
        extents = self.relative_extents
        ratios = (extents + _EXTENT_OFFSET) / (other.relative_extents + _EXTENT_OFFSET)
        is_varying = (extents > 0) | (other.relative_extents > 0)  # constants would dilute the std
        return bool(not is_varying.any() or np.std(np.log(ratios[is_varying])) < _MAX_LOG_RATIO_STD)


def _list_feature_blocks(kernel: Kernel, X: Array) -> list[_FeatureBlock]:
    """Return the columns and scale factors that each non-constant leaf of `kernel` contributes.

    Euclidean distance on the scaled columns approximates distance in the kernel's feature space.
    The samples `X` give the spreads of the features and the magnitudes of the sub-kernels.
    """

    def estimate_magnitude(sub_kernel: Kernel, path: KernelPath) -> float:
        """Return the mean |k(x, x)| of `sub_kernel`, at `path`, over the first rows of `X`."""
        samples = to_canonical(path.select_columns(X[:_DIAGONAL_ROWS]))
        return float(
            np.abs(sub_kernel.compute_diagonal(sub_kernel.prepare_samples(samples))).mean()
        )

    def scale_leaf(leaf: Kernel, path: KernelPath) -> list[_FeatureBlock]:
        """Return the scale factors of `leaf`, at `path`, as one block; none for a constant."""
        if is_plain_vector_kernel(leaf) and leaf.pairing.power:
            return [_FeatureBlock(leaf, path, leaf.scale() ** (1 / leaf.pairing.power))]
        if isinstance(leaf, Constant):
            return []
        spreads = compute_feature_scales(Dataset(path.select_columns(X)))
        factor = (estimate_magnitude(leaf, path) / len(spreads)) ** 0.5
        return [_FeatureBlock(None, path, factor / np.where(spreads > 0, spreads, np.inf))]

    def weight_operands(
        node: Kernel, operands: dict[str, list[_FeatureBlock]], path: KernelPath
    ) -> list[_FeatureBlock]:
        """Concatenate the blocks of the `operands` of `node`, each times the root of its weight."""
        blocks = []
        for name, operand_blocks in operands.items():
            weight = 1.0
            if isinstance(node, Scaled | Product):  # a product weights by its other factor's size
                weight = differentiate_operator(
                    node, name, lambda other: estimate_magnitude(getattr(node, other), path)
                )
            blocks += [
                block._replace(factors=weight**0.5 * block.factors) for block in operand_blocks
            ]
        return blocks

    return fold_kernel(kernel, scale_leaf, weight_operands, get_sub_kernels)
