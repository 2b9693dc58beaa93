import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import functional as TF

from dcnn.data.dataset import ArrayReader, Split
from dcnn.data.preprocessing import Preprocessing
from dcnn.errors import UserError
from dcnn.inference.multi_crop import iter_crop_batches


def compute_crops(pixels, size, crop_count, channels=3):
    preprocessing = Preprocessing(size, channels, (0,) * channels, (1,) * channels, 0.875, "bilinear")
    split = Split.from_class_names(ArrayReader("one", pixels[None]), ["a"])
    (batch,) = iter_crop_batches(split, preprocessing, [0], crop_count, 4, worker_count=0)
    assert batch.shape == (1, crop_count, channels, size, size)
    return batch[0].float()


def compute_reference_crops(pixels, size, scales):
    """Follow section 7 of the paper, with Pillow and torchvision."""
    crops = []
    for scale in scales:
        image = TF.resize(Image.fromarray(pixels), scale)
        first, *_, last, middle = TF.five_crop(image, scale)
        for square in (first, middle, last):
            views = [*TF.five_crop(square, size), TF.resize(square, size)]
            crops += views + [TF.hflip(view) for view in views]
    return crops


def assert_same_crops(actual, expected):
    """Assert that the crops are equal in some order, up to the rounding of two resize implementations."""
    expected = torch.stack([TF.pil_to_tensor(crop) for crop in expected]).float()
    assert actual.shape == expected.shape
    is_close = torch.cdist(actual.flatten(1), expected.flatten(1), p=torch.inf) <= 4
    assert is_close.any(0).all()
    assert is_close.any(1).all()
    assert (actual.mean(0) - expected.mean(0)).abs().max() <= 1


def make_noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(12, 90), st.integers(12, 90))
def test_144_crops_match_reference_at_scaled_size(height, width):
    pixels = make_noise(height, width)
    assert_same_crops(compute_crops(pixels, 14, 144), compute_reference_crops(pixels, 14, (16, 18, 20, 22)))


def test_144_crops_match_reference_at_paper_size():
    pixels = make_noise(300, 400)
    expected = [
        TF.crop(crop, 100, 100, 8, 8) for crop in compute_reference_crops(pixels, 224, (256, 288, 320, 352))
    ]
    assert_same_crops(compute_crops(pixels, 224, 144)[..., 100:108, 100:108], expected)


@pytest.mark.parametrize("shape", [(50, 71), (64, 40)])
def test_1_2_and_10_crops_match_torchvision(shape):
    pixels = make_noise(*shape)
    image = TF.resize(Image.fromarray(pixels), 32)
    center = TF.center_crop(image, 28)
    assert_same_crops(compute_crops(pixels, 28, 1), [center])
    assert_same_crops(compute_crops(pixels, 28, 2), [center, TF.hflip(center)])
    assert_same_crops(compute_crops(pixels, 28, 10), TF.ten_crop(TF.center_crop(image, 32), 28))


def test_single_channel_model_gets_gray_crops():
    pixels = make_noise(40, 50)
    gray = np.asarray(Image.fromarray(pixels).convert("L"))
    assert_same_crops(
        compute_crops(pixels, 14, 144, channels=1), compute_reference_crops(gray, 14, (16, 18, 20, 22))
    )


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_extreme_aspect_ratio_resizes_only_used_squares(axes):
    strip = np.zeros((2, 3_000_000, 3), np.uint8)
    strip[:, :2], strip[:, -2:] = 100, 200
    gray_levels = compute_crops(strip.transpose(axes), 28, 144).flatten(1).median(1).values
    assert [level // 50 for level in (gray_levels + 25).sort().values[24::48].tolist()] == [0, 2, 4]


def test_unsupported_crop_count_is_rejected():
    with pytest.raises(UserError, match="1, 2, 10 or 144"):
        compute_crops(make_noise(8, 8), 8, 5)
    with pytest.raises(UserError, match="needs a square input, but the model's is 8×12"):
        compute_crops(make_noise(8, 8), (8, 12), 10)
