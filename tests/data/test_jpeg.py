"""The oracle is Pillow, decoding the whole file."""

import io
import re

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dcnn.data.decoding.image import EncodedImage
from dcnn.data.decoding.jpeg.header import read_header
from dcnn.data.decoding.jpeg.regions import Box, build_block_index, decode_region
from tests.support.images import encode_image, make_image


def crop_box(pixels, box):
    return pixels[box.top : box.top + box.height, box.left : box.left + box.width]


def decode_with_pillow(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def sample_box(height, width, generator):
    top, left = int(generator.integers(height)), int(generator.integers(width))
    return Box(top, left, *(generator.integers([height - top, width - left]) + 1).tolist())


@st.composite
def sample_jpeg_and_box(draw):
    height, width = draw(st.integers(1, 100)), draw(st.integers(1, 100))
    pixels = make_image(height, width, draw(st.integers(0, 9)), grain=draw(st.sampled_from([0, 10, 255])))
    subsampling = draw(st.sampled_from(["gray", "444", "422", "420", "440"]))
    quality = draw(st.sampled_from([5, 75, 95, 100]))
    if subsampling == "440":
        content = simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="440")
    else:
        content = encode_image(
            pixels[..., 0] if subsampling == "gray" else pixels,
            quality=quality,
            subsampling=2 if subsampling == "gray" else ":".join(subsampling),
            optimize=draw(st.booleans()),
            restart_marker_blocks=draw(st.sampled_from([0, 0, 1, 3, 8])),
        )
    top, left = draw(st.integers(0, height - 1)), draw(st.integers(0, width - 1))
    return content, Box(top, left, draw(st.integers(1, height - top)), draw(st.integers(1, width - left)))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(sample_jpeg_and_box(), st.booleans())
def test_region_equals_full_decode(case, use_index):
    content, box = case
    index = build_block_index(content)
    assert index
    region = decode_region(EncodedImage(content, index * use_index), read_header(content), box)
    np.testing.assert_array_equal(crop_box(*region), crop_box(decode_with_pillow(content), box))


def test_region_covers_little_more_than_box():
    content = encode_image(make_image(400, 400))
    pixels, _ = decode_region(EncodedImage(content), read_header(content), Box(200, 200, 40, 40))
    assert pixels.shape == (64, 64, 3)


@pytest.mark.parametrize("divisor", [2, 4, 8])
def test_large_box_is_decoded_at_reduced_scale(divisor):
    content, box = encode_image(make_image(256, 320), subsampling=0), Box(32, 64, 168, 200)
    region = decode_region(EncodedImage(content), read_header(content), box, (160 // divisor, 160 // divisor))
    image = Image.open(io.BytesIO(content))
    image.draft("RGB", (320 // divisor, 256 // divisor))
    expected = crop_box(np.asarray(image), Box(*np.array(box) // divisor))
    np.testing.assert_array_equal(crop_box(*region), expected)


@pytest.mark.parametrize(
    ("replacement", "is_decoded"),
    [(rb"\x55\g<0>", True), (b"", False), (b"\xff\xd5", False), (rb"\g<0>\g<0>", False)],
    ids=["stray byte", "missing", "misnumbered", "repeated"],
)
def test_corrupt_restart_marker_gives_pillow_pixels_or_full_decoder(replacement, is_decoded):
    original = encode_image(make_image(96, 96, grain=20), restart_marker_blocks=4)
    content = re.sub(b"\xff\xd2", replacement.replace(rb"\x55", b"\x55"), original, count=1)
    expected, generator = decode_with_pillow(content), np.random.default_rng(0)
    for index in [b"", build_block_index(content), build_block_index(original)] * 30:
        box = sample_box(96, 96, generator)
        region = decode_region(EncodedImage(content, index), read_header(content), box)
        assert (region is not None) == is_decoded
        if is_decoded:
            np.testing.assert_array_equal(crop_box(*region), crop_box(expected, box))


def test_corrupt_file_gives_pillow_pixels_or_full_decoder():
    generator, decoded_count, trial_count = np.random.default_rng(0), 0, 3000
    originals = [
        encode_image(make_image(grain=40), optimize=True),
        encode_image(make_image(grain=9), restart_marker_blocks=2),
        encode_image(make_image(grain=9), subsampling=0),
    ]
    for trial in range(trial_count):
        content = bytearray(originals[trial % 3])
        offset = generator.integers(len(content))
        replacement = generator.choice([0, 255, *generator.integers(256, size=4)], generator.integers(3))
        content[offset : offset + generator.integers(3)] = replacement.tolist()
        header = read_header(content := bytes(content))
        if header is None or header.height * header.width > 10**5:
            continue
        box = sample_box(header.height, header.width, generator)
        if region := decode_region(
            EncodedImage(content, build_block_index(content) * (trial % 2)), header, box
        ):
            np.testing.assert_array_equal(crop_box(*region), crop_box(decode_with_pillow(content), box))
            decoded_count += 1
    assert 300 < decoded_count < trial_count - 300


def test_corrupt_index_stays_within_bounds():
    generator, content = np.random.default_rng(0), encode_image(make_image(grain=40))
    rejected_count = 0
    for _ in range(500):
        index, box = generator.integers(2**50, size=4).tobytes(), sample_box(48, 64, generator)
        region = decode_region(EncodedImage(content, index), read_header(content), box)
        assert region is None or crop_box(*region).shape == (box.height, box.width, 3)
        rejected_count += region is None
    assert rejected_count > 50
