"""The definition: cut every window out of the meta filters, convolve with all of them, pool over the offsets.

Plain PyTorch, so it runs, scripts, exports and differentiates anywhere. The kernels are held to it and timed
against it, so its layouts are the fastest that we found: filters and pooling run along adjacent channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def extract_effective_filters(weight: Tensor, kernel_size: list[int]) -> Tensor:
    """Every window of every meta filter: (meta filters, offsets in row-major order, in / groups, z, z)."""
    taps, (height, width) = weight.permute(0, 2, 3, 1), kernel_size
    windows: list[Tensor] = []
    for top in range(weight.shape[2] - height + 1):
        tap_rows = taps[:, top : top + height]
        windows += [tap_rows[:, :, left : left + width] for left in range(weight.shape[3] - width + 1)]
    return torch.stack(windows).permute(1, 0, 4, 2, 3)


def expanded_double_conv2d(
    x: Tensor,
    weight: Tensor,
    kernel_size: list[int],
    pool_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    pools_per_row = (weight.shape[3] - kernel_size[1] + 1) // pool_size[1]
    filters = extract_effective_filters(weight, kernel_size)
    filters = filters.unflatten(1, [-1, pool_size[0], pools_per_row, pool_size[1]]).unflatten(0, [groups, -1])
    # Order the filters by group, place in the pool, meta filter and pool.
    filters = filters.permute(0, 3, 5, 1, 2, 4, 7, 8, 6).flatten(0, 5).permute(0, 3, 1, 2)
    responses = F.conv2d(x, filters, None, stride, padding, dilation, groups)
    member_count = pool_size[0] * pool_size[1]
    if member_count == 1:
        return responses
    # Seen as pixels side by side, the members of a pool go through ordinary max pooling.
    pool_input = responses.permute(0, 2, 3, 1).unflatten(3, [groups * member_count, -1]).flatten(2, 3)
    pooled = F.max_pool2d(pool_input.permute(0, 3, 1, 2), [1, member_count])
    return pooled.permute(0, 2, 3, 1).unflatten(2, [-1, groups]).flatten(3).permute(0, 3, 1, 2)
