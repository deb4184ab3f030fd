"""The Hamming distances between all windows of one string and all windows of another.

When two windows both advance by one letter, they lose one comparison and gain one. A step along a
diagonal of the table of all pairs therefore takes a few byte instructions, for many diagonals at
once. The second string is read cyclically, which makes all diagonals as long as the first string.
"""

import functools
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mercer.backends.arrays import Array, Index, resize_last_axis
from mercer.backends.codegen.microkernels import PANEL_BYTES
from mercer.backends.discrete.strings import PackedStrings
from mercer.backends.runtime.jit import (
    CodegenContext,
    IntrinsicDefinition,
    Signature,
    compile_variant,
    is_flag_set,
)
from mercer.backends.runtime.threads import get_stop_flag

_LANES = 64 if PANEL_BYTES > 64 else 32  # diagonals that are processed at once
_MAX_STEPS = 255  # along a diagonal, before a byte counter could overflow
#: A distance never reaches this bit, which marks a window that is not to be counted.
_INVALID_WINDOW_BIT = 128
MAX_WINDOW_LENGTH = _INVALID_WINDOW_BIT - 1


def estimate_window_cost(x_length: float, y_length: float, n_distances: int) -> float:
    """Estimate the nanoseconds to compare all k-mers of two strings, of `x_length` and `y_length`.

    `n_distances` is the number of Hamming distances, from 0, that `sum_window_pairs` counts.
    """
    return (1 + y_length / 32) * (x_length + 30) * (0.5 + 0.2 * n_distances)


