"""Transposition in SIMD registers, which takes half the time of an element-wise copy."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mercer.backends.runtime.jit import CodegenContext, IntrinsicDefinition, Signature

TRANSPOSE_SIZE = 8  # rows and columns that are transposed at once


def _transpose_square(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Transpose the square matrix whose rows are `vectors`.

    Each of the log₂(size) rounds interleaves vector i with vector i + size / 2.
    """
    half = TRANSPOSE_SIZE // 2
    mask_type = ir.VectorType(ir.IntType(32), TRANSPOSE_SIZE)
    masks = [
        ir.Constant(
            mask_type, [start + k // 2 + TRANSPOSE_SIZE * (k % 2) for k in range(TRANSPOSE_SIZE)]
        )
        for start in (0, half)
    ]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in masks]
    return vectors


@intrinsic  # type: ignore[untyped-decorator]
def transpose_rows(
    _: object,
    B: types.Array,
    index: types.Array,
    first: types.Integer,
    out: types.Array,
    out_offset: types.Integer,
) -> IntrinsicDefinition:
    """In compiled code, write ``B[index[first : first + TRANSPOSE_SIZE]].T`` to `out`.

    Writing starts at the flat index `out_offset`. Both matrices are C-ordered, and `B` has at least
    `TRANSPOSE_SIZE` columns. Positions past the end of `index` repeat its last entry.
    """

    def emit(
        context: CodegenContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]
    ) -> None:
        source, rows, target = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 1, 3)
        )
        int_type = args[2].type
        vector_type = ir.VectorType(source.data.type.pointee, TRANSPOSE_SIZE)
        n_features, stride = (builder.extract_value(matrix.shape, 1) for matrix in (source, target))

        def emit_minimum(a: ir.Value, b: ir.Value) -> ir.Value:
            return builder.select(builder.icmp_signed("<", a, b), a, b)

        def get_vector_pointer(
            matrix: cgutils.Structure, start: ir.Value, offset: ir.Value
        ) -> ir.Value:
            pointer = builder.gep(matrix.data, [builder.add(start, offset)])
            return builder.bitcast(pointer, vector_type.as_pointer())

        last = builder.sub(rows.nitems, int_type(1))
        row_offsets = []
        for r in range(TRANSPOSE_SIZE):
            position = emit_minimum(builder.add(args[2], int_type(r)), last)
            row = cgutils.get_item_pointer(context, builder, index, rows, [position])
            row_offsets.append(builder.mul(builder.load(row), n_features))
        step = int_type(TRANSPOSE_SIZE)
        with cgutils.for_range_slice(builder, int_type(0), n_features, step) as (column, _):
            # The last square may overlap.
            column = emit_minimum(column, builder.sub(n_features, step))
            vectors = [
                builder.load(get_vector_pointer(source, start, column), align=4)
                for start in row_offsets
            ]
            for k, values in enumerate(_transpose_square(builder, vectors)):
                offset = builder.mul(builder.add(column, int_type(k)), stride)
                builder.store(values, get_vector_pointer(target, args[4], offset), align=4)

    return types.void(B, index, types.intp, out, types.intp), emit
