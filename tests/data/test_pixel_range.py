import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from dcnn.data import ImageData
from dcnn.data.decoding.image import UnreadableImageError, decode_image
from dcnn.data.packing import pack_dataset
from dcnn.data.preprocessing import Preprocessing
from dcnn.data.verify import verify_images
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings
from tests.support.images import compute_abs_error, encode_image, make_image, open_splits, write_file

RGB = make_image(16, 24).astype(np.int64)
GRAY = RGB[..., 0]


def encode_png(values):
    """Write 16-bit RGB or RGBA, which Pillow cannot."""
    height, width, channel_count = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, 2 if channel_count == 3 else 6, 0, 0, 0)
    compressed_rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = [b"IHDR" + header, b"IDAT" + compressed_rows, b"IEND"]
    framed_chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed_chunks)


def encode_tiff(values, dtype, deflate=False):
    """Write an HW or HWC array in any integer dtype and byte order."""
    byte_order, dtype = dtype[0], np.dtype(dtype)
    content = values.astype(dtype).tobytes()
    content = zlib.compress(content) if deflate else content
    channel_count = 1 if values.ndim == 2 else 3
    tags = {256: values.shape[1], 257: len(values), 258: 8 * dtype.itemsize, 259: 8 if deflate else 1}
    tags |= {
        262: 1 if channel_count == 1 else 2,
        273: 8,
        277: channel_count,
        278: len(values),
        279: len(content),
    }
    tags[339] = 2 if dtype.kind == "i" else 1
    entries = b"".join(struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HI", 42, 8 + len(content))
    return header + content + struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4)


# Each file shows GRAY or RGB under the range beside it.
HIGH_DEPTH_FILES = {
    "10-bit PNG": (encode_image((4 * GRAY).astype(np.uint16), "PNG"), (0, 1023)),
    "12-bit TIFF": (encode_tiff(16 * GRAY, "<u2"), (0, 4095)),
    "big-endian TIFF": (encode_tiff(16 * GRAY, ">u2"), (0, 4095)),
    "signed 8-bit TIFF": (encode_tiff(GRAY - 128, "<i1"), (-128, 127)),
    "signed 16-bit TIFF": (encode_tiff(8 * GRAY - 1024, "<i2"), (-1024, 1023)),
    "signed 32-bit TIFF": (encode_tiff(1024 * GRAY, "<i4"), (0, 2**18 - 1)),
    "RGB PNG": (encode_png(4 * RGB + 300), (300, 1323)),
    "RGBA PNG": (encode_png(np.dstack([4 * RGB, np.full_like(GRAY, 65535)])), (0, 1023)),
    "RGB TIFF": (encode_tiff(4 * RGB, "<u2"), (0, 1023)),
    "RGB big-endian TIFF": (encode_tiff(4 * RGB, ">u2"), (0, 1023)),
    "RGB deflated TIFF": (encode_tiff(4 * RGB, ">u2", deflate=True), (0, 1023)),
}


@pytest.mark.parametrize("kind", HIGH_DEPTH_FILES)
def test_high_depth_image_keeps_all_gray_levels(kind):
    content, pixel_range = HIGH_DEPTH_FILES[kind]
    expected = RGB if kind.startswith("RGB") else np.dstack([GRAY] * 3)
    np.testing.assert_array_equal(decode_image(content, kind, pixel_range), expected)
    with pytest.raises(UnreadableImageError, match="need a pixel range"):
        decode_image(content, kind)


def test_pixel_range_leaves_8_bit_images_unchanged():
    np.testing.assert_array_equal(decode_image(encode_image(RGB.astype(np.uint8), "PNG"), "", (0, 4095)), RGB)


def test_model_stored_without_range_keeps_high_byte():
    stored_config = Preprocessing.from_timm({"input_size": (3, 8, 8)}).to_dict()
    del stored_config["pixel_range"]
    values = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    decoded = decode_image(
        encode_image(values, "PNG"), "", Preprocessing.from_dict(stored_config).pixel_range
    )
    np.testing.assert_array_equal(decoded[..., 0], values >> 8)


@pytest.fixture
def root(tmp_path):
    """Two classes of 12-bit images that share one high byte. Only val has values above 1269."""
    rng = np.random.default_rng(0)
    ranges = {"train/dim": (1030, 1130), "train/bright": (1150, 1270), "val/bright": (1300, 1400)}
    for directory, (low, high) in ranges.items():
        for index in range(4):
            values = rng.integers(low, high, (32, 32), dtype=np.uint16)
            write_file(tmp_path / f"images/{directory}/{index}.tif", encode_image(values, "TIFF"))
    return tmp_path / "images"


def test_range_is_measured_on_training_split_and_shared_with_pack(root, tmp_path):
    pack_dataset(DataSettings(str(root)), tmp_path / "pack")
    batches = []
    for path in (root, tmp_path / "pack"):
        data = ImageData(path, batch_size=8, image_size=16, normalize="none", workers=0)
        assert Preprocessing.from_dict(data.preprocessing.to_dict()).pixel_range == (1030, 1269)
        [(images, labels)] = data.train_dataloader()
        assert images[labels == data.classes.index("dim")].max() < 0.42
        assert images[labels == data.classes.index("bright")].min() > 0.49
        batches.append(images)
    assert torch.equal(*batches)
    assert not verify_images(DataSettings(str(root)))
    with pytest.raises(UserError, match=r"packed with pixel_range \[1030, 1269\]"):
        open_splits(tmp_path / "pack", pixel_range=[0, 4095])


def test_explicit_range_overrides_measurement(root):
    pixels = open_splits(root, pixel_range=[0, 4095])["val"].load_array(0)
    assert compute_abs_error(pixels[..., 0], np.array(Image.open(root / "val/bright/0.tif")) // 16).max() == 0
    with pytest.raises(UserError, match=r"data.pixel_range is \[9, 9\]"):
        DataSettings(pixel_range=[9, 9])


def test_hot_pixel_does_not_compress_range(root):
    values = np.array(Image.open(root / "train/dim/0.tif"))
    values[0, 0] = 65535
    Image.fromarray(values).save(root / "train/dim/0.tif")
    low, high = open_splits(root)["train"].pixel_range
    assert low == 1030
    assert 1269 <= high < 1600
