"""Tiles that combine other tiles or call a Python function. None of them compiles anything."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mercer.backends.arrays import Array, Index, Tensor
from mercer.backends.runtime.device import Device, MirroredArray, to_device
from mercer.backends.tiles.base import Tiles

_ELEMENTWISE_COST = 0.3  # nanoseconds per entry, for one pass of NumPy over a tile


class FunctionTiles(Tiles):
    """T[rows][:, cols] = function(rows, cols), at about `cost` nanoseconds per entry."""

    def __init__(self, function: Callable[[Index, Index], Array | float], cost: float) -> None:
        self.function = function
        self.entry_cost = cost

    def fill_tile(self, rows: Index, cols: Index, out: Array) -> None:
        """Write the block of the matrix at the indices `rows` and `cols` to `out`."""
        out[...] = self.function(rows, cols)


class ConstantTiles(Tiles):
    """T[i, j] = value."""

    entry_cost = _ELEMENTWISE_COST
    max_tile_entries = math.inf

    def __init__(self, value: float) -> None:
        self.value = value

    def fill_tile(self, rows: Index, cols: Index, out: Array) -> None:
        """Fill `out`, the block at the indices `rows` and `cols`, with the constant."""
        out[...] = self.value

    def compute_device_block(self, rows: Index, cols: Index) -> Tensor:
        """Return the constant as a float64 tensor of shape (len(rows), len(cols))."""
        return to_device(np.float64(self.value)).expand(len(rows), len(cols))

    def device_matmul(self, V: Tensor, rows: Index, cols: Index) -> Tensor:
        """Return T @ V for the constant T of shape (len(rows), len(cols)) and a tensor `V`."""
        return (self.value * V.sum(0)).repeat(len(rows), 1)

    def multiply_tile(self, rows: Index, cols: Index, V: Array, U: Array) -> tuple[Array, Array]:
        """Return ``V @ T.T`` and ``U @ T`` for the constant T of shape (len(rows), len(cols))."""
        row_sums, column_sums = (self.value * W.sum(axis=1, keepdims=True) for W in (V, U))
        return row_sums.repeat(len(rows), axis=1), column_sums.repeat(len(cols), axis=1)


def _find_device(operands: Sequence[Tiles]) -> Device | None:
    """Return the device of the first of `operands` that has one."""
    return next((operand.device for operand in operands if operand.device), None)


class ProductTiles(Tiles):
    """The element-wise product of `operands`, raised to `power`: T = (T₁ ∘ T₂ ∘ …)ᵖ."""

    def __init__(self, operands: Sequence[Tiles], power: int = 1) -> None:
        self.operands = operands
        self.power = power
        self.dtype = np.result_type(*(operand.dtype for operand in operands))
        self.entry_cost = sum(operand.entry_cost + _ELEMENTWISE_COST for operand in operands)
        self.is_low_precision = any(operand.is_low_precision for operand in operands)
        self.error_bound = math.inf if self.is_low_precision else 0.0
        if device := _find_device(operands):
            self.device = device
            self.max_tile_entries = device.max_tile_entries

    def compute_device_block(self, rows: Index, cols: Index) -> Tensor:
        """Return the block [rows][:, cols] of the element-wise product, as a float64 tensor."""
        return (
            math.prod(operand.compute_device_block(rows, cols) for operand in self.operands)
            ** self.power
        )

    def fill_tile(self, rows: Index, cols: Index, out: Array) -> None:
        """Write the element-wise product of the operands' blocks [rows][:, cols] to `out`.

        The product is raised to `power`.
        """
        self.operands[0].fill_tile(rows, cols, out)
        for operand in self.operands[1:]:
            out *= operand.compute_tile(rows, cols)
        if self.power > 1:
            # Exponentiation by squaring, from the second-highest bit of `power` down.
            base = out.copy()
            for bit in f"{self.power:b}"[1:]:
                out *= out
                if bit == "1":
                    out *= base

    def to_float32(self) -> Tiles:
        """Return the product of the float32 operands, or `self` if none has a float32 form."""
        converted = ProductTiles([operand.to_float32() for operand in self.operands], self.power)
        return converted if converted.is_low_precision else self


class SumTiles(Tiles):
    """The sum of `operands`: T = T₁ + T₂ + …."""

    def __init__(self, operands: Sequence[Tiles]) -> None:
        self.operands = operands
        self.dtype = np.result_type(*(operand.dtype for operand in operands))
        self.entry_cost = sum(operand.entry_cost for operand in operands)
        self.error_bound = sum(operand.error_bound for operand in operands)
        self.is_low_precision = any(operand.is_low_precision for operand in operands)
        self.max_tile_entries = min(operand.max_tile_entries for operand in operands)
        self.device = _find_device(operands)

    def compute_device_block(self, rows: Index, cols: Index) -> Tensor:
        """Return the sum of the operands' blocks [rows][:, cols], as a float64 tensor."""
        return sum(operand.compute_device_block(rows, cols) for operand in self.operands)

    def device_matmul(self, V: Tensor, rows: Index, cols: Index) -> Tensor:
        """Return T[rows][:, cols] @ V for the sum T of the operands and a tensor `V`."""
        return sum(operand.device_matmul(V, rows, cols) for operand in self.operands)

    def fill_tile(self, rows: Index, cols: Index, out: Array) -> None:
        """Write the sum of the operands' blocks [rows][:, cols] to `out`."""
        self.operands[0].fill_tile(rows, cols, out)
        for operand in self.operands[1:]:
            out += operand.compute_tile(rows, cols)

    def multiply_tile(self, rows: Index, cols: Index, V: Array, U: Array) -> tuple[Array, Array]:
        """Return ``V @ T.T`` and ``U @ T`` for T = Σ operand[rows][:, cols]."""
        row_sums, column_sums = zip(
            *(operand.multiply_tile(rows, cols, V, U) for operand in self.operands), strict=True
        )
        return np.sum(row_sums, axis=0), np.sum(column_sums, axis=0)

    def to_float32(self) -> Tiles:
        """Return the sum of the float32 operands, or `self` if none has a float32 form."""
        converted = SumTiles([operand.to_float32() for operand in self.operands])
        return converted if converted.is_low_precision else self


