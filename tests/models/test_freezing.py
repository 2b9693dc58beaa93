import copy

import pytest
import timm
import torch
from torch import nn

from dcnn.errors import UserError
from dcnn.models.finetuning import freeze_modules
from tests.support.small_models import create_small_model, make_images


@pytest.mark.parametrize("transform", [lambda model: model, copy.deepcopy])
def test_training_changes_only_unfrozen_tensors(transform):
    model = create_small_model("dcnn_cifar", stage_drop_rate=0.0)
    freeze_modules(model, ["features.conv[12]_*"])
    model = transform(model)
    initial_state = copy.deepcopy(model.state_dict())

    nn.Sequential(model).eval().train()
    model.features.conv1_1.bn.reset_running_stats()
    model(make_images(model)).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1).step()

    assert not model.features.conv1_1.bn.training
    for key, value in model.state_dict().items():
        assert torch.equal(value, initial_state[key]) == key.startswith(
            ("features.conv1", "features.conv2")
        ), key


@pytest.mark.parametrize("norm_class", [nn.BatchNorm2d, nn.SyncBatchNorm])
def test_frozen_norm_uses_running_statistics_in_training_mode(norm_class):
    model, x = nn.Sequential(norm_class(3), nn.Conv2d(3, 2, 1)), torch.randn(2, 3, 4, 4) + 5
    expected = model.eval()(x)
    freeze_modules(model, ["0"])
    assert torch.equal(model.train()(x), expected)


def test_patterns_select_parameters():
    model = timm.create_model("test_vit")
    freeze_modules(model, ["pos_embed", "blocks.0.*.bias"])
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    layers = ["norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2"]
    assert frozen == {"pos_embed", *(f"blocks.0.{layer}.bias" for layer in layers)}


@pytest.mark.parametrize(
    ("patterns", "message"), [(["*"], "nothing to train"), (["backbone"], "features, head")]
)
def test_invalid_patterns_raise(patterns, message):
    with pytest.raises(UserError, match=message):
        freeze_modules(create_small_model("dcnn_cifar"), patterns)
