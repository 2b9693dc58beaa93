"""Fine-tuning: initializing a model from other weights, and freezing parts of it."""

import logging
import sys
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import timm
import torch
from timm.models import adapt_input_conv, get_model_input_config
from torch import Tensor, nn

from dcnn.checkpoint import StateDict
from dcnn.errors import UserError
from dcnn.layers.double_conv import DoubleConv2d
from dcnn.models.conversion import DEFAULT_MARGIN, warm_start_meta_filters
from dcnn.models.selection import match_names

logger = logging.getLogger(__name__)

# The auxiliary heads of dcnn's models and of timm's inception_v3.
AUXILIARY_PREFIXES = ("aux.", "AuxLogits.")


@dataclass
class SourceWeights:
    """Weights to fine-tune.

    Args:
        name: The path or model name, for messages.
        state_dict: Its keys are those of the model, or any that the model's `checkpoint_filter_fn` maps.
        classes: The class name of each output, if known.
        input_size: The (channels, height, width) of its training images, if known.
    """

    name: str
    state_dict: StateDict
    classes: Sequence[str] | None = None
    input_size: Sequence[int] | None = None


def load_source_weights(
    model: nn.Module,
    source: SourceWeights,
    classes: Sequence[str],
    *,
    margin: float | None = DEFAULT_MARGIN,
    load_images: Callable[[], Tensor] | None = None,
) -> None:
    """Copy `source` into `model`, or raise a UserError if its backbone does not fit.

    Position embeddings are resampled, and the first convolution is adapted to other input channels. The
    heads are copied only if `source` covers all of `classes`.

    Args:
        model: A model with a `pretrained_cfg`.
        source: The weights.
        classes: The class name of each output of `model`.
        margin: The warm start of a double convolution from plain filters, as in `convert`. With None, its
            meta filters keep their random values.
        load_images: Returns a few normalized training images (NCHW). It is called only if `model` has batch
            norm and `source` has none, to estimate the statistics.
    """
    cfg = vars(model)["pretrained_cfg"]
    head_prefixes = (*AUXILIARY_PREFIXES, *(f"{name}." for name in _to_name_list(cfg.get("classifier"))))
    state_dict = dict(source.state_dict)
    # A position embedding can need resampling although its shape fits, as from 32×64 pixels to 64×32.
    input_size = get_model_input_config(model)["input_size"]
    has_other_size = tuple(source.input_size or input_size) != input_size
    if (has_other_size and cfg.get("fixed_input_size")) or _find_mismatch(model, state_dict, head_prefixes):
        state_dict = _apply_checkpoint_filter(model, source)
    _adapt_convolutions(model, state_dict, margin)
    if mismatch := _find_mismatch(model, state_dict, head_prefixes):
        key, source_shape, model_shape = mismatch
        raise UserError(
            f"model.init does not fit: {key} is {source_shape} in {source.name} and {model_shape} in "
            f"{cfg['architecture']}.\nUse the model.name, model.args and model.convert of those weights and, "
            "if the model has a fixed input size, their data.image_size."
        )
    head_weights = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(head_prefixes)}
    model.load_state_dict(
        state_dict | _select_head_weights(model, head_weights, source, classes), strict=False
    )
    if load_images and _has_batch_norm(state_dict) and not _has_batch_norm(source.state_dict):
        _calibrate_batch_norm(model, load_images())


def freeze_modules(model: nn.Module, patterns: Sequence[str]) -> None:
    """Exclude the modules and parameters whose names match `patterns` from training.

    A frozen normalization layer also keeps and uses its running statistics, even after `model.train()`.
    """
    if not patterns:
        return
    items: dict[str, nn.Module | nn.Parameter] = dict(model.named_modules(remove_duplicate=False))
    items |= model.named_parameters(remove_duplicate=False)
    matches = match_names(items, patterns, "module or parameter")
    modules = {child for match in matches if isinstance(match, nn.Module) for child in match.modules()}
    parameters = {match for match in matches if isinstance(match, nn.Parameter)}
    parameters.update(parameter for module in modules for parameter in module.parameters(recurse=False))
    if all(parameter in parameters or not parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"model.freeze is {list(patterns)}, which leaves nothing to train. Exclude the head.")
    for parameter in parameters:
        parameter.requires_grad_(False)
    for module in modules:
        if getattr(module, "track_running_stats", False):
            # The flag also makes reset_running_stats() a no-op.
            module.track_running_stats = False  # type: ignore[assignment]
            module.eval().register_forward_pre_hook(_enter_eval_mode)


def _enter_eval_mode(module: nn.Module, _: Any) -> None:
    if module.training:
        module.eval()


def _to_name_list(names: str | Sequence[str] | None) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or []


