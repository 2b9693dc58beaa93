"""Open a model: a run directory, a checkpoint, an export or a pretrained timm name."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from torch import nn

from dcnn.checkpoint import Checkpoint, read_checkpoint
from dcnn.data.preprocessing import Preprocessing
from dcnn.data.run_manifest import load_run_manifest
from dcnn.errors import UserError
from dcnn.inference.hub import HUB_CONFIG, HUB_WEIGHTS, load_pretrained_model, read_hub_directory
from dcnn.inference.model import TrainedModel, check_is_registered, create_untrained_network
from dcnn.inference.onnx_file import read_onnx
from dcnn.inference.options import WeightsKind
from dcnn.models.factory import Architecture
from dcnn.run_directory import RunDirectory

# These keys of a `pretrained_cfg` describe the registry's weights, which a run has replaced.
_PRETRAINED_ONLY_KEYS = ("test_input_size", "test_crop_pct", "label_descriptions", "url", "hf_hub_id", "tag")


def load(model: str | os.PathLike[str], weights: WeightsKind = "averaged") -> nn.Module:
    """Load a timm model onto the CPU, in eval mode.

    Its `pretrained_cfg` holds the class names and the preprocessing, for timm's `create_transform`. Its
    `preprocessing` attribute also holds any mean image and pixel range, which timm cannot express.

    Args:
        model: A run directory, a checkpoint, an exported directory or a pretrained timm name.
        weights: Which weights of a run to load. A run without averaging has only the raw ones.
    """
    return open_model(model, weights).network


def open_model(source: str | os.PathLike[str], weights: WeightsKind = "averaged") -> TrainedModel:
    """Load a model as `load` does, and return it with its metadata."""
    if weights not in get_args(WeightsKind):
        raise UserError(f"`weights` must be averaged or raw, not {weights!r}.")
    source = os.fspath(source).removeprefix("local-dir:")
    path = Path(source).expanduser()
    if _is_onnx(path):
        raise UserError(f"{path} is an ONNX file, which only evaluate and predict accept. Give its run.")
    if path.suffix.lower() == ".pt2":
        raise UserError(
            f"{path} is a PT2 archive, and opening one can run code. "
            "Give its run or another export, or load it yourself with torch.export.load."
        )
    if path.name in (HUB_CONFIG, HUB_WEIGHTS):
        path = path.parent
    if path.is_file() or RunDirectory(path).is_run():
        return create_trained_model(source, read_checkpoint(path), weights, path)
    if path.is_dir() and not (path / HUB_CONFIG).is_file():
        raise _make_no_model_error(path)
    model = read_hub_directory(source, path) if path.is_dir() else load_pretrained_model(source)
    _check_weights_available(model, weights)
    return _prepare_for_inference(model)


def load_model_or_onnx(source: str | os.PathLike[str], weights: WeightsKind = "averaged") -> TrainedModel:
    """Open a model as `open_model` does, or an ONNX export, whose network supports only a forward pass."""
    if not _is_onnx(path := Path(source).expanduser()):
        return open_model(source, weights)
    model = read_onnx(path)
    _check_weights_available(model, weights)
    return model


def create_trained_model(
    source: str, checkpoint: Checkpoint, weights: WeightsKind = "averaged", path: Path | None = None
) -> TrainedModel:
    """Build the model of a checkpoint that was read from `path`, by default from `source`."""
    averaged_weights = checkpoint.state_dict_ema if weights == "averaged" else None
    architecture = Architecture(**checkpoint.architecture)
    check_is_registered(source, architecture.name, checkpoint.recipe.get("imports", ()))
    network = create_untrained_network(architecture)
    try:
        network.load_state_dict(averaged_weights or checkpoint.state_dict)
    except RuntimeError as error:
        raise UserError(
            f"The weights of {source} do not fit this {architecture.name}. "
            "Install the versions of dcnn, timm and your own modules that trained it."
        ) from error
    model = TrainedModel(
        source=source,
        network=network,
        classes=checkpoint.classes,
        preprocessing=Preprocessing.from_dict(checkpoint.preprocessing),
        architecture=architecture,
        weights="averaged" if averaged_weights else "raw",
        recipe=checkpoint.recipe,
        fingerprint=checkpoint.fingerprint,
    )
    if checkpoint.manifest or checkpoint.fingerprint:
        # The loader outlives this call, and must not keep the weights and the optimizer state in memory.
        stripped_checkpoint = replace(
            checkpoint, state_dict={}, state_dict_ema=None, training={"data": checkpoint.fingerprint}
        )
        model = replace(
            model, load_manifest=partial(load_run_manifest, stripped_checkpoint, path or Path(source))
        )
    return _prepare_for_inference(model)


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _check_weights_available(model: TrainedModel, weights: WeightsKind) -> None:
    if weights == "raw" and model.weights == "averaged":
        raise UserError(f"{model.source} holds only averaged weights. For the raw ones, give its run.")


def _prepare_for_inference(model: TrainedModel) -> TrainedModel:
    """Put the network in eval mode, and make its timm configuration describe these weights."""
    config = dict(getattr(model.network, "pretrained_cfg", {}))
    if model.weights != "pretrained":
        config = {key: value for key, value in config.items() if key not in _PRETRAINED_ONLY_KEYS}
        config |= model.preprocessing.to_timm()
    config |= {"num_classes": len(model.classes), "label_names": model.classes}
    # timm's convention: its builder also attaches the configuration to the instance.
    vars(model.network).update(pretrained_cfg=config, default_cfg=config, preprocessing=model.preprocessing)
    model.network.eval()
    return model


def _make_no_model_error(directory: Path) -> UserError:
    message = f"The directory {directory} is neither a run nor an export."
    run_paths = (path for path in directory.iterdir() if path.is_dir() and RunDirectory(path).is_run())
    if candidates := sorted(directory.glob("[!.]*.ckpt")) or sorted(run_paths):
        return UserError(f"{message} Give one, such as {candidates[0]}.")
    return UserError(f"{message} If it holds the images to evaluate on, pass it as `data.path`.")
