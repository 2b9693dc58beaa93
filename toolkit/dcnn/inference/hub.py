"""Models in timm's formats: pretrained names, and hub directories, which include our exports."""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from timm.models import get_model_args, save_for_hf
from torch import nn

from dcnn.data.preprocessing import Preprocessing
from dcnn.errors import UserError, format_suggestion
from dcnn.inference.labels import get_class_description, get_class_names
from dcnn.inference.model import (
    REQUIRED_METADATA_KEYS,
    TrainedModel,
    check_is_registered,
    create_untrained_network,
    summarize_error,
)
from dcnn.models.factory import Architecture, is_plain_module
from dcnn.models.names import is_hub_name, resolve_model_name

HUB_CONFIG, HUB_WEIGHTS = "config.json", "model.safetensors"
HUB_MANIFEST = "manifest.b64"
# A larger manifest goes into HUB_MANIFEST, so that the config stays small.
MAX_INLINE_MANIFEST_BYTES = 1_000_000

_METADATA_KEY = "dcnn"


def write_hub_directory(model: TrainedModel, directory: Path) -> None:
    """Write the files of an export into an existing directory. A failed write raises OSError."""
    metadata = model.to_metadata()
    if len(metadata["manifest"] or "") > MAX_INLINE_MANIFEST_BYTES:
        (directory / HUB_MANIFEST).write_text(metadata.pop("manifest"))
        metadata["has_manifest_file"] = True
    descriptions = {name: get_class_description(name) for name in model.classes}
    config = {
        "label_names": model.classes,
        "label_descriptions": {name: text for name, text in descriptions.items() if text != name},
        _METADATA_KEY: metadata,
    }
    try:
        if is_plain_module(model.network):
            # Its entry point ignores `pretrained`, so timm would silently return random weights. Without
            # timm's keys in the config, `timm.create_model` fails instead.
            save_model(model.network.to(memory_format=torch.contiguous_format), str(directory / HUB_WEIGHTS))  # type: ignore[call-overload]
            (directory / HUB_CONFIG).write_text(json.dumps(config, indent=2))
        else:
            save_for_hf(model.network, str(directory), config, safe_serialization=True)
    except SafetensorError as error:
        raise OSError(summarize_error(error)) from error


def is_hub_export(directory: Path) -> bool:
    """Return whether `write_hub_directory` wrote the config of `directory`."""
    try:
        return _get_metadata(json.loads((directory / HUB_CONFIG).read_bytes())) is not None
    except (OSError, ValueError, AttributeError):
        return False


def read_hub_directory(source: str, directory: Path) -> TrainedModel:
    """Open an export of ours, or any directory that timm's `save_for_hf` wrote."""
    try:
        config = json.loads((directory / HUB_CONFIG).read_bytes())
        if (metadata := _get_metadata(config)) is None:
            check_is_registered(source, config["architecture"])
            return _wrap_timm_model(source, _create_pretrained_network(f"local-dir:{directory}"))
        # Someone may have copied only timm's two files, which are enough to use the model.
        if metadata.get("has_manifest_file") and (directory / HUB_MANIFEST).exists():
            metadata["manifest"] = (directory / HUB_MANIFEST).read_text()
        architecture = Architecture(**metadata["architecture"])
        check_is_registered(source, architecture.name, metadata["recipe"].get("imports", ()))
        if architecture.convert is None and "architecture" in config:
            network = _create_pretrained_network(f"local-dir:{directory}")
        else:  # timm can rebuild neither a converted network nor a plain nn.Module
            network = create_untrained_network(architecture)
            load_model(network, directory / HUB_WEIGHTS)
        return TrainedModel.from_metadata(source, network, metadata)
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"{directory} is corrupt or is not a timm model directory ({summarize_error(error)}). "
            "Export it again."
        ) from error


def load_pretrained_model(name: str) -> TrainedModel:
    """Open a name in timm's registry or `hf-hub:OWNER/NAME`. timm downloads and caches the weights."""
    if not is_hub_name(name):
        name = resolve_model_name(name)
        _check_has_weights(name)
    try:
        network = _create_pretrained_network(name)
    except Exception as error:  # the HTTP libraries of the download have no common base class for errors
        raise UserError(
            f"Cannot download the weights of {name} ({summarize_error(error)}).\nCheck the name and the "
            f"network, or run `dcnn export {name} DIRECTORY` online and give that directory."
        ) from error
    return _wrap_timm_model(name, network)


def _get_metadata(config: dict[str, Any]) -> dict[str, Any] | None:
    metadata = config.get(_METADATA_KEY)
    return metadata if isinstance(metadata, dict) and metadata.keys() >= REQUIRED_METADATA_KEYS else None


def _check_has_weights(name: str) -> None:
    pretrained_names = timm.list_pretrained()
    if name in pretrained_names or timm.is_model_pretrained(name):
        return
    if name in timm.list_models():
        raise UserError(f"{name} has no pretrained weights. Train it with `dcnn fit`, and give the run.")
    paths = [str(path) for directory in (Path(name).parent, Path("runs")) for path in directory.glob("*")]
    hint = format_suggestion(name, paths) or format_suggestion(name, pretrained_names)
    raise UserError(f"There is no run, checkpoint, export or pretrained timm model named {name}.{hint}")


def _create_pretrained_network(name: str) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(name, pretrained=True)


def _wrap_timm_model(source: str, network: nn.Module) -> TrainedModel:
    config = vars(network)["pretrained_cfg"]
    name = ".".join(config[key] for key in ("architecture", "tag") if config.get(key))
    architecture = Architecture(name, get_model_args(network), None)
    preprocessing = Preprocessing.from_timm(config)
    return TrainedModel(source, network, get_class_names(network), preprocessing, architecture, "pretrained")