def _find_mismatch(
    model: nn.Module, state_dict: StateDict, head_prefixes: tuple[str, ...]
) -> tuple[str, object, object] | None:
    """Return the first backbone key whose shape differs, with its shapes in `state_dict` and in `model`."""
    model_state = model.state_dict()
    for key in model_state | state_dict:
        # Older checkpoints lack the batch counter.
        if not key.startswith(head_prefixes) and not key.endswith("num_batches_tracked"):
            shapes = [
                tuple(state[key].shape) if key in state else "absent" for state in (state_dict, model_state)
            ]
            if shapes[0] != shapes[1]:
                return key, shapes[0], shapes[1]
    return None


def _apply_checkpoint_filter(model: nn.Module, source: SourceWeights) -> StateDict:
    """Apply the `checkpoint_filter_fn` that a timm model's module defines for its pretrained weights.

    It maps the keys of other code bases and resamples position embeddings.
    """
    cfg = vars(model)["pretrained_cfg"]
    module_names = timm.model_entrypoint(cfg["architecture"]).__module__, type(model).__module__
    filter_functions = [vars(sys.modules[name]).get("checkpoint_filter_fn") for name in module_names]
    if (checkpoint_filter := next(filter(None, filter_functions), None)) is None:
        return dict(source.state_dict)
    # The filter reads the source's input size from the model's configuration.
    model_copy = copy(model)
    if source.input_size is not None:
        vars(model_copy)["pretrained_cfg"] = cfg | {"input_size": tuple(source.input_size)}
    try:
        return dict(checkpoint_filter(dict(source.state_dict), model_copy))
    except (KeyError, IndexError, AttributeError, AssertionError, RuntimeError, ValueError) as error:
        raise UserError(
            f"model.init does not fit: {source.name} holds no weights for {cfg['architecture']} ({error!r}). "
            "Use the model.name and model.args of those weights."
        ) from error


def _adapt_convolutions(model: nn.Module, state_dict: StateDict, margin: float | None) -> None:
    """Adapt `state_dict` in place to the input channels and the double convolutions of `model`."""
    first_convs = _to_name_list(vars(model)["pretrained_cfg"].get("first_conv"))
    for name, module in model.named_modules():
        filters = state_dict.get(key := f"{name}.weight")
        weight = getattr(module, "weight", None)
        if filters is None or weight is None or not filters.ndim == weight.ndim == 4:
            continue
        if name in first_convs and filters.shape[1] != weight.shape[1]:
            state_dict[key] = filters = adapt_input_conv(
                weight.shape[1], filters, base_chans=filters.shape[1]
            )
        if isinstance(module, DoubleConv2d) and weight.shape != filters.shape == (
            module.out_channels,
            weight.shape[1],
            *module.kernel_size,
        ):
            if margin is not None:
                warm_start_meta_filters(module, filters, margin, is_first_layer=name in first_convs)
            state_dict[key] = weight.detach()


def _select_head_weights(
    model: nn.Module, head_weights: StateDict, source: SourceWeights, classes: Sequence[str]
) -> StateDict:
    """Return those of `head_weights` to load, with the classifiers' rows in the order of `classes`."""
    model_state = model.state_dict()
    classifier_names = _to_name_list(vars(model)["pretrained_cfg"].get("classifier"))
    if source.classes is None:
        outcome = "is copied, assuming that its outputs are in the order of the data's classes"
    elif set(classes) <= set(source.classes):
        outcome = "is copied, since it covers the data's classes"
        row_by_class = {name: row for row, name in enumerate(source.classes)}
        rows = [row_by_class[name] for name in classes]
        for key, tensor in head_weights.items():
            module_name = key.rpartition(".")[0]
            is_classifier = module_name in classifier_names or module_name.endswith(".fc")
            if is_classifier and tensor.shape[:1] == (len(source.classes),):
                head_weights[key] = tensor[rows]
    else:
        head_weights = {}
    head_weights = {key: tensor for key, tensor in head_weights.items() if key in model_state}
    has_classifier = any(not key.startswith(AUXILIARY_PREFIXES) for key in head_weights)
    if not has_classifier or any(
        tensor.shape != model_state[key].shape for key, tensor in head_weights.items()
    ):
        logger.info("The classifier is initialized anew: %s has none for these classes.", source.name)
        return {}
    logger.info("The classifier of %s %s.", source.name, outcome)
    return head_weights


def _has_batch_norm(state_dict: StateDict) -> bool:
    return any(key.endswith("running_mean") for key in state_dict)


@torch.no_grad()
def _calibrate_batch_norm(model: nn.Module, images: Tensor) -> None:
    """Set the running statistics to those of `images`, with a weight and bias that preserve the function.

    The model then computes nearly the same outputs in training mode as in eval mode.
    """

    def update_layer(norm: Any, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        norm.bias.add_(scale * (mean - norm.running_mean))
        norm.weight.copy_(scale * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)

    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    handles = [norm.register_forward_pre_hook(update_layer) for norm in norms]
    was_training = model.training
    model.eval()(images)
    model.train(was_training)
    for handle in handles:
        handle.remove()
