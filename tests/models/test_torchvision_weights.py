import pytest
import timm
import torch
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.transforms.functional import normalize

from tests.support.small_models import randomize_weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def torchvision_model():
    torch.manual_seed(0)
    model = randomize_weights(torchvision.models.googlenet(transform_input=True, init_weights=False))
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)  # Otherwise the logits barely depend on the input.
    return model.eval()


def create_pretrained_model(state_dict, **args):
    overlay = {"state_dict": dict(state_dict)}
    return timm.create_model("googlenet_tv", pretrained=True, pretrained_cfg_overlay=overlay, **args).eval()


@pytest.mark.parametrize("size", [(224, 224), (65, 97)])
@torch.no_grad()
def test_logits_match_torchvision(torchvision_model, size):
    model, pixels = create_pretrained_model(torchvision_model.state_dict()), torch.rand(2, 3, *size)
    cfg = model.pretrained_cfg
    expected = torchvision_model(normalize(pixels, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
    assert (expected[0] - expected[1]).abs().max() > 0.01
    torch.testing.assert_close(
        model(normalize(pixels, cfg["mean"], cfg["std"])), expected, rtol=1e-4, atol=1e-4
    )


def test_weights_adapt_to_other_class_and_channel_counts(torchvision_model):
    model = create_pretrained_model(
        torchvision_model.state_dict(), num_classes=5, in_chans=1, aux_logits=True
    ).train()
    assert [logits.shape for logits in model(torch.randn(2, 1, 64, 64))] == [(2, 5)] * 3
    torch.testing.assert_close(
        model.features.conv1.conv.weight, torchvision_model.conv1.conv.weight.sum(1, keepdim=True)
    )


def test_native_state_dict_loads_as_pretrained():
    state_dict = timm.create_model("googlenet_tv", width=0.1).state_dict()
    torch.testing.assert_close(create_pretrained_model(state_dict, width=0.1).state_dict(), state_dict)
