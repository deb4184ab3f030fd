"""The coordinates in which a kernel is learned: their start, their prior and their step sizes.

The log of each weight is a sum of blocks, from those that the whole kernel shares to those of one
segment of one warp. Few rows then move only the shared blocks, and many rows move them all.
"""

from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Array
from mercer.kernels.table.encoding import Encoding
from mercer.kernels.table.formula import (
    ADDITIVE,
    DOT_PRODUCT,
    LAPLACIAN,
    SMOOTH,
    EncodedRows,
    FormulaWeights,
    TableFormula,
)
from mercer.kernels.table.knots import N_SEGMENTS, Warps
from mercer.learned_kernel.problem import Covariance, RidgeProblem
from mercer.learned_kernel.screening import estimate_noise_probabilities

MIN_NOISE = 1e-4
_MAX_ROTATED_NUMBERS = 128
# The row counts between which the priors of the sub-kernels and the rotation are widened. Fewer
# rows would overfit. On more, all priors count for so little that a kernel would suit only a batch.
_WIDE_PRIOR_ROWS = 2000, 6500
_MAX_SEGMENT_RATIO = 5  # of a warp's segment at the start, to all but the two widest together
_NOISE_FEATURE_SHIFT = 3.0  # how much lower the log scale of a useless feature starts
_NOISE_FEATURE_PENALTY = 2.0  # the derivative of its negative log prior
_DAMPED_TAIL_FACTOR = 1 / 3  # on a warp's slope beyond its knots: about the growth of a power law
_INITIAL_LOG_AMPLITUDES = np.array([-1, -3, -3, -1.3, -2])
_INITIAL_LOG_NOISE = -1.5


class _ParameterBlock(NamedTuple):
    """Some coordinates: their shape, the deviation of their Gaussian prior, and their step size."""

    shape: tuple[int, ...]
    prior_std: Array | float
    rate_factor: Array | float


