"""Numba decorators and unaligned memory operations. Nothing checks bounds, so callers pad their arrays."""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

jit_kernel = njit(nogil=True, cache=True, error_model="numpy")
# For functions that allocate nothing. Reference counting of their arrays would cost more than their work.
jit_inline = njit(nogil=True, error_model="numpy", _nrt=False, forceinline=True)

# Numba's typing context, target context and signature objects have no public types.
NumbaObject = Any


def _emit_pointer(
    context: NumbaObject,
    builder: ir.IRBuilder,
    array_type: NumbaObject,
    array: ir.Value,
    index: ir.Value,
    pointee_type: ir.Type,
) -> ir.Value:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee_type.as_pointer())


@intrinsic
def load_word(_: NumbaObject, array: NumbaObject, index: NumbaObject) -> NumbaObject:
    """Load the little-endian uint64 that begins at `array[index]`."""

    def codegen(
        context: NumbaObject, builder: ir.IRBuilder, _: NumbaObject, args: list[ir.Value]
    ) -> ir.Value:
        return builder.load(_emit_pointer(context, builder, array, args[0], args[1], ir.IntType(64)), align=1)

    return types.uint64(array, types.int64), codegen


@intrinsic
def store_word(_: NumbaObject, array: NumbaObject, index: NumbaObject, word: NumbaObject) -> NumbaObject:
    """Store the uint64 `word`, little-endian, from `array[index]` on."""

    def codegen(context: NumbaObject, builder: ir.IRBuilder, _: NumbaObject, args: list[ir.Value]) -> None:
        builder.store(args[2], _emit_pointer(context, builder, array, args[0], args[1], ir.IntType(64)), 1)

    return types.void(array, types.int64, types.uint64), codegen


@intrinsic
def swap_bytes(_: NumbaObject, word: NumbaObject) -> NumbaObject:
    """Reverse the byte order of a uint64."""
    return types.uint64(types.uint64), lambda context, builder, signature, args: builder.bswap(args[0])


@intrinsic
def shift_right(_: NumbaObject, value: NumbaObject, bit_count: NumbaObject) -> NumbaObject:
    """Shift an int32 arithmetically. Numba's `>>` widens to 64 bits, which halves the SIMD width."""
    signature = types.int32(types.int32, types.int32)
    return signature, lambda context, builder, _, args: builder.ashr(*args)


def _make_vector(values: list[int]) -> ir.Constant:
    return ir.Constant(ir.VectorType(ir.IntType(32), len(values)), values)


@intrinsic
def accumulate_taps(
    _: NumbaObject,
    pixels: NumbaObject,
    offset: NumbaObject,
    weights: NumbaObject,
    weight_index: NumbaObject,
    sums: NumbaObject,
    sum_index: NumbaObject,
) -> NumbaObject:
    """Add the weighted sum of four RGB pixels to three int32 values, with SIMD instructions.

    It reads 16 uint8 from `pixels[offset]` and 4 int16 from `weights[weight_index]`, and it updates
    `sums[sum_index : sum_index + 4]`, whose last value is meaningless.
    """

    def codegen(context: NumbaObject, builder: ir.IRBuilder, _: NumbaObject, args: list[ir.Value]) -> None:
        def emit_pointer(array: NumbaObject, arg_index: int, bit_width: int, lane_count: int) -> ir.Value:
            vector = ir.VectorType(ir.IntType(bit_width), lane_count)
            return _emit_pointer(context, builder, array, args[arg_index], args[arg_index + 1], vector)

        def select_lanes(vector: ir.Value, lanes: list[int]) -> ir.Value:
            return builder.shuffle_vector(vector, vector, _make_vector(lanes))

        int32x16 = ir.VectorType(ir.IntType(32), 16)
        # With the taps of a channel in adjacent lanes, LLVM emits one multiply-add (pmaddwd on x86).
        lanes = [(3 * (pair + tap) + channel) for pair in (0, 2) for channel in range(4) for tap in (0, 1)]
        values = builder.zext(
            select_lanes(builder.load(emit_pointer(pixels, 0, 8, 16), align=1), lanes), int32x16
        )
        factors = select_lanes(
            builder.load(emit_pointer(weights, 2, 16, 4), align=2), [0, 1] * 4 + [2, 3] * 4
        )
        products = builder.mul(values, builder.sext(factors, int32x16))
        pair_sums = builder.add(*(select_lanes(products, list(range(parity, 16, 2))) for parity in (0, 1)))
        total = builder.add(select_lanes(pair_sums, [0, 1, 2, 3]), select_lanes(pair_sums, [4, 5, 6, 7]))
        sums_pointer = emit_pointer(sums, 4, 32, 4)
        builder.store(builder.add(builder.load(sums_pointer, align=4), total), sums_pointer, 4)

    return types.void(pixels, types.int64, weights, types.int64, sums, types.int64), codegen
