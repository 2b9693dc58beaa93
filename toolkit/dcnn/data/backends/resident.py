"""Small images that stay in the device's memory."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dcnn.data.device import copy_to_device


class ResidentImages:
    """The center crops of a whole split, which are loaded when the first batch is gathered.

    Args:
        load_crops: Returns all crops as one uint8 NCHW tensor in channels-last memory.
    """

    def __init__(self, load_crops: Callable[[], Tensor]) -> None:
        self._load_crops = load_crops
        self._pixels: Tensor | None = None

    def gather(self, indices: np.ndarray, device: torch.device) -> Tensor:
        """Return the images at `indices` as uint8 NCHW on `device`."""
        selected = self._get_pixels(device).index_select(0, copy_to_device(indices, device))
        return selected[:, :-1, :-1].permute(0, 3, 1, 2)

    def gather_augmented(
        self, indices: np.ndarray, mirror_flags: np.ndarray, shifts: np.ndarray, device: torch.device
    ) -> Tensor:
        """Gather, mirror, and shift by integer (right, down) in `shifts`, in one copy and one kernel."""
        pixels = self._get_pixels(device)
        height, width = pixels.shape[1] - 1, pixels.shape[2] - 1
        rows, columns = np.arange(height) - shifts[:, 1:], np.arange(width) - shifts[:, :1]
        columns = np.where(mirror_flags[:, None], width - 1 - columns, columns)
        # Both -1 and the length select the black row or column.
        index_table = np.hstack([indices[:, None], rows.clip(-1, height), columns.clip(-1, width)])
        sample_indices, row_indices, column_indices = copy_to_device(index_table, device).split(
            [1, height, width], 1
        )
        return pixels[sample_indices[..., None], row_indices[..., None], column_indices[:, None]].permute(
            0, 3, 1, 2
        )

    def _get_pixels(self, device: torch.device) -> Tensor:
        """Return the NHWC images with an additional black row and column."""
        if self._pixels is None:
            self._pixels = F.pad(self._load_crops().permute(0, 2, 3, 1), (0, 0, 0, 1, 0, 1)).contiguous()
        self._pixels = self._pixels.to(device)
        return self._pixels
