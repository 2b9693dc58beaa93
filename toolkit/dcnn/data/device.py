"""Allocating batches, and moving them to a CUDA device without synchronizing with it."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

Batch = tuple[Tensor, Tensor]

_CPU_ALIGNMENT = 64  # bytes


def allocate_host_images(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Allocate a uint8 host tensor, which is pinned if it will be copied to a CUDA `device`."""
    if device.type == "cuda":
        return torch.empty(shape, dtype=torch.uint8, pin_memory=True)
    return torch.from_numpy(np.empty(shape, np.uint8))  # NumPy requests huge pages, which fault less often


def allocate_float_images(images: Tensor) -> Tensor:
    """Allocate a float32 channels-last tensor with the shape and the device of the NCHW `images`."""
    image_count, channels, height, width = images.shape
    if images.device.type != "cpu" or not image_count:
        return images.new_empty(image_count, height, width, channels, dtype=torch.float32).permute(0, 3, 1, 2)
    # NumPy's huge pages make the first write several times faster. CPU kernels expect torch's alignment.
    buffer = np.empty(images.numel() + _CPU_ALIGNMENT, np.float32)
    start = -buffer.ctypes.data % _CPU_ALIGNMENT // buffer.itemsize
    values = buffer[start : start + images.numel()].reshape(image_count, height, width, channels)
    return torch.from_numpy(values).permute(0, 3, 1, 2)


def copy_to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy a small array to `device`. A copy from pageable memory could block the host, so it is pinned."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def run_on_loader_stream(device: torch.device, build_batch: Callable[..., Batch], *args: object) -> Batch:
    """Call `build_batch(*args)` on a side stream, and make the current stream wait for the result.

    The copies and the augmentation then overlap the previous step, which the current stream is still running.
    `build_batch` must read no device tensor that the current stream is still writing.
    """
    if device.type != "cuda":
        return build_batch(*args)
    current_stream = torch.cuda.current_stream(device)
    loader_stream = _get_loader_stream(current_stream.device)
    with torch.cuda.stream(loader_stream):
        batch = build_batch(*args)
    current_stream.wait_stream(loader_stream)
    for tensor in batch:
        tensor.record_stream(current_stream)  # or the next batch could reuse its memory during the step
    return batch


@cache  # the caching allocator keeps a separate pool for each stream
def _get_loader_stream(device: torch.device) -> torch.cuda.Stream:
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return stream
