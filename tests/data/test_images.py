import pickle
import runpy
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from dcnn.data.decoding import image
from dcnn.data.decoding.image import UnreadableImageError, ignore_pillow_warnings
from dcnn.data.splits import create_unlabeled_split
from dcnn.data.transforms.random_crop import RandomCrop
from tests.support.image_formats import FORMAT_CASES
from tests.support.images import compute_abs_error, encode_image, make_image, write_file


@pytest.fixture(autouse=True)
def strict_pillow_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="PIL")
        ignore_pillow_warnings()
        yield


def read_image(path):
    return create_unlabeled_split([path]).load_array(0)


def read_training_crop(path):
    """Return the central square, because no random square box of the whole area fits."""
    out = np.empty((40, 40, 3), np.uint8)
    split, crop = create_unlabeled_split([path]), RandomCrop(out.shape, 1, 1)
    crop.render(split, 0, split.read(0), [0.5] * crop.RANDOM_NUMBER_COUNT, False, out)
    return out


@pytest.mark.parametrize("name", FORMAT_CASES)
def test_decode_gives_displayed_image_for_every_format(tmp_path, name):
    content, expected = FORMAT_CASES[name]
    path, tolerance = write_file(tmp_path / name, content), 6 if name.endswith(".jpg") else 1
    assert compute_abs_error(read_image(path), expected).max() <= tolerance
    assert compute_abs_error(read_training_crop(path), expected[:, 8:48]).max() <= tolerance


VALID_JPEG = encode_image(make_image(grain=20))
UNREADABLE_FILES = {
    "empty": (b"", "it is empty"),
    "web page": (b"<html>404</html>", "no known image format"),
    "JPEG truncated": (VALID_JPEG[:-300], "truncated"),
    "JPEG header alone": (VALID_JPEG[:200], "Truncated File Read"),
    "PNG truncated": (encode_image(make_image(grain=20), "PNG")[:-300], "truncated"),
    "floats": (encode_image(np.ones((4, 4), np.float32), "TIFF"), "floating-point"),
    "PostScript": (encode_image(make_image(), "EPS"), "no known image format"),
}


@pytest.mark.parametrize("kind", UNREADABLE_FILES)
@pytest.mark.parametrize("read", [read_image, read_training_crop])
def test_decode_error_names_file_and_cause(tmp_path, kind, read):
    content, reason = UNREADABLE_FILES[kind]
    with pytest.raises(UnreadableImageError, match=f"bad.jpg: .*{reason}"):
        read(write_file(tmp_path / "bad.jpg", content))


def test_broken_link_error_names_file_and_pickles(tmp_path):
    (tmp_path / "link.jpg").symlink_to(tmp_path / "gone.jpg")
    with pytest.raises(UnreadableImageError, match=r"link\.jpg: No such file") as exc_info:
        read_image(tmp_path / "link.jpg")
    assert str(pickle.loads(pickle.dumps(exc_info.value))) == str(exc_info.value)


def test_import_adds_no_warning_filter():
    warnings.resetwarnings()
    runpy.run_path(image.__file__)
    assert warnings.filters == []


def make_oversized_jpeg(size):
    offset = VALID_JPEG.index(b"\xff\xc0") + 5
    return VALID_JPEG[:offset] + struct.pack(">HH", size, size) + VALID_JPEG[offset + 4 :]


def make_oversized_png(size):
    content = encode_image(Image.new("L", (1, 1)), "PNG")
    chunk = b"IHDR" + struct.pack(">II", size, size) + content[24:29]
    return content[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:]


@pytest.mark.parametrize(
    "content", [make_oversized_jpeg(9000), make_oversized_jpeg(60000), make_oversized_png(9000)], ids=range(3)
)
@pytest.mark.parametrize("read", [read_image, read_training_crop])
def test_oversized_image_is_refused_before_decoding(tmp_path, monkeypatch, content, read):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(UnreadableImageError, match="more than 80,000,000 pixels"):
        read(write_file(tmp_path / "huge.jpg", content))
