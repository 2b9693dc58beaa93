"""Export a model. The copy is written to a temporary path, read back and compared before it is renamed."""

import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import torch

from dcnn.data.decoding.pixel_range import FULL_16_BIT_RANGE
from dcnn.errors import UserError
from dcnn.fileio import atomic_write, check_directory_replaceable, check_replaceable
from dcnn.inference.graph import PRODUCER
from dcnn.inference.hub import HUB_CONFIG, HUB_MANIFEST, HUB_WEIGHTS, is_hub_export, write_hub_directory
from dcnn.inference.loading import open_model
from dcnn.inference.model import TrainedModel, create_untrained_network
from dcnn.inference.onnx_file import read_onnx, write_onnx
from dcnn.inference.options import ExportFormat, WeightsKind
from dcnn.inference.pt2_file import is_pt2_export, read_pt2, write_pt2
from dcnn.metrics import get_logits
from dcnn.models.factory import is_plain_module

# Relative to the largest logit. Reordered float32 sums stay far below it, and a wrong weight far exceeds it.
RELATIVE_TOLERANCE = 1e-3

_FORMAT_BY_SUFFIX: dict[str, ExportFormat] = {".onnx": "onnx", ".pt2": "pt2"}
_FILE_SUFFIXES = (*_FORMAT_BY_SUFFIX, ".pt", ".pth", ".ckpt", ".safetensors")


@dataclass
class ExportResult:
    """The kind of weights written, the largest absolute logit difference, and warnings for the user."""

    weights: str
    difference: float
    warnings: list[str]


def export(
    source: str | Path,
    destination: str | Path,
    format: ExportFormat | None = None,
    weights: WeightsKind = "averaged",
) -> ExportResult:
    """Write a timm hub directory, an ONNX file or a `torch.export` archive.

    Args:
        source: A run directory, a checkpoint, an exported directory or a pretrained timm name.
        destination: A new path, or an earlier export of the same format, which is replaced.
        format: By default "onnx" or "pt2" if that is the suffix of `destination`, and otherwise "timm".
        weights: Which weights of a run to export.
    """
    destination = Path(destination).expanduser()
    format = format or _FORMAT_BY_SUFFIX.get(destination.suffix.lower(), "timm")
    _check_destination(destination, format)
    model = open_model(source, weights)
    exported_model = _remove_auxiliary_heads(model)
    if format == "timm":
        difference = _export_directory(model, exported_model, destination)
    else:
        write, read = (write_onnx, read_onnx) if format == "onnx" else (write_pt2, read_pt2)
        with atomic_write(destination) as partial_path:
            write(exported_model, partial_path)
            difference = _compare_logits(model, read(partial_path))
    return ExportResult(model.weights, difference, _list_warnings(model, format))


def _check_destination(destination: Path, format: ExportFormat) -> None:
    if format not in get_args(ExportFormat):
        raise UserError(f"`format` must be timm, onnx or pt2, not {format!r}.")
    if format == "onnx":
        check_replaceable(destination, PRODUCER, "an ONNX file")
    elif format == "pt2":
        check_replaceable(destination, is_pt2_export, "a PT2 archive")
    elif destination.suffix.lower() in _FILE_SUFFIXES:
        raise UserError(
            f"A timm export is a directory, but {destination} has the suffix of a file. "
            "Choose another name, or pass `format=pt2` or `format=onnx`."
        )
    else:
        # A new export needs an empty directory, except for hidden files such as those of a git clone.
        patterns = (HUB_CONFIG, HUB_WEIGHTS, HUB_MANIFEST) if is_hub_export(destination) else ("[!.]*",)
        check_directory_replaceable(destination, patterns, is_hub_export, "an export")


def _remove_auxiliary_heads(model: TrainedModel) -> TrainedModel:
    """Rebuild the network without them, since their tuple of outputs breaks timm's training script."""
    if not model.architecture.args.get("aux_logits"):
        return model
    architecture = replace(model.architecture, args=model.architecture.args | {"aux_logits": False})
    network = create_untrained_network(architecture)
    network.load_state_dict(model.network.state_dict(), strict=False)
    vars(network)["pretrained_cfg"] = model.network.pretrained_cfg
    return replace(model, network=network.eval(), architecture=architecture)


def _export_directory(model: TrainedModel, exported_model: TrainedModel, directory: Path) -> float:
    # The config is renamed last, so that an incomplete new directory is not taken for a model.
    with (
        atomic_write(directory / HUB_CONFIG) as config_path,
        atomic_write(directory / HUB_WEIGHTS) as weights_path,
        tempfile.TemporaryDirectory(prefix=".export-", dir=directory) as temporary_name,
    ):
        temporary_directory = Path(temporary_name)
        write_hub_directory(exported_model, temporary_directory)
        difference = _compare_logits(model, open_model(temporary_directory))
        # safetensors writes a file that only its owner can read.
        shutil.copymode(temporary_directory / HUB_CONFIG, temporary_directory / HUB_WEIGHTS)
        (temporary_directory / HUB_CONFIG).replace(config_path)
        (temporary_directory / HUB_WEIGHTS).replace(weights_path)
        if (temporary_directory / HUB_MANIFEST).exists():
            (temporary_directory / HUB_MANIFEST).replace(directory / HUB_MANIFEST)
        else:
            (directory / HUB_MANIFEST).unlink(missing_ok=True)
    return difference


@torch.no_grad()
def _compare_logits(original: TrainedModel, exported: TrainedModel) -> float:
    """Return the largest absolute logit difference on random uint8 images, at batch sizes 1 and 3."""
    generator = torch.Generator().manual_seed(0)
    batches = (
        torch.randint(256, (4, *original.preprocessing.input_size), generator=generator).byte().split([1, 3])
    )
    expected, actual = (
        torch.cat([get_logits(model.network(model.preprocessing.normalize(batch))) for batch in batches])
        for model in (original, exported)
    )
    if not expected.isfinite().all():
        raise UserError(f"{original.source} gives NaN or infinite logits. Export an earlier checkpoint.")
    difference = (expected - actual).abs().max().item()
    if not difference <= RELATIVE_TOLERANCE * expected.abs().max().item():
        raise UserError(
            f"The export's logits differ from those of {original.source} by {difference:.3g}, "
            "so it was discarded. Try another `format`."
        )
    return difference


def _list_warnings(model: TrainedModel, format: ExportFormat) -> list[str]:
    warnings, preprocessing = [], model.preprocessing
    if format == "timm" and (model.architecture.convert is not None or is_plain_module(model.network)):
        kind = "a plain nn.Module" if model.architecture.convert is None else "a converted network"
        warnings.append(
            f"timm cannot load {kind}. Open this directory with dcnn.load, or export as pt2 or onnx."
        )
    if format == "timm" and preprocessing.mean_image is not None:
        warnings.append(
            "This model subtracts a mean image, but timm's transform subtracts only its mean color. "
            "dcnn evaluate, dcnn predict and the pt2 and onnx exports subtract the whole image."
        )
    if preprocessing.pixel_range not in (None, FULL_16_BIT_RANGE):
        warnings.append(
            f"This model scales {list(preprocessing.pixel_range or ())} in high-depth images to 0..255. "
            "dcnn evaluate and dcnn predict do so; other code must apply the stored pixel_range itself."
        )
    return warnings
