"""Loads and stores blocks of a strided tensor as matrices. Outside the tensor, loads give zeros.

Hopper and later GPUs do that in hardware, through tensor descriptors. On older GPUs, Triton's emulation
of descriptors neither vectorizes nor pipelines its loads, so there a `BlockView` replaces the descriptor.
"""

# mypy: disable-error-code="no-untyped-def"

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


class BlockView(NamedTuple):
    base: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block_shape: tuple[tl.constexpr, ...]


Blocks: TypeAlias = TensorDescriptor | BlockView


def create_block_descriptor(
    tensor: Tensor, shape: Sequence[int], strides: Sequence[int], block_shape: Sequence[int], has_tma: bool
) -> Blocks:
    """Return the kernel argument for `load_matrix` and `store_matrix`. The last stride must be 1."""
    if has_tma:
        return TensorDescriptor(tensor, list(shape), list(strides), list(block_shape))
    return BlockView(tensor, tuple(shape), tuple(strides), tuple(map(tl.constexpr, block_shape)))


@triton.jit
def _get_pointers(view, offsets, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSE: tl.constexpr):
    last_axis: tl.constexpr = len(offsets) - 1
    remainder = tl.arange(0, ROWS)
    row_offsets, row_mask = tl.zeros((ROWS,), tl.int32), tl.full((ROWS,), True, tl.int1)
    for axis in tl.static_range(last_axis - 1, -1, -1):
        index = offsets[axis] + remainder % view.block_shape[axis]
        remainder //= view.block_shape[axis]
        row_offsets += index * view.strides[axis]
        row_mask &= (index >= 0) & (index < view.shape[axis])
    columns = tl.max_contiguous(tl.multiple_of(offsets[last_axis] + tl.arange(0, COLUMNS), COLUMNS), COLUMNS)
    row_axis: tl.constexpr = 1 if TRANSPOSE else 0
    pointers = view.base + row_offsets.expand_dims(1 - row_axis) + columns.expand_dims(row_axis)
    return pointers, row_mask.expand_dims(1 - row_axis) & (columns < view.shape[last_axis]).expand_dims(
        row_axis
    )


@triton.jit
def load_matrix(blocks, offsets, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSE: tl.constexpr = False):
    """Load the block at `offsets`, with its leading axes flattened. COLUMNS divides the last offset."""
    if isinstance(blocks, tl.tensor_descriptor):
        matrix = tl.reshape(blocks.load(offsets), (ROWS, COLUMNS))
        if TRANSPOSE:
            matrix = matrix.T
    else:
        # Triton pipelines the load of a product's left operand only if no transpose follows it.
        pointers, mask = _get_pointers(blocks, offsets, ROWS, COLUMNS, TRANSPOSE)
        matrix = tl.load(pointers, mask, other=0)
    return matrix


@triton.jit
def store_matrix(blocks, offsets, matrix):
    if isinstance(blocks, tl.tensor_descriptor):
        blocks.store(offsets, tl.reshape(matrix.to(blocks.dtype), blocks.block_shape))
    else:
        pointers, mask = _get_pointers(blocks, offsets, matrix.shape[0], matrix.shape[1], False)
        tl.store(pointers, matrix.to(blocks.base.dtype.element_ty), mask)