class KernelParameters:
    """The map from a flat vector θ, which starts at 0, to a `Covariance`.

    A feature is a number, a category, an octave of a vector's components, or a bag. Its log scale
    in a sub-kernel is the sum of the blocks "bandwidth", "feature" and "sub_kernel". The log slope
    of a warp adds "ranks", a step from values toward ranks; "curve", three smooth curves; and
    "shape" and "segment", for each segment.

    Parameters
    ----------
    encoding : Encoding
    problem : RidgeProblem
        The rows from which the start and the prior are taken.
    tail_damping : ndarray of shape (n_numbers,) or float, default=0.0
        See `compute_tail_damping`.
    """

    def __init__(
        self, encoding: Encoding, problem: RidgeProblem, tail_damping: Array | float = 0.0
    ) -> None:
        n = len(problem)
        n_numbers = len(encoding.numbers)
        n_categories = len(encoding.categories)
        octaves = [
            100 * j + np.log2(np.maximum(np.arange(projection.axes.shape[1]), 1)).astype(int)
            for j, projection in enumerate(encoding.projections)
        ]
        groups, self._octave = np.unique(np.concatenate([[], *octaves]), return_inverse=True)
        self._feature_offsets = np.cumsum([n_numbers, n_categories, len(groups)])
        n_features = self._feature_offsets[-1] + len(encoding.bags)
        n_rotated = n_numbers * (1 < n_numbers <= _MAX_ROTATED_NUMBERS)
        # A feature that is probably useless starts small. A few dozen rows cannot tell.
        self._noise_priors = np.zeros(n_features)
        probabilities = estimate_noise_probabilities(problem.rows, problem.Y)
        self._noise_priors[: n_numbers + n_categories] = probabilities**2 / (1 + (60 / n) ** 2)
        widening = 1 / (1 + (_WIDE_PRIOR_ROWS[0] / n) ** 3) / (1 + (n / _WIDE_PRIOR_ROWS[1]) ** 4)
        sub_kernel_std = 0.8 + 1.2 * widening
        # Useless columns do not narrow the prior of the rotation among the others.
        usefulness = 1 - self._noise_priors[:n_rotated]
        rotation_scales = np.maximum(np.outer(usefulness, usefulness), 0.05)
        rotation_scales /= max(usefulness.sum(), 2) ** 0.5
        rotation_std = 0.3 * (1 + 2 * widening) * rotation_scales
        link_size = 0 if problem.labels is None else 1 + problem.Y.shape[1]
        self.blocks = {
            "bandwidth": _ParameterBlock((4, 1), 3.0, 1.0),
            "feature": _ParameterBlock((n_features,), 1.0, 1.0),
            "sub_kernel": _ParameterBlock(
                (4, n_features), 0.7 * sub_kernel_std, 0.35 + 0.35 * sub_kernel_std
            ),
            "ranks": _ParameterBlock((4, 1, 1), 0.7, 0.5),
            "curve": _ParameterBlock((n_numbers, 3), 0.5, 0.5),
            "shape": _ParameterBlock((n_numbers, N_SEGMENTS), 0.3, 0.7),
            "segment": _ParameterBlock((4, n_numbers, N_SEGMENTS), 0.3, 0.7),
            "rotation": _ParameterBlock(
                (n_rotated, n_rotated), rotation_std, 0.5 * rotation_scales
            ),
            "amplitudes": _ParameterBlock((5,), 2.0, 1.0),
            "noise": _ParameterBlock((1,), 3.0, 1.0),
            "link": _ParameterBlock((link_size,), 3.0, 0.3),
        }
        ends = np.cumsum([int(np.prod(block.shape)) for block in self.blocks.values()]).tolist()
        self._slices = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
        self.size = ends[-1]
        self._precisions, self.rate_factors = np.empty((2, self.size))
        for name, block in self.blocks.items():
            self.split(self._precisions)[name][...] = block.prior_std**-2.0
            self.split(self.rate_factors)[name][...] = block.rate_factor
        self.warp_anchors = encoding.warp_anchors.copy()
        self.warp_anchors[:, 1:3] *= np.reshape(_DAMPED_TAIL_FACTOR**tail_damping, (-1, 1))
        self._initialize_warps(encoding, problem.rows)
        self._log_scales = -_NOISE_FEATURE_SHIFT * self._noise_priors
        # The letters of a sequence, and their counts, are many, so each starts small.
        columns = np.r_[
            [number.column for number in encoding.numbers],
            [category.column for category in encoding.categories],
        ]
        for bag in encoding.bags:
            if bag.bag_type != "sparse":
                indices = np.flatnonzero(columns == bag.column)
                self._log_scales[indices] -= 0.75 * np.log(max(len(indices), 1))
        count = max(np.exp(self._log_scales[: n_numbers + n_categories]).sum() + len(octaves), 1)
        widths = [0.5 / count, 0.5 / count**0.5, 0.1 / count, 0.3 / count**0.5]
        self._log_bandwidths = np.log(widths)[:, None]

    def _initialize_warps(self, encoding: Encoding, rows: EncodedRows) -> None:
        """Set the initial warp (monotone, piecewise linear map) of each number from `rows`.

        A warp starts halfway between the number's values and its ranks, or at its values in the dot
        product sub-kernel.
        """
        widths, masses = np.zeros((2, len(encoding.numbers), N_SEGMENTS))
        for index, number in enumerate(encoding.numbers):
            positions = rows.positions[:, index]
            gaps = np.diff(number.knots)
            count = len(gaps)
            if count > 5:  # an extreme value at either end must not flatten the rest
                gaps = np.minimum(gaps, _MAX_SEGMENT_RATIO * np.sort(gaps)[:-2].sum())
            widths[index, :count] = gaps / gaps.sum()
            # A row counts for the segments on both sides of its nearest knot.
            nearest = np.clip(positions + 0.499, 0, count).astype(int)
            counts = np.bincount(nearest, minlength=count + 1)
            mass = np.sqrt(np.minimum(counts, len(positions) / N_SEGMENTS))
            masses[index, :count] = mass[1:] + mass[:-1] + 1
        self._is_used = widths > 0

        def standardize_increments(increments: Array) -> Array:
            """Return the log of the warps' segment `increments`, scaled to unit output variance."""
            Z = Warps(self.warp_anchors, increments)(rows.positions)
            std = np.maximum(Z.std(0), 0.1 * increments.sum(1))
            return np.log(np.where(self._is_used, increments / std[:, None], 1))

        values = standardize_increments(widths)
        ranks = standardize_increments(masses)
        halfway = standardize_increments(np.exp((values + ranks) / 2) * self._is_used)
        self._log_increments = np.array([halfway, halfway, halfway, values])
        self._to_ranks = np.clip(ranks - values, -3, 3)
        centers = 2 * (masses.cumsum(1) - masses / 2) / masses.sum(1, keepdims=True) - 1
        self._curves = np.stack([self._to_ranks, 1.5 * centers, 2 * centers**2 - 0.7], 1)

    def split(self, theta: Array) -> dict[str, Array]:
        """Return a view of each named block of the flat vector `theta`, in the block's shape."""
        pairs = zip(self.blocks.items(), self._slices, strict=True)
        return {name: theta[span].reshape(block.shape) for (name, block), span in pairs}

    def build_covariance(self, theta: Array) -> Covariance:
        """Return the kernel and the noise variance at `theta`."""
        blocks = self.split(theta)
        scales = (
            self._log_bandwidths
            + blocks["bandwidth"]
            + self._log_scales
            + blocks["feature"]
            + blocks["sub_kernel"]
        )
        numbers, categories, vectors, bags = np.split(scales, self._feature_offsets, axis=1)
        shapes = np.einsum("fb,fbk->fk", blocks["curve"], self._curves) + blocks["shape"]
        log_increments = (
            self._log_increments + numbers[:, :, None] + blocks["ranks"] * self._to_ranks
        )
        weights = FormulaWeights(
            np.exp(log_increments + shapes + blocks["segment"]) * self._is_used,
            np.exp(categories[:3] * [[1], [2], [1]]) * 1.5,
            np.exp(vectors[[SMOOTH, DOT_PRODUCT]])[:, self._octave],
            np.exp(2 * bags[DOT_PRODUCT] + 2),
            np.exp(blocks["amplitudes"] + _INITIAL_LOG_AMPLITUDES),
            np.eye(len(blocks["rotation"])) + blocks["rotation"],
        )
        noise = float(np.exp(blocks["noise"][0] + _INITIAL_LOG_NOISE)) + MIN_NOISE
        return Covariance(TableFormula(weights, self.warp_anchors), noise)

    def compute_gradient(self, weights: FormulaWeights, noise: float, link: Array) -> Array:
        """Return the gradient in θ, by the chain rule through `build_covariance`.

        `weights`, `noise` and `link` are the gradients in the kernel's log weights, in the log
        noise variance and in the parameters of the map to logits.
        """
        out = np.zeros(self.size)
        gradients = self.split(out)
        increments = weights.warp_increments
        numbers, categories, vectors, bags = np.split(
            gradients["sub_kernel"], self._feature_offsets, axis=1
        )
        numbers[...] = increments.sum(2)
        categories[[LAPLACIAN, SMOOTH, ADDITIVE]] = weights.mismatch_costs * [[1], [2], [1]]
        vectors[[SMOOTH, DOT_PRODUCT]] = [
            np.bincount(self._octave, row) for row in weights.vector_scales
        ]
        bags[DOT_PRODUCT] = 2 * weights.bag_weights
        gradients["bandwidth"][:, 0] = gradients["sub_kernel"].sum(1)
        gradients["feature"][...] = gradients["sub_kernel"].sum(0)
        gradients["ranks"][:, 0, 0] = (increments * self._to_ranks).sum((1, 2))
        gradients["segment"][...] = increments
        gradients["shape"][...] = increments.sum(0)
        gradients["curve"][...] = np.einsum("fk,fbk->fb", gradients["shape"], self._curves)
        gradients["rotation"][...] = weights.rotation
        gradients["amplitudes"][...] = weights.amplitudes
        gradients["noise"][0] = noise
        gradients["link"][...] = link
        return out

    def compute_prior_gradient(self, theta: Array) -> Array:
        """Return the gradient of −log prior(θ)."""
        out = self._precisions * theta
        blocks = self.split(theta)
        gradients = self.split(out)
        # Both priors have a heavy tail, so that a feature can vanish and a few columns can add up.
        useful = np.where(
            blocks["feature"] < 0,
            blocks["feature"] / (1 + blocks["feature"] ** 2),
            blocks["feature"],
        )
        gradients["feature"][...] = useful + self._noise_priors * (_NOISE_FEATURE_PENALTY - useful)
        gradients["rotation"] /= 1 + gradients["rotation"] * blocks["rotation"]
        return np.asarray(out)
