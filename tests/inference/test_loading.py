import json
import shutil

import pytest
import timm
import torch

import dcnn
from dcnn.checkpoint import read_checkpoint
from dcnn.errors import UserError
from dcnn.run_directory import STATUS_GENERATOR, RunDirectory
from tests.support.trained_models import CLASSES, write_imagenet_hub_directory, write_random_checkpoint


@pytest.mark.parametrize(("weights", "key"), [("averaged", "state_dict_ema"), ("raw", "state_dict")])
def test_load_returns_selected_weights_in_eval_mode(tmp_path, weights, key):
    path = write_random_checkpoint(tmp_path / "model.ckpt")
    rng_state = torch.get_rng_state()
    model = dcnn.load(path, weights)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not any(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), getattr(read_checkpoint(path), key), rtol=0, atol=0)


def test_load_sets_classes_and_preprocessing_for_timm(tmp_path):
    args = {"width": 1 / 32}
    model = dcnn.load(
        write_random_checkpoint(tmp_path / "model.ckpt", name="dcnn_vgg16", args=args, crop_pct=0.9)
    )
    config = timm.data.resolve_model_data_config(model)
    assert (config["input_size"], config["mean"], config["crop_pct"]) == ((3, 16, 16), (0.4, 0.5, 0.6), 0.9)
    assert model.pretrained_cfg["label_names"] == CLASSES
    assert timm.create_model("dcnn_vgg16", **args).pretrained_cfg["input_size"] == (3, 224, 224)


def test_load_without_averaging_returns_raw_weights(tmp_path):
    checkpoint = read_checkpoint(write_random_checkpoint(tmp_path / "model.ckpt"))
    checkpoint.state_dict_ema = None
    checkpoint.save(tmp_path / "run" / "checkpoints" / "last.ckpt")
    torch.testing.assert_close(dcnn.load(tmp_path / "run").state_dict(), checkpoint.state_dict)


def test_load_falls_back_to_previous_checkpoint(tmp_path):
    expected = read_checkpoint(write_random_checkpoint(RunDirectory(tmp_path).previous)).state_dict_ema
    torch.testing.assert_close(dcnn.load(tmp_path).state_dict(), expected)


def test_load_reads_hub_directory_weights(tmp_path):
    directory = write_imagenet_hub_directory(tmp_path / "hub")
    expected = timm.create_model(f"local-dir:{directory}", pretrained=True).state_dict()
    for name in (directory, f"local-dir:{directory}", directory / "model.safetensors"):
        torch.testing.assert_close(dcnn.load(name).state_dict(), expected)
    assert dcnn.load(directory).pretrained_cfg["label_names"][0] == "n01440764"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "runs/firts",
            "no run, checkpoint, export or pretrained timm model named runs/firts. Did you mean runs/first",
        ),
        ("first", "Did you mean runs/first"),
        ("runs", "such as runs/first"),
        ("runs/first", "holds no checkpoint"),
        ("", "neither a run nor an export"),
        ("dcnn_vgg16", "no pretrained weights. Train it"),
        ("resnet18.a1_in1", "Did you mean resnet18.a1_in1k"),
        ("resnet18x", "Did you mean resnet18"),
        ("timm/resnet18.a1_in1k", "Did you mean resnet18.a1_in1k"),
        ("runs/first/recipe.yaml", "Use another copy"),
        ("model.onnx", "only evaluate and predict"),
    ],
)
def test_load_invalid_source_names_cause(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    run = RunDirectory(tmp_path / "runs" / "first")
    run.write_recipe("seed: 0")
    run.status_file.write_text(json.dumps({"generator": STATUS_GENERATOR}))
    with pytest.raises(UserError, match=message):
        dcnn.load(name)


def test_load_rejects_corrupt_hub_directory(tmp_path):
    valid_directory = write_imagenet_hub_directory(tmp_path / "valid")
    corruptions = [
        ("model.safetensors", b"cut"),
        ("config.json", b"{"),
        ("config.json", b"{}"),
        ("config.json", b"[]"),
    ]
    for index, (file_name, content) in enumerate(corruptions):
        directory = shutil.copytree(valid_directory, tmp_path / str(index))
        (directory / file_name).write_bytes(content)
        with pytest.raises(UserError, match="corrupt or is not a timm model directory"):
            dcnn.load(directory)


def test_load_rejects_unknown_weights_kind():
    with pytest.raises(UserError, match="averaged or raw"):
        dcnn.load("anything", "ema")


def test_load_rejects_weights_of_other_architecture(tmp_path):
    checkpoint = read_checkpoint(write_random_checkpoint(tmp_path / "model.ckpt"))
    checkpoint.architecture["name"] = "cnn_mnist"
    checkpoint.save(tmp_path / "model.ckpt")
    with pytest.raises(UserError, match="do not fit this cnn_mnist"):
        dcnn.load(tmp_path / "model.ckpt")
