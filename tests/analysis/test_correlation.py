import itertools

import numpy as np
import pytest
import timm
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from dcnn.analysis import correlate, correlation
from dcnn.errors import UserError
from dcnn.layers.double_conv import DoubleConv2d


def iter_translations(weights, k):
    _, height, width = weights.shape
    padded = np.pad(weights, ((0, 0), (k, k), (k, k)))
    for top, left in itertools.product(range(2 * k + 1), repeat=2):
        if (top, left) != (k, k):
            yield padded[:, top : top + height, left : left + width]


def list_rotations(weights, k):
    return [np.rot90(weights, rotation_count, (1, 2)) for rotation_count in (1, 2, 3)]


def compute_reference_correlation(bank, k, transform_filter):
    bank = bank.detach().double().numpy()
    return np.mean(
        [
            max(
                (weights * transformed).sum() / np.linalg.norm(weights) / np.linalg.norm(other)
                for j, other in enumerate(bank)
                if j != i
                for transformed in transform_filter(other, k)
            )
            for i, weights in enumerate(bank)
        ]
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(2, 7), st.integers(1, 3), st.integers(1, 4), st.integers(2, 4), st.integers(1, 5))
def test_translation_equals_brute_force(filter_count, channel_count, height, width, k):
    torch.manual_seed(filter_count + k)
    layer = nn.Conv2d(channel_count, filter_count, (height, width))
    (actual,) = correlate(layer, k)
    assert actual.score == pytest.approx(
        compute_reference_correlation(layer.weight, k, iter_translations), abs=1e-6
    )


@pytest.mark.parametrize("chunk_size", [2, 1024])
@pytest.mark.parametrize(
    ("transform", "transform_filter"), [("translation", iter_translations), ("rotation", list_rotations)]
)
def test_chunk_size_does_not_change_correlation(monkeypatch, chunk_size, transform, transform_filter):
    monkeypatch.setattr(correlation, "CHUNK_SIZE", chunk_size)
    torch.manual_seed(0)
    layer = nn.Conv2d(2, 7, 3).to(memory_format=torch.channels_last)
    (actual,) = correlate(layer, transform=transform)
    assert actual.score == pytest.approx(
        compute_reference_correlation(layer.weight, 1, transform_filter), abs=1e-6
    )


@pytest.mark.parametrize(("channel_count", "filter_count", "published"), [(64, 64, 0.097), (128, 128, 0.072)])
def test_gaussian_baseline_equals_published_values(channel_count, filter_count, published):
    (actual,) = correlate(nn.Conv2d(channel_count, filter_count, 3))
    assert actual.gaussian == pytest.approx(published, abs=0.006)


def test_correlate_selects_only_spatial_convolutions():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.Conv2d(4, 4, 1),
        nn.Conv2d(4, 1, 3),
        nn.ConvTranspose2d(1, 4, 3),
        nn.Conv2d(4, 4, (1, 3)),
        DoubleConv2d(4, 6, 3),
        nn.Linear(2, 2),
    ).bfloat16()
    shapes = {layer.name: layer.shape for layer in correlate(model)}
    assert shapes == {"0": (4, 3, 3, 3), "4": (4, 4, 1, 3), "5": (6, 4, 4, 4)}
    assert [layer.name for layer in correlate(model, transform="rotation")] == ["0", "5"]


def test_find_spatial_layers_excludes_fully_connected_layers_of_vgg():
    with torch.device("meta"):
        models = timm.create_model("vgg19"), torchvision.models.vgg19()
    assert [len(correlation.find_spatial_layers(model)) for model in models] == [16, 16]


def test_correlation_is_scale_invariant_and_zero_for_zero_filters():
    bank = torch.randn(2, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    score = correlation.compute_mean_max_correlation(bank)
    assert correlation.compute_mean_max_correlation(
        bank * torch.tensor([1e-15, 1e3]).view(2, 1, 1, 1)
    ) == pytest.approx(score)
    assert correlation.compute_mean_max_correlation(torch.cat([bank, 0 * bank])) == pytest.approx(score / 2)


def test_correlate_preserves_weights_and_random_state():
    layer = nn.Conv2d(5, 3, 3)
    weight, rng_state = layer.weight.clone(), torch.get_rng_state()
    correlate(layer, k=10**9)
    assert torch.equal(layer.weight, weight)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_correlate_rejects_invalid_arguments():
    layer = nn.Conv2d(1, 2, 3)
    with pytest.raises(UserError, match="1 or more"):
        correlate(layer, k=0)
    with pytest.raises(UserError, match="translation or rotation"):
        correlate(layer, transform="mirror")
    with pytest.raises(UserError, match=r"dcnn\.load"):
        correlate("vgg16")
    nn.init.constant_(layer.weight, torch.nan)
    with pytest.raises(UserError, match="NaN"):
        correlate(layer)
