"""`TrainedModel`: a network with its classes, its preprocessing and the record of its training data."""

import base64
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from dcnn.data.manifest import DataChangedError, Manifest
from dcnn.data.preprocessing import Preprocessing
from dcnn.data.splits import recover_manifest
from dcnn.errors import UserError
from dcnn.imports import is_file_source, make_missing_import_error
from dcnn.inference.options import Batching
from dcnn.models.factory import Architecture
from dcnn.models.names import resolve_model_name
from dcnn.recipe.data import DataSettings

# Every export has these, also one of version 0.1.
REQUIRED_METADATA_KEYS = {"classes", "preprocessing", "architecture", "weights", "recipe", "fingerprint"}
# The keys of a recipe's `data` section that an export keeps. None of them is a path.
_EXPORTED_DATA_KEYS = ("dataset", "holdout")

ManifestLoader = Callable[[DataSettings | None], Manifest | None]


@dataclass
class TrainedModel:
    """One interface to a run, an export and a pretrained model.

    Args:
        source: The path or name that the user gave.
        weights: "averaged", "raw" or "pretrained".
        recipe: Complete for a run, partial for an export, and empty for a pretrained model.
        fingerprint: Counts and digests of the training data of a run that version 0.1 started.
        load_manifest: Returns the manifest of the training data, or None if it is unknown. Version 0.1
            stored none, so it is recovered from the run's own data or from the data given as the argument.
    """

    source: str
    network: nn.Module
    classes: list[str]
    preprocessing: Preprocessing
    architecture: Architecture
    weights: str
    recipe: dict[str, Any] = field(default_factory=dict)
    fingerprint: dict[str, Any] = field(default_factory=dict)
    load_manifest: ManifestLoader = field(default=lambda _: None)

    def with_batching(self, batching: Batching) -> "TrainedModel":
        """Return this model with the `image_size` and `pixel_range` of `batching`, where they are set."""
        original = self.preprocessing
        overrides = {key: value for key in ("image_size", "pixel_range") if (value := getattr(batching, key))}
        preprocessing = Preprocessing.from_dict(original.to_dict() | overrides)
        if preprocessing.input_size != original.input_size and not self._accepts_input(
            preprocessing.input_size
        ):
            raise UserError(
                f"{self.source} takes {original.height}×{original.width} pixels, not "
                f"{preprocessing.height}×{preprocessing.width}. Leave out `data.image_size`."
            )
        return replace(self, preprocessing=preprocessing)

    def to_metadata(self) -> dict[str, Any]:
        """Return the JSON values that an export needs beside its weights. They hold no path or file name."""
        data = self.recipe.get("data", {})
        recipe = {
            "seed": self.recipe.get("seed", 0),
            "data": {key: data[key] for key in _EXPORTED_DATA_KEYS if key in data},
        }
        if imports := self.recipe.get("imports"):
            recipe["imports"] = [Path(name).name if is_file_source(name) else name for name in imports]
        preprocessing = self.preprocessing.to_dict()
        if self.preprocessing.mean_image is not None:
            preprocessing["mean_image"] = self.preprocessing.mean_image.tolist()
        manifest = self.load_manifest(None)
        return {
            "classes": self.classes,
            "preprocessing": preprocessing,
            "architecture": vars(self.architecture),
            "weights": self.weights,
            "recipe": recipe,
            "fingerprint": self.fingerprint,
            "manifest": None
            if manifest is None
            else base64.b64encode(manifest.anonymize().to_bytes()).decode(),
        }

    @classmethod
    def from_metadata(cls, source: str, network: nn.Module, metadata: dict[str, Any]) -> "TrainedModel":
        preprocessing = Preprocessing.from_dict(metadata["preprocessing"])
        if preprocessing.mean_image is not None:
            preprocessing = replace(preprocessing, mean_image=torch.as_tensor(preprocessing.mean_image))
        return cls(
            source=source,
            network=network,
            classes=metadata["classes"],
            preprocessing=preprocessing,
            architecture=Architecture(**metadata["architecture"]),
            weights=metadata["weights"],
            recipe=metadata["recipe"],
            fingerprint=metadata["fingerprint"],
            load_manifest=partial(_load_export_manifest, metadata),
        )

    @torch.no_grad()
    def _accepts_input(self, input_size: tuple[int, int, int]) -> bool:
        if self.preprocessing.mean_image is not None:
            return False
        device = next((parameter.device for parameter in self.network.parameters()), "cpu")
        try:
            self.network(torch.zeros(1, *input_size, device=device))
        except (RuntimeError, AssertionError, ValueError):
            return False
        return True


def _load_export_manifest(metadata: dict[str, Any], settings: DataSettings | None) -> Manifest | None:
    if encoded_manifest := metadata.get("manifest"):
        return Manifest.from_bytes(base64.b64decode(encoded_manifest))
    if settings and metadata["fingerprint"]:
        recipe = metadata["recipe"]
        settings = replace(settings, holdout=recipe["data"].get("holdout"))
        with suppress(DataChangedError):
            return recover_manifest(settings, recipe["seed"], metadata["fingerprint"], metadata["classes"])
    return None


def check_is_registered(source: str, name: str, imports: Sequence[str] = ()) -> None:
    """Raise a UserError that names the `imports` to add, unless timm's registry has the model `name`."""
    if not timm.is_model(resolve_model_name(name)):
        raise make_missing_import_error(f"The model {name} of {source}", imports)


def create_untrained_network(architecture: Architecture) -> nn.Module:
    """Create the network to load weights into, without advancing the global random number generator."""
    with torch.random.fork_rng(devices=[]):
        return architecture.create()


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error message, or the name of its type."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
