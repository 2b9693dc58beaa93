"""Polyak averaging, and the recalibration of its batch-norm statistics."""

import copy

import pytest
import torch
from torch import nn

from dcnn.models.finetuning import freeze_modules
from dcnn.recipe.optim import AveragingSettings
from dcnn.training.classifier.averaging import PolyakAverage


def compute_average(values, **settings):
    model = nn.Linear(1, 1, bias=False).double()
    average = PolyakAverage(model, AveragingSettings(**settings))
    for step, value in enumerate(values, start=1):
        nn.init.constant_(model.weight, value)
        average.update(model, step, len(values))
    return average.model.weight.item()


def test_mean_is_the_mean_of_the_iterates_after_the_start():
    values = torch.randn(40, generator=torch.Generator().manual_seed(0)).tolist()
    assert compute_average(values, kind="mean", start=0.5) == pytest.approx(sum(values[20:]) / 20)
    assert compute_average(values, kind="mean") == pytest.approx(sum(values[30:]) / 10)
    assert compute_average(values, kind="mean", start=1) == values[-1]


def test_exponential_average_decays_at_its_rate():
    assert compute_average([1] * 200 + [0] * 10, decay=0.9) == pytest.approx(0.9**10)


def test_default_average_discounts_the_first_half_of_a_short_run():
    assert compute_average([1] * 50 + [0] * 50) < 0.005


def test_recalibration_measures_the_averaged_weights_without_dropout():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Dropout(0.5), nn.BatchNorm2d(3))
    average = PolyakAverage(model, AveragingSettings()).eval()
    batches = 3 + 2 * torch.randn(4, 16, 2, 8, 8)
    average.recalibrate(batches)
    features = model[0](batches.flatten(0, 1))
    norm = average.model[2]
    torch.testing.assert_close(norm.running_mean, features.mean((0, 2, 3)))
    torch.testing.assert_close(norm.running_var, features.var((0, 2, 3)), rtol=0.01, atol=0)
    assert (norm.momentum, norm.training) == (0.1, False)


def test_recalibration_keeps_frozen_statistics():
    model = nn.Sequential(nn.BatchNorm2d(2), nn.BatchNorm2d(2))
    model[0].running_mean.fill_(7)
    freeze_modules(model, ["0"])
    expected_state = copy.deepcopy(model[0].state_dict())
    average = PolyakAverage(model, AveragingSettings())
    average.recalibrate([torch.randn(4, 2, 3, 3)])
    torch.testing.assert_close(average.model[0].state_dict(), expected_state)
    assert average.model[1].running_mean.max() < -5


def test_average_follows_buffers_that_are_updated_in_place_or_replaced():
    model = nn.BatchNorm1d(1)
    model.child = nn.Module()
    model.child.register_buffer("value", torch.zeros(1))
    average = PolyakAverage(model, AveragingSettings(kind="mean", start=0))
    for step in (1, 2, 3):
        model.running_mean.fill_(step)
        model.child.value = torch.tensor([10.0 * step])
        average.update(model, step, 3)
    assert (average.model.running_mean.item(), average.model.child.value.item()) == pytest.approx((2, 20))
