import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform

from dcnn.data.decoding.image import EncodedImage
from dcnn.data.decoding.jpeg.regions import build_block_index
from dcnn.data.preprocessing import Preprocessing
from dcnn.data.transforms.region_crop import render_center_region
from dcnn.data.transforms.resize import CenterCrop, center_crop
from tests.support.images import compute_abs_error, create_bytes_split, encode_image, make_image


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
def test_center_crop_matches_timm(crop_mode, interpolation):
    generator = np.random.default_rng(0)
    for trial in range(24):
        config = {
            "input_size": (3, *[(24, 24), (16, 41), (33, 20)][trial % 3]),
            "crop_pct": [0.875, 1.0, 0.95, 1.15][trial % 4],
            "mean": (0.2, 0.5, 0.7),
            "interpolation": interpolation,
            "crop_mode": crop_mode,
        }
        pixels = make_image(*generator.integers(9, 90, 2), seed=trial, grain=10)
        expected = create_transform(**config, normalize=False)(Image.fromarray(pixels)).permute(1, 2, 0)
        errors = compute_abs_error(center_crop(pixels, Preprocessing.from_timm(config)), expected)
        # Pillow rounds and clips after each pass, and for some shapes it swaps the passes.
        assert errors.max() <= 8
        assert errors.mean() < 0.3


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    image_shape=st.tuples(st.integers(8, 128), st.integers(8, 128)),
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70))
    | st.integers(1, 70).map(lambda size: (size, size)),
    crop_pct=st.sampled_from([0.5, 0.875, 0.95, 1.0]),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
    crop_mode=st.sampled_from(["center", "squash"]),
    use_index=st.booleans(),
)
def test_kernels_give_same_bytes_as_full_decode(
    image_shape, shape, crop_pct, interpolation, crop_mode, use_index
):
    content = encode_image(make_image(*image_shape, grain=255), quality=95)
    crop = CenterCrop((*shape, 3), crop_pct, interpolation, crop_mode, (0,))
    actual = np.empty(crop.shape, np.uint8)
    assert render_center_region(crop, EncodedImage(content, build_block_index(content) * use_index), actual)
    np.testing.assert_array_equal(actual, crop.apply(create_bytes_split(content).load_array(0)))


@pytest.mark.parametrize(
    ("image_shape", "options", "channels", "interpolation", "crop_mode"),
    [
        ((40, 60), {"progressive": True}, 3, "bilinear", "center"),
        ((40, 60), {"format": "PNG"}, 3, "bilinear", "center"),
        ((4, 200), {}, 3, "bilinear", "center"),
        ((40, 60), {}, 1, "bilinear", "center"),
        ((40, 60), {}, 3, "lanczos", "center"),
        ((40, 60), {}, 3, "bilinear", "border"),
    ],
)
def test_kernels_leave_other_cases_to_full_decode(image_shape, options, channels, interpolation, crop_mode):
    split = create_bytes_split(encode_image(make_image(*image_shape), **options))
    crop = CenterCrop((16, 16, channels), 0.875, interpolation, crop_mode, (9,), use_kernels=True)
    actual = np.empty(crop.shape, np.uint8)
    crop.render(split, 0, split.read(0), [], False, actual)
    np.testing.assert_array_equal(actual, crop.apply(split.load_array(0)))
