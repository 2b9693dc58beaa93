"""Open the weights of `model.init`: any model that `open_model` takes, or a file with a state dict."""

import argparse
import logging
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from timm.data import resolve_data_config
from timm.models import clean_state_dict

from dcnn.checkpoint import StateDict
from dcnn.data.dataset import Split
from dcnn.data.loader import iter_center_crops
from dcnn.data.preprocessing import Preprocessing
from dcnn.errors import UserError
from dcnn.inference.hub import HUB_CONFIG, HUB_WEIGHTS
from dcnn.inference.loading import open_model
from dcnn.inference.model import TrainedModel
from dcnn.models.finetuning import SourceWeights
from dcnn.models.names import resolve_model_spec
from dcnn.recipe.model import ModelSettings

logger = logging.getLogger(__name__)

# The entries under which training scripts store a state dict, averaged weights first.
STATE_DICT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
CALIBRATION_IMAGE_COUNT = 16


@dataclass
class InitialWeights(SourceWeights):
    """The weights with their `preprocessing`, if known, and their `model`, unless they are a bare file."""

    preprocessing: Preprocessing | None = None
    model: TrainedModel | None = None


def open_initial_weights(settings: ModelSettings) -> InitialWeights | None:
    """Open `settings.init`, if it is set. No code in the file is run."""
    if settings.init is None:
        return None
    path = Path(settings.init).expanduser()
    is_export = path.name in (HUB_CONFIG, HUB_WEIGHTS) and path.with_name(HUB_CONFIG).is_file()
    if path.is_file() and not is_export and path.suffix.lower() not in (".onnx", ".pt2"):
        content = _read_tensor_file(path)
        if "format_version" not in content:
            preprocessing = _infer_preprocessing(settings, content.get("args"))
            input_size = preprocessing.input_size if preprocessing else None
            state_dict = _extract_state_dict(content, path)
            return InitialWeights(settings.init, state_dict, None, input_size, preprocessing)
    model = open_model(settings.init)
    # `open_model` numbers the classes of a hub model that does not name them.
    is_unnamed = model.weights == "pretrained" and model.classes == list(map(str, range(len(model.classes))))
    return InitialWeights(
        name=settings.init,
        state_dict=model.network.state_dict(),
        classes=None if is_unnamed else model.classes,
        input_size=model.preprocessing.input_size,
        preprocessing=model.preprocessing,
        model=model,
    )


def get_default_preprocessing(
    settings: ModelSettings, initial_weights: InitialWeights | None
) -> Preprocessing | None:
    """Return the preprocessing that the initial weights were trained with, or None for random weights."""
    if initial_weights is not None:
        return initial_weights.preprocessing
    cfg = resolve_model_spec(settings.name).pretrained_cfg if settings.pretrained else None
    return Preprocessing.from_timm(cfg) if cfg else None


def load_calibration_images(split: Split, preprocessing: Preprocessing) -> torch.Tensor:
    """Return normalized center crops (NCHW) of a few images, evenly spaced over `split`."""
    indices = split.sample_indices(CALIBRATION_IMAGE_COUNT)
    (images,) = iter_center_crops(split, preprocessing, indices, CALIBRATION_IMAGE_COUNT, 0)
    return preprocessing.normalize(images)


def _read_tensor_file(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        # timm's train.py stores its options as a Namespace, which holds only data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"model.init {path} is not a weights file, or holds objects whose loading could run code. "
            "Save only the weights, with torch.save(model.state_dict(), PATH)."
        ) from error
    except Exception as error:  # A corrupt archive raises any of several unrelated types.
        raise UserError(f"model.init {path} is corrupt or is not a weights file ({error!r}).") from error
    if not isinstance(content, dict):
        raise UserError(f"model.init {path} holds a {type(content).__name__}, but must hold a state dict.")
    return content


def _extract_state_dict(content: dict[str, Any], path: Path) -> StateDict:
    """Return the state dict in `content`, without the prefixes of DDP, `torch.compile` and Lightning."""
    state_dict = next(
        (content[key] for key in STATE_DICT_KEYS if isinstance(content.get(key), dict)), content
    )
    if not state_dict or not all(isinstance(value, torch.Tensor) for value in state_dict.values()):
        raise UserError(
            f"model.init {path} is not a state dict, and has none under {', '.join(STATE_DICT_KEYS)}. "
            f"Its first keys are {list(content)[:5]}."
        )
    if "pytorch-lightning_version" in content:
        # The network is the attribute of the LightningModule that holds the most tensors.
        attributes = [key.partition(".")[0] for key in state_dict]
        prefix = f"{max(attributes, key=attributes.count)}."
        if prefix in ("model.", "net.", "network."):
            state_dict = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
    return clean_state_dict(state_dict)


def _infer_preprocessing(settings: ModelSettings, train_args: Any) -> Preprocessing | None:
    """Return timm's default for `settings.name`, updated with the options that its train.py recorded."""
    if not (cfg := resolve_model_spec(settings.name).pretrained_cfg):
        return None
    if isinstance(train_args, argparse.Namespace):
        cfg = resolve_data_config(vars(train_args), pretrained_cfg=cfg)
    preprocessing = Preprocessing.from_timm(cfg)
    logger.info(
        "%s is assumed to expect mean %s and std %s, as for %s in timm.",
        *(settings.init, preprocessing.mean, preprocessing.std, settings.name),
    )
    return preprocessing
