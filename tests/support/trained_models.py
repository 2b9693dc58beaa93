"""Small runs and models, and in-process calls of the command line."""

import json
from dataclasses import asdict

import timm
import torch
from timm.models import save_for_hf

from dcnn.checkpoint import Checkpoint, read_checkpoint
from dcnn.cli.main import main
from dcnn.data.preprocessing import Preprocessing
from dcnn.models.factory import Architecture
from dcnn.recipe.loading import resolve_recipe
from dcnn.training import fit

CLASSES = ["class0", "class1", "class2"]


def train_tiny_model(output_directory, data_path, **overrides):
    recipe = {
        "model": {"name": "dcnn_cifar", "args": {"width": 1 / 32, "stage_drop_rate": 0}},
        "data": {"path": str(data_path), "image_size": 16, "batch_size": 6, "workers": 0},
        "trainer": {"max_epochs": 3, "accelerator": "cpu"},
    }
    fit(resolve_recipe(recipe, overrides), output_directory)
    return output_directory


def read_last_metrics(run_directory):
    return read_checkpoint(run_directory).history[-1]


def write_random_checkpoint(
    path, classes=CLASSES, name="dcnn_mnist", args=None, convert=None, seed=0, **preprocessing
):
    """Write an untrained model whose raw and averaged weights differ."""
    defaults = {"image_size": 16, "channels": 3, "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}
    preprocessing = Preprocessing(
        **defaults | {"crop_pct": 0.875, "interpolation": "bilinear"} | preprocessing
    )
    args = {"num_classes": len(classes), "in_chans": preprocessing.channels} | (args or {})
    if name.endswith("mnist"):
        args |= {"img_size": preprocessing.image_size, "hidden": 16}
    architecture = Architecture(name, args, convert)
    torch.manual_seed(seed)
    raw, averaged = (architecture.create().state_dict() for _ in range(2))
    Checkpoint({}, asdict(architecture), list(classes), preprocessing.to_dict(), raw, averaged, step=1).save(
        path
    )
    return path


def write_imagenet_hub_directory(directory, **data_config):
    """Write, with timm itself, a model of 1,000 unnamed classes."""
    torch.manual_seed(0)
    network = timm.create_model("test_resnet")
    save_for_hf(
        network, directory, safe_serialization=True, data_config={"input_size": (3, 32, 32)} | data_config
    )
    return directory


def run_cli(capsys, *arguments):
    capsys.readouterr()
    exit_code = main([str(argument) for argument in arguments])
    captured = capsys.readouterr()
    assert exit_code == 0, captured.err
    return captured


def run_cli_json(capsys, *arguments):
    return json.loads(run_cli(capsys, *arguments, "--json").out)


def run_cli_expect_error(capsys, *arguments):
    capsys.readouterr()
    exit_code = main([str(argument) for argument in arguments])
    captured = capsys.readouterr()
    assert (exit_code, captured.out) == (2, "")
    message = captured.err[captured.err.index("dcnn: ") :]
    assert len(message.splitlines()) <= 2
    return message
