"""One file of each format variant, with the image that it shows, computed without a decoder."""

import numpy as np
from PIL import Image

from tests.support.images import create_exif, encode_image, make_image

RGB = make_image(40, 56)
GRAY = RGB[..., 0]
GRAY_AS_RGB = np.dstack([GRAY] * 3)
ALPHA = RGB[..., 1:2]
JPEG = {"quality": 98, "subsampling": 0}

# How each EXIF orientation stores an upright image.
TRANSFORM_BY_ORIENTATION = {
    2: lambda image: image[:, ::-1],
    3: lambda image: image[::-1, ::-1],
    4: lambda image: image[::-1],
    5: lambda image: image.transpose(1, 0, 2),
    6: lambda image: np.rot90(image),
    7: lambda image: image[::-1, ::-1].transpose(1, 0, 2),
    8: lambda image: np.rot90(image, -1),
}


def composite_over_white(color, alpha):
    return color * (alpha / 255) + (255 - alpha)


def make_palette_case(**options):
    colors, indices = RGB[0, :16], GRAY // 16
    image = Image.frombytes("P", (56, 40), indices.tobytes())
    image.putpalette(colors.tobytes())
    expected = np.where(indices[..., None] == options.get("transparency"), 255, colors[indices])
    return encode_image(image, **options), expected


def make_cmyk_image():
    return Image.frombytes("CMYK", (56, 40), np.dstack([255 - RGB, 0 * GRAY]).tobytes())


def insert_stray_bytes(content):
    offset = content.index(b"\xff\xdb")
    return content[:offset] + b"\0\0\0" + content[offset:]


XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'

FORMAT_CASES = {
    "plain.jpg": (encode_image(RGB, **JPEG), RGB),
    "progressive.jpg": (encode_image(RGB, progressive=True, **JPEG), RGB),
    "rgb_coded.jpg": (encode_image(RGB, keep_rgb=True, **JPEG), RGB),
    "stray_bytes.jpg": (insert_stray_bytes(encode_image(RGB, **JPEG)), RGB),
    "broken_exif.jpg": (encode_image(RGB, exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12\x01", **JPEG), RGB),
    "gray.jpg": (encode_image(GRAY, **JPEG), GRAY_AS_RGB),
    "cmyk.jpg": (encode_image(make_cmyk_image(), **JPEG), RGB),
    "cmyk.tif": (encode_image(make_cmyk_image(), "TIFF"), RGB),
    "png_in_disguise.JPEG": (encode_image(RGB, "PNG"), RGB),
    "one_bit.png": (encode_image(GRAY > 128, "PNG"), 255 * (GRAY_AS_RGB > 128)),
    "palette.png": make_palette_case(format="PNG"),
    "palette.gif": make_palette_case(format="GIF"),
    "clear_palette.png": make_palette_case(format="PNG", transparency=8),
    "alpha.png": (encode_image(np.dstack([RGB, ALPHA]), "PNG"), composite_over_white(RGB, ALPHA)),
    "gray_alpha.png": (
        encode_image(np.dstack([GRAY, ALPHA]), "PNG"),
        composite_over_white(GRAY_AS_RGB, ALPHA),
    ),
    "16_bit.png": (encode_image(GRAY.astype(np.uint16) * 257, "PNG"), GRAY_AS_RGB),
    "16_bit.TIFF": (encode_image(GRAY.astype(np.uint16) * 257, "TIFF"), GRAY_AS_RGB),
    "plain.webp": (encode_image(RGB, "WEBP", lossless=True), RGB),
    "plain.bmp": (encode_image(RGB, "BMP"), RGB),
    "turned.webp": (
        encode_image(TRANSFORM_BY_ORIENTATION[6](RGB), "WEBP", lossless=True, exif=create_exif(6)),
        RGB,
    ),
    "turned.tif": (encode_image(TRANSFORM_BY_ORIENTATION[8](RGB), "TIFF", exif=create_exif(8)), RGB),
    "turned_by_xmp.jpg": (encode_image(TRANSFORM_BY_ORIENTATION[6](RGB), xmp=XMP, **JPEG), RGB),
    **{
        f"turned_{orientation}.jpg": (
            encode_image(transform(RGB), exif=create_exif(orientation), **JPEG),
            RGB,
        )
        for orientation, transform in TRANSFORM_BY_ORIENTATION.items()
    },
}
