"""Antialiased resizing of uint8 HWC arrays, and timm's evaluation crop in each of its modes."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from dcnn.data.dataset import Split, StoredImage
from dcnn.data.decoding.image import EncodedImage
from dcnn.data.preprocessing import Preprocessing

# A more elongated image is trimmed before it is resized, because only its center is kept anyway.
MAX_ASPECT_RATIO = 16

# The other filters that a timm configuration may name. torch has no antialiased form of them.
_PILLOW_FILTERS = {name: Image.Resampling[name.upper()] for name in ("nearest", "box", "hamming", "lanczos")}


def resize(pixels: np.ndarray, height: int, width: int, interpolation: str = "bilinear") -> np.ndarray:
    """Resize `pixels` to `height` and `width`, as Pillow does to within rounding."""
    if pixels.shape[:2] == (height, width):
        return pixels
    if interpolation in _PILLOW_FILTERS:
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return np.array(image.resize((width, height), _PILLOW_FILTERS[interpolation])).reshape(
            height, width, -1
        )
    # torch's vectorized kernel needs dense channels-last input, and NumPy copies rows faster than torch.
    batch = torch.from_numpy(np.ascontiguousarray(pixels)[None].transpose(0, 3, 1, 2))
    mode = "bilinear" if interpolation == "bilinear" else "bicubic"
    return F.interpolate(batch, (height, width), mode=mode, antialias=True).numpy()[0].transpose(1, 2, 0)


def convert_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Convert RGB to gray or gray to RGB, unless `pixels` already has `channels` channels."""
    if pixels.shape[2] == channels:
        return pixels
    if channels == 1:
        return np.array(Image.fromarray(pixels).convert("L"))[..., None]
    return pixels.repeat(channels, axis=2)


@dataclass(frozen=True)
class CenterCrop:
    """Resizes an image to about `shape` / `crop_pct`, then crops or pads it around its center.

    Args:
        shape: The output's height, width and channels.
        crop_mode: The resized image covers ("center"), equals ("squash") or fits in ("border") that size.
        fill: The padding's value, for all channels or for each.
        use_kernels: Decode and resize only what the crop needs. The pixels are the same, but numba is loaded.
    """

    shape: tuple[int, int, int]
    crop_pct: float
    interpolation: str
    crop_mode: str
    fill: tuple[int, ...]
    use_kernels: bool = field(default=False, compare=False)

    @classmethod
    def from_preprocessing(cls, preprocessing: Preprocessing, use_kernels: bool = False) -> "CenterCrop":
        is_border = preprocessing.crop_mode == "border"
        return cls(
            (preprocessing.height, preprocessing.width, preprocessing.channels),
            preprocessing.crop_pct,
            preprocessing.interpolation,
            preprocessing.crop_mode,
            tuple(round(255 * value) for value in preprocessing.mean) if is_border else (0,),
            use_kernels,
        )

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Return the crop of uint8 HWC `pixels`, which may be a view of them."""
        pixels = _crop_center(pixels, *self.get_trimmed_shape(*pixels.shape[:2]))
        resized = resize(pixels, *self.get_resized_shape(*pixels.shape[:2]), self.interpolation)
        cropped = convert_channels(_crop_center(resized, *self.shape[:2]), self.shape[2])
        if cropped.shape == self.shape:
            return cropped
        padded = np.full(self.shape, self.fill, np.uint8)
        (height, width), (padded_height, padded_width) = cropped.shape[:2], self.shape[:2]
        top, left = (padded_height - height) // 2, (padded_width - width) // 2
        padded[top : top + height, left : left + width] = cropped
        return padded

    def render(
        self,
        split: Split,
        index: int,
        stored: StoredImage,
        random_numbers: list[float],
        mirror: bool,
        out: np.ndarray,
    ) -> None:
        is_rendered = False
        if self.use_kernels and isinstance(stored, EncodedImage):
            from dcnn.data.transforms.region_crop import render_center_region

            is_rendered = render_center_region(self, stored, out)
        if not is_rendered:
            out[:] = self.apply(split.decode(index, stored))
        if mirror:
            out[:] = out[:, ::-1]

    def get_trimmed_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width of the part of an image that is resized."""
        if self.crop_mode in ("squash", "border"):
            return height, width
        max_length = (
            MAX_ASPECT_RATIO * math.ceil(max(self.shape[:2]) / min(self.shape[:2])) * min(height, width)
        )
        return min(height, max_length), min(width, max_length)

    def get_resized_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width to which an image is resized, with timm's rounding."""
        target_height, target_width = (math.floor(length / self.crop_pct) for length in self.shape[:2])
        if self.crop_mode == "squash":
            return target_height, target_width
        if self.crop_mode != "border" and target_height == target_width:
            short_side = min(height, width)
            return int(target_height * height / short_side), int(target_width * width / short_side)
        ratio = (max if self.crop_mode == "border" else min)(height / target_height, width / target_width)
        return max(round(height / ratio), 1), max(round(width / ratio), 1)


def center_crop(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Apply the evaluation transform of `preprocessing` to uint8 HWC `pixels`."""
    return CenterCrop.from_preprocessing(preprocessing).apply(pixels)


def get_center_offset(length: int, crop_length: int) -> int:
    """Return the offset of a centered crop along one axis, with torchvision's rounding."""
    return max(round((length - crop_length) / 2), 0)


def _crop_center(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    top, left = get_center_offset(pixels.shape[0], height), get_center_offset(pixels.shape[1], width)
    return pixels[top : top + height, left : left + width]
