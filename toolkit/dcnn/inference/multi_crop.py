"""The test-time crops of "Going Deeper with Convolutions" (Szegedy et al., 2015), for any input size."""

import itertools
from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from dcnn.data.dataset import Split
from dcnn.data.loader import iter_center_crops
from dcnn.data.prefetch import map_range
from dcnn.data.preprocessing import Preprocessing
from dcnn.data.transforms.resize import MAX_ASPECT_RATIO, center_crop, convert_channels, resize
from dcnn.errors import UserError
from dcnn.inference.options import CropCount

# The short sides, in pixels, to which the paper resizes an image for its input size.
PAPER_INPUT_SIZE, PAPER_SCALES = 224, (256, 288, 320, 352)


def check_crop_count(crop_count: int, preprocessing: Preprocessing) -> None:
    """Raise a UserError unless `crop_count` is defined for the input size of `preprocessing`."""
    if crop_count not in get_args(CropCount):
        raise UserError(f"`crops` must be 1, 2, 10 or 144, not {crop_count}.")
    if crop_count > 2 and preprocessing.height != preprocessing.width:
        raise UserError(
            f"`crops={crop_count}` needs a square input, but the model's is "
            f"{preprocessing.height}×{preprocessing.width} pixels. Use 1 or 2 crops."
        )


def iter_crop_batches(
    split: Split,
    preprocessing: Preprocessing,
    indices: Sequence[int],
    crop_count: int,
    batch_size: int,
    worker_count: int,
) -> Iterator[Tensor]:
    """Yield the crops of `batch_size` images at a time, as uint8 (N, crop_count, C, H, W)."""
    check_crop_count(crop_count, preprocessing)
    split = split.with_pixel_range(preprocessing.pixel_range)
    if crop_count <= 2:
        for batch in iter_center_crops(split, preprocessing, indices, batch_size, worker_count):
            yield batch[:, None] if crop_count == 1 else _append_flips(batch[:, None])
        return

    def load_crops(position: int) -> np.ndarray:
        return extract_crops(split.load_array(indices[position]), preprocessing, crop_count)

    crops_by_image = map_range(load_crops, len(indices), worker_count)
    while crops := list(itertools.islice(crops_by_image, batch_size)):
        yield collate_crops(crops, crop_count)


def extract_crops(image: np.ndarray, preprocessing: Preprocessing, crop_count: int) -> np.ndarray:
    """Return the unflipped crops of a uint8 HWC image, as uint8 (max(crop_count / 2, 1), H, W, C)."""
    if crop_count <= 2:
        return center_crop(image, preprocessing)[None].copy()  # a view would keep the whole image alive
    iter_crops = _iter_five_crops if crop_count == 10 else _iter_multi_scale_crops
    return np.stack(list(iter_crops(convert_channels(image, preprocessing.channels), preprocessing)))


def collate_crops(crops_by_image: Sequence[np.ndarray], crop_count: int) -> Tensor:
    """Stack results of `extract_crops` and add their horizontal flips, as uint8 (N, crop_count, C, H, W)."""
    batch = torch.from_numpy(np.stack(crops_by_image)).permute(0, 1, 4, 2, 3)
    return batch if crop_count == 1 else _append_flips(batch)


def _append_flips(batch: Tensor) -> Tensor:
    return torch.cat([batch, batch.flip(-1)], 1)


def _iter_five_crops(image: np.ndarray, preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """Yield the corners and the center of the middle square at the smallest scale."""
    _, middle_square, _ = _resize_to_squares(image, PAPER_SCALES[0], preprocessing)
    return _iter_corners_and_center(middle_square, preprocessing.height)


def _iter_multi_scale_crops(image: np.ndarray, preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """Yield 72 crops: four scales × three squares × (four corners, the center and the resized square)."""
    size = preprocessing.height
    for scale in PAPER_SCALES:
        for square in _resize_to_squares(image, scale, preprocessing):
            yield from _iter_corners_and_center(square, size)
            yield resize(square, size, size, preprocessing.interpolation)


def _resize_to_squares(image: np.ndarray, paper_scale: int, preprocessing: Preprocessing) -> list[np.ndarray]:
    short_side, long_side = sorted(image.shape[:2])
    if long_side > MAX_ASPECT_RATIO * short_side:  # resize only the three squares that are used
        image = np.concatenate(_extract_squares(image), axis=image.shape.index(long_side))
    square_size = round(preprocessing.height * paper_scale / PAPER_INPUT_SIZE)
    height, width = (square_size * length // short_side for length in image.shape[:2])
    return _extract_squares(resize(image, height, width, preprocessing.interpolation))


def _extract_squares(image: np.ndarray) -> list[np.ndarray]:
    """Return the left, middle and right squares, or the top, middle and bottom ones."""
    return [_crop_square(image, min(image.shape[:2]), fraction, fraction) for fraction in (0, 0.5, 1)]


def _iter_corners_and_center(square: np.ndarray, size: int) -> Iterator[np.ndarray]:
    for y_fraction, x_fraction in ((0, 0), (0, 1), (1, 0), (1, 1), (0.5, 0.5)):
        yield _crop_square(square, size, y_fraction, x_fraction)


def _crop_square(image: np.ndarray, size: int, y_fraction: float, x_fraction: float) -> np.ndarray:
    """Crop a square of `size` pixels, at these fractions of the largest vertical and horizontal offsets."""
    top, left = round(y_fraction * (image.shape[0] - size)), round(x_fraction * (image.shape[1] - size))
    return image[top : top + size, left : left + size]
