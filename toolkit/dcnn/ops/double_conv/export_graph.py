"""Double convolution for ONNX and `torch.export`: convolutions, sums, slices and elementwise maxima.

Inference runtimes keep such operators in their own blocked memory layout, whereas the reshapes of the
expanded form make them transpose a tensor with one channel per window. Wide layers also share their taps.
"""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from dcnn.ops.double_conv.geometry import Geometry, Pair

# Below this, the extra passes over memory cost onnxruntime more than the shared products save.
MIN_SHARED_CHANNELS = 64
# Each window or tap group is a node of the graph.
MAX_WINDOWS = 16

Rectangle = tuple[int, int, int, int]  # Its top, bottom, left and right in a meta filter, as slice bounds.
# A window's first row and column in the meta filter, and the indices of the tap groups that make it up.
Window = tuple[int, int, tuple[int, ...]]


def build_export_graph(
    x: Tensor,
    weight: Tensor,
    kernel: list[int],
    pool: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor | None:
    """Return the layer's output, or None if the expanded form makes the better graph."""
    meta_size = int(weight.shape[2]), int(weight.shape[3])
    max_offset = meta_size[0] - kernel[0], meta_size[1] - kernel[1]
    if not 1 < (max_offset[0] + 1) * (max_offset[1] + 1) <= MAX_WINDOWS:
        return None
    rectangles, pools = _get_tap_groups_and_pools(meta_size, (kernel[0], kernel[1]), (pool[0], pool[1]))
    is_dense = stride == dilation == [1, 1] and groups == 1
    shares_taps = is_dense and weight.shape[1] >= MIN_SHARED_CHANNELS and kernel != [1, 1]
    products = [
        _convolve_tap_group(x, weight, rectangle, padding, max_offset)
        for rectangle in rectangles
        if shares_taps
    ]

    def compute_response(top: int, left: int, tap_groups: tuple[int, ...]) -> Tensor:
        if not shares_taps:
            window = weight[:, :, top : top + kernel[0], left : left + kernel[1]]
            return F.conv2d(x, window, None, stride, padding, dilation, groups)
        group_sum = reduce(torch.add, [products[index] for index in tap_groups])
        return group_sum[
            :,
            :,
            max_offset[0] - top : group_sum.shape[2] - top,
            max_offset[1] - left : group_sum.shape[3] - left,
        ]

    maxima = [reduce(torch.maximum, [compute_response(*window) for window in windows]) for windows in pools]
    return maxima[0] if len(maxima) == 1 else torch.stack(maxima, 2).flatten(1, 2)


def _convolve_tap_group(
    x: Tensor, weight: Tensor, rectangle: Rectangle, padding: list[int], max_offset: Pair
) -> Tensor:
    """Return the group's product for each placement of the whole meta filter that touches an output."""
    top, bottom, left, right = rectangle
    row_padding, column_padding = padding[0] + max_offset[0], padding[1] + max_offset[1]
    pad_widths = (
        column_padding - left,
        column_padding - (weight.shape[3] - right),
        row_padding - top,
        row_padding - (weight.shape[2] - bottom),
    )
    return F.conv2d(F.pad(x, pad_widths), weight[:, :, top:bottom, left:right])


@torch.compiler.assume_constant_result
def _get_tap_groups_and_pools(
    meta: Pair, kernel: Pair, pool: Pair
) -> tuple[list[Rectangle], list[list[Window]]]:
    """Return the tap groups, and the windows of each pool, as plain values that strict export accepts."""
    geometry, width = Geometry(meta, kernel, pool, padding=(0, 0)), meta[1]
    rectangles = [
        (taps[0] // width, taps[-1] // width + 1, taps[0] % width, taps[-1] % width + 1)
        for taps, _ in geometry.tap_groups
    ]
    pools = [
        [(*divmod(corner, width), geometry.window_groups[corner]) for corner in corners]
        for corners in geometry.pools
    ]
    return rectangles, pools
