import pytest
import timm
from torch import nn

from dcnn import DoubleConv2d


@pytest.fixture(scope="session")
def plain_model_name():
    """The registry name of an `nn.Module` that has no part of timm's interface."""

    @timm.models.register_model
    def plain_sequential(num_classes, in_chans, output_count=None, **_):
        pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        classifier = nn.Linear(8, output_count or num_classes)
        return nn.Sequential(nn.Conv2d(in_chans, 8, 3), DoubleConv2d(8, 8, 3), *pooling, classifier)

    return plain_sequential.__name__
