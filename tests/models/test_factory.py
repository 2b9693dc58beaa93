from dataclasses import asdict

import pytest
import timm
import torch
from timm.models import save_for_hf

from dcnn.checkpoint import Checkpoint
from dcnn.errors import UserError
from dcnn.models.factory import Architecture, is_plain_module, resolve_architecture
from dcnn.recipe.model import ModelSettings
from tests.support.initialization import NARROW_ARGS, initialize_model


def test_architecture_rebuilds_model_from_plain_types():
    architecture, model = initialize_model(
        "cnn_mnist", {"pool": 2}, size=40, convert={"include": ["features.conv2"]}
    )
    assert architecture.args == {"num_classes": 3, "in_chans": 3, "img_size": 40, "pool": 2}
    rebuilt, x = Architecture(**asdict(architecture)).create().eval(), torch.randn(1, 3, 40, 40)
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(rebuilt(x), model.eval()(x))
    assert abs(model.features.conv2.conv.weight.mean()) < 0.02, "random filters need no warm start"


def test_resolve_architecture_preserves_rng_state():
    rng_state = torch.get_rng_state()
    resolve_architecture(ModelSettings("dcnn_mnist"), 10, 1, 28)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_timm_loads_checkpoint_without_its_auxiliary_heads(tmp_path):
    architecture, model = initialize_model("dcnn_vgg11", NARROW_ARGS)
    Checkpoint({}, asdict(architecture), [], {}, {}, model.state_dict(), step=1).save(tmp_path / "a.ckpt")
    loaded = timm.create_model("dcnn_vgg11", width=1 / 16, num_classes=3, checkpoint_path=tmp_path / "a.ckpt")
    assert torch.equal(loaded.head.fc.weight, model.head.fc.weight)


def test_deprecated_name_resolves_to_current_name_and_tag():
    architecture = resolve_architecture(ModelSettings("ssl_resnet18"), 3, 3, 32)
    assert architecture.name == "resnet18.fb_ssl_yfcc100m_ft_in1k"


def test_local_dir_loads_weights_and_stores_registry_name(tmp_path):
    source_model = timm.create_model("test_vit", depth=1, num_classes=3, img_size=32)
    save_for_hf(source_model, tmp_path, safe_serialization=True)
    architecture, model = initialize_model(f"local-dir:{tmp_path}", size=32, pretrained=True)
    assert architecture.name == "test_vit"
    torch.testing.assert_close(model.state_dict(), source_model.state_dict(), rtol=0, atol=0)
    architecture.create().load_state_dict(model.state_dict())

    _, resized = initialize_model(f"local-dir:{tmp_path}", size=(32, 64), pretrained=True)
    assert resized.pos_embed.shape[1] == 2 * 4 + 1
    with pytest.raises(UserError, match="weights would be ignored"):
        initialize_model(f"local-dir:{tmp_path}")


def test_plain_module_gets_timm_attributes(plain_model_name):
    _, model = initialize_model(plain_model_name)
    assert is_plain_module(model)
    assert not is_plain_module(initialize_model("test_resnet")[1])
    assert model.num_classes == 3
    assert (model.pretrained_cfg["first_conv"], model.pretrained_cfg["classifier"]) == ("0", "4")


def test_wrong_output_shape_is_rejected(plain_model_name):
    with pytest.raises(UserError, match=r"returns shape \(2, 5\).* 3 classes"):
        initialize_model(plain_model_name, {"output_count": 5})


@pytest.mark.parametrize(
    ("name", "args", "size"),
    [("test_vit", {"dynamic_img_size": False}, 48), ("googlenet", {"width": 0.1}, 16)],
)
def test_unsupported_train_size_is_rejected(name, args, size):
    with pytest.raises(UserError, match=f"{size}×{size} images of data.train_sizes"):
        resolve_architecture(ModelSettings(name, args), 3, 3, 32, train_sizes=[[0, size], [1, 32]])


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("dcnn_vg16", {}, "Did you mean dcnn_vgg16"),
        ("resnet18.a1_in1", {}, r"Did you mean resnet18\.a1_in1k"),
        ("local-dir:missing", {"pretrained": True}, "Cannot read the timm configuration"),
        ("dcnn_vgg16", {"pretrained": True}, "No pretrained weights"),
        ("resnet18", {"pretrained": True, "init": "run"}, "only one"),
        ("dcnn_vgg16", {"args": {"widht": 2}}, r"model\.args\.widht.*Did you mean width"),
        ("dcnn_vgg16", {"args": {"width": "wide"}}, "Check the values"),
        ("dcnn_vgg16", {"args": {"num_classes": 10}}, "the data has 3"),
        ("dcnn_vgg16", {"args": {"checkpoint_path": "x"}}, "cannot set checkpoint_path"),
        ("cnn_vgg16", {"convert": {"exlude": []}}, r"model\.convert\.exlude.*Did you mean exclude"),
        ("googlenet", {"args": NARROW_ARGS, "size": 30}, "30×30 images of data.image_size"),
        ("cnn_mnist", {"size": 8}, "img_size=8 is too small"),
    ],
)
def test_invalid_settings_error_names_cause(name, settings, message):
    with pytest.raises(UserError, match=message):
        initialize_model(name, **settings)
