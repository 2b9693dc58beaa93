"""Creating an optimizer from timm's registry, and its state in a form that any strategy can load."""

import inspect
from typing import Any

import timm.optim
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dcnn.errors import UserError, format_suggestion
from dcnn.recipe.optim import OptimSettings

# Each parameter's state by its name, such as {"fc.bias": {"momentum_buffer": ...}}, and SHARED_STATE_KEY.
OptimizerState = dict[str, dict[str, Any]]
# State that belongs to no parameter, such as LAMB's step count. Absent if there is none.
SHARED_STATE_KEY = "<shared>"

_FUSED_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def check_optimizer(settings: OptimSettings) -> None:
    """Raise a UserError unless timm has the optimizer, and every key in `settings` applies to it."""
    name, optimizer_names = settings.name, timm.optim.list_optimizers()
    if name not in optimizer_names:
        hint = (
            format_suggestion(name, map(str, optimizer_names)) or " timm.optim.list_optimizers() lists them."
        )
        raise UserError(f"optim.name is {name}, but timm has no such optimizer.{hint}")
    info = timm.optim.get_optimizer_info(name)
    if info.second_order:
        raise UserError(f"optim.name is {name}, which needs second-order gradients. A step computes none.")
    if settings.momentum != OptimSettings.momentum and not info.has_momentum:
        hint = " Set optim.args.betas instead." if info.has_betas else ""
        raise UserError(f"optim.momentum is {settings.momentum}, but has no effect on {name}.{hint}")
    try:
        parameters = inspect.signature(timm.optim.get_optimizer_class(name, bind_defaults=False)).parameters
    except (ImportError, AssertionError) as error:  # timm asserts that CUDA is available
        raise UserError(f"optim.name is {name}, which is not available: {error}.") from error
    # timm would silently drop betas and eps where they do not apply.
    if unknown_keys := sorted(settings.args.keys() - list(parameters)[1:]):
        hint = format_suggestion(unknown_keys[0], parameters)
        raise UserError(f"optim.args.{unknown_keys[0]} is not an argument of {name}.{hint}")


def create_optimizer(model: nn.Module, settings: OptimSettings, fused: bool) -> Optimizer:
    """Create the optimizer of the trainable parameters. With `fused`, prefer its single-kernel update."""
    arguments: dict[str, Any] = {}
    if settings.name == "sgd":  # timm's default is Nesterov momentum
        arguments["nesterov"] = settings.nesterov and settings.momentum > 0
    if settings.name == "adadelta":
        arguments["rho"] = 0.95  # Zeiler's value, not torch's 0.9
    is_fusable = timm.optim.get_optimizer_info(settings.name).opt_class in _FUSED_OPTIMIZERS
    if fused and is_fusable and "foreach" not in settings.args:
        arguments["fused"] = True
    arguments |= {
        key: tuple(value) if isinstance(value, list) else value for key, value in settings.args.items()
    }
    groups = _create_parameter_groups(model, settings)
    try:
        return timm.optim.create_optimizer_v2(
            groups, settings.name, settings.lr, settings.weight_decay, settings.momentum, **arguments
        )
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot create {settings.name} with optim.args={settings.args}: {error}") from error


def _create_parameter_groups(model: nn.Module, settings: OptimSettings) -> list[dict[str, Any]]:
    """Group by weight decay and, with `layer_decay`, by depth. A group's `lr_scale` multiplies its rate."""
    excludes_1d = not settings.decay_norms_and_biases
    options: dict[str, Any] = {
        "weight_decay": settings.weight_decay,
        "weight_decay_exclude_1d": excludes_1d,
        "no_weight_decay_list": getattr(model, "no_weight_decay", set)() if excludes_1d else (),
    }
    if settings.layer_decay is None:
        return timm.optim.param_groups_weight_decay(model, **options)
    groups = timm.optim.param_groups_layer_decay(model, layer_decay=settings.layer_decay, **options)
    if settings.layer_decay < 1 and all(group["lr_scale"] == 1 for group in groups):
        raise UserError(
            f"optim.layer_decay is {settings.layer_decay}, but has no effect: all trainable parameters are "
            "in the last layer. Remove it, or give the model timm's group_matcher method."
        )
    return groups


def export_optimizer_state(optimizer: Optimizer, model: nn.Module) -> OptimizerState:
    """Return the state of an unsharded optimizer by parameter name. The tensors are not copied."""
    state_dict = dict(optimizer.state_dict())
    names = _list_parameter_names(optimizer, model)
    exported_state: OptimizerState = {
        names[index]: {key: value for key, value in state.items() if value is not None}
        for index, state in state_dict.pop("state").items()
    }
    # The recipe gives the hyperparameters, so only what the optimizer has added to a group is state.
    hyperparameters = {"params", "lr_scale", *optimizer.defaults}
    groups = [
        {key: value for key, value in group.items() if key not in hyperparameters}
        for group in state_dict.pop("param_groups")
    ]
    if shared_state := state_dict | ({"param_groups": groups} if any(groups) else {}):
        exported_state[SHARED_STATE_KEY] = shared_state
    return exported_state


def import_optimizer_state(optimizer: Optimizer, model: nn.Module, saved_state: OptimizerState) -> None:
    """Load the result of `export_optimizer_state` into a new optimizer with the same settings."""
    parameters = dict(model.named_parameters())
    state = {}
    for index, name in enumerate(_list_parameter_names(optimizer, model)):
        if name in saved_state:
            stride_reference = parameters[name] if optimizer.defaults.get("fused") else None
            state[index] = {
                key: _copy_state(value, stride_reference) for key, value in saved_state[name].items()
            }
    shared_state = dict(saved_state.get(SHARED_STATE_KEY, {}))
    groups = optimizer.state_dict()["param_groups"]
    for group, saved_group in zip(groups, shared_state.pop("param_groups", [{}] * len(groups)), strict=True):
        group.update(saved_group)
    optimizer.load_state_dict({"state": state, "param_groups": groups, **shared_state})


def _list_parameter_names(optimizer: Optimizer, model: nn.Module) -> list[str]:
    """Return the names in the order of the indices in the optimizer's state dict."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]


def _copy_state(value: Any, stride_reference: Tensor | None) -> Any:
    """Copy a tensor, with the strides of `stride_reference` if given: a fused update traverses raw memory."""
    if not isinstance(value, Tensor):
        return value
    if stride_reference is not None and value.ndim > 1 and value.shape == stride_reference.shape:
        return torch.empty_like(stride_reference).copy_(value)
    return value.clone()
