"""Encoding of charts, images and filters as data URLs, which keep the page in one file."""

import base64
import io

import matplotlib
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

THUMBNAIL_SIZE = 192
MAX_LOSSLESS_SIZE = 64


def encode_chart(figure: Figure) -> str:
    buffer = io.BytesIO()
    # Text elements are a fraction of the size of glyph outlines.
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(buffer, format="svg")
    return _format_data_url("image/svg+xml", buffer)


def encode_image(pixels: Tensor) -> str:
    """Encode a uint8 CHW image as a JPEG thumbnail or, if it is small, as an exact PNG."""
    image, buffer = to_pil_image(pixels), io.BytesIO()
    image_format = "png" if max(image.size) <= MAX_LOSSLESS_SIZE else "jpeg"
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(buffer, image_format)
    return _format_data_url(f"image/{image_format}", buffer)


def encode_filter(weights: Tensor) -> str:
    """Encode a float CHW filter, with zero as mid-gray and its largest magnitude as black or white."""
    channels = weights if len(weights) == 3 else weights[:1]
    scaled = channels / channels.abs().max().clamp_min(torch.finfo(channels.dtype).tiny)
    return encode_image((127.5 * (scaled + 1)).round().byte())


def _format_data_url(media_type: str, buffer: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
