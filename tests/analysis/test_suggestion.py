import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from dcnn.analysis import suggestion
from dcnn.analysis.meta_filter_fit import assign_filters_to_grids, compute_fit_error
from dcnn.analysis.suggestion import LayerChoice, suggest
from dcnn.errors import UserError
from dcnn.layers.double_conv import DoubleConv2d
from tests.support.synthetic_filters import create_window_convolution


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(3, 6), st.integers(2, 5), st.sampled_from([3, 5]))
def test_assign_filters_to_grids_recovers_window_positions(meta_filter_count, channel_count, grid_size, size):
    torch.manual_seed(meta_filter_count * grid_size)
    layer, expected_grids = create_window_convolution(
        meta_filter_count, channel_count, size + grid_size - 1, size
    )
    filters = layer.weight.detach()
    grids = assign_filters_to_grids(filters, grid_size)
    assert sorted(grids.tolist()) == sorted(expected_grids.tolist())
    assert compute_fit_error(filters, grids) < 5e-3


def test_fit_error_of_random_filters_equals_weight_reduction():
    torch.manual_seed(0)
    filters = torch.randn(8, 256, 3, 3)
    assert compute_fit_error(filters, torch.arange(8).view(2, 2, 2)) == pytest.approx(1 - 16 / 36, abs=0.02)


@pytest.mark.parametrize("noise", [0.0, 0.15])
@pytest.mark.parametrize("budget", [0.4, 0.7, 1.0])
def test_suggest_recovers_synthetic_structure(noise, budget):
    torch.manual_seed(0)
    layer_shapes = [(16, 8, 4, 3), (4, 8, 6, 3), (4, 8, 5, 3), (1, 8, 10, 3), (4, 4, 6, 5), (16, 2, 3, 3)]
    model = nn.Sequential(*(create_window_convolution(*shape, noise)[0] for shape in layer_shapes))
    actual = [choice.notation for choice in suggest(model, budget)]
    assert actual == ["DC-16-4-3-1", "DC-4-6-3-1", "DC-4-5-3-1", "DC-1-10-3-1", "DC-4-6-5-1", "C-16-3"]


@pytest.mark.parametrize("budget", [0.3, 0.5, 0.8, 1.0, 1.4, 2.0])
def test_suggested_layers_fit_the_budget(budget):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 32, 3), nn.Conv2d(32, 36, 3))
    choices = suggest(model, budget)
    suggested_layers = [
        DoubleConv2d(layer.in_channels, layer.out_channels, 3, meta_size=c.meta_size, pool_size=c.pool_size)
        for layer, c in zip(model, choices, strict=True)
    ]
    assert [layer.weight.numel() for layer in suggested_layers] == [choice.weight_count for choice in choices]
    ratio = sum(choice.weight_count for choice in choices) / sum(layer.weight.numel() for layer in model)
    assert 0.7 * budget < ratio <= budget


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False), st.floats(0.25, 1))
def test_knapsack_equals_exhaustive_search(random, budget):
    candidates_by_layer = [
        [LayerChoice("", 16, channel_count, 3, size, fit_error=random.random()) for size in (3, 4, 6)]
        for channel_count in random.choices(range(1, 9), k=4)
    ]
    max_weight_count = int(budget * sum(candidates[0].weight_count for candidates in candidates_by_layer))
    combinations = [
        combination
        for combination in itertools.product(*candidates_by_layer)
        if sum(candidate.weight_count for candidate in combination) <= max_weight_count
    ]
    min_cost = min(sum(map(suggestion._compute_cost, combination)) for combination in combinations)
    assert sum(
        map(suggestion._compute_cost, suggestion._solve_knapsack(candidates_by_layer, max_weight_count))
    ) == pytest.approx(min_cost)


def test_fit_error_of_zero_filters_is_zero():
    layer = nn.Conv2d(2, 4, 3)
    nn.init.zeros_(layer.weight)
    assert suggest(layer)[0].fit_error == 0


@pytest.mark.parametrize(
    ("model", "budget", "message"),
    [
        (nn.Conv2d(2, 4, 3), 0.1, "Give at least 0.445"),
        (nn.Conv2d(2, 4, 3), -1, "above 0"),
        (nn.Conv2d(2, 4, 3), float("nan"), "above 0"),
        (DoubleConv2d(2, 4, 3), 0.5, "trained CNN"),
        (nn.Conv2d(4, 4, 3, groups=4), 0.5, "trained CNN"),
    ],
)
def test_suggest_rejects_invalid_arguments(model, budget, message):
    with pytest.raises(UserError, match=message):
        suggest(model, budget)