class ScaledTiles(Tiles):
    """T[i, j] = row_scales[i] · inner[i, j] · column_scales[j]."""

    def __init__(self, inner: Tiles, row_scales: Array, column_scales: Array) -> None:
        self.inner = inner
        self.row_scales = row_scales
        self.column_scales = column_scales
        self._mirrored_row_scales = MirroredArray(row_scales)
        self._mirrored_column_scales = MirroredArray(column_scales)
        self.dtype = inner.dtype
        self.entry_cost = inner.entry_cost
        self.max_tile_entries = inner.max_tile_entries
        self.device = inner.device
        self.is_low_precision = inner.is_low_precision
        if inner.is_low_precision:
            self.error_bound = inner.error_bound * max(
                float(row_scales.max() * column_scales.max()), 1e-300
            )

    def compute_device_block(self, rows: Index, cols: Index) -> Tensor:
        """Return the block [rows][:, cols] of the scaled matrix, as a float64 tensor."""
        T = self.inner.compute_device_block(rows, cols)
        return (
            T
            * to_device(self._mirrored_row_scales.take(rows))[:, None]
            * to_device(self._mirrored_column_scales.take(cols))
        )

    def device_matmul(self, V: Tensor, rows: Index, cols: Index) -> Tensor:
        """Return T[rows][:, cols] @ V for the scaled matrix T and a two-dimensional tensor `V`."""
        V = V * to_device(self._mirrored_column_scales.take(cols))[:, None]
        return (
            self.inner.device_matmul(V, rows, cols)
            * to_device(self._mirrored_row_scales.take(rows))[:, None]
        )

    def fill_tile(self, rows: Index, cols: Index, out: Array) -> None:
        """Write the block [rows][:, cols] of `inner`, times its row and column scales, to `out`."""
        self.inner.fill_tile(rows, cols, out)
        out *= self.row_scales[rows, None].astype(out.dtype)
        out *= self.column_scales[cols].astype(out.dtype)

    def multiply_tile(self, rows: Index, cols: Index, V: Array, U: Array) -> tuple[Array, Array]:
        """Return ``V @ T.T`` and ``U @ T`` for the scaled block T at `rows` and `cols`."""
        row_scales = self.row_scales[rows]
        column_scales = self.column_scales[cols]
        row_sums, column_sums = self.inner.multiply_tile(
            rows, cols, V * column_scales, U * row_scales
        )
        return row_sums * row_scales, column_sums * column_scales

    def to_float32(self) -> Tiles:
        """Return the scaled matrix in float32, or `self` if `inner` has no float32 form."""
        converted = ScaledTiles(self.inner.to_float32(), self.row_scales, self.column_scales)
        return converted if converted.is_low_precision else self
