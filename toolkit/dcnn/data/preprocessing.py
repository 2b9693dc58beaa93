"""The conversion of an image to a network's input. It is stored with the model."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import DEFAULT_CROP_PCT, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from dcnn.data.decoding.pixel_range import FULL_16_BIT_RANGE, PixelRange
from dcnn.errors import UserError

CROP_MODES = ("center", "squash", "border")

ImageSize = int | tuple[int, int]


def to_image_size(size: int | Sequence[int]) -> ImageSize:
    """Convert a size to one int if it is square, and otherwise to (height, width)."""
    height, width = (size, size) if isinstance(size, int) else size
    return height if height == width else (height, width)


@dataclass(eq=False)
class Preprocessing:
    """Resize to image_size / crop_pct, crop the center, scale to 0..1, subtract the mean, divide by std.

    Args:
        image_size: The input size in pixels: an int if it is square, and otherwise (height, width).
        mean_image: A float32 CHW image that is subtracted instead of `mean`, which is then its average.
        crop_mode: As in timm. "center" resizes the short side, "squash" both sides, and "border" resizes
            the long side and pads with the mean.
        pixel_range: The values that become 0 and 255 in images of more than 8 bits.
    """

    image_size: ImageSize
    channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float
    interpolation: str
    mean_image: torch.Tensor | None = None
    crop_mode: str = "center"
    pixel_range: PixelRange | None = None

    def __post_init__(self) -> None:
        self.image_size = to_image_size(self.image_size)
        if self.crop_mode not in CROP_MODES:
            raise UserError(
                f"The model's crop_mode is {self.crop_mode}, but must be one of {', '.join(CROP_MODES)}."
            )

    @property
    def height(self) -> int:
        return self.image_size if isinstance(self.image_size, int) else self.image_size[0]

    @property
    def width(self) -> int:
        return self.image_size if isinstance(self.image_size, int) else self.image_size[1]

    @property
    def input_size(self) -> tuple[int, int, int]:
        """(channels, height, width), as in timm."""
        return self.channels, self.height, self.width

    def to_dict(self) -> dict[str, Any]:
        return {
            key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Preprocessing":
        # A model that was stored without the key was trained on the high byte of 16-bit images.
        fields: dict[str, Any] = {"pixel_range": FULL_16_BIT_RANGE}
        fields |= {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}
        return cls(**fields)

    def to_timm(self) -> dict[str, Any]:
        """Convert to the keys of a `pretrained_cfg`, which has none for `mean_image` or `pixel_range`."""
        keys = ("input_size", "mean", "std", "crop_pct", "interpolation", "crop_mode")
        return {key: getattr(self, key) for key in keys}

    @classmethod
    def from_timm(cls, config: Mapping[str, Any]) -> "Preprocessing":
        channels, height, width = config["input_size"]
        return cls(
            image_size=(height, width),
            channels=channels,
            mean=tuple(config.get("mean", IMAGENET_DEFAULT_MEAN)),
            std=tuple(config.get("std", IMAGENET_DEFAULT_STD)),
            crop_pct=config.get("crop_pct") or DEFAULT_CROP_PCT,
            interpolation=config.get("interpolation", "bicubic"),
            crop_mode=config.get("crop_mode") or "center",
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Preprocessing) or self.to_timm() != other.to_timm():
            return False
        if (self.pixel_range or FULL_16_BIT_RANGE) != (other.pixel_range or FULL_16_BIT_RANGE):
            return False
        if self.mean_image is None or other.mean_image is None:
            return self.mean_image is other.mean_image
        return torch.equal(self.mean_image, other.mean_image)

    def normalize(self, images: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """Convert NCHW images in 0..255, of any size, to float32 channels-last on their device.

        `out`, if given, is such a tensor that receives the result.
        """
        key = (images.device, images.shape[-2], images.shape[-1])
        if key not in self._planes:
            self._planes[key] = self._create_planes(*key)
        mean, scale = self._planes[key]
        if out is None:
            centered = images.to(torch.float32, memory_format=torch.channels_last, copy=True).sub_(mean)
        elif images.is_cuda:  # one kernel converts and subtracts; on the CPU it would allocate a copy
            centered = torch.sub(images, mean, out=out)
        else:
            centered = out.copy_(images).sub_(mean)
        return centered.mul_(scale)

    @cached_property
    def _planes(self) -> dict[tuple[Any, ...], list[torch.Tensor]]:
        return {}

    def _create_planes(self, device: torch.device, height: int, width: int) -> list[torch.Tensor]:
        if self.mean_image is None:
            mean = torch.tensor(self.mean).view(1, -1, 1, 1)
        else:
            mean = F.interpolate(self.mean_image[None], (height, width), mode="bilinear", antialias=True)
        scale = 1 / (255 * torch.tensor(self.std).view(1, -1, 1, 1))
        # At full size, because broadcasting along three interleaved channels does not vectorize.
        planes = (plane.expand(1, self.channels, height, width) for plane in (255 * mean, scale))
        return [plane.to(device).contiguous(memory_format=torch.channels_last) for plane in planes]
