"""The oracles are torchvision and timm, one image at a time."""

import random

import numpy as np
import pytest
import torch
from timm.data.random_erasing import RandomErasing
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as T

from dcnn.data.sampler import BatchRng
from dcnn.data.transforms.augment import (
    apply_randaugment,
    augment_images,
    get_randaugment_operations,
    jitter_colors,
    warp_images,
)
from dcnn.data.transforms.erasing import erase_rectangles
from dcnn.recipe.data import DataSettings
from tests.support.images import compute_abs_error, make_image


def make_batch(image_count, channel_count=3, width=32):
    pixels = np.stack([make_image(32, width, seed)[..., :channel_count] for seed in range(image_count)])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def test_shift_is_whole_pixels_and_covers_its_range():
    image = make_batch(1)
    shifted = augment_images(image.expand(300, -1, -1, -1), DataSettings(shift=2), BatchRng(0, 0, range(300)))
    padded = T.pad(image[0], 2)
    expected = {padded[:, y : y + 32, x : x + 32].numpy().tobytes() for y in range(5) for x in range(5)}
    assert {image.numpy().tobytes() for image in shifted} == expected


@pytest.mark.parametrize("width", [32, 50])
@pytest.mark.parametrize(
    ("shift", "degrees", "zoom"), [((0, 0), 25, 1), ((0, 0), 0, 0.8), ((3, -2), -10, 1.2)]
)
def test_warp_matches_torchvision_affine(shift, degrees, zoom, width):
    images = make_batch(1, width=width)
    actual = warp_images(images, np.array([shift]), np.radians([degrees]), np.array([zoom]))
    expected = T.affine(images, -degrees, shift, zoom, 0, T.InterpolationMode.BILINEAR)
    assert compute_abs_error(actual, expected).max() <= 1


@pytest.mark.parametrize("channels", [1, 3])
def test_color_jitter_matches_torchvision_adjustments(channels):
    images, factors = make_batch(6, channels), np.random.default_rng(0).uniform(0.5, 1.5, (6, 3))
    for image, actual, (brightness, contrast, saturation) in zip(
        images, jitter_colors(images, factors), factors, strict=True
    ):
        expected = T.adjust_saturation(
            T.adjust_contrast(T.adjust_brightness(image / 255, brightness), contrast), saturation
        )
        assert compute_abs_error(actual, 255 * expected).max() < 1


@pytest.mark.parametrize(("channels", "width"), [(1, 32), (3, 50)])
def test_randaugment_gives_same_set_of_images_as_torchvision(channels, width):
    torch.manual_seed(0)
    [image], image_count = make_batch(1, channels, width), 2 * len(get_randaugment_operations())
    policy = v2.RandAugment(num_ops=1, magnitude=9)
    expected = torch.stack([policy(image) for _ in range(400)]).unique(dim=0)
    actual = apply_randaugment(
        image.expand(image_count, -1, -1, -1), (np.arange(image_count)[:, None] + 0.5) / image_count, 9
    )
    matches = compute_abs_error(actual[:, None], expected).max((2, 3, 4)) <= 1
    assert matches.any(0).all()
    assert matches.any(1).all()


def test_vertical_flip_flips_about_half():
    images = make_batch(1).expand(200, -1, -1, -1)
    actual = augment_images(images, DataSettings(vertical_flip=True), BatchRng(0, 0, range(200)))
    is_flipped = (actual != images).flatten(1).any(1)
    assert torch.equal(actual[is_flipped], T.vertical_flip(images[is_flipped]))
    assert 75 < is_flipped.sum() < 125


def test_random_erasing_distribution_matches_timm():
    random.seed(0)
    torch.manual_seed(0)
    images = torch.zeros(3000, 1, 20, 36)
    expected = RandomErasing(0.7, mode="pixel")(images.clone())
    actual = erase_rectangles(images.clone(), 0.7, BatchRng(0, 0, range(len(images))))
    masks = [batch[:, 0] != 0 for batch in (actual, expected)]
    torch.testing.assert_close(*(mask.float().mean(0) for mask in masks), rtol=0, atol=0.04)
    for dimension in (1, 2):
        extents = [mask.any(dimension).sum(1).float() for mask in masks]
        deciles = [
            extent.quantile(torch.tensor([0.1, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9])) for extent in extents
        ]
        torch.testing.assert_close(*deciles, rtol=0, atol=1)
    assert actual[actual != 0].std() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("key", ["shift", "rotate", "zoom", "color_jitter", "randaugment"])
def test_augmentation_changes_images_differently_at_each_step(key):
    images, settings = make_batch(8), DataSettings(**{key: {"zoom": 0.2, "rotate": 9}.get(key, 1)})
    first, second = (augment_images(images, settings, BatchRng(0, step, range(8))) for step in (0, 1))
    assert torch.equal(images, make_batch(8))
    assert not torch.equal(first, images)
    assert not torch.equal(first, second)
