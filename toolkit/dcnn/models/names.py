"""Resolution of a model name to an entry of timm's registry."""

from dataclasses import dataclass
from typing import Any

import timm
from timm.models import get_deprecated_models, get_pretrained_cfg, resolve_model_input_args

from dcnn.errors import UserError, format_suggestion

HUB_PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")


@dataclass
class ModelSpec:
    """A registry entry with the arguments and the `pretrained_cfg` (possibly empty) that a name implies."""

    name: str
    args: dict[str, Any]
    pretrained_cfg: dict[str, Any]

    @property
    def has_weights(self) -> bool:
        return any(self.pretrained_cfg.get(key) for key in ("url", "file", "hf_hub_id"))


def is_hub_name(name: str) -> bool:
    return name.startswith(HUB_PREFIXES)


def resolve_model_name(name: str) -> str:
    """Return the current name of a model that timm has renamed, and any other name unchanged."""
    return get_deprecated_models().get(name) or name


def resolve_model_spec(name: str) -> ModelSpec:
    """Look up a registry name, a deprecated name, `hf-hub:REPOSITORY` or `local-dir:DIRECTORY`."""
    if not is_hub_name(name):
        check_model_name(name := resolve_model_name(name))
        cfg = get_pretrained_cfg(name)
        return ModelSpec(name, {}, cfg.to_dict() if cfg else {})
    try:
        args = resolve_model_input_args(name)
    except Exception as error:  # The HTTP libraries of the download have no common base class for errors.
        raise UserError(
            f"Cannot read the timm configuration of model.name {name} ({error!r}). "
            "For a run, or for the export of your own network, use model.init."
        ) from error
    args.pop("pretrained_model_args", None)
    registry_name, pretrained_cfg = resolve_model_name(args.pop("model_name")), args.pop("pretrained_cfg")
    return ModelSpec(registry_name, args, pretrained_cfg)


def check_model_name(name: str) -> None:
    """Raise a UserError unless timm's registry has `name`, and its pretrained tag if it includes one."""
    base_name, tag = timm.models.split_model_name_tag(name)
    if not timm.is_model(base_name):
        hint = format_suggestion(base_name, timm.list_models()) or " `dcnn list` shows dcnn's models."
        raise UserError(
            f"There is no model named {name}.{hint} For your own model, add its module to `imports`."
        )
    if tag and name not in (tagged_names := timm.list_models(f"{base_name}.*", include_tags=True)):
        raise UserError(f"{base_name} has no weights tagged {tag}.{format_suggestion(name, tagged_names)}")
