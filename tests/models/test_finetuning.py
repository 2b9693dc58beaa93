"""`model.init` with each kind of source."""

import argparse
from dataclasses import asdict
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
import torchvision
from timm.models import save_for_hf
from timm.utils import CheckpointSaver, ModelEmaV3
from torch import nn

from dcnn.checkpoint import Checkpoint
from dcnn.data.preprocessing import Preprocessing
from dcnn.errors import UserError
from dcnn.inference.initial_weights import open_initial_weights
from dcnn.recipe.model import ModelSettings
from tests.support.initialization import NARROW_ARGS, initialize_model
from tests.support.small_models import randomize_weights


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def save_checkpoint(name, args=None, size=32, **settings):
    """Write a.ckpt for the classes a, b and c, with zero raw weights. Return the averaged model."""
    architecture, model = initialize_model(name, args, size=size, **settings)
    averaged_state = randomize_weights(model).state_dict()
    raw_state = {key: torch.zeros_like(value) for key, value in averaged_state.items()}
    preprocessing = Preprocessing(size, 3, (0.5,) * 3, (0.5,) * 3, 1.0, "bilinear").to_dict()
    Checkpoint({}, asdict(architecture), list("abc"), preprocessing, raw_state, averaged_state, step=1).save(
        Path("a.ckpt")
    )
    return model.eval()


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "args", "classes", "head_prefixes"),
    [
        ("dcnn_vgg11", NARROW_ARGS, "xyz", ("head.", "aux.")),
        ("dcnn_vgg11", NARROW_ARGS, "abcd", ("head.", "aux.")),
        ("test_resnet", {}, "abx", ("fc.",)),
    ],
)
def test_other_classes_keep_backbone_and_reset_heads(name, args, classes, head_prefixes):
    source_state = save_checkpoint(name, args).state_dict()
    _, model = initialize_model(name, args, classes, init="a.ckpt")
    for key, value in model.state_dict().items():
        if value.ndim > 1:
            assert torch.equal(value, source_state[key]) != key.startswith(head_prefixes), key


@pytest.mark.parametrize(("classes", "rows"), [("abc", [0, 1, 2]), ("ca", [2, 0])])
def test_known_classes_keep_their_logits(classes, rows, plain_model_name):
    x = torch.randn(2, 3, 32, 32)
    for name, args in [(plain_model_name, {}), ("test_resnet", {}), ("dcnn_vgg11", NARROW_ARGS)]:
        source_model = save_checkpoint(name, args)
        _, model = initialize_model(name, args, classes, init="a.ckpt")
        torch.testing.assert_close(model.eval()(x), source_model(x)[:, rows])
    assert torch.equal(model.aux.pool3.fc.weight, source_model.aux.pool3.fc.weight[rows])


@pytest.mark.parametrize(
    ("file_name", "wrap"),
    [
        ("plain.pth", lambda state: state),
        ("ddp.pt", lambda state: {"model": {f"module.{key}": value for key, value in state.items()}}),
        ("old.pth", lambda state: {k: v for k, v in state.items() if "num_batches_tracked" not in k}),
        (
            "lightning.ckpt",
            lambda state: {
                "pytorch-lightning_version": "2.6",
                "state_dict": {f"model.{key}": value for key, value in state.items()},
            },
        ),
        ("model.safetensors", None),
    ],
)
def test_state_dict_file_loads_completely(file_name, wrap):
    source_model = randomize_weights(timm.create_model("test_resnet", num_classes=3))
    if wrap:
        torch.save(wrap(source_model.state_dict()), file_name)
    else:
        safetensors.torch.save_file(source_model.state_dict(), file_name)
    assert_same_weights(initialize_model("test_resnet", init=file_name)[1], source_model)


def test_timm_training_checkpoint_gives_averaged_weights_and_preprocessing():
    model = timm.create_model("test_resnet", num_classes=3)
    model_ema = ModelEmaV3(model)
    randomize_weights(model_ema.module)
    args = argparse.Namespace(model="test_resnet", img_size=48, mean=[0.25], std=None)
    optimizer = torch.optim.SGD(model.parameters())
    CheckpointSaver(model, optimizer, args, model_ema, checkpoint_dir=".").save_checkpoint(0, metric=1.0)
    assert_same_weights(initialize_model("test_resnet", init="last.pth.tar")[1], model_ema.module)
    preprocessing = open_initial_weights(ModelSettings("test_resnet", init="last.pth.tar")).preprocessing
    assert (preprocessing.image_size, preprocessing.mean) == (48, (0.25,) * 3)