def sum_window_pairs(
    X: PackedStrings, rows: Index, Y: PackedStrings, cols: Index, window_length: int, weights: Array
) -> Array:
    """Return Σ weights[d] over all pairs of windows, for each pair from X[rows] and Y[cols].

    d is the Hamming distance of two windows of `window_length` letters. Pairs with d ≥ len(weights)
    contribute nothing.
    """
    dtype = np.promote_types(X.codes.dtype, Y.codes.dtype)
    x = X.codes.astype(dtype, copy=False)
    y = Y.codes.astype(dtype, copy=False)
    weights = resize_last_axis(weights, max(len(weights) | 1, 3))  # fewer variants to compile
    return _compile_window_loop(len(weights), dtype)(
        x, X.offsets, rows, y, Y.offsets, cols, window_length, weights, get_stop_flag()
    )


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _count_diagonal_distances(
    _: object, n_distances: types.IntegerLiteral, arrays: types.Tuple, positions: types.Tuple
) -> IntrinsicDefinition:
    """In compiled code, add to histogram[d] the window pairs at distance d on `_LANES` diagonals.

    `arrays` is (x, ring, invalid_mask, histogram). `positions` is (start, n_steps, window_length,
    shift, n_lanes): the windows of x from `start` on are compared with those of the cyclic string
    `ring` from `shift` on, in the first `n_lanes` lanes.
    """

    def emit(
        context: CodegenContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> None:
        x, ring, invalid_mask, histogram = (
            context.make_array(value_type)(context, builder, value).data
            for value_type, value in zip(
                arrays, cgutils.unpack_tuple(builder, args[1]), strict=True
            )
        )
        start, n_steps, window_length, shift, n_lanes = cgutils.unpack_tuple(builder, args[2])
        x, ring, invalid_mask = (
            builder.gep(p, [i]) for p, i in [(x, start), (ring, shift), (invalid_mask, shift)]
        )
        letter_type = context.get_value_type(arrays[0].dtype)
        byte_vector, short_vector = (ir.VectorType(ir.IntType(bits), _LANES) for bits in (8, 16))
        zero = ir.Constant(byte_vector, None)
        lane_indices = ir.Constant(short_vector, list(range(_LANES)))

        def load_vector(pointer: ir.Value, offset: ir.Value, element: ir.Type) -> ir.Value:
            value_type = ir.VectorType(element, _LANES).as_pointer()
            return builder.load(
                builder.bitcast(builder.gep(pointer, [offset]), value_type), align=1
            )

        def broadcast_scalar(value: ir.Value) -> ir.Value:
            empty = ir.Constant(ir.VectorType(value.type, _LANES), None)
            zeros = ir.Constant(ir.VectorType(ir.IntType(32), _LANES), None)
            first_lane = builder.insert_element(empty, value, ir.IntType(32)(0))
            return builder.shuffle_vector(first_lane, empty, zeros)

        def compare_equal(a: ir.Value, b: ir.Value) -> ir.Value:
            return builder.zext(builder.icmp_unsigned("==", a, b), byte_vector)

        def compare_letters(offset: ir.Value) -> ir.Value:
            """Emit 1 in each lane where ``x[offset]`` equals ``ring[offset + lane]``, else 0."""
            return compare_equal(
                broadcast_scalar(builder.load(builder.gep(x, [offset]))),
                load_vector(ring, offset, letter_type),
            )

        def update_variable(
            variable: ir.Value, operation: Callable[..., ir.Value], value: ir.Value
        ) -> None:
            """Emit ``*variable = operation(*variable, value)``."""
            builder.store(operation(builder.load(variable), value), variable)

        distance = cgutils.alloca_once_value(
            builder, broadcast_scalar(builder.trunc(window_length, ir.IntType(8)))
        )
        counts = [
            cgutils.alloca_once_value(builder, zero) for _ in range(n_distances.literal_value)
        ]
        last = builder.sub(window_length, window_length.type(1))
        with cgutils.for_range(builder, last) as t:
            update_variable(distance, builder.sub, compare_letters(t.index))
        with cgutils.for_range(builder, n_steps) as t:
            update_variable(distance, builder.sub, compare_letters(builder.add(t.index, last)))
            marked = builder.or_(
                builder.load(distance), load_vector(invalid_mask, t.index, ir.IntType(8))
            )
            for d, count in enumerate(counts):
                update_variable(
                    count,
                    builder.add,
                    compare_equal(marked, ir.Constant(byte_vector, [d] * _LANES)),
                )
            update_variable(distance, builder.add, compare_letters(t.index))
        is_active = builder.icmp_unsigned(
            "<", lane_indices, broadcast_scalar(builder.trunc(n_lanes, ir.IntType(16)))
        )
        name = f"llvm.vector.reduce.add.v{_LANES}i16"
        value_type = ir.FunctionType(short_vector.element, [short_vector])
        reduce_add = cgutils.get_or_insert_function(builder.module, value_type, name)
        for d, count in enumerate(counts):
            active_counts = builder.zext(
                builder.select(is_active, builder.load(count), zero), short_vector
            )
            lane_sum = builder.zext(builder.call(reduce_add, [active_counts]), window_length.type)
            update_variable(builder.gep(histogram, [window_length.type(d)]), builder.add, lane_sum)

    return types.void(n_distances, arrays, types.UniTuple(types.intp, 5)), emit


@functools.cache
def _compile_window_loop(n_distances: int, dtype: np.dtype[np.integer]) -> Callable[..., Array]:
    """Compile the loop that sums weights[d] over all pairs of k-mers at Hamming distance d.

    `n_distances` is the number of weights, and `dtype` is the type of the character codes.
    """

    def sum_window_weights(
        X: Array,
        x_offsets: Index,
        rows: Index,
        Y: Array,
        y_offsets: Index,
        cols: Index,
        window_length: int,
        weights: Array,
        stop: Array,
    ) -> Array:
        """Return Σ weights[d] over the pairs of k-mers at Hamming distance d, for string pairs.

        `rows` and `cols` select strings from the concatenated codes `X` and `Y`. k is
        `window_length`, and `stop` is a cancellation flag.
        """
        out = np.zeros((len(rows), len(cols)))
        histogram = np.zeros(n_distances, np.intp)
        for j in range(len(cols)):
            y = Y[y_offsets[cols[j]] : y_offsets[cols[j] + 1]]
            if len(y) < window_length:
                continue
            ring_length = len(y) + _MAX_STEPS + window_length + _LANES
            position = 0
            ring = np.empty(ring_length, Y.dtype)
            invalid_mask = np.empty(ring_length, np.uint8)
            for t in range(ring_length):
                ring[t] = y[position]
                invalid_mask[t] = _INVALID_WINDOW_BIT * (position + window_length > len(y))
                position = position + 1 if position + 1 < len(y) else 0
            for i in range(len(rows)):
                end = x_offsets[rows[i] + 1] - window_length + 1
                for start in range(x_offsets[rows[i]], end, _MAX_STEPS):
                    if is_flag_set(stop):
                        return out
                    for shift in range(0, len(y), _LANES):
                        n_steps = min(_MAX_STEPS, end - start)
                        n_lanes = min(_LANES, len(y) - shift)
                        _count_diagonal_distances(
                            n_distances,
                            (X, ring, invalid_mask, histogram),
                            (start, n_steps, window_length, shift, n_lanes),
                        )
                for d in range(n_distances):
                    out[i, j] += weights[d] * histogram[d]
                    histogram[d] = 0
        return out

    return compile_variant(sum_window_weights, f"{n_distances} {dtype}")
