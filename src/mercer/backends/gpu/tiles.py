"""Tiles of a vector kernel on dense samples that lie on a device.

Values come from the first of these that applies and passes its first-use check: the tensor-core
kernel, the Triton kernel of direct differences, and PyTorch's own operations.
"""

import functools
import math
from collections.abc import Callable, Hashable
from contextlib import nullcontext

import numpy as np

from mercer.backends.arrays import Array, Index, Tensor
from mercer.backends.codegen.pairings import KernelSpec
from mercer.backends.gpu import fused, tensor_cores
from mercer.backends.runtime.device import copy_to_host, get_current_device, to_numpy
from mercer.backends.tiles.dense import DenseTiles
from mercer.backends.tiles.distance_expansion import estimate_medians

_PROGRAMS_PER_LAUNCH = 2048  # blocks of work in a launch, enough to fill any GPU
_MAX_LAUNCH_WORK = 2e12  # entries times (16 + features) in one launch, which Ctrl-C waits for
_MIN_LAUNCH_ROWS = 1024
_CHECK_SHAPE = 150, 290  # of the tile of a first-use check: several blocks, and an overhang

#: Maps (rows, cols, packed V, is_transposed) to the tile's product with V, or for None to the tile.
type Evaluator = Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]


def build_dense_tiles(spec: KernelSpec, X: Array, Y: Array) -> DenseTiles:
    """Return the matrix k(X, Y) of the kernel `spec` as lazily evaluated blocks.

    They are computed on the current device, if there is one and the kernel's formula is traced.
    """
    return (DeviceTiles if get_current_device() and spec.formula else DenseTiles)(spec, X, Y)


