"""Construction of the network that the `model` section of a recipe describes."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import timm
import torch
from timm.layers import to_2tuple
from torch import Tensor, nn

from dcnn.errors import UserError, format_suggestion
from dcnn.metrics import get_logits
from dcnn.models.conversion import DEFAULT_MARGIN, convert
from dcnn.models.finetuning import SourceWeights, load_source_weights
from dcnn.models.names import check_model_name, is_hub_name, resolve_model_name, resolve_model_spec
from dcnn.recipe.model import ModelSettings

# Arguments of `timm.create_model` that load files, change the kind of model, or set its device or dtype.
RESERVED_ARGS = {*inspect.signature(timm.create_model).parameters, "features_only", "device", "dtype"}
_PLAIN_MODULE_KEY = "is_plain_module"


@dataclass
class Architecture:
    """The description of a network, in plain types, from which it is rebuilt offline.

    Args:
        name: A model in timm's registry.
        args: Its arguments, including `num_classes`, `in_chans` and, for a fixed input size, `img_size`.
        convert: The arguments of `dcnn.convert`, or None for no conversion.
    """

    name: str
    args: dict[str, Any] = field(default_factory=dict)
    convert: dict[str, Any] | None = None

    def create(self) -> nn.Module:
        """Create the network with random weights."""
        return self.apply_conversion(self.create_unconverted(), warm_start=False)

    def create_unconverted(self) -> nn.Module:
        check_model_name(self.name)
        if reserved_keys := sorted(RESERVED_ARGS & self.args.keys()):
            raise UserError(
                f"model.args cannot set {reserved_keys[0]}. For weights, use model.pretrained or model.init."
            )
        model = timm.create_model(self.name, **self.args)
        if _is_user_defined(self.name):
            _complete_timm_interface(model, self)
        return model

    def apply_conversion(self, model: nn.Module, warm_start: bool) -> nn.Module:
        return model if self.convert is None else convert(model, **{"warm_start": warm_start, **self.convert})


def is_plain_module(model: nn.Module) -> bool:
    """Return whether the entry point of `model` bypasses timm's builder, so that timm cannot load weights."""
    return getattr(model, "pretrained_cfg", {}).get(_PLAIN_MODULE_KEY, False)


def resolve_architecture(
    settings: ModelSettings,
    num_classes: int,
    in_chans: int,
    image_size: int | Sequence[int],
    train_sizes: Sequence[Sequence[int]] = (),
) -> Architecture:
    """Return the architecture of `settings` for the data, or raise a UserError if it cannot run on it.

    Args:
        settings: The `model` section of the recipe.
        num_classes: The number of classes in the data.
        in_chans: The number of channels in the data.
        image_size: The input size in pixels: an integer or (height, width).
        train_sizes: The (first epoch, short side) pairs of `data.train_sizes`.
    """
    spec = resolve_model_spec(settings.name)
    if settings.pretrained and not spec.has_weights:
        raise UserError(f"No pretrained weights exist for {settings.name}. Set model.pretrained to false.")
    if is_hub_name(settings.name) and not settings.pretrained and settings.init is None:
        raise UserError(
            f"model.name is {settings.name}, but model.pretrained is false, so its weights would be ignored. "
            f"Set model.pretrained to true, or, for random weights, set model.name to {spec.name}."
        )
    data_args: dict[str, Any] = {"num_classes": num_classes, "in_chans": in_chans}
    for key, value in data_args.items():
        if settings.args.get(key, value) != value:
            raise UserError(
                f"model.args.{key} is {settings.args[key]} but the data has {value}. Remove the key."
            )
    if spec.pretrained_cfg.get("fixed_input_size") or "img_size" in spec.args:
        data_args["img_size"] = image_size if isinstance(image_size, int) else list(image_size)
    convert_parameters = list(inspect.signature(convert).parameters)[1:]
    for key in settings.convert or {}:
        if key not in convert_parameters:
            raise UserError(f"model.convert.{key} is unknown.{format_suggestion(key, convert_parameters)}")

    architecture = Architecture(spec.name, spec.args | data_args | settings.args, settings.convert)
    size = to_2tuple(image_size)
    sizes = [("data.image_size", size)]
    for _, short_side in train_sizes:
        sizes.append(("data.train_sizes", [round(length * short_side / min(size)) for length in size]))
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                _run_forward_passes(architecture, sizes)
        except UserError:
            # Some models do not run on the meta device, so only a failure with real tensors is conclusive.
            _run_forward_passes(architecture, sizes)
    return architecture


