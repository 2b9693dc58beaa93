import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from dcnn.data.transforms.random_crop import MAX_REDUCTION, RandomCrop, resample_box
from tests.support.images import compute_abs_error, create_bytes_split, encode_image, make_image


def crop_with_pillow(pixels, box, shape, mirror):
    top, left, height, width = box
    crop = Image.fromarray(pixels[top : top + height, left : left + width])
    return np.asarray(crop.resize(shape[::-1], Image.Resampling.BILINEAR))[:, :: -1 if mirror else 1]


def draw_random_numbers(row_count):
    return np.random.default_rng(0).random((row_count, RandomCrop.RANDOM_NUMBER_COUNT))


def render_crop(crop, content, random_numbers, mirror=False):
    split, out = create_bytes_split(content), np.empty(crop.shape, np.uint8)
    crop.render(split, 0, split.read(0), random_numbers, mirror, out)
    return out


@pytest.mark.parametrize("shape", [(375, 500), (300, 100), (10, 1000)])
def test_box_distribution_matches_torchvision(shape):
    torch.manual_seed(0)
    image, crop = torch.empty(1, *shape), RandomCrop((8, 8, 3), 0.08, 4 / 3)
    expected = [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    actual = [crop.choose_box(*shape, row) for row in draw_random_numbers(4000)]
    deciles = [
        np.quantile(boxes, np.arange(1, 10) / 10, axis=0) / (shape * 2) for boxes in (actual, expected)
    ]
    assert compute_abs_error(*deciles).max() < 0.04
    assert all(top + height <= shape[0] and left + width <= shape[1] for top, left, height, width in actual)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.data(), st.tuples(st.integers(1, 40), st.integers(1, 40)), st.booleans())
def test_resample_box_matches_pillow(data, shape, mirror):
    height, width = (data.draw(st.integers(1, MAX_REDUCTION * length)) for length in shape)
    top, left, bottom_margin, right_margin = (data.draw(st.integers(0, 2)) for _ in range(4))
    pixels = make_image(top + height + bottom_margin, left + width + right_margin, grain=255)
    out = np.empty((*shape, 3), np.uint8)
    resample_box(pixels, top, left, height, width, mirror, out)
    assert (
        compute_abs_error(out, crop_with_pillow(pixels, (top, left, height, width), shape, mirror)).max() <= 2
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("shape", [(24, 24), (64, 64), (200, 200), (20, 100)])
def test_crop_shows_its_box(format, shape):
    pixels = np.asarray(Image.fromarray(make_image(20, 30)).resize((320, 240), Image.Resampling.BICUBIC))
    content, crop = encode_image(pixels, format, quality=95), RandomCrop((*shape, 3), 0.08, 4 / 3)
    for trial, random_numbers in enumerate(draw_random_numbers(8)):
        actual = render_crop(crop, content, random_numbers, trial % 2 == 1)
        expected = crop_with_pillow(pixels, crop.choose_box(240, 320, random_numbers), shape, trial % 2)
        # At a reduced scale the box is rounded to that scale's pixels.
        assert compute_abs_error(actual, expected).mean() < (5 if format == "JPEG" and shape[0] < 200 else 2)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [10, 37, 70])
def test_crop_does_not_alias_fine_stripes(format, size):
    stripes = np.zeros((160, 160, 3), np.uint8)
    stripes[:, ::2] = 255
    crop = RandomCrop((size, size, 3), min_area=1, max_aspect=1)
    actual = render_crop(crop, encode_image(stripes, format), [0.0] * crop.RANDOM_NUMBER_COUNT)
    assert compute_abs_error(actual[:, 1:-1], 127.5).max() < 12
