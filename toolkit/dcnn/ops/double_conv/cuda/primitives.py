"""Triton functions that several kernels share."""

# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def reduce_argmax(responses):
    """Return the maximum of a tuple of tiles, and its index in the tuple as uint8.

    As in `max_pool2d`, the first of equal values wins, and NaN wins over any number.
    """
    maximum = responses[0]
    argmax = tl.zeros(maximum.shape, tl.int32)
    for member in tl.static_range(1, len(responses)):
        is_new_maximum = (responses[member] > maximum) | (responses[member] != responses[member])
        maximum, argmax = (
            tl.where(is_new_maximum, responses[member], maximum),
            tl.where(is_new_maximum, member, argmax),
        )
    return maximum, argmax.to(tl.uint8)


@triton.jit
def store_maximum(responses, y_ptr, argmax_ptr, offsets, mask):
    """Pool a tuple of tiles into `y_ptr` and, unless it is None, `argmax_ptr`."""
    rounded = ()
    for member in tl.static_range(len(responses)):
        # Ties are those of the stored dtype, so that the argmax does not depend on the algorithm.
        rounded += (responses[member].to(y_ptr.dtype.element_ty).to(tl.float32),)
    maximum, argmax = reduce_argmax(rounded)
    tl.store(y_ptr + offsets, maximum.to(y_ptr.dtype.element_ty), mask)
    if argmax_ptr is not None:
        tl.store(argmax_ptr + offsets, argmax, mask)


@triton.jit
def select_member(grad, argmax, member):
    """Keep the gradients of the outputs whose pool was won by `member`."""
    return tl.where(argmax == member, grad, tl.zeros_like(grad))


@triton.jit
def unravel_index(index, height, width):
    """Return the (image, row, column) of a row-major index."""
    return index // width // height, index // width % height, index % width


@triton.jit
def get_table_entry(TABLE: tl.constexpr, index):
    """Index a constant tuple at run time. Callers wrap it in `tl.constexpr`, as Triton 3.6 requires."""
    entry = 0
    for position in tl.static_range(len(TABLE.value)):
        entry = tl.where(index == position, TABLE.value[position], entry)
    return entry
