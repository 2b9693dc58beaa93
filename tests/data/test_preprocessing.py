import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from dcnn.data import ImageData
from dcnn.data.loader import iter_center_crops
from dcnn.data.preprocessing import Preprocessing
from dcnn.errors import UserError
from tests.support.images import create_bytes_split, encode_image, make_image, write_file

TIMM_CONFIG = {"input_size": (3, 64, 64), "mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4), "crop_pct": 0.875}
PRETRAINED = Preprocessing.from_timm(TIMM_CONFIG)


@pytest.mark.parametrize(("input_size", "image_size"), [((3, 64, 64), 64), ((1, 48, 96), (48, 96))])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timm_config_survives_round_trips(input_size, image_size, crop_mode):
    config = TIMM_CONFIG | {"input_size": input_size, "crop_mode": crop_mode, "interpolation": "bicubic"}
    serialized = json.dumps(Preprocessing.from_timm(config).to_dict())
    restored = Preprocessing.from_dict(json.loads(serialized))
    assert (restored.image_size, restored.to_timm()) == (image_size, config)


def test_normalize_writes_to_given_tensor():
    images = torch.from_numpy(make_image(8, 8)).permute(2, 0, 1)[None]
    out = torch.empty(1, 3, 8, 8, memory_format=torch.channels_last)
    assert PRETRAINED.normalize(images, out) is out
    assert torch.equal(out, PRETRAINED.normalize(images))


def test_unknown_crop_mode_is_refused():
    with pytest.raises(UserError, match="crop_mode is stretch"):
        Preprocessing.from_timm(TIMM_CONFIG | {"crop_mode": "stretch"})


def test_gray_model_crops_thin_strip():
    strip = np.zeros((1, 60_000, 3), np.uint8)
    strip[:, 29_990:30_010] = (255, 0, 0)
    split = create_bytes_split(encode_image(strip, "PNG"))
    [crops] = iter_center_crops(split, replace(PRETRAINED, channels=1), range(1), 1, 0)
    assert crops.tolist() == [[[[76] * 64] * 64]]


@pytest.fixture
def square_images(tmp_path):
    pixels = np.stack([make_image(16, 16, seed) for seed in range(8)])
    for index, image in enumerate(pixels):
        write_file(tmp_path / f"train/{index % 2}/{index}.png", encode_image(image, "PNG"))
    write_file(tmp_path / "val/0/white.png", encode_image(np.full((16, 16, 3), 255, np.uint8), "PNG"))
    return tmp_path, pixels / 255


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("kind", ["mean_std", "mean_rgb", "mean_image", "none"])
def test_statistics_come_from_training_split_and_survive_checkpoint(square_images, in_memory, kind):
    root, pixels = square_images
    data = ImageData(root, batch_size=8, image_size=16, crop_pct=1, normalize=kind, in_memory=in_memory)
    mean = {"mean_image": pixels.mean(0), "none": 0}.get(kind, pixels.mean((0, 1, 2)))
    expected = (np.ones((16, 16, 3)) - mean) / (pixels.std((0, 1, 2)) if kind == "mean_std" else 1)
    [(images, _)] = data.val_dataloader()
    np.testing.assert_allclose(images[0].permute(1, 2, 0), expected, atol=1e-4)
    assert images.is_contiguous(memory_format=torch.channels_last)

    torch.save(data.preprocessing.to_dict(), root / "saved.pt")
    restored = Preprocessing.from_dict(torch.load(root / "saved.pt", weights_only=True))
    assert restored == data.preprocessing
    assert restored != replace(restored, mean_image=torch.zeros(3, 16, 16))
    assert restored.normalize(torch.zeros(2, 3, 8, 8, dtype=torch.uint8)).shape == (2, 3, 8, 8)


def test_keys_override_pretrained_default_but_not_stored_preprocessing(square_images):
    options = {"batch_size": 4, "image_size": 12, "std": 0.5}
    assert ImageData(square_images[0], preprocessing=PRETRAINED, **options).preprocessing == PRETRAINED
    actual = ImageData(square_images[0], default_preprocessing=PRETRAINED, **options).preprocessing
    assert actual == replace(PRETRAINED, image_size=12, std=(0.5,) * 3)


@pytest.mark.parametrize("crop", ["random", "center"])
def test_gray_digits_are_converted_for_color_model(crop):
    data = ImageData(
        dataset="digits", default_preprocessing=replace(PRETRAINED, image_size=8), batch_size=2, crop=crop
    )
    assert next(data.train_batches(range(1)))[0].shape == (2, 3, 8, 8)


def test_imagenet_normalization_rejects_gray_images():
    with pytest.raises(UserError, match="gray"):
        ImageData(dataset="digits", normalize="imagenet").setup()