class DeviceTiles(DenseTiles):
    """k(X, Y) for samples that go to the device once. Indices may be arrays or tensors.

    Parameters
    ----------
    spec : KernelSpec
    X, Y : ndarray
    exact : DeviceTiles, optional
        Float64 tiles of the same samples. If given, these tiles are their float32 counterpart.
    """

    def __init__(
        self, spec: KernelSpec, X: Array, Y: Array, exact: DeviceTiles | None = None
    ) -> None:
        super().__init__(spec, X, Y)
        device = self.device = exact.device if exact else get_current_device()
        assert device is not None
        assert spec.formula is not None
        self._device = device
        self._profile = spec.formula.steps
        self._term, *constants = spec.term.split("|")
        # Holding `exact` would make a reference cycle, and delay the release of GPU memory.
        self._is_converted = exact is not None
        if exact:
            self._uploaded_samples = exact._uploaded_samples  # noqa: SLF001
            self.dtype = np.dtype(np.float32)
            self.is_low_precision = True
            self.entry_cost /= 2
        self._host_parameters = (
            np.full(X.shape[1], spec.weights),
            np.array([*map(float, constants), 0]),
            np.r_[spec.formula.constants, 0],
        )

    @functools.cached_property
    def _parameters(self) -> list[Tensor]:
        """The feature weights, and the constants of the term's and the profile's formulas."""
        return [self._device.to_tensor(values, self.dtype) for values in self._host_parameters]

    @functools.cached_property
    def _uploaded_samples(self) -> tuple[Tensor, Tensor]:
        """`X` and `Y` on the device, in their own dtype."""
        X = self._device.to_tensor(self.X, self.X.dtype).contiguous()
        return X, X if self.Y is self.X else self._device.to_tensor(
            self.Y, self.X.dtype
        ).contiguous()

    def _map_sides(
        self, function: Callable[[Tensor], Tensor], sides: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Apply `function` to both tensors in `sides`, only once if they are the same tensor."""
        first = function(sides[0])
        return first, first if sides[1] is sides[0] else function(sides[1])

    def _center_samples(self) -> tuple[Tensor, Tensor]:
        """Return `X` and `Y` on the device, minus Y's medians if the kernel uses a distance."""
        if not self.spec.pairing.power:
            return self._uploaded_samples
        origin = self._device.to_tensor(estimate_medians(self.Y))
        return self._map_sides(lambda side: side - origin, self._uploaded_samples)

    @functools.cached_property
    def _samples(self) -> tuple[Tensor, Tensor]:
        """The samples from which direct differences are taken, in `dtype`."""
        if not self._is_converted:
            return self._uploaded_samples
        return self._map_sides(lambda side: side.float(), self._center_samples())

    @functools.cached_property
    def _operands(self) -> tensor_cores.Operands | None:
        """The samples for the tensor-core kernel, or None if that kernel does not apply."""
        # Samples that were given in float32 have no error bound to widen, so they stay direct.
        is_applicable = self.X.dtype == np.float64 and tensor_cores.is_applicable(self.spec)
        if not (
            is_applicable and self._is_fused() and fused.has_tensor_cores(self._device.torch_device)
        ):
            return None
        operands = tensor_cores.Operands(
            self._device, self.spec, self._center_samples(), self.dtype
        )
        return operands if operands.is_finite else None

    def _is_fused(self) -> bool:
        """Return whether Triton kernels can run on this device."""
        return self._device.is_gpu and fused.supports_triton(self._device.torch_device)

    def _convert_to_float32(self, scale: Array) -> tuple[DenseTiles, float]:
        """Return this matrix in float32, and the largest Σₖ scaleₖ xₖ² of a centered sample x."""
        weights = self._device.to_tensor(scale)
        norms = self._map_sides(lambda side: (side * side) @ weights, self._center_samples())
        max_norm = float(self._device.torch.cat(norms).max())
        return DeviceTiles(self.spec, self.X, self.Y, self), max_norm

    def bound_summation_error(self) -> float:
        """Return a bound on what float32 sums and float16 products add to an entry's error."""
        error = 2.0**-24 * math.sqrt(self.X.shape[1]) * self.spec.bound
        return error + self._operands.error if self._operands and error < math.inf else error

    def fill_tile(self, rows: Index, cols: Index, out: Array) -> None:
        """Compute k(X[rows], Y[cols]) on the device, and copy it to the host array `out`."""
        row_index, column_index = self._device.to_index_tensors(rows, cols)
        for strip in self._device.split_into_strips(*out.shape):
            copy_to_host(self._evaluate_tile(row_index[strip], column_index), out[strip])

    def compute_block(
        self, rows: Index, cols: Index, out: Array | None = None, symmetric: bool = False
    ) -> Array:
        """Return k(X[rows], Y[cols]) on the host, in `out` if given. `symmetric` is ignored."""
        out = np.empty((len(rows), len(cols)), self.dtype) if out is None else out
        self.fill_tile(rows, cols, out)
        return self._check_finite(out)

    def compute_device_block(self, rows: Index, cols: Index) -> Tensor:
        """Return k(X[rows], Y[cols]) as a float64 tensor. The indices may be tensors."""
        return self._evaluate_tile(*self._device.to_index_tensors(rows, cols)).double()

    def matmul(self, V: Array, rows: Index, cols: Index, symmetric: bool = False) -> Array:
        """Return k(X[rows], Y[cols]) @ V in float64, in the array type of `V`.

        The product runs on the device, where `symmetric` has no effect.
        """
        if isinstance(V, np.ndarray):
            return to_numpy(super().matmul(self._device.to_tensor(V), rows, cols))
        return super().matmul(V, rows, cols)

    def multiply_tile(self, rows: Index, cols: Index, V: Array, U: Array) -> tuple[Array, Array]:
        """Return ``V @ T.T`` and ``U @ T`` for T = k(X[rows], Y[cols]), as NumPy arrays."""
        if max(len(V), len(U)) > fused.MAX_VECTORS or not self._is_fused():
            return self._multiply_strips(rows, cols, V, U)
        row_sums = np.zeros((0, len(rows)))
        column_sums = np.zeros((0, len(cols)))
        if len(V):
            row_sums = to_numpy(self.device_matmul(self._device.to_tensor(V.T), rows, cols)).T
        if len(U):
            column_sums = to_numpy(
                self._multiply_fused(self._device.to_tensor(U.T), cols, rows, True)
            ).T
        return row_sums, column_sums

    def device_matmul(self, V: Tensor, rows: Index, cols: Index) -> Tensor:
        """Return k(X[rows], Y[cols]) @ V for a two-dimensional tensor `V`."""
        if V.shape[1] > fused.MAX_VECTORS or not self._is_fused():
            return super().device_matmul(V, rows, cols)
        return self._multiply_fused(V, rows, cols, False)

    def _multiply_fused(self, V: Tensor, rows: Index, cols: Index, is_transposed: bool) -> Tensor:
        """Return k(X[rows], Y[cols]) @ V without storing k. `is_transposed` swaps X and Y."""
        n_vectors = V.shape[1]
        if not (n_vectors and len(rows) and len(cols)):
            return self._device.zeros((len(rows), n_vectors))
        V = self._pack_vectors(V)
        evaluate = self._get_evaluator(len(V))
        row_index, column_index = self._device.to_index_tensors(rows, cols)
        step = max(_MIN_LAUNCH_ROWS, int(_MAX_LAUNCH_WORK / (len(cols) * (16 + self.X.shape[1]))))
        results = []
        for start in range(0, len(rows), step):
            if start:
                self._device.synchronize()
            results.append(
                evaluate(row_index[start : start + step], column_index, V, is_transposed)
            )
        return (results[0] if len(results) == 1 else self._device.torch.cat(results))[:, :n_vectors]

    def _pack_vectors(self, V: Tensor) -> Tensor:
        """Return Vᵀ, padded. Its height is a power of two, so that few variants are compiled."""
        n, n_vectors = V.shape
        shape = 1 << (n_vectors - 1).bit_length(), n + -n % fused.PADDING
        packed = self._device.zeros(shape, self.dtype)
        packed[:n_vectors, :n] = V.T
        return packed

    def _evaluate_tile(self, rows: Tensor, cols: Tensor) -> Tensor:
        """Return k(X[rows], Y[cols]) as a tensor of `dtype`."""
        if not (len(rows) and len(cols)):
            return self._device.zeros((len(rows), len(cols)), self.dtype)
        return self._get_evaluator(0)(rows, cols, None, False)

    def _get_evaluator(self, n_vectors: int) -> Evaluator:
        """Return the fastest implementation that agrees with float64 at its first use.

        It multiplies a kernel block by `n_vectors` vectors or, if that is 0, returns the block.
        """
        candidates: list[tuple[Hashable, Evaluator]] = []
        if self._operands:
            candidates.append((self._operands.get_variant(n_vectors), self._run_tensor_cores))
        if self._is_fused():
            candidates.append(
                ((self._term, self._profile, n_vectors, self.dtype), self._run_direct)
            )
        for variant, evaluate in candidates:
            compare = functools.partial(self._compare_with_float64, evaluate, n_vectors)
            if fused.verify_variant((variant, self._device.torch_device), compare):
                return evaluate
        return self._run_eager

    def _compare_with_float64(self, evaluate: Evaluator, n_vectors: int) -> bool:
        """Raise ArithmeticError if `evaluate` differs from float64 on a small kernel block.

        The block is multiplied by `n_vectors` random vectors, unless that is 0. Return False if it
        overflows, so that nothing could be compared, and True otherwise.
        """
        put = self._device.to_tensor
        rng = np.random.default_rng(0)
        rows = put(rng.integers(len(self.X), size=_CHECK_SHAPE[0]), np.int64)
        cols = put(rng.integers(len(self.Y), size=_CHECK_SHAPE[1]), np.int64)
        X, Y = self._uploaded_samples
        parameters = [put(values) for values in self._host_parameters]
        expected = self._compute_eager(put(X[rows]), put(Y[cols]), parameters)
        magnitude = float(expected.abs().max())
        if not magnitude < math.sqrt(np.finfo(self.dtype).max):
            return False
        tolerance = (1e-3 if self.is_low_precision else 1e-9) * magnitude + 1e-30
        if 0 < self.error_bound < math.inf:
            tolerance = self.error_bound
        V = None
        if n_vectors:
            V = put(rng.random((len(cols), n_vectors)) / len(cols), self.dtype)
            expected = expected @ V.double()
            V = self._pack_vectors(V)
        error = float((evaluate(rows, cols, V, False) - expected).abs().max())
        if not error <= tolerance:
            raise ArithmeticError(
                f"the result differs from float64 by {error:.1e}; the tolerance is {tolerance:.1e}"
            )
        return True

    def _compute_eager(self, A: Tensor, B: Tensor, parameters: list[Tensor]) -> Tensor:
        """Compute k(A, B) with PyTorch's own operations, for the kernel's `parameters`."""
        weights, term_constants, profile_constants = parameters
        A = A.T.contiguous()
        B = B.T.contiguous()
        T = A.new_zeros((A.shape[1], B.shape[1]))
        term = fused.build_eager_function(self._term, "xyw")
        for k in self._device.split_into_strips(len(A), T.numel()):
            T += term(A[k, :, None], B[k, None, :], weights[k, None, None], term_constants).sum(0)
        return T.copy_(fused.build_eager_function(self._profile, "t")(T, profile_constants))

    def _run_eager(self, rows: Tensor, cols: Tensor, V: Tensor, is_transposed: bool) -> Tensor:
        """Return T = k(X[rows], Y[cols]), or T Vᵀ unless `V` is None, by PyTorch's operations.

        `V` has a zero-padded vector in each row. `is_transposed` swaps X and Y.
        """
        X, Y = self._samples[:: -1 if is_transposed else 1]
        if V is None:
            return self._compute_eager(X[rows], Y[cols], self._parameters)
        B = Y[cols]
        V = V[:, : len(cols)].T
        results = [
            self._compute_eager(X[rows[strip]], B, self._parameters).double() @ V.double()
            for strip in self._device.split_into_strips(len(rows), len(cols))
        ]
        return self._device.torch.cat(results)

    def _run_direct(self, rows: Tensor, cols: Tensor, V: Tensor, is_transposed: bool) -> Tensor:
        """Return T = k(X[rows], Y[cols]), or T Vᵀ unless `V` is None, by Triton's feature loop.

        `V` has a zero-padded vector in each row. `is_transposed` swaps X and Y.
        """
        X, Y = self._samples[:: -1 if is_transposed else 1]
        sides = [X[rows].T.contiguous(), Y[cols].T.contiguous()]
        if V is None:  # the kernel writes its tile transposed
            sides.reverse()
        kernel = fused.build_direct_kernel(self._term, self._profile, 0 if V is None else len(V))
        sizes = sides[0].shape[1], sides[1].shape[1]
        arguments = *sides, *self._parameters
        return self._launch_kernel(
            kernel, arguments, V, sizes, (fused.BLOCK_ROWS, fused.BLOCK_COLUMNS), rows, cols
        )

    def _run_tensor_cores(
        self, rows: Tensor, cols: Tensor, V: Tensor, is_transposed: bool
    ) -> Tensor:
        """Return T = k(X[rows], Y[cols]), or T Vᵀ unless `V` is None, on tensor cores.

        `V` has a zero-padded vector in each row. `is_transposed` swaps X and Y.
        """
        operands = self._operands
        assert operands is not None
        order = -1 if is_transposed else 1
        weights, _, profile_constants = self._parameters
        samples = self._samples[::order] if operands.is_guarded else (weights, weights)
        row_norms, column_norms = operands.norms[::order]
        padded_cols = self._device.torch.nn.functional.pad(cols, (0, -len(cols) % fused.PADDING))
        arguments = (
            *operands.samples[::order],
            row_norms,
            column_norms[padded_cols],
            *samples,
            weights,
            operands.scalars,
            profile_constants,
            rows,
            padded_cols,
        )
        kernel = tensor_cores.build_kernel(operands.get_variant(0 if V is None else len(V)))
        shape = operands.shape
        options = {"num_warps": shape.n_warps, "num_stages": shape.n_stages}
        sizes = len(rows), len(cols)
        return self._launch_kernel(kernel, arguments, V, sizes, shape[:2], rows, cols, **options)

    def _launch_kernel(
        self,
        kernel: fused.TritonKernel,
        arguments: tuple[Tensor, ...],
        V: Tensor,
        sizes: tuple[int, int],
        block_shape: tuple[int, int],
        rows: Tensor,
        cols: Tensor,
        **options: int,
    ) -> Tensor:
        """Launch `kernel`, and return T = k(X[rows], Y[cols]), or T Vᵀ unless `V` is None.

        `arguments` are the kernel's leading arguments, `sizes` its numbers of rows and columns,
        `block_shape` those of one step, and `options` Triton's launch options. The columns are
        split among programs too, so that a T of few rows fills the GPU.
        """
        m, n = sizes
        n_row_blocks = math.ceil(m / block_shape[0])
        n_column_blocks = math.ceil(n / block_shape[1])
        span = (
            math.ceil(n_column_blocks / math.ceil(_PROGRAMS_PER_LAUNCH / n_row_blocks))
            * block_shape[1]
        )
        grid = n_row_blocks, math.ceil(n / span)
        if V is None:
            out = self._device.empty((len(rows), len(cols)), self.dtype)
        else:
            out = self._device.empty((grid[1], m, len(V)))
        arguments = *arguments, out if V is None else V, out, m, n, self.X.shape[1], span
        with self._device.torch.cuda.device(out.device) if out.is_cuda else nullcontext():
            fused.launch_kernel(kernel, grid, arguments, **options)
        return out if V is None else out.sum(0)