def test_hub_directory_matches_classes_by_name():
    source_model = timm.create_model("test_resnet", num_classes=3)
    save_for_hf(source_model, "hub", {"label_names": ["c", "a", "b"]}, safe_serialization=True)
    _, model = initialize_model("test_resnet", init="hub")
    assert torch.equal(model.fc.weight, source_model.fc.weight[[1, 2, 0]])


class CreateFileOnLoad:
    def __reduce__(self):
        return open, ("executed", "w")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"state_dict": CreateFileOnLoad()}, "could run code"),
        ([torch.zeros(1)], "holds a list"),
        ({"epoch": 3}, "is not a state dict"),
        ({"weight": torch.zeros(1)}, "does not fit: conv1"),
    ],
)
def test_unusable_file_is_rejected_without_running_code(content, message):
    torch.save(content, "a.pth")
    with pytest.raises(UserError, match=message):
        initialize_model("test_resnet", init="a.pth")
    assert not Path("executed").exists()


@pytest.mark.parametrize(("old_size", "new_size"), [((32, 32), (64, 64)), ((32, 64), (64, 32))])
def test_position_embedding_is_resampled(old_size, new_size):
    pos_embed = save_checkpoint("test_vit", {"depth": 1}, old_size).pos_embed
    _, model = initialize_model("test_vit", {"depth": 1}, size=new_size, init="a.ckpt")
    grid = pos_embed[:, 1:].unflatten(1, (old_size[0] // 16, -1)).permute(0, 3, 1, 2)
    expected = F.interpolate(grid, [size // 16 for size in new_size], mode="bicubic", antialias=True)
    torch.testing.assert_close(model.pos_embed, torch.cat([pos_embed[:, :1], expected.flatten(2).mT], dim=1))


@pytest.mark.parametrize("source_convert", [None, {}])
def test_init_converts_plain_run_and_continues_converted_run(source_convert):
    source_layer = save_checkpoint("cnn_vgg16", NARROW_ARGS, convert=source_convert).features.conv2_1.conv
    layer = initialize_model("cnn_vgg16", NARROW_ARGS, init="a.ckpt", convert={"margin": 100})[
        1
    ].features.conv2_1.conv
    x = torch.rand(1, source_layer.in_channels, 8, 8)
    assert layer.weight.shape[-1] == 4
    torch.testing.assert_close(layer(x)[..., 1:-1, 1:-1], source_layer(x)[..., 1:-1, 1:-1])


@pytest.mark.parametrize("batch_norm", [False, True])
@torch.no_grad()
def test_torchvision_vgg_initializes_dcnn_vgg(batch_norm):
    layout = [4, 4, "M", 8, 8, "M", 16, 16, 16, "M", 32, 32, 32, "M", 32, 32, 32, "M"]
    source_model = nn.ModuleDict({"features": torchvision.models.vgg.make_layers(layout, batch_norm)})
    for module in randomize_weights(source_model).eval().modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    torch.save(source_model.state_dict(), "vgg.pth")
    x = torch.randn(64, 3, 32, 32)
    settings = {"args": {"width": 1 / 16}, "init": "vgg.pth", "load_images": lambda: x}

    _, cnn_model = initialize_model("cnn_vgg16", **settings)
    expected = source_model.features(x)
    torch.testing.assert_close(cnn_model.eval().forward_features(x), expected, rtol=1e-3, atol=1e-3)
    if not batch_norm:
        assert (cnn_model.train().forward_features(x) - expected).norm() < 0.05 * expected.norm()

    layer = initialize_model("dcnn_vgg16", **settings)[1].features.conv5_3.conv
    is_original = (layer.effective_filters() == cnn_model.features.conv5_3.conv.weight[:, None]).all(
        (2, 3, 4)
    )
    assert is_original.any(1).all()
    with pytest.raises(UserError, match="13 convolutions, and the model has 8"):
        initialize_model("dcnn_vgg11", **settings)


def test_grayscale_data_sums_color_filters():
    weight = save_checkpoint("dcnn_vgg11", NARROW_ARGS).features.conv1_1.conv.weight
    _, model = initialize_model("dcnn_vgg11", NARROW_ARGS, in_chans=1, init="a.ckpt")
    torch.testing.assert_close(model.features.conv1_1.conv.weight, weight.sum(1, keepdim=True))


@pytest.mark.parametrize(("name", "args"), [("dcnn_vgg13", NARROW_ARGS), ("dcnn_vgg11", {"width": 1 / 8})])
def test_mismatched_backbone_is_rejected(name, args):
    save_checkpoint("dcnn_vgg11", NARROW_ARGS)
    with pytest.raises(UserError, match=r"does not fit: features\.conv1"):
        initialize_model(name, args, init="a.ckpt")
