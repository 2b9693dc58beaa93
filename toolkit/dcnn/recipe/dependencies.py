"""How keys depend on each other: those that need another key's value, and the arguments of a model."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from dcnn.recipe.schema import Recipe


@dataclass(frozen=True)
class Requirement:
    """The condition under which a key has an effect.

    Args:
        keys: The keys that `is_met` reads. An error message shows their values.
        description: Completes the sentence "It needs ...".
    """

    keys: tuple[str, ...]
    description: str
    is_met: Callable[[Recipe], object]


def _require_value(key: str, *values: str) -> Requirement:
    return Requirement((key,), f"{key} {' or '.join(values)}", lambda recipe: recipe.get_value(key) in values)


def _require_set(key: str, description: str) -> Requirement:
    return Requirement((key,), description, lambda recipe: recipe.get_value(key))


_REQUIRES_AVERAGING = _require_value("averaging.kind", "exponential", "mean")
_REQUIRES_TEACHER = _require_set("model.teacher", "a model.teacher")
_REQUIRES_RANDOM_CROP = Requirement(
    ("data.crop", "data.dataset", "data.in_memory"),
    "data.crop random",
    lambda recipe: recipe.data.uses_random_crop,
)
_REQUIRES_DATA_PATH = Requirement(
    ("data.dataset", "data.path"), "a data.path", lambda recipe: recipe.data.path or not recipe.data.dataset
)

REQUIREMENTS = {
    "model.aux_weight": Requirement(
        ("model.name", "model.args"),
        "model.args.aux_logits true",
        lambda recipe: recipe.model.args.get("aux_logits") or not _get_builtin_family(recipe.model.name),
    ),
    "model.class_weights": _require_value("model.loss", "cross_entropy", "bce"),
    "model.distillation_weight": _REQUIRES_TEACHER,
    "model.distillation_temperature": _REQUIRES_TEACHER,
    "data.labels": _REQUIRES_DATA_PATH,
    "data.val_labels": _REQUIRES_DATA_PATH,
    "data.class_depth": _REQUIRES_DATA_PATH,
    "data.pixel_range": _REQUIRES_DATA_PATH,
    "data.stage_to": _REQUIRES_DATA_PATH,
    "data.min_area": _REQUIRES_RANDOM_CROP,
    "data.max_aspect": _REQUIRES_RANDOM_CROP,
    "data.randaugment_magnitude": _require_set("data.randaugment", "data.randaugment above 0"),
    # The other optimizers are checked against timm's registry, which needs torch.
    "optim.momentum": Requirement(
        ("optim.name",),
        "an optimizer with a momentum, such as sgd; Adam's is in optim.args.betas",
        lambda recipe: recipe.optim.name not in ("adam", "adamw", "adadelta"),
    ),
    "optim.nesterov": Requirement(
        ("optim.name", "optim.momentum"),
        "sgd with a momentum; other optimizers take optim.args.nesterov",
        lambda recipe: recipe.optim.name == "sgd" and recipe.optim.momentum,
    ),
    "optim.decay_norms_and_biases": _require_set("optim.weight_decay", "optim.weight_decay above 0"),
    "optim.decay": _require_value("optim.schedule", "exponential", "step"),
    "optim.decay_every": _require_value("optim.schedule", "exponential"),
    "optim.milestones": _require_value("optim.schedule", "step"),
    "optim.power": _require_value("optim.schedule", "polynomial"),
    "optim.peak": _require_value("optim.schedule", "triangular"),
    "optim.min_lr": Requirement(
        ("optim.schedule",), "a decreasing schedule", lambda recipe: recipe.optim.schedule != "constant"
    ),
    "averaging.start": _REQUIRES_AVERAGING,
    "averaging.decay": _require_value("averaging.kind", "exponential"),
    "averaging.recalibration_batches": _REQUIRES_AVERAGING,
    "trainer.log_every_n_steps": _require_set("trainer.logger", "a trainer.logger"),
}

# The names of this package's models by family. The models of a family share a constructor.
_FAMILY_PATTERNS = {
    "vgg": r"(dcnn|cnn|maxout)_vgg\d+(_concat)?",
    "cifar": r"(dcnn|cnn|maxout)_cifar",
    "mnist": r"(dcnn|cnn)_mnist",
    "googlenet": r"(dcnn_)?googlenet(_bn|_naive|_tv)?",
}
# The arguments that mean the same in several families.
SHARED_MODEL_ARGUMENTS = {
    "width": {"vgg", "googlenet", "cifar", "mnist"},
    "drop_rate": {"vgg", "googlenet", "cifar", "mnist"},
    "blocks": {"vgg", "cifar"},
    "block": {"vgg", "cifar"},
    "double_stages": {"vgg", "cifar"},
    "aux_logits": {"vgg", "googlenet"},
}


def is_model_argument_portable(argument: str, old_name: str, new_name: str) -> bool:
    """Return whether an entry of model.args that was written for `old_name` also applies to `new_name`."""
    old_family, new_family = _get_builtin_family(old_name), _get_builtin_family(new_name)
    if old_family or new_family:
        return old_family == new_family or {old_family, new_family} <= SHARED_MODEL_ARGUMENTS.get(
            argument, set()
        )
    # timm's names start with their family: resnet18 and resnet50, or vit_tiny_... and vit_base_...
    return re.split(r"[\d_.]", old_name)[0] == re.split(r"[\d_.]", new_name)[0] and ":" not in new_name


def _get_builtin_family(name: str) -> str | None:
    untagged_name = name.partition(".")[0]
    return next(
        (family for family, pattern in _FAMILY_PATTERNS.items() if re.fullmatch(pattern, untagged_name)), None
    )
