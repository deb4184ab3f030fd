"""Kernels of a dot product or a Euclidean distance, as matrix products on tensor cores.

Float64 samples go to a float64 product. For float32 accuracy, each value is split into two float16
halves, and three products are summed in float32. The profile is applied in registers.

A squared distance is t = s − 2 x·y with s = ‖x‖² + ‖y‖², so its error is proportional to s. A block
with an entry t < ratio · (s − offset) is recomputed from direct differences. In every other block
s ≤ t / ratio + offset, which bounds the error of the kernel's value.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from mercer.backends.arrays import Tensor
from mercer.backends.codegen.pairings import DOT, SQUARED_DISTANCE, KernelSpec
from mercer.backends.gpu import fused
from mercer.backends.runtime.device import Device

#: For each item size: the guard's ratio, and its offset in scaled units for a smooth profile.
_GUARD_LIMITS = {4: (1 / 8, 16.0), 8: (1 / 1024, 256.0)}
_MAX_SMOOTH_DERIVATIVE = 8  # times the profile's bound; a steeper profile gets the offset 0
_PROBE_DISTANCES = np.r_[0, np.geomspace(1e-9, 1e13, 300)]  # scaled and squared
_FLOAT16_EXPONENT = 14  # of the largest value, which keeps the low halves clear of subnormals


class BlockShape(NamedTuple):
    """The rows, columns and features that a program covers per step, and its launch options."""

    rows: int
    columns: int
    depth: int
    n_warps: int
    n_stages: int


#: By item size, and by whether a sample takes several steps.
BLOCK_SHAPES = {
    (4, False): BlockShape(128, 64, 64, 4, 3),
    (4, True): BlockShape(128, 128, 64, 8, 3),
    (8, False): BlockShape(64, 64, 32, 4, 2),
    (8, True): BlockShape(128, 64, 16, 8, 3),
}

# A and B have a row for each sample: its float64 values, or its high and then its low halves.
# `cols` is padded as V is, and `b_norms` is in its order. Rows that overhang repeat the last one.
# Tensor cores truncate their sums, so the two small products come first.
_KERNEL_TEMPLATE = """
@jit
def kernel(A, B, a_norms, b_norms, X, Y, weights, scalars, profile_constants, rows, cols, V,
           out, m, n, d, span):
    WIDTH: tl.constexpr = {padded_features}
    DEPTH: tl.constexpr = {depth}
    SPLIT: tl.constexpr = {is_split}
    STRIDE: tl.constexpr = 2 * WIDTH if SPLIT else WIDTH
    REAL: tl.constexpr = scalars.dtype.element_ty
    i = tl.program_id(0).to(tl.int64) * {rows} + tl.arange(0, {rows})
    first = tl.program_id(1) * (span // {columns}) * {columns}
    k = tl.arange(0, DEPTH)
    a_index = tl.load(rows + tl.minimum(i, m - 1))
    a = A + a_index[:, None] * STRIDE + k[None, :]
    factor = tl.load(scalars)
    ratio = tl.load(scalars + 1)
    offset = tl.load(scalars + 2)
    if {is_distance}:
        a_norm = tl.load(a_norms + a_index)
    if WIDTH == DEPTH:
        a_high = tl.load(a)
        if SPLIT:
            a_low = tl.load(a + WIDTH)
{start}
    for column_start in range(first, tl.minimum(first + span, n), {columns}):
        j = column_start + tl.arange(0, {columns})
        b_index = tl.load(cols + j)
        b = B + b_index[None, :] * STRIDE + k[:, None]
        t = tl.zeros(({rows}, {columns}), REAL)
        if WIDTH == DEPTH:
            b_high = tl.load(b)
            if SPLIT:
                t = tl.dot(a_high, tl.load(b + WIDTH), t)
                t = tl.dot(a_low, b_high, t)
            t = tl.dot(a_high, b_high, t, out_dtype=REAL)
        elif SPLIT:
            for c in range(0, 3 * WIDTH, DEPTH):
                a_column = tl.multiple_of(c % STRIDE, DEPTH)
                b_column = tl.multiple_of(tl.where(c < WIDTH, c + WIDTH, c % WIDTH), DEPTH)
                t = tl.dot(tl.load(a + a_column), tl.load(b + b_column), t)
        else:
            for c in range(0, WIDTH, DEPTH):
                t = tl.dot(tl.load(a + c), tl.load(b + c), t, out_dtype=REAL)
        if {is_distance}:
            s = a_norm[:, None] + tl.load(b_norms + j)[None, :]
            t = tl.abs(s + factor * t)
            if {is_guarded}:
                if tl.max((t < ratio * (s - offset)).to(tl.int32)) > 0:
                    t = tl.zeros(({rows}, {columns}), REAL)
                    for f in range(d):
                        x = tl.load(X + a_index * d + f)
                        y = tl.load(Y + b_index * d + f)
                        difference = x[:, None] - y[None, :]
                        t += tl.load(weights + f) * difference * difference
        else:
            t = factor * t
        T = tl.zeros(({rows}, {columns}), REAL) + profile(t, profile_constants)
{use}
{finish}
"""


class Variant(NamedTuple):
    """Everything that the compiled kernel depends on.

    Attributes
    ----------
    profile : str
        The traced steps of the profile.
    is_distance : bool
        Whether the pairing is a squared distance, and not a dot product.
    is_guarded : bool
        Whether blocks are checked for cancellation.
    is_split : bool
        Whether each value is split into two float16 halves.
    padded_features : int
        The number of features, rounded up to a multiple of the block's depth.
    n_vectors : int
        The number of right-hand sides, or 0 to write the tile.
    shape : BlockShape
    """

    profile: str
    is_distance: bool
    is_guarded: bool
    is_split: bool
    padded_features: int
    n_vectors: int
    shape: BlockShape


@functools.cache
def build_kernel(variant: Variant) -> fused.TritonKernel:
    """Return the Triton kernel for `variant`, which computes kernel values on tensor cores.

    It multiplies them by ``variant.n_vectors`` vectors or, if that is 0, writes them.
    """
    fields = variant._asdict() | variant.shape._asdict()
    return fused.build_kernel(_KERNEL_TEMPLATE, variant.profile, variant.n_vectors, 1, fields)


def is_applicable(spec: KernelSpec) -> bool:
    """Return whether the kernel `spec` uses a dot product or squared distance with weights ≥ 0.

    Only those reduce to a matrix product of real, scaled samples.
    """
    return spec.pairing in (DOT, SQUARED_DISTANCE) and bool(np.all(spec.weights >= 0))


class Operands:
    """Two sets of samples in the layout of the tensor-core kernel.

    Parameters
    ----------
    device : Device
    spec : KernelSpec
        One for which `is_applicable` holds.
    samples : tuple of two tensors
        The float64 samples, minus a common origin. They may be the same tensor.
    dtype : numpy.dtype
        The precision of the kernel's values.

    Attributes
    ----------
    samples, norms : tuple of two tensors
        The packed samples of each side, and their weighted squared norms.
    scalars : tensor
        The factor on a product, and the guard's ratio and offset.
    shape : BlockShape
    is_guarded : bool
        Whether any entry can cancel.
    is_finite : bool
        Whether the squared norms fit in `dtype`. If not, the operands must not be used.
    error : float
        A bound on what the float16 products add to the error of a kernel value.
    """

    def __init__(
        self,
        device: Device,
        spec: KernelSpec,
        samples: tuple[Tensor, Tensor],
        dtype: np.dtype[np.floating],
    ) -> None:
        self._device = device
        self._spec = spec
        self._is_split = dtype.itemsize == 4
        self._is_distance = spec.pairing is SQUARED_DISTANCE
        n_features = samples[0].shape[1]
        is_wide = n_features > BLOCK_SHAPES[dtype.itemsize, False].depth
        shape = BLOCK_SHAPES[dtype.itemsize, is_wide]
        depth = shape.depth if is_wide else max(16, 1 << (n_features - 1).bit_length())
        self.shape = shape._replace(depth=depth)
        self._padded_features = math.ceil(n_features / depth) * depth

        sides = list(samples[:1] if samples[0] is samples[1] else samples)
        if spec.weighted:
            sqrt_weights = device.to_tensor(np.sqrt(spec.weights))
            sides = [side * sqrt_weights for side in sides]
        norms = [(side * side).sum(1) for side in sides]
        max_norm = float(device.torch.cat(norms).max())
        self.is_finite = max_norm < np.finfo(dtype).max / 8
        multiplier = 1.0
        if self._is_split:
            multiplier = 2.0 ** (_FLOAT16_EXPONENT - max(math.frexp(math.sqrt(max_norm))[1], -40))
        packed = [self._pack_samples(side, multiplier) for side in sides]
        norms = [device.to_tensor(side_norms, dtype) for side_norms in norms]

        ratio, offset = _GUARD_LIMITS[dtype.itemsize]
        scale = 1.0 if spec.weighted else float(spec.scale)
        derivative, log_derivative = _estimate_derivative_bounds(spec, scale)
        if not derivative <= _MAX_SMOOTH_DERIVATIVE * spec.bound < math.inf:
            offset = derivative = 0.0
        max_sum = 2 * max_norm * scale
        self.is_guarded = self._is_distance and not 0 < max_sum <= offset
        # In units of 2⁻²⁴ s: 16 for the halves and the norms, and 8 for each truncated sum of 16.
        relative_error = 2.0**-24 * (16 + self._padded_features / 2)
        self.error = relative_error * (
            derivative * min(max_sum, offset) + self.is_guarded * log_derivative / ratio
        )
        factor = (-2 if self._is_distance else 1) / multiplier**2
        self.scalars = device.to_tensor(np.array([factor, ratio, offset and offset / scale]), dtype)
        self.samples = packed[0], packed[-1]
        self.norms = norms[0], norms[-1]

    def _pack_samples(self, samples: Tensor, multiplier: float) -> Tensor:
        """Pad the features of `samples`. For float32, scale by `multiplier` and split in halves."""
        padding = self._padded_features - samples.shape[1]
        if padding:
            samples = self._device.torch.nn.functional.pad(samples, (0, padding))
        if not self._is_split:
            return samples.contiguous()
        samples = samples * multiplier
        high = samples.half()
        return self._device.torch.cat([high, (samples - high).half()], 1)

    def get_variant(self, n_vectors: int) -> Variant:
        """Return the compile-time parameters for these operands and `n_vectors` vectors."""
        assert self._spec.formula is not None
        flags = self._is_distance, self.is_guarded, self._is_split
        return Variant(
            self._spec.formula.steps, *flags, self._padded_features, n_vectors, self.shape
        )


def _estimate_derivative_bounds(spec: KernelSpec, scale: float) -> tuple[float, float]:
    """Return upper estimates of |dk/dt| and |t dk/dt| for the kernel `spec`, or infinities.

    t is the squared distance times `scale`.
    """
    if not (spec.bound < math.inf and 1e-100 < scale < 1e100):
        return math.inf, math.inf
    values = spec.evaluate_profile(_PROBE_DISTANCES / scale)
    derivatives = 1.25 * np.abs(np.diff(values)) / np.diff(_PROBE_DISTANCES)
    return float(derivatives.max()), float((derivatives * _PROBE_DISTANCES[1:]).max())