def create_initial_model(
    architecture: Architecture,
    settings: ModelSettings,
    classes: Sequence[str],
    source_weights: SourceWeights | None,
    load_images: Callable[[], Tensor] | None = None,
) -> nn.Module:
    """Create the network of step 0, with random, pretrained or given weights.

    Args:
        architecture: The result of `resolve_architecture` for `settings`.
        settings: The `model` section of the recipe.
        classes: The class names of the data, in label order.
        source_weights: The weights of `settings.init`, or None if that is not set.
        load_images: Returns a few normalized training images (NCHW); see `load_source_weights`.
    """
    if settings.pretrained:
        return architecture.apply_conversion(
            _create_pretrained_network(architecture, settings.name), warm_start=True
        )
    model = architecture.create()
    if source_weights is not None:
        convert_args = architecture.convert or {}
        margin = convert_args.get("margin", DEFAULT_MARGIN) if convert_args.get("warm_start", True) else None
        load_source_weights(model, source_weights, classes, margin=margin, load_images=load_images)
    return model


def _create_pretrained_network(architecture: Architecture, name: str) -> nn.Module:
    try:
        return timm.create_model(resolve_model_name(name), pretrained=True, **architecture.args)
    except (RuntimeError, KeyError, ValueError) as error:
        raise UserError(
            f"Cannot load the pretrained weights of {name} with model.args={architecture.args}: {error}\n"
            "For the export of a converted network, use model.init with model.convert."
        ) from error
    except Exception as error:  # The HTTP libraries of the download have no common base class for errors.
        raise UserError(
            f"Cannot fetch the weights of {name} ({type(error).__name__}).\n"
            "Run `dcnn check` once on a machine with network access and the same cache directory."
        ) from error


def _is_user_defined(name: str) -> bool:
    return not timm.model_entrypoint(name).__module__.startswith(("timm.", "dcnn."))


def _complete_timm_interface(model: nn.Module, architecture: Architecture) -> None:
    """Give a plain `nn.Module` the attributes that timm's `build_model_with_cfg` would have attached."""
    name = timm.models.get_arch_name(architecture.name)
    cfg = dict(getattr(model, "pretrained_cfg", {}))
    if cfg.get("architecture") == name:
        return
    num_classes = architecture.args.get("num_classes")
    weight_shapes = {
        key.removesuffix(".weight"): parameter.shape
        for key, parameter in model.named_parameters()
        if key.endswith(".weight") and parameter.ndim > 1
    }
    classifiers = [key for key, shape in weight_shapes.items() if shape[0] == num_classes]
    cfg.setdefault("first_conv", next((key for key, shape in weight_shapes.items() if len(shape) == 4), None))
    cfg.setdefault("classifier", classifiers[-1] if classifiers else None)
    vars(model)["pretrained_cfg"] = cfg | {"architecture": name, _PLAIN_MODULE_KEY: True}
    vars(model).setdefault("num_classes", num_classes)


@torch.no_grad()
def _run_forward_passes(architecture: Architecture, sizes: Sequence[tuple[str, Sequence[int]]]) -> None:
    """Build the network and run it in eval mode at each size, which is paired with its recipe key."""
    name, num_classes = architecture.name, architecture.args["num_classes"]
    try:
        model = architecture.create().eval()
    except UserError:
        raise
    except (TypeError, ValueError, AssertionError, RuntimeError, KeyError, ZeroDivisionError) as error:
        raise UserError(_format_construction_error(architecture, error)) from error
    for key, (height, width) in sizes:
        images = torch.zeros(2, architecture.args["in_chans"], height, width)
        try:
            logits = get_logits(model(images.contiguous(memory_format=torch.channels_last)))
        except Exception as error:  # Models reject a size with any exception type, AssertionError included.
            raise UserError(
                f"{name} fails on the {height}×{width} images of {key} ({error!r}). "
                f"Change {key} or the model."
            ) from error
        if logits.shape != (2, num_classes):
            raise UserError(
                f"{name} returns shape {tuple(logits.shape)} for 2 images, but the data has {num_classes} "
                "classes. It must return (batch_size, num_classes) logits."
            )


def _format_construction_error(architecture: Architecture, error: Exception) -> str:
    name = architecture.name
    message = f"Cannot build {name} with the arguments {architecture.args} ({error!r})."
    if _is_user_defined(name):
        return (
            f"{message}\nCheck model.args. The entry point must accept pretrained, num_classes and in_chans, "
            "and ignore timm's pretrained_cfg, pretrained_cfg_overlay and cache_dir."
        )
    if isinstance(error, TypeError):
        with suppress(RuntimeError), torch.device("meta"):  # Some models cannot be built on the meta device.
            parameters = inspect.signature(type(timm.create_model(name))).parameters
            for key in architecture.args.keys() - parameters.keys():
                if suggestion := format_suggestion(key, parameters):
                    return f"{message}\nmodel.args.{key} is not a parameter of its class.{suggestion}"
    return f"{message}\nCheck the values of model.args, model.convert and data.image_size."
