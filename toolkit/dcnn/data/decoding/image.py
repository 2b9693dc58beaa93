"""Decode image files of every supported format to the upright RGB image that a viewer would show."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from dcnn.data.decoding.jpeg.header import Header, read_header
from dcnn.data.decoding.pixel_range import PixelRange, scale_to_uint8
from dcnn.errors import UserError

MAX_PIXELS = 80_000_000

# An explicit list, because Pillow would also pass a PostScript file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TIFF_SIGNED_FORMAT = 2
# Pillow's raw modes for 16-bit color end in the byte order: big, little or native (little).
_COLOR_16_BIT_RAW_MODE = re.compile(r"(RGB[AX]?;16)([BLN])")


class EncodedImage(NamedTuple):
    """The bytes of an image file. A pack adds a JPEG's block index, which avoids a scan."""

    content: bytes
    block_index: bytes = b""


class UnreadableImageError(UserError):
    """`name` is the image's path, as `Split.get_name` returns it."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}. Replace or remove it."


def ignore_pillow_warnings() -> None:
    """Add warning filters. They are process-wide, so call this in `warnings.catch_warnings` or a worker.

    ImageNet has valid images with corrupt EXIF data, and MAX_PIXELS is below Pillow's own limit.
    """
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs as much as the read)
            return file.read()
    except OSError as error:
        raise UnreadableImageError(path, error.strerror or str(error)) from error


def decode_image(content: bytes, name: str, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Decode a file's bytes to an upright uint8 HWC RGB image.

    `pixel_range` applies only to images that are signed or have more than 8 bits.
    """
    if parse_baseline_header(content):
        with suppress(ValueError):
            return simplejpeg.decode_jpeg(content)
    # Pillow is slower, but it reads more formats and tolerates harmless defects, such as stray JPEG bytes.
    with _translate_errors(content, name):
        image, high_depth_values = _load_image(content)
        transpose = _TRANSPOSE_BY_ORIENTATION.get(_get_orientation(image))
        if high_depth_values is not None:
            scaled = Image.fromarray(scale_to_uint8(high_depth_values, pixel_range))
            if image.mode == "RGBA":
                scaled.putalpha(image.getchannel("A"))
            image = scaled
        image = _convert_to_rgb(image)
    return np.array(image if transpose is None else image.transpose(transpose))


def decode_high_depth_values(content: bytes, name: str) -> np.ndarray | None:
    """Decode the stored integers (HW or HWC) of a signed or more-than-8-bit image; None for other images."""
    with _translate_errors(content, name):
        image = _open_image(content)
        return _load_image(content)[1] if _is_high_depth(image) else None


def parse_baseline_header(content: bytes) -> Header | None:
    """Return the header of a baseline JPEG that is stored upright and within MAX_PIXELS, or else None."""
    header = read_header(content)
    if header is None or header.height * header.width > MAX_PIXELS:
        return None
    if not header.metadata:
        return header
    metadata_image = Image.Image()
    for segment in header.metadata:
        metadata_image.info.setdefault("exif" if segment.startswith(b"Exif") else "xmp", segment)
    return None if _get_orientation(metadata_image) in _TRANSPOSE_BY_ORIENTATION else header


@contextmanager
def _translate_errors(content: bytes, name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        reason = "it is in no known image format" if content else "it is empty"
        raise UnreadableImageError(name, reason) from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(name, f"it has more than {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders raise a dozen types
        raise UnreadableImageError(name, str(error)) from error


def _open_image(content: bytes) -> ImageFile.ImageFile:
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image.mode == "F":
        raise ValueError("its floating-point pixels have no fixed range")
    return image


def _load_image(content: bytes) -> tuple[Image.Image, np.ndarray | None]:
    """Decode with Pillow. Also return the stored integers of a high-depth image."""
    image = _open_image(content)
    is_high_depth = _is_high_depth(image)  # `load` clears the tiles that this reads
    image.load()
    if not is_high_depth:
        return image, None
    values = np.asarray(image)
    if image.mode == "L":
        return image, values.view(np.int8)
    if image.mode.startswith("I"):
        return image, values
    return image, (values.astype(np.uint16) << 8 | _decode_low_bytes(content))[..., :3]


def _is_high_depth(image: ImageFile.ImageFile) -> bool:
    if image.mode == "L":  # Pillow reads a signed 8-bit TIFF as unsigned
        return _TIFF_SIGNED_FORMAT in getattr(image, "tag_v2", {}).get(ExifTags.Base.SampleFormat, ())
    return image.mode.startswith("I") or any(_get_low_byte_arguments(tile.args) for tile in image.tile)


def _decode_low_bytes(content: bytes) -> np.ndarray:
    """Decode 16-bit color with the byte order swapped, because Pillow keeps only each value's high byte."""
    image = _open_image(content)
    image.tile = [tile._replace(args=_get_low_byte_arguments(tile.args)) for tile in image.tile]
    return np.asarray(image)


def _get_low_byte_arguments(arguments: str | tuple | None) -> tuple | None:
    """Swap the byte order in a tile's decoder arguments; None unless they describe 16-bit color."""
    raw_mode, *other_args = arguments if isinstance(arguments, tuple) and arguments else (arguments,)
    match = _COLOR_16_BIT_RAW_MODE.fullmatch(str(raw_mode))
    return (match[1] + ("L" if match[2] == "B" else "B"), *other_args) if match else None


def _get_orientation(image: Image.Image) -> int:
    # Not ImageOps.exif_transpose: it rewrites the other tags, and fails on malformed ones.
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        # Over white, because transparent pixels hold arbitrary colors.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
